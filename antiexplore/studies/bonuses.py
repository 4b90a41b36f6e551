"""The bonuses that the discrimination, minimisation and gradient studies compare.

A bonus is the `bonus(state, action)` method of an agent. The agent is either pretrained for the study, or
loaded from finished runs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from antiexplore.agents.actor_critic import ActorCritic
from antiexplore.agents.base import Agent
from antiexplore.config.parsing import find_class_references, read_config, split_list
from antiexplore.config.presets import make_configs
from antiexplore.config.schema import RunConfig, get_config_fields
from antiexplore.data.dataset import Dataset
from antiexplore.nets.conditioning import SCHEMES
from antiexplore.nets.population import Runs
from antiexplore.runs.planner import plan_runs
from antiexplore.runs.registry import Algorithm
from antiexplore.runs.run import Run
from antiexplore.storage.discovery import filter_readable_runs, read_run_directories
from antiexplore.storage.run_directory import CheckpointState, SavedRun
from antiexplore.studies.base import Measurements, StudyOptions
from antiexplore.training.agent_loader import (
    copy_weights,
    list_bonus_parameters,
    load_run_dataset,
    resolve_algorithm,
    restore_config,
)
from antiexplore.training.learner import Learner, build_agent
from antiexplore.utils.errors import UserError, make_unknown_name_error
from antiexplore.utils.logging import logger

PREDICTOR = "concat_first"  # the baseline conditioning, so that any gain comes from the prior
STUDY_PREFIX = "study_"  # of the modules that a study adds to an agent
_REPORTED_OPTIONS = re.compile(r"prior|predictor|.*hidden_dim|.*pretrain_steps")


@dataclass(frozen=True)
class Bonus:
    """One configuration of an algorithm, with several seeds.

    Attributes:
        algorithm: The algorithm.
        configs: One config for each seed.
        settings: The hyperparameters, as run.json has them.
        dataset: The data to train or evaluate on.
        saved_runs: The finished run of each seed, or nothing if the agent is to be pretrained.
        label: The name in tables and figures.
    """

    algorithm: Algorithm
    configs: list[RunConfig]
    settings: dict[str, Any]
    dataset: Dataset
    saved_runs: Sequence[SavedRun] = ()
    label: str = ""

    def find_obstacle(self, allow_ensemble: bool) -> str | None:
        """Return why a study cannot use this agent, or None if it can."""
        data = self.dataset.transitions
        if data.discrete or data.image:
            return f"{self.dataset.name} has discrete actions or images"
        agent = build_agent(self.algorithm.agent_class, self.configs[:1], data, Runs([0]))
        parameters = list_bonus_parameters(agent)
        is_ensemble = isinstance(agent, ActorCritic) and agent.config.num_critics > 1 and not parameters
        is_usable = len(parameters) == 2 or (allow_ensemble and is_ensemble)
        return None if is_usable else f"{self.algorithm.name} has no method bonus(self, state, action)"

    def create_learner(
        self, agent_class: type[Agent] | None = None, states: Sequence[CheckpointState] = (), **overrides: Any
    ) -> Learner:
        """Create a learner whose agent has the trained bonus.

        Args:
            agent_class: A subclass of the algorithm's agent to use instead.
            states: The result of an earlier learner's `get_states`, which saves pretraining again.
            **overrides: Config values to replace, as far as the config has those options.
        """
        logger.info(f"Bonus {self.label}")
        known = {name: value for name, value in overrides.items() if hasattr(self.configs[0], name)}
        configs = [replace(config, compile="false", **known) for config in self.configs]
        states = states or [run.load_weights() for run in self.saved_runs]
        agent_class = agent_class or self.algorithm.agent_class
        learner = Learner(agent_class, configs, self.dataset.transitions, pretrain=not states)
        for index, state in enumerate(states):
            tensors = {name: x.chunk(len(states))[index] for name, x in learner.weights.tensors.items()}
            copy_weights(self.label, _select_agent_weights(state), _select_agent_weights(tensors))
        learner.weights.sync_bfloat16_weights()
        return learner

    def describe(self) -> Measurements:
        """Return the entry of a result file that says what this bonus is."""
        return {
            "algorithm": self.algorithm.name,
            "algorithm_hash": self.algorithm.code.algorithm_hash,
            "settings": self.settings,
            "seeds": [config.seed for config in self.configs],
            "runs": [run.name for run in self.saved_runs],
        }


def _select_agent_weights(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in state.items() if not name.startswith((STUDY_PREFIX, "adam.", "sum."))}


def plan_bonuses(
    options: StudyOptions, flags: Mapping[str, Any], allow_ensembles: bool = False
) -> list[Bonus]:
    """Return the labeled bonuses that `options` select.

    Args:
        options: The study's options.
        flags: The study's training options, which do not apply to finished runs. `pretrain_steps` stands
            for every option whose name ends in it.
        allow_ensembles: Whether to keep the finished runs that have several critics and no bonus.
    """
    bonuses = []
    for bonus in _load_bonuses(options) if options.runs else _plan_new_bonuses(options, flags):
        if not (obstacle := bonus.find_obstacle(allow_ensembles and bool(options.runs))):
            bonuses.append(bonus)
        elif options.runs:
            logger.warning(f"Left out {len(bonus.saved_runs)} runs: {obstacle}.")
        else:
            raise UserError(f"This study cannot run, because {obstacle}.")
    if not bonuses:
        raise UserError("None of these runs has a bonus that this study can use. Name other --runs.")
    labels = _make_labels(bonuses, shows_prior=not (options.algorithm or options.runs))
    if options.label:
        new_labels = split_list("label", options.label)
        if len(set(new_labels)) != len(new_labels) or len(new_labels) != len(labels):
            raise UserError(f"--label needs {len(labels)} different names, for: {', '.join(labels)}.")
        labels = new_labels
    return [replace(bonus, label=label) for bonus, label in zip(bonuses, labels, strict=True)]


def _plan_new_bonuses(options: StudyOptions, flags: Mapping[str, Any]) -> list[Bonus]:
    """Plan each algorithm's grid. A user's option applies to those algorithms that have it."""
    algorithms = list(map(Algorithm.load, split_list("algorithm", options.algorithm or "sac_rnd")))
    requested = read_config(options.config_path) if options.config_path else {}
    requested |= {name: value for name in ("prior", "predictor") if (value := getattr(options, name))}
    known_names = {name for algorithm in algorithms for name in get_config_fields(algorithm.config_class)}
    for name in requested.keys() - known_names:
        raise make_unknown_name_error("option of these algorithms", name, known_names)
    for name in requested.keys() & {"dataset", "seed", "steps", "mode"}:
        raise UserError(f"The study sets {name} itself. Remove it from {options.config_path}.")
    defaults = {} if options.algorithm else {"prior": list(SCHEMES), "predictor": PREDICTOR}
    groups: dict[object, list[Run]] = defaultdict(list)
    for algorithm in algorithms:
        values = defaults | dict(flags) | {"mode": "offline"} | requested
        fields = get_config_fields(algorithm.config_class)
        values |= {
            name: flags.get("pretrain_steps") for name in fields.keys() - values if "pretrain_steps" in name
        }
        for run in plan_runs(algorithm, None, {name: values[name] for name in values if name in fields}):
            groups[run.key.omit("seed")].append(run)
    return [
        Bonus(runs[0].algorithm, [run.config for run in runs], runs[0].identity["settings"], runs[0].dataset)
        for runs in groups.values()
    ]


def _load_bonuses(options: StudyOptions) -> list[Bonus]:
    """Group the finished offline runs by configuration. Only code that `options` name is executed."""
    if options.config_path:
        raise UserError("Finished runs keep their options, so --config_path does not apply. Omit it.")
    groups: dict[object, list[SavedRun]] = defaultdict(list)
    for run in _select_runs(options):
        groups[run.key.omit("seed")].append(run)
    named_algorithms = {
        Algorithm.load(name).name: name for name in filter(None, split_list("algorithm", options.algorithm))
    }
    bonuses: list[Bonus] = []
    for runs in groups.values():
        runs.sort(key=lambda run: run.metadata["seed"])
        first, settings = runs[0], runs[0].metadata["settings"]
        algorithm = resolve_algorithm(first, named_algorithms.get(first.metadata["algorithm"]))
        schemes = {
            name: reference
            for name, setting in find_class_references(algorithm.config_class, settings).items()
            for reference in split_list(name, getattr(options, name, ""))
            if reference == setting.partition("@")[0]
        }
        config = replace(restore_config(first, algorithm, schemes), device=options.device)
        config = replace(config, skip_statistical_tests=True) if options.skip_statistical_tests else config
        is_moved = options.dataset not in ("", first.metadata["dataset"])
        source = bonuses[0].dataset if bonuses else options.dataset if is_moved else None
        configs = [replace(config, seed=run.metadata["seed"]) for run in runs]
        settings = settings | {"steps": first.metadata["step"]}
        bonuses.append(Bonus(algorithm, configs, settings, load_run_dataset(first, config, source), runs))
    return sorted(bonuses, key=lambda bonus: (bonus.algorithm.name, repr(bonus.settings)))


def _select_runs(options: StudyOptions) -> list[SavedRun]:
    """Return the distinct finished offline runs with the requested seeds and dataset."""
    runs = filter_readable_runs(list(read_run_directories(options.runs)))
    seeds = [config.seed for config in make_configs(RunConfig, seed=options.seed)] if options.seed else None
    runs = [run for run in runs if seeds is None or run.metadata["seed"] in seeds]
    runs = [
        run for run in runs if options.dataset in (run.metadata["dataset"], run.metadata["config"]["dataset"])
    ] or runs
    finished = [
        run for run in runs if run.metadata["status"] == "finished" and "mode" not in run.metadata["settings"]
    ]
    if not finished:
        raise UserError("--runs holds no finished offline run with the requested seeds.")
    if len(finished) < len(runs):
        logger.warning(f"Left out {len(runs) - len(finished)} runs that are online, unfinished or diverged.")
    if len(names := {run.metadata["data_hash"]: run.metadata["dataset"] for run in finished}) > 1:
        raise UserError(
            f"The runs differ in their data ({', '.join(names.values())}). Select one with --dataset."
        )
    return list({run.key: run for run in finished}.values())


def _make_labels(bonuses: Sequence[Bonus], shows_prior: bool) -> list[str]:
    """Name each bonus by what tells it apart: its algorithm, its prior, and its other hyperparameters."""
    labels: list[str] = []
    counts: Counter[str] = Counter()
    for bonus in bonuses:
        peers = [other for other in bonuses if other.algorithm.name == bonus.algorithm.name]
        parts = [
            _format_value(value) if name == "prior" else f"{name}={_format_value(value)}"
            for name, value in bonus.settings.items()
            # A run that predates an option has its default.
            for default in [getattr(bonus.algorithm.config_class, name, None)]
            if (name == "prior" and shows_prior)
            or any(peer.settings.get(name, default) != value for peer in peers)
        ]
        label = " ".join(parts if parts and len(peers) == len(bonuses) else [bonus.algorithm.name, *parts])
        counts[label] += 1
        labels.append(f"{label} ({counts[label]})" if counts[label] > 1 else label)
    return labels


def _format_value(value: Any) -> str:
    """Format a hyperparameter. A user's scheme, `module:Class@hash`, is shown by its class name."""
    return f"{value:g}" if isinstance(value, float) else str(value).partition("@")[0].rpartition(":")[2]


