"""Recurrent Soft Actor-Critic, for tasks in which one observation does not show the whole state.

    python sac_rnn_jax.py --env-id HalfCheetah-v4 --observe 0 1 2 3 4 5 6 7

SAC's losses (Haarnoja et al., arXiv 1812.05905) over windows of replayed steps, with a GRU in the
actor and another under the critics (Ni et al., arXiv 2110.05038), warmed by a burn-in (Kapturowski
et al., R2D2). Where it departs from them: the memory is not fed rewards, it starts a window empty,
and all gradients are taken before any step. A pure-JAX env runs inside the compiled loop.
"""

import dataclasses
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
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from flax import struct
from flax.training.train_state import TrainState
from jax import Array
from minari.serialization import deserialize_space, serialize_space
from psutil import virtual_memory
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from common.loop_envs import HostEnvs, JaxEnvs, Outcome
from common.pure_envs import Functional, Gymnax, PureEnv, find_gymnax


def flag(default: Any, **rules: Any) -> Any:
    """A field of Args with its rules: a range, and the other flags or the `extra` that it `needs`.

    A resume may change `free` flags, and the `total` unless one fixes it. A `size` costs memory.
    """
    return dataclasses.field(default=default, metadata=rules)


@dataclasses.dataclass(frozen=True)
class Args:
    """Train recurrent Soft Actor-Critic on an env with continuous actions."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = flag(1, at_least=0)
    """the seed of the networks, the sampling and the envs"""
    env_id: str = "common.memory_tasks:PendulumNoVelocity-v0"
    """a Gymnasium id or module:Name-v0; for gymnax's interface, gymnax:Name-v0 or module:Class"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gym.make, or of gymnax's parameters"""
    observe: tuple[int, ...] = flag((), at_least=0)
    """the entries of the flattened observation that the agent sees; none given is all"""
    total_timesteps: int = flag(50_000, above=0, total=True)
    """transitions to collect, over all envs, rounded up to whole steps of the vector env"""
    num_envs: int = flag(4, above=0, size=True)
    """envs stepped together"""

    buffer_size: int = flag(1_000_000, above=0, size=True)
    """observations in the replay buffer, over all envs"""
    batch_size: int = flag(8, above=0, size=True)
    """windows per update"""
    sequence_length: int = flag(32, above=0, size=True)
    """steps of a window that can give a loss"""
    burn_in: int = flag(8, at_least=0, size=True)
    """steps before those, which only warm the memory"""
    mask: bool = False
    """take a window's loss only from the episode that holds its first step after the burn-in"""
    learning_starts: int = flag(2_000, at_least=0)
    """steps of uniform actions before the first update"""
    gamma: float = flag(0.99, at_least=0, at_most=1)
    """the discount factor"""
    tau: float = flag(0.005, at_least=0, at_most=1)
    """how far the target critics move towards the critics"""
    target_network_frequency: int = flag(1, above=0)
    """updates between moves of the target critics"""
    policy_lr: float = flag(3e-4, above=0)
    """the actor's learning rate"""
    q_lr: float = flag(1e-3, above=0)
    """the critics' learning rate"""
    alpha_lr: float = flag(1e-3, above=0)
    """the temperature's learning rate"""
    max_grad_norm: float | None = flag(None, above=0)
    """clip the actor's and the critics' gradients to this norm"""
    autotune: bool = True
    """tune the temperature alpha towards the target entropy"""
    initial_alpha: float = flag(1.0, above=0, needs={"autotune": True})
    """where a tuned temperature starts"""
    target_entropy: float | None = flag(None, needs={"autotune": True})
    """the entropy to tune towards; None is minus the action size, times --target-entropy-scale"""
    target_entropy_scale: float = flag(1.0, needs={"autotune": True, "target_entropy": None})
    """scales the default target entropy"""
    alpha: float = flag(0.2, at_least=0, needs={"autotune": False})
    """the fixed temperature, with --no-autotune"""
    train_frequency: int = flag(1, above=0)
    """steps of the vector env in a rollout; updates follow each rollout"""
    gradient_steps: int | None = flag(None, above=0)
    """updates after a rollout; None is one per step of the vector env, however many envs"""
    memory_size: int = flag(64, above=0, size=True)
    """units of each GRU"""
    hidden_sizes: tuple[int, ...] = flag((128, 128), above=0, size=True)
    """the hidden layers after the GRU, of the actor and of each critic"""
    num_critics: int = flag(2, above=0, size=True)
    """critics in the ensemble; their minimum is the value"""
    layer_norm: bool = False
    """normalise the critics' hidden layers"""
    bfloat16: bool = False
    """multiply between hidden layers in bfloat16: faster on a CPU with avx512_bf16, else slower"""

    eval_env_id: str | None = flag(None, free=True)
    """the env to evaluate on; None is --env-id"""
    run_dir: str | None = flag(None, free=True)
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = flag(1_000, above=0, free=True)
    """steps between logged losses"""
    log_info: tuple[str, ...] = flag((), free=True)
    """keys of the env's info whose means to log"""
    eval_interval: int = flag(5_000, at_least=0, free=True)
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = flag(10, at_least=0, free=True)
    """episodes per evaluation; 0 turns evaluation off"""
    eval_seed: int | None = flag(None, at_least=0, free=True)
    """the seed of the evaluation's starting states; None is --seed"""
    num_eval_envs: int = flag(10, above=0, free=True)
    """episodes that a pure-JAX env evaluates side by side; other envs take them in turn"""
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
MAX_STEPS_PER_CALL = 64  # of the vector env, between returns to Python


