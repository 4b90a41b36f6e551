"""Checks that prevent silently wrong training results.

`AgentChecker` calls an agent's functions before training. The `verify_compiled_*` functions compare compiled
code with the eager code that it was traced from, on the next batch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from antiexplore.engine.buffers import DeviceDataset, NoiseCounter
from antiexplore.engine.objective import Batch, Metrics, Objective, Phase
from antiexplore.engine.optimizer import MasterWeights
from antiexplore.nets.population import Runs
from antiexplore.utils.errors import UserError

TensorGroups = list[Sequence[Tensor]]  # each group is compared as one vector for each run


def check_no_shared_tensors(agent: nn.Module, single_run_agent: nn.Module, run_count: int) -> None:
    """Raise `UserError` unless every parameter and buffer has a separate block for each run."""
    single_run_tensors = single_run_agent.state_dict()
    for name, tensor in agent.state_dict().items():
        if tensor.numel() != run_count * single_run_tensors[name].numel():
            raise UserError(
                f"{name} would be shared between runs. Build it from antiexplore.nets, or train one run "
                "at a time."
            )


class AgentChecker:
    """Calls an agent's functions on trial batches, and raises `UserError` for results that would be wrong.

    It detects wrong shapes, dependence between runs, unseeded randomness and state that is not checkpointed.
    All changes to the agent are undone.

    Args:
        agent: The agent to check.
        single_run_agent: The same agent built for one run. Its sizes show which tensors have a run axis.
        weights: The master weights of `agent`.
        data: Source of the trial batches.
        runs: The population.
        batch_size: Number of transitions in a trial batch.
    """

    def __init__(
        self,
        agent: nn.Module,
        single_run_agent: nn.Module,
        weights: MasterWeights,
        data: DeviceDataset,
        runs: Runs,
        batch_size: int,
    ) -> None:
        self._agent, self._weights, self._data = agent, weights, data
        self._runs, self._batch_size = runs, batch_size
        self._tensors, single_run_tensors = _collect_tensors(agent), _collect_tensors(single_run_agent)
        registered = {*agent.parameters(), *agent.buffers()}
        self._unregistered = {name: x for name, x in self._tensors.items() if x not in registered}
        self._per_run_tensors = {
            tensor
            for name, tensor in self._tensors.items()
            if tensor.numel() == len(runs) * single_run_tensors.get(name, tensor).numel()
            and tensor.is_floating_point()
            and tensor.is_contiguous()
        }

    def make_trial_batch(self, perturbed_runs: Sequence[int] = ()) -> Batch:
        """Return the same batch at every call, except that `perturbed_runs` get other transitions."""
        run_count = len(self._runs)
        seeds = [run + run_count * (run in perturbed_runs) for run in range(run_count)]
        return self._data.make_trial_batch(
            self._batch_size, NoiseCounter(self._data.matrix, run_count), seeds
        )

    def check_objective(self, objective: Objective) -> None:
        if len(set(objective.parameters)) < len(objective.parameters):
            raise UserError(
                f"The objective {objective.name} lists a parameter in two modules. "
                "Give each module exactly one learning rate."
            )
        self.check_function(objective.name, objective.compute_losses)

    def check_target_is_updated(self, target_critics: nn.Module, phase: Phase) -> None:
        """Raise `UserError` if the losses call `target_critics` but no `Target` of the phase updates them."""
        updated = {parameter for target in phase.targets for parameter in target.copy.parameters()}
        if updated.isdisjoint(target_critics.parameters()):
            calls: list[object] = []
            hook = target_critics.register_forward_hook(lambda *arguments: calls.append(arguments))
            with hook, self._weights.restore_on_exit():
                for objective in phase.objectives:
                    objective.compute_losses(self.make_trial_batch())
            if calls:
                raise UserError(
                    "The losses use the target critics, but the phase never updates them. "
                    "Pass targets=[self.critic_target()] to the Phase."
                )

    def check_function(
        self, function_name: str, function: Callable[[Batch], Metrics], one_per_run: bool = True
    ) -> None:
        """Check a function that returns named tensors. With `one_per_run`, each must be `[runs]`."""
        run_count = len(self._runs)
        with self._weights.restore_on_exit(self._unregistered.values()) as restore_tensors:

            def compute_outputs(perturbed_runs: Sequence[int] = ()) -> Metrics:
                restore_tensors()
                for tensor in self._per_run_tensors if perturbed_runs else ():
                    tensor.data.view(run_count, -1)[list(perturbed_runs)] *= 0.5
                return _clone_outputs(function(self.make_trial_batch(perturbed_runs)))

            rng_states = self._get_rng_states()
            versions = [tensor._version for tensor in self._unregistered.values()]
            baseline = function(self.make_trial_batch())
            self._check_output_shapes(function_name, baseline, one_per_run)
            self._check_state_is_registered(function_name, versions)
            baseline = _clone_outputs(baseline)
            if names := _find_differing_outputs(baseline, compute_outputs(), slice(None)):
                raise _make_randomness_error(names[0])
            if not all(map(torch.equal, rng_states, self._get_rng_states())):
                raise _make_randomness_error(" or ".join(baseline) or function_name)
            # Perturb the even runs and then the odd ones. The other runs' outputs must not change.
            for parity in (0, 1) if run_count > 1 else ():
                with suppress(AssertionError):  # the algorithm's assertions may fail on the halved values
                    outputs = compute_outputs(range(parity, run_count, 2))
                    if names := _find_differing_outputs(baseline, outputs, slice(1 - parity, None, 2)):
                        raise UserError(
                            f"{names[0]} mixes the runs of a population: one run's inputs change another "
                            "run's value.\nReduce only over later axes, as in x.mean(-1, keepdim=True), and "
                            "give a [runs, 1] hyperparameter as many axes as the tensor that it multiplies."
                        )

    def _check_output_shapes(self, function_name: str, outputs: object, one_per_run: bool) -> None:
        if not isinstance(outputs, Mapping):
            raise UserError(
                f"{function_name} returns a {type(outputs).__name__}. Return a dict from names to tensors."
            )
        for name, value in outputs.items():
            shape = list(value.shape) if isinstance(value, Tensor) else None
            if one_per_run and shape != [len(self._runs)]:
                actual = f"is a {type(value).__name__}" if shape is None else f"has the shape {shape}"
                raise UserError(
                    f"{name} {actual}, but must be a tensor of shape [runs] = [{len(self._runs)}].\nAverage "
                    "over every axis but the first, and multiply by a [runs, 1] hyperparameter before that."
                )

    def _check_state_is_registered(self, function_name: str, versions: Sequence[int]) -> None:
        """Raise `UserError` if an unregistered tensor was written, or any tensor attribute was reassigned."""
        current = _collect_tensors(self._agent)
        written = [
            name
            for (name, tensor), version in zip(self._unregistered.items(), versions, strict=True)
            if tensor._version != version
        ]
        reassigned = [name for name, tensor in self._tensors.items() if current.get(name) is not tensor]
        if names := written + reassigned:
            raise UserError(
                f"{function_name} changes {names[0]} in a way that compiled code and checkpoints would lose."
                "\nRegister it with register_buffer and change it in place, or compute it from batch.update."
            )

    def _get_rng_states(self) -> list[Tensor]:
        is_cuda = self._runs.device.type == "cuda"
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self._runs.device)] if is_cuda else [])]


def _make_randomness_error(name: str) -> UserError:
    return UserError(
        f"{name} draws random numbers that the run's seed does not control, as torch.randn does, or keeps "
        "Python state.\nUse batch.noise(shape) for random numbers, and a buffer for state."
    )


def _clone_outputs(outputs: Metrics) -> Metrics:
    return {name: value.detach().clone() for name, value in outputs.items()}


def _find_differing_outputs(expected: Metrics, actual: Metrics, runs: slice) -> list[str]:
    return [
        name
        for name in expected
        if not torch.allclose(expected[name][runs], actual[name][runs], rtol=1e-5, atol=1e-8, equal_nan=True)
    ]


def _collect_tensors(agent: nn.Module) -> dict[str, Tensor]:
    """Return the agent's parameters, buffers, other tensor attributes and per-run hyperparameters."""
    tensors: dict[str, Tensor] = dict([*agent.named_parameters(), *agent.named_buffers()])
    for prefix, owner in [*agent.named_modules(), ("config", agent.config)]:
        for name, value in vars(owner).items():
            if isinstance(value, Tensor):
                tensors[f"{prefix}.{name}".lstrip(".")] = value
    return tensors


