"""An environment that raises, hangs or returns NaN loses no training progress."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from support import ROOT, read_metric_rows, read_run_metadata, read_run_outputs, wait_until

from antiexplore import score_table, train
from antiexplore.cli.main import main
from antiexplore.utils.errors import UserError

pytestmark = [pytest.mark.slow, pytest.mark.processes]

# The file `failure` holds the failure mode and the number of steps before it, since workers read it too.
FLAKY_ENV_SOURCE = """
import math, pathlib, time
import gymnasium
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv

class FlakyEnv(InvertedPendulumEnv):
    step_count = 0

    def reset(self, *, seed=None, options=None):
        self.is_smoke_test = seed == 0
        return super().reset(seed=seed)

    def step(self, action):
        state, reward, *rest = super().step(action)
        self.step_count += 1
        mode, delay = pathlib.Path("failure").read_text().split()
        if mode == "always" or (not self.is_smoke_test and self.step_count > int(delay)):
            pathlib.Path("failed").touch()
            while mode == "hang":  # Short sleeps, as Python misses a signal that arrives just as one starts.
                time.sleep(1)
            if not mode.startswith("nan"):
                raise KeyError("sensor")
            return (state * math.nan, reward, *rest) if mode == "nan_state" else (state, math.nan, *rest)
        return state, reward, *rest

gymnasium.register("Flaky-v0", "flaky:FlakyEnv", max_episode_steps=5)
"""
FLAGS = {"env": "flaky:Flaky-v0", "hidden_dim": 8, "batch_size": 8, "num_critics": 2, "device": "cpu"}
FLAGS |= {"steps": 40, "log_every": 10, "eval_every": 20, "eval_episodes": 1}
ONLINE_FLAGS = {"mode": "online", "random_steps": 5}
NO_FAILURE = "raise 999"


@pytest.fixture(autouse=True)
def install_flaky_env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("flaky.py").write_text(FLAKY_ENV_SOURCE)
    yield
    sys.modules.pop("flaky", None)
    gymnasium.registry.pop("Flaky-v0", None)


def read_only_run_metadata():
    [path] = Path("runs").glob("*/run.json")
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def assert_resumed_equals_uninterrupted(**flags):
    Path("failure").write_text(NO_FAILURE)
    [resumed], [uninterrupted] = (train("sac_n", out=out, **FLAGS | flags) for out in ("runs", "reference"))
    assert read_run_outputs(resumed) == read_run_outputs(uninterrupted)


def test_broken_env_is_reported_before_training():
    Path("failure").write_text("always 0")
    with pytest.raises(UserError, match=r"Flaky-v0 .*flaky\.py, line \d+: KeyError: 'sensor'"):
        train("sac_n", **FLAGS)
    assert not list(Path("runs").glob("*/metrics.csv"))


@pytest.mark.parametrize(
    ("flags", "failure", "step"),
    [({}, "raise 0", 20), (ONLINE_FLAGS, "raise 13", 13)],
)
def test_env_error_loses_no_step_and_no_evaluation(flags, failure, step):
    Path("failure").write_text(failure)
    with pytest.raises(UserError, match="sensor"):
        train("sac_n", **FLAGS | flags)
    assert read_only_run_metadata()["step"] == step
    assert_resumed_equals_uninterrupted(**flags)


def test_offline_run_resumes_after_env_code_is_fixed(capsys):
    Path("failure").write_text("raise 0")
    with pytest.raises(UserError, match="sensor"):
        train("sac_n", **FLAGS)
    fixed_source = FLAKY_ENV_SOURCE.replace('raise KeyError("sensor")', "return state, reward, *rest")
    Path("flaky.py").write_text(fixed_source)
    [run] = train("sac_n", **FLAGS)
    assert "resuming from step 20" in capsys.readouterr().err
    assert [row["step"] for row in read_metric_rows(run) if row["return"]] == ["20", "40"]
    assert read_run_metadata(run)["status"] == "finished"


@pytest.mark.parametrize(
    ("flags", "failure", "step", "signal_number"),
    [({"eval_every": 40}, "hang 0", 40, signal.SIGUSR2), (ONLINE_FLAGS, "hang 13", 13, signal.SIGTERM)],
)
def test_signal_saves_and_exits_while_env_hangs(flags, failure, step, signal_number):
    Path("failure").write_text(failure)
    arguments = [f"--{name}={value}" for name, value in (FLAGS | flags).items()]
    with subprocess.Popen([sys.executable, ROOT / "algorithms" / "sac_n.py", *arguments]) as process:
        try:
            wait_until(Path("failed").exists)
            process.send_signal(signal_number)
            assert process.wait(timeout=120) in (128 + signal_number, -signal_number)
        finally:
            process.kill()
    assert read_only_run_metadata().items() >= {"step": step, "status": "running"}.items()
    assert_resumed_equals_uninterrupted(**flags)


@pytest.mark.parametrize("failure", ["nan_reward 0", "nan_state 0"])
def test_nan_from_env_gives_null_return_in_valid_json(failure):
    Path("failure").write_text(failure)
    with pytest.raises(SystemExit, match="No run has a result"):
        main(["train", "sac_n", *(f"--{name}={value}" for name, value in (FLAGS | {"steps": 2}).items())])
    metadata = read_only_run_metadata()
    assert (metadata["status"], metadata["return"]) == ("finished", None)
    assert "1 diverged" in score_table("runs")
