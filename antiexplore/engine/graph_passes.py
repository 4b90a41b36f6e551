"""Rewrites of a traced graph that make it faster and preserve its results up to rounding.

`simplify_graph` applies on every device, `fuse_matmuls` on GPUs, and `CPU_DECOMPOSITIONS` on CPUs.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

BATCHED_MATMULS = aten.bmm.default, aten.baddbmm.default
NARROW_COLUMN_COUNT = 32  # a CPU matmul with fewer output columns is computed transposed
_GELU_COEFFICIENTS = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


def simplify_graph(graph: fx.Graph) -> None:
    """Remove the nodes that only autograd needed: detach, alias and additions of zeros."""
    mutated = _find_mutated_storages(graph)
    for node in graph.nodes:
        if _is_call_to(node, aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif _is_call_to(node, aten.add.Tensor) and not node.kwargs:
            # ReLU's second derivative adds zeros.
            terms = [term for term in node.args if not _is_call_to(term, aten.zeros_like.default)]
            if (
                len(terms) == 1
                and _has_same_shape_and_dtype(terms[0], node)
                and not _is_mutated(node, mutated)
            ):
                node.replace_all_uses_with(terms[0])
    graph.eliminate_dead_code()


def _is_call_to(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in targets


def _get_dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype


def _get_storage(node: fx.Node) -> Any:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, Tensor) else None


def _has_same_shape_and_dtype(first: Any, second: fx.Node) -> bool:
    return (
        isinstance(first, fx.Node)
        and first.meta["val"].shape == second.meta["val"].shape
        and _get_dtype(first) == _get_dtype(second)
    )


def _find_mutated_storages(graph: fx.Graph) -> set[Any]:
    """Find the storages that are written in place, through any view. No rewrite may assume their values."""
    writes = [node for node in graph.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", 0)]
    outputs = [node.kwargs.get("out", node.args[0]) for node in writes]
    return {_get_storage(node) for node in tree_leaves(outputs) if isinstance(node, fx.Node)} - {None}


def _is_mutated(node: fx.Node, mutated_storages: set[Any]) -> bool:
    """Return whether the node's result or any of its inputs is written in place somewhere in the graph."""
    return any(_get_storage(value) in mutated_storages for value in (node, *node.all_input_nodes))


def fuse_matmuls(graph: fx.Graph, fused_matmul: Callable[..., Any]) -> None:
    """Replace each batched matmul and its adjacent casts, bias, ReLU and row sum with one `fused_matmul`.

    `fused_matmul` has the signature of `antiexplore.engine.triton_matmul.fused_matmul`.
    """
    mutated = _find_mutated_storages(graph)
    for node in list(graph.nodes):
        if _is_call_to(node, *BATCHED_MATMULS) and _is_fusible(node) and not _is_mutated(node, mutated):
            _fuse_matmul(graph, node, fused_matmul)
    graph.eliminate_dead_code()


def _is_fusible(matmul: fx.Node) -> bool:
    matrix_count, _, column_count = matmul.meta["val"].shape
    bias_shape = matrix_count, 1, column_count
    is_bias_supported = len(matmul.args) == 2 or matmul.all_input_nodes[0].meta["val"].shape == bias_shape
    return is_bias_supported and not matmul.kwargs and _get_dtype(matmul) in (torch.float32, torch.bfloat16)


def _fuse_matmul(graph: fx.Graph, matmul: fx.Node, fused_matmul: Callable[..., Any]) -> None:
    *biases, left, right = matmul.args
    output, relu, gate = matmul, False, None  # `output` is the last node that the fused call replaces
    if _is_bfloat16_cast(_get_only_user(output)):
        output = _get_only_user(output)
    user = _get_only_user(output)
    if _is_call_to(user, aten.relu.default):
        output, relu = user, True
    elif _is_call_to(user, aten.threshold_backward.default) and user.args[0] is output and user.args[2] == 0:
        output, gate = user, user.args[1]
    # A layer's bias gradient is the row sum of the right operand of its weight gradient's matmul.
    row_sum = next((node for node in right.users if _is_row_sum(node) and node > output), None)  # type: ignore[union-attr]

    with graph.inserting_before(output):
        operands = _remove_upcast(graph, left), _remove_upcast(graph, right)
        bias, sum_dtype = biases[0] if biases else None, _get_dtype(row_sum) if row_sum else None
        results = graph.call_function(
            fused_matmul, (*operands, bias, gate, relu, _get_dtype(output), sum_dtype)
        )
        for index, replaced in enumerate([output, row_sum] if row_sum else [output]):
            result = graph.call_function(operator.getitem, (results, index))
            result.meta["val"] = replaced.meta["val"]
            replaced.replace_all_uses_with(result)


