"""Determines whether actions are discrete and what their bounds are, and scales them for training."""

import math
from dataclasses import replace
from typing import get_args
from zipfile import BadZipFile

import numpy as np

from antiexplore.data.sources.nested_arrays import get_shape, read_array
from antiexplore.data.sources.raw_dataset import ACTION_BOUND_KEYS, ACTION_TYPE_KEY, ActionType, RawDataset
from antiexplore.data.step_arrays import StepArrays, find_column, iterate_blocks
from antiexplore.envs.factory import MAX_DISCRETE_ACTIONS, FlatEnv
from antiexplore.utils.errors import UserError

CONTINUOUS_ACTIONS_HINT = (
    "If they are continuous, save them as floats, or put `action_type: continuous` in a table's description."
)
_MAX_OVERSHOOT = 0.1  # as a share of the range; more than this indicates other units, not noise
_ROUNDING_TOLERANCE = 1e-5
_MAX_FLOAT_CHOICES = 100  # float actions with no more distinct integer values than this may be discrete
_MAX_EXACT_INTEGER = 2**24  # in float32


def resolve_discrete_actions(
    steps: StepArrays, raw: RawDataset, env: FlatEnv | None
) -> tuple[StepArrays, np.ndarray | None]:
    """Return `steps` with one-hot actions decoded, and the possible actions, or None if they are continuous.

    The environment decides, then a stated action type or stated bounds, then the array's type and values.
    """
    if not (_is_discrete(steps, raw) if env is None else env.choices is not None):
        return steps, None
    actions, name = steps.actions, raw.format_key(steps.keys["actions"])
    if (width := actions.shape[1]) > 1:
        if not _is_one_hot(actions):
            raise UserError(
                f"{raw.origin}: {name} looks discrete, but has {width} columns that are not one-hot. "
                f"Number each combination, from 0, in one column.\n{CONTINUOUS_ACTIONS_HINT}"
            )
        choices = np.arange(width) if env is None or env.choices is None else env.choices
        raw.add_repair(f"decoded the one-hot actions in {name} as the actions {choices[0]} to {choices[-1]}.")
        steps = replace(steps, actions=choices[actions.argmax(axis=1), None].astype(np.float32))
    else:
        choices = np.unique(actions.round()) if env is None or env.choices is None else env.choices
        if len(invalid_rows := np.flatnonzero(~np.isin(actions[:, 0], choices))):
            location = raw.format_row_location(steps.get_source_row(invalid_rows[0]))
            expected = "discrete actions are integers. Check action_type."
            if env is not None:
                expected = (
                    f"those of {env.name} are the integers from {choices[0]} to {choices[-1]}. Check --env."
                )
            raise UserError(
                f"{raw.origin}: the action is {actions[invalid_rows[0], 0]:g} at {location}, but {expected}"
            )
    if len(choices) > MAX_DISCRETE_ACTIONS or np.abs(choices).max() >= _MAX_EXACT_INTEGER:
        raise UserError(
            f"{raw.origin}: {name} looks discrete, but is not one choice among at most "
            f"{MAX_DISCRETE_ACTIONS:,}. Number the actions from 0.\n{CONTINUOUS_ACTIONS_HINT}"
        )
    return steps, choices.astype(int)


def _is_discrete(steps: StepArrays, raw: RawDataset) -> bool:
    if action_type := raw.action_type or _read_action_type(raw):
        return action_type == "discrete"
    if any(key in raw.arrays for key in ACTION_BOUND_KEYS):
        return False
    actions, column = steps.actions, find_column(raw, "actions")
    if column is None or column.tree.dtype.kind != "f":
        return True
    if actions.shape[1] > 1:
        return _is_one_hot(actions)
    if any((actions[block] % 1).any() for block in iterate_blocks(actions)):
        return False
    if (count := len(values := np.unique(actions))) > _MAX_FLOAT_CHOICES:
        return False
    if steps.is_final_observation.any() and (count <= 10 or np.array_equal(values, np.arange(count))):
        return True  # padding with NaN turns an integer array into floats
    if count > 1 and not raw.is_trusted:
        raw.add_note(
            f"{column.key!r} holds floats, so the actions are continuous, although they take only {count} "
            "integer values. If they are discrete, save them as integers, or add action_type='discrete'."
        )
    return False


