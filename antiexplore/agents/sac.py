"""Soft actor-critic (SAC; Haarnoja et al. 2018), the base class of the entropy-regularized algorithms."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from antiexplore.agents.actor_critic import ActorCritic, ActorCriticConfig
from antiexplore.config.schema import Group, Weight
from antiexplore.data.dataset import Transitions
from antiexplore.engine.objective import Batch, Metrics, Objective, Phase
from antiexplore.nets import Actor, Critics, Runs, Temperature

ALPHA_WARNING_THRESHOLD = 100  # α starts at 1
# Lower bound on the action standard deviation that the entropy target corresponds to. It is below the
# minimum standard deviation of an `Actor`, so a target at this bound is always met.
MIN_ACTION_STD = 0.005


@dataclass(frozen=True)
class SacConfig(ActorCriticConfig):
    """The options of `Sac`: those of `ActorCriticConfig`, and the tuning of the entropy temperature."""

    option_group = Group.LEARNER

    alpha_learning_rate: Weight = 3e-4  # Learning rate of the entropy temperature α.
    # Policy entropy that the temperature is tuned toward. None means minus the action dimension, or a lower
    # value under --units standard if the dataset's actions have little noise.
    target_entropy: float | None = None


class Sac(ActorCritic):
    """An actor-critic whose values include the policy's entropy, weighted by a learned temperature α.

    It has SAC's losses. A subclass overrides those in which it differs.

    Args:
        config: The population's config.
        data: The offline transitions. See `Agent`.
        runs: The population.
        actor: The policy network. Defaults to an `Actor`.
        critics: The critic ensemble. Defaults to `Critics` with `config.num_critics` members.

    Attributes:
        temperature: The module that holds log α.
        target_entropy: The entropy that the temperature is tuned toward.
        tether: Always None. Copies of `sac_rnd.py` from 0.2.0 read it.
    """

    config: SacConfig
    actor: Actor

    def __init__(
        self,
        config: SacConfig,
        data: Transitions,
        runs: Runs,
        actor: Actor | None = None,
        critics: Critics | None = None,
    ) -> None:
        super().__init__(config, data, runs, actor, critics)
        self.temperature = Temperature(runs)
        self.tether = None
        self.target_entropy = -data.action_dim if config.target_entropy is None else config.target_entropy
        if config.target_entropy is None and config.units == "standard" and data.has_offline_data:
            self.target_entropy = _compute_target_entropy(data)

    @property
    def log_alpha(self) -> Tensor:
        """The trainable log α `[runs, 1]`, for the temperature loss."""
        return self.temperature.log_alpha

    @property
    def alpha(self) -> Tensor:
        """The detached temperature α `[runs, 1]`, for all other losses."""
        return self.log_alpha.detach().exp()

    def excess_entropy(self, log_prob: Tensor) -> Tensor:
        """Compute −log π − target_entropy, which the temperature loss multiplies by α or log α.

        Args:
            log_prob: Log-probabilities of actions sampled from the policy `[runs, batch]`.

        Returns:
            The detached difference `[runs, batch]`. The temperature falls where its mean is positive.
        """
        return -log_prob.detach() - self.target_entropy

    @torch.no_grad()
    def soft_next_value(self, batch: Batch) -> Tensor:
        """Compute the soft value of the next state, minᵢ Q̄ᵢ(s′, a′) − α log π(a′|s′) with a′ ~ π(·|s′).

        Args:
            batch: The transitions of this update.

        Returns:
            Values `[runs, batch]`, without gradients.
        """
        next_action, log_prob = self.actor.sample(batch.next_state, batch.noise)
        return self.target_critics.min(batch.next_state, next_action) - self.alpha * log_prob

    def critic_losses(self, batch: Batch) -> Metrics:
        """Return `critic_loss` `[runs]`, the TD loss of `batch` against `soft_next_value`."""
        next_value = self.soft_next_value(batch)
        return {"critic_loss": self.td_loss(self.critics(batch.state, batch.action), batch, next_value)}

    def actor_losses(self, batch: Batch) -> Metrics:
        """Return `soft_actor_losses` for actions sampled in the states of `batch`. They also train α."""
        action, log_prob = self.actor.sample(batch.state, batch.noise)
        return self.soft_actor_losses(batch.state, action, log_prob)

    def soft_actor_losses(self, state: Tensor, action: Tensor, log_prob: Tensor) -> Metrics:
        """Compute SAC's actor and temperature losses.

        Args:
            state: Prepared states `[runs, batch, state_dim]`.
            action: Reparameterized samples from the policy `[runs, batch, action_dim]`.
            log_prob: Their log-probabilities `[runs, batch]`.

        Returns:
            `actor_loss`, the mean of α log π − minᵢ Qᵢ, and `alpha_loss`, the mean of log α times
            `excess_entropy`. Each is `[runs]`.
        """
        return {
            "actor_loss": (self.alpha * log_prob - self.critics.min(state, action)).mean(-1),
            "alpha_loss": (self.log_alpha * self.excess_entropy(log_prob)).mean(-1),
        }

    def training_phase(self) -> Phase:
        """Return the update that trains the critics, the actor and α, and then updates the target critics."""
        return Phase([self.critic_objective(), self.actor_objective()], [self.critic_target()])

    def actor_objective(self) -> Objective:
        """Return the objective that trains the actor and the temperature on `actor_losses`."""
        config = self.config
        return Objective(
            self.actor_losses,
            {self.actor: config.actor_learning_rate, self.temperature: config.alpha_learning_rate},
        )

    def diagnostics(self, batch: Batch) -> Metrics:
        """Return `alpha`, `entropy` and the statistics of sampled actions on `batch`, each `[runs]`."""
        action, log_prob = self.actor.sample(batch.state, batch.noise)
        metrics = {"alpha": self.alpha[:, 0], "entropy": -log_prob.mean(-1)}
        return metrics | self._compare_actions(batch, action)

    def symptom(self, metrics: Mapping[str, float]) -> str | None:
        """Return a warning if `metrics` show that α diverges because the entropy target is unreachable."""
        if metrics.get("alpha", 0) > ALPHA_WARNING_THRESHOLD and metrics["entropy"] < self.target_entropy:
            return (
                f"the temperature has grown to {metrics['alpha']:.0f}, as it does if the dataset's actions "
                f"have less entropy than the target. Try a --target_entropy below {self.target_entropy:g}."
            )
        return None


def _compute_target_entropy(data: Transitions) -> float:
    """Sum a target over the action dimensions: −1, or less if the behavior policy has little noise.

    The lower value is the entropy of a Gaussian with half the behavior policy's standard deviation.
    """
    std = np.maximum(data.action_noise / 2, MIN_ACTION_STD)
    return float(np.minimum(np.log(std * np.sqrt(2 * np.pi * np.e)), -1).sum())
