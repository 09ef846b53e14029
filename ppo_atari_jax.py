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
import re
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import filelock
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import psutil
import tyro
from flax import struct
from jax import Array
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from common.atari import Atari


@dataclasses.dataclass(frozen=True)
class Args:
    """Train PPO on an Atari game."""

    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """the seed of the networks, the sampling and the envs"""
    env_id: str = "BreakoutNoFrameskip-v4"
    """a GameNoFrameskip-v4 id, or ALE/Game-v5 for sticky actions"""
    env_kwargs: str = "{}"
    """JSON that sets max_num_frames_per_episode, repeat_action_probability or full_action_space"""
    total_timesteps: int = 10_000_000
    """steps of 4 frames to collect over all envs, rounded up to whole rollouts"""
    num_envs: int = 8
    """games played together"""

    num_steps: int = 128
    """steps of each env in a rollout"""
    num_minibatches: int = 4
    """minibatches that a rollout is split into"""
    update_epochs: int = 4
    """passes over each rollout"""
    learning_rate: float = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 at --total-timesteps"""
    max_grad_norm: float = 0.5
    """clip the gradient to this norm"""
    target_kl: float | None = None
    """skip a rollout's remaining epochs once the KL estimate is above this"""
    gamma: float = 0.99
    """the discount factor"""
    gae_lambda: float = 0.95
    """lambda of generalized advantage estimation"""
    clip_coef: float = 0.1
    """how far the probability ratio, and the value, may move before it is clipped"""
    clip_vloss: bool = True
    """clip the value loss too"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    ent_coef: float = 0.01
    """the weight of the entropy bonus"""
    vf_coef: float = 0.5
    """the weight of the value loss"""

    run_dir: str | None = None
    """the run's folder; give it again to resume; None is a new one under runs/"""
    log_interval: int = 4_096
    """steps between logged losses"""
    eval_interval: int = 500_000
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 10
    """episodes per evaluation; 0 turns evaluation off"""
    eval_greedy: bool = False
    """evaluate the most likely action, not a sampled one"""
    checkpoint_interval: int = 100_000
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


class ActorCritic(nn.Module):
    """The Nature CNN, shared by the policy and the value function."""

    num_actions: int

    @nn.compact
    def __call__(self, frames: Array) -> tuple[Array, Array]:  # (B, 4, 84, 84) uint8
        orthogonal = nn.initializers.orthogonal
        hidden = orthogonal(math.sqrt(2))
        x = frames.transpose(0, 2, 3, 1) / 255
        for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID", kernel_init=hidden)(x))
        x = nn.relu(nn.Dense(512, kernel_init=hidden)(x.reshape(len(x), -1)))
        logits = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01))(x)
        value = nn.Dense(1, kernel_init=orthogonal(1.0))(x)
        return nn.log_softmax(logits), value.squeeze(-1)  # (B, actions), (B,)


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
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped).mean(),
    }


def value_loss(value: Array, old_value: Array, target: Array, clip_coef: float) -> Array:
    """Half the squared error, with no reward for moving over `clip_coef` from the old value."""
    clipped = old_value + (value - old_value).clip(-clip_coef, clip_coef)
    return 0.5 * jnp.maximum(jnp.square(value - target), jnp.square(clipped - target)).mean()


def total_loss(args: Args, log_probs: Array, value: Array, batch: Batch) -> tuple[Array, Metrics]:
    """The paper's equation 9, from the network's outputs (B, actions) and (B,).

    On a CPU it gets a piece of the minibatch at a time, so each term must be a mean over rows.
    """
    log_prob = jnp.take_along_axis(log_probs, batch.action[:, None], axis=1).squeeze(1)
    actor, metrics = policy_loss(log_prob - batch.log_prob, batch.advantage, args.clip_coef)
    value_clip = args.clip_coef if args.clip_vloss else math.inf
    critic = value_loss(value, batch.value, batch.target, value_clip)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=-1).mean()
    loss = actor + args.vf_coef * critic - args.ent_coef * entropy
    metrics |= {"losses/value_loss": critic, "losses/entropy": entropy, "losses/total_loss": loss}
    return loss, metrics


class State(struct.PyTreeNode):
    """All that a checkpoint holds. The learning rate and the seeds follow from the run's step."""

    params: Params
    opt_state: Any
    network: Any = struct.field(pytree_node=False)


