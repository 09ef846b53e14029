# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "distrax>=0.1.9", "filelock>=3.13", "flax>=0.12", "gymnasium[mujoco]>=1.4", "h5py>=3.11",
#   "jax>=0.10", "minari[hf,hdf5]>=0.6", "numpy>=2", "optax>=0.2.9", "orbax-checkpoint>=0.12",
#   "psutil>=5.9", "tensorboardX>=2.6.4", "tqdm>=4.66", "tyro>=1.0",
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
import shlex
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial
from itertools import accumulate
from operator import ge, gt, le
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

import distrax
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
from psutil import virtual_memory
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec


def flag(default: Any, **rules: Any) -> Any:
    """A field of Args with its rules: a range, and the other flags or the `extra` that it `needs`.

    A resume may change `free` flags, `later` ones until their phase begins, and the `total` unless
    one fixes it. A `size` costs memory.
    """
    return dataclasses.field(default=default, metadata=rules)


@dataclasses.dataclass(frozen=True)
class Args:
    """Train Conservative Q-Learning on a dataset with continuous actions."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = flag(1, at_least=0)
    """the seed of the networks, the sampling and the evaluation"""
    dataset: str | None = flag(None, free=True)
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
    total_updates: int = flag(1_000_000, above=0, total=True)
    """gradient steps to take on the dataset"""
    online_steps: int = flag(0, at_least=0, total=True)
    """steps to take in the env after those, learning from them as SAC does"""

    batch_size: int = flag(256, above=0, size=True)
    """transitions per update"""
    hidden_sizes: tuple[int, ...] = flag((256, 256), above=0, size=True)
    """the actor's hidden layers"""
    critic_hidden_sizes: tuple[int, ...] | None = flag(None, above=0, size=True)
    """each critic's hidden layers; None is --hidden-sizes"""
    gamma: float = flag(0.99, at_least=0, at_most=1)
    """the discount factor"""
    tau: float = flag(0.005, at_least=0, at_most=1)
    """how far the target critics move towards the critics"""
    policy_lr: float = flag(3e-4, above=0)
    """the learning rate of the actor and the temperature"""
    q_lr: float = flag(3e-4, above=0)
    """the learning rate of the critics and the Lagrange multiplier"""
    optimizer: Literal["adam", "sgd"] = "adam"
    """the optimizer of every model"""
    bfloat16: bool = False
    """multiply between hidden layers in bfloat16: faster on a CPU with avx512_bf16, else slower"""
    autotune: bool = True
    """tune the temperature alpha towards the target entropy"""
    alpha_multiplier: float = flag(1.0, at_least=0)
    """multiplies the tuned temperature; with --no-autotune, the temperature itself"""
    target_entropy: float | None = flag(None, needs={"autotune": True})
    """the entropy to tune towards; None is minus the action size"""
    backup_entropy: bool = False
    """keep SAC's entropy term in the Bellman target"""
    bc_updates: int = flag(0, at_least=0)
    """the actor clones the data's actions for this many first updates"""

    use_cql: bool = True
    """add the conservative penalty; off, this is SAC on fixed data"""
    cql_n_actions: int = flag(10, above=0, size=True)
    """proposals of each kind: uniform, from the policy here, and from it at the next state"""
    cql_importance_sample: bool = True
    """correct each proposal's value by its density"""
    cql_temp: float = flag(1.0, above=0)
    """the temperature of the logsumexp"""
    cql_min_q_weight: float = flag(5.0, at_least=0)
    """the weight of the penalty"""
    cql_lagrange: bool = flag(False, needs={"use_cql": True})
    """tune a multiplier on the penalty so that the gap meets its target"""
    cql_target_action_gap: float = flag(1.0, needs={"cql_lagrange": True})
    """the gap to tune towards, with --cql-lagrange"""
    cql_max_target_backup: bool = False
    """back up the best of --cql-n-actions next actions"""
    cql_clip_diff_min: float | None = flag(None, at_least=-math.inf)
    """the least that a state's gap counts for; None is no limit"""
    cql_clip_diff_max: float | None = flag(None, at_most=math.inf)
    """the most that a state's gap counts for; None is no limit"""
    cql_gradient_samples: int = flag(0, at_least=0)
    """backpropagate through this many sampled proposals; 0 is all of them, exactly"""

    buffer_size: int = flag(1_000_000, above=0, size=True, later=True)
    """online transitions in the replay buffer"""
    learning_starts: int = flag(5_000, at_least=0, later=True)
    """online steps that the offline policy takes before the first update"""
    gradient_steps: int = flag(1, above=0, later=True)
    """updates after each online step"""

    run_dir: str | None = flag(None, free=True)
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = flag(250, above=0, free=True)
    """updates between logged losses"""
    log_info: tuple[str, ...] = flag((), free=True)
    """keys of the env's info whose means to log"""
    eval_interval: int = flag(10_000, at_least=0, free=True)
    """updates between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = flag(10, at_least=0, free=True)
    """episodes per evaluation; 0 turns evaluation off"""
    eval_seed: int | None = flag(None, at_least=0, free=True)
    """the seed of the evaluation's starting states; None is --seed"""
    checkpoint_interval: int = flag(10_000, above=0, free=True)
    """updates between checkpoints"""
    keep_checkpoints: int = flag(1, above=0, free=True)
    """how many of the newest checkpoints to keep"""
    eval_only: bool = False
    """evaluate the policy saved in --run-dir and print its returns"""
    best: bool = flag(False, needs={"eval_only": True})
    """evaluate the policy that scored highest, not the newest"""
    capture_video: bool = flag(False, free=True, extra={"video": "imageio_ffmpeg"})
    """film the first episode of each evaluation, and every episode of the last"""
    track: bool = flag(False, free=True, extra={"wandb": "wandb"})
    """mirror the logs to Weights & Biases"""
    wandb_project_name: str = flag("onefile-rl", free=True)
    """the W&B project"""
    wandb_entity: str | None = flag(None, free=True)
    """the W&B team or user"""


Params = Any  # a pytree of arrays
Metrics = dict[str, Any]  # scalars, by the tag that they are logged under
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
NUM_CRITICS = 2


@jax.custom_vjp
def bfloat16_product(x: Array, w: Array) -> Array:
    """x @ w. It and both of its gradients multiply in bfloat16, and add up in float32."""
    x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    return jnp.matmul(x, w, preferred_element_type=jnp.float32)


def bfloat16_gradients(operands: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, w, slope = (operand.astype(jnp.bfloat16) for operand in (*operands, slope))
    product = partial(jnp.einsum, preferred_element_type=jnp.float32)  # faster than with w.T, x.T
    return product("...o,io->...i", slope, w), product("...i,...o->io", x, slope)


bfloat16_product.defvjp(lambda x, w: (bfloat16_product(x, w), (x, w)), bfloat16_gradients)


def dense(size: int, bfloat16: bool, use_bias: bool = True) -> nn.Dense:
    product = (lambda x, w, *_, **__: bfloat16_product(x, w)) if bfloat16 else None
    return nn.Dense(size, use_bias, dot_general=product)


class MLP(nn.Module):
    hidden_sizes: tuple[int, ...]
    output_size: int
    bfloat16: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer, size in enumerate(self.hidden_sizes):
            x = nn.relu(dense(size, self.bfloat16 and layer > 0)(x))
        return nn.Dense(self.output_size)(x)


def tanh_normal(mean: Array, std: Array | float) -> distrax.Transformed:
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""
    gaussian = distrax.Independent(distrax.Normal(mean, std), 1)
    return distrax.Transformed(gaussian, distrax.Block(distrax.Tanh(), 1))


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, obs: Array) -> distrax.Transformed:
        output = MLP(self.args.hidden_sizes, 2 * self.action_size, self.args.bfloat16)(obs)
        mean, log_std = jnp.split(output, 2, axis=-1)
        return tanh_normal(mean, jnp.exp((log_std - 1).clip(LOG_STD_MIN, LOG_STD_MAX)))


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
        return ensemble(hidden_sizes, 1, self.args.bfloat16)(x).reshape(shape)


class Transition(struct.PyTreeNode):
    obs: Any  # (B, obs)
    action: Any  # (B, actions), in [-1, 1]
    reward: Any  # (B,)
    next_obs: Any  # (B, obs)
    terminated: Any  # (B,), false at a time limit: the episode could have gone on


def transitions(args: Args, data: "Dataset") -> Transition:
    """Pair each step with the observation after it, never across an episode's `last` row."""
    reward = data.reward * args.reward_scale + args.reward_bias
    if data.next_obs is not None:
        return Transition(data.obs, data.action, reward, data.next_obs, data.terminated)
    # A terminal row needs no successor and is paired with itself. A timed-out one is dropped.
    rows = np.flatnonzero(~data.last | data.terminated)
    require(len(rows), "every episode is one timed-out row: the dataset needs next_observations")
    after = np.where(data.last[rows], rows, rows + 1)
    return Transition(
        data.obs[rows], data.action[rows], reward[rows], data.obs[after], data.terminated[rows]
    )


def next_value(next_q: Array, next_log_prob: Array, alpha: Array | float) -> Array:
    """The soft value (B,) of the best next action by min Q, from (critics, B, K) and (B, K)."""
    q = next_q.min(axis=0)
    best = q.argmax(axis=-1, keepdims=True)
    return jnp.take_along_axis(q - alpha * next_log_prob, best, axis=-1).squeeze(-1)


def td_target(reward: Array, terminated: Array, value: Array, gamma: float) -> Array:
    """The one-step Bellman target (B,)."""
    return reward + gamma * jnp.where(terminated, 0.0, value)


class Proposals(struct.PyTreeNode):
    """Actions drawn at each state, for the penalty or for the backup."""

    action: Array  # (B, n, actions)
    log_density: Array  # (B, n)


