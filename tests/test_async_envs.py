"""Envs in processes of their own."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import checkpoints, cli, identical, refusal, saved_state, start, wait_for
from test_endings import NEVER, bn, flags, is_training, sac

WORKERS = "--num-envs 2 --async-envs"


def test_workers_give_the_same_transitions_and_the_same_agent():
    env = """--env-id toy_envs:Counter-v0 --env-kwargs '{"end_chance": 0.2}' --num-envs 2"""
    cli(bn, f"{flags(bn, folder='here')} {env}")
    cli(bn, f"{flags(bn, folder='apart')} {env} --async-envs")
    assert saved_state("here")["buffer"]["data"]["terminated"].any()
    assert identical(saved_state("here"), saved_state("apart"))


@pytest.mark.parametrize("ending", ["ctrl-c", "exception", "hang", "worker killed"])
def test_any_ending_leaves_a_checkpoint_and_no_process(ending):
    mood = {"exception": "fails", "hang": "hangs"}.get(ending, "")
    command = f"{flags(sac, '1e9', mood)} {WORKERS} {NEVER} --log-interval 10"
    process = start(sac, command, start_new_session=True)
    if ending != "exception":
        wait_for(process, Path("waiting").exists if mood else is_training)
        if ending == "worker killed":
            psutil.Process(process.pid).children()[-1].kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        if ending == "hang":
            with pytest.raises(subprocess.TimeoutExpired):  # the first waits for the step to end
                process.wait(timeout=1)
            process.terminate()
    output, _ = process.communicate(timeout=120)  # which returns once every holder of the pipe ends

    assert process.returncode == (130 if ending in ("ctrl-c", "hang") else 1), output
    assert ("Traceback" in output) == (process.returncode == 1)
    assert ("the cable came out" in output) == (ending == "exception")
    assert checkpoints("run") == [60 if mood else 2 * saved_state("run")["buffer"]["count"]]


def test_an_env_that_cannot_be_built_is_refused_in_a_line(capsys):
    assert "KeyError" in refusal(sac, f"{flags(sac, mood='misconfigured')} {WORKERS}", capsys)
