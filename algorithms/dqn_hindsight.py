"""DQN with Curiosity in Hindsight (Jarrett et al. 2023, arXiv 2211.10515).

The intrinsic reward b is the prediction error that remains after a hindsight vector has explained the random
part of the outcome, so it should not reward noise. Its networks are in antiexplore/agents/hindsight.py.
"""

from dataclasses import dataclass

import torch

from antiexplore.authoring import (
    Batch,
    Hindsight,
    HindsightConfig,
    Metrics,
    QLearning,
    QLearningConfig,
    train_from_command_line,
)


@dataclass(frozen=True)
class Config(HindsightConfig, QLearningConfig):
    pass


class DqnHindsight(Hindsight, QLearning):
    config: Config
    presets = "dqn_hindsight"

    def q_losses(self, batch: Batch) -> Metrics:
        """Regress Q(s, a) on r + β b + γ Q̄(s′, argmax Q(s′, ·))."""
        with torch.no_grad():
            next_value = self.double_next_value(batch)
            bonus = self.config.beta * self.bonus(batch)  # [runs, batch]
        q = self.q(batch.state)  # [runs, batch, actions]
        return {"q_loss": self.td_loss(q, batch, next_value, bonus)}


def main() -> None:
    train_from_command_line(DqnHindsight)


if __name__ == "__main__":
    main()
