"""Trains a drafter for a target model, on the target's own responses (DFlash §4.2).

    python train.py --drafter dflare                   # SmolLM2-135M-Instruct, 15 minutes
    python train.py --drafter dflare --target scratch  # offline: pretrains a small target first
    torchrun --nproc-per-node 8 train.py ...           # several GPUs

The frozen target answers some prompts, and the outputs of a few of its layers (the *taps*) are kept
as *features*. Each step draws *anchors*, random tokens of those answers. From an anchor and the
features before it, the drafter learns to fill the block's other *slots* with the tokens that came
next. `train_drafter` is all of that in one function, to read first; `main` is the program that the
command runs. DFlare differs from DFlash in drafter.py, and here in `slot_weights`.

Shapes: b samples, S tokens in each, A anchors in each, B block length, T taps, H width.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from support.flags import TrainFlags, parse, parse_early

if __name__ == "__main__":
    parse_early(TrainFlags, __doc__)  # so that --help does not wait for torch

import torch
from torch import Tensor, nn

from data.batches import Batch
from drafter import Drafter, block_mask
from errors import run
from formats.chat import Chat
from formats.checkpoint import load_target
from formats.configs import read_target_config
from formats.hub import find_folder
from model import Mask, Target, causal
from support.runtime import Runtime, World
from trainer import setup
from trainer.forecast import forecast
from trainer.optimizer import initialise, make_optimizer
from trainer.recipe import drafter_config
from trainer.report import Student, begin, report
from trainer.responses import batches_of, source_of, write_responses
from trainer.runs import Run
from trainer.scale import block_attention, loss_and_hits

WARM_UP, CLIP = 0.04, 1.0  # DFlash A.1


def train_drafter(
    target: Target,
    drafter: Drafter,
    samples: Sequence[tuple[list[int], list[int]]],  # prompts, and the target's responses to them
    steps: int,
    anchors: int = 16,  # A
    lr: float = 6e-4,
) -> Iterator[float]:
    """The papers' training, on one sample a step. Yields each step's loss."""
    config, B, like = drafter.config, drafter.config.block, drafter.norm.weight
    optimizer = torch.optim.AdamW(drafter.requires_grad_().parameters(), lr, weight_decay=0)

    # 1. Features: the frozen target reads each text once.
    samples = [(prompt, response) for prompt, response in samples if len(response) > 1]
    assert samples, "a response needs two tokens: an anchor, and one to guess"
    texts = [torch.tensor(prompt + response, device=like.device) for prompt, response in samples]
    with torch.no_grad():
        tapped = [target(t[None], *causal(0, len(t), t.device), taps=config.taps)[1] for t in texts]

    for step in range(steps):
        i = int(torch.randint(len(samples), ()))
        text, features, S, start = texts[i], tapped[i], len(texts[i]), len(samples[i][0])

        # 2. Anchors: random positions in the response, each with a token after it.
        at = start + torch.randperm(S - 1 - start, device=like.device)[None, :anchors]  # (1, A)
        slots = at[..., None] + torch.arange(1, B, device=like.device)  # (1, A, B - 1)

        # 3. All blocks in one pass. Each sees itself, and the features before its anchor.
        context = drafter.inject(features, torch.arange(S, device=like.device))
        attend = Mask(config, block_mask(at, S, B), like.dtype)
        hidden = drafter(target, text[at], at, context, attend)  # (1, A, B - 1, H)
        logits = target.lm_head(hidden.to(target.norm.weight))

        # 4. Eq. 4: the slots' cross-entropies, weighted. One past the text's end weighs nothing.
        losses = -logits.log_softmax(-1).gather(-1, text[slots.clamp(max=S - 1), None])[..., 0]
        weights = slot_weights(B, config.parts.rising, like.new_tensor(step / steps)) * (slots < S)
        loss = (weights * losses).sum() / weights.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def slot_weights(block: int, rising: bool, progress: Tensor) -> Tensor:
    """DFlash Eq. 4: w_k = exp(-(k - 1) / γ). An early miss wastes every later slot."""
    # The paper has γ = 7, 5 and 4 for B = 16, 10 and 8. For other lengths, B / 2 is our choice.
    gamma = progress.new_full((), 7.0 if block == 16 else block / 2)
    # DFlare's rising γ: the early slots first, then the later ones. At B = 16, from 4.5 to 9.5.
    if rising:  # the schedule is from secondary notes; its authors' released script holds γ at 7
        gamma = gamma * (0.64 + (1.36 - 0.64) * progress)
    return torch.exp(-torch.arange(block - 1, device=progress.device) / gamma)


class DraftLoss(nn.Module):
    """Steps 3 and 4 of `train_drafter`. This adds batches, metrics, ways to save memory at the
    papers' scale, and three extensions, which --paper leaves out. A batch holds:

    tokens    (b, S)        prompts and the target's responses, padded
    lengths   (b,)          their lengths
    features  (b, S, T, H)  the target's taps; with `distil`, its last layer follows them
    anchors   (b, A)        random positions in the responses
    scored    (C,)          for a sampled softmax, the only tokens that get a logit, or None
    log_counts (C,)         the log of how many tokens each of those stands for
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        extras: Any = None,
        decay: bool = True,
        distil: float = 0.0,
    ) -> None:
        super().__init__()
        self.drafter, self.extras, self.decay, self.distil = drafter, extras, decay, distil
        self.frozen = (target,)  # in a tuple, so that it is no part of what is trained and saved

    def forward(self, batch: Batch, progress: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The weighted sum of the slots' losses, the sum of the weights, and metrics to log."""
        (target,) = self.frozen
        config = self.drafter.config
        S, device = batch.tokens.shape[1], batch.tokens.device

        # The true blocks: each anchor, and the B - 1 tokens that the target wrote after it.
        positions = batch.anchors[..., None] + torch.arange(config.block, device=device)
        within = positions.clamp(max=S - 1).flatten(1)  # (b, A·B)
        blocks = batch.tokens.gather(1, within).view_as(positions)  # (b, A, B)
        labels = blocks[..., 1:]  # (b, A, B - 1)
        in_response = positions[..., 1:] < batch.lengths[:, None, None]  # past it, no weight
        weights = slot_weights(config.block, config.parts.rising, progress)
        weights = (weights if self.decay else torch.ones_like(weights)) * in_response

        # `block_attention` is that Mask, or on a GPU its sparse equal.
        features = batch.features[:, :, : len(config.taps)]
        context = self.drafter.inject(features, torch.arange(S, device=device))
        attend = block_attention(config, batch.anchors, S, self.drafter.norm.weight.dtype)
        hidden = self.drafter(target, blocks[..., 0], batch.anchors, context, attend)

        # Beyond the papers, the softmax may be over the frequent tokens, the batch's own, and a
        # random few that stand for all the rest.
        unembedding = target.lm_head.weight
        if batch.scored is not None:
            unembedding = unembedding[batch.scored]
            labels = torch.searchsorted(batch.scored, labels.contiguous())  # ids become its rows

        # F.cross_entropy(hidden @ unembedding.T + log_counts, labels), in chunks.
        judge = partial(loss_and_hits, head=unembedding, bias=batch.log_counts, labels=labels)
        losses, hits = judge(hidden)  # (b, A, B - 1)
        accuracy = (hits & in_response).sum((0, 1)) / in_response.sum((0, 1)).clamp(min=1)
        metrics = {f"accuracy_{k}": accuracy[k - 1] for k in range(1, config.block)}
        if self.distil:  # beyond them too: the target's own logits teach more than one label
            last = batch.features[:, :, -1].take_along_dim(within[..., None], 1).to(unembedding)
            teacher = target.norm(last).view(*positions.shape, -1)[:, :, :-1]  # one token earlier
            errors = (hidden - teacher).to(unembedding) @ unembedding.T  # (b, A, B - 1, C)
            losses = losses + self.distil * errors.float().var(-1)  # softmax ignores their mean
        if head := self.extras and self.extras.head:  # it also knows the previous token
            text = batch.tokens, target.embed_tokens(batch.tokens), within.view_as(positions)
            losses = losses + head.losses(hidden, *text, lambda h: judge(h)[0])
        total, weight = (weights * losses).sum(), weights.sum()
        return total, weight, metrics


def schedule(progress: float, fall: float = 0.0) -> float:
    """The share of the peak learning rate: a linear warm-up from 5%, then a cosine down to zero."""
    if progress < WARM_UP:
        return max(progress / WARM_UP, 0.05)
    if fall:  # beyond the papers: stay at the peak, and fall in a line over this share of the run
        return min(1.0, (1 - progress) / fall)
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def fit(training: Run, batches: Callable[[int], Any], runtime: Runtime, fall: float = 0.0) -> None:
    """The loop of every command, for a drafter or a scratch target. To `train_drafter`'s, it adds
    a schedule, clipping, mixed precision, a batch in parts or over processes, and checkpoints.

    `batches(step)` gives this process's parts of a step's batch, each with whether it is the
    last. `training.model` is the loss: it returns a sum, its weight, and perhaps a dict of scalars,
    whose means are logged by name. `training` keeps the budget, and logs and saves as it goes.
    """
    world = training.world  # torchrun's processes; with just one, its methods do nothing
    optimizer, device = training.optimizer, runtime.device
    parameters = list(training.model.parameters())
    model = runtime.compiled(training.model)  # with --compile
    model = world.share(model)  # DistributedDataParallel
    for progress in training:  # the share of the budget that is spent, from 0 to exactly 1
        optimizer.zero_grad()
        sums: dict[str, Any] = defaultdict(float)
        for part, last in batches(training.step):
            with world.accumulating(model, last):
                with runtime.autocast():
                    loss, weight, *optional = model(part, torch.full((), progress, device=device))
                loss.backward()
            means = optional[0] if optional else {}
            metrics = {name: mean * weight for name, mean in means.items()}
            for name, value in {"loss": loss, "weight": weight, **metrics}.items():
                sums[name] += value.detach().float()

        # Divide by the whole batch's weight only now, so that how it was split makes no difference.
        weight, *totals = world.sum(torch.stack([sums.pop("weight"), *sums.values()]))
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= world.size / weight  # the processes' mean becomes their sum
        norm = nn.utils.clip_grad_norm_(parameters, CLIP)

        # This logs, saves, and stops on Ctrl-C. It comes before the update, so that only weights
        # which have just given a finite loss are saved. The last pass is for that check alone.
        *figures, norm = torch.stack([*(t / weight for t in totals), norm]).tolist()  # the one wait
        training.record(dict(zip(sums, figures, strict=True)), norm)
        if progress >= 1:
            return
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * schedule(progress, fall)
        optimizer.step()


def main(argv: Sequence[str] | None = None) -> None:
    flags, began = parse(TrainFlags, __doc__, argv), time.monotonic()
    world = World.join(flags.runtime().device)  # torchrun's processes
    # `start` has the target's name, and what --init or --resume go on from, whose flags now hold.
    flags, start = setup.read_start(flags, world)
    runtime = replace(flags.runtime(), world=world)  # the device and the dtype
    budget = setup.budget(flags, start, began)  # --steps, or --minutes for the whole command
    setup.pretrain(flags, start, budget, runtime, fit)  # only for --target scratch, and only once

    # The target, which stays frozen. The flags' defaults, and mixed precision, follow its size.
    folder = find_folder(start.target)
    chat = Chat(folder, flags.system, flags.thinking, flags.raw)  # its tokenizer and template
    config = chat.ending(read_target_config(folder))  # its shape, and its stop tokens
    flags, runtime = setup.settle(flags, start, config, budget, runtime)
    target = load_target(folder, runtime, config)

    # The drafter: that of --init or --resume, with its extras. Or else None, and then a new one.
    drafter, extras = setup.initial(flags, start, config, runtime)
    source = source_of(flags, start, target, chat, world)  # all that decides what the data is
    torch.manual_seed(flags.seed)
    if flags.drafter == "eagle3":  # a baseline, with a network and a loss of its own
        from baselines.training import eagle_run

        student, training, batches = eagle_run(flags, start, source, drafter, budget, runtime)
        fit(training, batches, runtime, flags.fall)
        return report(student, training)
    drafter = drafter or initialise(Drafter(drafter_config(flags, target, chat)))
    taps = drafter.config.taps + (config.layers - 1,) * bool(flags.distil)
    if not start.data:  # unless it is resumed: will it fit, and what will the budget buy?
        trial = DraftLoss(target, drafter, distil=flags.distil)
        forecast(flags, source, trial, taps, budget, runtime)

    # The data: the target writes its responses, and the outputs of the tapped layers are kept.
    # A resumed run whose data was deleted gets that time back. In a long run, `samples` renew.
    samples, held_out, budget = write_responses(flags, start, source, taps, budget)

    # Beyond the papers: a draft vocabulary, and a head that knows the previous token.
    extras = None if flags.paper else setup.extras(flags, start, drafter.config, extras, samples)

    # A step's batch: some samples, and in each response a fresh draw of anchors.
    batches = batches_of(flags, source, samples, taps, extras)

    # The loss holds all that is trained: the drafter and its extras.
    loss = DraftLoss(target, drafter, extras, flags.decay, flags.distil)
    loss.to(runtime.device).requires_grad_()
    optimizer = make_optimizer(loss, flags.lr, muon=not flags.paper)  # the papers' is AdamW

    # The loop. `student` is what gets saved in --out, and has its τ measured on held-out samples.
    student = Student(drafter, extras, held_out, source, flags, start, runtime)
    training = begin(student, loss, optimizer, batches, budget)  # its clock, log and checkpoints
    fit(training, batches, runtime, flags.fall)
    report(student, training)  # with τ on 64 fixed prompts, which ablate.py --compare reads


if __name__ == "__main__":
    run(main, less="Lower --micro-batch, --anchors, --layers or --length, or narrow --dtype.")
