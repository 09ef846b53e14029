"""Reading datasets, tested on CQL. Rank-based cloning has the same text."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import toy_envs  # noqa: F401 (registers them)
from helpers import PUBLIC_DATA, cli, curve, identical, needs_public_data, play, refusal, result
from pytest import approx

import cql_jax as cql

FLAGS = "--hidden-sizes 8 --batch-size 16 --cql-n-actions 2 --total-updates 20 --eval-episodes 1"
ROW = np.arange(9)
# Three episodes of Pendulum's sizes: one terminates, one times out, and the last has no flag.
CLEAN = {
    "observations": np.float32([ROW, -ROW, np.full(9, 5)]).T,
    "actions": np.float32(ROW / 2 - 2)[:, None],
    "rewards": np.float32(ROW),
    "terminals": ROW == 2,
    "timeouts": ROW == 5,
}


def write(name="data.npz", **changes):
    columns = {key: value for key, value in (CLEAN | changes).items() if value is not None}
    if name.endswith("npz"):
        np.savez_compressed(name, **columns)
    else:
        with h5py.File(name, "w") as file:
            file.update(columns)
    return name


def load(name, **changes):
    args = cql.Args(**{"dataset": str(name), "normalize_obs": False} | changes)
    return cql.load_dataset(args, ["rewards", "next_observations"])[1]


def in_env_units(data):
    return cql.Spaces.from_task(data.task).to_env(data.action)


def pairs(name, **changes):
    return cql.transitions(cql.Args(), load(name, **changes))


def test_no_pair_crosses_an_episodes_end():
    data = pairs(write())
    assert data.obs[:, 0].tolist() == data.reward.tolist() == [0, 1, 2, 3, 4, 6, 7]
    assert data.next_obs[:, 0].tolist() == [1, 2, 2, 4, 5, 7, 8]
    assert data.terminated.tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert data.action[:, 0].tolist() == [-1, -0.75, -0.5, -0.25, 0, 0.5, 0.75]


def test_with_next_observations_every_row_is_kept_and_a_time_limit_is_not_terminal():
    data = pairs(write(next_observations=CLEAN["observations"] + 0.5))
    assert (data.next_obs[:, 0] == ROW + 0.5).all()
    assert (data.terminated == (ROW == 2)).all()


FORMS = {
    "hdf5": {"name": "data.hdf5"},
    "upper-case": {"name": "DATA.H5"},
    "int-flags": {"terminals": (ROW == 2).astype(int), "timeouts": (ROW == 5).astype(np.uint8)},
    "float-flags": {"terminals": (ROW == 2).astype(float), "timeouts": np.float32(ROW == 5)},
    "columns": {key: CLEAN[key].reshape(9, 1) for key in ("rewards", "terminals", "timeouts")},
    "flat-actions": {"actions": CLEAN["actions"][:, 0]},
    "float16": {key: np.float16(CLEAN[key]) for key in ("observations", "actions", "rewards")},
    "float64": {key: np.float64(CLEAN[key]) for key in ("observations", "actions", "rewards")},
    "fortran-order": {"observations": np.asfortranarray(CLEAN["observations"])},
    "d3rlpy": {"timeouts": None, "episode_terminals": ROW % 3 == 2, "discrete_action": False}
    | {"version": "1.0"},
    "gymnasium": {
        "terminals": None,
        "terminations": ROW == 2,
        "timeouts": None,
        "truncated": ROW == 5,
    },
    "terminal-wins": {"timeouts": ROW % 3 == 2},
    "other-keys": {"infos": np.array([{"never": "unpickled"}]), "qpos": np.zeros(4)},
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_same_transitions(form):
    assert identical(pairs(write(**FORMS[form])), pairs(write("clean.npz")))


def test_a_file_with_no_end_flags_is_cut_at_the_envs_time_limit(capsys):
    name = write(terminals=np.zeros(9), timeouts=None)
    data = load(name, env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 4}')
    assert np.flatnonzero(data.last).tolist() == [3, 7, 8]
    assert "cut at the env's: 4 steps" in capsys.readouterr().out


def test_actions_outside_the_envs_bounds_are_clipped_and_counted(capsys):
    data = load(write(actions=2 * CLEAN["actions"]), env_id="Pendulum-v1")
    assert data.action[:, 0].tolist() == [-1, -1, -1, -0.5, 0, 0.5, 1, 1, 1]
    assert "Clipped 4 of 9" in capsys.readouterr().out


def test_without_an_env_the_bounds_are_the_datas_own_and_a_constant_action_stays():
    actions = np.float32([ROW + 10, np.full(9, 3)]).T
    data = load(write(actions=actions))
    assert data.action[[0, 8]].tolist() == [[-1, 0], [1, 0]]
    assert (in_env_units(data) == actions).all()


def test_observations_are_standardised_and_a_constant_column_stays_finite():
    data = load(write(next_observations=CLEAN["observations"]), normalize_obs=True)
    assert data.obs.mean(axis=0) == approx([0, 0, 0], abs=1e-6)
    assert data.obs.std(axis=0) == approx([1, 1, 0])
    assert (data.next_obs == data.obs).all()


def test_rewards_are_scaled_and_then_shifted():
    data = cql.transitions(cql.Args(reward_scale=10, reward_bias=-5), load(write()))
    assert data.reward[:3].tolist() == [-5, 5, 15]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rewards": None}, "has no rewards"),
        ({"discrete_action": False}, "one row late"),
        ({"actions": np.degrees(CLEAN["actions"])}, "check its units"),
        ({"actions": CLEAN["actions"] / 2 + 4}, "check its units"),
        ({"rewards": np.zeros(8)}, "rewards has 8 rows, observations 9"),
        ({"rewards": np.zeros((9, 2))}, "rewards is 2 wide"),
        ({"next_observations": np.zeros((9, 2))}, "next_observations is 2 wide"),
        ({"rewards": np.where(ROW == 4, np.nan, 0)}, "rewards has NaN or infinity in row 4"),
        ({"actions": np.where(ROW == 7, 1e300, 0)}, "actions has NaN or infinity in row 7"),
        ({key: value[:0] for key, value in CLEAN.items()}, "observations is empty"),
        ({"actions": ROW}, "discrete"),
        ({"discrete_action": True}, "discrete"),
        ({"rewards": ROW.astype(str)}, "rewards must be numbers"),
        ({"rewards": ROW.astype(object)}, "cannot read"),
        ({"observations": np.zeros((9, 4))}, "(4, 1) wide, the env's (3, 1)"),
        ({"terminals": np.zeros(9), "timeouts": np.ones(9)}, "needs next_observations"),
    ],
)
def test_a_bad_file_is_one_line(changes, cause, capsys):
    assert cause in refusal(cql, f"--dataset {write(**changes)} --env-id Pendulum-v1", capsys)


@pytest.mark.parametrize("name", ["data.npz", "data.h5"])
@pytest.mark.parametrize("kept", [0, 0.5, None])
def test_an_empty_cut_off_or_missing_file_is_one_line(name, kept, capsys):
    if kept is not None:
        content = Path(write(name)).read_bytes()
        Path(name).write_bytes(content[: int(kept * len(content))])
    assert f"cannot read {name}" in refusal(cql, f"--dataset {name}", capsys)


def test_another_kind_of_file_is_one_line(capsys):
    Path("data.pkl").touch()
    assert ".npz" in refusal(cql, "--dataset data.pkl", capsys)


def test_a_dataset_may_move_but_not_change_and_needs_no_env_until_it_is_evaluated(capsys):
    cli(cql, f"{FLAGS} --dataset {write()} --run-dir run")
    assert "no evaluation" in capsys.readouterr().out
    assert result("run")["eval_returns"] == []
    flags = f"{FLAGS} --run-dir run --total-updates 30"
    changed = write(rewards=CLEAN["rewards"] + (ROW == 3))
    assert "dataset changed" in refusal(cql, f"{flags} --dataset {changed}", capsys)
    cli(cql, f"{flags} --dataset {write('moved.h5')}")
    assert result("run")["steps"] == 30
    assert "--env-id" in refusal(cql, "--eval-only --run-dir run", capsys)
    cli(cql, "--eval-only --run-dir run --env-id Pendulum-v1")
    assert "returns: [-" in capsys.readouterr().out


@pytest.fixture
def reach():
    """A real Minari dataset with Dict observations. Returns its folder and what was played."""
    env, played = minari.DataCollector(gym.make("Reach-v0", max_episode_steps=4)), []
    env.action_space.seed(0)
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        for _ in range(4):
            action = env.action_space.sample()
            next_obs, *_ = env.step(action)
            played.append((obs, action, next_obs))
            obs = next_obs
    with pytest.warns(UserWarning, match="is set to None"):
        env.create_dataset("toy/reach-v0", ref_min_score=-4.0, ref_max_score=0.0)
    return Path("minari/toy/reach-v0"), played


def edit_metadata(folder, edit):
    path = folder / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    edit(metadata)
    path.write_text(json.dumps(metadata))


def test_minari_by_id_or_folder_gives_what_was_played(reach):
    folder, played = reach
    data = load("toy/reach-v0")
    flatten = gym.wrappers.FlattenObservation(gym.make("Reach-v0")).observation
    assert data.obs == approx(np.array([flatten(obs) for obs, _, _ in played]))
    assert data.next_obs == approx(np.array([flatten(obs) for _, _, obs in played]))
    assert in_env_units(data) == approx(np.array([a for _, a, _ in played]), abs=1e-5)
    assert np.flatnonzero(data.last).tolist() == [3, 7, 11]
    assert identical(pairs(folder), pairs("toy/reach-v0"))
    assert identical(pairs(folder / "data"), pairs("toy/reach-v0"))


def test_minaris_own_env_is_evaluated_with_its_settings_and_a_normalised_score(reach):
    cli(cql, f"{FLAGS} --dataset toy/reach-v0 --run-dir run")
    score = play(gym.make("Reach-v0", max_episode_steps=4), cql.load_policy("run"), 1_000_000)
    assert result("run")["eval_returns"] == [score]
    assert curve("run", "eval/normalized_score")[0] == approx((20, 25 * (score + 4)))


def test_an_own_env_that_cannot_be_built_costs_only_the_evaluation(reach, capsys):
    spec = json.dumps(json.loads(gym.spec("Reach-v0").to_json()) | {"kwargs": {"unknown": 1}})
    edit_metadata(reach[0], lambda metadata: metadata.update(env_spec=spec))
    assert len(load("toy/reach-v0").obs) == 12
    assert "no evaluation" in capsys.readouterr().out


def test_a_policy_from_flattened_observations_is_evaluated_on_their_dict_env(capsys):
    name = write(observations=np.zeros((9, 5)), actions=np.full((9, 2), 0.5))
    cli(cql, f"{FLAGS} --dataset {name} --run-dir run")
    cli(cql, "--eval-only --run-dir run --env-id Reach-v0")
    assert "returns: [-" in capsys.readouterr().out


def test_a_dataset_cannot_choose_what_is_imported(reach, capsys, monkeypatch):
    Path("planted.py").touch()
    monkeypatch.syspath_prepend(".")
    spec = json.dumps({"id": "Planted-v0", "entry_point": "planted:Env", "additional_wrappers": []})
    edit_metadata(reach[0], lambda metadata: metadata.update(env_spec=spec, eval_env_spec=spec))
    assert len(load("toy/reach-v0").obs) == 12
    edit_metadata(reach[0], lambda metadata: metadata.pop("action_space"))
    assert "must list its spaces" in refusal(cql, "--dataset toy/reach-v0", capsys)
    assert "planted" not in sys.modules


def test_an_id_that_is_not_on_disk_is_downloaded_once(reach, monkeypatch):
    folder, calls = reach[0], []
    shutil.move(folder, "server")
    monkeypatch.setattr(
        minari,
        "download_dataset",
        lambda name: calls.append(shutil.copytree("server", f"minari/{name}")),
    )
    assert len(load("toy/reach-v0").obs) == len(load("toy/reach-v0").obs) == 12
    assert len(calls) == 1


def test_a_failed_download_is_one_line(capsys):
    assert "cannot download toy/absent-v0" in refusal(cql, "--dataset toy/absent-v0", capsys)


@needs_public_data
@pytest.mark.parametrize(
    ("name", "summary", "rows"),
    [
        ("pendulum_replay.h5", "99500 steps in 500 episodes, mean return -180.5", 99_000),
        ("pendulum_random.h5", "99500 steps in 500 episodes, mean return -1223.6", 99_000),
        ("minari/D4RL/door/human-v2", "6729 steps in 25 episodes, mean return 802.8", 6729),
        ("hopper_expert.npz", "2000 steps in 2 episodes, mean return 3717.5", 2000),
    ],
)
def test_public_datasets_load_with_their_published_counts(name, summary, rows, capsys):
    assert len(pairs(PUBLIC_DATA / name).obs) == rows
    assert summary in capsys.readouterr().out


@needs_public_data
@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("D4RL/door/human-v2", "no evaluation"),
        (f"{PUBLIC_DATA}/hopper_expert.npz --env-id Hopper-v4", "Clipped 2623 of 6000"),
    ],
)
def test_public_datasets_train_with_finite_losses(flags, notice, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(PUBLIC_DATA / "minari"))
    cli(cql, f"{FLAGS} --bc-updates 10 --log-interval 10 --run-dir run --dataset {flags}")
    assert notice in capsys.readouterr().out
    assert np.isfinite(curve("run", "losses/actor_loss")).sum() == 4
