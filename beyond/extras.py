"""What a drafter may have beyond the papers: a short list of tokens to score, a small network that
corrects each guess for the one before it, and a limit on how far back it looks.

They are stored apart from the drafter, which stays a complete DFlash or DFlare without them.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beyond import lookup
from model import StackConfig


class PreviousTokenHead(nn.Module):
    """Makes slot k depend on the token chosen for slot k - 1.

    The drafter predicts its slots independently, so where the text could go two ways its draft
    mixes them. This corrects a slot, cheaply enough to do for each branch of a tree:

        h'_k = h_k + MLP([norm(h_k); norm(embedding of x_{k-1})])

    One that `reads_lookup` has a third input, the embedding that lookup guesses for x_k, and says
    how far to believe that guess: h'_k · gate / √H is added to the log-odds of lookup's share.
    """

    def __init__(self, width: int, mlp_width: int, reads_lookup: bool = False) -> None:
        super().__init__()
        self.reads_lookup = reads_lookup
        self.up = nn.Linear((2 + reads_lookup) * width, mlp_width, bias=False)
        self.down = nn.Linear(mlp_width, width, bias=False)
        nn.init.zeros_(self.down.weight)  # it starts by correcting nothing
        if reads_lookup:  # and by ignoring the guess, as it will go on doing if a loss gives none
            self.gate = nn.Parameter(torch.zeros(width))
            nn.init.zeros_(self.up.weight[:, 2 * width :])

    def forward(self, hidden: Tensor, previous: Tensor, guess: Tensor | None = None) -> Tensor:
        inputs = [hidden, previous.to(hidden.dtype)]
        if self.reads_lookup:
            inputs.append(torch.zeros_like(hidden) if guess is None else guess.to(hidden.dtype))
        normed = F.rms_norm(torch.stack(inputs, -2), hidden.shape[-1:], eps=1e-6).flatten(-2)
        return hidden + self.down(F.silu(self.up(normed)))

    def lean(self, corrected: Tensor) -> Tensor:
        """(…, 1), for `lookup.mix`."""
        return corrected @ self.gate[:, None] / len(self.gate) ** 0.5

    def losses(
        self,
        hidden: Tensor,  # (b, A, B - 1, H)
        text: Tensor,  # (b, S)
        embeddings: Tensor,  # (b, S, H), the text's
        positions: Tensor,  # (b, A, B), where the true blocks stand in it
        cross_entropy: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Each slot's loss after the true tokens before it. A head that reads lookup is judged on
        the mix of the two, as a search will use it, and so spends nothing on what lookup knows."""
        rows = torch.arange(len(text), device=text.device)[:, None, None]
        previous = embeddings[rows, positions[..., :-1]]
        if not self.reads_lookup:
            return cross_entropy(self(hidden, previous))
        matches, weights = lookup.block_matches(text, positions), lookup.vote_weights(text, False)
        guess = lookup.guess(matches.flatten(1, 2), embeddings.to(hidden.dtype), weights)
        corrected = self(hidden, previous, guess.view_as(hidden))
        shares, trust = lookup.vote_shares(matches, weights, self.lean(corrected))
        right = text[:, None, None] == text[rows, positions[..., 1:], None]  # (b, A, B - 1, S)
        drafted = (1 - trust[..., 0]) * torch.exp(-cross_entropy(corrected))
        return -(drafted + (shares * right).sum(-1)).clamp(min=1e-30).log()


class Extras(nn.Module):
    """`vocabulary` lists the frequent tokens. With those in the context, they are all that is
    scored: on a small target, the full head costs several times the whole drafter.

    With a `window`, the drafter sees only that many of the last positions. One that was trained on
    short texts is misled by distant keys, and on a long prompt is right half as often without it.
    """

    vocabulary: Tensor | None
    window = 0

    def __init__(
        self,
        config: StackConfig,
        vocabulary: Tensor | None = None,
        head_width: int = 0,
        reads_lookup: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("vocabulary", vocabulary)
        self.head = (
            PreviousTokenHead(config.width, head_width, reads_lookup) if head_width else None
        )
