"""Putting a decoder together: the models, tuned; a proposer; its pacer; compilation."""

import copy
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple, cast

import torch

import calibrate
import speculative
from baselines.small_model import SmallModel
from baselines.stepwise import StepChain, StepDrafter, StepTree
from calibrate import default_sizes, remembered, step_job, time_sizes
from compiled import compiled_decoder, graph_lengths
from cpu._guard import _DRAFTER, _EAGLE, _first_edit, _own_methods, _Snapshot
from cpu._round import FusedDecoder
from cpu.fused import FusedTarget
from cpu.noise import fused_sampler
from cpu.search import FusedProposer
from drafter import Drafter
from errors import UserError, note
from extras import Extras
from foreign._drafter import PublishedChain, PublishedDrafter, PublishedTree
from kernel import _Packed
from model import Target, TargetConfig
from pace import Costs, Pacer
from packing import SMALLEST, _in_8_bits
from runtime import Runtime
from sampler import Sampler
from speculative import BaseProposer, Decoder, Proposer, Round
from trees import TreeProposer

# On a CPU, beside a tiny target, the previous-token head costs more at each level than it earns.
# It is left out where searching a whole block would take more than this share of a plain step.
DEAREST_SEARCH = 0.75
GPU_LOOKUP_DEPTH = 5  # a round of one size runs every level, and each is some 20 launches


def _compiles(runtime: Runtime, target: TargetConfig) -> bool:
    """A GPU replays a whole round as one graph. On a CPU, a deep target is faster in our C."""
    return runtime.device.type != "cpu" or target.layers <= 8


class _Watch(_Snapshot):
    """Asked once a text, it can afford to read the gains, where `.data` leaves no trace."""

    def read(self) -> list[object]:
        gains = (
            p.detach().float().cpu().numpy().tobytes() for p in self.parameters if p.dim() == 1
        )
        return [*super().read(), *gains]


class _Way(NamedTuple):
    chain: Any  # the proposers for a class of drafter
    tree: Any
    copied: bool = True  # to be tuned; a smaller model was tuned as it loaded, like the target


def _way(drafter: object) -> _Way:
    ways: dict[type, _Way] = {
        SmallModel: _Way(StepChain, StepTree, copied=False),
        StepDrafter: _Way(StepChain, StepTree),
        PublishedDrafter: _Way(PublishedChain, PublishedTree),
        object: _Way(Proposer, TreeProposer),  # DFlash, DFlare, or none
    }
    return next(way for kind, way in ways.items() if isinstance(drafter, kind))


