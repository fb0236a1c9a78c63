"""Drafting a token a pass, as a chain or a tree: k drafts cost k passes (DFlash Eq. 2).

The drafter has a cache in which row p holds token p. A round first reads what the text has gained,
and then writes its drafts in the rows after the anchor, where the next round overwrites them.

Shapes: N rows in a pass, W paths in the beam, C tokens in the drafter's vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beyond.trees import Candidates, TreeProposer
from model import Cache, Target, TargetConfig, causal
from speculative import PREFILL_CHUNK, Draft, Proposer, chain


@dataclass(frozen=True, kw_only=True)
class StepConfig(TargetConfig):
    block: int  # the classic chain: the anchor and block - 1 drafts
    taps: tuple[int, ...] = ()


class StepDrafter(nn.Module):
    """A subclass's `forward` turns each row's token and state into a new state, and its `logits`
    read that. If it has taps, its `fuse` makes of them the state that the next row starts with."""

    config: StepConfig
    vocabulary: Tensor  # (C,) the token of each logit
    first = 0  # no row before this one is attended to
    # Both are fitted on held-out text.
    blur = 0.8  # the target's choice is taken to follow softmax(logits / blur),
    trust = 1.0  # and lookup gets this much of the share that it has beside DFlash

    @property
    def proposers(self) -> tuple[type, type]:
        return StepChain, StepTree


class StepChain(Proposer):
    """The classic proposal: the drafter's most likely token, block - 1 times over."""

    drafter: Any  # a StepDrafter
    width = 1

    def allocate(self, capacity: int) -> None:
        config, like = self.drafter.config, self.drafter.norm.weight
        self.cache = Cache(config, capacity + self.width * (self.size + config.block), like)
        self.states = like.new_zeros(1, capacity + 1, config.width * bool(self.taps))
        self.read = 0  # how many rows of the cache are the text's

    def observe(self, features: Tensor, positions: Tensor) -> None:
        """Where the target has read a token, whatever the drafter wrote from there on is stale."""
        self.read = min(self.read, int(positions[0]))
        if self.taps:
            self.states[:, positions + 1] = self.drafter.fuse(features)

    def step(self, tokens: Tensor, states: Tensor, at: Tensor, mask: Tensor) -> Tensor:
        return self.drafter(self.target, tokens[None], states, at, mask, self.cache)

    def catch_up(self, text: Tensor, anchor: int) -> Tensor:
        """Reads the text up to the anchor. Returns the logits (1, C) of the first draft."""
        for start in range(min(self.read, anchor), anchor + 1, PREFILL_CHUNK):
            at, mask = causal(start, min(start + PREFILL_CHUNK, anchor + 1), text.device)
            mask[:, : min(self.drafter.first, anchor)] = False
            states = self.step(text[at], self.states[:, at], at, mask)
        self.read, self.beam = anchor + 1, (states[:, -1:], at[-1:], mask[-1:])
        return self.drafter.logits(states[0, -1:])

    def extend(self, tokens: Tensor, paths: Tensor) -> Tensor:
        """The logits (W, C) after these tokens, each of which goes on from a row of the last pass:
        it takes that row's state, and sees what that row saw, and itself."""
        states, at, mask = self.beam
        itself = torch.eye(len(tokens), dtype=torch.bool, device=tokens.device)
        at, mask = at[paths] + 1, torch.cat([mask[paths], itself], 1)
        states = self.step(tokens, states[:, paths], at, mask)
        self.beam = states, at, mask
        return self.drafter.logits(states[0])

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        tokens, logits = [text[length]], self.catch_up(text, int(length))
        for slot in range(self.size - 1):
            logits = self.extend(tokens[-1], keys[:1]) if slot else logits
            best, column = logits.max(-1)
            tokens.append(self.drafter.vocabulary[column])
        return chain(torch.cat(tokens), best.isfinite().all())


class StepTree(TreeProposer, StepChain):
    """The search, lookup and pacing of `TreeProposer`, with a pass of the drafter a level."""

    def __init__(self, target: Target, drafter: Any, **options: Any) -> None:
        super().__init__(target, drafter, **options)
        self.weights[1] *= drafter.trust

    def noise_weight(self) -> float:
        return 0.0  # these logits estimate the target's own, so they get its noise in full, below

    def candidates(self, text: Tensor, length: Tensor, keys: Tensor) -> Candidates:
        return _Steps(self, text, int(length), text[: len(keys)] * (keys <= length))


class _Steps(Candidates):
    proposer: StepTree

    def __init__(self, proposer: StepTree, text: Tensor, anchor: int, context: Tensor) -> None:
        self.proposer, self.anchor, self.logits = proposer, anchor, proposer.catch_up(text, anchor)
        self.number(proposer.drafter.vocabulary, context)

    def predict(self, slot: int, previous: Tensor) -> Tensor:
        proposer, drafter, sampler = self.proposer, self.proposer.drafter, self.proposer.sampler
        if slot >= proposer.slots and not proposer.pacer:  # a pacer stops the search by itself
            return torch.zeros_like(self.ids, dtype=torch.float32)[None]
        logits = (proposer.extend(previous, self.paths) if slot else self.logits).float()
        if sampler and sampler.temperature:
            noise = sampler.noise[(self.anchor + 1 + slot) % len(sampler.noise)]
            logits = logits + sampler.temperature * noise[drafter.vocabulary].float()
        return F.pad((logits / drafter.blur).softmax(-1), (0, len(self.columns)))
