"""Synthetic run directories, and parsers for the tables that are built from them."""

import csv
import json

import pytest

from antiexplore.reporting.tables import score_table

SIMULATOR = {"name": "Sim-v0", "fidelity": "faithful", "step_limit": 9}
SIMULATOR |= {"reference": [0, 1000], "kwargs": {}, "wrappers": []}


def write_run(
    directory,
    score,
    /,
    seed=0,
    algorithm="sac_rnd",
    dataset="hopper-medium-v2",
    steps=1000,
    settings=(),
    **fields,
):
    """Write run.json and metrics.csv. A string as `score` is a status, and `fields` override run.json.

    The return is 10 times the score. There are two evaluations, and the one at `steps // 2` scores 5 more.
    """
    settings = dict(settings)
    status, score = (score, 999) if isinstance(score, str) else ("finished", score)
    config = {"dataset": dataset, "env": "", "simulator": "faithful", "seed": seed}
    metadata = {
        **{"format": 1, "algorithm": algorithm, "algorithm_hash": "aaaaaaa", "seed": seed, "status": status},
        **{"dataset": dataset, "data_hash": "ddddddd", "preset": dataset, "population": 2, "seconds": steps},
        **{"dataset_return": 440, "dataset_score": 44, "step": steps, "precision": "float32"},
        **{"return": 10 * score, "score": score, "success": None, "simulator": SIMULATOR},
        "settings": {"gamma": 0.99, "precision": "auto"} | settings,
        "changed": list(settings),
        "config": {**config, "steps": steps, "eval_episodes": 10, "gamma": 0.99, **settings},
        **fields,
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "run.json").write_text(json.dumps(metadata))
    rows = [
        f"{step},{step},{-value},{10 * value},{value},\n"
        for step, value in ((steps // 2, score + 5), (steps, score))
    ]
    (directory / "metrics.csv").write_text(
        "".join(["step,seconds,critic_loss,return,score,success\n", *rows])
    )
    return directory


def parse_markdown_table(table):
    """Return the rows of a Markdown table as dicts keyed by column name."""
    lines = [line for line in table.splitlines() if line.startswith("| ")]
    header, *rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines]
    return [dict(zip(header, row, strict=True)) for row in rows]


def get_table_cells(paths, columns="algorithm", **options):
    """Return the rows of the Markdown score table, without bold markers."""
    return parse_markdown_table(score_table(paths, columns=columns, **options).replace("**", ""))


def get_cells_by_settings(paths, column="SAC-RND", **options):
    """Return one column of the Markdown score table, keyed by the rows' hyperparameter labels."""
    return {row.get("settings", ""): row[column] for row in get_table_cells(paths, **options)}


def get_csv_rows(paths, **options):
    """Return the rows of the CSV score table."""
    return list(csv.DictReader(score_table(paths, "csv", **options).splitlines()))


def mark_further_cases_slow(cases):
    """Return `parametrize` values of which only the first runs in the fast suite."""
    first_case, *further_cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*first_case),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in further_cases),
    ]
