"""Readers that turn table files and DataFrames into Arrow tables. `CsvFile` also reads quoted scores."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from pyarrow import dataset as arrow_dataset
from pyarrow import json as arrow_json

from antiexplore.data.sources.raw_dataset import get_natural_sort_key
from antiexplore.utils.errors import UserError, format_exception_summary

NULL_TEXTS = tuple(arrow_csv.ConvertOptions().null_values)  # the empty string, NA, NaN, NULL and the like

_CSV_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_FEATHER_SUFFIXES = (".arrow", ".feather")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (*_CSV_SUFFIXES, *_PARQUET_SUFFIXES, *_FEATHER_SUFFIXES)
_ARROW_SUFFIXES = (*_PARQUET_SUFFIXES, *_FEATHER_SUFFIXES, *_JSON_SUFFIXES)

_DELIMITERS = ",;\t|"
_SAMPLE_BYTES = 1 << 20
_SAMPLE_LINES = 2000
_MAX_TITLE_LINES = 30
_NAME = re.compile(r"\W*[^\W\d]")
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


class CsvFile:
    """A delimited UTF-8 file, optionally compressed, with a header that may follow some title lines.

    Attributes:
        path: The file's path.
        delimiter: The cell delimiter: a comma, a semicolon, a tab or a vertical bar.
        column_names: The header's cells, with whitespace collapsed.
        decimal_mark: A point or a comma. `read_columns` sets it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.decimal_mark = "."
        lines = self._read_sample_lines()
        # The header is the first line with the highest number of cells that start with a letter.
        self._title_line_count, self.delimiter = max(
            (
                (index, delimiter)
                for index in range(len(lines))[:_MAX_TITLE_LINES]
                for delimiter in _DELIMITERS
            ),
            key=lambda candidate: self._count_names(lines[candidate[0]], candidate[1]),
        )
        (self._header_end_line, header), *rows = self._parse(
            iter(lines[self._title_line_count :]), self.delimiter, self._title_line_count
        )
        self.column_names = [" ".join(name.split()) for name in header]
        self._sample_rows = [cells for _, cells in rows]
        self._has_multiline_cells = any("\n" in cell for cells in self._sample_rows for cell in cells)
        self._has_skipped_lines = False

    def read_columns(
        self,
        names: Sequence[str],
        numeric_names: Collection[str],
        label_names: Collection[str],
        category_names: Collection[str] = (),
    ) -> pa.Table:
        """Read some columns with pyarrow. Empty lines and repeated headers become rows of nulls.

        Args:
            names: The columns to read.
            numeric_names: The columns from which the decimal mark is detected.
            label_names: Columns that stay text unless they are plain integers, so that 07 differs from 7.
            category_names: Columns that stay text, and in which only an empty cell is null, and not `NA`.
        """
        if not any(self._sample_rows):
            return pa.table({name: pa.nulls(0) for name in names})
        self.decimal_mark = self._detect_decimal_mark(numeric_names)
        text_names = [
            name
            for name in label_names
            if not all(re.fullmatch(r"0|-?[1-9]\d{0,17}|", cell) for cell in self._get_sample_cells(name))
        ]

        def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
            self._has_skipped_lines = True
            return "skip" if _is_blank_or_comment(row.text) else "error"

        try:
            table = arrow_csv.read_csv(
                self.path,
                arrow_csv.ReadOptions(column_names=self.column_names, skip_rows=self._header_end_line),
                arrow_csv.ParseOptions(
                    delimiter=self.delimiter,
                    ignore_empty_lines=False,  # keeps row indices aligned with line numbers
                    newlines_in_values=self._has_multiline_cells,
                    invalid_row_handler=handle_invalid_row,
                ),
                arrow_csv.ConvertOptions(
                    include_columns=names,
                    decimal_point=self.decimal_mark,
                    column_types=dict.fromkeys([*text_names, *category_names], pa.string()),
                    strings_can_be_null=not category_names,
                ),
            )
        except pa.ArrowInvalid:
            # pyarrow's multithreaded parser reports no line numbers.
            for line_number, cells in self._iterate_rows():
                if cells and len(cells) != len(self.column_names):
                    raise self._make_cell_count_error(line_number, cells) from None
            raise
        for index, name in enumerate(names if category_names else ()):
            if pa.types.is_string(table[name].type):
                is_null = pc.is_in(table[name], pa.array([""] if name in category_names else NULL_TEXTS))
                table = table.set_column(index, name, pc.if_else(is_null, None, table[name]))
        if not all(map(pa.types.is_string, table.schema.types)):
            return table
        # Concatenated files repeat the header, which makes every column text.
        is_header = reduce(
            pc.and_kleene, (pc.equal(pc.utf8_trim_whitespace(table[name]), name) for name in names)
        )
        return pa.table({name: pc.if_else(is_header.fill_null(False), None, table[name]) for name in names})

    def read_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and its cells as text, padded to the width of the header.

        Whitespace is collapsed. Empty rows and repetitions of the header are skipped.
        """
        width = len(self.column_names)
        for line_number, raw_cells in self._iterate_rows():
            cells = [" ".join(cell.split()) for cell in raw_cells]
            if any(cells[width:]):
                raise self._make_cell_count_error(line_number, cells)
            if any(cells) and cells != self.column_names:
                yield line_number, (cells + [""] * width)[:width]

    def format_row_location(self, row_index: int) -> str:
        """Return the line number, as "line 7", of a row in the result of `read_columns`."""
        line_number = self._header_end_line + 1 + row_index
        if self._has_skipped_lines or self._has_multiline_cells:
            line_number, _ = next(islice(self._iterate_rows(), row_index, None), (line_number, None))
        return f"line {line_number}"

    def _read_sample_lines(self) -> list[str]:
        with pa.input_stream(self.path) as file:  # decompresses according to the suffix
            sample = file.read(_SAMPLE_BYTES)
        if len(sample) == _SAMPLE_BYTES:
            sample = sample[: max(map(sample.rfind, b"\r\n"))]
        try:
            text = sample.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{self.path} is not encoded in UTF-8. Save it as 'CSV UTF-8'.") from None
        if not text.strip():
            raise UserError(f"{self.path} is empty. Add a header and rows.")
        return io.StringIO(text, newline=None).readlines()[:_SAMPLE_LINES]

    def _iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each row below the header that pyarrow does not skip."""
        with io.TextIOWrapper(pa.input_stream(self.path), encoding="utf-8-sig") as file:
            lines = islice(file, self._header_end_line, None)
            for line_number, cells in self._parse(lines, self.delimiter, self._header_end_line):
                if len(cells) in (0, len(self.column_names)) or not _is_blank_or_comment("".join(cells)):
                    yield line_number, cells

    def _parse(
        self, lines: Iterator[str], delimiter: str, line_offset: int = 0
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the number of each row's last line, and its cells."""
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield line_offset + reader.line_num, cells
        except (csv.Error, UnicodeDecodeError) as error:
            raise UserError(f"{self.path} is not valid CSV ({error}). Save it as 'CSV UTF-8'.") from None

    def _count_names(self, line: str, delimiter: str) -> int:
        _, cells = next(self._parse(iter([line]), delimiter))
        return sum(bool(_NAME.match(cell)) for cell in cells)

    def _get_sample_cells(self, name: str) -> list[str]:
        index = self.column_names.index(name)
        return [cells[index].strip() for cells in self._sample_rows if len(cells) > index]

    def _detect_decimal_mark(self, names: Collection[str]) -> str:
        cells = [cell for name in names for cell in self._get_sample_cells(name)]
        with_comma, with_point = (
            [cell for cell in cells if mark in cell and _NUMBER.fullmatch(cell)] for mark in ",."
        )
        if len(with_comma) <= len(with_point):
            return "."
        if all(map(_THOUSANDS_OR_DECIMAL.fullmatch, with_comma)):
            raise UserError(
                f"{self.path}: in numbers such as {with_comma[0]}, the comma may separate decimals or "
                "thousands. Save the table with decimal points and without a thousands separator."
            )
        return ","

    def _make_cell_count_error(self, line_number: int, cells: Sequence[str]) -> UserError:
        width = len(self.column_names)
        return UserError(
            f"{self.path}: line {line_number} has {'more' if len(cells) > width else 'fewer'} cells than the "
            f"header ({len(cells)}, not {width}). Correct or remove it, and quote cells that contain the "
            f"separator {self.delimiter!r}."
        )


class ArrowReader:
    """Parquet (also partitioned), Feather, JSON lines or a table in memory, with `CsvFile`'s interface."""

    decimal_mark = "."

    def __init__(self, source: Any) -> None:
        self._first_line = 0
        if hasattr(source, "iloc"):
            index_names = [name for name in source.index.names if name is not None and name not in source]
            self._source = source.reset_index(index_names) if index_names else source
            self.column_names = [_flatten_column_name(name) for name in self._source.columns]
            return
        if not isinstance(source, Path):
            self._source = pa.table(source)
        elif source.is_dir():
            paths = [str(path) for path in _list_files(source, "**/*", _PARQUET_SUFFIXES)]
            self._source = arrow_dataset.dataset(paths, partitioning="hive", partition_base_dir=str(source))
        elif _get_suffix(source) in _JSON_SUFFIXES:
            self._source, self._first_line = arrow_json.read_json(pa.input_stream(source)), 1
        else:
            is_feather = _get_suffix(source) in _FEATHER_SUFFIXES
            self._source = arrow_dataset.dataset(source, format="feather" if is_feather else "parquet")
        self.column_names = self._source.schema.names

    def count_rows(self) -> int:
        source = self._source
        return source.count_rows() if isinstance(source, arrow_dataset.Dataset) else len(source)

    def read_columns(self, names: Sequence[str], *_: Collection[str]) -> pa.Table:
        if isinstance(self._source, arrow_dataset.Dataset):
            return _unwrap_extension_types(self._source.to_table(list(names)))
        if isinstance(self._source, pa.Table):
            return _unwrap_extension_types(self._source.select(names))
        return pa.table(
            {name: _convert_series(self._source.iloc[:, self.column_names.index(name)]) for name in names}
        )

    def format_row_location(self, row_index: int) -> str:
        return f"{'line' if self._first_line else 'row'} {self._first_line + row_index}"


def is_table_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a table format."""
    return _get_suffix(path) in (*_CSV_SUFFIXES, *_ARROW_SUFFIXES, ".txt")


def find_table_files(path: Path) -> dict[str, Path]:
    """Return the tables that a path stands for, under their names in error messages."""
    if not path.is_dir() or _list_files(path, "*=*/**/*", _PARQUET_SUFFIXES):  # Hive partitions are one table
        return {path.name: path}
    directory = path / "data" if (path / "meta" / "info.json").exists() else path  # LeRobot
    paths = (
        _list_files(directory, "*", _TABLE_SUFFIXES)
        or _list_files(directory, "**/*", _PARQUET_SUFFIXES)
        or _list_files(directory, "*", _JSON_SUFFIXES)
    )
    if not paths:
        raise UserError(
            f"{path} contains no dataset. Name a file, or a directory of CSV, Parquet, JSON-lines, .npz or "
            "HDF5 files."
        )
    if len(suffixes := sorted(set(map(_get_suffix, paths)))) > 1:
        raise UserError(f"{path} contains {' and '.join(suffixes)} files. Keep one format in the directory.")
    return {os.path.relpath(file, path): file for file in paths}


@contextmanager
def report_read_errors(origin: str) -> Iterator[None]:
    """Convert pyarrow's and the file system's errors to `UserError`."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        hint = (
            "JSON must have one object per step on each line." if "JSON" in str(error) else "Save it again."
        )
        raise UserError(
            f"{origin} is not a readable table ({format_exception_summary(error)}).\n{hint}"
        ) from None


