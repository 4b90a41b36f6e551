"""A batch's episode fields, and the scheduling of a phase."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from antiexplore import load_dataset
from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.engine.buffers import DeviceDataset, ReplayBuffer
from antiexplore.engine.objective import InputTransform, Objective, Phase, cosine_decay
from antiexplore.nets import Runs
from antiexplore.utils.errors import UserError

EPISODES = st.lists(st.tuples(st.integers(3, 6), st.booleans()), min_size=2, max_size=4)


@given(EPISODES, st.booleans(), st.integers(1, 7))
def test_episode_fields_and_n_step_returns_match_a_python_loop(episodes, has_next_observations, n):
    lengths, is_terminated = map(np.array, zip(*episodes, strict=True))
    rows, episode_ids = np.arange(lengths.sum()), np.repeat(np.arange(len(lengths)), lengths)
    ends, states = np.isin(rows, lengths.cumsum() - 1), rows + 100.0 * episode_ids
    arrays = {"observations": states, "actions": np.sin(rows), "rewards": rows + 1.0}
    arrays |= {"terminals": ends & is_terminated[episode_ids], "timeouts": ends & ~is_terminated[episode_ids]}
    arrays |= {"action_low": -1, "action_high": 1}
    arrays |= {"next_observations": states + 1} if has_next_observations else {}
    data = load_dataset(arrays).transitions
    loaded_rows = list(data.rewards.astype(int) - 1)  # a row without a next observation is dropped
    gammas, runs = [0.9, 0.5], Runs([0, 1], precision=torch.float64)
    draws = torch.arange(len(data)).expand(2, -1)
    batch = DeviceDataset(data, runs, InputTransform(torch.neg)).gather_batch(draws, None, torch.tensor(3))
    n_step = batch.n_step(n, torch.tensor(gammas, dtype=torch.float64)[:, None], lambda reward: reward - 7)

    assert batch.update.tolist() == [[3], [3]]
    for index, row in enumerate(loaded_rows):
        episode_rows = [other for other in loaded_rows if episode_ids[other] == episode_ids[row]]
        assert batch.first[1, index] == (row == episode_rows[0])
        assert batch.last[1, index] == (row == episode_rows[-1])
        assert batch.start_state[1, index] == -states[episode_rows[0]]
        assert batch.has_next_action[1, index] == (not ends[row])
        assert batch.next_action[1, index] == pytest.approx(np.sin(row + (not ends[row])), abs=1e-6)
        window = [other for other in episode_rows if other >= row][:n]
        is_bootstrapped = not arrays["terminals"][window[-1]]
        for run, gamma in enumerate(gammas):
            expected_reward = sum(gamma**offset * (other - 6) for offset, other in enumerate(window))
            assert n_step.reward[run, index] == pytest.approx(expected_reward)
            assert n_step.discount[run, index] == pytest.approx(gamma ** len(window) * is_bootstrapped)
            assert not is_bootstrapped or n_step.state[run, index] == -(states[window[-1]] + 1)


def test_episode_fields_raise_in_online_mode():
    batch = ReplayBuffer(make_random_transitions(0, 2, 1), Runs([0]), 5).make_trial_batch(3, None, [0])
    with pytest.raises(UserError, match="not available in online mode"):
        _ = batch.next_action


@given(st.integers(1, 5), st.integers(0, 8), st.none() | st.integers(0, 20), st.integers(0, 25))
def test_objective_is_due_from_start_until_stop_at_its_period(every, start, until, stop):
    objective = Objective(None, {}, every=every, start=start, until=until)
    expected = [
        update >= start and (update - start) % every == 0 and (until is None or update < until)
        for update in range(stop)
    ]
    assert [objective.is_due(update) for update in range(stop)] == expected
    assert objective.count_due_updates(stop) == sum(expected)


@pytest.mark.parametrize("schedule", [{"every": 0}, {"every": torch.ones(2, 1)}, {"start": -1}])
def test_objective_rejects_an_invalid_schedule(schedule):
    with pytest.raises(UserError, match="`every` must be a positive int"):
        Objective(None, {}, **schedule)


def make_named_objective(function_name):
    def compute_no_losses(batch):
        return {}

    compute_no_losses.__name__ = function_name
    return Objective(compute_no_losses, {})


def test_phase_removes_an_objective_by_its_function_name():
    critic, actor = map(make_named_objective, ["critic_losses", "actor_losses"])
    assert Phase([critic]).joined_by(actor).without("critic").objectives == [actor]


def test_phase_rejects_an_unknown_objective_name():
    with pytest.raises(UserError, match="Did you mean 'critic'"):
        Phase([make_named_objective("critic_losses")]).without("critics")


@given(update=st.integers(0, 300), updates=st.integers(1, 200))
def test_cosine_factor_is_the_same_for_an_int_and_a_tensor(update, updates):
    schedule = cosine_decay(2.0, updates)
    rate = schedule(torch.tensor([[update]], dtype=torch.float64)).item()
    assert 2 * schedule.compute_factor(update) == pytest.approx(rate, abs=1e-12)
