import psutil
import pytest

from antiexplore.utils import memory
from antiexplore.utils.memory import read_cgroup_memory_limits

V1, V2 = "memory.limit_in_bytes", "memory.max"


@pytest.mark.parametrize(
    ("groups", "root", "file_system", "files"),
    [
        ("0::/job/task", "/", "cgroup2", {f"job/task/{V2}": "max", f"job/{V2}": 5, f"other/{V2}": 1}),
        ("0::/job/task", "/", "cgroup2", {f"job/task/{V2}": 5, f"job/{V2}": 9}),
        ("0::/", "/", "cgroup2", {V2: 5}),
        ("4:cpu,memory:/job/task\n3:pids:/b\n0::/", "/", "cgroup", {f"job/{V1}": 5, V1: 2**63, f"b/{V1}": 1}),
        ("4:memory:/docker/a:b/job", "/docker/a:b", "cgroup", {f"job/{V1}": 5, V1: 9}),
        ("4:memory:/elsewhere", "/docker/abc", "cgroup", {V1: 5}),
    ],
)
def test_memory_limit_is_smallest_among_ancestor_cgroups(
    tmp_path, monkeypatch, groups, root, file_system, files
):
    for name, limit in files.items():
        (path := tmp_path / "sys fs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 sda rw\n"
        f"2 1 0:9 {root} {tmp_path}/sys\\040fs rw shared:4 - {file_system} none rw\n"
    )
    monkeypatch.setattr(memory, "read_cgroup_memory_limits", lambda: read_cgroup_memory_limits(tmp_path))
    assert memory.get_memory_limit() == 5


def test_system_without_cgroups_has_no_cgroup_limit(tmp_path):
    assert not list(read_cgroup_memory_limits(tmp_path))


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="psutil has no rlimit on this system")
def test_address_space_limit_counts_unless_it_is_infinite(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (7, psutil.RLIM_INFINITY))
    assert memory.get_memory_limit() == 7
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (psutil.RLIM_INFINITY,) * 2)
    assert memory.get_memory_limit() > 10**6
