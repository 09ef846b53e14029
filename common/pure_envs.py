"""One interface to envs written in JAX: Gymnasium's functional ones, and gymnax's."""

import importlib
import os
import sys
from functools import partial
from typing import Any, Protocol

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv
from jax import Array

ADDED_BY_MAKE = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)


class PureEnv(Protocol):
    observation_space: gym.Space
    action_space: gym.Space
    limit: int | None  # the caller cuts episodes at this length

    def reset(self, key: Array) -> tuple[Any, Any]:
        """The state and its observation."""

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, Any, Any, Any, dict]:
        """The next state, its observation, the reward, terminated, truncated and the info."""


class Functional:
    """The functions inside a Gymnasium env such as phys2d/Pendulum-v0."""

    def __init__(self, env: Any) -> None:
        self.functions = env.unwrapped.func_env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.limit = env.spec.max_episode_steps

    @staticmethod
    def fits(env: gym.Env) -> bool:
        """Whether the functions are the whole env, with no wrapper or override to be skipped."""
        while isinstance(env, ADDED_BY_MAKE):
            env = env.env
        return type(env).step is FunctionalJaxEnv.step and type(env).reset is FunctionalJaxEnv.reset

    def reset(self, key: Array) -> tuple[Any, Any]:
        state = self.functions.initial(rng=key)
        return state, self.functions.observation(state, key)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, Any, Any, Any, dict]:
        after = self.functions.transition(state, action, key)
        obs = self.functions.observation(after, key)
        reward = self.functions.reward(state, action, after, key)
        info = self.functions.transition_info(state, action, after)
        return after, obs, reward, self.functions.terminal(after, key), False, info


class Gymnax:
    """An object with gymnax's interface. `settings` replace fields of its default parameters."""

    def __init__(self, env: Any, **settings: Any) -> None:
        self.env = env
        self.params = env.default_params.replace(**settings) if settings else env.default_params
        self.observation_space = to_gymnasium(env.observation_space(self.params))
        self.action_space = to_gymnasium(env.action_space(self.params))
        self.limit = getattr(self.params, "max_steps_in_episode", None)
        key, action = jax.random.PRNGKey(0), self.action_space.sample()
        try:
            jax.eval_shape(lambda: self.step(key, self.reset(key)[0], action))
        except Exception as error:
            raise TypeError(f"its reset and step do not work as gymnax's do: {error!r}") from error

    def reset(self, key: Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, self.params)
        return state, obs

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, Any, Any, Any, dict]:
        obs, after, reward, *flags, info = self.env.step(key, state, action, self.params)
        if len(flags) == 2:
            return after, info["final_observation"], reward, flags[0], flags[1], info
        # gymnax before 1.0 has one flag for both kinds of end, and drops the last observation.
        # The same step under a longer time limit tells the two apart, and keeps the observation.
        done = terminated = flags[0]
        if self.limit:
            longer = self.params.replace(max_steps_in_episode=self.limit + 1)
            last_obs, _, _, terminated, _ = self.env.step(key, state, action, longer)
            obs = jax.tree.map(partial(jnp.where, done), last_obs, obs)
        return after, obs, reward, done & terminated, done & ~terminated, info


def to_gymnasium(space: Any) -> gym.Space:
    if hasattr(space, "n"):
        return gym.spaces.Discrete(space.n)
    if hasattr(space, "low"):
        low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
        return gym.spaces.Box(low, high)
    if isinstance(space.spaces, dict):
        return gym.spaces.Dict({name: to_gymnasium(part) for name, part in space.spaces.items()})
    return gym.spaces.Tuple(map(to_gymnasium, space.spaces))


def find_gymnax(env_id: str) -> Any:
    """The env that gymnax:Name-v0 or module:Class names, or None for a Gymnasium id."""
    module_name, _, name = env_id.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module: Any = module_name and importlib.import_module(module_name)
    if module_name == "gymnax":
        return module.make(name)[0]
    env = getattr(module, name, None) if module else None
    if not hasattr(env, "step") or hasattr(env, "np_random"):  # the latter is a Gymnasium env
        return None
    return env() if isinstance(env, type) else env
