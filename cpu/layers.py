"""Runs all the layers of a target or a drafter in one call of our C.

model.py stays the definition, and only `run_layers` is replaced. C checks nothing, so each call's
shapes and bounds are checked here. What C does not expect, or needs a gradient, goes to the Python.
"""

import ctypes
import operator
import weakref
from collections.abc import Sequence
from ctypes import c_float, c_long, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from baselines.eagle3 import EagleLayer
from baselines.stepwise import StepConfig
from cpu import guard
from cpu.guard import Unfit
from cpu.kernel import CMatrix, Norm, Prefetching, Rounded, call, for_torch, struct
from drafter import Attend, InjectedAttention, KeysValues
from model import MLP, Attention, Cache, Layer, Mask, Pass, Rotary, StackConfig, Target

CNorm = struct(("gain", c_void_p), ("eps", c_float))
CLayer = struct(("input q_norm k_norm post", CNorm), ("q k v o gate_up down", CMatrix))
CPass = struct(
    ("depth b N H h g d F T S fresh text_stride head_stride bias_stride", c_long),
    ("layers cache rows taps cos sin bias given x features", c_void_p),
    ("normed qkv heads gate_up active", c_void_p),
    ("more_room first", c_long),
)


def c_norm(module: Any, width: int) -> Any:
    if type(module) is not Norm or not readable(module.weight, width):
        raise Unfit("a norm is of another kind")
    return CNorm(module.weight.data_ptr(), module.eps)


def c_matrix(module: Any, outputs: int, inputs: int) -> Any:
    if not isinstance(module, Prefetching):
        raise Unfit("a matrix is small, or has been replaced")
    shape, bias = (module.outputs, module.inputs), module.bias
    if shape != (outputs, inputs) or not (bias is None or readable(bias, outputs)):
        raise Unfit("a matrix has another shape")
    matrix = module.in_c()
    matrix.bias = None if bias is None else bias.data_ptr()
    return matrix


def c_layer(layer: Any, index: int, config: StackConfig) -> Any:
    H, F, h, g, d = config.width, config.mlp_width, config.heads, config.kv_heads, config.head_dim
    eagle = isinstance(config, StepConfig)
    if type(layer) is not (EagleLayer if eagle else Layer) or type(layer.mlp) is not MLP:
        raise Unfit(f"layer {index} is of another class")
    attention, found = layer.self_attn, CLayer()
    if type(attention) is InjectedAttention and attention.head_dim == d:
        found.q = c_matrix(attention.q_proj, h * d, H)
        found.k = c_matrix(attention.k_proj, g * d, H)
        found.v = c_matrix(attention.v_proj, g * d, H)
    elif type(attention) is Attention and (attention.index, attention.heads) == (index, (h, g)):
        found.q = c_matrix(attention.qkv_proj, (h + 2 * g) * d, 2 * H if eagle else H)
    else:
        raise Unfit(f"layer {index} has another attention")
    if getattr(attention, "qk_norm", True):
        found.q_norm, found.k_norm = c_norm(attention.q_norm, d), c_norm(attention.k_norm, d)
    found.input = c_norm(layer.input_layernorm, H)
    found.post = c_norm(layer.post_attention_layernorm, H)
    found.o = c_matrix(attention.o_proj, H, h * d)
    found.gate_up = c_matrix(layer.mlp.gate_up_proj, 2 * F, H)
    found.down = c_matrix(layer.mlp.down_proj, H, F)
    return found


def readable(x: Tensor, *shape: int) -> bool:
    """Whether C may take it for floats of this shape, and so lose no gradient."""
    plain = x.dtype is torch.float32 and x.is_cpu and x.shape == shape
    return plain and x.is_contiguous() and not (x.requires_grad and torch.is_grad_enabled())


class Stores(NamedTuple):
    """Every layer's cached keys and values, as C finds them."""

    pointers: Any
    tensors: list[KeysValues]  # which this keeps alive
    texts: int
    capacity: int
    text_stride: int
    head_stride: int


