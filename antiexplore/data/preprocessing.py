"""Reads a raw dataset into `StepArrays`: checks its shapes, and interprets its flags and padding rows."""

import math
from dataclasses import replace

import numpy as np

from antiexplore.data.ordering import LABEL_ROLES, order_rows
from antiexplore.data.sources.nested_arrays import get_shape
from antiexplore.data.sources.raw_dataset import (
    FLAT_LAYOUT,
    MARKER_KEY_ALIASES,
    STEP_KEY_ALIASES,
    TIME_KEY,
    RawDataset,
    find_key,
)
from antiexplore.data.step_arrays import (
    Column,
    Rows,
    StepArrays,
    combine_flags,
    find_column,
    is_finite,
    mark_value_changes,
    read_optional_array,
    shift_left,
    shift_right,
    take_rows,
)
from antiexplore.envs.factory import FlatEnv
from antiexplore.policy.observation_spec import ObservationSpec
from antiexplore.utils.errors import UserError
from antiexplore.utils.memory import check_dataset_fits_memory

_FLAG_ROLES = ("terminals", "timeouts", "dones")
_EPISODE_SIZE_KEYS = ("episode_lengths", "traj_lengths", "episode_ends")  # one value per episode


def read_steps(raw: RawDataset, env: FlatEnv | None) -> StepArrays:
    """Return the rows of `raw` in episode order, with their episode boundaries."""
    columns = {role: column for role in STEP_KEY_ALIASES if (column := find_column(raw, role))}
    for role in ("observations", "actions", "rewards"):
        if role not in columns:
            raise _make_missing_key_error(raw, role)
    layout = _check_shapes(raw, columns, env)
    markers, marker_keys = _read_markers(raw, columns["rewards"].row_count)
    keys = {role: column.key for role, column in columns.items()} | marker_keys
    part_order = None if layout.is_flat else layout
    has_next = "next_observations" in columns
    rows = markers | {role: columns[role].read_flags() for role in _FLAG_ROLES if role in columns}
    rows["observations"] = columns["observations"].read_vectors(part_order, writable=not has_next)
    rows["actions"] = columns["actions"].read_vectors(writable=True)
    rows["rewards"] = columns["rewards"].read_vectors()[:, 0]
    if has_next:
        rows["next_observations"] = columns["next_observations"].read_vectors(part_order)
    rows = order_rows(_drop_unfilled_rows(rows, raw), raw, keys)
    steps = _mark_padding_rows(_resolve_flags(rows, layout, keys), rows, raw)
    if "episodes" in rows:
        _warn_about_split_labels(steps, rows, raw)
    if "masks" in keys and (key := keys.get("terminals") or keys.get("dones")):
        raw.add_repair(
            f"bootstrapping stops where 'masks' is 0, as in OGBench, and {key!r} only ends episodes."
        )
    elif "masks" in keys and (count := np.count_nonzero(steps.terminals)):
        raw.add_repair(
            f"the {count:,} rows in which {raw.format_key(keys['masks'])} is 0 count as terminals."
        )
    has_endings = keys.keys() & {"terminals", "dones", "masks"} or markers.keys() - {"masks"}
    if raw.layout == FLAT_LAYOUT and not has_endings:
        raise _make_missing_key_error(raw, "terminals")
    for role, column in columns.items():
        if role not in _FLAG_ROLES:
            column.check_finite(getattr(steps, role), steps.source_rows)
    return steps


