"""Study of a bonus's gradient field, for four states whose actions lie in the corners of a plane."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.patches import Rectangle
from torch import Tensor

from antiexplore.data.dataset import Dataset, Transitions
from antiexplore.studies.base import Measurements, StudyOptions, format_mean_std
from antiexplore.studies.bonuses import (
    describe_bonuses,
    format_bonus_note,
    format_seed_count,
    get_bonus_entries,
    plan_bonuses,
)
from antiexplore.training.learner import Learner
from antiexplore.utils.errors import UserError
from antiexplore.utils.plotting import PAGE_WIDTH, create_figure, wrap_text

# The actions of each state are uniform in a square around its center.
CENTERS = 0.6 * np.array([[-1, 1], [1, 1], [-1, -1], [1, -1]], dtype=np.float32)
HALF_WIDTH = 0.25
ACTION_GRID = np.stack(np.meshgrid(*[np.linspace(-0.95, 0.95, 11, dtype=np.float32)] * 2), -1).reshape(-1, 2)
DESCENT_STEPS, STEP_SIZE = 100, 0.04


def run_experiment(options: StudyOptions) -> Measurements:
    """Pretrain each bonus on the corners, and follow its negative gradient from a grid of actions."""
    dataset = _make_corner_dataset()
    flags = {"dataset": dataset, "seed": options.seeds, "device": options.device, "out": options.out}
    flags |= {
        "units": "raw",
        "hidden_dim": 256 if options.full else 64,
        "pretrain_steps": options.steps or None,
    }
    if options.runs and options.steps:
        raise UserError("Finished runs keep their length of pretraining, so --steps does not apply. Omit it.")
    # The weights of a finished run are for other states and actions, so only its hyperparameters are used.
    bonuses = [replace(bonus, dataset=dataset, saved_runs=()) for bonus in plan_bonuses(options, flags)]
    fields = {bonus.label: _measure_gradient_field(bonus.create_learner()) for bonus in bonuses}
    return describe_bonuses(bonuses) | {"fields": fields}


def _make_corner_dataset(row_count: int = 16_384) -> Dataset:
    corners = np.arange(row_count) % len(CENTERS)
    states = np.eye(len(CENTERS), dtype=np.float32)[corners]
    actions = CENTERS[corners] + np.random.default_rng(0).uniform(-HALF_WIDTH, HALF_WIDTH, (row_count, 2))
    rewards, terminals = corners.astype(np.float32), np.ones(row_count, bool)  # no bonus uses the rewards
    transitions = Transitions(states, actions.astype(np.float32), rewards, states, terminals)
    action_bound = np.ones(2, np.float32)
    return Dataset("corners", transitions, np.zeros(0), -action_bound, action_bound, None, None)


def _measure_gradient_field(learner: Learner) -> Measurements:
    """Return the first seed's descent directions, and for each seed how well they lead to the data."""
    agent: Any = learner.agent

    def expand_over_runs(array: np.ndarray) -> Tensor:  # [runs, states * grid points, size]
        return torch.tensor(array, device=learner.device).expand(len(learner.runs), -1, -1)

    one_hot_states = np.eye(len(CENTERS), dtype=np.float32).repeat(len(ACTION_GRID), 0)
    states = agent.input_transform.state(expand_over_runs(one_hot_states)).detach()
    centers = expand_over_runs(CENTERS.repeat(len(ACTION_GRID), 0))
    starts = expand_over_runs(np.tile(ACTION_GRID, (len(CENTERS), 1)))

    def compute_directions(actions: Tensor) -> Tensor:
        actions = actions.clone().requires_grad_()
        if not (bonus := agent.bonus(states, actions).sum()).requires_grad:
            raise UserError(f"The bonus of {type(agent).__name__} has no gradient. Study its discrimination.")
        return -F.normalize(torch.autograd.grad(bonus, actions, materialize_grads=True)[0], dim=-1)

    def is_in_support(actions: Tensor) -> Tensor:
        return (actions - centers).abs().amax(-1) <= HALF_WIDTH

    directions, ends, is_outside = compute_directions(starts), starts, ~is_in_support(starts)[0]
    for _ in range(DESCENT_STEPS):
        ends = (ends + STEP_SIZE * compute_directions(ends)).clamp(-1, 1)
    return {
        "directions": directions[0]
        .unflatten(0, (len(CENTERS), -1))
        .cpu()
        .numpy(),  # [states, grid points, 2]
        "cosine": F.cosine_similarity(directions, centers - starts, -1)[:, is_outside].mean(1).cpu().numpy(),
        "arrived": is_in_support(ends)[:, is_outside].float().mean(1).cpu().numpy(),
    }


def build_table(record: Measurements) -> tuple[pd.DataFrame, str, str]:
    entries = get_bonus_entries(record, list(record["fields"]))
    rows = [
        [label, format_mean_std(field["cosine"], 2), format_mean_std(field["arrived"], 2)]
        for label, field in record["fields"].items()
    ]
    caption = (
        "How well the bonus's negative gradient leads from a grid of out-of-distribution actions to the "
        f"data: mean ± standard deviation over {format_seed_count(entries)}."
    )
    note = (
        "The cosine is with the direction to the center of the state's data. The fraction is inside the data "
        f"after {DESCENT_STEPS} normalized gradient steps of {STEP_SIZE}. "
        f"{format_bonus_note(entries, 'detach_prior')}"
    )
    return pd.DataFrame(rows, columns=["bonus", "cosine", "fraction reaching the data"]), caption, note


def plot_results(record: Measurements, path: Path) -> None:
    """Plot two bonuses in each row, with one panel for each state."""
    state_count, count = len(CENTERS), len(record["fields"])
    layout: dict[str, Any] = {"width": PAGE_WIDTH / 2 * min(2, count), "legend_key": lambda label: 0}
    with create_figure(path, state_count * count, 2 * state_count, (1, 1.05), **layout) as all_axes:
        for index, (label, field) in enumerate(record["fields"].items()):
            bonus_axes = all_axes[state_count * index : state_count * (index + 1)]
            # A title that is wider than its panel would move the neighboring panels.
            bonus_axes[0].set_title("\n" * wrap_text(label, 3).count("\n") + " ")
            bonus_axes[0].annotate(
                wrap_text(label, 3), (0, 1.05), xycoords="axes fraction", va="bottom", in_layout=False
            )
            bonus_axes[0].set_ylabel(" ", labelpad=2)  # separates the two bonuses of a row
            for axes, center, directions in zip(
                bonus_axes, CENTERS, np.array(field["directions"], float), strict=True
            ):
                _plot_state(axes, center, directions)


def _plot_state(axes: Any, center: np.ndarray, directions: np.ndarray) -> None:
    square = Rectangle(center - HALF_WIDTH, 2 * HALF_WIDTH, 2 * HALF_WIDTH, color="C2", alpha=0.35, lw=0)
    axes.add_patch(square).set_label("the state's data in the action plane")
    is_toward = ((center - ACTION_GRID) * directions).sum(-1) > 0
    for mask, color, label in (
        (is_toward, "C0", "descent toward the data"),
        (~is_toward, "C1", "away from it"),
    ):
        axes.quiver(
            *ACTION_GRID[mask].T, *directions[mask].T, color=color, pivot="mid", scale=13, width=0.012
        )
        axes.plot([], [], color=color, label=label)
    axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), xticks=[], yticks=[], aspect="equal")
    axes.spines[:].set(visible=True, color="grey", linewidth=0.5)
