import numpy as np
import pandas as pd
import pytest
from dataset_helpers import (
    PENDULUM,
    assert_same_dataset,
    collect_random_arrays,
    get_load_error,
    get_warnings,
    save_arrays,
)
from hypothesis import given
from hypothesis import strategies as st

from antiexplore import Policy, load_dataset, train
from antiexplore.utils.errors import UserError

INDICES = np.arange(12) % 3


def test_bounds_without_environment_are_the_extreme_actions(arrays):
    dataset = load_dataset(
        arrays | {"actions": np.stack([np.linspace(0, 100, 12), np.full(12, 7.0)], axis=1)}
    )
    assert dataset.simulator is None
    assert (dataset.action_low.tolist(), dataset.action_high.tolist()) == ([0, 7], [100, 7])
    assert dataset.transitions.actions[[0, -1]].tolist() == [[-1, 0], [1, 0]]


def test_stated_bounds_replace_the_extreme_actions(arrays):
    arrays["actions"] = np.stack([np.linspace(0, 100, 12), np.full(12, 7.0)], axis=1)
    dataset = load_dataset(arrays | {"action_low": 0, "action_high": [200, 14]})
    assert dataset.transitions.actions[[0, -1]].tolist() == [[-1, 0], [0, 0]]


def test_small_overshoot_is_clipped_and_reported(arrays):
    arrays["actions"][5] = 2.2
    dataset = load_dataset(arrays, PENDULUM)
    assert dataset.transitions.actions[5] == 1
    assert dataset.load_report.repairs == [
        "clipped the actions of 1 rows, which overshoot their bounds by up to 5% of the range."
    ]


@given(st.lists(st.integers(-50, 50), min_size=12, max_size=12))
def test_choices_without_environment_are_the_stored_integers(actions):
    arrays = {"obs": np.arange(12.0), "actions": actions, "rewards": np.ones(12), "done": np.arange(12) == 11}
    dataset = load_dataset(arrays)
    assert dataset.choices.tolist() == sorted(set(actions))
    assert (dataset.transitions.actions @ dataset.choices).tolist() == actions


@pytest.mark.parametrize("dtype", [np.float32, int, bool])
@pytest.mark.parametrize("env", ["", "Acrobot-v1"])
def test_one_hot_actions_load_as_their_indices(dtype, env):
    arrays = collect_random_arrays("Acrobot-v1", 200)
    assert_same_dataset(arrays | {"actions": np.eye(3, dtype=dtype)[arrays["actions"]]}, arrays, env)


def test_one_hot_column_that_is_never_set_remains_a_choice(arrays):
    assert load_dataset(arrays | {"actions": np.eye(4)[INDICES]}).choices.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("statement", [{"action_type": "continuous"}, {"action_low": 0}, {"action_high": 2}])
@pytest.mark.parametrize("actions", [INDICES, np.eye(3)[INDICES]], ids=["indices", "one-hot"])
def test_stated_type_or_bound_makes_actions_continuous(arrays, statement, actions):
    assert load_dataset(arrays | statement | {"actions": actions}).choices is None


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
def test_stated_type_makes_float_actions_discrete(arrays, tmp_path, name):
    path = save_arrays(tmp_path / name, arrays | {"actions": np.arange(12.0), "action_type": "discrete"})
    assert load_dataset(path).choices.tolist() == list(range(12))


@pytest.mark.parametrize("count", [3, 12])
def test_float_actions_with_few_integer_values_are_named(arrays, count):
    assert f"only {count} integer values" in get_warnings(arrays | {"actions": np.arange(12.0) % count})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.arange(24).reshape(12, 2) % 3}, "has 2 columns that are not one-hot"),
        ({"actions": np.arange(12) + 2**24}, "is not one choice among"),
        ({"action_type": "discrete"}, "at row 0, but discrete actions are integers"),
        ({"action_type": "categorical"}, "Make it 'discrete' or 'continuous'"),
        ({"action_low": [0, 0]}, "'action_low' must be one number"),
        ({"action_low": 1, "action_high": 0}, "Swap them"),
    ],
)
def test_invalid_actions_raise(arrays, changes, message):
    assert message in get_load_error(arrays | changes)


def test_action_outside_discrete_space_raises():
    arrays = collect_random_arrays("CartPole-v1", 50)
    with pytest.raises(UserError, match=r"the action is 2 at row .* from 0 to 1"):
        load_dataset(arrays | {"actions": arrays["actions"] + 1}, "CartPole-v1")


@pytest.fixture
def choice_table():
    states = np.random.default_rng(0).uniform(-1, 1, 400)
    return pd.DataFrame(
        {"obs_0": states, "action": np.where(states > 0, 7, -2), "reward": 1.0, "terminated": 0}
    )


@pytest.mark.slow
def test_policy_returns_the_stored_action_values(choice_table, tmp_path):
    options = {"steps": 100, "hidden_dim": 8, "actor_learning_rate": 0.03, "out": tmp_path}
    [directory] = train("bc", dataset=choice_table, **options)
    assert Policy.load(directory)([[-0.8], [0.8]]).tolist() == [-2, 7]


def test_continuous_algorithm_error_says_how_to_state_action_type(choice_table, tmp_path):
    with pytest.raises(UserError, match=r"(?s)discrete actions.*bc, dqn, dqn_rnd.*action_type: continuous"):
        train("td3_bc", dataset=choice_table, out=tmp_path)
