"""Online action selection."""

import numpy as np
import torch

from antiexplore.engine.action_selector import BLOCK_SIZE, ActionSelector
from antiexplore.nets import Runs


def draw_both_noises(situation):
    shape = len(situation.state), 1, 1
    return torch.cat([situation.noise(shape), situation.held_noise(shape)], -1)


def select_actions(selector, step, held_since):
    return selector.select_actions(step, np.zeros((len(held_since), 1), np.float32), held_since).copy()


def test_actions_are_independent_of_other_runs_and_of_earlier_steps():
    population, single = (
        ActionSelector(draw_both_noises, Runs(seeds), 1, 2, bounded=False) for seeds in ([3, 7], [7])
    )
    select_actions(population, 0, [0, 0])
    step = BLOCK_SIZE + 5
    np.testing.assert_array_equal(
        select_actions(population, step, [0, 9])[1:], select_actions(single, step, [9])
    )
    np.testing.assert_array_equal(population.sample_uniform_actions(3)[1:], single.sample_uniform_actions(3))


def test_held_noise_changes_only_with_its_start_step():
    selector = ActionSelector(draw_both_noises, Runs([0, 1]), 1, 2, bounded=False)
    first, second = select_actions(selector, 0, [0, 0]), select_actions(selector, 1, [0, 1])
    assert (first != second).tolist() == [[True, False], [True, True]]


def test_bounded_actions_are_clipped_and_never_nan():
    selector = ActionSelector(lambda situation: situation.state, Runs([0]), 4, 4)
    actions = selector.select_actions(0, np.float32([[np.nan, np.inf, -3, 0.5]]), [0])
    assert actions.tolist() == [[0, 1, -1, 0.5]]
