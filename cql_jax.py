# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock>=3.13", "flax>=0.12", "gymnasium[mujoco]>=1.4", "jax>=0.10",
#   "minari[hf,hdf5]>=0.6", "numpy>=2", "optax>=0.2.6", "orbax-checkpoint>=0.12",
#   "tensorboardX>=2.6.4", "tqdm>=4.66", "tyro>=1.0", "h5py>=3.11",
# ]
# ///
"""Conservative Q-Learning (Kumar et al., arXiv 2006.04779) from a fixed dataset.

    python cql_jax.py --dataset mujoco/halfcheetah/medium-v0

It computes what JaxCQL does, which departs from the paper: the importance-sampled logsumexp has
no 1/n and also takes proposals from the next state's policy, and the backup has no entropy term.
`--cql-gradient-samples` is our own: an unbiased estimate of the penalty's gradient.
"""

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
from jax.scipy.stats import norm
from minari.serialization import deserialize_space, serialize_space
from minari.storage import get_dataset_path
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Args:
    """Train Conservative Q-Learning on a dataset with continuous actions."""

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
    reward_scale: float = 1.0
    """multiplies the data's rewards"""
    reward_bias: float = 0.0
    """is added to the scaled rewards"""
    total_updates: int = 1_000_000
    """gradient steps to take"""

    batch_size: int = 256
    """transitions per update"""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """the actor's hidden layers"""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """each critic's hidden layers; None is --hidden-sizes"""
    gamma: float = 0.99
    """the discount factor"""
    tau: float = 0.005
    """how far the target critics move towards the critics"""
    policy_lr: float = 3e-4
    """the learning rate of the actor and the temperature"""
    q_lr: float = 3e-4
    """the learning rate of the critics and the Lagrange multiplier"""
    optimizer: Literal["adam", "sgd"] = "adam"
    """the optimizer of every model"""
    autotune: bool = True
    """tune the temperature alpha towards the target entropy"""
    alpha_multiplier: float = 1.0
    """multiplies the tuned temperature; with --no-autotune, the temperature itself"""
    target_entropy: float | None = None
    """the entropy to tune towards; None is minus the action size"""
    backup_entropy: bool = False
    """keep SAC's entropy term in the Bellman target"""
    bc_updates: int = 0
    """the actor clones the data's actions for this many first updates"""

    use_cql: bool = True
    """add the conservative penalty; off, this is SAC on fixed data"""
    cql_n_actions: int = 10
    """proposals of each kind: uniform, from the policy here, and from it at the next state"""
    cql_importance_sample: bool = True
    """correct each proposal's value by its density"""
    cql_temp: float = 1.0
    """the temperature of the logsumexp"""
    cql_min_q_weight: float = 5.0
    """the weight of the penalty"""
    cql_lagrange: bool = False
    """tune a multiplier on the penalty so that the gap meets its target"""
    cql_target_action_gap: float = 1.0
    """the gap to tune towards, with --cql-lagrange"""
    cql_max_target_backup: bool = False
    """back up the best of --cql-n-actions next actions"""
    cql_clip_diff_min: float | None = None
    """the least that a state's gap counts for; None is no limit"""
    cql_clip_diff_max: float | None = None
    """the most that a state's gap counts for; None is no limit"""
    cql_gradient_samples: int = 0
    """backpropagate through this many sampled proposals; 0 is all of them, exactly"""

    run_dir: str | None = None
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = 250
    """updates between logged losses"""
    eval_interval: int = 10_000
    """updates between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 10
    """episodes per evaluation; 0 turns evaluation off"""
    checkpoint_interval: int = 10_000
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
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
NUM_CRITICS = 2


class MLP(nn.Module):
    hidden_sizes: tuple[int, ...]
    output_size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for size in self.hidden_sizes:
            x = nn.relu(nn.Dense(size)(x))
        return nn.Dense(self.output_size)(x)


class Policy(struct.PyTreeNode):
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""

    mean: Array  # (B, actions)
    std: Array  # (B, actions)

    def sample(self, noise: Array) -> tuple[Array, Array]:
        """Actions made from N(0, 1) noise, so that gradients reach the actor, and their log π."""
        u = self.mean + self.std * noise
        log_slope = 2 * (math.log(2) - u - nn.softplus(-2 * u))  # log tanh'(u), finite for any u
        return jnp.tanh(u), (norm.logpdf(noise) - jnp.log(self.std) - log_slope).sum(axis=-1)

    def log_prob(self, action: Array) -> Array:
        u = jnp.arctanh(action.clip(-1 + 1e-6, 1 - 1e-6))  # infinite at ±1
        return self.sample((u - self.mean) / self.std)[1]


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, obs: Array) -> Policy:
        output = MLP(self.args.hidden_sizes, 2 * self.action_size)(obs)
        mean, log_std = jnp.split(output, 2, axis=-1)
        return Policy(mean, jnp.exp((log_std - 1).clip(LOG_STD_MIN, LOG_STD_MAX)))


class Critics(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: Array, actions: Array) -> Array:
        """Values (critics, B, K) of actions (B, K, actions), or of one such set per critic."""
        shape = (NUM_CRITICS, *actions.shape[-3:-1])
        parts = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in (obs[:, None], actions)]
        x = jnp.concatenate(parts, axis=-1).reshape(NUM_CRITICS, math.prod(shape[1:]), -1)
        ensemble = nn.vmap(MLP, variable_axes={"params": 0}, split_rngs={"params": True})
        hidden_sizes = self.args.critic_hidden_sizes or self.args.hidden_sizes
        return ensemble(hidden_sizes, 1)(x).reshape(shape)


class Transition(struct.PyTreeNode):
    obs: Any  # (B, obs)
    action: Any  # (B, actions), in [-1, 1]
    reward: Any  # (B,)
    next_obs: Any  # (B, obs)
    terminated: Any  # (B,), false at a time limit: the episode could have gone on


def transitions(args: Args, data: "Dataset") -> Transition:
    """Pair each step with the observation after it, never across an episode's end."""
    reward = data.reward * args.reward_scale + args.reward_bias
    if data.next_obs is not None:
        return Transition(data.obs, data.action, reward, data.next_obs, data.terminated)
    # A terminal row needs no successor and is paired with itself. A timed-out one is dropped.
    rows = np.flatnonzero(~data.last | data.terminated)
    require(len(rows), "every episode is one timed-out row: the dataset needs next_observations")
    next_obs = data.obs[np.where(data.last[rows], rows, rows + 1)]
    return Transition(
        data.obs[rows], data.action[rows], reward[rows], next_obs, data.terminated[rows]
    )


