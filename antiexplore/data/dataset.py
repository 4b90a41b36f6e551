"""`Dataset`, the validated form of every data source, with its transitions, statistics and load report."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from antiexplore.envs.env_hash import EnvHash, compute_env_hash
from antiexplore.envs.factory import EnvFactory
from antiexplore.policy import Policy
from antiexplore.policy.graph import Graph
from antiexplore.policy.observation_spec import ObservationSpec
from antiexplore.policy.state_encoder import StateEncoder
from antiexplore.utils.errors import UserError
from antiexplore.utils.frame_store import Image

_MAX_REGRESSION_ROWS, _MAX_RANDOM_FEATURES = 8192, 512
_MAX_PRIMAL_FEATURES = 4096  # with more features than this and than rows, ridge regression uses its dual form
_RIDGE_PENALTY = 1e-2
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745  # in standard deviations


class DataScales(NamedTuple):
    """A normalized state is `(state - mean) * gain`, and a normalized reward is the reward over `reward`."""

    mean: np.ndarray  # [state_dim]
    gain: np.ndarray  # [state_dim], 1 / standard deviation, or 0 for a constant column
    reward: float  # the root mean square of the rewards


@dataclass(frozen=True)
class Transitions:
    """The transitions that training samples from, as NumPy arrays with one row each.

    Attributes:
        states: [rows, state_dim] float32. For images, [rows, image.frames] indices into `frames`.
        actions: [rows, action_dim] float32, scaled to [-1, 1], or one-hot if `discrete`.
        rewards: [rows] float32.
        next_states: The same shape as `states`.
        terminals: [rows] bool. Only these rows stop bootstrapping.
        truncations: [rows] bool, true where a time limit or a gap in the data follows the row.
        actions_after_truncations: [truncation_count, action_dim], the action that was taken in the next
            state of each truncated row, or None if the source does not hold it.
        discrete: Whether the actions are discrete.
        image: The observations' format, or None if they are vectors.
        frames: [frame_count, image.frame_size] uint8, each distinct frame once, or None for vectors.
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    terminals: np.ndarray
    truncations: np.ndarray | None = None
    actions_after_truncations: np.ndarray | None = None
    discrete: bool = False
    image: Image | None = None
    frames: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def has_offline_data(self) -> bool:
        """False for an online run from scratch, where the arrays have no rows and only give the shapes."""
        return len(self) > 0

    @property
    def state_dim(self) -> int:
        """The number of values in a flattened observation."""
        return int(self.states.shape[1]) * (1 if self.frames is None else self.frames.shape[1])

    @property
    def observed(self) -> int | Image:
        """The input specification of an observation network: `image`, or else `state_dim`."""
        return self.image or self.state_dim

    @property
    def action_dim(self) -> int:
        """The size of an action vector, or the number of discrete actions."""
        return int(self.actions.shape[1])

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        """The arrays `states`, `actions`, `rewards`, `next_states` and `terminals`."""
        return self.states, self.actions, self.rewards, self.next_states, self.terminals

    def get_observations(self, rows: np.ndarray) -> np.ndarray:
        """Return observations in the form that a policy takes.

        Args:
            rows: [count] row indices.

        Returns:
            [count, state_dim], with frame indices replaced by their pixels.
        """
        states = self.states[rows]
        return states if self.frames is None else self.frames[states.astype(int)].reshape(len(states), -1)

    def take_first(self, rows: int) -> "Transitions":
        """Return a prefix of the transitions.

        Args:
            rows: The maximum number of rows.

        Returns:
            Views of the first rows and of the frames that they use, without truncations.
        """
        states, actions, rewards, next_states, terminals = (array[:rows] for array in self.columns)
        last_frame = max(states.max(initial=0), next_states.max(initial=0))
        frames = None if self.frames is None else self.frames[: int(last_frame) + 1]
        return Transitions(
            states, actions, rewards, next_states, terminals, None, None, self.discrete, self.image, frames
        )

    @cached_property
    def episode_ends(self) -> np.ndarray:
        """[rows] bool, true for each row that the following row does not continue."""
        ends = np.ones(len(self), bool)
        ends[:-1] = (self.next_states[:-1] != self.states[1:]).any(1) | (self.terminals[:-1] != 0)
        return ends if self.truncations is None else ends | self.truncations

    @cached_property
    def episode_start_indices(self) -> np.ndarray:
        """[episodes] int, the index of each episode's first row."""
        return np.flatnonzero(np.roll(self.episode_ends, 1))

    @cached_property
    def scales(self) -> DataScales:
        """The statistics for observation and reward normalization. Images are not normalized."""
        mean, gain = (np.zeros(1), np.ones(1)) if self.image else compute_state_scales(self.states)
        return DataScales(mean, gain, float(np.sqrt(np.square(self.rewards, dtype=np.float64).mean())))

    @cached_property
    def normalized(self) -> "Transitions":
        """A copy whose observations and rewards are normalized by `scales`."""
        if not self.has_offline_data:
            return self
        mean, gain, reward_scale = (np.float32(value) for value in self.scales)
        states, next_states = ((array - mean) * gain for array in (self.states, self.next_states))
        return replace(
            self, states=states, next_states=next_states, rewards=self.rewards / (reward_scale or 1)
        )

    @cached_property
    def action_noise(self) -> np.ndarray:
        """[action_dim], the standard deviation of the part of the action that the state does not predict."""
        return estimate_residual_std(self.normalized.states, self.actions)

    def get_next_actions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the action that the behavior policy took in each next state.

        Returns:
            The actions, [rows, action_dim], and [rows] bool that is true where the next action is known.
            Elsewhere the row's own action stands in.
        """
        is_known = ~self.episode_ends
        next_actions = np.where(is_known[:, None], np.roll(self.actions, -1, 0), self.actions)
        if self.truncations is not None and self.actions_after_truncations is not None:
            next_actions[self.truncations] = self.actions_after_truncations
            is_known |= self.truncations & (self.terminals == 0)
        return next_actions, is_known


@dataclass(frozen=True)
class LoadReport:
    """How a source was read. Loading prints it, and `run.json` stores it.

    Attributes:
        layout: How the source had arranged its steps.
        rows: The number of rows that the source held.
        transitions: The number of transitions that were made from them.
        columns: The source's keys or columns for each role, such as "observations".
        ignored_columns: The source's other keys or columns.
        repairs: A description of each change to the source's values or row order.
        warnings: A description of each feature of the data that has more than one possible reading.
        dropped_rows: The number of rows that did not become a transition, for each reason.
    """

    layout: str
    rows: int
    transitions: int
    columns: dict[str, list[str]]
    ignored_columns: list[str]
    repairs: list[str]
    warnings: list[str]
    dropped_rows: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as a JSON-serializable dict."""
        return asdict(self)


