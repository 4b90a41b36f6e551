"""Conversion of a table's raw columns to the states that a network takes: one-hot categories and history.

Loading, `Policy` and the ONNX export all derive their preprocessing from one `StateEncoder`.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Context, Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

MAX_HISTORY_LENGTH = 100
MAX_CATEGORIES = 100  # in one column

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d\d?)?", re.ASCII)
_MAX_EXACT_INTEGER = 2**24  # in float32
_NULL_TEXTS = dict.fromkeys(["None", "nan", "<NA>"], "")  # `str` of the null objects of Python and pandas


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def normalize_category(value: Any) -> str:
    """Return the text by which categories are compared. It is the same for 1, 1.0, " 01" and True."""
    text = str(value).strip()
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    if not is_number(text):
        return text
    return f"{Decimal(text).normalize(Context(prec=len(text))) or Decimal(0):f}"  # -0 is 0


@dataclass(frozen=True)
class Categories:
    """The possible values of a categorical column.

    In a float32 vector, a category is represented by its code: its own value if the column is numeric, and
    otherwise its position in `names`, from 1. NaN is a missing value.

    Attributes:
        names: The categories, as text.
        is_text: Whether some category is not a number that float32 can identify.
    """

    names: tuple[str, ...]
    is_text: bool

    @classmethod
    def from_names(cls, names: Sequence[str]) -> Self:
        """Create categories, which are numeric if every name has a float32 value of its own."""
        numbers = {
            np.float32(name) for name in names if is_number(name) and abs(float(name)) < _MAX_EXACT_INTEGER
        }
        return cls(tuple(names), is_text=len(numbers) < len(names))

    @cached_property
    def codes(self) -> np.ndarray:
        """[categories] float32."""
        return np.array(range(1, len(self.names) + 1) if self.is_text else self.names, np.float32)

    @cached_property
    def values(self) -> np.ndarray:
        """[categories] str or float32, the categories as a table holds them."""
        return np.array(self.names) if self.is_text else self.codes

    @property
    def are_integers(self) -> bool:
        return not self.is_text and not (self.codes % 1).any()

    @cached_property
    def _codes_by_key(self) -> dict[str, float]:
        return dict(zip(map(normalize_category, self.names), self.codes.tolist(), strict=True))

    def find_codes(self, cells: Iterable[Any]) -> list[float | None]:
        """Return the code of each cell: NaN if it is missing, and None if it is not a known category."""
        texts = [cell if isinstance(cell, str) else _NULL_TEXTS.get(str(cell), str(cell)) for cell in cells]
        codes = {text: self._find_code(normalize_category(text)) for text in set(texts)}
        return [codes[text] for text in texts]

    def _find_code(self, key: str) -> float | None:
        if not self.is_text and is_number(key) and abs(float(key)) < _MAX_EXACT_INTEGER:
            return float(key) if np.float32(key) in self.codes else None
        return self._codes_by_key.get(key) if key else np.nan

    def select(self, is_kept: np.ndarray) -> "Categories":
        """Return the categories at which `is_kept` is true."""
        return Categories(tuple(np.array(self.names)[is_kept].tolist()), self.is_text)


class OneHotMap(NamedTuple):
    """For each encoded value: its raw column, and the code that sets it to 1, or NaN if it is a copy."""

    sources: np.ndarray
    codes: np.ndarray

    @classmethod
    def from_codes(cls, codes_by_column: Sequence[np.ndarray | None]) -> Self:
        """Create the map from the codes of each raw column, which are None if it is not categorical."""
        parts = [np.array([np.nan]) if codes is None else codes for codes in codes_by_column]
        return cls(np.arange(len(parts)).repeat(list(map(len, parts))), np.concatenate(parts, dtype="f4"))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Encode `[..., columns]` float32 values."""
        copies = values.take(self.sources, -1)
        return np.where(np.isnan(self.codes), copies, copies == self.codes)


