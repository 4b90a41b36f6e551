"""An actor network as a graph of NumPy operations, which is stored as data and cannot contain code.

Every value in a graph is a float32 matrix with one row per observation. A constant has a single row,
which is broadcast. Booleans are represented as 0 and 1.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

OBSERVATION, CONSTANT, NOISE = "observation", "constant", "noise"  # the operations that have no inputs
ACTION, SAMPLE = "action", "sample"  # the outputs: the evaluation action, and a sample of the policy

Operation = Callable[..., np.ndarray]
NoiseSampler = Callable[[tuple[int, int]], np.ndarray]  # returns N(0, 1) samples of the given shape

_ERF_COEFFICIENTS = np.array(
    [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], np.float32
)


def _compute_erf(x: np.ndarray) -> np.ndarray:
    """Approximate erf, which NumPy lacks, to 1.5e-7 with formula 7.1.26 of Abramowitz and Stegun."""
    polynomial = np.polyval(_ERF_COEFFICIENTS, 1 / (1 + 0.3275911 * np.abs(x)))
    return np.sign(x) * (1 - polynomial * np.exp(-x * x))


def _make_comparison(compare: Operation) -> Operation:
    return lambda *values: compare(*values).astype(np.float32)


def _make_reduction(reduce: Operation) -> Callable[[int], Operation]:
    """Return a factory of operations that reduce each group of `size` adjacent columns."""
    return lambda size: lambda x: reduce(x.reshape(len(x), -1, size), -1).astype(np.float32, copy=False)


def _make_matmul(group_count: int, inner_dim: int) -> Operation:
    """Return a batched matmul of rows `[groups, m, inner_dim]` with rows `[groups, inner_dim, n]`."""

    def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if group_count == len(right) == 1 and left.shape[1] == inner_dim:  # fast path for a linear layer
            return left.dot(right.reshape(inner_dim, -1))
        left = left.reshape(len(left), group_count, -1, inner_dim)
        result = left @ right.reshape(len(right), group_count, inner_dim, -1)
        return result.reshape(len(result), -1)

    return multiply_matrices


def _take_columns(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if len(indices) == 1:
        return x.take(indices[0].astype(np.intp), 1)
    return np.take_along_axis(x, indices.astype(np.intp), 1)


def _concatenate_columns(*parts: np.ndarray) -> np.ndarray:
    row_count = max(map(len, parts))
    return np.concatenate([np.broadcast_to(part, (row_count, part.shape[1])) for part in parts], 1)


# The keys are stored in policy files. The reductions and matmul are factories that take a node's `sizes`.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "round": np.round,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "erf": _compute_erf,
    "lt": _make_comparison(np.less),
    "le": _make_comparison(np.less_equal),
    "eq": _make_comparison(np.equal),
    "where": np.where,
    "sum": _make_reduction(np.add.reduce),
    "amax": _make_reduction(np.maximum.reduce),
    "argmax": _make_reduction(np.argmax),
    "matmul": _make_matmul,
    "take": _take_columns,
    "concat": _concatenate_columns,
}


class Node(NamedTuple):
    """One operation in a graph."""

    operation: str  # a key of OPERATIONS, or OBSERVATION, CONSTANT or NOISE
    inputs: tuple[int, ...] = ()  # indices of earlier nodes
    sizes: tuple[int, ...] = ()  # static arguments of the operation; the width, for OBSERVATION and NOISE

    def build_function(self) -> Operation:
        """Return the function from the inputs' values to the value of a node that has inputs."""
        function = OPERATIONS[self.operation]
        return function(*self.sizes) if self.sizes else function


