"""A small process-control task whose observations and actions are in physical units."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

TARGET_TEMPERATURE, TARGET_VOLUME = 330.0, 1.0  # K, m³
INLET_TEMPERATURE, HEAT_CAPACITY = 288.0, 4.2e6  # K, J/(m³ K)
STEP_SECONDS = 20.0


class HeatedTank(gymnasium.Env):
    """Cold water flows into a heated tank, and a randomly varying demand drains it.

    The observation is the temperature in K, the pressure at the bottom in Pa and the demand in m³/s. The
    action is the heater power in W and the inflow in m³/s. The reward is the negative weighted sum of the
    absolute temperature and volume errors.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.action_space = spaces.Box(np.zeros(2, np.float32), np.array([5e5, 4e-3], np.float32))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._temperature, self._volume, self._demand = self.np_random.uniform(
            [315, 0.6, 5e-4], [345, 1.4, 2e-3]
        )
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        power, inflow = map(float, action)
        heating_rate = power / HEAT_CAPACITY - inflow * (self._temperature - INLET_TEMPERATURE)
        self._temperature += STEP_SECONDS * heating_rate / self._volume
        self._volume = np.clip(self._volume + STEP_SECONDS * (inflow - self._demand), 0.2, 2)
        self._demand = np.clip(self._demand + self.np_random.normal(0, 1e-4), 5e-4, 2e-3)
        cost = abs(self._temperature - TARGET_TEMPERATURE) + 40 * abs(self._volume - TARGET_VOLUME)
        return self._get_observation(), -float(cost), False, False, {}

    def _get_observation(self) -> np.ndarray:
        return np.array([self._temperature, 101_325 + 9_810 * self._volume, self._demand])
