"""The options that select runs: --sweep, --dataset, --best, --pick, --held-out and --measure."""

import json
import math

import pytest
from records import get_cells_by_settings, get_table_cells, mark_further_cases_slow, parse_markdown_table

from antiexplore.reporting.filters import Selection
from antiexplore.reporting.tables import score_table
from antiexplore.storage.migrations import RELEASED_ALGORITHM_HASHES
from antiexplore.utils.errors import UserError

RELEASED_SAC_RND = {"format": 2, "algorithm_hash": RELEASED_ALGORITHM_HASHES["sac_rnd"]}


@pytest.fixture
def select_sweep(tmp_path):
    """Write a sweep file, and return the selection of its runs."""

    def write_sweep(text):
        (path := tmp_path / "my sweep.yaml").write_text(text)
        return Selection(sweep=str(path))

    return write_sweep


@pytest.fixture
def write_beta_grid(write_runs):
    write_runs([50, 50, 10, 20], settings={"beta": 1.0})
    write_runs([40, 40, 90, 90], settings={"beta": 2.0})
    return write_runs([99, "diverged", 99, 99], settings={"beta": 3.0})


def test_best_reports_highest_evaluation(write_runs):
    table = score_table(write_runs([10]), selection=Selection(best=True))
    assert "15.0 (1)" in table
    assert "Best normalized score" in table


@pytest.mark.parametrize(
    ("measure", "expected"),
    mark_further_cases_slow([("success", "90.0"), ("tv_share", "10.0"), ("", "30.0")]),
)
def test_best_selects_evaluation_by_measure(write_runs, measure, expected):
    runs = write_runs([20], success=0.1, tv_share=0.1)
    rows = ["100,,,,0.0", "250,300,30,0.2,0.5", "500,100,10,0.9,0.3", "1000,200,20,0.1,0.1"]
    (runs / "0" / "metrics.csv").write_text("\n".join(["step,return,score,success,tv_share", *rows, ""]))
    assert get_cells_by_settings(runs, selection=Selection(best=True, measure=measure))[""].startswith(
        expected
    )


def test_best_leaves_run_without_metrics_unscored(write_runs, capsys):
    runs = write_runs([10, 20])
    (runs / "1" / "metrics.csv").unlink()
    assert get_cells_by_settings(runs, selection=Selection(best=True)) == {"": "15.0 (1), 1 unscored"}
    assert f"{runs / '1'} has no complete metrics.csv" in capsys.readouterr().err


def test_pick_selects_on_tuning_seeds_and_reports_held_out_seeds(write_beta_grid):
    selection = Selection(pick="beta", held_out=[2, 3])
    assert get_cells_by_settings(write_beta_grid, selection=selection) == {"": "15.0 ± 7.1 (2), beta=1"}
    assert "seeds 2, 3 are reported" in score_table(write_beta_grid, selection=selection)


def test_pick_without_held_out_seeds_states_its_bias(write_beta_grid):
    table = score_table(write_beta_grid, selection=Selection(pick="beta"))
    assert "65.0 ± 28.9 (4), beta=2" in table
    assert "optimistically biased" in table


def test_repeated_held_out_flags_accumulate(write_beta_grid, run_table_command):
    table = run_table_command(write_beta_grid, "--pick", "beta", "--held-out", "2", "--held-out", "3")
    assert "15.0 ± 7.1 (2), beta=1" in table


@pytest.mark.parametrize("held_out", mark_further_cases_slow([[7], [2, 7], [0, 1, 2, 3]]))
def test_held_out_must_be_proper_subset_of_seeds(write_beta_grid, held_out):
    with pytest.raises(UserError, match="some but not all"):
        score_table(write_beta_grid, selection=Selection(pick="beta", held_out=held_out))


def test_pick_rejects_best_value_without_held_out_runs(write_runs):
    write_runs([90], settings={"beta": 1})
    runs = write_runs([10, 10], settings={"beta": 2})
    with pytest.raises(UserError, match="beta=1 is the best value for SAC-RND on hopper-medium-v2"):
        score_table(runs, selection=Selection(pick="beta", held_out=[1]))


def test_pick_prefers_value_without_nonfinite_returns(write_runs):
    write_runs([99, math.nan], settings={"beta": 1})
    runs = write_runs([10, 10], settings={"beta": 2})
    assert get_cells_by_settings(runs, selection=Selection(pick="beta")) == {"": "10.0 ± 0.0 (2), beta=2"}


@pytest.mark.parametrize(
    ("measure", "expected"),
    mark_further_cases_slow(
        [("success", "90.0 (1), beta=2"), ("tv_share", "10.0 (1), beta=3"), ("estimate", "7.0 (1), beta=4")]
    ),
)
def test_pick_ranks_by_measure(write_runs, measure, expected):
    results = [(99, 0.1, 0.9, 1), (1, 0.9, 0.5, 2), (2, 0.5, 0.1, 3), (3, 0.2, 0.2, 7)]
    for index, (score, success, tv_share, estimate) in enumerate(results):
        runs = write_runs([score], settings={"beta": index + 1}, success=success, tv_share=tv_share)
        content = {"format": 1, "step": 1000, "data_return": 0, "estimate": estimate, "low": 0, "high": 9}
        (runs / str(index) / "estimate.json").write_text(json.dumps(content))
    assert get_cells_by_settings(runs, selection=Selection(pick="beta", measure=measure)) == {"": expected}


