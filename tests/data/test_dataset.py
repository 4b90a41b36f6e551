import numpy as np
import pytest
from dataset_helpers import NEXT, PENDULUM, drop_keys

from antiexplore.data.dataset import compute_state_scales, estimate_residual_std
from antiexplore.data.loading import load_dataset


def test_digest_depends_on_values_and_action_bounds(arrays):
    changed = arrays | {"rewards": arrays["rewards"] + (np.arange(12) == 5)}
    sources = [(arrays, PENDULUM), (changed, PENDULUM), (arrays,)]
    assert len({load_dataset(*source).digest for source in sources}) == 3


def test_next_actions_include_those_of_dropped_rows(arrays):
    next_actions, is_known = load_dataset(drop_keys(arrays, NEXT), PENDULUM).transitions.get_next_actions()
    rows = np.array([0, 1, 2, 3, 4, 5, 6, 8, 9, 10])
    assert np.array_equal(is_known, rows != 3)
    assert np.array_equal(next_actions, arrays["actions"][rows + is_known] / 2)


def test_state_scales_standardize_values_and_keep_flags():
    states = np.column_stack([np.arange(100), 5 + 2 * (np.arange(100) == 0), np.full(100, 3)]).astype(
        np.float32
    )
    mean, gain = compute_state_scales(states)
    assert mean == pytest.approx([49.5, 5, 3])
    assert gain == pytest.approx([1 / np.arange(100).std(), 0.5, 0])


def test_residual_std_recovers_noise_level():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4000, 3))
    outputs = inputs[:, :2] + rng.normal(0, [0.1, 0.5], (4000, 2))
    assert estimate_residual_std(inputs, outputs) == pytest.approx([0.1, 0.5], rel=0.15)


def test_residual_std_of_wide_inputs_needs_no_square_matrix_of_their_width():
    rng = np.random.default_rng(0)
    assert estimate_residual_std(rng.normal(size=(20, 200_000)), rng.normal(size=(20, 1))) < 1e-3
