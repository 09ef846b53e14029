"""Drivers for the peers that are not packages. The user's clone of one is on PYTHONPATH.

Each calls the peer's own update, on batches drawn as the peer's training loop draws them.
"""

import collections
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

Trainer = Callable[[int], object]  # takes this many more updates
BATCH_SIZE, SEGMENT_LENGTH = 256, 100
SWITCHES = "cql_lagrange", "cql_max_target_backup"


def load(name: str) -> Any:
    """A peer's module, without its simulators and loggers, and with jax as lenient as it was."""
    import jax
    import jax.numpy as jnp

    def lenient_jit(function: Any, static_argnames: Any = None, **options: Any) -> Any:
        if isinstance(static_argnames, tuple):
            static_argnames = inspect.signature(function).parameters.keys() & static_argnames
        return jit(function, static_argnames=static_argnames, **options)

    for absent in ("d4rl", "gym", "wandb", "omegaconf"):
        sys.modules[absent] = mock.MagicMock(**{"OmegaConf.from_cli.return_value": {}})
    clip, jit = jnp.clip, jax.jit
    jnp.clip = lambda x, a_min=None, a_max=None, **new: clip(  # type: ignore[assignment,misc]
        x, new.get("min", a_min), new.get("max", a_max)
    )
    with mock.patch("jax.jit", lenient_jit):
        return importlib.import_module(name)


def transitions(settings: dict[str, Any]) -> dict[str, np.ndarray]:
    file = np.load(settings["dataset"])
    data = {name: file[name] for name in ("observations", "actions")}
    data["rewards"], data["dones"] = file["rewards"].ravel(), np.float32(file["terminals"])
    return data | {"next_observations": np.roll(data["observations"], -1, axis=0)}


def jax_corl(settings: dict[str, Any]) -> Trainer:
    import jax

    cql, data = load("algos.cql"), transitions(settings)
    size, switches = data["actions"].shape[1], {name: name in settings for name in SWITCHES}
    config = cql.config = cql.CQLConfig(action_dim=size, target_entropy=-size, **switches)
    config.hidden_dims = tuple(settings.get("hidden_sizes", config.hidden_dims))
    dataset, key = jax.device_put(cql.Transition(**data)), jax.random.PRNGKey(0)
    state = cql.create_cql_train_state(key, dataset.observations[0], dataset.actions[0], config)
    update = jax.jit(cql.CQL().update_n_times, static_argnums=3)

    def train(updates: int) -> None:
        nonlocal state, key
        for _ in range(updates // config.n_jitted_updates):
            key, update_key = jax.random.split(key)
            state, _ = update(state, dataset, update_key, config)
        jax.block_until_ready(state)

    return train


def jaxcql(settings: dict[str, Any]) -> Trainer:
    import jax

    algorithm, data = load("JaxCQL.conservative_sac").ConservativeSAC, transitions(settings)
    model, utils, buffer = (
        importlib.import_module(f"JaxCQL.{name}")
        for name in ("model", "jax_utils", "replay_buffer")
    )
    utils.init_rng(0)
    sizes = data["observations"].shape[1], data["actions"].shape[1]
    layers = "-".join(map(str, settings.get("hidden_sizes", (256, 256))))
    config = {name: name in settings for name in SWITCHES} | {"target_entropy": -float(sizes[1])}
    networks = (
        model.TanhGaussianPolicy(*sizes, layers),
        model.FullyConnectedQFunction(*sizes, layers),
    )
    agent = algorithm(config, *networks)

    def train(updates: int) -> None:
        for _ in range(updates):
            metrics = agent.train(utils.batch_to_jax(buffer.subsample_batch(data, BATCH_SIZE)))
        jax.block_until_ready(metrics)

    return train


def dppo(settings: dict[str, Any]) -> Trainer:
    import jax

    learner, data, rng = load("learner"), transitions(settings), np.random.default_rng(0)
    starts = np.arange(len(data["rewards"]) - SEGMENT_LENGTH)
    rows = starts[:, None] + np.arange(SEGMENT_LENGTH)  # it copies out every window beforehand
    windows = {name: data[name][rows] for name in ("observations", "actions", "rewards")}
    windows["masks"] = np.ones(rows.shape, np.float32)
    windows["scores"] = windows["rewards"].sum(axis=1, keepdims=True)
    batch_of: Any = collections.namedtuple("Batch", windows)  # type: ignore[misc]
    examples = data["observations"][:1], data["actions"][:1]
    rate = settings.get("dropout_rate")
    agent = learner.Learner(0, *examples, dropout_rate=rate, lambd=0.1, dist_temperature=0.1)

    def train(updates: int) -> None:
        for _ in range(updates):
            index = rng.choice(len(starts), BATCH_SIZE, replace=False)
            metrics = agent.update(batch_of(*(column[index] for column in windows.values())))
        jax.block_until_ready(metrics)

    return train


BUILDERS = {"jax-corl": jax_corl, "jaxcql": jaxcql, "dppo": dppo}
