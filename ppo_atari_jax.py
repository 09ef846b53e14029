"""Proximal Policy Optimization (Schulman et al., arXiv 1707.06347) on Atari.

    python ppo_atari_jax.py --env-id BreakoutNoFrameskip-v4

Where it departs from the paper, it follows OpenAI's baselines and CleanRL: 4 epochs, a fixed clip
range, a clipped value loss with weight 0.5, normalised advantages and clipped gradients. Unlike
them, it bootstraps at a time limit. The preprocessing is in common/atari.py.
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
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial
from itertools import accumulate
from operator import ge, gt, itemgetter, le
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import distrax
import filelock
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from flax import struct
from jax import Array
from psutil import virtual_memory
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from common.atari import Atari


def flag(default: Any, **rules: Any) -> Any:
    """A field of Args with its rules: a range, and the other flags or the `extra` that it `needs`.

    A resume may change `free` flags, and the `total` unless one fixes it. A `size` costs memory.
    """
    return dataclasses.field(default=default, metadata=rules)


@dataclasses.dataclass(frozen=True)
class Args:
    """Train PPO on an Atari game."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = flag(1, at_least=0)
    """the seed of the networks, the sampling and the envs"""
    env_id: str = "BreakoutNoFrameskip-v4"
    """a GameNoFrameskip-v4 id, or ALE/Game-v5 for sticky actions"""
    env_kwargs: str = "{}"
    """JSON that sets max_num_frames_per_episode, repeat_action_probability or full_action_space"""
    total_timesteps: int = flag(10_000_000, above=0, total=True)
    """steps of 4 frames to collect over all envs, rounded up to whole rollouts"""
    num_envs: int = flag(8, above=0, size=True)
    """games played together"""

    num_steps: int = flag(128, above=0, size=True)
    """steps of each env in a rollout"""
    num_minibatches: int = flag(4, above=0)
    """minibatches that a rollout is split into"""
    update_epochs: int = flag(4, above=0)
    """passes over each rollout"""
    learning_rate: float = flag(2.5e-4, above=0)
    """Adam's learning rate"""
    anneal_lr: bool = flag(True, fixes_total=True)
    """lower the learning rate linearly to 0 at --total-timesteps"""
    max_grad_norm: float = flag(0.5, above=0)
    """clip the gradient to this norm"""
    target_kl: float | None = flag(None, above=0)
    """skip a rollout's remaining epochs once the KL estimate is above this"""
    gamma: float = flag(0.99, at_least=0, at_most=1)
    """the discount factor"""
    gae_lambda: float = flag(0.95, at_least=0, at_most=1)
    """lambda of generalized advantage estimation"""
    clip_coef: float = flag(0.1, above=0)
    """how far the probability ratio, and the value, may move before it is clipped"""
    clip_vloss: bool = True
    """clip the value loss too"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    ent_coef: float = flag(0.01, at_least=0)
    """the weight of the entropy bonus"""
    vf_coef: float = flag(0.5, at_least=0)
    """the weight of the value loss"""

    run_dir: str | None = flag(None, free=True)
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = flag(4_096, above=0, free=True)
    """steps between logged losses"""
    eval_interval: int = flag(500_000, at_least=0, free=True)
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = flag(10, at_least=0, free=True)
    """episodes per evaluation; 0 turns evaluation off"""
    eval_seed: int | None = flag(None, at_least=0, free=True)
    """the seed of the evaluation's starting states; None is --seed"""
    eval_greedy: bool = flag(False, free=True)
    """evaluate the most likely action, not a sampled one"""
    checkpoint_interval: int = flag(100_000, above=0, free=True)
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


class ActorCritic(nn.Module):
    """The Nature CNN, shared by the policy and the value function."""

    num_actions: int

    @nn.compact
    def __call__(self, frames: Array) -> tuple[distrax.Categorical, Array]:
        orthogonal = nn.initializers.orthogonal
        hidden = orthogonal(math.sqrt(2))
        x = frames.transpose(0, 2, 3, 1) / 255  # from (B, 4, 84, 84) uint8
        for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID", kernel_init=hidden)(x))
        x = nn.relu(nn.Dense(512, kernel_init=hidden)(x.reshape(len(x), -1)))
        logits = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01))(x)
        value = nn.Dense(1, kernel_init=orthogonal(1.0))(x)
        return distrax.Categorical(logits), value.squeeze(-1)


class Batch(struct.PyTreeNode):
    """A rollout with time and envs on one axis, or some rows of it."""

    obs: Any  # (B, 4, 84, 84) uint8
    action: Any  # (B,)
    log_prob: Any  # (B,), when the action was taken
    value: Any  # (B,), likewise
    advantage: Any  # (B,)
    target: Any  # (B,), the lambda-return


