"""Export of a policy as an ONNX model, for deployment without Python."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from antiexplore.policy import Policy
from antiexplore.policy.graph import ACTION, CONSTANT, NOISE, OBSERVATION, SAMPLE, Graph, Node
from antiexplore.policy.state_encoder import Categories, OneHotMap, StateEncoder
from antiexplore.utils.errors import import_extra
from antiexplore.utils.io import atomic_write

onnx = import_extra("onnx", "onnx")

EXPORT_FORMAT, ENCODER_EXPORT_FORMAT = 2, 3  # only a policy that has an encoder needs format 3
# The discrete counterpart of NaN. Small negative values such as -1 can be valid actions or array indices.
# The minimum of int32 is used because that of int64 becomes 0 in a cast to int32.
INVALID_DISCRETE_ACTION = -(2**31)

_OPSET, _IR_VERSION = 13, 7  # the versions of ONNX 1.8, which old runtimes support too
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2  # has LabelEncoder, which only text inputs need
_FLOAT, _INT64, _BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
_STRING = onnx.TensorProto.STRING
_TEXT_OBSERVATION, _PAST_PREFIX = "text_observation", "past_"
_COMPARISON_OPERATORS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_RENAMED_OPERATORS = {"maximum": "Max", "minimum": "Min"}  # other elementwise names are just capitalized


def export_onnx(policy: Policy, path: Path, sample: bool = False, noise_input: bool = False) -> Any:
    """Write `policy` to `path` as an ONNX model.

    `Policy` raises an error for an observation with a NaN, an infinity or an unknown category. A model
    cannot raise, so it outputs NaN, INVALID_DISCRETE_ACTION or an empty string in exactly those rows. It is
    also stateless, so it takes a policy's history as inputs.

    Args:
        policy: The policy to export.
        path: The file to create or replace.
        sample: Whether to export `Policy.sample` instead of the evaluation action.
        noise_input: Whether the model takes its N(0, 1) noise as a second input instead of sampling it.

    Returns:
        The `onnx.ModelProto`.
    """
    builder, graph, output = _ModelBuilder(), policy.graph, SAMPLE if sample else ACTION
    nodes = [graph.nodes[index] for index in graph.find_dependencies(output)]
    noise, noise_size = NOISE, sum(node.sizes[0] for node in nodes if node.operation == NOISE)
    state, is_valid = _build_state(builder, policy)
    if noise_size and noise_input:
        builder.add_input(NOISE, _FLOAT, noise_size)
    elif noise_size:
        template = builder.expand_to_batch(builder.add_floats(np.zeros((1, noise_size))))
        noise = builder.add_node("RandomNormalLike", template)
    action = _convert_graph(builder, graph, output, state, noise)
    action = _postprocess_action(builder, policy, action, is_valid)
    builder.nodes.append(onnx.helper.make_node("Identity", [action], [ACTION]))
    if policy.bounds:
        outputs = [_describe_tensor(ACTION, _FLOAT, policy.sizes[1])]
    elif policy.encoder and (categories := policy.encoder.action_categories):
        outputs = [_describe_tensor(ACTION, _STRING if categories.is_text else _FLOAT)]
    else:
        outputs = [_describe_tensor(ACTION, _INT64)]
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    if any(node.domain for node in builder.nodes):
        opsets.append(onnx.helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, "policy", builder.inputs, outputs, builder.constants),
        opset_imports=opsets,
        ir_version=_IR_VERSION,
        producer_name="antiexplore",
    )
    onnx.helper.set_model_props(model, _build_metadata(policy))
    onnx.checker.check_model(model, full_check=True)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
    return model


def _describe_tensor(name: str, element_type: int, *row_shape: int) -> Any:
    return onnx.helper.make_tensor_value_info(name, element_type, ["batch", *row_shape])


def _build_metadata(policy: Policy) -> dict[str, str]:
    metadata: dict[str, Any] = {"format": EXPORT_FORMAT}
    metadata |= {f"{role}_columns": names for role, names in policy.columns.items()}
    if policy.bounds:
        metadata["action_low"], metadata["action_high"] = (bound.tolist() for bound in policy.bounds)
    else:
        metadata["invalid_action"] = INVALID_DISCRETE_ACTION
    if policy.layout:
        metadata["observation_layout"] = policy.layout.parts
    if encoder := policy.encoder:
        names = policy.columns[OBSERVATION]
        categories = {names[index]: entry for index, entry in encoder.categories.items()}
        if encoder.action_categories:
            categories[policy.columns[ACTION][0]] = encoder.action_categories
            metadata["invalid_action"] = "" if encoder.action_categories.is_text else None
        metadata |= {
            f"{input_name}_columns": [names[index] for index in indices]
            for input_name, indices in _split_columns(encoder).items()
        }
        metadata |= {
            "format": ENCODER_EXPORT_FORMAT,
            "history_length": encoder.history_length,
            "categories": {
                name: entry.names if entry.is_text else list(map(float, entry.names))
                for name, entry in categories.items()
            },
        }
    return {name: json.dumps(value, ensure_ascii=False) for name, value in metadata.items()}


@dataclass
class _ModelBuilder:
    """Collects ONNX nodes, initializers and inputs. Each method returns the name of its new tensor."""

    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)

    def add_input(self, name: str, element_type: int, *row_shape: int) -> str:
        self.inputs.append(_describe_tensor(name, element_type, *row_shape))
        return name

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_floats(self, values: Any) -> str:
        return self._add_constant(np.asarray(values, np.float32))

    def add_integers(self, values: Any) -> str:
        return self._add_constant(np.asarray(values, np.int64))

    def add_strings(self, values: Sequence[str]) -> str:
        return self._add_constant(np.array(values, object))

    def take(self, tensor: str, indices: Any, axis: int) -> str:
        return self.add_node("Gather", tensor, self.add_integers(indices), axis=axis)

    def reduce_any(self, mask: str) -> str:
        """Reduce the last axis of a boolean tensor to size 1."""
        maximum = self.add_node("ReduceMax", self.add_node("Cast", mask, to=_FLOAT), axes=[-1])
        return self.add_node("Cast", maximum, to=_BOOL)

    def reshape_rows(self, tensor: str, *row_shape: int) -> str:
        return self.add_node("Reshape", tensor, self.add_integers([0, *row_shape]))  # 0 keeps the batch size

    def expand_to_batch(self, tensor: str) -> str:
        """Repeat a single row for each observation, for operators that do not broadcast."""
        batch_size = self.add_node(
            "Gather", self.add_node("Shape", self.inputs[0].name), self.add_integers([0])
        )
        shape = self.add_node("Concat", batch_size, self.add_integers([1]), axis=0)
        return self.add_node("Expand", tensor, shape)

    def _add_constant(self, values: np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(values, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)


class _EncodedInput(NamedTuple):
    """The names of an encoded tensor `[..., size]`, and of two masks `[..., 1]` of its rows."""

    values: str
    is_missing: str  # some cell is NaN, empty or a missing marker
    is_invalid: str  # some cell is missing, infinite or an unknown category


def _split_columns(encoder: StateEncoder) -> dict[str, list[int]]:
    """Return the indices of the observation's columns that each input holds."""
    text_indices = sorted(index for index, entry in encoder.categories.items() if entry.is_text)
    numeric_indices = [index for index in range(encoder.column_count) if index not in text_indices]
    return {OBSERVATION: numeric_indices, _TEXT_OBSERVATION: text_indices}


