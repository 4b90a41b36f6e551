"""The process's memory limit, and checks that reject data before the system kills the process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from antiexplore.utils.errors import UserError

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}  # by file system type


def get_memory_limit() -> int:
    """Return the smallest of the physical memory, the cgroup limits and `ulimit -v`, in bytes."""
    limits = [psutil.virtual_memory().total, *read_cgroup_memory_limits()]
    if hasattr(psutil, "RLIMIT_AS"):  # Linux and FreeBSD only
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit >= 0)  # RLIM_INFINITY is negative


def check_fits_memory(subject: str, byte_count: int) -> None:
    """Raise a `UserError` if `byte_count` exceeds the limit. `subject` is a plural, such as "9 rows"."""
    if byte_count > (limit := get_memory_limit()):
        raise UserError(
            f"{subject} need {byte_count / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB. "
            "Use less data or a larger machine."
        )


def check_dataset_fits_memory(origin: str, rows: int, state_dim: int, action_dim: int) -> None:
    """Raise a `UserError` if loading a dataset of this size would exceed the limit."""
    # At worst, loading holds three float32 copies of the states and two of the actions.
    check_fits_memory(f"{origin}: {rows:,} rows", 4 * rows * (3 * state_dim + 2 * action_dim + 2))


def read_cgroup_memory_limits(process_directory: Path = Path("/proc/self")) -> Iterator[int]:
    """Yield the memory limits that containers, Slurm and systemd set through Linux control groups.

    The ancestors of the process's group count too: Slurm, for example, limits the job and not its task.
    """
    groups = {}
    for line in _read_lines(process_directory / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _read_lines(process_directory / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        if (file_system_type := file_system.split()[0]) in groups:
            # In a container, a mount often shows only the subtree below `root`.
            root, mount_point = map(_unescape_path, mount.split()[3:5])
            group_path = groups[file_system_type]
            relative_path = group_path.relative_to(root) if group_path.is_relative_to(root) else Path()
            for directory in (relative_path, *relative_path.parents):
                limits = _read_lines(mount_point / directory / _LIMIT_FILES[file_system_type])
                yield from (int(limit) for limit in limits if limit.isdigit())  # "max" means no limit


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _unescape_path(path: str) -> Path:
    """Decode the octal escapes that mountinfo uses for white space."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path))
