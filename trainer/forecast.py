"""Tries a training step before any data is written: does it fit, and what will the minutes buy?"""

import copy
import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from data.batches import FEW_TOKENS, RANDOM_TOKENS, Batch, split
from data.generate import batch_features
from data.prepare import Source, count_samples
from data.store import read_shards
from errors import note
from model import Target
from support.flags import TrainFlags
from support.runtime import Runtime
from trainer.optimizer import make_optimizer
from trainer.runs import Budget
from trainer.setup import reserve

FEWEST_TOKENS, FEWEST_STEPS = 20_000, 150  # with less, a new drafter adds nothing to lookup
_TOO_LITTLE = "that is too little to beat lookup, which needs no training: it takes "
_TOO_LITTLE += f"{FEWEST_TOKENS:,} tokens and {FEWEST_STEPS} steps"


def forecast(
    flags: TrainFlags, source: Source, loss: Any, taps: Any, budget: Budget, runtime: Runtime
) -> None:
    """Tries one step on made-up data, before any is prepared. So a run that does not fit in memory
    fails at once, and one with a time limit is told what that buys."""
    target, prompts, processes = source.target, source.prompts, runtime.world.size
    from_nothing = not flags.init and flags.target != "scratch"
    count = min(flags.samples or math.inf, len(prompts or ()) or math.inf)
    few = not flags.passes and count * flags.response_tokens < FEWEST_TOKENS
    if from_nothing and flags.steps and (few or flags.steps < FEWEST_STEPS):
        note(f"{_TOO_LITTLE}. Raise --steps or --samples.")
    if budget.seconds == math.inf and runtime.device.type == "cpu":
        return
    rows = [source.row(i) for i in range(min(32, len(prompts or range(32))))]
    response = 0.9 * statistics.fmean(row.response_tokens for row in rows)  # some end early
    length = round(statistics.fmean(row.longest() for row in rows))
    longest = length  # on a CPU the trial is for the time, and on a GPU for the memory too
    if prompts and runtime.device.type != "cpu":
        wordiest = max(prompts, key=lambda prompt: len(str(prompt.messages)))
        longest = min(flags.length, len(source.chat.encode(wordiest)) + flags.response_tokens)
    b = max(map(len, split(flags.batch, runtime.world.rank, processes, flags.micro_batch)))
    parts = flags.batch / b / processes
    step = parts * _time_step(flags, loss, taps, runtime, b, longest)
    if budget.seconds == math.inf or (flags.passes and flags.samples):
        return
    sample = _time_token(target, runtime) * (length - response / 9) / processes
    ready = 0 if flags.passes else count_samples(read_shards(Path(flags.data, source.key())))

    def buys(seconds: float, left: float) -> tuple[int, int]:
        share = seconds * budget.data_share
        wanted = flags.samples or max(ready, share / sample)
        samples = min(wanted, ready + 0.7 * left / sample, len(prompts or ()) or math.inf)
        steps = (left - max(0, samples - ready) * sample - reserve(seconds, flags.exam != 0)) / step
        return int(max(0, samples)), int(max(0, steps))

    def hopeful(samples: int, steps: int) -> bool:
        return samples * response >= FEWEST_TOKENS and steps >= FEWEST_STEPS

    samples, steps = buys(budget.seconds, budget.began + budget.seconds - time.monotonic())
    tokens = round(samples * response, -2)
    note(f"forecast: about {samples:,} samples, {tokens:,.0f} response tokens and {steps:,} steps")
    if from_nothing and not hopeful(samples, steps):
        budgets = (5, 10, 15, 20, 30, 45, 60, 90, *(120 * 2**n for n in range(8)))
        longer = (minutes for minutes in budgets if 60 * minutes > budget.seconds)
        enough = next((m for m in longer if hopeful(*buys(60 * m, 60 * m))), None)
        fix = f"--minutes {enough}" if enough else "more --prompts or --samples, or a GPU"
        note(f"{_TOO_LITTLE}. Stop this run, and give it {fix}.")


def _time_step(flags: TrainFlags, loss: Any, taps: Any, runtime: Runtime, b: int, S: int) -> float:
    """The seconds of a training step on b samples of S tokens, with a copy of the drafter."""
    (target,), config = loss.frozen, loss.drafter.config
    loss = copy.deepcopy(loss, {id(target): target})
    frequent = min(flags.vocabulary, FEW_TOKENS) if flags.distil else flags.vocabulary
    scored = torch.arange(min(config.vocab_size, frequent + 2 * RANDOM_TOKENS))
    with torch.random.fork_rng([]):
        features = torch.randn(b, 1, len(taps), config.width).bfloat16()
        if not flags.paper:
            from beyond.extras import Extras

            loss.extras = Extras(config, scored, flags.head_width, True)
    loss.to(runtime.device).requires_grad_()
    optimizer = make_optimizer(loss, flags.lr, muon=not flags.paper)
    anchors = torch.full((b, min(flags.anchors, flags.response_tokens)), S // 2)
    parts = [torch.zeros(b, S).long(), features.repeat(1, S, 1, 1), torch.full((b,), S), anchors]
    parts += [] if flags.paper else [scored, torch.zeros(len(scored))]
    batch = Batch(*(part.to(runtime.device) for part in parts))
    for _ in range(2):  # the second has the optimiser's state, and no first calls
        began = time.perf_counter()
        if not flags.feature_gb:
            batch = batch._replace(features=batch_features(target, batch.tokens, taps))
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
    times = []
    for _ in range(5):
        began = time.perf_counter()
        target.logits(tokens)
        runtime.synchronize()
        times.append(time.perf_counter() - began)
    return 1.2 * min(times) / count
