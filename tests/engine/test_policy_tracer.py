"""Traced NumPy graphs against the torch functions that they were traced from."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from antiexplore import nets
from antiexplore.engine.policy_tracer import trace_policy
from antiexplore.policy import Policy
from antiexplore.policy.graph import ACTION, SAMPLE
from antiexplore.utils.errors import UserError

STATES = 3 * np.random.default_rng(0).standard_normal((9, 6), np.float32)
RUNS = nets.Runs([0])
ENSEMBLE = nets.Ensemble(RUNS, 3, lambda runs: nets.mlp(runs, 6, 8, 2))
# With ReLU, dead units can give two actions the same Q-value, and rounding would then break the tie.
CRITICS = nets.Critics(RUNS, 6, 2, 8, 2, layernorm=True, activation=torch.sin, init=nets.orthogonal_init())
TORCH_LAYERS = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(inplace=True), torch.nn.LayerNorm(8))


def write_in_place(x, noise):
    buffer = torch.zeros_like(x)
    buffer[..., 0] = 5
    buffer[..., 1:3] += x[..., 4:]
    buffer[..., [3, 5]] = x[..., :2]
    return (x + buffer).mul_(2)


def select_best_candidate(x, noise):
    actions = noise((1, 5, 1, 2)).tanh()
    best = CRITICS.of_many(x, actions).amin(1).argmax(1)
    return actions.take_along_dim(best[:, None, :, None], 1)[:, 0]


def flow_action(x, noise):
    action = noise(x.shape)
    for step in range(4):
        time = torch.full_like(x[..., :1], step / 4)
        action = action + (torch.cat([x[..., 1:], time], -1) * action).sin() / 4
    return action.clamp(-1, 1)


ACTIVATIONS = "relu gelu silu elu selu celu mish softplus leaky_relu hardtanh relu6 softsign logsigmoid glu"
FUNCTIONS = {
    **{name: lambda x, noise, name=name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
    "tanh gelu": lambda x, noise: F.gelu(x, approximate="tanh"),
    "sigmoid": lambda x, noise: (40 * x).sigmoid() + x.sigmoid(),
    "symlog": lambda x, noise: x.sign() * x.abs().log1p(),
    "softmax": lambda x, noise: x.softmax(-1) + x.log_softmax(-1) + x.logsumexp(-1, keepdim=True),
    "norms": lambda x, noise: F.normalize(x, dim=-1) + F.rms_norm(x, [6]) + x.std(-1, keepdim=True),
    "min and max": lambda x, noise: torch.stack([x.max(-1).values, x.min(-1).indices, x.amin(-1)], -1),
    "masks": lambda x, noise: torch.where((x > 0) & ~(x >= 2), 1 - x, x.masked_fill(x < -2, 7)) * (x != 0),
    "rounding": lambda x, noise: x.round() + x.long() + x % 2,
    "data movement": lambda x, noise: F.pad(
        x.flip(-1).roll(2, -1)[..., [0, 3, 3]].repeat(1, 1, 2), (1, 2), value=3
    ),
    "einsum": lambda x, noise: torch.einsum("rbi,rbj->rbij", x, x[..., :2]).flatten(-2),
    "sums": lambda x, noise: x.cumsum(-1).lerp(x.view(1, 1, 2, 3).mean(-2).repeat(1, 1, 2), 0.3),
    "in place": write_in_place,
    "torch.nn layers": lambda x, noise: TORCH_LAYERS(x),
    "ensemble": lambda x, noise: ENSEMBLE(x).mean(1),
    "best of five": select_best_candidate,
    "flow": flow_action,
    "distribution with validation": lambda x, noise: (
        torch.distributions.Normal(x, x.exp(), validate_args=True).mean
    ),
    "unused unsupported operator": lambda x, noise: (x.sort(), 2 * x)[1],
    "constant": lambda x, noise: torch.ones(1, 1, 2),
}


def assert_graph_matches_torch(policy_function):
    graph, _ = trace_policy({ACTION: policy_function}, 6)
    noises = []

    def draw_noise(shape):
        noises.append(np.random.default_rng(len(noises)).standard_normal(shape, np.float32))
        return noises[-1]

    for row, actual in enumerate(graph.compute_output(ACTION, STATES, draw_noise)):
        row_noises = (torch.tensor(noise[row]) for noise in noises)
        state = torch.tensor(STATES[row])[None, None]
        expected = policy_function(state, lambda shape, source=row_noises: next(source).view(shape))
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected.detach().flatten(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_traced_function_matches_torch(name):
    assert_graph_matches_torch(FUNCTIONS[name])


@given(
    st.sampled_from([nets.Actor, nets.DeterministicActor, nets.GaussianActor]),
    st.integers(1, 3),
    st.integers(0, 4),
    st.sampled_from([torch.relu, torch.tanh, F.gelu]),
    st.booleans(),
)
def test_traced_actor_matches_torch(actor_class, action_dim, depth, activation, layernorm):
    options = {"depth": depth, "activation": activation, "init": nets.glorot_init(), "dropout": 0.5}
    actor = actor_class(nets.Runs([1]), 6, action_dim, 8, layernorm, **options)
    standardizer = nets.Standardiser(nets.Runs([1]), STATES + 4, running=True)
    assert_graph_matches_torch(lambda x, noise: actor.mode(standardizer(x)))
    assert_graph_matches_torch(lambda x, noise: actor.sample(standardizer(x), noise)[0])


def test_saved_discrete_policy_returns_action_indices(tmp_path):
    def sample_action(logits, noise):
        return (logits - (-(nets.uniform(noise, logits.shape) / 2 + 0.5).log()).log()).argmax(-1)

    graph, _ = trace_policy({ACTION: lambda logits, noise: logits.argmax(-1), SAMPLE: sample_action}, 3)
    Policy(graph, bounds=None).save(tmp_path / "policy.safetensors")
    policy, logits = Policy.load(tmp_path), np.log([0.1, 0.7, 0.2])
    assert policy(logits) == 1
    actions = policy.sample(np.tile(logits, (5000, 1)), np.random.default_rng(0))
    assert np.bincount(actions) / 5000 == pytest.approx([0.1, 0.7, 0.2], abs=0.03)


@pytest.mark.parametrize(
    ("policy_function", "message"),
    [
        (lambda x, noise: x if x.sum() > 0 else -x, "branches on a tensor's value"),
        (lambda x, noise: x * x.sum().item(), "branches on a tensor's value"),
        (lambda x, noise: x + torch.randn(6), "seed does not control"),
        (lambda x, noise: x.sort().values, "cannot store torch's sort"),
        (lambda x, noise: x[0, 0][x.argmax(-1)], "torch.gather"),
    ],
)
def test_untraceable_policy_raises_with_the_cause(policy_function, message):
    with pytest.raises(UserError, match=message):
        trace_policy({ACTION: policy_function}, 6)
