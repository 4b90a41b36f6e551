"""Finds and reads the saved runs in the directories, archives and evaluation files that a user names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from antiexplore.storage.archive import ARCHIVE_SUFFIX, merge_into_archive, read_archive
from antiexplore.storage.evaluation_files import read_evaluated_runs
from antiexplore.storage.metadata import UnreadableRunError
from antiexplore.storage.run_directory import METADATA_FILE, RunDirectory, SavedRun
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger

_Inode = tuple[int, int]  # the device and the inode number


def load_runs(paths: Sequence[Path]) -> tuple[list[SavedRun], int]:
    """Read every run in `paths`.

    Args:
        paths: Run directories or their ancestors, archives, and files from `evaluate --json`.

    Returns:
        The readable runs, and the number of unreadable ones, each of which is logged.
    """
    files = [path for path in paths if path.exists() and not path.is_dir() and path.name != METADATA_FILE]
    results = list(read_run_directories([path for path in paths if path not in files]))
    for path in files:
        results += read_archive(path) if path.suffix == ARCHIVE_SUFFIX else read_evaluated_runs(path)
    runs = filter_readable_runs(results)
    return runs, len(results) - len(runs)


def read_run_directories(paths: Sequence[Path]) -> Iterator[SavedRun | UnreadableRunError]:
    """Yield each run at or below `paths`, or the error that reading it raised."""
    for directory in find_run_directories(paths):
        try:
            yield SavedRun.from_directory(directory)
        except UnreadableRunError as error:
            yield error


def filter_readable_runs(results: Sequence[SavedRun | UnreadableRunError]) -> list[SavedRun]:
    """Return the runs in `results` and log the errors. If there is no run, raise the first error."""
    runs = [result for result in results if isinstance(result, SavedRun)]
    errors = [result for result in results if isinstance(result, UnreadableRunError)]
    if not runs:
        raise errors[0] if errors else UserError("Found no runs. Name a directory that contains runs.")
    for error in errors:
        logger.warning(f"Left out: {error}")
    return runs


def find_run_directories(paths: Iterable[Path]) -> list[RunDirectory]:
    """Return every run directory at or below `paths`, once each, however many symlinks lead to it."""
    directories: dict[_Inode, RunDirectory] = {}
    for path in paths:
        root = path.parent if path.name == METADATA_FILE else path
        run_paths = [root] if (root / METADATA_FILE).exists() else sorted(_walk_run_directories(root))
        if not run_paths:
            raise UserError(f"There are no runs in {root}. Name a directory that training wrote to.")
        for run_path in run_paths:
            directories.setdefault(_get_inode(run_path), RunDirectory(run_path))
    return list(directories.values())


def _walk_run_directories(root: Path) -> Iterator[Path]:
    """Yield the directories below `root` that contain a run.json, following symlinks but not their cycles."""
    # A symlink to an ancestor of `root` is a cycle too, and following it would include other experiments.
    visited = set(map(_get_inode, root.resolve().parents)) if root.is_dir() else set()
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        if (inode := _get_inode(Path(directory))) in visited:
            subdirectories.clear()
            continue
        visited.add(inode)
        subdirectories.sort()
        if METADATA_FILE in file_names:
            yield Path(directory)


def _get_inode(path: Path) -> _Inode:
    status = path.stat()
    return status.st_dev, status.st_ino


def add_to_archive(path: Path, sources: Sequence[Path]) -> int:
    """Add the runs in `sources` to the archive at `path`, and return its new run count."""
    runs, _ = load_runs(sources)
    return merge_into_archive(path, runs)