@pytest.mark.parametrize(
    "flags", mark_further_cases_slow([["--pick", "beta", "--pick", "tau"], ["--pick", "tau,beta"]])
)
def test_several_picks_select_jointly(write_runs, run_table_command, flags):
    for beta, tau, score in [(1, 0.1, 60), (1, 0.2, 50), (2, 0.1, 0), (2, 0.2, 70)]:
        runs = write_runs([score], settings={"beta": beta, "tau": tau})
    [row] = parse_markdown_table(run_table_command(runs, *flags))
    assert row["SAC-RND"] == "70.0 (1), beta=2 tau=0.2"


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        (
            "actor_beta",
            {"critic_beta=1": "50.0 (1), actor_beta=1", "critic_beta=5": "30.0 (1), actor_beta=5"},
        ),
        ("actor_beta,critic_beta", {"": "50.0 (1), actor_beta=1 critic_beta=1"}),
    ],
)
def test_pick_of_separate_betas_includes_the_equal_pairs(write_runs, pick, expected):
    write_runs([50], settings={"beta": 1}, changed=[])  # the preset
    write_runs([10], settings={"actor_beta": 1, "critic_beta": 5})
    write_runs([20], settings={"actor_beta": 5, "critic_beta": 1})
    runs = write_runs([30], settings={"beta": 5})
    assert get_cells_by_settings(runs, selection=Selection(pick=pick)) == expected


@pytest.mark.parametrize("index", ["0", "1"])
def test_estimate_is_read_from_whichever_copy_has_it(write_runs, index):
    write_runs([10])
    runs = write_runs([10])
    content = {"format": 1, "step": 1000, "data_return": 0, "estimate": 7, "low": 0, "high": 9}
    (runs / index / "estimate.json").write_text(json.dumps(content))
    assert get_cells_by_settings(runs, selection=Selection(measure="estimate")) == {"": "7.0 (1)"}


def test_pick_rejects_unknown_hyperparameter(write_beta_grid):
    with pytest.raises(UserError, match="Did you mean 'gamma'"):
        score_table(write_beta_grid, selection=Selection(pick=["beta", "gama"]))


def test_dataset_filter_matches_unverified_name(write_runs, run_table_command):
    write_runs([10])
    table = run_table_command(write_runs([20], dataset="maze2d-umaze-v1"), "--dataset", "maze2d-umaze-v1")
    assert [row["SAC-RND"] for row in parse_markdown_table(table)] == ["20.0 (1)"]


def test_sweep_selects_its_runs_and_counts_missing_ones(write_runs, select_sweep):
    selection = select_sweep(
        "algorithm: sac_rnd\ndataset: hopper-medium-v2\nseed: 0,1\nsteps: 1e3\nbeta: [1, 2]\nout: x"
    )
    write_runs([10], settings={"beta": 1.0})
    write_runs([77], settings={"beta": 2.0, "gamma": 0.5})
    runs = write_runs([77], "bc")
    assert [list(row.values())[1:-1] for row in get_table_cells(runs, selection=selection)] == [
        ["beta=1", "10.0 (1), 1 missing"],
        ["beta=2", "2 missing"],
    ]
    assert "3 missing runs, use: antiexplore sweep '" in score_table(runs, selection=selection)


def test_sweep_values_are_parsed_as_in_training(write_runs, select_sweep):
    selection = select_sweep(
        "algorithm: sac_rnd\ndataset: hopper-medium-v2\nnorm: [1, off]\ntag: 1.10\nentropy: None"
    )
    for norm in (True, False):
        runs = write_runs([5], settings={"norm": norm, "tag": "1.10", "entropy": None})
    assert [row["SAC-RND"] for row in get_table_cells(runs, selection=selection)] == ["5.0 (1)"] * 2


def test_sweep_rejects_invalid_value(write_runs, select_sweep):
    with pytest.raises(UserError, match="seed must be"):
        score_table(write_runs([5]), selection=select_sweep("algorithm: sac_rnd\nseed: 1.5"))


def test_sweep_ignores_options_without_effect(write_runs, select_sweep):
    runs = write_runs([5], settings={"novelty_limit": 1.05}, changed=[], unused=["novelty_limit"])
    selection = select_sweep("algorithm: sac_rnd\nnovelty_limit: [1.5, 4]")
    assert get_cells_by_settings(runs, selection=selection) == {"": "5.0 (1)"}


@pytest.mark.parametrize(
    ("options", "column", "expected"),
    mark_further_cases_slow(
        [
            ("dataset: tank", "SAC-RND auto@v1", "10.0 (1)"),
            ("dataset: swimmer", "SAC-RND", "1 missing"),
            ("dataset: swimmer\nbeta: auto", "SAC-RND auto@v1", "20.0 (1)"),
            ("dataset: car\nbeta: auto", "SAC-RND auto", "1 missing"),
        ]
    ),
)
def test_sac_rnd_sweep_matches_auto_runs_only_where_it_trains_them(
    write_runs, select_sweep, options, column, expected
):
    for dataset, score in (("tank", 10), ("swimmer", 20)):
        runs = write_runs(
            [score], dataset=dataset, settings={"beta": "auto", "units": "standard"}, **RELEASED_SAC_RND
        )
    selection = select_sweep(f"algorithm: sac_rnd\n{options}")
    assert list(get_cells_by_settings(runs, column, selection=selection).values()) == [expected]