def _warn_about_split_labels(steps: StepArrays, rows: Rows, raw: RawDataset) -> None:
    """Warn if a restarting clock or an episode marker ends an episode within one `episodes` label."""
    ends = np.flatnonzero(steps.endings[:-1])
    is_split = ~(steps.terminals[ends] | combine_flags(rows)[ends] | steps.is_final_observation[ends])
    for role in rows.keys() & LABEL_ROLES:
        is_split &= rows[role][ends] == rows[role][ends + 1]
    roles = [
        role for role in ("steps", TIME_KEY, "episode_starts", "episode_terminals") if role in steps.keys
    ]
    if roles and is_split.any():
        names = " or ".join(raw.format_key(steps.keys[role]) for role in roles)
        location = raw.format_row_location(steps.get_source_row(ends[is_split][0] + 1))
        raw.add_note(
            f"{names} starts a new episode {is_split.sum():,} times under the same episode label, first at "
            f"{location}. If those episodes continue, rename it."
        )


def _make_missing_key_error(raw: RawDataset, role: str) -> UserError:
    present = ", ".join(map(repr, [*raw.arrays, *raw.ignored_keys][:12])) or "none"
    return UserError(f"{raw.origin} has no {role!r}; its keys are {present}. Add or rename it.")


def _check_shapes(raw: RawDataset, columns: dict[str, Column], env: FlatEnv | None) -> ObservationSpec:
    """Check all shapes before any array is read, and return the observations' layout."""
    observations, actions, rewards = columns["observations"], columns["actions"], columns["rewards"]
    if not rewards.row_count:
        raise rewards.make_error("has no rows. Record some steps first.")
    rewards.check_scalar_rows()
    for column in columns.values():
        column.check_rows(rewards)
    layout = observations.layout
    if (next_observations := columns.get("next_observations")) and not _has_same_parts(
        next_observations, layout
    ):
        raise next_observations.make_error(
            f"has other columns than {observations.key!r}. Save both in the same way."
        )
    if actions.is_nested:
        raise actions.make_error("is a group of arrays. Concatenate them into one array.")
    if env is not None and (env.choices is None or actions.layout.size != len(env.choices)):  # or one-hot
        _check_width(actions, len(env.action_low), env)
    if env is not None and not raw.image:
        _check_width(observations, env.layout.size, env)
        is_one_vector = env.layout.is_flat and len(layout.parts) == 1  # the name of a single part is free
        if observations.is_nested and not is_one_vector and not _has_same_parts(observations, env.layout):
            raise observations.make_error(
                f"has the parts {layout.to_json()}, but {env.name} observes {env.layout.to_json()}. "
                "Check --env."
            )
        layout = env.layout
    check_dataset_fits_memory(raw.origin, rewards.row_count, layout.size, actions.layout.size)
    return layout


def _has_same_parts(column: Column, layout: ObservationSpec) -> bool:
    if column.is_nested or layout.parts[0][0]:
        return set(column.layout.parts) == set(layout.parts)
    return column.layout.size == layout.size


def _check_width(column: Column, expected: int, env: FlatEnv) -> None:
    if column.layout.size != expected:
        raise column.make_error(
            f"has {column.layout.size} values in a row, but {env.name} has {expected}. Check --env."
        )


def _read_markers(raw: RawDataset, row_count: int) -> tuple[Rows, dict[str, str]]:
    """Return the values and the keys of the episode markers, by role."""
    keys = {role: key for role in MARKER_KEY_ALIASES if (key := find_key(role, raw.arrays))}
    if TIME_KEY in raw.columns and TIME_KEY in raw.arrays:
        keys[TIME_KEY] = TIME_KEY
    markers = {}
    for role, key in keys.items():
        values = read_optional_array(raw.arrays[key], row_count)
        if values is not None and (values := _convert_marker(role, key, values)) is not None:
            markers[role] = values
    for key in _EPISODE_SIZE_KEYS:
        episode_count = math.prod(get_shape(raw.arrays.get(key)))
        if key in raw.arrays and "episodes" not in markers and episode_count <= row_count:
            sizes = read_optional_array(raw.arrays[key], episode_count)
            if sizes is not None and sizes.dtype.kind in "iu":
                lengths = (
                    np.diff(sizes.astype(int), prepend=0) if key == "episode_ends" else sizes.astype(int)
                )
                if lengths.sum() == row_count and (lengths > 0).all():
                    markers["episodes"], keys["episodes"] = np.arange(len(lengths)).repeat(lengths), key
    return markers, {role: keys[role] for role in markers}


