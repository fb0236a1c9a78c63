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
from typing import Any

from data.prepare import Source, count_samples, prepare
from data.store import Sample, check_features
from errors import UserError, note
from support.flags import TrainFlags
from trainer.recipe import record_run
from trainer.runs import STATE, Budget

LOT_SECONDS = 600.0  # of writing, where no --samples says how large a lot is
LAST_SHARE = 0.03  # of --minutes, in which a new lot would come too late


class Lots(Sequence[Sample]):
    """The current lot's samples. Until a step chooses one, that is the first."""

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
