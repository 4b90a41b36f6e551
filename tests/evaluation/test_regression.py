import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.evaluation.regression import (
    FOLD_COUNT,
    Head,
    RegressionEnsemble,
    ResidualSampler,
    compute_squared_error,
)


def fit_ensemble(inputs, targets, folds, update_count):
    ensemble = RegressionEnsemble(inputs.shape[1], 16, targets.shape[1])
    head = Head(targets, torch.ones(len(targets), dtype=torch.bool), compute_squared_error)
    ensemble.fit(inputs, [head], folds, update_count, torch.device("cpu"))
    return ensemble


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_linear_function_is_extrapolated():
    inputs, weights = draw_normal(500, 2), torch.tensor([[2.0], [-1.0]])
    ensemble = fit_ensemble(inputs, inputs @ weights + 3, torch.arange(500) % FOLD_COUNT, 2)
    assert ensemble(torch.full((FOLD_COUNT, 1, 2), 20.0)).flatten().tolist() == pytest.approx(
        [23] * 5, abs=0.05
    )


def test_held_out_prediction_ignores_the_targets_of_its_own_fold():
    inputs, folds = draw_normal(500, 1), torch.arange(500) % FOLD_COUNT
    targets = 100.0 * (folds == 2)[:, None]
    predictions = fit_ensemble(inputs, targets, folds, 20).predict_held_out(inputs, folds)
    assert predictions[folds == 2].abs().max() < 1
    assert predictions[folds != 2].min() > 15


@given(st.integers(0, 2**31), st.integers(FOLD_COUNT, 99))
def test_member_samples_every_residual_except_those_of_its_fold(seed, row_count):
    folds = torch.randperm(row_count, generator=torch.Generator().manual_seed(seed)) % FOLD_COUNT
    sampler = ResidualSampler(torch.zeros(row_count, 2), torch.arange(float(row_count))[:, None], folds)
    uniform = torch.linspace(0, 0.999, 400).expand(FOLD_COUNT, -1)
    for member, rows in enumerate(sampler.sample(torch.zeros(FOLD_COUNT, 400, 2), uniform)):
        assert rows.unique().tolist() == (folds != member).nonzero().flatten().tolist()


def test_sampled_noise_depends_on_the_input():
    inputs = draw_normal(4_000, 1)
    residuals = draw_normal(4_000, 1, seed=1) * torch.where(inputs > 0, 1, 0.01)
    sampler = ResidualSampler(inputs, residuals, torch.arange(4_000) % FOLD_COUNT)
    uniform = torch.linspace(0, 0.999, 200).expand(FOLD_COUNT, -1)
    assert sampler.sample(torch.full((FOLD_COUNT, 200, 1), 1.0), uniform).std() > 0.6
    assert sampler.sample(torch.full((FOLD_COUNT, 200, 1), -1.0), uniform).std() < 0.02
