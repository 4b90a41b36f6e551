"""Adam and Polyak averaging with separate hyperparameters for each run, on full-precision master weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice

import torch
from torch import Tensor, nn

from antiexplore.engine.objective import Adam, CosineDecay, Objective, Phase, Rate
from antiexplore.nets.normalization import RunningMoments
from antiexplore.utils.errors import UserError

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
# The moments of a dead unit decay to subnormal floats and stay there, which slows Adam on a CPU many times
# over. A moment below FLUSH_THRESHOLD changes no weight, and stays normal for FLUSH_INTERVAL more updates.
FLUSH_THRESHOLD, FLUSH_INTERVAL = 1e-30, 100

StepFunction = Callable[[Sequence[Tensor]], None]  # applies the gradients of all objectives that are due


@dataclass(frozen=True)
class MasterWeight:
    """One parameter or buffer, flattened to `[runs, size]`."""

    name: str
    master: Tensor  # shares the module's memory unless the module uses bfloat16
    bfloat16_copy: Tensor | None  # the module's own tensor, if it uses bfloat16

    def sync_bfloat16_copy(self) -> None:
        if self.bfloat16_copy is not None:
            self.bfloat16_copy.copy_(self.master)


class MasterWeights:
    """An agent's tensors in full precision. Most optimizer steps are too small to change a bfloat16 value.

    Attributes:
        tensors: The full-precision state dict, whose keys are checkpoint keys.
        parameters: The master weight of each of the agent's parameters.
        buffers: The agent's buffers, including non-persistent ones.
        statistics: The agent's `RunningMoments` modules.
    """

    def __init__(self, agent: nn.Module, run_count: int) -> None:
        self.run_count = run_count
        self.statistics = [module for module in agent.modules() if isinstance(module, RunningMoments)]
        self.buffers = list(agent.buffers())
        self.tensors: dict[str, Tensor] = {}
        self._by_tensor: dict[Tensor, MasterWeight] = {}
        for name, tensor in agent.state_dict(keep_vars=True).items():
            if tensor in self._by_tensor:  # a module with two attribute names is stored under both
                self.tensors[name] = self.tensors[self._by_tensor[tensor].name]
                continue
            values = torch.atleast_1d(tensor.detach())
            bfloat16_copy = values.view(run_count, -1) if values.dtype == torch.bfloat16 else None
            self.tensors[name] = values if bfloat16_copy is None else values.float()
            self._by_tensor[tensor] = MasterWeight(
                name, self.tensors[name].view(run_count, -1), bfloat16_copy
            )
        self.parameters = self.get_module_weights(agent)
        self.dtype = self.parameters[0].master.dtype
        self.has_bfloat16_copies = any(weight.bfloat16_copy is not None for weight in self.parameters)

    def get_module_weights(self, module: nn.Module) -> list[MasterWeight]:
        if any(parameter not in self._by_tensor for parameter in module.parameters()):
            raise UserError(
                f"A phase uses a {type(module).__name__} that is not a submodule of the agent. "
                "Assign it to an attribute of self in the constructor."
            )
        return [self._by_tensor[parameter] for parameter in module.parameters()]

    def sync_bfloat16_weights(self) -> None:
        """Copy the master weights into the bfloat16 modules. Call this after writing to `tensors`."""
        for weight in self._by_tensor.values():
            weight.sync_bfloat16_copy()

    def bind_staged_counts(self, step: StepFunction) -> StepFunction:
        """Wrap an eager `step` so that it first resets each `staged_count` to its present value.

        Compiled losses write a statistic's staged tensor, but do not set this Python attribute.
        """
        counts = {moments: moments.staged_count for moments in self.statistics if moments.staged_count}

        def run_step(gradients: Sequence[Tensor]) -> None:
            for moments, count in counts.items():
                moments.staged_count = count
            step(gradients)

        return run_step

    @contextmanager
    def restore_on_exit(self, extra_tensors: Iterable[Tensor] = ()) -> Iterator[Callable[[], None]]:
        """Restore the agent's tensors and `extra_tensors` on exit. Yields a function that does so earlier."""
        tensors = dict.fromkeys([*self.tensors.values(), *self.buffers, *extra_tensors])
        snapshot = {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors}

        @torch.no_grad()
        def restore_tensors() -> None:
            for tensor, value in snapshot.items():
                tensor.copy_(value)
            self.sync_bfloat16_weights()

        try:
            yield restore_tensors
        finally:
            restore_tensors()
            for moments in self.statistics:
                moments.discard_staged()


