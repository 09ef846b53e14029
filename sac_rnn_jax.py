"""Recurrent Soft Actor-Critic, for tasks in which one observation does not show the whole state.

    python sac_rnn_jax.py --env-id HalfCheetah-v4 --observe 0 1 2 3 4 5 6 7

SAC's losses (Haarnoja et al., arXiv 1812.05905) over windows of replayed steps, with a GRU in the
actor and another under the critics (Ni et al., arXiv 2110.05038), warmed by a burn-in (Kapturowski
et al., R2D2). Where it departs from them: the memory is not fed rewards, it starts a window empty,
and all gradients are taken before any step. Envs, buffer and updates run in one compiled loop.
"""

import dataclasses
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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import filelock
import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import psutil
import tyro
from flax import struct
from flax.training.train_state import TrainState
from jax import Array
from jax.scipy.stats import norm
from minari.serialization import deserialize_space, serialize_space
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from common.loop_envs import HostEnvs, JaxEnvs, Outcome
from common.pure_envs import Functional, Gymnax, PureEnv, find_gymnax


@dataclasses.dataclass(frozen=True)
class Args:
    """Train recurrent Soft Actor-Critic on an env with continuous actions."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """the seed of the networks, the sampling and the envs"""
    env_id: str = "common.memory_tasks:PendulumNoVelocity-v0"
    """a Gymnasium id or module:Name-v0; for gymnax's interface, gymnax:Name-v0 or module:Class"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gym.make, or of gymnax's parameters"""
    observe: tuple[int, ...] = ()
    """the entries of the flattened observation that the agent sees; none given is all"""
    total_timesteps: int = 50_000
    """transitions to collect, over all envs, rounded up to whole steps of the vector env"""
    num_envs: int = 4
    """envs stepped together"""

    buffer_size: int = 1_000_000
    """observations in the replay buffer, over all envs"""
    batch_size: int = 8
    """windows per update"""
    sequence_length: int = 32
    """steps of a window that can give a loss"""
    burn_in: int = 8
    """steps before those, which only warm the memory"""
    mask: bool = False
    """take a window's loss only from the episode that holds its first step after the burn-in"""
    learning_starts: int = 2_000
    """steps of uniform actions before the first update"""
    gamma: float = 0.99
    """the discount factor"""
    tau: float = 0.005
    """how far the target critics move towards the critics"""
    target_network_frequency: int = 1
    """updates between moves of the target critics"""
    policy_lr: float = 3e-4
    """the actor's learning rate"""
    q_lr: float = 1e-3
    """the critics' learning rate"""
    alpha_lr: float = 1e-3
    """the temperature's learning rate"""
    max_grad_norm: float | None = None
    """clip the actor's and the critics' gradients to this norm"""
    autotune: bool = True
    """tune the temperature alpha towards the target entropy"""
    initial_alpha: float = 1.0
    """where a tuned temperature starts"""
    target_entropy: float | None = None
    """the entropy to tune towards; None is minus the action size, times --target-entropy-scale"""
    target_entropy_scale: float = 1.0
    """scales the default target entropy"""
    alpha: float = 0.2
    """the fixed temperature, with --no-autotune"""
    train_frequency: int = 1
    """steps of the vector env in a rollout; updates follow each rollout"""
    gradient_steps: int | None = None
    """updates after a rollout; None is one per step of the vector env, however many envs"""
    memory_size: int = 64
    """units of each GRU"""
    hidden_sizes: tuple[int, ...] = (128, 128)
    """the hidden layers after the GRU, of the actor and of each critic"""
    num_critics: int = 2
    """critics in the ensemble; their minimum is the value"""
    layer_norm: bool = False
    """normalise the critics' hidden layers"""

    eval_env_id: str | None = None
    """the env to evaluate on; None is --env-id"""
    run_dir: str | None = None
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = 1_000
    """steps between logged losses"""
    eval_interval: int = 5_000
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 10
    """episodes per evaluation; 0 turns evaluation off"""
    num_eval_envs: int = 10
    """episodes that a pure-JAX env evaluates side by side; other envs take them in turn"""
    checkpoint_interval: int = 50_000
    """steps between checkpoints"""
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


