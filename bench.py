"""Measures speed and τ beside the baselines. All take turns at each prompt, after a warm-up.

    python bench.py                                 # a few built-in prompts
    python bench.py --prompts gsm8k mbpp mt-bench   # the papers' test sets, downloaded once
    python bench.py --sweep                         # each extension, and each size of tree

Methods: plain, ours, paper, reference (speculative.speculate), lookup (no drafter), transformers,
transformers-lookup, transformers-assisted (where --drafter is a smaller model), dflash (the
authors' package, on a DFlash drafter), and the rows of --sweep. --gguf adds llama.cpp.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from support.flags import BenchFlags, parse, parse_early

if __name__ == "__main__":
    parse_early(BenchFlags, __doc__)  # so that --help does not wait for torch

import torch
from torch import Tensor
from tqdm import tqdm

from baselines.small_model import SmallModel
from beyond.calibrate import time_jobs
from beyond.engine import PROPOSERS, Engine, choose_decoder, warm_up
from beyond.extras import Extras
from cpu.kernel import Packed, Prefetching, huge_empty
from cpu.packing import Half
from cpu.round import DecoderInC
from data.benchmarks import load_prompts
from drafter import Drafter
from errors import UserError, first_line, harmless, note, run
from formats.chat import Prompt
from formats.checkpoint import fitted_config
from formats.configs import PublishedConfig, kind_of
from formats.hub import find_folder
from formats.locate import Setup, trained_drafters
from lab.peers import Method, Peers, installed
from lab.tables import print_tables
from model import TargetConfig
from sample import Reference
from speculative import BaseProposer, Decoder, Draft, Round
from support.measure import Result, measure, repetition, speed, tau
from support.runtime import Runtime

PROMPTS = (  # model-written
    "Write a Python function that checks whether a number is prime.",
    "A bakery packs 12 rolls in a box. How many boxes does it need for 150 rolls?",
    "Explain why the sky is blue.",
)
METHODS = ("plain", "ours", "paper", "lookup", "transformers", "transformers-lookup", "dflash")
_ASSISTED = "transformers-assisted"
_INSTRUCTIONS = {  # the test's wording, as the dflash package 0.1.0 has it
    "gsm8k": "{}\nPlease reason step by step, and put your final answer within \\boxed{}.",
    "humaneval": "Write a solution to the following problem and make sure that it passes the "
    "tests:\n```python\n{}\n```",
}
# Each step of the sweep adds one thing to the one before.
SWEEP = ("paper", "+pacing", "+vocabulary", "+head", "+tree", "+lookup")
TREES = tuple(f"tree-{size}" for size in (2, 4, 6, 8, 12, 16, 32, 64))


class _Timed(BaseProposer):
    """Another proposer, with a clock on its drafting. Fusion and KV injection are part of that."""

    def __init__(self, real: BaseProposer, runtime: Runtime) -> None:
        self.real, self.runtime, self.seconds = real, runtime, 0.0

    def time(self, method: Callable[..., Any], *arguments: Tensor) -> Any:
        self.runtime.synchronize()
        began, result = time.perf_counter(), method(*arguments)
        self.runtime.synchronize()
        self.seconds += time.perf_counter() - began
        return result

    def observe(self, features: Tensor, positions: Tensor) -> None:
        self.time(self.real.observe, features, positions)

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        return self.time(self.real.propose, text, length, keys)

    def worth_drafting(self, last: Round | None) -> bool:
        if last is None:  # what came before was the prefill
            self.seconds = 0.0
        return self.real.worth_drafting(last)


@dataclass
class Runner:
    """One method, and what it has done on the current set of prompts."""

    generate: Method
    results: list[Result] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # how many were kept, where a round drafted
    draft_seconds: float | None = None
    peer: bool = True  # another program's, which may fail in any way

    @staticmethod
    def of(decoder: Any, engine: Engine) -> "Runner":
        def generate(prompt: Sequence[int], count: int, seed: int) -> Result:
            result = measure(decoder.generate(prompt, count, seed), watch)
            if timed and result.accepted:
                runner.draft_seconds = (runner.draft_seconds or 0.0) + timed.seconds
            return result

        def watch(gained: Round) -> None:
            runner.drafts += [gained.drafted] * bool(gained.draft)

        runner, timed = Runner(generate, peer=False), None
        if isinstance(decoder, Decoder):
            if decoder.proposer and not engine.whole_graphs():  # a compiled round has no parts
                decoder.proposer = timed = _Timed(decoder.proposer, engine.runtime)
            warm_up(decoder)
        return runner


def our_decoders(engine: Engine, flags: BenchFlags) -> dict[str, Callable[[], Decoder]]:
    ways = {n: way for n, way in PROPOSERS.items() if engine.drafter or n not in ("ours", "paper")}
    if engine.drafter:
        vocabulary = Extras(engine.drafter.config, getattr(engine.extras, "vocabulary", None))
        ways |= {
            "+pacing": lambda e: e.paced(extras=None, width=1, use_lookup=False),
            "+vocabulary": lambda e: e.paced(extras=vocabulary, width=1, use_lookup=False),
            "+head": lambda e: e.paced(width=1, use_lookup=False),
            "+tree": lambda e: e.paced(use_lookup=False),
            "+lookup": Engine.paced,
        }
        for name in TREES:
            ways[name] = partial(lambda n, e: e.default(size=n), int(name.removeprefix("tree-")))
    choose = partial(choose_decoder, engine, paper=flags.paper, size=flags.tree_size, ways=ways)
    decoders: dict[str, Callable[[], Decoder]] = {name: partial(choose, name) for name in ways}
    return decoders | {"plain": partial(choose, "plain", size=None)}  # it comes unasked


def _late(make: Callable[..., Method], **options: Any) -> Runner:
    """A peer that is loaded at its first turn."""
    made = cache(partial(make, **options))
    return Runner(lambda *turn: made()(*turn))


def make_runners(setup: Setup, engine: Engine, flags: BenchFlags) -> dict[str, Runner]:
    ours, config = our_decoders(engine, flags), engine.target.config
    peers = Peers(setup.chat.folder, engine.runtime, engine.sampler, [*config.stop_ids])
    backbones = trained_drafters(setup.name, "dflash")
    if flags.dflash_drafter:
        backbones = [find_folder(flags.dflash_drafter)]
        if kind_of(backbones[0]) != "dflash":
            raise UserError("the dflash package cannot run DFlare. Give a DFlash --dflash-drafter.")
    elif setup.drafter and isinstance(engine.drafter, Drafter) and not engine.drafter.config.flare:
        backbones = [setup.drafter]
    kind = backbones and fitted_config(backbones[0], config)
    if type(kind) is PublishedConfig and (kind.shifted or kind.markov_rank or kind.bare_table):
        backbones = []  # the package would take DSpark, or the speculators format, for DFlash

    sweep = SWEEP + TREES[: 6 if engine.runtime.device.type == "cpu" else None]
    small, runners = isinstance(engine.drafter, SmallModel), {}
    usual = sweep if flags.sweep else (*METHODS, *[_ASSISTED] * small)
    for name in dict.fromkeys(["plain", *(flags.methods or usual)]):
        if name in ours:
            runners[name] = Runner.of(ours[name](), engine)
        elif name == "reference":
            drafter = engine.network(engine.drafter)
            runners[name] = Runner.of(Reference(engine.target, drafter, engine.sampler), engine)
        elif name == _ASSISTED and installed("transformers") and small:
            runners[name] = _late(peers.transformers, assistant=setup.drafter)
        elif name.startswith("transformers") and installed("transformers") and name != _ASSISTED:
            runners[name] = _late(peers.transformers, lookup=name.endswith("lookup"))
        elif name == "dflash" and installed("dflash") and installed("transformers") and backbones:
            note(f"the dflash package runs {backbones[0]}")
            runners[name] = _late(peers.dflash, folder=backbones[0])
        else:
            needs = {"dflash": "the dflash package and a DFlash drafter"}.get(name, "a drafter")
            needs = "transformers" if name.startswith("transformers") else needs
            needs += " and a smaller model as --drafter" * (name == _ASSISTED)
            if flags.methods:
                raise UserError(
                    f"{name} needs {needs}. Provide that, or leave it out of --methods."
                )
            note(f"leaving out {name}, which needs {needs}")
    if flags.gguf:
        runners["llama.cpp"] = Runner(peers.llama_cpp(gguf := Path(flags.gguf).expanduser()))
        if flags.llama_dflash:
            program, drafter = flags.llama_dflash
            speculating = Runner(peers.llama_dflash(gguf, program, drafter, small))
            runners["llama.cpp draft model" if small else "llama.cpp DFlash"] = speculating
    for path in map(Path, flags.quantised):
        runners[f"llama.cpp {path.stem}"] = Runner(peers.llama_cpp(path.expanduser()))
    return runners


@torch.inference_mode()
def logit_gap(engine: Engine, prompt: list[int], one: list[int], other: list[int]) -> float:
    """Where two answers part, the gap between their tokens' logits. A tiny one is rounding."""
    at = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if at is None:
        return float("inf")
    text = torch.tensor([prompt + one[:at]], device=engine.runtime.device)
    logits = engine.target.logits(text, text.new_tensor([[text.shape[1] - 1]]))[0, 0]
    return abs(float(logits[one[at]] - logits[other[at]]))


