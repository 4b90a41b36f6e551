"""DQN-RND: double DQN with SAC-RND's bonus, for discrete actions (after Nikulin et al. 2023).

Both the policy and the TD target select the action that maximizes Q(s, a) ± β b(s, a). Offline the sign is
negative, which penalizes out-of-distribution actions. Online it is positive, which rewards exploration.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from antiexplore.authoring import (
    Batch,
    Count,
    Fraction,
    Metrics,
    Objective,
    OneOf,
    OnlyIf,
    Phase,
    PretrainSteps,
    QLearning,
    QLearningConfig,
    Sets,
    Sign,
    Situation,
    Transitions,
    UserError,
    Weight,
    train_from_command_line,
)
from antiexplore.nets import SCHEMES, ImageEncoder, Noise, RunningMoments, Runs, conditioned_mlp

USES_RND = OnlyIf("bonus", "rnd")
Scheme = Annotated[str, OneOf(SCHEMES), USES_RND]


@dataclass(frozen=True)
class Config(QLearningConfig):
    first_epsilon: Annotated[Fraction, OnlyIf("mode", "online")] = 0.0
    final_epsilon: Annotated[Fraction, OnlyIf("mode", "online")] = 0.0
    # Weight of the bonus: sets both --actor_beta and --critic_beta.
    beta: Annotated[Weight, Sets(("actor_beta", "critic_beta"))] = 1.0
    actor_beta: Weight = 1.0  # Weight of the bonus in action selection.
    critic_beta: Weight = 1.0  # Weight of the selected next action's bonus in the TD target.
    bonus_sign: Sign = -1  # Sign of the bonus: -1 penalizes novel actions, and 1 rewards them.
    # Source of the bonus: the RND error, or exact visit counts, which need one-hot observations.
    bonus: Annotated[str, OneOf(("rnd", "counts"))] = "rnd"
    prior: Scheme = "film_first"  # Conditioning scheme of the frozen RND prior network.
    predictor: Scheme = "film_first"  # Conditioning scheme of the trained RND predictor network.
    rnd_embedding_dim: Annotated[Count, USES_RND] = 32  # Output dimension of the RND networks.
    rnd_learning_rate: Annotated[Weight, USES_RND] = 1e-3  # Learning rate of the RND predictor.
    # Number of RND predictor updates on the dataset before training.
    rnd_pretrain_steps: Annotated[PretrainSteps, USES_RND] = 2_000


class Embedding(nn.Module):
    """An RND network, which embeds an action conditioned on the state."""

    def __init__(self, config: Config, data: Transitions, runs: Runs, scheme: str) -> None:
        super().__init__()
        width = config.hidden_dim
        image = data.image and replace(data.image, brightest=1)  # the pixels are already standardized
        self.encoder = ImageEncoder(runs, image, width) if image else nn.Identity()
        context_dim = width if image else data.state_dim
        self.net = conditioned_mlp(
            runs, scheme, data.action_dim, context_dim, width, config.rnd_embedding_dim
        )

    def forward(self, state: Tensor, actions: Tensor) -> Tensor:
        """Map `actions` [runs, batch, n, action_dim] to embeddings [runs, batch, n, rnd_embedding_dim]."""
        context = self.encoder(state).repeat_interleave(actions.shape[2], 1)
        return self.net(actions.flatten(1, 2), context).unflatten(1, actions.shape[1:3])


class Rnd(nn.Module):
    """The bonus b = ‖predictor − prior‖² / its running standard deviation, as [runs, batch, actions]."""

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        super().__init__()
        self.prior = Embedding(config, data, runs, config.prior)
        self.predictor = Embedding(config, data, runs, config.predictor)
        self.error_moments, self.action_count = RunningMoments(runs), data.action_dim
        self.state_moments = RunningMoments(runs, (data.state_dim,))

    def error(self, state: Tensor, actions: Tensor) -> Tensor:
        # All dimensions share one standard deviation, so that a single flag or pixel can make a state novel.
        std = self.state_moments.variance.mean(-1, True).add(1e-8).sqrt()
        state = (state - self.state_moments.mean) / std
        actions = (actions - 1 / self.action_count) * self.action_count**0.5
        with torch.no_grad():
            target = self.prior(state, actions)
        return (self.predictor(state, actions) - target).square().sum(-1)  # [runs, batch, n]

    def forward(self, state: Tensor) -> Tensor:
        all_actions = torch.eye(self.action_count, device=state.device).expand(*state.shape[:2], -1, -1)
        return self.error(state, all_actions) / self.error_moments.std[..., None]

    def rnd_losses(self, batch: Batch) -> Metrics:
        error = self.error(batch.state, batch.action[:, :, None])[..., 0]
        self.error_moments.update(error)
        self.state_moments.update(batch.state.float())
        return {"rnd_loss": error.mean(-1)}


class Counts(nn.Module):
    """The bonus b = 1 / √(1 + N(s, a)), as [runs, batch, actions], where N is the visit count."""

    visits: Tensor  # [runs, state_dim, action_dim]

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        super().__init__()
        _check_one_hot(data.states, is_image=bool(data.image))
        self.register_buffer("visits", runs.constant(torch.from_numpy(data.states.T @ data.actions)[None]))

    def forward(self, state: Tensor) -> Tensor:
        return (1 + torch.bmm(state, self.visits)).rsqrt()


def _check_one_hot(states: np.ndarray, is_image: bool = False) -> None:
    if is_image or not np.isin(states.round(3), (0, 1)).all() or (states.sum(-1) > 1.5).any():
        raise UserError("--bonus counts needs one-hot observations. Use --bonus rnd.")


class DqnRnd(QLearning):
    config: Config
    presets = "dqn_rnd"

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        super().__init__(config, data, runs)
        self.bonus = (Rnd if config.bonus == "rnd" else Counts)(config, data, runs)

    def optimistic(self, q: Tensor, bonus: Tensor, beta: Any) -> Tensor:
        """Return Q ± β b as [runs, batch, actions], given `beta` [runs, 1]."""
        return q + self.config.bonus_sign * beta[..., None] * bonus

    def scores(self, state: Tensor) -> Tensor:
        return self.optimistic(self.q(state), self.bonus(state), self.config.actor_beta)

    def q_losses(self, batch: Batch) -> Metrics:
        """Regress Q(s, a) on r + γ [Q̄(s′, a′) ± β b(s′, a′)], where a′ maximizes Q(s′, ·) ± β b(s′, ·)."""
        with torch.no_grad():
            bonus = self.bonus(batch.next_state)
            scores = self.optimistic(self.q(batch.next_state), bonus, self.config.actor_beta)
            values = self.optimistic(self.target_q(batch.next_state), bonus, self.config.critic_beta)
        return {"q_loss": self.td_loss(self.q(batch.state), batch, self.value_of_best(scores, values))}

    def act(self, situation: Situation) -> Tensor:
        return self.epsilon_greedy(self.scores(situation.state), situation)

    def policy_action(self, state: Tensor, noise: Noise) -> Tensor:
        """The saved policy keeps a negative bonus, and drops a positive one."""
        return self.scores(state) if self.config.bonus_sign < 0 else self.q(state)

    def observe(self, state: Tensor, action: Tensor) -> None:
        if isinstance(self.bonus, Counts):
            _check_one_hot(state.cpu().numpy())
            self.bonus.visits += torch.bmm(state.mT, action)

    def distillation(self) -> list[Objective]:
        if isinstance(self.bonus, Counts):
            return []
        return [Objective(self.bonus.rnd_losses, {self.bonus.predictor: self.config.rnd_learning_rate})]

    def pretraining(self) -> list[tuple[Phase, int]]:
        return [(Phase([rnd]), self.config.rnd_pretrain_steps) for rnd in self.distillation()]

    def training_phase(self) -> Phase:
        phase = super().training_phase()
        return phase.joined_by(*self.distillation()) if self.config.online else phase

    def diagnostics(self, batch: Batch) -> Metrics:
        bonus = self.bonus(batch.state)
        metrics = {"bonus_data": (bonus * batch.action).sum(-1).mean(-1), "bonus_random": bonus.mean((1, 2))}
        return super().diagnostics(batch) | metrics


def main() -> None:
    train_from_command_line(DqnRnd)


if __name__ == "__main__":
    main()
