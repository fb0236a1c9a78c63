"""Measures what a new drafter gains in default decoding, on prompts kept out of its training."""

import math
import time
from dataclasses import replace
from itertools import takewhile
from typing import Any

from beyond.engine import Engine, choose_decoder, warm_up
from formats.checkpoint import load_drafter, load_extras
from formats.hub import BUNDLED, DEFAULT_TARGET
from sampler import Sampler
from speculative import Decoder
from support.measure import Result, measure, repetition, speed, tau
from trainer.report import Student

TREE = 6  # while training, the tree's size is fixed, so that one τ compares with the next
CALIBRATION_SECONDS = 12.0  # with less time left than this, the size stays fixed at the end too
FEWEST_ROUNDS = 20  # from fewer, τ says nothing, unless they gained many tokens
TOKENS = 96  # of each answer


def _engine(student: Student) -> Engine:
    drafter, extras = map(student.as_saved, (student.drafter, student.extras))
    capacity = max(sample.prompt_length for sample in student.held_out) + TOKENS
    eager = replace(student.runtime, compile=False)
    return Engine(eager, student.source.target, drafter, extras, Sampler(), capacity)


def tree(student: Student, **other: Any) -> Any:
    return student.runtime.backend.search(_engine(student).tree(TREE, **other), Sampler())


def take_turns(
    decoders: list[Decoder], prompts: list[list[int]], deadline: float
) -> list[list[Result]]:
    """On the same text: the first writes for its share of the time left, or for a few rounds
    however late, and the others write as much."""
    results: list[list[Result]] = [[] for _ in decoders]
    for prompt in prompts:
        room, now = min(TOKENS, decoders[0].target.config.context - len(prompt)), time.monotonic()
        until = now + (deadline - now) / (2 * len(decoders) - 1)
        for decoder, own in zip(decoders, results, strict=True):
            rounds = enumerate(decoder.generate(prompt, room))
            in_time = takewhile(lambda r, t=until: r[0] < 3 or time.monotonic() < t, rounds)  # type: ignore[misc]
            own.append(measure(gained for _, gained in in_time))
            room, until = len(own[-1].token_ids), math.inf
        if time.monotonic() > deadline:
            break
    return results


def judge(student: Student, deadline: float) -> dict[str, float]:
    """Prints what the drafter gains, beside lookup alone, and returns the figures."""
    figures, config, runtime = {}, student.source.target.config, student.runtime
    if student.start.target == DEFAULT_TARGET:  # for sample.py, which says if that one is better
        drafter, extras = (load(BUNDLED, config, runtime) for load in (load_drafter, load_extras))
        figures["replayed_tau"] = student.replayed(tree(student))
        figures["bundled_tau"] = student.replayed(tree(student, drafter=drafter, extras=extras))

    engine, hurried = _engine(student), deadline - time.monotonic() < CALIBRATION_SECONDS
    ways = {"ours": TREE * hurried, "plain": None, "lookup": TREE * hurried}
    decoders = [warm_up(choose_decoder(engine, name, size=ways[name])) for name in ways]
    prompts = [sample.tokens()[: sample.prompt_length].tolist() for sample in student.held_out]
    with runtime.threads_for(config):
        ours, plain, lookup = take_turns(decoders, prompts, deadline)
    gains = [gained for result in ours for gained in result.accepted]
    if len(gains) < FEWEST_ROUNDS and sum(gains) < 4 * FEWEST_ROUNDS:
        print("too few rounds were decoded to judge it")
        return figures
    gain, alone = speed(ours) / speed(plain), speed(lookup) / speed(plain)
    print(
        f"as sample.py runs it, on {len(ours)} held-out prompts: τ {tau(ours):.2f}, "
        f"speed-up {gain:.2f}× ({speed(ours):.1f} against {speed(plain):.1f} tokens/s)"
    )
    verdict = ", so the drafter adds nothing to it" * (gain < 1.05 * alone)
    print(f"lookup alone has τ {tau(lookup):.2f} and {alone:.2f}×{verdict}")
    if student.start.text:
        print(f"small models loop, which flatters τ: {repetition(plain):.0%} of 4-grams repeat")
    figures |= {"tau": tau(ours), "default_tau": tau(ours), "speed_up": gain}
    return figures | {"lookup_tau": tau(lookup), "lookup_speed_up": alone}
