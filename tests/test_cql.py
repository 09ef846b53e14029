"""CQL's maths and options."""

import functools
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    cli,
    curve,
    events,
    identical,
    kill_after_a_checkpoint,
    play,
    refusal,
    result,
    run,
    saved_state,
)
from pytest import approx

import cql_jax as cql

B, N, A = 6, 2, 2
# With SGD at a rate of 1, the change in a parameter is minus its gradient.
SMALL = {"hidden_sizes": (8,), "batch_size": B, "cql_n_actions": N}
SMALL |= {"optimizer": "sgd", "policy_lr": 1.0, "q_lr": 1.0}
rng = np.random.default_rng(0)
OBS, ACTION, NEXT_OBS = (rng.uniform(-1, 1, (B, size)).astype("f") for size in (3, A, 3))
DATA = cql.Transition(OBS, ACTION, rng.normal(size=B).astype("f"), NEXT_OBS, np.arange(B) == 2)


def arguments(**changes):
    return cql.Args(**SMALL | changes)


@functools.cache
def start():
    state = jax.jit(partial(cql.init_state, arguments(), 3, A))()
    return state.replace(
        target_params=jax.tree.map(lambda x: 0.9 * x, state.target_params),
        temperature=state.temperature.replace(params={"log_alpha": jnp.float32(-0.5)}),
    )


KEY = jax.random.key(3)


def noise_of(args):
    """What `update` draws from KEY."""
    backup, proposals, _, actor = jax.random.split(KEY, 4)
    uniform, current, following = jax.random.split(proposals, 3)
    return SimpleNamespace(
        backup=jax.random.normal(backup, (N if args.cql_max_target_backup else 1, B, A)),
        uniform=jax.random.uniform(uniform, (N, B, A), minval=-1),
        current=jax.random.normal(current, (N, B, A)),
        next=jax.random.normal(following, (N, B, A)),
        actor=jax.random.normal(actor, (B, A)),
    )


def step(args, state=None, batch=DATA):
    return jax.jit(partial(cql.update, args))(state or start(), batch, KEY)


def gradient(old, new):
    return jax.tree.map(jnp.subtract, old.params, new.params)


@pytest.mark.parametrize(
    ("changes", "gap"),
    [
        ({}, 2.30745),
        ({"cql_temp": 2.0}, 3.28435),
        ({"cql_importance_sample": False}, 2.04601),
        ({"cql_clip_diff_max": 2.0}, 2.0),
        ({"cql_clip_diff_min": 3.0}, 3.0),
    ],
)
def test_gap_matches_values_worked_by_hand(changes, gap):
    q_data, q, density = jnp.array([[1.5]]), jnp.array([[[1.0, 2, 3]]]), jnp.array([[0.5, 0.25, 2]])
    found = cql.conservative_gap(arguments(**changes), q_data, q, jnp.log(density))
    assert found == approx(gap, abs=1e-5)


def test_max_backup_takes_the_best_action_by_min_q_with_its_own_log_prob():
    next_q, log_prob = jnp.array([[[9.0, 2, 3]], [[1.0, 4, 1]]]), jnp.array([[-9.0, -1, -9]])
    assert cql.next_value(next_q, log_prob, 0.5) == approx(2.5)


