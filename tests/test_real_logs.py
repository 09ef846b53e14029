"""Logs as people really write them teach what clean ones do, in both offline scripts."""

import json
import shlex
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import toy_envs  # noqa: F401 (registers them)
from helpers import cli, curve, identical, play, refusal, result, saved_state
from pytest import approx
from test_stored_runs import unpack

import cql_jax as cql
import rank_bc_jax as rank

LIMIT = 6  # Aim-v0's
FLAGS = {
    rank: "--hidden-sizes 16 --batch-size 16 --segment-length 6 --total-updates 400",
    cql: "--hidden-sizes 16 --batch-size 64 --cql-n-actions 2 --total-updates 400 --q-lr 1e-2"
    " --gamma 0 --no-autotune --alpha-multiplier 0.01",
}
both = pytest.mark.parametrize("script", FLAGS, ids=["rank", "cql"])


def episodes(lengths, terminated, seed=0):
    """Columns with Gymnasium's flags. The even episodes aim well, and the odd ones badly."""
    rng, ends = np.random.default_rng(seed), np.cumsum(lengths) - 1
    obs = rng.uniform(-0.7, 0.7, (ends[-1] + 1, 2))
    after = np.roll(obs, -1, axis=0)
    after[ends] = rng.uniform(-0.7, 0.7, (len(ends), 2))
    action = np.repeat(1 - 2 * (np.arange(len(ends)) % 2), lengths) * obs[:, 0]
    terminals, timeouts = np.zeros((2, len(obs)), bool)
    terminals[ends], timeouts[ends] = terminated, np.logical_not(terminated)
    columns = {"observations": obs, "actions": action[:, None], "next_observations": after}
    return columns | {
        "rewards": -abs(action - obs[:, 0]),
        "terminals": terminals,
        "timeouts": timeouts,
    }


def write(columns, name="data.npz", **changes):
    np.savez(name, **{key: x for key, x in (columns | changes).items() if x is not None})
    return name


def load(name, script=cql, env_id="Aim-v0", **changes):
    args = script.Args(dataset=name, env_id=env_id, **changes)
    return script.load_dataset(args, ["rewards", "next_observations"])[1]


def ways_to_write(log):
    """Changes to the columns that say the same, given the env's time limit."""
    terminals, timeouts = log["terminals"], log["timeouts"]
    ends, bare = terminals | timeouts, {"terminals": None, "timeouts": None}
    rolled = np.roll(log["observations"], -1, axis=0)
    return {
        "gymnasium": bare | {"terminations": terminals, "truncations": timeouts},
        "singular": bare | {"terminated": terminals, "truncated": timeouts},
        "d3rlpy": {"timeouts": None, "episode_terminals": ends},
        "every end is a timeout": {"timeouts": ends},
        "terminals only": {"timeouts": None},
        "timeouts never set": {"timeouts": 0 * timeouts},
        "one done flag": bare | {"dones": ends},
        "done beside timeouts": {"terminals": ends},
        "a done flag as well": {"dones": ends},
        "Stable-Baselines' names": {"terminals": None, "dones": ends},
        "reset observations": {"next_observations": rolled},
        "reset observations and no timeouts": {"next_observations": rolled, "timeouts": None},
    }


@both
@pytest.mark.parametrize("seed", range(6))
def test_the_same_episodes_give_the_same_transitions_however_they_are_written(script, seed):
    rng = np.random.default_rng(seed)
    lengths = np.r_[LIMIT, rng.integers(1, LIMIT + 1, 30), LIMIT]
    log = episodes(lengths, lengths < LIMIT, seed)
    for paired in (True, False):
        columns = log if paired else log | {"next_observations": None}
        for name, changes in ways_to_write(log).items():
            data = load(write(columns, **changes), script)
            assert np.array_equal(np.flatnonzero(data.last) + 1, lengths.cumsum()), name
            assert np.array_equal(data.terminated, log["terminals"]), name
            dropped = {"next_observations": None} if "next_observations" in changes else {}
            clean = load(write(columns, **dropped), script)
            assert identical(*(cql.transitions(cql.Args(), x) for x in (data, clean))), name


@pytest.mark.parametrize("precision", [np.float16, np.float32, np.float64])
def test_next_observations_show_the_ends_with_no_flag_and_no_env(precision):
    log = episodes([5, 3, 9, 4], False)
    changes = {"terminals": None, "timeouts": None, "observations": precision(log["observations"])}
    data = load(write(log, **changes), env_id=None)
    assert np.flatnonzero(data.last).tolist() == [4, 7, 16, 20]
    assert not data.terminated.any()


@pytest.mark.parametrize(
    ("episode", "timeouts"),
    [([0, 0, 0, 1, 1, 1], True), ([0, 1, 1, 0, 1, 0], True), ([0, 0, 0, 0, 1, 1], False)],
    ids=["to the end", "on and off", "no timeouts"],
)
def test_a_flag_that_stays_up_ends_each_bootstrap_and_splits_no_episode(episode, timeouts):
    log, flags = episodes([6] * 8, False), np.tile(episode, 8)
    changes = {"terminals": flags, "next_observations": None} | (
        {} if timeouts else {"timeouts": None}
    )
    data = load(write(log, **changes))
    assert np.array_equal(data.last, log["timeouts"])
    assert np.array_equal(data.terminated, flags)


