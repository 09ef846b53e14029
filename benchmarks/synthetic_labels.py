"""Make synthetic scores and preferences from a dataset's rewards, to test rank_bc_jax.py with.

python benchmarks/synthetic_labels.py examples/pendulum.npz examples/pendulum
"""

from pathlib import Path

import numpy as np
import tyro


def main(dataset: Path, prefix: str, /, pairs: int = 500, segment_length: int = 100) -> None:
    """Write PREFIX_scores_synthetic.csv and PREFIX_preferences_synthetic.csv.

    A score is the episode's return. Of two random segments, the one with more reward is
    preferred, but every tenth label is flipped.

    Args:
        dataset: an .npz file from sac_jax.py --save-dataset
        prefix: the start of the two files' paths
        pairs: how many preferences to make
        segment_length: steps in a compared segment
    """
    with np.load(dataset) as file:
        ends = np.flatnonzero(file["terminals"] | file["timeouts"]) + 1
        episodes = np.split(file["rewards"], ends[:-1])
    title = f"Synthetic labels made by a program from the rewards of {dataset.name}"
    scores = [f"{i},{rewards.sum():.1f}" for i, rewards in enumerate(episodes)]
    Path(f"{prefix}_scores_synthetic.csv").write_text(
        "\n".join([title, "episode,score", *scores, ""])
    )

    rng, lines = np.random.default_rng(0), [title, "episode_a,start_a,episode_b,start_b,preferred"]
    for pair in range(pairs):
        cells, totals = [], []
        for episode in rng.integers(len(episodes), size=2):
            start = rng.integers(max(len(episodes[episode]) - segment_length, 0) + 1)
            cells += [str(episode), str(start)]
            totals.append(episodes[episode][start : start + segment_length].sum())
        flipped = pair % 10 == 0
        lines.append(",".join([*cells, "a" if (totals[0] > totals[1]) != flipped else "b"]))
    Path(f"{prefix}_preferences_synthetic.csv").write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    tyro.cli(main)
