"""Training batches. Step n's batch depends on the seed and n alone, so a run resumes exactly, and
is the same however it is split between processes and accumulation steps."""

import functools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data.generate import batch_features
from data.store import Sample, layer_path
from model import Target
from support.runtime import native_bfloat16

RANDOM_TOKENS = 256  # scored beside the draft vocabulary, to stand for all the rest
FEW_TOKENS = 1024  # of that vocabulary, by lowest id, are enough where logits are distilled too


class Batch(NamedTuple):
    tokens: Tensor  # (b, S), padded
    features: Tensor  # (b, S, T, H)
    lengths: Tensor  # (b,)
    anchors: Tensor  # (b, A) positions
    scored: Tensor | None = None  # the tokens that get a logit, in order; None for all
    log_counts: Tensor | None = None  # how many tokens each of them stands for


def draw_anchors(sample: Sample, count: int, rng: random.Random) -> list[int]:
    """Random response positions that have a token after them (DFlash §4.2). A short response is
    padded with anchors on its last token, whose slots all fall past the end and weigh nothing."""
    positions = range(sample.prompt_length, sample.length - 1)
    anchors = sorted(rng.sample(positions, min(count, len(positions))))
    return anchors + [sample.length - 1] * (count - len(anchors))


def frequent_tokens(samples: Sequence[Sample], size: int, count: int, old: Any = None) -> Tensor:
    """The draft vocabulary: the tokens that occur in the most responses, then the lowest ids, which
    in a BPE are the commonest in text at large. It takes two to oust one of an `old` vocabulary."""
    seen = torch.zeros(size) if old is None else 1.5 * torch.bincount(old.cpu(), minlength=size)
    for sample in samples[:20000]:
        seen[sample.tokens()[sample.prompt_length :]] += 1
    return seen.argsort(descending=True, stable=True)[:count].sort().values


@functools.lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


@dataclass
class Batches:
    samples: Sequence[Sample] = field(repr=False)
    target: Target = field(repr=False)
    taps: Sequence[int]
    vocabulary: Tensor | None
    size: int  # samples a step, over all processes
    anchors: int  # a sample
    seed: int
    parts: Sequence[range]  # this process's, from `split`

    def __call__(self, step: int) -> Iterator[tuple[Batch, bool]]:
        """A step's samples, from a new order in each epoch, and in each a fresh draw of anchors."""
        if turn_to := getattr(self.samples, "turn_to", None):  # a long run's `Lots` renew
            turn_to(step)
        rng, count = random.Random(f"{self.seed} step {step}"), len(self.samples)
        turns = (divmod(i, count) for i in range(step * self.size, (step + 1) * self.size))
        order = (epoch_order(count, self.seed, epoch)[i] for epoch, i in turns)
        return self.collate([self.samples[i] for i in order], rng)

    def collate(self, samples: list[Sample], rng: random.Random) -> Iterator[tuple[Batch, bool]]:
        """Each part, and whether it is the last. Only one part's features are held at a time."""
        anchors = [draw_anchors(sample, self.anchors, rng) for sample in samples]
        tokens = [sample.tokens() for sample in samples]
        scored, device = self.scored_tokens(torch.cat(tokens), rng), self.target.norm.weight.device
        for part in self.parts:
            # Columns in which every sample has only padding would cost memory, and teach nothing.
            A = max(1, *(samples[i].length - 1 - samples[i].prompt_length for i in part))
            padded = pad_sequence([tokens[i] for i in part], batch_first=True)
            own, at = [samples[i] for i in part], torch.tensor([anchors[i][:A] for i in part])
            lengths = torch.tensor([sample.length for sample in own])
            features = self.features(own, padded)
            if features.is_cuda and not native_bfloat16(device):  # or torch.compile would give up
                features = features.float()
            batch = padded, features, lengths, at, *scored
            yield Batch(*(t.to(device) for t in batch)), part == self.parts[-1]

    def features(self, samples: list[Sample], tokens: Tensor) -> Tensor:
        """Padded as the tokens are. From one pass of the target, if none are stored."""
        if any(layer_path(sample.shard, self.taps[0]).exists() for sample in samples):
            each = [sample.features(self.target, self.taps) for sample in samples]
            return pad_sequence(each, batch_first=True)
        return batch_features(self.target, tokens, self.taps)

    def scored_tokens(self, text: Tensor, rng: random.Random) -> tuple[Tensor, ...]:
        """The draft vocabulary, the batch's own tokens, and a random few of the rest. Each of those
        counts for its share of the rest, so the drafter also works under the full head."""
        if self.vocabulary is None:
            return ()
        counts = torch.zeros(self.target.config.vocab_size)
        counts[self.vocabulary] = counts[text] = 1
        rest = (counts == 0).nonzero()[:, 0]
        if drawn := rng.sample(range(len(rest)), min(RANDOM_TOKENS, len(rest))):
            counts[rest[drawn]] = len(rest) / len(drawn)
        scored = counts.nonzero()[:, 0]
        return scored, counts[scored].log()


def split(size: int, rank: int, processes: int, at_once: int) -> list[range]:
    """One process's share of a batch of `size`, in parts of up to `at_once`."""
    start, end = size * rank // processes, size * (rank + 1) // processes
    at_once = math.ceil((end - start) / math.ceil((end - start) / at_once))
    return [range(i, min(i + at_once, end)) for i in range(start, end, at_once)]
