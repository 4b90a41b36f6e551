"""The entropy target and the temperature warning of `Sac`."""

import numpy as np
import pytest
from support import make_homing_dataset, make_small_learner

from antiexplore import load_dataset


def get_target_entropy(action_noise, **flags):
    rng = np.random.default_rng(1)
    arrays = make_homing_dataset(lambda states: rng.normal(-0.3 * states, action_noise).clip(-1, 1), 50)
    return make_small_learner("sac_n", load_dataset(arrays).transitions, **flags).agent.target_entropy


def test_entropy_target_is_lower_for_a_deterministic_behavior_policy():
    assert get_target_entropy(0, units="standard") < -6
    assert get_target_entropy(0.5, units="standard") == -2


def test_entropy_target_ignores_the_dataset_in_raw_units():
    assert get_target_entropy(0, units="raw") == -2


@pytest.mark.parametrize(
    ("alpha", "entropy", "is_reported"), [(500, -4, True), (500, -2, False), (5, -4, False)]
)
def test_symptom_reports_a_large_temperature_below_the_entropy_target(alpha, entropy, is_reported):
    message = make_small_learner("sac_n").agent.symptom({"alpha": alpha, "entropy": entropy})
    assert ("--target_entropy below -3" in (message or "")) == is_reported
