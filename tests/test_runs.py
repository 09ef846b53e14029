"""What every script promises about its run, tested on SAC. The others share its plumbing."""

import importlib.util
import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import (
    checkpoints,
    cli,
    curve,
    identical,
    play,
    refusal,
    result,
    run,
    saved_state,
    snapshot,
    start,
    wait_for,
)
from pytest import approx

import sac_jax as sac

BASE = """--env-id Pendulum-v1 --hidden-sizes 8 --batch-size 16 --buffer-size 20000
    --learning-starts 100 --total-timesteps 400 --eval-episodes 2 --log-interval 100"""
RUN = f"{BASE} --run-dir run"
LONG = f"{RUN} --total-timesteps 6000 --checkpoint-interval 1000"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    run(sac, f"{BASE} --run-dir {folder}", cwd=folder.parent)
    return folder


@pytest.fixture
def finished(trained):
    return shutil.copytree(trained, Path("run"))


def assert_whole(total=6000, kept=()):
    """The run in run/ made every step and update once, and its curves show each step once."""
    state = saved_state("run")
    assert (result("run")["steps"], state["buffer"]["count"]) == (total, total)
    assert state["agent"]["actor"]["step"] == total - 100
    assert (state["buffer"]["data"]["reward"][:total] < 0).all()
    steps = [step for step, _ in curve("run", "losses/actor_loss")]
    assert steps == sorted(set(steps))
    assert set(range(200, total + 1, 100)) <= set(steps)
    assert {p.name for p in Path("run/checkpoints").iterdir()} == set(map(str, [*kept, total]))


def test_a_finished_run_holds_what_is_documented(finished):
    names = {re.sub(r"tfevents.*", "", p.name) for p in finished.glob("[!.]*")}
    files = {"config.json", "sac_jax.py", "events.out.", "result.json"}
    assert names == files | {"checkpoints", "best_policy"}
    assert (finished / "sac_jax.py").read_bytes() == Path(sac.__file__).read_bytes()
    found = result(finished)
    assert list(found) == ["steps", "eval_returns", "eval_return_mean", "sps", "wall_seconds"]
    assert found["eval_return_mean"] == approx(np.mean(found["eval_returns"]))
    assert found["sps"] > 300 / found["wall_seconds"]


def test_same_seed_same_numbers_however_often_it_evaluates_logs_and_saves(trained):
    flags = "--eval-interval 150 --log-interval 50 --checkpoint-interval 130 --keep-checkpoints 2"
    output = run(sac, f"{RUN} {flags}")
    assert identical(saved_state("run"), saved_state(trained))
    assert result("run")["eval_returns"] == result(trained)["eval_returns"]
    assert re.findall(r"step (\d+): return", output) == ["150", "300", "400"]
    assert checkpoints("run") == [390, 400]
    halves = dict(curve("run", "losses/qf_loss"))  # a logged loss is the mean since the last
    expected = (30 * halves[130] + 20 * halves[150] + 50 * halves[200]) / 100
    assert curve(trained, "losses/qf_loss")[0] == approx((200, expected))


def test_another_seed_gives_other_numbers(trained):
    cli(sac, f"{RUN} --seed 2")
    ours, theirs = saved_state("run")["buffer"]["data"], saved_state(trained)["buffer"]["data"]
    assert (ours["obs"][0] != theirs["obs"][0]).all()
    assert (ours["action"][:400] != theirs["action"][:400]).all()


def test_a_run_killed_in_mid_save_resumes_from_the_checkpoint_before():
    process = start(sac, LONG)
    wait_for(process, lambda: checkpoints("run") and list(Path("run/checkpoints").glob("*tmp*")))
    process.kill()
    process.communicate()
    assert list(Path("run/checkpoints").glob("*tmp*"))
    step, before = checkpoints("run")[-1], saved_state("run")["buffer"]["data"]
    assert curve("run", "losses/actor_loss")[-1][0] > step  # these points must not show twice

    assert "Resuming" in run(sac, LONG)
    assert_whole()
    assert (saved_state("run")["buffer"]["data"]["obs"][:step] == before["obs"][:step]).all()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_and_meanwhile_the_folder_is_taken(number, capsys):
    flags = f"{RUN} --total-timesteps 1000000 --checkpoint-interval 1000000"
    process = start(sac, flags)
    wait_for(process, lambda: any(p.stat().st_size > 5000 for p in Path("run").glob("events*")))
    assert "in use" in refusal(sac, flags, capsys)
    process.send_signal(number)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 128 + number
    assert "Traceback" not in output
    assert checkpoints("run") == [saved_state("run")["buffer"]["count"]]
    assert checkpoints("run") == [curve("run", "charts/seconds")[-1][0]]
    assert not Path("run/result.json").exists()


