"""The values that each kind of plot draws."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from records import mark_further_cases_slow

from antiexplore import plot_results
from antiexplore.cli.main import main

NAME = "_$my"  # Matplotlib gives both characters a special meaning.


@pytest.fixture
def write_beta_grid(write_runs):
    """Runs 0 to 2 have beta 0, and runs 3 and 4 have beta 5. Run 2 diverged after one evaluation."""
    write_runs([10, 20, "diverged"], NAME, settings={"beta": 0.0})
    runs = write_runs([50, 70], NAME, settings={"beta": 5.0})
    (runs / "2" / "metrics.csv").write_text("step,seconds,critic_loss,return,score\n500,500,-7,80,8\n")
    return runs


@pytest.fixture
def draw_figure(tmp_path, monkeypatch):
    """Run `antiexplore plot` on runs/, and return the figure without rendering it."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))

    def run_command(kind, *flags):
        main(["plot", str(tmp_path / "runs"), "--kind", kind, *flags])
        return figures[-1]

    return run_command


@pytest.fixture
def draw_lines(write_beta_grid, draw_figure):
    """Plot the beta grid, and return the points of the first panel's lines by label."""

    def get_lines(kind, *flags):
        lines = draw_figure(kind, *flags).axes[0].lines
        return {line.get_label().strip(): line.get_xydata().tolist() for line in lines}

    return get_lines


@pytest.mark.parametrize(
    "kind",
    [
        "curves",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("time", "beta", "scores", "profile", "tuning")
        ),
    ],
)
def test_plot_is_written_as_pdf(write_beta_grid, tmp_path, kind):
    main(["plot", str(write_beta_grid), "--kind", kind, "--out", str(tmp_path / "figure.pdf")])
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    "kind", mark_further_cases_slow(["curves", "time", "beta", "scores", "profile", "tuning"])
)
def test_legend_and_caption_report_diverged_run(write_beta_grid, draw_figure, kind):
    figure = draw_figure(kind)
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert len(labels) > 1
    assert any("diverged" in label for label in labels)
    assert "worst-case value on its dataset (0.0)" in " ".join(figure.get_suptitle().split())


def test_caption_counts_runs_that_are_not_plotted(write_runs, draw_figure):
    write_runs([10, "running"])
    assert draw_figure("scores").get_suptitle() == "Excluded: 1 run still training."


@pytest.mark.parametrize("flags", mark_further_cases_slow([[], ["--metric", "score"]]))
def test_mean_curve_continues_diverged_run_at_worst_value(draw_lines, flags):
    lines = draw_lines("curves", *flags)
    assert lines[f"{NAME} beta=0 (1 diverged)"] == [[500, (15 + 25 + 8) / 3], [1000, (10 + 20 + 0) / 3]]
    assert lines["diverged"] == [[500, 8]]


def test_method_with_only_diverged_runs_is_plotted(write_runs, draw_lines):
    write_runs(["diverged"], "bc")
    assert draw_lines("curves")["BC (diverged)"] == [[500, 1004], [1000, 999]]


def test_legend_follows_the_order_of_methods_across_panels(write_runs, draw_figure):
    write_runs([1], "bc", "a")
    write_runs([2], "iql", "b")
    flags = [
        "--method",
        "iql as Z",
        "--method",
        "bc",
        "--dataset",
        "a as First",
        "--dataset",
        "b",
        "--width",
        "5.5",
    ]
    figure = draw_figure("curves", *flags)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Z", "BC", "behavior policy"]
    assert [axes.get_title() for axes in figure.axes] == ["First", "b"]
    assert figure.get_figwidth() == 5.5


def test_published_scores_are_reference_lines(write_runs, draw_figure):
    write_runs([1], dataset="hopper-medium-v2-regenerated.hdf5", preset="hopper-medium-v2")
    write_runs([1], dataset="walker2d-medium-v2")

    def get_quoted_lines(kind, *flags):
        return [
            (line.get_label(), line.get_xydata()[0, int(kind == "curves")])
            for axes in draw_figure(kind, *flags).axes
            for line in axes.lines
            if "quoted" in line.get_label()
        ]

    assert get_quoted_lines("curves", "--published") == [
        ("SAC-RND (quoted, original data)", 91.1),
        ("SAC-RND (quoted)", 92.7),
    ]
    assert get_quoted_lines("scores", "--method", "edac (quoted) as E")[1] == ("E (quoted)", 92.5)


def test_returned_figure_is_saved_with_truetype_fonts(write_runs, tmp_path):
    plot_results(write_runs([1, 2], NAME)).savefig(path := tmp_path / "figure.pdf")
    assert b"/FontFile2" in path.read_bytes()
    assert b"/Type3" not in path.read_bytes()


def test_time_is_divided_by_population_size(draw_lines):
    assert draw_lines("time")[f"{NAME} beta=5"] == [[250, 65], [500, 60]]


