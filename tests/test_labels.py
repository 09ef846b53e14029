"""The CSV files of scores and preferences."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import rank_bc_jax as rank

EPISODES = rank.Segments(start=np.array([0, 10, 14]), length=np.array([10, 4, 6]))
HEADER = "episode_a,start_a,episode_b,start_b,preferred\n"


def scores(text):
    Path("labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return rank.read_scores("labels.csv", EPISODES).tolist()


def preferences(text):
    Path("labels.csv").write_bytes(text.encode())
    pairs, labels = rank.read_preferences("labels.csv", EPISODES, 5)
    return pairs.start.tolist(), pairs.length.tolist(), labels.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "episode,score\n0,1.5\n1,-2\n2,300\n",
        "\ufeffepisode,score\r\n0,1.5\r\n1,-2\r\n2,300",
        "episode;score\n0;1,5\n1;-2\n2;300\n",
        "episode\tscore\n0\t1.5\n1\t-2\n2\t3E+02\n",
        ' Episode , SCORE \n 0 , 1.5 \n1, "-2"\n2.0,+300\n',
        "\nepisode,score\n\n0,1.5\n,\n1,-2\n  \n2,300\n\n",
        "Ratings, week 3; final\n\nepisode;score\n0;1,5\n1;-2\n2;300\n",
        'note,score,episode,\n"fast, then\nfell",300,2,\n,1.5,0\nok,-2,1,\n',
        "# episode,score\n0.000e+00,1.500e+00\n1.000e+00,-2.000e+00\n2.000e+00,3.000e+02\n",
        'episode,score\n0,"1,5"\n1,-2\n2,300\n',
        "Évaluation\nepisode,score\n0,1.5\n1,-2\n2,300\n".encode("cp1252"),
    ],
)
def test_scores_as_spreadsheets_save_them(text):
    assert scores(text) == [1.5, -2, 300]


def test_three_decimals_are_decimals_where_the_separator_says_so():
    assert scores("episode,score\n0,1.125\n1,2\n2,3\n") == [1.125, 2, 3]
    assert scores("episode;score\n0;1,125\n1;2\n2;3\n") == [1.125, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("episode,score\n0,1\n\n3,1\n", "line 4: episode '3' does not exist"),
        ("episode,score\n-1,1\n", "line 2: episode '-1' does not exist"),
        ("episode,score\n0.5,1\n", "line 2: episode '0.5'"),
        ("title\nepisode,score\n0,1\n1,\n", "line 4: the score '' is missing"),
        ("episode,score\n0\n", "line 2: the score '' is missing"),
        ("episode,score\n0,nan\n", "line 2: the score 'nan'"),
        ("episode,score\n0,1\n2,1\n", "line 3: the file ends with no score for episodes [1]"),
        ("episode,score\n0,1\n0,2\n", "line 3: episode 0 already has a score"),
        ("episode,score\n0,1,5\n", "line 2: more cells than the header"),
        ("episode,score,,\n0,1,5\n", "line 2: more cells than the header"),
        ("episode;score\n0;987\n1;1.234\n2;5\n", "line 3: 1.234 is ambiguous"),
        ('episode,score\n0,9.5\n1,"1,234"\n2,5\n', "line 3: 1,234 is ambiguous"),
        ("episode;score\n0;1.234,5\n", "not a plain number"),
        ("episode,score,Score\n0,1,2\n", "line 1: a column is repeated"),
        ("0,1\n1,2\n2,3\n", "header episode,score"),
        ("episode,score\n", "rows under the header"),
        ("episode,score\n0,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_scores_are_refused_with_their_line(text, cause):
    with pytest.raises(rank.BadInput, match=re.escape(cause)):
        scores(text)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "0,2,1,0,a\n2,3,0,0,tie\n1,3,2,0,b\n",
        "\ufeffMine\r\nEpisode A;Start A;Episode B;Start B;Preferred;By\r\n"
        "0;2;1;0;A;x\r\n;;;;;\r\n2;3;0;0; Tie \r\n1;3;2;0;B;y\r\n",
    ],
)
def test_preferences_become_segments_that_stop_at_their_episodes_end(text):
    starts, lengths = [[2, 10], [17, 0], [13, 14]], [[5, 4], [3, 5], [1, 5]]
    assert preferences(text) == (starts, lengths, [1, 0.5, 0])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,0,3,0,a", "line 2: episode_b '3' does not exist"),
        ("1,4,0,0,a", "line 2: start_a '4' does not exist; they run from 0 to 3"),
        ("0,0,1,0,left", "line 2: preferred must be a, b or tie"),
        ("0,0,1,0,tie", "only ties"),
    ],
)
def test_bad_preferences_are_refused_with_their_line(row, cause):
    with pytest.raises(rank.BadInput, match=re.escape(cause)):
        preferences(HEADER + row)


def test_the_sample_files_describe_the_bundled_dataset():
    dataset = rank.load_dataset(rank.Args(), ["rewards"])[1]
    episodes = rank.episodes_of(dataset.last)
    rated = rank.read_scores(ROOT / "examples/pendulum_scores_synthetic.csv", episodes)
    assert rated == pytest.approx(np.add.reduceat(dataset.reward, episodes.start), abs=0.06)
    path = ROOT / "examples/pendulum_preferences_synthetic.csv"
    pairs, labels = rank.read_preferences(path, episodes, 100)
    returns = dataset.reward[pairs.all_rows(100)[0]].sum(axis=-1)
    assert np.mean((returns[:, 0] > returns[:, 1]) == labels) == pytest.approx(0.9, abs=0.02)
