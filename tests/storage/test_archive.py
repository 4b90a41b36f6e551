import json
import math
import subprocess
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import get_table_cells, write_run

from antiexplore.cli.main import main
from antiexplore.reporting.filters import Selection
from antiexplore.reporting.tables import score_table
from antiexplore.storage import archive as archive_module
from antiexplore.storage.archive import merge_into_archive
from antiexplore.storage.discovery import load_runs
from antiexplore.utils.errors import UserError

SCORES_AND_SEEDS = st.lists(
    st.tuples(st.sampled_from([10, 20, math.nan, "running", "diverged"]), st.integers(0, 1)),
    min_size=1,
    max_size=5,
)


def pack_runs(path, *sources):
    return merge_into_archive(path, load_runs(sources)[0])


def write_runs(root, results):
    """Runs with the same seed get the same directory name."""
    return [write_run(root / str(i) / f"seed{seed}", score, seed) for i, (score, seed) in enumerate(results)]


def list_archived_seeds(path):
    return sorted(run.metadata["seed"] for run in load_runs([path])[0])


@pytest.fixture
def archive_path(tmp_path):
    run = write_run(tmp_path / "runs" / "a", math.nan)
    for name in ("visits.csv", "estimate.json", "selection.json", "policy.safetensors", "my_algorithm.py"):
        (run / name).write_text("1,0\n")
    write_run(tmp_path / "runs" / "b", 10, seed=1)
    main(["pack", str(tmp_path / "runs"), "--out", str(tmp_path / "runs.zip")])
    return tmp_path / "runs.zip"


@settings(max_examples=10)
@given(SCORES_AND_SEEDS)
def test_archive_bytes_do_not_depend_on_the_insertion_order(results):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        runs = write_runs(root, results)
        pack_runs(root / "once.zip", *runs)
        for run in [*reversed(runs), runs[0]]:
            pack_runs(root / "incremental.zip", run)
        assert (root / "once.zip").read_bytes() == (root / "incremental.zip").read_bytes()


@pytest.mark.slow
@settings(max_examples=10)
@given(SCORES_AND_SEEDS)
def test_archive_gives_the_same_table_as_its_directories(results):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        pack_runs(root / "runs.zip", *write_runs(root, results))
        for selection in (Selection(), Selection(best=True)):
            assert score_table(root / "runs.zip", "csv", selection) == score_table(root, "csv", selection)


def test_archive_holds_results_but_no_weights_code_or_timestamps(archive_path):
    with zipfile.ZipFile(archive_path) as archive:
        first_run = ["a/run.json", "a/metrics.csv", "a/visits.csv", "a/estimate.json"]
        assert archive.namelist() == ["pack.json", *first_run, "b/run.json", "b/metrics.csv"]
        assert {member.date_time[0] for member in archive.infolist()} == {1980}
        assert json.loads(archive.read("a/run.json"), parse_constant=pytest.fail)["return"] is None
    assert load_runs([archive_path])[0][0].read_file("visits.csv") == b"1,0\n"


@pytest.mark.parametrize("second_name", ["runs.zip", "link.zip"])
def test_overlapping_merges_lose_no_runs(tmp_path, monkeypatch, second_name):
    """Without a lock, both threads would reach the barrier, having read the same empty archive."""
    barrier, write_archive = threading.Barrier(2), archive_module._write_archive

    def wait_and_write(*arguments):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=0.3)
        return write_archive(*arguments)

    monkeypatch.setattr(archive_module, "_write_archive", wait_and_write)
    (tmp_path / "link.zip").symlink_to("runs.zip")
    runs = [write_run(tmp_path / str(seed), 10, seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(pack_runs, [tmp_path / "runs.zip", tmp_path / second_name], runs)) == [1, 2]
    assert list_archived_seeds(tmp_path / "runs.zip") == [0, 1]
    assert (tmp_path / "link.zip").is_symlink()


@pytest.mark.slow
def test_concurrent_pack_commands_lose_no_runs(tmp_path):
    for seed in range(450):
        write_run(tmp_path / "abc"[seed % 3] / str(seed), 10, seed)
    command = [
        sys.executable,
        "-c",
        "from antiexplore.cli.main import main; main()",
        "pack",
        "--out",
        "runs.zip",
    ]
    processes = [subprocess.Popen([*command, source], cwd=tmp_path) for source in "abc"]
    assert [process.wait(timeout=120) for process in processes] == [0, 0, 0]
    assert list_archived_seeds(tmp_path / "runs.zip") == list(range(450))


def test_corrupt_run_is_skipped_by_tables_and_preserved_by_merges(archive_path):
    with zipfile.ZipFile(archive_path) as archive:
        offset = archive.getinfo("a/run.json").header_offset + 60
    content = bytearray(archive_path.read_bytes())
    content[offset] ^= 0xFF
    archive_path.write_bytes(content)
    assert get_table_cells(archive_path)[0]["SAC-RND"] == "10.0 (1)"
    with pytest.raises(UserError, match="is corrupt"):
        pack_runs(archive_path, archive_path.parent / "runs")
    assert archive_path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("pack.json", '{"format": 2}', "Upgrade"), ("notes.txt", "", "not a complete archive")],
)
def test_foreign_archive_is_not_overwritten(archive_path, name, content, message):
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr(name, content)
    original = archive_path.read_bytes()
    with pytest.raises(UserError, match=message):
        pack_runs(archive_path, archive_path.parent / "runs")
    assert archive_path.read_bytes() == original


def test_truncated_archive_is_rejected(archive_path):
    archive_path.write_bytes(archive_path.read_bytes()[:-30])
    with pytest.raises(UserError, match="not a complete archive"):
        score_table(archive_path)
