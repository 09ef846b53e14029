"""Atari with the standard preprocessing, on ale-py's vector env."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv

SETTINGS = ("max_num_frames_per_episode", "repeat_action_probability", "full_action_space")
SERVES = 2  # steps of FIRE that begin each life: sticky actions can swallow one


def emulator_settings(env_id: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """What an id says about its game. Its frameskip is left out: frames are skipped once, here."""
    spec = gym.registry.get(env_id)
    supported = env_id.endswith("NoFrameskip-v4") or env_id.startswith("ALE/")
    if spec is None or not supported:
        raise ValueError("use an Atari id such as BreakoutNoFrameskip-v4 or ALE/Breakout-v5")
    if unknown := set(overrides) - set(SETTINGS):
        raise ValueError(f"{', '.join(unknown)} cannot be set; {', '.join(SETTINGS)} can")
    settings = {name: spec.kwargs[name] for name in ("game", *SETTINGS)} | overrides
    if not 0 <= settings["repeat_action_probability"] <= 1:
        raise ValueError("repeat_action_probability must be from 0 to 1")
    if settings["max_num_frames_per_episode"] < 100:  # a game's no-op start must fit
        raise ValueError("max_num_frames_per_episode must be at least 100")
    return settings


class Atari(gym.vector.VectorWrapper):
    """Games in which a lost life ends the episode for the learner, while play goes on.

    Observations are (envs, 4, 84, 84) uint8 and rewards are clipped to their sign. A game that
    ends restarts in the same step. Then `info["game_over"]` is true, `info["score"]` and
    `info["length"]` describe the whole game, and `info["final_obs"]` is its last observation.
    """

    def __init__(self, env_id: str, num_envs: int, film: bool = False, **overrides: Any) -> None:
        make = partial(
            AtariVectorEnv,
            num_envs=num_envs,
            autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
            noop_max=30,
            use_fire_reset=True,
            frameskip=4,
            maxpool=True,
            life_loss_info=True,  # episodic_life would restart the whole game
            reward_clipping=False,  # the score needs the raw rewards
            **emulator_settings(env_id, overrides),
        )
        games = make(grayscale=True, img_height=84, img_width=84, stack_num=4)
        super().__init__(games)
        self.metadata = {**games.metadata, "render_fps": 15}
        # The emulator cannot render, but a twin in colour with the same seeds stays in step.
        self.twin = film and make(grayscale=False, img_height=210, img_width=160, stack_num=1)
        self.actions = games.ale.get_action_set()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """`seed` is hashed into one per env: ale-py's own seed + i would overlap between runs."""
        seeds = np.random.default_rng(seed).integers(2**31, size=self.num_envs)
        obs, info = self.env.reset(seed=seeds)  # type: ignore[arg-type]
        if self.twin:
            self.picture = self.twin.reset(seed=seeds)[0]
        self.frame = info["episode_frame_number"]
        self.score, self.length = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self.serves = np.full(self.num_envs, SERVES)
        return obs, info

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        actions = np.array(actions, np.int32)
        if actions.min() < 0 or actions.max() >= len(self.actions):  # the emulator would hang
            raise ValueError(f"actions must be from 0 to {len(self.actions) - 1}, not {actions}")
        if self.actions[1] == ale_py.Action.FIRE:  # serve, or an agent could idle to the frame cap
            actions[self.serves > 0] = 1
        obs, reward, terminated, truncated, info = self.env.step(actions)
        if self.twin:
            self.picture = self.twin.step(actions)[0]

        game_over = (terminated | truncated) & (info["episode_frame_number"] <= self.frame)
        self.frame = info["episode_frame_number"]
        self.serves = np.where(terminated | truncated, SERVES, self.serves - 1)
        info |= {"game_over": game_over, "score": self.score + reward, "length": self.length + 1}
        self.score, self.length = info["score"] * ~game_over, info["length"] * ~game_over
        return obs, np.sign(reward), terminated, truncated, info

    def play(self, logits: Callable, seed: int, greedy: bool, video: Any = None) -> float:
        """The score of one game in a single env, with actions drawn by `logits(observation)`."""
        (obs, info), rng = self.reset(seed=seed), np.random.default_rng([seed, 0, 2])
        while not info.get("game_over"):
            if video is not None:
                video.append_data(self.render())
            noise = 0 if greedy else rng.gumbel(size=len(self.actions))  # the Gumbel-max trick
            obs, *_, info = self.step([np.argmax(logits(obs[0]) + noise)])
        return float(info["score"][0])

    def render(self) -> Any:
        """The first env's screen, (210, 160, 3). Needs `film=True`."""
        return self.picture[0, 0]
