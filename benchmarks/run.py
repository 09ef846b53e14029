"""What benchmark.sh runs. Its workers and Slurm's jobs call this file too, with a list of tasks."""

import sys
from pathlib import Path

from running import local, slurm
from running.options import Refusal, parse
from running.plan import plan
from running.tasks import conclude, load, run_task, save


def benchmark(words: list[str]) -> int:
    options = parse(words)
    tasks, task_file = plan(options), options.out / "logs" / "tasks"
    if options.dry_run:
        for task in tasks:
            print("# finished: " * task.is_done() + task.text)
    else:
        task_file = save(tasks, options.out)
    if options.slurm:
        return slurm.submit_all(tasks, task_file, options)
    return 0 if options.dry_run else local.run_all(tasks, task_file, options.workers)


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    match sys.argv[1:]:
        case ["--task", task_file, number]:
            return run_task(load(Path(task_file))[int(number) - 1])
        case ["--conclude", task_file]:
            return conclude(load(Path(task_file)))
    try:
        return benchmark(sys.argv[1:])
    except Refusal as error:
        print("error:", error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
