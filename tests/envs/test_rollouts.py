"""An episode's result depends neither on batching nor on the episodes that ran before it."""

import random
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.mujoco import ant_v4, half_cheetah_v4, hopper_v4, walker2d_v4
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.benchmarks.pipeline import make_random_policy
from antiexplore.envs.lookup import create_env_factory
from antiexplore.envs.registration import get_env_id
from antiexplore.envs.rollouts import (
    collect_transitions_serially,
    is_reusable,
    run_independent_episodes,
    supports_batched_episodes,
)
from antiexplore.envs.wrappers import add_online_wrappers
from antiexplore.evaluation.evaluator import iterate_episode_steps, run_episodes
from antiexplore.policy.graph import ACTION, SAMPLE

SEEDS = range(100, 113)  # more than EPISODE_BATCH_SIZE


def make_short_task(task, steps):
    return create_env_factory(get_env_id(task)).with_step_limit(steps)


def make_stochastic_policy(factory):
    policy = make_random_policy(factory, [32])
    policy.graph.outputs[ACTION] = policy.graph.outputs[SAMPLE]
    return policy


def run_unbatched(factory, policy):
    with factory.make() as env:
        steps = [np.array(list(iterate_episode_steps(env, policy, seed))) for seed in SEEDS]
    return [(episode[:, 0].sum(), np.fmax.reduce(episode[:, 1])) for episode in steps], set(map(len, steps))


@pytest.mark.parametrize(
    ("task", "steps"),
    [("HalfCheetah", 5), ("Hopper", 30), ("AntMaze_UMaze", 3), ("Maze2d_UMaze_Dense", 20), ("Relocate", 3)],
)
def test_batched_episodes_match_unbatched_episodes(task, steps):
    factory = make_short_task(task, steps)
    policy = make_stochastic_policy(factory)
    expected, lengths = run_unbatched(factory, policy)
    assert supports_batched_episodes(factory)
    assert (len(lengths) > 1) == (task == "Hopper")
    np.testing.assert_allclose(run_episodes(factory, policy, SEEDS), expected, rtol=1e-4, atol=1e-5)


@given(st.lists(st.integers(0, len(SEEDS) - 1), min_size=1, unique=True))
def test_batched_episode_is_bit_identical_in_any_subset(episode_indices):
    factory = make_short_task("HalfCheetah", 4)
    policy = make_stochastic_policy(factory)
    np.testing.assert_array_equal(
        run_episodes(factory, policy, SEEDS, episode_indices),
        np.take(run_episodes(factory, policy, SEEDS), episode_indices, 0),
    )


def test_diverged_episode_returns_nan_and_leaves_others_unchanged(monkeypatch):
    factory = make_short_task("HalfCheetah", 4)
    policy = make_stochastic_policy(factory)
    expected, task = np.array(run_episodes(factory, policy, SEEDS))[:, 0], type(factory.make().unwrapped)
    get_observation = task._get_obs
    monkeypatch.setattr(
        task, "_get_obs", lambda env: get_observation(env) + (np.inf if env.np_random_seed == 101 else 0)
    )
    expected[1] = np.nan
    np.testing.assert_array_equal(np.array(run_episodes(factory, policy, SEEDS))[:, 0], expected)


def test_wrapped_and_external_envs_are_not_batched():
    factory = make_short_task("Hopper", 5)
    user_env_with_library_id = replace(factory, spec=replace(factory.spec, entry_point="mine:Hopper"))
    others = [
        add_online_wrappers(factory, 2, 0, "none"),
        user_env_with_library_id,
        create_env_factory("Hopper-v5"),
        make_short_task("HeatedTank", 5),
    ]
    assert not any(map(supports_batched_episodes, others))


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize(
    ("task", "gymnasium_class"),
    [
        ("HalfCheetah", half_cheetah_v4.HalfCheetahEnv),
        ("Hopper", hopper_v4.HopperEnv),
        ("Walker2d", walker2d_v4.Walker2dEnv),
        ("Ant", ant_v4.AntEnv),
    ],
)
def test_locomotion_step_equals_gymnasiums(task, gymnasium_class, terminates):
    overrides = {} if task == "HalfCheetah" else {"terminate_when_unhealthy": terminates}
    env = replace(make_short_task(task, 99), overrides=overrides).make().unwrapped
    clone = env.clone_env()
    env.reset(seed=0)
    clone.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (60, env.model.nu)).astype(np.float32):
        observation, *outcome, _ = env.step(action)
        assert outcome == list(gymnasium_class.step(clone, action)[1:4])
        np.testing.assert_array_equal(observation, gymnasium_class._get_obs(clone))