@dataclass(frozen=True)
class Dataset:
    """A validated dataset, as `load_dataset` returns it.

    Attributes:
        name: The name in score tables.
        transitions: The training data.
        episode_returns: [episodes] float64, the undiscounted return of each complete episode. May be empty.
        action_low: [action_dim] float32, the environment action that -1 stands for.
        action_high: [action_dim] float32, the environment action that 1 stands for.
        simulator: The factory of the evaluation environment, if there is one.
        preset: The D4RL, OGBench or built-in name whose hyperparameters apply, if any.
        layout: How structured observations were flattened, or None if they are vectors.
        column_names: For a table, the names of the "observations" and "actions" columns, in vector order.
        choices: For discrete actions, [action_dim] int, the action that each one-hot column stands for.
        load_report: How the source was read, or None if there is no offline data.
        encoder: For a table with `history_length`, `categorical` or numeric `missing_markers`, the layout of
            `transitions.states`, which are already one-hot encoded and stacked. Otherwise None.
        episode_rows: [episodes, 2] int, the start and the stop in `transitions` of each complete episode
            whose rows are adjacent there.
    """

    name: str
    transitions: Transitions
    episode_returns: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    simulator: EnvFactory | None
    preset: str | None
    layout: ObservationSpec | None = None
    column_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    choices: np.ndarray | None = None
    load_report: LoadReport | None = field(default=None, compare=False)
    encoder: StateEncoder | None = field(default=None, hash=False)
    episode_rows: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int), compare=False)

    @property
    def has_offline_data(self) -> bool:
        """False for an online run from scratch, where the dataset only describes the environment."""
        return self.transitions.has_offline_data

    @cached_property
    def is_complete_episode(self) -> np.ndarray:
        """For each of `transitions.episode_start_indices`, whether a complete episode starts there.

        It is false for a fragment that a gap, or the end of the recording, separates from its episode's rest.
        """
        starts, stride = self.transitions.episode_start_indices, len(self.transitions) + 1
        stops = np.flatnonzero(self.transitions.episode_ends) + 1
        return np.isin(starts * stride + stops, self.episode_rows @ [stride, 1])

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the transitions, action bounds and encoder, but not of file or key names."""
        digest, data = hashlib.sha256(), self.transitions
        arrays = [*data.columns, self.action_low, self.action_high]
        arrays += [array for array in (self.choices, data.frames) if array is not None]
        arrays += [np.array([*data.image.shape, data.image.brightest])] if data.image else []
        for array in arrays:
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        digest.update(self.encoder.to_json().encode() if self.encoder else b"")
        return digest.hexdigest()

    @cached_property
    def fingerprint(self) -> EnvHash:
        """The hash of the evaluation environment's code."""
        return compute_env_hash(self.simulator) if self.simulator else EnvHash(None)

    def normalize_actions(self, actions: np.ndarray) -> np.ndarray:
        """Convert actions from the environment's units to those of `transitions.actions`.

        Args:
            actions: [..., action_dim], or [...] for discrete actions.

        Returns:
            [..., action_dim] float32, in [-1, 1] or one-hot.
        """
        if self.choices is not None:
            return (actions[..., None] == self.choices).astype(np.float32)
        low, high = self.action_low, self.action_high
        return ((2 * actions - (high + low)) / np.where(high > low, high - low, 1)).astype(np.float32)

    def create_policy(self, graph: Graph) -> Policy:
        """Wrap an actor that was trained on this dataset.

        Args:
            graph: The traced actor. Its outputs are actions in [-1, 1], or scores of discrete actions.

        Returns:
            A policy that takes the environment's observations and acts in the environment's units.
        """
        columns = {role.removesuffix("s"): list(names) for role, names in self.column_names.items()}
        if self.choices is None:
            return Policy(graph, (self.action_low, self.action_high), self.layout, columns, self.encoder)
        graph = Graph(list(graph.nodes), dict(graph.constants), dict(graph.outputs))
        choices = graph.add_constant(self.choices)
        for name, scores in graph.outputs.items():
            graph.outputs[name] = graph.add_node(
                "take", choices, graph.add_node("argmax", scores, sizes=[len(self.choices)])
            )
        return Policy(graph, None, self.layout, columns, self.encoder)

    def find_encoding_difference(self, policy: Policy) -> str | None:
        """Compare a policy's preprocessing with that of `transitions.states`.

        Args:
            policy: A policy, which may have been trained on another dataset.

        Returns:
            What the two differ in, as a noun phrase, or None if the policy can act on these states.
        """
        identity = StateEncoder(self.transitions.state_dim)
        return (policy.encoder or identity).find_difference(self.encoder or identity)

    def check_online_support(self) -> None:
        """Raise `UserError` unless the states are the environment's observations, as they are online."""
        if self.encoder and (self.encoder.history_length or self.encoder.categories):
            raise UserError(
                f"{self.name} has `history_length` or `categorical`, which online training does not support. "
                "Train offline, or remove those entries."
            )


