"""Converts other libraries' datasets and replay buffers to arrays with one row per step.

`unwrap_library_object` turns in-memory objects into plain containers, and `convert_layout` rearranges
arrays. Neither imports the libraries or changes a value; `conventions` does the latter. In a converter's
result, a key whose value is None is reported as ignored.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from antiexplore.data.sources.nested_arrays import (
    flatten_env_axis,
    get_shape,
    has_env_axis,
    join_episodes,
    name_episodes,
    read_array,
    split_final_observation,
    to_arrays,
    to_mapping,
    tree_map,
    unroll_ring_buffers,
)
from antiexplore.data.sources.raw_dataset import (
    ACTION_BOUND_KEYS,
    FLAT_LAYOUT,
    KEY_ALIASES,
    RawDataset,
    find_key,
    get_natural_sort_key,
)
from antiexplore.utils.errors import UserError, format_exception_summary

Arrays = Mapping[str, Any]

# Names the library whose conventions the values still follow. As an array, it survives `save_npz`.
LIBRARY_KEY = "source_library"
SB3, TIANSHOU, RLLIB, RLDS, IMITATION = "Stable-Baselines3", "tianshou", "RLlib", "RLDS", "imitation"

_SB3_STEP_KEYS = ("observations", "next_observations", "actions", "rewards", "dones", "episode_starts")
_TORCHRL_FLAG_KEYS = ("done", "terminated", "truncated")
_TORCHRL_BOOKKEEPING_KEYS = (*_TORCHRL_FLAG_KEYS, "reward", "episode_reward", "step_count", "is_init")


def unwrap_library_object(source: Any) -> Any:
    """Return another library's buffer or episodes as dicts and lists. Anything else is returned unchanged."""
    if _is_instance(source, "torchrl", "ReplayBuffer"):
        if not len(source):
            raise UserError("The replay buffer is empty. Add some steps first.")
        # Iterating would sample batches forever.
        state = source.writer.state_dict()
        has_wrapped = state.get("_write_count", 0) > len(source)
        contents = source[:]
        if not _is_instance(contents, "tensordict", "TensorDictBase"):
            return contents
        return _unwrap_tensordict(contents, state.get("_cursor", 0) if has_wrapped else None)
    if _is_instance(source, "tensordict", "TensorDictBase"):
        return _unwrap_tensordict(source)
    if _is_instance(source, "tianshou", "ReplayBuffer"):
        return vars(source)
    if isinstance(source, list | tuple) and source:
        if _is_instance(source[0], "ray", "SingleAgentEpisode"):
            return _unwrap_rllib_episodes(source)
        if _is_instance(source[0], "d3rlpy", "Episode"):
            return [_unwrap_d3rlpy_episode(episode) for episode in source]
        if _is_instance(source[0], "tensordict", "TensorDictBase"):
            return _unwrap_tensordict_list(source)
    if isinstance(source, dict) and _has_rlds_steps(source):  # a single episode
        return [source]
    if isinstance(episodes := getattr(source, "episodes", None), Iterable):  # as in d3rlpy's buffers
        return unwrap_library_object(list(episodes))
    return source


def _is_instance(value: Any, package: str, class_name: str) -> bool:
    return any(
        base.__name__ == class_name and base.__module__.partition(".")[0] == package
        for base in type(value).__mro__
    )


def _unwrap_tensordict(data: Any, oldest_index: int | None = None) -> dict[str, Any]:
    """Flatten a TensorDict of [..., time] to rows. A wrapped ring buffer starts at `oldest_index`."""
    if not data.batch_dims:  # only a container, whose entries have their own leading axes
        return to_arrays(data.filter_non_tensor_data().to_dict(), "The dataset")
    time_axis = data.names.index("time") if "time" in data.names else data.batch_dims - 1
    step_count = data.batch_size[time_axis]
    data = data.transpose(time_axis, -1).reshape(-1)
    env_indices, times = np.divmod(np.arange(len(data)), step_count)
    order = env_indices * step_count + (times + (oldest_index or 0)) % step_count
    rows = to_arrays(data[order].filter_non_tensor_data().to_dict(), "The dataset")
    # A collector's batches interleave its environments, but each trajectory has an id. As a label of
    # `environments`, unlike one of `episodes`, it leaves a trajectory without a final flag unfinished.
    trajectory_ids = rows.pop("collector", {}).get("traj_ids")
    if trajectory_ids is not None or env_indices.any():
        rows["environments"] = env_indices if trajectory_ids is None else trajectory_ids
    if oldest_index is not None:
        rows["began_earlier"] = times == 0
    return rows