class MLP(nn.Module):
    hidden_sizes: tuple[int, ...]
    layer_norm: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for size in self.hidden_sizes:
            x = nn.Dense(size)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
        return x


def gru(weights: Array, memory: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    """A step of the GRU (Cho et al., arXiv 1406.1078), which forgets at an episode's start."""
    drive, first = inputs  # (B, 3 * units), (B,)
    drive = jax.lax.optimization_barrier(drive)  # or XLA's CPU code for the gates is not SIMD
    memory = jnp.where(first[:, None], 0, memory)
    x_reset, x_keep, x_new = jnp.split(drive, 3, axis=-1)
    h_reset, h_keep, h_new = jnp.split(memory @ weights, 3, axis=-1)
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
        encode = nn.Sequential([MLP((units,)), nn.Dense(3 * units)])
        weights = self.param("recurrent", nn.initializers.orthogonal(), (units, 3 * units))

        def remember(memory: Array, part: slice) -> tuple[Array, Array]:
            return jax.lax.scan(partial(gru, weights), memory, (encode(x[part]), steps.first[part]))

        memory = jnp.zeros((x.shape[1], units)) if memory is None else memory
        memory = jax.lax.stop_gradient(remember(memory, slice(burn_in))[0])
        memory, memories = remember(memory, slice(burn_in, None))
        return jnp.concatenate([memories, x[burn_in:]], axis=-1), memory


class Policy(struct.PyTreeNode):
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""

    mean: Array  # (time, B, actions)
    std: Array  # (time, B, actions)

    def sample(self, noise: Array) -> tuple[Array, Array]:
        """Actions made from N(0, 1) noise, so that gradients reach the actor, and their log π."""
        u = self.mean + self.std * noise
        log_slope = 2 * (math.log(2) - u - nn.softplus(-2 * u))  # log tanh'(u), finite for any u
        return jnp.tanh(u), (norm.logpdf(noise) - jnp.log(self.std) - log_slope).sum(axis=-1)


class Actor(nn.Module):
    args: Args

    @nn.compact
    def __call__(
        self, steps: Step, memory: Array | None = None, burn_in: int = 0
    ) -> tuple[Policy, Array]:
        features, memory = History(self.args)(steps, memory, burn_in)
        head = nn.Dense(2 * steps.prev_action.shape[-1])
        mean, log_std = jnp.split(head(MLP(self.args.hidden_sizes)(features)), 2, axis=-1)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) * (jnp.tanh(log_std) + 1) / 2
        return Policy(mean, jnp.exp(log_std)), memory


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(1)(MLP(self.args.hidden_sizes, self.args.layer_norm)(x)).squeeze(-1)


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
    ends = first[1:]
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


def actor_loss(
    q: Array, log_prob: Array, alpha: Array | float, mask: Array
) -> tuple[Array, Metrics]:
    """Minus the soft value of the policy's own actions, with q (critics, T, B)."""
    loss = masked_mean(alpha * log_prob - q.min(axis=0), mask)
    entropy = -masked_mean(log_prob, mask)  # it tunes alpha
    return loss, {"losses/actor_loss": loss, "losses/entropy": entropy}


def alpha_loss(log_alpha: Array, entropy: Array, target_entropy: float) -> tuple[Array, Metrics]:
    """Raises alpha while the entropy is below its target, and lowers it while it is above."""
    loss = log_alpha * (entropy - target_entropy)
    return loss, {"losses/alpha_loss": loss}


class Agent(struct.PyTreeNode):
    actor: TrainState
    critics: TrainState
    target_params: Params
    temperature: TrainState


