from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from antiexplore import load_dataset
from antiexplore.evaluation.dynamics_model import StateSupport
from antiexplore.evaluation.ope import (
    OffPolicyEvaluator,
    Protocol,
    ReturnEstimate,
    Rollouts,
    compute_margin,
    create_protocol,
    estimate_step_weights,
)
from antiexplore.evaluation.regression import FOLD_COUNT
from antiexplore.studies.ope_systems import DEVELOPMENT_SYSTEMS

NOISY_SYSTEM = DEVELOPMENT_SYSTEMS["near-optimal data"]
RELAY_SYSTEM = DEVELOPMENT_SYSTEMS["short episodes, discrete actions"]


def record_dataset(system, **changes):
    return replace(system, **changes).record_dataset(np.random.default_rng(1))


def record_table(system, **changes):
    """Return episodes as users log them: with no next observations, and with `done` at each last step."""
    system, rng = replace(system, **changes), np.random.default_rng(1)
    episodes = system.simulate_new_episodes(system.behavior_policy, system.episode_count, rng)
    is_valid, columns = episodes.is_valid, {}
    for prefix, values in ("obs", episodes.observations), ("action", episodes.actions):
        columns |= {f"{prefix}_{index}": column for index, column in enumerate(values[is_valid].T)}
    columns |= {"reward": episodes.rewards[is_valid], "done": episodes.timeouts[is_valid]}
    return pd.DataFrame(columns | {"episode": np.nonzero(is_valid)[0]})


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40))
def test_step_weights_sum_to_the_mean_length_of_truncated_episodes(lengths):
    weights = estimate_step_weights(np.array(lengths), np.zeros(len(lengths), bool), 30)
    assert weights.sum() == pytest.approx(np.mean(lengths))


def test_terminated_episodes_do_not_shorten_the_time_limit():
    weights = estimate_step_weights(np.array([2, 3, 5, 5]), np.array([True, True, True, False]), 10)
    assert weights.tolist() == [1] * 5


@pytest.mark.parametrize("layout", ["transitions", "steps"])
def test_horizon_includes_a_last_step_without_a_next_observation(layout):
    assert create_protocol(record_dataset(RELAY_SYSTEM, layout=layout)).horizon == 8


def test_rows_of_an_episode_share_a_fold():
    folds = create_protocol(record_dataset(NOISY_SYSTEM, layout="transitions")).folds.reshape(100, 50)
    assert (folds == folds[:, :1]).all()
    assert np.bincount(folds[:, 0]).tolist() == [20] * 5


def test_continuous_run_is_cut_into_windows_with_their_recorded_returns():
    dataset = record_dataset(NOISY_SYSTEM, episode_count=1, episode_lengths=(800, 800), layout="transitions")
    protocol = create_protocol(dataset)
    assert (protocol.horizon, protocol.has_episodes) == (80, False)
    np.testing.assert_allclose(protocol.returns, dataset.transitions.rewards.reshape(10, 80).sum(1), 1e-5)


def test_episodes_with_gaps_are_left_out_of_the_protocol():
    table = record_table(NOISY_SYSTEM, episode_count=30).drop(columns="done")
    table.loc[[70, 510], "obs_0"] = np.nan
    protocol = create_protocol(load_dataset(table, columns={"missing_values": "gap"}))
    complete = table[~table["episode"].isin([1, 10])]
    assert (len(protocol.start_rows), protocol.step_weights.tolist()) == (28, [1] * 50)
    np.testing.assert_allclose(protocol.returns, complete.groupby("episode")["reward"].sum(), 1e-5)


@given(st.integers(FOLD_COUNT * 2, 60))
def test_members_start_only_from_their_held_out_episodes(episode_count):
    folds = np.random.default_rng(episode_count).permutation(episode_count) % FOLD_COUNT
    rows = Protocol(np.arange(episode_count), np.ones(50), None, folds, folds < 0, True).select_start_rows()
    assert (folds[rows] == np.arange(FOLD_COUNT)[:, None, None]).all()


def test_time_limit_that_is_flagged_as_terminal_does_not_shorten_rollouts(set_ope_updates):
    set_ope_updates(3)
    evaluator = OffPolicyEvaluator(load_dataset(record_table(NOISY_SYSTEM, episode_lengths=(9, 9))))
    [estimate] = evaluator.estimate_returns([NOISY_SYSTEM.behavior_policy])
    assert estimate.rollouts.steps == pytest.approx(9)


def test_markov_check_finds_uneven_time_limits_that_are_flagged_as_terminal(set_ope_updates):
    set_ope_updates(3)
    table = record_table(NOISY_SYSTEM, episode_lengths=(10, 20), episode_count=300)
    assert "elapsed time" in OffPolicyEvaluator(load_dataset(table)).failed_checks["markov"]


def test_suggested_history_length_passes_the_markov_check(set_ope_updates):
    set_ope_updates(3)
    table = record_table(DEVELOPMENT_SYSTEMS["dead time, without lag columns"], episode_lengths=(40, 40))
    assert (
        "markov" not in OffPolicyEvaluator(load_dataset(table, columns={"history_length": 3})).failed_checks
    )


@pytest.mark.parametrize(("episode_count", "length"), [(1, 4), (2, 30), (6, 2), (40, 1)])
def test_tiny_dataset_gives_a_finite_interval(set_ope_updates, episode_count, length):
    set_ope_updates(3)
    table = record_table(NOISY_SYSTEM, episode_count=episode_count, episode_lengths=(length, length))
    evaluator = OffPolicyEvaluator(load_dataset(table.assign(obs_constant=1.5)))
    [estimate] = evaluator.estimate_returns([NOISY_SYSTEM.behavior_policy])
    assert -np.inf < estimate.low <= estimate.value <= estimate.high < np.inf


