"""Assignment of a table's columns to roles such as observations and actions, by description or by name."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from antiexplore.data.sources.raw_dataset import (
    ACTION_BOUND_KEYS,
    ACTION_MASK,
    ACTION_TYPE_KEY,
    ENDING,
    ENV_INDEX,
    EPISODE_INDEX,
    KEY_ALIASES,
    METADATA_KEYS,
    NEXT_STATE,
    TIME_KEY,
    get_natural_sort_key,
    guess_key_role,
    normalize_key,
)
from antiexplore.data.sources.tabular_expression import RewardExpression
from antiexplore.policy.state_encoder import MAX_HISTORY_LENGTH, is_number, normalize_category
from antiexplore.utils.errors import UserError, make_unknown_name_error

VECTOR_ROLES = ("observations", "next_observations", "actions")
REQUIRED_ROLES = ("observations", "actions", "rewards")
LABEL_ROLES = ("episodes", "environments")
FLAG_ROLES = ("terminals", "timeouts", "dones")
PREPROCESSING_KEYS = ("history_length", "categorical", "missing_values", "missing_markers")
COST_KEY = "cost"
MAX_MISSING_MARKERS = 100

# The documented description key of each role. A description may also use any alias of the role.
_DESCRIPTION_KEYS = {role: role for role in VECTOR_ROLES} | {
    "rewards": "reward",
    "episodes": "episode",
    "steps": "step",
    "terminals": "terminated",
    "timeouts": "truncated",
    "dones": "done",
    "environments": "env",
    TIME_KEY: "time",
}
_ROLES_BY_ALIAS = {alias: role for role, aliases in KEY_ALIASES.items() for alias in (role, *aliases)}
_ROLES_BY_ALIAS |= dict.fromkeys(["time", "timestamp", "time_stamp", "datetime", "date_time"], TIME_KEY)
_ROLES_BY_ALIAS |= {"next_reward": "rewards", "next_done": "dones"}  # LeRobot
# RL libraries use these names for flags, but in a table they are as likely to be ordinary measurements.
_DESCRIPTION_ONLY_ALIASES = ("discount", "discounts", "masks", "valids")

_OBSERVATION_STEMS = (r"obs(?:ervations?)?", r"states?")
_SUFFIX = r"(?:_|(?=\d)|$)(.*)"
_POLICY_OUTPUT = re.compile(r"_(logp|log_?probs?|probs?|logits|dist_inputs|log_std|masks?)(_\d+)?$")
_NAMED_PROBABILITY = re.compile(r"act(ions?)?_(?!log_)[a-z]\w*_probs?")  # `action_dropout_prob`
_SINGLE_WORD = re.compile(r"(is_)?[a-z]+(_(id|index|no|number|flag))?")  # `run_id`, but not `run_hours`
_AMBIGUOUS_ACTION = re.compile(
    r"_(low|high|next|prev|previous|dist|probability)(_\d+)?$|_(logp|probs?|logits)_"
)


@dataclass(frozen=True)
class Preprocessing:
    """The entries of a description that compute values from the columns.

    Attributes:
        history_length: The number of past steps in a state.
        categorical_names: The categorical columns, as the table spells them.
        reward: The expression that replaces a reward column, if any.
        missing_markers: The cells that stand for a missing value, or None if missing values are an error.
    """

    history_length: int
    categorical_names: tuple[str, ...]
    reward: RewardExpression | None
    missing_markers: tuple[str, ...] | None

    @property
    def reward_names(self) -> tuple[str, ...]:
        """The columns that the reward expression uses."""
        return self.reward.column_names if self.reward else ()

    def to_entries(self) -> dict[str, Any]:
        """Return the entries of a description that requests this preprocessing."""
        entries = {
            "reward": self.reward and self.reward.label,
            "history_length": self.history_length,
            "categorical": list(self.categorical_names),
            "missing_values": self.missing_markers is not None and "gap",
            "missing_markers": list(self.missing_markers or ()),
        }
        return {key: value for key, value in entries.items() if value}


@dataclass(frozen=True)
class ColumnSchema:
    """The role of each used column of a table.

    Attributes:
        columns: The column names of each role, as the table spells them.
        metadata: The description's `action_low`, `action_high` and `action_type`, where it has them.
        described_roles: The roles that the description lists. The others were matched by name.
        unused_names: The table's other columns.
        preprocessing: What the description computes from the columns.
    """

    columns: dict[str, tuple[str, ...]]
    metadata: dict[str, Any]
    described_roles: frozenset[str]
    unused_names: tuple[str, ...]
    preprocessing: Preprocessing

    @property
    def is_fully_described(self) -> bool:
        """Whether the description lists every required role, so that no column is matched by name."""
        return self.described_roles.issuperset(REQUIRED_ROLES)

    def get_names(self, *roles: str) -> list[str]:
        """Return the columns of `roles`, in that order."""
        return [name for role in roles for name in self.columns.get(role, ())]

    def find_unused(self, suggested_role: str) -> list[str]:
        """Return the unused columns for which `guess_key_role` gives `suggested_role`."""
        return [name for name in self.unused_names if guess_key_role(name) == suggested_role]


def resolve_schema(
    names: Sequence[str],
    description: Mapping[str, Any],
    origin: str,
    table_path: str | None,
    is_binary: Callable[[str], bool],
) -> ColumnSchema:
    """Assign columns to roles.

    A description that lists the observations, the actions and the reward is complete, and no other column
    is used. Otherwise, the roles that it does not list are matched by name.

    Args:
        names: The table's column names.
        description: The entries of a description, without `table` and `format`. May be empty.
        origin: The table's name in error messages.
        table_path: The `table` entry for a suggested description, or None for a table in memory.
        is_binary: Returns whether a column holds only 0 and 1, as `action_mask_left` does if it is a mask.
    """
    preprocessing, description = _parse_preprocessing(description, names, origin)
    described, metadata = _parse_description(description, names, origin)
    columns = described
    if not described.keys() >= set(REQUIRED_ROLES):
        listed_names = {name for role_names in described.values() for name in role_names}
        columns = _match_names(
            [name for name in names if name not in listed_names], described, origin, is_binary
        )
        columns |= described
    use_counts = Counter(name for role_names in columns.values() for name in role_names)
    for name, name_count in Counter(names).items():
        if (use_counts[name] or name in preprocessing.reward_names) and name_count > 1:
            raise UserError(f"{origin} has {name_count} columns named {name!r}. Keep one, or rename them.")
        if use_counts[name] > 1:
            raise UserError(f"{origin}: the description lists the column {name!r} twice. List it once.")
    schema = ColumnSchema(
        {role: role_names for role, role_names in columns.items() if role_names},
        metadata,
        frozenset(described),
        tuple(
            name
            for name in names
            if name and name not in use_counts and name not in preprocessing.reward_names
        ),
        preprocessing,
    )
    decimal_count = sum(bool(re.match(r"-?\d*\.\d", name)) for name in names)
    if not schema.columns and (len(names) == 1 or decimal_count > 1):
        raise UserError(
            f"{origin} has no header that names each column: its first row is {_format_names(names):.150}.\n"
            "Add one, and use a comma, a semicolon, a tab or a vertical bar as the separator."
        )
    present_roles = [*schema.columns, *["rewards"] * bool(preprocessing.reward)]
    if missing := [_DESCRIPTION_KEYS[role] for role in REQUIRED_ROLES if role not in present_roles]:
        raise UserError(
            f"{origin} has no column that is named or described as {' or '.join(missing)}. "
            + _suggest_description(schema, table_path)
        )
    if ambiguity := _find_ambiguity(schema):
        raise UserError(f"{origin}: {ambiguity}. {_suggest_description(schema, table_path)}")
    _check_categorical_columns(schema, origin)
    return schema


def _check_categorical_columns(schema: ColumnSchema, origin: str) -> None:
    for name in schema.preprocessing.categorical_names:
        if name not in schema.get_names(*VECTOR_ROLES) and name not in schema.preprocessing.reward_names:
            raise UserError(
                f"{origin}: {name!r} is categorical, but is no observation or action. List it as one."
            )
        if name not in (actions := schema.columns["actions"]):
            continue
        if len(actions) > 1:
            raise UserError(
                f"{origin}: the categorical action {name!r} must be the only action, but there are "
                f"{len(actions)}.\nCombine categorical actions in one column. They cannot be mixed with "
                "continuous ones."
            )
        if (
            schema.metadata.keys() & set(ACTION_BOUND_KEYS)
            or schema.metadata.get(ACTION_TYPE_KEY) == "continuous"
        ):
            raise UserError(
                f"{origin}: the categorical action {name!r} is discrete. Remove action_type and the bounds."
            )


def _find_ambiguity(schema: ColumnSchema) -> str | None:
    """Return a statement about a column that has two readings and that no description settles."""
    for name in () if "actions" in schema.described_roles else schema.columns["actions"]:
        if _AMBIGUOUS_ACTION.search(normalize_key(name)):
            return f"{name!r} may be an action, or only information about one"
    if schema.described_roles or schema.get_names("episodes", "steps"):
        return None
    next_names = schema.find_unused(NEXT_STATE)
    if "next_observations" not in schema.columns and len(next_names) == len(schema.columns["observations"]):
        return f"{next_names[0]!r} may be part of the next state, and no column numbers the rows"
    markers = _find_likely_markers(schema, EPISODE_INDEX) + _find_likely_markers(schema, ENDING)
    if markers and not schema.get_names(*FLAG_ROLES, "episode_terminals"):
        return f"{markers[0]!r} may mark episodes, and no recognized column does"
    return None


def _find_likely_markers(schema: ColumnSchema, suggested_role: str) -> list[str]:
    """Return the unused columns whose whole name suggests `suggested_role`."""
    return [
        name for name in schema.find_unused(suggested_role) if _SINGLE_WORD.fullmatch(normalize_key(name))
    ]


def _suggest_description(schema: ColumnSchema, table_path: str | None) -> str:
    """Return an instruction, and on a second line a description to edit: YAML, or Python if no path."""
    columns = {role: schema.get_names(role) for role in (*REQUIRED_ROLES, *schema.columns)}
    candidates = [name for name in schema.unused_names if guess_key_role(name) != ACTION_MASK]
    for role, matches in {
        "episodes": _find_likely_markers(schema, EPISODE_INDEX),
        "dones": _find_likely_markers(schema, ENDING),
        TIME_KEY: [name for name in candidates if normalize_key(name) == "date"],
    }.items():
        if matches and role not in columns:
            columns[role] = matches[:1]
            candidates.remove(matches[0])
    if not columns["observations"]:
        # If some columns have a next value, the others are left for the user to assign.
        columns["observations"] = list(_pair_next_columns(candidates, candidates)) or candidates
    next_names = _pair_next_columns(columns["observations"], candidates)
    if len(next_names) == len(columns["observations"]):
        columns.setdefault("next_observations", list(next_names.values()))
    entries = {
        _DESCRIPTION_KEYS.get(role, role): names[0] if len(names) == 1 and role not in VECTOR_ROLES else names
        for role, names in columns.items()
        if names or role in REQUIRED_ROLES
    } | schema.metadata
    entries |= schema.preprocessing.to_entries()
    listed_names = {name for names in columns.values() for name in names}
    other_names = [name for name in schema.unused_names if name not in listed_names]
    others = f" (the other columns are {_format_names(other_names)})" if other_names else ""
    if table_path is None:
        return f"Correct this description{others}, and pass it to load_dataset:\ncolumns={entries}"
    line = yaml.safe_dump(
        {"table": table_path} | entries,
        default_flow_style=True,
        sort_keys=False,
        width=math.inf,
        allow_unicode=True,
    )
    return (
        f"Correct this description{others}, save it as a .yaml file beside the table, and use that file as "
        f"the dataset:\n{line.strip()}"
    )


def format_schema_warnings(schema: ColumnSchema) -> Iterator[str]:
    """Yield a warning for each group of columns whose names suggest another role than the one they have."""
    observations = schema.columns["observations"]
    if next_names := list(_pair_next_columns(observations, observations).values()):
        yield (
            f"the observations include what looks like the next state ({_format_names(next_names)}), which a "
            "policy cannot know when it acts. If so, list those columns as next_observations."
        )
    if masks := schema.find_unused(ACTION_MASK):
        yield (
            f"action masks are not supported, so the policy may choose actions that {_format_names(masks)} "
            "would forbid."
        )
    if "actions" not in schema.described_roles and (
        outputs := [name for name in schema.unused_names if _NAMED_PROBABILITY.fullmatch(normalize_key(name))]
    ):
        yield (
            f"ignored {_format_names(outputs)} as a policy's output. If it is an action, list the actions "
            "in a description."
        )
    unused_by_key: dict[str, list[str]] = {}
    for name in schema.unused_names:
        if key := _suggest_description_key(name, schema):
            unused_by_key.setdefault(key, []).append(name)
    for key, names in unused_by_key.items():
        yield f"ignored {_format_names(names)}. If that is the table's `{key}`, list it so in a description."


def _suggest_description_key(name: str, schema: ColumnSchema) -> str | None:
    """Return the description key that an unused column's name suggests, unless that role is filled."""
    role, suggested_role = _match_role(name), guess_key_role(name)
    key = normalize_key(name)
    if role is None and not schema.is_fully_described:
        if key in _DESCRIPTION_ONLY_ALIASES:
            return None if schema.get_names(*FLAG_ROLES) else key
        if suggested_role == ENDING:
            role = "timeouts" if re.search("trunc|time", key) else "dones"
        else:
            role = {
                NEXT_STATE: "next_observations",
                EPISODE_INDEX: "episodes",
                ENV_INDEX: "environments",
            }.get(suggested_role or "")
    elif role is None and _pair_next_columns(schema.columns["observations"], [name]):
        role = "next_observations"
    is_filled = role in schema.columns or role in schema.described_roles
    is_filled |= role == TIME_KEY and "steps" in schema.columns
    is_filled |= role == "dones" and {"terminals", "timeouts"} <= schema.columns.keys()
    return None if role is None or is_filled else _DESCRIPTION_KEYS.get(role, key)


