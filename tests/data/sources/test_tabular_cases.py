"""Each dataset in `table_cases` gives the values in its row of `expected.csv`."""

import csv
import json
import re
from pathlib import Path

import pytest

from antiexplore.cli.main import main
from antiexplore.data.loading import load_dataset

DIRECTORY = Path(__file__).parents[1] / "table_cases"
CASES = list(csv.DictReader((DIRECTORY / "expected.csv").read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_case_gives_expected_values_or_expected_error(case, capsys):
    path, error = DIRECTORY / case["file"], ""
    try:
        main(["data", "info", str(path), "--json"])
    except SystemExit as system_exit:
        error = str(system_exit)
    output = capsys.readouterr()
    message = (output.err + error).replace(str(path), "").replace(str(DIRECTORY), "")
    assert not (case["must_not_say"] and re.search(case["must_not_say"], message))
    if error:
        assert case["or_refuse"], error
        assert re.search(case["or_refuse"], message)
        return
    assert case["transitions"] or case["must_say"]
    assert re.search(case["must_say"], message)
    summary = json.loads(output.out)
    for key in ("transitions", "episodes", "terminals", "mean_return"):
        if case[key]:
            assert summary[key] == pytest.approx(float(case[key]), abs=1e-3), key
    if case["actions"]:
        data = load_dataset(path).transitions
        assert f"{'discrete' if data.discrete else 'continuous'} {data.action_dim}" == case["actions"]


@pytest.mark.parametrize(("name", "transition_count"), [("lerobot", 294), ("json_lines", 300)])
def test_lerobot_and_json_lines_directories_load(name, transition_count):
    assert len(load_dataset(DIRECTORY / name).transitions) == transition_count
