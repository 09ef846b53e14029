"""Batch-normalised SAC: its targets, its statistics, and that it learns in any units."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, cli, curve, identical, play, result, saved_state
from pytest import approx

import sac_bn_jax as bn
import sac_jax as sac

ARGS = bn.Args(num_envs=1, buffer_size=8, hidden_sizes=(8,), critic_hidden_sizes=(8, 8))
SMALL = "--hidden-sizes 32 --batch-size 64 --buffer-size 4000 --learning-starts 200 --run-dir run"


def step(t, terminated=False, truncated=False):
    """From observation t to t + 0.5, for a reward of 10 to the t."""
    obs, flags = jnp.full((1, 1), t, float), (jnp.array([x]) for x in (terminated, truncated))
    return bn.Transition(obs, obs, jnp.array([10.0**t]), obs + 0.5, *flags)


def filled(steps, capacity=8):
    buffer = bn.ReplayBuffer.create(capacity, step(0))
    for one in steps:
        buffer = buffer.add(one)
    return buffer


def runs(buffer, n=3):
    """By first observation: the reward, next observation and discount at γ = 0.5."""
    batch = buffer.sample(jax.random.key(0), 200, n, 3, 0.5)
    columns = batch.obs[:, 0], batch.reward, batch.next_obs[:, 0], batch.discount
    return {first: rest for first, *rest in np.stack(columns, axis=1).tolist()}


def test_n_steps_stop_at_a_true_end_and_do_not_bootstrap():
    found = runs(filled([step(0), step(1), step(2), step(3, terminated=True), step(4)]))
    assert found[0] == [1 + 5 + 25, 2.5, 0.125]
    assert found[1] == [10 + 50 + 250, 3.5, 0]
    assert found[3] == [1000, 3.5, 0]


def test_n_steps_stop_at_a_time_limit_and_bootstrap_from_its_last_observation():
    found = runs(filled([step(0), step(1, truncated=True), step(2), step(3)]))
    assert (found[0], found[1]) == ([1 + 5, 1.5, 0.25], [10, 1.5, 0.5])


def test_n_steps_go_round_the_ring_but_never_past_its_write_head():
    assert runs(filled(map(step, range(6)), capacity=4)) == {
        2: [100 + 500 + 2500, 4.5, 0.125],
        3: [1000 + 5000 + 25000, 5.5, 0.125],
        4: [10000 + 50000, 5.5, 0.25],
        5: [100000, 5.5, 0.5],
    }


def test_a_smaller_n_takes_fewer_steps():
    buffer = filled(map(step, range(4)))
    assert (runs(buffer, n=1)[0], runs(buffer, n=2)[0]) == ([1, 0.5, 0.5], [1 + 5, 1.5, 0.25])


def test_no_run_of_steps_crosses_a_resume_and_the_schedules_go_on():
    flags = f"""{SMALL} --env-id toy_envs:Endless-v0 --num-envs 2 --eval-episodes 0 --batch-size 4
        --learning-starts 0 --decay-steps 20 --log-interval 10"""
    cli(bn, f"{flags} --total-timesteps 10")
    cli(bn, f"{flags} --total-timesteps 30")
    saved = saved_state("run")["buffer"]
    buffer = bn.ReplayBuffer(bn.Transition(**saved["data"]), saved["count"])
    batch = buffer.sample(jax.random.key(0), 500, 3, 3, 1.0)
    assert np.array_equal(batch.next_obs - batch.obs, np.outer(batch.reward, [1, 0]))
    assert set(batch.reward.tolist()) == {1, 2, 3}
    rates = [rate for _, rate in curve("run", "charts/learning_rate")]
    assert rates == approx([1e-3 - 2 * 8e-5, 1e-3 - 7 * 8e-5, 2e-4])  # means of five updates


def test_the_soft_target():
    batch = bn.Batch(None, None, jnp.array([1.0, 1.0]), None, discount=jnp.array([0.9, 0]))
    y = bn.soft_td_target(batch, jnp.array([[2.0, 2], [3, 3]]), jnp.array([-1.0, -1]), 0.5)
    assert y.tolist() == approx([3.25, 1])


@pytest.mark.parametrize(("steps", "reward"), [(9, 111), (10, 11), (19, 11), (20, 1), (99, 1)])
def test_n_falls_to_one_in_equal_stages(steps, reward):
    args = dataclasses.replace(ARGS, decay_steps=30, gamma=1.0)
    buffer = filled([step(t % 3, terminated=t % 3 == 2) for t in range(3)], capacity=3)
    buffer = buffer.replace(
        data=jax.tree.map(lambda x: jnp.tile(x.T, 33).T, buffer.data), count=steps
    )
    state = bn.init_state(args, 1, 1).replace(buffer=buffer.replace(count=jnp.int32(steps)))
    state = state.replace(returns=state.returns.replace(largest=5.0))
    batch = bn.draw(args, state, jax.random.key(0))
    assert batch.reward[batch.obs[:, 0] == 0].max() == approx(reward)


@pytest.fixture(scope="module")
def agent():
    return jax.jit(partial(bn.init_state, ARGS, 2, 1))().agent


@pytest.fixture(scope="module")
def batch():
    obs, next_obs = np.random.default_rng(0).normal([[[0.0]], [[3.0]]], 1, (2, 16, 2)).astype("f")
    return bn.Batch(obs, np.tanh(obs[:, :1]), obs[:, 1], next_obs, np.full(16, 0.9, "f"))


def shifted(agent):
    return agent.replace(batch_stats=jax.tree.map(lambda x: x + 1, agent.batch_stats))


def test_the_critics_and_their_targets_use_the_joint_batchs_statistics(agent, batch):
    update, key = jax.jit(partial(bn.update_critics, ARGS)), jax.random.key(0)
    target_params = jax.tree.map(lambda x: 2 * x, agent.target_params)
    agent = agent.replace(target_params=target_params)
    after, metrics = update(agent, batch, key)
    assert identical(metrics, update(shifted(agent), batch, key)[1])

    next_policy = agent.actor.apply_fn(agent.actor.params, batch.next_obs)
    next_action, log_prob = next_policy.sample_and_log_prob(seed=key)
    x = np.block([[batch.obs, batch.action], [batch.next_obs, np.asarray(next_action)]])
    x[:, 2] *= np.sqrt(2)  # one action weighs as much as two observations

    def by_hand(params):
        (layers,), h = params["params"].values(), x
        for i in range(2):
            h, norm = h @ layers[f"Dense_{i}"]["kernel"], layers[f"BatchNorm_{i}"]
            h = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5)
            h = np.maximum(h * norm["scale"][:, None] + norm["bias"][:, None], 0)
        return (h @ layers["head"]["kernel"])[..., 0] + layers["head"]["bias"]

    y = bn.soft_td_target(batch, by_hand(target_params)[:, 16:], log_prob, 0.01)
    assert_close(metrics, bn.critic_loss(by_hand(agent.critics.params)[:, :16], y)[1], atol=1e-4)

    (layers,), (stats,) = (
        agent.critics.params["params"].values(),
        after.batch_stats["batch_stats"].values(),
    )
    assert_close(
        stats["BatchNorm_0"]["mean"], 0.01 * (x @ layers["Dense_0"]["kernel"]).mean(axis=1)
    )


def test_the_actor_uses_the_running_statistics_and_leaves_them(agent, batch):
    update, key = jax.jit(partial(bn.update_actor, ARGS)), jax.random.key(0)
    after, metrics = update(agent, batch, key)
    other = update(shifted(agent), batch, key)[1]
    assert abs(metrics["losses/actor_loss"] - other["losses/actor_loss"]) > 1e-3
    assert identical((after.batch_stats, after.critics), (agent.batch_stats, agent.critics))


def test_the_saved_policy_is_an_average_that_training_never_reads(agent, batch):
    update, key = jax.jit(partial(bn.update_actor, ARGS)), jax.random.key(0)
    ones = jax.tree.map(jnp.ones_like, agent.average)
    for updates, share in [(0, 1), (30, 0.25), (1_000_000, 5e-4)]:
        before = agent.replace(actor=agent.actor.replace(step=jnp.int32(updates)))
        after, _ = update(before.replace(average=ones), batch, key)
        assert identical(after.actor, update(before, batch, key)[0].actor)
        expected = jax.tree.map(lambda w, share=share: 1 + share * (w - 1), after.actor.params)
        policy = bn.State(after, *[None] * 5).policy
        assert_close(policy["params"], expected["params"], atol=1e-6)


def test_hidden_weights_keep_norm_one_and_the_head_is_free(agent, batch):
    after, _ = jax.jit(partial(bn.update_critics, ARGS))(agent, batch, jax.random.key(0))
    for params in (agent.critics.params, after.critics.params):
        (layers,) = params["params"].values()
        norms = {k: np.linalg.norm(v["kernel"], axis=1) for k, v in layers.items() if "kernel" in v}
        assert {k for k in norms if np.allclose(norms[k], 1)} == {"Dense_0", "Dense_1"}


def test_returns_run_through_a_time_limit_and_stop_at_a_true_end():
    returns = bn.Returns(jnp.zeros(1), {"mean": 0.0, "var": 0.0}, 0.0)
    for count, one in enumerate([step(1, truncated=True), step(1, terminated=True), step(0)], 1):
        returns = returns.add(one, 0.5, count)
    assert returns.scale() == approx(np.std([10, 15, 1]))
    assert returns.replace(largest=100.0).scale() == approx(20)


def test_moments_are_those_of_all_that_was_seen():
    seen = np.random.default_rng(0).normal([1e4, 0], [10, 1e-4], (50, 3, 2)).astype("f")
    moments = {"mean": jnp.zeros(2), "var": jnp.ones(2)}
    for count, x in enumerate(seen, 1):
        moments = bn.add_to_moments(moments, x, count)
    z = bn.standardise(moments, seen.reshape(-1, 2))
    assert [*z.mean(axis=0), *z.std(axis=0)] == approx([0, 0, 1, 1], abs=2e-3)


def test_updates_follow_the_ratio_and_the_delay():
    args = dataclasses.replace(ARGS, learning_starts=4, updates_per_step=0.75, policy_delay=3)
    state = bn.init_state(args, 1, 1)
    for _ in range(14):
        state, *_ = bn.agent_step(args, jax.tree.map(jnp.copy, state), step(0), jnp.zeros((1, 1)))
    assert (state.agent.critics.step, state.agent.actor.step) == (6, 2)


def test_time_limits_bootstrap():
    flags = "--env-id toy_envs:Constant-v0 --gamma 0.9 --tau 0.2 --initial-alpha 1e-9"
    flags += " --critic-hidden-sizes 16 --learning-rate 1e-2 --log-interval 100"
    cli(bn, f"{SMALL} {flags} --total-timesteps 1200")
    scale = bn.Returns(**saved_state("run")["returns"]).scale()
    assert curve("run", "losses/qf1_values")[-1][1] * scale == approx(10, abs=0.6)  # not 3.57


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (bn, "--critic-hidden-sizes 32 32"),
        (
            sac,
            """--normalize-obs --reward-scale 1e-3 --alpha 0.01 --no-autotune --policy-lr 3e-3
            --q-lr 3e-3 --hidden-sizes 32 32""",
        ),
    ],
    ids=["bn", "sac"],
)
def test_it_learns_in_raw_units_and_load_policy_repeats_that(script, flags):
    env = """--env-id toy_envs:Aim-v0 --env-kwargs '{"unit": 1e-3, "origin": 0.5, "pay": 1e3}'"""
    cli(script, f"{SMALL} {env} {flags} --gamma 0.5 --total-timesteps 2000")
    returns = result("run")["eval_returns"]
    assert np.mean(returns) > -600  # standing still gets -2,100
    args, _ = script.read_config("run")
    again = play(script.make_env(args, args.env_id), script.load_policy("run"), 1_000_000)
    assert again == approx(returns[0])


def test_it_is_no_longer_than_plain_sac():
    lines = [
        (ROOT / name).read_text("utf-8").count("\n") for name in ("sac_bn_jax.py", "sac_jax.py")
    ]
    assert lines[0] <= lines[1]
