# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "filelock>=3.13", "flax>=0.12", "gymnasium[mujoco]>=1.4", "jax>=0.10",
#   "minari>=0.6", "numpy>=2", "optax>=0.2.6", "orbax-checkpoint>=0.12", "psutil>=5.9",
#   "tensorboardX>=2.6.4", "tqdm>=4.66", "tyro>=1.0", "h5py>=3.11",
# ]
# ///
"""Soft Actor-Critic (Haarnoja et al., arXiv 1801.01290 and 1812.05905) for continuous actions.

    python sac_jax.py --env-id HalfCheetah-v4

Where it departs from the papers: the critics and the temperature learn at 1e-3, the log std is
squashed into [-5, 2], and the temperature's loss is in log alpha. `--use-sde` explores with
generalized state-dependent noise (Raffin et al., arXiv 2005.05719).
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
from pathlib import Path
from typing import Any, Self

import filelock
import flax.linen as nn
import gymnasium as gym
import h5py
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


@dataclasses.dataclass(frozen=True)
class Args:
    """Train Soft Actor-Critic on a Gymnasium env with continuous actions."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """the seed of the networks, the sampling and the envs"""
    env_id: str = "HalfCheetah-v4"
    """a Gymnasium id, or module:Name-v0 to import an env of your own"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gym.make"""
    total_timesteps: int = 1_000_000
    """transitions to collect, over all envs"""
    num_envs: int = 1
    """envs stepped together"""

    buffer_size: int = 1_000_000
    """transitions in the replay buffer"""
    batch_size: int = 256
    """transitions per update"""
    learning_starts: int = 5_000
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
    """the entropy to tune towards; None is minus the action size"""
    alpha: float = 0.2
    """the fixed temperature, with --no-autotune"""
    train_frequency: int = 1
    """steps of the vector env in a rollout; updates follow each rollout"""
    episodes_per_rollout: int | None = None
    """make a rollout this many whole episodes of one env instead"""
    gradient_steps: int | None = None
    """updates after a rollout; None is one per transition collected"""
    use_sde: bool = False
    """explore with state-dependent noise (gSDE)"""
    sde_sample_freq: int = -1
    """steps between draws of gSDE's noise; -1 is once per rollout, so plain noise by default"""
    use_sde_at_warmup: bool = False
    """act with gSDE, not uniformly, before learning starts"""
    log_std_init: float = -3.0
    """gSDE's initial log std"""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """the hidden layers of the actor and of each critic"""
    num_critics: int = 2
    """critics in the ensemble; their minimum is the value"""
    layer_norm: bool = False
    """normalise the critics' hidden layers"""

    save_dataset: str | None = None
    """at the end, write the buffer to this .npz, .h5 or .hdf5 file in D4RL's layout"""
    eval_env_id: str | None = None
    """the env to evaluate on; None is --env-id"""
    run_dir: str | None = None
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = 1_000
    """steps between logged losses"""
    eval_interval: int = 20_000
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 10
    """episodes per evaluation; 0 turns evaluation off"""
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


class MLP(nn.Module):
    hidden_sizes: tuple[int, ...]
    layer_norm: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for size in self.hidden_sizes:
            x = nn.Dense(size)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
        return x


class Policy(struct.PyTreeNode):
    """A Gaussian squashed by tanh, so that actions lie in [-1, 1]."""

    mean: Array  # (B, actions)
    std: Array  # (B, actions)
    features: Array  # (B, features), the actor's last hidden layer

    def sample(self, noise: Array) -> tuple[Array, Array]:
        """Actions made from N(0, 1) noise, so that gradients reach the actor, and their log π."""
        u = self.mean + self.std * noise
        log_slope = 2 * (math.log(2) - u - nn.softplus(-2 * u))  # log tanh'(u), finite for any u
        return jnp.tanh(u), (norm.logpdf(noise) - jnp.log(self.std) - log_slope).sum(axis=-1)


class Actor(nn.Module):
    args: Args
    action_size: int

    @nn.compact
    def __call__(self, obs: Array) -> Policy:
        features = MLP(self.args.hidden_sizes)(obs)
        if self.args.use_sde:  # the distribution of mean + features @ theta, theta ~ N(0, sigma²)
            init = nn.initializers.constant(self.args.log_std_init)
            sigma = jnp.exp(self.param("log_sigma", init, (features.shape[-1], self.action_size)))
            mean = nn.Dense(self.action_size)(features).clip(-2, 2)
            return Policy(mean, jnp.sqrt(features**2 @ sigma**2 + 1e-6), features)
        mean, log_std = jnp.split(nn.Dense(2 * self.action_size)(features), 2, axis=-1)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) * (jnp.tanh(log_std) + 1) / 2
        return Policy(mean, jnp.exp(log_std), features)


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(1)(MLP(self.args.hidden_sizes, self.args.layer_norm)(x)).squeeze(-1)