def open_table(source: Any, label: str) -> CsvFile | ArrowReader:
    """Return a reader for a path or for a table in memory, which `label` names in error messages."""
    is_path = isinstance(source, Path)
    with report_read_errors(str(source) if is_path else label):
        if not is_path or source.is_dir() or _get_suffix(source) in _ARROW_SUFFIXES:
            return ArrowReader(source)
        if _get_suffix(source) in (".xlsx", ".xlsm", ".xls", ".ods"):
            raise UserError(f"{source} is a workbook. Save its sheet of steps as 'CSV UTF-8'.")
        return CsvFile(source)


def parse_number(text: str, delimiter: str) -> float:
    """Parse a single cell, which may have a decimal comma or a Unicode minus sign.

    Args:
        text: The cell.
        delimiter: The file's delimiter. Locales that use ";" also separate thousands with a point.

    Raises:
        ValueError: If `text` is ambiguous or not a number. The message continues the name of the column.
    """
    if _THOUSANDS_OR_DECIMAL.fullmatch(text) and ("," in text or delimiter == ";"):
        raise ValueError(f"{text} may be thousands or decimals. Remove the separator, or append a 0.")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"is {text!r:.40}. Write one plain number, such as 1234.5.")
    return float(text.replace("−", "-").replace(",", "."))


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip(f"{_DELIMITERS} \x1a") or line.startswith("#")  # \x1a is DOS's end-of-file mark


