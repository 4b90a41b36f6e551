import numpy as np
import pandas as pd
import pytest
from table_helpers import assert_transitions, make_table

from antiexplore.data.loading import load_dataset
from antiexplore.data.saving import save_npz
from antiexplore.utils.errors import UserError

TABLE = make_table()


def test_existing_file_is_replaced_only_on_request(tmp_path):
    (path := tmp_path / "steps.npz").write_bytes(b"other data")
    with pytest.raises(UserError, match="overwrite=True"):
        save_npz(TABLE, path)
    assert path.read_bytes() == b"other data"
    save_npz(TABLE, path, overwrite=True)
    assert_transitions(load_dataset(path), TABLE)


def test_saved_table_keeps_its_discrete_actions(tmp_path):
    table = TABLE.assign(action=np.arange(len(TABLE)) % 3)
    save_npz(table, tmp_path / "steps.npz")
    dataset = load_dataset(tmp_path / "steps.npz")
    assert dataset.choices.tolist() == [0, 1, 2]
    assert_transitions(dataset, table)


def test_saved_table_keeps_the_order_of_its_times(tmp_path):
    times = pd.date_range("2025-01-01", periods=len(TABLE), freq="h")
    save_npz(TABLE.drop(columns="step").assign(time=times)[::-1], tmp_path / "steps.npz")
    assert_transitions(load_dataset(tmp_path / "steps.npz"), TABLE)
