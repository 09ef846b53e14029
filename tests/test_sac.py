"""SAC's maths, buffer and schedule."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, cli, curve, events, identical, play, result, saved_state
from pytest import approx

import sac_jax as sac

SMALL = {"hidden_sizes": (8,), "batch_size": 16, "buffer_size": 64, "learning_starts": 0}
FLAGS = "--hidden-sizes 16 --batch-size 32 --eval-episodes 1 --run-dir run"


def transition(rows, seed=0):
    rng = np.random.default_rng(seed)
    obs, action, next_obs = (rng.uniform(-1, 1, (rows, n)).astype("f") for n in (3, 2, 3))
    reward, ends = rng.normal(size=rows).astype("f"), np.arange(rows) % 4 == 3
    return sac.Transition(obs, action, reward, next_obs, ends, np.zeros(rows, bool))


def make(**changes):
    args = sac.Args(**SMALL | changes)
    return args, jax.jit(partial(sac.init_state, args, 3, 2))()


KEY = jax.random.key(1)
NOISE = [jax.random.normal(key, (16, 2)) for key in jax.random.split(KEY)]  # what `update` draws


def updater(args):
    return jax.jit(lambda agent: sac.update(args, agent, transition(16), KEY))


@pytest.mark.parametrize(("terminated", "y"), [(False, 3.25), (True, 1.0)])
def test_target_has_the_entropy_term_and_the_smaller_critic(terminated, y):
    next_q, ones = jnp.array([[5.0], [2.0]]), jnp.ones(1)
    assert sac.soft_td_target(ones, jnp.array([terminated]), next_q, -ones, 0.5, 0.9) == approx(y)


def test_losses_match_values_worked_by_hand():
    q = jnp.array([[1.0, 3.0], [2.0, 0.0]])
    loss, metrics = sac.critic_loss(q, jnp.array([1.0, 1.0]))
    assert (loss, metrics["losses/qf_loss"], metrics["losses/qf2_values"]) == (3, 1.5, 1)
    assert sac.actor_loss(q, jnp.array([-1.0, -3.0]), 0.5) == approx(-1.5)
    assert sac.alpha_loss(jnp.array(2.0), jnp.array(1.0), -3.0) == approx(8)


def test_log_prob_is_right_and_differentiable_where_tanh_saturates():
    def log_prob(mean):
        return sac.tanh_normal(mean, jnp.ones(1)).sample_and_log_prob(seed=KEY)[1]

    noise = jax.random.normal(KEY, (1,))  # so the sample is 10, where N(10, 1) would give 17.6948
    assert log_prob(10 - noise) == approx(17.6948 - float(noise[0]) ** 2 / 2, abs=1e-4)
    assert jax.grad(log_prob)(10 - noise) == approx(2.0)


def test_log_std_is_squashed_into_its_range():
    _, state = make()
    obs = 1e4 * transition(64).obs
    log_std = np.log(
        state.agent.actor.apply_fn(state.agent.actor.params, obs).distribution.stddev()
    )
    assert (log_std.min(), log_std.max()) == approx((-5, 2), abs=1e-4)


def test_update_matches_a_plain_transcription_of_the_formulas():
    args, state = make(initial_alpha=0.5, tau=0.25)
    batch, old = transition(16), state.agent
    old = old.replace(target_params=jax.tree.map(lambda x: 0.9 * x, old.target_params))
    new, metrics = updater(args)(old)

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def pi(params, obs, noise):
        p = params["params"]
        out = dense(p["Dense_0"], jnp.maximum(dense(p["MLP_0"]["Dense_0"], obs), 0))
        mean, std = out[:, :2], jnp.exp(-5 + 3.5 * (jnp.tanh(out[:, 2:]) + 1))
        u = mean + std * noise
        return jnp.tanh(u), (
            jax.scipy.stats.norm.logpdf(u, mean, std) + 2 * jnp.log(jnp.cosh(u))
        ).sum(1)

    def q(params, i, obs, action):
        p = jax.tree.map(lambda x: x[i], params["params"]["VmapCritic_0"])
        hidden = jnp.maximum(dense(p["MLP_0"]["Dense_0"], jnp.hstack([obs, action])), 0)
        return dense(p["Dense_0"], hidden)[:, 0]

    def critic_loss(params):
        action, log_prob = pi(old.actor.params, batch.next_obs, NOISE[0])
        next_q = jnp.minimum(*(q(old.target_params, i, batch.next_obs, action) for i in (0, 1)))
        y = batch.reward + 0.99 * (1 - batch.terminated) * (next_q - 0.5 * log_prob)
        return sum(((q(params, i, batch.obs, batch.action) - y) ** 2).mean() for i in (0, 1))

    def actor_loss(params):
        action, log_prob = pi(params, batch.obs, NOISE[1])
        value = jnp.minimum(*(q(new.critics.params, i, batch.obs, action) for i in (0, 1)))
        return (0.5 * log_prob - value).mean()

    def alpha_loss(params):  # on the replay batch, not on live observations
        return -params["log_alpha"] * (pi(old.actor.params, batch.obs, NOISE[1])[1] - 2).mean()

    for name, loss, logged in [
        ("critics", critic_loss, 2 * metrics["losses/qf_loss"]),
        ("actor", actor_loss, metrics["losses/actor_loss"]),
        ("temperature", alpha_loss, metrics["losses/alpha_loss"]),
    ]:
        value, grads = jax.jit(jax.value_and_grad(loss))(getattr(old, name).params)
        first_moment = getattr(new, name).opt_state[1][0].mu  # Adam's, a tenth of the gradient
        assert logged == approx(float(value), rel=1e-4)
        assert_close(jax.tree.map(lambda x: 10 * x, first_moment), grads)
    mixed = jax.tree.map(lambda a, b: 0.25 * a + 0.75 * b, new.critics.params, old.target_params)
    assert_close(new.target_params, mixed)


def test_fixed_alpha_is_used_and_stays():
    args, state = make(autotune=False, alpha=0.3)
    agent, metrics = updater(args)(state.agent)
    assert metrics["losses/alpha"] == approx(0.3)
    assert identical(agent.temperature, state.agent.temperature)


@pytest.mark.parametrize(("alpha", "target", "direction"), [(1e-12, 50, 1), (1e6, -50, -1)])
def test_alpha_moves_towards_the_target_entropy_from_any_extreme(alpha, target, direction):
    args, state = make(initial_alpha=alpha, target_entropy=target)
    agent, _ = updater(args)(state.agent)
    change = agent.temperature.params["log_alpha"] - np.log(alpha)
    assert change == approx(direction * args.alpha_lr, rel=0.01)


def test_a_target_entropy_of_zero_is_not_taken_for_unset():
    args, state = make(initial_alpha=np.e, target_entropy=0.0)
    _, metrics = updater(args)(state.agent)
    assert metrics["losses/alpha_loss"] == approx(float(metrics["losses/entropy"]), rel=1e-5)


def test_the_target_period_counts_updates():
    args, state = make(target_network_frequency=3, num_envs=2, train_frequency=2)
    agent, step, moved = state.agent, updater(args), []
    for _ in range(6):
        before, (agent, _) = agent.target_params, step(agent)
        moved.append(not identical(before, agent.target_params))
    assert moved == [False, False, True, False, False, True]


def test_gradients_are_clipped_to_the_given_norm():
    args, state = make(max_grad_norm=1e-3)
    agent, _ = updater(args)(state.agent)
    for model in (agent.actor, agent.critics):
        assert 10 * sac.optax.tree.norm(model.opt_state[1][0].mu) == approx(1e-3, rel=1e-3)


def test_an_ensemble_has_distinct_critics_and_layer_norm_bounds_their_values():
    _, state = make(num_critics=5, layer_norm=True)
    critics, batch = state.agent.critics, transition(16)
    q = critics.apply_fn(critics.params, 1e6 * batch.obs, batch.action)
    assert q.shape == (5, 16)
    assert len(np.unique(q[:, 0])) == 5
    assert np.abs(q).max() < 10


def updates_after_each_step(ends, **changes):
    args, state = make(**changes)
    store, counts = jax.jit(partial(sac.store, args)), []
    for end in ends:
        flag = np.full(args.num_envs, bool(end))
        state, count = store(state, transition(args.num_envs).replace(truncated=flag))
        counts.append(int(count))
    return counts


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"learning_starts": 4, "num_envs": 2}, [0, 0, 2, 2, 2, 2]),
        ({"train_frequency": 3, "num_envs": 2}, [0, 0, 6, 0, 0, 6]),
        ({"train_frequency": 2, "gradient_steps": 5}, [0, 5, 0, 5, 0, 5]),
        ({"episodes_per_rollout": 1}, [0, 2, 1, 0, 0, 3]),
        ({"episodes_per_rollout": 2}, [0, 0, 3, 0, 0, 0]),
        ({"episodes_per_rollout": 9, "total_timesteps": 6}, [0, 0, 0, 0, 0, 6]),
        ({"train_frequency": 9, "total_timesteps": 11, "num_envs": 2}, [0, 0, 0, 0, 0, 12]),
    ],
)
def test_updates_follow_each_rollout(changes, expected):
    assert updates_after_each_step([0, 1, 1, 0, 0, 1], **changes) == expected


def test_a_thousand_gradient_steps_make_no_longer_a_program_than_one():
    def lines(gradient_steps):
        args, state = make(gradient_steps=gradient_steps)
        step = transition(1)
        return sac.agent_step.lower(args, state, step, step.obs).as_text().count("\n")

    assert lines(1000) == lines(1)


def test_unequal_episodes_compile_once_and_so_does_a_resumed_run(caplog):
    flags = f"""{FLAGS} --env-id toy_envs:Counter-v0 --env-kwargs '{{"end_chance": 0.3}}'
        --episodes-per-rollout 1 --learning-starts 10 --buffer-size 100 --log-interval 20"""
    for total in (60, 120):
        with jax.log_compiles():
            cli(sac, f"{flags} --total-timesteps {total}")
        compilations = caplog.text.count("Compiling jit(agent_step)")
        caplog.clear()
        assert compilations == 1
    assert len({length for _, length in curve("run", "charts/episodic_length")}) > 3


def test_the_buffer_samples_all_that_it_holds_and_nothing_else():
    buffer = sac.ReplayBuffer.create(4, transition(2))
    for step in range(1, 7):
        buffer = buffer.add(transition(2).replace(reward=np.float32([step, -step])))
        held = {sign * s for s in range(max(step - 3, 1), step + 1) for sign in (1, -1)}
        assert set(buffer.sample(jax.random.key(step), 200).reward.tolist()) == held


def test_gsde_log_prob_matches_stable_baselines3():
    # The expected values are those of StateDependentNoiseDistribution in stable-baselines3 2.9,
    # with squash_output and learn_features, at these features, log sigma, mean and actions.
    features, log_sigma = jnp.array([[0.5, 2.0]]), jnp.array([[-1.0, -2.0], [-1.5, -0.5]])
    params = {
        "MLP_0": {"Dense_0": {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}},
        "Dense_0": {"kernel": jnp.zeros((2, 2)), "bias": jnp.array([0.1, 3.0])},  # clipped to 2
        "log_sigma": log_sigma,
    }

    def log_prob(features):
        policy = sac.Actor(sac.Args(use_sde=True, hidden_sizes=(2,)), 2).apply(
            {"params": params}, features
        )
        return policy.log_prob(jnp.array([[0.3, 0.6]]))[0]

    value, gradient = jax.value_and_grad(log_prob)(features)
    assert value == approx(-1.4363, abs=1e-4)
    assert gradient[0].tolist() == approx([-0.23474, -0.2686], abs=1e-4)


def actions_at_one_state(steps, **changes):
    """(steps, envs, actions), with no learning in between."""
    args, state = make(**changes)
    step = transition(args.num_envs).replace(terminated=np.zeros(args.num_envs, bool))
    obs = np.ones_like(step.obs)

    def advance(state, _):
        return sac.store(args, state, step)[0], sac.act(args, state, obs)

    policy = state.agent.actor.apply_fn(state.agent.actor.params, obs)
    return np.asarray(jax.lax.scan(advance, state, length=steps)[1]), policy


@pytest.mark.parametrize(
    ("changes", "redrawn"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"train_frequency": 3}, [0, 0, 1, 0, 0, 1]),
        ({"sde_sample_freq": 2}, [0, 1, 0, 1, 0, 1]),
        ({"sde_sample_freq": 9, "learning_starts": 4}, [1, 1, 0, 0, 0, 0]),
        ({"sde_sample_freq": 9, "learning_starts": 4, "use_sde_at_warmup": True}, [0] * 6),
    ],
)
def test_gsde_keeps_each_envs_own_noise_for_its_period(changes, redrawn):
    actions, _ = actions_at_one_state(7, use_sde=True, num_envs=2, **changes)
    assert (np.diff(actions, axis=0) != 0).any(axis=(1, 2)).tolist() == redrawn
    assert (actions[:, 0] != actions[:, 1]).all()


@pytest.mark.parametrize("use_sde", [False, True])
def test_actions_are_spread_as_their_log_prob_assumes(use_sde):
    actions, policy = actions_at_one_state(4000, use_sde=use_sde)
    z = (np.arctanh(actions) - policy.distribution.mean()) / policy.distribution.stddev()
    assert (z.mean(), z.std()) == approx((0, 1), abs=0.05)


def test_warm_up_actions_follow_the_seed():
    first, again, other = (actions_at_one_state(5, learning_starts=9, seed=s)[0] for s in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()


def test_time_limit_keeps_the_bootstrap():
    flags = """--env-id toy_envs:Constant-v0 --gamma 0.9 --no-autotune --alpha 1e-6 --tau 0.1
        --learning-starts 100 --total-timesteps 3000 --q-lr 1e-2 --buffer-size 3000"""
    cli(sac, f"{FLAGS} {flags}")
    assert curve("run", "losses/qf1_values")[-1][1] == approx(10, abs=0.2)  # 3.57 without it


@pytest.mark.parametrize("name", ["data.npz", "new/data.h5"])
def test_an_export_from_four_envs_after_a_wrap_and_a_resume_holds_only_true_episodes(name):
    flags = f"""{FLAGS} --env-id toy_envs:Counter-v0 --env-kwargs '{{"end_chance": 0.1}}'
        --num-envs 4 --buffer-size 200 --learning-starts 20"""
    cli(sac, f"{flags} --total-timesteps 160")
    cli(sac, f"{flags} --total-timesteps 292")
    cli(sac, f"{flags} --total-timesteps 292 --save-dataset {name}")  # on a finished run
    with np.load(name) if name.endswith("npz") else h5py.File(name) as file:
        data = {key: file[key][()] for key in file}
    obs, next_obs = data["observations"], data["next_observations"]
    ends = data["terminals"] | data["timeouts"]
    assert len(obs) == 200
    assert (next_obs == obs + [1, 0]).all()
    assert ((next_obs[:-1] == obs[1:]).all(axis=1) == ~ends[:-1]).all()
    assert data["timeouts"].reshape(4, 50)[:, [16, 49]].all()  # the resume, and each env's end
    assert data["timeouts"][next_obs[:, 0] == 7].all()
    assert data["terminals"].any()
    broken, first_ends = data["broken_off"].reshape(4, 50), ends.reshape(4, 50).argmax(axis=1)
    expected = np.isin(np.arange(50), [16, 49]) & ~data["terminals"].reshape(4, 50)
    expected[range(4), first_ends] = True  # their starts were overwritten
    assert (broken == expected).all()
    assert len(np.unique(obs[:, 1])) == ends.sum()  # no episode is played twice


def test_episodes_that_end_together_are_logged_each_at_its_own_step():
    cli(sac, f"{FLAGS} --env-id toy_envs:Counter-v0 --num-envs 2 --total-timesteps 30")
    assert curve("run", "charts/episodic_return") == [(13, 7), (14, 7), (27, 7), (28, 7)]


def test_learns_an_own_env_with_dict_observations_and_lopsided_bounds():
    flags = """--env-id toy_envs:Reach-v0 --total-timesteps 4000 --learning-starts 1000 --gamma 0
        --policy-lr 3e-3 --q-lr 3e-3 --initial-alpha 0.05 --save-dataset data.npz"""
    cli(sac, f"{FLAGS} {flags} --hidden-sizes 32 32 --eval-episodes 3")
    actions = np.load("data.npz")["actions"]
    assert (actions >= [0, -5]).all()
    assert (actions <= [1, 15]).all()
    assert [*actions.min(axis=0), *actions.max(axis=0)] == approx([0, -5, 1, 15], abs=0.2)
    assert result("run")["eval_return_mean"] > -1.5  # always the middle: -4
    env, policy = gym.make("Reach-v0"), sac.load_policy("run")
    assert [play(env, policy, 1_000_000 + i) for i in range(3)] == result("run")["eval_returns"]


def test_trains_half_cheetah_v5_and_evaluates_on_v4_with_cleanrls_tags():
    flags = "--env-id HalfCheetah-v5 --eval-env-id HalfCheetah-v4 --learning-starts 900"
    cli(sac, f"{FLAGS} {flags} --total-timesteps 1000 --buffer-size 1000")
    losses = "qf1_values qf2_values qf1_loss qf2_loss qf_loss actor_loss alpha alpha_loss entropy"
    charts = "episodic_return episodic_length SPS learning_rate seconds"
    tags = [f"losses/{t}" for t in losses.split()] + [f"charts/{t}" for t in charts.split()]
    tags += ["eval/episodic_return", "eval/episodic_length"]
    assert set(events("run").Tags()["scalars"]) == set(tags)
    assert events("run").Tags()["tensors"] == ["hyperparameters/text_summary"]
    assert saved_state("run")["agent"]["actor"]["step"] == 100
    assert json.loads(Path("run/config.json").read_text())["versions"]["jax"] == jax.__version__
    expected = play(gym.make("HalfCheetah-v4"), sac.load_policy("run"), 1_000_000)
    assert result("run")["eval_returns"] == [expected]
