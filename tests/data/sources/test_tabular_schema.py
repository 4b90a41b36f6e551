import ast

import numpy as np
import pandas as pd
import pytest
import yaml
from table_helpers import (
    DESCRIPTION,
    OBSERVATIONS,
    assert_transitions,
    get_load_error,
    make_table,
    write_file,
    write_table,
)

from antiexplore.data.loading import load_dataset

TABLE = make_table()
PLANT_NAMES = {"obs_0": "Level (m)", "obs_1": "no", "action": "valve", "reward": "profit"}
PLANT_NAMES |= {"episode": "batch", "terminated": "tripped"}
PLANT_TABLE = TABLE.rename(columns=PLANT_NAMES)
PLANT_DESCRIPTION = {"observations": ["level m", "no"], "actions": "valve", "reward": "profit"}
PLANT_DESCRIPTION |= {"episode": "batch", "terminated": "tripped"}
RANDOM_FLAGS = np.random.default_rng(0).integers(2, size=len(TABLE))


def test_description_maps_arbitrary_names():
    dataset = load_dataset(PLANT_TABLE, columns=PLANT_DESCRIPTION | {"action_low": -5, "action_high": [5]})
    assert_transitions(dataset, TABLE)
    assert dataset.column_names == {"observations": ("Level (m)", "no"), "actions": ("valve",)}
    assert dataset.action_high == 5


@pytest.mark.parametrize(
    "name",
    ["done", "truncated", "discount", "time", "step", "env", "worker", "action_2", "obs_2", "next_obs_0"],
)
def test_complete_description_uses_no_unlisted_column(name):
    table = TABLE.assign(**{name: RANDOM_FLAGS})
    assert_transitions(load_dataset(table, columns=DESCRIPTION | {"terminated": "terminated"}), TABLE)


def test_complete_description_warns_of_unlisted_flags(capsys):
    assert not load_dataset(TABLE, columns=DESCRIPTION).transitions.terminals.any()
    assert "ignored 'terminated'" in capsys.readouterr().err


@pytest.mark.parametrize("entries", ["", "format: 1\n", "action_low: -1\n", "observations: [obs_0, obs_1]\n"])
def test_partial_description_matches_other_roles_by_name(tmp_path, entries):
    write_table(TABLE, tmp_path / "data" / "steps.csv")
    assert_transitions(
        load_dataset(write_file(tmp_path / "a.yaml", f"table: data/steps.csv\n{entries}")), TABLE
    )


@pytest.mark.parametrize("name", ["discount", "masks", "valids", "worker", "worker_id"])
def test_ordinary_column_names_do_not_end_episodes(name):
    table = make_table(terminal_episodes=())
    source = table.drop(columns="terminated").assign(**{name: RANDOM_FLAGS})
    assert_transitions(load_dataset(source), table)


def test_described_discount_marks_terminals():
    table = TABLE.drop(columns="terminated").assign(discount=1 - TABLE.terminated)
    assert_transitions(load_dataset(table, columns={"discount": "discount"}), TABLE)


def test_numbered_columns_are_sorted_by_number():
    table = TABLE.rename(columns={"obs_0": "obs_2", "obs_1": "obs_10"})
    assert_transitions(load_dataset(table[sorted(table)]), TABLE)


@pytest.mark.parametrize(
    "name", ["action_distance", "action_prevent", "action_log_pressure", "action_low_valve"]
)
def test_action_prefix_makes_an_action(name):
    table = TABLE.assign(**{name: TABLE.action**2})
    assert load_dataset(table).column_names["actions"] == ("action", name)


@pytest.mark.parametrize("name", ["action_logp", "action_log_prob", "action_prob", "action_dist_inputs"])
def test_policy_outputs_are_reported_as_ignored(name, capsys):
    assert_transitions(load_dataset(TABLE.assign(**{name: 0.5})), TABLE)
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["action_low", "action_heat_high", "action_prev", "action_next", "action_dist"]
)
def test_ambiguous_action_name_needs_a_description(name):
    table = TABLE.assign(**{name: TABLE.action**2})
    assert f"{name!r} may be an action" in get_load_error(table)
    assert load_dataset(table, columns={"actions": ["action", name]}).transitions.action_dim == 2


def test_action_masks_are_named_as_unsupported(capsys):
    assert_transitions(load_dataset(TABLE.assign(action_mask_0=RANDOM_FLAGS)), TABLE)
    assert "may choose actions that 'action_mask_0' would forbid" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["next_{}", "{}_next", "Next {}"])
def test_suggested_description_pairs_next_columns(tmp_path, pattern):
    table = make_table(with_next=True)
    names = {"obs_0": "level", "obs_1": "no"}
    names |= {f"next_{old}": pattern.format(new) for old, new in names.items()}
    line = get_load_error(write_table(table.rename(columns=names), tmp_path / "a: b.csv")).splitlines()[1]
    assert yaml.safe_load(line)["observations"] == ["level", "no"]
    assert_transitions(load_dataset(write_file(tmp_path / "a.yaml", line)), table)