def next_value(next_q: Array, next_log_prob: Array, alpha: Array | float) -> Array:
    """The soft value (B,) of the best next action by min Q, from (critics, B, K) and (B, K)."""
    q = next_q.min(axis=0)
    best = q.argmax(axis=-1, keepdims=True)
    return jnp.take_along_axis(q - alpha * next_log_prob, best, axis=-1).squeeze(-1)


def td_target(reward: Array, terminated: Array, value: Array, gamma: float) -> Array:
    return reward + gamma * jnp.where(terminated, 0.0, value)


def ood_logits(args: Args, q: Array, log_density: Array) -> Array:
    """What goes into the logsumexp. Of q (..., 1 + proposals), entry 0 is the data action's."""
    if args.cql_importance_sample:  # the data action is no proposal, so it gets no weight
        q = jnp.concatenate([jnp.full_like(q[..., :1], -jnp.inf), q[..., 1:] - log_density], -1)
    return q / args.cql_temp


def ood_value(args: Args, q: Array, log_density: Array) -> Array:
    """A soft maximum of Q over actions, which the penalty pushes down (the paper's equation 4)."""
    return args.cql_temp * nn.logsumexp(ood_logits(args, q, log_density), axis=-1)


def conservative_gap(args: Args, ood: Array, q_data: Array) -> Array:  # both (critics, B)
    return (ood - q_data).clip(args.cql_clip_diff_min, args.cql_clip_diff_max).mean(axis=-1)


