"""Values change on exact evidence, and only then."""

import gymnasium
import numpy as np
import pytest
from dataset_helpers import (
    ENVS,
    NEXT,
    PENDULUM,
    assert_loads_unchanged,
    assert_pendulum_dynamics,
    assert_same_dataset,
    collect_random_arrays,
    drop_keys,
    get_load_error,
    insert_autoreset_rows,
    label_episodes,
    make_pendulum_arrays,
    shuffle_rows,
    take_rows,
)
from gymnasium.envs.classic_control import PendulumEnv

from antiexplore.data.loading import load_dataset
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.rollouts import collect_transitions_serially


class FiniteHorizonPendulum(PendulumEnv):
    def reset(self, **options):
        self.step_count = 0
        return super().reset(**options)

    def step(self, action):
        self.step_count += 1
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.step_count == 200, truncated, info


gymnasium.register("FiniteHorizonPendulum-v0", FiniteHorizonPendulum, max_episode_steps=200)


@pytest.fixture
def pendulum():
    return make_pendulum_arrays(has_terminal=True)


def collect_complete_episodes(env):
    arrays = collect_random_arrays(env)
    return take_rows(arrays, np.s_[: np.flatnonzero(arrays["terminals"] | arrays["timeouts"])[-1] + 1])


def test_discontinuity_ends_episode_in_data_without_timeouts(arrays):
    dataset = load_dataset(drop_keys(arrays, "timeouts"), PENDULUM)  # the format of d4rl.qlearning_dataset
    assert dataset.digest == load_dataset(arrays, PENDULUM).digest
    assert dataset.episode_returns.tolist() == [6, 22, 38]


@pytest.mark.parametrize(
    ("rows", "complete_episodes"), [(np.r_[:250, 260:800], [0, 2, 3]), (np.r_[650:750, 150:650], [1, 2])]
)
def test_discontinuity_removes_return_in_data_with_timeouts(rows, complete_episodes):
    arrays = make_pendulum_arrays()
    expected = arrays["rewards"].reshape(4, -1).sum(1)[complete_episodes]
    assert load_dataset(take_rows(arrays, rows)).episode_returns == pytest.approx(expected)


def test_discontinuity_does_not_end_stated_episode():
    arrays = take_rows(label_episodes(make_pendulum_arrays()), np.r_[:250, 260:800])
    assert load_dataset(arrays | {"rewards": np.ones(790)}).episode_returns.tolist() == [200, 190, 200, 200]


def test_shuffled_transitions_have_no_returns(arrays):
    assert not len(load_dataset(shuffle_rows(make_pendulum_arrays())).episode_returns)
    reversed_arrays = take_rows(drop_keys(arrays, "timeouts"), np.s_[::-1])
    assert not len(load_dataset(reversed_arrays, PENDULUM).episode_returns)


@pytest.mark.parametrize("env", ENVS)
def test_autoreset_rows_are_dropped_by_their_signature(env):
    arrays = collect_complete_episodes(env)
    assert_same_dataset(insert_autoreset_rows(arrays), arrays, env="")


@pytest.mark.parametrize("env", ENVS)
def test_autoreset_rows_give_final_observations_by_step_limit_or_replay(env):
    arrays = collect_complete_episodes(env)
    dataset = load_dataset(drop_keys(insert_autoreset_rows(arrays), NEXT), env)
    data, count = dataset.transitions, len(arrays["rewards"]) - 1
    assert len(data) == count + arrays["terminals"][-1]
    assert np.array_equal(data.next_states[:count], arrays[NEXT][:count])
    assert np.array_equal(data.terminals, arrays["terminals"][: len(data)])
    assert dataset.episode_returns == pytest.approx(load_dataset(arrays).episode_returns)


def test_zero_reward_on_first_steps_is_not_autoreset(pendulum):
    pendulum["rewards"][np.roll(pendulum["terminals"] | pendulum["timeouts"], 1)] = 0
    assert_loads_unchanged(drop_keys(pendulum, NEXT), PENDULUM)


def run_vector_env(autoreset_mode):
    envs, steps = gymnasium.make_vec(PENDULUM, 3, "sync", {"autoreset_mode": autoreset_mode}), []
    observation, _ = envs.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-2, 2, (450, 3, 1)).astype(np.float32):
        next_observation, reward, terminated, truncated, _ = envs.step(action)
        steps.append((observation, action, reward, next_observation, terminated, truncated))
        observation = next_observation
    keys = "obs", "act", "rew", "next_obs", "terminated", "truncated"
    return dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("dropped", ["", "next_obs"])
