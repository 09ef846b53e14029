"""Rank-based cloning: its loss, its segments, and learning from each source of rank."""

import math
from functools import partial
from pathlib import Path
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
    identical,
    kill_after_a_checkpoint,
    play,
    refusal,
    result,
    run,
    saved_state,
)
from pytest import approx

import rank_bc_jax as rank


def loss(d, score, lambd=1.0, temperature=0.1):
    return float(rank.rank_loss(jnp.array(d, float), jnp.array(score), lambd, temperature)[0])


@pytest.mark.parametrize(
    ("d", "lambd", "temperature", "expected"),
    [
        ([0.1, 0.3], 1.0, 0.1, 0.12693),
        ([0.1, 0.3], 0.5, 0.1, 0.47408),
        ([0.3, 0.1], 1.0, 0.1, 2.12693),
        ([0.1, 0.2, 0.3], 1.0, 0.1, 0.25115),
        ([0, 2, 2], 1.0, 0.1, 0.23105),  # pairs whose loss rounds to 0 still count
        ([1.1, 1.1], 1.0, 0.01, 0.69315),  # exp(-d / T) would underflow
    ],
)
def test_loss_matches_values_worked_by_hand(d, lambd, temperature, expected):
    best_first = -np.arange(len(d))
    assert loss(d, best_first, lambd, temperature) == approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_loss_equals_a_double_loop_over_pairs_in_any_order(seed):
    rng = np.random.default_rng(seed)
    d, score, lambd, order = (
        rng.random(12),
        rng.integers(4, size=12),
        rng.random(),
        rng.permutation(12),
    )
    terms = [
        math.log1p(math.exp((d[i] - lambd * d[j]) / 0.1))
        for i in range(12)
        for j in range(12)
        if score[i] > score[j]
    ]
    assert loss(d, score, lambd) == approx(np.mean(terms), rel=1e-5)
    assert loss(d[order], score[order], lambd) == approx(np.mean(terms), rel=1e-5)


def test_a_batch_of_ties_has_no_loss_and_no_gradient():
    gradient, metrics = jax.grad(rank.rank_loss, has_aux=True)(
        jnp.array([0.1, 0.9]), jnp.ones(2), 1, 1
    )
    assert gradient.tolist() == [0, 0]
    assert set(map(float, metrics.values())) == {0}


def test_metrics_describe_the_two_halves():
    _, metrics = rank.rank_loss(jnp.array([0.1, 0.5, 0.3, 0.7]), jnp.array([4, 3, 2, 1]), 1, 1)
    tags = ("better_half_distance", "worse_half_distance", "pairs_in_order")
    assert [metrics[f"rank/{tag}"] for tag in tags] == approx([0.3, 0.5, 5 / 6])


@pytest.mark.parametrize(("mask", "d"), [([1, 1, 0], 0.25), ([1, 0, 0], 0.5), ([0, 0, 0], 0)])
def test_distance_ignores_padding_and_has_no_gradient_where_it_is_zero(mask, d):
    action = jnp.array([[0.6, 0.8], [0, 0], [1e9, 1e9]])
    value, gradient = jax.value_and_grad(rank.segment_distance)(0 * action, action, np.bool_(mask))
    assert value == approx(d)
    assert gradient[1:].tolist() == [[0, 0], [0, 0]]


def segments(score, reward=(1, 2, 4, 8, 16, -1, 0, 0, 3), broken_off=()):
    """Episodes of 5, 1 and 3 steps, in segments of 3."""
    last = np.isin(np.arange(9), [4, 5, 8])
    dataset = SimpleNamespace(obs=np.arange(9.0)[:, None], action=np.zeros((9, 1)), last=last)
    dataset.in_order = True
    dataset.broken_off = np.isin(np.arange(9), broken_off)
    return rank.ranked_segments(rank.Args(score=score, segment_length=3), dataset, np.array(reward))


def test_segments_stay_inside_episodes_and_short_ones_are_masked():
    rows, mask = segments("episode").segments.all_rows(3)
    inside = [row[keep].tolist() for row, keep in zip(rows, mask, strict=True)]
    assert inside == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [5], [6, 7, 8]]
    assert rows[3].tolist() == [5, 5, 5]


