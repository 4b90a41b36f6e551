"""One update of each baseline against the published code's losses and gradients, or against its formulas."""

import re

import numpy as np
import pytest
import torch
from scipy import stats
from support import REFERENCE, make_algorithm_configs, make_small_learner, needs_gpu

from antiexplore.data.dataset import Transitions
from antiexplore.engine.buffers import DeviceDataset, NoiseCounter
from antiexplore.engine.optimizer import BETA_1, MasterWeights
from antiexplore.engine.updater import Updater
from antiexplore.nets import Runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import build_agent

MODES = [
    pytest.param("cpu", torch.float64, None, id="float64"),
    pytest.param("cpu", torch.float32, None, id="float32"),
    pytest.param("cuda", torch.float32, 0, id="gpu-compiled", marks=needs_gpu),
]
NETWORK_KEYS = {
    **{name: f"{name}.net" for name in ("actor", "target_actor")},
    **{"critic": "critics.net", "target_critic": "target_critics.net", "value": "value", "flow": "flow"},
}
SCALAR_KEYS = {"log_alpha": "temperature.log_alpha", "log_lagrange": "lagrange.log_multiplier"}
CQL_NOISE = [["next_noise", "cql_noise", "cql_next_noise", "uniform_actions"], ["noise"]]
FQL_NOISE = [["next_noise"], ["noise"], ["flow_noise", "times"]]
RORL_NOISE = [["next_noise", "q_uniform", "ood_uniform", "ood_noise"], ["noise", "policy_uniform"]]
# (algorithm, reference file, extra flags, the noise arrays that each objective consumes, in order)
CASES = {
    "td3_bc": ("td3_bc", "td3_bc", {"policy_delay": 1}, [["next_noise"]]),
    "rebrac": ("rebrac", "rebrac", {}, [["next_noise"]]),
    "iql": ("iql", "iql", {}, []),
    "iql, deterministic": ("iql", "iql", {"deterministic_actor": True}, []),
    "cql": ("cql", "cql", {"num_actions": 4}, CQL_NOISE),
    "cql, lagrange": ("cql", "cql_lagrange", {"num_actions": 4, "lagrange": 1, "max_backup": 1}, CQL_NOISE),
    "rorl": ("rorl", "rorl", {"num_perturbations": 5, "normalize_state": True}, RORL_NOISE),
    "fql": ("fql", "fql", {}, FQL_NOISE),
    "fql, min": ("fql", "fql_min_normalised", {"target_aggregate": "min", "normalize_q": True}, FQL_NOISE),
}
# Each published loss is the sum of these losses.
LOSS_TERMS = {
    "critic_loss": ["critic_loss", "conservative_loss", "q_smooth_loss", "ood_loss"],
    "actor_loss": ["actor_loss", "policy_smooth_loss", "flow_loss", "distill_loss", "q_loss"],
    **{name: [name] for name in ("alpha_loss", "value_loss", "lagrange_loss", "flow_loss", "q_loss")},
}


def rename_arrays(published, prefix=""):
    """Return the published arrays whose names start with `prefix`, keyed by checkpoint key."""
    arrays = {
        name.removeprefix(prefix): array for name, array in published.items() if name.startswith(prefix)
    }
    renamed = {SCALAR_KEYS.get(name, name): array for name, array in arrays.items()}
    for name, array in arrays.items():
        if match := re.fullmatch(r"(\w+)\.(l|ln)(\d)\.(\w+)", name):
            network, kind, layer_number, part = match.groups()
            later_layers = {f"{network}.l{int(layer_number) + 1}.bias", f"{network}.mean.bias"}
            is_last = kind == "l" and later_layers.isdisjoint(arrays)
            layer = (
                "output"
                if is_last
                else f"layers.{int(layer_number) - 1}.{'norm' if kind == 'ln' else 'transform'}"
            )
            renamed[f"{NETWORK_KEYS.get(network)}.{layer}.{part}"] = array
        elif name.startswith("actor.mean."):
            heads = array, arrays[name.replace("mean", "log_std")]
            renamed[name.replace("mean", "net.output")] = np.concatenate(heads, -1)
    if "state_std" in arrays:
        moments = {"mean": arrays["state_mean"], "variance": arrays["state_std"] ** 2, "count": np.ones(5)}
        renamed |= {f"state_scaler.{name}": array for name, array in moments.items()}
    return renamed


