"""Behavior cloning (BC): supervised learning of the dataset's actions, the baseline of offline RL."""

from dataclasses import dataclass

from antiexplore.authoring import (
    Agent,
    Batch,
    Metrics,
    Objective,
    OfflineMode,
    Phase,
    RunConfig,
    Weight,
    train_from_command_line,
)
from antiexplore.nets import DiscreteActor


@dataclass(frozen=True)
class Config(RunConfig):
    mode: OfflineMode = "offline"  # Offline only: it imitates the dataset's actions.
    actor_learning_rate: Weight = 3e-4  # Actor learning rate.


class Bc(Agent):
    config: Config
    presets = "bc"
    action_kinds = ("continuous", "discrete")

    def actor_losses(self, batch: Batch) -> Metrics:
        """Minimize −log π(a|s) for discrete actions, and the mean of (π(s) − a)² for continuous ones."""
        if isinstance(self.actor, DiscreteActor):
            return {"actor_loss": -self.actor.log_prob(batch.state, batch.action).mean(-1)}
        return {"actor_loss": (self.actor.mode(batch.state) - batch.action).square().mean((1, 2))}

    def training_phase(self) -> Phase:
        return Phase([Objective(self.actor_losses, {self.actor: self.config.actor_learning_rate})])


def main() -> None:
    train_from_command_line(Bc)


if __name__ == "__main__":
    main()
