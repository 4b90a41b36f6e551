"""Arrange the cells of a score table: its rows, its columns, and the reference values beside the results."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from antiexplore.reporting.formats import BoldCell, format_statistic
from antiexplore.reporting.labels import (
    QUOTED_SUFFIX,
    format_settings,
    omit_keys,
    sort_naturally,
)
from antiexplore.reporting.loading import UNFINISHED_STATUSES
from antiexplore.reporting.methods import get_hyperparameter_names
from antiexplore.reporting.reference_scores import ORIGINAL_DATA_MARK, is_return_task
from antiexplore.utils.errors import make_unknown_name_error

LAYOUTS = ("algorithm", "method", "dataset")
MAX_DEFAULT_COLUMNS = 8  # More columns of "mean ± std" do not fit on a page at a readable size.
MAX_SINGLE_DATASET_COLUMNS = (
    3  # With its methods as rows, a table of one dataset fits in half a page's width.
)

_PERCENTAGE_LABELS = {"success": "success", "coverage": "coverage", "tv_share": "at the TV"}
_LABEL_COLUMNS = ["dataset", "algorithm", "simulator", "settings", "updates", "episodes"]

Cell = str | BoldCell


@dataclass(frozen=True)
class Reference:
    """A column, or a row, of values that are not results of the runs: the behavior policy's, or quoted ones.

    Attributes:
        name: The header.
        rank: Its position among the methods, in the unit of `method_rank`.
        cells: The text of each dataset label.
    """

    name: str
    rank: float
    cells: Mapping[str, str]


@dataclass(frozen=True)
class Layout:
    """An arranged table.

    Attributes:
        cells: The header and the rows.
        columns: What the columns are: one of `LAYOUTS`, or a hyperparameter.
        summary: The rows of the summary that the table shows.
        rule_rows: The indices of the rows that start a new block, such as the averages.
        blank_fractions: For each column of results, the fraction of the rows in which it is blank.
        value_column_count: The number of columns that are not labels.
    """

    cells: pd.DataFrame
    columns: str
    summary: pd.DataFrame
    rule_rows: Sequence[int]
    blank_fractions: Sequence[float]
    value_column_count: int


def arrange_table(
    summary: pd.DataFrame,
    quoted: pd.DataFrame,
    columns: str,
    prefers_methods: bool,
    show_seeds: bool,
    is_latex: bool,
) -> Layout:
    """Arrange a score table.

    Args:
        summary: The rows of `aggregate_seeds` and `aggregate_families`, with the column `is_best`.
        quoted: Output of `match_quoted_scores`, with the columns `name` and `method_rank`.
        columns: One of `LAYOUTS`, or a hyperparameter. If empty, the first layout that has no half-blank
            column and fits on a page is used, or else the one with the fewest blank cells.
        prefers_methods: Whether the default layout must keep each method in one column or row.
        show_seeds: Whether each cell states its number of seeds.
        is_latex: Whether the table is for a page instead of a terminal.
    """
    summary = summary.assign(
        cell=[_format_cell(row, show_seeds, is_latex) for row in summary.to_dict("records")]
    )
    summary["is_aggregate"] = summary["members"].notna()
    summary = summary.assign(
        source_dataset=summary["dataset"],
        source_algorithm=summary["algorithm"],
        dataset=_label_datasets(summary),
    )
    summary = summary.sort_values(["is_aggregate", "dataset_rank"], kind="stable").reset_index(drop=True)
    references = list(_make_references(summary, quoted, "Behavior policy" if is_latex else "data"))
    # A family has separate rows for each kind of simulator.
    summary["simulator"] = summary["simulator"].mask(summary["is_aggregate"], summary["fidelity"])
    summary = _blank_constant_labels(summary)
    if columns:
        return _pivot_cells(summary, references, columns)
    # A dataset with several rows of hyperparameters would repeat its quoted scores in each.
    needs_methods = prefers_methods or (len(quoted) and (summary["settings"] != "").any())
    is_single_row = is_latex and summary["dataset"].nunique() == 1
    max_columns = MAX_SINGLE_DATASET_COLUMNS if is_single_row else MAX_DEFAULT_COLUMNS
    layouts = []
    for name in LAYOUTS[1:] if needs_methods else LAYOUTS:
        shown = _omit_sparse_aggregates(summary, references) if name == "dataset" else summary
        layouts.append(layout := _pivot_cells(shown, references, name))
        if max(layout.blank_fractions) < 0.5 and layout.value_column_count <= max_columns:
            return layout
    dense_layouts = [layout for layout in layouts if max(layout.blank_fractions) < 0.5]
    if dense_layouts:
        return min(dense_layouts, key=lambda layout: layout.value_column_count)
    return min(
        layouts,
        key=lambda layout: (round(statistics.fmean(layout.blank_fractions), 6), layout.value_column_count),
    )


def describe_run_lengths(layout: Layout) -> Iterator[str]:
    """State each method's run length, if the lengths differ and neither a row nor a header shows them."""
    summary = layout.summary
    if layout.columns == "method" and not _is_constant_per_dataset(summary, "updates"):
        methods = (summary["name"] + " " + summary["settings"]).str.strip()
        lengths = summary["updates"].groupby(methods, sort=False).unique()
        parts = [f"{method} {' or '.join(filter(None, counts))}" for method, counts in lengths.items()]
        yield f"Run lengths: {'; '.join(parts)}."


