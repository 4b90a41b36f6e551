"""One update of SAC-RND, SAC-N and EDAC from the published weights, against the published values."""

import numpy as np
import pytest
import torch
from support import ALGORITHMS, REFERENCE, make_algorithm_configs, needs_gpu

from antiexplore.data.dataset import Transitions
from antiexplore.engine.buffers import DeviceDataset
from antiexplore.engine.objective import Batch
from antiexplore.engine.optimizer import BETA_1, MasterWeights
from antiexplore.engine.updater import Updater
from antiexplore.nets.population import Runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import build_agent

MODES = [
    pytest.param(("cpu", torch.float64, False), id="float64"),
    pytest.param(("cpu", torch.float32, False), id="float32"),
    pytest.param(("cuda", torch.float32, False), id="gpu-graph", marks=needs_gpu),
    pytest.param(("cuda", torch.float32, True), id="gpu-compiled", marks=needs_gpu),
]
# CORL writes the tanh correction with an epsilon, which moves its log-probabilities by up to 7e-4.
CORL_TOLERANCE = 2e-3
RUNNING_MOMENTS = {"mean": "mean", "var": "variance", "count": "count"}


def rename_arrays(published, prefix=""):
    """Return the published arrays whose names start with `prefix`, keyed by checkpoint key."""
    arrays = {
        name.removeprefix(prefix): array for name, array in published.items() if name.startswith(prefix)
    }
    names = {"log_alpha": "temperature.log_alpha"}
    networks = {"critic": "critics.net", "target_critic": "target_critics.net", "actor": "actor.net"}
    for part in ("weight", "bias"):
        if f"actor.mean.{part}" in arrays:
            heads = arrays[f"actor.mean.{part}"], arrays[f"actor.log_std.{part}"]
            arrays[f"actor.l4.{part}"] = np.concatenate(heads, -1)
        for published_name, key in (networks | {"prior": "prior", "predictor": "predictor"}).items():
            names[f"{published_name}.l4.{part}"] = f"{key}.output.{part}"
            for index in range(3):
                names[f"{published_name}.l{index + 1}.{part}"] = f"{key}.layers.{index}.transform.{part}"
                for norm_part in ("scale", "bias"):
                    names[f"{published_name}.ln{index + 1}.{norm_part}"] = (
                        f"{key}.layers.{index}.norm.{norm_part}"
                    )
        names[f"predictor.l1.{part}"] = f"predictor.layers.0.transform.linear.{part}"
        names[f"prior.l3.{part}"] = f"prior.layers.2.transform.linear.{part}"
        names[f"prior.film.{part}"] = f"prior.layers.2.transform.film.{part}"
    for kind in ("state", "action"):
        if f"{kind}_std" in arrays:
            arrays |= {
                f"{kind}_variance": arrays[f"{kind}_std"] ** 2,
                f"{kind}_count": 0 * arrays[f"{kind}_std"],
            }
        names |= {f"{kind}_{moment}": f"standard_{kind}.{moment}" for moment in RUNNING_MOMENTS.values()}
    names |= {
        f"rms_{published_name}": f"error_moments.{name}" for published_name, name in RUNNING_MOMENTS.items()
    }
    return {names[name]: array for name, array in arrays.items() if name in names}