def convert_to_normal(name, values):
    """Return the standard normal samples that the loss transforms into `values`, in consumption order."""
    if name.endswith("_uniform") or name == "times":
        return stats.norm.ppf(values).ravel()
    values = stats.norm.ppf((values + 1) / 2) if name == "uniform_actions" else values
    return (values.swapaxes(0, 1) if values.ndim == 3 else values).ravel()


@pytest.mark.parametrize(("device", "dtype", "compile_from"), MODES)
@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_the_published_code(case, device, dtype, compile_from):
    name, file, flags, noises = CASES[case]
    published, algorithm = dict(np.load(REFERENCE / f"{file}.npz")), Algorithm.load(name)
    if flags.get("deterministic_actor"):
        published |= {
            key.removeprefix("deterministic_"): array
            for key, array in published.items()
            if "deterministic" in key
        }
    options = {key: array for key, array in published.items() if hasattr(algorithm.config_class, key)}
    options |= {"hidden_dim": 16, "num_critics": len(published["q"]), "normalize_state": False} | flags
    columns = [published[key] for key in ("states", "actions", "rewards", "next_states", "terminals")]
    data = Transitions(*columns, np.ones(12, bool), published.get("dataset_next_actions"))
    runs = Runs([0], device, dtype)
    agent = build_agent(algorithm.agent_class, make_algorithm_configs(name, **options), data, runs)
    for key, tensor in agent.state_dict().items():
        if key != "lagrange.log_multiplier" or "log_lagrange" in published:
            tensor.copy_(torch.tensor(rename_arrays(published)[key]).view_as(tensor))

    device_data = DeviceDataset(data, runs, agent.input_transform)
    updater = Updater(agent.training_phase(), MasterWeights(agent, 1), device_data, runs, 12, 0, compile_from)

    def load_reference_batch(block):
        updater.sampler.rows[:] = torch.arange(12)
        for buffer, keys in zip(updater.sampler.noises, noises, strict=False):
            buffer[:] = torch.tensor(np.concatenate([convert_to_normal(key, published[key]) for key in keys]))

    updater.sampler.draw_block = load_reference_batch
    updater.run_updates(1)
    # RORL's code has an epsilon in its tanh correction and in the size of its perturbations.
    tolerance = 2e-4 if dtype == torch.float32 else 1e-5 if name == "rorl" else 1e-10
    losses = {key: loss.item() for key, loss in updater.pop_mean_losses().items()}
    assert losses.keys() <= {part for parts in LOSS_TERMS.values() for part in parts}
    for key in LOSS_TERMS.keys() & published.keys():
        actual = sum(losses.get(part, 0) for part in LOSS_TERMS[key])
        np.testing.assert_allclose(actual, published[key], tolerance, tolerance, err_msg=key)
    means = {key[len("adam.mean.") :]: array for key, array in updater.state.items() if "adam.mean." in key}
    assert {key.split(".")[0] for key in means} >= {"actor", "critics"}
    for key, mean in means.items():
        expected = rename_arrays(published, "grad.")[key].ravel()
        np.testing.assert_allclose(
            mean.cpu().ravel() / (1 - BETA_1), expected, tolerance, tolerance, err_msg=key
        )


