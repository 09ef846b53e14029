"""Each way to install, in a fresh environment. These need the package index: pytest -m install."""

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
    assert Path("log.npz").exists()


def install(*requirement):
    call(*UV, "venv", "-q", "--python", sys.executable, "env")
    call(*UV, "pip", "install", "-q", "--python", "env/bin/python", *requirement)


@pytest.mark.parametrize("script", ["sac_jax", "sac_bn_jax", "cql_jax", "rank_bc_jax"])
def test_a_script_alone_in_a_folder_runs_from_its_header(script):
    shutil.copy(ROOT / f"{script}.py", "fork.py")
    data = [] if script.startswith("sac") else ["--dataset", EXAMPLE, "--env-id", "Pendulum-v1"]
    assert_trains([*UV, "run", "-q", "--python", sys.executable, "fork.py"], script, *data)
    assert '"exp_name": "fork"' in Path(script, "config.json").read_text()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_gives_every_command_and_no_name_that_a_user_might_have(source):
    if source == "wheel":
        call(*UV, "build", "-q", "--wheel", "--python", sys.executable, "--out-dir", "dist", ROOT)
        install(f"{next(Path('dist').glob('*.whl'))}[onnx]")
        for script in TINY:
            assert_trains([f"env/bin/{script}"], script)
    else:
        install(f"onefile-rl[onnx] @ git+{ROOT.as_uri()}")
        assert_trains(["env/bin/python", "-m", "sac_jax"], "sac_jax")
        for script in TINY:
            call(f"env/bin/{script}", "--help")
    assert_converts()
    call("env/bin/export_onnx", "sac_jax", "--out", "policy.onnx")
    (record,) = Path("env").glob("lib/*/site-packages/onefile_rl-*/RECORD")
    names = {re.match(r"\w*", line)[0] for line in record.read_text().splitlines()}
    assert names - {"", "__pycache__"} == {*TINY, "common", "onefile_rl"}


def test_an_editable_install_gives_the_converter_and_its_extra():
    install("-e", f"{ROOT}[convert]")
    assert_converts()
    call("env/bin/python", "-c", "import pyarrow, sac_jax")