def _format_cell(row: dict[str, Any], show_seeds: bool, is_latex: bool) -> Cell:
    statistic, notes = "", []
    if not math.isnan(row["value"]):
        statistic = format_statistic(row["value"], row["value_std"], row["low"], row["high"])
        if pd.notna(row["seeds"]):  # Family rows have no seed count, measure or picked value.
            statistic += f" ({row['seeds']:.0f})" if show_seeds else ""
            if not row["measure"]:
                percentages = _PERCENTAGE_LABELS.items()
                notes += [f"{label} {row[name]:.0%}" for name, label in percentages if pd.notna(row[name])]
            if row["picked"]:
                notes.append(re.sub(r"\bbeta=", "β=", row["picked"]) if is_latex else row["picked"])
    notes += [f"{row[status]:.0f} {status}" for status in UNFINISHED_STATUSES if row[status]]
    if not statistic:
        return ", ".join(notes)
    suffix = f" ({', '.join(notes)})" if is_latex and notes else "".join(f", {note}" for note in notes)
    return BoldCell(statistic, suffix) if row["is_best"] else statistic + suffix


def _label_datasets(summary: pd.DataFrame) -> list[str]:
    """Return the row labels. A suffix marks returns in a table of scores, and an approximate simulator."""
    rows = summary.assign(shows_returns=is_return_task(summary)).to_dict("records")
    results = [row for row in rows if not row["is_aggregate"]]
    all_datasets = {row["dataset"] for row in results}
    # A missing run has no fidelity.
    approximate_tasks = {
        (row["dataset"], row["simulator"]) for row in results if row["fidelity"] == "approximate"
    }
    has_scores = summary["score"].notna().any()
    labels = []
    for row in rows:
        if row["is_aggregate"]:  # The name of a family is redundant if the family is the whole table.
            label = (
                row["dataset"].rpartition(", ")[2] if set(row["members"]) == all_datasets else row["dataset"]
            )
        else:  # D4RL's names suggest normalized scores.
            needs_suffix = row["shows_returns"] and (has_scores or row["is_d4rl_task"])
            label = row["dataset_label"] + " (return)" * bool(needs_suffix)
        is_approximate = (
            row["fidelity"] == "approximate" or (row["dataset"], row["simulator"]) in approximate_tasks
        )
        labels.append(label + " (approximate)" * is_approximate)
    return labels


