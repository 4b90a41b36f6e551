"""The transitions of an online run, stored as the rows of one float32 matrix.

Image observations are stored separately, as the frames of each reset and each step in chronological order.
The state columns of a row then hold the position that the environment reports and the episode step.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from antiexplore.utils.frame_store import Image

ROW_DTYPE = np.dtype("<f4")
FLAG_COUNT = 3  # terminal, timeout and at_tv
IMAGE_STATE_DIM = 3  # x, y and the number of steps since the reset
FRAMES_FILE = "frames.bin"


def compute_row_width(state_dim: int, action_dim: int) -> int:
    """Return the number of columns: state, action, reward, next state and flags."""
    return 2 * state_dim + action_dim + 1 + FLAG_COUNT


@dataclass(frozen=True)
class TransitionLog:
    """The matrix `rows`, and views of its columns in their stored order."""

    rows: np.ndarray  # [rows, width]
    states: np.ndarray  # [rows, state_dim]
    actions: np.ndarray  # [rows, action_dim], in [-1, 1] or one-hot
    rewards: np.ndarray  # [rows], without any exploration bonus
    next_states: np.ndarray  # [rows, state_dim]; at an episode's end its final observation, not the reset's
    terminals: np.ndarray  # [rows]
    timeouts: np.ndarray  # [rows]
    at_tv: np.ndarray  # [rows]; NaN if the environment has no noisy-TV distractor
    frames: np.ndarray | None = None  # [frames, frame_size] uint8

    @classmethod
    def from_rows(cls, rows: np.ndarray, state_dim: int, frames: np.ndarray | None = None) -> Self:
        reward_column = rows.shape[1] - FLAG_COUNT - state_dim - 1
        states, actions = rows[:, :state_dim], rows[:, state_dim:reward_column]
        rewards, next_states = rows[:, reward_column], rows[:, reward_column + 1 : -FLAG_COUNT]
        terminals, timeouts, at_tv = rows[:, -FLAG_COUNT:].T
        return cls(rows, states, actions, rewards, next_states, terminals, timeouts, at_tv, frames)

    @classmethod
    def from_file(
        cls, path: Path, steps: int, state_dim: int, action_dim: int, image: Image | None = None
    ) -> Self:
        """Memory-map the first `steps` rows, since a long run's log may not fit in memory.

        Raises ValueError if the files are too short.
        """
        state_dim = IMAGE_STATE_DIM if image else state_dim
        rows = _map_matrix(path, ROW_DTYPE, steps, compute_row_width(state_dim, action_dim))
        log = cls.from_rows(rows, state_dim)
        if not image:
            return log
        reset_count = int(np.count_nonzero(log.states[:, -1] == 0))
        frame_count = (steps + reset_count) * image.frames_per_step
        frames = _map_matrix(path.with_name(FRAMES_FILE), np.dtype("B"), frame_count, image.frame_size)
        return replace(log, frames=frames)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def transitions(self) -> np.ndarray:
        """The columns that training uses: all up to and including the terminal flag."""
        return self.rows[:, : 1 - FLAG_COUNT]

    @property
    def episode_ends(self) -> np.ndarray:
        """`[rows]` bool: whether a row is the last of its episode."""
        return (self.terminals > 0) | (self.timeouts > 0)

    def compute_frame_indices(self, image: Image, offset: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the frame indices of each state and next state, both `[rows, image.frames]`.

        `offset` is the index of this log's first frame.
        """
        episode_steps, lags = self.states[:, -1:].astype(int), np.arange(image.frames)[::-1]
        observation_counts = np.arange(len(self)) + np.cumsum(episode_steps == 0)  # up to each state
        newest = offset + observation_counts[:, None] * image.frames_per_step - 1
        if not image.is_frame_stack:
            return newest - lags, newest + image.frames - lags
        # A reset fills the stack with copies of one frame.
        return newest - np.minimum(lags, episode_steps), newest + 1 - np.minimum(lags, episode_steps + 1)


def _map_matrix(path: Path, dtype: np.dtype, row_count: int, width: int) -> np.ndarray:
    return np.memmap(path, dtype, "r", shape=(row_count, width)) if row_count else np.zeros((0, width), dtype)
