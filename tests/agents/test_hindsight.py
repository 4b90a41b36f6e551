"""The contrastive critic of `Hindsight`."""

import torch

from antiexplore.agents.hindsight import ContrastiveCritic
from antiexplore.nets import Runs


def test_contrastive_term_matches_the_published_formula():
    critic = ContrastiveCritic(Runs([0], precision=torch.float64), 4, 3, 16)
    inputs = torch.randn(1, 6, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    state_action, z = inputs.split([4, 3], -1)
    g = 3 * torch.cosine_similarity(critic.u(state_action)[0, :, None], critic.v(z), -1)  # [batch, batch]
    torch.testing.assert_close(critic(state_action, z)[0], g.diag() - g.exp().mean(1).log())
