"""Runs the benchmark suites, and formats the lines that `antiexplore bench` prints."""

import importlib.util
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from antiexplore.benchmarks import pipeline
from antiexplore.benchmarks.cases import (
    AGENT_STEP_SUITES,
    Case,
    UpdateTiming,
    build_update_suites,
    count_locomotion_cases,
    get_reference_cases,
    time_agent_step,
    time_update,
)
from antiexplore.config.schema import RunConfig
from antiexplore.engine.devices import choose_device, choose_precision, describe_device
from antiexplore.utils.errors import UserError

_PREDICTED_SUITES = ("shapes", "schemes", "online")  # these are compared with the two reference cases


class BenchmarkRunner:
    """Runs benchmark suites. Each `report_*` method yields its output lines as they are measured.

    Args:
        title_filter: Run only the cases whose title contains this text.
        device: Value of `--device`.
        **flags: Config overrides for every timed run, such as `precision` and `compile`.
    """

    def __init__(self, title_filter: str, device: str, **flags: str) -> None:
        self._title_filter, self._device = title_filter, choose_device(device)
        self._flags = flags | {"device": device}
        self._references = get_reference_cases(self._device.type)
        self._time_update = cache(lambda case: time_update(case, self._device, **flags))

    @property
    def suites(self) -> dict[str, Callable[[], Iterator[str]]]:
        """The function that runs each suite."""
        update_suites = build_update_suites(self._device.type)
        return {
            **{name: partial(self.report_updates, name, cases) for name, cases in update_suites.items()},
            **{name: partial(self.report_agent_steps, name) for name in AGENT_STEP_SUITES},
            "start": self.report_startup,
            "compile": self.report_compilation,
            **{name: partial(self.report_uncached_command, name) for name in pipeline.UNCACHED_COMMANDS},
            "job": self.report_training_jobs,
            "load": self.report_loading,
            "evaluation": self.report_evaluation,
            "sweep": self.report_dry_run,
            "features": self.report_features,
        }

    def report_suites(self, names: Sequence[str]) -> Iterator[str]:
        precision = choose_precision(self._flags.get("precision", "auto"), self._device)
        yield f"{describe_device(self._device)}, {precision}"
        for name in names:
            yield from self.suites[name]()

    def report_updates(self, suite: str, cases: Sequence[Case]) -> Iterator[str]:
        yield f"\n{suite:72} runs  µs/update/run  roofline, µs  vs predicted  setup, s  GPU GB"
        for case in (case for case in cases if self._title_filter in case.title):
            timing, predicted_seconds = self._time_update(case), None
            if suite in _PREDICTED_SUITES:
                predicted_seconds = timing.predict_seconds(*map(self._time_update, self._references))
            yield _format_update_timing(case, timing, predicted_seconds)
        if suite == "table" and not self._title_filter:
            yield format_sweep_hours({case: self._time_update(case) for case in cases})

    def report_agent_steps(self, suite: str) -> Iterator[str]:
        yield f"\n{suite:64} runs  µs/step/run"
        for case in (case for case in AGENT_STEP_SUITES[suite] if self._title_filter in case.title):
            try:
                seconds = time_agent_step(case, **self._flags)
            except UserError as error:  # the environment needs an extra that is not installed
                yield f"{case.title:64} {error}"
            else:
                yield f"{case.title:64} {case.run_count:4} {1e6 * seconds:12,.0f}"

    def report_startup(self) -> Iterator[str]:
        cold, cached = pipeline.time_first_update(self._references[0], self._flags)
        yield f"\nFirst update: {cold:.1f} s with an empty compiler cache, {cached:.1f} s with a warm one"
        yield f"--help: {pipeline.time_help():.2f} s"

    def report_compilation(self) -> Iterator[str]:
        if self._device.type != "cpu":
            yield "\nA GPU compiles before the first update, so the suite start includes that time."
            return
        yield f"\n{'delay by compiling, s':48}  empty cache   warm cache"
        for case in build_update_suites("cpu")["small"]:
            if case.run_count == 1 and self._title_filter in case.title:
                delays = pipeline.time_compilation_delay(case, self._flags)
                yield f"{case.title:48}" + "".join(f"{seconds:13.1f}" for seconds in delays)

    def report_uncached_command(self, name: str) -> Iterator[str]:
        size, device = pipeline.INPUT_SIZES[0], self._flags["device"]
        seconds = pipeline.time_uncached_command(pipeline.UNCACHED_COMMANDS[name], size, device)
        yield f"\n{name}: {seconds:.1f} s with an empty compiler cache"

    def report_training_jobs(self, interval: int = RunConfig.eval_every) -> Iterator[str]:
        for case in self._references[: 1 if self._device.type == "cpu" else 2]:
            update_seconds = self._time_update(case).seconds
            job_seconds, byte_growth = pipeline.time_training_job(case, self._flags, interval)
            throughput = update_seconds / job_seconds
            yield f"\n{case.title} × {case.run_count}: train reaches {throughput:.0%} of the update-only rate"
            yield f"Resident memory changes by {byte_growth / 1e6:+.0f} MB"

    def report_loading(
        self, row_counts: Sequence[int] = (1_000_000, 10_000_000), repeat_count: int = 5
    ) -> Iterator[str]:
        yield f"\n{'load':23}{'first load, s':27}later load, s"
        yield f"{'rows':>20}{'   pyarrow     ours   ratio' * 2}"
        for suffix in pipeline.TABLE_FORMATS:
            for row_count in row_counts:
                timings = pipeline.time_table_load(suffix, row_count, repeat_count)
                cells = (
                    f"{baseline:10.3f}{total:9.3f}{total / baseline:8.1f}" for baseline, total in timings
                )
                yield f"{suffix:9}{row_count:11,}{''.join(cells)}"

    def report_evaluation(self, max_steps: int = 100, repeat_count: int = 3) -> Iterator[str]:
        yield f"\n{'evaluation':20}    µs/step  MuJoCo alone  ratio  sequential episodes"
        for task in (task for task in pipeline.TASKS if self._title_filter in task):
            batched, physics, sequential = 1e6 * pipeline.time_evaluation_step(task, max_steps, repeat_count)
            yield f"{task:20}{batched:11.1f}{physics:14.1f}{batched / physics:7.2f}{sequential:21.1f}"

    def report_dry_run(self, sweep: str = "built_in") -> Iterator[str]:
        first, last = pipeline.time_dry_run(sweep, self._flags["device"])
        yield f"\nsweep {sweep} --dry-run: lists its runs in {first:.1f} s, and its estimate in {last:.1f} s"

    def report_features(self, sizes: Sequence[pipeline.InputSize] = pipeline.INPUT_SIZES) -> Iterator[str]:
        yield f"\n{'features, s':32}" + "".join(f"{size.row_count:>9,} rows" for size in sizes)
        for field in ("policy_count", "hidden_dim", "run_count"):
            yield f"{field:>32}" + "".join(f"{getattr(size, field):14,}" for size in sizes)
        with tempfile.TemporaryDirectory() as directory:
            all_inputs = [
                pipeline.CommandInputs(size, Path(tempfile.mkdtemp(dir=directory)), self._flags["device"])
                for size in sizes
            ]
            for title, build_arguments in pipeline.FEATURE_COMMANDS.items():
                if self._title_filter not in title:
                    continue
                if title == "export" and not importlib.util.find_spec("onnx"):
                    yield f"{title:32}needs the onnx package"
                    continue
                times = [
                    pipeline.time_command(build_arguments(inputs), inputs.directory) for inputs in all_inputs
                ]
                yield f"{title:32}" + "".join(f"{seconds:14.1f}" for seconds in times)


def _format_update_timing(case: Case, timing: UpdateTiming, predicted_seconds: float | None) -> str:
    ratio = f"{timing.seconds / predicted_seconds:.2f}" if predicted_seconds else "-"
    memory = f"{timing.peak_bytes / 1e9:.2f}" if timing.peak_bytes else "-"
    measured, roofline = (
        1e6 * seconds / case.run_count for seconds in (timing.seconds, timing.roofline_seconds)
    )
    times = f"{measured:14,.1f} {roofline:13,.1f} {ratio:>13} {timing.setup_seconds:9.1f}"
    return f"{case.title:72} {case.run_count:4} {times} {memory:>7}"


def format_sweep_hours(timings: Mapping[Case, UpdateTiming]) -> str:
    """Extrapolate each algorithm's total time for the D4RL locomotion sweep."""
    hours: defaultdict[str, float] = defaultdict(float)
    for case, dataset_count in count_locomotion_cases().items():
        hours[case.algorithm] += dataset_count * RunConfig.steps * timings[case].seconds / 3600
    return "Hours for the locomotion sweep: " + ", ".join(
        f"{name} {total:.1f}" for name, total in hours.items()
    )
