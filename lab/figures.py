"""Draws the manual's pictures from recorded runs. Needs matplotlib, and decodes nothing.

    python -m lab.figures
    python -m lab.figures --drafter out/dflare --sample answer.jsonl --bench bench.jsonl

--sample, --bench and --compare are what sample.py, bench.py and lab/race.py printed
with --json. With --drafter, only that and the files that you name are drawn, into out/figures.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from errors import UserError, note, run
from formats.checkpoint import read_origin
from formats.configs import read_drafter_config
from formats.hub import BUNDLED, find_folder
from formats.locate import target_name
from formats.tokenizer import Tokenizer, any_tokenizer
from formats.weights import read_index, read_tensor
from lab.peers import installed
from support.files import read_text, write_files
from support.flags import flag, parse
from trainer.runs import LOG

DOCS = Path(__file__).parent.parent / "docs"
COLUMNS, MOST_LINES = 88, 60  # of the answer
SHADES = ("#b5e3bd", "#b9d8f5")  # rounds take turns
Axes = Any  # matplotlib is imported only when it is needed
Record = dict[str, Any]


@dataclass
class FigureFlags:
    drafter: str = flag(None, "a drafter's folder, with its log (default: the bundled one)")
    sample: str = flag(None, "(default: docs/runs/sample.jsonl)", metavar="FILE")
    bench: str = flag(None, "(default: docs/runs/bench.jsonl)", metavar="FILE")
    out: str = flag(None, "where the pictures go (default: docs/figures)", metavar="DIR")
    compare: str = flag(None, "(default: docs/runs/compare.jsonl)", metavar="FILE")


def read_records(path: Path) -> list[Record]:
    """JSON lines. One that a kill has cut short is passed over."""
    if not path.is_file():
        raise UserError(f"{path}: no such file. See --help for what writes it.")
    records = []
    for line in read_text(path).splitlines():
        with contextlib.suppress(ValueError, RecursionError, TypeError):
            records.append({**json.loads(line)})
    return records


def pieces(record: Record, tokenizer: Tokenizer) -> Iterator[tuple[str, int, bool]]:
    """Each token's text, its round, and whether it ends the round, as the target's own does."""
    stream, tokens = tokenizer.stream(), iter(record["token_ids"])
    for turn, gained in enumerate([1, *record["accepted"]]):
        for place, token in zip(range(gained), tokens, strict=False):
            yield stream([token], False), turn, place == gained - 1


def answer(axes: Axes, rows: list[Record], folder: Path) -> None:
    tokenizer = any_tokenizer(find_folder(target_name(None, folder, read_origin(folder))))
    record, row, column = rows[0], 0, 0
    for text, turn, own in pieces(record, tokenizer):
        for part in filter(None, re.split("(\n)", text.expandtabs(4))):
            if column + len(part) > COLUMNS:
                row, column = row + 1, 0
            shown, weight = part.replace("\n", "↵"), "bold" if own else "normal"
            if row < MOST_LINES:
                axes.barh(row, len(shown), 0.86, column, color=SHADES[turn % 2], linewidth=0)
                for i, letter in enumerate(shown):  # one by one, so that each is in its cell
                    place = {"ha": "center", "va": "center_baseline", "family": "monospace"}
                    axes.text(column + i + 0.5, row, letter, size=9.5, weight=weight, **place)
            row, column = (row + 1, 0) if part == "\n" else (row, column + len(shown))
    lines, passes = min(row + 1, MOST_LINES), 1 + len(record["accepted"])
    axes.figure.set_size_inches(7.4, 0.65 + 0.2 * lines)
    axes.set(xlim=(0, COLUMNS + 1), ylim=(lines - 0.5, -0.5))
    axes.axis("off")
    title = f"{len(record['token_ids'])} tokens from {passes} passes of the target."
    legend = "Each stretch of colour is one pass: accepted drafts, then the target's own, in bold."
    axes.set_title(f"{title}\n{legend}", loc="left", size=10)


def training(axes: Axes, log: list[Record]) -> None:
    """The last τ of a log, beside its speed-up, is measured in another way, and is left out."""
    points = [line for line in log if "tau" in line and "speed_up" not in line]
    minutes = [(line["seconds"] - log[0]["seconds"]) / 60 for line in points]
    axes.plot(minutes, [line["tau"] for line in points], "o-")
    axes.set(xlabel="minutes since the first step", ylabel="τ", xlim=(0, None))
    axes.set_title("τ on held-out prompts, with a tree of 6")
    axes.grid(alpha=0.3)


def slots(axes: Axes, rows: list[Record]) -> None:
    for row in rows:
        if row["method"] == "ours":
            shares = [100 * share for share in row["accepted_by_slot"]]
            axes.plot(range(1, len(shares) + 1), shares, "o-", label=row["set"])
    axes.set(xlabel="slot", ylabel="% of the drafts", ylim=(0, None))
    _finish(axes, "How often a draft is accepted as far as each slot")


def _finish(axes: Axes, title: str) -> None:
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_title(title)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def drafting(axes: Axes, rows: list[Record]) -> None:
    timed = [row for row in rows if "drafts" in row]
    for method in dict.fromkeys(row["method"] for row in timed):
        points = [(row["drafts"], row["draft_ms"]) for row in timed if row["method"] == method]
        axes.plot(*zip(*points, strict=True), "o-", label=method)
    axes.set(xlabel="tokens drafted", ylabel="ms a round", xlim=(0, None), ylim=(0, None))
    _finish(axes, "The time of a draft, by its length")


def fusion(axes: Axes, folder: Path) -> None:
    taps = read_drafter_config(folder).taps
    shares = read_tensor(read_index(folder), "layer_fusion_weights").float().softmax(-1)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, aspect="auto")
    for layer, row in enumerate(shares.tolist()):
        for tap, share in enumerate(row):
            colour = "white" if share > 0.6 * shares.max() else "black"
            axes.text(tap, layer, f"{share:.0%}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(taps)), map(str, taps))
    axes.set_yticks(range(len(shares)))
    axes.set(xlabel="target layer", ylabel="draft layer", title="DFlare's learned mix of the taps")
    axes.figure.set_size_inches(6, 1.2 + 0.5 * len(shares))


def draw(picture: Callable[[Axes], None], path: Path) -> None:
    from matplotlib import figure, rc_context

    try:
        with rc_context({"text.parse_math": False}):
            picture((made := figure.Figure((6, 3.6), layout="constrained")).subplots())
            made.savefig(path, dpi=120)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"cannot draw {path.name} ({error!r:.60}). Record it again.") from None


def check_picture(path: Path) -> None:
    if not installed("matplotlib"):
        raise UserError("the pictures need matplotlib. Run: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path} is no picture. Name a .png, .svg or .pdf file.")


def draw_verdicts(rows: list[Record], groups: list[tuple[str, list[Path]]], path: Path) -> None:
    """For ablate.py --plot. Two losses may be different functions, but acceptance is the same."""

    def both(axes: Axes) -> None:
        figure = axes.figure
        figure.clear(), figure.set_size_inches(11, 3.6)
        left, right = figure.subplots(1, 2)
        slots(left, [row | {"method": "ours", "set": row["drafter"]} for row in rows])
        for colour, (_, runs) in enumerate(groups):
            for lines in map(read_records, filter(Path.exists, (x / LOG for x in runs))):
                losses = {x["step"]: x["held_out_loss"] for x in lines if "held_out_loss" in x}
                right.plot([*losses][1:], [*losses.values()][1:], ".-", color=f"C{colour}")
        right.set(xlabel="step", ylabel="loss")
        _finish(right, "Each run's own held-out loss, after step 0")

    write_files(path.parent, {path.name: partial(draw, both)})


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(FigureFlags, __doc__, argv)
    check_picture(Path("training.png"))
    folder = find_folder(flags.drafter) if flags.drafter else BUNDLED
    out = flags.out or ("out/figures" if flags.drafter else "docs/figures")
    pictures: dict[str, Any] = {"training.png": partial(training, log=read_records(folder / LOG))}
    if "layer_fusion_weights" in read_index(folder):
        pictures["fusion.png"] = partial(fusion, folder=folder)
    for name, picture in (("sample", answer), ("bench", slots), ("compare", drafting)):
        if path := getattr(flags, name) or (not flags.drafter and DOCS / f"runs/{name}.jsonl"):
            given: Any = {"folder": folder} if picture is answer else {}
            given["rows"] = read_records(Path(path))
            pictures[f"{picture.__name__}.png"] = partial(picture, **given)
    write_files(Path(out), {name: partial(draw, p) for name, p in pictures.items()})
    note(f"drew {', '.join(pictures)} in {out}")


if __name__ == "__main__":
    run(main)
