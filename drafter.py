"""The block-diffusion drafter: DFlash (arXiv 2602.06036) and DFlare (arXiv 2606.02091).

It fills in a block [anchor, MASK, …, MASK] in one pass, a single step of denoising, where the
anchor is the text's newest token. It never reads the earlier tokens. It reads the target's features
of them, which enter every layer as extra keys and values: its *context*. It has no embedding and no
head, but borrows the target's, frozen.

DFlare differs in three `Parts`: two here, and one in the loss (train.py).

    python train.py --drafter dflash   # or dflare

Shapes, beyond model.py's: B block length, A blocks in a pass (1 when decoding), D draft layers.
Here S counts the context's keys only, so a pass attends over S + A·B.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from model import Layer, Rotary, StackConfig, Target

KeysValues = tuple[Tensor, Tensor]  # each (b, g, S, d)
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, k, v) under some mask


class Parts(NamedTuple):
    fusion: str  # the rule by which the taps become the context: see `Drafter.fuse`
    own_kv: bool  # the context has its own W_k and W_v
    rising: bool  # later slots weigh more as training goes on


DFLASH, DFLARE = Parts("fc", False, False), Parts("mix", True, True)


@dataclass(frozen=True, kw_only=True)
class DrafterConfig(StackConfig):
    flare: bool  # DFlare, or else DFlash
    block: int  # B: the anchor and B - 1 drafts
    taps: tuple[int, ...]  # the target layers whose outputs the drafter reads
    mask_id: int
    target_layers: int  # the target's depth, which is checked on loading
    fusion: str | None = None  # each of the three parts follows `flare`, unless it is set
    own_kv: bool | None = None
    rising: bool | None = None
    bare_table: bool = False  # it skips the scale that a target such as Gemma gives its embeddings

    @property
    def parts(self) -> Parts:
        chosen = {name: v for name in Parts._fields if (v := getattr(self, name)) is not None}
        return (DFLARE if self.flare else DFLASH)._replace(**chosen)


def spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """Up to `count` layers, spread evenly from the second to the third from last (DFlash §4.1)."""
    first, last = 1, target_layers - 3
    if last - first + 1 < count:  # a shallow target: any layer but the last will do
        first, last = 0, max(0, target_layers - 2)
    count = min(count, last - first + 1)
    if count == 1:
        return ((first + last + 1) // 2,)
    return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))


def sees(anchor: Tensor, query: Tensor, key: Tensor, S: int, B: int) -> Tensor:
    """The drafter's mask (DFlash §4.2), for a query whose block is anchored at position `anchor`.

    Keys are [context | block 1 | block 2 | …]. A block sees the context strictly before its anchor
    (the target has not read the anchor yet), and all of itself, in both directions:

                   context      block 1   block 2
                  0 1 2 3 4     2 m m     4 m m
        block 1   x x . . .     x x x     . . .      anchor at 2
        block 2   x x x x .     . . .     x x x      anchor at 4

    Training puts many blocks through one pass. Decoding is the same with one block.
    """
    before_anchor = key < anchor
    own_block = (key >= S) & ((key - S) // B == query // B)
    return before_anchor | own_block


def block_mask(positions: Tensor, S: int, B: int) -> Tensor:
    """`sees` for every query and key, (b, A·B, S + A·B), given the anchors' positions (b, A)."""
    query = torch.arange(positions.shape[1] * B, device=positions.device)[:, None]
    key = torch.arange(S + positions.shape[1] * B, device=positions.device)
    return sees(positions[:, query // B], query, key, S, B)


class InjectedAttention(nn.Module):
    """KV injection (DFlash §4.1, A.3). With u the block and z the fused target features:

    Q = W_q u        K = [W_k z; W_k u]        V = [W_v z; W_v u]
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        H, h, g, d = config.width, config.heads, config.kv_heads, config.head_dim
        self.own_kv, self.head_dim = config.parts.own_kv, d
        self.q_proj = nn.Linear(H, h * d, bias=False)
        self.k_proj = nn.Linear(H, g * d, bias=False)
        self.v_proj = nn.Linear(H, g * d, bias=False)
        self.o_proj = nn.Linear(h * d, H, bias=False)
        self.q_norm = nn.RMSNorm(d, config.norm_eps)
        self.k_norm = nn.RMSNorm(d, config.norm_eps)
        if self.own_kv:  # DFlare gives z its own W_k and W_v
            self.k_proj_target = nn.Linear(H, g * d, bias=False)
            self.v_proj_target = nn.Linear(H, g * d, bias=False)

    def heads(self, projection: nn.Module, x: Tensor) -> Tensor:
        """Projects x (b, N, H), and splits it into heads."""
        y = projection(x).to(x.dtype)  # mixed precision gives bfloat16, too coarse for RoPE
        return y.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # (b, heads, N, d)

    def inject(self, z: Tensor, rotate: Rotary) -> KeysValues:
        """The context's keys and values. They do not depend on the block, so they are cached."""
        k = self.heads(self.k_proj_target if self.own_kv else self.k_proj, z)
        v = self.heads(self.v_proj_target if self.own_kv else self.v_proj, z)
        return rotate(self.k_norm(k)), v

    def forward(self, u: Tensor, context: KeysValues, rotate: Rotary, attend: Attend) -> Tensor:
        q = rotate(self.q_norm(self.heads(self.q_proj, u)))  # (b, h, A·B, d)
        k = rotate(self.k_norm(self.heads(self.k_proj, u)))
        v = self.heads(self.v_proj, u)
        context_k, context_v = context
        k, v = torch.cat([context_k, k], 2), torch.cat([context_v, v], 2)  # (b, g, S + A·B, d)
        return self.o_proj(attend(q, k, v).transpose(1, 2).flatten(2))  # (b, A·B, H)


class Drafter(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        H, T, D = config.width, len(config.taps), config.layers
        if config.parts.fusion == "fc":
            self.fc = nn.Linear(T * H, H, bias=False)
        elif config.parts.fusion == "mix":  # early layers start by favouring early taps
            weights = torch.zeros(D, T)
            for i in range(D):
                weights[i, i * T // D] = 2.0
            self.layer_fusion_weights = nn.Parameter(weights)
        else:
            raise NotImplementedError(f"the fusion rule {config.parts.fusion!r}")
        self.hidden_norm = nn.RMSNorm(H, config.norm_eps)
        self.layers = nn.ModuleList(Layer(config, InjectedAttention(config)) for _ in range(D))
        self.norm = nn.RMSNorm(H, config.norm_eps)

    def fuse(self, features: Tensor) -> list[Tensor]:
        """From the taps h_1 … h_T, (b, S, T, H), to each draft layer's context z, (b, S, H)."""
        if self.config.parts.fusion == "mix":  # DFlare: z_i = RMSNorm(Σ_j softmax(W[i])_j h_j)
            shares = self.layer_fusion_weights.softmax(-1)  # (D, T)
            mixed = shares.expand(*features.shape[:2], -1, -1) @ features  # (b, S, D, H)
            return list(self.hidden_norm(mixed.to(features.dtype)).unbind(2))
        # DFlash §4.1: z = RMSNorm(W_fc [h_1; …; h_T]), the same for every layer
        z = self.hidden_norm(self.fc(features.flatten(2)).to(features.dtype))
        return [z] * self.config.layers

    def inject(self, features: Tensor, positions: Tensor) -> list[KeysValues]:
        """Every layer's context. z skips the layer's input norm, output projection and MLP."""
        features = features.to(self.norm.weight.dtype)
        rotate = Rotary(self.config, positions, features.dtype)
        return [
            cast(InjectedAttention, layer.self_attn).inject(z, rotate)
            for layer, z in zip(self.layers, self.fuse(features), strict=True)
        ]

    def forward(
        self,
        target: Target,
        anchors: Tensor,  # (b, A) tokens
        positions: Tensor,  # (b, A), where they stand
        context: list[KeysValues],
        attend: Attend,  # under the mask of `sees`
    ) -> Tensor:
        """Hidden states (b, A, B - 1, H). Under the target's head, slot k = 1 … B - 1 of the block
        anchored at position a gives the logits of the token at a + k, its own position."""
        config = self.config
        slots = torch.arange(config.block, device=anchors.device)
        blocks = torch.where(slots == 0, anchors[..., None], config.mask_id)  # (b, A, B)
        table = target.embed_tokens
        x = table.weight[blocks] if config.bare_table else table(blocks)
        x = x.flatten(1, 2).to(self.norm.weight.dtype)  # (b, A·B, H)
        rotate = Rotary(config, (positions[..., None] + slots).flatten(1), x.dtype)
        x = self.run_layers(x, context, rotate, attend)
        return self.norm(x).unflatten(1, (-1, config.block))[:, :, 1:]  # all but the anchors

    def run_layers(
        self, x: Tensor, context: list[KeysValues], rotate: Rotary, attend: Attend
    ) -> Tensor:
        for layer, keys_values in zip(self.layers, context, strict=True):
            x = layer(x, keys_values, rotate, attend)
        return x
