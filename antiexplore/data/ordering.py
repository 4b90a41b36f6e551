"""Groups rows by episode and environment, orders them by their clock, and finds missing steps.

A clock is a step counter or a timestamp. The order depends on labels, clocks and exactly matching next
observations, and never on how plausible the resulting dynamics are.
"""

from typing import NamedTuple

import numpy as np

from antiexplore.data.sources.raw_dataset import FLAT_LAYOUT, TIME_KEY, RawDataset
from antiexplore.data.step_arrays import (
    Rows,
    combine_flags,
    iterate_blocks,
    mark_value_changes,
    shift_right,
    take_rows,
)
from antiexplore.utils.errors import UserError

LABEL_ROLES = ("environments", "episodes")
_SAMPLE_ROWS = 10_000
_GAP_INTERVALS = 1.5  # an interval above this multiple of the median means that a step is missing
_MIN_REGULAR_SHARE = 0.8  # if fewer intervals are near the median, the clock is irregular and has no gaps
_STRIDE_SAMPLE_ROWS = 1000


class _RepeatedStep(NamedTuple):
    """Two rows of one episode that have the same clock value."""

    source_rows: np.ndarray
    is_coarse: bool  # the clock never runs backward, and only ticks more slowly than the steps


def order_rows(rows: Rows, raw: RawDataset, keys: dict[str, str]) -> Rows:
    """Return `rows` in episode order, with the [rows] bool arrays below where they apply.

    `episode_ends` marks the last row of each stated episode, `gaps` each row after which the recording
    stops within an episode, and `is_partial` each row after a gap. An unusable clock is removed from `keys`.
    """
    if not rows.keys() & LABEL_ROLES and (stride := _find_interleaving_stride(rows)):
        rows["environments"] = np.arange(len(rows["rewards"])) % stride
    clock = next((role for role in ("steps", TIME_KEY) if role in rows), None)
    if clock == "steps":
        keys.pop(TIME_KEY, None)
    ordered = _sort_by_clock(rows, clock) if clock else None
    if clock and (problem := _find_clock_problem(rows, ordered, clock, raw, keys[clock])):
        raw.add_note(f"{problem}, so it is not used to order the rows.")
        del keys[clock]
        clock = None
    if clock and isinstance(ordered, dict):
        ordered = _mark_gaps(ordered, clock, raw)
    else:
        ordered = _group_by_labels(rows, raw, keys)
    if "source_rows" in ordered and (np.diff(ordered["source_rows"]) < 0).any():
        names = [raw.format_key(keys[role]) for role in (*LABEL_ROLES, clock) if role in keys]
        if names:
            raw.add_repair(f"sorted the rows by {' and '.join(names)}.")
    return ordered


def _find_clock_problem(
    rows: Rows, ordered: Rows | _RepeatedStep | None, clock: str, raw: RawDataset, key: str
) -> str | None:
    """Return why a clock cannot order the rows. Raise an error if their order is then unknown."""
    if not isinstance(ordered, _RepeatedStep):
        # The table reader has already checked that its clock is not a column of durations.
        is_sorted = ordered is not None and ordered["rewards"] is not rows["rewards"]
        if is_sorted and not raw.columns and (rows[clock] % 1).any():
            return f"{key!r} is neither increasing nor made of integers"
        return None
    first, second = (raw.format_row_location(row) for row in ordered.source_rows)
    problem = f"{raw.format_key(key)} is the same at {first} and at {second}, in one episode"
    is_coarse = ordered.is_coarse and (clock == TIME_KEY or np.ptp(rows[clock]) == 0)
    if raw.layout == FLAT_LAYOUT or is_coarse or "next_observations" in rows:
        return problem
    raise UserError(
        f"{raw.origin}: {problem}, so the order of the rows is unknown.\n"
        "Remove duplicate rows, give each episode its own label in 'episode', or rename the column if it "
        "does not order the steps."
    )


