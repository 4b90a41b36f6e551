"""Flattening of dict, tuple and image observations into vectors."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, Self

import numpy as np

Keys = tuple[str | int, ...]  # the path to one array of a nested observation; empty for a plain array
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ObservationSpec:
    """The key path and shape of each array in an observation, in the order of the flattened vector."""

    parts: tuple[tuple[Keys, Shape], ...]

    @classmethod
    def from_space(cls, space: Any) -> Self:
        """Describe a gymnasium space, in the order that `FlattenObservation` uses."""
        return cls(tuple((keys, subspace.shape) for keys, subspace in iterate_leaves(space)))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(tuple((tuple(keys), tuple(shape)) for keys, shape in json.loads(text)))

    def to_json(self) -> str:
        return json.dumps(self.parts)

    @property
    def size(self) -> int:
        """The length of the flattened vector."""
        return sum(math.prod(shape) for _, shape in self.parts)

    @property
    def is_flat(self) -> bool:
        """Whether an observation is a plain vector."""
        return self.parts == (((), (self.size,)),)

    def flatten(self, observation: Any) -> np.ndarray:
        """Flatten one observation or a batch to `[..., size]`. Flattened input is returned unchanged."""
        if self._is_flattened(observation):
            return np.asarray(observation)
        columns = []
        for keys, shape in self.parts:
            part = np.asarray(reduce(getitem, keys, observation))
            columns.append(part.reshape(*part.shape[: part.ndim - len(shape)], math.prod(shape)))
        return np.concatenate(columns, axis=-1)

    def unflatten(self, vectors: np.ndarray) -> Any:
        """Split `[rows, size]` into views with the observation's shapes, in nested dicts."""
        root: dict[Any, Any] = {}
        offsets = np.cumsum([math.prod(shape) for _, shape in self.parts])[:-1]
        for (keys, shape), columns in zip(self.parts, np.split(vectors, offsets, axis=1), strict=True):
            set_nested(root, ("observation", *keys), columns.reshape(len(vectors), *shape))
        return root["observation"]

    def _is_flattened(self, observation: Any) -> bool:
        keys, shape = self.parts[0]
        if keys:
            return not isinstance(observation, Mapping | tuple)
        if len(shape) > 1:
            return np.shape(observation)[-len(shape) :] != shape
        return np.shape(observation)[-1:] == (self.size,) or bool(shape)


def iterate_leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield the key path and value of each leaf of nested dicts and tuples, or of Dict and Tuple spaces."""
    if isinstance(tree, Mapping):
        for key, subtree in tree.items():
            yield from iterate_leaves(subtree, (*keys, key))
    elif isinstance(tree, tuple) or (isinstance(tree, Sequence) and hasattr(tree, "spaces")):
        for index, subtree in enumerate(tree):
            yield from iterate_leaves(subtree, (*keys, index))
    else:
        yield keys, tree


def set_nested(tree: dict[Any, Any], keys: Sequence[str | int], value: Any) -> None:
    """Set `tree[keys[0]][keys[1]]...` to `value`, creating the intermediate dicts."""
    for key in keys[:-1]:
        tree = tree.setdefault(key, {})
    tree[keys[-1]] = value
