"""trees.TreeProposer through search.c, for as long as that is the same thing: see _guard.py."""

import ctypes
import math
from ctypes import c_float, c_long, c_void_p
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

import lookup
from cpu import fused
from cpu._guard import _DRAFTER, Unfit, _Guard, _written_for
from cpu.fused import CLayer, CMatrix, CNorm, CPass, c_matrix, c_norm, readable, struct
from extras import PreviousTokenHead
from kernel import _check, _stamp, build, native_lanes
from model import Cache, Rotary
from pace import Pacer
from speculative import Draft
from trees import TreeProposer

WRITTEN_FOR = _written_for(_DRAFTER)


def mirrored() -> tuple[Any, ...]:
    """The modules of which search.c repeats a part."""
    return _DRAFTER


CInjection = struct(("layers", CPass), ("fc", CMatrix), ("shares", c_void_p))
CSearch = struct(
    ("block", CPass),
    ("norm", CNorm),
    ("up down frequent", CMatrix),
    ("gate embedding unembedding votes trust noise text ids column nodes", c_void_p),
    ("length mask_id vocabulary ring longest W finite levels", c_long),
    ("least_score noise_weight mean_boost", c_float),
    ("C", c_long),
    ("h inputs inner table q boost matches", c_void_p),
)
NODE = np.dtype([("token", "i8"), ("parent", "i8"), ("score", "f4")], align=True)


