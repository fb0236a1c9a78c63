"""Real decoding of held-out prompts, during training and after it.

A falling loss can hide a drafter that fails when it decodes, so τ is what a run reports.
"""

import copy
import math
import shlex
import time
from dataclasses import dataclass, replace
from itertools import takewhile

import torch

from formats.checkpoint import BUNDLED, load_drafter
from data.generate import compute_features
from data.store import Sample
from drafter import Drafter
from beyond.engine import Engine, choose_decoder, warm_up
from errors import command
from beyond.extras import Extras
from support.measure import Result, measure, repetition, speed, tau
from model import Target
from trainer.replay import replay
from support.runtime import Runtime
from sampler import Sampler
from speculative import Decoder

TREE = 6  # while training, the tree's size is fixed, so that one τ compares with the next
CALIBRATION_SECONDS = 12.0  # with less time left than this, the size stays fixed at the end too
FEWEST_ROUNDS = 20  # from fewer, τ says nothing, unless they gained many tokens
QUICK_TOKENS, FINAL_TOKENS = 48, 96  # of each answer


def _enough(results: list[Result]) -> bool:
    gains = [gained for result in results for gained in result.accepted]
    return len(gains) >= FEWEST_ROUNDS or sum(gains) >= 4 * FEWEST_ROUNDS


@dataclass
class HeldOut:
    prompts: list[list[int]]
    target: Target
    drafter: Drafter
    extras: Extras
    saved_as: torch.dtype
    runtime: Runtime
    paper: bool

    def engine(self, tokens: int) -> Engine:
        """It gets a copy of the drafter, rounded as it is when saved."""
        like = self.runtime.like(drafter=True)
        drafter = copy.deepcopy(self.drafter).to(self.saved_as).to(like)
        extras = copy.deepcopy(self.extras).to(self.saved_as).to(like)
        eager, capacity = replace(self.runtime, compile=False), max(map(len, self.prompts)) + tokens
        return Engine(eager, self.target, drafter, extras, Sampler(), capacity)

    def decode(
        self, decoders: dict[str, Decoder], tokens: int, deadline: float
    ) -> dict[str, list[Result]]:
        """The decoders take turns, on the same text: the first writes for its share of the time
        left, or for a few rounds however late, and the others write as much."""
        results: dict[str, list[Result]] = {name: [] for name in decoders}
        for prompt in self.prompts:
            room, now = min(tokens, self.target.config.context - len(prompt)), time.monotonic()
            until = now + (deadline - now) / (2 * len(decoders) - 1)
            for name, decoder in decoders.items():
                rounds = enumerate(decoder.generate(prompt, room))
                in_time = takewhile(lambda r, t=until: r[0] < 3 or time.monotonic() < t, rounds)  # type: ignore[misc]
                results[name].append(measure(gained for _, gained in in_time))
                room, until = len(results[name][-1].token_ids), math.inf
            if time.monotonic() > deadline:
                break
        return results

    def tau(self, seconds: float) -> float:
        """A quick look: NaN if it was too quick to tell."""
        tokens, deadline = QUICK_TOKENS, time.monotonic() + seconds
        decoders = {"ours": choose_decoder(self.engine(tokens), "ours", self.paper, TREE)}
        results = self.decode(decoders, tokens, deadline)["ours"]
        return tau(results) if _enough(results) else math.nan

    def compare(self, deadline: float, lookup: bool) -> dict[str, list[Result]]:
        """The results of "ours" as sample.py runs it, of "plain", and of "lookup" if asked."""
        tokens, hurried = FINAL_TOKENS, deadline - time.monotonic() < CALIBRATION_SECONDS
        engine, size = self.engine(tokens), TREE if hurried else None
        decoders = {"ours": choose_decoder(engine, "ours", self.paper, size)}
        decoders["plain"] = choose_decoder(engine, "plain")
        if lookup:
            decoders["lookup"] = choose_decoder(engine, "lookup", size=size)
        for decoder in decoders.values():
            warm_up(decoder)
        with self.runtime.threads_for(self.target.config):
            return self.decode(decoders, tokens, deadline)

    def report(self, deadline: float, folder: str, loops: bool) -> dict[str, float]:
        """Prints what the drafter gains, beside lookup alone, and returns the figures."""
        results = self.compare(deadline, lookup=True)
        ours, plain, lookup = results["ours"], results["plain"], results["lookup"]
        if not _enough(ours):
            bench = f"{command('bench')} --drafter {shlex.quote(folder)}"
            print(f"too few rounds were decoded to judge it. Measure it: {bench}")
            return {}
        gain, alone = speed(ours) / speed(plain), speed(lookup) / speed(plain)
        print(
            f"as sample.py runs it, on {len(ours)} held-out prompts: τ {tau(ours):.2f}, "
            f"speed-up {gain:.2f}× ({speed(ours):.1f} against {speed(plain):.1f} tokens/s)"
        )
        verdict = ", so the drafter adds nothing to it" * (gain < 1.05 * alone)
        print(f"lookup alone has τ {tau(lookup):.2f} and {alone:.2f}×{verdict}")
        if loops:
            print(f"small models loop, which flatters τ: {repetition(plain):.0%} of 4-grams repeat")
        return {
            "tau": tau(ours),
            "default_tau": tau(ours),
            "speed_up": gain,
            "lookup_tau": tau(lookup),
            "lookup_speed_up": alone,
        }

    def against_bundled(self, samples: list[Sample]) -> dict[str, float]:
        """The two τ on these responses, played back from their features. sample.py reads them."""
        engine, figures = self.engine(0), {}
        drafter, extras = load_drafter(BUNDLED, self.target.config, self.runtime)
        both = {
            "replayed_tau": engine.tree(TREE),
            "bundled_tau": engine.tree(TREE, drafter=drafter, extras=extras),
        }
        for name, proposer in both.items():
            results = []
            for sample in samples:
                if (features := sample.features(proposer.taps)) is None:
                    features = compute_features(self.target, sample.tokens(), proposer.taps)
                features = features.to(self.runtime.like(drafter=True))
                results.append(replay(proposer, sample.tokens(), features, sample.prompt_length))
            figures[name] = tau(results)
        return figures
