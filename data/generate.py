"""The target writes the drafter's training data: prompts, where none are given, and responses.

A drafter has to guess what the target will say, so it learns from the target's own greedy
responses (DFlash §4.2). A long prompt is read by itself, in whole passes. Then the rows of a batch
move in lockstep, a token a step, and one with some of its prompt left ignores what it is told.
"""

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from data.openings import common_words, draw_opening
from formats.chat import Chat
from model import Cache, Target, causal
from sampler import on_host

PROMPT_TOKENS = 64  # the most that the target adds to an opening
BASE_PROMPT_TOKENS = 24  # the same for a base model, which never ends a turn
PROMPT_TOP_K, PROMPT_TEMPERATURE = 40, 0.9
CHUNK = 512  # tokens in one pass over a prompt
ALONE = 32  # a prompt with more tokens than this to go is read by itself


@dataclass
class Row:
    """One sample as it is written."""

    tokens: list[int]
    response_tokens: int  # the most to write
    prompt_length: int = 0  # 0 while the target is still writing the prompt
    prompt_limit: int = 0
    closing: Sequence[int] = ()  # the template between the user's words and the response
    rng: random.Random = field(default_factory=random.Random)
    done: bool = False

    def longest(self) -> int:
        return (self.prompt_length or self.prompt_limit + len(self.closing)) + self.response_tokens

    def add(self, token: int, stop_ids: Sequence[int]) -> None:
        if self.prompt_length:
            self.tokens.append(token)
            self.done = token in stop_ids or len(self.tokens) >= self.longest()
            return
        if token not in stop_ids or not self.closing:
            self.tokens.append(token)
        if token in stop_ids or len(self.tokens) >= self.prompt_limit:
            self.tokens += self.closing
            self.prompt_length = len(self.tokens)


def self_prompted(
    chat: Chat, index: int, response_tokens: int, length: int, wide: bool = False
) -> Row:
    """Sample number `index`, whose prompt the target will write. It depends on nothing else."""
    rng, encode = random.Random(index), chat.tokenizer.encode
    if chat.template:
        before, after = chat.frame()
        opening = draw_opening(rng, common_words(chat.tokenizer) if wide else ())
        tokens, closing, most = encode(before + opening), encode(after), PROMPT_TOKENS
    else:
        tokens, closing, most = chat.tokenizer.prefix + encode("\n"), [], BASE_PROMPT_TOKENS
    tokens = tokens or encode("\n")  # there has to be a token to go on from
    chat.check([*tokens, *closing], "the chat template")
    limit = len(tokens) + max(1, min(most, (length - len(tokens) - len(closing)) // 2))
    room = length - limit - len(closing)
    return Row(tokens, min(response_tokens, room), 0, limit, closing, rng)


def next_tokens(logits: Tensor, rows: list[Row]) -> list[int]:
    """Greedy for a response. Sampled for a prompt, from the row's own random numbers."""
    if not logits.amax().isfinite():
        raise FloatingPointError("the target's logits are not finite")
    tokens = (logits.numpy().argmax(-1) if on_host(logits) else logits.argmax(-1)).tolist()
    if writing := [i for i, row in enumerate(rows) if not row.prompt_length]:
        top = logits[writing].float().topk(min(PROMPT_TOP_K, logits.shape[-1]))
        chances = (top.values / PROMPT_TEMPERATURE).softmax(-1).tolist()
        for i, ids, weights in zip(writing, top.indices.tolist(), chances, strict=True):
            (tokens[i],) = rows[i].rng.choices(ids, weights)
    return tokens


@torch.inference_mode()
def write_rows(
    target: Target, rows: list[Row], taps: Sequence[int], go_on: Callable[[], bool]
) -> list[Tensor]:
    """Completes the rows, for as long as `go_on()`, which is asked after every step.

    Returns each row's features (S, T, H), in bfloat16: they fall out of the same passes. The last
    token's are never computed, and never needed, since a block sees only what precedes its anchor.
    """
    like, device = target.norm.weight, target.norm.weight.device
    # All rows open with the same system prompt, so it is read once.
    shared = len(os.path.commonprefix([row.tokens[:-1] for row in rows]))
    read = [len(r.tokens) - 1 if len(r.tokens) - shared > ALONE else shared for r in rows]
    column = max(read)  # the cache row of the next step. A shorter text has a hidden gap before it.
    capacity = column + max(row.longest() - done for row, done in zip(rows, read, strict=True))
    cache = Cache(target.config, capacity, like, len(rows))
    alone = Cache(target.config, column, like)
    shape = (len(rows), capacity, len(taps), target.config.width)
    features = torch.zeros(shape, dtype=torch.bfloat16, device=device)

    def read_alone(text: list[int], start: int, place: slice) -> None:
        for at in range(start, len(text), CHUNK):
            tokens = torch.tensor([text[at : at + CHUNK]], device=device)
            _, tapped = target(tokens, *causal(at, at + tokens.shape[1], device), alone, taps)
            features[place, at : at + tokens.shape[1]] = tapped[0]
        cache.store[:, :, place, :, start : len(text)] = alone.store[..., start : len(text), :]

    read_alone(rows[0].tokens[:shared], 0, slice(None))
    for i, row in enumerate(rows):
        if read[i] > shared and not go_on():
            read[i] = shared
        read_alone(row.tokens[: read[i]], shared, slice(i, i + 1))
    gaps, keys = torch.tensor(read, device=device), torch.arange(capacity, device=device)
    visible = (keys < gaps[:, None]) | (keys >= column)  # (b, capacity)

    live = list(range(len(rows)))  # which row stands in each place of the batch
    while live:
        unread = [[[rows[i].tokens[read[i]]], [read[i]]] for i in live]
        tokens, positions = torch.tensor(unread, device=device).unbind(1)
        mask, new = visible[live, None, : column + 1], keys[column : column + 1]
        hidden, tapped = target(tokens, positions, mask, cache, taps, new)
        features[live, positions[:, 0]], column = tapped[:, 0].bfloat16(), column + 1
        for i in live:
            read[i] += 1
        if places := [place for place, i in enumerate(live) if len(rows[i].tokens) == read[i]]:
            waiting = [rows[live[place]] for place in places]
            chosen = next_tokens(target.lm_head(hidden[places, -1]), waiting)
            for row, token in zip(waiting, chosen, strict=True):
                row.add(token, target.config.stop_ids)
        for place in reversed(range(len(live))):
            if rows[live[place]].done:  # the last row moves into the gap, and the batch shrinks
                cache.store[:, :, place, :, :column] = cache.store[:, :, len(live) - 1, :, :column]
                cache.layers = [(k[:-1], v[:-1]) for k, v in cache.layers]
                live[place] = live[-1]
                live.pop()
        if not go_on():
            break
    for i in live:  # cut short: keep the tokens that have features, and the one after
        del rows[i].tokens[read[i] + 1 :]
    return [features[i, : len(row.tokens)] for i, row in enumerate(rows)]


@torch.no_grad()
def batch_features(target: Target, tokens: Tensor, taps: Sequence[int]) -> Tensor:
    """The features (b, S, T, H) of finished texts (b, S), rounded as the stored ones are."""
    device = target.norm.weight.device
    if [*taps] == [-1]:  # the embeddings need no pass
        return target.embed_tokens(tokens.to(device))[:, :, None].bfloat16()
    _, features = target(tokens.to(device), *causal(0, tokens.shape[1], device), None, taps)
    return features.bfloat16()
