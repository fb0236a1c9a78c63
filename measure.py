"""Timing a generation, and the figures that come of it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from errors import note
from speculative import Round


@dataclass
class Result:
    token_ids: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # by round; the first token is in none
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


def measure(rounds: Iterable[Round], watch: Callable[[Round], object] | None = None) -> Result:
    """Runs a generation. What `watch` does with each round is not timed."""
    result, finite, began = Result(), True, time.perf_counter()
    for gained in rounds:  # a round ends by reading from the device, so the clock can be trusted
        seconds = time.perf_counter() - began
        if result.token_ids:
            result.decode_seconds += seconds
            result.accepted.append(len(gained.tokens))
        else:
            result.prefill_seconds = seconds
        result.token_ids += gained.tokens
        finite &= gained.finite
        if watch:
            watch(gained)
        began = time.perf_counter()
    if not finite:
        note("warning: the draft logits were not finite, which costs speed. Try --dtype float32.")
    return result


def tau(results: Sequence[Result]) -> float:
    """Tokens gained a round."""
    rounds = [count for result in results for count in result.accepted]
    return sum(rounds) / len(rounds) if rounds else 1.0


def speed(results: Sequence[Result]) -> float:
    """Tokens a second, after the prefill and its token."""
    seconds = sum(result.decode_seconds for result in results)
    return sum(len(result.token_ids[1:]) for result in results) / seconds if seconds else 0.0


def repetition(results: Sequence[Result], n: int = 4) -> float:
    """The share of n-grams that came earlier in the same answer. A text that loops inflates τ."""
    grams = [list(zip(*(r.token_ids[i:] for i in range(n)), strict=False)) for r in results]
    return sum(len(g) - len(set(g)) for g in grams) / max(1, sum(map(len, grams)))
