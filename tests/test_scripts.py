"""What the scripts have in common."""

import ast
import dataclasses
import importlib
import re
import subprocess
import sys
import tomllib
from collections import defaultdict

import pytest
from helpers import ROOT, cli

SCRIPTS = sorted(path.stem for path in ROOT.glob("*_jax.py"))
STANDALONE = ["sac_jax", "sac_bn_jax", "cql_jax", "rank_bc_jax"]
OFFLINE = {"cql_jax", "rank_bc_jax"}
# Where a script has its own version of a name below the banner. All other copies must be equal.
ONLINE = set(SCRIPTS) - OFFLINE
OWN = dict.fromkeys(("make_policy", "load_policy", "open_evaluation"), ONLINE)
# The flags of a run, as opposed to those of an algorithm.
RUN_FLAGS = r"exp_name|seed|env_.*|num_envs|.*eval.*|.*_interval|keep_checkpoints|run_dir"
RUN_FLAGS += "|capture_video|track|wandb_.*|dataset|normalize_obs|save_dataset|log_info|best"


def source(script):
    return (ROOT / f"{script}.py").read_text(encoding="utf-8")


def test_copies_of_the_plumbing_are_the_same_text():
    copies = defaultdict(dict)
    for script in SCRIPTS:
        plumbing = source(script).split("# The algorithm ends here")[1].split("\n", 1)[1]
        for node in ast.parse(plumbing).body:
            text = ast.get_source_segment(plumbing, node)
            name = getattr(node, "name", text.split()[0])
            if script not in OWN.get(name, ()):
                copies[name][script] = text
    assert set(copies["Run"]) == set(SCRIPTS)
    assert set(copies["load_dataset"]) == OFFLINE
    assert [name for name, texts in copies.items() if len(set(texts.values())) > 1] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_plumbing_names_no_hyperparameter_and_no_layer(script):
    plumbing = source(script).split("# The algorithm ends here")[1]
    used = set(re.findall(r"\b(?:args|saved|Args)\.(\w+)", plumbing))
    used &= {field.name for field in dataclasses.fields(importlib.import_module(script).Args)}
    assert "seed" in used
    assert [name for name in used if not re.fullmatch(RUN_FLAGS, name)] == []
    assert not re.search(r"Dense|Conv|MLP", plumbing.replace("Convert", ""))


@pytest.mark.parametrize("script", STANDALONE)
def test_a_header_lists_all_that_is_imported_with_the_projects_bounds(script):
    header = re.search(r"# /// script\n(.*?)# ///", source(script), re.S)[1]
    needs = tomllib.loads(re.sub(r"(?m)^# ?", "", header))["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.sub(r"\[.*]", "", n) for n in needs} <= {re.sub(r"\[.*]", "", n) for n in project}
    imported = set(re.findall(r"(?m)^(?:import|from) (\w+)", source(script)))
    assert imported - sys.stdlib_module_names == {re.match(r"\w+", need)[0] for need in needs}


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_explains_every_flag(script, capsys):
    module = importlib.import_module(script)
    with pytest.raises(SystemExit, match="0"):
        cli(module, "--help")
    text, fields = capsys.readouterr().out, dataclasses.fields(module.Args)
    assert all(f"--{field.name.replace('_', '-')}" in text for field in fields)
    assert all(
        re.search(rf'\n    {field.name}: .*\n(.*\n    \)\n)?    """\w', source(script))
        for field in fields
    )


def test_importing_a_script_prints_nothing_and_starts_no_backend():
    code = (
        f"import {', '.join(SCRIPTS)}, jax; print(jax._src.xla_bridge.backends_are_initialized())"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout + done.stderr == "False\n"
