"""DQN with the intrinsic curiosity module, ICM (Pathak et al. 2017, arXiv 1705.05363).

The intrinsic reward b is the error of a forward model that predicts the next state's features
(Burda et al. 2018, arXiv 1808.04355, compare feature spaces). Its networks are in antiexplore/agents/icm.py.
"""

from dataclasses import dataclass

import torch

from antiexplore.authoring import (
    Batch,
    Icm,
    IcmConfig,
    Metrics,
    QLearning,
    QLearningConfig,
    train_from_command_line,
)


@dataclass(frozen=True)
class Config(IcmConfig, QLearningConfig):
    pass


class DqnIcm(Icm, QLearning):
    config: Config
    presets = "dqn_icm"

    def q_losses(self, batch: Batch) -> Metrics:
        """Regress Q(s, a) on r + β b + γ Q̄(s′, argmax Q(s′, ·))."""
        with torch.no_grad():
            next_value = self.double_next_value(batch)
            bonus = self.config.beta * self.bonus(batch)  # [runs, batch]
        q = self.q(batch.state)  # [runs, batch, actions]
        return {"q_loss": self.td_loss(q, batch, next_value, bonus)}


def main() -> None:
    train_from_command_line(DqnIcm)


if __name__ == "__main__":
    main()
