"""Reading of tables with one row per step: CSV, Parquet, Feather, JSON lines, their shards and DataFrames."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from antiexplore.config.parsing import read_config
from antiexplore.data.sources.raw_dataset import (
    ACTION_BOUND_KEYS,
    ACTION_TYPE_KEY,
    TIME_KEY,
    ActionType,
    MissingValues,
    RawDataset,
    normalize_key,
)
from antiexplore.data.sources.tabular_columns import ColumnParser
from antiexplore.data.sources.tabular_episodes import (
    add_row_order,
    combine_labels,
    find_worker_columns,
    label_file_episodes,
    separate_worker_episodes,
)
from antiexplore.data.sources.tabular_readers import (
    NULL_TEXTS,
    ArrowReader,
    CsvFile,
    find_table_files,
    is_table_file,
    open_table,
    report_read_errors,
)
from antiexplore.data.sources.tabular_schema import (
    LABEL_ROLES,
    VECTOR_ROLES,
    ColumnSchema,
    format_schema_warnings,
    resolve_schema,
)
from antiexplore.policy.state_encoder import Categories
from antiexplore.utils.errors import UserError
from antiexplore.utils.memory import check_dataset_fits_memory

TABLE_LAYOUT = "a table of steps"
DESCRIPTION_FORMATS = ("1", "2")  # 2 adds the preprocessing keys and reward expressions
MAX_DISCRETE_VALUES = 10  # integer actions with at most this many values are discrete by default
MAX_DISCRETE_INDICES = 100  # and so are up to this many, if they are exactly 0, 1, ..., n - 1

_NUMERIC_ROLES = (*VECTOR_ROLES, "rewards")
_STATUS_NAME = re.compile(r"bad( input| data)?|no data|i/o timeout|comm fail|#[a-z].*", re.IGNORECASE)

Description = Mapping[str, Any]
_Readers = Mapping[str, CsvFile | ArrowReader]


def read_description(path: Path) -> RawDataset:
    """Read the table that a YAML description names, with the columns that it lists."""
    description = read_config(path)
    if (version := description.pop("format", DESCRIPTION_FORMATS[0])) not in DESCRIPTION_FORMATS:
        raise UserError(f"{path} is not in description format 1 or 2. Upgrade antiexplore.")
    if not isinstance(entry := description.pop("table", None), str):
        raise UserError(f"{path} does not name its table. Add a line such as `table: plant.csv`.")
    table_path = path.parent / Path(entry).expanduser()
    if not table_path.exists():
        raise UserError(
            f"{path} describes {table_path}, which does not exist. Make `table` relative to {path}."
        )
    sources = find_table_files(table_path)
    return read_tables(sources, path.name, str(table_path), description, entry, is_format_1=version == "1")


def read_table_path(path: Path, description: Description | None = None) -> RawDataset:
    """Read a table file, or a directory of table files."""
    if not (path.is_dir() or is_table_file(path)):
        raise UserError(f"{path} is not .csv, .tsv, .parquet, .jsonl, .npz or HDF5. Save it as one of those.")
    name = path.resolve().name if path.is_dir() else path.name
    return read_tables(find_table_files(path), name, str(path), description, name)


def read_tables(
    sources: Mapping[str, Any],
    name: str,
    origin: str,
    description: Description | None = None,
    table_path: str | None = None,
    is_format_1: bool = False,
) -> RawDataset:
    """Concatenate tables, and convert their columns to arrays.

    Args:
        sources: Paths, DataFrames or Arrow tables in order, under their names in error messages.
        name: The dataset's name in score tables.
        origin: The dataset's name in error messages.
        description: The entries of a description, without `table` and `format`.
        table_path: The `table` entry for a suggested description, or None for tables in memory.
        is_format_1: Whether `description` is from a file that a reader of format 1 would open.
    """
    with report_read_errors(origin):
        readers = {label: open_table(source, label) for label, source in sources.items()}
        names = _merge_column_names(readers)
        schema = resolve_schema(
            names,
            description or {},
            origin,
            table_path,
            partial(_is_binary_column, readers, origin),
        )
        raw = RawDataset(name, origin, {}, layout=TABLE_LAYOUT, owns_arrays=True)
        worker_names = [
            name
            for name in find_worker_columns(schema)
            if all(name in reader.column_names for reader in readers.values())
        ][:1]
        parser, file_starts, segments = _read_rows(readers, schema, worker_names, raw)
        preprocessing = schema.preprocessing
        value_parser = replace(parser, missing_markers=preprocessing.missing_markers)  # for all but the clock
        categories, codes = _parse_categorical_columns(value_parser, schema, raw)
        arrays, columns = _parse_arrays(parser, value_parser, codes, schema)
        missing_values = _describe_missing_values(value_parser, segments, schema, raw)
        if isinstance(next(iter(readers.values())), CsvFile):
            # A totals row has no category, and an expression of totals is not the total of the expression.
            computed_names = [*codes, *([preprocessing.reward.label] if preprocessing.reward else [])]
            numbers = [
                column
                for role in _NUMERIC_ROLES
                if role in arrays
                for name, column in zip(columns[role], arrays[role].T, strict=True)
                if name not in computed_names
            ]
            for rows in map(slice, [0, *file_starts], [*file_starts, len(parser.table)]):
                _reject_totals_row(numbers, arrays.get("episodes"), rows, parser)
        if len(readers) > 1:
            label_file_episodes(arrays, file_starts, schema, raw, may_be_shards=table_path is not None)
        add_row_order(arrays, parser, schema, raw)
        if worker_names:
            separate_worker_episodes(arrays, worker_names[0], parser, schema, raw)
    for warning in format_schema_warnings(schema):
        raw.add_note(warning)
    # A reader of format 1 rejects every other addition of format 2, but it ignores punctuation in a name.
    is_expression = is_format_1 and preprocessing.reward and not preprocessing.reward.is_cost
    if is_expression and normalize_key(label := columns["rewards"][0]) in map(normalize_key, names):
        raw.add_note(
            f"antiexplore 0.2 would read the reward {label!r} as a column, without its operators. Add "
            "`format: 2` to the description, which that version rejects."
        )
    if len(directories := sorted({Path(label).parent.as_posix() for label in readers})) > 1:
        raw.add_note(f"joined the files of {len(directories)} subdirectories: {', '.join(directories):.200}.")
    if "episodes" in arrays:
        columns.setdefault("episodes", ("(one per table)",))
    action_type = schema.metadata.get(ACTION_TYPE_KEY) or _infer_action_type(arrays["actions"], schema, raw)
    unused_roles = [role for role in columns if role not in arrays]
    return replace(
        raw,
        arrays=arrays | {key: schema.metadata[key] for key in ACTION_BOUND_KEYS if key in schema.metadata},
        columns={role: names for role, names in columns.items() if role in arrays},
        ignored_keys=(*schema.unused_names, *schema.get_names(*unused_roles)),
        format_row_location=parser.format_row_location,
        action_type=action_type,
        categories=categories,
        history_length=preprocessing.history_length,
        missing_values=missing_values,
    )


def read_imitation_trajectories(directory: Path) -> list[dict[str, Any]]:
    """Read the Hugging Face dataset in which `imitation` stores one row per episode."""
    with report_read_errors(str(directory)):
        paths = sorted(directory.glob("*.arrow"))
        table = pa.concat_tables(pa.ipc.open_stream(path).read_all() for path in paths)
        return table.select([name for name in table.column_names if name != "infos"]).to_pylist()


def _merge_column_names(readers: _Readers) -> list[str]:
    """Return the first table's column names, followed by those that only later tables have."""
    first, *others = (reader.column_names for reader in readers.values())
    later_names = dict.fromkeys(name for names in others for name in names)
    return [*first, *(name for name in later_names if name not in first)]


