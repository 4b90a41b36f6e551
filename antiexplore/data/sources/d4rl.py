"""The catalog of D4RL's datasets, and their download into the d4rl package's cache."""

import csv
import hashlib
import os
import re
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import resources
from pathlib import Path

from antiexplore.data.sources.download import fetch_file
from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.original import create_original_env_factory
from antiexplore.envs.registration import get_env_id
from antiexplore.utils.io import open_hdf5

MIRROR_VARIABLE = "ANTIEXPLORE_D4RL_MIRROR"
PUBLIC_MIRROR = "https://huggingface.co/datasets/imone/D4RL/resolve/main"


@dataclass(frozen=True)
class D4rlDatasetInfo:
    """One row of the catalog.

    Attributes:
        name: D4RL's name, such as "hopper-medium-v2".
        task: This library's task, such as "Hopper".
        reference: The returns that have normalized scores of 0 and 100.
        size: The file size in bytes, if known.
        sha256: The file's checksum, if known.
        url: The file's location on D4RL's host.
    """

    name: str
    task: str
    reference: tuple[float, float]
    size: int | None
    sha256: str | None
    url: str

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def cache_path(self) -> Path:
        """The location at which the d4rl package also keeps the file."""
        return Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / self.file_name

    def verify_checksum(self, path: Path) -> bool:
        """Return whether `path` has the size and checksum of D4RL's file. False if those are unknown."""
        if path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    def create_env_factory(self, original: bool = False) -> EnvFactory:
        """Return the dataset's task: in this library's simulator, or in the d4rl package's if `original`."""
        factory = replace(create_env_factory(get_env_id(self.task)), reference=self.reference)
        if original:
            return create_original_env_factory(self.name, factory.step_limit, self.reference)
        return factory


@cache
def get_d4rl_datasets() -> dict[str, D4rlDatasetInfo]:
    """Return the catalog, by dataset name."""
    lines = resources.files("antiexplore.datasets").joinpath("d4rl.csv").read_text().splitlines()
    return {
        row["name"]: D4rlDatasetInfo(
            row["name"],
            row["task"],
            (float(row["ref_min"]), float(row["ref_max"])),
            int(row["bytes"]) if row["bytes"] else None,
            row["sha256"] or None,
            row["url"],
        )
        for row in csv.DictReader(lines)
    }


def find_dataset_for_file(path: Path) -> D4rlDatasetInfo | None:
    """Return the dataset whose file name or dataset name `path` has. The contents are not checked."""
    for info in get_d4rl_datasets().values():
        if path.name == info.file_name:
            return info
    if path.suffix != ".hdf5":
        return None
    # These robots' v0 (no suffix) and v1 files have v2's task. Ant's v0 differs: it observes contact forces.
    name = re.sub(r"^((?:hopper|halfcheetah|walker2d)_[a-z_]+)(-v1)?$", r"\1-v2", path.stem)
    return get_d4rl_datasets().get(name.replace("_", "-"))


def fetch_d4rl_dataset(info: D4rlDatasetInfo) -> Path:
    """Return the path of the dataset's complete file, and download it first if necessary."""
    path = info.cache_path
    remedy = f"Put {info.url} at {path}, or set {MIRROR_VARIABLE} to the URL of a directory that has it."
    fetch_file(path, info.name, get_download_urls(info), partial(_is_complete, info), remedy, info.size)
    return path


def get_download_urls(info: D4rlDatasetInfo) -> list[str]:
    """Return the user's mirrors, or else D4RL's host and, if the checksum is known, the public mirror."""
    if mirrors := os.environ.get(MIRROR_VARIABLE, "").replace(",", " ").split():
        return [f"{mirror.rstrip('/')}/{info.file_name}" for mirror in mirrors]
    return [info.url, f"{PUBLIC_MIRROR}/{info.file_name}"] if info.sha256 else [info.url]


def _is_complete(info: D4rlDatasetInfo, path: Path) -> bool:
    try:
        if info.sha256:
            return info.verify_checksum(path)
        with open_hdf5(path) as file:  # an HDF5 file records its length, so a truncated one does not open
            return "observations" in file
    except PermissionError:
        raise
    except OSError:
        return False
