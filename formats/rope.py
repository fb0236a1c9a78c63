"""The ways in which models stretch RoPE over a longer text. The papers do not depend on them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's long-context RoPE: slow rotations are slowed further, fast ones are kept."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float
    attention_factor = 1.0

    def stretch(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        low, high = self.low_freq_factor, self.high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class YarnScaling:
    """YaRN (arXiv 2309.00071): much the same, and with queries and keys scaled up."""

    factor: float
    beta_slow: float
    beta_fast: float
    original_max_position_embeddings: float
    attention_factor: float
    rope_theta: float
    truncate = True

    def stretch(self, frequencies: Tensor) -> Tensor:
        def place(turns: float) -> float:  # of the frequency that turns so often in the old context
            period = self.original_max_position_embeddings / (2 * math.pi * turns)
            return len(frequencies) * math.log(period, self.rope_theta)

        low, high = place(self.beta_fast), place(self.beta_slow)
        low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
        low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
        places = torch.arange(len(frequencies), device=frequencies.device)
        slowed = ((places - low) / (high - low or 0.001)).clamp(0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)


@dataclass(frozen=True)
class UntruncatedYarn(YarnScaling):
    """GPT-OSS's, whose ramp need not start and end at whole places."""

    truncate: bool = False
