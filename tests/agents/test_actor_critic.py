"""Reward transformations, the TD target and the value bound of `ActorCritic`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_algorithm_configs

from antiexplore.data.dataset import Transitions
from antiexplore.engine.objective import Batch
from antiexplore.nets import Runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import build_agent
from antiexplore.utils.errors import UserError


def make_transitions(rewards, terminals):
    states = np.zeros((len(rewards), 2), np.float32)
    return Transitions(states, states, np.float32(rewards), states, np.array(terminals, bool))


DATA = make_transitions([1, 2, 3, 4, 100], [0, 1, 0, 1, 0])  # returns 3 and 7, then a truncated episode


def make_agent(algorithm="td3_bc", data=DATA, **flags):
    configs = make_algorithm_configs(algorithm, hidden_dim=4, **flags)
    return build_agent(Algorithm.load(algorithm).agent_class, configs, data, Runs([0]))


@given(st.floats(-10, 10), st.floats(-10, 10), st.floats(0, 1))
def test_td_target_scales_then_shifts_the_reward_and_stops_at_terminals(scale, shift, gamma):
    agent = make_agent(reward_scale=scale, reward_shift=shift, gamma=gamma)
    batch = Batch(None, None, torch.tensor([[2.0, 3.0]]), None, torch.tensor([[0.0, 1.0]]), None)
    target = agent.td_target(batch, torch.tensor([[5.0, 7.0]]), reward_bonus=torch.ones(1, 2))
    expected = [2 * scale + shift + 1 + gamma * 5, 3 * scale + shift + 1]
    assert target[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_return_range_excludes_a_truncated_last_episode():
    agent = make_agent(reward_by_return_range=True)
    assert agent.scaled_reward(torch.ones(1, 1)).item() == pytest.approx(1000 / (7 - 3))


def test_return_range_rejects_equal_returns():
    with pytest.raises(UserError, match="episodes whose returns differ"):
        make_agent(data=make_transitions([1, 1], [1, 1]), reward_by_return_range=True)


@pytest.mark.parametrize("option", ["normalize_reward", "reward_by_return_range", "normalize_state"])
def test_dataset_statistics_require_a_dataset(option):
    with pytest.raises(UserError, match=f"--{option} needs a dataset"):
        make_agent(data=make_transitions([], []), **{"normalize_state": False, option: True})


def test_value_limit_includes_the_bonus_weights():
    agent = make_agent("rebrac", gamma=0.9, actor_beta=2, critic_beta=3)
    limit = agent.value_limit(torch.tensor([[-4.0, 1.0]]))
    assert limit.item() == pytest.approx((4 + 1 + 2 + 3) / (1 - 0.9), rel=1e-5)
