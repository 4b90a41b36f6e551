"""Estimates a run's memory use, to decide how many runs can share a device."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from antiexplore.agents.on_policy import OnPolicy, OnPolicyConfig
from antiexplore.config.schema import RunConfig
from antiexplore.data.dataset import Transitions
from antiexplore.engine.buffers import DeviceDataset, NoiseCounter, ReplayBuffer, compute_frame_capacity
from antiexplore.nets.population import Runs
from antiexplore.runs.populations import get_combination_key, split_evenly
from antiexplore.runs.run import Run
from antiexplore.training.learner import build_agent, build_training_phase
from antiexplore.training.rollout_collector import create_rollout_buffer
from antiexplore.utils.errors import UserError
from antiexplore.utils.memory import get_memory_limit

T = TypeVar("T")

MAX_POPULATION = 64  # An H100 is saturated well before this.
MAX_COMBINED_TRANSITION_BYTES = 3e9  # per population. The host holds up to three copies, even beside a GPU.
USABLE_MEMORY_FRACTION = 0.8  # The estimate is approximate, and other processes need memory too.
# Extra copies of each trained weight: the gradient and two Adam moments. A checkpoint copies the weight and
# the moments into CPU memory.
EXTRA_WEIGHT_COPIES = {"cuda": 3, "cpu": 6}
TRIAL_COST_LIMIT = 2**32  # bytes of weights times batch rows, in the forward pass that measures activations
MAX_TRIAL_ROWS = 1024


def get_device_memory(device: torch.device) -> int:
    """Return the device's total memory in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_memory_limit()


@dataclass(frozen=True)
class RunGroup(Generic[T]):
    """Compatible runs on one dataset, with their memory use. It holds no reference to the dataset."""

    members: Sequence[T]  # one value for each run
    combination_key: Hashable | None  # see `get_combination_key`
    transition_bytes: int  # of one copy of the dataset
    dataset_bytes: int  # on the device
    run_bytes: float  # on the device, for each run

    @property
    def total_bytes(self) -> float:
        return self.dataset_bytes + len(self.members) * self.run_bytes


def create_run_group(run: Run, members: Sequence[T], memory: float, device_type: str) -> RunGroup[T]:
    """Estimate the memory use of runs like `run` on a `cpu` or `cuda` device.

    Raises UserError if a single run does not fit in `memory` bytes.
    """
    dataset_bytes = _estimate_dataset_bytes(run, device_type)
    run_bytes = _estimate_run_bytes(run, memory, device_type)
    if dataset_bytes + run_bytes > memory:
        raise _make_memory_error(run, f"about {(dataset_bytes + run_bytes) / 1e9:,.1f}", memory)
    transition_bytes = sum(array.nbytes for array in run.dataset.transitions.columns)
    return RunGroup(members, get_combination_key(run), transition_bytes, dataset_bytes, run_bytes)


def form_populations(
    groups: Sequence[RunGroup[T]], memory: float, max_size: int = MAX_POPULATION
) -> list[list[T]]:
    """Split and combine `groups` into populations of at most `max_size` runs that fit in `memory` bytes.

    A population combines only whole groups. The result is ordered by each population's first member.
    """
    usable_bytes, max_size = USABLE_MEMORY_FRACTION * memory, min(max_size, MAX_POPULATION)
    populations: dict[int, list[Sequence[T]]] = {}  # by the index of their first group
    combinable_indices = defaultdict(list)
    for index, group in enumerate(groups):
        limit = max(1, min(max_size, int((usable_bytes - group.dataset_bytes) / group.run_bytes)))
        populations[index] = split_evenly(group.members, limit)
        if group.combination_key is not None and len(group.members) <= limit:
            combinable_indices[group.combination_key].append(index)

    def can_combine(indices: Sequence[int]) -> bool:
        parts = [groups[index] for index in indices]
        concatenated_bytes = sum(part.transition_bytes for part in parts)
        return len(parts) == 1 or (
            sum(len(part.members) for part in parts) <= max_size
            and sum(part.total_bytes for part in parts) + concatenated_bytes <= usable_bytes
            and concatenated_bytes <= MAX_COMBINED_TRANSITION_BYTES
        )

    for indices in combinable_indices.values():
        partitions = (split_evenly(indices, group_count) for group_count in range(max_size, 0, -1))
        for combined in next(chunks for chunks in partitions if all(map(can_combine, chunks))):
            populations[combined[0]] = [[member for i in combined for member in populations.pop(i)[0]]]
    return [list(members) for index in sorted(populations) for members in populations[index]]