def _convert_marker(role: str, key: str, values: np.ndarray) -> np.ndarray | None:
    """Return numbers for labels and clocks, bools for flags, and None if `values` do not fit `role`."""
    if values.dtype.kind not in "biuf":
        if role not in LABEL_ROLES:
            return None
        _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
        return first_indices[inverse]
    if values.dtype.kind == "f" and not is_finite(values):
        return None
    if role in (*LABEL_ROLES, "steps", TIME_KEY):
        return values if values.dtype.kind in "if" else values.astype(np.int64)
    flags = values != 0
    return flags if key.startswith("discount") or (values == flags).all() else None


def mark_zero_rows(rows: Rows) -> np.ndarray:
    """Mark the rows whose observations, action, reward, flags and clock are all zero."""
    is_zero = rows["rewards"] == 0
    if is_zero.any():
        is_zero &= (rows["observations"][:, 0] == 0) & (rows["actions"][:, 0] == 0)
        indices = np.flatnonzero(is_zero)
        for role in rows.keys() - {*LABEL_ROLES, "masks", "valids", "began_earlier"} if len(indices) else ():
            is_zero[indices] &= ~rows[role][indices].reshape(len(indices), -1).any(axis=1)
    return is_zero


def _drop_unfilled_rows(rows: Rows, raw: RawDataset) -> Rows:
    """Drop the runs of all-zero rows that the other rows prove to be unused buffer space.

    Nothing leads into such a run, and it leads nowhere. A system that rests at zero fails both conditions.
    """
    is_zero = mark_zero_rows(rows)
    if not 2 <= np.count_nonzero(is_zero) < len(is_zero):
        return rows
    labels = [rows[role] for role in LABEL_ROLES if role in rows]
    label_ends = mark_value_changes(*labels or [np.zeros(len(is_zero), bool)])
    run_ends = label_ends | mark_value_changes(is_zero)
    starts, ends = np.flatnonzero(is_zero & shift_right(run_ends, True)), np.flatnonzero(is_zero & run_ends)
    is_state_zero = np.asarray(~rows["observations"].any(axis=1))
    is_unreachable = (
        combine_flags(rows, "episode_terminals", "is_terminal")[starts - 1] | label_ends[starts - 1]
    )
    is_unreachable &= not (is_state_zero & ~is_zero).any() and not is_zero[0]  # episodes may start at zero
    is_dead_end = label_ends[ends]
    if "next_observations" in rows:
        is_unreachable |= rows["next_observations"][starts - 1].any(axis=1) & ~combine_flags(rows)[starts - 1]
        is_unreachable |= (
            is_dead_end & ~label_ends[starts - 1] & bool(labels) & combine_flags(rows)[starts - 1]
        )
        is_dead_end = is_dead_end | ~shift_left(is_state_zero)[ends]
    if (episodes := rows.get("episodes")) is not None:
        # Unused rows have the label 0, but so may an episode that is stored between or after others.
        has_ended = np.logical_or.accumulate(combine_flags(rows, "episode_terminals") & (episodes == 0))
        is_tail = mark_value_changes(rows.get("environments", np.zeros(len(is_zero), bool)))[ends]
        is_tail &= episodes[starts - 1] >= episodes[0]
        is_unreachable &= is_tail | has_ended[starts] | (episodes[starts] == episodes[starts - 1])
    if "steps" in rows and rows["steps"].any():
        is_unreachable |= ends > starts  # the counter stands still
    for label in labels:  # a run that has a label of its own is a stated episode
        is_unreachable &= (label[starts] == label[starts - 1]) | (label[starts] == 0)
    is_unfilled = np.zeros(len(is_zero), bool)
    is_unfilled[is_zero] = (is_unreachable & is_dead_end & (starts > 0)).repeat(ends - starts + 1)
    if not is_unfilled.any():
        return rows
    raw.add_dropped_rows(is_unfilled.sum(), "all-zero rows of a buffer that was not filled")
    if not rows.keys() & {*LABEL_ROLES, "steps", TIME_KEY}:
        rows = rows | {"gaps": shift_left(is_unfilled)}
    return take_rows(rows, np.flatnonzero(~is_unfilled))


