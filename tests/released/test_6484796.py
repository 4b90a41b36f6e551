"""What release 0.1.0 stored still opens, and its algorithm files still train."""

import csv
import json
import re
import zipfile
from pathlib import Path

import pytest
from support import read_metric_rows, read_run_metadata

import antiexplore
from antiexplore.cli.main import main
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.utils.errors import UserError

ARCHIVE = Path(__file__).with_name("6484796.zip")
ORIGINAL_FLAGS = json.loads(zipfile.Path(ARCHIVE, "commands.json").read_bytes())
FLAGS = {
    name: flags | {"units": "raw"} for name, flags in ORIGINAL_FLAGS.items()
}  # the changelog's upgrade step

# What commit 6484796 computed as the `algorithm_hash` of the two subclasses below.
SUBCLASS_HASH = "5607b922baa6ee39bc1b605b1bb90768f34dd59a58bd196352728783f4867942"
IMPORTING_SUBCLASS_HASH = "08e886818b79d3c5464fe514a70367f8f250c2a7e339f1d0a2a682d6c71f399a"

pytestmark = pytest.mark.usefixtures("extract_release")


def find_run(directory, name):
    [path] = Path(directory).glob(f"{name}-seed0-*")
    return path


def update_imports(name):
    """Apply the changelog's upgrade step to a copied algorithm file, and return its path."""
    path = Path(f"my_{name}.py")
    source = re.sub(r"from antiexplore\.nets\.\w+ ", "from antiexplore.nets ", path.read_text())
    path.write_text(re.sub(r"from antiexplore\.(?!nets)[\w.]+ ", "from antiexplore.authoring ", source))
    return str(path)


def plan_path(algorithm, flags):
    [run] = plan_runs(Algorithm.load(algorithm), None, flags)
    return run.directory.path


@pytest.mark.parametrize("name", FLAGS)
def test_finished_run_is_found_and_left_unchanged(name):
    path = find_run("finished", name)
    assert antiexplore.train(name, out="finished", **FLAGS[name]) == [path]
    assert read_run_metadata(path)["format"] == 1
    assert Algorithm.load(name).code.algorithm_hash == read_run_metadata(path)["algorithm_hash"]


@pytest.mark.parametrize("is_copy", [False, True], ids=["shipped", "copy"])
@pytest.mark.parametrize(
    "name", [name if name == "sac_rnd" else pytest.param(name, marks=pytest.mark.slow) for name in FLAGS]
)
def test_stopped_run_resumes_to_the_released_result(assert_same_metrics, name, is_copy):
    path = find_run("stopped", f"my_{name}" if is_copy else name)
    assert read_run_metadata(path)["step"] == 10
    assert antiexplore.train(update_imports(name) if is_copy else name, out="stopped", **FLAGS[name]) == [
        path
    ]
    assert read_run_metadata(path)["status"] == "finished"
    assert_same_metrics(path, find_run("finished", name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac_rnd", "sac_noisy"])
def test_seed_reproduces_the_released_run(assert_same_metrics, name):
    assert_same_metrics(*antiexplore.train(name, out="new", **FLAGS[name]), find_run("finished", name))


def test_table_is_unchanged(read_table):
    def select_cells(rows):
        return {row["algorithm"]: (row["return"], row["seeds"]) for row in rows}

    released_rows = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert select_cells(read_table("finished")) == select_cells(released_rows)


@pytest.mark.slow
def test_released_seed_pools_with_a_new_one(read_table):
    antiexplore.train("sac_rnd", out="finished", seed=[0, 1], **FLAGS["sac_rnd"])
    assert [row["seeds"] for row in read_table("finished") if row["algorithm"] == "sac_rnd"] == ["2"]


def test_standard_units_do_not_resume_a_run_in_raw_units():
    assert plan_path("bc", ORIGINAL_FLAGS["bc"] | {"out": "stopped"}) != find_run("stopped", "bc")


@pytest.mark.slow
def test_table_separates_standard_units_from_raw_units(read_table):
    antiexplore.train("bc", out="finished", seed=1, **ORIGINAL_FLAGS["bc"])
    cells = {(row["settings"], row["seeds"]) for row in read_table("finished") if row["algorithm"] == "bc"}
    assert cells == {("units=standard", "1"), ("units=raw", "1")}


@pytest.mark.slow
def test_policies_earn_the_released_returns(capsys):
    main(["evaluate", "finished", "--json"])
    returns, expected = (
        [json.loads(line)["return"] for line in text.splitlines()]
        for text in (capsys.readouterr().out, Path("evaluations.jsonl").read_text())
    )
    assert returns == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_longer_run_resumes_from_the_released_checkpoint(capsys):
    [path] = antiexplore.train("sac_rnd", out="finished", **FLAGS["sac_rnd"] | {"steps": 30})
    assert "resuming from step 20" in capsys.readouterr().err
    assert [row["step"] for row in read_metric_rows(path) if row["return"]] == ["10", "20", "30"]


@pytest.mark.slow
def test_copy_continues_a_released_run_online():
    parent = find_run("finished", "sac_rnd")
    parent_metadata = read_run_metadata(parent)
    [path] = antiexplore.train(
        update_imports("sac_rnd"), mode="online", load_model=parent, steps=10, eval_episodes=1
    )
    assert float(read_metric_rows(path)[0]["critic_loss"]) > 0
    assert read_run_metadata(parent) == parent_metadata


def test_online_run_exports_its_transitions():
    main(["data", "export", str(find_run("finished", "sac_icm")), "--out", "exported.hdf5"])
    assert len(antiexplore.load_dataset("exported.hdf5").transitions) == 20


def test_copy_with_outdated_imports_is_told_where_to_import_from():
    with pytest.raises(UserError, match=r"Import only from antiexplore\.authoring and antiexplore\.nets"):
        Algorithm.load("my_bc.py")


def test_run_of_a_subclass_is_found():
    Path("subclass.py").write_text("from antiexplore.algorithms.bc import Bc\nclass Mine(Bc): pass\n")
    path = find_run("stopped", "bc").rename("stopped/subclass-seed0-0")
    identity = {"algorithm": "subclass", "algorithm_hash": SUBCLASS_HASH}
    (path / "run.json").write_text(json.dumps(read_run_metadata(path) | identity))
    assert plan_path("subclass.py", FLAGS["bc"] | {"out": "stopped"}) == path


def test_run_whose_imported_module_was_not_hashed_is_not_resumed():
    Path("helper.py").write_text("SCALE = 1")
    Path("subclass.py").write_text(
        "import helper\nfrom antiexplore.algorithms.bc import Bc\nclass Mine(Bc): pass\n"
    )
    path = find_run("stopped", "bc").rename("stopped/subclass-seed0-0")
    identity = {"algorithm": "subclass", "algorithm_hash": IMPORTING_SUBCLASS_HASH}
    (path / "run.json").write_text(json.dumps(read_run_metadata(path) | identity))
    assert plan_path("subclass.py", FLAGS["bc"] | {"out": "stopped"}) != path
