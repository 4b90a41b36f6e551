"""Load run metadata into a dataframe with one row per run, and read the runs' evaluation histories.

Besides `RESULT_COLUMNS` and the labels that `add_labels` creates, the dataframe has these main columns:

- `saved_run`: the `SavedRun`. A missing run has that of another seed, or None.
- `status`: one of `STATUSES`.
- `value`: the quantity to report, and `data_value`: the same quantity for the behavior policy.
- `stored_settings`: every hyperparameter, and `changed`: the names of those that override the preset.
- `all_settings`: the same, with short names for the user's conditioning schemes.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from antiexplore.config.schema import AUTO
from antiexplore.reporting.formats import RESULT_COLUMNS, get_sign
from antiexplore.reporting.labels import (
    GROUP_COLUMNS,
    TASK_COLUMNS,
    add_labels,
    make_hashable,
    omit_keys,
    sort_naturally,
)
from antiexplore.storage.evaluation_files import read_estimate
from antiexplore.storage.metadata import (
    EVALUATION_KEYS,
    RunKey,
    RunMetadata,
    UnreadableRunError,
    get_episode_count,
)
from antiexplore.storage.migrations import reconcile_metadata
from antiexplore.storage.run_directory import METRICS_FILE, SavedRun
from antiexplore.utils.logging import logger

# An unscored run completed its training but has no value for the reported measure.
UNFINISHED_STATUSES = ["running", "diverged", "missing", "unscored", "conflicting"]
STATUSES = ["finished", *UNFINISHED_STATUSES]

# Of several copies of a run, those with the highest priority are kept. A tie must agree on the results.
_COPY_PRIORITIES = {"missing": 0, "running": 1, "unscored": 2, "finished": 3, "diverged": 3}
_AUTO_BETA_DEFAULTS = [("beta", AUTO), ("units", "standard")]


@dataclass(frozen=True)
class History:
    """Columns of a run's metrics.csv.

    Attributes:
        column_names: The names of all columns in the file.
        columns: The requested columns, with NaN where a cell is empty or not finite.
        episode_count: The number of episodes in each evaluation.
    """

    column_names: list[str]
    columns: dict[str, np.ndarray]
    episode_count: int


def read_history(run: SavedRun, columns: Collection[str], warn: bool = True) -> History | None:
    """Read `columns`, `step` and `seconds`. Return None if metrics.csv is absent, damaged or truncated."""
    try:
        column_names, values = run.read_metric_columns({"step", "seconds", "episodes", *columns})
    except UnreadableRunError:
        column_names, values = [], {"step": np.array([])}
    steps, final_step = values["step"], run.metadata["step"]
    is_finished = run.metadata["status"] == "finished"
    if not len(steps) or np.isnan(steps).any() or (is_finished and steps.max() < final_step):
        if warn:
            logger.warning(f"{run.location} has no complete {METRICS_FILE}, so its history is not used.")
        return None
    if is_finished:  # Later rows come from an interrupted extension of the run.
        values = {name: column[steps <= final_step] for name, column in values.items()}
    episode_count = _mask_atypical_evaluations(values) or run.metadata["config"]["eval_episodes"]
    return History(column_names, values, episode_count)


def get_reconciled_metadata(saved_runs: Iterable[SavedRun]) -> list[RunMetadata]:
    """Return the runs' metadata, comparable across format versions, each with its run under `saved_run`."""
    return reconcile_metadata([run.metadata | {"saved_run": run} for run in saved_runs])


