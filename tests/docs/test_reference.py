"""The generated reference, the docstrings and help texts behind it, and the documentation site."""

import argparse
import importlib
import inspect
import re
import runpy
import subprocess
import sys
from functools import cached_property

import pytest
from support import ROOT

from antiexplore.cli.main import create_parser

GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))


def list_public_definitions():
    """Return every public function and class, and every public member that such a class defines."""
    definitions = {}
    for module in GENERATOR["PUBLIC_MODULES"]:
        for name in GENERATOR["list_public_names"](module):
            value = getattr(importlib.import_module(module), name)
            if (inspect.isfunction(value) or inspect.isclass(value)) and "antiexplore" in value.__module__:
                definitions[name] = value
                for member_name, member in vars(value).items() if inspect.isclass(value) else ():
                    is_method = isinstance(member, classmethod | staticmethod) or inspect.isfunction(member)
                    is_property = isinstance(member, property | cached_property)
                    if not member_name.startswith("_") and (is_method or is_property):
                        definitions[f"{name}.{member_name}"] = getattr(value, member_name)
    return definitions


def list_actions(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            assert {choice.dest for choice in action._choices_actions} == action.choices.keys()
            yield from ((parser.prog, choice) for choice in action._choices_actions)
            for subparser in action.choices.values():
                yield from list_actions(subparser)
        elif action.dest != "help":
            yield parser.prog, action


def test_reference_pages_are_current():
    for path, text in GENERATOR["generate_pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `make reference`"


def test_every_public_definition_has_a_docstring():
    assert [name for name, value in list_public_definitions().items() if not inspect.getdoc(value)] == []


def test_public_docstrings_name_every_parameter():
    undocumented = []
    for name, value in list_public_definitions().items():
        function = vars(value).get("__init__") if inspect.isclass(value) else value
        if hasattr(function, "__code__") and function.__code__.co_filename != "<string>":  # not a dataclass
            # A subclass may leave the parameters that it passes on to the docstring of its base class.
            owners = [*value.__mro__, function] if inspect.isclass(value) else [value]
            words = set(re.findall(r"\w+", " ".join(inspect.getdoc(owner) or "" for owner in owners)))
            parameters = set(inspect.signature(function).parameters) - {"self"}
            undocumented += [f"{name}({parameter})" for parameter in sorted(parameters - words)]
    assert undocumented == []


def test_every_command_and_argument_has_a_help_sentence():
    assert [
        f"{command} {action.dest}"
        for command, action in list_actions(create_parser())
        if not re.fullmatch(r"[A-Z].*\.", action.help or "", re.DOTALL)
    ] == []


@pytest.mark.slow
def test_site_builds_without_warnings_and_indexes_the_manual_and_the_api(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    search_index = (tmp_path / "search" / "search_index.json").read_text().lower()
    for term in ("off-policy evaluation", "out-of-distribution", "hyperparameter", "dynamics model"):
        assert term in search_index
    assert "docs/api/#antiexplore.load_dataset" in search_index
