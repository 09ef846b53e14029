"""Success rates, the env's info, the best policy, and what a person sees."""

import itertools
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, curve, events, identical, refusal, result
from pytest import approx
from test_endings import cql, each, flags, rnn, sac

JUDGED = "--env-id toy_envs:Judged-v0 --log-info miss"


def counted():
    """From the env's own log: whether each episode's last step was a hit, and its mean miss."""
    steps = np.loadtxt("steps.log").reshape(-1, 6, 2)
    return steps[:, -1, 0], steps[..., 1].mean(axis=1)


@pytest.mark.parametrize(("script", "key"), [(sac, "is_success"), (rnn, "success")])
def test_success_is_an_episodes_last_step_and_silence_is_failure(script, key, capsys):
    env = f"""{JUDGED} --env-kwargs '{{"key": "{key}"}}'"""
    cli(script, f"{flags(script, 120)} {env} --eval-episodes 20 --log-interval 60")
    success, miss = counted()
    assert 0 < success[20:].mean() < 1
    for tag, column in {"charts/success_rate": success, "info/miss": miss}.items():
        expected = [(60, approx(column[:10].mean())), (120, approx(column[10:20].mean()))]
        assert curve("run", tag) == expected
    assert curve("run", "eval/success_rate") == [(120, approx(success[20:].mean()))]
    assert curve("run", "eval/info/miss") == [(120, approx(miss[20:].mean()))]
    assert result("run")["eval_success_rate"] == approx(success[20:].mean())
    assert f"success_rate {success[20:].mean():.4g}" in capsys.readouterr().out


def test_an_offline_run_reports_success():
    rows = np.random.default_rng(0).uniform(-1, 1, (50, 4))
    columns = {"observations": rows[:, :2], "actions": rows[:, 2], "rewards": rows[:, 3]}
    np.savez("logs.npz", **columns, terminals=np.arange(50) % 5 == 4)
    cli(cql, f"{flags(cql, 2)} {JUDGED} --dataset logs.npz --eval-episodes 20")
    assert 0 < result("run")["eval_success_rate"] == approx(counted()[0].mean())


def test_a_compiled_env_reports_success_and_info():
    env = "--env-id toy_jax_envs:Judged --log-info age --eval-episodes 10"
    cli(rnn, f"{flags(rnn, 40)} {env}")
    with rnn.open_envs(rnn.Args(env_id="toy_jax_envs:Judged")) as (envs, _):
        names = envs.reset(1_000_000 + np.arange(10))[1][:, 1]
    assert 0 < result("run")["eval_success_rate"] == approx(np.mean(names > 0.5))
    assert curve("run", "info/age") == curve("run", "eval/info/age") == [(40, 1.5)]  # 0, 1, 2, 3
    assert 0 < curve("run", "charts/success_rate")[0][1] < 1


def test_a_key_that_is_missing_or_no_number_is_named(capsys):
    with pytest.warns(UserWarning, match="no number under mis$"):
        cli(sac, f"{flags(sac, 12)} {JUDGED} mis")
    assert "info/mis" not in events("run").Tags()["scalars"]
    with pytest.raises(SystemExit, match="2"):
        cli(sac, f"{flags(sac, 12, folder='other')} {JUDGED} name")
    assert "--log-info name is not a number" in capsys.readouterr().err


def test_the_best_policy_outlives_worse_ones_and_a_resume(capsys):
    Path("pay").write_text("1e-5 3e-5 2e-5 -1 2.5e-5 7")
    fickle = "--env-id toy_envs:Fickle-v0 --eval-interval 10 --checkpoint-interval 10"
    cli(sac, f"{flags(sac, 30)} {fickle} --keep-checkpoints 9")
    assert "step 20: return 3e-05" in capsys.readouterr().out
    cli(sac, f"{flags(sac, 50)} {fickle}")
    assert "the policy of step 20, which scored higher" in capsys.readouterr().out
    assert result("run")["eval_return_mean"] == 2.5e-5
    (kept,) = Path("run/best_policy").iterdir()
    assert not (kept / "state").exists()

    obs = np.ones(1)
    best, newest = sac.load_policy("run", best=True)(obs), sac.load_policy("run")(obs)
    for step in (50, 30):
        Path(f"run/checkpoints/{step}").rename(f"later-{step}")
    assert identical(best, sac.load_policy("run")(obs)) and not identical(best, newest)


def test_success_outranks_return_and_a_tie_goes_to_the_later():
    best, policy = sac.Best(Path("run"), resumed=False), {"w": np.zeros(1)}
    for step, (success, score) in enumerate(
        [(0.5, 9.0), (0.8, 1.0), (0.8, 2), (0.8, 2), (0.7, 99)]
    ):
        best.offer(step, policy, {"success_rate": success, "episodic_return": score})
    assert sac.Best(Path("run"), resumed=True).progress["step"] == 3
    assert "step" not in sac.Best(Path("run"), resumed=False).progress


@each()
def test_the_last_lines_give_a_command_that_evaluates_the_best_policy(script, capsys):
    cli(script, f"{flags(script, 20, folder=shlex.quote('my run'))} --eval-interval 10")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Device: cpu"
    assert any(line.startswith("Compiling") for line in lines)
    (command,) = [shlex.split(line) for line in lines if "--eval-only" in line]
    cli(script, f"{shlex.join(command[1:])} --best")
    returns = json.loads(re.search("returns: (.*)", capsys.readouterr().out)[1])
    assert returns == approx([max(y for _, y in curve("my run", "eval/episodic_return"))])


def test_best_needs_an_evaluated_run(capsys):
    assert "--best needs --eval-only" in refusal(sac, f"{flags(sac)} --best", capsys)
    cli(sac, f"{flags(sac)} --eval-episodes 0")
    assert "kept no best policy" in refusal(sac, "--eval-only --best --run-dir run", capsys)


def test_eval_seed_gives_runs_the_same_starts(monkeypatch):
    seeds = []
    monkeypatch.setattr(sac, "play", lambda env, _, seed, video: seeds.append(seed) or ONE)
    for seed in (1, 2):
        cli(sac, f"{flags(sac, folder=seed)} --seed {seed} --eval-seed 7 --eval-episodes 2")
    cli(sac, "--eval-only --run-dir 1 --eval-episodes 1")
    cli(sac, "--eval-only --run-dir 1 --eval-episodes 1 --eval-seed 3")
    assert seeds == [7_000_000, 7_000_001] * 2 + [7_000_000, 3_000_000]


ONE = {"episodic_return": 1.0}


def test_a_log_file_gets_a_line_a_minute(monkeypatch, capsys):
    clock = itertools.chain([0, 59, 60, 60, 119, 180], itertools.repeat(180))
    with sac.ExitStack() as stack:
        monkeypatch.setattr(sac, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
        progress = sac.Progress(100, 1000, stack)
        for step in (150, 160, 200, 400):
            progress.show(step)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "step 160 of 1000: 1.0 a second, 14:00 left",
        "step 400 of 1000: 2.0 a second, 05:00 left",
    ]
