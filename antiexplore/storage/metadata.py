"""A run's metadata (run.json): its schema, and the `RunKey` that decides whether two runs are the same."""

import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from antiexplore.storage.migrations import migrate_metadata
from antiexplore.utils.errors import UserError

RunMetadata = dict[str, Any]

RUN_FORMAT = 3  # of run.json, and of the files beside it that state no format themselves
EVALUATION_KEYS = ("return", "return_std", "score", "success")
UNKNOWN = "<unknown>"  # in a `RunKey`, a field that the run's format did not record

_MEASURES = (*EVALUATION_KEYS, "first_reward", "coverage", "tv_share", "dataset_return", "dataset_score")

_Count = Annotated[int, Field(ge=0, le=2**53)]  # a larger one would be rounded in a column of floats
_Measure = int | float | None


class _Schema(BaseModel):
    """Validates types without coercion. Keys that a schema does not list are allowed."""

    model_config = ConfigDict(strict=True)


class _ConfigSchema(_Schema):
    steps: _Count
    eval_episodes: _Count
    seed: _Count
    dataset: str
    env: str
    simulator: str


class _WrapperSchema(_Schema, extra="forbid"):
    name: str
    kwargs: dict[str, Any] | None


class _SimulatorSchema(_Schema):
    name: str
    fidelity: str
    step_limit: _Count
    reference: list[float] | None  # the returns that score 0 and 100
    kwargs: dict[str, Any]
    wrappers: list[_WrapperSchema]
    physics: str | None = None

    @field_validator("reference")
    @classmethod
    def check_reference(cls, returns: list[float] | None) -> list[float] | None:
        if returns is not None and (len(returns) != 2 or returns[0] == returns[1]):
            raise ValueError("expected two different returns")
        return returns


class _ImageSchema(_Schema, extra="forbid"):
    shape: Annotated[list[_Count], Field(min_length=2, max_length=4)]
    brightest: Annotated[int, Field(ge=1, le=255)]
    is_frame_stack: bool


class _ParentSchema(_Schema):
    settings: dict[str, Any]


class _MetadataSchema(_Schema):
    status: Literal["running", "finished", "diverged"]
    step: _Count
    cause: str | None = None
    seconds: float
    population: Annotated[_Count, Field(ge=1)]
    precision: str
    versions: dict[str, str] | None = None

    algorithm: Annotated[str, Field(min_length=1)]
    class_label: str | None = None
    algorithm_hash: str
    algorithm_version: _Count | None = None
    numerics_version: _Count = 1
    variables_hash: str | None = None
    dataset: str
    data_hash: str
    data_structure_hash: str | None = None
    image: _ImageSchema | None = None
    simulator: _SimulatorSchema | None
    simulator_hash: str | None = None
    simulator_packages: dict[str, str] = Field(default_factory=dict)
    parent: _ParentSchema | None = None
    seed: _Count

    settings: dict[str, Any]
    config: _ConfigSchema
    preset: str | None = None
    changed: list[str]
    unused: list[str] = Field(default_factory=list)

    episodes: _Count | None = None
    evaluation_seed: _Count | None = None
    mean_return: _Measure = Field(None, alias="return")
    return_std: _Measure = None
    score: _Measure = None
    success: _Measure = None
    first_reward: _Measure = None
    coverage: _Measure = None
    tv_share: _Measure = None
    dataset_return: _Measure = None
    dataset_score: _Measure = None


class UnreadableRunError(UserError):
    """One run's files cannot be read. A command over many runs can report it and continue with the rest."""


def parse_metadata(text: bytes, location: object) -> RunMetadata:
    """Parse the content of a run.json, and pass it through `validate_metadata`."""
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError):
        metadata = None
    return validate_metadata(metadata, location)


def validate_metadata(metadata: Any, location: object) -> RunMetadata:
    """Check a run's metadata against the schema, and migrate it from earlier formats.

    Args:
        metadata: The parsed JSON, from a run directory, an archive or an evaluation file.
        location: Where it came from, for error messages.

    Returns:
        The metadata. Evaluation results that are absent, and measures that are not finite, are None.

    Raises:
        UnreadableRunError: If it is invalid, or has a later format than `RUN_FORMAT`.
    """
    if not isinstance(metadata, dict) or "format" not in metadata:
        raise UnreadableRunError(f"{location} is not a run's metadata. Restore it, or move it away.")
    if metadata["format"] not in range(1, RUN_FORMAT + 1):
        raise UnreadableRunError(
            f"{location} has format {metadata['format']!r:.20}, but the newest supported one is "
            f"{RUN_FORMAT}. Upgrade antiexplore."
        )
    try:
        _MetadataSchema.model_validate(metadata)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise UnreadableRunError(
            f"{location} is damaged ({key:.60}: {first_error['msg']}). Restore it, or move it away."
        ) from None
    nonfinite = [name for name in _MEASURES if name in metadata and not _is_finite(metadata[name])]
    absent = [name for name in (*EVALUATION_KEYS, "preset") if name not in metadata]
    return migrate_metadata(metadata | dict.fromkeys(nonfinite + absent))


