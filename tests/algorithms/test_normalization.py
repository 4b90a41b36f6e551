"""Without a preset, training is invariant to the scale and offset of observations and rewards."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import OFFLINE_ALGORITHMS, RescaledPendulum, get_small_flags, make_homing_dataset

from antiexplore import Policy, load_dataset, train
from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm

OBSERVATION_KEYS = ("observations", "next_observations")
# The scales are powers of two and the states lie on a grid, so rescaling introduces no rounding error.
SCALE, SHIFT, REWARD_SCALE = np.array([2.0**-10, 2.0**13]), np.array([0.25, 300 * 2.0**13]), 1024


def make_dataset(episodes=50):
    rng = np.random.default_rng(1)
    return make_homing_dataset(lambda states: rng.normal(-0.3 * states, 0.3).clip(-1, 1), episodes)


def make_quantized_dataset():
    data = make_dataset()
    return data | {key: np.round(256 * data[key]) / 256 for key in OBSERVATION_KEYS}


def train_on_both_scales(algorithm, data, **flags):
    """Return the policy's actions on `data`, and those of a policy trained on a rescaled copy of it."""
    rescaled = data | {key: data[key] * SCALE + SHIFT for key in OBSERVATION_KEYS}
    rescaled["rewards"] = REWARD_SCALE * data["rewards"]
    return [
        Policy.load(*train(algorithm, dataset=dataset, precision="float32", **flags))(dataset["observations"])
        for dataset in (data, rescaled)
    ]


def plan_config(algorithm, **flags):
    [run] = plan_runs(Algorithm.load(algorithm), None, flags)
    return run.config


@pytest.mark.parametrize(
    "algorithm",
    [pytest.param(name, marks=() if name == "sac_rnd" else pytest.mark.slow) for name in OFFLINE_ALGORITHMS],
)
def test_continuous_policy_is_invariant_to_data_scale(algorithm, tmp_path):
    flags = {"steps": 20, "actor_learning_rate": 3e-3, "out": tmp_path, **get_small_flags(algorithm)}
    actions, rescaled_actions = train_on_both_scales(algorithm, make_quantized_dataset(), **flags)
    assert actions.std(0).min() > 1e-4
    assert np.abs(rescaled_actions - actions).max() < 0.05 * actions.std()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "dqn_rnd"])
def test_discrete_policy_is_invariant_to_data_scale(algorithm, tmp_path):
    data = make_quantized_dataset()
    data["actions"] = (data["actions"] > 0) @ [1, 2]
    flags = {"steps": 40, "learning_rate": 0.01, "hidden_dim": 16, "out": tmp_path}
    flags |= {"rnd_pretrain_steps": 40} if algorithm == "dqn_rnd" else {}
    actions, rescaled_actions = train_on_both_scales(algorithm, data, **flags)
    assert len(set(actions)) > 1
    assert (actions == rescaled_actions).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac_rnd", "sac_icm"])
def test_online_policy_is_invariant_to_environment_scale(algorithm, tmp_path, monkeypatch):
    states, actions = np.random.default_rng(0).uniform(-1, 1, (50, 3)), []
    flags = {"steps": 70, "random_steps": 50, "eval_episodes": 1, "precision": "float32", "hidden_dim": 16}
    for env_id, transform in {"Plain-v0": (1, 0, 1), "Rescaled-v0": (2.0**10, 2.0**10, 1024)}.items():
        spec = gymnasium.envs.registration.EnvSpec(
            env_id, lambda transform=transform: RescaledPendulum(*transform), max_episode_steps=20
        )
        monkeypatch.setitem(gymnasium.registry, env_id, spec)
        [directory] = train(algorithm, mode="online", env=env_id, out=tmp_path, **flags)
        scale, shift, _ = transform
        actions.append(Policy.load(directory)(states * scale + shift))
    assert np.abs(actions[1] - actions[0]).max() < 0.05 * actions[0].std()


@given(st.floats(1e-3, 1e4), st.floats(-100, 100), st.floats(1e-3, 1e3))
def test_normalized_transitions_are_invariant_to_scale_and_offset(scale, offset, reward_scale):
    data = make_dataset(episodes=5)
    rescaled = data | {key: (data[key] + offset) * scale for key in OBSERVATION_KEYS}
    rescaled["rewards"] = reward_scale * data["rewards"]
    expected, actual = (load_dataset(dataset).transitions.normalized for dataset in (data, rescaled))
    for expected_column, actual_column in zip(expected.columns, actual.columns, strict=True):
        np.testing.assert_allclose(expected_column, actual_column, atol=1e-3)


def test_policy_ignores_a_constant_observation_dimension(tmp_path):
    data = make_dataset()
    data |= {key: np.insert(data[key], 0, 300, 1) for key in OBSERVATION_KEYS}
    policy = Policy.load(*train("bc", dataset=data, steps=5, out=tmp_path))
    np.testing.assert_array_equal(policy([300, 1, 1]), policy([301, 1, 1]))


def test_binary_observation_dimension_is_normalized_to_zero_and_one():
    states = np.column_stack([np.arange(1000.0), 300 + 5.0 * (np.arange(1000) == 7)]).astype(np.float32)
    data = replace(make_random_transitions(1000, 2, 1), states=states).normalized
    assert np.unique(data.states[:, 1]).tolist() == pytest.approx([0, 1])


def test_default_steps_follow_the_dataset_size():
    assert plan_config("iql", dataset=make_dataset(episodes=2000)).steps == 20_000
    assert plan_config("iql", dataset=make_dataset()).steps == 10_000


def test_raw_units_disable_the_defaults_for_data_without_a_preset():
    config = plan_config("sac_rnd", dataset=make_dataset(), units="raw")
    assert (config.beta, config.steps, config.actor_learning_rate) == (1, 3_000_000, 3e-4)
