"""Running and rendering of studies, and the helpers that they share.

Each of `MEASURING_STUDIES` is a module of this package with three functions. `run_experiment(options)`
returns the measurements, `build_table(record)` a table, its caption and optionally a note, and
`plot_results(record, path)` saves a figure. Each of `SWEEP_STUDIES` runs a built-in sweep, and reports some
of its metrics.
"""

import importlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from antiexplore.config.parsing import override_grids, read_sweep
from antiexplore.engine.devices import choose_device, describe_device
from antiexplore.reporting.filters import Selection
from antiexplore.reporting.formats import render_table
from antiexplore.reporting.plots import plot_runs
from antiexplore.reporting.statistics import compute_bootstrap_interval, compute_mean
from antiexplore.reporting.tables import score_table
from antiexplore.storage.metadata import dump_json
from antiexplore.utils.errors import UserError
from antiexplore.utils.io import atomic_write
from antiexplore.utils.provenance import get_provenance

STUDY_FORMAT = 2
MEASURING_STUDIES = (
    "discrimination",
    "minimisation",
    "gradients",
    "surprise",
    "mnist",
    "precision",
    "selection",
    "ope",
    "counts",
)
BONUS_STUDIES = ("discrimination", "minimisation", "gradients")  # see bonuses.py

Measurements = dict[str, Any]


@dataclass(frozen=True)
class StudyOptions:
    """The flags of `antiexplore study`. An empty string selects the study's default."""

    full: bool = False
    dataset: str = ""
    seed: str = ""
    steps: str = ""
    prior: str = ""
    device: str = "auto"
    out: Path = Path("runs")
    skip_statistical_tests: bool = False
    # These apply only to `BONUS_STUDIES`.
    algorithm: str = ""
    predictor: str = ""
    config_path: Path | None = None
    runs: Sequence[Path] = ()
    label: str = ""

    @property
    def seeds(self) -> str:
        return self.seed or "0,1,2,3"

    def get_training_flags(self, default_steps: int) -> dict[str, Any]:
        """Return the flags of the offline runs in the SAC-RND paper's studies."""
        return {
            "dataset": [self.dataset or ("halfcheetah-medium-v2" if self.full else "swimmer")],
            "steps": self.steps or default_steps,
            "seed": self.seeds,
            "device": self.device,
            "units": "raw",  # the paper does not normalize observations or rewards
            "out": self.out,
            "skip_statistical_tests": self.skip_statistical_tests,
        }


@dataclass(frozen=True)
class MetricReport:
    """One table and figure of a sweep. Their file names end in `suffix`."""

    suffix: str
    selection: Selection
    plot_kind: str


@dataclass(frozen=True)
class SweepStudy:
    """The sweeps of each size, and what to report on each of them."""

    laptop_sweeps: tuple[str, ...]
    full_sweeps: tuple[str, ...]
    reports: tuple[MetricReport, ...]
    show_intervals: bool = True


_RETURN = MetricReport("", Selection(), "curves")
_BEST_BETA = MetricReport("", Selection(pick="beta"), "scores")
_SUCCESS = MetricReport("_success", Selection(measure="success"), "curves")
_COVERAGE = MetricReport("_coverage", Selection(measure="coverage"), "coverage")
_FIRST_REWARD = MetricReport("_first_reward", Selection(measure="first_reward"), "curves")
_TV_SHARE = MetricReport("_share", Selection(measure="tv_share"), "scores")

SWEEP_STUDIES = {
    # These sweeps have too few seeds for confidence intervals.
    "conditioning": SweepStudy(("built_in_conditioning",), ("priors", "predictors"), (_BEST_BETA,), False),
    "exploration": SweepStudy(
        ("exploration",), ("exploration",), (_RETURN, _SUCCESS, _FIRST_REWARD, _COVERAGE)
    ),
    "tv": SweepStudy(("tv",), ("tv",), (_TV_SHARE, _COVERAGE)),
    "sticky": SweepStudy(("sticky",), ("sticky",), (_SUCCESS, _COVERAGE)),
}


def run_sweep_study(
    name: str, options: StudyOptions, output_directory: Path, table_format: str
) -> Iterator[tuple[str, str]]:
    """Train the missing runs. For each report, save its figure, and yield its file stem and its table."""
    from antiexplore.launcher.sweep import Resources, run_sweep

    study = SWEEP_STUDIES[name]
    keys = "dataset", "seed", "steps", "prior", "device", "skip_statistical_tests"
    overrides = {key: getattr(options, key) for key in keys}
    for sweep in study.full_sweeps if options.full else study.laptop_sweeps:
        plan = run_sweep(override_grids(read_sweep(sweep), out=str(options.out), **overrides), Resources())
        plan.raise_failures()
        directories = plan.run_directories
        for report in study.reports:
            stem, selection = sweep + report.suffix, report.selection
            plot_runs(report.plot_kind, selection.load_runs(directories), output_directory / f"{stem}.png")
            yield (
                stem,
                score_table(directories, table_format, selection, "dataset", intervals=study.show_intervals),
            )


def run_study(name: str, options: StudyOptions, output_directory: Path) -> Path:
    """Run one of `MEASURING_STUDIES`, and return the path of its new JSON file. Earlier files are kept."""
    hardware = describe_device(choose_device(options.device))
    measurements = importlib.import_module(f"{__package__}.{name}").run_experiment(options)
    record = {"format": STUDY_FORMAT, "study": name, "hardware": hardware, **get_provenance(), **measurements}
    output_directory.mkdir(parents=True, exist_ok=True)
    stems = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    path = next(path for stem in stems if not (path := output_directory / f"{stem}.json").exists())
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(dump_json(json.loads(json.dumps(record, default=_round_array))) + "\n")
    return path


def render_study(name: str, path: Path, figure: Path, format: str = "markdown") -> str:
    """Plot the measurements stored in `path` to the file `figure`, and return their table."""
    record = json.loads(path.read_bytes())
    if record.get("format") not in range(1, STUDY_FORMAT + 1):
        raise UserError(f"{path} is not a study in format 1 to {STUDY_FORMAT}. Upgrade antiexplore.")
    module = importlib.import_module(f"{__package__}.{name}")
    module.plot_results(record, figure)
    cells, caption, *note = module.build_table(record)
    return render_table(cells, caption, format, *note)


def get_logging_steps(step_count: int, interval_count: int) -> list[int]:
    """Return evenly spaced steps from 1 to `step_count`."""
    return np.unique(np.linspace(1, step_count, interval_count + 1).astype(int)).tolist()


def format_mean_std(values: Sequence[float], digits: int) -> str:
    """Format the mean over seeds, with the sample standard deviation if there are several."""
    std = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{std}"


def format_mean_interval(values: Sequence[float], digits: int) -> str:
    """Format the mean over seeds, with a 95% bootstrap interval if there are several."""
    low, high = compute_bootstrap_interval([np.asarray(values)], compute_mean)
    interval = f" [{low:.{digits}f}, {high:.{digits}f}]" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{interval}"


def _round_array(array: np.ndarray) -> Any:
    """Convert an array to nested lists with four significant digits, which keeps result files small."""
    return np.vectorize(lambda value: float(f"{value:.4g}"))(array).tolist()
