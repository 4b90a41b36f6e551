"""Other libraries' real objects, and files that those libraries wrote, give the steps that were taken.

The plant's reward equals the action that it received, which shows whether loading recovers its units.
"""

import pickle
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import h5py
import numpy as np
import pyarrow.parquet
import pytest
import torch
from data.sources.library_files.generate import STEP_LIMIT, NoisyPlant, split_episodes
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.data.loading import load_dataset
from antiexplore.data.saving import save_npz
from antiexplore.utils.errors import UserError

FILES = Path(__file__).with_name("library_files")
PLANT = "NoisyPlant-v0"
REFERENCE = dict(np.load(FILES / "reference.npz"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class CameraEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 6, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(8, 6, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}


gymnasium.register(PLANT, NoisyPlant, max_episode_steps=STEP_LIMIT)
gymnasium.register("RandomCamera-v0", CameraEnv, max_episode_steps=5)


class StepRecorder(gymnasium.Wrapper):
    """Records what the environment itself saw."""

    def __init__(self, env_id):
        super().__init__(gymnasium.make(env_id))
        self.steps = []

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps.append(
            (self.observation, action, reward, observation, terminated, truncated and not terminated)
        )
        self.observation = observation
        return observation, reward, terminated, truncated, info

    def get_arrays(self):
        return dict(zip(REFERENCE, map(np.array, zip(*self.steps, strict=True)), strict=True))


def assert_actions_equal_rewards(dataset):
    assert (dataset.action_low, dataset.action_high) == (-5, 5)
    assert 5 * dataset.transitions.actions[:, 0] == pytest.approx(dataset.transitions.rewards, abs=1e-5)


def assert_has_steps(dataset, arrays):
    """The dataset must hold exactly the transitions of `arrays`, in order."""
    transitions = dataset.transitions
    np.testing.assert_array_equal(transitions.states, arrays["observations"])
    np.testing.assert_array_equal(transitions.next_states, arrays["next_observations"])
    np.testing.assert_array_equal(transitions.terminals, arrays["terminals"])
    np.testing.assert_allclose(transitions.rewards, arrays["rewards"], rtol=1e-6)


def compute_returns(arrays):
    episodes = split_episodes(arrays | {"timeouts": np.append(arrays["timeouts"][:-1], True)})
    is_finished = arrays["terminals"][-1] or arrays["timeouts"][-1]
    return [episode["rewards"].sum() for episode in episodes[: None if is_finished else -1]]


def assert_has_reference_without_next_observations(dataset, arrays=REFERENCE):
    """A timeout row has no next state, and a terminal row's next state is unused."""
    transitions, is_kept = dataset.transitions, ~arrays["timeouts"]
    np.testing.assert_array_equal(transitions.states, arrays["observations"][is_kept])
    np.testing.assert_array_equal(transitions.terminals, arrays["terminals"][is_kept])
    np.testing.assert_array_equal(transitions.rewards, arrays["rewards"][is_kept])
    is_nonterminal = is_kept & ~arrays["terminals"]
    np.testing.assert_array_equal(
        transitions.next_states[~transitions.terminals], arrays["next_observations"][is_nonterminal]
    )


def test_reference_has_both_kinds_of_ending():
    assert REFERENCE["terminals"].sum() >= 2 and REFERENCE["timeouts"].sum() >= 2


# Stable-Baselines3


def fill_sb3_buffer(env_id, step_count, env_count=1, algorithm="SAC", **options):
    """Run an SB3 algorithm without any update. Return its buffer, and each environment's own record."""
    sb3 = pytest.importorskip("stable_baselines3")
    recorders = [StepRecorder(env_id) for _ in range(env_count)]
    envs = sb3.common.vec_env.DummyVecEnv([lambda env=env: env for env in recorders])
    options = {"buffer_size": 1000, "learning_starts": 10**6, "train_freq": 1, **options}
    model = getattr(sb3, algorithm)(
        "MlpPolicy", envs, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu", **options
    )
    model.learn(step_count * env_count)
    return model.replay_buffer, [recorder.get_arrays() for recorder in recorders]


@pytest.mark.parametrize("env", [PLANT, ""])
@pytest.mark.parametrize("env_count", [1, 3])
def test_sb3_buffer_gives_the_environments_steps_and_units(env, env_count):
    buffer, records = fill_sb3_buffer(PLANT, 70, env_count)
    dataset = load_dataset(buffer, env)
    assert_has_steps(dataset, {key: np.concatenate([record[key] for record in records]) for key in REFERENCE})
    assert_actions_equal_rewards(dataset)
    assert dataset.episode_returns == pytest.approx(
        [x for record in records for x in compute_returns(record)], abs=1e-4
    )
    assert dataset.layout is None


def test_wrapped_sb3_buffer_gives_the_newest_steps_in_order():
    buffer, [record] = fill_sb3_buffer(PLANT, 70, buffer_size=50)
    dataset = load_dataset(buffer, PLANT)
    assert_has_steps(dataset, {key: values[20:] for key, values in record.items()})
    complete_returns = compute_returns(record)[-len(dataset.episode_returns) :]
    assert dataset.episode_returns == pytest.approx(complete_returns, abs=1e-4)


def test_memory_optimized_sb3_buffer_omits_the_overwritten_observation():
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    buffer, [record] = fill_sb3_buffer("Pendulum-v1", 70, buffer_size=50, **options)
    assert_has_steps(
        load_dataset(buffer, "Pendulum-v1"), {key: values[21:-1] for key, values in record.items()}
    )


def test_sb3_buffer_with_discrete_actions_needs_no_env():
    buffer, [record] = fill_sb3_buffer("CartPole-v1", 60, algorithm="DQN")
    dataset = load_dataset(buffer)
    assert_has_steps(dataset, record)
    np.testing.assert_array_equal(dataset.choices[dataset.transitions.actions.argmax(1)], record["actions"])


def test_sb3_images_are_transposed_to_the_environments_shape():
    buffer, [record] = fill_sb3_buffer("RandomCamera-v0", 12, algorithm="DQN")
    assert buffer.observations.shape[1:] == (1, 3, 8, 6)
    transitions = load_dataset(buffer, "RandomCamera-v0").transitions
    np.testing.assert_array_equal(
        transitions.get_observations(np.arange(12)), record["observations"].reshape(12, -1)
    )


def test_sb3_buffer_filled_in_the_environments_units_is_not_scaled():
    buffer, _ = fill_sb3_buffer(PLANT, 40)
    buffer.actions *= 5
    assert_actions_equal_rewards(load_dataset(buffer, PLANT))


def test_sb3_arrays_without_spaces_take_the_bounds_from_the_env():
    buffer, _ = fill_sb3_buffer(PLANT, 40)
    keys = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full")
    arrays = {key: getattr(buffer, key) for key in keys}
    assert_actions_equal_rewards(load_dataset(arrays, PLANT))
    assert "Pass --env" in " ".join(load_dataset(arrays).load_report.warnings)


def test_pickled_sb3_buffer_converts_with_the_code_in_its_error(tmp_path):
    buffer, [record] = fill_sb3_buffer(PLANT, 40)
    (path := tmp_path / "it's.pkl").write_bytes(pickle.dumps(buffer))
    with pytest.raises(UserError, match="can run code") as error:
        load_dataset(path)
    exec(str(error.value).splitlines()[1], {})
    dataset = load_dataset(path.with_suffix(".npz"))
    assert_has_steps(dataset, record)
    assert_actions_equal_rewards(dataset)


# TorchRL


def run_torchrl_rollout(env_id, step_count):
    """Return a TorchRL rollout under random actions, and the environment's own record."""
    recorder = StepRecorder(env_id)
    env = pytest.importorskip("torchrl.envs").GymWrapper(recorder)
    env.set_seed(0)
    torch.manual_seed(0)
    recorder.steps.clear()
    return env.rollout(step_count, break_when_any_done=False), recorder.get_arrays()


@pytest.mark.parametrize("env", [PLANT, ""])
def test_tensordict_gives_the_environments_steps(env):
    rollout, record = run_torchrl_rollout(PLANT, 70)
    dataset = load_dataset(rollout, env)
    assert_has_steps(dataset, record)
    assert dataset.episode_returns == pytest.approx(compute_returns(record), abs=1e-4)


@pytest.mark.parametrize("env", ["CartPole-v1", ""])
def test_torchrl_one_hot_actions_are_discrete(env):
    rollout, record = run_torchrl_rollout("CartPole-v1", 60)
    assert rollout["action"].shape == (60, 2)
    dataset = load_dataset(rollout, env)
    np.testing.assert_array_equal(dataset.choices[dataset.transitions.actions.argmax(1)], record["actions"])


@pytest.mark.parametrize("storage", ["LazyTensorStorage", "ListStorage"])
@pytest.mark.parametrize("capacity", [100, 50])
def test_torchrl_replay_buffer_gives_its_steps_in_order(storage, capacity):
    rollout, record = run_torchrl_rollout(PLANT, 70)
    data = pytest.importorskip("torchrl.data")
    buffer = data.TensorDictReplayBuffer(storage=getattr(data, storage)(capacity), batch_size=8)
    for batch in rollout.split(10):
        buffer.extend(batch)
    dataset = load_dataset(buffer, PLANT)
    assert_has_steps(dataset, {key: values[-capacity:] for key, values in record.items()})
    complete_returns = compute_returns(record)[-len(dataset.episode_returns) :]
    assert dataset.episode_returns == pytest.approx(complete_returns, abs=1e-4)


def test_empty_torchrl_replay_buffer_raises():
    with pytest.raises(UserError, match="empty"):
        load_dataset(pytest.importorskip("torchrl.data").ReplayBuffer(batch_size=8))


@pytest.mark.parametrize("names", [[None, "time"], ["time", None]])
def test_batched_tensordict_is_read_along_its_time_axis(names):
    rollout, record = run_torchrl_rollout(PLANT, 70)
    rollout.names = None
    batch = rollout.reshape(2, 35) if names[1] else rollout.reshape(2, 35).transpose(0, 1)
    batch.names = names
    assert_has_steps(load_dataset(batch, PLANT), record)


def test_torchrl_collector_batches_are_joined_by_trajectory():
    recorders = [StepRecorder(PLANT) for _ in range(2)]
    envs = pytest.importorskip("torchrl.envs")
    env = envs.SerialEnv(2, [lambda recorder=recorder: envs.GymWrapper(recorder) for recorder in recorders])
    collector = pytest.importorskip("torchrl.collectors").Collector(env, frames_per_batch=20, total_frames=80)
    collector.set_seed(0)
    batches = [batch.clone() for batch in collector]
    records = [{key: x[-40:] for key, x in recorder.get_arrays().items()} for recorder in recorders]
    expected = sorted(x for record in records for x in compute_returns(record))
    for source in (batches, torch.cat([batch.reshape(-1) for batch in batches])):
        dataset = load_dataset(source, PLANT)
        assert len(dataset.transitions) == 80
        assert sorted(dataset.episode_returns) == pytest.approx(expected, abs=1e-4)


def test_list_of_tensordicts_may_hold_single_steps():
    rollout, record = run_torchrl_rollout(PLANT, 40)
    assert_has_steps(load_dataset(list(rollout.unbind(0)), PLANT), record)


def test_list_of_torchrl_rollouts_gives_one_episode_each():
    rollouts, records = zip(*(run_torchrl_rollout("Pendulum-v1", count) for count in (20, 30)), strict=True)
    dataset = load_dataset(list(rollouts), "Pendulum-v1")
    assert_has_steps(dataset, {key: np.concatenate([record[key] for record in records]) for key in REFERENCE})
    assert dataset.episode_returns == pytest.approx([record["rewards"].sum() for record in records], rel=1e-5)


def test_tensordict_with_plain_keys_loads():
    tensordict = pytest.importorskip("tensordict")
    for batch_size in ([], [len(REFERENCE["rewards"])]):
        assert_has_steps(load_dataset(tensordict.TensorDict(REFERENCE, batch_size), PLANT), REFERENCE)


# RLDS


def make_rlds_episode(episode, final_value, has_dummy_observation):
    """Return lazy steps, as `tfds.as_numpy` does. The last row's action and reward are `final_value`."""
    step_count, is_terminal = len(episode["rewards"]), episode["terminals"][-1]
    final_observation = episode["next_observations"][-1] * (not (has_dummy_observation and is_terminal))
    observations = [*episode["observations"], final_observation]
    actions = np.append(episode["actions"], [[final_value]], axis=0).astype(np.float32)
    rewards = np.append(episode["rewards"], final_value).astype(np.float32)
    steps = (
        {"observation": observations[index], "action": actions[index], "reward": rewards[index]}
        | {
            "is_first": index == 0,
            "is_last": index == step_count,
            "is_terminal": index == step_count and is_terminal,
        }
        for index in range(step_count + 1)
    )
    return {"steps": steps}


@given(st.sampled_from([0, np.nan, 3.0]), st.booleans(), st.sampled_from([PLANT, ""]))
def test_rlds_final_rows_are_not_steps_and_keep_their_terminal(final_value, has_dummy_observation, env):
    episodes = [make_rlds_episode(x, final_value, has_dummy_observation) for x in split_episodes(REFERENCE)]
    dataset = load_dataset(iter(episodes), env)
    is_dummy = REFERENCE["terminals"][:, None] & has_dummy_observation
    assert_has_steps(
        dataset, REFERENCE | {"next_observations": np.where(is_dummy, 0, REFERENCE["next_observations"])}
    )
    assert dataset.episode_returns == pytest.approx(compute_returns(REFERENCE), abs=1e-4)


@pytest.mark.parametrize("env", [PLANT, ""])
def test_rlds_steps_from_tfds_keep_their_terminals(env):
    assert_has_reference_without_next_observations(load_dataset(FILES / "rlds.npz", env))


def test_rlds_data_whose_only_rewards_are_on_final_rows_keeps_them():
    episodes = []
    for episode in split_episodes(REFERENCE):
        is_last = np.arange(len(episode["rewards"])) == len(episode["rewards"]) - 1
        steps = {
            "observation": episode["observations"],
            "action": episode["actions"],
            "reward": 1.0 * is_last,
        }
        episodes.append(
            {"steps": steps | {"is_first": is_last[::-1], "is_last": is_last, "is_terminal": is_last}}
        )
    dataset = load_dataset(episodes)
    assert dataset.transitions.rewards.sum() == len(episodes)
    assert "'is_last' rows" in " ".join(dataset.load_report.warnings)


def test_flat_arrays_with_a_step_in_every_row_keep_their_last_rewards():
    is_last = REFERENCE["terminals"] | REFERENCE["timeouts"]
    arrays = {key: REFERENCE[key] for key in ("observations", "actions", "rewards")}
    dataset = load_dataset(
        arrays | {"is_first": np.roll(is_last, 1), "is_last": is_last, "is_terminal": REFERENCE["terminals"]}
    )
    assert dataset.episode_returns == pytest.approx(compute_returns(REFERENCE), abs=1e-4)


# tianshou and RLlib


def test_tianshou_vector_buffer_is_unrolled_and_unscaled():
    dataset = load_dataset(FILES / "tianshou.h5", PLANT)
    assert_actions_equal_rewards(dataset)
    with h5py.File(FILES / "tianshou.h5") as file:
        order = np.concatenate(
            [offset + np.roll(np.arange(50), -20) for offset in (0, 50)]
        )  # 70 steps in each
        keys = {
            "observations": "obs",
            "next_observations": "obs_next",
            "terminals": "terminated",
            "rewards": "rew",
        }
        assert_has_steps(dataset, {name: file["_meta"][key][()][order] for name, key in keys.items()})
    assert "does not record whether it scaled" in " ".join(dataset.load_report.warnings)


@pytest.mark.parametrize("is_scaled", [True, False])
def test_replay_decides_whether_tianshou_scaled_its_actions(is_scaled):
    env, outputs = (
        StepRecorder("Pendulum-v1"),
        np.random.default_rng(0).uniform(-1, 1, (60, 1)).astype(np.float32),
    )
    env.reset(seed=0)
    for output in outputs:
        env.step(output * (1 + is_scaled))
    record = env.get_arrays()
    dataset = load_dataset({"_meta": record | {"actions": outputs}, "_size": 60}, "Pendulum-v1")
    np.testing.assert_allclose(2 * dataset.transitions.actions, record["actions"], atol=1e-6)
    assert not dataset.load_report.warnings


def test_library_conventions_survive_save_npz(tmp_path):
    with h5py.File(FILES / "tianshou.h5") as file:
        save_npz(file, tmp_path / "buffer.npz")
    assert (
        load_dataset(tmp_path / "buffer.npz", PLANT).digest
        == load_dataset(FILES / "tianshou.h5", PLANT).digest
    )


def test_incomplete_tianshou_file_error_names_the_library(tmp_path):
    with h5py.File(tmp_path / "buffer.h5", "w") as file:
        file["_meta/obs"] = np.zeros((3, 3))
    with pytest.raises(UserError, match="looks like tianshou"):
        load_dataset(tmp_path / "buffer.h5")


def test_rllib_shards_give_whole_episodes_and_the_actions_that_the_env_received():
    rows = pyarrow.parquet.read_table(
        FILES / "rllib", columns=["eps_id", "rewards", "terminateds", "truncateds"]
    ).to_pandas()
    assert rows["eps_id"][49] == rows["eps_id"][50]  # the episode continues in the second shard
    dataset = load_dataset(FILES / "rllib", PLANT)
    assert_actions_equal_rewards(dataset)
    assert dataset.transitions.terminals.sum() == rows["terminateds"].sum()
    finished_ids = rows["eps_id"][rows["terminateds"] | rows["truncateds"]]
    expected = rows.groupby("eps_id")["rewards"].sum()[finished_ids]
    assert dataset.episode_returns == pytest.approx(expected.tolist(), abs=1e-4)


# d3rlpy, imitation, robomimic and Minari 0.4


def test_d3rlpy_file_with_tuple_observations_gives_the_reference():
    dataset = load_dataset(FILES / "d3rlpy.h5")
    assert_has_reference_without_next_observations(dataset)
    assert dataset.episode_returns == pytest.approx(compute_returns(REFERENCE), abs=1e-4)


def test_d3rlpy_episodes_are_ordered_by_number(tmp_path):
    episodes = split_episodes(REFERENCE) * 2  # as text, episode 10 would precede episode 2
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=len(episodes))
        for index, episode in enumerate(episodes):
            file.update({f"{key}_{index}": episode[key] for key in ("observations", "actions", "rewards")})
            file[f"terminated_{index}"] = episode["terminals"][-1]
    assert load_dataset(tmp_path / "data.h5").episode_returns == pytest.approx(
        compute_returns(REFERENCE) * 2, abs=1e-4
    )


def test_imitation_directory_gives_the_reference():
    assert_has_steps(load_dataset(FILES / "imitation", PLANT), REFERENCE)


def test_imitation_trajectories_of_equal_length_end_in_timeouts():
    trajectories = [
        SimpleNamespace(
            obs=np.vstack([x["observations"], x["next_observations"][-1:]]),
            acts=x["actions"],
            rews=x["rewards"],
            terminal=True,
            infos=None,
        )
        for x in split_episodes(REFERENCE)
        if x["timeouts"][-1]
    ]
    dataset = load_dataset(trajectories)
    assert len(dataset.transitions) == STEP_LIMIT * len(trajectories)
    assert not dataset.transitions.terminals.any()


@pytest.mark.parametrize("env", ["Pendulum-v1", ""])
@pytest.mark.parametrize(
    ("name", "transition_count", "episode_count", "mean_return"),
    [
        ("d3rlpy_pendulum_v1.1.0.h5", 99_000, 500, -180.5),
        ("imitation_pendulum_final.npz", 11_200, 56, -189.4),
    ],
)
def test_published_files_obey_the_pendulums_dynamics(
    real_data, env, name, transition_count, episode_count, mean_return
):
    dataset = load_dataset(real_data / "other" / name, env)
    transitions = dataset.transitions
    assert (len(transitions), len(dataset.episode_returns)) == (transition_count, episode_count)
    assert dataset.episode_returns.mean() == pytest.approx(mean_return, abs=0.05)
    assert not transitions.terminals.any()
    states, torques = transitions.states, 2 * transitions.actions[:, 0]
    velocities = (states[:, 2] + 0.75 * states[:, 1] + 0.15 * torques).clip(-8, 8)
    np.testing.assert_allclose(transitions.next_states[:, 2], velocities, atol=1e-4)


def test_robomimic_validation_demonstrations_are_dropped_and_reported():
    with h5py.File(FILES / "robomimic.hdf5") as file:
        indices = sorted(int(name.removeprefix(b"demo_")) for name in file["mask/train"])
    episodes = [split_episodes(REFERENCE)[index] for index in indices]
    expected = {key: np.concatenate([episode[key] for episode in episodes]) for key in REFERENCE}
    dataset = load_dataset(FILES / "robomimic.hdf5")
    assert_has_steps(dataset, expected)
    [(reason, count)] = dataset.load_report.dropped_rows.items()
    assert "mask/valid" in reason and count == len(REFERENCE["rewards"]) - len(expected["rewards"]) > 0


def test_robomimic_data_group_gives_all_demonstrations():
    with h5py.File(FILES / "robomimic.hdf5") as file:
        assert_has_steps(load_dataset(file["data"]), REFERENCE)


def test_robomimic_demonstration_continues_at_the_goal(tmp_path):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file["mask/train"] = ["demo_0"]
        for index, x in enumerate(split_episodes(REFERENCE)):
            is_at_goal = np.arange(len(x["rewards"]))[::-1] < 2
            demo = {"obs/arm": x["observations"], "next_obs/arm": x["next_observations"], "dones": is_at_goal}
            demo |= {
                "actions": x["actions"],
                "rewards": x["rewards"],
                "states": np.zeros((len(is_at_goal), 9)),
            }
            file.create_group(f"data/demo_{index}").update(demo)
    dataset = load_dataset(tmp_path / "data.hdf5")
    assert (len(dataset.episode_returns), dataset.transitions.terminals.sum()) == (
        8,
        15,
    )  # one has a single step


def test_minari_04_directory_error_names_the_file_that_loads(tmp_path):
    (path := tmp_path / "data/main_data.hdf5").parent.mkdir()
    with h5py.File(path, "w") as file:
        for index, x in enumerate(split_episodes(REFERENCE)):
            observations = np.vstack([x["observations"], x["next_observations"][-1:]])
            group = file.create_group(f"episode_{index}")
            group.update(observations=observations, actions=x["actions"], rewards=x["rewards"])
            group.update(terminations=x["terminals"], truncations=x["timeouts"])
    with pytest.raises(UserError, match=f"(?s)Minari 0.4.*{path}"):
        load_dataset(tmp_path)
    assert_has_steps(load_dataset(path, PLANT), REFERENCE)
