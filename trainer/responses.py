"""Gets a training run its data, new or stored, and keeps a few samples out to test with."""

import hashlib
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from data.batches import FEW_TOKENS, Batches, split
from data.prepare import Source, add_features, count_samples, prepare, that_fit
from data.store import Sample, Shard, check_features, read_shard
from drafter import spread_taps
from errors import UserError, note
from formats.chat import Chat
from formats.weights import weight_files
from model import Target
from support.flags import PAPER_TAPS, TrainFlags
from support.runtime import World
from trainer import setup
from trainer.recipe import record_run
from trainer.runs import STATE, Budget
from trainer.setup import Start

HELD_OUT = 8  # samples
LOT_SECONDS = 600.0  # of writing, where no --samples says how large a lot is
LAST_SHARE = 0.03  # of --minutes, in which a new lot would come too late


def source_of(flags: TrainFlags, start: Start, target: Target, chat: Chat, world: World) -> Source:
    prompts = start.prompts and that_fit(start.prompts, chat, flags.length)
    first = start.data.get("first", 0)
    if flags.init and start.init and not (start.data or prompts):  # it has seen the first samples,
        with open(weight_files(start.init)[0], "rb") as file:  # so its weights choose others
            first = int(hashlib.file_digest(file, "sha256").hexdigest()[:8], 16) << 64
    return Source(target, chat, prompts, flags.response_tokens, flags.length, first, world)


def _stored(flags: TrainFlags, start: Start, source: Source, taps: Sequence[int]) -> list[Shard]:
    """A resumed run's data, which has to be its target's own."""
    folder, data = Path(flags.data, start.data["key"]), start.data
    shards = [] if start.lost else [read_shard(folder / name) for name in data["shards"]]
    same = data.get("target") in (None, hashlib.sha256(source.identity).hexdigest())
    if shards and "target" not in data:  # an older run has no hash, so its text is tried
        sample = max(shards[0].samples, key=lambda s: s.length - s.prompt_length)
        text, at = sample.tokens().to(source.target.norm.weight.device), sample.prompt_length
        before = torch.arange(at - 1, len(text) - 1, device=text.device)
        choices = source.target.logits(text[None], before[None])[0].argmax(-1)
        same = bool((choices != text[at:]).sum() <= 0.1 * len(choices))
    if not same:
        raise UserError(
            f"{start.target} is not the target that {flags.out} was trained for. Name that one "
            f"with --target, or train for this one with --init {flags.out} and another --out."
        )
    check_features(shards, () if flags.passes else taps)
    if (source.prompts or not flags.prompts) and source.key() != data["key"]:
        note("warning: the prompts, the target's settings or the code have changed since it began")
    if not shards:
        note(f"the run's data is gone from {folder}, so it is written again")
    return shards


def _write(flags: TrainFlags, source: Source, taps: Sequence[int], budget: Budget) -> list[Shard]:
    """With --passes, only what is held out."""
    target, folder, now = source.target, Path(flags.data, source.key()), time.monotonic()
    deadline = now + 0.7 * (budget.began + budget.seconds - now)
    # What other recipes read is stored too, so that they can reuse the data as it is.
    both = {tap for n in PAPER_TAPS.values() for tap in spread_taps(target.config.layers, n)}
    limit, count = flags.feature_gb * 1e9, HELD_OUT if flags.passes else flags.samples
    seconds = math.inf if count else budget.seconds * budget.data_share
    stored = sorted({*taps, *both, target.config.layers - 1})
    shards = prepare(source, folder, stored, limit, count or math.inf, seconds, deadline)
    if source.world.rank == 0:
        add_features(target, shards, taps, limit, deadline)
    source.world.barrier()
    check_features(shards, taps, all_there=False)
    return shards


