"""A stochastic model of a dataset's dynamics and behavior policy, for off-policy evaluation.

States, actions and rewards are normalized. Tensors are [members, batch, ...] unless their shape is given.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pooch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from antiexplore.data.dataset import Dataset, Transitions
from antiexplore.evaluation.regression import (
    BATCH_SIZE,
    FOLD_COUNT,
    Head,
    RegressionEnsemble,
    ResidualSampler,
    compute_cross_entropy,
    compute_huber_loss,
    compute_squared_error,
    find_nearest,
    select_evenly,
)
from antiexplore.utils.io import atomic_write
from antiexplore.utils.logging import logger

MODEL_VERSION = 2  # part of the cache key; increment it after any change to how the models are trained
EPOCHS, MIN_UPDATES, MAX_UPDATES = 30, 1_500, 12_000
MAX_TERMINATION_WEIGHT = 30  # in the loss, where terminal rows are rare
MAX_RESIDUAL_ROWS = 200_000
MAX_DISCRETE_VALUES, MAX_DISCRETE_COMBINATIONS = 32, 1_024
RANGE_SLACK, MIN_SATURATED_ROWS = 0.5, 10
NOVELTY_QUANTILE = 0.99  # this quantile of each novelty measure on the dataset is normalized to 1
MIN_NOVELTY_SCALE = 0.3  # of a typical step; on an easy plant, the quantile of the disagreement is negligible
MAX_LAG, MAX_LAG_FEATURES, MAX_MARKOV_ROWS = 16, 256, 20_000


class Step(NamedTuple):
    """One sampled step."""

    next_state: Tensor  # given that the episode continues
    reward: Tensor  # expected value
    termination: Tensor  # probability
    range_violation: Tensor  # distance of the predicted next state from the dataset's range


class HistoryGain(NamedTuple):
    """How much earlier rows improve the prediction of a step."""

    fraction: float  # of the variance of the reward or of a state column's change, whichever gains most
    lag: int  # the number of earlier rows that give most of that gain


class DynamicsModel:
    """Samples transitions and behavior actions as a regression plus a held-out residual.

    The regressions are cached on disk, because they take most of the time of an evaluation.

    Args:
        dataset: A dataset with vector observations.
        folds: [rows], the fold of each transition. Rows of one episode share a fold.
        is_time_limit: [rows], terminal rows from which the model must not learn to terminate.
        device: Where the networks train.
    """

    def __init__(
        self, dataset: Dataset, folds: np.ndarray, is_time_limit: np.ndarray, device: torch.device
    ) -> None:
        self._data = data = dataset.transitions
        states, actions, rewards, next_states, terminals = map(torch.tensor, data.normalized.columns)
        self._action_mean = actions.mean(0)
        self._action_scale = 1 if data.discrete else actions.std(0, correction=0).clamp(min=1e-2)
        self._action_range, self._reward_range = actions.aminmax(dim=0), rewards.aminmax()
        continues, all_rows = ~terminals, torch.ones_like(terminals)  # a terminal row may have no next state
        terminals &= ~torch.tensor(is_time_limit)
        self._terminals, self._has_terminals = terminals, bool(terminals.any())
        self._inputs, self._folds = self.make_inputs(states, actions), torch.tensor(folds)
        self._targets = torch.cat([next_states - states, rewards[:, None]], 1)

        input_dim = self._inputs.shape[1]
        hidden_dim = 64 if input_dim <= 12 else 128
        self._dynamics = RegressionEnsemble(input_dim, hidden_dim, data.state_dim + 3)
        self._behavior = RegressionEnsemble(data.state_dim, hidden_dim, data.action_dim)
        update_count = min(max(EPOCHS * len(data) // BATCH_SIZE, MIN_UPDATES), MAX_UPDATES)

        def fit_regressions() -> None:
            logger.info(f"Training dynamics models on {dataset.name}.")
            termination_weight = 1 / max(
                float(terminals.float().std(correction=0)), 1 / MAX_TERMINATION_WEIGHT
            )
            dynamics_heads = [
                # The median stays in place if a column jumps rarely, and the residuals supply the jumps.
                Head(self._targets[:, :-1], continues, compute_huber_loss),
                Head(rewards[:, None], ~terminals, compute_squared_error),
                Head(rewards[:, None], terminals, compute_squared_error),  # it often has another scale
                Head(terminals[:, None].float(), all_rows, compute_cross_entropy, termination_weight),
            ]
            self._dynamics.fit(self._inputs, dynamics_heads, self._folds, update_count, device)
            head = Head(actions, all_rows, compute_cross_entropy if data.discrete else compute_squared_error)
            self._behavior.fit(states, [head], self._folds, update_count // 2, device)

        key = f"{MODEL_VERSION} {update_count} {dataset.digest}".encode() + folds.tobytes()
        key += np.flatnonzero(is_time_limit).tobytes()
        _load_or_fit(nn.ModuleList([self._dynamics, self._behavior]), key, fit_regressions)

        rows = select_evenly(torch.arange(len(data)), MAX_RESIDUAL_ROWS)
        means = self._behavior.predict_held_out(states[rows], self._folds[rows])
        self._action_noise = ResidualSampler(
            self._make_action_noise_inputs(states[rows], means), actions[rows] - means, self._folds[rows]
        )
        if continues[rows].any():  # otherwise every episode has one step, and no next state is used
            rows = rows[continues[rows]]
        state_residuals = self._compute_residuals(rows)[:, :-1]
        self._state_noise = ResidualSampler(self._inputs[rows], state_residuals, self._folds[rows])
        self._target_scales = self._targets[rows].square().mean(0).sqrt().clamp(min=1e-3)
        self._target_scales[-1] = rewards.std(correction=0).clamp(min=1e-3)
        step_sizes = self._target_scales[:-1] if self._has_terminals else None
        self._state_support = StateSupport(torch.cat([states, next_states[continues]]), step_sizes)

        centered = (self._inputs[rows] - self._inputs.mean(0)).double()
        covariance = centered.T @ centered / len(rows) + 1e-4 * torch.eye(input_dim)
        self._input_mean = self._inputs.mean(0)
        self._whitening = torch.linalg.cholesky(covariance).inverse().T.float()
        rows = torch.randint(len(data), (FOLD_COUNT, 2_048), generator=torch.Generator().manual_seed(0))
        distances = self._measure_distances(self._inputs[rows]).flatten(1)
        self._novelty_scales = distances.quantile(NOVELTY_QUANTILE, 1).clamp(min=MIN_NOVELTY_SCALE)[
            :, None, None
        ]

    def make_inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        """Concatenate states and standardized actions along their last axis."""
        return torch.cat([states, (actions - self._action_mean) / self._action_scale], -1)

    def _make_action_noise_inputs(self, states: Tensor, mean_actions: Tensor) -> Tensor:
        """The noise depends most on the mean action, since an action near its bound has less of it."""
        return self.make_inputs(states / states.shape[-1] ** 0.5, mean_actions)

    def sample_behavior(self, states: Tensor, uniform: Tensor) -> Tensor:
        """Sample the behavior policy's actions, using the `uniform` random numbers."""
        outputs = self._behavior(states)
        if not self._data.discrete:
            noise = self._action_noise.sample(self._make_action_noise_inputs(states, outputs), uniform)
            return (outputs + noise).clamp(*self._action_range)
        cumulative = outputs.sigmoid().cumsum(-1)
        indices = (cumulative[..., :-1] < uniform[..., None] * cumulative[..., -1:]).sum(-1)
        return F.one_hot(indices, self._data.action_dim).float()

    def sample_step(self, states: Tensor, actions: Tensor, uniform: Tensor) -> Step:
        """Sample one step in each member, using the `uniform` random numbers."""
        inputs = self.make_inputs(states, actions)
        outputs = self._dynamics(inputs)
        reward, terminal_reward, terminal_logit = outputs[..., -3:].unbind(-1)
        termination = terminal_logit.sigmoid() * self._has_terminals
        predicted = states + outputs[..., :-3]
        return Step(
            self._state_support.project(predicted + self._state_noise.sample(inputs, uniform)),
            reward.lerp(terminal_reward, termination).clamp(*self._reward_range),
            termination,
            self._state_support.measure_range_violation(predicted),
        )

    def measure_novelty(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return how far out of distribution each input is. About 98% of the dataset is below 1."""
        return (self._measure_distances(self.make_inputs(states, actions)) / self._novelty_scales).amax(0)

    def _measure_distances(self, inputs: Tensor) -> Tensor:
        """Return the disagreement with the next member, and the Mahalanobis distance from the dataset.

        The distance is needed where all members extrapolate alike, as they do if the behavior policy is a
        deterministic function of the state.
        """
        difference = self._dynamics(inputs) - self._dynamics(inputs.roll(1, 0)).roll(-1, 0)
        whitened = (inputs - self._input_mean) @ self._whitening
        return torch.stack([(difference[..., :-2] / self._target_scales).norm(dim=-1), whitened.norm(dim=-1)])

    def _compute_residuals(self, rows: Tensor) -> Tensor:
        """Return the held-out residuals of the state change and the reward, as [rows, state_dim + 1]."""
        return (
            self._targets[rows]
            - self._dynamics.predict_held_out(self._inputs[rows], self._folds[rows])[:, :-2]
        )

    def measure_time_dependence(self) -> float:
        """Return a lower bound on the fraction of terminations that the model places too early or late."""
        if not self._has_terminals:
            return 0.0
        rows = select_evenly(torch.arange(len(self._data)), MAX_RESIDUAL_ROWS)
        logits = self._dynamics.predict_held_out(self._inputs[rows], self._folds[rows])[:, -1]
        terminals, step_indices = (
            self._terminals[rows].float(),
            torch.tensor(compute_step_indices(self._data))[rows],
        )
        errors = (terminals - logits.sigmoid())[step_indices < step_indices.median()]
        return float((errors.sum().abs() - 3 * errors.norm()) / terminals.sum().clamp(min=1))

    def measure_history_gain(self) -> HistoryGain | None:
        """Regress the held-out residuals on earlier rows. Return None if too few rows have predecessors."""
        data, input_dim = self._data, self._inputs.shape[1]
        step_indices = compute_step_indices(data)
        max_lag = max(1, min(MAX_LAG, MAX_LAG_FEATURES // input_dim, int(np.median(step_indices))))
        rows = torch.tensor(np.flatnonzero((step_indices >= max_lag) & ~data.terminals))
        rows = select_evenly(rows, MAX_MARKOV_ROWS)
        is_test = self._folds[rows] < 2
        if min(is_test.sum(), (~is_test).sum()) < 10 * input_dim:
            return None
        lagged = [self._inputs[rows - lag] for lag in range(max_lag + 1)]
        features = torch.cat([torch.ones(len(rows), 1), *lagged], 1).double()
        residuals = self._compute_residuals(rows).double()
        gram = features[~is_test].T @ features[~is_test] + 1e-3 * torch.eye(features.shape[1])
        moments = features[~is_test].T @ residuals[~is_test]

        def compute_test_errors(lag: int) -> Tensor:  # [test rows, state_dim + 1]
            width = 1 + (lag + 1) * input_dim
            weights = torch.linalg.solve(gram[:width, :width], moments[:width])
            return (features[is_test, :width] @ weights - residuals[is_test]).square()

        baseline, variance = compute_test_errors(0), self._targets[rows].var(0) + 1e-6
        gains = []
        for lag in range(1, max_lag + 1):
            reductions = (baseline - compute_test_errors(lag)) / variance
            lower_bounds = reductions.mean(0) - 3 * reductions.std(0) / len(reductions) ** 0.5
            gains.append(max(0.0, float(lower_bounds.max())))
        lag = next(lag for lag, gain in enumerate(gains, 1) if gain >= 0.9 * max(gains))
        return HistoryGain(min(1.0, max(gains)), lag)


class StateSupport:
    """The range of each state column, and the combinations of values that the discrete columns take.

    Args:
        states: [rows, state_dim], all states that are not terminal.
        step_sizes: [state_dim], the typical change in one step, if episodes can terminate. The edge of the
            range may then be a termination boundary, so a violation is measured in steps. Otherwise it is
            measured in standard deviations, beyond `RANGE_SLACK`.
    """

    def __init__(self, states: Tensor, step_sizes: Tensor | None) -> None:
        self._unit: Tensor | float = 1.0 if step_sizes is None else step_sizes
        slack = RANGE_SLACK if step_sizes is None else 0.0
        low, high = states.aminmax(dim=0)
        # A bound that many rows reach is a saturation, beyond which there is nothing unknown.
        is_low_open, is_high_open = ((states == bound).sum(0) < MIN_SATURATED_ROWS for bound in (low, high))
        self._low, self._high = low - slack * is_low_open, high + slack * is_high_open
        self._open_low = self._low.where(is_low_open, -torch.inf)
        self._open_high = self._high.where(is_high_open, torch.inf)
        sample = select_evenly(states).numpy()
        self._columns = [
            i for i, values in enumerate(sample.T) if len(np.unique(values)) <= MAX_DISCRETE_VALUES
        ]
        self._combinations = torch.tensor(np.unique(sample[:, self._columns], axis=0))
        if len(self._combinations) > MAX_DISCRETE_COMBINATIONS:
            self._columns = []

    def project(self, states: Tensor) -> Tensor:
        """Return the nearest states within the range whose discrete columns, such as one-hots, are valid."""
        projected = states.clamp(self._low, self._high)
        if self._columns:
            nearest = find_nearest(states[..., self._columns], self._combinations)
            projected[..., self._columns] = self._combinations[nearest]
        return projected

    def measure_range_violation(self, states: Tensor) -> Tensor:
        return ((states - states.clamp(self._open_low, self._open_high)) / self._unit).norm(dim=-1)


def compute_step_indices(data: Transitions) -> np.ndarray:
    """Return each row's index within its episode."""
    lengths = np.diff(data.episode_start_indices, append=len(data))
    return np.arange(len(data)) - data.episode_start_indices.repeat(lengths)


def _load_or_fit(module: nn.Module, key: bytes, fit_module: Callable[[], None]) -> None:
    """Load `module` from the user's cache directory, or else fit it and store it there."""
    path = (
        pooch.os_cache("antiexplore") / "dynamics_models" / f"{hashlib.sha256(key).hexdigest()}.safetensors"
    )
    try:
        module.load_state_dict(load_file(path))
    except (OSError, SafetensorError):
        fit_module()
        with suppress(OSError, SafetensorError):  # the cache is optional
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary_path:
                save_file(module.state_dict(), temporary_path)
    module.requires_grad_(False)
