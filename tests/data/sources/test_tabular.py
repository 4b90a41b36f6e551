import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import (
    assert_transitions,
    get_load_error,
    make_table,
    write_file,
    write_shards,
    write_table,
)

from antiexplore.data.loading import load_dataset

TABLE = make_table()

# Each maps (state, action, rng) to the next state. Many jump, rest or repeat in ways that resemble faults.
SYSTEMS = {
    "linear": lambda state, action, rng: 0.9 * state + 0.2 * action + 0.02 * rng.normal(size=2),
    "independent contexts": lambda state, action, rng: rng.normal(size=2),
    "machine replacement": lambda state, action, rng: (
        0 * state if action > 0.8 else state + rng.gamma(4, 0.2, 2)
    ),
    "at rest at zero": lambda state, action, rng: np.maximum(np.round(state) - 1, 0),
    "daily counter": lambda state, action, rng: np.array([(state[0] // 1 + 1) % 6, state[1] + action]),
    "lagged price": lambda state, action, rng: np.array([state[0] + rng.normal(), state[0]]),
    "steady plant": lambda state, action, rng: 1013 + 0.01 * rng.normal(size=2),
    "oscillator": lambda state, action, rng: np.array([state[1], -state[0] + 0.2 * action]),
    "delayed actuator": lambda state, action, rng: np.array([0.5 * state[0] + state[1], action]),
}


@st.composite
def draw_episodes(draw):
    """Draw a valid table with the columns of `make_table`."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    advance, is_discrete = SYSTEMS[draw(st.sampled_from(list(SYSTEMS)))], draw(st.booleans())
    lengths = [draw(st.integers(2, 40)), *draw(st.lists(st.integers(1, 40), max_size=6))]
    rows = []
    for episode, length in enumerate(lengths):
        state, is_terminated = 2 * rng.normal(size=2), draw(st.booleans())
        for step in range(length):
            action = rng.integers(3) if is_discrete else rng.uniform(-1, 1)
            following, is_last = advance(state, action, rng), step == length - 1
            reward = abs(state[0]) + 100 * (is_last and is_terminated)
            rows.append((episode, step, *state, action, reward, is_last and is_terminated, *following))
            state = following
    table = pd.DataFrame(rows, columns=make_table([1], with_next=True).columns).round(4)
    return table if draw(st.booleans()) else table.iloc[:, :-2]


@settings(max_examples=100)
@given(draw_episodes(), st.data())
def test_valid_tables_give_exactly_their_transitions(table, data):
    def draw_choice(*options):
        return data.draw(st.sampled_from(options))

    rng = np.random.default_rng(0)
    source = table.assign(discount=rng.integers(2, size=len(table)), worker=np.arange(len(table)) // 7)
    if draw_choice(False, True):
        source["episode"] = [f"batch {episode}" for episode in table.episode]
    if draw_choice(False, True):
        source["truncated"] = (table.episode != table.episode.shift(-1)) & ~table.terminated
    match draw_choice("file order", "step", "shuffled steps", "shuffled dates"):
        case "file order":
            del source["step"]
        case "shuffled steps":
            source = source.sample(frac=1, random_state=0)
        case "shuffled dates":
            source["time"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(source.pop("step"), unit="min")
            source = source.sample(frac=1, random_state=0)
    suffix = draw_choice(None, ".csv", ".tsv", ".parquet", ".feather", ".jsonl")
    if suffix is None:
        assert_transitions(load_dataset(source), table)
        return
    with tempfile.TemporaryDirectory() as directory:
        if row_count := draw_choice(0, 17, 50):
            path = write_shards(source, Path(directory, "shards"), row_count, suffix)
        else:
            path = write_table(source, Path(directory, f"steps{suffix}"))
        if draw_choice(False, True):
            entries = {"table": path.name, "actions": "action", "observations": ["obs_0", "obs_1"]}
            entries |= {
                name: name for name in ("reward", "episode", "step", "time", "terminated") if name in source
            }
            entries |= {"next_observations": [name for name in source if name.startswith("next_")]}
            path = write_file(Path(directory, "steps.yaml"), yaml.safe_dump(entries))
        assert_transitions(load_dataset(path), table)


@pytest.mark.parametrize("interval", [1, 10, 0.05])
def test_numbered_rows_may_be_in_any_order(interval):
    table = TABLE.assign(step=TABLE.step * interval).sample(frac=1, random_state=0)
    assert_transitions(load_dataset(table), TABLE)


@pytest.mark.parametrize(
    "table",
    [
        TABLE.drop(columns="episode"),
        TABLE.sort_values("step", kind="stable").drop(columns="step"),
        TABLE.assign(episode=TABLE.episode % 2, env=TABLE.episode // 2).sample(frac=1, random_state=0),
    ],
    ids=["only steps", "interleaved", "numbered per environment"],
)
def test_episodes_follow_from_partial_numbering(table):
    assert_transitions(load_dataset(table), TABLE)


def test_episode_may_be_described_by_several_columns():
    table = TABLE.assign(episode=TABLE.episode % 2, site=TABLE.episode // 2).drop(columns="step")
    assert_transitions(load_dataset(table, columns={"episode": ["site", "episode"]}), TABLE)


def test_last_row_may_hold_only_the_final_observation(tmp_path):
    table = make_table(with_next=True)
    finals = table.groupby("episode").tail(1).filter(regex="episode|step|next")
    finals = finals.rename(columns=lambda name: name.removeprefix("next_")).assign(step=finals.step + 1)
    source = pd.concat([table.filter(regex="^(?!next)"), finals])
    assert_transitions(load_dataset(write_table(source, tmp_path / "steps.csv")), table)


def test_shards_may_differ_in_column_order_and_inferred_types(tmp_path):
    table = TABLE.assign(episode=TABLE.episode.map({0: "0", 1: "1", 2: "2", 3: "3b"}))
    write_table(table[:50], tmp_path / "1.csv")
    write_table(table[:0], tmp_path / "2.csv")
    write_table(table[50:].astype({"terminated": int}).iloc[:, ::-1], tmp_path / "3.csv")
    assert_transitions(load_dataset(tmp_path), TABLE)


@pytest.mark.parametrize("incomplete", ["1.csv", "2.csv"])
def test_shard_that_lacks_a_column_is_named(tmp_path, incomplete):
    for name, rows in {"1.csv": TABLE[:50], "2.csv": TABLE[50:]}.items():
        write_table(rows.drop(columns="obs_1") if name == incomplete else rows, tmp_path / name)
    assert f"{incomplete} lacks the column 'obs_1'" in get_load_error(tmp_path)


@pytest.mark.parametrize("label", ["Total", 6, None])
@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_totals_row_is_located(tmp_path, statistic, label):
    table = TABLE.drop(columns=["step", "terminated"])
    table = pd.concat([table, table.agg([statistic]).round(4).assign(episode=label)])
    path = write_table(table if label else table.drop(columns="episode"), tmp_path / "steps.csv")
    assert "line 89 holds the totals" in get_load_error(path)


@pytest.mark.parametrize("seed", range(10))
def test_last_row_of_a_steady_plant_is_no_totals_row(tmp_path, seed):
    table = make_table([100], (), seed=seed)
    table = table.assign(obs_0=table.obs_0 + 1013, reward=table.reward + 500)
    assert_transitions(load_dataset(write_table(table.drop(columns="episode"), tmp_path / "a.csv")), table)


@pytest.mark.parametrize(
    ("values", "description", "choices"),
    [
        ([-1, 1], {}, [-1, 1]),
        ([0.0, 1.0, 2.0], {}, [0, 1, 2]),
        (range(18), {}, list(range(18))),
        (range(-50, 50, 5), {}, None),
        (range(-50, 50, 5), {"action_type": "discrete"}, list(range(-50, 50, 5))),
        (range(18), {"action_type": "continuous"}, None),
        ([-1, 1], {"action_type": "Continuous"}, None),
        ([-1, 1], {"action_low": -1, "action_high": 1}, None),
    ],
)
def test_action_type_follows_the_description_or_else_the_values(values, description, choices):
    table = TABLE.assign(action=np.resize(values, len(TABLE)))
    dataset = load_dataset(table, columns=description)
    assert_transitions(dataset, table)
    assert (None if dataset.choices is None else dataset.choices.tolist()) == choices


def test_many_integer_actions_give_a_warning_that_names_action_type(capsys):
    load_dataset(TABLE.assign(action=TABLE.index * 2))
    assert "`action_type: discrete`" in capsys.readouterr().err
