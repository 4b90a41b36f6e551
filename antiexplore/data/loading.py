"""`load_dataset`: the pipeline from any data source to a validated `Dataset`.

Three rules govern it. What the source states is trusted. A value changes only on exact evidence (`repairs`),
while a statistical test can only reject data (`validation`). Every change goes into the `LoadReport`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from antiexplore.data.actions import resolve_action_bounds, resolve_discrete_actions, scale_actions
from antiexplore.data.dataset import Dataset, LoadReport, Transitions
from antiexplore.data.preprocessing import read_steps
from antiexplore.data.repairs import (
    drop_missing_rows,
    is_shuffled,
    mark_discontinuities,
    repair_steps,
    simulate_steps,
)
from antiexplore.data.sources.conventions import apply_library_conventions
from antiexplore.data.sources.raw_dataset import FLAT_LAYOUT, METADATA_KEYS, RawDataset
from antiexplore.data.sources.registry import Source, open_source, resolve_env_factory, resolve_preset
from antiexplore.data.step_arrays import (
    StepArrays,
    index_image_frames,
    iterate_blocks,
    shift_left,
    shift_right,
)
from antiexplore.data.validation import run_statistical_tests, warn_about_unused_keys
from antiexplore.envs.factory import EnvFactory, FlatEnv
from antiexplore.envs.registration import is_antmaze
from antiexplore.policy.observation_spec import ObservationSpec
from antiexplore.policy.state_encoder import OneHotMap, StateEncoder
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger
from antiexplore.utils.memory import check_dataset_fits_memory

_MAX_PRINTED_NAMES = 20
_REWARD_SAMPLE_ROWS = 20_000
_LARGE_REWARD_FACTOR = 5


def load_dataset(
    source: Source,
    env: str = "",
    simulator: str = "faithful",
    columns: Mapping[str, Any] | None = None,
    skip_statistical_tests: bool = False,
) -> Dataset:
    """Load and validate a dataset, and log its column mapping, repairs and dropped rows.

    Args:
        source: A built-in, D4RL, OGBench or Minari name; the path of a file, a directory or a table's
            description; or data in memory: a dict of arrays, a list of episodes, a DataFrame or a replay
            buffer.
        env: A gymnasium id, a D4RL name or "none". It replaces the environment that the source names.
        simulator: "faithful" simulates D4RL's tasks with this library, and "d4rl" with the d4rl package.
        columns: A table's description: the names of the columns that have each role, and any preprocessing.
        skip_statistical_tests: Whether to load the data even if a statistical test finds that its rows are
            not consecutive transitions. The tests never change a value.

    Returns:
        The transitions, with their episode returns, action bounds, environment and load report.

    Raises:
        UserError: If the source cannot be read, is invalid or does not fit the environment.
    """
    return validate_source(source, env, simulator, columns, skip_statistical_tests).build_dataset()


@dataclass(frozen=True)
class ValidatedSource:
    """A source whose rows are ordered, repaired and tested, and still in the environment's units."""

    raw: RawDataset
    steps: StepArrays
    action_bounds: tuple[np.ndarray, np.ndarray]
    simulator: EnvFactory | None
    preset: str | None
    choices: np.ndarray | None
    layout: ObservationSpec

    def build_dataset(self) -> Dataset:
        """Return the dataset. This overwrites `steps`, because copies would double the peak memory."""
        steps, raw = self.steps, self.raw
        returns = _compute_returns(steps, self.simulator)
        start_indices, is_complete = steps.find_fragments()
        episode_rows = np.column_stack([start_indices, np.append(start_indices[1:], len(steps))])[is_complete]
        if (
            steps.next_observations is not None
            and raw.layout == FLAT_LAYOUT
            and steps.source_rows is not None
        ):
            # Each row is a complete transition, and the stored order is part of the dataset's digest.
            order = np.argsort(steps.source_rows)
            first_rows, last_rows = np.argsort(order)[episode_rows - [0, 1]].T
            is_adjacent = last_rows - first_rows == episode_rows[:, 1] - 1 - episode_rows[:, 0]
            steps, episode_rows = steps.take(order), np.column_stack([first_rows, last_rows + 1])[is_adjacent]
        column_names = {
            role: raw.columns[role] for role in ("observations", "actions") if role in raw.columns
        }
        if encoder := _create_encoder(steps, raw, self.choices):
            steps = _encode_states(steps, raw, encoder)
        if self.choices is None:
            scale_actions(steps, raw, *self.action_bounds)
        else:
            check_dataset_fits_memory(raw.origin, len(steps), steps.observations.shape[1], len(self.choices))
            steps = replace(steps, actions=(steps.actions == self.choices).astype(np.float32))
            if len(column_names.get("actions", ())) > 1:  # they were one-hot, and the policy gives an index
                column_names["actions"] = ("action",)
        transitions, dropped_rows = _build_transitions(steps, raw)
        transitions = replace(
            transitions,
            discrete=self.choices is not None,
            image=raw.image,
            frames=raw.frames,
        )
        report = LoadReport(
            raw.layout,
            rows=len(transitions) + sum(raw.dropped_rows.values()),
            transitions=len(transitions),
            columns={role: list(raw.columns.get(key, [key])) for role, key in steps.keys.items()},
            ignored_columns=list(raw.ignored_keys),
            repairs=raw.repairs,
            warnings=raw.notes,
            dropped_rows=raw.dropped_rows,
        )
        _log_report(report, raw)
        layout = None if self.layout.is_flat else self.layout
        return Dataset(
            raw.name,
            transitions,
            returns,
            *self.action_bounds,
            self.simulator,
            self.preset,
            layout,
            column_names,
            self.choices,
            report,
            encoder,
            episode_rows - dropped_rows.searchsorted(episode_rows),
        )


