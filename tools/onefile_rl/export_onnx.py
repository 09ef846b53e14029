"""Writes a run's feed-forward policy as an ONNX file, which runs without JAX.

python tools/export_onnx.py runs/my-run --best --out policy.onnx
"""

import dataclasses
import importlib.util
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import jax
import numpy as np
import tyro

from sac_jax import BadInput, Checkpoints, Spaces, refusing, require

OPSET, IR_VERSION = 17, 8  # onnxruntime has read these since 1.13
TOLERANCE = 1e-4  # of half an action's range; rounding is far below it, another network far above
CHECKS = 256


@dataclasses.dataclass(frozen=True)
class Args:
    """Export a policy of sac_jax.py, sac_bn_jax.py, cql_jax.py or rank_bc_jax.py to ONNX.

    To check the file, this runs the copy of the script that is in the run's folder.
    """

    run_dir: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """the run's folder"""
    out: Path
    """the new .onnx file"""
    best: bool = False
    """export the policy that scored highest, not the newest"""


@dataclasses.dataclass
class Policy:
    """What all the feed-forward scripts compute, from a flat raw observation."""

    mean: np.ndarray  # (obs,), float64 like the next three
    std: np.ndarray
    low: np.ndarray  # raw observations are clipped to these
    high: np.ndarray
    layers: list[dict]  # each a "kernel", a "bias" and maybe a layer "norm", with ReLU between
    limit: float  # of the last layer's output, before its tanh
    spaces: Spaces


def dense_layers(params: dict) -> list[dict]:
    """Flax's layers in the order that they are applied: a submodule's come before the head."""
    if "kernel" in params:
        return [params]
    if "LayerNorm_0" in params:
        *hidden, head = dense_layers({k: x for k, x in params.items() if "LayerNorm" not in k})
        return [*(x | {"norm": params[f"LayerNorm_{i}"]} for i, x in enumerate(hidden)), head]
    names = [name for name in params if isinstance(params[name], dict)]
    names.sort(key=lambda name: (name.startswith("Dense"), len(name), name))
    return [layer for name in names for layer in dense_layers(params[name])]


def read_policy(config: dict, saved: dict) -> Policy:
    spaces = Spaces.from_task(config)
    obs_size, action_size = spaces.sizes
    scaling = {"mean": 0, "std": 1, "low": -np.inf, "high": np.inf} | config.get("scaling", {})
    scaling |= {key: saved[key] for key in ("mean", "std") if key in saved}  # offline, format 1
    if moments := saved.get("obs_moments"):
        mean, std = np.float64(moments["mean"]), np.float64(np.sqrt(moments["var"]) + 1e-8)
        scaling = {"mean": mean, "std": std, "low": mean - 10 * std, "high": mean + 10 * std}
    *hidden, head = dense_layers(saved.get("actor", saved)["params"])
    means = {name: x[..., :action_size] for name, x in head.items()}  # the rest is the log std
    return Policy(
        **{name: np.full(obs_size, x, float) for name, x in scaling.items()},
        layers=[*hidden, means],
        limit=2.0 if config["args"].get("use_sde") else np.inf,
        spaces=spaces,
    )


def to_onnx(policy: Policy) -> bytes:
    from onnx import TensorProto, checker, helper, numpy_helper

    nodes: list[Any] = []
    constants: list[Any] = []

    def apply(op: str, *operands: Any, dtype: Any = np.float32, **attributes: Any) -> None:
        """Add an operation on the previous one's result and on constant operands."""
        names = [f"{op}_{len(nodes)}_{i}" for i in range(len(operands))]
        constants.extend(
            map(numpy_helper.from_array, [np.array(x, dtype) for x in operands], names)
        )
        before = nodes[-1].output[0] if nodes else "observation"
        nodes.append(helper.make_node(op, [before, *names], [f"{op}_{len(nodes)}"], **attributes))

    apply("Cast", to=TensorProto.DOUBLE)  # so that a large offset costs no more precision
    scaling = {"Max": policy.low, "Min": policy.high, "Sub": policy.mean, "Div": policy.std}
    for op, operand in scaling.items():
        apply(op, operand, dtype=float)
    apply("Cast", to=TensorProto.FLOAT)
    for layer in policy.layers[:-1]:
        apply("Gemm", layer["kernel"], layer["bias"])
        if norm := layer.get("norm"):
            apply("LayerNormalization", norm["scale"], norm["bias"], epsilon=1e-6)  # Flax's
        apply("Relu")
    apply("Gemm", policy.layers[-1]["kernel"], policy.layers[-1]["bias"])
    apply("Clip", -policy.limit, policy.limit)
    apply("Tanh")
    low, high = policy.spaces.action.low.ravel(), policy.spaces.action.high.ravel()
    to_bounds = {"Mul": (high - low) / 2, "Add": (high + low) / 2, "Max": low, "Min": high}
    for op, operand in to_bounds.items():
        apply(op, operand)
    apply("Reshape", [-1, *policy.spaces.action.shape], dtype=np.int64)
    nodes[-1].output[0] = "action"

    def port(name: str, *shape: int) -> list:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])]

    ports = port("observation", len(policy.mean)), port("action", *policy.spaces.action.shape)
    graph = helper.make_graph(nodes, "policy", *ports, constants)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    checker.check_model(model, full_check=True)
    return model.SerializeToString()


