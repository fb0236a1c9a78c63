"""Prints the target's answer to a prompt: the same text as plain decoding, sooner.

    python sample.py --prompt "Write a Python function that checks whether a number is prime."

On a terminal, tokens that the drafter guessed are green, and the target's own are not.
"""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from chat import Prompt
from data.benchmarks import load_prompts
from data.prompts import read_stdin, to_prompt
from engine import warm_up
from errors import UserError, note, run
from flags import COUNT, COUNT_OR_ZERO, DecodingFlags, flag, parse
from locate import Setup
from measure import measure, speed, tau
from speculative import Round
from tokenizer import Stream, Tokenizer

GREEN, RESET = "\033[32m", "\033[0m"


@dataclass
class SampleFlags(DecodingFlags):
    prompt: str | None = flag(None, "the prompt (default: read from stdin)", metavar="TEXT")
    prompts: str | None = flag(None, "a file of prompts, or a benchmark's name", metavar="FILE")
    max_new_tokens: int = flag(256, "the longest answer", COUNT_OR_ZERO)
    num_samples: int = flag(1, "answers to each prompt", COUNT)
    trace: bool = flag(False, "show each round: the anchor, the draft, and what was kept")


def harmless(text: str) -> str:
    """Spells out control characters, with which a model could otherwise drive the terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\x{ord(c[0]):02x}", text)


class Printer:
    """Streams an answer as its rounds arrive."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self.stream, self.stop_ids, self.terminal = Stream(tokenizer), stop_ids, sys.stdout.isatty()
        self.colour = self.terminal and not os.environ.get("NO_COLOR")

    def write(self, tokens: Sequence[int], drafted: bool = False, last: bool = False) -> None:
        text = self.stream.push((token for token in tokens if token not in self.stop_ids), last)
        text = harmless(text) if self.terminal else text
        text = GREEN + text + RESET if drafted and text and self.colour else text
        print(text, end="\n" if last else "", flush=True)

    def __call__(self, gained: Round) -> None:
        self.write(gained.tokens[: gained.drafted], drafted=True)
        self.write(gained.tokens[gained.drafted :])


def trace(tokenizer: Tokenizer, gained: Round) -> None:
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


def read_input(flags: SampleFlags) -> list[Prompt]:
    if flags.prompt is not None and flags.prompts is not None:
        raise UserError("--prompt and --prompts were both given. Keep one.")
    if flags.prompts is not None:
        return load_prompts(flags.prompts, flags.prompt_key)
    return [read_stdin() if flags.prompt is None else to_prompt(flags.prompt, "the prompt")]


def main(argv: Sequence[str] | None = None) -> None:
    """With --paper, this comes down to:

        decoder = Decoder(target, Proposer(target, drafter), sampler)
        for gained in decoder.generate(prompt, max_new_tokens):
            print(tokenizer.decode(gained.tokens), end="")

    Without it, trees.TreeProposer takes the place of Proposer. The verifier is the same.
    """
    flags = parse(SampleFlags, __doc__, argv)
    texts = read_input(flags)
    setup = Setup.of(flags)  # finds the drafter, its target, and their tokenizer
    prompts = setup.encode(texts)
    engine = setup.load(max(map(len, prompts)) + flags.max_new_tokens)  # reads the weights
    decoder = engine.default(flags.paper, flags.tree_size)  # a speculative.Decoder
    warm_up(decoder, min(map(len, prompts)))  # so that the cost of first calls is not timed
    tokenizer, stop_ids = setup.chat.tokenizer, engine.target.config.stop_ids

    jobs = (prompt for prompt in prompts for _ in range(flags.num_samples))
    for index, prompt in enumerate(jobs):
        room = setup.room(prompt, flags.max_new_tokens)
        rounds = decoder.generate(prompt, room, flags.seed, index)
        # `measure` runs the rounds, times them, and hands each to its second argument.
        if flags.json or flags.trace:
            result = measure(rounds, partial(trace, tokenizer) if flags.trace else None)
            text = tokenizer.decode(token for token in result.token_ids if token not in stop_ids)
            record = {"text": text, "prompt_ids": prompt, **asdict(result)}
            print(json.dumps(record) if flags.json else harmless(text), flush=True)
        else:
            printer = Printer(tokenizer, stop_ids)
            result = measure(rounds, printer)
            printer.write([], last=True)
        figures = f"{speed([result]):.1f} tokens/s, τ {tau([result]):.2f}"
        if len(prompt) + len(result.token_ids) == setup.context:
            figures += ", and the context is full"
        note(f"[{len(result.token_ids)} tokens, {figures}]")


if __name__ == "__main__":
    run(main)
