"""The interface between an algorithm and the engine: batches, objectives, target networks and phases."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from antiexplore.data.dataset import Transitions
from antiexplore.nets.population import Noise, enable_dropout
from antiexplore.utils.errors import UserError, make_unknown_name_error

Metrics = dict[str, Tensor]
"""Named losses or diagnostics, each with the shape `[runs]`."""

Targets = dict[str, Tensor]
"""Named tensors `[runs, batch, ...]` that an on-policy agent computes once for each rollout."""

Transform = Callable[[Tensor], Tensor]
Schedule = Callable[[Tensor], Tensor]  # maps the update index [runs, 1] to a rate
Rate = float | Tensor | Schedule  # a tensor is [runs, 1], and is read again at each update


class InputTransform(NamedTuple):
    """Maps stored states and rewards to those that the losses receive."""

    state: Transform = lambda state: state
    reward: Transform = lambda reward: reward


class NStep(NamedTuple):
    """The parts of an n-step target, which is `reward + discount * V(state)`.

    Attributes:
        reward: Discounted sum of the rewards, `[runs, batch]`.
        state: State after n steps, or at the episode's end if that is earlier, `[runs, batch, state_dim]`.
        discount: γ to the power of the number of steps taken, or 0 after a terminal, `[runs, batch]`.
    """

    reward: Tensor
    state: Tensor
    discount: Tensor


class Window(NamedTuple):
    """For each row of a batch, up to n consecutive transitions of its episode, starting with that row.

    Attributes:
        rewards: `[runs, n, batch]`. Entries from index `length` on are padding.
        length: Number of transitions, from 1 to n, `[runs, batch]`.
        last: The last transition of each window.
    """

    rewards: Tensor
    length: Tensor
    last: "Batch"

    def compute_n_step(self, gamma: Tensor | float, scale_reward: Transform) -> NStep:
        """Discount the rewards. `scale_reward` receives all of them at once, as `[runs, n * batch]`."""
        offsets = torch.arange(self.rewards.shape[1], device=self.rewards.device)
        discounts = (gamma ** offsets[None].to(self.rewards.dtype))[..., None]  # [runs or 1, n, 1]
        rewards = scale_reward(self.rewards.flatten(1)).view_as(self.rewards)
        reward = (discounts * rewards).where(offsets[:, None] < self.length[:, None], 0).sum(1)
        discount = gamma ** self.length.to(reward.dtype) * (1 - self.last.terminal)
        return NStep(reward, self.last.next_state, discount)


class EpisodeIndex:
    """Looks up the episode context of an offline dataset's rows. Its tables are built on first use.

    Every method takes row indices `[runs, batch]`.
    """

    def __init__(self, data: Transitions, states: Tensor, transform_state: Transform) -> None:
        self._data, self._states, self._transform_state = data, states, transform_state

    def get_next_action(self, rows: Tensor) -> Tensor:
        return self._next_actions[0][rows]

    def has_next_action(self, rows: Tensor) -> Tensor:
        return self._next_actions[1][rows]

    def get_first_row(self, rows: Tensor) -> Tensor:
        return self._episode_bounds[0][rows]

    def get_last_row(self, rows: Tensor) -> Tensor:
        return self._episode_bounds[1][rows]

    def get_start_state(self, rows: Tensor) -> Tensor:
        return self._transform_state(self._states[self.get_first_row(rows)])

    @cached_property
    def _next_actions(self) -> list[Tensor]:
        """Each row's next action, and whether the dataset has one."""
        return [torch.from_numpy(array).to(self._states) for array in self._data.get_next_actions()]

    @cached_property
    def _episode_bounds(self) -> list[Tensor]:
        """For each row, the indices of its episode's first and last rows."""
        starts, ends = self._data.episode_start_indices, np.flatnonzero(self._data.episode_ends)
        lengths = ends - starts + 1
        return [torch.from_numpy(rows.repeat(lengths)).to(self._states.device) for rows in (starts, ends)]