def validate_source(
    source: Source,
    env: str = "",
    simulator: str = "faithful",
    columns: Mapping[str, Any] | None = None,
    skip_statistical_tests: bool = False,
) -> ValidatedSource:
    """Read, repair and test a source. The arguments are those of `load_dataset`."""
    with open_source(source, columns) as raw, _explain_errors(raw):
        factory = resolve_env_factory(raw, env, simulator)
        with factory.make() if factory else nullcontext() as flat_env:
            raw = index_image_frames(apply_library_conventions(raw, flat_env, simulate_steps), flat_env)
            _check_categories_fit_env(raw, flat_env)
            steps = drop_missing_rows(read_steps(raw, flat_env), raw, flat_env)
            steps, choices = resolve_discrete_actions(steps, raw, flat_env)
            # Published results are for these files as they are. AntMaze's flags do not match its resets.
            if (
                raw.official
                or (raw.preset or "").startswith("antmaze")
                or (factory and is_antmaze(factory.name))
            ):
                steps = steps if "timeouts" in steps.keys else mark_discontinuities(steps)
            else:
                steps = repair_steps(steps, raw, flat_env)
                if not (raw.is_trusted or skip_statistical_tests):
                    run_statistical_tests(
                        steps, raw, flat_env, factory.spec.max_episode_steps if factory else None
                    )
                if not raw.columns:  # the table reader warns about its own columns
                    warn_about_unused_keys(steps, raw)
            bounds = resolve_action_bounds(raw, steps.actions, flat_env)
        unused_keys = [key for key in raw.arrays if key not in (*steps.keys.values(), *METADATA_KEYS)]
    ignored_keys = (
        *(name for key in unused_keys for name in raw.columns.get(key, [str(key)])),
        *raw.ignored_keys,
    )
    raw = replace(raw, arrays={}, ignored_keys=ignored_keys)  # frees the source's arrays
    if factory and factory.spec.max_episode_steps is None:
        # The environment may end long episodes by itself, and the default limit must not truncate those.
        lengths = np.diff(np.flatnonzero(steps.boundaries), prepend=-1)[steps.endings[steps.boundaries]]
        factory = factory.with_step_limit(int(lengths.max(initial=factory.step_limit)))
    layout = steps.layout
    if raw.image:
        layout = flat_env.layout if flat_env else ObservationSpec((((), raw.image.shape),))
    return ValidatedSource(raw, steps, bounds, factory, resolve_preset(raw, env), choices, layout)


@contextmanager
def _explain_errors(raw: RawDataset) -> Iterator[None]:
    """Log the warnings so far before a `UserError`, which they may explain, and convert a `MemoryError`."""
    try:
        yield
    except UserError:
        _log_warnings(raw)
        raise
    except MemoryError as error:  # the size checks do not know how much memory is already in use
        raise UserError(f"{raw.origin} does not fit in memory ({error}).\nUse less data.") from None


