"""The exploration methods of SAC against their formulas."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ONLINE_VARIANTS, get_small_flags, make_algorithm_configs, make_small_learner

from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.engine.action_selector import ActionSelector
from antiexplore.engine.objective import Batch
from antiexplore.nets.noisy_layers import FactorisedLinear, IndependentLinear
from antiexplore.nets.population import Runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import build_agent

DATA = make_random_transitions(200, 5, 3)


def make_seeded_noise():
    generator = torch.Generator().manual_seed(0)
    return lambda shape: torch.randn(*shape, generator=generator, dtype=torch.float64)


def make_batch():
    return Batch(
        *(torch.tensor(array, dtype=torch.float64)[None] for array in DATA.columns), make_seeded_noise()
    )


def make_agent(algorithm, **flags):
    configs = make_algorithm_configs(algorithm, **get_small_flags(algorithm) | flags)
    return build_agent(
        Algorithm.load(algorithm).agent_class, configs, DATA, Runs([0], precision=torch.float64)
    )


def infer_td_target(agent):
    """Recover the TD target from the gradient of the critic loss at Q = 0."""
    q = torch.zeros(1, 1, len(DATA), dtype=torch.float64, requires_grad=True)
    agent.critics.forward = lambda state, action: q
    loss = agent.critic_losses(make_batch())["critic_loss"]
    del agent.critics.forward
    return -torch.autograd.grad(loss.sum(), q)[0][:, 0] * len(DATA) / 2


@pytest.mark.parametrize("algorithm", ["sac_rnd", "sac_drnd"])
def test_online_and_offline_losses_differ_only_in_the_bonus_sign(algorithm):
    betas = {"actor_beta": 2, "critic_beta": 3}
    offline, online = (make_agent(algorithm, mode=mode, **betas) for mode in ("offline", "online"))
    plain, online_negative = (
        make_agent(algorithm, beta=0),
        make_agent(algorithm, mode="online", bonus_sign=-1, **betas),
    )
    torch.testing.assert_close(offline.state_dict(), online.state_dict(), rtol=0, atol=0)
    batch = make_batch()
    bonus = plain.bonus(batch.state, plain.actor.sample(batch.state, make_seeded_noise())[0])
    next_bonus = plain.bonus(batch.next_state, plain.actor.sample(batch.next_state, make_seeded_noise())[0])
    assert bonus.min() > 0
    for agent, sign in ((offline, -1), (online, 1), (online_negative, -1)):
        losses = [model.actor_losses(make_batch())["actor_loss"] for model in (agent, plain)]
        torch.testing.assert_close(losses[0] - losses[1], -sign * 2 * bonus.mean(-1))
        gap = infer_td_target(agent) - infer_td_target(plain)
        torch.testing.assert_close(gap, sign * 3 * 0.99 * (1 - batch.terminal) * next_bonus)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "flags"), ONLINE_VARIANTS)
def test_seed_trains_the_same_parameters_alone_as_in_a_population(algorithm, flags):
    population, alone = (
        make_small_learner(algorithm, mode="online", seed=seeds, **flags) for seeds in ([3, 7], 7)
    )
    before = alone.get_states()[0]
    for learner in (population, alone):
        learner.advance(30)
    after = alone.get_states()[0]
    torch.testing.assert_close(population.get_states()[-1], after, rtol=1e-3, atol=1e-4)
    frozen_prefixes = ("prior", "phi") if flags.get("features") == "random" else ("prior",)
    for name, _ in alone.agent.named_parameters():
        assert np.array_equal(before[name], after[name]) == name.startswith(frozen_prefixes), name


def test_undetached_prior_gives_the_true_gradient_of_the_same_bonus():
    batch, step = make_batch(), 1e-7
    detached, undetached = (make_agent("sac_rnd", beta=1, detach_prior=flag) for flag in (True, False))
    action, direction = batch.action.clone().requires_grad_(), batch.noise(batch.action.shape)
    bonuses = [agent.bonus(batch.state, action) for agent in (detached, undetached)]
    torch.testing.assert_close(*bonuses, rtol=0, atol=0)
    slopes = [(torch.autograd.grad(bonus.sum(), action)[0] * direction).sum(-1) for bonus in bonuses]
    finite_difference = (detached.bonus(batch.state, action + step * direction) - bonuses[0]) / step
    errors = [(slope / finite_difference - 1).abs().median() for slope in slopes]
    assert errors[1] < 1e-4 < 0.1 < errors[0]


def test_drnd_bonus_matches_the_published_formula():
    agent, batch = make_agent("sac_drnd"), make_batch()
    agent.distance_moments.variance.fill_(4)
    f, targets = (tensor[0].detach().numpy() for tensor in agent.embeddings(batch.state, batch.action))
    mu, b = targets.mean(0), (targets**2).mean(0)
    count_term = np.sqrt(np.clip(np.abs(f**2 - mu**2) / (b - mu**2), 0.001, 1)).mean(-1)
    expected = 0.9 * ((f - mu) ** 2).sum(-1) / 2 + 0.1 * count_term
    np.testing.assert_allclose(agent.bonus(batch.state, batch.action)[0].detach(), expected)
    assert len(np.unique(targets[:, 0, 0])) == 10


def test_drnd_samples_its_priors_uniformly():
    agent, noise = make_agent("sac_drnd"), make_seeded_noise()
    batch = replace(make_batch(), noise=noise)
    f, targets = agent.embeddings(batch.state, batch.action)
    losses = torch.stack([agent.drnd_losses(batch)["drnd_loss"] for _ in range(50)]).detach()
    assert losses.std() > 0
    assert losses.mean() == pytest.approx((f[:, None] - targets).square().sum(-1).mean().item(), rel=0.01)


@pytest.mark.parametrize("algorithm", ["sac_icm", "sac_hindsight"])
def test_curiosity_bonus_is_added_to_the_reward(algorithm):
    with_bonus, plain, batch = make_agent(algorithm, beta=3), make_agent(algorithm, beta=0), make_batch()
    batch.noise(batch.action.shape)  # the loss samples the next action first
    torch.testing.assert_close(infer_td_target(with_bonus) - infer_td_target(plain), 3 * plain.bonus(batch))


@pytest.mark.parametrize(
    ("layer_class", "bound", "sigma", "variance"),
    [(IndependentLinear, (3 / 100) ** 0.5, 0.017, 1), (FactorisedLinear, 0.1, 0.05, 2 / math.pi)],
)
def test_noisy_layers_have_the_published_statistics(layer_class, bound, sigma, variance):
    layer, noise = layer_class(Runs(range(400), precision=torch.float64), 100, 50), make_seeded_noise()
    for mu, actual_sigma in ((layer.weight, layer.weight_sigma), (layer.bias, layer.bias_sigma)):
        assert (mu.abs().max().item(), mu.std().item()) == pytest.approx((bound, bound / 3**0.5), rel=0.02)
        assert actual_sigma.unique().item() == pytest.approx(sigma)
    weight_epsilon, bias_epsilon = layer.sample_epsilon(noise)
    assert (weight_epsilon.mean(), weight_epsilon.var()) == pytest.approx((0, variance), abs=0.02)
    assert (bias_epsilon.mean(), bias_epsilon.var()) == pytest.approx((0, variance**0.5), abs=0.03)
    assert torch.linalg.matrix_rank(weight_epsilon[0]) == (1 if layer_class is FactorisedLinear else 50)
    x = torch.ones(400, 1, 100, dtype=torch.float64)
    torch.testing.assert_close(layer(x), x @ layer.weight + layer.bias)
    output_std = (layer(x, noise) - layer(x)).std().item()
    assert output_std == pytest.approx(sigma * (100 * variance + variance**0.5) ** 0.5, rel=0.1)


def make_action_selector(**flags):
    learner = make_small_learner("sac_noisy", **flags)
    return ActionSelector(learner.agent.act, learner.runs, 5, 3)


def test_noisy_actor_keeps_its_weight_noise_until_it_is_resampled(monkeypatch):
    monkeypatch.setattr("antiexplore.nets.actors.LOG_STD_RANGE", (-99, -99))  # disables the action noise
    selector = make_action_selector(seed=[0, 1])
    first, held, partly_resampled = (
        selector.select_actions(step, np.ones((2, 5)), noise_steps)
        for step, noise_steps in enumerate([[0, 0], [0, 0], [0, 2]])
    )
    np.testing.assert_array_equal(held, first)
    assert (partly_resampled != first).any(1).tolist() == [False, True]


@pytest.mark.slow
def test_epsilon_greedy_anneals_the_fraction_of_random_actions(monkeypatch):
    monkeypatch.setattr("antiexplore.nets.actors.LOG_STD_RANGE", (-99, -99))
    selector = make_action_selector(
        exploration="epsilon_greedy", epsilon_steps=1000, final_epsilon=0.2, seed=range(20)
    )
    actions = np.array([selector.select_actions(step, np.zeros((20, 5)), [0] * 20) for step in range(1500)])
    is_random = (np.abs(actions) > 0.02).any(-1)  # an untrained actor's actions are near 0
    fractions = is_random[:50].mean(), is_random[450:550].mean(), is_random[1000:].mean()
    assert fractions == pytest.approx((0.98, 0.6, 0.2), abs=0.03)
    assert actions[is_random].std() == pytest.approx(3**-0.5, abs=0.01)
