"""Chooses the device, the dtype and the threads, and joins the processes that torchrun starts."""

import atexit
import ctypes
import functools
import importlib.util
import os
import platform
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from errors import UserError, note, note_once
from model import StackConfig
from support.backend import Backend
from support.files import cache_folder

Number = TypeVar("Number", int, float)
SMALLEST = 2**16  # weights in a matrix; below this, a call's overhead outweighs the product
_sleepers: list[threading.Event] = []  # what ends the team of `_sleep_when_idle`, if there is one


@dataclass(frozen=True)
class World:
    """The processes that torchrun started. Without torchrun there is one, and nothing to do."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def join(device: torch.device) -> "World":
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return World()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # a batch of data is slow
        atexit.register(dist.destroy_process_group)
        return World(dist.get_rank(), dist.get_world_size())

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def agree(self, value: Number) -> Number:
        """The first process's value. Clocks differ, and all must take the same decision."""
        mine = torch.tensor(value if self.rank == 0 else 0, dtype=torch.float64)
        return type(value)(self.sum(mine).item())

    def barrier(self) -> None:
        self.agree(0)

    def share(self, model: Any) -> Any:
        """A model whose backward pass averages its gradients over the processes."""
        if self.size == 1:
            return model
        torch._dynamo.config.optimize_ddp = False  # graph splitting is fragile as lengths vary
        return DistributedDataParallel(model)

    def accumulating(self, model: Any, last: bool) -> AbstractContextManager[object]:
        """Gradients cross between processes once a step, with its last part."""
        return model.no_sync() if self.size > 1 and not last else nullcontext()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype  # the target's
    compile: bool = False
    tuned: bool = True  # or else the modules stay exactly those of model.py
    mixed: bool = False  # training multiplies in bfloat16, though the target is float32
    world: World = World()
    any_threads: bool = field(default=False, compare=False, repr=False)  # the user named no number

    @staticmethod
    def choose(
        device: str | None = None,
        dtype: str | None = None,
        compile: bool = False,
        tuned: bool = True,
        threads: int | None = None,
    ) -> "Runtime":
        """The best of this machine, for whatever is not given."""
        place = choose_device(device)
        if threads:
            torch.set_num_threads(threads)
        if place.type == "cpu" and torch.get_num_threads() > 1:
            _sleep_when_idle()
        if dtype == "float64" and place.type == "mps":
            raise UserError("MPS has no float64. Use --dtype float32, or --device cpu.")
        if compile and dtype == "bfloat16" and place.type == "cuda" and not native_bfloat16(place):
            raise UserError("this card cannot --compile in bfloat16. Use another --dtype.")
        if compile:
            _check_compiler(place)
        dtype = dtype or ("bfloat16" if native_bfloat16(place) else "float32")
        free = place.type == "cpu" and not (threads or compile or "OMP_NUM_THREADS" in os.environ)
        runtime = Runtime(place, getattr(torch, dtype), compile, tuned, any_threads=free)
        if runtime.packs and torch.get_default_dtype() is not torch.float32:
            note_once("torch's default dtype is not float32, so nothing is tuned: that is slower")
            return replace(runtime, tuned=False)
        return runtime

    def like(self, drafter: bool = False) -> Tensor:
        """An empty tensor of the weights' kind. A drafter overflows float16, so it gets float32."""
        wide = drafter and self.dtype == torch.float16
        return torch.empty(0, device=self.device, dtype=torch.float32 if wide else self.dtype)

    @property
    def packs(self) -> bool:
        return self.tuned and self.device.type == "cpu" and self.dtype == torch.float32

    @property
    def backend(self) -> Backend:
        if not self.packs:
            return Backend()
        from cpu.backend import CpuBackend

        return CpuBackend()

    @contextmanager
    def threads_for(self, target: StackConfig) -> Iterator[None]:
        """A target too narrow for our C decodes on one thread: waking another outlasts a product.
        Only this thread is told so: `torch.set_num_threads` would bind any that start meanwhile."""
        tiny = target.width * max(target.width, target.vocab_size // 64) < SMALLEST
        set_threads = self.any_threads and tiny and getattr(openmp(), "omp_set_num_threads", None)
        if set_threads:
            usual = torch.get_num_threads()
            set_threads(1)
        try:
            yield
        finally:
            if set_threads:
                set_threads(usual)

    def compiled(self, loss: nn.Module) -> Any:
        if self.compile:
            note("compiling the loss: up to minutes the first time, and seconds once it is cached")
        return torch.compile(loss) if self.compile else loss

    def autocast(self) -> AbstractContextManager[object]:
        """Training keeps float32 weights, and multiplies in bfloat16 where that is native."""
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.mixed or self.dtype == torch.bfloat16)

    def synchronize(self) -> None:
        if self.device.type in ("cuda", "mps"):
            getattr(torch, self.device.type).synchronize()

    def __str__(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "cpu":
            kernels = torch.backends.cpu.get_cpu_capability()
            name = f"cpu ({kernels}, {torch.get_num_threads()} threads)"
        else:
            name = self.device.type
        dtype = str(self.dtype).removeprefix("torch.")
        how = ", compiled" * self.compile + ", untuned" * (not self.tuned)
        return f"{name}, {dtype}{how}, torch {torch.__version__}"


def _check_compiler(device: torch.device) -> None:
    if (cuda := device.type == "cuda") and not importlib.util.find_spec("triton"):
        raise UserError("--compile needs Triton on a GPU. Install it, or drop the flag.")
    kind, name, usual = ("C", "CC", "gcc clang cl") if cuda else ("C++", "CXX", "g++ clang++ cl")
    if not any(map(shutil.which, os.environ.get(name, usual).split())):
        raise UserError(f"--compile needs a {kind} compiler. Install one, or drop the flag.")
    # Torch's own choice is under /tmp, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder().absolute() / "compiled"))


@functools.cache
def openmp() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # which finds the OpenMP that torch runs on


def _sleep_when_idle() -> None:
    """Torch's threads spin for milliseconds as they wait for each other, which is ruinous when
    another program has one of the cores. OMP_WAIT_POLICY is read as torch loads, too early for a
    library. But gcc's OpenMP all but stops spinning once it has more threads than there are cores,
    so this starts a team of that many, which only sleeps. A setting of the user's stands."""
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & {*os.environ}
    if _sleepers or chosen or sys.platform != "linux":
        return

    def keep_team(dismissed: threading.Event) -> None:
        with suppress(AttributeError):  # a torch without OpenMP
            size = len(os.sched_getaffinity(0)) + 1
            openmp().GOMP_parallel(ctypes.CDLL(None).getpid, None, size, 0)
            dismissed.wait()  # the team lasts as long as this thread

    _sleepers.append(threading.Event())
    threading.Thread(target=keep_team, args=_sleepers[:], daemon=True).start()


@contextmanager
def spinning() -> Iterator[None]:
    """OpenMP as it comes, for the benchmark's peers: they share it, and count on its spinning."""
    if sleeping := bool(_sleepers):
        _sleepers.pop().set()
        time.sleep(0.01)
    try:
        yield
    finally:
        if sleeping:
            _sleep_when_idle()


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, so a CPU training step spends a fifth of
    its time on faulting the same pages in again. This keeps them in the process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, 2**30)


