"""Time one peer and print its rate. speed.py runs this in the peer's own environment.

    python peers.py SCRIPT PEER SETTINGS_JSON WARM_UP STEPS

The settings are the script's flags by name. All else is set here to the script's defaults.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import checkout_peers
import numpy as np

Trainer = Callable[[int], object]  # takes this many more steps or updates


def sac(peer: str, settings: dict[str, Any]) -> Trainer:
    from stable_baselines3.common.env_util import make_vec_env

    if peer == "sbx":
        from sbx import SAC

        rates = {"qf_learning_rate": 1e-3}
    else:
        from stable_baselines3 import SAC

        rates = {}  # it has one rate for all, which costs the same
    num_envs, frequency = settings.get("num_envs", 1), settings.get("train_frequency", 1)
    model = SAC(
        "MlpPolicy",
        make_vec_env(settings["env_id"], num_envs, seed=1),
        learning_starts=settings["learning_starts"],
        batch_size=settings.get("batch_size", 256),
        use_sde=settings.get("use_sde", False),
        policy_kwargs={"n_critics": settings.get("num_critics", 2)},
        train_freq=frequency,
        gradient_steps=frequency * num_envs,
        **rates,
    )
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def ppo(_: str, settings: dict[str, Any]) -> Trainer:
    import ale_py  # noqa: F401 (registers the games)
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    num_envs = settings.get("num_envs", 8)
    model = PPO(
        "CnnPolicy",
        VecFrameStack(make_atari_env(settings["env_id"], num_envs, seed=1), 4),
        learning_rate=2.5e-4,
        n_steps=128,
        batch_size=128 * num_envs // 4,
        n_epochs=4,
        clip_range=0.1,
        clip_range_vf=0.1,
        ent_coef=0.01,
    )
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def cql(_: str, settings: dict[str, Any]) -> Trainer:
    import d3rlpy

    file = np.load(settings["dataset"])
    columns = (file[key] for key in ("observations", "actions", "rewards", "terminals", "timeouts"))
    dataset = d3rlpy.dataset.MDPDataset(*columns)
    encoder = d3rlpy.models.VectorEncoderFactory(settings.get("hidden_sizes", [256, 256]))
    config = d3rlpy.algos.CQLConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        actor_learning_rate=3e-4,
        alpha_learning_rate=3e-4 if settings.get("cql_lagrange") else 0.0,
        max_q_backup=settings.get("cql_max_target_backup", False),
    )
    model = config.create()
    model.build_with_dataset(dataset)
    return lambda updates: [
        model.update(dataset.sample_transition_batch(256)) for _ in range(updates)
    ]


def sac_rnn(_: str, settings: dict[str, Any]) -> Trainer:
    from memorax_peer import recurrent_sac

    return recurrent_sac(settings)


def main() -> None:
    script, peer, settings, warm_up, steps = sys.argv[1:]
    packages = {"sac_jax": sac, "sac_rnn_jax": sac_rnn, "cql_jax": cql, "ppo_atari_jax": ppo}
    if peer in checkout_peers.BUILDERS:
        train = checkout_peers.BUILDERS[peer](json.loads(settings))
    else:
        train = packages[script](peer, json.loads(settings))
    train(int(warm_up))
    start = time.perf_counter()
    train(int(steps))
    print(int(steps) / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
