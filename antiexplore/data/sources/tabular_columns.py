"""Conversion of a table's columns to NumPy arrays of numbers, flags, labels, categories and timestamps."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from antiexplore.data.sources.raw_dataset import get_natural_sort_key
from antiexplore.data.sources.tabular_readers import NULL_TEXTS
from antiexplore.policy.state_encoder import MAX_CATEGORIES, Categories, is_number, normalize_category
from antiexplore.utils.errors import UserError

_BLOCK_ROWS = 1 << 14  # a block of the output stays in the CPU cache while each column is written into it
_NUMBER_PATTERN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_STATUS_CODE_PATTERN = r"^\[-?\d+\] *[A-Za-z]"  # `[-11059] No Good Data`
_STATUS_PATTERN = (
    rf"^\PN*$|^#[A-Z]|{_STATUS_CODE_PATTERN}"  # no mistyped number, like `Bad Input` or `#DIV/0!`
)
_BOOLEAN_WORDS = {"1": ("true", "yes", "t", "y"), "0": ("false", "no", "f", "n")}
_UTC_OFFSET = re.compile(r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$")
_SPREADSHEET_TIME_FORMATS = [
    date + year + time
    for date in ("%d/%m/", "%m/%d/", "%d.%m.", "%d-%m-", "%m-%d-", "%d-%b-", "%d %b ")
    for year in ("%Y", "%y")
    for time in ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
]


@dataclass(frozen=True)
class ColumnParser:
    """Converts columns, and names the column and the line of the first invalid cell.

    Attributes:
        table: The columns, with the types that pyarrow read or inferred.
        origin: The table's name in error messages.
        format_row_location: Maps a row index to its location in the source, such as "line 7".
        decimal_mark: The decimal mark of numbers that are still text.
        missing_markers: The cells that stand for a missing value, or None if missing values are an error.
            With any tuple, so does a status text in a numeric column.
        found_markers: Receives the texts that were read as missing values.
        merged_spellings: Receives, for each categorical column, two cells that were read as one category.
    """

    table: pa.Table
    origin: str
    format_row_location: Callable[[int], str]
    decimal_mark: str = "."
    missing_markers: tuple[str, ...] | None = None
    found_markers: set[str] = field(default_factory=set)
    merged_spellings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def numeric_markers(self) -> tuple[float, ...]:
        """The markers that are numbers, which match by value."""
        return tuple(float(marker) for marker in self.missing_markers or () if is_number(marker))

    def parse_vectors(self, names: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
        """Join scalar and list-valued columns.

        Returns:
            A [row_count, size] float32 array with NaN in empty cells, and the name of each of its columns.
        """
        matrices = {name: self._parse_lists(name) for name in names if self._has_lists(name)}
        sizes = {name: matrices[name].shape[1] if name in matrices else 1 for name in names}
        offsets = dict(zip(names, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
        values = np.empty((len(self.table), sum(sizes.values())), np.float32)
        scalars = pa.table({name: self._parse_numbers(name) for name in names if name not in matrices})
        with np.errstate(over="ignore"):  # values beyond float32 become infinite, and fail validation
            start = 0
            for batch in scalars.to_batches(_BLOCK_ROWS):
                block = values[start : start + len(batch)]
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    block[:, offsets[name]] = column.to_numpy(zero_copy_only=False)
                start += len(batch)
            for name, matrix in matrices.items():
                values[:, offsets[name] : offsets[name] + sizes[name]] = matrix
        return values, tuple(
            f"{name}[{index}]" if name in matrices else name for name in names for index in range(sizes[name])
        )

    def parse_floats(self, name: str) -> np.ndarray:
        """Return a column as float64, with NaN in empty cells."""
        return self._parse_numbers(name).to_numpy().astype(float, copy=False)

    def parse_categories(self, names: Sequence[str]) -> tuple[Categories, list[np.ndarray]]:
        """Return the sorted categories that the columns share, and each column's codes, NaN if missing.

        Cells that are the same number are one category. `NA` and the like are categories too, unless all
        the others are numbers.
        """
        columns = [self._get_category_text(name) for name in names]
        cells = pc.unique(
            pa.chunked_array([x for column in columns for x in column.chunks], pa.large_string())
        )
        spellings: dict[str, list[str]] = {}
        # Cells beyond this bound are not compared, and there are then too many categories in any case.
        for cell in cells.drop_null()[: 100 * MAX_CATEGORIES].to_pylist():
            spellings.setdefault(normalize_category(cell), []).append(cell)
        missing_keys = spellings.keys() & set(map(normalize_category, self.missing_markers or ()))
        if all(is_number(key) or key in (*NULL_TEXTS, *missing_keys) for key in spellings):
            missing_keys |= spellings.keys() & set(NULL_TEXTS)
        self.found_markers.update(missing_keys.difference(NULL_TEXTS))
        keys = sorted(spellings.keys() - missing_keys, key=_get_category_sort_key)
        if len(keys) > MAX_CATEGORIES or len(cells) > 100 * MAX_CATEGORIES:
            raise UserError(
                f"{self.origin}: {names[0]!r} has {len(cells.drop_null()):,} distinct values, and the limit "
                f"for a categorical column is {MAX_CATEGORIES}. Merge rare ones, or read it as a number."
            )
        if merged := next((spellings[key] for key in keys if len(spellings[key]) > 1), None):
            self.merged_spellings[names[0]] = merged[:2]
        if (categories := Categories.from_names(keys)).is_text:
            categories = Categories(tuple(min(sorted(spellings[key]), key=len) for key in keys), is_text=True)
        codes = {
            cell: code for key, code in zip(keys, categories.codes, strict=True) for cell in spellings[key]
        }
        known_cells, known_codes = pa.array(codes, pa.large_string()), pa.array(codes.values(), pa.float32())
        return categories, [pc.take(known_codes, pc.index_in(x, known_cells)).to_numpy() for x in columns]

    def mark_missing_labels(self, name: str) -> np.ndarray:
        """Return [row_count] bool, true where a label is empty or one of `missing_markers`."""
        text = self._get_category_text(name)
        markers = pa.array(self.missing_markers or (), text.type)
        return pc.or_(pc.is_null(text), pc.is_in(text, markers)).to_numpy()

    def mark_missing_flags(self, name: str) -> np.ndarray:
        """Return [row_count] bool, true where a flag is a marker. An empty flag is not missing, but false."""
        cells = self.table[name] if _is_numeric(self.table[name]) else self._get_text(name)
        return pc.and_(pc.is_null(self._parse_numbers(name)), pc.is_valid(cells)).to_numpy()

    def parse_flags(self, name: str, default: int = 0) -> np.ndarray:
        """Return a column as numbers, with `default` in empty cells."""
        return self._parse_numbers(name).fill_null(default).to_numpy()

    def parse_labels(self, name: str) -> np.ndarray:
        """Return numbers that are equal where the cells are equal, and that sort as the cells do."""
        column = self._require_values(name, self.table[name])
        if _is_numeric(column):
            return column.to_numpy()
        text = self._require_values(name, self._get_text(name))
        labels = pa.array(sorted(pc.unique(text).to_pylist(), key=get_natural_sort_key), text.type)
        return pc.index_in(text, labels).to_numpy()

    def parse_optional_labels(self, name: str) -> np.ndarray:
        """Return integers that are equal where the cells are equal. Empty cells share one label."""
        column = self.table[name] if _is_numeric(self.table[name]) else self._get_text(name)
        return pc.index_in(column, pc.unique(column)).to_numpy()

    def parse_steps(self, name: str) -> np.ndarray:
        """Return a column of numbers, dates or durations as numbers. No cell may be empty."""
        column = self.table[name]
        if pa.types.is_temporal(column.type) and not pa.types.is_time(column.type):
            return self._require_values(name, column).to_numpy().view(np.int64)
        return self._require_values(name, self._parse_numbers(name)).to_numpy()

    def parse_times(self, name: str) -> tuple[np.ndarray, bool] | None:
        """Parse a column of dates and times, or of numbers.

        Returns:
            datetime64 values or numbers, and whether they are local times with no UTC offset. None if no
            cell holds a date or a number.
        """
        column = self.table[name]
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            is_local = pa.types.is_timestamp(column.type) and column.type.tz is None
            return self._require_values(name, column).to_numpy(), is_local
        if pa.types.is_time(column.type) or column.null_count == len(column):
            return None
        if pa.types.is_duration(column.type):
            column = column.cast(pa.int64())
        if _is_numeric(column):
            return column.to_numpy(), False
        are_numbers = pc.match_substring_regex(self._normalize_numbers(name), _NUMBER_PATTERN)
        if pc.mean(are_numbers).as_py() > 0.5:
            return self._parse_numbers(name).to_numpy(), False
        return self._parse_date_text(name)

    def _parse_date_text(self, name: str) -> tuple[np.ndarray, bool] | None:
        """Parse ISO 8601 or a spreadsheet's date format. Every cell must have the same format."""
        import pandas as pd

        text = pc.replace_substring(self._get_text(name), " UTC", "Z").to_pandas()
        samples = text.dropna().iloc[:: len(text) // 3 + 1].tolist()
        formats = ["ISO8601", *(form for form in _SPREADSHEET_TIME_FORMATS if _matches_any(form, samples))]
        readings = [pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in formats]
        best = max(readings, key=lambda times: times.count())
        if not best.count():
            return None
        self._require_values(name, self._get_text(name))
        if best.hasnans:
            row = int(best.isna().argmax())
            raise self._make_cell_error(name, row, "a date and time. Write it like the other rows.")
        if any(not times.hasnans and not times.diff().equals(best.diff()) for times in readings):
            raise UserError(
                f"{self.origin}: in the dates of {name!r}, such as {samples[-1]!r}, either the day or the "
                "month may come first. Write them as 2025-01-31 14:00:00."
            )
        return best.dt.tz_localize(None).to_numpy(), not _UTC_OFFSET.search(samples[0])

    def _parse_numbers(self, name: str) -> pa.ChunkedArray:
        """Return a column as numbers, with null in empty cells and in place of `missing_markers`."""
        numbers = self._convert_to_numbers(name)
        if not self.numeric_markers:
            return numbers
        # The comparison is in float32, as it is in a saved policy.
        markers = pa.array(self.numeric_markers, pa.float32())
        return pc.if_else(pc.is_in(numbers.cast(pa.float32(), safe=False), markers), None, numbers)

    def _convert_to_numbers(self, name: str) -> pa.ChunkedArray:
        column = self.table[name]
        if _is_numeric(column):
            return column
        if self._has_lists(name) and (matrix := self._parse_lists(name)).shape[1] == 1:
            return pa.chunked_array([matrix[:, 0]])
        if pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
            return column.cast(pa.int8())
        text = self._normalize_numbers(name)
        is_invalid = pc.invert(pc.match_substring_regex(text, _NUMBER_PATTERN)).fill_null(False)
        if pc.any(is_invalid).as_py():
            self._check_markers(name, np.flatnonzero(is_invalid.to_numpy()))
            text = pc.if_else(is_invalid, None, text)
        return text.cast(pa.float64())

    def _check_markers(self, name: str, rows: np.ndarray) -> None:
        """Raise unless the cells at `rows`, which are not numbers, stand for missing values."""
        cells = pc.utf8_trim_whitespace(self.table[name].take(rows).cast(pa.large_string()))
        is_listed = pc.is_in(cells, pa.array(self.missing_markers or (), cells.type)).to_numpy()
        is_status = pc.match_substring_regex(cells, _STATUS_PATTERN).to_numpy() & ~is_listed
        is_mostly_text = 2 * is_status.sum() > len(self.table) - self.table[name].null_count
        is_marker = is_listed | (is_status & (self.missing_markers is not None and not is_mostly_text))
        if not is_marker.all():
            index = int(is_marker.argmin())
            remedy = f"Write plain numbers such as -1234{self.decimal_mark}5."
            if is_status[index] and is_mostly_text:
                remedy += (
                    "\nIn a description, list a column of text as `categorical`, or its `missing_markers`."
                )
            elif is_status[index]:
                remedy += "\nIf it marks a missing value, put `missing_values: gap` in a description."
            raise self._make_cell_error(name, int(rows[index]), f"a number. {remedy}")
        self.found_markers.update(pc.unique(cells).to_pylist())

    def _normalize_numbers(self, name: str) -> pa.ChunkedArray:
        """Return a column's text with ASCII minus signs, decimal points, and digits for booleans."""
        text = pc.replace_substring(pc.utf8_lower(self._get_text(name)), "−", "-")
        if self.decimal_mark == ",":  # a point may then separate thousands, and must not parse
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        for digit, words in _BOOLEAN_WORDS.items():
            if pc.any(is_word := pc.is_in(text, pa.array(words, text.type))).as_py():
                text = pc.if_else(is_word, digit, text)
        return text

    def _has_lists(self, name: str) -> bool:
        """Return whether the cells are vectors, which CSV files hold as text such as `[0.5 1.2]`."""
        column = self.table[name]
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            cells = column[:_BLOCK_ROWS].drop_null()[:2].to_pylist()
            return any(cell.startswith("[") and not re.match(_STATUS_CODE_PATTERN, cell) for cell in cells)
        return pa.types.is_nested(column.type) and not pa.types.is_struct(column.type)

    def _parse_lists(self, name: str) -> np.ndarray:
        """Return a column of vectors as [row_count, size], with NaN in the rows of empty cells."""
        column = self.table[name]
        if not pa.types.is_nested(column.type):
            column = pc.split_pattern_regex(pc.utf8_trim(self._get_text(name), "[]() \n"), r"[\s,]+")
        rows = np.flatnonzero(pc.is_valid(column).to_numpy())
        lengths = pc.list_value_length(column).drop_null().to_numpy()
        if len(mismatches := np.flatnonzero(lengths != lengths[:1])):
            raise UserError(
                f"{self.origin}: {name!r} has {lengths[mismatches[0]]} values at "
                f"{self.format_row_location(rows[mismatches[0]])}, but {lengths[0]} in the rows above. "
                "Give every row the same number of values."
            )
        elements = pc.list_flatten(column, recursive=True)
        size = len(elements) // max(len(rows), 1)
        if len(rows) and not size:
            raise UserError(
                f"{self.origin}: every cell of {name!r} is an empty list. Fill it in, or remove it."
            )
        element_parser = replace(
            self,
            table=pa.table({name: elements}),
            format_row_location=lambda index: self.format_row_location(rows[index // size]),
            decimal_mark=".",
        )
        values = np.full((len(column), size), np.nan)
        values[rows] = element_parser._parse_numbers(name).to_numpy().reshape(len(rows), size)
        return values

    def _get_text(self, name: str) -> pa.ChunkedArray:
        """Return a column as trimmed text, with null in empty cells."""
        try:
            text = pc.utf8_trim_whitespace(self.table[name].cast(pa.large_string()))
        except pa.ArrowException:
            raise UserError(
                f"{self.origin}: {name!r} has the type {self.table[name].type}, which is neither numbers nor "
                "UTF-8 text. Put each number in a column of its own."
            ) from None
        return pc.if_else(pc.equal(text, ""), None, text)

    def _get_category_text(self, name: str) -> pa.ChunkedArray:
        """Return a column as trimmed text with decimal points, and with null in empty cells and for NaN."""
        text = pc.if_else(self.table[name].is_null(nan_is_null=True), None, self._get_text(name))
        if self.decimal_mark == ",":
            text = pc.replace_substring_regex(text, r"^([-+]?\d+),(\d+)$", r"\1.\2")
        return text

    def _require_values(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if column.null_count or (pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py()):
            location = self.format_row_location(pc.index(column.is_null(nan_is_null=True), True).as_py())
            raise UserError(
                f"{self.origin}: {name!r} is empty at {location} (NA counts as empty). Fill it in."
            )
        return column

    def _make_cell_error(self, name: str, row: int, expected: str) -> UserError:
        cell = self._get_text(name)[row].as_py()[:40]
        return UserError(
            f"{self.origin}: {name!r} is {cell!r} at {self.format_row_location(row)}, which is not {expected}"
        )


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _get_category_sort_key(key: str) -> tuple[float, list[str | int], str]:
    return float(key) if is_number(key) else np.inf, get_natural_sort_key(key), key


def _matches_any(time_format: str, cells: Sequence[str]) -> bool:
    for cell in cells:
        with suppress(ValueError):
            return bool(datetime.strptime(cell, time_format))
    return False