@pytest.mark.parametrize("way", ["one done flag", "reset observations and no timeouts"])
def test_a_join_between_two_logs_ends_one_episode_and_changes_no_other(way):
    log = episodes([6, 6, 6, 4, 6, 6], False)
    written = log | ways_to_write(log)[way]
    written["next_observations"][21] = 9  # the first log stopped here, with no flag
    if "dones" in written:
        written["dones"][21] = False
    data = load(write(written))
    assert np.array_equal(data.last, log["timeouts"]) and not data.terminated.any()
    assert (data.next_obs is None) == ("reset" in way)


def test_jumps_that_are_part_of_the_task_end_nothing_and_shuffled_rows_are_not_ranked(capsys):
    log = episodes([6] * 9, False)
    log["next_observations"][1::2, 1] += 1  # as when a goal is drawn again
    assert np.array_equal(load(write(log)).last, log["timeouts"])
    order = np.random.default_rng(0).permutation(54)
    name = write({key: column[order] for key, column in log.items()})
    assert len(cql.transitions(cql.Args(), load(name)).obs) == 54
    assert "not in order" in refusal(rank, f"--dataset {name}", capsys)


def test_a_change_to_any_flag_makes_it_another_dataset():
    log = episodes([6, 3, 6], False) | {"terminals": None}
    changes = [{}, {"terminations": np.arange(15) == 8}, {"broken_off": np.arange(15) == 8}]
    assert len({json.dumps(load(write(log, **change)).task) for change in changes}) == 3


def test_episodes_of_one_step_stay_apart():
    data = load(write(episodes([1] * 20, True), next_observations=None, timeouts=None))
    assert data.last.all() and data.terminated.all()


def test_a_files_own_timeouts_outrank_the_envs_limit_and_make_a_flag_there_a_true_end(capsys):
    data = load(write(episodes([9, 6, 9], [False, True, False]), next_observations=None))
    assert np.flatnonzero(data.last).tolist() == [8, 14, 23]
    assert np.flatnonzero(data.terminated).tolist() == [14]
    assert not load(write(episodes([6, 6], True))).terminated.any()
    assert "for the env's time limit" in capsys.readouterr().out


def test_only_what_the_logger_marks_as_broken_off_is_left_out():
    def ranked(**changes):
        data = load(write(log, next_observations=None, **changes), rank)
        return rank.ranked_segments(rank.Args(), data, data.reward).segments.start.tolist()

    log = episodes([2, 6, 6, 3, 6, 4], False)
    assert ranked() == [0, 2, 8, 14, 17, 23]
    assert ranked(broken_off=np.arange(27) == 16) == [0, 2, 8, 17, 23]
    assert ranked(timeouts=log["timeouts"] & (np.arange(27) < 26)) == [0, 2, 8, 14, 17]


def score(script, flags):
    cli(script, f"{FLAGS[script]} --policy-lr 1e-2 --run-dir run {flags}")
    return result("run")["eval_return_mean"]


@both
@pytest.mark.parametrize(
    ("disguise", "wild"), [({"origin": 3e9}, 0), ({"unit": 1e-9}, 0), ({}, 1e7)], ids=str
)
def test_any_unit_offset_or_wild_value_teaches_the_task(script, disguise, wild):
    log, env = episodes([6] * 60, False), gym.make("Aim-v0", **disguise)
    obs = disguise.get("origin", 0) + disguise.get("unit", 1) * log["observations"]
    obs[11, 0] += wild
    name = write(log, observations=obs, next_observations=None)
    flags = f"--dataset {name} --env-id Aim-v0 --env-kwargs '{json.dumps(disguise)}'"
    assert score(script, flags) > -0.9  # standing still scores -2.1
    assert play(env, script.load_policy("run"), 1_000_000) == result("run")["eval_returns"][0]


def test_a_policy_trained_with_no_env_keeps_its_precision_in_and_out():
    log = episodes([6] * 60, False)
    shifted = {"observations": log["observations"] + 3e9, "actions": log["actions"] + 7e8}
    name = write(log, next_observations=None, **shifted)
    score(rank, f"--dataset {name}")
    assert rank.load_policy("run")([3e9 + 0.4, 3e9])[0] - 7e8 == approx(0.4, abs=0.1)


def test_rare_contacts_load_and_stay_visible_and_a_wild_action_is_named(capsys):
    log = episodes([6] * 400, False)
    obs, touching = log["observations"].copy(), np.isin(np.arange(2400), [5, 900])
    obs[:, 1] = 800 * touching
    obs[:, 0] = np.where(touching, 800, obs[:, 0] / 100)  # and over a floor of noise
    data = load(write(log, observations=obs, actions=np.c_[log["actions"], touching]), env_id=None)
    assert (data.obs[touching] > 5).all() and (np.abs(data.obs[~touching]) < 2).all()
    assert data.action[touching, 1].tolist() == [1, 1]
    log["actions"][33] = 9999
    assert "actions has a wild value in row 33" in refusal(cql, f"--dataset {write(log)}", capsys)


