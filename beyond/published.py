"""Published drafters that are more than the papers' network. They only decode, in Python.

DSpark (DeepSeek's DeepSpec) is *shifted*: the anchor's row drafts too, so each row gives the token
after its own. Its Markov head adds W2 · W1[the token before] to a slot's logits.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beyond.trees import Candidates, TreeProposer
from drafter import Attend, Drafter, KeysValues, block_mask
from formats.configs import PublishedConfig
from formats.weights import fill, pop_vocabulary, read_index, without_weights
from model import Mask, Rotary, Target
from speculative import Draft, Proposer, chain


class PublishedDrafter(Drafter):
    config: PublishedConfig
    vocabulary: Tensor  # (C,) the token of each logit

    def __init__(self, config: PublishedConfig, stored: Any = ()) -> None:
        """It has an embedding or a head of its own if that is among the `stored` tensors."""
        super().__init__(config)
        V, H, C = config.vocab_size, config.width, config.draft_tokens or config.vocab_size
        for name, linear in self.named_modules():
            if config.bias and "self_attn" in name and isinstance(linear, nn.Linear):
                linear.bias = nn.Parameter(torch.zeros(linear.out_features))
        self.embed_tokens = nn.Embedding(V, H) if "embed_tokens.weight" in stored else None
        self.lm_head = nn.Linear(H, C, bias=False) if "lm_head.weight" in stored or C < V else None
        if r := config.markov_rank:
            parts = {"markov_w1": nn.Embedding(V, r), "markov_w2": nn.Linear(r, C, bias=False)}
            self.markov_head = nn.ModuleDict(parts)

    @property
    def proposers(self) -> tuple[type, type]:
        return PublishedChain, PublishedTree

    def forward(
        self,
        target: Target,
        anchors: Tensor,
        positions: Tensor,
        context: list[KeysValues],
        attend: Attend,  # which gives way to a mask for each layer
    ) -> Tensor:
        config, S, table = self.config, context[0][0].shape[2], target.embed_tokens
        slots = torch.arange(B := config.block - config.shifted, device=anchors.device)
        blocks = torch.where(slots == 0, anchors[..., None], config.mask_id).flatten(1)
        table = self.embed_tokens or table
        x = table.weight[blocks] if config.bare_table else table(blocks)
        x = x.to(self.norm.weight.dtype) * config.embedding_scale
        at = (positions[..., None] + slots).flatten(1)  # (b, A·B)
        keys = torch.cat([torch.arange(S, device=at.device).expand(len(at), S), at], 1)
        behind, rotate = at[..., None] - keys[:, None], Rotary(config, at, x.dtype)
        masks = config.masks or [(0, False)] * config.layers
        for layer, seen, (window, causal) in zip(self.layers, context, masks, strict=True):
            visible = block_mask(positions, S, B) & ((behind >= 0) | (not causal))
            visible = visible & (behind.abs() < window) if window else visible
            x = layer(x, seen, rotate, Mask(config, visible, x.dtype))
        return self.norm(x).unflatten(1, (-1, B))[:, :, 1 - config.shifted :]

    def logits(self, target: Target, hidden: Tensor) -> Tensor:
        """(slots, C), before the Markov head. The target's own cap is no part of them."""
        config, bare = self.config, getattr(target.lm_head, "bare", target.lm_head)
        logits = self.lm_head(hidden) if self.lm_head else bare(hidden.to(target.norm.weight))
        logits = logits.float() * config.multiplier
        return (logits / config.cap).tanh() * config.cap if config.cap else logits

    def after(self, logits: Tensor, previous: Tensor) -> Tensor:
        """One slot's logits (C,), after each of these tokens (W,): (W or 1, C)."""
        if not self.config.markov_rank:
            return logits[None]
        head = self.markov_head
        return logits + head["markov_w2"](head["markov_w1"](previous)).float()


class PublishedChain(Proposer):
    drafter: PublishedDrafter

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        tokens, drafter = [text[length]], self.drafter
        for logits in drafter.logits(self.target, self.fill_block(text, length, keys)):
            best, column = drafter.after(logits, tokens[-1]).max(-1)
            tokens.append(drafter.vocabulary[column])
        return chain(torch.cat(tokens), best.isfinite().all())


class PublishedTree(TreeProposer):
    drafter: PublishedDrafter

    def candidates(self, text: Tensor, length: Tensor, keys: Tensor) -> Candidates:
        context = text[: keys.shape[0]] * (keys <= length)
        return _Slots(self, self.fill_block(text, length, keys), context)


class _Slots(Candidates):
    """The whole vocabulary, since the Markov head can promote any token."""

    def __init__(self, proposer: PublishedTree, hidden: Tensor, context: Tensor) -> None:
        self.proposer, self.drafter = proposer, proposer.drafter
        self.logits = self.drafter.logits(proposer.target, hidden)
        self.number(self.drafter.vocabulary, context)

    def predict(self, slot: int, previous: Tensor) -> Tensor:
        if slot >= len(self.logits):
            return torch.zeros_like(self.ids, dtype=torch.float32)[None]
        q = self.drafter.after(self.logits[slot], previous).softmax(-1)
        return F.pad(q, (0, self.columns.shape[0]))


def load_published(folder: Path, config: PublishedConfig, like: Tensor) -> PublishedDrafter:
    index = {k: x for k, x in read_index(folder).items() if not k.startswith("confidence_head.")}
    with without_weights():
        drafter = PublishedDrafter(config, index)
    ids = pop_vocabulary(folder, index, config.draft_tokens or config.vocab_size, config.vocab_size)
    drafter.vocabulary = ids.to(like.device)
    return fill(drafter, folder, index, like)
