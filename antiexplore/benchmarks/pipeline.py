"""Benchmarks of the work around gradient updates: evaluation, loading and whole commands.

Evaluation is compared with MuJoCo alone, and loading with pyarrow. Commands run in subprocesses, so their
times include imports.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import psutil
import pyarrow as pa
from pyarrow import csv, parquet

from antiexplore.benchmarks.cases import Case, make_random_transitions
from antiexplore.config.schema import RunConfig
from antiexplore.data.loading import load_dataset
from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.registration import get_env_id
from antiexplore.evaluation.evaluator import generate_reset_seeds, iterate_episode_steps, run_episodes
from antiexplore.policy import Policy
from antiexplore.policy.graph import build_mlp_graph
from antiexplore.storage.run_directory import METADATA_FILE, METRICS_FILE, RunDirectory
from antiexplore.training.train import train
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger

TASKS = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "AntMaze_Large", "Pen", "Door", "Hammer", "Relocate")
TABLE_FORMATS = {".parquet": (parquet.write_table, parquet.read_table), ".csv": (csv.write_csv, csv.read_csv)}

_FIRST_LOAD_SCRIPT = """
import logging, sys, time
import antiexplore.data.sources.tabular, pyarrow.dataset
from {module} import {function} as load
logging.getLogger("antiexplore").disabled = True
start = time.process_time()
load(sys.argv[1])
print(time.process_time() - start)
"""

POLL_SECONDS = 0.05
EPISODE_LENGTH = 1000

_EXECUTABLE = [sys.executable, "-c", "from antiexplore.cli.main import main; main()"]
_ERROR_TAIL_LENGTH = 300  # characters of a failed command's output to quote


def make_random_policy(env_factory: EnvFactory, widths: Sequence[int] = (256, 256, 256)) -> Policy:
    """Build an untrained MLP policy with hidden layers of the given `widths`."""
    with env_factory.make() as env:
        sizes, bounds = [env.layout.size, *widths, 2 * len(env.action_low)], (env.action_low, env.action_high)
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, shape[0] ** -0.5, shape) for shape in pairwise(sizes)]
    return Policy(build_mlp_graph(weights, [rng.normal(0, 0.1, size) for size in sizes[1:]]), bounds)


def time_evaluation_step(task: str, max_steps: int, repeat_count: int) -> np.ndarray:
    """Measure this thread's CPU seconds per environment step, as the minimum of `repeat_count` evaluations.

    Returns:
        The times of batched evaluation, of `mj_step` under the same controls, and of sequential episodes.
    """
    env_factory = create_env_factory(get_env_id(task))
    env_factory = env_factory.with_step_limit(min(max_steps, env_factory.step_limit))
    policy, seeds = make_random_policy(env_factory), generate_reset_seeds(0, RunConfig.eval_episodes)
    with env_factory.make() as env:
        model, data, frame_skip = (getattr(env.unwrapped, name) for name in ("model", "data", "frame_skip"))
        controls = [[data.ctrl.copy() for _ in iterate_episode_steps(env, policy, seed)] for seed in seeds]

        def replay_controls() -> None:
            for seed, episode_controls in zip(seeds, controls, strict=True):
                env.reset(seed=seed)
                for control in episode_controls:
                    data.ctrl = control
                    mujoco.mj_step(model, data, frame_skip)

        variants: list[Callable[[], object]] = [
            lambda: run_episodes(env_factory, policy, seeds),
            replay_controls,
            lambda: [list(iterate_episode_steps(env, policy, seed)) for seed in seeds],
        ]
        seconds = [
            [_time_call(variant, time.thread_time) for variant in variants] for _ in range(repeat_count)
        ]
    return np.min(seconds, 0) / sum(map(len, controls))


def time_table_load(suffix: str, row_count: int, repeat_count: int) -> list[np.ndarray]:
    """Measure the CPU seconds of loading a table from the page cache, over all threads and without imports.

    A process's first load is timed separately, because it also pays for memory that pyarrow then reuses.

    Returns:
        The times of a first load and of a later load. Each is a pair for pyarrow and for `load_dataset`, and
            the minimum of `repeat_count` loads.
    """
    write_table, read_table = TABLE_FORMATS[suffix]
    with tempfile.TemporaryDirectory() as directory:
        write_table(_make_table(row_count), path := Path(directory, f"steps{suffix}"))
        return [
            np.min(
                [(timer(read_table, path), timer(load_dataset, path)) for _ in range(repeat_count)], axis=0
            )
            for timer in (_time_first_load, _time_later_load)
        ]


def _make_table(row_count: int) -> pa.Table:
    """Generate float32 transitions with one action, which turns an angle, and three observation columns."""
    rng = np.random.default_rng(0)
    action = rng.uniform(-1, 1, row_count).astype(np.float32)
    angle = 0.05 * (action.cumsum(dtype=float) - action)
    episode, step = np.divmod(np.arange(row_count), EPISODE_LENGTH)
    columns = {"obs_cos": np.cos(angle), "obs_sin": np.sin(angle), "obs_noise": rng.normal(size=row_count)}
    columns |= {"action": action, "reward": np.cos(angle) - action**2}
    float_columns = {name: values.astype(np.float32) for name, values in columns.items()}
    return pa.table({"episode": episode, "step": step} | float_columns)


def _time_first_load(load: Callable[[Path], object], path: Path) -> float:
    module = "pyarrow.csv" if load is csv.read_csv else load.__module__
    script = _FIRST_LOAD_SCRIPT.format(module=module, function=load.__name__)
    return float(subprocess.check_output([sys.executable, "-c", script, path]))


def _time_later_load(load: Callable[[Path], object], path: Path) -> float:
    was_disabled, logger.disabled = logger.disabled, True  # every load would print its column mapping
    try:
        return _time_call(partial(load, path), time.process_time)
    finally:
        logger.disabled = was_disabled


def _time_call(function: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    function()
    return clock() - start


def time_command(
    arguments: Sequence[object], working_directory: Path | None = None, variables: Mapping[str, str] = {}
) -> float:
    """Return the wall-clock seconds of `antiexplore <arguments>`. Raises `UserError` if the command fails."""
    start = time.perf_counter()
    command = [*_EXECUTABLE, *map(str, arguments)]
    # The dynamics models of an earlier benchmark must not be found in the user's cache directory.
    environment = {**os.environ, **variables} | (
        {"XDG_CACHE_HOME": str(working_directory / "cache")} if working_directory else {}
    )
    process = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise UserError(f"The timed command `{arguments[0]}` failed: {process.stderr[-_ERROR_TAIL_LENGTH:]}")
    return time.perf_counter() - start


def time_help() -> float:
    return statistics.median(time_command(["--help"]) for _ in range(5))


def time_dry_run(sweep: str, device: str) -> tuple[float, float]:
    """Return the seconds until a dry run prints its first line, and until it prints its time estimate."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [*_EXECUTABLE, "sweep", sweep, "--dry-run", "--out", output_directory, "--device", device]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            line_times = [time.perf_counter() - start for _ in process.stdout or ()]
    if process.returncode:
        raise UserError(f"The timed dry run failed. Run `antiexplore sweep {sweep} --dry-run` to see why.")
    return line_times[0], line_times[-1]


