"""Time all that a user waits for apart from training, each beside a yardstick.

    python benchmarks/overheads.py start-up buffer

Run it on an idle machine. Training's own speed is speed.py's job.
"""

import dataclasses
import importlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import tyro
from speed import OFFLINE, ROOT, execute, script_command, total_flag, write_datasets

import sac_jax

HALFCHEETAH = OFFLINE | {"env_id": "HalfCheetah-v4"}
# A run that is just long enough to give a rate and to evaluate twice. All else is the default.
SHORT_RUNS: dict[str, dict[str, Any]] = {
    "sac_jax": {"total_timesteps": 2000, "learning_starts": 0},
    "sac_bn_jax": {"total_timesteps": 4000, "learning_starts": 0},
    "sac_rnn_jax": {"total_timesteps": 8000, "learning_starts": 0},
    "cql_jax": HALFCHEETAH | {"total_updates": 100},
    "rank_bc_jax": HALFCHEETAH | {"total_updates": 100},
    "ppo_atari_jax": {"total_timesteps": 2048},
}
INTERVALS = {
    "add": "log_interval",
    "evaluate": "eval_interval",
    "save": "checkpoint_interval",
}


class Row(NamedTuple):
    what: str
    seconds: float
    floor: str  # what it is compared with
    floor_seconds: float

    def __str__(self) -> str:
        cells = [*self, self.seconds / self.floor_seconds]
        return f"| {' | '.join(x if isinstance(x, str) else f'{x:.3g}' for x in cells)} |"


