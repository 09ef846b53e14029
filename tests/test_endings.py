"""However a run ends, its work is kept. Tests of plumbing alone are shared out among scripts."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import psutil
import pytest
from helpers import (
    ROOT,
    checkpoints,
    cli,
    refusal,
    result,
    run,
    saved_state,
    snapshot,
    start,
    wait_for,
)

import cql_jax as cql
import ppo_atari_jax as ppo
import rank_bc_jax as rank
import sac_bn_jax as bn
import sac_jax as sac
import sac_rnn_jax as rnn

OFFLINE = f"--dataset {shlex.quote(str(ROOT / 'examples/pendulum.npz'))} --batch-size 4"
ONLINE = "--num-envs 1 --batch-size 4 --buffer-size 200 --learning-starts 10"
MOODY = "--env-id toy_envs:Moody-v0 --hidden-sizes 8"
TINY = {
    sac: f"{MOODY} {ONLINE}",
    bn: f"{MOODY} {ONLINE} --critic-hidden-sizes 8",
    rnn: f"{MOODY} {ONLINE} --memory-size 4 --sequence-length 4 --burn-in 1",
    cql: f"{MOODY} {OFFLINE} --cql-n-actions 2",
    rank: f"{MOODY} {OFFLINE} --segment-length 4",
    ppo: """--num-envs 1 --num-steps 10 --num-minibatches 1 --update-epochs 1 --no-anneal-lr
        --env-kwargs '{"max_num_frames_per_episode": 100}'""",
}
NEVER = "--checkpoint-interval 1e9 --eval-interval 0"


def each(*scripts):
    return pytest.mark.parametrize("script", scripts or TINY, ids=lambda script: script.__name__)


def flags(script, total=40, mood="", folder="run"):
    length = "--total-updates" if script in (cql, rank) else "--total-timesteps"
    moody = f"--env-kwargs '{json.dumps({'mood': mood})}'" if mood and script is not ppo else ""
    return f"{TINY[script]} {length} {total} {moody} --eval-episodes 1 --run-dir {folder}"


def failing(script, when):
    """The script as a program. PPO's emulator has no moods, so it is made to fail `when`."""
    if script is not ppo:
        return script
    Path("launch.py").write_text(f"""
import itertools, pathlib, sys
sys.path.insert(0, {str(ROOT)!r})
import ppo_atari_jax as ppo
step, calls = ppo.Atari.step, itertools.count(1)
def unplugged(self, actions):
    if next(calls) == {when} and not pathlib.Path("calm").exists():
        raise ConnectionError("the cable came out")
    return step(self, actions)
ppo.Atari.step = unplugged
ppo.main()
""")
    return "launch.py"


def is_training(folder="run"):
    return any(b"charts/seconds" in log.read_bytes() for log in Path(folder).glob("events*"))


@each(sac, bn, rnn, ppo)
def test_an_env_that_raises_costs_no_step(script):
    export = "--save-dataset data.npz" * (script in (sac, bn))
    output = run(failing(script, 31), f"{flags(script, mood='fails')} {export}", status=1)
    assert output.splitlines()[-1] == "ConnectionError: the cable came out"
    assert checkpoints("run") == [30]
    assert not export or len(np.load("data.npz")["rewards"]) == 30
    cli(script, f"{flags(script, mood='fails')} {export}")
    assert result("run")["steps"] == 40
    assert not export or len(np.load("data.npz")["rewards"]) == 40


@each(sac, rnn, rank, ppo)
def test_a_failed_last_evaluation_is_all_that_is_redone(script):
    output = run(failing(script, 41), flags(script, mood="fails when judged"), status=1)
    assert "the cable came out" in output
    before = snapshot("run/checkpoints/40")
    assert before and not Path("run/result.json").exists()
    Path("calm").touch()
    cli(script, flags(script, mood="fails when judged"))
    assert len(result("run")["eval_returns"]) == 1
    assert snapshot("run/checkpoints") == before


@each(sac, rnn)
def test_ctrl_c_that_also_ends_the_envs_own_process_saves(script):
    process = start(script, flags(script, mood="remote"), start_new_session=True)
    wait_for(process, Path("waiting").exists)
    os.killpg(process.pid, signal.SIGINT)
    output, _ = process.communicate(timeout=120)
    assert (process.returncode, checkpoints("run")) == (130, [30])
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("script", "saved"), [(sac, 30), (rnn, 30), (cql, 40)], ids=["sac", "rnn", "cql in evaluation"]
)
def test_a_second_signal_ends_a_hung_env_and_saves(script, saved):
    process = start(script, f"{flags(script, mood='hangs')} --eval-episodes 9")
    wait_for(process, Path("waiting").exists)
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):  # the first waits for the step to end
        process.wait(timeout=1)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=120)
    assert (process.returncode, checkpoints("run")) == (130, [saved])


