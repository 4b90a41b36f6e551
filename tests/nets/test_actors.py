"""Log-probabilities of the Gaussian actors."""

import numpy as np
import pytest
import torch

from antiexplore.nets import Actor, GaussianActor, Runs, glorot_init


@pytest.fixture(params=[Actor, GaussianActor], name="actor")
def build_actor(request):
    return request.param(Runs([0, 1], precision=torch.float64), 4, 2, 8, init=glorot_init(0.5))


def draw_normal(shape):
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape))


def test_log_prob_of_a_sampled_action_matches_the_sample(actor):
    state = draw_normal((2, 9, 4))
    action, log_prob = actor.sample(state, draw_normal)
    torch.testing.assert_close(actor.log_prob(state, action), log_prob)


def test_log_prob_is_finite_at_the_action_bounds(actor):
    assert actor.log_prob(draw_normal((2, 9, 4)), draw_normal((2, 9, 2)).sign()).isfinite().all()
