"""One `train.py` command, around its loop: the folders, the time, the data, and the last word."""

import math
import shlex
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

import recipe
import scratch
from chat import Chat
from checkpoint import (
    DEFAULT_TARGET,
    Origin,
    drafter_files,
    find_folder,
    is_flare,
    lasting_name,
    load_drafter,
    load_target,
)
from configs import read_target_config
from data.batches import Batches, frequent_tokens, split
from data.benchmarks import BENCHMARKS, load_prompts
from data.prepare import Source, add_features, prepare, that_fit
from data.store import Sample, Shard, read_shard
from drafter import Drafter, spread_taps
from errors import UserError, command, note
from extras import Extras
from files import lock
from held_out import HeldOut
from measure import repetition, speed, tau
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
from weights import read_index, read_tensor

# Shares of --minutes. The drafter's training gets the rest.
PRETRAINING_SHARE, DATA_SHARE, SCRATCH_DATA_SHARE, REPORT_SHARE = 0.5, 0.5, 0.15, 0.04
START_UP, SHUT_DOWN = 3.0, 3.0  # seconds that pass before our clock starts, and after the report
HELD_OUT = 8  # samples


def holds_model(folder: str) -> bool:
    return Path(folder, "config.json").exists()


class Job:
    def __init__(self, flags: TrainFlags) -> None:
        self.began, self.runtime = time.monotonic() - START_UP, flags.runtime()
        self.world = World.join(self.runtime.device)
        self.init = None  # the folder to start from
        if flags.init and not (flags.resume and flags.out and holds_model(flags.out)):
            self.init = find_folder(flags.init)
            kind = "dflare" if is_flare(self.init) else "dflash"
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
        if holds_model(flags.out):  # a resumed run takes its shape and vocabulary from there
            self.init = Path(flags.out)
        elif flags.init and not self.init:  # it was stopped before it had saved anything
            self.init = find_folder(flags.init)
        self.flags = flags = replace(
            flags, drafter=flags.drafter or "dflare", target=flags.target or DEFAULT_TARGET
        )
        if (flags.prompts or "").lower() in BENCHMARKS:
            raise UserError(f"{flags.prompts} is a test set. Train on other --prompts, or on none.")
        self.prompts = None
        if flags.prompts and not self.data:
            self.prompts = load_prompts(flags.prompts, flags.prompt_key)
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
        if holds_model(self.name):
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
            self.prompts = that_fit(self.prompts, self.chat, flags.length, config.context)
        master = replace(self.runtime, dtype=torch.float32)
        self.start = load_drafter(self.init, config, master) if self.init else None
        if self.world.rank == 0:
            lock(Path(flags.out))
            if not flags.resume:
                claim_folder(flags)  # again: a download or pretraining may have taken long
            record_run(flags, self.data)
        note(f"training {flags.drafter} for {self.name}, on {self.runtime}")
        self.target = load_target(folder, self.runtime)
        return self.target

    def shards(self, taps: tuple[int, ...]) -> list[Shard]:
        """The run's data: the very same shards if it is resumed."""
        flags, target = self.flags, self.target
        if self.data:
            folder = Path(flags.data) / self.data["key"]
            return [read_shard(folder / name) for name in self.data["shards"]]
        if flags.steps is not None and not flags.samples:  # no clock decides
            self.flags = flags = replace(flags, samples=recipe.SAMPLES)
        source = Source(target, self.chat, self.prompts, flags.response_tokens, flags.length)
        folder, now = Path(flags.data) / source.key(), time.monotonic()
        share = self.seconds * (SCRATCH_DATA_SHARE if self.text else DATA_SHARE)
        deadline = now + 0.7 * (self.began + self.seconds - now)
        # The other drafter's taps are stored too, so that it can reuse the data as it is.
        both = {tap for n in PAPER_TAPS.values() for tap in spread_taps(target.config.layers, n)}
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

    def samples(self, taps: tuple[int, ...]) -> tuple[list[Sample], list[Sample]]:
        """Those to train on, and those held out."""
        every = [sample for shard in self.shards(taps) for sample in shard.samples]
        every = every[: self.flags.samples]
        usable = [sample for sample in every if sample.length - sample.prompt_length >= 2]
        if len(usable) < 2:
            raise UserError(
                "the target wrote too few responses to train on. Give it more --minutes or "
                "--samples, or other --prompts."
            )
        held = max(1, min(HELD_OUT, len(usable) // 8))
        tokens = sum(sample.length - sample.prompt_length for sample in usable[held:])
        note(
            f"data: {len(usable) - held} samples with {tokens:,} response tokens, {held} held out, "
            f"{len(every) - len(usable)} skipped as too short"
        )
        if self.world.rank == 0:
            record_run(self.flags, self.data)
        return usable[held:], usable[:held]

    def prepare(self, target: Target) -> tuple[Drafter, Extras, Batches]:
        flags, runtime = self.flags, self.runtime
        torch.manual_seed(flags.seed)
        drafter, extras = self.start or (None, None)
        drafter = drafter or initialise(Drafter(drafter_config(flags, target.config, self.chat)))
        config = drafter.config
        samples, held_out = self.samples(config.taps)
        if flags.paper:
            extras = Extras(config)
        elif not extras or extras.vocabulary is None:
            frequent = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
            extras = Extras(config, frequent, flags.head_width)
        parts = split(flags.batch, self.world.rank, self.world.size, flags.micro_batch)
        vocabulary = None if extras.vocabulary is None else extras.vocabulary.cpu()
        batches = Batches(
            samples, target, config.taps, vocabulary, flags.batch, flags.anchors, flags.seed, parts
        )
        for module in (drafter, extras):
            module.to(runtime.device).requires_grad_()

        saved_as = torch.bfloat16
        if self.init:  # a warm start keeps the precision that it came in
            saved_as = read_tensor(read_index(self.init), "norm.weight").dtype
        prompts = [sample.tokens()[: sample.prompt_length].tolist() for sample in held_out]
        self.held_out = HeldOut(prompts, target, drafter, extras, saved_as, runtime, flags.paper)
        origin = Origin(lasting_name(self.name), flags.thinking)
        self.export = partial(drafter_files, drafter, extras, origin, saved_as)
        return drafter, extras, batches

    def run(self, loss: nn.Module) -> Run:
        flags, reserve = self.flags, SHUT_DOWN + max(2.0, min(REPORT_SHARE * self.seconds, 40))
        return Run(
            Path(flags.out),
            loss,
            make_optimizer(loss, flags.lr, muon=not flags.paper),
            Budget(flags.steps, self.seconds, reserve, self.began),
            self.world,
            export=self.export,
            evaluate=lambda: {"tau": self.held_out.tau(0.01 * self.seconds)},
            save_seconds=flags.save_seconds,
            evaluations=flags.evaluations,
        )

    def report(self, training: Run) -> None:
        if self.world.rank:
            return
        flags, now = self.flags, time.monotonic()
        end = training.end if training.end > now else now + training.budget.reserve  # a late resume
        results = self.held_out.compare(end - SHUT_DOWN, lookup=bool(self.text))
        ours, plain = results["ours"], results["plain"]
        speed_up = speed(ours) / (speed(plain) or math.inf)
        training.log({"tau": tau(ours), "speed_up": speed_up})
        print(f"saved {flags.out} after {training.step} steps")
        print(
            f"τ {tau(ours):.2f}, speed-up {speed_up:.2f}× ({speed(ours):.1f} against "
            f"{speed(plain):.1f} tokens/s), on {len(ours)} held-out prompts"
        )
        prompt = "Write a Python function that checks whether a number is prime."
        if self.text:
            print(
                f"small models loop, which flatters τ: {repetition(plain):.0%} of 4-grams repeat, "
                f"and lookup alone has τ {tau(results['lookup']):.2f}"
            )
            prompt = self.text.strip().partition("\n")[0][:40]
        mode = ["--thinking"] * flags.thinking + ["--raw"] * flags.raw
        words = ["--drafter", flags.out, *mode, "--prompt", prompt]
        print(f"next: {command('sample')} {shlex.join(words)}")