def test_a_stored_run_resumes_with_the_scaling_that_it_began_with(monkeypatch):
    script, flags = unpack("cql")
    began = script.Checkpoints("cql").policy()
    monkeypatch.delattr(script, "choose_scaling")
    for total in (22, 24):
        cli(script, f"{flags} --total-updates {total}")
        scaling = json.loads(Path("cql/config.json").read_text())["scaling"]
        assert scaling == {key: began[key].tolist() for key in ("mean", "std")}
    assert saved_state("cql")["actor"]["step"] == 24


def record(env, act, **metadata):
    env = minari.DataCollector(env)
    for seed in range(30):
        obs, _ = env.reset(seed=seed)
        for _ in range(LIMIT):
            obs, *_ = env.step(np.float32(act(obs)))
    with pytest.warns(UserWarning, match="is set to None"):
        env.create_dataset("toy-v0", **metadata)
    return "--dataset toy-v0"


def as_cloning(script):
    return "--score none" if script is rank else "--bc-updates 400"


@both
def test_a_minari_datasets_bounds_and_keys_are_matched_to_the_envs(script):
    flags = record(gym.make("Aim-v0", keys=["target", "decoy"]), lambda obs: obs["target"])
    other = """--env-id Aim-v0 --env-kwargs '{"keys": ["decoy", "target"], "bound": 10}'"""
    assert score(script, f"{flags} {other} {as_cloning(script)}") > -0.6


@both
@pytest.mark.parametrize("env_id", ["", "--env-id toy_envs:Aim-v0"])
def test_a_minari_dataset_is_evaluated_on_the_task_that_it_was_made_for(script, env_id):
    task = gym.make("Aim-v0", max_episode_steps=2, bound=3.0)
    references = {"ref_min_score": -1.0, "ref_max_score": 0.0}
    flags = record(gym.make("Aim-v0"), lambda obs: obs[:1], eval_env=task, **references)
    mean = score(script, f"{flags} {env_id} {as_cloning(script)} --total-updates 2")
    assert result("run")["eval_returns"][0] == play(task, script.load_policy("run"), 1_000_000)
    assert curve("run", "eval/normalized_score") == [(2, approx(100 * (mean + 1)))]


def test_a_minari_datasets_task_is_kept_when_its_env_is_named_only_later(capsys, monkeypatch):
    task = gym.make("Aim-v0", max_episode_steps=2, bound=3.0)
    flags = record(gym.make("Aim-v0"), lambda obs: obs[:1], eval_env=task)
    with monkeypatch.context() as patch:
        patch.delitem(gym.registry, "Aim-v0")
        assert score(rank, f"{flags} --score none") is None
    cli(rank, "--eval-only --run-dir run --env-id toy_envs:Aim-v0 --eval-episodes 1")
    policy = rank.load_policy("run")
    expected = play(task, lambda obs: 3 * policy(obs), 1_000_000)
    assert json.loads(capsys.readouterr().out.split("returns: ")[1]) == approx([expected], abs=1e-5)


@both
def test_a_dataset_recorded_through_a_frame_stack_trains_and_says_why_it_is_not_scored(
    script, capsys
):
    flags = record(
        gym.wrappers.FrameStackObservation(gym.make("Aim-v0"), 3), lambda obs: obs[-1, :1]
    )
    assert score(script, f"{flags} {as_cloning(script)} --total-updates 2") is None
    assert "recorded through FrameStackObservation" in capsys.readouterr().out


@both
def test_an_interrupted_download_names_the_folder_to_delete(script, capsys):
    (folder := Path("minari/toy-v0").resolve()).joinpath("data").mkdir(parents=True)
    assert f"delete {folder}" in refusal(script, "--dataset toy-v0", capsys)


@both
def test_a_folder_of_the_users_own_is_never_said_to_be_deleted(script, capsys):
    Path("results").mkdir()
    message = refusal(script, "--dataset results", capsys)
    assert "as a Minari dataset" in message and "delete" not in message


@both
@pytest.mark.parametrize(
    ("name", "key", "holds"),
    [
        ("my demos.hdf5", "data/demo_0/actions", "robomimic"),
        ("buffer.h5", "num_episodes", "d3rlpy 2.x"),
        ("rollouts.npz", "acts", "imitation"),
        ("expert.npz", "episode_starts", "Stable-Baselines"),
        ("LOG.CSV", "", "a table"),
        ("robot", "meta/info.json", "LeRobot"),
    ],
)
def test_another_tools_file_is_named_with_the_command_that_converts_it(
    script, name, key, holds, capsys
):
    if name.endswith("npz"):
        np.savez(name, **{key: np.zeros(3)})
    elif name.endswith("5"):
        with h5py.File(name, "w") as file:
            file[key] = np.zeros(3)
    else:
        Path(name, key).parent.mkdir(parents=True, exist_ok=True)
        Path(name, key).touch()
    line = refusal(script, f"--dataset '{name}'", capsys)
    assert holds in line
    assert shlex.split(line.split("with: ")[1])[:2] == ["convert_dataset", name]
