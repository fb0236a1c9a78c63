"""Compiles our C when it is first needed, caches it, and wraps it as a linear layer and a norm.

With no C compiler, or with CC=false, packing.py uses torch's kernels. C knows nothing of autograd,
so wherever a gradient is needed, these layers hand the work to torch.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import mmap
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from ctypes import c_float, c_int, c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from errors import UserError
from support.files import cache_folder, write_files
from support.runtime import openmp

FLAGS = "-O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -shared -fPIC"
LANES = {"AVX512": 16, "AVX2": 8}  # floats in a vector register; any other processor has 4
_INSTRUCTIONS = {4: "", 8: "-mavx2 -mfma -mf16c"}
_INSTRUCTIONS[16] = _INSTRUCTIONS[8] + " -mavx512f -mavx512dq -mavx512vl -mavx512bw"
_UNITS = ("round.c", "noise.c")  # the first includes search.c, layer.c and kernel.c
_KINDS = (torch.bfloat16, torch.float16, torch.float32, torch.int8)  # as kernel.c numbers them
SLAB = 2**25  # bytes
slabs: list[mmap.mmap] = []  # the one that is being filled; tensors keep the others alive


@functools.cache
def build(lanes: int) -> ctypes.CDLL:
    """All the C of this folder, as one library."""
    if sys.platform == "win32":  # its torch has no GOMP_parallel, and MinGW no aligned_alloc
        raise NotImplementedError("our C is for Linux and macOS")
    here, compiler = Path(__file__).parent, os.environ.get("CC") or "cc"
    instructions = _INSTRUCTIONS[min(lanes, native_lanes())]
    command = shlex.split(f"{compiler} {FLAGS} {instructions} -DLANES={lanes}")
    sources = [path.read_bytes() for path in sorted(here.glob("*.[ch]"))]
    key = repr((command, sources, platform.system(), platform.machine()))
    cached = cache_folder() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    seal = cached.with_suffix(".sha256")  # a damaged library would crash the process that loads it
    try:
        if seal.read_bytes() != hashlib.sha256(cached.read_bytes()).digest():
            raise OSError
        built = ctypes.CDLL(str(cached.absolute()))
    except OSError:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            library = os.path.join(folder, "kernel.so")
            command += [str(here / name) for name in _UNITS] + ["-lm", "-o", library]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            built = ctypes.CDLL(library)
            code = Path(library).read_bytes()
            files = {cached.name: code, seal.name: hashlib.sha256(code).digest()}
            with contextlib.suppress(UserError):  # a read-only home only means compiling again
                write_files(cached.parent, files)
    parallel = openmp().GOMP_parallel  # every OpenMP has it, not just gcc's
    c_void_p.in_dll(built, "run_on_threads").value = ctypes.cast(parallel, c_void_p).value
    built.linear.argtypes = [*[c_void_p] * 3, c_long, c_int]
    built.to_int8.argtypes = [*[c_void_p] * 4, c_int]
    built.pack.argtypes = [*[c_void_p] * 2, *[c_long] * 2, c_int]
    built.norm.argtypes = [*[c_void_p] * 3, *[c_long] * 2, c_float]
    return built


def call(name: str, *arguments: object) -> None:
    """Runs a function of the C on torch's threads."""
    if getattr(build(native_lanes()), name)(*arguments, torch.get_num_threads()):
        raise MemoryError


@functools.cache
def native_lanes() -> int:
    return LANES.get(torch.backends.cpu.get_cpu_capability(), 4)


