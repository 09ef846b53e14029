"""What the readers share: the user's options, the choice of keys, and the Log that they return."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np


class BadInput(Exception):
    """A mistake that the user can fix: one line, and exit status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadInput(message)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    obs_keys: tuple[str, ...] = ()
    """the keys or columns that make up the observation, in this order"""
    action_keys: tuple[str, ...] = ()
    """the keys or columns that make up the action, in this order"""
    reward_key: str | None = None
    """a CSV's column of rewards, if it is not named reward"""
    episode_key: str | None = None
    """a CSV's column of episode ids, if it is not named episode"""
    decimal_comma: bool = False
    """a CSV's 1,234 is a little more than one"""


@dataclasses.dataclass(frozen=True)
class Log:
    """A source's steps, one episode after another.

    A role is `observations`, `next_observations`, `actions`, `rewards`, or a flag: `terminated`,
    `truncated`, or `done` where the source has one flag for both.
    """

    columns: dict[str, np.ndarray]  # by the source's own keys, each (N, ...)
    roles: dict[str, list[str]]  # the keys that fill each role, which may be none
    ends: np.ndarray  # (N,), true on each episode's last row


def ends_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """The rows that end episodes of these lengths, as a mask."""
    return np.isin(np.arange(1, np.sum(lengths) + 1), np.cumsum(lengths))


def on_last_rows(flags: Sequence[bool] | np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A flag for each episode as a flag for each row."""
    require(
        len(flags) == ends.sum(), f"{ends.sum()} episodes have steps, but {len(flags)} have ends"
    )
    column = np.zeros_like(ends)
    column[ends] = flags
    return column


def matching(keys: Collection[str], *patterns: str) -> list[str]:
    """The keys that fit the first pattern that any key fits."""
    matches = ([key for key in keys if re.fullmatch(pattern, key)] for pattern in patterns)
    return next(filter(None, matches), [])


def by_number(names: Iterable[str]) -> list[str]:
    """Sorted so that demo_2 comes before demo_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def is_image(shape: Sequence[int], dtype: Any) -> bool:
    """Judged by one step's shape. A small matrix of floats, such as a pose, is not an image."""
    return len(shape) >= 2 and (dtype == "uint8" or math.prod(shape) > 256)


def choose(
    flag: str,
    wanted: Sequence[str],
    found: Collection[str],
    default: Sequence[str] | None = None,
    images: Collection[str] = (),
) -> list[str]:
    """The keys that the user wants, else the default, else all that were found, but no images."""
    usable = [key for key in found if key not in images]
    if images:
        print(f"notice: skipped images: {', '.join(images)}")
    listing = f"found: {', '.join(usable) or ('only images' if images else 'none')}"
    keys = list(wanted) or [k for k in (usable if default is None else default) if k in usable]
    require(keys, f"found nothing to use for {flag} by default; {listing}")
    for key in keys:
        require(key not in images, f"{flag}: {key} is an image, and images are not converted")
        require(key in usable, f"{flag}: there is no {key!r}; {listing}")
    return keys


def list_keys(source: str, keys: Iterable[str]) -> None:
    print(f"{source}, with {', '.join(keys)}")


def refuse_layout(path: Path, keys: list[str]) -> NoReturn:
    require(
        not {"observations", "actions"} <= set(keys),
        f"{path} needs no conversion: it is in D4RL's or d3rlpy 1.x's layout, so pass it as "
        "--dataset",
    )
    listing = ", ".join(keys[:20]) + ", ..." * (len(keys) > 20)
    raise BadInput(f"{path} is in no layout that can be converted; its keys are: {listing}")
