"""EAGLE-3 (arXiv 2503.01840): one causal layer that drafts a token a pass, from the target's taps.

    python train.py --drafter eagle3

Row p reads the token x_p and a state s, and predicts x_{p+1}. In the text, s is the target's fused
features g_{p-1}. In a draft there are none yet, so s is the drafter's own last output:

    row      a - 1      a           a + 1       a + 2
    token    x_{a-1}    anchor  ┌─► draft 1 ┌─► draft 2
    state    g_{a-2}    g_{a-1} │   s_1     │   s_2
                          └─────┘    └──────┘

The authors call that row p - 1. RoPE sees only distances, so the results are the same.
docs/papers.md lists where the training departs from theirs.
"""

from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baselines.stepwise import StepConfig, StepDrafter
from model import MLP, Attention, Cache, Mask, Pass, Rotary, StackConfig, Target, TargetConfig

DECAY = 0.8  # of the loss, with each unrolled step
TAP_RMS = 0.3  # see `Eagle3.even_out`


def eagle_config(target: TargetConfig, block: int, **changes: Any) -> StepConfig:
    """A layer like the target's, which reads a low, a middle and a high one of those."""
    shape = {field.name: getattr(target, field.name) for field in fields(StackConfig)}
    L = target.layers
    taps = tuple(max(0, min(tap, L - 2)) for tap in (1, L // 2 - 1, L - 4))
    shape |= changes | {"layers": 1}
    return StepConfig(**shape, tied=False, block=block, taps=taps)


class EagleLayer(nn.Module):
    """model.Layer, but that its attention reads the token's embedding beside the state."""

    def __init__(self, config: StepConfig) -> None:
        super().__init__()
        H, h, g, d = config.width, config.heads, config.kv_heads, config.head_dim
        self.input_layernorm = nn.RMSNorm(H, config.norm_eps)
        self.hidden_norm = nn.RMSNorm(H, config.norm_eps)
        self.self_attn = Attention(config, 0)
        self.self_attn.qkv_proj = nn.Linear(2 * H, (h + 2 * g) * d, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(H, config.norm_eps)
        self.mlp = MLP(config)

    def inputs(self, embedded: Tensor, states: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embedded), self.hidden_norm(states)], -1)

    def forward(self, embedded: Tensor, states: Tensor, at: Pass) -> Tensor:
        x = states + self.self_attn(self.inputs(embedded, states), at)
        return x + self.mlp(self.post_attention_layernorm(x))


class Eagle3(StepDrafter):
    first = 1  # the first token has no features before it
    scales: Tensor  # (T, 1), which a saved `fc` includes

    def __init__(self, config: StepConfig, vocabulary: Tensor) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        self.register_buffer("scales", torch.ones(len(config.taps), 1), persistent=False)
        self.fc = nn.Linear(len(config.taps) * config.width, config.width, bias=False)
        self.midlayer = EagleLayer(config)
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.lm_head = nn.Linear(config.width, len(vocabulary), bias=False)

    @property
    def layers(self) -> tuple[EagleLayer]:
        return (self.midlayer,)

    def fuse(self, features: Tensor) -> Tensor:
        """g = W_fc [h_low; h_mid; h_high], with no norm."""
        dtype = self.norm.weight.dtype
        return self.fc((features * self.scales).flatten(-2).to(dtype)).to(dtype)

    def even_out(self, features: Tensor) -> None:
        """A late tap is many times the size of an early one, and would swamp it in training. So
        each is scaled to about TAP_RMS, by a power of two, which `fc` can absorb exactly."""
        rms = features.float().square().mean(-1).sqrt().median(0).values
        self.scales = (TAP_RMS / rms).log2().round().exp2()[:, None].to(self.scales)

    def forward(
        self, target: Target, tokens: Tensor, states: Tensor, at: Tensor, mask: Tensor, cache: Cache
    ) -> Tensor:
        config, dtype, (N, S) = self.config, states.dtype, mask.shape[-2:]
        rows = torch.arange(S - N, S, device=at.device)
        this = Pass(Rotary(config, at, dtype), Mask(config, mask, dtype), cache, rows, S)
        return self.run_layers(target.embed_tokens(tokens).to(dtype), states, this)

    def run_layers(self, embedded: Tensor, states: Tensor, at: Pass) -> Tensor:
        return self.midlayer(embedded, states, at)

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(self.norm(states))


class _Growing(Cache):
    """A cache that gradients pass through: a write makes it longer."""

    def __init__(self, k: Tensor, v: Tensor) -> None:
        self.layers = [(k, v)]

    def write(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        ((keys, values),) = self.layers
        self.layers = [(torch.cat([keys, k], 2), torch.cat([values, v], 2))]


class EagleLoss(nn.Module):
    """The *training-time test*: from each anchor, as many steps as a draft takes, on the true
    tokens and the drafter's own states. A batch is train.DraftLoss's, with one more tap, the
    target's last layer, from which come the target's logits.
    """

    def __init__(self, target: Target, drafter: Eagle3) -> None:
        super().__init__()
        self.drafter, self.frozen = drafter, (target,)

    def unroll(self, tokens: Tensor, features: Tensor, anchors: Tensor) -> Tensor:
        """The logits (b, A, block - 1, C). Keys are [text | step 0 | step 1 | …], and a row sees
        the text before its anchor, and its own steps so far."""
        (target,), drafter = self.frozen, self.drafter
        config, layer, (b, A), S = drafter.config, drafter.midlayer, anchors.shape, tokens.shape[1]
        keys = torch.arange(S, device=tokens.device)
        fused = drafter.fuse(features).roll(1, 1)  # row p has g_{p-1}

        # With one layer, the text's keys and values need no attention and no MLP.
        u = layer.inputs(target.embed_tokens(tokens).to(fused.dtype), fused)
        kv = F.linear(u, layer.self_attn.qkv_proj.weight[config.heads * config.head_dim :])
        k, v = kv.to(u.dtype).view(b, S, -1, config.head_dim).transpose(1, 2).chunk(2, 1)
        cache = _Growing(Rotary(config, keys, u.dtype)(k), v)

        mask = (keys >= drafter.first) & (keys < anchors[..., None])  # (b, A, S)
        itself = torch.eye(A, dtype=torch.bool, device=keys.device).expand(b, A, A)
        states = [fused.take_along_dim(anchors[..., None], 1)]  # (b, A, H)
        for step in range(config.block - 1):
            at, mask = (anchors + step).clamp(max=S - 1), torch.cat([mask, itself], 2)
            states.append(drafter(target, tokens.gather(1, at), states[-1], at, mask, cache))
        return drafter.logits(torch.stack(states[1:], 2)).float()

    def forward(self, batch: Any, progress: Tensor) -> tuple[Any, ...]:
        """Σ_j 0.8^j · the cross-entropy against the target's softmax over the draft vocabulary."""
        (target,), vocabulary = self.frozen, self.drafter.vocabulary
        logits = self.unroll(batch.tokens, batch.features[:, :, :-1], batch.anchors)
        steps = torch.arange(logits.shape[2], device=logits.device)
        at = batch.anchors[..., None] + steps  # (b, A, block - 1)
        in_response = at + 1 < batch.lengths[:, None, None]
        at = at.flatten(1).clamp(max=batch.tokens.shape[1] - 2)
        labels = batch.tokens.gather(1, at + 1).view_as(in_response)
        with torch.no_grad():
            head = target.lm_head.weight[vocabulary]
            last = batch.features[:, :, -1].take_along_dim(at[..., None], 1).to(head.dtype)
            wanted = F.linear(target.norm(last), head).float().softmax(-1).view_as(logits)
        losses = -(wanted * logits.log_softmax(-1)).sum(-1)
        weights = DECAY**steps * in_response * torch.isin(labels, vocabulary)
        hits = (vocabulary[logits.argmax(-1)] == labels) & in_response
        accuracy = hits.sum((0, 1)) / in_response.sum((0, 1)).clamp(min=1)
        metrics = {f"accuracy_{k}": share for k, share in enumerate(accuracy, 1)}
        return (weights * losses).sum(), weights.sum(), metrics
