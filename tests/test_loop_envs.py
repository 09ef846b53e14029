"""The envs of the compiled loop, and the tasks that need memory."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from pytest import approx

import sac_rnn_jax as rnn
from common.loop_envs import HostEnvs, JaxEnvs, flatten

TASKS = "common.memory_tasks:"


def open_envs(env_id, num_envs=2, **changes):
    with rnn.open_envs(rnn.Args(env_id=env_id, num_envs=num_envs, **changes)) as (envs, _):
        return envs


def roll_out(envs, actions, seeds=(1, 2)):
    state, obs = envs.reset(np.array(seeds))
    actions = np.float32(actions)[..., None]
    if isinstance(envs, HostEnvs):
        return obs, jax.tree.map(lambda *rows: np.stack(rows), *map(envs.step, actions))
    return obs, jax.device_get(jax.lax.scan(envs.step, state, actions)[1])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Plain-v0", HostEnvs),
        ("Functional-v0", JaxEnvs),
        ("Gymnax", JaxEnvs),
        ("OldGymnax", JaxEnvs),
    ],
)
def test_every_kind_of_env_ends_episodes_the_same_way(name, kind):
    envs = open_envs(f"toy_jax_envs:{name}")
    assert isinstance(envs, kind)
    start, out = roll_out(envs, [[0, 0], [0, 1], [0, 0], [0, 0], [0, 0], [0, 1], [0, 0]])
    assert out.terminated.T.tolist() == [[0, 0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 1, 0]]
    assert (out.truncated & ~out.terminated).T.tolist() == [[0, 0, 0, 1, 0, 0, 0], [0] * 7]
    assert out.acting_obs[..., 0].T.tolist() == [[1, 2, 3, 0, 1, 2, 3], [1, 0, 1, 2, 3, 0, 1]]
    before = np.concatenate([start[None], out.acting_obs[:-1]])
    assert np.array_equal(out.obs[~out.terminated], (before + [1, 0])[~out.terminated])
    assert len(set(before[..., 1].ravel())) == 5  # each episode has a start of its own
    assert (out.reward == 1).all()
    assert out.ended["episodic_length"].T.tolist() == [[0, 0, 0, 4, 0, 0, 0], [0, 2, 0, 0, 0, 4, 0]]
    assert out.ended["episodic_return"][out.done].tolist() == [2, 4, 4]


def test_a_step_keeps_the_states_types_so_that_the_loop_compiles_once():
    envs = open_envs("toy_jax_envs:Untyped")
    state, _ = envs.reset(np.arange(2))
    after, _ = jax.jit(envs.step)(state, np.zeros((2, 1), "f"))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, after)


def test_env_kwargs_set_gymnaxs_parameters():
    envs = open_envs("toy_jax_envs:Gymnax", env_kwargs='{"pay": 3, "max_steps_in_episode": 2}')
    _, out = roll_out(envs, np.zeros((2, 2)))
    assert (out.reward[:, 0].tolist(), out.truncated[:, 0].tolist()) == ([3, 3], [0, 1])


def test_a_wrapper_around_a_functional_env_is_not_skipped():
    _, out = roll_out(open_envs("toy_jax_envs:Wrapped-v0"), np.zeros((5, 2)))
    assert (out.reward == 2).all()


@pytest.mark.parametrize("seed", [7, 3_000_000_000])
def test_the_compiled_pendulum_is_gymnasiums_own_without_its_velocity(seed):
    actions = np.random.default_rng(0).uniform(-1, 1, (200, 1))
    start, out = roll_out(open_envs(f"{TASKS}PendulumNoVelocity-v0", 1), actions, [seed])
    env = gym.make("phys2d/Pendulum-v0")
    assert start[0] == approx(np.asarray(env.reset(seed=seed)[0][:2]))
    for t in range(20):
        obs, reward, *_ = env.step(2 * actions[t])
        assert [*out.obs[t, 0], out.reward[t, 0]] == approx([*obs[:2].tolist(), reward], abs=1e-4)
    assert np.flatnonzero(out.truncated).tolist() == [199]


def test_the_pendulum_takes_its_physics_as_keywords():
    envs = open_envs(f"{TASKS}PendulumNoVelocity-v0", env_kwargs='{"g": 0, "high_y": 0}')
    start, out = roll_out(envs, np.zeros((5, 2)))
    assert out.obs[-1] == approx(np.asarray(start))


def test_traced_observations_are_flattened_as_gymnasium_does():
    spaces = gym.spaces
    pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
    space = spaces.Dict(z=spaces.Box(0, 1, (2, 3)), a=pair, m=spaces.MultiDiscrete([2, 4]), seed=0)
    for obs in (space.sample() for _ in range(3)):
        assert jax.jit(lambda x: flatten(space, x))(obs) == approx(spaces.flatten(space, obs))


def test_the_cue_is_shown_once_and_paid_for_five_steps_later():
    env, cues = gym.make(f"{TASKS}Cue-v0"), set()
    for seed in range(8):
        cue, asked = env.reset(seed=seed)[0]
        steps = [env.step(np.float32([0.5])) for _ in range(6)]
        assert [step[0].tolist() for step in steps[:5]] == [[0, 0]] * 4 + [[0, 1]]
        assert [step[1:3] for step in steps] == [(0, False)] * 5 + [(cue / 2, True)]
        cues.add((cue, asked))
    assert cues == {(-1, 0), (1, 0)}


def test_half_cheetah_shows_positions_only():
    env, full = gym.make(f"{TASKS}HalfCheetahPositions-v0"), gym.make("HalfCheetah-v4")
    env.reset(seed=0), full.reset(seed=0)
    (obs, reward, *_), (_, full_reward, *_) = env.step(np.ones(6)), full.step(np.ones(6))
    assert (obs.tolist(), reward) == (full.unwrapped.data.qpos[1:].tolist(), full_reward)
    assert env.spec.max_episode_steps == 1000
