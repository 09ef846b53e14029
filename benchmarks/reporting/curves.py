"""Learning curves: read from run folders, and kept as CSV."""

import csv
import dataclasses
import hashlib
import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog

COLUMNS = ["env", "name", "unit", "seed", "step", "seconds", "return"]  # and perhaps "success"
CLOCK, EVALUATION, EPISODE = "charts/seconds", "eval/episodic_return", "charts/episodic_return"
UNITS = "steps", "updates", "updates then steps"
SUCCESS = "eval/success_rate"
# What runs may differ in and still be pooled. A file counts by its content, not by its path.
INCIDENTAL = """seed run_dir log_interval eval_interval eval_episodes num_eval_envs eval_only
    checkpoint_interval keep_checkpoints capture_video track wandb_project_name wandb_entity
    save_dataset dataset scores preferences eval_seed best log_info async_envs"""


class Group(NamedTuple):
    """Runs that differ in nothing but their seeds."""

    env: str
    name: str
    unit: str  # one of UNITS


Curves = dict[Group, dict[int, np.ndarray]]  # for each seed, rows (step, seconds, return, success)


class Unusable(Exception):
    """Why a run or a file cannot go into a report."""


@dataclasses.dataclass
class Run:
    folder: Path
    group: Group
    seed: int
    settings: dict[str, Any]
    points: np.ndarray


def events(folder: Path) -> Iterator[Event]:
    """A run's log. TensorBoard's own reader is far slower: it checksums in Python."""
    for path in sorted(folder.glob("events.out.tfevents.*")):
        records, at = path.read_bytes(), 0
        while at + 12 < len(records):  # a record is a length, a checksum, an event and a checksum
            start, at = at + 12, at + 16 + struct.unpack_from("<Q", records, at)[0]
            record = records[start : at - 4]
            if at <= len(records) and b"losses/" not in record:  # a kill can cut the last one
                yield Event.FromString(record)


def scalars(folder: Path) -> dict[str, np.ndarray]:
    """Rows of (step, value) by tag, without what a killed run logged after its checkpoint."""
    logs: dict[str, list] = {CLOCK: [(0, 0.0)], EVALUATION: [], EPISODE: [], SUCCESS: []}
    for event in events(folder):
        if event.session_log.status == SessionLog.START:
            logs = {
                tag: [r for r in rows if r[0] < max(event.step, 1)] for tag, rows in logs.items()
            }
        for value in event.summary.value:
            if value.tag in logs:
                logs[value.tag].append((event.step, value.simple_value))
    return {tag: np.reshape(rows, (-1, 2)) for tag, rows in logs.items()}


def read_points(folder: Path, last_episodes: int, until: int | None) -> np.ndarray:
    """Each evaluation, or else 100 means of the last training episodes."""
    logs = scalars(folder)
    reached = int(logs[CLOCK][-1, 0])
    if until and reached < until:
        raise Unusable(f"short of step {until:,}, at {reached:,}")
    if not until and not (folder / "result.json").exists():
        raise Unusable(f"unfinished, at step {reached:,}")
    end = until or reached
    if last_episodes:
        ends, scores = logs[EPISODE].T
        steps = np.unique(np.linspace(0, end, 101).round())
        counts = np.searchsorted(ends, steps, side="right")
        steps = steps[counts > 0]
        returns = np.array([scores[:count][-last_episodes:].mean() for count in counts if count])
    else:
        evaluations = {step: value for step, value in logs[EVALUATION] if step <= end}
        steps, returns = np.reshape([*evaluations.items()], (-1, 2)).T
    if not len(steps):
        raise Unusable(
            f"no {'training episode' if last_episodes else 'evaluation'} by step {end:,}"
        )
    rates = {} if last_episodes else dict(logs[SUCCESS].tolist())
    success = [rates.get(step, math.nan) for step in steps]
    return np.column_stack([steps, np.interp(steps, *logs[CLOCK].T), returns, success])