def test_a_full_disk_costs_no_checkpoint(finished):
    flags = f"{RUN} --total-timesteps 8000 --log-interval 1000"
    process = start(sac, flags)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 1
    assert "File too large" in output
    assert checkpoints("run") == [400]
    assert not Path("run/result.json").exists()
    cli(sac, f"{flags} --log-interval 100")
    assert_whole(8000, kept=[400])


def test_resuming_restores_the_whole_state(finished):
    args, saved = sac.read_config("run")[0], saved_state("run")
    args = sac.dataclasses.replace(args, run_dir="run", total_timesteps=500, eval_episodes=0)
    with sac.ExitStack() as stack:
        state = sac.Run(args, {}, stack).restore(sac.partial(sac.init_state, args, 3, 1))
    assert identical(state.agent.target_params, saved["agent"]["target_params"])
    assert identical(state.agent.temperature.params, saved["agent"]["temperature"]["params"])
    assert identical(state.agent.critics.opt_state, saved["agent"]["critics"]["opt_state"])
    assert (state.buffer.count, state.agent.actor.step) == (400, 300)


def test_a_finished_run_is_left_alone(finished):
    before = snapshot("run")
    assert "already finished" in run(sac, f"{RUN} --eval-episodes 5")
    assert snapshot("run") == before


def test_a_finished_run_whose_checkpoints_were_deleted_is_never_trained_over(finished, capsys):
    shutil.rmtree("run/checkpoints")
    before = snapshot("run")
    cli(sac, RUN)
    assert "checkpoint" in refusal(sac, f"{RUN} --total-timesteps 500", capsys)
    assert "checkpoint" in refusal(sac, f"{RUN} --save-dataset data.npz", capsys)
    assert snapshot("run") == before


def test_a_run_killed_just_before_its_result_gets_it(finished):
    expected = result("run")
    Path("run/result.json").unlink()
    cli(sac, RUN)
    assert result("run") == expected | {"wall_seconds": mock.ANY}


def test_a_larger_total_continues_and_an_edited_script_is_named(finished):
    Path("sac_jax.py").write_text(Path(sac.__file__).read_text() + "# edited\n")
    assert "was edited" in run("sac_jax.py", f"{RUN} --total-timesteps 600 --eval-episodes 0")
    assert_whole(600, kept=[400])
    assert (result("run")["eval_returns"], result("run")["eval_return_mean"]) == ([], None)
    assert Path("run/sac_jax.py").read_bytes() == Path(sac.__file__).read_bytes()
    assert Path("run/sac_jax_from_400.py").read_text().endswith("# edited\n")


def test_changed_hyperparameters_are_refused_by_name(finished):
    before = snapshot("run")
    output = run(sac, f"{RUN} --gamma 0.5 --hidden-sizes 9 --total-timesteps 300", status=2)
    assert [line.split(":")[0] for line in output.splitlines()] == ["Device", "error"]
    for part in ("--gamma was 0.99, not 0.5", "--hidden-sizes", "--total-timesteps was 400"):
        assert part in output
    assert snapshot("run") == before


@pytest.mark.parametrize(
    ("kwargs", "cause"), [({"bad_reward_at": 250}, "reward"), ({"bad_obs_at": 250}, "observation")]
)
def test_a_non_finite_env_stops_the_run_and_saves_the_step_before(kwargs, cause):
    flags = f"--env-id toy_envs:Counter-v0 --env-kwargs '{json.dumps(kwargs)}'"
    output = run(sac, f"{RUN} {flags} --checkpoint-interval 200", status=1)
    assert f"{cause} is not finite" in output
    assert "Traceback" not in output
    assert checkpoints("run") == [249]
    assert not Path("run/result.json").exists()


