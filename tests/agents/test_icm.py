"""The forward model and the feature encoders of `Icm`."""

import pytest
import torch
from support import make_algorithm_configs

from antiexplore.agents.icm import compute_mmd
from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.engine.objective import Batch
from antiexplore.nets import Runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import build_agent


@pytest.mark.parametrize("features", ["inverse", "vae"])
def test_forward_loss_does_not_train_the_features(features):
    data = make_random_transitions(200, 5, 3)
    configs = make_algorithm_configs("sac_icm", features=features, hidden_dim=16)
    agent = build_agent(Algorithm.load("sac_icm").agent_class, configs, data, Runs([0]))
    batch = Batch(*(torch.tensor(column, dtype=torch.float32)[None] for column in data.columns), torch.zeros)
    agent.icm_losses(batch)["forward_loss"].backward()
    assert all(parameter.grad is None for parameter in agent.phi.parameters())
    assert all(parameter.grad.any() for parameter in agent.forward_model.parameters())


def test_mmd_is_small_only_between_samples_of_the_same_distribution():
    x, y = torch.randn(2, 1, 500, 4, generator=torch.Generator().manual_seed(0))
    assert 0 <= compute_mmd(x, y) < 0.1 * min(compute_mmd(x + 1, y), compute_mmd(x / 3, y))
