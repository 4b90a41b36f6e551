"""Matmul fusion and the CPU decompositions, against torch's own operators."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import make_small_learner
from torch.fx.experimental.proxy_tensor import make_fx

from antiexplore.engine.compiler import trace_function
from antiexplore.engine.graph_passes import CPU_DECOMPOSITIONS, NARROW_COLUMN_COUNT, fuse_matmuls

aten = torch.ops.aten

ACTIVATIONS = [
    (aten.silu.default, aten.silu_backward.default, {}),
    (aten.gelu.default, aten.gelu_backward.default, {"approximate": "tanh"}),
]
SIZES = st.sampled_from([1, 6, NARROW_COLUMN_COUNT - 1, NARROW_COLUMN_COUNT, 40])


def compute_reference_matmul(left, right, bias, gate, relu, dtype, sum_dtype):
    """Implement the Triton `fused_matmul` with torch operators."""
    common_dtype = torch.promote_types(left.dtype, right.dtype)
    operands = left.to(common_dtype), right.to(common_dtype)
    result = (torch.bmm(*operands) if bias is None else torch.baddbmm(bias, *operands)).to(dtype)
    result = result.relu() if relu else result if gate is None else result * (gate > 0)
    return [result, right.to(sum_dtype).sum(1, keepdim=True)] if sum_dtype else [result]


def trace_and_fuse(function):
    module, captured = trace_function(function)
    fuse_matmuls(module.graph, compute_reference_matmul)
    module.recompile()
    return module, captured


@pytest.mark.parametrize("precision", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
@pytest.mark.parametrize(
    "algorithm", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("sac_rnd", "sac_n")), "edac"]
)
def test_fusion_replaces_every_matmul_and_preserves_gradients(algorithm, precision):
    updater = make_small_learner(algorithm, seed=[1, 2], precision=precision).updater
    updater.run_updates(3)
    for compute_gradients in updater.gradient_functions[:2]:
        expected = compute_gradients()
        module, captured = trace_and_fuse(compute_gradients)
        assert {node.target for node in module.graph.nodes}.isdisjoint(
            {aten.bmm.default, aten.baddbmm.default}
        )
        torch.testing.assert_close(list(module(*captured)), list(expected))


def mutate_zeros_through_view(x):
    zeros = torch.zeros_like(x)
    zeros[:, 0] = 5
    return x + zeros


def mutate_sum_with_zeros(x):
    total = x + torch.zeros_like(x)
    total[:, 0] = 5
    return total * x


def mutate_operand_before_relu(x):
    operand = x[None].clone()
    product = torch.bmm(operand, operand)
    operand.zero_()
    return product.relu()


@pytest.mark.parametrize(
    "function", [mutate_zeros_through_view, mutate_sum_with_zeros, mutate_operand_before_relu]
)
def test_rewrites_respect_in_place_writes(function):
    x = torch.arange(4.0).view(2, 2)
    module, captured = trace_and_fuse(lambda: function(x))
    torch.testing.assert_close(module(*captured), function(x))


@pytest.mark.parametrize(("forward", "backward", "options"), ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_activation_decompositions_match_torch_up_to_rounding(forward, backward, options, dtype, tolerance):
    x = torch.cat([torch.linspace(-30, 30, 60_001), torch.tensor([-1e9, -1e3, 1e3, 1e9])]).to(dtype)
    cases = [(forward, [x], tolerance), (backward, [torch.full_like(x, 0.5), x], 4 * tolerance)]
    for operator, tensors, absolute_tolerance in cases:
        actual = CPU_DECOMPOSITIONS[operator](*tensors, **options)
        expected = operator(*(tensor.double() for tensor in tensors), **options)
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=absolute_tolerance)


@pytest.mark.parametrize(("forward", "backward", "options"), ACTIVATIONS)
@pytest.mark.parametrize(("value", "expected"), [(torch.nan, torch.nan), (-20.0, 0.0), (-90.0, 0.0)])
def test_activation_decompositions_are_exact_for_nan_and_in_saturation(
    forward, backward, options, value, expected
):
    x = torch.tensor([value])
    results = (
        CPU_DECOMPOSITIONS[forward](x, **options),
        CPU_DECOMPOSITIONS[backward](torch.ones(1), x, **options),
    )
    torch.testing.assert_close(torch.cat(results), torch.full((2,), expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(F.gelu, torch.float32), (F.silu, torch.float64), (partial(F.gelu, approximate="tanh"), torch.float64)],
)
def test_exact_gelu_and_float64_are_not_approximated(function, dtype):
    x = torch.linspace(-5, 5, 101, dtype=dtype)
    assert make_fx(lambda x: function(x), CPU_DECOMPOSITIONS)(x)(x).equal(function(x))


def test_expm1_decomposition_is_accurate_near_zero():
    x = torch.cat([sign * torch.logspace(-8, 1, 100) for sign in (1, -1)])
    torch.testing.assert_close(CPU_DECOMPOSITIONS[aten.expm1.default](x), x.expm1(), rtol=1e-6, atol=0)


@given(st.integers(1, 2), SIZES, SIZES, SIZES, st.sampled_from([1, 0.5]))
def test_matmul_decompositions_preserve_values_and_memory_layout(matrix_count, m, k, n, alpha):
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(matrix_count, *shape, generator=generator) for shape in [(1, n), (m, k), (k, n)]]

    def compute_flat_matmul(bias, left, right):
        return torch.baddbmm(bias, left, right, alpha=alpha).view(-1)  # `view` needs a contiguous result

    decomposed = make_fx(compute_flat_matmul, CPU_DECOMPOSITIONS)(*operands)
    torch.testing.assert_close(decomposed(*operands), compute_flat_matmul(*operands))