def _read_action_type(raw: RawDataset) -> str | None:
    """Return the string under the key `action_type`. A per-step array of that name is ordinary data."""
    if ACTION_TYPE_KEY not in raw.arrays or get_shape(value := raw.arrays[ACTION_TYPE_KEY]):
        return None
    text = read_array(value, raw.origin).item()
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    if text not in get_args(ActionType):
        raise UserError(f"{raw.origin}: {ACTION_TYPE_KEY!r} is {text!r}. Make it 'discrete' or 'continuous'.")
    return str(text)


def _is_one_hot(actions: np.ndarray) -> bool:
    blocks = (actions[block] for block in iterate_blocks(actions))
    return all(((block == 0) | (block == 1)).all() and (block.sum(axis=1) == 1).all() for block in blocks)


def resolve_action_bounds(
    raw: RawDataset, actions: np.ndarray, env: FlatEnv | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each bound of the environment, else the stated bound, else the most extreme action."""
    low, high = (_read_stated_bound(raw, key, actions.shape[1]) for key in ACTION_BOUND_KEYS)
    if env is not None:
        low, high = _fill_unbounded(env.action_low, low), _fill_unbounded(env.action_high, high)
    if not is_bounded(low, high):
        low, high = _fill_unbounded(low, actions.min(axis=0)), _fill_unbounded(high, actions.max(axis=0))
    if (low > high).any():
        raise UserError(f"{raw.origin}: 'action_low' is above 'action_high'. Swap them.")
    return low, high


def _read_stated_bound(raw: RawDataset, key: str, size: int) -> np.ndarray:
    error = UserError(f"{raw.origin}: {key!r} must be one number, or {size}: one per action.")
    if math.prod(get_shape(stated := raw.arrays.get(key, np.inf))) not in (1, size):
        raise error
    try:
        return np.broadcast_to(np.asarray(stated, dtype=np.float32).ravel(), size)
    except (TypeError, ValueError, BadZipFile):
        raise error from None


def _fill_unbounded(bound: np.ndarray, default: np.ndarray) -> np.ndarray:
    return np.where(np.abs(bound) < 1e30, bound, default)  # some environments use the largest float for inf


def is_bounded(*bounds: np.ndarray) -> bool:
    return all(np.isfinite(_fill_unbounded(bound, np.asarray(np.inf))).all() for bound in bounds)


def get_finite_action_bounds(env: FlatEnv) -> tuple[np.ndarray, np.ndarray]:
    """Return the environment's bounds, for acting without data from which to estimate them."""
    if not is_bounded(env.action_low, env.action_high):
        raise UserError(f"{env.name} has unbounded actions. Give its action space finite bounds.")
    return env.action_low, env.action_high


def scale_actions(steps: StepArrays, raw: RawDataset, low: np.ndarray, high: np.ndarray) -> None:
    """Scale `steps.actions` in place from [low, high] to [-1, 1], and clip small overshoots."""
    actions = steps.actions
    center, radius = (high + low) / 2, np.where(high > low, (high - low) / 2, np.float32(1))
    if center.any() or (radius != 1).any():
        actions -= center
        actions /= radius
    if max(actions.max(), -actions.min()) <= 1:
        return
    overshoot = (np.abs(actions).max(axis=1) - 1) / 2
    if len(invalid_rows := np.flatnonzero(overshoot > _MAX_OVERSHOOT)) and not raw.official:
        row, index = invalid_rows[0], np.abs(actions[invalid_rows[0]]).argmax()
        name = raw.columns["actions"][index] if raw.columns else "actions"
        raise UserError(
            f"{raw.origin}: {name!r} is {actions[row, index] * radius[index] + center[index]:.5g} at "
            f"{raw.format_row_location(steps.get_source_row(row))}, far outside "
            f"[{low[index]:g}, {high[index]:g}]. Check --env and the units, or clip the actions."
        )
    if row_count := (overshoot > _ROUNDING_TOLERANCE).sum():
        raw.add_repair(
            f"clipped the actions of {row_count} rows, which overshoot their bounds by up to "
            f"{100 * overshoot.max():.3g}% of the range."
        )
    actions.clip(-1, 1, out=actions)
