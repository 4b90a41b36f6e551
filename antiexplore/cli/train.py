"""The commands that run an algorithm file: `train` and `check`. They import torch only once they run."""

import argparse
import re
from pathlib import Path

from antiexplore import algorithms
from antiexplore.utils.errors import UserError


def add_train_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "train",
        help="Train an algorithm offline on a dataset, or online in an environment.",
        usage="%(prog)s ALGORITHM [--OPTION VALUE ...]",
        description="Train an algorithm. This is equivalent to running its file with Python.",
        epilog=_format_algorithm_list(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "algorithm", metavar="ALGORITHM", help="A name from the list below, or the path of your own .py file."
    )
    parser.add_argument(
        "flags",
        nargs=argparse.REMAINDER,
        metavar="--OPTION VALUE",
        help="The algorithm's options, which `antiexplore train ALGORITHM --help` lists.",
    )
    parser.set_defaults(run=_run_train)


def _format_algorithm_list() -> str:
    """List each algorithm with the first line of its docstring, without importing it and thereby torch."""
    lines = ["algorithms:"]
    for path in sorted(Path(algorithms.__file__).parent.glob("[!_]*.py")):
        with path.open(encoding="utf-8") as file:
            summary = file.readline().strip().strip('"')
        summary = re.sub(r" \([^()]*\d{4}[^()]*\)", "", summary)  # Drop the citation.
        lines.append(f"  {path.stem:<15} {summary}")
    return "\n".join(lines)


def _run_train(options: argparse.Namespace) -> None:
    from antiexplore.runs.registry import Algorithm
    from antiexplore.training.arguments import train_from_command_line

    train_from_command_line(Algorithm.load(options.algorithm).agent_class, options.flags)


def add_check_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "check",
        help="Verify that an algorithm file vectorizes, resumes, exports and compiles correctly.",
        description="Train an algorithm briefly on the CPU, and verify that a run is the same alone as in a "
        "population, that it resumes exactly, that its saved policy matches the agent, and that compiled "
        "updates equal eager ones.",
    )
    parser.add_argument("algorithm", help="Path of an algorithm file, or an algorithm name such as sac_rnd.")
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="Training options. See `antiexplore train ALGORITHM --help`."
    )
    parser.set_defaults(run=_run_checks)


def _run_checks(options: argparse.Namespace) -> None:
    from antiexplore.algorithm_checker import check_algorithm
    from antiexplore.runs.registry import Algorithm
    from antiexplore.training.arguments import parse_flags

    flags = parse_flags(Algorithm.load(options.algorithm).agent_class, options.flags)
    given_flags = {name: value for name, value in flags.items() if value}
    failure_count = 0
    for description, failure in check_algorithm(options.algorithm, **given_flags):
        print(f"FAILED  {description}: {failure}." if failure else f"ok      {description}.", flush=True)
        failure_count += bool(failure)
    if failure_count:
        raise UserError(f"{failure_count} of the checks failed. See the rules in docs/own-algorithm.md.")
