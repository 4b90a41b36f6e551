"""Episode labels and row order of a table: file boundaries, time columns and daylight saving time.

The functions update `arrays`, the table's arrays by role. `data.ordering` later sorts the rows by them.
"""

import re
import zoneinfo
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from antiexplore.data.sources.raw_dataset import TIME_KEY, RawDataset, normalize_key
from antiexplore.data.sources.tabular_columns import ColumnParser
from antiexplore.data.sources.tabular_schema import FLAG_ROLES, LABEL_ROLES, ColumnSchema
from antiexplore.utils.errors import UserError

_WORKER_NAME = re.compile(r"(\w+_)?worker(_(id|idx|index|no|num|number|name))?")
_MAX_DECREASE_FRACTION = 0.2  # if more of the intervals are negative, the table is not stored in time order


def label_file_episodes(
    arrays: dict[str, np.ndarray],
    file_starts: np.ndarray,
    schema: ColumnSchema,
    raw: RawDataset,
    may_be_shards: bool,
) -> None:
    """Set the episode labels of concatenated tables, where the table boundaries separate episodes.

    Args:
        arrays: The concatenated arrays by role.
        file_starts: The index of the first row of each table but the first.
        schema: The tables' columns.
        raw: Receives the notes and repairs.
        may_be_shards: False for a list of tables in memory, which is a list of episodes.
    """
    if "episodes" in arrays:
        _separate_reused_labels(arrays, file_starts, schema, raw)
    elif not (may_be_shards and _is_sharded(arrays, file_starts, raw)):
        arrays["episodes"] = _label_files(file_starts, len(arrays["rewards"]))


def find_worker_columns(schema: ColumnSchema) -> list[str]:
    """Return the unused columns that may name a worker that numbers its own episodes."""
    if "episodes" not in schema.columns.keys() - schema.described_roles or "environments" in schema.columns:
        return []
    return [name for name in schema.unused_names if _WORKER_NAME.fullmatch(normalize_key(name))]


def separate_worker_episodes(
    arrays: dict[str, np.ndarray],
    worker_name: str,
    parser: ColumnParser,
    schema: ColumnSchema,
    raw: RawDataset,
) -> None:
    """Make episode labels unique if workers share them, and steps or times show that each numbers its own.

    Raises:
        UserError: If shared labels recur after other episodes, and there are no steps or times.
    """
    labels, [name] = arrays["episodes"], schema.columns["episodes"]
    worker_labels = combine_labels([parser.parse_optional_labels(worker_name), labels])
    if len(np.unique(worker_labels)) == len(np.unique(labels)):
        return

    def has_repeats(groups: np.ndarray, ticks: np.ndarray) -> bool:
        return len(np.unique(combine_labels([groups, ticks]))) < len(ticks)

    if (ticks := arrays.get("steps", arrays.get(TIME_KEY))) is not None:
        if has_repeats(labels, ticks) and not has_repeats(worker_labels, ticks):
            arrays["episodes"] = worker_labels
            raw.add_repair(f"each {worker_name!r} repeats the steps of {name!r}, so it has its own episodes.")
    elif not _is_contiguous(labels):
        raise UserError(
            f"{raw.origin}: values of {name!r} recur after other episodes, so each {worker_name!r} may "
            "number its own.\nIn a description, list both columns under `episode:` if so, and otherwise only "
            f"{name!r}."
        )


def add_row_order(
    arrays: dict[str, np.ndarray], parser: ColumnParser, schema: ColumnSchema, raw: RawDataset
) -> None:
    """Leave in `arrays` the step counter or else the time, if it may determine the order of the rows.

    Described columns, step counters and dates always may. Other numbers that only have such a name can be
    durations or hours of the day, so they never reorder an episode whose rows are stored together.
    """
    if "steps" in arrays:
        steps, [name] = arrays["steps"], schema.columns["steps"]
        if "steps" in schema.described_roles or _is_counter(name, steps, arrays):
            return
        if not _is_measurement(name, steps, arrays, parser, raw):
            return
        del arrays["steps"]
    if TIME_KEY not in schema.columns:
        return
    [name] = schema.columns[TIME_KEY]
    if (parsed := parser.parse_times(name)) is None:
        raw.add_note(
            f"{name!r} holds neither numbers nor dates such as 2025-01-31 14:00:00, so the rows keep the "
            "table's order and gaps are not detected."
        )
        return
    times, is_local = parsed
    if _is_increasing(times, _get_groups(arrays)):
        arrays[TIME_KEY] = times.view(np.int64) if times.dtype.kind == "M" else parser.parse_steps(name)
        return
    if times.dtype.kind == "M":
        times = (_undo_clock_changes(name, times, arrays, raw) if is_local else times).view(np.int64)
    elif TIME_KEY in schema.described_roles:
        times = parser.parse_steps(name)
    elif _is_measurement(name, times, arrays, parser, raw):
        return
    else:
        times = parser.parse_steps(name)
        _reject_unordered_times(name, times, arrays, parser)
    _reject_stray_time(name, times, arrays, parser)
    arrays[TIME_KEY] = times


