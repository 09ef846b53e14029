"""benchmark.sh, mostly with a stand-in for a script that does as it is told and costs nothing."""

import csv
import importlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tyro
from helpers import ROOT, result, wait_for
from running import local
from tensorboardX import SummaryWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="benchmark.sh needs Linux")
OUT = Path("my 'out'")
STAND_IN = """
import json, os, pathlib, signal, sys, time
run = pathlib.Path(sys.argv[-1])
seed = sys.argv[sys.argv.index("--seed") + 1]
run.mkdir(exist_ok=True)
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), (run / "saved").touch(), sys.exit(143)))
seen = {"argv": sys.argv, "cores": list(os.sched_getaffinity(0)), "env": dict(os.environ)}
with open(run / "launches", "a") as file:
    print(json.dumps(seen), file=file)
while os.path.exists(f"hold-{seed}"):
    time.sleep(0.01)
if os.path.exists(f"fail-{seed}"):
    sys.exit("it broke")
args = {"env_id": "E", "exp_name": "fork", "seed": int(seed)}
(run / "config.json").write_text(json.dumps({"args": args}))
(run / "events.out.tfevents.1").write_bytes(pathlib.Path("events").read_bytes())
(run / "fork.py").write_text(pathlib.Path(__file__).read_text())
(run / "result.json").write_text("{}")
"""


@pytest.fixture(autouse=True)
def stand_in(empty_folder):
    with SummaryWriter("log") as writer:
        writer.add_scalar("charts/seconds", 1, 10)
        writer.add_scalar("eval/episodic_return", 1, 10)
    next(Path("log").iterdir()).rename("events")
    Path("fork.py").write_text(STAND_IN)


def start(*options, **variables):
    return subprocess.Popen(
        [ROOT / "benchmark.sh", "--out", OUT, *options],
        env=os.environ | {"PYTHON": sys.executable} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output


def folder(seed):
    return OUT / "runs" / f"Pendulum-v1__fork__{seed}"


def launches(seed):
    path = folder(seed) / "launches"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def plan(*options):
    return [shlex.split(line) for line in finish(start("--dry-run", *options)).splitlines()]


def value(command, flag):
    return command[command.index(flag) + 1]


@pytest.mark.parametrize("preset", ["quick", "published", "full"])
def test_a_preset_has_valid_commands_for_all_scripts_with_datasets_first(preset):
    commands, datasets = plan("--preset", preset), {None}
    assert {Path(command[1]) for command in commands} == set(ROOT.glob("*_jax.py"))
    assert len({value(command, "--run-dir") for command in commands}) == len(commands)
    for _, path, *flags in commands:
        if "--seed" not in flags or value(flags, "--seed") == "1":
            script = importlib.import_module(Path(path).stem)
            args = tyro.cli(script.Args, args=flags)
            script.check_flags(args)
            datasets.add(getattr(args, "save_dataset", None))
            assert getattr(args, "dataset", None) in datasets
    assert not OUT.exists()


def test_envs_go_to_the_scripts_that_take_them():
    commands = plan(
        "--envs", "Ant-v4", "ALE/Pong-v5", "--seeds", "7", "--steps=64", "--updates", "9"
    )
    assert [(Path(c[1]).stem, value(c, "--env-id")) for c in commands[1:]] == [
        ("sac_jax", "Ant-v4"), ("sac_bn_jax", "Ant-v4"), ("sac_rnn_jax", "Ant-v4"),
        ("ppo_atari_jax", "ALE/Pong-v5"), ("cql_jax", "Ant-v4"), ("rank_bc_jax", "Ant-v4"),
    ]  # fmt: skip
    assert [value(c, "--total-timesteps") for c in commands[:5]] == ["64"] * 5
    assert [value(c, "--total-updates") for c in commands[5:]] == ["9"] * 2
    assert [value(c, "--seed") for c in commands[1:]] == ["7"] * 6


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("*_jax.py")))
def test_a_fork_with_our_file_name_gets_the_same_runs_under_its_own_name(script):
    Path("my fork").mkdir()
    renamed = re.sub("cql_n_actions|segment_length|burn_in", "mine", (ROOT / script).read_text())
    Path("my fork", script).write_text(renamed)
    *_, ours, fork = plan("--scripts", script, f"my fork/{script}", "--seeds", "1", "--name", "x")
    assert (value(ours, "--exp-name"), value(fork, "--exp-name")) == (
        f"{script[:-3]}-x",
        f"my fork-{script[:-3]}-x",
    )
    assert (ours[2:7], ours[8:-1]) == (fork[2:7], fork[8:-1])