def gae(
    args: Args,
    reward: np.ndarray,  # all (T, envs)
    value: np.ndarray,
    next_value: np.ndarray,  # at a time limit, that of the episode's own last observation
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> np.ndarray:
    """Generalized advantage estimates (Schulman et al., arXiv 1506.02438, equation 16)."""
    advantage = reward + args.gamma * np.where(terminated, 0, next_value) - value
    goes_on = ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += args.gamma * args.gae_lambda * goes_on[t] * advantage[t + 1]
    return advantage


def policy_loss(log_ratio: Array, advantage: Array, clip_coef: float) -> tuple[Array, Metrics]:
    """Minus the clipped surrogate objective (the paper's equation 7)."""
    ratio = jnp.exp(log_ratio)
    clipped = ratio.clip(1 - clip_coef, 1 + clip_coef)
    loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
    return loss, {
        "losses/policy_loss": loss,
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/clipfrac": (ratio != clipped).mean(),
    }


def value_loss(value: Array, old_value: Array, target: Array, clip_coef: float) -> Array:
    """Half the squared error, with no reward for moving over `clip_coef` from the old value."""
    clipped = old_value + (value - old_value).clip(-clip_coef, clip_coef)
    return 0.5 * jnp.maximum(jnp.square(value - target), jnp.square(clipped - target)).mean()


def total_loss(
    args: Args, policy: distrax.Categorical, value: Array, batch: Batch
) -> tuple[Array, tuple[Array, Metrics]]:
    """The paper's equation 9, and an estimate of the KL divergence from the policy that acted."""
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    kl, entropy = (jnp.expm1(log_ratio) - log_ratio).mean(), policy.entropy().mean()
    actor, metrics = policy_loss(log_ratio, batch.advantage, args.clip_coef)
    value_clip = args.clip_coef if args.clip_vloss else math.inf
    critic = value_loss(value, batch.value, batch.target, value_clip)
    loss = actor + args.vf_coef * critic - args.ent_coef * entropy
    metrics |= {"losses/value_loss": critic, "losses/entropy": entropy, "losses/total_loss": loss}
    return loss, (kl, metrics | {"losses/approx_kl": kl})


class State(struct.PyTreeNode):
    """All that a checkpoint holds. The learning rate and the seeds follow from the run's step."""

    params: Params
    opt_state: Any
    network: Any = struct.field(pytree_node=False)

    @property
    def policy(self) -> Params:
        return self.params


def optimizer(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.chain(clip, optax.adam(learning_rate, eps=1e-5))


def init_state(args: Args, num_actions: int) -> State:
    network = ActorCritic(num_actions)
    params = network.init(jax.random.key(args.seed), jnp.zeros((1, 4, 84, 84), jnp.uint8))
    return State(params, optimizer(args, args.learning_rate).init(params), network)


@jax.jit
def act(state: State, obs: Array, seed: int) -> tuple[Array, Array, Array]:
    """A sampled action for each env, its log-probability, and the observation's value."""
    policy, value = state.network.apply(state.params, obs)
    return *policy.sample_and_log_prob(seed=jax.random.key(seed)), value


@partial(jax.jit, static_argnames="num_actions")
def logits(num_actions: int, params: Params, obs: Array) -> Array:
    """What evaluation and `load_policy` choose their action by."""
    policy: Any = ActorCritic(num_actions).apply(params, obs[None])[0]
    return policy.logits[0]


def collect(
    args: Args, state: State, envs: Atari, obs: np.ndarray, rng: np.random.Generator
) -> tuple[Batch, np.ndarray, dict]:
    """Play one rollout from `obs`. Returns it, where it stopped, and the games that ended in it."""
    shape = args.num_steps, args.num_envs
    frames, action = np.empty((args.num_steps, *obs.shape), np.uint8), np.empty(shape, np.int32)
    log_prob, value, reward, final_value, score, length = np.zeros((6, *shape), np.float32)
    terminated, truncated = np.empty((2, *shape), bool)
    for t, seed in enumerate(rng.integers(2**31, size=args.num_steps).tolist()):
        frames[t], (action[t], log_prob[t], value[t]) = obs, jax.device_get(act(state, obs, seed))
        obs, reward[t], terminated[t], truncated[t], info = envs.step(action[t])
        score[t], length[t] = info["score"], info["length"] * info["game_over"]
        if truncated[t].any():
            *_, final_value[t] = act(state, info["final_obs"], seed)

    *_, last_value = act(state, obs, seed)
    next_value = np.where(truncated, final_value, np.vstack([value[1:], last_value]))
    advantage = gae(args, reward, value, next_value, terminated, truncated)
    batch = Batch(frames, action, log_prob, value, advantage, target=advantage + value)
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    return batch, obs, {"episodic_return": score, "episodic_length": length}


@partial(jax.jit, static_argnames="args")
def pick(args: Args, batch: Batch, rows: np.ndarray) -> Batch:
    """A minibatch, with its advantages standardised."""
    minibatch = jax.tree.map(itemgetter(rows), batch)
    centred = minibatch.advantage - minibatch.advantage.mean()
    standardised = minibatch.replace(advantage=centred / (centred.std(ddof=1) + 1e-8))
    return standardised if args.norm_adv else minibatch


def mean_over_pieces(fn: Callable, args: Args, state: State, batch: Batch) -> Any:
    """`fn(args, state, batch)`, which must be a mean over rows, in pieces that fit a CPU's cache.

    The loop is Python's because, on a CPU, XLA convolves many times slower inside its own.
    """
    rows, total = len(batch.action), None
    size = 64 if jax.default_backend() == "cpu" else rows
    for start in range(0, rows, size):
        piece = jax.tree.map(itemgetter(slice(start, start + size)), batch)
        total = add_share(fn, args, state, piece, len(piece.action) / rows, total)
    return total


@partial(jax.jit, static_argnames=("fn", "args"), donate_argnames="total")
def add_share(fn: Callable, args: Args, state: State, rows: Batch, share: float, total: Any) -> Any:
    part = optax.tree.scale(share, fn(args, state, rows))
    return part if total is None else optax.tree.add(total, part)


def gradient(args: Args, state: State, batch: Batch) -> tuple[Params, tuple[Array, Metrics]]:
    def objective(params: Params) -> tuple:
        policy, value = state.network.apply(params, batch.obs)
        return total_loss(args, policy, value, batch)

    return jax.grad(objective, has_aux=True)(state.params)


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def descend(args: Args, state: State, grads: Params, lr: float) -> State:
    updates, opt_state = optimizer(args, lr).update(grads, state.opt_state)
    return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)


def update(
    args: Args, state: State, batch: Batch, lr: float, rng: np.random.Generator
) -> tuple[State, Metrics]:
    """Epochs of Adam's steps on shuffled minibatches. It sums the metrics and counts "updates"."""
    variance, history = batch.target.var(), []
    of_rollout = {
        "losses/explained_variance": 1 - batch.advantage.var() / variance if variance else 0.0,
        "losses/mean_value": batch.value.mean(),
        "losses/mean_target": batch.target.mean(),
        "losses/mean_advantage": batch.advantage.mean(),
    }
    batch = jax.device_put(batch)  # once, and nothing is read back until the last epoch ends
    for _ in range(args.update_epochs):
        for rows in np.split(rng.permutation(len(batch.action)), args.num_minibatches):
            grads, (kl, metrics) = mean_over_pieces(gradient, args, state, pick(args, batch, rows))
            state = descend(args, state, grads, lr)
            history.append(metrics | of_rollout | {"charts/learning_rate": lr, "updates": 1})
        if args.target_kl is not None and kl > args.target_kl:
            break
    history = jax.device_get(history)
    return state, jax.tree.map(lambda *values: np.sum(values, dtype=np.float32), *history)


def train(args: Args) -> None:
    rows, parts = args.num_envs * args.num_steps, args.num_minibatches
    problem = f"--num-minibatches must divide the rollout's {rows} steps into parts of 2 or more"
    require(rows % parts == 0 and rows > parts, problem)
    require_memory(args, 3 * rows * 4 * 84 * 84 + args.num_envs * 1e6)  # frames, and emulators
    with open_games(args, args.num_envs) as envs, open_run(args, task={}) as run:
        state = run.restore(partial(init_state, args, len(envs.actions)))
        obs, _ = envs.reset(seed=[args.seed, run.step])  # a resumed run starts fresh games
        while not run.done:
            rng = np.random.default_rng([args.seed, run.step, 1])
            lr = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            batch, obs, games = collect(args, state, envs, obs, rng)
            state, metrics = update(args, state, batch, lr, rng)
            run.record(rows, state, metrics, ended=games)  # logs, saves and evaluates when due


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


def camera(video: Path | None, fps: int) -> Any:
    if not video:
        return nullcontext()
    video.parent.mkdir(exist_ok=True)
    return importlib.import_module("imageio.v2").get_writer(video, fps=fps, macro_block_size=2)


def open_games(args: Args, num_envs: int, film: bool = False) -> closing[Atari]:
    with refusing(f"cannot build {args.env_id} with --env-kwargs {args.env_kwargs}"):
        return closing(Atari(args.env_id, num_envs, film, **env_kwargs(args)))


def make_policy(env: Atari, params: Params) -> Callable[[np.ndarray], np.ndarray]:
    with refusing("the policy has another number of actions than this game"):
        logits(len(env.actions), params, np.zeros((4, 84, 84), np.uint8))
    return lambda obs: np.asarray(logits(len(env.actions), params, np.asarray(obs)))


def load_policy(run_dir: str | Path, best: bool = False) -> Callable[[np.ndarray], int]:
    """The newest or best policy: a (4, 84, 84) uint8 stack in, the most likely action out."""
    with open_games(read_config(run_dir)[0], 1) as env:
        policy = make_policy(env, Checkpoints(run_dir, best).policy())
    return lambda obs: int(policy(obs).argmax())


@contextmanager
def open_evaluation(args: Args, task: dict) -> Iterator[Callable]:
    def play(params: Params, seed: int, video: Path | None) -> float:
        with camera(video, fps=15) as mp4:
            return env.play(make_policy(env, params), seed, args.eval_greedy, mp4)

    with open_games(args, 1, film=args.capture_video) as env:
        yield lambda params, games: [{"episodic_return": play(params, *g)} for g in games.items()]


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
