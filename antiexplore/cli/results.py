"""The commands that present and archive results: `table`, `plot`, `report` and `pack`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from antiexplore.config.parsing import make_field_parser
from antiexplore.reporting.formats import FORMATS, MEASURES, format_count
from antiexplore.utils.errors import UserError, make_unknown_name_error

if TYPE_CHECKING:
    from antiexplore.reporting.filters import Selection

_PLOT_DESCRIPTIONS = {
    "curves": "score against steps",
    "time": "score against wall-clock time",
    "beta": "final score against beta",
    "scores": "final score of each method and seed",
    "profile": "performance profile",
    "tuning": "expected best score against the number of configurations tried",
    "coverage": "state-visitation maps of online runs",
}
_TABLE_OPTIONS = (
    *("methods", "columns", "published", "intervals", "quote", "caption", "label"),
    *("improvement", "tuning", "per_seed"),
)
_DEFAULT_RUNS = [Path("runs")]


class _StoreOnce(argparse.Action):
    """Stores a single value. A second, different value is an error instead of replacing the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: Any,
        flag: str | None = None,
    ) -> None:
        first_value = vars(namespace).setdefault(f"_first_{self.dest}", value)
        if first_value != value:
            parser.error(f"{flag} takes one value, but was given both {first_value} and {value}")
        setattr(namespace, self.dest, value)


def add_table_command(commands: argparse._SubParsersAction) -> None:
    """Register `antiexplore table`."""
    parser = commands.add_parser("table", help="Print a table of the scores of runs.")
    _add_selection_arguments(parser)
    parser.add_argument(
        "--format",
        action=_StoreOnce,
        choices=FORMATS,
        default="markdown",
        help="Output format (default: markdown).",
    )
    parser.add_argument(
        "--columns",
        action=_StoreOnce,
        help="What the table's columns are: algorithm, method, dataset, or the name of a hyperparameter "
        "(default: a layout without mostly blank columns).",
    )
    parser.add_argument(
        "--no-runs",
        action="store_true",
        help="Show only quoted scores. --dataset then also takes a family, such as locomotion.",
    )
    parser.add_argument(
        "--caption", action=_StoreOnce, metavar="TEXT", help="Caption. The default one moves to the note."
    )
    parser.add_argument("--label", action=_StoreOnce, metavar="KEY", help="LaTeX label, such as tab:scores.")
    parser.add_argument(
        "--intervals",
        action="store_true",
        help="Show 95%% bootstrap intervals instead of standard deviations.",
    )
    other_tables = parser.add_mutually_exclusive_group()
    other_tables.add_argument(
        "--improvement",
        action=_StoreOnce,
        metavar="ALGORITHM",
        help="Tabulate the probability of improvement of ALGORITHM over each other method.",
    )
    other_tables.add_argument(
        "--tuning",
        action="store_true",
        help="Tabulate the expected best score against the number of hyperparameter configurations tried.",
    )
    other_tables.add_argument(
        "--per-seed", action="store_true", help="Print one row per run, with unrounded values."
    )
    parser.set_defaults(run=_run_table)


def add_plot_command(commands: argparse._SubParsersAction) -> None:
    """Register `antiexplore plot`."""
    parser = commands.add_parser("plot", help="Plot learning curves or final scores of runs.")
    _add_selection_arguments(parser)
    kinds = "; ".join(f"{kind}: {description}" for kind, description in _PLOT_DESCRIPTIONS.items())
    parser.add_argument(
        "--kind",
        action=_StoreOnce,
        choices=_PLOT_DESCRIPTIONS,
        default="curves",
        help=f"Type of plot (default: curves). {kinds}.",
    )
    parser.add_argument(
        "--metric",
        action=_StoreOnce,
        default="",
        metavar="COLUMN",
        help="Plot this column of metrics.csv instead of the score, with --kind curves or time.",
    )
    parser.add_argument(
        "--out",
        action=_StoreOnce,
        type=Path,
        help="Output .png, .pdf or .svg file (default: KIND.png or COLUMN.png).",
    )
    parser.add_argument(
        "--width",
        action=_StoreOnce,
        type=float,
        metavar="INCHES",
        help="Width of the figure, at which its text is 8 points (default: 3.25 for one panel, else 6.75).",
    )
    parser.set_defaults(run=_run_plot)


def add_report_command(commands: argparse._SubParsersAction) -> None:
    """Register `antiexplore report`."""
    parser = commands.add_parser("report", help="Build a page of tables and figures from a report.yaml.")
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default=Path("results"),
        help="Directory that holds report.yaml and the runs that it names (default: results).",
    )
    parser.add_argument(
        "--out",
        action=_StoreOnce,
        type=Path,
        help="Output directory for README.md and figures/ (default: the input directory).",
    )
    parser.set_defaults(run=_run_report)


