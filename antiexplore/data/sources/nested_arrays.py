"""Nested dicts of arrays, and their conversion from episodes, vector environments and ring buffers to rows.

In the dicts that the conversions return, a key whose value is None exists in the source and is ignored.
"""

import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from antiexplore.data.sources.raw_dataset import (
    KEY_ALIASES,
    KNOWN_KEYS,
    METADATA_KEYS,
    STEP_KEY_ALIASES,
    find_key,
    guess_key_role,
)
from antiexplore.policy.observation_spec import iterate_leaves
from antiexplore.utils.errors import UserError
from antiexplore.utils.memory import check_dataset_fits_memory, check_fits_memory, get_memory_limit

_FLAG_ROLES = ("terminals", "timeouts", "dones")
_AXIS_SAMPLE = np.s_[:500, :500]  # enough of the first two axes to tell which one is time


class ArchivedArray:
    """A member of an .npz file, whose shape and type are known before it is read."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._archive, self._member = archive, member
        with self._open_member() as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            self.shape, _, self.dtype = read_header(file)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        with self._open_member() as file:
            return np.asarray(npy.read_array(file, allow_pickle=False), dtype)

    @contextmanager
    def _open_member(self) -> Iterator[IO[bytes]]:
        try:
            with self._archive.open(self._member) as file:
                yield file
        except ValueError as error:
            raise zipfile.BadZipFile(f"{self._member}: {error}") from None


StoredArray = h5py.Dataset | ArchivedArray


def to_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a dict-like container, or the fields or attributes of an object."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "keys"):
        return {key: value[key] for key in list(value.keys())}
    return vars(value) if hasattr(value, "__dict__") and not hasattr(value, "shape") else None


def to_arrays(tree: Any, label: str) -> Any:
    """Convert lists and tensors to NumPy arrays, in nested dicts too. A file's arrays stay unread."""
    if isinstance(tree, StoredArray):
        return tree
    if isinstance(tree, list | tuple) and tree:
        if isinstance(tree[0], Mapping):  # a dict for each step
            return to_arrays(transpose_rows(tree, label), label)
        if hasattr(tree[0], "detach"):
            tree = [row if row is None else to_arrays(row, label) for row in tree]
        if any(row is None for row in tree):  # such as the action beside a final observation
            sample = next((row for row in tree if row is not None), "")
            if not isinstance(sample, str | bytes | Mapping):
                tree = [np.full(get_shape(sample), np.nan) if row is None else row for row in tree]
    elif hasattr(tree, "keys") and not hasattr(tree, "iloc"):
        return {key: to_arrays(branch, label) for key, branch in (to_mapping(tree) or {}).items()}
    elif hasattr(tree, "detach"):  # a tensor, perhaps on a GPU or of a type that NumPy lacks
        tree = (tree.float() if tree.is_floating_point() else tree).detach().cpu().numpy()
    try:
        return np.asarray(tree)
    except ValueError:
        raise UserError(f"{label} has rows of different sizes. Give it one row per step.") from None


def read_array(array: Any, label: str) -> np.ndarray:
    """Return `np.asarray(array)`, after checking that the declared size of a file's array fits in memory."""
    _check_stored_size(array, label)
    return np.asarray(array)


def _check_stored_size(tree: Any, label: str) -> None:
    arrays = [array for _, array in iterate_leaves(tree) if isinstance(array, StoredArray)]
    byte_count = sum(math.prod(array.shape or ()) * array.dtype.itemsize for array in arrays)
    if byte_count > 2**26:  # reading the limit takes too long to do it for each of many small episodes
        check_fits_memory(f"{label}: arrays of the shape {max(array.shape for array in arrays)}", byte_count)


def check_array_is_written(array: Any, label: str) -> None:
    """Reject an HDF5 dataset that exceeds memory and is mostly unallocated. Scanning it takes hours."""
    if isinstance(array, h5py.Dataset) and not array.is_virtual and array.nbytes > get_memory_limit():
        stored_bytes = array.id.get_storage_size()
        if array.chunks:
            stored_bytes = array.id.get_num_chunks() * math.prod(array.chunks) * array.dtype.itemsize
        if 2 * stored_bytes < array.nbytes:
            raise UserError(
                f"{label} declares the shape {array.shape}, but most of it was never written. "
                "Resize it to the rows that were recorded."
            )