def _parse_preprocessing(
    description: Mapping[str, Any], names: Sequence[str], origin: str
) -> tuple[Preprocessing, dict[str, Any]]:
    """Return a description's preprocessing, and its other entries. A computed reward lists no column."""
    entries: dict[str, list[str]] = {}
    others, reward = {}, None
    reward_keys = [
        x
        for x in description
        if normalize_key(x) == COST_KEY or _ROLES_BY_ALIAS.get(normalize_key(x)) == "rewards"
    ]
    if len(reward_keys) > 1:
        raise UserError(
            f"{origin}: the description has both {reward_keys[0]} and {reward_keys[1]}. Combine them in one "
            "expression, such as `reward: profit - energy`."
        )
    for spelling, value in description.items():
        key, values = normalize_key(spelling), [str(item).strip() for item in _to_list(value)]
        if key in PREPROCESSING_KEYS:
            entries[key] = values
        elif spelling in reward_keys and len(values) == 1:
            reward = _parse_reward(str(_to_list(value)[0]), key == COST_KEY, names, origin)
            others["reward"] = [] if reward else value
        elif key == COST_KEY:
            raise UserError(
                f"{origin}: {spelling} must be one column, or an expression such as `gas + power`."
            )
        else:
            others[spelling] = value
    length = normalize_category(", ".join(entries.get("history_length") or ["0"]))
    if length not in map(str, range(MAX_HISTORY_LENGTH + 1)):
        raise UserError(
            f"{origin}: history_length is {length[:40]!r}. It must be a number of past steps from 0 to "
            f"{MAX_HISTORY_LENGTH}."
        )
    categorical_names = tuple(_find_column(name, names, origin) for name in entries.get("categorical", ()))
    return Preprocessing(int(length), categorical_names, reward, _parse_markers(entries, origin)), others