def _resolve_flags(rows: Rows, layout: ObservationSpec, keys: dict[str, str]) -> StepArrays:
    """Derive terminals and endings from each library's flags. Unused roles are removed from `keys`.

    A `done` that no other flag explains counts as a terminal, until `relabel_time_limits` shows otherwise.
    """
    no_flags = np.zeros(len(rows["rewards"]), bool)
    terminals, timeouts = _split_dones(rows, no_flags)
    gaps, is_partial = rows.get("gaps", no_flags), rows.get("is_partial", no_flags)
    ended_by: list[str] = [role for role in _FLAG_ROLES if role in rows]
    if "is_terminal" in rows and not rows.keys() & {"terminals", "dones"}:
        terminals = rows["is_terminal"]
        ended_by.append("is_terminal")
    else:
        keys.pop("is_terminal", None)

    markers = {role: rows[role] for role in ("episode_terminals",) if role in rows}
    if "episode_starts" in rows:
        markers["episode_starts"] = shift_left(rows["episode_starts"], True) & ~gaps
    if "episode_ends" in rows:
        markers[next(role for role in ("episodes", "steps", TIME_KEY) if role in keys)] = rows["episode_ends"]
    if _has_ogbench_valids(rows, terminals):
        terminals, markers["valids"] = no_flags, ~rows["valids"]
    else:
        keys.pop("valids", None)
    marked_ends = np.logical_or.reduce(list(markers.values())) if markers else None

    endings = terminals | timeouts
    if _has_terminal_masks(rows, terminals, marked_ends, keys):
        terminals = ~rows["masks"]
        if marked_ends is None and not rows.keys() & {"terminals", "dones"}:
            endings, ended_by = endings | terminals, [*ended_by, "masks"]
    else:
        keys.pop("masks", None)
        if marked_ends is not None and terminals.any():
            endings = timeouts | (terminals & (marked_ends | ~_mark_continued_terminals(rows, terminals)))
    if marked_ends is not None:
        # Where both kinds of ending have flags, a short episode without either was still running.
        unflagged = marked_ends & ~endings & ~terminals
        has_both_flags = timeouts.any() and keys.keys() & {"terminals", "dones", "is_terminal", "masks"}
        if (
            "episode_ends" in rows
            and has_both_flags
            and _are_below_limit(unflagged, endings | marked_ends, timeouts)
        ):
            gaps, marked_ends = gaps | unflagged, marked_ends & ~unflagged
        endings = endings | marked_ends
    return StepArrays(
        rows["observations"],
        rows["actions"],
        rows["rewards"],
        rows.get("next_observations"),
        layout,
        keys,
        ended_by=tuple(dict.fromkeys([*ended_by, *markers])),
        terminals=terminals,
        timeouts=timeouts,
        endings=endings,
        gaps=gaps,
        is_partial=is_partial | rows["began_earlier"] if "began_earlier" in rows else is_partial,
        is_final_observation=no_flags,
        has_stated_episodes="episode_ends" in rows,
        source_rows=rows.get("source_rows"),
    )


