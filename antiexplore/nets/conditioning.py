"""Conditioning layers, which combine an RND network's feature input x with its context input c."""

import importlib
import sys
import traceback
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from antiexplore.config.parsing import ImportableChoices
from antiexplore.nets.layers import DEPTH, Hidden, Linear, Mlp
from antiexplore.nets.population import Runs
from antiexplore.utils.errors import UserError, format_exception_summary

_TRIAL_ROWS = 6


class Concat(nn.Module):
    """linear([x, c]), computed as a sum of two matmuls so that c is never rounded to bfloat16."""

    def __init__(self, runs: Runs, input_dim: int, context_dim: int, width: int, is_first: bool) -> None:
        super().__init__()
        bound = (input_dim + context_dim) ** -0.5
        self.linear = Linear(runs, input_dim, width, bound=bound, low_precision=not is_first)
        self.context_weight = nn.Parameter(runs.uniform((1, context_dim, width), bound))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.linear(x) + torch.bmm(context, self.context_weight)


class Film(nn.Module):
    """Feature-wise linear modulation (FiLM): scale(c) ⊙ linear(x) + offset(c)."""

    def __init__(self, runs: Runs, input_dim: int, context_dim: int, width: int, is_first: bool) -> None:
        super().__init__()
        self.linear = Linear(runs, input_dim, width, low_precision=not is_first)
        self.film = Linear(runs, context_dim, 2 * width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        hidden = self.linear(x)
        scale, offset = self.film(context).to(hidden.dtype).chunk(2, -1)
        return torch.addcmul(offset, scale, hidden)


def _compute_outer_product(x: Tensor, context: Tensor) -> Tensor:
    """Return every product xᵢ cⱼ, as `[runs, batch, input_dim * context_dim]`."""
    return (x[..., :, None] * context[..., None, :]).flatten(-2)


class TorchBilinear(nn.Module):
    """Σ xᵢ cⱼ Wᵢⱼ + b, as in `torch.nn.Bilinear`."""

    def __init__(self, runs: Runs, input_dim: int, context_dim: int, width: int, is_first: bool) -> None:
        super().__init__()
        self.linear = Linear(runs, input_dim * context_dim, width, bound=input_dim**-0.5, low_precision=True)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.linear(_compute_outer_product(x, context))


class Bilinear(nn.Module):
    """matrix(c) x + shift(c). Both are affine in c, so this is linear in x, c and their outer product."""

    def __init__(self, runs: Runs, input_dim: int, context_dim: int, width: int, is_first: bool) -> None:
        super().__init__()
        self.linear = Linear(runs, input_dim * context_dim, width, bound=input_dim**-0.5, low_precision=True)
        # The weights of x and c are a separate matrix. This keeps the outer product's column count aligned,
        # which makes its matmul three times faster on a GPU.
        self.side_weight = nn.Parameter(
            runs.uniform((1, input_dim + context_dim, width), input_dim**-0.5, runs.hidden_dtype)
        )

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        linear_terms = torch.cat([tensor.to(self.side_weight.dtype) for tensor in (x, context)], -1)
        return self.linear(_compute_outer_product(x, context)) + torch.bmm(linear_terms, self.side_weight)


class Gated(nn.Module):
    """tanh(linear(x)) ⊙ sigmoid(linear(c)). It is a complete hidden layer, so no ReLU follows it."""

    def __init__(self, runs: Runs, input_dim: int, context_dim: int, width: int) -> None:
        super().__init__()
        self.linear = Linear(runs, input_dim, width)
        self.gate = Linear(runs, context_dim, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.linear(x).tanh() * self.gate(context).sigmoid()


# Their `is_first` argument marks the input layer, where `Concat` and `Film` do not use bfloat16.
LAYER_CLASSES = {"concat": Concat, "film": Film, "bilinear": Bilinear, "torch_bilinear": TorchBilinear}
LAYER_INDICES = {"first": (0,), "last": (DEPTH - 1,), "full": tuple(range(DEPTH))}

SCHEMES = ImportableChoices(
    ("gated", *(f"{kind}_{position}" for kind in LAYER_CLASSES for position in LAYER_INDICES))
)
"""Names of the conditioning schemes: `gated`, and `<kind>_<position>`. The kind is `concat`, `film`,
`bilinear` or `torch_bilinear`. The position selects the hidden layers that receive the context, and is
`first`, `last` or `full`. An option that is annotated with `OneOf(SCHEMES)` also accepts
`my_module:MyScheme`, which names a `ConditioningScheme`."""


class ConditioningScheme(nn.Module):
    """The base class of your own conditioning layer, which `--prior my_module:MyScheme` selects.

    A subclass builds its weights from `antiexplore.nets` in its constructor, and defines `forward`. The layer
    replaces the linear part of a hidden layer in `conditioned_mlp`, so a ReLU follows it.

    Args:
        runs: The population.
        input_dim: Size of `x`: that of the feature in the first layer, and otherwise `width`.
        context_dim: Size of `context`.
        width: Number of output features.

    Attributes:
        position: Which of the `DEPTH` hidden layers are of this class: `"first"`, `"last"` or `"full"`.
    """

    position: ClassVar[str] = "last"

    def __init__(self, runs: Runs, input_dim: int, context_dim: int, width: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        """Combine the two inputs, separately for each run and each row of the batch.

        Args:
            x: The feature or the previous layer's output, `[runs, batch, input_dim]`. It is never bfloat16.
            context: `[runs, batch, context_dim]`. It is never bfloat16.

        Returns:
            The pre-activation `[runs, batch, width]`.
        """
        raise NotImplementedError("define forward(self, x, context)")


class _FullPrecision(nn.Module):
    """Casts a scheme's inputs to one type, so that code that works in float32 also trains in bfloat16."""

    def __init__(self, scheme: ConditioningScheme, dtype: torch.dtype) -> None:
        super().__init__()
        self.scheme, self.dtype = scheme, dtype

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.scheme(x.to(self.dtype), context.to(self.dtype))


# By reference, the classes that `import_scheme` has returned. Building a network never imports one.
_IMPORTED_SCHEMES: dict[str, type[ConditioningScheme]] = {}


def conditioned_mlp(
    runs: Runs, scheme: str | type[ConditioningScheme], feature: int, context: int, width: int, outputs: int
) -> Mlp:
    """Build a network with `DEPTH` hidden layers that is conditioned on a second input.

    Args:
        runs: The population.
        scheme: The value of an option that is annotated with `OneOf(SCHEMES)`, or a `ConditioningScheme`.
        feature: Size of the first input.
        context: Size of the conditioning input.
        width: Number of units in each hidden layer.
        outputs: Number of output features.

    Returns:
        A network from `[runs, batch, feature]` and `[runs, batch, context]` to `[runs, batch, outputs]`.

    Raises:
        UserError: If a `ConditioningScheme` fails, returns a wrong shape, or mixes runs or rows.
    """
    scheme_class = _IMPORTED_SCHEMES.get(scheme) if isinstance(scheme, str) else scheme
    if scheme_class:
        kind, position = "", scheme_class.position
        if position not in tuple(LAYER_INDICES):
            raise UserError(
                f"{scheme_class.__name__}.position must be first, last or full, not {position!r}."
            )
    elif isinstance(scheme, str) and scheme in SCHEMES:
        kind, position = scheme.rsplit("_", 1) if scheme != "gated" else ("gated", "first")
    else:
        raise UserError(
            f"Unknown conditioning scheme {scheme!r}. Annotate its option as Annotated[str, OneOf(SCHEMES)]."
        )
    conditioned_indices = LAYER_INDICES[position]

    def build_layer(index: int) -> nn.Module:
        input_dim = width if index else feature
        if index not in conditioned_indices:
            return Hidden(runs, Linear(runs, input_dim, width, low_precision=index > 0))
        if scheme_class:
            layer = _build_checked_scheme(scheme_class, runs, input_dim, context, width)
            return Hidden(runs, _FullPrecision(layer, runs.dtype))
        if kind == "gated":
            return Gated(runs, input_dim, context, width)
        return Hidden(runs, LAYER_CLASSES[kind](runs, input_dim, context, width, is_first=index == 0))

    layers = [build_layer(index) for index in range(DEPTH)]
    return Mlp(layers, Linear(runs, width, outputs), conditioned_indices)


def import_scheme(reference: str) -> type[ConditioningScheme]:
    """Import `module:Class` for `conditioned_mlp`. `reference` must never come from a saved run."""
    module_name, _, class_name = reference.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # a console script does not search the working directory
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"Cannot import {reference}: {error}. Run from the directory that contains it, or install it."
        ) from None
    scheme_class: object = module
    for name in class_name.split("."):
        scheme_class = getattr(scheme_class, name, None)
    if not (isinstance(scheme_class, type) and issubclass(scheme_class, ConditioningScheme)):
        raise UserError(
            f"{getattr(module, '__file__', None) or module_name} has no class {class_name} that derives from "
            "antiexplore.nets.ConditioningScheme."
        )
    _IMPORTED_SCHEMES[reference] = scheme_class
    return scheme_class


def _build_checked_scheme(
    scheme_class: type[ConditioningScheme], runs: Runs, input_dim: int, context_dim: int, width: int
) -> ConditioningScheme:
    """Build one layer, and raise `UserError` unless trial copies of it follow the rules of a population."""
    name, sizes = scheme_class.__name__, (input_dim, context_dim, width)
    try:
        layer = scheme_class(runs, *sizes)  # first, since `runs` rejects a layer that does not fit in memory
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            _check_scheme(scheme_class, *sizes)
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        module_file = getattr(sys.modules.get(scheme_class.__module__), "__file__", None)
        lines = [f" in line {frame.lineno}" for frame in frames if frame.filename == module_file]
        raise UserError(
            f"{name} failed{''.join(lines[-1:])} ({format_exception_summary(error)}).\n"
            f"It is built as {name}(runs, input_dim={input_dim}, context_dim={context_dim}, width={width}), "
            f"and called with x [runs, batch, {input_dim}] and context [runs, batch, {context_dim}]."
        ) from error
    return layer


def _check_scheme(
    scheme_class: type[ConditioningScheme], input_dim: int, context_dim: int, width: int
) -> None:
    """Compare a population of two runs with its second run alone, and a batch with its last row alone."""
    name, generator = scheme_class.__name__, torch.Generator().manual_seed(0)
    pair, single = (scheme_class(Runs(seeds), input_dim, context_dim, width) for seeds in ([0, 1], [1]))
    pair_tensors = pair.state_dict()
    for key, tensor in single.state_dict().items():
        if pair_tensors[key].numel() != 2 * tensor.numel() or not tensor.equal(pair_tensors[key].chunk(2)[1]):
            raise UserError(
                f"{name}.{key} would be shared between runs, or does not follow from the run's seed.\n"
                "Create it with antiexplore.nets.Linear, runs.uniform or runs.constant, not with torch.nn."
            )

    def call_layer(layer: nn.Module, x: Tensor, context: Tensor) -> Tensor:
        output, expected_shape = layer(x, context), [*x.shape[:2], width]
        actual = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if actual != expected_shape:
            raise UserError(
                f"{name} returns {actual}, but must return [runs, batch, width] = {expected_shape}."
            )
        return output.float()

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        return not (actual - expected).norm() > 1e-3 * expected.norm()

    inputs = [torch.rand(2, _TRIAL_ROWS, size, generator=generator) for size in (input_dim, context_dim)]
    pair_output, output = call_layer(pair, *inputs), call_layer(single, *(x[1:] for x in inputs))
    if not is_close(call_layer(single, *(x[1:] for x in inputs)), output):
        raise UserError(
            f"{name} returns other values at each call. Draw random numbers only in its constructor."
        )
    if not is_close(pair_output[1:], output):
        raise UserError(
            f"{name} mixes the runs of a population: a run's output depends on the other runs.\n"
            "Keep the first axis, and reduce only over the last one, as in x.mean(-1, keepdim=True)."
        )
    if not is_close(call_layer(single, *(x[1:, -1:] for x in inputs)), output[:, -1:]):
        raise UserError(
            f"{name} mixes the rows of a batch, so a bonus would depend on the other actions in its batch.\n"
            "Reduce only over the last axis, as in x.mean(-1, keepdim=True)."
        )
