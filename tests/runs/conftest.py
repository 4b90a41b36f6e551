import sys
from pathlib import Path

import numpy as np
import pytest

from antiexplore import load_dataset, train
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm


@pytest.fixture(autouse=True)
def isolate_user_modules(tmp_path, monkeypatch):
    """Run in an importable temporary directory, and unload the modules that the test wrote there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python misses an edit within the same second
    loaded_names = set(sys.modules)
    yield
    for name in sys.modules.keys() - loaded_names:
        top_level = name.partition(".")[0]
        if (tmp_path / top_level).is_dir() or (tmp_path / f"{top_level}.py").exists():
            del sys.modules[name]


@pytest.fixture(scope="session")
def arrays():
    """Four episodes of 10 steps, of which each starts where the previous one ended."""
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (40, 2)).astype(np.float32)
    states = np.concatenate([np.zeros((1, 2), np.float32), actions.cumsum(0)])
    return {
        "observations": states[:-1],
        "actions": actions,
        "rewards": -np.abs(states[1:]).sum(1),
        "next_observations": states[1:],
        "terminals": np.zeros(40, bool),
        "timeouts": np.arange(40) % 10 == 9,
    }


@pytest.fixture(scope="session")
def small_flags(arrays):
    dataset = load_dataset(arrays, "none")
    return {"dataset": dataset, "steps": 2, "hidden_dim": 8, "batch_size": 8, "precision": "float32"}


@pytest.fixture
def plan_grid(small_flags):
    """Return a function that plans the runs of an algorithm, given by name, path or class."""

    def plan_small_grid(algorithm, **flags):
        loaded = Algorithm.load(algorithm) if isinstance(algorithm, str) else Algorithm(algorithm)
        return plan_runs(loaded, None, small_flags | flags)

    return plan_small_grid


@pytest.fixture
def plan_path(plan_grid):
    """Return a function that gives the directory of one run, without training it."""

    def plan_single_path(algorithm, **flags) -> Path:
        [run] = plan_grid(algorithm, **flags)
        return run.directory.path

    return plan_single_path


@pytest.fixture
def train_run(small_flags):
    """Return a function that trains one run and gives its directory."""

    def train_single_run(algorithm, **flags) -> Path:
        [path] = train(algorithm, **small_flags | flags)
        return path

    return train_single_run
