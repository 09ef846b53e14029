"""Turns a Log into D4RL's arrays, and decides which episodes truly ended."""

import numpy as np

from .log import BadInput, Log, require

FLAGS = ("terminated", "truncated", "done")


def checked(log: Log, key: str, is_flag: bool) -> np.ndarray:
    """One column as (N, size)."""
    column, rows = np.atleast_1d(log.columns[key]), len(log.ends)
    require(column.dtype.kind in "biuf", f"{key} holds {column.dtype}, not numbers")
    require(len(column) == rows, f"{key} has {len(column)} rows, but there are {rows} steps")
    column = column.reshape(rows, -1)
    valid = np.isin(column, (0, 1)) if is_flag else np.isfinite(column)
    if not valid.all():
        row, place = np.argwhere(~valid)[0]
        starts = np.r_[0, np.flatnonzero(log.ends[:row]) + 1]
        raise BadInput(
            f"{key} is {column[row, place]} at step {row - starts[-1]} of episode "
            f"{len(starts) - 1}, counting from 0; it must be {'0 or 1' if is_flag else 'finite'}"
        )
    return column


def joined(log: Log, role: str) -> np.ndarray:
    """A role's columns side by side, in the widest of their types."""
    keys = log.roles[role]
    array = np.hstack([checked(log, key, role in FLAGS) for key in keys])
    if role in (*FLAGS, "rewards"):
        require(array.shape[1] == 1, f"{keys[0]} has {array.shape[1]} values a step, not one")
        return array[:, 0].astype(bool) if role in FLAGS else array[:, 0]
    require(array.size, f"{', '.join(keys)} holds no values")
    return array


def cut(ends: np.ndarray, time_limit: int) -> np.ndarray:
    """End an episode after each `time_limit` steps since the last marked end, as D4RL does."""
    rows = np.arange(len(ends))
    starts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
    return ends | ((rows - starts + 1) % time_limit == 0)


def true_ends(flags: dict[str, np.ndarray], ends: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Whether each episode terminated, by the flags on its last row."""
    last = {name: flag[ends] for name, flag in flags.items()}
    if "terminated" in last:
        return last["terminated"]
    if "done" not in last:
        print("notice: the source marks no true ends, so every episode ends in a timeout")
        return np.zeros(ends.sum(), bool)
    if "truncated" in last:
        return last["done"] & ~last["truncated"]

    done, lengths = last["done"], np.diff(np.flatnonzero(ends), prepend=-1)
    if time_limit is None and done.any():
        longest = done[lengths == lengths.max()]
        time_limit = int(lengths.max()) if len(longest) > 1 and longest.all() else None
        reading = f"a time limit of {time_limit} steps" if time_limit else "no time limit"
        print(
            "notice: the source does not tell true ends from time limits, and the episodes' "
            f"lengths suggest {reading}; if that is wrong, give --time-limit or --no-terminals"
        )
    return done & (lengths != time_limit)


def to_d4rl(log: Log, time_limit: int | None, mark_terminals: bool) -> dict[str, np.ndarray]:
    require(len(log.ends), "the source holds no steps")
    data = {role: joined(log, role) for role, keys in log.roles.items() if keys}
    for role in data:
        print(f"{role}: {', '.join(log.roles[role])}")
    if np.all(data["actions"] % 1 == 0):
        print("notice: all actions are whole numbers, but the scripts learn continuous actions")

    flags = {name: data.pop(name) for name in FLAGS if name in data}
    ends = cut(log.ends, time_limit) if time_limit else log.ends
    for name, flag in flags.items():
        if early := np.sum(flag & ~ends):
            print(f"notice: {name} is set on {early} rows inside episodes, which are kept whole")
    terminals = np.zeros_like(ends)
    if mark_terminals:
        terminals[ends] = true_ends(flags, ends, time_limit)
    return data | {"terminals": terminals, "timeouts": ends & ~terminals}