def build_run_dataframe(records: Sequence[RunMetadata], best_by: str | None = None) -> pd.DataFrame:
    """Build the labeled, deduplicated dataframe of runs. `Selection.load_runs` adds `value`.

    Args:
        records: The output of `get_reconciled_metadata`, and placeholders for missing runs.
        best_by: If given, each run reports the evaluation that is best in this column instead of its last.
    """
    runs = pd.DataFrame([_make_row(record, best_by) for record in records])
    numeric_columns = ["data_return", "data_score", "random_return", "online_steps", "algorithm_version"]
    runs = runs.astype(dict.fromkeys([*RESULT_COLUMNS, *numeric_columns, "updates", "episodes"], float))
    runs = _deduplicate_runs(_align_diverged_episode_counts(add_labels(runs)))
    # Relabeled only now, so that a successful re-evaluation supersedes a failed one instead of conflicting.
    is_nonfinite = runs.pop("has_nonfinite_return") & (runs["status"] == "unscored")
    runs.loc[is_nonfinite, "status"] = "diverged"
    runs.loc[is_nonfinite, RESULT_COLUMNS] = math.nan
    return sort_naturally(runs, [*GROUP_COLUMNS, "seed"])


def censor_first_rewards(runs: pd.DataFrame, everywhere: bool) -> pd.DataFrame:
    """Count an online run that was never rewarded at its length, so that it does not drop out of the mean.

    Unless `everywhere` is true, tasks on which no run was rewarded are left without the measure.
    """
    if runs["online_steps"].isna().all():
        return runs
    has_rewards = runs.groupby(TASK_COLUMNS)["first_reward"].transform("count") > 0
    is_censored = (has_rewards | everywhere) & (runs["status"] == "finished") & runs["first_reward"].isna()
    return runs.assign(first_reward=runs["first_reward"].mask(is_censored, runs["online_steps"]))


def label_saved_runs(saved_runs: Iterable[SavedRun]) -> dict[SavedRun, str]:
    """Map runs to method names such as "SAC-RND beta=5". Of several copies of a run, only one is a key."""
    runs = build_run_dataframe(get_reconciled_metadata(saved_runs))
    return dict(zip(runs["saved_run"], (runs["name"] + " " + runs["settings"]).str.strip(), strict=True))


def _make_row(record: RunMetadata, best_by: str | None) -> dict[str, Any]:
    key, config, status = RunKey.from_metadata(record), record["config"], record["status"]
    simulator = record.get("simulator") or {"name": "none" if "simulator" in record else None}
    is_evaluated = status == "finished" and bool(record["simulator"])
    has_nonfinite_return = is_evaluated and record["return"] is None
    results = record if status == "finished" else {}
    if is_evaluated and best_by and not has_nonfinite_return:
        results = record = record | _read_best_evaluation(record["saved_run"], best_by)
    if results.get("return") is None:
        results = omit_keys(results, EVALUATION_KEYS)
        status = "unscored" if status == "finished" else status
    settings, changed = _get_settings(record)
    is_online = config.get("mode") == "online"
    return {
        "algorithm": record.get("class_label") or record["algorithm"],
        **{name: record.get(name) for name in ("algorithm_version", "dataset", "preset", "seed")},
        **{name: record.get(name) for name in ("saved_run", "population", "precision")},
        **{name: getattr(key, name) for name in ("code_id", "data_id", "simulator_id")},
        **{column: results.get(column) for column in RESULT_COLUMNS},
        "status": status,
        "has_variables_hash": record.get("variables_hash") is not None,
        "has_nonfinite_return": has_nonfinite_return,
        "is_auto_beta": settings.get("beta") == AUTO,
        "all_settings": settings,
        "changed": changed,
        "parent_settings": (record.get("parent") or {}).get("settings", {}),
        "simulator": simulator["name"],
        "fidelity": simulator.get("fidelity"),
        "random_return": (simulator.get("reference") or [0])[0],
        "step_unit": "agent steps" if is_online else "updates",
        "updates": config.get("steps"),
        "online_steps": config.get("steps") if is_online else None,
        "episodes": get_episode_count(record),
        "data_return": record.get("dataset_return"),
        "data_score": record.get("dataset_score"),
    }


def _get_settings(record: RunMetadata) -> tuple[dict[str, Any], list[str]]:
    """Return everything that distinguishes runs of one algorithm, and the names that override the preset."""
    settings = {
        name: make_hashable(value) for name, value in record["settings"].items() if name != "precision"
    }
    changed = [name for name in record["changed"] if name in settings]  # Wrappers are in the dataset's name.
    if settings.get("beta") == AUTO:  # The algorithm's name implies these values.
        changed = [name for name in changed if (name, settings[name]) not in _AUTO_BETA_DEFAULTS]
    if record["precision"]:  # The precision that was used, even if the option was `auto`.
        settings["precision"] = record["precision"]
    if record.get("evaluation_seed") is not None:
        settings["evaluation_seed"] = record["evaluation_seed"]
        changed.append("evaluation_seed")
    return settings, changed