def test_range_violation_ignores_a_saturated_bound():
    support = StateSupport(torch.linspace(-1, 1, 99).clamp(min=0)[:, None], torch.tensor([0.5]))
    assert support.measure_range_violation(torch.tensor([[-2.0], [0.5], [2.0]])).tolist() == [0, 0, 2]


def test_margin_covers_the_mean_of_independent_noise():
    samples = np.random.default_rng(0).normal(size=(1_000, 5, 32))
    assert np.mean([abs(sample.mean()) < compute_margin(sample) for sample in samples]) > 0.93


def test_paired_comparison_separates_policies_with_overlapping_intervals():
    def make_estimate(returns):
        return ReturnEstimate(returns.mean(), -99, 99, "unclear", {}, Rollouts(returns, returns, 0, 1))

    returns = np.random.default_rng(0).normal(0, 10, (5, 32))
    lower, higher = make_estimate(returns), make_estimate(returns + 1)
    assert higher.is_significantly_better(lower)
    assert not lower.is_significantly_better(higher)


def test_projection_keeps_one_hot_columns_valid():
    states = torch.cat([torch.linspace(-1, 1, 99)[:, None], torch.eye(3).repeat(33, 1)], 1)
    projected = StateSupport(states, torch.ones(4)).project(torch.tensor([[2.0, 0.6, 0.7, -0.1]]))
    assert projected.tolist() == [[1, 0, 1, 0]]


def test_second_evaluator_loads_the_cached_models(set_ope_updates, monkeypatch):
    set_ope_updates(3)
    dataset = record_dataset(RELAY_SYSTEM, episode_count=30)
    [first] = OffPolicyEvaluator(dataset).estimate_returns([RELAY_SYSTEM.behavior_policy])
    monkeypatch.setattr(
        "antiexplore.evaluation.regression.RegressionEnsemble.fit", lambda *_: pytest.fail("it trained")
    )
    [second] = OffPolicyEvaluator(dataset).estimate_returns([RELAY_SYSTEM.behavior_policy])
    assert (second.value, second.low, second.high) == (first.value, first.low, first.high)


@pytest.mark.parametrize(("observation_dim", "is_markov"), [(2, False), (None, True)])
def test_markov_check_finds_dead_time_unless_the_observation_has_lags(
    set_ope_updates, observation_dim, is_markov
):
    set_ope_updates(3)
    system = DEVELOPMENT_SYSTEMS["dead time, with lag columns"]
    dataset = record_dataset(system, observation_dim=observation_dim, episode_lengths=(40, 40))
    evaluator = OffPolicyEvaluator(dataset)
    assert ("markov" not in evaluator.failed_checks) == is_markov
    if not is_markov:
        assert "`history_length: 3`" in evaluator.failed_checks["markov"]
        [estimate] = evaluator.estimate_returns([system.make_controller(system.tuned_gains, 0)])
        assert estimate.verdict == "unclear"


def test_return_check_fails_if_the_recorded_returns_are_not_reproduced(set_ope_updates):
    set_ope_updates(3)
    dataset = record_dataset(RELAY_SYSTEM, episode_count=100)
    evaluator = OffPolicyEvaluator(replace(dataset, episode_returns=dataset.episode_returns - 1))
    [estimate] = evaluator.estimate_returns([RELAY_SYSTEM.make_controller(RELAY_SYSTEM.tuned_gains, 0)])
    assert "return" in estimate.failed_checks
    assert estimate.verdict == "unclear"


def test_support_check_fails_for_actions_that_a_deterministic_behavior_policy_never_took(set_ope_updates):
    set_ope_updates(3)
    dataset = record_dataset(
        NOISY_SYSTEM, action_noise=0, behavior_gains=[[-0.3], [0]], episode_lengths=(9, 9)
    )
    [estimate] = OffPolicyEvaluator(dataset).estimate_returns([NOISY_SYSTEM.behavior_policy])
    assert "support" in estimate.failed_checks


@pytest.mark.slow
def test_fqe_disagreement_makes_the_verdict_unclear(set_ope_updates, monkeypatch):
    set_ope_updates(300)
    evaluator = OffPolicyEvaluator(record_dataset(RELAY_SYSTEM))
    policies = [RELAY_SYSTEM.make_controller(RELAY_SYSTEM.tuned_gains, 0)]
    assert evaluator.estimate_returns(policies)[0].verdict == "better"
    monkeypatch.setattr(evaluator, "estimate_fqe_advantages", lambda policies: [-1.0])
    [estimate] = evaluator.estimate_returns(policies)
    assert (estimate.verdict, list(estimate.failed_checks)) == ("unclear", ["fqe"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["near-optimal data", "uneven episodes", "shuffled tuples", "short episodes, discrete actions"]
)
def test_worse_policy_is_not_called_better_and_its_interval_contains_its_return(name, set_ope_updates):
    set_ope_updates(400)
    system = DEVELOPMENT_SYSTEMS[name]
    dataset = record_dataset(system)
    evaluator = OffPolicyEvaluator(dataset)
    gains = 1.05 * np.array(system.behavior_gains) - 0.05 * np.array(system.tuned_gains)
    policy = system.make_controller(gains, 1.5 * system.action_noise)
    [estimate] = evaluator.estimate_returns([policy])
    true_return = system.compute_true_return(policy, dataset, evaluator.protocol)
    assert true_return < system.compute_true_return(system.behavior_policy, dataset, evaluator.protocol)
    assert estimate.verdict != "better"
    assert estimate.low < true_return < estimate.high
