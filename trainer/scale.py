"""What a training step needs at the papers' scale: 512 blocks a sample, and 152K logits a slot."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from drafter import Attend, DrafterConfig, block_mask, sees
from model import Mask

DENSE_SLOTS = 2048  # a sample; up to this, a dense mask wastes little, and needs no Triton
CHUNK_LOGITS = 2**27  # held at a time: 512 MB in float32
_compiled: Any = functools.cache(torch.compile)


def block_attention(config: DrafterConfig, anchors: Tensor, S: int, dtype: torch.dtype) -> Attend:
    """Attention under the drafter's mask, for the anchors' positions (b, A) in a text of S."""
    if anchors.is_cuda and anchors.shape[1] * config.block > DENSE_SLOTS:
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cuda") else dtype
        return sparse_attention(anchors, S, config.block, dtype)
    return Mask(config, block_mask(anchors, S, config.block), dtype)


def sparse_attention(anchors: Tensor, S: int, B: int, dtype: torch.dtype) -> Attend:
    """FlexAttention skips the tiles that the mask hides, which are nearly all between blocks."""
    b, A = anchors.shape
    slot_anchors = anchors.repeat_interleave(B, 1)

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(slot_anchors[sample, query.clamp(max=A * B - 1)], query, key, S, B)

    tiles = create_block_mask(visible, b, None, A * B, S + A * B, anchors.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Only compiled is it sparse. A CPU runs it as it is, to check it against the dense mask.
        eager = q.is_cuda and not torch.compiler.is_compiling()
        flex = _compiled(flex_attention) if eager else flex_attention
        return flex(q.to(dtype), k.to(dtype), v.to(dtype), block_mask=tiles, enable_gqa=True)

    return attend


def loss_and_hits(
    hidden: Tensor, head: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Each hidden state's cross-entropy, and whether its label has the highest logit. Where the
    logits are too many to keep, they are made in chunks, and again for the backward pass."""

    def chunk_loss(h: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = F.linear(h.to(head.dtype), head).float()
        hits = logits.detach().gather(1, y[:, None])[:, 0] == logits.detach().amax(1)
        return F.cross_entropy(logits if bias is None else logits + bias, y, reduction="none"), hits

    rows = max(1, CHUNK_LOGITS // len(head))
    hidden, flat = hidden.flatten(0, -2), labels.flatten()
    if len(flat) <= rows:
        losses, hits = chunk_loss(hidden, flat)
    else:
        chunks = zip(hidden.split(rows), flat.split(rows), strict=True)
        parts = [checkpoint(chunk_loss, h, y, use_reentrant=False) for h, y in chunks]
        losses, hits = map(torch.cat, zip(*parts, strict=True))
    return losses.view_as(labels), hits.view_as(labels)
