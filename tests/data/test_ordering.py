import numpy as np
import pandas as pd
import pytest
from dataset_helpers import (
    NEXT,
    PENDULUM,
    assert_pendulum_dynamics,
    assert_same_dataset,
    drop_keys,
    get_warnings,
    interleave_rows,
    label_episodes,
    make_pendulum_arrays,
    shuffle_rows,
    take_rows,
)
from dynamical_systems import simulate_system

from antiexplore.data.loading import load_dataset

LABELS = {"episode": np.arange(800) // 200, "step": np.arange(800) % 200}


@pytest.fixture
def pendulum():
    return drop_keys(make_pendulum_arrays(), NEXT)


def test_rows_with_next_observations_keep_stored_order_and_get_returns():
    arrays = make_pendulum_arrays()
    for source in (interleave_rows(arrays), shuffle_rows(arrays | LABELS)):
        dataset = load_dataset(source, PENDULUM)
        assert np.array_equal(dataset.transitions.states, source["observations"])
        assert dataset.episode_returns == pytest.approx(arrays["rewards"].reshape(4, -1).sum(1))


def test_sorting_is_reported(pendulum):
    assert_same_dataset(shuffle_rows(pendulum | LABELS), pendulum)
    assert load_dataset(shuffle_rows(pendulum | LABELS)).load_report.repairs == [
        "sorted the rows by 'episode' and 'step'."
    ]


@pytest.mark.parametrize("fragment_length", [1, 2, 50])
@pytest.mark.parametrize("dropped", ["", "step"])
def test_fragments_of_one_label_form_one_episode(pendulum, fragment_length, dropped):
    order = np.arange(800).reshape(4, -1, fragment_length).swapaxes(0, 1).ravel()
    assert_same_dataset(take_rows(drop_keys(pendulum | LABELS, dropped), order), pendulum)


@pytest.mark.parametrize("evidence", ["timeouts", "step"])
def test_reused_label_starts_new_episode_after_flag_or_step_restart(pendulum, evidence):
    source = pendulum | LABELS | {"episode": LABELS["episode"] % 2}
    assert_same_dataset(drop_keys(source, *{"timeouts", "step"} - {evidence}), pendulum)


def test_recurring_label_without_other_evidence_is_named(pendulum):
    source = drop_keys(pendulum, "timeouts") | {"episode": LABELS["episode"] % 2}
    assert "'episode' at row 199 recurs" in get_warnings(source)


def test_step_counter_alone_marks_one_step_episodes():
    arrays = drop_keys(simulate_system("linear", [3, 1, 1, 4], [False, True, True, False]), NEXT)
    assert_same_dataset(drop_keys(arrays, "timeouts") | {"step": [0, 1, 2, 0, 0, 0, 1, 2, 3]}, arrays, env="")


@pytest.mark.parametrize("key", ["worker", "timestep"])
def test_worker_or_duration_neither_splits_nor_reorders(pendulum, key):
    rng = np.random.default_rng(0)
    source = label_episodes(pendulum) | {
        key: rng.integers(3, size=800) if key == "worker" else rng.random(800)
    }
    assert_same_dataset(source, pendulum)
    assert repr(key) in get_warnings(source)


def test_missing_steps_split_episode_and_remove_its_return(pendulum):
    dataset = load_dataset(take_rows(pendulum | LABELS, np.r_[:50, 60:800]), PENDULUM)
    assert (len(dataset.transitions), len(dataset.episode_returns)) == (785, 3)
    assert_pendulum_dynamics(dataset.transitions)
    assert "first after row 49" in dataset.load_report.repairs[0]


def test_weekends_do_not_split_stated_episodes(pendulum):
    table = pd.DataFrame(
        {"obs": pendulum["observations"][:, 0], "action": pendulum["actions"][:, 0], "reward": 1}
    )
    days = pd.date_range("2024-01-01", periods=1000)
    dataset = load_dataset(table.assign(episode=LABELS["episode"], time=days[days.day_of_week < 6][:800]))
    assert (len(dataset.transitions), dataset.episode_returns.tolist()) == (796, [200] * 4)
    assert "longer intervals within episodes" in dataset.load_report.warnings[0]