def sample(policy: distrax.Distribution, n: int, key: Array) -> Proposals:
    action, log_density = policy.sample_and_log_prob(seed=key, sample_shape=n)
    return Proposals(action.swapaxes(0, 1), log_density.T)


def propose(
    args: Args, policy: distrax.Distribution, next_policy: distrax.Distribution, key: Array
) -> dict[str, Proposals]:
    """Each kind of proposal, under the name that it is logged by."""
    ones = jnp.ones(policy.batch_shape + policy.event_shape)
    uniform = distrax.Independent(distrax.Uniform(-ones, ones), 1)
    kinds = {"uniform": uniform, "current": policy, "next": next_policy}
    keys = dict(zip(kinds, jax.random.split(key, len(kinds)), strict=True))
    return {name: sample(kinds[name], args.cql_n_actions, keys[name]) for name in kinds}


def conservative_gap(args: Args, q_data: Array, q_proposed: Array, log_density: Array) -> Array:
    """The paper's equation 4: how far a soft maximum of Q over actions is above the data's Q.

    From q_data (critics, B), q_proposed (critics, B, K) and log_density (B, K), to (critics,).
    """
    if args.cql_importance_sample:
        values = q_proposed - log_density
    else:
        values = jnp.concatenate([q_proposed, q_data[..., None]], axis=-1)
    soft_maximum = args.cql_temp * nn.logsumexp(values / args.cql_temp, axis=-1)
    return (soft_maximum - q_data).clip(args.cql_clip_diff_min, args.cql_clip_diff_max).mean(axis=1)


def penalty(args: Args, gap: Array, log_alpha_prime: Array) -> Array:
    """A weighted gap; with --cql-lagrange, α' times its excess over a target."""
    if not args.cql_lagrange:
        return args.cql_min_q_weight * gap
    return alpha_prime(log_alpha_prime) * args.cql_min_q_weight * (gap - args.cql_target_action_gap)


def alpha_prime(log_alpha_prime: Array) -> Array:
    """The Lagrange multiplier α', which is learned by maximising the penalty."""
    return jnp.exp(log_alpha_prime).clip(max=1e6)


class CriticBatch(struct.PyTreeNode):
    """What the critics' loss needs. All of it is constant, so no gradient reaches the actor."""

    obs: Array  # (B, obs)
    action: Array  # (B, actions), the data's
    target: Array  # (B,)
    proposals: dict[str, Proposals]
    offset: Array  # (B, critics), uniform in [0, 1), for the sampled gradient


def critic_loss(
    args: Args, batch: CriticBatch, log_alpha_prime: Array, q: Array
) -> tuple[Array, tuple[Array | None, Metrics]]:
    """Bellman error plus the penalty, summed over the critics; and each critic's gap.

    q (critics, B, 1 + K) values the data's action, and then each kind of proposal in turn.
    """
    q_data, q_proposed = q[..., 0], q[..., 1:]
    td = jnp.square(q_data - batch.target).mean(axis=1)  # (critics,)
    metrics = {"losses/qf_loss": td.mean()} | per_critic("losses", loss=td, values=q_data)
    if not args.use_cql:
        return td.sum(), (None, metrics)

    log_density = jnp.hstack([kind.log_density for kind in batch.proposals.values()])
    gap = conservative_gap(args, q_data, q_proposed, log_density)
    penalties = penalty(args, gap, log_alpha_prime)

    ends = np.cumsum([kind.action.shape[1] for kind in batch.proposals.values()])
    q_by_kind = dict(zip(batch.proposals, jnp.split(q_proposed, ends[:-1], axis=-1), strict=True))
    metrics |= per_critic("cql", gap=gap, penalty=penalties, std=q.std(axis=-1), **q_by_kind)
    return (td + penalties).sum(), (gap, metrics)


def per_critic(group: str, **values: Array) -> Metrics:
    """The mean of each array (critics, ...) for each critic, under tags such as cql/qf1_gap."""
    critics = range(NUM_CRITICS)
    return {f"{group}/qf{i + 1}_{name}": x[i].mean() for name, x in values.items() for i in critics}


def actor_loss(q: Array, log_prob: Array, alpha: Array) -> Array:
    """SAC's, with q (B,) the lower critic's value of the policy's action."""
    return (alpha * log_prob - q).mean()


def alpha_loss(log_alpha: Array, entropy: Array, target_entropy: float) -> Array:
    """Raises alpha while the entropy is below its target, and lowers it while it is above."""
    return log_alpha * (entropy - target_entropy)


def stratified_choice(weights: Array, offset: Array, k: int) -> Array:
    """k indices (..., k) drawn in proportion to `weights`, one in each k-th of their sum."""
    cumulative = weights.cumsum(axis=-1)[..., None, :]
    points = (jnp.arange(k) + offset[..., None]) / k * cumulative[..., -1]
    return (cumulative[..., :-1] <= points[..., None]).sum(axis=-1)


def with_sampled_gradient(
    loss: Callable, q: Callable, actions: Array, offset: Array, k: int
) -> tuple[Array, Any]:
    """`loss(q(actions))`, but only the data's action and k proposals get a backward pass.

    The gradient is a sum over actions of the loss's slope times that action's gradient of Q.
    Drawing proposals in proportion to their slopes estimates the sum without bias, for any loss.
    """
    slope, extra = jax.grad(loss, has_aux=True)(jax.lax.stop_gradient(q(actions)))
    weights = jnp.abs(slope[..., 1:])  # (critics, B, K)
    drawn = 1 + stratified_choice(weights, offset.T, k)
    share = jnp.sign(jnp.take_along_axis(slope, drawn, -1)) * weights.sum(-1, keepdims=True) / k
    index = jnp.insert(drawn, 0, 0, axis=-1)[..., None]  # the data's action comes first
    q_drawn = q(jnp.take_along_axis(actions[None], index, axis=2))  # (critics, B, 1 + k)
    return (jnp.concatenate([slope[..., :1], share], axis=-1) * q_drawn).sum(), extra


