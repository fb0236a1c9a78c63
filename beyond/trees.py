"""Beyond the papers: a tree of drafts in place of one chain, for the same verifier.

A chain is lost at its first miss. A tree spends the same rows of the verifying pass on the N most
probable prefixes, wherever they branch (DDTree, arXiv 2604.12989):

    anchor ─ the .8 ┬ mat .5 ─ . .4         a node's score is the product of the
       │            └ floor .2              probabilities on its path, so the scores
       └─ a .1                              add up to the tokens that a round should gain

The probabilities come from the drafter's slots, corrected for the previous token (extras.py) and
mixed with context lookup (lookup.py). The search is a beam of fixed shape, not a heap, so that it
compiles (UBTree, arXiv 2609.39972, App. A).

Shapes: W paths in the beam, C candidate tokens, S context positions.

(The file is not called tree.py, because torch.compile refuses to trace any module of that name.)
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beyond import lookup
from beyond.extras import Extras
from beyond.pace import Pacer
from drafter import Drafter
from model import Target
from speculative import Draft, Proposer, Round

LOOKUP_DEPTH = 11  # lookup goes on past the end of a shorter block, to this depth
NOISE_WEIGHT = 0.7  # at a temperature of 1, fitted on held-out text; see `with_noise`


class TreeProposer(Proposer):
    """Proposes trees of `size` nodes, the anchor included; with a pacer, of as many as pay.

    With no drafter, this is lookup alone. A `width` of 1 gives a chain.
    """

    stand_in: Any = None  # a paced tree from lookup alone, which drafts while the drafter rests
    resting = False

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        extras: Extras | None = None,
        size: int = 16,
        pacer: Pacer | None = None,
        use_lookup: bool = True,
        width: int | None = None,
        gate: Pacer | None = None,  # a pacer that only says when to draft, outside the step
        lookup_depth: int | None = None,
    ) -> None:
        self.target, self.slots = target, 0
        if drafter:
            super().__init__(target, drafter)
            self.slots = drafter.config.block - 1
        self.pacer, self.gate, self.use_lookup = pacer, gate, use_lookup
        self.width = width or min(size - 1, max(3, size // 4))
        self.depth = min(size - 1, max(self.slots, (lookup_depth or LOOKUP_DEPTH) * use_lookup))
        self.size = min(size, 1 + self.width * self.depth)
        self.weights = lookup.vote_weights(target.norm.weight, alone=not drafter)
        self.vocabulary, self.head = (extras.vocabulary, extras.head) if extras else (None, None)
        self.window = extras.window if extras else 0
        self.frequent: Any = None  # the draft vocabulary's rows of the target's head
        if self.vocabulary is not None:
            rows = target.lm_head.weight[self.vocabulary]
            self.frequent = nn.Linear(rows.shape[1], len(rows), bias=False, device="meta")
            self.frequent.weight = nn.Parameter(rows.detach(), requires_grad=False)

    def allocate(self, capacity: int) -> None:
        if self.stand_in:
            self.stand_in.sampler = self.sampler
            self.stand_in.allocate(capacity)
        if self.slots:
            super().allocate(capacity)

    def observe(self, features: Tensor, positions: Tensor) -> None:
        if self.slots:
            super().observe(features, positions)

    def mask(self, length: Tensor, keys: Tensor) -> Tensor:
        mask = super().mask(length, keys)
        if self.window:  # the most context that the drafter sees: see extras.Extras
            mask[..., : keys.shape[0]] &= keys >= length - self.window
        return mask

    def worth_drafting(self, last: Round | None) -> bool:
        if not (pacer := self.pacer or self.gate) or not self.stand_in:
            return pacer.worth_drafting(last) if pacer else True
        if self.resting or not last:
            self.stand_in.worth_drafting(last)
        kept = last.tokens[: last.drafted] if last and not self.resting else []
        copied = lookup.copied(self.before, kept) if kept else 0
        self.resting = not pacer.worth_drafting(last, copied)
        return not self.resting or self.stand_in.pacer.waiting <= 0

    def noise_weight(self) -> float:
        return NOISE_WEIGHT * min(1.0, self.sampler.temperature) ** 2 if self.sampler else 0.0

    def candidates(self, text: Tensor, length: Tensor, keys: Tensor) -> "Candidates":
        hidden = self.fill_block(text, length, keys) if self.slots else None
        return Candidates(self, hidden, text[: keys.shape[0]] * (keys <= length))

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        if self.stand_in and not self.resting:
            self.before = text[: int(length) + 1].tolist()
        return (self.stand_in if self.resting else self).search(text, length, keys)

    def search(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        S, candidates = keys.shape[0], self.candidates(text, length, keys)
        C, known = candidates.ids.shape[0], text[:S].masked_fill(keys >= length, -1)
        matches = lookup.match_lengths(text, length, keys)
        every_path = candidates.ids.repeat(self.width)  # the token in each of the W·C places

        # Level by level, keep the W best extensions of the W best paths. Nodes are numbered in the
        # order they are found, so a parent comes before its children.
        tokens, scores, parents = [text[length]], [self.weights.new_ones(1)], [keys[:1]]
        for slot in range(self.depth):
            candidates.matches, candidates.lean = matches, None
            q = candidates.predict(slot, tokens[-1])
            if self.use_lookup:
                q = lookup.mix(q, matches, candidates.columns, self.weights, candidates.lean)
            if self.sampler and (weight := self.noise_weight()):
                noise = self.sampler.noise
                q = with_noise(q, noise[(length + 1 + slot) % len(noise), candidates.ids], weight)
            best, where = (scores[-1][:, None] * q.clamp(max=1)).flatten().topk(self.width)
            paths = candidates.paths = where // C
            parents.append(paths + (1 + (slot - 1) * self.width) if slot else paths)
            tokens.append(every_path[where])
            scores.append(best)
            if self.pacer and self.pacer.too_unlikely(best):
                break
            if self.use_lookup and slot + 1 < self.depth:
                matches = lookup.extend(matches[paths], tokens[-1], known)

        found = torch.cat(scores)
        finite = found.sum() < math.inf
        found[1:].mul_(finite)  # with NaN among them, all become 0 below, and the order still holds
        # No node outscores its parent, and the sort is stable, so the best N nodes form a tree.
        found, order = found.nan_to_num(0).sort(descending=True, stable=True)
        size = self.pacer.choose_size(found[: self.size]) if self.pacer else self.size
        renumbered, order = order.argsort(), order[:size]
        return Draft(torch.cat(tokens)[order], renumbered[torch.cat(parents)[order]], finite)


def with_noise(q: Tensor, noise: Tensor, weight: float) -> Tensor:
    """softmax(log q + w·g), for the Gumbel noise g that the target will sample this position with.

    It is drawn before the round, so seeing it changes the drafts and not the text. q is not the
    target's distribution, so w < 1. What q leaves to other tokens gets e^wg's mean, Γ(1 - w).
    """
    boosted, rest = q * (weight * noise.float()).exp(), (1 - q.sum(1, keepdim=True)).clamp(min=0)
    return boosted / (boosted.sum(1, keepdim=True) + rest * math.gamma(1 - weight))


class Candidates:
    """The tokens that one round may draft, `ids` (C,): the likely ones, and then the context's.

    A repeated token is scored in its first column only. `columns` (S,) gives that for the context.
    """

    paths: Tensor  # (W,) which path each of the newest tokens extends; a block has no use for it
    matches: Tensor | None = None  # (W, S) lookup's, for the paths that `predict` is to extend
    guessing = False  # whether the head is given lookup's guess
    lean: Tensor | None = None  # (W, 1) what the head then made of them

    def __init__(self, proposer: TreeProposer, hidden: Tensor | None, context: Tensor) -> None:
        self.proposer, self.hidden, target = proposer, hidden, proposer.target
        self.dtype = target.norm.weight.dtype
        if hidden is None:  # lookup alone
            likely = context[:0]
        elif proposer.vocabulary is None:  # no extras: the full head, once for all slots
            self.full = target.lm_head(hidden.to(self.dtype)).float().softmax(-1)
            likely = self.full.topk(min(proposer.width, self.full.shape[1])).indices.flatten()
        else:
            likely, self.context_rows = proposer.vocabulary, target.lm_head.weight[context]
        self.guessing = proposer.use_lookup and getattr(proposer.head, "reads_lookup", False)
        if hidden is not None and self.guessing:
            self.embeddings = target.embed_tokens(context).to(hidden.dtype)
        self.number(likely, context)
        self.context_bias = (self.repeated[likely.shape[0] :] * -1e30).to(self.dtype)

    def number(self, likely: Tensor, context: Tensor) -> None:
        self.ids = ids = torch.cat([likely, context])
        places = torch.arange(ids.shape[0], dtype=torch.float32, device=ids.device)  # as MPS needs
        first = places.new_zeros(self.proposer.target.config.vocab_size)
        columns = first.scatter_reduce_(0, ids, places, "amin", include_self=False)[ids]
        self.repeated, self.columns = columns != places, columns[likely.shape[0] :].long()

    def predict(self, slot: int, previous: Tensor) -> Tensor:
        """The drafter's probabilities (W or 1, C) for a slot, after each of these tokens (W,)."""
        proposer = self.proposer
        if self.hidden is None or slot >= proposer.slots:
            return torch.zeros_like(self.ids, dtype=torch.float32)[None]
        if proposer.vocabulary is None:
            return self.full[slot, self.ids].masked_fill(self.repeated, 0)[None]
        h = self.hidden[slot : slot + 1]
        if head := proposer.head:
            inputs = [h.expand(len(previous), -1), proposer.target.embed_tokens(previous)]
            if self.guessing and self.matches is not None:
                h = head(*inputs, lookup.guess(self.matches, self.embeddings, proposer.weights))
                self.lean = head.lean(h)
            else:
                h = head(*inputs)
        h = h.to(self.dtype)
        logits = proposer.frequent(h), F.linear(h, self.context_rows, self.context_bias)
        return torch.cat(logits, 1).softmax(-1, torch.float32)
