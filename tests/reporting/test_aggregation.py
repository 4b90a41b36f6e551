"""Means, family aggregates and bold cells, and how diverged runs enter them."""

import math
import re
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import (
    SIMULATOR,
    get_cells_by_settings,
    get_csv_rows,
    get_table_cells,
    mark_further_cases_slow,
    parse_markdown_table,
    write_run,
)

from antiexplore.reporting.filters import Selection
from antiexplore.reporting.tables import score_table

LOCOMOTION = ("hopper-medium-v2", "walker2d-medium-v2")
NO_REFERENCE_SCORES = {"score": None, "dataset_score": None}


def get_bold_columns(runs, **options):
    rows = parse_markdown_table(score_table(runs, columns="algorithm", **options))
    return [[name for name, cell in row.items() if "**" in cell] for row in rows]


def test_running_run_is_counted_outside_the_mean(write_runs):
    assert get_cells_by_settings(write_runs([10, 20, "running"])) == {"": "15.0 ± 7.1 (2), 1 running"}


def test_diverged_run_counts_as_random_policy(write_runs):
    runs = write_runs([10, 20, "diverged"], simulator=SIMULATOR | {"reference": [-30, 970]})
    assert get_cells_by_settings(runs) == {"": "10.0 ± 10.0 (3), 1 diverged"}
    assert "counts as the worst-case value on its dataset (0.0)" in score_table(runs)
    [row] = get_csv_rows(runs)
    assert (row["seeds"], row["diverged"], float(row["score"])) == ("3", "1", 10)
    assert float(row["return"]) == (100 + 200 - 30) / 3


def test_diverged_run_counts_as_worst_run_if_that_is_below_random(write_runs):
    write_runs([-6], "bc")
    write_runs([-90], "bc", "other.npz", preset=None)
    runs = write_runs([18, "diverged"])
    assert get_table_cells(runs)[0]["SAC-RND"] == "6.0 ± 17.0 (2), 1 diverged"


def test_diverged_run_counts_as_worst_intermediate_return(write_runs):
    runs = write_runs([-15, -15, "diverged"], **NO_REFERENCE_SCORES, dataset_return=None)
    (runs / "0" / "metrics.csv").write_text("step,return\n500,-1200\n1000,-150\n")
    assert float(get_csv_rows(runs)[0]["value"]) == (-150 - 150 - 1200) / 3


def test_diverged_run_counts_as_behavior_policy_if_that_is_worst(write_runs):
    runs = write_runs([-10, "diverged"], **NO_REFERENCE_SCORES, dataset_return=-900)
    assert float(get_csv_rows(runs)[0]["value"]) == -500


@pytest.mark.parametrize(
    ("measure", "stored", "expected"),
    mark_further_cases_slow(
        [("success", 0.8, 40), ("coverage", 0.8, 40), ("tv_share", 0.2, 60), ("first_reward", 100, 550)]
    ),
)
def test_diverged_run_counts_as_worst_possible_bounded_measure(write_runs, measure, stored, expected):
    runs = write_runs([1, "diverged"], settings={"mode": "online"}, **{measure: stored})
    assert float(get_csv_rows(runs, selection=Selection(measure=measure))[0]["value"]) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("final_return", mark_further_cases_slow([math.nan, math.inf, None]))
def test_nonfinite_final_return_counts_as_divergence(write_runs, final_return):
    write_runs([10, 20])
    runs = write_runs([5], first_seed=2, **{"return": final_return})
    assert get_cells_by_settings(runs) == {"": "10.0 ± 10.0 (3), 1 diverged"}
    assert get_cells_by_settings(runs, selection=Selection(best=True)) == {"": "13.3 ± 12.6 (3), 1 diverged"}


def test_cell_with_only_diverged_runs_has_no_mean(write_runs):
    runs = write_runs(["diverged", "diverged"])
    assert get_cells_by_settings(runs) == {"": "2 diverged"}
    assert get_csv_rows(runs)[0]["score"] == ""


def test_unrewarded_run_counts_at_its_length_in_csv(write_runs):
    write_runs([1], settings={"mode": "online"}, first_reward=100)
    runs = write_runs([1], settings={"mode": "online"}, first_seed=1)
    assert float(get_csv_rows(runs)[0]["first_reward"]) == 550


def test_family_average_and_iqm_include_diverged_runs(write_runs):
    write_runs([80, "diverged", "diverged", "diverged"], dataset=LOCOMOTION[0])
    runs = write_runs([40, 40, 40, 40], dataset=LOCOMOTION[1])
    average, iqm = get_csv_rows(runs)[-2:]
    assert (float(average["score"]), average["diverged"]) == ((20 + 40) / 2, "3")
    assert (float(iqm["score"]), iqm["diverged"]) == ((0 + 40 + 40 + 40) / 4, "3")