def test_beta_plot_shows_mean_per_beta(draw_lines):
    lines = draw_lines("beta")
    assert lines[f"{NAME} (1 diverged)"] == [[0, 10], [5, 60]]
    assert lines["diverged"] == [[0, 0]]


def test_beta_plot_reports_methods_without_beta(write_runs, draw_lines, capsys):
    write_runs([1], "bc")
    assert "BC" not in draw_lines("beta")
    assert "Not plotted (no sweep over beta): BC on hopper-medium-v2" in capsys.readouterr().err


def test_scores_plot_shows_mean_per_method(write_beta_grid, draw_figure):
    lines = draw_figure("scores").axes[0].lines
    means = [line.get_xydata().tolist() for line in lines if line.get_label() == "mean and 95% interval"]
    assert means == [[[10, 0]], [[60, 1]]]
    assert [list(line.get_xdata()) for line in lines if line.get_label() == "diverged"] == [[0]]


@pytest.mark.parametrize(
    ("label", "scores"), mark_further_cases_slow([("beta=5", [50, 70]), ("beta=0 (1 diverged)", [10, 20, 0])])
)
def test_profile_is_fraction_of_runs_above_threshold(draw_lines, label, scores):
    thresholds, fractions = np.transpose(draw_lines("profile")[f"{NAME} {label}"])
    assert fractions == pytest.approx((np.array(scores) > thresholds[:, None]).mean(1))


def test_expected_performance_includes_diverged_run(draw_lines):
    low, high = (10 + 20 + 0) / 3, 60
    assert np.allclose(
        draw_lines("tuning")[f"{NAME} (1 diverged)"], [[1, (low + high) / 2], [2, (low + 3 * high) / 4]]
    )


def test_coverage_map_counts_diverged_run_as_visiting_nothing(write_runs, draw_figure):
    runs = write_runs([1, 1, "diverged"])
    for index, visits in enumerate(["-1,3,0", "-1,1,1", "-1,9,9"]):
        (runs / str(index) / "visits.csv").write_text(visits)
    axes = draw_figure("coverage").axes[0]
    assert axes.images[0].get_array().ravel().tolist() == [None, 2 / 3, 1 / 3]
    assert "1 diverged" in axes.get_title()


def test_loss_curve_shows_diverged_run_apart_from_mean(draw_lines):
    lines = draw_lines("curves", "--metric", "critic_loss")
    assert lines[f"{NAME} beta=0 (2 of 3 seeds, 1 diverged)"] == [[500, -20], [1000, -15]]
    assert lines[f"{NAME} beta=0 (diverged)"] == [[500, -7]]
    assert "behavior policy" not in lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    mark_further_cases_slow(
        [
            ("time --metric critic_los", "Did you mean 'critic_loss'"),
            ("scores --metric critic_loss", "Use it with --kind curves or time"),
            ("profile --published", "cannot be drawn with --kind profile"),
            ("curves --width 500", "--width is in inches"),
            ("curves --best", "--best has no effect on --kind curves"),
            ("coverage --best", "--best has no effect on --kind coverage"),
            ("curves --metric critic_loss --measure success", "Pass only one of them"),
            ("coverage --measure success", "has no effect on --kind coverage"),
        ]
    ),
)
def test_invalid_or_ineffective_option_is_rejected(write_runs, draw_figure, arguments, message):
    write_runs([1], success=0.5)
    with pytest.raises(SystemExit, match=message):
        draw_figure(*arguments.split())


@pytest.mark.parametrize(
    "content",
    mark_further_cases_slow([None, b"", b"step,score\n500,1\n", b"\xff\0\n\0\n", b"step,score\n1000\n"]),
)
def test_run_with_incomplete_metrics_is_excluded_from_curve(write_beta_grid, draw_lines, capsys, content):
    path = write_beta_grid / "3" / "metrics.csv"
    path.unlink() if content is None else path.write_bytes(content)
    assert draw_lines("curves")[f"{NAME} beta=5 (1 of 2 seeds)"] == [[500, 75], [1000, 70]]
    assert f"{path.parent} has no complete metrics.csv" in capsys.readouterr().err


def test_only_curves_need_metrics(write_beta_grid, draw_lines):
    for path in write_beta_grid.glob("*/metrics.csv"):
        path.unlink()
    with pytest.raises(SystemExit, match="None of these runs has a curve"):
        draw_lines("curves")
    assert draw_lines("scores")["mean and 95% interval"] == [[60, 1]]


def test_curve_uses_steps_and_episode_count_common_to_all_seeds(write_beta_grid, draw_lines):
    histories = {"3": "250,1,10\n500,2,10\n1000,3,10\n1000,99,100", "4": "250,5,10\n500,,\n1000,7,10"}
    for run, rows in histories.items():
        (write_beta_grid / run / "metrics.csv").write_text(f"step,score,episodes\n{rows}\n")
    assert draw_lines("curves")[f"{NAME} beta=5"] == [[250, 3], [1000, 5]]
