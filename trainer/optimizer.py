"""Starting weights, and the optimiser: AdamW as in the papers, or Muon for the hidden matrices."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from errors import note
from model import Target
from support.runtime import native_bfloat16

MOMENTUM = 0.9
CPU_BAND = 64  # rows; see `orthogonalise`
GAIN_LR = 10  # with Muon, norms' gains and fusion weights learn at this many times AdamW's rate
_RELEASED = re.compile(  # the parameters of the networks as they come
    r"(drafter\.|target\.)?(layer_fusion_weights|extras\.head\.(gate|(up|down)\.weight)"
    r"|((layers\.\d+|midlayer)\.((self_attn|mlp)\.)?)?(fc|lm_head|embed_tokens|(hidden_|[qk]_)?norm"
    r"|(input|post_attention)_layernorm|([qkvo]|qkv|gate_up|down)_proj(_target)?)\.weight)"
)


def initialise(model: Any) -> Any:
    """Gives the matrices a spread of 0.02. What someone has added to a drafter keeps its start."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            if not isinstance(model, Target):
                if not _RELEASED.fullmatch(f"{name}.weight"):
                    continue
                if not 0.5 < module.weight.abs().max() * module.weight.shape[1] ** 0.5 < 1.001:
                    note(f"optimizer.initialise replaces the start that {name} was given")
            nn.init.normal_(module.weight, std=0.02)
    if not isinstance(model, Target):  # the head is trained already, and would start overconfident
        nn.init.constant_(model.norm.weight, 0.5)
    return model


def orthogonalise(update: Tensor) -> Tensor:
    """Evens out a matrix's singular values, by five Newton-Schulz steps (Jordan et al., Muon).

    On a CPU, doing so for whole matrices takes longer than the gradient did, so each band of rows
    is evened out by itself, for an eighth of the arithmetic.
    """
    rows, columns = update.shape
    band = CPU_BAND if update.is_cpu and rows % CPU_BAND == 0 else rows
    x = update.view(-1, band, columns)
    x = x.mT if band > columns else x
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if native_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return (x.mT if band > columns else x).reshape(rows, columns).to(update.dtype)


class Muon(torch.optim.AdamW):
    """AdamW, but for the groups marked `muon`, which take orthogonalised momentum."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in group["params"] if group.get("muon") else ():
                if p.grad is None:
                    continue
                state = self.state[p]
                if not state:
                    state.update(momentum=torch.zeros_like(p), step=torch.zeros(()))
                momentum = state["momentum"].lerp_(p.grad, 1 - MOMENTUM)
                update = orthogonalise(p.grad.lerp(momentum, MOMENTUM))  # Nesterov
                size = 0.6 * math.sqrt(p.numel()) / (update.norm() + 1e-12)  # an RMS of 0.6
                p.sub_(update * size, alpha=group["lr"])
                p.grad = None  # so that AdamW passes it by
        super().step()


def make_optimizer(model: nn.Module, lr: float, muon: bool = True) -> torch.optim.Optimizer:
    """Each group has a `peak_lr`, which the training loop scales by its schedule."""
    named = list(model.named_parameters())
    fused = all(p.device.type in ("cpu", "cuda") for _, p in named)
    if not muon:
        everything = [{"params": [p for _, p in named], "peak_lr": lr}]
        return torch.optim.AdamW(everything, weight_decay=0.0, fused=fused)
    groups: dict[str, dict[str, Any]] = {
        "matrices": {"params": [], "peak_lr": lr, "muon": True},
        "embeddings": {"params": [], "peak_lr": lr},
        "gains": {"params": [], "peak_lr": lr * GAIN_LR},
    }
    for name, p in named:
        gain = p.dim() != 2 or "fusion" in name
        kind = "embeddings" if "embed" in name or "lm_head" in name else "matrices"
        kind = "gains" if gain else kind
        groups[kind]["params"].append(p)
    used = [group for group in groups.values() if group["params"]]
    return Muon(used, betas=(0.9, 0.95), weight_decay=0.0, fused=fused)


def explain(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """After a first gradient: how each added parameter learns, and which does not."""
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    for name, p in model.named_parameters():
        if p in groups and p.grad is None:
            note(f"warning: the loss does not use {name}, so it will not learn")
        elif p in groups and not _RELEASED.fullmatch(name):
            kind = "Muon" if groups[p].get("muon") else "AdamW"
            note(f"{name} is new: it gets {kind}, at a peak rate of {groups[p]['peak_lr']:g}")
