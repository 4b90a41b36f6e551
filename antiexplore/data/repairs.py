"""Repairs that rest on exact evidence: a library's convention, an environment's step limit, or a replay.

Anything that only a statistical model suggests belongs in `validation`, which never changes a value.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, Continuous_MountainCarEnv, MountainCarEnv, PendulumEnv
from gymnasium.envs.mujoco import MujocoEnv

from antiexplore.data.actions import is_bounded
from antiexplore.data.preprocessing import mark_final_observations
from antiexplore.data.sources.raw_dataset import RawDataset
from antiexplore.data.step_arrays import (
    StepArrays,
    iterate_blocks,
    mark_value_changes,
    shift_left,
    shift_right,
)
from antiexplore.envs.factory import FlatEnv
from antiexplore.utils.errors import UserError

ActionReadings = Mapping[str, Callable[[Any], np.ndarray]]  # by name: row indices -> actions of those rows

REPLAY_TOLERANCE = 1e-3  # in standard deviations of each observation
BETTER_FIT_RATIO = 0.25  # another reading of the actions must reduce the error to this share
_REPLAYED_ROWS = 32
_MAX_REPORTED_COLUMNS = 8
_UNIT_RANGES = {"[-1, 1]": -1.0, "[0, 1]": 0.0}  # the lower bound of each
_CLIPPED_VELOCITY = 10  # Hopper and Walker2d clip the velocities in their observations to this
_MIN_PATTERN_EPISODES = 3  # fewer episodes can agree by chance
_MIN_TIME_LIMIT = 10  # episodes that all have fewer steps are a task of so many steps


def repair_steps(steps: StepArrays, raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Apply all repairs, and add each to the load report."""
    if not raw.image:  # frame indices cannot be replayed
        steps = _drop_autoreset_rows(_rescale_unit_actions(steps, raw, env), raw, env)
    steps = _relabel_time_limits(mark_discontinuities(steps), raw, env)
    return steps if raw.image else _drop_post_reset_successors(steps, raw, env)


