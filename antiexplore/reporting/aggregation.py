"""Aggregate runs over seeds, dataset families and hyperparameter configurations, and compare methods.

A diverged run enters every aggregate with the value that `impute_diverged_runs` assigns to it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from antiexplore.reporting.formats import ESTIMATE, RESULT_COLUMNS, format_statistic, get_sign
from antiexplore.reporting.labels import GROUP_COLUMNS, TASK_COLUMNS, format_settings, get_method_names
from antiexplore.reporting.loading import STATUSES, UNFINISHED_STATUSES, read_history
from antiexplore.reporting.statistics import (
    SampleStats,
    compute_average_interval,
    compute_bootstrap_interval,
    compute_expected_maximum,
    compute_improvement_probability,
    compute_iqm,
    compute_mean,
    compute_welch_p_value,
)
from antiexplore.utils.errors import UserError, make_unknown_name_error

SIGNIFICANCE_LEVEL = 0.05
MAX_METHOD_PAIRS = 2_000
MAX_TUNING_BUDGET = 100

_FAMILIES = {
    **dict.fromkeys(["halfcheetah", "hopper", "walker2d"], "locomotion"),
    **dict.fromkeys(["pen", "door", "hammer", "relocate"], "adroit"),
    **{name: name for name in ("ant", "antmaze", "maze2d")},
}
_METHOD_COLUMNS = [column for column in GROUP_COLUMNS if column not in TASK_COLUMNS]
# Not hyperparameters: runs that differ in these get separate rows instead of counting as configurations.
_UNTUNED_SETTINGS = ("precision", "evaluation_seed")


def impute_diverged_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Give each diverged run the worst results on its task, so that divergence never improves a mean.

    A bounded measure gets its worst possible value. A return or score is unbounded, so it gets the minimum of
    every evaluation of every run on the task, the behavior policy's value, and zero. Zero is the random
    policy's normalized score if the task has reference scores, and a return of 0 otherwise. Intermediate
    evaluations are included so that a learning curve cannot rise at the step where a seed diverges.
    """
    is_diverged = runs["status"] == "diverged"
    if not is_diverged.any():
        return runs
    runs = runs.copy()
    for _, task_runs in runs.groupby(TASK_COLUMNS):
        if len(indices := task_runs.index[is_diverged[task_runs.index]]):
            for column, value in _get_worst_results(task_runs).items():
                runs.loc[indices, column] = value
    return runs


def describe_imputation(runs: pd.DataFrame) -> Iterator[str]:
    """State the value at which diverged runs are counted, on each dataset where it differs."""
    if (is_imputed := (runs["status"] == "diverged") & runs["value"].notna()).any():
        imputed = runs[is_imputed]
        pairs = dict.fromkeys(
            zip(imputed["value"].map(format_statistic), imputed["dataset_label"], strict=True)
        )
        values = {value for value, _ in pairs}
        listed = values.pop() if len(values) == 1 else "; ".join(" on ".join(pair) for pair in pairs)
        yield f"A diverged run is not dropped: it counts as the worst-case value on its dataset ({listed})."


def aggregate_seeds(runs: pd.DataFrame, intervals: bool = False) -> pd.DataFrame:
    """Return one row per group of seeds, with means, sample standard deviations and status counts.

    `seeds` is the number of runs in the mean, including diverged ones. A group without a finished run has no
    mean. If `intervals` is true, the bootstrap bounds `low` and `high` replace `value_std`.
    """
    value_columns = ["value", *RESULT_COLUMNS]
    runs = runs.assign(**{status: runs["status"] == status for status in STATUSES})
    has_finished_run = runs.groupby(GROUP_COLUMNS)["finished"].transform("any")
    is_included = (runs["finished"] | runs["diverged"]) & has_finished_run
    runs[value_columns] = runs[value_columns].where(is_included)
    groups = runs.groupby(GROUP_COLUMNS, sort=False)
    constant_columns = [
        *["name", "data_value", "data_return", "data_score", "fidelity", "precision", "preset"],
        *["label_settings", "all_settings", "picked", "measure"],
        *["method_rank", "dataset_label", "dataset_rank", "is_d4rl_task"],
    ]
    parts = [
        groups[STATUSES].sum(),
        groups["value"].count().rename("seeds"),
        groups[value_columns].mean(),
        groups[value_columns].std().add_suffix("_std"),
        groups[constant_columns].first(),
    ]
    summary = pd.concat(parts, axis="columns").reset_index().assign(low=math.nan, high=math.nan)
    summary["sample_stats"] = [
        [SampleStats(std * std, size)]
        for std, size in zip(summary["value_std"], summary["seeds"], strict=True)
    ]
    if intervals:
        samples = [values.dropna().to_numpy() for _, values in groups["value"]]
        summary[["low", "high"]] = [
            compute_bootstrap_interval([values], compute_mean) if len(values) > 1 else [math.nan] * 2
            for values in samples
        ]
        summary["value_std"] = math.nan
    return summary


