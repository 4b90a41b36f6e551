"""Study of whether an actor without a critic can reach the dataset's actions by minimizing a bonus."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import EngFormatter

from antiexplore.agents.base import Agent
from antiexplore.config.parsing import parse_overrides
from antiexplore.config.schema import RunConfig
from antiexplore.data.dataset import Transitions
from antiexplore.engine.objective import Batch, Metrics, Objective, Phase
from antiexplore.nets import Actor, Runs, Temperature, uniform
from antiexplore.studies.base import Measurements, StudyOptions, format_mean_std, get_logging_steps
from antiexplore.studies.bonuses import (
    Bonus,
    describe_bonuses,
    format_bonus_note,
    format_seed_count,
    get_bonus_entries,
    plan_bonuses,
)
from antiexplore.training.learner import Learner
from antiexplore.utils.plotting import COLORS, PAGE_WIDTH, create_figure, wrap_text

DEFAULT_STEPS, LOGGING_INTERVAL_COUNT, BATCH_SIZE = 3_000, 25, 256
# The temperature starts far above the bonus, which is about 0.1. With the default learning rate and SAC-RND's
# temperature loss, the entropy term would dominate the bonus for tens of thousands of updates.
ACTOR_LEARNING_RATE, ALPHA_LEARNING_RATE = 1e-3, 0.01
METRIC_LABELS = {
    "bonus_policy": "policy bonus",
    "bonus_data": "dataset bonus",
    "bonus_random": "uniform-action bonus",
    "action_mse": "MSE to the dataset's action",
}
# By the value of `detach_prior`, which is None if the bonus does not depend on that option.
ACTOR_LABELS = {True: "prior detached", False: "gradient through the prior", None: "the algorithm's gradient"}
MAX_COLUMNS = 5


def run_experiment(options: StudyOptions) -> Measurements:
    """Train the same new actor on each frozen bonus, with both values of any `detach_prior`."""
    flags = options.get_training_flags(DEFAULT_STEPS) | {"batch_size": BATCH_SIZE}
    bonuses = plan_bonuses(options, flags)
    [step_count] = parse_overrides(RunConfig, {"steps": [flags["steps"]]})["steps"]
    logging_steps, width = (
        get_logging_steps(step_count, LOGGING_INTERVAL_COUNT),
        bonuses[0].configs[0].hidden_dim,
    )
    own_values = [getattr(bonus.configs[0], "detach_prior", None) for bonus in bonuses]
    has_both_values = {True, False} <= set(own_values)
    actors = {
        bonus.label: _train_actors(
            bonus, [value] if value is None or has_both_values else [True, False], width, logging_steps
        )
        for bonus, value in zip(bonuses, own_values, strict=True)
    }
    return describe_bonuses(bonuses) | {"updates": logging_steps, "actors": actors}


def _train_actors(
    bonus: Bonus, detach_values: list[bool | None], width: int, logging_steps: list[int]
) -> dict[str, dict[str, np.ndarray]]:
    """Return the curves of one actor for each value of `detach_prior`, by the actor's label."""
    agent_class, curves = _make_actor_only_class(bonus.algorithm.agent_class, width), {}
    states: list[Any] = []
    for value in detach_values:
        learner = bonus.create_learner(
            agent_class, states, detach_prior=value, batch_size=BATCH_SIZE, n_step=1
        )
        states = learner.get_states()
        curves[ACTOR_LABELS[value]] = _train_and_log(learner, logging_steps)
    first, *others = curves.values()
    if any(np.array_equal(first["bonus_policy"], other["bonus_policy"]) for other in others):
        return {ACTOR_LABELS[None]: first}  # a subclass has the option, but its bonus does not read it
    return curves


def _make_actor_only_class(base_class: Any, width: int) -> type[Agent]:
    """Return a subclass that trains only a new SAC actor, on its entropy term plus the bonus."""

    class ActorOnlyAgent(base_class):
        def __init__(self, config: RunConfig, data: Transitions, runs: Runs) -> None:
            super().__init__(config, data, runs)
            runs = Runs(runs.seeds, runs.device, runs.hidden_dtype)  # every bonus gets the same initial actor
            state = runs.constant(torch.zeros(1, 1, data.state_dim))
            state_dim = self.to(runs.device).prepare_state(state).shape[-1]
            self.study_actor = Actor(runs, state_dim, data.action_dim, width)
            self.study_temperature = Temperature(runs)

        def study_losses(self, batch: Batch) -> Metrics:
            action, log_prob = self.study_actor.sample(batch.state, batch.noise)
            alpha, excess_entropy = (
                self.study_temperature.log_alpha.exp(),
                action.shape[-1] - log_prob.detach(),
            )
            return {
                "actor_loss": (alpha.detach() * log_prob + self.bonus(batch.state, action)).mean(-1),
                "alpha_loss": (alpha * excess_entropy).mean(-1),
            }

        def training_phase(self) -> Phase:
            rates = {self.study_actor: ACTOR_LEARNING_RATE, self.study_temperature: ALPHA_LEARNING_RATE}
            return Phase([Objective(self.study_losses, rates)])

        def diagnostics(self, batch: Batch) -> Metrics:
            action, _ = self.study_actor.sample(batch.state, batch.noise)
            actions = {"policy": action, "data": batch.action, "random": uniform(batch.noise, action.shape)}
            metrics = {f"bonus_{name}": self.bonus(batch.state, x).mean(-1) for name, x in actions.items()}
            return metrics | {"action_mse": (action - batch.action).square().mean((1, 2))}

    return ActorOnlyAgent