@contextmanager
def use_empty_compiler_cache() -> Iterator[dict[str, str]]:
    """Yield environment variables for a subprocess. Inductor keeps its precompiled headers in TMPDIR."""
    with tempfile.TemporaryDirectory() as directory:
        yield dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"], directory)


def time_compilation_delay(case: Case, flags: Mapping[str, object], interval: int = 100) -> list[float]:
    """Return the seconds by which compiling delays a CPU run, with an empty and with a warm compiler cache.

    The delay is the time of the 20 intervals of updates after the first, less the time of the next 20. It
    includes the slower updates before the compilation.
    """
    delays = []
    with use_empty_compiler_cache() as environment:
        for _ in range(2):
            with start_training_job(case, {**flags, "log_every": interval}, environment) as job:
                first, middle, last = (float(job.wait_for_step(n * interval)["seconds"]) for n in (1, 21, 41))
            delays.append((middle - first) - (last - middle))
    return delays


def time_first_update(case: Case, flags: Mapping[str, str]) -> tuple[float, float]:
    """Return the seconds until the first update of `train`, including pretraining.

    The first result is for an empty compiler cache. The second reuses that cache with another seed and beta.
    """
    seconds = []
    with use_empty_compiler_cache() as environment:
        for value in (1, 2):
            job_flags = {**flags, "log_every": 1, "seed": value, "beta": value}
            with start_training_job(case, job_flags, environment) as job:
                start = time.perf_counter()
                job.wait_for_step(1)
                seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1]


