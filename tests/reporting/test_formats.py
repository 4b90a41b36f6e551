"""Escaping and number formatting in Markdown, LaTeX and CSV."""

import shutil
import subprocess

import pytest
from records import get_csv_rows, get_table_cells

from antiexplore.reporting.tables import score_table
from antiexplore.utils.errors import UserError

SPECIAL_NAMES = {"algorithm": "=my_rnd&co", "dataset": "[50%] a|b #1 <i>$^~{x}\\_.npz", "preset": None}


@pytest.fixture
def make_latex_table(write_runs):
    write_runs([1, 2], "bc")
    write_runs([8, 9], "iql")
    write_runs([1, 2], "bc", "hopper-expert-v2-regenerated.hdf5", preset="hopper-expert-v2")
    runs = write_runs([1, 2], **SPECIAL_NAMES, settings={"my_x": 1})
    return score_table(runs, "latex", published=True, caption="β ≤ 5 -- Λ", label="tab:my_scores")


def test_mean_that_rounds_to_zero_has_no_sign(write_runs):
    assert get_table_cells(write_runs([-0.01]))[0]["SAC-RND"] == "0.0 (1)"


def test_markdown_escapes_names(write_runs):
    [row] = get_table_cells(write_runs([1], **SPECIAL_NAMES))
    assert row["dataset"] == r"[50%] a\|b #1 \<i\>\$^\~{x}\\\_.npz"


def test_csv_escapes_formulas(write_runs):
    [row] = get_csv_rows(write_runs([1], **SPECIAL_NAMES))
    assert (row["algorithm"], row["dataset"]) == ("'=my_rnd&co", SPECIAL_NAMES["dataset"])


def test_latex_escapes_names(make_latex_table):
    assert r"=my\_rnd\&co" in make_latex_table
    assert r"50\%" in make_latex_table
    assert r"\textbf{8.5 $\pm$ 0.7}" in make_latex_table
    assert "deviation of 2 seeds." in make_latex_table
    assert r"$\beta$ $\leq$ 5 -{}- $\Lambda$" in make_latex_table
    assert r"}\label{tab:my_scores}" in make_latex_table


def test_latex_table_of_one_dataset_has_methods_as_rows(write_runs):
    for algorithm in ("bc", "iql"):
        write_runs([1, 1], algorithm)
    write_runs([5, 2], settings={"beta": 1})
    table = score_table(write_runs([6, 3], settings={"beta": 2}), "latex", pick="beta", held_out=[1])
    assert "Method & hopper-medium" in table
    assert r"SAC-RND & \phantom{0}\textbf{3.0} ($\beta$=2)" in table
    assert "Behavior policy & 44.0" in table
    assert "from 1, 2 by the mean over the seeds 0, and the held-out seeds 1 are reported" in table


def test_latex_cells_state_seed_counts_that_differ(write_runs):
    write_runs([-1], "bc")
    table = score_table(write_runs([8, 9]), "latex")
    assert r"$-$1.0 (1)" in table
    assert r"8.5 $\pm$ 0.7 (2)" in table


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles(make_latex_table, tmp_path, packages):
    preamble = f"\\documentclass{{article}}\\usepackage{{{packages}}}"
    (tmp_path / "table.tex").write_text(
        f"{preamble}\\begin{{document}}\n{make_latex_table}\n\\end{{document}}"
    )
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "table.tex"], cwd=tmp_path, check=True
    )
    assert "graphicx" not in packages or "Overfull" not in (tmp_path / "table.log").read_text()


def test_unknown_format_is_rejected(write_runs):
    with pytest.raises(UserError, match="Did you mean 'latex'"):
        score_table(write_runs([1]), "LaTex")