def _make_references(summary: pd.DataFrame, quoted: pd.DataFrame, data_name: str) -> Iterator[Reference]:
    """Yield the behavior policy's values and each quoted method's, with averages over complete families."""
    results = [row for row in summary.itertuples() if not row.is_aggregate]
    labels = {(row.source_dataset, row.simulator): row.dataset for row in results}
    families = {
        average.dataset: {
            row.dataset
            for row in results
            if row.source_dataset in average.members
            and row.fidelity == average.fidelity
            and pd.notna(row.data_score)
        }
        for average in summary.itertuples()
        if average.is_aggregate and isinstance(average.sample_stats, list)  # An IQM has no sample statistics.
    }

    def format_averages(values: Mapping[str, float], mark: str = "") -> dict[str, str]:
        return {
            family: format_statistic(statistics.fmean(values[label] for label in members)) + mark
            for family, members in families.items()
            if members and members <= values.keys()
        }

    data_values = {row.dataset: row.data_value for row in results[::-1] if pd.notna(row.data_value)}
    data_cells = {label: format_statistic(value) for label, value in data_values.items()}
    if data_cells:
        yield Reference(
            data_name, summary["method_rank"].max() + 0.5, data_cells | format_averages(data_values)
        )
    for name, scores in sort_naturally(quoted, ["name"]).groupby("name", sort=False):
        rows = {labels[row.dataset, row.simulator]: row for row in scores.itertuples()}
        marks = {label: ORIGINAL_DATA_MARK * bool(row.is_other_data) for label, row in rows.items()}
        cells = {label: format_statistic(row.mean, row.std) + marks[label] for label, row in rows.items()}
        for family, text in format_averages({label: row.mean for label, row in rows.items()}).items():
            cells[family] = text + max(marks[label] for label in families[family])
        yield Reference(f"{name}{QUOTED_SUFFIX}", scores["method_rank"].iloc[0] + 0.75, cells)


def _blank_constant_labels(summary: pd.DataFrame) -> pd.DataFrame:
    """Format the label columns, and clear those that the caption covers because they do not vary."""
    summary = summary.assign(algorithm=summary["name"])
    for column in ("updates", "episodes"):
        summary[column] = summary[column].map(lambda count: f"{count:,}" if count else "")
    for column in ("simulator", "episodes"):
        if _is_constant_per_dataset(summary[summary[column] != ""], column):
            summary[column] = ""
    if len(set(summary["updates"]) - {""}) == 1:
        summary["updates"] = ""
    return summary


def _is_constant_per_dataset(summary: pd.DataFrame, column: str) -> bool:
    pairs = set(zip(summary["dataset"], summary[column], strict=True))
    return len(pairs) == len(dict(pairs))


def _omit_sparse_aggregates(summary: pd.DataFrame, references: Sequence[Reference]) -> pd.DataFrame:
    """Drop the averages and IQMs that would be mostly blank columns beside the datasets' columns."""
    row_count = summary.groupby(["algorithm", "settings"]).ngroups + len(references)
    filled_counts = summary.groupby("dataset")["dataset"].transform("size") + [
        sum(label in reference.cells for reference in references) for label in summary["dataset"]
    ]
    return summary[~summary["is_aggregate"] | (2 * filled_counts >= row_count)]


def _pivot_cells(summary: pd.DataFrame, references: Sequence[Reference], columns: str) -> Layout:
    """Make one column for each value of `columns`. All other differences form the rows."""
    if columns == "dataset":
        return _pivot_by_dataset(summary, references)
    entries = _add_headers(summary, columns)
    ordered = sort_naturally(entries, ["method_rank", "header_key"] if columns in LAYOUTS else ["header_key"])
    ranks = ordered.groupby("header", sort=False)["method_rank"].min()
    if columns not in LAYOUTS:  # The methods are in the rows, so all references go last.
        ranks[:] = -1
    rows, is_aggregate = _collect_rows(entries, _LABEL_COLUMNS)
    value_columns = [
        (rank, header, [cells.get(header, "") for cells in rows.values()]) for header, rank in ranks.items()
    ]
    blank_fractions = [
        statistics.fmean(not cell for cell, skip in zip(cells, is_aggregate, strict=True) if not skip)
        for _, _, cells in value_columns
    ]
    value_columns += [
        (reference.rank, reference.name, [reference.cells.get(labels[0], "") for labels in rows])
        for reference in references
    ]
    _, headers, values = zip(*sorted(value_columns, key=lambda column: column[0]), strict=True)
    body = [[*labels, *cells] for labels, cells in zip(rows, zip(*values, strict=True), strict=True)]
    rule_rows = [is_aggregate.index(True)] if any(is_aggregate) else []
    cells = _drop_blank_columns(pd.DataFrame(body, columns=[*_LABEL_COLUMNS, *headers], dtype=object))
    return Layout(cells, columns, summary, rule_rows, blank_fractions, len(headers))


