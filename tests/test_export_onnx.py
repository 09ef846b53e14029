"""Exported policies, run by onnxruntime."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from helpers import cli, refusal
from onefile_rl import export_onnx
from test_endings import bn, cql, flags, ppo, rank, rnn, sac
from test_forks import fork
from test_stored_runs import unpack

RAW = """--env-id toy_envs:Aim-v0 --env-kwargs '{"unit": 1e-3, "origin": 0.5, "bound": 3}'"""


def assert_agrees(policy, env, file="policy.onnx"):
    seen = [env.reset(seed=seed)[0] for seed in range(20)]
    flat = np.float32([gym.spaces.flatten(env.observation_space, obs) for obs in seen])
    session, actions = onnxruntime.InferenceSession(file), np.array([*map(policy, seen)])
    assert np.ptp(actions, axis=0).min() > 3e-4
    for rows in (1, 20):
        (exported,) = session.run(["action"], {"observation": flat[:rows]})
        np.testing.assert_allclose(exported, actions[:rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("script", "more"),
    [
        (sac, "--env-id toy_envs:Reach-v0 --hidden-sizes" + " 64" * 12),
        (sac, "--env-id Pendulum-v1 --use-sde --bfloat16 --hidden-sizes 8 8"),
        (sac, f"{RAW} --normalize-obs"),
        (bn, "--env-id toy_envs:Gauged-v0"),
        (cql, "--env-id Pendulum-v1"),
        (rank, "--env-id Pendulum-v1 --dropout-rate 0.5"),
    ],
    ids=["dict, deep, matrix", "gsde", "standardised", "a constant entry", "cql", "rank"],
)
def test_the_file_acts_as_load_policy_does(script, more):
    cli(script, f"{flags(script, 20)} {more}")
    cli(export_onnx, "run --out policy.onnx")
    args, _ = script.read_config("run")
    assert_agrees(script.load_policy("run"), script.make_env(args, args.env_id))


def test_the_best_policy_can_be_exported():
    Path("pay").write_text("1 0")
    cli(sac, f"{flags(sac, 40)} --env-id toy_envs:Fickle-v0 --eval-interval 20")
    cli(export_onnx, "run --best --out best.onnx")
    obs = np.ones((1, 1), np.float32)
    (action,) = onnxruntime.InferenceSession("best.onnx").run(None, {"observation": obs})
    assert action[0] == pytest.approx(sac.load_policy("run", best=True)(obs[0]), abs=1e-5)
    assert action[0] != pytest.approx(sac.load_policy("run")(obs[0]), abs=1e-4)


@pytest.mark.parametrize("name", ["sac", "cql"])
def test_a_stored_run_can_be_exported(name):
    script, _ = unpack(name)
    cli(export_onnx, f"{name} --out policy.onnx")
    args, _ = script.read_config(name)
    assert_agrees(script.load_policy(name), script.make_env(args, args.env_id))


@pytest.mark.parametrize(
    "edit",
    [
        ("x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)", "x = nn.gelu(x)"),
        ("layer_norm: bool = False\n\n    @nn", "layer_norm: bool = True\n\n    @nn"),
    ],
    ids=["another activation", "another layer"],
)
def test_a_fork_with_another_network_is_refused(edit, capsys):
    cli(fork("sac_jax", edit), flags(sac, 10))
    assert "cannot be exported" in refusal(export_onnx, "run --out policy.onnx", capsys)
    assert not Path("policy.onnx").exists()


def test_bad_input_is_refused_and_nothing_is_replaced(capsys):
    Path("mine.onnx").write_text("the user's")
    assert "exists already" in refusal(export_onnx, "run --out mine.onnx", capsys)
    assert "must end in .onnx" in refusal(export_onnx, "run --out policy", capsys)
    assert "not a run folder" in refusal(export_onnx, "run --out policy.onnx", capsys)
    for script, name in {rnn: "sac_rnn", ppo: "ppo_atari"}.items():
        assert unpack(name)[0] is script
        assert "cannot be exported" in refusal(export_onnx, f"{name} --out policy.onnx", capsys)
    assert Path("mine.onnx").read_text() == "the user's"