def descend(model: TrainState, loss: Callable) -> tuple[TrainState, Metrics]:
    """One optimizer step on `loss(params)`, which moves no other model."""
    grads, metrics = jax.grad(loss, has_aux=True)(model.params)
    return model.apply_gradients(grads=grads), metrics


def update(args: Args, agent: Agent, window: Step, noise: Array) -> tuple[Agent, Metrics]:
    """One step each for the critics, the actor, the temperature and the targets."""
    pi, q, frozen = agent.actor.apply_fn, agent.critics.apply_fn, jax.lax.stop_gradient
    alpha = jnp.exp(agent.temperature.params["log_alpha"]) if args.autotune else args.alpha
    # Below, axis 0 has T + 1 steps: [:-1] is s and [1:] is s', so each memory runs only once.
    after = window[args.burn_in + 1 :]
    mask = loss_mask(window.first[args.burn_in :], args.mask)

    def objective(actor_params: Params, critic_params: Params) -> tuple[Array, Metrics]:
        """Both losses. Through `frozen`, each reaches only its own network's parameters."""
        action, log_prob = pi(actor_params, window, burn_in=args.burn_in)[0].sample(noise)
        target_features = q(agent.target_params, window, method="recall")
        next_q = q(agent.target_params, target_features[1:], action[1:])
        y = soft_td_target(after.reward, after.terminated, next_q, log_prob[1:], alpha, args.gamma)

        features = q(critic_params, window, method="recall")[:-1]
        taken_q = q(critic_params, features, after.prev_action)
        critic_term, critic_metrics = critic_loss(taken_q, frozen(y), mask)

        policy_q = q(frozen(critic_params), frozen(features), action[:-1])
        actor_term, actor_metrics = actor_loss(policy_q, log_prob[:-1], alpha, mask)
        return critic_term + actor_term, critic_metrics | actor_metrics

    gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
    (actor_grads, critic_grads), metrics = gradient(agent.actor.params, agent.critics.params)
    actor = agent.actor.apply_gradients(grads=actor_grads)
    critics = agent.critics.apply_gradients(grads=critic_grads)
    metrics |= {"losses/alpha": jnp.asarray(alpha)}

    temperature = agent.temperature
    if args.autotune:
        entropy = metrics["losses/entropy"]
        goal = -args.target_entropy_scale * noise.shape[-1]
        goal = goal if args.target_entropy is None else args.target_entropy
        temperature, alpha_metrics = descend(
            temperature, lambda params: alpha_loss(params["log_alpha"], entropy, goal)
        )
        metrics |= alpha_metrics

    tau = jnp.where(critics.step % args.target_network_frequency == 0, args.tau, 0.0)
    target_params = optax.incremental_update(critics.params, agent.target_params, tau)
    return Agent(actor, critics, target_params, temperature), metrics


class State(struct.PyTreeNode):
    """All that a checkpoint holds."""

    agent: Agent
    buffer: ReplayBuffer
    learn_key: Array  # folded with the number of the update
    act_key: Array  # folded with the number of the step
    steps: Array  # of the vector env


class Episodes(struct.PyTreeNode):
    """The episodes in progress, one per env. A resumed run starts fresh ones."""

    env_state: Any
    step: Step  # (envs, ...), to act on next
    memory: Array  # (envs, units), the actor's, before that step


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


@partial(jax.jit, donate_argnames="state", static_argnames=("args", "action_size"))
def begin(
    args: Args, state: State, env_state: Any, obs: Array, action_size: int
) -> tuple[State, Episodes]:
    """Store each env's first observation, which also closes whatever the buffer held before."""
    step, memory = Step.start(obs, action_size), jnp.zeros((args.num_envs, args.memory_size))
    return state.replace(buffer=state.buffer.add(step)), Episodes(env_state, step, memory)