def _log_warnings(raw: RawDataset) -> None:
    for text in raw.notes:
        logger.warning(f"{raw.origin}: {text}")


def _check_categories_fit_env(raw: RawDataset, env: FlatEnv | None) -> None:
    if env is None:
        return
    for name, categories in raw.categories.items():
        is_action = name in raw.columns["actions"]
        if categories.is_text or (is_action and (env.choices is None or not categories.are_integers)):
            raise UserError(
                f"{raw.origin}: the categories of {name!r}, such as {categories.names[-1]!r}, are not "
                f"{'discrete actions' if is_action else 'observations'} of {env.name}. Use the environment's "
                "numbers, or pass no --env."
            )


def _create_encoder(steps: StepArrays, raw: RawDataset, choices: np.ndarray | None) -> StateEncoder | None:
    """Return the encoder that a table's description requests, with only the categories that `steps` has."""
    if not raw.columns:
        return None
    names, observed = raw.columns["observations"], {}
    for index, name in enumerate(names):
        if categories := raw.categories.get(name):
            codes = [x[:, index] for x in (steps.observations, steps.next_observations) if x is not None]
            observed[index] = categories.select(np.isin(categories.codes, codes))
    action_categories = raw.categories.get(raw.columns["actions"][0])
    if action_categories and choices is not None and not action_categories.are_integers:
        action_categories = action_categories.select(
            np.isin(1 + np.arange(len(action_categories.names)), choices)
        )
    else:
        action_categories = None  # integers need no conversion
    markers = raw.missing_values.markers if raw.missing_values else ()
    if not (raw.history_length or observed or action_categories or markers):
        return None
    if choices is None:
        padding = steps.actions[~steps.is_final_observation].mean(0, dtype=float).astype(np.float32)
    else:
        padding = np.zeros(len(choices))
    return StateEncoder(
        len(names),
        observed,
        raw.history_length,
        tuple(padding.tolist()),
        None if choices is None else tuple(choices.tolist()),
        action_categories,
        markers,
    )


def _encode_states(steps: StepArrays, raw: RawDataset, encoder: StateEncoder) -> StepArrays:
    """Replace the observations by states. The actions must still be in the table's units."""
    check_dataset_fits_memory(raw.origin, len(steps), encoder.state_dim, encoder.action_dim)
    if encoder.history_length and is_shuffled(steps):
        problem = (
            "history_length needs consecutive rows, but most do not start at the previous row's next state"
        )
        if not steps.has_stated_episodes:
            raise UserError(f"{raw.origin}: {problem}.\nAdd `episode` and `step`, or remove history_length.")
        raw.add_note(f"{problem}. If they are out of order, the history is wrong: number them in `step`.")
    # The codes in `steps` are positions among all of the table's categories, even those of dropped rows.
    codes: list[np.ndarray | None] = [None] * encoder.column_count
    for index, observed in encoder.categories.items():
        categories = raw.categories[raw.columns["observations"][index]]
        codes[index] = categories.codes[np.isin(categories.names, observed.names)]
    one_hot_map = OneHotMap.from_codes(codes)
    actions = steps.actions if encoder.choices is None else steps.actions[:, 0]
    is_first = shift_right(steps.boundaries, True)
    states = encoder.stack_history(one_hot_map.apply(steps.observations), actions, is_first)
    next_states = steps.next_observations
    if next_states is not None:
        next_states = encoder.advance_states(states, actions, one_hot_map.apply(next_states))
    return replace(steps, observations=states, next_observations=next_states)


def _compute_returns(steps: StepArrays, factory: EnvFactory | None) -> np.ndarray:
    # AntMaze's data continues at the goal, with terminal rows that each pay 1. The task itself pays once.
    if factory is not None and is_antmaze(factory.name) and steps.truncations.any():
        return replace(steps, endings=steps.truncations).compute_episode_returns(np.maximum)
    return steps.compute_episode_returns()


