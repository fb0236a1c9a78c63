"""Did a change help? Compares drafters by their exams, or tests the papers' claims one by one.

    python ablate.py --compare base mine   # drafters, or folders of seeds; the baseline first
    python ablate.py                       # every row, on a scratch target
    python ablate.py --target HuggingFaceTB/SmolLM2-135M-Instruct --rows no-features dflash dflare

Each row changes one thing in a DFlash drafter of train.py's default shape, at equal data and steps.
τ is that of the papers' decoding, one greedy chain, on responses that no drafter was trained on.
Stop it at any time: it goes on where it was.
"""

import hashlib
import inspect
import itertools
import json
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lab import figures
from trainer import scratch
from formats.chat import Chat
from formats.checkpoint import find_folder, load_target
from cpu.guard import _HASHES, _edits
from lab.verdicts import compare, runs_of
from trainer.exam import estimate
from data.batches import Batches, frequent_tokens, split
from data.prepare import Source, add_features, prepare
from data.store import Sample
from drafter import Drafter, spread_taps
from errors import UserError, harmless, note, run
from beyond.extras import Extras
from support.files import check_version, json_file, lock, read_json, write_files
from support.flags import COUNT, CommonFlags, list_flag, flag, number, parse
from support.measure import tau
from model import Target
from trainer.optimizer import initialise, make_optimizer
from trainer.recipe import TrainFlags, drafter_config, with_defaults
from trainer.replay import replay
from trainer.runs import STATE, Budget, Run
from support.runtime import Runtime, World
from trainer.scale import cross_entropy
from speculative import Proposer
from lab.tables import verdict_table, markdown
from train import DraftLoss, fit

VERSION, RESULT = 1, "result.json"
PRETRAINING_STEPS = 600
_AGAIN = "with the same command"
# The files that define these decide a result.
_CODE: tuple[Any, ...] = (Target, Drafter, Proposer, Batches, DraftLoss, make_optimizer)
_CODE += (cross_entropy, replay, with_defaults, tau)


@dataclass(frozen=True)
class Variant:
    """DFlash, unless a field says otherwise."""

    features: bool = True  # or else the drafter is given the text's embeddings
    fusion: bool = False  # DFlare's three parts
    own_kv: bool = False
    rising: bool = False
    decay: bool = True
    layers: int | None = None
    taps: int = 5
    block: int | None = None
    data: float = 1.0  # the share of --samples


DFLARE = Variant(fusion=True, own_kv=True, rising=True)
# Beside each, what the papers report: DFlash's τ on MATH-500, but where DFlare is named.
ROWS = {
    "no-features": (Variant(features=False, taps=1), "4.61 (Table 10)"),
    "dflash": (Variant(), "5.99 (Table 6)"),
    "dflare": (DFLARE, "DFlare: 12% faster, but deeper and on 3× the data"),
    "fusion": (Variant(fusion=True), ""),
    "own-kv": (Variant(own_kv=True), ""),
    "rising-gamma": (Variant(rising=True), ""),
    "dflare-9-taps": (replace(DFLARE, taps=9), ""),
    "depth-1": (Variant(layers=1), "depth 3, 5, 8: 5.64, 5.99, 6.33 (Table 6)"),
    "depth-4": (Variant(layers=4), ""),
    "taps-1": (Variant(taps=1), "3, 5 taps: 5.38, 5.64 (Table 7)"),
    "taps-3": (Variant(taps=3), ""),
    "block-4": (Variant(block=4), "block 8, 16: 5.21, 6.33 (Table 8)"),
    "block-8": (Variant(block=8), ""),
    "no-decay": (Variant(decay=False), "converges more slowly"),
    "data-1/16": (Variant(data=1 / 16), "DFlare, on 1/9, 1/3, all: 4.90, 6.59, 7.33"),
    "data-1/4": (Variant(data=1 / 4), ""),
}


@dataclass
class AblateFlags(CommonFlags):
    target: str = flag("scratch", "a hub name, a folder, or scratch")
    rows: Sequence[str] = flag((), "(default: all)", nargs="+", metavar="NAME", choices=tuple(ROWS))
    seeds: int = flag(3, "runs of each row, with seeds from --seed on", COUNT)
    steps: int = flag(200, "for each run", COUNT)
    samples: int = flag(1024, "to train on", COUNT)
    held_out: int = flag(64, "samples to measure τ on", number(int, 1, 2**16))
    out: str = flag("out/ablations", "where results are kept", metavar="DIR")
    data: str = flag("out/data", "where prepared data is kept", metavar="DIR")
    json: bool = flag(False, "print JSON lines")
    compare: Sequence[str] = list_flag("in place of the rows, compare these drafters", "FOLDER")
    plot: str | None = flag(None, "with --compare, draw their held-out losses", metavar="FILE")

    def names(self) -> list[str]:
        """The rows asked for, and dflash, with which each is compared."""
        return [name for name in ROWS if name in (*(self.rows or ROWS), "dflash")]


