"""The studies on the user's algorithm files and on finished runs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from released import golden
from support import read_metric_rows

import antiexplore
from antiexplore.cli.main import main

# The bonus is the squared distance from an action, less 1. It needs no SAC, and is partly negative.
DISTANCE_SOURCE = """
from dataclasses import dataclass
from antiexplore.algorithms import bc

@dataclass(frozen=True)
class Config(bc.Config):
    center: float = 0.0

class Distance(bc.Bc):
    config: Config

    def bonus(self, state, action):
        return (action - self.config.center).square().sum(-1) - 1
"""


@pytest.fixture(autouse=True)
def write_user_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("antiexplore.studies.discrimination.SAMPLE_COUNT", 500)
    Path("distance.py").write_text(DISTANCE_SOURCE)
    np.savez("data.npz", **golden.make_dataset("continuous"))


def measure_study(name, flags, monkeypatch):
    """Run a study without drawing its figure, and return its result file."""
    monkeypatch.setattr(f"antiexplore.studies.{name}.plot_results", lambda record, path: None)
    main(["study", name, *flags.split()])
    return json.loads(Path(f"runs/studies/{name}.json").read_text())


def test_gradient_study_applies_each_option_to_the_algorithms_that_have_it(monkeypatch):
    Path("options.yaml").write_text("center: [0.6, 0]\nhidden_dim: 8")
    flags = "--algorithm distance.py,sac_rnd --prior gated --config_path options.yaml --seed 0 --steps 2"
    record = measure_study("gradients", flags, monkeypatch)
    assert list(record["fields"]) == ["distance center=0.6", "distance center=0", "sac_rnd"]
    # Descent ends at the center, which is inside the data of one of the four states, or of none.
    assert [field["arrived"] for field in record["fields"].values()][:2] == [[0.25], [0]]
    settings = record["bonuses"]["sac_rnd"]["settings"]
    assert (settings["prior"], settings["rnd_pretrain_steps"]) == ("gated", 2)


def test_new_actor_minimizes_the_bonus_of_any_agent(monkeypatch):
    Path("options.yaml").write_text("center: 0.7\nhidden_dim: 16")
    flags = "--algorithm distance.py --config_path options.yaml --dataset data.npz --seed 0 --steps 200"
    [curves] = measure_study("minimisation", f"{flags} --label Ours", monkeypatch)["actors"]["Ours"].values()
    assert (
        curves["bonus_policy"][-1][0] < min(curves["bonus_policy"][0][0], curves["bonus_random"][0][0]) - 0.5
    )


def test_finished_runs_give_their_trained_bonuses_and_ensembles(monkeypatch, capsys):
    flags = {"dataset": "data.npz", "steps": 2, "hidden_dim": 8, "batch_size": 8, "precision": "float32"}
    runs = antiexplore.train("sac_rnd", beta=1, seed=[0, 1], rnd_pretrain_steps=20, **flags)
    for algorithm in ("sac_n", "distance.py", "bc"):
        antiexplore.train(algorithm, **flags)
    with pytest.raises(SystemExit, match="'distance', which is not shipped code"):
        main(["study", "discrimination", "--runs", "runs"])

    Path("data.npz").rename("moved.npz")
    main("study discrimination --runs runs --algorithm distance.py --dataset moved.npz".split())  # noqa: SIM905
    signals = json.loads(Path("runs/studies/discrimination.json").read_text())["signals"]
    is_ensemble = {label: signal["is_ensemble"] for label, signal in signals.items()}
    assert is_ensemble == {"distance": False, "sac_n": True, "sac_rnd": False}
    assert signals["distance"]["edges"][0] < 0
    assert "bc has no method bonus" in capsys.readouterr().err

    monkeypatch.setattr("antiexplore.studies.minimisation.BATCH_SIZE", 8)  # the batch that training logged
    flags = f"--runs {runs[1]} {runs[0]} --dataset moved.npz --steps 1"
    actors = measure_study("minimisation", flags, monkeypatch)["actors"]["sac_rnd"]
    logged = [float(read_metric_rows(run)[-1]["bonus_data"]) for run in runs]
    assert [curves["bonus_data"][0] for curves in actors.values()] == [pytest.approx(logged, rel=1e-3)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mnist --algorithm distance.py", "applies only to"),
        ("gradients --algorithm sac_n", "sac_n has no method bonus"),
        ("gradients --algorithm distance.py --prior gated", "Unknown option of these algorithms 'prior'"),
        ("gradients --prior gated,film_last --label One", "2 different names, for: gated, film_last"),
        ("minimisation --algorithm dqn_rnd --dataset cartpole", "discrete actions or images"),
    ],
)
def test_invalid_selection_raises(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["study", *arguments.split(), "--seed", "0"])
