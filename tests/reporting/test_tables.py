"""The score table, the comparison tables, and the options of `antiexplore table`."""

import csv

import pytest
from records import SIMULATOR, get_table_cells, mark_further_cases_slow, parse_markdown_table

from antiexplore.reporting.filters import Selection
from antiexplore.reporting.tables import score_table
from antiexplore.utils.errors import UserError


def get_row_values(table):
    return [list(row.values()) for row in parse_markdown_table(table)]


@pytest.fixture
def write_comparison_runs(write_runs):
    write_runs([3, 4], dataset="a")
    write_runs([1, 2], "iql", "a")
    write_runs([9, "diverged"], dataset="b")
    write_runs([5, 6], "iql", "b")
    write_runs([99], "iql", "c")
    return write_runs([4], "bc", "a")


@pytest.fixture
def write_beta_grid(write_runs):
    for beta in (25.0, 0.3, 5.0):
        runs = write_runs([beta], settings={"beta": beta})
    return runs


def test_default_table_has_one_column_per_algorithm(write_runs):
    write_runs([30], "bc")
    assert get_table_cells(write_runs([80, 90, 100], settings={"gamma": 0.9}), columns="") == [
        {"dataset": "hopper-medium", "BC": "30.0 (1)", "SAC-RND": "90.0 ± 10.0 (3)", "data": "44.0"}
    ]


def test_caption_states_protocol(write_runs):
    table = score_table(write_runs([80], settings={"gamma": 0.9}))
    assert "Final normalized score over 10 episodes, in runs of 1,000 updates" in table
    assert "Evaluated in Sim-v0" in table
    assert "All SAC-RND runs set gamma=0.9" in table


def test_caption_has_two_sentences_and_the_note_has_the_rest(write_runs):
    write_runs([30, 31], "bc")
    runs = write_runs([80, 90, "diverged"], settings={"gamma": 0.9})
    write_runs([50, 51], "iql")
    _, caption, note = score_table(runs, published=True).split("\n\n")
    assert [sentence.split()[0] for sentence in caption.split(". ")] == ["Final", "Bold"]
    assert all(
        text in note for text in ("Note: ", "gamma=0.9", "Welch", "worst-case", "arXiv", "refer to v2")
    )
    assert score_table(runs, published=True, caption="Mine.").split("\n\n")[1:] == [
        "Mine.",
        note.replace("Note:", f"Note: {caption}"),
    ]


def test_default_layout_avoids_blank_columns(write_runs):
    write_runs([1], "bc")
    for beta in (1, 2, 3):
        runs = write_runs([beta], settings={"beta": beta})
    [row] = get_table_cells(runs, columns="")
    assert list(row) == ["dataset", "BC", *(f"SAC-RND beta={beta}" for beta in (1, 2, 3)), "data"]
    rows = get_table_cells(runs, columns="", published=True)  # 13 columns would not fit on a page
    assert all(row["hopper-medium"] for row in rows)
    assert rows[-1] == {"algorithm": "TD3+BC (quoted)", "hopper-medium": "60.4 ± 3.5"}


def test_family_has_separate_rows_for_each_kind_of_simulator(write_runs):
    for dataset in ("hopper-medium-v2", "walker2d-medium-v2"):
        write_runs([10], dataset=dataset)
        runs = write_runs(
            [20], dataset=dataset, simulator=SIMULATOR | {"name": "Old-v0", "fidelity": "original"}
        )
    averages = [row for row in get_table_cells(runs) if row["dataset"] == "average of 2"]
    assert [(row["simulator"], row["SAC-RND"]) for row in averages] == [
        ("faithful", "10.0"),
        ("original", "20.0"),
    ]


def test_method_columns_state_run_lengths(write_runs):
    write_runs([1], "bc", steps=100)
    write_runs([2], steps=200)
    table = score_table(write_runs([3], steps=400), columns="method")
    assert list(parse_markdown_table(table)[0])[1:4] == [
        "BC",
        "SAC-RND (200 updates)",
        "SAC-RND (400 updates)",
    ]
    assert "Run lengths: BC 100; SAC-RND 200 or 400." in table


def test_per_seed_table_has_full_precision(write_runs, run_table_command):
    runs = write_runs([1 / 3, "diverged"])
    assert get_row_values(run_table_command(runs, "--per-seed")) == [
        ["hopper-medium", "SAC-RND", "0", "finished", repr(1 / 3)],
        ["hopper-medium", "SAC-RND", "1", "diverged", "0.0"],
    ]
    rows = csv.DictReader(run_table_command(runs, "--per-seed", "--format", "csv").splitlines())
    assert [(row["value"], row["score"]) for row in rows] == [(repr(1 / 3), repr(1 / 3)), ("0.0", "")]


def test_columns_can_be_a_hyperparameter(write_beta_grid):
    [row] = get_table_cells(write_beta_grid, columns="beta")
    assert list(row.items())[2:5] == [(f"beta={beta}", f"{beta:.1f} (1)") for beta in (0.3, 5, 25)]


def test_columns_can_be_datasets(write_beta_grid):
    rows = get_table_cells(write_beta_grid, columns="dataset")
    assert [row["hopper-medium"] for row in rows] == ["0.3 (1)", "5.0 (1)", "25.0 (1)", "44.0"]


