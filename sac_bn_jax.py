# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "distrax>=0.1.9", "filelock>=3.13", "flax>=0.12", "gymnasium[mujoco]>=1.4", "h5py>=3.11",
#   "jax>=0.10", "minari>=0.6", "numpy>=2", "optax>=0.2.9", "orbax-checkpoint>=0.12",
#   "psutil>=5.9", "tensorboardX>=2.6.4", "tqdm>=4.66", "tyro>=1.0",
# ]
# ///
"""Batch-normalised Soft Actor-Critic: the quickest way to a score with continuous actions.

    python sac_bn_jax.py --env-id Walker2d-v4

It adds to SAC (arXiv 1812.05905) batch-normalised critics from CrossQ (arXiv 1902.05605). As in XQC
and FlashSAC, they have unit-norm weights and learn from scaled rewards, and the actor is delayed.
Targets look n steps ahead, the networks are small, and evaluation uses an average of recent actors.
"""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import math
import multiprocessing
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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial
from itertools import accumulate
from operator import ge, gt, le
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import distrax
import filelock
import flax.linen as nn
import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from flax import struct
from flax.training.train_state import TrainState
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from jax import Array
from minari.serialization import deserialize_space, serialize_space
from psutil import virtual_memory
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec


def flag(default: Any, **rules: Any) -> Any:
    """A field of Args with its rules: a range, and the other flags or the `extra` that it `needs`.

    A resume may change `free` flags, and the `total` unless one fixes it. A `size` costs memory.
    """
    return dataclasses.field(default=default, metadata=rules)


@dataclasses.dataclass(frozen=True)
class Args:
    """Train batch-normalised Soft Actor-Critic on a Gymnasium env with continuous actions."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = flag(1, at_least=0)
    """the seed of the networks, the sampling and the envs"""
    env_id: str = "HalfCheetah-v4"
    """a Gymnasium id, or module:Name-v0 to import an env of your own"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gym.make"""
    total_timesteps: int = flag(1_000_000, above=0, total=True)
    """transitions to collect, over all envs, rounded up to whole steps of the vector env"""
    num_envs: int = flag(4, above=0, size=True)
    """envs stepped together"""
    async_envs: bool = flag(False, free=True)
    """step each env in a process of its own, which pays when a step takes over a millisecond"""

    buffer_size: int = flag(1_000_000, above=0, size=True)
    """transitions in the replay buffer"""
    batch_size: int = flag(128, above=0, size=True)
    """transitions per update"""
    learning_starts: int = flag(5_000, at_least=0)
    """steps of uniform actions before the first update"""
    updates_per_step: float = flag(1.0, above=0)
    """updates of the critics per transition collected"""
    policy_delay: int = flag(2, above=0, at_most=16)
    """updates of the critics for each of the actor and the temperature"""
    gamma: float = flag(0.99, at_least=0, at_most=1)
    """the discount factor"""
    n_step: int = flag(3, above=0, size=True)
    """rewards that a target adds up at first; this falls to 1 in equal stages"""
    tau: float = flag(0.01, at_least=0, at_most=1)
    """how far the target critics move towards the critics"""
    average_tau: float = flag(5e-4, above=0, at_most=1)
    """how far the policy that is evaluated and saved moves towards the actor; 1 is the actor"""
    learning_rate: float = flag(1e-3, above=0)
    """the first learning rate of the actor, the critics and the temperature"""
    final_learning_rate: float = flag(2e-4, above=0)
    """the learning rate from --decay-steps on"""
    decay_steps: int = flag(200_000, above=0)
    """steps over which the rate and n fall, whatever --total-timesteps is"""
    initial_alpha: float = flag(0.01, above=0)
    """where the temperature starts"""
    target_entropy: float = 0.0
    """the entropy to tune towards; lower explores less, which helps some envs and stalls others"""
    hidden_sizes: tuple[int, ...] = flag((128, 128), above=0, size=True)
    """the actor's hidden layers"""
    critic_hidden_sizes: tuple[int, ...] = flag((128, 128), above=0, size=True)
    """each critic's hidden layers"""
    bfloat16: bool = False
    """multiply between hidden layers in bfloat16: faster on a CPU with avx512_bf16, else slower"""

    save_dataset: str | None = flag(None, free=True)
    """when the run stops, write the buffer to this new .npz, .h5 or .hdf5 file, in D4RL's layout"""
    eval_env_id: str | None = flag(None, free=True)
    """the env to evaluate on; None is --env-id"""
    run_dir: str | None = flag(None, free=True)
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = flag(1_000, above=0, free=True)
    """steps between logged losses"""
    log_info: tuple[str, ...] = flag((), free=True)
    """keys of the env's info whose means to log"""
    eval_interval: int = flag(20_000, at_least=0, free=True)
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = flag(10, at_least=0, free=True)
    """episodes per evaluation; 0 turns evaluation off"""
    eval_seed: int | None = flag(None, at_least=0, free=True)
    """the seed of the evaluation's starting states; None is --seed"""
    checkpoint_interval: int = flag(50_000, above=0, free=True)
    """steps between checkpoints"""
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
LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0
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


