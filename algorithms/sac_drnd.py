"""SAC-DRND: SAC with distributional random network distillation (Yang et al. 2024, arXiv 2401.09750).

For each sample, the predictor regresses on a randomly chosen one of several frozen priors. Where samples are
frequent, it converges to the priors' mean. Its remaining deviation from that mean estimates 1 / visit count.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from antiexplore.authoring import (
    Batch,
    Between,
    Count,
    Fraction,
    Metrics,
    Objective,
    OneOf,
    OnlineDefault,
    Phase,
    PretrainSteps,
    Sac,
    SacConfig,
    Sets,
    Sign,
    Transitions,
    Weight,
    train_from_command_line,
)
from antiexplore.nets import SCHEMES, Ensemble, RunningMoments, Runs, Standardiser, conditioned_mlp

Scheme = Annotated[str, OneOf(SCHEMES)]


@dataclass(frozen=True)
class Config(SacConfig):
    critic_layernorm: bool = True
    # Weight of the DRND bonus: sets both --actor_beta and --critic_beta.
    beta: Annotated[Weight, Sets(("actor_beta", "critic_beta"))] = 1.0
    actor_beta: Weight = 1.0  # Weight of the DRND bonus in the actor's objective.
    critic_beta: Weight = 1.0  # Weight of the DRND bonus in the TD target.
    bonus_sign: Sign = -1  # Sign of the bonus: -1 penalizes novel actions, and 1 rewards them.
    num_priors: Annotated[int, Between(2)] = 10  # Number of frozen prior networks.
    # Weight of the distance to the priors' mean in the bonus. The pseudo-count term has 1 − drnd_alpha.
    drnd_alpha: Fraction = 0.9
    prior: Scheme = "film_last"  # Conditioning scheme of the frozen prior networks.
    predictor: Scheme = "torch_bilinear_first"  # Conditioning scheme of the trained predictor network.
    drnd_embedding_dim: Count = 32  # Output dimension of the prior and predictor networks.
    drnd_learning_rate: Annotated[Weight, OnlineDefault(3e-4)] = 1e-6  # Learning rate of the predictor.
    drnd_pretrain_steps: PretrainSteps = 100_000  # Number of predictor pretraining updates.


class SacDrnd(Sac):
    config: Config
    presets = "sac_drnd"

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        super().__init__(config, data, runs)
        sizes = data.action_dim, data.state_dim, config.hidden_dim, config.drnd_embedding_dim
        self.priors = Ensemble(
            runs, config.num_priors, lambda members: conditioned_mlp(members, config.prior, *sizes)
        )
        self.predictor = conditioned_mlp(runs, config.predictor, *sizes)
        self.standard_state = Standardiser(runs, data.states, running=config.online)
        self.standard_action = Standardiser(runs, data.actions, running=config.online)
        self.distance_moments = RunningMoments(runs)

    def embeddings(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predictor's f [runs, batch, size] and the priors' [runs, priors, batch, size]."""
        inputs = self.standard_action(action), self.standard_state(state)
        with torch.no_grad():
            targets = self.priors(*inputs)
        return self.predictor(*inputs), targets

    def bonus(self, state: Tensor, action: Tensor) -> Tensor:
        """Return b = α ‖f − μ‖² / σ + (1 − α) √(|f² − μ²| / (B − μ²)) [runs, batch], with α = drnd_alpha."""
        f, targets = self.embeddings(state, action)
        mu = targets.mean(1)  # μ and B are the priors' first and second moments
        variance = (targets - mu[:, None]).square().mean(1)  # B − μ², without catastrophic cancellation
        distance = (f - mu).square().sum(-1) / self.distance_moments.std
        inverse_count = ((f.square() - mu.square()).abs() / variance).clamp(1e-3, 1)
        return torch.lerp(inverse_count.sqrt().mean(-1), distance, self.config.drnd_alpha)

    def drnd_losses(self, batch: Batch) -> Metrics:
        """Regress f on one random prior per sample, and update the running statistics."""
        f, targets = self.embeddings(batch.state, batch.action)
        prior_index = batch.noise(targets.shape[:3]).argmax(1, keepdim=True)  # uniform over the priors
        target = targets.take_along_dim(prior_index[..., None], 1)[:, 0]
        self.distance_moments.update((f - targets.mean(1)).square().sum(-1))
        self.standard_state.update(batch.state)
        self.standard_action.update(batch.action)
        return {"drnd_loss": (f - target).square().sum(-1).mean(-1)}

    def distillation(self) -> Objective:
        return Objective(self.drnd_losses, {self.predictor: self.config.drnd_learning_rate})

    def pretraining(self) -> list[tuple[Phase, int]]:
        return [(Phase([self.distillation()]), self.config.drnd_pretrain_steps)]

    def training_phase(self) -> Phase:
        """Keep training the predictor if its inputs change: online, or with a learned image encoder."""
        phase = super().training_phase()
        has_changing_inputs = self.config.online or self.image_encoder
        return phase.joined_by(self.distillation()) if has_changing_inputs else phase

    def critic_losses(self, batch: Batch) -> Metrics:
        """Regress each Qᵢ(s, a) on r + γ [minᵢ Q̄ᵢ(s′, a′) − α log π(a′|s′) ± β b(s′, a′)]."""
        with torch.no_grad():
            next_action, log_prob = self.actor.sample(batch.next_state, batch.noise)
            next_value = (  # [runs, batch]
                self.target_critics.min(batch.next_state, next_action)
                - self.alpha * log_prob
                + self.config.bonus_sign * self.config.critic_beta * self.bonus(batch.next_state, next_action)
            )
        return {"critic_loss": self.td_loss(self.critics(batch.state, batch.action), batch, next_value)}

    def actor_losses(self, batch: Batch) -> Metrics:
        """Maximize minᵢ Qᵢ(s, a) − α log π(a|s) ± β b(s, a) with a ~ π(·|s), and tune α."""
        action, log_prob = self.actor.sample(batch.state, batch.noise)
        value = (  # [runs, batch]
            self.critics.min(batch.state, action)
            - self.alpha * log_prob
            + self.config.bonus_sign * self.config.actor_beta * self.bonus(batch.state, action)
        )
        return {
            "actor_loss": -value.mean(-1),
            "alpha_loss": (self.log_alpha.exp() * self.excess_entropy(log_prob)).mean(-1),
        }

    def action_diagnostics(self, state: Tensor, action: Tensor) -> dict[str, Tensor]:
        return super().action_diagnostics(state, action) | {"bonus": self.bonus(state, action)}


def main() -> None:
    train_from_command_line(SacDrnd)


if __name__ == "__main__":
    main()
