"""One `train.py` command, around its loop: its folders, its time, and its last word."""

import contextlib
import math
import os
import random
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from formats import checkpoint
from trainer import recipe
from trainer import scratch
from baselines.eagle3 import Eagle3, EagleLoss, eagle_config, new_eagle
from formats.chat import Chat
from formats.checkpoint import DEFAULT_TARGET, EXTRAS, Origin, find_folder, load_target
from formats.configs import read_drafter_config, read_target_config
from data import _exam
from trainer.responses import HELD_OUT as HELD_OUT
from trainer.responses import _shards, batches, write_responses
from data.batches import Batches, draw_anchors, frequent_tokens, split
from data.benchmarks import BENCHMARKS, load_prompts
from data.generate import compute_features
from data.prepare import that_fit
from data.store import Sample, Shard
from drafter import Drafter, DrafterConfig
from errors import UserError, command, harmless, note
from beyond.extras import Extras
from support.files import Writer, json_file, lock, open_tensors, read_json, write_files
from support.flags import each
from beyond.held_out import HeldOut
from model import Target, TargetConfig
from trainer.optimizer import initialise, make_optimizer
from trainer.recipe import MINUTES, RECIPE, SCRATCH_MINUTES, TrainFlags, check, claim_folder, with_defaults
from trainer.runs import STATE, Budget, Run, _code
from support.runtime import World
from formats.weights import read_index, read_tensor

# Shares of --minutes. The drafter's training gets the rest.
PRETRAINING_SHARE, DATA_SHARE, SCRATCH_DATA_SHARE, REPORT_SHARE = 0.5, 0.5, 0.15, 0.04
_EXAM_SHARE = 0.05
START_UP, SHUT_DOWN = 3.0, 3.0  # seconds that pass before our clock starts, and after the report
LONG_RUN, PASSES = 3600.0, 8  # from this many seconds on, a run keeps writing new data


def holds_model(folder: str) -> bool:
    return Path(folder, "config.json").exists()