def drop_missing_rows(steps: StepArrays, raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Replace each row that has a missing value by a gap, if the table's description says so."""
    if not (missing_values := raw.missing_values):
        return steps
    source_rows = np.s_[:] if steps.source_rows is None else steps.source_rows
    is_missing = missing_values.has_unknown_flag[source_rows].copy()
    cell_counts = {"an ending flag": int(is_missing.sum())}
    for role in steps.keys.keys() & {"observations", "next_observations", "actions", "rewards"}:
        are_nan = np.isnan(getattr(steps, role)).reshape(len(steps), -1)
        if role == "actions":
            are_nan[steps.is_final_observation] = False  # these hold a copy of another row's action
        is_missing |= are_nan.any(axis=1)
        cell_counts |= dict(zip(map(repr, raw.columns[role]), are_nan.sum(axis=0).tolist(), strict=True))
    ranked = sorted(cell_counts.items(), key=lambda item: (-item[1], item[0]))[:_MAX_REPORTED_COLUMNS]
    summary = ", ".join(f"{name} in {count:,}" for name, count in ranked if count)
    is_step = ~is_missing & ~steps.is_final_observation
    if not is_step.any():
        raise UserError(f"{raw.origin}: every row has a missing value ({summary}). Leave out sparse columns.")
    # Only the whole episodes show which terminals are time limits.
    actions = np.where(is_step[:, None], steps.actions, steps.actions[is_step.argmax()])
    steps = _relabel_time_limits(replace(steps, actions=actions), raw, env)
    is_cut = mark_value_changes(missing_values.segments[source_rows]) | shift_left(is_missing)
    is_cut &= ~steps.boundaries
    # Every fragment of an affected episode is partial, so that it never counts as a complete episode.
    is_partial = steps.is_partial | shift_right(is_cut | (is_missing & ~steps.endings))
    fragments = shift_right(steps.boundaries).cumsum()
    is_partial |= shift_right(steps.boundaries, True) & np.isin(fragments, fragments[is_cut])
    if is_missing.any():
        location = raw.format_row_location(steps.get_source_row(int(is_missing.argmax())))
        raw.add_repair(
            f"{is_missing.sum():,} rows have missing values ({summary}), first at {location}. No transition "
            "crosses them, and their episodes have no return."
        )
        raw.add_dropped_rows(is_missing.sum(), "rows with missing values")
    if terminal_count := np.count_nonzero(steps.terminals & is_missing):
        raw.add_note(
            f"{terminal_count:,} of {steps.terminals.sum():,} terminal rows have missing values and were "
            "dropped, so training sees fewer terminations than occurred. If possible, fill them in."
        )
    return replace(steps, gaps=steps.gaps | is_cut, is_partial=is_partial).take(np.flatnonzero(~is_missing))


def is_shuffled(steps: StepArrays) -> bool:
    """Whether there are next observations, and most are far from the observation of the following row."""
    rows = np.flatnonzero(~steps.boundaries[: steps.sample_size - 1])
    if steps.next_observations is None or not len(rows):
        return False
    differences = steps.next_observations[rows] - steps.observations[rows + 1]
    return bool(np.median(np.square(differences / _compute_observation_scale(steps)).mean(axis=1)) > 0.1)


def _compute_observation_scale(steps: StepArrays) -> np.ndarray:
    with np.errstate(over="ignore"):
        return steps.observations[: steps.sample_size].std(axis=0) + 1e-20


def mark_discontinuities(steps: StepArrays) -> StepArrays:
    """Without stated episodes, end an episode where the following row differs from the next observation."""
    if (next_observations := steps.next_observations) is None or steps.has_stated_episodes or len(steps) < 2:
        return steps
    if is_shuffled(steps):  # then no episode is complete
        return replace(steps, is_partial=np.ones(len(steps), bool), ended_by=())
    scale = _compute_observation_scale(steps)
    breaks = np.zeros(len(steps), bool)
    for block in iterate_blocks(steps.observations[1:]):
        differences = next_observations[block] - steps.observations[1:][block]
        rows = np.unique(np.flatnonzero(differences != 0) // len(scale))
        breaks[block][rows] = (np.abs(differences[rows]) > REPLAY_TOLERANCE * scale).any(axis=1)
    breaks &= ~steps.boundaries & ~steps.terminals
    if not 0 < breaks.sum() < len(steps) / 2:  # with more, each copy of a state has its own sensor noise
        return steps
    if steps.timeouts.any():  # endings have their own flags, so rows are missing
        has_wrapped = (next_observations[-1] == steps.observations[0]).all()  # as a ring buffer does
        is_partial = steps.is_partial | shift_right(breaks, has_wrapped)
        return replace(steps, gaps=steps.gaps | breaks, is_partial=is_partial)
    breaks[-1] = not steps.gaps[-1]
    ended_by = (*steps.ended_by, "a break in the observations")
    return replace(steps, endings=steps.endings | breaks, ended_by=ended_by)


def _rescale_unit_actions(steps: StepArrays, raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Map actions from [-1, 1] or [0, 1] to the environment's bounds, if a replay shows that they need it."""
    if env is None or not (readings := get_unit_readings(steps, env)):
        return steps
    errors = compare_readings_by_replay(steps, env, np.flatnonzero(steps.is_within_episode), readings)
    if not errors:
        return steps
    name = min(errors, key=errors.__getitem__)
    raw.add_repair(f"mapped the actions from {name} to the bounds of {env.name}, as a replay there requires.")
    return replace(steps, actions=readings[name](np.s_[:]))


def get_unit_readings(steps: StepArrays, env: FlatEnv) -> ActionReadings:
    """Return a reading for each unit range that contains all actions and is not the environment's range."""
    if env.choices is not None or not is_bounded(env.action_low, env.action_high):
        return {}

    def make_reading(low: float) -> Callable[[Any], np.ndarray]:
        scale = (env.action_high - env.action_low) / np.float32(1 - low)
        return lambda rows: steps.actions[rows] * scale + (env.action_high - scale)

    return {
        name: make_reading(low)
        for name, low in _UNIT_RANGES.items()
        if ((env.action_low != low) | (env.action_high != 1)).any()
        and steps.actions.max() <= 1 + 1e-4
        and steps.actions.min() >= low - 1e-4
    }


def find_autoreset_candidates(steps: StepArrays) -> np.ndarray:
    """Return the rows that have the form of gymnasium's autoreset step, if most endings are followed by one.

    Such a row follows an ending, starts from that episode's final observation, and has no reward or flag.
    """
    is_flagged = (
        (steps.timeouts | steps.terminals) & steps.endings & ~steps.gaps & ~steps.is_final_observation
    )
    rows = np.flatnonzero(is_flagged[:-1]) + 1
    matches = (steps.rewards[rows] == 0) & ~is_flagged[rows]
    if steps.next_observations is not None:
        matches &= (steps.next_observations[rows - 1] == steps.observations[rows]).all(axis=1)
    return rows[matches] if 2 * matches.sum() > len(rows) else rows[:0]  # joined datasets have exceptions


def _drop_autoreset_rows(steps: StepArrays, raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Drop the steps in which a vector environment only reset itself."""
    if not len(rows := find_autoreset_candidates(steps)):
        return steps
    is_reset = np.zeros(len(steps), bool)
    is_reset[rows] = True
    # The convention's whole signature: the final observation is repeated, and no other reward is zero.
    is_proven = steps.next_observations is not None and len(rows) >= _MIN_PATTERN_EPISODES
    is_proven = is_proven and np.count_nonzero((steps.rewards == 0) & ~steps.endings) == len(rows)
    if env is not None and not is_proven:
        last_steps, lengths = steps.find_ended_episodes()
        starts_with_reset = is_reset[(last_steps - lengths + 1)[lengths == env.step_limit + 1]]
        is_proven = bool(len(starts_with_reset) and starts_with_reset.all())
        is_proven = is_proven or _are_resets_by_replay(steps, env, rows)
    if not is_proven:
        return steps
    raw.add_repair(f"found {len(rows):,} steps in which gymnasium's autoreset only reset the environment.")
    if steps.next_observations is None:
        return mark_final_observations(steps, is_reset)
    raw.add_dropped_rows(len(rows), "autoreset steps")
    return steps.take(np.flatnonzero(~is_reset))


def find_post_reset_candidates(steps: StepArrays) -> np.ndarray:
    """Return the timeout rows, if all next observations there and elsewhere equal the following row's."""
    if (next_observations := steps.next_observations) is None:
        return np.zeros(0, int)
    rows = np.flatnonzero((steps.truncations & steps.endings & ~steps.gaps)[:-1])
    if not len(rows) or (next_observations[rows] != steps.observations[rows + 1]).any():
        return rows[:0]
    is_continued = (next_observations[:-1] == steps.observations[1:]).all(axis=1)
    return rows if (is_continued | steps.gaps[:-1] | steps.terminals[:-1]).all() else rows[:0]


def _drop_post_reset_successors(steps: StepArrays, raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Some vector environments reset in the last step, whose next observation is then of a new episode."""
    if env is None or not _are_resets_by_replay(steps, env, find_post_reset_candidates(steps)):
        return steps
    name = raw.format_key(steps.keys["next_observations"])
    raw.add_repair(f"ignored {name}, because at each time limit it holds the state after the reset.")
    return replace(steps, observations=steps.observations.copy(), next_observations=None)


def _relabel_time_limits(steps: StepArrays, raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Turn terminals at the environment's step limit into timeouts, which do not stop bootstrapping."""
    if "masks" in steps.keys or not steps.terminals.any():
        return steps
    key = next(steps.keys[role] for role in ("terminals", "dones", "is_terminal") if role in steps.keys)
    last_steps, lengths = steps.find_ended_episodes()
    # A run of terminal rows is a goal that was reached and held.
    is_terminal = steps.terminals[last_steps] & ~(shift_right(steps.terminals)[last_steps] & (lengths > 1))
    is_complete = ~steps.is_partial[last_steps - lengths + 1]
    is_timeout = np.zeros(len(lengths), bool)
    if env is not None:
        at_limit = lengths == env.step_limit
        if not is_complete.any():  # shuffled rows: only the number of flags can show the limit
            is_terminal = steps.terminals[last_steps]
            is_timeout[:] = len(lengths) * env.step_limit == len(steps)
        elif not steps.keys.keys() & {"terminals", "timeouts", "is_terminal"}:  # old gym's `done`
            is_timeout = at_limit & is_terminal
        elif steps.timeouts.any():
            is_timeout = steps.timeouts[last_steps] & at_limit[steps.timeouts[last_steps]].all()
        elif lengths[is_complete].max() == env.step_limit:
            # An episode can terminate exactly at the limit, but then others terminate just before it.
            near_limit = (lengths < env.step_limit) & (lengths >= 0.98 * env.step_limit - 1)
            is_timeout = at_limit & (at_limit.sum() > near_limit.sum())
    if env is not None and is_timeout.any() and is_terminal[is_timeout].all():
        if _find_terminal_step(env, steps.actions[: env.step_limit]) == env.step_limit:
            return steps  # the task itself ends at that step
        if is_timeout[is_complete].all():  # then so did the episodes whose start is missing
            is_timeout |= is_terminal
        raw.add_repair(
            f"{raw.format_key(key)} is set at the time limit of {env.name}, so those {is_timeout.sum():,} "
            "endings count as timeouts and do not stop bootstrapping."
        )
        is_relabeled = np.zeros(len(steps), bool)
        is_relabeled[last_steps[is_timeout]] = True
        timeouts = steps.timeouts | (is_relabeled & steps.endings)
        return replace(steps, terminals=steps.terminals & ~is_relabeled, timeouts=timeouts)
    longest = lengths.max(initial=0)
    is_longest = lengths == longest
    is_suspect = steps.timeouts[last_steps].any() if steps.timeouts.any() else is_longest[is_complete].all()
    has_pattern = is_longest.sum() >= _MIN_PATTERN_EPISODES and longest >= _MIN_TIME_LIMIT
    if is_suspect and has_pattern and is_terminal[is_longest].all() and not raw.is_trusted:
        raw.add_note(
            f"{raw.format_key(key)} is set whenever an episode reaches {longest} steps, and stops "
            "bootstrapping there. If that is a time limit, flag it as 'truncated' only, or pass an --env "
            "that has that limit."
        )
    return steps


def _find_terminal_step(env: FlatEnv, actions: np.ndarray) -> int | None:
    """Return the step at which an episode with `actions` terminates, if it does within the step limit."""
    with suppress(Exception):  # an environment that fails gives no evidence
        env.reset(seed=0)
        for step, action in zip(range(1, env.step_limit + 1), cycle(actions)):
            if env.step(action.clip(env.action_low, env.action_high))[2]:
                return step
    return None


def _are_resets_by_replay(steps: StepArrays, env: FlatEnv, rows: np.ndarray) -> bool:
    """Whether the simulator reproduces the steps before `rows`, and not the steps at `rows`."""
    rows = rows[(rows > 0) & (rows < len(steps) - 1)]
    rows = rows[is_unclipped(steps.observations[rows - 1])][:_REPLAYED_ROWS]
    before, at = (compute_step_errors(steps, env, indices) for indices in (rows - 1, rows))
    if before is None or at is None:
        return False
    return bool(np.median(before.max(axis=1)) < REPLAY_TOLERANCE < np.median(at.max(axis=1)) / 100)


def compare_readings_by_replay(
    steps: StepArrays, env: FlatEnv, rows: np.ndarray, readings: ActionReadings
) -> dict[str, float] | None:
    """Return the median replay error of each reading that fits `rows` far better than the stored actions.

    The result is None if the environment cannot be replayed.
    """
    rows = rows[is_unclipped(steps.observations[rows])]
    # The readings differ most where the action changes most.
    action_changes = np.abs(steps.actions[rows] - steps.actions[rows - 1]).sum(axis=1)
    rows = rows[np.argsort(action_changes)[-_REPLAYED_ROWS:]]

    def compute_median_error(actions: np.ndarray) -> float:
        errors = compute_step_errors(steps, env, rows, actions)
        return np.inf if errors is None else float(np.median(np.linalg.norm(errors, axis=1)))

    if len(rows) < 8 or np.isinf(stored_error := compute_median_error(steps.actions[rows])):
        return None
    if (max_error := BETTER_FIT_RATIO * stored_error - REPLAY_TOLERANCE / 100) <= 0:
        return {}
    errors = {name: compute_median_error(read_actions(rows)) for name, read_actions in readings.items()}
    return {name: error for name, error in errors.items() if error < max_error}


def compute_step_errors(
    steps: StepArrays, env: FlatEnv, rows: np.ndarray, actions: np.ndarray | None = None
) -> np.ndarray | None:
    """Return [len(rows), state_dim] absolute errors in standard deviations, if a replay is possible."""
    simulated = simulate_steps(
        env, steps.observations[rows], steps.actions[rows] if actions is None else actions
    )
    if simulated is None:
        return None
    std = steps.observations[: steps.sample_size].std(axis=0)
    return np.abs(simulated - steps.successors[rows]) / np.where(std > 0, std, np.inf)


def simulate_steps(env: FlatEnv, observations: np.ndarray, actions: np.ndarray) -> np.ndarray | None:
    """Return the next observations, if the environment can be set to the state that an observation shows."""
    physics: Any = env.unwrapped
    is_classic = isinstance(physics, PendulumEnv | CartPoleEnv | MountainCarEnv | Continuous_MountainCarEnv)
    with suppress(Exception):  # an environment that fails gives no evidence
        if not len(actions):
            return None
        if (hidden := 0 if is_classic else count_hidden_positions(env, 0.01 * env.action_high)) is None:
            return None
        next_observations = []
        for observation, action in zip(observations.astype(float), actions, strict=True):
            if is_classic:
                env.reset(seed=0)
                if isinstance(physics, PendulumEnv):  # it observes the cosine and sine of its angle
                    observation = np.array([np.arctan2(observation[1], observation[0]), observation[2]])
                physics.state = observation
            else:
                set_mujoco_state(physics, np.pad(observation, (hidden, 0)))
            next_observations.append(env.step(action.clip(env.action_low, env.action_high))[0])
        return np.array(next_observations) if np.isfinite(next_observations).all() else None
    return None


def count_hidden_positions(env: FlatEnv, action: np.ndarray) -> int | None:
    """Return how many leading MuJoCo state values the observation omits, if it starts with the rest."""
    physics = env.unwrapped
    if isinstance(physics, MujocoEnv):
        env.reset(seed=0)
        observation, state = env.step(action)[0], physics.state_vector()
        for hidden in (0, 1, 2):  # locomotion tasks omit x, or x and y, which do not affect the dynamics
            if np.array_equal(observation[: len(state) - hidden], state[hidden:]):
                return hidden
    return None


def set_mujoco_state(physics: MujocoEnv, state: np.ndarray) -> None:
    """Set qpos and qvel from the leading values of `state`."""
    physics.set_state(*np.split(state[: physics.model.nq + physics.model.nv], [physics.model.nq]))


def is_unclipped(states: np.ndarray) -> np.ndarray:
    """Return [rows] bool, true for the rows in which no velocity was clipped."""
    return (np.abs(states) != _CLIPPED_VELOCITY).all(axis=1)