def _unwrap_tensordict_list(parts: Any) -> Any:
    """Unwrap a collector's consecutive batches, single steps, or else separate episodes."""
    if "collector" in parts[0]:
        return _unwrap_tensordict(type(parts[0]).cat(list(parts), -1))
    if "next" in parts[0] and not parts[0].batch_dims:
        return _unwrap_tensordict(type(parts[0]).stack(list(parts)))
    episodes = map(_unwrap_tensordict, parts)
    return [_convert_torchrl(rows, "The dataset") if _is_torchrl(rows) else rows for rows in episodes]


def _unwrap_d3rlpy_episode(episode: Any) -> dict[str, Any]:
    observations = episode.observations
    is_tuple = isinstance(observations, list | tuple)
    return vars(episode) | {"observations": dict(enumerate(observations)) if is_tuple else observations}


def _unwrap_rllib_episodes(chunks: Any) -> dict[str, Any]:
    """Join `SingleAgentEpisode` chunks. An episode that outlasts a sampling call has several, with one id."""
    chunks = [chunk for chunk in chunks if len(chunk)]
    episodes = [
        {
            "observations": chunk.get_observations(),
            "actions": chunk.get_actions(),
            "rewards": chunk.get_rewards(),
            "terminals": chunk.is_terminated,
            "timeouts": chunk.is_truncated,
        }
        for chunk in chunks
    ]
    rows = join_episodes(name_episodes(episodes), "The dataset")
    chunk_indices = rows.pop("episodes")
    episode_ids = [chunk.id_ for chunk in chunks]
    started_ids = {chunk.id_ for chunk in chunks if chunk.t_started == 0}
    rows["environments"] = np.array(episode_ids)[chunk_indices]
    rows["began_earlier"] = np.array([id_ not in started_ids for id_ in episode_ids])[chunk_indices]
    has_model_outputs = any(chunk.extra_model_outputs for chunk in chunks)
    return rows | ({LIBRARY_KEY: np.array(RLLIB)} if has_model_outputs else {})


def convert_layout(raw: RawDataset) -> RawDataset:
    """Return `raw` with one row per step in each array, by applying every converter that matches."""
    raw = _exclude_validation_demos(raw)
    for name, matches, convert in _LAYOUTS:
        try:
            if matches(raw.arrays):
                raw = replace_arrays(raw, name, convert(raw.arrays, raw.origin))
        except (KeyError, ValueError, IndexError, TypeError) as error:
            raise UserError(
                f"{raw.origin} looks like {name}, but does not fit that layout "
                f"({format_exception_summary(error)}).\nSave it again, or save one array for each key."
            ) from error
    return raw


def replace_arrays(raw: RawDataset, layout: str, arrays: Arrays) -> RawDataset:
    """Return `raw` with the `arrays` that were converted from `layout`."""
    return replace(
        raw,
        arrays={key: arrays[key] for key in arrays if arrays[key] is not None},
        layout=layout if raw.layout == FLAT_LAYOUT else f"{raw.layout}, {layout}",
        ignored_keys=(*raw.ignored_keys, *(str(key) for key in arrays if arrays[key] is None)),
    )


def convert_episodes(episodes: Arrays, origin: str) -> dict[str, Any]:
    """Concatenate episodes, which are keyed by their names in error messages."""
    has_rlds_steps = bool(episodes) and all(map(_has_rlds_steps, episodes.values()))
    if has_rlds_steps:  # TFDS gives the steps as a lazy iterable
        all_steps = {name: episode["steps"] for name, episode in episodes.items()}
        episodes = {
            name: steps if isinstance(steps, Mapping) else list(steps) for name, steps in all_steps.items()
        }
    rows = join_episodes(episodes, origin)
    if has_rlds_steps:
        rows[LIBRARY_KEY] = np.array(RLDS)
    elif {"obs", "acts", "terminal"} <= rows.keys():  # imitation's `terminal` is also set at a time limit
        rows["dones"], rows[LIBRARY_KEY] = rows.pop("terminal"), np.array(IMITATION)
    return rows


def _has_rlds_steps(episode: Any) -> bool:
    is_container = isinstance(episode, Mapping) and not any(
        find_key(role, episode) for role in ("rewards", "actions")
    )
    return is_container and isinstance(episode.get("steps"), Iterable)


def _convert_d3rlpy(file: Arrays, origin: str) -> Arrays:
    """d3rlpy 2 names its arrays `KEY_EPISODE`, or `KEY_EPISODE_PART` for tuple observations."""
    episodes: dict[int, dict[str, Any]] = {}
    for name in sorted(file, key=get_natural_sort_key):
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            episode = episodes.setdefault(int(match[2]), {})
            if match[3]:
                episode.setdefault(match[1], {})[int(match[3])] = file[name]
            else:
                episode[match[1]] = file[name]
    return join_episodes(name_episodes([episodes[index] for index in sorted(episodes)]), origin)


