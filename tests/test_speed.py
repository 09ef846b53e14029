"""The speed comparison's arithmetic and processes. Nothing here is timed."""

import speed
from helpers import cli


def test_ratios_are_taken_within_each_round():
    ours = [speed.Timing(rate, 5, 1) for rate in (100, 300, 200)]
    theirs = [speed.Timing(rate, 8, 2) for rate in (50, 100, 200)]
    row = speed.table_row("sac", "sbx", theirs, ours)
    assert row == "| sac | sbx | 100.0 | 2.00 (1.00 to 3.00) | 8.0 | 2.00 |"


def test_a_script_and_another_program_are_timed_as_processes(capsys, monkeypatch):
    case = speed.Case("rank_bc_jax", speed.OFFLINE | {"batch_size": 4}, 1, 4)
    monkeypatch.setitem(speed.CASES, "tiny", case)
    cli(speed, """tiny --repeats 1 --other echo "sh -c 'echo $4' sh" """)
    ours, theirs = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert (ours[1], theirs[1], theirs[2]) == ("rank_bc_jax", "echo", "1.0")
    assert abs(float(theirs[3].split()[0]) - float(ours[2])) < 0.06