def huge_empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """In pages of 4 KB, streaming weights waits on address translation. A matrix may be smaller
    than a huge page, so several share a slab."""
    size = -(-math.prod(shape) * dtype.itemsize // 64) * 64  # so that the next starts a cache line
    if not slabs or slabs[0].tell() + size > len(slabs[0]):
        slabs[:] = [mmap.mmap(-1, max(SLAB, size), access=mmap.ACCESS_COPY)]
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them
            slabs[0].madvise(mmap.MADV_HUGEPAGE)
    empty = torch.frombuffer(slabs[0], dtype=dtype, count=math.prod(shape), offset=slabs[0].tell())
    slabs[0].seek(size, os.SEEK_CUR)
    return empty.view(shape)


def rows_of(x: Tensor, width: int) -> Tensor:
    """C checks nothing, so all that it is given passes through here."""
    if x.shape[-1] != width or x.dtype is not torch.float32 or not x.is_cpu:
        raise RuntimeError(f"expected float32 rows of {width} on the CPU")
    return x.contiguous()


def for_torch(*tensors: Tensor | None) -> bool:
    """Whether the work is being traced, or needs a gradient."""
    learning = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return learning or torch.compiler.is_compiling()


class Packed(nn.Module):
    """A linear layer whose weights are rearranged for one kernel, and so frozen."""

    bias: Tensor | None
    dense: Tensor | None = None  # the weights as they were, if they are kept

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def unpack(self) -> Tensor:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        return self.unpack() if self.dense is None else self.dense

    def forward(self, x: Tensor) -> Tensor:
        if for_torch(x):
            return F.linear(x, self.weight, self.bias)
        return self.multiply(x.float() if torch.is_autocast_enabled("cpu") else x)


def struct(*groups: tuple[str, Any]) -> Any:
    members = [(name, kind) for names, kind in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": members})


CMatrix = struct(("panels bias", c_void_p), ("outputs inputs kind", c_long), ("units", c_void_p))


class Prefetching(Packed):
    """float32 arithmetic, on weights in the narrowest type that changes none of them."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        (N, K), lanes, self.bias = weight.shape, native_lanes(), bias
        self.outputs, self.inputs, weight = N, K, rows_of(weight.detach().float(), K)
        if not np.bitwise_or.reduce(weight.view(torch.int32).numpy(), None) & 0xFFFF:
            self.packed = huge_empty(torch.bfloat16, math.ceil(N / 2 / lanes), K, lanes, 2)
            call("pack", weight.data_ptr(), self.packed.data_ptr(), K, N)
            return
        if (halved := weight.half()).float().equal(weight) and halved.isfinite().all():
            weight = halved
        panels = F.pad(weight, (0, 0, 0, -N % (2 * lanes))).view(-1, 2 * lanes, K).mT
        self.packed = huge_empty(weight.dtype, *panels.shape).copy_(panels)

    def in_c(self) -> Any:
        """Without the bias."""
        kind = _KINDS.index(self.packed.dtype)
        return CMatrix(self.packed.data_ptr(), None, self.outputs, self.inputs, kind)

    def multiply(self, x: Tensor) -> Tensor:
        x, matrix = rows_of(x, self.inputs), ctypes.byref(self.in_c())
        y, rows = x.new_empty((*x.shape[:-1], self.outputs)), x.numel() // self.inputs
        call("linear", x.data_ptr(), matrix, y.data_ptr(), rows)
        return y if self.bias is None else y.add_(self.bias)

    def unpack(self) -> Tensor:
        panels = self.packed.movedim(1, -1)  # in bfloat16, two outputs share a lane
        return panels.transpose(1, -2).flatten(0, -2)[: self.outputs].float()

    @functools.cached_property
    def rounded(self) -> "Rounded":
        return Rounded(self)


class Rounded(Prefetching):
    """A copy of a packed layer in 8 bits. `rounding` in kernel.c bounds its errors by `slack`."""

    def __init__(self, exact: Prefetching) -> None:
        Packed.__init__(self)
        self.outputs, self.inputs, self.bias = exact.outputs, exact.inputs, exact.bias
        panels, columns, lanes = len(exact.packed), math.ceil(self.inputs / 2), native_lanes()
        self.packed = huge_empty(torch.int8, panels, columns, lanes, 2, 2).zero_()
        self.units, self.slack = torch.empty(2, panels * 2 * lanes, dtype=torch.float32)
        addresses = map(Tensor.data_ptr, (self.packed, self.units, self.slack))
        call("to_int8", ctypes.byref(exact.in_c()), *addresses)

    def in_c(self) -> Any:
        matrix = super().in_c()
        matrix.units = self.units.data_ptr()
        return matrix

    def unpack(self) -> Tensor:
        whole = self.packed.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1) - 64
        return (whole * self.units[:, None])[: self.outputs, : self.inputs]


class Norm(nn.Module):
    """`nn.RMSNorm` in one call."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.weight, self.width = norm.weight, len(norm.weight)
        self.eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps

    def forward(self, x: Tensor) -> Tensor:
        K, weight = self.width, self.weight
        if for_torch(x):
            return F.rms_norm(x, (K,), weight, self.eps)
        x, gain = rows_of(x, K), rows_of(weight, K)
        y = torch.empty_like(x)
        addresses = x.data_ptr(), gain.data_ptr(), y.data_ptr()
        build(native_lanes()).norm(*addresses, x.numel() // K, K, self.eps)
        return y
