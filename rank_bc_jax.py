# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock>=3.13", "flax>=0.12", "gymnasium[mujoco]>=1.4", "jax>=0.10",
#   "minari[hf,hdf5]>=0.6", "numpy>=2", "optax>=0.2.6", "orbax-checkpoint>=0.12",
#   "tensorboardX>=2.6.4", "tqdm>=4.66", "tyro>=1.0", "h5py>=3.11",
# ]
# ///
"""Rank-based cloning: the policy loss of DPPO (An et al., arXiv 2301.12842), with no critic.

    python rank_bc_jax.py --dataset logs.npz --preferences labels.csv

The policy is drawn towards the actions of better segments and, more weakly, pushed from those of
worse ones. Where it departs from the paper: the ranks come from returns, scores or a per-step
reward model, not from a transformer; a segment takes its episode's rank; and lambda is 0.1.
"""

import csv
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import math
import os
import re
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import flax.linen as nn
import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import minari
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from flax import struct
from flax.training.train_state import TrainState
from jax import Array
from minari.serialization import deserialize_space, serialize_space
from minari.storage import get_dataset_path
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Args:
    """Learn a policy from logged behaviour, ranked by returns, scores or preferences."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """the seed of the networks, the sampling and the evaluation"""
    dataset: str | None = None
    """a Minari id or folder, or a .npz, .h5 or .hdf5 file; None is the bundled Pendulum example"""
    env_id: str | None = None
    """the env to evaluate on: a Gymnasium id or module:Name-v0; None is the dataset's, if any"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gym.make"""
    normalize_obs: bool = True
    """standardise observations with the dataset's mean and std"""
    score: Literal["episode", "segment", "none"] = "episode"
    """rank a segment by its episode's return or by its own rewards; none is plain cloning"""
    scores: str | None = None
    """a CSV of episode,score to rank by, in place of the rewards"""
    preferences: str | None = None
    """a CSV of episode_a,start_a,episode_b,start_b,preferred to learn the rewards from"""
    total_updates: int = 2_000
    """gradient steps to take"""

    batch_size: int = 256
    """segments per update"""
    segment_length: int = 100
    """steps in a segment, and in each segment that --preferences compares"""
    steps_per_segment: int | None = None
    """estimate a segment's distance from this many steps; None is all of them"""
    lambd: float = 0.1
    """how hard the worse segment of a pair pushes, where the better one pulls with 1"""
    dist_temperature: float = 0.1
    """the temperature that divides the distances"""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """the actor's hidden layers"""
    dropout_rate: float = 0.0
    """dropout after each hidden layer, rounded to a multiple of 1/256"""
    policy_lr: float = 1e-3
    """the learning rate"""
    cosine_decay: bool = False
    """decay the learning rate to 0 over --total-updates"""

    run_dir: str | None = None
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = 100
    """updates between logged losses"""
    eval_interval: int = 1_000
    """updates between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 10
    """episodes per evaluation; 0 turns evaluation off"""
    checkpoint_interval: int = 5_000
    """updates between checkpoints"""
    keep_checkpoints: int = 1
    """how many of the newest checkpoints to keep"""
    eval_only: bool = False
    """evaluate the policy saved in --run-dir and print its returns"""
    capture_video: bool = False
    """film the first episode of each evaluation, and every episode of the last"""
    track: bool = False
    """mirror the logs to Weights & Biases"""
    wandb_project_name: str = "onefile-rl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""


Params = Any  # a pytree of arrays
Metrics = dict[str, Array]


def dropout(x: Array, rate: float, key: Array) -> Array:
    # Random bits cost as much as the network, so each unit gets 8 of them, not 32.
    words = jax.random.bits(key, (math.ceil(x.size / 4),), jnp.uint32)
    draws = words.view(jnp.uint8)[: x.size].reshape(x.shape)
    dropped = round(256 * rate)
    return jnp.where(draws >= dropped, x * (256 / (256 - dropped)), 0)


class Actor(nn.Module):
    """A deterministic policy with actions in [-1, 1]. Dropout is on only when it gets a key."""

    args: Args
    action_size: int

    @nn.compact
    def __call__(self, x: Array, key: Array | None = None) -> Array:
        for layer, size in enumerate(self.args.hidden_sizes):
            x = nn.relu(nn.Dense(size)(x))
            if key is not None and self.args.dropout_rate:
                x = dropout(x, self.args.dropout_rate, jax.random.fold_in(key, layer))
        return jnp.tanh(nn.Dense(self.action_size)(x))


class RewardModel(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:  # observation and action (..., size) to reward (...)
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(1)(x).squeeze(-1)


class Segments(struct.PyTreeNode):
    """Runs of rows of the dataset, each inside one episode. Only indices are stored."""

    start: Any  # (B,), the first row
    length: Any  # (B,), less than --segment-length where the episode has no more

    def all_rows(self, segment_length: int) -> tuple[Array, Array]:
        """Rows (B, segment_length), and a mask that is false on the padding."""
        step, length = jnp.arange(segment_length), self.length[..., None]
        return self.start[..., None] + jnp.minimum(step, length - 1), step < length

    def sampled_rows(self, count: int, key: Array) -> tuple[Array, Array]:
        """Rows (B, count), one from each equal part of the segment, and their mask."""
        length = self.length[:, None]
        offset = jax.random.randint(key, (len(length), count), 0, length)
        point = jnp.arange(count) * length + offset
        return self.start[:, None] + point // count, jnp.ones(point.shape, bool)


class Data(struct.PyTreeNode):
    obs: Any  # (N, obs)
    action: Any  # (N, actions)
    segments: Segments  # every one that there is
    rank: Any  # (segments,), higher is better and equal scores are equal


def episodes_of(last: np.ndarray) -> Segments:
    ends = np.flatnonzero(last) + 1
    lengths = np.diff(ends, prepend=0)
    return Segments(ends - lengths, lengths)


def fragments(args: Args, dataset: "Dataset", episodes: Segments) -> np.ndarray:
    """The episodes that logging broke off, whose partial returns would rank them wrongly."""
    cut = ~dataset.terminated[dataset.last] & (episodes.length < episodes.length.max())
    # If most episodes are like that, it is simply how they end.
    cut &= args.score == "episode" and not args.scores and cut.mean() < 0.5
    if cut.any():
        print(f"Left out {cut.sum()} episodes that were cut short, and so have no whole return")
    return cut


def ranked_segments(args: Args, dataset: "Dataset", reward: np.ndarray) -> Data:
    """Every whole window of each episode, or the episode itself if it is shorter than one."""
    episodes = episodes_of(dataset.last)
    lengths = np.minimum(episodes.length, args.segment_length)
    episode = np.repeat(np.arange(len(lengths)), episodes.length)  # of each row
    last_start = episodes.start + episodes.length - lengths
    fits = np.arange(len(episode)) <= last_start[episode]
    start = np.flatnonzero(fits & ~fragments(args, dataset, episodes)[episode])
    length = lengths[episode[start]]
    if args.score == "segment":
        total = np.concatenate([[0], reward.cumsum(dtype=float)])
        score = total[start + length] - total[start]
    else:
        score = np.add.reduceat(reward, episodes.start, dtype=float)[episode[start]]
    rank = np.unique(score, return_inverse=True)[1]
    way_out = "give --scores or --preferences that differ, or clone with --score none"
    require(args.score == "none" or rank.any(), f"all scores are equal: {way_out}")
    return Data(dataset.obs, dataset.action, Segments(start, length), rank)


def masked_mean(x: Array, mask: Array, axis: int | None = None) -> Array:
    return jnp.where(mask, x, 0).sum(axis) / mask.sum(axis).clip(min=1)


def segment_distance(predicted: Array, action: Array, mask: Array) -> Array:
    """d (B,): the mean over a segment's steps of ‖(π(s) - a) / 2‖, from (B, steps, actions)."""
    squared = jnp.square((predicted - action) / 2).sum(axis=-1)
    zero = squared == 0  # where the square root has an infinite slope
    return masked_mean(jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared))), mask, axis=-1)


