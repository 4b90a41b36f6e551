"""Upgrades the metadata of runs that earlier releases saved, and records how those releases hashed code.

Release 0.1.0 wrote format 1 of run.json, and 0.2.0 wrote format 2. Migration happens in memory, and leaves
`format` as it was read. The constants here describe those releases, so they never change.
"""

import ast
import re
import zipfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from antiexplore.utils.provenance import is_library_module

_Metadata = dict[str, Any]

# The `algorithm_hash` of version 1 of each shipped algorithm.
RELEASED_ALGORITHM_HASHES = {
    "bc": "cf3b827d24cd1811394585e9fc99cbfaa57793c66c51132039337cc012c9e227",
    "cql": "a4dc773f20cc065c596153c4d44efef063780218b417b3037c738eb5dc6d26ce",
    "dqn": "e65a60e6bdb7db58925f1b53e14b507ab482d8fa2e1f7e69dc56adcfcc4b77a9",
    "dqn_hindsight": "f22cb89f9bedf8bfc47e6e1fa74498d85501b0aeed54bf57d9df135f1b38bbb2",
    "dqn_icm": "53302d0432fecb33ef6c5edb1884d12757431ff31a21ee9b0f4ac8060c4efd0d",
    "dqn_rnd": "08653451dbba177fd6fce404363ff9bcda81e5308a10b6786fa662f62708d695",
    "edac": "095c62f00278cefcc81b38e543dc9babf1ccbd42984d5f9d47849fbf07e3852c",
    "fql": "757589e66acc8dfeb6a0e4160de8785512278d46ff74c034ff5a5d3b3b97748d",
    "iql": "3d73aa7763319a59e69d6b470309794172996533daccd97dcfa3e7ab7c213b0b",
    "msg": "19222dd7d2159e115fc6fb7a0eeed7dbc97df9bb7c7bd1ea6bbd38f249469819",
    "rebrac": "c726dd6cf9de737055d06128c1feb47a4bd23a71f06b4ea179e429c328c2a60a",
    "rorl": "f75f4c8c9dc687a406f76cf6af82990da748eef48b79b4f1a83d276ea00e5b58",
    "sac_drnd": "099543b5fe7138b5a70b64aa5a4a7962954615eccf3db22746256547174861a0",
    "sac_hindsight": "38311616daf73afc7ad9b90856147eb99ab2ae77fb4f37124b8a0281407ccba6",
    "sac_icm": "88310a81cc55eb2d07b6aa4a20710238cf00359adc47a34a0a89590f31d5cdfc",
    "sac_n": "90a3ef447c37f692ba68bf3924078397d914dfe8ca07d5a2086598d5b9bf3ce8",
    "sac_noisy": "ba520831571230f34788f4d3fa3557ebd628ef7a82036734c46c27890f330151",
    "sac_rnd": "4168d46a71be2a96318eed2c3d3615a7ce07ad75ebb9d206022abd7629de8528",
    "sac_rnd_auto": "4168d46a71be2a96318eed2c3d3615a7ce07ad75ebb9d206022abd7629de8528",
    "td3_bc": "31aa0b4bb1e7dc5a455e60bac792ff3601521b2a6f67fef2bc86ec7f348bc432",
}

# 0.2.0 gave these eight files, and unedited copies of them, the `algorithm_hash` that they had in 0.1.0.
RELEASED_NAMES_BY_SOURCE_HASH = {
    "8f46e9be5773e687": "bc",
    "d08f6bb02cfb963a": "edac",
    "889f478d3f0e0eff": "sac_drnd",
    "dd13e1ac0b755fca": "sac_hindsight",
    "88f5dc7eb972db47": "sac_icm",
    "829082dbe10aa839": "sac_n",
    "6654c1dae269aa4c": "sac_noisy",
    "a23a4602d6ccc280": "sac_rnd",
}

# The name that begins the run directories in which 0.2.0 saved an algorithm that has since been split off.
FORMER_ALGORITHM_NAMES = {"sac_rnd_auto": "sac_rnd"}