def _parse_reward(text: str, is_cost: bool, names: Sequence[str], origin: str) -> RewardExpression | None:
    """Return the expression that `text` is, or None if it is only the name of the reward's column."""
    if not is_cost and (text in names or text.isidentifier()):
        return None
    find_column = partial(_find_column, names=names, origin=origin)
    try:
        return RewardExpression.parse(text, is_cost, names, find_column, origin)
    except UserError:
        # A name's punctuation may differ from the table's, but a sign is not punctuation.
        is_name = not re.match(r"\s*[-−–]", text) and normalize_key(text) in map(normalize_key, names)
        if not is_name:
            raise
    return RewardExpression.parse(f"`{text}`", is_cost, names, find_column, origin) if is_cost else None


def _parse_markers(entries: Mapping[str, list[str]], origin: str) -> tuple[str, ...] | None:
    """Return the markers of missing values, or None if missing values are an error."""
    markers = entries.get("missing_markers", [])
    mode = ", ".join(entries.get("missing_values") or ["gap" if markers else "error"])
    if mode.lower() != "gap" and (markers or mode.lower() != "error"):
        raise UserError(
            f"{origin}: missing_values is {mode[:40]!r}. Make it `gap`, and list any cells that stand for a "
            "missing value as `missing_markers`."
        )
    numbers = [abs(float(marker)) for marker in markers if is_number(marker)]
    if (
        len(markers) > MAX_MISSING_MARKERS
        or {"0", "1"} & set(map(normalize_category, markers))
        or max(numbers, default=0) > 3.4028235e38
    ):
        raise UserError(
            f"{origin}: missing_markers may list up to {MAX_MISSING_MARKERS} texts or float32 numbers, but "
            "not 0 or 1, which are valid in most columns. Empty those cells instead."
        )
    return tuple(markers) if mode.lower() == "gap" else None


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _parse_description(
    description: Mapping[str, Any], names: Sequence[str], origin: str
) -> tuple[dict[str, tuple[str, ...]], dict[str, Any]]:
    """Split a description into the columns of each role and the dataset's metadata."""
    columns: dict[str, tuple[str, ...]] = {}
    metadata: dict[str, Any] = {}
    for spelling, value in description.items():
        key = normalize_key(spelling)
        values = _to_list(value)
        if key == ACTION_TYPE_KEY:
            metadata[key] = str(value).strip().lower()
            if metadata[key] not in ("discrete", "continuous"):
                raise UserError(f"{origin}: {spelling} is {value!r}. It must be discrete or continuous.")
        elif key in ACTION_BOUND_KEYS:
            try:
                metadata[key] = [float(bound) for bound in values]
            except (TypeError, ValueError):
                raise UserError(
                    f"{origin}: {spelling} must be a number, or a list with one per action."
                ) from None
        elif (role := _ROLES_BY_ALIAS.get(key)) is None:
            known_keys = [*_DESCRIPTION_KEYS.values(), *METADATA_KEYS, *PREPROCESSING_KEYS, COST_KEY, "table"]
            raise make_unknown_name_error("description key", str(spelling), known_keys)
        elif role in columns:
            raise UserError(f"{origin}: the description has two entries for {spelling}. Keep one.")
        elif len(values) > 1 and role not in (*VECTOR_ROLES, "episodes"):
            raise UserError(f"{origin}: the description lists {len(values)} columns as {spelling}. List one.")
        else:
            columns[role] = tuple(_find_column(str(name), names, origin) for name in values)
    return columns, metadata


