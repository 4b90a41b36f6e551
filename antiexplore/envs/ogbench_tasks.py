"""OGBench's single-task environments with state observations, made reproducible by their reset seed."""

import re
import warnings
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec

from antiexplore.envs.wrappers import GlobalRngScope, make_wrapper_spec
from antiexplore.utils.errors import import_extra, make_unknown_name_error

# A dataset name is its environment's id with the dataset type, such as "play", in the middle.
OGBENCH_NAME_PATTERN = re.compile(
    r"(?P<env>scene|(?:pointmaze|antmaze|humanoidmaze|antsoccer|cube|puzzle)-\w+)"
    r"(?:-(?P<dataset_type>\w+))?-singletask(?P<task>-task\d+)?-v0"
)


def get_ogbench_env_id(name: str) -> str | None:
    """Return the environment id for an OGBench single-task environment or dataset name, or else None."""
    match = OGBENCH_NAME_PATTERN.fullmatch(name)
    return f"{match['env']}-singletask{match['task'] or ''}-v0" if match else None


def get_ogbench_spec(env_id: str) -> EnvSpec:
    """Return OGBench's spec for `env_id`, with the `Repeatable` wrapper."""
    with warnings.catch_warnings(action="ignore"):
        import_extra("ogbench", "ogbench")  # registers its environments
    if env_id not in gymnasium.registry:
        known_ids = filter(OGBENCH_NAME_PATTERN.fullmatch, gymnasium.registry)
        raise make_unknown_name_error("OGBench task", env_id, known_ids)
    return replace(gymnasium.spec(env_id), additional_wrappers=(make_wrapper_spec(Repeatable),))


class Repeatable(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Seeds NumPy's global generator, from which OGBench's mazes sample start positions and teleports."""

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self._rng_scope = GlobalRngScope()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._rng_scope = GlobalRngScope(seed)
            self.env.action_space.seed(seed)  # a reset takes a few random actions
        with self._rng_scope:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        with self._rng_scope:
            return self.env.step(action)