def combine_labels(labels: Sequence[np.ndarray]) -> np.ndarray:
    """Return one label for each combination of `labels`."""
    if len(labels) == 1:
        return labels[0]
    indices = np.stack([np.unique(values, return_inverse=True)[1] for values in labels])
    return np.ravel_multi_index(tuple(indices), indices.max(axis=1) + 1)


def _separate_reused_labels(
    arrays: dict[str, np.ndarray], file_starts: np.ndarray, schema: ColumnSchema, raw: RawDataset
) -> None:
    """Make episode labels unique if every file lists whole episodes, numbered again from the same label.

    Steps, times and next observations show directly whether an episode continues, so they take precedence.
    """
    labels = arrays["episodes"]
    if schema.get_names("steps", TIME_KEY, "next_observations") or not len(file_starts):
        return
    if (labels[file_starts] != labels[0]).any() or (labels[file_starts - 1] == labels[0]).all():
        return
    unique_labels = combine_labels([_label_files(file_starts, len(labels)), labels])
    if _is_contiguous(unique_labels):
        arrays["episodes"] = unique_labels
        raw.add_repair(
            f"every file starts {schema.columns['episodes'][0]!r} from the same value, so its episodes were "
            "kept apart from those of the other files. If they continue, add a `step` column."
        )


def _is_sharded(arrays: Mapping[str, np.ndarray], file_starts: np.ndarray, raw: RawDataset) -> bool:
    """Return whether files with no episode column are consecutive parts of one table, and not episodes."""
    ends = _mark_flagged_ends(arrays)
    if "steps" in arrays:
        ends[:-1] |= arrays["steps"][1:] < arrays["steps"][:-1]
    open_starts = file_starts[~ends[file_starts - 1]]
    if "next_observations" in arrays:
        following, first = arrays["next_observations"][open_starts - 1], arrays["observations"][open_starts]
        return len(open_starts) > 0 and bool(((following == first) | np.isnan(following - first)).all())
    if np.isin(np.flatnonzero(ends[:-1] & ~ends[1:]) + 1, file_starts).all():
        return False  # no episode starts inside a file
    if len(open_starts) and "steps" not in arrays:
        raw.add_note(
            f"{len(open_starts):,} files end inside an episode, which is taken to continue in the next file. "
            "If they are separate recordings, add an `episode` column or flag their last rows as `truncated`."
        )
    return True


def _is_counter(name: str, steps: np.ndarray, arrays: Mapping[str, np.ndarray]) -> bool:
    """Return whether `steps` are integers that count an episode's rows.

    A column such as `steps` or `timestep` may instead be a quantity or a duration, so it must never
    decrease within an episode, or be mostly evenly spaced once sorted.
    """
    if steps.dtype.kind == "f" and (steps % 1).any():
        return False
    if "episodes" not in arrays or normalize_key(name) == "step":
        return True
    labels = arrays["episodes"]
    if not ((steps[1:] < steps[:-1]) & (labels[1:] == labels[:-1])).any():
        return True
    order = np.lexsort([steps, labels])
    intervals = np.diff(steps[order])[labels[order][1:] == labels[order][:-1]]
    counts = np.unique(intervals[intervals > 0], return_counts=True)[1]
    return bool(2 * counts.max(initial=0) >= counts.sum())


def _is_measurement(
    name: str, values: np.ndarray, arrays: Mapping[str, np.ndarray], parser: ColumnParser, raw: RawDataset
) -> bool:
    """Return whether `values` both rise and fall within episodes that are stored in one piece, and say so."""
    if "episodes" not in arrays:
        return False
    earlier, later = _pair_successive_rows(arrays)
    rises, falls = values[later] > values[earlier], values[later] < values[earlier]
    if (later != earlier + 1).any() or not (rises.any() and falls.any()):
        return False
    raw.add_note(
        f"{name!r} decreases within an episode at {parser.format_row_location(later[falls].min())}, so it is "
        "ignored and the rows keep the table's order. To sort by it, list it under `time:` in a description."
    )
    return True


def _reject_unordered_times(
    name: str, times: np.ndarray, arrays: Mapping[str, np.ndarray], parser: ColumnParser
) -> None:
    """Raise if numbers that are only named like a time decrease, except by restarting unflagged episodes."""
    earlier, later = _pair_successive_rows(arrays)
    decreases = later[times[later] < times[earlier]]
    may_restart = not arrays.keys() & {"dones", "timeouts"}
    if len(decreases) and not (may_restart and (times[decreases] == times.min()).all()):
        raise UserError(
            f"{parser.origin}: {name!r} decreases at {parser.format_row_location(decreases.min())}, so "
            "either the rows are out of order or it is a duration or a time of day.\nTo sort by it, list it "
            "under `time:` in a description. To keep the table's order, rename it."
        )


