"""The format of `antiexplore pack`: a ZIP archive of run directories without their weights."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from antiexplore.storage.evaluation_files import ESTIMATE_FILE
from antiexplore.storage.metadata import UnreadableRunError, dump_json, parse_metadata
from antiexplore.storage.run_directory import METADATA_FILE, METRICS_FILE, VISITS_FILE, SavedRun
from antiexplore.utils.errors import UserError, format_exception_summary
from antiexplore.utils.io import atomic_write, file_lock

ARCHIVE_SUFFIX = ".zip"
ARCHIVE_FORMAT = 1
MAX_MEMBER_BYTES = 256_000_000  # about 300 times the metrics of a full-length run

_MANIFEST_FILE = "pack.json"
_RESULT_FILES = (METRICS_FILE, VISITS_FILE, ESTIMATE_FILE)  # archived along with METADATA_FILE
# What `zipfile` raises for a truncated, modified or encrypted archive, or for an unsupported compression.
_CORRUPTION_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError


def read_archive(path: Path) -> Iterator[SavedRun | UnreadableRunError]:
    """Yield each run in the archive, or the error for a run whose metadata is corrupt."""
    try:
        archive = zipfile.ZipFile(path)  # closed when the last of its runs is garbage-collected
        version = json.loads(_read_member(archive, "", _MANIFEST_FILE))["format"]
    except (*_CORRUPTION_ERRORS, KeyError, TypeError):
        raise UserError(f"{path} is not a complete archive from `antiexplore pack`. Restore it.") from None
    if version != ARCHIVE_FORMAT:
        raise UserError(f"{path} has format {version!r:.20}, not {ARCHIVE_FORMAT}. Upgrade antiexplore.")
    for member in archive.namelist():
        directory, _, file_name = member.rpartition("/")
        if file_name == METADATA_FILE:
            read_file = partial(_read_member, archive, f"{directory}/")
            try:
                metadata = parse_metadata(read_file(METADATA_FILE), f"{path}/{member}")
                yield SavedRun(directory.partition("~")[0], f"{path}/{directory}", metadata, read_file)
            except UnreadableRunError as error:
                yield error


def merge_into_archive(path: Path, runs: Iterable[SavedRun]) -> int:
    """Add `runs` to the archive at `path`, creating it if necessary, and return its number of runs.

    The read, merge and write happen under one lock, so concurrent calls lose no runs.
    """
    if path.suffix != ARCHIVE_SUFFIX:
        raise UserError(f"`pack` writes a ZIP archive, so {path} must end in {ARCHIVE_SUFFIX}.")
    # All symbolic links to one archive share its lock, and the write must not replace a link.
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(path.with_name(f".{path.name}.lock"), f"writing {path}"):
        merged = list(runs)
        for archived in read_archive(path) if path.exists() else ():
            if isinstance(archived, UnreadableRunError):  # Rewriting the archive would delete this run.
                raise archived
            merged.append(archived)
        return _write_archive(path, merged)


def _write_archive(path: Path, runs: Iterable[SavedRun]) -> int:
    """Replace the archive, and return its number of runs. The bytes do not depend on the order of `runs`."""
    runs_by_name: dict[str, list[SavedRun]] = {}
    for run in runs:
        runs_by_name.setdefault(re.sub(r"[^\w.-]|^\.", "_", run.name) or "_", []).append(run)
    run_count = 0
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        _write_member(archive, _MANIFEST_FILE, dump_json({"format": ARCHIVE_FORMAT}).encode())
        for name, copies in sorted(runs_by_name.items()):
            for index, files in enumerate(_deduplicate_runs(copies)):
                run_count += 1
                directory = f"{name}~{index + 1}" if index else name
                for file_name, content in files.items():
                    _write_member(archive, f"{directory}/{file_name}", content)
    return run_count


def _deduplicate_runs(runs: Sequence[SavedRun]) -> list[dict[str, bytes]]:
    """Return the files of each distinct run. Of copies with equal metadata, the largest is kept."""
    copies_by_metadata: dict[bytes, list[list[bytes]]] = {}
    for run in runs:
        if not any(_is_continuation(other, run) for other in runs):
            contents = [run.read_file(file_name) for file_name in _RESULT_FILES]
            copies_by_metadata.setdefault(dump_json(run.metadata).encode(), []).append(contents)
    distinct_runs = []
    for metadata, copies in sorted(copies_by_metadata.items()):
        largest = max(copies, key=lambda contents: (sum(map(len, contents)), contents))
        files = {METADATA_FILE: metadata, **dict(zip(_RESULT_FILES, largest, strict=True))}
        distinct_runs.append({file_name: content for file_name, content in files.items() if content})
    return distinct_runs


def _is_continuation(later: SavedRun, earlier: SavedRun) -> bool:
    """Whether `later` is the unfinished run `earlier` after more training."""
    new, old = later.metadata, earlier.metadata
    return (
        old["status"] == "running"
        and (new["status"] != "running" or new["step"] > old["step"])
        and not later.key.find_differences(earlier.key)
    )


def _write_member(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    if len(content) > MAX_MEMBER_BYTES:
        raise UserError(f"{name} exceeds the archive's limit of {MAX_MEMBER_BYTES:,} bytes. Omit its run.")
    member = zipfile.ZipInfo(name)  # The default date of 1980 keeps the archive reproducible.
    member.create_system, member.external_attr = 3, 0o100644 << 16  # a regular Unix file on every platform
    archive.writestr(member, content, zipfile.ZIP_DEFLATED)


def _read_member(archive: zipfile.ZipFile, prefix: str, file_name: str) -> bytes:
    """Return the member's content, or no bytes if it does not exist."""
    try:
        member = archive.getinfo(prefix + file_name)
    except KeyError:
        return b""
    try:
        if member.file_size > MAX_MEMBER_BYTES:
            raise ValueError(f"it exceeds {MAX_MEMBER_BYTES:,} bytes")
        with archive.open(member) as stream:
            return stream.read(member.file_size + 1)
    except _CORRUPTION_ERRORS as error:
        raise UnreadableRunError(
            f"{archive.filename}/{member.filename} is corrupt ({format_exception_summary(error)}). "
            "Restore the archive."
        ) from None