def plain_losses(args, state, noise):
    """Each model's loss as a function of its own parameters, one row and one action at a time."""

    def mlp(layers, x):
        x = jnp.maximum(x @ layers["Dense_0"]["kernel"] + layers["Dense_0"]["bias"], 0)
        return x @ layers["Dense_1"]["kernel"] + layers["Dense_1"]["bias"]

    def q(params, i, obs, action):
        layers = jax.tree.map(lambda x: x[i], params["params"]["VmapMLP_0"])
        return mlp(layers, jnp.hstack([obs, action]))[0]

    def min_q(params, obs, action):
        return jnp.minimum(q(params, 0, obs, action), q(params, 1, obs, action))

    def pi(params, obs, noise=None, action=None):
        out = mlp(params["params"]["MLP_0"], obs)
        mean, std = out[:A], jnp.exp(jnp.clip(out[A:] - 1, -20, 2))
        u = mean + std * noise if action is None else jnp.arctanh(action)
        return jnp.tanh(u), (
            jax.scipy.stats.norm.logpdf(u, mean, std) + 2 * jnp.log(jnp.cosh(u))
        ).sum()

    def mean_over_rows(row_loss):
        return jax.vmap(lambda b: row_loss(b, *(jnp.asarray(x)[b] for x in jax.tree.leaves(DATA))))(
            jnp.arange(B)
        ).mean()

    actor, critics = state.actor.params, state.critics.params
    alpha = args.alpha_multiplier * np.exp(-0.5 if args.autotune else 0)

    def td(params, i, b, obs, action, reward, next_obs, terminated):
        options = [pi(actor, next_obs, e[b]) for e in noise.backup]
        values = jnp.array([min_q(state.target_params, next_obs, a) for a, _ in options])
        log_prob = jnp.array([log_prob for _, log_prob in options])[values.argmax()]
        y = reward + args.gamma * (1 - terminated) * (
            values.max() - args.backup_entropy * alpha * log_prob
        )
        return (q(params, i, obs, action) - y) ** 2

    def gap(params, i, b, obs, action, _, next_obs, __):
        proposals = [(a[b], -A * np.log(2)) for a in noise.uniform]
        proposals += [pi(actor, obs, e[b]) for e in noise.current]
        proposals += [pi(actor, next_obs, e[b]) for e in noise.next]
        if args.cql_importance_sample:
            terms = [q(params, i, obs, a) - log_density for a, log_density in proposals]
        else:
            terms = [q(params, i, obs, a) for a, _ in [*proposals, (action, None)]]
        ood = args.cql_temp * jnp.log(sum(jnp.exp(term / args.cql_temp) for term in terms))
        return jnp.clip(
            ood - q(params, i, obs, action), args.cql_clip_diff_min, args.cql_clip_diff_max
        )

    def penalty(params, i, log_alpha_prime):
        mean_gap = mean_over_rows(partial(gap, params, i))
        if args.cql_lagrange:
            mean_gap = jnp.exp(log_alpha_prime) * (mean_gap - args.cql_target_action_gap)
        return args.use_cql * args.cql_min_q_weight * mean_gap

    def actor_row(params, b, obs, action, *_):
        sample, log_prob = pi(params, obs, noise.actor[b])
        if args.bc_updates:
            return alpha * log_prob - pi(params, obs, action=action)[1]
        return alpha * log_prob - min_q(critics, obs, sample)

    log_prob = mean_over_rows(lambda b, obs, *_: pi(actor, obs, noise.actor[b])[1])
    target = -A if args.target_entropy is None else args.target_entropy
    return {
        "critics": lambda p: sum(
            mean_over_rows(partial(td, p, i)) + penalty(p, i, 1.0) for i in (0, 1)
        ),
        "actor": lambda p: mean_over_rows(partial(actor_row, p)),
        "temperature": lambda p: -p["log_alpha"] * (log_prob + target) * args.autotune,
        "lagrange": lambda p: (
            -args.cql_lagrange * sum(penalty(critics, i, p["log_alpha_prime"]) for i in (0, 1)) / 2
        ),
    }


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cql_lagrange": True, "cql_target_action_gap": 0.8, "cql_max_target_backup": True}
        | {"backup_entropy": True, "alpha_multiplier": 0.5, "target_entropy": 0.0, "gamma": 0.8},
        {"cql_importance_sample": False, "cql_temp": 2.0, "cql_min_q_weight": 3.0, "tau": 0.5}
        | {"cql_clip_diff_min": 3.85, "cql_clip_diff_max": 4.0, "bc_updates": 1},
        {"use_cql": False, "autotune": False, "alpha_multiplier": 0.2, "backup_entropy": True},
    ],
    ids=["defaults", "lagrange", "cloning", "no-cql"],
)
def test_update_matches_a_plain_transcription_of_the_formulas(changes):
    args, old = arguments(**changes), start()
    if not args.autotune:
        old = old.replace(temperature=old.temperature.replace(params={"log_alpha": 0.0}))
    new, metrics = step(args, old)
    parts = ("losses/qf{}_loss", "cql/qf{}_penalty")
    logged = {
        "critics": sum(metrics.get(tag.format(i), 0) for tag in parts for i in (1, 2)),
        "actor": metrics["losses/actor_loss"],
        "temperature": metrics.get("losses/alpha_loss", 0),
        "lagrange": metrics.get("cql/alpha_prime_loss", 0),
    }
    for name, loss in plain_losses(args, old, noise_of(args)).items():
        value, grads = jax.jit(jax.value_and_grad(loss))(getattr(old, name).params)
        assert logged[name] == approx(float(value), rel=1e-4), name
        assert_close(gradient(getattr(old, name), getattr(new, name)), grads)
    mixed = jax.tree.map(lambda a, b: b + args.tau * (a - b), new.critics.params, old.target_params)
    assert_close(new.target_params, mixed)