def add_pack_command(commands: argparse._SubParsersAction) -> None:
    """Register `antiexplore pack`."""
    parser = commands.add_parser(
        "pack", help="Add the metadata, metrics and OPE estimates of runs to a ZIP archive."
    )
    _add_runs_argument(parser)
    parser.add_argument(
        "--out",
        action=_StoreOnce,
        type=Path,
        default=Path("runs.zip"),
        help="Archive to create or extend (default: runs.zip).",
    )
    parser.set_defaults(run=_run_pack)


def _add_runs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        default=_DEFAULT_RUNS,
        help="Directories of runs, archives from `pack`, or outputs of `evaluate --json` (default: runs).",
    )


def _add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    def parse_seeds(text: str) -> list[int]:
        return list(map(make_field_parser("seed"), text.split(",")))

    _add_runs_argument(parser)
    parser.add_argument(
        "--sweep",
        action=_StoreOnce,
        default="",
        help="Report only the runs of this sweep (a name or a file). Untrained ones count as missing.",
    )
    parser.add_argument(
        "--dataset",
        action="append",
        default=[],
        metavar="'NAME [as LABEL]'",
        help="Report only this dataset, optionally under another name. Repeat it to list several in order.",
    )
    parser.add_argument(
        "--method",
        action="append",
        dest="methods",
        default=[],
        metavar="'NAME [as LABEL]'",
        help="Report only this method, such as 'sac_rnd prior=gated as Gated' or 'edac (quoted)'. "
        "Repeat it to list several in order.",
    )
    parser.add_argument(
        "--published", action="store_true", help="Quote published scores on the same datasets."
    )
    parser.add_argument(
        "--quote",
        action=_StoreOnce,
        type=Path,
        metavar="FILE.csv",
        help="Quote the scores in a CSV file with the columns algorithm, dataset and mean.",
    )
    parser.add_argument(
        "--measure",
        action=_StoreOnce,
        choices=MEASURES,
        default="",
        help="Report this quantity instead of the score, and use it for --best and --pick.",
    )
    parser.add_argument(
        "--best", action="store_true", help="Report each run's best evaluation instead of its last."
    )
    parser.add_argument(
        "--pick",
        action="append",
        default=[],
        metavar="HYPERPARAMETER",
        help="Report only the best value of a swept hyperparameter. Repeat it to select several jointly.",
    )
    parser.add_argument(
        "--held-out",
        action="append",
        type=parse_seeds,
        default=[],
        metavar="SEEDS",
        help="Comma-separated seeds to exclude from --pick's selection and to report.",
    )


def _make_selection(options: argparse.Namespace) -> "Selection":
    from antiexplore.reporting.filters import Selection

    held_out = sorted({seed for seeds in options.held_out for seed in seeds})
    pick = options.pick or ""
    return Selection(options.sweep, options.best, pick, tuple(held_out), options.measure, options.dataset)


def _run_table(options: argparse.Namespace) -> None:
    from antiexplore.reporting.tables import format_table

    table_options = {name: value for name in _TABLE_OPTIONS if (value := getattr(options, name))}
    if options.no_runs and options.runs is not _DEFAULT_RUNS:
        raise UserError(f"--no-runs would ignore {options.runs[0]}. Omit one of them.")
    is_quoting = options.published or options.quote
    has_no_runs = options.no_runs or (
        is_quoting and options.runs is _DEFAULT_RUNS and not options.runs[0].exists()
    )
    paths = None if has_no_runs else options.runs
    print(format_table(paths, options.format, _make_selection(options), **table_options))


def _run_plot(options: argparse.Namespace) -> None:
    from antiexplore.reporting.plots import plot_runs

    path = options.out or Path(f"{Path(options.metric).name or options.kind}.png")
    plot_options = {
        name: getattr(options, name) for name in ("metric", "methods", "published", "quote", "width")
    }
    plot_runs(options.kind, _make_selection(options).load_runs(options.runs), path, **plot_options)
    print(path)


def _run_report(options: argparse.Namespace) -> None:
    from antiexplore.reporting.report import write_report

    print(write_report(options.directory, options.out or options.directory, _render_study))


def _render_study(name: str, results_path: Path, figure_path: Path) -> str:
    # The studies import torch, so only a report with a `study` entry loads them.
    from antiexplore.studies.base import MEASURING_STUDIES, render_study

    if name not in MEASURING_STUDIES:
        raise make_unknown_name_error("study", name, MEASURING_STUDIES)
    return render_study(name, results_path, figure_path)


def _run_pack(options: argparse.Namespace) -> None:
    from antiexplore.storage.discovery import add_to_archive

    run_count = add_to_archive(options.out, options.runs)
    print(f"{options.out} holds {format_count(run_count, 'run')}.")