def store(state: State, action: Array, outcome: Outcome) -> tuple[State, Step]:
    """Add what each env showed, and any new episode's start. Returns the step to act on next."""
    no = jnp.zeros_like(outcome.done)
    arrival = Step(outcome.obs, action, outcome.reward, outcome.terminated, first=no)
    start = Step.start(outcome.acting_obs, action.shape[-1])
    buffer = state.buffer.add(arrival).add(start, where=outcome.done)
    step = jax.tree.map(partial(jax.vmap(jnp.where), outcome.done), start, arrival)  # env by env
    return state.replace(buffer=buffer, steps=state.steps + 1), step


def draw(args: Args, state: State, update_number: Array | int) -> tuple[Step, Array]:
    """A batch of windows, and the noise (T + 1, B, actions) of an action at each of their steps."""
    batch_key, noise_key = jax.random.split(jax.random.fold_in(state.learn_key, update_number))
    window = state.buffer.sample(batch_key, args.batch_size, args.burn_in, args.sequence_length)
    like = window.prev_action[args.burn_in :]
    noise = jax.random.normal(noise_key, (like.size,))
    # Drawn flat and fenced off, the noise is computed once, in SIMD, not again at each use.
    window, noise = jax.lax.optimization_barrier((window, noise))
    return window, noise.reshape(like.shape)


def learn(args: Args, state: State, sums: Metrics) -> tuple[State, Metrics]:
    """Take the updates that are due, on fresh batches, adding up their metrics."""

    def sample_and_update(_: Array, carry: tuple[Agent, Metrics]) -> tuple[Agent, Metrics]:
        agent, sums = carry
        agent, metrics = update(args, agent, *draw(args, state, agent.actor.step))
        return agent, jax.tree.map(jnp.add, sums, metrics | {"updates": 1})

    learning = state.steps * args.num_envs > args.learning_starts
    rollout_ends = state.steps % args.train_frequency == 0
    num_updates = jnp.where(learning & rollout_ends, args.gradient_steps or args.train_frequency, 0)
    agent, sums = jax.lax.fori_loop(0, num_updates, sample_and_update, (state.agent, sums))
    return state.replace(agent=agent), sums


def act(args: Args, state: State, episodes: Episodes) -> tuple[Array, Array]:
    """An exploring action in [-1, 1] for each env, and the actor's new memory."""
    actor, key = state.agent.actor, jax.random.fold_in(state.act_key, state.steps)
    policy, memory = actor.apply_fn(actor.params, episodes.step[None], episodes.memory)
    action = policy.sample(jax.random.normal(key, policy.mean.shape))[0][0]
    warming_up = state.steps * args.num_envs < args.learning_starts
    return jnp.where(warming_up, jax.random.uniform(key, action.shape, minval=-1), action), memory


@partial(jax.jit, static_argnames=("args", "envs"), donate_argnames="state")
def act_and_learn(
    args: Args,
    envs: JaxEnvs | HostEnvs,
    state: State,
    episodes: Episodes,
    sums: Metrics,
    count: int,
) -> tuple[State, Episodes, Metrics, Outcome]:
    """`count` steps of the vector env with their updates, in one call to the device."""

    def step_once(t: Array, carry: tuple) -> tuple:
        state, episodes, sums, outcomes = carry
        action, memory = act(args, state, episodes)
        env_state, outcome = envs.step(episodes.env_state, action)
        state, step = store(state, action, outcome)
        state, sums = learn(args, state, sums)
        outcomes = jax.tree.map(lambda log, x: log.at[t].set(x), outcomes, outcome)
        return state, Episodes(env_state, step, memory), sums, outcomes

    _, like = jax.eval_shape(envs.step, episodes.env_state, episodes.step.prev_action)
    outcomes = jax.tree.map(lambda x: jnp.zeros((MAX_STEPS_PER_CALL, *x.shape), x.dtype), like)
    return jax.lax.fori_loop(0, count, step_once, (state, episodes, sums, outcomes))


