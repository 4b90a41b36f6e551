"""The base class of actor-critic algorithms: a critic ensemble, its target network and the TD loss."""

import copy
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor, nn

from antiexplore.agents.base import Agent
from antiexplore.agents.n_step import NStepCount, compute_target_terms
from antiexplore.config.schema import Count, Fraction, Group, PerRun, RunConfig, Weight
from antiexplore.data.dataset import Transitions
from antiexplore.engine.objective import Batch, Metrics, Objective, Phase, Target
from antiexplore.nets import BaseActor, Critics, Runs, Standardiser, uniform
from antiexplore.utils.errors import UserError

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class ActorCriticConfig(RunConfig):
    """The options of `ActorCritic`: the critic ensemble, the discount, learning rates and reward scaling."""

    option_group = Group.LEARNER

    num_critics: Count = 2  # Number of critics in the ensemble.
    critic_layernorm: bool = False  # Apply LayerNorm after each hidden activation of the critics.
    gamma: Fraction = 0.99  # Discount factor.
    n_step: NStepCount = 1  # Number of consecutive rewards in the TD target, before it bootstraps.
    tau: Fraction = 5e-3  # Polyak averaging coefficient of the target networks.
    actor_learning_rate: Weight = 3e-4  # Actor learning rate.
    critic_learning_rate: Weight = 3e-4  # Critic learning rate.
    normalize_reward: bool = False  # Standardize rewards with the dataset's mean and standard deviation.
    reward_scale: PerRun = 1.0  # Factor that multiplies rewards, after any normalization.


@dataclass(frozen=True)
class ScalingConfig(ActorCriticConfig):
    """Adds the state standardization and reward transformations that some papers use."""

    option_group = Group.LEARNER

    normalize_state: bool = False  # Standardize states with the dataset's mean and standard deviation.
    # Scale rewards so that the dataset's episode returns span 1,000, before any other reward transformation.
    reward_by_return_range: bool = False
    reward_shift: PerRun = 0.0  # Constant that is added to rewards, after all other reward transformations.


def frozen_copy(module: Module) -> Module:
    """Create a target network, to be updated by a `Target`.

    Args:
        module: The online network.

    Returns:
        A deep copy of `module` whose parameters require no gradients.
    """
    return copy.deepcopy(module).requires_grad_(False)