def penalty(args: Args, gap: Array, log_alpha_prime: Array) -> Array:
    if not args.cql_lagrange:
        return args.cql_min_q_weight * gap
    return alpha_prime(log_alpha_prime) * args.cql_min_q_weight * (gap - args.cql_target_action_gap)


def alpha_prime(log_alpha_prime: Array) -> Array:
    return jnp.exp(log_alpha_prime).clip(max=1e6)


def actor_loss(merit: Array, log_prob: Array, alpha: Array) -> tuple[Array, Metrics]:
    """SAC's, where merit (B,) is min Q; while cloning, it is log π of the data's action."""
    loss = (alpha * log_prob - merit).mean()
    return loss, {"losses/actor_loss": loss, "losses/entropy": -log_prob.mean()}  # it tunes alpha


def alpha_loss(log_alpha: Array, entropy: Array, target_entropy: float) -> tuple[Array, Metrics]:
    """Raises alpha while the entropy is below its target, and lowers it while it is above."""
    loss = log_alpha * (entropy - target_entropy)
    return loss, {"losses/alpha_loss": loss}


def stratified_choice(logits: Array, offset: Array, k: int) -> Array:
    """k indices (..., k) drawn from softmax(logits), one in each k-th of the probability."""
    cumulative = nn.softmax(logits).cumsum(axis=-1)[..., None, :-1]
    points = (jnp.arange(k) + offset[..., None]) / k
    return (cumulative <= points[..., None]).sum(axis=-1)


class CriticBatch(struct.PyTreeNode):
    """What the critics' loss needs. All of it is constant, so no gradient reaches the actor."""

    obs: Array  # (B, obs)
    target: Array  # (B,)
    actions: Array  # (B, 1 + 3n, actions): the data's, then uniform, π(.|s) and π(.|s')
    log_density: Array  # (B, 3n), of the proposals
    offset: Array  # (B, critics), uniform in [0, 1), for the sampled gradient


def sampled_values(
    args: Args, q_fn: Callable, params: Params, batch: CriticBatch
) -> tuple[Array, Array, Array]:
    """All values, the data action's, and ood, exactly, but with a cheaper gradient.

    The gradient of ood is the softmax-weighted mean of the actions' gradients, so a few actions
    drawn with those weights estimate it without bias. The rest need no backward pass.
    """
    q = q_fn(jax.lax.stop_gradient(params), batch.obs, batch.actions)
    logits = ood_logits(args, q, batch.log_density)
    drawn = stratified_choice(logits, batch.offset.T, args.cql_gradient_samples)
    index = jnp.insert(drawn, 0, 0, axis=-1)[..., None]  # the data action comes first
    q_drawn = q_fn(params, batch.obs, jnp.take_along_axis(batch.actions[None], index, axis=2))
    estimate = q_drawn[..., 1:].mean(axis=-1)
    gradient_only = estimate - jax.lax.stop_gradient(estimate)
    return q, q_drawn[..., 0], ood_value(args, q, batch.log_density) + gradient_only


def per_critic(tag: str, values: Array) -> Metrics:
    return {tag.format(i + 1): value for i, value in enumerate(values)}


