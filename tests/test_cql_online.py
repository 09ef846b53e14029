"""cql_jax.py --online-steps."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    checkpoints,
    cli,
    curve,
    identical,
    refusal,
    result,
    run,
    saved_state,
    start,
    wait_for,
)
from pytest import approx
from test_endings import cql, flags
from test_stored_runs import unpack

ONLINE = "--buffer-size 100 --learning-starts 5"
COUNTER = """--env-id toy_envs:Counter-v0 --env-kwargs '{"end_chance": 0.1}' --dataset logs.npz"""


def write_logs(obs):
    rows = len(obs)
    ends = {"terminals": np.zeros(rows, bool), "timeouts": np.arange(rows) % 5 == 4}
    actions = np.random.default_rng(0).uniform(-1, 1, (rows, 1))
    np.savez("logs.npz", observations=obs, actions=actions, rewards=np.ones(rows), **ends)


def stored(folder="run"):
    """The online transitions, with observations back in the env's units."""
    state = saved_state(folder)
    scaling = json.loads(Path(folder, "config.json").read_text())["scaling"]
    rows = {name: np.asarray(x)[: state["count"]] for name, x in state["buffer"].items()}
    return rows | {k: rows[k] * scaling["std"] + scaling["mean"] for k in ("obs", "next_obs")}


def test_transitions_get_the_datas_scaling_and_none_joins_two_episodes():
    write_logs(np.random.default_rng(0).uniform(0, [8, 1], (100, 2)))
    command = f"{flags(cql, 4)} {COUNTER} {ONLINE} --reward-scale 10 --reward-bias -3"
    cli(cql, f"{command} --online-steps 33")
    cli(cql, f"{command} --online-steps 80")  # which starts in the middle of an episode
    rows = stored()
    assert rows["next_obs"] == approx(rows["obs"] + [1, 0], abs=1e-5)
    assert rows["obs"][[0, 33], 0] == approx([0, 0], abs=1e-5)
    assert rows["reward"].tolist() == [7] * 80
    restarts = np.append(rows["obs"][1:, 0].round() == 0, True)
    assert rows["terminated"].any() and not (rows["terminated"] & ~restarts).any()
    assert (restarts & ~rows["terminated"]).sum() > 2  # time limits
    assert saved_state("run")["agent"]["actor"]["step"] == 4 + 75


def test_time_limits_bootstrap_and_the_penalty_is_gone():
    write_logs(np.ones((100, 1)))
    settings = """--env-id toy_envs:Constant-v0 --dataset logs.npz --gamma 0.9 --tau 0.1 --q-lr 1e-2
        --batch-size 32 --online-steps 500 --gradient-steps 2 --log-interval 100"""
    cli(cql, f"{flags(cql, 100)} {ONLINE} {settings}")
    assert curve("run", "losses/qf1_values")[-1] == (600, approx(10, abs=0.3))  # 3.57 if they end
    assert [step for step, _ in curve("run", "cql/qf1_gap")] == [100]
    assert curve("run", "charts/episodic_return")[0] == (105, 5)
    assert [step for step, _ in curve("run", "eval/episodic_return")] == [100, 600]


def test_the_flag_can_be_given_later_and_the_offline_result_stays(capsys):
    online = f"{ONLINE} --online-steps 15"
    cli(cql, f"{flags(cql, 7, folder='at-once')} {online}")
    cli(cql, flags(cql, 7))
    offline = result("run")
    cli(cql, f"{flags(cql, 7)} {online}")
    assert identical(saved_state("run"), saved_state("at-once"))
    assert json.loads(Path("run/result_7.json").read_text()) == offline
    assert checkpoints("run") == [7, 22]
    cli(cql, flags(cql, 7))
    assert "already finished" in capsys.readouterr().out

    for changed in [
        f"{flags(cql, 30)} {ONLINE}",
        f"{flags(cql, 22)} {ONLINE}",
        f"{flags(cql, 5)} {ONLINE} --online-steps 30",
        f"{flags(cql, 7)} {ONLINE} --online-steps 30 --buffer-size 50",
    ]:
        assert "cannot resume" in refusal(cql, changed, capsys)

    shutil.rmtree("run/checkpoints/22/state")
    cli(cql, f"{flags(cql, 7)} {ONLINE} --online-steps 20")
    assert "Checkpoint 22 cannot be read" in capsys.readouterr().out
    assert saved_state("run")["count"] == 20


def test_a_stored_run_goes_online():
    _, command = unpack("cql")
    steps = result("cql")["steps"]
    cli(cql, f"{command} {ONLINE} --online-steps 8")
    assert saved_state("cql")["agent"]["actor"]["step"] == steps + 3


@pytest.mark.parametrize("after", [0, 400], ids=["offline", "online"])
def test_a_kill_in_either_phase_resumes(after):
    command = f"{flags(cql, 400)} {ONLINE} --online-steps 400 --checkpoint-interval 50"
    process = start(cql, command)
    wait_for(process, lambda: max(checkpoints("run"), default=0) > after)
    process.kill()
    process.communicate()
    assert after < checkpoints("run")[-1] < after + 400
    cli(cql, f"{command} --checkpoint-interval 1000")
    state = saved_state("run")
    assert (state["count"], state["agent"]["actor"]["step"]) == (400, 795)


def test_an_env_that_raises_costs_no_step():
    command = f"{flags(cql, 4, mood='fails')} {ONLINE} --online-steps 40"
    assert "the cable came out" in run(cql, command, status=1)
    assert checkpoints("run") == [34]


def test_a_run_that_had_no_env_is_given_one_and_hears_of_clipped_observations(capsys):
    write_logs(np.zeros((100, 1)))
    command = f"--dataset logs.npz --hidden-sizes 8 --batch-size 4 --total-updates 2 {ONLINE}"
    cli(cql, f"{command} --run-dir run")
    command += " --run-dir run --online-steps 9"
    assert "needs an --env-id" in refusal(cql, command, capsys)
    with pytest.warns(UserWarning, match="observation 0 is far outside"):
        cli(cql, f"{command} --env-id toy_envs:Constant-v0")
    assert (result("run")["steps"], result("run")["eval_return_mean"]) == (11, 5)
