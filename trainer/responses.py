"""A training run's data: the target's responses, those that are held out, and the batches."""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from trainer import recipe
from data.batches import Batches, split
from trainer.fresh import Lots
from data.prepare import Source, add_features, count_samples, prepare
from data.store import Sample, Shard, check_features, read_shard
from drafter import spread_taps
from errors import UserError, note
from beyond.extras import Extras
from support.flags import PAPER_TAPS
from model import Target
from trainer.recipe import record_run
from trainer.runs import STATE
from formats.weights import read_index

if TYPE_CHECKING:
    from trainer.setup import Plan

HELD_OUT = 8  # samples


def _check_target(plan: "Plan", source: Source, shards: list[Shard]) -> None:
    """A resumed run's data is its target's own. Older runs have no hash, so their text is tried."""
    identity = hashlib.sha256(source.identity).hexdigest()
    same = plan.data.get("target", identity) == identity
    if shards and "target" not in plan.data:
        sample = max(shards[0].samples, key=lambda s: s.length - s.prompt_length)
        text, start = sample.tokens().to(plan.runtime.device), sample.prompt_length
        before = torch.arange(start - 1, len(text) - 1, device=text.device)
        choices = source.target.logits(text[None], before[None])[0].argmax(-1)
        same = bool((choices != text[start:]).sum() <= 0.1 * len(choices))
    if not same:
        out = plan.flags.out
        raise UserError(
            f"{plan.name} is not the target that {out} was trained for. Name that one with "
            f"--target, or train for this one with --init {out} and another --out."
        )
    plan.data["target"] = identity


def _first_sample(plan: "Plan") -> int:
    """A warm start has seen the first samples already, so its weights choose others."""
    if plan.data or plan.prompts or not plan.flags.init:
        return plan.data.get("first", 0)
    with open(min(read_index(cast(Path, plan.init)).values())[0], "rb") as file:
        return int(hashlib.file_digest(file, "sha256").hexdigest()[:8], 16) << 64


def _shards(plan: "Plan", target: Target, taps: tuple[int, ...]) -> list[Shard]:
    """The run's data: the very same shards if it is resumed. With --passes, what is held out."""
    flags, first = plan.flags, _first_sample(plan)
    source = Source(target, plan.chat, plan.prompts, flags.response_tokens, flags.length, first)
    if plan.data:
        folder = Path(flags.data) / plan.data["key"]
        shards = [] if plan.lost else [read_shard(folder / name) for name in plan.data["shards"]]
        _check_target(plan, source, shards)
        check_features(shards, () if flags.passes else taps)
        if shards:
            return shards
        note(f"the run's data is gone from {folder}, so it is written again")
        if isinstance(count := plan.data.get("samples"), int):
            plan.flags = flags = replace(flags, samples=flags.samples or count)
    if flags.steps is not None and not flags.samples:  # no clock decides
        plan.flags = flags = replace(flags, samples=recipe.SAMPLES)
    folder, now = Path(flags.data) / source.key(), time.monotonic()
    share = plan.seconds * plan.data_share
    deadline = now + 0.7 * (plan.began + plan.seconds - now)
    # The other drafter's taps are stored too, so that it can reuse the data as it is.
    both = {tap for n in PAPER_TAPS.values() for tap in spread_taps(target.config.layers, n)}
    limit, count = flags.feature_gb * 1e9, HELD_OUT if flags.passes else flags.samples
    shards = prepare(
        source, folder, sorted({*taps, *both}), limit, plan.world,
        count or math.inf, math.inf if count else share, deadline,
    )  # fmt: skip
    if plan.world.rank == 0:
        add_features(target, shards, taps, limit, deadline)
    plan.world.barrier()
    plan.began += (time.monotonic() - now) * plan.lost  # the budget has paid for it once
    plan.data |= {
        "key": folder.name,
        "shards": [shard.path.name for shard in shards],
        "first": first,
        "samples": count_samples(shards),
        "target": hashlib.sha256(source.identity).hexdigest(),
    }
    return shards


def write_responses(
    plan: "Plan", target: Target, taps: tuple[int, ...]
) -> tuple[Sequence[Sample], list[Sample]]:
    """Those to train on, and those held out."""
    every = [sample for shard in _shards(plan, target, taps) for sample in shard.samples]
    every = every[: HELD_OUT if plan.flags.passes else plan.flags.samples]
    usable = [sample for sample in every if sample.length - sample.prompt_length >= 2]
    if len(usable) < 2:
        raise UserError(
            "the target wrote too few responses to train on. Give it more --minutes or "
            "--samples, or other --prompts."
        )
    if plan.flags.passes:
        lots = Lots(plan, target, taps)
        if not Path(plan.flags.out, STATE).exists():  # or else its step will choose the lot
            lots.write(0)
        return lots, usable
    held = max(1, min(HELD_OUT, len(usable) // 8))
    tokens = sum(sample.length - sample.prompt_length for sample in usable[held:])
    note(
        f"data: {len(usable) - held} samples with {tokens:,} response tokens, {held} held out, "
        f"{len(every) - len(usable)} skipped as too short"
    )
    if plan.world.rank == 0:
        record_run(plan.flags, plan.data)
    return usable[held:], usable[:held]


def batches(
    plan: "Plan", target: Target, samples: Sequence[Sample], taps: tuple[int, ...], extras: Extras
) -> Batches:
    flags, vocabulary = plan.flags, None if extras.vocabulary is None else extras.vocabulary.cpu()
    parts = split(flags.batch, plan.world.rank, plan.world.size, flags.micro_batch)
    return Batches(samples, target, taps, vocabulary, flags.batch, flags.anchors, flags.seed, parts)
