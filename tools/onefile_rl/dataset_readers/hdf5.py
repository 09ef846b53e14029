"""robomimic, Isaac Lab and d3rlpy 2.x: HDF5 files that store each episode apart."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from .log import (
    BadInput,
    Log,
    Options,
    by_number,
    choose,
    ends_of,
    is_image,
    list_keys,
    matching,
    on_last_rows,
    refuse_layout,
    require,
)


def read_hdf5(path: Path, options: Options) -> Log:
    with h5py.File(path, "r") as file:
        if isinstance(file.get("data"), h5py.Group):
            return read_robomimic(file["data"], options)
        if "columns" in file:
            return read_d3rlpy(file, options)
        refuse_layout(path, list(file))


@cache
def memory_type(encoded: bytes) -> tuple[np.dtype, h5py.h5t.TypeID]:
    """A stored type as NumPy and as HDF5 name it. Finding these is a quarter of a small read."""
    dtype = h5py.h5t.decode(encoded).dtype
    return dtype, h5py.h5t.py_create(dtype)


def load(group: h5py.Group, name: str) -> np.ndarray:
    """`group[name][()]` through h5py's low level, which is twice as quick on small arrays."""
    try:
        dataset = h5py.h5d.open(group.id, name.encode())
    except KeyError:
        raise BadInput(f"the file has no {name}") from None
    dtype, hdf5_type = memory_type(dataset.get_type().encode())
    array = np.empty(dataset.shape, dtype)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array, hdf5_type)
    return np.atleast_1d(array)


def gather(
    group: h5py.Group, episodes: Iterable[object], paths: dict[str, str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each key's rows from all episodes, and where those end. A path has {} for the episode."""
    parts: dict[str, list[np.ndarray]] = {key: [] for key in paths}
    lengths = []
    for episode in episodes:
        arrays = {key: load(group, path.format(episode)) for key, path in paths.items()}
        lengths.append(max(map(len, arrays.values())))
        for key, array in arrays.items():
            parts[key].append(array)
            expected = (lengths[-1], *parts[key][0].shape[1:])
            if array.shape != expected:
                name = paths[key].format(episode)
                raise BadInput(f"{name} has shape {array.shape}, where {expected} is expected")
    return {key: np.concatenate(parts.pop(key)) for key in paths}, ends_of(lengths)


def images_in(datasets: dict[str, h5py.Dataset]) -> list[str]:
    return [key for key, data in datasets.items() if is_image(data.shape[1:], data.dtype)]


def read_robomimic(data: h5py.Group, options: Options) -> Log:
    """data/demo_N/{obs, next_obs, actions, rewards, dones}. Isaac Lab writes obs and actions."""
    demos = [name for name in by_number(data) if has_steps(data, name)]
    require(demos, "no group under data/ holds any actions")
    if len(demos) < len(data):
        print(f"notice: skipped {len(data) - len(demos)} groups under data/ that hold no actions")
    first, names = data[demos[0]], list[str]()
    first.visit(names.append)
    arrays = [name for name in sorted(names) if isinstance(first[name], h5py.Dataset)]
    obs_paths = {name.removeprefix("obs/"): name for name in matching(arrays, "obs(/.+)?")}
    require(obs_paths, f"{first.name} has no obs: robomimic's dataset_states_to_obs.py adds them")
    list_keys("robomimic or Isaac Lab demos", obs_paths)

    images = images_in({key: first[path] for key, path in obs_paths.items()})
    obs = [obs_paths[k] for k in choose("--obs-keys", options.obs_keys, obs_paths, images=images)]
    next_obs = [f"next_{path}" for path in obs]
    actions = matching(arrays, "[^/]*action.*")
    roles = {
        "observations": obs,
        "next_observations": next_obs if set(next_obs) <= set(arrays) else [],
        "actions": choose("--action-keys", options.action_keys, actions, ["actions"]),
        "rewards": matching(arrays, "rewards"),
        "done": matching(arrays, "dones"),  # success, the demo's last step, or either
    }
    columns, ends = gather(data, demos, {k: "{}/" + k for keys in roles.values() for k in keys})
    if not roles["done"] and "success" in first.attrs:  # Isaac Lab's termination term of that name
        success = [bool(data[demo].attrs.get("success")) for demo in demos]
        columns["success"], roles["terminated"] = on_last_rows(success, ends), ["success"]
    return Log(columns, roles, ends)


def has_steps(data: h5py.Group, demo: str) -> bool:
    """Isaac Lab also stores an episode that was reset before its first action."""
    return f"{demo}/actions".encode() in data.id


def read_d3rlpy(file: h5py.File, options: Options) -> Log:
    """{observations, actions, rewards, terminated}_N, and observations_N_J for a tuple's parts."""
    require(
        "num_episodes" in file,
        "this is the format of d3rlpy 2.0.3 and earlier 2.x, which d3rlpy no longer reads either",
    )
    episodes = range(int(file["num_episodes"][()]))
    require(episodes, "the source holds no steps")
    paths = {"observations": "observations_{}"} if "observations_0" in file else {}
    while f"observations_0_{len(paths)}" in file:
        paths[f"observations_{len(paths)}"] = f"observations_{{}}_{len(paths)}"
    list_keys("d3rlpy 2.x episodes", paths)

    images = images_in({key: file[path.format(0)] for key, path in paths.items()})
    roles = {
        "observations": choose("--obs-keys", options.obs_keys, paths, images=images),
        "actions": choose("--action-keys", options.action_keys, ["actions"]),
        "rewards": ["rewards"],
    }
    paths |= {"actions": "actions_{}", "rewards": "rewards_{}"}
    columns, ends = gather(file, episodes, {k: paths[k] for keys in roles.values() for k in keys})
    terminated = [load(file, f"terminated_{episode}").item() for episode in episodes]
    columns["terminated"] = on_last_rows(terminated, ends)
    return Log(columns, roles | {"terminated": ["terminated"]}, ends)
