"""Statistical tests reject faulty unmarked arrays by cause, accept ordinary data, and can be skipped."""

import gymnasium
import numpy as np
import pytest
from dataset_helpers import (
    ENVS,
    LONG_EPISODE_ENVS,
    NEXT,
    PENDULUM,
    assert_loads_unchanged,
    assert_same_dataset,
    collect_random_arrays,
    drop_keys,
    get_load_error,
    get_warnings,
    interleave_rows,
    label_episodes,
    make_pendulum_arrays,
    save_arrays,
    shuffle_rows,
    take_rows,
)
from dynamical_systems import simulate_system
from gymnasium.envs.classic_control import PendulumEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from antiexplore.data.loading import load_dataset
from antiexplore.data.sources.d4rl import get_d4rl_datasets


class OpaquePendulum(gymnasium.Env):
    """A pendulum whose state cannot be set, so that it cannot be replayed."""

    def __init__(self):
        pendulum = PendulumEnv()
        self.observation_space, self.action_space = pendulum.observation_space, pendulum.action_space
        self.reset, self.step = pendulum.reset, pendulum.step


OPAQUE_PENDULUM = "OpaquePendulum-v0"
gymnasium.register(OPAQUE_PENDULUM, OpaquePendulum, max_episode_steps=200)

D4RL_ENVS = {info.task.split("_")[0]: name for name, info in get_d4rl_datasets().items()}.values()
OTHER_ENVS = [
    "MountainCarContinuous-v0",
    "Swimmer-v5",
    "Pusher-v5",
    "InvertedDoublePendulum-v5",
    "Humanoid-v5",
]
SLOW_ENVS = [pytest.param(env, marks=pytest.mark.slow) for env in (*D4RL_ENVS, *OTHER_ENVS)]


def get_skippable_error(arrays, env=""):
    """Return the error, after checking that it names the option and that the option loads the data."""
    message = get_load_error(arrays, env)
    assert "--skip_statistical_tests" in message
    assert load_dataset(arrays, env, skip_statistical_tests=True).load_report.repairs == []
    return message


@pytest.mark.parametrize("env", [*ENVS, *SLOW_ENVS])
def test_simulated_data_loads_unchanged(env):
    arrays = collect_random_arrays(env)
    observations = arrays["observations"]
    noisy = observations + 0.2 * np.random.default_rng(0).normal(size=observations.shape) * observations.std(
        0
    )
    for source in (arrays, drop_keys(arrays, NEXT), drop_keys(arrays, NEXT) | {"observations": noisy}):
        assert_loads_unchanged(source, env)
        assert_loads_unchanged(source)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Acrobot-v1", "antiexplore/DeepSea_10-v0", "antiexplore/Chain_10-v0"]
)
@pytest.mark.parametrize("has_env", [True, False])
def test_simulated_discrete_data_loads_unchanged(env, has_env):
    arrays = collect_random_arrays(env, 1500)
    data = load_dataset(arrays, env * has_env).transitions
    np.testing.assert_array_equal(data.actions.argmax(1), arrays["actions"])
    np.testing.assert_array_equal(data.terminals, arrays["terminals"])


@settings(max_examples=30)
@given(
    st.integers(0, 2**31), st.integers(2, 200), st.sampled_from(["", PENDULUM]), st.booleans(), st.booleans()
)
def test_noise_loads_unchanged(seed, row_count, env, has_terminals, has_next):
    rng = np.random.default_rng(seed)
    arrays = {key: rng.normal(size=(row_count, 3)) for key in ["observations", NEXT][: 1 + has_next]}
    arrays |= {
        "actions": rng.uniform(-1, 1, row_count),
        "rewards": rng.integers(2, size=row_count) * rng.integers(2),
    }
    arrays |= {"terminals": rng.random(row_count) < 0.05 * has_terminals}
    assert_loads_unchanged(arrays | {"timeouts": np.arange(row_count) % 20 == 19}, env)