class MiscompiledError(RuntimeError):
    """Compiled code differs from eager code by more than rounding explains."""


def verify_compiled_outputs(
    compiled: Callable[[], TensorGroups],
    eager: Callable[[], TensorGroups],
    weights: MasterWeights,
    restore_tensors: Callable[[], None],
) -> None:
    """Raise `MiscompiledError` if the two functions return different values.

    They round differently, so the tolerance includes the measured effect of perturbing every weight by a
    rounding error. `restore_tensors` undoes the side effects of each call.
    """
    perturbation, relative_tolerance = (2**-8, 0.03) if weights.has_bfloat16_copies else (1e-5, 3e-3)
    run_count = weights.run_count
    restore_tensors()
    for weight in weights.parameters:
        weight.master.mul_(1 + perturbation)
    weights.sync_bfloat16_weights()
    perturbed_groups = eager()
    restore_tensors()
    expected_groups = eager()
    restore_tensors()
    for actual, expected, perturbed in zip(compiled(), expected_groups, perturbed_groups, strict=True):
        rounding_error = _compute_distance(perturbed, expected, run_count)
        tolerance = 3 * rounding_error + relative_tolerance * _compute_norm(expected, run_count) + 1e-6
        _check_tolerance(_compute_distance(actual, expected, run_count), tolerance)