def _build_transitions(steps: StepArrays, raw: RawDataset) -> tuple[Transitions, np.ndarray]:
    """Pair each row with its next observation, and also return the indices of the dropped rows.

    A row that has no next observation is dropped, unless it is terminal.
    """
    states, actions, rewards, terminals = steps.observations, steps.actions, steps.rewards, steps.terminals
    if steps.next_observations is not None:
        data = Transitions(states, actions, rewards, steps.next_observations, terminals, steps.truncations)
        return data, np.zeros(0, int)
    is_kept = ~steps.truncations
    is_kept[-1] = False
    if not (raw.official or raw.follows_d4rl_count):
        is_kept |= terminals  # the next state of a terminal row is never bootstrapped from
    if not (count := np.count_nonzero(is_kept)):
        raise UserError(f"{raw.origin}: no row has a next observation. Add 'next_observations'.")
    _report_dropped_rows(steps, ~is_kept, raw)
    # The row after each of these is dropped, but its action is known, unless that row is padding.
    is_truncated = is_kept & ~shift_left(is_kept, True)
    actions_after = None if steps.is_final_observation.any() else actions[np.flatnonzero(is_truncated) + 1]
    next_states = np.empty((count, states.shape[1]), states.dtype)
    next_states[-1] = states[-1]  # remains only if the last row is kept
    rewards = rewards if raw.owns_arrays else rewards.copy()
    _compress_rows(is_kept[:-1], states[1:], next_states)
    for array in (states, actions, rewards):
        _compress_rows(is_kept, array, array)
    states, actions, rewards = states[:count], actions[:count], rewards[:count]
    data = Transitions(
        states, actions, rewards, next_states, terminals[is_kept], is_truncated[is_kept], actions_after
    )
    return data, np.flatnonzero(~is_kept)


def _compress_rows(is_kept: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source[is_kept]` to the start of `target`, which may be `source` itself."""
    # With each row viewed as one item, NumPy copies whole runs of rows at once.
    item_type = f"V{target[0].nbytes}"
    source_items, target_items = (x.reshape(-1).view(item_type) for x in (source, target))
    filled = 0
    for block in iterate_blocks(source):
        kept = source_items[block][is_kept[block]]
        target_items[filled : filled + len(kept)] = kept
        filled += len(kept)


def _report_dropped_rows(steps: StepArrays, is_dropped: np.ndarray, raw: RawDataset) -> None:
    rows = np.flatnonzero(is_dropped)
    lost_rows = rows[~steps.is_final_observation[rows]]
    raw.add_dropped_rows(len(rows) - len(lost_rows), "rows that only hold an episode's final observation")
    raw.add_dropped_rows(
        len(lost_rows), "last rows before a timeout or a gap, which have no next observation"
    )
    sample = steps.rewards[:_REWARD_SAMPLE_ROWS][~is_dropped[:_REWARD_SAMPLE_ROWS]]
    if len(lost_rows) and len(sample) and not (raw.official or raw.follows_d4rl_count):
        lost_rewards = steps.rewards[lost_rows].astype(float)
        if np.abs(lost_rewards).mean() > _LARGE_REWARD_FACTOR * np.abs(sample).mean(dtype=float):
            raw.add_note(
                f"the dropped rows have unusually large rewards, which sum to {lost_rewards.sum():.6g} and "
                "are not trained on. If the task ends at those rows, flag them as 'terminated'."
            )


def _log_report(report: LoadReport, raw: RawDataset) -> None:
    def format_names(names: list[str]) -> str:
        excess = len(names) - _MAX_PRINTED_NAMES
        return ", ".join(names[:_MAX_PRINTED_NAMES]) + (f" and {excess:,} more" if excess > 0 else "")

    lines = []
    if not (raw.official or raw.is_trusted):  # their mapping is fixed
        lines += [f"{role}: {format_names(names)}" for role, names in report.columns.items()]
        lines += [f"ignored: {format_names(report.ignored_columns)}"] if report.ignored_columns else []
    lines += [f"repair: {text}" for text in report.repairs]
    lines += [f"dropped: {count:,} {reason}" for reason, count in report.dropped_rows.items()]
    if lines:
        title = (
            f"{raw.origin}: {report.transitions:,} transitions from {report.rows:,} rows ({report.layout})"
        )
        logger.info("\n  ".join([title, *lines]))
    _log_warnings(raw)