def get_dataset_family(dataset: str, preset: str | None) -> str | None:
    """Return the family that a dataset is averaged in. D4RL's files are never pooled with other data."""
    if isinstance(preset, str) and (family := _FAMILIES.get(preset.split("-")[0])):
        return family if dataset == preset else f"{family} (not D4RL's data)"
    return f"Minari {dataset.split('/')[0]}" if "/" in dataset else None


def aggregate_families(runs: pd.DataFrame, intervals: bool = False) -> pd.DataFrame:
    """Return an average row and an IQM row for each method that has scores on all datasets of a family.

    The IQM always has a bootstrap interval, and the average has one if `intervals` is true. The column
    `members` holds the datasets.
    """
    if runs["dataset"].nunique() < 2:
        return pd.DataFrame()
    runs = runs.assign(family=[get_dataset_family(*pair) for pair in runs[["dataset", "preset"]].values])
    rows: list[dict[str, Any]] = []
    for (family, _), family_runs in runs[runs["data_score"].notna()].groupby(["family", "fidelity"]):
        dataset_count = family_runs["dataset"].nunique()
        unversioned_names = family_runs["preset"].fillna(family_runs["dataset"].str.partition("@")[0])
        if unversioned_names.nunique() < dataset_count:
            continue  # Two versions of one dataset would give it twice the weight.
        for _, method_runs in family_runs.groupby(_METHOD_COLUMNS):
            scored_runs = method_runs.dropna(subset="score")
            strata = [scores.to_numpy() for _, scores in scored_runs.groupby(TASK_COLUMNS)["score"]]
            is_complete = 1 < dataset_count == scored_runs["dataset"].nunique() == len(strata)
            if is_complete and (method_runs["status"] == "finished").any():
                rows += _make_family_rows(str(family), method_runs, strata, intervals)
    return pd.DataFrame(rows)


def mark_best_cells(summary: pd.DataFrame, sign: int) -> pd.Series:
    """Mark the best row on each task, and the rows that are not significantly worse.

    Rows with diverged or unscored runs are excluded, because their values are imputed or incomplete.
    """
    is_candidate = summary["value"].notna() & (summary["diverged"] + summary["unscored"] == 0)
    candidates = summary.loc[
        is_candidate, [*TASK_COLUMNS, "fidelity", "value", "low", "high", "sample_stats"]
    ]
    best_indices: list[int] = []
    for _, group in candidates.groupby([*TASK_COLUMNS, "fidelity"]):
        if len(group) > 1:
            rows = group.to_dict("index")
            best_value = max(sign * row["value"] for row in rows.values())
            best_rows = [row for row in rows.values() if sign * row["value"] == best_value]
            best_indices += [
                index for index, row in rows.items() if any(_is_tied(row, best) for best in best_rows)
            ]
    return pd.Series(summary.index.isin(best_indices), summary.index)


def describe_significance(summary: pd.DataFrame) -> Iterator[str]:
    """State the test behind bold cells, with the special cases that occur in `summary`."""
    if not summary["is_best"].any():
        return
    yield f"Significance is by Welch's two-sided t-test at the {SIGNIFICANCE_LEVEL:.0%} level."
    if (summary["seeds"] == 1).any():
        yield "A single seed is assumed to have the variance of the method that it is compared with."
    if (summary["is_best"] & summary["sample_stats"].isna()).any():
        yield "An IQM is bold if its interval overlaps that of the best IQM."
    if (summary["value"].notna() & (summary["diverged"] + summary["unscored"] > 0)).any():
        yield "A cell with diverged or unscored runs is never bold."


def compute_expected_performance(runs: pd.DataFrame) -> pd.DataFrame:
    """Return one row per algorithm, dataset and tuning budget.

    Each row has the columns of one of its runs, and also `tries` (the budget), `available` (the number of
    configurations), `diverged` (the number of diverged runs), `value`, `low` and `high`.
    """
    sign = get_sign(runs["measure"].iloc[0])
    untuned_labels = [
        format_settings({name: settings[name] for name in _UNTUNED_SETTINGS if name in settings})
        for settings in runs["label_settings"]
    ]
    runs = runs.assign(configuration=runs["settings"], settings=untuned_labels).dropna(subset="value")
    curves = []
    for _, group in runs.groupby(GROUP_COLUMNS, sort=False):
        configurations = [sign * values.to_numpy() for _, values in group.groupby("configuration")["value"]]
        budgets = np.arange(1, min(len(configurations), MAX_TUNING_BUDGET) + 1)
        value, *bounds = sign * compute_expected_maximum(configurations, budgets)
        low, high = bounds[::sign]
        counts = {"available": len(configurations), "diverged": (group["status"] == "diverged").sum()}
        template = group.iloc[[0] * len(budgets)]
        curves.append(template.assign(**counts, tries=budgets, value=value, low=low, high=high))
    if not any(len(curve) > 1 for curve in curves):
        raise UserError(
            "No algorithm has results for two configurations on one dataset. "
            "Train a grid, such as --beta 1,5,25, and omit --pick."
        )
    return pd.concat(curves, ignore_index=True)


