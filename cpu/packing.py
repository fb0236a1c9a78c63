"""Packed weights: what makes speculation pay on a CPU.

`F.linear` rearranges a matrix on every call with more than one row, so checking two tokens costs
twice what one does. A matrix rearranged ("packed") once is just streamed, and the first few rows
cost about the same as one. Our kernel (kernel.py) needs a C compiler, and torch's two are private.
So each is probed before use, and where none works the layer stays an `nn.Linear`.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpu import kernel
from cpu.kernel import Norm, Packed, Prefetching
from errors import first_line, note
from support.runtime import SMALLEST

_SMALLEST_ROUNDED = 2**16  # apart, so that lowering SMALLEST alone changes no draft


class Half(Packed):
    """FBGEMM: 16-bit weights and float32 arithmetic. Half the bytes to stream, and the same
    numbers for a model that was stored in 16 bits."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self.kernel = torch.ops.quantized.linear_dynamic_fp16.default._op
        self.bias = bias

    def unpack(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self.packed)[0].float()

    def multiply(self, x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # looking for overrides outlasts a small product
            return self.kernel(x, self.packed)

    @staticmethod
    def holds(weight: Tensor) -> bool:
        """bfloat16 fits float16 exactly, but for values under 1e-5, which move by 3e-8 at most."""
        return all((part.half() - part).abs().max() <= 2**-25 for part in weight.split(1024))


class Single(Packed):
    """oneDNN: float32 weights, for those that 16 bits would change."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, 8), bias

    def unpack(self) -> Tensor:
        return self.packed.to_dense()

    def multiply(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


@functools.cache
def works(kind: Any) -> bool:
    """Whether this machine has the kernel, and it gives `F.linear`'s answer."""
    values = torch.arange(35 * 32.0).sin().half().float()
    weight, (bias,), x = values.view(35, 32).split([32, 1, 2])
    weights = [weight.bfloat16().float(), weight, *[weight / 3] * (kind is not Half)]
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(kind(w, bias)(x).allclose(F.linear(x, w, bias), atol=1e-4) for w in weights)
    except Exception:  # a compiler, or a private kernel of torch's, can fail in any way
        return False


def pack(linear: nn.Linear) -> nn.Module:
    weight, bias = linear.weight.detach(), None if linear.bias is None else linear.bias.detach()
    if weight.numel() < SMALLEST:
        return linear
    if works(Prefetching):
        return Prefetching(weight, bias)
    _miss_the_compiler()
    if works(Half) and Half.holds(weight):
        return Half(weight, bias)
    return Single(weight, bias) if works(Single) else linear


@functools.cache
def _miss_the_compiler() -> None:
    cause = "it gives wrong numbers"
    try:
        kernel.build(kernel.native_lanes())
    except Exception as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        cause = next((line for line in said if "error" in line), first_line(error))
    note(f"our C does not run here ({cause}). With gcc or clang, decoding is about twice as fast.")


def converted(module: Any, convert: Callable[[Any], Any], shared: Any = None) -> Any:
    """A copy of a tree of modules, with `convert` of each in its place. The weights that are left
    share their memory with the original's, and those that were tied stay so."""
    shared = {} if shared is None else shared
    if isinstance(module := convert(module), Packed):
        return module
    twin = copy.copy(module)
    vars(twin).update({k: x.copy() for k, x in vars(module).items() if isinstance(x, dict | set)})
    for name, p in module.named_parameters(recurse=False):
        own = nn.Parameter(p.detach(), requires_grad=False)
        setattr(twin, name, shared.setdefault((p.data_ptr(), p.shape, p.stride()), own))
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else converted(child, convert, shared)
    return twin


def packed(module: nn.Module) -> Any:
    """With packed weights, half of a step in Python is overhead, so the norms are replaced too."""
    head: Any = getattr(module, "lm_head", None)

    def convert(part: Any) -> Any:
        if type(part) is nn.RMSNorm and part.elementwise_affine and part.weight.dim() == 1:
            return Norm(part) if works(Prefetching) else part
        new = pack(part) if type(part) is nn.Linear else part
        if part is head and new is not part:  # drafts and losses take its rows
            new.dense = part.weight.detach()
        return new

    return converted(module, convert)


def in_8_bits(module: nn.Module) -> Any:
    def convert(part: Any) -> Any:
        large = type(part) is Prefetching and part.packed.numel() >= _SMALLEST_ROUNDED
        return part.rounded if large else part

    return converted(module, convert)


def unpacked(module: nn.Module) -> Any:
    def convert(part: Any) -> Any:
        if not isinstance(part, Packed | Norm):
            return part
        weight = nn.Parameter(part.weight)
        if isinstance(part, Packed):
            new: Any = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            new.bias = None if part.bias is None else nn.Parameter(part.bias)
        else:
            new = nn.RMSNorm(len(weight), part.eps, device="meta")
        new.weight = weight
        return new.eval()

    return converted(module, convert)