class LeakyEnv(gymnasium.Env):
    """Keeps its state across resets, and samples from both global generators."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf)
    action_space = gymnasium.spaces.Box(-1, 1)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        self.step_count += 1
        return np.zeros(1), self.step_count + np.random.random() + random.random(), False, False, {}


class ReusableEnv(LeakyEnv):
    metadata = {"reusable": True}  # noqa: RUF012


gymnasium.register("Leaky-v0", LeakyEnv, max_episode_steps=3)
gymnasium.register("Reusable-v0", ReusableEnv, max_episode_steps=3)


def run_random_episode(env, seed):
    """Return all observations and rewards of an episode of uniform actions, as one vector."""
    rng, values, is_done = np.random.default_rng(seed), [env.reset(seed=seed)[0]], False
    while not is_done:
        action = (
            rng.uniform(env.action_low, env.action_high) if env.choices is None else rng.choice(env.choices)
        )
        observation, reward, terminated, truncated, _ = env.step(action)
        values, is_done = [*values, observation, [reward]], terminated or truncated
    return np.concatenate(values)


OTHER_MINATAR_GAMES = ("Asterix", "Freeway", "Seaquest", "SpaceInvaders")


@pytest.mark.parametrize(
    ("package", "env_id", "episode_count"),
    [
        # The sticky action decides the first step in one episode of ten.
        ("minatar", "MinAtar/Breakout-v1", 60),
        *[
            pytest.param("minatar", f"MinAtar/{game}-v1", 60, marks=pytest.mark.slow)
            for game in OTHER_MINATAR_GAMES
        ],
        *[("gymnasium", env_id, 4) for env_id in ("Pendulum-v1", "Acrobot-v1", "Ant-v5", "Reacher-v5")],
        *[
            ("antiexplore", get_env_id(task), 4)
            for task in ("HeatedTank", "PixelMaze_Distractors", "Chain_10")
        ],
        ("minigrid", "MiniGrid-Dynamic-Obstacles-5x5-v0", 4),
        ("ogbench", "pointmaze-teleport-singletask-v0", 2),
        pytest.param("ale_py", "ALE/Breakout-v5", 3, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("sticky_actions", [0, 0.5])
def test_reused_instance_gives_the_episodes_of_new_instances(package, env_id, episode_count, sticky_actions):
    pytest.importorskip(package)
    factory = create_env_factory(env_id).with_step_limit(100 if package == "ale_py" else 6)
    factory = add_online_wrappers(factory, 1, sticky_actions, "none")
    assert is_reusable(factory)
    episodes = run_independent_episodes(factory, range(episode_count), run_random_episode)
    for seed, episode in enumerate(episodes):
        with factory.make() as env:
            np.testing.assert_array_equal(episode, run_random_episode(env, seed))


def test_unknown_env_gives_the_same_returns_for_any_worker_count():
    factory = create_env_factory("Leaky-v0")
    policy = make_random_policy(factory, [4])
    returns = [result[0] for result in run_episodes(factory, policy, SEEDS)]
    assert returns == [run_episodes(factory, policy, SEEDS, [index])[0][0] for index in range(len(SEEDS))]
    assert len(set(returns)) == len(SEEDS)


def test_independent_episodes_restore_the_global_generators():
    states = random.getstate(), np.random.get_state()[1:3]
    run_independent_episodes(create_env_factory("Leaky-v0"), [0, 1], run_random_episode)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states)


def test_env_that_declares_itself_reusable_is_created_once():
    envs = run_independent_episodes(create_env_factory("Reusable-v0"), [0, 1], lambda env, seed: env)
    assert envs[0] is envs[1]


def test_collection_seeds_the_global_generators():
    factory = create_env_factory("Leaky-v0")
    first, repeated, other = (
        collect_transitions_serially(factory, lambda *_: np.zeros(1), 6, seed)["rewards"].tolist()
        for seed in (0, 0, 1)
    )
    assert first == repeated != other
