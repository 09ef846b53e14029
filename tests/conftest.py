import gc
import os
import runpy
import signal
import tempfile
from pathlib import Path

import pytest

# Set before JAX is imported, here and in the processes that tests start: they share compilations.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", tempfile.mkdtemp(prefix="onefile-rl-tests-"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tiny networks: compiling is the cost
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # for toy_envs:Name-v0
os.environ["HF_HUB_OFFLINE"] = "1"  # so Minari's download fails without trying the network
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))
# Under nohup or `&` these are ignored, and the processes that tests signal would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, with no Minari datasets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    """Each compiled kernel maps memory, and XLA crashes at Linux's limit of 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        import jax  # only after the settings above

        jax.clear_caches()
        gc.collect()
