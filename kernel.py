"""A linear layer and a norm on kernel.c, which is compiled for this processor when first needed.

That takes under a second. With no C compiler, or with CC=false, packing.py uses torch's kernels.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

# With -nostdlib it finds its threads in the OpenMP that torch has loaded. A second pool of threads
# would fight the first for the cores.
FLAGS = "-O2 -march=native -ffp-contract=fast -fno-math-errno -fopenmp -nostdlib -shared -fPIC"
LANES = {"AVX512": 16, "AVX2": 8}  # floats in a vector register; any other processor has 4
SLAB = 2**25  # bytes
slabs: list[mmap.mmap] = []  # the one that is being filled; tensors keep the others alive


@functools.cache
def build(lanes: int) -> ctypes.CDLL:
    source, compiler = Path(__file__).with_name("kernel.c"), os.environ.get("CC") or "cc"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = os.path.join(folder, "kernel.so")
        command = [*shlex.split(f"{compiler} {FLAGS} -DLANES={lanes}"), str(source), "-o", library]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        built = ctypes.CDLL(library)
    built.linear.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 3, ctypes.c_int]
    built.norm.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 2, ctypes.c_float]
    built.linear.restype = built.norm.restype = None
    return built


def native_lanes() -> int:
    return LANES.get(torch.backends.cpu.get_cpu_capability(), 4)


def in_huge_pages(x: Tensor) -> Tensor:
    """A contiguous copy. In pages of 4 KB, streaming weights waits on address translation. A
    matrix may be smaller than a huge page, so several share a slab."""
    if not slabs or slabs[0].tell() + x.nbytes > len(slabs[0]):
        slabs[:] = [mmap.mmap(-1, max(SLAB, x.nbytes), access=mmap.ACCESS_COPY)]
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them
            slabs[0].madvise(mmap.MADV_HUGEPAGE)
    copy = torch.frombuffer(slabs[0], dtype=x.dtype, count=x.numel(), offset=slabs[0].tell())
    slabs[0].seek(x.nbytes, os.SEEK_CUR)
    return copy.view(x.shape).copy_(x)


def rows_of(x: Tensor, width: int) -> Tensor:
    """C checks nothing, so all that it is given passes through here."""
    if x.shape[-1] != width or x.dtype is not torch.float32 or not x.is_cpu:
        raise RuntimeError(f"expected float32 rows of {width} on the CPU")
    return x.contiguous()


class Prefetching(nn.Module):
    """bfloat16 weights and float32 arithmetic: the same numbers for a model stored in bfloat16."""

    def __init__(self, weight: Tensor, bias: Tensor | None, lanes: int | None = None) -> None:
        super().__init__()
        lanes = lanes or native_lanes()
        self.kernel, self.bias = build(lanes).linear, bias
        self.outputs, self.inputs = weight.shape
        panels = weight.bfloat16().view(-1, 2, lanes, self.inputs)
        self.packed = in_huge_pages(panels.permute(0, 3, 2, 1))  # (panels, K, lanes, 2)

    def forward(self, x: Tensor) -> Tensor:
        x, K = rows_of(x, self.inputs), self.inputs
        y = x.new_empty((*x.shape[:-1], self.outputs))
        addresses = x.data_ptr(), self.packed.data_ptr(), y.data_ptr()
        self.kernel(*addresses, x.numel() // K, K, self.outputs, torch.get_num_threads())
        return y if self.bias is None else y.add_(self.bias)

    @staticmethod
    def holds(weight: Tensor) -> bool:
        """Whether the outputs fill whole panels, and bfloat16 changes no weight."""
        parts = weight.split(1024)
        return len(weight) % 32 == 0 and all(p.bfloat16().float().equal(p) for p in parts)


class Norm(nn.Module):
    """`nn.RMSNorm` in one call."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.kernel, self.weight = build(native_lanes()).norm, norm.weight
        self.width, self.eps = len(norm.weight), norm.eps or 0.0
        self.gain = rows_of(norm.weight.detach(), self.width)

    def forward(self, x: Tensor) -> Tensor:
        x, K = rows_of(x, self.width), self.width
        y = torch.empty_like(x)
        self.kernel(x.data_ptr(), self.gain.data_ptr(), y.data_ptr(), x.numel() // K, K, self.eps)
        return y
