"""Two choices that differ from chip to chip, and change no token: how the C fetches weights from
memory, and whether 8 bits are quicker than 16. Both are timed once, and remembered."""

from ctypes import c_int
from functools import partial

import torch

from beyond.calibrate import remembered, time_jobs
from cpu.kernel import Prefetching, build, native_lanes
from cpu.layers import TargetInC
from support.runtime import Runtime

SMALLEST = 2**24  # bytes of a head. A smaller one stays in the caches, and its time says nothing.
ROWS = 2  # as in a short draft


def tune(target: TargetInC, runtime: Runtime, again: bool) -> None:
    head = target.lm_head
    if type(head) is not Prefetching or head.packed.nbytes < SMALLEST:
        return
    fetching = c_int.in_dll(build(native_lanes()), "fetching")

    def read(way: int) -> None:
        fetching.value = way
        target.logits(torch.zeros(1, ROWS, dtype=torch.long))

    def time_it() -> list[float]:  # each pass drives the head that follows it out of the caches
        x = target.norm.weight.repeat(2 * ROWS, 1)
        jobs = partial(read, 0), partial(head.rounded, x), partial(read, 1), partial(head, x)
        return time_jobs(jobs, runtime)

    what = target.config, head.packed.dtype, str(runtime)
    four, rounded, one, exact = remembered(what, time_it, again)
    fetching.value, target.rounding_pays = one < four, rounded < exact
