"""The commands that run predefined experiments: `study` for papers' results, and `bench` for speed."""

import argparse
from pathlib import Path

from antiexplore.cli.data import add_skip_tests_argument
from antiexplore.reporting.formats import FORMATS
from antiexplore.utils.errors import UserError, make_unknown_name_error

STUDY_NAMES = (
    "discrimination",
    "minimisation",
    "gradients",
    "conditioning",
    "exploration",
    "tv",
    "sticky",
    "surprise",
    "mnist",
    "precision",
    "selection",
    "ope",
    "counts",
)
SUITES = [
    *("updates", "baselines", "small", "shapes", "schemes", "online", "dqn", "sac", "ppo", "table"),
    *("start", "compile", "first", "fit", "job", "load", "evaluation", "sweep", "features"),
]
_TABLE_SUFFIXES = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}


def add_study_command(commands: argparse._SubParsersAction) -> None:
    """Add `study` to the main parser."""
    summary = "Replicate an experiment from a paper."
    parser = commands.add_parser("study", help=summary, description=summary)
    parser.add_argument("name", choices=STUDY_NAMES, help="The study to run.")
    parser.add_argument(
        "--size",
        choices=["laptop", "full"],
        default="laptop",
        help="Scale of the experiment. Default: laptop.",
    )
    parser.add_argument(
        "--dataset",
        default="",
        help="Dataset instead of the study's default. For mnist, IDX files' directory; for ope, a system.",
    )
    parser.add_argument("--seed", default="", help="Comma-separated random seeds. Default: the study's.")
    parser.add_argument("--steps", default="", help="Number of training steps. Default: the study's.")
    parser.add_argument(
        "--prior",
        default="",
        help="Comma-separated conditioning schemes of the RND prior, such as film_last or "
        "my_module:MyScheme. Default: the study's.",
    )
    bonuses = parser.add_argument_group("bonuses of discrimination, minimisation and gradients")
    bonuses.add_argument("--predictor", default="", help="As --prior, for the RND predictor.")
    bonuses.add_argument(
        "--algorithm",
        default="",
        help="Comma-separated names or files of algorithms with a method bonus(state, action). "
        "Default: sac_rnd with every prior.",
    )
    bonuses.add_argument(
        "--config_path",
        type=Path,
        metavar="FILE",
        help="YAML file of the algorithms' options. A list is a grid.",
    )
    bonuses.add_argument(
        "--runs",
        type=Path,
        nargs="+",
        default=[],
        help="Directories of finished runs whose bonuses to study. --seed and --dataset then select runs, "
        "and --algorithm, --prior and --predictor name the code of your own that they need.",
    )
    bonuses.add_argument("--label", default="", help="Comma-separated names of the bonuses, in their order.")
    parser.add_argument(
        "--device", default="auto", help="PyTorch device, such as cpu or cuda. Default: auto."
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs"),
        help="Directory of the runs. Results go to its subdirectory studies. Default: runs.",
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default="markdown",
        help="Table format. With latex, a study that is not a sweep also saves its figure as PDF. "
        "Default: markdown.",
    )
    add_skip_tests_argument(parser)
    parser.set_defaults(run=_run_study)


def _run_study(arguments: argparse.Namespace) -> None:
    from antiexplore.studies.base import (
        BONUS_STUDIES,
        SWEEP_STUDIES,
        StudyOptions,
        render_study,
        run_study,
        run_sweep_study,
    )
    from antiexplore.utils.io import atomic_write

    keys = "dataset", "seed", "steps", "prior", "device", "out", "skip_statistical_tests"
    bonus_keys = "algorithm", "predictor", "config_path", "runs", "label"
    flags = {key: getattr(arguments, key) for key in (*keys, *bonus_keys)}
    for key in filter(flags.get, () if arguments.name in BONUS_STUDIES else bonus_keys):
        raise UserError(f"--{key} applies only to the studies {', '.join(BONUS_STUDIES)}. Omit it.")
    options, output_directory = (
        StudyOptions(full=arguments.size == "full", **flags),
        arguments.out / "studies",
    )
    if arguments.name in SWEEP_STUDIES:
        tables = dict(run_sweep_study(arguments.name, options, output_directory, arguments.format))
    else:
        path = run_study(arguments.name, options, output_directory)
        tables = {path.stem: render_study(arguments.name, path, path.with_suffix(".png"), arguments.format)}
        if arguments.format == "latex":
            render_study(arguments.name, path, path.with_suffix(".pdf"))
    for stem, table in tables.items():
        print(f"{table}\n\nFigure: {output_directory / stem}.png")
        with atomic_write(output_directory / (stem + _TABLE_SUFFIXES[arguments.format])) as temporary_path:
            temporary_path.write_text(f"{table}\n", encoding="utf-8")


def add_bench_command(commands: argparse._SubParsersAction) -> None:
    """Add `bench` to the main parser."""
    summary = "Benchmark gradient updates and whole commands on this machine."
    parser = commands.add_parser("bench", help=summary, description=summary)
    parser.add_argument(
        "suites",
        nargs="*",
        default=SUITES[:1],
        help=f"Benchmark suites to run: {', '.join(SUITES)} (default: updates).",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="Run only the cases whose title contains TEXT."
    )
    for flag, description in {
        "--device": "Device to benchmark: auto, cpu, cuda or cuda:N",
        "--precision": "Precision of the hidden layers: auto, float32 or bfloat16",
        "--compile": "Whether to compile the updates: auto, true or false",
    }.items():
        parser.add_argument(flag, default="auto", help=f"{description} (default: auto).")
    parser.set_defaults(run=_run_benchmarks)


def _run_benchmarks(options: argparse.Namespace) -> None:
    for name in set(options.suites) - set(SUITES):
        raise make_unknown_name_error("suite", name, SUITES)
    # Imported here so that --help does not load torch.
    from antiexplore.benchmarks.report import BenchmarkRunner
    from antiexplore.config.parsing import parse_overrides
    from antiexplore.config.schema import RunConfig

    overrides = parse_overrides(RunConfig, {"precision": options.precision, "compile": options.compile})
    flags = {name: values[0] for name, values in overrides.items()}
    for line in BenchmarkRunner(options.only, options.device, **flags).report_suites(options.suites):
        print(line, flush=True)
