"""Recurrent SAC's memory, windows, masks and loop."""

import shlex
from functools import partial
from pathlib import Path

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    checkpoints,
    cli,
    curve,
    identical,
    kill_after_a_checkpoint,
    play,
    refusal,
    result,
    saved_state,
)
from pytest import approx

import sac_jax as sac
import sac_rnn_jax as rnn
from common.loop_envs import Outcome

SMALL = {
    "hidden_sizes": (8,),
    "memory_size": 4,
    "buffer_size": 64,
    "burn_in": 2,
    "sequence_length": 4,
}
FLAGS = "--hidden-sizes 16 --memory-size 8 --batch-size 8 --buffer-size 2000 --learning-starts 40"
KEY = jax.random.key(1)


def make(**changes):
    args = rnn.Args(**SMALL | changes)
    return args, jax.jit(partial(rnn.init_state, args, 3, 2))()


def window(seed=0):
    """Three windows of 2 + 4 + 1 rows: an episode starts in the burn-in, after it, and never."""
    rng = np.random.default_rng(seed)
    obs, action = (rng.uniform(-1, 1, (7, 3, n)).astype("f") for n in (3, 2))
    first, terminated = np.zeros((2, 7, 3), bool)
    first[1, 0] = first[5, 1] = terminated[4, 1] = True
    return rnn.Step(obs, action, rng.normal(size=(7, 3)).astype("f"), terminated, first)


def updater(args):
    return jax.jit(lambda agent, window: rnn.update(args, agent, window, KEY))


@pytest.mark.parametrize(
    ("first", "one_episode", "mask"),
    [
        ([0, 0, 0, 1, 0], True, [1, 1, 0, 0]),  # step 1 leads to the last observation, row 2
        ([1, 0, 0, 0, 0], True, [1, 1, 1, 1]),
        ([0, 0, 0, 1, 0], False, [1, 1, 0, 1]),
    ],
)
def test_masks_match_values_worked_by_hand(first, one_episode, mask):
    assert rnn.loss_mask(jnp.array(first, bool), one_episode).tolist() == mask


def test_masked_steps_count_in_no_loss_and_no_metric():
    q = jnp.array([[[1.0, 3.0, 1e6]], [[2.0, 0.0, 1e6]]])
    mask = jnp.array([[True, True, False]])
    loss, metrics = rnn.critic_loss(q, jnp.ones((1, 3)), mask)
    assert (loss, metrics["losses/qf_loss"], metrics["losses/qf2_values"]) == (3, 1.5, 1)
    assert rnn.actor_loss(q, jnp.array([[-1.0, -3.0, 50.0]]), 0.5, mask) == approx(-1.5)
    assert rnn.critic_loss(q, jnp.ones((1, 3)), mask & False)[0] == 0


def test_the_gru_is_flaxs():
    rng = np.random.default_rng(0)
    x, memory, inward, weights = (
        rng.normal(size=s).astype("f") for s in ((5, 2), (5, 4), (2, 12), (4, 12))
    )
    params = {}
    for gate, a, b in zip("rzn", np.hsplit(inward, 3), np.hsplit(weights, 3), strict=True):
        params |= {f"i{gate}": {"kernel": a, "bias": np.zeros(4)}, f"h{gate}": {"kernel": b}}
    params["hn"]["bias"] = np.zeros(4)
    expected = nn.GRUCell(4).apply({"params": params}, memory, x)
    assert_close(rnn.gru(lambda h: h @ weights, memory, (x @ inward, np.zeros(5, bool))), expected)


def test_one_step_at_a_time_gives_the_outputs_of_one_call_with_or_without_burn_in():
    actor, steps = make()[1].agent.actor, window()
    pi = jax.jit(partial(actor.apply_fn, actor.params), static_argnames="burn_in")
    whole, memory = pi(steps)[0].distribution, jnp.zeros((3, 4))
    for t in range(7):
        policy, memory = pi(steps[t : t + 1], memory)
        step = policy.distribution
        assert_close((step.mean()[0], step.stddev()[0]), (whole.mean()[t], whole.stddev()[t]))
    assert_close(pi(steps, burn_in=2)[0].distribution.mean(), whole.mean()[2:])


@pytest.mark.parametrize("field", ["obs", "prev_action"])
def test_outputs_depend_on_the_past_of_their_own_episode_only(field):
    agent, steps = make()[1].agent, window()
    other = steps.replace(**{field: getattr(steps, field).copy()})
    getattr(other, field)[0] += 1
    for outputs in (
        lambda steps: agent.actor.apply_fn(agent.actor.params, steps)[0].distribution.mean(),
        lambda steps: agent.critics.apply_fn(agent.critics.params, steps, method="recall"),
    ):
        changed = (jax.jit(outputs)(steps) != jax.jit(outputs)(other)).any(axis=-1)
        assert changed[-3:].T.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 1]]


