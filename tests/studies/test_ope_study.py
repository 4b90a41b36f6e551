"""The studies of off-policy evaluation."""

import json

import numpy as np
import pytest
from support import ROOT

from antiexplore import train
from antiexplore.cli.main import main
from antiexplore.evaluation.ope import create_protocol
from antiexplore.studies.base import render_study
from antiexplore.studies.ope import DEVELOPMENT, HELD_OUT, build_table


def make_policy_row(true_return, value, verdict, failed_checks=()):
    row = {"true": true_return, "value": value, "low": value - 1, "high": value + 1}
    return row | {"verdict": verdict, "failed_checks": list(failed_checks)}


def test_table_counts_verdicts_against_the_true_returns():
    policies = [
        make_policy_row(3, 9, "better"),
        make_policy_row(5, 5, "unclear"),
        make_policy_row(6, 6.5, "better"),
        make_policy_row(10, 7, "unclear", ["support"]),
    ]
    system = {"is_held_out": True, "behavior": 5, "random": 0, "policies": policies}
    cells, _ = build_table({"systems": {"plant": system, "other": system | {"is_held_out": False}}})
    assert list(cells["system"]) == ["other", "all development systems", "plant", "all held-out systems"]
    assert list(cells.iloc[-1])[1:] == ["1 of 2", "0 of 1", "3 of 4", "2 of 3", "0.70", "-0.20"]


def test_half_of_the_systems_are_held_out():
    assert len(HELD_OUT) == len(DEVELOPMENT) == 17
    assert not HELD_OUT.keys() & DEVELOPMENT.keys()


@pytest.mark.parametrize("name", [name for name, system in (DEVELOPMENT | HELD_OUT).items() if system])
def test_true_return_of_the_behavior_policy_matches_its_dataset(name, monkeypatch):
    monkeypatch.setattr("antiexplore.studies.ope_systems.TRUE_RETURN_EPISODES", 200)
    system = (DEVELOPMENT | HELD_OUT)[name]
    dataset = system.record_dataset(np.random.default_rng(2))
    protocol = create_protocol(dataset)
    assert (protocol.returns is None) == (system.layout == "tuples")
    if (recorded := protocol.returns) is not None:
        standard_error = recorded.std() * (1 / len(recorded) + 1 / 200) ** 0.5
        true_return = system.compute_true_return(system.behavior_policy, dataset, protocol)
        assert true_return == pytest.approx(recorded.mean(), abs=5 * standard_error)


@pytest.mark.slow
def test_study_measures_sixteen_policies_of_a_system(tmp_path, set_ope_updates, capsys):
    set_ope_updates(3)
    main(["study", "ope", "--dataset", "near-optimal data", "--steps", "2", "--out", str(tmp_path)])
    [result] = json.loads((tmp_path / "studies" / "ope.json").read_text())["systems"].values()
    assert len(result["policies"]) == 16
    assert result["random"] < result["behavior"] < 0
    assert "all development systems" in capsys.readouterr().out
    assert (tmp_path / "studies" / "ope.png").exists()


def test_released_selection_study_renders(tmp_path):
    table = render_study(
        "selection", ROOT / "tests" / "released" / "selection_study.json", tmp_path / "a.png"
    )
    assert "better: 95.5 against 93.6" in table


@pytest.mark.slow
def test_selection_study_compares_both_estimators_with_measured_returns(tmp_path, set_ope_updates):
    set_ope_updates(3)
    train("bc", dataset="tank", steps=2, hidden_dim=8, eval_episodes=1, seed=[0, 1], out=tmp_path)
    main(["study", "selection", "--out", str(tmp_path)])
    result = json.loads((tmp_path / "studies" / "selection.json").read_text())["datasets"]["tank"]
    assert [len(result[key]) for key in ("true", "estimate", "fitted_q")] == [2, 2, 2]
    assert result["estimate"][0] >= result["estimate"][1]