def test_suggested_description_keeps_the_table_path_and_the_entries(tmp_path):
    write_table(PLANT_TABLE, tmp_path / "logs" / "plant.csv")
    message = get_load_error(
        write_file(tmp_path / "a.yaml", "table: logs/plant.csv\nreward: profit\naction_low: -1")
    )
    assert "no column that is named or described as observations or actions" in message
    suggestion = yaml.safe_load(message.splitlines()[1])
    assert (suggestion["table"], suggestion["reward"], suggestion["action_low"]) == (
        "logs/plant.csv",
        "profit",
        [-1],
    )
    suggestion |= {
        "observations": suggestion["observations"][:2],
        "actions": "valve",
        "terminated": "tripped",
    }
    assert_transitions(load_dataset(write_file(tmp_path / "a.yaml", yaml.safe_dump(suggestion))), TABLE)


def test_suggested_description_for_a_dataframe_is_python():
    table = TABLE.rename(columns={"obs_0": "level", "obs_1": "flow"})
    description = ast.literal_eval(get_load_error(table).splitlines()[1].removeprefix("columns="))
    assert_transitions(load_dataset(table, columns=description), TABLE)


def test_next_state_among_the_observations_gives_a_warning(capsys):
    load_dataset(
        make_table(with_next=True), columns=DESCRIPTION | {"observations": [*OBSERVATIONS, "next_obs_1"]}
    )
    assert "looks like the next state ('next_obs_1')" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"actions": "valv"}, "Did you mean 'valve'"),
        ({"terminatd": "tripped"}, "Did you mean 'terminated'"),
        ({"actions": "no"}, "lists the column 'no' twice"),
        ({"action": "valve"}, "two entries for action"),
        ({"reward": ["profit", "step"]}, "lists 2 columns as reward"),
        ({"action_type": "integer"}, "must be discrete or continuous"),
        ({"action_low": "none"}, "action_low must be a number"),
    ],
)
def test_invalid_description_error_names_the_entry(entries, message):
    assert message in get_load_error(PLANT_TABLE, columns=PLANT_DESCRIPTION | entries)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format: 3\ntable: a.csv", "format 1 or 2"),
        ("reward: r", "table: plant.csv"),
        ("table: b.csv", "not exist"),
    ],
)
def test_invalid_description_file_error_names_the_cause(tmp_path, text, message):
    assert message in get_load_error(write_file(tmp_path / "a.yaml", text))


def test_arrays_take_no_description():
    assert "is not a table" in get_load_error(TABLE.to_dict("list"), columns=DESCRIPTION)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([TABLE, TABLE.obs_0], axis=1), "has 2 columns named 'obs_0'"),
        (TABLE.assign(next_obs_0=0), "'obs_1' has no counterpart"),
        (TABLE.assign(rewards=0), "has both 'reward' and 'rewards'"),
        (TABLE.drop(columns=["step", "terminated"]).rename(columns={"episode": "trial"}), "'trial' may mark"),
        (
            TABLE.drop(columns=["step", "episode"]).assign(s2_0=0, s2_1=0),
            "'s2_0' may be part of the next state",
        ),
    ],
)
def test_ambiguous_names_raise(table, message):
    assert message in get_load_error(table)


@pytest.mark.parametrize("first_discount", [0.99, np.nan])
def test_described_discount_marks_terminals_where_it_is_zero(first_discount):
    discounts = np.where(TABLE.terminated, 0, np.where(TABLE.step == 0, first_discount, 0.99))
    table = TABLE.drop(columns="terminated").assign(gamma=discounts)
    assert_transitions(load_dataset(table, columns=DESCRIPTION | {"discount": "gamma"}), TABLE)


@pytest.mark.parametrize(
    "name", ["action_mask_left", "action_mask0", "action_0_mask", "action_valid_1", "invalid_actions"]
)
def test_mask_column_is_named_and_is_not_an_action(tmp_path, name):
    dataset = load_dataset(write_table(TABLE.assign(**{name: TABLE.step % 2}), tmp_path / "log.csv"))
    assert_transitions(dataset, TABLE)
    assert f"{name!r} would forbid" in dataset.load_report.warnings[0]


def test_continuous_action_may_be_named_like_a_mask():
    table = TABLE.assign(action_mask_pressure=TABLE.step / 7)
    assert_transitions(load_dataset(table), table)


def test_probability_that_may_be_an_action_is_named():
    assert "'action_prob_left' may be an action" in get_load_error(TABLE.assign(action_prob_left=0.5))
    dataset = load_dataset(TABLE.assign(action_dropout_prob=0.1, action_log_prob=-1.0))
    assert_transitions(dataset, TABLE)
    assert "ignored 'action_dropout_prob' as a policy's output" in dataset.load_report.warnings[0]
