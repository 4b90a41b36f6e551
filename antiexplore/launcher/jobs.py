"""Splits a sweep into jobs. A job is one population, with its own process and its own log."""

import math
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from antiexplore.config.parsing import Grid, parse_overrides
from antiexplore.config.schema import RunConfig
from antiexplore.data.dataset import Dataset
from antiexplore.data.sources.download import DownloadDisabledError
from antiexplore.runs.planner import LOADING_OPTIONS, DatasetResolver, plan_runs
from antiexplore.runs.populations import format_dataset_names, group_compatible_runs, needs_work
from antiexplore.runs.registry import Algorithm
from antiexplore.runs.run import Run
from antiexplore.runs.run_index import RunIndex, find_pretrained_runs
from antiexplore.storage.metadata import get_final_episode_count
from antiexplore.storage.run_directory import RunDirectory, SavedRun
from antiexplore.training.memory_estimate import MAX_POPULATION, RunGroup, create_run_group, form_populations
from antiexplore.training.train import train_runs
from antiexplore.utils.errors import UserError, format_exception_summary
from antiexplore.utils.logging import logger
from antiexplore.utils.memory import get_memory_limit

_START_MARKER = "The job started."  # separates the attempts in one log
FAILURE_MARKER = "The job failed: "

# Log patterns and their message templates, by priority. If Slurm ended a job, the job's error is secondary.
_FAILURE_PATTERNS = {
    r"error: .*oom.kill event": "Slurm killed it for using too much memory. Give it more --memory.",
    r"\*\*\* .* (CANCELLED AT \S+(?: DUE TO (?!JOB REQUEUE).*)?) \*\*\*": r"Slurm reports \1",
    rf"^{FAILURE_MARKER}(.*)": r"\1",
    r"^srun: error: (.*)": r"Slurm reports \1",
}


@contextmanager
def log_job_failure() -> Iterator[None]:
    """Mark the start of an attempt on stderr. On an error, write its cause there and exit with status 1."""
    print(f"\n{_START_MARKER}", file=sys.stderr, flush=True)
    try:
        yield
    except (UserError, OSError) as error:
        raise _report_failure(str(error)) from None
    except Exception as error:
        traceback.print_exc()
        raise _report_failure(format_exception_summary(error)) from None
    except SystemExit as exit_request:
        if isinstance(exit_request.code, str):  # an integer code comes from a signal
            raise _report_failure(exit_request.code) from None
        raise


def _report_failure(cause: str) -> SystemExit:
    print(f"\n{FAILURE_MARKER}{' '.join(cause.split())}", file=sys.stderr, flush=True)
    return SystemExit(1)


def read_job_failure(log_path: Path) -> str | None:
    """Return why the last attempt in `log_path` failed, or `None` if the log shows no failure."""
    text = log_path.read_text(errors="replace") if log_path.exists() else ""
    _, has_started, last_attempt = text.rpartition(_START_MARKER)
    # Python can fail before the start marker, for example on a node that lacks a package.
    startup_patterns = {} if has_started else {r"^[\w.]+Error: .*": r"\g<0>"}
    for pattern, template in (startup_patterns | _FAILURE_PATTERNS).items():
        if matches := list(re.finditer(pattern, last_attempt, re.MULTILINE)):
            return matches[-1].expand(template)
    return None if has_started else "it never started"


DATASET_CACHE_MEMORY_FRACTION = 0.05