def rank_loss(d: Array, score: Array, lambd: float, temperature: float) -> tuple[Array, Metrics]:
    """The mean of softplus((d_i - λ d_j) / T) over all pairs in which i scores above j."""
    d_i, d_j = d[:, None], d[None, :]
    better = score[:, None] > score[None, :]  # (B, B); a tie is no pair
    loss = masked_mean(nn.softplus((d_i - lambd * d_j) / temperature), better)
    net_wins = better.sum(axis=1) - better.sum(axis=0)
    return loss, {
        "losses/actor_loss": loss,
        "rank/better_half_distance": masked_mean(d, net_wins > 0),
        "rank/worse_half_distance": masked_mean(d, net_wins < 0),
        "rank/pairs_in_order": masked_mean(d_i < d_j, better),
    }


def cloning_loss(d: Array) -> tuple[Array, Metrics]:
    return d.mean(), {"losses/actor_loss": d.mean()}


def preference_logit(reward: Array, mask: Array) -> Array:  # both (B, 2, steps)
    """Bradley-Terry: the log odds (B,) that a pair's first segment is preferred."""
    total = jnp.where(mask, reward, 0).sum(axis=-1) / reward.shape[-1]
    return total[:, 0] - total[:, 1]


@jax.jit
def fit_reward_model(x: Array, mask: Array, label: Array, use: Array, key: Array) -> Params:
    """300 steps on those compared segments x (pairs, 2, steps, size) that are marked in `use`."""
    model = RewardModel()
    tx = optax.adamw(1e-3, weight_decay=0.1)
    state = TrainState.create(apply_fn=model.apply, params=model.init(key, x[0]), tx=tx)

    def step(state: TrainState, key: Array) -> tuple[TrainState, None]:
        pairs = jax.random.choice(key, len(x), (32,), p=use / use.sum())

        def loss(params: Params) -> Array:
            logit = preference_logit(state.apply_fn(params, x[pairs]), mask[pairs])
            return optax.sigmoid_binary_cross_entropy(logit, label[pairs]).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params)), None

    return jax.lax.scan(step, state, jax.random.split(key, 300))[0].params


def rewards_from_preferences(
    args: Args, dataset: "Dataset", pairs: Segments, label: np.ndarray
) -> np.ndarray:
    """A learned reward for each row, from pairs (P, 2) labelled 1, 0.5 or 0 for their first."""
    steps, key = np.hstack([dataset.obs, dataset.action]), jax.random.key(args.seed)
    rows, mask = pairs.all_rows(args.segment_length)
    fit = partial(fit_reward_model, steps[rows], mask, label, key=key)
    predict = jax.jit(RewardModel().apply)

    held_out = np.random.default_rng(args.seed).permutation(len(label)) % 5 == 4
    if (judged := held_out & (label != 0.5)).any():
        logit = preference_logit(predict(fit(~held_out), steps[rows[judged]]), mask[judged])
        accuracy = np.mean((logit > 0) == label[judged])
        print(f"Reward model: {accuracy:.0%} held-out accuracy on {judged.sum()} preferences")

    params = fit(np.ones(len(label), bool))
    blocks = np.split(steps, range(50_000, len(steps), 50_000))  # to bound the memory
    reward = np.concatenate([predict(params, block) for block in blocks])
    # Only pairs of unequal length say anything about a constant added to every step. Left to
    # chance, that constant would rank episodes by their length, one way or the other.
    informed = np.mean(pairs.length[:, 0] != pairs.length[:, 1]) >= 0.05
    return reward if informed else reward - reward.mean()


def rewards_to_rank_by(args: Args, dataset: "Dataset") -> tuple[np.ndarray, list[np.ndarray]]:
    """A reward for each row, and the user's labels that it was made from."""
    episodes = episodes_of(dataset.last)
    if args.scores:
        reward, scores = np.zeros(len(dataset.last)), read_scores(args.scores, episodes)
        reward[episodes.start] = scores  # so that each episode's return is its score
        return reward, [scores]
    if args.preferences:
        pairs, label = read_preferences(args.preferences, episodes, args.segment_length)
        return rewards_from_preferences(args, dataset, pairs, label), [pairs.start, label]
    return dataset.reward, []