def _get_only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_bfloat16_cast(node: Any) -> bool:
    """Return whether `node` converts between float32 and bfloat16, in either direction."""
    if not _is_call_to(node, aten._to_copy.default):
        return False
    return {_get_dtype(node), _get_dtype(node.args[0])} == {torch.float32, torch.bfloat16}


def _is_row_sum(node: fx.Node) -> bool:
    return _is_call_to(node, aten.sum.dim_IntList) and node.args[1:] == ([1], True) and bool(node.users)


def _remove_upcast(graph: fx.Graph, node: Any) -> fx.Node:
    """Return the operand before its cast from bfloat16 to float32. The fused kernel accepts either type."""
    if _is_call_to(node, aten.transpose.int):
        return graph.call_function(aten.transpose.int, (_remove_upcast(graph, node.args[0]), *node.args[1:]))
    return node.args[0] if _is_bfloat16_cast(node) and _get_dtype(node) == torch.float32 else node


def _decompose_baddbmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """torch first copies the bias into every output row. A separate addition fuses with the activation."""
    return left.bmm(right) + bias if beta == alpha == 1 else NotImplemented


def _decompose_bmm(left: Tensor, right: Tensor) -> Any:
    # BLAS is up to five times slower for an output with few columns than for one with few rows.
    if left.dtype == torch.float32 and right.shape[2] < NARROW_COLUMN_COUNT <= left.shape[1]:
        return right.mT.bmm(left.mT).mT.contiguous()
    # Before a oneDNN call, torch copies a transposed operand with an irregular batch stride, even if the
    # batch has one matrix. `mm` avoids that copy.
    return left[0].mm(right[0])[None] if len(left) == 1 else NotImplemented


def _decompose_expm1(x: Tensor) -> Any:
    """Inductor stores the result of `exp`, but would recompute `expm1` for every weight in the Adam step."""
    return (x.double().exp() - 1).to(x.dtype) if x.dtype != torch.float64 else NotImplemented


def _approximate_sigmoid(x: Tensor) -> Tensor:
    """Compute the sigmoid to within 3e-7 with a rational function, which is faster than calling `exp`.

    With y = x / 4, the Padé approximant of order 4 is exp(y) ≈ (even + odd) / (even − odd). For |x| ≥ 20 the
    result is exactly 0 or 1, so that no gradient becomes subnormal.
    """
    y = x.clamp(-20, 20) / 4
    square = y * y
    even, odd = 1 + square * (3 / 28 + square * (1 / 1680)), y * (1 / 2 + square * (1 / 84))
    numerator, denominator = (even + odd).square().square(), (even - odd).square().square()  # of exp(x)
    return torch.where(x <= -20, 0, numerator / (numerator + denominator))


def _decompose_silu(x: Tensor, linear: float = 1, cubic: float = 0) -> Any:
    """Compute x · sigmoid(linear · x + cubic · x³). With `_GELU_COEFFICIENTS` this is GELU's tanh form."""
    if x.dtype == torch.float64:
        return NotImplemented
    x, dtype = x.float(), x.dtype
    return (x * _approximate_sigmoid(x * (linear + cubic * x.square()))).to(dtype)


def _decompose_silu_backward(gradient: Tensor, x: Tensor, linear: float = 1, cubic: float = 0) -> Any:
    if x.dtype == torch.float64:
        return NotImplemented
    x = x.float()
    gate, slope = _approximate_sigmoid(x * (linear + cubic * x.square())), linear + 3 * cubic * x.square()
    return (gradient * (gate + x * gate * (1 - gate) * slope)).to(gradient.dtype)


def _make_gelu_decomposition(silu_decomposition: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tensors, approximate="none": (
        silu_decomposition(*tensors, *_GELU_COEFFICIENTS) if approximate == "tanh" else NotImplemented
    )


# A decomposition returns NotImplemented to keep torch's own operator.
CPU_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.baddbmm.default: _decompose_baddbmm,
    aten.bmm.default: _decompose_bmm,
    aten.expm1.default: _decompose_expm1,
    aten.silu.default: _decompose_silu,
    aten.silu_backward.default: _decompose_silu_backward,
    aten.gelu.default: _make_gelu_decomposition(_decompose_silu),
    aten.gelu_backward.default: _make_gelu_decomposition(_decompose_silu_backward),
}
