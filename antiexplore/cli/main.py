"""The entry point of the `antiexplore` command."""

import argparse
from collections.abc import Sequence

from antiexplore import __version__
from antiexplore.cli import data, experiments, policies, results, sweep, train
from antiexplore.utils.errors import handle_user_errors

_COMMAND_ADDERS = (
    train.add_train_command,
    policies.add_selection_commands,
    train.add_check_command,
    sweep.add_command,
    results.add_table_command,
    results.add_plot_command,
    policies.add_evaluate_command,
    policies.add_export_command,
    results.add_pack_command,
    experiments.add_study_command,
    results.add_report_command,
    data.add_command,
    experiments.add_bench_command,
)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="antiexplore",
        description="Train, evaluate and compare offline reinforcement learning algorithms.",
        epilog="`antiexplore train --help` lists the algorithms.",
    )
    parser.add_argument(
        "--version",
        action="version",
        version=f"antiexplore {__version__}",
        help="Print the version and exit.",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for add_command in _COMMAND_ADDERS:
        add_command(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_user_errors():
        options = create_parser().parse_args(arguments)
        options.run(options)