def tanh_normal(mean: Array, std: Array | float) -> distrax.Transformed:
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""
    gaussian = distrax.Independent(distrax.Normal(mean, std), 1)
    return distrax.Transformed(gaussian, distrax.Block(distrax.Tanh(), 1))


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, x: Array) -> distrax.Transformed:
        for layer, size in enumerate(self.args.hidden_sizes):
            x = nn.relu(nn.LayerNorm()(dense(size, self.args.bfloat16 and layer > 0)(x)))
        mean, log_std = jnp.split(nn.Dense(2 * self.action_size)(x), 2, axis=-1)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) * (jnp.tanh(log_std) + 1) / 2
        return tanh_normal(mean, jnp.exp(log_std))


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, x: Array) -> Array:
        running = not self.is_mutable_collection("batch_stats")  # else the batch's own statistics
        for layer, size in enumerate(self.args.critic_hidden_sizes):
            x = dense(size, self.args.bfloat16 and layer > 0, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=running, momentum=0.99)(x))
        return nn.Dense(1, name="head")(x).squeeze(-1)


class Critics(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:  # (critics, B)
        axes: dict = {"params": 0, "batch_stats": 0}
        ensemble = nn.vmap(Critic, variable_axes=axes, split_rngs={"params": True})
        weight = math.sqrt(obs.shape[-1] / action.shape[-1])  # so that many inputs hide no action
        x = jnp.concatenate([obs, weight * action], axis=-1)
        # A copy of the input per critic spares XLA a transpose of each hidden layer.
        return ensemble(self.args)(jnp.broadcast_to(x, (NUM_CRITICS, *x.shape)))


def with_unit_norm(params: Params) -> Params:
    """Batch norm hides the scale of a unit's weights. If they grew, steps would turn them less."""

    def project(path: tuple, w: Array) -> Array:
        normalised = path[-1].key == "kernel" and path[-2].key != "head"
        return w / jnp.linalg.norm(w, axis=-2, keepdims=True) if normalised else w

    return jax.tree.map_with_path(project, params)


def add_to_moments(moments: dict, x: Array, count: Array) -> dict:
    """The "mean" and "var" of `count` batches, of which x (envs, ...) is the newest."""
    share, shift = 1 / count, x.mean(axis=0) - moments["mean"]
    var = (1 - share) * (moments["var"] + share * shift**2) + share * x.var(axis=0)
    return {"mean": moments["mean"] + share * shift, "var": var}


def standardise(moments: dict, obs: Array) -> Array:
    return ((obs - moments["mean"]) / (jnp.sqrt(moments["var"]) + 1e-8)).clip(-10, 10)


class Transition(struct.PyTreeNode):
    obs: Any  # (B, obs)
    action: Any  # (B, actions), in [-1, 1]
    reward: Any  # (B,)
    next_obs: Any  # (B, obs); at an episode's end, its true last observation
    terminated: Any  # (B,)
    truncated: Any  # (B,)


class Returns(struct.PyTreeNode):
    """Statistics of G ← γ G + r. Like a value, it runs on through a time limit."""

    current: Array  # (envs,)
    moments: dict
    largest: Array  # of |G|

    def add(self, step: Transition, gamma: float, count: Array) -> "Returns":
        g = gamma * self.current + step.reward
        moments, largest = add_to_moments(self.moments, g, count), abs(g).max(initial=self.largest)
        return Returns(jnp.where(step.terminated, 0.0, g), moments, largest)

    def scale(self) -> Array:
        """What rewards are divided by, so that values stay within about ±5 in any units."""
        return jnp.maximum(jnp.sqrt(self.moments["var"]), self.largest / 5) + 1e-8


class Batch(struct.PyTreeNode):
    """Up to n transitions in a row, seen as one."""

    obs: Array  # (B, obs)
    action: Array  # (B, actions)
    reward: Array  # (B,), the discounted sum
    next_obs: Array  # (B, obs), after the last of them
    discount: Array  # (B,), of next_obs's value: 0 after a true end, but not at a time limit


class ReplayBuffer(struct.PyTreeNode):
    """A ring of transitions on the device."""

    data: Transition  # (capacity, envs, ...)
    count: Array  # steps of the vector env stored so far, overwritten ones too

    @classmethod
    def create(cls, capacity: int, like: Transition) -> Self:
        data = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), like)
        return cls(data, count=jnp.int32(0))

    def add(self, transition: Transition) -> Self:
        row = self.count % len(self.data.reward)
        data = jax.tree.map(lambda ring, x: ring.at[row].set(x), self.data, transition)
        return self.replace(data=data, count=self.count + 1)

    def sample(self, key: Array, batch_size: int, n: Array, most: int, gamma: float) -> Batch:
        """Runs of n <= `most` transitions, cut short by an episode's end or by the newest row."""
        data, (capacity, num_envs) = self.data, self.data.reward.shape
        index = jax.random.randint(key, (batch_size,), 0, self.count.clip(max=capacity) * num_envs)
        first, env, ahead = index // num_envs, index % num_envs, jnp.arange(most)[:, None]
        rows = (first + ahead) % capacity  # (most, B)
        stops = data.terminated[rows, env] | data.truncated[rows, env]
        stops |= (rows == (self.count - 1) % capacity) | (ahead + 1 >= n)
        length = stops.argmax(axis=0) + 1
        last = (first + length - 1) % capacity
        return Batch(
            obs=data.obs[first, env],
            action=data.action[first, env],
            reward=jnp.sum(gamma**ahead * data.reward[rows, env], axis=0, where=ahead < length),
            next_obs=data.next_obs[last, env],
            discount=jnp.where(data.terminated[last, env], 0.0, gamma**length),
        )

    def end_episodes(self) -> Self:
        """Mark the newest transitions as cut short: what follows starts from a reset."""
        truncated = self.data.truncated.at[(self.count - 1) % len(self.data.reward)].set(True)
        return self.replace(data=self.data.replace(truncated=truncated))


