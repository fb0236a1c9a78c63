"""The target: a Llama/Qwen-family transformer that also hands out its hidden states.

One forward serves prefill, plain decoding, verification and training. What differs between them
is the positions and the mask. The drafter (drafter.py, next) is built from the same parts.

A *tap* is a layer whose output the drafter reads. Those outputs are the text's *features*.

    python sample.py --drafter none --prompt "..."   # the target by itself

Shapes: b batch, N new tokens, S keys, H width, T taps, h query heads, g key heads, d head width.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class StackConfig:
    """The shape of a stack of layers, the target's or the drafter's."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # the longest text, in tokens
    norm_eps: float = 1e-6
    rope_theta: float = 1e6
    rope_scaling: Any = None  # how RoPE is stretched over a longer text, if it is: formats/rope.py


@dataclass(frozen=True, kw_only=True)
class TargetConfig(StackConfig):
    qk_norm: bool = False  # Qwen3
    qkv_bias: bool = False  # Qwen2.5
    tied: bool = True  # the head is the embedding
    stop_ids: tuple[int, ...] = ()


@functools.cache
def _frequencies(config: StackConfig, device: torch.device) -> Tensor:
    """(d,): the d/2 rates of turning, backwards for a head's first half and then forwards."""
    steps = torch.arange(0, config.head_dim, 2, device=device) / config.head_dim
    frequencies = 1 / config.rope_theta**steps
    if config.rope_scaling:
        frequencies = config.rope_scaling.stretch(frequencies)
    return torch.cat([-frequencies, frequencies])


class Rotary:
    """RoPE at the given positions, (N,) or (b, N). Made once a pass, and used by every layer."""

    def __init__(self, config: StackConfig, positions: Tensor, dtype: torch.dtype) -> None:
        rates = _frequencies.__wrapped__ if torch.compiler.is_compiling() else _frequencies
        angles = positions[..., None, :, None] * rates(config, positions.device)  # (…, 1, N, d)
        # The halves (x1, x2) of a head become (x1, x2)·(cos, cos) + (x2, x1)·(-sin, sin).
        cos, sin = angles.cos(), angles.sin()
        if config.rope_scaling and (gain := config.rope_scaling.attention_factor) != 1:
            cos, sin = cos * gain, sin * gain
        self.cos, self.sin = cos.to(dtype), sin.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        swapped = x.roll(x.shape[-1] // 2, -1)  # (x2, x1)
        return torch.addcmul(x * self.cos, swapped, self.sin)


class Mask:
    """Attention in which token i sees key j where `visible[..., i, j]`. Also made once a pass.

    Calling it gives softmax(q kᵀ / √d + bias) v, where the bias is 0 if visible, and else -inf.
    """

    def __init__(self, config: StackConfig, visible: Tensor, dtype: torch.dtype) -> None:
        # Query heads that share a key head attend as one head with more rows, so that the keys
        # are read once. The mask is repeated to match.
        bias = torch.where(visible, 0.0, -math.inf).to(dtype)
        bias = torch.cat([bias] * (config.heads // config.kv_heads), -2)
        self.bias = bias.view(-1, 1, *bias.shape[-2:])  # (b, 1, h/g·N, S)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        b, h, N, d = q.shape  # k and v are (b, g, S, d)
        grouped = q.reshape(b, k.shape[1], -1, d)  # (b, g, h/g·N, d)
        return F.scaled_dot_product_attention(grouped, k, v, self.bias).reshape(b, h, N, d)


class Cache:
    """Keys and values, allocated once. Their dtype and device are those of `like`.

    Row i holds position i of the accepted text, and drafts wait in the rows after it. Nothing is
    ever erased: rows past the text's length are hidden by the mask, and later overwritten.
    """

    def __init__(self, config: StackConfig, capacity: int, like: Tensor, batch: int = 1) -> None:
        L, g, d = config.layers, config.kv_heads, config.head_dim
        self.store = like.new_zeros(L, 2, batch, g, capacity, d)
        self.layers = [(self.store[i, 0], self.store[i, 1]) for i in range(L)]  # keys, values

    def write(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        keys, values = self.layers[layer]
        keys.index_copy_(2, rows, k)
        values.index_copy_(2, rows, v)

    def read(self, layer: int, length: int) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys.narrow(2, 0, length), values.narrow(2, 0, length)  # (b, g, S, d)

    def move(self, source: Tensor, rows: Tensor) -> None:
        """Copies the rows `source` to `rows`, to close the gaps that rejected drafts leave."""
        self.store.index_copy_(-2, rows, self.store.index_select(-2, source))


@dataclass
class Pass:
    """What every layer of one forward pass shares."""

    rotate: Rotary
    attend: Mask
    cache: Cache | None
    rows: Tensor  # (N,) where in the cache the new keys and values go
    keys: int  # S


class MLP(nn.Module):
    """SwiGLU, with the gate and up projections in one matrix."""

    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down_proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Attention(nn.Module):
    """Grouped-query attention, with the query, key and value projections in one matrix."""

    def __init__(self, config: TargetConfig, index: int) -> None:
        super().__init__()
        h, g, d = config.heads, config.kv_heads, config.head_dim
        self.index = index  # of its layer, and so of its part of the cache
        self.heads, self.qk_norm = (h, g), config.qk_norm
        self.qkv_proj = nn.Linear(config.width, (h + 2 * g) * d, bias=config.qkv_bias)
        self.o_proj = nn.Linear(h * d, config.width, bias=False)
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(d, config.norm_eps)
            self.k_norm = nn.RMSNorm(d, config.norm_eps)

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        b, N, _ = x.shape
        h, g = self.heads
        qkv = self.qkv_proj(x).view(b, N, h + 2 * g, -1).transpose(1, 2)  # (b, h + 2g, N, d)
        qk, v = qkv.split_with_sizes((h + g, g), 1)  # q and k stay together, for one RoPE call
        if self.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, :h]), self.k_norm(qk[:, h:])], 1)
        q, k = at.rotate(qk).split_with_sizes((h, g), 1)  # (b, h, N, d), (b, g, N, d)
        if at.cache:
            at.cache.write(self.index, at.rows, k, v)
            k, v = at.cache.read(self.index, at.keys)  # the earlier tokens', and these
        return self.o_proj(at.attend(q, k, v).transpose(1, 2).flatten(2))  # (b, N, H)


