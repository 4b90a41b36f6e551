"""The mazes and wrappers of online mode."""

import numpy as np
import pytest

from antiexplore.envs.territory import get_territory
from antiexplore.envs.wrappers import add_online_wrappers
from antiexplore.runs.planner import require_env_factory

MAZE = "antiexplore/PointMaze_Medium-v0"
MOUNTAIN_CAR = "MountainCarContinuous-v0"


def make_env(name, action_repeat=1, sticky_actions=0, tv="none"):
    return add_online_wrappers(require_env_factory(name), action_repeat, sticky_actions, tv).make()


def apply_actions(env, actions, seed=0):
    """Reset `env`, and return the result of each step."""
    env.reset(seed=seed)
    return [env.step(np.float32(action)) for action in actions]


def test_action_repeat_equals_repeated_steps_within_the_same_time_limit():
    single = apply_actions(make_env(MOUNTAIN_CAR), [[0.5]] * 999)
    repeated = apply_actions(make_env(MOUNTAIN_CAR, action_repeat=4), [[0.5]] * 250)
    np.testing.assert_array_equal(repeated[9][0], single[39][0])
    assert repeated[9][1] == pytest.approx(4 * single[0][1])
    assert [truncated for _, _, _, truncated, _ in repeated[-2:]] == [False, True]


def test_sticky_actions_repeat_the_last_executed_action_with_the_given_probability():
    actions = np.linspace(0.01, 0.1, 900)[:, None]
    steps = apply_actions(make_env(MOUNTAIN_CAR, sticky_actions=0.25), actions)
    executed = np.sqrt([-10 * reward for _, reward, *_ in steps])  # The reward is -0.1 a².
    is_replaced = ~np.isclose(executed, actions[:, 0])
    assert is_replaced.mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_array_equal(executed[is_replaced], np.roll(executed, 1)[is_replaced])


@pytest.mark.parametrize(("tv", "std"), [("noisy", 1), ("silent", 0)])
def test_tv_is_switched_by_the_extra_action(tv, std):
    steps = apply_actions(make_env(MAZE, tv=tv), [[0, 0, 1], [0, 0, -1]] * 250)
    assert [info["at_tv"] for *_, info in steps] == [True, False] * 250
    tv_values = np.array([state[-4:] for state, *_ in steps])
    assert not tv_values[1::2].any()
    assert (tv_values[::2].mean(), tv_values[::2].std()) == pytest.approx((0, std), abs=0.08)


@pytest.mark.parametrize("tv", ["noisy", "silent"])
def test_tv_is_off_away_from_the_start(tv):
    state, *_, info = apply_actions(make_env(MAZE, tv=tv), [[1, 1, 1]] * 100)[-1]
    assert not info["at_tv"]
    assert not state[-4:].any()


@pytest.mark.parametrize(
    "size", ["UMaze", *(pytest.param(size, marks=pytest.mark.slow) for size in ("Medium", "Large"))]
)
def test_maze_ball_starts_in_a_corner_and_stays_in_free_cells(size):
    env = make_env(f"antiexplore/PointMaze_{size}-v0", action_repeat=10)
    territory, rng = get_territory(env), np.random.default_rng(0)
    assert abs(env.reset(seed=1)[0][:2] - 1).max() <= 0.1
    states = np.array([state for state, *_ in apply_actions(env, rng.uniform(-1, 1, (3000, 2)))])
    visit_counts = territory.count_visits(states)
    assert (visit_counts > 0).sum() > 20
    assert not visit_counts[~territory.free].any()
    assert territory.count_visits(env.unwrapped.goal[None])[territory.free].sum() == 1


@pytest.mark.parametrize(("name", "goal_reward"), [(MAZE, 1), ("antiexplore/PointMaze_Medium_NoGoal-v0", 0)])
def test_maze_rewards_only_the_goal(name, goal_reward):
    env = require_env_factory(name).make()
    assert apply_actions(env, [[0, 0]])[0][1] == 0
    env.unwrapped.set_state(np.array([6.0, 6.0]), np.zeros(2))
    _, reward, terminated, _, info = env.step(np.zeros(2))
    assert (reward, terminated, info["success"]) == (goal_reward, False, bool(goal_reward))


def test_mountain_car_reports_success_at_the_flag():
    env = require_env_factory(MOUNTAIN_CAR).make()
    state, terminated, successes = env.reset(seed=0)[0], False, []
    while not terminated:
        state, _, terminated, _, info = env.step(np.float32([1 if state[1] >= 0 else -1]))
        successes.append(info["success"])
    assert successes[-2:] == [False, True]
