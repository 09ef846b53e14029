"""What benchmark.sh trains."""

from typing import NamedTuple

SCRIPTS = "sac_jax", "sac_bn_jax", "sac_rnn_jax", "ppo_atari_jax", "cql_jax", "rank_bc_jax"
OFFLINE = "cql_jax", "rank_bc_jax"

PENDULUM = "common.memory_tasks:PendulumNoVelocity-v0"
CHEETAH = "common.memory_tasks:HalfCheetahPositions-v0"
CUE = "common.memory_tasks:Cue-v0"
BREAKOUT = "BreakoutNoFrameskip-v4"
MUJOCO = "HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4", "Humanoid-v4"
ONE, TWO, THREE = (1,), (1, 2), (1, 2, 3)
SAMPLED_STEPS, SAMPLED_GRADIENT = "--steps-per-segment 10", "--cql-gradient-samples 2"
ZOO_GSDE = """--learning-starts 0 --buffer-size 50000 --batch-size 512 --q-lr 3e-4 --no-autotune
    --alpha 0.1 --gamma 0.9999 --tau 0.01 --train-frequency 32 --gradient-steps 32 --use-sde
    --log-std-init -3.67 --hidden-sizes 64 64"""


class Row(NamedTuple):
    script: str
    env: str
    length: int  # steps, or an offline script's updates
    seeds: tuple[int, ...]
    flags: str = ""
    variant: str = ""  # added to the runs' name


class Preset(NamedTuple):
    dataset_steps: int  # an offline row learns from all that SAC, with seed 1, saw in this many
    rows: list[Row]


def every(steps: int, flags: str = "") -> str:
    return f"--eval-interval {steps} {flags}"


QUICK = [
    Row("sac_jax", "Pendulum-v1", 10_000, TWO, f"--learning-starts 1000 {every(2000)}"),
    Row("sac_bn_jax", "Pendulum-v1", 10_000, TWO, f"--learning-starts 1000 {every(2000)}"),
    Row("sac_rnn_jax", PENDULUM, 20_000, TWO, every(4000)),
    Row("ppo_atari_jax", BREAKOUT, 8192, TWO, every(4096, "--eval-episodes 2")),
    Row("cql_jax", "Pendulum-v1", 1500, TWO, every(500)),
    Row("rank_bc_jax", "Pendulum-v1", 1500, TWO, f"{SAMPLED_STEPS} {every(500)}"),
]

PUBLISHED = [
    Row("sac_jax", "HalfCheetah-v4", 1_000_000, TWO, every(50_000)),
    Row("sac_jax", "Hopper-v4", 300_000, THREE),
    Row("sac_jax", "Walker2d-v4", 300_000, THREE),
    Row("sac_jax", "HalfCheetah-v4", 100_000, (1, 2, 3, 4, 5, 6), every(10_000), "100k"),
    Row("sac_jax", "Pendulum-v1", 15_000, THREE, every(2500)),
    Row("sac_jax", "MountainCarContinuous-v0", 50_000, THREE, every(5000, ZOO_GSDE), "gsde"),
    *(Row("sac_bn_jax", env, 300_000, THREE) for env in MUJOCO),
    *(
        row
        for script in ("sac_rnn_jax", "sac_jax")
        for row in (
            Row(script, PENDULUM, 50_000, THREE, every(5000)),
            Row(script, CUE, 10_000, THREE, every(2000, "--eval-episodes 100")),
            Row(script, CHEETAH, 100_000, ONE, f"--num-envs 1 {every(20_000)}"),
        )
    ),
    Row("ppo_atari_jax", BREAKOUT, 10_000_000, ONE),
    Row("ppo_atari_jax", "PongNoFrameskip-v4", 10_000_000, ONE),
    Row("cql_jax", "HalfCheetah-v4", 100_000, ONE, every(10_000)),
    Row("cql_jax", "HalfCheetah-v4", 100_000, ONE, every(10_000, SAMPLED_GRADIENT), "sampled"),
    Row("rank_bc_jax", "HalfCheetah-v4", 2000, THREE),
    Row("rank_bc_jax", "HalfCheetah-v4", 2000, THREE, SAMPLED_STEPS, "sampled"),
    Row("rank_bc_jax", "Hopper-v4", 2000, THREE, SAMPLED_STEPS, "sampled"),
    Row("rank_bc_jax", "HalfCheetah-v4", 2000, THREE, f"{SAMPLED_STEPS} --score none", "cloning"),
]

FULL = [
    *(Row("sac_jax", env, 1_000_000, THREE) for env in MUJOCO[:3]),
    *(Row("sac_bn_jax", env, 1_000_000, THREE) for env in MUJOCO),
    Row("sac_rnn_jax", PENDULUM, 50_000, THREE),
    Row("sac_rnn_jax", CHEETAH, 1_500_000, THREE, f"--num-envs 1 {every(50_000)}"),
    Row("ppo_atari_jax", BREAKOUT, 10_000_000, THREE),
    Row("ppo_atari_jax", "PongNoFrameskip-v4", 10_000_000, THREE),
    Row("ppo_atari_jax", "BeamRiderNoFrameskip-v4", 10_000_000, THREE),
    *(Row("cql_jax", env, 1_000_000, THREE) for env in MUJOCO[:3]),
    *(Row("rank_bc_jax", env, 1_000_000, THREE, every(20_000)) for env in MUJOCO[:3]),
]

PRESETS = {
    "quick": Preset(12_000, QUICK),
    "published": Preset(100_000, PUBLISHED),
    "full": Preset(1_000_000, FULL),
}