def critic_loss(
    args: Args, q_fn: Callable, log_alpha_prime: Array, params: Params, batch: CriticBatch
) -> tuple[Array, Metrics]:
    """Bellman error plus the conservative penalty, summed over the critics.

    On a CPU it gets a piece of the batch at a time, so each term must be a mean over rows.
    """
    if args.use_cql and args.cql_gradient_samples:  # q has no gradient here; ood has logsumexp's
        q, q_data, ood = sampled_values(args, q_fn, params, batch)
    else:
        q = q_fn(params, batch.obs, batch.actions)  # (critics, B, 1 + 3n)
        q_data, ood = q[..., 0], ood_value(args, q, batch.log_density)

    td = jnp.square(q_data - batch.target).mean(axis=-1)  # (critics,)
    metrics = {"losses/qf_loss": td.mean()} | per_critic("losses/qf{}_loss", td)
    metrics |= per_critic("losses/qf{}_values", q_data.mean(axis=-1))
    if not args.use_cql:
        return td.sum(), metrics

    gap = conservative_gap(args, ood, q_data)
    penalties = penalty(args, gap, log_alpha_prime)
    metrics |= per_critic("cql/qf{}_gap", gap) | per_critic("cql/qf{}_penalty", penalties)
    metrics |= per_critic("cql/qf{}_std", q.std(axis=-1).mean(axis=-1))
    kinds = zip(("uniform", "current", "next"), jnp.split(q[..., 1:], 3, axis=-1), strict=True)
    for kind, values in kinds:
        metrics |= per_critic("cql/qf{}_" + kind, values.mean(axis=(1, 2)))
    return (td + penalties).sum(), metrics


