import gymnasium
import numpy as np

from antiexplore.envs.registration import get_env_id

PATH_TO_GOAL = [2] * 5 + [1] * 4 + [2] * 2 + [3] * 2 + [2] + [1] * 6


def run_to_goal(variant, seed=0):
    """Return the images, and the full result of each step."""
    env = gymnasium.make(get_env_id(f"PixelMaze{variant}"))
    env.reset(seed=seed)
    steps = [env.step(action) for action in PATH_TO_GOAL]
    return np.array([step[0] for step in steps]), steps


def test_goal_gives_reward_and_terminates():
    outcomes = [step[1:3] for step in run_to_goal("")[1]]
    assert outcomes == [(0, False)] * (len(PATH_TO_GOAL) - 1) + [(1, True)]


def test_distractors_change_only_the_blue_channel():
    first, second = (run_to_goal("_Distractors", seed)[0] for seed in (0, 1))
    assert (first[..., :2] == run_to_goal("")[0][..., :2]).all()
    assert (first != second).any()


def test_tv_changes_only_the_top_row_in_the_start_room():
    plain, (noisy, steps) = run_to_goal("")[0], run_to_goal("_TV")
    assert (noisy != plain).any((1, 2, 3)).tolist() == [step[4]["at_tv"] for step in steps]
    assert (noisy[:, 1:] == plain[:, 1:]).all()
    assert steps[0][4]["at_tv"]
