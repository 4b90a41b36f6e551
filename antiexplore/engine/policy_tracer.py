"""Traces a torch policy for one observation into a `Graph` of NumPy operations.

The policy runs on real tensors while each torch operator is recorded. A tensor is *dynamic* if it depends on
the observation or on noise. Every other tensor, such as a weight, becomes a constant.
A graph node holds a flat vector, so reshapes and other data movement become gathers with constant indices.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from antiexplore.nets.population import Noise
from antiexplore.policy.graph import NOISE, Graph
from antiexplore.utils.errors import UserError

PolicyFunction = Callable[[Tensor, Noise], Tensor]  # takes a state [1, 1, state_dim]

# Operators that only rearrange the elements of their inputs.
_DATA_MOVEMENT_OPERATORS = """
alias as_strided broadcast_in_dim cat clone constant_pad_nd detach diagonal expand flip index index_put
index_select lift_fresh permute repeat roll select select_scatter slice slice_scatter split split_with_sizes
squeeze stack t transpose unbind unfold unsqueeze view view_of _unsafe_view copy
""".split()  # noqa: SIM905
# Operators that have the same name in torch and in a graph.
_ELEMENTWISE_OPERATORS = """
add sub mul div pow maximum minimum abs sign floor round sqrt exp log sin cos atan tanh erf lt le eq where
""".split()  # noqa: SIM905
_FACTORY_OPERATORS = ("empty", "zeros", "ones", "full")  # their *_like and new_* forms read only a shape
_BRANCH_ERROR = "The policy branches on a tensor's value, which a policy file cannot store. Use torch.where."


@torch.no_grad()
def trace_policy(outputs: Mapping[str, PolicyFunction], state_dim: int) -> tuple[Graph, set[int]]:
    """Trace several policy functions into one graph, in which they share weights and common nodes.

    Args:
        outputs: The function of each of the graph's named outputs.
        state_dim: Size of a flattened observation.

    Returns:
        graph: The graph, without unused nodes.
        storage_addresses: The address of every tensor storage that the functions read.

    Raises:
        UserError: If an output needs an operation that a graph cannot represent.
    """
    tracer = _PolicyTracer(state_dim)
    for name, function in outputs.items():
        previous_count = tracer.condition_count
        tracer.graph.outputs[name] = tracer.trace_output(function)
        for condition_index in range(tracer.condition_count - previous_count):
            _check_condition_is_assertion(function, state_dim, condition_index)
    for node in tracer.graph.find_dependencies(*outputs):
        if node in tracer.node_errors:
            raise UserError(tracer.node_errors[node])
    return tracer.graph.prune_unused_nodes(), tracer.storage_addresses


def _check_condition_is_assertion(function: PolicyFunction, state_dim: int, condition_index: int) -> None:
    """Allow a Python condition on a dynamic tensor only if inverting it raises, so that one path remains."""
    with suppress(AssertionError, ValueError, RuntimeError):
        _PolicyTracer(state_dim, inverted_condition=condition_index).trace_output(function)
        raise UserError(_BRANCH_ERROR)


class _PolicyTracer(TorchDispatchMode):
    """Records torch operators on dynamic tensors as graph nodes. A node is identified by its index."""

    def __init__(self, state_dim: int, inverted_condition: int | None = None) -> None:
        super().__init__()
        self.graph = Graph.from_observation_size(state_dim)
        self.storage_addresses: set[int] = set()
        self.node_errors: dict[int, str] = {}  # raised only if an output depends on the node
        self.condition_count = 0  # conversions of a dynamic tensor to a Python bool
        self._inverted_condition = inverted_condition
        self._state = torch.zeros(1, 1, state_dim)
        self._dynamic_nodes = {self._state: 0}  # the node that has each tensor's elements in row-major order
        self._is_drawing_noise = False
        self._gathers: dict[int, tuple[int, int, Tensor]] = {}  # by node: source node, source size, indices
        self._node_cache: dict[Any, int] = {}  # deduplicates constants and common subexpressions

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would make torch import Dynamo, which takes a second

    def trace_output(self, function: PolicyFunction) -> int:
        """Run `function`, and return the node of its result."""
        with self:
            action = torch.func.functionalize(lambda state: function(state, self._draw_noise))(self._state)
        return self._get_node(action)

    def _draw_noise(self, shape: Sequence[int]) -> Tensor:
        # `functionalize` wraps the result, so only `__torch_dispatch__` can register the underlying tensor.
        self._is_drawing_noise = True
        return torch.zeros(*shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if self._is_drawing_noise:
            noise, self._is_drawing_noise = func(*args, **kwargs), False
            self._dynamic_nodes[noise] = self.graph.add_node(NOISE, sizes=[noise.numel()])
            return noise
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.storage_addresses |= {tensor.untyped_storage().data_ptr() for tensor in tensors}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UserError(
                f"The policy calls torch's {name}, which the run's seed does not control. "
                "Draw random numbers with the `noise` argument."
            )
        is_factory = name.removeprefix("new_").removesuffix("_like") in _FACTORY_OPERATORS
        if is_factory or not any(tensor in self._dynamic_nodes for tensor in tensors):
            return func(*args, **kwargs)
        # `functionalize` has removed the policy's in-place writes. torch's decompositions write new tensors.
        if name == "copy_":
            self._dynamic_nodes[args[0]] = self._get_node(args[1], args[0].shape)
            return args[0]
        if name in ("add", "sub") and (alpha := kwargs.pop("alpha", 1)) != 1:
            with self:
                return func(args[0], args[1] * alpha)
        result = func(*args, **kwargs)
        if isinstance(result, bool):
            is_inverted = self.condition_count == self._inverted_condition
            self.condition_count += 1
            return result != is_inverted
        if not all(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            raise UserError(_BRANCH_ERROR)
        if (nodes := self._record_operator(name, func, args, kwargs, result)) is not None:
            self._dynamic_nodes.update(zip(tree_leaves(result), nodes, strict=True))
            return result
        for decompose in filter(
            None, [func.decompose, _DECOMPOSITIONS.get(name), decomposition_table.get(func)]
        ):
            with self:
                if (decomposed := decompose(*args, **kwargs)) is not NotImplemented:
                    return decomposed
        message = f"A policy file cannot store torch's {name}. Express it with simpler operations."
        self._dynamic_nodes |= {tensor: self._add_error_node(message) for tensor in tree_leaves(result)}
        return result

    def _get_node(self, value: Any, shape: Sequence[int] | None = None) -> int:
        """Return the node of a tensor or number, broadcast to `shape` unless it has a single element."""
        tensor = torch.as_tensor(value)
        needs_broadcast = shape is not None and tensor.numel() not in (1, math.prod(shape))
        if tensor in self._dynamic_nodes:
            if needs_broadcast:
                return self._add_gather([tensor], _enumerate_elements(tensor).expand(shape or ()))
            return self._dynamic_nodes[tensor]
        values = (tensor.expand(shape or ()) if needs_broadcast else tensor).detach().float().numpy()
        if (key := values.tobytes()) not in self._node_cache:
            self._node_cache[key] = self.graph.add_constant(values)
        return self._node_cache[key]

    def _record_operator(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> list[int] | None:
        """Return the node of each of the operator's results, or None if it must be decomposed."""
        if name in _DATA_MOVEMENT_OPERATORS:
            return self._record_data_movement(name, func, args, kwargs)
        if name in _ELEMENTWISE_OPERATORS and not any(kwargs.values()):
            return [self._add_node(name, *(self._get_node(argument, result.shape) for argument in args))]
        if name in ("_to_copy", "convert_element_type"):
            return [self._add_cast(args[0], result.dtype)]
        if name in ("mm", "bmm"):
            sizes = len(args[0]) if name == "bmm" else 1, args[0].shape[-1]
            return [self._add_node("matmul", *map(self._get_node, args), sizes=sizes)]
        if name in ("sum", "amax", "argmax"):
            x, dims = args[0], args[1] if len(args) > 1 else None
            dims = [dims] if isinstance(dims, int) else dims or list(range(x.dim()))
            # A graph reduces consecutive elements, so the reduced axes are moved to the end.
            gathered = self._add_gather([x], _enumerate_elements(x).movedim(dims, list(range(-len(dims), 0))))
            return [self._add_node(name, gathered, sizes=[x.numel() // result.numel()])]
        if name == "gather":
            x, dim, index = args
            base = self._get_node(_enumerate_elements(x).gather(dim, torch.zeros_like(index)))
            stride = _enumerate_elements(x).stride(dim)
            offset = self._add_node("mul", self._get_node(index), self._get_node(stride))
            return [self._add_node("take", self._get_node(x), self._add_node("add", base, offset))]
        return None

    def _record_data_movement(self, name: str, func: Any, args: Any, kwargs: Any) -> list[int]:
        """Apply the operator to the inputs' element indices, to find each output element's source."""
        sources: list[Tensor] = []

        def register_source(tensor: Tensor) -> Tensor:
            offset = sum(map(Tensor.numel, sources))
            sources.append(tensor)
            return offset + _enumerate_elements(tensor)

        args, index_position = list(args), 2 if name == "index_select" else 1
        if name.startswith("index"):  # the operator's own index argument must keep its values
            indices = args.pop(index_position)
            if any(leaf is not None and leaf in self._dynamic_nodes for leaf in tree_leaves(indices)):
                return [
                    self._add_error_node("A policy file cannot index by a computed value. Use torch.gather.")
                ]
        index_args = tree_map_only(Tensor, register_source, args)
        if name.startswith("index"):
            index_args.insert(index_position, indices)
        if name == "constant_pad_nd":
            index_args[2:] = [int(register_source(torch.tensor(args[2] if len(args) > 2 else 0.0)))]
        return [self._add_gather(sources, output) for output in tree_leaves(func(*index_args, **kwargs))]

    def _add_gather(self, sources: Sequence[Tensor], indices: Tensor) -> int:
        """Return a node with the elements at `indices` of the flattened and concatenated `sources`."""
        nodes = [self._get_node(source) for source in sources if source.numel()]
        source_node = self._add_node("concat", *nodes) if len(nodes) > 1 else nodes[0]
        source_size, indices = sum(map(Tensor.numel, sources)), indices.flatten()
        if source_node in self._gathers:  # two successive gathers compose into one
            source_node, source_size, inner_indices = self._gathers[source_node]
            indices = inner_indices[indices]
        if indices.equal(torch.arange(source_size)):
            return source_node
        node = self._add_node("take", source_node, self._get_node(indices))
        self._gathers[node] = source_node, source_size, indices
        return node

    def _add_cast(self, x: Tensor, dtype: torch.dtype) -> int:
        """Emulate a cast in the graph, where every value is a float32."""
        node = self._get_node(x)
        if dtype == torch.bool:
            return self._add_node("lt", self._get_node(0), self._add_node("abs", node))
        if x.is_floating_point() and not dtype.is_floating_point:
            sign = self._add_node("sign", node)
            return self._add_node("mul", sign, self._add_node("floor", self._add_node("abs", node)))
        return node

    def _add_error_node(self, message: str) -> int:
        node = self.graph.add_node("unsupported")
        self.node_errors[node] = message
        return node

    def _add_node(self, operation: str, *inputs: int, sizes: Sequence[int] = ()) -> int:
        if (key := (operation, inputs, *sizes)) not in self._node_cache:
            self._node_cache[key] = self.graph.add_node(operation, *inputs, sizes=sizes)
        return self._node_cache[key]


def _enumerate_elements(tensor: Tensor) -> Tensor:
    """Return each element's row-major index, in the shape of `tensor`."""
    return torch.arange(tensor.numel()).view(tensor.shape)


def _apply_scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else factor * x


def _decompose_clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.maximum(torch.as_tensor(low))
    return x if high is None else x.minimum(torch.as_tensor(high))


def _decompose_var_mean(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    variance = ((x - mean) * (x - mean)).sum(dim, keepdim) / count
    return variance, mean.view(variance.shape)


def _decompose_layer_norm(
    x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float
) -> tuple[Tensor, ...]:
    variance, mean = _decompose_var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = (variance + epsilon).rsqrt()
    normalized = (x - mean) * scale if weight is None else (x - mean) * scale * weight
    return normalized if bias is None else normalized + bias, mean, scale


def _decompose_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *options: Any
) -> Any:
    """Express an ungrouped 2D convolution as one matmul of the image patches with the filters (im2col)."""
    dilation, is_transposed, _, groups = options
    if is_transposed or groups > 1 or x.dim() != 4:
        return NotImplemented
    x = F.pad(x, [padding[-1]] * 2 + [padding[0]] * 2) if any(padding) else x
    patch_indices = F.unfold(_enumerate_elements(x).double(), weight.shape[2:], dilation, 0, stride).long()
    outputs = x.flatten()[patch_indices.mT.flatten(0, 1)].mm(weight.flatten(1).T)
    height = (x.shape[2] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    outputs = outputs if bias is None else outputs + bias
    return outputs.view(len(x), height, -1, len(weight)).permute(0, 3, 1, 2)


# Operators in terms of those that a graph supports. The table covers operators that torch does not decompose,
# and the common ones too, because torch's decompositions import Dynamo.
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: x.maximum(x.new_zeros(())),
    "neg": lambda x: x * -1,
    "rsub": lambda x, other, alpha=1: x * -alpha + other,
    "reciprocal": lambda x: x**-1,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: (x / 2).tanh() / 2 + 0.5,
    "softplus": lambda x, beta=1, threshold=20: x.relu() + (x.abs() * -beta).exp().log1p() / beta,
    "native_layer_norm": _decompose_layer_norm,
    "convolution": _decompose_convolution,
    "addcmul": lambda x, first, second, value=1: x + _apply_scale(first * second, value),
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: x.exp() - 1,
    "gt": lambda x, other: ~(x <= other),
    "ge": lambda x, other: ~(x < other),
    "ne": lambda x, other: ~(x == other),
    "bitwise_not": lambda x: x == 0,
    "logical_not": lambda x: x == 0,
    "bitwise_and": torch.minimum,
    "bitwise_or": torch.maximum,
    "remainder": lambda x, other: (x - (x / other).floor() * other).to(x.dtype),
    "clamp": _decompose_clamp,
    "clamp_min": _decompose_clamp,
    "clamp_max": lambda x, high: _decompose_clamp(x, None, high),
    "baddbmm": lambda bias, x, weight, beta=1, alpha=1: (
        _apply_scale(x.bmm(weight), alpha) + _apply_scale(bias, beta)
    ),
    "addmm": lambda bias, x, weight, beta=1, alpha=1: (
        _apply_scale(x.mm(weight), alpha) + _apply_scale(bias, beta)
    ),
    "mean": lambda x, dim=None, keepdim=False: (total := x.sum(dim, keepdim)) * (total.numel() / x.numel()),
    "var_mean": _decompose_var_mean,
    "var": lambda *arguments, **options: _decompose_var_mean(*arguments, **options)[0],
    "amin": lambda x, dim=(), keepdim=False: -(-x).amax(dim, keepdim),
    "argmin": lambda x, dim=None, keepdim=False: (-x).argmax(dim, keepdim),
    "max": lambda x, *dim: (x.amax(*dim), x.argmax(*dim)) if dim else x.amax(),
    "min": lambda x, *dim: (x.amin(*dim), x.argmin(*dim)) if dim else x.amin(),
    "cumsum": lambda x, dim: (x.movedim(dim, -1) @ x.new_ones(2 * [x.shape[dim]]).triu()).movedim(-1, dim),
}