# The D4RL datasets that have no known checksum. Both releases trusted any file of such a name.
_UNVERIFIED_DATASETS = re.compile(
    r"maze2d-(umaze|medium|large)(-dense)?-v1|antmaze-(umaze|umaze-diverse|(medium|large)-(play|diverse))-v1"
)

# Each identity field that format 3 added, with the older fields that it refines.
_REFINED_FIELDS = {
    "variables_hash": ("algorithm", "algorithm_hash"),
    "data_structure_hash": ("dataset", "data_hash"),
    "simulator_packages": ("simulator", "simulator_hash"),
}


@cache
def read_released_source(release: str, algorithm: str) -> bytes | None:
    """Return the algorithm file that `release` shipped, if any. It is only hashed, and never executed."""
    path = zipfile.Path(Path(__file__).with_name("released_algorithms.zip"), f"{release}/{algorithm}.py")
    return path.read_bytes() if path.exists() else None


def restore_first_release_imports(tree: ast.Module) -> Iterator[ast.Module]:
    """Yield `tree` with its library imports replaced by those of each algorithm file in 0.1.0.

    Those files imported private modules that have moved. The owner of a copy has to update its imports, which
    must not hide the runs that it trained before.
    """

    def is_library_import(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.ImportFrom) and is_library_module(statement.module or "")

    index = next((index for index, statement in enumerate(tree.body) if is_library_import(statement)), 0)
    rest = [statement for statement in tree.body[index:] if not is_library_import(statement)]
    for name in RELEASED_ALGORITHM_HASHES:
        if source := read_released_source("0.1.0", name):
            released_imports = filter(is_library_import, ast.parse(source).body)
            yield ast.Module([*tree.body[:index], *released_imports, *rest], [])


def migrate_metadata(metadata: _Metadata) -> _Metadata:
    """Return validated metadata of any supported format with the keys and meanings of format 3.

    Identity fields that cannot be derived from an old file stay absent, which `RunKey` treats as unknown.
    """
    if metadata["format"] >= 3:
        return metadata
    migrated: _Metadata = metadata | {"numerics_version": 1}
    migrated |= {section: _add_units(metadata[section]) for section in ("settings", "config")}
    if parent := metadata.get("parent"):
        migrated["parent"] = parent | {"settings": _add_units(parent["settings"])}
    if _UNVERIFIED_DATASETS.fullmatch(metadata["dataset"]):
        migrated["dataset"] += " (unverified)"
    is_shipped = RELEASED_ALGORITHM_HASHES.get(metadata["algorithm"]) == metadata["algorithm_hash"]
    migrated["algorithm_version"] = 1 if is_shipped else None
    if is_shipped and metadata["algorithm"] == "sac_rnd" and metadata["settings"].get("beta") == "auto":
        defaults = ["beta", "units"] if migrated["settings"]["units"] == "standard" else ["beta"]
        changed = [name for name in metadata["changed"] if name not in defaults]
        migrated |= {"algorithm": "sac_rnd_auto", "changed": changed}
    return migrated


def _add_units(options: Mapping[str, Any]) -> dict[str, Any]:
    """Before `units` was an option, every run trained in raw units."""
    return {**options, "units": options.get("units", "raw")}


def has_conflicting_packages(metadata: Mapping[str, Any], packages: Mapping[str, str]) -> bool:
    """Whether a run's `versions` names another version of one of the environment's `packages`."""
    versions = metadata.get("versions") or {}
    return any(versions.get(name, version) != version for name, version in packages.items())


def reconcile_metadata(runs: Sequence[_Metadata]) -> list[_Metadata]:
    """Complete the metadata of older runs from that of newer ones, so that their seeds can be pooled.

    Args:
        runs: The migrated metadata of all runs in one table or plot. Extra keys are preserved.

    Returns:
        The metadata of each run, in order. A run gains the options and the identity fields that did not exist
        when it was saved, wherever the comparable newer runs agree on their values.
    """
    reconciled = _add_newer_options(_mark_raw_units(runs))
    for field, coarser_fields in _REFINED_FIELDS.items():
        reconciled = _add_identity_field(reconciled, field, coarser_fields)
    return _reset_unused_options(reconciled)


