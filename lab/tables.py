"""The benchmarks' figures as Markdown tables, which read well on a terminal and in the docs.

    python -m lab.tables

That refills the manual: what follows <!-- KIND NAME … --> is drawn from docs/runs/NAME.jsonl.
"""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

PAGES = ("README.md", "docs/benchmarks.md", "docs/ablations.md")
_TITLES = {"gsm8k": "GSM8K", "mbpp": "MBPP", "mt-bench": "MT-Bench"}
_Rows = list[dict[str, Any]]  # of bench.py --json


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The first column is set left, and the others right."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        for row in (rows[0], rule, *rows[1:])
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def print_tables(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """The rows of bench.py, plain decoding's first."""
    header = "method,tokens/s,speed-up,τ,break-even τ,draft ms,verify ms,first token ms,identical"
    table = [header.split(",")]
    for row in rows:
        table.append([
            row["method"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['speed_up']:.2f}",
            f"{row['tau']:.2f}",
            f"{row['break_even_tau']:.2f}",
            f"{row['draft_ms']:.1f}" if row["draft_ms"] else "",
            f"{row['verify_ms']:.1f}",
            f"{row['prefill_ms']:.0f}",
            "" if row["identical"] is None else f"{row['identical']}/{row['prompts']}",
        ])  # fmt: skip
    print(f"{title}, {rows[0]['repeated_4_grams']:.0%} of 4-grams repeat\n\n{markdown(table)}\n")
    if "bandwidth_share" in (plain := rows[0]):
        share, whole = plain["bandwidth_share"], plain["bandwidth_gb_s"]
        print(f"a plain step reads its weights at {share:.0%} of the memory's {whole:.1f} GB/s")
    for row in rows:
        if gaps := ", ".join(f"{gap:.1e}" for gap in row["logit_gaps"]):
            print(f"{row['method']} parts from plain at logit gaps of {gaps}")
        if slots := " ".join(f"{share:.0%}" for share in row["accepted_by_slot"]):
            lengths = (f"≤{limit} {tau:.2f}" for limit, tau in row["tau_by_context"].items())
            print(f"{row['method']}: accepted by slot {slots}; τ by context {', '.join(lengths)}")
    print(flush=True)


def _grouped(rows: _Rows) -> tuple[list[str], dict[str, _Rows]]:
    """The sets' titles, and each method's rows in that order."""
    methods: dict[str, _Rows] = {}
    for row in rows:
        warm = f" at {row['temperature']:g}" * bool(row["temperature"])
        methods.setdefault(row["method"] + warm, []).append(row)
    sets: dict[str, None] = dict.fromkeys(row["set"] for row in rows)
    return [_TITLES.get(name, name) for name in sets], methods


def _speeds(rows: _Rows) -> str:
    sets, methods = _grouped(rows)
    table = [["tokens/s (over plain)", *sets, *["mean"] * (len(sets) > 1), "identical"]]
    for name, own in methods.items():
        cells = [
            f"{row['tokens_per_second']:.1f} ({row['speed_up']:.2f}×)"
            + f", τ {row['tau']:.2f}" * (row["tau"] != 1)
            for row in own
        ]
        mean = f"{statistics.geometric_mean(row['speed_up'] for row in own):.2f}×"
        same = f"{sum(row['identical'] for row in own)}/{sum(row['prompts'] for row in own)}"
        if gaps := [gap for row in own for gap in row["logit_gaps"]]:
            same += f", gaps ≤ {max(gaps):.2g}"
        table.append([name, *cells, *[mean] * (len(sets) > 1), same])
    return markdown(table)


def _headline(rows: _Rows, sweep: _Rows) -> str:
    sets, methods = _grouped(rows)
    ours = [row["tokens_per_second"] for row in methods["ours"]]
    machine = f"{rows[0]['processor']}: {rows[0]['runtime'].partition(', torch')[0]}"
    table = [[machine, *sets], ["tokens/s", *(f"{x:.0f}" for x in ours)]]
    for method, title in (
        ("llama.cpp Q4_0", "llama.cpp at Q4_0, whose text differs"),
        ("llama.cpp", "llama.cpp at f16"),
        ("plain", "our own plain decoding, equally tuned"),
    ):
        pairs = zip(ours, methods[method], strict=True)
        table.append([f"over {title}", *(f"{x / r['tokens_per_second']:.2f}×" for x, r in pairs)])
    papers = (f"{row['speed_up']:.2f}×" for row in _grouped(sweep)[1]["paper"])
    return markdown([*table, ["the papers' algorithm alone, over plain", *papers]])


def race_table(rows: _Rows) -> str:
    """Those of race.py, as means over the seeds."""
    runs: dict[tuple[str, str], _Rows] = {}
    for row in filter(lambda row: "set" in row, rows):
        runs.setdefault((row["set"], row["method"]), []).append(row)
    keys = ("tokens_per_second", "speed_up", "tau", "identical", "prompts")
    means = [
        own[0] | {key: statistics.mean(row[key] for row in own) for key in keys}
        for own in runs.values()
    ]
    return _speeds([row | {"temperature": 0} for row in means])


def verdict_table(rows: _Rows) -> str:
    """Those of ablate.py."""
    table = [["drafter", "each seed", "exam τ (95%)", "against its baseline (95%)", "verdict"]]
    for row in rows:
        own = "{:.3f} ({:.3f} to {:.3f})".format(row["tau"], *row["interval"])
        against = ""
        if interval := row.get("difference_interval"):
            against = "{:+.3f} ({:+.3f} to {:+.3f})".format(row["difference"], *interval)
        each = " ".join(f"{tau:.3f}" for tau in row["taus"])
        table.append([row["drafter"], each, own, against, row.get("verdict", "")])
    if "paper" in rows[0]:
        for line, paper in zip(table, ["in the papers", *(x["paper"] for x in rows)], strict=True):
            line.append(paper)
    return markdown(table)


def refilled(root: Path, page: str) -> str:
    kinds: dict[str, Callable[..., str]] = {
        "speeds": _speeds,
        "headline": _headline,
        "compared": race_table,
        "verdicts": verdict_table,
        "machine": lambda rows: "Measured on {processor}: {runtime}.".format_map(rows[0]),
    }

    def refill(found: re.Match[str]) -> str:
        files = (root / f"docs/runs/{name}.jsonl" for name in found[3].split())
        records = ([*map(json.loads, file.read_bytes().splitlines())] for file in files)
        return f"{found[1]}{kinds[found[2]](*records)}\n"

    text = (root / page).read_text(encoding="utf-8")
    return re.sub(r"(<!-- (\w+) ([\w -]+) -->\n)(?:.+\n)*", refill, text)  # up to a blank line


if __name__ == "__main__":
    for page in PAGES:
        text = refilled(root := Path(__file__).parent.parent, page)
        (root / page).write_text(text, encoding="utf-8")
