"""A trained policy in plain NumPy, for evaluation, data collection and deployment."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from antiexplore.policy.graph import ACTION, SAMPLE, Graph, build_mlp_graph
from antiexplore.policy.observation_spec import ObservationSpec
from antiexplore.policy.state_encoder import Categories, StateEncoder
from antiexplore.utils.errors import UserError, format_exception_summary
from antiexplore.utils.io import atomic_write

POLICY_FILE = "policy.safetensors"
POLICY_FORMAT, ENCODER_POLICY_FORMAT = 2, 3  # only a policy that has an encoder needs format 3

Observation = ArrayLike | Sequence[Any] | Mapping[str, Any]


class ObservationError(UserError, ValueError):
    """Raised for an observation that has the wrong shape or keys, a missing value or an unknown category."""


def unscale_action(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Map actions from [-1, 1] to [low, high], and clip them to that range.

    Args:
        action: Normalized actions, `[..., action_dim]`.
        low: Lower action bounds, `[action_dim]`.
        high: Upper action bounds, `[action_dim]`.

    Returns:
        Actions in the environment's units, `[..., action_dim]`.
    """
    return np.maximum(np.minimum(low + (action + 1) / 2 * (high - low), high), low)


@dataclass
class _LastStep:
    """A policy's previous call. A row of `actions` is NaN if its episode has ended since."""

    states: np.ndarray | None = None  # [..., state_dim], or None if there is no history
    actions: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [..., action size] float32


