"""The entry point of training: plans the requested runs, groups them into populations and trains them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from antiexplore.agents.base import Agent
from antiexplore.agents.on_policy import OnPolicyConfig
from antiexplore.config.presets import read_presets
from antiexplore.engine.devices import choose_device
from antiexplore.evaluation.evaluator import NONFINITE_RETURN_CAUSE, NOT_EVALUATED
from antiexplore.policy import Policy
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.populations import (
    group_by_resume_step,
    group_compatible_runs,
    needs_reevaluation,
    needs_training,
    needs_work,
)
from antiexplore.runs.registry import Algorithm
from antiexplore.runs.run import Run, copy_compatible_checkpoint
from antiexplore.runs.run_index import RunIndex
from antiexplore.storage.metadata import get_final_episode_count
from antiexplore.storage.run_directory import RunDirectory
from antiexplore.training.loop import create_evaluator, train_population
from antiexplore.training.memory_estimate import create_run_group, form_populations, get_device_memory
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger


def train(algorithm: str | type[Agent], config_path: str | Path | None = None, **flags: Any) -> list[Path]:
    """Train an algorithm, as running its file does.

    Unfinished runs resume from their checkpoints, and runs that have ended are skipped.

    Args:
        algorithm: A name such as `"sac_rnd"`, the path of an algorithm file, or an `Agent` subclass.
        config_path: A YAML file of options, which `flags` override.
        **flags: The algorithm's options, as its `--help` lists them. Lists form a grid, with one run per
            combination. `dataset` may also be any source that `load_dataset` accepts, or its result.

    Returns:
        The directory of each run, including the runs that had already ended.

    Raises:
        UserError: If an option, the dataset or the environment is invalid, or a run does not fit in memory.
    """
    loaded = Algorithm.load(algorithm) if isinstance(algorithm, str) else Algorithm(algorithm)
    choose_device(flags.get("device") or "auto")  # Report a missing device before loading any data.
    runs = plan_runs(loaded, config_path, flags)
    for message in dict.fromkeys(map(_describe_defaults, runs)):
        logger.info(message)
    for message in dict.fromkeys(filter(None, map(_describe_short_run, runs))):
        logger.warning(message)
    pending = list(filter(needs_work, runs))
    if ended_count := len(runs) - len(pending):
        logger.info(f"{ended_count} of {len(runs)} runs have already ended, and are skipped.")
    _train_pending_runs(pending)
    return [run.directory.path for run in runs]


def _train_pending_runs(runs: Sequence[Run]) -> None:
    """Check the memory of every population, and then train them."""
    populations = []
    for device_name in dict.fromkeys(run.config.device for run in runs):
        device = choose_device(device_name)
        memory = get_device_memory(device)
        groups = group_compatible_runs(run for run in runs if run.config.device == device_name)
        populations += form_populations(
            [create_run_group(group[0], group, memory, device.type) for group in groups], memory
        )
    for population in populations:
        train_runs(population)


def train_runs(runs: Sequence[Run]) -> None:
    """Lock compatible runs, train the unfinished ones, and reevaluate the finished ones if necessary."""
    with ExitStack() as locks:
        for run in runs:
            locks.enter_context(run.directory.acquire_lock())
        # Check again under the locks, since another process may have finished some runs.
        unfinished, index = list(filter(needs_training, runs)), RunIndex()
        try:
            for run in unfinished:
                copy_compatible_checkpoint(run, index)
            for population, step in group_by_resume_step(unfinished):
                if not step and (reason := population[0].explain_restart()):
                    logger.warning(reason)
                train_population(population, step)
            if finished := list(filter(needs_reevaluation, runs)):
                _reevaluate_runs(finished)
        except torch.OutOfMemoryError:
            raise UserError(
                f"A population of {len(runs)} runs does not fit in the GPU's free memory. "
                "Train fewer runs at a time, or smaller networks."
            ) from None
        except OSError as error:
            raise UserError(
                f"Training in {runs[0].config.out} stopped: {error}\n"
                "Fix the cause, then run the same command to resume from the last checkpoint."
            ) from error


def check_any_result(directories: Sequence[Path]) -> None:
    """Raise UserError if every run diverged or has an undefined return, so that the command fails."""
    runs = [RunDirectory(path).read_metadata() or {} for path in directories]
    if runs and all(metadata.get("cause") or metadata.get("status") == "diverged" for metadata in runs):
        cause = runs[0].get("cause") or "training diverged"
        raise UserError(
            f"No run has a result. In {directories[0]}, {cause}.\n"
            "Check the scale of the data and the environment, or lower the learning rates."
        )


def _describe_defaults(run: Run) -> str:
    """Return a line that says where the hyperparameters come from that the user did not set."""
    config, algorithm, name = run.config, run.algorithm, run.dataset.name
    if run.parent:
        return f"{name}: the hyperparameters are those of the offline run."
    if preset := algorithm.find_preset(run.dataset):
        preset_file = algorithm.agent_class.presets
        if run.dataset.has_offline_data and not (preset_file and preset in read_presets(preset_file)):
            return f"{name}: {algorithm.name} has no preset for {preset}, so its file's defaults apply."
        return f"{name}: the preset {preset} applies."
    beta = ", beta auto" if config.is_self_tuned else ""
    message = f"{name}: no preset applies ({config.units} units{beta}, {config.steps:,} steps)."
    return f"{message} The algorithm is {algorithm.name}." if config.is_self_tuned else message


def _describe_short_run(run: Run) -> str | None:
    """Return a warning if an on-policy run ends before its first update."""
    config = run.config
    if not isinstance(config, OnPolicyConfig) or config.steps >= config.rollout_size:
        return None
    return (
        f"--steps {config.steps:,} is less than one rollout of {config.rollout_size:,} steps, so the policy "
        "stays untrained. Raise --steps, or lower --num_envs or --rollout_length."
    )


def _reevaluate_runs(runs: Sequence[Run]) -> None:
    """Evaluate finished runs on the requested number of episodes.

    run.json shows the evaluation that was requested last, and keeps the others in `other_evaluations`.
    """
    episode_count = runs[0].config.eval_episodes
    logger.info(f"Evaluating {len(runs)} finished runs on {episode_count:,} episodes.")
    with create_evaluator(runs) as evaluator:
        assert evaluator
        for run in runs:
            metadata = run.directory.read_metadata() or {}
            current = {name: metadata.get(name) for name in NOT_EVALUATED}
            current["episodes"] = get_final_episode_count(metadata)
            stored = {
                result["episodes"]: result for result in [*metadata.get("other_evaluations", []), current]
            }
            requested = stored.pop(episode_count, None)
            if requested is None:
                [requested] = evaluator.evaluate_policies(
                    [Policy.load(run.directory.path)], [run.config.seed], [run.dataset.simulator]
                )
            cause = NONFINITE_RETURN_CAUSE if requested["return"] is None else None
            changes = {**requested, "cause": cause, "other_evaluations": list(stored.values())}
            run.directory.write_metadata(metadata | changes)
