"""Write a few synthetic demonstrations of MountainCarContinuous-v0, from a clumsy rule.

python benchmarks/mountain_car_demos.py demos.npz
"""

import sys

import gymnasium as gym
import numpy as np

EPISODES = 5
COLUMNS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


def main(out: str) -> None:
    env, rng = gym.make("MountainCarContinuous-v0"), np.random.default_rng(0)
    rows = []
    for seed in range(EPISODES):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:  # push gently the way that the car is rolling, with much noise
            action = np.float32(rng.normal(0.4 * np.sign(obs[1:]), 0.5)).clip(-1, 1)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
    columns: dict = dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))
    with open(out, "xb") as file:
        np.savez(file, **columns)


if __name__ == "__main__":
    main(sys.argv[1])
