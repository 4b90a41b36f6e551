"""Expands options into runs with their datasets."""

import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from antiexplore.agents.actor_critic import ActorCritic
from antiexplore.agents.auto_beta import check_auto_beta
from antiexplore.agents.n_step import check_consecutive_rows
from antiexplore.agents.q_learning import QLearning
from antiexplore.config.parsing import ConfigOverrides, find_class_references, parse_overrides, read_config
from antiexplore.config.presets import (
    expand_grid,
    get_mode_overrides,
    get_preset_overrides,
    make_config,
    merge_overrides,
    parse_known_overrides,
)
from antiexplore.config.schema import AUTO, WRAPPER_FIELDS, RunConfig, get_config_fields
from antiexplore.data.actions import CONTINUOUS_ACTIONS_HINT, get_finite_action_bounds
from antiexplore.data.dataset import Dataset, Transitions
from antiexplore.data.loading import load_dataset
from antiexplore.data.sources.raw_dataset import RawDataset
from antiexplore.data.sources.registry import resolve_env_factory
from antiexplore.envs.factory import EnvFactory
from antiexplore.envs.registration import NAMESPACE, is_antmaze
from antiexplore.envs.wrappers import add_online_wrappers
from antiexplore.runs.code_hash import SchemeCode
from antiexplore.runs.registry import Algorithm, list_algorithms
from antiexplore.runs.run import Run
from antiexplore.runs.run_index import RunIndex, find_pretrained_runs
from antiexplore.storage.run_directory import SavedRun
from antiexplore.utils.errors import UserError
from antiexplore.utils.logging import logger

# The options besides `dataset` that affect how it is loaded.
LOADING_OPTIONS = ("env", "simulator", "skip_statistical_tests")

# For online runs that name neither a dataset nor an environment, by action type.
DEFAULT_ENVS = {"continuous": "MountainCarContinuous-v0", "discrete": "CartPole-v1"}


def plan_runs(algorithm: Algorithm, config_path: str | Path | None, flags: Mapping[str, Any]) -> list[Run]:
    """Expand a grid of options into its distinct runs, and load their datasets.

    Args:
        algorithm: The algorithm. Runs of the shipped sac_rnd with `beta="auto"` get sac_rnd_auto instead.
        config_path: A YAML file of options, which take precedence over the dataset's preset.
        flags: Options that take precedence over the file. A list is an axis of the grid, and `dataset` may
            be in-memory data.

    Returns:
        The runs, finished or not. Nothing is written.
    """
    config_class = algorithm.config_class
    in_memory_data = None if is_dataset_reference(flags.get("dataset")) else flags["dataset"]
    user_layers = [
        parse_overrides(config_class, read_config(Path(config_path)) if config_path else {}),
        parse_overrides(config_class, flags if in_memory_data is None else {**flags, "dataset": "arrays"}),
    ]
    requested = merge_overrides(config_class, user_layers)
    expand_grid(requested)  # rejects a grid that is too large before any data is loaded
    modes = requested.get("mode", [config_class.mode])
    _reject_options_of_other_mode(config_class, requested, modes)

    datasets, index, runs = DatasetResolver(in_memory_data), RunIndex(), []
    for mode in modes:
        for parent, fixed in _resolve_pretrained_runs(mode, requested):
            inherited_layers = _get_inherited_layers(algorithm, parent, requested | fixed)
            layers = [*user_layers, fixed]
            for data_options in _expand_data_options(algorithm, mode, [*inherited_layers, *layers]):
                if mode == "online" and config_class.needs_dataset and not data_options["dataset"]:
                    raise UserError(
                        f"{algorithm.name} needs offline data to train online. "
                        "Pass --load_model to fine-tune an offline run, or --dataset."
                    )
                dataset = datasets.load(mode, **data_options)
                _check_action_type(algorithm, dataset, mode)
                if mode == "offline":
                    _check_rewards(algorithm, dataset)
                data_layer = {name: [value] for name, value in data_options.items()}
                for config in _expand_configs(
                    algorithm, mode, dataset, inherited_layers, [*layers, data_layer]
                ):
                    resolved = algorithm.auto_variant if config.is_self_tuned else algorithm
                    if resolved is not algorithm:
                        # Only the given options carry over, because sac_rnd_auto has its own defaults.
                        names = merge_overrides(config_class, [*layers, data_layer])
                        given = {name: [getattr(config, name)] for name in names}
                        inherited = _get_inherited_layers(resolved, parent, requested | fixed)
                        [config] = _expand_configs(resolved, mode, dataset, inherited, [given])
                    check_auto_beta(config, resolved.name, dataset.has_offline_data)
                    check_consecutive_rows(config, resolved.get_n_step(config), dataset)
                    runs.append(Run(resolved, datasets.resolve(config), config, parent, index))
                    if parent:
                        warn_about_changed_schemes(parent, runs[-1].schemes)
    _warn_about_unused_options(requested, runs)
    return list({run.directory: run for run in runs}.values())