class Critics(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:  # (critics, B)
        ensemble = nn.vmap(Critic, variable_axes={"params": 0}, split_rngs={"params": True})
        x = jnp.concatenate([obs, action], axis=-1)
        # A copy of the input per critic spares XLA a transpose of each hidden layer.
        return ensemble(self.args)(jnp.broadcast_to(x, (self.args.num_critics, *x.shape)))


class Transition(struct.PyTreeNode):
    obs: Any  # (B, obs)
    action: Any  # (B, actions), in [-1, 1]
    reward: Any  # (B,)
    next_obs: Any  # (B, obs); at an episode's end, its true last observation
    terminated: Any  # (B,)
    truncated: Any  # (B,)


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

    def sample(self, key: Array, batch_size: int) -> Transition:
        capacity, num_envs = self.data.reward.shape
        index = jax.random.randint(key, (batch_size,), 0, self.count.clip(max=capacity) * num_envs)
        return jax.tree.map(lambda ring: ring[index // num_envs, index % num_envs], self.data)

    def end_episodes(self) -> Self:
        """Mark the newest transitions as cut short: what follows starts from a reset."""
        truncated = self.data.truncated.at[(self.count - 1) % len(self.data.reward)].set(True)
        return self.replace(data=self.data.replace(truncated=truncated))


def soft_td_target(
    reward: Array,  # (B,)
    terminated: Array,  # (B,), false at a time limit: the episode could have gone on
    next_q: Array,  # (critics, B)
    next_log_prob: Array,  # (B,)
    alpha: Array | float,
    gamma: float,
) -> Array:
    """One-step soft Bellman target, pessimistic over the critics."""
    soft_value = next_q.min(axis=0) - alpha * next_log_prob
    return reward + gamma * jnp.where(terminated, 0.0, soft_value)


def critic_loss(q: Array, target: Array) -> tuple[Array, Metrics]:  # (critics, B), (B,)
    """The sum of the critics' mean squared Bellman errors."""
    errors = jnp.square(q - target).mean(axis=1)
    metrics = {"losses/qf_loss": errors.mean()}
    for i in range(len(q)):
        metrics |= {f"losses/qf{i + 1}_loss": errors[i], f"losses/qf{i + 1}_values": q[i].mean()}
    return errors.sum(), metrics


def actor_loss(q: Array, log_prob: Array, alpha: Array | float) -> tuple[Array, Metrics]:
    """Minus the soft value of the policy's own actions, with q (critics, B) and log_prob (B,)."""
    loss = (alpha * log_prob - q.min(axis=0)).mean()
    return loss, {"losses/actor_loss": loss, "losses/entropy": -log_prob.mean()}  # it tunes alpha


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


def update(args: Args, agent: Agent, batch: Transition, noise: Array) -> tuple[Agent, Metrics]:
    """One step each for the critics, the actor, the temperature and the targets."""
    pi, q = agent.actor.apply_fn, agent.critics.apply_fn
    alpha = jnp.exp(agent.temperature.params["log_alpha"]) if args.autotune else args.alpha

    next_action, next_log_prob = pi(agent.actor.params, batch.next_obs).sample(noise[0])
    next_q = q(agent.target_params, batch.next_obs, next_action)
    y = soft_td_target(batch.reward, batch.terminated, next_q, next_log_prob, alpha, args.gamma)
    y, batch = jax.lax.optimization_barrier((y, batch))  # faster on CPU: one network at a time
    critics, critic_metrics = descend(
        agent.critics, lambda params: critic_loss(q(params, batch.obs, batch.action), y)
    )

    def actor_objective(params: Params) -> tuple[Array, Metrics]:
        action, log_prob = pi(params, batch.obs).sample(noise[1])
        return actor_loss(q(critics.params, batch.obs, action), log_prob, alpha)

    actor, actor_metrics = descend(agent.actor, actor_objective)
    metrics = critic_metrics | actor_metrics | {"losses/alpha": jnp.asarray(alpha)}

    temperature = agent.temperature
    if args.autotune:
        entropy = metrics["losses/entropy"]
        goal = -batch.action.shape[-1] if args.target_entropy is None else args.target_entropy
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
    rollout_steps: Array  # of the vector env, since the last rollout ended
    rollout_episodes: Array


def init_state(args: Args, like: Transition) -> State:
    def create(apply: Callable | None, params: Params, lr: float, clip: float | None) -> TrainState:
        limit = optax.clip_by_global_norm(clip) if clip else optax.identity()
        tx = optax.chain(limit, optax.adam(lr))
        return TrainState.create(apply_fn=apply, params=params, tx=tx)

    actor_key, critic_key, learn_key, act_key = jax.random.split(jax.random.key(args.seed), 4)
    actor, critics = Actor(args, like.action.shape[-1]), Critics(args)
    actor_params = actor.init(actor_key, like.obs)
    critic_params = critics.init(critic_key, like.obs, like.action)
    log_alpha = jnp.log(jnp.float32(args.initial_alpha))
    agent = Agent(
        actor=create(actor.apply, actor_params, args.policy_lr, args.max_grad_norm),
        critics=create(critics.apply, critic_params, args.q_lr, args.max_grad_norm),
        target_params=critic_params,
        temperature=create(None, {"log_alpha": log_alpha}, args.alpha_lr, None),
    )
    buffer = ReplayBuffer.create(args.buffer_size // args.num_envs, like)
    return State(agent, buffer, learn_key, act_key, jnp.int32(0), jnp.int32(0))


def store(args: Args, state: State, transition: Transition) -> tuple[State, Array]:
    """Add a step of the vector env to the buffer, and count the updates that are now due."""
    buffer = state.buffer.add(transition)
    steps = state.rollout_steps + 1
    episodes = state.rollout_episodes + jnp.sum(transition.terminated | transition.truncated)
    if args.episodes_per_rollout:
        rollout_ends = episodes >= args.episodes_per_rollout
    else:
        rollout_ends = steps >= args.train_frequency
    learning = buffer.count * args.num_envs > args.learning_starts
    per_rollout = args.gradient_steps or steps * args.num_envs
    num_updates = jnp.where(rollout_ends & learning, per_rollout, 0)
    steps, episodes = jnp.where(rollout_ends, 0, steps), jnp.where(rollout_ends, 0, episodes)
    return state.replace(buffer=buffer, rollout_steps=steps, rollout_episodes=episodes), num_updates


def draw(args: Args, state: State, update_number: Array | int) -> tuple[Transition, Array]:
    """A batch, and the noise (2, B, actions) of the actions at its next and current states."""
    batch_key, noise_key = jax.random.split(jax.random.fold_in(state.learn_key, update_number))
    batch = state.buffer.sample(batch_key, args.batch_size)
    noise = jax.random.normal(noise_key, (2 * batch.action.size,))
    # Drawn flat and fenced off, the noise is computed once, in SIMD, not again at each use.
    batch, noise = jax.lax.optimization_barrier((batch, noise))
    return batch, noise.reshape(2, *batch.action.shape)


def learn(args: Args, state: State, sums: Metrics, num_updates: Array) -> tuple[State, Metrics]:
    """Update on fresh batches, adding up their metrics. Any count compiles to the same loop."""

    def sample_and_update(_: Array, carry: tuple[Agent, Metrics]) -> tuple[Agent, Metrics]:
        agent, sums = carry
        agent, metrics = update(args, agent, *draw(args, state, agent.actor.step))
        return agent, jax.tree.map(jnp.add, sums, metrics | {"updates": 1})

    agent, sums = jax.lax.fori_loop(0, num_updates, sample_and_update, (state.agent, sums))
    return state.replace(agent=agent), sums


def sde_action(args: Args, state: State, policy: Policy) -> Array:
    """gSDE's action. Theta is not stored, but redrawn from the key of its period's first step."""
    step = state.buffer.count
    age = step % args.sde_sample_freq if args.sde_sample_freq > 0 else state.rollout_steps
    key = jax.random.fold_in(state.act_key, step - age)
    sigma = jnp.exp(state.agent.actor.params["params"]["log_sigma"])  # (features, actions)
    theta = sigma * jax.random.normal(key, (args.num_envs, *sigma.shape))
    return jnp.tanh(policy.mean + jnp.einsum("ef,efa->ea", policy.features, theta))


def act(args: Args, state: State, obs: Array) -> Array:
    """An exploring action in [-1, 1] for each env."""
    actor, step = state.agent.actor, state.buffer.count
    policy, key = actor.apply_fn(actor.params, obs), jax.random.fold_in(state.act_key, step)
    if args.use_sde:
        action = sde_action(args, state, policy)
    else:
        action, _ = policy.sample(jax.random.normal(key, policy.mean.shape))
    warming_up = (step * args.num_envs < args.learning_starts) & (not args.use_sde_at_warmup)
    return jnp.where(warming_up, jax.random.uniform(key, action.shape, minval=-1), action)


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def agent_step(
    args: Args, state: State, sums: Metrics, transition: Transition, obs: Array
) -> tuple[State, Metrics, Array]:
    """All that happens between two steps of the envs, in one call to the device."""
    state, num_updates = store(args, state, transition)
    state, sums = learn(args, state, sums, num_updates)
    return state, sums, act(args, state, obs)


def train(args: Args) -> None:
    check_args(args)
    with ExitStack() as stack:
        envs = Envs(args, stack)
        spaces = envs.spaces
        eval_env = stack.enter_context(open_eval_env(args, args.eval_env_id or args.env_id, spaces))
        init = partial(init_state, args, envs.blank)
        check_memory(jax.eval_shape(init), "lower --buffer-size")
        run = Run(args, stack, "total_timesteps", facts={"spaces": spaces.to_json()})
        state = run.restore(init)

        # A simulator cannot be saved, so a resumed run starts fresh episodes.
        state = state.replace(buffer=state.buffer.end_episodes())
        obs = envs.reset(seed=[args.seed, run.step])
        action = np.asarray(jax.jit(act, static_argnames="args")(args, state, obs))
        sums = zeros = zero_sums(lambda s: update(args, s.agent, *draw(args, s, 0)), state)

        while run.step < args.total_timesteps:
            transition, obs = envs.step(obs, action, run)
            state, sums, action = agent_step(args, state, sums, transition, obs)
            action = np.asarray(action)
            run.advance(args.num_envs, timed=run.step >= args.learning_starts)

            if run.log_due:
                run.log_progress(means(sums) | {"charts/learning_rate": args.policy_lr})
                sums = zeros
            if run.eval_due:
                policy = make_policy(args, spaces, state.agent.actor.params)
                run.log_evaluation(evaluate(args, eval_env, policy, run.films()))
            if run.save_due:
                run.save(state, policy=state.agent.actor.params)

        if args.save_dataset:
            save_dataset(Path(args.save_dataset), state.buffer, spaces)
        run.finish()


# ==================================================================================================
# The algorithm ends here. Below is plumbing: envs, evaluation, the run's folder, the command line.
# ==================================================================================================

FORMAT_VERSION = 1
# These may change on resume.
FREE_FLAGS = """run_dir log_interval checkpoint_interval keep_checkpoints eval_interval
    eval_episodes capture_video track wandb_project_name wandb_entity eval_env_id save_dataset"""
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
    positive = """total_timesteps num_envs buffer_size batch_size target_network_frequency policy_lr
        q_lr alpha_lr max_grad_norm initial_alpha train_frequency episodes_per_rollout
        gradient_steps hidden_sizes num_critics"""
    require_range(args, positive, "above 0", lambda x: x > 0)
    require_range(args, "learning_starts alpha", "0 or more", lambda x: x >= 0)
    require_range(args, "gamma tau", "from 0 to 1", lambda x: 0 <= x <= 1)
    require_range(args, "target_entropy log_std_init", "a number", math.isfinite)
    require_range(args, "sde_sample_freq", "-1 or above 0", lambda x: x == -1 or x > 0)
    require(
        args.total_timesteps % args.num_envs == args.buffer_size % args.num_envs == 0,
        f"--total-timesteps and --buffer-size must be multiples of --num-envs {args.num_envs}",
    )
    require(
        not args.episodes_per_rollout or args.train_frequency == args.num_envs == 1,
        "--episodes-per-rollout excludes --train-frequency and --num-envs: drop one or the other",
    )
    noise = "sde_sample_freq use_sde_at_warmup log_std_init"
    require_default(args, noise, args.use_sde, "--use-sde")
    require_default(args, "initial_alpha target_entropy", args.autotune, "--autotune")
    require_default(args, "alpha", not args.autotune, "--no-autotune")
    if args.total_timesteps <= args.learning_starts:
        print("Nothing will be learned: --total-timesteps is within --learning-starts")
    if args.save_dataset:
        path = Path(args.save_dataset)
        ok = path.suffix in (".npz", ".h5", ".hdf5") and not path.is_dir()
        require(ok, f"--save-dataset must be a .npz, .h5 or .hdf5 file, not {path}")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        writable = folder.is_dir() and os.access(folder, os.W_OK)
        require(writable, f"--save-dataset cannot write in {folder}")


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


def open_eval_env(args: Args, env_id: str, spaces: Spaces) -> gym.Env:
    env = make_env(args, env_id, film=args.capture_video)
    sizes = Spaces.of(env.observation_space, env.action_space).sizes
    problem = f"(observation, action) sizes {sizes}, not the policy's {spaces.sizes}"
    require(sizes == spaces.sizes, f"the env to evaluate on has {problem}")
    learned_flat = isinstance(spaces.observation, gym.spaces.Box)
    return gym.wrappers.FlattenObservation(env) if learned_flat else env


class Envs:
    """The training envs, stepped together. Each resets in the step that ends its episode."""

    def __init__(self, args: Args, stack: ExitStack) -> None:
        envs = [stack.enter_context(make_env(args, args.env_id)) for _ in range(args.num_envs)]
        self.envs: list[gym.Env] = [gym.wrappers.RecordEpisodeStatistics(env) for env in envs]
        self.spaces = Spaces.of(envs[0].observation_space, envs[0].action_space)
        obs, action = (np.zeros((len(envs), size), np.float32) for size in self.spaces.sizes)
        reward, flag = np.zeros(len(envs), np.float32), np.zeros(len(envs), bool)
        self.blank = Transition(obs, action, reward, obs, flag, flag)

    def reset(self, seed: list[int]) -> np.ndarray:
        seeds = np.random.default_rng(seed).integers(2**31, size=len(self.envs)).tolist()
        starts = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)]
        return np.array([self.spaces.flatten(obs) for obs in starts])

    def step(
        self, obs: np.ndarray, action: np.ndarray, run: "Run"
    ) -> tuple[Transition, np.ndarray]:
        """The transition from `obs` and what to act on next. Logs the episodes that end."""
        require_finite({"an observation": obs, "the policy's action": action})
        rows, acting_obs = [], np.empty_like(obs)
        for i, env_action in enumerate(self.spaces.to_env(action)):
            env = self.envs[i]
            raw, reward, terminated, truncated, info = env.step(env_action)
            acting_obs[i] = next_obs = self.spaces.flatten(raw)
            require_finite({"a reward": reward, "an observation": next_obs})
            rows.append((np.float32(float(reward)), next_obs, bool(terminated), bool(truncated)))
            if terminated or truncated:
                run.log_episode(run.step + i + 1, info["episode"]["r"], info["episode"]["l"])
                acting_obs[i] = self.spaces.flatten(env.reset()[0])
        return Transition(obs, action, *map(np.array, zip(*rows, strict=True))), acting_obs


def save_dataset(path: Path, buffer: ReplayBuffer, spaces: Spaces) -> None:
    """Write the buffer in D4RL's layout and the env's units: by env, then by time."""
    count, capacity = int(buffer.count), len(buffer.data.reward)
    require(count, "--save-dataset needs the run's checkpoint, which is gone")
    oldest_first = np.arange(max(count - capacity, 0), count) % capacity
    data = jax.tree.map(
        lambda ring: np.concatenate(np.asarray(ring)[oldest_first].swapaxes(0, 1)),
        buffer.end_episodes().data,
    )
    columns = {
        "observations": data.obs,
        "actions": spaces.to_env(data.action).reshape(data.action.shape),
        "rewards": data.reward,
        "next_observations": data.next_obs,
        "terminals": data.terminated,
        "timeouts": data.truncated,
    }
    with atomic(path) as draft:
        if path.suffix == ".npz":
            np.savez_compressed(draft, **columns)
        else:
            with h5py.File(draft, "w") as file:
                file.update(columns)


@partial(jax.jit, static_argnames="actor")
def deterministic_action(actor: Any, params: Params, obs: Array) -> Array:
    return jnp.tanh(actor.apply(params, obs).mean)


def make_policy(args: Args, spaces: Spaces, params: Params) -> Callable[[Any], np.ndarray]:
    action = partial(deterministic_action, Actor(args, spaces.sizes[1]), params)
    return lambda obs: spaces.to_env(np.asarray(action(spaces.flatten(obs))))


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
    saved, config = read_config(run_dir)
    env_id = args.env_id if args.env_id != saved.env_id else args.eval_env_id or args.env_id
    with closing(open_eval_env(args, env_id, load_spaces(config))) as env:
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
