"""Conversion of an MLP's last layers to NoisyNet layers."""

from functools import partial

import pytest
import torch

from antiexplore.nets import NOISY_LAYERS, Runs, make_last_layers_noisy, mean_sigmas, mlp


def build_noisy_mlp(kind):
    runs = Runs([0, 1])
    net = mlp(runs, 3, 16, 2)
    make_last_layers_noisy(runs, net, kind)
    return net


@pytest.mark.parametrize("kind", NOISY_LAYERS)
def test_noisy_network_deviates_from_its_mean_weights_only_with_noise(kind):
    net, inputs = build_noisy_mlp(kind), torch.ones(2, 1, 3)
    assert torch.equal(net(inputs, torch.zeros), net(inputs))
    assert (net(inputs, partial(torch.full, fill_value=1.0)) != net(inputs)).all()


@pytest.mark.parametrize(("kind", "sigma"), [("independent", 0.017), ("factorised", 0.5 / 16**0.5)])
def test_mean_sigmas_start_at_the_published_values(kind, sigma):
    expected = dict.fromkeys(["sigma_0", "sigma_1"], torch.full((2,), sigma))
    torch.testing.assert_close(mean_sigmas(build_noisy_mlp(kind)), expected)