def seconds(job: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def start_up() -> Iterator[Row]:
    """From launch to exit, in fresh processes."""
    imports = "import flax.linen, gymnasium, jax, optax, orbax.checkpoint, tyro"
    floor = "importing the libraries", execute([sys.executable, "-c", imports], Path())[1]
    for script, flags in SHORT_RUNS.items():
        shortest = flags | {total_flag(flags): 1, "eval_episodes": 0}
        for what, settings in (("--help", {"help": True}), ("the shortest run", shortest)):
            _, taken, _ = execute(script_command(script, settings), Path())
            yield Row(f"{script}, {what}", taken, *floor)


def chore_seconds(module: Any, args: Any) -> dict[str, list[float]]:
    """Train, and time each log, evaluation and save. Episodes are logged apart from the losses."""
    spent = defaultdict(list)

    def timed(owner: Any, name: str) -> Any:
        method = getattr(owner, name)

        def wrapper(*inputs: Any, **named: Any) -> Any:
            start, output = time.perf_counter(), method(*inputs, **named)
            is_episode = name == "add" and "charts/seconds" not in inputs[-1]
            spent["episode" if is_episode else name].append(time.perf_counter() - start)
            return output

        return mock.patch.object(owner, name, wrapper)

    with timed(module.Logs, "add"), timed(module.Run, "evaluate"), timed(module.Run, "save"):
        module.train(args)
    return spent


def at_length(times: list[float], total: int, interval: int) -> float:
    """The seconds of a chore in a whole run. Its first time is slower, because it compiles."""
    return times[0] + times[-1] * (-(-total // interval) - 1)


def chores() -> Iterator[Row]:
    """Logs, evaluations and checkpoints, timed in a short run and counted for a default one.

    Buffers are nearly empty and policies untrained, so late saves and Atari games take longer.
    """
    for script, flags in SHORT_RUNS.items():
        module, steps = importlib.import_module(script), flags[total_flag(flags)]
        halves = dict.fromkeys(INTERVALS.values(), steps // 2)
        spent = chore_seconds(module, module.Args(**flags, **halves, run_dir=f"chores/{script}"))
        total = getattr(module.Args, total_flag(flags))
        logs, evaluations, checkpoints = (
            at_length(spent[chore], total, getattr(module.Args, interval))
            for chore, interval in INTERVALS.items()
        )
        logs += sum(spent["episode"]) * total / steps
        rate = json.loads(Path("chores", script, "result.json").read_text())["sps"]
        parts = f"logs {logs:.1f}, evaluations {evaluations:.1f}, checkpoints {checkpoints:.1f}"
        taken = logs + evaluations + checkpoints
        yield Row(f"{script}: {parts}", taken, "its training", total / rate)


def policy() -> Iterator[Row]:
    """SAC's saved policy on HalfCheetah-v4."""
    args = sac_jax.Args(total_timesteps=2, learning_starts=1, buffer_size=2, run_dir="small")
    sac_jax.train(args)
    env, act = sac_jax.make_env(args, args.env_id), sac_jax.load_policy("small")
    obs, _ = env.reset(seed=0)
    action = act(obs)
    first, second, last = (np.ones(shape, "f") for shape in ((17, 256), (256, 256), (256, 12)))

    def layers() -> np.ndarray:
        return np.tanh(np.maximum(np.maximum(obs.astype("f") @ first, 0) @ second, 0) @ last)

    call, step = partial(act, obs), partial(env.step, action)
    call_time, layers_time, step_time = (seconds(job, 10_000) for job in (call, layers, step))
    yield Row("a call of load_policy's policy", call_time, "its layers in NumPy", layers_time)
    evaluation = seconds(partial(sac_jax.play, env, act, seed=0, video=None), calls=10) * 10
    yield Row("an evaluation", evaluation, "its 10,000 steps of the env", 10_000 * step_time)


def checkpoint(env_id: str) -> Iterator[Row]:
    args, rng = sac_jax.Args(env_id=env_id, run_dir=f"full/{env_id}"), np.random.default_rng(0)
    with sac_jax.open_envs(args) as (_, spaces), ExitStack() as stack:
        run = sac_jax.Run(args, spaces.task, stack)
        state = jax.tree.map(
            lambda x: jax.device_put(rng.random(x.shape, "f")) if x.dtype == "f" else x,
            run.restore(partial(sac_jax.init_state, args, *spaces.sizes)),
        )
        run.state = None
        save = seconds(partial(run.checkpoints.save, 1, state.policy, {}, state))
        with open("raw", "wb") as file:
            columns = [np.asarray(x).data for x in jax.tree.leaves(state.buffer.data)]
            write = seconds(partial(file.writelines, columns))
            write += seconds(partial(os.fsync, file.fileno()))
        del state, columns
        resume = seconds(partial(run.checkpoints.newest, *run.items))
        read = seconds(Path("raw").read_bytes)
    yield Row(f"saving a full buffer, {env_id}", save, "writing its bytes", write)
    yield Row("resuming it", resume, "reading its bytes", read)


def buffer() -> Iterator[Row]:
    """SAC's checkpoint with 1,000,000 transitions of random numbers, which hardly compress."""
    yield from checkpoint("HalfCheetah-v4")
    yield from checkpoint("Humanoid-v4")


def report() -> Iterator[Row]:
    """100 runs, each with as many logged points as a default SAC run of 1,000,000 steps."""
    tags = [f"losses/loss_{i}" for i in range(9)] + ["charts/learning_rate", "charts/SPS"]
    tags += ["charts/seconds", "charts/episodic_return", "charts/episodic_length"]
    args = sac_jax.Args(run_dir="one")
    with ExitStack() as stack:
        folder = sac_jax.Folder(args, {}, stack)
        folder.hold(stack)
        logs = sac_jax.Logs(args, folder, 0, stack)
        folder.begin(0)
        for step in range(args.log_interval, folder.total + 1, args.log_interval):
            evaluation = [] if step % args.eval_interval else ["eval/episodic_return"]
            logs.add(step, dict.fromkeys(tags + evaluation, step / 100))
    Path("one/result.json").write_text("{}")
    config = json.loads(Path("one/config.json").read_text())
    for seed in range(100):
        config["args"] |= {"seed": seed, "exp_name": f"variant-{seed % 10}"}
        Path(shutil.copytree("one", f"many/{seed}"), "config.json").write_text(json.dumps(config))
    command = [sys.executable, str(ROOT / "benchmarks" / "report.py")]
    many, one = (execute([*command, source], Path())[1] for source in ("many", "one"))
    yield Row("the report on 100 runs", many, "on one run", one)


JOBS = {
    "start-up": start_up,
    "chores": chores,
    "policy": policy,
    "buffer": buffer,
    "report": report,
}


@dataclasses.dataclass
class Args:
    jobs: tyro.conf.Positional[tuple[str, ...]] = tuple(JOBS)
    """what to time"""


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if not set(args.jobs) <= set(JOBS):
        print(f"error: choose from {', '.join(JOBS)}", file=sys.stderr)
        sys.exit(2)
    print("| what | seconds | beside | its seconds | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_datasets(Path())
        for name in args.jobs:
            with redirect_stdout(sys.stderr):
                rows = list(JOBS[name]())
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
