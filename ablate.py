"""Did a change help? Compares drafters by their exams, or tests the papers' claims one by one.

    python ablate.py --compare base mine   # drafters, or folders of seeds; the baseline first
    python ablate.py                       # every row, on a scratch target
    python ablate.py --target HuggingFaceTB/SmolLM2-135M-Instruct --rows no-features dflash dflare

Each row changes one of train.py's flags for a DFlash drafter, at equal data and steps. τ is that of
the papers' decoding, one greedy chain, on the exam's prompts, which no drafter is trained on.
Stop it at any time: it goes on where it was.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from errors import UserError, harmless, note, run
from lab import figures
from lab.tables import verdict_table
from lab.trials import trained
from lab.verdicts import compare, groups_of
from support import release
from support.flags import COUNT, CommonFlags, dashed, flag, list_flag, number, parse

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
    target: str = flag("scratch", "a hub name, a folder, or scratch")
    rows: Sequence[str] = flag((), "(default: all)", nargs="+", metavar="NAME", choices=tuple(ROWS))
    seeds: int = flag(3, "runs of each row, with seeds from --seed on", COUNT)
    steps: int = flag(200, "for each run", COUNT)
    samples: int = flag(1024, "to prepare", number(int, 2))
    exam: int = flag(64, "prompts to measure τ on", number(int, 1, 64))
    out: str = flag("out/ablations", "where results are kept", metavar="DIR")
    data: str = flag("out/data", "where prepared data is kept", metavar="DIR")
    json: bool = flag(False, "print JSON lines")
    compare: Sequence[str] = list_flag("in place of the rows, compare these drafters", "FOLDER")
    plot: str | None = flag(None, "draw the runs' held-out losses", metavar="FILE")

    def shared(self) -> list[str]:
        """The flags that every run gets."""
        words = [f"--{x}={getattr(self, x)}" for x in ("target", "steps", "samples", "exam")]
        for option in fields(CommonFlags):
            if option.name != "seed" and (value := getattr(self, option.name)) != option.default:
                words.append(dashed(option.name) + f"={value}" * (type(value) is not bool))
        return words


def grid(flags: AblateFlags) -> dict[str, list[Path]]:
    """The runs of the rows asked for, after those of dflash, with which each is compared."""
    if edits := ", ".join(release.edits()):
        note(f"warning: every row runs your edits to {edits}. To judge those, use --compare.")
    less = {"quarter": max(2, flags.samples // 4), "sixteenth": max(2, flags.samples // 16)}
    groups, seeds = {}, range(flags.seed, flags.seed + flags.seeds)
    for name in dict.fromkeys(["dflash", *(flags.rows or ROWS)]):
        own = ROWS[name][0].format_map(less).split()
        words = [*flags.shared(), "--drafter=dflash", "--head-width=0", *own]
        groups[name] = [trained(words, seed, flags.out, flags.data) for seed in seeds]
    return groups


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(AblateFlags, __doc__, argv)
    if flags.compare and flags.rows:
        raise UserError("--compare and --rows were both given. Keep one.")
    if flags.plot:
        figures.check_picture(Path(flags.plot))
    groups = [x for name in flags.compare for x in groups_of(name)] or [*grid(flags).items()]
    rows = compare(groups, flags, None if flags.target == "scratch" else flags.target, flags.exam)
    for row in () if flags.compare else rows:
        row["paper"] = ROWS[row["drafter"]][1]
    print("\n".join(map(json.dumps, rows)) if flags.json else harmless(verdict_table(rows)))
    for row in rows[1:] if flags.compare and not flags.json else ():
        found = (f"{what} ({values})" for what, values in row["differs"].items())
        print(harmless(f"{row['drafter']} differs in: {'; '.join(found) or 'nothing recorded'}"))
    if flags.plot:
        figures.draw_curves(dict(groups), Path(flags.plot))


if __name__ == "__main__":
    run(main)
