"""One `train.py` command, around its loop: the folders, the time, the data, and the last word."""

import copy
import math
import shlex
import time
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch
from torch import nn

import scratch
from chat import Chat, Prompt
from checkpoint import (
    DEFAULT_TARGET,
    Origin,
    drafter_files,
    find_folder,
    lasting_name,
    load_drafter,
    load_target,
)
from configs import read_target_config
from data.batches import Batches, frequent_tokens, split
from data.benchmarks import BENCHMARKS, load_prompts
from data.prepare import Source, add_features, prepare
from data.store import Sample, Shard, read_shard
from drafter import Drafter, spread_taps
from engine import Engine, warm_up
from errors import UserError, command, note
from extras import Extras
from measure import Result, measure, repetition, speed, tau
from model import Target
from optimizer import initialise, make_optimizer
from recipe import (
    MINUTES,
    PAPER_TAPS,
    SCRATCH_MINUTES,
    TrainFlags,
    check,
    claim_folder,
    drafter_config,
    record_run,
    with_defaults,
)
from runs import Budget, Run
from runtime import World
from sampler import Sampler
from speculative import Decoder
from weights import read_index, read_tensor

# Shares of --minutes. The drafter's training gets the rest.
PRETRAINING_SHARE, DATA_SHARE, SCRATCH_DATA_SHARE, REPORT_SHARE = 0.5, 0.45, 0.15, 0.04
START_UP, SHUT_DOWN = 3.0, 3.0  # seconds that pass before our clock starts, and after the report
HELD_OUT = 8  # samples


