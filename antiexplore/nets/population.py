"""The population of runs that a network is built for, and its random numbers.

Initial weights, sampling noise and dropout masks all come from each run's seed, never from torch's global
generator.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import NormalDist

import torch
from torch import Tensor, nn

from antiexplore.utils.seeding import derive_seed

Noise = Callable[[Sequence[int]], Tensor]
"""A noise source such as `batch.noise`. It maps a shape `[runs, ...]` to new standard normal samples."""

_dropout_noise: ContextVar[Noise | None] = ContextVar("dropout_noise", default=None)


class Runs:
    """A population: independent runs that are vectorized along the first axis of every tensor.

    Every network takes this object as its first argument and allocates its parameters through it. A run's
    initial weights depend only on its own seed. `len(runs)` is the number of runs.

    Args:
        seeds: One seed for each run.
        device: Device on which tensors are allocated.
        precision: Data type of the hidden layers.

    Attributes:
        seeds: One seed for each run.
        device: Device on which tensors are allocated.
        hidden_dtype: Data type of hidden activations and of the weights between hidden layers.
        dtype: Data type of all other tensors, which is at least float32.
        on_allocation: Callback that receives the size in bytes of each random tensor before it is allocated.
    """

    def __init__(
        self, seeds: Sequence[int], device: torch.device | str = "cpu", precision: torch.dtype = torch.float32
    ) -> None:
        self.seeds = list(seeds)
        self.device = torch.device(device)
        self.hidden_dtype = precision
        self.dtype = torch.promote_types(precision, torch.float32)
        self.on_allocation: Callable[[int], None] = lambda byte_count: None
        self._member_count = 1
        # CPU generators give a seed the same initial weights on every device.
        self._generators = [torch.Generator().manual_seed(derive_seed(seed)) for seed in seeds]

    def __len__(self) -> int:
        return len(self.seeds)

    def with_members(self, count: int) -> "Runs":
        """Create a view of this population that allocates an ensemble for each run.

        Args:
            count: Number of ensemble members in each run.

        Returns:
            A population with the same generators, whose tensors have a `count` times longer first axis.
        """
        runs = copy.copy(self)
        runs._member_count *= count
        return runs

    def draw_tensor(
        self,
        shape: Sequence[int],
        fill: Callable[[Tensor, torch.Generator], object],
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Allocate a tensor, and fill each run's block from that run's random generator.

        Args:
            shape: Shape of one run's block.
            fill: Function that writes a block in place, given the block and the run's generator.
            dtype: Data type of the result. Defaults to `self.dtype`.

        Returns:
            The blocks, concatenated to `[runs * shape[0], *shape[1:]]`.
        """
        shape = (self._member_count * shape[0], *shape[1:])
        self.on_allocation(torch.float32.itemsize * len(self) * math.prod(shape))
        blocks = torch.empty(len(self), *shape)
        for block, generator in zip(blocks, self._generators, strict=True):
            fill(block, generator)
        return blocks.flatten(0, 1).to(self.device, dtype or self.dtype)

    def uniform(self, shape: Sequence[int], bound: float, dtype: torch.dtype | None = None) -> Tensor:
        """Draw each run's block from the uniform distribution on `[-bound, bound]`.

        Args:
            shape: Shape of one run's block.
            bound: Largest absolute value.
            dtype: Data type of the result. Defaults to `self.dtype`.

        Returns:
            The blocks, concatenated to `[runs * shape[0], *shape[1:]]`.
        """
        return self.draw_tensor(
            shape, lambda block, generator: block.uniform_(-bound, bound, generator=generator), dtype
        )

    def constant(self, block: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Give each run a copy of the same values.

        Args:
            block: One run's values, usually with a first axis of length 1.
            dtype: Data type of the result. Defaults to `self.dtype`.

        Returns:
            The copies, concatenated to `[runs * len(block), *block.shape[1:]]`.
        """
        return torch.cat([block] * len(self) * self._member_count).to(self.device, dtype or self.dtype)


def uniform(noise: Noise, shape: Sequence[int]) -> Tensor:
    """Sample from the uniform distribution on `[-1, 1]`.

    Args:
        noise: Source of standard normal samples.
        shape: Shape of the result, `[runs, ...]`.

    Returns:
        Samples of that shape.
    """
    return (noise(shape) / 2**0.5).erf()


@contextmanager
def enable_dropout(noise: Noise) -> Iterator[None]:
    """Make `Dropout` layers draw their masks from `noise`. The engine computes every loss in this context."""
    token = _dropout_noise.set(noise)
    try:
        yield
    finally:
        _dropout_noise.reset(token)


class Dropout(nn.Module):
    """Dropout with masks from each run's seed. It is active inside losses, and the identity elsewhere.

    Args:
        runs: The population.
        rate: Probability of zeroing an element.
    """

    def __init__(self, runs: Runs, rate: float) -> None:
        super().__init__()
        self.run_count, self.rate = len(runs), rate

    def forward(self, x: Tensor) -> Tensor:
        """Zero random elements, and divide the others by `1 - rate`.

        Args:
            x: Activations, `[runs * members, ...]`.

        Returns:
            A tensor of the same shape.
        """
        if (noise := _dropout_noise.get()) is None:
            return x
        keep_mask = noise((self.run_count, x.numel() // self.run_count)) > NormalDist().inv_cdf(self.rate)
        return x * keep_mask.reshape(x.shape) / (1 - self.rate)
