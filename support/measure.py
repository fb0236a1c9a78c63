"""Times a generation, works out its speed and τ, and shows its rounds on a terminal."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from errors import harmless, note
from speculative import Round
from support.flags import SampleFlags

if TYPE_CHECKING:
    from formats.tokenizer import Tokenizer

GREEN, RESET = "\033[32m", "\033[0m"


@dataclass
class Result:
    token_ids: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # by round; the first token is in none
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass
class Answer(Result):
    text: str = ""
    finish_reason: str = ""  # stop_token, stop_text, length, context, or interrupted

    @property
    def tau(self) -> float:
        return tau([self])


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


def trace(tokenizer: "Tokenizer", gained: Round) -> None:
    """One round, for --trace: each branch of the draft on a line, then the target's verdict."""

    def show(tokens: Sequence[int]) -> str:
        return " ".join(repr(tokenizer.decode([token])) for token in tokens) or "nothing"

    if not gained.draft:
        return note(f"no draft: the target says {show(gained.tokens)}")
    lines = [f"anchor   {show(gained.draft[:1])}"]
    paths: list[list[int]] = [[]]  # for each node, the drafts from the anchor down to it
    for token, parent in zip(gained.draft[1:], gained.parents[1:], strict=True):
        paths.append([*paths[parent], token])
    leaves = [path for node, path in enumerate(paths) if node not in gained.parents]
    lines += [f"  draft  {show(path)}" for path in leaves]
    lines.append(f"  target {show(gained.tokens)}")
    lines.append(f"  kept   {gained.drafted} drafted, gaining {len(gained.tokens)}")
    note("\n".join(lines))


def show(
    rounds: Iterable[Round],
    finish: Callable[[Result], Answer],
    prompt: list[int],
    tokenizer: "Tokenizer",
    stop_ids: Sequence[int],
    flags: SampleFlags,
) -> Answer:
    """Prints an answer as sample.py's flags ask, and then its figures."""
    stream, terminal = tokenizer.stream(), sys.stdout.isatty()
    green = terminal and not os.environ.get("NO_COLOR")

    def write(tokens: Sequence[int], drafted: bool = False, last: bool = False) -> None:
        text = stream((token for token in tokens if token not in stop_ids), last)
        text = harmless(text) if terminal else text
        text = GREEN + text + RESET if green and drafted and text else text
        print(text, end="\n" * last, flush=True)

    def watch(gained: Round) -> None:
        if flags.trace:
            trace(tokenizer, gained)
        elif not flags.json:
            write(gained.tokens[: gained.drafted], drafted=True)
            write(gained.tokens[gained.drafted :])

    answer = finish(measure(rounds, watch))
    if not (flags.json or flags.trace):
        write([], last=True)
    else:
        record = {"text": answer.text, "prompt_ids": prompt, **asdict(answer)}
        print(json.dumps(record) if flags.json else harmless(answer.text), flush=True)
    figures = f"{speed([answer]):.1f} tokens/s, τ {answer.tau:.2f}"
    figures += f", first token in {answer.prefill_seconds:.2f} s"
    figures += ", and the context is full" * (answer.finish_reason == "context")
    note(f"[{len(answer.token_ids)} tokens, {figures}]")
    return answer
