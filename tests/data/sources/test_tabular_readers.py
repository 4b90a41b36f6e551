import gzip

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from table_helpers import (
    OBSERVATIONS,
    assert_transitions,
    get_load_error,
    make_table,
    write_file,
    write_shards,
    write_table,
)

from antiexplore.data.loading import load_dataset
from antiexplore.data.sources.tabular_readers import CsvFile, parse_number
from antiexplore.utils.errors import UserError

TABLE = make_table()
CSV = TABLE.to_csv(index=False)


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.csv.gz", "a.parquet", "a.feather", "a.jsonl"])
def test_file_formats_give_the_same_transitions(tmp_path, name, with_next):
    table = make_table(with_next=with_next)
    assert_transitions(load_dataset(write_table(table, tmp_path / name)), table)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.set_index(["episode", "step"]),
        lambda table: table.convert_dtypes(),
        lambda table: table.astype(str),
        lambda table: table.astype({"episode": "category"}),
        lambda table: [rows.drop(columns=["episode", "step"]) for _, rows in table.groupby("episode")],
        pa.table,
    ],
)
def test_tables_in_memory_load_and_stay_unchanged(convert):
    table = make_table()
    assert_transitions(load_dataset(convert(table)), TABLE)
    assert table.equals(TABLE)


def test_hive_partitions_are_read_in_natural_order(tmp_path):
    table = TABLE.drop(columns="step").assign(day=TABLE.index // 7)
    table.to_parquet(tmp_path / "by_day", partition_cols=["day"])
    TABLE.to_parquet(tmp_path / "by_episode", partition_cols=["episode"])
    assert_transitions(load_dataset(tmp_path / "by_day"), TABLE)
    assert_transitions(load_dataset(tmp_path / "by_episode"), TABLE)


def test_nested_parquet_shards_load_without_hidden_files(tmp_path):
    write_shards(TABLE, tmp_path / "cartpole" / "run-1", 20)
    write_table(TABLE, tmp_path / "_temporary" / "copy.parquet")
    assert_transitions(load_dataset(tmp_path), TABLE)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n"),
        TABLE.to_csv(decimal=",", index=False),
        "sep=;\n" + TABLE.to_csv(sep=";", index=False),
        "Line 3, May,,\n\n" + CSV + ",,,,,,\n\n",
        CSV.replace(",", ", ").replace("-", "−").replace("e−", "e-"),
        CSV.replace("False", "").replace("True", "yes"),
        TABLE[:30].to_csv(index=False) + TABLE[30:].to_csv(index=False),
        TABLE.assign(note='a "long"\nnote').rename(columns=str.upper).to_csv(),
        TABLE.assign(episode=TABLE.episode.map({0: "1.1", 1: "1.2", 2: "1.10", 3: "2"})).to_csv(),
    ],
    ids=[
        "excel",
        "quoted commas",
        "sep line",
        "title",
        "typographic",
        "flags",
        "two headers",
        "multiline",
        "labels",
    ],
)
def test_spreadsheet_variants_give_the_same_transitions(tmp_path, text):
    assert_transitions(load_dataset(write_file(tmp_path / "steps.csv", text)), TABLE)


def test_files_from_several_subdirectories_are_reported(tmp_path, capsys):
    write_table(TABLE[:50], tmp_path / "train" / "a.parquet")
    write_table(TABLE[50:], tmp_path / "validation" / "a.parquet")
    assert_transitions(load_dataset(tmp_path), TABLE)
    assert "2 subdirectories: train, validation" in capsys.readouterr().err


def test_column_of_empty_lists_raises():
    assert "'obs_2' is an empty list" in get_load_error(TABLE.assign(obs_2=[[]] * len(TABLE)))


