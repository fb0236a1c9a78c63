"""Checks that the Python which our C repeats is unchanged, since only then may the C run for it.

The guard keeps no list of functions, since a list always misses one. It asks of whole modules
whether the source has been edited, and whether anything in them has been replaced since. A trial
against torch would not do instead: none catches an edit that acts only on late rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from errors import note_once
from support.changes import patches
from support.release import edits

# The modules of which each part of the C repeats something.
TARGET, SAMPLER = ("model",), ("sampler",)
ROUND = (*TARGET, *SAMPLER, "speculative")
DRAFTER: tuple[str, ...] = (*TARGET, "drafter", "speculative")
DRAFTER += ("beyond.lookup", "beyond.extras", "beyond.pace", "beyond.trees")
EAGLE = (*DRAFTER, "baselines.stepwise", "baselines.eagle3")


class Unfit(Exception):
    """Why something cannot go through C."""


def check(modules: tuple[str, ...]) -> None:
    for name in modules:
        if edits(file := name.replace(".", "/") + ".py"):
            raise Unfit(f"{file} has been edited")
        for replaced in patches(name):
            raise Unfit(f"{replaced} in {file} has been replaced")


@contextmanager
def unless_unfit() -> Iterator[None]:
    """What follows this block is the Python's turn. Each reason for that is noted once."""
    try:
        yield
    except Unfit as reason:
        note_once(f"more of the work is done in Python, and so more slowly: {reason}")