def _group_by_labels(rows: Rows, raw: RawDataset, keys: dict[str, str]) -> Rows:
    """Make the rows of each label contiguous, in their stored order."""
    if not (labels := _get_labels(rows)):
        return rows
    run_ends = mark_value_changes(*labels)
    end_indices = np.flatnonzero(run_ends)
    has_long_runs = 2 * len(end_indices) <= len(run_ends)
    if has_long_runs:
        recurring = end_indices[_mark_recurring(labels, end_indices)]
        unfinished = recurring[~combine_flags(rows)[recurring]]
        # An episode label that recurs after its ending flag shows that labels are reused, as in joined files.
        if not len(unfinished) or ("episodes" in rows and len(unfinished) < len(recurring)):
            return _add_boundaries(rows, run_ends)
        if "episodes" in keys and not combine_flags(rows)[end_indices].any():
            location = raw.format_row_location(rows.get("source_rows", range(len(run_ends)))[unfinished[0]])
            raw.add_note(
                f"the value of {raw.format_key(keys['episodes'])} at {location} recurs after other episodes, "
                "and those rows continue its episode. If they are another episode, give them another value."
            )
    rows = take_rows(rows, np.lexsort(labels[::-1]))
    return _add_boundaries(rows, mark_value_changes(*_get_labels(rows)))


def _sort_by_clock(rows: Rows, clock: str) -> Rows | _RepeatedStep:
    """Sort by label and clock, unless the stored order is valid."""
    labels, ticks = _get_labels(rows), rows[clock]
    run_ends = _mark_run_ends(rows)
    end_indices = np.flatnonzero(run_ends)
    are_contiguous = len(end_indices) == 1 or (
        2 * len(end_indices) <= len(ticks) and not _mark_recurring(labels, end_indices).any()
    )
    setbacks = np.append(ticks[1:] <= ticks[:-1], False) & ~run_ends
    if are_contiguous and not setbacks.any():
        return _add_boundaries(rows, run_ends)
    # A clock that returns to its minimum starts an episode. In a label, a repeated minimum is a duplicate.
    first_ticks, minimum = ticks[shift_right(run_ends | setbacks, True)], ticks.min()
    is_duplicate = "episodes" in rows and (ticks[setbacks] == minimum).any()
    has_long_runs = 2 * len(first_ticks) <= len(ticks) or not labels
    if (first_ticks == minimum).all() and has_long_runs and not is_duplicate and ticks.max() > minimum:
        return _add_boundaries(rows, run_ends, setbacks)
    if "environments" in rows and "episodes" not in rows:
        order = np.argsort(rows["environments"], kind="stable")
        if (np.diff(order) < 0).any() and isinstance(
            result := _sort_by_clock(take_rows(rows, order), clock), dict
        ):
            return result
    rows = take_rows(rows, _argsort_keys([*labels, ticks]))
    run_ends = _mark_run_ends(rows)
    if len(repeats := np.flatnonzero(~mark_value_changes(rows[clock]) & ~run_ends)):
        is_coarse = np.array_equal(rows[clock], ticks[np.lexsort(labels[::-1])] if labels else ticks)
        are_copies = all(
            np.array_equal(rows[role][repeats], rows[role][repeats + 1], equal_nan=True)
            for role in ("observations", "actions")
        )
        return _RepeatedStep(rows["source_rows"][repeats[0] : repeats[0] + 2], is_coarse and not are_copies)
    return _add_boundaries(rows, run_ends)


def _get_labels(rows: Rows) -> list[np.ndarray]:
    return [rows[role] for role in LABEL_ROLES if role in rows]


def _mark_run_ends(rows: Rows) -> np.ndarray:
    """Mark the last row of each run of equal labels."""
    return mark_value_changes(*_get_labels(rows) or [np.zeros(len(rows["rewards"]), bool)])


def _mark_recurring(labels: list[np.ndarray], end_indices: np.ndarray) -> np.ndarray:
    """Return [runs] bool, true for each run whose labels occur again in a later run."""
    run_labels = [label[end_indices] for label in labels]
    order = np.lexsort(run_labels)
    recurs = np.empty(len(order), bool)
    recurs[order] = ~mark_value_changes(*(label[order] for label in run_labels))
    return recurs


