"""Optional wrappers for online runs: action repeat, sticky actions and a noisy TV."""

from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import WrapperSpec

from antiexplore.envs.factory import EnvFactory, get_action_bounds, get_image_spec, get_observation_layout
from antiexplore.utils.errors import UserError

TV_CHANNELS = 4
TV_RADIUS = 1.0  # around the episode's start position, in the first two observation dimensions


def add_online_wrappers(
    factory: EnvFactory, action_repeat: int, sticky_actions: float, tv: str
) -> EnvFactory:
    """Return `factory` with the wrappers that an online run's options ask for.

    Args:
        factory: The environment to wrap.
        action_repeat: Environment steps per agent step. The step limit still counts environment steps.
        sticky_actions: The probability that an agent step repeats the previous action.
        tv: "none", "noisy", or any other value for a TV that always shows zeros.
    """
    wrappers = []
    if action_repeat > 1:
        wrappers.append(make_gymnasium_wrapper_spec("RepeatAction", num_repeats=action_repeat))
    if sticky_actions:
        wrappers.append(make_gymnasium_wrapper_spec("StickyAction", repeat_action_probability=sticky_actions))
    if tv != "none":
        wrappers.append(make_wrapper_spec(Television, noisy=tv == "noisy"))
    if not wrappers:
        return factory
    return replace(factory, fidelity="own", wrappers=(*factory.wrappers, *wrappers))


def make_gymnasium_wrapper_spec(name: str, /, **kwargs: Any) -> WrapperSpec:
    """Return the spec of `gymnasium.wrappers.<name>`."""
    return WrapperSpec(name, f"gymnasium.wrappers:{name}", kwargs)


def make_wrapper_spec(wrapper_class: type[gymnasium.Wrapper], /, **kwargs: Any) -> WrapperSpec:
    """Return the spec of one of this library's wrappers."""
    name = wrapper_class.__name__
    return WrapperSpec(name, f"{wrapper_class.__module__}:{name}", kwargs)


class Television(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """A noisy-TV distractor: one extra action dimension and four extra observation dimensions.

    The agent is at the TV (`info["at_tv"]`) while it is within `TV_RADIUS` of its start position and the
    extra action is positive. The extra observations are then Gaussian noise if `noisy`, and otherwise zero.
    """

    def __init__(self, env: gymnasium.Env, noisy: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, noisy=noisy)
        gymnasium.Wrapper.__init__(self, env)
        self._is_noisy = noisy
        env_low, env_high = get_action_bounds(env.action_space, str(env.unwrapped))
        self._layout = get_observation_layout(env.observation_space, str(env.unwrapped))
        if isinstance(env.action_space, spaces.Discrete) or get_image_spec(env.observation_space):
            raise UserError(
                "--tv needs vector observations and continuous actions. Try antiexplore/PixelMaze_TV-v0."
            )
        low, high = np.append(env_low, -1), np.append(env_high, 1)
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        self.observation_space = spaces.Box(-np.inf, np.inf, (self._layout.size + TV_CHANNELS,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        state = self._layout.flatten(observation)
        self._start_position = state[:2].copy()
        return np.append(state, np.zeros(TV_CHANNELS)), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        env_action = action[:-1].reshape(self.env.action_space.shape or ())
        observation, reward, terminated, truncated, info = self.env.step(env_action)
        state = self._layout.flatten(observation)
        is_at_tv = bool(action[-1] > 0 and np.linalg.norm(state[:2] - self._start_position) < TV_RADIUS)
        # Sampled at every step, so that the noisy and the silent TV consume the same random numbers.
        noise = self.np_random.standard_normal(TV_CHANNELS) * (is_at_tv and self._is_noisy)
        return np.append(state, noise), reward, terminated, truncated, info | {"at_tv": is_at_tv}


class GlobalRngScope:
    """A seeded replacement for NumPy's global generator, which is in effect inside `with` blocks.

    Successive blocks continue one random stream. The caller's generator is restored after each block.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._bit_generator = np.random.MT19937(seed)

    def __enter__(self) -> None:
        self._swap_generators()

    def __exit__(self, *_: object) -> None:
        self._swap_generators()

    def _swap_generators(self) -> None:
        random: Any = np.random  # its type stubs lack these two functions
        previous = random.get_bit_generator()
        random.set_bit_generator(self._bit_generator)
        self._bit_generator = previous
