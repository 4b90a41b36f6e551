"""Training computes the recorded numbers for as long as the versions stay the same."""

import json
import shutil

import pytest
import yaml
from released import golden

from antiexplore.runs import code_hash

RECORDED = {
    "numerics_version": 2,
    "algorithm_versions": {"bc": 2},
    "cases": {"bc/a": {"loss": 1.0}, "bc/b": {"loss": 1.0}},
}
CHANGED_CASES = {"bc/a": {"loss": 1.01}, "bc/b": {"loss": 1.0}}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow) if "/" in case else case for case in golden.CASES]
)
def test_training_reproduces_the_golden_values(case, tmp_path):
    expected = golden.read_golden_file()["cases"][case]
    assert golden.find_changed_values(expected, golden.measure_case(case, tmp_path)) == []


def test_golden_values_were_recorded_for_the_current_versions_and_sources():
    recorded, remedy = golden.read_golden_file(), "Run: python tests/released/golden.py"
    assert recorded["numerics_version"] == code_hash.NUMERICS_VERSION, remedy
    assert code_hash.read_algorithm_versions() == {
        name: {"version": recorded["algorithm_versions"].get(name), "source_hash": source_hash}
        for name, source_hash in golden.compute_source_hashes().items()
    }, remedy
    assert recorded["cases"].keys() == golden.CASES.keys(), remedy


@pytest.mark.parametrize(
    ("changes", "edited_algorithms", "expected_error"),
    [
        ({"cases": CHANGED_CASES}, [], "increment NUMERICS_VERSION"),
        ({"cases": CHANGED_CASES}, ["bc"], "Increment its version"),
        ({"cases": CHANGED_CASES, "algorithm_versions": {"bc": 3}}, [], "increment NUMERICS_VERSION"),
        ({"cases": {"bc/a": {"loss": 1.0}}}, ["bc"], "bc/b: 1 of 1 values changed"),
        ({"cases": {"bc/a": {"loss": float("nan")}, "bc/b": {"loss": 1.0}}}, [], "bc/a"),
        ({"numerics_version": 1}, [], "NUMERICS_VERSION has decreased"),
        ({"algorithm_versions": {"bc": 1}}, [], "version of bc has decreased"),
        ({"algorithm_versions": {"bc": 2, "new": 1}}, ["new"], "new has no golden run"),
    ],
)
def test_recording_rejects_changed_numbers_without_the_right_version(
    changes, edited_algorithms, expected_error
):
    [error] = golden.find_version_errors(RECORDED, RECORDED | changes, edited_algorithms)
    assert expected_error in error


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cases": RECORDED["cases"] | {"bc/new": {"loss": 5.0}}},
        {"cases": CHANGED_CASES, "numerics_version": 3},
        {"cases": CHANGED_CASES, "algorithm_versions": {"bc": 3}},
    ],
    ids=["refactoring", "new case", "new numerics version", "new algorithm version"],
)
def test_recording_accepts_unchanged_numbers_or_a_new_version(changes):
    assert golden.find_version_errors(RECORDED, RECORDED | changes, ["bc"]) == []


def test_recording_keeps_values_that_are_within_tolerance():
    assert golden.merge_cases({"bc": {"loss": 1.0}}, {"bc": {"loss": 1.0001}}) == {"bc": {"loss": 1.0}}


def test_edit_to_an_imported_algorithm_counts_for_its_subclass():
    hashes = golden.compute_source_hashes()
    entries = {name: {"source_hash": "old" if name == "sac_rnd" else value} for name, value in hashes.items()}
    assert golden.list_edited_algorithms(entries, hashes) == ["sac_rnd", "sac_rnd_auto"]


def test_recording_writes_changed_numbers_only_under_a_new_version(tmp_path, monkeypatch):
    cases = golden.read_golden_file()["cases"]
    cases["iql"] = {name: 2 * value for name, value in cases["iql"].items()}
    monkeypatch.setattr(golden, "measure_case", lambda case, _: cases[case])
    originals = [golden.GOLDEN_FILE, golden.ALGORITHMS_DIRECTORY / code_hash.VERSIONS_FILE]
    golden_file, versions_file = (shutil.copyfile(path, tmp_path / path.name) for path in originals)
    with pytest.raises(SystemExit, match=r"iql: .* increment NUMERICS_VERSION"):
        golden.record_golden_runs(golden_file, versions_file)
    assert golden_file.read_bytes() == golden.GOLDEN_FILE.read_bytes()

    monkeypatch.setattr(code_hash, "NUMERICS_VERSION", code_hash.NUMERICS_VERSION + 1)
    golden.record_golden_runs(golden_file, versions_file)
    recorded = json.loads(golden_file.read_text())
    assert recorded["numerics_version"] == code_hash.NUMERICS_VERSION
    assert recorded["cases"]["iql"] == pytest.approx(cases["iql"], rel=1e-6)
    assert yaml.safe_load(versions_file.read_text()) == code_hash.read_algorithm_versions()