def _is_binary_column(readers: _Readers, origin: str, name: str) -> bool:
    """Return whether the first table that has the column `name` holds only 0, 1 and empty cells in it."""
    reader = next(reader for reader in readers.values() if name in reader.column_names)
    table = reader.read_columns([name], [name], [])
    parser = ColumnParser(table, origin, reader.format_row_location, reader.decimal_mark)
    return bool(np.isin(np.nan_to_num(parser.parse_vectors([name])[0]), (0, 1)).all())


def _read_rows(
    readers: _Readers, schema: ColumnSchema, extra_names: list[str], raw: RawDataset
) -> tuple[ColumnParser, np.ndarray, np.ndarray]:
    """Read and concatenate the used columns and `extra_names`, without empty rows.

    Returns:
        A parser of the result, the index of the first row of each non-empty table but the first, and
        `MissingValues.segments`.
    """
    preprocessing = schema.preprocessing
    names = list(
        dict.fromkeys([*schema.get_names(*schema.columns), *preprocessing.reward_names, *extra_names])
    )
    for label, reader in readers.items():
        if missing := set(names).difference(reader.column_names):
            raise UserError(
                f"{raw.origin}: {label} lacks the column {min(missing)!r}, which other tables have."
            )
    row_count = sum(reader.count_rows() for reader in readers.values() if isinstance(reader, ArrowReader))
    check_dataset_fits_memory(raw.origin, row_count, len(names), 0)
    numeric_names = [*schema.get_names(*_NUMERIC_ROLES), *preprocessing.reward_names]
    label_names = schema.get_names(*LABEL_ROLES)
    category_names = [name for group in _group_categorical_columns(schema) for name in group]
    category_names += preprocessing.reward.text_names if preprocessing.reward else ()
    parts = [
        reader.read_columns(names, numeric_names, label_names, category_names) for reader in readers.values()
    ]
    table, starts = _concatenate_tables(parts), np.cumsum([0, *map(len, parts)])
    labels = list(readers)

    def format_row_location(row: int) -> str:
        index = starts.searchsorted(row, "right") - 1
        location = readers[labels[index]].format_row_location(int(row - starts[index]))
        return location if len(labels) == 1 else f"{location} of {labels[index]}"

    decimal_mark = "," if all(reader.decimal_mark == "," for reader in readers.values()) else "."
    parser = ColumnParser(table, raw.origin, format_row_location, decimal_mark)
    is_dropped = np.zeros(len(table), bool)
    if all(column.null_count for column in table.columns):
        is_dropped = ~reduce(pc.or_, map(pc.is_valid, table.columns)).to_numpy()
        raw.add_dropped_rows(is_dropped.sum(), "empty rows and repeated headers")
    if is_dropped.all():
        raise UserError(f"{raw.origin} has a header but no rows. Add one row per step.")
    segments = np.zeros(0, int)
    if preprocessing.missing_markers is not None:
        is_unlabeled = _mark_unlabeled_rows(parser, is_dropped, schema, raw)
        # A step that was not recorded still has its time. Without a clock, an empty row may be such a step.
        is_gap = is_unlabeled if schema.get_names("steps", TIME_KEY) else is_unlabeled | is_dropped
        is_dropped = is_dropped | is_unlabeled
        segments = is_gap.cumsum()[~is_dropped]
    if is_dropped.any():
        kept_rows = np.flatnonzero(~is_dropped)
        parser = replace(
            parser,
            table=table.take(kept_rows),
            format_row_location=lambda row: format_row_location(kept_rows[row]),
        )
        return parser, np.unique(kept_rows.searchsorted(starts))[1:-1], segments
    return parser, np.unique(starts)[1:-1], segments