def verify_compiled_step(
    compiled: Callable[[], None],
    eager: Callable[[], None],
    state: Sequence[Tensor],
    run_count: int,
    restore_tensors: Callable[[], None],
) -> None:
    """Raise `MiscompiledError` if the two functions write different values into `state`."""
    restore_tensors()
    eager()
    expected_state = [tensor.to("cpu", copy=True) for tensor in state]
    restore_tensors()
    pairs = list(zip(state, expected_state, strict=True))
    step_norms = [_compute_distance([initial], [expected], run_count) for initial, expected in pairs]
    compiled()
    for (actual, expected), step_norm in zip(pairs, step_norms, strict=True):
        tolerance = 1e-2 * step_norm + 1e-5 * _compute_norm([actual], run_count) + 1e-30
        _check_tolerance(_compute_distance([actual], [expected], run_count), tolerance)


def _check_tolerance(errors: Tensor, tolerances: Tensor) -> None:
    # The median run decides, because rounding can break a tie between two critics either way in one run.
    ratios = (errors / tolerances).nan_to_num(torch.inf)[tolerances.isfinite()]
    if len(ratios) and ratios.median() > 1:
        raise MiscompiledError(
            f"compiled and eager results differ by {float(ratios.median()):.3g} times the tolerance"
        )


def _compute_distance(first: Sequence[Tensor], second: Sequence[Tensor], run_count: int) -> Tensor:
    differences = (a.float() - b.to(a.device).float() for a, b in zip(first, second, strict=True))
    return _compute_norm(differences, run_count)


def _compute_norm(tensors: Iterable[Tensor], run_count: int) -> Tensor:
    """Return each run's Euclidean norm over all `tensors`, as `[runs]` on the CPU."""
    norms = [tensor.detach().reshape(run_count, -1).float().norm(dim=1).cpu() for tensor in tensors]
    return torch.stack([torch.zeros(run_count), *norms]).norm(dim=0)
