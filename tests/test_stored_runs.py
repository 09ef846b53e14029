"""Runs that a release stored still evaluate to their returns and train on."""

import importlib
import json
import re
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import cli, curve, leaves, result, saved_state, snapshot
from pytest import approx

ARCHIVE = Path(__file__).with_name("stored_runs") / "format_1.tar.xz"
RUNS = ["sac", "sac_gsde", "sac_rnn", "cql", "rank_bc", "ppo_atari"]


def unpack(name):
    """The run's script and its flags."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    script, flags = json.loads(Path("commands.json").read_text())[name].split(" ", 1)
    return importlib.import_module(script), flags


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_evaluates_to_its_returns_and_its_command_changes_nothing(name, capsys):
    script, flags = unpack(name)
    before = snapshot(".")
    cli(script, f"--eval-only --run-dir {name}")
    returns = json.loads(re.search(r"returns: (.*)", capsys.readouterr().out)[1])
    assert returns == approx(result(name)["eval_returns"], rel=1e-4)
    cli(script, flags)
    assert "already finished" in capsys.readouterr().out
    assert before.items() <= snapshot(".").items()


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_trains_on_from_its_own_weights(name):
    script, flags = unpack(name)
    steps, old = result(name)["steps"], saved_state(name)
    more = 32 if name == "ppo_atari" else 4
    total = re.search(r"--total-\w+", flags)[0]
    cli(script, f"{flags} {total} {steps + more}")
    new = saved_state(name)

    assert result(name)["steps"] == steps + more
    assert [step for step, _ in curve(name, "eval/episodic_return")] == [steps, steps + more]
    assert jax.tree.structure(new) == jax.tree.structure(old)
    before, after = (
        np.concatenate([x.ravel() for x in leaves(actor_params(state))]) for state in (old, new)
    )
    assert 0 < np.abs(after - before).max() < 0.02  # a few steps of Adam
    if "buffer" in old:
        kept = old["buffer"]["count"].min()
        assert (new["buffer"]["data"]["obs"][:kept] == old["buffer"]["data"]["obs"][:kept]).all()


def actor_params(state):
    agent = state.get("agent", state)
    return agent.get("actor", agent)["params"]
