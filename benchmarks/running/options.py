"""benchmark.sh's command line."""

import argparse
import dataclasses
import re
import shutil
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

from running.presets import PRESETS, SCRIPTS

# Each run gets a value of its own for these, or must have none.
RESERVED = "seed", "env-id", "exp-name", "run-dir", "save-dataset", "eval-only", "help"
EPILOG = """Flags after -- go to every chosen script as they are. Run it again with the same --out
to skip what is finished and resume the rest. PYTHON chooses the interpreter. It needs Linux."""


class Refusal(Exception):
    """A mistake that the user can fix: one line, and exit status 2."""


@dataclasses.dataclass
class Options:
    preset: str
    out: Path
    scripts: list[str]
    envs: list[str]
    seeds: list[int]
    steps: int | None
    updates: int | None
    name: str | None
    sweep: list[list[str]]  # each a flag's name, and then its values
    workers: int | None
    slurm: bool
    sbatch: list[str]
    dry_run: bool
    flags: list[str]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ". Flags for the scripts go after --" * message.startswith("unrecognized")
        raise Refusal(re.sub("expected .*argument", "needs a value", message) + hint)


def seed(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"takes whole numbers with spaces between, not {word}")
    return int(word)


def count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError(f"takes a whole number above 0, not {word}")
    return int(word)


def text(word: str) -> str:
    if not word:
        raise argparse.ArgumentTypeError("needs a value")
    return word


def build_parser() -> Parser:
    usage = "benchmark.sh [OPTION...] [-- FLAG...]"
    parser = Parser(usage=usage, epilog=EPILOG, allow_abbrev=False)
    add, several = parser.add_argument, {"nargs": "+", "action": "extend"}

    def add_list(name: str, metavar: str, help: str, kind: object = text) -> None:
        add(name, metavar=metavar, help=help, type=kind, default=[], **several)  # type: ignore

    presets = "minutes long (the default), the docs' scores, or the papers' lengths"
    add("--preset", choices=PRESETS, default="quick", help=presets)
    add("--out", type=text, metavar="DIR", help="where all is written (default: benchmark/PRESET)")
    add_list("--scripts", "FILE", "only these scripts: ours by name, or a fork by its path")
    add_list("--envs", "ID", "these envs; Atari ids go to PPO, and all others to the other scripts")
    add_list("--seeds", "N", "these seeds", seed)
    add("--steps", type=count, metavar="N", help="the length of online runs, and of datasets")
    add("--updates", type=count, metavar="N", help="the length of offline runs")
    add("--name", type=text, metavar="TEXT", help="added to run names, to keep a variant apart")
    grid = "a variant for each value of a script's flag; give it again for a grid"
    add("--sweep", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help=grid)
    workers = "runs at a time (default: one per core, or 4 on a GPU; on Slurm, no limit)"
    add("--workers", type=count, metavar="N", help=workers)
    add("--slurm", action="store_true", help="submit job arrays and return")
    sbatch = "an option for sbatch, such as --gres=gpu:1; give it once for each"
    add("--sbatch", type=text, action="append", default=[], metavar="OPTION", help=sbatch)
    add("--dry-run", action="store_true", help="print the commands and change nothing")
    return parser


def flag_name(word: str) -> str:
    """--run_dir=x and run-dir both name run-dir."""
    return word.partition("=")[0].removeprefix("--").replace("_", "-")


def parse(words: list[str]) -> Options:
    end = words.index("--") if "--" in words else len(words)
    own: list[str] = []
    for word in words[:end]:  # the word after these two may look like an option of ours
        if own[-1:] == ["--sbatch"]:
            own[-1] += f"={word}"
        elif re.fullmatch(r"-\d+\.?\d*[eE]-?\d+", word):  # argparse would take it for an option
            own.append(f"{Decimal(word):f}")
        else:
            own.append(flag_name(word) if own[-1:] == ["--sweep"] else word)
    options = Options(**vars(build_parser().parse_args(own)), flags=words[end + 1 :])
    options.out = Path(options.out or f"benchmark/{options.preset}").resolve()
    options.scripts = options.scripts or [*SCRIPTS]

    swept = [flag_name(name) for name, *_ in options.sweep]
    given = [flag_name(word) for word in options.flags if word.startswith("--")]
    for name in set(RESERVED).intersection(swept + given):
        raise Refusal(f"--{name} cannot go to every run: see --seeds, --envs, --name and --out")
    for name, (_, *values) in zip(swept, options.sweep, strict=True):
        if not values or (swept + given).count(name) > 1:
            raise Refusal(f"--sweep {name} needs values, and the flag can be given only once")
    if options.sbatch and not options.slurm:
        raise Refusal("--sbatch needs --slurm")
    if options.slurm and not options.dry_run and not shutil.which("sbatch"):
        raise Refusal("--slurm needs sbatch")
    return options