def tau_by_context(prompts: list[list[int]], results: list[Result]) -> dict[int, float]:
    """τ of the rounds that began at a length of up to 128 tokens, up to 256, and so on."""
    rounds: dict[int, list[int]] = {}
    for prompt, result in zip(prompts, results, strict=True):
        length = len(prompt)
        for gained in result.accepted:
            rounds.setdefault(max(128, 1 << (length - 1).bit_length()), []).append(gained)
            length += gained
    return {limit: sum(counts) / len(counts) for limit, counts in sorted(rounds.items())}


def summary(
    name: str, runner: Runner, plain: Runner, prompts: list[list[int]], engine: Engine
) -> dict[str, Any]:
    results, kept = runner.results, runner.drafts
    rounds = max(1, sum(len(result.accepted) for result in results))
    round_ms = 1000 * sum(result.decode_seconds for result in results) / rounds
    draft_ms = runner.draft_seconds and 1000 * runner.draft_seconds / rounds
    pairs = zip(prompts, plain.results, results, strict=True)
    parted = [(p, a.token_ids, b.token_ids) for p, a, b in pairs if a.token_ids != b.token_ids]
    # A peer that samples has its own random numbers, and so has `speculate`.
    own_draws = name.startswith(("transformers", "dflash", "reference"))
    comparable = not (engine.sampler.temperature and own_draws)
    return {
        "method": name,
        "prompts": len(prompts),
        "tokens_per_second": speed(results),
        "speed_up": speed(results) / (speed(plain.results) or float("inf")),
        "tau": tau(results),
        "break_even_tau": round_ms / 1000 * speed(plain.results),
        "draft_ms": draft_ms,
        "verify_ms": round_ms - (draft_ms or 0),
        "prefill_ms": 1000 * sum(result.prefill_seconds for result in results) / len(results),
        "identical": len(prompts) - len(parted) if comparable else None,
        "logit_gaps": [] if engine.sampler.temperature else [logit_gap(engine, *p) for p in parted],
        "repeated_4_grams": repetition(results),
        "accepted_by_slot": [
            sum(k >= slot for k in kept) / len(kept) for slot in range(1, max(kept, default=0) + 1)
        ],
        "tau_by_context": tau_by_context(prompts, results) if kept else {},
    }


