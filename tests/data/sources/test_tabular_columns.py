"""Categorical columns and missing values."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import assert_transitions, get_load_error, make_table, write_file, write_table

from antiexplore.cli.main import main
from antiexplore.data.loading import load_dataset

GAP = {"missing_values": "gap"}
TABLE = make_table(lengths=(6, 5, 6), terminal_episodes=(1,))


def load_categories(tmp_path, cells, delimiter=",", **entries):
    """Return the categories of a CSV column, and the category of each row that was kept."""
    number = "0,25" if delimiter == ";" else "0.25"
    lines = ["obs_0,obs_mode,action,reward,done".replace(",", delimiter)]
    lines += [delimiter.join([number, cell, number, "1", "1"]) for cell in cells]
    path = write_file(tmp_path / "plant.csv", "\n".join(lines))
    dataset = load_dataset(path, columns={"categorical": ["obs_mode"], **entries})
    names, one_hot = dataset.encoder.categories[1].names, dataset.transitions.states[:, 1:]
    assert (one_hot.sum(1) == 1).all()
    return list(names), [names[index] for index in one_hot.argmax(1)]


def set_cells(table, name, rows, value):
    table = table.astype({name: object})
    table.loc[rows, name] = value
    return table


@pytest.mark.parametrize(
    ("cells", "options", "categories", "rows"),
    [
        (["10", "1.0", " 1 ", "2", "01"], {}, ["1", "2", "10"], ["10", "1", "1", "2", "1"]),
        (["1,50", "1,5", "2,0"], {"delimiter": ";"}, ["1.5", "2"], ["1.5", "1.5", "2"]),
        (["NA", "None", " EU", "EU "], {}, ["EU", "NA", "None"], ["NA", "None", "EU", "EU"]),
        (["TRUE", "false", "1"], {}, ["0", "1"], ["1", "0", "1"]),
        (["20250001", "20250002"], {}, ["20250001", "20250002"], ["20250001", "20250002"]),
        (["1", "NA", "2", ""], GAP, ["1", "2"], ["1", "2"]),
        (["A", "Bad", "B", " "], {"missing_markers": ["Bad", 2]}, ["A", "B"], ["A", "B"]),
    ],
)
def test_cells_are_grouped_into_categories(cells, options, categories, rows, tmp_path):
    assert load_categories(tmp_path, cells, **options) == (categories, rows)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_categorical_data_is_the_same_in_every_format(suffix, tmp_path):
    table = TABLE.assign(obs_grade=pd.Categorical(np.resize(["B", "A"], 17)), obs_code=np.resize([3, 1], 17))
    description = {"categorical": ["obs_grade", "obs_code"], "history_length": 1}
    path = write_table(table.astype({"obs_code": float}), tmp_path / f"plant{suffix}")
    assert load_dataset(path, columns=description).digest == load_dataset(table, columns=description).digest


def test_category_that_occurs_only_in_dropped_rows_is_not_encoded():
    table = set_cells(TABLE.assign(obs_mode=["B", "A", *"C" * 15]), "reward", [1], None)
    dataset = load_dataset(table, columns={"categorical": "obs_mode", **GAP})
    assert dataset.encoder.categories[2].names == ("B", "C")
    assert (dataset.transitions.states[:, 2:] == [0, 1]).all()


def test_category_that_resembles_a_missing_value_gets_a_warning():
    dataset = load_dataset(TABLE.assign(obs_2=["Bad Input", *"A" * 16]), columns={"categorical": "obs_2"})
    assert any("'Bad Input' is read as a category" in text for text in dataset.load_report.warnings)


@pytest.mark.parametrize(
    ("table", "entries", "message"),
    [
        (make_table([101]), {"categorical": "obs_0"}, "101 distinct values"),
        (TABLE, {"categorical": "step"}, "is no observation or action"),
        (TABLE.assign(action_mode="A"), {"categorical": "action_mode"}, "must be the only action"),
        (TABLE.assign(action="A"), {"categorical": "action", "action_low": 0}, "is discrete"),
        (TABLE.assign(obs_1=[None, *"A" * 16]), {"categorical": "obs_1"}, "'obs_1' is empty or NaN at row 0"),
        (TABLE, {"history_length": 101}, "from 0 to 100"),
        (TABLE, {"history_length": -1}, "from 0 to 100"),
        (TABLE, {"history_length": 1.5}, "from 0 to 100"),
        (TABLE, {"history_lenght": 1}, "Did you mean 'history_length'"),
        (TABLE, {"missing_values": [-9999]}, "as `missing_markers`"),
        (TABLE, {"missing_markers": [0]}, "not 0 or 1"),
        (set_cells(TABLE, "obs_1", [3], None), {}, "`missing_values: gap`"),
        (set_cells(TABLE, "obs_1", [3], "Bad"), {}, "`missing_values: gap`"),
        (set_cells(TABLE, "obs_1", [3], "12 kg"), GAP, "'12 kg' at row 3"),
        (set_cells(TABLE, "obs_1", [3], "\uff15"), GAP, "at row 3, which is not a number"),
        (set_cells(TABLE, "obs_1", [3], np.inf), GAP, "infinite"),
        (set_cells(TABLE, "step", [3], None), GAP, "'step' is empty at row 3"),
        (TABLE.assign(obs_1="AUTO"), GAP, "`categorical`"),
        (TABLE.assign(obs_1=np.nan), GAP, "every row has a missing value ('obs_1' in 17)"),
        (TABLE.assign(episode=np.nan), GAP, "'episode' is missing in every row"),
        (
            make_table(with_next=True).drop(columns=["episode", "step"]).sample(frac=1, random_state=0),
            {"history_length": 1},
            "needs consecutive rows",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_preprocessing_is_rejected_with_its_cause(table, entries, message):
    assert message in get_load_error(table, columns=entries)


@settings(max_examples=40)
@given(
    st.dictionaries(st.integers(0, 16), st.sampled_from(["obs_0", "action", "reward"]), max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_rows_with_missing_values_are_gaps(cells, with_next, is_shuffled):
    clean = make_table(lengths=(6, 5, 6), terminal_episodes=(1,), with_next=with_next)
    table = clean.copy()
    for row, name in cells.items():
        table.loc[row, name] = np.nan
    if not with_next and any(table.action[rows].isna().all() for rows in ([0, 6, 11], [5, 10, 16])):
        return  # every episode is padded
    dataset = load_dataset(table.sample(frac=1, random_state=0) if is_shuffled else table, columns=GAP)
    is_valid, data = ~clean.index.isin(cells), dataset.transitions
    has_next = (clean.episode == clean.episode.shift(-1)) & np.roll(is_valid, -1)
    kept = clean[is_valid & (has_next | clean.terminated | with_next)]
    assert data.states.tolist() == kept[["obs_0", "obs_1"]].to_numpy("f4").tolist()
    assert data.terminals.tolist() == kept.terminated.tolist()
    assert (
        data.episode_ends.tolist() == (~(has_next[kept.index] & (kept.index + 1).isin(kept.index))).tolist()
    )
    following = clean.next_obs_0 if with_next else clean.obs_0.shift(-1)
    assert (
        data.next_states[~data.terminals, 0].tolist()
        == following[kept.index][~kept.terminated].astype("f4").tolist()
    )
    returns = clean.reward.where(is_valid).groupby(clean.episode).agg(lambda x: x.sum(skipna=False))
    np.testing.assert_allclose(dataset.episode_returns, returns.dropna(), rtol=1e-5)
    first_labels = kept.episode.iloc[data.episode_start_indices]
    assert dataset.is_complete_episode.tolist() == returns.notna()[first_labels].tolist()
    assert dataset.load_report.dropped_rows.get("rows with missing values", 0) == len(cells)
    assert dataset.load_report.rows == len(table)


@pytest.mark.parametrize("name", ["obs_1", "terminated"])
@pytest.mark.parametrize(
    "marker", ["Bad Input", "I/O Timeout", "#DIV/0!", "[-11059] No Good Data", "---", "-9999.0", "Error 7"]
)
def test_historian_marker_equals_an_empty_cell(name, marker, tmp_path):
    path = write_table(set_cells(TABLE, name, [0, 8], marker), tmp_path / "plant.csv")
    description = {"missing_markers": [-9999, "Error 7"]}
    expected = load_dataset(set_cells(TABLE, "obs_1", [0, 8], None), columns=description)
    assert load_dataset(path, columns=description).digest == expected.digest


def test_history_of_stated_episodes_that_seem_shuffled_gets_a_warning():
    table = make_table(with_next=True).drop(columns=["step", "terminated"]).sample(frac=1, random_state=0)
    warnings = load_dataset(table, columns={"history_length": 1}).load_report.warnings
    assert any("the history is wrong" in text for text in warnings)


def test_merged_spellings_are_reported():
    dataset = load_dataset(TABLE.assign(obs_2=["1.1", *["1.10"] * 16]), columns={"categorical": "obs_2"})
    assert any("1.1 and 1.10, are one category" in text for text in dataset.load_report.repairs)


def test_key_changes_nothing_in_a_complete_table():
    assert load_dataset(TABLE, columns=GAP).digest == load_dataset(TABLE).digest


@pytest.mark.parametrize("flagged_rows", [[5, 10, 16], [4, 9, 15]])
@pytest.mark.parametrize("labels", [["episode"], []])
def test_final_observation_rows_are_not_missing_values(flagged_rows, labels):
    table = TABLE[[*labels, "obs_0", "action", "reward"]].assign(truncated=TABLE.index.isin(flagged_rows))
    table.loc[[5, 10, 16], ["action", "reward"]] = np.nan
    dataset = load_dataset(table, columns=GAP)
    assert dataset.digest == load_dataset(table).digest
    assert len(dataset.episode_returns) == 3


@pytest.mark.parametrize("row", [0, 5])
def test_missing_action_at_an_end_of_the_only_episode_shifts_nothing(row):
    table = make_table([6], terminal_episodes=[0])
    dataset = load_dataset(set_cells(table, "action", [row], None), columns=GAP)
    assert (
        dataset.transitions.rewards.tolist()
        == table.reward[slice(0, 4) if row else slice(1, 6)].astype("f4").tolist()
    )
    assert dataset.transitions.terminals.sum() == (row == 0)
    assert not len(dataset.episode_returns)
    assert any("1 of 1 terminal rows" in text for text in dataset.load_report.warnings) == (row == 5)


def test_unlabeled_rows_are_gaps_within_an_episode_and_ignored_between_episodes():
    table = TABLE.drop(columns="step")
    idle_rows = table[:2].assign(episode=np.nan)
    assert_transitions(load_dataset(pd.concat([table[:6], idle_rows, table[6:]]), columns=GAP), table)
    expected = load_dataset(set_cells(table, "reward", [2], None), columns=GAP)
    for rows in (table[2:3].assign(episode=np.nan), table[2:3].astype(float) * np.nan):
        dataset = load_dataset(pd.concat([table[:2], rows, table[3:]]), columns=GAP)
        assert dataset.digest == expected.digest
        assert len(dataset.episode_returns) == 2


def test_absent_row_is_a_gap_in_an_episode_with_evenly_spaced_times():
    table = TABLE.rename(columns={"step": "time"})
    expected = load_dataset(set_cells(table, "obs_0", [2], None), columns=GAP)
    assert load_dataset(table.drop(index=2), columns=GAP).digest == expected.digest


def test_time_limit_of_an_episode_with_a_gap_is_no_terminal():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(400, 5)), columns=["obs_0", "obs_1", "obs_2", "action", "reward"])
    table = table.assign(action=table.action.clip(-2, 2), done=table.index % 200 == 199)
    table.loc[[50, 250], "obs_0"] = np.nan
    assert not load_dataset(
        table, "Pendulum-v1", columns=GAP, skip_statistical_tests=True
    ).transitions.terminals.any()


def test_data_info_reports_categories_history_and_missing_values(tmp_path, capsys):
    table = set_cells(TABLE, "obs_0", [3], "Bad").assign(obs_1="A", action=np.resize(["on", "off"], 17))
    write_table(table, tmp_path / "plant.csv")
    text = "table: plant.csv\ncategorical: [obs_1, action]\nhistory_length: 2\nmissing_values: gap"
    main(["data", "info", str(write_file(tmp_path / "plant.yaml", text)), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["categories"], summary["history_length"]) == ({"obs_1": ["A"]}, 2)
    assert list(summary["action_shares"]) == ["off", "on"]
    assert list(summary["ranges"]) == ["obs_0", "reward"]
    assert "1 rows with missing values" in summary["dropped_rows"]
    assert any("'obs_0' in 1" in text for text in summary["notes"])
