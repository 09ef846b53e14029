"""Each way to install. These need the package index: pytest -m install."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, result

pytestmark = pytest.mark.install
UV = [sys.executable, "-m", "uv"]
EXAMPLE = ROOT / "examples" / "pendulum.npz"
TINY = {
    "sac_jax": "--env-id Pendulum-v1 --total-timesteps 20 --learning-starts 10 --buffer-size 20",
    "sac_bn_jax": "--env-id Pendulum-v1 --total-timesteps 20 --learning-starts 10 --buffer-size 20",
    "sac_rnn_jax": "--total-timesteps 20 --learning-starts 10 --buffer-size 200",
    "cql_jax": "--total-updates 2 --batch-size 4",
    "rank_bc_jax": "--total-updates 2 --batch-size 4",
    "ppo_atari_jax": "--total-timesteps 8 --num-envs 1 --num-steps 8",
}


def call(*command):
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": ""})


def assert_trains(command, script, *extra):
    call(*command, *TINY[script].split(), *extra, "--eval-episodes", "1", "--run-dir", script)
    assert len(result(script)["eval_returns"]) == 1


def assert_converts():
    Path("log.csv").write_text("episode,x,action\n0,1,0.5\n")
    call("env/bin/convert_dataset", "log.csv", "log.npz")
    Path("log.npz").unlink()  # which fails if it was not written


def install(*requirement):
    """Leaves exactly this in env. What was there already keeps its bytecode, which saves time."""
    call(*UV, "venv", "-q", "--allow-existing", "--python", sys.executable, "env")
    options = "--python env/bin/python --exact --reinstall-package onefile-rl"
    call(*UV, "pip", "install", "-q", *options.split(), *requirement)


def assert_exports_and_shadows_nothing():
    Path("policy.onnx").unlink(missing_ok=True)
    call("env/bin/export_onnx", "sac_jax", "--out", "policy.onnx")
    (record,) = Path("env").glob("lib/*/site-packages/onefile_rl-*/RECORD")
    names = {re.match(r"\w*", line)[0] for line in record.read_text().splitlines()}
    assert names - {"", "__pycache__"} == {*TINY, "common", "onefile_rl"}


def test_a_wheel_a_git_url_and_an_editable_install_each_give_the_commands():
    call(*UV, "build", "-q", "--wheel", "--python", sys.executable, "--out-dir", "dist", ROOT)
    install(f"{next(Path('dist').glob('*.whl'))}[onnx]")
    for script in TINY:
        assert_trains([f"env/bin/{script}"], script)
    assert_converts()
    assert_exports_and_shadows_nothing()

    install(f"onefile-rl[onnx] @ git+{ROOT.as_uri()}")
    shutil.rmtree("sac_jax")
    assert_trains(["env/bin/python", "-m", "sac_jax"], "sac_jax")
    for script in TINY:
        call(f"env/bin/{script}", "--help")
    assert_converts()
    assert_exports_and_shadows_nothing()

    install("-e", f"{ROOT}[convert]")
    assert_converts()
    call("env/bin/python", "-c", "import pyarrow, sac_jax")


def test_a_script_alone_in_a_folder_runs_from_its_header():
    """They take turns in one environment, from which --exact removes what a header omits."""
    command = [*UV, "run", "-q", "--exact", "--python", sys.executable, "fork.py"]
    for script in ["sac_jax", "sac_bn_jax", "cql_jax", "rank_bc_jax"]:
        shutil.copy(ROOT / f"{script}.py", "fork.py")
        data = [] if script.startswith("sac") else ["--dataset", EXAMPLE, "--env-id", "Pendulum-v1"]
        assert_trains(command, script, *data)
        assert '"exp_name": "fork"' in Path(script, "config.json").read_text()
