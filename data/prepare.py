"""Fills a folder with the target's responses to train on, reusing those that it holds already."""

import functools
import hashlib
import json
import math
import random
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from data.generate import Row, batch_features, self_prompted, write_rows
from data.openings import read_openings
from data.store import VERSION, Shard, feature_files, layer_path, read_shards, write_shard
from errors import UserError, note, progress_bar
from formats.chat import Chat, Prompt
from formats.tokenizer import vocabulary_files
from formats.weights import weight_files
from model import Target
from support import release
from support.files import read_tensors, remove_orphans, write_files
from support.runtime import World

FIRST_BATCH = 8  # under a time limit, a small batch goes first, to learn the speed
CPU_BATCH, GPU_BATCH = 128, 1024
CPU_BATCH_BYTES = 3 * 2**30  # for a batch's cache and features; a GPU gives half its free memory


def file_hash(path: Path) -> bytes:
    return _hash_once(path.absolute(), path.stat().st_ino, path.stat().st_mtime_ns)


@functools.cache
def _hash_once(path: Path, *version: int) -> bytes:
    """Weights are gigabytes, and the forecast, each lot and the exam ask again."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@dataclass
class Source:
    """Everything that decides what the samples are. Sample i is the same in every run."""

    target: Target = field(repr=False)
    chat: Chat
    prompts: list[Prompt] | None = field(repr=False)  # None: the target writes its own
    response_tokens: int
    length: int  # of prompt and response together
    # Where its self-written samples begin, among all that the target could write. Only long runs
    # and warm starts begin past 0, and theirs come from the wide openings.
    first: int = 0
    world: World = World()  # the processes that share the writing

    def __post_init__(self) -> None:
        if self.prompts:  # a run that has time for only some of the file should see all kinds
            self.prompts = random.Random(0).sample(self.prompts, len(self.prompts))

    def key(self) -> str:
        """Names the data's folder, so that it is never reused for anything else."""
        chat, digest = self.chat, hashlib.sha256(self.identity)
        prompts: Any = read_openings(bool(self.first))
        if self.prompts:
            prompts = [[*p.messages, p.tools] if p.tools else p.messages for p in self.prompts]
        template = (chat.source, chat.names, chat.system, chat.thinking)
        sizes = (self.response_tokens, self.length, repr(self.target.config), VERSION)
        first = f" {self.first}" * bool(self.first)
        dtype = str(self.target.norm.weight.dtype).removeprefix("torch.float32")
        described = json.dumps([prompts, template, sizes], default=str)
        edits = "".join(release.edits("model.py", "data/generate.py").values())  # other text
        digest.update((described + dtype + first + edits).encode())
        return digest.hexdigest()[:16]

    @functools.cached_property
    def identity(self) -> bytes:
        """The hashes of the target's weights and tokenizer."""
        folder = self.chat.folder
        paths = weight_files(folder) + vocabulary_files(folder) + sorted(folder.glob("adapter_*"))
        return b"".join(map(file_hash, paths))

    def finished(self, shard: Shard, start: int) -> bool:
        """Whether no deadline cut its responses short. If one did, no other run uses it."""
        tokens = read_tensors(shard.path)[0]["data"]
        for index, sample in enumerate(shard.samples, start):
            written = sample.length - sample.prompt_length
            if written and tokens[sample.start + sample.length - 1] in self.target.config.stop_ids:
                continue
            if written < self.response_tokens and written < self.row(index).response_tokens:
                return False
        return True

    def row(self, index: int) -> Row:
        if self.prompts:
            tokens = self.chat.encode(self.prompts[index])
            row = Row(tokens, min(self.response_tokens, self.length - len(tokens)), len(tokens))
        else:
            sizes, wide = (self.response_tokens, self.length), bool(self.first)
            row = self_prompted(self.chat, self.first + index, *sizes, wide)
        if row.response_tokens < 1:
            raise UserError(f"--length {self.length} leaves no room for a response. Raise it.")
        return row

    def batch_size(self, start: int, taps: int) -> int:
        """As many of the rows from `start` on as fit in memory."""
        config, like = self.target.config, self.target.norm.weight
        cached = 2 * config.layers * config.kv_heads * config.head_dim * like.element_size()
        token_bytes = cached + 2 * taps * config.width
        most, room, longest = CPU_BATCH, CPU_BATCH_BYTES, 0
        if like.is_cuda:
            torch.cuda.empty_cache()
            most, room = GPU_BATCH, torch.cuda.mem_get_info(like.device)[0] // 2
        most = 1 if getattr(self.target, "chains_only", False) else most
        most = min(most, len(self.prompts) - start) if self.prompts else most
        for size in range(most):
            longest = max(longest, self.row(start + size).longest())
            if size and (size + 1) * longest * token_bytes > room:
                return size
        return most