@dataclass
class Engine:
    """Makes decoders that share one set of weights.

    Where tuning packs weights, they draft with a copy of the drafter as it is when they are made,
    and the caller's stays trainable. A drafter with hooks is run as it is.
    """

    runtime: Runtime
    target: Target
    drafter: Drafter | None
    extras: Extras | None
    sampler: Sampler
    capacity: int  # the longest prompt and answer
    recalibrate: bool = False

    def __post_init__(self) -> None:
        self.known: dict[object, Costs] = {}
        self.copies: dict[object, Any] = {}
        self._note = functools.cache(note)  # each is said once

    def tuned(self, module: Any) -> Any:
        wanted = module and self.runtime.packs and _way(module).copied
        if not wanted or _Snapshot(module).hooked():
            return module
        return self._copy(module, module, self._packed)

    def _packed(self, module: Any) -> Any:
        large = (p for p in module.parameters() if p.numel() >= SMALLEST)  # packing copies them
        shared = {id(p): torch.nn.Parameter(p.detach(), False) for p in large}
        self.runtime.tune(twin := copy.deepcopy(module, shared).requires_grad_(False))
        return twin

    def _copy(self, key: object, module: Any, make: Callable[[Any], Any]) -> Any:
        """`make(module)`, kept, with any hook that it is given, until the module changes."""
        _, watch = self.copies.get(key, (None, None))
        if not watch or watch.modules[0] is not module or watch.changed():
            self.copies[key] = make(module), _Watch(module)
        return self.copies[key][0]

    def hooked(self) -> bool:
        return _Snapshot(self.target, self.drafter).hooked()

    def decoder(self, proposer: BaseProposer | None) -> Decoder:
        if self.whole_graphs() and isinstance(proposer, StepChain):
            raise UserError("--compile needs rounds of one shape, as DFlash's are. Drop the flag.")
        if self.whole_graphs():
            return compiled_decoder(self.target, proposer, self.sampler, self.capacity)
        return self._decoder_class()(self.target, proposer, self.tuned_sampler(), self.capacity)

    def _decoder_class(self) -> type[Decoder]:
        fused = isinstance(self.target, FusedTarget) and Decoder is FusedDecoder.__base__
        return FusedDecoder if fused and type(self.sampler) is Sampler else Decoder

    def whole_graphs(self) -> bool:
        return self.runtime.compile and _compiles(self.runtime, self.target.config)

    def tuned_sampler(self) -> Sampler:
        return fused_sampler(self.sampler) if isinstance(self.target, FusedTarget) else self.sampler

    def plain(self) -> Decoder:
        return self.decoder(None)

    def paper(self) -> Decoder:
        drafter = self.tuned(self.drafter)
        return self.decoder(_way(drafter).chain(self.target, drafter) if drafter else None)

    def tree(self, size: int, **options: Any) -> TreeProposer:
        options = {"drafter": self.drafter, "extras": self.extras} | options
        if self.runtime.device.type != "cpu":
            options.setdefault("lookup_depth", GPU_LOOKUP_DEPTH)
        options |= {name: self.tuned(options[name]) for name in ("drafter", "extras")}
        models = self.target, getattr(options["drafter"], "model", None)
        if any(getattr(model, "chains_only", False) for model in models):  # a recurrent one, say
            options["width"] = 1
        kind = _way(options["drafter"]).tree
        if isinstance(self.target, FusedTarget) and kind is FusedProposer.__base__:
            kind = FusedProposer
        proposer = kind(self.target, size=size, **options)
        self.runtime.tune(proposer.frequent)
        return proposer

    def _largest(self, **options: Any) -> TreeProposer:
        """For a pacer to prune. It alone drafts with rounded weights, where our C runs."""
        if self.runtime.device.type == "cpu" and not self.runtime.compile:  # few rows pay there
            small = isinstance(options.get("drafter", self.drafter), SmallModel)
            options.setdefault("width", 2 if small else 3)
        proposer = self.tree(max(default_sizes(self.runtime)), **options)
        proposer.frequent = _in_8_bits(proposer.frequent)
        for name in ("drafter", "head"):
            if exact := self.runtime.packs and getattr(proposer, name, None):
                setattr(proposer, name, self._copy(name, exact, _in_8_bits))
        return proposer

    def describe(self, proposer: TreeProposer) -> tuple[object, ...]:
        """All that a round's cost depends on, but for the runtime and the tree's size."""
        matrices = (m for m in self.target.modules() if isinstance(m, _Packed))
        kinds = [(type(m).__name__, getattr(m.packed, "dtype", None)) for m in matrices]
        return (
            self.target.config,
            (type(self.target).__name__, self._decoder_class().__name__, *kinds),
            isinstance(self.target, FusedTarget) and self.target.fused.usable(self.target),
            type(proposer).__name__ + (_first_edit(_DRAFTER) if self.runtime.packs else ""),
            proposer.slots and proposer.drafter.config,
            proposer.vocabulary is not None and len(proposer.vocabulary),
            (bool(proposer.head), proposer.use_lookup, proposer.width, proposer.depth),
            self.sampler.temperature > 0,  # its other settings are left out: a call may change them
        )

    def costs(self, proposer: TreeProposer) -> Costs:
        if self.hooked():  # timing would send its made-up passes through the hooks
            return Costs(0.1, 0.02, {size: 1 + size / 20 for size in default_sizes(self.runtime)})
        eager = replace(self.runtime, compile=False)
        with eager._threads_for(self.target.config):
            if (key := (str(eager), self.describe(proposer))) not in self.known:
                sampler = replace(self.tuned_sampler(), **asdict(Sampler(self.sampler.temperature)))
                time_it = partial(time_sizes, proposer, sampler, eager, self._decoder_class())
                probe = partial(calibrate._probe, self.target, eager)
                self.known[key] = remembered(key, time_it, self.recalibrate, probe)
        return self.known[key]

    def paced(self, **options: Any) -> Decoder:
        """The default: trees of whatever size pays on this machine. Choosing it in each round
        means waiting for the scores, so a GPU, or a compiled round, has one size."""
        return self._paced(self._largest(**options), **options)

    def _paced(self, largest: TreeProposer, **options: Any) -> Decoder:
        pacer = Pacer(self.costs(largest))
        if self.runtime.device.type == "cpu" and not self.whole_graphs():
            largest.pacer = pacer
            return self.decoder(largest)
        proposer = self.tree(calibrate.best_fixed_size(pacer.costs), gate=pacer, **options)
        decoder = self.decoder(proposer)
        key = (str(self.runtime), self.describe(proposer), proposer.size)
        if not self.hooked():
            time_it = partial(calibrate.time_round, decoder, self.runtime)
            pacer.costs = remembered(key, time_it, self.recalibrate)
        return decoder

    def default(self, paper: bool = False, size: int | None = None) -> Decoder:
        if paper or not self.drafter:
            return self.paper()
        if size:
            return self.decoder(self.tree(size))
        if self.runtime.compile or self.runtime.device.type != "cpu":
            return self.paced()
        proposer = self._largest()
        dear = self.costs(proposer).level * proposer.slots > DEAREST_SEARCH
        return self.paced(extras=None) if dear else self._paced(proposer)


