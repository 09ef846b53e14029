"""Envs whose right answers are known."""

import subprocess
import time
from collections import OrderedDict
from pathlib import Path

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


class Moody(gym.Env):
    """Has Pendulum's sizes and pays `pay` a step, with one of the ways of users' own simulators.

    A file named calm in the current folder turns its failures off.
    """

    observation_space = spaces.Box(-1, 1, (3,))
    open_copies = 0

    def __init__(self, mood="", pay=1.0):
        if mood == "misconfigured":
            self.host = {}["host"]
        if mood == "exclusive" and Moody.open_copies:
            raise ConnectionError("the robot is taken")
        if mood == "remote":
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.server = subprocess.Popen(["cat"], **pipes)
        bound = np.finfo(np.float32).max if mood == "boundless" else 2
        self.action_space = spaces.Box(-bound, bound, (1,))
        self.mood, self.pay, self.steps, self.judged = mood, pay, 0, False
        Moody.open_copies += mood == "exclusive"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.judged |= seed == 1_000_000
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps += 1
        mood = "" if Path("calm").exists() else self.mood
        if (mood, self.steps) == ("fails", 31) or (mood == "fails when judged" and self.judged):
            raise ConnectionError("the cable came out")
        if mood in ("hangs", "remote") and self.steps == 31:
            Path("waiting").touch()
            if mood == "remote":
                self.server.stdout.read(1)  # which returns only when the server dies
                raise ConnectionError("the server has gone")
            time.sleep(1000)
        info = {"contacts": np.zeros(self.np_random.integers(4))}  # no two need have one shape
        reward = np.full(1, self.pay) if mood == "arrays" else self.pay
        return np.zeros(3, np.float32), reward, False, False, info

    def close(self):
        Moody.open_copies -= self.mood == "exclusive"


class Aim(gym.Env):
    """Shows a target and a decoy, and pays minus the miss. `unit` and `origin` disguise them."""

    def __init__(self, unit=1.0, origin=0.0, bound=1.0, keys=None, pay=1.0):
        self.pay = pay
        self.unit, self.origin, self.bound, self.keys = unit, origin, bound, keys
        self.action_space = spaces.Box(-bound, bound, (1,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        if keys:
            part = spaces.Box(-np.inf, np.inf, (1,), np.float64)
            self.observation_space = spaces.Dict(OrderedDict((key, part) for key in keys))

    def observe(self):
        self.shown = self.np_random.uniform(-0.7, 0.7, 2)
        seen = self.origin + self.unit * self.shown
        return {"target": seen[:1], "decoy": seen[1:]} if self.keys else seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = -self.pay * abs(action[0] / self.bound - self.shown[0])
        return self.observe(), reward, False, False, {}


class Judged(Aim):
    """Aim with an `info`. It says under `key` that a step was a hit, and nothing of a miss."""

    def __init__(self, key="is_success", **disguise):
        super().__init__(**disguise)
        self.key = key

    def step(self, action):
        obs, reward, *ends, _ = super().step(action)
        hit = {self.key: True} if reward > -0.4 else {}
        with open("steps.log", "a") as log:
            print(int(bool(hit)), -reward, file=log)
        return obs, reward, *ends, {"miss": -reward, "name": "aim"} | hit


class Gauged(Aim):
    """Aim whose decoy is stuck, in a Box that is as wide as float32 allows."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(-(top := np.finfo("f").max), top, (2,))

    def observe(self):
        return np.float32([super().observe()[0], 8.9])


class Fickle(Constant):
    """Pays the next number in the file named pay at each step of an evaluation's episode."""

    def reset(self, *, seed=None, options=None):
        self.pay = 0.0
        if seed == 1_000_000:
            self.pay, *rest = map(float, Path("pay").read_text().split())
            Path("pay").write_text(" ".join(map(str, rest)))
        return super().reset(seed=seed)

    def step(self, action):
        return np.ones(1, np.float32), self.pay, False, False, {}


gym.register("Counter-v0", "toy_envs:Counter", max_episode_steps=7)
gym.register("Endless-v0", "toy_envs:Counter")
gym.register("Constant-v0", "toy_envs:Constant", max_episode_steps=5)
gym.register("Reach-v0", "toy_envs:Reach", max_episode_steps=10)
gym.register("Moody-v0", "toy_envs:Moody", max_episode_steps=5)
gym.register("Watched-v0", lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("Moody-v0")))
gym.register("Whitened-v0", lambda: gym.wrappers.NormalizeObservation(Moody()))
gym.register("Rescored-v0", lambda: gym.wrappers.NormalizeReward(Moody()))
gym.register("Aim-v0", "toy_envs:Aim", max_episode_steps=6)
gym.register("Judged-v0", "toy_envs:Judged", max_episode_steps=6)
gym.register("Gauged-v0", "toy_envs:Gauged", max_episode_steps=6)
gym.register("Fickle-v0", "toy_envs:Fickle", max_episode_steps=1)