class Step(struct.PyTreeNode):
    """An observation and how the agent came to it. A window of them has the axes (time, B)."""

    obs: Any  # (..., obs)
    prev_action: Any  # (..., actions), in [-1, 1]
    reward: Any  # (...), for prev_action
    terminated: Any  # (...), false at a time limit
    first: Any  # (...), the episode starts here: the three fields above are 0

    @classmethod
    def start(cls, obs: Any, action_size: int) -> Self:
        action, reward = jnp.zeros((len(obs), action_size)), jnp.zeros(len(obs))
        yes = jnp.ones(len(obs), bool)
        return cls(obs, action, reward, terminated=~yes, first=yes)

    def __getitem__(self, index: Any) -> Self:
        return jax.tree.map(lambda x: x[index], self)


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
    bfloat16: bool = False
    layer_norm: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer, size in enumerate(self.hidden_sizes):
            x = dense(size, self.bfloat16 and layer > 0)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
        return x


def split_gates(x: Array) -> list[Array]:
    """Three equal parts. The barrier is for speed: XLA's CPU code for the gates is then SIMD."""
    return jnp.split(jax.lax.optimization_barrier(x), 3, axis=-1)


def gru(recur: Callable, memory: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    """A step of the GRU (Cho et al., arXiv 1406.1078), which forgets at an episode's start."""
    x, first = inputs  # (B, 3 * units), already multiplied by the input's weights, and (B,)
    memory = jnp.where(first[:, None], 0, memory)
    x_reset, x_keep, x_new = split_gates(x)
    h_reset, h_keep, h_new = jnp.split(recur(memory), 3, axis=-1)
    reset, keep = nn.sigmoid(x_reset + h_reset), nn.sigmoid(x_keep + h_keep)
    memory = keep * memory + (1 - keep) * jnp.tanh(x_new + reset * h_new)
    return memory, memory


class History(nn.Module):
    """Sums up an episode so far: the GRU's memory, with the newest input beside it."""

    args: Args

    @nn.compact
    def __call__(self, steps: Step, memory: Array | None, burn_in: int) -> tuple[Array, Array]:
        """Features (time - burn_in, B, features), and the memory (B, units) after the last step."""
        units = self.args.memory_size
        seen = steps.obs[..., self.args.observe or slice(None)]
        x = jnp.concatenate([seen, steps.prev_action], axis=-1)
        encode = nn.Sequential([MLP((units,)), dense(3 * units, self.args.bfloat16)])
        weights = self.param("recurrent", nn.initializers.orthogonal(), (units, 3 * units))
        product = bfloat16_product if self.args.bfloat16 else jnp.matmul
        step = partial(gru, lambda memory: product(memory, weights))

        def remember(memory: Array, part: slice) -> tuple[Array, Array]:
            return jax.lax.scan(step, memory, (encode(x[part]), steps.first[part]))

        memory = jnp.zeros((x.shape[1], units)) if memory is None else memory
        memory = jax.lax.stop_gradient(remember(memory, slice(burn_in))[0])
        memory, memories = remember(memory, slice(burn_in, None))
        return jnp.concatenate([memories, x[burn_in:]], axis=-1), memory


def tanh_normal(mean: Array, std: Array | float) -> distrax.Transformed:
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""
    gaussian = distrax.Independent(distrax.Normal(mean, std), 1)
    return distrax.Transformed(gaussian, distrax.Block(distrax.Tanh(), 1))


class Actor(nn.Module):
    args: Args

    @nn.compact
    def __call__(
        self, steps: Step, memory: Array | None = None, burn_in: int = 0
    ) -> tuple[distrax.Transformed, Array]:
        features, memory = History(self.args)(steps, memory, burn_in)
        features = MLP(self.args.hidden_sizes, self.args.bfloat16)(features)
        mean, log_std = jnp.split(nn.Dense(2 * steps.prev_action.shape[-1])(features), 2, axis=-1)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) * (jnp.tanh(log_std) + 1) / 2
        return tanh_normal(mean, jnp.exp(log_std)), memory


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = MLP(self.args.hidden_sizes, self.args.bfloat16, self.args.layer_norm)(x)
        return nn.Dense(1)(features).squeeze(-1)