@dataclass(frozen=True)
class Batch:
    """The transitions that each run has sampled for one update.

    `next_action`, `has_next_action`, `first`, `last` and `start_state` depend on the order of an offline
    dataset's rows, and raise `UserError` in online mode.

    Attributes:
        state: Result of the agent's `prepare_state`, `[runs, batch, state_dim]`.
        action: Values in `[-1, 1]`, or one-hot vectors for discrete actions, `[runs, batch, action_dim]`.
        reward: `[runs, batch]`.
        next_state: `[runs, batch, state_dim]`.
        terminal: 1 where the next state is terminal and 0 elsewhere, `[runs, batch]`.
        noise: Source of standard normal samples from each run's seed. It takes a shape `[runs, ...]`.
        count: Number of finished updates, as a scalar. `update` has the same value for each run.
        rows: Indices of the transitions in the dataset or replay buffer, `[runs, batch]`.
        episodes: Episode lookup tables of the offline dataset, or None in online mode.
        pixels: The current and next images as bytes, each `[runs, batch, image.size]`, or None for vectors.
        gather_window: Function from a batch and n to its `Window`, which `n_step` uses.
        targets: For an on-policy agent, this batch's rows of the result of `compute_targets`.
    """

    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor
    terminal: Tensor
    noise: Noise
    count: Tensor = field(default_factory=lambda: torch.zeros(()))
    rows: Tensor = field(default_factory=lambda: torch.zeros(()))
    episodes: EpisodeIndex | None = None
    pixels: tuple[Tensor, Tensor] | None = None
    gather_window: Callable[["Batch", int], Window] | None = None
    targets: Targets = field(default_factory=dict)

    @property
    def observation(self) -> Tensor:
        """The pixels `[runs, batch, image.size]` if observations are images, and otherwise `state`."""
        return self.pixels[0] if self.pixels else self.state

    @property
    def next_observation(self) -> Tensor:
        """The next pixels if observations are images, and otherwise `next_state`."""
        return self.pixels[1] if self.pixels else self.next_state

    @property
    def update(self) -> Tensor:
        """The zero-based index of this update within its phase, `[runs, 1]`."""
        return self.count.to(self.terminal.dtype).expand(len(self.terminal), 1)

    @property
    def next_action(self) -> Tensor:
        """The dataset's action in `next_state`, or `action` if it has none, `[runs, batch, action_dim]`."""
        return self._episode_index.get_next_action(self.rows)

    @property
    def has_next_action(self) -> Tensor:
        """1 where the dataset has an action in `next_state` and 0 elsewhere, `[runs, batch]`."""
        return self._episode_index.has_next_action(self.rows)

    @property
    def first(self) -> Tensor:
        """1 where the transition starts an episode and 0 elsewhere, `[runs, batch]`."""
        return (self.rows == self._episode_index.get_first_row(self.rows)).to(self.terminal.dtype)

    @property
    def last(self) -> Tensor:
        """1 where the transition ends an episode, by a terminal or a time limit, `[runs, batch]`."""
        return (self.rows == self._episode_index.get_last_row(self.rows)).to(self.terminal.dtype)

    @property
    def start_state(self) -> Tensor:
        """The initial state of each transition's episode, `[runs, batch, state_dim]`."""
        return self._episode_index.get_start_state(self.rows)

    def n_step(self, n: int, gamma: Tensor | float, scale_reward: Transform = lambda reward: reward) -> NStep:
        """Compute the parts of an n-step target. The sum never continues into the next episode.

        Args:
            n: Maximum number of steps.
            gamma: Discount factor, as a number or `[runs, 1]`.
            scale_reward: Function that is applied to each step's rewards `[runs, batch]`.

        Returns:
            The `reward`, `state` and `discount` of the target `reward + discount * V(state)`.
        """

        def scale_each_step(rewards: Tensor) -> Tensor:
            return torch.vmap(scale_reward, 1, 1)(rewards.unflatten(1, (n, -1))).flatten(1)

        assert self.gather_window
        return self.gather_window(self, n).compute_n_step(gamma, scale_each_step)

    @property
    def _episode_index(self) -> EpisodeIndex:
        if self.episodes is None:
            raise UserError(
                "batch.next_action, has_next_action, first, last and start_state are not available in "
                "online mode. Use --mode offline."
            )
        return self.episodes


@dataclass(frozen=True)
class Situation:
    """The input of an agent's `act` method in online mode.

    Attributes:
        state: Result of the agent's `prepare_state`, `[runs, 1, state_dim]`. For an on-policy agent the
            second axis is over its environments.
        step: Number of agent steps so far, `[runs, 1, 1]`.
        noise: Source of standard normal samples that are new at every step.
        held_noise: Source of samples that change only every `noise_period` steps and at each episode's start.
            For an on-policy agent they change at each rollout's start.
    """

    state: Tensor
    step: Tensor
    noise: Noise
    held_noise: Noise


@dataclass(frozen=True)
class Adam:
    """Optimizer options for one module of an `Objective`. A plain learning rate means `Adam(rate)`.

    Attributes:
        rate: Learning rate. It is a number, a `[runs, 1]` tensor that is read at each update, or a function
            of the update index such as `cosine_decay(...)`.
        clip_norm: Maximum norm of each run's gradient for this module.
        weight_decay: Decoupled weight decay, as in AdamW.
    """

    rate: Rate
    clip_norm: float | Tensor | None = None
    weight_decay: float | Tensor | None = None


@dataclass(frozen=True)
class CosineDecay:
    """The result of `cosine_decay`. The CPU optimizer calls `compute_factor` with an int, which is faster."""

    rate: float | Tensor
    updates: int

    def __call__(self, update: Tensor) -> Tensor:
        return self.rate * self.compute_factor(update)

    def compute_factor(self, update: Any) -> Any:
        """Return the factor on `rate` at the index `update`, which is a number or a tensor."""
        angle = math.pi * (update / self.updates)
        cosine = (
            angle.clamp(max=math.pi).cos() if isinstance(angle, Tensor) else math.cos(min(angle, math.pi))
        )
        return (1 + cosine) / 2


