"""SAC with Curiosity in Hindsight (Jarrett et al. 2023, arXiv 2211.10515).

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
    Sac,
    SacConfig,
    train_from_command_line,
)


@dataclass(frozen=True)
class Config(HindsightConfig, SacConfig):
    pass


class SacHindsight(Hindsight, Sac):
    config: Config
    presets = "sac_hindsight"

    def critic_losses(self, batch: Batch) -> Metrics:
        """Regress each Qᵢ(s, a) on r + β b + γ [minᵢ Q̄ᵢ(s′, a′) − α log π(a′|s′)]."""
        with torch.no_grad():
            next_value = self.soft_next_value(batch)
            bonus = self.config.beta * self.bonus(batch)  # [runs, batch]
        q = self.critics(batch.state, batch.action)  # [runs, critics, batch]
        return {"critic_loss": self.td_loss(q, batch, next_value, bonus)}


def main() -> None:
    train_from_command_line(SacHindsight)


if __name__ == "__main__":
    main()
