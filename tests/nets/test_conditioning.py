"""Conditioning schemes against outputs of the published SAC-RND networks."""

import numpy as np
import pytest
import torch
from support import REFERENCE

from antiexplore.nets.conditioning import LAYER_INDICES, SCHEMES, conditioned_mlp
from antiexplore.nets.population import Runs

FEATURE, CONTEXT, WIDTH, OUTPUTS = 3, 5, 16, 8
PUBLISHED = dict(np.load(REFERENCE / "conditioning.npz"))


def convert_published_weights(scheme):
    """Return the published weights as a state dict of `conditioned_mlp`."""
    kind, position = scheme.rsplit("_", 1)

    def get_layer(name):
        return PUBLISHED[f"{scheme}.{name}.weight"], PUBLISHED[f"{scheme}.{name}.bias"]

    layers = {"output": get_layer("l4")}
    state_dict = {}
    for index in range(3):
        name, prefix = f"l{index + 1}", f"layers.{index}.transform"
        if index not in LAYER_INDICES[position]:
            layers[prefix] = get_layer(name)
        elif kind == "bilinear":
            matrix, shift = (np.vstack(get_layer(f"{name}.{part}")) for part in ("matrix", "shift"))
            matrix = matrix.reshape(CONTEXT + 1, WIDTH, -1).transpose(2, 0, 1)
            layers[f"{prefix}.linear"] = matrix[:, :-1].reshape(-1, WIDTH), shift[-1]
            state_dict[f"{prefix}.side_weight"] = np.vstack([matrix[:, -1], shift[:-1]])
        elif kind == "concat":
            weight, bias = get_layer(name)
            layers[f"{prefix}.linear"] = weight[:-CONTEXT], bias
            state_dict[f"{prefix}.context_weight"] = weight[-CONTEXT:]
        else:
            layers[f"{prefix}.linear"] = get_layer(name)
        if index in LAYER_INDICES[position] and kind == "film":
            start = 2 * WIDTH * LAYER_INDICES[position].index(index)
            layers[f"{prefix}.film"] = [array[..., start : start + 2 * WIDTH] for array in get_layer("film")]
    for name, (weight, bias) in layers.items():
        state_dict |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return state_dict


def build_network(scheme, dtype=torch.float32, width=WIDTH):
    return conditioned_mlp(Runs([0], precision=dtype), scheme, FEATURE, CONTEXT, width, OUTPUTS)


def load_inputs(dtype=torch.float32):
    return [torch.tensor(PUBLISHED[name], dtype=dtype)[None] for name in ("feature", "context")]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-4)])
@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "gated"])
def test_outputs_match_the_published_networks(scheme, dtype, tolerance):
    net, weights = build_network(scheme, dtype), convert_published_weights(scheme)
    assert weights.keys() == net.state_dict().keys()
    for name, tensor in net.state_dict().items():
        tensor.copy_(torch.tensor(weights[name]).reshape(tensor.shape))
    output = net(*load_inputs(dtype))[0].detach()
    np.testing.assert_allclose(output, PUBLISHED[f"{scheme}.output"], tolerance, tolerance)


def test_there_are_thirteen_distinct_schemes():
    assert len(set(SCHEMES)) == 13


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bfloat16_network_is_differentiable_in_both_inputs_and_close_to_float32(scheme):
    feature, context = (tensor.requires_grad_() for tensor in load_inputs())
    output = build_network(scheme, torch.bfloat16)(feature, context)
    assert output.dtype == torch.float32
    assert all(gradient.abs().sum() > 0 for gradient in torch.autograd.grad(output.sum(), [feature, context]))
    torch.testing.assert_close(output, build_network(scheme)(feature, context), rtol=0.03, atol=0.01)


@pytest.mark.parametrize(
    ("scheme", "name", "fan_in"),
    [
        ("concat_first", "layers.0.transform.linear.weight", FEATURE + CONTEXT),
        ("concat_last", "layers.2.transform.context_weight", 64 + CONTEXT),
        ("film_last", "layers.2.transform.film.weight", CONTEXT),
        ("torch_bilinear_first", "layers.0.transform.linear.weight", FEATURE),
        ("bilinear_last", "layers.2.transform.linear.weight", 64),
        ("gated", "layers.0.gate.weight", CONTEXT),
    ],
)
def test_initial_weights_span_the_published_range(scheme, name, fan_in):
    max_weight = build_network(scheme, width=64).state_dict()[name].abs().max()
    assert 0.95 < max_weight * fan_in**0.5 <= 1