def _resolve_pretrained_runs(
    mode: str, requested: ConfigOverrides
) -> Iterator[tuple[SavedRun | None, ConfigOverrides]]:
    """Yield each offline run to continue, or None, with overrides that take precedence over the user's."""
    for path in requested.get("load_model", [""]) if mode == "online" else [""]:
        if not path:
            yield None, {"mode": [mode], "load_model": [""]}
            continue
        parents = find_pretrained_runs(path)
        has_several = len(parents) > 1  # --seed then selects among them, instead of replacing their seeds
        if has_several and (seeds := requested.get("seed")):
            parents = [parent for parent in parents if parent.metadata["seed"] in seeds]
            if not parents:
                raise UserError(f"No run in {path} has one of the seeds {seeds}.")
        for parent in parents:
            fixed: ConfigOverrides = {"mode": [mode], "load_model": [parent.location]}
            if has_several:
                fixed["seed"] = [parent.metadata["seed"]]
            for sign in requested.get("bonus_sign", [None]):  # the fine-tuning defaults depend on it
                yield parent, fixed if sign is None else fixed | {"bonus_sign": [sign]}


def _get_inherited_layers(
    algorithm: Algorithm, parent: SavedRun | None, requested: ConfigOverrides
) -> list[ConfigOverrides]:
    """Return the options of `parent`, and then the defaults for fine-tuning it. Both yield to `requested`."""
    if parent is None:
        return []
    config_class, presets = algorithm.config_class, algorithm.agent_class.presets
    inherited = parse_known_overrides(config_class, get_saved_options(config_class, parent, requested))
    if parent.metadata["settings"].get("beta") == AUTO:
        return [inherited, get_preset_overrides(config_class, presets, "continued", "untuned")]
    if (inherited | requested).get("bonus_sign") == [-1]:
        return [inherited, get_preset_overrides(config_class, presets, "continued_penalty", "untuned")]
    return [inherited]


def get_saved_options(config_class: type[RunConfig], run: SavedRun, named: Container[str]) -> dict[str, Any]:
    """Return a saved run's hyperparameters, seed and data options, without any name of a module.

    The metadata may come from someone else, so only the caller may name a module to import.

    Args:
        config_class: The config that the options are for.
        run: The saved run.
        named: The options that the caller has set.

    Raises:
        UserError: If the run has a conditioning scheme of the user's in an option that is not in `named`.
    """
    config = run.metadata["config"]
    options = run.metadata["settings"] | {name: config[name] for name in ("dataset", "simulator", "seed")}
    options["env"] = config["env"].rpartition(":")[2]
    # This option is not a hyperparameter, but the dataset may not load without it.
    options["skip_statistical_tests"] = config.get("skip_statistical_tests", False)
    for name, setting in find_class_references(config_class, options).items():
        if name not in named:
            raise UserError(
                f"{run.location} has the {name} {setting.partition('@')[0]!r:.200}, and reading a run never "
                f"imports a module.\nIf you trust that module, pass the same value as the option {name}."
            )
        del options[name]
    return options


def warn_about_changed_schemes(run: SavedRun, schemes: Mapping[str, SchemeCode]) -> None:
    """Warn about each of `schemes` whose code is not the one that trained the weights of `run`."""
    for name, code in schemes.items():
        reference, _, code_hash = code.setting.partition("@")
        if not str(run.metadata["settings"].get(name)).endswith(f"@{code_hash}"):
            logger.warning(f"The code of {reference} differs from the {name} that trained {run.location}.")


def _expand_data_options(
    algorithm: Algorithm, mode: str, layers: Sequence[ConfigOverrides]
) -> Iterator[dict[str, Any]]:
    """Yield each combination of the options that select the dataset and the environment."""
    config_class = algorithm.config_class
    overrides = merge_overrides(config_class, [get_mode_overrides(config_class, mode), *layers])
    for options in expand_grid(
        {name: overrides.get(name, [getattr(config_class, name)]) for name in ("dataset", *LOADING_OPTIONS)}
    ):
        if (
            not (options["dataset"] or options["env"])
            and "continuous" not in algorithm.agent_class.action_kinds
        ):
            options["env"] = DEFAULT_ENVS["discrete"]
        yield options