@pytest.mark.parametrize(
    "changes", [{}, {"cql_importance_sample": False, "cql_temp": 0.5, "cql_clip_diff_max": 1.0}]
)
def test_the_mean_of_sampled_gradients_is_the_exact_one_and_logged_values_are_exact(changes):
    args, state = arguments(**changes), start()
    policy = state.actor.apply_fn(state.actor.params, OBS)
    batch = cql.CriticBatch(OBS, ACTION, DATA.reward, cql.propose(args, policy, policy, KEY), None)

    def gradients(args, offset):
        return cql.critic_gradient(args, state.critics, 1.0, batch.replace(offset=offset))

    offsets = np.random.default_rng(0).random((4000, B, 2), np.float32)
    exact, exact_metrics = jax.jit(partial(gradients, args))(offsets[0])
    sampled = partial(gradients, arguments(cql_gradient_samples=2, **changes))
    grads, metrics = jax.jit(jax.vmap(sampled))(offsets)
    assert_close(jax.tree.map(lambda x: x.mean(0), grads), exact, atol=0.02)
    assert max(x.std(0).max() for x in jax.tree.leaves(grads)) > 0.1
    assert_close(jax.tree.map(lambda x: x[0], metrics), exact_metrics)


def test_the_sampled_gradient_is_unbiased_for_a_loss_that_pushes_both_ways():
    actions = jnp.array([[[1.0], [2.0], [3.0], [4.0]]])  # Q is w times the action

    def estimate(w, offset):
        def loss(q):
            return (q * jnp.array([1.0, 2, -1, 1])).sum(), None

        return cql.with_sampled_gradient(
            loss, lambda a: w * a[..., 0].reshape(1, 1, -1), actions, offset, 1
        )[0]

    grads = [jax.grad(estimate)(1.0, jnp.full((1, 1), u)) for u in (0.1, 0.3, 0.6, 0.9)]
    assert grads == [9, 9, -11, 17]  # their mean is 1 + 4 - 3 + 4


def test_stratified_choice_takes_one_index_from_each_part():
    weights = jnp.array([0.0, 2, 1, 1])
    picks = [cql.stratified_choice(weights, jnp.array(u), 2).tolist() for u in (0.0, 0.4, 0.99)]
    assert picks == [[1, 2], [1, 2], [1, 3]]


def test_pieces_give_the_update_of_the_whole_batch(monkeypatch):
    args = arguments(cql_lagrange=True)
    whole = step(args)
    monkeypatch.setattr(cql, "piece_size", lambda rows, best: 2)
    assert_close(jax.jit(lambda: cql.update(args, start(), DATA, KEY))(), whole)


@pytest.mark.parametrize(("rows", "size"), [(256, 32), (100, 25), (8, 8), (1031, 1031), (74, 37)])
def test_a_piece_divides_the_batch_and_is_never_tiny(rows, size):
    assert cql.piece_size(rows, 32) == size


def test_uniform_proposals_cover_both_signs_and_each_update_draws_afresh():
    policy = start().actor.apply_fn(start().actor.params, OBS)
    kinds = cql.propose(arguments(cql_n_actions=100), policy, policy, KEY)
    uniform = kinds["uniform"]
    assert (uniform.action.min(), uniform.action.max()) == approx((-1, 1), abs=0.02)
    assert np.asarray(uniform.log_density) == approx(-A * np.log(2))
    assert (kinds["next"].action != kinds["current"].action).all()

    def entropy(number):
        state = start().replace(actor=start().actor.replace(step=jnp.int32(number)))
        state = jax.tree.map(jnp.copy, state)
        return cql.learn(arguments(), state, DATA, 1, len(DATA.reward))[1]["losses/entropy"]

    assert entropy(0) == entropy(0) != entropy(1)


