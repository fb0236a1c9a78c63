"""Builds a decoder from loaded models: chooses how it drafts, how much, and whether it compiles."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from beyond import calibrate
from beyond.calibrate import default_sizes, remembered, step_job, time_sizes
from beyond.compiled import CompiledDecoder, graph_lengths
from beyond.extras import Extras
from beyond.pace import Costs, Pacer
from beyond.trees import TreeProposer
from errors import UserError, note_once
from model import Target
from sampler import Sampler
from speculative import BaseProposer, Decoder, Proposer
from support.backend import Networks
from support.changes import hooked, own_methods
from support.flags import DecodingFlags, SampleFlags
from support.runtime import Runtime

# On a CPU, beside a tiny target, the previous-token head costs more at each level than it earns.
# It is left out where searching a whole block would take more than this share of a plain step.
DEAREST_SEARCH = 0.75
GPU_LOOKUP_DEPTH = 5  # a round of one size runs every level, and each is some 20 launches
_ALONE: Any = {"drafter": None, "extras": None}  # the options for a tree from lookup alone


@dataclass
class Engine:
    """Makes decoders that share one set of weights. They draft with the back end's copy of the
    drafter, as that was when the first of them was made."""

    runtime: Runtime
    target: Target
    drafter: Any
    extras: Extras | None
    sampler: Sampler
    capacity: int  # the longest prompt and answer
    recalibrate: bool = False

    def __post_init__(self) -> None:
        self.known: dict[object, Costs] = {}
        self.copies: dict[object, Any] = {}
        self.runtime.backend.tune(self.target, self.runtime, self.recalibrate)

    @staticmethod
    def of(networks: Networks, flags: DecodingFlags, capacity: int) -> "Engine":
        models = networks.target, networks.drafter, networks.extras
        capacity = min(capacity, networks.target.config.context)
        return Engine(flags.runtime(), *models, flags.sampler(), capacity, flags.recalibrate)

    def network(self, module: Any, rounded: bool = False) -> Any:
        if (module, rounded) not in self.copies:
            self.copies[module, rounded] = self.runtime.backend.network(module, rounded)
        return self.copies[module, rounded]

    def whole_graphs(self) -> bool:
        """A GPU replays a whole round as one graph. On a CPU, packed weights are faster."""
        return self.runtime.compile and not self.runtime.packs

    def decoder(self, proposer: BaseProposer | None) -> Decoder:
        if not self.whole_graphs():
            proposer = self.runtime.backend.search(proposer, self.sampler)
            return self.runtime.backend.decoder(self.target, proposer, self.sampler, self.capacity)
        if hasattr(proposer, "catch_up"):  # it drafts a token a pass
            raise UserError("--compile needs rounds of one shape, as DFlash's are. Drop the flag.")
        return CompiledDecoder(self.target, proposer, self.sampler, self.capacity)

    def plain(self) -> Decoder:
        return self.decoder(None)

    def paper(self) -> Decoder:
        chain, _ = getattr(self.drafter, "proposers", (Proposer, None))
        return self.decoder(self.drafter and chain(self.target, self.network(self.drafter)))

    def tree(self, size: int, rounded: bool = False, **options: Any) -> TreeProposer:
        options = {"drafter": self.drafter, "extras": self.extras} | options
        if self.runtime.device.type != "cpu":
            options.setdefault("lookup_depth", GPU_LOOKUP_DEPTH)
        models = self.target, getattr(drafter := options.pop("drafter"), "model", None)
        if any(getattr(model, "chains_only", False) for model in models):  # a recurrent one, say
            options["width"] = 1
        _, kind = getattr(drafter, "proposers", (None, TreeProposer))
        proposer = kind(self.target, self.network(drafter, rounded), size=size, **options)
        proposer.head = self.network(proposer.head, rounded)
        proposer.frequent = self.runtime.backend.network(proposer.frequent, rounded)
        return proposer

    def _largest(self, **options: Any) -> TreeProposer:
        """For a pacer to prune. It alone drafts with rounded weights, where our C runs."""
        if self.runtime.device.type == "cpu" and not self.whole_graphs():  # few rows pay there
            small = hasattr(options.get("drafter", self.drafter), "model")
            options.setdefault("width", 2 if small else 3)
        rounded = getattr(self.target, "rounding_pays", True)
        return self.tree(max(default_sizes(self.runtime)), rounded=rounded, **options)

    def describe(self, proposer: TreeProposer) -> tuple[object, ...]:
        """All that a round's cost depends on, but for the runtime and the tree's size."""
        backend, sampler = self.runtime.backend, calibrate.typical(self.sampler)
        packed = (vars(m).get("packed") for m in self.target.modules())
        parts = self.target, getattr(proposer, "drafter", None), backend.search(proposer, sampler)
        return (
            self.target.config,
            [type(x).__name__ for x in (*parts, backend.decoder(self.target, None, sampler, 1))],
            [getattr(x, "dtype", type(x)) for x in packed],
            proposer.slots and proposer.drafter.config,
            proposer.vocabulary is not None and len(proposer.vocabulary),
            (bool(proposer.head), proposer.use_lookup, proposer.width, proposer.depth),
            (sampler, getattr(self.target, "rounding_pays", None)),
        )

    def hooked(self) -> bool:
        """Timing would send its made-up passes through the hooks."""
        return any(hooked(network) for network in (self.target, self.drafter) if network)

    def costs(self, proposer: TreeProposer) -> Costs:
        if self.hooked():
            return Costs(0.1, 0.02, {size: 1 + size / 20 for size in default_sizes(self.runtime)})
        eager = replace(self.runtime, compile=False)
        with eager.threads_for(self.target.config):
            if (key := repr((str(eager), self.describe(proposer)))) not in self.known:
                lookup, sampler = self._largest(**_ALONE), calibrate.typical(self.sampler)
                time_it = partial(time_sizes, proposer, lookup, sampler, eager)
                probe = partial(calibrate.probe_seconds, self.target, eager)
                draft, level, looking, *verify = remembered(key, time_it, self.recalibrate, probe)
                sizes = dict(zip(default_sizes(eager), verify, strict=False))
                self.known[key] = Costs(draft, level, sizes, looking)
        return self.known[key]

    def paced(self, **options: Any) -> Decoder:
        """The default: trees of whatever size pays on this machine. Choosing it in each round
        means waiting for the scores, so a GPU, or a compiled round, has one size."""
        return self._paced(self._largest(**options), **options)

    def _paced(self, largest: TreeProposer, **options: Any) -> Decoder:
        pacer = Pacer(self.costs(largest))
        if self.runtime.device.type == "cpu" and not self.whole_graphs():
            largest.pacer, usual = pacer, type(largest).propose is TreeProposer.propose
            if largest.slots and largest.use_lookup and usual:
                costs = replace(pacer.costs, draft=0.0, level=pacer.costs.lookup)
                alone = self._largest(**_ALONE, pacer=Pacer(costs))
                alone.size = min(alone.size, largest.size)  # the decoder has room for no more
                largest.stand_in = self.runtime.backend.search(alone, self.sampler)
            return self.decoder(largest)
        proposer = self.tree(calibrate.best_fixed_size(pacer.costs), gate=pacer, **options)
        decoder = self.decoder(proposer)
        key = (str(self.runtime), self.describe(proposer), proposer.size)
        if not self.hooked():
            time_it = partial(calibrate.time_round, decoder, self.runtime)
            pacer.costs = Costs(0, 0, {proposer.size: remembered(key, time_it, self.recalibrate)})
        return decoder

    def default(self, paper: bool = False, size: int | None = None) -> Decoder:
        if paper or not self.drafter:
            return self.paper()
        if size:
            return self.decoder(self.tree(size))
        if self.whole_graphs() or self.runtime.device.type != "cpu":
            return self.paced()
        proposer = self._largest()
        dear = self.costs(proposer).level * proposer.slots > DEAREST_SEARCH
        return self.paced(extras=None) if dear else self._paced(proposer)


def _lookup(engine: Engine, size: int | None = None) -> Decoder:
    return engine.decoder(engine.tree(size, **_ALONE)) if size else engine.paced(**_ALONE)


# The ways to draft, for sample.py's --proposer and bench.py's --methods. Add yours here. One that
# has a keyword `paper` or `size` is given --paper or --tree-size in it.
PROPOSERS: dict[str, Callable[[Engine], Decoder]] = {
    "plain": Engine.plain,
    "ours": Engine.default,
    "paper": Engine.paper,
    "lookup": _lookup,
}


def choose_decoder(
    engine: Engine,
    name: str | None,
    paper: bool = False,
    size: int | None = None,
    ways: Mapping[str, Callable[..., Decoder]] = PROPOSERS,
) -> Decoder:
    """From --proposer, --paper and --tree-size to a decoder. Every command comes this way.

    With --paper, that is Decoder(target, Proposer(target, drafter), sampler). Without it,
    trees.TreeProposer takes the place of Proposer. The verifier is the same.
    """
    name = name or ("ours" if engine.drafter or paper else "lookup")
    if ways[name] is Engine.default and not engine.drafter:
        name = "plain"
    given = {"paper": paper and name not in ("paper", "plain"), "size": size}
    takes = inspect.signature(ways[name]).parameters
    for keyword, flag in (("paper", "--paper"), ("size", "--tree-size")):
        if given[keyword] and keyword not in takes:
            note_once(f"{name} decoding cannot obey {flag}, and goes without it")
    return ways[name](engine, **{k: v for k, v in given.items() if v and k in takes})


class Keeper:
    """A model's decoder, kept from text to text with what its caches hold, while it is right."""

    def __init__(self, networks: Networks, flags: SampleFlags, capacity: int) -> None:
        if flags.proposer not in (None, *PROPOSERS):
            names = ", ".join([*PROPOSERS, "reference"])
            raise UserError(f"no proposer {flags.proposer!r}. Choose from: {names}.")
        self.networks, self.flags = networks, flags
        self.build(Engine.of(networks, flags, capacity))

    def build(self, engine: Engine) -> None:
        decoder = choose_decoder(engine, self.flags.way(), self.flags.paper, self.flags.tree_size)
        self.engine, self.decoder, self.made = engine, decoder, _parts(decoder)
        self.version, engine.recalibrate = self.networks.version, False

    def decoder_for(self, sampler: Sampler, length: int) -> Decoder:
        """A new one for other sampling settings, a longer text, or networks that have changed."""
        engine, old = self.engine, self.decoder
        stale, by_hand = self.version != self.networks.version, _parts(old) != self.made
        if stale or length > engine.capacity or sampler != engine.sampler:
            parts = self.networks, replace(self.flags, recalibrate=False), engine.capacity
            engine = Engine.of(*parts) if stale else copy.copy(engine)  # a copy packs nothing anew
            engine.sampler = sampler
            if length > engine.capacity:
                engine.capacity = min(2 * length, engine.target.config.context)
            self.build(engine)
            if not stale and not by_hand:
                _hand_over(old, self.decoder)
        if by_hand and (engine.runtime.packs or self.decoder is not old):
            note_once(
                "warning: your change to model.decoder may not run, as C passes it by and a new "
                "decoder lacks it. Patch the class in its own file, or load with tune=False."
            )
        if by_hand or not self.networks.predictable():
            self.decoder.known = 0
        return self.decoder