def _convert_tianshou(buffer: Arrays, origin: str) -> Arrays:
    """A vector buffer holds one ring per environment, one after another."""
    if "_offset" in buffer:
        offsets, sizes, last_indices = (
            read_array(buffer[key], origin) for key in ("_offset", "_lengths", "last_index")
        )
        rings = list(zip(offsets, sizes, (last_indices - offsets + 1) % np.maximum(sizes, 1), strict=True))
    else:
        scalars = getattr(buffer, "attrs", buffer)  # HDF5 holds scalars as attributes
        size = int(scalars["_size"])
        rings = [(0, size, int(scalars.get("_insertion_idx", scalars.get("_index", 0))) % max(size, 1))]
    rows = unroll_ring_buffers(to_mapping(buffer["_meta"]) or {}, origin, rings)
    return rows | {LIBRARY_KEY: np.array(TIANSHOU)}


def _is_stable_baselines3(arrays: Arrays) -> bool:
    return "rewards" in arrays and all(
        key in arrays and not get_shape(arrays[key]) for key in ("pos", "full")
    )


def _convert_stable_baselines3(buffer: Arrays, origin: str) -> Arrays:
    """The buffer is a ring of [time, environment, ...] arrays, even with a single environment."""
    position, is_full = int(np.asarray(buffer["pos"])), bool(np.asarray(buffer["full"]))
    stored = {key: buffer[key] for key in _SB3_STEP_KEYS if buffer.get(key) is not None}
    if "timeouts" in buffer and np.asarray(buffer.get("handle_timeout_termination", True)):
        stored["timeouts"] = buffer["timeouts"]  # otherwise it stays zero, and `dones` includes the timeouts
    capacity, *env_shape = get_shape(stored["rewards"])
    size, oldest = (capacity, position % capacity) if is_full else (position, 0)
    if is_full and "next_observations" not in stored and "dones" in stored:
        # With optimize_memory_usage, the newest next observation has overwritten the oldest observation.
        rows = tree_map(lambda array: array[1:], unroll_ring_buffers(stored, origin, [(0, size, oldest)]))
        rows["began_earlier"] = np.broadcast_to(np.arange(size - 1) == 0, (*env_shape, size - 1)).T
    else:
        rows = unroll_ring_buffers(stored, origin, [(0, size, oldest)])
    if env_shape and get_shape(stored["observations"])[1:2] == tuple(env_shape):
        step_count = len(rows["rewards"])
        rows = tree_map(lambda x: x.swapaxes(0, 1).reshape(step_count * env_shape[0], *x.shape[2:]), rows)
        if env_shape[0] > 1:
            rows["environments"] = np.arange(env_shape[0]).repeat(step_count)
    action_space: Any = buffer.get("action_space")
    if hasattr(action_space, "low"):
        rows |= dict(
            zip(ACTION_BOUND_KEYS, (action_space.low.ravel(), action_space.high.ravel()), strict=True)
        )
    # On-policy rollout buffers have no `dones`, and hold actions in the environment's units.
    return rows | ({LIBRARY_KEY: np.array(SB3)} if "dones" in stored else {})


def _is_imitation(arrays: Arrays) -> bool:
    if not all(key in arrays for key in ("obs", "acts", "indices", "terminal")):
        return False
    return get_shape(arrays["terminal"]) == (math.prod(get_shape(arrays["indices"])) + 1,)


def _convert_imitation(file: Arrays, origin: str) -> Arrays:
    """`indices` splits the actions into episodes. Each episode has one more observation than actions."""
    split_indices = read_array(file["indices"], origin)
    observation_indices = split_indices + np.arange(len(split_indices)) + 1
    columns = {"obs": np.split(read_array(file["obs"], origin), observation_indices)}
    columns |= {
        key: np.split(read_array(file[key], origin), split_indices) for key in ("acts", "rews") if key in file
    }
    episodes = [
        {key: parts[index] for key, parts in columns.items()} | {"terminal": is_terminal}
        for index, is_terminal in enumerate(np.asarray(file["terminal"]))
    ]
    ignored = dict.fromkeys(key for key in file if key not in ("terminal", "indices"))
    return ignored | convert_episodes(name_episodes(episodes), origin)


def _is_torchrl(arrays: Arrays) -> bool:
    return _has_container_keys("next")(arrays) and "reward" in (to_mapping(arrays["next"]) or ())


