import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from antiexplore.data.loading import load_dataset
from antiexplore.policy import POLICY_FILE, Policy
from antiexplore.policy.graph import Node, build_mlp_graph
from antiexplore.utils.errors import UserError

UNIT_BOUNDS = np.float32([0]), np.float32([1])


def make_random_graph(state_dim, action_dim, scale=1.0):
    rng = np.random.default_rng(0)
    shapes = [(state_dim, 8), (8, 2 * action_dim)]
    weights = [scale * rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    return build_mlp_graph(weights, [rng.standard_normal(shape[1], dtype=np.float32) for shape in shapes])


def test_action_is_the_squashed_mean_in_env_units():
    weights = [np.float32([[1, -1]]), np.float32([[1, 0], [5, 0]])]
    policy = Policy(build_mlp_graph(weights, [np.zeros(2)] * 2), (np.float32([0]), np.float32([100])))
    assert policy([0.5]) == pytest.approx(50 + 50 * np.tanh(0.5))
    assert policy([[0.5], [0.0]])[1] == pytest.approx(50)


@given(st.floats(-1e3, 1e3), st.floats(0, 1e3), st.floats(0.1, 100))
def test_actions_stay_within_the_bounds(low, width, scale):
    low, high = np.float32([low, low]), np.float32([low + width, low + width])
    policy = Policy(make_random_graph(3, 2, scale), (low, high))
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(50, 3))
    for actions in (policy(observations), policy.sample(observations, rng)):
        assert ((low <= actions) & (actions <= high)).all()


def test_saved_policy_flattens_dict_observations_as_its_dataset_does(tmp_path):
    rng = np.random.default_rng(0)
    observations = {"speed": rng.normal(size=(9, 2)), "angle": rng.normal(size=9)}
    arrays = {"obs": observations, "actions": rng.normal(size=9), "rewards": np.ones(9), "dones": np.zeros(9)}
    dataset = load_dataset(arrays)
    dataset.create_policy(make_random_graph(3, 1)).save(tmp_path / POLICY_FILE)
    policy = Policy.load(tmp_path)
    expected = policy(dataset.transitions.states[4])
    assert policy({key: observations[key][4] for key in ("angle", "speed")}) == pytest.approx(expected)
    assert policy(observations)[4] == pytest.approx(expected, abs=1e-5)


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match="Cannot read a policy"):
        Policy.load(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    save_file({"weight.0": np.zeros(1)}, tmp_path / POLICY_FILE, metadata={"format": "4"})
    with pytest.raises(UserError, match="not a policy in format 1"):
        Policy.load(tmp_path)


@pytest.mark.parametrize("node", [Node("eval", (0,)), Node("tanh", (99,)), Node("matmul", (0, 1), (1, 7))])
def test_invalid_graph_node_is_rejected_on_load(tmp_path, node):
    graph = make_random_graph(3, 1)
    graph.nodes[-1] = node
    Policy(graph, UNIT_BOUNDS).save(tmp_path / POLICY_FILE)
    with pytest.raises(UserError, match="corrupt policy file"):
        Policy.load(tmp_path)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([1, 2], r"expects 3 observation values, but got the shape \(2,\)"),
        (np.zeros((3, 6)), "expects 3 observation values"),
        ([[0, 0, 0], [0, np.nan, 0]], "flow is NaN"),
        ({"level": 1}, "no column 'flow'"),
        ("high", "observation of 3 numbers"),
    ],
)
def test_invalid_observation_raises_value_error_with_its_cause(tmp_path, observation, message):
    columns = {"observation": ["level", "flow", "heat"], "action": ["valve"]}
    Policy(make_random_graph(3, 1), UNIT_BOUNDS, columns=columns).save(tmp_path / POLICY_FILE)
    with pytest.raises(ValueError, match=message):
        Policy.load(tmp_path)(observation)


@pytest.mark.slow
def test_policy_runs_with_only_numpy_and_safetensors(tmp_path):
    Policy(make_random_graph(3, 1), UNIT_BOUNDS).save(tmp_path / POLICY_FILE)
    blocked = [
        "torch",
        "gymnasium",
        "pandas",
        "mujoco",
        "tqdm",
        "yaml",
        "h5py",
        "filelock",
        "pydantic",
        "scipy",
    ]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
        "from antiexplore import Policy; Policy.load(sys.argv[1])([0, 0, 0])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
