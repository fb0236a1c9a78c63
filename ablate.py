"""Did a change help? Trains with and without it, over several seeds, and gives a verdict.

    python ablate.py --idea mine.diff      # a diff; your checkout stays as it is
    python ablate.py --idea="--layers 1"   # or train.py's flags
    python ablate.py --compare base mine   # drafters that you have, or folders of their seeds
    python ablate.py                       # the papers' claims, one by one, on a scratch target

τ is that of the papers' decoding, one greedy chain, on the exam's prompts, which no drafter is
trained on. Stop it at any time: it goes on where it was, and reuses each run that it has.
"""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from itertools import product, takewhile
from pathlib import Path
from shlex import join, split
from typing import Any

from errors import UserError, harmless, note, run
from lab import figures
from lab.tables import verdict_table
from lab.trials import source, trained
from lab.verdicts import compare, groups_of
from support import release
from support.flags import (
    COUNT,
    POSITIVE,
    CommonFlags,
    TrainFlags,
    dashed,
    flag,
    list_flag,
    number,
    parse,
)

# Each row's flags, and what the papers report: DFlash's τ on MATH-500, but where DFlare is named.
ROWS = {
    "dflash": ("", "5.99 (Table 6)"),
    "no-features": ("--taps 0", "4.61 (Table 10)"),
    "dflare": ("--drafter dflare --taps 5", "DFlare: 12% faster, but deeper and on 3× the data"),
    "fusion": ("--fusion mix", ""),
    "own-kv": ("--own-kv", ""),
    "rising-gamma": ("--rising", ""),
    "dflare-9-taps": ("--drafter dflare", ""),
    "depth-1": ("--layers 1", "depth 3, 5, 8: 5.64, 5.99, 6.33 (Table 6)"),
    "depth-4": ("--layers 4", ""),
    "taps-1": ("--taps 1", "3, 5 taps: 5.38, 5.64 (Table 7)"),
    "taps-3": ("--taps 3", ""),
    "block-4": ("--block 4", "block 8, 16: 5.21, 6.33 (Table 8)"),
    "block-8": ("--block 8", ""),
    "no-decay": ("--no-decay", "converges more slowly"),
    "data-1/16": ("--samples {sixteenth}", "DFlare, on 1/9, 1/3, all: 4.90, 6.59, 7.33"),
    "data-1/4": ("--samples {quarter}", ""),
}


@dataclass
class AblateFlags(CommonFlags):
    idea: Any = flag((), "a diff, train.py's flags, or both; repeatable", split, action="append")
    base: Any = flag((), "train.py's flags for the baseline and every idea or row", split)
    target: str | None = flag(None, "(default: train.py's for an idea, and scratch for the rows)")
    rows: Sequence[str] = flag((), "(default: all)", nargs="+", metavar="NAME", choices=tuple(ROWS))
    seeds: int = flag(3, "runs of each row, with seeds from --seed on", COUNT)
    steps: int = flag(200, "for each run", COUNT)
    samples: int = flag(1024, "to prepare", number(int, 2))
    minutes: float | None = flag(None, "for each run and its data, in place of those two", POSITIVE)
    exam: int = flag(64, "prompts to measure τ on", number(int, 1, 64))
    out: str = flag("out/ablations", "where results are kept", metavar="DIR")
    data: str = flag("out/data", "where prepared data is kept", metavar="DIR")
    json: bool = flag(False, "print JSON lines")
    compare: Sequence[str] = list_flag("in place of the rows, compare these drafters", "FOLDER")
    plot: str | None = flag(None, "draw acceptance by slot, and held-out loss", metavar="FILE")

    def shared(self) -> list[str]:
        """The flags that every run gets."""
        budget = ("minutes",) if self.minutes else ("steps", "samples", "data")
        words = [f"--{x}={getattr(self, x)}" for x in (*budget, "exam")]
        words += [f"--target={self.target or 'scratch'}"] * bool(self.target or not self.idea)
        for option in fields(CommonFlags):
            if option.name != "seed" and (value := getattr(self, option.name)) != option.default:
                words.append(dashed(option.name) + f"={value}" * (type(value) is not bool))
        return words


def _rows(flags: AblateFlags) -> dict[str, list[str]]:
    """Those asked for, after dflash, with which each is compared."""
    less = {"quarter": max(2, flags.samples // 4), "sixteenth": max(2, flags.samples // 16)}
    names = dict.fromkeys(["dflash", *(flags.rows or ROWS)])
    shared = "--drafter dflash --head-width 0"
    return {name: split(f"{shared} {ROWS[name][0].format_map(less)}") for name in names}


def train_all(flags: AblateFlags) -> list[tuple[str, list[Path]]]:
    ideas: dict[str, list[str]] = {"baseline": []} | {join(x): x for x in flags.idea}
    ideas = ideas if flags.idea else _rows(flags)
    diffs = {name: [*takewhile(lambda word: word[:1] != "-", ideas[name])] for name in ideas}
    with ExitStack() as copies:
        recipes, groups = {}, {name: list[Path]() for name in ideas}
        for name, idea in ideas.items():  # all are checked before any is trained
            words = [*flags.shared(), *flags.base, *idea[len(diffs[name]) :]]
            if own := {"--seed", "--out", "--resume"} & {word.partition("=")[0] for word in words}:
                raise UserError(f"{min(own)} is chosen for each run. Drop it.")
            if not diffs[name]:  # which may bring flags of their own
                parse(TrainFlags, None, words)
            copy = source(diffs[name], without=sum(diffs.values(), []))
            recipes[name] = copies.enter_context(copy), words
        base = next(iter(recipes.values()))[0]
        if edits := ", ".join(release.edits(*release.sealed(), root=base)):
            note(f"warning: the baseline has your edits to {edits}. git stash sets them aside.")
        for seed, name in product(range(flags.seed, flags.seed + flags.seeds), ideas):
            groups[name].append(trained(name, *recipes[name], seed, flags.out))
    return [*groups.items()]


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(AblateFlags, __doc__, argv)
    if sum(map(bool, (flags.idea, flags.compare, flags.rows))) > 1:
        raise UserError("--idea, --compare and --rows are three commands. Keep one.")
    if flags.plot:
        figures.check_picture(Path(flags.plot))
    groups = [x for name in flags.compare for x in groups_of(name)] or train_all(flags)
    rows, grid = compare(groups, flags), not (flags.compare or flags.idea)
    for row in rows * grid:
        row["paper"] = ROWS[row["drafter"]][1]
    print("\n".join(map(json.dumps, rows)) if flags.json else harmless(verdict_table(rows)))
    for row in () if grid or flags.json else rows[1:]:
        found = (f"{what} ({values})" for what, values in row["differs"].items())
        print(harmless(f"{row['drafter']} differs in: {'; '.join(found) or 'nothing recorded'}"))
    if flags.plot:
        figures.draw_verdicts(rows, groups, Path(flags.plot))


if __name__ == "__main__":
    run(main)