def train(args: Args) -> None:
    check_args(args)
    with ExitStack() as stack:
        envs, spaces = open_envs(args, stack)
        evaluate = open_evaluation(args, stack, args.eval_env_id or args.env_id, spaces)
        init = partial(init_state, args, *spaces.sizes)
        check_memory(jax.eval_shape(init), "lower --buffer-size")
        run = Run(args, stack, "total_timesteps", facts={"spaces": spaces.to_json()})
        state = run.restore(init)

        seeds = np.random.default_rng([args.seed, run.step]).integers(2**31, size=args.num_envs)
        state, episodes = begin(args, state, *envs.reset(seeds), spaces.sizes[1])
        sums = zeros = zero_sums(lambda s: update(args, s.agent, *draw(args, s, 0)), state)
        returns = Returns(run)

        while run.step < args.total_timesteps:
            count = steps_until_due(args, run)
            state, episodes, sums, outcomes = act_and_learn(
                args, envs, state, episodes, sums, count
            )
            returns.add(outcomes, count)
            run.advance(count * args.num_envs, timed=run.step >= args.learning_starts)

            if run.log_due:
                run.log_progress(means(sums) | {"charts/learning_rate": args.policy_lr})
                sums = zeros
            if run.eval_due:
                run.log_evaluation(evaluate(state.agent.actor.params, run.films()))
            if run.save_due:
                run.save(state, policy=state.agent.actor.params)
        run.finish()


# ==================================================================================================
# The algorithm ends here. Below is plumbing: envs, evaluation, the run's folder, the command line.
# ==================================================================================================

FORMAT_VERSION = 1
# These may change on resume.
FREE_FLAGS = """run_dir log_interval checkpoint_interval keep_checkpoints eval_interval
    eval_episodes capture_video track wandb_project_name wandb_entity eval_env_id num_eval_envs"""
MAX_EVAL_STEPS = 10_000  # for an env with no time limit of its own
NO_TIME_LIMIT = f"The env has no time limit: evaluation stopped after {MAX_EVAL_STEPS} steps"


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
    positive = """total_timesteps num_envs buffer_size batch_size sequence_length policy_lr q_lr
        alpha_lr target_network_frequency max_grad_norm initial_alpha train_frequency
        gradient_steps memory_size hidden_sizes num_critics"""
    require_range(args, positive, "above 0", lambda x: x > 0)
    require_range(args, "observe burn_in learning_starts alpha", "0 or more", lambda x: x >= 0)
    require_range(args, "gamma tau", "from 0 to 1", lambda x: 0 <= x <= 1)
    require_range(args, "target_entropy target_entropy_scale", "a number", math.isfinite)
    least = args.num_envs * (args.burn_in + args.sequence_length + 2)
    require(
        args.buffer_size >= least, f"--buffer-size must hold a window per env: at least {least}"
    )
    tuning = "initial_alpha target_entropy target_entropy_scale"
    require_default(args, tuning, args.autotune, "--autotune")
    default_goal = args.target_entropy is None
    require_default(args, "target_entropy_scale", default_goal, "no --target-entropy")
    require_default(args, "alpha", not args.autotune, "--no-autotune")
    if args.total_timesteps <= args.learning_starts:
        print("Nothing will be learned: --total-timesteps is within --learning-starts")


def check_memory(state: Any, way_out: str) -> None:
    needed = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    memory = jax.devices()[0].memory_stats() or {"bytes_limit": psutil.virtual_memory().total}
    sizes = f"{needed / 1e9:.1f} GB of memory and there are {memory['bytes_limit'] / 1e9:.1f}"
    require(needed < memory["bytes_limit"], f"training needs {sizes}: {way_out}")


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