def _mark_unlabeled_rows(
    parser: ColumnParser, is_empty: np.ndarray, schema: ColumnSchema, raw: RawDataset
) -> np.ndarray:
    """Mark and report the non-empty rows whose episode or environment label is missing."""
    parser = replace(parser, missing_markers=schema.preprocessing.missing_markers)
    is_unlabeled = np.zeros(len(is_empty), bool)
    for name in schema.get_names(*LABEL_ROLES):
        is_unlabeled |= (is_missing := parser.mark_missing_labels(name) & ~is_empty)
        if (is_unlabeled | is_empty).all():
            raise UserError(f"{raw.origin}: {name!r} is missing in every row. Fill it in, or do not list it.")
        if is_missing.any():
            raw.add_note(
                f"{name!r} is missing in {is_missing.sum():,} rows, first at "
                f"{parser.format_row_location(int(is_missing.argmax()))}. Within an episode they are gaps. "
                "Between episodes they belong to neither, so label any that are a first or last step."
            )
    raw.add_dropped_rows(is_unlabeled.sum(), "rows without an episode or environment label")
    return is_unlabeled


def _concatenate_tables(parts: list[pa.Table]) -> pa.Table:
    """Concatenate tables. A column becomes text if it is text or boolean in only some of them."""
    for index, name in enumerate(parts[0].column_names):
        types = {part[name].type for part in parts}
        if len(types) > 1 and types & {pa.string(), pa.large_string(), pa.bool_()}:
            parts = [part.set_column(index, name, part[name].cast(pa.large_string())) for part in parts]
    return pa.concat_tables(parts, promote_options="permissive")


