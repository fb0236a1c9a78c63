"""Choosing a token from logits: greedy, or with temperature, top-k, top-p and min-p.

A sample is argmax(logits / temperature + Gumbel noise), which has exactly the softmax's
distribution. Each position's noise is fixed by the seed, the sample's index and the position, so
the token does not depend on which pass computed its logits. That is why plain and speculative
decoding agree token for token, and not just in distribution.

(One uniform number against the cumulative distribution would be cheaper, but rounding shifts every
boundary in the tail, and tips far more choices than near-ties do.)
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class Sampler:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def allocate(self, rows: int, vocab_size: int, like: Tensor) -> None:
        """Noise for `rows` consecutive positions is held at a time, in a ring."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.noise = like.new_zeros((rows, vocab_size if self.temperature else 0), dtype=dtype)

    def start(self, seed: int, index: int, position: int) -> None:
        self.stream, self.drawn = f"{seed} {index}", position

    def draw_until(self, end: int) -> None:
        """Each position is drawn once, outside the step, however many drafts stand at it."""
        while self.temperature and self.drawn < end:
            key = hashlib.sha256(f"{self.stream} {self.drawn}".encode()).digest()
            row = self.noise[self.drawn % len(self.noise)]
            uniform = self.uniform(row, int.from_bytes(key[:7]))
            uniform.clamp_(1e-30, 1 - torch.finfo(uniform.dtype).eps / 2)
            uniform.log_().neg_().log_().neg_()  # Gumbel noise is -log(-log(uniform))
            self.drawn += 1

    def uniform(self, out: Tensor, seed: int) -> Tensor:
        return out.uniform_(generator=torch.Generator(out.device).manual_seed(seed))

    def follow(self, text: Tensor, mask: Tensor) -> None:
        """For the next call's repetition penalty: row i follows the tokens that mask[i] marks."""
        if self.repetition_penalty != 1:
            self.history = torch.where(mask, text[: mask.shape[1]], text[:1])  # (N, S)

    def __call__(self, logits: Tensor, positions: Tensor) -> Tensor:
        """The tokens (N,) for these positions (N,), given their logits (N, vocabulary). A row
        whose logits have overflowed gets -1. The steps are transformers', in its order."""
        if (penalty := self.repetition_penalty) != 1:
            seen = (logits := logits.to(self.noise.dtype)).gather(1, self.history)
            weakened = torch.where(seen < 0, seen * penalty, seen / penalty)
            logits = logits.scatter(1, self.history, weakened)
        if self.temperature:
            logits = self.restrict(logits.to(self.noise.dtype))
            if self.min_p:  # p ≥ min_p · the highest p
                least = logits.amax(1, keepdim=True) + self.temperature * math.log(self.min_p)
                logits = logits.masked_fill(logits < least, -math.inf)
            logits = self.perturb(logits, positions)
        if on_host(logits):
            tokens = (rows := logits.numpy()).argmax(-1)
            finite = np.isfinite(rows[range(len(rows)), tokens])
            return torch.from_numpy(np.where(finite, tokens, -1))
        best, chosen = logits.max(-1)
        return chosen.where(best.abs() < math.inf, -1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """The distribution itself, after top-k and top-p, for `speculative.speculate`."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        best, tokens = logits.max(1, keepdim=True)
        if not best.isfinite().all():
            raise FloatingPointError("the target's logits are not finite")
        if not self.temperature:
            return torch.zeros_like(logits).scatter_(1, tokens, 1)
        return ((self.restrict(logits) - best) / max(self.temperature, 1e-30)).softmax(1)

    def perturb(self, logits: Tensor, positions: Tensor) -> Tensor:
        # Temperature times the usual sum: the same argmax, and no overflow when it is tiny.
        return logits.add(self.noise[positions % len(self.noise)], alpha=self.temperature)

    def restrict(self, logits: Tensor) -> Tensor:
        """Hides what top-k and then top-p leave out. A tie with the last token kept is kept."""
        if 0 < self.top_k < logits.shape[-1]:
            best = logits.topk(self.top_k).values
        elif self.top_p < 1 and on_host(logits):
            best = torch.from_numpy(np.sort(logits.numpy())).flip(-1)
        elif self.top_p < 1:
            best = logits.sort(descending=True).values
        else:
            return logits
        least = best[:, -1:]
        if self.top_p < 1:
            p = ((best - best[:, :1]) / max(self.temperature, 1e-30)).softmax(-1)
            least = best.gather(-1, (p.cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True))
        return logits.masked_fill(logits < least, -math.inf)


def on_host(logits: Tensor) -> bool:
    """On a CPU, numpy's sort and argmax are vectorised and torch's are not: ten times apart."""
    plain = type(logits) is Tensor and logits.dtype != torch.bfloat16
    return not torch.compiler.is_compiling() and logits.is_cpu and plain