def _argsort_keys(keys: list[np.ndarray]) -> np.ndarray:
    """Sort by the first key, then by the next. Integers are packed into one key, which sorts faster."""
    if all(key.dtype.kind == "i" for key in keys):
        spans = [int(key.max()) - int(key.min()) + 1 for key in keys]
        if np.prod(spans, dtype=object) < 2**62:
            return np.argsort(np.ravel_multi_index([key.astype(np.int64) - key.min() for key in keys], spans))
    return np.lexsort(keys[::-1])


def _add_boundaries(rows: Rows, run_ends: np.ndarray, restarts: np.ndarray | None = None) -> Rows:
    """Add `episode_ends`. The last row of an environment is only a gap: its episode need not be complete."""
    if "episodes" not in rows and "environments" in rows:
        return rows | {"gaps": run_ends} | ({} if restarts is None else {"episode_ends": restarts})
    if restarts is not None:
        return rows | {"episode_ends": run_ends | restarts}
    return rows | {"episode_ends": run_ends} if "episodes" in rows else rows


def _mark_gaps(rows: Rows, clock: str, raw: RawDataset) -> Rows:
    """Add `gaps` and `is_partial` where an evenly spaced clock skips steps."""
    ticks, boundaries = rows[clock], combine_flags(rows, "episode_ends", "gaps")
    intervals = np.diff(ticks[:_SAMPLE_ROWS].astype(float))[~boundaries[:_SAMPLE_ROWS][:-1]]
    if not len(intervals):
        return rows
    median = np.quantile(intervals, 0.5, method="lower")
    if np.mean(np.abs(intervals - median) < median / 2) < _MIN_REGULAR_SHARE:
        return rows
    max_interval = _GAP_INTERVALS * median if ticks.dtype.kind == "f" else int(_GAP_INTERVALS * median)
    gaps = np.zeros(len(ticks), bool)
    for block in iterate_blocks(ticks[1:]):
        gaps[block] = ticks[1:][block] - ticks[block] > max_interval
    gaps &= ~boundaries
    if not len(indices := np.flatnonzero(gaps)):
        return rows
    location = raw.format_row_location(rows.get("source_rows", range(len(ticks)))[indices[0]])
    if clock == TIME_KEY and "episodes" in rows and not raw.missing_values:  # it may be a market's weekend
        raw.add_note(
            f"{raw.format_key(clock)} has {len(indices):,} longer intervals within episodes, first after "
            f"{location}. Their rows count as consecutive steps; if steps are missing, number them in "
            "'step', or put `missing_values: gap` in a description."
        )
        return rows
    raw.add_repair(
        f"steps are missing in {len(indices):,} places, first after {location}. No transition crosses a gap."
    )
    return rows | {"gaps": gaps | rows.get("gaps", False), "is_partial": shift_right(gaps)}


def _find_interleaving_stride(rows: Rows) -> int | None:
    """Return the number of environments whose rows alternate, if the next observations show that they do."""
    if "next_observations" not in rows:
        return None
    states, next_states = (rows[role][: 5 * _SAMPLE_ROWS] for role in ("observations", "next_observations"))
    indices = np.flatnonzero(~combine_flags(rows)[: min(len(states) // 2, _STRIDE_SAMPLE_ROWS)])

    def compute_match_rate(values: np.ndarray, stride: int) -> float:
        return float((values[indices] == states[indices + stride]).all(axis=1).mean())

    # Repeated rows would match at many strides.
    if len(indices) < 4 or compute_match_rate(next_states, 1) >= 0.5 or compute_match_rate(states, 1) > 0.5:
        return None
    later_states = states[indices[0] + 2 : len(states) // 2]
    strides = np.flatnonzero((later_states == next_states[indices[0]]).all(axis=1))[:10] + 2
    return next((int(stride) for stride in strides if compute_match_rate(next_states, stride) > 0.75), None)