def _group_categorical_columns(schema: ColumnSchema) -> list[list[str]]:
    """Return each categorical action, and each categorical observation with its next observation, if any."""
    observations, next_names = schema.columns["observations"], schema.get_names("next_observations")
    groups = [[name, *next_names[index : index + 1]] for index, name in enumerate(observations)]
    groups += [[name] for name in schema.columns["actions"]]
    return [group for group in groups if set(group) & set(schema.preprocessing.categorical_names)]


def _parse_categorical_columns(
    parser: ColumnParser, schema: ColumnSchema, raw: RawDataset
) -> tuple[dict[str, Categories], dict[str, np.ndarray]]:
    """Return the categories of each categorical observation or action, and the codes of all their columns."""
    categories, codes = {}, dict[str, np.ndarray]()
    for names in _group_categorical_columns(schema):
        found, group_codes = parser.parse_categories(names)
        if names[0] in schema.columns["actions"] and (found.codes % 1).any():
            # Discrete actions are integers, so other numbers are replaced by their positions.
            group_codes = [
                np.where(np.isnan(x), np.nan, found.codes.searchsorted(x) + 1) for x in group_codes
            ]
        categories[names[0]] = found
        codes |= dict(zip(names, group_codes, strict=True))
        if cells := parser.merged_spellings.get(names[0]):
            raw.add_repair(f"equal numbers in {names[0]!r}, such as {' and '.join(cells)}, are one category.")
        if suspects := [name for name in found.names if name in NULL_TEXTS or _STATUS_NAME.fullmatch(name)]:
            raw.add_note(
                f"{suspects[0]!r} is read as a category of {names[0]!r}. If it stands for a missing value, "
                "list it under `missing_markers` in a description."
            )
    return categories, codes


def _describe_missing_values(
    parser: ColumnParser, segments: np.ndarray, schema: ColumnSchema, raw: RawDataset
) -> MissingValues | None:
    """Report the markers that `parser` has found. Return None if missing values are an error."""
    if parser.missing_markers is None:
        return None
    flag_roles = [
        role for role in schema.columns if role not in (*_NUMERIC_ROLES, *LABEL_ROLES, "steps", TIME_KEY)
    ]
    flags = map(parser.mark_missing_flags, schema.get_names(*flag_roles))
    has_unknown_flag = reduce(np.logical_or, flags, np.zeros(len(parser.table), bool))
    if parser.found_markers:
        raw.add_repair(f"read {', '.join(map(repr, sorted(parser.found_markers))):.300} as missing values.")
    return MissingValues(parser.numeric_markers, has_unknown_flag, segments)