def test_diverging_training_stops_the_run_and_keeps_the_good_checkpoint():
    flags = "--q-lr 1e9 --alpha-lr 1e9 --target-entropy 9 --checkpoint-interval 100"
    assert "is not finite" in run(sac, f"{RUN} {flags}", status=1)
    assert checkpoints("run") == [100]
    assert not Path("run/result.json").exists()


@pytest.mark.parametrize(
    ("loss", "weight", "cause"), [(np.inf, 1, "qf_loss"), (1, np.nan, "state")]
)
def test_a_non_finite_loss_or_state_is_neither_logged_nor_saved(loss, weight, cause):
    class State(sac.struct.PyTreeNode):
        policy: dict

    args = sac.Args(run_dir="run", total_timesteps=1, eval_episodes=0)
    with pytest.raises(FloatingPointError, match=cause), sac.open_run(args, {}) as folder:
        state = folder.restore(lambda: State({"weights": sac.jnp.float32([1, weight])}))
        folder.record(1, state, {"updates": 1, "losses/qf_loss": loss})
    assert checkpoints("run") == []


def test_eval_only_repeats_the_result_takes_other_settings_and_changes_nothing(finished, capsys):
    def returns(flags=""):
        cli(sac, f"--eval-only --run-dir run {flags}")
        return json.loads(re.search(r"returns: (.*)", capsys.readouterr().out)[1])

    before, policy = snapshot("run"), sac.load_policy("run")
    assert returns() == result("run")["eval_returns"]
    expected = play(gym.make("Pendulum-v1", g=2), policy, seed=7_000_000)
    assert returns("""--seed 7 --eval-episodes 1 --env-kwargs '{"g": 2}'""") == [expected]
    assert snapshot("run") == before


def test_load_policy_needs_neither_a_simulator_nor_the_buffer(finished, monkeypatch):
    env = gym.make("Pendulum-v1")
    shutil.rmtree("run/checkpoints/400/state")
    monkeypatch.delattr(gym, "make")
    assert play(env, sac.load_policy("run"), 1_000_001) == result("run")["eval_returns"][1]


def test_default_folders_are_distinct_and_an_endless_env_in_this_folder_ends_evaluation():
    shutil.copy(Path(__file__).with_name("toy_envs.py"), "mine.py")
    flags = f"{BASE} --env-id mine:Endless-v0 --total-timesteps 5 --eval-episodes 1"
    for process in [start(sac, flags) for _ in range(2)]:
        assert "no time limit" in process.communicate(timeout=300)[0]
    folders = list(Path("runs").glob("mine-Endless-v0__sac_jax__1__*"))
    assert [result(folder)["eval_returns"] for folder in folders] == [[10_000], [10_000]]


def test_wandb_gets_the_metrics_in_offline_mode():
    run(sac, f"{RUN} --track --wandb-project-name my-project")
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    for text in (b"my-project", b"losses/qf_loss", b"eval/episodic_return", b"hidden_sizes"):
        assert text in log.read_bytes()


def moving_pictures(path):
    with imageio.get_reader(path) as video:
        frames = np.array(list(video.iter_data()))
    return (
        len(frames) if frames.std(axis=(1, 2, 3)).min() > 5 and np.ptp(frames, 0).max() > 50 else 0
    )


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "HalfCheetah-v5"])
def test_video_needs_no_display_or_says_what_to_install(env_id):
    flags = f"""{RUN} --env-id {env_id} --env-kwargs '{{"max_episode_steps": 8}}' --capture-video
        --total-timesteps 20 --eval-interval 10 --eval-episodes 3"""
    headless = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "MUJOCO_GL")}
    process = start(sac, flags, env=headless)
    output, _ = process.communicate(timeout=300)
    if process.returncode == 2 and env_id != "Pendulum-v1":
        assert "apt install" in output.splitlines()[-1]
        pytest.skip("this machine has no OpenGL library")
    assert process.returncode == 0, output
    videos = {path.stem: moving_pictures(path) for path in Path("run/videos").iterdir()}
    names = ["step-10-episode-0", *(f"step-20-episode-{i}" for i in range(3))]
    assert videos == dict.fromkeys(names, 8)


