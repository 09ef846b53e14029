"""Turn runs into a small CSV of learning curves, and such CSVs into a figure.

python benchmarks/curves.py export docs/curves/mine.csv runs/HalfCheetah*
python benchmarks/curves.py plot mine.png docs/curves/mine.csv docs/curves/sac_halfcheetah.csv
"""

import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def curve_of(run: Path, last_games: int) -> list[tuple[int, float, float]]:
    """(step, seconds, return) at each evaluation, or at 100 points of training."""
    log = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()

    def series(tag: str) -> np.ndarray:
        return np.array([(event.step, event.value) for event in log.Scalars(tag)]).T

    clock_steps, seconds = series("charts/seconds")
    if last_games:
        ends, scores = series("charts/episodic_return")
        steps = np.linspace(0, clock_steps[-1], 101)
        steps = steps[steps >= ends[0]]
        returns = np.array([scores[ends <= step][-last_games:].mean() for step in steps])
    else:
        steps, returns = series("eval/episodic_return")
    times = np.interp(steps, clock_steps, seconds)
    return list(zip(steps.astype(int), times.round(1), returns.round(1), strict=True))


def export(out: Path, runs: list[Path], /, last_games: int = 0) -> None:
    """Write the runs' curves as script, env, seed, step, seconds, return.

    Args:
        out: the CSV file to write
        runs: run folders
        last_games: use the mean of this many last training episodes, not the evaluations
    """
    rows: list[list] = [["script", "env", "seed", "step", "seconds", "return"]]
    for run in runs:
        args = json.loads((run / "config.json").read_text())["args"]
        name = args["exp_name"], args["env_id"], args["seed"]
        rows += [[*name, *point] for point in curve_of(run, last_games)]
    with out.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def plot(out: Path, tables: list[Path], /) -> None:
    """Draw each seed against steps and against seconds: a row per env, a colour per table.

    Args:
        out: the picture to write
        tables: CSV files from export
    """
    envs: dict[str, dict] = defaultdict(lambda: defaultdict(list))
    for index, table in enumerate(tables):
        for row in csv.DictReader(table.read_text().splitlines()):
            envs[row["env"]][index, row["seed"]].append(row)
    figure = Figure(figsize=(10, 3.2 * len(envs)), layout="constrained")
    grid = figure.subplots(len(envs), 2, sharey="row", squeeze=False)
    for axes, (env, curves) in zip(grid, envs.items(), strict=True):
        for axis, x in zip(axes, ("step", "seconds"), strict=True):
            lines = {}
            for (index, _), rows in curves.items():
                xs, returns = ([float(row[key]) for row in rows] for key in (x, "return"))
                (lines[tables[index].stem],) = axis.plot(xs, returns, f"C{index}")
            axis.set(title=env, xlabel=x, ylabel="return")
            axis.grid(alpha=0.3)
        axes[0].legend(lines.values(), lines.keys())
    figure.savefig(out, dpi=80)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"export": export, "plot": plot})