class Plan:
    """What the flags come to on this machine. The functions below fill in the rest, in order."""

    chat: Chat
    initial: tuple[Drafter, Extras] | None  # from --init or --resume
    saved_as = torch.bfloat16
    held_out_samples: list[Sample]
    held_out: HeldOut
    export: Callable[[], dict[str, Writer]]

    def __init__(self, flags: TrainFlags) -> None:
        self.began, self.runtime = time.monotonic() - START_UP, flags.runtime()
        self.world = World.join(self.runtime.device)
        self.flags = self._choose_folder(self._choose_start(flags))
        self.other_method = _train_eagle if self.flags.drafter == "eagle3" else None
        self._read_prompts()
        self._choose_time()
        self._code = _code()  # now, as the files may be edited while it runs
        out, edits = Path(self.flags.out), self._code["edits"]
        if (out / STATE).exists() and (before := checkpoint.read_code(out)) != edits:
            note(f"warning: the run in {out} had other code so far, and remembers both edits")
            old = str(read_json(out / checkpoint._CODE).get("diff")) if before else ""
            diff = old + self._code["diff"] * (self._code["diff"] not in old)
            self._code |= {"edits": before | edits, "diff": diff}

    def _choose_start(self, flags: TrainFlags) -> TrainFlags:
        """With --init, the drafter's kind and its target follow from that folder."""
        self.init = None  # the folder to start from
        if not flags.init or (flags.resume and flags.out and holds_model(flags.out)):
            return flags
        self.init = find_folder(flags.init)
        if (kind := checkpoint.kind_of(self.init)) == "model":
            raise UserError(f"{flags.init} is a language model. Pass it as --target.")
        if kind != "eagle3" and type(read_drafter_config(self.init, False)) is not DrafterConfig:
            raise UserError(f"{flags.init} is a variant that only decodes. Drop --init.")
        if flags.drafter not in (None, kind):
            raise UserError(f"{flags.init} is a {kind} drafter. Pass --drafter {kind}.")
        if flags.resume and Path(flags.out or f"out/{kind}", RECIPE).exists():
            return replace(flags, drafter=kind)
        complete = kind == "eagle3" or (self.init / EXTRAS).exists()
        if complete and (name := flags.given("vocabulary", "head_width")):
            raise UserError(f"{flags.init} has its own vocabulary and head. Drop {name}.")
        origin = None if flags.target else checkpoint.read_origin(self.init)
        return replace(flags, drafter=kind, target=origin.target if origin else flags.target)

    def _choose_folder(self, flags: TrainFlags) -> TrainFlags:
        """Claims --out. With --resume, the flags become those of the run that is there."""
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
        self.text, self.name = text, flags.target or DEFAULT_TARGET
        flags = replace(flags, drafter=flags.drafter or "dflare", target=self.name)
        if flags.target == "scratch":
            self.text = text or scratch.read_corpus(flags.text)
            self.name = str(scratch.home(flags.text, self.text) / "target")
        return flags

    def _read_prompts(self) -> None:
        """Unless the run's data is there already."""
        flags = self.flags
        for name in (names := each(flags.prompts)):
            if name.lower() in BENCHMARKS:
                raise UserError(f"{name} is a test set. Train on other --prompts, or on none.")
        self.prompts, stored = None, Path(flags.data, self.data.get("key", ""))
        self.lost = not all((stored / name).exists() for name in self.data.get("shards", ()))
        if flags.prompts and (self.lost or not self.data):
            self.prompts = [p for name in names for p in load_prompts(name, flags.prompt_key, True)]
        if self.prompts and len(self.prompts) < 2:
            raise UserError(f"{flags.prompts} has one prompt, and one is held out. Add more.")

    def _choose_time(self) -> None:
        flags = self.flags
        minutes = flags.minutes or (SCRATCH_MINUTES if self.text else MINUTES)
        self.seconds = 60 * minutes if flags.steps is None else math.inf
        self.end = self.began + self.seconds  # but for what a resumed run has had: see `begin`
        self._exam_seconds = min(_EXAM_SHARE * self.seconds, 50) * (flags.exam != 0)
        self.data_share = SCRATCH_DATA_SHARE if self.text else DATA_SHARE

    def reads_lookup(self) -> bool:
        """Whether a new head does: yes, unless it is to take the state of one that did not."""
        if not (state := Path(self.flags.out, STATE)).exists():
            return True
        with open_tensors(state) as file:
            return "model.extras.head.gate" in list(file.keys())

    @staticmethod
    def reserve(seconds: float) -> float:
        """What training leaves of a budget, for the report."""
        return SHUT_DOWN + max(2.0, min(REPORT_SHARE * seconds, 40))


def _record(plan: Plan) -> None:
    if plan.world.rank == 0:
        lock(Path(plan.flags.out))
        if not plan.flags.resume:
            claim_folder(plan.flags)  # again: a download or pretraining may have taken long
        recipe.record_run(plan.flags, plan.data)


def pretraining(plan: Plan) -> scratch.Pretraining | None:
    if not plan.text:
        return None
    if holds_model(plan.name):
        scratch._reusing(Path(plan.name))
        return None
    _record(plan)  # so that a run which is stopped here remembers its flags
    budget = Budget(plan.flags.steps, PRETRAINING_SHARE * plan.seconds, 0, plan.began)
    again = f"with --resume --out {shlex.quote(plan.flags.out)}"
    return scratch.Pretraining(
        Path(plan.name), plan.text, budget, plan.runtime, plan.world, plan.flags.seed, again
    )


def _free(plan: Plan, config: TargetConfig) -> float:
    """The bytes that a card has for training, once the target is on it."""
    if (device := plan.runtime.device).type != "cuda":
        return math.inf
    free = (
        torch.cuda.mem_get_info(device)[0]
        - recipe._parameters(config) * plan.runtime.dtype.itemsize
    )
    return plan.world.agree(float(free))


