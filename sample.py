"""Prints the target's answer to a prompt: the same text as plain decoding, sooner.

    python sample.py --prompt "Write a Python function that checks whether a number is prime."
    python sample.py --chat

On a terminal, tokens that the drafter guessed are green, and the target's own are not. From Python:

    from sample import load
    print(load().generate("Why is the sky blue?", temperature=0.7))
"""

import copy
import json
import secrets
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from functools import partial
from itertools import takewhile
from typing import Any

from flags import SampleFlags, _parse_early, _with_keywords, parse

if __name__ == "__main__":
    _parse_early(SampleFlags, __doc__)  # so that --help does not wait for torch

from torch import nn

from chat import Messages
from cli import __version__ as __version__
from data.benchmarks import read_input
from data.prompts import _read_turns, to_prompt
from drafter import Drafter
from engine import PROPOSERS, _choose, _hand_over, _parts, _watch, warm_up
from errors import UserError, _deferred_interrupt, harmless, note, run
from locate import Setup
from measure import GREEN, RESET, Answer, Printer, Result, measure, speed, tau, trace  # noqa: F401
from model import Target
from sampler import Sampler
from speculative import Decoder, Round
from tokenizer import Stream, _until

_PER_CALL = ("max_new_tokens", "stop", "seed", "reuse", *(x.name for x in fields(Sampler)))
_PER_CALL += ("continue_final_message",)
_COMMAND_ONLY = ("prompt", "prompts", "prompt_key", "num_samples", "trace", "json", "chat")


def load(target: Any = None, drafter: Any = None, tokenizer: Any = None, **options: Any) -> "Model":
    """Takes sample.py's flags as keywords. Without a seed, each call samples anew. The target may
    also be a model of transformers, with its tokenizer: it is neither copied nor changed."""
    allowed = [option.name for option in fields(SampleFlags) if option.name not in _COMMAND_ONLY]
    theirs = target if isinstance(target, nn.Module) else None
    options |= {"target": target if theirs is None else None, "drafter": drafter}
    flags = _with_keywords(SampleFlags(seed=None), options, allowed)  # type: ignore[arg-type]
    return Model(Setup.of(flags, theirs, tokenizer), flags)


class Model:
    """A target and its drafter, loaded once. It writes one text at a time."""

    def __init__(self, setup: Setup, flags: SampleFlags, capacity: int = 512) -> None:
        self.setup, self.flags, self.tokenizer = setup, flags, setup.chat.tokenizer
        if flags.proposer not in (None, *PROPOSERS):
            raise UserError(f"no proposer {flags.proposer!r}. Choose from: {', '.join(PROPOSERS)}.")
        self._engine, self._lock = setup.load(capacity), threading.Lock()  # reads the weights
        self._assemble()

    @property
    def target(self) -> Target:
        return self._engine.target

    @property
    def drafter(self) -> Drafter | None:
        return self._engine.drafter

    def _assemble(self, **changes: Any) -> None:
        engine, flags = copy.copy(self._engine), self.flags  # the copy keeps what was tuned
        vars(engine).update(changes)
        decoder = _choose(engine, flags._way(), flags.paper, flags.tree_size)
        self._modules, self._made = _watch(engine, decoder), _parts(decoder)
        self._engine, self.decoder = engine, decoder

    def _decoder_for(self, flags: SampleFlags, length: int) -> Decoder:
        """A new one for other sampling settings, a longer text, or modules that were edited."""
        engine, old = self._engine, self.decoder
        sampler, edited = flags.sampler(), self._modules.changed()
        if length > engine.capacity or sampler != engine.sampler or edited:
            doubled = min(2 * length, self.setup.context)
            capacity = doubled if length > engine.capacity else engine.capacity
            by_hand = _parts(old) != self._made
            self._assemble(sampler=sampler, capacity=capacity, recalibrate=False)
            if by_hand:
                note("this call needs a new decoder, which lacks your changes to the old one")
            elif not edited:
                _hand_over(old, self.decoder)
        return self.decoder

    def encode(self, prompt: Any, **settings: Any) -> list[int]:
        """The ids that the target reads for a text or a list of messages, chat template and all.
        Ids stay as they are."""
        go_on = _with_keywords(self.flags, settings, _PER_CALL).continue_final_message
        return self.setup._ids(prompt) or self.setup._encode(to_prompt(prompt, "the prompt"), go_on)

    def rounds(self, prompt: Sequence[int], index: int = 0, **settings: Any) -> Iterator[Round]:
        """The answer to a prompt's ids, in rounds. Samples with one seed differ by `index`."""
        flags = _with_keywords(self.flags, settings, _PER_CALL)
        seed = secrets.randbits(63) if flags.seed is None else flags.seed
        room = self.setup.room(prompt, flags.max_new_tokens)
        threads = partial(self._engine.runtime._threads_for, self.target.config)
        with self._lock:
            decoder = self._decoder_for(flags, len(prompt) + room)
        # The caches keep what this prompt shares with the last text, unless a hook may have a say.
        reuse = flags.reuse and not self._modules.hooked() and _parts(decoder) == self._made
        rounds = decoder.generate(prompt, room, seed, index, reuse=reuse)
        if flags.stop:
            rounds = _until(flags.stop, rounds, self.tokenizer, prompt)
        while True:
            with self._lock, threads():  # so that another thread's text begins between two rounds
                gained = next(rounds, None)
            if not gained:
                return
            yield gained

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """The answer in pieces. The settings are max_new_tokens, temperature, top_k, top_p, min_p,
        repetition_penalty, stop, seed, reuse and continue_final_message. One that is left out is
        as `load` had it."""
        text, stop_ids = Stream(self.tokenizer), self.target.config.stop_ids
        for gained in self.rounds(self.encode(prompt, **settings), **settings):
            if piece := text.push(token for token in gained.tokens if token not in stop_ids):
                yield piece
        if piece := text.push([], last=True):
            yield piece

    def generate(self, prompt: Any, **settings: Any) -> str:
        """The answer to a text, a list of messages or ids, with the settings of `stream`."""
        return "".join(self.stream(prompt, **settings))

    def answer(self, prompt: Any, **settings: Any) -> Answer:
        """The same, with its `text`, `token_ids`, `tau` and `finish_reason`."""
        flags = _with_keywords(self.flags, settings, _PER_CALL)
        ids = self.encode(prompt, **settings)
        return self._finish(ids, measure(self.rounds(ids, **settings)), flags)

    def _finish(self, prompt: list[int], result: Result, flags: SampleFlags) -> Answer:
        ids, stop_ids = result.token_ids, self.target.config.stop_ids
        reasons = {
            "stop_token": ids and ids[-1] in stop_ids,
            "length": len(ids) == flags.max_new_tokens,
            "context": len(prompt) + len(ids) == self.setup.context,
            "stop_text": flags.stop,
        }
        reason = next((name for name in reasons if reasons[name]), "interrupted")
        text = self.tokenizer.decode(token for token in ids if token not in stop_ids)
        return Answer(**asdict(result), text=text, finish_reason=reason)


