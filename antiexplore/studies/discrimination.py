"""Study of how well a bonus detects out-of-distribution actions, compared with a Q-ensemble."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.ticker import NullFormatter
from torch import Tensor

from antiexplore.reporting.statistics import compute_auroc
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.storage.run_directory import SavedRun
from antiexplore.studies.base import Measurements, StudyOptions, format_mean_std
from antiexplore.studies.bonuses import (
    Bonus,
    describe_bonuses,
    format_bonus_note,
    format_seed_count,
    get_bonus_entries,
    plan_bonuses,
)
from antiexplore.training.agent_loader import list_bonus_parameters
from antiexplore.training.train import train_runs
from antiexplore.utils.errors import UserError
from antiexplore.utils.plotting import PAGE_WIDTH, create_figure, wrap_text

SAMPLE_COUNT, BATCH_SIZE, BIN_COUNT = 10_000, 500, 50
NOISE_STDS = (0.1, 0.3, 1.0)
ENSEMBLE_LABEL = "Q-ensemble"
MAX_COLUMNS = 4


def run_experiment(options: StudyOptions) -> Measurements:
    """Evaluate each bonus. Without finished runs, also train SAC-N, and evaluate its critics' spread."""
    flags = options.get_training_flags(300_000 if options.full else 12_000)  # only SAC-N takes these steps
    bonuses = plan_bonuses(options, flags, allow_ensembles=True)
    record = describe_bonuses(bonuses) | {
        "signals": {bonus.label: _evaluate_signal(bonus) for bonus in bonuses}
    }
    if options.runs:
        return record
    runs = plan_runs(Algorithm.load("sac_n"), None, flags)
    train_runs(runs)
    saved_runs = [SavedRun.from_directory(run.directory) for run in runs]
    first = saved_runs[0].metadata
    if any(
        (run.metadata["status"], run.metadata["step"]) != ("finished", first["step"]) for run in saved_runs
    ):
        raise UserError(
            f"The SAC-N runs in {options.out} diverged or differ in length. Change --out or --seed."
        )
    configs = [run.config for run in runs]
    ensemble = Bonus(
        runs[0].algorithm, configs, first["settings"], runs[0].dataset, saved_runs, ENSEMBLE_LABEL
    )
    record["signals"][ENSEMBLE_LABEL] = _evaluate_signal(ensemble)
    return record | {"ensemble": {"critics": first["settings"]["num_critics"], "updates": first["step"]}}


def _evaluate_signal(bonus: Bonus) -> Measurements:
    """Return histograms and AUROCs of the bonus, or of the critics' standard deviation if there is none."""
    learner, data, rng = bonus.create_learner(), bonus.dataset.transitions, np.random.default_rng(0)
    agent: Any = learner.agent
    is_ensemble = not list_bonus_parameters(agent)
    rows = rng.integers(len(data), size=SAMPLE_COUNT)
    data_actions = data.actions[rows]
    actions_by_kind = {
        "data": data_actions,
        **{f"noise {std:g}": rng.normal(data_actions, std).clip(-1, 1) for std in NOISE_STDS},
        "uniform": rng.uniform(-1, 1, data_actions.shape),
    }

    def split_batches(array: np.ndarray) -> tuple[Tensor, ...]:
        tensor = torch.tensor(array, dtype=torch.float32, device=learner.device)
        return tensor.expand(len(learner.runs), -1, -1).split(BATCH_SIZE, 1)

    @torch.no_grad()
    def compute_signal(actions: np.ndarray) -> np.ndarray:  # [seeds, samples]
        states = map(agent.input_transform.state, split_batches(data.states[rows]))
        values = [
            agent.critics(*batch).std(1) if is_ensemble else agent.bonus(*batch)
            for batch in zip(states, split_batches(actions), strict=True)
        ]
        return torch.cat(values, 1).double().cpu().numpy()

    signals = {kind: compute_signal(actions) for kind, actions in actions_by_kind.items()}
    if not np.isfinite(list(signals.values())).all():
        raise UserError(f"The bonus {bonus.label} is NaN or infinite for some actions. Check its formula.")
    low, high = np.percentile(list(signals.values()), [0.1, 99.9])
    edges = (np.geomspace if low > 0 else np.linspace)(low, max(high, low + 1e-6), BIN_COUNT + 1)
    return {
        "is_ensemble": is_ensemble,
        "edges": edges,
        "shares": {kind: np.histogram(values, edges)[0] / values.size for kind, values in signals.items()},
        "auroc": {
            kind: np.array(list(map(compute_auroc, signals["data"], values)))
            for kind, values in signals.items()
            if kind != "data"
        },
    }


def build_table(record: Measurements) -> tuple[pd.DataFrame, str, str]:
    signals = record["signals"]
    entries = get_bonus_entries(record, [label for label in signals if label != ENSEMBLE_LABEL])
    rows = [
        {"bonus": label} | {kind: format_mean_std(values, 3) for kind, values in signal["auroc"].items()}
        for label, signal in signals.items()
    ]
    caption = (
        f"AUROC for separating {SAMPLE_COUNT:,} actions of {record['dataset']} from the same actions with "
        "Gaussian noise and from uniform actions: mean ± standard deviation over "
        f"{format_seed_count(entries)}."
    )
    note = f"Noisy actions are clipped to the bounds. {format_bonus_note(entries)}"
    if ensemble := record.get("ensemble"):
        note += (
            f" The ensemble's signal is the standard deviation of SAC-N's {ensemble['critics']} critics "
            f"after {ensemble['updates']:,} updates."
        )
    elif labels := [label for label, signal in signals.items() if signal["is_ensemble"]]:
        note += f" The signal of {', '.join(labels)} is the standard deviation of the critics."
    return pd.DataFrame(rows), caption, note


def plot_results(record: Measurements, path: Path) -> None:
    count = len(record["signals"])
    panel_width = PAGE_WIDTH / max(2, min(count, MAX_COLUMNS))
    width = panel_width * min(count, MAX_COLUMNS)
    with create_figure(path, count, MAX_COLUMNS, (panel_width, 1.45), width=width) as all_axes:
        for axes, (label, signal) in zip(all_axes, record["signals"].items(), strict=True):
            edges = signal.get("edges") or 10 ** np.array(signal["log10_edges"])  # as format 1 has them
            (_, data_histogram), *histograms = signal["shares"].items()
            axes.stairs(data_histogram, edges, label="dataset", fill=True, color="0.8")
            colors = colormaps["plasma_r"](np.linspace(0.15, 1, len(histograms)))  # darker with more noise
            for (kind, histogram), color in zip(histograms, colors, strict=True):
                axes.stairs(histogram, edges, label=kind, color=color)
            xlabel = "std of Q" if signal.get("is_ensemble", label == ENSEMBLE_LABEL) else "bonus"
            xscale = "log" if edges[0] > 0 else "linear"
            axes.set(title=wrap_text(label, panel_width), xscale=xscale, xlabel=xlabel, yticks=[])
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        for axes in all_axes[::MAX_COLUMNS]:
            axes.set_ylabel("fraction of actions")