def find_target(plan: Plan) -> Path:
    """The target's folder. Settles the flags that depend on it, and records them."""
    folder, gpu = find_folder(plan.name), plan.runtime.device.type != "cpu"
    config = read_target_config(folder)
    free = _free(plan, config)
    plan.flags = flags = with_defaults(plan.flags, config, gpu, plan.world.size, free)
    if flags.passes is None:
        chosen = plan.data or gpu or flags.prompts or flags.samples or plan.text
        long = LONG_RUN <= plan.seconds < math.inf and not chosen
        plan.flags = flags = replace(flags, passes=PASSES * long)
    plan.chat = Chat(folder, flags.system, flags.thinking, flags.raw)
    if plan.prompts:
        plan.prompts = that_fit(plan.prompts, plan.chat, flags.length, config.context)
    plan.initial = _initial(plan, config) if plan.init else None
    if not plan.data:  # a resumed run first has to know its target again
        _record(plan)
    elif plan.world.rank == 0:
        lock(Path(flags.out))
    # Where a CPU has bfloat16 instructions, they halve a step, unless its matrices are tiny.
    mixed = plan.runtime.packs and not flags.dtype and config.width > 256
    if mixed := mixed and bool(torch.cpu.get_capabilities().get("avx512_bf16")):
        plan.runtime = replace(plan.runtime, mixed=True)
    products = ", with bfloat16 products" * mixed
    note(f"training {flags.drafter} for {plan.name}, on {plan.runtime}{products}")
    return folder


def _initial(plan: Plan, target: TargetConfig) -> tuple[Any, Extras] | None:
    """The drafter of --init or --resume. If a run's is damaged, its state has the weights."""
    folder, flags = cast(Path, plan.init), plan.flags
    try:
        drafter, extras = checkpoint.load_drafter_(
            folder, target, replace(plan.runtime, dtype=torch.float32)
        )
        # A warm start keeps the precision that it came in.
        plan.saved_as = read_tensor(read_index(folder), "norm.weight").dtype
        return drafter, extras or Extras(drafter.config)
    except UserError as error:
        # EAGLE-3 is made anew from the flags and the data, which do not tell what --init gave it.
        resumed = folder == Path(flags.out) and (folder / STATE).exists()
        if not resumed or (plan.other_method and flags.init):
            raise
        config = None if plan.other_method else checkpoint.fitted_config(folder, target)
        note(f"writing the drafter again from {folder / STATE}, because: {error}")
    if not config:
        return None
    with contextlib.suppress(UserError):
        return Drafter(config), checkpoint.load_extras(folder / EXTRAS, config)
    return Drafter(config), Extras(config)


def _drafter(plan: Plan, target: Target, make: Callable[[DrafterConfig], Drafter]) -> Drafter:
    """That of --init or --resume, or else a new one. The seed's draws begin here."""
    torch.manual_seed(plan.flags.seed)
    if plan.initial:
        return plan.initial[0]
    return initialise(make(recipe.drafter_config(plan.flags, target.config, plan.chat)))


def _extras(
    plan: Plan, config: DrafterConfig, samples: Sequence[Sample], reads_lookup: bool = True
) -> Extras:
    """None with --paper. Else those that the drafter came with, or new ones from the samples."""
    flags, own = plan.flags, plan.initial and plan.initial[1]
    if flags.paper:
        return Extras(config)
    if own and own.vocabulary is not None:
        return own
    vocabulary = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
    return Extras(config, vocabulary, flags.head_width, reads_lookup and plan.reads_lookup())