def test_cloning_is_finite_at_the_bounds_and_ends_on_time():
    args, batch = arguments(bc_updates=5), DATA.replace(action=np.sign(ACTION))

    def actor_after_update(number, args):
        return step(args, start().replace(actor=start().actor.replace(step=number)), batch)[0].actor

    for number, cloning in ((4, True), (5, False)):
        ours, plain = (actor_after_update(number, a).params for a in (args, arguments()))
        difference = cql.optax.tree.norm(cql.optax.tree.sub(ours, plain))
        assert np.isfinite(difference)
        assert (difference > 1e-3) == cloning


def test_the_multiplier_is_capped():
    assert cql.alpha_prime(jnp.array(20.0)) == 1e6


def test_adam_rates_and_critic_sizes_are_as_given():
    changes = {"optimizer": "adam", "policy_lr": 0.01, "q_lr": 0.1, "critic_hidden_sizes": (4, 5)}
    args = arguments(cql_lagrange=True, **changes)
    old = jax.jit(partial(cql.init_state, args, 3, A))()
    new, metrics = step(args, old)
    for name, rate in {"actor": 0.01, "temperature": 0.01, "critics": 0.1, "lagrange": 0.1}.items():
        moves = jax.tree.leaves(gradient(getattr(old, name), getattr(new, name)))
        assert max(np.abs(x).max() for x in moves) == approx(rate, rel=1e-3)
    assert old.critics.params["params"]["VmapMLP_0"]["Dense_1"]["kernel"].shape == (2, 4, 5)
    assert (metrics["losses/alpha"], metrics["cql/alpha_prime"]) == approx((1, np.e))


FLAGS = "--hidden-sizes 8 --batch-size 16 --cql-n-actions 2 --eval-episodes 2"


def test_a_killed_run_ends_bit_for_bit_like_one_that_was_not(capsys):
    flags = f"{FLAGS} --cql-lagrange --total-updates 3000 --checkpoint-interval 500"
    kill_after_a_checkpoint(cql, flags, "killed")
    assert "Resuming" in run(cql, f"{flags} --run-dir killed")
    cli(cql, f"{flags} --run-dir whole")
    assert identical(saved_state("killed"), saved_state("whole"))
    assert curve("killed", "cql/qf1_gap") == curve("whole", "cql/qf1_gap")

    returns = result("whole")["eval_returns"]
    assert play(gym.make("Pendulum-v1"), cql.load_policy("killed"), 1_000_001) == returns[1]
    cli(cql, "--eval-only --run-dir killed")
    assert f"returns: {returns}" in capsys.readouterr().out
    kinds = "uniform current next std gap penalty"
    tags = {f"cql/qf{i}_{kind}" for i in (1, 2) for kind in kinds.split()}
    tags |= {"cql/alpha_prime", "cql/alpha_prime_loss", "losses/target_q", "losses/qf_loss"}
    assert tags < set(events("whole").Tags()["scalars"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cql-temp 0", "--cql-temp"),
        ("--cql-gradient-samples -1", "--cql-gradient-samples"),
        ("--cql-clip-diff-min 2 --cql-clip-diff-max 1", "below"),
        ("--cql-lagrange --no-use-cql", "needs --use-cql"),
        ("--cql-target-action-gap 0.8", "--cql-target-action-gap needs --cql-lagrange"),
        ("--no-autotune --target-entropy -2", "--target-entropy needs --autotune"),
        ("--reward-scale nan", "--reward-scale"),
        ("--critic-hidden-sizes 0", "--critic-hidden-sizes"),
        ("--env-id Hopper-v4", "sac_jax.py --env-id Hopper-v4 --save-dataset"),
    ],
)
def test_bad_input_is_one_line(flags, cause, capsys):
    assert cause in refusal(cql, flags, capsys)
