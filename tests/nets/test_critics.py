"""The critics' fast paths against a plain forward pass and autograd."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from antiexplore.nets import Critics, Runs
from antiexplore.nets.critics import is_plain_relu_mlp


def draw_tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def test_bfloat16_critics_distinguish_nearby_maze_positions():
    critics = Critics(Runs([0], precision=torch.bfloat16), 1, 1, 256, 1)
    q = critics(torch.tensor([[[36.0], [36.1]]]), torch.zeros(1, 2, 1))
    assert q.dtype == torch.float32
    assert q[0, 0, 0] != q[0, 0, 1]


@given(st.integers(1, 24), st.integers(1, 300), st.booleans())
@example(10, 257, True)
@example(300, 80, False)
def test_min_matches_the_plain_minimum_in_values_and_gradients(count, batch_size, layernorm):
    critics = Critics(Runs([0, 1], precision=torch.float64), 4, 2, 8, count, layernorm)
    state, action = draw_tensors((2, batch_size, 4), (2, batch_size, 2))
    inputs = [action.requires_grad_(), *critics.parameters()]
    actual, expected = critics.min(state, action), critics(state, action).min(1).values
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(q.square().sum(), inputs) for q in (actual, expected)))


def test_of_many_each_and_one_match_the_forward_pass():
    critics = Critics(Runs([0, 1], precision=torch.float64), 4, 2, 8, 3, layernorm=True)
    state, actions = draw_tensors((2, 5, 4), (2, 3, 5, 2))
    expected = torch.stack([critics(state, action) for action in actions.unbind(1)], 2)
    torch.testing.assert_close(critics.of_many(state, actions), expected)
    torch.testing.assert_close(critics.each(state, actions), expected.diagonal(0, 1, 2).mT)
    torch.testing.assert_close(critics.one(1, state, actions[:, 0]), expected[:, 1, 0])


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.sampled_from([(1, 1), (1, 0), (0, 1)]))
def test_value_and_action_grad_matches_autograd_to_second_order(run_count, count, depth, term_mask):
    critics = Critics(Runs(range(run_count), precision=torch.float64), 4, 2, 9, count, depth=depth)
    assert is_plain_relu_mlp(critics.net, torch.float64)
    state, action, target = draw_tensors(*[(run_count, 7, size) for size in (4, 2, 1)])
    inputs = [state.requires_grad_(), action.requires_grad_(), *critics.parameters()]

    def append_loss_gradients(q, action_gradient):
        terms = [(q - target.mT).square().sum(), (100 * action_gradient).sin().sum()]
        loss = sum(term for term, is_used in zip(terms, term_mask, strict=True) if is_used)
        return q, action_gradient, torch.autograd.grad(loss, inputs, materialize_grads=True)

    actions = action[:, None].expand(-1, count, -1, -1)
    q = critics.each(state, actions)
    expected = append_loss_gradients(q, *torch.autograd.grad(q.sum(), actions, create_graph=True))
    actual = append_loss_gradients(*critics.value_and_action_grad(state, action))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float32, {"layernorm": True}),
        (torch.float32, {"dropout": 0.1}),
        (torch.float32, {"activation": torch.tanh}),
    ],
)
def test_other_architectures_do_not_use_the_relu_fast_path(precision, options):
    critics = Critics(Runs([0], precision=precision), 4, 2, 9, 2, **options)
    assert not is_plain_relu_mlp(critics.net, torch.float32)
