"""PPO's maths, and its runs on the real emulator."""

import functools
from pathlib import Path
from unittest import mock

import distrax
import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    cli,
    curve,
    identical,
    kill_after_a_checkpoint,
    refusal,
    result,
    run,
    saved_state,
)
from pytest import approx

import ppo_atari_jax as ppo
from common.atari import Atari

SMALL = {"num_envs": 2, "num_steps": 40, "num_minibatches": 2, "update_epochs": 1}


@functools.cache
def initial_state():
    return jax.jit(functools.partial(ppo.init_state, ppo.Args(), 6))()


@functools.cache
def rollout():
    """Two games of Pong that meet a time limit, with each step's info and the ends."""
    envs = Atari("PongNoFrameskip-v4", 2, max_num_frames_per_episode=120)
    obs, _ = envs.reset(seed=0)
    steps, step = [], envs.step
    envs.step = lambda action: steps.append(step(action)) or steps[-1]
    batch, _, games = ppo.collect(
        ppo.Args(**SMALL), initial_state(), envs, obs, np.random.default_rng(0)
    )
    return batch, steps, games


def learn(lr=2.5e-4, seed=0, **changes):
    state = jax.tree.map(jnp.copy, initial_state())
    return ppo.update(
        ppo.Args(**SMALL | changes), state, rollout()[0], lr, np.random.default_rng(seed)
    )


@pytest.mark.parametrize(
    ("time_limit", "lambd", "expected"),
    [(True, 1, [3.02, 2.3, 0.95]), (False, 1, [1.4, 0.5, 0.95]), (False, 0.5, [1.175, 0.5, 0.95])],
)
def test_advantages_match_values_worked_by_hand(time_limit, lambd, expected):
    args, end = ppo.Args(gamma=0.9, gae_lambda=lambd), np.array([False, True, False])
    values = np.full(3, 0.5), np.array([0.5, 2, 0.5])
    advantage = ppo.gae(args, np.ones(3), *values, end & (not time_limit), end & time_limit)
    assert advantage == approx(expected)


def test_losses_match_values_worked_by_hand():
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 1.0]), jnp.array([1.0, 1, -1, 2])
    loss, metrics = ppo.policy_loss(jnp.log(ratio), advantage, 0.1)
    assert (loss, metrics["losses/clipfrac"]) == approx((-(1.1 + 0.5 - 1.5 + 2) / 4, 0.75))
    assert metrics["losses/old_approx_kl"] == approx(-np.log(1.125) / 4)

    half, one = jnp.log(jnp.full((1, 2), 0.5)), jnp.ones(1)
    batch = ppo.Batch(
        None, jnp.array([1]), half[:, 1], value=0 * one, advantage=3 * one, target=2 * one
    )
    for clip_vloss, value_loss in ((True, 1.9**2 / 2), (False, 0.5)):
        loss, _ = ppo.total_loss(
            ppo.Args(clip_vloss=clip_vloss), distrax.Categorical(half), one, batch
        )
        assert loss == approx(-3 + 0.5 * value_loss - 0.01 * np.log(2))
    _, (kl, _) = ppo.total_loss(
        ppo.Args(), distrax.Categorical(probs=jnp.array([[0.25, 0.75]])), one, batch
    )
    assert kl == approx(0.5 - np.log(1.5))


def test_actions_are_sampled_with_their_probabilities():
    class Fixed:
        def apply(self, probs, obs):
            return distrax.Categorical(probs=jnp.tile(probs, (len(obs), 1))), obs

    probs = np.float32([0.1, 0.3, 0.6])
    actions, log_prob, _ = ppo.act(ppo.State(probs, None, Fixed()), np.zeros(20_000), 0)
    assert np.bincount(actions) / 20_000 == approx(probs, abs=0.01)
    assert_close(log_prob, np.log(probs[actions]))


def test_a_time_limit_bootstraps_from_that_games_last_observation():
    (batch, steps, games), state = rollout(), initial_state()
    ends = [(t, i) for t, step in enumerate(steps) for i in np.flatnonzero(step[3])]
    assert len(ends) >= 2
    for t, i in ends:
        *_, value = ppo.act(state, steps[t][4]["final_obs"], 0)
        assert batch.target[2 * t + i] == approx(0.99 * float(value[i]), abs=1e-6)
    assert np.flatnonzero(games["episodic_length"]).tolist() == [2 * t + i for t, i in ends]


def test_the_first_minibatch_has_a_ratio_of_one_and_every_minibatch_is_reported():
    _, first = learn(num_minibatches=1)
    assert (first["losses/approx_kl"], first["losses/clipfrac"]) == approx((0, 0), abs=1e-7)
    _, sums = learn(update_epochs=2)
    assert (sums["updates"], sums["losses/entropy"]) == approx((4, 4 * np.log(6)), abs=0.01)
    assert sums["losses/approx_kl"] > 1e-6


