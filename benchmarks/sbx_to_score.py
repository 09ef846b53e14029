"""Train one of SBX's agents until it reaches a score or a limit, and print its learning curve.

    benchmarks/.peers/baselines/bin/python benchmarks/sbx_to_score.py SEED MOST_STEPS

`speed.py sac` installs that environment. The seconds leave out imports and evaluations.
"""

import argparse
import math
import time
from functools import partial
from typing import Any

import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

EVAL_INTERVAL, STEPS_PER_CALL = 20_000, 200


def at_defaults(agent: type, env_id: str, seed: int) -> tuple[Any, Any]:
    """The model, and envs to evaluate it on."""
    return agent("MlpPolicy", env_id, seed=seed), make_vec_env(env_id, 10, 1_000_000 * seed)


def small_sac(env_id: str, seed: int) -> tuple[Any, Any]:
    """SAC with the nearest that SBX has to sac_bn_jax.py's defaults, and envs to evaluate it on."""
    model = sbx.SAC(
        "MlpPolicy",
        VecNormalize(make_vec_env(env_id, 4, seed)),
        learning_rate=1e-3,
        learning_starts=5_000,
        batch_size=128,
        tau=0.01,
        gradient_steps=4,
        policy_delay=2,
        n_steps=3,
        ent_coef="auto_0.01",
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
    )
    return model, VecNormalize(make_vec_env(env_id, 10, 1_000_000 * seed), False, norm_reward=False)


def main() -> None:
    agents: dict = {
        "sac": partial(at_defaults, sbx.SAC),
        "crossq": partial(at_defaults, sbx.CrossQ),
    }
    agents["small-sac"] = small_sac
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("most_steps", type=int)
    parser.add_argument("--agent", choices=agents, default="sac")
    parser.add_argument("--env-id", default="HalfCheetah-v4")
    parser.add_argument("--score", type=float, default=5_000)
    parser.add_argument("--seconds", type=float, default=math.inf)
    args = parser.parse_args()
    (model, eval_envs), seconds = agents[args.agent](args.env_id, args.seed), 0.0
    score, stopped = -math.inf, False
    while score < args.score and not stopped:
        start = time.perf_counter()
        model.learn(STEPS_PER_CALL, reset_num_timesteps=False)
        seconds, step = seconds + time.perf_counter() - start, model.num_timesteps
        stopped = seconds >= args.seconds or step >= args.most_steps
        if step % EVAL_INTERVAL == 0 or stopped:
            if model.get_vec_normalize_env():
                sync_envs_normalization(model.env, eval_envs)
            score, _ = evaluate_policy(model, eval_envs, n_eval_episodes=10)
            print(f"step {step}: return {score:.0f} after {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