@each(bn, cql, ppo)
def test_an_extension_that_is_hung_up_on_loses_nothing_of_the_finished_run(script, capsys):
    folder = Path("odd [1]\\name")
    first = f"{flags(script, folder=shlex.quote(str(folder)))} --checkpoint-interval 20"
    cli(script, f"{first} --keep-checkpoints 2")
    finished, kept = result(folder), snapshot(folder / "checkpoints")

    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    longer = f"{flags(script, '1e9', folder=shlex.quote(str(folder)))} {NEVER} --log-interval 10"
    for log in folder.glob("events*"):
        log.unlink()
    process = start(script, longer, env=buffered)
    assert any("Extending a finished run" in line for line in process.stdout)  # before it exits
    wait_for(process, lambda: is_training(folder))
    assert f"delete {folder.resolve() / '.lock'}" in refusal(script, first, capsys)
    process.send_signal(signal.SIGHUP)
    process.communicate(timeout=120)

    assert process.returncode == 129
    assert checkpoints(folder)[:2] == [20, 40] and len(checkpoints(folder)) == 3
    assert kept.items() <= snapshot(folder / "checkpoints").items()
    assert json.loads((folder / "result_40.json").read_text()) == finished
    cli(script, f"{first} --keep-checkpoints 2")
    assert "already finished" in capsys.readouterr().out
    assert callable(script.load_policy(folder))
    assert [path.name for path in Path().iterdir()] == [folder.name]


def test_a_script_trains_under_a_profiler_which_is_then_the_main_module():
    profiler = [sys.executable, "-m", "cProfile", "-o", "profile"]
    subprocess.run([*profiler, sac.__file__, *shlex.split(flags(sac))], check=True)
    assert result("run")["steps"] == 40


def test_nohup_keeps_a_run_going():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process = start(sac, f"{flags(sac, '1e9')} {NEVER}")
    signal.signal(signal.SIGHUP, previous)
    wait_for(process, is_training)
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=120)
    assert process.returncode == 143  # the first signal that is heard gives the status


def wandb_exit_codes():
    from wandb.proto.wandb_internal_pb2 import Record

    codes = []
    for log in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        data, at = log.read_bytes(), 7  # a header, then blocks of 32 KB of length-prefixed records
        while at + 7 <= len(data):
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            record = Record.FromString(data[at + 7 : at + 7 + length] if kind == 1 else b"")
            codes += [record.exit.exit_code] if record.HasField("exit") else []
            at += 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
    return codes


@pytest.mark.parametrize("whole_group", [True, False])
def test_wandb_neither_stops_a_save_nor_calls_a_stopped_run_failed(whole_group, capsys):
    tracked = f"{flags(sac, '1e9')} {NEVER} --track"
    process = start(sac, tracked, start_new_session=True)
    wait_for(process, is_training)
    assert "in use" in refusal(sac, tracked, capsys)
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1  # the second launch told it nothing
    if whole_group:
        for helper in psutil.Process(process.pid).children(True):
            with suppress(psutil.NoSuchProcess):  # one helper's end can take the next with it
                helper.terminate()
    process.terminate()
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 143, output
    assert checkpoints("run") == [saved_state("run")["buffer"]["count"]]
    assert whole_group or wandb_exit_codes() == [0]


def test_wandb_hears_of_a_real_failure():
    run(sac, f"{flags(sac, mood='fails')} --track", status=1)
    assert wandb_exit_codes() == [1]


@each(bn, cql, ppo)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(script, capsys):
    cli(script, f"{flags(script)} --checkpoint-interval 20 --keep-checkpoints 2")
    shutil.copytree("run", "ruined")
    for file in [*Path("run").glob("checkpoints/40/**/d/*"), *Path("ruined").glob("**/d/*")]:
        file.write_bytes(file.read_bytes()[:20])

    before = snapshot("ruined")
    assert "no checkpoint that can" in refusal(script, flags(script, 50, folder="ruined"), capsys)
    assert snapshot("ruined") == before
    cli(script, flags(script, 50))
    assert "Checkpoint 40 cannot be read" in capsys.readouterr().out
    assert json.loads(Path("run/config.json").read_text())["resumes"] == [20]
    assert result("run")["steps"] == 50


@each(sac, rank)
def test_a_folder_with_no_checkpoint_starts_afresh(script):
    Path("run/checkpoints").mkdir(parents=True)  # as a kill at start-up can leave it
    cli(script, flags(script, 10))
    shutil.rmtree("run/checkpoints")
    Path("run/result.json").unlink()
    Path("run", Path(script.__file__).name).write_text("# a fork that crashed")
    cli(script, f"{flags(script, 10)} --seed 2")
    assert result("run")["steps"] == 10
    assert [p.read_bytes() for p in Path("run").glob("*.py")] == [
        Path(script.__file__).read_bytes()
    ]