def _get_defaults_key(run: _Metadata) -> Hashable:
    """Return a key that runs share if the same default hyperparameters apply to them."""
    return run["algorithm"], run["algorithm_hash"], run["dataset"], "mode" in run["settings"]


def _mark_raw_units(runs: Sequence[_Metadata]) -> list[_Metadata]:
    """List `units` as changed in raw-unit runs, where newer runs show that the default is now standard."""

    def has_units(run: _Metadata, units: str, is_changed: bool) -> bool:
        return run["settings"].get("units") == units and ("units" in run["changed"]) == is_changed

    standard_by_default = {
        _get_defaults_key(run)
        for run in runs
        if has_units(run, "standard", is_changed=False) or has_units(run, "raw", is_changed=True)
    }
    return [
        run | {"changed": [*run["changed"], "units"]}
        if has_units(run, "raw", is_changed=False) and _get_defaults_key(run) in standard_by_default
        else run
        for run in runs
    ]


def _add_newer_options(runs: Sequence[_Metadata]) -> list[_Metadata]:
    """Give each run the default value, as newer runs show it, of every option that it predates."""
    defaults: dict[Hashable, dict[str, Any]] = defaultdict(dict)
    ambiguous = set()  # presets of different releases disagree on these, so no value can be assumed
    for run in runs:
        key = _get_defaults_key(run)
        for name, value in run["settings"].items():
            if name not in run["changed"] and defaults[key].setdefault(name, value) != value:
                ambiguous.add((key, name))
    completed = []
    for run in runs:
        key = _get_defaults_key(run)
        missing = defaults[key].keys() - run["config"].keys() - run["settings"].keys()
        added = {name: defaults[key][name] for name in sorted(missing) if (key, name) not in ambiguous}
        completed.append(run | {section: run[section] | added for section in ("settings", "config")})
    return completed


def _reset_unused_options(runs: Sequence[_Metadata]) -> list[_Metadata]:
    """Give an older run the settings of a newer run from which it differs only in options without an effect.

    Earlier releases stored the requested values of such options. A run keeps them if it would otherwise
    become a second copy of its seed, whose result may differ by rounding.
    """
    if all("unused" in run for run in runs) or not any(run.get("unused") for run in runs):
        return list(runs)

    def get_settings_key(run: _Metadata, omitted_names: Sequence[str] = ()) -> Hashable:
        items = sorted(item for item in run["settings"].items() if item[0] not in omitted_names)
        return _get_defaults_key(run), repr(items)

    def get_run_key(run: _Metadata) -> Hashable:
        return get_settings_key(run), run["seed"], run["config"]["steps"]

    templates: dict[tuple[str, ...], dict[Hashable, _Metadata]] = defaultdict(dict)
    for run in runs:
        if names := tuple(run.get("unused", ())):
            templates[names][get_settings_key(run, names)] = run
    owners = {get_run_key(run): get_run_key(run) for run in runs}  # by new key, the run's stored key

    def reset_options(run: _Metadata) -> _Metadata:
        for names, templates_by_key in templates.items():
            if "unused" not in run and (template := templates_by_key.get(get_settings_key(run, names))):
                changed = [name for name in run["changed"] if name not in names]
                reset = run | {"settings": template["settings"], "changed": changed, "unused": list(names)}
                if owners.setdefault(get_run_key(reset), get_run_key(run)) == get_run_key(run):
                    return reset
        return run

    return list(map(reset_options, runs))


def _add_identity_field(runs: list[_Metadata], field: str, coarser_fields: Sequence[str]) -> list[_Metadata]:
    """Give runs that lack `field` its value in the runs with the same `coarser_fields`, if that is unique."""

    def get_group_key(run: _Metadata) -> str:
        return repr([run.get(name) for name in coarser_fields])

    values: dict[str, list[Any]] = defaultdict(list)
    for run in runs:
        if field in run and run[field] not in values[key := get_group_key(run)]:
            values[key].append(run[field])

    def complete_run(run: _Metadata) -> _Metadata:
        if field in run or len(candidates := values[get_group_key(run)]) != 1:
            return run
        if field == "simulator_packages" and has_conflicting_packages(run, candidates[0]):
            return run
        return run | {field: candidates[0]}

    return list(map(complete_run, runs))
