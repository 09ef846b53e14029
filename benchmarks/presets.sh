# shellcheck shell=bash
# What benchmark.sh trains.
#
# A preset is rows of: SCRIPT[:VARIANT] ENV LENGTH "SEEDS" FLAG...
# An offline row learns from all that SAC saw in its first dataset_steps on that env, with seed 1.

PENDULUM=common.memory_tasks:PendulumNoVelocity-v0
CHEETAH=common.memory_tasks:HalfCheetahPositions-v0
CUE=common.memory_tasks:Cue-v0

preset_quick() {
  dataset_steps=12000
  row sac_jax Pendulum-v1 10000 "1 2" --learning-starts 1000 --eval-interval 2000
  row sac_rnn_jax $PENDULUM 20000 "1 2" --eval-interval 4000
  row ppo_atari_jax BreakoutNoFrameskip-v4 8192 "1 2" --eval-interval 4096 --eval-episodes 2
  row cql_jax Pendulum-v1 1500 "1 2" --eval-interval 500
  row rank_bc_jax Pendulum-v1 1500 "1 2" --steps-per-segment 10 --eval-interval 500
}

preset_published() {
  dataset_steps=100000
  row sac_jax HalfCheetah-v4 1000000 "1 2" --eval-interval 50000
  row sac_jax Hopper-v4 300000 "1 2 3"
  row sac_jax Walker2d-v4 300000 "1 2 3"
  row sac_jax:100k HalfCheetah-v4 100000 "1 2 3 4 5 6" --eval-interval 10000
  row sac_jax Pendulum-v1 15000 "1 2 3" --eval-interval 2500
  row sac_jax:gsde MountainCarContinuous-v0 50000 "1 2 3" --eval-interval 5000 \
    --learning-starts 0 --buffer-size 50000 --batch-size 512 --q-lr 3e-4 --no-autotune \
    --alpha 0.1 --gamma 0.9999 --tau 0.01 --train-frequency 32 --gradient-steps 32 --use-sde \
    --log-std-init -3.67 --hidden-sizes 64 64
  for script in sac_rnn_jax sac_jax; do
    row $script $PENDULUM 50000 "1 2 3" --eval-interval 5000
    row $script $CUE 10000 "1 2 3" --eval-interval 2000 --eval-episodes 100
    row $script $CHEETAH 100000 "1" --num-envs 1 --eval-interval 20000
  done
  row ppo_atari_jax BreakoutNoFrameskip-v4 10000000 "1"
  row ppo_atari_jax PongNoFrameskip-v4 10000000 "1"
  row cql_jax HalfCheetah-v4 100000 "1" --eval-interval 10000
  row cql_jax:sampled HalfCheetah-v4 100000 "1" --eval-interval 10000 --cql-gradient-samples 2
  row rank_bc_jax HalfCheetah-v4 2000 "1 2 3"
  row rank_bc_jax:sampled HalfCheetah-v4 2000 "1 2 3" --steps-per-segment 10
  row rank_bc_jax:sampled Hopper-v4 2000 "1 2 3" --steps-per-segment 10
  row rank_bc_jax:cloning HalfCheetah-v4 2000 "1 2 3" --steps-per-segment 10 --score none
}

preset_full() {
  dataset_steps=1000000
  for env in HalfCheetah-v4 Hopper-v4 Walker2d-v4; do
    row sac_jax $env 1000000 "1 2 3"
    row cql_jax $env 1000000 "1 2 3"
    row rank_bc_jax $env 1000000 "1 2 3" --eval-interval 20000
  done
  row sac_rnn_jax $PENDULUM 50000 "1 2 3"
  row sac_rnn_jax $CHEETAH 1500000 "1 2 3" --num-envs 1 --eval-interval 50000
  for game in Breakout Pong BeamRider; do
    row ppo_atari_jax ${game}NoFrameskip-v4 10000000 "1 2 3"
  done
}
