"""The opening words that steer the target as it writes its own prompts."""

import functools
import random
import re
from pathlib import Path

NAMES = (
    "Ada Ben Carla Dev Emma Farid Grace Hugo Ivy Jack Kim Leo Maria Noah Olga Paul Rosa Sam Tom Zoe"
)


@functools.cache
def read_openings() -> dict[str, float]:
    """Each opening of openings.txt, and its weight."""
    text = Path(__file__).with_name("openings.txt").read_text(encoding="utf-8")
    weights: dict[str, float] = {}
    for share, body in re.findall(r"^\[\w+ (\d+)\]\n([^\[]*)", text, re.MULTILINE):
        lines = body.strip().splitlines()
        weights |= {line.strip("-"): int(share) / len(lines) for line in lines}
    return weights


def draw_opening(rng: random.Random) -> str:
    openings = read_openings()
    (opening,) = rng.choices(list(openings), list(openings.values()))
    opening = re.sub(r"\{name\}", lambda _: rng.choice(NAMES.split()), opening)
    return re.sub(
        r"\{n\}", lambda _: str(rng.randint(2, 12) * rng.choice((1, 1, 2, 5, 10))), opening
    )