def transpose_rows(rows: Any, label: str) -> dict[Any, list[Any]]:
    """Convert a list of dicts to a dict of lists."""
    try:
        return {key: [row[key] for row in rows] for key in rows[0]}
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f"{label}: some steps lack {error}. Give every step the same keys.") from None


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the corresponding arrays of nested dicts that have the same structure."""
    if isinstance(trees[0], Mapping):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*(read_array(tree, "The dataset") for tree in trees))


def get_shape(tree: Any) -> tuple[int, ...]:
    """Return the shape of the first array, without reading it. A list's first item stands for all."""
    if hasattr(tree, "keys") and not hasattr(tree, "iloc"):
        return next((get_shape(tree[key]) for key in list(tree.keys())), ())
    if isinstance(tree, list | tuple):
        return (len(tree), *(get_shape(tree[0]) if tree else ()))
    return tuple(getattr(tree, "shape", None) or ())


def name_episodes(episodes: Sequence[Any]) -> dict[str, Any]:
    """Return `episodes` under their names in error messages."""
    return {f"episode {index}": episode for index, episode in enumerate(episodes)}


def join_episodes(episodes: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Concatenate episodes, which are keyed by their names in error messages, and add `episodes` labels."""
    if not episodes:
        raise UserError(f"{origin} has no episodes. Record some steps first.")
    parts = {name: read_episode(episode, f"{origin}, {name}") for name, episode in episodes.items()}
    (first_name, first), *_ = parts.items()
    lengths = [get_shape(part[find_key("rewards", part) or ""])[0] for part in parts.values()]
    first_shapes, uneven_keys = _get_row_shapes(first), set()
    for name, part in parts.items():
        uneven_keys |= {path[0] for path, _ in _get_row_shapes(part) ^ first_shapes}
        if required_keys := uneven_keys & KNOWN_KEYS:
            raise UserError(
                f"{origin}: {name} and {first_name} differ in {min(required_keys)!r}. "
                "Save every episode in the same way."
            )
    widths = [
        _count_row_floats(first.get(find_key(role, first) or "")) for role in ("observations", "actions")
    ]
    check_dataset_fits_memory(origin, 2 * sum(lengths), *widths)  # the parts and the result coexist
    joined: dict[str, Any] = dict.fromkeys(first)
    for key in first.keys() - uneven_keys:
        if first[key] is not None:
            joined[key] = tree_map(lambda *arrays: np.concatenate(arrays), *(x[key] for x in parts.values()))
    stored = to_mapping(next(iter(episodes.values()))) or {}
    joined |= {key: read_array(stored[key], f"{origin}: {key!r}") for key in METADATA_KEYS if key in stored}
    labels = np.repeat(np.arange(len(lengths)), lengths)
    if (label_key := find_key("episodes", joined)) and get_shape(joined[label_key]) in (
        labels.shape,
        (len(labels), 1),
    ):
        steps = np.ravel(joined.get(find_key("steps", joined) or "", ()))
        has_steps = steps.dtype.kind in "iuf" and steps.size == len(labels)
        labels = _merge_labels(labels, joined.pop(label_key).ravel(), steps if has_steps else None)
    return joined | {"episodes": labels}


def _merge_labels(
    part_indices: np.ndarray, stored_labels: np.ndarray, steps: np.ndarray | None
) -> np.ndarray:
    """Number the episodes of parts that hold labels.

    A label continues from one part into the next, unless every part starts its numbering again.
    """
    labels = np.unique(stored_labels, return_inverse=True)[1]
    merged = part_indices * (labels.max(initial=0) + 1) + labels
    starts = np.flatnonzero(np.diff(part_indices, prepend=-1))
    if len(starts) < 2:
        return merged
    if (labels[starts] == labels[0]).all():
        if steps is not None:
            is_continued = (steps[starts][1:] > steps[starts][:-1]).all()
        else:  # the first episode fills all parts but the last
            is_continued = labels.any() and (labels[: starts[-1]] == labels[0]).all()
        if not is_continued:
            return merged
    # Each label takes the number of its first occurrence, which keeps the order of the parts.
    return merged[np.unique(labels, return_index=True)[1]][labels]


def read_episode(episode: Any, label: str) -> dict[str, Any]:
    """Read an episode's arrays, with one row per step in each."""
    stored = to_mapping(episode)
    if stored is not None and not find_key("rewards", stored) and "steps" in stored:  # as in RLDS
        episode, stored = stored["steps"], to_mapping(stored["steps"])
    if isinstance(episode, list | tuple) and episode and isinstance(episode[0], Mapping):
        stored = transpose_rows(episode, label)
    if stored is None or not (reward_key := find_key("rewards", stored)) or not get_shape(stored[reward_key]):
        raise UserError(
            f"{label} has no array of 'rewards'. Make each episode a dict of arrays with a row per step."
        )
    step_count = get_shape(stored[reward_key])[0]
    arrays: dict[str, Any] = dict.fromkeys(stored)
    for key in stored:
        if stored[key] is not None and (
            key in KNOWN_KEYS or (guess_key_role(key) and _is_numeric(stored[key]))
        ):
            arrays[key] = to_arrays(stored[key], f"{label}: {key!r}")
    if arrays.get("obs") is not None and "states" in arrays:  # robomimic's `states` are the simulator's
        arrays["states (of the simulator)"] = None
        del arrays["states"]
    _check_stored_size(arrays, label)
    for path, array in iterate_leaves(arrays):
        if isinstance(array, StoredArray) and array.dtype.kind == "O" and array.shape:
            raise UserError(
                f"{label}: {path[0]!r} holds objects, not numbers. Save it as a plain numeric array."
            )
    arrays = split_final_observation(arrays, step_count)
    flag_keys = [find_key(role, arrays) for role in _FLAG_ROLES]
    for key, tree in arrays.items():
        shape = get_shape(tree)
        if key in flag_keys and tree is not None and shape in ((), (1,)):  # it says how the episode ended
            arrays[key] = (np.arange(step_count) == step_count - 1) * np.asarray(tree).ravel()
        elif tree is not None and (
            lengths := {x.shape[:1] for _, x in iterate_leaves(tree)} - {(step_count,)}
        ):
            if key in KNOWN_KEYS and shape:
                raise UserError(
                    f"{label}: {key!r} has {sum(lengths.pop())} rows but {reward_key!r} has {step_count}. "
                    "Give every key one row per step; the observations may have one more."
                )
            arrays[key] = None
    return {key: tree if tree is None else tree_map(np.asarray, tree) for key, tree in arrays.items()}


def split_final_observation(arrays: Mapping[str, Any], step_count: int) -> dict[str, Any]:
    """If there are `step_count` + 1 observations, split them into observations and next observations."""
    key = find_key("observations", arrays)
    if not key or find_key("next_observations", arrays) or get_shape(arrays[key])[:1] != (step_count + 1,):
        return dict(arrays)
    observations = tree_map(np.asarray, arrays[key])
    next_observations = tree_map(lambda array: array[1:], observations)
    return {**arrays, key: tree_map(lambda x: x[:-1], observations), "next_observations": next_observations}


def _is_numeric(value: Any) -> bool:
    return bool(get_shape(value)) and getattr(getattr(value, "dtype", None), "kind", "f") in "biuf"


def _get_row_shapes(arrays: Mapping[str, Any]) -> set[tuple[Any, ...]]:
    return {(path, array.shape[1:]) for path, array in iterate_leaves(arrays) if array is not None}


def _count_row_floats(tree: Any, leading_axes: int = 1) -> int:
    """Return the size of a row in float32 values. Images stay bytes, so four pixels count as one."""
    arrays = [] if tree is None else [array for _, array in iterate_leaves(tree)]
    return sum(math.prod(x.shape[leading_axes:]) // (4 if x.dtype == np.uint8 else 1) for x in arrays)


def has_env_axis(arrays: Mapping[str, Any]) -> bool:
    """Whether all step arrays have two leading axes: time, and environments or episodes."""
    shapes = {
        role: get_shape(arrays[key])[:2] for role in STEP_KEY_ALIASES if (key := find_key(role, arrays))
    }
    grid, observation_grid = shapes.get("rewards", ()), shapes.pop("observations", ())
    if len(grid) < 2 or grid[1] < 2 or len(observation_grid) < 2:
        return False
    return set(shapes.values()) == {grid} and sorted(np.subtract(observation_grid, grid)) in ([0, 0], [0, 1])


def flatten_env_axis(stored: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Convert [time, environment, ...] arrays to rows, or [episode, time, ...] if time is the second axis."""
    grid = get_shape(stored[find_key("rewards", stored) or ""])[:2]
    observations = to_arrays(stored[find_key("observations", stored) or ""], origin)
    observation_grid = get_shape(observations)[:2]
    check_dataset_fits_memory(origin, 2 * grid[0] * grid[1], _count_row_floats(observations, 2), 1)
    arrays = select_step_arrays(stored, origin, lambda shape: shape[:2] in (grid, observation_grid))
    is_transposed = observation_grid[1] > grid[1] or (
        observation_grid == grid and _is_time_second_axis(arrays)
    )
    if is_transposed:
        arrays, grid = tree_map(lambda array: array.swapaxes(0, 1), arrays), grid[::-1]
    arrays = split_final_observation(arrays, grid[0])
    rows = tree_map(lambda array: array[: grid[0]].swapaxes(0, 1).reshape(-1, *array.shape[2:]), arrays)
    role = "episodes" if is_transposed and not find_key("episodes", rows) else "environments"
    return mark_keys_ignored(stored) | rows | {role: np.arange(grid[1]).repeat(grid[0])}


def _is_time_second_axis(arrays: Mapping[str, Any]) -> bool:
    """Find the time axis from the next observations, else the flags, else the state's continuity."""

    def read_sample(role: str) -> np.ndarray | None:
        if not (key := find_key(role, arrays)):
            return None
        parts = [array[_AXIS_SAMPLE] for _, array in iterate_leaves(arrays[key])]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], -1, dtype=np.float32)

    states, next_states = read_sample("observations"), read_sample("next_observations")
    if states is None or len(states) < 2:
        return states is not None
    if next_states is not None and next_states.shape == states.shape:
        first_rate = np.mean(next_states[:-1] == states[1:])
        if first_rate != (second_rate := np.mean(next_states[:, :-1] == states[:, 1:])):
            return bool(second_rate > first_rate)
    for role in ("timeouts", "dones", "terminals"):
        if key := find_key(role, arrays):  # a time limit ends all episodes at the same step
            is_first, is_second = (arrays[key].all(axis=axis).any() for axis in (1, 0))
            if is_first != is_second:
                return bool(is_second)
    first_change, second_change = (np.abs(np.diff(states, axis=axis)).mean(axis=(0, 1)) for axis in (0, 1))
    return bool((second_change < 0.7 * first_change).sum() > (first_change < 0.7 * second_change).sum())


def unroll_ring_buffers(
    stored: Mapping[str, Any], origin: str, rings: list[tuple[int, int, int]]
) -> dict[str, Any]:
    """Return the filled rows of ring buffers, oldest first.

    Args:
        stored: Arrays that hold the rings one after another.
        origin: The source's name in error messages.
        rings: For each ring, its first row, its number of filled rows, and the offset of its oldest row.
    """
    capacity = get_shape(stored[find_key("rewards", stored) or ""])[:1]
    arrays = select_step_arrays(stored, origin, lambda shape: shape[:1] == capacity)
    if any(start + size > capacity[0] for start, size, _ in rings):
        raise UserError(f"{origin} declares more filled rows than its {capacity[0]:,}. Save it again.")
    order = np.concatenate([start + np.roll(np.arange(size), -oldest) for start, size, oldest in rings])
    rows = tree_map(lambda array: array[order], arrays)
    grid = get_shape(rows[find_key("rewards", rows) or ""])[:2]
    follows_overwritten_rows = np.isin(order, [start + oldest for start, _, oldest in rings if oldest])
    rows["began_earlier"] = np.broadcast_to(follows_overwritten_rows, grid[::-1]).T
    if len(rings) > 1:
        rows["environments"] = np.arange(len(rings)).repeat([size for _, size, _ in rings])
    return mark_keys_ignored(stored) | rows


def select_step_arrays(
    stored: Mapping[str, Any], origin: str, is_step_shape: Callable[[tuple[int, ...]], bool]
) -> dict[str, Any]:
    """Read the arrays that loading may use: those whose key has or suggests a role, and whose shape fits."""
    role_keys = {find_key(role, stored) for role in KEY_ALIASES}
    arrays = {
        key: to_arrays(stored[key], f"{origin}: {key!r}")
        for key in stored
        if (key in role_keys or guess_key_role(key)) and is_step_shape(get_shape(stored[key]))
    }
    _check_stored_size(arrays, origin)
    return {
        key: tree_map(np.asarray, tree)
        for key, tree in arrays.items()
        if all(array.dtype.kind != "O" for _, array in iterate_leaves(tree))
    }


def mark_keys_ignored(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return None for every key, except for the action bounds and the action type."""
    return {key: stored[key] if key in METADATA_KEYS else None for key in stored}
