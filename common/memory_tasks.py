"""Tasks that need memory, for any script: --env-id common.memory_tasks:Cue-v0."""

from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv
from gymnasium.envs.phys2d.pendulum import PendulumFunctional, PendulumJaxEnv, PendulumParams


class PendulumAngle(PendulumFunctional):
    observation_space = gym.spaces.Box(-1, 1, (2,))

    def observation(self, state: Any, rng: Any, params: Any = PendulumParams) -> jax.Array:
        return super().observation(state, rng, params)[:2]


def pendulum_without_velocity(render_mode: str | None = None, **settings: float) -> gym.Env:
    """phys2d/Pendulum-v0, seeing only cos and sin of the angle. `settings` are PendulumParams'."""
    params: Any = PendulumParams(**{name: float(value) for name, value in settings.items()})  # type: ignore[arg-type]
    functions = PendulumAngle()
    functions.transform(lambda function: jax.jit(partial(function, params=params)))
    return FunctionalJaxEnv(functions, PendulumJaxEnv.metadata, render_mode)


class Cue(gym.Env):
    """Shows -1 or 1 once, and `delay` steps later asks for it: the reward is cue * action.

    The observation is [the cue or 0, whether it is asked for]. Chance has a mean return of 0.
    """

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, delay: int = 5) -> None:
        if delay < 1 or delay % 1:
            raise ValueError("delay must be a whole number above 0")
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1.0, 1.0]), 0
        return np.array([self.cue, 0], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        asked = self.time == self.delay
        self.time += 1
        obs = np.array([0, self.time == self.delay], np.float32)
        return obs, float(asked * self.cue * action[0].clip(-1, 1)), asked, False, {}


def half_cheetah_positions(**kwargs: Any) -> gym.Env:
    """HalfCheetah-v4 without its 9 velocities."""
    env: Any = gym.make("HalfCheetah-v4", disable_env_checker=True, **kwargs).unwrapped
    space = gym.spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] - 9,), np.float64)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:-9], space)


gym.register(
    "PendulumNoVelocity-v0", f"{__name__}:pendulum_without_velocity", max_episode_steps=200
)
gym.register("Cue-v0", f"{__name__}:Cue")
gym.register(
    "HalfCheetahPositions-v0", f"{__name__}:half_cheetah_positions", max_episode_steps=1000
)
