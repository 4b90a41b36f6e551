"""Live reporting during training: the terminal's progress bar, and optionally wandb and TensorBoard."""

import secrets
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any, Protocol, Self

from antiexplore.evaluation.evaluator import Evaluation
from antiexplore.runs.run import Run
from antiexplore.utils.errors import UserError, format_exception_summary, import_extra
from antiexplore.utils.io import atomic_write
from antiexplore.utils.logging import create_progress_bar, logger

WANDB_ID_FILE = "wandb-id.txt"
EVENT_FILE_PATTERN = "events.out.tfevents.*"
FLUSH_SECONDS = 5


class ProgressLogger:
    """A population's progress bar, and warnings about its runs."""

    def __init__(self, title: str, step: int, total_steps: int) -> None:
        self._bar = create_progress_bar(title, step, total_steps)
        self._logged_warnings: set[tuple[Run, str]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def add_steps(self, step_count: int) -> None:
        self._bar.update(step_count)

    def show_evaluations(self, evaluations: Collection[Evaluation]) -> None:
        """Show the runs' mean normalized score, or their mean return if the task has no reference scores."""
        for name in ("score", "return"):
            if values := [value for evaluation in evaluations if (value := evaluation[name]) is not None]:
                self._bar.set_postfix_str(f"{name} {statistics.fmean(values):z.1f}", refresh=False)
                break

    def warn_once(self, run: Run, category: str, message: str) -> None:
        """Log `message` unless `run` already had a warning of this category."""
        if (run, category) not in self._logged_warnings:
            self._logged_warnings.add((run, category))
            logger.warning(f"{run.directory.path}: {message}")


class MetricsLogger(Protocol):
    """A destination for rows of metrics, such as a `wandb.Run`."""

    def log(self, data: Mapping[str, Any]) -> None: ...


class TensorBoardLogger:
    """Mirrors a run's metrics.csv in one TensorBoard event file, with one scalar per column.

    An event file cannot be truncated to a checkpoint, so each start replaces it by the rows that metrics.csv
    has kept. This also covers the steps that were trained without TensorBoard or copied from another run.
    """

    def __init__(self, run: Run) -> None:
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        for path in run.directory.path.glob(EVENT_FILE_PATTERN):
            path.unlink()
        # `purge_step` makes a TensorBoard that is already running discard what it read from the deleted file.
        self._writer = SummaryWriter(str(run.directory.path), purge_step=0, flush_secs=FLUSH_SECONDS)
        self._logged_points: set[tuple[str, int]] = set()
        rows = run.directory.read_metrics()
        start_time = time.time() - (float(rows[-1]["seconds"]) if rows else 0)
        for row in rows:
            values = {name: float(cell) for name, cell in row.items() if cell}
            self.log(values, wall_time=start_time + values["seconds"])

    def log(self, data: Mapping[str, Any], wall_time: float | None = None) -> None:
        step = int(data["step"])
        for name, value in data.items():
            # A run that was killed just after its last evaluation repeats that evaluation.
            if name != "step" and (name, step) not in self._logged_points:
                self._logged_points.add((name, step))
                self._writer.add_scalar(name, value, step, wall_time)

    def close(self) -> None:
        self._writer.close()


@dataclass(frozen=True)
class _LoggerGroup:
    loggers: Sequence[MetricsLogger]

    def log(self, data: Mapping[str, Any]) -> None:
        for metrics_logger in self.loggers:
            metrics_logger.log(data)


@contextmanager
def create_metrics_loggers(runs: Sequence[Run]) -> Iterator[dict[Run, MetricsLogger]]:
    """Open the loggers that each run requests. The runs must be truncated to the step they resume from."""
    with ExitStack() as stack:
        groups: dict[Run, MetricsLogger] = {}
        for run in runs:
            loggers: list[MetricsLogger] = []
            if run.config.tensorboard:
                loggers.append(stack.enter_context(closing(TensorBoardLogger(run))))
            if run.config.wandb_project:
                loggers.append(stack.enter_context(_open_wandb_run(run)))
            groups[run] = _LoggerGroup(loggers)
        yield groups


def _open_wandb_run(run: Run) -> Any:
    wandb = import_extra("wandb", "wandb")
    try:
        wandb_run = _resume_wandb_run(wandb, run) or _start_wandb_run(wandb, run)
    except (wandb.Error, ValueError) as error:  # wandb raises ValueError for invalid settings.
        raise UserError(
            f"Cannot log to the Weights & Biases project {run.config.wandb_project!r} "
            f"({format_exception_summary(error)}).\n"
            "Check --wandb_project (PROJECT or TEAM/PROJECT) and `wandb login`, or set WANDB_MODE=offline."
        ) from None
    # wandb's own step counter cannot go back to a checkpoint.
    wandb_run.define_metric("*", step_metric="step")
    return wandb_run


def _resume_wandb_run(wandb: ModuleType, run: Run) -> Any:
    """Return None if the run has no stored wandb id, or if wandb rejects that id."""
    id_path = run.directory.path / WANDB_ID_FILE
    if not id_path.exists():
        return None
    wandb_id = id_path.read_text().strip()
    try:
        return _init_wandb_run(wandb, run, wandb_id)
    except wandb.errors.AuthenticationError:
        raise
    except wandb.Error as error:  # For a deleted run, some versions report only a timeout.
        logger.warning(
            f"Weights & Biases cannot resume {wandb_id} ({format_exception_summary(error)}). Trying a new id."
        )
        return None


def _start_wandb_run(wandb: ModuleType, run: Run) -> Any:
    # wandb never accepts the id of a deleted run again, so the id must not be a function of the config.
    wandb_id = f"{run.directory.path.name}-{secrets.token_hex(4)}"
    wandb_run = _init_wandb_run(wandb, run, wandb_id)
    with atomic_write(run.directory.path / WANDB_ID_FILE) as temporary_path:
        temporary_path.write_text(wandb_id)
    return wandb_run


def _init_wandb_run(wandb: ModuleType, run: Run, wandb_id: str) -> Any:
    *team, project = run.config.wandb_project.split("/", 1)
    if not all([*team, project]):
        raise ValueError("the team or the project name is empty")
    return wandb.init(
        entity=team[0] if team else None,
        project=project,
        id=wandb_id,
        name=run.directory.path.name,
        group=f"{run.algorithm.name} {run.dataset.name}",
        config=asdict(run.config),
        dir=run.directory.path,
        resume="allow",
        reinit="create_new",  # A population has several runs in one process.
    )
