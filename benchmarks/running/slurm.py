"""Submits the tasks as job arrays: offline runs wait for the datasets, and the report for all."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from running.options import Options, Refusal
from running.tasks import PARTS, RUN, Task

DEPENDENCY = re.compile(r"(?:--dependency=|-d)(.+)")
FOR_A_GPU = re.compile(r"-G|--(gres|gpu|tres-|[\w-]*-per-gpu)")


def submit(name: str, command: str, sbatch: list[str], after: list[str], options: Options) -> str:
    """The job's id. sbatch keeps only its last --dependency, so ours and the user's are joined."""
    waits = [found[1] for option in sbatch if (found := DEPENDENCY.fullmatch(option))]
    waits += [":".join(["afterany", *after])] if after else []
    output = f"{str(options.out).replace('%', '%%')}/logs/slurm-%j.out"
    words = ["sbatch", "--parsable", "--job-name", f"onefile-rl-{name}", "--requeue"]
    words += ["--open-mode", "append", "--output", output]
    words += [option for option in sbatch if not DEPENDENCY.fullmatch(option)]
    words += [f"--dependency={','.join(waits)}"] if waits else []
    words += ["--wrap", f"exec {command}"]
    if options.dry_run:
        print(shlex.join(words), file=sys.stderr)
        return name.upper()
    answer = subprocess.run(words, capture_output=True, text=True)
    if answer.returncode:
        raise Refusal(f"the {name} job was not accepted: {' '.join(answer.stderr.split())}")
    return answer.stdout.strip().partition(";")[0]


def submit_all(tasks: list[Task], task_file: Path, options: Options) -> int:
    jobs: dict[str, str] = {}
    for part in PARTS:
        if numbers := [number for number, task in enumerate(tasks, 1) if task.part == part]:
            limit = f"%{options.workers}" if options.workers else ""
            sbatch = [f"--array={numbers[0]}-{numbers[-1]}{limit}", *options.sbatch]
            command = f"{shlex.join([*RUN, '--task', str(task_file)])} $SLURM_ARRAY_TASK_ID"
            after = [jobs["collecting"]] if part == "offline" and "collecting" in jobs else []
            jobs[part] = submit(part, command, sbatch, after, options)
            print(f"job {jobs[part]}: {len(numbers)} {part}")
    sbatch = [option for option in options.sbatch if not FOR_A_GPU.match(option)]
    command = shlex.join([*RUN, "--conclude", str(task_file)])
    job = submit("report", command, sbatch, [*jobs.values()], options)
    print(f"job {job}: the report, and any failures, in {options.out}/logs/slurm-{job}.out")
    return 0
