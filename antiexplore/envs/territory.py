"""The grid on which an online run's state coverage is measured."""

from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium import spaces

CELLS_PER_SIDE = 20  # of the default grid over the observation bounds


@dataclass(frozen=True)
class Territory:
    """A grid over a rectangle in the first two observation dimensions.

    Set it as an environment's `territory` attribute to have online runs report coverage.

    Attributes:
        low: The lower corner of the rectangle, [2].
        high: The upper corner of the rectangle, [2].
        free: Whether each cell is reachable, [x_cells, y_cells] bool. Other cells are walls.
    """

    low: np.ndarray
    high: np.ndarray
    free: np.ndarray

    def count_visits(self, states: np.ndarray) -> np.ndarray:
        """Count the states in each cell. A state outside the rectangle counts for the nearest cell.

        Args:
            states: Observations, [count, state_dim].

        Returns:
            Visit counts, [x_cells, y_cells] int.
        """
        positions = states[:, :2].clip(self.low, self.high)
        counts, _ = np.histogramdd(positions, self.free.shape, list(zip(self.low, self.high, strict=True)))
        return counts.astype(int)


def get_territory(env: gymnasium.Env) -> Territory | None:
    """Return the environment's `territory`, or else a default grid if it observes a bounded 2-D vector."""
    space = env.unwrapped.observation_space
    if isinstance(space, spaces.Box) and space.shape == (2,) and space.is_bounded():
        default = Territory(space.low, space.high, np.ones((CELLS_PER_SIDE, CELLS_PER_SIDE), bool))
        return getattr(env.unwrapped, "territory", default)
    return getattr(env.unwrapped, "territory", None)
