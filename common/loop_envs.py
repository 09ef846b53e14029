"""Vector envs for recurrent SAC: pure-JAX ones for a compiled loop, and others on the host.

Both kinds give flat float32 observations, and reset an env in the step that ends its episode.
"""

from collections import defaultdict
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
    ended: Any = None  # each episode's scores by tag; its "episodic_length" is 0 until it ends

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated


class Simulation(NamedTuple):
    """One copy of a pure env, part of the way through an episode."""

    env_state: Any
    key: Array
    scores: dict[str, Array]  # so far


class Evaluation(NamedTuple):
    """Episodes that are played side by side."""

    sims: Simulation
    obs: Array
    carry: Any  # the policy's
    playing: Array  # (envs,)
    scores: dict[str, Array]  # (envs,), so far
    steps: Any


class JaxEnvs:
    """Copies of a pure env under vmap. A seed starts the episode that it starts in Gymnasium."""

    def __init__(self, env: PureEnv, to_env: Callable, keys: Sequence[str] = ()) -> None:
        self.env, self.to_env, self.keys = env, to_env, keys
        key, action = jax.random.PRNGKey(0), env.action_space.sample()
        self.info = jax.eval_shape(lambda: env.step(key, env.reset(key)[0], action)[-1])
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
        info = jax.tree.map(jnp.zeros_like, self.info)
        scores = dict.fromkeys(self.score(defaultdict(float), 0.0, info), jnp.float32(0))
        return Simulation(env_state, key, scores), flatten(self.env.observation_space, obs)

    def score(self, before: dict, reward: Any, info: dict) -> dict[str, Array]:
        """An episode's scores after one more step. A key that `info` lacks scores NaN."""
        length = before["episodic_length"] + 1
        scores = {"episodic_return": before["episodic_return"] + reward, "episodic_length": length}
        if (success := info.get("is_success", info.get("success"))) is not None:
            scores["success_rate"] = jnp.float32(jnp.all(success))
        for key in self.keys:
            mean = before[f"info/{key}"]
            scores[f"info/{key}"] = mean + (jnp.mean(info.get(key, jnp.nan)) - mean) / length
        return scores

    def advance(self, sim: Simulation, action: Array) -> tuple[Simulation, Outcome]:
        step_key, key = jax.random.split(sim.key)
        env_state, obs, reward, terminated, truncated, info = self.env.step(
            step_key, sim.env_state, self.to_env(action)
        )
        reward = jnp.float32(reward).reshape(())
        sim = Simulation(env_state, key, self.score(sim.scores, reward, info))
        length = sim.scores["episodic_length"]
        obs = flatten(self.env.observation_space, obs)
        terminated = jnp.bool(terminated).reshape(())
        truncated = jnp.bool(truncated).reshape(()) | (length >= (self.env.limit or np.inf))
        ended = sim.scores | {"episodic_length": length * (terminated | truncated)}
        choose = partial(jnp.where, terminated | truncated)
        sim, acting_obs = jax.tree.map(choose, self.begin(key), (sim, obs))
        return sim, Outcome(obs, reward, terminated, truncated, acting_obs, ended)

    def play(self, policy: Callable, carry: Any, seeds: list[int], most: int) -> list[dict]:
        """The scores of an episode from each seed, with `actions, carry = policy(obs, carry)`."""
        played = self.side_by_side(policy, carry, np.array(seeds), self.env.limit or most)
        if played.playing.any():
            print(f"The env has no time limit: evaluation stopped after {most} steps")
        scores = {tag: column.tolist() for tag, column in played.scores.items()}
        return [{tag: scores[tag][i] for tag in scores} for i in range(len(seeds))]

    @partial(jax.jit, static_argnames="self")
    def side_by_side(self, policy: Callable, carry: Any, seeds: Array, limit: int) -> Evaluation:
        def advance(ongoing: Evaluation) -> Evaluation:
            action, carry = policy(ongoing.obs, ongoing.carry)
            sims, outcome = self.step(ongoing.sims, action)
            so_far = outcome.ended | {"episodic_length": ongoing.steps + 1.0}
            scores = jax.tree.map(partial(jnp.where, ongoing.playing), so_far, ongoing.scores)
            playing = ongoing.playing & ~outcome.done
            return Evaluation(sims, outcome.acting_obs, carry, playing, scores, ongoing.steps + 1)

        sims, obs = self.reset(seeds)
        start = Evaluation(sims, obs, carry, jnp.ones(len(seeds), bool), sims.scores, steps=0)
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
    """Gymnasium envs with `scores()`, stepped in turn. `check` sees what goes in and comes out."""

    def __init__(self, envs: Sequence[Any], to_env: Callable, check: Callable) -> None:
        self.envs, self.to_env, self.check = envs, to_env, check

    def flatten(self, obs: Any) -> np.ndarray:
        return np.asarray(gym.spaces.flatten(self.envs[0].observation_space, obs), np.float32)

    def reset(self, seeds: np.ndarray) -> tuple[None, np.ndarray]:
        starts = [env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)]
        return None, np.array([self.flatten(obs) for obs in starts], np.float32)

    def step(self, actions: Any) -> Outcome:
        self.check({"the policy's action": (actions := np.asarray(actions))})
        rows, scores = [], []
        for env, action in zip(self.envs, self.to_env(actions), strict=True):
            obs, reward, terminated, truncated, _ = env.step(action)
            obs = self.flatten(obs)
            scores.append(env.scores() if terminated or truncated else {})
            acting_obs = self.flatten(env.reset()[0]) if terminated or truncated else obs
            rows.append((obs, reward, terminated, truncated, acting_obs))
        out = Outcome(*map(np.array, zip(*rows, strict=True)))
        self.check({"a reward": out.reward, "an observation": (out.obs, out.acting_obs)})
        tags = {"episodic_return", "episodic_length"}.union(*scores)
        return out._replace(ended={tag: np.array([s.get(tag, 0) for s in scores]) for tag in tags})
