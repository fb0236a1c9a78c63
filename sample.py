"""Prints the target's answer to a prompt: the same text as plain decoding, sooner.

    python sample.py --prompt "Write a Python function that checks whether a number is prime."
    python sample.py --chat

On a terminal, tokens that the drafter guessed are green, and the target's own are not. From Python:

    from sample import load
    print(load().generate("Why is the sky blue?", temperature=0.7))
"""

import os
import random
import secrets
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from support.flags import SampleFlags, parse, parse_early, with_keywords

if __name__ == "__main__":
    parse_early(SampleFlags, __doc__)  # so that --help does not wait for torch

from torch import nn

import speculative
from data.prompts import read_input, read_turns, to_prompt
from errors import UserError, deferred, note, run
from formats.chat import Messages
from formats.locate import Setup
from formats.tokenizer import until_stop
from model import Target
from sampler import Sampler
from speculative import Round
from support.measure import Answer, Result, measure, show

_PER_CALL = ("max_new_tokens", "stop", "seed", "reuse", *(x.name for x in fields(Sampler)))
_PER_CALL += ("continue_final_message",)
_COMMAND_ONLY = ("prompt", "prompts", "prompt_key", "num_samples", "trace", "json", "chat")


def load(target: Any = None, drafter: Any = None, tokenizer: Any = None, **options: Any) -> "Model":
    """Takes sample.py's flags as keywords. Without a seed, each call samples anew. The drafter may
    also be a module, and the target a model of transformers, with its tokenizer."""
    allowed = [option.name for option in fields(SampleFlags) if option.name not in _COMMAND_ONLY]
    theirs, own = (x if isinstance(x, nn.Module) else None for x in (target, drafter))
    options |= {"target": None if theirs else target, "drafter": "lookup" if own else drafter}
    flags = with_keywords(SampleFlags(seed=None), options, allowed)  # type: ignore[arg-type]
    return Model(Setup.of(flags, theirs, tokenizer), drafter=own)


@dataclass
class Reference:
    """`speculative.speculate`, for --reference, with the `generate` of a `Decoder`."""

    target: Target
    drafter: Any
    sampler: Sampler

    def __post_init__(self) -> None:
        own_head = any(getattr(self.drafter, name, None) for name in ("lm_head", "markov_head"))
        if not hasattr(self.drafter, "inject") or own_head:
            raise UserError("the reference needs a plain DFlash or DFlare --drafter. Give one.")

    def generate(
        self, prompt: Any, count: int, seed: int = 0, index: int = 0, reuse: bool = False
    ) -> Iterator[Round]:
        blocks, seed = [list[int]()], random.Random(f"{seed} {index}").getrandbits(63)
        how = self.sampler.temperature, self.sampler.top_k, self.sampler.top_p, seed, blocks.append
        for tokens in speculative.speculate(self.target, self.drafter, prompt, count, *how):
            parents = [max(0, node - 1) for node in range(len(blocks[-1]))]
            drafted = len(os.path.commonprefix([tokens, blocks[-1][1:]]))
            yield Round(tokens, drafted, blocks[-1], parents)


