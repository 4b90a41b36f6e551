"""The command line of an algorithm file, generated from its config dataclass."""

import argparse
import inspect
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from pyrallis.wrappers.docstring import get_attribute_docstring

from antiexplore.agents.base import Agent
from antiexplore.config.parsing import ImportableChoices
from antiexplore.config.schema import ConfigField, Group, OneOf, OnlineDefault, get_config_fields
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError, handle_user_errors, make_unknown_name_error

_EPILOG = (
    "An option takes its value from the first of these that sets it: the flag, the --config_path file, the "
    "dataset's preset, the default. A comma-separated list, as in --seed 0,1,2, trains one run for each "
    "combination of values."
)


def train_from_command_line(agent_class: type[Agent], arguments: Sequence[str] | None = None) -> None:
    """Parse the command line, train the runs that it describes, and print their score table.

    An algorithm file calls this from its `main`. Each field of the agent's config class becomes a flag, and
    the field's comment becomes its help text.

    Args:
        agent_class: The algorithm's agent.
        arguments: The flags to parse. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With a short message after a user error, or if no run has a result.
    """
    with handle_user_errors():
        flags = parse_flags(agent_class, sys.argv[1:] if arguments is None else arguments)
        # Imported after parsing, so that --help and invalid flags respond sooner.
        from antiexplore.reporting.tables import score_table
        from antiexplore.training.train import check_any_result, train

        directories = train(agent_class, **flags)
        print(score_table(directories))
        if len(directories) == 1:
            print(f"\nRun directory: {directories[0]}")
        else:
            print(f"\nRun directories: {len(directories)} in {directories[0].parent}")
        check_any_result(directories)


def parse_flags(agent_class: type[Agent], arguments: Sequence[str]) -> dict[str, str]:
    """Return each flag's value as text, or None if it is absent.

    pyrallis's parser is not used, because it reads values as YAML, which alters `no` and `1.10`.
    """
    parser = create_parser(agent_class, with_help=not {"-h", "--help"}.isdisjoint(arguments))
    flags, unknown = parser.parse_known_args(_attach_negative_values(arguments))
    if unknown and re.match(r"--?[^-.\d]", unknown[0]):
        raise make_unknown_name_error("flag", unknown[0].split("=")[0], [f"--{name}" for name in vars(flags)])
    if unknown:
        raise UserError(
            f"{unknown[0]!r} does not follow a flag. Write a list with commas and no spaces: --seed 0,1,2."
        )
    return vars(flags)


def _attach_negative_values(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--flag -1,1` as `--flag=-1,1`. argparse would take a value like -1,1 or -1e3 for a flag."""
    result: list[str] = []
    for argument in arguments:
        if result and re.fullmatch(r"--\w+", result[-1]) and re.match(r"-\.?\d", argument):
            result[-1] += f"={argument}"
        else:
            result.append(argument)
    return result


class _ArgumentParser(argparse.ArgumentParser):
    """Raises UserError instead of printing the usage."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def create_parser(agent_class: type[Agent], with_help: bool = True) -> argparse.ArgumentParser:
    """Create one flag per config field. Help texts are optional, since they require parsing source files."""
    algorithm = Algorithm(agent_class)
    parser = _ArgumentParser(
        usage="antiexplore train ALGORITHM [--OPTION VALUE ...]\n       python FILE.py [--OPTION VALUE ...]",
        description=inspect.getdoc(inspect.getmodule(agent_class)),
        epilog=textwrap.fill(_EPILOG, 100),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,  # argparse would list it before the method's options
    )
    sections = {group: parser.add_argument_group(group.value) for group in Group}
    for name, field in get_config_fields(algorithm.config_class).items():
        is_switch = field.type is bool
        sections[field.group].add_argument(
            f"--{name}",
            nargs="?" if is_switch else None,
            const="true" if is_switch else None,
            metavar="X",
            help=_format_field_help(algorithm, field) if with_help else None,
        )
    general = parser.add_argument_group("general")
    general.add_argument("--config_path", metavar="FILE", help="YAML file that sets any of these options.")
    general.add_argument("-h", "--help", action="help", help="Show this help and exit.")
    return parser


def _format_field_help(algorithm: Algorithm, field: ConfigField) -> str:
    """Return the field's comment with its choices and default, or hide a field that no mode uses."""
    config_class, modes = algorithm.config_class, algorithm.modes
    if not any(map(field.is_used_in_mode, modes)):
        return argparse.SUPPRESS
    # A subclass that repeats a field without a comment, to change its default, inherits the comment.
    owners = [base for base in config_class.__mro__ if field.name in inspect.get_annotations(base)]
    comments = (get_attribute_docstring(owner, field.name) for owner in owners)
    text = next(filter(None, (comment.comment_inline or comment.comment_above for comment in comments)), "")
    if one_of := field.get_marker(OneOf):
        own_class = ["my_module:MyScheme"] if isinstance(one_of.choices, ImportableChoices) else []
        text += f" [{', '.join(map(str, [*one_of.choices, *own_class]))}]"
    default = repr(getattr(config_class, field.name))
    if "online" in modes and (online_default := field.get_marker(OnlineDefault)):
        default += f", online {online_default.value!r}"
    return f"{text} (default: {default})".replace("%", "%%")