def _expand_configs(
    algorithm: Algorithm,
    mode: str,
    dataset: Dataset,
    inherited_layers: Sequence[ConfigOverrides],
    user_layers: Sequence[ConfigOverrides],
) -> Iterator[RunConfig]:
    """Yield the config of each grid point. An option without an effect keeps its default value."""
    config_class = algorithm.config_class
    for units in merge_overrides(config_class, [*inherited_layers, *user_layers]).get("units", [None]):
        default_layers = [algorithm.get_default_overrides(mode, dataset, units), *inherited_layers]
        [default_values] = expand_grid(merge_overrides(config_class, default_layers))
        default_config = make_config(config_class, default_values)
        grid = merge_overrides(config_class, [*default_layers, *user_layers])
        for values in expand_grid(grid | {"units": [units]} if units else grid):
            config = make_config(config_class, values)
            unused_fields = algorithm.find_unused_fields(config)
            yield replace(config, **{name: getattr(default_config, name) for name in unused_fields})


def _reject_options_of_other_mode(
    config_class: type[RunConfig], requested: ConfigOverrides, modes: Sequence[str]
) -> None:
    """Raise `UserError` for a requested option of `RunConfig` that applies in none of `modes`."""
    for name, values in requested.items():
        is_used = any(get_config_fields(config_class)[name].is_used_in_mode(mode) for mode in modes)
        if not is_used and name in get_config_fields(RunConfig) and values != [getattr(config_class, name)]:
            if config_class.is_on_policy:
                raise UserError(
                    f"{name} does nothing in an on-policy algorithm, which has no replay. Leave it out."
                )
            raise UserError(f"{name} does nothing {modes[0]}. Leave it out, or change --mode.")


def _warn_about_unused_options(requested: ConfigOverrides, runs: Sequence[Run]) -> None:
    """Warn about each requested option whose values were discarded in every run."""
    for name in runs[0].unused_fields:
        is_discarded = name in requested and requested[name] != [getattr(runs[0].config, name)]
        if is_discarded and all(name in run.unused_fields for run in runs):
            condition = runs[0].algorithm.find_unused_fields(runs[0].config)[name]
            logger.warning(f"--{name} has no effect without {condition}.")


def _check_action_type(algorithm: Algorithm, dataset: Dataset, mode: str) -> None:
    """Raise `UserError`, naming suitable algorithms, if this one does not support the dataset's actions."""
    action_type = "discrete" if dataset.transitions.discrete else "continuous"
    if action_type in algorithm.agent_class.action_kinds:
        return
    alternatives = [
        other.name
        for other in sorted(map(Algorithm.load, list_algorithms()), key=lambda x: x.config_class.is_on_policy)
        if action_type in other.agent_class.action_kinds
        and mode in other.modes
        and (dataset.has_offline_data or not other.config_class.needs_dataset)
    ]
    lines = [
        f"{dataset.name} has {action_type} actions, which {algorithm.name} cannot learn. "
        f"Use {', '.join(alternatives)}."
    ]
    if dataset.simulator is None:  # the action type was inferred from the values
        is_discrete = action_type == "discrete"
        lines.append(
            CONTINUOUS_ACTIONS_HINT if is_discrete else "If they are discrete, save them as integers."
        )
    raise UserError("\n".join(lines))


def _check_rewards(algorithm: Algorithm, dataset: Dataset) -> None:
    """Raise `UserError` if the algorithm learns from rewards and all of them are zero."""
    is_value_based = issubclass(algorithm.agent_class, ActorCritic | QLearning)
    if dataset.transitions.rewards.any() or not (
        is_value_based or algorithm.code.has_attribute_access("reward")
    ):
        return
    message = f"Every reward in {dataset.name} is 0, so {algorithm.name} has nothing to improve on."
    if not (dataset.simulator and is_antmaze(dataset.simulator.name)):
        raise UserError(f"{message}\nCheck the reward column, or use behavior cloning (bc).")
    logger.warning(message)  # in a small sample of AntMaze, no episode may reach the goal


# Datasets