def native_bfloat16(device: torch.device) -> bool:
    """Older cards and most CPUs emulate it, at up to hundreds of times the cost."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _drivable(card: str) -> bool:
    """Machine code (sm_80) runs on later cards of its generation, and PTX (compute_80) on all."""
    major, minor = torch.cuda.get_device_capability(card)
    own, embedded = 10 * major + minor, {53, 62, 72, 87, 101}  # these run their own code alone
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))

    def fits(kind: str, code: int) -> bool:
        if kind == "sm" and {code, own} & embedded:
            return code == own or (code, own) == (101, 110)
        return code <= own and (kind != "sm" or code // 10 == major)

    return not built or any(fits(kind, int(code)) for kind, code in built)  # ROCm names its own


def _too_old(card: str) -> str:
    return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(card)}"


def choose_device(name: str | None) -> torch.device:
    have = ["cpu"] + ["mps"] * torch.backends.mps.is_available()
    if torch.cuda.is_available():
        have += [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["cuda"]
    if name in (None, "auto"):
        name = "cuda" if "cuda" in have else "cpu"  # MPS has never been run, and has no C
        if name == "cuda" and not _drivable(name):
            other = "pytorch.org has builds for other cards"
            note_once(f"{_too_old(name)}, so this runs on the CPU. {other}.")
            name = "cpu"
    if name not in have:
        raise UserError(f"--device {name} is not available here. Choose from: {', '.join(have)}.")
    if name.startswith("cuda") and not _drivable(name):
        raise UserError(f"{_too_old(name)}. Install a torch that has, or use --device cpu.")
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type == "cuda":
        if processes > (torch.cuda.device_count() if name == "cuda" else 1):
            raise UserError("each process needs a GPU. Start fewer, or drop --device.")
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for each length of text
    return device
