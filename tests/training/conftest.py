import gymnasium
import numpy as np
import pytest
from support import get_small_flags

from antiexplore.training.train import train


class CorridorEnv(gymnasium.Env):
    """The state is (position, time), and actions are in [0, 4]. Position 1 gives a reward and terminates."""

    def __init__(self, is_reproducible=True):
        self.observation_space = gymnasium.spaces.Box(np.float32([-9, 0]), np.float32([9, 9]))
        self.action_space = gymnasium.spaces.Box(0, 4, (1,))
        self.is_reproducible, self.reset_count = is_reproducible, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reset_count += 1
        drift = 0 if self.is_reproducible else self.reset_count / 99
        self.state = np.array([self.np_random.uniform(-1, 0) - drift, 0])
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state = self.state + np.array([(action[0] - 2) / 2 + self.np_random.normal(0, 0.1), 1])
        return self.state, float(self.state[0] > 1), bool(self.state[0] > 1), False, {}


@pytest.fixture(autouse=True, scope="session")
def register_corridor_envs():
    gymnasium.register("Corridor-v0", CorridorEnv, max_episode_steps=7)
    gymnasium.register(
        "DriftingCorridor-v0", CorridorEnv, max_episode_steps=7, kwargs={"is_reproducible": False}
    )


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return {
        "observations": rng.normal(size=(200, 4)),
        "actions": rng.uniform(-1, 1, (200, 2)),
        "rewards": rng.normal(size=200),
        "terminals": np.arange(200) % 20 == 19,
    }


@pytest.fixture
def train_offline(tmp_path, arrays):
    """Train a small run on `arrays`, without a simulator. The default algorithm, BC, is the fastest."""

    def train_runs(out="runs", algorithm="bc", **flags):
        defaults = {"dataset": arrays, "steps": 60, "log_every": 10, "checkpoint_every": 20, "device": "cpu"}
        return train(algorithm, out=tmp_path / out, **get_small_flags(algorithm) | defaults | flags)

    return train_runs


@pytest.fixture
def train_online(tmp_path):
    """Train a small run in the corridor."""

    def train_runs(out="runs", algorithm="sac_rnd", **flags):
        defaults = {"mode": "online", "env": "Corridor-v0", "device": "cpu", "eval_episodes": 1}
        defaults |= {"steps": 60, "random_steps": 15, "log_every": 10, "checkpoint_every": 20}
        return train(algorithm, out=tmp_path / out, **get_small_flags(algorithm) | defaults | flags)

    return train_runs
