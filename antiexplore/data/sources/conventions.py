"""Changes values as their source library's conventions require, once the environment is known."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from antiexplore.data.sources.converters import IMITATION, LIBRARY_KEY, RLDS, RLLIB, SB3, TIANSHOU
from antiexplore.data.sources.nested_arrays import get_shape, read_array, to_arrays
from antiexplore.data.sources.raw_dataset import ACTION_BOUND_KEYS, RawDataset, find_key
from antiexplore.envs.factory import FlatEnv

# (env, observations, actions) -> next observations, or None if the environment's state cannot be set
StepSimulator = Callable[[FlatEnv, np.ndarray, np.ndarray], np.ndarray | None]

_REPLAYED_ROWS = 32
_UNIT_TOLERANCE = 1e-4  # rounding can put a scaled action slightly outside [-1, 1]
_UNBOUNDED = 1e30  # some environments write "no bound" as the largest float


def apply_library_conventions(
    raw: RawDataset, env: FlatEnv | None, simulate_steps: StepSimulator
) -> RawDataset:
    """Return `raw` with actions in the environment's units, its image axes, and standard episode ends."""
    library = None
    if LIBRARY_KEY in raw.arrays and not get_shape(raw.arrays[LIBRARY_KEY]):
        library = str(np.asarray(raw.arrays[LIBRARY_KEY]))
        raw = replace(raw, arrays={key: raw.arrays[key] for key in raw.arrays if key != LIBRARY_KEY})
    elif "action_dist_inputs" in (*raw.arrays, *raw.ignored_keys):  # RLlib records it with a policy's actions
        library = RLLIB
    if not all(find_key(role, raw.arrays) for role in ("observations", "actions", "rewards")):
        return raw  # loading reports the missing key
    if library in (SB3, TIANSHOU, RLLIB):
        raw = _unscale_actions(raw, library, env, simulate_steps)
    if library in (SB3, TIANSHOU) and find_key("timeouts", raw.arrays):
        raw = replace(raw, is_trusted=True)
    if library == IMITATION and env is None:
        raw = _relabel_fixed_horizon(raw)
    if "is_last" in raw.arrays and not find_key("next_observations", raw.arrays):
        raw = _clear_rlds_final_rows(raw, is_declared=library == RLDS)
    return _move_channels_last(raw, env) if env and env.image else raw


def _read_role(raw: RawDataset, role: str) -> np.ndarray | None:
    """Return the array of `role`, or None unless it is present and a plain numeric array."""
    if not (key := find_key(role, raw.arrays)):
        return None
    label = f"{raw.origin}: {key!r}"
    array = read_array(to_arrays(raw.arrays[key], label), label)
    return array if array.dtype.kind in "biuf" and array.ndim and len(array) else None


def _replace_roles(raw: RawDataset, **arrays: Any) -> RawDataset:
    updates = {find_key(role, raw.arrays) or role: array for role, array in arrays.items()}
    return replace(raw, arrays={**raw.arrays, **updates})


def _unscale_actions(
    raw: RawDataset, library: str, env: FlatEnv | None, simulate_steps: StepSimulator
) -> RawDataset:
    """Map actions from [-1, 1] to the action bounds.

    Stable-Baselines3 always stores scaled actions. tianshou and RLlib store the policy's output, which by
    default they clip to [-1, 1] and scale; their data does not record whether that option was on.
    """
    actions = _read_role(raw, "actions")
    if actions is None or actions.dtype.kind != "f" or (env and env.choices is not None):
        return raw
    if all(key in raw.arrays for key in ACTION_BOUND_KEYS):
        low, high = (np.asarray(raw.arrays[key], np.float32).ravel() for key in ACTION_BOUND_KEYS)
    elif env:
        low, high = env.action_low, env.action_high
    else:
        raw.add_note(
            f"{library} stores actions scaled to [-1, 1] by default. Pass --env to undo the scaling."
        )
        return raw
    actions = actions.reshape(len(actions), -1).astype(np.float32)
    if {len(low), len(high)} - {1, actions.shape[1]} or np.abs([*low, *high]).max() >= _UNBOUNDED:
        return raw  # loading reports a wrong size, and unbounded actions cannot have been scaled
    radius = (high - low) / np.float32(2)
    unscaled = actions.clip(-1, 1) * radius + (high - radius)
    if np.array_equal(unscaled, actions):
        return raw
    is_in_unit_range = np.abs(actions).max() <= 1 + _UNIT_TOLERANCE
    if library == SB3:
        is_scaled = is_in_unit_range  # otherwise the user's own code filled the buffer
    elif (
        env
        and (replay_result := _is_better_in_replay(raw, env, unscaled, actions, simulate_steps)) is not None
    ):
        is_scaled = replay_result
    else:
        # RLlib's actions are known to be a policy's outputs. A tianshou buffer may have been filled by hand.
        is_scaled = library == RLLIB or is_in_unit_range or ((actions < low) | (actions > high)).any()
        reading = "scaled, as by default" if is_scaled else "unscaled, because some lie outside [-1, 1]"
        raw.add_note(
            f"{library} does not record whether it scaled the actions. They are read as {reading}. "
            "If that is wrong, pass plain arrays with the actions in the environment's units."
        )
    if not is_scaled:
        return raw
    raw.add_repair(f"mapped the actions from {library}'s [-1, 1] to the action bounds.")
    return _replace_roles(raw, actions=unscaled)