def _answer(model: Model, prompt: list[int], rounds: Iterator[Round]) -> str:
    """Prints an answer and its figures. `measure` times the rounds, and shows each to a watcher."""
    flags, tokenizer, stop_ids = model.flags, model.tokenizer, model.target.config.stop_ids
    printer = None if flags.json or flags.trace else Printer(tokenizer, stop_ids)
    watch = partial(trace, tokenizer) if flags.trace else printer
    answer = model._finish(prompt, measure(rounds, watch), flags)
    if printer:
        printer.write([], last=True)
    else:
        record = {"text": answer.text, "prompt_ids": prompt, **asdict(answer)}
        print(json.dumps(record) if flags.json else harmless(answer.text), flush=True)
    figures = f"{speed([answer]):.1f} tokens/s, τ {answer.tau:.2f}"
    figures += f", first token in {answer.prefill_seconds:.2f} s"
    if len(prompt) + len(answer.token_ids) == model.setup.context:
        figures += ", and the context is full"
    note(f"[{len(answer.token_ids)} tokens, {figures}]")
    return answer.text


def _chat(model: Model) -> None:
    """Each answer is the one that a fresh run on the whole conversation would give."""
    messages: Messages = []
    for line in _read_turns():
        if not line:  # /reset
            messages = []
            continue
        turn = [*messages, {"role": "user", "content": line}]
        prompt = model.setup.chat.encode(to_prompt(turn, "the conversation"))
        if len(prompt) >= (context := model.setup.context):
            full = f"the context is full: with this turn it has {len(prompt)} of {context} tokens."
            if not sys.stdin.isatty():
                raise UserError(f"{full} Start a new chat.")
            note(f"{full} Say less, or start a new chat.")
            continue
        with _deferred_interrupt() as pressed:  # Ctrl-C ends the answer, and not the chat
            text = _answer(model, prompt, takewhile(lambda _: not pressed, model.rounds(prompt)))
        messages = [*turn, {"role": "assistant", "content": text}]


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(SampleFlags, __doc__, argv)
    texts = read_input(flags)
    setup = Setup.of(flags)  # finds the drafter, its target, and their tokenizer
    prompts = setup.encode(texts)
    lengths = [len(prompt) for prompt in prompts] or [1, 1024]
    model = Model(setup, flags, max(lengths) + flags.max_new_tokens)  # as `load` does
    warm_up(model.decoder, min(lengths))  # so that the cost of first calls is not timed
    if flags.chat:
        _chat(model)
    for index, prompt in enumerate(p for p in prompts for _ in range(flags.num_samples)):
        _answer(model, prompt, model.rounds(prompt, index))


if __name__ == "__main__":
    run(main)
