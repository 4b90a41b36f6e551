"""Which runs are pooled as the seeds of one cell, and how copies of a run are resolved."""

import math
import shutil

import pytest
from records import SIMULATOR, get_cells_by_settings, get_csv_rows, get_table_cells, mark_further_cases_slow

from antiexplore.reporting.filters import Selection
from antiexplore.reporting.loading import label_saved_runs
from antiexplore.reporting.tables import score_table
from antiexplore.storage.discovery import load_runs
from antiexplore.utils.errors import UserError


@pytest.mark.parametrize(
    "difference",
    mark_further_cases_slow(
        [
            {"steps": 2000},
            {"data_hash": "eeeeeee"},
            {"algorithm_hash": "bbbbbbb"},
            {"simulator": SIMULATOR | {"name": "Other-v0", "fidelity": "own"}},
            {"simulator": SIMULATOR | {"step_limit": 5}},
            {"format": 2, "simulator_hash": "eeeeeee"},
            {"precision": "bfloat16"},
            {"format": 2, "episodes": 2},
            {"evaluation_seed": 0},
            {"settings": {"gamma": 0.5}},
            {"settings": {"gamma": 0.5}, "changed": []},
        ]
    ),
)
@pytest.mark.parametrize("first_seed", mark_further_cases_slow([2, 0]))
def test_runs_that_differ_beyond_the_seed_are_not_pooled(write_runs, difference, first_seed):
    write_runs([10, 10])
    table = score_table(write_runs([90, 90], first_seed=first_seed, **difference))
    assert "10.0 ± 0.0 (2)" in table
    assert "90.0 ± 0.0 (2)" in table
    assert "50.0" not in table


@pytest.mark.parametrize(
    ("field", "values"),
    mark_further_cases_slow(
        [
            ("variables_hash", "ab"),
            ("data_structure_hash", "ab"),
            ("simulator_packages", [{"x": "1"}, {"x": "2"}]),
        ]
    ),
)
def test_runs_that_differ_in_a_format_3_key_field_are_not_pooled(write_runs, field, values):
    for seed, value in enumerate(values):
        runs = write_runs([10 + seed], first_seed=seed, format=3, **{field: value})
    assert sorted(row["score"] for row in get_csv_rows(runs)) == ["10.0", "11.0"]


def test_runs_are_pooled_by_the_precision_that_was_used(write_runs):
    write_runs([1], "bc", precision="bfloat16")
    write_runs([10])
    runs = write_runs([20], first_seed=1, settings={"precision": "float32"})
    assert get_cells_by_settings(runs) == {"": "15.0 ± 7.1 (2)"}
    write_runs([90], first_seed=2, precision="bfloat16")
    assert get_cells_by_settings(runs)["precision=float32"] == "15.0 ± 7.1 (2)"
    assert get_cells_by_settings(runs)["precision=bfloat16"] == "90.0 (1)"


def test_episode_count_is_shown_if_it_varies(write_runs):
    write_runs([10], episodes=10)
    write_runs([20], first_seed=1)
    runs = write_runs([30], first_seed=2, episodes=100)
    assert [(row["episodes"], row["SAC-RND"]) for row in get_table_cells(runs)] == [
        ("10", "15.0 ± 7.1 (2)"),
        ("100", "30.0 (1)"),
    ]


def test_diverged_run_stays_in_the_cell_of_reevaluated_seeds(write_runs):
    write_runs(["diverged"], "bc")
    write_runs([10, 20], episodes=100)
    runs = write_runs(["diverged"], first_seed=2)
    assert [
        (row["algorithm"], row["episodes"], row["score"], row["diverged"]) for row in get_csv_rows(runs)
    ] == [
        ("bc", "10", "", "1"),
        ("sac_rnd", "100", "10.0", "1"),
    ]


def test_run_without_simulator_is_unscored(write_runs):
    runs = write_runs([5], simulator=None, **{"return": None})
    assert get_cells_by_settings(runs) == {"": "1 unscored"}
    assert "`antiexplore select`" in score_table(runs).replace("\\", "")


@pytest.mark.parametrize(
    "copies", mark_further_cases_slow([[10, 90], [90, 10], [10, "diverged"], [10, 10, 90]])
)
def test_conflicting_copies_are_excluded_and_reported(write_runs, capsys, copies):
    for score in copies:
        write_runs([score])
    runs = write_runs([50], first_seed=1)
    assert get_cells_by_settings(runs) == {"": "50.0 (1), 1 conflicting"}
    assert f"{runs / str(len(copies) - 1)} are the same run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "copies", mark_further_cases_slow([[10, 10], ["running", 10], [10, "running"], [math.nan, 10]])
)
def test_identical_or_superseded_copy_counts_once(write_runs, capsys, copies):
    for score in copies:
        runs = write_runs([score])
    assert get_cells_by_settings(runs) == {"": "10.0 (1)"}
    assert get_csv_rows(runs)[0]["seeds"] == "1"
    assert not capsys.readouterr().err


def test_run_that_predates_an_option_pools_with_its_default(write_runs, tmp_path):
    write_runs([10])
    write_runs([20], first_seed=1, format=2, settings={"depth": 3}, changed=[], simulator_hash=None)
    runs = write_runs([12, 12], format=2, settings={"depth": 4})
    expected = {"depth=3": "15.0 ± 7.1 (2)", "depth=4": "12.0 ± 0.0 (2)"}
    assert get_cells_by_settings(runs) == expected
    assert get_cells_by_settings(runs, selection=Selection(pick="depth")) == {"": "15.0 ± 7.1 (2), depth=3"}
    (sweep := tmp_path / "sweep.yaml").write_text("algorithm: sac_rnd\ndepth: [3, 4]\nseed: [0, 1]")
    assert get_cells_by_settings(runs, selection=Selection(str(sweep))) == expected


def test_symlinks_are_followed_without_loops(write_runs, tmp_path):
    runs = write_runs([10, 20, 99])
    shutil.move(runs / "1", tmp_path / "elsewhere")
    shutil.move(runs / "2", tmp_path / "unrelated")
    targets = {
        "linked": tmp_path / "elsewhere",
        "alias": runs / "0",
        "loop": runs,
        "up": tmp_path,
        "broken": "broken",
    }
    for name, target in targets.items():
        (runs / name).symlink_to(target)
    assert get_cells_by_settings(runs) == {"": "15.0 ± 7.1 (2)"}


def test_directory_without_runs_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no runs in"):
        score_table([tmp_path])


def test_saved_runs_are_labeled_by_method(write_runs):
    write_runs([1], settings={"beta": 1})
    write_runs([1], settings={"beta": 2})
    saved_runs, _ = load_runs([write_runs([1], "bc")])
    labels = {run.name: label for run, label in label_saved_runs(saved_runs).items()}
    assert labels == {"0": "SAC-RND beta=1", "1": "SAC-RND beta=2", "2": "BC"}


def test_released_seed_is_pooled_whatever_its_unused_options(write_runs):
    write_runs([10], settings={"novelty_limit": 2})
    new_fields = {"format": 3, "changed": [], "unused": ["novelty_limit"]}
    runs = write_runs([20], first_seed=1, settings={"novelty_limit": 1.05, "units": "raw"}, **new_fields)
    assert get_cells_by_settings(runs) == {"": "15.0 ± 7.1 (2)"}
    write_runs([11], settings={"novelty_limit": 3})  # 0.2.0 trained this duplicate of seed 0
    assert get_cells_by_settings(runs) == {
        "novelty_limit=1.05": "15.0 ± 7.1 (2)",
        "novelty_limit=3": "11.0 (1)",
    }
