"""Decoding: plainly, a token a pass, or by rounds of draft, verify and accept (DFlash §3).

Time per token = (draft time + verify time) / τ, where τ is the mean of the tokens gained a round.

The anchor is the newest token: the target has chosen it, but not yet read it. `length` counts the
tokens before it, which are exactly the valid rows of the target's cache and of the drafter's.

Why the output is exactly the target's
--------------------------------------
Plain decoding emits x[n + 1] = choose(target(x[0 … n]), noise[n + 1]), where the noise, if there is
a temperature, depends on the seed and the position alone. In a verifying pass, each drafted token
sees the cache, the drafts that lead to it and itself, at the positions they would have in the text.
So its row of logits is the one that plain decoding would compute *if* the text went that way.

A round emits only the target's own choices, never a draft as such. The choice at the anchor follows
the true text, so it is plain decoding's next token. If a draft equals that token, the text does go
that way, so the choice at that draft is plain decoding's token after; and so on, by induction.
Drafts decide how many tokens a pass yields, and never which. (In floating point, one row and
several rows round differently, which can tip a near-tie.)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from drafter import Drafter, block_mask
from model import Cache, Mask, Target, causal
from sampler import Sampler

PREFILL_CHUNK = 512  # a long prompt is read in pieces, so that its mask stays small


class Draft(NamedTuple):
    """N tokens to verify. The first is the anchor, and each other follows its parent.

    The papers' draft is a chain, with parents 0, 0, 1, 2, …. Branches come free (trees.py).
    """

    tokens: Tensor  # (N,)
    parents: Tensor  # (N,)
    finite: Tensor  # false if the drafter overflowed, which verification would otherwise hide


@dataclass
class Round:
    tokens: list[int]  # what the round gained: the accepted drafts, then one more from the target
    drafted: int = 0  # how many of them were drafts
    draft: list[int] = field(default_factory=list)  # all that was verified, from the anchor on
    parents: list[int] = field(default_factory=list)
    finite: bool = True


class Proposer:
    """The papers' proposal: the drafter's most likely token for each slot of one block."""

    def __init__(self, target: Target, drafter: Drafter) -> None:
        self.target, self.drafter = target, drafter
        self.size, self.taps = drafter.config.block, drafter.config.taps  # the most it proposes

    def allocate(self, capacity: int) -> None:
        self.cache = Cache(self.drafter.config, capacity, self.drafter.norm.weight)

    def observe(self, features: Tensor, positions: Tensor) -> None:
        """Appends the target's features to the drafter's context."""
        for layer, (k, v) in enumerate(self.drafter.inject(features, positions)):
            self.cache.write(layer, positions, k, v)

    def fill_block(self, text: Tensor, length: Tensor, keys: Tensor) -> Tensor:
        """The drafter's hidden states (B - 1, H). The block's own keys and values are not kept."""
        config, S, position = self.drafter.config, keys.shape[0], length[None]
        context = [self.cache.read(layer, S) for layer in range(config.layers)]
        attend = Mask(config, block_mask(position, S, config.block), self.drafter.norm.weight.dtype)
        return self.drafter(self.target, text[position], position, context, attend)[0, 0]

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        hidden = self.fill_block(text, length, keys)
        best, tokens = self.target.lm_head(hidden.to(self.target.norm.weight.dtype)).max(-1)
        parents = (keys[: self.size] - 1).clamp(min=0)
        return Draft(torch.cat([text[length], tokens]), parents, best.isfinite().all())

    def worth_drafting(self, last: Round | None) -> bool:
        """Asked before each round, with the one before it. The papers always draft."""
        return True


def ancestry(parents: Tensor) -> Tensor:
    """(N, N): true where j is i or leads to it. For a chain, this is the causal triangle."""
    nodes = torch.arange(len(parents), device=parents.device)
    reach = nodes[:, None] == nodes
    for _ in range((len(parents) - 1).bit_length()):  # each step doubles the distance covered
        reach, parents = reach | reach[parents], parents[parents]
    return reach


def accept(draft: Draft, ancestors: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """The longest path from the anchor on which every token is the target's choice at its parent.

    Returns (N,) node numbers that start with that path, and the path's length.

        draft     on   the  mat  and          the anchor is "on"
        choices   the  mat  .    it           "and" is not ".", so the round gains "the mat ."
    """
    wrong = draft.tokens != choices[draft.parents]
    right_so_far = ~(ancestors & wrong)[:, 1:].any(1)
    count, last = (ancestors.sum(1) * right_so_far).max(0, keepdim=True)
    on_path = ancestors[last][0]
    return on_path.int().argsort(descending=True, stable=True), count


class Decoder:
    """Decodes one text at a time, of up to `capacity` tokens. With no proposer, plainly.

    The steps keep their state on the device and have fixed shapes, so they can be compiled whole.
    `keys` is arange(S), for an S that covers the text and the draft.
    """

    def __init__(
        self,
        target: Target,
        proposer: Proposer | None = None,
        sampler: Sampler | None = None,
        capacity: int = 2048,
    ) -> None:
        self.target, self.proposer, self.sampler = target, proposer, replace(sampler or Sampler())
        self.size, self.taps = (proposer.size, proposer.taps) if proposer else (1, ())
        like, rows = target.norm.weight, capacity + self.size  # the last draft may pass the end
        self.capacity, self.device = capacity, like.device
        self.cache = Cache(target.config, rows, like)
        self.text = torch.zeros(rows, dtype=torch.long, device=like.device)
        self.length = torch.zeros(1, dtype=torch.long, device=like.device)
        self.sampler.allocate(self.size, target.config.vocab_size, like)
        if proposer:
            proposer.allocate(rows)

    def choose(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """The target's own token after each of the positions."""
        return self.sampler(self.target.lm_head(hidden), positions + 1)

    def prefill(self, prompt: Sequence[int]) -> Tensor:
        self.text.zero_()[: len(prompt)] = torch.tensor(prompt)
        for start in range(0, len(prompt), PREFILL_CHUNK):
            positions, mask = causal(start, min(start + PREFILL_CHUNK, len(prompt)), self.device)
            tokens = self.text[None, positions]
            hidden, features = self.target(tokens, positions, mask, self.cache, self.taps)
            if self.proposer:
                self.proposer.observe(features, positions)
        self.length.fill_(len(prompt))
        self.text[self.length] = anchor = self.choose(hidden[0, -1:], positions[-1:])
        return anchor

    def plain_step(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Reads the anchor, and returns the next token and the anchor's features."""
        position = self.length.clone()
        tokens, mask = self.text[None, position], keys <= position[None]
        hidden, features = self.target(tokens, position, mask, self.cache, self.taps)
        self.length += 1
        self.text[self.length] = anchor = self.choose(hidden[0], position)
        return anchor, features

    def speculative_step(self, keys: Tensor) -> Tensor:
        """One round. Returns all that the host needs in one tensor, so that it waits only once."""
        assert self.proposer is not None
        # 1. Draft.
        draft = self.proposer.propose(self.text, self.length, keys)
        N = len(draft.tokens)
        rows, ancestors = self.length + keys[:N], ancestry(draft.parents)

        # 2. Verify, in one pass. A token sees the text before the anchor, and its own ancestors.
        #              cache     draft
        #    anchor    x x x     x . . .
        #    draft 1   x x x     x x . .
        #    draft 2   x x x     x x x .
        positions = self.length + ancestors.sum(1) - 1
        mask = (keys < self.length).repeat(N, 1).index_copy(1, rows, ancestors)
        hidden, features = self.target(draft.tokens[None], positions, mask, self.cache, self.taps)
        choices = self.choose(hidden[0], positions)

        # 3. Accept. The last choice on the path, which matched no draft, is the next anchor.
        path, count = accept(draft, ancestors, choices)
        self.text[rows + 1] = choices[path]

        # 4. Line up the path's cache rows and features. The rest is dropped by not counting it.
        self.cache.move(rows[path], rows)
        self.proposer.observe(features[:, path], rows)
        self.length += count
        return torch.stack(
            [choices[path], draft.tokens, draft.parents, count.expand(N), draft.finite.expand(N)]
        )

    def rounds(self, length: int) -> Iterator[Round]:
        """Rounds without end, after a prefill of `length` tokens."""
        last = None
        unseen: list[Tensor] = []  # the features of plain steps, which wait for the next draft
        while True:
            keys = torch.arange(length + self.size, device=self.device)
            if self.proposer and self.proposer.worth_drafting(last):
                if unseen:
                    self.proposer.observe(torch.cat(unseen, 1), keys[length - len(unseen) : length])
                    unseen.clear()
                chosen, draft, parents, count, finite = self.speculative_step(keys).tolist()
                last = Round(chosen[: count[0]], count[0] - 1, draft, parents, bool(finite[0]))
            else:
                anchor, features = self.plain_step(keys)
                unseen.append(features)
                last = Round(anchor.tolist())
            length += len(last.tokens)
            yield last

    @torch.inference_mode()
    def generate(
        self, prompt: Sequence[int], max_new_tokens: int, seed: int = 0, index: int = 0
    ) -> Iterator[Round]:
        """Yields the prefill's token, then each round, up to a stop token or `max_new_tokens`.

        `seed` and `index`, the sample's number in its run, fix every random draw.
        """
        if not prompt or len(prompt) + max_new_tokens > self.capacity:
            raise ValueError(f"need a prompt, and {self.capacity} tokens at most with the answer")
        length, end = len(prompt), len(prompt) + max_new_tokens
        self.sampler.start(seed, index, length)
        rounds = self.rounds(length)
        while length < end:
            self.sampler.draw_until(length + self.size)
            gained = Round(self.prefill(prompt).tolist()) if length == len(prompt) else next(rounds)
            stops = [i + 1 for i, t in enumerate(gained.tokens) if t in self.target.config.stop_ids]
            gained.tokens = gained.tokens[: min([end - length, *stops])]
            gained.drafted = min(gained.drafted, len(gained.tokens))
            length = end if stops else length + len(gained.tokens)
            yield gained
