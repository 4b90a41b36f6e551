"""Study of how closely the RND bonus follows exact state-action visit counts."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from antiexplore.config.parsing import split_list
from antiexplore.data.collection.collectors import RANDOM_POLICY, create_collector
from antiexplore.data.loading import load_dataset
from antiexplore.envs.rollouts import collect_transitions_serially
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.populations import group_compatible_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.studies.base import Measurements, StudyOptions, format_mean_std
from antiexplore.training.loop import create_learner
from antiexplore.utils.plotting import create_figure

ENV_ID = "antiexplore/DeepSea_20-v0"  # a random policy visits its left side far more often than its right
DATASET_STEPS = 4_000
DEFAULT_SCHEMES = ["concat_first", "film_first", "film_last"]


def run_experiment(options: StudyOptions) -> Measurements:
    """Pretrain DQN-RND's bonus on random transitions, and evaluate it for each action of each seen state."""
    collector = create_collector(RANDOM_POLICY, ENV_ID)
    arrays = collect_transitions_serially(collector.simulator, collector.select_action, DATASET_STEPS, seed=0)
    dataset = load_dataset(arrays, ENV_ID)
    data, updates = dataset.transitions, options.steps or 2_000
    counts = data.states.T @ data.actions  # [states, actions], since both are one-hot
    is_visited, bonuses = counts.any(1), {}
    flags = {"dataset": dataset, "rnd_pretrain_steps": updates, "hidden_dim": 64, "seed": options.seeds}
    flags |= {"device": options.device, "compile": "false", "out": str(options.out)}
    for scheme in split_list("prior", options.prior or DEFAULT_SCHEMES):
        scheme_flags = flags | {"prior": scheme, "predictor": scheme}
        [runs] = group_compatible_runs(plan_runs(Algorithm.load("dqn_rnd"), None, scheme_flags))
        learner = create_learner(runs)
        states = learner.runs.constant(torch.eye(data.state_dim)[is_visited][None])
        with torch.no_grad():
            bonuses[scheme] = learner.agent.get_submodule("bonus")(states).flatten(1).cpu().numpy()
    return {
        "task": ENV_ID,
        "steps": DATASET_STEPS,
        "updates": int(updates),
        "counts": counts[is_visited].ravel(),  # [pairs]
        "bonuses": bonuses,  # [seeds, pairs] for each scheme
    }


def build_table(record: Measurements) -> tuple[pd.DataFrame, str]:
    counts, rows = np.array(record["counts"]), []
    for scheme, values in record["bonuses"].items():
        bonuses = np.array(values)
        unseen, frequent = (np.median(bonuses[:, mask], 1) for mask in (counts == 0, counts >= 10))
        correlations = [pd.Series(bonus).rank().corr(pd.Series(-counts).rank()) for bonus in bonuses]
        rows.append([scheme, format_mean_std(correlations, 2), format_mean_std(unseen / frequent, 0)])
    return pd.DataFrame(rows, columns=["prior and predictor", "rank correlation", "unseen / frequent"]), (
        f"DQN-RND's bonus after {record['updates']:,} updates on {record['steps']:,} random steps in "
        f"{record['task']}, for both actions of each visited state. The correlation is with the exact "
        "count-based bonus. The ratio is the median bonus of actions that were never taken, divided by that "
        f"of actions taken at least 10 times. Mean ± standard deviation over {len(bonuses)} seeds."
    )


def plot_results(record: Measurements, path: Path) -> None:
    counts = np.array(record["counts"]) + 1
    limits = np.array([1, counts.max()])
    with create_figure(path, len(record["bonuses"])) as all_axes:
        for axes, (scheme, bonuses) in zip(all_axes, record["bonuses"].items(), strict=True):
            points = np.tile(counts, len(bonuses)), np.ravel(bonuses)
            axes.loglog(*points, ".", ms=3, alpha=0.4, label="state-action pair")
            axes.loglog(limits, limits**-0.5, color="grey", linestyle=":", label="1 / √(1 + count)")
            axes.set(title=scheme, xlabel="1 + count", ylabel="RND bonus")
            axes.sharey(all_axes[0])
            for axis in (axes.xaxis, axes.yaxis):  # the default labels need math text, which is disabled
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
