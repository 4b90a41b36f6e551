"""The training benchmarks: each suite's cases, and the time and roofline bound of a case's update."""

import gc
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from antiexplore.config.parsing import read_sweep
from antiexplore.config.presets import make_configs, read_presets
from antiexplore.data.dataset import Transitions
from antiexplore.engine.compiler import count_matmul_flops, trace_function
from antiexplore.engine.devices import use_fastest_matmul_backend
from antiexplore.nets.conditioning import SCHEMES
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.training.learner import Learner, measure_seconds_per_update
from antiexplore.training.loop import create_learner

BASELINES = "td3_bc", "rebrac", "iql", "cql", "fql", "msg", "rorl"
SMALL_SIZE = "hidden_dim=64 batch_size=128"

# Memory accesses for each weight. Adam reads and writes it and two moments, and Polyak averaging its target.
ADAM_ACCESSES, POLYAK_ACCESSES = 6, 2
PEAK_SEARCH_SECONDS = 2  # time spent measuring each of the device's peak rates
RANDOM_STEPS = 200  # agent steps with uniform actions before the first online update


@dataclass(frozen=True)
class Case:
    """One population to time."""

    algorithm: str
    run_count: int = 1
    overrides: str = ""  # space-separated name=value pairs
    dims: tuple[int, int] = (17, 6)  # state_dim and action_dim, by default HalfCheetah's

    @property
    def flags(self) -> dict[str, object]:
        return dict(pair.split("=") for pair in self.overrides.split()) | {"seed": range(self.run_count)}

    @property
    def title(self) -> str:
        dims = "" if self.dims == Case.dims else "states={} actions={}".format(*self.dims)
        return " ".join([self.algorithm, *self.overrides.split(), *dims.split()])


# Cases that include an environment. Network sizes come from the environment's preset. SAC-N with two critics
# is plain SAC, and compile=false shows the speed of a run that is too short to compile.
AGENT_STEP_SUITES = {
    "dqn": [
        *(Case("dqn", run_count, "env=CartPole-v1 steps_per_update=1") for run_count in (1, 10)),
        Case("dqn", 1, "env=MinAtar/Breakout-v1 steps_per_update=1"),
        Case("dqn", 1, "env=ALE/Pong-v5 steps_per_update=4"),
    ],
    "sac": [
        Case(algorithm, run_count, f"env=MountainCarContinuous-v0 {overrides} {compile_flag}")
        for algorithm, overrides in [("sac_n", "num_critics=2"), ("sac_rnd", "beta=1")]
        for run_count, compile_flag in [(1, "compile=false"), (1, ""), (10, "")]
    ],
    "ppo": [
        *(
            Case("ppo", run_count, f"env={env} {compile_flag}")
            for env in ("CartPole-v1", "Hopper-v5")
            for run_count, compile_flag in [(1, "compile=false"), (1, ""), (10, "")]
        ),
        *(
            Case("ppo", 1, f"env={env}")
            for env in ("MinAtar/Breakout-v1", "antiexplore/Pong42-v0", "ALE/Pong-v5")
        ),
    ],
}


def make_random_transitions(rows: int = 1_000_000, state_dim: int = 17, action_dim: int = 6) -> Transitions:
    """Generate independent Gaussian transitions from a fixed seed. About 1% are terminal."""
    rng = np.random.default_rng(0)

    def draw_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((rows, *shape), dtype=np.float32)

    terminals = rng.random(rows) < 0.01
    states, actions = draw_normal(state_dim), np.tanh(draw_normal(action_dim))
    return Transitions(states, actions, draw_normal(), draw_normal(state_dim), terminals)


def get_reference_cases(device_type: str) -> tuple[Case, Case]:
    """Return the small and the large case that the engine was optimized for. They predict the other cases."""
    published = Case("sac_rnd", 1, "batch_size=1024")
    if device_type == "cpu":
        return Case("sac_rnd"), published
    return published, Case("sac_rnd", 32, "batch_size=1024")


def build_update_suites(device_type: str) -> dict[str, list[Case]]:
    """Return the cases of each suite that times gradient updates alone."""
    is_cpu, references = device_type == "cpu", get_reference_cases(device_type)
    gpu_cases = [Case("sac_n", 32), Case("sac_n", 1, "num_critics=500"), Case("edac", 1, "num_critics=50")]
    batch_size = references[0].overrides
    return {
        "updates": [*references, Case("sac_n"), Case("edac"), *([] if is_cpu else gpu_cases)],
        "baselines": [
            *(Case(name, run_count) for run_count in ((1,) if is_cpu else (1, 32)) for name in BASELINES),
            Case("sac_rnd_auto"),
        ],
        "small": [
            Case(name, run_count, SMALL_SIZE) for name in ("td3_bc", "sac_rnd_auto") for run_count in (1, 5)
        ],
        "shapes": [
            *(Case("sac_rnd", 1, batch_size, dims) for dims in [(45, 24), (111, 8)]),
            *(Case("sac_rnd", run_count, batch_size) for run_count in (3, 7)),
            Case("sac_rnd", 1, "batch_size=100"),
            Case("sac_rnd", 1, f"{batch_size} hidden_dim=400"),
            Case("sac_n", 3, "batch_size=100 hidden_dim=400", (111, 8)),
            Case("edac", 7, "", (45, 24)),
        ],
        "schemes": [Case("sac_rnd", 1, f"{batch_size} prior={name} predictor={name}") for name in SCHEMES],
        "online": [
            Case(algorithm, 1, f"{batch_size} mode=online {overrides}")
            for algorithm, overrides in [
                *((name, "") for name in ("sac_rnd", "sac_drnd", "sac_hindsight")),
                *(("sac_icm", f"features={kind}") for kind in ("inverse", "random", "vae")),
                *(("sac_noisy", f"exploration={kind}") for kind in ("factorised", "independent")),
            ]
        ],
        "table": list(count_locomotion_cases()),
    }


