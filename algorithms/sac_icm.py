"""SAC with the intrinsic curiosity module, ICM (Pathak et al. 2017, arXiv 1705.05363).

The intrinsic reward b is the error of a forward model that predicts the next state's features
(Burda et al. 2018, arXiv 1808.04355, compare feature spaces). Its networks are in antiexplore/agents/icm.py.
"""

from dataclasses import dataclass

import torch

from antiexplore.authoring import Batch, Icm, IcmConfig, Metrics, Sac, SacConfig, train_from_command_line


@dataclass(frozen=True)
class Config(IcmConfig, SacConfig):
    pass


class SacIcm(Icm, Sac):
    config: Config
    presets = "sac_icm"

    def critic_losses(self, batch: Batch) -> Metrics:
        """Regress each Qᵢ(s, a) on r + β b + γ [minᵢ Q̄ᵢ(s′, a′) − α log π(a′|s′)]."""
        with torch.no_grad():
            next_value = self.soft_next_value(batch)
            bonus = self.config.beta * self.bonus(batch)  # [runs, batch]
        q = self.critics(batch.state, batch.action)  # [runs, critics, batch]
        return {"critic_loss": self.td_loss(q, batch, next_value, bonus)}


def main() -> None:
    train_from_command_line(SacIcm)


if __name__ == "__main__":
    main()
