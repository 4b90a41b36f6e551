"""Running statistics, standardization, and observation and reward normalization."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.nets import RunningMoments, Runs, Standardiser
from antiexplore.nets.normalization import MAX_NORMALIZED_REWARD, DataNormalizer


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.floats(-100, 100))
def test_running_moments_equal_the_moments_of_all_batches(batch_sizes, offset):
    values = torch.from_numpy(np.random.default_rng(0).normal(offset, 1, (2, sum(batch_sizes))))
    moments = RunningMoments(Runs([0, 1], precision=torch.float64))
    for batch in values.split(batch_sizes, 1):
        moments.update(batch)
        moments.commit_staged()
    torch.testing.assert_close(moments.mean[:, 0], values.mean(1))
    torch.testing.assert_close(moments.variance[:, 0], values.var(1, correction=0))


@given(st.floats(-1000, 1000, width=32))
def test_standardiser_centers_a_constant_column_without_scaling_it(constant):
    rows = np.stack([np.full(1001, constant), np.linspace(0, 7, 1001)], 1).astype(np.float32)
    standardizer = Standardiser(Runs([0]), rows)
    assert standardizer(torch.tensor(rows)[None])[0].std(0, correction=0).tolist() == pytest.approx([0, 1])
    assert standardizer(torch.tensor(rows + 1)[None])[0, 0, 0] == pytest.approx(1, abs=1e-3)


@given(st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_data_normalizer_matches_the_normalized_dataset(scale, offset):
    data = make_random_transitions(100, 3, 1)
    data.states[:, 0], data.states[:, 1] = scale * data.states[:, 0] + offset, offset
    data.rewards[:] *= scale
    normalizer = DataNormalizer(Runs([0]), data)
    states, rewards = (torch.from_numpy(array)[None] for array in (data.states, data.rewards))
    np.testing.assert_array_equal(normalizer.normalize_state(states)[0], data.normalized.states)
    np.testing.assert_array_equal(normalizer.normalize_reward(rewards)[0], data.normalized.rewards)


def make_online_normalizer():
    return DataNormalizer(Runs([0, 1]), make_random_transitions(0, 2, 1))


def test_online_scales_are_fitted_per_run_and_keep_constant_columns():
    normalizer = make_online_normalizer()
    states = torch.tensor([[[0.0, 5], [1, 5], [2, 5]], [[10, 7], [30, 7], [50, 7]]])
    normalizer.fit_scales(states, torch.tensor([[2.0, -2, 2], [0, 0, 0]]))
    normalized = normalizer.normalize_state(states + torch.tensor([0, 3]))
    expected = torch.tensor([[-(1.5**0.5), 3], [0, 3], [1.5**0.5, 3]])
    torch.testing.assert_close(normalized, expected.expand(2, -1, -1))
    assert normalizer.normalize_reward(torch.ones(2, 1)).tolist() == [[0.5], [1]]


def test_online_reward_scale_caps_rewards_and_never_shrinks():
    normalizer = make_online_normalizer()
    for absolute_rewards in ([500.0, 0], [1.0, 0]):
        normalizer.update_reward_scale(torch.tensor(absolute_rewards))
    assert normalizer.normalize_reward(torch.tensor([[500.0], [0]])).tolist() == [
        [MAX_NORMALIZED_REWARD],
        [0],
    ]
