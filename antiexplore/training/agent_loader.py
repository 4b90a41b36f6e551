"""Rebuilds the agent of a saved run, to inspect its networks, its Q-function and its bonus."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from antiexplore.agents.actor_critic import ActorCritic
from antiexplore.agents.base import Agent
from antiexplore.agents.q_learning import QLearning
from antiexplore.config.parsing import find_class_references, parse_overrides
from antiexplore.config.presets import make_config, parse_known_overrides
from antiexplore.config.schema import RunConfig, get_config_fields
from antiexplore.data.dataset import Dataset, Transitions
from antiexplore.engine.buffers import NoiseCounter
from antiexplore.engine.objective import Batch
from antiexplore.nets.population import Runs
from antiexplore.policy import Observation, Policy
from antiexplore.policy.graph import ACTION
from antiexplore.runs.planner import (
    DatasetResolver,
    get_saved_options,
    is_dataset_reference,
    warn_about_changed_schemes,
)
from antiexplore.runs.registry import Algorithm, list_algorithms
from antiexplore.storage.archive import ARCHIVE_SUFFIX
from antiexplore.storage.discovery import find_run_directories
from antiexplore.storage.metadata import dump_json
from antiexplore.storage.run_directory import SOURCE_DIRECTORY, CheckpointState, SavedRun
from antiexplore.training.learner import build_agent
from antiexplore.utils.errors import UserError
from antiexplore.utils.frame_store import Image
from antiexplore.utils.logging import logger

BATCH_ROWS, IMAGE_BATCH_ROWS = 1024, 128  # of one forward pass

BatchFunction = Callable[[Agent, Batch], Tensor]  # returns [runs, batch]


class LoadedAgent:
    """A trained agent, as `load_agent` returns it.

    Its methods take observations and actions in the dataset's raw units, as the policy takes and returns
    them. Their leading axes broadcast, so one observation can be paired with many actions.

    Attributes:
        networks: The algorithm's `Agent` on the CPU, as a population of one in the run's precision.
        policy: The saved `Policy`.
        config: The run's hyperparameters.
    """

    def __init__(self, agents: Sequence[Agent], policy: Policy, config: RunConfig, data: Transitions) -> None:
        # Without the dataset there are two agents, which were constructed from different placeholders.
        self.networks, self.policy, self.config = agents[0], policy, config
        self._agents, self._image = agents, data.image

    def compute_q(self, observations: Observation, actions: ArrayLike) -> np.ndarray:
        """Compute the Q-values whose means `metrics.csv` has as `q_data`. An ensemble gives its minimum.

        Args:
            observations: `[..., observation_dim]`, or anything else that `policy` accepts.
            actions: `[..., action_dim]`, or `[...]` for discrete actions.

        Returns:
            `[...]` float32, on the scale of the rewards that training used. See `reward_scale`.

        Raises:
            UserError: If the algorithm has no Q-function, or an input is invalid.
        """
        if not isinstance(self.networks, ActorCritic | QLearning):
            raise UserError(f"{type(self.networks).__name__} has no Q-function. Inspect `networks` instead.")
        return self._evaluate(_compute_q, observations, actions)

    def compute_bonus(
        self, observations: Observation, actions: ArrayLike, next_observations: Observation | None = None
    ) -> np.ndarray:
        """Compute the bonus whose mean `metrics.csv` has as `bonus_data`, without its weight β and its sign.

        Args:
            observations: `[..., observation_dim]`, or anything else that `policy` accepts.
            actions: `[..., action_dim]`, or `[...]` for discrete actions.
            next_observations: Required by a bonus of whole transitions, such as ICM's, and otherwise unused.

        Returns:
            `[...]` float32.

        Raises:
            UserError: If the algorithm has no bonus, or an input is invalid.
        """
        name, parameters = type(self.networks).__name__, list_bonus_parameters(self.networks)
        if not parameters:
            raise UserError(
                f"{name} has no bonus. An agent has one if it defines bonus(self, state, action)."
            )
        if parameters == ["batch"] and next_observations is None:
            raise UserError(f"The bonus of {name} depends on the next observation. Pass next_observations.")
        return self._evaluate(_compute_bonus, observations, actions, next_observations)

    def prepare_inputs(self, observations: Observation, actions: ArrayLike) -> tuple[Tensor, Tensor]:
        """Convert raw inputs to the `state` and `action` that the modules of `networks` take.

        Args:
            observations: As for `compute_q`.
            actions: As for `compute_q`.

        Returns:
            The prepared states `[1, rows, size]`, and the actions `[1, rows, action_dim]` in [-1, 1] or
            one-hot. The leading axes of the inputs are flattened to `rows`.
        """
        _, columns = self._encode_inputs(observations, actions, None)
        with torch.no_grad():
            batch = self._make_batch(self.networks, *columns)
        return batch.state, batch.action

    @property
    def reward_scale(self) -> float | None:
        """The factor from the dataset's rewards to those that training used, and so from returns to Q.

        It is None if rewards were also shifted or clipped, or if it is known only with the dataset.
        """
        rewards, factors = torch.tensor([[1.0, 2.0]]), []
        for agent in self._agents:
            scaled = agent.input_transform.reward(rewards)
            scaled = agent.scaled_reward(scaled) if isinstance(agent, ActorCritic) else scaled
            factors += (scaled / rewards)[0].tolist()
        is_linear = np.allclose(factors, factors[0], rtol=1e-5, atol=0)
        return factors[0] if is_linear and not getattr(self.config, "clip_rewards", False) else None

    @torch.no_grad()
    def _evaluate(
        self,
        function: BatchFunction,
        observations: Observation,
        actions: ArrayLike,
        next_observations: Observation | None = None,
    ) -> np.ndarray:
        shape, columns = self._encode_inputs(observations, actions, next_observations)
        values = np.empty((len(self._agents), math.prod(shape)), np.float32)
        row_count = IMAGE_BATCH_ROWS if self._image else BATCH_ROWS
        for start in range(0, values.shape[1], row_count):
            rows = slice(start, start + row_count)
            for agent, agent_values in zip(self._agents, values, strict=True):
                batch = self._make_batch(agent, *(column[rows] for column in columns))
                agent_values[rows] = function(agent, batch)[0].float().numpy()
        if not np.array_equal(values[0], values[-1], equal_nan=True):
            raise UserError(
                f"This result depends on a value that {type(self.networks).__name__} computes from the "
                "dataset and does not keep in a buffer.\nPass the dataset to load_agent."
            )
        return values[0].reshape(shape)

    def _encode_inputs(
        self, observations: Observation, actions: ArrayLike, next_observations: Observation | None
    ) -> tuple[tuple[int, ...], list[np.ndarray]]:
        """Return the common leading shape, and the states, actions and next states as `[rows, size]`."""
        states = self._encode_observations(observations)
        next_states = states if next_observations is None else self._encode_observations(next_observations)
        columns = [states, self._encode_actions(actions), next_states]
        try:
            shape = np.broadcast_shapes(*(column.shape[:-1] for column in columns))
        except ValueError:
            shapes = [list(column.shape[:-1]) for column in columns[: 2 + (next_observations is not None)]]
            raise UserError(
                f"The batch shapes {shapes} do not match. Give each observation one action."
            ) from None
        return shape, [np.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, x.shape[-1]) for x in columns]

    def _encode_observations(self, observations: Observation) -> np.ndarray:
        encoder, state_dim = self.policy.encoder, self.policy.graph.state_dim
        is_encoded = isinstance(observations, np.ndarray) and observations.shape[-1:] == (state_dim,)
        if encoder and encoder.column_count != state_dim and is_encoded:
            return np.asarray(observations, np.float32)
        if encoder and encoder.history_length:
            raise UserError(
                "This run has a history_length, so one observation does not determine its state.\n"
                f"Pass rows of {state_dim} values, as in the dataset's transitions.states."
            )
        return self.policy.encode_observation(observations)

    def _encode_actions(self, actions: ArrayLike) -> np.ndarray:
        """Return `[..., action_dim]` float32, as `Dataset.normalize_actions` does."""
        if self.policy.bounds is None:
            cells, choices, encoder = np.asarray(actions), _get_choices(self.policy), self.policy.encoder
            if encoder and (categories := encoder.action_categories):
                cells = np.array(categories.find_codes(cells.ravel()), float).reshape(cells.shape)
            one_hot = cells[..., None] == (categories.codes if encoder and categories else choices)
            if not one_hot.any(-1).all():
                known = categories.names if encoder and categories else choices.astype(int)
                raise UserError(f"Each action must be one of {', '.join(map(str, known)):.200}.")
            return one_hot.astype(np.float32)
        (low, high), values = self.policy.bounds, np.asarray(actions, np.float32)
        if values.shape[-1:] != low.shape or not np.isfinite(values).all():
            raise UserError(
                f"Actions must be finite, with the shape [..., {len(low)}]. Got {list(values.shape)}."
            )
        return ((2 * values - (high + low)) / np.where(high > low, high - low, 1)).astype(np.float32)

    def _make_batch(self, agent: Agent, *columns: np.ndarray) -> Batch:
        observation, action, next_observation = (torch.tensor(column)[None] for column in columns)
        prepare_state, zeros = agent.input_transform.state, action.new_zeros(action.shape[:2])
        return Batch(
            state=prepare_state(observation),
            action=action,
            reward=zeros,
            next_state=prepare_state(next_observation),
            terminal=zeros,
            noise=NoiseCounter(action, 1),
            pixels=(observation, next_observation) if self._image else None,
        )


def list_bonus_parameters(agent: Agent) -> list[str]:
    """Return the required parameters of `agent.bonus`: a state and an action, a state, a batch or none."""
    bonus = getattr(agent, "bonus", None)
    function = bonus.forward if isinstance(bonus, nn.Module) else bonus
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def _compute_q(agent: Any, batch: Batch) -> Tensor:
    if isinstance(agent, QLearning):
        return (agent.q(batch.state) * batch.action).sum(-1)
    return agent.critics(batch.state, batch.action).amin(1)


def _compute_bonus(agent: Any, batch: Batch) -> Tensor:
    match list_bonus_parameters(agent):
        case ["batch"]:
            return agent.bonus(batch)
        case [_]:
            bonus = agent.bonus(batch.state)  # [runs, batch], or one value for each discrete action
            return bonus if bonus.dim() == 2 else (bonus * batch.action).sum(-1)
    return agent.bonus(batch.state, batch.action)


def load_agent(
    run: str | Path, algorithm: str | Path | type[Agent] | None = None, dataset: Any = None, **schemes: Any
) -> LoadedAgent:
    """Load the agent of a run at its last checkpoint.

    It executes only a shipped algorithm, or the code that the arguments name. It warns if that code differs
    from the code that trained the run.

    Args:
        run: A run directory.
        algorithm: For a run of your own algorithm: its file, or its `Agent` subclass.
        dataset: The run's dataset, as for `train`, if it is no longer where the run found it. The agent's
            constructor receives it. If the dataset is unavailable, placeholders stand in for it, and a
            result that depends on them raises an error.
        **schemes: For a run with your own conditioning scheme: `prior` or `predictor`, as for `train`.

    Returns:
        The agent, with `networks`, `policy`, `compute_q` and `compute_bonus`.

    Raises:
        UserError: If `run` is not one run with a checkpoint, its code is not named, or the checkpoint does
            not fit that code.
    """
    path = Path(run).expanduser()
    if any(part.suffix == ARCHIVE_SUFFIX and part.is_file() for part in (path, *path.parents)):
        raise UserError(f"{path} is packed, and an archive has no weights. Pass the run's directory.")
    if len(directories := find_run_directories([path])) > 1:
        raise UserError(f"{path} holds {len(directories)} runs. Pass one, such as {directories[0].path}.")
    saved = SavedRun.from_directory(directories[0])
    loaded = resolve_algorithm(saved, algorithm)
    config = restore_config(saved, loaded, schemes)
    if (status := saved.metadata["status"]) != "finished":
        if not (steps := saved.directory.list_checkpoint_steps()):
            raise UserError(f"{saved.location} is {status}, and has no checkpoint.")
        logger.warning(f"{saved.location} is {status}. Loading its checkpoint at step {steps[-1]:,}.")
        saved = replace(saved, metadata=saved.metadata | {"step": steps[-1]})
    weights, policy = saved.load_weights(), Policy.load(saved.location)
    try:
        datasets = [load_run_dataset(saved, config, dataset).transitions]
    except (UserError, OSError) as error:
        if dataset is not None:
            raise
        datasets = _make_placeholders(saved, policy)
        if datasets[0].has_offline_data:
            cause = str(error).splitlines()[0]
            logger.warning(f"Loading {saved.location} with placeholders instead of its dataset. {cause}")
    agents = []
    for data in datasets:
        runs = Runs([config.seed], precision=getattr(torch, config.precision))
        agents.append(build_agent(loaded.agent_class, [config], data, runs))
        copy_weights(saved.location, weights, agents[-1].state_dict())
    return LoadedAgent(agents, policy, config, datasets[0])


def resolve_algorithm(run: SavedRun, named: str | Path | type[Agent] | None) -> Algorithm:
    """Return the `named` algorithm, or else the shipped one of `run`. Warn if its code is not the run's."""
    metadata, algorithm = run.metadata, None
    if named is not None:
        algorithm = Algorithm(named) if isinstance(named, type) else Algorithm.load(str(named))
        if metadata["settings"].get("beta") == "auto":
            algorithm = algorithm.auto_variant
    elif metadata["algorithm"] in list_algorithms():
        algorithm = Algorithm.load(metadata["algorithm"])
    if algorithm and algorithm.code.has_trained(
        metadata, get_config_fields(algorithm.config_class).keys() - metadata["config"].keys()
    ):
        return algorithm
    sources = Path(run.location, SOURCE_DIRECTORY)
    hint = f" The run's code is in {sources}." if sources.is_dir() else ""
    version = metadata.get("algorithm_version")
    if algorithm is None or not (named or version):
        raise UserError(
            f"{run.location} was trained by {metadata['algorithm']!r:.100}, which is not shipped code, and "
            f"reading a run never executes it.\nIf you trust it, pass its file as the option algorithm.{hint}"
        )
    versions = f" (version {version}, now {algorithm.code.version})" if version and not named else ""
    logger.warning(
        f"The code of {algorithm.name} or of the library differs from the code that trained {run.location}"
        f"{versions}, so its values may differ from the logged ones.{hint}"
    )
    return algorithm