def test_a_lock_left_on_another_node_is_named(capsys, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # as where flock is missing
    Path("run").mkdir()
    Path("run/.lock").write_text("4242\nanother-node\n")
    assert f"delete {Path('run/.lock').resolve()}" in refusal(sac, flags(sac), capsys)
    Path("run/.lock").unlink()
    cli(sac, flags(sac))
    assert result("run")["steps"] == 40


def test_load_policy_works_while_training_replaces_its_checkpoint():
    process = start(sac, f"{flags(sac, '1e9')} --checkpoint-interval 1")
    wait_for(process, lambda: checkpoints("run"))
    first = checkpoints("run")[-1]
    try:
        while max(checkpoints("run")) < first + 15:
            assert sac.load_policy("run")(np.zeros(3)).shape == (1,)
    finally:
        process.kill()
        process.communicate()


def test_an_export_replaces_only_what_this_run_wrote(capsys):
    export = "--save-dataset data.npz"
    Path("data.npz").write_text("the user's")
    assert "did not write it" in refusal(sac, f"{flags(sac)} {export}", capsys)
    Path("data.npz").unlink()
    cli(sac, f"{flags(sac, 20)} {export}")
    cli(sac, flags(sac, 30))
    cli(sac, f"{flags(sac, 30)} {export}")
    assert len(np.load("data.npz")["rewards"]) == 30
    assert "did not write it" in refusal(sac, f"{flags(sac, folder='other')} {export}", capsys)
    Path("data.npz").write_text("the user's")
    assert "did not write it" in refusal(sac, f"{flags(sac, 50)} {export}", capsys)
    assert Path("data.npz").read_text() == "the user's"


@each(sac, rnn)
@pytest.mark.parametrize(
    "env",
    [
        "--env-id toy_envs:Watched-v0 --num-envs 6",
        """--env-kwargs '{"mood": "arrays"}'""",
        """--env-kwargs '{"mood": "exclusive"}' --eval-episodes 0""",
    ],
)
def test_envs_with_ways_of_their_own_train(script, env):
    cli(script, f"{flags(script, '4e1')} {env}")
    assert result("run")["steps"] == (42 if "--num-envs" in env else 40)
    assert result("run")["eval_returns"] == ([] if "exclusive" in env else [5])


@each(sac, rnn, cql, rank)
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("--env-id toy_envs:Whitened-v0", "scale by constants"),
        ("--env-id toy_envs:Rescored-v0", "running statistics"),
        ("""--env-kwargs '{"mood": "boundless"}'""", "unbounded"),
        ("""--env-kwargs '{"mood": "misconfigured"}'""", "KeyError: 'host' (toy_envs.py, line"),
    ],
)
def test_envs_that_would_give_wrong_results_are_refused(script, env, cause, capsys):
    assert cause in refusal(script, f"{flags(script)} {env}", capsys)


@each(sac, rnn, cql, rank)
def test_eval_only_adds_to_the_runs_env_kwargs_and_refuses_what_it_cannot_use(script, capsys):
    cli(script, f"""{flags(script)} --env-kwargs '{{"pay": 3}}'""")
    cli(script, """--eval-only --run-dir run --env-kwargs '{"max_episode_steps": 2}'""")
    assert "returns: [6.0]" in capsys.readouterr().out
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(
        json.dumps(config | {"args": config["args"] | {"track": True}})
    )
    with mock.patch("importlib.util.find_spec", return_value=None):  # a machine without wandb
        cli(script, "--eval-only --run-dir run")
    unusable = "--save-dataset data.npz" if script is sac else "--hidden-sizes 9"
    assert unusable.split()[0] in refusal(script, f"--eval-only --run-dir run {unusable}", capsys)


@pytest.mark.parametrize(
    ("script", "name"),
    [(cql, "dataset"), (rank, "scores"), (sac, "save-dataset"), (ppo, "run-dir")],
)
def test_an_empty_value_is_refused(script, name, capsys):
    assert f"--{name} is empty" in refusal(script, f"--{name} ''", capsys)


@pytest.mark.parametrize(
    ("script", "size"),
    [
        (sac, "--hidden-sizes 1e6 1e6"),
        (sac, "--batch-size 1e9 --hidden-sizes 256"),
        (sac, "--num-envs 1e8"),
        (rnn, "--batch-size 1e8 --hidden-sizes 256"),
        (rnn, "--memory-size 1e6"),
        (cql, "--cql-n-actions 1e8 --batch-size 256"),
        (rank, "--batch-size 1e7"),
        (ppo, "--num-envs 1e7"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_what_cannot_fit_in_memory_is_refused_by_name(script, size, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli(script, f"{flags(script)} {size}")
    assert f"lower {size.split()[0]}" in capsys.readouterr().err
    assert checkpoints("run") == []


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_counts(line, file, monkeypatch):
    for name, text in {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "2000000000\n"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sac, "Path", lambda first, *rest: Path(first.lstrip("/"), *rest))
    sac.require_memory(sac.Args(), 1.9e9)
    with pytest.raises(sac.BadInput, match="2.1 GB do not fit in 2.0 GB"):
        sac.require_memory(sac.Args(), 2.1e9)


def test_the_version_of_the_package_that_is_imported_is_recorded(monkeypatch):
    Path("later/tqdm-0.1.dist-info").mkdir(parents=True)
    Path("later/tqdm-0.1.dist-info/METADATA").write_text("Name: tqdm\nVersion: 0.1\n")
    monkeypatch.setattr(sys, "path", [*sys.path, "later"])
    cli(sac, flags(sac, 10))
    versions = json.loads(Path("run/config.json").read_text())["versions"]
    assert versions["tqdm"] == sys.modules["tqdm"].__version__
