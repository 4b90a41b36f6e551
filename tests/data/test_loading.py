"""`load_dataset` gives exactly the transitions that the data holds, and reports what it did."""

import csv
import json
import tracemalloc

import gymnasium
import numpy as np
import pandas as pd
import pytest
from dataset_helpers import (
    CASES_DIRECTORY,
    NEXT,
    PENDULUM,
    assert_pendulum_dynamics,
    drop_keys,
    get_load_error,
    get_warnings,
    label_episodes,
    make_pendulum_arrays,
    save_arrays,
    split_episodes,
)
from dynamical_systems import SYSTEMS, simulate_system
from hypothesis import given, settings
from hypothesis import strategies as st

from antiexplore.data.loading import load_dataset

CASES = list(csv.DictReader((CASES_DIRECTORY / "expected.csv").read_text().splitlines()))
REJECTED_CASES = {"interleaved.npz", "unknown_next.npz", "no_timeouts.npz"}


class UnlimitedEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (3,))
    action_space = gymnasium.spaces.Box(-3, 3)


gymnasium.register("Unlimited-v0", UnlimitedEnv)


def convert_to_table(arrays):
    columns = {}
    for key, values in arrays.items():
        stem = {"observations": "obs", NEXT: "next_obs"}.get(key)
        if stem:
            columns |= {f"{stem}_{index}": column for index, column in enumerate(values.T)}
        else:
            columns[key] = values.ravel()
    return pd.DataFrame(columns)


def assert_exact_transitions(dataset, arrays, has_next):
    is_kept = np.full(len(arrays["rewards"]), True) if has_next else ~arrays["timeouts"]
    data, expected = dataset.transitions, {key: np.float32(values[is_kept]) for key, values in arrays.items()}
    bootstraps = ~data.terminals | has_next
    assert np.array_equal(data.terminals, expected["terminals"])
    assert np.array_equal(data.states, expected["observations"])
    assert np.array_equal(data.next_states[bootstraps], expected[NEXT][bootstraps])
    assert np.array_equal(data.rewards, expected["rewards"])
    if dataset.choices is None:
        assert data.actions == pytest.approx(
            dataset.normalize_actions(expected["actions"][:, None]), abs=1e-5
        )
    else:
        assert np.array_equal(data.actions @ dataset.choices, expected["actions"])
    returns = [np.float32(episode["rewards"]).sum(dtype=float) for episode in split_episodes(arrays)]
    assert dataset.episode_returns == pytest.approx(returns)
    assert dataset.load_report.rows == len(is_kept)


EPISODES = st.lists(st.tuples(st.integers(1, 3) | st.integers(1, 90), st.booleans()), min_size=1, max_size=8)


@pytest.mark.parametrize("system", SYSTEMS)
@settings(max_examples=10)
@given(
    episodes=EPISODES.filter(lambda episodes: any(length > 1 for length, _ in episodes)),
    container=st.sampled_from(["table", "arrays", "episodes", "flags only"]),
    markers=st.sets(st.sampled_from([NEXT, "timeouts", "step", "discount", "worker"])),
    seed=st.integers(0, 2**31),
)
def test_valid_episodes_give_exactly_their_transitions(system, episodes, container, markers, seed):
    lengths, terminated = zip(*episodes, strict=True)
    arrays, rng = simulate_system(system, lengths, terminated, seed), np.random.default_rng(seed)
    optional = {"step": np.concatenate([np.arange(length) for length in lengths])}
    optional |= {"discount": rng.integers(2, size=sum(lengths)), "worker": rng.integers(3, size=sum(lengths))}
    stored = drop_keys(label_episodes(arrays) | optional, *{NEXT, "timeouts", *optional} - markers)
    if container == "table":
        source = convert_to_table(stored)
    elif container == "episodes":
        source = [drop_keys(episode, "timeouts", "episode") for episode in split_episodes(stored | arrays)]
        source = [drop_keys(episode, *{NEXT} - markers) for episode in source]
    else:
        source = stored if container == "arrays" else drop_keys(arrays, *{NEXT} - markers)
    dataset = load_dataset(source, skip_statistical_tests=container == "flags only")
    assert_exact_transitions(dataset, arrays, NEXT in markers)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("flags", [(), ("terminals", "timeouts")], ids=["flags", "no flags"])
