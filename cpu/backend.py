"""Chooses what runs on a CPU. It copies each network with its matrices rearranged ("packed") for
speed, and runs our C on them unless the user has changed the Python that the C repeats.

found                                           runs
nothing changed                                 the C
an edit or a patch; no compiler; a tiny model   the Python as it now is, on packed matrices
a hook, an own method, another class or dtype   the user's own modules
"""

import copy
from ctypes import c_int
from functools import partial
from typing import Any

import torch
from torch import nn

from baselines.eagle3 import Eagle3
from baselines.small_model import SmallModel
from beyond.calibrate import remembered, time_jobs
from beyond.pace import Pacer
from beyond.trees import TreeProposer
from cpu import packing
from cpu.guard import Unfit, unless_unfit
from cpu.kernel import Norm, Packed, Prefetching, build, native_lanes
from cpu.layers import DrafterInC, EagleInC, InC, TargetInC
from cpu.round import DecoderInC, SamplerInC
from cpu.search import SearchInC
from drafter import Drafter
from formats.configs import ForeignConfig
from model import Target
from sampler import Sampler
from speculative import BaseProposer, Decoder
from support.backend import Backend
from support.changes import DECODING, PACKAGE, hooked

_OURS = {PACKAGE + name for name in (*DECODING, "cpu.kernel", "cpu.packing")}
_TORCHS = nn.Linear, nn.RMSNorm, nn.Embedding, nn.ModuleList, nn.ModuleDict
UNCACHED = 2**24  # bytes. A smaller head stays in the caches, and its time says nothing.


def _check(module: nn.Module) -> None:
    """Whether a packed copy would do all that the module does."""
    if hooked(module):
        raise Unfit("a module has a hook, or a method of its own")
    for kind in map(type, module.modules()):
        if kind not in _TORCHS and kind.__module__ not in _OURS:
            raise Unfit(f"a module is of the class {kind.__name__}")
    if not all(p.is_cpu and p.dtype is torch.float32 for p in module.parameters()):
        raise Unfit("a weight is not float32 on the CPU")


def _around(small: SmallModel, model: Any) -> SmallModel:
    (twin := copy.copy(small))._modules = {}
    vars(twin).pop("model", None)
    twin.model = model
    return twin


class CpuBackend(Backend):
    def pack(self, layer: nn.Module) -> nn.Module:
        with unless_unfit():
            _check(layer)
            return packing.packed(layer)
        return layer

    @torch.inference_mode(False)
    def network(self, module: Any, rounded: bool = False) -> Any:
        module = module.twin if isinstance(module, InC) else module
        if module is None or isinstance(getattr(module, "config", None), ForeignConfig):
            return module
        if type(module) is SmallModel and not hooked(module):
            return _around(module, self.network(module.model, rounded))
        if (twin := self.pack(module)) is module:
            return module
        twin = packing.in_8_bits(twin) if rounded else twin
        kinds: dict[type, Any] = {Target: TargetInC, Drafter: DrafterInC, Eagle3: EagleInC}
        layers: Any = twin.layers if type(twin) in kinds and packing.works(Prefetching) else ()
        if any(isinstance(part, Packed) for layer in layers for part in layer.modules()):
            with unless_unfit():
                return kinds[type(twin)](twin)
        return twin

    @torch.inference_mode(False)
    def unpack(self, network: Any) -> Any:
        if type(network) is SmallModel:
            return _around(network, self.unpack(network.model))
        module = network.twin if isinstance(network, InC) else network
        ours = any(isinstance(part, Packed | Norm) for part in module.modules())
        return packing.unpacked(module) if ours else module

    def tune(self, target: Any, runtime: Any, again: bool) -> None:
        """Two choices that differ from chip to chip, and change no token: how the C fetches
        weights from memory, and whether 8 bits are quicker than 16."""
        head: Any = isinstance(target, TargetInC) and target.lm_head
        if type(head) is not Prefetching or head.packed.nbytes < UNCACHED:
            return
        fetching = c_int.in_dll(build(native_lanes()), "fetching")
        x = target.norm.weight.repeat(4, 1)

        def read(way: int) -> None:  # which also drives the head out of the caches
            fetching.value = way
            target.logits(torch.zeros(1, 2, dtype=torch.long))

        def choose() -> list[bool]:
            pages, once = time_jobs([partial(read, 0), partial(read, 1)], runtime)
            flush = partial(read, once < pages)
            times = time_jobs([flush, partial(head.rounded, x), flush, partial(head, x)], runtime)
            return [once < pages, times[1] < times[3]]

        what = target.config, head.packed.dtype, str(runtime)
        fetching.value, target.rounding_pays = remembered(what, choose, again)

    def search(self, proposer: Any, sampler: Sampler) -> Any:
        if type(proposer) is not TreeProposer or not isinstance(proposer.target, TargetInC):
            return proposer
        # Under the full head, Python lets the noise choose among the likeliest few only.
        noisy = proposer.vocabulary is None and sampler.temperature
        if proposer.slots and (noisy or not isinstance(proposer.drafter, DrafterInC)):
            return proposer
        with unless_unfit():
            if proposer.pacer and type(proposer.pacer) is not Pacer:
                raise Unfit("the pacer is of another class")
            return SearchInC(proposer)
        return proposer

    def decoder(
        self, target: Any, proposer: BaseProposer | None, sampler: Sampler, capacity: int
    ) -> Decoder:
        if isinstance(target, TargetInC) and type(sampler) is Sampler:
            with unless_unfit():
                sampler = SamplerInC.of(sampler)
                return DecoderInC(target, proposer, sampler, capacity)
        return super().decoder(target, proposer, sampler, capacity)
