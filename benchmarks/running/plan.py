"""Turns benchmark.sh's options and a preset into tasks."""

import itertools
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from running.options import Options, Refusal, flag_name
from running.presets import OFFLINE, PRESETS, SCRIPTS, Row
from running.tasks import PARTS, ROOT, Task

LONGEST_NAME = 200  # bytes, so that the run's folder and log fit a file system's limit


def find_script(word: str) -> tuple[Path, str]:
    """Its path, and the name of its runs."""
    path = Path(word) if Path(word).is_file() else ROOT / f"{word.removesuffix('.py')}.py"
    if not path.is_file():
        raise Refusal(f"no script {word}: give a path, or one of {' '.join(SCRIPTS)}")
    path = path.resolve()
    kept_our_name = path.stem in SCRIPTS and path.parent != ROOT
    return path, f"{path.parent.name}-{path.stem}" if kept_our_name else path.stem


def origin_of(fork: Path) -> str:
    """The script whose algorithm shares most lines with a fork's. With few in common, it is SAC."""

    def lines(path: Path) -> set[bytes]:
        algorithm = path.read_bytes().partition(b"The algorithm ends here")[0]
        return {line.strip() for line in algorithm.splitlines()}

    theirs, ours = lines(fork), {script: lines(ROOT / f"{script}.py") for script in SCRIPTS}
    likeness = {script: len(theirs & own) / len(theirs | own) for script, own in ours.items()}
    return max(SCRIPTS, key=likeness.__getitem__) if max(likeness.values()) > 0.1 else "sac_jax"


def is_atari(env: str) -> bool:
    return "NoFrameskip" in env or env.startswith("ALE/")


def rows_of(script: str, options: Options) -> Iterator[Row]:
    """An env that the preset lacks gets the script's first row, if it is of the same kind."""
    rows = [row for row in PRESETS[options.preset].rows if row.script == script]
    if not options.envs:
        yield from rows
    for env in options.envs:
        stand_in = [rows[0]._replace(env=env)] if is_atari(env) == is_atari(rows[0].env) else []
        yield from [row for row in rows if row.env == env] or stand_in


def as_flag(name: str, value: str) -> list[str]:
    """True and false switch a flag, and numbers with spaces or commas between are a tuple."""
    if value.lower() in ("true", "false"):
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    is_tuple = re.fullmatch(r"\d+([, ]+\d+)+", value)
    return [f"--{name}", *(re.findall(r"\d+", value) if is_tuple else [value])]


def variants(options: Options) -> Iterator[tuple[str, list[str]]]:
    """The end of the name, and the flags, of each point of the --sweep grid."""
    axes = [[(flag_name(name), value) for value in values] for name, *values in options.sweep]
    for point in itertools.product(*axes):
        labels = [options.name] * bool(options.name) + [f"{name}={value}" for name, value in point]
        swept = [word for name, value in point for word in as_flag(name, value)]
        yield "".join(f"-{label}" for label in labels), options.flags + swept


def value_of(name: str, flags: list[str]) -> str:
    for word, after in itertools.pairwise([*flags, ""]):
        if word.startswith("--") and flag_name(word) == name:
            return word.partition("=")[2] or after
    return ""


def file_name(text: str) -> str:
    if len(text.encode()) > LONGEST_NAME:
        raise Refusal(f"a run's name can have {LONGEST_NAME} bytes, and this has more: {text}")
    return re.sub("[/:]", "-", text)


def collection(env: str, flags: list[str], options: Options) -> Task:
    """The SAC run that logs an env's dataset."""
    length = str(options.steps or PRESETS[options.preset].dataset_steps)
    name, own_env = file_name(f"{env}__{length}"), ["--env-id", env]
    if kwargs := value_of("env-kwargs", flags):
        checksum = subprocess.check_output("cksum", input=f"{kwargs}\n", text=True).split()[0]
        name, own_env = f"{name}__{checksum}", [*own_env, "--env-kwargs", kwargs]
    run_dir = options.out / "datasets" / name
    command = [sys.executable, str(ROOT / "sac_jax.py"), *own_env, "--total-timesteps", length]
    command += ["--buffer-size", length, "--exp-name", "dataset", "--eval-episodes", "0"]
    command += ["--save-dataset", f"{run_dir}.npz", "--run-dir", str(run_dir)]
    return Task("collecting", f"dataset__{name}", f"{run_dir}.npz", "", command)


def tasks_of(path: Path, name: str, row: Row, flags: list[str], options: Options) -> Iterator[Task]:
    part, needs = "offline" if row.script in OFFLINE else "online", ""
    if part == "offline":
        length = ["--total-updates", str(options.updates or row.length)]
        if not value_of("dataset", flags):
            yield (dataset := collection(row.env, flags, options))
            length += ["--dataset", needs := dataset.product]
    elif value_of("dataset", flags):
        raise Refusal(f"{name} takes no --dataset: choose offline --scripts")
    else:
        length = ["--total-timesteps", str(options.steps or row.length)]
    for seed in options.seeds or row.seeds:
        run_dir = options.out / "runs" / file_name(f"{row.env}__{name}__{seed}")
        command = [sys.executable, str(path), "--env-id", row.env, "--seed", str(seed)]
        command += ["--exp-name", name, *length, *row.flags.split(), *flags]
        command += ["--run-dir", str(run_dir)]
        yield Task(part, run_dir.name, str(run_dir / "result.json"), needs, command)


def plan(options: Options) -> list[Task]:
    """Each task once, with the datasets first and what learns from them last."""
    tasks: dict[str, Task] = {}
    unused = set(options.envs)
    for path, stem in map(find_script, options.scripts):
        for name in (flag_name(name) for name, *_ in options.sweep):
            if f"    {name.replace('-', '_')}:".encode() not in path.read_bytes():
                raise Refusal(f"{stem} has no --{name} to sweep: choose --scripts that have it")
        rows = rows_of(origin_of(path), options)
        for row, (ending, flags) in itertools.product(rows, variants(options)):
            unused.discard(row.env)
            name = stem + f"-{row.variant}" * bool(row.variant) + ending
            for task in tasks_of(path, name, row, flags, options):
                if tasks.setdefault(task.name, task) != task:
                    raise Refusal(f"two different runs would be named {task.name}: rename a script")
    for env in unused:
        rule = "only PPO takes Atari ids, and it takes no other"
        raise Refusal(f"none of these scripts trains on {env}: {rule}")
    return sorted(tasks.values(), key=lambda task: PARTS.index(task.part))