def _find_column(requested: str, names: Sequence[str], origin: str) -> str:
    """Return the table's spelling of a described column. Letter case and punctuation may differ."""
    if requested in names:
        return requested
    if len(matches := [name for name in names if normalize_key(name) == normalize_key(requested)]) == 1:
        return matches[0]
    closest = difflib.get_close_matches(requested, names, n=1)
    hint = f"Did you mean {closest[0]!r}?" if closest else f"Its columns are {_format_names(names)}."
    raise UserError(f"{origin} has no column {requested!r}. {hint}")


def _match_role(name: str) -> str | None:
    """Return the single-column role that has this name."""
    key = normalize_key(name)
    role = TIME_KEY if name == "t" else _ROLES_BY_ALIAS.get(key)  # "T" is often a temperature
    return None if role in VECTOR_ROLES or key in _DESCRIPTION_ONLY_ALIASES else role


def _match_names(
    names: Sequence[str], described: Mapping[str, Any], origin: str, is_binary: Callable[[str], bool]
) -> dict[str, tuple[str, ...]]:
    """Assign columns by their names to the roles that are not in `described`."""
    columns: dict[str, tuple[str, ...]] = {}
    for name in names:
        if (role := _match_role(name)) and role not in described:
            if role in columns and role in ("rewards", "episodes", *FLAG_ROLES):
                raise UserError(f"{origin} has both {columns[role][0]!r} and {name!r}. Rename or remove one.")
            columns.setdefault(role, (name,))
    candidates = [name for name in names if not _POLICY_OUTPUT.search(normalize_key(name))]
    columns["actions"] = tuple(
        name
        for name in _match_suffixes(rf"actions?_?(.*)|acts?{_SUFFIX}", candidates)
        if not (guess_key_role(name) == ACTION_MASK and is_binary(name))
    )
    for stem in () if "observations" in described else _OBSERVATION_STEMS:
        next_suffixes = _match_suffixes(
            rf"(?:next_?|new_){stem}{_SUFFIX}|{stem}_(?:next|tp1){_SUFFIX}|{stem}_?(.*)_(?:next|tp1)", names
        )
        if not (
            suffixes := _match_suffixes(stem + _SUFFIX, [name for name in names if name not in next_suffixes])
        ):
            continue
        columns["observations"] = tuple(suffixes)
        if next_suffixes and "next_observations" not in described:
            next_names = {suffix: name for name, suffix in next_suffixes.items()}
            for name, suffix in (suffixes | next_suffixes).items():
                if suffix not in next_names or suffix not in suffixes.values():
                    raise UserError(
                        f"{origin}: {name!r} has no counterpart among the observations and the next "
                        "observations. Add that column, or write a description."
                    )
            columns["next_observations"] = tuple(next_names[suffix] for suffix in suffixes.values())
        break
    return columns


