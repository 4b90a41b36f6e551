"""Double DQN (Mnih et al. 2015; van Hasselt et al. 2016), the base class for discrete actions."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from antiexplore.agents.actor_critic import compute_value_bound, frozen_copy
from antiexplore.agents.base import Agent
from antiexplore.agents.n_step import NStepCount, compute_target_terms
from antiexplore.config.schema import Count, Fraction, Group, OnlineDefault, OnlyIf, Role, RunConfig, Weight
from antiexplore.data.dataset import Transitions
from antiexplore.engine.objective import Batch, Metrics, Objective, Phase, Situation, Target
from antiexplore.nets import DiscreteActor, Noise, Runs, uniform

SAMPLING_EPSILON = 0.05  # ε of `sampled_action`, which `antiexplore data collect` records with

_ONLINE = OnlyIf("mode", "online")


@dataclass(frozen=True)
class QLearningConfig(RunConfig):
    """The options of `QLearning`: the Q-network, its loss and the ε-greedy schedule."""

    option_group = Group.LEARNER

    dataset: Annotated[str, Role.SOURCE, OnlineDefault("")] = "cartpole"
    batch_size: Count = 64
    gamma: Fraction = 0.99  # Discount factor.
    n_step: NStepCount = 1  # Number of consecutive rewards in the TD target, before it bootstraps.
    learning_rate: Weight = 3e-4  # Q-network learning rate.
    target_every: Count = 100  # Number of gradient updates between copies to the target network.
    layernorm: bool = False  # Apply LayerNorm after each fully connected hidden layer of the Q-network.
    # Threshold of the Huber loss, above which a TD error counts linearly. The Atari value of 1 would
    # underweight rare large errors, such as those at CartPole's terminal states.
    huber_delta: Weight = 100.0
    clip_rewards: bool = False  # Replace each reward by its sign, as is usual on Atari.
    # Initial probability of a uniform random action in online ε-greedy exploration.
    first_epsilon: Annotated[Fraction, _ONLINE] = 1.0
    # Probability of a uniform random action in online ε-greedy exploration, after --epsilon_steps.
    final_epsilon: Annotated[Fraction, _ONLINE] = 0.05
    # Number of online agent steps over which ε moves linearly from --first_epsilon to --final_epsilon.
    epsilon_steps: Annotated[Count, _ONLINE] = 50_000


class QLearning(Agent):
    """An agent whose actor is a Q-network over discrete actions. A subclass defines `q_losses`.

    Q-values and one-hot actions both have the shape `[runs, batch, actions]`.

    Args:
        config: The population's config.
        data: The offline transitions. See `Agent`.
        runs: The population.
        q: The Q-network. Defaults to a `DiscreteActor`, which has a convolutional encoder for images.

    Attributes:
        target_q: The target network, which is overwritten every `config.target_every` updates.
    """

    config: QLearningConfig
    actor: DiscreteActor
    action_kinds = ("discrete",)
    sees_pixels = True

    def __init__(
        self, config: QLearningConfig, data: Transitions, runs: Runs, q: DiscreteActor | None = None
    ) -> None:
        sizes = data.observed, data.action_dim, config.hidden_dim
        super().__init__(config, data, runs, q or DiscreteActor(runs, *sizes, config.layernorm))
        self.target_q = frozen_copy(self.actor)

    @property
    def q(self) -> DiscreteActor:
        """The online Q-network, which is also `self.actor`."""
        return self.actor

    def q_losses(self, batch: Batch) -> Metrics:
        """Compute the losses whose sum trains the Q-network.

        Args:
            batch: The transitions of this update.

        Returns:
            Losses `[runs]` by name. Each becomes a column of `metrics.csv`.
        """
        raise NotImplementedError

    def training_phase(self) -> Phase:
        """Return the update that trains the Q-network and periodically copies it to the target network."""
        target = Target(self.target_q, self.q, 1.0, every=self.config.target_every)
        return Phase([Objective(self.q_losses, {self.q: self.config.learning_rate})], [target])

    @torch.no_grad()
    def double_next_value(self, batch: Batch) -> Tensor:
        """Compute the double Q-learning value of the next state, Q̄(s′, argmaxₐ Q(s′, a)).

        Args:
            batch: The transitions of this update.

        Returns:
            Values `[runs, batch]`, without gradients.
        """
        return self.value_of_best(self.q(batch.next_state), self.target_q(batch.next_state))

    def value_of_best(self, scores: Tensor, values: Tensor) -> Tensor:
        """Select the value of the action with the highest score.

        Args:
            scores: Scores that select the action `[runs, batch, actions]`.
            values: Values to select from `[runs, batch, actions]`.

        Returns:
            The selected values `[runs, batch]`.
        """
        return values.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]

    def td_loss(self, q: Tensor, batch: Batch, next_value: Tensor, bonus: Tensor | None = None) -> Tensor:
        """Compute the Huber loss between Q(s, a) and the detached r + bonus + γ (1 − terminal) next_value.

        `--n_step` applies as in `ActorCritic.td_target`.

        Args:
            q: Q-values of all actions in `batch.state` `[runs, batch, actions]`.
            batch: The transitions of this update.
            next_value: The value of the next states `[runs, batch]`.
            bonus: An intrinsic reward `[runs, batch]`.

        Returns:
            The loss `[runs]`, averaged over the batch.
        """
        scale_reward = torch.sign if self.config.clip_rewards else torch.positive
        reward, discount = compute_target_terms(batch, self.config.gamma, scale_reward, bonus)
        target = reward + discount * next_value
        error = ((q * batch.action).sum(-1) - target.detach()).abs()
        quadratic_part = error.clamp(max=self.config.huber_delta)
        return (quadratic_part * (error - quadratic_part / 2)).mean(-1)

    def act(self, situation: Situation) -> Tensor:
        """Return the `epsilon_greedy` scores of the Q-network in `situation`. See `Agent.act`."""
        return self.epsilon_greedy(self.q(situation.state), situation)

    def epsilon_greedy(self, scores: Tensor, situation: Situation) -> Tensor:
        """Replace the scores by random ones with the probability ε of the current step.

        Args:
            scores: Scores of all actions `[runs, 1, actions]`.
            situation: Provides the step count and the noise.

        Returns:
            Scores `[runs, 1, actions]` whose argmax is the ε-greedy action.
        """
        progress = (situation.step[..., 0] / self.config.epsilon_steps).clamp(max=1)
        epsilon = self.config.first_epsilon * (1 - progress) + self.config.final_epsilon * progress
        return _randomize_scores(scores, situation.noise, epsilon)

    def sampled_action(self, state: Tensor, noise: Noise) -> Tensor:
        """Return the scores of `policy_action` in `state`, replaced by `noise` with probability 0.05."""
        return _randomize_scores(self.policy_action(state, noise), noise, SAMPLING_EPSILON)

    def diagnostics(self, batch: Batch) -> Metrics:
        """Return the mean Q of the actions in `batch` and of the policy's, and how often the two agree."""
        q, scores = self.q(batch.state), self.policy_action(batch.state, batch.noise)
        return {
            "q_data": (q * batch.action).sum(-1).mean(-1),
            "q_policy": self.value_of_best(scores, q).mean(-1),
            "agreement": self.value_of_best(scores, batch.action).mean(-1),
        }

    def value_limit(self, rewards: Tensor) -> Tensor:
        """Bound |Q| by the discounted sum of the largest of `rewards`. See `Agent.value_limit`."""
        return compute_value_bound(rewards, self.config, self.config.gamma)


def _randomize_scores(scores: Tensor, noise: Noise, epsilon: Tensor | float) -> Tensor:
    """Replace each row of `scores` by noise with the probability `epsilon`, a float or [runs, 1]."""
    is_random = uniform(noise, scores.shape[:2]).abs() < epsilon
    return torch.where(is_random[..., None], noise(scores.shape), scores)