def compute_state_scales(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `mean` and `gain` of `DataScales` for [rows, state_dim] states.

    A column with two distinct values is mapped to 0 and 1. Standardizing a rare flag would make it hundreds
    of standard deviations high.
    """
    mean, low, high = states.mean(0, dtype=np.float64), states.min(0), states.max(0)
    blocks = np.array_split(states, 1 + states.size // 2**20)  # avoids a float64 copy of all rows
    std = np.sqrt(sum(np.square(block - mean).sum(0) for block in blocks) / len(states))
    is_flag = np.ones(len(mean), bool)
    for block in blocks:
        if is_flag.any():
            is_flag &= ((block == low) | (block == high)).all(0)
    spread = np.where(is_flag, high.astype(float) - low, std)
    # If all columns are flags, a constant column is a flag that the data never sets, and keeps its input.
    gain = np.full_like(mean, is_flag.all() and bool(spread.any()) and 1 / spread.max())
    return np.where(is_flag, low, mean), np.divide(1, spread, out=gain, where=spread > 0)


def estimate_residual_std(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Return each output's residual standard deviation under ridge regression on random ReLU features.

    The estimate uses the median residual, so a controller's few sharp switches do not count as noise.

    Args:
        inputs: [rows, input_dim], standardized.
        outputs: [rows, output_dim].
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(inputs))[:_MAX_REGRESSION_ROWS]
    x, y, hidden_dim = inputs[rows], outputs[rows], min(_MAX_RANDOM_FEATURES, 1 + len(rows) // 16)
    hidden = x @ rng.normal(0, x.shape[1] ** -0.5, (x.shape[1], hidden_dim)) + rng.normal(size=hidden_dim)
    features = np.column_stack([hidden.clip(min=0), x, np.ones(len(x))])
    if features.shape[1] > max(len(rows), _MAX_PRIMAL_FEATURES):
        weights = features.T @ np.linalg.solve(features @ features.T + _RIDGE_PENALTY * np.eye(len(rows)), y)
    else:
        gram = features.T @ features + _RIDGE_PENALTY * np.eye(features.shape[1])
        weights = np.linalg.solve(gram, features.T @ y)
    return np.median(np.abs(features @ weights - y), 0) / _NORMAL_MEDIAN_ABSOLUTE_DEVIATION
