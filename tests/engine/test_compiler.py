"""Compiled updates and CUDA graphs against eager updates, the eager fallback, and the CPU cost model."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ALGORITHMS,
    DEVICES,
    ONLINE_VARIANTS,
    get_small_flags,
    make_algorithm_configs,
    make_small_learner,
    needs_gpu,
)

from antiexplore.benchmarks.cases import BASELINES, make_random_transitions
from antiexplore.engine import compiler
from antiexplore.engine.compiler import CpuCostModel
from antiexplore.engine.updater import Updater
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import EAGER_CPU_UPDATES, Learner
from antiexplore.training.loop import create_learner

UPDATE_INDICES = st.integers(0, 10**6)


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-12))


def compute_state_changes(algorithm, update_count, is_compiled, **flags):
    """Return the change of each weight and moment, and the mean losses, for two differently configured runs.

    Pretraining is always eager, so that compiled and eager updates start from the same weights.
    """
    learner = make_small_learner(algorithm, seed=[1, 2], critic_learning_rate=[1e-4, 3e-4], **flags)
    arguments = learner.updater.phase, learner.weights, learner.data, learner.runs, learner.config.batch_size
    updater = Updater(*arguments, stream=0, compile_from=0 if is_compiled else None)
    initial = {name: tensor.clone() for name, tensor in updater.state.items() if not name.startswith("sum.")}
    updater.run_updates(update_count)
    assert updater.is_compiled == is_compiled
    return {
        name: updater.state[name] - tensor for name, tensor in initial.items()
    } | updater.pop_mean_losses()


def create_online_learner(algorithm, **flags):
    flags = get_small_flags(algorithm) | {"mode": "online"} | flags
    return create_learner(plan_runs(Algorithm.load(algorithm), None, flags))


@needs_gpu  # the algorithm checker's tests cover the CPU
@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, *BASELINES])
def test_compiled_updates_match_eager_updates(algorithm):
    compiled, eager = (compute_state_changes(algorithm, 5, flag, device="cuda") for flag in (True, False))
    assert compiled.keys() == eager.keys()
    for name in eager:
        assert compute_relative_error(compiled[name], eager[name]) < 0.01, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "flags", "device"),
    [
        ("sac_rnd", {}, "cpu"),
        *[pytest.param(*variant, "cuda", marks=needs_gpu) for variant in ONLINE_VARIANTS],
    ],
)
def test_compiled_online_training_matches_eager_training(algorithm, flags, device):
    flags = flags | {"env": "Pendulum-v1", "seed": [1, 2], "random_steps": 30, "steps": 50}
    results = []
    for is_compiled in (True, False):
        learner = create_online_learner(
            algorithm, device=device, precision="float32", compile=is_compiled, **flags
        )
        learner.advance(35)
        assert learner.updater.is_compiled == is_compiled
        rows = [collected.steps.rows[:, :-1] for collected in learner.data_source.take_collected_data()]
        results.append((rows, learner.collect_metrics()))
    torch.testing.assert_close(*results, rtol=5e-3, atol=1e-3)


@needs_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        *[(algorithm, {}) for algorithm in ALGORITHMS],
        ("sac_n", {"num_critics": 70, "batch_size": 64}),
        ("edac", {"max_q_backup": True, "critic_layernorm": True, "batch_size": 100, "hidden_dim": 400}),
        ("sac_rnd", {"prior": "gated", "predictor": "bilinear_full", "batch_size": 100, "hidden_dim": 400}),
        ("sac_rnd", {"prior": "concat_full", "predictor": "film_full"}),
    ],
)
def test_compiled_bfloat16_gradients_are_as_accurate_as_eager_ones(algorithm, flags):
    flags = {"device": "cuda", "hidden_dim": 256, "batch_size": 256} | flags
    expected = compute_state_changes(algorithm, 1, False, **flags)
    compiled, eager = (
        compute_state_changes(algorithm, 1, flag, precision="bfloat16", **flags) for flag in (True, False)
    )
    for name in (name for name in expected if name.startswith("adam.mean")):
        eager_error = compute_relative_error(eager[name], expected[name])
        assert compute_relative_error(compiled[name], expected[name]) <= 0.01 + 1.5 * eager_error, name


@needs_gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_cuda_graph_replay_matches_direct_execution(algorithm, monkeypatch):
    replayed = make_small_learner(algorithm, device="cuda", seed=[1, 2]).updater
    replayed.run_updates(150)  # reaches a second block of random numbers
    monkeypatch.setattr(
        "antiexplore.engine.updater.CudaGraphRunner",
        lambda branches, join: lambda: join([gradient for branch in branches for gradient in branch()]),
    )
    direct = make_small_learner(algorithm, device="cuda", seed=[1, 2]).updater
    direct.run_updates(150)
    torch.testing.assert_close(replayed.state, direct.state)


def make_fake_compiler(gradient_error=0, step_error=0):
    """Return a `compile_function` that only adds relative errors to the gradients or to the step's input."""

    def compile_function(function, *examples, autotune=False):
        if examples:
            return lambda gradients: function([gradient + step_error * gradient for gradient in gradients])
        return lambda: [gradient + gradient_error * gradient for gradient in function()]

    return compile_function


def make_compiled_and_eager_learners(precision):
    return [
        make_small_learner("sac_n", seed=[0, 1], precision=precision, compile=flag) for flag in (True, False)
    ]


