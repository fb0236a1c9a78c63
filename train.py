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
    # The paper has γ = 7, 5 and 4 for B = 16, 10 and 8. For other lengths, B / 2 is our choice.
    gamma = progress.new_full((), 7.0 if block == 16 else block / 2)
    if flare:  # the early slots first, and then the later ones: at B = 16, γ goes from 4.5 to 9.5
        gamma = gamma * (0.64 + (1.36 - 0.64) * progress)
    return torch.exp(-torch.arange(block - 1, device=progress.device) / gamma)


class DraftLoss(nn.Module):
    """Many blocks of each sample, at random anchors, in one masked pass. A batch holds:

    tokens    (b, S)        prompts and the target's responses, padded
    lengths   (b,)          their lengths
    features  (b, S, T, H)  the target's taps, kept from when it wrote them
    anchors   (b, A)        random positions in the responses
    """

    def __init__(self, target: Target, drafter: Drafter, extras: Extras) -> None:
        super().__init__()
        self.drafter, self.extras = drafter, extras
        self.frozen = (target,)  # in a tuple, so that it is no part of what is trained and saved
        self.slot_weights: Callable[[Tensor], Tensor] = partial(
            slot_weights, drafter.config.block, drafter.config.flare
        )

    def forward(self, batch: Batch, progress: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum of the slots' losses, and the sum of the weights."""
        (target,) = self.frozen
        config = self.drafter.config
        S, device = batch.tokens.shape[1], batch.tokens.device

        # The true blocks: each anchor, and the B - 1 tokens that the target wrote after it.
        positions = batch.anchors[..., None] + torch.arange(config.block, device=device)
        within = positions.clamp(max=S - 1).flatten(1)  # (b, A·B)
        blocks = batch.tokens.gather(1, within).view_as(positions)  # (b, A, B)
        labels = blocks[..., 1:]  # (b, A, B - 1)
        in_response = positions[..., 1:] < batch.lengths[:, None, None]  # past it, no weight
        weights = self.slot_weights(progress) * in_response

        # The drafter is given the anchors alone, and the features of the text before each.
        # The mask is drafter.sees: dense, or through FlexAttention where it is large.
        context = self.drafter.inject(batch.features, torch.arange(S, device=device))
        attend = block_attention(config, batch.anchors, S, self.drafter.norm.weight.dtype)
        hidden = self.drafter(
            target, blocks[..., 0], batch.anchors, context, attend
        )  # (b, A, B-1, H)

        # Beyond the papers, only some tokens may be `scored`: the frequent ones, the batch's, and a
        # random few that stand for all the rest. `log_counts` says for how many.
        head = target.lm_head.weight
        if batch.scored is not None:
            head = head[batch.scored]
            labels = torch.searchsorted(batch.scored, labels.contiguous())  # ids become its rows

        # F.cross_entropy(hidden @ head.T + log_counts, labels), in chunks that fit in memory.
        losses = cross_entropy(hidden, head, batch.log_counts, labels)  # (b, A, B - 1)
        if self.extras.head:  # beyond the papers: the same again, knowing the previous token
            corrected = self.extras.head(hidden, target.embed_tokens(blocks[..., :-1]))
            losses = losses + cross_entropy(corrected, head, batch.log_counts, labels)
        return (weights * losses).sum(), weights.sum()


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a linear warm-up from 5%, then a cosine down to zero."""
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
    world = training.world  # torchrun's processes; with just one, its methods do nothing
    optimizer, parameters = training.optimizer, list(training.model.parameters())
    model = torch.compile(training.model) if runtime.compile else training.model
    model = world.share(model)  # DistributedDataParallel
    for progress in training:  # the share of the budget that is spent, from 0 to exactly 1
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
                parameter.grad *= world.size / weight  # the processes' mean becomes their sum
        norm = nn.utils.clip_grad_norm_(parameters, CLIP)

        # This logs, saves, and stops on Ctrl-C. It comes before the update, so that only weights
        # which have just given a finite loss are saved. The last pass is for that check alone.
        training.record(*torch.stack([loss / weight, norm]).tolist())  # the step's one wait
        if progress >= 1:
            return
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * schedule(progress)
        optimizer.step()


def main(argv: Sequence[str] | None = None) -> None:
    job = Job(parse(TrainFlags, __doc__, argv))  # checks the flags, and claims the folder
    if pretraining := job.pretraining():  # only for --target scratch, and only once
        fit(pretraining.run, pretraining.batches, job.runtime)
        pretraining.finish()
    target = job.load_target()
    drafter, extras, batches = job.prepare(target)  # the target writes the data here
    training = job.run(DraftLoss(target, drafter, extras))  # adds an optimiser and a budget
    fit(training, batches, job.runtime)
    job.report(training)  # τ and the speed-up, from decoding held-out prompts


if __name__ == "__main__":
    run(main)
