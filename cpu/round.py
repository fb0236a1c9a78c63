"""Verifies and accepts drafts on a CPU, as the Python decoder does, in two calls of our C.

A round there is some 60 operations of torch's, in fixed shapes that only a GPU needs, and each is
slow once the weights have streamed through the caches. Here the tree is a few lists, one call runs
the layers, and one (round.c) chooses the tokens.
"""

import ctypes
import math
from ctypes import c_float, c_long, c_uint32, c_void_p
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpu import guard
from cpu.guard import Unfit
from cpu.kernel import CMatrix, build, call, native_lanes, struct
from cpu.layers import c_matrix, c_norm, readable
from model import Rotary
from sampler import Sampler
from speculative import Decoder

CHead = struct(
    ("exact rough", CMatrix),
    ("slack hidden noise positions history tokens parents logits choices", c_void_p),
    ("N S ring top_k", c_long),
    ("temperature top_p margin penalty", c_float),
)
MOST = 200  # round.c's longest list of best tokens


class SamplerInC(Sampler):
    """Its random numbers come from noise.c, and are the same."""

    @staticmethod
    def of(sampler: Sampler) -> Sampler:
        guard.check(guard.SAMPLER)
        ours = SamplerInC(**asdict(sampler))
        drawn = [x.uniform(torch.empty(1300), 2**55 + 9) for x in (ours, sampler)]
        if not torch.equal(*drawn):
            raise Unfit("this torch draws other random numbers than cpu/noise.c")
        return ours

    def uniform(self, out: Tensor, seed: int) -> Tensor:
        if not readable(out, out.numel()):
            return super().uniform(out, seed)
        build(native_lanes()).uniform(c_void_p(out.data_ptr()), c_long(len(out)), c_uint32(seed))
        return out


class DecoderInC(Decoder):
    target: Any

    def __init__(self, target: Any, *arguments: Any) -> None:
        guard.check(guard.ROUND)
        config, table = target.config, target.embed_tokens
        V, H = config.vocab_size, config.width
        self.head, self.norm = CHead(c_matrix(target.lm_head, V, H)), c_norm(target.norm, H)
        usual = type(table) is nn.Embedding and readable(table.weight, V, H) and not table.max_norm
        if not usual or self.head.exact.bias or self.head.exact.units:
            raise Unfit("the embedding or the head is of another kind")
        super().__init__(target, *arguments)
        if not all(-1 <= tap < config.layers for tap in self.taps):
            raise Unfit("a tap is no layer of the target")
        self.stores = target.stack.stores(self.cache.layers, 1)
        rotate = Rotary(config, torch.arange(self.stores.capacity), torch.float32)
        self.cos, self.sin = rotate.cos[0].numpy(), rotate.sin[0].numpy()
        self.embedding, self.logits = table.weight.numpy(), np.empty(0)
        rough = target.lm_head.rounded
        self.head.rough, self.head.slack = rough.in_c(), rough.slack.data_ptr()
        self.job = target.stack.job(self.stores, self.taps)
        trial = torch.randn(2, H, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        self.sampler.follow(torch.arange(2), torch.ones(2, 2) > 0)
        if self.choices(trial, [0, 1]) != super().choose(trial, torch.arange(2)).tolist():
            raise Unfit("cpu/round.c chooses other tokens")

    def screens(self) -> bool:
        """Top-p and min-p take every logit, unless they follow a top-k."""
        rule, V = self.sampler, self.head.exact.outputs
        few = 0 < rule.top_k <= min(MOST, V - 1) or not (rule.top_k or rule.top_p < 1 or rule.min_p)
        drawn = not rule.temperature or (few and readable(rule.noise, len(rule.noise), V))
        return drawn and self.target.rounding_pays

    def choices(self, hidden: Tensor, positions: list[int], *draft: list[int]) -> list[int]:
        head, rule, N, V = self.head, self.sampler, len(positions), self.head.exact.outputs
        history = rule.history.numpy() if rule.repetition_penalty != 1 else np.empty((N, 0))
        history, chosen = np.ascontiguousarray(history, "i8"), (c_long * N)(*[-1] * N)
        whole = readable(hidden, N, head.exact.inputs) and min(positions) >= 0 and len(history) == N
        if whole and self.screens():
            if len(self.logits) < N * V:
                self.logits = np.empty(N * V, "f4")
            T, lists = rule.temperature, [(c_long * N)(*x) for x in (positions, *draft)]
            places = *map(ctypes.addressof, (chosen, *lists)), None, None
            head.choices, head.positions, head.tokens, head.parents = places[:4]
            head.hidden, head.logits = hidden.data_ptr(), self.logits.ctypes.data
            head.history, (head.N, head.S) = history.ctypes.data, history.shape
            head.noise, head.ring = rule.noise.data_ptr(), len(rule.noise)
            head.temperature, head.top_k, head.top_p = T, rule.top_k * bool(T), rule.top_p
            head.margin = T * math.log(rule.min_p) if T and rule.min_p else -math.inf
            head.penalty = rule.repetition_penalty
            call("choose", ctypes.byref(head))
        if -1 in chosen:  # the C did not run, or is unsure
            return super().choose(hidden, torch.tensor(positions)).tolist()
        return [*chosen]

    def choose(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return torch.tensor(self.choices(hidden, positions.tolist()))

    def verify(self, tokens: list[int], paths: list[list[int]], length: int) -> tuple[Any, ...]:
        """Target.forward, and then the choices, for nodes that have these paths from the anchor."""
        job, N = self.job, len(tokens)
        inside = 0 <= length <= self.stores.capacity - N
        if not (inside and 0 <= min(tokens) <= max(tokens) < len(self.embedding)):
            raise IndexError("a token to verify is outside the vocabulary, or past the cache's end")
        positions = [length + len(path) - 1 for path in paths]
        bias = np.zeros((job.h // job.g, N, length + N), "f4")
        bias[..., length:] = [[0 if j in path else -math.inf for j in range(N)] for path in paths]
        x = self.embedding.take(tokens, 0)
        cos, sin = self.cos.take(positions, 0), self.sin.take(positions, 0)
        features, rows = np.empty((1, N, job.T, job.H), "f4"), np.arange(length, length + N)
        arrays = x, cos, sin, bias, features, rows
        job.x, job.cos, job.sin, job.bias, job.features, job.rows = (a.ctypes.data for a in arrays)
        job.N, job.S = N, length + N
        call("layers", ctypes.byref(job))
        build(native_lanes()).norm(job.x, self.norm.gain, job.x, N, job.H, self.norm.eps)
        if self.sampler.repetition_penalty != 1:
            text = np.append(self.text.numpy()[:length], tokens)
            self.sampler.follow(*map(torch.from_numpy, (text, bias[0] == 0)))
        parents = [path[-2:][0] for path in paths]
        return self.choices(torch.from_numpy(x), positions, tokens, parents), features

    def plain_step(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        text, (length,) = self.text.numpy(), self.length.tolist()
        chosen, features = self.verify([text[length]], [[0]], length)
        text[length + 1], self.length.numpy()[0] = chosen[0], length + 1
        return torch.from_numpy(np.array(chosen)), torch.from_numpy(features)

    def speculative_step(self, keys: Tensor) -> Tensor:
        assert self.proposer is not None
        draft = self.proposer.propose(self.text, self.length, keys)
        tokens, parents, (length,) = map(Tensor.tolist, (draft.tokens, draft.parents, self.length))
        ordered = all(0 <= parent < max(1, node) for node, parent in enumerate(parents))
        if not ordered or len(parents) != len(tokens):
            raise ValueError(f"a draft needs a parent before each node, unlike {parents}")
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
