"""`Column`, which reads and checks one key of a raw dataset, and `StepArrays`, which holds the results."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from antiexplore.data.sources.nested_arrays import check_array_is_written, get_shape, read_array, to_arrays
from antiexplore.data.sources.raw_dataset import STEP_KEY_ALIASES, RawDataset
from antiexplore.envs.factory import FlatEnv
from antiexplore.policy.observation_spec import ObservationSpec, iterate_leaves
from antiexplore.utils.errors import UserError
from antiexplore.utils.frame_store import FrameStore, Image, PixelValueError, has_image_shape, is_image

Rows = dict[str, np.ndarray]  # arrays with one row per step, by role

_BLOCK_VALUES = 1 << 17  # the temporaries of one block stay in the CPU cache
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 300_000, 5000, 20_000


@dataclass(frozen=True)
class StepArrays:
    """A dataset's rows in episode order, with their episode structure, in the environment's units.

    Attributes:
        observations: [rows, state_dim] float32.
        actions: [rows, action_dim] float32.
        rewards: [rows] float32.
        next_observations: [rows, state_dim] float32, or None if the following row holds them.
        layout: How structured observations were flattened.
        keys: The raw dataset's key for each role that is in use.
        ended_by: The roles, or other evidence, that end episodes.
        terminals: [rows] bool. Bootstrapping stops here, even if the episode continues.
        timeouts: [rows] bool. The source flags a time limit here.
        endings: [rows] bool. The last row of an episode, for any reason.
        gaps: [rows] bool. The recording stops here, in the middle of an episode.
        is_partial: [rows] bool. Earlier steps of this row's episode are missing.
        is_final_observation: [rows] bool. The row is not a step: it only holds an episode's last observation.
        has_stated_episodes: Whether labels or a restarting step counter assign each row to its episode.
        source_rows: [rows] int, each row's index in the raw dataset, or None if no row has moved.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray | None
    layout: ObservationSpec
    keys: dict[str, str]
    ended_by: tuple[str, ...]
    terminals: np.ndarray
    timeouts: np.ndarray
    endings: np.ndarray
    gaps: np.ndarray
    is_partial: np.ndarray
    is_final_observation: np.ndarray
    has_stated_episodes: bool
    source_rows: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def truncations(self) -> np.ndarray:
        """[rows] bool, true where a time limit or a gap follows the row."""
        return self.timeouts | ((self.endings | self.gaps) & ~self.terminals)

    @cached_property
    def boundaries(self) -> np.ndarray:
        """[rows] bool, true for each row that the following row does not continue."""
        boundaries = self.endings | self.gaps
        boundaries[-1] = True
        return boundaries

    @property
    def successors(self) -> np.ndarray:
        """`next_observations`, or else the observations from the second row on."""
        return self.observations[1:] if self.next_observations is None else self.next_observations

    @cached_property
    def rows_with_successor(self) -> np.ndarray:
        """The indices at which `successors` is the true next observation."""
        if self.next_observations is not None:
            return np.arange(len(self))
        return np.flatnonzero(~(self.truncations | self.terminals)[:-1])

    @cached_property
    def sample_size(self) -> int:
        """The number of leading rows that tests and replays use, which bounds their time on long datasets."""
        width = self.observations.shape[1] + self.actions.shape[1]
        size = min(len(self), _MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // width))
        return size - (self.next_observations is None)

    @cached_property
    def is_within_episode(self) -> np.ndarray:
        """[sample_size] bool, true for the rows that neither end an episode nor precede a gap."""
        return ~(self.boundaries[: self.sample_size] | self.terminals[: self.sample_size])

    def get_source_row(self, row: int) -> int:
        """Return a row's index in the raw dataset."""
        return int(row if self.source_rows is None else self.source_rows[row])

    def take(self, indices: np.ndarray) -> Self:
        """Return a copy that has the rows at `indices`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        return replace(self, **take_rows(arrays, indices))  # type: ignore[arg-type]

    def find_ended_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the last step, and the number of steps, of each episode that has an ending."""
        end_indices = np.flatnonzero(self.boundaries)
        padding, has_ended = self.is_final_observation[end_indices], self.endings[end_indices]
        return (end_indices - padding)[has_ended], (np.diff(end_indices, prepend=-1) - padding)[has_ended]

    def find_fragments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row of each run of consecutive steps, and whether that run is a complete episode.

        Data without any ending counts as complete.
        """
        end_indices = np.flatnonzero(self.boundaries)
        start_indices = np.append(0, end_indices[:-1] + 1)
        is_complete = ~self.is_partial[start_indices]
        if self.endings.any():
            return start_indices, is_complete & self.endings[end_indices]
        return start_indices, is_complete & is_complete.all()

    def compute_episode_returns(self, combine: np.ufunc = np.add) -> np.ndarray:
        """Return the return of each complete episode."""
        start_indices, is_complete = self.find_fragments()
        # Sum in blocks of episodes, because reduceat first copies its whole input to float64.
        blocks = np.split(start_indices, np.flatnonzero(np.diff(start_indices >> 16)) + 1)
        stops = [*(block[0] for block in blocks[1:]), len(self)]
        returns = [
            combine.reduceat(self.rewards[block[0] : stop], block - block[0], dtype=np.float64)
            for block, stop in zip(blocks, stops, strict=True)
        ]
        return np.concatenate(returns)[is_complete]


@dataclass(frozen=True)
class Column:
    """One key of a raw dataset: an array or a nested dict of arrays, which may not have been read yet."""

    raw: RawDataset
    key: str
    tree: Any

    @property
    def row_count(self) -> int:
        return int(self.first_array.shape[0])

    @property
    def first_array(self) -> Any:
        return next(iterate_leaves(self.tree))[1]

    @property
    def layout(self) -> ObservationSpec:
        """The shape of one row of each array, in alphabetical order."""
        return ObservationSpec(tuple(sorted((keys, x.shape[1:]) for keys, x in iterate_leaves(self.tree))))

    @property
    def is_nested(self) -> bool:
        return isinstance(self.tree, Mapping)

    def make_error(self, problem: str, index: int = 0) -> UserError:
        """Return an error that names this key or, in a table, its column at `index`."""
        name = self.raw.columns[self.key][index] if self.key in self.raw.columns else self.key
        return UserError(f"{self.raw.origin}: {name!r} {problem}")

    def check_rows(self, rewards: "Column") -> None:
        """Check that each array has as many rows as `rewards`, and that its rows are not empty."""
        for _, part in iterate_leaves(self.tree):
            if part.shape[0] != rewards.row_count:
                raise self.make_error(
                    f"has {part.shape[0]} rows but {rewards.key!r} has {rewards.row_count}, so row "
                    f"{min(rewards.row_count, part.shape[0])} is incomplete. Give every key one row per step."
                )
            if not math.prod(part.shape[1:]):
                raise self.make_error(f"has the shape {part.shape}, so its rows are empty. Save it again.")

    def check_scalar_rows(self) -> None:
        """Check that each row holds exactly one value."""
        if self.layout.size != 1 or self.is_nested:
            raise self.make_error(
                f"has {self.layout.size} values in each row, not one. Give it the shape (steps,), "
                "with the episodes one after another."
            )

    def check_finite(self, values: np.ndarray, source_rows: np.ndarray | None) -> None:
        """Check the result of `read_vectors`, whose rows are now the raw dataset's `source_rows`."""
        if is_finite(values):
            return
        values = values.reshape(len(values), -1)
        is_invalid = np.isinf(values) if self.raw.missing_values else ~np.isfinite(values)
        if is_invalid.any():
            row, index = np.unravel_index(is_invalid.argmax(), values.shape)
            problem, remedy = "infinite, or too large for float32,", "Correct or remove that episode."
            if np.isnan(values[row, index]):
                problem = "empty or NaN" if self.raw.columns else "NaN"
                if self.raw.columns:
                    remedy = "Fill it in, or put `missing_values: gap` in a description to skip such rows."
            location = self.raw.format_row_location(int(row if source_rows is None else source_rows[row]))
            raise self.make_error(f"is {problem} at {location}. {remedy}", int(index))

    def read_vectors(self, layout: ObservationSpec | None = None, writable: bool = False) -> np.ndarray:
        """Return [rows, size] float32, with the parts of a dict in the order of `layout`.

        Unless `writable` is set, the result may share memory with the caller's array.
        """
        with np.errstate(over="ignore"):  # an overflow gives infinity, which check_finite reports
            flat = (layout or self.layout).flatten(self.tree) if self.is_nested else self.tree
            values = np.ascontiguousarray(flat, dtype=np.float32).reshape(self.row_count, -1)
        is_shared = isinstance(flat, np.ndarray) and np.may_share_memory(values, flat)
        return values.copy() if writable and is_shared and not self.raw.owns_arrays else values

    def read_flags(self) -> np.ndarray:
        """Return [rows] bool, after checking that each value is 0 or 1."""
        self.check_scalar_rows()
        values = np.asarray(self.tree).reshape(-1)
        flags = values.astype(bool)
        if len(invalid_rows := np.flatnonzero(values != flags)):
            location = self.raw.format_row_location(invalid_rows[0])
            raise self.make_error(f"is {values[invalid_rows[0]]} at {location}. A flag must be 0 or 1.")
        return flags


def find_column(raw: RawDataset, role: str) -> Column | None:
    """Return the numeric column that is stored under `role` or one of its aliases."""
    keys = [role] if role in raw.arrays else [key for key in STEP_KEY_ALIASES[role] if key in raw.arrays]
    if len(keys) > 1:
        raise UserError(f"{raw.origin} has both {keys[0]!r} and {keys[1]!r}. Name the right one {role!r}.")
    if not keys:
        return None
    label = f"{raw.origin}: {keys[0]!r}"
    tree = to_arrays(raw.arrays[keys[0]], label)
    if not (arrays := [array for _, array in iterate_leaves(tree)]):
        raise UserError(f"{label} is an empty group. Save it as a numeric array with one row per step.")
    for array in arrays:
        if array.dtype.kind not in "biuf" or not array.shape:
            raise UserError(
                f"{label} holds {array.dtype} of shape {array.shape}, not numbers. "
                "Save it as a plain numeric array with one row per step."
            )
    return Column(raw, keys[0], tree)


def index_image_frames(raw: RawDataset, env: FlatEnv | None) -> RawDataset:
    """If the observations are images, store each distinct frame once, and replace them by frame indices."""
    columns = [column for role in ("observations", "next_observations") if (column := find_column(raw, role))]
    if not columns:
        return raw
    image = raw.image or _find_image_format(columns[0], env)
    if env is not None and (image and image.shape) != (env.image and env.image.shape):
        stored, observed = (f"images of the shape {x.shape}" if x else "vectors" for x in (image, env.image))
        raise UserError(f"{raw.origin} holds {stored}, but {env.name} observes {observed}. Check --env.")
    if (image := env.image if env else image) is None:
        return raw
    frames, arrays = raw.frames, dict(raw.arrays)
    if frames is None:
        for column in columns:
            if _find_image_format(column, env) != _find_image_format(columns[0], env):
                raise column.make_error(
                    f"has another shape than {columns[0].key!r}. Save both in the same way."
                )
            check_array_is_written(column.first_array, f"{raw.origin}: {column.key!r}")
        store = FrameStore(image, raw.origin)
        try:
            for column in columns:
                pixels = column.first_array
                pixels = pixels if hasattr(pixels, "__getitem__") else read_array(pixels, raw.origin)
                arrays[column.key] = store.index_observations(pixels)
        except PixelValueError as error:
            if env is not None or (error.is_unit_range and len(image.shape) > 2):
                raise
            raw.add_note(
                f"{columns[0].key!r} has the shape {image.shape} in each row, but its values are not "
                "integers from 0 to 255, so it is flattened into a vector. Save images as uint8."
            )
            return raw
        frames = store.pixels
    elif any(np.min(column.tree) < 0 or np.max(column.tree) >= len(frames) for column in columns):
        raise UserError(f"{raw.origin} refers to frames that it does not hold. Copy it again.")
    if env is None:
        image = replace(image, brightest=255 if frames.max() > 1 else 1)
    return replace(raw, arrays=arrays, image=image, frames=frames)


def _find_image_format(column: Column, env: FlatEnv | None) -> Image | None:
    """Return the image format that a column's shape and type allow. Its values may still rule that out."""
    arrays = [array for _, array in iterate_leaves(column.tree)]
    shape = arrays[0].shape[1:]
    if len(arrays) == 1 and env and env.image and shape == env.image.shape:
        return env.image
    has_image = any(is_image(x.shape[1:], x.dtype) and x.dtype in (np.uint8, np.bool_) for x in arrays)
    if len(arrays) > 1:
        if has_image:
            raise column.make_error("holds an image among other arrays. Keep the image alone, or remove it.")
        return None
    may_be_image = has_image_shape(shape) and (env is None or env.image is not None)
    return Image(shape) if column.row_count and (has_image or may_be_image) else None


def read_optional_array(value: Any, row_count: int) -> np.ndarray | None:
    """Return `value` as [row_count], or None if it has another shape or is ragged, nested or pickled."""
    if get_shape(value) not in ((row_count,), (row_count, 1)):
        return None
    try:
        values = read_array(to_arrays(value, ""), "").reshape(row_count)
    except (UserError, ValueError, BadZipFile):
        return None
    return values.astype(str) if values.dtype.kind == "O" else values


def iterate_blocks(values: np.ndarray) -> Iterator[slice]:
    """Yield slices that cover the rows of `values` in cache-sized blocks."""
    block_rows = 1 + _BLOCK_VALUES // math.prod(values.shape[1:])
    return (slice(start, min(start + block_rows, len(values))) for start in range(0, len(values), block_rows))


def is_finite(values: np.ndarray) -> bool:
    return all(np.isfinite(values[block]).all() for block in iterate_blocks(values))


def take_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """Return the rows at `indices`, with their original indices under `source_rows`."""
    return {"source_rows": indices} | {role: array.take(indices, axis=0) for role, array in rows.items()}


def combine_flags(rows: Rows, *roles: str) -> np.ndarray:
    """Return [rows] bool, true where `terminals`, `timeouts`, `dones` or one of `roles` is set."""
    combined = np.zeros(len(rows["rewards"]), bool)
    for role in rows.keys() & {"terminals", "timeouts", "dones", *roles}:
        combined |= rows[role]
    return combined


def shift_right(flags: np.ndarray, first: bool = False) -> np.ndarray:
    """Mark each row that follows a flagged row."""
    return np.concatenate([[first], flags[:-1]])


def shift_left(flags: np.ndarray, last: bool = False) -> np.ndarray:
    """Mark each row that precedes a flagged row."""
    return np.concatenate([flags[1:], [last]])


def mark_value_changes(*arrays: np.ndarray) -> np.ndarray:
    """Mark the last row of each run of rows in which all `arrays` are constant."""
    flags = np.ones(len(arrays[0]), bool)
    np.not_equal(arrays[0][:-1], arrays[0][1:], out=flags[:-1])
    return flags | mark_value_changes(*arrays[1:]) if len(arrays) > 1 else flags
