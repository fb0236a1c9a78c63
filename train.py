"""Trains a drafter for a target model, on the target's own responses (DFlash §4.2).

python train.py --drafter dflare                   # SmolLM2-135M-Instruct, 15 minutes
python train.py --drafter dflare --target scratch  # offline: pretrains a small target first
torchrun --nproc-per-node 8 train.py ...           # several GPUs
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from data.batches import Batch
from drafter import Drafter
from errors import run
from extras import Extras
from flags import parse
from job import Job
from model import Target
from recipe import TrainFlags
from runs import Run
from runtime import Runtime
from scale import block_attention, cross_entropy

WARM_UP, CLIP = 0.04, 1.0  # DFlash A.1


def slot_weights(block: int, flare: bool, progress: Tensor) -> Tensor:
    """DFlash Eq. 4: w_k = exp(-(k - 1) / γ). An early miss wastes every later slot."""
    gamma = progress.new_full((), 7.0 if block == 16 else block / 2)  # 7, 5, 4 for B = 16, 10, 8
    if flare:  # DFlare masters the early slots first, and then turns to the later ones
        gamma = gamma * (0.64 + (1.36 - 0.64) * progress)
    return torch.exp(-torch.arange(block - 1, device=progress.device) / gamma)


class DraftLoss(nn.Module):
    """Many blocks of each sample, at random anchors, in one masked pass."""

    def __init__(self, target: Target, drafter: Drafter, extras: Extras) -> None:
        super().__init__()
        self.drafter, self.extras = drafter, extras
        self.frozen = (target,)  # in a tuple, so that it is no part of what is trained and saved
        self.slot_weights: Callable[[Tensor], Tensor] = partial(
            slot_weights, drafter.config.block, drafter.config.flare
        )

    def forward(self, batch: Batch, progress: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum of the slots' losses, and the sum of the weights."""
        (target,), config = self.frozen, self.drafter.config
        S, device = batch.tokens.shape[1], batch.tokens.device

        # The true blocks: each anchor, and the B - 1 tokens that the target wrote after it.
        positions = batch.anchors[..., None] + torch.arange(config.block, device=device)
        blocks = batch.tokens.gather(1, positions.clamp(max=S - 1).flatten(1)).view_as(positions)
        labels = blocks[..., 1:]  # (b, A, B - 1)
        in_response = positions[..., 1:] < batch.lengths[:, None, None]
        weights = self.slot_weights(progress) * in_response

        # The drafter is given the anchors alone, and the features of the text before each.
        context = self.drafter.inject(batch.features, torch.arange(S, device=device))
        attend = block_attention(config, batch.anchors, S, self.drafter.norm.weight.dtype)
        hidden = self.drafter(target, blocks[..., 0], batch.anchors, context, attend)

        head = target.lm_head.weight
        if batch.scored is not None:  # beyond the papers: a draft vocabulary's rows of the head
            head, labels = head[batch.scored], torch.searchsorted(batch.scored, labels.contiguous())
        losses = cross_entropy(hidden, head, batch.log_counts, labels)
        if self.extras.head:  # beyond the papers: the same again, knowing the previous token
            corrected = self.extras.head(hidden, target.embed_tokens(blocks[..., :-1]))
            losses = losses + cross_entropy(corrected, head, batch.log_counts, labels)
        return (weights * losses).sum(), weights.sum()


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a linear warm-up, then a cosine down to zero."""
    if progress < WARM_UP:
        return max(progress / WARM_UP, 0.05)
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def fit(
    training: Run, batches: Callable[[int], Iterable[tuple[object, bool]]], runtime: Runtime
) -> None:
    """The one training loop, for a drafter and for a scratch target.

    `batches(step)` gives this process's parts of a step's batch, each with whether it is the
    last. `training` keeps the budget, and logs and saves as it goes.
    """
    world, optimizer = training.world, training.optimizer
    parameters = list(training.model.parameters())
    model = world.share(torch.compile(training.model) if runtime.compile else training.model)
    for progress in training:
        optimizer.zero_grad()
        totals = torch.zeros(2, device=runtime.device)
        for part, last in batches(training.step):
            with world.accumulating(model, last):
                with runtime.autocast():
                    loss, weight = model(part, totals.new_full((), progress))
                loss.backward()
            totals += torch.stack([loss.detach(), weight])

        # Divide by the whole batch's weight only now, so that how it was split makes no difference.
        loss, weight = world.sum(totals)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= world.size / weight
        norm = nn.utils.clip_grad_norm_(parameters, CLIP)
        training.record(*torch.stack([loss / weight, norm]).tolist())  # the step's one wait
        if progress >= 1:
            return
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * schedule(progress)
        optimizer.step()


def main(argv: Sequence[str] | None = None) -> None:
    job = Job(parse(TrainFlags, __doc__, argv))
    if pretraining := job.pretraining():  # only for --target scratch, and only once
        fit(pretraining.run, pretraining.batches, job.runtime)
        pretraining.finish()
    target = job.load_target()
    drafter, extras, batches = job.prepare(target)  # the target writes the data here
    training = job.run(DraftLoss(target, drafter, extras))
    fit(training, batches, job.runtime)
    job.report(training)


if __name__ == "__main__":
    run(main)