def test_long_stated_episodes_are_never_rejected_or_split(system, flags):
    arrays = simulate_system(system, [240] * 6)
    dataset = load_dataset(convert_to_table(drop_keys(label_episodes(arrays), NEXT, *flags)))
    assert_exact_transitions(dataset, arrays, has_next=False)
    assert dataset.load_report.repairs == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_case_gives_expected_values_or_expected_error(case):
    path = CASES_DIRECTORY / case["file"]
    if case["file"] in REJECTED_CASES:
        message = get_load_error(path, PENDULUM).removeprefix(str(path))
        assert any(word in message for word in case["or_refuse"].split("|") if word)
        return
    dataset = load_dataset(path, PENDULUM)
    assert len(dataset.transitions) == int(case["transitions"])
    assert dataset.transitions.terminals.sum() == int(case["terminals"])
    assert len(dataset.episode_returns) == int(case["episodes"] or 0)
    if case["episodes"]:
        assert dataset.episode_returns.mean() == pytest.approx(float(case["mean_return"]), abs=0.05)
    assert_pendulum_dynamics(dataset.transitions)


def test_every_row_is_kept_with_next_observations(arrays):
    dataset = load_dataset(arrays, PENDULUM)
    transitions, simulator = dataset.transitions, dataset.simulator
    assert np.array_equal(transitions.states, arrays["observations"])
    assert np.array_equal(transitions.next_states, arrays[NEXT])
    assert np.array_equal(transitions.actions, arrays["actions"] / 2)
    assert np.flatnonzero(transitions.terminals).tolist() == [3]
    assert dataset.episode_returns.tolist() == [6, 22, 38]
    assert (dataset.preset, simulator.fidelity, simulator.normalize_return(1)) == (None, "own", None)


@given(st.lists(st.sampled_from(["none", "none", "terminal", "timeout", "both"]), min_size=1, max_size=30))
def test_only_nonterminal_rows_without_successor_are_dropped(endings):
    endings = np.array(["none", *endings])
    rows = np.arange(len(endings), dtype=float)
    terminals, timeouts = np.isin(endings, ["terminal", "both"]), np.isin(endings, ["timeout", "both"])
    arrays = dict.fromkeys(["observations", "actions", "rewards"], rows)
    dataset = load_dataset(arrays | {"terminals": terminals, "timeouts": timeouts})
    data, kept = dataset.transitions, np.flatnonzero(terminals | (~timeouts & (rows < rows[-1])))
    assert data.states[:, 0].tolist() == data.rewards.tolist() == kept.tolist()
    assert np.array_equal(data.next_states, np.minimum(data.states + 1, rows[-1]))
    assert np.array_equal(data.terminals, terminals[kept])
    returns = [episode.sum() for episode in np.split(rows, np.flatnonzero(terminals | timeouts) + 1)]
    assert dataset.episode_returns.tolist() == (returns[:-1] or returns)


def test_file_with_d4rl_name_follows_d4rl_count(tmp_path):
    arrays = {"observations": np.ones((6, 11)), "actions": np.zeros((6, 3)), "rewards": np.arange(6)}
    arrays |= {"terminals": np.isin(np.arange(6), [2, 5]), "timeouts": np.arange(6) == 2}
    for name, rewards in {"hopper_medium-v2.hdf5": [0, 1, 3, 4], "robot.hdf5": [0, 1, 2, 3, 4, 5]}.items():
        assert load_dataset(save_arrays(tmp_path / name, arrays)).transitions.rewards.tolist() == rewards


def make_final_reward_arrays():
    arrays = drop_keys(label_episodes(simulate_system("linear", [24] * 50)), NEXT, "terminals")
    return drop_keys(arrays, "timeouts") | {"rewards": 100.0 * arrays["timeouts"] - 0.1}, arrays["timeouts"]


@pytest.mark.parametrize("convert", [dict, convert_to_table])
@pytest.mark.parametrize("key", ["done", "terminated"])
def test_flagged_last_row_keeps_its_reward(convert, key):
    arrays, is_last = make_final_reward_arrays()
    data = load_dataset(convert(arrays | {key: is_last})).transitions
    assert (data.rewards.sum(), data.terminals.sum()) == (pytest.approx(5000 - 120), 50)


def test_large_rewards_in_dropped_rows_are_named():
    assert "which sum to 4995 and are not trained on" in get_warnings(make_final_reward_arrays()[0])