def restore_config(run: SavedRun, algorithm: Algorithm, schemes: Mapping[str, Any]) -> RunConfig:
    """Return the config of `run` in its precision, after importing the conditioning `schemes` by option."""
    config_class, metadata = algorithm.config_class, run.metadata
    options = metadata["config"] | get_saved_options(config_class, run, schemes)
    options |= {"precision": metadata["precision"], "load_model": "", "device": "cpu"}
    own_schemes = find_class_references(config_class, metadata["settings"])
    for name in schemes.keys() - own_schemes.keys():
        raise UserError(
            f"{run.location} has no conditioning scheme of your own as {name}. Omit that argument."
        )
    # A shorthand is None if its targets differ. A default may have a type that has no text form.
    changed_options = {
        name: ["none" if options[name] is None else options[name]]
        for name, field in get_config_fields(config_class).items()
        if name in options.keys() - own_schemes.keys()
        and not (field.shorthand_targets and options[name] is None)
        and dump_json(options[name]) != dump_json(getattr(config_class, name, None))
    }
    overrides = parse_known_overrides(config_class, changed_options)
    if find_class_references(config_class, overrides) or metadata["precision"] not in ("float32", "bfloat16"):
        raise UserError(f"The config in the run.json of {run.location} contradicts the rest. Restore it.")
    overrides |= parse_overrides(config_class, {name: [scheme] for name, scheme in schemes.items()})
    overrides.setdefault("units", [config_class.units])  # with auto, `make_config` has another default
    config = make_config(config_class, {name: values[0] for name, values in overrides.items()})
    warn_about_changed_schemes(run, algorithm.load_schemes(config))
    return replace(config, precision=metadata["precision"])


