"""τ without running the target.

A prepared sample holds what the target wrote greedily, and its features on the way. That is all
that a verifying pass would tell, so a proposer's rounds can be played back for its own cost alone.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from speculative import Proposer, accept, ancestry
from support.measure import Result


@torch.inference_mode()
def replay(proposer: Proposer, tokens: Tensor, features: Tensor, prompt_length: int) -> Result:
    """The rounds of greedy decoding, given the whole text (S,) and its features (S, T, H)."""
    S, size = len(tokens), proposer.size
    keys, text = torch.arange(S + size, device=features.device), F.pad(tokens, (0, size))
    text, result = text.to(keys.device), Result(tokens[prompt_length:].tolist())
    proposer.allocate(S + size)
    seen, length = 0, prompt_length
    while length < S - 1:
        # It gets only what decoding would know by now, or a mask that leaks would score well.
        proposer.observe(features[None, seen:length], keys[seen:length])
        so_far = text * (keys <= length)
        draft = proposer.propose(so_far, keys[length : length + 1], keys[: length + size])
        ancestors = ancestry(draft.parents)
        _, count = accept(draft, ancestors, text[length + ancestors.sum(1)])
        result.accepted.append(min(int(count), S - 1 - length))
        seen, length = length, length + result.accepted[-1]
    return result