@dataclass(frozen=True)
class Policy:
    """A trained policy that maps raw observations to actions in the environment's units.

    It includes all preprocessing, and needs only NumPy and safetensors. A policy that was trained with a
    `history_length` is stateful: call it once per step, and call `reset` before each episode.

    Attributes:
        graph: The actor network as a graph of NumPy operations.
        bounds: Lower and upper bounds of continuous actions, each `[action_dim]`. None for discrete actions.
        layout: How a dict, tuple or image observation is flattened. None for vector observations.
        columns: The column names under the keys `"observation"` and `"action"`, if the dataset had any.
        encoder: The one-hot encoding and the history that a table's description requested, or None.
    """

    graph: Graph
    bounds: tuple[np.ndarray, np.ndarray] | None
    layout: ObservationSpec | None = None
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    encoder: StateEncoder | None = None
    _last_step: _LastStep = field(default_factory=_LastStep, init=False, repr=False, compare=False)

    @classmethod
    def load(cls, run: str | Path) -> Self:
        """Load a saved policy. Loading runs no code from the file.

        Args:
            run: A policy file, or a run directory, which stands for the policy of its latest checkpoint.

        Returns:
            The policy.

        Raises:
            UserError: If the file is missing, is corrupt or has a newer format.
        """
        path = Path(run) / POLICY_FILE if Path(run).is_dir() else Path(run)
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (FileNotFoundError, SafetensorError) as error:
            raise UserError(
                f"Cannot read a policy from {path}: {error}. Pass a run directory or a policy file."
            ) from None
        if metadata.get("format") not in ("1", str(POLICY_FORMAT), str(ENCODER_POLICY_FORMAT)):
            raise UserError(
                f"{path} is not a policy in format 1 to {ENCODER_POLICY_FORMAT}. Upgrade antiexplore."
            )
        has_encoder = metadata["format"] == str(ENCODER_POLICY_FORMAT)
        try:
            policy = cls(
                _parse_graph(metadata, arrays),
                (arrays["action_low"], arrays["action_high"]) if "action_low" in arrays else None,
                ObservationSpec.from_json(metadata["layout"]) if "layout" in metadata else None,
                json.loads(metadata.get("columns", "{}")),
                StateEncoder.from_json(metadata["encoder"]) if has_encoder else None,
            )
            if policy.encoder and policy.encoder.state_dim != policy.graph.state_dim:
                raise ValueError("the encoder and the graph have different state sizes")
            for sample in (False, True):  # Detect an invalid graph here, not during an episode.
                policy.compute_actions(np.zeros(policy.graph.state_dim), np.random.default_rng(0), sample)
        except (KeyError, IndexError, TypeError, ValueError, MemoryError) as error:
            raise UserError(
                f"{path} is a corrupt policy file ({format_exception_summary(error)}). Copy it again."
            ) from None
        return policy

    def save(self, path: Path) -> None:
        """Write the policy atomically as a safetensors file.

        Args:
            path: The file to create or replace.
        """
        arrays = {f"constant.{index}": values for index, values in self.graph.constants.items()}
        if self.bounds:
            arrays["action_low"], arrays["action_high"] = map(np.ascontiguousarray, self.bounds)
        metadata = {"format": str(POLICY_FORMAT), "graph": self.graph.to_json()}
        metadata |= {"layout": self.layout.to_json()} if self.layout else {}
        metadata |= {"columns": json.dumps(self.columns)} if self.columns else {}
        if self.encoder:
            metadata |= {"format": str(ENCODER_POLICY_FORMAT), "encoder": self.encoder.to_json()}
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(save(arrays, metadata))

    @property
    def sizes(self) -> tuple[int, int]:
        """The sizes of a flattened raw observation and of an action. A discrete action has size 1."""
        observation_size = self.encoder.column_count if self.encoder else self.graph.state_dim
        return observation_size, len(self.bounds[0]) if self.bounds else 1

    def __call__(
        self,
        observation: Observation,
        rng: np.random.Generator | None = None,
        previous_action: Observation | None = None,
    ) -> np.ndarray:
        """Compute the action that evaluation takes, which is deterministic for most algorithms.

        Args:
            observation: One observation or a batch: an array `[..., observation_dim]`, the dict, tuple or
                image that the environment returns, or a table's columns by name, as a dict, a Series or a
                DataFrame. Each row of a batch has its own history.
            rng: The source of noise for algorithms that sample their evaluation action, such as FQL. The
                default is a generator that this policy seeds with 0.
            previous_action: For the history, the action that was applied since the previous call, by
                position or by name. The default is the action that that call returned. NaN is a gap.

        Returns:
            Continuous actions `[..., action_dim]` within `bounds`, or discrete actions `[...]`. Those are
            int64, or the categories of a categorical action column that does not hold integers.

        Raises:
            ObservationError: If the observation has the wrong shape, a NaN, an infinity or an unknown
                category. Such a step is a gap, so the history restarts with the next call.
        """
        return self._take_step(observation, rng, False, previous_action)

    def sample(
        self,
        observation: Observation,
        rng: np.random.Generator | None,
        previous_action: Observation | None = None,
    ) -> np.ndarray:
        """Sample an action from the stochastic policy.

        Args:
            observation: One observation or a batch, as for calling the policy.
            rng: The source of noise. With None, the result is the action that evaluation takes.
            previous_action: As for calling the policy.

        Returns:
            Actions, as for calling the policy.

        Raises:
            ObservationError: As for calling the policy.
        """
        return self._take_step(observation, rng, rng is not None, previous_action)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Clear the history, at the start of an episode or after a gap. Without a history, do nothing.

        Args:
            rows: The indices or a boolean mask of the batch's rows to clear. The default is all rows, after
                which the batch may have another shape.
        """
        if rows is None:
            self._last_step.states = None
        elif self._last_step.states is not None and np.size(rows):
            self._last_step.actions[np.asarray(rows)] = np.nan

    def encode_observation(self, observation: Observation) -> np.ndarray:
        """Return the states `[..., state_dim]` that the network takes at the start of an episode.

        Without a `history_length`, these are its states at any step. The history does not change.

        Args:
            observation: One observation or a batch, as for calling the policy.

        Raises:
            ObservationError: As for calling the policy.
        """
        cells, encoder = self._flatten_observation(observation), self.encoder
        values = self._convert_cells(cells, encoder.categories, "observation") if encoder else cells
        if not np.isfinite(values).all():
            name = self._get_column_name("observation", np.argwhere(~np.isfinite(values))[0, -1])
            problem = "NaN or infinite" + (", or a missing value" if encoder else "")
            raise ObservationError(f"The observation's {name} is {problem}, so there is no action.")
        return encoder.create_initial_states(encoder.observation_map.apply(values)) if encoder else values

    def compute_actions(
        self, states: np.ndarray, rng: np.random.Generator | None = None, sample: bool = False
    ) -> np.ndarray:
        """Compute actions for preprocessed states. This neither validates them nor changes the history.

        Args:
            states: `[..., state_dim]`, as in `Dataset.transitions.states`.
            rng: The source of noise, as for calling the policy.
            sample: Whether to sample from the stochastic policy.

        Returns:
            Continuous actions `[..., action_dim]` within `bounds`, or `[...]` int64 from `Dataset.choices`.
        """
        actions = self.graph.compute_output(
            SAMPLE if sample else ACTION,
            states.astype(np.float32, copy=False).reshape(-1, states.shape[-1]),
            lambda shape: (rng or self._default_rng).standard_normal(shape, np.float32),
        )
        if self.bounds is None:
            return actions.reshape(states.shape[:-1]).astype(np.int64)
        return unscale_action(actions.reshape(*states.shape[:-1], actions.shape[1]), *self.bounds)

    @cached_property
    def _default_rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def _take_step(
        self,
        observation: Observation,
        rng: np.random.Generator | None,
        sample: bool,
        previous_action: Observation | None,
    ) -> np.ndarray:
        last_step, encoder = self._last_step, self.encoder
        last_states, last_step.states = last_step.states, None  # a step that raises is a gap
        states = self.encode_observation(observation)
        if encoder is None:
            return self.compute_actions(states, rng, sample)
        batch_shape = states.shape[:-1]
        if last_states is not None:
            if last_states.shape != states.shape:
                raise ObservationError(
                    f"The policy has a history for the batch shape {last_states.shape[:-1]}, but got "
                    f"{batch_shape}. Call reset() first."
                )
            applied = last_step.actions
            if previous_action is not None:
                applied = np.where(np.isnan(applied), np.nan, self._convert_action(previous_action))
            advanced = encoder.advance_states(
                last_states,
                applied if self.bounds else applied[..., 0],
                states[..., : encoder.observation_dim],
            )
            states = np.where(np.isnan(applied).any(-1, keepdims=True), states, advanced)
        actions = self.compute_actions(states, rng, sample)
        if encoder.history_length:
            last_step.states = states
            last_step.actions = np.array(actions, np.float32).reshape(*batch_shape, self.sizes[1])
        if encoder.choices and encoder.action_categories:
            return np.asarray(encoder.action_categories.values[np.searchsorted(encoder.choices, actions)])
        return actions

    def _flatten_observation(self, observation: Any) -> np.ndarray:
        """Return `[..., observation_dim]`: float32, or the unconverted cells if the policy has an encoder."""
        size, dtype = self.sizes[0], object if self.encoder else np.float32
        try:
            if self.layout:
                observation = self.layout.flatten(observation)
            elif hasattr(observation, "keys") and "observation" in self.columns:
                observation = _select_columns(observation, self.columns["observation"], "The observation")
            is_numeric = isinstance(observation, np.ndarray) and observation.dtype.kind in "biuf"
            cells = observation if is_numeric and self.encoder else np.asarray(observation, dtype)
        except ObservationError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            expected = self.layout.to_json() if self.layout else f"{size} numbers"
            raise ObservationError(
                f"The policy expects an observation of {expected} ({format_exception_summary(error)})."
            ) from None
        if cells.shape[-1:] != (size,):
            raise ObservationError(
                f"The policy expects {size} observation values, but got the shape {cells.shape}."
            )
        return cells

    def _convert_cells(
        self, cells: np.ndarray, categories: Mapping[int, Categories], role: str
    ) -> np.ndarray:
        """Return `cells` as float32, with the code of each category, and NaN for each missing value."""
        assert self.encoder
        values = np.empty(cells.shape, np.float32)
        for index in range(cells.shape[-1]):
            column, known = cells[..., index], categories.get(index)
            if known:
                codes = known.find_codes(column.ravel())
                if None in codes:
                    cell = str(column.flat[codes.index(None)])
                    raise ObservationError(
                        f"The {role}'s {self._get_column_name(role, index)} is {cell[:40]!r}, which did not "
                        f"occur in training. Its categories are {', '.join(known.names):.200}."
                    )
                values[..., index] = np.array(codes).reshape(column.shape)
                continue
            try:
                values[..., index] = column
            except (TypeError, ValueError) as error:
                raise ObservationError(
                    f"The {role}'s {self._get_column_name(role, index)} is not a number "
                    f"({format_exception_summary(error)})."
                ) from None
            for marker in self.encoder.missing_markers:
                values[..., index][values[..., index] == np.float32(marker)] = np.nan
        return values

    def _convert_action(self, action: Any) -> np.ndarray:
        """Return `previous_action` in the form of `_LastStep.actions`, with NaN where it is missing."""
        assert self.encoder
        if hasattr(action, "keys"):
            action = _select_columns(action, self.columns["action"], "previous_action")
        cells, shape = np.asarray(action, object), self._last_step.actions.shape
        if cells.shape != shape and (*cells.shape, 1) != shape:
            raise ObservationError(f"previous_action must have the shape {shape}, not {cells.shape}.")
        if (choices := self.encoder.choices) is None:
            values = self._convert_cells(cells.reshape(shape), {}, "action")
            if np.isinf(values).any():
                raise ObservationError("previous_action is infinite. Pass NaN if it is unknown.")
            return values
        categories = self.encoder.get_action_categories()
        codes = self._convert_cells(cells.reshape(shape), {0: categories}, "action")
        indices = (codes[..., None] == categories.codes).argmax(-1)
        return np.where(np.isnan(codes), np.float32(np.nan), np.array(choices, np.float32)[indices])

    def _get_column_name(self, role: str, index: int) -> str:
        return self.columns[role][index] if role in self.columns else f"value {index}"


def _select_columns(row: Any, names: Sequence[str], subject: str) -> Any:
    """Return the cells `[..., len(names)]` of a dict, a Series or a DataFrame, in the order of `names`.

    The name `x[1]` also stands for that element of a vector `x`. A pandas object that has none of the names
    is returned as it is, and so read by position.
    """
    columns, absent_names = [], []
    for name in names:
        if name in row:
            columns.append(np.asarray(row[name], object))
        elif (match := re.fullmatch(r"(.+)\[(\d+)\]", name)) and match[1] in row:
            columns.append(np.array(list(row[match[1]]), object)[..., int(match[2])])
        else:
            absent_names.append(name)
    if not columns and not isinstance(row, Mapping):
        return row
    if absent_names:
        raise ObservationError(f"{subject} has no column {absent_names[0]!r}, which the policy needs.")
    return np.stack(np.broadcast_arrays(*columns), -1)


def _parse_graph(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> Graph:
    """Build the graph from the contents of a policy file in any format."""

    def collect_arrays(prefix: str) -> dict[int, np.ndarray]:
        names = {int(name.removeprefix(prefix)): name for name in arrays if name.startswith(prefix)}
        return {index: arrays[names[index]] for index in sorted(names)}

    if metadata["format"] == "1":
        return build_mlp_graph([*collect_arrays("weight.").values()], [*collect_arrays("bias.").values()])
    return Graph.from_json(metadata["graph"], collect_arrays("constant."))
