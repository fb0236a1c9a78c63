"""speculative.Decoder for a CPU, for as long as that is the same thing: see _guard.py.

A round there is some 60 operations of torch's, in fixed shapes that only a GPU needs, and each is
slow once the weights have streamed through the caches. Here the tree is a few lists, one call runs
the layers, and one (round.c) chooses the tokens.
"""

import copy
import ctypes
import math
from collections.abc import Iterator
from contextvars import copy_context
from ctypes import c_float, c_long, c_void_p
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import model
import sampler
import speculative
from cpu._guard import Unfit, _asked, _Guard
from cpu.fused import CMatrix, FusedTarget, c_matrix, c_norm, readable, struct
from cpu.noise import FusedSampler
from kernel import _check, _rounded, build, native_lanes
from model import Cache, Rotary
from speculative import Decoder, Round

CHead = struct(
    ("exact rough", CMatrix),
    ("slack hidden noise positions logits choices", c_void_p),
    ("N ring", c_long),
    ("temperature", c_float),
)


class FusedDecoder(Decoder, _Guard):
    target: Any

    def __getstate__(self) -> dict[str, Any]:  # a copy has other addresses, and is set up anew
        stale = "head", "norm", "job", "stores", "seen"
        return {name: value for name, value in vars(self).items() if name not in stale}

    def in_c(self) -> bool:
        if torch.is_grad_enabled() or self.sampler.repetition_penalty != 1:
            return False
        sources, objects = (model, sampler, speculative), (self, self.cache, self.sampler)
        settings = self.cache, [*map(id, self.cache.layers)], self.taps
        return self._allows("a round runs", sources, [self.target], self.set_up, objects, settings)

    def set_up(self) -> None:
        target, config = self.target, self.target.config
        V, H = config.vocab_size, config.width
        kinds = [*map(type, (self, target, target.embed_tokens, self.cache, self.sampler))]
        if kinds != [FusedDecoder, FusedTarget, nn.Embedding, Cache, FusedSampler]:
            raise Unfit("a part of the decoder is of another class")
        if not target.fused.usable(target):
            raise Unfit(target.fused.reason)
        self.head = CHead(c_matrix(target.lm_head, V, H))
        self.stores, self.norm = target.fused.stores(self.cache.layers, 1), c_norm(target.norm, H)
        exact, table = self.head.exact, target.embed_tokens
        usual = readable(table.weight, V, H) and not (table.max_norm or exact.bias or exact.units)
        if not (usual and self.stores and all(-1 <= tap < config.layers for tap in self.taps)):
            raise Unfit("the embedding, the head, the cache or a tap is of another kind")

        rotate = Rotary(config, torch.arange(self.stores.capacity), torch.float32)
        self.cos, self.sin = rotate.cos[0].numpy(), rotate.sin[0].numpy()
        self.embedding, self.logits = table.weight.detach().numpy(), np.empty(0)
        self.job = target.fused._job(self.stores, self.taps)
        trial = torch.randn(2, H, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        if self.choices(trial, [0, 1]) != super().choose(trial, torch.arange(2)).tolist():
            raise Unfit("cpu/round.c chooses other tokens")

    def generate(self, *arguments: Any, **options: Any) -> Iterator[Round]:
        rounds, asked = super().generate(*arguments, **options), dict[int, object]()

        def advance() -> Round | None:
            _asked.set(asked)
            return next(rounds, None)

        while gained := copy_context().run(advance):  # so that `_asked` is set for the round only
            yield gained

    def screens(self) -> bool:
        """Top-k and its like need more of the logits than the best."""
        rule = self.sampler
        whole = readable(rule.noise, len(rule.noise), self.head.exact.outputs)
        return not rule.temperature or whole and not (rule.top_k or rule.top_p < 1 or rule.min_p)

    def choices(self, hidden: Tensor, positions: list[int]) -> list[int]:
        head, noise, N, V = self.head, self.sampler.noise, len(positions), self.head.exact.outputs
        if not (self.screens() and readable(hidden, N, head.exact.inputs) and min(positions) >= 0):
            return super().choose(hidden, torch.tensor(positions)).tolist()
        if len(self.logits) < N * V:
            self.logits = np.empty(N * V, "f4")
        rough = _rounded(self.target.lm_head)
        head.rough, head.slack = rough._in_c(), rough.slack.data_ptr()
        at, chosen = (c_long * N)(*positions), (c_long * N)()
        head.positions, head.choices = ctypes.addressof(at), ctypes.addressof(chosen)
        head.hidden, head.logits, head.N = hidden.data_ptr(), self.logits.ctypes.data, N
        head.noise, head.ring = noise.data_ptr(), len(noise)
        head.temperature = self.sampler.temperature
        _check(build(native_lanes()).choose(ctypes.byref(head), torch.get_num_threads()))
        return [*chosen]

    def choose(self, hidden: Tensor, positions: Tensor) -> Tensor:
        if len(positions) and self.in_c():
            return torch.tensor(self.choices(hidden, positions.tolist()))
        return super().choose(hidden, positions)

    def verify(self, tokens: list[int], paths: list[list[int]], length: int) -> tuple[Any, ...]:
        """Target.forward, and then the choices, for nodes that have these paths from the anchor."""
        job, N = self.job, len(tokens)
        positions = [length + len(path) - 1 for path in paths]
        bias = np.zeros((job.h // job.g, N, length + N), "f4")
        bias[..., length:] = [[0 if j in path else -math.inf for j in range(N)] for path in paths]
        x = self.embedding.take(tokens, 0)
        cos, sin = self.cos.take(positions, 0), self.sin.take(positions, 0)
        features, rows = np.empty((1, N, job.T, job.H), "f4"), np.arange(length, length + N)
        arrays = x, cos, sin, bias, features, rows
        job.x, job.cos, job.sin, job.bias, job.features, job.rows = (a.ctypes.data for a in arrays)
        job.N, job.S = N, length + N
        _check(build(native_lanes()).layers(ctypes.byref(job), torch.get_num_threads()))
        build(native_lanes()).norm(job.x, self.norm.gain, job.x, N, job.H, self.norm.eps)
        return self.choices(torch.from_numpy(x), positions), features

    def fits(self, tokens: list[int], length: int, keys: Tensor) -> bool:
        room = min(len(keys), self.stores.capacity) - len(tokens)
        return 0 <= length <= room and 0 <= min(tokens) <= max(tokens) < len(self.embedding)

    def plain_step(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        text, (length,) = self.text.numpy(), self.length.tolist()
        if not (self.in_c() and self.fits(anchor := [text[length]], length, keys)):
            return super().plain_step(keys)
        chosen, features = self.verify(anchor, [[0]], length)
        text[length + 1], self.length.numpy()[0] = chosen[0], length + 1
        return torch.from_numpy(np.array(chosen)), torch.from_numpy(features)

    def speculative_step(self, keys: Tensor) -> Tensor:
        if not (self.proposer and self.in_c()):
            return super().speculative_step(keys)
        draft = self.proposer.propose(self.text, self.length, keys)
        tokens, parents, (length,) = map(Tensor.tolist, (draft.tokens, draft.parents, self.length))
        ordered = all(0 <= parent < max(1, node) for node, parent in enumerate(parents))
        if not (ordered and len(parents) == len(tokens) and self.fits(tokens, length, keys)):
            twin: Any = copy.copy(self)  # for Decoder to make of this draft what it will
            twin.proposer = SimpleNamespace(propose=lambda *_: draft, observe=self.proposer.observe)
            return Decoder.speculative_step(twin, keys)

        paths = [[0]]
        for node, parent in enumerate(parents[1:], 1):
            paths.append([*paths[parent], node])
        choices, features = self.verify(tokens, paths, length)
        right = (p for p in paths if all(tokens[b] == choices[a] for a, b in pairwise(p)))
        path = max(right, key=len)
        chosen, count, store = [choices[node] for node in path], len(path), self.cache.store.numpy()
        for place, node in enumerate(path):
            if place != node:
                store[..., length + place, :] = store[..., length + node, :]
        self.text.numpy()[length + 1 : length + 1 + count] = chosen
        kept = features.take(path, 1), np.arange(length, length + count)
        self.proposer.observe(*map(torch.from_numpy, kept))
        self.length.numpy()[0] += count
        N = len(tokens)
        rows = chosen + [0] * (N - count), tokens, parents, [count] * N, [int(draft.finite)] * N
        return torch.from_numpy(np.array(rows))