def read_run(folder: Path, last_episodes: int, until: int | None) -> Run:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        args = config["args"]
        unit = UNITS[("total_updates" in args) + bool(args.get("online_steps"))]
        group = Group(args["env_id"] or "no env", args["exp_name"], unit)
        settings = {name: value for name, value in args.items() if name not in INCIDENTAL.split()}
        texts = sorted({path.read_bytes() for path in folder.glob("*.py")})  # edits in mid-run too
        settings["script"] = hashlib.sha256(b"".join(texts)).hexdigest()[:8]
        settings["data"] = config.get("dataset", "")[:8]
        settings["labels"] = (config.get("scores or preferences") or "")[:8]
        return Run(folder, group, args["seed"], settings, read_points(folder, last_episodes, until))
    except (OSError, ValueError, KeyError, TypeError, DecodeError) as error:
        raise Unusable(f"not readable as a run: {error!r}") from error


def pool(runs: list[Run]) -> tuple[Curves, dict[Path, str]]:
    """Curves by group, and the runs left out. Namesakes are named by the settings that differ."""
    curves: Curves = defaultdict(dict)
    repeats = {}
    for run in runs:
        namesakes = [other.settings for other in runs if other.group == run.group]
        differences = [
            f"{name}={run.settings.get(name)}"
            for name in sorted(set().union(*namesakes))
            if any(other.get(name) != run.settings.get(name) for other in namesakes)
        ]
        seeds = curves[run.group._replace(name=" ".join([run.group.name, *differences]))]
        if run.seed in seeds:
            repeats[run.folder] = f"a second run of seed {run.seed}"
        seeds.setdefault(run.seed, run.points)
    return curves, repeats


def write_csv(path: Path, rows: list[list]) -> None:
    """A spreadsheet would run text that looks like a formula, unless a quote leads it."""
    safe = [[re.sub(r"^(?=[-+=@'])", "'", x) if isinstance(x, str) else x for x in r] for r in rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(safe)


def write_curves(path: Path, curves: Curves) -> None:
    rows = [
        [*group, seed, int(step), round(seconds, 1), float(f"{value:.6g}")]
        + ["" if math.isnan(success) else float(f"{success:.6g}")]
        for group, seeds in sorted(curves.items())
        for seed, points in sorted(seeds.items())
        for step, seconds, value, success in points.tolist()
    ]
    write_csv(path, [[*COLUMNS, "success"], *rows])


def parse_row(header: list[str], row: list[str]) -> tuple[Group, int, list[float]]:
    cells = dict(zip(header, (normalize("NFC", cell.strip()) for cell in row), strict=False))
    env, name, unit = (cells[column].removeprefix("'") for column in COLUMNS[:3])
    seed, *point = (float(cells[column]) for column in COLUMNS[3:])
    named = env and name and unit.lower() in UNITS
    numeric = all(map(math.isfinite, point)) and seed.is_integer() and point[0].is_integer()
    success = float(cells["success"]) if cells.get("success") else math.nan
    if not (named and numeric) or success < 0 or success > 1 or any(row[len(header) :]):
        raise ValueError(row)
    return Group(env, name, unit.lower()), int(seed), [*point, success]


def read_curves(path: Path) -> Curves:
    """What write_curves wrote, also after a spreadsheet has saved it."""
    lines = path.read_text("utf-8-sig", errors="replace").splitlines(keepends=True)
    for separator in ",;\t":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        headers = ([cell.strip().lower() for cell in row] for row in reader)
        if header := next((row for row in headers if set(COLUMNS) <= set(row)), None):
            break
    else:
        raise Unusable(f"{path} must be UTF-8 text with the header {','.join(COLUMNS)}")
    points: dict = defaultdict(lambda: defaultdict(dict))
    for row in reader:
        if not "".join(row).strip():
            continue
        try:
            group, seed, point = parse_row(header, row)
        except (KeyError, ValueError) as error:
            need = "an env, a name, steps or updates, and plain numbers such as 5000 and -1.5"
            raise Unusable(f"{path}, line {reader.line_num}, needs {need}, not {row}") from error
        curve, step = points[group][seed], point[0]
        if curve.setdefault(step, point) != point:
            raise Unusable(f"{path}, line {reader.line_num}: this seed already has step {step:.0f}")
    return {
        group: {seed: np.array(sorted(curve.values())) for seed, curve in seeds.items()}
        for group, seeds in points.items()
    }