def test_segments_rank_by_their_episode_or_by_themselves_and_copy_no_windows():
    assert segments("episode").rank.tolist() == [2, 2, 2, 0, 1]
    assert segments("segment").rank.tolist() == [2, 3, 4, 0, 1]
    assert segments("episode", [1e12, 0, 0, 0, 0, 1e12 + 1, 0, 0, 0]).rank.tolist() == [
        1,
        1,
        1,
        2,
        0,
    ]
    assert max(x.size for x in jax.tree.leaves(segments("episode"))) == 9


def test_an_episode_that_logging_broke_off_is_not_ranked_by_its_partial_return():
    assert segments("episode", broken_off=[4, 5]).segments.start.tolist() == [0, 1, 2, 6]
    assert segments("segment", broken_off=[5]).segments.start.tolist() == [0, 1, 2, 5, 6]
    assert segments("episode").segments.start.tolist() == [0, 1, 2, 5, 6]  # short, but whole


@pytest.mark.parametrize("length", [12, 7, 2])
def test_sampled_steps_come_one_from_each_part_and_weigh_all_steps_alike(length):
    many = rank.Segments(np.full(6000, 100), np.full(6000, length))
    steps = np.asarray(many.sampled_rows(3, jax.random.key(0))[0]) - 100
    assert steps.min(axis=0).tolist() == [math.floor(length * part / 3) for part in (0, 1, 2)]
    assert steps.max(axis=0).tolist() == [math.ceil(length * part / 3) - 1 for part in (1, 2, 3)]
    assert np.bincount(steps.ravel()) / steps.size == approx(1 / length, rel=0.1)


@pytest.mark.parametrize("recompute", [False, True])
def test_distances_in_pieces_have_the_gradient_of_the_whole_batch(recompute):
    rng = np.random.default_rng(0)
    data = rank.Data(
        jnp.array(rng.normal(size=(50, 3))), jnp.array(rng.random((50, 2))), None, None
    )
    rows, mask = rng.integers(50, size=(24, 400)), rng.random((24, 400)) < 0.8

    def pieces(w):
        d = rank.distances(lambda obs, _: obs @ w, data, rows, mask, jax.random.key(0), recompute)
        return d @ np.arange(24)

    def whole(w):
        return rank.segment_distance(data.obs[rows] @ w, data.action[rows], mask) @ np.arange(24)

    assert_close(*(jax.value_and_grad(f)(jnp.ones((3, 2))) for f in (pieces, whole)))


def test_dropout_drops_its_share_keeps_the_mean_and_is_off_without_a_key():
    x = rank.dropout(jnp.ones((301, 255)), 0.25, jax.random.key(0))
    assert ((x == 0).mean(), x.mean()) == approx((0.25, 1), abs=0.01)
    args = rank.Args(dropout_rate=0.5, hidden_sizes=(32,))
    actor = jax.jit(partial(rank.init_state, args, 3, 1))().actor
    pi, plain = (
        partial(actor.apply_fn, actor.params, np.ones(3)),
        rank.Actor(rank.Args(hidden_sizes=(32,)), 1),
    )
    assert pi() == plain.apply(actor.params, np.ones(3))
    assert len({float(pi(key)[0]) for key in (None, jax.random.key(0), jax.random.key(1))}) == 3


@pytest.fixture
def logs():
    """Of 40 episodes of unequal length, 16 good ones act +0.5 and the others -0.5."""
    rng = np.random.default_rng(0)
    good, lengths = np.arange(40) % 5 < 2, rng.integers(8, 30, 40)
    action = np.repeat(good - 0.5, lengths) + rng.normal(0, 0.05, lengths.sum())
    columns = {"observations": rng.normal(size=(len(action), 2)), "actions": action}
    columns["terminals"] = np.isin(np.arange(len(action)), lengths.cumsum() - 1)
    np.savez("unrewarded.npz", **columns)
    np.savez("rewarded.npz", rewards=action, **columns)
    np.savez("broken_rewards.npz", rewards=action * np.nan, **columns)
    np.savez("constant.npz", rewards=action * 0, **columns)
    Path("scores.csv").write_text(
        "episode,score\n" + "".join(f"{e},{good[e]:d}\n" for e in range(40))
    )
    lines = [
        f"{a},1,{b},2,{'tie' if good[a] == good[b] else 'a' if good[a] else 'b'}\n"
        for a, b in rng.integers(40, size=(100, 2))
    ]
    Path("pairs.csv").write_text("episode_a,start_a,episode_b,start_b,preferred\n" + "".join(lines))
    return (
        "--hidden-sizes 16 --batch-size 32 --segment-length 5 --policy-lr 1e-2 --total-updates 200"
    )