def is_dataset_reference(value: Any) -> bool:
    """Whether a `dataset` option holds names or paths, as on the command line, rather than in-memory data."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or isinstance(item, str | os.PathLike | int | float) for item in items)


class DatasetResolver:
    """Gives runs with the same data options the same `Dataset` object, so that they can form a population.

    Args:
        in_memory_data: A `Dataset`, or anything else that `load_dataset` accepts. If given, it is used
            whatever the `dataset` option names.
    """

    def __init__(self, in_memory_data: Any = None) -> None:
        self._in_memory_data = in_memory_data
        self._cache: dict[tuple[Any, ...], Dataset] = {}

    def load(
        self, mode: str, dataset: str, env: str, simulator: str, skip_statistical_tests: bool = False
    ) -> Dataset:
        """Return the dataset without online wrappers, since the preset that may set those depends on it."""
        if mode == "offline" and not dataset:
            raise UserError("An offline run needs a dataset. Name one with --dataset.")
        key = dataset, env, simulator, skip_statistical_tests
        if key not in self._cache:
            self._cache[key] = self._load_uncached(*key)
        if mode == "online" and self._cache[key].simulator is None:
            raise UserError(f"{dataset} names no environment to explore. Name one with --env.")
        if mode == "online":
            self._cache[key].check_online_support()
        return self._cache[key]

    def _load_uncached(self, dataset: str, env: str, simulator: str, skip_statistical_tests: bool) -> Dataset:
        if not dataset:
            return _make_empty_dataset(require_env_factory(env or DEFAULT_ENVS["continuous"], simulator))
        if not isinstance(self._in_memory_data, Dataset):
            source = dataset if self._in_memory_data is None else self._in_memory_data
            return load_dataset(source, env, simulator, skip_statistical_tests=skip_statistical_tests)
        if env or simulator != RunConfig.simulator:
            raise UserError("A loaded dataset already has its environment. Pass env to load_dataset instead.")
        return self._in_memory_data

    def resolve(self, config: RunConfig) -> Dataset:
        """Return the dataset of a run, with the online wrappers that `config` requests."""
        unwrapped = self.load(
            config.mode, config.dataset, config.env, config.simulator, config.skip_statistical_tests
        )
        wrappers = {name: getattr(config, name) for name in WRAPPER_FIELDS}
        active_wrappers = [name for name, value in wrappers.items() if value != getattr(RunConfig, name)]
        if not (config.online and active_wrappers):
            return unwrapped
        if config.dataset:
            raise UserError(
                f"With {active_wrappers[0]}, the environment would differ from the dataset's. Leave it out."
            )
        key = id(unwrapped), *wrappers.values()
        if key not in self._cache:
            self._cache[key] = _apply_env_wrappers(unwrapped, **wrappers)
        return self._cache[key]


def require_env_factory(env: str, simulator: str = "faithful") -> EnvFactory:
    """Return the factory for a Gymnasium id or a D4RL name, or raise `UserError` if `env` names none."""
    if env_factory := resolve_env_factory(RawDataset("", "", {}), env, simulator):
        return env_factory
    raise UserError("An online run needs an environment. Name one with --env.")


def _make_empty_dataset(env_factory: EnvFactory) -> Dataset:
    """Return a dataset with no offline data, which describes an environment's spaces to online training."""
    with env_factory.make() as env:
        (action_low, action_high), layout = get_finite_action_bounds(env), env.layout
    image, choices = env.image, env.choices
    states = np.zeros((0, image.frames if image else layout.size), np.float32)
    transitions = Transitions(
        states=states,
        actions=np.zeros((0, len(action_low if choices is None else choices)), np.float32),
        rewards=np.zeros(0, np.float32),
        next_states=states,
        terminals=np.zeros(0, bool),
        discrete=choices is not None,
        image=image,
        frames=np.zeros((0, image.frame_size), np.uint8) if image else None,
    )
    return Dataset(
        name=env_factory.name.removeprefix(f"{NAMESPACE}/"),
        transitions=transitions,
        episode_returns=np.zeros(0),
        action_low=action_low,
        action_high=action_high,
        simulator=env_factory,
        preset=env_factory.name,
        layout=None if layout.is_flat else layout,
        choices=choices,
    )


def _apply_env_wrappers(dataset: Dataset, action_repeat: int, sticky_actions: float, tv: str) -> Dataset:
    """Return the empty dataset of the wrapped environment, with the wrappers listed in its name."""
    assert dataset.simulator
    labels = {
        f"repeat {action_repeat}": action_repeat > 1,
        f"sticky {sticky_actions:g}": sticky_actions > 0,
        f"{tv} TV": tv != "none",
    }
    name = ", ".join([dataset.name, *(label for label, is_active in labels.items() if is_active)])
    env_factory = add_online_wrappers(dataset.simulator, action_repeat, sticky_actions, tv)
    return replace(_make_empty_dataset(env_factory), name=name)
