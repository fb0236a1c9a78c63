"""Prepared data on disk, read a sample at a time.

A shard is one batch of samples. `NAME.tokens` holds their tokens, end to end. `NAME.layerN` holds
the outputs of target layer N for those tokens, where they were worth storing. NAME is the number
of the first sample and a hash of the tokens, so features can never meet the wrong text.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from files import Writer, check_version, open_tensors, tensor_file, write_files

VERSION = 1


@dataclass(frozen=True, slots=True)
class Sample:
    shard: Path  # its .tokens file
    start: int
    length: int
    prompt_length: int

    def read(self, path: Path) -> Tensor:
        with open_tensors(path) as file:
            return file.get_slice("data")[self.start : self.start + self.length].clone()

    def tokens(self) -> Tensor:
        return self.read(self.shard).long()

    def features(self, taps: Sequence[int]) -> Tensor | None:
        """(S, T, H), if they are stored."""
        paths = [layer_path(self.shard, tap) for tap in taps]
        return (
            torch.stack([self.read(p) for p in paths], 1) if all(map(Path.exists, paths)) else None
        )


@dataclass(frozen=True)
class Shard:
    path: Path
    samples: list[Sample]
    seconds: float  # what it took to write


def layer_path(shard: Path, layer: int) -> Path:
    return shard.with_suffix(f".layer{layer}")


def read_shard(path: Path) -> Shard:
    with open_tensors(path) as file:
        notes = json.loads((file.metadata() or {}).get("nanodflash", "{}"))
    check_version(notes.get("version"), VERSION, path)
    samples, start = [], 0
    for length, prompt_length in notes["samples"]:
        samples.append(Sample(path, start, length, prompt_length))
        start += length
    return Shard(path, samples, notes["seconds"])


def read_shards(folder: Path, start: int = 0) -> list[Shard]:
    """The shards that follow one another without a gap, from sample `start` on."""
    paths = {path.name.split("-")[0]: path for path in sorted(folder.glob("*.tokens"))}
    shards = []
    while path := paths.get(f"{start:09d}"):
        shards.append(read_shard(path))
        start += len(shards[-1].samples)
    return shards


def feature_files(shard: Path, features: list[Tensor], taps: Sequence[int]) -> dict[str, Writer]:
    def writer(j: int) -> Writer:  # gathers a layer only when its turn comes
        return lambda path: tensor_file({"data": torch.cat([f[:, j] for f in features])})(path)

    return {layer_path(shard, tap).name: writer(j) for j, tap in enumerate(taps)}


def write_shard(
    folder: Path,
    start: int,
    texts: list[tuple[list[int], int]],  # each sample's tokens and prompt length
    features: list[Tensor],
    taps: Sequence[int],
    seconds: float,
) -> None:
    tokens = torch.tensor([token for text, _ in texts for token in text], dtype=torch.int32)
    path = folder / f"{start:09d}-{hashlib.sha256(tokens.numpy().tobytes()).hexdigest()[:8]}.tokens"
    samples = [(len(text), prompt_length) for text, prompt_length in texts]
    notes = {"version": VERSION, "samples": samples, "seconds": seconds}
    # The tokens go last: a shard exists once they do.
    files = feature_files(path, features, taps) | {path.name: tensor_file({"data": tokens}, notes)}
    write_files(folder, files)