def test_tensor_extension_columns_are_read_as_vectors(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(TABLE[OBSERVATIONS].to_numpy().copy("C"))
    table = pa.table(TABLE.drop(columns=OBSERVATIONS)).append_column("obs", tensors)
    parquet.write_table(table, tmp_path / "steps.parquet")
    assert_transitions(load_dataset(table), TABLE)
    assert_transitions(load_dataset(tmp_path / "steps.parquet"), TABLE)


def test_cells_may_hold_vectors(tmp_path):
    vectors = TABLE[OBSERVATIONS].to_numpy()
    table = TABLE.drop(columns=OBSERVATIONS)
    for source in (table.assign(obs=list(vectors)), table.assign(obs=vectors.tolist())):
        assert_transitions(load_dataset(source), TABLE)
        assert_transitions(load_dataset(write_table(source, tmp_path / "steps.csv")), TABLE)
    assert load_dataset(source).column_names["observations"] == ("obs[0]", "obs[1]")


def replace_cell(name, value, table=TABLE):
    table = table.astype({name: object})
    table.loc[5, name] = value
    return table.to_csv(index=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (replace_cell("obs_1", None), "'obs_1' is empty or NaN at line 7"),
        (replace_cell("action", None), "'action' is empty or NaN at line 7"),
        (replace_cell("reward", "#DIV/0!"), "'reward' is '#DIV/0!' at line 7"),
        (replace_cell("reward", "1,234.5"), "'reward' is '1,234.5' at line 7"),
        (replace_cell("episode", None), "'episode' is empty at line 7"),
        (replace_cell("terminated", 2), "at line 7"),
        (replace_cell("step", 4), "at line 6 and at line 7"),
        (replace_cell("reward", "x").replace("\n", "\n# comment\n", 2), "'reward' is 'x' at line 9"),
        (replace_cell("reward", "x", TABLE.assign(note="a\nb")), "'reward' is 'x' at line 13"),
        (CSV + "1,2\n", "line 89 has fewer cells than the header (2, not 7)"),
        (CSV.encode("utf-16"), "Save it as 'CSV UTF-8'"),
        (TABLE[:0].to_csv(), "has a header but no rows"),
        ("", "is empty"),
        (TABLE.to_csv(header=False), "has no header"),
        (TABLE.to_csv(sep=" "), "as the separator"),
        (TABLE.assign(obs_2="[]").to_csv(), "'obs_2[0]' is empty or NaN at line 2"),
        ("obs\taction\treward\n1,250\t1\t1\n2,500\t1\t1\n", "decimals or thousands"),
    ],
    ids=lambda value: value if 0 < len(value) < 60 else "csv",
)
def test_invalid_csv_error_names_the_cause(tmp_path, content, message):
    assert message in get_load_error(write_file(tmp_path / "steps.csv", content))


def test_invalid_cell_in_a_compressed_shard_is_located(tmp_path):
    write_file(tmp_path / "1.csv.gz", gzip.compress(CSV.encode()))
    write_file(tmp_path / "2.csv.gz", gzip.compress(replace_cell("reward", "x").encode()))
    assert "'reward' is 'x' at line 7 of 2.csv.gz" in get_load_error(tmp_path)


def test_truncated_parquet_shard_is_named(tmp_path):
    write_shards(TABLE, tmp_path, 50)
    write_file(tmp_path / "part_1.parquet", TABLE.to_parquet()[:-20])
    assert "part_1.parquet is not a readable table" in get_load_error(tmp_path)


def test_json_array_error_names_json_lines(tmp_path):
    path = write_file(tmp_path / "steps.json", TABLE.to_json(orient="records"))
    assert "one object per step on each line" in get_load_error(path)


def test_read_rows_gives_line_numbers_and_padded_text(tmp_path):
    file = CsvFile(write_file(tmp_path / "a.csv", "Scores\n\na; b ;c\n1; x  y\n;;\na;b;c\n2;3;4;\n5;6;7;8\n"))
    assert (file.column_names, file.delimiter) == (["a", "b", "c"], ";")
    rows = file.read_rows()
    assert [next(rows), next(rows)] == [(4, ["1", "x y", ""]), (7, ["2", "3", "4"])]
    with pytest.raises(UserError, match="line 8 has more cells"):
        next(rows)


@given(st.floats(-1e6, 1e6), st.sampled_from(".,"), st.sampled_from("-−"))
def test_parse_number_accepts_both_decimal_marks_and_minus_signs(value, decimal_mark, minus):
    text = f"{value:.2f}"
    assert parse_number(text.replace(".", decimal_mark).replace("-", minus), ";") == float(text)


@pytest.mark.parametrize(
    ("text", "delimiter", "message"),
    [
        ("1,234", ",", "thousands"),
        ("1.234", ";", "thousands"),
        ("1 ± 2", ",", "plain"),
        ("1e999", ",", "plain"),
    ],
)
def test_parse_number_rejects_ambiguous_and_invalid_text(text, delimiter, message):
    with pytest.raises(ValueError, match=message):
        parse_number(text, delimiter)
