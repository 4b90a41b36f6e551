"""Source files and versions: an edit to what a run computes makes a new run, and nothing else does."""

import importlib
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, read_metric_rows, read_run_metadata

from antiexplore.algorithms import bc, sac_rnd, sac_rnd_auto
from antiexplore.runs import code_hash
from antiexplore.runs.registry import Algorithm, list_algorithms
from antiexplore.utils.provenance import hash_source

BC_SOURCE = (ROOT / "algorithms" / "bc.py").read_text()
SCALED_BC = """from antiexplore.algorithms.bc import Bc
{import_statement}

class Scaled(Bc):
    def actor_losses(self, batch):
        return {{name: inner.SCALE * loss for name, loss in super().actor_losses(batch).items()}}
"""
LOGGING_BC = """import logging
from antiexplore.algorithms.bc import Bc
logger = logging.getLogger(__name__)
class Mine(Bc):
    def get_scale(self): return logger and {scale}
"""
SUBCLASS = "from antiexplore.algorithms import {name}\nclass Mine({name}.{base}): pass"


def set_version_entry(monkeypatch, name, **changes):
    versions = code_hash.read_algorithm_versions()
    monkeypatch.setitem(versions, name, versions[name] | changes)


@pytest.mark.parametrize(
    "import_statement",
    [
        "from lab.outer import inner",
        "import lab.outer as outer; inner = outer.inner",
        "inner = __import__('lab.inner').inner",
    ],
)
def test_only_a_code_edit_in_an_imported_module_makes_a_new_run(train_run, import_statement):
    Path("lab").mkdir()
    Path("lab/__init__.py").write_text("")
    Path("lab/outer.py").write_text("import numpy\nfrom . import inner")
    Path("mine.py").write_text(SCALED_BC.format(import_statement=import_statement))

    def train_with_module(source):
        Path("lab/inner.py").write_text(source)
        path = train_run("mine.py")
        return float(read_metric_rows(path)[0]["actor_loss"]), path

    sources = ["SCALE = 1", '"""Docstring."""\nSCALE = 1  # comment', "SCALE = 2"]
    original, commented, doubled = map(train_with_module, sources)
    assert original == commented
    assert doubled[0] == pytest.approx(2 * original[0])


def test_edit_in_a_nested_namespace_package_makes_a_new_run(plan_path):
    Path("lab/tools").mkdir(parents=True)
    Path("mine.py").write_text(SCALED_BC.format(import_statement="from lab.tools import inner"))
    paths = []
    for source in ("SCALE = 1", "SCALE = 1  # comment", "SCALE = 1\ndef compute_scale(): return 2"):
        Path("lab/tools/inner.py").write_text(source)
        paths.append(plan_path("mine.py"))
    assert paths[0] == paths[1] != paths[2]


def test_new_option_at_its_default_finds_the_saved_run(train_run, plan_grid):
    Path("mine.py").write_text(BC_SOURCE)
    path = train_run("mine.py")
    Path("mine.py").write_text(BC_SOURCE.replace("    mode:", "    novelty: Weight = 0.0\n    mode:"))
    at_default, other = plan_grid("mine.py", novelty=[0, 1])
    assert path == at_default.directory.path != other.directory.path


def test_files_of_one_name_in_two_directories_keep_their_own_hashes():
    for directory, suffix in (("first", ""), ("second", "\nSCALE = 2")):
        Path(directory).mkdir()
        Path(directory, "mine.py").write_text(BC_SOURCE + suffix)
    first, second = Algorithm.load("first/mine.py"), Algorithm.load("second/mine.py")
    assert first.code.algorithm_hash != second.code.algorithm_hash


def test_file_has_one_run_whether_it_is_imported_or_loaded_by_path(plan_path):
    Path("mine.py").write_text(LOGGING_BC.format(scale=1))
    assert plan_path(importlib.import_module("mine").Mine) == plan_path("mine.py")


def test_class_imported_before_an_edit_does_not_share_the_run_of_the_edited_file(plan_path):
    Path("mine.py").write_text(LOGGING_BC.format(scale=1))
    stale_class = importlib.import_module("mine").Mine
    Path("mine.py").write_text(LOGGING_BC.format(scale=2))
    assert plan_path(stale_class) != plan_path("mine.py")