def test_unknown_column_is_rejected(write_beta_grid):
    with pytest.raises(UserError, match="Did you mean 'beta'"):
        score_table(write_beta_grid, columns="betta")


def test_approximate_simulators_and_raw_returns_are_marked(write_runs):
    write_runs([1], dataset="own.npz", preset=None, score=None, dataset_score=None)
    runs = write_runs(
        [1], dataset="pen-human-v1", simulator=SIMULATOR | {"name": "Pen-v0", "fidelity": "approximate"}
    )
    assert [row["dataset"] for row in get_table_cells(runs)] == [
        "own.npz (return)",
        "pen-human (approximate)",
    ]


def test_other_measure_is_not_marked_as_return(write_runs):
    write_runs([1], dataset="own.npz", preset=None, score=None, dataset_score=None, success=0.5)
    rows = get_table_cells(write_runs([1], success=0.5), selection=Selection(measure="success"))
    assert [row["dataset"] for row in rows] == ["hopper-medium", "own.npz"]


def test_returns_from_another_simulator_get_a_separate_row(write_runs):
    write_runs([50])
    stock_simulator = SIMULATOR | {"name": "Stock-v4", "fidelity": "own"}
    runs = write_runs([50], simulator=stock_simulator, dataset_score=None, score=None)
    assert [list(row.values()) for row in get_table_cells(runs)] == [
        ["hopper-medium", "50.0 (1)", "44.0"],
        ["hopper-medium (return)", "500.0 (1)", "440.0"],
    ]


def test_paths_can_be_strings_paths_or_iterables(write_runs):
    runs = write_runs([1, 2])
    assert len({score_table(paths) for paths in (runs, str(runs), [runs, str(runs)], runs.iterdir())}) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    mark_further_cases_slow(
        [
            ("--format csv --columns dataset", "--columns does not apply to CSV"),
            ("--tuning --published", "--published applies only to the score table"),
            ("--improvement sac_rnd --columns dataset", "--columns applies only to the score table"),
            ("--per-seed --intervals", "--intervals applies only to the score table"),
            ("--format csv --caption Scores", "CSV has no caption"),
            ("--label tab:scores", "--label applies only to LaTeX"),
            ("--format latex --label a}b", "is not a LaTeX key"),
            ("--no-runs", "--no-runs would ignore"),
            ("--held-out 1", "--held-out requires --pick"),
            ("--best --measure estimate", "Omit --best"),
            ("--measure coverage", "value for --measure coverage"),
        ]
    ),
)
def test_option_without_effect_is_rejected(write_beta_grid, run_table_command, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_table_command(write_beta_grid, *flags.split())


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [
        ("--measure", "success", "coverage"),
        ("--format", "markdown", "csv"),
        *[(flag, "a", "b") for flag in ("--sweep", "--columns", "--quote", "--improvement")],
    ],
)
def test_second_value_of_single_valued_option_is_rejected(run_table_command, capsys, flag, first, second):
    with pytest.raises(SystemExit):
        run_table_command("runs", flag, first, flag, second)
    assert f"{flag} takes one value, but was given both {first} and {second}" in capsys.readouterr().err


def test_improvement_is_averaged_over_common_datasets(write_comparison_runs, run_table_command):
    assert get_row_values(run_table_command(write_comparison_runs, "--improvement", "sac_rnd")) == [
        ["SAC-RND", "BC", "0.25", "1"],
        ["SAC-RND", "IQL", "0.75 [0.50, 1.00]", "2"],
    ]


def test_improvement_accepts_display_name(write_comparison_runs, run_table_command):
    table = run_table_command(write_comparison_runs, "--improvement", "IQL", "--format", "csv")
    assert "IQL,SAC-RND,0.25,0.0,0.5,2" in table


def test_improvement_rejects_unknown_algorithm(write_runs, run_table_command):
    with pytest.raises(SystemExit, match="Did you mean 'sac_rnd'"):
        run_table_command(write_runs([1]), "--improvement", "sacrnd")


def test_diverged_run_loses_to_worst_finished_run(write_runs, run_table_command):
    write_runs([-5], "iql")
    table = run_table_command(write_runs(["diverged"]), "--improvement", "sac_rnd")
    assert get_row_values(table) == [["SAC-RND", "IQL", "0.00", "1"]]


def test_expected_performance_increases_with_budget(write_runs, run_table_command):
    runs = write_runs([40], "bc")
    for beta, score in enumerate([0, 90, 0]):
        write_runs([score, score], settings={"beta": beta})
    assert [row[1:] for row in get_row_values(run_table_command(runs, "--tuning"))] == [
        ["BC", "1", "40.0", "", ""],
        ["SAC-RND", "3", "30.0 [30.0, 30.0]", "50.0 [50.0, 50.0]", "63.3 [63.3, 63.3]"],
    ]


def test_expected_performance_counts_diverged_configuration(write_runs, run_table_command):
    write_runs([80], settings={"beta": 1})
    [row] = parse_markdown_table(
        run_table_command(write_runs(["diverged"], settings={"beta": 2}), "--tuning")
    )
    assert (row["diverged runs"], row["best of 1"], row["best of 2"]) == ("1", "40.0", "60.0")


def test_expected_performance_needs_two_configurations(write_runs, run_table_command):
    with pytest.raises(SystemExit, match="Train a grid"):
        run_table_command(write_runs([40], "bc"), "--tuning")
