"""The Atari wrapper, against the real emulator and Gymnasium's own preprocessing."""

import gymnasium as gym
import numpy as np
import pytest

from common.atari import Atari, emulator_settings

BREAKOUT = "BreakoutNoFrameskip-v4"


def play_a_game(env, seed=0, choose=None):
    """Each step of the first env's first game, as (obs, reward, terminated, truncated, info)."""
    rng, steps = np.random.default_rng(seed), []
    env.reset(seed=seed)
    while not (steps and steps[-1][4]["game_over"]):
        obs, *rest, info = env.step([choose or rng.integers(len(env.actions))])
        steps.append((obs[0], *(x[0] for x in rest), {k: v[0] for k, v in info.items()}))
    return steps


def gymnasium_twin(env_id, frame, actions):
    """Gymnasium's steps for `actions`, after a start that took the emulator to `frame`."""
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id), noop_max=0)
    env.reset(seed=0)
    ale = env.unwrapped.ale
    ale.act(1)  # ale-py presses FIRE first and then waits
    while ale.getEpisodeFrameNumber() < frame:
        ale.act(0)
    return [env.step(action) for action in actions]


@pytest.mark.parametrize("env_id", [BREAKOUT, "PongNoFrameskip-v4"])
def test_frames_and_rewards_match_gymnasiums_preprocessing(env_id):
    env = Atari(env_id, 1)
    frame = env.reset(seed=3)[1]["episode_frame_number"][0]
    actions, ours = [], []
    for action in np.random.default_rng(0).integers(4, size=150):
        actions.append(1 if env.serves[0] > 0 else action)
        ours.append(env.step([action]))
    theirs = gymnasium_twin(env_id, frame, actions)
    for t in range(3, 150):
        stack = np.array([step[0] for step in theirs[t - 3 : t + 1]], int)
        assert np.abs(ours[t][0][0] - stack).max() <= 2  # the two round grey levels differently
        assert (ours[t][1][0], ours[t][4]["lives"][0]) == (theirs[t][1], theirs[t][4]["lives"])
    assert (ours[0][0].shape, ours[0][0].dtype) == ((1, 4, 84, 84), np.uint8)


def test_a_lost_life_ends_the_episode_while_the_game_goes_on():
    steps = play_a_game(Atari(BREAKOUT, 1))
    ends = [info for _, _, terminated, _, info in steps if terminated]
    assert [info["game_over"] for info in ends] == [False] * 4 + [True]
    assert [info["lives"] for info in ends[:4]] == [4, 3, 2, 1]
    assert (np.diff([info["episode_frame_number"] for *_, info in steps[:-1]]) > 0).all()
    assert ends[-1]["length"] == len(steps)


def test_the_score_is_the_whole_games_unclipped():
    env_id = "SpaceInvadersNoFrameskip-v4"
    env = Atari(env_id, 1)
    frame = env.reset(seed=0)[1]["episode_frame_number"][0]
    steps = play_a_game(env, choose=1)
    theirs = gymnasium_twin(env_id, frame, [1] * len(steps))
    assert theirs[-1][2]
    assert steps[-1][4]["score"] == sum(step[1] for step in theirs)
    assert {reward for _, reward, *_ in steps} == {0, 1}
    assert steps[-1][4]["score"] > 4 * sum(reward for _, reward, *_ in steps)


def test_a_time_limit_gives_the_last_observation_and_the_next_score_starts_at_zero():
    env = Atari("PongNoFrameskip-v4", 1, max_num_frames_per_episode=600)
    steps = play_a_game(env)
    obs, _, terminated, truncated, info = steps[-1]
    assert truncated
    assert not terminated
    assert info["score"] < 0
    assert (info["final_obs"][:3] == steps[-2][0][1:]).all()
    assert not obs[:3].any()  # the new game's stack
    info = env.step([0])[4]
    assert (info["score"][0], info["length"][0]) == (0, 1)


def test_an_agent_that_never_serves_still_ends_its_game():
    env, over = Atari("ALE/Breakout-v5", 16), np.zeros(16, bool)  # sticky actions drop some serves
    env.reset(seed=0)
    for _ in range(300):
        over |= env.step([0] * 16)[4]["game_over"]
    assert over.all()


def test_different_seeds_share_no_env():
    def screens(seed):
        env = Atari("ALE/Breakout-v5", 4)  # sticky actions, so each seed plays its own game
        env.reset(seed=seed)
        return {
            game.tobytes() for game in np.hstack([env.step([2 + t % 2] * 4)[0] for t in range(40)])
        }

    first = screens(1)
    assert first == screens(1)
    assert len(first | screens(2)) == 8


@pytest.mark.parametrize(("env_id", "sticky"), [(BREAKOUT, 0), ("ALE/Breakout-v5", 0.25)])
def test_each_kind_of_id_skips_four_frames_and_keeps_its_own_stickiness(env_id, sticky):
    env = Atari(env_id, 1)
    start = env.reset(seed=0)[1]["episode_frame_number"]
    assert env.step([0])[4]["episode_frame_number"] - start == 4
    assert emulator_settings(env_id, {})["repeat_action_probability"] == sticky


def test_the_film_shows_the_game_that_is_played():
    env = Atari("ALE/Breakout-v5", 1, film=True)
    obs = play_a_game(env)[-1][0]
    for t in range(30):
        obs = env.step([2 + t // 7 % 2])[0][0, -1]
    paddle = np.flatnonzero(env.render()[190, 10:150, 0]).mean() + 10
    assert paddle * 84 / 160 == pytest.approx(np.flatnonzero(obs[76, 5:79]).mean() + 5, abs=1.5)


def test_an_action_out_of_range_is_an_error_not_a_hang():
    env = Atari(BREAKOUT, 1)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="from 0 to 3"):
        env.step([4])
