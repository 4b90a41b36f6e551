"""Resolves a dataset's name, path or in-memory object to its reader, its preset and its environment."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from antiexplore.data.sources.builtin import BUILTIN_DATASETS, generate_builtin_dataset
from antiexplore.data.sources.d4rl import fetch_d4rl_dataset, get_d4rl_datasets
from antiexplore.data.sources.files import open_arrays, open_path, read_from_memory
from antiexplore.data.sources.ogbench import fetch_ogbench_dataset, get_ogbench_preset, read_ogbench_dataset
from antiexplore.data.sources.raw_dataset import RawDataset
from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.lookup import create_env_factory, restore_env_factory
from antiexplore.envs.ogbench_tasks import get_ogbench_env_id
from antiexplore.envs.registration import get_env_id, get_fidelity
from antiexplore.utils.errors import UserError, make_unknown_name_error

Source = Any  # a name, a path, a dict of arrays, a list of episodes, a DataFrame or a replay buffer

MINARI_ID_PATTERN = r"(\w[\w-]*/)*\w[\w-]*-v\d+"
NO_ENV = "none"
SIMULATORS = ("faithful", "d4rl")


@contextmanager
def open_source(source: Source, columns: Mapping[str, Any] | None = None) -> Iterator[RawDataset]:
    """Yield the raw data of `source`. A file's arrays can be read only inside the block.

    Args:
        source: Anything that `load_dataset` accepts.
        columns: The description of a table's columns.
    """
    with _open_reader(source, columns) as raw:
        if columns and not raw.columns:
            raise UserError(f"{raw.origin} is not a table, so `columns` does not apply. Rename its keys.")
        # Score tables treat a run as being on D4RL's data if its dataset has exactly D4RL's name.
        info = get_d4rl_datasets().get(raw.name)
        is_unverified = info is not None and not (raw.official and info.sha256)
        yield replace(raw, name=f"{raw.name} (unverified)") if is_unverified else raw


@contextmanager
def _open_reader(source: Source, columns: Mapping[str, Any] | None) -> Iterator[RawDataset]:
    if not isinstance(source, str | os.PathLike):
        yield read_from_memory(source, columns)
    elif source in BUILTIN_DATASETS:
        yield generate_builtin_dataset(str(source))
    elif info := get_d4rl_datasets().get(str(source)):
        path = fetch_d4rl_dataset(info)
        with open_arrays(path) as arrays:
            yield RawDataset(info.name, str(path), arrays, info.name, official=True)
    elif get_ogbench_env_id(str(source)) and not Path(source).exists():
        yield read_ogbench_dataset(str(source))
    elif (path := Path(source).expanduser()).exists() and not _find_minari_directory(path):
        with open_path(path, columns) as raw:
            yield raw
    else:
        directory = _find_minari_directory(path) or fetch_dataset(str(source))
        from antiexplore.data.sources.minari import read_minari_dataset

        yield read_minari_dataset(directory)


def _find_minari_directory(path: Path) -> Path | None:
    """Return the Minari dataset that `path` is, or whose `data` directory or HDF5 file it is."""
    data_directory = (path.parent if path.name == "main_data.hdf5" else path).absolute()
    for candidate in (data_directory, path / "data"):
        metadata_path = candidate / "metadata.json"
        # Other tools write a metadata.json too, so Minari's episodes must be there: HDF5, or Arrow in "0/".
        has_episodes = (candidate / "main_data.hdf5").exists() or (candidate / "0").is_dir()
        if candidate.name == "data" and metadata_path.is_file() and has_episodes:
            return candidate.parent
    if (old_file := path / "data" / "main_data.hdf5").exists():
        raise UserError(
            f"{path} has no data/metadata.json, like the datasets of Minari 0.4 and earlier.\n"
            f"To load its episodes, pass {old_file} as the dataset, and its environment as --env."
        )
    return None


def fetch_dataset(name: str) -> Path:
    """Return the local path of a D4RL, OGBench or Minari dataset, and download it first if necessary."""
    if info := get_d4rl_datasets().get(name):
        return fetch_d4rl_dataset(info)
    if get_ogbench_env_id(name):
        return fetch_ogbench_dataset(name)
    if re.fullmatch(MINARI_ID_PATTERN, name):
        from antiexplore.data.sources.minari import fetch_minari_dataset

        if directory := fetch_minari_dataset(name):
            return directory
    close_matches = difflib.get_close_matches(name, [*BUILTIN_DATASETS, *get_d4rl_datasets()], n=1)
    hint = f"Did you mean {close_matches[0]!r}?" if close_matches else "See `antiexplore data list`."
    raise UserError(f"There is no file or dataset {name}. {hint}")


def resolve_preset(raw: RawDataset, env: str) -> str | None:
    """Return the name whose tuned hyperparameters apply: `env` if it is a benchmark's, or else the data's."""
    return env if env in get_d4rl_datasets() else get_ogbench_preset(env) or raw.preset


def resolve_env_factory(raw: RawDataset, env: str, simulator: str = "faithful") -> EnvFactory | None:
    """Return the environment that `env` names or, if `env` is empty, the one that the data names.

    Args:
        raw: The data.
        env: A gymnasium id, a D4RL name, "none", or "".
        simulator: "faithful" for this library's D4RL tasks, or "d4rl" for the d4rl package's.
    """
    if simulator not in SIMULATORS:
        raise make_unknown_name_error("simulator", simulator, SIMULATORS)
    info = get_d4rl_datasets().get(env or raw.preset or "")
    if simulator == "d4rl":
        if info is None:
            raise UserError("--simulator d4rl needs a D4RL task. Pass a D4RL dataset name as --env.")
        return info.create_env_factory(original=True)
    if env == NO_ENV:
        return None
    if info and (env or not raw.simulator):
        return info.create_env_factory()
    requested = create_env_factory(env) if env else None
    # A user may name the data's own environment only to have it imported. Its recorded arguments then apply.
    if raw.simulator and (requested is None or requested.name == raw.simulator["name"]):
        return restore_env_factory(raw.simulator)
    return requested


def list_datasets() -> Iterator[dict[str, Any]]:
    """Yield a table row for each built-in dataset, D4RL dataset and local Minari dataset."""
    from antiexplore.data.sources.minari import list_local_minari_datasets

    for name in BUILTIN_DATASETS:
        yield _make_row(name, "built-in", "own", None, is_local=True)
    for info in get_d4rl_datasets().values():
        is_local = info.cache_path.is_file() and info.size in (None, info.cache_path.stat().st_size)
        megabytes = info.size and info.size / 1e6
        yield _make_row(info.name, "D4RL", get_fidelity(get_env_id(info.task)), megabytes, is_local)
    for name, metadata in list_local_minari_datasets().items():
        yield _make_row(name, "Minari", "as recorded", metadata.get("dataset_size"), is_local=True)


def _make_row(
    name: str, source: str, fidelity: str, megabytes: float | None, is_local: bool
) -> dict[str, Any]:
    return {
        "dataset": name,
        "source": source,
        "simulator": fidelity,
        "MB": megabytes,
        "on this machine": "yes" if is_local else "no",
    }
