"""Time the scripts and their peers in turn, with equal hyperparameters. Run it on an idle machine.

    python benchmarks/speed.py sac sac-32

Each timing is a fresh process. The peers are installed under benchmarks/.peers on first use.
"""

import dataclasses
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import synthetic_labels
import tyro

ROOT = Path(__file__).resolve().parent.parent
DATASETS = {"halfcheetah.npz": (17, 6), "door.npz": (39, 28)}  # synthetic, of these sizes
APART = {"d3rlpy": ["d3rlpy>=2.8"], "memorax": ["memorax==1.0.1"]}  # their pins clash with SBX's
CHECKOUTS = {"jax-corl": "cql_jax", "jaxcql": "cql_jax", "dppo": "rank_bc_jax"}
CHECKOUTS_NEED = ["distrax", "flax", "ml_collections", "mlxu", "optax", "pydantic", "tqdm"]


class Case(NamedTuple):
    script: str
    settings: dict[str, Any]  # the script's flags, which the peers are given too
    warm_up: int  # steps or updates before a peer's clock starts
    steps: int
    peers: tuple[str, ...] = ()

    @property
    def trained(self) -> int:
        """All the steps that come with updates, timed or not."""
        return self.warm_up + self.steps - self.settings.get("learning_starts", 0)


SAC = {"env_id": "HalfCheetah-v4", "learning_starts": 320}
OFFLINE = {"dataset": "halfcheetah.npz"}
RNN = {"num_envs": 4, "batch_size": 8, "burn_in": 8, "sequence_length": 32, "memory_size": 64}
PPO = {"env_id": "BreakoutNoFrameskip-v4"}


def sac_case(steps: int, peer: str = "sbx", **changes: Any) -> Case:
    return Case("sac_jax", SAC | changes, 448, steps, (peer,))


def cql_case(updates: int, **changes: Any) -> Case:
    return Case("cql_jax", OFFLINE | changes, 16, updates, ("d3rlpy",))


def rank_case(updates: int, **changes: Any) -> Case:
    return Case("rank_bc_jax", OFFLINE | changes, 5, updates)


def rnn_case(updates: int, **changes: int) -> Case:
    settings = RNN | changes | {"learning_starts": 0}
    envs = settings["num_envs"]  # there is one update a step of the vector env
    return Case("sac_rnn_jax", settings, 64 * envs, updates * envs, ("memorax",))


CASES = {
    "sac": Case("sac_jax", SAC, 640, 3200, ("sbx", "sb3")),
    "sac-32": sac_case(3200, train_frequency=32),
    "sac-16-envs": sac_case(1600, num_envs=16),
    "sac-pendulum": sac_case(1600, env_id="Pendulum-v1"),
    "sac-hopper": sac_case(1600, env_id="Hopper-v4"),
    "sac-walker": sac_case(1600, env_id="Walker2d-v4"),
    "sac-ant": sac_case(1600, env_id="Ant-v4"),
    "sac-humanoid": sac_case(800, env_id="Humanoid-v4"),
    "sac-humanoid-16-envs": sac_case(800, env_id="Humanoid-v4", num_envs=16),
    "sac-batch-64": sac_case(3200, batch_size=64),
    "sac-batch-1024": sac_case(480, batch_size=1024),
    "sac-gsde": sac_case(960, "sb3", use_sde=True),  # SBX takes the flag, but has no gSDE
    "sac-10-critics": sac_case(480, num_critics=10),
    "rnn": rnn_case(1536),
    "rnn-1-env": rnn_case(1536, num_envs=1),
    "rnn-16-envs": rnn_case(1536, num_envs=16),
    "rnn-256-envs": rnn_case(1024, num_envs=256, log_interval=16_384),
    "rnn-short": rnn_case(1536, burn_in=4, sequence_length=4),
    "rnn-long": rnn_case(384, burn_in=32, sequence_length=128),
    "rnn-wide": rnn_case(192, batch_size=32, sequence_length=64, memory_size=128),
    "cql": cql_case(240),
    "cql-sampled": cql_case(480, cql_gradient_samples=2),
    "cql-3x256": cql_case(80, hidden_sizes=(256, 256, 256)),
    "cql-lagrange": cql_case(120, cql_lagrange=True),
    "cql-max-backup": cql_case(120, cql_max_target_backup=True),
    "cql-door": cql_case(120, dataset="door.npz"),
    "rank": rank_case(100),
    "rank-dropout": rank_case(100, dropout_rate=0.25),
    "rank-sampled": rank_case(1000, steps_per_segment=10),
    "rank-preferences": rank_case(100, preferences="halfcheetah_preferences_synthetic.csv"),
    "ppo": Case("ppo_atari_jax", PPO, 1024, 5120, ("sb3",)),
    "ppo-1-env": Case("ppo_atari_jax", PPO | {"num_envs": 1}, 128, 2048, ("sb3",)),
    "ppo-16-envs": Case("ppo_atari_jax", PPO | {"num_envs": 16}, 2048, 4096, ("sb3",)),
    "ppo-64-envs": Case("ppo_atari_jax", PPO | {"num_envs": 64}, 8192, 8192, ("sb3",)),
    "ppo-18-actions": Case(
        "ppo_atari_jax", {"env_id": "SeaquestNoFrameskip-v4"}, 1024, 4096, ("sb3",)
    ),
}


