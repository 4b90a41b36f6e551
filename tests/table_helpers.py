"""Tables with known transitions, for the tests of the table reader."""

import numpy as np
import pandas as pd
import pytest

from antiexplore.data.loading import load_dataset
from antiexplore.utils.errors import UserError

OBSERVATIONS = ["obs_0", "obs_1"]
DESCRIPTION = {"observations": OBSERVATIONS, "actions": ["action"], "reward": "reward", "episode": "episode"}


def make_table(lengths=(24, 15, 24, 24), terminal_episodes=(1,), with_next=False, seed=0):
    """Return episodes of a noisy linear system, with one row per step."""
    rng, rows = np.random.default_rng(seed), []
    for episode, length in enumerate(lengths):
        state = rng.normal(size=2)
        for step in range(length):
            action = rng.uniform(-1, 1)
            following = 0.9 * state + [0.1 * state[1], 0.2 * action] + 0.02 * rng.normal(size=2)
            is_terminal = episode in terminal_episodes and step == length - 1
            rows.append((episode, step, *state, action, 1 + state[0], is_terminal, *following))
            state = following
    names = ["episode", "step", *OBSERVATIONS, "action", "reward", "terminated", "next_obs_0", "next_obs_1"]
    return pd.DataFrame(rows, columns=names).iloc[:, : None if with_next else -2].round(5)


def assert_transitions(dataset, table):
    """Assert that `dataset` holds exactly the transitions and returns of an ordered `make_table` result."""
    observations = table.filter(regex="^obs_").to_numpy(np.float32)
    following = table.filter(regex="^next_obs_").to_numpy(np.float32)
    terminals = table.terminated.to_numpy(bool)
    is_kept = np.ones(len(table), bool)
    if not following.size:
        following = np.roll(observations, -1, axis=0)
        is_kept = terminals | (table.episode == table.episode.shift(-1)).to_numpy()
    data = dataset.transitions
    np.testing.assert_array_equal(data.states, observations[is_kept])
    np.testing.assert_array_equal(data.rewards, table.reward.to_numpy(np.float32)[is_kept])
    np.testing.assert_array_equal(data.terminals, terminals[is_kept])
    np.testing.assert_array_equal(data.next_states[~data.terminals], following[is_kept & ~terminals])
    if data.discrete:
        actions = dataset.choices[data.actions.argmax(1), None]
    else:
        actions = dataset.action_low + (data.actions + 1) / 2 * (dataset.action_high - dataset.action_low)
    np.testing.assert_allclose(actions, table.filter(regex="^action").to_numpy(float)[is_kept], atol=1e-4)
    returns = table.groupby("episode", sort=False).reward.sum().to_numpy()
    np.testing.assert_allclose(dataset.episode_returns, returns, rtol=1e-5, atol=1e-4)


def get_load_error(source, **options):
    """Return the message, of at most two lines, with which loading fails."""
    with pytest.raises(UserError) as error:
        load_dataset(source, **options)
    assert len(str(error.value).splitlines()) <= 2
    return str(error.value)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_table(table, path):
    """Write `table` in the format of the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.reset_index(drop=True)
    match path.suffix:
        case ".parquet":
            table.to_parquet(path, row_group_size=30)
        case ".feather":
            table.to_feather(path)
        case ".jsonl":
            table.to_json(path, orient="records", lines=True, double_precision=15, date_format="iso")
        case _:
            table.to_csv(path, sep="\t" if path.suffix.lower() == ".tsv" else ",", index=False)
    return path


def write_shards(table, directory, row_count, suffix=".parquet"):
    for index, start in enumerate(range(0, len(table), row_count)):
        write_table(table[start : start + row_count], directory / f"part_{index}{suffix}")
    return directory
