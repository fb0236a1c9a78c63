"""The opening words that steer the target as it writes its own prompts."""

import functools
import random
import re
from collections.abc import Sequence
from pathlib import Path

from formats.tokenizer import Tokenizer

NAMES = (
    "Ada Ben Carla Dev Emma Farid Grace Hugo Ivy Jack Kim Leo Maria Noah Olga Paul Rosa Sam Tom Zoe"
)


@functools.cache
def read_openings(wide: bool = False) -> dict[str, float]:
    """Each opening of openings.txt, or of openings-wide.txt, and its weight."""
    text = Path(__file__).with_name(f"openings{'-wide' * wide}.txt").read_text(encoding="utf-8")
    weights: dict[str, float] = {}
    for share, body in re.findall(r"^\[\w+ (\d+)\]\n([^\[]*)", text, re.MULTILINE):
        lines = body.strip().splitlines()
        weights |= {line.strip("-"): int(share) / len(lines) for line in lines}
    return weights


@functools.lru_cache(maxsize=1)
def common_words(tokenizer: Tokenizer) -> list[str]:
    """The first 10,000 long words of its vocabulary: in a BPE, the commonest."""
    pieces = (piece for _, piece in sorted(tokenizer.pieces.items()))
    words = [p[1:].decode() for p in pieces if re.fullmatch(rb" [A-Za-z][a-z]{4,}", p)]
    return words[:10_000] or ["things"]


def draw_opening(rng: random.Random, words: Sequence[str] = ()) -> str:
    """With `words` to fill it, one of the wide openings."""

    def fill(blank: re.Match[str]) -> str:
        if blank[1] == "n":
            return str(rng.randint(2, 12) * rng.choice((1, 1, 2, 5, 10)))
        lists = {"name": NAMES.split(), "word": words}
        return rng.choice(lists.get(blank[1], blank[1].split("|")))

    openings = read_openings(bool(words))
    (opening,) = rng.choices(list(openings), list(openings.values()))
    return re.sub(r"\{([^{}]*)\}", fill, opening)