class Model:
    """A target and its drafter, loaded once. It writes one text at a time."""

    def __init__(self, setup: Setup, capacity: int = 512, drafter: nn.Module | None = None) -> None:
        self.setup, self.config, self.tokenizer = setup, setup.config, setup.chat.tokenizer
        self.flags = cast(SampleFlags, setup.flags)
        self.networks, self.runtime = setup.load(drafter), self.flags.runtime()  # reads the weights
        self._lock, self._texts = threading.Lock(), 0
        if self.flags.way() != "reference":
            from beyond.engine import Keeper  # a `Decoder`, with the proposer that the flags choose

            self._keeper = Keeper(self.networks, self.flags, capacity)
        self.decoder = self._decoder_for(self.flags, 0)

    def __reduce__(self) -> Any:
        raise TypeError("a loaded model cannot be pickled. Call `load` in each process.")

    @property
    def target(self) -> Target:
        """An ordinary torch module: whatever you do to it is what the next text runs."""
        return self.networks.lend("target")

    @property
    def drafter(self) -> Any:
        return self.networks.lend("drafter")

    def network(self) -> Target:
        """The target as a text would run it now. On a CPU that is far quicker, but only to call."""
        self.networks.refresh()
        return self.networks.target

    def save_drafter(self, folder: str | Path) -> None:
        self.setup.save(self.networks, Path(folder))

    def _decoder_for(self, flags: SampleFlags, length: int) -> Any:
        target = self.network()
        if flags.way() == "reference":
            drafter = self.runtime.backend.network(self.networks.drafter)
            return Reference(target, drafter, flags.sampler())
        return self._keeper.decoder_for(flags.sampler(), length)

    def encode(self, prompt: Any, **settings: Any) -> list[int]:
        """The ids that the target reads for a text or a list of messages, chat template and all.
        Ids stay as they are."""
        go_on = with_keywords(self.flags, settings, _PER_CALL).continue_final_message
        ids = self.setup.ids(prompt)
        return ids or self.setup.encode(to_prompt(prompt, "the prompt"), go_on)

    def rounds(self, prompt: Sequence[int], index: int = 0, **settings: Any) -> Iterator[Round]:
        """The answer to a prompt's ids, in rounds. Samples with one seed differ by `index`."""
        flags = with_keywords(self.flags, settings, _PER_CALL)
        seed = secrets.randbits(63) if flags.seed is None else flags.seed
        room = self.setup.room(prompt, flags.max_new_tokens)
        with self._lock:
            self._texts = this_text = self._texts + 1
            self.decoder = self._decoder_for(flags, len(prompt) + room)
            rounds = self.decoder.generate(prompt, room, seed, index, flags.reuse)
        if flags.stop:
            rounds = until_stop(flags.stop, rounds, self.tokenizer)
        while True:
            with self._lock, self.runtime.threads_for(self.config):  # another thread waits here
                if self._texts != this_text:
                    raise UserError("a newer text has taken this model. Finish one at a time.")
                gained = next(rounds, None)
            if not gained:
                return
            yield gained

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """The answer in pieces. The settings are max_new_tokens, temperature, top_k, top_p, min_p,
        repetition_penalty, stop, seed, reuse and continue_final_message. One that is left out is
        as `load` had it."""
        decode, stop_ids = self.tokenizer.stream(), self.config.stop_ids
        for gained in self.rounds(self.encode(prompt, **settings), **settings):
            if piece := decode(token for token in gained.tokens if token not in stop_ids):
                yield piece
        if piece := decode([], last=True):
            yield piece

    def generate(self, prompt: Any, **settings: Any) -> str:
        """The answer to a text, a list of messages or ids, with the settings of `stream`."""
        return "".join(self.stream(prompt, **settings))

    def answer(self, prompt: Any, **settings: Any) -> Answer:
        """The same, with its `text`, `token_ids`, `tau` and `finish_reason`."""
        flags = with_keywords(self.flags, settings, _PER_CALL)
        ids = self.encode(prompt, **settings)
        return self._finish(ids, flags, measure(self.rounds(ids, **settings)))

    def _finish(self, prompt: list[int], flags: SampleFlags, result: Result) -> Answer:
        ids, stop_ids = result.token_ids, self.config.stop_ids
        reasons = {
            "stop_token": ids and ids[-1] in stop_ids,
            "stop_text": any(
                os.fsencode(x) in self.tokenizer.to_bytes(ids) for x in flags.stop or ()
            ),
            "length": len(ids) == flags.max_new_tokens,
            "context": len(prompt) + len(ids) == self.config.context,
        }
        reason = next((name for name in reasons if reasons[name]), "interrupted")
        text = self.tokenizer.decode(token for token in ids if token not in stop_ids)
        return Answer(**asdict(result), text=text, finish_reason=reason)


def _print(model: Model, prompt: list[int], rounds: Iterator[Round]) -> Answer:
    finish = partial(model._finish, prompt, model.flags)
    return show(rounds, finish, prompt, model.tokenizer, model.config.stop_ids, model.flags)


def _chat(model: Model) -> None:
    """Each answer is the one that a fresh run on the whole conversation would give."""
    messages: Messages = []
    for line in read_turns():
        if not line:  # /reset
            messages = []
            continue
        turn = [*messages, {"role": "user", "content": line}]
        prompt = model.setup.chat.encode(to_prompt(turn, "the conversation"))
        if len(prompt) >= (context := model.config.context):
            full = f"the context is full: with this turn it has {len(prompt)} of {context} tokens."
            if not sys.stdin.isatty():
                raise UserError(f"{full} Start a new chat.")
            note(f"{full} Say less, or start a new chat.")
            continue
        with deferred(signal.SIGINT) as pressed:  # Ctrl-C ends the answer, and not the chat
            answer = _print(model, prompt, takewhile(lambda _: not pressed, model.rounds(prompt)))
        messages = [*turn, {"role": "assistant", "content": answer.text}]


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(SampleFlags, __doc__, argv)
    texts = read_input(flags)
    setup = Setup.of(flags)  # finds the drafter, its target, and their tokenizer
    prompts = [setup.encode(text, flags.continue_final_message) for text in texts]
    lengths = [len(prompt) for prompt in prompts] or [1, 1024]
    model = Model(setup, max(lengths) + flags.max_new_tokens)  # as `load` does
    if flags.way() != "reference":
        from beyond.engine import warm_up

        warm_up(model.decoder, min(lengths))  # so that the cost of first calls is not timed
    if flags.chat:
        _chat(model)
    for index, prompt in enumerate(p for p in prompts for _ in range(flags.num_samples)):
        _print(model, prompt, model.rounds(prompt, index))


if __name__ == "__main__":
    run(main)