def time_training_job(
    case: Case, flags: Mapping[str, object], interval: int = RunConfig.eval_every, interval_count: int = 2
) -> tuple[float, int]:
    """Return the seconds per update of `train`, and the growth of its resident memory in bytes.

    Both cover `interval_count` intervals after the first, with logging, evaluation and checkpoints.
    """
    with start_training_job(case, {**flags, "eval_every": interval}, {}) as job:
        (start_seconds, start_bytes), (end_seconds, end_bytes) = [
            (float(job.wait_for_step(step)["seconds"]), job.process.memory_info().rss)
            for step in (interval, interval * (1 + interval_count))
        ]
    return (end_seconds - start_seconds) / interval_count / interval, end_bytes - start_bytes


class TrainingJob:
    """A running `antiexplore train`, whose progress is read from its first run's metrics.csv."""

    def __init__(self, process: psutil.Popen, directory: Path) -> None:
        self.process, self._directory = process, directory

    def wait_for_step(self, step: int) -> dict[str, str]:
        """Block until the metrics of `step` are written, and return them."""
        while self.process.poll() is None:
            for path in sorted(self._directory.glob("runs/*"))[:1]:
                for row in RunDirectory(path).read_metrics():
                    if int(row["step"]) == step:
                        return row
            time.sleep(POLL_SECONDS)
        output = (self._directory / "output.log").read_text()[-_ERROR_TAIL_LENGTH:]
        raise UserError(f"The timed training job exited before step {step}: {output}")


@contextmanager
def start_training_job(
    case: Case, flags: Mapping[str, object], environment: Mapping[str, str]
) -> Iterator[TrainingJob]:
    """Train on random data with evaluation in HalfCheetah, and terminate the process on exit."""
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output.log").open("w") as log:
        directory = Path(name)
        keys = "observations", "actions", "rewards", "next_observations", "terminals"
        arrays: dict[str, Any] = dict(zip(keys, make_random_transitions().columns, strict=True))
        np.savez(directory / "data.npz", **arrays)
        options = case.flags | {"seed": ",".join(map(str, range(case.run_count))), **flags}
        options |= {"dataset": directory / "data.npz", "out": directory / "runs"}
        arguments = [f"--{key}={value}" for key, value in options.items()]
        # The D4RL name selects the paper's preset. Data without a preset would default to `--beta auto`.
        command = [*_EXECUTABLE, "train", case.algorithm, "--env=halfcheetah-medium-v2", *arguments]
        with psutil.Popen(command, stdout=log, stderr=log, env={**os.environ, **environment}) as process:
            try:
                yield TrainingJob(process, directory)
            finally:
                process.terminate()


@dataclass(frozen=True)
class InputSize:
    row_count: int  # of the dataset, a multiple of EPISODE_LENGTH
    policy_count: int
    hidden_dim: int
    run_count: int  # saved runs to pack, tabulate and plot


INPUT_SIZES = InputSize(20_000, 3, 64, 20), InputSize(200_000, 30, 256, 2_000)


