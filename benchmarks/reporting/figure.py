"""The learning curves: a panel for each env, and one legend."""

import math
import re
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from reporting.curves import Curves
from reporting.scores import aligned, margin

PANEL = 2.6, 2.0  # inches; three side by side fill a two-column page
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"  # Okabe, Ito
STYLE: dict = {"text.parse_math": False, "font.size": 8, "pdf.fonttype": 42}  # no Type 3 fonts
STYLE |= {
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot(axes: Axes, seeds: dict[int, np.ndarray], minutes: bool, index: int) -> None:
    curve = aligned(seeds)
    x, mean = curve.seconds / 60 if minutes else curve.steps, curve.returns.mean(axis=0)
    turn, colour = divmod(index, len(COLOURS))
    line: dict = {"color": COLOURS[colour], "linestyle": ("-", "--", ":", "-.")[turn % 4]}
    axes.plot(x, mean, linewidth=1.3, marker="o" if len(x) < 6 else "", markersize=2.5, **line)
    if (half := margin(curve.returns)) is not None:
        axes.fill_between(x, mean - half, mean + half, color=line["color"], alpha=0.15, linewidth=0)


@rc_context(STYLE)
def draw(folder: Path, curves: Curves, minutes: bool, columns: int | None) -> None:
    panels = sorted({(group.env, group.unit) for group in curves})
    names = sorted({group.name for group in curves})
    columns = min(columns or (2 if len(panels) == 4 else 3), len(panels))
    rows, width = math.ceil(len(panels) / columns), max(PANEL[0] * columns, 3.6)
    labels = {name: textwrap.fill(name, 40) for name in names}
    longest = max(len(line) for label in labels.values() for line in label.splitlines() or [""])
    across = max(int(width / (0.6 + 0.065 * longest)), 1)  # entries side by side in the legend
    legend_lines = math.ceil(len(names) / across) * max(x.count("\n") + 1 for x in labels.values())
    figure = Figure((width, PANEL[1] * rows + 0.18 * legend_lines), layout="constrained")

    handles = {}
    for number, (env, unit) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, number + 1)
        groups = [group for group in curves if (group.env, group.unit) == (env, unit)]
        for group in groups:
            plot(axes, curves[group], minutes, names.index(group.name))
            handles[group.name] = axes.lines[-1]
        # Few seeds give a band far wider than any return, which is let run off the panel.
        returns = np.concatenate([p[:, 2] for group in groups for p in curves[group].values()])
        room = 0.08 * (np.ptp(returns) or 1)
        axes.set(xlim=0, ylim=(returns.min() - room, returns.max() + room))
        axes.set(title=re.sub(r"^[\w.]+:(?=\S)", "", env), xlabel="minutes" if minutes else unit)
        axes.set_ylabel("" if number % columns else "return")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if not minutes:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    entries = [handles[name] for name in names], [*labels.values()]
    figure.legend(*entries, loc="outside lower center", ncols=across, frameon=False)
    figure.savefig(folder / "curves.png", dpi=200)
    figure.savefig(folder / "curves.pdf", metadata={"CreationDate": None})