class Critics(nn.Module):
    """The critics share a memory of the actions that were taken. The one to value comes after."""

    args: Args

    def setup(self) -> None:
        self.history = History(self.args)
        ensemble = nn.vmap(Critic, variable_axes={"params": 0}, split_rngs={"params": True})
        self.heads = ensemble(self.args)

    def recall(self, window: Step) -> Array:  # (time - burn_in, B, features)
        return self.history(window, None, self.args.burn_in)[0]

    def __call__(self, features: Array, action: Array) -> Array:  # (critics, time, B)
        x = jnp.concatenate([features, action], axis=-1)
        # A copy of the input per critic spares XLA a transpose of each hidden layer.
        return self.heads(jnp.broadcast_to(x, (self.args.num_critics, *x.shape)))


class ReplayBuffer(struct.PyTreeNode):
    """A ring per env, on the device. An episode of n transitions fills n + 1 rows."""

    data: Step  # (capacity, envs, ...)
    count: Array  # (envs,), rows stored so far, overwritten ones too

    @classmethod
    def create(cls, capacity: int, like: Step) -> Self:
        data = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), like)
        return cls(data, count=jnp.zeros(len(like.first), int))

    def add(self, step: Step, where: Array | bool = True) -> Self:
        capacity, num_envs = self.data.first.shape
        row = jnp.where(where, self.count % capacity, capacity)  # past the end, a write is dropped
        at = row, jnp.arange(num_envs)
        data = jax.tree.map(lambda ring, x: ring.at[at].set(x, mode="drop"), self.data, step)
        return self.replace(data=data, count=self.count + where)

    def sample(self, key: Array, batch_size: int, burn_in: int, length: int) -> Step:
        """Windows (burn_in + length + 1, B). Any stored step can be the first after the burn-in."""
        capacity, num_envs = self.data.first.shape
        env_key, row_key = jax.random.split(key)
        env = jax.random.randint(env_key, (batch_size,), 0, num_envs)
        oldest, newest = (self.count[env] - capacity).clip(min=0), self.count[env] - 1
        start = jax.random.randint(row_key, (batch_size,), oldest, newest)
        rows = start + jnp.arange(-burn_in, length + 1)[:, None]
        window = self.data[rows.clip(oldest, newest) % capacity, env]
        # Rows past either end of the ring are padding, marked as starts: no memory, no loss.
        return window.replace(first=window.first | (rows <= oldest) | (rows > newest))


def loss_mask(first: Array, one_episode: bool) -> Array:
    """Which steps (T, B) give a loss, from `first` (T + 1, B): those that have a next step."""
    ends = first[1:]  # the row after it starts another episode
    return ends.cumsum(axis=0) == 0 if one_episode else ~ends


def masked_mean(x: Array, mask: Array) -> Array:  # (..., T, B), (T, B)
    return jnp.where(mask, x, 0).sum(axis=(-2, -1)) / mask.sum().clip(min=1)


