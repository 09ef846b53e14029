"""memorax's recurrent SAC at sac_rnn_jax.py's sizes, on gymnax's Pendulum without its velocity.

It leaves the twin critic to its user. This one is the cheapest that matches ours: both heads share
one GRU, and the action enters after it.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import flashbax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from memorax.algorithms.sac import SAC, SACConfig
from memorax.networks import MLP, RNN, heads


class Recurrent(nn.Module):
    units: int

    @nn.nowrap
    def initialize_carry(self, shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros((shape[0], self.units))

    def recall(self, obs: jax.Array, first: jax.Array, carry: Any) -> tuple[Any, jax.Array]:
        x = obs[..., :2]
        carry, memories = RNN(nn.GRUCell(self.units))(MLP(self.units)(x), first, carry)
        return carry, jnp.concatenate([memories, x], axis=-1)


class Actor(Recurrent):
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Any, first: Any, _a: Any, _r: Any, _d: Any, carry: Any = None) -> tuple:
        carry, features = self.recall(
            obs.reshape(len(obs), -1, 3), first.reshape(len(obs), -1), carry
        )
        return carry, heads.SquashedGaussian(1)(MLP(self.hidden_sizes)(features))


class Critics(Recurrent):
    hidden_sizes: tuple[int, ...]
    head1 = head2 = SimpleNamespace(loss=lambda q, _, y: jnp.square(q[..., 0] - y).mean())

    @nn.compact
    def __call__(
        self, obs: Any, first: Any, action: Any, _r: Any, _d: Any, carry: Any = None
    ) -> tuple:
        carry, features = self.recall(obs, first, carry)
        x = jnp.concatenate([features, action], axis=-1)
        values = [nn.Dense(1)(MLP(self.hidden_sizes)(x)) for _ in range(2)]
        return carry, [(value, {}) for value in values]


def recurrent_sac(settings: dict[str, Any]) -> Callable[[int], object]:
    num_envs, window = settings["num_envs"], settings["burn_in"] + settings["sequence_length"]
    sizes = settings["memory_size"], (128, 128)
    config = SACConfig(
        "sac", actor_lr=3e-4, critic_lr=1e-3, alpha_lr=1e-3, num_envs=num_envs, num_eval_envs=1,
        buffer_size=1_000_000, gamma=0.99, tau=0.005, train_frequency=num_envs,
        target_update_frequency=1, batch_size=settings["batch_size"], initial_alpha=1.0,
        target_entropy_scale=1.0, learning_starts=0, max_grad_norm=0.0,
        burn_in_length=settings["burn_in"],
    )  # fmt: skip
    buffer = flashbax.make_trajectory_buffer(
        num_envs,
        config.batch_size,
        window,
        1,
        window,
        max_length_time_axis=config.buffer_size // num_envs,
    )
    networks = Actor(*sizes), Critics(*sizes), heads.Alpha(1.0)
    optimizers = map(optax.adam, (config.actor_lr, config.critic_lr, config.alpha_lr))
    agent = SAC(config, *gymnax.make("Pendulum-v1"), *networks, *optimizers, buffer)
    key, state = agent.warmup(*agent.init(jax.random.key(1)), window * num_envs)
    per_call = 64 * num_envs  # one length, so that it compiles once

    def train(steps: int) -> None:
        nonlocal key, state
        for _ in range(steps // per_call):
            key, state, _ = jax.block_until_ready(agent.train(key, state, per_call))

    return train