def test_the_burn_in_gets_no_gradient():
    actor, steps = make()[1].agent.actor, window()

    def output(obs):
        policy, _ = actor.apply_fn(actor.params, steps.replace(obs=obs), burn_in=2)
        return policy.distribution.mean()[-1, 2].sum()

    assert jax.jit(jax.grad(output))(steps.obs)[:, 2].any(axis=-1).tolist() == [0, 0, 1, 1, 1, 1, 1]


def test_observe_hides_the_other_entries_from_all_of_the_update():
    args, state = make(observe=(2, 0))
    steps, update = window(), partial(updater(args), state.agent)
    shifted = [update(steps.replace(obs=steps.obs + np.eye(3, dtype="f")[i])) for i in range(3)]
    assert [identical(update(steps), other) for other in shifted] == [False, True, False]


@pytest.mark.parametrize("mask", [True, False])
def test_update_matches_sacs_losses_taken_one_transition_at_a_time(mask):
    args, state = make(initial_alpha=0.5, tau=0.25, mask=mask, target_entropy_scale=0.75)
    steps, old = window(), state.agent
    old = old.replace(target_params=jax.tree.map(lambda x: 0.9 * x, old.target_params))
    new, metrics = updater(args)(old, steps)
    live = [(t, b) for t in range(2, 6) for b in range(3) if (t, b) != (4, 1)]
    t, b = np.array([step for step in live if not (mask and step == (5, 1))]).T

    def pi(params, t):
        policy, _ = old.actor.apply_fn(params, steps, burn_in=2)
        action, log_prob = policy.sample_and_log_prob(seed=KEY)
        return action[t - 2, b], log_prob[t - 2, b]

    def q(params, t, action):  # each memory has seen the whole episode up to row t, as it was
        features = old.critics.apply_fn(params, steps, method="recall")[t - 2, b]
        return old.critics.apply_fn(params, features, action)

    def critic_loss(params):
        (action, log_prob), after = pi(old.actor.params, t + 1), steps[t + 1, b]
        next_q = q(old.target_params, t + 1, action)
        y = sac.soft_td_target(after.reward, after.terminated, next_q, log_prob, 0.5, 0.99)
        return sac.critic_loss(q(params, t, after.prev_action), y)

    def actor_loss(params):
        action, log_prob = pi(params, t)
        loss = sac.actor_loss(q(old.critics.params, t, action), log_prob, 0.5)
        return loss, {"losses/actor_loss": loss, "losses/entropy": -log_prob.mean()}

    def alpha_loss(params):
        loss = sac.alpha_loss(params["log_alpha"], -pi(old.actor.params, t)[1].mean(), -1.5)
        return loss, {"losses/alpha_loss": loss}

    expected = {"losses/alpha": 0.5, "charts/learning_rate": 3e-4}
    for name, loss in {
        "critics": critic_loss,
        "actor": actor_loss,
        "temperature": alpha_loss,
    }.items():
        grads, logged = jax.jit(jax.grad(loss, has_aux=True))(getattr(old, name).params)
        first_moment = getattr(new, name).opt_state[1][0].mu  # Adam's, a tenth of the gradient
        assert_close(jax.tree.map(lambda x: 10 * x, first_moment), grads)
        expected |= logged
    assert jax.tree.map(float, metrics) == approx(jax.tree.map(float, expected), rel=1e-4)
    mixed = jax.tree.map(lambda a, b: 0.25 * a + 0.75 * b, new.critics.params, old.target_params)
    assert_close(new.target_params, mixed)