def load_run_dataset(run: SavedRun, config: RunConfig, source: Any = None) -> Dataset:
    """Load the dataset of `run` from `source`, or else from where the run found it, and check its hash."""
    if isinstance(source, Dataset):
        dataset = source
    elif is_dataset_reference(source):
        dataset = DatasetResolver().resolve(replace(config, dataset=str(source or config.dataset)))
    else:
        dataset = DatasetResolver(source).resolve(config)
    if dataset.digest != run.metadata["data_hash"]:
        raise UserError(f"{dataset.name} is not the data that {run.location} was trained on.")
    return dataset


@torch.no_grad()
def copy_weights(source: str, weights: CheckpointState, tensors: Mapping[str, Tensor]) -> None:
    """Copy the checkpoint `weights` of the run `source` into `tensors`, if their names and shapes match."""
    shapes = {name: torch.atleast_1d(tensor).shape for name, tensor in tensors.items()}
    saved_shapes = {name: array.shape for name, array in weights.items()}
    if names := [name for name in shapes | saved_shapes if shapes.get(name) != saved_shapes.get(name)]:
        raise UserError(
            f"The checkpoint of {source} does not fit this agent: they differ in {names[0]}.\n"
            "Pass the algorithm file, the schemes and the dataset that trained it."
        )
    for name, tensor in tensors.items():
        tensor.copy_(torch.from_numpy(weights[name]).view(tensor.shape))


