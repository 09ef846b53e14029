"""Print how long SBX's SAC, at its defaults, takes to score 5,000 on HalfCheetah-v4.

    benchmarks/.peers/baselines/bin/python benchmarks/sbx_to_score.py SEED MOST_STEPS

speed.py installs that environment. The seconds leave out imports and evaluations.
"""

import sys
import time

from sbx import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENV_ID, SCORE, EVAL_INTERVAL = "HalfCheetah-v4", 5_000, 5_000


def main() -> None:
    seed, most_steps, seconds = int(sys.argv[1]), int(sys.argv[2]), 0.0
    model = SAC("MlpPolicy", ENV_ID, seed=seed)
    eval_envs = make_vec_env(ENV_ID, 10, seed=1_000_000 * seed)
    for step in range(EVAL_INTERVAL, most_steps + 1, EVAL_INTERVAL):
        start = time.perf_counter()
        model.learn(EVAL_INTERVAL, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        score, _ = evaluate_policy(model, eval_envs, n_eval_episodes=10)
        print(f"step {step}: return {score:.0f} after {seconds:.0f} s", flush=True)
        if score >= SCORE:
            return
    print(f"It did not reach {SCORE}")


if __name__ == "__main__":
    main()
