import csv
import io
import sys
import zipfile

import pytest
from support import read_metric_rows

from antiexplore import score_table


@pytest.fixture
def extract_release(request, tmp_path, monkeypatch):
    """Work in a fresh copy of the test module's `ARCHIVE`."""
    with zipfile.ZipFile(request.module.ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def assert_same_metrics():
    def compare_metrics(path, released_path):
        for row, released_row in zip(read_metric_rows(path), read_metric_rows(released_path), strict=True):
            expected = {
                name: float(text) for name, text in released_row.items() if text and name != "seconds"
            }
            assert {name: float(row[name]) for name in expected} == pytest.approx(
                expected, rel=2e-3, abs=1e-4
            )

    return compare_metrics


@pytest.fixture
def read_table():
    def read_table_rows(path):
        return list(csv.DictReader(io.StringIO(score_table(path, "csv"))))

    return read_table_rows
