from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dataset_helpers import (
    NEXT,
    PENDULUM,
    assert_pendulum_dynamics,
    assert_same_dataset,
    drop_keys,
    get_load_error,
    make_pendulum_arrays,
    split_episodes,
    take_rows,
)

from antiexplore.data.loading import load_dataset


@pytest.fixture
def pendulum():
    return make_pendulum_arrays(has_terminal=True)


def add_env_axis(arrays, env_count=2):
    return {key: x.reshape(env_count, -1, *x.shape[1:]).swapaxes(0, 1) for key, x in arrays.items()}


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        lambda episodes: {"episodes": episodes},
        lambda episodes: [SimpleNamespace(**episode, infos=None) for episode in episodes],
        lambda episodes: {f"run{index}": episode for index, episode in enumerate(episodes, 9)},
        lambda episodes: {key: [episode[key] for episode in episodes] for key in episodes[0]},
    ],
)
def test_episodes_in_any_container_are_joined(pendulum, convert):
    assert_same_dataset(convert(split_episodes(pendulum)), pendulum)


def test_list_of_steps_loads(pendulum):
    assert_same_dataset([take_rows(pendulum, row) for row in range(720)], pendulum)


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (
            lambda episodes: [*episodes, drop_keys(episodes[0], NEXT)],
            "episode 4 and episode 0 differ in 'next_obs",
        ),
        (
            lambda episodes: [episodes[1] | {"actions": episodes[0]["actions"]}],
            "episode 0: 'actions' has 200 rows",
        ),
        (lambda episodes: [], "has no episodes"),
        (lambda episodes: [(1, 2, 3)], "episode 0 has no array of 'rewards'"),
    ],
)
def test_inconsistent_episodes_raise(pendulum, corrupt, expected):
    assert expected in get_load_error(corrupt(split_episodes(pendulum)))


def test_tensors_load_and_are_not_modified(pendulum):
    tensors = {key: torch.tensor(values) for key, values in pendulum.items()}
    tensors["observations"].requires_grad_()
    tensors["terminals"] = tensors["terminals"].bfloat16()
    assert_same_dataset(tensors, pendulum)
    assert_same_dataset({key: list(values) for key, values in tensors.items()}, pendulum)
    assert torch.equal(tensors["actions"], torch.tensor(pendulum["actions"]))


@pytest.mark.parametrize("dropped", ["", NEXT])
@pytest.mark.parametrize("env_count", [2, 4])
def test_time_may_be_either_axis(dropped, env_count):
    arrays = drop_keys(make_pendulum_arrays(), dropped)
    grid = add_env_axis(arrays, env_count)
    assert_same_dataset(grid, arrays)
    assert_same_dataset({key: values.swapaxes(0, 1) for key, values in grid.items()}, arrays)


def test_unfinished_episode_of_each_env_has_no_return_and_no_successor():
    arrays = drop_keys(make_pendulum_arrays(), NEXT)
    dataset = load_dataset(take_rows(add_env_axis(arrays), np.s_[:300]), PENDULUM)
    assert len(dataset.transitions) == 596
    assert dataset.episode_returns == pytest.approx(arrays["rewards"].reshape(4, -1).sum(1)[[0, 2]])
    assert_pendulum_dynamics(dataset.transitions)


@pytest.mark.parametrize("dropped", ["", NEXT])
def test_zero_padding_to_one_episode_length_is_dropped(pendulum, dropped):
    def pad_values(values):
        return np.concatenate([values, np.zeros((200 - len(values), *values.shape[1:]), values.dtype)])

    arrays = drop_keys(pendulum, dropped)
    assert_same_dataset(
        {key: np.stack([pad_values(x[key]) for x in split_episodes(arrays)]) for key in arrays}, arrays
    )


@pytest.mark.parametrize("actions", [[0, 2, 1], [[0.5, -1.0], [0.2, 1.0], [0.0, 0.3]]])
def test_final_step_may_have_none_as_its_action_and_reward(actions):
    episode = [
        {"obs": [float(index)], "action": action, "reward": reward}
        for index, (action, reward) in enumerate(zip([*actions, None], [1, 2, 4, None], strict=True))
    ]
    dataset = load_dataset([episode, episode])
    assert dataset.transitions.discrete == isinstance(actions[0], int)
    assert dataset.transitions.next_states[:, 0].tolist() == [1, 2, 3] * 2
    assert dataset.episode_returns.tolist() == [7, 7]