def open_env(
    args: Args, stack: ExitStack, env_id: str, film: bool = False
) -> tuple[Any, PureEnv | None]:
    """The env, and its pure functions if it is written in JAX."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for module:Class
    kwargs = parse_env_kwargs(args)
    try:
        found = find_gymnax(env_id)
        gymnax = found and Gymnax(found, **kwargs)
    except Exception as error:
        raise BadInput(
            f"check --env-id {env_id}, --env-kwargs {args.env_kwargs}: {error}"
        ) from error
    if gymnax:
        require(not film, f"cannot film {env_id}: drop --capture-video")
        return gymnax, gymnax
    env = stack.enter_context(make_env(args, env_id, film))
    return env, Functional(env) if Functional.fits(env) else None


def open_envs(args: Args, stack: ExitStack) -> tuple[JaxEnvs | HostEnvs, Spaces]:
    env, pure = open_env(args, stack, args.env_id)
    spaces = Spaces.of(env.observation_space, env.action_space)
    last = spaces.sizes[0] - 1
    require(max(args.observe, default=0) <= last, f"--observe takes entries from 0 to {last}")
    if pure:
        return JaxEnvs(pure, spaces.to_env), spaces
    others = [stack.enter_context(make_env(args, args.env_id)) for _ in range(args.num_envs - 1)]
    return HostEnvs([env, *others], spaces.to_env), spaces


def steps_until_due(args: Args, run: "Run") -> int:
    """Steps of the vector env until the host has work: at most a second's, to hear a signal."""
    intervals = args.log_interval, args.eval_interval, args.checkpoint_interval
    gaps = [interval - run.step % interval for interval in intervals if interval]
    gaps += [end - run.step for end in (args.learning_starts, run.total) if end > run.step]
    gaps += [run.sps or 8 * args.num_envs]
    return min(math.ceil(min(gaps) / args.num_envs), MAX_STEPS_PER_CALL)