def soft_td_target(
    reward: Array,  # (T, B)
    terminated: Array,  # (T, B), false at a time limit: the episode could have gone on
    next_q: Array,  # (critics, T, B)
    next_log_prob: Array,  # (T, B)
    alpha: Array | float,
    gamma: float,
) -> Array:
    """One-step soft Bellman target, pessimistic over the critics."""
    soft_value = next_q.min(axis=0) - alpha * next_log_prob
    return reward + gamma * jnp.where(terminated, 0.0, soft_value)


def critic_loss(q: Array, target: Array, mask: Array) -> tuple[Array, Metrics]:
    """The sum of the critics' mean squared Bellman errors, with q (critics, T, B)."""
    errors, values = masked_mean(jnp.square(q - target), mask), masked_mean(q, mask)
    metrics = {"losses/qf_loss": errors.mean()}
    for i in range(len(q)):
        metrics |= {f"losses/qf{i + 1}_loss": errors[i], f"losses/qf{i + 1}_values": values[i]}
    return errors.sum(), metrics


def actor_loss(q: Array, log_prob: Array, alpha: Array | float, mask: Array) -> Array:
    """Minus the soft value of the policy's own actions, with q (critics, T, B)."""
    return masked_mean(alpha * log_prob - q.min(axis=0), mask)


def alpha_loss(log_alpha: Array, entropy: Array, target_entropy: float) -> Array:
    """Raises alpha while the entropy is below its target, and lowers it while it is above."""
    return log_alpha * (entropy - target_entropy)


class Agent(struct.PyTreeNode):
    actor: TrainState
    critics: TrainState
    target_params: Params
    temperature: TrainState


def update(args: Args, agent: Agent, window: Step, key: Array) -> tuple[Agent, Metrics]:
    """One step each for the critics, the actor, the temperature and the targets."""
    pi, q, frozen = agent.actor.apply_fn, agent.critics.apply_fn, jax.lax.stop_gradient
    alpha = jnp.exp(agent.temperature.params["log_alpha"]) if args.autotune else args.alpha
    # Below, axis 0 has T + 1 steps: [:-1] is s and [1:] is s', so each memory runs only once.
    after = window[args.burn_in + 1 :]
    mask = loss_mask(window.first[args.burn_in :], args.mask)

    def objective(actor_params: Params, critic_params: Params) -> tuple[Array, tuple]:
        """Both losses. Through `frozen`, each reaches only its own network's parameters."""
        policy, _ = pi(actor_params, window, burn_in=args.burn_in)
        action, log_prob = policy.sample_and_log_prob(seed=key)
        target_features = q(agent.target_params, window, method="recall")
        next_q = q(agent.target_params, target_features[1:], action[1:])
        y = soft_td_target(after.reward, after.terminated, next_q, log_prob[1:], alpha, args.gamma)

        features = q(critic_params, window, method="recall")[:-1]
        taken_q = q(critic_params, features, after.prev_action)
        critic_term, metrics = critic_loss(taken_q, frozen(y), mask)

        policy_q = q(frozen(critic_params), frozen(features), action[:-1])
        actor_term = metrics["losses/actor_loss"] = actor_loss(policy_q, log_prob[:-1], alpha, mask)
        return critic_term + actor_term, (-masked_mean(log_prob[:-1], mask), metrics)

    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    (actor_grads, q_grads), (entropy, metrics) = gradient(agent.actor.params, agent.critics.params)
    actor = agent.actor.apply_gradients(grads=actor_grads)
    critics = agent.critics.apply_gradients(grads=q_grads)
    metrics |= {"losses/entropy": entropy, "losses/alpha": alpha}

    temperature = agent.temperature
    if args.autotune:
        goal = -args.target_entropy_scale * window.prev_action.shape[-1]
        goal = goal if args.target_entropy is None else args.target_entropy
        loss, slope = jax.value_and_grad(alpha_loss)(temperature.params["log_alpha"], entropy, goal)
        temperature = temperature.apply_gradients(grads={"log_alpha": slope})
        metrics["losses/alpha_loss"] = loss

    tau = jnp.where(critics.step % args.target_network_frequency == 0, args.tau, 0.0)
    target_params = optax.incremental_update(critics.params, agent.target_params, tau)
    metrics["charts/learning_rate"] = args.policy_lr
    return Agent(actor, critics, target_params, temperature), metrics