@pytest.mark.parametrize(
    ("flags", "action"),
    [
        ("--dataset rewarded.npz", 0.5),
        ("--dataset rewarded.npz --score segment --steps-per-segment 2 --dropout-rate 0.1", 0.5),
        ("--dataset broken_rewards.npz --scores scores.csv", 0.5),
        ("--dataset unrewarded.npz --preferences pairs.csv", 0.5),
        ("--dataset unrewarded.npz --score none", -0.5),
    ],
)
def test_ranks_teach_the_better_minority_and_cloning_the_majority(logs, flags, action, capsys):
    cli(rank, f"{logs} {flags} --run-dir run")
    assert rank.load_policy("run")(np.zeros(2)) == approx(action, abs=0.2)
    assert ("100% held-out accuracy" in capsys.readouterr().out) == ("--preferences" in flags)


def test_preferences_of_equal_length_leave_no_chance_bonus_for_long_episodes(logs):
    args = rank.Args(dataset="unrewarded.npz", segment_length=5)
    dataset = rank.load_dataset(args, needs=[])[1]
    labels = rank.read_preferences("pairs.csv", rank.episodes_of(dataset.last), 5)
    reward = rank.rewards_from_preferences(args, dataset, *labels)
    assert reward.mean() == approx(0, abs=1e-4)
    assert ((reward > 0) == (dataset.action[:, 0] > 0)).all()


def test_changed_labels_or_another_total_under_cosine_decay_are_refused(logs, capsys):
    flags = f"{logs} --dataset unrewarded.npz --scores scores.csv --cosine-decay --run-dir run"
    cli(rank, flags)
    rates = 0.005 * (1 + np.cos(np.pi * np.arange(200) / 200)).reshape(2, 100).mean(axis=1)
    assert np.array(curve("run", "charts/learning_rate")) == approx(np.c_[[100, 200], rates], 1e-5)
    assert "--total-updates" in refusal(rank, f"{flags} --total-updates 300", capsys)
    Path("scores.csv").write_text(Path("scores.csv").read_text().replace("39,0", "39,1"))
    assert "scores or preferences changed" in refusal(rank, flags, capsys)


def test_a_killed_run_ends_bit_for_bit_like_one_that_was_not():
    flags = """--hidden-sizes 8 --batch-size 16 --steps-per-segment 5 --dropout-rate 0.1
        --cosine-decay --total-updates 4000 --checkpoint-interval 500 --eval-episodes 1"""
    kill_after_a_checkpoint(rank, flags, "killed")
    assert "Resuming" in run(rank, f"{flags} --run-dir killed")
    cli(rank, f"{flags} --run-dir whole")
    assert identical(saved_state("killed"), saved_state("whole"))
    assert curve("killed", "losses/actor_loss") == curve("whole", "losses/actor_loss")
    expected = play(gym.make("Pendulum-v1"), rank.load_policy("killed"), 1_000_000)
    assert result("whole")["eval_returns"] == [expected]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset constant.npz", "all scores are equal"),
        ("--dataset unrewarded.npz", "has no rewards"),
        ("--lambd -1", "--lambd"),
        ("--dropout-rate 1", "--dropout-rate"),
        ("--steps-per-segment 6", "at most --segment-length"),
        ("--batch-size 1", "a pair needs"),
        ("--scores scores.csv --preferences pairs.csv", "needs --preferences None"),
        ("--scores scores.csv --score segment", "needs --score episode"),
        ("--preferences pairs.csv --score none", "ignores"),
        ("--scores absent.csv", "cannot read absent.csv"),
    ],
)
def test_bad_input_is_one_line(logs, flags, cause, capsys):
    assert cause in refusal(rank, f"{logs} {flags}", capsys)
