"""Scores to quote beside those of the runs: the bundled published scores, and a user's CSV file."""

import math
from collections.abc import Collection, Iterator
from importlib.resources import files
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from antiexplore.data.sources.tabular_readers import CsvFile, parse_number, report_read_errors
from antiexplore.reporting.labels import (
    DISPLAY_NAMES,
    TASK_COLUMNS,
    is_d4rl_name,
    is_regenerated,
    shorten_d4rl_name,
)
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger

ORIGINAL_DATA_MARK = "†"

_REQUIRED_COLUMNS = ("algorithm", "dataset", "mean")
_COLUMNS = [*_REQUIRED_COLUMNS, "std", "seeds", "source"]
_MISSING_VALUES = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null")
_MAX_SEED_COUNT = 10**9


def load_quoted_scores(
    datasets: Collection[str] | None, published: bool, user_file: Path | None
) -> pd.DataFrame:
    """Load the scores on `datasets`, by full or short name in any case, or all scores if it is None.

    A score in `user_file` replaces a published one for the same algorithm and dataset. The result has the
    columns algorithm, dataset, mean, std, seeds, source and is_user_score.
    """
    dataset_names = {shorten_d4rl_name(name): name for name in datasets or ()}
    dataset_names |= {name.casefold(): name for name in datasets or ()}
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    paths = [Path(str(files("antiexplore.results"))) / "published_scores.csv"] if published else []
    for path in [*paths, user_file] if user_file else paths:
        is_user_score, other_datasets = path is user_file, set()
        for row in _read_scores(path):
            if datasets is None:
                for name in (row["dataset"], shorten_d4rl_name(row["dataset"])):
                    dataset_names.setdefault(name.casefold(), row["dataset"])
            if dataset := dataset_names.get(row["dataset"].casefold()):
                if rows.get((row["algorithm"], dataset), {}).get("is_user_score"):
                    raise UserError(f"{path} quotes {row['algorithm']} on {dataset} twice. Remove one row.")
                rows[row["algorithm"], dataset] = row | {"dataset": dataset, "is_user_score": is_user_score}
            else:
                other_datasets.add(row["dataset"])
        if is_user_score and other_datasets:
            logger.warning(
                f"Not quoted from {path}, as no run uses them: {', '.join(sorted(other_datasets)):.300}"
            )
        elif not rows:
            logger.warning("There are no published scores on the datasets of these runs.")
    return pd.DataFrame(list(rows.values()), columns=[*_COLUMNS, "is_user_score"])


def is_return_task(runs: pd.DataFrame) -> pd.Series:
    """Whether each row's task shows returns, because it has no reference scores."""
    tasks = list(zip(runs["dataset"], runs["simulator"], strict=True))
    scored_tasks, evaluated_tasks = (set(compress(tasks, runs[name].notna())) for name in ("score", "return"))
    return_tasks = evaluated_tasks - scored_tasks
    return (runs["measure"] == "") & np.array([task in return_tasks for task in tasks])


