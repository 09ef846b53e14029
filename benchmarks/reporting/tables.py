"""The table of scores, as Markdown and as LaTeX."""

import re
from pathlib import Path

from reporting.curves import Group
from reporting.scores import Score

MARKDOWN_START = "| env | name | length | seeds | return | 95% interval |"
LATEX_START = "% Scores from onefile-rl's report."
LATEX_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "|": "bar"}
LATEX_WORDS |= {"<": "less", ">": "greater"}


def number(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}"


def cells(scores: dict[Group, Score]) -> list[dict[str, str]]:
    """Each row's text, by the column's heading."""
    rows = []
    for group, s in scores.items():
        row = {"env": group.env, "name": group.name, "length": f"{s.step:,} {group.unit}"}
        row |= {"seeds": str(s.seeds), "return": number(s.mean)}
        row["95% interval"] = "" if s.margin is None else f"± {number(s.margin)}"
        row["curve's mean"] = number(s.curve_mean)
        if any(other.success_rate is not None for other in scores.values()):
            row["success"] = "" if s.success_rate is None else f"{s.success_rate:.0%}"
        row["each seed"] = ", ".join(map(number, s.returns))
        rows.append(row | {"minutes": f"{s.seconds / 60:.1f}"})
    return rows


def as_markdown(text: str) -> str:
    return re.sub(r"[\\`*|<>\[\]&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def as_latex(text: str) -> str:
    def escape(found: re.Match) -> str:
        char = found[0]
        if char in LATEX_WORDS:
            return f"\\text{LATEX_WORDS[char]}{{}}"
        return {"±": r"$\pm$", "[": "{[}", "*": "{*}", "-": "-{}"}.get(char, f"\\{char}")

    return re.sub(r"[\\~^|<>&%$#_{}±\[*]|-(?=-)", escape, " ".join(text.split()))


def markdown(scores: dict[Group, Score], left_out: dict[Path, str], last_episodes: int) -> str:
    rows = cells(scores)
    lines = [f"| {' | '.join(rows[0])} |", "|---" * len(rows[0]) + "|"]
    lines += [f"| {' | '.join(map(as_markdown, row.values()))} |" for row in rows]
    training = f"mean of its last {last_episodes} training episodes"
    lines += [
        f"\nA run's return is the {training if last_episodes else 'last evaluation'}.",
        "Intervals are Student's t over the seeds, in the table and as the figure's bands.",
        "\n![Learning curves](curves.png)",
    ]
    if left_out:
        lines += ["\nLeft out:\n", *(f"- {as_markdown(f'{k}: {v}')}" for k, v in left_out.items())]
    return "\n".join(lines) + "\n"


def latex(scores: dict[Group, Score]) -> str:
    rows = [{k: v for k, v in row.items() if k != "each seed"} for row in cells(scores)]
    header, *body = (
        " & ".join(map(as_latex, row)) + r" \\" for row in [rows[0], *map(dict.values, rows)]
    )
    lines = [f"{LATEX_START} It needs \\usepackage{{booktabs}}."]
    lines += [f"\\begin{{tabular}}{{ll{'r' * (len(rows[0]) - 2)}}}", r"\toprule", header]
    return "\n".join([*lines, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
