"""Datasets with known contents, and assertions for the tests of loading."""

from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest

from antiexplore.data.collection.collectors import create_collector
from antiexplore.data.loading import load_dataset, validate_source
from antiexplore.envs.rollouts import collect_transitions_serially
from antiexplore.utils.errors import UserError

PENDULUM = "Pendulum-v1"
CASES_DIRECTORY = Path(__file__).parent / "data" / "cases"
NEXT = "next_observations"
# Parameters for tests on simulated data. InvertedPendulum's episodes last only a few steps.
LONG_EPISODE_ENVS = [
    PENDULUM,
    *(pytest.param(env, marks=pytest.mark.slow) for env in ("Reacher-v5", "hopper-medium-v2")),
]
ENVS = [*LONG_EPISODE_ENVS, "InvertedPendulum-v5"]


def drop_keys(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def take_rows(arrays, rows):
    return {key: values[rows] for key, values in arrays.items()}


def interleave_rows(arrays, env_count=4):
    return take_rows(arrays, np.arange(len(arrays["rewards"])).reshape(env_count, -1).T.ravel())


def shuffle_rows(arrays):
    return take_rows(arrays, np.random.default_rng(0).permutation(len(arrays["rewards"])))


def split_episodes(arrays):
    stops = np.flatnonzero((arrays["terminals"] | arrays["timeouts"])[:-1]) + 1
    parts = zip(*(np.split(values, stops) for values in arrays.values()), strict=True)
    return [dict(zip(arrays, part, strict=True)) for part in parts]


def label_episodes(arrays):
    """Add an `episode` key, which makes the episodes stated."""
    ends = arrays["terminals"] | arrays["timeouts"]
    return arrays | {"episode": ends.cumsum() - ends}


def append_final_observation(episode):
    return np.vstack([episode["observations"], episode[NEXT][-1:]])


def insert_autoreset_rows(arrays):
    ends = np.flatnonzero((arrays["terminals"] | arrays["timeouts"])[:-1])
    resets = {"observations": arrays[NEXT][ends], NEXT: arrays["observations"][ends + 1], "actions": 0.1}
    return {key: np.insert(values, ends + 1, resets.get(key, 0), axis=0) for key, values in arrays.items()}


def save_arrays(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def make_pendulum_arrays(has_terminal=False):
    """Return four episodes of 200 steps. With `has_terminal`, the second terminates after 120."""
    with np.load(CASES_DIRECTORY / "limit_as_terminal.npz") as file:
        arrays = dict(file) | {"terminals": np.zeros(800, bool), "timeouts": file["terminals"]}
    if has_terminal:
        arrays["terminals"][319] = True
        arrays = take_rows(arrays, np.r_[:320, 400:800])
    return arrays


@cache
def collect_random_arrays(env, step_count=1000):
    """The result is cached, so callers must not modify it."""
    collector = create_collector("random", env)
    return collect_transitions_serially(collector.simulator, collector.select_action, step_count, seed=0)


def get_load_error(*arguments, **options):
    with pytest.raises(UserError) as caught:
        load_dataset(*arguments, **options)
    assert len(str(caught.value).splitlines()) <= 2
    return str(caught.value)


def get_warnings(*arguments, **options):
    return "\n".join(load_dataset(*arguments, **options).load_report.warnings)


def assert_same_dataset(source, arrays, env=PENDULUM, next_actions=True, **options):
    """Assert that `source` loads as `arrays`, which are in D4RL's layout."""
    actual, expected = load_dataset(source, env, **options), load_dataset(arrays, env)
    assert actual.digest == expected.digest
    assert actual.episode_returns == pytest.approx(expected.episode_returns)
    assert np.array_equal(actual.transitions.episode_ends, expected.transitions.episode_ends)
    if next_actions:
        np.testing.assert_equal(
            actual.transitions.get_next_actions(), expected.transitions.get_next_actions()
        )


def assert_loads_unchanged(arrays, env=""):
    source = validate_source(arrays, env)
    steps, raw = source.steps, source.raw
    assert (raw.notes, raw.repairs, raw.dropped_rows) == ([], [], {})
    assert np.array_equal(steps.observations, np.float32(arrays["observations"]).reshape(len(steps), -1))
    assert np.array_equal(steps.actions.ravel(), np.float32(arrays["actions"]).ravel())
    assert np.array_equal(steps.terminals, np.ravel(arrays["terminals"]))


def assert_pendulum_dynamics(transitions):
    continues = ~transitions.terminals
    states, torques = transitions.states[continues], 2 * transitions.actions[continues, 0]
    speeds = (states[:, 2] + 0.75 * states[:, 1] + 0.15 * torques).clip(-8, 8)
    assert transitions.next_states[continues, 2] == pytest.approx(speeds, abs=1e-4)
