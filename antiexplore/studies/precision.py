"""Study of bfloat16's effect on Q-values, where the minimum over critics turns rounding noise into bias."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from antiexplore.agents.base import Agent
from antiexplore.config.presets import make_configs, read_presets
from antiexplore.data.dataset import Transitions
from antiexplore.data.loading import load_dataset
from antiexplore.runs.registry import Algorithm
from antiexplore.studies.base import Measurements, StudyOptions, format_mean_std, get_logging_steps
from antiexplore.training.learner import Learner
from antiexplore.utils.logging import logger
from antiexplore.utils.plotting import create_figure

PRECISIONS = ("bfloat16", "float32")
LOGGING_INTERVAL_COUNT, EVALUATION_BATCH_COUNT = 20, 20
CORRIDOR_STEPS, CORRIDOR_LENGTH = 500, 36.0
CORRIDOR_TAU = 0.05  # ten times the default, so that the goal's value propagates to the start within the run


def run_experiment(options: StudyOptions) -> Measurements:
    """Train SAC-RND on a corridor with known values, and SAC-N with many critics, in both precisions."""
    antmaze_preset = read_presets("sac_rnd")["antmaze-large-play-v2"]
    source = options.dataset or ("hopper-medium-v2" if options.full else "swimmer")
    dataset = load_dataset(source, "none", skip_statistical_tests=options.skip_statistical_tests)
    critic_count = 500 if options.full else 50
    corridor_flags = antmaze_preset | {"tau": CORRIDOR_TAU, "steps": 60_000 if options.full else 6_000}
    ensemble_flags = {"num_critics": critic_count, "steps": 15_000 if options.full else 2_000, "seed": 0}
    cases: dict[str, tuple[str, Transitions, dict[str, Any]]] = {
        "corridor": ("sac_rnd", _make_corridor_dataset(), corridor_flags),
        f"{critic_count} critics on {dataset.name}": ("sac_n", dataset.transitions, ensemble_flags),
    }
    shared_flags = {
        "seed": options.seeds,
        "device": options.device,
        "hidden_dim": 256 if options.full else 64,
    }
    shared_flags["compile"] = "true" if options.full else "auto"
    results: dict[str, dict[str, Measurements]] = {case: {} for case in cases}
    for case, (algorithm_name, data, case_flags) in cases.items():
        algorithm = Algorithm.load(algorithm_name)
        flags = shared_flags | case_flags | ({"steps": options.steps} if options.steps else {})
        for precision in PRECISIONS:
            logger.info(f"{case}, {precision}")
            configs = make_configs(algorithm.config_class, **flags | {"precision": precision})
            results[case][precision] = _train_and_measure(algorithm.agent_class, configs, data)
    discounts = antmaze_preset["gamma"] ** np.arange(CORRIDOR_STEPS)
    return {"cases": results, "corridor_value": float(antmaze_preset["reward_scale"] * discounts.mean())}


def _make_corridor_dataset(episode_count: int = 200) -> Transitions:
    """Return data with AntMaze's sizes and scale, in which any action moves toward a terminal reward of 1."""
    rng = np.random.default_rng(0)
    states = 0.1 * rng.standard_normal((episode_count, CORRIDOR_STEPS + 1, 29), dtype=np.float32)
    states[..., 0] = np.linspace(0, CORRIDOR_LENGTH, CORRIDOR_STEPS + 1)
    terminals = np.tile(np.arange(CORRIDOR_STEPS) == CORRIDOR_STEPS - 1, episode_count)
    actions = rng.uniform(-1, 1, (len(terminals), 8)).astype(np.float32)
    states, next_states = states[:, :-1].reshape(-1, 29), states[:, 1:].reshape(-1, 29)
    return Transitions(states, actions, terminals.astype(np.float32), next_states, terminals)


def _train_and_measure(agent_class: type[Agent], configs: Sequence[Any], data: Transitions) -> Measurements:
    """Return the curve of Q on the data, and the bias that rounding causes at the final weights."""
    learner = Learner(agent_class, configs, data)
    logging_steps, q_values = get_logging_steps(configs[0].steps, LOGGING_INTERVAL_COUNT), []
    for step in logging_steps:
        learner.advance(step - learner.step)
        q_values.append([run["q_data"] for run in learner.collect_metrics()])
    checkpoints = learner.get_states()
    del learner
    rounded, exact = (
        _compute_min_gap(agent_class, configs, data, checkpoints, precision) for precision in PRECISIONS
    )
    bias = (rounded - exact) / (1 - configs[0].gamma)  # the shift of each backup accumulates over the horizon
    return {"updates": logging_steps, "q": np.array(q_values), "bias": bias}


def _compute_min_gap(
    agent_class: type[Agent], configs: Sequence[Any], data: Transitions, checkpoints: Any, precision: str
) -> np.ndarray:
    """Return for each run the minimum minus the mean of the target critics, averaged over the data."""
    configs = [replace(config, precision=precision, compile="false") for config in configs]
    learner = Learner(agent_class, configs, data, 0, checkpoints)
    agent: Any = learner.agent
    sampler = learner.updater.sampler
    sampler.draw_block(0)
    batches = (
        sampler.get_batch(0, index) for index in torch.arange(EVALUATION_BATCH_COUNT, device=learner.device)
    )
    with torch.no_grad():  # [runs, critics, samples]
        values = torch.cat(
            [agent.target_critics(batch.state, batch.action) for batch in batches], -1
        ).double()
    return (values.amin(1) - values.mean(1)).mean(1).cpu().numpy()


def build_table(record: Measurements) -> tuple[pd.DataFrame, str]:
    rows = [
        {
            "case": case,
            "trained in": precision,
            "updates": f"{values['updates'][-1]:,}",
            "seeds": len(values["bias"]),
            "Q": format_mean_std(values["q"][-1], 1),
            "rounding bias": format_mean_std(values["bias"], 1),
        }
        for case, results in record["cases"].items()
        for precision, values in results.items()
    ]
    return pd.DataFrame(rows), (
        "Q is the minimum over critics, averaged over the data at the end of training. The bias is what "
        "rounding adds to the minimum minus the mean of the target critics at the final weights, divided by "
        f"1 − γ. The corridor has AntMaze's sizes, discount and reward, a Polyak rate of {CORRIDOR_TAU}, and "
        f"a true mean value of {record['corridor_value']:.1f}. Mean ± standard deviation over seeds."
    )


def plot_results(record: Measurements, path: Path) -> None:
    with create_figure(path, len(record["cases"])) as all_axes:
        for axes, (case, results) in zip(all_axes, record["cases"].items(), strict=True):
            for index, (precision, values) in enumerate(results.items()):
                axes.plot(values["updates"], values["q"], color=f"C{index}", lw=1, label=precision)
            axes.set(title=case, xlabel="updates", ylabel="minimum Q on the data")
        all_axes[0].axhline(record["corridor_value"], color="grey", linestyle=":", label="true value")
