"""A run in a population that spans several datasets equals the same run alone."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, ROOT, get_small_flags, read_policy_weights, read_run_metadata

from antiexplore.config.schema import get_config_fields
from antiexplore.data.dataset import Transitions
from antiexplore.engine.buffers import DeviceDataset, Sampler
from antiexplore.engine.objective import InputTransform
from antiexplore.nets import Runs
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.populations import get_combination_key
from antiexplore.runs.registry import Algorithm, list_algorithms
from antiexplore.training.loop import create_learner
from antiexplore.training.multi_dataset import _ConcatenatedDataset
from antiexplore.training.train import train

OFFLINE_NAMES = [name for name in list_algorithms() if "offline" in Algorithm.load(name).modes]
# The options that make a constructor compute a statistic of its dataset.
STATISTICS_FLAGS = {"normalize_reward": True, "normalize_state": True, "reward_by_return_range": True}


def make_arrays(row_count, scale, action_dim=2, is_discrete=False):
    """Return episodes of ten steps. An odd `scale` changes the statistics of every column."""
    rng = np.random.default_rng(row_count)
    actions = rng.uniform(-1, 1, (row_count, action_dim)) ** scale
    return {
        "observations": scale * (1 + rng.normal(size=(row_count, 2))),
        "actions": (actions > 0) @ [1, 2] if is_discrete else actions,
        "rewards": scale * (1 + rng.normal(size=row_count)),
        "terminals": np.arange(row_count) % 20 == 19,
        "timeouts": np.arange(row_count) % 20 == 9,
    }


def plan_runs_on_two_datasets(name, tmp_path, **flags):
    algorithm = Algorithm.load(name)
    fields, is_discrete = (
        get_config_fields(algorithm.config_class),
        "discrete" in algorithm.agent_class.action_kinds[:1],
    )
    defaults = {key: value for key, value in STATISTICS_FLAGS.items() if key in fields}
    defaults |= {key: 2 for key in fields if key.endswith("pretrain_steps")}
    defaults |= {"mode": "offline", "hidden_dim": 8, "batch_size": 8, "steps": 4, "out": tmp_path}
    defaults |= {"device": "cpu", "compile": "false", "skip_statistical_tests": True}
    defaults |= {"beta": 1} if name == "sac_rnd" else {}
    runs = []
    for seed, (row_count, scale) in enumerate([(60, 1), (100, 5)]):
        options = {"dataset": make_arrays(row_count, scale, is_discrete=is_discrete), "seed": seed}
        options |= {"gamma": 0.99 - seed / 10} if "gamma" in fields else {}
        runs += plan_runs(algorithm, None, defaults | options | flags)
    return runs


def assert_last_run_equals_itself_alone(runs, precision, tolerance):
    runs, results = [replace(run, config=replace(run.config, precision=precision)) for run in runs], []
    for population in (runs, runs[-1:]):
        learner = create_learner(population)
        learner.advance(4)
        assert learner.updater.is_compiled == (runs[0].config.compile == "true")
        results.append(learner.collect_metrics()[-1] | learner.get_states()[-1])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", OFFLINE_NAMES)
def test_run_equals_itself_alone(name, tmp_path):
    runs = plan_runs_on_two_datasets(name, tmp_path)
    assert get_combination_key(runs[0]) == get_combination_key(runs[1]) is not None
    assert_last_run_equals_itself_alone(runs, "float64", 1e-7)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac_rnd", "sac_rnd_auto"])
def test_compiled_run_equals_itself_alone_on_a_gpu(name, tmp_path):
    runs = plan_runs_on_two_datasets(name, tmp_path, device="cuda", compile="true")
    assert_last_run_equals_itself_alone(runs, "float32", 1e-2)


def test_copied_algorithm_file_keeps_one_population_per_dataset(tmp_path):
    (tmp_path / "my_bc.py").write_text((ROOT / "algorithms" / "bc.py").read_text() + "\nEDITED = True\n")
    runs = plan_runs_on_two_datasets(str(tmp_path / "my_bc.py"), tmp_path)
    assert list(map(get_combination_key, runs)) == [None, None]


def test_symptom_uses_the_target_entropy_of_each_dataset(tmp_path):
    learner = create_learner(plan_runs_on_two_datasets("sac_n", tmp_path))
    high_target, low_target = learner.agent.target_entropy[:, 0].tolist()
    metrics = {"alpha": 1e3, "entropy": (high_target + low_target) / 2}
    assert [bool(learner.find_symptom(index, metrics)) for index in (0, 1)] == [True, False]


def make_trajectory(row_count, seed):
    """Every trajectory starts and ends in the state 0, so that only its end separates it from the next."""
    rng = np.random.default_rng(seed)
    states = np.pad(rng.random((row_count - 1, 1), np.float32), [(1, 1), (0, 0)])
    actions, rewards = rng.random((row_count, 1), np.float32), rng.random(row_count, np.float32)
    terminals, truncations = rng.random((2, row_count)) < 0.2
    later_actions = rng.random((truncations.sum(), 1), np.float32) if seed % 2 else None
    return Transitions(states[:-1], actions, rewards, states[1:], terminals, truncations, later_actions)


@pytest.mark.parametrize("device", DEVICES)
@given(
    st.lists(st.integers(1, 12), min_size=3, max_size=3), st.lists(st.integers(0, 2), min_size=2, max_size=4)
)
def test_each_run_samples_the_batches_that_it_samples_alone(device, row_counts, dataset_indices):
    datasets = [make_trajectory(row_count, seed) for seed, row_count in enumerate(row_counts)]
    run_data, runs = [datasets[index] for index in dataset_indices], Runs(range(len(dataset_indices)), device)

    def sample_fields(data, runs):
        sampler = Sampler(data, runs, 16, [lambda batch: None], stream=0, block_size=2)
        sampler.draw_block(0)
        batch = sampler.get_batch(0, torch.tensor(1, device=device))
        names = "state action reward next_state terminal next_action has_next_action first last start_state"
        return [*(getattr(batch, name) for name in names.split()), *batch.n_step(3, 0.5)]

    combined = sample_fields(_ConcatenatedDataset(run_data, runs, InputTransform()), runs)
    for seed, data in enumerate(run_data):
        alone = sample_fields(DeviceDataset(data, Runs([seed], device)), Runs([seed], device))
        torch.testing.assert_close([field[seed, None] for field in combined], alone)


def test_train_combines_datasets_and_evaluates_each_in_its_own_simulator(tmp_path, monkeypatch):
    spec = replace(gymnasium.spec("Corridor-v0"), id="ShortCorridor-v0", max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for name, (row_count, scale) in {"a": (60, 1), "b": (100, 5)}.items():
        arrays = make_arrays(row_count, scale, action_dim=1)
        np.savez(tmp_path / name, **arrays | {"actions": arrays["actions"] + 3})
    flags = get_small_flags("bc") | {"steps": 40, "actor_learning_rate": 0.01, "precision": "float32"}
    flags |= {"device": "cpu", "skip_statistical_tests": True}
    datasets, envs = [tmp_path / "a.npz", tmp_path / "b.npz"], ["Corridor-v0", spec.id]
    combined = train("bc", dataset=datasets, env=envs, out=tmp_path / "combined", **flags)
    metadata = list(map(read_run_metadata, combined))
    assert [run["population"] for run in metadata] == [4] * 4
    # One step cannot reach the goal.
    assert [run["return"] > 0 for run in metadata] == [True, False, True, False]
    [alone] = train("bc", dataset=datasets[1], env=envs[0], out=tmp_path / "alone", **flags)
    assert alone.name == combined[2].name
    np.testing.assert_allclose(read_policy_weights(alone), read_policy_weights(combined[2]), atol=1e-2)
