"""Weight initializers."""

import pytest
import torch

from antiexplore.nets import Actor, Critics, Linear, Runs, glorot_init, orthogonal_init


def initialize_weights(init):
    """Return the weights of two runs with two members each, after checking what all initializers share."""
    layer = Linear(Runs([0, 1]), 200, 100, members=2, init=init)
    assert not layer.bias.any()
    assert len(layer.weight[:, 0, 0].unique()) == 4
    return layer.weight.detach()


def test_orthogonal_init_gives_orthogonal_columns_scaled_by_gain():
    weights = initialize_weights(orthogonal_init(3))
    torch.testing.assert_close(weights.mT @ weights, 9 * torch.eye(100).expand(4, -1, -1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("is_normal", "max_z_score"), [(False, 3**0.5), (True, 2 / 0.8796)])
def test_glorot_init_has_the_glorot_variance_and_range(is_normal, max_z_score):
    z_scores = initialize_weights(glorot_init(2, is_normal)) / (2 * (2 / 300) ** 0.5)
    assert (z_scores.std(), z_scores.abs().max()) == pytest.approx((1, max_z_score), rel=0.01)


@pytest.mark.parametrize(
    ("net", "input_dim", "output_bound"),
    [(Actor(Runs([0]), 11, 3, 256).net, 11, 1e-3), (Critics(Runs([0]), 11, 3, 256, 2).net, 14, 3e-3)],
)
def test_actor_and_critics_default_to_the_edac_initialization(net, input_dim, output_bound):
    assert 0.95 < net.output.weight.abs().max() / output_bound <= 1
    for layer, fan_in in zip(net.layers, (input_dim, 256, 256), strict=True):
        assert 0.99 < layer.transform.weight.abs().max() * fan_in**0.5 <= 1
        assert (layer.transform.bias == 0.1).all()
