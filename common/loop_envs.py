"""Vector envs that a jitted loop can step: pure-JAX ones in the loop, others by a host callback.

Both kinds have `reset(seeds) -> (state, obs)` and `step(state, actions) -> (state, Outcome)`, with
flat float32 observations. An env whose episode ends is reset in the same step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from common.pure_envs import PureEnv


class Outcome(NamedTuple):
    obs: Any  # (envs, obs); at an episode's end, its true last observation
    reward: Any  # (envs,)
    terminated: Any  # (envs,)
    truncated: Any  # (envs,)
    acting_obs: Any  # (envs, obs); `obs` again, or else the first of the next episode

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated


class Simulation(NamedTuple):
    """One copy of a pure env, part of the way through an episode."""

    env_state: Any
    key: Array
    length: Array


class JaxEnvs:
    """Copies of a pure env under vmap. A seed starts the episode that it starts in Gymnasium."""

    def __init__(self, env: PureEnv, to_env: Callable) -> None:
        self.env, self.to_env = env, to_env
        self.reset = jax.jit(jax.vmap(self.start))
        self.step = jax.vmap(self.advance)

    def start(self, seed: Array) -> tuple[Simulation, Array]:
        sim, obs = self.begin(jax.random.PRNGKey(seed))
        # The state takes the types that a step gives it, or the caller's loop would compile twice.
        later, _ = self.advance(sim, jnp.zeros(gym.spaces.flatdim(self.env.action_space)))
        return jax.tree.map(partial(jnp.where, True), sim, later), obs

    def begin(self, key: Array) -> tuple[Simulation, Array]:
        reset_key, key = jax.random.split(key)
        env_state, obs = self.env.reset(reset_key)
        return Simulation(env_state, key, jnp.int32(0)), flatten(self.env.observation_space, obs)

    def advance(self, sim: Simulation, action: Array) -> tuple[Simulation, Outcome]:
        step_key, key = jax.random.split(sim.key)
        env_state, obs, reward, terminated, truncated = self.env.step(
            step_key, sim.env_state, self.to_env(action)
        )
        sim = Simulation(env_state, key, sim.length + 1)
        obs = flatten(self.env.observation_space, obs)
        terminated = jnp.bool(terminated).reshape(())
        truncated = jnp.bool(truncated).reshape(()) | (sim.length >= (self.env.limit or np.inf))
        choose = partial(jnp.where, terminated | truncated)
        sim, acting_obs = jax.tree.map(choose, self.begin(key), (sim, obs))
        reward = jnp.float32(reward).reshape(())
        return sim, Outcome(obs, reward, terminated, truncated, acting_obs)


def flatten(space: gym.Space, obs: Any) -> Array:
    """gym.spaces.flatten, for traced arrays."""
    if isinstance(space, gym.spaces.Dict):
        return jnp.concatenate([flatten(part, obs[name]) for name, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return jnp.concatenate([flatten(part, obs[i]) for i, part in enumerate(space)])
    if isinstance(space, gym.spaces.MultiDiscrete):
        return flatten(gym.spaces.Tuple(space), obs)  # type: ignore[arg-type]
    if isinstance(space, gym.spaces.Discrete):
        return jax.nn.one_hot(obs - space.start, int(space.n)).ravel()
    return jnp.float32(obs).ravel()


class HostEnvs:
    """Ordinary Gymnasium envs, stepped in turn on the host, from one of XLA's threads."""

    def __init__(self, envs: Sequence[gym.Env], to_env: Callable) -> None:
        self.envs, self.to_env = envs, to_env
        self.flatten = partial(gym.spaces.flatten, envs[0].observation_space)

    def reset(self, seeds: np.ndarray) -> tuple[None, np.ndarray]:
        starts = [env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)]
        return None, np.array([self.flatten(obs) for obs in starts], np.float32)

    def step(self, state: None, actions: Array) -> tuple[None, Outcome]:
        return state, io_callback(self.advance, self.blank(), actions, ordered=True)

    def blank(self) -> Outcome:
        count, size = len(self.envs), gym.spaces.flatdim(self.envs[0].observation_space)
        obs, acting_obs = np.zeros((2, count, size), np.float32)
        terminated, truncated = np.zeros((2, count), bool)
        return Outcome(obs, np.zeros(count, np.float32), terminated, truncated, acting_obs)

    def advance(self, actions: Any) -> Outcome:
        out, actions = self.blank(), np.asarray(actions)
        if not np.isfinite(actions).all():  # spare the simulators; the caller finds the NaN
            return out
        for i, action in enumerate(self.to_env(actions)):
            obs, out.reward[i], out.terminated[i], out.truncated[i], _ = self.envs[i].step(action)
            out.obs[i] = out.acting_obs[i] = self.flatten(obs)
            if out.terminated[i] or out.truncated[i]:
                out.acting_obs[i] = self.flatten(self.envs[i].reset()[0])
        return out