def _match_suffixes(pattern: str, names: Sequence[str]) -> dict[str, str]:
    """Map each matching name to its captured suffix, in the table's order unless all suffixes are numbers."""
    matches = [(name, match) for name in names if (match := re.fullmatch(pattern, normalize_key(name)))]
    suffixes = {name: "".join(filter(None, match.groups())) for name, match in matches}
    if all(suffix.isdigit() for suffix in suffixes.values()):
        return dict(sorted(suffixes.items(), key=lambda item: get_natural_sort_key(item[1])))
    return suffixes


def _pair_next_columns(names: Sequence[str], candidates: Sequence[str]) -> dict[str, str]:
    """Map each `x` in `names` to the `next_x`, `new_x`, `x_next` or `x_tp1` in `candidates`, if any."""
    next_names = {
        match[1] or match[2]: name
        for name in candidates
        if (match := re.fullmatch(r"(?:next|new)_(.+)|(.+)_(?:next|tp1)", normalize_key(name)))
    }
    if not next_names:
        return {}
    return {name: next_names[key] for name in names if (key := normalize_key(name)) in next_names}


def _format_names(names: Sequence[str], limit: int = 12) -> str:
    return ", ".join(map(repr, names[:limit])) + (
        f" and {len(names) - limit} more" if len(names) > limit else ""
    )