@dataclass(frozen=True)
class _ParameterGroup:
    """One module in one objective. Each group has its own Adam moments, like a separate torch optimizer."""

    options: Adam
    weights: list[MasterWeight]
    moments: list[tuple[Tensor, Tensor]]  # each weight's first and second moment, [runs, size]
    shapes: list[torch.Size]  # of the module's parameters

    @cached_property
    def parameter_views(self) -> list[list[Tensor]]:
        """The weights, first moments and second moments, viewed in the shapes of their gradients."""
        tensor_lists = [weight.master for weight in self.weights], *zip(*self.moments, strict=True)
        return [list(map(Tensor.view, tensors, self.shapes)) for tensors in tensor_lists]


class PopulationOptimizer:
    """Applies a phase's Adam steps and target network updates, and commits running statistics.

    Attributes:
        moments: All Adam moments by checkpoint key, `adam.mean.<weight>` and `adam.square.<weight>`. If a
            weight is trained by several objectives, the later ones append `.<objective name>`.
    """

    def __init__(self, phase: Phase, weights: MasterWeights, update_count: Tensor) -> None:
        """`update_count` is a scalar on the device, which `apply_gradients` increments."""
        self._phase, self._weights, self._update_count = phase, weights, update_count
        self.moments: dict[str, Tensor] = {}
        self._moment_objectives: dict[str, Objective] = {}
        self._groups = [
            [self._create_group(objective, module, rate) for module, rate in objective.learning_rates.items()]
            for objective in phase.objectives
        ]
        self._target_pairs = [
            list(zip(*map(weights.get_module_weights, (target.copy, target.source)), strict=True))
            for target in phase.targets
        ]
        self._zeros = torch.zeros(weights.run_count, 1, dtype=weights.dtype, device=update_count.device)

    def list_used_moments(self, update_count: int) -> list[str]:
        """List the keys of the moments that have been updated at least once after `update_count` updates."""
        objectives = self._moment_objectives
        return [key for key, objective in objectives.items() if objective.count_due_updates(update_count)]

    def flush_tiny_moments(self) -> None:
        """Set the Adam moments whose magnitude is at most `FLUSH_THRESHOLD` to zero."""
        for moment in self.moments.values():
            moment.masked_fill_(moment.abs() <= FLUSH_THRESHOLD, 0)

    def apply_gradients(
        self, gradients: Sequence[Tensor], due: Sequence[bool] | None = None, fused: bool = False
    ) -> None:
        """Finish one update.

        Args:
            gradients: One gradient for each parameter of the objectives that are due, in the phase's order.
            due: Result of `Phase.get_due_flags`. By default every objective and target is due.
            fused: Call torch's fused Adam kernel once for each module. This reads the learning rates into
                Python, so it suits only a CPU and cannot be compiled.
        """
        objectives, targets = self._phase.objectives, self._phase.targets
        due = due or [True] * (len(objectives) + len(targets))
        remaining = iter(gradients)
        for objective, groups in compress(zip(objectives, self._groups, strict=True), due):
            (self._apply_fused_adam if fused else self._apply_adam)(objective, groups, remaining)
        for target, pairs in compress(zip(targets, self._target_pairs, strict=True), due[len(objectives) :]):
            self._update_target(pairs, target.tau, fused)
        for moments in self._weights.statistics:
            moments.commit_staged()
        self._update_count += 1

    def _update_target(
        self, pairs: Sequence[tuple[MasterWeight, MasterWeight]], tau: Rate, fused: bool
    ) -> None:
        """Move the first weight of each pair toward the second by the fraction `tau`."""
        if fused and pairs and len(taus := set(self._list_rates(tau))) == 1:
            torch._foreach_lerp_(*([weight.master for weight in x] for x in zip(*pairs, strict=True)), *taus)
        else:
            run_taus = self._evaluate_rate(tau)
            for copy, source in pairs:
                copy.master.lerp_(source.master, run_taus)
        for copy, _ in pairs:
            copy.sync_bfloat16_copy()

    def _apply_adam(
        self, objective: Objective, groups: Sequence[_ParameterGroup], remaining: Iterator[Tensor]
    ) -> None:
        steps = ((self._update_count - objective.start) // objective.every + 1).to(self._zeros.dtype)
        # Bias corrections. Writing `1 - BETA_1**steps` would put a CPU constant into the CUDA graph.
        mean_correction = -(steps * math.log(BETA_1)).expm1()
        root_correction = (-(steps * math.log(BETA_2)).expm1()).sqrt()
        for group in groups:
            rate, weight_decay = self._evaluate_rate(group.options.rate), group.options.weight_decay
            gradients = self._take_gradients(group, remaining)
            epsilon, step_size = EPSILON * root_correction, rate * root_correction / mean_correction
            for weight, (mean, square), gradient in zip(group.weights, group.moments, gradients, strict=True):
                flat_gradient = gradient.reshape(mean.shape)
                if weight_decay is not None:
                    weight.master.mul_(1 - rate * weight_decay)
                mean.lerp_(flat_gradient, 1 - BETA_1)
                square.mul_(BETA_2).addcmul_(flat_gradient, flat_gradient, value=1 - BETA_2)
                # Dead units have a second moment of 0, whose square root is ten times slower on a CPU.
                root = square.clamp(min=1e-37).sqrt_()
                weight.master.addcdiv_(mean, root.add_(epsilon).div_(step_size), value=-1)
                weight.sync_bfloat16_copy()

    def _apply_fused_adam(
        self, objective: Objective, groups: Sequence[_ParameterGroup], remaining: Iterator[Tensor]
    ) -> None:
        """Python overhead can exceed the kernel's time, so this uses cached views and reshapes nothing."""
        steps = torch.scalar_tensor(objective.count_due_updates(int(self._update_count)) + 1)
        for group in (group for group in groups if group.weights):
            masters, means, squares = group.parameter_views
            gradients = [gradient.contiguous() for gradient in self._take_gradients(group, remaining)]
            tensor_lists = [masters, gradients, means, squares]
            decay = 0 if group.options.weight_decay is None else group.options.weight_decay
            run_options = list(
                zip(self._list_rates(group.options.rate), self._list_rates(decay), strict=True)
            )
            if len(set(run_options)) == 1:
                _call_fused_adamw(tensor_lists, steps, *run_options[0])
            else:  # the kernel takes a single learning rate, so each run needs its own call
                by_run = [[x.view(len(run_options), -1) for x in tensors] for tensors in tensor_lists]
                for run, options in enumerate(run_options):
                    _call_fused_adamw([[x[run] for x in tensors] for tensors in by_run], steps, *options)
            for weight in group.weights:
                weight.sync_bfloat16_copy()

    def _take_gradients(self, group: _ParameterGroup, remaining: Iterator[Tensor]) -> Iterable[Tensor]:
        """Take the group's gradients from `remaining`, cast them to full precision, and clip each run's norm.

        Without clipping the casts are lazy, so only one full-precision copy exists at a time.
        """
        dtype, max_norm = self._zeros.dtype, group.options.clip_norm
        gradients = (x if x.dtype == dtype else x.to(dtype) for x in islice(remaining, len(group.weights)))
        if max_norm is None or not group.weights:
            return gradients
        shaped = list(gradients)
        flat = [gradient.reshape(self._weights.run_count, -1) for gradient in shaped]
        joined = torch.cat(flat, 1)  # one tensor needs fewer operator calls
        norm = joined.square().sum(1, keepdim=True).sqrt()
        parts = (joined * (max_norm / (norm + 1e-6)).clamp(max=1)).split([x.shape[1] for x in flat], 1)
        return [part.reshape(gradient.shape) for part, gradient in zip(parts, shaped, strict=True)]

    def _list_rates(self, rate: Rate) -> list[float]:
        """Return the current value of `rate` for each run, as Python numbers."""
        if isinstance(rate, int | float):
            return [rate] * self._weights.run_count
        if isinstance(rate, CosineDecay):
            factor = rate.compute_factor(int(self._update_count))
            return [factor * value for value in self._list_rates(rate.rate)]
        if not (isinstance(rate, Tensor) and rate.shape == self._zeros.shape):
            rate = self._evaluate_rate(rate)
        return [value for [value] in rate.tolist()]

    def _evaluate_rate(self, rate: Rate) -> Tensor:
        """Return the current value of `rate`, as `[runs, 1]`."""
        value = rate(self._zeros + self._update_count) if callable(rate) else rate
        return self._zeros + (value.reshape(-1, 1) if isinstance(value, Tensor) else value)

    def _create_group(self, objective: Objective, module: nn.Module, rate: Rate | Adam) -> _ParameterGroup:
        """Create a parameter group, and register its moments under their checkpoint keys."""
        weights, moments = self._weights.get_module_weights(module), []
        for weight in weights:
            name = weight.name
            while f"adam.mean.{name}" in self.moments:
                name += f".{objective.name}"
            mean, square = torch.zeros_like(weight.master), torch.zeros_like(weight.master)
            for key, moment in {f"adam.mean.{name}": mean, f"adam.square.{name}": square}.items():
                self.moments[key], self._moment_objectives[key] = moment, objective
            moments.append((mean, square))
        shapes = [parameter.shape for parameter in module.parameters()]
        return _ParameterGroup(rate if isinstance(rate, Adam) else Adam(rate), weights, moments, shapes)


def _call_fused_adamw(tensor_lists: Sequence[list[Tensor]], steps: Tensor, rate: float, decay: float) -> None:
    weights, gradients, means, squares = tensor_lists
    torch._fused_adamw_(
        weights, gradients, means, squares, [], [steps] * len(weights),
        lr=rate, beta1=BETA_1, beta2=BETA_2, weight_decay=decay, eps=EPSILON, amsgrad=False, maximize=False,
    )  # fmt: skip
