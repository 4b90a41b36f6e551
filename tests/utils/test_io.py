"""Atomic writes and file locks, on file systems with and without `flock`."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest
from support import wait_until

from antiexplore.utils.errors import UserError
from antiexplore.utils.io import LOCKS_UNSUPPORTED_ERRNOS, atomic_write, file_lock, open_hdf5

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")

D4RL_DOWNLOAD_SCRIPT = """
from pathlib import Path

import h5py, pytest

from antiexplore.data.sources.d4rl import fetch_d4rl_dataset, get_d4rl_datasets
from antiexplore.utils.io import open_hdf5

info = next(info for info in get_d4rl_datasets().values() if not info.sha256)
with open_hdf5(Path(info.file_name), "w") as file:
    file["observations"] = [1, 2]
with pytest.raises(OSError, match="unable to lock"):
    h5py.File(info.file_name)
with open_hdf5(fetch_d4rl_dataset(info)) as file, open_hdf5(fetch_d4rl_dataset(info)):
    assert list(file["observations"]) == [1, 2]
"""


def test_atomic_write_replaces_the_file_only_after_the_block(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"


def test_failed_atomic_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(ValueError, match="failed"), atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        raise ValueError("failed")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def fail_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)


@pytest.mark.parametrize("code", [None, *LOCKS_UNSUPPORTED_ERRNOS])
def test_lock_has_one_holder_at_a_time(tmp_path, monkeypatch, capsys, code):
    if code:
        fail_flock(monkeypatch, code)

    def acquire_lock(timeout):
        with file_lock(tmp_path / ".lock", "training", timeout):
            return True

    with ThreadPoolExecutor(1) as executor:
        with file_lock(tmp_path / ".lock", "training"):
            with pytest.raises(UserError, match=rf"(?s)Another process is training.*delete {tmp_path}"):
                executor.submit(acquire_lock, 0).result()
            waiting = executor.submit(acquire_lock, None)
            wait_until(lambda: "Waiting for" in capsys.readouterr().err)
            assert not waiting.done()
        assert waiting.result()


def test_io_error_is_not_treated_as_unsupported_locks(tmp_path, monkeypatch):
    fail_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), file_lock(tmp_path / ".lock", "training"):
        pass


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.slow
def test_dataset_is_downloaded_and_read_without_file_locks(tmp_path):
    source = "#include <errno.h>\nint flock(int file, int operation) { errno = ENOLCK; return -1; }"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "no_locks.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    variables = {
        "LD_PRELOAD": str(tmp_path / "no_locks.so"),
        "ANTIEXPLORE_D4RL_MIRROR": tmp_path.as_uri(),
        "D4RL_DATASET_DIR": str(tmp_path / "d4rl"),
        "HDF5_USE_FILE_LOCKING": "",
    }
    subprocess.run(
        [sys.executable, "-c", D4RL_DOWNLOAD_SCRIPT], cwd=tmp_path, env=os.environ | variables, check=True
    )


def test_open_hdf5_reports_a_concurrent_writer(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    h5py.File(tmp_path / "data.hdf5", "w").close()
    with (tmp_path / "data.hdf5").open() as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="open for writing"):
            open_hdf5(tmp_path / "data.hdf5")
