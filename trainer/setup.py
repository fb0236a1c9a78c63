"""Works out what a training run starts from: its folder, flags, first weights and time."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from data.batches import frequent_tokens
from drafter import Drafter, DrafterConfig
from errors import UserError, note
from formats.chat import Prompt
from formats.checkpoint import EXTRAS, fitted_config, load_drafter, load_extras, read_origin
from formats.configs import kind_of, read_drafter_config
from formats.hub import DEFAULT_TARGET, find_folder
from formats.weights import read_index, read_tensor
from model import TargetConfig
from support import release
from support.files import lock
from support.flags import MINUTES, TrainFlags, each
from support.runtime import Runtime, World
from trainer import recipe, scratch
from trainer.runs import STATE, Budget, read_state

SCRATCH_MINUTES = 9.5
# Shares of --minutes. The drafter's training gets the rest.
PRETRAINING_SHARE, DATA_SHARE, SCRATCH_DATA_SHARE = 0.5, 0.5, 0.15
EXAM_SHARE, REPORT_SHARE = 0.05, 0.04
START_UP, SHUT_DOWN = 3.0, 3.0  # seconds that pass before our clock starts, and after the report
LONG_RUN, PASSES = 3600.0, 3  # from this many seconds on, a run keeps writing new data
SAMPLES = 512  # with --steps, where no clock decides


@dataclass(frozen=True)
class Start:
    target: str  # a hub name or a folder
    init: Path | None  # the drafter to go on from: that of --init, or the run's own
    saved_as: torch.dtype  # such a drafter keeps the precision that it came in
    data: dict[str, Any]  # what a resumed run has recorded of its data; else empty
    lost: bool  # whether that data has been deleted since
    age: float  # the seconds that a resumed run has had
    reads_lookup: bool  # whether a new head does: not if it is to take an older head's state
    prompts: list[Prompt] | None = field(repr=False)  # those of --prompts, if they are needed
    text: str | None = field(repr=False)  # for a scratch target
    code: dict[str, Any] = field(repr=False)  # what a resumed run has recorded of its code


def read_start(flags: TrainFlags, world: World) -> tuple[TrainFlags, Start]:
    """Checks the flags, and that --out is free. With --resume, they become those of its run."""
    if flags.init and not (flags.resume and flags.out and Path(flags.out, "config.json").exists()):
        flags = _like_init(flags, find_folder(flags.init))
    if not flags.resume:
        recipe.check(flags)
    text = scratch.read_corpus(flags.text) if flags.target == "scratch" else None
    home = scratch.home(flags.text, text) if text else Path("out")
    flags = replace(flags, out=flags.out or str(home / (flags.drafter or "dflare")))
    flags, data = recipe.claim_folder(flags)
    if flags.resume and not (data or flags.batch):  # nothing to resume after all
        recipe.check(flags)
    world.barrier()

    flags = replace(flags, drafter=flags.drafter or "dflare", target=flags.target or DEFAULT_TARGET)
    target = flags.target
    if target == "scratch":
        text = text if text and not flags.resume else scratch.read_corpus(flags.text)
        target = str(scratch.home(flags.text, text) / "target")
    init = Path(flags.out) if Path(flags.out, "config.json").exists() else None
    init, saved_as = init or (find_folder(flags.init) if flags.init else None), torch.bfloat16
    with contextlib.suppress(UserError, LookupError):  # `initial` says what is wrong with it
        saved_as = read_tensor(read_index(init), "norm.weight").dtype if init else saved_as
    lost = not all(Path(flags.data, data["key"], x).exists() for x in data.get("shards", ()))
    prompts = _read_prompts(flags, lost or not data) if flags.prompts else None
    age, reads, code, edits = 0.0, True, {}, release.edits()  # the files may change later
    if (state := Path(flags.out, STATE)).exists():  # which is checked before anything is written
        tensors, notes = read_state(state)
        age, reads = notes["age"], "model.extras.head.gate" in tensors
        code = release.read_record(state.parent)
        if code["edits"] != edits | release.edits(*code["edits"]):
            note(f"warning: the run in {flags.out} had other code so far, and remembers both edits")
    return flags, Start(target, init, saved_as, data, lost, age, reads, prompts, text, code)


def _like_init(flags: TrainFlags, init: Path) -> TrainFlags:
    """The drafter's kind and its target follow from that folder."""
    if (kind := kind_of(init)) == "model":
        raise UserError(f"{flags.init} is a language model. Pass it as --target.")
    if kind != "eagle3" and type(read_drafter_config(init)) is not DrafterConfig:
        raise UserError(f"{flags.init} is a variant that only decodes. Drop --init.")
    if flags.drafter not in (None, kind):
        raise UserError(f"{flags.init} is a {kind} drafter. Pass --drafter {kind}.")
    if flags.resume and Path(flags.out or f"out/{kind}", recipe.RECIPE).exists():
        return replace(flags, drafter=kind)
    complete = kind == "eagle3" or (init / EXTRAS).exists()
    if complete and (name := flags.given("vocabulary", "head_width")):
        raise UserError(f"{flags.init} has its own vocabulary and head. Drop {name}.")
    origin = None if flags.target else read_origin(init)
    if origin and origin.moved:
        raise UserError(f"{flags.init}'s target has moved. Name it with --target.")
    return replace(flags, drafter=kind, target=origin.target if origin else flags.target)


