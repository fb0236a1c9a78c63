"""Decoding: plainly, a token a pass, or by rounds of draft, verify and accept (DFlash §3).

Time per token = (draft time + verify time) / τ, where τ is the mean of the tokens gained a round.

    python sample.py --reference --trace --prompt "..."   # prints every round

`speculate` is the algorithm in one function, to read first and to fork: --reference runs it.
`Decoder`, which is the default, gives the same greedy rounds, and also verifies trees and compiles.
The anchor is the newest token: the target has chosen it, but not yet read it.

Why the output is exactly the target's
--------------------------------------
In a verifying pass, each drafted token sees the cache, the drafts that lead to it and itself, at
the positions they would have in the text. So its row of logits is the one that plain decoding would
compute *if* the text went that way. The anchor's row follows the true text. If the token that it
gives is the draft, the text does go that way, so the draft's row is right too; and so on, by
induction. Drafts decide how many tokens a pass yields, and never how they are distributed. (In
floating point, one row and several rows round differently, which can tip a near-tie.)

Two rules take a token from a row. Greedily they are the same, since p and q are 1 on one token.
1. `speculate` draws a draft x from the drafter's q, and keeps it with probability min(1, p/q). That
   emits x with probability min(p, q), which falls short of the target's p by max(0, p - q). A miss
   draws from just that shortfall, so the sum is p.
2. The papers, and `Decoder`, draft q's best token, and keep it if the target draws it too: rule 1,
   for a q that is 1 there. Our draws depend only on the seed and the position, so even a sampled
   text is plain decoding's, token for token.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from drafter import Drafter, block_mask
from model import Cache, Mask, Target, causal
from sampler import Sampler

PREFILL_CHUNK = 512  # a long prompt is read in pieces, so that its mask stays small
KEY_MULTIPLE = 8  # or else a GPU pads the mask again in every layer


@torch.inference_mode()
def speculate(
    target: Target,
    drafter: Drafter,
    prompt: Sequence[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    watch: Callable[[list[int]], object] = lambda block: None,  # is shown all that is verified
) -> Iterator[list[int]]:
    """Yields the tokens of each round, up to a stop token or `max_new_tokens`."""
    assert prompt, "there is no token to go on from"
    config, like = drafter.config, drafter.norm.weight  # `like` lends its dtype and device
    text, end, B = list(prompt), len(prompt) + max_new_tokens, config.block
    cache = Cache(target.config, end + B, target.norm.weight)  # the target's keys and values
    context = Cache(config, end + B, like)  # the drafter's, made from the target's features
    rng = torch.Generator(like.device).manual_seed(seed)

    def read(tokens: list[int], start: int) -> Tensor:
        """One pass of the target, which fills both caches from row `start` on."""
        positions, mask = causal(start, start + len(tokens), like.device)
        ids = torch.tensor([tokens], device=like.device)
        hidden, features = target(ids, positions, mask, cache, config.taps)
        for layer, (k, v) in enumerate(drafter.inject(features, positions)):
            context.write(layer, positions, k, v)
        return hidden[0]

    def chances(hidden: Tensor) -> Tensor:
        """softmax(logits / temperature), after top-k and top-p. At 0, the best token has all."""
        logits = target.lm_head(hidden.to(target.norm.weight))
        return Sampler(temperature, top_k, top_p).probabilities(logits)

    def draw(p: Tensor) -> list[int]:
        """A token for each row, in proportion to its entries."""
        return (p.multinomial(1, generator=rng)[:, 0] if temperature else p.argmax(1)).tolist()

    gained = draw(chances(read(text, 0)[-1:]))  # the prefill gives the first anchor
    while gained := gained[: end - len(text)]:
        for i, token in enumerate(gained):
            if token in target.config.stop_ids:
                yield gained[: i + 1]
                return
        yield gained
        text += gained
        if len(text) == end:
            return
        a = len(text) - 1  # the anchor's position. No rollback: rows from a on are overwritten.

        # 1. Draft: fill in [anchor, MASK, …, MASK], seeing the features of the text before it.
        anchor, position = (torch.tensor([[x]], device=like.device) for x in (text[a], a))
        seen = [context.read(layer, a) for layer in range(config.layers)]
        attend = Mask(config, block_mask(position, a, B), like.dtype)  # attention, under `sees`
        q = chances(drafter(target, anchor, position, seen, attend)[0, 0].nan_to_num())
        drafts = draw(q)  # B - 1 tokens

        # 2. Verify: the target's own p after the anchor, and after each draft, in one pass.
        watch(block := [text[a], *drafts])
        p = chances(read(block, a))  # (B, vocabulary)

        # 3. Accept drafts up to the first miss. The next row, or its shortfall, gives a new anchor.
        gained = []
        for k, x in enumerate(drafts):
            if torch.rand((), generator=rng, device=like.device) >= p[k, x] / q[k, x]:
                p[k] = (p[k] - q[k]).clamp(min=1e-20 * p[k])  # not all 0, however it rounds
                break
            gained.append(x)
        gained += draw(p[len(gained), None])


# From here on, the same for a tree of drafts, and with no read from the device within a round. No
# shape depends on what is accepted, so a round can be compiled whole. Three tensors recur:
#
#    text    (capacity,)  the tokens so far
#    length  (1,)         how many precede the anchor: exactly the valid rows of the target's cache
#    keys    (S,)         arange(S), the cache rows that a step attends over; keys[:N] is arange(N)


class Draft(NamedTuple):
    """N tokens to verify. The first is the anchor, and each other follows its parent.

    The papers' draft is a chain. The same code verifies a tree, so it is written for one:

                  a chain                 a tree
        node      0   1    2    3         0   1    2    3        on ─ the ─ mat
        tokens    on  the  mat  and       on  the  mat  a         └── a
        parents   0   0    1    2         0   0    1    0

    The anchor is its own parent, and a parent comes before its children.
    """

    tokens: Tensor  # (N,)
    parents: Tensor  # (N,)
    finite: Tensor  # (), for a warning: a drafter that overflows gives the right text, slowly


@dataclass
class Round:
    tokens: list[int]  # the accepted drafts, then the target's own, unless the answer ends first
    drafted: int = 0  # how many of them were drafts
    draft: list[int] = field(default_factory=list)  # all that was verified, from the anchor on
    parents: list[int] = field(default_factory=list)
    finite: bool = True


class BaseProposer:
    """Whatever guesses tokens for a `Decoder`. A subclass sets `size` and writes `propose`."""

    size = 1  # the most that it proposes, the anchor included
    taps: tuple[int, ...] = ()  # the target's layers that it observes
    sampler: Sampler | None = None  # the decoder's, whose noise is drawn before each round

    def allocate(self, capacity: int) -> None:
        """Called once, with the most positions that a text will have."""

    def observe(self, features: Tensor, positions: Tensor) -> None:
        """Given the taps (1, N, T, H) of what the target has read, at these positions (N,)."""

    def worth_drafting(self, last: Round | None) -> bool:
        """Asked before each round, with the one before it. The papers always draft."""
        return True

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        raise NotImplementedError(f"{type(self).__name__}.propose")


def chain(tokens: Tensor, finite: Tensor | None = None) -> Draft:
    """The draft in which each of the tokens, from the anchor on, follows the one before."""
    parents = torch.arange(-1, len(tokens) - 1, device=tokens.device).clamp(min=0)  # 0, 0, 1, 2, …
    return Draft(tokens, parents, parents[0] == 0 if finite is None else finite)


class Proposer(BaseProposer):
    """The papers' proposal: the drafter's most likely token for each slot of one block."""

    def __init__(self, target: Target, drafter: Drafter) -> None:
        self.target, self.drafter = target, drafter
        self.size, self.taps = drafter.config.block, drafter.config.taps

    def allocate(self, capacity: int) -> None:
        self.cache = Cache(self.drafter.config, capacity, self.drafter.norm.weight)

    def observe(self, features: Tensor, positions: Tensor) -> None:
        """Appends the target's features to the drafter's context."""
        for layer, (k, v) in enumerate(self.drafter.inject(features, positions)):
            self.cache.write(layer, positions, k, v)

    def mask(self, length: Tensor, keys: Tensor) -> Tensor:
        return block_mask(length[None], keys.shape[0], self.drafter.config.block)

    def fill_block(self, text: Tensor, length: Tensor, keys: Tensor) -> Tensor:
        """The drafter's hidden states (B - 1, H). The block's own keys and values are not kept."""
        config, S = self.drafter.config, keys.shape[0]
        position = length[None]  # (1, 1): one text, one block
        context = [self.cache.read(layer, S) for layer in range(config.layers)]
        attend = Mask(config, self.mask(length, keys), self.drafter.norm.weight.dtype)
        hidden = self.drafter(self.target, text[position], position, context, attend)
        return hidden[0, 0]  # of (1, 1, B - 1, H)

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        hidden = self.fill_block(text, length, keys)
        logits = self.target.lm_head(hidden.to(self.target.norm.weight.dtype))  # (B - 1, vocab)
        best, tokens = logits.max(-1)
        return chain(torch.cat([text[length], tokens]), best.isfinite().all())


def ancestry(parents: Tensor) -> Tensor:
    """(N, N): true where j is i or leads to it. For a chain, this is the causal triangle."""
    nodes = torch.arange(len(parents), device=parents.device)
    reach = nodes[:, None] == nodes
    for step in range((len(parents) - 1).bit_length()):  # log2(N) steps cover any depth:
        parents = parents[parents] if step else parents  # look twice as far as before,
        reach = reach | reach[parents]  # and add all that is reached from there
    return reach


def accept(draft: Draft, ancestors: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """The longest path from the anchor on which every token is the target's choice at its parent.

    Returns (N,) node numbers that start with that path, and the path's length.

        draft     on   the  mat  and          the anchor is "on"
        choices   the  mat  .    it           "and" is not ".", so the round gains "the mat ."
    """
    wrong = draft.tokens != choices[draft.parents]  # (N,), and meaningless at the anchor
    right_so_far = ~(ancestors & wrong)[:, 1:].any(1)  # (N,) no miss on the way, the anchor aside
    path_lengths = ancestors.sum(1) * right_so_far  # (N,), 0 after a miss
    count, last = path_lengths.max(0, keepdim=True)
    on_path = ancestors[last][0]  # (N,)
    # nonzero() would have a varying shape. A stable sort puts the path first, and in order.
    return on_path.int().argsort(descending=True, stable=True), count


class Decoder:
    """Decodes one text at a time, of up to `capacity` tokens. With no proposer, plainly."""

    def __init__(
        self,
        target: Target,
        proposer: BaseProposer | None = None,
        sampler: Sampler | None = None,
        capacity: int = 2048,
    ) -> None:
        self.target, self.proposer = target, proposer
        self.sampler = replace(sampler or Sampler())  # a copy, as it will hold this decoder's noise
        self.size, self.taps = (proposer.size, proposer.taps) if proposer else (1, ())
        like = target.norm.weight  # for its dtype and device
        rows = capacity + self.size + KEY_MULTIPLE  # the last draft may pass the end
        self.capacity, self.device = capacity, like.device
        self.cache = Cache(target.config, rows, like)
        self.text = torch.zeros(rows, dtype=torch.long, device=like.device)
        self.length = torch.zeros(1, dtype=torch.long, device=like.device)
        self.sampler.allocate(self.size, target.config.vocab_size, like)
        self.texts = 0  # how many have been begun: only the newest owns the caches
        self.known = 0  # how many of the text's first tokens both caches hold
        if proposer:
            proposer.sampler = self.sampler
            proposer.allocate(rows)

    def choose(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """The target's own token after each of the positions: the argmax of its logits, or of
        logits / temperature + Gumbel noise, which is a sample from their softmax."""
        return self.sampler(self.target.lm_head(hidden), positions + 1)

    def prefill(self, prompt: Sequence[int], kept: int = 0) -> Tensor:
        """Reads the prompt, but for `kept` tokens that are cached. Returns the first anchor."""
        self.known = kept
        self.text[kept:] = 0
        self.text[kept : len(prompt)] = torch.tensor(prompt[kept:])
        for start in range(kept, len(prompt), PREFILL_CHUNK):
            positions, mask = causal(start, min(start + PREFILL_CHUNK, len(prompt)), self.device)
            tokens = self.text[None, positions]
            hidden, features = self.target(tokens, positions, mask, self.cache, self.taps)
            if self.proposer:
                self.proposer.observe(features, positions)
        self.known = len(prompt)
        self.sampler.follow(self.text, mask[-1:])
        anchor = self.choose(hidden[0, -1:], positions[-1:])
        self.length.fill_(len(prompt))
        self.text[self.length] = anchor
        return anchor

    def plain_step(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Reads the anchor, and returns the next token and the anchor's features."""
        position = self.length.clone()
        tokens, mask = self.text[None, position], keys <= position[None]
        hidden, features = self.target(tokens, position, mask, self.cache, self.taps)
        self.sampler.follow(self.text, mask)
        anchor = self.choose(hidden[0], position)
        self.length += 1
        self.text[self.length] = anchor
        return anchor, features

    def speculative_step(self, keys: Tensor) -> Tensor:
        """One round. Returns all that the host needs in one tensor, so that it waits only once."""
        assert self.proposer is not None
        # 1. Draft.
        draft = self.proposer.propose(self.text, self.length, keys)
        N = len(draft.tokens)
        rows = self.length + keys[:N]  # (N,) a cache row for each node
        ancestors = ancestry(draft.parents)  # (N, N)

        # 2. Verify, in one pass. A token sees the text before the anchor, and its own ancestors.
        #           cache     on the mat  a     depth
        #    on     x x x     x   .   .   .     0
        #    the    x x x     x   x   .   .     1
        #    mat    x x x     x   x   x   .     2
        #    a      x x x     x   .   .   x     1       a branch; a chain has the causal triangle
        positions = self.length + ancestors.sum(1) - 1  # the anchor's + depth; in a chain, `rows`
        mask = (keys < self.length).repeat(N, 1).index_copy(1, rows, ancestors)  # (N, S)
        hidden, features = self.target(draft.tokens[None], positions, mask, self.cache, self.taps)
        if self.sampler.repetition_penalty != 1:  # a node's history is what it sees: its own path
            self.sampler.follow(self.text.index_copy(0, rows, draft.tokens), mask)
        choices = self.choose(hidden[0], positions)

        # 3. Accept. The last choice on the path, which matched no draft, is the next anchor.
        path, count = accept(draft, ancestors, choices)
        self.text[rows + 1] = chosen = choices[path]  # all N, for a fixed shape; `count` matter

        # 4. Line up the path's cache rows and features. The rest is dropped by not counting it.
        self.cache.move(rows[path], rows)  # in a chain, nothing moves
        self.proposer.observe(features[:, path], rows)
        self.length += count
        lengths, finite = count.expand(N), draft.finite.expand(N)
        return torch.stack([chosen, draft.tokens, draft.parents, lengths, finite])  # (5, N)

    def rounds(self, length: int) -> Iterator[Round]:
        """Rounds without end, after a prefill of `length` tokens.

        Beyond the papers, a proposer may skip rounds that would not pay (beyond/pace.py). The
        features of those plain steps wait in `unseen`, and enter its context before its next draft.
        """
        last = None
        unseen: list[Tensor] = []
        while True:
            S = math.ceil((length + self.size) / KEY_MULTIPLE) * KEY_MULTIPLE
            keys = torch.arange(S, device=self.device)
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
            self.known = length - len(unseen) * bool(self.taps)
            yield last

    def read_again(self, length: int) -> Round:
        """After logits that were NaN, which passes any mask: it may be a draft's, or stale."""
        for cache in (self.cache, getattr(self.proposer, "cache", self.cache)):
            for keys, values in cache.layers:
                keys.zero_(), values.zero_()
        return Round(self.prefill(self.text[:length].tolist()).tolist())

    @torch.inference_mode()
    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        seed: int = 0,
        index: int = 0,
        reuse: bool = False,
    ) -> Iterator[Round]:
        """Yields the prefill's token, then each round, up to a stop token or `max_new_tokens`.

        `seed` and `index`, the sample's number in its run, fix every random draw. With `reuse`,
        what the prompt has in common with the last text is not read again.
        """
        if not prompt or len(prompt) + max_new_tokens > self.capacity:
            raise ValueError(f"need a prompt, and {self.capacity} tokens at most with the answer")
        written, end = len(prompt), len(prompt) + max_new_tokens
        kept = len(commonprefix([self.text[: self.known].tolist(), [*prompt[:-1]]])) if reuse else 0
        self.sampler.start(seed, index, written)
        self.texts += 1
        rounds, this_text = self.rounds(len(prompt)), self.texts
        while written < end:
            if self.texts != this_text:
                raise RuntimeError("a newer text has taken this decoder. Finish one at a time.")
            self.sampler.draw_until(written + self.size)  # noise for every position within reach
            if written > len(prompt):
                gained = next(rounds)
            else:
                gained = Round(self.prefill(prompt, kept).tolist())
            if -1 in gained.tokens:
                gained, rounds = self.read_again(written), self.rounds(written)
            # A round may run past a stop token or the limit, and is cut there.
            stops = [i for i, t in enumerate(gained.tokens) if t in self.target.config.stop_ids]
            if stops:
                end = min(end, written + stops[0] + 1)
            gained.tokens = gained.tokens[: end - written]
            if -1 in gained.tokens:
                raise FloatingPointError("the target's logits are not finite")
            gained.drafted = min(gained.drafted, len(gained.tokens))
            written += len(gained.tokens)
            yield gained