def describe_bonuses(bonuses: Sequence[Bonus]) -> Measurements:
    """Return the part of a result file that identifies the data and each bonus."""
    dataset = bonuses[0].dataset
    entries = {bonus.label: bonus.describe() for bonus in bonuses}
    return {"dataset": dataset.name, "data_hash": dataset.digest, "bonuses": entries}


def get_bonus_entries(record: Measurements, labels: Sequence[str]) -> dict[str, Measurements]:
    """Return `Bonus.describe` by label. In format 1, each of `labels` is a prior of SAC-RND."""
    if "bonuses" in record:
        return dict(record["bonuses"])
    shared = {"algorithm": "sac_rnd", "seeds": record["seeds"], "runs": []}
    settings = {"predictor": PREDICTOR, "detach_prior": True} | record["settings"]
    return {label: shared | {"settings": settings | {"prior": label}} for label in labels}


def format_seed_count(entries: Mapping[str, Measurements]) -> str:
    """Return the number of seeds of each bonus, such as "4 seeds" or "3 to 5 seeds"."""
    fewest, most = (function(len(entry["seeds"]) for entry in entries.values()) for function in (min, max))
    return f"{fewest} to {most} seeds" if fewest < most else f"{most} seed{'s' * (most > 1)}"


def format_bonus_note(entries: Mapping[str, Measurements], *more_options: str) -> str:
    """State where each algorithm's bonuses come from, and the main hyperparameters that they share."""
    sentences = []
    for algorithm in dict.fromkeys(entry["algorithm"] for entry in entries.values()):
        first, *others = (entry for entry in entries.values() if entry["algorithm"] == algorithm)
        shared = [
            f"{name}={_format_value(value)}"
            for name, value in first["settings"].items()
            if name in more_options or (value and _REPORTED_OPTIONS.fullmatch(name))
            if all(entry["settings"].get(name) == value for entry in others)
        ]
        source = "loaded from finished runs" if first["runs"] else "pretrained on the dataset"
        sentences.append(f"{algorithm} is {source}{', with ' * bool(shared)}{', '.join(shared)}.")
    return " ".join(sentences)