def take_turns(
    runners: dict[str, Runner], title: str, prompts: list[list[int]], setup: Setup, engine: Engine,
    count: int, seed: int = 0,
) -> list[dict[str, Any]]:  # fmt: skip
    """A row for each method, on one set of prompts."""

    def turn(prompt: list[int], count: int, seed: int) -> None:
        for name, runner in list(runners.items()):
            try:
                runner.results.append(runner.generate(prompt, setup.room(prompt, count), seed))
            except Exception as error:
                if not runner.peer:
                    raise
                note(f"leaving out {name}, which fails: {first_line(error)}")
                del runners[name]

    turn(prompts[0], min(8, count), 0)
    for runner in runners.values():
        runner.results, runner.drafts, runner.draft_seconds = [], [], None
    for index, prompt in enumerate(tqdm(prompts, harmless(title), leave=False)):
        turn(prompt, count, seed + index)
    return [summary(name, r, runners["plain"], prompts, engine) for name, r in runners.items()]


def _bandwidth(engine: Engine) -> float:
    """Bytes a second, in the quickest of many sums over more memory than any cache holds."""
    memory = huge_empty(torch.float32, 2**26).fill_(1).to(engine.runtime.device)
    return memory.nbytes / min(time_jobs([memory.sum] * 12, engine.runtime))


