"""A grid maze with top-down image observations, and optional distractors that the agent cannot control."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from antiexplore.envs.territory import Territory

_MAP = """
###########
#S..#.....#
#...#.###.#
#.#.#.#.#.#
#.#...#.#.#
#.#####.#.#
#.....#.#.#
#####.#...#
#.....#####
#.#......G#
###########
"""
_CELLS = np.array([list(row) for row in _MAP.split()])
_WALLS = _CELLS == "#"
_START, _GOAL = (tuple(np.argwhere(symbol == _CELLS)[0]) for symbol in "SG")
_MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
_START_ROOM, _SCREEN = np.s_[1:3, 1:4], np.s_[0, :]
_RED, _GREEN, _BLUE = range(3)
DISTRACTOR_COUNT = 4


class PixelMaze(gymnasium.Env):
    """A maze with one pixel per cell. The agent is red, the goal green and the walls dark gray.

    The actions move up, right, down and left. Reaching the goal gives reward 1 and terminates the episode.

    Args:
        distractors: Whether to add blue pixels that take random walks and collide with nothing.
        tv: Whether the top wall shows new noise at each step while the agent is in the start room.
        pays: Whether there is a goal. Without one, all rewards are zero.
        render_mode: None or "rgb_array".
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]
    territory = Territory(np.zeros(2), np.array(_WALLS.shape), ~_WALLS)

    def __init__(
        self, distractors: bool = False, tv: bool = False, pays: bool = True, render_mode: str | None = None
    ) -> None:
        self._goal = _GOAL if pays else None
        self._distractor_count, self._has_tv, self.render_mode = (
            DISTRACTOR_COUNT * distractors,
            tv,
            render_mode,
        )
        self.observation_space = spaces.Box(0, 255, (*_WALLS.shape, 3), np.uint8)
        self.action_space = spaces.Discrete(len(_MOVES))
        self._background = np.zeros(self.observation_space.shape, np.uint8)
        self._background[_WALLS], self._background[*_GOAL, _GREEN] = 16, 255 * pays
        self._is_tv_visible = np.zeros_like(_WALLS)
        self._is_tv_visible[_START_ROOM] = True

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._position = _START
        self._distractors = self.np_random.integers(len(_WALLS), size=(self._distractor_count, 2))
        return self._render_observation()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not _WALLS[target := tuple(_MOVES[action] + self._position)]:
            self._position = target
        self._distractors = (self._distractors + self.np_random.choice(_MOVES, self._distractor_count)) % len(
            _WALLS
        )
        image, info = self._render_observation()
        return image, float(info["success"]), info["success"], False, info

    def render(self) -> Any:
        return self._image.repeat(16, 0).repeat(16, 1)

    def _render_observation(self) -> tuple[np.ndarray, dict[str, Any]]:
        image = self._image = self._background.copy()
        image[*self._distractors.T, _BLUE] = image[*self._position, _RED] = 255
        info = {"success": self._position == self._goal, "position": self._position}
        if self._has_tv:
            info["at_tv"] = bool(self._is_tv_visible[self._position])
            if info["at_tv"]:
                image[_SCREEN] = self.np_random.integers(256, size=image[_SCREEN].shape)
        return image, info