def test_an_own_dataset_needs_no_collecting():
    (command,) = plan("--scripts", "cql_jax", "--seeds", "1", "--", "--dataset", "mine.npz")
    assert (command.count("--dataset"), value(command, "--dataset")) == (1, "mine.npz")


def test_flags_arrive_intact_a_failure_stops_nothing_and_a_second_call_redoes_only_that():
    flags = ["--env-kwargs", """{"a b": "it's $HOME `x` *"}""", "", "two\nlines"]
    options = "--scripts", "fork.py", "--seeds", "1", "2", "3", "--workers", "2", "--", *flags
    Path("fail-1").touch()
    output = finish(start(*options), status=1)
    assert f"FAILED: {OUT.resolve()}/logs/{folder(1).name}.log\n  it broke\n" in output
    assert "exit status 1" in output
    assert output.count("FAILED:") == 1
    first, second = launches(1)[0], launches(2)[0]
    assert first["argv"][-6:-2] == flags
    assert first["env"]["XLA_CLIENT_MEM_FRACTION"] == "0.450"
    if len(os.sched_getaffinity(0)) > 1:
        assert not set(first["cores"]) & set(second["cores"])
    Path("fail-1").unlink()
    assert "| E | fork | 10 steps | 3 |" in finish(start(*options))
    assert [len(launches(seed)) for seed in (1, 2, 3)] == [2, 1, 1]
    finish(start(*options[:4], "--steps", "99999"))  # another command is for the script to judge
    assert len(launches(1)) == 3


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGKILL, os.kill)],
)
def test_a_signal_lets_the_runs_save_and_leaves_no_process(number, send):
    Path("hold-1").touch(), Path("hold-2").touch()
    process = start("--scripts", "fork.py", "--seeds", "1", "2", "3", "--workers", "2")
    wait_for(process, lambda: launches(1) and launches(2))
    family = psutil.Process(process.pid).children(recursive=True)
    send(process.pid, number)
    finish(process, -number if number == signal.SIGKILL else 128 + number)
    assert [(folder(seed) / "saved").exists() for seed in (1, 2, 3)] == [True, True, False]
    alive = psutil.wait_procs(family, timeout=2)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_another_script_of_the_same_name_does_not_inherit_a_result():
    finish(start("--scripts", "fork.py", "--seeds", "1"))
    Path("other").mkdir()
    Path("other/fork.py").write_text(STAND_IN + "# changed")
    assert "another script" in finish(start("--scripts", "other/fork.py", "--seeds", "1"), status=1)
    Path("fork.py").write_text(STAND_IN + "# changed")
    assert "another text" in finish(start("--scripts", "fork.py", "--seeds", "1"))
    assert len(launches(1)) == 1


def test_two_calls_never_train_in_one_folder():
    Path("hold-1").touch()
    first = start("--scripts", "fork.py", "--seeds", "1")
    wait_for(first, lambda: launches(1))
    second = start("--scripts", "fork.py", "--seeds", "1")
    assert second.stdout.readline().startswith("waiting")
    Path("hold-1").unlink()
    finish(first), finish(second)
    assert len(launches(1)) == 1


def test_a_real_offline_run_learns_from_the_dataset_collected_before_it():
    options = "--scripts rank_bc_jax --seeds 1 --steps 600 --updates 2 --workers 2"
    finish(start(*options.split(), "--", "--eval-episodes", "1", "--eval-interval", "1"))
    (row,) = csv.DictReader((OUT / "report" / "scores.csv").read_text().splitlines())
    expected = result(OUT / "runs" / "Pendulum-v1__rank_bc_jax__1")["eval_return_mean"]
    assert (row["name"], float(row["mean"])) == ("rank_bc_jax", pytest.approx(expected))


def test_a_dataset_that_has_changed_is_refused_and_not_skipped():
    data = dict(np.load(ROOT / "examples" / "pendulum.npz"))
    options = "--scripts rank_bc_jax --seeds 1 --updates 2 -- --eval-episodes 1 --dataset mine.npz"
    np.savez("mine.npz", **data)
    finish(start(*options.split()))
    np.savez("mine.npz", **data | {"rewards": -data["rewards"]})
    assert "its dataset changed" in finish(start(*options.split()), status=1)


