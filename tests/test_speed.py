"""The benchmarks' arithmetic and processes. Nothing here is timed."""

import importlib

import overheads
import pytest
import speed
import tyro
from helpers import cli


def test_ratios_are_taken_within_each_round():
    ours = [speed.Timing(rate, 5, 1) for rate in (100, 300, 200)]
    theirs = [speed.Timing(rate, 8, 2) for rate in (50, 100, 200)]
    row = speed.table_row("sac", "sbx", theirs, ours)
    assert row == "| sac | sbx | 100.0 | 2.00 (1.00 to 3.00) | 8.0 | 2.00 |"


def test_a_script_and_another_program_are_timed_as_processes(capsys, monkeypatch):
    case = speed.Case("rank_bc_jax", speed.OFFLINE | {"batch_size": 4}, 1, 4)
    monkeypatch.setitem(speed.CASES, "tiny", case)
    cli(speed, """tiny --repeats 1 --bfloat16 --other echo "sh -c 'echo $4' sh" """)
    *ours, theirs = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert [row[1] for row in ours] == ["rank_bc_jax", "rank_bc_jax --bfloat16"]
    assert theirs[1:3] == ["echo", "1.0"]
    for row, ratio in zip(ours, theirs[3].split(", "), strict=True):
        assert abs(float(ratio.split()[0]) - float(row[2])) < 0.06


@pytest.mark.parametrize("name", speed.CASES)
def test_a_case_reaches_its_script_as_the_settings_that_its_peer_gets(name):
    case = speed.CASES[name]
    module = importlib.import_module(case.script)
    args = tyro.cli(module.Args, args=speed.script_command(case.script, case.settings)[2:])
    assert args == module.Args(**case.settings)


def test_a_chore_is_counted_at_every_interval_and_at_the_end_but_compiles_once():
    assert overheads.at_length([5.0, 2.0], total=100, interval=30) == 5 + 3 * 2
    assert overheads.at_length([5.0, 2.0], total=100, interval=500) == 5