def soft_td_target(batch: Batch, next_q: Array, next_log_prob: Array, alpha: Array) -> Array:
    """The n-step soft Bellman target (B,), pessimistic over next_q (critics, B)."""
    return batch.reward + batch.discount * (next_q.min(axis=0) - alpha * next_log_prob)


def critic_loss(q: Array, target: Array) -> tuple[Array, Metrics]:  # (critics, B), (B,)
    """The sum of the critics' mean squared Bellman errors."""
    errors = jnp.square(q - target).mean(axis=1)
    metrics = {"losses/qf_loss": errors.mean()}
    for i in range(len(q)):
        metrics |= {f"losses/qf{i + 1}_loss": errors[i], f"losses/qf{i + 1}_values": q[i].mean()}
    return errors.sum(), metrics


def actor_loss(q: Array, log_prob: Array, alpha: Array | float) -> Array:  # (critics, B), (B,)
    """Minus the soft value of the policy's own actions."""
    return (alpha * log_prob - q.min(axis=0)).mean()


def alpha_loss(log_alpha: Array, entropy: Array, target_entropy: float) -> Array:
    """Raises alpha while the entropy is below its target, and lowers it while it is above."""
    return log_alpha * (entropy - target_entropy)


class Agent(struct.PyTreeNode):
    actor: TrainState
    average: Params  # of the actor's recent weights, which is steadier than the newest
    critics: TrainState
    batch_stats: Params  # the critics' running statistics
    target_params: Params
    temperature: TrainState

    @property
    def alpha(self) -> Array:
        return jnp.exp(self.temperature.params["log_alpha"])


