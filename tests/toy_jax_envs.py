"""One env in each interface that the compiled loop takes.

It observes [steps taken, the episode's random name], pays 1 a step, terminates on an action above
1.5 (of 0 to 2), and has a time limit of 4.
"""

from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv
from gymnasium.experimental.functional import FuncEnv


def first_obs(key):
    return jnp.array([0, jax.random.uniform(key)])


class Functions(FuncEnv):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(0, 2, (1,))

    def initial(self, rng, params=None):
        return first_obs(rng), jnp.array(False)

    def transition(self, state, action, rng, params=None):
        return state[0].at[0].add(1), action[0] > 1.5

    def observation(self, state, rng, params=None):
        return state[0]

    def reward(self, state, action, next_state, rng, params=None):
        return 1.0

    def terminal(self, state, rng, params=None):
        return state[1]


class Plain(gym.Env):
    observation_space, action_space = Functions.observation_space, Functions.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([0, self.np_random.random()])
        return self.obs, {}

    def step(self, action):
        self.obs[0] += 1  # in place, as some simulators do
        return self.obs, 1.0, bool(action[0] > 1.5), False, {}


@struct.dataclass
class Params:
    max_steps_in_episode: int = 4
    pay: float = 1.0


class Gymnax:
    """As gymnax 1.1: it resets itself, has two flags, and keeps the last observation in info."""

    default_params = Params()

    def observation_space(self, params):
        return SimpleNamespace(low=-jnp.inf, high=jnp.inf, shape=(2,))

    def action_space(self, params):
        return SimpleNamespace(low=0, high=2, shape=(1,))

    def reset(self, key, params):
        return first_obs(key), first_obs(key)

    def step(self, key, state, action, params):
        last = state.at[0].add(1)
        terminated, truncated = action[0] > 1.5, last[0] >= params.max_steps_in_episode
        obs = jnp.where(terminated | truncated, first_obs(key), last)
        return obs, obs, params.pay, terminated, truncated, {"final_observation": last}


class OldGymnax(Gymnax):
    """As gymnax 0.0.9: one flag, and the last observation is lost."""

    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, _ = super().step(key, state, action, params)
        return obs, state, reward, terminated | truncated, {}


class Forgetful(Gymnax):
    def step(self, key, state, action, params):
        return *super().step(key, state, action, params)[:5], {}


class Untyped(Gymnax):
    """Starts its state as a Python integer, as gymnax's own envs start some fields."""

    def reset(self, key, params):
        return jnp.zeros(2), 0

    def step(self, key, state, action, params):
        return jnp.zeros(2), state + action[0], 0, False, False, {"final_observation": jnp.zeros(2)}


class Judged(Gymnax):
    """An episode succeeds if its name is above a half."""

    def step(self, key, state, action, params):
        *outcome, info = super().step(key, state, 0 * action, params)
        return *outcome, info | {"success": state[1] > 0.5, "age": state[0]}


def functional():
    return FunctionalJaxEnv(Functions(), {"render_modes": [], "jax": True})


def wrapped():
    return gym.wrappers.TransformReward(functional(), lambda reward: 2 * reward)


for name, entry in {"Functional": functional, "Wrapped": wrapped, "Plain": Plain}.items():
    gym.register(f"{name}-v0", entry, max_episode_steps=4, disable_env_checker=True)