def _get_choices(policy: Policy) -> np.ndarray:
    """Return the discrete action of each score, from the lookup that ends the policy's graph."""
    graph = policy.graph
    return graph.constants[graph.nodes[graph.outputs[ACTION]].inputs[0]][0]


def _make_placeholders(run: SavedRun, policy: Policy) -> list[Transitions]:
    """Return two random datasets of the run's shapes that share no statistic, or one without rows."""
    rng, entry = np.random.default_rng(0), run.metadata.get("image")
    image = Image(**entry | {"shape": tuple(entry["shape"])}) if entry else None
    is_discrete = policy.bounds is None
    action_dim = len(_get_choices(policy)) if is_discrete else policy.sizes[1]

    def make_transitions(row_count: int, mean: float) -> Transitions:
        states: np.ndarray = rng.normal(mean, abs(mean), (2, row_count, policy.graph.state_dim))
        actions, frames = rng.uniform(-1, 1, (row_count, action_dim)) / mean, None
        if image:
            frames = rng.integers(image.brightest + 1, size=(row_count, image.frame_size), dtype=np.uint8)
            states = rng.integers(max(1, row_count), size=(2, row_count, image.frames))
        return Transitions(
            states=states[0].astype(np.float32),
            actions=(np.eye(action_dim)[actions.argmax(1)] if is_discrete else actions).astype(np.float32),
            rewards=rng.normal(mean, size=row_count).astype(np.float32),
            next_states=states[1].astype(np.float32),
            terminals=rng.random(row_count) < mean / 10,
            discrete=is_discrete,
            image=image,
            frames=frames,
        )

    if not run.metadata["config"]["dataset"]:  # an online run from scratch
        return [make_transitions(0, 1)]
    return [make_transitions(64, -1), make_transitions(96, 3)]
