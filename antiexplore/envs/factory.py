"""`EnvFactory`, a picklable recipe for an environment, and `FlatEnv`, the interface that it creates."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, SupportsFloat

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from antiexplore.envs.legacy_physics import restore_legacy_mujoco
from antiexplore.policy.observation_spec import ObservationSpec, iterate_leaves
from antiexplore.utils.errors import UserError, format_exception_summary
from antiexplore.utils.frame_store import Image, is_image

DEFAULT_STEP_LIMIT = 1000  # for an environment that is registered without `max_episode_steps`
MAX_DISCRETE_ACTIONS = 1_000

# These terminate only at the goal, and have no success flag in `info`.
_TERMINATION_IS_SUCCESS = ("MountainCarContinuous-v0",)
# MiniGrid agents observe only the image, whose values are object, color and state indices.
_MINIGRID_KEYS, _MINIGRID_MAX_VALUE = {"direction", "image", "mission"}, 10
_FRAME_PRESERVING_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.StickyAction)


@dataclass(frozen=True)
class EnvFactory:
    """Creates identical instances of an environment in any process.

    Attributes:
        spec: The registered spec. Worker processes receive the spec itself, because their registry lacks
            the ids that the user's script registered.
        fidelity: Agreement with D4RL: "original", "faithful" or "approximate", or "own" for no such claim.
        reference: The returns that have normalized scores of 0 and 100, if known.
        overrides: Constructor arguments that replace those in `spec`.
        wrappers: Wrappers to apply on top of those in `spec`.
        physics: `LEGACY_MUJOCO`, or None for the physics of the installed MuJoCo.
    """

    spec: EnvSpec = field(hash=False, repr=False)
    fidelity: str
    reference: tuple[float, float] | None = None
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)
    wrappers: tuple[WrapperSpec, ...] = field(default=(), hash=False)
    physics: str | None = None

    @property
    def name(self) -> str:
        """The gymnasium id."""
        return self.spec.id

    @property
    def step_limit(self) -> int:
        """The number of environment steps after which an episode is truncated."""
        return self.spec.max_episode_steps or DEFAULT_STEP_LIMIT

    def with_step_limit(self, steps: int) -> Self:
        """Return a copy whose episodes are truncated after `steps` environment steps."""
        return replace(self, spec=replace(self.spec, max_episode_steps=steps))

    def make(self) -> "FlatEnv":
        """Create an instance of the environment, which the caller closes."""
        # Without a handler, MuJoCo prints its warnings and appends them to a file in the working directory.
        mujoco.set_mju_user_warning(lambda warning: None)
        spec = replace(self.spec, additional_wrappers=self.spec.additional_wrappers + self.wrappers)
        with warnings.catch_warnings(action="ignore"):
            try:
                env = gymnasium.make(
                    spec, max_episode_steps=self.step_limit, disable_env_checker=True, **self.overrides
                )
            except UserError:
                raise
            except Exception as error:
                raise UserError(
                    f"Cannot make {self.name} ({format_exception_summary(error)}).\n"
                    "Pass another --env, or --env none."
                ) from error
        if self.physics:
            restore_legacy_mujoco(env)
        return FlatEnv(env, self.name, self.step_limit)

    def normalize_return(self, episode_return: float) -> float | None:
        """Return the unclipped normalized score of `episode_return`, or None without reference returns."""
        if self.reference is None:
            return None
        low, high = self.reference
        return 100 * (float(episode_return) - low) / (high - low)

    def describe(self) -> dict[str, Any]:
        """Return the JSON-compatible description from which `restore_env_factory` rebuilds this factory."""
        return {
            "name": self.name,
            "fidelity": self.fidelity,
            "step_limit": self.step_limit,
            "reference": self.reference and list(self.reference),
            "kwargs": self.overrides,
            "wrappers": [{"name": wrapper.name, "kwargs": wrapper.kwargs} for wrapper in self.wrappers],
            # Omitted when unset, because the description is part of the identity of stored runs.
            **({"physics": self.physics} if self.physics else {}),
        }


class FlatEnv(gymnasium.Wrapper):
    """Presents observations and actions as vectors, and a goal task's success as `info["success"]`.

    An image is flattened to a uint8 vector. A discrete action is a number, or a vector of length 1.

    Attributes:
        name: The gymnasium id, for messages.
        step_limit: The number of environment steps after which an episode is truncated.
        choices: The discrete actions, or None if the actions are continuous.
        layout: The order in which the parts of an observation are flattened.
        image: The format of image observations, or None for vectors.
        action_low: The lower action bounds, [action_dim] float32.
        action_high: The upper action bounds, [action_dim] float32.
    """

    def __init__(self, env: gymnasium.Env, name: str, step_limit: int) -> None:
        super().__init__(env)
        self.name, self.step_limit = name, step_limit
        self.choices = get_discrete_actions(env.action_space, name)
        self._action_shape = env.action_space.shape or ()
        self.layout = get_observation_layout(env.observation_space, name)
        self.image = get_image_spec(env.observation_space, has_sliding_frame_stack(env))
        self.action_low, self.action_high = get_action_bounds(env.action_space, name)
        self.action_space = spaces.Box(self.action_low, self.action_high)
        if not self.layout.is_flat:
            self.observation_space = spaces.Box(-np.inf, np.inf, (self.layout.size,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._flatten_observation(observation), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        env_action = np.asarray(action).reshape(self._action_shape)
        observation, reward, terminated, truncated, info = self.env.step(
            env_action if self.choices is None else round(env_action.item())
        )
        if "is_success" in info:
            info = {"success": info["is_success"], **info}
        elif self.name in _TERMINATION_IS_SUCCESS:
            info = {"success": terminated, **info}
        return self._flatten_observation(observation), reward, terminated, truncated, info

    def _flatten_observation(self, observation: Any) -> np.ndarray:
        vector = self.layout.flatten(observation)
        # `astype` copies, which is needed because some environments reuse their observation buffer.
        return vector.astype(np.uint8 if self.image else vector.dtype)


def get_entry_point_package(spec: EnvSpec) -> str:
    """Return the top-level package that defines the environment of `spec`."""
    entry_point = spec.entry_point
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return re.split("[.:]", module)[0]


def get_action_bounds(space: spaces.Space, source_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest action, each [action_dim] float32. `source_name` is for messages."""
    if (choices := get_discrete_actions(space, source_name)) is not None:
        return choices[:1].astype(np.float32), choices[-1:].astype(np.float32)
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise UserError(f"{source_name} has the action space {space}. Use a Box of floats, or one Discrete.")
    return space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32)