class SweepDatasetCache:
    """Keeps datasets across the grids of a sweep, because each takes seconds to load or to generate.

    Only datasets that are loaded with the default options are cached.
    """

    def __init__(self) -> None:
        self._datasets: dict[str, Dataset] = {}
        self._free_bytes = DATASET_CACHE_MEMORY_FRACTION * get_memory_limit()

    def plan_runs(self, algorithm: Algorithm, flags: Mapping[str, Any], name: str) -> list[Run]:
        """Plan the runs of `flags` on the dataset `name` alone."""
        is_cacheable = flags.keys().isdisjoint({*LOADING_OPTIONS, "load_model"})
        if is_cacheable and name in self._datasets:
            runs = plan_runs(algorithm, None, {**flags, "dataset": self._datasets[name]})
            return [replace(run, config=replace(run.config, dataset=name)) for run in runs]
        runs = plan_runs(algorithm, None, {**flags, "dataset": [name]})
        byte_count = sum(array.nbytes for array in runs[0].dataset.transitions.columns)
        if is_cacheable and name and runs[0].config.dataset == name and byte_count <= self._free_bytes:
            self._datasets[name] = runs[0].dataset
            self._free_bytes -= byte_count
        return runs

    def create_resolver(self, config: RunConfig) -> DatasetResolver:
        """Return a resolver that holds the cached dataset of `config`, if there is one."""
        is_cacheable = all(getattr(config, name) == getattr(RunConfig, name) for name in LOADING_OPTIONS)
        return DatasetResolver(self._datasets.get(config.dataset) if is_cacheable else None)


@dataclass(frozen=True)
class Job:
    """A population of runs, as plain values that can be pickled for another process or machine."""

    algorithm: str  # name or path
    dataset: str  # display name of its datasets
    configs: list[dict[str, Any]]
    run_directories: list[Path]

    @property
    def title(self) -> str:
        return f"{self.algorithm} on {self.dataset} × {len(self.configs)}"

    def create_runs(self, cache: SweepDatasetCache | None = None, **overrides: Any) -> list[Run]:
        """Rebuild the runs, and check that their identity has not changed since they were planned."""
        algorithm, run_index, runs = Algorithm.load(self.algorithm), RunIndex(), []
        configs = [algorithm.config_class(**values | overrides) for values in self.configs]
        resolvers: dict[tuple[Any, ...], DatasetResolver] = {}
        for config in configs:
            if (
                key := tuple(getattr(config, name) for name in ("dataset", *LOADING_OPTIONS))
            ) not in resolvers:
                resolvers[key] = cache.create_resolver(config) if cache else DatasetResolver()
            parent = find_pretrained_runs(config.load_model)[0] if config.load_model else None
            runs.append(Run(algorithm, resolvers[key].resolve(config), config, parent, run_index))
        if [run.directory.path for run in runs] != self.run_directories:
            raise UserError("The algorithm or the dataset changed after the sweep started. Start it again.")
        return runs

    def train(self, **overrides: Any) -> None:
        with log_job_failure():
            train_runs(self.create_runs(**overrides))

    def is_done(self) -> bool:
        """Whether every run has ended, with no evaluation or one of the requested number of episodes."""
        episode_counts = None, self.configs[0]["eval_episodes"]
        return all(
            metadata
            and metadata["status"] != "running"
            and get_final_episode_count(metadata) in episode_counts
            for metadata in self._read_metadata()
        )

    def count_remaining_steps(self) -> int:
        """Return the steps after the latest checkpoints, summed over the runs that have not diverged."""
        completed_steps = [
            metadata["step"] if metadata else 0
            for metadata in self._read_metadata()
            if not metadata or metadata["status"] != "diverged"
        ]
        return sum(max(0, self.configs[0]["steps"] - step) for step in completed_steps)

    def _read_metadata(self) -> list[dict[str, Any] | None]:
        return [RunDirectory(path).read_metadata() for path in self.run_directories]


class _PendingRun(NamedTuple):
    algorithm: str  # name or path
    dataset: str  # display name
    config: dict[str, Any]
    directory: Path


@dataclass(frozen=True)
class JobLimits:
    """What determines the size of a sweep's jobs."""

    memory_bytes: float
    worker_count: int = 1
    device_type: str = "cpu"
    max_population: int = MAX_POPULATION


