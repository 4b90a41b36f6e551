"""Double DQN for discrete actions (Mnih et al. 2015; van Hasselt et al. 2016, arXiv 1509.06461).

It explores with ε-greedy or with NoisyNet (Fortunato et al. 2017, arXiv 1706.10295). With NoisyNet, the last
two layers have the weights μ + σ ⊙ ε, where μ and σ are learned and ε is noise. Evaluation uses μ only.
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
    OneOf,
    OnlyIf,
    QLearning,
    QLearningConfig,
    Situation,
    Transitions,
    train_from_command_line,
)
from antiexplore.nets import NOISY_LAYERS, DiscreteActor, Runs, make_last_layers_noisy, mean_sigmas

ONLINE, EPSILON_GREEDY = OnlyIf("mode", "online"), OnlyIf("exploration", "epsilon_greedy")


@dataclass(frozen=True)
class Config(QLearningConfig):
    # Exploration method: ε-greedy, or NoisyNet with factorised or independent noise and no ε-greedy.
    exploration: Annotated[str, OneOf(("epsilon_greedy", *NOISY_LAYERS))] = "epsilon_greedy"
    # Number of online agent steps between resamplings of NoisyNet's noise. 0 resamples once per episode.
    noise_period: Annotated[int, Between(0), ONLINE, OnlyIf("exploration", *NOISY_LAYERS)] = 1
    first_epsilon: Annotated[Fraction, ONLINE, EPSILON_GREEDY] = 1.0
    final_epsilon: Annotated[Fraction, ONLINE, EPSILON_GREEDY] = 0.05
    epsilon_steps: Annotated[Count, ONLINE, EPSILON_GREEDY] = 50_000


class Dqn(QLearning):
    config: Config
    presets = "dqn"

    def __init__(self, config: Config, data: Transitions, runs: Runs) -> None:
        q = DiscreteActor(runs, data.observed, data.action_dim, config.hidden_dim, config.layernorm)
        if config.exploration in NOISY_LAYERS:
            make_last_layers_noisy(runs, q.net, config.exploration)
        super().__init__(config, data, runs, q)
        self.noise_period = config.noise_period

    def q_losses(self, batch: Batch) -> Metrics:
        """Regress Q(s, a) on r + γ Q̄(s′, argmax Q(s′, ·))."""
        # With NoisyNet, each of the three forward passes samples independent noise.
        with torch.no_grad():
            next_q = self.q(batch.next_state, batch.noise)  # [runs, batch, actions]
            next_value = self.value_of_best(next_q, self.target_q(batch.next_state, batch.noise))
        return {"q_loss": self.td_loss(self.q(batch.state, batch.noise), batch, next_value)}

    def act(self, situation: Situation) -> Tensor:
        q = self.q(situation.state, situation.held_noise)
        return q if self.config.exploration in NOISY_LAYERS else self.epsilon_greedy(q, situation)

    def diagnostics(self, batch: Batch) -> Metrics:
        return super().diagnostics(batch) | mean_sigmas(self.q)


def main() -> None:
    train_from_command_line(Dqn)


if __name__ == "__main__":
    main()
