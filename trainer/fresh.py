"""Long runs on new data: after --passes over one *lot* of samples, the target writes the next.

The step decides the lot, and the lot its samples. So a run needs only its checkpoint to go on, and
the disk holds one lot, or two while one is being written.
"""

import hashlib
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data.prepare import Source, count_samples, prepare
from data.store import Sample, check_features
from errors import UserError, note
from model import Target
from trainer.recipe import record_run

if TYPE_CHECKING:
    from trainer.setup import Plan

LOT_SECONDS = 600.0  # of writing, where no --samples says how large a lot is
LAST_SHARE = 0.03  # of --minutes, in which a new lot would come too late


class Lots(Sequence[Sample]):
    """The current lot's samples. Until a step chooses one, that is the first."""

    def __init__(self, plan: "Plan", target: Target, taps: tuple[int, ...]) -> None:
        self.plan, self.target, self.taps = plan, target, taps
        self.lot, self.samples = 0, list[Sample]()

    def __len__(self) -> int:
        return len(self.samples or self.write(0))

    def __getitem__(self, index: Any) -> Any:
        return (self.samples or self.write(0))[index]

    def turn_to(self, step: int) -> None:
        plan, flags = self.plan, self.plan.flags
        steps = math.ceil(flags.passes * (flags.samples or 1) / flags.batch)  # on each lot
        lot = min(step, flags.steps - 1 if flags.steps else step) // steps  # the last only checks
        in_time = plan.end - time.monotonic() >= LAST_SHARE * plan.seconds
        if not self.samples or (lot != self.lot and plan.world.agree(int(in_time))):
            self.write(lot)

    def write(self, lot: int) -> list[Sample]:
        """Writes what is missing, in half of the time left at most, and deletes earlier lots."""
        plan, flags = self.plan, self.plan.flags
        first = plan.data.get("first", 0) + (lot + 1) * 2**32
        source = Source(self.target, plan.chat, None, flags.response_tokens, flags.length, first)
        run = hashlib.sha256(bytes(Path(flags.out).resolve())).hexdigest()[:8]
        folder = Path(flags.data, f"lot-{run}-{lot:06d}-{source.key()}")
        seconds = min((plan.end - time.monotonic()) / 2, math.inf if flags.samples else LOT_SECONDS)
        limit, count = flags.feature_gb * 1e9 / 2, flags.samples or math.inf
        shards = prepare(source, folder, self.taps, limit, plan.world, count, max(seconds, 1.0))
        check_features(shards, self.taps)
        every = [sample for shard in shards for sample in shard.samples][: flags.samples]
        self.lot, self.samples = lot, [s for s in every if s.length - s.prompt_length >= 2]
        if not self.samples:
            raise UserError("the target wrote too few responses to train on. Raise --samples.")
        plan.flags = replace(flags, samples=flags.samples or count_samples(shards))
        if plan.world.rank == 0:
            record_run(plan.flags, plan.data)
            for other in folder.parent.glob(f"lot-{run}-*"):
                if other < folder:
                    shutil.rmtree(other)
        tokens = sum(sample.length - sample.prompt_length for sample in self.samples)
        note(f"data: lot {lot} has {len(self.samples)} samples with {tokens:,} response tokens")
        return self.samples