def _streamed(engine: Engine) -> int:
    """The bytes of the matrices, each of which a plain step reads once."""
    matrices = [m for m in engine.target.modules() if isinstance(m, Packed | torch.nn.Linear)]
    if isinstance(decoder := engine.plain(), DecoderInC) and decoder.screens():
        matrices[-1] = decoder.target.lm_head.rounded
    stored = (m.packed if isinstance(m, Prefetching) else m.weight for m in matrices)
    return sum(x.nbytes // (1 + isinstance(m, Half)) for m, x in zip(matrices, stored, strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(BenchFlags, __doc__, argv)
    known = dict.fromkeys((*METHODS, "reference", _ASSISTED, *PROPOSERS, *SWEEP, *TREES))
    if unknown := [name for name in flags.methods if name not in known]:
        raise UserError(f"--methods has no {unknown[0]!r}. Choose from: {', '.join(known)}.")
    if flags.llama_dflash and (flags.temperature or not flags.gguf):
        raise UserError(
            "--llama-dflash is greedy, and needs the target. Give --gguf, and no --temperature."
        )
    if (flags.gguf or flags.quantised) and not installed("llama_cpp"):
        raise UserError("--gguf needs llama.cpp. Run: pip install llama-cpp-python")
    texts = {name: load_prompts(name, flags.prompt_key) for name in flags.prompts}
    for name in texts if flags.instructed else ():
        wrap = _INSTRUCTIONS.get(name.lower(), "{}").replace
        for message in (prompt.messages[-1] for prompt in texts[name]):
            message["content"] = wrap("{}", message["content"], 1)
    setup = Setup.of(flags)
    if not texts and (held_out := Path(setup.chat.folder, "prompts.jsonl")).exists():
        texts = {"held-out text": load_prompts(str(held_out))}  # a scratch target's
    texts = texts or {"built-in": [Prompt.of(text) for text in PROMPTS]}
    sets = {name: [*map(setup.encode, each[: flags.limit])] for name, each in texts.items()}
    longest = max(len(prompt) for prompts in sets.values() for prompt in prompts)
    engine = Engine.of(setup.load(), flags, longest + flags.max_new_tokens)
    runners = make_runners(setup, engine, flags)

    for title, prompts in sets.items():
        with engine.runtime.threads_for(engine.target.config):
            count, about = flags.max_new_tokens, {"set": title, "runtime": str(engine.runtime)}
            rows = take_turns(runners, title, prompts, setup, engine, count, flags.seed)
        if type(engine.target.config) is TargetConfig:  # of others, we cannot tell what is read
            bandwidth, used = _bandwidth(engine), _streamed(engine) * rows[0]["tokens_per_second"]
            rows[0] |= {"bandwidth_gb_s": bandwidth / 1e9, "bandwidth_share": used / bandwidth}
        if flags.json:
            processor = torch.cpu.get_capabilities().get("cpu_name")
            more = {"temperature": flags.temperature, "processor": processor}
            print("\n".join(json.dumps(about | more | row) for row in rows), flush=True)
        else:
            heading = f"{len(prompts)} prompts, temperature {flags.temperature:g}"
            print_tables(f"{harmless(title)}: {heading}", rows)


if __name__ == "__main__":
    run(main)
