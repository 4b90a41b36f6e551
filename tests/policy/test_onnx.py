import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import save_file
from support import get_small_flags

from antiexplore.cli.main import main
from antiexplore.policy import ObservationError, Policy
from antiexplore.policy.graph import ACTION, NOISE, OPERATIONS, SAMPLE, Graph
from antiexplore.policy.onnx import export_onnx
from antiexplore.training.train import train

STATES = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
REDUCTIONS = ("sum", "amax", "argmax")


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def export_and_open(policy, directory):
    export_onnx(policy, directory / "policy.onnx")
    return open_session(directory / "policy.onnx")


def set_outputs(graph, node_index):
    graph.outputs = dict.fromkeys([ACTION, SAMPLE], node_index)


def generate_operation_graphs(name):
    """Yield graphs that use the operation. Each operand in turn is a constant, which must be broadcast."""
    all_sizes = [(1, 4), (2, 2), (1, 2)] if name == "matmul" else [(2,)] if name in REDUCTIONS else [()]
    operand_count = getattr(OPERATIONS[name], "nin", 2 + (name == "where"))
    operand_count = 1 if name in (*REDUCTIONS, "erf", "round") else operand_count
    for sizes in all_sizes:
        for constant_index in [None, *range(operand_count)]:
            graph = Graph.from_observation_size(4)
            operands = [0, graph.add_node("round", 0), graph.add_node("sin", 0)][:operand_count]
            if name in ("sqrt", "log", "pow", "div"):
                operands = [graph.add_node("exp", operand) for operand in operands]
            if name in ("where", "eq"):
                operands[0] = graph.add_node("floor", 0)
            if name == "take":
                operands[1] = graph.add_node("argmax", 0, sizes=[2])
            if constant_index is not None:
                operands[constant_index] = graph.add_constant(
                    [1, 3, 2, 1] if name == "take" else [0.5, 0, 2, 1]
                )
            result = graph.add_node("atan", graph.add_node(name, *operands, sizes=sizes))
            set_outputs(graph, graph.add_node("mul", result, graph.add_constant(0.5)))  # within [-1, 1]
            yield graph


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_matches_numpy(name, tmp_path):
    for graph in generate_operation_graphs(name):
        width = graph.compute_output(ACTION, STATES, None).shape[1]
        policy = Policy(graph, (np.full(width, -3, np.float32), np.full(width, 7, np.float32)))
        session = export_and_open(policy, tmp_path)
        for states in (STATES, STATES[:1]):
            assert session.run(None, {"observation": states})[0] == pytest.approx(policy(states), abs=1e-4)


@pytest.mark.parametrize(("algorithm", "sample"), [("bc", False), ("sac_n", True), ("fql", False)])
def test_trained_policy_is_exported_with_its_column_names(algorithm, sample, tmp_path, capsys):
    columns = ["obs_0", "obs_1", "obs_2", "action_Δp", "reward"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 5)), columns=columns)
    frame["episode"] = frame.index // 20
    [run] = train(algorithm, dataset=frame, out=tmp_path / "runs", steps=3, **get_small_flags("bc"))
    out = tmp_path / "new" / "policy.onnx"
    main(["export", str(tmp_path / "runs"), "--out", str(out), "--noise-input", *["--sample"] * sample])
    assert "observation [batch, 3]  obs_0, obs_1, obs_2" in capsys.readouterr().out
    session, policy, states = open_session(out), Policy.load(run), STATES[:, :3]
    assert json.loads(session.get_modelmeta().custom_metadata_map["action_columns"]) == ["action_Δp"]
    inputs = {"observation": states}
    if algorithm != "bc":
        inputs["noise"] = np.random.default_rng(1).standard_normal((5, 1), np.float32)
    expected = (policy.sample if sample else policy)(states, np.random.default_rng(1))
    assert session.run(None, inputs)[0] == pytest.approx(expected, abs=1e-4)


def test_format_1_policy_is_exported(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"weight.0": (4, 8), "bias.0": 8, "weight.1": (8, 4), "bias.1": 4}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors |= {"action_low": np.float32([0, -1]), "action_high": np.float32([100, 1])}
    save_file(tensors, tmp_path / "policy.safetensors", {"format": "1"})
    main(["export", str(tmp_path), "--out", str(tmp_path / "policy.onnx")])
    [actions] = open_session(tmp_path / "policy.onnx").run(None, {"observation": STATES})
    assert actions == pytest.approx(Policy.load(tmp_path)(STATES), abs=1e-3)


def test_model_samples_independent_noise_in_each_call(tmp_path):
    graph = Graph.from_observation_size(4)
    noise = graph.add_node("concat", graph.add_node(NOISE, sizes=[1]), graph.add_node(NOISE, sizes=[2]))
    set_outputs(graph, graph.add_node("mul", noise, graph.add_constant(0.1)))
    session = export_and_open(Policy(graph, (np.float32([-10] * 3), np.float32([10] * 3))), tmp_path)
    samples = np.hstack([session.run(None, {"observation": STATES.repeat(2000, 0)})[0] for _ in range(2)])
    assert np.cov(samples.T) == pytest.approx(np.eye(6), abs=0.12)  # over eight standard errors


@pytest.fixture(scope="module", params=["continuous", "discrete", "indexing"])
def exported_policy(request, tmp_path_factory):
    """A policy that ignores the last of its four inputs, and its ONNX session."""
    graph, bounds = Graph.from_observation_size(4), None
    used = graph.add_node("take", 0, graph.add_constant([0, 1, 2]))
    if request.param == "continuous":
        bounds = np.float32([-2] * 3), np.float32([5] * 3)
        set_outputs(graph, graph.add_node("tanh", used))
    elif request.param == "discrete":
        index = graph.add_node("argmax", used, sizes=[3])
        set_outputs(graph, graph.add_node("take", graph.add_constant([-1, 0, 1]), index))
    else:  # An observation is used as an index, which would be out of range for NaN.
        index = graph.add_node("abs", graph.add_node("sign", graph.add_node("sum", used, sizes=[3])))
        set_outputs(graph, graph.add_node("take", graph.add_constant([-1, 1]), index))
    policy = Policy(graph, bounds)
    return policy, export_and_open(policy, tmp_path_factory.mktemp("model"))


@given(
    arrays(
        np.float32,
        (6, 4),
        elements=st.sampled_from([-2, -1, 0, 1, 3, np.nan, np.inf, -np.inf]),
        fill=st.just(0.5),
    )
)
def test_model_outputs_no_valid_action_exactly_where_policy_raises(exported_policy, states):
    policy, session = exported_policy
    [actions] = session.run(None, {"observation": states})
    for state, action in zip(states, actions, strict=True):
        if np.isfinite(state).all():
            assert action == pytest.approx(policy(state), abs=1e-5)
            continue
        with pytest.raises(ObservationError, match="NaN or infinite"):
            policy(state)
        if policy.bounds:
            assert np.isnan(action).all()
        else:
            assert (
                action
                == json.loads(session.get_modelmeta().custom_metadata_map["invalid_action"])
                == -(2**31)
            )


def test_overflow_to_nan_is_not_clipped_to_a_valid_action(tmp_path):
    graph = Graph.from_observation_size(1)
    overflowing = graph.add_node("exp", 0)
    set_outputs(graph, graph.add_node("div", overflowing, overflowing))
    policy, states = Policy(graph, (np.float32([0]), np.float32([3]))), np.float32([[0], [1000]])
    [actions] = export_and_open(policy, tmp_path).run(None, {"observation": states})
    np.testing.assert_array_equal(actions, [[3], [np.nan]])
    np.testing.assert_array_equal(actions, policy(states))