def piece_size(rows: int, best: int) -> int:
    """The divisor of `rows` nearest to `best`, which suits a CPU's cache. A GPU takes them all."""
    divisors = [size for size in range(best // 4 + 1, rows) if rows % size == 0]
    nearest = min([*divisors, rows], key=lambda size: max(size / best, best / size))
    return nearest if jax.default_backend() == "cpu" else rows


def mean_over_pieces(fn: Callable, batch: Any, best_rows: int) -> Any:
    """`fn(batch)`, worked out piece by piece, for an `fn` that is a mean over rows."""
    rows = len(jax.tree.leaves(batch)[0])
    size = piece_size(rows, best_rows)
    pieces = jax.tree.map(lambda x: x.reshape(rows // size, size, *x.shape[1:]), batch)
    zeros = optax.tree.zeros_like(jax.eval_shape(fn, jax.tree.map(lambda x: x[0], pieces)))
    total, _ = jax.lax.scan(lambda total, x: (optax.tree.add(total, fn(x)), None), zeros, pieces)
    return optax.tree.scale(size / rows, total)


class State(struct.PyTreeNode):
    """All that a checkpoint holds."""

    actor: TrainState
    critics: TrainState
    target_params: Params
    temperature: TrainState
    lagrange: TrainState
    key: Array  # folded with the number of the update


class Noise(struct.PyTreeNode):
    """An update's randomness."""

    actor: Array  # (B, actions), normal
    backup: Array  # (n with max backup or else 1, B, actions), normal
    uniform: Array  # (n, B, actions), in [-1, 1]
    current: Array  # (n, B, actions), normal
    next: Array  # (n, B, actions), normal
    offset: Array  # (B, critics), in [0, 1)


def descend(model: TrainState, loss: Callable) -> tuple[TrainState, Metrics]:
    """One optimizer step on `loss(params)`, which moves no other model."""
    grads, metrics = jax.grad(loss, has_aux=True)(model.params)
    return model.apply_gradients(grads=grads), metrics


def propose(
    args: Args, batch: Transition, policy: Policy, next_policy: Policy, noise: Noise
) -> tuple[Array, Array]:
    """The data action and the proposals (B, 1 + 3n, actions), and the proposals' log densities."""
    if not args.use_cql:
        return batch.action[:, None], jnp.zeros((len(batch.action), 0))
    current, current_log_prob = policy.sample(noise.current)
    following, following_log_prob = next_policy.sample(noise.next)
    uniform_log_prob = jnp.full_like(current_log_prob, -batch.action.shape[-1] * math.log(2))
    actions = jnp.concatenate([batch.action[None], noise.uniform, current, following])
    log_density = jnp.concatenate([uniform_log_prob, current_log_prob, following_log_prob])
    return actions.swapaxes(0, 1), log_density.T


def update(args: Args, state: State, batch: Transition, noise: Noise) -> tuple[State, Metrics]:
    """One step for each model. Every gradient is taken at the parameters in `state`."""
    pi, q = state.actor.apply_fn, state.critics.apply_fn
    alpha = jnp.exp(state.temperature.params["log_alpha"]) * args.alpha_multiplier
    log_alpha_prime = state.lagrange.params["log_alpha_prime"]

    policy, next_policy = pi(state.actor.params, batch.obs), pi(state.actor.params, batch.next_obs)
    next_actions, next_log_prob = next_policy.sample(noise.backup)
    next_q = q(state.target_params, batch.next_obs, next_actions.swapaxes(0, 1))
    value = next_value(next_q, next_log_prob.T, alpha if args.backup_entropy else 0.0)
    y = td_target(batch.reward, batch.terminated, value, args.gamma)

    gradient = jax.grad(partial(critic_loss, args, q, log_alpha_prime), has_aux=True)
    actions, log_density = propose(args, batch, policy, next_policy, noise)
    critic_batch = CriticBatch(batch.obs, y, actions, log_density, noise.offset)
    best = 32 if args.use_cql and not args.cql_gradient_samples else 128  # rows in a piece
    grads, metrics = mean_over_pieces(partial(gradient, state.critics.params), critic_batch, best)
    critics = state.critics.apply_gradients(grads=grads)

    def actor_objective(params: Params) -> tuple[Array, Metrics]:
        policy = pi(params, batch.obs)
        action, log_prob = policy.sample(noise.actor)
        merit = q(state.critics.params, batch.obs, action[:, None]).min(axis=0).squeeze(-1)
        if args.bc_updates:
            cloning = state.actor.step < args.bc_updates
            merit = jnp.where(cloning, policy.log_prob(batch.action), merit)
        return actor_loss(merit, log_prob, alpha)

    actor, actor_metrics = descend(state.actor, actor_objective)
    metrics |= actor_metrics | {"losses/alpha": alpha, "losses/target_q": value.mean()}

    temperature, lagrange = state.temperature, state.lagrange
    if args.autotune:
        entropy = metrics["losses/entropy"]
        goal = -batch.action.shape[-1] if args.target_entropy is None else args.target_entropy
        temperature, alpha_metrics = descend(
            temperature, lambda params: alpha_loss(params["log_alpha"], entropy, goal)
        )
        metrics |= alpha_metrics
    if args.cql_lagrange:
        gap = jnp.stack([metrics[f"cql/qf{i + 1}_gap"] for i in range(NUM_CRITICS)])

        def lagrange_objective(params: Params) -> tuple[Array, Metrics]:
            loss = -penalty(args, gap, params["log_alpha_prime"]).mean()
            return loss, {"cql/alpha_prime_loss": loss}

        lagrange, lagrange_metrics = descend(lagrange, lagrange_objective)
        metrics |= lagrange_metrics | {"cql/alpha_prime": alpha_prime(log_alpha_prime)}

    target_params = optax.incremental_update(critics.params, state.target_params, args.tau)
    return State(actor, critics, target_params, temperature, lagrange, state.key), metrics


def init_state(args: Args, obs_size: int, action_size: int) -> State:
    def create(apply: Callable | None, params: Params, lr: float) -> TrainState:
        tx = optax.adam(lr) if args.optimizer == "adam" else optax.sgd(lr)
        return TrainState.create(apply_fn=apply, params=params, tx=tx)

    actor_key, critic_key, key = jax.random.split(jax.random.key(args.seed), 3)
    actor, critics, obs = Actor(args, action_size), Critics(args), jnp.zeros((1, obs_size))
    critic_params = critics.init(critic_key, obs, jnp.zeros((1, 1, action_size)))
    return State(
        actor=create(actor.apply, actor.init(actor_key, obs), args.policy_lr),
        critics=create(critics.apply, critic_params, args.q_lr),
        target_params=critic_params,
        temperature=create(None, {"log_alpha": jnp.float32(0)}, args.policy_lr),
        lagrange=create(None, {"log_alpha_prime": jnp.float32(1)}, args.q_lr),
        key=key,
    )


def draw(args: Args, state: State, data: Transition) -> tuple[Transition, Noise]:
    """The batch and the noise of the next update."""
    keys = jax.random.split(jax.random.fold_in(state.key, state.actor.step), 4)
    index = jax.random.randint(keys[0], (args.batch_size,), 0, len(data.reward))
    batch = jax.tree.map(lambda column: column[index], data)
    n, size = args.cql_n_actions, batch.action.size
    backups = n if args.cql_max_target_backup else 1
    flat = (
        jax.random.normal(keys[1], ((2 * n + 1 + backups) * size,)),
        jax.random.uniform(keys[2], (n * size,), minval=-1),
    )
    # Drawn flat and fenced off, the noise is computed once, in SIMD, not again at each use.
    normal, uniform = (
        x.reshape(-1, *batch.action.shape) for x in jax.lax.optimization_barrier(flat)
    )
    current, following, actor, backup = jnp.split(normal, [n, 2 * n, 2 * n + 1])
    offset = jax.random.uniform(keys[3], (args.batch_size, NUM_CRITICS))
    return batch, Noise(actor[0], backup, uniform, current, following, offset)


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def learn(
    args: Args, state: State, sums: Metrics, data: Transition, num_updates: int
) -> tuple[State, Metrics]:
    """Update on fresh batches, adding up their metrics. Any count compiles to the same loop."""

    def sample_and_update(_: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, sums = carry
        state, metrics = update(args, state, *draw(args, state, data))
        return state, jax.tree.map(jnp.add, sums, metrics | {"updates": 1})

    return jax.lax.fori_loop(0, num_updates, sample_and_update, (state, sums))


def train(args: Args) -> None:
    check_args(args)
    with ExitStack() as stack:
        args, env, dataset = load_dataset(args, stack, needs=["rewards", "next_observations"])
        data = jax.device_put(transitions(args, dataset))
        run = Run(args, stack, "total_updates", dataset.facts)
        state = run.restore(partial(init_state, args, *dataset.spaces.sizes))
        sums = zeros = zero_sums(lambda s, d: update(args, s, *draw(args, s, d)), state, data)

        while run.step < args.total_updates:
            count = updates_until_due(run)
            state, sums = jax.block_until_ready(learn(args, state, sums, data, count))
            run.advance(count)

            saved = {"actor": state.actor.params, **dataset.scaling}
            if run.log_due:
                run.log_progress(means(sums) | {"charts/learning_rate": args.policy_lr})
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
    eval_episodes capture_video track wandb_project_name wandb_entity dataset"""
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


def require_default(args: Args, names: str, unless: bool, needs: str) -> None:
    """Refuse a flag that would have no effect."""
    for name in names.split():
        unset = getattr(args, name) == getattr(Args, name)
        require(unless or unset, f"--{name.replace('_', '-')} needs {needs}")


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
    positive = """total_updates batch_size hidden_sizes critic_hidden_sizes policy_lr q_lr
        cql_n_actions cql_temp"""
    require_range(args, positive, "above 0", lambda x: x > 0)
    natural = "alpha_multiplier bc_updates cql_min_q_weight cql_gradient_samples"
    require_range(args, natural, "0 or more", lambda x: x >= 0)
    require_range(args, "gamma tau", "from 0 to 1", lambda x: 0 <= x <= 1)
    numbers = "target_entropy reward_scale reward_bias cql_target_action_gap"
    require_range(args, numbers, "a number", math.isfinite)
    low, high = args.cql_clip_diff_min, args.cql_clip_diff_max
    ordered = (-math.inf if low is None else low) < (math.inf if high is None else high)
    require(ordered, "--cql-clip-diff-min must be below --cql-clip-diff-max")
    require(args.use_cql or not args.cql_lagrange, "--cql-lagrange excludes --no-use-cql")
    require_default(args, "cql_target_action_gap", args.cql_lagrange, "--cql-lagrange")
    require_default(args, "target_entropy", args.autotune, "--autotune")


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
    return jnp.tanh(actor.apply(params, obs).mean)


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
