"""EDAC: SAC-N with ensemble diversification (An et al. 2021, arXiv 2110.01548).

A penalty on the cosine similarity of the critics' action gradients makes the critics diverge quickly for
out-of-distribution actions, so a much smaller ensemble suffices. The actor and α have SAC's losses.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from antiexplore.authoring import Batch, Between, Metrics, Sac, SacConfig, Weight, train_from_command_line

BACKUP_ACTION_COUNT = 10


@dataclass(frozen=True)
class Config(SacConfig):
    num_critics: Annotated[int, Between(2)] = 10
    eta: Weight = 1.0  # Weight η of the penalty on the similarity of the critics' action gradients.
    # Use the best of 10 sampled next actions in the TD target, without the entropy term.
    max_q_backup: bool = False


def compute_gradient_similarity(action_grad: Tensor) -> Tensor:
    """Map ∇ₐQ [runs, critics, batch, action_dim] to Σ_{i≠j} cos(∇ₐQᵢ, ∇ₐQⱼ) / (N − 1) [runs, batch]."""
    unit = action_grad / (action_grad.norm(dim=-1, keepdim=True) + 1e-10)
    pair_sum = unit.sum(1).square().sum(-1) - unit.square().sum((1, -1))  # ‖Σuᵢ‖² − Σ‖uᵢ‖², in O(N)
    return pair_sum / (action_grad.shape[1] - 1)


class Edac(Sac):
    config: Config
    presets = "edac"

    @torch.no_grad()
    def next_value(self, batch: Batch) -> Tensor:
        """Return SAC's soft value, or with max_q_backup minᵢ maxₖ Qᵢ(s′, a′ₖ), as [runs, batch]."""
        if self.config.max_q_backup:
            next_state = batch.next_state.repeat(1, BACKUP_ACTION_COUNT, 1)
            next_action, _ = self.actor.sample(next_state, batch.noise)
            q = self.critics(next_state, next_action)  # the official code uses the online critics here
            return q.unflatten(-1, (BACKUP_ACTION_COUNT, -1)).amax(2).amin(1)
        return self.soft_next_value(batch)

    def critic_losses(self, batch: Batch) -> Metrics:
        """Add η times the similarity of the critics' action gradients to the TD loss."""
        q, action_grad = self.critics.value_and_action_grad(batch.state, batch.action)
        return {
            "critic_loss": self.td_loss(q, batch, self.next_value(batch)),
            "diversity_loss": (self.config.eta * compute_gradient_similarity(action_grad)).mean(-1),
        }


def main() -> None:
    train_from_command_line(Edac)


if __name__ == "__main__":
    main()
