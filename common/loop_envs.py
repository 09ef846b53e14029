"""Vector envs for recurrent SAC: pure-JAX ones for a compiled loop, and others on the host.

Both kinds give flat float32 observations, and reset an env in the step that ends its episode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common.pure_envs import PureEnv


class Outcome(NamedTuple):
    obs: Any  # (envs, obs); at an episode's end, its true last observation
    reward: Any  # (envs,)
    terminated: Any  # (envs,)
    truncated: Any  # (envs,)
    acting_obs: Any  # (envs, obs); `obs` again, or else the first of the next episode
    ended: Any = None  # each episode's "return" and "length"; the length is 0 until it ends

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated


class Simulation(NamedTuple):
    """One copy of a pure env, part of the way through an episode."""

    env_state: Any
    key: Array
    length: Array
    total: Array  # of the rewards


class Evaluation(NamedTuple):
    """Episodes that are played side by side."""

    sims: Simulation
    obs: Array
    carry: Any  # the policy's
    playing: Array  # (envs,)
    total: Array  # (envs,), of the rewards so far
    steps: Any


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
        return Simulation(env_state, key, jnp.int32(0), jnp.float32(0)), flatten(
            self.env.observation_space, obs
        )

    def advance(self, sim: Simulation, action: Array) -> tuple[Simulation, Outcome]:
        step_key, key = jax.random.split(sim.key)
        env_state, obs, reward, terminated, truncated = self.env.step(
            step_key, sim.env_state, self.to_env(action)
        )
        reward = jnp.float32(reward).reshape(())
        sim = Simulation(env_state, key, sim.length + 1, sim.total + reward)
        obs = flatten(self.env.observation_space, obs)
        terminated = jnp.bool(terminated).reshape(())
        truncated = jnp.bool(truncated).reshape(()) | (sim.length >= (self.env.limit or np.inf))
        ended = {"return": sim.total, "length": sim.length * (terminated | truncated)}
        choose = partial(jnp.where, terminated | truncated)
        sim, acting_obs = jax.tree.map(choose, self.begin(key), (sim, obs))
        return sim, Outcome(obs, reward, terminated, truncated, acting_obs, ended)

    def play(self, policy: Callable, carry: Any, seeds: list[int], most: int) -> list[float]:
        """The return of an episode from each seed, with `actions, carry = policy(obs, carry)`."""
        played = self.side_by_side(policy, carry, np.array(seeds), self.env.limit or most)
        if played.playing.any():
            print(f"The env has no time limit: evaluation stopped after {most} steps")
        return played.total.tolist()

    @partial(jax.jit, static_argnames="self")
    def side_by_side(self, policy: Callable, carry: Any, seeds: Array, limit: int) -> Evaluation:
        def advance(ongoing: Evaluation) -> Evaluation:
            action, carry = policy(ongoing.obs, ongoing.carry)
            sims, outcome = self.step(ongoing.sims, action)
            total = ongoing.total + jnp.where(ongoing.playing, outcome.reward, 0)
            playing = ongoing.playing & ~outcome.done
            return Evaluation(sims, outcome.acting_obs, carry, playing, total, ongoing.steps + 1)

        playing, total = jnp.ones(len(seeds), bool), jnp.zeros(len(seeds))
        sims, obs = self.reset(seeds)
        start = Evaluation(sims, obs, carry, playing, total, steps=0)
        return jax.lax.while_loop(lambda e: e.playing.any() & (e.steps < limit), advance, start)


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
    """Ordinary Gymnasium envs, stepped in turn. `check` is shown what goes in and comes out."""

    def __init__(self, envs: Sequence[gym.Env], to_env: Callable, check: Callable) -> None:
        self.envs, self.to_env, self.check = envs, to_env, check

    def flatten(self, obs: Any) -> np.ndarray:
        return np.asarray(gym.spaces.flatten(self.envs[0].observation_space, obs), np.float32)

    def reset(self, seeds: np.ndarray) -> tuple[None, np.ndarray]:
        starts = [env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)]
        self.total, self.length = np.zeros((2, len(self.envs)))
        return None, np.array([self.flatten(obs) for obs in starts], np.float32)

    def step(self, actions: Any) -> Outcome:
        self.check({"the policy's action": (actions := np.asarray(actions))})
        rows = []
        for env, action in zip(self.envs, self.to_env(actions), strict=True):
            obs, reward, terminated, truncated, _ = env.step(action)
            obs = self.flatten(obs)
            acting_obs = self.flatten(env.reset()[0]) if terminated or truncated else obs
            rows.append(
                (obs, np.asarray(reward).item(), bool(terminated), bool(truncated), acting_obs)
            )
        out = Outcome(*map(np.array, zip(*rows, strict=True)))
        self.check({"a reward": out.reward, "an observation": (out.obs, out.acting_obs)})
        total, length = self.total + out.reward, self.length + 1
        self.total, self.length = total * ~out.done, length * ~out.done
        return out._replace(ended={"return": total, "length": length * out.done})