@dataclass
class Graph:
    """Nodes in topological order. Node 0 is the observation."""

    nodes: list[Node]
    constants: dict[int, np.ndarray] = field(default_factory=dict)  # node index -> [1, size]
    outputs: dict[str, int] = field(default_factory=dict)  # ACTION or SAMPLE -> node index

    @classmethod
    def from_observation_size(cls, size: int) -> Self:
        """Create a graph that has only the observation node."""
        return cls([Node(OBSERVATION, sizes=(size,))])

    @classmethod
    def from_json(cls, text: str, constants: Mapping[int, np.ndarray]) -> Self:
        stored = json.loads(text)
        nodes = [Node(name, tuple(inputs), tuple(sizes)) for name, inputs, sizes in stored["steps"]]
        return cls(nodes, dict(constants), stored["outputs"])

    def to_json(self) -> str:
        """Serialize the graph without its constants."""
        return json.dumps({"steps": self.nodes, "outputs": self.outputs})

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit the cached programs, whose closures cannot be pickled.
        return type(self), (self.nodes, self.constants, self.outputs)

    @property
    def state_dim(self) -> int:
        return self.nodes[0].sizes[0]

    def add_node(self, operation: str, *inputs: int, sizes: Sequence[int] = ()) -> int:
        """Append a node and return its index."""
        self.nodes.append(Node(operation, inputs, tuple(sizes)))
        return len(self.nodes) - 1

    def add_constant(self, values: Any) -> int:
        """Append a node that holds `values` as one row, and return its index."""
        self.constants[len(self.nodes)] = np.array(values, np.float32).reshape(1, -1)
        return self.add_node(CONSTANT)

    def find_dependencies(self, *outputs: str) -> list[int]:
        """Return the sorted indices of node 0 and of the nodes needed to compute `outputs`."""
        dependencies = {0, *(self.outputs[name] for name in outputs)}
        for index in reversed(range(len(self.nodes))):
            if index in dependencies:
                dependencies.update(self.nodes[index].inputs)
        return sorted(dependencies)

    def prune_unused_nodes(self) -> "Graph":
        """Return a copy without the nodes that no output depends on."""
        new_indices = {old: new for new, old in enumerate(self.find_dependencies(*self.outputs))}
        nodes = [self.nodes[old] for old in new_indices]
        return Graph(
            [node._replace(inputs=tuple(new_indices[old] for old in node.inputs)) for node in nodes],
            {new_indices[old]: values for old, values in self.constants.items() if old in new_indices},
            {name: new_indices[old] for name, old in self.outputs.items()},
        )

    def compute_output(self, output: str, states: np.ndarray, sample_noise: NoiseSampler) -> np.ndarray:
        """Evaluate ACTION or SAMPLE on `states` `[rows, state_dim]`, and return `[rows, size]`."""
        constants, instructions = self._programs[output]
        values = [states, *constants]
        with np.errstate(all="ignore"):  # The unselected branch of a `where` may overflow.
            for index, function, first, second, inputs in instructions:
                if function is None:
                    values[index] = sample_noise((len(states), self.nodes[index].sizes[0]))
                elif inputs is None:  # fast path for binary operations: this runs at every environment step
                    values[index] = function(values[first], values[second])
                else:
                    values[index] = function(*[values[input_index] for input_index in inputs])
        result = values[self.outputs[output]]
        return result if len(result) == len(states) else result.repeat(len(states), 0)

    @cached_property
    def _programs(self) -> dict[str, tuple[list[Any], list[tuple[Any, ...]]]]:
        """For each output: the constants of nodes 1 onward, and instructions that compute the other nodes."""

        def build_instruction(index: int) -> tuple[Any, ...]:
            node = self.nodes[index]
            function = None if node.operation == NOISE else node.build_function()
            operands = (*node.inputs, None) if len(node.inputs) == 2 else (0, 0, node.inputs)
            return index, function, *operands

        constants = [self.constants.get(index) for index in range(1, len(self.nodes))]
        programs = {}
        for name in self.outputs:
            computed = [index for index in self.find_dependencies(name)[1:] if index not in self.constants]
            programs[name] = constants, list(map(build_instruction, computed))
        return programs


def build_mlp_graph(
    weights: Sequence[np.ndarray], biases: Sequence[np.ndarray], log_std_range: tuple[float, float] = (-5, 2)
) -> Graph:
    """Build a tanh-Gaussian ReLU MLP, the only architecture of policy format 1.

    `weights[i]` is `[inputs, outputs]`. The last layer outputs the mean and then the log standard deviation.
    """
    graph, hidden = Graph.from_observation_size(len(weights[0])), 0
    add_node, add_constant = graph.add_node, graph.add_constant
    for layer_index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        hidden = add_node("maximum", hidden, add_constant(0)) if layer_index else hidden
        hidden = add_node("matmul", hidden, add_constant(weight), sizes=(1, len(weight)))
        hidden = add_node("add", hidden, add_constant(bias))
    output_columns = np.arange(len(biases[-1])).reshape(2, -1)
    mean, log_std = (add_node("take", hidden, add_constant(columns)) for columns in output_columns)
    low, high = map(add_constant, log_std_range)
    std = add_node("exp", add_node("minimum", add_node("maximum", log_std, low), high))
    noise = add_node(NOISE, sizes=output_columns.shape[1:])
    sample = add_node("add", mean, add_node("mul", std, noise))
    graph.outputs = {ACTION: add_node("tanh", mean), SAMPLE: add_node("tanh", sample)}
    return graph
