"""Train one of SBX's agents for a stated time, and print its learning curve.

    benchmarks/.peers/baselines/bin/python benchmarks/sbx_to_score.py crossq Walker2d-v4 1 420

`speed.py sac` installs that environment. The seconds leave out imports and evaluations.
"""

import argparse
import time
from typing import Any

import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

EVAL_INTERVAL, STEPS_PER_CALL = 10_000, 200


def crossq(env_id: str, seed: int) -> tuple[Any, Any]:
    """CrossQ at SBX's defaults, and envs to evaluate it on."""
    return sbx.CrossQ("MlpPolicy", env_id, seed=seed), make_vec_env(env_id, 10, 1_000_000 * seed)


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
    agents = {"crossq": crossq, "small-sac": small_sac}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=agents)
    parser.add_argument("env_id")
    parser.add_argument("seed", type=int)
    parser.add_argument("seconds", type=float)
    args = parser.parse_args()
    (model, eval_envs), seconds = agents[args.agent](args.env_id, args.seed), 0.0
    while seconds < args.seconds:
        start = time.perf_counter()
        model.learn(STEPS_PER_CALL, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        if model.num_timesteps % EVAL_INTERVAL == 0 or seconds >= args.seconds:
            if model.get_vec_normalize_env():
                sync_envs_normalization(model.env, eval_envs)
            score, _ = evaluate_policy(model, eval_envs, n_eval_episodes=10)
            print(
                f"step {model.num_timesteps}: return {score:.0f} after {seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
