"""Envs whose right answers are known."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes [steps taken, the episode's random name]. Ends at random if `end_chance` is set."""

    def __init__(self, end_chance=0.0, bad_reward_at=None, bad_obs_at=None, bound=1.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Box(-bound, bound, (1,))
        self.end_chance, self.bad_reward_at, self.bad_obs_at = end_chance, bad_reward_at, bad_obs_at
        self.lifetime = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([0, self.np_random.random()])
        return self.obs.copy(), {}

    def step(self, action):
        self.lifetime += 1
        self.obs[0] += np.inf if self.lifetime == self.bad_obs_at else 1
        reward = np.nan if self.lifetime == self.bad_reward_at else 1.0
        return self.obs.copy(), reward, self.np_random.random() < self.end_chance, False, {}


class Constant(gym.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


class Reach(gym.Env):
    """Dict observations out of alphabetical order; lopsided, float64, matrix-shaped actions."""

    observation_space = spaces.Dict(
        OrderedDict(goal=spaces.Box(0, 1, (2,), np.float64), colour=spaces.Discrete(3))
    )
    action_space = spaces.Box(np.array([[0.0, -5.0]]), np.array([[1.0, 15.0]]), dtype=np.float64)

    def observe(self):
        self.goal = self.np_random.uniform(0.1, 0.9, 2)
        return {"colour": self.np_random.integers(3), "goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -np.abs((action[0] - [0, -5]) / [1, 20] - self.goal).sum()
        return self.observe(), reward, False, False, {}


gym.register("Counter-v0", "toy_envs:Counter", max_episode_steps=7)
gym.register("Endless-v0", "toy_envs:Counter")
gym.register("Constant-v0", "toy_envs:Constant", max_episode_steps=5)
gym.register("Reach-v0", "toy_envs:Reach", max_episode_steps=10)