@pytest.mark.parametrize("seed", range(4))
def test_windows_agree_with_a_plain_list_of_what_happened(seed):
    """Over both kinds of end, three envs, a resume, and a ring that wraps several times."""
    rng, names = np.random.default_rng(seed), iter(range(1, 10**6))
    burn_in, length, capacity = [(0, 4, 12), (2, 3, 12), (5, 1, 9), (1, 8, 40)][seed]
    args, state = make(num_envs=3, buffer_size=3 * capacity)
    store = jax.jit(rnn.store)
    sample = jax.jit(lambda buffer, key: buffer.sample(key, 2000, burn_in, length))
    happened = [[], [], []]  # per env: (observation, action, reward, terminated, first)

    def observe():
        return np.float32([[next(names), 0, 0] for _ in range(3)])

    for t in range(60):
        if t in (0, 33):
            obs = observe()
            state, _ = rnn.begin(args, state, None, obs, 2)
            for i in range(3):
                happened[i].append((obs[i, 0], 0, 0, False, True))
        action, reward = rng.random((3, 2), "f"), rng.random(3, "f")
        out = Outcome(observe(), reward, *(rng.random((2, 3)) < 0.15), observe())
        state, step = store(state, action, out)
        for i in range(3):
            happened[i].append((out.obs[i, 0], action[i, 0], reward[i], out.terminated[i], False))
            if out.done[i]:
                happened[i].append((out.acting_obs[i, 0], 0, 0, False, True))
        assert table(step).tolist() == [list(rows[-1]) for rows in happened]
        if t % 11:
            continue

        kept = [np.float32(rows[-capacity:]) for rows in happened]
        place = {row[0]: (rows, i) for rows in kept for i, row in enumerate(rows[:-1])}
        windows = table(sample(state.buffer, jax.random.key(t))).swapaxes(0, 1)
        assert set(windows[:, burn_in, 0]) == set(place)  # every step can lead, first ones too
        for drawn in np.unique(windows, axis=0):
            rows, lead = place[drawn[burn_in, 0]]
            for row, i in zip(drawn, range(lead - burn_in, lead + length + 1), strict=True):
                assert row[4] == (rows[i, 4] if 0 < i < len(rows) else True)
                assert not 0 <= i < len(rows) or (row[:4] == rows[i, :4]).all()


def table(step):
    columns = step.obs[..., 0], step.prev_action[..., 0], step.reward, step.terminated, step.first
    return np.stack(columns, axis=-1)


@pytest.mark.parametrize(
    ("flags", "updates"),
    [
        ("", 20),
        ("--num-envs 8", 10),
        ("--train-frequency 5 --gradient-steps 3", 12),
        ("--train-frequency 99", 30),
    ],
)
def test_updates_follow_steps_of_the_vector_env(flags, updates):
    cli(rnn, f"{FLAGS} {flags} --total-timesteps 120 --eval-episodes 0 --run-dir run")
    assert saved_state("run")["agent"]["actor"]["step"] == updates


def test_time_limit_keeps_the_bootstrap():
    """Q would be 3.57 if the limit were an end, and would fall with the step's number."""
    task = "--env-id toy_envs:Constant-v0 --gamma 0.9 --no-autotune --alpha 0 --tau 0.1 --q-lr 1e-2"
    cli(rnn, f"{FLAGS} {task} --num-envs 1 --total-timesteps 1500 --log-interval 100 --run-dir run")
    assert curve("run", "losses/qf1_values")[-1][1] == approx(10, abs=0.5)


def test_the_cue_is_learned_and_sac_without_memory_stays_at_chance():
    flags = """--env-id common.memory_tasks:Cue-v0 --hidden-sizes 32 --learning-starts 400
        --buffer-size 6000 --policy-lr 3e-3 --q-lr 3e-3 --no-autotune --alpha 0.02
        --eval-episodes 100 --eval-interval 0"""
    cli(rnn, f"{flags} --memory-size 16 --total-timesteps 4000 --run-dir rnn")
    cli(sac, f"{flags} --batch-size 64 --total-timesteps 4000 --run-dir sac")
    assert min(result("rnn")["eval_returns"]) > 0.8
    assert abs(result("sac")["eval_return_mean"]) < 0.3


@pytest.mark.parametrize("env_id", ["Plain-v0", "Gymnax"])
def test_every_episode_is_logged_at_its_own_step_and_intervals_change_no_number(env_id):
    flags = f"{FLAGS} --env-id toy_jax_envs:{env_id} --total-timesteps 600"
    cli(rnn, f"{flags} --run-dir a")
    cli(rnn, f"{flags} --log-interval 30 --eval-interval 170 --checkpoint-interval 250 --run-dir b")
    assert identical(saved_state("a"), saved_state("b"))
    assert [step for step, _ in curve("b", "eval/episodic_return")] == [172, 340, 512, 600]
    episodes, last_end = curve("b", "charts/episodic_length"), [-3, -2, -1, 0]
    assert episodes == curve("a", "charts/episodic_return")
    for step, length in episodes:
        assert step - last_end[(step - 1) % 4] == 4 * length
        last_end[(step - 1) % 4] = step
    assert min(last_end) > 600 - 4 * 4


def with_its_carry(policy):
    carry = None

    def act(obs):
        nonlocal carry
        action, carry = policy(obs, carry)
        return action

    return act


