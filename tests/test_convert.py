"""The dataset converter, on synthetic files in each tool's layout."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT
from onefile_rl import convert_dataset


@dataclasses.dataclass
class Episode:
    obs: np.ndarray  # (steps + 1, 3)
    actions: np.ndarray  # (steps, 2)
    rewards: np.ndarray  # (steps,)
    terminated: bool

    def on_last_row(self, flag):
        return np.r_[np.zeros(len(self.actions) - 1, bool), flag]


def synthetic(lengths=(2, 4, 4), seed=0, dtype=np.float64):
    """Episodes of a task whose time limit is the greatest length."""
    rng = np.random.default_rng(seed)
    return [
        Episode(
            (rng.normal(size=(n + 1, 3)) * [1, 1e-7, 1] + [5e8, 0, 0]).astype(dtype),
            rng.normal(size=(n, 2)).astype(dtype),
            rng.normal(size=n).astype(dtype),
            n < max(lengths),
        )
        for n in lengths
    ]


def hdf5(arrays):
    with h5py.File("in.hdf5", "w") as file:
        file.update(arrays)
    return "in.hdf5"


def npz(**arrays):
    np.savez("in.npz", **arrays)
    return "in.npz"


def text(content, encoding="utf-8"):
    Path("in.csv").write_bytes(content.encode(encoding))
    return "in.csv"


def robomimic(episodes, **changes):
    arrays = {}
    for i, e in enumerate(episodes):
        demo = {"actions": e.actions, "rewards": e.rewards, "dones": e.on_last_row(True) * 1}
        for group, obs in ("obs", e.obs[:-1]), ("next_obs", e.obs[1:]):
            demo |= {f"{group}/arm": obs[:, :2], f"{group}/object": obs[:, 2]}
            demo[f"{group}/camera"] = np.zeros((len(obs), 4, 4, 3), np.uint8)
        arrays |= {f"data/demo_{i}/{key}": value for key, value in demo.items()}
    arrays |= {f"data/{key}": value for key, value in changes.items()}
    return hdf5({key: value for key, value in arrays.items() if value is not None})


def isaac_lab(episodes):
    with h5py.File("in.hdf5", "w") as file:
        for i, e in enumerate(episodes):
            demo = file.create_group(f"data/demo_{i}")
            demo.update({"obs": e.obs[:-1], "actions": e.actions, "states/robot/pose": e.obs[1:]})
            demo.attrs["success"] = e.terminated
        file[f"data/demo_{len(episodes)}/initial_state/robot/pose"] = np.zeros((1, 3))
    return "in.hdf5"


def d3rlpy(episodes, as_tuple=False):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for i, e in enumerate(episodes):
        parts = {"_0": e.obs[:-1, :1], "_1": e.obs[:-1, 1:]} if as_tuple else {"": e.obs[:-1]}
        arrays |= {f"observations_{i}{j}": part for j, part in parts.items()}
        arrays |= {f"actions_{i}": e.actions, f"rewards_{i}": e.rewards[:, None]}
        arrays[f"terminated_{i}"] = e.terminated
    return hdf5(arrays | {"num_episodes": len(episodes)})


def d3rlpy_tuples(episodes):
    return d3rlpy(episodes, as_tuple=True)


def imitation(episodes, **changes):
    arrays = {
        "obs": np.concatenate([e.obs for e in episodes]),
        "acts": np.concatenate([e.actions for e in episodes]),
        "rews": np.concatenate([e.rewards for e in episodes]),
        "infos": np.array([{}]),
        "terminal": np.ones(len(episodes), bool),
        "indices": np.cumsum([len(e.actions) for e in episodes[:-1]]),
    }
    return npz(**arrays | changes)


def stable_baselines(episodes, **changes):
    arrays = {
        "obs": np.concatenate([e.obs[:-1] for e in episodes]),
        "actions": np.concatenate([e.actions for e in episodes]),
        "rewards": np.concatenate([e.rewards for e in episodes]),
        "episode_starts": np.concatenate([e.on_last_row(True)[::-1] for e in episodes]),
    }
    return npz(**arrays | changes)


def lerobot_v2(episodes, name="episode_{:06}", per_file=1):
    tables = [
        pa.table(
            {
                "observation.state": pa.FixedSizeListArray.from_arrays(e.obs[:-1].ravel(), 3),
                "action": list(e.actions),
                "next.reward": e.rewards,
                "next.done": e.on_last_row(True),
                "episode_index": np.full(len(e.actions), i),
                "frame_index": np.arange(len(e.actions)),
            }
        )
        for i, e in enumerate(episodes)
    ]
    for folder in "in/meta", "in/data/chunk-000":
        Path(folder).mkdir(parents=True)
    for i in range(0, len(tables), per_file):
        path = f"in/data/chunk-000/{name.format(i // per_file)}.parquet"
        pq.write_table(pa.concat_tables(tables[i : i + per_file]), path)
    sizes = dict.fromkeys(tables[0].column_names, 1) | {"observation.state": 3, "action": 2}
    features = {key: {"dtype": "float32", "shape": [size]} for key, size in sizes.items()}
    features["observation.images.top"] = {"dtype": "video", "shape": [4, 4, 3]}
    info = {"features": features, "total_frames": sum(map(len, tables))}
    Path("in/meta/info.json").write_text(json.dumps(info))
    return "in"


def lerobot_v3(episodes):
    return lerobot_v2(episodes, "file-{:03}", per_file=5)


def csv_rows(episodes):
    lines = ["episode,obs_0,obs_1,obs_2,action_0,action_1,reward,terminated"]
    for i, e in enumerate(episodes):
        table = np.c_[e.obs[:-1], e.actions, e.rewards].tolist()
        for row, flag in zip(table, e.on_last_row(e.terminated), strict=True):
            lines.append(",".join(map(str, [i, *row, flag])))
    return text("\n".join(lines))


WRITERS = [
    robomimic,
    isaac_lab,
    d3rlpy,
    d3rlpy_tuples,
    imitation,
    stable_baselines,
    lerobot_v2,
    lerobot_v3,
    csv_rows,
]


@pytest.fixture
def convert(monkeypatch):
    monkeypatch.setattr(convert_dataset.signal, "signal", lambda *_: None)

    def run(source, *flags, out="out.npz"):
        monkeypatch.setattr(sys, "argv", ["convert_dataset", source, out, *flags])
        convert_dataset.main()
        with np.load(out) if out.endswith(".npz") else h5py.File(out) as file:
            data = {key: file[key][()] for key in file}
        os.remove(out)
        return data

    return run


@pytest.fixture
def refusal(convert, capsys):
    def run(*args, **kwargs):
        before = set(Path().iterdir())
        with pytest.raises(SystemExit) as stop:
            convert(*args, **kwargs)
        (line,) = capsys.readouterr().err.splitlines()
        assert stop.value.code == 2
        assert set(Path().iterdir()) == before
        return line

    return run


def ends(data):
    """A letter for each row: T where it terminates, and c where it is cut off."""
    return "".join(
        ".Tc!"[a + 2 * b] for a, b in zip(data["terminals"], data["timeouts"], strict=True)
    )


# Every format


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("write", WRITERS)
def test_the_same_episodes_give_the_same_arrays_in_every_format(convert, write, seed):
    rng = np.random.default_rng(seed)
    dtype, out = [(np.float64, "out.npz"), (np.float32, "out.h5")][seed % 2]
    episodes = synthetic(rng.permutation([6, 6, 1, *rng.integers(1, 7, 9)]), seed, dtype)
    expected = {
        "observations": [e.obs[:-1] for e in episodes],
        "actions": [e.actions for e in episodes],
        "terminals": [e.on_last_row(e.terminated) for e in episodes],
        "timeouts": [e.on_last_row(not e.terminated) for e in episodes],
    }
    if write is not isaac_lab:
        expected["rewards"] = [e.rewards for e in episodes]
    if write in (robomimic, imitation):
        expected["next_observations"] = [e.obs[1:] for e in episodes]
    data = convert(write(episodes), out=out)
    assert data.keys() == expected.keys()
    for key, parts in expected.items():
        np.testing.assert_array_equal(
            data[key], np.concatenate(parts), strict=write is not csv_rows
        )


@pytest.mark.parametrize("write", WRITERS)
def test_a_single_episode_converts(convert, write):
    assert ends(convert(write(synthetic([3])), "--no-terminals")) == "..c"


@pytest.mark.parametrize("write", WRITERS)
def test_a_value_that_is_not_finite_is_refused_with_its_place(refusal, write):
    episodes = synthetic()
    episodes[1].actions[2, 1] = np.inf
    place = "line 6, column action_1" if write is csv_rows else "is inf at step 2 of episode 1"
    assert place in refusal(write(episodes))


@pytest.mark.parametrize("write", WRITERS)
def test_an_unknown_key_is_refused_with_those_that_there_are(refusal, write):
    assert "there is no 'nose'; found: " in refusal(write(synthetic()), "--obs-keys", "nose")


@pytest.mark.parametrize("write", [robomimic, imitation, lerobot_v2])
def test_a_file_that_is_cut_off_is_refused(refusal, write):
    source = write(synthetic())
    path = min(Path(source).rglob("*.parquet")) if write is lerobot_v2 else Path(source)
    path.write_bytes(path.read_bytes()[:500])
    assert str(path) in refusal(source)


def test_a_damaged_hdf5_group_is_refused(refusal):
    path = Path(robomimic(synthetic([2])))
    before, _, after = path.read_bytes().rpartition(b"TREE")  # the signature of a group's index
    path.write_bytes(before + bytes(4) + after)
    assert "is it damaged" in refusal(str(path))


def test_the_script_prints_episodes_steps_and_mean_return():
    source = text("episode,x,action,reward\n0,1,0.5,1\n0,2,0.5,2\n1,3,0.5,-0.5\n")
    command = [sys.executable, ROOT / "tools" / "convert_dataset.py", source, "new/out.npz"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "2 episodes (0 terminated, 2 cut off), 3 steps, mean return 1.25;" in printed
    assert os.listdir("new") == ["out.npz"]


# Keys


def test_keys_are_joined_in_the_order_given(convert):
    episodes = synthetic([2])
    data = convert(robomimic(episodes), "--obs-keys", "object", "arm")
    np.testing.assert_array_equal(data["observations"], episodes[0].obs[:-1, [2, 0, 1]])
    np.testing.assert_array_equal(data["next_observations"], episodes[0].obs[1:, [2, 0, 1]])


@pytest.mark.parametrize(
    "write, key", [(robomimic, "camera"), (lerobot_v3, "observation.images.top")]
)
def test_images_are_skipped_with_a_notice_and_cannot_be_chosen(
    convert, refusal, capsys, write, key
):
    convert(source := write(synthetic()))
    assert f"notice: skipped images: {key}\n" in capsys.readouterr().out
    assert "is an image" in refusal(source, "--obs-keys", key)


def test_a_pose_matrix_is_flattened(convert):
    source = hdf5({"data/demo_0/obs/pose": [[[1.0, 2], [3, 4]]], "data/demo_0/actions": [[0.5]]})
    assert convert(source)["observations"].tolist() == [[1, 2, 3, 4]]


def test_one_episode_in_float64_keeps_its_precision(convert):
    source = robomimic(synthetic(dtype=np.float32), **{"demo_2/rewards": np.full(4, 5e8 + 0.1)})
    assert convert(source)["rewards"].tolist()[-1] == 5e8 + 0.1


# Where episodes end, and why


@pytest.mark.parametrize(
    "lengths, flags, expected",
    [
        ((3, 2, 3), [], "..c.T..c"),
        ((3, 2), [], "..T.T"),
        ((3, 2), ["--time-limit", "3"], "..c.T"),
        ((3, 3), ["--time-limit", "100"], "..T..T"),
        ((3, 2), ["--no-terminals"], "..c.c"),
    ],
)
def test_done_is_a_true_end_except_at_the_time_limit(convert, lengths, flags, expected):
    assert ends(convert(stable_baselines(synthetic(lengths)), *flags)) == expected


def test_robomimic_success_that_comes_and_goes_does_not_split_a_demo(convert, capsys):
    dones = {"demo_0/dones": [0, 1, 1, 1], "demo_1/dones": [0, 1, 0, 0]}
    assert ends(convert(robomimic(synthetic([4, 4]), **dones))) == "...T...c"
    assert "3 rows inside episodes" in capsys.readouterr().out


def test_an_imitation_fragment_is_cut_off(convert):
    assert ends(convert(imitation(synthetic([1, 2, 3]), terminal=[True, False, False]))) == "T.c..c"


def test_a_partly_downloaded_lerobot_folder_converts_with_a_notice(convert, capsys):
    source = lerobot_v2(synthetic())
    os.remove("in/data/chunk-000/episode_000000.parquet")
    assert ends(convert(source)) == "...c...c"
    assert "counts 10 steps, but data/ holds 8" in capsys.readouterr().out


def test_a_lerobot_episode_that_is_stored_twice_is_refused(refusal):
    source = lerobot_v2(synthetic())
    os.link("in/data/chunk-000/episode_000001.parquet", "in/data/chunk-000/file-000.parquet")
    assert "episode 1 goes from frame 0 to 0" in refusal(source)


# Refusals


@pytest.mark.parametrize(
    "write, cause",
    [
        (lambda: "missing.h5", "does not exist"),
        (lambda: ".", "has no meta/info.json"),
        (lambda: npz(observations=[1], actions=[1]), "needs no conversion"),
        (lambda: hdf5({"qpos": [1], "qvel": [1]}), "its keys are: qpos, qvel"),
        (lambda: hdf5({"columns": ["actions"], "total_size": 1}), "d3rlpy no longer reads"),
        (lambda: hdf5({"data/demo_0/actions": [[0.5]]}), "dataset_states_to_obs.py"),
        (lambda: robomimic(synthetic(), **{"demo_1/obs/arm": None}), "has no demo_1/obs/arm"),
        (
            lambda: robomimic(synthetic(), **{"demo_1/rewards": [0]}),
            "demo_1/rewards has shape (1,)",
        ),
        (lambda: robomimic(synthetic([1]), **{"demo_0/rewards": ["high"]}), "not numbers"),
        (lambda: imitation(synthetic(), obs=np.zeros((10, 3))), "obs has 10 rows"),
        (lambda: imitation(synthetic(), indices=[6, 2]), "indices must rise"),
        (lambda: stable_baselines(synthetic(), rewards=[1.0]), "rewards has 1 rows"),
        (lambda: stable_baselines(synthetic(), obs=["0.jpg"] * 10), "only images"),
    ],
)
def test_a_bad_source_is_refused_with_the_cause(refusal, write, cause):
    assert cause in refusal(write())


@pytest.mark.parametrize(
    "flags, out, cause",
    [
        ([], "out.csv", "must end in .npz"),
        (["--time-limit", "0"], "out.npz", "above 0"),
        (["--reward-key", "r"], "out.npz", "is for CSV files"),
    ],
)
def test_bad_arguments_are_refused(refusal, flags, out, cause):
    assert cause in refusal(imitation(synthetic()), *flags, out=out)


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(refusal):
    assert "never unpickled" in refusal(imitation(synthetic(), obs=np.array([Tripwire()])))
    for name in "in.pkl", "in.npz":
        Path(name).write_bytes(pickle.dumps(Tripwire()))
        assert "pickle" in refusal(name)


def test_a_missing_pyarrow_is_named(refusal, monkeypatch):
    source = lerobot_v2(synthetic())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pyarrow, which the convert extra installs" in refusal(source)


def test_no_file_is_overwritten(refusal):
    Path("out.npz").write_text("mine")
    assert "exists already" in refusal(imitation(synthetic()))
    with pytest.raises(FileExistsError):  # as if it had appeared while the source was read
        convert_dataset.write({"actions": np.zeros(1)}, Path("out.npz"))
    assert Path("out.npz").read_text() == "mine"


def test_a_full_disk_leaves_no_file(refusal, monkeypatch):
    def fail(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    source = imitation(synthetic())
    monkeypatch.setattr(np, "savez", fail)
    assert "cannot write out.npz: No space" in refusal(source)


# CSV

CLEAN = """episode,x,speed,action,reward,terminated
0,0.5,-1.25,0.125,1,false
0,1.5,2e-7,0.25,2,true
1,2.5,4,-0.5,3,false
"""
SEMICOLONS = CLEAN.replace(",", ";")
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals and spaces": CLEAN.upper().replace(",", " , "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "empty rows and an empty column": CLEAN.replace("\n", ",\n\n  \n,,,,,,\n"),
    "a title and group names": "Action log, Monday\n\n,state,,action,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "numpy's comment": "# " + CLEAN,
    "pandas' index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.split())),
    "named episodes": CLEAN.replace("\n0", "\nrun b").replace("\n1", "\nrun a"),
    "a typographic minus": CLEAN.replace("-", "−"),
    "notes": CLEAN.replace("e\n", "e,fine\n").replace("d\n", "d,note\n"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_reads_the_same_however_it_was_saved(convert, form):
    assert {key: value.tolist() for key, value in convert(text(SAVED_AS[form])).items()} == {
        "observations": [[0.5, -1.25], [1.5, 2e-7], [2.5, 4]],
        "actions": [[0.125], [0.25], [-0.5]],
        "rewards": [1, 2, 3],
        "terminals": [False, True, False],
        "timeouts": [False, False, True],
    }


@pytest.mark.parametrize(
    "content, cause",
    [
        (CLEAN.replace("0.5,-1", "n/a,-1"), "line 2, column x: 'n/a'"),
        (CLEAN.replace("1.5", ""), "line 3, column x: the cell is empty"),
        (CLEAN.replace("1.5", "1,5"), "line 3 has 7 cells"),
        (CLEAN.replace("1.5", '"1,234.5"'), "thousands separators"),
        (CLEAN.replace("1.5", "[1 5]"), "line 3, column x: the list's length"),
        (SEMICOLONS.replace(".", ",").replace("1,5", "1.234"), "in a file with decimal commas"),
        (CLEAN.replace("true", "2"), "must be 0 or 1"),
        (CLEAN + "Total,4.5,2.75,0,6,1\n", "line 5, column episode: 'Total'"),
        (CLEAN + "0,1,1,1,1,false\n", "line 5 goes back"),
        (CLEAN + "1,1", "line 5 has 2 cells"),
        (CLEAN.replace("speed", "X"), "two columns are named x"),
        (CLEAN.replace("speed", "rewards"), "rewards and reward could each be"),
        (CLEAN.replace("action", "u"), "--action-keys"),
        (CLEAN.replace(",", " "), "no commas, semicolons or tabs"),
        (CLEAN.split()[0], "no rows below its header"),
        ("x,action\n1,0.5\n", "nothing says where episodes end"),
        ("step,x,action\n0,1,0.5\n0,2,0.5\n", "line 3 goes back"),
    ],
)
def test_a_bad_csv_is_refused_with_the_cause(refusal, content, cause):
    assert cause in refusal(text(content))


def test_a_csv_must_be_utf_8(refusal):
    assert "save it as UTF-8" in refusal(text(CLEAN, "utf-16"))


def test_a_comma_that_may_mark_thousands_needs_the_flag(convert, refusal):
    source = text("episode;x;action\n0;1,234;2,500\n")
    assert "--decimal-comma" in refusal(source)
    assert convert(source, "--decimal-comma")["observations"].tolist() == [[1.234]]


@pytest.mark.parametrize(
    "names, rows, flags, expected",
    [
        ("terminated,truncated", "0,0 1,1 0,1 0,0", [], ".Tcc"),
        ("done,truncated", "0,0 1,0 0,0 1,1", [], ".T.c"),
        ("done", "0 1 1 0 1", [], ".cT.c"),
        ("step", "1 2 3 1 2", [], "..c.c"),
        ("episode,terminal", "7,0 7,1 7,1 3,0", [], "..Tc"),
        ("terminal", "1 0 0 0 1 0 0 0", ["--time-limit", "2"], "T.c.T.cc"),
    ],
)
def test_a_csv_may_mark_its_ends_in_several_ways(convert, names, rows, flags, expected):
    source = text(f"x,action,{names}\n" + "".join(f"1,0.5,{row}\n" for row in rows.split()))
    assert ends(convert(source, *flags)) == expected


def test_numbered_columns_are_put_in_order_and_paired_with_the_next(convert):
    names = "ep,time,obs[10],obs[2],next_obs[2],next_obs[10],act_1,act_0,action_log_prob,cost"
    data = convert(text(names + "\n0,1,2,3,4,5,6,7,8,9\n"))
    assert data["observations"].tolist() == [[3, 2]]
    assert data["next_observations"].tolist() == [[4, 5]]
    assert data["actions"].tolist() == [[7, 6]]
    assert "rewards" not in data


def test_columns_of_any_name_can_be_chosen(convert):
    flags = ["--obs-keys", "Y", "x", "--action-keys", "Motor (V)", "--reward-key", "Score"]
    data = convert(text("Trial,x,Y,Motor (V),Score\n1,2,3,4,5\n"), *flags, "--episode-key", "trial")
    assert [data[key].tolist() for key in ("observations", "actions")] == [[[3, 2]], [[4]]]
    assert data["rewards"].tolist() == [5]


def test_a_cell_may_hold_a_list(convert):
    data = convert(text('episode,state,action\n0,"[ 1.  -2.5\n 3. ]","[0.5, 4]"\n'))
    assert (data["observations"].tolist(), data["actions"].tolist()) == ([[1, -2.5, 3]], [[0.5, 4]])


def test_a_long_csv_keeps_its_episodes_and_line_numbers(convert, refusal):
    rows = "episode,x,action\n" + "".join(f"e{i // 700},{i},0.5\n" for i in range(2100))
    assert np.flatnonzero(convert(text(rows))["timeouts"]).tolist() == [699, 1399, 2099]
    assert "line 2102, column x" in refusal(text(rows + "e2,?,0.5\n"))