class TextOnly(Batches):
    """In place of features, the tokens' embeddings: the text, and none of the target's work."""

    def features(self, sample: Sample) -> Tensor:
        embeddings = self.target.embed_tokens.weight
        return embeddings[sample.tokens().to(embeddings.device), None]


def scratch_target(runtime: Runtime) -> Path:
    """The one that train.py made, or else a new one."""
    text = scratch.read_corpus(None)
    if not ((folder := scratch.home(None, text) / "target") / "config.json").exists():
        budget = Budget(PRETRAINING_STEPS, math.inf, 0, time.monotonic())
        pretraining = scratch.Pretraining(folder, text, budget, runtime, World(), 0, _AGAIN)
        fit(pretraining.run, pretraining.batches, runtime)
        pretraining.finish()
    else:
        scratch._reusing(folder)
    return folder


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Experiment:
    """A target and its data, which every run shares."""

    def __init__(self, flags: AblateFlags) -> None:
        self.flags, self.runtime = flags, flags.runtime()
        self._by_prompt: dict[str, list[int]] = {}  # of the last result; an old one has none
        from_scratch = flags.target == "scratch"
        folder = scratch_target(self.runtime) if from_scratch else find_folder(flags.target)
        self.chat = Chat(folder, flags.system, flags.thinking, flags.raw)
        self.target = load_target(folder, self.runtime)
        config, gpu = self.target.config, self.runtime.device.type != "cpu"
        self.recipe = recipe = with_defaults(TrainFlags(drafter="dflash"), config, gpu, 1)

        source = Source(self.target, self.chat, None, recipe.response_tokens, recipe.length)
        self.key, count = source.key(), flags.held_out + flags.samples
        counts = {ROWS[name][0].taps for name in flags.names() if ROWS[name][0].features}
        taps = sorted({tap for count in counts for tap in spread_taps(config.layers, count)})
        limit, data = recipe.feature_gb * 1e9, Path(flags.data) / self.key
        shards = prepare(source, data, taps, limit, World(), count)
        add_features(self.target, shards, taps, limit, math.inf)
        samples = [sample for shard in shards for sample in shard.samples][:count]
        self.held_out, self.samples = samples[: flags.held_out], samples[flags.held_out :]

    def build(self, variant: Variant) -> DraftLoss:
        shape = {name: getattr(variant, name) for name in ("layers", "taps", "block")}
        recipe = replace(self.recipe, **{name: size for name, size in shape.items() if size})
        config = drafter_config(recipe, self.target.config, self.chat)
        if all(parts := (variant.fusion, variant.own_kv, variant.rising)):
            config = replace(config, flare=True)
        elif any(parts):
            fusion = "mix" if variant.fusion else "fc"
            config = replace(config, fusion=fusion, own_kv=variant.own_kv, rising=variant.rising)
        drafter = initialise(Drafter(config)).to(self.runtime.device)
        loss = DraftLoss(self.target, drafter, Extras(config))
        if not variant.decay:
            loss.slot_weights = lambda progress: progress.new_ones(config.block - 1)
        return loss

    def train_and_replay(self, variant: Variant, seed: int, folder: Path) -> float:
        target, recipe = self.target, self.recipe
        torch.manual_seed(seed)
        loss = self.build(variant)
        samples = self.samples[: math.ceil(variant.data * len(self.samples))]
        if not (samples := [s for s in samples if s.length - s.prompt_length >= 2]):
            raise UserError("the target wrote too few responses to train on. Raise --samples.")
        vocabulary = frequent_tokens(samples, target.config.vocab_size, recipe.vocabulary)
        batches = (Batches if variant.features else TextOnly)(
            samples, target, loss.drafter.config.taps, vocabulary, recipe.batch, recipe.anchors,
            seed, split(recipe.batch, 0, 1, recipe.micro_batch),
        )  # fmt: skip
        budget = Budget(self.flags.steps, math.inf, 0, time.monotonic())
        optimizer = make_optimizer(loss, recipe.lr)
        fit(Run(folder, loss, optimizer, budget, World(), again=_AGAIN), batches, self.runtime)
        proposer = Proposer(target, loss.drafter)
        texts = ((s.tokens(), batches.features(s), s.prompt_length) for s in self.held_out)
        results = [replay(proposer, *text) for text in texts]
        gains = [result.accepted for result in results]
        self._by_prompt = {"tokens": [*map(sum, gains)], "rounds": [*map(len, gains)]}
        return tau(results)

    def tau(self, name: str, seed: int) -> float:
        """From the run's folder, which is named after all that decides the result."""
        flags, (variant, _) = self.flags, ROWS[name]
        settings: dict[str, Any] = {
            "data": [self.key, flags.samples, flags.held_out],
            "variant": asdict(variant),
            "run": [flags.steps, seed, self.runtime.device.type, str(self.runtime.dtype)],
        }
        folder = Path(flags.out, _digest(settings))
        if (folder / RESULT).exists():
            note(f"{folder} does not say which code measured it. After an edit, delete it.")
        elif not (folder / STATE).exists():
            settings["code"] = _digest(
                [inspect.getsource(sys.modules[x.__module__]) for x in (*_CODE, Experiment)]
            )
            folder = Path(flags.out, _digest(settings))
        if not (folder / RESULT).exists():
            lock(folder)
            note(f"{name}, seed {seed}")
            found = self.train_and_replay(variant, seed, folder)
            result = {"version": VERSION, **settings, "tau": found, **self._by_prompt}
            write_files(folder, {RESULT: json_file(result)})
            (folder / STATE).unlink()
        result = read_json(folder / RESULT)
        check_version(result.get("version"), VERSION, folder / RESULT)
        if not isinstance(result.get("tau"), float):
            raise UserError(f"{folder / RESULT} holds no τ. Delete it, and it is measured again.")
        self._by_prompt = {key: result[key] for key in ("tokens", "rounds") if key in result}
        return result["tau"]


