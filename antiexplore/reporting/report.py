"""Build a Markdown results page from a report.yaml and the runs and study results beside it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from pydantic import TypeAdapter, ValidationError

from antiexplore.reporting.filters import Selection
from antiexplore.reporting.formats import render_table
from antiexplore.reporting.labels import LabeledNames, omit_keys
from antiexplore.reporting.methods import select_run_methods
from antiexplore.reporting.plots import plot_runs
from antiexplore.reporting.run_results import format_seed_table
from antiexplore.reporting.tables import format_evaluation_table, format_table, score_table
from antiexplore.storage.archive import ARCHIVE_SUFFIX
from antiexplore.storage.discovery import load_runs
from antiexplore.storage.evaluation_files import read_evaluations
from antiexplore.utils.errors import UserError, make_unknown_name_error

# (study name, results file, figure file to write) -> Markdown table. The studies depend on this package.
StudyRenderer = Callable[[str, Path, Path], str]

_SELECTION_OPTIONS: dict[str, Any] = {"runs": str} | {field.name: field.type for field in fields(Selection)}
_SELECTION_OPTIONS["held_out"] = list[int]
_METHOD_OPTIONS: dict[str, Any] = {"methods": LabeledNames}
_QUOTE_OPTIONS: dict[str, Any] = {"published": bool, "quote": str}
# The type of each entry's value, or the types of its options.
_ENTRY_TYPES: dict[str, Any] = {
    "text": str,
    "table": _SELECTION_OPTIONS
    | _METHOD_OPTIONS
    | _QUOTE_OPTIONS
    | {"columns": str, "intervals": bool, "improvement": str, "caption": str}
    | dict.fromkeys(["tuning", "per_seed", "no_runs"], bool),
    "plot": _SELECTION_OPTIONS
    | _METHOD_OPTIONS
    | _QUOTE_OPTIONS
    | {"name": str, "kind": str, "metric": str, "legend": dict[str, str], "width": float},
    "seeds": _SELECTION_OPTIONS | _METHOD_OPTIONS | {"legend": dict[str, str]},
    "published": list[str],
    "study": {"name": str, "record": str},
    "evaluations": str,
    "origins": list[str],
}
_HEADER = "<!-- Written by `antiexplore report`. Edit report.yaml instead. -->"


def write_report(directory: Path, output_directory: Path, render_study: StudyRenderer) -> Path:
    """Write README.md and figures/ for `directory`/report.yaml, and return the path of README.md."""
    entries = _read_entries(directory / "report.yaml")
    renderer = _EntryRenderer(directory, output_directory, render_study)
    blocks = [renderer.render_entry(kind, value) for kind, value in entries]
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / "README.md"
    path.write_text("\n\n".join([_HEADER, *blocks]) + "\n", encoding="utf-8")
    return path


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a repeated key, of which PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return node


def _read_entries(path: Path) -> list[tuple[str, Any]]:
    """Parse and validate all entries, so that an error is reported before any figure is overwritten."""
    try:
        with path.open("rb") as file:
            items = yaml.load(file, _UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f"{path} must be a list of entries such as `- table: {{sweep: built_in}}`.")
    entries = []
    figure_entries: dict[str, Any] = {}
    for number, item in enumerate(items, 1):
        for kind, value in item.items():
            try:
                value = _validate_entry(kind, value)
                name = _get_figure_name(kind, value)
                if name and figure_entries.setdefault(name, value) != value:
                    raise UserError(f"An earlier entry also writes figures/{name}.png. Rename one of them.")
            except UserError as error:
                raise UserError(f"{path}, entry {number} ({kind}): {error}") from None
            entries.append((kind, value))
    return entries


def _validate_entry(kind: str, value: Any) -> Any:
    if kind not in _ENTRY_TYPES:
        raise make_unknown_name_error("entry", str(kind), _ENTRY_TYPES)
    option_types = _ENTRY_TYPES[kind]
    if not isinstance(option_types, dict):
        return _validate_type("its value", value, option_types)
    if kind == "study" and isinstance(value, str):
        value = {"name": value}
    options = _validate_type("its value", {} if value is None else value, dict[str, Any])
    if unknown := sorted(options.keys() - option_types.keys()):
        raise make_unknown_name_error("option", unknown[0], option_types)
    if "name" in option_types and not options.get("name"):
        raise UserError("The option `name` is required.")
    return {name: _validate_type(name, option, option_types[name]) for name, option in options.items()}


def _validate_type(name: str, value: Any, expected_type: Any) -> Any:
    try:
        return TypeAdapter(expected_type).validate_python(value)
    except ValidationError as error:
        raise UserError(f"Invalid {name}, {value!r:.60}. {error.errors()[0]['msg']}.") from None


def _get_figure_name(kind: str, options: Any) -> str | None:
    return Path(options.get("record", options["name"])).name if kind in ("plot", "study") else None


@dataclass(frozen=True)
class _EntryRenderer:
    directory: Path
    output_directory: Path
    render_study: StudyRenderer

    def render_entry(self, kind: str, value: Any) -> str:
        """Return the Markdown of a validated entry, and write its figure if it has one."""
        if kind == "text":
            return str(value).strip()
        if kind == "published":
            return score_table(None, columns="dataset", dataset=value)
        if kind == "evaluations":
            return format_evaluation_table(read_evaluations(self.directory / value))
        if kind == "origins":
            return _format_provenance_table(self.directory, value)
        if kind in ("table", "seeds"):
            return self._render_run_table(kind, value)
        name = _get_figure_name(kind, value)
        figure_path = self.output_directory / "figures" / f"{name}.png"
        image = f"![{name}](figures/{figure_path.name})"
        if kind == "study":
            results_path = self.directory / "studies" / f"{value.get('record', value['name'])}.json"
            return f"{self.render_study(value['name'], results_path, figure_path)}\n\n{image}"
        runs = _make_selection(value).load_runs(self._find_run_paths(value))
        plot_options = omit_keys(self._resolve_quote(value), [*_SELECTION_OPTIONS, "name", "kind"])
        plot_runs(value.get("kind", "curves"), runs, figure_path, **plot_options)
        return image

    def _render_run_table(self, kind: str, options: Mapping[str, Any]) -> str:
        paths, selection = self._find_run_paths(options), _make_selection(options)
        if kind == "seeds":
            runs = select_run_methods(selection.load_runs(paths), options.get("methods", ()))
            return format_seed_table(runs, options.get("legend"))
        if options.get("no_runs") and "runs" in options:
            raise UserError("A table entry has both `runs` and `no_runs`. Omit one.")
        table_options = omit_keys(self._resolve_quote(options), [*_SELECTION_OPTIONS, "no_runs"])
        return format_table(None if options.get("no_runs") else paths, "markdown", selection, **table_options)

    def _resolve_quote(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**options, "quote": self.directory / options["quote"]} if "quote" in options else options

    def _find_run_paths(self, options: Mapping[str, Any]) -> list[Path]:
        """Resolve `runs: NAME` to the directory NAME, the archive NAME.zip, or both."""
        name = options.get("runs", "runs")
        paths = [self.directory / name, self.directory / (name + ARCHIVE_SUFFIX)]
        return [path for path in paths if path.exists()] or paths[:1]


def _make_selection(options: Mapping[str, Any]) -> Selection:
    return Selection(
        **{field.name: options[field.name] for field in fields(Selection) if field.name in options}
    )


def _format_provenance_table(directory: Path, patterns: Sequence[str]) -> str:
    """Tabulate the version, hardware and commits of the archives and study results that match `patterns`."""
    paths: set[Path] = set()
    for pattern in patterns:
        if not (
            matches := [] if Path(pattern).is_absolute() or not pattern else list(directory.glob(pattern))
        ):
            raise UserError(f"The `origins` pattern {pattern!r} matches no file in {directory}.")
        paths.update(matches)
    rows = [
        {
            "file": path.relative_to(directory).as_posix(),
            "version": record.get("versions", {}).get("antiexplore", "unknown"),
            "hardware": record.get("hardware", "unknown"),
            "commit": (record.get("commit") or "unknown")[:7],
        }
        for path in paths
        for record in _read_records(path)
    ]
    groups = pd.DataFrame(rows, columns=["file", "version", "hardware", "commit"]).groupby(
        ["file", "version", "hardware"]
    )
    cells = groups["commit"].agg(count="size", commits=lambda commits: ", ".join(sorted(set(commits))))
    return render_table(cells.reset_index(), "The count is the number of runs, or 1 for a study.", "markdown")


def _read_records(path: Path) -> list[dict[str, Any]]:
    if path.suffix != ".json":
        return [run.metadata for run in load_runs([path])[0]]
    try:
        return [dict(json.loads(path.read_bytes()))]
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a study's results. Exclude it from the `origins` patterns.") from None
