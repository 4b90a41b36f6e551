"""`antiexplore report`, and the results page that it builds."""

import json

import numpy as np
import pytest
from matplotlib.image import imread
from records import parse_markdown_table, write_run
from support import ROOT

from antiexplore.cli.main import main
from antiexplore.storage.discovery import load_runs

RESULTS = ROOT / "results"


@pytest.fixture
def build_page(tmp_path):
    """Build a report from the given report.yaml, and return its README.md."""

    def run_command(layout):
        (tmp_path / "report.yaml").write_text(layout)
        main(["report", str(tmp_path)])
        return (tmp_path / "README.md").read_text()

    return run_command


def get_row_values(page):
    return [list(row.values()) for row in parse_markdown_table(page)]


@pytest.mark.slow
def test_results_page_is_current(tmp_path):
    main(["report", str(RESULTS), "--out", str(tmp_path)])
    assert (tmp_path / "README.md").read_bytes() == (RESULTS / "README.md").read_bytes(), "run `make results`"
    names = sorted(path.name for path in (tmp_path / "figures").iterdir())
    assert names == sorted(path.name for path in (RESULTS / "figures").iterdir())
    for name in names:
        rebuilt, stored = (imread(directory / "figures" / name) for directory in (tmp_path, RESULTS))
        assert rebuilt.shape == stored.shape, name
        assert (np.abs(rebuilt - stored) > 0.1).mean() < 1e-4, name  # Antialiasing differs between platforms.


def test_every_published_result_names_a_clean_commit():
    runs, unreadable_count = load_runs(list(RESULTS.glob("*.zip")))
    studies = [json.loads(path.read_bytes()) for path in RESULTS.glob("studies/*.json")]
    commits = {record["commit"] for record in [*(run.metadata for run in runs), *studies]}
    assert not unreadable_count
    assert all(commit and not commit.endswith("-dirty") for commit in commits)


def test_report_reads_archive_and_directory_of_the_same_name(write_runs, build_page, tmp_path):
    main(["pack", str(write_run(tmp_path / "old", 10)), "--out", str(tmp_path / "runs.zip")])
    write_runs([20], first_seed=1)
    assert "15.0 ± 7.1 (2)" in build_page("- table: {}")


def test_quote_path_is_relative_to_report(write_runs, build_page, tmp_path):
    write_runs([20])
    (tmp_path / "quoted.csv").write_text("algorithm,dataset,mean\nX,hopper-medium-v2,77")
    assert parse_markdown_table(build_page("- table: {quote: quoted.csv}"))[0]["X (quoted)"] == "77.0"


def test_plot_entry_writes_and_links_figure(write_runs, build_page, tmp_path):
    write_runs([20])
    assert "![loss](figures/loss.png)" in build_page(
        "- plot: {name: loss, kind: curves, metric: critic_loss}"
    )
    assert (tmp_path / "figures" / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_seeds_entry_lists_every_evaluation(write_runs, build_page):
    write_runs([10, 90])
    write_runs([50], dataset="other")
    page = build_page("- seeds: {dataset: hopper-medium-v2, legend: {SAC-RND: ours}}")
    assert get_row_values(page) == [["ours", "0", "15", "10"], ["ours", "1", "95", "90"]]


def test_seeds_entry_lists_diverged_run(write_runs, build_page):
    runs = write_runs([10, "diverged"])
    (runs / "1" / "metrics.csv").write_text("step,score\n500,7\n")
    assert get_row_values(build_page("- seeds: {}"))[1] == ["SAC-RND", "1", "diverged", "7", ""]


def test_origins_entry_lists_version_hardware_and_commits(write_runs, build_page, tmp_path):
    runs = write_runs([1, 2, 3], commit="abcdef012345", hardware="a CPU", versions={"antiexplore": "0.1.0"})
    main(["pack", str(runs), "--out", str(tmp_path / "runs.zip")])
    assert get_row_values(build_page("- origins: ['*.zip']")) == [
        ["runs.zip", "0.1.0", "a CPU", "3", "abcdef0"]
    ]


def test_published_entry_lists_published_scores(build_page):
    assert ["SAC-RND", "91.1 ± 10.1"] in get_row_values(build_page("- published: [hopper-medium-v2]"))


def test_table_entry_takes_methods_and_datasets_as_mappings(write_runs, build_page):
    page = build_page(
        f"- table: {{runs: {write_runs([20]).name}, methods: {{sac_rnd: A}}, dataset: {{hopper-medium: B}}}}"
    )
    assert parse_markdown_table(page) == [{"dataset": "B", "A": "20.0 (1)", "data": "44.0"}]


def test_yaml_alias_keeps_all_options(write_runs, build_page):
    write_runs([10, 20])
    assert (
        build_page("- table: &options {intervals: true}\n- table: *options").count("15.0 [10.0, 20.0]") == 2
    )


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("table: {}", "must be a list of entries"),
        ("- tabel: {}", "Did you mean 'table'"),
        ("- table: {held-out: [1]}", r"entry 1 \(table\).*Did you mean 'held_out'"),
        ("- table: {pick: beta, pick: tau}", "pick is set twice"),
        ("- table: {best: sometimes}", "Invalid best"),
        ("- table: {improvement: sac_rnd, tuning: true}", "different tables"),
        ("- study: {name: mnist, runs: other}", "Unknown option 'runs'"),
        ("- plot: {kind: scores}", "`name` is required"),
        ("- plot: {name: a, kind: scores}\n- plot: {name: a, kind: curves}", "also writes figures/a.png"),
        ("- plot: {name: a, kind: scores, legend: {BC: SAC-RND}}", "gives 2 methods the name 'SAC-RND'"),
        ("- seeds: {best: true}", "`best` has no effect"),
        ("- seeds: {dataset: hoper-medium}", "Did you mean 'hopper-medium'"),
        ("- seeds: {legend: {SAC-RN: ours}}", "Did you mean 'SAC-RND'"),
        ("- published: [swimmer]", "no published scores on swimmer"),
        ("- origins: ['*.zip']", "matches no file"),
    ],
)
def test_invalid_or_ineffective_entry_is_rejected(write_runs, build_page, layout, message):
    write_runs([10])
    write_runs([20], "bc")
    with pytest.raises(SystemExit, match=message):
        build_page(layout)