def descend(model: TrainState, objective: Callable) -> tuple[TrainState, Array, Any]:
    """One step on `loss, extra = objective(params)`, which moves no other model."""
    (loss, extra), grads = jax.value_and_grad(objective, has_aux=True)(model.params)
    return model.apply_gradients(grads=grads), loss, extra


def update_critics(args: Args, agent: Agent, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """One step each for the critics and their targets."""
    next_policy = agent.actor.apply_fn(agent.actor.params, batch.next_obs)
    next_action, next_log_prob = next_policy.sample_and_log_prob(seed=key)
    joint = jnp.vstack([batch.obs, batch.next_obs]), jnp.vstack([batch.action, next_action])

    def values(params: Params) -> tuple:
        """Q(s, a) and Q(s', a') from one batch, so that the same statistics normalise both."""
        q, stats = agent.critics.apply_fn(params | agent.batch_stats, *joint, mutable="batch_stats")
        return *jnp.split(q, 2, axis=1), stats

    _, next_q, _ = values(agent.target_params)
    y = soft_td_target(batch, next_q, next_log_prob, agent.alpha)

    def objective(params: Params) -> tuple[Array, tuple]:
        q, _, stats = values(params)
        loss, metrics = critic_loss(q, y)
        return loss, (stats, metrics)

    critics, _, (stats, metrics) = descend(agent.critics, objective)
    critics = critics.replace(params=with_unit_norm(critics.params))
    target_params = optax.incremental_update(critics.params, agent.target_params, args.tau)
    return agent.replace(critics=critics, batch_stats=stats, target_params=target_params), metrics


def update_actor(args: Args, agent: Agent, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """One step each for the actor and the temperature. The critics use their running statistics."""

    def objective(params: Params) -> tuple[Array, Array]:
        action, log_prob = agent.actor.apply_fn(params, batch.obs).sample_and_log_prob(seed=key)
        q = agent.critics.apply_fn(agent.critics.params | agent.batch_stats, batch.obs, action)
        return actor_loss(q, log_prob, agent.alpha), -log_prob.mean()

    actor, loss, entropy = descend(agent.actor, objective)
    metrics = {"losses/actor_loss": loss, "losses/entropy": entropy, "losses/alpha": agent.alpha}
    goal = args.target_entropy
    temperature, metrics["losses/alpha_loss"], _ = descend(
        agent.temperature, lambda params: (alpha_loss(params["log_alpha"], entropy, goal), None)
    )
    tau = jnp.maximum(args.average_tau, 10 / (10 + agent.actor.step))  # a short run must not lag
    average = optax.incremental_update(actor.params, agent.average, tau)
    return agent.replace(actor=actor, average=average, temperature=temperature), metrics


class State(struct.PyTreeNode):
    """All that a checkpoint holds."""

    agent: Agent
    buffer: ReplayBuffer
    obs_moments: dict
    returns: Returns
    learn_key: Array  # folded with the number of the update
    act_key: Array  # folded with the number of the step

    @property
    def policy(self) -> Params:
        """What `deterministic_action` needs, which is also saved alone."""
        return {**self.agent.average, "obs_moments": self.obs_moments}


def learning_rate(args: Args, delay: int) -> optax.Schedule:
    """The rate by the number of a model's own updates, each of which takes `delay` critics'."""
    updates = math.ceil(args.decay_steps * args.updates_per_step / delay)
    return optax.linear_schedule(args.learning_rate, args.final_learning_rate, updates)


def init_state(args: Args, obs_size: int, action_size: int) -> State:
    def create(apply: Callable | None, params: Params, delay: int) -> TrainState:
        tx = optax.adam(learning_rate(args, delay))
        return TrainState.create(apply_fn=apply, params=params, tx=tx)

    actor_key, critic_key, learn_key, act_key = jax.random.split(jax.random.key(args.seed), 4)
    obs, action = jnp.zeros((args.num_envs, obs_size)), jnp.zeros((args.num_envs, action_size))
    policy, ensemble = Actor(args, action_size), Critics(args)
    actor = create(policy.apply, policy.init(actor_key, obs), args.policy_delay)
    variables = ensemble.init(critic_key, obs, action)
    critics = create(ensemble.apply, with_unit_norm({"params": variables["params"]}), delay=1)
    batch_stats = {"batch_stats": variables["batch_stats"]}
    log_alpha = jnp.log(jnp.float32(args.initial_alpha))
    temperature = create(None, {"log_alpha": log_alpha}, args.policy_delay)
    agent = Agent(actor, actor.params, critics, batch_stats, critics.params, temperature)
    reward, flags = jnp.zeros(args.num_envs), jnp.zeros(args.num_envs, bool)
    like = Transition(obs, action, reward, obs, terminated=flags, truncated=flags)
    buffer = ReplayBuffer.create(math.ceil(args.buffer_size / args.num_envs), like)
    returns = Returns(reward, {"mean": reward[0], "var": reward[0]}, largest=reward[0])
    return State(agent, buffer, {"mean": obs[0], "var": obs[0] + 1}, returns, learn_key, act_key)


def store(args: Args, state: State, transition: Transition) -> tuple[State, Array]:
    """Add a step of the vector env to the buffer, and count the actor's updates that are due."""
    buffer = state.buffer.add(transition)
    obs_moments = add_to_moments(state.obs_moments, transition.obs, buffer.count)
    returns = state.returns.add(transition, args.gamma, buffer.count)
    steps = (buffer.count * args.num_envs - args.learning_starts).clip(min=0)
    due = jnp.int32(steps * args.updates_per_step / args.policy_delay) - state.agent.actor.step
    return state.replace(buffer=buffer, obs_moments=obs_moments, returns=returns), due


def draw(args: Args, state: State, key: Array) -> Batch:
    """A batch, in the units that the newest statistics give."""
    left = 1 - state.buffer.count * args.num_envs / args.decay_steps
    n = jnp.ceil(args.n_step * left).clip(min=1)
    batch = state.buffer.sample(key, args.batch_size, n, args.n_step, args.gamma)
    return batch.replace(
        obs=standardise(state.obs_moments, batch.obs),
        reward=batch.reward / state.returns.scale(),
        next_obs=standardise(state.obs_moments, batch.next_obs),
    )


def repeat(count: Array | int, step: Callable, carry: Any) -> tuple[Any, Metrics]:
    """`carry, metrics = step(carry)`, `count` times. It sums the metrics and counts "updates"."""

    def add_one(_: Array, totals: tuple) -> tuple:
        carry, metrics = step(totals[0])
        return carry, optax.tree.add(totals[1], {"updates": 1} | metrics)

    zeros = dict.fromkeys(["updates", *jax.eval_shape(step, carry)[1]], jnp.float32(0))
    return jax.lax.fori_loop(0, count, add_one, (carry, zeros))


def learn(args: Args, state: State, num_updates: Array) -> tuple[State, Metrics]:
    """Each update is --policy-delay steps for the critics, and then one for the actor."""

    def update(agent: Agent) -> tuple[Agent, Metrics]:
        for _ in range(args.policy_delay):
            key = jax.random.fold_in(state.learn_key, agent.critics.step)
            batch_key, critic_key, actor_key = jax.random.split(key, 3)
            batch = draw(args, state, batch_key)
            agent, critic_metrics = update_critics(args, agent, batch, critic_key)
        rate = learning_rate(args, args.policy_delay)(agent.actor.step)
        agent, metrics = update_actor(args, agent, batch, actor_key)
        return agent, metrics | critic_metrics | {"charts/learning_rate": rate}

    agent, metrics = repeat(num_updates, update, state.agent)
    return state.replace(agent=agent), metrics


@partial(jax.jit, static_argnames="args")
def act(args: Args, state: State, obs: Array) -> Array:
    """An exploring action in [-1, 1] for each env."""
    actor, step = state.agent.actor, state.buffer.count
    key = jax.random.fold_in(state.act_key, step)
    action = actor.apply_fn(actor.params, standardise(state.obs_moments, obs)).sample(seed=key)
    warming_up = step * args.num_envs < args.learning_starts
    return jnp.where(warming_up, jax.random.uniform(key, action.shape, minval=-1), action)


@partial(jax.jit, static_argnames=("args", "action_size"))
def deterministic_action(args: Args, action_size: int, params: Params, obs: Array) -> Array:
    """What evaluation and `load_policy` do, always in float32."""
    actor = Actor(dataclasses.replace(args, bfloat16=False), action_size)
    policy: Any = actor.apply(params, standardise(params["obs_moments"], obs))
    return jnp.tanh(policy.distribution.mean())


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def agent_step(
    args: Args, state: State, transition: Transition, obs: Array
) -> tuple[State, Metrics, Array]:
    """All that happens between two steps of the envs, in one call to the device."""
    state, num_updates = store(args, state, transition)
    state, metrics = learn(args, state, num_updates)
    return state, metrics, act(args, state, obs)


@contextmanager
def open_envs(args: Args) -> Iterator[tuple[Any, "Spaces"]]:
    """Envs with flat observations and actions in [-1, 1]. Each resets in the step that ends it."""
    require_memory(args, args.num_envs * (2e8 if args.async_envs else 1e6))  # with MuJoCo
    with ExitStack() as stack:
        if args.async_envs:  # JAX's threads would not survive a fork
            # By name, since a worker that was sent a copy of our classes could not send them back.
            makers = [lambda: importlib.import_module(__name__).UnitEnv(args)] * args.num_envs
            envs: Any = AsyncVectorEnv(makers, context="spawn", autoreset_mode="SameStep")
            stack.callback(stop_workers, envs)
        else:
            envs = SyncVectorEnv([lambda: UnitEnv(args)] * args.num_envs, autoreset_mode="SameStep")
            stack.callback(envs.close)
        yield envs, envs.get_attr("spaces")[0]


def true_next_obs(obs: np.ndarray, info: dict) -> np.ndarray:
    """An env that has just reset shows its new episode, and leaves the old one's end in `info`."""
    ends = info.get("final_obs", [None] * len(obs))
    return np.array([now if end is None else end for now, end in zip(obs, ends, strict=True)])


def train(args: Args) -> None:
    if args.total_timesteps <= args.learning_starts:
        print("Nothing will be learned: --total-timesteps is within --learning-starts")
    with open_envs(args) as (envs, spaces), open_run(args, spaces.task) as run, saving_dataset(run):
        state = run.restore(partial(init_state, args, *spaces.sizes))
        require_memory_for(learn, args, state, 1)
        state = state.replace(buffer=state.buffer.end_episodes())  # no simulator can be saved
        seeds = np.random.default_rng([args.seed, run.step]).integers(2**31, size=args.num_envs)
        obs, _ = envs.reset(seed=[*seeds.tolist()])
        action = act(args, state, obs)
        while not run.done:
            next_obs, reward, terminated, truncated, info = envs.step(np.asarray(action))
            last_obs = true_next_obs(next_obs, info)
            transition = Transition(obs, action, reward, last_obs, terminated, truncated)
            state, metrics, action = agent_step(args, state, transition, next_obs)
            run.record(args.num_envs, state, metrics, info.get("final_info"))  # logs and saves
            obs = next_obs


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


class UnitEnv(gym.Wrapper):
    """An env with flat float32 observations and actions in [-1, 1].

    Its `info` is empty until an episode ends, and then has the episode's scores.
    """

    def __init__(self, args: Args) -> None:
        if multiprocessing.parent_process():  # Ctrl-C reaches workers too; their parent ends them
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        super().__init__(env := make_env(args, args.env_id))
        self.spaces, self.scores = Spaces.of(env.observation_space, env.action_space), env.scores
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.spaces.sizes[:1])
        self.action_space = gym.spaces.Box(-1, 1, self.spaces.sizes[1:])

    def observe(self, obs: Any) -> np.ndarray:
        require_finite({"an observation": (flat := self.spaces.flatten(obs))})
        return flat

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self.observe(self.env.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict]:
        require_finite({"the policy's action": action})
        obs, reward, terminated, truncated, _ = self.env.step(self.spaces.to_env(action))
        require_finite({"a reward": reward})
        info = self.scores() if terminated or truncated else {}
        return self.observe(obs), reward, terminated, truncated, info


def stop_workers(envs: AsyncVectorEnv) -> None:
    with suppress(OSError, EOFError):  # a worker has died
        envs.close(timeout=1)  # for a step in progress
    for worker in envs.processes:
        worker.kill()


def make_policy(args: Args, spaces: Spaces, params: Params) -> Callable[[Any], np.ndarray]:
    action = partial(deterministic_action, args, spaces.sizes[1], params)
    return lambda obs: spaces.to_env(np.asarray(action(spaces.flatten(obs))))


@contextmanager
def open_evaluation(args: Args, task: dict) -> Iterator[Callable]:
    moved = args.env_id != task.get("args", vars(args))["env_id"]  # by --eval-only --env-id
    env_id = args.env_id if moved else args.eval_env_id or args.env_id
    with make_env(args, env_id, film=args.capture_video) as env:
        policy = partial(make_policy, args, Spaces.from_task(task).fitted_to(env))
        yield lambda params, episodes: [play(env, policy(params), *e) for e in episodes.items()]


def load_policy(run_dir: str | Path, best: bool = False) -> Callable[[Any], np.ndarray]:
    """The newest or best policy: a raw observation in, its action in the env's units out."""
    args, config = read_config(run_dir)
    return make_policy(args, Spaces.from_task(config), Checkpoints(run_dir, best).policy())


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


@contextmanager
def saving_dataset(run: Run) -> Iterator[None]:
    """Write --save-dataset from the newest checkpoint, whatever ends the run."""
    if not (name := run.args.save_dataset):
        yield
        return
    path, folder = Path(name), run.folder

    def receipt(file: Path) -> Path:  # it holds the step that the file was written at
        return folder.path / f".exported-{hashlib.sha256(file.read_bytes()).hexdigest()}"

    def written_at() -> int | None:
        ours = not path.exists() or path.is_file() and receipt(path).exists()
        require(ours, f"--save-dataset {path} exists and this run did not write it: name another")
        return int(receipt(path).read_text()) if path.exists() else None

    require(path.suffix in (".npz", ".h5", ".hdf5"), "--save-dataset must be .npz, .h5 or .hdf5")
    with refusing(f"--save-dataset cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=path.parent).cleanup()
    old = folder.finished_at and folder.old["format_version"] == 1  # which kept no receipts
    if old and folder.old["args"]["save_dataset"] == name and path.is_file():
        write_whole(receipt(path), str(folder.finished_at))
    is_final = written_at() == folder.finished_at
    try:
        yield
    finally:
        with suppress(FloatingPointError):
            run.save()
        if (folder.reached or run.saved_step) and (run.done or not is_final):
            step, saved = run.checkpoints.newest(*run.items)
            with TemporaryDirectory(dir=path.parent) as scratch:
                write_dataset(draft := Path(scratch, path.name), saved.state.buffer, folder.path)
                written_at()  # another program may have taken the name since
                write_whole(receipt(draft), str(step))
                draft.replace(path)


def write_dataset(path: Path, buffer: ReplayBuffer, run_dir: Path) -> None:
    """The buffer in D4RL's layout and the env's units: by env, then by time."""
    args, config = read_config(run_dir)
    count, capacity = int(buffer.count), len(buffer.data.reward)
    steps = np.arange(max(count - capacity, 0), count)
    data = jax.tree.map(
        lambda ring: np.concatenate(np.asarray(ring)[steps % capacity].swapaxes(0, 1)),
        buffer.end_episodes().data,
    )
    ends = (data.terminated | data.truncated).reshape(args.num_envs, -1)
    stops = np.isin((steps + 1) * args.num_envs, config.get("resumes", [])) | (steps == count - 1)
    overwritten = ends & (ends.cumsum(axis=1) == 1) & (count > capacity)  # its start is gone
    columns = {
        "observations": data.obs,
        "actions": Spaces.from_task(config).to_env(data.action).reshape(data.action.shape),
        "rewards": data.reward,
        "next_observations": data.next_obs,
        "terminals": data.terminated,
        "timeouts": data.truncated,
        "broken_off": np.tile(stops, args.num_envs) & ~data.terminated | overwritten.ravel(),
    }
    if path.suffix == ".npz":
        np.savez_compressed(path, **columns)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)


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