def optimizer(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.chain(clip, optax.adam(learning_rate, eps=1e-5))


def init_state(args: Args, num_actions: int) -> State:
    network = ActorCritic(num_actions)
    params = network.init(jax.random.key(args.seed), jnp.zeros((1, 4, 84, 84), jnp.uint8))
    return State(params, optimizer(args, args.learning_rate).init(params), network)


@partial(jax.jit, static_argnames="network")
def forward(network: Any, params: Params, obs: Array) -> tuple[Array, Array]:
    return network.apply(params, obs)


def predict(network: ActorCritic, params: Params, obs: np.ndarray) -> list[np.ndarray]:
    """Log-probabilities (B, actions) and values (B,), on the host."""
    return [np.asarray(output) for output in forward(network, params, obs)]


def sample(log_probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (log_probs + rng.gumbel(size=log_probs.shape)).argmax(axis=-1)  # the Gumbel-max trick


def collect(
    args: Args, state: State, envs: Atari, obs: np.ndarray, rng: np.random.Generator, run: "Run"
) -> tuple[Batch, np.ndarray]:
    """Play one rollout from `obs`. Returns it, with its advantages, and where it ended."""
    shape, agent = (args.num_steps, args.num_envs), partial(predict, state.network, state.params)
    frames, action = np.empty((args.num_steps, *obs.shape), np.uint8), np.empty(shape, np.int32)
    log_prob, value, reward, final_value = np.zeros((4, *shape), np.float32)
    terminated, truncated = np.empty((2, *shape), bool)
    for t in range(args.num_steps):
        frames[t] = obs
        log_probs, value[t] = agent(obs)
        action[t] = sample(log_probs, rng)
        log_prob[t] = log_probs[np.arange(args.num_envs), action[t]]
        obs, reward[t], terminated[t], truncated[t], info = envs.step(action[t])
        if truncated[t].any():
            _, final_value[t] = agent(info["final_obs"])
        for i in np.flatnonzero(info["game_over"]).tolist():
            step = run.step + t * args.num_envs + i + 1
            run.log_episode(step, info["score"][i], info["length"][i])

    next_value = np.where(truncated, final_value, np.vstack([value[1:], agent(obs)[1]]))
    advantage = gae(args, reward, value, next_value, terminated, truncated)
    batch = Batch(frames, action, log_prob, value, advantage, target=advantage + value)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch), obs


@partial(jax.jit, static_argnames="args", donate_argnames="total")
def add_gradient(args: Args, state: State, total: Params, piece: Batch) -> tuple[Params, Metrics]:
    """Add a piece's share to the gradient of its minibatch."""
    share = len(piece.action) * args.num_minibatches / (args.num_envs * args.num_steps)

    def objective(params: Params) -> tuple[Array, Metrics]:
        log_probs, value = state.network.apply(params, piece.obs)
        loss, metrics = total_loss(args, log_probs, value, piece)
        return share * loss, optax.tree.scale(share, metrics)

    grads, metrics = jax.grad(objective, has_aux=True)(state.params)
    return optax.tree.add(total, grads), metrics


@partial(jax.jit, static_argnames="args", donate_argnames=("state", "grads"))
def apply_gradient(args: Args, state: State, grads: Params, lr: float) -> tuple[State, Params]:
    """One step of Adam. Also returns the gradient's memory, zeroed for the next minibatch."""
    updates, opt_state = optimizer(args, lr).update(grads, state.opt_state)
    params = optax.apply_updates(state.params, updates)
    return state.replace(params=params, opt_state=opt_state), optax.tree.zeros_like(grads)


def pieces_of(args: Args, batch: Batch, rows: np.ndarray) -> Iterator[Batch]:
    """A minibatch, its advantages standardised, in pieces that fit a CPU's cache: twice as fast."""
    advantage = batch.advantage
    if args.norm_adv:
        advantage = (advantage - advantage[rows].mean()) / (advantage[rows].std(ddof=1) + 1e-8)
    size = 32 if jax.default_backend() == "cpu" else len(rows)
    for piece in np.split(rows, range(size, len(rows), size)):
        yield jax.tree.map(itemgetter(piece), batch.replace(advantage=advantage))


def learn(
    args: Args, state: State, batch: Batch, lr: float, rng: np.random.Generator
) -> tuple[State, list[dict[str, float]]]:
    """Epochs of minibatch steps, and the metrics of each.

    The loops are Python's because, on a CPU, XLA convolves many times slower inside its own.
    """
    grads, history = optax.tree.zeros_like(state.params), []
    for _ in range(args.update_epochs):
        for rows in np.split(rng.permutation(len(batch.action)), args.num_minibatches):
            shares = []
            for piece in pieces_of(args, batch, rows):
                grads, metrics = add_gradient(args, state, grads, piece)
                shares.append(metrics)
            state, grads = apply_gradient(args, state, grads, lr)
            history.append({tag: sum(float(share[tag]) for share in shares) for tag in metrics})
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return jax.block_until_ready(state), history


def rollout_metrics(batch: Batch) -> dict[str, float]:
    variance = batch.target.var()
    return {
        "losses/explained_variance": 1 - batch.advantage.var() / variance if variance else 0.0,
        "losses/mean_value": batch.value.mean(),
        "losses/mean_target": batch.target.mean(),
        "losses/mean_advantage": batch.advantage.mean(),
    }


def train(args: Args) -> None:
    check_args(args)
    with ExitStack() as stack:
        envs = stack.enter_context(open_games(args, args.num_envs))
        eval_env = stack.enter_context(open_games(args, 1, film=args.capture_video))
        run = Run(args, stack, "total_timesteps", facts={}, can_extend=not args.anneal_lr)
        state = run.restore(partial(init_state, args, len(envs.actions)))
        obs, _ = envs.reset(seed=[args.seed, run.step])  # a resumed run starts fresh games
        history: list[dict[str, float]] = []

        while run.step < args.total_timesteps:
            rng = np.random.default_rng([args.seed, run.step, 1])
            lr = args.learning_rate * (1 - run.step / args.total_timesteps * args.anneal_lr)
            batch, obs = collect(args, state, envs, obs, rng, run)
            state, minibatches = learn(args, state, batch, lr, rng)
            of_rollout = rollout_metrics(batch)
            history += [metrics | of_rollout for metrics in minibatches]
            run.advance(len(batch.action))

            if run.log_due:
                means = {tag: float(np.mean([row[tag] for row in history])) for tag in history[0]}
                run.log_progress(means | {"charts/learning_rate": lr})
                history = []
            if run.eval_due:
                run.log_evaluation(evaluate(args, eval_env, state.params, run.films()))
            if run.save_due:
                run.save(state, policy=state.params)
        run.finish()


# ==================================================================================================
# The algorithm ends here. Below is plumbing: envs, evaluation, the run's folder, the command line.
# ==================================================================================================

FORMAT_VERSION = 1
# These may change on resume.
FREE_FLAGS = """run_dir log_interval checkpoint_interval keep_checkpoints eval_interval
    eval_episodes capture_video track wandb_project_name wandb_entity eval_greedy"""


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
    positive = """total_timesteps num_envs num_steps num_minibatches update_epochs learning_rate
        max_grad_norm target_kl clip_coef"""
    require_range(args, positive, "above 0", lambda x: x > 0)
    require_range(args, "ent_coef vf_coef", "0 or more", lambda x: x >= 0)
    require_range(args, "gamma gae_lambda", "from 0 to 1", lambda x: 0 <= x <= 1)
    rows = args.num_envs * args.num_steps
    require(
        rows % args.num_minibatches == 0 and rows // args.num_minibatches > 1,
        f"--num-minibatches must divide the rollout's {rows} steps into parts of 2 or more",
    )
    frames = jax.ShapeDtypeStruct((2, rows, 4, 84, 84), np.uint8)  # one rollout and the next
    check_memory(frames, "lower --num-envs or --num-steps")


def check_memory(state: Any, way_out: str) -> None:
    needed = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    memory = jax.devices()[0].memory_stats() or {"bytes_limit": psutil.virtual_memory().total}
    sizes = f"{needed / 1e9:.1f} GB of memory and there are {memory['bytes_limit'] / 1e9:.1f}"
    require(needed < memory["bytes_limit"], f"training needs {sizes}: {way_out}")


def parse_env_kwargs(args: Args) -> dict:
    try:
        return {**json.loads(args.env_kwargs)}
    except (ValueError, TypeError) as error:
        raise BadInput(f"""--env-kwargs must be JSON like '{{"g": 9.8}}': {error}""") from error


def open_games(args: Args, num_envs: int, film: bool = False) -> closing[Atari]:
    try:
        return closing(Atari(args.env_id, num_envs, film, **parse_env_kwargs(args)))
    except (ValueError, TypeError) as error:
        raise BadInput(
            f"check --env-id {args.env_id}, --env-kwargs {args.env_kwargs}: {error}"
        ) from error


def network_of(params: Params) -> ActorCritic:
    return ActorCritic(num_actions=len(params["params"]["Dense_1"]["bias"]))


def load_policy(run_dir: str | Path) -> Callable[[np.ndarray], int]:
    """The newest saved policy: a (4, 84, 84) uint8 stack in, the most likely action out."""
    read_config(run_dir)
    params = read_policy(run_dir)
    agent = partial(predict, network_of(params), params)
    return lambda obs: int(agent(np.asarray(obs)[None])[0].argmax())


def evaluate(args: Args, env: Atari, params: Params, films: list[Path]) -> list[float]:
    """The score of each whole game. The first games are filmed, one to each of `films`."""
    agent, scores = partial(predict, network_of(params), params), []
    for episode in range(args.eval_episodes):
        seed = 1_000_000 * args.seed + episode
        (obs, _), rng, game_over = env.reset(seed=seed), np.random.default_rng([seed, 0, 2]), False
        with camera(env, films[episode] if episode < len(films) else None) as shoot:
            while not game_over:
                shoot()
                log_probs, _ = agent(obs)
                action = log_probs.argmax(axis=-1) if args.eval_greedy else sample(log_probs, rng)
                obs, *_, info = env.step(action)
                game_over = info["game_over"][0]
        scores.append(float(info["score"][0]))
    return scores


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
    params = read_policy(run_dir)
    with open_games(args, 1, film=args.capture_video) as env:
        actions = network_of(params).num_actions
        require(len(env.actions) == actions, f"the policy has {actions} actions, unlike this game")
        return evaluate(args, env, params, films)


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
