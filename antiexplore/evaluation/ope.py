"""Off-policy evaluation (OPE): estimates returns from a dataset, relative to the behavior policy's.

Each policy and a model of the behavior policy are rolled out in the same stochastic dynamics models, from the
same held-out initial states, with the same time limits and random numbers. Self-checks gate the verdict.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from antiexplore.data.dataset import Dataset
from antiexplore.engine.devices import choose_device
from antiexplore.evaluation.dynamics_model import DynamicsModel, compute_step_indices
from antiexplore.evaluation.regression import FOLD_COUNT, minimize_loss
from antiexplore.nets import Runs, mlp

# Maps states [batch, state_dim] to actions, both in the dataset's raw units.
PolicyFunction = Callable[[np.ndarray, np.random.Generator], np.ndarray]

MAX_HORIZON, TUPLE_HORIZON = 1_000, 200
MIN_EPISODES, MIN_COMPLETE_FRACTION = FOLD_COUNT, 0.8  # below either, the recording is cut into windows
WINDOW_COUNT, MIN_WINDOW_COUNT, MIN_WINDOW_LENGTH = 40, 10, 100
STEPS_PER_MEMBER, MIN_ROLLOUTS, MAX_ROLLOUTS = 16_000, 32, 256  # for each policy
POLICY_BATCH_SIZE = 32
NOVELTY_THRESHOLD = 2.0  # above this, a step is out of distribution
NOVELTY_RAMP = 4.0  # the excess over the threshold at which the penalty reaches its maximum
NOVELTY_INTERVAL = 4  # steps between measurements of novelty, which costs two model evaluations

# The fraction of its confidence that a rollout loses in one step:
NOVELTY_PENALTY = 0.01  # at most, where it is out of distribution
RANGE_PENALTY = 0.2  # per unit of distance by which the state leaves the dataset's range
PENALTY_REWARD_QUANTILE = 0.05  # the quantile of the dataset's rewards that a step with no confidence earns

# A margin's constants were calibrated on the development systems of `antiexplore study ope`.
MARGIN_STDS = 2.0
PAIRED_ERROR_FRACTION = 0.5  # of the recorded return's standard error, which a paired margin includes
RELATIVE_MARGIN = 0.1  # of the estimated difference, for errors that all members share

# The self-checks' thresholds.
MAX_RETURN_Z_SCORE, RETURN_TOLERANCE = 3.0, 0.25  # the tolerance is in standard deviations of the returns
MAX_HISTORY_GAIN, MAX_TIME_DEPENDENCE = 0.02, 0.1
MAX_NOVEL_FRACTION = 0.25

FQE_UPDATES, FQE_BATCH_SIZE, FQE_MAX_HORIZON, FQE_MAX_ROWS = 1_000, 128, 100, 20_000


class Protocol(NamedTuple):
    """What a return means for a dataset. It applies to the behavior policy and to every other."""

    start_rows: np.ndarray  # [episodes], the transitions whose states are the initial states
    step_weights: np.ndarray  # [horizon], the probability that no time limit precedes each step
    returns: np.ndarray | None  # [episodes] as recorded, or None if the transitions are not in sequence
    folds: np.ndarray  # [rows]
    is_time_limit: np.ndarray  # [rows], the rows that are terminal only because of a time limit
    has_episodes: bool  # or else rollouts start within the recording

    @property
    def horizon(self) -> int:
        return len(self.step_weights)

    def select_start_rows(self) -> np.ndarray:
        """Return each member's held-out initial states, as rows [members, repeats, initial states]."""
        rollout_count = int(np.clip(STEPS_PER_MEMBER // self.horizon, MIN_ROLLOUTS, MAX_ROLLOUTS))
        rows = np.random.default_rng(0).permutation(self.start_rows)
        rows_by_fold = [rows[self.folds[rows] == fold] for fold in range(FOLD_COUNT)]
        if (start_count := min(rollout_count, *map(len, rows_by_fold))) < 2:  # only in a tiny dataset
            rows_by_fold, start_count = [np.resize(rows, rollout_count)] * FOLD_COUNT, rollout_count
        selected = np.stack([fold_rows[:start_count] for fold_rows in rows_by_fold])
        return selected[:, None].repeat(round(rollout_count / start_count), 1)


def create_protocol(dataset: Dataset) -> Protocol:
    """Use the dataset's episodes, or else windows of its consecutive rows, or else its single transitions."""
    data, returns, is_complete = dataset.transitions, dataset.episode_returns, dataset.is_complete_episode
    starts, step_indices = data.episode_start_indices, compute_step_indices(data)
    horizon = int(step_indices.max()) + 1
    is_mostly_complete = is_complete.mean() >= MIN_COMPLETE_FRACTION
    if not is_mostly_complete and np.median(np.diff(starts, append=len(data))) == 1:
        mean_length = len(data) / terminal_count if (terminal_count := data.terminals.sum()) else None
        horizon = min(MAX_HORIZON, round(5 * mean_length)) if mean_length else TUPLE_HORIZON
        rows = np.arange(len(data))
        return Protocol(rows, np.ones(horizon), None, rows % FOLD_COUNT, np.zeros(len(data), bool), False)

    # Many datasets flag a time limit as terminal. It shows as several episodes of the maximum length.
    is_time_limit = data.terminals & (step_indices == horizon - 1)
    is_time_limit &= is_time_limit.sum() >= MIN_EPISODES
    has_episodes = bool(is_mostly_complete and is_complete.sum() >= MIN_EPISODES and horizon <= MAX_HORIZON)
    if not has_episodes:
        window_length = max(
            len(data) // WINDOW_COUNT, min(MIN_WINDOW_LENGTH, len(data) // MIN_WINDOW_COUNT), 1
        )
        horizon = min(horizon, MAX_HORIZON, window_length)
        starts = np.flatnonzero(step_indices % horizon == 0)
        returns = np.add.reduceat(data.rewards.astype(float), starts)
    lengths = np.diff(starts, append=len(data))
    folds = (np.random.default_rng(0).permutation(len(starts)) % FOLD_COUNT).repeat(lengths)
    is_terminated = (data.terminals & ~is_time_limit)[starts + lengths - 1]
    if has_episodes:
        if data.actions_after_truncations is not None:  # each last row counts, but has no next observation
            lengths = lengths + ~data.terminals[starts + lengths - 1]
        starts, lengths, is_terminated = starts[is_complete], lengths[is_complete], is_terminated[is_complete]
        step_limit = dataset.simulator.step_limit if dataset.simulator else 0
        horizon = max(int(lengths.max()), min(step_limit, MAX_HORIZON))
    step_weights = estimate_step_weights(lengths, is_terminated, horizon)
    return Protocol(starts, step_weights, returns, folds, is_time_limit, has_episodes)


def estimate_step_weights(lengths: np.ndarray, is_terminated: np.ndarray, horizon: int) -> np.ndarray:
    """Return the Kaplan-Meier estimate of the probability that no time limit precedes each step.

    A terminated episode is censored: it shows only that its time limit was not shorter than its length.
    """
    truncated_counts = np.bincount(lengths[~is_terminated], minlength=horizon + 1)
    longer_counts = len(lengths) - np.bincount(lengths, minlength=horizon + 1).cumsum()
    hazards = truncated_counts / np.maximum(truncated_counts + longer_counts, 1)
    weights = np.cumprod(1 - hazards)[:horizon]
    return weights[weights > 0]


class Rollouts(NamedTuple):
    """The results of one policy's rollouts, each [members, initial states]."""

    returns: np.ndarray
    penalized_returns: np.ndarray  # in which rewards fall as the rollout moves out of distribution
    novel_steps: np.ndarray  # the expected number of out-of-distribution steps
    steps: np.ndarray  # the expected number of all steps


def compute_margin(values: np.ndarray) -> float:
    """Return the half-width of an interval for the mean of `values` [members, initial states].

    The variance between members has a sampling part, which averaging reduces. The rest is the models' own,
    and it is not reduced, because any two members share most of their data.
    """
    member_count, start_count = values.shape
    sampling_variance = values.var(1, ddof=1).mean() / start_count
    model_variance = max(0.0, values.mean(1).var(ddof=1) - sampling_variance)
    return MARGIN_STDS * float(np.sqrt(model_variance + sampling_variance / member_count))


@dataclass(frozen=True)
class ReturnEstimate:
    """A policy's estimated return, and how it compares with the behavior policy's.

    Attributes:
        value: The mean return in the models, with the uncertainty penalty.
        low: The lower end of the interval.
        high: The upper end of the interval.
        verdict: `better` or `worse` if it differs significantly from the behavior policy's return and all
            self-checks pass, and otherwise `unclear`.
        failed_checks: For the name of each failed self-check, what it found and what to do.
        rollouts: The rollouts behind the estimate.
    """

    value: float
    low: float
    high: float
    verdict: str
    failed_checks: dict[str, str]
    rollouts: Rollouts

    def is_significantly_better(self, other: "ReturnEstimate") -> bool:
        """Whether the penalized return is significantly above that of `other`, and the return not below."""
        penalized = self.rollouts.penalized_returns - other.rollouts.penalized_returns
        unpenalized = self.rollouts.returns - other.rollouts.returns
        return bool(
            penalized.mean() > compute_margin(penalized)
            and unpenalized.mean() >= -compute_margin(unpenalized)
        )


@contextmanager
def _use_single_torch_thread() -> Iterator[None]:
    """Policies run in NumPy. Its idle threads and torch's both spin, which would halve the speed."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class OffPolicyEvaluator:
    """Fits the dynamics models of a dataset, and runs the self-checks that depend on no policy.

    Args:
        dataset: A dataset with vector observations.
        device: Where the dynamics models train.

    Attributes:
        protocol: The initial states and time limits of the rollouts.
        behavior_return: The mean recorded return, or the estimated one if the dataset has no sequences.
        failed_checks: For the name of each failed self-check, what it found and what to do.
        skipped_checks: For the name of each self-check that this dataset does not allow, why.
    """

    def __init__(self, dataset: Dataset, device: str = "auto") -> None:
        self._dataset, self.protocol = dataset, create_protocol(dataset)
        self._model = DynamicsModel(
            dataset, self.protocol.folds, self.protocol.is_time_limit, choose_device(device)
        )
        [self._behavior] = self._run_rollouts([None])
        self.failed_checks: dict[str, str] = {}
        self.skipped_checks: dict[str, str] = {}

        recorded, modeled = self.protocol.returns, self._behavior.returns
        if recorded is None:
            self.behavior_return = float(modeled.mean())
            self._behavior_error = compute_margin(modeled) / MARGIN_STDS  # standard error
        else:
            self.behavior_return = float(recorded.mean())
            self._behavior_error = float(recorded.std() / len(recorded) ** 0.5)
        self._bias = float(modeled.mean()) - self.behavior_return
        self._check_behavior_return()
        self._check_markov_property()

    def _check_behavior_return(self) -> None:
        recorded, modeled = self.protocol.returns, self._behavior.returns
        if recorded is None:
            self.skipped_checks["return"] = "the transitions are not in sequence, so no return was recorded"
            return
        standard_error = np.hypot(self._behavior_error, modeled.std() / modeled.size**0.5)
        # The last term applies if all episodes have almost the same return.
        reward_spread = self._dataset.transitions.rewards.std() * self._behavior.steps.mean() ** 0.5
        tolerance = RETURN_TOLERANCE * max(recorded.std(), reward_spread, 1e-3 * abs(self.behavior_return))
        if abs(self._bias) > MAX_RETURN_Z_SCORE * standard_error + tolerance:
            self.failed_checks["return"] = (
                f"On held-out episodes the models give the behavior policy a return of {modeled.mean():.4g}, "
                f"but the dataset records {self.behavior_return:.4g}. Collect more episodes, or add the "
                "observations that the rewards and the dynamics depend on."
            )

    def _check_markov_property(self) -> None:
        if self._model.measure_time_dependence() > MAX_TIME_DEPENDENCE:
            self.failed_checks["markov"] = (
                "One row is not a Markov state: whether an episode terminates depends on the elapsed time. "
                "Flag episodes that were only stopped as truncated, or add the time to the observations."
            )
        elif (gain := self._model.measure_history_gain()) is None:
            self.skipped_checks["markov"] = "too few transitions are in sequence to test for a Markov state"
        elif gain.fraction > MAX_HISTORY_GAIN:
            encoder = self._dataset.encoder
            history_length = gain.lag + (encoder.history_length if encoder else 0)
            self.failed_checks["markov"] = (
                f"One row is not a Markov state: earlier rows explain a further {gain.fraction:.0%} of the "
                f"variance of a step. Set `history_length: {history_length}` in the table's description, or "
                "add the missing sensors, and train again."
            )

    def estimate_returns(self, policies: Sequence[PolicyFunction]) -> list[ReturnEstimate]:
        """Return an estimate for each policy. It does not depend on the other policies, up to rounding."""
        estimates: list[ReturnEstimate] = []
        for start in range(0, len(policies), POLICY_BATCH_SIZE):
            estimates += map(
                self._make_estimate, self._run_rollouts(policies[start : start + POLICY_BATCH_SIZE])
            )
        indices = [index for index, estimate in enumerate(estimates) if estimate.verdict != "unclear"]
        if not indices:
            return estimates
        advantages = self.estimate_fqe_advantages([policies[index] for index in indices])
        for index, advantage in zip(indices, advantages, strict=True):
            if (advantage > 0) != (estimates[index].verdict == "better"):
                message = (
                    f"The dynamics models estimate that it is {estimates[index].verdict} than the behavior "
                    "policy, but fitted Q evaluation does not. Collect more data near this policy's actions."
                )
                estimates[index] = replace(
                    estimates[index], verdict="unclear", failed_checks={"fqe": message}
                )
        return estimates

    def _make_estimate(self, rollouts: Rollouts) -> ReturnEstimate:
        """The interval covers the estimate with and without the penalty and the behavior policy's bias."""
        value, unpenalized = float(rollouts.penalized_returns.mean()), float(rollouts.returns.mean())
        differences = rollouts.returns - self._behavior.returns
        shared_margin = RELATIVE_MARGIN * abs(float(differences.mean()))
        margin = math.hypot(compute_margin(rollouts.returns), MARGIN_STDS * self._behavior_error)
        low, high = (
            value - max(self._bias, 0) - shared_margin,
            unpenalized - min(self._bias, 0) + shared_margin,
        )
        # Errors that affect this policy and the behavior policy alike cancel in their paired differences.
        paired_margin = math.hypot(compute_margin(differences), PAIRED_ERROR_FRACTION * self._behavior_error)
        is_better = low - min(margin, paired_margin) > self.behavior_return
        is_worse = high + min(margin, paired_margin) < self.behavior_return

        failed_checks = dict(self.failed_checks)
        if (novel_fraction := rollouts.novel_steps.sum() / rollouts.steps.sum()) > MAX_NOVEL_FRACTION:
            failed_checks["support"] = (
                f"{novel_fraction:.0%} of this policy's steps are out of distribution. Train a policy that "
                "stays closer to the dataset, or collect data with more varied actions."
            )
        verdict = (
            "unclear" if failed_checks else "better" if is_better else "worse" if is_worse else "unclear"
        )
        return ReturnEstimate(value, low - margin, high + margin, verdict, failed_checks, rollouts)

    @_use_single_torch_thread()
    def _run_rollouts(self, policies: Sequence[PolicyFunction | None]) -> list[Rollouts]:
        """Roll out each policy from each member's held-out initial states. None is the behavior policy."""
        data, protocol, model = self._dataset.transitions, self.protocol, self._model
        start_rows = protocol.select_start_rows()  # [members, repeats, initial states]
        rollout_count = start_rows[0].size
        # [members, policies * rollouts, state_dim]
        states = torch.tensor(data.normalized.states[start_rows]).flatten(1, 2).repeat(1, len(policies), 1)
        survival, confidence, novelty = torch.ones(3, *states.shape[:2])
        totals = torch.zeros(4, *states.shape[:2], dtype=torch.float64)
        # At most 0, since an episode may terminate out of distribution even if none does in the dataset.
        penalty_reward = min(float(np.quantile(data.rewards, PENALTY_REWARD_QUANTILE)), 0)
        generator = torch.Generator().manual_seed(0)
        policy_rngs = [np.random.default_rng(0) for _ in policies]
        for step_index, step_weight in enumerate(protocol.step_weights):
            action_uniform, state_uniform = torch.rand(2, FOLD_COUNT, rollout_count, generator=generator)
            batches = zip(policies, states.split(rollout_count, 1), policy_rngs, strict=True)
            actions = torch.cat(
                [
                    self._compute_actions(policy, batch, policy_rng)
                    if policy
                    else model.sample_behavior(batch, action_uniform)
                    for policy, batch, policy_rng in batches
                ],
                1,
            )
            step = model.sample_step(states, actions, state_uniform.repeat(1, len(policies)))
            if step_index % NOVELTY_INTERVAL == 0:
                novelty = model.measure_novelty(states, actions)
            confidence = confidence * (
                1 - NOVELTY_PENALTY * ((novelty - NOVELTY_THRESHOLD) / NOVELTY_RAMP).clamp(0, 1)
            )
            reward = step.reward * data.scales.reward
            penalized_reward = reward - (1 - confidence) * (reward - penalty_reward).clamp(min=0)
            values = reward, penalized_reward, (novelty > NOVELTY_THRESHOLD).float(), torch.ones_like(reward)
            totals += step_weight * survival * torch.stack(values)
            confidence = confidence * (1 - RANGE_PENALTY * step.range_violation).clamp(min=0)
            states, survival = step.next_state, survival * (1 - step.termination)
        means = totals.unflatten(-1, (len(policies), *start_rows.shape[1:])).mean(-2)
        return [Rollouts(*policy_means.numpy()) for policy_means in means.unbind(2)]

    def _compute_actions(self, policy: PolicyFunction, states: Tensor, rng: np.random.Generator) -> Tensor:
        """Map normalized states [..., state_dim] to normalized actions, through the policy's raw units."""
        mean, gain, _ = self._dataset.transitions.scales
        raw_states = states.flatten(0, -2).numpy() / np.where(gain > 0, gain, np.inf) + mean
        actions = self._dataset.normalize_actions(policy(raw_states.astype(np.float32), rng))
        return torch.tensor(actions).view(*states.shape[:-1], -1)

    def estimate_fqe_advantages(self, policies: Sequence[PolicyFunction]) -> np.ndarray:
        """Run fitted Q evaluation (FQE; Le et al. 2019), which fails differently from dynamics models.

        The Q-networks of the policies and of the behavior policy share their initial weights and batches. The
        discount corresponds to the horizon, up to `FQE_MAX_HORIZON` steps. Values are averaged over the
        initial states, or over all states if the horizon is longer than that.

        Returns:
            [policies], each policy's value minus the behavior policy's, in arbitrary units.
        """
        data, rng = self._dataset.transitions, np.random.default_rng(0)
        rows = rng.permutation(len(data))[:FQE_MAX_ROWS]
        states, actions, rewards, next_states, terminals = (
            torch.tensor(array[rows]) for array in data.normalized.columns
        )
        generator = torch.Generator().manual_seed(0)
        recorded_actions, is_recorded = (torch.tensor(array[rows]) for array in data.get_next_actions())
        uniform = torch.rand(FOLD_COUNT, len(rows), generator=generator)
        modeled_actions = self._model.sample_behavior(next_states.expand(FOLD_COUNT, -1, -1), uniform)[0]

        def stack_actions(behavior_actions: Tensor, states: Tensor) -> Tensor:  # [1 + policies, batch, dim]
            others = [self._compute_actions(policy, states, np.random.default_rng(0)) for policy in policies]
            return torch.stack([behavior_actions, *others])

        def compute_q(network: torch.nn.Module, states: Tensor, actions: Tensor) -> Tensor:
            count = 1 + len(policies)
            inputs = self._model.make_inputs(states.expand(count, -1, -1), actions.expand(count, -1, -1))
            return network(inputs)[..., 0]

        next_actions = stack_actions(
            recorded_actions.where(is_recorded[:, None], modeled_actions), next_states
        )
        horizon = min(max(self.protocol.horizon, 2), FQE_MAX_HORIZON)
        discounts = (1 - 1 / horizon) * ~terminals
        # Subtracting a constant value leaves only the differences between states to be learned.
        effective_horizon = 1 / (1 - discounts.mean())
        rewards = rewards - (1 - discounts) * effective_horizon * rewards.mean()
        rewards /= 2 * effective_horizon**0.5 * rewards.std(correction=0).clamp(min=1e-6)

        runs, input_dim = Runs([0] * (1 + len(policies))), data.state_dim + data.action_dim
        network = mlp(runs, input_dim, 64, 1, activation=F.silu, layernorm=True)
        target_network = deepcopy(network).requires_grad_(False)
        tau = min(0.25, max(0.05, 5 * horizon / FQE_UPDATES))

        def compute_td_loss() -> Tensor:
            for target, source in zip(target_network.parameters(), network.parameters(), strict=True):
                target.lerp_(source.detach(), tau)
            batch = torch.randint(len(rows), (FQE_BATCH_SIZE,), generator=generator)
            next_q = compute_q(target_network, next_states[batch], next_actions[:, batch])
            q = compute_q(network, states[batch], actions[batch])
            return (q - rewards[batch] - discounts[batch] * next_q).square().mean(1).sum()

        minimize_loss(network, compute_td_loss, FQE_UPDATES)
        start_rows = rng.choice(
            self.protocol.start_rows if self.protocol.horizon <= FQE_MAX_HORIZON else len(data), 2_000
        )
        start_states = torch.tensor(data.normalized.states[start_rows])
        start_actions = stack_actions(torch.tensor(data.actions[start_rows]), start_states)
        values = compute_q(network, start_states, start_actions).mean(1).numpy()
        return values[1:] - values[0]