class SweepPlan:
    """The pending jobs of the grids that have been added so far, and the failures.

    Args:
        grids: All grids of the sweep. Their options are checked at once, and no data is loaded.
        limits: The size of the jobs.
        archived_runs: Runs that need no training if they have ended, even without a run directory.
    """

    def __init__(
        self, grids: Sequence[Grid], limits: JobLimits, archived_runs: Iterable[SavedRun] = ()
    ) -> None:
        self.jobs: list[Job] = []
        self.failures: list[str] = []
        self.datasets = SweepDatasetCache()
        self.missing_datasets: set[str] = set()  # those that `disable_downloads` kept from loading
        self.logs_progress = False
        self.has_timed_out = False
        self._limits = limits
        self._episodes_by_directory: dict[Path, int] = {}
        self._archived = {
            (run.key, get_final_episode_count(run.metadata))
            for run in archived_runs
            if run.metadata["status"] != "running"
        }
        self._algorithms = {grid.algorithm: Algorithm.load(grid.algorithm) for grid in grids}
        for grid in grids:
            try:
                parse_overrides(self._algorithms[grid.algorithm].config_class, grid.flags)
            except UserError as error:
                raise UserError(f"In the grid of {grid.algorithm}: {error}") from None

    @property
    def run_directories(self) -> list[Path]:
        """The directory of every run, finished or not."""
        return list(self._episodes_by_directory)

    def add_grids(self, grids: Sequence[Grid]) -> list[Job]:
        """Add and return the jobs of the pending runs, in the order of `grids` and enough for all workers."""
        groups_by_grid, limits = list(map(self._group_pending_runs, grids)), self._limits
        run_count = sum(len(group.members) for groups in groups_by_grid for group in groups)
        max_size = min(limits.max_population, math.ceil(run_count / limits.worker_count))
        jobs = [
            Job(
                runs[0].algorithm,
                format_dataset_names(run.dataset for run in runs),
                [run.config for run in runs],
                [run.directory for run in runs],
            )
            for groups in groups_by_grid
            for runs in form_populations(groups, limits.memory_bytes, max_size)
        ]
        self.jobs += jobs
        return jobs

    def raise_failures(self) -> None:
        if self.failures:
            summary = "Part of the sweep failed. Repeat the command to retry it."
            raise UserError("\n".join([summary, *self.failures]))

    def _group_pending_runs(self, grid: Grid) -> list[RunGroup[_PendingRun]]:
        algorithm, limits, groups = self._algorithms[grid.algorithm], self._limits, []
        # One dataset at a time, which bounds the memory and lets the others proceed if one fails to load.
        for source in grid.source_names:
            if self.logs_progress:
                logger.info(f"Planning {grid.algorithm} on {source or 'its default'}.")
            try:
                runs = (
                    self.datasets.plan_runs(algorithm, grid.flags, source)
                    if grid.source_field == "dataset"
                    else plan_runs(algorithm, None, grid.flags | {"env": [source]})
                )
                new_runs = [run for run in runs if self._register_run(run) and not self._is_archived(run)]
                for group in group_compatible_runs(filter(needs_work, new_runs)):
                    # With beta auto, a grid of sac_rnd has runs of sac_rnd_auto.
                    name = grid.algorithm if group[0].algorithm is algorithm else group[0].algorithm.name
                    members = [
                        _PendingRun(name, run.dataset.name, asdict(run.config), run.directory.path)
                        for run in group
                    ]
                    groups.append(
                        create_run_group(group[0], members, limits.memory_bytes, limits.device_type)
                    )
            except DownloadDisabledError as error:
                self.missing_datasets.add(source or error.dataset_name)
            except (UserError, OSError) as error:
                self.failures.append(f"{grid.algorithm} on {source or 'its default'}: {error}")
        return groups

    def _register_run(self, run: Run) -> bool:
        """Add `run` to `run_directories`. Return false if an earlier grid already has it."""
        path, episode_count = run.directory.path, run.config.eval_episodes
        is_new = path not in self._episodes_by_directory
        if self._episodes_by_directory.setdefault(path, episode_count) != episode_count:
            raise UserError("two grids request the same run with different eval_episodes. Keep one.")
        return is_new

    def _is_archived(self, run: Run) -> bool:
        return not self._archived.isdisjoint({(run.key, None), (run.key, run.config.eval_episodes)})