class Layer(nn.Module):
    """A pre-norm layer around the attention it is given, the target's or the drafter's."""

    def __init__(self, config: StackConfig, attention: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, *attention_args: object) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *attention_args)
        return x + self.mlp(self.post_attention_layernorm(x))


class Target(nn.Module):
    def __init__(self, config: TargetConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(
            Layer(config, Attention(config, i)) for i in range(config.layers)
        )
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        if config.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(
        self,
        tokens: Tensor,  # (b, N)
        positions: Tensor,  # (N,); the tokens take the cache's rows from positions[0] on
        mask: Tensor,  # (N, S), true where a token sees a key
        cache: Cache | None = None,
        taps: Sequence[int] = (),
        rows: Tensor | None = None,  # (N,) other cache rows, for texts of different lengths
    ) -> tuple[Tensor, Tensor]:
        """Returns the last hidden states (b, N, H) and the tapped layers' outputs (b, N, T, H).

        Callers apply `lm_head` to the rows whose logits they need.
        """
        x = self.embed_tokens(tokens)
        if rows is None:
            rows = positions[:1] + torch.arange(tokens.shape[1], device=tokens.device)
        rotate = Rotary(self.config, positions, x.dtype)
        attend = Mask(self.config, mask, x.dtype)
        x, features = self.run_layers(x, Pass(rotate, attend, cache, rows, mask.shape[-1]), taps)
        return self.norm(x), features

    def run_layers(self, x: Tensor, at: Pass, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        tapped = {-1: x}  # the embeddings, for a drafter that is to do without features
        for index, layer in enumerate(self.layers):
            x = layer(x, at)
            if index in taps:
                tapped[index] = x  # DFlash §4.1: a layer's output, before any final norm
        if not taps:
            return x, x.new_empty(*x.shape[:2], 0, x.shape[-1])  # T = 0
        return x, torch.stack([tapped[i] for i in taps], 2)

    def logits(self, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        """For texts (b, S): the logits of what follows each position, or each of `at` (b, N)."""
        hidden, _ = self(tokens, *causal(0, tokens.shape[1], tokens.device))
        return self.lm_head(hidden if at is None else hidden.take_along_dim(at[..., None], 1))


def causal(start: int, end: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions and mask of the tokens start … end - 1 of an ordinary text."""
    keys = torch.arange(end, device=device)
    return keys[start:], keys <= keys[start:, None]
