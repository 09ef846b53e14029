"""Ways to run a script and to read what it left."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
PUBLIC_DATA = ROOT.parent / "shared" / "data"
needs_public_data = pytest.mark.skipif(
    not PUBLIC_DATA.is_dir(), reason="the public datasets are not beside this checkout"
)


def cli(script, flags):
    """Run the script's command line in this process."""
    with mock.patch.object(sys, "argv", [script.__name__, *shlex.split(flags)]):
        script.main()


def refusal(script, flags, capsys):
    """The one line with which bad input is refused, having left no run behind."""
    before = set(Path().rglob("config.json"))
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli(script, flags)
    lines = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert len(lines) == 1
    assert set(Path().rglob("config.json")) == before
    assert not Path("runs").exists()
    return lines[0]


def start(script, flags, **options):
    command = [sys.executable, getattr(script, "__file__", script), *shlex.split(flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def run(script, flags, status=0, **options):
    """Run the script as a process and return all that it printed."""
    process = start(script, flags, **options)
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_after_a_checkpoint(script, flags, run_dir):
    process = start(script, f"{flags} --run-dir {run_dir}")
    wait_for(process, lambda: checkpoints(run_dir))
    process.kill()
    process.communicate()
    assert not Path(run_dir, "result.json").exists()


def checkpoints(run_dir):
    return sorted(int(p.name) for p in Path(run_dir).glob("checkpoints/*") if p.name.isdigit())


def saved_state(run_dir):
    folder = Path(run_dir, "checkpoints", str(checkpoints(run_dir)[-1]), "state")
    return ocp.StandardCheckpointer().restore(folder.resolve())


def result(run_dir):
    return json.loads(Path(run_dir, "result.json").read_text())


def events(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def curve(run_dir, tag):
    """(step, value) pairs, as TensorBoard would show them."""
    return [(event.step, event.value) for event in events(run_dir).Scalars(tag)]


def snapshot(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


def leaves(tree):
    def plain(x):
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return [plain(x) for x in jax.tree.leaves(tree)]


def identical(a, b):
    return all(np.array_equal(x, y) for x, y in zip(leaves(a), leaves(b), strict=True))


def assert_close(a, b, atol=1e-5):
    for x, y in zip(leaves(a), leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=atol)


def play(env, policy, seed):
    """One episode's return, as a user of load_policy would get it."""
    obs, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, done = total + float(reward), terminated or truncated
    return total
