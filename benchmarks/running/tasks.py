"""One run of a script: what it is, how it is carried out, and how all of them are concluded."""

import ctypes
import dataclasses
import fcntl
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from running.options import Refusal

ROOT = Path(__file__).resolve().parents[2]
RUN = [sys.executable, str(ROOT / "benchmarks" / "run.py")]
PARTS = "collecting", "online", "offline"
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
PR_SET_PDEATHSIG = 1


@dataclasses.dataclass(frozen=True)
class Task:
    part: str  # one of PARTS
    name: str
    product: str  # the file that it ends with
    needs: str  # a dataset that another task collects, or ""
    command: list[str]  # Python, the script, its flags, and last the run's folder

    @property
    def script(self) -> Path:
        return Path(self.command[1])

    @property
    def run_dir(self) -> Path:
        return Path(self.command[-1])

    @property
    def text(self) -> str:
        return shlex.join(self.command)

    def file(self, suffix: str) -> Path:
        return self.run_dir.parents[1] / "logs" / f"{self.name}.{suffix}"

    @property
    def stamp(self) -> list[str]:
        """What its .done file holds after a success, so that a changed command is not skipped."""
        return [self.name, self.product, self.needs, *self.command]

    def last_success(self) -> list[str]:
        with suppress(OSError, ValueError):
            return shlex.split(self.file("done").read_text("utf-8"))
        return []

    def is_done(self) -> bool:
        return Path(self.product).exists() and self.last_success() == self.stamp


def save(tasks: list[Task], out: Path) -> Path:
    """Write the list that workers read. Each call has one of its own."""
    try:
        for folder in ("logs", "runs"):
            (out / folder).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", prefix="tasks.", dir=out / "logs", delete=False) as f:
            json.dump([vars(task) for task in tasks], f, indent=1)
    except OSError as error:
        raise Refusal(f"cannot write in --out {out}: {error.strerror}") from None
    return Path(f.name)


def load(task_file: Path) -> list[Task]:
    return [Task(**fields) for fields in json.loads(task_file.read_bytes())]


@contextmanager
def family() -> Iterator[list[subprocess.Popen]]:
    """Children that a signal is passed on to, and that are waited for, so that each run saves."""
    children: list[subprocess.Popen] = []
    heard = itertools.count()

    def stop(number: int, _: object) -> None:
        if not next(heard):  # Ctrl-C reaches a worker twice, and the second must not end its wait
            sys.exit(128 + number)

    for number in SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
            signal.signal(number, stop)
    try:
        yield children
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.wait()


def launch(command: list[str], cores: list[int] | None = None, **options: Any) -> subprocess.Popen:
    """Start a process that gets SIGTERM if this one dies, even by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it from us, as SIGTERM
        os.sched_setaffinity(0, cores or os.sched_getaffinity(0))

    return subprocess.Popen(command, preexec_fn=prepare, **options)


@contextmanager
def holding(lock: Path, notice: str) -> Iterator[None]:
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(notice)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def run_task(task: Task) -> int:
    lock = task.file("log").with_name(f".{task.name}.lock")
    with family() as children, holding(lock, f"waiting  {task.name}: another call has it"):
        copy, before = task.run_dir / task.script.name, task.last_success()
        edited = copy.exists() and copy.read_bytes() != task.script.read_bytes()
        note = f" (begun by another text of {task.script.name})" * edited
        # Only an offline script can tell whether its data and labels are still the same.
        if task.is_done() and task.part != "offline":
            print(f"skipped  {task.name}{note}")
            return 0
        if edited and before and str(task.script) not in before:
            return fail(task, "another script of this name trained here")
        collected = Path(task.needs), Path(task.needs.removesuffix(".npz"), "result.json")
        if task.needs and not all(path.exists() for path in collected):  # or only in part
            return fail(task, f"its dataset was not collected: {task.needs}")
        if (task.run_dir / "result.json").exists():
            note += " (it had finished, and goes on only to a larger total)"
        print(f"started  {task.name}{note}")

        if before == task.stamp:
            task.file("done").unlink()
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        with task.file("log").open("ab") as log:
            env = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
            children.append(launch(task.command, env=env, stdout=log, stderr=log))
        if status := children[0].wait():
            return fail(task, f"exit status {status}")
        task.file("done").write_text(shlex.join(task.stamp), "utf-8")
        print(f"finished {task.name}")
        return 0


def fail(task: Task, cause: str) -> int:
    with task.file("log").open("a", encoding="utf-8") as log:
        print("benchmark.sh:", cause, file=log)
    print(f"FAILED   {task.name}")
    return 1


def conclude(tasks: list[Task]) -> int:
    """Write the report, name each failed task, and fail if there is one."""
    out, report = tasks[0].run_dir.parents[1], ROOT / "benchmarks" / "report.py"
    with holding(out / "logs" / ".report.lock", "waiting  for another call's report"):
        status = subprocess.call([sys.executable, report, out / "runs", "--out", out / "report"])
    failed = [task.file("log") for task in tasks if not task.is_done()]
    for log in failed:
        lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
        words = [line for line in lines if any(map(str.isalnum, line))]
        print(f"FAILED: {log}", *words[-4:], sep="\n  ", file=sys.stderr)
    if failed:
        print("Call again to resume them. Other flags need a new --name or --out.", file=sys.stderr)
    return 1 if status or failed else 0
