"""A linear layer on kernel.c, which is compiled for this processor when it is first needed.

That takes under a second. With no C compiler, or with CC=false, packing.py uses torch's kernels.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

# With -nostdlib it finds its threads in the OpenMP that torch has loaded. A second pool of threads
# would fight the first for the cores.
FLAGS = "-O2 -march=native -ffp-contract=fast -fopenmp -nostdlib -shared -fPIC"
LANES = {"AVX512": 16, "AVX2": 8}  # floats in a vector register; any other processor has 4


@functools.cache
def build(lanes: int) -> Callable[..., None]:
    source, compiler = Path(__file__).with_name("kernel.c"), os.environ.get("CC") or "cc"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = os.path.join(folder, "kernel.so")
        command = [*shlex.split(f"{compiler} {FLAGS} -DLANES={lanes}"), str(source), "-o", library]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        linear = ctypes.CDLL(library).linear
    linear.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 3, ctypes.c_int]
    linear.restype = None
    return linear


class Prefetching(nn.Module):
    """bfloat16 weights and float32 arithmetic: the same numbers for a model stored in bfloat16."""

    def __init__(self, weight: Tensor, bias: Tensor | None, lanes: int | None = None) -> None:
        super().__init__()
        lanes = lanes or LANES.get(torch.backends.cpu.get_cpu_capability(), 4)
        self.kernel, self.bias = build(lanes), bias
        self.outputs, self.inputs = weight.shape
        panels = weight.bfloat16().view(-1, 2, lanes, self.inputs)
        self.packed = panels.permute(0, 3, 2, 1).contiguous()  # (panels, K, lanes, 2)

    def forward(self, x: Tensor) -> Tensor:
        *leading, K = x.shape
        if self.inputs != K or x.dtype is not torch.float32 or not x.is_cpu:  # C checks nothing
            raise RuntimeError(f"expected float32 rows of {self.inputs} on the CPU")
        x, y = x.contiguous(), x.new_empty((*leading, self.outputs))
        addresses = x.data_ptr(), self.packed.data_ptr(), y.data_ptr()
        self.kernel(*addresses, x.numel() // K, K, self.outputs, torch.get_num_threads())
        return y if self.bias is None else y.add_(self.bias)

    @staticmethod
    def holds(weight: Tensor) -> bool:
        """Whether the outputs fill whole panels, and bfloat16 changes no weight."""
        parts = weight.split(1024)
        return len(weight) % 32 == 0 and all(p.bfloat16().float().equal(p) for p in parts)