def test_family_includes_dataset_on_which_every_run_diverged(write_runs):
    write_runs(["diverged"], dataset=LOCOMOTION[0])
    runs = write_runs([40], dataset=LOCOMOTION[1])
    assert [row["SAC-RND"] for row in get_table_cells(runs)] == [
        "1 diverged",
        "40.0 (1)",
        *["20.0, 1 diverged"] * 2,
    ]


@pytest.mark.slow
@settings(max_examples=15, deadline=None)
@given(st.lists(st.integers(-50, 120), min_size=6, max_size=6), st.sets(st.integers(1, 5), min_size=1))
def test_divergence_never_raises_an_aggregate(tmp_path_factory, scores, diverged_indices):
    def get_values(indices):
        directory = tmp_path_factory.mktemp("runs")
        for index, score in enumerate(scores):
            status = "diverged" if index in indices else "finished"
            write_run(directory / str(index), score, index // 2, dataset=LOCOMOTION[index % 2], status=status)
        return {row["dataset"]: float(row["value"]) for row in get_csv_rows(directory) if row["value"]}

    stable_values, values = get_values(set()), get_values(diverged_indices)
    assert len(values) >= 3
    assert all(value <= stable_values[name] + 1e-9 for name, value in values.items())


def test_family_needs_all_datasets_at_one_length(write_runs):
    scores = dict(zip(LOCOMOTION, [[0, 10, 20, 30], [40, 50, 60, 1000]], strict=True))
    for index, (dataset, values) in enumerate(scores.items()):
        write_runs(values, dataset=dataset)
        write_runs(values, "edac", dataset, steps=1000 * (1 + index))
    write_runs([5], "bc")
    runs = write_runs([1e6], dataset="mine.hdf5", preset="hopper-medium-v2")
    average, iqm = [row for row in get_csv_rows(runs) if row["dataset"].startswith("locomotion")]
    assert (average["algorithm"], average["dataset"]) == ("sac_rnd", "locomotion, average of 2")
    assert float(average["score"]) == statistics.mean(map(statistics.mean, scores.values()))
    assert float(iqm["low"]) < float(iqm["score"]) == 35 < float(iqm["high"])
    assert get_table_cells(runs)[-1]["SAC-RND"].startswith("35.0 [")


def test_intervals_apply_to_family_average(write_runs):
    for dataset in LOCOMOTION:
        runs = write_runs([10, 30], dataset=dataset)
    assert get_table_cells(runs, intervals=True)[-2]["SAC-RND"] == "20.0 [10.0, 30.0]"


def test_dataset_without_checksum_is_not_reported_as_d4rl(write_runs):
    for dataset in ("maze2d-umaze-v1", "maze2d-large-v1"):
        runs = write_runs([60], "iql", dataset)
    rows = {row["dataset"]: row for row in get_table_cells(runs, published=True)}
    assert rows["maze2d-umaze-v1 (unverified)"]["IQL"] == "60.0 (1)"
    assert rows["maze2d-umaze-v1 (unverified)"]["IQL (quoted)"] == "42.1 ± 0.6†"
    assert get_csv_rows(runs)[2]["dataset"] == "maze2d (not D4RL's data), average of 2"


def test_best_cell_and_statistical_ties_are_bold(write_runs):
    write_runs([80, 90, 100])
    write_runs([70, 85, 95], "iql")
    runs = write_runs([30, 31, 32], "bc")
    assert get_bold_columns(runs, published=True)[0] == ["IQL", "SAC-RND"]
    assert "Welch's two-sided t-test" in score_table(runs)
    assert "*" not in score_table(runs, "csv")


def test_cell_with_diverged_run_is_never_bold(write_runs):
    write_runs([80, 90, 100])
    write_runs([30, 31, 32], "bc")
    runs = write_runs([200, 200, "diverged"], "cql")
    assert get_bold_columns(runs) == [["SAC-RND"]]
    assert "diverged or unscored runs is never bold" in score_table(runs)


def test_single_method_is_not_bold(write_runs):
    assert not re.search(r"\*|Bold", score_table(write_runs([1, 2])))


def test_lowest_cell_is_bold_if_lower_is_better(write_runs):
    write_runs([1, 1], tv_share=0.9)
    runs = write_runs([1, 1], "edac", tv_share=0.1)
    assert get_bold_columns(runs, selection=Selection(measure="tv_share")) == [["EDAC"]]


def test_family_average_and_iqm_are_bold_if_tied(write_runs):
    for dataset in LOCOMOTION:
        write_runs([80, 90, 100], dataset=dataset)
        write_runs([75, 88, 99], "iql", dataset)
        runs = write_runs([30, 31, 32], "bc", dataset)
    assert get_bold_columns(runs) == [["IQL", "SAC-RND"]] * 4