def that_fit(prompts: list[Prompt], chat: Chat, length: int) -> list[Prompt]:
    """The prompts that the target can answer. Only those that might not fit are tokenized."""
    kept, reasons, odd_tokens = [], [], max(chat.tokenizer.pieces) >= (chat.rows or math.inf)
    for prompt in prompts:
        try:
            short = 0 < 2 * len(chat.render(prompt)[0].encode()) < length - 4 and not odd_tokens
            if not short and (size := len(chat.encode(prompt))) > length - 2:
                raise UserError(f"{prompt.source} has {size} tokens. Raise --length {length}.")
            kept.append(prompt)
        except UserError as error:
            reasons.append(str(error))
    if len(kept) < 2:
        raise UserError(f"fewer than two prompts leave room for a response: {reasons[0]}")
    if reasons:
        note(f"skipping {len(reasons)} prompts that cannot be answered. The first: {reasons[0]}")
    return kept


def prepare(
    source: Source,
    folder: Path,
    taps: Sequence[int],
    feature_bytes: float,
    samples: float = math.inf,
    seconds: float = math.inf,
    deadline: float = math.inf,
) -> list[Shard]:
    """Writes shards until the folder holds `samples`, or `seconds` worth, earlier runs' included.

    At `deadline` on the monotonic clock, a batch stops where it is. Features are stored up to
    `feature_bytes`. Each process of the world writes its own shards.
    """
    samples = min(samples, len(source.prompts)) if source.prompts else samples
    world = source.world
    folder.mkdir(parents=True, exist_ok=True)
    remove_orphans(folder)
    shards = read_shards(folder, 0, source.finished)
    count, spent = count_samples(shards), sum(shard.seconds for shard in shards)
    if count and taps:
        note(f"reusing {count} prepared samples in {folder}")
    world.barrier()
    with progress_bar("data") as bar:
        while count < samples:
            began, stored = time.monotonic(), taps if room_left(folder, feature_bytes) > 0 else ()
            share = (samples - count + world.size - 1) / world.size
            size = min(source.batch_size(count, len(stored)), share)
            if (left := min(seconds - spent, deadline - began)) < math.inf and not shards:
                size = min(size, FIRST_BATCH)
            elif left < math.inf:  # a batch costs its rows' share, and some for streaming weights
                last = shards[-1]
                fits = left * (len(last.samples) + FIRST_BATCH) / (last.seconds * world.size)
                size = min(size, fits - FIRST_BATCH) if fits >= FIRST_BATCH + 4 else 0
            if not (size := world.agree(int(size))):
                break

            start = count + world.rank * size
            rows = [source.row(i) for i in range(start, int(min(start + size, samples)))]

            def go_on(rows: Any = rows, ready: int = count, since: float = began - spent) -> bool:
                written = sum(row.done or len(row.tokens) / row.longest() for row in rows)
                done, now = (ready + world.size * written) / samples, time.monotonic()
                bar.update(min(1.0, max(done, (now - since) / seconds)) - bar.n)
                return now < deadline

            if rows:
                features = write_rows(source.target, rows, stored, go_on)
                if sum(f.nbytes for f in features) > room_left(folder, feature_bytes):
                    stored = ()
                took = (time.monotonic() - began) / world.size
                write_shard(folder, start, rows, features, stored, took)
                del features
            world.barrier()
            shards += read_shards(folder, count, source.finished)
            if count_samples(shards) < min(samples, count + world.size * size):  # the deadline came
                return shards + read_shards(folder, count_samples(shards))
            count, spent = count_samples(shards), sum(shard.seconds for shard in shards)
            bar.set_postfix_str(f"{count} samples")
            world.barrier()
    return shards


def count_samples(shards: list[Shard]) -> int:
    return sum(len(shard.samples) for shard in shards)


def room_left(folder: Path, feature_bytes: float) -> float:
    """How many more bytes of features may be stored. They never take over half the free disk."""
    used = sum(path.stat().st_size for path in folder.glob("*.layer*"))
    return min(feature_bytes - used, (shutil.disk_usage(folder).free - used) / 2)


def add_features(
    target: Target, shards: list[Shard], taps: Sequence[int], feature_bytes: float, deadline: float
) -> None:
    """Stores the taps that an earlier run had no use for, while there is room and time."""
    for shard in shards:
        if not (missing := [tap for tap in taps if not layer_path(shard.path, tap).exists()]):
            continue
        size = 2 * len(missing) * target.config.width * sum(s.length for s in shard.samples)
        if size > min(room_left(shard.path.parent, feature_bytes), CPU_BATCH_BYTES):
            return
        features = []
        for sample in tqdm(shard.samples, "features", leave=False, mininterval=1):
            if time.monotonic() > deadline:
                return
            features.append(batch_features(target, sample.tokens()[None], missing)[0].cpu())
        write_files(shard.path.parent, feature_files(shard.path, features, missing))