def _build_state(builder: _ModelBuilder, policy: Policy) -> tuple[str, str]:
    """Add the inputs, and return the states with invalid rows set to 0, and the mask of the valid rows.

    A policy may use a value as an index, where a NaN would fail the whole batch.
    """
    add_node = builder.add_node
    if (encoder := policy.encoder) is None:
        state = builder.add_input(OBSERVATION, _FLOAT, policy.sizes[0])
        is_invalid = _mark_nonfinite_rows(builder, state)
    else:
        state, _, is_invalid = _add_observation_inputs(builder, encoder, "")
        if encoder.history_length:
            state, is_invalid = _append_history(builder, encoder, state, is_invalid)
    is_valid = add_node("Not", is_invalid)
    return add_node("Where", is_valid, state, builder.add_floats(0)), is_valid


def _mark_nonfinite_rows(builder: _ModelBuilder, values: str) -> str:
    add_node = builder.add_node
    is_finite = add_node("Less", add_node("Abs", values), builder.add_floats(np.inf))  # false for NaN
    return builder.reduce_any(add_node("Not", is_finite))


def _append_history(
    builder: _ModelBuilder, encoder: StateEncoder, observation: str, is_invalid: str
) -> tuple[str, str]:
    """Add the inputs of the past steps, oldest first, and return the states and the mask of invalid rows."""
    add_node, length = builder.add_node, encoder.history_length
    past_observations = _add_observation_inputs(builder, encoder, _PAST_PREFIX, length)
    past_actions = _add_past_action_input(builder, encoder)
    are_missing = add_node("Or", past_observations.is_missing, past_actions.is_missing)
    are_invalid = add_node("Or", past_observations.is_invalid, past_actions.is_invalid)
    parts, padding_action, is_known = [observation], builder.add_floats([encoder.padding_action]), None
    for index in reversed(range(length)):
        is_present = add_node("Not", builder.take(are_missing, index, 1))
        is_known = add_node("And", is_known, is_present) if is_known else is_present  # a gap ends the history
        is_invalid = add_node(
            "Or", is_invalid, add_node("And", is_known, builder.take(are_invalid, index, 1))
        )
        observation = add_node(
            "Where", is_known, builder.take(past_observations.values, index, 1), observation
        )
        action = add_node("Where", is_known, builder.take(past_actions.values, index, 1), padding_action)
        parts += [observation, action]
    return add_node("Concat", *parts, axis=1), is_invalid


