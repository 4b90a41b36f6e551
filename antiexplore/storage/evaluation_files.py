"""Evaluation results that are stored outside run.json: those of `select`, and of `evaluate --json`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from antiexplore.storage.metadata import UnreadableRunError, dump_json, validate_metadata
from antiexplore.storage.run_directory import SavedRun
from antiexplore.utils.errors import UserError
from antiexplore.utils.io import atomic_write

ESTIMATE_FILE, ESTIMATE_FORMAT = "estimate.json", 1
SELECTION_FILE, SELECTION_FORMAT = "selection.json", 1
EVALUATION_FORMAT = 1  # of each line of `evaluate --json`


class SelectionResult(NamedTuple):
    """A run's best policy in the last ranking by `select` that included the run."""

    step: int  # the run's step when it was ranked
    policy_step: int  # the step of its highest-ranked policy
    rank: int  # that policy's position in the ranking, from 1
    ranking_id: str  # only ranks with the same id are comparable


def write_estimate(run: SavedRun, estimate: float, low: float, high: float, data_return: float) -> None:
    """Store the off-policy estimate of the run's latest policy on its own training dataset."""
    content = {"format": ESTIMATE_FORMAT, "step": run.metadata["step"], "data_return": data_return}
    _write_json(run, ESTIMATE_FILE, content | {"estimate": estimate, "low": low, "high": high})


def read_estimate(run: SavedRun) -> tuple[float, float] | None:
    """Return the estimated return and the dataset's return, or None if the latest policy has no estimate."""
    with suppress(ValueError, KeyError, TypeError):
        content = json.loads(run.read_file(ESTIMATE_FILE))
        if (content["format"], content["step"]) == (ESTIMATE_FORMAT, run.metadata["step"]):
            return float(content["estimate"]), float(content["data_return"])
    return None


def write_selection(run: SavedRun, selection: SelectionResult) -> None:
    _write_json(run, SELECTION_FILE, {"format": SELECTION_FORMAT, **selection._asdict()})


def read_selection(run: SavedRun) -> SelectionResult | None:
    """Return None if `select` has never ranked the run.

    An invalid file raises UserError, because ignoring it would export another policy than the selected one.
    """
    if not (text := run.read_file(SELECTION_FILE)):
        return None
    with suppress(ValueError, KeyError, TypeError, OverflowError):
        content = json.loads(text)
        if content["format"] == SELECTION_FORMAT:
            step, policy_step, rank = (int(content[key]) for key in ("step", "policy_step", "rank"))
            return SelectionResult(step, policy_step, rank, str(content["ranking_id"]))
    raise UserError(
        f"{run.directory.path / SELECTION_FILE} is corrupt or not in format {SELECTION_FORMAT}. "
        "Run `antiexplore select` again."
    )


def _write_json(run: SavedRun, file_name: str, content: Mapping[str, Any]) -> None:
    with atomic_write(run.directory.path / file_name) as temporary_path:
        temporary_path.write_text(dump_json(content) + "\n")


def read_evaluations(path: Path) -> list[dict[str, Any]]:
    """Parse a file that holds the output of `evaluate --json`."""
    return [_parse_evaluation(line, location) for line, location in _read_lines(path)]


def read_evaluated_runs(path: Path) -> Iterator[SavedRun | UnreadableRunError]:
    """Yield a run, or an error, for each line of `evaluate --json`.

    These runs have no metrics, since metrics.csv describes the evaluations made during training.
    """
    for line, location in _read_lines(path):
        try:
            evaluation = _parse_evaluation(line, location)
            if "record" not in evaluation:
                raise UnreadableRunError(
                    f"{location} has no `record` key. Run `antiexplore evaluate --json` again."
                )
            metadata = validate_metadata(evaluation["record"], location)
            yield SavedRun(str(evaluation["run"]), location, metadata, lambda _: b"")
        except UnreadableRunError as error:
            yield error


def _read_lines(path: Path) -> list[tuple[str, str]]:
    """Return each non-empty line, and its location for error messages."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if file.read(1) != "{":  # Do not read a large file of another type.
            raise UserError(
                f"{path} is not a directory of runs, a .zip from `antiexplore pack`, or the output of "
                "`antiexplore evaluate --json` in UTF-8. Pass one of these."
            )
        lines = ("{" + file.read()).split("\n")
    return [(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def _parse_evaluation(line: str, location: str) -> dict[str, Any]:
    try:
        evaluation = json.loads(line)
    except (ValueError, RecursionError):
        evaluation = None
    if not isinstance(evaluation, dict) or "run" not in evaluation:
        raise UnreadableRunError(f"{location} is not a line of `antiexplore evaluate --json`. Remove it.")
    if evaluation.get("format") != EVALUATION_FORMAT:
        raise UnreadableRunError(f"{location} is not in format {EVALUATION_FORMAT}. Upgrade antiexplore.")
    return evaluation
