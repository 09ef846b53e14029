"""Learning curves and a table of scores, from folders of runs and from saved curves.

    python benchmarks/report.py runs docs/curves/sac.csv --out report

It writes report.md, curves.png, scores.csv and curves.csv, from which it can draw them again.
"""

import csv
import dataclasses
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from curves import (
    COLUMNS,
    Curves,
    Group,
    Unusable,
    pool,
    read_curves,
    read_run,
    write_csv,
    write_curves,
)
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.special import stdtrit


@dataclasses.dataclass
class Args:
    sources: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)
    """folders with runs at any depth, and curves.csv files"""
    out: Path = Path("report")
    """the folder to write to"""
    last_episodes: int = 0
    """score a run by the mean of this many last training episodes; 0 is by its evaluations"""
    until: int | None = None
    """cut all runs at this step, finished or not, and leave out those that are short of it"""
    only: str = ""
    """keep the rows whose "env name" contains this text"""


class Score(NamedTuple):
    """A group at the last step that was scored in all its seeds."""

    step: int
    seeds: int
    mean: float
    margin: float | None  # half of the mean's 95% confidence interval, by Student's t
    seconds: float
    returns: list[float]


SCORE_COLUMNS = [*Group._fields, *Score._fields[:-1]]
TABLE_HEADER = "| env | name | length | seeds | return | 95% interval | each seed | minutes |"


def score(seeds: dict[int, np.ndarray]) -> Score:
    steps, seconds, returns = aligned(seeds)
    shared = np.flatnonzero(np.all([np.isin(steps, p[:, 0]) for p in seeds.values()], axis=0))
    last = shared[-1] if len(shared) else -1
    step, seconds, returns = steps[last], seconds[:, last], returns[:, last]
    n = len(returns)
    margin = float(stdtrit(n - 1, 0.975) * returns.std(ddof=1) / n**0.5) if n > 1 else None
    return Score(
        int(step), n, float(returns.mean()), margin, float(seconds.mean()), returns.tolist()
    )