def _estimate_dataset_bytes(run: Run, device_type: str) -> int:
    """Count the offline data, which a population shares. On a CPU, its loaded and normalized copies count."""
    data, config, is_cpu = run.dataset.transitions, run.config, device_type == "cpu"
    copy_count = 2 + (config.units == "standard") if is_cpu else 1
    frame_bytes = 0 if data.frames is None else data.frames.nbytes * (2 if is_cpu and config.online else 1)
    return copy_count * sum(array.nbytes for array in data.columns) + frame_bytes


def _estimate_run_bytes(run: Run, memory: float, device_type: str) -> float:
    """Count one run's weights, optimizer state, activations and replay buffer or rollout.

    The run is built on the CPU in float32, and its activations are extrapolated from a small batch.
    """
    config, runs, allocated_bytes = run.config, Runs([0]), 0
    available_bytes = min(memory, get_memory_limit())

    def track_allocation(byte_count: int) -> None:
        """Raise before an oversized network is allocated."""
        nonlocal allocated_bytes
        allocated_bytes += byte_count
        if (lower_bound := allocated_bytes * EXTRA_WEIGHT_COPIES["cuda"]) > available_bytes:
            raise _make_memory_error(run, f"more than {lower_bound / 1e9:,.1f}", available_bytes)

    runs.on_allocation = track_allocation
    agent = build_agent(run.algorithm.agent_class, [config], run.dataset.transitions, runs)
    row_count = min(
        config.update_batch_size, MAX_TRIAL_ROWS, max(32, TRIAL_COST_LIMIT // max(1, allocated_bytes))
    )
    agent.config = replace(agent.config, batch_size=row_count)
    objectives = build_training_phase(agent).objectives
    weights = {tensor.untyped_storage() for tensor in agent.state_dict().values()}
    saved_for_backward = set()

    def track_saved_tensor(tensor: Tensor) -> Tensor:
        saved_for_backward.add(tensor.untyped_storage())
        return tensor.detach()

    first_rows = run.dataset.transitions.take_first(MAX_TRIAL_ROWS)
    data: DeviceDataset
    if isinstance(agent, OnPolicy):
        agent.config = replace(agent.config, rollout_length=2, epochs=1)
        data = create_rollout_buffer(agent, first_rows, runs)
    elif config.online:  # A multi-step window reads a stored row, and with images a stored frame.
        data = ReplayBuffer(
            first_rows, runs, 1, agent.input_transform, frame_capacity=int(not len(first_rows))
        )
    else:
        data = DeviceDataset(first_rows, runs, agent.input_transform)
    with torch.autograd.graph.saved_tensors_hooks(track_saved_tensor, lambda tensor: tensor):
        for objective in objectives:
            with suppress(AssertionError):  # An algorithm may assert its configured batch size.
                objective.compute_losses(data.make_trial_batch(row_count, NoiseCounter(data.matrix, 1), [0]))

    weight_bytes = sum(storage.nbytes() for storage in weights)
    trial_bytes = sum(storage.nbytes() for storage in saved_for_backward - weights)
    # `compute_targets` evaluates a whole rollout at once.
    largest_batch_size = config.rollout_size if isinstance(config, OnPolicyConfig) else config.batch_size
    activation_bytes = trial_bytes / row_count * largest_batch_size
    trained_bytes = sum(parameter.nbytes for objective in objectives for parameter in objective.parameters)
    buffer_bytes = _estimate_buffer_bytes(config, first_rows, data.matrix[0].nbytes) if config.online else 0
    return weight_bytes + activation_bytes + EXTRA_WEIGHT_COPIES[device_type] * trained_bytes + buffer_bytes


def _estimate_buffer_bytes(config: RunConfig, data: Transitions, row_bytes: int) -> int:
    """Count an online run's replay buffer, or its rollout on the host and on the device."""
    if isinstance(config, OnPolicyConfig):
        transition_bytes = 2 * data.image.size if data.image else row_bytes
        return config.rollout_size * (2 * transition_bytes + config.epochs * torch.long.itemsize)
    frame_count = compute_frame_capacity(data.image, config.buffer_size, config.steps) if data.image else 0
    frame_bytes = frame_count * data.image.frame_size if data.image else 0
    return min(config.buffer_size, config.steps) * row_bytes + frame_bytes


def _make_memory_error(run: Run, required_gigabytes: str, available_bytes: float) -> UserError:
    options = f"--batch_size{', --buffer_size' * run.config.online} or --num_critics"
    if run.config.is_on_policy:
        options = "--num_envs or --rollout_length"
    return UserError(
        f"One run needs {required_gigabytes} GB of memory. The limit is {available_bytes / 1e9:,.1f} GB.\n"
        f"Lower --hidden_dim, {options}, or give a sweep fewer --workers or more --memory."
    )
