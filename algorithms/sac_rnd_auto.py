"""SAC-RND auto: one offline configuration for datasets without tuned hyperparameters.

This is antiexplore's own method, which `sac_rnd.py --beta auto` also runs. It has the networks of sac_rnd.py,
and other losses. The actor regresses on the dataset's action plus a step up the critics' gradient. The step
is proportional to that gradient, as in TD3+BC (Fujimoto and Gu 2021), and bounded by the behavior policy's
own noise. The critics learn from multi-step targets, as in CPQL (arXiv 2605.14779), as far as those are
precise. The RND bonus is subtracted from these targets, which keeps the policy in the dataset's states.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from antiexplore.algorithms import sac_rnd
from antiexplore.authoring import (
    AUTO,
    ActorCritic,
    Batch,
    Between,
    Count,
    Fraction,
    Metrics,
    Objective,
    OnlyIf,
    Phase,
    Transitions,
    Weight,
    cosine_decay,
    train_from_command_line,
)
from antiexplore.nets import Runs

VALUE_SCALE = 10  # of the critics' output layer, in reward units
MIN_VALUE_STD = 1e-3  # in reward units, for a batch in which Q is constant
POLICY_DELAY = 2  # critic updates per actor update
NUMERIC_BETA = OnlyIf("beta", "NUMBER")  # marks the options of SAC's entropy term, which this method lacks


@dataclass(frozen=True)
class Config(sac_rnd.Config):
    hidden_dim: Count = 64  # Width of the hidden layers. Offline, the default depends on the input size.
    batch_size: Count = 128  # Transitions per update. Offline, the default depends on the dataset's size.
    n_step: Annotated[int, Between(1, 1_000)] = 10
    tau: Fraction = 0.03
    actor_learning_rate: Weight = 2e-3  # Initial actor learning rate. It decays to 0 over --steps.
    critic_learning_rate: Weight = 2e-3  # Initial critic learning rate. It decays to 0 over --steps.
    rnd_learning_rate: Weight = 2e-3  # Initial learning rate of the RND predictor. It decays in pretraining.
    alpha_learning_rate: Annotated[Weight, NUMERIC_BETA] = 3e-4
    target_entropy: Annotated[float | None, NUMERIC_BETA] = None
    beta: sac_rnd.Beta = AUTO  # Always auto. For the paper's method with a numeric beta, use sac_rnd.
    # Step from the dataset's action per unit of the normalized action gradient of Q. 0 is behavior cloning.
    step_size: Weight = 7.0
    # Limit on the mean length of that step, in standard deviations of the dataset's action noise.
    novelty_limit: Weight = 5.0
    # Fraction of --steps in which the actor only clones. The step then grows to full size in twice as long.
    warmup_fraction: Fraction = 0.1
    # Noise of the n-step target, as a fraction of its standard deviation over the batch, at which it has the
    # same weight as the one-step target.
    noise_tolerance: Weight = 0.1
    critic_bonus_weight: Weight = 0.5  # Weight of the logarithm of the RND bonus in the n-step target.
    # Weight of the RND bonus against the normalized Q.
    actor_bonus_weight: Annotated[float, Between(0)] = 0.0


class SacRndAuto(sac_rnd.SacRnd):
    config: Config
    presets = "sac_rnd_auto"

    @classmethod
    def choose_offline_defaults(cls, data: Transitions) -> dict[str, Any]:
        return {
            "steps": int(np.clip(round(0.6 * len(data), -3), 15_000, 150_000)),
            "hidden_dim": 64 if data.state_dim + data.action_dim <= 64 else 128,
            "batch_size": 128 if len(data) < 500_000 else 256,
        }

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        super().__init__(config, data, runs)
        self.action_noise = float(np.sqrt(np.square(data.action_noise).mean()))  # σ
        self.update_count = config.steps * config.updates_per_step / config.steps_per_update
        rewards = self.scaled_reward(torch.tensor(data.rewards, device=runs.device)[None])  # [runs, rows]
        variance, mean = torch.var_mean(rewards, 1, correction=0, keepdim=True)
        # Termination forfeits rewards, so it is a signal even if all rewards are equal.
        unit = (variance + float(data.terminals.mean()) * mean.square()).sqrt()
        self.reward_unit = unit.where(unit > 0, 1)  # u, [runs, 1]
        with torch.no_grad():
            # With this initialization and the same factor on the layer's learning rate, Q is equivariant to
            # the scale of the rewards, and without terminals to their offset.
            initial_value = mean / (1 - config.gamma).clamp(min=1e-3)
            for critics in (self.critics, self.target_critics):
                output = critics.net.output
                output.weight.view(len(runs), -1).mul_(VALUE_SCALE * self.reward_unit)
                output.bias.view(len(runs), -1).copy_(initial_value)
            # No loss trains the standard deviation, so online exploration keeps the behavior policy's noise.
            log_std = torch.tensor(data.action_noise).clamp(min=1e-3).log()
            self.actor.net.output.bias[..., data.action_dim :] = log_std

    @torch.no_grad()
    def compute_target(self, batch: Batch) -> Tensor:
        """Return y = (1 − κ) y₁ + κ (yₙ − p), from the one-step and n-step targets, as [runs, batch]."""
        config = self.config
        future = batch.n_step(config.n_step, config.gamma, self.scaled_reward)
        states = torch.cat([batch.next_state, future.state], 1)  # s₁ and sₙ, [runs, 2 * batch, state_dim]
        actions = self.actor.mode(states)
        next_value, future_value = self.target_critics.min(states, actions).chunk(2, 1)
        one_step = self.td_target(batch, next_value)
        multi_step = future.reward + future.discount * future_value

        # The bias of y₁ grows with the spread of the values, and the noise of yₙ shows in yₙ − y₁.
        spread = multi_step.std(-1, correction=0, keepdim=True)  # [runs, 1]
        noise = (multi_step - one_step).abs().mean(-1, keepdim=True)
        weight = 1 / (1 + (noise / (config.noise_tolerance * spread).clamp(min=1e-12)).square())  # κ

        # The logarithm penalizes leaving a narrow part of the data as much as leaving a broad one.
        novelty = self.bonus(future.state, actions.chunk(2, 1)[1]).clamp(min=1e-12).log()
        novelty = novelty - novelty.mean(-1, keepdim=True)
        penalty = config.critic_bonus_weight * spread * future.discount * (1 - future.discount) * novelty  # p
        return one_step + weight * (multi_step - penalty - one_step)

    def critic_losses(self, batch: Batch) -> Metrics:
        """Regress each Qᵢ(s, a) on y, in reward units."""
        error = self.critics(batch.state, batch.action) - self.compute_target(batch)[:, None]
        return {"critic_loss": error.square().mean(-1).sum(-1) / self.reward_unit[:, 0].square()}

    @torch.enable_grad()
    def compute_gradient(self, state: Tensor, action: Tensor) -> Tensor:
        """Return g = ∇ₐ [Q / std Q − c b] at (s, a) with Q = minᵢ Qᵢ, as [runs, batch, action_dim]."""
        state, action = state.detach(), action.detach().requires_grad_()
        q = self.critics.min(state, action)  # [runs, batch]
        value = q / (q.detach().std(-1, correction=0, keepdim=True) + MIN_VALUE_STD * self.reward_unit)
        if self.config.actor_bonus_weight:
            value = value - self.config.actor_bonus_weight * self.bonus(state, action)
        return torch.autograd.grad(value.sum(), action)[0]

    def compute_step_size(self, batch: Batch) -> Tensor:
        """Return η as [runs, 1]. A run that continues another has no warm-up."""
        config = self.config
        warmup = config.warmup_fraction * (0 if config.load_model else self.update_count)
        ramp = (batch.update + 1 - warmup) / torch.as_tensor(2 * warmup).clamp(min=1)
        return config.step_size * ramp.clamp(0, 1)

    def actor_losses(self, batch: Batch) -> Metrics:
        """Regress π(s) on a + δ, where δ is η g, shrunk so that E ‖δ‖ stays below L σ."""
        action = self.actor.mode(batch.state)
        step = self.compute_step_size(batch)[..., None] * self.compute_gradient(batch.state, action)
        length = step.norm(dim=-1).mean(-1, keepdim=True)  # [runs, 1]
        limit = self.config.novelty_limit * self.action_noise
        # The batch shares one factor. A limit on each state would cut the rare large steps that avoid a fall.
        factor = limit / (limit**2 + length.square()).clamp(min=1e-30).sqrt()
        return {"actor_loss": (action - batch.action - factor[..., None] * step).square().sum(-1).mean(-1)}

    def pretraining(self) -> list[tuple[Phase, int]]:
        count = self.config.rnd_pretrain_steps
        rates = {self.predictor: cosine_decay(self.config.rnd_learning_rate, count or 1)}
        return [(Phase([Objective(self.rnd_losses, rates)]), count)]

    def training_phase(self) -> Phase:
        config, critics, count = self.config, self.critics.net, round(self.update_count) or 1
        output_rate = config.critic_learning_rate * VALUE_SCALE * self.reward_unit
        critic_rates = {
            critics.layers: cosine_decay(config.critic_learning_rate, count),
            critics.output: cosine_decay(output_rate, count),
        }
        actor_rates = {self.actor: cosine_decay(config.actor_learning_rate, count)}
        objectives = [
            Objective(self.critic_losses, critic_rates),
            Objective(self.actor_losses, actor_rates, every=POLICY_DELAY),
        ]
        return self.add_rnd_objective(Phase(objectives, [self.critic_target()]))

    def diagnostics(self, batch: Batch) -> Metrics:
        return ActorCritic.diagnostics(self, batch)  # without SAC's temperature and entropy


def main() -> None:
    train_from_command_line(SacRndAuto)


if __name__ == "__main__":
    main()
