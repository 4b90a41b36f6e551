"""Valid systems with features that a loader could mistake for faults in the data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class System(NamedTuple):
    reset: Callable  # rng -> state
    step: Callable  # state, action, rng -> state
    policy: Callable = lambda state, rng: rng.uniform(-1, 1)
    reward: Callable = lambda state, action: -abs(state[0])
    observed: slice = np.s_[:]


_ROTATION = 0.99 * np.array([[np.cos(1.3), np.sin(1.3)], [-np.sin(1.3), np.cos(1.3)]])

SYSTEMS = {
    "linear": System(lambda rng: rng.normal(size=2), lambda s, a, rng: 0.9 * s + [0.1 * s[1], 0.2 * a]),
    "steady": System(
        lambda rng: rng.normal([1013, 20], 0.1),
        lambda s, a, rng: 0.9 * s + [101.3, 2] + 0.01 * a,
        reward=lambda s, a: 500 + 0.001 * s[0],
    ),
    "constant": System(lambda rng: np.ones(2), lambda s, a, rng: s),
    "settling at zero": System(
        lambda rng: np.float64(rng.integers(1, 5, 2)),
        lambda s, a, rng: np.maximum(s - 1, 0),
        lambda s, rng: s.any() * rng.random(),
    ),
    "idle at zero": System(
        lambda rng: np.zeros(1),
        lambda s, a, rng: s - a + (rng.random() < 0.2) * rng.random(),
        lambda s, rng: s[0],
    ),
    "noise": System(lambda rng: rng.normal(size=3), lambda s, a, rng: rng.normal(size=3)),
    "lag columns": System(
        lambda rng: rng.normal(size=10),
        lambda s, a, rng: np.r_[rng.normal(size=2), s[:-2]],
        observed=[0, 1, 8, 9],
    ),
    "dead time": System(lambda rng: np.zeros(2), lambda s, a, rng: np.r_[0.9 * s[0] + s[1], a], observed=[0]),
    "machine replacement": System(
        lambda rng: np.zeros(2),
        lambda s, a, rng: 0 * s if a else s + np.r_[1, rng.gamma(4, 0.25)],
        lambda s, rng: int(rng.random() < s[1] / 100),
    ),
    "daily counters": System(
        lambda rng: np.r_[0, 0, 20.0],
        lambda s, a, rng: np.r_[(s[0] + 1) % 24, (s[0] < 23) * (s[1] + 1 + a / 2), 0.9 * s[2] + 2 + 0.3 * a],
    ),
    "weekly deliveries": System(
        lambda rng: np.r_[50, 50, 0.0],
        lambda s, a, rng: np.r_[
            s[:2] - rng.gamma(9, 0.5, 2) + (s[2] == 6) * (0.8 * (60 - s[:2]) + 5 * a), (s[2] + 1) % 7
        ],
    ),
    "respawning goal": System(
        lambda rng: rng.uniform(-1, 1, 2),
        lambda s, a, rng: (
            rng.uniform(-1, 1, 2) if s @ s < 0.01 else s - np.clip(s / 4, -0.05, 0.05) + a / 100
        ),
    ),
    "bouncing ball": System(
        lambda rng: np.r_[rng.uniform(1, 2), 0],
        lambda s, a, rng: (
            np.r_[height, s[1] - 0.49 + a / 20]
            if (height := s[0] + s[1] / 20) > 0
            else -np.r_[height, 0.95 * s[1]]
        ),
    ),
    "momentum trader": System(
        lambda rng: np.r_[100, 100.0],
        lambda s, a, rng: np.r_[s[0] + rng.normal(), s[0]],
        lambda s, rng: 0.3 * (s[0] - s[1]) + 0.05 * rng.normal(),
        observed=[0],
    ),
    "oscillator": System(
        lambda rng: rng.normal(size=2), lambda s, a, rng: _ROTATION @ s + [0, a / 5], observed=[0]
    ),
    "chain": System(
        lambda rng: np.zeros(1),
        lambda s, a, rng: np.clip(s + a - 1, 0, 5),
        lambda s, rng: int(rng.integers(3)),
        lambda s, a: float(s[0] == 5),
    ),
}


def simulate_system(name, lengths, terminated=None, seed=0):
    """Return episodes of `lengths` steps in D4RL's layout. They time out unless `terminated` is set."""
    system, rng, rows = SYSTEMS[name], np.random.default_rng(seed), []
    for length, is_terminated in zip(lengths, terminated or [False] * len(lengths), strict=True):
        state = system.reset(rng)
        for index in range(length):
            action, is_last = system.policy(state, rng), index == length - 1
            next_state = system.step(state, action, rng)
            flags = is_last and is_terminated, is_last and not is_terminated
            observations = state[system.observed], next_state[system.observed]
            rows.append((*observations, action, system.reward(state, action), *flags))
            state = next_state
    keys = "observations", "next_observations", "actions", "rewards", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
