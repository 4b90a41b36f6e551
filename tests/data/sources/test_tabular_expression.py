import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import get_load_error, write_file, write_table

from antiexplore.data.loading import load_dataset

TABLE = pd.DataFrame(
    {
        "obs": [0.5, -2.0, 3.0, 1.0],
        "action": [0.1, 0.2, 0.3, 0.4],
        "done": [0, 0, 0, 1],
        "yield": [1.0, 2.0, 0.0, 4.0],
        "Steam Flow (kg/h)": [10.0, 20.0, 30.0, 40.0],
        "TIC-101.PV": [61.0, 59.0, 60.0, 64.0],
        "max": [1, 1, 2, 2],
        "net_profit": [5, 6, 7, 8],
        "region": ["NA", "EU", "NA", "EU"],
        "meter": [100_000_001, 100_000_002, 100_000_003, 100_000_005],
    }
)


def load_rewards(source=TABLE, **entries):
    return load_dataset(source, columns=entries).transitions.rewards.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-yield", [-1, -2, 0, -4]),
        ("yield - 0.1 * Steam Flow (kg/h)", [0, 0, -3, 0]),
        ("`steam flow kg h` / 1e1", [1, 2, 3, 4]),
        ("-(tic-101.pv – 60)^2", [-1, -1, 0, -16]),
        ("−2^2 + 0 * obs", [-4] * 4),
        ("MAX(max, obs, 1.5) + min(obs, 0)", [1.5, -0.5, 3, 2]),
        ("clip(abs(obs), 1, 2.5) + sqrt(yield * yield) - log(exp(yield))", [1, 2, 2.5, 1]),
        ("(0 < obs <= 1) + 2 * (not done and yield > 1 or max == 2)", [1, 2, 2, 3]),
        ("where(yield > 0, 4 / yield, -1)", [4, 2, -1, 1]),
        ("yield > 0 and log(yield - 0.5) > 0", [0, 1, 0, 1]),
        ("-100 if done else action > 0.15", [0, 1, 1, -100]),
        ("""(region == "NA") - (region != 'NA')""", [1, -1, 1, -1]),
        ("meter - 100000000", [1, 2, 3, 5]),
        ("net-profit", [5, 6, 7, 8]),
        ("-1", [-1] * 4),
    ],
)
def test_expression_gives_the_reward(text, expected, tmp_path):
    for source in (TABLE, write_table(TABLE, tmp_path / "plant.csv")):
        assert load_rewards(source, reward=text) == pytest.approx(expected, abs=1e-6)


def test_cost_is_negated_and_may_be_an_observation():
    assert load_rewards(cost="obs") == [-0.5, 2, -3, -1]
    assert load_rewards(cost="yield + max") == [-2, -3, -2, -6]
    assert load_rewards(cost="Net Profit") == [-5, -6, -7, -8]
    report = load_dataset(TABLE, columns={"cost": "yield"}).load_report
    assert report.columns["rewards"] == ["-(yield)"]
    assert "yield" not in report.ignored_columns


@settings(max_examples=25)
@given(
    st.recursive(
        st.sampled_from(["obs", "action", "net_profit", "2", "0.5"]),
        lambda terms: st.builds(
            str.format,
            st.sampled_from(["{} + {}", "{} - {}", "{} * -{}", "({}) * ({})", "min({}, {})", "({} < {})"]),
            terms,
            terms,
        ),
        max_leaves=6,
    )
)
def test_expression_agrees_with_python(text):
    expected = [eval(text, row) for row in TABLE.to_dict("records")]
    assert load_rewards(cost=text) == pytest.approx(-np.array(expected, float), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 / yield", "is inf at row 2"),
        ("log(obs) > 0", "is nan at row 1"),
        ("9 ** 9 ** 9 ** 9", "is inf at row 0"),
        ("9" * 400, "is inf at row 0"),
        ("1e38 * net_profit", "is 5e+38 at row 0"),
        ("yeild * 2", "Did you mean 'yield'"),
        ("-net-profit", "no column 'net'"),
        ("open('x')", "'open', which is no function"),
        ("obs.real", "unsupported operation"),
        ("[obs][0]", "unsupported operation"),
        ("obs & 1", "unsupported operation"),
        ("'a' * 9", "unsupported operation"),
        ("obs = 1", "not a valid expression"),
        ("obs # + 1", "not a valid expression"),
        ("abs(obs, 1)", "gives abs 2 arguments"),
        ("region == 'US'", "categories are EU, NA"),
        ("region * 2", "'region' is 'NA' at row 0"),
        ("-" * 1500 + "obs", "over 200 operations"),
        ("(" * 900 + "1" + ")" * 900, "not a valid expression"),
        ("1 + " * 600 + "1", "over 2,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_expression_is_rejected_with_its_cause(text, message):
    assert message in get_load_error(TABLE, columns={"reward": text})


def test_reward_and_cost_together_are_rejected():
    assert "both reward and cost" in get_load_error(TABLE, columns={"reward": "yield", "cost": "max"})


def test_missing_operand_is_a_missing_reward_even_in_a_comparison():
    table = TABLE.assign(max=[1, None, 2, 2])
    description = {"reward": "where(obs > 0, max > 1, 0)"}
    assert "empty or NaN at row 1" in get_load_error(table, columns=description)
    assert load_rewards(table, missing_values="gap", **description) == [1, 1]


@pytest.mark.parametrize(("version", "warning_count"), [("", 1), ("format: 2", 0)])
def test_negated_column_without_format_2_warns_about_older_readers(version, warning_count, tmp_path):
    write_table(TABLE, tmp_path / "plant.csv")
    dataset = load_dataset(
        write_file(tmp_path / "plant.yaml", f"table: plant.csv\nreward: -yield\n{version}")
    )
    assert dataset.episode_returns.tolist() == [-7]
    assert sum("without its operators" in text for text in dataset.load_report.warnings) == warning_count