def count_locomotion_cases() -> Counter[Case]:
    """Count the datasets of the D4RL locomotion sweep that need each population."""
    flags, counts = read_sweep("locomotion")[0].flags, Counter[Case]()
    size_fields = {"sac_rnd": "batch_size", "sac_n": "num_critics", "edac": "num_critics"}
    for algorithm, field in size_fields.items():
        presets = read_presets(algorithm)
        for dataset in flags["dataset"]:
            counts[Case(algorithm, len(flags["seed"]), f"{field}={presets[dataset][field]}")] += 1
    return counts


@dataclass(frozen=True)
class UpdateTiming:
    """Measurements of one update of a whole population."""

    seconds: float
    roofline_seconds: float
    flops: int  # in matmuls
    setup_seconds: float
    peak_bytes: int  # GPU memory that torch reserved, including setup, or 0 on a CPU

    def predict_seconds(self, small: "UpdateTiming", large: "UpdateTiming") -> float:
        """Interpolate linearly in `flops` between two reference cases."""
        slope = (large.seconds - small.seconds) / (large.flops - small.flops)
        return small.seconds + slope * (self.flops - small.flops)


def time_update(case: Case, device: torch.device, **flags: str) -> UpdateTiming:
    """Time a case's updates on random data, without pretraining, logging or evaluation."""
    is_cuda = device.type == "cuda"
    gc.collect()  # frees the previous case's tensors
    if is_cuda:
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    algorithm = Algorithm.load(case.algorithm)
    configs = make_configs(algorithm.config_class, **case.flags | flags | {"device": str(device)})
    learner = Learner(
        algorithm.agent_class, configs, make_random_transitions(1_000_000, *case.dims), pretrain=False
    )
    learner.compile_now()
    setup_seconds = time.perf_counter() - start
    seconds = case.run_count * measure_seconds_per_update(learner)
    peak_bytes = torch.cuda.max_memory_reserved() if is_cuda else 0
    flops = count_update_flops(learner)
    return UpdateTiming(seconds, compute_roofline_seconds(learner, flops), flops, setup_seconds, peak_bytes)


def time_agent_step(case: Case, **flags: str) -> float:
    """Return the seconds of one run's online agent step, including its environment step and its updates."""
    with tempfile.TemporaryDirectory() as output_directory:
        algorithm = Algorithm.load(case.algorithm)
        defaults: dict[str, object] = {"mode": "online", "out": output_directory}
        defaults |= (
            {"steps": 10**7}
            if algorithm.config_class.is_on_policy
            else {"steps": 100_000, "random_steps": RANDOM_STEPS}
        )
        runs = plan_runs(algorithm, None, defaults | flags | case.flags)
        with closing(create_learner(runs)) as learner:
            learner.compile_now()
            learner.advance(2 * RANDOM_STEPS)
            return measure_seconds_per_update(learner, 5)


def count_update_flops(learner: Learner) -> int:
    """Count the matmul FLOPs of the population's average update."""
    updater, total = learner.updater, 0.0
    for function, objective in zip(updater.gradient_functions, updater.phase.objectives, strict=True):
        module, _ = trace_function(function)
        total += sum(flops for _, flops in count_matmul_flops(module.graph)) / objective.every
    return round(total)


def compute_roofline_seconds(learner: Learner, flops: int) -> float:
    """Return the larger of the matmul time at peak FLOP/s and the optimizer's time at peak bandwidth."""
    phase = learner.updater.phase
    trained_count = sum(
        parameter.numel() / objective.every
        for objective in phase.objectives
        for parameter in objective.parameters
    )
    target_count = sum(
        parameter.numel() / target.every for target in phase.targets for parameter in target.copy.parameters()
    )
    byte_count = torch.float32.itemsize * (ADAM_ACCESSES * trained_count + POLYAK_ACCESSES * target_count)
    matmul_seconds = flops / _measure_peak_flops(learner.device, learner.runs.hidden_dtype)
    return max(matmul_seconds, byte_count / _measure_bandwidth(learner.device))


@cache
def _measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 1024 if device.type == "cpu" else 4096
    matrix, flops = torch.randn(size, size, device=device, dtype=dtype), 2 * size**3
    multiply = use_fastest_matmul_backend(lambda: matrix @ matrix, device, flops)
    return flops / _measure_min_seconds(multiply, device)


@cache
def _measure_bandwidth(device: torch.device) -> float:
    """Return the bytes read and written per second by a copy that exceeds the caches."""
    source, destination = torch.zeros(2, 2**26, device=device)
    return 2 * source.nbytes / _measure_min_seconds(lambda: destination.copy_(source), device)


def _measure_min_seconds(function: Callable[[], object], device: torch.device, call_count: int = 10) -> float:
    def time_calls() -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / call_count

    # A shared machine has slow periods. A rate from one of them could put the bound above the measured time.
    minimum, deadline = time_calls(), time.perf_counter() + PEAK_SEARCH_SECONDS
    while time.perf_counter() < deadline:
        minimum = min(minimum, time_calls())
    return minimum
