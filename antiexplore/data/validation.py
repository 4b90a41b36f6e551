"""Statistical tests of whether consecutive rows are real transitions. No test changes a value.

A finding is an error for data without stated episodes. With stated episodes, the tests of episode boundaries
and row order do not run, and the other findings are warnings unless their evidence is exact.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from antiexplore.data.actions import is_bounded
from antiexplore.data.preprocessing import mark_zero_rows
from antiexplore.data.repairs import (
    BETTER_FIT_RATIO,
    REPLAY_TOLERANCE,
    ActionReadings,
    compare_readings_by_replay,
    compute_step_errors,
    find_autoreset_candidates,
    find_post_reset_candidates,
    get_unit_readings,
    is_unclipped,
    simulate_steps,
)
from antiexplore.data.sources.nested_arrays import get_shape, read_array, to_arrays
from antiexplore.data.sources.raw_dataset import (
    ACTION_MASK,
    ENDING,
    KNOWN_KEYS,
    NEXT_STATE,
    RawDataset,
    find_key,
    guess_key_role,
)
from antiexplore.data.step_arrays import (
    StepArrays,
    mark_value_changes,
    read_optional_array,
    shift_left,
    shift_right,
)
from antiexplore.envs.factory import FlatEnv
from antiexplore.utils.errors import UserError

_MAX_MODEL_INPUTS = 600  # the sample has too few rows to fit a wider model
_MAX_EINSUM_WIDTH = 16
_ROWS_PER_WEIGHT = 8
_MAX_PREDICTABLE_RESIDUAL, _MIN_RESIDUAL = 0.3, 0.02  # in standard deviations of a column
_JUMP_FACTOR = 4  # times the typical residual
_MIN_JUMPS = 3  # fewer jumps show no pattern
_MAX_EPISODE_LENGTH = 2000  # jumps that are rarer than one in this many rows do little harm
_MIN_VARIANCE_GAIN = 0.15  # as a share of a column's variance
_MIN_AUTOCORRELATION_ROWS, _MAX_AUTOCORRELATION_COLUMNS = 200, 12
_MIN_NOISE_ROWS = 300
_MIN_ZERO_TAIL = 10
_MARK_RESETS = "Set 'timeouts' on each episode's last row, or number the episodes in 'episode'."


class _Finding(NamedTuple):
    cause: str
    remedy: str
    is_exact: bool = False  # exact evidence is an error even if the episodes are stated


def run_statistical_tests(
    steps: StepArrays, raw: RawDataset, env: FlatEnv | None, step_limit: int | None
) -> None:
    """Raise a `UserError` for the first finding, or add it to the warnings. `step_limit` is that of `env`."""
    for finding in _DatasetTests(steps, raw, env, step_limit).iterate_findings():
        if steps.has_stated_episodes and not finding.is_exact:
            raw.add_note(f"a statistical test suggests that {finding.cause}. If so: {finding.remedy}")
        else:
            raise UserError(
                f"{raw.origin}: {finding.cause}.\n"
                f"{finding.remedy} If the data is correct, pass --skip_statistical_tests."
            )


def warn_about_unused_keys(steps: StepArrays, raw: RawDataset) -> None:
    """Name each unused array that may hold action masks, next states or further episode boundaries."""
    names = [key for key, _ in _iterate_unused_arrays(steps, raw)] + list(raw.ignored_keys)
    for name in names + [str(key) for keys, _ in steps.layout.parts for key in keys]:
        if (role := guess_key_role(name)) == ACTION_MASK:
            raw.add_note(f"{name!r} looks like {role}. Policies do not obey it, and may choose any action.")
        elif role == NEXT_STATE and steps.next_observations is None and name in names:
            raw.add_note(f"{name!r} looks like {role}, but is not used. If it is one, rename it.")
    for name, role, _ in _find_unused_markers(steps, raw):
        raw.add_note(f"{name!r} looks like {role}, but is not used. If it is one, rename it.")


def _iterate_unused_arrays(steps: StepArrays, raw: RawDataset) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each unused key that has one row per step."""
    row_count = get_shape(raw.arrays[steps.keys["rewards"]])[:1]

    def iterate_group(arrays: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in arrays.items():
            if isinstance(value, Mapping) and not guess_key_role(key):
                yield from iterate_group(value, f"{prefix}{key}/")
            elif get_shape(value)[:1] == row_count:
                yield f"{prefix}{key}", value

    return iterate_group({key: raw.arrays[key] for key in raw.arrays if key not in steps.keys.values()}, "")


def _find_unused_markers(steps: StepArrays, raw: RawDataset) -> Iterator[tuple[str, str, list[np.ndarray]]]:
    """Yield each unused key that is named like a marker, its role, and the new endings under each reading."""
    for name, value in _iterate_unused_arrays(steps, raw):
        is_alias = (
            name in KNOWN_KEYS and not find_key("observations", [name]) and not find_key("steps", [name])
        )
        if (role := guess_key_role(name) or (is_alias and ENDING)) in (False, ACTION_MASK, NEXT_STATE):
            continue
        if (values := read_optional_array(value, get_shape(value)[0])) is None:
            continue
        values = values if steps.source_rows is None else values[steps.source_rows]
        readings = [mark_value_changes(values)]  # as labels; if there are two values, also as flags
        if len(np.unique(values[: steps.sample_size])) <= 2 and (flags := values != values[0]).any():
            flags = ~flags if flags.mean() > 0.5 else flags
            readings += [flags, shift_left(flags)]
        is_known = steps.boundaries | steps.terminals | shift_left(steps.is_final_observation)
        if all(map(len, new_endings := [np.flatnonzero(reading & ~is_known) for reading in readings])):
            yield name, str(role), new_endings


@dataclass(frozen=True)
class _DatasetTests:
    """Each `_find_*` method is one test, and yields its findings."""

    steps: StepArrays
    raw: RawDataset
    env: FlatEnv | None
    step_limit: int | None

    def iterate_findings(self) -> Iterator[_Finding]:
        tests_order = self.steps.next_observations is None and not self.steps.has_stated_episodes
        if not self.raw.image:  # frame indices have no dynamics
            yield from self._find_unfilled_rows()
            yield from self._find_copied_successors()
            if tests_order:
                yield from self._find_interleaving()
            yield from self._find_autoresets()
            if tests_order:
                yield from self._find_contradicting_keys()
                yield from self._find_shifted_flags()
            if not self.steps.has_stated_episodes:
                yield from self._find_unmarked_resets()
            if tests_order and self.env is not None:
                yield from self._find_replay_mismatches(self.env)
            yield from self._find_misread_actions()
            if tests_order:
                self._warn_if_uncorrelated()
        if tests_order and self.env is not None:
            yield from self._find_overlong_episodes(self.env)

    @cached_property
    def _model(self) -> "LinearDynamicsModel":
        return LinearDynamicsModel(self.steps)

    def _format_location(self, row: int) -> str:
        return self.raw.format_row_location(self.steps.get_source_row(row))

    def _find_unfilled_rows(self) -> Iterator[_Finding]:
        """All-zero rows that loading could not prove unused, and that no other row leads into."""
        steps = self.steps
        rows = {role: getattr(steps, role) for role in ("observations", "actions", "rewards", "terminals")}
        is_zero = mark_zero_rows(rows | {"timeouts": steps.timeouts}) & ~steps.is_final_observation
        if not 2 <= np.count_nonzero(is_zero) < len(steps):
            return
        starts = np.flatnonzero(is_zero & ~shift_right(is_zero))
        visits_zero = ~steps.observations.any(axis=1) & ~is_zero
        if steps.next_observations is not None:
            visits_zero |= ~steps.next_observations.any(axis=1) != is_zero
        is_padding = (starts > 0) & (steps.endings[starts - 1] | (is_zero[-1] & (starts == starts[-1])))
        has_tail = is_zero[-_MIN_ZERO_TAIL:].all() and not visits_zero[starts[-1] - 1]
        if (is_padding.all() and not visits_zero.any()) or (has_tail and len(starts) == 1):
            yield _Finding(
                f"{is_zero.sum():,} rows, from {self._format_location(starts[0])}, are all zero, as in a "
                "buffer that was not filled",
                "Remove those rows.",
            )

    def _find_copied_successors(self) -> Iterator[_Finding]:
        """An environment that reuses one array makes a loop record each observation as its own successor."""
        steps, rows = self.steps, np.flatnonzero(self.steps.is_within_episode)
        if steps.next_observations is None or (steps.observations[:1] != steps.next_observations[:1]).any():
            return
        states = steps.observations[rows]
        if (
            np.array_equal(states, steps.next_observations[rows])
            and (states != steps.observations[rows + 1]).any()
        ):
            yield _Finding(
                f"{self.raw.format_key(steps.keys['next_observations'])} is a copy of the same row's "
                "observation, although the state changes from row to row",
                "Leave it out, or record it again.",
                is_exact=True,
            )

    def _find_interleaving(self) -> Iterator[_Finding]:
        """In interleaved rows, a column's own value one stride back predicts it better than its last values.

        A column that is an exact lagged copy of another proves that the rows are consecutive.
        """
        states = self._model.states[0]
        states = states[:, :: -(-states.shape[1] // _MAX_AUTOCORRELATION_COLUMNS) or 1]
        if not states.size or self.steps.is_within_episode.sum() < _MIN_AUTOCORRELATION_ROWS:
            return
        within = np.flatnonzero(self.steps.is_within_episode)
        before, after = self.steps.observations[within], self.steps.observations[within + 1]
        varies = (before != after).mean(axis=0) > 0.5
        if {x.tobytes() for x in before.T[varies]} & {x.tobytes() for x in after.T[varies]}:
            return

        def compute_unexplained_variance(values: np.ndarray, *lags: int) -> np.ndarray:
            rows = max(lags) + np.flatnonzero(self.steps.is_within_episode[: len(values) - max(lags)])
            past = rows[:, None] - np.array(lags)
            return np.array([_compute_residuals(x[past], x[rows, None]).var() for x in values.T])

        def is_stride(values: np.ndarray, stride: int) -> bool:
            recent = compute_unexplained_variance(values, *range(1, min(stride, 3)))
            gains = recent - compute_unexplained_variance(values, stride)
            return bool(len(gains) and gains.mean() > _MIN_VARIANCE_GAIN > -gains.min())

        power = np.square(np.abs(np.fft.rfft(states, 2 ** int(np.log2(len(states)) + 2), axis=0))).sum(axis=1)
        stride = 2 + int(np.argmax(np.fft.irfft(power)[2 : len(states) // 4]))
        # Subtracting the mean of each phase removes seasonal patterns, such as a weekly one.
        cycles = states[: len(states) // stride * stride].reshape(-1, stride, states.shape[1])
        if is_stride(states, stride) and is_stride(
            _standardize(np.concatenate(cycles - cycles.mean(0))), stride
        ):
            yield _Finding(
                f"each row is continued {stride} rows later, not by the next row, so {stride} environments "
                "are interleaved",
                f"Give the arrays the shape (time, {stride}, ...), or number the environments in 'env'.",
            )

    def _find_autoresets(self) -> Iterator[_Finding]:
        """Resets of a vector environment for which `repairs` found no exact evidence."""
        if len(rows := find_autoreset_candidates(self.steps)):
            gaps = self.steps.gaps.copy()
            gaps[rows] = True  # the model is fitted without these rows
            model = LinearDynamicsModel(replace(self.steps, gaps=gaps))
            if model.are_outliers(rows) and not model.are_outliers(rows - 1):
                yield _Finding(
                    f"the row after each ending, such as {self._format_location(rows[0])}, has no reward and "
                    "jumps to a new state, like a step of gymnasium's autoreset",
                    "Remove those rows.",
                )
        if len(rows := find_post_reset_candidates(self.steps)) and self._model.are_outliers(rows):
            name = self.raw.format_key(self.steps.keys["next_observations"])
            yield _Finding(
                f"at each time limit, such as {self._format_location(rows[0])}, {name} jumps to the state "
                "after the reset",
                f"Record the final observation there, or leave {name} out.",
            )

    def _find_contradicting_keys(self) -> Iterator[_Finding]:
        steps = self.steps
        for name, _, new_endings in _find_unused_markers(steps, self.raw):
            for rows in filter(self._model.are_outliers, new_endings):
                yield _Finding(
                    f"the state jumps where {name!r} marks an episode's end, as at "
                    f"{self._format_location(rows[0])}, but that key is not recognized",
                    "Name it 'terminated', 'truncated' or 'episode', whichever it is.",
                )
        shape = get_shape(self.raw.arrays[steps.keys["observations"]])
        for name, value in _iterate_unused_arrays(steps, self.raw):
            is_candidate = guess_key_role(name) == NEXT_STATE and not isinstance(value, Mapping)
            if is_candidate and get_shape(value) == shape and steps.source_rows is None:
                with suppress(ValueError, TypeError):  # it is not numeric
                    values = read_array(to_arrays(value, name), name).reshape(shape[0], -1)
                    first, states = np.float32(values[: steps.sample_size, 0]), steps.observations[:, 0]
                    if (
                        np.mean(first == states[1 : steps.sample_size + 1])
                        < 0.1
                        < 0.5
                        < np.isin(first, states).mean()
                    ):
                        yield _Finding(
                            f"{name!r} holds each row's next state, and the rows are out of order",
                            "Name it 'next_observations'.",
                        )

    def _find_shifted_flags(self) -> Iterator[_Finding]:
        end_indices = np.flatnonzero(self.steps.endings[: self.steps.sample_size])
        if len(end_indices) >= 2 and not self._model.are_outliers(end_indices):
            for offset, row in {
                -1: "the first row of the next episode",
                1: "the row before the last",
            }.items():
                if self._model.are_outliers(end_indices + offset):
                    yield _Finding(
                        f"the reset comes one row {'before' if offset < 0 else 'after'} each ending, such as "
                        f"that at {self._format_location(end_indices[0])}",
                        f"The flags are on {row}. Move them to each episode's last row.",
                    )

    def _find_unmarked_resets(self) -> Iterator[_Finding]:
        steps, model, is_within = self.steps, self._model, self.steps.is_within_episode
        indices = np.arange(steps.sample_size)
        is_first = shift_right(steps.boundaries, True)[: steps.sample_size]
        step_counts = indices + 1 - np.maximum.accumulate(np.where(is_first, indices, 0))

        def make_finding(rows: np.ndarray, pattern: str) -> _Finding:
            location = self._format_location(rows[0])
            return _Finding(
                f"the state jumps {pattern}, first after {location}, like unmarked resets", _MARK_RESETS
            )

        def find_multiples(period: int) -> np.ndarray:
            return np.flatnonzero((step_counts % period == 0) & is_within)

        if self.step_limit and model.are_outliers(rows := find_multiples(self.step_limit)):
            yield make_finding(rows, f"at the environment's limit of {self.step_limit} steps")
        if steps.next_observations is not None:
            return
        if len(jumps := np.flatnonzero(model.is_jump & is_within)) >= _MIN_JUMPS:
            period = int(np.bincount(np.minimum(np.diff(jumps, prepend=-1), step_counts[jumps])).argmax())
            rows = find_multiples(period)
            is_periodic = len(rows) >= _MIN_JUMPS and 2 * model.is_jump[rows].sum() >= max(
                len(rows), len(jumps)
            )
            if is_periodic and model.are_outliers(rows):
                yield make_finding(rows, f"every {period} steps")
            before, after = (np.linalg.norm(x[jumps] - model.states[0][0], axis=1) for x in model.states)
            if model.are_outliers(jumps) and np.median(after) < 0.3 * np.median(before):
                yield make_finding(jumps, f"back to the initial state {len(jumps)} times")
        rows = model.select_reset_like(jumps)
        if len(rows) >= max(2 * _MIN_JUMPS, steps.sample_size / _MAX_EPISODE_LENGTH):
            yield make_finding(rows, f"to an unrelated state {len(rows)} times")

    def _find_replay_mismatches(self, env: FlatEnv) -> Iterator[_Finding]:
        """Shuffled rows, and resets that are too frequent to be outliers, which only a replay can show."""
        steps = self.steps
        rows = np.flatnonzero(steps.is_within_episode & is_unclipped(steps.observations[: steps.sample_size]))
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), 128), dtype=int)]
        if len(rows) < 8 or (errors := compute_step_errors(steps, env, rows)) is None:
            return
        resets = rows[(errors > 0.05).mean(axis=1) > 0.7]
        if len(resets) >= 4 and np.median(errors.max(axis=1)) < REPLAY_TOLERANCE:
            yield _Finding(
                f"most steps are exactly those of {env.name}, but the state jumps after "
                f"{self._format_location(resets[0])} and many other rows, like unmarked resets",
                _MARK_RESETS,
            )
        if np.median(np.linalg.norm(errors, axis=1)) <= 0.3:
            return
        rows, std = rows[::4], steps.observations[: steps.sample_size].std(axis=0)
        tolerance, index = REPLAY_TOLERANCE * np.where(std > 0, std, np.inf), np.flatnonzero(std)[-1]
        if (simulated := simulate_steps(env, steps.observations[rows], steps.actions[rows])) is None:
            return
        column, match_count = np.ascontiguousarray(steps.observations[:, index]), 0
        for row, state in zip(rows, simulated.astype(np.float32), strict=True):
            near = np.setdiff1d(
                np.flatnonzero(np.abs(column - state[index]) < tolerance[index]), [row, row + 1]
            )
            match_count += (np.abs(steps.observations[near] - state) < tolerance).all(axis=1).any()
        if match_count > len(rows) / 2:
            yield _Finding(
                f"in {env.name}, its rows are continued by other rows than the next, so they are shuffled or "
                "interleaved",
                "Restore their order, or add 'next_observations', or 'episode' and 'step'.",
            )

    def _find_misread_actions(self) -> Iterator[_Finding]:
        """Actions that are shifted by one row, or stored in a unit range.

        Data need not match its environment, so only a reading that explains it far better counts.
        """
        steps, env = self.steps, self.env
        is_ordered = steps.is_within_episode & (not steps.is_partial.all())
        inner_rows = np.flatnonzero(is_ordered & shift_right(is_ordered) & shift_left(is_ordered))
        rows = inner_rows if len(inner_rows) else np.flatnonzero(steps.is_within_episode)
        if len(rows) < 8 or not self._model.actions.size:
            return
        shifts = {"after": lambda at: steps.actions[at + 1], "before": lambda at: steps.actions[at - 1]}
        readings: ActionReadings = shifts if len(inner_rows) else {}
        is_exact = False
        if env is None:
            errors = {"after": 0.0} if self._has_effect_before_cause(inner_rows) else {}
        elif (replay_errors := compare_readings_by_replay(steps, env, rows, readings)) is not None:
            errors, is_exact = replay_errors, min(replay_errors.values(), default=1) < REPLAY_TOLERANCE
        else:
            errors = self._compare_readings_by_effect(
                env, rows, {**readings, **get_unit_readings(steps, env)}
            )
        if (name := min(errors, key=errors.__getitem__, default=None)) in shifts:
            yield _Finding(
                f"the actions are shifted by one row: each step follows from the action in the row {name} it",
                "Put each action, and its reward, in the row of the observation that it was chosen for.",
                is_exact,
            )
        elif name and env:
            yield _Finding(
                f"the actions seem to be stored in {name}: their effects fit the dynamics of {env.name} "
                "only if they are mapped to its bounds",
                "Save them in the environment's units.",
            )

    def _compare_readings_by_effect(
        self, env: FlatEnv, rows: np.ndarray, readings: ActionReadings
    ) -> dict[str, float]:
        """Like `compare_readings_by_replay`, from the linear effects of actions in a random rollout."""
        steps, width = self.steps, self.steps.observations.shape[1] + self.steps.actions.shape[1]
        can_fit = self._model.is_predictable and _has_enough_rows(len(rows), width)
        if not (can_fit and is_bounded(env.action_low, env.action_high)):
            return {}
        states, next_states = (values[rows] for values in self._model.states)

        def compute_variance(actions: np.ndarray) -> np.ndarray:
            return _compute_residuals(np.hstack([states, actions]), next_states).var(axis=0)

        def fit_effects(observations: np.ndarray, actions: np.ndarray, targets: np.ndarray) -> np.ndarray:
            weights = _fit_least_squares(np.hstack([observations, actions]).astype(float), targets)
            return weights[observations.shape[1] : -1, is_affected] / np.sqrt(without_action[is_affected])

        # A unit range does not change the fit, but a shift has to improve it.
        threshold, units = 0.5 * compute_variance(steps.actions[rows]) - 1e-12, get_unit_readings(steps, env)
        candidates = {name: read_actions(rows) for name, read_actions in readings.items()}
        candidates = {
            k: x for k, x in candidates.items() if k in units or (compute_variance(x) < threshold).any()
        }
        if not candidates or not (rollout := _collect_random_steps(env, max(300, 10 * width))):
            return {}
        # Only the columns that the action moves clearly and immediately are compared.
        inputs = rollout[0], np.hstack(rollout[:2])
        without_action, with_action = (_compute_residuals(x, rollout[2]).var(axis=0) for x in inputs)
        if not (is_affected := with_action < 0.2 * without_action - 1e-12).any():
            return {}
        expected = fit_effects(*rollout)
        stored_error, *errors = (
            float(np.linalg.norm(fit_effects(steps.observations[rows], x, steps.successors[rows]) - expected))
            for x in (steps.actions[rows], *candidates.values())
        )
        max_error = BETTER_FIT_RATIO * min(stored_error, float(np.linalg.norm(expected)))
        return {name: error for name, error in zip(candidates, errors, strict=True) if error < max_error}

    def _has_effect_before_cause(self, rows: np.ndarray) -> bool:
        """Whether the next row's action explains each step. An earlier one may act with a delay."""
        states, next_states = (values[rows] for values in self._model.states)
        actions, next_actions = self._model.actions[rows], self._model.actions[rows + 1]
        if not (states.size and _has_enough_rows(len(rows) // 2, states.shape[1] + 2 * actions.shape[1])):
            return False

        def compute_variance(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
            return _compute_residuals(np.hstack(inputs), targets).var(axis=0) + 1e-9

        with_action = compute_variance(next_states, states, actions)
        if not (
            is_explained := compute_variance(next_states, states, next_actions) < 0.1 * with_action
        ).any():
            return False
        given_state = compute_variance(next_actions, next_states, actions)
        if (given_state <= 0.25 * compute_variance(next_actions, actions)).any():
            return False  # the controller reacts to the next state, which also ties the next action to it
        # So does a controller that reacts to rates of change, but then the row's own action matters too.
        chance_gain = (actions.shape[1] + 4 * np.sqrt(2 * actions.shape[1])) / len(rows)
        return bool(
            (with_action >= (1 - chance_gain) * compute_variance(next_states, states))[is_explained].all()
        )

    def _warn_if_uncorrelated(self) -> None:
        """Shuffled rows cannot be told from independent contexts, which are valid."""
        is_within = self.steps.is_within_episode
        states, next_states = (values[is_within].clip(-3, 3) for values in self._model.states)
        if len(states) < _MIN_NOISE_ROWS or not states.size:
            return
        inputs = np.hstack([states, self._model.actions[is_within]])
        chance_gain = (inputs.shape[1] + 6 * np.sqrt(inputs.shape[1]) + 12) / len(states)
        variance = _compute_residuals(inputs, next_states).var(axis=0)
        if chance_gain < 1 and (variance >= (1 - chance_gain) * next_states.var(axis=0)).all():
            self.raw.add_note(
                "no row predicts anything about the next one. If the rows are shuffled, the transitions and "
                "returns are wrong: add 'next_observations', or 'episode' and 'step'."
            )

    def _find_overlong_episodes(self, env: FlatEnv) -> Iterator[_Finding]:
        """Episodes beyond the environment's step limit, in data that has no key for time limits."""
        steps, roles = self.steps, self.steps.keys.keys() - {"observations", "actions", "rewards"}
        if roles in ({"terminals"}, {"dones"}) and not steps.timeouts.any() and self.step_limit:
            lengths = np.diff(np.flatnonzero(steps.boundaries), prepend=-1)
            if len(overlong := np.flatnonzero(lengths > env.step_limit + steps.is_final_observation.any())):
                yield _Finding(
                    f"the episode from {self._format_location(lengths[: overlong[0]].sum())} outlasts the "
                    f"{env.step_limit} steps of {env.name}, so its resets are unmarked",
                    "Add 'timeouts' or 'next_observations'.",
                )


@dataclass(frozen=True)
class LinearDynamicsModel:
    """A robust linear model of the sample's transitions. It finds no outliers in unpredictable data."""

    steps: StepArrays

    @cached_property
    def states(self) -> tuple[np.ndarray, np.ndarray]:
        """The standardized states before and after each step, [sample_size, varying columns] each."""
        size, width = self.steps.sample_size, self._get_width(self.steps.observations)
        both = _standardize(
            np.concatenate([x[:size, :width] for x in (self.steps.observations, self.steps.successors)])
        )
        return both[:size], both[size:]

    @cached_property
    def actions(self) -> np.ndarray:
        """The standardized actions, [sample_size, varying columns]."""
        return _standardize(
            self.steps.actions[: self.steps.sample_size, : self._get_width(self.steps.actions)]
        )

    def _get_width(self, values: np.ndarray) -> int:
        """Return the number of columns to model: all, or none if the model would be too wide."""
        is_narrow = self.steps.observations.shape[1] + self.steps.actions.shape[1] <= _MAX_MODEL_INPUTS
        return values.shape[1] if is_narrow else 0

    @cached_property
    def _relative_residuals(self) -> np.ndarray:
        """[sample_size, predictable columns], the absolute residuals as multiples of the typical residual."""
        (states, next_states), is_within = self.states, self.steps.is_within_episode
        if not (states.size and _has_enough_rows(is_within.sum(), states.shape[1] + self.actions.shape[1])):
            return np.zeros((len(states), 0))
        inputs, is_inlier = np.hstack([states, self.actions]), is_within
        for quantile in (0.7, 0.8):  # jumps must not bias the fit, even if one row in seven is a jump
            errors = np.square(_compute_residuals(inputs, next_states, is_inlier)).sum(axis=1)
            is_inlier = is_within & (errors <= np.quantile(errors[is_within], quantile))
        residuals = np.abs(_compute_residuals(inputs, next_states, is_inlier))
        typical = np.quantile(residuals[is_within][:5000], 0.8, axis=0)
        # A mostly constant column, such as a set point or a slow sensor, would jump whenever it changes.
        is_used = (typical < _MAX_PREDICTABLE_RESIDUAL) & ((states != next_states)[is_within].mean(0) > 0.5)
        residuals, typical = residuals[:, is_used], np.maximum(typical[is_used], _MIN_RESIDUAL)
        # The neighbors' residuals raise the threshold, because the model is poor throughout fast motion.
        padded = np.pad(residuals, [(1, 1), (0, 0)])
        return residuals / np.maximum(np.maximum(padded[:-2], padded[2:]), typical)

    @property
    def is_predictable(self) -> bool:
        return bool(self._relative_residuals.shape[1])

    @cached_property
    def is_jump(self) -> np.ndarray:
        """[sample_size] bool, true for the steps in which much of the state changes unexpectedly."""
        residuals = self._relative_residuals
        return (residuals > _JUMP_FACTOR).sum(axis=1) >= max(2, residuals.shape[1] / 3)

    def select_reset_like(self, jumps: np.ndarray) -> np.ndarray:
        """Return those of the rows `jumps` that are no collisions, in which positions change smoothly."""
        if not len(jumps):
            return jumps
        is_long = np.median(np.abs(self.states[1][jumps] - self.states[0][jumps]), axis=1) > 0.4
        residuals = self._relative_residuals[jumps]
        return jumps[
            is_long & ((residuals > 2 * _JUMP_FACTOR).mean(1) > 0.6) & ((residuals > 2).mean(1) > 0.8)
        ]

    def are_outliers(self, rows: np.ndarray) -> bool:
        """Whether most of the state typically jumps at `rows`, and not only one column such as a clock."""
        if not (len(rows := rows[(rows >= 0) & (rows < self.steps.sample_size)]) and self.is_predictable):
            return False
        residuals = self._relative_residuals[rows]
        return bool((np.median(residuals, 0) > 2).mean() > 0.5 and np.median(residuals.max(1)) > _JUMP_FACTOR)


def _standardize(values: np.ndarray) -> np.ndarray:
    """Standardize each column, and drop the constant ones."""
    if not values.size:
        return values[:, :0]
    values = values.astype(float, order="F")
    std = values.std(axis=0)
    varies = std > 1e-6 * np.abs(values).max(axis=0)
    return (values[:, varies] - values.mean(axis=0)[varies]) / std[varies]


def _fit_least_squares(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the weights, [input_dim + 1, target_dim], with the intercept in the last row."""
    inputs, targets = np.asfortranarray(inputs), np.asfortranarray(targets)  # makes column sums much faster
    input_mean = inputs.mean(axis=0)
    centered = inputs - input_mean
    gram = _multiply_matrices(centered.T, centered) + 1e-9 * len(inputs) * np.eye(inputs.shape[1])
    weights = np.linalg.solve(gram, _multiply_matrices(centered.T, targets))
    return np.vstack([weights, targets.mean(axis=0) - input_mean @ weights])


def _compute_residuals(
    inputs: np.ndarray, targets: np.ndarray, fitted_rows: np.ndarray | slice = np.s_[:]
) -> np.ndarray:
    """Return the residuals on all rows of a linear model that is fitted to `fitted_rows`."""
    weights = _fit_least_squares(inputs[fitted_rows], targets[fitted_rows])
    return targets - _multiply_matrices(inputs, weights[:-1]) - weights[-1]


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For narrow matrices, waking the BLAS threads behind `@` costs far more than the product."""
    return (
        np.einsum("ij,jk", left, right, order="F") if min(left.shape) <= _MAX_EINSUM_WIDTH else left @ right
    )


def _has_enough_rows(row_count: int, input_dim: int) -> bool:
    return row_count >= max(40, _ROWS_PER_WEIGHT * (input_dim + 1))


def _collect_random_steps(env: FlatEnv, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the observations, actions and next observations of `count` random steps."""
    actions = np.random.default_rng(0).uniform(env.action_low, env.action_high, (count, len(env.action_low)))
    actions = actions if env.choices is None else actions.round()
    with suppress(Exception):  # an environment that fails gives no evidence
        observations, next_observations = [env.reset(seed=0)[0]], []
        for action in actions.astype(np.float32):
            observation, _, terminated, truncated, _ = env.step(action)
            next_observations.append(observation)
            observations.append(env.reset()[0] if terminated or truncated else observation)
        return np.array(observations[:-1], float), actions, np.array(next_observations, float)
    return None
