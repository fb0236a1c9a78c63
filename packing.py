"""Packed weights: what makes speculation pay on a CPU.

`F.linear` rearranges a matrix on every call with more than one row, so checking two tokens costs
twice what one does. A matrix rearranged ("packed") once is just streamed, and the first few rows
cost about the same as one. Our kernel (kernel.py) needs a C compiler, and torch's two are private.
So each is probed before use, and where none works the layer stays an `nn.Linear`.
"""

import copy
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kernel
from cpu._guard import _Snapshot
from cpu.fused import fuse
from errors import note
from kernel import Norm, Prefetching, _needs_gradient, _Packed, _rounded, _stamp, _Wide

SMALLEST = 2**16  # weights; below this, a call's overhead outweighs the product
_SMALLEST_ROUNDED = 2**16  # apart, so that lowering SMALLEST alone changes no draft


class Half(_Packed):
    """FBGEMM: 16-bit weights and float32 arithmetic. Half the bytes to stream, and the same
    numbers for a model that was stored in 16 bits."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self.kernel = torch.ops.quantized.linear_dynamic_fp16.default._op
        self.outputs, self.bias = len(weight), bias
        self.handle = torch.tensor(traceable_half()(self))

    def unpack(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self.packed)[0].float()

    def multiply(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.nanodflash.half_linear(x, self.handle, self.outputs)
        with torch._C.DisableTorchFunction():  # looking for overrides outlasts a small product
            return self.kernel(x, self.packed)

    @staticmethod
    def holds(weight: Tensor) -> bool:
        """bfloat16 fits float16 exactly, but for values under 1e-5, which move by 3e-8 at most."""
        return all((part.half() - part).abs().max() <= 2**-25 for part in weight.split(1024))


class Single(_Packed):
    """oneDNN: float32 weights, for those that 16 bits would change."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, 8), bias

    def unpack(self) -> Tensor:
        return self.packed.to_dense()

    def multiply(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


@functools.cache
def traceable_half() -> Callable[[Half], int]:
    """torch.compile cannot pass FBGEMM's packed object around, so it gets an operator that takes a
    number in its place. Returns the function that gives a layer its number."""
    layers: weakref.WeakValueDictionary[int, Half] = weakref.WeakValueDictionary()
    numbers = itertools.count()

    def run(x: Tensor, handle: Tensor, outputs: int) -> Tensor:
        layer = layers[int(handle)]
        with torch._C.DisableTorchFunction():
            return layer.kernel(x, layer.packed)

    def shape(x: Tensor, handle: Tensor, outputs: int) -> Tensor:
        return x.new_empty((*x.shape[:-1], outputs))

    def register(layer: Half) -> int:
        layers[number := next(numbers)] = layer
        return number

    schema = "(Tensor x, Tensor handle, int outputs) -> Tensor"
    torch.library.define("nanodflash::half_linear", schema)
    torch.library.impl("nanodflash::half_linear", "cpu", run)
    torch.library.register_fake("nanodflash::half_linear", shape)
    return register


@functools.cache
def works(kind: Any) -> bool:
    """Whether this machine has the kernel, and it gives `F.linear`'s answer."""
    values = torch.arange(35 * 32.0).sin().bfloat16().half().float()
    weight, (bias,), x = values.view(35, 32).split([32, 1, 2])
    weights = (weight, weight / 3) if kind is _Wide else (weight,)  # it has a kernel for each
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(kind(w, bias)(x).allclose(F.linear(x, w, bias), atol=1e-4) for w in weights)
    except Exception:  # a compiler, or a private kernel of torch's, can fail in any way
        return False


def pack(linear: nn.Linear, traceable: bool = False) -> nn.Module:
    """torch.compile can trace only torch's own kernels."""
    weight, bias = linear.weight.detach(), None if linear.bias is None else linear.bias.detach()
    if weight.numel() < SMALLEST:
        return linear
    if not traceable:
        kind = Prefetching if Prefetching.fits(weight) else _Wide
        if works(kind):
            return kind(weight, bias)
        _miss_the_compiler()
    if works(Half) and Half.holds(weight):
        return Half(weight, bias)
    return Single(weight, bias) if works(Single) else linear


@functools.cache
def _miss_the_compiler() -> None:
    cause = "our C gives wrong numbers here. With it"
    try:
        kernel.build(kernel.native_lanes())
    except NotImplementedError as error:
        cause = f"{error}. With it"
    except AttributeError:
        cause = "this torch has no OpenMP for our C to run on. With it"
    except Exception as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        cause = "no C compiler could build our kernel. With gcc or clang"
        if said:
            first = next((line for line in said if "error" in line), said[0])
            cause = f"our C does not compile ({first}). With it"
    note(f"{cause}, decoding is about twice as fast.")


class LeanNorm(nn.Module):
    """`nn.RMSNorm` in a few operations. On a CPU, torch's takes about ten."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.eps
        eps = torch.finfo(norm.weight.dtype).eps if norm.eps is None else norm.eps
        self.floor = norm.weight.new_tensor(math.sqrt(len(norm.weight) * eps))

    def forward(self, x: Tensor) -> Tensor:
        if _needs_gradient(x, weight := self.weight):
            return F.rms_norm(x, weight.shape, weight, self.eps)
        size = torch.linalg.vector_norm(x, 2, -1, True).hypot_(self.floor)
        return torch.addcdiv(self.floor.new_zeros(()), x * weight, size, value=len(weight) ** 0.5)


def _standard(module: nn.Module, kind: type) -> bool:
    """A subclass, or a module with a hook, may do anything, and so is left as it is."""
    return type(module) is kind and not _Snapshot(module).hooked()


def pack_all(module: nn.Module, traceable: bool = False) -> None:
    """Replaces every `nn.Linear` inside `module`, whose weights cannot be trained afterwards."""
    for name, child in module.named_children():
        if not _standard(child, nn.Linear):
            pack_all(child, traceable)
            continue
        setattr(module, name, packed := pack(child, traceable))  # type: ignore[arg-type]
        if name == "lm_head" and isinstance(packed, _Packed):  # drafts and losses take its rows
            packed.weight = weight = child.weight
            packed.stamp = _stamp(weight)  # type: ignore[arg-type]


def _in_8_bits(module: Any) -> Any:
    """For drafting: a copy with its packed matrices rounded, which shares all other weights."""
    parts: Any = _Snapshot(module)
    packed = (m for m in parts.modules if type(m) in (Prefetching, _Wide) and m.current())
    large = [layer for layer in packed if layer.packed.numel() >= _SMALLEST_ROUNDED]
    if not large or parts.hooked():
        return module
    shared = {id(p): p for p in parts.parameters}
    return copy.deepcopy(module, shared | {id(layer): _rounded(layer) for layer in large})


def trim_calls(module: nn.Module, in_layer: bool = False) -> None:
    """With packed weights, half of an uncompiled step is overhead. This trims it: lean norms, and
    where there is a compiler, all of a model's layers in one call (cpu/). `in_layer` is unused."""
    for name, child in module.named_children():
        if type(child) is nn.RMSNorm and child.elementwise_affine and _standard(child, nn.RMSNorm):
            in_c = child.weight.dtype is torch.float32 and works(Prefetching)
            setattr(module, name, Norm(child) if in_c else LeanNorm(child))
        else:
            trim_calls(child)
    if works(Prefetching):
        fuse(module)