class _Reference(Decoder):
    """`speculative.speculate`, which has caches of its own, in a decoder's form."""

    def __init__(self, engine: Engine) -> None:
        own_head = any(getattr(engine.drafter, name, None) for name in ("lm_head", "markov_head"))
        if not isinstance(engine.drafter, Drafter) or own_head:
            raise UserError("the reference needs a plain DFlash or DFlare --drafter. Give one.")
        super().__init__(engine.target, None, engine.sampler, 1)
        self.drafter = engine.tuned(engine.drafter)

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        seed: int = 0,
        index: int = 0,
        reuse: bool = False,
    ) -> Iterator[Round]:
        blocks: list[list[int]] = [[]]
        settings = {name: getattr(self.sampler, name) for name in ("temperature", "top_k", "top_p")}
        settings |= {
            "seed": random.Random(f"{seed} {index}").getrandbits(63),
            "watch": blocks.append,
        }
        for tokens in speculative.speculate(
            self.target, self.drafter, prompt, max_new_tokens, **settings
        ):
            block = blocks[-1]
            parents = [max(0, node - 1) for node in range(len(block))]
            yield Round(tokens, len(commonprefix([tokens, block[1:]])), block, parents)


def _lookup(engine: Engine, size: int | None = None) -> Decoder:
    alone = {"drafter": None, "extras": None}
    return engine.decoder(engine.tree(size, **alone)) if size else engine.paced(**alone)


# The ways to draft, for sample.py's --proposer and bench.py's --methods. Add yours here. One that
# has a keyword `paper` or `size` is given --paper or --tree-size in it.
PROPOSERS: dict[str, Callable[[Engine], Decoder]] = {
    "plain": Engine.plain,
    "ours": Engine.default,
    "paper": Engine.paper,
    "lookup": _lookup,
    "reference": _Reference,
}


def _choose(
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
    given = {"paper": paper and name not in ("paper", "plain", "reference"), "size": size}
    takes = inspect.signature(ways[name]).parameters
    for keyword, flag in (("paper", "--paper"), ("size", "--tree-size")):
        if given[keyword] and keyword not in takes:
            engine._note(f"{name} decoding cannot obey {flag}, and goes without it")
    return ways[name](engine, **{k: v for k, v in given.items() if v and k in takes})


def _watch(engine: Engine, decoder: Decoder) -> _Snapshot:
    """All that a decoder and its caches were made from."""
    drafters = engine.drafter, getattr(decoder.proposer, "drafter", None)  # and its tuned copy
    return _Watch(engine.target, *drafters, type(decoder.proposer), *_EAGLE)


def _parts(decoder: Decoder) -> list[object]:
    """What someone may change by hand in a decoder, and a new one would lack."""
    more = (getattr(decoder.proposer, name, None) for name in ("cache", "pacer"))
    parts = [decoder, decoder.proposer, decoder.sampler, decoder.cache, *more]
    return [*map(id, parts), *map(type, parts), _own_methods(*parts)]


def _hand_over(old: Decoder, new: Decoder) -> None:
    """Gives a decoder what another one, of the same models and no larger, has read."""
    rows = torch.arange(old.known, device=old.device)
    for before, after in ((old, new), (old.proposer, new.proposer)):
        if after and hasattr(before, "cache") and hasattr(after, "cache"):
            for layer in range(len(after.cache.layers)):
                after.cache.write(layer, rows, *cast(Any, before).cache.read(layer, old.known))
    if isinstance(old.proposer, StepChain) and isinstance(new.proposer, StepChain):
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