def _train_and_log(learner: Learner, logging_steps: list[int]) -> dict[str, np.ndarray]:
    """Return each metric as [logging steps, seeds]."""
    rows = []
    for step in logging_steps:
        learner.advance(step - learner.step)
        rows.append(learner.collect_metrics())
    return {name: np.array([[run[name] for run in row] for row in rows], float) for name in METRIC_LABELS}


def _get_actor_curves(record: Measurements) -> dict[str, dict[str, Measurements]]:
    """Return the curves by the labels of the bonus and of the actor. Format 1 has a key for each actor."""
    if "actors" in record:
        return dict(record["actors"])
    keys = {"curves": ACTOR_LABELS[True], "curves_through_prior": ACTOR_LABELS[False]}
    return {
        prior: {label: record[key][prior] for key, label in keys.items() if key in record}
        for prior in record["curves"]
    }


def build_table(record: Measurements) -> tuple[pd.DataFrame, str, str]:
    actors = _get_actor_curves(record)
    entries = get_bonus_entries(record, list(actors))
    rows = [
        {"bonus": bonus, "actor": actor}
        | {
            label: format_mean_std(np.array(curves[name][-1], float).tolist(), 3)
            for name, label in METRIC_LABELS.items()
        }
        for bonus in actors
        for actor, curves in actors[bonus].items()
    ]
    caption = (
        f"An actor without a critic, trained on {record['dataset']} for {record['updates'][-1]:,} updates to "
        f"minimize its entropy term plus the bonus: mean ± standard deviation over "
        f"{format_seed_count(entries)}."
    )
    note = (
        f"The MSE is a mean over action dimensions, each scaled to [-1, 1]. The batch size is {BATCH_SIZE}, "
        f"and the temperature's learning rate is {ALPHA_LEARNING_RATE}. {format_bonus_note(entries)}"
    )
    return pd.DataFrame(rows), caption, note


def plot_results(record: Measurements, path: Path) -> None:
    """Plot each bonus on a scale of its own, from 0 at the dataset's actions to 1 at uniform actions."""
    actors = _get_actor_curves(record)
    columns = min(len(actors), MAX_COLUMNS)
    panel_width = PAGE_WIDTH / max(2, columns)
    colors = dict(zip(ACTOR_LABELS.values(), COLORS, strict=False))
    layout: dict[str, Any] = {"width": panel_width * columns, "legend_key": lambda label: "actions" in label}
    with create_figure(path, len(actors), columns, (panel_width, 1.6), shared=True, **layout) as all_axes:
        for axes, (bonus, curves_by_actor) in zip(all_axes, actors.items(), strict=True):
            for actor, curves in curves_by_actor.items():
                policy, data, random = (np.array(curves[name], float) for name in list(METRIC_LABELS)[:3])
                ratios = (policy - data) / (random - data)  # [logging steps, seeds]
                axes.plot(record["updates"], ratios.mean(1), color=colors[actor], label=f"policy, {actor}")
                axes.fill_between(
                    record["updates"], ratios.min(1), ratios.max(1), color=colors[actor], alpha=0.15, lw=0
                )
            axes.axhline(1, color="black", linestyle="--", lw=0.8, label="uniform actions")
            axes.axhline(0, color="grey", linestyle=(0, (1, 2)), lw=1.2, label="dataset actions")
            axes.set_title(wrap_text(bonus, panel_width))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if (top := all_axes[0].get_ylim()[1]) > 4:  # keeps the range from 0 to 1 readable
            all_axes[0].set_yscale("symlog", linthresh=1, base=2)
            all_axes[0].yaxis.set_major_formatter("{x:g}")
            all_axes[0].set_ylim(top=top)
        for axes in all_axes[-columns:]:
            axes.set_xlabel("updates")
        for axes in all_axes[::columns]:
            axes.set_ylabel("normalized bonus\n(mean and range)")
