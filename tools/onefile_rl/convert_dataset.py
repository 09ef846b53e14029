"""Turns another tool's dataset into D4RL's layout, which cql_jax.py and rank_bc_jax.py read.

python tools/convert_dataset.py demos.hdf5 demos.npz --obs-keys eef_pos object
"""

import dataclasses
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import h5py
import numpy as np
import tyro

from .dataset_readers import read
from .dataset_readers.layout import to_d4rl
from .dataset_readers.log import BadInput, Options, require


@dataclasses.dataclass(frozen=True)
class Args(Options):
    """Convert robomimic, Isaac Lab, d3rlpy 2.x, LeRobot, imitation, Stable-Baselines or CSV data
    to D4RL's layout."""

    source: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="IN")]
    """the file to read, or a LeRobot folder"""
    out: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="OUT")]
    """the new .npz, .h5 or .hdf5 file"""
    time_limit: int | None = None
    """episodes were cut off after this many steps; None infers it from their lengths"""
    terminals: bool = True
    """mark true ends; --no-terminals ends every episode in a timeout"""


def write(data: dict[str, np.ndarray], out: Path) -> None:
    """Give the file its name only once it is whole."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".converting-") as folder:
        draft = Path(folder, out.name)
        with draft.open("w+b") as file:
            if out.suffix == ".npz":
                np.savez(file, **data)  # type: ignore[arg-type]
            else:
                with h5py.File(file, "w") as hdf5:
                    hdf5.update(data)
        out.touch(exist_ok=False)  # fails if the name was taken in the meantime
        draft.replace(out)


def describe(data: dict[str, np.ndarray]) -> str:
    terminals, timeouts = data["terminals"].sum(), data["timeouts"].sum()
    episodes = terminals + timeouts
    score = "no rewards"
    if "rewards" in data:
        score = f"mean return {data['rewards'].sum(dtype=float) / episodes:.6g}"
    return (
        f"{episodes} episodes ({terminals} terminated, {timeouts} cut off), "
        f"{len(data['actions'])} steps, {score}; observations of size "
        f"{data['observations'].shape[1]}, actions of size {data['actions'].shape[1]}"
    )


def convert(args: Args) -> None:
    source, out = args.source.expanduser(), args.out.expanduser()
    require(out.suffix in (".npz", ".h5", ".hdf5"), f"{out} must end in .npz, .h5 or .hdf5")
    require(not out.exists(), f"{out} exists already: give another name, or delete it")
    require(args.time_limit is None or args.time_limit > 0, "--time-limit must be above 0")
    data = to_d4rl(read(source, args), args.time_limit, args.terminals)
    try:
        write(data, out)
    except OSError as error:
        raise BadInput(f"cannot write {out}: {error}") from error
    print(f"wrote {out}: {describe(data)}")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, which deletes the draft
    try:
        convert(tyro.cli(Args))
    except (BadInput, MemoryError) as error:
        print("error:", *(str(error) or "out of memory").split(), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
