"""Selects the runs that need work, and groups them into populations."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from antiexplore.config.schema import get_population_key
from antiexplore.runs.run import Run
from antiexplore.storage.metadata import get_final_episode_count
from antiexplore.utils.errors import UserError

T = TypeVar("T")


def needs_training(run: Run) -> bool:
    """Whether the run has neither finished nor diverged."""
    metadata = run.directory.read_metadata()
    return metadata is None or metadata["status"] == "running"


def needs_reevaluation(run: Run) -> bool:
    """Whether the run has finished, but was evaluated on another number of episodes than is requested."""
    return get_final_episode_count(run.directory.read_metadata()) not in (None, run.config.eval_episodes)


def needs_work(run: Run) -> bool:
    """Whether the run needs training or reevaluation."""
    return needs_training(run) or needs_reevaluation(run)


def group_compatible_runs(runs: Iterable[Run]) -> list[list[Run]]:
    """Group runs that can form a population: their dataset, tensor shapes and code paths are the same."""
    groups = defaultdict(list)
    for run in runs:
        code_path = run.algorithm, run.config.mode, bool(run.parent), *get_population_key(run.config)
        groups[id(run.dataset), *code_path].append(run)
    return list(groups.values())


def get_combination_key(run: Run) -> Hashable | None:
    """Return a key that is equal for runs that can share a population although their datasets differ.

    It is None for online runs, for images, and for the user's code. Such code may keep a statistic of its
    dataset where `merge_agents` does not find it, as in a closure.
    """
    data = run.dataset.transitions
    if run.config.online or data.image or run.algorithm.code.version is None:
        return None
    shapes = data.state_dim, data.action_dim, data.discrete
    return run.algorithm, *shapes, bool(run.dataset.simulator), *get_population_key(run.config)


def format_dataset_names(names: Iterable[str]) -> str:
    """Name the datasets of a population's runs, for its title."""
    first, *others = dict.fromkeys(names)
    return f"{first} and {len(others)} more" if others else first


def split_evenly(items: Sequence[T], max_size: int) -> list[Sequence[T]]:
    """Split into the fewest chunks of at most `max_size`, equal where possible since each size compiles."""
    chunk_size = math.ceil(len(items) / math.ceil(len(items) / max_size))
    return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]


def group_by_resume_step(runs: Iterable[Run]) -> Iterator[tuple[list[Run], int]]:
    """Yield populations with the step that they resume from.

    Each takes the newest checkpoint that the most remaining runs have. No run restarts to join others.
    """
    remaining = {run: [(step, run.resolve_precision()) for step in _list_start_steps(run)] for run in runs}
    while remaining:
        run_counts = Counter(start for starts in remaining.values() for start in starts)
        best_start = max(run_counts, key=lambda start: (run_counts[start], start))
        yield [run for run, starts in remaining.items() if best_start in starts], best_start[0]
        remaining = {run: starts for run, starts in remaining.items() if best_start not in starts}


def _list_start_steps(run: Run) -> list[int]:
    """Return the steps from which the run may start or resume."""
    metadata, steps = run.directory.read_metadata(), run.list_resumable_steps(run.directory)
    if metadata is None:
        return steps[-1:] or [0]
    if not metadata["step"]:  # a kill may have come between the first checkpoints of its population's runs
        return [0, *steps]
    if not steps:
        raise UserError(
            f"{run.directory.path} stopped at step {metadata['step']:,}, and has no valid checkpoint left.\n"
            "Restore one, or move that directory away to start again."
        )
    return steps