class Job:
    def __init__(self, flags: TrainFlags) -> None:
        self.began, self.runtime = time.monotonic() - START_UP, flags.runtime()
        self.world = World.join(self.runtime.device)
        self.init = find_folder(flags.init) if flags.init else None
        if self.init:
            kind = "dflare" if "layer_fusion_weights" in read_index(self.init) else "dflash"
            if flags.drafter not in (None, kind):
                raise UserError(f"{flags.init} is a {kind} drafter. Pass --drafter {kind}.")
            flags = replace(flags, drafter=kind)
        if not flags.resume:
            check(flags)
        text = scratch.read_corpus(flags.text) if flags.target == "scratch" else None
        if flags.out is None:
            home = scratch.home(flags.text, text) if text else Path("out")
            flags = replace(flags, out=str(home / (flags.drafter or "dflare")))
        flags, self.data = claim_folder(flags)
        if not self.data and flags.resume and not flags.batch:  # nothing to resume after all
            check(flags)
        self.world.barrier()
        self.flags = flags = replace(
            flags, drafter=flags.drafter or "dflare", target=flags.target or DEFAULT_TARGET
        )
        if (flags.prompts or "").lower() in BENCHMARKS:
            raise UserError(f"{flags.prompts} is a test set. Train on other --prompts, or on none.")
        self.prompts = (
            load_prompts(flags.prompts, flags.prompt_key)
            if flags.prompts and not self.data
            else None
        )
        if self.prompts and len(self.prompts) < 2:
            raise UserError(f"{flags.prompts} has one prompt, and one is held out. Add more.")
        self.text, self.name = text, flags.target
        if flags.target == "scratch":
            self.text = text or scratch.read_corpus(flags.text)
            self.name = str(scratch.home(flags.text, self.text) / "target")
        minutes = flags.minutes or (SCRATCH_MINUTES if self.text else MINUTES)
        self.seconds = 60 * minutes if flags.steps is None else math.inf

    def pretraining(self) -> scratch.Pretraining | None:
        if not self.text:
            return None
        if (Path(self.name) / "config.json").exists():
            note(f"reusing the target in {self.name}")
            return None
        budget = Budget(self.flags.steps, PRETRAINING_SHARE * self.seconds, 0, self.began)
        return scratch.Pretraining(
            Path(self.name), self.text, budget, self.runtime, self.world, self.flags.seed
        )

    def load_target(self) -> Target:
        folder, gpu = find_folder(self.name), self.runtime.device.type != "cpu"
        config = read_target_config(folder)
        self.flags = flags = with_defaults(self.flags, config, gpu, self.world.size)
        self.chat = Chat(folder, flags.system, flags.thinking, flags.raw)
        if self.prompts:
            self.prompts = self.that_fit(self.prompts, config.context)
        self.start = (
            load_drafter(self.init, config, replace(self.runtime, dtype=torch.float32))
            if self.init
            else None
        )
        if self.world.rank == 0:
            record_run(flags, self.data)
        note(f"training {flags.drafter} for {self.name}, on {self.runtime}")
        self.target = load_target(folder, self.runtime)
        return self.target

    def that_fit(self, prompts: list[Prompt], context: int) -> list[Prompt]:
        """The prompts that leave room for a response. Only those that might not are tokenized."""
        length, kept = self.flags.length, []
        template = len(self.chat.encode(Prompt.of("x")))
        for prompt in prompts:
            size = template + 2 * len(prompt.messages[0]["content"].encode())
            if (
                size >= length - 2
                or len(prompt.messages) > 1
                or prompt.messages[0]["role"] != "user"
            ):
                size = len(self.chat.encode(prompt))
                if size >= context:
                    raise UserError(
                        f"{prompt.source} has {size} tokens, and the target's context holds "
                        f"{context}, the response included. Shorten it."
                    )
            kept += [prompt] * (size <= length - 2)
        if len(kept) < 2:
            raise UserError(f"--length {length} leaves no room for responses. Raise it.")
        if len(kept) < len(prompts):
            note(f"skipping {len(prompts) - len(kept)} prompts that fill --length {length}")
        return kept

    def shards(self, taps: tuple[int, ...]) -> list[Shard]:
        """The run's data: the very same shards if it is resumed."""
        flags, target = self.flags, self.target
        if self.data:
            folder = Path(flags.data) / self.data["key"]
            return [read_shard(folder / name) for name in self.data["shards"]]
        source = Source(target, self.chat, self.prompts, flags.response_tokens, flags.length)
        folder, now = Path(flags.data) / source.key(), time.monotonic()
        share = self.seconds * (SCRATCH_DATA_SHARE if self.text else DATA_SHARE)
        deadline = now + 0.7 * (self.began + self.seconds - now)
        both = {
            tap for count in PAPER_TAPS.values() for tap in spread_taps(target.config.layers, count)
        }
        limit = flags.feature_gb * 1e9
        shards = prepare(
            source, folder, sorted({*taps, *both}), limit, self.world,
            flags.samples or math.inf, math.inf if flags.samples else share, deadline,
        )  # fmt: skip
        if self.world.rank == 0:
            add_features(target, shards, taps, limit, deadline)
        self.world.barrier()
        self.data = {"key": folder.name, "shards": [shard.path.name for shard in shards]}
        return shards

    def prepare(self, target: Target) -> tuple[Drafter, Extras, Batches]:
        flags = self.flags
        torch.manual_seed(flags.seed)
        drafter, old = self.start or (None, None)
        if not drafter:
            drafter = initialise(Drafter(drafter_config(flags, target.config, self.chat)))
        config = drafter.config
        every = [sample for shard in self.shards(config.taps) for sample in shard.samples]
        every = every[: flags.samples]
        usable = [sample for sample in every if sample.length - sample.prompt_length >= 2]
        if len(usable) < 2:
            raise UserError(
                "the target wrote too few responses to train on. Give it more --minutes or "
                "--samples, or other --prompts."
            )
        held = max(1, min(HELD_OUT, len(usable) // 8))
        self.held_out, samples = usable[:held], usable[held:]
        tokens = sum(sample.length - sample.prompt_length for sample in samples)
        note(
            f"data: {len(samples)} samples with {tokens:,} response tokens, {held} held out, "
            f"{len(every) - len(usable)} skipped as too short"
        )
        if self.world.rank == 0:
            record_run(flags, self.data)

        extras = Extras(config)
        if old and old.vocabulary is not None and not flags.paper:
            extras = old
        elif not flags.paper:
            vocabulary = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
            extras = Extras(config, vocabulary, flags.head_width)
        self.drafter = drafter.to(self.runtime.device).requires_grad_()
        parts = split(flags.batch, self.world.rank, self.world.size, flags.micro_batch)
        vocabulary = None if extras.vocabulary is None else extras.vocabulary.cpu()
        self.extras = extras.to(self.runtime.device).requires_grad_()
        batches = Batches(
            samples, target, config.taps, vocabulary, flags.batch, flags.anchors, flags.seed, parts
        )
        return self.drafter, self.extras, batches

    def run(self, loss: nn.Module) -> Run:
        flags, origin = self.flags, Origin(lasting_name(self.name), self.flags.thinking)
        # A warm start keeps the precision that it came in.
        self.dtype = (
            read_tensor(read_index(self.init), "norm.weight").dtype if self.init else torch.bfloat16
        )
        reserve = SHUT_DOWN + max(2.0, min(REPORT_SHARE * self.seconds, 40))
        return Run(
            Path(flags.out),
            loss,
            make_optimizer(loss, flags.lr, muon=not flags.paper),
            Budget(flags.steps, self.seconds, reserve, self.began),
            self.world,
            export=lambda: drafter_files(self.drafter, self.extras, origin, self.dtype),
            evaluate=self.evaluate,
            save_seconds=flags.save_seconds,
        )

    def engine(self, tokens: int) -> Engine:
        """For decoding with a copy of the drafter, rounded as it is saved."""
        like = self.runtime.like(drafter=True)
        drafter, extras = (
            copy.deepcopy(m).to(self.dtype).to(like) for m in (self.drafter, self.extras)
        )
        capacity = max(sample.prompt_length for sample in self.held_out) + tokens
        return Engine(
            replace(self.runtime, compile=False), self.target, drafter, extras, Sampler(), capacity
        )

    def decode(self, decoder: Decoder, sample: Sample, tokens: int, deadline: float) -> Result:
        prompt = sample.tokens()[: sample.prompt_length].tolist()
        rounds = decoder.generate(prompt, min(tokens, self.target.config.context - len(prompt)))
        in_time = takewhile(
            lambda pair: pair[0] < 3 or time.monotonic() < deadline, enumerate(rounds)
        )
        return measure(gained for _, gained in in_time)

    def evaluate(self) -> dict[str, float]:
        """τ of real decoding, on held-out prompts. The tree's size is fixed, so that it compares."""
        tokens, deadline = 48, time.monotonic() + 0.01 * self.seconds
        decoder = self.engine(tokens).default(self.flags.paper, size=6)
        samples = (
            s for i, s in enumerate(self.held_out[:4]) if not i or time.monotonic() < deadline
        )
        return {"tau": tau([self.decode(decoder, sample, tokens, deadline) for sample in samples])}

    def report(self, training: Run) -> None:
        if self.world.rank:
            return
        flags, tokens, engine = self.flags, 96, self.engine(96)
        deadline = (
            max(
                training.end,
                time.monotonic() + training.budget.reserve * (training.end < time.monotonic()),
            )
            - SHUT_DOWN
        )
        hurried = deadline - time.monotonic() < 8  # too little time to calibrate
        decoders = {
            "ours": engine.default(flags.paper, 4 if hurried else None),
            "plain": engine.plain(),
        }
        if self.text:
            decoders["lookup"] = engine.decoder(engine.tree(16, drafter=None, extras=None))
        results: dict[str, list[Result]] = {name: [] for name in decoders}
        for sample in self.held_out:
            for name, decoder in decoders.items():
                decoder = decoder if results[name] else warm_up(decoder)
                results[name].append(self.decode(decoder, sample, tokens, deadline))
            if time.monotonic() > deadline:
                break
        ours, plain = speed(results["ours"]), speed(results["plain"])
        training.log({"tau": tau(results["ours"]), "speed_up": ours / (plain or math.inf)})
        print(f"saved {flags.out} after {training.step} steps")
        print(
            f"τ {tau(results['ours']):.2f}, speed-up {ours / (plain or math.inf):.2f}× ({ours:.1f} "
            f"against {plain:.1f} tokens/s), on {len(results['ours'])} held-out prompts"
        )
        prompt = ["--prompt", "Write a Python function that checks whether a number is prime."]
        if self.text:
            print(
                f"small models loop, which flatters τ: {repetition(results['plain']):.0%} of 4-grams "
                f"repeat, and lookup alone has τ {tau(results['lookup']):.2f}"
            )
            prompt = ["--prompt", self.text.strip().partition("\n")[0][:40]]
        mode = ["--thinking"] * flags.thinking + ["--raw"] * flags.raw
        print(f"next: {command('sample')} {shlex.join(['--drafter', flags.out, *mode, *prompt])}")
