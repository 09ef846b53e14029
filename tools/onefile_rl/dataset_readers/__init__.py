"""The readers behind convert_dataset.py: each turns one tool's files into a Log."""

import csv
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import h5py

from .hdf5 import read_hdf5
from .lerobot import read_lerobot
from .log import BadInput, Log, Options, require
from .npz import read_npz
from .table import read_csv

# What h5py, NumPy, pyarrow, json and csv raise on a file that is damaged or lacks a part.
UNREADABLE = (
    OSError,
    EOFError,
    KeyError,
    RuntimeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
    csv.Error,
)


def reader_for(path: Path) -> Callable[[Path, Options], Log]:
    suffix = path.suffix.lower()
    require(path.exists(), f"{path} does not exist")
    if path.is_dir():
        return read_lerobot
    require(path.stat().st_size, f"{path} is empty")
    if suffix in (".h5", ".hdf5") or h5py.is_hdf5(path):
        return read_hdf5
    if suffix == ".npz":
        return read_npz
    if suffix in (".csv", ".tsv", ".txt"):
        return read_csv
    require(
        suffix not in (".pkl", ".pickle", ".pt"),
        f"{path} is a pickle, which is never opened: save its arrays with numpy.savez",
    )
    raise BadInput(f"{path} is not HDF5, .npz, .csv, .tsv, .txt or a LeRobot folder")


def read(path: Path, options: Options) -> Log:
    try:
        reader = reader_for(path)
        for name in ("reward_key", "episode_key", "decimal_comma"):
            flag = "--" + name.replace("_", "-")
            require(reader is read_csv or not getattr(options, name), f"{flag} is for CSV files")
        return reader(path, options)
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} holds text that is not UTF-8: save it as UTF-8") from error
    except UNREADABLE as error:
        cause = f"{type(error).__name__}: {error}"
        raise BadInput(f"cannot read {path}; is it damaged or incomplete? {cause}") from error