def piece_size(rows: int, best: int) -> int:
    """The divisor of `rows` nearest to `best`, which suits a CPU's cache. A GPU takes them all."""
    divisors = [size for size in range(best // 4 + 1, rows) if rows % size == 0]
    nearest = min([*divisors, rows], key=lambda size: max(size / best, best / size))
    return nearest if jax.default_backend() == "cpu" else rows


def critic_gradient(
    args: Args, critics: TrainState, log_alpha_prime: Array, batch: CriticBatch
) -> tuple[Params, tuple[Array, Metrics]]:
    """The gradient of `critic_loss`. It is taken in pieces, so each term must be a row mean."""

    def objective(params: Params, piece: CriticBatch) -> tuple[Array, Any]:
        actions = jnp.hstack([piece.action[:, None], *(p.action for p in piece.proposals.values())])
        loss = partial(critic_loss, args, piece, log_alpha_prime)
        q = partial(critics.apply_fn, params, piece.obs)
        if args.use_cql and args.cql_gradient_samples:
            return with_sampled_gradient(loss, q, actions, piece.offset, args.cql_gradient_samples)
        return loss(q(actions))

    size = piece_size(len(batch.obs), 32 if args.use_cql and not args.cql_gradient_samples else 64)
    gradient, mean = jax.grad(objective, has_aux=True), optax.microbatching.AccumulationType.MEAN
    return optax.microbatch(gradient, 1, size, mean)(critics.params, batch)


class State(struct.PyTreeNode):
    """All that a checkpoint holds."""

    actor: TrainState
    critics: TrainState
    target_params: Params
    temperature: TrainState
    lagrange: TrainState
    key: Array  # folded with the number of the update

    @property
    def policy(self) -> Params:
        """What `deterministic_action` needs, which is also saved alone."""
        return self.actor.params


def descend(model: TrainState, objective: Callable) -> tuple[TrainState, Array, Any]:
    """One step on `loss, extra = objective(params)`, which moves no other model."""
    (loss, extra), grads = jax.value_and_grad(objective, has_aux=True)(model.params)
    return model.apply_gradients(grads=grads), loss, extra


def update(args: Args, state: State, batch: Transition, key: Array) -> tuple[State, Metrics]:
    """One step for each model. Every gradient is taken at the parameters in `state`."""
    pi, q = state.actor.apply_fn, state.critics.apply_fn
    alpha = jnp.exp(state.temperature.params["log_alpha"]) * args.alpha_multiplier
    log_alpha_prime = state.lagrange.params["log_alpha_prime"]
    backup_key, proposal_key, offset_key, action_key = jax.random.split(key, 4)

    policy, next_policy = pi(state.actor.params, batch.obs), pi(state.actor.params, batch.next_obs)
    num_backups = args.cql_n_actions if args.cql_max_target_backup else 1
    backup = sample(next_policy, num_backups, backup_key)
    next_q = q(state.target_params, batch.next_obs, backup.action)
    value = next_value(next_q, backup.log_density, alpha if args.backup_entropy else 0.0)
    y = td_target(batch.reward, batch.terminated, value, args.gamma)

    proposals = propose(args, policy, next_policy, proposal_key) if args.use_cql else {}
    offset = jax.random.uniform(offset_key, (len(y), NUM_CRITICS))
    critic_batch = CriticBatch(batch.obs, batch.action, y, proposals, offset)
    grads, (gap, metrics) = critic_gradient(args, state.critics, log_alpha_prime, critic_batch)
    critics = state.critics.apply_gradients(grads=grads)

    def actor_objective(params: Params) -> tuple[Array, Array]:
        policy = pi(params, batch.obs)
        action, log_prob = policy.sample_and_log_prob(seed=action_key)
        q_pi = q(state.critics.params, batch.obs, action[:, None]).min(axis=0).squeeze(-1)
        if args.bc_updates:  # while cloning, log π of the data's action stands in for Q
            likelihood = policy.log_prob(batch.action.clip(-1 + 1e-6, 1 - 1e-6))  # infinite at ±1
            q_pi = jnp.where(state.actor.step < args.bc_updates, likelihood, q_pi)
        return actor_loss(q_pi, log_prob, alpha), -log_prob.mean()

    actor, metrics["losses/actor_loss"], entropy = descend(state.actor, actor_objective)
    metrics |= {"losses/entropy": entropy, "losses/alpha": alpha, "losses/target_q": value.mean()}

    temperature, lagrange = state.temperature, state.lagrange
    if args.autotune:
        goal = -batch.action.shape[-1] if args.target_entropy is None else args.target_entropy
        temperature, metrics["losses/alpha_loss"], _ = descend(
            temperature, lambda params: (alpha_loss(params["log_alpha"], entropy, goal), None)
        )
    if args.cql_lagrange:
        lagrange, metrics["cql/alpha_prime_loss"], _ = descend(
            lagrange, lambda params: (-penalty(args, gap, params["log_alpha_prime"]).mean(), None)
        )
        metrics["cql/alpha_prime"] = alpha_prime(log_alpha_prime)

    target_params = optax.incremental_update(critics.params, state.target_params, args.tau)
    metrics["charts/learning_rate"] = args.policy_lr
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


def repeat(count: Array | int, step: Callable, carry: Any) -> tuple[Any, Metrics]:
    """`carry, metrics = step(carry)`, `count` times. It sums the metrics and counts "updates"."""

    def add_one(_: Array, totals: tuple) -> tuple:
        carry, metrics = step(totals[0])
        return carry, optax.tree.add(totals[1], {"updates": 1} | metrics)

    zeros = dict.fromkeys(["updates", *jax.eval_shape(step, carry)[1]], jnp.float32(0))
    return jax.lax.fori_loop(0, count, add_one, (carry, zeros))


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def learn(
    args: Args, state: State, data: Transition, num_updates: int, rows: int
) -> tuple[State, Metrics]:
    """Update on fresh batches from the first `rows`. Any number compiles to the same loop."""

    def sample_and_update(state: State) -> tuple[State, Metrics]:
        batch_key, key = jax.random.split(jax.random.fold_in(state.key, state.actor.step))
        index = jax.random.randint(batch_key, (args.batch_size,), 0, rows)
        return update(args, state, jax.tree.map(lambda column: column[index], data), key)

    return repeat(num_updates, sample_and_update, state)


@partial(jax.jit, static_argnames=("args", "action_size"))
def deterministic_action(args: Args, action_size: int, params: Params, obs: Array) -> Array:
    """What evaluation and `load_policy` do, always in float32."""
    policy: Any = Actor(dataclasses.replace(args, bfloat16=False), action_size).apply(params, obs)
    return jnp.tanh(policy.distribution.mean())


class OnlineState(struct.PyTreeNode):
    """All that a checkpoint holds once the offline updates are over."""

    agent: State
    buffer: Transition  # a ring (capacity, ...)
    count: Array  # transitions stored so far, overwritten ones too

    @property
    def policy(self) -> Params:
        return self.agent.policy


def go_online(args: Args, agent: State, data: Transition) -> OnlineState:
    ring = jax.tree.map(lambda x: jnp.zeros((args.buffer_size, *x.shape[1:]), x.dtype), data)
    return OnlineState(agent, ring, count=jnp.int32(0))


@jax.jit
def act(state: OnlineState, obs: Array) -> Array:
    """An exploring action in [-1, 1]."""
    actor, key = state.agent.actor, jax.random.fold_in(state.agent.key, ~state.count)
    return actor.apply_fn(actor.params, obs).sample(seed=key)


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def online_step(args: Args, state: OnlineState, step: Transition) -> tuple[OnlineState, Metrics]:
    """WSRL (Zhou et al., arXiv 2412.07762): a warm-up, and then no penalty and no offline data."""
    step = step.replace(reward=step.reward * args.reward_scale + args.reward_bias)
    row, count = state.count % args.buffer_size, state.count + 1
    buffer = jax.tree.map(lambda ring, x: ring.at[row].set(x), state.buffer, step)
    sac = dataclasses.replace(args, use_cql=False, cql_lagrange=False, bc_updates=0)
    num_updates = jnp.where(count > args.learning_starts, args.gradient_steps, 0)
    agent, metrics = learn(sac, state.agent, buffer, num_updates, count.clip(max=args.buffer_size))
    return OnlineState(agent, buffer, count), metrics


def train(args: Args) -> None:
    low, high = args.cql_clip_diff_min, args.cql_clip_diff_max
    require(low is None or high is None or low < high, "--cql-clip-diff-min must be below its max")
    # This standardises the observations, and fills in the env if the dataset names one.
    args, dataset = load_dataset(args, needs=["rewards", "next_observations"])
    data = jax.device_put(transitions(args, dataset))
    require(args.env_id or not args.online_steps, "--online-steps needs an --env-id to act in")
    init = partial(init_state, args, data.obs.shape[1], data.action.shape[1])
    phases = [init, lambda: go_online(args, init(), data)] if args.online_steps else [init]
    with open_run(args, dataset.task) as run:
        state = run.restore(*phases)
        require_memory_for(learn, args, jax.eval_shape(init), data, 1, 1)
        while run.step < args.total_updates:
            count = steps_until_due(run, most=100)
            state, metrics = learn(args, state, data, count, len(data.reward))
            run.record(count, state, metrics)  # logs, saves and evaluates when they are due
        if run.done:
            return

        state = go_online(args, state, data) if isinstance(state, State) else state
        env = LiveEnv(args, dataset.task, run)
        while not run.done:
            obs, action = env.obs, np.asarray(act(state, env.obs))
            next_obs, reward, terminated, ended = env.step(action)
            state, metrics = online_step(
                args, state, Transition(obs, action, reward, next_obs, terminated)
            )
            run.record(1, state, metrics, ended)


# ==================================================================================================
# The algorithm ends here. Below is plumbing, which a fork need neither read nor edit.
# ==================================================================================================

FORMAT_VERSION = 2
add_up = jax.jit(optax.tree.add)


class BadInput(Exception):
    """A mistake that the user can fix: one line, and exit status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadInput(message)


@contextmanager
def refusing(message: str) -> Iterator[None]:
    """Turns any failure into bad input, and says where it arose."""
    try:
        yield
    except Exception as error:
        at = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} ({Path(at.filename).name}, line {at.lineno})"
        raise (error if isinstance(error, BadInput) else BadInput(f"{message}: {cause}")) from None


def require_finite(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise FloatingPointError(f"{name} is not finite; the last good checkpoint is kept")


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_with(rule: str) -> list[str]:
    return [field.name for field in dataclasses.fields(Args) if rule in field.metadata]


def check_flags(args: Args) -> None:
    for field in [f for f in dataclasses.fields(args) if getattr(args, f.name) != f.default]:
        name, value = dashed(field.name), getattr(args, field.name)
        rules = {"at_least": -(2**31), "at_most": 2**31 - 1, **field.metadata}
        require(value != "", f"{name} is empty")
        for number in [x for x in np.ravel(value).tolist() if isinstance(x, int | float)]:
            for rule, holds in {"above": gt, "at_least": ge, "at_most": le}.items():
                problem = f"{name} must be {rule.replace('_', ' ')} {rules.get(rule)}, not {number}"
                require(rule not in rules or holds(number, rules[rule]), problem)
        for other, wanted in rules.get("needs", {}).items():
            words = {"True": other, "False": f"no_{other}"}.get(str(wanted), f"{other} {wanted}")
            require(getattr(args, other, wanted) == wanted, f"{name} needs {dashed(words)}")
        for extra, module in rules.get("extra", {}).items():
            require(importlib.util.find_spec(module), f"{name} needs pip install '.[{extra}]'")
    require(args.eval_episodes or not args.capture_video, "--capture-video needs --eval-episodes")


def raised_sizes(args: Args) -> list[str]:
    sizes = flags_with("size")
    return [k for k in sizes if np.sum(getattr(args, k) or 0) > np.sum(getattr(Args, k) or 0)]


def require_memory(args: Args, needed: float) -> None:
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", virtual_memory().total)
    if jax.default_backend() == "cpu" and (cgroups := Path("/proc/self/cgroup")).exists():
        for kind, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", cgroups.read_text()):
            name = "memory.limit_in_bytes" if kind else "memory.max"
            for folder in Path("/sys/fs/cgroup", kind, group, name).parents:  # a job's own limit
                with suppress(OSError, ValueError):
                    limit = min(limit, int((folder / name).read_text()))
    way_out = "lower " + " or ".join(map(dashed, raised_sizes(args) or flags_with("size")))
    require(needed < limit, f"{needed / 1e9:.1f} GB do not fit in {limit / 1e9:.1f} GB: {way_out}")


def env_kwargs(args: Args) -> dict:
    with refusing("""--env-kwargs must be JSON like '{"g": 9.8}'"""):
        return {**json.loads(args.env_kwargs)}


def require_memory_for(function: Callable, args: Args, *inputs: Any) -> None:
    if raised_sizes(args):  # it takes a compilation to find out, and the defaults need little
        use: Any = jax.jit(partial(function, args)).lower(*inputs).compile().memory_analysis()
        require_memory(args, use.argument_size_in_bytes + use.temp_size_in_bytes)


MAX_EVAL_STEPS = 10_000  # for an env with no time limit of its own


@dataclasses.dataclass
class Spaces:
    """Translates between an env's units and the networks' flat vectors."""

    observation: gym.Space
    action: gym.spaces.Box

    @classmethod
    def of(cls, observation: gym.Space, action: gym.Space) -> Self:
        if not isinstance(action, gym.spaces.Box) or action.dtype.kind != "f":
            raise BadInput(f"actions must be continuous (a Box of floats), not {action}")
        bounded = np.abs([action.low, action.high], dtype=float).max() < 1e30  # nor a float's limit
        require(bounded, f"actions must have finite bounds, not the unbounded {action}")
        flat = observation.is_np_flattenable and not isinstance(observation, gym.spaces.OneOf)
        require(flat, f"observations must be Box, Discrete, Dict or Tuple, not {observation}")
        return cls(observation, action)

    @classmethod
    def from_task(cls, task: dict) -> Self:
        return cls.of(*map(deserialize_space, task["spaces"]))

    @property
    def task(self) -> dict:
        return {"spaces": [serialize_space(self.observation), serialize_space(self.action)]}

    @property
    def sizes(self) -> tuple[int, int]:
        return gym.spaces.flatdim(self.observation), gym.spaces.flatdim(self.action)

    def flatten(self, obs: Any) -> np.ndarray:
        return np.asarray(gym.spaces.flatten(self.observation, obs), np.float32)

    def to_env(self, action: np.ndarray) -> np.ndarray:  # (..., actions) in [-1, 1]
        low, high = self.action.low, self.action.high
        action = action.reshape(*action.shape[:-1], *low.shape)
        return (low + (action + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)

    def fitted_to(self, env: Any) -> Self:
        theirs = Spaces.of(env.observation_space, env.action_space)
        problem = f"(observation, action) sizes {theirs.sizes}, not the policy's {self.sizes}"
        require(theirs.sizes == self.sizes, f"the env to evaluate on has {problem}")
        if isinstance(self.observation, gym.spaces.Box):
            return type(self)(theirs.observation, self.action)
        with refusing(f"the env's observations are not the policy's {self.observation}"):
            self.flatten(theirs.observation.sample())  # by the keys' names
        return self


class Scored(gym.Wrapper):
    """Keeps the `scores` of the episode so far. A key that `info` never had scores NaN."""

    def __init__(self, env: gym.Env, keys: tuple[str, ...]) -> None:
        super().__init__(env)
        self.keys, self.judges = keys, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.total, self.length = 0.0, 0
        self.seen: dict[str, list[float]] = {key: [] for key in self.keys}
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.total, self.length = self.total + (pay := np.asarray(reward).item()), self.length + 1
        self.success = info.get("is_success", info.get("success"))
        self.judges |= self.success is not None  # from then on, to say nothing is to fail
        for key in self.seen.keys() & info.keys():
            with refusing(f"--log-info {key} is not a number"):
                self.seen[key].append(float(np.mean(info[key])))
        return obs, pay, bool(terminated), bool(truncated), info

    def scores(self) -> dict[str, float]:
        scores = {"episodic_return": self.total, "episodic_length": self.length}
        scores |= {"success_rate": float(np.all(self.success))} if self.judges else {}
        return scores | {f"info/{key}": np.mean(x or np.nan) for key, x in self.seen.items()}


def make_env(args: Args, env_id: str, film: bool = False) -> Scored:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for module:Name-v0
    kwargs: dict = env_kwargs(args) | ({"render_mode": "rgb_array"} if film else {})
    with refusing(f"cannot build {env_id} with --env-kwargs {args.env_kwargs}"):
        inner: Any = (env := gym.make(env_id, **kwargs))
    problem = "running statistics, which no saved policy has; scale by constants instead"
    while isinstance(inner, gym.Wrapper):
        require(not getattr(inner, "update_running_mean", False), f"{env_id} keeps {problem}")
        inner = inner.env
    if film:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        if not any("camera" in name for name in kwargs):  # the default one lets a runner escape
            with suppress(AttributeError, KeyError):  # not MuJoCo, or no such camera
                inner.mujoco_renderer.camera_id = inner.model.camera("track").id
        with refusing("cannot film (for MuJoCo, apt install libosmesa6 and set MUJOCO_GL=osmesa)"):
            env.reset(seed=0)
            np.asarray(env.render(), np.uint8)
    return Scored(env, args.log_info)


def play(env: Any, policy: Callable, seed: int, video: Path | None) -> dict[str, float]:
    """The scores of one episode."""
    obs, _ = env.reset(seed=seed)
    with camera(video, env.metadata.get("render_fps", 30)) as mp4:
        for _ in range(env.spec.max_episode_steps or MAX_EVAL_STEPS):
            if video:
                mp4.append_data(env.render())
            obs, _, *ends, _ = env.step(policy(obs).reshape(env.action_space.shape))
            if any(ends):
                return env.scores()
    print(f"The env has no time limit: evaluation stopped after {MAX_EVAL_STEPS} steps")
    return env.scores()


def camera(video: Path | None, fps: int) -> Any:
    if not video:
        return nullcontext()
    video.parent.mkdir(exist_ok=True)
    return importlib.import_module("imageio.v2").get_writer(video, fps=fps, macro_block_size=2)


TERMINALS = ("terminals", "terminations", "terminated", "dones")  # the first one present counts
TIMEOUTS = ("timeouts", "episode_terminals", "truncations", "truncated")
OTHER_LAYOUTS = {
    "data": "robomimic's or Isaac Lab's episodes",
    "num_episodes": "d3rlpy 2.x's episodes",
    "acts": "imitation's rollouts",
    "episode_starts": "Stable-Baselines' rollouts",
}
HARMLESS_WRAPPERS = r"Record.*|(Clip|Rescale)Action|FlattenObservation|TimeLimit|OrderEnforcing"


@dataclasses.dataclass
class Dataset:
    """Logged steps in order, one episode after another."""

    obs: np.ndarray  # (N, obs), standardised
    action: np.ndarray  # (N, actions), in [-1, 1]
    reward: np.ndarray  # (N,)
    next_obs: np.ndarray | None  # (N, obs), where the source has it
    terminated: np.ndarray  # (N,), no value bootstraps from here
    last: np.ndarray  # (N,), true on each episode's last row, however it ended
    broken_off: np.ndarray  # (N,), true on the last row of an episode that was logged in part
    in_order: bool  # false if most rows do not follow from the one before
    task: dict  # for config.json


def require_layout(name: str, holds: str | None) -> None:
    command = shlex.join(["convert_dataset", name, f"{Path(name).stem}_d4rl.npz"])
    require(not holds, f"{name} holds {holds}, not D4RL's layout. Convert it with: {command}")


def read_file(name: str, keys: list[str]) -> dict[str, Any]:
    """Those of `keys` that a file in D4RL's layout has."""
    with np.load(name) if Path(name).suffix.lower() == ".npz" else h5py.File(name) as file:
        if "observations" not in file:
            require_layout(name, next((v for k, v in OTHER_LAYOUTS.items() if k in file), None))
        if "discrete_action" in file:  # d3rlpy's mark
            require(not file["discrete_action"][()], f"{name}: actions must not be discrete")
            late = "d3rlpy before 1.0 wrote each reward one row late: shift them and add a version"
            require("version" in file, f"{name} has no version key; {late}")
        return {key: file[key][()] for key in keys if key in file}


def flatten(space: Any, x: Any, rows: tuple[int, ...] = ()) -> Any:
    """gym.spaces.flatten, for one observation or for rows of them, with no loss of precision."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return np.concatenate([flatten(part, x[key], rows) for key, part in parts], axis=-1)
    if isinstance(space, gym.spaces.Box):
        return np.reshape(x, (*rows, -1))
    return np.array([flatten(space, row) for row in x]) if rows else gym.spaces.flatten(space, x)


def read_minari(name: str, keys: list[str]) -> tuple[dict[str, Any], dict]:
    """A Minari folder or id, downloaded if need be: its columns, and its metadata."""
    is_table = Path(name).suffix.lower() in (".csv", ".tsv", ".txt")
    lerobot = "a LeRobot dataset" if Path(name, "meta", "info.json").exists() else None
    require_layout(name, "a table" if is_table and Path(name).exists() else lerobot)
    folder = Path(name) if Path(name).is_dir() else get_dataset_path(name)
    if not folder.is_dir():
        is_id = re.fullmatch(r"[\w/-]+-v\d+", name)
        require(is_id, f"{name} is no .npz, .h5 or .hdf5 file, folder or Minari id")
        with refusing(f"cannot download {name}; check the id and the network"):
            minari.download_dataset(name)
    advice = "" if folder == Path(name) else f"; if its download was interrupted, delete {folder}"
    with refusing(f"cannot read {name} as a Minari dataset{advice}"):
        data = folder / "data" if (folder / "data").is_dir() else folder
        # Without spaces, Minari would import whatever the metadata names in order to find them.
        about = json.loads((data / "metadata.json").read_bytes())
        require({"observation_space", "action_space"} <= set(about), f"{name} must list its spaces")
        source, columns = minari.MinariDataset(data), defaultdict(list)
        about["spaces"] = Spaces.of(source.observation_space, source.action_space)
        for episode in source.iterate_episodes():
            obs = flatten(source.observation_space, episode.observations, (len(episode) + 1,))
            columns["observations"].append(obs[:-1])
            columns["next_observations"].append(obs[1:])
            columns["actions"].append(episode.actions)
            columns["rewards"].append(episode.rewards)
            columns["terminals"].append(episode.terminations)
            columns["timeouts"].append(np.arange(len(episode)) == len(episode) - 1)
        require(columns, f"{name} is empty")
        return {key: np.concatenate(columns[key]) for key in keys if key in columns}, about


def read_columns(name: str, required: list[str]) -> tuple[dict[str, np.ndarray], dict]:
    """Checked columns (N, width), in their own precision, and Minari's metadata if there is any."""
    keys = [*required, *TERMINALS, *TIMEOUTS, "next_observations", "broken_off"]
    with refusing(f"cannot read {name}; is it missing or cut off?"):
        is_file = Path(name).suffix.lower() in (".npz", ".h5", ".hdf5")
        columns, about = (read_file(name, keys), {}) if is_file else read_minari(name, keys)
    missing = [key for key in required if key not in columns]
    require(not missing, f"{name} has no {' and no '.join(missing)}: it needs {required}")
    rows = len(np.atleast_1d(columns["observations"]))
    for key, column in columns.items():
        column, kinds = np.atleast_1d(column), "f" if key == "actions" else "biuf"
        wanted = "continuous (floats), not discrete" if key == "actions" else "numbers"
        require(column.size, f"{name}: {key} is empty")
        require(column.dtype.kind in kinds, f"{name}: {key} must be {wanted}; got {column.dtype}")
        require(len(column) == rows, f"{name}: {key} has {len(column)} rows, observations {rows}")
        columns[key] = column = column.reshape(rows, -1)
        like = columns["observations"] if key.endswith("observations") else columns["actions"]
        width = like.shape[1] if key.endswith(("observations", "actions")) else 1
        require(column.shape[1] == width, f"{name}: {key} is {column.shape[1]} wide, not {width}")
        finite = (np.abs(column) < np.float32(3e38)).all(axis=1)
        require(finite.all(), f"{name}: {key} has NaN or infinity in row {finite.argmin()}")
    return columns, about


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def choose_env(args: Args, about: dict) -> Args:
    """Fill in the task that a Minari dataset was made for. Nothing is imported for it."""
    spec = json.loads(about.get("eval_env_spec") or about.get("env_spec") or "{}")
    env_id = args.env_id or (spec.get("id") if spec.get("id") in gym.registry else None)
    if not env_id or env_id.rpartition(":")[2] != spec.get("id"):
        return args
    kwargs = spec.get("kwargs", {}) | {"max_episode_steps": spec.get("max_episode_steps")}
    kwargs = {k: v for k, v in kwargs.items() if v is not None and k != "render_mode"}
    own = dataclasses.replace(args, env_id=env_id, env_kwargs=json.dumps(kwargs | env_kwargs(args)))
    if not args.env_id:
        try:
            for name in [wrapper["name"] for wrapper in spec.get("additional_wrappers", [])]:
                require(re.fullmatch(HARMLESS_WRAPPERS, name), f"it was recorded through {name}")
            with make_env(own, env_id) as env:
                about["spaces"].fitted_to(env)
        except BadInput as error:
            print(f"The dataset's own env cannot stand for its task: {error}")
            return args
    return own


def fence(rows: np.ndarray, reach: float) -> np.ndarray:
    """Bounds (2, width) that lie `reach` times the range of all but the rarest values beyond it."""
    bounds, rare = [], min(len(rows) // 500 + 1, len(rows) // 10)
    for column in rows.T:
        ordered = np.sort(column).astype(float)
        low, high = ordered[rare], ordered[-1 - rare]
        margin = reach * (high - low)  # if high is low, the rare values are all that it says
        bounds.append((low - margin, high + margin) if high > low else ordered[[0, -1]])
    return np.transpose(bounds)


def choose_scaling(args: Args, obs: np.ndarray) -> dict[str, list[float]]:
    (low, high), mean, std = fence(obs, reach=5), [], []
    for i, column in enumerate(obs.T):
        tame = (column >= low[i]) & (column <= high[i])
        if not tame.all():
            print(f"Clipped wild values of observation {i}, the first in row {tame.argmin()}")
        usual = column[tame].astype(float)
        mean.append(usual.mean() if args.normalize_obs else 0.0)
        std.append(usual.std() if args.normalize_obs and np.ptp(usual) else 1.0)
    return {"low": low.tolist(), "high": high.tolist(), "mean": mean, "std": std}


def standardise(obs: np.ndarray, scaling: dict) -> np.ndarray:
    """In float64, so that an offset costs no precision. A large array goes a block at a time."""
    if obs.ndim > 1 and len(obs) > 2**16:
        return np.concatenate([standardise(block, scaling) for block in np.array_split(obs, 16)])
    tame = np.clip(obs, scaling.get("low", -np.inf), scaling.get("high", np.inf), dtype=float)
    return ((tame - scaling["mean"]) / scaling["std"]).astype(np.float32)


def choose_spaces(columns: dict, env: Any, recorded: Spaces | None) -> Spaces:
    """The policy's: the env's, in a Minari dataset's order of keys; else the data's own."""
    obs, action = columns["observations"], columns["actions"]
    if env:
        spaces = Spaces.of(env.observation_space, env.action_space)
        sizes = obs.shape[1], action.shape[1]
        problem = f"(observations, actions) are {sizes} wide, the env's {spaces.sizes}"
        require(sizes == spaces.sizes, f"the dataset's {problem}: check --env-id and its version")
        return Spaces(recorded.fitted_to(env).observation, spaces.action) if recorded else spaces
    if recorded:
        return recorded
    low, high = fence(action, reach=100)
    wild = ((action < low) | (action > high)).any(axis=1)
    way_out = "mend it, or give an --env-id for the bounds"
    require(not wild.any(), f"actions has a wild value in row {wild.argmax()}: {way_out}")
    exact = np.promote_types(action.dtype, np.float32)
    bounds = gym.spaces.Box(action.min(axis=0), action.max(axis=0), dtype=exact.type)
    return Spaces(gym.spaces.Box(-np.inf, np.inf, obs.shape[1:]), bounds)


def action_scaling(bounds: gym.spaces.Box) -> dict[str, list[float]]:
    low, high = bounds.low.ravel().astype(float), bounds.high.ravel().astype(float)
    radius = np.where(high > low, (high - low) / 2, 1)
    return {"mean": ((low + high) / 2).tolist(), "std": radius.tolist()}


def unit_actions(action: np.ndarray, scaling: dict) -> np.ndarray:
    size = np.abs(unit := standardise(action, scaling))
    far = ((size > 5).mean(axis=0) > 0.1) | ((size > 1.01).mean(axis=0) > 0.95)
    require(not far.any(), f"action {far.argmax()} is far outside its bounds: check its units")
    if outside := np.count_nonzero(size > 1 + 1e-6):
        print(f"Clipped {outside} of {action.size} action values to the bounds")
    return unit.clip(-1, 1)


def read_flags(columns: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which rows (N,) are flagged as terminal, as timeouts and as broken off."""
    flags: dict = defaultdict(lambda: np.zeros(len(columns["actions"]), bool))
    flags |= {key: column[:, 0] != 0 for key, column in columns.items()}
    key = next((key for key in TERMINALS if key in columns), "terminals")
    timeout = np.any([flags[key] for key in TIMEOUTS], axis=0)
    return flags[key] & ~timeout if key == "dones" else flags[key], timeout, flags["broken_off"]


def find_jumps(columns: dict) -> np.ndarray:
    """Rows whose next observation is not the next row's, beyond rounding."""
    obs, jumps = columns["observations"], np.zeros(len(columns["actions"]), bool)
    if (after := columns.get("next_observations")) is not None:
        eps = max(np.finfo(x.dtype if x.dtype.kind == "f" else float).eps for x in (obs, after))
        for i, (low, high) in enumerate(fence(obs, reach=0).T):
            jumps[:-1] |= ~np.isclose(after[:-1, i], obs[1:, i], rtol=eps, atol=1e-5 * (high - low))
    return jumps


def find_ends(
    terminal: np.ndarray, timeout: np.ndarray, breaks: np.ndarray, limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's last row, and the rows from which no value bootstraps."""
    cut, unflagged = timeout | breaks, (breaks & ~timeout & ~terminal).sum()
    if unflagged > (timeout[:-1].sum() or len(cut) / 2):  # so many that they are part of the task
        cut = timeout
    elif unflagged:
        print(f"{unflagged} episodes end with no flag, where the log breaks")

    stays_up = terminal & np.append(terminal[1:], False) & ~cut
    falls, gaps = terminal & ~stays_up, np.diff(np.flatnonzero(cut[:-1]))
    last = cut | terminal
    if stays_up.any() and (cut[falls].all() or len(gaps) > 1 and not np.ptp(gaps)):
        last = cut.copy()  # the flag says "at the goal", and the episode goes on
    elif stays_up.sum() >= falls.sum() > 2:
        last = cut | falls
    if (terminal & ~last).any():
        print("The terminal flag stays up: it ends a bootstrap in each row, but not an episode")

    row = np.arange(len(last))
    age = row + 1 - np.maximum.accumulate(np.where(np.roll(last, 1), row, 0))
    at_limit = age % limit == 0 if limit else np.zeros_like(last)
    if not timeout[:-1].any() and (at_limit & ~last).any():
        print(f"No time limit is flagged, so episodes are cut at the env's: {limit} steps")
        last |= at_limit
    if at_limit.any() and (terminal & last & ~np.roll(stays_up, 1))[at_limit].all():
        print(f"Took {at_limit.sum()} terminal flags at step {limit} for the env's time limit")
        terminal = terminal & ~at_limit
    last[-1] = True
    return last, terminal


def as_it_began(args: Args, task: dict) -> tuple[Args, dict]:
    """A resumed run keeps its env and its scaling, however this release would choose them."""
    if not args.run_dir or not Checkpoints(args.run_dir).steps():
        return args, task
    saved, config = read_config(args.run_dir)
    if config.get("dataset") != task["dataset"]:
        return args, task  # and it will be refused
    nothing_new = env_kwargs(args).items() <= env_kwargs(saved).items()
    if nothing_new and args.env_id in (None, saved.env_id):
        args = dataclasses.replace(args, env_id=saved.env_id, env_kwargs=saved.env_kwargs)
    if "scaling" not in config:  # format 1 has it beside the policy
        policy = Checkpoints(str(args.run_dir)).policy()
        config["scaling"] = {name: policy[name].tolist() for name in ("mean", "std")}
        config["action_scaling"] = action_scaling(Spaces.from_task(config).action)
    return args, task | {name: config[name] for name in ("spaces", "scaling", "action_scaling")}


def load_dataset(args: Args, needs: list[str]) -> tuple[Args, Dataset]:
    """The arguments with the env filled in, and the data. `needs` names the columns used."""
    installed = (here := Path(__file__).parent).glob("onefile_rl/pendulum.npz")
    name = args.dataset or str(next(installed, here / "examples" / "pendulum.npz"))
    if not args.dataset:
        ways = "a Minari id such as mujoco/halfcheetah/medium-v0, or a file from `python "
        ways += f"sac_jax.py --env-id {args.env_id or 'Pendulum-v1'} --save-dataset data.npz`"
        bundled = args.env_id in (None, "Pendulum-v1") and Path(name).exists()
        require(bundled, f"--dataset is needed: {ways}")
        args = dataclasses.replace(args, env_id="Pendulum-v1")
    rewards = "rewards" in needs
    columns, about = read_columns(name, ["observations", "actions", *["rewards"] * rewards])
    keys = ["observations", "actions", "terminals", "timeouts", "episode_terminals", *needs]
    content = (np.float32(columns[key]) for key in keys if key in columns)
    args, task = as_it_began(args, {"dataset": fingerprint(content)})
    args, env = args if "spaces" in task else choose_env(args, about), None
    if args.env_id:
        (env := make_env(args, args.env_id)).close()
    else:
        require(not args.capture_video, "--capture-video needs an --env-id to evaluate on")
        print("There is no evaluation: give an --env-id that is installed to get one")
    if "spaces" not in task:
        spaces = choose_spaces(columns, env, about.get("spaces"))
        task |= spaces.task | {"scaling": choose_scaling(args, columns["observations"])}
        task["action_scaling"] = action_scaling(about.get("spaces", spaces).action)

    terminal, timeout, broken_off = read_flags(columns)
    limit = env.spec.max_episode_steps if env and env.spec and not about else None
    jumps, after = find_jumps(columns), columns.get("next_observations")
    last, terminated = find_ends(terminal, timeout, jumps | broken_off, limit)
    broken_off[-1] |= not (terminal[-1] or timeout[-1])
    at_timeouts = jumps[:-1][(last & ~terminated)[:-1]]
    if "next_observations" not in needs or at_timeouts.sum() < len(at_timeouts) / 2:
        after = None  # a logger that resets by itself wrote the next episode's start there
    task["ends"] = fingerprint([last, terminated, broken_off])
    task["minari"] = about and (about.get("eval_env_spec") or about.get("env_spec") or "{}")
    reference = [float(about[key]) for key in ("ref_min_score", "ref_max_score") if key in about]
    dataset = Dataset(
        obs=standardise(columns["observations"], task["scaling"]),
        action=unit_actions(columns["actions"], task["action_scaling"]),
        reward=columns["rewards"][:, 0].astype(float) if rewards else np.zeros(len(last)),
        next_obs=None if after is None else standardise(after, task["scaling"]),
        terminated=terminated,
        last=last,
        broken_off=broken_off,
        in_order=(jumps & ~last).mean() < 0.5,
        task=task | {"reference": reference},
    )
    score = f", mean return {dataset.reward.sum() / last.sum():.1f}" if rewards else ""
    print(f"{name}: {len(last)} steps in {last.sum()} episodes{score}")
    return args, dataset


def make_policy(args: Args, task: dict, spaces: Spaces, saved: Params) -> Callable:
    lists = task.get("scaling") or {key: saved[key] for key in ("mean", "std")}  # as in format 1
    scale = partial(standardise, scaling={key: np.array(x) for key, x in lists.items()})
    action = partial(deterministic_action, args, spaces.sizes[1], saved.get("actor", saved))
    return lambda obs: spaces.to_env(np.asarray(action(scale(flatten(spaces.observation, obs)))))


def load_policy(run_dir: str | Path, best: bool = False) -> Callable[[Any], np.ndarray]:
    """The newest or best policy: a raw observation in, its action in the env's units out."""
    args, config = read_config(run_dir)
    return make_policy(args, config, Spaces.from_task(config), Checkpoints(run_dir, best).policy())


@contextmanager
def open_env(args: Args, task: dict, film: bool = False) -> Iterator[tuple[Scored, Spaces]]:
    args = choose_env(args, {"env_spec": task.get("minari")})  # for --eval-only --env-id
    with make_env(args, str(args.env_id), film) as env:
        spaces = Spaces.from_task(task).fitted_to(env)
        if task.get("minari"):  # its bounds stand for the env's
            spaces.action = Spaces.of(env.observation_space, env.action_space).action
        yield env, spaces


@contextmanager
def open_evaluation(args: Args, task: dict) -> Iterator[Callable | None]:
    def scores(params: Params, episodes: dict) -> list[dict]:
        policy = make_policy(args, task, spaces, params)
        played = [play(env, policy, *episode) for episode in episodes.items()]
        for one in played if len(task["reference"]) == 2 else []:
            random, expert = task["reference"]
            one["normalized_score"] = 100 * (one["episodic_return"] - random) / (expert - random)
        return played

    if not args.env_id:
        require(not args.eval_only, "this run has no env of its own: give an --env-id")
        yield None
        return
    with open_env(args, task, film=args.capture_video) as (env, spaces):
        yield scores


def write_whole(path: Path, text: str) -> None:
    (draft := path.with_name(f".draft-{path.name}")).write_text(text, encoding="utf-8")
    draft.replace(path)


def read_config(run_dir: str | Path) -> tuple[Args, dict]:
    with refusing(f"{run_dir} is not a run folder of this script"):
        config = json.loads(Path(run_dir, "config.json").read_bytes())
        require(config["format_version"] <= FORMAT_VERSION, f"{run_dir} needs a newer script")
        flags: dict = {k: tuple(v) if isinstance(v, list) else v for k, v in config["args"].items()}
        ours = Path(run_dir, Path(__file__).name).exists()  # an edit may have removed a flag since
        return Args(**{k: v for k, v in flags.items() if hasattr(Args, k) or not ours}), config


class Folder:
    """A run's settings and results, locked until `stack` closes. A resume must fit them."""

    def __init__(self, args: Args, task: dict, stack: ExitStack) -> None:
        now = f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        name = f"{args.env_id or 'no-env'}__{args.exp_name}__{args.seed}__{now}"
        self.path = path = Path(args.run_dir or Path("runs", re.sub("[/:]", "-", name))).resolve()
        results = [*path.glob("result.json"), *path.glob("result_[0-9]*.json")]
        ours = [*results, *path.glob("config.json"), *path.glob("checkpoints/*")]
        ours += path.glob("best_policy/*")
        used = ours or (path / Path(__file__).name).exists()
        saved, self.old = read_config(path) if used else (args, {})
        self.lock = filelock.FileLock(path / ".lock", timeout=0)
        if used:  # a new folder is made later, so that bad input leaves none
            self.hold(stack)

        totals = flags_with("total")  # the length of each phase of training
        self.stops, old_stops = (
            [*accumulate(getattr(a, t) for t in totals)] for a in (args, saved)
        )
        self.total, self.old_total = self.stops[-1], old_stops[-1]
        result = "result.json" if self.total == self.old_total else f"result_{self.total}.json"
        self.result = next(path.glob(result), None)  # if this very command has finished
        self.finished_at = max((json.loads(r.read_bytes())["steps"] for r in results), default=0)
        self.reached = max([self.finished_at, *Checkpoints(path).steps()])
        fixed = any(getattr(args, name) for name in flags_with("fixes_total"))
        movable = not fixed and (self.result or self.total > min(self.old_total, self.reached))
        past = min(self.reached, self.total)  # these steps must stay in the phases that took them
        movable = movable and np.array_equal(*np.minimum([self.stops, old_stops], past)[:, :-1])
        free = flags_with("free") + (totals if movable else [])
        free += flags_with("later") if past <= self.stops[0] else []
        free += [] if saved.env_id else ["env_id", "env_kwargs"]  # it learned with no env so far
        changes = [
            f"{dashed(name)} was {getattr(saved, name)}, not {value}"
            for name, value in vars(args).items()
            if value != getattr(saved, name) and name not in free
        ] or [f"its {name} changed" for name, new in task.items() if self.old.get(name, new) != new]
        problem = f"cannot resume {path}: {'; '.join(changes)}. Use a new --run-dir"
        require(not changes or not self.reached, problem)  # with nothing to lose, it starts afresh
        run_id = self.old["id"] if self.reached else os.urandom(16).hex()
        self.config = {"format_version": FORMAT_VERSION, "args": vars(args), "id": run_id} | task

    def hold(self, stack: ExitStack) -> None:
        with refusing(f"--run-dir {self.path} is not writable"):
            self.path.mkdir(parents=True, exist_ok=True)
        with refusing(f"the folder is in use; if no run is alive, delete {self.lock.lock_file}"):
            stack.enter_context(self.lock)

    def begin(self, step: int) -> None:
        """Write config.json, and keep each earlier result and each text of the script that ran."""
        if (result := self.path / "result.json").exists():
            kept = result.replace(self.path / f"result_{self.old_total}.json")
            print(f"Extending a finished run to {self.total}; its checkpoints and {kept.name} stay")
        found = [p.metadata for p in importlib.metadata.distributions()]  # the imported one first
        self.config["device"] = jax.devices()[0].device_kind
        self.config["versions"] = {p["Name"]: p["Version"] for p in reversed(found)}
        self.config["resumes"] = [*self.old.get("resumes", []), step] if step else []
        write_whole(self.path / "config.json", json.dumps(self.config, indent=2))
        script, copy = Path(__file__).read_text("utf-8"), self.path / Path(__file__).name
        if step and copy.exists() and copy.read_text("utf-8") != script:
            copy = copy.with_stem(f"{copy.stem}_from_{step}")
            print(f"The script was edited since this run began; the new text is in {copy}")
        write_whole(copy, script)
        print(f"{'Resuming' if step else 'Training'} in {self.path}")


class Checkpoints:
    """checkpoints/{step}/ holds the training state, the policy alone, and the clock's progress.

    best_policy/{number}/ holds a policy, and as its progress the step and the scores that it had.
    """

    def __init__(self, run_dir: str | Path, best: bool = False) -> None:
        self.name = Path(run_dir, "best_policy" if best else "checkpoints")
        self.path = self.name.resolve()
        self.orbax = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        if re.search(r"[\[\\]", self.path.as_posix()):  # Orbax misreads these, so a link hides them
            self.scratch = TemporaryDirectory()
            Path(self.scratch.name, "run").symlink_to(self.path.parent)
            self.path = Path(self.scratch.name, "run", self.path.name)

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("*") if path.name.isdecimal())

    def newest(self, *choices: dict) -> tuple[int, Any]:
        """The newest that has one of these sets of items: it may be damaged, or be replaced."""
        tried: set[int] = set()
        while step := max(set(self.steps()) - tried, default=0):
            for items in [ocp.args.Composite(**choice) for choice in choices]:
                try:
                    return step, self.orbax.restore(self.path / str(step), items)
                except Exception as error:
                    cause = str(error)[:300]
            print(f"Checkpoint {step} cannot be read: {cause}")
            tried.add(step)
        raise BadInput(f"{self.name} has no checkpoint that can be read")

    def policy(self) -> Params:
        kept = self.path.exists() or self.name.name == "checkpoints"
        require(kept, f"{self.name.parent} has kept no best policy: use its newest")
        return jax.device_put(self.newest({"policy": ocp.args.PyTreeRestore()})[1].policy)

    def save(self, step: int, policy: Params, progress: dict, state: Any = ()) -> None:
        def in_chunks(x: Array) -> ocp.SaveArgs:  # faster than one, if they divide the rows
            return ocp.SaveArgs(chunk_byte_size=max(x.nbytes // math.gcd(200, *x.shape[:1]), 2**23))

        floats = (np.asarray(x) for x in jax.tree.leaves(state) if x.dtype == np.float32)
        require_finite({"the training state": [(x.min(), x.max()) for x in floats]})
        whole = state and {"state": ocp.args.StandardSave(state, jax.tree.map(in_chunks, state))}
        items = ocp.args.Composite(
            policy=ocp.args.StandardSave(jax.device_get(policy)),  # opens on any device
            progress=ocp.args.JsonSave(progress),
            **dict(whole),
        )
        self.orbax.save(self.path / str(step), items, force=True)  # over a damaged one, too

    def prune(self, keep: int, after: int = 0, until: float = math.inf) -> None:
        old = [self.path / str(step) for step in self.steps() if after < step <= until]
        for path in [*old[::-1][keep:], *self.path.glob("*-tmp*")]:  # and what a kill cut off
            shutil.rmtree(path)


class Best:
    """The policy with the highest success rate of any evaluation, and then the highest return."""

    def __init__(self, run_dir: Path, resumed: bool) -> None:
        self.saved = Checkpoints(run_dir, best=True)
        self.progress: dict[str, Any] = {"scores": []}
        self.saved.prune(keep=int(resumed))
        with suppress(BadInput):  # there is none yet
            self.progress = self.saved.newest({"progress": ocp.args.JsonRestore()})[1].progress

    def offer(self, step: int, policy: Params, means: dict[str, float]) -> None:
        scores = [means.get("success_rate", 0.0), means["episodic_return"]]
        if scores >= self.progress["scores"]:
            self.progress = {"step": step, "scores": scores}
            self.saved.save(max(self.saved.steps(), default=0) + 1, policy, self.progress)
            self.saved.prune(keep=1)


def mean_scores(episodes: list[dict]) -> dict[str, float]:
    """An episode without a success flag has failed, and one without an info key is left out."""
    means = {}
    for tag in {tag: None for episode in episodes for tag in episode}:
        values = np.array([episode.get(tag, 0) for episode in episodes], float)
        if tag.startswith("info/") and not (values := values[np.isfinite(values)]).size:
            warnings.warn(f"--log-info: the env's info had no number under {tag[5:]}", stacklevel=1)
        else:
            means[tag] = float(values.mean())
    return means


class Logs:
    """Scalars for TensorBoard and, with --track, for W&B, whose failures never stop a run."""

    def __init__(self, args: Args, folder: Folder, step: int, stack: ExitStack) -> None:
        self.wandb: Any = None
        if args.track:
            import wandb

            names: dict = {"id": folder.config["id"], "name": folder.path.name, "resume": "allow"}
            with refusing("--track needs `wandb login` or WANDB_MODE=offline"):
                self.wandb = wandb.init(args.wandb_entity, args.wandb_project_name, **names)
            self.wandb.config.update(vars(args), allow_val_change=True)
            self.wandb.define_metric("*", step_metric="global_step")
        # SummaryWriter's thread could lose events at a kill, or hang on a full disk.
        self.events = EventsWriter(str(folder.path / "events"), f".{time.time_ns()}")
        stack.push(self.close)
        first = step + 1 if step else 0  # START hides what was logged from here on
        self.write(first, session_log=SessionLog(status=SessionLog.START))
        rows = "".join(f"|{name}|`{value}`|\n" for name, value in vars(args).items())
        self.write(first, summary=summary.text("hyperparameters", "|flag|value|\n|-|-|\n" + rows))

    def write(self, step: int, **content: Any) -> None:
        self.events.write_event(Event(wall_time=time.time(), step=step, **content))

    def add(self, step: int, scalars: dict[str, Any]) -> None:
        require_finite(scalars)
        for tag, value in scalars.items():
            self.write(step, summary=summary.scalar(tag, float(value)))
        self.events.flush()
        with suppress(Exception):
            self.wandb and self.wandb.log(scalars | {"global_step": step})

    def close(self, kind: Any, error: Any, trace: Any) -> None:
        with suppress(Exception):  # a signal's SystemExit is no failure
            self.wandb and self.wandb.finish(exit_code=int(isinstance(error, Exception)))
        self.events.close()


class Clock:
    """The seconds of a run over all its resumes, and the rate of its steady training."""

    def __init__(self, saved: dict) -> None:
        self.totals, self.last = defaultdict(float, saved), time.perf_counter()

    def tick(self, timed_steps: int = 0) -> None:
        """Count the time since the last tick, as training's if it took `timed_steps`."""
        seconds, self.last = time.perf_counter() - self.last, time.perf_counter()
        self.seconds = self.totals["wall_seconds"] = self.totals["wall_seconds"] + seconds
        self.totals["timed_steps"] += timed_steps
        self.totals["timed_seconds"] += seconds if timed_steps else 0
        self.sps = self.totals["timed_steps"] / (self.totals["timed_seconds"] or math.inf)


class Progress:
    """A bar on a terminal. A log file gets a line a minute instead."""

    def __init__(self, step: int, total: int, stack: ExitStack) -> None:
        print("Compiling, which can take a minute")
        self.bar = stack.enter_context(tqdm(initial=step, total=total, disable=None))
        self.total, self.step, self.time = total, step, time.monotonic()

    def show(self, step: int) -> None:
        self.bar.update(step - self.bar.n)
        if self.bar.disable and (seconds := time.monotonic() - self.time) >= 60:
            rate, self.step, self.time = (step - self.step) / seconds, step, time.monotonic()
            left = tqdm.format_interval((self.total - step) / rate)
            print(f"step {step} of {self.total}: {rate:.1f} a second, {left} left")


class AlreadyFinished(Exception):
    """Leaves `train` quietly."""


class Run:
    """What `train` calls: `restore` once, and then `record` until it is `done`."""

    def __init__(self, args: Args, task: dict, stack: ExitStack) -> None:
        self.play = args.eval_episodes and stack.enter_context(open_evaluation(args, task))
        self.args, self.stack, self.folder = args, stack, Folder(args, task, stack)
        self.checkpoints = Checkpoints(self.folder.path)
        self.step = self.saved_step = self.signal = 0
        self.done = self.learning = self.saving = False
        self.sums: Metrics = {}  # since the last log
        self.episodes: list[dict] = []  # likewise

    def restore(self, init: Callable[[], Any], *later: Callable[[], Any]) -> Any:
        """The newest checkpoint's state, or else `init()`. Nothing changes unless that works.

        `later` gives the shape of the state in each later phase of training.
        """
        folder, stack, here = self.folder, self.stack, jax.device_put(0, jax.devices()[0]).sharding
        self.items = []
        for shapes in map(jax.eval_shape, (init, *later)):
            like = jax.tree.map(lambda x: x.update(sharding=here), shapes)
            self.items += [
                {"state": ocp.args.StandardRestore(like), "progress": ocp.args.JsonRestore()}
            ]
        if folder.result:
            raise AlreadyFinished(f"This run is already finished: see {folder.result}")
        require_memory(self.args, sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like)))
        folder.hold(stack)
        if folder.reached:
            step, saved = self.checkpoints.newest(*self.items)
        else:
            step, saved = 0, {"state": jax.jit(init, out_shardings=here)()}
        self.state, self.clock = saved["state"], Clock(saved.get("progress", {}))
        self.step, self.saved_step, self.done = step, step, step >= folder.total
        self.logs = Logs(self.args, folder, step, stack)
        folder.begin(step)
        self.best, self.progress = Best(folder.path, step > 0), Progress(step, folder.total, stack)
        for number in [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]:
            if (number.name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN):  # nohup
                stack.callback(signal.signal, number, signal.signal(number, self.hear))
        return self.state

    def record(self, steps: int, state: Any, sums: Metrics, ended: Any = None) -> None:
        """`ended` has an episode's scores at each step that ended one, and elsewhere length 0."""
        self.state, self.step, args = state, self.step + steps, self.args
        sums = jax.block_until_ready(sums)
        self.sums = add_up(self.sums, sums) if self.sums else sums
        self.clock.tick(steps if self.learning else 0)  # not the warm-up, nor what compiled
        self.learning = self.learning or float(sums["updates"]) > 0
        self.done = self.step >= self.folder.total
        self.progress.show(self.step)
        for i in np.flatnonzero(ended["episodic_length"] if ended else 0).tolist():
            scores = {tag: x.flat[i] for tag, x in ended.items() if not tag.startswith("_")}
            own = {f"charts/{t}": scores.pop(t) for t in ("episodic_return", "episodic_length")}
            self.logs.add(self.step - steps + i + 1, own)
            self.episodes.append(scores)

        phase_ends = self.step in self.folder.stops or self.done
        save_due = self.step % args.checkpoint_interval < steps or phase_ends or self.signal
        if save_due or self.step % args.log_interval < steps:
            totals = {tag: float(total) for tag, total in self.sums.items()}
            updates, charts = totals.pop("updates"), {"charts/seconds": self.clock.seconds}
            charts |= {"charts/SPS": self.clock.sps} if self.clock.sps else {}
            means = {tag: total / updates for tag, total in totals.items() if updates}
            means |= {
                t if "/" in t else f"charts/{t}": x for t, x in mean_scores(self.episodes).items()
            }
            self.logs.add(self.step, means | charts)
            self.sums, self.episodes = {}, []
        if save_due:
            self.save()
        if self.signal and not self.done:
            sys.exit(128 + self.signal)
        if (phase_ends or self.step % (args.eval_interval or math.inf) < steps) and not self.done:
            self.evaluate(videos=1)

    def can_save(self) -> bool:
        """False during a save, and while a jitted call has been given the state's memory."""
        return not self.saving and not any(x.is_deleted() for x in jax.tree.leaves(self.state))

    def hear(self, number: int, _: Any) -> None:
        """A signal is obeyed at the next `record`. A second one, at once: the env may hang."""
        again, self.signal = self.signal, self.signal or number
        if again and self.can_save():
            sys.exit(128 + self.signal)

    def save(self) -> None:
        if self.step > self.saved_step and self.can_save():
            require_finite(self.sums)
            self.saving = True
            self.checkpoints.save(self.step, self.state.policy, self.clock.totals, self.state)
            self.checkpoints.prune(self.args.keep_checkpoints, self.folder.finished_at, self.step)
            self.saved_step, self.saving = self.step, False
            self.clock.tick()

    def evaluate(self, videos: int) -> tuple[list[float], dict[str, float]]:
        if not self.play:
            return [], {}
        name, policy = self.folder.path / "videos" / f"step-{self.step}", self.state.policy
        returns, means = evaluate(self.args, self.play, policy, name, videos)
        self.logs.add(self.step, {f"eval/{tag}": mean for tag, mean in means.items()})
        self.best.offer(self.step, policy, means)
        self.clock.tick()
        return returns, means


@contextmanager
def open_run(args: Args, task: dict) -> Iterator[Run]:
    """Whatever ends the block, the newest good state is saved. A resume needs the same `task`."""
    with ExitStack() as stack:
        run = Run(args, task, stack)
        try:
            yield run
            returns, means = run.evaluate(videos=args.eval_episodes)
        except AlreadyFinished as notice:
            return print(notice)
        except BaseException as error:
            with suppress(FloatingPointError):
                run.save()
            if run.saved_step and not isinstance(error, BadInput):
                way_on = f"Resume by adding --run-dir {shlex.quote(str(run.folder.path))}"
                tqdm.write(f"Saved step {run.saved_step}. {way_on}", sys.stderr)
            if run.signal and not run.saving:  # it may have ended the env's own process too
                sys.exit(128 + run.signal)
            raise
        result = {"steps": run.step, "eval_returns": returns}
        result["eval_return_mean"] = means.get("episodic_return")
        result |= {"eval_success_rate": means["success_rate"]} if "success_rate" in means else {}
        result |= {"sps": run.clock.sps or None, "wall_seconds": run.clock.seconds}
        write_whole(run.folder.path / "result.json", json.dumps(result, indent=2))
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    print(f"The policy is in {run.checkpoints.name / str(run.step)}. To evaluate it:")
    print(" ", shlex.join([*program, "--eval-only", "--run-dir", str(run.folder.path)]))
    if (step := run.best.progress.get("step", run.step)) != run.step:
        print(f"With --best, that evaluates the policy of step {step}, which scored higher")


def steps_until_due(run: Run, most: int) -> int:
    """How far one call to the device may go. The first, which compiles, takes one step."""
    stops = run.args.log_interval, run.args.eval_interval, run.args.checkpoint_interval
    gaps = [stop - run.step % stop for stop in (*stops, most, *run.folder.stops) if stop]
    return min(gaps) if run.step else 1


class LiveEnv:
    """The env in the dataset's units. It resets in the step that ends an episode."""

    def __init__(self, args: Args, task: dict, run: Run) -> None:
        self.env, self.spaces = run.stack.enter_context(open_env(args, task))
        self.scaling, seed = task["scaling"], np.random.default_rng([args.seed, run.step])
        self.limits = self.scaling.get("low", -np.inf), self.scaling.get("high", np.inf)
        self.obs = self.observe(self.env.reset(seed=int(seed.integers(2**31)))[0])

    def observe(self, obs: Any) -> np.ndarray:
        require_finite({"an observation": (flat := flatten(self.spaces.observation, obs))})
        for i in np.flatnonzero(flat != flat.clip(*self.limits)):
            warnings.warn(
                f"observation {i} is far outside the dataset's, and is clipped", stacklevel=1
            )
        return standardise(flat, self.scaling)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, dict]:
        """The true next observation, the reward, terminated, and an ended episode's scores."""
        require_finite({"the policy's action": action})
        action = self.spaces.to_env(action).reshape(self.env.action_space.shape or ())
        obs, reward, terminated, truncated, _ = self.env.step(action)
        require_finite({"a reward": reward})
        next_obs, ended = self.observe(obs), self.env.scores() if terminated or truncated else {}
        self.obs = self.observe(self.env.reset()[0]) if ended else next_obs
        return next_obs, reward, terminated, {tag: np.array(x) for tag, x in ended.items()}


def evaluate(args: Args, play: Any, policy: Params, name: Path, videos: int) -> tuple[list, dict]:
    """The returns, and each score's mean. --capture-video films the first `videos` episodes."""
    files = {i: Path(f"{name}-episode-{i}.mp4") for i in range(videos) if args.capture_video}
    first = 1_000_000 * (args.seed if args.eval_seed is None else args.eval_seed)
    episodes = play(policy, {first + i: files.get(i) for i in range(args.eval_episodes)})
    returns, means = [episode["episodic_return"] for episode in episodes], mean_scores(episodes)
    line = f"return {np.mean(returns):.6g} ± {np.std(returns):.4g} over {len(returns)} episodes"
    line += "".join(f", {tag} {x:.4g}" for tag, x in means.items() if "episodic" not in tag)
    tqdm.write(f"{name.name.replace('-', ' ')}: {line}")
    return returns, means


def evaluate_saved(run_dir: str) -> None:
    """--eval-only, which reads the command line again with the run's flags as its defaults."""
    saved, config = read_config(run_dir)
    episodes = saved.eval_episodes or Args.eval_episodes
    args = parse(dataclasses.replace(saved, eval_episodes=episodes, capture_video=False))
    for name, value in vars(args).items():
        usable = re.search("eval|^(seed|env_.*|best|log_info|capture_video|run_dir)$", name)
        require(usable or value == getattr(saved, name), f"--eval-only cannot use {dashed(name)}")
    kwargs = (env_kwargs(saved) if args.env_id == saved.env_id else {}) | env_kwargs(args)
    check_flags(args := dataclasses.replace(args, env_kwargs=json.dumps(kwargs), track=False))
    require(args.eval_episodes, "--eval-only needs --eval-episodes above 0")
    with open_evaluation(args, config) as play:
        name = (
            f"{'best-' * args.best}seed-{args.seed if args.eval_seed is None else args.eval_seed}"
        )
        policy, path = Checkpoints(run_dir, args.best).policy(), Path(run_dir, "videos", name)
        print("returns:", evaluate(args, play, policy, path, args.eval_episodes)[0])


def parse(defaults: Args) -> Args:
    def whole(words: list[str]) -> int:  # 1e6 too
        return int(str(float(words[0])).removesuffix(".0"))

    spec = PrimitiveConstructorSpec(1, "INT", whole, lambda x: type(x) is int, lambda x: [str(x)])
    (registry := ConstructorRegistry()).primitive_rule(lambda it: spec if it.type is int else None)
    return tyro.cli(Args, default=defaults, registry=registry)


def main() -> None:
    args = parse(Args())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", ".*is out of date")  # published scores use the -v4 envs
    warnings.filterwarnings("ignore", "os.fork")  # starting ffmpeg is safe: it execs at once
    print(f"Device: {jax.devices()[0].device_kind}")
    try:
        if args.eval_only:
            require(args.run_dir, "--eval-only needs --run-dir")
            return evaluate_saved(str(args.run_dir))
        check_flags(args)
        train(args)
    except (BadInput, FloatingPointError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)


if __name__ == "__main__":
    main()
