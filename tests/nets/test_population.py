"""Seeded initial weights and dropout."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.engine.objective import Batch, Objective
from antiexplore.nets import Critics, Dropout, Runs

SEEDS = st.lists(st.integers(0, 2**32 - 1), min_size=2, max_size=4, unique=True)

DROPOUT, ONES = Dropout(Runs([0, 1]), 0.25), torch.ones(6, 100, 50)


def initialize_critics(seeds):
    return Critics(Runs(seeds), 4, 2, 8, 3, layernorm=True).state_dict()


@given(SEEDS)
def test_initial_weights_are_independent_of_other_runs(seeds):
    expected = initialize_critics(seeds[-1:])
    for name, tensor in initialize_critics(seeds).items():
        assert torch.equal(tensor[-3:], expected[name])


@given(SEEDS)
def test_initial_weights_differ_between_runs_and_members(seeds):
    assert len(initialize_critics(seeds)["net.output.weight"][:, 0, 0].unique()) == 3 * len(seeds)


def apply_dropout_in_loss():
    batch = Batch(*[None] * 5, noise=partial(torch.randn, generator=torch.Generator().manual_seed(0)))
    return Objective(lambda batch: {"values": DROPOUT(ONES)}, {}).compute_losses(batch)["values"]


def test_dropout_in_a_loss_zeroes_elements_and_preserves_the_mean():
    values = apply_dropout_in_loss()
    assert ((values == 0).float().mean(), values.mean()) == pytest.approx((0.25, 1), abs=0.02)


def test_dropout_is_the_identity_outside_losses():
    apply_dropout_in_loss()
    assert DROPOUT(ONES) is ONES
