"""The benchmark cases, their FLOP counts and predictions. No test depends on a measured time."""

import pytest
from support import make_algorithm_configs, make_small_learner

from antiexplore.benchmarks.cases import UpdateTiming, build_update_suites, count_update_flops


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_every_case_gives_one_valid_config_per_run(device_type):
    for cases in build_update_suites(device_type).values():
        for case in cases:
            assert len(make_algorithm_configs(case.algorithm, **case.flags)) == case.run_count


def test_flop_count_includes_forward_and_backward_matmuls():
    weight_sizes = [5 * 16, 16 * 16, 16 * 16, 16 * 6]
    multiply_adds = 2 * weight_sizes[0] + 3 * sum(weight_sizes[1:])  # the input needs no gradient
    assert count_update_flops(make_small_learner("bc", seed=[0, 1])) == 2 * 2 * 24 * multiply_adds


@pytest.mark.slow
def test_delayed_objective_is_weighted_by_its_frequency():
    every, half, third = (
        count_update_flops(make_small_learner("td3_bc", policy_delay=delay)) for delay in (1, 2, 3)
    )
    assert (every - half) / (every - third) == pytest.approx(3 / 4)


def test_prediction_is_linear_in_flops():
    small, large, other = (
        UpdateTiming(seconds, 0, flops, 0, 0) for seconds, flops in [(3, 10), (5, 30), (0, 60)]
    )
    assert other.predict_seconds(small, large) == 8
