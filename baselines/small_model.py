"""A smaller language model as the drafter (Leviathan et al., arXiv 2211.17192).

    python sample.py --target HuggingFaceTB/SmolLM2-1.7B-Instruct \\
        --drafter HuggingFaceTB/SmolLM2-135M-Instruct --prompt "..."

It needs no training. It reads the text for itself, with all of its layers, and knows nothing of
the target's features.
"""

from dataclasses import fields

import torch
from torch import Tensor, nn

from baselines.stepwise import StepConfig, StepDrafter
from model import Cache, Target, TargetConfig

BLOCK = 6


class SmallModel(StepDrafter):
    trust = 0.1  # it can copy for itself, so lookup adds little

    def __init__(self, model: Target, target_vocab_size: int) -> None:
        super().__init__()
        shape = {field.name: getattr(model.config, field.name) for field in fields(TargetConfig)}
        self.model, self.config = model, StepConfig(**shape, block=BLOCK)
        shared = min(target_vocab_size, self.config.vocab_size)  # either may have spare rows
        self.vocabulary = torch.arange(shared, device=model.norm.weight.device)

    @property
    def norm(self) -> nn.Module:
        return self.model.norm

    def forward(
        self, target: Target, tokens: Tensor, states: Tensor, at: Tensor, mask: Tensor, cache: Cache
    ) -> Tensor:
        rows = torch.arange(mask.shape[1] - len(at), mask.shape[1], device=at.device)
        tokens = tokens.clamp(max=self.config.vocab_size - 1)
        return self.model(tokens, at, mask, cache, rows=rows)[0]

    def logits(self, states: Tensor) -> Tensor:
        return self.model.lm_head(states)[..., : len(self.vocabulary)]
