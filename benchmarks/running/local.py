"""Runs the tasks on this machine. Each worker has cores of its own and a share of a GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

from running.tasks import RUN, Task, conclude, family, launch

GPU_WORKERS = 4  # processes take turns on a card, so more would only split its memory
MEMORY_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # jaxlib takes only one


def default_workers(cores: int) -> int:
    ask = [sys.executable, "-c", "import jax; exit(jax.default_backend() != 'cpu')"]
    return GPU_WORKERS if cores > GPU_WORKERS and subprocess.call(ask) else cores


def run_all(tasks: list[Task], task_file: Path, workers: int | None) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cores = sorted(os.sched_getaffinity(0))
    workers = min(workers or default_workers(len(cores)), len(tasks))
    if not any(name in os.environ for name in MEMORY_SHARE):
        os.environ[MEMORY_SHARE[0]] = f"{0.9 / workers:.3f}"
    share = max(len(cores) // workers, 1)
    slots: list[subprocess.Popen | None] = [None] * workers

    def free_slot() -> int | None:
        return next((i for i, p in enumerate(slots) if not p or p.poll() is not None), None)

    with family() as children:
        for number, task in enumerate(tasks, 1):
            for earlier, child in zip(tasks, children, strict=False):
                if earlier.product == task.needs:
                    child.wait()
            while (slot := free_slot()) is None:
                time.sleep(0.05)
            own = cores[slot * share % len(cores) :][:share]
            children.append(launch([*RUN, "--task", str(task_file), str(number)], own))
            slots[slot] = children[-1]
        for child in children:
            child.wait()
    return conclude(tasks)
