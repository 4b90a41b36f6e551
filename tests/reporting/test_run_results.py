"""The dataframes of `load_results` and `load_metrics`."""

import math
import runpy

import pytest
from support import get_small_flags

from antiexplore import load_metrics, load_results
from antiexplore.cli.main import main
from antiexplore.utils.errors import UserError

SCRIPT = """
import antiexplore
from antiexplore.algorithms.bc import Bc

class First(Bc):
    pass

class Second(Bc):
    pass

for agent_class in (First, Second):
    antiexplore.train(agent_class, **FLAGS)
"""


def test_results_have_one_row_per_run(write_runs, tmp_path):
    runs = write_runs([1 / 3, "diverged", "running"], settings={"beta": 5.0, "value": 7})
    main(["pack", str(runs), "--out", str(tmp_path / "copy.zip")])
    results = load_results([runs, tmp_path / "copy.zip"], methods={"sac_rnd": "Ours"})
    assert list(results["status"]) == ["finished", "diverged", "running"]
    assert list(results["value"]) == pytest.approx([1 / 3, 0, math.nan], abs=0, nan_ok=True)
    assert list(results["score"].notna()) == [True, False, False]
    columns = ["method", "algorithm", "dataset", "steps", "beta", "value_setting"]
    assert list(results.loc[0, columns]) == ["Ours", "sac_rnd", "hopper-medium-v2", 1000, 5, 7]


def test_metrics_have_one_row_per_run_and_step(write_runs, capsys):
    runs = write_runs([1 / 3, "running", 5])
    (runs / "1" / "metrics.csv").write_text("step,seconds,alpha\n500,1,0.25\n1000,2,0.")  # killed mid-row
    (runs / "2" / "metrics.csv").unlink()
    metrics = load_metrics(runs)
    assert metrics[["seed", "step"]].values.tolist() == [[0, 500], [0, 1000], [1, 500]]
    assert (metrics.loc[1, "critic_loss"], metrics.loc[2, "alpha"]) == (-1 / 3, 0.25)
    assert f"{runs / '2'} has no complete metrics.csv" in capsys.readouterr().err
    with pytest.raises(UserError, match="None of these runs has a metrics"):
        load_metrics(runs / "2")


def test_classes_in_a_script_are_labeled_by_class_name(tmp_path):
    (path := tmp_path / "experiment.py").write_text(SCRIPT)
    flags = {"env": "none", "steps": 2, "out": tmp_path / "runs", **get_small_flags("bc")}
    runpy.run_path(str(path), {"FLAGS": flags}, "__main__")
    assert list(load_results(tmp_path / "runs")["method"]) == ["First", "Second"]
