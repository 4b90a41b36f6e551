"""Datasets that are made from online runs."""

import gymnasium
import h5py
import numpy as np
import pytest
from support import read_metric_rows, read_run_metadata

from antiexplore.cli.main import main
from antiexplore.data.loading import load_dataset
from antiexplore.storage.transition_log import TransitionLog


def test_exported_transitions_load_as_they_were_trained_on(train_online, tmp_path):
    [run], path = train_online(action_repeat=2, tv="noisy", steps_per_update=10), tmp_path / "steps.hdf5"
    main(["data", "export", str(run), "--steps", "50", "--out", str(path)])
    dataset, log = load_dataset(path), TransitionLog.from_file(run / "experience.bin", 50, 6, 2)
    np.testing.assert_allclose(np.column_stack(list(dataset.transitions.columns)), log.transitions, atol=1e-6)
    assert dataset.simulator.describe() == read_run_metadata(run)["simulator"]
    assert len(dataset.episode_returns) == log.episode_ends.sum()
    with h5py.File(path) as file:
        assert file["actions"][:, 0].min() >= 0  # in the environment's units


def test_exporting_more_steps_than_were_saved_is_rejected(train_online, tmp_path):
    [run] = train_online(steps=10)
    with pytest.raises(SystemExit, match="10 steps"):
        main(["data", "export", str(run), "--steps", "11", "--out", str(tmp_path / "steps.hdf5")])


@pytest.mark.slow
def test_tier_returns_increase_from_random_to_expert(train_online, tmp_path):
    flags = {"actor_learning_rate": 3e-3, "critic_learning_rate": 3e-3, "alpha_learning_rate": 0.03}
    [run] = train_online(algorithm="sac_n", steps=600, eval_every=100, eval_episodes=20, gamma=0.8, **flags)
    main(["data", "tiers", str(run), "--steps", "1000", "--out", str(tmp_path / "tiers")])
    tiers = {path.stem: load_dataset(path) for path in (tmp_path / "tiers").glob("*.hdf5")}
    random, medium, expert = (tiers[name].episode_returns.mean() for name in ("random", "medium", "expert"))
    assert random < medium <= expert
    returns = {int(row["step"]): float(row["return"]) for row in read_metric_rows(run) if row["return"]}
    threshold = random + (max(returns.values()) - random) / 3
    assert len(tiers["medium-replay"].transitions) == min(
        step for step in returns if returns[step] >= threshold
    )


def test_random_policy_collects_uniform_actions_in_a_custom_env(tmp_path):
    path = tmp_path / "random.hdf5"
    main(
        [
            "data",
            "collect",
            "--policy",
            "random",
            "--env",
            "Corridor-v0",
            "--steps",
            "900",
            "--out",
            str(path),
        ]
    )
    dataset = load_dataset(path)
    actions = dataset.transitions.actions
    assert (actions.mean(), actions.std()) == pytest.approx((0, 3**-0.5), abs=0.05)
    assert dataset.simulator.spec == gymnasium.spec("Corridor-v0")