def _is_better_in_replay(
    raw: RawDataset, env: FlatEnv, candidate: np.ndarray, stored: np.ndarray, simulate_steps: StepSimulator
) -> bool | None:
    """Return whether the `candidate` actions reproduce the steps better than the `stored`, if testable."""
    observations, next_observations = _read_role(raw, "observations"), _read_role(raw, "next_observations")
    if env.image or observations is None or next_observations is None:
        return None
    if {observations.shape, next_observations.shape} != {(len(stored), env.layout.size)}:
        return None
    rows = np.argsort(np.abs(candidate - stored).sum(axis=1))[-_REPLAYED_ROWS:]
    errors = []
    for actions in (candidate, stored):
        if (simulated := simulate_steps(env, observations[rows], actions[rows])) is None:
            return None
        errors.append(np.median(np.linalg.norm(simulated - next_observations[rows], axis=1)))
    # The readings tie if they differ only where the simulator clips the action anyway.
    return bool(errors[0] <= errors[1])


def _relabel_fixed_horizon(raw: RawDataset) -> RawDataset:
    """imitation requires a fixed horizon by default, so episodes of equal length end in a timeout."""
    episodes, dones = _read_role(raw, "episodes"), _read_role(raw, "dones")
    if episodes is None or dones is None or not dones.any():
        return raw
    lengths = np.unique(episodes, return_counts=True)[1]
    if len(lengths) < 2 or np.ptp(lengths):
        return raw
    raw.add_repair(
        f"all episodes have imitation's fixed horizon of {lengths[0]} steps, so they end in timeouts."
    )
    return _replace_roles(raw, timeouts=dones)


def _clear_rlds_final_rows(raw: RawDataset, is_declared: bool) -> RawDataset:
    """Zero the action and reward of `is_last` rows, which loading then reads as final observations.

    In RLDS those values are invalid. Flat arrays can have the same keys and a step in every row, so unless
    the data `is_declared` as RLDS, its terminal rows must be the all-zero dummies that RLDS prescribes.
    """
    is_last, is_terminal = _read_role(raw, "episode_terminals"), _read_role(raw, "is_terminal")
    actions, rewards = _read_role(raw, "actions"), _read_role(raw, "rewards")
    if (
        is_last is None
        or actions is None
        or rewards is None
        or not len(actions) == rewards.size == is_last.size
    ):
        return raw
    is_last = is_last.ravel() != 0
    has_reward = np.nan_to_num(rewards.ravel()) != 0
    is_empty = ~has_reward & ~np.nan_to_num(actions).reshape(len(actions), -1).any(axis=1)
    is_first = np.append(True, is_last[:-1])
    if is_empty[is_last].all() or is_empty[is_first].all():  # already clear, or Dreamer's padded first rows
        return raw
    if not is_declared:
        if is_terminal is None or is_terminal.size != is_last.size:
            return raw
        is_final_terminal = is_last & (is_terminal.ravel() != 0)
        if not (is_final_terminal.any() and is_empty[is_final_terminal].all()):
            return raw
    if has_reward[is_last].any() and not has_reward[~is_last].any():
        raw.add_note(
            "all rewards are on 'is_last' rows, where RLDS defines them as invalid. Those rows are read as "
            "steps, because the data would otherwise have no reward."
        )
        return raw
    raw.add_repair("ignored the action and the reward of each 'is_last' row, which RLDS defines as invalid.")
    actions, rewards = actions.copy(), rewards.copy()
    actions[is_last] = rewards[is_last] = 0
    return _replace_roles(raw, actions=actions, rewards=rewards)


def _move_channels_last(raw: RawDataset, env: FlatEnv) -> RawDataset:
    """Transpose [channel, height, width] images, as Stable-Baselines3 stores them, to the environment's."""
    assert env.image
    shape, transposed = env.image.shape, {}
    for role in ("observations", "next_observations"):
        stored_shape = get_shape(raw.arrays.get(find_key(role, raw.arrays) or ""))[1:]
        is_channels_first = len(shape) == 3 and shape != stored_shape == (shape[2], *shape[:2])
        if is_channels_first and (images := _read_role(raw, role)) is not None:
            transposed[role] = np.moveaxis(images, 1, -1)
    if not transposed:
        return raw
    raw.add_repair(f"transposed the images from channels first to the shape {shape} of {env.name}.")
    return _replace_roles(raw, **transposed)