def _undo_clock_changes(
    name: str, times: np.ndarray, arrays: Mapping[str, np.ndarray], raw: RawDataset
) -> np.ndarray:
    """Return local times in UTC if daylight saving time makes them repeat, and otherwise unchanged."""
    earlier, later = _pair_successive_rows(arrays)
    setbacks = times[earlier] - times[later]
    if not ((setbacks >= np.timedelta64(0)) & (setbacks < np.timedelta64(1, "h"))).any():
        return times
    if (utc_times := _convert_local_times(times, _get_groups(arrays))) is None:
        return times
    raw.add_repair(f"{name!r} repeats an hour where daylight saving time ends, so it was read as local time.")
    return utc_times


def _reject_stray_time(
    name: str, times: np.ndarray, arrays: Mapping[str, np.ndarray], parser: ColumnParser
) -> None:
    """Raise if a row breaks the order of an otherwise ordered table with a time that fits nowhere else."""
    earlier, later = _pair_successive_rows(arrays)
    intervals = times[later].astype(float) - times[earlier]
    if not 0 < np.count_nonzero(intervals < 0) < _MAX_DECREASE_FRACTION * len(intervals):
        return
    groups, first_decrease = _get_groups(arrays), np.argmax(intervals < 0)
    for row in (later[first_decrease], earlier[first_decrease]):
        distances = np.abs(times[groups == groups[row]].astype(float) - times[row])
        if np.partition(distances, 1)[1] > np.quantile(intervals[intervals >= 0], 0.9) * 1.5:
            raise UserError(
                f"{parser.origin}: {name!r} at {parser.format_row_location(row)} is out of order, and far "
                "from every other time in its episode. Correct it, or remove the row."
            )


def _convert_local_times(times: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Convert local times to UTC if the end of daylight saving time explains why some of them repeat.

    The evidence is exact: the IANA database has a time zone in which every time exists, and in which every
    time that does not advance is ambiguous.

    Args:
        times: [row_count] datetime64 local times, in the table's order.
        groups: [row_count] labels of the sequences in which time should advance.

    Returns:
        [row_count] datetime64 times in UTC, or None if no time repeats or no time zone explains it.
    """
    import pandas as pd

    local_times = pd.Series(times)
    is_repeated = local_times <= local_times.groupby(groups).cummax().groupby(groups).shift()
    repeated_times = local_times[is_repeated]
    if repeated_times.empty:
        return None
    first = repeated_times.iloc[0].floor("s").to_pydatetime()
    for zone in map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones())):
        if zone.utcoffset(first) == zone.utcoffset(first.replace(fold=1)):
            continue
        if repeated_times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").count():
            continue
        zoned_times = local_times.dt.tz_localize(zone, ambiguous=~is_repeated.to_numpy(), nonexistent="NaT")
        if not zoned_times.hasnans:
            return zoned_times.dt.tz_convert(None).to_numpy()
    return None


def _get_groups(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a label for each row's episode and environment."""
    labels = [arrays[role] for role in LABEL_ROLES if role in arrays]
    return combine_labels(labels) if labels else np.zeros(len(arrays["rewards"]), np.int8)


def _pair_successive_rows(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows that do not end an episode, and of the next row of that episode."""
    groups = _get_groups(arrays)
    order = np.argsort(groups, kind="stable")
    earlier, later = order[:-1], order[1:]
    is_pair = (groups[earlier] == groups[later]) & ~_mark_flagged_ends(arrays)[earlier]
    return earlier[is_pair], later[is_pair]


def _mark_flagged_ends(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    flags = [arrays[role] != 0 for role in (*FLAG_ROLES, "episode_terminals") if role in arrays]
    return reduce(np.logical_or, flags, np.zeros(len(arrays["rewards"]), bool))


def _label_files(file_starts: np.ndarray, row_count: int) -> np.ndarray:
    return file_starts.searchsorted(np.arange(row_count), "right")


def _is_contiguous(labels: np.ndarray) -> bool:
    """Return whether the rows of each label are adjacent."""
    run_labels = labels[np.append(True, labels[1:] != labels[:-1])]
    return len(run_labels) == len(np.unique(run_labels))


def _is_increasing(times: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether the rows of each group are adjacent, with strictly increasing times."""
    return bool(((times[1:] > times[:-1]) | (groups[1:] != groups[:-1])).all()) and _is_contiguous(groups)