@dataclasses.dataclass
class Args:
    cases: tyro.conf.Positional[tuple[str, ...]] = ("sac", "rnn", "cql", "cql-sampled", "ppo")
    """what to time; an unknown name lists them all"""
    repeats: int = 3
    """rounds, in each of which the script and then each peer runs once"""
    peers: tuple[str, ...] | None = None
    """only these of a case's peers"""
    checkouts: dict[str, Path] = dataclasses.field(default_factory=dict)
    """NAME FOLDER pairs: your clones of jax-corl, jaxcql and dppo, which are not packages"""
    bfloat16: bool = False
    """also time our script with --bfloat16, for a second ratio; the peers stay in float32"""
    other: dict[str, str] = dataclasses.field(default_factory=dict)
    """more peers, as NAME COMMAND pairs; a command takes peers.py's arguments and prints a rate"""


class Timing(NamedTuple):
    rate: float
    start_up: float  # the process's seconds outside of steady training, its exit included
    gigabytes: float


def peer_command(peer: str) -> list[str]:
    """Install the peer if need be."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    home, needs = "baselines", project["optional-dependencies"]["peers"]
    if peer in APART:
        home, needs = peer, APART[peer]
    elif peer in CHECKOUTS:  # on our own jax
        home, needs = "checkouts", [*CHECKOUTS_NEED, "-c", str(ROOT / "constraints.txt")]
    folder = ROOT / "benchmarks" / ".peers" / home
    python, uv = str(folder / "bin" / "python"), [sys.executable, "-m", "uv", "-q"]
    if not folder.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, *needs], check=True)
    return [python, str(ROOT / "benchmarks" / "timing" / "peers.py")]


def write_datasets(folder: Path, rows: int = 100_000) -> None:
    """Random numbers, and preferences among them: the speed does not depend on the values."""
    rng = np.random.default_rng(0)
    ends = {"terminals": np.zeros(rows, bool), "timeouts": np.arange(rows) % 250 == 249}
    for name, sizes in DATASETS.items():
        obs, actions, rewards = (rng.uniform(-1, 1, (rows, n)).astype("f") for n in (*sizes, 1))
        columns: dict = {"observations": obs, "actions": actions, "rewards": rewards} | ends
        np.savez(folder / name, **columns)
    synthetic_labels.main(folder / "halfcheetah.npz", str(folder / "halfcheetah"))


def total_flag(settings: dict[str, Any]) -> str:
    return "total_updates" if "dataset" in settings else "total_timesteps"


def script_command(script: str, settings: dict[str, Any]) -> list[str]:
    command = [sys.executable, str(ROOT / f"{script}.py")]
    for name, value in settings.items():
        words: list = [] if value is True else np.ravel(value).tolist()
        command += [f"--{name.replace('_', '-')}", *map(str, words)]
    return command


def execute(command: list[str], folder: Path) -> tuple[str, float, float]:
    """What the command printed, its seconds, and its peak memory in GB."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=errors)
        output = process.stdout.read().decode() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{shlex.join(command)} failed:\n{errors.read()}")
    unit = 1 if sys.platform == "darwin" else 1024
    return output, time.perf_counter() - start, usage.ru_maxrss * unit / 1e9


