"""Writes the files in this directory with the real libraries: `python generate.py NAME...`. See README.md."""

import os
import sys
import tempfile
import types
from pathlib import Path

import gymnasium
import h5py
import numpy as np

DIRECTORY = Path(__file__).parent
STEP_LIMIT = 15


class NoisyPlant(gymnasium.Env):
    """Actions lie in [-5, 5], and the noise hides their effect. The reward equals the action."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-5, 5)

    def __init__(self, config=None):
        self.state = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        self.state = (0.9 * self.state + 0.002 * action + self.np_random.normal(0, 0.4, 2)).astype(np.float32)
        return self.state, float(action[0]), bool(self.state[0] > 1), False, {}


def make_plant(config=None):
    return gymnasium.wrappers.TimeLimit(NoisyPlant(), STEP_LIMIT)


def collect_reference():
    """Return eight episodes under D4RL's keys. Most files hold exactly these."""
    env, rng, steps = make_plant(), np.random.default_rng(0), []
    for seed in range(8):
        observation, is_done = env.reset(seed=seed)[0], False
        while not is_done:
            action = rng.uniform(-5, 5, 1).astype(np.float32)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            steps.append(
                (
                    observation,
                    action,
                    np.float32(reward),
                    next_observation,
                    terminated,
                    truncated and not terminated,
                )
            )
            observation, is_done = next_observation, terminated or truncated
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))


def split_episodes(arrays):
    start_indices = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])[:-1] + 1
    columns = [np.split(values, start_indices) for values in arrays.values()]
    return [dict(zip(arrays, episode, strict=True)) for episode in zip(*columns, strict=True)]


def write_reference():
    np.savez(DIRECTORY / "reference.npz", **collect_reference())


def write_d3rlpy():
    import d3rlpy

    data = collect_reference()
    columns = [data[key] for key in ("actions", "rewards", "terminals", "timeouts")]
    dataset = d3rlpy.dataset.MDPDataset(list(np.split(data["observations"], 2, axis=1)), *columns)
    with (DIRECTORY / "d3rlpy.h5").open("w+b") as file:
        dataset.dump(file)
    return dataset


def write_imitation():
    from imitation.data import serialize
    from imitation.data.types import TrajectoryWithRew

    trajectories = [
        TrajectoryWithRew(
            np.vstack([x["observations"], x["next_observations"][-1:]]),
            x["actions"],
            None,
            True,
            x["rewards"],
        )
        for x in split_episodes(collect_reference())
    ]
    serialize.save(DIRECTORY / "imitation", trajectories)
    return trajectories


def write_robomimic():
    sys.modules["robomimic.algo"] = types.SimpleNamespace(
        algo_factory=None, RolloutPolicy=None
    )  # needs torchvision
    from robomimic.scripts.split_train_val import split_train_val_from_hdf5

    with h5py.File(DIRECTORY / "robomimic.hdf5", "w", libver="latest") as file:
        for index, x in enumerate(split_episodes(collect_reference())):
            demo = file.create_group(f"data/demo_{index}")
            demo.update({"obs/object": x["observations"], "next_obs/object": x["next_observations"]})
            demo.update(actions=x["actions"], rewards=x["rewards"], dones=x["terminals"].astype(int))
            demo.attrs["num_samples"] = len(x["rewards"])
    np.random.seed(0)
    split_train_val_from_hdf5(DIRECTORY / "robomimic.hdf5", val_ratio=0.25)


def write_rlds():
    """Convert the reference without next observations, as TFDS converts D4RL's v0 files."""
    from tensorflow_datasets.d4rl import dataset_utils

    with tempfile.TemporaryDirectory() as directory:
        with h5py.File(path := Path(directory, "d4rl.hdf5"), "w") as file:
            file.update({key: x for key, x in collect_reference().items() if key != "next_observations"})
        episodes = [episode for _, episode in dataset_utils.generate_examples(os.fspath(path))]
    steps = {key: np.concatenate([x["steps"][key] for x in episodes]) for key in episodes[0]["steps"]}
    np.savez(DIRECTORY / "rlds.npz", **steps)
    return episodes


def write_tianshou():
    """Fill a vector buffer until it wraps, with a random policy whose outputs lie in [-1, 1]."""
    import torch
    from tianshou.algorithm.algorithm_base import Policy
    from tianshou.data import Batch, Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    class RandomPolicy(Policy):
        def forward(self, batch, state=None, **kwargs):
            return Batch(act=torch.tanh(torch.randn(len(batch.obs), 1)))

    torch.manual_seed(0)
    policy = RandomPolicy(NoisyPlant.action_space, action_scaling=True)
    buffer = VectorReplayBuffer(100, 2)
    collector = Collector(policy, DummyVectorEnv([make_plant] * 2), buffer)
    collector.collect(n_step=140, reset_before_collect=True, gym_reset_kwargs={"seed": 0})
    buffer.save_hdf5(os.fspath(DIRECTORY / "tianshou.h5"))
    return buffer


def write_rllib():
    """Write two shards, with an episode that continues from the first into the second."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # otherwise Ray starts a cluster on demand
    import pyarrow.parquet
    from ray.data._internal.arrow_block import ArrowBlockBuilder
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    gymnasium.register("NoisyPlant-v0", NoisyPlant, max_episode_steps=STEP_LIMIT)
    runner = SingleAgentEnvRunner(config=PPOConfig().environment("NoisyPlant-v0").debugging(seed=0))
    (DIRECTORY / "rllib").mkdir(exist_ok=True)
    chunks = []
    for shard in range(2):
        # The recorder's own row conversion and Ray Data's own table builder, without a Ray cluster.
        recorder = types.SimpleNamespace(output_compress_columns=[], _samples=[])
        chunks += (new_chunks := runner.sample(num_timesteps=50))
        OfflineSingleAgentEnvRunner._map_episodes_to_data(recorder, new_chunks)
        columns = {key: [row[key] for row in recorder._samples] for key in recorder._samples[0]}
        pyarrow.parquet.write_table(
            ArrowBlockBuilder._table_from_pydict(columns), DIRECTORY / "rllib" / f"shard-{shard}.parquet"
        )
    return chunks


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[f"write_{name}"]()
