"""Ensembles of Q-networks, with fast paths for their minimum and their action gradients."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from antiexplore.nets.layers import Hidden, Linear, Mlp, Options, affine, repeat_for_members, sac_mlp
from antiexplore.nets.population import Runs

COPY_COST_IN_ROWS = (
    70  # on a CPU, copying a critic's weights takes as long as a forward pass of this many rows
)


class Critics(nn.Module):
    """An ensemble of Q-networks for each run.

    Args:
        runs: The population.
        state_dim: Size of a state.
        action_dim: Size of an action.
        width: Number of units in each hidden layer.
        count: Number of critics in each run.
        layernorm: Apply layer normalization after each activation.
        **options: Further arguments of `mlp`.

    Attributes:
        count: Number of critics in each run.
    """

    def __init__(
        self,
        runs: Runs,
        state_dim: int,
        action_dim: int,
        width: int,
        count: int,
        layernorm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self.count, self._has_dropout = count, bool(options.get("dropout"))
        self.net = sac_mlp(runs, state_dim + action_dim, width, 1, 3e-3, count, layernorm, **options)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Evaluate every critic on the same state-action pairs.

        Args:
            state: `[runs, batch, state_dim]`.
            action: `[runs, batch, action_dim]`.

        Returns:
            Q-values, `[runs, critics, batch]`.
        """
        return self._compute_values(self._build_inputs(state, action))

    def of_many(self, state: Tensor, actions: Tensor) -> Tensor:
        """Evaluate every critic on several actions for each state.

        Args:
            state: `[runs, batch, state_dim]`.
            actions: `[runs, n, batch, action_dim]`.

        Returns:
            Q-values, `[runs, critics, n, batch]`.
        """
        action_count = actions.shape[1]
        return self(state.repeat(1, action_count, 1), actions.flatten(1, 2)).unflatten(-1, (action_count, -1))

    def each(self, state: Tensor, actions: Tensor) -> Tensor:
        """Evaluate each critic on a different batch of actions.

        Args:
            state: `[runs, batch, state_dim]`.
            actions: `[runs, critics, batch, action_dim]`.

        Returns:
            Q-values, `[runs, critics, batch]`.
        """
        states = repeat_for_members(state, self.count)
        return self._compute_values(torch.cat([states, actions.flatten(0, 1)], -1))

    def one(self, index: int, state: Tensor, action: Tensor) -> Tensor:
        """Evaluate a single critic, without computing the others.

        Args:
            index: Index of the critic within each run.
            state: `[runs, batch, state_dim]`.
            action: `[runs, batch, action_dim]`.

        Returns:
            Q-values, `[runs, batch]`.
        """
        weights = {name: weight[index :: self.count] for name, weight in self.net.named_parameters()}
        return torch.func.functional_call(self.net, weights, torch.cat([state, action], -1))[..., 0]

    def min(self, state: Tensor, action: Tensor) -> Tensor:
        """Compute the minimum over the critics.

        For a large ensemble this is faster than `critics(state, action).amin(1)`, because the backward pass
        runs only through each sample's lowest critic.

        Args:
            state: `[runs, batch, state_dim]`.
            action: `[runs, batch, action_dim]`.

        Returns:
            Q-values, `[runs, batch]`.
        """
        batch_size = state.shape[1]
        # Selecting critics copies their weights, which costs a GPU more than the arithmetic does. On a CPU it
        # also repeats the forward and backward pass of each row, in tiles that may be half empty.
        if state.is_cuda:
            is_selection_faster = self.count >= batch_size
        else:
            selection_cost = min(batch_size, 2 * self.count) * COPY_COST_IN_ROWS + 4 * batch_size
            is_selection_faster = self.count * batch_size > selection_cost
        if not (action.requires_grad and is_selection_faster) or self._has_dropout:
            return self(state, action).amin(1)
        with torch.no_grad():
            lowest = self(state, action).argmin(1)
        return self._compute_selected_values(torch.cat([state, action], -1), lowest)

    def value_and_action_grad(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Compute every critic's value and its gradient with respect to the action. Both are differentiable.

        Args:
            state: `[runs, batch, state_dim]`.
            action: `[runs, batch, action_dim]`.

        Returns:
            q: Q-values, `[runs, critics, batch]`.
            gradient: ∂Q/∂action, `[runs, critics, batch, action_dim]`.
        """
        if not state.is_cuda and is_plain_relu_mlp(self.net, state.dtype):
            q, gradient = compute_value_and_input_gradient(self.net, self._build_inputs(state, action))
            q = q.view(-1, self.count, state.shape[1])
        else:
            with torch.enable_grad():
                inputs = self._build_inputs(state, action).requires_grad_()
                q = self._compute_values(inputs)
                (gradient,) = torch.autograd.grad(q.sum(), inputs, create_graph=True)
        return q, gradient[..., state.shape[-1] :].unflatten(0, (-1, self.count))

    def _compute_selected_values(self, inputs: Tensor, selected: Tensor) -> Tensor:
        """Evaluate each row of `inputs` `[runs, batch, size]` with its `selected` `[runs, batch]` critic.

        Rows that select the same critic are packed into tiles of a fixed size, so that all shapes are static.
        """
        run_count, batch_size, _ = inputs.shape
        device = inputs.device
        tile_size = max(1, batch_size // self.count)
        tile_count = (batch_size + self.count * (tile_size - 1)) // tile_size  # enough for any selection
        # `slots` [runs, batch] is each row's index in its run's tiles. `tile_critics` is [runs, tile_count].
        if tile_size == 1:
            tile_critics, slots = selected, torch.arange(batch_size, device=device).expand(run_count, -1)
        else:
            row_counts = (selected[:, None] == torch.arange(self.count, device=device)[:, None]).cumsum(-1)
            tiles_per_critic = (row_counts[..., -1] + tile_size - 1) // tile_size  # [runs, critics]
            tile_ends = tiles_per_critic.cumsum(-1)
            first_slots = tile_size * (tile_ends - tiles_per_critic).gather(1, selected)
            slots = first_slots + row_counts.gather(1, selected[:, None])[:, 0] - 1
            tile_critics = (tile_ends[:, :-1, None] <= torch.arange(tile_count, device=device)).sum(1)
        run = torch.arange(run_count, device=device)[:, None]
        rows = (run * tile_count * tile_size + slots).flatten()
        members = (run * self.count + tile_critics).flatten()
        tiles = inputs.new_zeros(run_count * tile_count * tile_size, inputs.shape[-1])
        tiles = tiles.index_copy(0, rows, inputs.flatten(0, 1))
        weights = {name: weight.index_select(0, members) for name, weight in self.net.named_parameters()}
        values = torch.func.functional_call(
            self.net, weights, tiles.view(run_count * tile_count, tile_size, -1)
        )
        return values.flatten().index_select(0, rows).view(run_count, batch_size)

    def _build_inputs(self, state: Tensor, action: Tensor) -> Tensor:
        return repeat_for_members(torch.cat([state, action], -1), self.count)

    def _compute_values(self, inputs: Tensor) -> Tensor:
        return self.net(inputs).view(-1, self.count, inputs.shape[1])


def is_plain_relu_mlp(net: nn.Module, dtype: torch.dtype) -> bool:
    """Return whether `net` consists only of linear layers in `dtype` with ReLU activations between them."""
    return (
        type(net) is Mlp
        and type(net.output) is Linear
        and len(net.layers) > 0
        and all(
            type(layer) is Hidden
            and type(layer.transform) is Linear
            and (layer.activation, layer.norm, layer.dropout, layer.dtype) == (torch.relu, None, None, dtype)
            for layer in net.layers
        )
    )


def compute_value_and_input_gradient(net: Mlp, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a plain ReLU MLP's output `[members, batch, 1]` and its gradient `[members, batch, inputs]`."""
    linears: list[Any] = [*(layer.transform for layer in net.layers), net.output]
    parameters = (parameter for linear in linears for parameter in (linear.weight, linear.bias))
    return _ValueAndInputGradient.apply(x, *parameters)


def _apply_relu_mask(values: Tensor, activations: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(values, activations, 0)


class _ValueAndInputGradient(torch.autograd.Function):
    """A ReLU MLP's scalar output and input gradient, with a joint backward pass.

    The intermediate results of the input gradient equal those of the output's backward pass, up to one factor
    for each row. Sharing them needs four matmuls for each layer, where autograd needs six.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        (*weights, output_weight), (*biases, output_bias) = parameters[::2], parameters[1::2]
        activations = [x]
        for weight, bias in zip(weights, biases, strict=True):
            activations.append(affine(activations[-1], weight, bias).relu())
        gradient = output_weight.mT.expand_as(activations[-1])
        deltas: list[Tensor] = []  # gradient of the output with respect to each layer's pre-activation
        for weight, activation in zip(weights[::-1], activations[:0:-1], strict=True):
            deltas.insert(0, _apply_relu_mask(gradient, activation))
            gradient = torch.bmm(deltas[0], weight.mT)
        ctx.depth = len(weights)
        ctx.save_for_backward(gradient, *weights, *deltas, *activations)
        return affine(activations[-1], output_weight, output_bias), gradient

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, value_grad: Tensor, tangent: Tensor) -> tuple[Tensor, ...]:
        # `tangent` is the loss's gradient with respect to the input gradient. It propagates forward.
        depth, (gradient, *saved) = ctx.depth, ctx.saved_tensors
        weights, deltas, activations = saved[:depth], saved[depth : 2 * depth], saved[2 * depth :]
        results = [value_grad * gradient]
        for index, (weight, delta) in enumerate(zip(weights, deltas, strict=True)):
            inputs = torch.addcmul(tangent, value_grad, activations[index])
            results += [torch.bmm(inputs.mT, delta), (value_grad * delta).sum(1, keepdim=True)]
            tangent = _apply_relu_mask(torch.bmm(tangent, weight), activations[index + 1])
        inputs = torch.addcmul(tangent, value_grad, activations[-1])
        return *results, inputs.sum(1)[..., None], value_grad.sum(1, keepdim=True)