@pytest.mark.parametrize("double_q", [False, True])
def test_msg_losses_match_their_formulas(double_q):
    learner = make_small_learner(
        "msg", double_q=double_q, beta=-3, support_weight=0.7, bc_steps=0, reward_shift=2
    )
    learner.advance(5)  # makes the critics differ from their targets
    agent, pair = learner.agent, 1 + double_q

    def make_noise():
        return NoiseCounter(learner.data.matrix, 1)

    batch, noise = learner.data.make_trial_batch(24, make_noise(), [0]), make_noise()
    next_noise, u, policy_noise = noise((1, 3, 24, 3)), noise((1, 3, 24)), noise((1, 3, 24, 3))
    critic = support = 0
    for i in range(3):
        members = slice(i * pair, (i + 1) * pair)
        next_action, _ = agent.actor.sample(batch.next_state, lambda shape, i=i: next_noise[:, i])
        policy_action, _ = agent.actor.sample(batch.state, lambda shape, i=i: policy_noise[:, i])
        next_q = agent.target_critics(batch.next_state, next_action)[0, members].min(0).values
        y = batch.reward[0] + 2 + 0.99 * (1 - batch.terminal[0]) * next_q
        q = agent.critics(batch.state, batch.action)[0, members]
        critic += (2 * torch.special.ndtr(u[0, i]) * (q - y) ** 2).mean() / 2
        support += (
            agent.critics(batch.state, policy_action)[0, members].min(0).values - q.min(0).values
        ).mean()
    losses = agent.critic_losses(batch)
    torch.testing.assert_close([losses["critic_loss"][0], losses["support_loss"][0]], [critic, 0.7 * support])

    action, log_prob = agent.actor.sample(batch.state, make_noise())
    q = agent.critics(batch.state, action)[0].view(3, pair, 24).min(1).values
    q_std = (q - q.mean(0)).square().mean(0).sqrt()
    losses = agent.actor_losses(learner.data.make_trial_batch(24, make_noise(), [0]))
    torch.testing.assert_close(
        losses["actor_loss"][0], (agent.alpha * log_prob - q.mean(0) + 3 * q_std).mean()
    )
    torch.testing.assert_close(losses["alpha_loss"][0], (-agent.alpha * (log_prob - 3)).mean())


def test_msg_density_is_a_tanh_gaussian_with_uniform_tails():
    actor, actions = make_small_learner("msg").agent.actor, np.array([-1, -0.9995, -0.3, 0.9, 1])
    normal = stats.norm(0.5, 2)
    tails = normal.cdf(np.arctanh(-0.999)) / 0.001, normal.sf(np.arctanh(0.999)) / 0.001
    inner = normal.pdf(np.arctanh(actions[2:4])) / (1 - actions[2:4] ** 2)
    log_density = actor.log_density(
        torch.tensor(0.5), torch.tensor(2.0).log(), torch.tensor(actions)[:, None]
    )
    np.testing.assert_allclose(log_density.exp(), [tails[0], tails[0], *inner, tails[1]], rtol=1e-5)


def test_msg_starts_with_behavior_cloning_and_a_fixed_temperature():
    learner = make_small_learner("msg", bc_steps=4)
    learner.advance(4)
    first = learner.collect_metrics()[0]
    learner.advance(1)
    second = learner.collect_metrics()[0]
    assert (first["alpha"], first["actor_loss"], second["cloning_loss"]) == (1, None, None)
    assert None not in (first["cloning_loss"], first["critic_loss"], second["actor_loss"])
    assert second["alpha"] != 1


@pytest.mark.parametrize(
    ("name", "expected_changes"), [("td3_bc", [False, True, False]), ("rebrac", [True, False, True])]
)
def test_actor_and_target_networks_change_every_second_update(name, expected_changes):
    learner = make_small_learner(name)
    for expected in expected_changes:
        [before] = learner.get_states()
        learner.advance(1)
        changed = {
            key.split(".")[0]
            for key, array in learner.get_states()[0].items()
            if (array != before[key]).any()
        }
        delayed = {"actor", "target_actor", "target_critics"}
        assert changed - {"adam", "sum"} == {"critics", *(delayed if expected else ())}
