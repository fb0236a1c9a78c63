"""Context lookup: if the last few tokens have occurred before, what followed may follow again.

Every earlier occurrence votes for the token after it, a longer match with more weight. This
supplies the copying that a briefly trained drafter has not learned. W is the number of paths.
"""

from itertools import pairwise, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST = 12  # a longer match counts as this long
VOTE = 3.0  # a match one token longer has this many times the vote


def match_lengths(text: Tensor, length: Tensor, keys: Tensor) -> Tensor:
    """(1, S): for each position up to the anchor's, how many of the tokens just before it equal the
    text's last ones, the anchor included."""
    padded = F.pad(text[: keys.shape[0]], (LONGEST, 0), value=-1)
    before = padded.unfold(0, LONGEST, 1)  # (S + 1, LONGEST): the tokens before each position
    same = (before[:-1] == before[length + 1]).flip(1)  # (S, LONGEST), nearest first
    return (same.cumprod(1).sum(1) * (keys <= length))[None]


def extend(matches: Tensor, tokens: Tensor, context: Tensor) -> Tensor:
    """The match lengths (W, S) once each path has grown by its token. `context` (S,) is the text,
    with -1 from the anchor on, since what follows the anchor is not known."""
    grown = (matches + 1).clamp(max=LONGEST) * (context == tokens[:, None])
    return F.pad(grown, (1, -1))


def copied(text: list[int], drafts: list[int]) -> int:
    """How many of the drafts, from the first on, lookup had a vote for."""
    seen = set(pairwise(text))
    return len([*takewhile(seen.__contains__, pairwise([text[-1], *drafts]))])


def block_matches(text: Tensor, positions: Tensor) -> Tensor:
    """For training, (b, A, B - 1, S): what the two above come to at each slot of the true blocks,
    which stand at `positions` (b, A, B) in the texts (b, S)."""
    before = F.pad(text, (LONGEST, -1), value=-1).unfold(1, LONGEST, 1)  # (b, S, LONGEST)
    matches = text.new_zeros(())
    for tokens in before.unbind(-1):  # farthest first, so that a difference starts the count again
        slots = tokens.gather(1, positions.flatten(1)).view_as(positions)[..., 1:, None]
        matches = (matches + 1) * (slots == tokens[:, None, None])
    return matches * (torch.arange(text.shape[1], device=text.device) <= positions[..., :1, None])


def guess(matches: Tensor, embeddings: Tensor, weights: Tensor) -> Tensor:
    """(W, H): the sum of the context's embeddings (S, H), each times its vote."""
    return weights[0][matches].to(embeddings.dtype) @ embeddings


def vote_shares(matches: Tensor, weights: Tensor, lean: Tensor | None) -> tuple[Tensor, Tensor]:
    """The probability that lookup gives each context token (W, S), and their sum (W, 1)."""
    votes, trust = weights[0][matches], weights[1][matches.amax(-1, keepdim=True)]
    if lean is not None:
        trust = (trust.logit() + lean.float()).sigmoid()
    return votes * (trust / votes.sum(-1, keepdim=True)), trust


def mix(
    q: Tensor, matches: Tensor, columns: Tensor, weights: Tensor, lean: Tensor | None = None
) -> Tensor:
    """Adds the votes to the drafter's probabilities q (W, C); `columns` (S,) is where each context
    token stands in q. `lean` (W, 1) is added to the log-odds of their share."""
    shares, trust = vote_shares(matches, weights, lean)
    return q.addcmul(q, trust, value=-1).index_add_(1, columns, shares)


def vote_weights(like: Tensor, alone: bool) -> Tensor:
    """For each match length: its vote, and the share that lookup gets if it is the longest.

    The shares follow a maximum-likelihood fit on held-out text: beside a drafter, 13% for a match
    of one token and 67% for four. Alone, a short match is worth more.
    """
    m = torch.arange(LONGEST + 1.0, device=like.device)
    trust = 0.92 * m**2 / (m**2 + (2 if alone else 6))
    # No match has a vote of almost 0, so that the votes never add up to nothing.
    return torch.stack([(VOTE**m * (m > 0)).clamp(min=1e-30), trust])
