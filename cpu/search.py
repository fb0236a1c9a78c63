"""Runs the drafter, and the search for a tree of drafts, in C. It finds what the Python finds."""

import ctypes
import math
from ctypes import c_float, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from beyond import lookup
from beyond.extras import PreviousTokenHead
from beyond.trees import TreeProposer
from cpu import guard
from cpu.guard import Unfit
from cpu.kernel import CMatrix, build, call, native_lanes, struct
from cpu.layers import CLayer, CNorm, CPass, c_matrix, c_norm, readable
from model import Rotary
from speculative import Draft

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


class SearchInC(TreeProposer):
    """Takes a tree's place, with its settings. Its drafter, if it has one, has to run in C."""

    drafter: Any

    def __init__(self, tree: TreeProposer) -> None:
        guard.check(guard.DRAFTER)
        vars(self).update(vars(tree))
        vocabulary = self.target.config.vocab_size
        self.state = search = CSearch()
        if not (readable(self.weights, 2, lookup.LONGEST + 1) and lookup.LONGEST < 256):
            raise Unfit("lookup's weights have another shape")
        self.ids, self.column = np.empty(vocabulary, "i8"), np.full(vocabulary, -1, "i8")
        search.ids, search.column = self.ids.ctypes.data, self.column.ctypes.data
        search.vocabulary, search.longest, search.block.g = vocabulary, lookup.LONGEST, 1
        if self.use_lookup:
            self.votes = self.weights.clone()
            search.votes, search.trust = map(Tensor.data_ptr, self.votes)
        if self.slots:
            self.add_drafter(search, self.drafter.twin)

    def add_drafter(self, search: Any, model: Any) -> None:
        config, target = model.config, self.target
        H, V, T, D = config.width, target.config.vocab_size, len(config.taps), config.layers
        self.tables = [target.embed_tokens.weight.detach(), target.lm_head.weight.detach()]
        plain = type(target.embed_tokens) is nn.Embedding and not target.embed_tokens.max_norm
        if not (plain and all(readable(t, V, H) for t in self.tables) and config.mask_id < V):
            raise Unfit("the target's embedding is of another kind")
        search.embedding, search.unembedding = map(Tensor.data_ptr, self.tables)
        search.mask_id, search.norm = config.mask_id, c_norm(model.norm, H)

        ids = np.arange(V) if self.vocabulary is None else self.vocabulary.numpy()
        if len(np.unique(ids)) < len(ids) or ids.min() < 0:
            raise Unfit("the draft vocabulary has a token twice")
        self.column[ids], self.ids[: len(ids)] = np.arange(len(ids)), ids
        rows = target.lm_head if self.vocabulary is None else self.frequent
        search.frequent = c_matrix(rows, len(ids), H)
        if self.head and self.vocabulary is not None:
            if type(self.head) is not PreviousTokenHead:
                raise Unfit("the previous-token head is of another class")
            inner = getattr(self.head.up, "outputs", 0)
            if self.head.reads_lookup:
                if not readable(self.head.gate, H):
                    raise Unfit("the head's gate has another shape")
                search.gate = self.head.gate.data_ptr()
            search.up = c_matrix(self.head.up, inner, (2 + self.head.reads_lookup) * H)
            search.down = c_matrix(self.head.down, H, inner)

        g, d = config.kv_heads, config.head_dim
        self.context, self.injection = (CLayer * D)(), (inject := CInjection())
        for found, layer in zip(self.context, model.layers, strict=True):
            attention, own = layer.self_attn, "_target" * layer.self_attn.own_kv
            found.q = c_matrix(getattr(attention, f"k_proj{own}"), g * d, H)
            found.k = c_matrix(getattr(attention, f"v_proj{own}"), g * d, H)
            found.input, found.k_norm = c_norm(model.hidden_norm, H), c_norm(attention.k_norm, d)
        if config.parts.fusion == "mix" and readable(model.layer_fusion_weights, D, T):
            self.shares = model.layer_fusion_weights.softmax(-1)
            inject.shares = self.shares.data_ptr()
        else:
            inject.fc = c_matrix(getattr(model, "fc", None), H, T * H)

    def allocate(self, capacity: int) -> None:
        super().allocate(capacity)
        self.capacity = capacity
        if not self.slots:
            return
        config, search, inject = self.drafter.config, self.state, self.injection
        self.rotary = Rotary(config, torch.arange(capacity + config.block), torch.float32)
        stores = self.drafter.stack.stores(self.cache.layers, 1)
        self.job = self.drafter.stack.job(stores, ())  # which holds its arrays
        search.block = inject.layers = self.job  # two copies
        inject.layers.layers, inject.layers.T = ctypes.addressof(self.context), len(config.taps)
        inject.layers.h = inject.layers.F = 0
        self.block = np.empty((config.block, config.width), "f4")
        search.block.N = search.block.fresh = config.block
        search.block.x = self.block.ctypes.data

    def rotate(self, job: Any, position: int) -> None:
        offset = 4 * job.d * position
        job.cos, job.sin = self.rotary.cos.data_ptr() + offset, self.rotary.sin.data_ptr() + offset

    def observe(self, features: Tensor, positions: Tensor) -> None:
        if not self.slots:
            return
        job, rows, features = self.injection.layers, positions.tolist(), features.contiguous()
        start, N = rows[0] if rows else -1, len(rows)
        in_order = 0 <= start <= self.capacity - N and rows == list(range(start, start + N))
        if not (in_order and readable(features, 1, N, job.T, job.H)):
            return super().observe(features, positions)
        x, places = np.empty((N, job.H), "f4"), (c_long * N)(*rows)
        job.N, job.x, job.features = N, x.ctypes.data, features.data_ptr()
        job.rows = ctypes.addressof(places)
        self.rotate(job, start)
        call("observe", ctypes.byref(self.injection))

    def search(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        search, pacer, at, weight = self.state, self.pacer, int(length), self.noise_weight()
        noise = self.sampler.noise if weight and self.sampler else None
        whole = text.dtype is torch.long and text.is_cpu and text.stride() == (1,)
        whole = whole and (noise is None or readable(noise, len(noise), search.vocabulary))
        inside = self.width > 0 and self.window >= 0 and 0 <= at < min(len(text), self.capacity)
        if not (whole and inside):
            return super().search(text, length, keys)
        search.noise, search.ring = (None, 0) if noise is None else (noise.data_ptr(), len(noise))
        search.noise_weight, search.mean_boost = weight, math.gamma(1 - weight)
        nodes = np.empty(1 + self.width * self.depth, NODE)
        search.text, search.nodes, search.length = text.data_ptr(), nodes.ctypes.data, at
        search.W, search.levels = self.width, self.depth
        search.least_score = pacer.least_score() if pacer else -1
        if self.slots:
            search.block.S = min(at, self.window or at)
            search.block.first = at - search.block.S
            self.rotate(search.block, at)
        status = build(native_lanes()).propose(ctypes.byref(search), torch.get_num_threads())
        if status:
            raise MemoryError if status < 0 else IndexError("a token is outside the vocabulary")
        nodes = nodes[: min(self.size, 1 + self.width * search.levels)]
        if pacer:
            pacer.levels += search.levels
            nodes = nodes[: pacer.choose_size(nodes["score"])]
        parts = nodes["token"].copy(), nodes["parent"].copy(), np.array(search.finite > 0)
        return Draft(*map(torch.from_numpy, parts))
