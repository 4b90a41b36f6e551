"""An adapter from the d4rl package's original environments to the gymnasium interface."""

import contextlib
import importlib.util
import io
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.registration import GOAL_RADIUS, ORIGINAL_NAMESPACE
from antiexplore.utils.errors import UserError, format_exception_summary

_INSTALL_HINT = "Install it as docs/simulators.md describes, or omit --simulator d4rl."


def create_original_env_factory(
    name: str, step_limit: int, reference: tuple[float, float] | None
) -> EnvFactory:
    """Return a factory for the d4rl package's environment of the dataset `name`."""
    if importlib.util.find_spec("d4rl") is None:
        raise UserError(f"The d4rl package is not installed. {_INSTALL_HINT}")
    spec = EnvSpec(f"{ORIGINAL_NAMESPACE}/{name}", f"{__name__}:Original", kwargs={"name": name})
    return EnvFactory(spec, "original", reference).with_step_limit(step_limit)


class Original(gymnasium.Env):
    """The d4rl package's environment `name`, with seeded resets and `info["success"]`."""

    def __init__(self, name: str) -> None:
        self._family = name.partition("-")[0]
        self._env = _make_d4rl_env(name)
        # Some tasks are inside a proxy that does not forward `seed`.
        self._task = getattr(self._env, "wrapped_env", self._env)
        self.observation_space = spaces.Box(-np.inf, np.inf, self._env.observation_space.shape, np.float64)
        self.action_space = spaces.Box(-1, 1, self._env.action_space.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._task.seed(int(self.np_random.integers(2**31)))
        # AntMaze samples its goal from NumPy's global generator, and prints it.
        global_state = np.random.get_state()
        np.random.seed(self.np_random.integers(2**31))
        with contextlib.redirect_stdout(io.StringIO()):
            if self._family == "antmaze" and seed is not None:
                self._task.set_target()
            observation = self._env.reset()
        np.random.set_state(global_state)
        return observation, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, done, info = self._env.step(action)
        if "goal_achieved" in info:
            info["success"] = info["goal_achieved"]
        elif self._family == "antmaze":
            info["success"] = done
        elif self._family == "maze2d":
            info["success"] = bool(np.linalg.norm(observation[:2] - self._task.get_target()) <= GOAL_RADIUS)
        return observation, float(reward), done, False, info


def _make_d4rl_env(name: str) -> Any:
    output = io.StringIO()  # on import, d4rl lists each family of tasks whose dependencies are missing
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            import d4rl  # noqa: F401
            import gym
            import mjrl  # noqa: F401  (without it, d4rl silently registers no task after AntMaze)

            return gym.make(name).unwrapped
    except Exception as error:  # mujoco-py raises plain Exceptions
        raise UserError(
            f"The d4rl package cannot make {name} ({format_exception_summary(error)}).\n{_INSTALL_HINT}"
        ) from error