class FusedProposer(TreeProposer, _Guard):
    search: Any = None  # a CSearch, or None while the Python runs

    def allocate(self, capacity: int) -> None:
        super().allocate(capacity)
        self.capacity = capacity
        self.seen = ()

    def settings(self) -> tuple[object, ...]:
        """All that the C was set up from, but for the networks."""
        tensors = [_stamp(t) for t in (self.weights, self.vocabulary) if t is not None]
        return getattr(self, "cache", None), tensors, self.use_lookup, self.slots

    def in_c(self) -> bool:
        target, drafter = self.target, self.drafter if self.slots else None
        networks = target.embed_tokens, target.lm_head, self.frequent, self.head, drafter
        objects = self, self.pacer, getattr(self, "cache", None)
        what = "the search for drafts runs"
        if not self._allows(what, _DRAFTER, networks, self._set_up, objects, self.settings()):
            self.search = None
        return self.search is not None

    def prepare(self) -> None:
        self.seen = ()
        self.in_c()

    def _set_up(self) -> None:
        if type(self) is not FusedProposer or not (self.pacer is None or type(self.pacer) is Pacer):
            raise Unfit("the proposer or its pacer is of another class")
        search = self.for_lookup()
        self.search = self.with_drafter(search) if self.slots else search

    def for_lookup(self) -> Any:
        vocabulary, search = self.target.config.vocab_size, CSearch()
        if not (readable(self.weights, 2, lookup.LONGEST + 1) and lookup.LONGEST < 256):
            raise Unfit("lookup's weights have another shape")
        self.ids, self.column = np.empty(vocabulary, "i8"), np.full(vocabulary, -1, "i8")
        search.ids, search.column = self.ids.ctypes.data, self.column.ctypes.data
        search.vocabulary, search.longest, search.block.g = vocabulary, lookup.LONGEST, 1
        if self.use_lookup:
            self.votes = self.weights.clone()
            search.votes, search.trust = map(Tensor.data_ptr, self.votes)
        return search

    def with_drafter(self, search: Any) -> Any:
        model: Any = self.drafter
        config, target = model.config, self.target
        H, V, T, D = config.width, target.config.vocab_size, len(config.taps), config.layers
        if type(model) is not fused.FusedDrafter:
            raise Unfit("the drafter is small, untuned or of another class")
        if not model.fused.usable(model):
            raise Unfit(model.fused.reason)
        self.tables = [target.embed_tokens.weight.detach(), target.lm_head.weight.detach()]
        plain = type(target.embed_tokens) is nn.Embedding and type(self.cache) is Cache
        if not (plain and all(readable(t, V, H) for t in self.tables) and config.mask_id < V):
            raise Unfit("the target's embedding, or the cache, is of another kind")
        search.embedding, search.unembedding = map(Tensor.data_ptr, self.tables)
        search.mask_id, search.norm = config.mask_id, c_norm(model.norm, H)

        ids = np.arange(V) if self.vocabulary is None else self.vocabulary.numpy()
        if len(np.unique(ids)) < len(ids) or ids.min() < 0:
            raise Unfit("the draft vocabulary has a token twice")
        self.column[ids], self.ids[: len(ids)] = np.arange(len(ids)), ids
        rows = target.lm_head if self.vocabulary is None else self.frequent[0]
        search.frequent = c_matrix(rows, len(ids), H)
        if self.head and self.vocabulary is not None:
            if type(self.head) is not PreviousTokenHead:
                raise Unfit("the previous-token head is of another class")
            inner = getattr(self.head.up, "outputs", 0)
            if self.head.reads_lookup:
                if not readable(self.head.gate.detach(), H):
                    raise Unfit("the head's gate has another shape")
                search.gate = self.head.gate.data_ptr()
            search.up = c_matrix(self.head.up, inner, (2 + self.head.reads_lookup) * H)
            search.down = c_matrix(self.head.down, H, inner)

        g, d, inject = config.kv_heads, config.head_dim, CInjection()
        self.context = (CLayer * D)()
        for found, layer in zip(self.context, cast(Any, model.layers), strict=True):
            attention, own = layer.self_attn, "_target" * layer.self_attn.flare
            found.q = c_matrix(getattr(attention, f"k_proj{own}"), g * d, H)
            found.k = c_matrix(getattr(attention, f"v_proj{own}"), g * d, H)
            found.input, found.k_norm = c_norm(model.hidden_norm, H), c_norm(attention.k_norm, d)
        if config.parts.fusion == "mix" and readable(model.layer_fusion_weights.detach(), D, T):
            self.shares = model.layer_fusion_weights.detach().softmax(-1)
            inject.shares = self.shares.data_ptr()
        else:
            inject.fc = c_matrix(getattr(model, "fc", None), H, T * H)

        self.rotary = Rotary(config, torch.arange(self.capacity + config.block), torch.float32)
        self.stores = model.fused.stores(self.cache.layers, 1)
        if not self.stores or self.stores.capacity < self.capacity:
            raise Unfit("the drafter's cache has another shape")
        self.layers = model.fused.layers
        search.block = inject.layers = self._job = model.fused._job(self.stores, ())  # two copies
        inject.layers.layers = ctypes.addressof(self.context)
        inject.layers.h = inject.layers.F = 0
        self.block = np.empty((config.block, H), "f4")
        search.block.N = search.block.fresh = config.block
        search.block.x = self.block.ctypes.data
        inject.layers.T, self.injection = T, inject
        return search

    def rotate(self, job: Any, position: int) -> None:
        offset = 4 * job.d * position
        job.cos, job.sin = self.rotary.cos.data_ptr() + offset, self.rotary.sin.data_ptr() + offset

    def observe(self, features: Tensor, positions: Tensor) -> None:
        if not (self.slots and self.in_c()):
            return super().observe(features, positions)
        job, rows, features = self.injection.layers, positions.tolist(), features.contiguous()
        start, N = rows[0] if rows else -1, len(rows)
        in_order = 0 <= start <= self.capacity - N and rows == list(range(start, start + N))
        if not (in_order and readable(features, 1, N, job.T, job.H)):
            return super().observe(features, positions)
        x, places = np.empty((N, job.H), "f4"), (c_long * N)(*rows)
        job.N, job.x, job.features = N, x.ctypes.data, features.data_ptr()
        job.rows = ctypes.addressof(places)
        self.rotate(job, start)
        _check(build(native_lanes()).observe(ctypes.byref(self.injection), torch.get_num_threads()))

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        search: Any
        search, pacer, at = self.in_c() and self.search, self.pacer, int(length)
        whole = text.dtype is torch.long and text.is_cpu and text.stride() == (1,)
        known = search and whole and self.width > 0
        if not (known and self.window >= 0 and 0 <= at < min(text.shape[0], self.capacity)):
            return super().propose(text, length, keys)
        search.noise, search.noise_weight = None, (weight := self.noise_weight())
        if weight and self.sampler:
            # Under the full head, Python lets the noise choose among the likeliest few only.
            noise, full = self.sampler.noise, self.slots and self.vocabulary is None
            if full or not readable(noise, len(noise), search.vocabulary):
                return super().propose(text, length, keys)
            search.noise, search.ring = noise.data_ptr(), len(noise)
            search.mean_boost = math.gamma(1 - weight)
        nodes = np.empty(1 + self.width * self.depth, NODE)
        search.text, search.nodes, search.length = text.data_ptr(), nodes.ctypes.data, at
        search.W, search.levels = self.width, self.depth
        search.least_score = pacer.least_score() if pacer else -1
        if self.slots:
            search.block.S = min(at, self.window or at)
            search.block.first = at - search.block.S
            self.rotate(search.block, at)
        status = build(native_lanes()).propose(ctypes.byref(search), torch.get_num_threads())
        if status > 0:
            return super().propose(text, length, keys)
        _check(status)
        nodes = nodes[: min(self.size, 1 + self.width * search.levels)]
        if pacer:
            pacer.levels += search.levels
            nodes = nodes[: pacer.choose_size(nodes["score"])]
        parts = nodes["token"].copy(), nodes["parent"].copy(), np.array(search.finite > 0)
        return Draft(*map(torch.from_numpy, parts))