@pytest.mark.parametrize(
    "feature", ["dead time", "PD control", "set points", "clock", "weekly", "glitches", "idle", "slow sensor"]
)
def test_ordinary_plant_features_load_unchanged(feature):
    rng, rows = np.random.default_rng(0), np.arange(3000)
    set_point = rng.normal(size=30).repeat(100) * (feature == "set points")
    level, valve = np.zeros(3001), np.zeros(3000)
    for row in rows[3:]:
        valve[row] = 0.3 * (set_point[row] - level[row]) + 0.3 * rng.normal()
        if feature == "PD control":
            valve[row] = -0.2 * level[row] - 0.5 * (level[row] - level[row - 1])
        level[row + 1] = 0.95 * level[row] + 0.2 * valve[row - (feature == "dead time")] + 0.01 * rng.normal()
    other_columns = {
        "set points": [set_point, set_point - level[:-1]],
        "clock": [rows % 24, rows // 24 % 7],
        "weekly": [rng.normal(size=7)[rows % 7] + 0.1 * rng.normal(size=3000) for _ in range(2)],
    }
    observations = np.stack([level[:-1], *other_columns.get(feature, [np.tanh(level[:-1])])], axis=1)
    if feature == "glitches":
        observations[250::250] = 1
    if feature == "slow sensor":
        observations = observations[rows // 10 * 10]
    if feature == "idle":
        observations[-40:], valve[-39:] = 0, 0
    arrays = {"observations": observations, "actions": valve, "rewards": -np.abs(observations[:, 0])}
    assert_loads_unchanged(arrays | {"terminals": np.zeros(3000, bool)})


@pytest.mark.parametrize("system", ["lag columns", "oscillator"])
def test_lags_and_oscillations_are_not_called_interleaved(system):
    arrays = drop_keys(simulate_system(system, [500] * 4), NEXT)
    assert len(load_dataset(arrays).transitions) == 1996


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("has_env", [True, False])
@pytest.mark.parametrize("env_count", [2, 4])
def test_interleaved_environments_are_rejected(env, has_env, env_count):
    arrays = interleave_rows(drop_keys(collect_random_arrays(env), NEXT), env_count)
    assert f"{env_count} environments are interleaved" in get_skippable_error(arrays, env * has_env)


def remove_flags(arrays):
    return drop_keys(arrays, NEXT) | dict.fromkeys(["terminals", "timeouts"], np.zeros(1000))


def test_unmarked_resets_of_short_episodes_are_rejected_by_replay():
    env = "InvertedPendulum-v5"
    assert "unmarked resets" in get_skippable_error(remove_flags(collect_random_arrays(env)), env)


@pytest.mark.parametrize("env", LONG_EPISODE_ENVS)
@pytest.mark.parametrize("has_env", [True, False])
def test_unmarked_resets_are_rejected(env, has_env):
    arrays = remove_flags(collect_random_arrays(env))
    assert "unmarked resets" in get_skippable_error(arrays, env * has_env)


@pytest.mark.parametrize("env", LONG_EPISODE_ENVS)
@pytest.mark.parametrize("has_env", [True, False])
def test_flags_one_row_late_are_rejected(env, has_env):
    arrays = drop_keys(collect_random_arrays(env), NEXT)
    arrays |= {key: np.roll(arrays[key], 1) for key in ("terminals", "timeouts")}
    assert "flags are on the first row of the next episode" in get_skippable_error(arrays, env * has_env)


def test_episode_beyond_step_limit_is_rejected(arrays):
    arrays = {key: arrays[key].repeat(100, axis=0) for key in ("observations", "actions", "rewards")}
    message = get_skippable_error(arrays | {"dones": np.arange(1200) == 49}, PENDULUM)
    assert "from row 50 outlasts the 200 steps" in message


@pytest.mark.parametrize("add_labels", [dict, label_episodes])
def test_next_observations_that_copy_observations_are_rejected(add_labels):
    arrays = add_labels(make_pendulum_arrays())
    assert "is a copy of the same row's" in get_skippable_error(arrays | {NEXT: arrays["observations"]})


def test_shuffled_rows_are_rejected_by_replay():
    arrays = drop_keys(shuffle_rows(make_pendulum_arrays()), NEXT)
    assert "shuffled or interleaved" in get_skippable_error(arrays, PENDULUM)


def test_shuffled_rows_without_environment_get_a_warning():
    assert "If the rows are shuffled" in get_warnings(drop_keys(shuffle_rows(make_pendulum_arrays()), NEXT))


def test_shuffled_rows_with_unrecognized_next_observations_are_rejected():
    arrays = shuffle_rows(make_pendulum_arrays())
    arrays["obs_tp1"] = arrays.pop(NEXT)
    assert "'obs_tp1' holds each row's next state" in get_skippable_error(arrays)


def shift_actions(arrays, shift):
    return arrays | {"actions": np.roll(arrays["actions"], shift, 0)}


@pytest.mark.parametrize("env", [*ENVS, OPAQUE_PENDULUM])
@pytest.mark.parametrize(("shift", "direction"), [(1, "after"), (-1, "before")])
def test_shifted_actions_are_rejected(env, shift, direction):
    message = get_skippable_error(shift_actions(collect_random_arrays(env), shift), env)
    assert f"action in the row {direction} it" in message


def test_late_actions_are_rejected_without_environment():
    assert "shifted by one row" in get_skippable_error(shift_actions(make_pendulum_arrays(), 1))


def test_shifted_actions_in_stated_episodes_are_rejected_only_by_exact_replay():
    arrays = label_episodes(shift_actions(make_pendulum_arrays(), 1))
    assert "shifted by one row" in get_skippable_error(arrays, PENDULUM)
    for env in ("", OPAQUE_PENDULUM):
        assert "shifted by one row" in get_warnings(arrays, env)


@pytest.mark.parametrize("env", [OPAQUE_PENDULUM, pytest.param("Pusher-v5", marks=pytest.mark.slow)])
@pytest.mark.parametrize("low", [-1, 0])
def test_unit_actions_without_replay_are_rejected_not_rescaled(env, low):
    arrays = collect_random_arrays(env)
    stored = low + (load_dataset(arrays, env).transitions.actions + 1) / 2 * (1 - low)
    assert f"stored in [{low}, 1]" in get_skippable_error(arrays | {"actions": stored}, env)


@pytest.mark.parametrize("key", ["game_over", "infos/TimeLimit.truncated", "rollout"])
def test_unrecognized_key_that_marks_resets_is_rejected(key, tmp_path):
    arrays = take_rows(drop_keys(make_pendulum_arrays(), NEXT), np.r_[:170, 200:330, 400:590])
    labels = np.repeat([0, 1, 2], [170, 130, 190])
    arrays[key] = labels if key == "rollout" else np.diff(labels, append=3)
    assert f"the state jumps where {key!r} marks" in get_skippable_error(
        save_arrays(tmp_path / "data.npz", arrays)
    )


@pytest.mark.parametrize(
    ("key", "values", "warning"),
    [
        ("is_final", np.arange(800) == 50, "'is_final' looks like an ending"),
        ("obs_tp1", make_pendulum_arrays()[NEXT], "'obs_tp1' looks like a next state"),
        (
            "action_mask",
            np.ones((800, 3)),
            "'action_mask' looks like an action mask. Policies do not obey it",
        ),
        ("legal_actions", np.ones((800, 3)), "'legal_actions' looks like an action mask"),
    ],
)
def test_unused_key_with_suggestive_name_is_named_and_changes_nothing(key, values, warning):
    arrays = drop_keys(make_pendulum_arrays(), NEXT)
    assert_same_dataset(arrays | {key: values, "t": np.zeros(800)}, arrays)
    assert get_warnings(arrays | {key: values, "t": np.zeros(800)}).startswith(warning)


def test_action_mask_among_observations_is_named(arrays):
    observations = {"observation": arrays["observations"], "action_mask": np.ones((12, 3))}
    assert "an action mask" in get_warnings(drop_keys(arrays, NEXT) | {"observations": observations})


@pytest.mark.parametrize("period", [2, 7])
def test_lag_columns_of_a_seasonal_series_are_not_interleaved(period):
    rng = np.random.default_rng(0)
    actions, demand = rng.uniform(-1, 1, 1200), list(rng.normal(size=period))
    for action in actions:
        demand.append(0.9 * demand[-period] + 0.3 * action + 0.2 * rng.normal())
    windows = np.lib.stride_tricks.sliding_window_view(np.float32(demand), period)[:-1]
    dataset = load_dataset(
        {"observations": windows, "actions": actions, "rewards": actions, "terminals": np.zeros(1200)}
    )
    np.testing.assert_array_equal(dataset.transitions.next_states, windows[1:])