def _pivot_by_dataset(summary: pd.DataFrame, references: Sequence[Reference]) -> Layout:
    entries = summary.assign(header=summary["dataset"])
    # A run length that varies only between datasets goes in the header, so that a method has one row.
    if _is_constant_per_dataset(entries, "updates"):
        entries["header"] += entries["updates"].map(lambda steps: f" ({steps} steps)" if steps else "")
        entries["updates"] = ""
    headers = dict(entries[["dataset", "header"]].values)
    label_columns = _LABEL_COLUMNS[1:]
    entries = sort_naturally(entries, ["method_rank", "source_algorithm", *label_columns[1:]])
    rows, _ = _collect_rows(entries, label_columns)
    ranks = entries.drop_duplicates(label_columns)["method_rank"]
    ranked_rows: list[tuple[float, bool, list[Any]]] = [
        (rank, False, [*labels, *(cells.get(header, "") for header in headers.values())])
        for rank, (labels, cells) in zip(ranks, rows.items(), strict=True)
    ]
    blank_fractions = [
        statistics.fmean(headers[dataset] not in cells for cells in rows.values())
        for dataset in summary["dataset"][~summary["is_aggregate"]].unique()
    ]
    for reference in references:
        labels = [reference.name, *[""] * (len(label_columns) - 1)]
        values = [reference.cells.get(dataset, "") for dataset in headers]
        ranked_rows.append((reference.rank, True, labels + values))
    _, is_reference, body = zip(*sorted(ranked_rows, key=lambda row: row[0]), strict=True)
    rule_rows = [index for index in range(1, len(body)) if is_reference[index] != is_reference[index - 1]]
    settings_index = label_columns.index("settings")
    if 2 * sum(bool(row[settings_index]) for row in body) < len(body):
        for row in body:
            row[0], row[settings_index] = f"{row[0]} {row[settings_index]}".strip(), ""
    cells = pd.DataFrame(list(body), columns=[*label_columns, *headers.values()], dtype=object)
    return Layout(_drop_blank_columns(cells), "dataset", summary, rule_rows, blank_fractions, len(headers))


def _add_headers(summary: pd.DataFrame, columns: str) -> pd.DataFrame:
    """Add each cell's column `header` and its sort key, and clear the row labels that the header states."""
    if columns == "algorithm":
        return summary.assign(header=summary["name"], header_key=summary["source_algorithm"], algorithm="")
    if columns == "method":
        headers = (summary["name"] + " " + summary["settings"]).str.strip()
        if not _is_constant_per_dataset(summary, "updates"):
            length_counts = summary.groupby([headers, "dataset"])["updates"].transform("nunique")
            has_lengths = length_counts.groupby(headers).transform("max") > 1
            headers = headers.mask(has_lengths, headers + " (" + summary["updates"] + " updates)")
            summary = summary.assign(updates="")
        keys = summary["source_algorithm"] + " " + headers
        return summary.assign(header=headers, header_key=keys, algorithm="", settings="")
    labeled_names = get_hyperparameter_names(summary)
    if columns not in labeled_names:
        raise make_unknown_name_error("column", columns, [*LAYOUTS, *labeled_names])
    merged = [settings | labeled for settings, labeled in summary[["all_settings", "label_settings"]].values]
    headers = [
        format_settings({columns: settings[columns]}) if columns in settings else "other"
        for settings in merged
    ]
    remaining = [format_settings(omit_keys(settings, {columns})) for settings in summary["label_settings"]]
    return summary.assign(header=headers, header_key=headers, settings=remaining)


def _collect_rows(
    entries: pd.DataFrame, label_columns: Sequence[str]
) -> tuple[dict[tuple[str, ...], dict[str, Cell]], list[bool]]:
    """Return the cells by row labels and header, and whether each row is an average or an IQM."""
    rows: dict[tuple[str, ...], dict[str, Cell]] = {}
    is_aggregate = {}
    for *labels, header, cell, flag in entries[[*label_columns, "header", "cell", "is_aggregate"]].values:
        cells = rows.setdefault(tuple(labels), {})
        assert header not in cells, (labels, header)
        cells[header], is_aggregate[tuple(labels)] = cell, bool(flag)
    return rows, list(is_aggregate.values())


def _drop_blank_columns(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.loc[:, (cells != "").any().to_numpy()]
