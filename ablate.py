"""Tests the papers' claims at equal data and steps. Stop it at any time: it goes on where it was.

    python ablate.py                     # every row, on a scratch target
    python ablate.py --target HuggingFaceTB/SmolLM2-135M-Instruct --rows no-features dflash dflare

Each row changes one thing in a DFlash drafter of train.py's default shape. τ is that of the papers'
decoding, one greedy chain, on responses that no drafter was trained on.
"""

import hashlib
import inspect
import json
import math
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import scratch
from chat import Chat
from checkpoint import find_folder, load_target
from data.batches import Batches, frequent_tokens, split
from data.prepare import Source, add_features, prepare
from data.store import Sample
from drafter import Drafter, spread_taps
from errors import UserError, note, run
from extras import Extras
from files import check_version, json_file, lock, read_json, write_files
from flags import COUNT, CommonFlags, flag, number, parse
from measure import tau
from model import Target
from optimizer import initialise, make_optimizer
from recipe import TrainFlags, drafter_config, with_defaults
from replay import replay
from runs import STATE, Budget, Run
from runtime import Runtime, World
from scale import cross_entropy
from speculative import Proposer
from tables import markdown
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
        return tau([replay(proposer, *text) for text in texts])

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
            write_files(folder, {RESULT: json_file({"version": VERSION, **settings, "tau": found})})
            (folder / STATE).unlink()
        result = read_json(folder / RESULT)
        check_version(result.get("version"), VERSION, folder / RESULT)
        if not isinstance(result.get("tau"), float):
            raise UserError(f"{folder / RESULT} holds no τ. Delete it, and it is measured again.")
        return result["tau"]


def summary(name: str, taus: list[float], base: list[float]) -> dict[str, Any]:
    """A difference counts as noise unless every seed of one side beats every seed of the other."""
    apart = len(taus) > 1 and (min(taus) > max(base) or max(taus) < min(base))
    change = statistics.mean(taus) / statistics.mean(base) - 1
    return {"row": name, "taus": taus, "change": change, "noise": not apart, "paper": ROWS[name][1]}


def table(rows: list[dict[str, Any]]) -> str:
    lines = [["row", "τ", "seeds", "against dflash", "in the papers"]]
    for row in rows:
        name, taus = row["row"], row["taus"]
        change = f"{row['change']:+.1%}{', within noise' * row['noise']}" * (name != "dflash")
        spread = f"{min(taus):.2f} to {max(taus):.2f}"
        lines.append([name, f"{statistics.mean(taus):.2f}", spread, change, row["paper"]])
    return markdown(lines)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(AblateFlags, __doc__, argv)
    experiment, seeds = Experiment(flags), range(flags.seed, flags.seed + flags.seeds)
    taus = {name: [experiment.tau(name, seed) for seed in seeds] for name in flags.names()}
    rows = [summary(name, taus[name], taus["dflash"]) for name in taus]
    print("\n".join(map(json.dumps, rows)) if flags.json else table(rows))


if __name__ == "__main__":
    run(main)
