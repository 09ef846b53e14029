"""The report: what it reads, what it pools and what it writes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import report
from helpers import ROOT, cli, curve, refusal, result
from matplotlib.image import imread
from pytest import approx
from reporting import curves, figure, scores, tables
from tensorboardX import SummaryWriter

import sac_jax as sac


def write_run(folder, seed, returns, finished=True, script="text", facts=None, success=(), **flags):
    """A run that was evaluated every 100 steps, which took it a minute."""
    with SummaryWriter(f"runs/{folder}") as writer:
        for i, value in enumerate(returns, 1):
            writer.add_scalar("charts/seconds", 60 * i, 100 * i)
            writer.add_scalar("eval/episodic_return", value, 100 * i)
            if success:
                writer.add_scalar("eval/success_rate", success[i - 1], 100 * i)
    args = {"env_id": "Env-v0", "exp_name": "sac", "seed": seed, "tau": 0.005, "run_dir": folder}
    Path("runs", folder, "config.json").write_text(
        json.dumps({"args": args | flags, **(facts or {})})
    )
    Path("runs", folder, "sac.py").write_text(script)
    if finished:
        Path("runs", folder, "result.json").write_text("{}")


def table(path="report/scores.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_table_has_the_mean_and_students_interval():
    for seed, last in enumerate([10, 20, 30]):
        write_run(f"deep/{seed}", seed, [0, last], eval_interval=seed)
    cli(report, "runs runs/deep")
    (row,) = table()
    assert (row["seeds"], row["step"], float(row["mean"])) == ("3", "200", 20)
    assert float(row["margin"]) == approx(4.3027 * 10 / 3**0.5, rel=1e-4)
    assert (
        "| Env-v0 | sac | 200 steps | 3 | 20 | ± 24.8 | 10 | 10, 20, 30 | 2.0 |"
        in Path("report/report.md").read_text()
    )
    assert imread("report/curves.png").std() > 0.05


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"tau": 0.01}, "sac tau=0.01"),
        ({"new_flag": True}, "sac new_flag=True"),
        ({"exp_name": "fork"}, "fork"),
        ({"script": "edited"}, "sac script="),
        ({"facts": {"dataset": "abc"}}, "sac data=abc"),
        ({"facts": {"scores or preferences": "abc"}}, "sac labels=abc"),
    ],
)
def test_runs_that_differ_are_never_pooled(change, name):
    write_run("a", 1, [1]), write_run("b", 2, [2]), write_run("c", 3, [30], **change)
    found, _ = report.gather(report.Args())
    by_seeds = {tuple(seeds): group.name for group, seeds in found.items()}
    assert by_seeds.keys() == {(1, 2), (3,)}
    assert by_seeds[3,].startswith(name)


def test_a_run_whose_script_was_edited_half_way_is_not_pooled():
    write_run("a", 1, [1]), write_run("b", 2, [2])
    Path("runs/b/sac_from_50.py").write_text("edited")
    assert len(report.gather(report.Args())[0]) == 2


def test_unfinished_repeated_and_unreadable_runs_are_named_and_not_counted():
    write_run("a", 1, [1, 2]), write_run("again", 1, [5, 5]), write_run("cut", 2, [9], False)
    write_run("broken", 3, [7, 7]), write_run("silent", 4, [])
    Path("runs/broken/config.json").write_text("{")
    cli(report, "")
    assert [(row["seeds"], row["mean"]) for row in table()] == [("1", "2.0")]
    text = Path("report/report.md").read_text()
    for line in (
        "again: a second run",
        "cut: unfinished, at step 100",
        "broken: not",
        "silent: no ev",
    ):
        assert f"- runs/{line}" in text
    cli(report, "--until 100")
    assert [(row["seeds"], row["mean"]) for row in table()] == [("2", "5.0")]


def test_seeds_evaluated_at_different_steps_are_compared_where_both_have_data():
    seeds = {
        1: np.array([[10, 1, 0, 0], [30, 3, 4, 0]]),
        2: np.array([[20, 4, 1, 0], [40, 8, 3, 0]]),
    }
    assert [x.tolist() for x in scores.aligned(seeds)[:3]] == [
        [20, 30],
        [3, 4.5],
        [[2, 4], [1, 2]],
    ]


def test_a_group_is_scored_where_all_its_seeds_were_evaluated():
    seeds = {2: np.array([[5, 1, 6, 0], [10, 2, 0, 0]]), 1: np.array([[5, 1, 4, 0], [9, 2, 90, 0]])}
    assert (report.score(seeds).step, report.score(seeds).returns) == (5, [4, 6])


def test_linked_runs_are_found_and_an_empty_source_is_named():
    write_run("a", 1, [1])
    Path("links").mkdir(), Path("empty").mkdir()
    Path("links/a").symlink_to(Path("runs/a").resolve())
    found, left_out = report.gather(report.Args((Path("links"), Path("empty"))))
    assert (len(found), list(left_out)) == (1, [Path("empty")])


def test_a_real_runs_curves_are_what_tensorboard_shows_even_after_a_kill():
    flags = "--env-id Pendulum-v1 --eval-interval 300 --eval-episodes 1 --hidden-sizes 8"
    flags += " --buffer-size 900 --run-dir runs/a"
    cli(sac, f"{flags} --total-timesteps 300")
    with SummaryWriter("runs/a", filename_suffix=".killed") as writer:  # past the checkpoint
        writer.add_scalar("eval/episodic_return", 1e6, 450)
    (killed,) = Path("runs/a").glob("*.killed")
    first = min(set(Path("runs/a").glob("events*")) - {killed})
    killed.rename(f"{first}.killed").write_bytes(
        Path(f"{first}.killed").read_bytes() + b"\x40" + bytes(20)
    )
    cli(sac, f"{flags} --total-timesteps 900")
    points = curves.read_points(Path("runs/a"), 0, None)
    assert [tuple(row) for row in points[:, ::2]] == curve("runs/a", "eval/episodic_return")
    assert points[:, 0].tolist() == [300, 600, 900]
    assert points[-1, 2] == approx(result("runs/a")["eval_return_mean"])
    games = [value for _, value in curve("runs/a", "charts/episodic_return")]
    assert curves.read_points(Path("runs/a"), 2, None)[-1, 2] == approx(np.mean(games[-2:]))


def test_saved_curves_give_the_same_report_and_odd_names_stay_text():
    name = "=_a|b $\\x$ <i>"
    write_run("a", 1, [1, 2], exp_name=name), write_run("b", 2, [3, 5], exp_name=name)
    cli(report, "runs")
    cli(report, "report/curves.csv --out again")
    assert table()[0]["name"] == f"'{name}"
    assert r"| =\_a\|b \$\\x\$ \<i\> |" in Path("report/report.md").read_text()
    assert all(
        Path("again", p.name).read_bytes() == p.read_bytes() for p in Path("report").iterdir()
    )
    cli(report, "runs report/curves.csv --out both")
    assert [row["seeds"] for row in table("both/scores.csv")] == ["2", "2"]


def test_curves_that_a_spreadsheet_saved_are_read():
    text = "My curves\n\nEnv;Name;Unit;Seed;Step;Seconds;Return;\nE;n;steps;1;1E+03;2;-3.5;\n;;;\n"
    Path("c.csv").write_text(text, "utf-8-sig", newline="\r\n")
    assert curves.read_curves(Path("c.csv"))["E", "n", "steps"][1][:, :3].tolist() == [
        [1000, 2, -3.5]
    ]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", "nowhere", "nowhere"),
        ("", ".", "nothing to report"),
        ("a,b\n1,2", "curves.csv", "header"),
        ("{}\nTotal,,,1,5,2,3", "curves.csv", "line 2"),
        ("{}\nE,n,steps,1,5,2,3,5", "curves.csv", "line 2"),
        ("{}\nE,n,steps,1,5,2,3\nE,n,steps,1,5,2,4", "curves.csv", "already has step 5"),
        ("{}\nE,n,steps,1,5,2,3", "curves.csv --out .", "overwritten"),
        ("{}\nE,n,steps,1,5,2,3", "curves.csv --until 6", "does not cover step 6"),
        ("{},success\nE,n,steps,1,5,2,3,80", "curves.csv", "line 2"),
        ("{}\nE,n,steps,1,5,2,3", "curves.csv --rename m x", "no 'm' among ['E', 'n']"),
        ("{}\nE,n,steps,1,5,2,3\nE,m,steps,1,5,2,3", "curves.csv --rename m n", "of its own"),
    ],
)
def test_bad_input_is_one_line(text, flags, cause, capsys):
    Path("curves.csv").write_text(text.format(",".join(curves.COLUMNS)))
    assert cause in refusal(report, flags, capsys)


@pytest.mark.parametrize(
    "name", ["scores.csv", "curves.csv", "report.md", "curves.png", "curves.pdf", "scores.tex"]
)
def test_a_report_replaces_an_earlier_one_but_no_file_of_the_users(name, capsys):
    write_run("one", 1, [1, 2])
    cli(report, "runs")
    cli(report, "runs")
    Path("mine").mkdir()
    Path("mine", name).write_text("episode,score\n0,1\n")
    with pytest.raises(SystemExit, match="2"):
        cli(report, "runs --out mine")
    assert f"{name} is not from a report" in capsys.readouterr().err
    assert [path.read_text() for path in Path("mine").iterdir()] == ["episode,score\n0,1\n"]


def test_the_published_curves_can_be_read():
    found, left_out = report.gather(report.Args(tuple((ROOT / "docs" / "curves").glob("*.csv"))))
    assert {group.name.split("-")[0] for group in found} >= {p.stem for p in ROOT.glob("*_jax.py")}
    assert not left_out


def test_success_rates_reach_every_table_and_survive_saving():
    write_run("a", 1, [1, 3], success=[0, 0.5]), write_run("b", 2, [2, 6], success=[1, 1])
    write_run("c", 1, [1], env_id="Plain-v0")
    cli(report, "runs")
    cli(report, "report/curves.csv --out again")
    rows = [(row["curve_mean"], row["success_rate"]) for row in table("again/scores.csv")]
    assert rows == [("3.0", "0.75"), ("1.0", "")]
    assert "| 3 | 75% | 3, 6 |" in Path("again/report.md").read_text()
    assert r"& 3 & 75\% & 2.0 \\" in Path("again/scores.tex").read_text()


def test_a_seed_without_times_does_not_shorten_the_others():
    seeds = {seed: np.array([[100, time, 5, np.nan]]) for seed, time in enumerate([0, 60, 120])}
    assert scores.score(seeds).seconds == 90
    assert scores.score({0: seeds[0]}).seconds == 0


def test_latex_shows_a_name_as_it_is():
    assert tables.as_latex(r"[a_b] 5% & $x^2$ #{\y} --z") == (
        r"{[}a\_b] 5\% \& \$x\textasciicircum{}2\$ \#\{\textbackslash{}y\} -{}-z"
    )


def test_the_figure_has_a_panel_per_env_new_labels_and_the_tables_interval(monkeypatch):
    for seed, last in enumerate([10, 20, 30]):
        write_run(f"a{seed}", seed, [0, last])
        write_run(f"b{seed}", 1, [0, 1], env_id=f"Other-v{seed}")
    drawn = []
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *_, **__: drawn.append(self))
    cli(report, "runs --x minutes --rename sac '_SAC $' Env-v0 Cart")
    first, *others = drawn[0].axes
    assert [axes.get_subplotspec().get_geometry()[:2] for axes in others] == [(2, 2)] * 3
    assert (first.get_title(), first.lines[0].get_xdata().tolist()) == ("Cart", [1, 2])
    assert [text.get_text() for text in drawn[0].legends[0].texts] == ["_SAC $"]
    band = first.collections[0].get_paths()[0].vertices[:, 1]
    half = float(table()[0]["margin"])
    assert (band.min(), band.max()) == approx((20 - half, 20 + half))