def own_script(run_dir: Path) -> Any:
    """The newest text of the script that trained this run, as a module."""

    def first_step(path: Path) -> int:
        return int(found[1]) if (found := re.search(r"_from_(\d+)$", path.stem)) else 0

    copies = [path for path in run_dir.glob("*.py") if b"FORMAT_VERSION = " in path.read_bytes()]
    require(copies, f"{run_dir} has lost its copy of the script, which the export is checked by")
    spec: Any = importlib.util.spec_from_file_location("trained_by", max(copies, key=first_step))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(Path(spec.origin).read_bytes(), spec.origin, "exec"), vars(module))  # no .pyc
    return module


def observations(policy: Policy) -> np.ndarray:
    """Flat ones (CHECKS, obs), from near the usual to far beyond it."""
    space, rng = policy.spaces.observation, np.random.default_rng(0)
    spread = np.geomspace(0.1, 20, CHECKS)[:, None] * rng.normal(size=(CHECKS, len(policy.mean)))
    space.seed(0)
    valid = np.array([gym.spaces.flatten(space, space.sample()) for _ in range(CHECKS)])
    # Small whole numbers, such as one-hot codes, must stay valid.
    whole = ((valid == valid.round()) & (np.abs(valid) < 2**16)).all(axis=0)
    return np.where(whole, valid, policy.mean + policy.std * spread).astype(np.float32)


def difference(model: bytes, policy: Policy, reference: Any) -> float:
    """The most that an action differs from the reference's, in halves of its range."""
    import onnxruntime

    flat, spaces = observations(policy), policy.spaces
    (ours,) = onnxruntime.InferenceSession(model).run(None, {"observation": flat})
    theirs = [reference(gym.spaces.unflatten(spaces.observation, row)) for row in flat]
    half_range = (spaces.action.high - spaces.action.low) / 2
    return float(np.max(np.abs(ours - theirs) / np.where(half_range, half_range, 1)))


def export(args: Args) -> None:
    run_dir, out = args.run_dir.expanduser(), args.out.expanduser()
    installed = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    require(installed, "exporting needs pip install '.[onnx]'")
    require(out.suffix == ".onnx", f"--out {out} must end in .onnx")
    require(not out.exists(), f"{out} exists already: give another name, or delete it")
    with refusing(f"{run_dir} is not a run folder"):
        config = json.loads((run_dir / "config.json").read_bytes())
        feed_forward = "spaces" in config and "memory_size" not in config["args"]
    require(feed_forward, "recurrent SAC's and PPO's policies cannot be exported")

    with refusing("cannot load the policy with the run's own script"):
        load_policy = own_script(run_dir).load_policy
        reference = load_policy(run_dir, best=True) if args.best else load_policy(run_dir)
    saved = jax.device_get(Checkpoints(run_dir, args.best).policy())
    problem = "this run's network is not one of the scripts' own, so it cannot be exported"
    with refusing(problem):
        policy = read_policy(config, saved)
        gap = difference(model := to_onnx(policy), policy, reference)
    way_out = "if it is still training, try again"
    require(gap < TOLERANCE, f"{problem}: actions differ by {gap:.2g} ({way_out})")

    with refusing(f"cannot write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as folder:
            Path(folder, out.name).write_bytes(model)
            Path(folder, out.name).replace(out)
    sizes = "observations of size {}, actions of size {}".format(*policy.spaces.sizes)
    print(f"wrote {out}: {sizes}, within {gap:.1g} of load_policy")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # a GPU's products are too coarse to compare with
    try:
        export(tyro.cli(Args))
    except BadInput as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2)
