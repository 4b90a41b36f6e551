"""Weight initializers, layers and MLPs.

A layer holds `members` independent copies for each run, and maps `[runs * members, batch, features]`.
"""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from antiexplore.nets.population import Dropout, Runs
from antiexplore.utils.errors import UserError

DEPTH = 3
"""Number of hidden layers in the networks of SAC-RND, SAC-N and EDAC."""

Activation = Callable[[Tensor], Tensor]

Init = Callable[[Runs, int, int, int], tuple[Tensor, Tensor]]
"""A weight initializer. It maps `(runs, members, inputs, outputs)` to a weight
`[runs * members, inputs, outputs]` and a bias `[runs * members, 1, outputs]`."""

_TRUNCATED_NORMAL_STD = 0.87962566  # of N(0, 1) truncated at ±2


def uniform_init(bound: float | None = None, bias: float | None = None) -> Init:
    """Create an initializer that draws uniformly from `[-bound, bound]`.

    Args:
        bound: Largest absolute value. Defaults to `1 / sqrt(inputs)`, as in `torch.nn.Linear`.
        bias: Constant initial bias. By default the bias is drawn like the weight.

    Returns:
        The initializer.
    """

    def initialize_layer(runs: Runs, members: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        limit = bound or inputs**-0.5
        weight = runs.uniform((members, inputs, outputs), limit)
        if bias is None:
            return weight, runs.uniform((members, 1, outputs), limit)
        return weight, torch.full_like(weight[:, :1], bias)

    return initialize_layer


def orthogonal_init(gain: float = 2**0.5) -> Init:
    """Create an initializer with orthogonal weights and a zero bias.

    Args:
        gain: Factor by which the orthogonal matrix is multiplied.

    Returns:
        The initializer.
    """
    return _make_matrix_init(lambda weight, generator: nn.init.orthogonal_(weight, gain, generator))


def glorot_init(gain: float = 1, normal: bool = False) -> Init:
    """Create a Glorot (Xavier) initializer with a zero bias.

    Args:
        gain: Factor on the standard deviation `sqrt(2 / (inputs + outputs))`.
        normal: Draw from a truncated normal instead of a uniform distribution. The variance is the same.

    Returns:
        The initializer.
    """

    def fill_matrix(weight: Tensor, generator: torch.Generator) -> Tensor:
        if not normal:
            return nn.init.xavier_uniform_(weight, gain, generator)
        std = gain * (2 / sum(weight.shape)) ** 0.5 / _TRUNCATED_NORMAL_STD
        return nn.init.trunc_normal_(weight, generator=generator).mul_(std)

    return _make_matrix_init(fill_matrix)


def _make_matrix_init(fill_matrix: Callable[[Tensor, torch.Generator], Tensor]) -> Init:
    """Create an initializer that fills each member's weight matrix separately and zeroes the bias."""

    def initialize_layer(runs: Runs, members: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        weight = runs.draw_tensor(
            (members, inputs, outputs),
            lambda block, generator: [fill_matrix(matrix, generator) for matrix in block],
        )
        return weight, torch.zeros_like(weight[:, :1])

    return initialize_layer


class Linear(nn.Module):
    """A fully connected layer with separate weights for each run and ensemble member.

    Args:
        runs: The population.
        inputs: Number of input features.
        outputs: Number of output features.
        members: Number of independent copies in each run.
        bound: Passed to `uniform_init` if `init` is not given.
        bias: Passed to `uniform_init` if `init` is not given.
        init: Weight initializer.
        low_precision: Compute in `runs.hidden_dtype`, which may be bfloat16. Leave this off in input and
            output layers, since bfloat16 would round a maze position near 36 to a multiple of 0.25.

    Attributes:
        weight: `[runs * members, inputs, outputs]`.
        bias: `[runs * members, 1, outputs]`.
    """

    def __init__(
        self,
        runs: Runs,
        inputs: int,
        outputs: int,
        members: int = 1,
        *,
        bound: float | None = None,
        bias: float | None = None,
        init: Init | None = None,
        low_precision: bool = False,
    ) -> None:
        super().__init__()
        dtype = runs.hidden_dtype if low_precision else runs.dtype
        initial_values = (init or uniform_init(bound, bias))(runs, members, inputs, outputs)
        self.weight, self.bias = (nn.Parameter(tensor.to(dtype)) for tensor in initial_values)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: `[runs * members, batch, inputs]`.

        Returns:
            `[runs * members, batch, outputs]`.
        """
        return affine(x, self.weight, self.bias)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `x @ weight + bias` for each network, in the data type of `weight`.

    Args:
        x: `[networks, batch, inputs]`.
        weight: `[networks, inputs, outputs]`.
        bias: `[networks, 1, outputs]`.

    Returns:
        `[networks, batch, outputs]`.
    """
    x = x.to(weight.dtype)
    if weight.shape[-1] == 1:  # a matmul with one output column is four times slower, and cannot be fused
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return torch.baddbmm(bias, x, weight)


class LayerNorm(nn.Module):
    """Layer normalization with a learned scale and bias for each run and ensemble member.

    Args:
        runs: The population.
        size: Number of features.
        members: Number of independent copies in each run.
    """

    def __init__(self, runs: Runs, size: int, members: int = 1) -> None:
        super().__init__()
        self.scale = nn.Parameter(runs.constant(torch.ones(members, 1, size), runs.hidden_dtype))
        self.bias = nn.Parameter(runs.constant(torch.zeros(members, 1, size), runs.hidden_dtype))

    def forward(self, x: Tensor) -> Tensor:
        """Normalize over the last axis.

        Args:
            x: `[runs * members, batch, size]`.

        Returns:
            A tensor of the same shape.
        """
        return torch.addcmul(self.bias, F.layer_norm(x, x.shape[-1:], eps=1e-6), self.scale)


class Hidden(nn.Module):
    """A hidden layer: a transform, an activation, and optionally layer normalization and dropout.

    Args:
        runs: The population.
        transform: Module that computes the pre-activation, usually a `Linear`.
        norm: Layer normalization to apply after the activation.
        activation: Elementwise activation function.
        dropout: Dropout rate, which is the same for all runs.
    """

    def __init__(
        self,
        runs: Runs,
        transform: nn.Module,
        norm: LayerNorm | None = None,
        activation: Activation = torch.relu,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.transform, self.norm, self.activation = transform, norm, activation
        if isinstance(dropout, Tensor):
            raise UserError(
                "`dropout` is a tensor, but the rate cannot differ between the runs of a population. "
                "Annotate its config field as float."
            )
        self.dropout = Dropout(runs, dropout) if dropout else None
        self.dtype = runs.hidden_dtype

    def forward(self, *inputs: object) -> Tensor:
        """Apply the layer.

        Args:
            *inputs: Arguments of `transform`.

        Returns:
            Activations in `runs.hidden_dtype`, `[runs * members, batch, width]`.
        """
        hidden = self.activation(self.transform(*inputs).to(self.dtype))
        hidden = hidden if self.norm is None else self.norm(hidden)
        return hidden if self.dropout is None else self.dropout(hidden)


class Mlp(nn.Module):
    """A sequence of hidden layers and an output layer. `mlp` builds the usual one.

    Args:
        layers: The hidden layers.
        output: The output layer.
        conditioned: Indices of the layers that take the context as a second argument. The output layer has
            the index `len(layers)`.
    """

    def __init__(self, layers: Sequence[nn.Module], output: Linear, conditioned: Sequence[int] = ()) -> None:
        super().__init__()
        self.layers, self.output = nn.ModuleList(layers), output
        self.conditioned = conditioned

    def forward(self, x: Tensor, context: object = None) -> Tensor:
        """Apply the layers in order.

        Args:
            x: `[runs * members, batch, inputs]`.
            context: Second argument of the conditioned layers, such as a tensor or a noise source.

        Returns:
            `[runs * members, batch, outputs]`.
        """
        for index, layer in enumerate([*self.layers, self.output]):
            x = layer(x, context) if index in self.conditioned else layer(x)
        return x


class Ensemble(nn.Module):
    """Several independently initialized copies of a network in each run, evaluated in one pass.

    Args:
        runs: The population.
        count: Number of ensemble members in each run.
        build: Function that builds the network for the `Runs` that it is given.
    """

    def __init__(self, runs: Runs, count: int, build: Callable[[Runs], nn.Module]) -> None:
        super().__init__()
        self.count, self.net = count, build(runs.with_members(count))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Evaluate every member on the same inputs.

        Args:
            *inputs: Arguments of the network, each `[runs, batch, features]`.

        Returns:
            `[runs, count, batch, outputs]`.
        """
        return self.net(*(repeat_for_members(x, self.count) for x in inputs)).unflatten(0, (-1, self.count))


def repeat_for_members(x: Tensor, member_count: int) -> Tensor:
    """Repeat `[runs, batch, features]` to `[runs * member_count, batch, features]`."""
    return x[:, None].expand(-1, member_count, -1, -1).flatten(0, 1)


class Options(TypedDict, total=False):
    """Keyword arguments that the actors and critics pass on to `mlp`.

    Attributes:
        depth: Number of hidden layers.
        activation: Elementwise activation function.
        init: Weight initializer.
        output_init: Initializer of the output layer.
        dropout: Dropout rate after each hidden layer.
    """

    depth: int
    activation: Activation
    init: Init
    output_init: Init
    dropout: float


def mlp(
    runs: Runs,
    inputs: int,
    width: int,
    outputs: int,
    depth: int = 2,
    *,
    members: int = 1,
    activation: Activation = torch.relu,
    init: Init | None = None,
    output_init: Init | None = None,
    layernorm: bool = False,
    dropout: float = 0,
) -> Mlp:
    """Build a multilayer perceptron.

    Args:
        runs: The population.
        inputs: Number of input features.
        width: Number of units in each hidden layer.
        outputs: Number of output features.
        depth: Number of hidden layers.
        members: Number of independent copies in each run.
        activation: Elementwise activation function.
        init: Weight initializer. Defaults to `uniform_init()`.
        output_init: Initializer of the output layer. Defaults to `init`.
        layernorm: Apply layer normalization after each activation.
        dropout: Dropout rate after each hidden layer.

    Returns:
        A network from `[runs * members, batch, inputs]` to `[runs * members, batch, outputs]`.
    """
    layers = [
        Hidden(
            runs,
            Linear(runs, width if index else inputs, width, members, init=init, low_precision=index > 0),
            LayerNorm(runs, width, members) if layernorm else None,
            activation,
            dropout,
        )
        for index in range(depth)
    ]
    return Mlp(layers, Linear(runs, width if depth else inputs, outputs, members, init=output_init or init))


def sac_mlp(
    runs: Runs,
    inputs: int,
    width: int,
    outputs: int,
    output_bound: float,
    members: int = 1,
    norm: bool = False,
    **options: Unpack[Options],
) -> Mlp:
    """Build an actor's or critic's MLP, by default with `DEPTH` layers and EDAC's initialization.

    Args:
        runs: The population.
        inputs: Number of input features.
        width: Number of units in each hidden layer.
        outputs: Number of output features.
        output_bound: Bound of the output layer's uniform initialization. It is ignored if `init` is given.
        members: Number of independent copies in each run.
        norm: Apply layer normalization after each activation.
        **options: Further arguments of `mlp`.

    Returns:
        A network from `[runs * members, batch, inputs]` to `[runs * members, batch, outputs]`.
    """
    defaults: Options = {"depth": DEPTH}
    if "init" not in options:
        defaults |= {"init": uniform_init(bias=0.1), "output_init": uniform_init(output_bound)}
    return mlp(runs, inputs, width, outputs, members=members, layernorm=norm, **defaults | options)
