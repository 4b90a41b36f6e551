"""Atomic writes, and file locks that also work on network file systems without `flock`.

Third-party packages are imported lazily, because `antiexplore.policy` imports this module and requires only
NumPy and safetensors.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from antiexplore.utils.errors import UserError

if TYPE_CHECKING:
    import filelock
    import h5py

_ENOTSUPP = 524  # internal to the Linux kernel, but some network file systems return it to programs
LOCKS_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, _ENOTSUPP)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path` if the block succeeds, and is deleted otherwise."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        flush_to_disk(temporary_path)  # otherwise a power loss could leave `path` empty
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def file_lock(path: Path, activity: str, timeout: float | None = None) -> Iterator[None]:
    """Hold an exclusive lock across processes.

    Args:
        path: The lock file.
        activity: What a holder does, for messages, such as "training runs/x".
        timeout: Seconds to wait for another holder before raising `UserError`. `None` waits indefinitely.
    """
    import filelock

    try:
        lock = _acquire_lock(filelock.FileLock(path), activity, timeout)
    except OSError as error:
        if error.errno not in LOCKS_UNSUPPORTED_ERRNOS:
            raise
        # A soft lock is held by creating its file, so it stays behind if its holder is killed.
        lock = _acquire_lock(filelock.SoftFileLock(path.with_name(f"{path.name}.held")), activity, timeout)
    with lock:
        yield


def _acquire_lock(
    lock: "filelock.BaseFileLock", activity: str, timeout: float | None
) -> "filelock.AcquireReturnProxy":
    from antiexplore.utils.logging import logger

    try:
        return lock.acquire(timeout=timeout or 0)
    except TimeoutError:
        stale_hint = f"If there is no such process on any machine, delete {lock.lock_file}."
        if timeout is not None:
            raise UserError(
                f"Another process is {activity}. Wait for it, or stop it.\n{stale_hint}"
            ) from None
        logger.info(f"Waiting for another process that is {activity}. {stale_hint}")
        return lock.acquire()


def open_hdf5(path: Path, mode: str = "r", **options: Any) -> "h5py.File":
    """Open an HDF5 file. It is locked where locks are supported, which detects a concurrent writer."""
    import h5py

    for locking in (None, False):
        try:
            return h5py.File(path, mode, locking=locking, **options)
        except BlockingIOError:
            raise UserError(f"Another program has {path} open for writing. Close it there first.") from None
        except OSError as error:
            is_open_without_lock = "locking flag values don't match" in str(error)  # in this process
            if error.errno not in LOCKS_UNSUPPORTED_ERRNOS and not is_open_without_lock:
                raise
    raise UserError(f"The file system of {path} has no file locks. Set HDF5_USE_FILE_LOCKING=FALSE.")