@dataclass(frozen=True)
class StateEncoder:
    """The layout of a state: `[o(t), o(t-1), a(t-1), ..., o(t-k), a(t-k)]`, where k is `history_length`.

    Each `o` is an observation whose categorical columns are one-hot. Each `a` is an action in the table's
    units, or one-hot if it is discrete. Steps before the start of an episode, or before a gap, are padded
    with the oldest known observation and with `padding_action`.

    Attributes:
        column_count: The size of a raw observation.
        categories: The categories of each categorical observation column, by its index.
        history_length: The number of past steps in a state.
        padding_action: An encoded action: the mean logged action, or zeros if actions are discrete.
        choices: The discrete actions as the network outputs them, or None if actions are continuous.
        action_categories: What each of `choices` stands for, if the table's actions are not integers.
        missing_markers: Numbers that stand for a missing value.
    """

    column_count: int
    categories: Mapping[int, Categories] = field(default_factory=dict)
    history_length: int = 0
    padding_action: tuple[float, ...] = ()
    choices: tuple[int, ...] | None = None
    action_categories: Categories | None = None
    missing_markers: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, text: str) -> Self:
        def parse_categories(entry: Mapping[str, Any]) -> Categories:
            return Categories(tuple(entry["names"]), entry["is_text"])

        stored = json.loads(text)
        return cls(
            stored["column_count"],
            {int(index): parse_categories(entry) for index, entry in dict(stored["categories"]).items()},
            stored["history_length"],
            tuple(stored["padding_action"]),
            stored["choices"] and tuple(stored["choices"]),
            stored["action_categories"] and parse_categories(stored["action_categories"]),
            tuple(stored["missing_markers"]),
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def observation_dim(self) -> int:
        """The size of an encoded observation, with which a state begins."""
        return self.column_count + sum(len(categories.names) - 1 for categories in self.categories.values())

    @property
    def action_dim(self) -> int:
        """The size of an encoded action."""
        return len(self.padding_action)

    @property
    def state_dim(self) -> int:
        return self.observation_dim + self.history_length * (self.observation_dim + self.action_dim)

    @cached_property
    def observation_map(self) -> OneHotMap:
        columns = map(self.categories.get, range(self.column_count))
        return OneHotMap.from_codes([categories.codes if categories else None for categories in columns])

    @property
    def one_hot_groups(self) -> list[slice]:
        """The values of each categorical column within an encoded observation."""
        sources = self.observation_map.sources
        return [
            slice(*sources.searchsorted([index, index + 1]).tolist()) for index in sorted(self.categories)
        ]

    @cached_property
    def lag_sources(self) -> np.ndarray:
        """For each value of a next state after its observation, the index in `[state, encoded action]`."""
        size, end = self.observation_dim, self.state_dim
        return np.r_[:size, end : end + self.action_dim, size:end][: end - size]

    def get_action_categories(self) -> Categories:
        """Return the discrete actions as the table holds them, in the order of `choices`."""
        return self.action_categories or Categories(tuple(map(str, self.choices or ())), is_text=False)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Encode continuous actions `[..., action_dim]`, or discrete ones `[...]` from `choices`."""
        encoded = actions if self.choices is None else actions[..., None] == np.array(self.choices)
        return encoded.astype(np.float32, copy=False)

    def create_initial_states(self, observations: np.ndarray) -> np.ndarray:
        """Return the states of encoded observations `[..., observation_dim]` that have no history."""
        padding = np.broadcast_to(
            np.array(self.padding_action, np.float32), (*observations.shape[:-1], self.action_dim)
        )
        return np.concatenate([observations, *[observations, padding] * self.history_length], -1)

    def advance_states(
        self, states: np.ndarray, actions: np.ndarray, next_observations: np.ndarray
    ) -> np.ndarray:
        """Return the next states.

        Args:
            states: `[..., state_dim]`.
            actions: The actions that were taken in `states`, as `encode_actions` takes them.
            next_observations: `[..., observation_dim]`, encoded.
        """
        if not self.history_length:
            return next_observations
        history = np.concatenate([states, self.encode_actions(actions)], -1).take(self.lag_sources, -1)
        return np.concatenate([next_observations, history], -1)

    def stack_history(
        self, observations: np.ndarray, actions: np.ndarray, is_first: np.ndarray
    ) -> np.ndarray:
        """Return the states `[rows, state_dim]` of consecutive rows.

        Args:
            observations: `[rows, observation_dim]`, encoded.
            actions: The action of each row, as `encode_actions` takes them.
            is_first: `[rows]` bool, true for the rows that start an episode or follow a gap.
        """
        rows, size, width = np.arange(len(observations)), self.observation_dim, self.action_dim
        start_rows = np.maximum.accumulate(np.where(is_first, rows, 0))
        steps = np.hstack([observations, self.encode_actions(actions)])
        past_rows = rows[:, None] - np.arange(1, self.history_length + 1)  # [rows, history_length]
        history = steps.take(np.maximum(past_rows, start_rows[:, None]), 0)
        history[past_rows < start_rows[:, None], size : size + width] = self.padding_action
        return np.hstack([observations, history.reshape(len(rows), -1)])

    def find_difference(self, other: "StateEncoder") -> str | None:
        """Return what gives the states or actions of `other` another meaning, as a noun phrase."""
        if self.history_length != other.history_length:
            return f"history_length ({self.history_length} and {other.history_length})"
        if self.categories != other.categories or self.action_categories != other.action_categories:
            return "their categorical columns or those columns' categories"
        if self.choices != other.choices and (self.history_length or self.action_categories):
            return "their sets of discrete actions"
        return None