def piece_size(rows: int, best: int) -> int:
    """The divisor of `rows` nearest to `best`, which suits a CPU's cache. A GPU takes them all."""
    divisors = [size for size in range(best // 4 + 1, rows) if rows % size == 0]
    nearest = min([*divisors, rows], key=lambda size: max(size / best, best / size))
    return nearest if jax.default_backend() == "cpu" else rows


def distances(pi: Callable, data: Data, rows: Array, mask: Array, key: Array) -> Array:
    """d for segments given as rows (B, steps), worked out piece by piece."""
    batch_size, steps = rows.shape
    size = piece_size(batch_size, max(3200 // steps, 1))  # about 3,200 steps in a piece

    def piece(inputs: tuple[Array, Array, Array]) -> Array:
        rows, mask, key = inputs
        predicted = pi(data.obs[rows.ravel()], key).reshape(size, steps, -1)
        return segment_distance(predicted, data.action[rows], mask)

    rows, mask = rows.reshape(-1, size, steps), mask.reshape(-1, size, steps)
    return jax.lax.map(piece, (rows, mask, jax.random.split(key, len(rows)))).ravel()


class State(struct.PyTreeNode):
    """All that a checkpoint holds."""

    actor: TrainState
    key: Array  # folded with the number of the update


class Batch(struct.PyTreeNode):
    rows: Array  # (B, steps), of the dataset
    mask: Array  # (B, steps), false on the padding
    rank: Array  # (B,)
    key: Array  # for dropout


def update(args: Args, state: State, data: Data, batch: Batch) -> tuple[State, Metrics]:
    """One step on the loss of a batch of segments."""

    def objective(params: Params) -> tuple[Array, Metrics]:
        pi = partial(state.actor.apply_fn, params)
        d = distances(pi, data, batch.rows, batch.mask, batch.key)
        if args.score == "none":
            return cloning_loss(d)
        return rank_loss(d, batch.rank, args.lambd, args.dist_temperature)

    grads, metrics = jax.grad(objective, has_aux=True)(state.actor.params)
    return state.replace(actor=state.actor.apply_gradients(grads=grads)), metrics


def learning_rate(args: Args) -> optax.Schedule:
    floor = 0.0 if args.cosine_decay else 1.0  # 1 is a constant rate
    return optax.cosine_decay_schedule(args.policy_lr, args.total_updates, alpha=floor)


def init_state(args: Args, obs_size: int, action_size: int) -> State:
    actor_key, key = jax.random.split(jax.random.key(args.seed))
    actor = Actor(args, action_size)
    params, tx = actor.init(actor_key, jnp.zeros(obs_size)), optax.adam(learning_rate(args))
    return State(TrainState.create(apply_fn=actor.apply, params=params, tx=tx), key)


def draw(args: Args, state: State, data: Data) -> Batch:
    """The segments of the next update."""
    batch_key, step_key, key = jax.random.split(jax.random.fold_in(state.key, state.actor.step), 3)
    index = jax.random.randint(batch_key, (args.batch_size,), 0, len(data.rank))
    segments = jax.tree.map(lambda column: column[index], data.segments)
    if args.steps_per_segment:
        rows, mask = segments.sampled_rows(args.steps_per_segment, step_key)
    else:
        rows, mask = segments.all_rows(args.segment_length)
    return Batch(rows, mask, data.rank[index], key)


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def learn(
    args: Args, state: State, sums: Metrics, data: Data, num_updates: int
) -> tuple[State, Metrics]:
    """Update on fresh batches, adding up their metrics. Any count compiles to the same loop."""

    def sample_and_update(_: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, sums = carry
        state, metrics = update(args, state, data, draw(args, state, data))
        return state, jax.tree.map(jnp.add, sums, metrics | {"updates": 1})

    return jax.lax.fori_loop(0, num_updates, sample_and_update, (state, sums))


def train(args: Args) -> None:
    check_args(args)
    with ExitStack() as stack:
        own_rewards = not (args.scores or args.preferences or args.score == "none")
        args, env, dataset = load_dataset(args, stack, needs=["rewards"] if own_rewards else [])
        reward, labels = rewards_to_rank_by(args, dataset)
        data = jax.device_put(ranked_segments(args, dataset, reward))

        facts = dataset.facts | {"scores or preferences": fingerprint(labels)}
        run = Run(args, stack, "total_updates", facts, can_extend=not args.cosine_decay)
        state = run.restore(partial(init_state, args, *dataset.spaces.sizes))
        sums = zeros = zero_sums(lambda s, d: update(args, s, d, draw(args, s, d)), state, data)

        while run.step < args.total_updates:
            count = updates_until_due(run)
            state, sums = jax.block_until_ready(learn(args, state, sums, data, count))
            run.advance(count)

            saved = {"actor": state.actor.params, **dataset.scaling}
            if run.log_due:
                lr = float(learning_rate(args)(run.step))
                run.log_progress(means(sums) | {"charts/learning_rate": lr})
                sums = zeros
            if run.eval_due:
                evaluate_offline(run, env, dataset, saved)
            if run.save_due:
                run.save(state, policy=saved)
        run.finish()


# ==================================================================================================
# The algorithm ends here. Below is plumbing: data, evaluation, the run's folder, the command line.
# ==================================================================================================

FORMAT_VERSION = 1
# These may change on resume. Files are known by their content, not their path.
FREE_FLAGS = """run_dir log_interval checkpoint_interval keep_checkpoints eval_interval
    eval_episodes capture_video track wandb_project_name wandb_entity dataset scores preferences"""
MAX_EVAL_STEPS = 10_000  # for an env with no time limit of its own


class BadInput(Exception):
    """A mistake that the user can fix: one line, and exit status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadInput(message)


def require_range(args: Args, names: str, rule: str, holds: Callable[[Any], bool]) -> None:
    for name in names.split():
        value = getattr(args, name)
        ok = value is None or all(holds(x) and abs(x) < 2**31 for x in np.ravel(value))
        require(ok, f"--{name.replace('_', '-')} must be {rule} and under 2**31, not {value}")


def require_finite(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"{name} is not finite; any earlier checkpoint is kept")


def check_run_args(args: Args) -> None:
    require_range(args, "seed eval_interval eval_episodes", "0 or more", lambda x: x >= 0)
    positive = "log_interval checkpoint_interval keep_checkpoints"
    require_range(args, positive, "above 0", lambda x: x > 0)
    for wanted, module, extra in (
        (args.track, "wandb", "wandb"),
        (args.capture_video, "imageio_ffmpeg", "video"),
    ):
        missing = wanted and not importlib.util.find_spec(module)
        require(not missing, f"{module} is missing: pip install '.[{extra}]' in the repository")
    require(args.eval_episodes or not args.capture_video, "--capture-video needs --eval-episodes")


def check_args(args: Args) -> None:
    check_run_args(args)
    positive = """total_updates batch_size segment_length steps_per_segment dist_temperature
        hidden_sizes policy_lr"""
    require_range(args, positive, "above 0", lambda x: x > 0)
    require_range(args, "lambd", "0 or more", lambda x: x >= 0)
    require_range(
        args, "dropout_rate", "0, or 0.002 to 0.99", lambda x: not x or 0.002 <= x <= 0.99
    )
    fits = (args.steps_per_segment or 0) <= args.segment_length
    require(fits, "--steps-per-segment must be at most --segment-length")
    require(args.batch_size > 1 or args.score == "none", "a pair needs a --batch-size of 2 or more")
    require(not (args.scores and args.preferences), "give --scores or --preferences, not both")
    require(not args.scores or args.score == "episode", "--scores needs --score episode")
    require(not args.preferences or args.score != "none", "--score none ignores --preferences")


def read_csv(path: str, columns: list[str]) -> tuple[str, list[tuple[str, list[str]]]]:
    """The file's separator, and for each row its place, for messages, and its `columns`."""
    try:
        lines = Path(path).read_text("utf-8-sig", errors="replace").splitlines(keepends=True)
        readers = {
            mark: csv.reader(lines, delimiter=mark, skipinitialspace=True) for mark in ",;\t"
        }
        tables = {mark: [(r.line_num, row) for row in r] for mark, r in readers.items()}
    except (OSError, csv.Error) as error:
        raise BadInput(f"cannot read {path}: {error}") from error
    for separator, table in tables.items():
        header, rows = [], []
        for line, row in table:
            place, cells = f"{path}, line {line}", [cell.strip().lower() for cell in row]
            names = [re.sub(r"[\s-]+", "_", cell.lstrip("# ")) for cell in cells]
            if set(columns) <= set(names):
                header = names[: max(i for i, name in enumerate(names) if name) + 1]
                require(all(names.count(c) == 1 for c in columns), f"{place}: a column is repeated")
            elif header and any(cells):
                require(not any(cells[len(header) :]), f"{place}: more cells than the header has")
                cells += [""] * len(header)
                rows.append((place, [cells[header.index(column)] for column in columns]))
        if rows:
            return separator, rows
    raise BadInput(f"{path} must be UTF-8 text with rows under the header {','.join(columns)}")


def parse_index(place: str, name: str, cell: str, count: int) -> int:
    plain = re.fullmatch(r"\d+([.,]0{1,2})?|\d([.,]\d+)?e\+\d\d", cell)  # np.savetxt's form too
    index = float(cell.replace(",", ".")) if plain else math.nan
    problem = f"{name} {cell!r} does not exist; they run from 0 to {count - 1}"
    require(index.is_integer() and index < count, f"{place}: {problem}")
    return int(index)


def read_scores(path: str, episodes: Segments) -> np.ndarray:
    separator, rows = read_csv(path, ["episode", "score"])
    scores = np.full(len(episodes.start), np.nan)
    for place, (episode, cell) in rows:
        index = parse_index(place, "episode", episode, len(scores))
        require(np.isnan(scores[index]), f"{place}: episode {index} already has a score")
        number = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", cell)
        require(number, f"{place}: the score {cell!r} is missing or not a plain number")
        scores[index] = float(cell.replace(",", "."))
    missing = np.flatnonzero(np.isnan(scores))
    require(not len(missing), f"{rows[-1][0]}: the file ends with no score for episodes {missing}")

    # Unless the separator settles it, 1,234 may be a decimal or a thousand, which matters by 987.
    for mark in {",": ",", ";": "."}.get(separator, ",."):
        marked = [(place, cell) for place, (_, cell) in rows if mark in cell]
        unclear = all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for _, cell in marked)
        if unclear and 0 < len(marked) < len(rows):
            way_out = "drop thousands separators, or write a fourth decimal"
            raise BadInput(f"{marked[0][0]}: {marked[0][1]} is ambiguous: {way_out}")
    return scores


def read_preferences(path: str, episodes: Segments, length: int) -> tuple[Segments, np.ndarray]:
    starts, lengths, labels = [], [], []
    columns = ["episode_a", "start_a", "episode_b", "start_b", "preferred"]
    meaning = {"a": 1.0, "tie": 0.5, "b": 0.0}
    for place, cells in read_csv(path, columns)[1]:
        for side in (0, 2):
            episode = parse_index(place, columns[side], cells[side], len(episodes.start))
            start = parse_index(place, columns[side + 1], cells[side + 1], episodes.length[episode])
            starts.append(episodes.start[episode] + start)
            lengths.append(min(length, episodes.length[episode] - start))
        require(cells[4] in meaning, f"{place}: preferred must be a, b or tie, not {cells[4]!r}")
        labels.append(meaning[cells[4]])
    require(set(labels) != {0.5}, f"{path} holds only ties, so nothing can be ranked")
    return Segments(np.reshape(starts, (-1, 2)), np.reshape(lengths, (-1, 2))), np.array(labels)


@dataclasses.dataclass
class Spaces:
    """Translates between an env's units and the networks' flat vectors."""

    observation: gym.Space
    action: gym.spaces.Box

    @classmethod
    def of(cls, observation: gym.Space, action: gym.Space) -> Self:
        if not isinstance(action, gym.spaces.Box) or action.dtype.kind != "f":
            raise BadInput(f"actions must be continuous (a Box of floats), not {action}")
        require(action.is_bounded(), f"actions must have finite bounds, not {action}")
        flat = observation.is_np_flattenable and not isinstance(observation, gym.spaces.OneOf)
        require(flat, f"observations must be Box, Discrete, Dict or Tuple, not {observation}")
        return cls(observation, action)

    def to_json(self) -> list:
        return [serialize_space(self.observation), serialize_space(self.action)]

    @property
    def sizes(self) -> tuple[int, int]:
        return gym.spaces.flatdim(self.observation), gym.spaces.flatdim(self.action)

    def flatten(self, obs: Any) -> np.ndarray:
        return np.asarray(gym.spaces.flatten(self.observation, obs), np.float32)

    def to_env(self, action: np.ndarray) -> np.ndarray:  # (..., actions) in [-1, 1]
        low, high = self.action.low, self.action.high
        action = action.reshape(*action.shape[:-1], *low.shape)
        return (low + (action + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)


def parse_env_kwargs(args: Args) -> dict:
    try:
        return {**json.loads(args.env_kwargs)}
    except (ValueError, TypeError) as error:
        raise BadInput(f"""--env-kwargs must be JSON like '{{"g": 9.8}}': {error}""") from error


def make_env(args: Args, env_id: str, film: bool = False) -> gym.Env:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for module:Name-v0
    kwargs: dict = parse_env_kwargs(args) | ({"render_mode": "rgb_array"} if film else {})
    try:
        env = gym.make(env_id, **kwargs)
    except Exception as error:
        raise BadInput(
            f"check --env-id {env_id}, --env-kwargs {args.env_kwargs}: {error}"
        ) from error
    if film:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        if not any("camera" in name for name in kwargs):  # the default one lets a runner escape
            with suppress(AttributeError, KeyError):  # not MuJoCo, or no such camera
                robot: Any = env.unwrapped
                robot.mujoco_renderer.camera_id = robot.model.camera("track").id
        try:
            env.reset(seed=0)
            np.asarray(env.render(), np.uint8)
        except Exception as error:
            way_out = "apt install libosmesa6 and set MUJOCO_GL=osmesa"
            raise BadInput(f"cannot film {env_id}: {error} (for MuJoCo, {way_out})") from error
    return env


def open_eval_env(args: Args, env_id: str, spaces: Spaces) -> gym.Env:
    env = make_env(args, env_id, film=args.capture_video)
    sizes = Spaces.of(env.observation_space, env.action_space).sizes
    problem = f"(observation, action) sizes {sizes}, not the policy's {spaces.sizes}"
    require(sizes == spaces.sizes, f"the env to evaluate on has {problem}")
    learned_flat = isinstance(spaces.observation, gym.spaces.Box)
    return gym.wrappers.FlattenObservation(env) if learned_flat else env


END_FLAGS = ("terminals", "timeouts", "episode_terminals")  # the last is d3rlpy's


@dataclasses.dataclass
class Dataset:
    """Logged steps in order, one episode after another."""

    obs: np.ndarray  # (N, obs), standardised
    action: np.ndarray  # (N, actions), in [-1, 1]
    reward: np.ndarray  # (N,)
    next_obs: np.ndarray | None  # (N, obs), where the source has it
    terminated: np.ndarray  # (N,)
    last: np.ndarray  # (N,), true on each episode's last row, however it ended
    scaling: dict[str, np.ndarray]  # the "mean" and "std" that standardised the observations
    spaces: Spaces
    facts: dict  # for config.json


def read_file(path: Path, keys: list[str]) -> dict[str, Any]:
    """Those of `keys` that a file in D4RL's layout has."""
    with np.load(path) if path.suffix.lower() == ".npz" else h5py.File(path) as file:
        discrete = "discrete_action" in file and file["discrete_action"][()]  # d3rlpy's mark
        require(not discrete, f"{path}: actions must be continuous, not discrete")
        return {key: file[key][()] for key in keys if key in file}


def flatten_rows(space: Any, rows: Any) -> np.ndarray:
    """gym.spaces.flatten, for a whole episode at once."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return np.hstack([flatten_rows(part, rows[key]) for key, part in parts])
    if isinstance(space, gym.spaces.Box):
        return np.asarray(rows, np.float32).reshape(len(rows), -1)
    return np.array([gym.spaces.flatten(space, row) for row in rows], np.float32)


def read_minari(name: str, keys: list[str]) -> tuple[dict[str, Any], minari.MinariDataset]:
    """A Minari folder or id, downloaded if need be, in D4RL's layout."""
    folder = Path(name) if Path(name).is_dir() else get_dataset_path(name)
    if not folder.is_dir():
        is_id = re.fullmatch(r"[\w/-]+-v\d+", name)
        require(is_id, f"{name} is no .npz, .h5 or .hdf5 file, folder or Minari id")
        try:
            minari.download_dataset(name)
        except Exception as error:
            raise BadInput(f"cannot download {name}; check id and network: {error}") from error
    folder = folder / "data" if (folder / "data").is_dir() else folder
    # Without spaces, Minari would import whatever the metadata names in order to find them.
    metadata = json.loads((folder / "metadata.json").read_bytes())
    require({"observation_space", "action_space"} <= set(metadata), f"{name} must list its spaces")
    source, episodes = minari.MinariDataset(folder), []
    Spaces.of(source.observation_space, source.action_space)
    for episode in source.iterate_episodes():
        obs = flatten_rows(source.observation_space, episode.observations)
        episodes.append(
            {
                "observations": obs[:-1],
                "next_observations": obs[1:],
                "actions": episode.actions,
                "rewards": episode.rewards,
                "terminals": episode.terminations,
                "timeouts": np.arange(len(episode)) == len(episode) - 1,
            }
        )
    require(episodes, f"{name} is empty")
    keys = [key for key in keys if key in episodes[0]]
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in keys}, source


def clean_columns(name: str, columns: dict[str, Any], required: list[str]) -> None:
    """Make each column float32 and (N, width) in place, or say what is wrong with it."""
    missing = [key for key in required if key not in columns]
    require(not missing, f"{name} has no {' and no '.join(missing)}: it needs {required}")
    rows = len(np.atleast_1d(columns["observations"]))
    for key, column in columns.items():
        column, kinds = np.atleast_1d(column), "f" if key == "actions" else "biuf"
        wanted = "continuous (floats), not discrete" if key == "actions" else "numbers"
        require(column.size, f"{name}: {key} is empty")
        require(column.dtype.kind in kinds, f"{name}: {key} must be {wanted}; got {column.dtype}")
        require(len(column) == rows, f"{name}: {key} has {len(column)} rows, observations {rows}")
        with np.errstate(over="ignore"):
            columns[key] = column = np.ascontiguousarray(column, np.float32).reshape(rows, -1)
        widths = {"actions": column.shape[1], "observations": column.shape[1]}
        widths["next_observations"] = columns["observations"].shape[1]
        width = widths.get(key, 1)
        require(column.shape[1] == width, f"{name}: {key} is {column.shape[1]} wide, not {width}")
        finite = np.isfinite(column).all(axis=1)
        require(finite.all(), f"{name}: {key} has NaN or infinity in row {finite.argmin()}")


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()


def choose_env(args: Args, source: minari.MinariDataset | None) -> Args:
    """Fill in a Minari dataset's own env, if its id is registered. Nothing is imported for it."""
    spec = source and source.env_spec
    if args.env_id or not spec or spec.id not in gym.registry:
        return args
    kwargs = spec.kwargs | {"max_episode_steps": spec.max_episode_steps, "render_mode": None}
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    kwargs |= parse_env_kwargs(args)
    try:
        make_env(own := dataclasses.replace(args, env_kwargs=json.dumps(kwargs)), spec.id).close()
    except BadInput as error:
        print(f"The dataset's own env cannot be built: {error.__cause__}")
        return args
    for wrapper in spec.additional_wrappers:
        print(f"The data was recorded through the wrapper {wrapper.name}; evaluation leaves it out")
    return dataclasses.replace(own, env_id=spec.id)


def choose_spaces(obs: np.ndarray, action: np.ndarray, env: Any, source: Any) -> Spaces:
    """The env's spaces, else the Minari dataset's, else the data's own range."""
    if (owner := env or source) is None:
        bounds = gym.spaces.Box(action.min(axis=0), action.max(axis=0))
        return Spaces(gym.spaces.Box(-np.inf, np.inf, obs.shape[1:]), bounds)
    spaces = Spaces.of(owner.observation_space, owner.action_space)
    sizes = obs.shape[1], action.shape[1]
    problem = f"(observations, actions) are {sizes} wide, the env's {spaces.sizes}"
    require(sizes == spaces.sizes, f"the dataset's {problem}: check --env-id and its version")
    if source and source.observation_space == spaces.observation:
        spaces.observation = source.observation_space  # equal Dicts may differ in their order
    return spaces


def read_columns(name: str, needs: list[str]) -> tuple[dict[str, Any], Any]:
    """Clean columns, and the Minari dataset that they came from, if any."""
    keys = ["observations", "actions", *END_FLAGS, *needs]
    try:
        if Path(name).suffix.lower() in (".npz", ".h5", ".hdf5"):
            columns, source = read_file(Path(name), keys), None
        else:
            columns, source = read_minari(name, keys)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot read {name}; is it missing or cut off? {error}") from error
    required = ["observations", "actions", "terminals"]
    clean_columns(name, columns, [*required, "rewards"] if "rewards" in needs else required)
    return columns, source


def last_rows(columns: dict[str, Any], limit: int | None) -> np.ndarray:
    last = np.hstack([columns[key] != 0 for key in END_FLAGS if key in columns]).max(axis=1)
    if not last.any():
        length = limit or len(last)
        last[length - 1 :: length] = True
        print(f"The dataset has no end flags: its episodes are taken to be {length} steps long")
    last[-1] = True
    return last


def unit_actions(action: np.ndarray, bounds: gym.spaces.Box) -> np.ndarray:
    low, high = (bound.ravel().astype(np.float32) for bound in (bounds.low, bounds.high))
    if outside := np.count_nonzero((action < low) | (action > high)):
        print(f"Clipped {outside} of {action.size} action values to the bounds")
    return ((action - (low + high) / 2) / np.where(high > low, (high - low) / 2, 1)).clip(-1, 1)


def standardise(args: Args, columns: dict[str, Any]) -> dict[str, np.ndarray]:
    """Standardise the observations in place, and return the mean and std that did it."""
    obs = columns["observations"]
    mean, std = np.zeros_like(obs[0]), np.ones_like(obs[0])
    if args.normalize_obs:
        mean[:], std[:] = obs.mean(axis=0, dtype=float), obs.std(axis=0, dtype=float)
        std[std < 1e-6] = 1  # a constant column
    for key in {"observations", "next_observations"} & set(columns):
        columns[key] -= mean
        columns[key] /= std
    return {"mean": mean, "std": std}


def load_dataset(args: Args, stack: ExitStack, needs: list[str]) -> tuple[Args, Any, Dataset]:
    """The arguments with the env filled in, that env if there is one, and the data.

    `needs` says whether to read "rewards" and, where the source has them, "next_observations".
    """
    name = args.dataset or str(Path(__file__).parent / "examples" / "pendulum.npz")
    if not args.dataset:
        ways = "a Minari id such as mujoco/halfcheetah/medium-v0, or a file from `python "
        ways += f"sac_jax.py --env-id {args.env_id or 'Pendulum-v1'} --save-dataset data.npz`"
        bundled = args.env_id in (None, "Pendulum-v1") and Path(name).exists()
        require(bundled, f"--dataset is needed: {ways}")
        args = dataclasses.replace(args, env_id="Pendulum-v1")
    columns, source = read_columns(name, needs)
    args, env = choose_env(args, source), None
    if args.env_id:
        env = stack.enter_context(make_env(args, args.env_id, film=args.capture_video))
    else:
        require(not args.capture_video, "--capture-video needs an --env-id to evaluate on")
        print("There is no evaluation: give an --env-id that is installed to get one")

    spaces = choose_spaces(columns["observations"], columns["actions"], env, source)
    metadata = source.storage.metadata if source else {}
    reference = [float(metadata[k]) for k in ("ref_min_score", "ref_max_score") if k in metadata]
    facts = {"dataset": fingerprint(columns.values()), "spaces": spaces.to_json()}
    dataset = Dataset(
        scaling=standardise(args, columns),
        obs=columns["observations"],
        action=unit_actions(columns["actions"], spaces.action),
        reward=columns.get("rewards", np.zeros_like(columns["terminals"]))[:, 0],
        next_obs=columns.get("next_observations"),
        terminated=columns["terminals"][:, 0] != 0,
        last=last_rows(columns, time_limit(env)),
        spaces=spaces,
        facts=facts | {"reference": reference},
    )
    episodes = dataset.last.sum()
    score = f", mean return {dataset.reward.sum(dtype=float) / episodes:.1f}"
    print(f"{name}: {len(dataset.obs)} steps in {episodes} episodes{score if needs else ''}")
    return args, env, dataset


def updates_until_due(run: "Run") -> int:
    """How many updates one call may run: up to the next log, evaluation or checkpoint."""
    args = run.args
    stops = (args.log_interval, args.eval_interval, args.checkpoint_interval, run.total)
    longest = 100 if run.clock else 1  # a signal is heard soon; the call that compiles is short
    return min(longest, *(stop - run.step % stop for stop in stops if stop))


def make_policy(args: Args, spaces: Spaces, saved: Params) -> Callable[[Any], np.ndarray]:
    action = partial(deterministic_action, Actor(args, spaces.sizes[1]), saved["actor"])
    mean, std = np.asarray(saved["mean"]), np.asarray(saved["std"])
    return lambda obs: spaces.to_env(np.asarray(action((spaces.flatten(obs) - mean) / std)))


def evaluate_offline(run: "Run", env: Any, dataset: Dataset, saved: Params) -> None:
    policy = make_policy(run.args, dataset.spaces, saved)
    returns = evaluate(run.args, env, policy, run.films()) if env else []
    if returns and len(dataset.facts["reference"]) == 2:
        random, expert = dataset.facts["reference"]
        score = 100 * (np.mean(returns) - random) / (expert - random)
        run.log(run.step, {"eval/normalized_score": score})
    run.log_evaluation(returns)


@partial(jax.jit, static_argnames="actor")
def deterministic_action(actor: Any, params: Params, obs: Array) -> Array:
    return actor.apply(params, obs)


def load_spaces(config: dict) -> Spaces:
    return Spaces.of(*map(deserialize_space, config["spaces"]))


def load_policy(run_dir: str | Path) -> Callable[[Any], np.ndarray]:
    """The newest saved policy: a raw observation in, the deterministic action in env units out."""
    args, config = read_config(run_dir)
    return make_policy(args, load_spaces(config), read_policy(run_dir))


def evaluate(args: Args, env: gym.Env, policy: Callable, films: list[Path]) -> list[float]:
    """Each episode's return. The first episodes are filmed, one to each of `films`."""
    returns = [0.0] * args.eval_episodes
    for episode in range(args.eval_episodes):
        obs, _ = env.reset(seed=1_000_000 * args.seed + episode)
        with camera(env, films[episode] if episode < len(films) else None) as shoot:
            for _ in range(time_limit(env) or MAX_EVAL_STEPS):
                shoot()
                action = policy(obs).reshape(env.action_space.shape)
                obs, reward, terminated, truncated, _ = env.step(action)
                returns[episode] += float(reward)
                if terminated or truncated:
                    break
            else:
                print(f"The env has no time limit: evaluation stopped after {MAX_EVAL_STEPS} steps")
    return returns


def time_limit(env: gym.Env | None) -> int | None:
    return env.spec.max_episode_steps if env and env.spec else None


def film_paths(args: Args, run_dir: str | Path, label: str) -> list[Path]:
    episodes = range(args.eval_episodes if args.capture_video else 0)
    return [Path(run_dir, "videos", f"{label}-episode-{episode}.mp4") for episode in episodes]


@contextmanager
def camera(env: Any, path: Path | None) -> Iterator[Callable[[], object]]:
    """A function that adds the env's picture to an mp4 file, or does nothing without a path."""
    if path is None:
        yield lambda: None
        return
    import imageio.v2 as imageio

    path.parent.mkdir(exist_ok=True)
    with imageio.get_writer(
        path, fps=env.metadata.get("render_fps", 30), macro_block_size=2
    ) as mp4:
        yield lambda: mp4.append_data(env.render())


def zero_sums(update: Callable, *inputs: Any) -> Metrics:
    """A zero for each metric that `update(*inputs)` returns, and one to count the updates."""
    zero = jax.device_put(np.float32(0), jax.devices()[0])  # as later sums are: one compilation
    return dict.fromkeys([*jax.eval_shape(update, *inputs)[1], "updates"], zero)


def means(sums: Metrics) -> dict[str, float]:
    totals = {tag: float(total) for tag, total in sums.items()}
    updates = totals.pop("updates")
    return {tag: total / updates for tag, total in totals.items() if updates}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A draft to write to, which becomes `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{path.name}")
    yield draft
    draft.replace(path)


def write_json(path: Path, content: dict) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def read_config(run_dir: str | Path) -> tuple[Args, dict]:
    try:
        config = json.loads(Path(run_dir, "config.json").read_bytes())
        require(config["format_version"] <= FORMAT_VERSION, f"{run_dir} needs a newer script")
        values: dict = {
            k: tuple(v) if isinstance(v, list) else v for k, v in config["args"].items()
        }
        return Args(**values), config
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{run_dir} is not a run folder of this script: {error}") from error


def read_policy(run_dir: str | Path) -> Params:
    folder = Path(run_dir, "checkpoints").resolve()
    steps = ocp.utils.checkpoint_steps(folder) if folder.exists() else []
    require(steps, f"{run_dir} has no checkpoint yet")
    return jax.device_put(ocp.PyTreeCheckpointer().restore(folder / str(max(steps)) / "policy"))


def check_resume(args: Args, folder: Path, total_flag: str, can_extend: bool, facts: dict) -> dict:
    """Refuse any change that would alter training. Returns the saved config."""
    saved, config = read_config(folder)
    changes = [
        f"--{name.replace('_', '-')} was {getattr(saved, name)}, not {value}"
        for name, value in vars(args).items()
        if value != getattr(saved, name)
        and name not in FREE_FLAGS.split()
        and not (name == total_flag and can_extend and value > getattr(saved, name))
    ] or [f"its {name} changed" for name in facts if facts[name] != config.get(name)]
    require(not changes, f"cannot resume {folder}: {'; '.join(changes)}. Use a new --run-dir")
    return config


def in_chunks(x: Array) -> ocp.SaveArgs:
    """Up to 200 chunks save faster than one. Unless they divide the rows, Orbax makes one a row."""
    return ocp.SaveArgs(chunk_byte_size=max(x.nbytes // math.gcd(200, *x.shape[:1]), 2**23))


class Run:
    """A run's folder and its count of steps: settings, logs, checkpoints and the result."""

    def __init__(
        self, args: Args, stack: ExitStack, total_flag: str, facts: dict, can_extend: bool = True
    ) -> None:
        """Hold the folder until `stack` closes. A resumed run must bring the same `facts`."""
        now = f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        name = re.sub(
            r"[/:]", "-", f"{args.env_id or 'no-env'}__{args.exp_name}__{args.seed}__{now}"
        )
        self.dir = Path(args.run_dir or Path("runs", name)).resolve()
        self.args, self.total = args, getattr(args, total_flag)
        old: dict = {"id": uuid.uuid4().hex}
        ours = ("config.json", "result.json", "checkpoints", Path(__file__).name)
        if any((self.dir / file).exists() for file in ours):
            old = check_resume(args, self.dir, total_flag, can_extend, facts)
        has_result = (self.dir / "result.json").exists()
        self.finished = has_result and old["args"][total_flag] == self.total
        self.wandb = args.track and not self.finished and self.start_wandb(stack, old["id"])
        self.open_checkpoints(stack)
        if self.finished:
            self.step = self.total
            return
        require(self.step or not has_result, f"cannot continue {self.dir}: it has no checkpoint")
        (self.dir / "result.json").unlink(missing_ok=True)
        self.record({"id": old["id"], **facts})
        self.open_logs(stack)
        self.signal, self.clock = 0, 0.0
        self.started = time.perf_counter() - self.progress["wall_seconds"]
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda number, _: setattr(self, "signal", number))
            stack.callback(signal.signal, number, previous)

    def open_checkpoints(self, stack: ExitStack) -> None:
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        except OSError as error:
            raise BadInput(f"--run-dir {self.dir} is in use or not writable: {error}") from error
        options = ocp.CheckpointManagerOptions(
            max_to_keep=self.args.keep_checkpoints,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,  # the next step donates what is being saved
        )
        self.checkpoints = ocp.CheckpointManager(self.dir / "checkpoints", options=options)
        self.step = self.checkpoints.latest_step() or 0
        fresh: dict = {"wall_seconds": 0, "timed_steps": 0, "timed_seconds": 0}
        self.progress = self.read("progress", ocp.args.JsonRestore()) if self.step else fresh

    def record(self, facts: dict) -> None:
        """Write config.json, and keep a copy of each version of the script that ran."""
        versions = {package.name: package.version for package in importlib.metadata.distributions()}
        config = {"format_version": FORMAT_VERSION, "args": vars(self.args), **facts}
        config |= {"device": jax.devices()[0].device_kind, "versions": versions}
        write_json(self.dir / "config.json", config)
        script, copy = Path(__file__), self.dir / Path(__file__).name
        if copy.exists() and copy.read_bytes() != script.read_bytes():
            copy = copy.with_stem(f"{script.stem}_from_{self.step}")
            print(f"{script.name} was edited since this run began; the new text is in {copy}")
        with atomic(copy) as draft:
            draft.write_bytes(script.read_bytes())

    def open_logs(self, stack: ExitStack) -> None:
        # SummaryWriter's thread could lose events at a kill, or hang on a full disk.
        self.events = EventsWriter(str(self.dir / "events"), f".{time.time_ns()}")
        stack.enter_context(closing(self.events))
        first = self.step + 1 if self.step else 0  # START hides what was logged from here on
        self.write(first, session_log=SessionLog(status=SessionLog.START))
        rows = "".join(f"|{flag}|`{value}`|\n" for flag, value in vars(self.args).items())
        self.write(first, summary=summary.text("hyperparameters", "|flag|value|\n|-|-|\n" + rows))
        print(f"{'Resuming' if self.step else 'Training'} in {self.dir}")
        self.bar = stack.enter_context(tqdm(initial=self.step, total=self.total, disable=None))

    def start_wandb(self, stack: ExitStack, run_id: str) -> Any:
        import wandb

        project, entity = self.args.wandb_project_name, self.args.wandb_entity
        try:
            run = wandb.init(entity, project, id=run_id, name=self.dir.name, resume="allow")
        except wandb.Error as error:
            raise BadInput(f"--track needs `wandb login` or WANDB_MODE=offline: {error}") from error
        run.config.update(vars(self.args), allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        return stack.enter_context(run)

    def read(self, item: str, how: Any) -> Any:
        return self.checkpoints.restore(None, args=ocp.args.Composite(**{item: how}))[item]

    def restore(self, init: Callable[[], Any]) -> Any:
        """The newest checkpoint's training state, or else `init()`."""
        here = jax.device_put(0, jax.devices()[0]).sharding
        if not self.checkpoints.latest_step():
            return jax.jit(init, out_shardings=here)()
        shapes = jax.tree.map(lambda x: x.update(sharding=here), jax.eval_shape(init))
        return self.read("state", ocp.args.StandardRestore(shapes))

    def advance(self, steps: int, timed: bool = True) -> None:
        """Count steps and work out what is due. The first call, which compiled, is never timed."""
        now = time.perf_counter()
        if timed and self.clock:
            self.progress["timed_steps"] += steps
            self.progress["timed_seconds"] += now - self.clock
        self.step, self.clock = self.step + steps, now
        self.progress["wall_seconds"] = now - self.started
        self.bar.update(steps)

        def due(interval: int) -> bool:
            return self.step >= self.total or (interval > 0 and self.step % interval < steps)

        self.save_due = due(self.args.checkpoint_interval) or self.signal != 0
        self.log_due = due(self.args.log_interval) or self.save_due
        self.eval_due = due(0 if self.signal else self.args.eval_interval)  # a signal saves at once

    @property
    def sps(self) -> float:
        return self.progress["timed_steps"] / (self.progress["timed_seconds"] or math.inf)

    def write(self, step: int, **content: Any) -> None:
        self.events.write_event(Event(wall_time=time.time(), step=step, **content))

    def log(self, step: int, scalars: dict[str, float]) -> None:
        require_finite(scalars)
        for tag, value in scalars.items():
            self.write(step, summary=summary.scalar(tag, float(value)))
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def log_episode(self, step: int, total: float, length: int) -> None:
        self.log(step, {"charts/episodic_return": total, "charts/episodic_length": length})
        self.bar.set_postfix_str(f"return {total:.1f}", refresh=False)

    def log_progress(self, scalars: dict[str, float]) -> None:
        speed = {"charts/SPS": self.sps} if self.sps else {}
        self.log(self.step, scalars | speed | {"charts/seconds": self.progress["wall_seconds"]})
        self.events.flush()

    def films(self) -> list[Path]:
        count = self.args.eval_episodes if self.step >= self.total else 1
        return film_paths(self.args, self.dir, f"step-{self.step}")[:count]

    def log_evaluation(self, returns: list[float]) -> None:
        self.progress["eval_returns"] = returns
        if returns:
            self.log(self.step, {"eval/episodic_return": float(np.mean(returns))})
            self.bar.write(f"step {self.step}: {describe(returns)}")
        self.clock = time.perf_counter()

    def save(self, state: Any, policy: Params) -> None:
        """Write a checkpoint, and exit if a signal asked for that."""
        floats = [x for x in jax.tree.leaves(state) if x.dtype == np.float32]
        require_finite(
            {"the training state": [(np.min(x), np.max(x)) for x in map(np.asarray, floats)]}
        )
        self.events.flush()
        self.progress["wall_seconds"] = time.perf_counter() - self.started
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state, jax.tree.map(in_chunks, state)),
            policy=ocp.args.StandardSave(jax.device_get(policy)),  # NumPy opens on any device
            progress=ocp.args.JsonSave(self.progress),
        )
        self.checkpoints.save(self.step, args=items)
        self.clock = time.perf_counter()
        if self.signal and self.step < self.total:
            self.bar.write(f"Saved step {self.step}. Resume by adding --run-dir {self.dir}")
            sys.exit(128 + self.signal)

    def finish(self) -> None:
        if self.finished:
            print(f"{self.dir} is already finished")
            return
        returns = self.progress["eval_returns"]
        result = {"steps": self.step, "eval_returns": returns}
        result["eval_return_mean"] = float(np.mean(returns)) if returns else None
        result |= {"sps": self.sps or None, "wall_seconds": self.progress["wall_seconds"]}
        write_json(self.dir / "result.json", result)


def describe(returns: list[float]) -> str:
    return f"return {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} episodes"


def eval_only_args(run_dir: str) -> Args:
    """The command line again, with the saved run's flags as its defaults."""
    saved, _ = read_config(run_dir)
    episodes = saved.eval_episodes or Args.eval_episodes
    saved = dataclasses.replace(saved, eval_episodes=episodes, capture_video=False, track=False)
    args = tyro.cli(Args, default=saved)
    check_run_args(args)
    require(args.eval_episodes, "--eval-only needs --eval-episodes above 0")
    return args


def evaluate_saved(args: Args, run_dir: str, films: list[Path]) -> list[float]:
    require(args.env_id, "this run has no env of its own: give an --env-id to evaluate on")
    spaces = load_spaces(read_config(run_dir)[1])
    with closing(open_eval_env(args, str(args.env_id), spaces)) as env:
        return evaluate(args, env, load_policy(run_dir), films)


def main() -> None:
    args = tyro.cli(Args)
    warnings.filterwarnings("ignore", ".*is out of date")  # published scores use the -v4 envs
    warnings.filterwarnings("ignore", "os.fork")  # starting ffmpeg is safe: it execs at once
    try:
        if args.eval_only:
            require(folder := args.run_dir or "", "--eval-only needs --run-dir")
            args = eval_only_args(folder)
            returns = evaluate_saved(args, folder, film_paths(args, folder, f"seed-{args.seed}"))
            print(f"returns: {returns}\n{describe(returns)}")
        else:
            train(args)
    except (BadInput, FloatingPointError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)


if __name__ == "__main__":
    main()
