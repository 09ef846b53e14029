"""Learning curves and a table of scores, from folders of runs and from saved curves.

    python benchmarks/report.py runs docs/curves/sac.csv --out report

It writes a table (report.md, scores.tex, scores.csv), a figure (curves.png, curves.pdf), and
curves.csv, from which it can make them again.
"""

import csv
import dataclasses
import os
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from reporting.curves import (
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
from reporting.figure import draw
from reporting.scores import Score, score
from reporting.tables import LATEX_START, MARKDOWN_START, latex, markdown

SCORE_COLUMNS = [*Group._fields, *Score._fields[:-1]]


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
    x: Literal["steps", "minutes"] = "steps"
    """what the figure's curves are drawn against"""
    columns: int | None = None
    """panels side by side in the figure; None is up to 3"""
    rename: dict[str, str] = dataclasses.field(default_factory=dict)
    """OLD NEW pairs: what to call a name or an env in the figure and the tables"""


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


def renamed(curves: Curves, labels: dict[str, str]) -> Curves:
    known = {word for group in curves for word in group[:2]}
    for old in labels.keys() - known:
        raise Unusable(f"--rename: there is no {old!r} among {sorted(known)}")
    new = {
        Group(labels.get(g.env, g.env), labels.get(g.name, g.name), g.unit): curves[g]
        for g in curves
    }
    if len(new) < len(curves) or not all(map(str.strip, labels.values())):
        raise Unusable("--rename must leave each curve of an env a name of its own")
    return new


def require_own_files(out: Path) -> None:
    """An earlier report may be replaced, and nothing else. Its files are known by their headers."""
    headers = {"report.md": MARKDOWN_START, "scores.tex": LATEX_START}
    headers |= {"scores.csv": ",".join(SCORE_COLUMNS[:8]), "curves.csv": ",".join(COLUMNS)}
    for name in [name for name in (*headers, "curves.png", "curves.pdf") if (out / name).exists()]:
        witness = {"curves.png": "report.md", "curves.pdf": "scores.tex"}.get(name, name)
        start = (out / witness).read_bytes()[:200] if (out / witness).is_file() else b""
        if not start.decode(errors="replace").startswith(headers[witness]):
            raise Unusable(f"{out / name} is not from a report: choose another --out")


def report(args: Args) -> None:
    require_own_files(args.out)
    if args.last_episodes < 0 or any(n is not None and n < 1 for n in (args.until, args.columns)):
        raise Unusable("--last-episodes must be 0 or more, and --until and --columns above 0")
    curves, left_out = gather(args)
    if not curves:
        reasons = "".join(f"; {folder}: {reason}" for folder, reason in left_out.items())
        raise Unusable(f"nothing to report in {', '.join(map(str, args.sources))}{reasons}")
    if (args.out / "curves.csv").resolve() in [source.resolve() for source in args.sources]:
        raise Unusable(
            f"{args.out} holds a source, which would be overwritten: choose another --out"
        )
    curves = renamed(curves, args.rename)
    scores = {group: score(seeds) for group, seeds in curves.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    write_curves(args.out / "curves.csv", curves)
    rows = [[*group, *s[:-1]] for group, s in scores.items()]
    write_csv(args.out / "scores.csv", [SCORE_COLUMNS, *rows])
    text = markdown(scores, left_out, args.last_episodes)
    (args.out / "report.md").write_text(text, encoding="utf-8")
    (args.out / "scores.tex").write_text(latex(scores), encoding="utf-8")
    draw(args.out, curves, args.x == "minutes", args.columns)
    print(f"{text}\nThe report is in {args.out}")


def main() -> None:
    try:
        report(tyro.cli(Args, description=__doc__))
    except (Unusable, OSError, csv.Error) as error:
        print("error:", error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