class Stack:
    """Packed layers, as C sees them."""

    def __init__(self, config: StackConfig, layers: Sequence[nn.Module]) -> None:
        if config.head_dim % 2 or config.heads % config.kv_heads or len(layers) != config.layers:
            raise Unfit("the layers or their heads are of an odd number")
        found = [c_layer(layer, index, config) for index, layer in enumerate(layers)]
        self.config, self.layers = config, (CLayer * len(found))(*found)
        self.caches: weakref.WeakKeyDictionary[Cache, Stores | None] = weakref.WeakKeyDictionary()

    def stores(self, layers: Sequence[KeysValues], texts: int) -> Stores | None:
        tensors, config = [tensor for pair in layers for tensor in pair], self.config
        kinds = {(t.shape, t.stride(), t.dtype, t.is_cpu, t.requires_grad) for t in tensors}
        if len(kinds) != 1 or len(tensors) != 2 * len(self.layers) or tensors[0].dim() != 4:
            return None
        (((b, g, capacity, d), strides, *kind),) = kinds
        expected = (texts, config.kv_heads, config.head_dim, (d, 1), [torch.float32, True, False])
        if (b, g, d, strides[2:], kind) != expected:
            return None
        pointers = (c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))
        return Stores(pointers, list(layers), b, capacity, *strides[:2])

    def stores_of(self, cache: Cache, texts: int) -> Stores | None:
        """Those of a cache are worked out once, since a pass leaves the processor's caches cold."""
        if type(cache) is not Cache or vars(cache).keys() != {"store", "layers"}:
            return None
        known, layers = self.caches.get(cache), cache.layers
        same = known and len(known.tensors) == len(layers) and known.texts == texts
        if not (known and same and all(map(operator.is_, known.tensors, layers))):
            known = self.caches[cache] = self.stores(layers, texts)
        return known

    def job(self, stores: Stores, taps: Sequence[int]) -> Any:
        """A CPass, with what does not change from one pass to the next."""
        config, job = self.config, CPass(depth=len(self.layers), b=stores.texts, T=len(taps))
        job.H, job.F, job.d = config.width, config.mlp_width, config.head_dim
        job.h, job.g = config.heads, config.kv_heads
        job.text_stride, job.head_stride = stores.text_stride, stores.head_stride
        job.held = self.layers, stores.pointers, (c_long * len(taps))(*taps)
        job.layers, job.cache, job.taps = map(ctypes.addressof, job.held)
        return job

    def __call__(
        self,
        x: Tensor,
        rotate: Rotary,
        attend: Any,
        stores: Stores | None,
        S: int,  # how many of their rows are attended over
        rows: Tensor | None = None,  # where the new keys go; if None, they follow those S
        taps: Sequence[int] = (),
        given: Tensor | None = None,  # what an EagleLayer's attention reads
    ) -> tuple[Tensor, Tensor] | None:
        """The output and the taps, or None if anything is not just as C expects it."""
        config, depth = self.config, len(self.layers)
        H, h, g, d = config.width, config.heads, config.kv_heads, config.head_dim
        usual = type(rotate) is Rotary and type(attend) is Mask and x.dim() == 3 and x.numel()
        if not usual or for_torch(x):
            return None
        (b, N, _), bias = x.shape, attend.bias
        fresh, x = N * (rows is None), x.clone(memory_format=torch.contiguous_format)
        if {rotate.cos.shape, rotate.sin.shape} - {(1, N, d), (1, 1, N, d), (b, 1, N, d)}:
            return None
        cos, sin = rotate.cos, rotate.sin
        if b > 1:
            cos, sin = (t.expand(b, 1, N, d).contiguous() for t in (cos, sin))
        inputs = readable(x, b, N, H) and readable(cos, *cos.shape) and readable(sin, *sin.shape)
        reads = x if given is None else given
        inputs = inputs and readable(reads, b, N, self.layers[0].q.inputs)
        mask = len(bias) in (1, b) and readable(bias, len(bias), 1, h // g * N, S + fresh)
        if not (inputs and mask and all(-1 <= tap < depth for tap in taps)):
            return None

        places = [] if rows is None else rows.tolist()
        stores = stores or Stores((c_void_p * (2 * depth))(), [], b, 0, 0, 0)
        inside = 0 <= S <= stores.capacity and all(0 <= row < stores.capacity for row in places)
        if not inside or len(places) + fresh != N:
            return None

        features = x.new_empty(b, N, len(taps), H)
        job, written = self.job(stores, taps), (c_long * len(places))(*places)
        job.N, job.S, job.fresh, job.bias_stride = N, S, fresh, bias.stride(0) * (len(bias) > 1)
        job.rows = ctypes.addressof(written) if places else None
        addresses = (t if t is None else t.data_ptr() for t in (cos, sin, bias, given, x, features))
        job.cos, job.sin, job.bias, job.given, job.x, job.features = addresses
        call("layers", ctypes.byref(job))
        return x, features


class InC:
    """Stands for `twin`, a packed copy that is private to it. It is no module: it can be called,
    and has what decoding reads, but no layers or parameters to change."""

    sources: tuple[str, ...]  # the Python that it repeats
    trial: Any  # runs a network's layers

    def __init__(self, twin: Any) -> None:
        guard.check(self.sources)
        self.twin, self.config, self.stack = twin, twin.config, Stack(twin.config, twin.layers)
        # A trial: three rows in a tree, after five in a cache.
        config, draws = twin.config, torch.Generator().manual_seed(0)
        x = torch.randn(1, 3, config.width, generator=draws, dtype=torch.float32)
        cache, visible = Cache(config, 8, x), torch.ones(3, 8, dtype=torch.bool).tril(5)
        cache.store.normal_(generator=draws)
        visible[2, 6] = False
        rotate = Rotary(config, torch.tensor([5, 6, 6]), x.dtype)
        at = Pass(rotate, Mask(config, visible, x.dtype), cache, torch.arange(5, 8), 8)
        in_c, in_python = self.trial(self, x, at), self.trial(twin, x, at)
        rounded = any(type(module) is Rounded for module in twin.modules())
        allowed = (0.2 if rounded else 1e-4) * in_python.norm()  # rounding x magnifies any trifle
        if not (in_c - in_python).norm() <= allowed:
            raise Unfit("cpu/layer.c gives other numbers")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return type(self.twin).forward(self, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name in ("twin", "layers") or (hasattr(nn.Module, name) and name != "modules"):
            raise AttributeError(f"a network in C has no {name}, as model.target has")
        return getattr(self.twin, name)


class TargetInC(InC):
    sources = guard.TARGET
    rounding_pays = True  # until `CpuBackend.tune` finds otherwise

    def logits(self: Any, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        return Target.logits(self, tokens, at)

    def run_layers(self, x: Tensor, at: Pass, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        if at.cache:
            stores = self.stack.stores_of(at.cache, len(x))
            done = stores and self.stack(x, at.rotate, at.attend, stores, at.keys, at.rows, taps)
        else:
            done = self.stack(x, at.rotate, at.attend, None, 0, None, taps)
        return done or self.twin.run_layers(x, at, taps)

    def trial(self, network: Any, x: Tensor, at: Pass) -> Tensor:
        return network.run_layers(x, at, ())[0]


class DrafterInC(InC):
    sources = guard.DRAFTER

    def run_layers(
        self, x: Tensor, context: list[KeysValues], rotate: Rotary, attend: Attend
    ) -> Tensor:
        stores = self.stack.stores(context, len(x))
        done = stores and self.stack(x, rotate, attend, stores, stores.capacity)
        return done[0] if done else self.twin.run_layers(x, context, rotate, attend)

    def trial(self, network: Any, x: Tensor, at: Any) -> Tensor:
        context = [at.cache.read(layer, 5) for layer in range(self.config.layers)]
        return network.run_layers(x, context, at.rotate, at.attend)


class EagleInC(InC):
    sources = guard.EAGLE

    def run_layers(self, embedded: Tensor, x: Tensor, at: Pass) -> Tensor:
        stores = self.stack.stores_of(at.cache, len(x)) if at.cache else None
        given = self.twin.midlayer.inputs(embedded, x)
        done = stores and self.stack(x, at.rotate, at.attend, stores, at.keys, at.rows, (), given)
        return done[0] if done else self.twin.run_layers(embedded, x, at)

    def trial(self, network: Any, x: Tensor, at: Pass) -> Tensor:
        return network.run_layers(x.flip(-1), x, at)
