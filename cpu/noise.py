"""sampler.Sampler with its two long loops in noise.c, which gives the same numbers."""

from ctypes import c_float, c_long, c_uint32, c_void_p
from dataclasses import asdict

import torch
from torch import Tensor

from cpu import guard
from cpu.kernel import build, native_lanes
from cpu.layers import readable
from sampler import Sampler


class SamplerInC(Sampler):
    @staticmethod
    def of(sampler: Sampler) -> Sampler:
        guard.check(guard.SAMPLER)
        ours = SamplerInC(**asdict(sampler))
        drawn = [x.uniform(torch.empty(1300), 2**55 + 9) for x in (ours, sampler)]
        if not torch.equal(*drawn):
            raise guard.Unfit("this torch draws other random numbers than cpu/noise.c")
        return ours

    def uniform(self, out: Tensor, seed: int) -> Tensor:
        if not readable(out, out.numel()):
            return super().uniform(out, seed)
        build(native_lanes()).uniform(c_void_p(out.data_ptr()), c_long(len(out)), c_uint32(seed))
        return out

    def perturb(self, logits: Tensor, positions: Tensor) -> Tensor:
        ring, vocabulary = self.noise.shape
        rows = [position % ring for position in positions.tolist()]
        if not (readable(logits, len(rows), vocabulary) and readable(self.noise, ring, vocabulary)):
            return super().perturb(logits, positions)
        out = torch.empty_like(logits)
        build(native_lanes()).perturb(
            *(c_void_p(x.data_ptr()) for x in (out, logits, self.noise)),
            *((c_long * len(rows))(*rows), c_long(len(rows)), c_long(vocabulary)),
            c_float(self.temperature),
        )
        return out