def _read_prompts(flags: TrainFlags, needed: bool) -> list[Prompt] | None:
    from data.benchmarks import BENCHMARKS, load_prompts

    for name in (names := each(flags.prompts)):
        if name.lower() in BENCHMARKS or Path(name).resolve() == release.ROOT / "data/exam.txt":
            raise UserError(f"{name} is a test set. Train on other --prompts, or on none.")
    prompts = [p for name in names * needed for p in load_prompts(name, flags.prompt_key, True)]
    if len(prompts) == 1:
        raise UserError(f"{names[0]} has one prompt, and one is held out. Add more.")
    return prompts or None


def record(flags: TrainFlags, start: Start, world: World) -> None:
    """Locks the folder, and writes down the flags for --resume."""
    if world.rank == 0:
        lock(Path(flags.out))
        if not flags.resume:
            recipe.claim_folder(flags)  # again: a download or pretraining may have taken long
        if not start.data:  # a resumed run first has to know its target again
            recipe.record_run(flags, {})


def budget(flags: TrainFlags, start: Start, began: float) -> Budget:
    usual, share = (SCRATCH_MINUTES, SCRATCH_DATA_SHARE) if start.text else (MINUTES, DATA_SHARE)
    seconds = 60 * (flags.minutes or usual) if flags.steps is None else math.inf
    kept = reserve(seconds, flags.exam != 0)
    return Budget(flags.steps, seconds, kept, began - START_UP, start.age, share)


def reserve(seconds: float, exam: bool) -> float:
    """What training leaves of a budget, for the exam and the report."""
    report = max(2.0, min(REPORT_SHARE * seconds, 40))
    return min(EXAM_SHARE * seconds, 50) * exam + report + SHUT_DOWN


def pretrain(flags: TrainFlags, start: Start, budget: Budget, runtime: Runtime, fit: Any) -> None:
    if start.text and not scratch.exists(folder := Path(start.target)):
        record(flags, start, runtime.world)
        budget = replace(budget, seconds=PRETRAINING_SHARE * budget.seconds, reserve=0)
        scratch.pretrain(folder, start.text, budget, runtime, flags.seed, flags.out, fit)


def settle(
    flags: TrainFlags, start: Start, target: TargetConfig, budget: Budget, runtime: Runtime
) -> tuple[TrainFlags, Runtime]:
    """Gives each flag that has no value the default for this target on this machine."""
    gpu, free = runtime.device.type != "cpu", math.inf
    if runtime.device.type == "cuda":  # what the card has for training, once the target is on it
        weights = recipe.parameters(target) * runtime.dtype.itemsize
        free = runtime.world.agree(float(torch.cuda.mem_get_info(runtime.device)[0] - weights))
    flags = recipe.with_defaults(flags, target, gpu, runtime.world.size, free)
    if flags.passes is None:
        chosen = start.data or gpu or flags.prompts or flags.samples or start.text
        long = LONG_RUN <= budget.seconds < math.inf and not chosen
        flags = replace(flags, passes=PASSES * long)
    if (start.lost or not start.data) and not flags.samples:
        before = start.data.get("samples")
        flags = replace(flags, samples=before or (None if flags.steps is None else SAMPLES))
    # Where a CPU has bfloat16 instructions, they halve a step, unless its matrices are tiny.
    mixed = runtime.packs and not flags.dtype and target.width > 256
    mixed = mixed and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    products = ", with bfloat16 products" * mixed
    note(f"training {flags.drafter} for {start.target}, on {runtime}{products}")
    return flags, replace(runtime, mixed=mixed)


def initial(flags: TrainFlags, start: Start, target: TargetConfig, runtime: Runtime) -> Any:
    """The drafter and the extras to go on from, each if there is one. If a run's own are damaged,
    its state has the weights."""
    if not (folder := start.init):
        return None, None
    runtime, eagle = replace(runtime, dtype=torch.float32), flags.drafter == "eagle3"
    drafter = extras = None
    try:
        extras = None if flags.paper else load_extras(folder, target, runtime)
        drafter = load_drafter(folder, target, runtime)
    except UserError as error:
        # EAGLE-3 is made anew from the flags and the data, which do not tell what --init gave it.
        if folder != Path(flags.out) or (eagle and flags.init):
            raise
        drafter = None if eagle else Drafter(fitted_config(folder, target))
        note(f"writing the drafter again from {folder / STATE}, because: {error}")
    return drafter, extras


def extras(flags: TrainFlags, start: Start, config: DrafterConfig, own: Any, samples: Any) -> Any:
    """Those that the drafter came with, or else new ones from the samples."""
    from beyond.extras import Extras

    if not own or own.vocabulary is None:
        vocabulary = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
        own = Extras(config, vocabulary, flags.head_width, start.reads_lookup)
    elif start.init != Path(flags.out):  # a fine-tune has its own words
        old = own.vocabulary
        own.vocabulary = frequent_tokens(samples, config.vocab_size, len(old), old)
    # Self-written prompts are short, and a user's may not be.
    own.window = 0 if flags.prompts else flags.response_tokens
    return own
