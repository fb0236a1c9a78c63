"""Prepared data on disk, read a sample at a time.

A shard is one batch of samples. `NAME.tokens` holds their tokens, end to end. `NAME.layerN` holds
the outputs of target layer N for those tokens, where they were worth storing. NAME is the number
of the first sample and a hash of the tokens, so features can never meet the wrong text.
"""

import contextlib
import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data.generate import Row, batch_features
from errors import UserError
from model import Target
from support import files
from support.files import Writer, tensor_file

VERSION = 1


def _damaged(path: Path, how: str) -> UserError:
    """The whole folder is to go, since only the same batches give the very same features."""
    return UserError(f"{path} is {how}. Delete {path.parent}, and the data is written again.")


def _read(path: Path) -> tuple[Tensor, dict[str, Any]]:
    try:
        tensors, notes = files.read_tensors(path)
        return tensors["data"], notes
    except (UserError, KeyError):
        raise _damaged(path, "damaged" if path.exists() else "missing") from None


@dataclass(frozen=True, slots=True)
class Sample:
    shard: Path  # its .tokens file
    start: int
    length: int
    prompt_length: int

    def read(self, path: Path) -> Tensor:
        with files.open_tensors(path) as file:
            return file.get_slice("data")[self.start : self.start + self.length].clone()

    def tokens(self) -> Tensor:
        return self.read(self.shard).long()

    def features(self, target: Target, taps: Sequence[int]) -> Tensor:
        """(S, T, H), on the target's device: those that are stored, or else from a pass."""
        if not all(map(Path.exists, paths := [layer_path(self.shard, tap) for tap in taps])):
            return batch_features(target, self.tokens()[None], taps)[0]
        return torch.stack([self.read(path) for path in paths], 1).to(target.norm.weight.device)


@dataclass(frozen=True)
class Shard:
    path: Path
    samples: list[Sample]
    seconds: float  # what it took to write


def layer_path(shard: Path, layer: int) -> Path:
    return shard.with_suffix(f".layer{layer}")


def read_shard(path: Path) -> Shard:
    tokens, notes = _read(path)
    files.check_version(notes.get("version"), VERSION, path)
    samples, start = [], 0
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for length, prompt_length in notes["samples"]:
            samples.append(Sample(path, start, *map(operator.index, (length, prompt_length))))
            start += length
        whole = start == len(tokens) and path.stem.endswith(_digest(tokens))
        if whole and all(0 <= s.prompt_length <= s.length for s in samples):
            return Shard(path, samples, float(notes["seconds"]))
    raise _damaged(path, "damaged")


def _digest(tokens: Tensor) -> str:
    return hashlib.sha256(tokens.numpy().tobytes()).hexdigest()[:8]


def check_features(shards: list[Shard], taps: Sequence[int], all_there: bool = True) -> None:
    """A resumed run needs them `all_there`: those that are computed again round otherwise than
    those that were stored as the text was written, and the run would not be the unbroken one."""
    for shard in shards:
        stored = _read(shard.path)[1].get("taps", []) * all_there
        for tap in taps:
            if (path := layer_path(shard.path, tap)).exists() or tap in stored:
                _read(path)


def read_shards(
    folder: Path, start: int = 0, usable: Callable[[Shard, int], bool] = lambda shard, start: True
) -> list[Shard]:
    """The `usable` shards that follow one another without a gap, from sample `start` on."""
    starting, shards = defaultdict(list), list[Shard]()
    for path in sorted(folder.glob("*.tokens"), key=lambda path: -path.stat().st_mtime_ns):
        starting[path.name.split("-")[0]].append(path)
    while True:
        found = (s for s in map(read_shard, starting.get(f"{start:09d}", ())) if usable(s, start))
        if not (shard := next(found, None)):
            return shards
        shards.append(shard)
        start += len(shard.samples)


def feature_files(shard: Path, features: list[Tensor], taps: Sequence[int]) -> dict[str, Writer]:
    def writer(j: int) -> Writer:  # gathers a layer only when its turn comes
        notes = {"version": VERSION}
        return lambda to: tensor_file({"data": torch.cat([f[:, j] for f in features])}, notes)(to)

    return {layer_path(shard, tap).name: writer(j) for j, tap in enumerate(taps)}


def write_shard(
    folder: Path, start: int, rows: list[Row], features: Any, taps: Sequence[int], seconds: float
) -> None:
    tokens = torch.tensor([token for row in rows for token in row.tokens], dtype=torch.int32)
    path = folder / f"{start:09d}-{_digest(tokens)}.tokens"
    samples = [(n := len(row.tokens), min(row.prompt_length or n, n)) for row in rows]
    notes = {"version": VERSION, "samples": samples, "seconds": seconds, "taps": [*taps]}
    # The tokens go last: a shard exists once they do.
    last = {path.name: tensor_file({"data": tokens}, notes)}
    files.write_files(folder, feature_files(path, features, taps) | last)