class CommandInputs:
    """The input files of the `features` suite. Each is created on first use, outside the timed section."""

    def __init__(self, size: InputSize, directory: Path, device: str) -> None:
        self.size, self.directory, self.device = size, directory, device

    @cached_property
    def dataset_path(self) -> Path:
        """A dataset from a stable linear system with HalfCheetah's dimensions, under random actions."""
        rng, episode_count = np.random.default_rng(0), self.size.row_count // EPISODE_LENGTH
        actions = rng.uniform(-1, 1, (episode_count, EPISODE_LENGTH, 6))
        control_matrix = rng.normal(0, 0.1, (6, 17))
        states = rng.normal(size=(episode_count, EPISODE_LENGTH + 1, 17))
        for step in range(EPISODE_LENGTH):
            states[:, step + 1] = 0.95 * states[:, step] + actions[:, step] @ control_matrix
        path = self.directory / "dataset.npz"
        np.savez(
            path,
            observations=np.concatenate(states[:, :-1]),
            actions=np.concatenate(actions),
            rewards=-np.square(states[:, 1:]).mean(-1).ravel(),
            next_observations=np.concatenate(states[:, 1:]),
            terminals=np.zeros(self.size.row_count, bool),
            timeouts=np.arange(1, self.size.row_count + 1) % EPISODE_LENGTH == 0,
        )
        return path

    @cached_property
    def policy_paths(self) -> list[Path]:
        flags = {"seed": range(self.size.policy_count), "hidden_dim": self.size.hidden_dim, "steps": 1}
        flags |= {"dataset": self.dataset_path, "env": "none", "device": self.device}
        return train("bc", None, out=self.directory / "policies", **flags)

    @cached_property
    def runs_directory(self) -> Path:
        """Copies of four short runs, with other seeds and returns."""
        flags = {"steps": 10, "eval_every": 1, "eval_episodes": 1, "rnd_pretrain_steps": 1, "hidden_dim": 8}
        originals = train(
            "sac_rnd", None, out=self.directory / "originals", beta=[0, 1, 3, 10], device=self.device, **flags
        )
        rng, runs_directory = np.random.default_rng(0), self.directory / "saved_runs"
        for seed in range(self.size.run_count):
            original, copy = originals[seed % len(originals)], runs_directory / str(seed)
            copy.mkdir(parents=True)
            metadata = json.loads((original / METADATA_FILE).read_text())
            config = metadata["config"] | {"seed": seed}
            metadata |= {"seed": seed, "config": config, "return": rng.uniform(0, 99)}
            (copy / METADATA_FILE).write_text(json.dumps(metadata))
            shutil.copy(original / METRICS_FILE, copy)
        return runs_directory

    @cached_property
    def archive_path(self) -> Path:
        path = self.directory / "packed.zip"
        time_command(["pack", self.runs_directory, "--out", path], self.directory)
        return path


ArgumentBuilder = Callable[[CommandInputs], list[object]]


def time_uncached_command(build_arguments: ArgumentBuilder, size: InputSize, device: str) -> float:
    """Return the wall-clock seconds of a command with no saved runs and an empty compiler cache."""
    with tempfile.TemporaryDirectory() as directory, use_empty_compiler_cache() as environment:
        inputs = CommandInputs(size, Path(directory), device)
        return time_command([*build_arguments(inputs), "--device", device], inputs.directory, environment)


def _make_train_builder(beta: str) -> ArgumentBuilder:
    return lambda inputs: [
        *("train", "sac_rnd", "--dataset", inputs.dataset_path, "--env=none", f"--beta={beta}", "--steps=1"),
        *("--hidden_dim", inputs.size.hidden_dim, "--device", inputs.device),
    ]


def _make_plot_builder(*flags: str) -> ArgumentBuilder:
    return lambda inputs: ["plot", inputs.archive_path, *flags]


FEATURE_COMMANDS: dict[str, ArgumentBuilder] = {
    **dict.fromkeys(
        ["select", "select with cached models"],
        lambda inputs: ["select", *inputs.policy_paths, "--device", inputs.device],
    ),
    "first update with --beta 1": _make_train_builder("1"),
    "first update with --beta auto": _make_train_builder("auto"),
    "export": lambda inputs: ["export", inputs.policy_paths[0], "--out", "policy.onnx"],
    "pack": lambda inputs: ["pack", inputs.runs_directory],
    "table of run directories": lambda inputs: ["table", inputs.runs_directory],
    "table of a pack": lambda inputs: ["table", inputs.archive_path],
    "table with intervals": lambda inputs: ["table", inputs.archive_path, "--intervals"],
    "table with a picked beta": lambda inputs: ["table", inputs.archive_path, "--pick=beta"],
    "regenerate a maze": lambda inputs: [
        "data",
        "regenerate",
        "maze2d-large-v1",
        "--steps",
        inputs.size.row_count,
    ],
    **{
        f"plot {kind}": _make_plot_builder("--kind", kind)
        for kind in ("curves", "time", "beta", "profile", "tuning")
    },
    "plot a metric": _make_plot_builder("--metric", "critic_loss"),
}

# Commands with their default options, by suite. They take minutes, so they run on the small input alone.
UNCACHED_COMMANDS: dict[str, ArgumentBuilder] = {
    "first": lambda _: ["sweep", "first"],
    "fit": lambda inputs: ["fit", inputs.dataset_path, "--env=none"],
}
