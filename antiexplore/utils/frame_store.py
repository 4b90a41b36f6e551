"""Image observations: their format, and a store that keeps each distinct frame once, as bytes."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from antiexplore.utils.errors import UserError
from antiexplore.utils.memory import check_fits_memory, get_memory_limit

MAX_FRAMES = 2**24  # frame indices are stored as float32, which is exact up to here
_BLOCK_BYTES = 2**24
_INDEX_BYTES_PER_FRAME = 200  # a hash and its dict entry
_MIN_IMAGE_SIDE, _MIN_GRID_SIDE = 16, 5


class PixelValueError(UserError):
    """An array has the shape of images, but holds other values than integers from 0 to 255."""

    def __init__(self, message: str, is_unit_range: bool = False) -> None:
        super().__init__(message)
        self.is_unit_range = is_unit_range


def has_image_shape(shape: tuple[int, ...]) -> bool:
    """Whether `shape` has two to four axes, two of which are long enough for a height and a width."""
    return 2 <= len(shape) <= 4 and sorted(shape)[-2] >= _MIN_IMAGE_SIDE


def is_image(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether observations of this shape and type are images. A matrix of floats is a window of readings."""
    if not 2 <= len(shape) <= 4 or (len(shape) == 2 and np.issubdtype(dtype, np.floating)):
        return False
    is_grid = dtype == np.bool_ and len(shape) > 2 and sorted(shape)[-2] >= _MIN_GRID_SIDE
    return dtype == np.uint8 or is_grid or has_image_shape(shape)


@dataclass(frozen=True)
class Image:
    """The format of image observations.

    Attributes:
        shape: (height, width), optionally with a frame axis before them and a channel axis after them.
        brightest: The largest possible pixel value, by which encoders divide.
        is_frame_stack: Whether each step drops the first frame and appends one, as `FrameStackObservation`
            does.
    """

    shape: tuple[int, ...]
    brightest: int = 255
    is_frame_stack: bool = False

    @property
    def size(self) -> int:
        """The number of values in an observation."""
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[int, int, int, int]:
        """The sizes (frames, height, width, channels). Channels that come first count as frames."""
        match self.shape:
            case height, width:
                return 1, height, width, 1
            case first, middle, last if self.is_frame_stack or (
                first != middle and (middle == last or first < last)
            ):
                return first, middle, last, 1
            case height, width, channels:
                return 1, height, width, channels
        frames, height, width, channels = self.shape
        return frames, height, width, channels

    @property
    def frames(self) -> int:
        """The number of frames in an observation."""
        return self.axes[0]

    @property
    def frame_size(self) -> int:
        """The number of values in a frame."""
        return self.size // self.frames

    @property
    def frames_per_step(self) -> int:
        """The number of frames, at the end of an observation, that the previous observation lacks."""
        return 1 if self.is_frame_stack else self.frames

    def reshape_frames(self, frames: np.ndarray) -> np.ndarray:
        """Reshape [count, frame_size] so that each frame has the shape that it has in an observation."""
        return frames.reshape(-1, *self.shape[self.frames > 1 :])


class FrameStore:
    """Assigns an index to each distinct frame. Index 0 is the all-zero frame."""

    def __init__(self, image: Image, origin: str) -> None:
        self._image, self._origin = image, origin
        check_fits_memory(f"{origin}: images of the shape {image.shape}", 4 * image.size)
        self._pixels, self._indices = bytearray(), dict[bytes, int]()
        self._capacity = min(MAX_FRAMES, get_memory_limit() // (image.frame_size + _INDEX_BYTES_PER_FRAME))
        self.add_frames(np.zeros((1, image.frame_size), np.uint8))

    @property
    def pixels(self) -> np.ndarray:
        """[frame_count, frame_size] uint8. No frame can be added while this view exists."""
        return np.frombuffer(self._pixels, np.uint8).reshape(-1, self._image.frame_size)

    def index_observations(self, observations: Any) -> np.ndarray:
        """Add the frames of an array or HDF5 dataset in blocks, and return [rows, frames] int32 indices."""
        row_count, block_rows = len(observations), 1 + _BLOCK_BYTES // self._image.size
        blocks = (observations[start : start + block_rows] for start in range(0, row_count, block_rows))
        indices = [self.add_frames(self._convert_to_bytes(np.asarray(block))) for block in blocks]
        return np.concatenate(indices).reshape(row_count, -1)

    def add_frames(self, frames: np.ndarray) -> np.ndarray:
        """Add [count, frame_size] uint8 frames, and return their [count] int32 indices."""
        indices = np.empty(len(frames), np.int32)
        for position, frame in enumerate(frames):
            count = len(self._indices)
            indices[position] = self._indices.setdefault(hashlib.sha256(frame.data).digest(), count)
            if len(self._indices) > count:
                self._pixels += frame.data
        if len(self._indices) > self._capacity:
            raise UserError(
                f"{self._origin} has more than the {self._capacity:,} distinct frames that fit in memory. "
                "Use fewer steps or smaller images."
            )
        return indices

    def _convert_to_bytes(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            pixels = np.ascontiguousarray(values, np.uint8)
        if values.dtype != np.uint8 and (pixels != values).any():
            is_unit_range = bool(values.min() >= 0 and values.max() <= 1)
            remedy = "Multiply them by 255, round, and save" if is_unit_range else "Scale them, and save"
            raise PixelValueError(
                f"{self._origin} holds images of {values.dtype} that are not integers from 0 to 255.\n"
                f"{remedy} them as uint8. If they are not images, reshape each observation into a vector.",
                is_unit_range,
            )
        return pixels.reshape(-1, self._image.frame_size)