def track(
    plan: Plan, target: Target, drafter: Drafter, extras: Extras, held_out: list[Sample]
) -> None:
    flags, runtime = plan.flags, plan.runtime
    saved_as, plan.held_out_samples = plan.saved_as, held_out
    prompts = [sample.tokens()[: sample.prompt_length].tolist() for sample in held_out]
    if extras.vocabulary is not None:  # self-written prompts are short, and a user's may not be
        extras.window = 0 if flags.prompts else flags.response_tokens
    plan.held_out = HeldOut(prompts, target, drafter, extras, saved_as, runtime, flags.paper)
    origin = Origin(checkpoint.lasting_name(plan.name), plan.chat.thinks)
    if isinstance(drafter, Eagle3):
        plan.export = partial(checkpoint.eagle_files, drafter, origin, saved_as)
    else:
        plan.export = partial(checkpoint.drafter_files, drafter, extras, origin, saved_as)


def begin(plan: Plan, loss: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Run:
    flags, reserve = plan.flags, plan.reserve(plan.seconds) + plan._exam_seconds

    def evaluate() -> dict[str, float]:
        found = plan.held_out.tau(0.01 * plan.seconds)
        names = ("tau",) if flags.paper else ("tau", "tree_tau")
        return {} if math.isnan(found) else dict.fromkeys(names, found)

    training = Run(
        Path(flags.out),
        loss,
        optimizer or make_optimizer(loss, flags.lr, muon=not flags.paper),
        Budget(flags.steps, plan.seconds, reserve, plan.began),
        plan.world,
        export=lambda: {checkpoint._CODE: json_file(plan._code), **plan.export()},
        evaluate=evaluate,
        save_seconds=flags.save_seconds,
        evaluations=flags.evaluations,
    )
    plan.end = training.end
    return training


def _watch_loss(plan: Plan, training: Run, data: Batches) -> None:
    """Has the run log its own loss on the held-out samples, always at the same anchors."""
    samples, device = plan.held_out_samples, plan.runtime.device
    data = replace(data, parts=split(len(samples), 0, 1, plan.flags.micro_batch))

    @torch.no_grad()
    def measure(progress: float) -> float:
        rng = random.Random(0)
        parts = data.collate(samples, [draw_anchors(s, data.anchors, rng) for s in samples], rng)
        with torch.random.fork_rng([device] * (device.type == "cuda")), plan.runtime.autocast():
            sums = [training.model(part, torch.tensor(progress).to(device)) for part, _ in parts]
        return float(sum(part[0] for part in sums) / sum(part[1] for part in sums))

    training._held_out_loss = measure


def _examine(plan: Plan, training: Run) -> dict[str, Any]:
    """The drafter, as it was saved, sits the exam. Returns the figures for the log."""
    folder, flags = Path(plan.flags.out), plan.flags
    try:
        proposer: Any = plan.held_out.engine(0).paper().proposer
        exam = _exam.sit(proposer, plan.chat, flags.exam)
    except UserError as error:  # the drafter is saved, and the rest of the report still holds
        note(f"warning: no exam, because {error}")
        return {}
    exam |= {"name": checkpoint.lasting_name(plan.name), "weights": _exam.weights_of(folder)}
    exam |= {
        "steps": training.step,
        "data": f"{plan.data['key']}, {plan.data.get('samples')} samples",
    }
    exam |= {"flags": recipe._kept(flags), "code": plan._code["hash"], "edits": plan._code["edits"]}
    write_files(folder, {_exam.EXAM: json_file(exam)})
    tau, (low, high) = _exam.estimate([exam])
    print(
        f"exam, with the papers' chain: τ {tau:.3f} (95%: {low:.3f} to {high:.3f}), "
        f"on {len(exam['rounds'])} prompts"
    )
    return {"exam_tau": tau, "exam_low": low, "exam_high": high}


def report(plan: Plan, training: Run) -> None:
    if plan.world.rank:
        return
    flags, figures = plan.flags, {}
    out = flags.out if os.sep in flags.out else f"./{flags.out}"  # "dflash" alone means a kind
    print(f"saved {flags.out} after {training.step} steps")
    if training._held_out_loss:
        figures["held_out_loss"] = training._held_out_loss(1.0)
        print(f"held-out loss {figures['held_out_loss']:.2f}")
    if flags.exam != 0:
        figures |= _examine(plan, training)
    end = time.monotonic() + plan.reserve(plan.seconds)  # even if the exam, or a resume, was late
    if plan.name == DEFAULT_TARGET:
        figures |= plan.held_out.against_bundled(plan.held_out_samples)
    training.log(figures | plan.held_out.report(end - SHUT_DOWN, out, loops=bool(plan.text)))
    prompt = "Write a Python function that checks whether a number is prime."
    if plan.text:
        prompt = plan.text.strip().partition("\n")[0][:40]
    mode = ["--thinking"] * flags.thinking + ["--raw"] * flags.raw
    words = ["--drafter", out, *mode]
    words += [f"--prompt={prompt}"] if prompt.startswith("-") else ["--prompt", prompt]
    print(harmless(f"next: {command('sample')} {shlex.join(words)}"))


def _train_eagle(plan: Plan, target: Target, fit: Callable[..., None]) -> None:
    """EAGLE-3's head has a row for each token of a draft vocabulary, so its data comes first."""
    flags = plan.flags
    drafter: Any = plan.initial and plan.initial[0]
    config = eagle_config(target.config, flags.block, mlp_width=flags.mlp_width)
    config = drafter.config if drafter else config  # a published one may have other taps
    taps, none = (*config.taps, target.config.layers - 1), Extras(config)  # the last gives logits
    torch.manual_seed(flags.seed)
    samples, held_out = write_responses(plan, target, taps)
    if not drafter:
        vocabulary = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
        drafter = new_eagle(target, config, vocabulary)
    drafter.even_out(compute_features(target, held_out[0].tokens(), config.taps))
    if plan.init:
        drafter.fc.weight.data /= drafter.scales.repeat_interleave(config.width)
    track(plan, target, drafter, none, held_out)
    training = begin(plan, EagleLoss(target, drafter).to(plan.runtime.device).requires_grad_())
    _watch_loss(plan, training, data := batches(plan, target, samples, taps, none))
    fit(training, data, plan.runtime)
    report(plan, training)


class Job(Plan):
    """train.py's `main` as methods, for programs that only want to put in their own loss. That may
    know nothing of lookup, so the head here does not read it."""

    def pretraining(self) -> scratch.Pretraining | None:
        return pretraining(self)

    def report(self, training: Run) -> None:
        report(self, training)

    def load_target(self) -> Target:
        if self.other_method:
            raise UserError(
                f"Job trains DFlash and DFlare. For {self.flags.drafter}, call train.main."
            )
        self.flags = replace(self.flags, passes=self.flags.passes or 0)
        self.target = load_target(find_target(self), self.runtime)
        self.start = self.initial
        return self.target

    def shards(self, taps: tuple[int, ...]) -> list[Shard]:
        return _shards(self, self.target, taps)

    def samples(self, taps: tuple[int, ...]) -> tuple[Sequence[Sample], list[Sample]]:
        return write_responses(self, self.target, taps)

    def prepare(self, target: Target) -> tuple[Drafter, Extras, Batches]:
        self.initial = self.start
        drafter = _drafter(self, target, Drafter)
        samples, held_out = self.samples((config := drafter.config).taps)
        extras = _extras(self, config, samples, reads_lookup=False)
        if extras.head and extras.head.reads_lookup and not Path(self.flags.out, STATE).exists():
            extras.head.forget_lookup()
        nn.ModuleList([drafter, extras]).to(self.runtime.device).requires_grad_()
        track(self, target, drafter, extras, held_out)
        return drafter, extras, batches(self, target, samples, config.taps, extras)

    def run(self, loss: nn.Module) -> Run:
        return begin(self, loss)