def _add_observation_inputs(
    builder: _ModelBuilder, encoder: StateEncoder, prefix: str, *time_shape: int
) -> _EncodedInput:
    """Add the numeric and the text input, each `[batch, *time_shape, columns]`, if they have any columns."""
    (numeric_indices, text_indices), parts = _split_columns(encoder).values(), []
    if numeric_indices:
        numbers = builder.add_input(prefix + OBSERVATION, _FLOAT, *time_shape, len(numeric_indices))
        parts.append(_mask_markers(builder, encoder.missing_markers, numbers))
    if text_indices:
        texts = builder.add_input(prefix + _TEXT_OBSERVATION, _STRING, *time_shape, len(text_indices))
        parts += [
            _convert_text(builder, builder.take(texts, [position], -1), encoder.categories[index])
            for position, index in enumerate(text_indices)
        ]
    columns = builder.add_node("Concat", *parts, axis=-1)
    columns = builder.take(columns, np.argsort(numeric_indices + text_indices), -1)
    return _encode_one_hot(builder, columns, encoder.observation_map)


def _add_past_action_input(builder: _ModelBuilder, encoder: StateEncoder) -> _EncodedInput:
    categories = encoder.get_action_categories() if encoder.choices else None
    codes = [categories.codes] if categories else [None] * encoder.action_dim
    name, shape = _PAST_PREFIX + ACTION, (encoder.history_length, len(codes))
    if categories and categories.is_text:
        columns = _convert_text(builder, builder.add_input(name, _STRING, *shape), categories)
    else:
        markers = (*encoder.missing_markers, *[INVALID_DISCRETE_ACTION] * bool(categories))
        columns = _mask_markers(builder, markers, builder.add_input(name, _FLOAT, *shape))
    return _encode_one_hot(builder, columns, OneHotMap.from_codes(codes))


def _mask_markers(builder: _ModelBuilder, markers: Sequence[float], numbers: str) -> str:
    for marker in markers:
        is_marker = builder.add_node("Equal", numbers, builder.add_floats(marker))
        numbers = builder.add_node("Where", is_marker, builder.add_floats(np.nan), numbers)
    return numbers


def _convert_text(builder: _ModelBuilder, texts: str, categories: Categories) -> str:
    """Map each category to its code, an empty string to NaN, and any other text to 0, which is no code."""
    return builder.add_node(
        "LabelEncoder",
        texts,
        domain=_ML_DOMAIN,
        keys_strings=[*categories.names, ""],
        values_floats=[*categories.codes.tolist(), np.nan],
        default_float=0.0,
    )


def _encode_one_hot(builder: _ModelBuilder, columns: str, one_hot_map: OneHotMap) -> _EncodedInput:
    """Add the equivalent of `one_hot_map.apply(columns)`."""
    add_node, (sources, codes) = builder.add_node, one_hot_map
    copies, expected_codes = builder.take(columns, sources, -1), builder.add_floats(codes)
    matches = add_node("Cast", add_node("Equal", copies, expected_codes), to=_FLOAT)
    match_count = add_node("ReduceSum", matches, builder.add_integers([-1]))
    is_unknown = add_node("Less", match_count, builder.add_floats(len(set(sources[~np.isnan(codes)]))))
    return _EncodedInput(
        values=add_node("Where", add_node("IsNaN", expected_codes), copies, matches),
        is_missing=builder.reduce_any(add_node("IsNaN", columns)),
        is_invalid=add_node("Or", is_unknown, _mark_nonfinite_rows(builder, columns)),
    )


def _postprocess_action(builder: _ModelBuilder, policy: Policy, action: str, is_valid: str) -> str:
    """Convert the graph's output to the environment's units, and mark the rows that have no action."""
    add_node, add_floats = builder.add_node, builder.add_floats
    if (encoder := policy.encoder) and (categories := encoder.action_categories):
        is_at_least = add_node(
            "Cast", add_node("GreaterOrEqual", action, add_floats(encoder.choices)), to=_FLOAT
        )
        is_at_least = add_node("Where", is_valid, is_at_least, add_floats(0))
        position = add_node("ReduceSum", is_at_least, builder.add_integers([1]), keepdims=0)  # 0 if invalid
        values = (
            builder.add_strings(["", *categories.names])
            if categories.is_text
            else add_floats([np.nan, *categories.codes])
        )
        return add_node("Gather", values, add_node("Cast", position, to=_INT64))
    if policy.bounds is None:
        action = add_node("Where", is_valid, action, add_floats(INVALID_DISCRETE_ACTION))
        return add_node("Cast", add_node("Squeeze", action, builder.add_integers([1])), to=_INT64)
    low, high = policy.bounds
    action = add_node("Mul", add_node("Add", action, add_floats(1)), add_floats((high - low) / 2))
    action = add_node("Add", action, add_floats(low))
    clipped = add_node("Max", add_node("Min", action, add_floats(high)), add_floats(low))
    # The network can overflow to NaN on a finite observation, and a runtime may clip NaN to a bound.
    is_valid = add_node("And", is_valid, add_node("Not", add_node("IsNaN", action)))
    return add_node("Where", is_valid, clipped, add_floats(np.nan))