def test_a_sweep_is_a_grid_of_variants_named_by_their_values():
    sweeps = ["--sweep", "--hidden_sizes", "8 8", "16", "--sweep", "layer-norm", "true", "False"]
    commands = plan("--scripts", "sac_jax", "--seeds", "1", "--name", "x", *sweeps)
    flags = {value(c, "--exp-name"): " ".join(c[c.index("2000") + 1 : -2]) for c in commands}
    assert flags == {
        "sac_jax-x-hidden-sizes=8 8-layer-norm=true": "--hidden-sizes 8 8 --layer-norm",
        "sac_jax-x-hidden-sizes=8 8-layer-norm=False": "--hidden-sizes 8 8 --no-layer-norm",
        "sac_jax-x-hidden-sizes=16-layer-norm=true": "--hidden-sizes 16 --layer-norm",
        "sac_jax-x-hidden-sizes=16-layer-norm=False": "--hidden-sizes 16 --no-layer-norm",
    }


def test_each_swept_env_has_a_dataset_of_its_own():
    sweep = "--sweep", "env-kwargs", '{"g": 5}', '{"g": 9}'
    *collecting, low, high = plan("--scripts", "cql_jax", "--seeds", "1", *sweep)
    datasets = {value(c, "--env-kwargs"): value(c, "--save-dataset") for c in collecting}
    assert datasets == {value(c, "--env-kwargs"): value(c, "--dataset") for c in (low, high)}
    assert len(set(datasets.values())) == 2


def test_a_run_that_bash_stamped_as_done_is_skipped():
    (command,) = plan("--scripts", "fork.py", "--seeds", "1")
    finish(start("--scripts", "fork.py", "--seeds", "1"))
    words = folder(1).name, folder(1).resolve() / "result.json", "", *command
    stamp = subprocess.check_output(["bash", "-c", 'printf "%q " "$@"', "bash", *words])
    (OUT / "logs" / f"{folder(1).name}.done").write_bytes(stamp)
    assert "skipped" in finish(start("--scripts", "fork.py", "--seeds", "1"))


@pytest.mark.parametrize("name", local.MEMORY_SHARE)
def test_the_users_share_of_a_gpu_is_kept(name):
    finish(start("--scripts", "fork.py", "--seeds", "1", **{name: "0.2"}))
    assert {k: v for k, v in launches(1)[0]["env"].items() if "FRACTION" in k} == {name: "0.2"}


def test_a_gpu_gets_a_few_workers_and_a_cpu_one_per_core(monkeypatch):
    assert local.default_workers(32) == 32
    monkeypatch.setattr(local.subprocess, "call", lambda _: 1)  # as when JAX finds a GPU
    assert (local.default_workers(32), local.default_workers(2)) == (4, 2)


def test_the_report_asks_for_no_gpu_and_dependencies_add_up():
    sbatch = "--sbatch --gres=gpu:1 --sbatch --dependency=afterok:7 --sbatch --mem=2G"
    jobs = [job for job in plan("--slurm", *sbatch.split()) if job[0] == "sbatch"]
    assert [("--gres=gpu:1" in job, "--mem=2G" in job) for job in jobs] == [(1, 1)] * 3 + [(0, 1)]
    assert [word for job in jobs for word in job if word.startswith("--dependency")] == [
        "--dependency=afterok:7",
        "--dependency=afterok:7",
        "--dependency=afterok:7,afterany:COLLECTING",
        "--dependency=afterok:7,afterany:COLLECTING:ONLINE:OFFLINE",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--preset slow", "--preset"),
        ("--seeds 1,2", "spaces"),
        ("--seeds", "needs a value"),
        ("--steps 1e6", "whole number"),
        ("--workers 0", "above 0"),
        ("--tau 0.1", "after --"),
        ("--scripts nothing.py", "no script"),
        ("--scripts ppo_atari_jax --envs Ant-v4", "Atari"),
        ("--scripts sac_jax --envs Ant-v4 ALE/Pong-v5", "ALE/Pong-v5"),
        ("-- --dataset x.npz", "offline"),
        ("--sbatch --mem=1G", "--slurm"),
        ("--out fork.py/x", "cannot write"),
        ("-- --run_dir=x", "cannot go to every run"),
        ("--sweep seed 1 2", "cannot go to every run"),
        ("--sweep tau", "needs values"),
        ("--sweep tau 1 2 -- --tau=3", "only once"),
        ("--sweep tau 0.1 0.2", "ppo_atari_jax has no --tau"),
        (f"--name {'x' * 200}", "200 bytes"),
    ],
)
def test_bad_input_is_one_line(options, cause):
    (line,) = finish(start(*options.split()), status=2).splitlines()
    assert cause in line
    assert not OUT.exists()