class Lots(Sequence[Sample]):
    """A long run's samples: after --passes over one *lot* of them, the target writes the next.

    The step decides the lot, and the lot its samples. So a run needs only its checkpoint to go on,
    and the disk holds one lot, or two while one is being written.
    """

    def __init__(
        self, flags: TrainFlags, data: Any, source: Source, taps: Sequence[int], budget: Budget
    ) -> None:
        self.flags, self.data, self.source, self.taps = flags, data, source, taps
        self.lot, self.samples, self.seconds = 0, list[Sample](), budget.seconds
        self.end = budget.began + budget.seconds - budget.had
        if not Path(flags.out, STATE).exists():  # or else its step will choose the lot
            self.write(0)

    def __len__(self) -> int:
        return len(self.samples or self.write(0))

    def __getitem__(self, index: Any) -> Any:
        return (self.samples or self.write(0))[index]

    def turn_to(self, step: int) -> None:
        flags = self.flags
        steps = math.ceil(flags.passes * (flags.samples or 1) / flags.batch)  # on each lot
        lot = min(step, flags.steps - 1 if flags.steps else step) // steps  # the last only checks
        in_time = self.end - time.monotonic() >= LAST_SHARE * self.seconds
        if not self.samples or (lot != self.lot and self.source.world.agree(int(in_time))):
            self.write(lot)

    def write(self, lot: int) -> list[Sample]:
        """Writes what is missing, in half of the time left at most, and deletes earlier lots."""
        flags = self.flags
        source = replace(self.source, first=self.source.first + (lot + 1) * 2**32)
        run = hashlib.sha256(bytes(Path(flags.out).resolve())).hexdigest()[:8]
        folder = Path(flags.data, f"lot-{run}-{lot:06d}-{source.key()}")
        seconds = min((self.end - time.monotonic()) / 2, math.inf if flags.samples else LOT_SECONDS)
        limit, count = flags.feature_gb * 1e9 / 2, flags.samples or math.inf
        shards = prepare(source, folder, self.taps, limit, count, max(seconds, 1.0))
        check_features(shards, self.taps)
        every = [sample for shard in shards for sample in shard.samples][: flags.samples]
        self.lot, self.samples = lot, [s for s in every if s.length - s.prompt_length >= 2]
        if not self.samples:
            raise UserError("the target wrote too few responses to train on. Raise --samples.")
        self.flags = replace(flags, samples=flags.samples or count_samples(shards))
        if self.source.world.rank == 0:
            record_run(self.flags, self.data)
            for other in folder.parent.glob(f"lot-{run}-*"):
                if other < folder:
                    shutil.rmtree(other)
        tokens = sum(sample.length - sample.prompt_length for sample in self.samples)
        note(f"data: lot {lot} has {len(self.samples)} samples with {tokens:,} response tokens")
        return self.samples


def write_responses(
    flags: TrainFlags, start: Start, source: Source, taps: Sequence[int], budget: Budget
) -> tuple[Sequence[Sample], list[Sample], Budget]:
    """The samples to train on, those held out, and the budget, which pays for them only once."""
    setup.record(flags, start, source.world)
    data, began = start.data, time.monotonic()
    if not (shards := _stored(flags, start, source, taps) if data else []):
        shards = _write(flags, source, taps, budget)
        data = {"key": source.key(), "shards": [shard.path.name for shard in shards]}
        data |= {"first": source.first, "samples": count_samples(shards)}
    data = data | {"target": hashlib.sha256(source.identity).hexdigest()}
    budget = replace(budget, began=budget.began + (time.monotonic() - began) * start.lost)

    every = [sample for shard in shards for sample in shard.samples]
    every = every[: HELD_OUT if flags.passes else flags.samples]
    usable = [sample for sample in every if sample.length - sample.prompt_length >= 2]
    if len(usable) < 2:
        raise UserError(
            "the target wrote too few responses to train on. Give it more --minutes or "
            "--samples, or other --prompts."
        )
    if flags.passes:
        return Lots(flags, data, source, taps, budget), usable, budget
    held = max(1, min(HELD_OUT, len(usable) // 8))
    tokens = sum(sample.length - sample.prompt_length for sample in usable[held:])
    note(
        f"data: {len(usable) - held} samples with {tokens:,} response tokens, {held} held out, "
        f"{len(every) - len(usable)} skipped as too short"
    )
    if source.world.rank == 0:
        record_run(flags, data)
    return usable[held:], usable[:held], budget


def batches_of(
    flags: TrainFlags, source: Source, samples: Sequence[Sample], taps: Sequence[int], extras: Any
) -> Batches:
    target, world = source.target, source.world
    vocabulary = extras.vocabulary[: FEW_TOKENS if flags.distil else None].cpu() if extras else None
    parts = split(flags.batch, world.rank, world.size, flags.micro_batch)
    return Batches(samples, target, taps, vocabulary, flags.batch, flags.anchors, flags.seed, parts)