def get_discrete_actions(space: spaces.Space, source_name: str) -> np.ndarray | None:
    """Return the actions of a Discrete space, or None for any other space."""
    if not isinstance(space, spaces.Discrete):
        return None
    if space.n > MAX_DISCRETE_ACTIONS:
        raise UserError(
            f"{source_name} has {space.n:,} discrete actions. Use at most {MAX_DISCRETE_ACTIONS:,}."
        )
    return np.arange(space.start, space.start + space.n)


def get_observation_layout(space: spaces.Space, source_name: str) -> ObservationSpec:
    """Return the flattening order of `space`, or raise a `UserError` if the networks cannot take it."""
    if _is_minigrid_space(space):
        return ObservationSpec(((("image",), space["image"].shape),))  # type: ignore[index]
    subspaces = [subspace for _, subspace in iterate_leaves(space)]
    for subspace in subspaces:
        if subspace.shape is None:
            raise UserError(f"{source_name} observes {type(subspace).__name__}. Encode it as numbers first.")
        if not is_image(subspace.shape, subspace.dtype):
            continue
        if len(subspaces) > 1:
            raise UserError(
                f"{source_name} observes an image and other values. Keep only the image, or drop it."
            )
        if subspace.dtype not in (np.uint8, np.bool_):
            raise UserError(f"{source_name} observes images of dtype {subspace.dtype}. Make them uint8.")
    return ObservationSpec.from_space(space)


def get_image_spec(space: spaces.Space, is_frame_stack: bool = False) -> Image | None:
    """Return the image format of a space that `get_observation_layout` accepts, or None for vectors."""
    if _is_minigrid_space(space):
        return Image(space["image"].shape, _MINIGRID_MAX_VALUE)  # type: ignore[index]
    _, subspace = next(iterate_leaves(space))
    if not is_image(subspace.shape, subspace.dtype):
        return None
    return Image(subspace.shape, int(subspace.high.max()), is_frame_stack)


def has_sliding_frame_stack(env: gymnasium.Env) -> bool:
    """Return whether each observation is the previous one shifted by one frame."""
    while isinstance(env, _FRAME_PRESERVING_WRAPPERS):
        env = env.env
    is_stack = isinstance(env, wrappers.FrameStackObservation) and env.padding_type == "reset"
    return is_stack and len(env.observation_space.shape or ()) > 2


def _is_minigrid_space(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and space.keys() == _MINIGRID_KEYS


class EnvError(UserError):
    """A failure inside an environment. Training saves a checkpoint before it stops with this error."""


@contextmanager
def wrap_env_errors(env_name: str) -> Iterator[None]:
    """Convert an exception from environment code, often the user's, to an `EnvError` with its location."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise EnvError(
            f"{env_name} failed in {Path(frame.filename).name}, line {frame.lineno}: "
            f"{format_exception_summary(error)}\nFix the environment, and run the same command again."
        ) from error
