"""Times drafting, and verifying each number of tokens, on this machine, and remembers it."""

import contextlib
import copy
import hashlib
import math
import platform
import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from beyond.pace import Costs
from beyond.trees import TreeProposer
from errors import UserError
from model import Target
from sampler import Sampler
from speculative import KEY_MULTIPLE, Decoder, chain
from support.files import cache_folder, json_file, read_json, write_files
from support.runtime import Runtime

VERSION = 7
CPU_SIZES, GPU_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16), (1, 4, 8, 16, 32, 64)
LENGTH = 128  # of the text at which steps are timed
FEWEST, MOST, SECONDS = 3, 15, 2.5  # passes over all the jobs, and the time after which to stop
PROBE_SECONDS, BUSY = 0.05, 1.35


@torch.inference_mode()
def time_jobs(jobs: Sequence[Callable[[], object]], runtime: Runtime) -> list[float]:
    """Each job's typical seconds. They take turns, so that a slow spell hits all alike."""
    for job in jobs:
        job()
    times: list[list[float]] = []
    deadline = time.perf_counter() + SECONDS
    while len(times) < FEWEST or (len(times) < MOST and time.perf_counter() < deadline):
        times.append([])
        for job in jobs:
            runtime.synchronize()
            began = time.perf_counter()
            job()
            runtime.synchronize()
            times[-1].append(time.perf_counter() - began)
    return torch.tensor(times).quantile(0.25, 0).tolist()  # noise only ever adds


def step_job(decoder: Decoder, speculative: bool, length: int) -> Callable[[], object]:
    S = math.ceil((length + decoder.size) / KEY_MULTIPLE) * KEY_MULTIPLE
    keys = torch.arange(S, device=decoder.device)

    def job() -> object:
        decoder.length.fill_(length)
        done = decoder.speculative_step(keys) if speculative else decoder.plain_step(keys)[0]
        return done.tolist()

    return job


def time_sizes(
    proposer: TreeProposer, lookup: TreeProposer, sampler: Sampler, runtime: Runtime
) -> list[float]:
    """In plain steps: the drafter's pass, a level of its tree, one of lookup's, and each size."""
    backend = runtime.backend
    full, alone = (backend.search(copy.copy(p), sampler) for p in (proposer, lookup))
    full.pacer, sizes = None, [n for n in default_sizes(runtime) if n <= full.size]
    length = min(LENGTH, full.target.config.context // 2)
    decoder = backend.decoder(full.target, full, sampler, length + max(sizes) + full.size)
    blank = copy.copy(full)  # it drafts at no cost, so that the rest of a round is timed alone
    blank.propose = lambda text, *_: chain(text[: decoder.size])
    decoder.proposer, decoder.size = blank, 1
    shallow, keys = copy.copy(full), torch.arange(length + full.size, device=decoder.device)
    shallow.depth, full.depth, alone.depth = 1, max(2, full.slots), 2
    alone.allocate(len(keys))

    def verify(size: int) -> object:
        decoder.size = size
        return step_job(decoder, True, length)()

    at = decoder.text, keys[length:][:1], keys
    drafts = [partial(p.propose, *at) for p in (alone, shallow, full)]
    verifies = [partial(verify, size) for size in sizes]
    plain, *seconds = time_jobs([step_job(decoder, False, length), *verifies, *drafts], runtime)
    smooth = _smoothed(sizes, seconds[:-3])
    step = min(plain, smooth[0])  # a round of one row does all that a plain step does
    *verifying, looking, one_level, all_levels = (s / step for s in (*smooth, *seconds[-3:]))
    level = max(0.0, all_levels - one_level) / (full.depth - 1)
    return [max(0.0, one_level - level), level, looking / 2, *verifying]


def _smoothed(sizes: Sequence[int], seconds: Sequence[float]) -> list[float]:
    """The nearest curve of the shape that a machine gives, so that each timing corrects the others.

    Reading the weights has a fixed cost. A second row may call for another kernel. Each further
    one costs at least what the last did, as the arithmetic outgrows the wait for memory.
    """
    n = np.array(sizes)
    shapes = np.array([n > 0, n > 1, *(np.maximum(n - bend, 0) for bend in sizes[:-1])], float)
    relative, amounts = shapes / seconds, np.ones(len(shapes))
    for _ in range(2000):  # least squares, by Lee and Seung's rule, which keeps amounts positive
        amounts *= relative.sum(1) / (relative @ (amounts @ relative) + 1e-30)
    return (amounts @ shapes).tolist()


def time_round(decoder: Decoder, runtime: Runtime) -> float:
    """For a round that has one size, and whose parts cannot be timed apart."""
    length = min(LENGTH, decoder.capacity - 1)
    jobs = [step_job(decoder, drafts, length) for drafts in (False, True)]
    plain, whole = time_jobs(jobs, runtime)
    return whole / plain


def typical(rule: Sampler) -> Sampler:
    """One that costs about the same, so that a small change of settings needs no new timing."""
    whole = rule.top_k > 200 or (not rule.top_k and (rule.top_p < 1 or rule.min_p))  # every logit
    return Sampler(0.7, top_p=0.9 if whole else 1.0) if rule.temperature else Sampler()


def default_sizes(runtime: Runtime) -> tuple[int, ...]:
    return CPU_SIZES if runtime.device.type == "cpu" else GPU_SIZES


def best_fixed_size(costs: Costs) -> int:
    """For a round that cannot look at its scores. τ is taken to grow as the size's logarithm.
    Eager timings on a GPU hide what rows cost behind kernel launches, so 32 is the limit."""

    def rate(size: int) -> float:
        cost = costs.draft + costs.level * min(size - 1, 7) + costs.verify[size]
        return (1 + 0.6 * math.log2(size)) / cost

    return max((size for size in costs.verify if 1 < size <= 32), key=rate)


def probe_seconds(target: Target, runtime: Runtime) -> float:
    """The mean seconds of the target's head, as a quick measure of how busy the machine is."""
    x, began, calls = target.norm.weight.detach()[None], time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < PROBE_SECONDS:
        target.lm_head(x)
        runtime.synchronize()
        calls += 1
    return seconds / max(1, calls)


def remembered(
    what: object, time_it: Callable[[], Any], again: bool, probe: Callable[[], float] = float
) -> Any:
    """Timings of `what` from the cache folder. Whatever is missing or unreadable is timed anew,
    and so is what was timed on a busy machine: one on which `probe()` was much slower than now."""
    key = hashlib.sha256(repr((VERSION, platform.uname(), what)).encode()).hexdigest()[:16]
    path, now = cache_folder() / "timings" / f"{key}.json", probe()
    with contextlib.suppress(UserError, OSError, LookupError, TypeError):
        saved = read_json(path)
        whole = saved["checksum"] == zlib.crc32(repr(saved["times"]).encode())
        if whole and not again and saved["probe"] <= BUSY * now + 1e-3:
            return saved["times"]
    saved = {"times": (times := time_it()), "probe": max(now, probe())}
    saved["checksum"] = zlib.crc32(repr(times).encode())
    with contextlib.suppress(UserError):  # a read-only home only means timing it again next time
        write_files(path.parent, {path.name: json_file(saved)})
    return times
