"""Putting a decoder together: the models, tuned; a proposer; its pacer; compilation."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from calibrate import best_fixed_size, default_sizes, remembered, step_job, time_round, time_sizes
from compiled import compiled_decoder, graph_lengths
from drafter import Drafter
from extras import Extras
from model import Target
from pace import Costs, Pacer
from runtime import Runtime
from sampler import Sampler
from speculative import Decoder, Proposer
from trees import TreeProposer

# Beside a tiny target, the previous-token head costs more at each level than it earns. It is left
# out where searching a whole block would take more than this share of a plain step.
DEAREST_SEARCH = 0.75


@dataclass
class Engine:
    """Makes decoders that share one set of weights. The drafter is tuned in place."""

    runtime: Runtime
    target: Target
    drafter: Drafter | None
    extras: Extras | None
    sampler: Sampler
    capacity: int  # the longest prompt and answer
    recalibrate: bool = False

    def __post_init__(self) -> None:
        self.known: dict[object, Costs] = {}
        for module in (self.drafter, self.extras):
            if module:
                self.runtime.tune(module)

    def decoder(self, proposer: Proposer | None) -> Decoder:
        make = compiled_decoder if self.runtime.compile else Decoder
        return make(self.target, proposer, self.sampler, self.capacity)

    def plain(self) -> Decoder:
        return self.decoder(None)

    def paper(self) -> Decoder:
        return self.decoder(Proposer(self.target, self.drafter) if self.drafter else None)

    def tree(self, size: int, **options: Any) -> TreeProposer:
        options = {"drafter": self.drafter, "extras": self.extras} | options
        proposer = TreeProposer(self.target, size=size, **options)
        self.runtime.tune(proposer.frequent)
        return proposer

    def describe(self, proposer: TreeProposer) -> tuple[object, ...]:
        """All that a round's cost depends on, but for the runtime and the tree's size."""
        sampler = self.sampler
        return (
            self.target.config,
            type(self.target.lm_head).__name__,
            proposer.slots and proposer.drafter.config,
            proposer.vocabulary is not None and len(proposer.vocabulary),
            (bool(proposer.head), proposer.use_lookup, proposer.width),
            sampler.temperature > 0 and (sampler.top_k, sampler.top_p < 1),
        )

    def costs(self, proposer: TreeProposer) -> Costs:
        eager = replace(self.runtime, compile=False)
        key = (str(eager), self.describe(proposer))
        if key not in self.known:
            time_it = partial(time_sizes, proposer, self.sampler, eager)
            self.known[key] = remembered(key, time_it, self.recalibrate)
        return self.known[key]

    def paced(self, **options: Any) -> Decoder:
        """The default: trees of whatever size pays on this machine."""
        proposer = self.tree(max(default_sizes(self.runtime)), **options)
        costs = self.costs(proposer)
        if not self.runtime.compile:
            proposer.pacer = Pacer(costs)
            return self.decoder(proposer)
        proposer = self.tree(best_fixed_size(costs), **options)
        decoder = self.decoder(proposer)
        key = (str(self.runtime), self.describe(proposer), proposer.size)
        pacer = Pacer(remembered(key, lambda: time_round(decoder, self.runtime), self.recalibrate))
        proposer.gate = pacer
        return decoder

    def default(self, paper: bool = False, size: int | None = None) -> Decoder:
        if paper or not self.drafter:
            return self.paper()
        if size:
            return self.decoder(self.tree(size))
        proposer = self.tree(max(default_sizes(self.runtime)))
        dear = self.costs(proposer).level * proposer.slots > DEAREST_SEARCH
        return self.paced(extras=None) if dear and not self.runtime.compile else self.paced()


def warm_up(decoder: Decoder, shortest: int = 1) -> Decoder:
    """First calls allocate, choose kernels and compile. That belongs in no timing."""
    lengths = graph_lengths(decoder, shortest) or [0]
    with torch.inference_mode():
        for length, _ in itertools.product(lengths, range(3)):
            step_job(decoder, False, length)()
            if decoder.proposer:
                step_job(decoder, True, length)()
    return decoder
