"""EAGLE-3, DFlash and DFlare with equal data and equal training time, on one verifier.

    python -m lab.race   # stop it at any time: it goes on where it was

train.py trains each drafter from each seed. Then all take turns at the test prompts, as bench.py's
methods do, each as one greedy chain with no extension. Leave the machine idle: a clock ends a run.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import speculative
from bench import PROMPTS, Runner, take_turns
from beyond.engine import Engine, choose_decoder
from beyond.extras import Extras
from data.benchmarks import load_prompts
from drafter import Drafter
from errors import UserError, run
from formats.chat import Prompt
from formats.checkpoint import load_drafter
from formats.configs import kind_of
from formats.hub import DEFAULT_TARGET
from formats.locate import Setup
from lab.tables import markdown, race_table
from lab.trials import source, trained
from speculative import Draft, Proposer
from support.flags import COUNT, POSITIVE, BenchFlags, flag, number, parse
from trainer.runs import LOG

NAMES = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dflare": "DFlare"}
LENGTHS = (1, 3, 5, 7, 11, 15)  # of the drafts that are timed
PAPERS = """The papers, on Qwen3-4B and a GPU: DFlash is 4.91× plain decoding, and DFlare 5.52×.
DFlash is 2.4 to 2.7× EAGLE-3 (its Table 1). At equal data that is 1.2 to 1.4×, with a lower τ on
two tasks of three (its Table 5)."""


@dataclass
class CompareFlags:
    target: str = flag(DEFAULT_TARGET, "a hub name or a folder")
    device: str | None = flag(None, "cpu, cuda, cuda:N or mps (default: cuda, or else cpu)")
    minutes: float = flag(6.0, "for each run", POSITIVE)
    samples: int = flag(1024, "to train on", number(int, 2))
    layers: int = flag(2, "of DFlash and DFlare; EAGLE-3 has one", number(int, 1, 64))
    seeds: int = flag(3, "runs of each drafter", COUNT)
    prompts: Sequence[str] = flag(
        ("gsm8k", "mbpp", "mt-bench"), "files or benchmarks", nargs="+", metavar="FILE"
    )
    limit: int = flag(10, "prompts from each", COUNT)
    max_new_tokens: int = flag(128, "the longest answer", number(int, 2))
    out: str = flag("comparison", "where the drafters are kept", metavar="DIR")
    data: str = flag("out/data", "where prepared data is kept", metavar="DIR")
    json: bool = flag(False, "print JSON lines")
    drafters: Sequence[str] = flag(
        (), "train none, but time this EAGLE-3, DFlash and DFlare on one draft vocabulary", nargs=3
    )


def _trained(copy: Path, flags: CompareFlags, kind: str, budget: str, seed: int) -> Path:
    words = [f"--drafter={kind}", f"--target={flags.target}", f"--samples={flags.samples}", budget]
    words += [f"--layers={flags.layers}", "--head-width=0"] * (kind != "eagle3")
    words += [f"--device={flags.device}"] * bool(flags.device)
    return trained(kind, copy, [*words, f"--data={flags.data}"], seed, flags.out)


class _Narrow(Proposer):
    """The papers' chain under EAGLE-3's draft vocabulary, so that all pay for the same head."""

    def __init__(self, engine: Engine, drafter: Drafter, vocabulary: Tensor) -> None:
        super().__init__(engine.target, engine.network(drafter))
        self.ids, extras = vocabulary, Extras(drafter.config, vocabulary)
        self.head = engine.tree(2, drafter=None, extras=extras).frequent

    def propose(self, text: Tensor, length: Tensor, keys: Tensor) -> Draft:
        logits = self.head(self.fill_block(text, length, keys).to(self.target.norm.weight))
        return speculative.chain(torch.cat([text[length], self.ids[logits.argmax(-1)]]))


def chain(engine: Engine, folder: Path, drafts: int | None, vocabulary: Tensor | None) -> Runner:
    """A block drafter scores only the tokens of `vocabulary`, if that is given."""
    drafter = load_drafter(folder, engine.target.config, engine.runtime)
    if drafts:
        drafter.config = replace(drafter.config, block=drafts + 1)
    if vocabulary is not None and isinstance(drafter, Drafter):
        return Runner.of(engine.decoder(_Narrow(engine, drafter, vocabulary)), engine)
    return Runner.of(choose_decoder(replace(engine, drafter=drafter), "paper"), engine)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(CompareFlags, __doc__, argv)
    setup = Setup.of(BenchFlags(device=flags.device, target=flags.target, drafter="lookup"))
    sets = {x: [*map(setup.encode, load_prompts(x)[: flags.limit])] for x in flags.prompts}
    built_in = [setup.encode(Prompt.of(text)) for text in PROMPTS]

    folders = {(name, 0): Path(x) for name, x in zip(NAMES.values(), flags.drafters, strict=False)}
    minutes = f"--minutes={flags.minutes}"
    with source() as copy:
        for seed in () if folders else range(flags.seeds):
            _trained(copy, flags, "eagle3", "--steps=0", 0)  # writes all the data, on no clock
            for kind, name in NAMES.items():
                folders[name, seed] = _trained(copy, flags, kind, minutes, seed)
    if [kind_of(folders[name, 0]) for name in NAMES.values()] != [*NAMES]:
        raise UserError("--drafters takes an EAGLE-3, a DFlash and a DFlare. Give them in order.")

    longest = max(len(prompt) for prompts in (*sets.values(), built_in) for prompt in prompts)
    engine = Engine.of(setup.load(), setup.flags, longest + flags.max_new_tokens)
    ids = load_drafter(folders["EAGLE-3", 0], engine.target.config, engine.runtime).vocabulary
    ids = ids if flags.drafters else None
    runners = {"plain": Runner.of(choose_decoder(engine, "plain"), engine)}
    about: list[dict[str, Any]] = [{"method": "plain"}, {"method": "lookup"}]
    runners["lookup"] = Runner.of(choose_decoder(engine, "lookup"), engine)
    for (name, seed), folder in folders.items():
        runners[f"{name} {seed}"] = chain(engine, folder, None, ids)
        steps = json.loads((folder / LOG).read_bytes().splitlines()[-1])["step"]
        about.append({"method": name, "seed": seed, "steps": steps})
    rows = []
    for title, prompts in sets.items():
        found = take_turns(runners, title, prompts, setup, engine, flags.max_new_tokens)
        rows += [{"set": title} | row | more for row, more in zip(found, about, strict=True)]

    # DFlash Eq. 2 and 3: what a draft costs, by its length. Only the time means anything here.
    shapes = [(name, drafts) for name in NAMES.values() for drafts in LENGTHS]
    runners = {"plain": runners["plain"]}
    runners |= {f"{name} {n}": chain(engine, folders[name, 0], n, ids) for name, n in shapes}
    _, *timed = take_turns(runners, "lengths", built_in, setup, engine, flags.max_new_tokens)
    costs = [
        {"method": name, "drafts": drafts, "draft_ms": row["draft_ms"] or 0.0}
        for (name, drafts), row in zip(shapes, timed, strict=True)
    ]

    if flags.json:
        runtime = {"runtime": str(engine.runtime)}
        return print(*(json.dumps(runtime | row) for row in rows + costs), sep="\n")
    lines = [["draft ms, for drafts of", *map(str, LENGTHS)]]
    for name in NAMES.values():
        lines.append([name, *(f"{c['draft_ms']:.1f}" for c in costs if c["method"] == name)])
    print(race_table(rows), markdown(lines), PAPERS, sep="\n\n")


if __name__ == "__main__":
    run(main)
