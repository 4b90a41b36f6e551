"""Agents that would train incorrectly raise an error before the first update, and correct agents do not."""

import numpy as np
import pytest
import torch
from support import make_small_learner

from antiexplore import train
from antiexplore.algorithms.bc import Bc
from antiexplore.algorithms.sac_n import SacN
from antiexplore.authoring import Phase
from antiexplore.benchmarks.cases import make_random_transitions
from antiexplore.nets import Standardiser
from antiexplore.utils.errors import UserError


def make_agent_class(extra_loss):
    """Return SAC-N with the further critic loss `extra_loss(agent, q, valid_loss, batch)`."""

    class EditedSacN(SacN):
        def __init__(self, config, data, runs):
            super().__init__(config, data, runs)
            self.unregistered, self.shared_constant = 2 * config.gamma, torch.tensor([[-1.0], [1.0]])
            self.register_buffer("registered", runs.constant(torch.ones(1, 1)))

        def critic_losses(self, batch):
            q = self.critics(batch.state, batch.action)
            losses = super().critic_losses(batch)
            return losses | {"my_loss": extra_loss(self, q, q.square().mean((1, 2)), batch)}

    return EditedSacN


def reassign_buffer(agent, q, loss, batch):
    agent.registered = agent.registered * 0.9
    return loss


@pytest.mark.parametrize(
    ("extra_loss", "message"),
    [
        (lambda agent, q, loss, batch: loss / loss.mean(), "my_loss mixes the runs"),
        (lambda agent, q, loss, batch: loss / q.abs().mean().detach(), "my_loss mixes the runs"),
        (lambda agent, q, loss, batch: loss * batch.reward.std(), "my_loss mixes the runs"),
        (lambda agent, q, loss, batch: (agent.config.gamma * q).mean((1, 2)), "my_loss mixes the runs"),
        (lambda agent, q, loss, batch: (agent.unregistered * q).mean((1, 2)), "my_loss mixes the runs"),
        (lambda agent, q, loss, batch: loss * agent.config.gamma[0], "my_loss mixes the runs"),
        (lambda agent, q, loss, batch: loss.mean(), r"my_loss has the shape \[\], but .* \[runs\] = \[2\]"),
        (lambda agent, q, loss, batch: agent.config.gamma * loss, r"my_loss has the shape \[2, 2\]"),
        (lambda agent, q, loss, batch: 0.0, "my_loss is a float"),
        (lambda agent, q, loss, batch: loss + torch.randn(2), "my_loss draws random numbers"),
        (lambda agent, q, loss, batch: loss + 1e-20 * torch.rand_like(loss), "my_loss draws random numbers"),
        (lambda agent, q, loss, batch: loss * np.random.rand(), "my_loss draws random numbers"),
        (lambda agent, q, loss, batch: loss + batch.noise((24, 2))[0], "axis must be the number of runs"),
        (lambda agent, q, loss, batch: loss * agent.unregistered.mul_(0.9)[:, 0], "changes unregistered"),
        (lambda agent, q, loss, batch: agent.td_loss(q, batch, q), r"next.value.* shape \[2, 2, 24\]"),
        (reassign_buffer, "changes registered"),
    ],
)
def test_invalid_loss_raises_an_error_that_names_the_cause(extra_loss, message):
    with pytest.raises(UserError, match=message):
        make_small_learner("sac_n", agent_class=make_agent_class(extra_loss), seed=[0, 1], num_critics=2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_trial_calls_have_no_side_effects(precision):
    def halve_buffer(agent, q, loss, batch):
        return 0 * loss * agent.registered.mul_(0.5)[:, 0] * agent.shared_constant.max()

    flags = {"seed": [0, 1], "num_critics": 2, "precision": precision}
    edited = make_small_learner("sac_n", agent_class=make_agent_class(halve_buffer), **flags)
    control = make_small_learner("sac_n", agent_class=SacN, **flags)
    for learner in (edited, control):
        learner.advance(3)
    assert edited.agent.registered.tolist() == [[0.5**3]] * 2
    torch.testing.assert_close(
        edited.agent.actor.state_dict(), control.agent.actor.state_dict(), rtol=0, atol=0
    )


def test_phase_without_target_update_raises():
    class NoTargetUpdate(SacN):
        def training_phase(self):
            return Phase(super().training_phase().objectives)

    with pytest.raises(UserError, match="the phase never updates them"):
        make_small_learner("sac_n", agent_class=NoTargetUpdate)


def test_act_with_the_global_generator_raises():
    class UnseededExploration(SacN):
        def act(self, situation):
            return torch.randn_like(self.actor.mode(situation.state))

    with pytest.raises(UserError, match="act draws random numbers"):
        make_small_learner("sac_n", agent_class=UnseededExploration, mode="online")


def make_unnormalized_data():
    data = make_random_transitions(500, 5, 3)
    data.states[:] = 3 * data.states + 2
    return data


def make_standardizing_bc(is_running):
    """Return a BC class with a `standardizer` that it does not yet use."""

    class StandardizingBc(Bc):
        def __init__(self, config, data, runs):
            super().__init__(config, data, runs)
            self.standardizer = Standardiser(runs, data.states[: 0 if is_running else None], is_running)

    return StandardizingBc


@pytest.mark.parametrize("is_running", [False, True])
def test_standardizing_states_only_in_the_loss_raises(is_running):
    class StandardizesInLoss(make_standardizing_bc(is_running)):
        def actor_losses(self, batch):
            return {"actor_loss": self.actor.mode(self.standardizer(batch.state)).square().mean((1, 2))}

    with pytest.raises(UserError, match="prepare_state"):
        make_small_learner("bc", make_unnormalized_data(), StandardizesInLoss)


@pytest.mark.parametrize("is_running", [False, True])
def test_exported_policy_includes_prepare_state(is_running):
    class StandardizesInHook(make_standardizing_bc(is_running)):
        def prepare_state(self, state):
            return self.standardizer(state)

    data = make_unnormalized_data()
    learner = make_small_learner("bc", data, StandardizesInHook, actor_learning_rate=0.01)
    learner.advance(10)
    expected = learner.agent.actor.mode(learner.agent.standardizer(torch.tensor(data.states)[None]))[0]
    actual = learner.exporter.export_graphs([0])[0].compute_output("action", data.states, None)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_policy_that_depends_on_the_batch_raises():
    class BatchCenteredPolicy(Bc):
        def policy_action(self, state, noise):
            return self.actor.mode(state - state.mean(1, keepdim=True))

    with pytest.raises(UserError, match="would not act as the actor does"):
        make_small_learner("bc", agent_class=BatchCenteredPolicy)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [0, [0, 1, 2]])
def test_eager_loss_can_print_and_assert_on_real_tensors(seeds, tmp_path, capsys):
    def inspect_values(agent, q, loss, batch):
        assert q.isfinite().all()
        assert len(q) == np.size(seeds)
        assert batch.state.std(1).min() > 0
        print(f"inspected {q.device} {batch.noise(loss.shape)[0].item() != 0}")
        return loss

    flags = {"env": "none", "steps": 2, "compile": False, "device": "cpu", "hidden_dim": 8}
    train(make_agent_class(inspect_values), seed=seeds, out=tmp_path, **flags)
    assert set(capsys.readouterr().out.splitlines()) == {"inspected cpu True"}