def _convert_torchrl(steps: Arrays, origin: str) -> Arrays:
    """A step's outcome is under `next`. The flags beside `next` belong to the previous step."""
    outcome = dict(to_mapping(steps["next"]) or {})
    rows = {key: steps[key] for key in steps if key not in ("next", *_TORCHRL_FLAG_KEYS)}
    keys = [key for key in outcome if key in rows and key not in _TORCHRL_BOOKKEEPING_KEYS]
    if main_key := find_key("observations", keys):
        keys = [key for key in keys if key in (main_key, "achieved_goal", "desired_goal")]
    if not keys:
        raise KeyError("no observation is both beside and under 'next'")
    observations, next_observations = (
        source.pop(keys[0]) if len(keys) == 1 else {key: source.pop(key) for key in keys}
        for source in (rows, outcome)
    )
    return rows | outcome | {"observations": observations, "next_observations": next_observations}


def _find_episode_groups(arrays: Arrays) -> Arrays:
    """Return the groups that hold one episode each, at the top level or under `data` or `episodes`."""
    if find_key("rewards", arrays):
        return {}
    groups = {key: arrays[key] for key in arrays if isinstance(arrays[key], Mapping)}
    if any(find_key("rewards", group) for group in groups.values()):
        keys = [key for key, group in groups.items() if any(find_key(role, group) for role in KEY_ALIASES)]
        return {str(key): groups[key] for key in sorted(keys, key=get_natural_sort_key)}
    return next((_find_episode_groups(groups[key]) for key in ("data", "episodes") if key in groups), {})


def _convert_episode_groups(arrays: Arrays, origin: str) -> Arrays:
    return convert_episodes(_find_episode_groups(arrays), origin)


def _exclude_validation_demos(raw: RawDataset) -> RawDataset:
    """Remove the demonstrations that a robomimic file lists under `mask/valid`."""
    masks = raw.arrays.get("mask")
    if not (isinstance(masks, Mapping) and "valid" in masks and isinstance(raw.arrays.get("data"), Mapping)):
        return raw
    demos = dict(raw.arrays["data"])
    names = set(read_array(masks["valid"], raw.origin).astype(str).ravel()) & demos.keys()
    row_count = sum(sum(get_shape(demos.pop(name).get("actions"))[:1]) for name in names)
    raw.add_dropped_rows(row_count, "steps of the validation demonstrations in robomimic's mask/valid")
    return replace(raw, arrays={"data": demos})


def _has_ragged_lists(arrays: Arrays) -> bool:
    rewards: Any = arrays.get(find_key("rewards", arrays) or "")
    is_nested = isinstance(rewards, list | tuple) and len(get_shape(rewards)) > 1
    return is_nested and len({get_shape(episode)[:1] for episode in rewards}) > 1


def _convert_ragged_lists(arrays: Arrays, origin: str) -> Arrays:
    episode_count = len(arrays[find_key("rewards", arrays) or ""])
    keys = [key for key in arrays if get_shape(arrays[key])[:1] == (episode_count,)]
    episodes = [{key: arrays[key][index] for key in keys} for index in range(episode_count)]
    return convert_episodes(name_episodes(episodes), origin)


def _has_final_observation(arrays: Arrays) -> bool:
    lengths = [
        get_shape(arrays.get(find_key(role, arrays) or ""))[:1] for role in ("observations", "rewards")
    ]
    return all(lengths) and lengths[0][0] == lengths[1][0] + 1 and not find_key("next_observations", arrays)


def _convert_final_observation(arrays: Arrays, origin: str) -> Arrays:
    key = find_key("observations", arrays) or ""
    observations = to_arrays(arrays[key], f"{origin}: {key!r}")
    return split_final_observation({**arrays, key: observations}, get_shape(observations)[0] - 1)


def _has_container_keys(*keys: str) -> Callable[[Arrays], bool]:
    """Return a predicate for arrays that have all of `keys`, and no rewards at the top level."""
    return lambda arrays: all(key in arrays for key in keys) and not find_key("rewards", arrays)


# Each entry is a name for the load report, a predicate and a converter. It sees the result of those above.
_LAYOUTS: list[tuple[str, Callable[[Arrays], object], Callable[[Arrays, str], Arrays]]] = [
    ("d3rlpy 2", _has_container_keys("columns", "num_episodes"), _convert_d3rlpy),
    ("tianshou's buffer", _has_container_keys("_meta"), _convert_tianshou),
    ("Stable-Baselines3's buffer", _is_stable_baselines3, _convert_stable_baselines3),
    ("imitation", _is_imitation, _convert_imitation),
    ("TorchRL", _is_torchrl, _convert_torchrl),
    ("a group for each episode", _find_episode_groups, _convert_episode_groups),
    ("a list of episodes for each key", _has_ragged_lists, _convert_ragged_lists),
    ("environments or episodes side by side", has_env_axis, flatten_env_axis),
    ("one more observation than steps", _has_final_observation, _convert_final_observation),
]