def test_single_row_without_successor_raises(arrays):
    first_row = {key: values[:1] for key, values in drop_keys(arrays, NEXT).items()}
    assert "no row has a next observation" in get_load_error(first_row)


def test_report_lists_mapping_repairs_and_dropped_rows(capsys):
    pendulum = make_pendulum_arrays()
    arrays = {"obs": pendulum["observations"], "act": pendulum["actions"], "rew": pendulum["rewards"]}
    report = load_dataset(arrays | {"done": pendulum["timeouts"], "seed": 0}, PENDULUM).load_report.to_dict()
    [repair], [(reason, count)] = report["repairs"], report["dropped_rows"].items()
    assert json.loads(json.dumps(report)) == report
    assert report["columns"] == {
        "observations": ["obs"],
        "actions": ["act"],
        "rewards": ["rew"],
        "dones": ["done"],
    }
    assert (report["rows"], report["transitions"], count, report["ignored_columns"]) == (
        800,
        796,
        4,
        ["seed"],
    )
    assert "4 endings count as timeouts" in repair
    output = capsys.readouterr().err
    for line in ("observations: obs", "ignored: seed", f"repair: {repair}", f"dropped: 4 {reason}"):
        assert f"  {line}\n" in output


def test_warnings_are_logged_before_an_error(capsys):
    table = convert_to_table(drop_keys(make_pendulum_arrays(), NEXT, "timeouts"))
    assert "unmarked resets" in get_load_error(table.assign(trial=np.arange(800) // 200))
    assert "'trial'" in capsys.readouterr().err


@pytest.mark.parametrize("dropped", ["", NEXT])
def test_callers_arrays_are_not_modified(arrays, dropped):
    arrays = drop_keys(arrays, dropped)
    copies = {key: values.copy() for key, values in arrays.items()}
    load_dataset(arrays, PENDULUM)
    np.testing.assert_equal(arrays, copies)


def test_env_without_step_limit_gets_longest_episode_as_limit(arrays):
    long_arrays = {key: values.repeat(500, axis=0) for key, values in arrays.items()}
    long_arrays |= {"terminals": np.zeros(6000), "timeouts": np.isin(np.arange(6000), [2499, 5999])}
    assert load_dataset(long_arrays, "Unlimited-v0").simulator.step_limit == 3500
    assert load_dataset(arrays, "Unlimited-v0").simulator.step_limit == 1000


def test_antmaze_keeps_terminal_runs_and_pays_once():
    at_goal = np.isin(np.arange(10), [2, 3, 4])
    arrays = {"observations": np.zeros((10, 29)), "actions": np.zeros((10, 8)), "rewards": at_goal}
    arrays |= {"terminals": at_goal, "timeouts": np.arange(10) % 5 == 4}
    dataset = load_dataset(arrays, "antmaze-umaze-v2")
    assert (dataset.name, dataset.preset) == ("arrays", "antmaze-umaze-v2")
    assert dataset.transitions.terminals.sum() == 3
    assert dataset.episode_returns.tolist() == [1, 0]


@pytest.mark.parametrize(("name", "low", "high"), [("pendulum", 60, 90), ("swimmer", 130, 150)])
@pytest.mark.slow
def test_builtin_dataset_loads_without_repairs(name, low, high):
    dataset = load_dataset(name)
    assert (dataset.name, dataset.preset, len(dataset.transitions)) == (name, name, 20_000)
    assert low < dataset.episode_returns.mean() < high
    assert dataset.load_report.repairs == dataset.load_report.warnings == []


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize(("row_count", "width"), [(100_000, 17), (400, 10_000)])
def test_peak_memory_is_proportional_to_array_size(tmp_path, has_next, row_count, width):
    observations = np.random.default_rng(0).random((row_count + 1, width), np.float32) * (width > 17)
    arrays = {"observations": observations[:-1]} | ({NEXT: observations[1:]} if has_next else {})
    arrays |= {"actions": np.zeros((row_count, 6), np.float32), "rewards": np.zeros(row_count, np.float32)}
    arrays |= {"terminals": np.zeros(row_count, bool), "timeouts": np.arange(row_count) % 200 == 199}
    path = save_arrays(tmp_path / "data.hdf5", arrays)
    tracemalloc.start()
    load_dataset(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.5 * sum(values.nbytes for values in arrays.values())