class ReferenceCase:
    """An agent with the published weights, and the published inputs and results."""

    def __init__(self, algorithm, mode, **flags):
        device, dtype, self.compiled = mode
        self.values = values = dict(np.load(REFERENCE / f"{algorithm}.npz"))
        self.exact_tolerance = 1e-10 if dtype == torch.float64 else 2e-4
        self.tolerance = self.exact_tolerance if algorithm == "sac_rnd" else CORL_TOLERANCE
        options = {
            name: values[name] for name in ("gamma", "eta", "actor_beta", "critic_beta") if name in values
        }
        sizes = {"hidden_dim": 16, "num_critics": len(values["q"])}
        sizes |= {"rnd_embedding_dim": 8} if algorithm == "sac_rnd" else {}
        data = Transitions(
            *(values[key] for key in ("states", "actions", "rewards", "next_states", "terminals"))
        )
        self.runs = Runs([0], device, dtype)
        self.data = DeviceDataset(data, self.runs)
        configs = make_algorithm_configs(algorithm, **sizes, **options | flags)
        self.agent = build_agent(Algorithm.load(algorithm).agent_class, configs, data, self.runs)
        weights = rename_arrays(values)
        for name, tensor in self.agent.state_dict().items():
            tensor.copy_(torch.tensor(weights[name]).view_as(tensor))

    def get_tensor(self, name):
        return torch.tensor(self.values[name], device=self.runs.device, dtype=self.runs.dtype)[None]

    def run_update(self, phase, noises):
        """Return the losses and gradients of one update on the published batch."""
        updater = Updater(
            phase, MasterWeights(self.agent, 1), self.data, self.runs, 12, 0, 0 if self.compiled else None
        )

        def load_reference_batch(block):
            updater.sampler.rows[:] = torch.arange(12)
            for buffer, name in zip(updater.sampler.noises, noises, strict=False):
                buffer[:] = self.get_tensor(name).flatten()

        updater.sampler.draw_block = load_reference_batch
        updater.run_updates(1)
        means = {name: mean for name, mean in updater.state.items() if name.startswith("adam.mean.")}
        gradients = {name.removeprefix("adam.mean."): mean / (1 - BETA_1) for name, mean in means.items()}
        return updater.pop_mean_losses(), gradients

    def run_training_update(self):
        return self.run_update(self.agent.training_phase(), ["next_noise", "noise"])

    def assert_close(self, actual, expected, tolerance=None, name=""):
        tolerance = tolerance or self.tolerance
        actual = actual.detach().cpu().numpy().ravel()
        np.testing.assert_allclose(actual, np.ravel(expected), tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_losses_and_gradients_match_the_published_code(algorithm, mode):
    published = ReferenceCase(algorithm, mode)
    losses, gradients = published.run_training_update()
    losses["critic_loss"] += losses.pop("diversity_loss", 0)
    assert set(losses) == {"critic_loss", "actor_loss", "alpha_loss"}
    for name, loss in losses.items():
        published.assert_close(loss, published.values[name], name=name)
    expected = rename_arrays(published.values, "grad.")
    assert set(gradients) == {name for name in expected if not name.startswith(("prior", "predictor"))}
    for name, gradient in gradients.items():
        published.assert_close(gradient, expected[name], name=name)


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_network_outputs_match_the_published_code(algorithm, mode):
    published = ReferenceCase(algorithm, mode)
    state, agent = published.get_tensor("states"), published.agent
    action, log_prob = agent.actor.sample(state, lambda shape: published.get_tensor("noise"))
    q = agent.critics(state, published.get_tensor("actions"))
    published.assert_close(q, published.values["q"], published.exact_tolerance)
    published.assert_close(action, published.values["policy_actions"], published.exact_tolerance)
    published.assert_close(log_prob, published.values["log_prob"])


@pytest.mark.parametrize("mode", MODES[:3])
def test_edac_diversity_loss_matches_the_published_code(mode):
    with_term, without = ReferenceCase("edac", mode, eta=1), ReferenceCase("edac", mode, eta=0)
    (losses, gradients), (_, td_gradients) = with_term.run_training_update(), without.run_training_update()
    with_term.assert_close(losses["diversity_loss"], with_term.values["diversity"], with_term.exact_tolerance)
    expected = rename_arrays(with_term.values, "diversity_grad.")
    assert len(expected) == 8
    for name, gradient in expected.items():
        with_term.assert_close(
            gradients[name] - td_gradients[name], gradient, with_term.exact_tolerance, name
        )


@pytest.mark.parametrize("mode", MODES)
def test_rnd_update_matches_the_published_code(mode):
    published = ReferenceCase("sac_rnd", mode)
    agent = published.agent
    published.assert_close(
        agent.bonus(published.get_tensor("states"), published.get_tensor("actions")),
        published.values["bonus"],
    )
    [(phase, updates)] = agent.pretraining()
    losses, gradients = published.run_update(phase, [])
    assert updates == 1000
    published.assert_close(losses["rnd_loss"], published.values["rnd_loss"])
    expected = rename_arrays(published.values, "grad.")
    assert set(gradients) == {name for name in expected if name.startswith("predictor")}
    for name, gradient in gradients.items():
        published.assert_close(gradient, expected[name], name=name)
    for published_name, name in RUNNING_MOMENTS.items():
        published.assert_close(
            getattr(agent.error_moments, name), published.values[f"new_rms_{published_name}"]
        )


def test_bonus_sign_negates_only_the_bonus_term():
    negative, positive = (ReferenceCase("sac_rnd", MODES[0].values[0], bonus_sign=sign) for sign in (-1, 1))
    gap = negative.run_training_update()[0]["actor_loss"] - positive.run_training_update()[0]["actor_loss"]
    negative.assert_close(gap, 2 * negative.values["actor_beta"] * negative.values["policy_bonus"].mean())


def test_max_q_backup_is_the_min_over_online_critics_of_the_max_over_actions():
    published = ReferenceCase("edac", MODES[0].values[0], max_q_backup=True)
    agent, next_state = published.agent, published.get_tensor("next_states")
    noises = torch.randn(10, 1, 12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    q = torch.stack(
        [agent.critics(next_state, agent.actor.sample(next_state, lambda _, n=n: n)[0]) for n in noises]
    )
    batch = Batch(None, None, None, next_state, None, noise=noises.view)
    torch.testing.assert_close(agent.next_value(batch), q.max(0).values.min(1).values)
