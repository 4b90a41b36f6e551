"""Loads presets, merges them with the user's overrides, and expands the result into one config per run."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from antiexplore.config.parsing import ConfigOverrides, parse_overrides, parse_untyped_value, split_list
from antiexplore.config.schema import AUTO, MAX_RUNS, OnlineDefault, OrAuto, RunConfig, get_config_fields
from antiexplore.utils.errors import UserError


@cache
def read_presets(name: str, section: str = "datasets") -> dict[str, dict[str, Any]]:
    """Return one section of `algorithms/presets/<name>.yaml`.

    The section `datasets` is keyed by dataset, `tasks` by environment id, and `untuned` holds the defaults
    for data without a preset.
    """
    content = (files("antiexplore.algorithms") / "presets" / f"{name}.yaml").read_bytes()
    presets: dict[str, dict[str, Any]] = yaml.safe_load(content).get(section, {})
    return presets


def get_preset_values(presets: str | None, name: str | None, section: str = "datasets") -> dict[str, Any]:
    """Return the values for `name` in the preset file `presets`.

    A key may be a glob pattern such as `ALE/*`. If several keys match, later ones take precedence.
    """
    values: dict[str, Any] = {}
    if presets and name:
        for pattern, preset in read_presets(presets, section).items():
            if fnmatchcase(name, pattern):
                values |= preset
    return values


def get_preset_overrides(
    config_class: type[RunConfig], presets: str | None, name: str | None, section: str = "datasets"
) -> ConfigOverrides:
    """Return the preset for `name`, restricted to the options that `config_class` accepts."""
    return parse_known_overrides(config_class, get_preset_values(presets, name, section))


def parse_known_overrides(config_class: type[RunConfig], values: Mapping[str, Any]) -> ConfigOverrides:
    """Parse the values of a preset or a stored run, skipping those that do not apply to `config_class`.

    The class may be a user's edited copy that lacks an option, or whose option does not accept `auto`. An
    `OrAuto` option that defaults to `auto` is chosen by the algorithm, so it and its targets are skipped.
    """
    config_fields = get_config_fields(config_class)
    auto_names = {
        name
        for field in config_fields.values()
        if field.get_marker(OrAuto) and getattr(config_class, field.name) == AUTO
        for name in (field.name, *field.shorthand_targets)
    }

    def is_applicable(name: str) -> bool:
        if name not in config_fields or name in auto_names:
            return False
        field = config_fields[name]
        return values[name] != AUTO or field.type is str or field.get_marker(OrAuto) is not None

    return parse_overrides(config_class, {name: values[name] for name in filter(is_applicable, values)})


def get_mode_overrides(config_class: type[RunConfig], mode: str) -> ConfigOverrides:
    """Return overrides that select `mode` and, online, apply every `OnlineDefault`."""
    overrides: ConfigOverrides = {"mode": [mode]}
    for name, field in get_config_fields(config_class).items():
        if mode == "online" and (default := field.get_marker(OnlineDefault)):
            overrides[name] = [default.value]
    return overrides


def merge_overrides(config_class: type[RunConfig], layers: Sequence[ConfigOverrides]) -> ConfigOverrides:
    """Merge `layers`, later ones taking precedence. A shorthand also replaces its earlier targets."""
    merged: ConfigOverrides = {}
    for layer in layers:
        for name in layer:
            for target in get_config_fields(config_class)[name].shorthand_targets:
                merged.pop(target, None)
        merged |= layer
    return merged


def expand_grid(overrides: ConfigOverrides) -> Iterator[dict[str, Any]]:
    """Return an iterator over the Cartesian product of the values. The size is validated immediately."""
    if (run_count := math.prod(map(len, overrides.values()))) > MAX_RUNS:
        raise UserError(f"This grid has {run_count:,} runs. Split it into commands of at most {MAX_RUNS:,}.")
    return (dict(zip(overrides, values, strict=True)) for values in itertools.product(*overrides.values()))


def make_config(config_class: type[RunConfig], values: dict[str, Any]) -> RunConfig:
    """Build a config from one grid point.

    Each shorthand is copied to those of its targets that `values` does not set. It then holds their common
    value, or None if they differ. With `auto`, `units` defaults to `standard`.
    """
    values = dict(values)
    for name, field in get_config_fields(config_class).items():
        if not (targets := field.shorthand_targets):
            continue
        if getattr(config_class, name) == AUTO:
            values.setdefault(name, AUTO)
        for target in targets:
            values.setdefault(target, values.get(name, getattr(config_class, target)))
        if any(values[target] != AUTO for target in targets):  # one numeric target disables auto for all
            values |= {target: getattr(config_class, target) for target in targets if values[target] == AUTO}
        distinct_values = {values[target] for target in targets}
        values[name] = distinct_values.pop() if len(distinct_values) == 1 else None
    config = config_class(**values)
    return replace(config, units="standard") if config.is_self_tuned and "units" not in values else config


def make_configs(config_class: type[RunConfig], **flags: Any) -> list[RunConfig]:
    """Build the configs of a grid from `flags` and the class's defaults, without a file or a preset."""
    mode_overrides = get_mode_overrides(config_class, flags.get("mode", config_class.mode))
    overrides = mode_overrides | parse_overrides(config_class, flags)
    return [make_config(config_class, values) for values in expand_grid(overrides)]


def expand_sweep_flags(
    flags: Mapping[str, Any], configs: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Expand a sweep's grid without importing its algorithm, for matching it against stored runs.

    The types of the algorithm's own options are unknown here. A value stays a string if one of the stored
    `configs` has that string for the option.
    """
    return expand_grid({name: _parse_sweep_values(name, raw, configs) for name, raw in flags.items()})


def _parse_sweep_values(name: str, raw: Any, configs: Sequence[Mapping[str, Any]]) -> list[Any]:
    if name in get_config_fields(RunConfig):
        return parse_overrides(RunConfig, {name: raw})[name]
    strings = {config[name] for config in configs if isinstance(config.get(name), str)}
    return [text if text in strings else parse_untyped_value(text) for text in split_list(name, raw)]