def test_the_camera_follows_a_runner():
    try:
        env = sac.make_env(sac.Args(), "HalfCheetah-v5", film=True)
    except sac.BadInput:
        pytest.skip("this machine has no OpenGL library")
    with env:
        env.unwrapped.set_state(30 * np.eye(9)[0], np.zeros(9))
        red, _, blue = env.render().astype(int).T
    assert (red > blue + 50).sum() > 500  # only the cheetah is brown


def test_a_renderer_that_cannot_start_is_one_line():
    flags = f"{RUN} --env-id InvertedPendulum-v5 --capture-video"
    output = run(sac, flags, status=2, env=os.environ | {"MUJOCO_GL": "glfw", "DISPLAY": ""})
    assert "Traceback" not in output
    assert "apt install" in output.splitlines()[-1]
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id Nothing-v0", "doesn't exist"),
        ("--env-id nowhere:Nothing-v0", "No module named"),
        ("--env-id CartPole-v1", "continuous"),
        ("""--env-id toy_envs:Counter-v0 --env-kwargs '{"bound": Infinity}'""", "finite bounds"),
        ("--env-kwargs g=2", "must be JSON"),
        ("--env-kwargs [1]", "must be JSON"),
        ("""--env-kwargs '{"gravity": 2}'""", "gravity"),
        ("--eval-env-id MountainCarContinuous-v0", "sizes (2, 1)"),
        ("--gamma 1.5", "--gamma must be at most 1"),
        ("--tau nan", "--tau"),
        ("--q-lr inf", "--q-lr"),
        ("--seed -1", "--seed"),
        ("--batch-size 0", "--batch-size"),
        ("--hidden-sizes 8 0", "--hidden-sizes"),
        ("--keep-checkpoints 0", "--keep-checkpoints"),
        ("--use-sde --sde-sample-freq 0", "--sde-sample-freq"),
        ("--episodes-per-rollout 1 --train-frequency 2", "needs --train-frequency 1"),
        ("--use-sde-at-warmup", "needs --use-sde"),
        ("--no-autotune --initial-alpha 0.5", "--initial-alpha needs --autotune"),
        ("--alpha 0.5", "needs --no-autotune"),
        ("--env-id Humanoid-v5 --buffer-size 2000000000", "lower --buffer-size"),
        ("--save-dataset data.csv", ".npz"),
        ("--save-dataset /dev/null/data.npz", "--save-dataset"),
        ("--run-dir /dev/null/run", "not writable"),
        ("--capture-video --eval-episodes 0", "needs --eval-episodes"),
        ("--eval-only", "needs --run-dir"),
        ("--eval-only --run-dir nowhere", "not a run folder"),
    ],
)
def test_bad_input_is_one_line(flags, cause, capsys):
    assert cause in refusal(sac, f"{BASE} {flags}", capsys)


@pytest.mark.parametrize(("flag", "extra"), [("--track", "wandb"), ("--capture-video", "video")])
def test_a_missing_extra_is_named(flag, extra, capsys, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert f".[{extra}]" in refusal(sac, f"{BASE} {flag}", capsys)


@pytest.mark.parametrize("name", ["sac_jax.py", "config.json", "result.json"])
def test_a_folder_with_the_users_own_files_is_not_overwritten(name, capsys):
    Path(name).write_text("{}")
    assert "not a run folder" in refusal(sac, f"{BASE} --run-dir .", capsys)
    assert Path(name).read_text() == "{}"


def test_a_run_from_a_newer_format_is_refused(finished, capsys):
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"format_version": 99}))
    assert "newer script" in refusal(sac, RUN, capsys)


@pytest.mark.parametrize(("rows", "chunks"), [(1_000_000, 2), (999_983, 1)])
def test_a_large_buffer_is_saved_whole_in_a_few_chunks_even_if_its_size_is_prime(rows, chunks):
    cli(sac, f"{RUN} --buffer-size {rows}")
    obs = sac.ocp.StandardCheckpointer().metadata(Path("run/checkpoints/400/state").resolve())
    storage = obs.item_metadata.tree["buffer"]["data"]["obs"].storage
    assert storage.chunk_shape == (rows // chunks, 1, 3)
    cli(sac, f"{RUN} --buffer-size {rows} --total-timesteps 500")
    assert_whole(500, kept=[400])