class Returns:
    """Adds up the rewards of the training episodes, and logs each episode that ends."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.total, self.length = np.zeros((2, run.args.num_envs))

    def add(self, outcomes: Outcome, count: int) -> None:
        seen = jax.device_get(outcomes)
        require_finite({"a reward": seen.reward, "an observation": (seen.obs, seen.acting_obs)})
        for t, done in enumerate(seen.done[:count]):
            self.total, self.length = self.total + seen.reward[t], self.length + 1
            for i in np.flatnonzero(done).tolist():
                step = self.run.step + t * len(done) + i + 1
                self.run.log_episode(step, self.total[i], int(self.length[i]))
            self.total[done] = self.length[done] = 0


@partial(jax.jit, static_argnames="actor")
def deterministic_action(
    actor: Any, params: Params, obs: Array, carry: tuple
) -> tuple[Array, tuple]:
    """Actions (B, actions) and the next carry: the memory and those actions. It starts as zeros."""
    memory, prev_action = carry
    step = Step(obs, prev_action, None, None, first=jnp.zeros(len(obs), bool))
    policy, memory = actor.apply(params, step[None], memory)
    action = jnp.tanh(policy.mean[0])
    return action, (memory, action)


def blank_carry(args: Args, spaces: Spaces, count: int) -> tuple:
    return tuple(
        np.zeros((count, size), np.float32) for size in (args.memory_size, spaces.sizes[1])
    )


def make_policy(
    args: Args, spaces: Spaces, params: Params
) -> Callable[..., tuple[np.ndarray, Any]]:
    decide = partial(deterministic_action, Actor(args), params)

    def policy(obs: Any, carry: Any = None) -> tuple[np.ndarray, Any]:
        action, carry = decide(spaces.flatten(obs)[None], carry or blank_carry(args, spaces, 1))
        return spaces.to_env(np.asarray(action)[0]), carry

    return policy


def load_spaces(config: dict) -> Spaces:
    return Spaces.of(*map(deserialize_space, config["spaces"]))


def load_policy(run_dir: str | Path) -> Callable[..., tuple[np.ndarray, Any]]:
    """The newest saved policy: `action, carry = policy(obs, carry)`; None starts an episode."""
    args, config = read_config(run_dir)
    return make_policy(args, load_spaces(config), read_policy(run_dir))


def play(env: gym.Env, policy: Callable, seed: int, film: Path | None) -> float:
    """The return of one episode of a Gymnasium env."""
    (obs, _), carry, total = env.reset(seed=seed), None, 0.0
    with camera(env, film) as shoot:
        for _ in range(time_limit(env) or MAX_EVAL_STEPS):
            shoot()
            action, carry = policy(obs, carry)
            obs, reward, terminated, truncated, _ = env.step(action.reshape(env.action_space.shape))
            total += float(reward)
            if terminated or truncated:
                return total
    print(NO_TIME_LIMIT)
    return total


class Evaluation(struct.PyTreeNode):
    """Evaluation episodes that are played side by side."""

    env_state: Any
    obs: Array
    carry: tuple
    playing: Array  # (envs,)
    total: Array  # (envs,), of the rewards so far
    steps: Any = 0


@partial(jax.jit, static_argnames=("args", "envs"))
def play_together(
    args: Args, envs: JaxEnvs, params: Params, seeds: Array, carry: tuple
) -> Evaluation:
    """One episode from each seed, in a pure-JAX env."""

    def advance(ongoing: Evaluation) -> Evaluation:
        action, carry = deterministic_action(Actor(args), params, ongoing.obs, ongoing.carry)
        env_state, outcome = envs.step(ongoing.env_state, action)
        total = ongoing.total + jnp.where(ongoing.playing, outcome.reward, 0)
        playing = ongoing.playing & ~outcome.done
        return Evaluation(env_state, outcome.acting_obs, carry, playing, total, ongoing.steps + 1)

    env_state, obs = envs.reset(seeds)
    ongoing = Evaluation(env_state, obs, carry, jnp.ones(len(seeds), bool), jnp.zeros(len(seeds)))
    limit = envs.env.limit or MAX_EVAL_STEPS
    return jax.lax.while_loop(lambda e: e.playing.any() & (e.steps < limit), advance, ongoing)


def open_evaluation(
    args: Args, stack: ExitStack, env_id: str, spaces: Spaces
) -> Callable[[Params, list[Path]], list[float]]:
    """A function that gives each episode's return, and films the first ones to the given files."""
    require_range(args, "num_eval_envs", "above 0", lambda x: x > 0)
    env, pure = open_env(args, stack, env_id, film=args.capture_video)
    sizes = Spaces.of(env.observation_space, env.action_space).sizes
    problem = f"(observation, action) sizes {sizes}, not the policy's {spaces.sizes}"
    require(sizes == spaces.sizes, f"the env to evaluate on has {problem}")
    envs = pure and JaxEnvs(pure, spaces.to_env)
    seeds = [1_000_000 * args.seed + episode for episode in range(args.eval_episodes)]

    def evaluate(params: Params, films: list[Path]) -> list[float]:
        policy = make_policy(args, Spaces(env.observation_space, spaces.action), params)
        in_turn = seeds[: len(films)] if envs else seeds
        returns = [play(env, policy, seed, film) for seed, film in zip_longest(in_turn, films)]
        while rest := seeds[len(returns) :][: args.num_eval_envs]:
            carry = blank_carry(args, spaces, len(rest))
            played = play_together(args, envs, params, np.array(rest), carry)
            returns += played.total.tolist()
            if played.playing.any():
                print(NO_TIME_LIMIT)
        return returns

    return evaluate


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
    saved, config = read_config(run_dir)
    network = {name: vars(saved)[name] for name in ("observe", "memory_size", "hidden_sizes")}
    args = dataclasses.replace(args, **network)
    env_id = args.env_id if args.env_id != saved.env_id else args.eval_env_id or args.env_id
    with ExitStack() as stack:
        evaluate = open_evaluation(args, stack, env_id, load_spaces(config))
        return evaluate(read_policy(run_dir), films)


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
