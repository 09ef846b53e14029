"""A fork that edits only the top half of a script keeps all that the bottom half does."""

import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, curve, result


def fork(script, *edits):
    top, bottom = (ROOT / f"{script}.py").read_text("utf-8").split("# The algorithm ends here")
    for old, new in edits:
        assert top.count(old) == 1
        top = top.replace(old, new)
    Path("fork.py").write_text(f"{top}# The algorithm ends here{bottom}", "utf-8")
    spec = importlib.util.spec_from_file_location("fork", Path("fork.py").resolve())
    sys.modules["fork"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


N_STEP = '''
    def sample_n_steps(self, key, args):
        """Transitions whose reward and next observation are up to n steps on."""
        capacity, num_envs = self.data.reward.shape
        held = self.count.clip(max=capacity) * num_envs
        index = jax.random.randint(key, (args.batch_size,), 0, held)
        time = self.count - 1 - index // num_envs
        batch = last = jax.tree.map(lambda ring: ring[time % capacity, index % num_envs], self.data)
        reward, discount = batch.reward, jnp.full(args.batch_size, args.gamma)
        for _ in range(args.n_step - 1):
            goes_on = ~(last.terminated | last.truncated) & (time < self.count - 1)
            time += goes_on
            last = jax.tree.map(lambda ring: ring[time % capacity, index % num_envs], self.data)
            reward += goes_on * discount * last.reward
            discount *= jnp.where(goes_on, args.gamma, 1)
        return last.replace(obs=batch.obs, action=batch.action, reward=reward, discount=discount)

    def end_episodes('''


def test_n_step_returns_in_sac():
    script = fork(
        "sac_jax",
        ("    tau: float", "    n_step: int = flag(3, above=0)\n    tau: float"),
        ("    truncated: Any  # (B,)\n", "    truncated: Any\n    discount: Any = None\n"),
        ("\n    def end_episodes(", N_STEP),
        ("sample(key, args.batch_size)", "sample_n_steps(key, args)"),
        ("alpha, args.gamma)", "alpha, batch.discount)"),
    )
    flags = """--env-id toy_envs:Constant-v0 --gamma 0.9 --no-autotune --alpha 0 --tau 0.1
        --hidden-sizes 16 --batch-size 32 --buffer-size 900 --learning-starts 50 --log-interval 100
        --q-lr 1e-2 --eval-episodes 1 --run-dir run --save-dataset data.npz"""
    cli(script, f"{flags} --total-timesteps 400")
    cli(script, f"{flags} --total-timesteps 800")
    assert curve("run", "losses/qf1_values")[-1][1] == pytest.approx(10, abs=0.3)
    assert len(np.load("data.npz")["rewards"]) == 800


def test_one_more_layer_in_ppo(capsys):
    script = fork(
        "ppo_atari_jax", ("        logits = nn", "        x = nn.Dense(7)(x)\n        logits = nn")
    )
    flags = """--num-envs 1 --num-steps 8 --num-minibatches 1 --update-epochs 1 --total-timesteps 8
        --env-kwargs '{"max_num_frames_per_episode": 200}' --eval-episodes 1"""
    cli(script, f"{flags} --run-dir run")
    cli(script, "--eval-only --run-dir run")
    assert f"returns: {result('run')['eval_returns']}" in capsys.readouterr().out
    assert script.load_policy("run")(np.zeros((4, 84, 84), np.uint8)) in range(4)


def test_another_set_of_proposals_in_cql_and_then_an_edit_of_its_flags_and_state(capsys):
    proposals = '"next": next_policy', '"narrow": tanh_normal(0 * ones, 0.1 * ones)'
    flags = """--hidden-sizes 8 --batch-size 4 --cql-n-actions 2 --cql-gradient-samples 2
        --total-updates 2 --eval-episodes 1 --run-dir run --dataset logs.npz"""
    shutil.copy(ROOT / "examples/pendulum.npz", "logs.npz")
    cli(fork("cql_jax", proposals), flags)
    assert len(curve("run", "cql/qf2_narrow")) == 1

    no_bias = [("    reward_bias: float = 0.0\n", "")]
    no_bias += [(f" + args.reward_bias{end}", end) for end in ("\n", ")")]
    extra = "    key: Array  # folded with the number of the update\n"
    script = fork("cql_jax", proposals, *no_bias, (extra, f"{extra}    extra: Any = 0.0\n"))
    cli(script, flags)
    assert "already finished" in capsys.readouterr().out
    assert script.load_policy("run")(np.zeros(3)).shape == (1,)