def _get_suffix(path: Path) -> str:
    """Return the lowercase suffix, ignoring that of a compression format."""
    is_compressed = path.suffix.lower() in (".gz", ".bz2", ".zst")
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def _list_files(directory: Path, pattern: str, suffixes: Collection[str]) -> list[Path]:
    """Return the matching files in natural order, without hidden files, lock files and Spark's metadata."""
    paths = [
        path
        for path in directory.glob(pattern)
        if _get_suffix(path) in suffixes
        and not any(part[0] in "._~" for part in path.relative_to(directory).parts)
        and path.is_file()
    ]
    return sorted(paths, key=lambda path: get_natural_sort_key(path.relative_to(directory)))


def _unwrap_extension_types(table: pa.Table) -> pa.Table:
    """Replace extension types, such as Ray's and Arrow's tensors, with the plain lists that store them."""
    for index, column in enumerate(table.columns):
        if isinstance(column.type, pa.BaseExtensionType):
            storage = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
            table = table.set_column(index, table.column_names[index], storage)
    return table


def _flatten_column_name(name: Any) -> str:
    """Join the levels of a pandas MultiIndex column name."""
    return "_".join(str(part) for part in name if part != "") if isinstance(name, tuple) else str(name)


def _convert_series(series: Any) -> pa.Array:
    """Convert a pandas column. Cells that are arrays become flat lists."""
    if series.dtype == object and len(series) and getattr(series.iloc[0], "ndim", 0):
        series = series.map(np.ravel, na_action="ignore")
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException:  # mixed types: as text, the invalid cell can be reported by its row
        return pa.array(series.map(str, na_action="ignore"), from_pandas=True)