def summary(name: str, taus: list[float], base: list[float], *by_prompt: Any) -> dict[str, Any]:
    """`by_prompt` has the baseline's results and the row's, for --compare's statistics. Without
    them, a difference is noise unless every seed of one side beats every seed of the other."""
    apart = len(taus) > 1 and (min(taus) > max(base) or max(taus) < min(base))
    change = statistics.mean(taus) / statistics.mean(base) - 1
    row = {"row": name, "taus": taus, "change": change, "noise": not apart, "paper": ROWS[name][1]}
    if by_prompt and all(len(run) == 2 for runs in by_prompt for run in runs):
        difference, (low, high) = estimate(*by_prompt)
        row |= {"interval": estimate(by_prompt[1])[1], "noise": low <= 0 <= high}
        row |= {"difference": difference, "difference_interval": [low, high]}
    return row


def table(rows: list[dict[str, Any]]) -> str:
    lines = [["row", "τ", "seeds", "95%", "against dflash", "in the papers"]]
    for row in rows:
        name, taus = row["row"], row["taus"]
        change = f"{row['change']:+.1%}{', within noise' * row['noise']}" * (name != "dflash")
        spread = f"{min(taus):.2f} to {max(taus):.2f}"
        interval = "{:.2f} to {:.2f}".format(*row["interval"]) if "interval" in row else ""
        lines.append([name, f"{statistics.mean(taus):.2f}", spread, interval, change, row["paper"]])
    return markdown(lines)


def _compare(flags: AblateFlags) -> None:
    if flags.rows:
        raise UserError("--compare and --rows were both given. Keep one.")
    rows = compare([*flags.compare], flags, None if flags.target == "scratch" else flags.target)
    print("\n".join(map(json.dumps, rows)) if flags.json else harmless(verdict_table(rows)))
    for row in rows[1:] * (not flags.json):
        found = (f"{what} ({values})" for what, values in row["differs"].items())
        print(harmless(f"{row['drafter']} differs in: {'; '.join(found) or 'nothing recorded'}"))
    if flags.plot:
        figures.draw_curves({name: runs_of(name) for name in flags.compare}, Path(flags.plot))


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(AblateFlags, __doc__, argv)
    if flags.compare:
        return _compare(flags)
    if flags.plot:
        raise UserError("--plot draws the runs of --compare. Give that too.")
    if edits := ", ".join(_edits(*_HASHES)):
        note(
            f"warning: every row, dflash too, runs your edits to {edits}. To judge them: --compare"
        )
    experiment, seeds = Experiment(flags), range(flags.seed, flags.seed + flags.seeds)
    taus, by_prompt = defaultdict(list), defaultdict(list)
    for name, seed in itertools.product(flags.names(), seeds):
        taus[name].append(experiment.tau(name, seed))
        by_prompt[name].append(experiment._by_prompt)
    if flags.seeds == 1:
        note("with one seed, the spread between seeds is not counted")
    rows = [summary(n, taus[n], taus["dflash"], by_prompt["dflash"], by_prompt[n]) for n in taus]
    print("\n".join(map(json.dumps, rows)) if flags.json else table(rows))


if __name__ == "__main__":
    run(main)
