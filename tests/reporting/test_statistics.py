"""The estimators, checked against SciPy and against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from antiexplore.reporting.statistics import (
    SampleStats,
    compute_auroc,
    compute_average_interval,
    compute_bootstrap_interval,
    compute_expected_maximum,
    compute_improvement_probability,
    compute_iqm,
    compute_mean,
    compute_mean_interval,
    compute_welch_p_value,
)

SCORES = st.lists(st.integers(-20, 120), min_size=1, max_size=40).map(lambda values: np.array(values, float))


@given(SCORES)
def test_iqm_averages_the_middle_half(scores):
    trimmed_count = len(scores) // 4
    middle_half = sorted(scores)[trimmed_count : len(scores) - trimmed_count]
    assert compute_iqm(scores) == pytest.approx(np.mean(middle_half))


@given(SCORES, SCORES)
def test_auroc_is_fraction_of_pairs_won(negatives, positives):
    pairs_won = sum(
        (positive > negatives).sum() + (positive == negatives).sum() / 2 for positive in positives
    )
    assert compute_auroc(negatives, positives) == pytest.approx(pairs_won / len(negatives) / len(positives))


def test_stratified_bootstrap_matches_scipy():
    rng = np.random.default_rng(1)
    strata = [rng.normal(center, 10, size) for center, size in ((20, 5), (50, 8), (60, 4), (100, 10))]

    def compute_pooled_iqm(*samples, axis):
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    low, high = stats.bootstrap(strata, compute_pooled_iqm, method="percentile", rng=rng).confidence_interval
    assert compute_bootstrap_interval(strata, compute_iqm) == pytest.approx(
        [low, high], abs=0.05 * (high - low)
    )


@given(SCORES)
def test_mean_interval_equals_generic_bootstrap(scores):
    assert compute_mean_interval(scores) == pytest.approx(
        compute_bootstrap_interval([scores], compute_mean), abs=1e-9
    )


@given(st.lists(SCORES, min_size=1, max_size=3))
def test_average_interval_weights_datasets_equally(strata):
    run_count = sum(map(len, strata))
    weighted = [scores * run_count / len(strata) / len(scores) for scores in strata]
    assert compute_average_interval(strata) == pytest.approx(
        compute_bootstrap_interval(weighted, compute_mean), abs=1e-9
    )


@given(SCORES.filter(np.std), SCORES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_p_value_matches_scipy_t_test(first, second):
    samples = [[SampleStats(values.var(ddof=1), len(values))] for values in (first, second)]
    expected = stats.ttest_ind(first, second, equal_var=len(second) == 1).pvalue
    assert compute_welch_p_value(first.mean() - second.mean(), *samples) == pytest.approx(expected, abs=1e-4)


def test_p_value_of_average_uses_degrees_of_freedom_of_all_datasets():
    expected = stats.ttest_ind_from_stats(3, 2, 8, 0, 2, 8).statistic
    actual = compute_welch_p_value(3, [SampleStats(4, 4)] * 2, [SampleStats(4, 4)] * 2)
    assert actual == pytest.approx(2 * stats.t.sf(expected, 12), abs=1e-5)


def test_improvement_probability_matches_scipy():
    rng = np.random.default_rng(1)
    samples = [rng.integers(20, size=size) + shift for size, shift in ((8, 3), (6, 0), (10, 0), (9, 2))]

    def compute_average_probability(a, b, c, d, axis=-1):
        probabilities = [
            stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic / x.shape[axis] / y.shape[axis]
            for x, y in ((a, b), (c, d))
        ]
        return np.mean(probabilities, 0)

    probability, *bounds = compute_improvement_probability([samples[:2], samples[2:]])
    assert probability == pytest.approx(compute_average_probability(*samples))
    expected = stats.bootstrap(
        samples, compute_average_probability, method="percentile", rng=rng
    ).confidence_interval
    assert bounds == pytest.approx(expected, abs=0.03)


@given(st.lists(SCORES, min_size=1, max_size=4), st.integers(1, 4))
def test_expected_maximum_matches_enumeration(configurations, budget):
    means = [seeds.mean() for seeds in configurations]
    expected = np.mean([max(draw) for draw in itertools.product(means, repeat=budget)])
    assert compute_expected_maximum(configurations, np.array([budget]))[0, 0] == pytest.approx(
        expected, abs=1e-9
    )
