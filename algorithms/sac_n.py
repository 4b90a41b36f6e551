"""SAC-N: soft actor-critic with the minimum over N critics (An et al. 2021, arXiv 2110.01548).

The critics disagree on out-of-distribution actions, so their minimum acts as an uncertainty penalty. The
actor and the temperature have SAC's losses.
"""

from dataclasses import dataclass

from antiexplore.authoring import Batch, Count, Metrics, Sac, SacConfig, train_from_command_line


@dataclass(frozen=True)
class Config(SacConfig):
    num_critics: Count = 10


class SacN(Sac):
    config: Config
    presets = "sac_n"

    def critic_losses(self, batch: Batch) -> Metrics:
        """Regress each Qᵢ(s, a) on r + γ [minᵢ Q̄ᵢ(s′, a′) − α log π(a′|s′)]."""
        next_value = self.soft_next_value(batch)  # [runs, batch]
        q = self.critics(batch.state, batch.action)  # [runs, critics, batch]
        return {"critic_loss": self.td_loss(q, batch, next_value)}


def main() -> None:
    train_from_command_line(SacN)


if __name__ == "__main__":
    main()
