"""--compile: each decoding step as one graph, which a GPU replays without launching its kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from errors import note_once
from model import Cache, Target
from sampler import Sampler
from speculative import Decoder

# Attention covers the text rounded up to this many keys, not the whole cache. The count is the
# graph's one symbolic size: nothing recompiles, and a CUDA graph is recorded for each count met.
KEY_STEP = 256
_WAIT = "up to minutes the first time, and seconds once it is cached"


class SplitCache(Cache):
    """Each layer in its own tensors: a graph that writes to views of one may copy all of it."""

    def __init__(self, cache: Cache) -> None:
        """Takes the place of `cache`, whose memory it frees first."""
        like, (layers, _, *shape) = cache.store.new_empty(0), cache.store.shape
        del cache.store, cache.layers
        self.layers = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in range(layers)]

    def move(self, source: Tensor, rows: Tensor) -> None:
        for layer, (keys, values) in enumerate(self.layers):
            self.write(layer, rows, keys.index_select(2, source), values.index_select(2, source))


def graph_lengths(decoder: Decoder, shortest: int) -> range:
    """A length of text for each CUDA graph that it will record, from the shortest prompt on."""
    graphs = isinstance(decoder.cache, SplitCache) and decoder.device.type == "cuda"
    return range(shortest, decoder.capacity - KEY_STEP, KEY_STEP) if graphs else range(0)


class CompiledDecoder(Decoder):
    """The proposer must not read from the device: no pacer, or one with a single size."""

    def __init__(
        self, target: Target, proposer: Any, sampler: Sampler, capacity: int, **how: Any
    ) -> None:
        super().__init__(target, proposer, sampler, capacity + 2 * KEY_STEP)
        state = [self.text, self.length, self.sampler.noise]
        for owner in (self, proposer):
            if owner and hasattr(owner, "cache"):
                owner.cache = SplitCache(owner.cache)
                state += [tensor for layer in owner.cache.layers for tensor in layer]
        for tensor in state:  # a CUDA graph may only write to tensors that stay where they are
            torch._dynamo.mark_static_address(tensor)
        # Every decoder's steps count against one limit, and the benchmark has many decoders.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        warnings.filterwarnings("ignore", message=".*TensorFloat32")
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        self.plain_graph, self.speculative_graph = (
            torch.compile(step, fullgraph=True, dynamic=False, mode=mode, **how)
            for step in (super().plain_step, super().speculative_step)
        )

    def replay(self, graph: Callable[[Tensor], Any], keys: Tensor) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            keys = torch.arange(-(-len(keys) // KEY_STEP) * KEY_STEP, device=keys.device)
            torch._dynamo.mark_dynamic(keys, 0)
            torch.compiler.cudagraph_mark_step_begin()
            return graph(keys)

    def plain_step(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        note_once(f"compiling a plain step: {_WAIT}")
        anchor, features = self.replay(self.plain_graph, keys)
        return anchor, features.clone()  # they are kept, and the next replay overwrites them

    def speculative_step(self, keys: Tensor) -> Tensor:
        note_once(f"compiling a round: {_WAIT}")
        return self.replay(self.speculative_graph, keys)