@pytest.mark.parametrize(
    ("env_id", "flags", "tolerance"),
    [
        (rnn.Args.env_id, "--num-eval-envs 2", 1e-4),
        ("common.memory_tasks:HalfCheetahPositions-v0", "--observe 0 3", 0),
        ("toy_envs:Reach-v0", "", 0),
    ],
)
def test_load_policy_and_eval_only_give_the_results_returns(env_id, flags, tolerance, capsys):
    cli(
        rnn,
        f"{FLAGS} --env-id {env_id} {flags} --total-timesteps 80 --eval-episodes 3 --run-dir run",
    )
    returns, policy = result("run")["eval_returns"], rnn.load_policy("run")
    played = [play(gym.make(env_id), with_its_carry(policy), 1_000_000 + i) for i in range(3)]
    assert played == approx(returns, rel=tolerance, abs=0)
    cli(rnn, "--eval-only --run-dir run")
    assert f"returns: {returns}" in capsys.readouterr().out


def test_a_killed_run_resumes_and_no_transition_joins_its_parts():
    flags = f"{FLAGS} --env-id toy_envs:Endless-v0 --num-envs 2 --total-timesteps 1800"
    flags += " --checkpoint-interval 100 --log-interval 100 --eval-episodes 0"
    kill_after_a_checkpoint(rnn, flags, "run")
    stopped = checkpoints("run")[-1]
    cli(rnn, f"{flags} --run-dir run")
    state = saved_state("run")
    steps, first = state["buffer"]["data"]["obs"][:902, 1, 0], state["buffer"]["data"]["first"]
    assert steps.tolist() == [*range(stopped // 2 + 1), *range((1800 - stopped) // 2 + 1)]
    assert np.array_equal(first[:902, 1], steps == 0)
    assert state["agent"]["actor"]["step"] == 880
    assert [step for step, _ in curve("run", "losses/qf_loss")] == list(range(100, 1801, 100))


@pytest.mark.parametrize(
    ("kwargs", "cause"), [("bad_reward_at", "a reward"), ("bad_obs_at", "an observation")]
)
def test_a_non_finite_env_stops_the_run_and_saves_the_step_before(kwargs, cause, capsys):
    env = f"""--env-id toy_envs:Counter-v0 --env-kwargs '{{"{kwargs}": 30}}' --eval-episodes 0"""
    with pytest.raises(SystemExit, match="1"):
        cli(rnn, f"{FLAGS} {env} --checkpoint-interval 80 --run-dir run")
    assert f"{cause} is not finite" in capsys.readouterr().err
    assert checkpoints("run") == [116]  # 29 steps of 4 envs


def test_a_pure_env_is_filmed():
    short = """--total-timesteps 8 --env-kwargs '{"max_episode_steps": 5}' --eval-episodes 2"""
    cli(rnn, f"{FLAGS} {short} --capture-video --run-dir run")
    assert [path.stat().st_size > 1000 for path in Path("run/videos").iterdir()] == [True, True]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id Nothing-v0", "Nothing"),
        ("--env-id no_module:Env", "no_module"),
        ("--env-id phys2d/CartPole-v1", "continuous"),
        ("--eval-env-id Pendulum-v1", "sizes"),
        ("--observe 2", "0 to 1"),
        ("--observe -1", "--observe"),
        ("--sequence-length 0", "--sequence-length"),
        ("--num-eval-envs 0", "--num-eval-envs"),
        ("--buffer-size 20", "hold a window"),
        ("--buffer-size 2000000000 --env-id Humanoid-v4", "lower --buffer-size"),
        ("--target-entropy 0 --target-entropy-scale 2", "needs --target-entropy None"),
        ("""--env-kwargs '{"gravity": 1}'""", "gravity"),
        ("""--env-id toy_jax_envs:Gymnax --env-kwargs '{"wage": 1}'""", "wage"),
        ("--env-id toy_jax_envs:Forgetful", "final_observation"),
        ("--env-id toy_jax_envs:Gymnax --capture-video", "cannot film"),
    ],
)
def test_bad_input_is_one_line(flags, cause, capsys):
    assert cause in refusal(rnn, flags, capsys)


def test_a_pure_env_with_no_time_limit_cannot_hang_an_evaluation(capsys):
    endless = """--env-id toy_jax_envs:Functional-v0 --env-kwargs '{"max_episode_steps": -1}'"""
    args = rnn.tyro.cli(rnn.Args, args=shlex.split(f"{FLAGS} {endless} --eval-episodes 2"))
    actor = jax.jit(partial(rnn.init_state, args, 2, 1))().agent.actor
    with rnn.open_envs(args) as (_, spaces), rnn.open_evaluation(args, spaces.task) as play:
        # With no weights it always acts in the middle of the bounds, which ends no episode.
        scores = play(jax.tree.map(jnp.zeros_like, actor.params), {1: None, 2: None})
    assert scores == [{"episodic_return": 10_000, "episodic_length": 10_000}] * 2
    assert "no time limit" in capsys.readouterr().out
