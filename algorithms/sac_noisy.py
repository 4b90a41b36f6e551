"""SAC with NoisyNet exploration, or with its two baselines (Fortunato et al. 2017, arXiv 1706.10295).

The actor's weights are μ + σ ⊙ ε, where μ and σ are learned and ε is noise. Holding ε for several steps gives
temporally correlated exploration, whereas independent action noise averages out. Evaluation uses μ only.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor

from antiexplore.authoring import (
    Batch,
    Between,
    Count,
    Fraction,
    Metrics,
    OneOf,
    OnlineMode,
    OnlyIf,
    Sac,
    SacConfig,
    Situation,
    Transitions,
    train_from_command_line,
)
from antiexplore.nets import DEPTH, NOISY_LAYERS, Hidden, Mlp, Runs, mean_sigmas, uniform

EPSILON_GREEDY = OnlyIf("exploration", "epsilon_greedy")


@dataclass(frozen=True)
class Config(SacConfig):
    mode: OnlineMode = "online"  # Online only: it changes how the agent is_random.
    # Exploration method: NoisyNet with factorised or independent noise, plain SAC (entropy), or ε-greedy.
    exploration: Annotated[str, OneOf((*NOISY_LAYERS, "entropy", "epsilon_greedy"))] = "factorised"
    # Number of agent steps between resamplings of NoisyNet's noise. 0 resamples once per episode.
    noise_period: Annotated[int, Between(0), OnlyIf("exploration", *NOISY_LAYERS)] = 0
    # Final probability of a uniform random action with --exploration epsilon_greedy. It starts at 1.
    final_epsilon: Annotated[Fraction, EPSILON_GREEDY] = 0.05
    # Number of agent steps over which ε of --exploration epsilon_greedy falls linearly to --final_epsilon.
    epsilon_steps: Annotated[Count, EPSILON_GREEDY] = 100_000


class SacNoisy(Sac):
    config: Config
    presets = "sac_noisy"

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        super().__init__(config, data, runs)
        self.noise_period = config.noise_period
        if layer := NOISY_LAYERS.get(config.exploration):
            sizes = pairwise([data.state_dim, *[config.hidden_dim] * DEPTH])
            hidden = [Hidden(runs, layer(runs, *size, inner=index > 0)) for index, size in enumerate(sizes)]
            output = layer(runs, config.hidden_dim, 2 * data.action_dim)
            self.actor.net = Mlp(hidden, output, conditioned=range(DEPTH + 1))  # every layer gets the noise

    def act(self, situation: Situation) -> Tensor:
        action, _ = self.actor.sample(situation.state, situation.noise, situation.held_noise)
        if self.config.exploration != "epsilon_greedy":
            return action
        progress = (situation.step[..., 0] / self.config.epsilon_steps).clamp(max=1)
        epsilon = 1 - progress * (1 - self.config.final_epsilon)  # [runs, 1]
        is_random = uniform(situation.noise, epsilon.shape).abs() < epsilon
        return torch.where(is_random[..., None], uniform(situation.noise, action.shape), action)

    def critic_losses(self, batch: Batch) -> Metrics:
        """Compute SAC's TD loss. The actor's second noise argument samples its weights."""
        with torch.no_grad():
            next_action, log_prob = self.actor.sample(batch.next_state, batch.noise, batch.noise)
            next_value = self.target_critics.min(batch.next_state, next_action) - self.alpha * log_prob
        q = self.critics(batch.state, batch.action)  # [runs, critics, batch]
        return {"critic_loss": self.td_loss(q, batch, next_value)}

    def actor_losses(self, batch: Batch) -> Metrics:
        """Compute SAC's actor and temperature losses, with newly sampled actor weights."""
        action, log_prob = self.actor.sample(batch.state, batch.noise, batch.noise)
        return self.soft_actor_losses(batch.state, action, log_prob)

    def diagnostics(self, batch: Batch) -> Metrics:
        return super().diagnostics(batch) | mean_sigmas(self.actor)


def main() -> None:
    train_from_command_line(SacNoisy)


if __name__ == "__main__":
    main()