def compare_methods(runs: pd.DataFrame, algorithm: str, sign: int) -> Iterator[dict[str, Any]]:
    """Yield the probability of improvement of each configuration of `algorithm` over each other method."""
    names = [runs[column] for column in ("algorithm", "name", "default_algorithm", "default_name")]
    is_requested = np.any([(name == algorithm) | name.str.startswith(f"{algorithm}@") for name in names], 0)
    if not is_requested.any():
        raise make_unknown_name_error("algorithm", algorithm, set(runs["algorithm"]))
    # The statistic depends only on ranks, so a diverged run can rank strictly below every finished one.
    signed_values = (sign * runs["value"]).mask(runs["status"] == "diverged", -np.inf)
    runs = runs.assign(method=get_method_names(runs), is_requested=is_requested, value=signed_values)
    runs = runs[runs["status"].isin(["finished", "diverged"])]
    samples: dict[str, dict[tuple[str, ...], np.ndarray]] = {}  # method -> task -> values of the seeds
    for (method, *task), values in runs.groupby(["method", *TASK_COLUMNS], sort=False)["value"]:
        samples.setdefault(method, {})[tuple(task)] = values.to_numpy()
    requested_methods = list(dict.fromkeys(runs["method"][runs["is_requested"]]))
    if (pair_count := len(requested_methods) * (len(samples) - 1)) > MAX_METHOD_PAIRS:
        raise UserError(
            f"These runs form {pair_count:,} pairs of methods, and the limit is {MAX_METHOD_PAIRS:,}. "
            "Reduce them with --pick or --sweep."
        )
    for method in requested_methods:
        for baseline, baseline_samples in samples.items():
            pairs = [
                (values, baseline_samples[task])
                for task, values in samples[method].items()
                if task in baseline_samples
            ]
            if pairs and baseline != method:
                probability, low, high = compute_improvement_probability(pairs)
                result = {"probability": probability, "low": low, "high": high, "datasets": len(pairs)}
                yield {"method": method, "over": baseline, **result}


def _get_worst_results(task_runs: pd.DataFrame) -> dict[str, Any]:
    """Return the value of a diverged run for each result column that the task has."""
    worst = {"success": 0.0, "coverage": 0.0, "tv_share": 1.0, "first_reward": task_runs["online_steps"]}
    worst[ESTIMATE] = _compute_minimum([task_runs[ESTIMATE], task_runs["data_estimate"]], 0.0)
    worst = {column: value for column, value in worst.items() if task_runs[column].notna().any()}
    if (task_runs["simulator"] == "none").all():
        return worst
    histories = [
        history
        for saved_run in task_runs["saved_run"][task_runs["status"] != "missing"]
        if (history := read_history(saved_run, ["return", "score"], warn=False))
    ]
    has_scores = task_runs[["score", "data_score"]].notna().any(axis=None)
    zeros = {"score": 0.0, "return": task_runs["random_return"].min()} if has_scores else {"return": 0.0}
    for column, zero in zeros.items():
        observed = [task_runs[column], task_runs[f"data_{column}"]]
        worst[column] = _compute_minimum(
            [*observed, *(history.columns[column] for history in histories)], zero
        )
    return worst


def _compute_minimum(arrays: list[Any], upper_bound: float) -> float:
    """Return the minimum of `upper_bound` and all values in `arrays` that are not NaN."""
    return float(np.fmin.reduce(np.concatenate(arrays), initial=upper_bound))


def _make_family_rows(
    family: str, method_runs: pd.DataFrame, strata: list[np.ndarray], intervals: bool
) -> Iterator[dict[str, Any]]:
    first_run = method_runs.iloc[0]
    columns = [*_METHOD_COLUMNS, "name", "fidelity", "label_settings", "method_rank"]
    common = {column: first_run[column] for column in columns} | {
        "members": tuple(method_runs["dataset"].unique())
    }
    common |= {"simulator": "", "all_settings": first_run["label_settings"]}
    common |= {status: (method_runs["status"] == status).sum() for status in UNFINISHED_STATUSES}
    has_interval = min(map(len, strata)) > 1  # Resampling a single seed would give a zero-width interval.

    average = np.mean([scores.mean() for scores in strata])
    row = common | {"dataset": f"{family}, average of {len(strata)}", "value": average, "score": average}
    row["sample_stats"] = [
        SampleStats(scores.var(ddof=1) if len(scores) > 1 else math.nan, len(scores)) for scores in strata
    ]
    if intervals and has_interval:
        row["low"], row["high"] = compute_average_interval(strata)
    yield row

    iqm = float(compute_iqm(np.concatenate(strata)))
    row = common | {"dataset": f"{family}, IQM of {len(strata)}", "value": iqm, "score": iqm}
    if has_interval:
        row["low"], row["high"] = compute_bootstrap_interval(strata, compute_iqm)
    yield row


def _is_tied(row: dict[str, Any], best: dict[str, Any]) -> bool:
    """Whether `row` is not significantly worse: by Welch's test, or for an IQM by overlapping intervals."""
    if row["value"] == best["value"]:
        return True
    if isinstance(row["sample_stats"], list):
        p_value = compute_welch_p_value(
            best["value"] - row["value"], best["sample_stats"], row["sample_stats"]
        )
        return p_value >= SIGNIFICANCE_LEVEL
    return bool(row["high"] >= best["low"])
