import json
import math
import tempfile
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from records import get_table_cells, write_run
from support import ROOT, read_run_metadata

from antiexplore import score_table
from antiexplore.storage.metadata import RUN_FORMAT, RunKey, UnreadableRunError, dump_json, validate_metadata
from antiexplore.storage.run_directory import RunDirectory
from antiexplore.utils.errors import UserError

# The ellipsis stands for deleting the key.
INVALID_VALUES = [None, True, -1, 10**400, 1.5, math.nan, "", "x", [], [[1]], {}, {"a": {}}, ...]
IDENTITY = {
    "algorithm": "bc",
    "algorithm_hash": "a",
    "variables_hash": None,
    "data_hash": "d",
    "data_structure_hash": "s",
    "simulator": {"name": "Sim-v0"},
    "simulator_hash": None,
    "simulator_packages": {},
    "settings": {"gamma": 0.5, "beta": 1},
    "seed": 0,
    "config": {"steps": 10},
}


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"format": 1}',
        f'{{"format": {RUN_FORMAT + 1}}}',
        '{"format": 1, "st',
        "[1]",
        "\0" * 9,
        "[" * 9999,
    ],
    ids=["empty", "incomplete", "later format", "truncated", "list", "zeros", "deeply nested"],
)
def test_unreadable_metadata_is_reported_and_skipped(tmp_path, capsys, text):
    write_run(tmp_path / "good", 10)
    (path := write_run(tmp_path / "bad", 90, seed=1) / "run.json").write_text(text)
    assert get_table_cells(tmp_path)[0]["SAC-RND"] == "10.0 (1)"
    assert str(path) in capsys.readouterr().err
    assert "1 unreadable" in score_table(tmp_path)
    for read_run in (RunDirectory(path.parent).read_metadata, lambda: score_table(path)):
        with pytest.raises(UserError, match=r"bad/run\.json"):
            read_run()


@pytest.mark.slow
@given(st.data(), st.sampled_from(INVALID_VALUES))
def test_no_invalid_value_in_one_run_breaks_a_table(data, value):
    with tempfile.TemporaryDirectory() as directory:
        write_run(Path(directory, "good"), 10, 0, "bc")
        path = write_run(Path(directory, "bad"), 90)
        metadata = read_run_metadata(path) | {"versions": {}, "unused": [], "algorithm_version": 1}
        metadata |= {
            name: IDENTITY[name] for name in ("variables_hash", "data_structure_hash", "simulator_packages")
        }
        sections = [metadata, metadata["config"], metadata["simulator"], metadata["settings"]]
        section, key = data.draw(st.sampled_from([(section, key) for section in sections for key in section]))
        if value is ...:
            del section[key]
        else:
            section[key] = value
        (path / "run.json").write_text(json.dumps(metadata))
        assert "10.0 (1)" in score_table(directory)


def test_validation_error_names_the_key(tmp_path):
    metadata = read_run_metadata(write_run(tmp_path, 10))
    metadata["config"]["steps"] = "1000"
    with pytest.raises(UnreadableRunError, match=r"^here is damaged \(config\.steps: .*integer\)\. Restore"):
        validate_metadata(metadata, "here")


def test_nonfinite_measures_are_read_as_none(tmp_path):
    metadata = read_run_metadata(write_run(tmp_path, 10)) | {"return": math.inf, "score": 10**400}
    validated = validate_metadata(metadata, "here")
    assert (validated["return"], validated["score"], validated["dataset_score"]) == (None, None, 44)


def test_dump_json_writes_nonfinite_numbers_as_null():
    assert (
        dump_json({"a": [math.nan, -math.inf, 0.1], "NaN": "NaN"}) == '{"a": [null, null, 0.1], "NaN": "NaN"}'
    )


def test_file_without_run_metadata_is_rejected():
    with pytest.raises(UserError, match=r"stock_hopper\.jsonl, line 1 .* `antiexplore evaluate --json`"):
        score_table(ROOT / "results" / "stock_hopper.jsonl")
    with pytest.raises(UserError, match=r"README\.md is not a"):
        score_table(ROOT / "README.md")


@pytest.mark.parametrize("name", [field.name for field in fields(RunKey)])
def test_every_key_field_tells_runs_apart(name):
    changes = (
        {"config": {"steps": 20}} if name == "steps" else {name: {"other": 1} if "settings" in name else "1"}
    )
    key, other = RunKey.from_metadata(IDENTITY), RunKey.from_metadata(IDENTITY | changes)
    assert key.find_differences(other) == {name}
    assert key.digest != other.digest
    assert key.omit(name) == other.omit(name)


def test_key_ignores_option_order_and_number_type():
    reordered = IDENTITY | {"settings": {"beta": 1.0, "gamma": 0.5}}
    assert RunKey.from_metadata(reordered) == RunKey.from_metadata(IDENTITY)


def test_field_that_an_old_format_lacks_matches_any_value():
    old = {name: value for name, value in IDENTITY.items() if name != "data_structure_hash"}
    assert RunKey.from_metadata(old).find_differences(RunKey.from_metadata(IDENTITY)) == set()


@pytest.mark.parametrize(
    ("changes", "expected_id"),
    [
        ({"variables_hash": "v"}, "code_id"),
        ({"data_structure_hash": "t"}, "data_id"),
        ({"simulator_hash": "h"}, "simulator_id"),
        ({"simulator_packages": {"mujoco": "3"}}, "simulator_id"),
    ],
)
def test_each_id_covers_its_own_fields(changes, expected_id):
    key, other = RunKey.from_metadata(IDENTITY), RunKey.from_metadata(IDENTITY | changes)
    names = ["code_id", "data_id", "simulator_id"]
    assert [name for name in names if getattr(key, name) != getattr(other, name)] == [expected_id]
