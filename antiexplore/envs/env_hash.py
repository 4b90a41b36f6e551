"""Identifies the version of an environment: its code, its registered arguments and its packages."""

import hashlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from packaging.utils import canonicalize_name

from antiexplore.envs.factory import EnvFactory, get_entry_point_package
from antiexplore.envs.registration import NAMESPACE, ORIGINAL_NAMESPACE
from antiexplore.utils.provenance import (
    find_user_module,
    find_user_modules,
    hash_syntax_trees,
    parse_without_docstrings,
)

# These two increment the version in an environment's id when its behavior changes.
_SELF_VERSIONED_PACKAGES = {"antiexplore", "gymnasium"}


@dataclass(frozen=True)
class EnvHash:
    """The parts of a run's identity that come from its environment, beyond the id.

    Attributes:
        hash: SHA-256 of the user's environment code and the registered arguments. None for this library's
            environments, and for an installed package's that are registered without arguments.
        files: The user's files that `hash` covers.
        packages: The version of each installed distribution that implements the environment, by name.
    """

    hash: str | None
    files: set[Path] = field(default_factory=set)
    packages: dict[str, str] = field(default_factory=dict)


def compute_env_hash(factory: EnvFactory) -> EnvHash:
    """Hash the environment that `factory` creates, without creating it."""
    spec = factory.spec
    if spec.namespace in (NAMESPACE, ORIGINAL_NAMESPACE):
        return EnvHash(None)
    wrappers = [(load_env_creator(item.entry_point), item.kwargs) for item in spec.additional_wrappers]
    creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    describer = _ObjectDescriber()
    description = describer.describe_value([creator, spec.kwargs, wrappers])
    needs_hash = describer.has_user_code or spec.kwargs or wrappers or isinstance(creator, partial)
    digest = hashlib.sha256(repr(description).encode()).hexdigest() if needs_hash else None
    packages = _get_package_versions(_find_implementing_modules(creator, describer.objects.values()))
    return EnvHash(digest, describer.files, packages)


def _find_implementing_modules(creator: Any, referenced_objects: Iterable[Any]) -> set[str]:
    """Return the modules that define `creator`, and the environments and wrappers that it builds on."""
    creator = creator.func if isinstance(creator, partial) else creator
    creator_module = getattr(creator, "__module__", None) or "__main__"
    candidates = list(referenced_objects)
    if find_user_module(creator_module):  # the user's module may import the environment that it wraps
        candidates += vars(sys.modules[creator_module]).values()
    env_packages = {"mujoco", *map(get_entry_point_package, gymnasium.registry.values())}
    modules = {creator_module}
    for candidate in candidates:
        if isinstance(candidate, type) and issubclass(candidate, gymnasium.Env):
            modules |= {base.__module__ for base in candidate.__mro__}
        elif isinstance(candidate, ModuleType) and candidate.__name__.partition(".")[0] in env_packages:
            modules.add(candidate.__name__)
    return modules


def _get_package_versions(modules: set[str]) -> dict[str, str]:
    """Return the versions of the installed distributions that provide `modules`, and of their MuJoCo."""
    packages = {module.partition(".")[0] for module in modules} - _SELF_VERSIONED_PACKAGES
    packages -= {"__main__", *sys.stdlib_module_names}
    # The user's own code is hashed instead, also if it is installed.
    names = {
        name for package in packages if not find_user_module(package) for name in _find_distributions(package)
    }
    if any(module.startswith("gymnasium.envs.mujoco") for module in modules) or any(
        re.match(r"mujoco(?![\w-])", requirement) and "extra" not in requirement
        for name in names
        for requirement in importlib.metadata.requires(name) or ()
    ):
        names.add("mujoco")  # its releases change the physics under an unchanged environment id
    return {canonicalize_name(name): importlib.metadata.version(name) for name in sorted(names)}


@cache
def _find_distributions(package: str) -> list[str]:
    """Return the names of the distributions that provide the top-level `package`."""
    # Most have the package's name, and looking that up avoids reading every installed distribution's files.
    if any(importlib.metadata.distributions(name=package)):
        return [package]
    return importlib.metadata.packages_distributions().get(package, [])


class _ObjectDescriber:
    """Converts objects to plain values that are equal in every process.

    Stored runs are found by a hash of these values, so their form must not change.
    """

    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.has_user_code = False
        self.objects: dict[int, Any] = {}  # those described so far, by id

    def describe_value(self, value: Any) -> Any:
        # A path, such as that of a robot model, stands for the file's contents.
        if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113
            self.files.add(Path(value))
            with Path(value).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if isinstance(value, str | bytes | int | float | None):
            return value
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, Mapping):
            return sorted(((str(key), self.describe_value(item)) for key, item in value.items()), key=repr)
        if isinstance(value, list | tuple | set | frozenset):
            items = list(map(self.describe_value, value))
            return items if isinstance(value, list | tuple) else sorted(items, key=repr)
        if id(value) in self.objects:
            return "seen"
        self.objects[id(value)] = value
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return self._hash_module(value.__name__)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.describe_value(value.co_consts)
        if isinstance(value, partial):
            return self.describe_value([value.func, value.args, value.keywords])
        if isinstance(value, property | staticmethod | classmethod):
            return self.describe_value(getattr(value, "fget", None) or value.__func__)  # type: ignore[union-attr]
        if isinstance(value, type | FunctionType):
            cells = getattr(value, "__closure__", None) or ()
            closure = self.describe_value([cell.cell_contents for cell in cells])
            is_in_script = value.__module__ == "__main__"
            code = (
                self._describe_script_object(value) if is_in_script else self._hash_module(value.__module__)
            )
            return value.__qualname__, code, closure
        if hasattr(value, "__dict__"):
            return self.describe_value([type(value), vars(value)])
        return re.sub(r" at 0x\w+", "", repr(value))

    def _hash_module(self, name: str) -> str | None:
        """Hash a user's module and the user's modules that it imports. Return None for any other module."""
        if not (root := find_user_module(name)):
            return None
        paths = find_user_modules([root]).values()
        self.files |= set(paths)
        self.has_user_code = True
        return repr(
            sorted(hash_syntax_trees([parse_without_docstrings(path.read_bytes())]) for path in paths)
        )

    def _describe_script_object(self, value: type | FunctionType) -> Any:
        """Describe only what `value` references: the rest of a script or notebook changes between runs."""
        self.has_user_code = True
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if name[:2] != "__" or callable(item)}
            return self.describe_value([value.__bases__, members])
        self.files |= set(filter(Path.is_file, [Path(value.__code__.co_filename)]))
        names = _list_referenced_names(value.__code__)
        used_globals = {name: value.__globals__[name] for name in names if name in value.__globals__}
        return self.describe_value([value.__code__, value.__defaults__, value.__kwdefaults__, used_globals])


def _list_referenced_names(code: CodeType) -> list[str]:
    nested_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in nested_code for name in _list_referenced_names(nested))]