def test_plain_loop_over_vector_env_gives_real_transitions(autoreset_mode, dropped):
    arrays = run_vector_env(autoreset_mode)
    source = drop_keys(arrays, dropped, "terminated", "truncated") | {"done": arrays["truncated"]}
    dataset = load_dataset(source, PENDULUM)
    assert dataset.episode_returns[::2] == pytest.approx(arrays["rew"][:200].sum(0))
    assert (len(dataset.episode_returns), dataset.transitions.terminals.sum()) == (6, 0)
    assert_pendulum_dynamics(dataset.transitions)


@pytest.mark.parametrize(
    ("autoreset_mode", "dropped", "message"),
    [("NextStep", "next_obs", "gymnasium's autoreset"), ("SameStep", "", "the state after the reset")],
)
def test_vector_env_resets_without_exact_evidence_are_rejected(autoreset_mode, dropped, message):
    assert message in get_load_error(drop_keys(run_vector_env(autoreset_mode), dropped))


@pytest.mark.parametrize("env", [PENDULUM, "InvertedPendulum-v5"])
@pytest.mark.parametrize("low", [-1, 0])
def test_replay_maps_unit_actions_to_bounds(env, low):
    arrays = collect_random_arrays(env)
    expected = load_dataset(arrays, env).transitions.actions
    dataset = load_dataset(arrays | {"actions": low + (expected + 1) / 2 * (1 - low)}, env)
    assert dataset.transitions.actions == pytest.approx(expected, abs=1e-5)
    assert f"from [{low}, 1]" in dataset.load_report.repairs[0]


@pytest.mark.parametrize("gain", [1, 0.9])
def test_small_actions_and_other_physics_are_not_rescaled(gain):
    factory = create_env_factory(PENDULUM)
    arrays = collect_transitions_serially(factory, lambda _, rng: rng.uniform(-1, 1, 1), 600, seed=0)
    assert_loads_unchanged(arrays | {"actions": gain * arrays["actions"]}, PENDULUM)


@pytest.mark.parametrize("key", ["terminals", "dones"])
@pytest.mark.parametrize("timeouts", ["missing", "never set", "set"])
@pytest.mark.parametrize("dropped", ["", NEXT])
def test_flags_at_step_limit_become_timeouts(pendulum, key, timeouts, dropped):
    arrays = drop_keys(pendulum, dropped)
    source = drop_keys(arrays, "terminals", "timeouts") | {key: arrays["terminals"] | arrays["timeouts"]}
    if timeouts != "missing":
        source["timeouts"] = arrays["timeouts"] & (timeouts == "set")
    assert_same_dataset(source, arrays)


def test_flags_of_shuffled_rows_become_timeouts_by_their_count():
    arrays = shuffle_rows(make_pendulum_arrays())
    source = drop_keys(arrays, "timeouts") | {"terminals": arrays["timeouts"]}
    assert not load_dataset(source, PENDULUM).transitions.terminals.any()


@pytest.mark.parametrize("key", ["terminals", "dones"])
def test_terminals_stay_if_environment_terminates_at_its_limit(key):
    arrays = make_pendulum_arrays()
    source = drop_keys(arrays, "terminals", "timeouts") | {key: arrays["timeouts"]}
    dataset = load_dataset(source, "FiniteHorizonPendulum-v0")
    assert (dataset.transitions.terminals.sum(), dataset.load_report.warnings) == (4, [])


@pytest.mark.parametrize("env", ["", PENDULUM])
@pytest.mark.parametrize("has_timeouts", [False, True])
def test_terminals_at_one_length_other_than_step_limit_stay_and_are_named(env, has_timeouts):
    arrays = take_rows(drop_keys(make_pendulum_arrays(), "timeouts"), np.arange(800) % 200 < 150)
    flags = dict.fromkeys(["terminals", "timeouts"][: 1 + has_timeouts], np.arange(600) % 150 == 149)
    dataset = load_dataset(arrays | flags, env)
    assert dataset.transitions.terminals.sum() == 4
    assert "whenever an episode reaches 150 steps" in dataset.load_report.warnings[0]
