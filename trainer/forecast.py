"""Before any data is written: whether a run fits in memory, and what its minutes will buy."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from beyond.calibrate import time_jobs
from data.batches import RANDOM_TOKENS, Batch, split
from data.generate import batch_features
from data.prepare import Source, count_samples
from data.store import read_shards
from drafter import Drafter
from errors import note
from beyond.extras import Extras
from model import Target
from trainer.optimizer import make_optimizer
from support.runtime import Runtime

if TYPE_CHECKING:
    from trainer.setup import Plan

FEWEST_TOKENS, FEWEST_STEPS = 20_000, 150  # with less, a new drafter adds nothing to lookup


def forecast(
    plan: "Plan", target: Target, drafter: Drafter, make_loss: Callable[..., nn.Module]
) -> None:
    """Tries one step on made-up data, before any is prepared. So a run that does not fit in memory
    fails at once, and one with a time limit is told what that buys."""
    flags, runtime = plan.flags, plan.runtime
    if plan.data or (plan.seconds == math.inf and runtime.device.type == "cpu"):
        return
    source = Source(target, plan.chat, plan.prompts, flags.response_tokens, flags.length)
    rows = [source.row(i) for i in range(min(32, len(plan.prompts or range(32))))]
    response = 0.9 * statistics.fmean(row.response_tokens for row in rows)  # some end early
    length = round(statistics.fmean(row.longest() for row in rows))
    longest = length  # on a CPU the trial is for the time, and on a GPU for the memory too
    if plan.prompts and runtime.device.type != "cpu":
        wordiest = max(plan.prompts, key=lambda prompt: len(str(prompt.messages)))
        longest = min(flags.length, len(plan.chat.encode(wordiest)) + flags.response_tokens)
    b = max(map(len, split(flags.batch, plan.world.rank, plan.world.size, flags.micro_batch)))
    parts = flags.batch / b / plan.world.size
    step = parts * _time_step(plan, target, drafter, make_loss, b, longest)
    if plan.seconds == math.inf or (flags.passes and flags.samples):
        return
    sample = _time_token(target, runtime) * (length - response / 9) / plan.world.size
    new = flags.passes or (flags.init and not plan.prompts)  # such a run has samples of its own
    ready = 0 if new else count_samples(read_shards(Path(flags.data, source.key())))

    def buys(seconds: float, left: float) -> tuple[int, int]:
        share = seconds * plan.data_share
        samples = min(
            flags.samples or max(ready, share / sample),
            ready + 0.7 * left / sample,
            len(plan.prompts or ()) or math.inf,
        )
        reserve = plan.reserve(seconds) + plan._exam_seconds
        steps = (left - max(0, samples - ready) * sample - reserve) / step
        return int(max(0, samples)), int(max(0, steps))

    def hopeful(samples: int, steps: int) -> bool:
        return samples * response >= FEWEST_TOKENS and steps >= FEWEST_STEPS

    samples, steps = buys(plan.seconds, plan.began + plan.seconds - time.monotonic())
    tokens = round(samples * response, -2)
    note(f"forecast: about {samples:,} samples, {tokens:,.0f} response tokens and {steps:,} steps")
    if not (plan.init or plan.text or hopeful(samples, steps)):
        budgets = (5, 10, 15, 20, 30, 45, 60, 90, *(120 * 2**n for n in range(8)))
        longer = (minutes for minutes in budgets if 60 * minutes > plan.seconds)
        enough = next((m for m in longer if hopeful(*buys(60 * m, 60 * m))), None)
        fix = f"--minutes {enough}" if enough else "more --prompts or --samples, or a GPU"
        note(
            f"that is too little to beat lookup, which needs no training: it takes "
            f"{FEWEST_TOKENS:,} tokens and {FEWEST_STEPS} steps. Stop this run, and give it {fix}."
        )


def _time_step(
    plan: "Plan",
    target: Target,
    drafter: Drafter,
    make_loss: Callable[..., nn.Module],
    b: int,
    S: int,
) -> float:
    """The seconds of a training step on b samples of S tokens, with a copy of the drafter."""
    flags, runtime, config = plan.flags, plan.runtime, drafter.config
    scored = torch.arange(min(config.vocab_size, flags.vocabulary + 2 * RANDOM_TOKENS))
    with torch.random.fork_rng([]):
        extras = Extras(config) if flags.paper else Extras(config, scored, flags.head_width, True)
        features = torch.randn(b, 1, len(config.taps), config.width).bfloat16()
    loss = make_loss(target, copy.deepcopy(drafter), extras).to(runtime.device).requires_grad_()
    optimizer = make_optimizer(loss, flags.lr, muon=not flags.paper)
    anchors = torch.full((b, min(flags.anchors, flags.response_tokens)), S // 2)
    parts = [torch.zeros(b, S).long(), features.repeat(1, S, 1, 1), torch.full((b,), S), anchors]
    parts += [] if flags.paper else [scored, torch.zeros(len(scored))]
    batch = Batch(*(part.to(runtime.device) for part in parts))
    for _ in range(2):  # the second has the optimiser's state, and no first calls
        began = time.perf_counter()
        if not flags.feature_gb:
            batch = batch._replace(features=batch_features(target, batch.tokens, config.taps))
        with runtime.autocast():
            total = loss(batch, torch.zeros((), device=runtime.device))[0]
        total.backward()
        optimizer.step()
        runtime.synchronize()
    return time.perf_counter() - began


def _time_token(target: Target, runtime: Runtime) -> float:
    """The seconds of a token in a batch, and a fifth more for attention and for the disk."""
    count = 48 if runtime.device.type == "cpu" else 256
    tokens = torch.zeros(count, 1, dtype=torch.long, device=runtime.device)
    return 1.2 * time_jobs([lambda: target.logits(tokens)], runtime)[0] / count
