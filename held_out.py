"""Real decoding of held-out prompts, during training and after it.

A falling loss can hide a drafter that fails when it decodes, so τ is what a run reports.
"""

import copy
import time
from dataclasses import dataclass, replace
from itertools import takewhile

import torch

from drafter import Drafter
from engine import Engine, warm_up
from extras import Extras
from measure import Result, measure, tau
from model import Target
from runtime import Runtime
from sampler import Sampler
from speculative import Decoder

TREE = 6  # while training, the tree's size is fixed, so that one τ compares with the next
CALIBRATION_SECONDS = 8.0  # with less time left than this, the size stays fixed at the end too


@dataclass
class HeldOut:
    prompts: list[list[int]]
    target: Target
    drafter: Drafter
    extras: Extras
    saved_as: torch.dtype
    runtime: Runtime
    paper: bool

    def engine(self, tokens: int) -> Engine:
        """It gets a copy of the drafter, rounded as it is when saved."""
        like = self.runtime.like(drafter=True)
        drafter = copy.deepcopy(self.drafter).to(self.saved_as).to(like)
        extras = copy.deepcopy(self.extras).to(self.saved_as).to(like)
        eager, capacity = replace(self.runtime, compile=False), max(map(len, self.prompts)) + tokens
        return Engine(eager, self.target, drafter, extras, Sampler(), capacity)

    def decode(
        self, decoders: dict[str, Decoder], tokens: int, deadline: float
    ) -> dict[str, list[Result]]:
        """The decoders take turns until the deadline. Each gets a few rounds, however late."""
        results: dict[str, list[Result]] = {name: [] for name in decoders}
        for prompt in self.prompts:
            room = min(tokens, self.target.config.context - len(prompt))
            for name, decoder in decoders.items():
                rounds = enumerate(decoder.generate(prompt, room))
                in_time = takewhile(lambda r: r[0] < 3 or time.monotonic() < deadline, rounds)
                results[name].append(measure(gained for _, gained in in_time))
            if time.monotonic() > deadline:
                break
        return results

    def tau(self, seconds: float) -> float:
        """A quick look."""
        tokens, deadline = 48, time.monotonic() + seconds
        decoders = {"ours": self.engine(tokens).default(self.paper, TREE)}
        return tau(self.decode(decoders, tokens, deadline)["ours"])

    def compare(self, deadline: float, lookup: bool) -> dict[str, list[Result]]:
        """The results of "ours" as sample.py runs it, of "plain", and of "lookup" if asked."""
        tokens, hurried = 96, deadline - time.monotonic() < CALIBRATION_SECONDS
        engine = self.engine(tokens)
        decoders = {"ours": engine.default(self.paper, TREE if hurried else None)}
        decoders["plain"] = engine.plain()
        if lookup:
            decoders["lookup"] = engine.decoder(engine.tree(16, drafter=None, extras=None))
        for decoder in decoders.values():
            warm_up(decoder)
        return self.decode(decoders, tokens, deadline)