def _is_finite(number: float | None) -> bool:
    # Unlike math.isfinite, the comparison also accepts an integer that overflows a float.
    return number is not None and abs(number) <= sys.float_info.max


def get_episode_count(metadata: RunMetadata) -> int | None:
    """Return the number of episodes in the evaluation that gave the run's `return`."""
    episode_count: int | None = metadata.get("episodes") or metadata["config"].get("eval_episodes")
    return episode_count


def get_final_episode_count(metadata: RunMetadata | None) -> int | None:
    """Return `get_episode_count` for a finished run that has a simulator, and otherwise None."""
    if metadata and metadata["status"] == "finished" and metadata["simulator"]:
        return get_episode_count(metadata)
    return None


def dump_json(value: Any, indent: int | None = None) -> str:
    """Serialize `value` as standard JSON, with null for NaN and the infinities."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


@dataclass(frozen=True)
class RunKey:
    """A run's identity: everything that determines its result. Nested values are held as canonical JSON.

    Attributes:
        algorithm: The algorithm's name.
        algorithm_hash: Covers the user's source, the versions of shipped files and `NUMERICS_VERSION`.
        variables_hash: Covers the variables that the user's agent class captures. None if it is shipped.
        data_hash: Covers the transitions and the action bounds.
        data_structure_hash: Covers episode boundaries, column names and the observation layout.
        simulator: The environment's id, time limit, wrappers and physics.
        simulator_hash: Covers the environment's registered arguments and the user's code for it.
        simulator_packages: The versions of the third-party packages that implement the environment.
        settings: The hyperparameters.
        parent: The identity of the offline run that this run continues online.
        seed: The seed.
        steps: The length of training.
    """

    algorithm: str | None
    algorithm_hash: str | None
    variables_hash: str | None
    data_hash: str | None
    data_structure_hash: str | None
    simulator: str | None
    simulator_hash: str | None
    simulator_packages: str | None
    settings: str | None
    parent: str | None
    seed: int | None
    steps: int | None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Return the key of a run. Fields that `metadata` lacks are `UNKNOWN` or None."""
        packages = metadata.get("simulator_packages")
        return cls(
            algorithm=metadata.get("algorithm"),
            algorithm_hash=metadata.get("algorithm_hash"),
            variables_hash=metadata.get("variables_hash", UNKNOWN),
            data_hash=metadata.get("data_hash"),
            data_structure_hash=metadata.get("data_structure_hash", UNKNOWN),
            simulator=_canonicalize_json(metadata.get("simulator")),
            simulator_hash=metadata.get("simulator_hash", UNKNOWN),
            simulator_packages=UNKNOWN if packages is None else _canonicalize_json(packages or None),
            settings=_canonicalize_json(metadata.get("settings")),
            parent=_canonicalize_json(metadata.get("parent")),
            seed=metadata.get("seed"),
            steps=metadata.get("config", {}).get("steps"),
        )

    def omit(self, *names: str) -> Self:
        """Return this key with the named fields set to None, to group runs that differ only in them."""
        return replace(self, **dict.fromkeys(names))

    def find_differences(self, other: "RunKey") -> set[str]:
        """Return the names of the fields that differ. A field that is `UNKNOWN` in either key does not."""
        pairs = {
            field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)
        }
        return {name for name, pair in pairs.items() if pair[0] != pair[1] and UNKNOWN not in pair}

    @property
    def digest(self) -> str:
        """The SHA-256 of all fields."""
        return _hash_values(*astuple(self))

    @property
    def code_id(self) -> str | None:
        """A hash of all fields that describe the algorithm's code."""
        return _refine_hash(self.algorithm_hash, self.variables_hash)

    @property
    def data_id(self) -> str | None:
        """A hash of all fields that describe the dataset."""
        return _refine_hash(self.data_hash, self.data_structure_hash)

    @property
    def simulator_id(self) -> str | None:
        """A hash of all fields that describe the environment, or None if there is no environment."""
        simulator_hash = _refine_hash(self.simulator and _hash_values(self.simulator), self.simulator_hash)
        return _refine_hash(simulator_hash, self.simulator_packages)


def _canonicalize_json(value: Any) -> str | None:
    """Serialize `value` so that key order, and the difference between 1 and 1.0, do not matter."""
    if value is None:
        return None
    normalized = json.loads(json.dumps(value), parse_int=float, parse_constant=lambda _: None)
    return json.dumps(normalized, sort_keys=True)


def _hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _refine_hash(base_hash: str | None, detail: str | None) -> str | None:
    """Combine `base_hash` with `detail`, or return it unchanged if there is no detail."""
    return base_hash if base_hash is None or detail in (None, UNKNOWN) else _hash_values(base_hash, detail)