def _parse_arrays(
    parser: ColumnParser, value_parser: ColumnParser, codes: Mapping[str, np.ndarray], schema: ColumnSchema
) -> tuple[dict[str, np.ndarray], dict[str, tuple[str, ...]]]:
    """Return the array of each role except the time, and the names of each array's columns.

    Args:
        parser: Parses labels and steps.
        value_parser: Parses the other columns, in which it recognizes the markers of missing values.
        codes: The values that replace those of the categorical columns.
        schema: The table's columns.
    """
    arrays, columns = {}, dict(schema.columns)
    table, empty_column = parser.table, pa.nulls(len(parser.table))
    cells = {
        name: empty_column if name in codes else table[name] for name in schema.get_names(*_NUMERIC_ROLES)
    }
    vector_parser = replace(value_parser, table=pa.table(cells))
    if reward := schema.preprocessing.reward:
        arrays["rewards"], columns["rewards"] = reward.evaluate(value_parser)[:, None], (reward.label,)
    for role, names in schema.columns.items():
        if role in _NUMERIC_ROLES:
            arrays[role], columns[role] = vector_parser.parse_vectors(names)
            for name in codes.keys() & names:
                arrays[role][:, columns[role].index(name)] = codes[name]
        elif role in LABEL_ROLES:
            arrays[role] = combine_labels([parser.parse_labels(name) for name in names])
        elif role == "steps":
            arrays[role] = parser.parse_steps(names[0])
        elif role == "masks" and role in schema.described_roles:  # a discount may be 0.99, or empty
            arrays[role] = value_parser.parse_flags(names[0], default=1) != 0
        elif role != TIME_KEY:
            arrays[role] = value_parser.parse_flags(names[0])
    return arrays, columns


def _reject_totals_row(
    numbers: Sequence[np.ndarray], episodes: np.ndarray | None, rows: slice, parser: ColumnParser
) -> None:
    """Raise if the last of `rows` holds the sum of every column above it, or the mean of every column."""
    last = rows.stop - 1
    if last - rows.start < 3 or (episodes is not None and episodes[last] == episodes[last - 1]):
        return
    columns = [column[rows] for column in numbers if not np.isnan(column[last])]

    def is_sum(column: np.ndarray) -> bool:
        return bool(np.isclose(column[-1], np.nansum(column[:-1], dtype=float), rtol=1e-3, atol=1e-3))

    def is_mean(column: np.ndarray) -> bool:  # a tolerance relative to the value would match a steady plant
        tolerance = 1e-2 * np.nanstd(column[:-1], dtype=float) + 1e-7 * abs(column[-1])
        return bool(abs(column[-1] - np.nanmean(column[:-1], dtype=float)) <= tolerance)

    with np.errstate(invalid="ignore"):
        is_summary = all(map(is_sum, columns)) or all(map(is_mean, columns))
    # Constant and all-zero columns match trivially, so at least two others must have a new value.
    if is_summary and sum(abs(column[-1]) > 1e-3 and column[-1] not in column[:-1] for column in columns) > 1:
        raise UserError(
            f"{parser.origin}: {parser.format_row_location(last)} holds the totals or means of the rows "
            "above. Remove it."
        )


def _infer_action_type(actions: np.ndarray, schema: ColumnSchema, raw: RawDataset) -> ActionType:
    """Infer the action type from the values, since a table does not distinguish 1 from 1.0."""
    if schema.columns["actions"][0] in schema.preprocessing.categorical_names:
        return "discrete"
    if schema.metadata.keys() & set(ACTION_BOUND_KEYS):
        return "continuous"
    with np.errstate(invalid="ignore"):
        if any((rows % 1 > 0).any() for rows in (actions[:1000], actions)):  # false for empty cells
            return "continuous"
    values = np.unique(actions[np.isfinite(actions)])
    if len(values) <= MAX_DISCRETE_VALUES:
        return "discrete"
    are_indices = actions.shape[1] == 1 and len(values) <= MAX_DISCRETE_INDICES
    are_indices = are_indices and np.array_equal(values, np.arange(len(values)))
    action_type: ActionType = "discrete" if are_indices else "continuous"
    raw.add_note(
        f"the actions are {len(values):,} distinct integers, and are read as {action_type} unless an "
        "environment says otherwise. To choose, set `action_type: discrete` or `continuous` in a description."
    )
    return action_type