def match_quoted_scores(quoted: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Return the quoted scores of each task of `runs`: those on its dataset, or else those on its preset.

    `dataset` and `simulator` become the task's, and `quoted_dataset` is the one that the score was measured
    on. `is_other_data` is true where the two differ, as for a regenerated dataset.
    """
    columns = [*quoted, "simulator", "quoted_dataset", "is_other_data"]
    if quoted.empty:
        return pd.DataFrame(columns=columns)
    rows, used_datasets = [], set()
    for (dataset, simulator), task_runs in runs.assign(shows_returns=is_return_task(runs)).groupby(
        TASK_COLUMNS
    ):
        names = [*task_runs["preset"].dropna()[:1], dataset]
        if task_runs["shows_returns"].any():  # A score on a D4RL dataset is normalized.
            names = [name for name in names if not is_d4rl_name(name)]
        used_datasets.update(names)
        scores = {
            row["algorithm"]: row | {"quoted_dataset": name, "is_other_data": name != dataset}
            for name in names
            for row in quoted[quoted["dataset"] == name].to_dict("records")
        }
        rows += [row | {"dataset": dataset, "simulator": simulator} for row in scores.values()]
    if unused_datasets := sorted(set(quoted["dataset"]) - used_datasets):
        logger.warning(
            f"Not quoted, as the runs have returns and no scores: {', '.join(unused_datasets):.300}"
        )
    return pd.DataFrame(rows, columns=columns)


def omit_sparse_methods(quoted: pd.DataFrame) -> pd.DataFrame:
    """Drop the published methods that lack scores on half of the datasets or more, unless all of them do."""
    counts = quoted.groupby("algorithm")["dataset"].transform("nunique")
    is_user_method = quoted.groupby("algorithm")["is_user_score"].transform("any").astype(bool)
    is_kept = is_user_method | (2 * counts > quoted["dataset"].nunique()) | (counts == counts.max())
    if omitted := sorted(set(quoted["algorithm"][~is_kept])):
        logger.info(
            f"Not quoted, as they lack scores on half of the datasets or more: {', '.join(omitted)}. "
            f"To choose the quoted methods, use --method '{omitted[0]} (quoted)'."
        )
    return quoted[is_kept]


def describe_sources(quoted: pd.DataFrame) -> Iterator[str]:
    """State where the scores come from, and for the output of `match_quoted_scores` which data they used."""
    if quoted.empty:
        return
    if "is_other_data" in quoted and quoted["is_other_data"].any():
        other_data = quoted[quoted["is_other_data"].astype(bool)]
        # The label of a regenerated dataset already names the original.
        originals = [
            f"{original} for {dataset}"
            for dataset, original in dict(other_data[["dataset", "quoted_dataset"]].values).items()
            if not is_regenerated(dataset, original)
        ]
        owner = "D4RL's" if other_data["quoted_dataset"].map(is_d4rl_name).all() else "the"
        details = f" ({'; '.join(originals)})" if originals else ""
        yield f"{ORIGINAL_DATA_MARK} Quoted on {owner} original dataset{details}, not on the data used here."
    names = quoted["name"].mask(
        quoted["name"] != quoted["algorithm"], quoted["algorithm"] + " as " + quoted["name"]
    )
    names_by_source = names.groupby(quoted["source"]).agg(lambda group: ", ".join(sorted(set(group))))
    sources = "; ".join(f"{source} ({text})" for source, text in names_by_source.items())
    yield f"Quoted scores follow the protocols of their sources and are never bold: {sources}."


def _read_scores(path: Path) -> list[dict[str, Any]]:
    """Read and validate a file of scores, skipping rows without a mean and rows whose `default` is false."""
    scores: dict[tuple[str, str], dict[str, Any]] = {}
    with report_read_errors(str(path)):
        file = CsvFile(path)
        rows = _read_rows(file)
    for location, cells in rows:
        numbers = {
            name: _parse_cell(cells, name, location, file.delimiter) for name in ("mean", "std", "seeds")
        }
        if math.isnan(numbers["mean"]) or cells.get("default", "").lower() in ("false", "no", "0"):
            continue
        if not (cells["algorithm"] and cells["dataset"]):
            raise UserError(f"{location} has a mean but no algorithm or dataset. Write both in every row.")
        if numbers["std"] < 0:
            raise UserError(f"{location}: std is negative. Correct the row.")
        seed_count = numbers["seeds"]
        if not (math.isnan(seed_count) or (seed_count.is_integer() and 1 <= seed_count <= _MAX_SEED_COUNT)):
            raise UserError(f"{location}: seeds must be a positive integer. Correct the row.")
        algorithm, dataset = DISPLAY_NAMES.get(cells["algorithm"], cells["algorithm"]), cells["dataset"]
        row = {
            "algorithm": algorithm,
            "dataset": dataset,
            "source": cells.get("source") or path.name,
        } | numbers
        earlier_row = scores.setdefault((algorithm, dataset.casefold()), row)
        if any(str(earlier_row[name]) != str(row[name]) for name in numbers):  # As text, NaN equals NaN.
            raise UserError(
                f"{location} quotes {algorithm} on {dataset} again. Remove or rename one of the rows."
            )
    if not scores:
        raise UserError(f"{path} has no scores. Add a row for each algorithm and dataset.")
    return list(scores.values())


def _read_rows(file: CsvFile) -> list[tuple[str, dict[str, str]]]:
    """Return each row's location for error messages, and its cells by lowercase column name."""
    header = [name.lower() for name in file.column_names]
    if not set(header).issuperset(_REQUIRED_COLUMNS):
        raise UserError(f"{file.path} needs a header with the columns {', '.join(_REQUIRED_COLUMNS)}.")
    if duplicates := [name for name in _COLUMNS if header.count(name) > 1]:
        raise UserError(f"{file.path} has two columns named {duplicates[0]}. Remove one.")
    return [
        (f"{file.path}, line {line_number}", dict(zip(header, cells, strict=True)))
        for line_number, cells in file.read_rows()
    ]


def _parse_cell(cells: dict[str, str], name: str, location: str, delimiter: str) -> float:
    text = cells.get(name, "")
    try:
        return math.nan if text.lower() in _MISSING_VALUES else parse_number(text, delimiter)
    except ValueError as error:
        raise UserError(f"{location}: {name} {error}") from None
