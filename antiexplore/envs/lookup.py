"""Resolves an environment id, or a stored environment description, to an `EnvFactory`."""

import contextlib
import importlib
import io
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec, load_env_creator

from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.games import add_atari_preprocessing, configure_game_spec, register_games
from antiexplore.envs.legacy_physics import LEGACY_MUJOCO, has_changed_margins
from antiexplore.envs.ogbench_tasks import get_ogbench_env_id, get_ogbench_spec
from antiexplore.envs.original import create_original_env_factory
from antiexplore.envs.registration import ORIGINAL_NAMESPACE, get_fidelity
from antiexplore.envs.wrappers import Television, make_gymnasium_wrapper_spec, make_wrapper_spec
from antiexplore.utils.errors import UserError

# These wrappers do not change the task, but write files or open windows.
_MONITORING_WRAPPER_PREFIXES = ("Record", "Render", "Human")


def create_env_factory(env_id: str) -> EnvFactory:
    """Resolve an id that the user gave. `module:Env-v0` imports `module` first."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        _import_user_module(module)
    spec = _find_spec(env_id)
    return add_atari_preprocessing(EnvFactory(spec, get_fidelity(spec.id)))


def restore_env_factory(description: Mapping[str, Any]) -> EnvFactory:
    """Rebuild a factory from the result of `EnvFactory.describe`.

    The description comes from a file, so it can select registered code but never names a module to import.
    """
    reference = description["reference"] and tuple(description["reference"])
    namespace, _, name = description["name"].partition("/")
    if namespace == ORIGINAL_NAMESPACE:
        return create_original_env_factory(name, description["step_limit"], reference)
    registered_spec = _find_spec(description["name"])
    step_limit = description["step_limit"] or registered_spec.max_episode_steps
    spec = replace(registered_spec, max_episode_steps=step_limit)
    overrides = {key: value for key, value in description["kwargs"].items() if key != "render_mode"}
    skipped_names = (*_MONITORING_WRAPPER_PREFIXES, *(wrapper.name for wrapper in spec.additional_wrappers))
    wrappers = tuple(
        _restore_wrapper_spec(spec.id, **wrapper)
        for wrapper in description["wrappers"]
        if not wrapper["name"].startswith(skipped_names)
    )
    fidelity = get_fidelity(spec.id)
    if fidelity != "own" and (wrappers or spec != registered_spec or spec.kwargs | overrides != spec.kwargs):
        fidelity = "own"  # with other wrappers, limits or arguments it is no longer D4RL's task
    factory = EnvFactory(spec, fidelity, reference, overrides, wrappers)
    return _apply_physics(factory, description.get("physics"))


def register_robotics() -> None:
    """Import gymnasium-robotics, and suppress the version notice that it prints."""
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        import gymnasium_robotics  # noqa: F401


def _import_user_module(module: str) -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # a console script does not search the working directory
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:  # TypeError: the name is a relative path
        raise UserError(
            f"Cannot import {module!r} for --env: {error}. Run from the directory that contains it."
        ) from None


def _find_spec(env_id: str) -> EnvSpec:
    if ogbench_id := get_ogbench_env_id(env_id):
        return get_ogbench_spec(ogbench_id)
    register_games(env_id)
    if env_id not in gymnasium.registry:
        register_robotics()
    try:
        spec = gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        raise UserError(
            f"Unknown environment {env_id!r}: {error}\n"
            "Pass --env with a gymnasium id, module:Id-v0 for one of your own, a D4RL name, or none."
        ) from None
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)  # a worker process has a different __main__
        return replace(spec, entry_point=creator)
    return configure_game_spec(spec)


def _restore_wrapper_spec(env_id: str, name: str, kwargs: dict[str, Any] | None) -> WrapperSpec:
    if name == Television.__name__ and kwargs is not None:
        return make_wrapper_spec(Television, **kwargs)
    # A description does not hold the running statistics of a Normalize wrapper.
    if name not in gymnasium.wrappers.__all__ or name.startswith("Normalize") or kwargs is None:
        raise UserError(
            f"The data was recorded in {env_id} with the wrapper {name!r}, which cannot be restored.\n"
            "Register the wrapped environment and pass --env module:Id-v0, or pass --env none."
        )
    return make_gymnasium_wrapper_spec(name, **kwargs)


def _apply_physics(factory: EnvFactory, physics: str | None) -> EnvFactory:
    """Set `factory.physics`, unless the model behaves the same without it and so keeps its identity."""
    if physics is None:
        return factory
    if physics != LEGACY_MUJOCO:
        raise UserError(f"{factory.name} was recorded with unknown physics {physics!r}. Upgrade antiexplore.")
    with factory.make() as env:
        is_affected = has_changed_margins(env)
    return replace(factory, physics=physics) if is_affected else factory