def _parts(decoder: Decoder) -> list[object]:
    """What someone may change by hand in a decoder."""
    names = "cache pacer drafter head frequent vocabulary weights use_lookup"
    more = (getattr(decoder.proposer, name, None) for name in names.split())
    parts = [decoder, decoder.proposer, decoder.sampler, decoder.cache, *more]
    ours = [type(x) for x in parts if type(x).__name__.endswith("InC")]  # no guard reads these
    methods = [x for kind in ours for x in vars(kind).values() if callable(x)]
    return [*map(id, parts), *map(type, parts), *map(own_methods, parts), *methods]


def _hand_over(old: Any, new: Any) -> None:
    """Gives a decoder what another one, of the same models and no larger, has read."""
    rows = torch.arange(old.known, device=old.device)
    for before, after in ((old, new), (old.proposer, new.proposer)):
        if hasattr(before, "cache") and hasattr(after, "cache"):
            for layer in range(len(after.cache.layers)):
                after.cache.write(layer, rows, *before.cache.read(layer, old.known))
    if hasattr(old.proposer, "states") and hasattr(new.proposer, "states"):  # baselines/stepwise.py
        new.proposer.states[:, rows + 1] = old.proposer.states[:, rows + 1]
        new.proposer.read = min(old.proposer.read, old.known)
    new.text[rows], new.known = old.text[rows], old.known


def warm_up(decoder: Decoder, shortest: int = 1) -> Decoder:
    """First calls allocate, choose kernels and compile. That belongs in no timing."""
    decoder.known = 0
    lengths = graph_lengths(decoder, shortest) or [0]
    times = 1 if decoder.device.type == "cpu" else 3  # a CUDA graph is recorded on a later call
    with torch.inference_mode():
        for length, _ in itertools.product(lengths, range(times)):
            step_job(decoder, False, length)()
            if decoder.proposer:
                step_job(decoder, True, length)()
    return decoder
