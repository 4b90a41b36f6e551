"""The population optimizer against torch's Adam, AdamW and exponential moving average."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.swa_utils import get_ema_multi_avg_fn

from antiexplore.engine.objective import Adam, Objective, Phase, Target, cosine_decay
from antiexplore.engine.optimizer import MasterWeights, PopulationOptimizer
from antiexplore.nets import Linear, Runs


def make_agent_and_optimizer(runs, rates, taus):
    layer = Linear(runs, 3, 4, members=2, low_precision=True)
    agent = torch.nn.ModuleDict({"layer": layer, "target": copy.deepcopy(layer)})
    rates, taus = (torch.tensor(values, dtype=runs.dtype)[:, None] for values in (rates, taus))
    phase = Phase([Objective(None, {layer: rates})], [Target(agent.target, layer, taus)])
    return agent, PopulationOptimizer(phase, MasterWeights(agent, len(runs)), torch.tensor(0))


def split_by_run(tensors, run_count):
    """Return a list of copies of the tensors' blocks for each run."""
    blocks = [tensor.detach().chunk(run_count) for tensor in tensors]
    return [[block[run].clone() for block in blocks] for run in range(run_count)]


def draw_gradients(module, generator):
    return [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in module.parameters()]


@pytest.mark.parametrize("fused", [False, True])
@given(
    st.lists(st.tuples(st.floats(0, 0.1), st.floats(0, 1)), min_size=1, max_size=3),
    st.sampled_from([0, 1e-9, 1e-4, 1, 1e5]),
    st.integers(1, 30),
)
def test_adam_and_polyak_averaging_match_torch_for_each_run(
    fused, rates_and_taus, gradient_scale, step_count
):
    (rates, taus), run_count = zip(*rates_and_taus, strict=True), len(rates_and_taus)
    agent, optimizer = make_agent_and_optimizer(Runs(range(run_count), precision=torch.float64), rates, taus)
    parameters, targets = (split_by_run(module.parameters(), run_count) for module in agent.values())
    reference = torch.optim.Adam(
        [{"params": tensors, "lr": rate} for tensors, rate in zip(parameters, rates, strict=True)]
    )
    generator = torch.Generator().manual_seed(0)
    for _ in range(step_count):
        gradients = [gradient_scale * gradient for gradient in draw_gradients(agent.layer, generator)]
        optimizer.apply_gradients(gradients, fused=fused)
        for run_parameters, run_gradients in zip(parameters, split_by_run(gradients, run_count), strict=True):
            for parameter, gradient in zip(run_parameters, run_gradients, strict=True):
                parameter.grad = gradient
        reference.step()
        for run_targets, run_parameters, tau in zip(targets, parameters, taus, strict=True):
            get_ema_multi_avg_fn(1 - tau)(run_targets, run_parameters, None)

    for module, expected in [(agent.layer, parameters), (agent.target, targets)]:
        torch.testing.assert_close(
            split_by_run(module.parameters(), run_count), expected, rtol=1e-9, atol=1e-9
        )


@pytest.mark.parametrize("fused", [False, True])
def test_steps_below_bfloat16_resolution_accumulate(fused):
    agent, optimizer = make_agent_and_optimizer(Runs([0], precision=torch.bfloat16), [1e-4], [5e-3])
    initial = agent.layer.weight.detach().float()
    for _ in range(1000):
        optimizer.apply_gradients(list(map(torch.ones_like, agent.layer.parameters())), fused=fused)
    assert agent.layer.weight.dtype == torch.bfloat16
    torch.testing.assert_close(agent.layer.weight.float(), initial - 0.1, rtol=0, atol=2e-3)
    # The target lags by 1 / tau = 200 steps.
    torch.testing.assert_close(agent.target.weight.float(), initial - 0.08, rtol=0, atol=3e-3)


@pytest.mark.parametrize("fused", [False, True])
@given(st.integers(1, 3), st.integers(0, 3), st.sampled_from([None, 0.1, 100]), st.sampled_from([None, 0.3]))
def test_two_objectives_on_one_module_match_two_torch_optimizers(
    fused, every, start, clip_norm, weight_decay
):
    layer, update_count = Linear(Runs([0, 1], precision=torch.float64), 3, 4), 12
    mutable_rate = torch.full((2, 1), 0.05, dtype=torch.float64)
    options = Adam(cosine_decay(0.1, update_count), clip_norm, weight_decay)
    phase = Phase(
        [Objective(None, {layer: mutable_rate}), Objective(None, {layer: options}, every=every, start=start)]
    )
    optimizer = PopulationOptimizer(phase, MasterWeights(layer, 2), torch.tensor(0))
    expected = [parameter.detach()[1].clone().requires_grad_() for parameter in layer.parameters()]
    adam, adamw = torch.optim.Adam(expected), torch.optim.AdamW(expected, 0.1, weight_decay=weight_decay or 0)
    generator = torch.Generator().manual_seed(0)
    for update in range(update_count):
        adam.param_groups[0]["lr"] = mutable_rate.mul_(0.8)[1].item()
        adamw.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * update / update_count))
        gradients = []
        for reference in [adam, adamw] if update in range(start, update_count, every) else [adam]:
            for parameter, gradient in zip(expected, draw_gradients(layer, generator), strict=True):
                gradients.append(gradient)
                parameter.grad = gradient[1].clone()
            if reference is adamw and clip_norm:
                torch.nn.utils.clip_grad_norm_(expected, clip_norm)
            reference.step()
        optimizer.apply_gradients(gradients, phase.get_due_flags(update), fused)
    torch.testing.assert_close(
        [parameter[1] for parameter in layer.parameters()], expected, rtol=1e-9, atol=1e-9
    )


@pytest.mark.parametrize("rates", [[0.1, 0.1], [0.1, 0.2]])
def test_fused_step_handles_non_contiguous_gradients(rates):
    results = []
    for fused in (False, True):
        agent, optimizer = make_agent_and_optimizer(Runs([0, 1], precision=torch.float64), rates, [0.5, 0.5])
        transposed = torch.arange(-24.0, 24).double().view(4, 4, 3).mT
        optimizer.apply_gradients([transposed, torch.ones(()).double().expand(4, 1, 4)], fused=fused)
        results.append(agent.state_dict() | optimizer.moments)
    torch.testing.assert_close(*results)