def cosine_decay(rate: float | Tensor, updates: int) -> Schedule:
    """Create a cosine learning rate schedule.

    Args:
        rate: Learning rate of the first update, as a number or `[runs, 1]`.
        updates: Number of updates after which the learning rate is 0.

    Returns:
        A function from the update index `[runs, 1]` to the learning rate `[runs, 1]`.
    """
    return CosineDecay(rate, updates)


@dataclass(frozen=True)
class _Periodic:
    """A part of a phase that is active in the updates `range(start, until, every)`."""

    _: KW_ONLY
    every: int = 1
    start: int = 0
    until: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.every, int) and isinstance(self.start, int) and self.every > 0 <= self.start):
            raise UserError(
                "`every` must be a positive int and `start` a non-negative int. "
                "If the value comes from the config, annotate its field as Count."
            )

    def is_due(self, update: int) -> bool:
        """Return whether this part is active in the update with the index `update`."""
        return update in self._list_due_updates(update + 1)

    def count_due_updates(self, stop: int) -> int:
        """Count the updates before the index `stop` in which this part is active."""
        return len(self._list_due_updates(stop))

    def _list_due_updates(self, stop: int) -> range:
        return range(self.start, stop if self.until is None else min(stop, self.until), self.every)


@dataclass(frozen=True)
class Objective(_Periodic):
    """A set of losses and the modules that their sum trains. Each objective has its own Adam moments.

    Attributes:
        losses: Function from a `Batch` to named losses, each `[runs]`.
        learning_rates: A learning rate or an `Adam` for each module to train. No other module is changed.
        every (int): Run only in every `every`-th update. Keyword only, by default 1.
        start (int): Index of the first update in which to run. Keyword only, by default 0.
        until (int | None): Index of the first update from which to stop running. Keyword only.
    """

    losses: Callable[[Batch], Metrics]
    learning_rates: Mapping[Any, Rate | Adam]

    @property
    def name(self) -> str:
        """The loss function's name without the suffix `_losses`, such as `critic` for `critic_losses`."""
        return getattr(self.losses, "__name__", "objective").removesuffix("_losses")

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters of all trained modules."""
        return [parameter for module in self.learning_rates for parameter in module.parameters()]

    def compute_losses(self, batch: Batch) -> Metrics:
        """Call `losses` with dropout enabled.

        Args:
            batch: Transitions, and the noise source of the dropout masks.

        Returns:
            Named losses, each `[runs]`.
        """
        with enable_dropout(batch.noise):
            return self.losses(batch)

    def compute_gradients(self, losses: Metrics) -> Sequence[Tensor]:
        """Differentiate the sum of the losses.

        Args:
            losses: Result of `compute_losses`.

        Returns:
            One gradient for each element of `parameters`.
        """
        # Runs share no weights, so the gradient of the sum over runs is each run's own gradient.
        totals = [loss.sum() for loss in losses.values() if loss.requires_grad]
        return torch.autograd.grad(totals, self.parameters, materialize_grads=True)


@dataclass(frozen=True)
class Target(_Periodic):
    """A target network's Polyak update, `copy += tau * (source - copy)`, which follows the optimizer step.

    Attributes:
        copy: The target network, usually `frozen_copy(source)`.
        source: The network that it tracks.
        tau: Averaging rate, as a number, a `[runs, 1]` tensor or a function of the update index.
        every (int): Run only in every `every`-th update. Keyword only, by default 1.
        start (int): Index of the first update in which to run. Keyword only, by default 0.
        until (int | None): Index of the first update from which to stop running. Keyword only.
    """

    copy: nn.Module
    source: nn.Module
    tau: Rate


@dataclass(frozen=True)
class Phase:
    """The definition of one update.

    All objectives compute their gradients from the same weights and batch. Then the optimizer steps, and then
    the target networks are updated.

    Attributes:
        objectives: The losses and the modules that they train.
        targets: The target networks.
    """

    objectives: Sequence[Objective]
    targets: Sequence[Target] = ()

    def joined_by(self, *objectives: Objective) -> "Phase":
        """Add objectives.

        Args:
            *objectives: Objectives to append.

        Returns:
            A new phase with the same targets.
        """
        return replace(self, objectives=[*self.objectives, *objectives])

    def without(self, *names: str) -> "Phase":
        """Remove objectives.

        Args:
            *names: The `name` of each objective to remove, such as `"actor"` for `actor_losses`.

        Returns:
            A new phase with the same targets.

        Raises:
            UserError: If the phase has no objective with one of these names.
        """
        known_names = {objective.name for objective in self.objectives}
        for name in set(names) - known_names:
            raise make_unknown_name_error("objective", name, known_names)
        remaining = [objective for objective in self.objectives if objective.name not in names]
        return replace(self, objectives=remaining)

    def get_due_flags(self, update: int) -> tuple[bool, ...]:
        """Determine which parts of the phase are active in an update.

        Args:
            update: Zero-based index of the update.

        Returns:
            One flag for each objective, followed by one for each target.
        """
        return tuple(part.is_due(update) for part in (*self.objectives, *self.targets))