@pytest.mark.parametrize("norm_adv", [True, False])
def test_the_gradient_summed_over_pieces_is_the_whole_minibatchs(norm_adv):
    changes = {"norm_adv": norm_adv, "num_minibatches": 1, "max_grad_norm": 1e9}
    args, state, whole = ppo.Args(**SMALL | changes), initial_state(), rollout()[0]
    first_moment = learn(**changes)[0].opt_state[1][0].mu  # from pieces of 64 and 16 rows
    if norm_adv:
        whole = whole.replace(
            advantage=(whole.advantage - whole.advantage.mean()) / whole.advantage.std(ddof=1)
        )

    def loss(params):
        return ppo.total_loss(args, *state.network.apply(params, whole.obs), whole)[0]

    expected = jax.jit(jax.grad(loss))(state.params)
    assert_close(jax.tree.map(lambda x: 10 * x, first_moment), expected, atol=1e-6)


def test_shuffling_follows_the_seed_and_not_numpys_global_state():
    np.random.seed(1)
    first = learn()[0].params
    np.random.seed(2)
    assert identical(first, learn()[0].params)
    assert not identical(first, learn(seed=1)[0].params)


def test_the_learning_rate_and_the_kl_target_are_obeyed():
    assert identical(learn(lr=0.0)[0].params, initial_state().params)
    assert learn(update_epochs=2, target_kl=1e-9)[1]["updates"] == 2


FLAGS = "--num-envs 2 --num-steps 32 --num-minibatches 2 --update-epochs 1 --eval-episodes 2"


def test_a_killed_run_keeps_its_place_in_the_schedule_and_logs_whole_games(capsys):
    flags = f"{FLAGS} --total-timesteps 1280 --checkpoint-interval 128 --log-interval 64"
    kill_after_a_checkpoint(ppo, flags, "run")
    assert "Resuming" in run(ppo, f"{flags} --run-dir run")
    schedule = [(step + 64, approx(2.5e-4 * (1 - step / 1280))) for step in range(0, 1280, 64)]
    assert curve("run", "charts/learning_rate") == schedule
    assert saved_state("run")["opt_state"][1][0]["count"] == 40
    assert min(length for _, length in curve("run", "charts/episodic_length")) > 100  # 5 lives
    assert max(abs(mean) for _, mean in curve("run", "losses/mean_advantage")) > 0.01
    assert "was 1280" in refusal(ppo, f"{flags} --run-dir run --total-timesteps 2000", capsys)
    cli(ppo, "--eval-only --run-dir run")
    assert f"returns: {result('run')['eval_returns']}" in capsys.readouterr().out


def test_a_logged_loss_is_the_mean_of_all_minibatches_and_greedy_games_are_load_policys():
    calls, update = [], ppo.update
    flags = f"{FLAGS} --total-timesteps 128 --eval-greedy --capture-video --no-anneal-lr"
    with mock.patch.object(ppo, "update", lambda *a: calls.append(update(*a)) or calls[-1]):
        cli(ppo, f"{flags} --run-dir run")
    sums = [metrics["losses/value_loss"] for _, metrics in calls]  # of two minibatches each
    assert curve("run", "losses/value_loss") == [(128, approx(sum(sums) / 4))]
    assert curve("run", "charts/learning_rate") == [(128, approx(2.5e-4))]

    env, policy, info = Atari("BreakoutNoFrameskip-v4", 1), ppo.load_policy("run"), {}
    obs, _ = env.reset(seed=1_000_001)
    while not info.get("game_over"):
        obs, *_, info = env.step([policy(obs[0])])
    assert info["score"][0] == result("run")["eval_returns"][1]
    with imageio.get_reader(Path("run/videos/step-128-episode-1.mp4")) as video:
        assert (video.count_frames(), video.get_data(0).shape) == (info["length"][0], (210, 160, 3))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id Breakout-v4", "use an Atari id"),
        ("--env-id CartPole-v1", "use an Atari id"),
        ("--env-id ALE/Nothing-v5", "use an Atari id"),
        ("""--env-kwargs '{"frameskip": 2}'""", "frameskip cannot be set"),
        ("""--env-kwargs '{"repeat_action_probability": 2}'""", "from 0 to 1"),
        ("""--env-kwargs '{"max_num_frames_per_episode": 5}'""", "at least 100"),
        ("--num-minibatches 3", "must divide"),
        ("--gae-lambda 2", "--gae-lambda"),
        ("--num-steps 100000000", "lower --num-steps"),
    ],
)
def test_bad_input_is_one_line(flags, cause, capsys):
    assert cause in refusal(ppo, flags, capsys)
