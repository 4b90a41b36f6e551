"""OGBench's datasets by name. Five tasks share one file, and the ogbench package computes their rewards."""

import os
import re
import zipfile
import zlib
from pathlib import Path

from antiexplore.data.sources.download import fetch_file
from antiexplore.data.sources.raw_dataset import RawDataset
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.ogbench_tasks import OGBENCH_NAME_PATTERN
from antiexplore.utils.errors import UserError, format_exception_summary, import_extra

OGBENCH_DIRECTORY_VARIABLE = "ANTIEXPLORE_OGBENCH_DIR"
_DEFAULT_DIRECTORY = "~/.ogbench/data"  # the ogbench package's own cache


def get_ogbench_preset(name: str) -> str | None:
    """Return the preset of an OGBench dataset name. A file's five tasks share that of its default task."""
    match = OGBENCH_NAME_PATTERN.fullmatch(name)
    return re.sub(r"-task\d+", "", name) if match and match["dataset_type"] else None


def fetch_ogbench_dataset(name: str) -> Path:
    """Return the path of the dataset's file, and download it first if necessary."""
    match = OGBENCH_NAME_PATTERN.fullmatch(name)
    if not (match and match["dataset_type"]):
        raise UserError(f"{name} is an environment. Dataset names look like cube-single-play-singletask-v0.")
    directory = Path(os.environ.get(OGBENCH_DIRECTORY_VARIABLE) or _DEFAULT_DIRECTORY).expanduser()
    path = directory / f"{match['env']}-{match['dataset_type']}-v0.npz"
    url = f"{import_extra('ogbench.utils', 'ogbench').DATASET_URL}/{path.name}"
    # No checksums are known. A zip archive's index is at its end, so a truncated file is not a zip file.
    fetch_file(path, path.stem, [url], _is_zip_file, f"Check the name, or put {url} at {path}.")
    return path


def read_ogbench_dataset(name: str) -> RawDataset:
    """Read the dataset `name`, with the rewards and masks of its task."""
    factory = create_env_factory(name)
    path = fetch_ogbench_dataset(name)
    utils = import_extra("ogbench.utils", "ogbench")
    try:
        arrays = utils.load_dataset(path, add_info=True)
        with factory.make() as env:
            utils.relabel_dataset(factory.name, env, arrays)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is not a valid OGBench file ({format_exception_summary(error)}).\n"
            "Delete it to download it again."
        ) from None
    preset = get_ogbench_preset(name)
    return RawDataset(name, str(path), arrays, preset, factory.describe(), official=True, owns_arrays=True)


def _is_zip_file(path: Path) -> bool:
    with path.open("rb") as file:  # given a path, `is_zipfile` would report an unreadable file as invalid
        return zipfile.is_zipfile(file)