def _read_best_evaluation(run: SavedRun, column: str) -> dict[str, Any]:
    """Return the results of the evaluation that is best in `column`, or blank ones if there is no history."""
    history = read_history(run, RESULT_COLUMNS)
    if history is None or not len(rows := np.flatnonzero(~np.isnan(history.columns["return"]))):
        return dict.fromkeys(RESULT_COLUMNS)
    values = get_sign(column) * history.columns[column][rows]
    best_row = rows[-1] if np.isnan(values).all() else rows[np.nanargmax(values)]
    return {name: history.columns[name][best_row] for name in RESULT_COLUMNS} | {
        "episodes": history.episode_count
    }


def _mask_atypical_evaluations(columns: dict[str, np.ndarray]) -> int | None:
    """Return the most common episode count, and set the evaluations with another count to NaN in place."""
    episodes = columns["episodes"]
    if not (counts := Counter(episodes[episodes > 0].tolist())):
        return None
    [(most_common, _)] = counts.most_common(1)
    for name in columns.keys() & EVALUATION_KEYS:
        columns[name][(episodes > 0) & (episodes != most_common)] = math.nan
    return int(most_common)


def _align_diverged_episode_counts(runs: pd.DataFrame) -> pd.DataFrame:
    """Keep a diverged run in the cells of its other seeds after those were re-evaluated with more episodes.

    It has no final evaluation to repeat, so its original episode count would put it in a cell of its own.
    """
    diverged, finished = (runs[runs["status"] == status] for status in ("diverged", "finished"))
    if diverged.empty:
        return runs
    finished_cells = finished[GROUP_COLUMNS].drop_duplicates()
    isolated = diverged[
        ~diverged.set_index(GROUP_COLUMNS).index.isin(finished.set_index(GROUP_COLUMNS).index)
    ]
    join_columns = [column for column in GROUP_COLUMNS if column != "episodes"]
    moved = isolated.drop(columns="episodes").reset_index().merge(finished_cells, on=join_columns)
    return pd.concat([runs.drop(index=moved["index"]), moved.drop(columns="index")], ignore_index=True)


def _deduplicate_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Keep one copy of each seed. If copies disagree, it has the status `conflicting` and no results."""
    keys = [*GROUP_COLUMNS, "seed"]
    priorities = runs["status"].map(_COPY_PRIORITIES)
    runs = runs[priorities == priorities.groupby([runs[key] for key in keys]).transform("max")]
    is_duplicate = runs.duplicated(keys, keep=False)
    if not is_duplicate.any():
        return runs.copy()
    # Prefer the copy with an estimate, and then the one with the longest metrics.csv.
    copies = runs[is_duplicate]
    ranks = [
        (read_estimate(run) is None, -len(run.read_file(METRICS_FILE))) if run else (True, 0)
        for run in copies["saved_run"]
    ]
    copies = copies.iloc[sorted(range(len(ranks)), key=ranks.__getitem__)]
    distinct = copies.drop_duplicates([*keys, "status", *RESULT_COLUMNS])
    conflicts = distinct[distinct.duplicated(keys, keep=False)]
    for _, group in conflicts.groupby(keys):
        locations = " and ".join(sorted(run.location for run in group["saved_run"]))
        logger.warning(
            f"Excluded: {locations} are the same run with different results. Pass only one of them."
        )
    kept = distinct.drop_duplicates(keys).copy()
    is_conflicting = kept.index.isin(conflicts.index)
    kept.loc[is_conflicting, RESULT_COLUMNS] = math.nan
    kept.loc[is_conflicting, "status"] = "conflicting"
    return pd.concat([runs[~is_duplicate], kept])
