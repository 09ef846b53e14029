"""LeRobot folders: v2 has a Parquet file for each episode, and v3 has many episodes in each."""

import json
import math
from pathlib import Path

import numpy as np

from .log import BadInput, Log, Options, choose, is_image, list_keys, matching, require

ORDER = ["episode_index", "frame_index"]


def load(path: Path, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """These columns of a Parquet file, each (N, size)."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise BadInput(
            "LeRobot folders need pyarrow, which the convert extra installs: pip install pyarrow"
        ) from None
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(list(sizes))
    except pa.ArrowException as error:
        raise BadInput(
            f"cannot read {path}; is it cut off, or a Git LFS pointer? {error}"
        ) from None
    columns = {}
    for key, size in sizes.items():
        require(key in table.column_names, f"{path} has no {key}, which meta/info.json lists")
        values = table[key].combine_chunks()
        while hasattr(values, "flatten"):  # lists, perhaps of lists
            values = values.flatten()
        require(len(values) == len(table) * size, f"{path}: {key} has not {size} values a step")
        columns[key] = values.to_numpy(zero_copy_only=False).reshape(len(table), size)
    return columns


def read_lerobot(folder: Path, options: Options) -> Log:
    info_path, files = folder / "meta" / "info.json", sorted(folder.glob("data/**/*.parquet"))
    require(
        info_path.exists(), f"{folder} is not a LeRobot v2 or v3 folder: it has no meta/info.json"
    )
    require(files, f"{folder / 'data'} holds no Parquet files")
    info = json.loads(info_path.read_text(encoding="utf-8"))
    features = {key: spec for key, spec in info["features"].items() if spec["dtype"] != "string"}
    list_keys("LeRobot episodes", features)

    images = [
        key
        for key, spec in features.items()
        if spec["dtype"] in ("image", "video") or is_image(spec["shape"], spec["dtype"])
    ]
    vectors = [key for key in features if key not in images]
    obs = matching(vectors, r"observations?(\..+)?", "state")
    actions = matching(vectors, "actions?", r"actions?\..+")
    roles = {
        "observations": choose("--obs-keys", options.obs_keys, features, obs, images),
        "actions": choose("--action-keys", options.action_keys, vectors, actions),
        "rewards": matching(vectors, r"next\.reward", "reward"),
        "done": matching(vectors, r"next\.done", "done"),  # set at a time limit too
        "truncated": matching(vectors, r"next\.truncated"),
    }
    sizes = {key: math.prod(features[key]["shape"]) for keys in roles.values() for key in keys}
    parts = [load(path, sizes | dict.fromkeys(ORDER, 1)) for path in files]
    columns = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}

    episode, frame = (columns[key].ravel() for key in ORDER)
    order = np.lexsort((frame, episode))
    episode, frame = episode[order], frame[order]
    ends = np.diff(episode, append=-1) != 0
    if len(gaps := np.flatnonzero(~ends[:-1] & (np.diff(frame) != 1))):
        row = gaps[0]
        raise BadInput(f"episode {episode[row]} goes from frame {frame[row]} to {frame[row + 1]}")
    if (total := info.get("total_frames", len(ends))) != len(ends):
        print(f"notice: meta/info.json counts {total} steps, but data/ holds {len(ends)}")
    return Log({key: columns.pop(key)[order] for key in sizes}, roles, ends)