class State(struct.PyTreeNode):
    """All that a checkpoint holds."""

    agent: Agent
    buffer: ReplayBuffer
    learn_key: Array  # folded with the number of the update
    act_key: Array  # folded with the number of the step
    steps: Array  # of the vector env

    @property
    def policy(self) -> Params:
        """What `deterministic_action` needs, which is also saved alone."""
        return self.agent.actor.params


class Episodes(struct.PyTreeNode):
    """The episodes in progress, one per env. A resumed run starts fresh ones."""

    env_state: Any
    action: Array  # (envs, actions), to take next
    memory: Array  # (envs, units), the actor's


def init_state(args: Args, obs_size: int, action_size: int) -> State:
    def create(apply: Callable | None, params: Params, lr: float, clip: float | None) -> TrainState:
        limit = optax.clip_by_global_norm(clip) if clip else optax.identity()
        tx = optax.chain(limit, optax.adam(lr))
        return TrainState.create(apply_fn=apply, params=params, tx=tx)

    actor_key, critic_key, learn_key, act_key = jax.random.split(jax.random.key(args.seed), 4)
    like = Step.start(jnp.zeros((args.num_envs, obs_size)), action_size)
    actor, critics = Actor(args), Critics(args)
    actor_params = actor.init(actor_key, like[None])
    # `recall` would drop this single step as burn-in, so `history` is called directly.
    critic_params = critics.init(
        critic_key, method=lambda q: q(q.history(like[None], None, 0)[0], like.prev_action[None])
    )
    log_alpha = jnp.log(jnp.float32(args.initial_alpha))
    agent = Agent(
        actor=create(actor.apply, actor_params, args.policy_lr, args.max_grad_norm),
        critics=create(critics.apply, critic_params, args.q_lr, args.max_grad_norm),
        target_params=critic_params,
        temperature=create(None, {"log_alpha": log_alpha}, args.alpha_lr, None),
    )
    buffer = ReplayBuffer.create(args.buffer_size // args.num_envs, like)
    return State(agent, buffer, learn_key, act_key, steps=jnp.int32(0))


def store(state: State, action: Array, outcome: Outcome) -> tuple[State, Step]:
    """Add what each env showed, and any new episode's start. Returns the step to act on next."""
    no = jnp.zeros_like(outcome.done)
    arrival = Step(outcome.obs, action, outcome.reward, outcome.terminated, first=no)
    start = Step.start(outcome.acting_obs, action.shape[-1])  # where done, an env has been reset
    buffer = state.buffer.add(arrival).add(start, where=outcome.done)
    start_where_done = partial(jax.vmap(jnp.where), outcome.done)
    step = jax.tree.map(start_where_done, start, arrival)
    return state.replace(buffer=buffer, steps=state.steps + 1), step


def repeat(count: Array | int, step: Callable, carry: Any) -> tuple[Any, Metrics]:
    """`carry, metrics = step(carry)`, `count` times. It sums the metrics and counts "updates"."""

    def add_one(_: Array, totals: tuple) -> tuple:
        carry, metrics = step(totals[0])
        return carry, optax.tree.add(totals[1], {"updates": 1} | metrics)

    zeros = dict.fromkeys(["updates", *jax.eval_shape(step, carry)[1]], jnp.float32(0))
    return jax.lax.fori_loop(0, count, add_one, (carry, zeros))


def learn(args: Args, state: State) -> tuple[State, Metrics]:
    """Take the updates that are due, on fresh windows."""

    def sample_and_update(agent: Agent) -> tuple[Agent, Metrics]:
        batch_key, key = jax.random.split(jax.random.fold_in(state.learn_key, agent.actor.step))
        window = state.buffer.sample(batch_key, args.batch_size, args.burn_in, args.sequence_length)
        return update(args, agent, window, key)

    collected, rollout = state.steps * args.num_envs, (state.steps - 1) % args.train_frequency + 1
    rollout_ends = (rollout == args.train_frequency) | (collected >= args.total_timesteps)
    due = rollout_ends & (collected > args.learning_starts)
    agent, metrics = repeat(due * (args.gradient_steps or rollout), sample_and_update, state.agent)
    return state.replace(agent=agent), metrics


def act(args: Args, state: State, step: Step, memory: Array) -> tuple[Array, Array]:
    """An exploring action in [-1, 1] for each env, and the actor's new memory."""
    actor, key = state.agent.actor, jax.random.fold_in(state.act_key, state.steps)
    policy, memory = actor.apply_fn(actor.params, step[None], memory)
    action = policy.sample(seed=key)[0]
    warming_up = state.steps * args.num_envs < args.learning_starts
    return jnp.where(warming_up, jax.random.uniform(key, action.shape, minval=-1), action), memory


@partial(jax.jit, static_argnames="args")
def deterministic_action(args: Args, params: Params, obs: Array, carry: tuple) -> tuple:
    """What evaluation and `load_policy` do, in float32: actions (B, actions), the next carry."""
    memory, prev_action = carry
    step = Step(obs, prev_action, None, None, first=jnp.zeros(len(obs), bool))
    policy, memory = Actor(dataclasses.replace(args, bfloat16=False)).apply(
        params, step[None], memory
    )
    action = jnp.tanh(policy.distribution.mean()[0])
    return action, (memory, action)


def blank_carry(args: Args, count: int, action_size: int) -> tuple:
    """The carry at an episode's start."""
    return jnp.zeros((count, args.memory_size)), jnp.zeros((count, action_size))


@partial(jax.jit, static_argnames=("args", "action_size"))
def begin(
    args: Args, state: State, env_state: Any, obs: Array, action_size: int
) -> tuple[State, Episodes]:
    """Store each env's first observation. After a resume, that ends the stored episodes too."""
    step, memory = Step.start(obs, action_size), jnp.zeros((args.num_envs, args.memory_size))
    state = state.replace(buffer=state.buffer.add(step))
    return state, Episodes(env_state, *act(args, state, step, memory))


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def agent_step(
    args: Args, state: State, episodes: Episodes, outcome: Outcome
) -> tuple[State, Episodes, Metrics]:
    """All that happens between two steps of the envs."""
    state, step = store(state, episodes.action, outcome)
    state, metrics = learn(args, state)
    action, memory = act(args, state, step, episodes.memory)
    return state, episodes.replace(action=action, memory=memory), metrics


@partial(jax.jit, static_argnames=("args", "envs"), donate_argnames="state")
def act_and_learn(
    args: Args, envs: JaxEnvs, state: State, episodes: Episodes, count: int
) -> tuple[State, Episodes, Metrics, dict]:
    """`count` steps of pure-JAX envs with their updates, in one call to the device."""

    def step_once(carry: tuple) -> tuple[tuple, Metrics]:
        t, state, episodes, ended = carry
        env_state, outcome = envs.step(episodes.env_state, episodes.action)
        state, episodes, metrics = agent_step(args, state, episodes, outcome)
        ended = jax.tree.map(lambda log, row: log.at[t].set(row), ended, outcome.ended)
        return (t + 1, state, episodes.replace(env_state=env_state), ended), metrics

    ended = dict.fromkeys(episodes.env_state.scores, jnp.zeros((MAX_STEPS_PER_CALL, args.num_envs)))
    (_, state, episodes, ended), metrics = repeat(count, step_once, (0, state, episodes, ended))
    return state, episodes, metrics, ended


def train(args: Args) -> None:
    least = args.num_envs * (args.burn_in + args.sequence_length + 2)
    require(args.buffer_size >= least, f"--buffer-size must hold a window per env: {least} or more")
    if args.total_timesteps <= args.learning_starts:
        print("Nothing will be learned: --total-timesteps is within --learning-starts")
    with open_envs(args) as (envs, spaces), open_run(args, spaces.task) as run:
        obs_size, action_size = spaces.sizes
        require(max(args.observe, default=0) < obs_size, f"--observe takes 0 to {obs_size - 1}")
        state = run.restore(partial(init_state, args, obs_size, action_size))
        require_memory_for(learn, args, state)
        seeds = np.random.default_rng([args.seed, run.step]).integers(2**31, size=args.num_envs)
        state, episodes = begin(args, state, *envs.reset(seeds), action_size)
        while not run.done:
            if isinstance(envs, JaxEnvs):
                steps = steps_until_due(run, most=MAX_STEPS_PER_CALL * args.num_envs)
                count = math.ceil(steps / args.num_envs)
                state, episodes, metrics, ended = act_and_learn(args, envs, state, episodes, count)
            else:
                count, outcome = 1, envs.step(episodes.action)
                state, episodes, metrics = agent_step(args, state, episodes, outcome)
                ended = outcome.ended
            # This logs, saves and evaluates when they are due.
            run.record(count * args.num_envs, state, metrics, jax.device_get(ended))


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


def build_env(args: Args, stack: ExitStack, env_id: str, film: bool) -> tuple[Any, PureEnv | None]:
    """The env, and its pure functions if it is written in JAX."""
    with refusing(f"cannot build {env_id} with --env-kwargs {args.env_kwargs}"):
        gymnax = (found := find_gymnax(env_id)) and Gymnax(found, **env_kwargs(args))
    if gymnax:
        require(not film, f"cannot film {env_id}: drop --capture-video")
        return gymnax, gymnax
    env = stack.enter_context(make_env(args, env_id, film))
    return env, Functional(env) if Functional.fits(env.env) else None


@contextmanager
def open_envs(args: Args) -> Iterator[tuple[JaxEnvs | HostEnvs, Spaces]]:
    with ExitStack() as stack:
        env, pure = build_env(args, stack, args.env_id, film=False)
        spaces = Spaces.of(env.observation_space, env.action_space)
        if pure:
            yield JaxEnvs(pure, spaces.to_env, args.log_info), spaces
        else:
            require_memory(args, args.num_envs * 1e6)  # about what MuJoCo takes
            more = (make_env(args, args.env_id) for _ in range(args.num_envs - 1))
            envs = [env, *map(stack.enter_context, more)]
            yield HostEnvs(envs, spaces.to_env, require_finite), spaces


def make_policy(args: Args, spaces: Spaces, params: Params) -> Callable:
    decide = partial(deterministic_action, args, params)

    def policy(obs: Any, carry: Any = None) -> tuple[np.ndarray, Any]:
        carry = carry or blank_carry(args, 1, spaces.sizes[1])
        action, carry = decide(spaces.flatten(obs)[None], carry)
        return spaces.to_env(np.asarray(action)[0]), carry

    return policy


def load_policy(run_dir: str | Path, best: bool = False) -> Callable[..., tuple[np.ndarray, Any]]:
    """The newest or best policy: `action, carry = policy(obs, carry)`; None starts an episode."""
    args, config = read_config(run_dir)
    return make_policy(args, Spaces.from_task(config), Checkpoints(run_dir, best).policy())


@contextmanager
def open_evaluation(args: Args, task: dict) -> Iterator[Callable]:
    def play_alone(params: Params, seed: int, video: Path | None) -> dict:
        policy, carry = make_policy(args, spaces, params), None

        def remembering(obs: Any) -> np.ndarray:
            nonlocal carry
            action, carry = policy(obs, carry)
            return action

        return play(env, remembering, seed, video)

    def scores(params: Params, episodes: dict) -> list[dict]:
        alone = [(seed, video) for seed, video in episodes.items() if video or not envs]
        played = [play_alone(params, *episode) for episode in alone]
        while envs and (seeds := [*episodes][len(played) :][: args.num_eval_envs]):
            policy = jax.tree_util.Partial(decide, params)
            carry = blank_carry(args, len(seeds), spaces.sizes[1])
            played += envs.play(policy, carry, seeds, MAX_EVAL_STEPS)
        return played

    moved = args.env_id != task.get("args", vars(args))["env_id"]  # by --eval-only --env-id
    env_id = args.env_id if moved else args.eval_env_id or args.env_id
    with ExitStack() as stack:
        env, pure = build_env(args, stack, env_id, film=args.capture_video)
        spaces, decide = Spaces.from_task(task).fitted_to(env), partial(deterministic_action, args)
        envs = pure and JaxEnvs(pure, spaces.to_env, args.log_info)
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
