"""Each library's keys, flags and padding give the same transitions."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from dataset_helpers import (
    NEXT,
    PENDULUM,
    append_final_observation,
    assert_loads_unchanged,
    assert_same_dataset,
    drop_keys,
    get_load_error,
    get_warnings,
    label_episodes,
    make_pendulum_arrays,
    save_arrays,
    split_episodes,
    take_rows,
)
from dynamical_systems import simulate_system
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from antiexplore.data.loading import load_dataset
from antiexplore.data.sources.raw_dataset import STEP_KEY_ALIASES


class DictObservationEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        [("z", gymnasium.spaces.Box(-9, 9, (2,))), ("a", gymnasium.spaces.Box(-9, 9, ()))]
    )
    action_space = gymnasium.spaces.Box(-3, np.finfo(np.float32).max)


gymnasium.register("DictObservation-v0", DictObservationEnv)


@pytest.fixture
def pendulum():
    return make_pendulum_arrays(has_terminal=True)


def get_lengths(ends):
    return np.diff(np.flatnonzero(ends), prepend=-1)


def concatenate_episodes(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def insert_zero_rows(arrays, indices):
    return {key: np.insert(values, indices, 0, axis=0) for key, values in arrays.items()}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), suffix=st.sampled_from(["", ".npz", ".hdf5"]))
def test_names_types_shapes_and_containers_do_not_matter(arrays, tmp_path, data, suffix):
    source = {}
    for key, values in arrays.items():
        types = [bool, np.uint8, np.int64, np.float16] if values.dtype == bool else [np.float32, ">f4", float]
        shapes = [(12,), (12, 1)] if values.size == 12 else [(12, 3), (12, 1, 3)]
        names = [key, *STEP_KEY_ALIASES[key], *(["dones", "done"] if key == "terminals" else [])]
        dtype, shape, name, order = (data.draw(st.sampled_from(x)) for x in (types, shapes, names, "CF"))
        source[name] = np.asarray(values.astype(dtype).reshape(shape), order=order)
    if suffix:
        notes = np.array([{"unread": "object"}]) if suffix == ".npz" else "not per step"
        source = save_arrays(tmp_path / f"data{suffix}", source | {"notes": notes})
    dataset = load_dataset(source, PENDULUM)
    assert dataset.digest == load_dataset(arrays, PENDULUM).digest
    assert dataset.episode_returns.tolist() == [6, 22, 38]


@pytest.mark.parametrize("convert", [np.ndarray.tolist, tuple, pd.DataFrame])
def test_lists_and_data_frames_count_as_arrays(arrays, convert):
    converted = {key: convert(values) for key, values in arrays.items()}
    assert_same_dataset(converted | {"rewards": pd.Series(arrays["rewards"])}, arrays)


def test_dict_observations_take_environment_order(arrays, tmp_path):
    flat = drop_keys(arrays, NEXT)
    parts = {"observations/a": flat["observations"][:, 2], "observations/z": flat["observations"][:, :2]}
    path = save_arrays(tmp_path / "data.npz", drop_keys(flat, "observations") | parts)
    dataset = load_dataset(path, "DictObservation-v0")
    assert dataset.digest == load_dataset(flat, "DictObservation-v0").digest
    assert (dataset.action_low, dataset.action_high) == (-3, arrays["actions"].max())


@pytest.mark.parametrize("key", ["observations", "actions", "rewards", "terminals"])
def test_missing_key_error_lists_present_keys(arrays, key):
    arrays["misnamed"] = arrays.pop(key)
    message = get_load_error(arrays)
    assert f"has no {key!r}" in message
    assert "'misnamed'" in message


def test_observation_width_must_match_environment(arrays):
    assert "has 3 values in a row, but InvertedPendulum-v5 has 4" in get_load_error(
        arrays, "InvertedPendulum-v5"
    )


@pytest.mark.parametrize("replaced", ["terminals", "timeouts"])
def test_dones_may_mark_both_kinds_of_ending(arrays, replaced):
    merged = drop_keys(arrays, replaced, NEXT) | {"dones": arrays["terminals"] | arrays["timeouts"]}
    assert_same_dataset(merged, drop_keys(arrays, NEXT))


@pytest.mark.parametrize(
    "make_markers",
    [
        lambda ends: {"episode_terminals": ends},
        lambda ends: {"episode_starts": np.roll(ends, 1)},
        lambda ends: {"traj_id": 7 - np.roll(ends, 1).cumsum()},
        lambda ends: {"episode": np.char.add("run ", np.roll(ends, 1).cumsum().astype(str))},
        lambda ends: {"episode_lengths": get_lengths(ends)},
        lambda ends: {"episode_ends": np.flatnonzero(ends) + 1},
        lambda ends: {"step": np.concatenate([np.arange(length) for length in get_lengths(ends)])},
    ],
)
@pytest.mark.parametrize("dropped", ["", NEXT])
def test_episode_markers_replace_timeouts(pendulum, make_markers, dropped):
    arrays = drop_keys(pendulum, dropped)
    markers = make_markers(arrays["terminals"] | arrays["timeouts"])
    assert_same_dataset(drop_keys(arrays, "timeouts") | markers, arrays)


def test_terminal_before_one_step_episode_keeps_both_returns():
    arrays = label_episodes(simulate_system("noise", [10, 5, 1] * 2, [False, True, True] * 2))
    dataset = load_dataset(drop_keys(arrays, NEXT) | {"rewards": np.ones(32)})
    assert dataset.episode_returns.tolist() == [10, 5, 1] * 2


@pytest.mark.parametrize(("dropped", "expected"), [("", [10, 5]), ("terminals", [10, 5, 3])])
def test_unflagged_short_episode_is_incomplete_only_if_both_flags_exist(dropped, expected):
    arrays = label_episodes(simulate_system("linear", [10, 5, 9], [False, True, False]))
    arrays = take_rows(drop_keys(arrays, dropped) | {"rewards": np.ones(24)}, np.s_[:18])
    assert load_dataset(arrays).episode_returns.tolist() == expected


@pytest.mark.parametrize(("dropped", "transition_count"), [("", 800), (NEXT, 797)])
def test_masks_stop_bootstrapping_without_ending_episodes(dropped, transition_count):
    arrays, masks = make_pendulum_arrays(), ~np.isin(np.arange(800), [*range(50, 60), 199])
    dataset = load_dataset(
        drop_keys(arrays, "timeouts", dropped) | {"terminals": arrays["timeouts"], "masks": masks}
    )
    assert (len(dataset.transitions), dataset.transitions.terminals.sum()) == (transition_count, 11)
    assert dataset.episode_returns == pytest.approx(arrays["rewards"].reshape(4, -1).sum(1))


@pytest.mark.parametrize("key", ["not_done", "discount", "masks"])
@pytest.mark.parametrize("marker", ["", "dones_float", "timeouts"])
def test_zeros_of_masks_replace_terminals(pendulum, key, marker):
    markers = {"dones_float": pendulum["terminals"] | pendulum["timeouts"], "timeouts": pendulum["timeouts"]}
    flags = {key: 1.0 - pendulum["terminals"]} | ({marker: markers[marker]} if marker else {})
    assert_same_dataset(drop_keys(pendulum, "terminals", "timeouts") | flags, pendulum)


@pytest.mark.parametrize("meaning", ["padding", "previous ending", "bootstrap sample"])
def test_masks_with_other_meanings_change_nothing(pendulum, meaning):
    arrays = drop_keys(pendulum, "timeouts") | {"terminals": pendulum["terminals"] | (np.arange(720) == 99)}
    masks = {
        "padding": np.ones(720),
        "previous ending": ~np.roll(arrays["terminals"], 1),
        "bootstrap sample": np.random.default_rng(0).random(720) < 0.5,
    }
    assert_same_dataset(arrays | {"masks": masks[meaning]}, arrays)


@pytest.mark.parametrize("dropped", ["", NEXT])
@pytest.mark.parametrize("values", [[0, 1, 1, 1, 1], [0, 0, 0.1, 0.25]])
def test_price_discount_makes_no_terminals(dropped, values):
    arrays = drop_keys(label_episodes(simulate_system("linear", [40] * 10)), "terminals", "timeouts", dropped)
    source = arrays | {"discount": np.random.default_rng(0).choice(values, 400)}
    assert_same_dataset(source, arrays, env="")
    assert "'discount'" in get_warnings(source)
    assert "has no 'terminals'" in get_load_error(drop_keys(source, "episode"))


def test_terminals_from_masks_are_reported(pendulum):
    source = drop_keys(pendulum, "terminals") | {"discount": 1.0 - pendulum["terminals"]}
    assert load_dataset(source).load_report.repairs == [
        "the 1 rows in which 'discount' is 0 count as terminals."
    ]


def test_ogbench_compact_format_gives_all_transitions():
    arrays, positions = make_pendulum_arrays(), np.arange(804) % 201
    episodes = split_episodes(arrays)
    compact = {
        key: np.concatenate([np.append(x[key], x[key][:1], 0) for x in episodes])
        for key in ("actions", "rewards")
    }
    compact |= {"observations": np.concatenate(list(map(append_final_observation, episodes)))}
    assert_same_dataset(
        compact | {"masks": np.ones(804), "terminals": positions >= 199, "valids": positions < 200}, arrays
    )


@pytest.mark.parametrize("padded_row", ["last", "first"])
@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_padding_row_of_each_episode_is_not_a_step(pendulum, padded_row, fill_value):
    def pad_episode(episode):
        positions = np.arange(len(episode["rewards"]) + 1)
        index = positions[-1] if padded_row == "last" else 0
        return {
            "observation": append_final_observation(episode),
            "action": np.insert(episode["actions"], index, fill_value, axis=0),
            "reward": np.insert(episode["rewards"], index, fill_value),
            "is_first": positions == 0,
            "is_last": positions == positions[-1],
            "is_terminal": (positions == positions[-1]) & episode["terminals"][-1],
        }

    episodes = list(map(pad_episode, split_episodes(pendulum)))
    assert_same_dataset(episodes, pendulum)
    assert_same_dataset(concatenate_episodes(episodes), pendulum)


def append_final_rows(arrays, episode_indices, reward=np.nan):
    episodes = [drop_keys(x, "timeouts") for x in split_episodes(label_episodes(arrays))]
    for index in episode_indices:
        episode = episodes[index]
        final_row = take_rows(episode, np.s_[-1:]) | {"observations": episode[NEXT][-1:], "rewards": [reward]}
        final_row["actions"] = np.full_like(final_row["actions"], np.nan, float)
        episodes[index] = concatenate_episodes([episode, final_row])
    return drop_keys(concatenate_episodes(episodes), NEXT)


def test_only_some_episodes_may_have_a_final_row():
    arrays = simulate_system("linear", [5, 9, 9], [True, False, False])
    data = load_dataset(append_final_rows(arrays, [1, 2])).transitions
    assert np.array_equal(data.next_states[5:], np.float32(arrays[NEXT][5:]))


def test_reward_on_final_row_is_named():
    source = append_final_rows(simulate_system("linear", [9, 9]), [0, 1], reward=5)
    assert "final rows have a reward but no action" in get_warnings(source)


def test_integer_actions_stay_discrete_with_nan_final_rows():
    assert load_dataset(append_final_rows(simulate_system("chain", [30, 30]), [0, 1])).choices.tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(("dropped", "indices"), [("", [320] * 7 + [720] * 30), (NEXT, [720] * 30)])
@pytest.mark.parametrize("add_labels", [dict, label_episodes])
def test_unreachable_zero_rows_are_dropped(pendulum, dropped, indices, add_labels):
    arrays = add_labels(drop_keys(pendulum, dropped))
    assert_same_dataset(insert_zero_rows(arrays, indices), arrays)
    assert len(indices) in load_dataset(insert_zero_rows(arrays, indices)).load_report.dropped_rows.values()


@pytest.mark.parametrize("indices", [[320] * 7, [700] * 30])
def test_zero_rows_without_exact_evidence_are_rejected_not_dropped(pendulum, indices):
    arrays = insert_zero_rows(take_rows(drop_keys(pendulum, NEXT), np.s_[:700]), indices)
    assert f"{len(indices)} rows, from row {indices[0]}, are all zero" in get_load_error(arrays)
    assert len(load_dataset(arrays, skip_statistical_tests=True).transitions) == 697 + len(indices)


@pytest.mark.parametrize("system", ["settling at zero", "idle at zero"])
@pytest.mark.parametrize("dropped", ["", NEXT])
def test_system_at_rest_keeps_its_zero_rows(system, dropped):
    assert_loads_unchanged(drop_keys(simulate_system(system, [30] * 5), dropped))
