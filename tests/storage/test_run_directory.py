import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from antiexplore.storage.metadata import UnreadableRunError
from antiexplore.storage.run_directory import RunDirectory, SavedRun

STATE = {"weight": np.arange(100, dtype=np.float32)}


def read_columns(content, columns):
    return SavedRun("name", "location", {}, lambda _: content).read_metric_columns(columns)


@given(
    st.lists(st.lists(st.none() | st.floats(), min_size=5, max_size=5), max_size=4), st.sampled_from("\n\r")
)
def test_metric_columns_round_trip(rows, separator):
    lines = ["a,b,c,d,e", *(",".join("" if value is None else repr(value) for value in row) for row in rows)]
    newline = "\r\n" if separator == "\r" else "\n"
    names, columns = read_columns("".join(line + newline for line in lines).encode() + b"9,9", "abcdez")
    assert names == list("abcde")
    expected = np.array([[*row, None] for row in rows], float).reshape(-1, 6)
    np.testing.assert_array_equal(
        np.stack(list(columns.values()), 1), np.where(np.isinf(expected), math.nan, expected)
    )


@pytest.mark.parametrize("content", [b"", b"a,b\n1\n", b"a,b\n1,x\n", b"\xff\n"])
def test_damaged_metrics_raise_unreadable_run_error(content):
    with pytest.raises(UnreadableRunError, match=r"location has no valid metrics\.csv"):
        read_columns(content, ["a", "b"])


def test_appending_a_new_column_keeps_the_earlier_rows(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.append_metrics({"step": 1})
    directory.append_metrics({"step": 2, "loss": 0.5})
    directory.update_metrics_row(1, {"loss": 3})
    assert directory.read_metrics() == [{"step": "1", "loss": "3"}, {"step": "2", "loss": "0.5"}]


def test_checkpoint_with_a_changed_byte_is_skipped(tmp_path, capsys):
    directory = RunDirectory(tmp_path)
    for step in (1, 2):
        directory.write_checkpoint(step, STATE)
    path = tmp_path / "checkpoint-2.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert directory.list_checkpoint_steps() == [1]
    assert f"{path} is damaged" in capsys.readouterr().err


def test_pruning_keeps_the_newest_checkpoints_and_the_users_backups(tmp_path):
    directory = RunDirectory(tmp_path)
    for step in (2, 9, 10):
        directory.write_checkpoint(step, STATE)
    (backup := tmp_path / "checkpoint-2 copy 1.safetensors").touch()
    directory.prune_checkpoints()
    assert directory.list_checkpoint_steps() == [9, 10]
    assert backup.exists()


def test_truncation_deletes_what_was_saved_after_the_step(tmp_path):
    directory = RunDirectory(tmp_path)
    for step in (1, 2):
        directory.append_metrics({"step": step})
        directory.write_checkpoint(step, STATE)
        directory.get_policy_path(step).touch()
    assert directory.truncate_to_step(1, columns=["return"]) == [{"step": "1", "return": ""}]
    assert directory.list_checkpoint_steps() == directory.list_policy_steps() == [1]
