"""The *exam* that ends every training run: the drafter's τ on 64 fixed prompts, decoded as in the
papers. No clock takes part, so runs on any machines can be compared.

The prompts, in data/exam.txt, are model-written, and no run trains on them. The target's responses
are kept in the cache folder. They and their features are all that a verifying pass would tell, so
a drafter's rounds are played back for its own cost alone.
"""

import functools
import hashlib
import math
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data.prepare import Source, file_hash, prepare
from errors import UserError
from formats.chat import Chat, Prompt
from model import Target, causal
from speculative import Proposer, accept, ancestry
from support.files import cache_to_write
from support.measure import Result
from support.release import ROOT

VERSION, EXAM = 1, "exam.json"
PROMPTS = TOKENS = 64


@torch.inference_mode()
def replay(proposer: Proposer, tokens: Tensor, features: Tensor, prompt_length: int) -> Result:
    """The rounds of greedy decoding, given the whole text (S,) and its features (S, T, H)."""
    S, size = len(tokens), proposer.size
    keys, text = torch.arange(S + size, device=features.device), F.pad(tokens, (0, size))
    text, result = text.to(keys.device), Result(tokens[prompt_length:].tolist())
    proposer.allocate(S + size)
    seen, length = 0, prompt_length
    while length < S - 1:
        # It gets only what decoding would know by now, or a mask that leaks would score well.
        proposer.observe(features[None, seen:length], keys[seen:length])
        so_far = text * (keys <= length)
        draft = proposer.propose(so_far, keys[length : length + 1], keys[: length + size])
        ancestors = ancestry(draft.parents)
        _, count = accept(draft, ancestors, text[length + ancestors.sum(1)])
        result.accepted.append(min(int(count), S - 1 - length))
        seen, length = length, length + result.accepted[-1]
    return result


@torch.no_grad()
def sit(proposer: Proposer, chat: Chat, count: int | None = None) -> dict[str, Any]:
    """What the proposer gains on each of the first `count` prompts, and what those were."""
    target: Target = proposer.target
    chat = Chat(chat.folder, thinking=chat.thinking) if chat.system or chat.raw else chat
    texts = (ROOT / "data/exam.txt").read_text(encoding="utf-8").splitlines()
    prompts = [Prompt.of(text, "the exam") for text in texts]
    room = target.config.context - TOKENS
    if len(prompts := [prompt for prompt in prompts if len(chat.encode(prompt)) <= room]) < 2:
        raise UserError("the target's context is too short for the exam")
    source, count = Source(target, chat, prompts, TOKENS, room + TOKENS), count or PROMPTS
    try:
        shards = prepare(source, folder := cache_to_write("exams") / source.key(), (), 0, count)
    except (UserError, OSError):  # what was kept is damaged
        shutil.rmtree(folder, ignore_errors=True)
        shards = prepare(source, folder, (), 0, count)
    answers, results = [], list[list[int]]()
    for sample in [sample for shard in shards for sample in shard.samples][:count]:
        # Training's features are rounded, and would now and then give other drafts than decoding's.
        text, device = sample.tokens(), target.norm.weight.device
        positions, mask = causal(0, len(text), device)
        features = target(text[None].to(device), positions, mask, None, proposer.taps)[1][0]
        results.append(replay(proposer, text, features, sample.prompt_length).accepted)
        answers.append(zlib.crc32(text.numpy().tobytes()))
    return {
        "version": VERSION,
        "target": hashlib.sha256(source.identity).hexdigest()[:16],
        "answers": answers,
        "tokens": [*map(sum, results)],
        "rounds": [*map(len, results)],
        "kept": [sum(x > k for gains in results for x in gains) for k in range(1, proposer.size)],
    }


def weights_of(folder: Path) -> str | None:
    """An exam holds for the weights that sat it, and a resumed run writes others."""
    return file_hash(path).hex()[:16] if (path := folder / "model.safetensors").exists() else None


def estimate(*groups: list[dict[str, Any]]) -> tuple[float, list[float]]:
    """τ and its 95% interval, from the exams of one drafter's seeds. Given two drafters, the
    second's τ minus the first's: they sat the same prompts, so how hard each is cancels out.

    Chance enters twice: other prompts, and other seeds, would have given another mean. Two runs of
    one seed start alike and see the same batches, so that luck partly cancels too.
    """
    scores = [torch.stack([_scores(exam) for exam in group]) for group in groups]  # (seeds, P)
    each = scores[-1].mean(0) - sum(x.mean(0) for x in scores[:-1])
    P, counts, seeds = len(each), [*map(len, groups)], [[*map(seed_of, x)] for x in groups]
    paired = [x for x in {*seeds[0]} - {None} if [s.count(x) for s in seeds] == [1, 1]]
    share = len(paired) * (len(paired) > 1) / (counts[0] * counts[-1])
    # Each spread over seeds, with its weight. A side with one seed borrows the other's spread.
    spreads = [(x, 1 / len(x) - share + counts.count(1)) for x in scores if len(x) > 1]
    if share:
        a, b = (x[[s.index(seed) for seed in paired]] for x, s in zip(scores, seeds, strict=True))
        spreads = [(x, weight) for x, weight in (*spreads, (b - a, share)) if weight > 1e-9]
    by_prompts, by_seeds, shared = float(each.var()) / P if P > 1 else 0.0, 0.0, 0.0
    for x, weight in spreads:
        by_seeds += weight * float(x.mean(1).var())
        shared += weight * float((x - x.mean(1, keepdim=True)).var(0).mean()) / max(1, P - 1)
    # Both hold a seed's luck on a prompt. And three seeds say little about their own spread.
    known = max(1, min(sum(counts) - len(counts), sum(len(x) - 1 for x, _ in spreads)))
    parts = (by_prompts, max(1, P - 1)), (max(0.0, by_seeds - shared), known)
    mean, half = float(each.mean()), math.hypot(*(_student(n) * x**0.5 for x, n in parts))
    return mean, [mean - half, mean + half]


def seed_of(exam: dict[str, Any]) -> int | None:
    return exam.get("flags", {}).get("seed")


def _scores(exam: dict[str, Any]) -> Tensor:
    """τ is a ratio of sums. These, one a prompt, have τ as their mean, and vary as it would."""
    tokens, rounds = (torch.tensor(exam[key], dtype=torch.float64) for key in ("tokens", "rounds"))
    tau = tokens.sum() / rounds.sum()
    return (tau + (tokens - tau * rounds) / rounds.mean()).nan_to_num(1)


@functools.cache
def _student(freedom: int) -> float:
    """The |t| that is passed one time in twenty. With t = √ν tan θ, θ's density is cos^(ν-1)."""
    angles = torch.linspace(0, math.pi / 2, 8001, dtype=torch.float64)
    mass = (angles.cos() ** (freedom - 1)).cumsum(0)
    return math.sqrt(freedom) * math.tan(angles[torch.searchsorted(mass, 0.95 * mass[-1])])