def time_script(case: Case, folder: Path) -> Timing:
    run_dir = tempfile.mkdtemp(dir=folder)
    flags = case.settings | {
        total_flag(case.settings): case.warm_up + case.steps,
        "eval_episodes": 0,
        "run_dir": run_dir,
    }
    _, seconds, gigabytes = execute(script_command(case.script, flags), folder)
    rate = json.loads(Path(run_dir, "result.json").read_text())["sps"]
    return Timing(rate, seconds - case.trained / rate, gigabytes)


def time_peer(case: Case, name: str, command: list[str], folder: Path) -> Timing:
    arguments = [case.script, name, json.dumps(case.settings), str(case.warm_up), str(case.steps)]
    output, seconds, gigabytes = execute(command + arguments, folder)
    rate = float(output.split()[-1])
    return Timing(rate, seconds - case.trained / rate, gigabytes)


def ratio(ours: list[Timing], theirs: list[Timing]) -> str:
    """It is taken within each round, since the machine's speed drifts."""
    ratios = [our.rate / their.rate for our, their in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def table_row(case: str, name: str, timings: list[Timing], *ours: list[Timing]) -> str:
    rate, start_up, gigabytes = map(statistics.median, zip(*timings, strict=True))
    ratios = ", ".join(ratio(our, timings) for our in ours)
    return f"| {case} | {name} | {rate:.1f} | {ratios} | {start_up:.1f} | {gigabytes:.2f} |"


def compare(name: str, args: Args, folder: Path) -> None:
    case = CASES[name]
    ours = {case.script: case}
    if args.bfloat16 and case.script != "ppo_atari_jax":
        rounded = case._replace(settings=case.settings | {"bfloat16": True})
        ours[f"{case.script} --bfloat16"] = rounded
    chosen = [peer for peer in case.peers if args.peers is None or peer in args.peers]
    commands = {peer: peer_command(peer) for peer in chosen}
    for peer in [peer for peer in args.checkouts if CHECKOUTS[peer] == case.script]:
        commands[peer] = [
            "env",
            f"PYTHONPATH={args.checkouts[peer].resolve()}",
            *peer_command(peer),
        ]
    commands |= {peer: shlex.split(command) for peer, command in args.other.items()}
    timings: dict[str, list[Timing]] = {who: [] for who in (*ours, *commands)}
    for _ in range(args.repeats):
        for who, variant in ours.items():
            timings[who].append(time_script(variant, folder))
        for peer, command in commands.items():
            timings[peer].append(time_peer(case, peer, command, folder))
    for who, rounds in timings.items():
        against = [] if who in ours else [timings[our] for our in ours]
        print(table_row(name, who, rounds, *against), flush=True)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if not set(args.cases) <= set(CASES) or args.repeats < 1:
        print(f"error: choose 1 or more --repeats, of {', '.join(CASES)}", file=sys.stderr)
        sys.exit(2)
    if not all(name in CHECKOUTS and path.is_dir() for name, path in args.checkouts.items()):
        print(
            f"error: --checkouts takes {', '.join(CHECKOUTS)}, each with a folder", file=sys.stderr
        )
        sys.exit(2)
    print("| case | program | per second | our ratio (range) | start-up, s | peak GB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_datasets(Path(folder))
        for name in args.cases:
            compare(name, args, Path(folder))


if __name__ == "__main__":
    main()
