"""A group's statistics over its seeds."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Score(NamedTuple):
    """A group at the last step that was scored in all its seeds."""

    step: int
    seeds: int
    mean: float
    margin: float | None  # half of the mean's 95% confidence interval
    seconds: float
    curve_mean: float  # of all the points up to that step
    success_rate: float | None
    returns: list[float]


class Aligned(NamedTuple):
    steps: np.ndarray  # (n,), in the range that all seeds cover
    seconds: np.ndarray  # (n,), the mean of the seeds that have times
    returns: np.ndarray  # (seeds, n), like the next
    success: np.ndarray


def aligned(seeds: dict[int, np.ndarray]) -> Aligned:
    curves = [seeds[seed] for seed in sorted(seeds)]
    steps = np.unique(np.concatenate([points[:, 0] for points in curves]))
    first, last = max(p[0, 0] for p in curves), min(p[-1, 0] for p in curves)
    steps = np.unique(steps.clip(first, last))

    def column(index: int) -> np.ndarray:
        return np.array([np.interp(steps, p[:, 0], p[:, index]) for p in curves])

    seconds, returns, success = column(1), column(2), column(3)
    timed = seconds.any(axis=1).sum()
    return Aligned(steps, seconds.sum(axis=0) / max(timed, 1), returns, success)


def margin(returns: np.ndarray) -> np.ndarray | None:
    """Half the 95% interval of the mean over axis 0, by Student's t. One seed has none."""
    n = len(returns)
    return stdtrit(n - 1, 0.975) * returns.std(axis=0, ddof=1) / n**0.5 if n > 1 else None


def score(seeds: dict[int, np.ndarray]) -> Score:
    curve = aligned(seeds)
    shared = np.all([np.isin(curve.steps, points[:, 0]) for points in seeds.values()], axis=0)
    last = np.flatnonzero(shared)[-1] if shared.any() else len(shared) - 1
    returns, success = curve.returns[:, last], curve.success[:, last]
    return Score(
        step=int(curve.steps[last]),
        seeds=len(returns),
        mean=float(returns.mean()),
        margin=None if (half := margin(returns)) is None else float(half),
        seconds=float(curve.seconds[last]),
        curve_mean=float(curve.returns[:, : last + 1].mean()),
        # A run whose env never said "success" has failed, if another seed's did.
        success_rate=None if np.isnan(success).all() else float(np.nan_to_num(success).mean()),
        returns=returns.tolist(),
    )
