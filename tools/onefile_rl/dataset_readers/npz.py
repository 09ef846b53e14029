"""imitation's and Stable-Baselines' NPZ files."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from .log import (
    BadInput,
    Log,
    Options,
    choose,
    ends_of,
    is_image,
    list_keys,
    matching,
    on_last_rows,
    refuse_layout,
    require,
)


def read_npz(path: Path, options: Options) -> Log:
    require(
        zipfile.is_zipfile(path), f"{path} is not a whole .npz file: is it cut off, or a pickle?"
    )
    with np.load(path, allow_pickle=False) as file:
        if {"obs", "acts", "indices"} <= set(file):
            return read_imitation(file, options)
        if {"obs", "actions", "episode_starts"} <= set(file):
            return read_stable_baselines(file, options)
        refuse_layout(path, list(file))


def load(file: NpzFile, key: str) -> np.ndarray:
    try:
        return np.atleast_1d(file[key])
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise BadInput(f"{key} holds Python objects, which are never unpickled") from None
        raise


def load_steps(
    file: NpzFile, options: Options, action_key: str, reward_key: str
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """The columns and roles that both layouts have."""
    obs = load(file, "obs")
    # Stable-Baselines stores the paths of its images.
    images = ["obs"] if obs.dtype.kind == "U" or is_image(obs.shape[1:], obs.dtype) else []
    roles = {
        "observations": choose("--obs-keys", options.obs_keys, ["obs"], images=images),
        "actions": choose("--action-keys", options.action_keys, [action_key]),
        "rewards": matching(file, reward_key),
    }
    columns = {key: load(file, key) for key in roles["actions"] + roles["rewards"]}
    return columns | {"obs": obs}, roles


def read_imitation(file: NpzFile, options: Options) -> Log:
    """`indices` splits the steps into episodes, each of which has one observation more."""
    list_keys("imitation trajectories", file)
    columns, roles = load_steps(file, options, "acts", "rews")
    obs, steps = columns["obs"], len(columns["acts"])
    lengths = np.diff(np.r_[0, load(file, "indices"), steps]).astype(int)
    require(lengths.min() > 0, f"indices must rise, and lie inside the {steps} rows of acts")
    require(
        len(obs) == steps + len(lengths),
        f"obs has {len(obs)} rows, not one for each of {steps} steps and {len(lengths)} episodes",
    )
    ends, final = ends_of(lengths), ends_of(lengths + 1)
    columns["obs"], columns["next obs"] = obs[~final], obs[~np.roll(final, 1)]
    columns["terminal"] = on_last_rows(load(file, "terminal"), ends)  # set at a time limit too
    return Log(columns, roles | {"next_observations": ["next obs"], "done": ["terminal"]}, ends)


def read_stable_baselines(file: NpzFile, options: Options) -> Log:
    """`generate_expert_traj` stores whole episodes, so the env was done at each end."""
    list_keys("Stable-Baselines trajectories", file)
    columns, roles = load_steps(file, options, "actions", "rewards")
    ends = np.roll(load(file, "episode_starts").ravel().astype(bool), -1)
    require(ends[-1:].all(), "episode_starts is not set on the first row")
    return Log(columns | {"episode_starts": ends}, roles | {"done": ["episode_starts"]}, ends)
