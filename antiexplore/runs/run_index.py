"""Looks up saved runs by their metadata rather than by the names of their directories.

A run is therefore still found after a release has added options or changed how directories are named.
"""

import glob
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from antiexplore.config.schema import RunConfig, get_config_fields
from antiexplore.engine.devices import MAX_BFLOAT16_HORIZON
from antiexplore.storage.discovery import find_run_directories
from antiexplore.storage.metadata import RunKey, UnreadableRunError
from antiexplore.storage.run_directory import RunDirectory, SavedRun
from antiexplore.utils.errors import UserError

# The fields of `RunKey` that tell versions of one environment apart.
SIMULATOR_FIELDS = frozenset({"simulator", "simulator_hash", "simulator_packages"})

# Saved runs by the names of the options that existed when they were saved, and then by lookup key.
_Buckets = dict[frozenset[str], dict[RunKey, list[SavedRun]]]


class RunIndex:
    """A cache of the runs in output directories. It reads each run.json once, when it is first needed."""

    def __init__(self) -> None:
        self._runs: dict[Path, list[SavedRun]] = {}
        self._buckets: dict[tuple[Path, frozenset[str]], _Buckets] = {}

    def list_runs(self, path_prefix: Path) -> list[SavedRun]:
        """Return the readable runs in the directories named `path_prefix` plus a hyphen and a suffix."""
        if path_prefix not in self._runs:
            self._runs[path_prefix] = []
            for path in sorted(path_prefix.parent.glob(f"{glob.escape(path_prefix.name)}-*")):
                with suppress(UnreadableRunError):  # damage to another run is no reason to stop this one
                    self._runs[path_prefix].append(SavedRun.from_directory(RunDirectory(path)))
        return self._runs[path_prefix]

    def find_candidates(
        self,
        path_prefix: Path,
        identity: Mapping[str, Any],
        config: RunConfig,
        unused_fields: Collection[str],
    ) -> Iterator[SavedRun]:
        """Yield the saved runs with the same algorithm name, transitions, task, hyperparameters and seed.

        Their code, their length and the version of their environment may differ. An option that a saved run
        predates matches only at its default.

        Args:
            path_prefix: As for `list_runs`.
            identity: The identity fields of the planned run's metadata.
            config: The planned run's config.
            unused_fields: Options that have no effect in `config`, and so may differ.
        """
        settings, config_class = identity["settings"], type(config)
        equivalent_settings = [settings]
        if config.precision == "auto" and config.horizon > MAX_BFLOAT16_HORIZON:
            equivalent_settings.append(settings | {"precision": "float32"})  # what auto means on any hardware
        for known_fields, runs_by_key in self._get_buckets(path_prefix, frozenset(unused_fields)).items():
            new_fields = (get_config_fields(config_class).keys() & settings.keys()) - known_fields
            required_defaults = new_fields.difference(unused_fields)
            if all(settings[name] == getattr(config_class, name, None) for name in required_defaults):
                for variant in equivalent_settings:
                    key = _make_lookup_key({**identity, "settings": variant}, {*new_fields, *unused_fields})
                    yield from runs_by_key.get(key, [])

    def _get_buckets(self, path_prefix: Path, ignored_fields: frozenset[str]) -> _Buckets:
        if (path_prefix, ignored_fields) not in self._buckets:
            buckets: _Buckets = defaultdict(lambda: defaultdict(list))
            for run in self.list_runs(path_prefix):
                key = _make_lookup_key(run.metadata, ignored_fields)
                buckets[frozenset(run.metadata["config"])][key].append(run)
            self._buckets[path_prefix, ignored_fields] = buckets
        return self._buckets[path_prefix, ignored_fields]


def _make_lookup_key(metadata: Mapping[str, Any], ignored_fields: Collection[str]) -> RunKey:
    """Return the part of a run's key that every format records, and that must match exactly."""
    settings = {name: value for name, value in metadata["settings"].items() if name not in ignored_fields}
    task = (metadata["simulator"] or {}) | {"physics": None}  # other physics are another version of the task
    key = RunKey.from_metadata({**metadata, "settings": settings, "simulator": task})
    return key.omit(
        "algorithm_hash",
        "variables_hash",
        "data_structure_hash",
        "simulator_hash",
        "simulator_packages",
        "steps",
    )


def find_pretrained_runs(path: str) -> list[SavedRun]:
    """Return the finished offline runs at or below `path`, which `--load_model` continues online."""
    runs = map(SavedRun.from_directory, find_run_directories([Path(path).expanduser()]))
    # Their online continuations are often saved in the same directory.
    offline_runs = [run for run in runs if "mode" not in run.metadata["settings"]]
    if not offline_runs:
        raise UserError(f"{path} holds only online runs. To extend one, give its command more --steps.")
    finished_runs = [run for run in offline_runs if run.metadata["status"] == "finished"]
    for run in offline_runs:
        status = run.metadata["status"]
        # A run that was stopped, and then finished at another length, leaves its first directory behind.
        is_superseded = status == "running" and any(
            run.key.find_differences(other.key) <= {"steps", *SIMULATOR_FIELDS} for other in finished_runs
        )
        if status != "finished" and not is_superseded:
            raise UserError(f"{run.location} is {status}. Continue only finished runs.")
    return finished_runs