def _split_dones(rows: Rows, no_flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the terminals and the timeouts. `dones` can mark terminals alone, or both kinds of ending."""
    timeouts, dones = rows.get("timeouts", no_flags), rows.get("dones")
    if dones is None:
        return rows.get("terminals", no_flags), timeouts
    if "terminals" in rows:
        return rows["terminals"], rows.get("timeouts", dones & ~rows["terminals"])
    return dones & ~timeouts if dones[timeouts].all() else dones, timeouts


def _has_ogbench_valids(rows: Rows, terminals: np.ndarray) -> bool:
    """In OGBench's compact format, `terminals` marks each invalid row and the row before it."""
    if "valids" not in rows or "next_observations" in rows or (is_invalid := ~rows["valids"]).all():
        return False
    return bool((terminals == is_invalid | shift_left(is_invalid, True)).all())


def _has_terminal_masks(
    rows: Rows, terminals: np.ndarray, marked_ends: np.ndarray | None, keys: dict[str, str]
) -> bool:
    """Whether the zeros of `masks` are where bootstrapping stops. `terminals` then only ends an episode."""
    if "masks" not in rows:
        return False
    zeros = ~rows["masks"]
    if not keys.keys() & {"terminals", "dones", "is_terminal"}:
        if not keys["masks"].startswith("discount"):
            return True
        # dm_env's discount is zero only on an episode's last step. A price discount is zero anywhere.
        if marked_ends is None:
            return not (zeros & _mark_continued_terminals(rows, zeros)).any()
        return not (zeros & ~marked_ends & ~shift_left(marked_ends)).any()
    if keys["masks"] != "masks" or keys.keys() & {"timeouts", "is_terminal"}:
        return False  # the flags already separate terminals from timeouts
    if not zeros.any():  # OGBench's episodes have one length; otherwise the mask marks unpadded rows
        return len(set(np.diff(np.flatnonzero(terminals), prepend=-1))) <= 1
    # On-policy code has masks that are zero on the row after an ending, and ensembles draw masks at random.
    is_one_row_late = terminals[:-1].any() and (zeros[1:] == terminals[:-1]).all()
    return not is_one_row_late and mark_value_changes(zeros & ~terminals).sum() < 10 + len(zeros) / 4


def _mark_continued_terminals(rows: Rows, terminals: np.ndarray) -> np.ndarray:
    """Mark the terminal rows that the following row continues, as when an agent stays at its goal."""
    if "next_observations" not in rows:
        return shift_left(terminals)
    is_continued, indices = np.zeros(len(terminals), bool), np.flatnonzero(terminals[:-1])
    is_continued[indices] = (rows["next_observations"][indices] == rows["observations"][indices + 1]).all(1)
    return is_continued


def _are_below_limit(selected: np.ndarray, endings: np.ndarray, timeouts: np.ndarray) -> bool:
    """Whether all episodes that end at `selected` rows are shorter than the longest one with a timeout."""
    end_indices = np.flatnonzero(endings)
    lengths = np.diff(end_indices, prepend=-1)
    has_steps = ~shift_right(timeouts)[end_indices] | (lengths > 1)  # or it is a final observation
    return bool(
        lengths[selected[end_indices] & has_steps].max(initial=0) < lengths[timeouts[end_indices]].max()
    )


def _mark_padding_rows(steps: StepArrays, rows: Rows, raw: RawDataset) -> StepArrays:
    """T steps have T + 1 observations, so some layouts pad each episode with a row that is not a step."""
    if steps.next_observations is not None:
        return steps
    if "valids" in steps.keys:
        return mark_final_observations(steps, ~rows["valids"])
    if raw.missing_values:
        return _mark_empty_padding(steps, raw) or _mark_zero_padding(steps, rows, raw)
    is_first = shift_right(steps.boundaries, True)
    edges = np.flatnonzero(is_first | steps.boundaries)
    if not (is_finite(steps.rewards[edges]) and is_finite(steps.actions[edges])):  # padded with empty cells
        is_empty = np.isnan(steps.rewards) | np.isnan(steps.actions).all(axis=1)
        if (is_empty == is_first).all() and np.isnan(steps.actions[is_empty]).all():
            return _shift_actions_back(steps, raw)
        is_misplaced = shift_right(is_empty, True) | (~steps.boundaries & ~shift_right(steps.endings))
        if (is_empty & is_misplaced).any():
            return steps  # the finiteness check reports these rows
        return _mark_empty_final_rows(steps, is_empty, raw)
    return _mark_zero_padding(steps, rows, raw)


def _mark_empty_final_rows(steps: StepArrays, is_final: np.ndarray, raw: RawDataset) -> StepArrays:
    if np.nan_to_num(steps.rewards[is_final]).any():
        raw.add_note(
            "final rows have a reward but no action, and their rewards are ignored. "
            "If one is earned by the last action, add it to that action's row."
        )
    return mark_final_observations(steps, is_final)


def _mark_empty_padding(steps: StepArrays, raw: RawDataset) -> StepArrays | None:
    """Where an empty action may be a missing value, it is padding only if every episode has it there."""
    has_no_action = np.isnan(steps.actions).all(axis=1)

    def is_padding(is_edge: np.ndarray) -> bool:
        has_observations = np.isfinite(steps.observations[is_edge]).all(axis=1)  # or the logger was off
        return bool(is_edge.sum() > 1 and has_no_action[is_edge].all() and has_observations.any())

    if is_padding(shift_right(steps.endings, True)):
        return _shift_actions_back(steps, raw)
    is_last_step = steps.endings & ~has_no_action  # the flag may be on the row before the final observation
    is_final = (steps.endings & has_no_action) | shift_right(is_last_step)
    starts_episode = steps.has_stated_episodes and not steps.endings[is_final].all()
    if is_padding(is_final) and not (is_last_step[-1] or starts_episode):
        return _mark_empty_final_rows(steps, is_final & ~shift_right(steps.gaps | is_final, True), raw)
    return None


def _mark_zero_padding(steps: StepArrays, rows: Rows, raw: RawDataset) -> StepArrays:
    """RLDS, Dreamer and dm_env pad with zeros."""
    is_first = shift_right(steps.boundaries, True)
    has_step_types = {"episode_terminals", "episode_starts"} <= rows.keys() or "is_terminal" in steps.keys
    if has_step_types or steps.keys.get("masks", "").startswith("discount"):
        is_empty = (steps.rewards == 0) & ~steps.actions.any(axis=1)
        if (
            is_empty[is_first].all()
            and not is_empty[steps.endings].all()
            and is_empty[~is_first].mean() < 0.5
        ):
            return _shift_actions_back(steps, raw)
        if "is_last" in steps.keys.values() and not steps.rewards[steps.endings].any():
            return mark_final_observations(steps, steps.endings)
    return steps


def mark_final_observations(steps: StepArrays, is_final: np.ndarray) -> StepArrays:
    """Turn the `is_final` rows into padding. An episode's flags may be on that row or on the one before."""
    is_last_step = shift_left(is_final)
    return replace(
        steps,
        actions=np.where(is_final[:, None], steps.actions[np.argmin(is_final)], steps.actions),
        rewards=np.where(is_final, np.float32(0), steps.rewards),
        terminals=(steps.terminals & ~is_final) | shift_left(steps.terminals & is_final),
        timeouts=steps.timeouts & ~is_last_step,
        endings=(steps.endings & ~is_last_step) | is_final,
        gaps=steps.gaps & ~is_last_step,
        is_final_observation=is_final,
    )


def _shift_actions_back(steps: StepArrays, raw: RawDataset) -> StepArrays:
    """Convert rows that hold the action and reward that led to their observation."""
    raw.add_repair("moved each action and reward up one row, because the first row of each episode has none.")
    terminals = steps.terminals & ~shift_right(steps.boundaries, True)
    shifted = replace(
        steps,
        actions=np.roll(steps.actions, -1, axis=0),
        rewards=np.roll(steps.rewards, -1),
        terminals=(terminals & steps.boundaries) | shift_left(terminals & ~steps.boundaries),
    )
    return replace(mark_final_observations(shifted, steps.boundaries), endings=steps.endings)