def test_edit_that_keeps_the_size_and_mtime_is_loaded(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for scale in (1, 2):
        Path("mine.py").write_text(LOGGING_BC.format(scale=scale))
        os.utime("mine.py", (1e9, 1e9))
        assert Algorithm.load("mine.py").agent_class.get_scale(None) == scale


@pytest.mark.parametrize(
    ("algorithm", "owner", "name", "values"),
    [
        ("bc", bc.Bc, "actor_losses", [lambda self, batch: 1, lambda self, batch: 2]),
        ("sac_rnd_auto", sac_rnd_auto, "VALUE_SCALE", [1, 2]),
        ("sac_rnd_auto", sac_rnd.SacRnd, "bonus", [lambda *inputs: 1, lambda *inputs: 2]),
    ],
)
def test_patched_shipped_algorithm_counts_as_user_code(plan_grid, algorithm, owner, name, values):
    [original] = plan_grid(algorithm)
    keys = {original.key}
    for value in values:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            [patched] = plan_grid(algorithm)
        keys.add(patched.key)
        assert patched.algorithm.code.version is None
        assert not patched.algorithm.code.has_trained({"algorithm_hash": original.key.algorithm_hash}, ())
    assert len(keys) == 3
    assert plan_grid(algorithm)[0].key == original.key


def test_subclass_of_an_unedited_copy_can_use_a_conditional_option(plan_grid):
    shutil.copyfile(ROOT / "algorithms" / "sac_rnd.py", "sac_rnd.py")
    Path("mine.py").write_text(
        "import sac_rnd\nclass Mine(sac_rnd.SacRnd):\n def get_limit(self): return self.config.novelty_limit"
    )
    runs = plan_grid("mine.py", beta=1, novelty_limit=[2, 3])
    assert [run.config.novelty_limit for run in runs] == [2, 3]


def test_every_shipped_algorithm_is_identified_by_its_version():
    codes = {name: Algorithm.load(name).code for name in list_algorithms()}
    assert {name: code.version for name, code in codes.items()} == {
        name: entry["version"] for name, entry in code_hash.read_algorithm_versions().items()
    }, "After an edit to an algorithm file, run: python tests/released/golden.py"
    assert {code.variables_hash for code in codes.values()} == {None}


def test_shipped_file_is_recognized_by_path_whatever_its_comments(plan_path):
    Path("bc.py").write_text(f"# A comment.\n{BC_SOURCE}")
    assert plan_path("bc.py") == plan_path(str(ROOT / "algorithms" / "bc.py")) == plan_path("bc")


def test_edited_shipped_file_makes_new_runs_until_its_hash_is_recorded(monkeypatch, plan_path):
    original_path = plan_path("bc")
    renamed_source = BC_SOURCE.replace("Bc", "Cloning").replace("def main", "def run_main")
    Path("bc.py").write_text(renamed_source)
    assert plan_path("bc.py") != original_path
    set_version_entry(monkeypatch, "bc", source_hash=hash_source(renamed_source.encode()))
    assert plan_path("bc.py") == original_path


def test_recorded_refactoring_of_a_shipped_file_keeps_the_runs_of_a_subclass(monkeypatch, plan_path):
    shutil.copyfile(ROOT / "algorithms" / "bc.py", "bc.py")
    Path("mine.py").write_text("import bc\nclass Mine(bc.Bc): pass")
    importlib.invalidate_caches()
    original_path = plan_path("mine.py")
    Path("bc.py").write_text(refactored_source := BC_SOURCE + "\nUNUSED = 1")
    assert plan_path("mine.py") != original_path
    set_version_entry(monkeypatch, "bc", source_hash=hash_source(refactored_source.encode()))
    assert plan_path("mine.py") == original_path


@pytest.mark.parametrize("algorithm", ["bc", "copy.py", "subclass.py"])
def test_new_numerics_version_makes_a_new_run(monkeypatch, train_run, algorithm):
    Path("copy.py").write_text(BC_SOURCE)
    Path("subclass.py").write_text(SUBCLASS.format(name="bc", base="Bc"))
    old = read_run_metadata(train_run(algorithm))
    monkeypatch.setattr(code_hash, "NUMERICS_VERSION", old["numerics_version"] + 1)
    new = read_run_metadata(train_run(algorithm))
    assert new["numerics_version"] == old["numerics_version"] + 1
    assert new["algorithm_hash"] != old["algorithm_hash"]


def test_new_algorithm_version_affects_only_that_algorithm_and_its_subclasses(monkeypatch, plan_path):
    Path("copy.py").write_text(BC_SOURCE)
    Path("subclass.py").write_text(SUBCLASS.format(name="bc", base="Bc"))
    old_paths = {algorithm: plan_path(algorithm) for algorithm in ("bc", "subclass.py", "copy.py", "iql")}
    set_version_entry(monkeypatch, "bc", version=99)
    assert [name for name, path in old_paths.items() if plan_path(name) != path] == ["bc", "subclass.py"]


def test_new_algorithm_version_does_not_resume_the_saved_run(monkeypatch, train_run):
    old_path = train_run("bc")
    set_version_entry(monkeypatch, "bc", version=99)
    new_path = train_run("bc")
    assert read_run_metadata(old_path)["algorithm_version"] < read_run_metadata(new_path)["algorithm_version"]
