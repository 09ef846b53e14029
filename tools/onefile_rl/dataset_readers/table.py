"""A CSV with a row for each step: what its columns mean, and where its episodes end."""

import re
from pathlib import Path

import numpy as np

from .csv_file import head, numeric_names, open_csv, plain, read_columns
from .layout import FLAGS
from .log import BadInput, Log, Options, by_number, choose, list_keys, matching, require

ACTIONS = r"(action|act)s?_?\d*", r"actions?_.+"
OBSERVATIONS = r"(obs|observations?)(_.+|\d*)|states?_?\d+"
SINGLE_COLUMNS = {
    "rewards": "rewards?|rews?",
    "terminated": "(is_)?(terminated|terminals?|terminations?)",
    "truncated": "(is_)?(truncated|truncations?|time_?outs?)",
    "done": "(is_)?dones?",
    "episode": "(episodes?|ep|trajectory|traj)_?(id|index|idx|number|num|no)?",
    "step": "(time_?)?steps?(_id|_index)?|frame_index",
}
NOT_OBSERVED = (
    r"t|time(_?stamp)?(_m?s)?|date(time)?|frame|index|id|unnamed_\d+|seed|env(_id)?|(is_)?success"
    r"|(next|info|action|episode)_.+|(.+_)?(reward|return)s?(_.+)?"
)


def in_order(names: list[str]) -> list[str]:
    """By number if that is all that they differ in, else as the file has them."""
    return by_number(names) if len({re.sub(r"\d+", "", name) for name in names}) == 1 else names


def find_roles(names: list[str], numeric: list[str], options: Options) -> dict[str, list[str]]:
    wanted_obs = [plain(key) for key in options.obs_keys]
    wanted_actions = [plain(key) for key in options.action_keys]
    free = [name for name in names if name not in wanted_obs + wanted_actions]
    actions = choose("--action-keys", wanted_actions, names, in_order(matching(free, *ACTIONS)))
    roles = {role: matching(free, pattern) for role, pattern in SINGLE_COLUMNS.items()}
    if options.reward_key:
        roles["rewards"] = choose("--reward-key", [plain(options.reward_key)], names)
    if options.episode_key:
        roles["episode"] = choose("--episode-key", [plain(options.episode_key)], names)
    for role, keys in roles.items():
        require(len(keys) < 2, f"{' and '.join(keys)} could each be the {role} column: rename one")

    taken = set(actions).union(*roles.values(), matching(names, NOT_OBSERVED))
    named = matching([name for name in names if name not in taken], OBSERVATIONS)
    default = in_order(named or [name for name in numeric if name not in taken])
    obs = choose("--obs-keys", wanted_obs, names, default)
    next_obs = [f"next_{name}" for name in obs]
    next_obs = next_obs if set(next_obs) <= set(names) else []
    return {"observations": obs, "next_observations": next_obs, "actions": actions} | roles


def find_ends(marks: dict[str, np.ndarray], lines: np.ndarray) -> np.ndarray:
    """Where the episode's id changes, or without one, at each flag and before each first step."""
    require(
        marks,
        "nothing says where episodes end: add a column named episode, step, terminated, "
        "truncated or done, or give --episode-key",
    )
    advance = np.diff(marks.get("step", lines), append=np.inf)
    if "episode" in marks:
        _, first_rows, episodes = np.unique(
            marks["episode"], return_index=True, return_inverse=True
        )
        change = np.diff(first_rows[episodes], append=np.inf)  # negative where an id comes back
        ends, misplaced = change != 0, change < 0
    else:
        ends = np.any([advance < 0, *(marks[name] != 0 for name in FLAGS if name in marks)], axis=0)
        ends[-1], misplaced = True, np.zeros_like(ends)
    if len(rows := np.flatnonzero(misplaced | ~ends & (advance <= 0))):
        raise BadInput(
            f"line {lines[rows[0] + 1]} goes back to an earlier episode or step: give each episode "
            "an id of its own, and sort the rows by episode and then by step"
        )
    return ends


def read_csv(path: Path, options: Options) -> Log:
    actions = [re.escape(plain(key)) for key in options.action_keys] or ACTIONS

    def is_header(names: list[str]) -> bool:
        return len(names) > 1 and bool(matching(names, *actions))

    file = open_csv(path, is_header, options.decimal_comma)
    names = [name for name in file.names if name]
    list_keys("CSV rows", names)
    roles = find_roles(names, numeric_names(file), options)
    used = [name for keys in roles.values() for name in keys]
    if unused := [name for name in names if name not in used]:
        print(f"notice: skipped columns: {', '.join(unused)}")
    # Among numbered episodes, a word such as "Total" is a mistake and not one more episode.
    first_row = dict(zip(file.names, head(file)[0], strict=False))
    labels = [key for key in roles["episode"] if not first_row.get(key, "").strip().isdecimal()]
    columns, lines = read_columns(file, used, labels)

    marks = {role: roles[role] for role in ("episode", "step", *FLAGS)}
    ends = find_ends({r: columns[keys[0]][:, 0] for r, keys in marks.items() if keys}, lines)
    if not any(roles[role] for role in ("episode", "step", "truncated", "done")):
        print("notice: only true ends are marked; if episodes were also cut off, give --time-limit")
    del roles["episode"], roles["step"]
    return Log(columns, roles, ends)
