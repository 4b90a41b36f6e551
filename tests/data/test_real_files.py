"""Tests on files that D4RL and Minari published. They skip unless ANTIEXPLORE_REAL_DATA is set."""

import csv
from pathlib import Path

import h5py
import numpy as np
import pytest
from dataset_helpers import NEXT, assert_loads_unchanged, drop_keys

from antiexplore.data.collection.collectors import create_collector
from antiexplore.data.diagnostics import compute_replay_errors, find_state_jumps
from antiexplore.data.loading import load_dataset, validate_source
from antiexplore.data.sources.d4rl import find_dataset_for_file, get_d4rl_datasets
from antiexplore.envs.rollouts import collect_transitions_serially

pytestmark = pytest.mark.slow


def test_d4rl_slices_match_counts_of_qlearning_dataset(real_data):
    counts = list(csv.DictReader((real_data / "qlearning_counts.csv").read_text().splitlines()))
    assert {row["file"] for row in counts} == {path.name for path in (real_data / "d4rl").iterdir()}
    for row in counts:
        path = real_data / "d4rl" / row["file"]
        dataset = load_dataset(str(path))
        assert dataset.name == path.name not in get_d4rl_datasets()
        assert dataset.simulator.reference == get_d4rl_datasets()[dataset.preset].reference
        is_kept = np.ones(len(dataset.transitions), dtype=bool)
        with h5py.File(path) as file:
            if "next_observations" in file:  # D4RL also drops timeout rows and the last row here
                assert len(is_kept) == int(row["rows"])
                is_kept = np.append(file["timeouts"][:-1] == 0, False)
        assert is_kept.sum() == int(row["transitions"])
        assert dataset.transitions.terminals[is_kept].sum() == int(row["terminals"])
        reward_sum = dataset.transitions.rewards[is_kept].sum(dtype=float)
        assert reward_sum == pytest.approx(float(row["reward_sum"]), abs=1e-5)


def test_d4rl_slices_load_unchanged_as_user_arrays(real_data):
    for path in (real_data / "d4rl").iterdir():
        with h5py.File(path) as file:
            arrays = {key: file[key][()] for key in file if isinstance(file[key], h5py.Dataset)}
        dataset = load_dataset(path)
        has_no_successor = np.append(np.ravel(arrays.get("timeouts", 0 * arrays["terminals"]))[:-1], 1) != 0
        if NEXT in arrays or not arrays["terminals"][has_no_successor].any():  # D4RL's count drops those
            assert load_dataset(arrays, dataset.preset).digest == dataset.digest
        if path.name != "antmaze-medium-play-v0.hdf5":  # it has a reset without a flag
            assert_loads_unchanged(drop_keys(arrays, NEXT))


@pytest.mark.parametrize("robot", ["hopper", "halfcheetah", "walker2d", "ant"])
def test_locomotion_replay_matches_every_step(real_data, robot):
    report = compute_replay_errors(str(real_data / f"d4rl/{robot}_medium-v2.hdf5"))
    assert report["steps"] > 700
    assert report["max_error"] < 1e-3


@pytest.mark.parametrize(
    "name", ["antmaze-umaze-v0", "door-human-v1", "hammer-human-v1", "pen-human-v1", "relocate-human-v1"]
)
def test_goal_task_replay_matches_every_step(real_data, name):
    assert compute_replay_errors(str(real_data / f"d4rl/{name}.hdf5"))["max_error"] < 1e-3


def test_stock_simulator_has_large_error_and_no_normalized_score(real_data):
    path = str(real_data / "d4rl/hopper_medium-v2.hdf5")
    assert compute_replay_errors(path, "Hopper-v4")["median_error"] > 1e-3
    assert load_dataset(path, "Hopper-v4").simulator.normalize_return(1000) is None


def test_unflagged_reset_in_antmaze_v0_is_the_only_state_jump(real_data):
    for name, rows in {"antmaze-medium-play-v0": [1000], "halfcheetah_medium-v2": []}.items():
        steps = validate_source(str(real_data / f"d4rl/{name}.hdf5")).steps
        assert find_state_jumps(steps).tolist() == rows


def test_behavior_policy_reproduces_dataset_return(real_data):
    collector = create_collector(str(real_data / "d4rl/hopper_medium-v2.hdf5"))
    returns = load_dataset(
        collect_transitions_serially(collector.simulator, collector.select_action, 20_000, seed=0)
    ).episode_returns
    assert returns.mean() == pytest.approx(1422, rel=0.1)


def test_minari_door_dataset_has_published_sizes_and_scores(real_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    dataset = load_dataset("D4RL/door/human-v2")
    assert (len(dataset.transitions), len(dataset.episode_returns), dataset.preset) == (6729, 25, None)
    assert dataset.episode_returns[0] == pytest.approx(524.98431)
    assert (dataset.simulator.name, dataset.simulator.fidelity) == ("AdroitHandDoor-v1", "own")
    assert dataset.simulator.normalize_return(2940.578369140625) == pytest.approx(100)


def test_d4rl_file_names_map_to_their_datasets():
    assert all(find_dataset_for_file(Path(info.file_name)) is info for info in get_d4rl_datasets().values())
    assert (
        find_dataset_for_file(Path("ant_medium.hdf5")) is find_dataset_for_file(Path("hopper.hdf5")) is None
    )
