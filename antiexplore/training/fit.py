"""Policy selection without a simulator: `select` ranks existing runs, and `fit` trains candidates first."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from antiexplore.config.schema import get_config_fields
from antiexplore.data.dataset import Dataset
from antiexplore.data.loading import load_dataset
from antiexplore.evaluation.ope import OffPolicyEvaluator
from antiexplore.evaluation.ranking import (
    PolicyRanking,
    check_compatibility,
    check_vector_observations,
    find_candidates,
    load_training_dataset,
    rank_candidates,
    save_ranking,
)
from antiexplore.reporting.filters import Paths, normalize_paths
from antiexplore.runs.planner import is_dataset_reference
from antiexplore.runs.registry import Algorithm
from antiexplore.training.train import train
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger

# Each first value stays close to the dataset. The others are sometimes much better.
SEARCH_GRIDS: dict[str, dict[str, Any]] = {
    "sac_rnd_auto": {"step_size": [2, 7, 21]},
    "dqn_rnd": {"actor_beta": [100, 30, 10]},
}
SEEDS = [0, 1]


def fit(
    dataset: Any, env: str = "", out: str | os.PathLike[str] = "runs", algorithm: str = "", **flags: Any
) -> PolicyRanking:
    """Train several policies on a dataset, and rank them by off-policy evaluation.

    By default the candidates are behavior cloning (BC), and SAC-RND auto at three step sizes. For discrete
    actions, DQN-RND at three betas replaces SAC-RND. Each trains with two seeds by default.

    Args:
        dataset: Any source that `load_dataset` accepts, or its result. Observations must be vectors.
        env: The dataset's environment, as for `load_dataset`. It is not used for the ranking.
        out: The directory in which the run directories are created.
        algorithm: The name or path of an algorithm to train beside BC, instead of the default one.
        **flags: The algorithm's options, such as `steps`, `gamma` and `seed`. A list is a grid. BC gets
            those that it has.

    Returns:
        The ranking. Its `best` is the path of the selected policy.
    """
    loaded = _resolve_dataset(dataset, env, flags.get("skip_statistical_tests", False))
    check_vector_observations(loaded)
    source = {"dataset": [dataset], "env": env} if is_dataset_reference(dataset) else {"dataset": loaded}
    flags = {"seed": SEEDS, "out": Path(out), **source, **flags}
    algorithm = algorithm or ("dqn_rnd" if loaded.transitions.discrete else "sac_rnd_auto")
    directories = train(algorithm, **SEARCH_GRIDS.get(algorithm, {}) | flags)
    if algorithm != "bc":
        bc_options = {"config_path", *get_config_fields(Algorithm.load("bc").config_class)}
        directories += train("bc", **{name: value for name, value in flags.items() if name in bc_options})
    return rank_policies(directories, loaded, flags.get("device", "auto"))


def select(
    runs: Paths,
    dataset: Any = None,
    env: str = "",
    device: str = "auto",
    skip_statistical_tests: bool = False,
) -> PolicyRanking:
    """Rank saved policies by off-policy evaluation, as `antiexplore select` does.

    The candidates are the latest and the retained earlier policies of each run that has not diverged. The
    result is stored in the run directories, where `antiexplore export` and `antiexplore table` read it.

    Args:
        runs: One or more run directories, or directories that contain runs.
        dataset: The data to evaluate on, as for `load_dataset`. The default is the runs' training dataset.
        env: The environment of `dataset`, as for `load_dataset`. It is not used for the ranking.
        device: Where the dynamics models train: `auto`, `cpu`, `cuda` or `cuda:N`.
        skip_statistical_tests: As for `load_dataset`.

    Returns:
        The ranking. Its `best` is the path of the selected policy.
    """
    if env and dataset is None:
        raise UserError("--env is the environment of --dataset. Pass both, or neither.")
    loaded = None if dataset is None else _resolve_dataset(dataset, env, skip_statistical_tests)
    return rank_policies(normalize_paths(runs), loaded, device)


def rank_policies(
    paths: Sequence[Path], dataset: Dataset | None = None, device: str = "auto"
) -> PolicyRanking:
    """Rank the policies under `paths` on `dataset`, and store the ranking."""
    candidates = find_candidates(paths)
    dataset = dataset or load_training_dataset(candidates)
    check_compatibility(candidates, dataset)
    logger.info(f"Evaluating {len(candidates):,} policies on {dataset.name}.")
    ranking = rank_candidates(candidates, dataset, OffPolicyEvaluator(dataset, device))
    save_ranking(ranking, dataset)
    return ranking


def _resolve_dataset(dataset: Any, env: str, skip_statistical_tests: bool) -> Dataset:
    if isinstance(dataset, Dataset):
        return dataset
    return load_dataset(dataset, env, skip_statistical_tests=skip_statistical_tests)
