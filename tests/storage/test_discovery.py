import pytest
from records import write_run

from antiexplore.storage.discovery import find_run_directories, load_runs
from antiexplore.utils.errors import UserError


def test_run_is_found_once_through_symlinks_and_cycles(tmp_path):
    path = write_run(tmp_path / "experiment" / "run", 10)
    write_run(tmp_path / "other_experiment" / "run", 10)
    (path.parent / "symlink").symlink_to(path)
    (path.parent / "ancestor").symlink_to(tmp_path)
    assert [directory.path for directory in find_run_directories([path.parent, path / "run.json"])] == [path]


def test_unreadable_runs_are_counted(tmp_path):
    write_run(tmp_path / "good", 10)
    (write_run(tmp_path / "bad", 10) / "run.json").write_text("")
    runs, unreadable_count = load_runs([tmp_path])
    assert ([run.name for run in runs], unreadable_count) == (["good"], 1)


def test_directory_without_runs_is_rejected(tmp_path):
    with pytest.raises(UserError, match="There are no runs in"):
        load_runs([tmp_path])
