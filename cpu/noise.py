"""sampler.Sampler with its two long loops in noise.c, for as long as they give the same numbers."""

import functools
from ctypes import c_float, c_long, c_uint32, c_void_p
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

import sampler as in_python
from cpu._guard import Unfit, _Guard, _written_for
from cpu.fused import readable
from kernel import build, native_lanes
from sampler import Sampler

WRITTEN_FOR = _written_for([in_python])


def mirrored() -> tuple[Any, ...]:
    """The module of which noise.c repeats a part."""
    return (in_python,)


def _uniform(out: Tensor, seed: int) -> Tensor:
    build(native_lanes()).uniform(c_void_p(out.data_ptr()), c_long(len(out)), c_uint32(seed))
    return out


class FusedSampler(Sampler, _Guard):
    def _in_c(self) -> bool:
        return self._allows("the sampler runs", mirrored(), (), self._set_up, [self])

    def _set_up(self) -> None:
        if not draws_as_torch():
            raise Unfit("this torch draws other random numbers than cpu/noise.c")

    def uniform(self, out: Tensor, seed: int) -> Tensor:
        in_c = self._in_c() and readable(out, out.numel())
        return _uniform(out, seed) if in_c else super().uniform(out, seed)

    def perturb(self, logits: Tensor, positions: Tensor) -> Tensor:
        ring, vocabulary = self.noise.shape
        rows = [position % ring for position in positions.tolist()]
        whole = readable(logits, len(rows), vocabulary) and readable(self.noise, ring, vocabulary)
        if not (self._in_c() and whole):
            return super().perturb(logits, positions)
        out = torch.empty_like(logits)
        build(native_lanes()).perturb(
            *(c_void_p(x.data_ptr()) for x in (out, logits, self.noise)),
            *((c_long * len(rows))(*rows), c_long(len(rows)), c_long(vocabulary)),
            c_float(self.temperature),
        )
        return out


@functools.cache
def draws_as_torch() -> bool:
    ours, theirs = (draw(torch.empty(1300), 2**55 + 9) for draw in (_uniform, Sampler().uniform))
    return ours.equal(theirs)


def fused_sampler(sampler: Sampler) -> Sampler:
    return FusedSampler(**asdict(sampler)) if type(sampler) is Sampler else sampler