def _convert_graph(builder: _ModelBuilder, graph: Graph, output: str, state: str, noise: str) -> str:
    """Add the nodes that compute `output`, and return the name of its tensor.

    Each node is also evaluated in NumPy on two rows of zeros, for shape inference and constant folding:
    a result with a single row does not depend on the inputs.
    """
    examples: dict[int, np.ndarray] = {}
    tensor_names: dict[int, str] = {}
    noise_offset = 0

    def get_tensor_name(index: int) -> str:
        if index not in tensor_names:
            tensor_names[index] = builder.add_floats(examples[index])
        return tensor_names[index]

    for index in graph.find_dependencies(output):
        node = graph.nodes[index]
        if node.operation == CONSTANT:
            examples[index] = graph.constants[index]
        elif node.operation == OBSERVATION:
            examples[index], tensor_names[index] = np.zeros((2, *node.sizes), np.float32), state
        elif node.operation == NOISE:
            examples[index] = np.zeros((2, *node.sizes), np.float32)
            columns = builder.add_integers(noise_offset + np.arange(*node.sizes))
            tensor_names[index] = builder.add_node("Gather", noise, columns, axis=1)
            noise_offset += node.sizes[0]
        else:
            operands = [examples[input_index] for input_index in node.inputs]
            with np.errstate(all="ignore"):
                examples[index] = node.build_function()(*operands)
            if len(examples[index]) > 1:
                inputs = list(map(get_tensor_name, node.inputs))
                tensor_names[index] = _convert_node(builder, node, inputs, operands)
    result = get_tensor_name(graph.outputs[output])
    return result if len(examples[graph.outputs[output]]) > 1 else builder.expand_to_batch(result)


def _convert_node(builder: _ModelBuilder, node: Node, inputs: list[str], examples: list[np.ndarray]) -> str:
    """Add the ONNX operators for one node, given the name and an example value of each input."""
    add_node, first = builder.add_node, inputs[0]

    def broadcast_inputs() -> list[str]:
        pairs = zip(inputs, examples, strict=True)
        return [name if len(example) > 1 else builder.expand_to_batch(name) for name, example in pairs]

    match node.operation:
        case "lt" | "le" | "eq":
            return add_node("Cast", add_node(_COMPARISON_OPERATORS[node.operation], *inputs), to=_FLOAT)
        case "where":
            return add_node("Where", add_node("Cast", first, to=_BOOL), *inputs[1:])
        case "sum" | "amax" | "argmax":
            groups = builder.reshape_rows(first, examples[0].shape[1] // node.sizes[0], node.sizes[0])
            if node.operation == "sum":
                return add_node("ReduceSum", groups, builder.add_integers([2]), keepdims=0)
            if node.operation == "amax":
                return add_node("ReduceMax", groups, axes=[2], keepdims=0)
            return add_node("Cast", add_node("ArgMax", groups, axis=2, keepdims=0), to=_FLOAT)
        case "matmul":
            group_count, inner_dim = node.sizes
            height, width = (example.shape[1] // (group_count * inner_dim) for example in examples)
            if group_count == height == len(examples[1]) == 1:  # a linear layer
                weight = add_node("Reshape", inputs[1], builder.add_integers([inner_dim, width]))
                return add_node("MatMul", first, weight)
            left = builder.reshape_rows(first, group_count, height, inner_dim)
            right = builder.reshape_rows(inputs[1], group_count, inner_dim, width)
            return builder.reshape_rows(add_node("MatMul", left, right), group_count * height * width)
        case "take" if len(examples[1]) == 1:
            indices = add_node("Squeeze", inputs[1], builder.add_integers([0]))
            return add_node("Gather", first, add_node("Cast", indices, to=_INT64), axis=1)
        case "take":
            values, indices = broadcast_inputs()
            return add_node("GatherElements", values, add_node("Cast", indices, to=_INT64), axis=1)
        case "concat":
            return add_node("Concat", *broadcast_inputs(), axis=1)
    return add_node(_RENAMED_OPERATORS.get(node.operation, node.operation.capitalize()), *inputs)