def assert_same_training(actual, expected):
    for learner in (actual, expected):
        learner.advance(3)
    torch.testing.assert_close(actual.get_states(), expected.get_states(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("errors", "precision"),
    [
        *[
            ({"gradient_error": error}, precision)
            for error in (0.5, float("nan"))
            for precision in ("float32", "bfloat16")
        ],
        ({"step_error": 0.1}, "bfloat16"),  # in float32, a CPU does not compile the step
    ],
)
def test_miscompiled_update_falls_back_to_eager(errors, precision, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "compile_function", make_fake_compiler(**errors))
    compiled, eager = make_compiled_and_eager_learners(precision)
    assert_same_training(compiled, eager)
    assert "compiled and eager results differ" in capsys.readouterr().err
    assert not compiled.updater.is_compiled


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_correctly_compiled_update_passes_verification(precision, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "compile_function", make_fake_compiler())
    compiled, eager = make_compiled_and_eager_learners(precision)
    if precision == "bfloat16":  # a compiled step rounds like the unfused one
        eager.updater._build_eager_step = lambda due: partial(
            eager.updater._optimizer.apply_gradients, due=due
        )
    assert_same_training(compiled, eager)
    assert "compiled and eager results differ" not in capsys.readouterr().err
    assert compiled.updater.is_compiled


def test_statistics_staged_by_compiled_losses_are_committed(monkeypatch):
    def trace_without_compiling(function, autotune=False):
        module, captured = compiler.trace_function(function)
        return torch.no_grad()(lambda: module(*captured))

    monkeypatch.setattr(compiler, "compile_function", trace_without_compiling)
    traced, eager = (make_small_learner("sac_rnd", compile=flag) for flag in (True, False))
    assert traced.agent.error_moments.count == 10 * 24  # pretraining updates times the batch size
    torch.testing.assert_close(traced.get_states(), eager.get_states())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("error_type", [AssertionError, ImportError])
def test_compiler_exception_falls_back_to_eager(error_type, device, monkeypatch, capsys):
    def raise_error(*arguments, **options):
        raise error_type("inside the compiler")

    monkeypatch.setattr(compiler, "compile_function", raise_error)
    learner = create_online_learner("sac_rnd", dataset="pendulum", compile=True, device=device)
    learner.advance(3)
    assert capsys.readouterr().err.count("inside the compiler") == 3  # pretraining, actions and the update
    assert learner.collect_metrics()[0]["critic_loss"] > 0


def build_cost_model(learner):
    return CpuCostModel(learner.updater.phase, learner.weights, learner.data, learner.config.batch_size)


@pytest.fixture(scope="module", name="td3_model")
def build_td3_model():
    """The model of TD3+BC, whose actor trains in every second update."""
    return build_cost_model(make_small_learner("td3_bc"))


def test_matmul_flops_include_forward_and_backward_passes():
    weight_sizes = [5 * 16, 16 * 16, 16 * 16, 16 * 6]
    multiply_adds = 2 * weight_sizes[0] + 3 * sum(weight_sizes[1:])  # the input needs no gradient
    [cost] = build_cost_model(make_small_learner("bc", seed=[0, 1]))._costs
    assert cost.matmul_flops == 2 * 2 * 24 * multiply_adds


@given(st.lists(UPDATE_INDICES, min_size=3, max_size=3).map(sorted), st.none() | UPDATE_INDICES)
def test_estimates_are_additive_over_update_ranges(td3_model, bounds, compile_from):
    first, middle, stop = bounds
    parts = [
        td3_model.estimate_update_seconds(*part, compile_from) for part in [(first, middle), (middle, stop)]
    ]
    assert sum(parts) == pytest.approx(td3_model.estimate_update_seconds(first, stop, compile_from))


@given(st.lists(UPDATE_INDICES, min_size=2, max_size=2).map(sorted), UPDATE_INDICES)
def test_compiled_estimate_never_exceeds_eager_estimate(td3_model, bounds, compile_from):
    assert td3_model.estimate_update_seconds(*bounds, compile_from) <= td3_model.estimate_update_seconds(
        *bounds
    )


def test_objective_adds_cost_only_when_due(td3_model):
    first, second, third = (td3_model.estimate_update_seconds(update, update + 1) for update in range(3))
    assert first == pytest.approx(third)
    assert first < second


@pytest.mark.parametrize(("steps", "compile_from"), [(2_000, None), (12_000, EAGER_CPU_UPDATES)])
def test_compile_decision_depends_on_total_steps_and_not_on_resume_step(steps, compile_from):
    fresh = make_small_learner("sac_rnd", steps=steps, compile="auto")
    flags = get_small_flags("sac_rnd") | {"steps": steps, "device": "cpu", "precision": "float32"}
    configs, data = make_algorithm_configs("sac_rnd", **flags), make_random_transitions(500, 5, 3)
    resumed = Learner(type(fresh.agent), configs, data, steps - 1, fresh.get_states())
    assert fresh.updater.compile_from == resumed.updater.compile_from == compile_from


def test_building_the_model_does_not_affect_training():
    measured, control = (make_small_learner("sac_rnd_auto", seed=[0, 1]) for _ in range(2))
    build_cost_model(measured)
    for learner in (measured, control):
        learner.advance(2)
    torch.testing.assert_close(measured.get_states(), control.get_states(), rtol=0, atol=0)