class ActorCritic(Agent):
    """An agent with an actor, a critic ensemble and target critics.

    A subclass defines `critic_losses` and `actor_losses`.

    Args:
        config: The population's config. If it is a `ScalingConfig`, those options are applied too.
        data: The offline transitions. See `Agent`.
        runs: The population.
        actor: The policy network. Defaults to an `Actor`.
        critics: The critic ensemble. Defaults to `Critics` with `config.num_critics` members.

    Attributes:
        critics: The online critics.
        target_critics: Their Polyak-averaged copy.
        state_epsilon: Added to the standard deviation by which `--normalize_state` divides.
    """

    config: ActorCriticConfig
    state_epsilon = 1e-3

    def __init__(
        self,
        config: ActorCriticConfig,
        data: Transitions,
        runs: Runs,
        actor: BaseActor | None = None,
        critics: Critics | None = None,
    ) -> None:
        super().__init__(config, data, runs, actor)
        sizes = data.state_dim, data.action_dim, config.hidden_dim
        self.critics = critics or Critics(runs, *sizes, config.num_critics, config.critic_layernorm)
        self.target_critics = frozen_copy(self.critics)
        scaling = config if isinstance(config, ScalingConfig) else ScalingConfig()
        if not data.has_offline_data:
            if config.normalize_reward or scaling.reward_by_return_range:
                option = "normalize_reward" if config.normalize_reward else "reward_by_return_range"
                raise UserError(f"--{option} needs a dataset. Pass --dataset, or use --reward_scale instead.")
            if scaling.normalize_state:
                raise UserError("--normalize_state needs a dataset. Pass --dataset, or set it to false.")
        self.normalize_reward = Standardiser(runs, data.rewards) if config.normalize_reward else nn.Identity()
        self._reward_factor = 1000 / _compute_return_range(data) if scaling.reward_by_return_range else None
        self._reward_shift = config.reward_shift if isinstance(config, ScalingConfig) else None
        self.state_scaler = (
            Standardiser(runs, data.states, epsilon=self.state_epsilon) if scaling.normalize_state else None
        )

    def critic_losses(self, batch: Batch) -> Metrics:
        """Compute the losses whose sum trains the critics.

        Args:
            batch: The transitions of this update.

        Returns:
            Losses `[runs]` by name. Each becomes a column of `metrics.csv`.
        """
        raise NotImplementedError

    def actor_losses(self, batch: Batch) -> Metrics:
        """Compute the losses whose sum trains the actor.

        Args:
            batch: The transitions of this update.

        Returns:
            Losses `[runs]` by name. Each becomes a column of `metrics.csv`.
        """
        raise NotImplementedError

    def training_phase(self) -> Phase:
        """Return the update that trains the critics and the actor, and then updates the target critics."""
        actor_objective = Objective(self.actor_losses, {self.actor: self.config.actor_learning_rate})
        return Phase([self.critic_objective(), actor_objective], [self.critic_target()])

    def critic_objective(self) -> Objective:
        """Return the objective that trains `critics` on `critic_losses`."""
        return Objective(self.critic_losses, {self.critics: self.config.critic_learning_rate})

    def critic_target(self, every: int = 1, start: int = 0) -> Target:
        """Define the Polyak update of `target_critics`.

        Args:
            every: The interval between target updates, in gradient updates.
            start: The index of the first gradient update that is followed by a target update.

        Returns:
            The target update, with the coefficient `config.tau`.
        """
        return Target(self.target_critics, self.critics, self.config.tau, every=every, start=start)

    def prepare_state(self, state: Tensor) -> Tensor:
        """Standardize `state` if `--normalize_state` is set. See `Agent.prepare_state`."""
        return state if self.state_scaler is None else self.state_scaler(state)

    def scaled_reward(self, reward: Tensor) -> Tensor:
        """Apply `reward_by_return_range`, `normalize_reward`, `reward_scale` and `reward_shift`, in order.

        Args:
            reward: Rewards `[runs, batch]`, as in `batch.reward`.

        Returns:
            The transformed rewards `[runs, batch]`.
        """
        if self._reward_factor is not None:
            reward = reward * self._reward_factor
        reward = self.config.reward_scale * self.normalize_reward(reward)
        return reward if self._reward_shift is None else reward + self._reward_shift

    def td_target(self, batch: Batch, next_value: Tensor, reward_bonus: Tensor | None = None) -> Tensor:
        """Compute the TD target y = scaled_reward(r) + reward_bonus + γ (1 − terminal) next_value.

        With `--n_step`, r and γ are the discounted sum and the discount of up to n steps, and
        `batch.next_state` is the state after them.

        Args:
            batch: The transitions of this update.
            next_value: The value of the next states `[runs, batch]`. It is detached.
            reward_bonus: An intrinsic reward `[runs, batch]`. It is detached.

        Returns:
            The target `[runs, batch]`.
        """
        if next_value.dim() != 2:
            raise UserError(
                f"next_value of the TD target has the shape {list(next_value.shape)}, not [runs, batch]. "
                "Index a single network output with [..., 0], or reduce over the critics."
            )
        reward, discount = compute_target_terms(batch, self.config.gamma, self.scaled_reward, reward_bonus)
        return reward + discount * next_value.detach()

    def td_loss(
        self, q: Tensor, batch: Batch, next_value: Tensor, reward_bonus: Tensor | None = None
    ) -> Tensor:
        """Compute the squared error between `q` and `td_target`.

        Args:
            q: The critics' values of the batch's actions `[runs, critics, batch]`.
            batch: The transitions of this update.
            next_value: The value of the next states `[runs, batch]`.
            reward_bonus: An intrinsic reward `[runs, batch]`.

        Returns:
            The loss `[runs]`, averaged over the batch and summed over the critics.
        """
        return (q - self.td_target(batch, next_value, reward_bonus)[:, None]).square().mean(-1).sum(-1)

    def diagnostics(self, batch: Batch) -> Metrics:
        """Return `action_mse` and the means of `action_diagnostics` on `batch`, each `[runs]`."""
        return self._compare_actions(batch, self.policy_action(batch.state, batch.noise))

    def action_diagnostics(self, state: Tensor, action: Tensor) -> dict[str, Tensor]:
        """Compute statistics that are logged for the policy's, the dataset's and uniform random actions.

        Args:
            state: Prepared states `[runs, batch, state_dim]`.
            action: Actions `[runs, batch, action_dim]`.

        Returns:
            Values `[runs, batch]` by name. Their means become the columns `<name>_policy`, `<name>_data` and
            `<name>_random`. By default, the critics' minimum `q` and standard deviation `q_std`.
        """
        q = self.critics(state, action)  # [runs, critics, batch]
        return {"q": q.amin(1), "q_std": q.std(1, correction=0)}

    def value_limit(self, rewards: Tensor) -> Tensor:
        """Bound |Q| by the discounted sum of the largest of the scaled `rewards`. See `Agent.value_limit`."""
        return compute_value_bound(self.scaled_reward(rewards), self.config, self.config.gamma)

    def _compare_actions(self, batch: Batch, policy_action: Tensor) -> Metrics:
        metrics = {"action_mse": (policy_action - batch.action).square().mean((1, 2))}
        random_action = uniform(batch.noise, batch.action.shape)
        for source, action in (("policy", policy_action), ("data", batch.action), ("random", random_action)):
            for name, values in self.action_diagnostics(batch.state, action).items():
                metrics[f"{name}_{source}"] = values.mean(-1)
        return metrics


def compute_value_bound(rewards: Tensor, config: RunConfig, gamma: Tensor | float) -> Tensor:
    """Return (max |r| + 1 + Σ |β|) / (1 − γ) as [runs], given each run's extreme `rewards` [runs, 2].

    The entropy term adds about 1 to each step's reward, and a bonus adds about its weight β. The weights are
    the per-run options whose names end in `beta`, so that algorithm files need not declare them.
    """
    betas = [value for name, value in vars(config).items() if name.endswith("beta")]
    step_bound = rewards.abs().amax(1, keepdim=True) + 1
    step_bound = step_bound + sum(beta.abs() for beta in betas if isinstance(beta, Tensor))
    return (step_bound / (1 - gamma))[:, 0]


def _compute_return_range(data: Transitions) -> float:
    """Return the difference between the highest and the lowest episode return."""
    returns = np.add.reduceat(data.rewards, data.episode_start_indices, dtype=np.float64)
    if not data.terminals[-1] and len(returns) >= 3:
        returns = returns[:-1]  # the end of the dataset may have truncated the last episode
    if not np.ptp(returns):
        raise UserError("--reward_by_return_range needs episodes whose returns differ. Set it to false.")
    return float(np.ptp(returns))
