"""Point estimates, confidence intervals and significance tests for a small number of seeds.

The estimators follow Agarwal et al. 2021 (arXiv 2108.13264). Every interval is a 95% percentile bootstrap
interval with a fixed RNG seed, so a table can be rebuilt exactly. SciPy is slow to import, and is imported
only by the functions that use it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

RESAMPLE_COUNT = 2000
_PERCENTILES = [2.5, 97.5]

Statistic = Callable[[np.ndarray], np.ndarray]  # [..., runs] -> [...]


class SampleStats(NamedTuple):
    """The sample variance and the number of seeds of one method on one dataset."""

    variance: float
    size: int


def compute_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis."""
    return values.mean(-1)


def compute_iqm(values: np.ndarray) -> np.ndarray:
    """Return the interquartile mean over the last axis."""
    # Equals scipy.stats.trim_mean(values, 0.25), whose import would double the time of `antiexplore table`.
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def compute_auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the probability that a positive exceeds a negative. Ties count half."""
    from scipy.stats import mannwhitneyu

    # In float32, the rank sums of a few thousand values would be rounded.
    samples = np.asarray(positives, float), np.asarray(negatives, float)
    return float(mannwhitneyu(*samples, method="asymptotic").statistic / len(negatives) / len(positives))


def compute_bootstrap_interval(strata: Sequence[np.ndarray], statistic: Statistic) -> np.ndarray:
    """Compute the stratified bootstrap interval of `statistic` on the pooled values.

    Args:
        strata: One array of shape [..., seeds] per dataset. Each is resampled independently.
        statistic: Reduces the last axis.

    Returns:
        The lower and upper bounds, with shape [2, ...].
    """
    rng = np.random.default_rng(0)
    resamples = [
        values[..., rng.integers(values.shape[-1], size=(RESAMPLE_COUNT, values.shape[-1]))]
        for values in strata
    ]
    return np.percentile(statistic(np.concatenate(resamples, -1)), _PERCENTILES, axis=-1)


def compute_mean_interval(values: np.ndarray) -> np.ndarray:
    """Compute `compute_bootstrap_interval([values], compute_mean)` with less memory, for long curves.

    A few seeds have few distinct resamples, so each is averaged once and weighted by its frequency.
    """
    weights, frequencies = _get_distinct_resamples(values.shape[-1])
    means = values @ weights.T  # [..., distinct resamples]
    order = means.argsort()
    means, cumulative_counts = np.take_along_axis(means, order, -1), frequencies[order].cumsum(-1)

    def get_order_statistic(rank: int) -> np.ndarray:
        return np.take_along_axis(means, (cumulative_counts > rank).argmax(-1)[..., None], -1)[..., 0]

    positions = [divmod((RESAMPLE_COUNT - 1) * percentile / 100, 1) for percentile in _PERCENTILES]
    return np.array(
        [
            (1 - fraction) * get_order_statistic(int(rank)) + fraction * get_order_statistic(int(rank) + 1)
            for rank, fraction in positions
        ]
    )


def compute_average_interval(strata: Sequence[np.ndarray]) -> np.ndarray:
    """Compute the interval, [2, ...], of the unweighted average of the means of strata [..., seeds]."""
    rng = np.random.default_rng(0)
    total = sum(values @ _draw_resample_weights(rng, values.shape[-1]).T for values in strata)
    return np.percentile(total / len(strata), _PERCENTILES, axis=-1)


def compute_improvement_probability(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]],
) -> tuple[float, float, float]:
    """Compute the probability that a run of method x beats a run of method y, averaged over datasets.

    Args:
        pairs: Per dataset, the values of the seeds of x and of y. Higher is better, and ties count half.

    Returns:
        The probability and its lower and upper bounds. The seeds of each method are resampled independently
        within each dataset. The bounds are NaN if any sample has a single seed.
    """
    win_matrices = [(x[:, None] > y) + (x[:, None] == y) / 2 for x, y in pairs]  # each [x seeds, y seeds]
    probability = float(np.mean([wins.mean() for wins in win_matrices]))
    if any(min(wins.shape) < 2 for wins in win_matrices):
        return probability, math.nan, math.nan
    rng, resamples = np.random.default_rng(0), []
    for wins in win_matrices:
        x_weights, y_weights = (_draw_resample_weights(rng, seed_count) for seed_count in wins.shape)
        resamples.append((x_weights @ wins * y_weights).sum(-1))
    low, high = np.percentile(np.mean(resamples, 0), _PERCENTILES)
    return probability, low, high


def compute_expected_maximum(configurations: Sequence[np.ndarray], budgets: np.ndarray) -> np.ndarray:
    """Compute the expected online performance of Kurenkov and Kolesnikov 2022 (arXiv 2110.04156).

    Args:
        configurations: The values of the seeds of each hyperparameter configuration.
        budgets: Numbers of configurations to draw with replacement, with shape [budgets].

    Returns:
        The expected highest mean among the drawn configurations and its lower and upper bounds, with shape
        [3, budgets]. The bounds are NaN if any configuration has a single seed.
    """
    # Probability that the best drawn configuration has each rank: [configurations, budgets]
    rank_probabilities = np.diff(np.linspace(0, 1, len(configurations) + 1)[:, None] ** budgets, axis=0)
    expected = np.sort([values.mean() for values in configurations]) @ rank_probabilities
    if min(map(len, configurations)) < 2:
        return np.vstack([expected, np.full((2, len(budgets)), math.nan)])
    rng = np.random.default_rng(0)
    means = np.column_stack([_draw_resample_weights(rng, len(values)) @ values for values in configurations])
    return np.vstack([expected, np.percentile(np.sort(means) @ rank_probabilities, _PERCENTILES, axis=0)])


def compute_welch_p_value(
    difference: float, first: Sequence[SampleStats], second: Sequence[SampleStats]
) -> float:
    """Compute the two-sided p-value of Welch's t-test on two methods' averages over the same datasets.

    A sample with a single seed is assumed to have the variance of the other method's sample, which gives
    Student's test. A dataset on which both have a single seed contributes no variance.

    Args:
        difference: Difference between the two averages of per-dataset means.
        first: Statistics of the first method, one per dataset.
        second: Statistics of the second method, in the same order.
    """
    from scipy.special import stdtr  # The CDF behind scipy.stats.t, which takes much longer to import.

    terms = []  # (contribution to the variance of the summed difference, degrees of freedom)
    for pair in zip(first, second, strict=True):
        has_single_seed = min(sample.size for sample in pair) == 1
        terms += [(variance * (1 / size + has_single_seed), size - 1) for variance, size in pair if size > 1]
    total_variance = sum(variance for variance, _ in terms)
    if not total_variance > 0:
        return float(difference == 0)
    degrees_of_freedom = 1 / sum((variance / total_variance) ** 2 / degrees for variance, degrees in terms)
    return float(2 * stdtr(degrees_of_freedom, -abs(difference) * len(first) / math.sqrt(total_variance)))


@cache
def _get_distinct_resamples(seed_count: int) -> tuple[np.ndarray, np.ndarray]:
    weights = _draw_resample_weights(np.random.default_rng(0), seed_count)
    return np.unique(weights, axis=0, return_counts=True)


def _draw_resample_weights(rng: np.random.Generator, seed_count: int) -> np.ndarray:
    """Return the weight of each seed in each bootstrap resample, with shape [RESAMPLE_COUNT, seed_count]."""
    indices = rng.integers(seed_count, size=(RESAMPLE_COUNT, seed_count))
    indices += seed_count * np.arange(RESAMPLE_COUNT)[:, None]
    return np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape) / seed_count
