"""Conversion of in-memory datasets to .npz files, which load without unpickling."""

from pathlib import Path
from typing import Any

import numpy as np

from antiexplore.data.sources.files import read_from_memory
from antiexplore.data.sources.nested_arrays import to_arrays
from antiexplore.data.sources.raw_dataset import ACTION_TYPE_KEY, TIME_KEY
from antiexplore.policy.observation_spec import iterate_leaves
from antiexplore.utils.errors import UserError
from antiexplore.utils.io import atomic_write


def save_npz(steps: Any, path: str | Path, overwrite: bool = False) -> None:
    """Save a dataset as an .npz file of plain arrays that `load_dataset` reads.

    Keys that start with `info`, and arrays that hold neither numbers nor text, are omitted.

    Args:
        steps: Anything that `load_dataset` accepts in Python, such as the contents of a pickle file.
        path: The file to write.
        overwrite: Whether to replace an existing file.

    Raises:
        UserError: If `path` exists and `overwrite` is false.
    """
    path = Path(path).expanduser()
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another path, or pass overwrite=True.")
    raw = read_from_memory(steps)
    arrays = {
        "/".join(map(str, (key, *nested_keys))): array
        for key in raw.arrays
        if not str(key).startswith("info")  # these hold dicts of arbitrary objects
        for nested_keys, array in iterate_leaves(to_arrays(raw.arrays[key], f"{raw.origin}: {key!r}"))
        if array.dtype.kind in "biufU"
    }
    if TIME_KEY in raw.columns:  # only tables have times, so a file stores their order as a step counter
        arrays["steps"] = _convert_times_to_steps(arrays.pop(TIME_KEY), arrays.get("episodes"))
    if raw.action_type:
        arrays[ACTION_TYPE_KEY] = np.array(raw.action_type)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def _convert_times_to_steps(times: np.ndarray, episodes: np.ndarray | None) -> np.ndarray:
    """Return steps that order the rows as `times` do. A gap in times splits only unlabeled episodes."""
    if episodes is None:
        return times
    import pandas as pd

    return pd.Series(times).groupby(episodes).rank(method="dense").to_numpy(np.int64)
