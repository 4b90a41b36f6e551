"""Compares the simulators with steps and resets that were recorded in D4RL's original environments."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from antiexplore.data.sources.d4rl import get_d4rl_datasets
from antiexplore.envs.adroit import AdroitEnv
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.mazes import MAZE_MAPS

TRACES = Path(__file__).with_name("traces")
NAMES = sorted(path.stem for path in TRACES.glob("*.npz"))
# One task of each family is fast; the others are marked slow.
FAST_NAMES = ("hopper-medium-v2", "antmaze-umaze-v2", "maze2d-umaze-v1", "pen-human-v1")
NAME_PARAMETERS = [pytest.param(name, marks=[] if name in FAST_NAMES else pytest.mark.slow) for name in NAMES]
EXACT_NAMES = [
    "ant-medium-v2",
    "halfcheetah-medium-v2",
    "hopper-medium-v2",
    "walker2d-medium-v2",
    "pen-human-v1",
]


@cache
def load_trace(name):
    with np.load(TRACES / f"{name}.npz") as file:
        return dict(file)


@cache
def replay_trace(name):
    """Replay each step from its recorded state. Return the errors, rewards, terminals and successes."""
    recorded, outcomes = load_trace(name), []
    with get_d4rl_datasets()[name].create_env_factory().make() as env:
        env.reset(seed=0)
        task = env.unwrapped
        for row, episode in enumerate(recorded["episode"]):
            state = recorded["qpos"][row], recorded["qvel"][row]
            if row == 0 or episode != recorded["episode"][row - 1]:
                task.set_state(*state)
                if "goal" in recorded:
                    task.goal[:] = recorded["goal"][episode]
                if isinstance(task, AdroitEnv):
                    task.restore_scene(recorded["observations"][row].astype(float))
            task.set_state(*state)
            observation, reward, terminated, _, info = task.step(recorded["actions"][row].astype(float))
            error = np.abs(observation - recorded["next_observations"][row]).max()
            outcomes.append((error, reward, terminated, info.get("success", np.nan)))
    return np.array(outcomes).T


def test_every_family_has_a_trace():
    assert {name.split("-")[0] for name in NAMES} == {name.split("-")[0] for name in get_d4rl_datasets()}


@pytest.mark.parametrize("name", NAME_PARAMETERS)
def test_stated_fidelity_matches_the_replay_error(name):
    errors = replay_trace(name)[0]
    assert np.median(errors) < 1e-6
    fidelity = get_d4rl_datasets()[name].create_env_factory().fidelity
    assert (errors < 1e-3).mean() >= {"faithful": 0.99, "approximate": 0.9}[fidelity]


@pytest.mark.parametrize("name", EXACT_NAMES)
def test_every_step_matches(name):
    assert replay_trace(name)[0].max() < 1e-5


@pytest.mark.parametrize("maze", MAZE_MAPS)
def test_maze2d_differs_only_when_placed_inside_a_wall(maze):
    name = f"maze2d-{maze.lower()}-v1"
    rows, columns = np.round(load_trace(name)["qpos"] + 0.2).astype(int).T
    is_free = np.array([list(line) for line in MAZE_MAPS[maze].split()])[rows, columns] == "."
    assert is_free.mean() > 0.99
    assert replay_trace(name)[0][is_free].max() < 1e-5


@pytest.mark.parametrize("name", NAME_PARAMETERS)
def test_rewards_terminations_and_successes_match(name):
    errors, rewards, terminals, successes = replay_trace(name)
    recorded = load_trace(name)
    assert (terminals == recorded["terminals"]).all()
    if "success" in recorded:
        assert (successes == recorded["success"]).all()
    elif "goal" in recorded:
        assert successes.any()
        assert (successes == recorded["rewards"]).all()
        assert (rewards == recorded["rewards"]).all()
    else:
        assert np.isnan(successes).all()
    if name != "ant-medium-v2":
        assert rewards[errors < 1e-5] == pytest.approx(recorded["rewards"][errors < 1e-5], abs=1e-5)


def test_ant_rewards_match_over_consecutive_steps():
    # Its reward uses the torso's position from the previous step's last stage, which is not in the state.
    recorded = load_trace("ant-medium-v2")
    with get_d4rl_datasets()["ant-medium-v2"].create_env_factory().make() as env:
        for episode in np.unique(recorded["episode"]):
            rows = np.flatnonzero(recorded["episode"] == episode)[:30]
            env.reset(seed=0)
            env.unwrapped.set_state(recorded["qpos"][rows[0]], recorded["qvel"][rows[0]])
            rewards = [env.step(action)[1] for action in recorded["actions"][rows].astype(float)]
            assert rewards == pytest.approx(recorded["rewards"][rows], abs=1e-5)


@pytest.mark.parametrize("name", NAME_PARAMETERS)
def test_step_limit_time_step_and_reference_returns_match(name):
    recorded, factory = load_trace(name), get_d4rl_datasets()[name].create_env_factory()
    assert factory.step_limit == recorded["max_episode_steps"]
    assert factory.normalize_return(recorded["ref_min_score"]) == pytest.approx(0)
    assert factory.normalize_return(recorded["ref_max_score"]) == pytest.approx(100)
    with factory.make() as env:
        assert env.unwrapped.frame_skip == recorded["frame_skip"]
        assert env.unwrapped.model.opt.timestep == recorded["timestep"]


@pytest.mark.parametrize("name", NAME_PARAMETERS)
def test_resets_have_the_same_distribution(name):
    recorded, observations, goals = load_trace(name), [], []
    with get_d4rl_datasets()[name].create_env_factory().make() as env:
        for seed in range(1000):
            observations.append(env.reset(seed=seed)[0])
            goals.append(np.copy(getattr(env.unwrapped, "goal", 0)))
    pairs = [(np.array(observations), recorded["reset_observations"])]
    if "reset_goal" in recorded:
        pairs.append((np.array(goals), recorded["reset_goal"]))
    for samples, expected_samples in pairs:
        for column, expected_column in zip(samples.T, expected_samples.T, strict=True):
            if np.ptp(expected_column) < 1e-6:
                assert np.abs(column - expected_column[0]).max() < 1e-6
            else:
                # Chance exceeds this in one column of 10,000, for samples of 1000 and 200.
                assert compute_ks_statistic(column, expected_column) < 0.173


def compute_ks_statistic(first, second):
    points = np.concatenate([first, second])
    return np.abs((first[:, None] <= points).mean(axis=0) - (second[:, None] <= points).mean(axis=0)).max()


STOCK_ENV_IDS = {
    "hopper-medium-v2": "Hopper-v4",
    "halfcheetah-medium-v2": "HalfCheetah-v4",
    "walker2d-medium-v2": "Walker2d-v4",
    "ant-medium-v2": "Ant-v4",
    "antmaze-umaze-v2": "AntMaze_UMaze-v4",
    "maze2d-umaze-v1": "PointMaze_UMaze-v3",
    "pen-human-v1": "AdroitHandPen-v1",
    "door-human-v1": "AdroitHandDoor-v1",
    "hammer-human-v1": "AdroitHandHammer-v1",
    "relocate-human-v1": "AdroitHandRelocate-v1",
}
SCENE_FIELDS = {
    "door_pos": ("body", "frame", "pos"),
    "board_pos": ("body", "nail_board", "pos"),
    "target_quat": ("body", "target", "quat"),
    "object_pos": ("body", "Object", "pos"),
    "target_pos": ("site", "target", "pos"),
}


def compute_stock_errors(name):
    recorded, errors = load_trace(name), []
    with create_env_factory(STOCK_ENV_IDS[name]).make() as env:
        env.reset(seed=0)
        task = env.unwrapped
        task = getattr(task, "ant_env", None) or getattr(task, "point_env", task)
        for row in range(len(recorded["qpos"])):
            for key in SCENE_FIELDS.keys() & recorded.keys():
                kind, part, field = SCENE_FIELDS[key]
                setattr(getattr(task.model, kind)(part), field, recorded[key][recorded["episode"][row]])
            task.set_state(recorded["qpos"][row], recorded["qvel"][row])
            observation = task.step(recorded["actions"][row].astype(float))[0]
            errors.append(np.abs(observation - recorded["next_observations"][row, : len(observation)]).max())
    return np.array(errors)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK_ENV_IDS)
def test_replay_error_is_below_the_stock_environments(name):
    """With -s, this prints the rows of the table in docs/simulators.md."""
    stock, faithful = compute_stock_errors(name), replay_trace(name)[0]
    cells = [f"{np.median(x):.0e} | {x.max():.0e} | {(x < 1e-3).mean():.1%}" for x in (stock, faithful)]
    print(f"\n| {name} | {STOCK_ENV_IDS[name]} | {' | '.join(cells)} |")
    assert (faithful < 1e-3).mean() > (stock < 1e-3).mean()