def aligned(seeds: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps (n,) in the range that all seeds cover, and their seconds and returns (seeds, n)."""
    curves = [seeds[seed] for seed in sorted(seeds)]
    steps = np.unique(np.concatenate([points[:, 0] for points in curves]))
    first, last = max(p[0, 0] for p in curves), min(p[-1, 0] for p in curves)
    steps = np.unique(steps.clip(first, last))
    seconds, returns = (
        np.array([np.interp(steps, p[:, 0], p[:, i]) for p in curves]) for i in (1, 2)
    )
    return steps, seconds, returns


@rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3})
def draw(path: Path, curves: Curves) -> None:
    """A row of two panels per env. A line is a mean, in a band from the worst seed to the best."""
    panels = sorted({(group.env, group.unit) for group in curves})
    figure = Figure(figsize=(12, 3 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), 2, sharey="row", squeeze=False)
    for (env, unit), axes in zip(panels, grid, strict=True):
        legend = {}
        for i, group in enumerate(sorted(g for g in curves if (g.env, g.unit) == (env, unit))):
            steps, seconds, returns = aligned(curves[group])
            style = {
                "marker": "." if len(steps) < 30 else "",
                "linestyle": ("-", "--", ":")[i // 10 % 3],
            }
            for axis, x in zip(axes, (steps, seconds.mean(axis=0) / 60), strict=True):
                (line,) = axis.plot(x, returns.mean(axis=0), color=f"C{i}", **style)
                axis.fill_between(
                    x, returns.min(axis=0), returns.max(axis=0), color=f"C{i}", alpha=0.2, lw=0
                )
            legend[textwrap.fill(f"{group.name} (n={len(returns)})", 36)] = line
        axes[0].set(title=env.rpartition(":")[2], xlabel=unit, ylabel="return", xlim=0)
        axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        axes[1].set(xlabel="minutes", xlim=0)
        axes[1].legend(
            legend.values(), legend, loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
    figure.savefig(path, dpi=80)


def number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}"


def literal(text: object) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*|<>\[\]&$~]|\b_|_\b", r"\\\g<0>", " ".join(str(text).split()))


def markdown(scores: dict[Group, Score], left_out: dict[Path, str], args: Args) -> str:
    lines = [TABLE_HEADER, "|---" * 8 + "|"]
    for group, s in scores.items():
        interval = "" if s.margin is None else f"± {number(s.margin)}"
        cells = [
            group.env,
            group.name,
            f"{s.step:,} {group.unit}",
            s.seeds,
            number(s.mean),
            interval,
        ]
        cells += [", ".join(map(number, s.returns)), f"{s.seconds / 60:.1f}"]
        lines.append(f"| {' | '.join(map(literal, cells))} |")
    measure = (
        f"mean of its last {args.last_episodes} training episodes"
        if args.last_episodes
        else "last evaluation"
    )
    lines += [
        f"\nA run's return is the {measure}. Intervals are Student's t over the seeds.",
        "In the figure, a line is the seeds' mean and a band runs from the worst to the best.",
        "\n![Learning curves](curves.png)",
    ]
    if left_out:
        lines += ["\nLeft out:\n", *(f"- {literal(f'{k}: {v}')}" for k, v in left_out.items())]
    return "\n".join(lines) + "\n"


def run_folders(source: Path) -> list[Path]:
    walk = os.walk(source, followlinks=True)
    return [Path(folder) for folder, _, files in walk if "config.json" in files]


def gather(args: Args) -> tuple[Curves, dict[Path, str]]:
    """Curves from all the sources, and why any run was left out."""
    found = {source: run_folders(source) for source in args.sources if source.is_dir()}
    runs, left_out = [], {source: "it holds no run" for source in found if not found[source]}
    folders = {folder.resolve(): folder for source in found for folder in found[source]}
    for folder in sorted(folders.values()):
        try:
            runs.append(read_run(folder, args.last_episodes, args.until))
        except Unusable as reason:
            left_out[folder] = str(reason)
    curves, repeats = pool(runs)
    for path in (source for source in args.sources if not source.is_dir()):
        for group, seeds in read_curves(path).items():
            cut = {seed: p[p[:, 0] <= (args.until or np.inf)] for seed, p in seeds.items()}
            if args.until and not all(p[0, 0] <= args.until <= p[-1, 0] for p in seeds.values()):
                left_out[path / group.env / group.name] = f"it does not cover step {args.until:,}"
                continue
            while group in curves:  # a file does not hold the settings, so it is never pooled
                group = group._replace(name=f"{group.name} ({path.name})")
            curves[group] = cut
    return {
        g: curves[g] for g in sorted(curves) if args.only in f"{g.env} {g.name}"
    }, left_out | repeats


def require_own_files(out: Path) -> None:
    """An earlier report may be replaced, and nothing else. Its files are known by their headers."""
    headers = {"report.md": TABLE_HEADER, "scores.csv": ",".join(SCORE_COLUMNS)}
    headers["curves.csv"] = ",".join(COLUMNS)
    for name in [name for name in (*headers, "curves.png") if (out / name).exists()]:
        witness = name if name in headers else "report.md"
        start = (out / witness).read_bytes()[:200] if (out / witness).is_file() else b""
        if not start.decode(errors="replace").startswith(headers[witness]):
            raise Unusable(f"{out / name} is not from a report: choose another --out")


def report(args: Args) -> None:
    require_own_files(args.out)
    if args.last_episodes < 0 or (args.until is not None and args.until < 1):
        raise Unusable("--last-episodes must be 0 or more, and --until above 0")
    curves, left_out = gather(args)
    if not curves:
        reasons = "".join(f"; {folder}: {reason}" for folder, reason in left_out.items())
        raise Unusable(f"nothing to report in {', '.join(map(str, args.sources))}{reasons}")
    if (args.out / "curves.csv").resolve() in [source.resolve() for source in args.sources]:
        raise Unusable(
            f"{args.out} holds a source, which would be overwritten: choose another --out"
        )
    scores = {group: score(seeds) for group, seeds in curves.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    write_curves(args.out / "curves.csv", curves)
    rows = [[*group, *s[:-1]] for group, s in scores.items()]
    write_csv(args.out / "scores.csv", [SCORE_COLUMNS, *rows])
    text = markdown(scores, left_out, args)
    (args.out / "report.md").write_text(text, encoding="utf-8")
    draw(args.out / "curves.png", curves)
    print(f"{text}\nThe report is in {args.out}")


def main() -> None:
    try:
        report(tyro.cli(Args, description=__doc__))
    except (Unusable, OSError, csv.Error) as error:
        print("error:", error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
