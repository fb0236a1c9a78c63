"""ablate.py --compare: did a change help? From the runs' exams, so from any checkouts."""

import contextlib
from pathlib import Path
from typing import Any

from errors import UserError, note
from formats.checkpoint import read_origin
from formats.hub import find_folder
from formats.locate import Setup
from speculative import Proposer
from support import release
from support.files import check_version, read_json
from support.flags import CommonFlags, DecodingFlags, dashed
from trainer.exam import EXAM, VERSION, estimate, sit, weights_of

RESULT = "result.json"  # what earlier releases kept of a row of ablate.py, in place of an exam
Exam = dict[str, Any]
_IDLE = {"seed", "steps", "minutes", "data", "target", "exam", "save_seconds", "evaluations"}


def groups_of(name: str) -> list[tuple[str, list[Path]]]:
    """A drafter's folder, or those of its seeds; or each row in an earlier release's ablations."""
    folder, rows = find_folder(name), dict[str, list[Path]]()
    for path in sorted((*folder.glob(RESULT), *folder.glob(f"*/{RESULT}"))):
        changed = (f"{key}={x}" for key, x in _as_exam(path)["flags"].items())
        rows.setdefault(" ".join(["dflash", *changed]), []).append(path.parent)
    if rows:
        return sorted(rows.items())
    for pattern in ("", "*/"):
        files = (*folder.glob(f"{pattern}config.json"), *folder.glob(pattern + EXAM))
        if runs := sorted({path.parent for path in files}):
            return [(name, runs)]
    raise UserError(f"{name} holds no drafter. Give a run's --out, or a folder of such folders.")


def _as_exam(path: Path) -> Exam:
    """The oldest results have only τ, and so count as one prompt."""
    check_version((result := read_json(path)).get("version"), 1, path)
    usual = {"features": True, "decay": True, "taps": 5, "data": 1.0}
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
        flags = {k: x for k, x in result["variant"].items() if (x or False) != usual.get(k, False)}
        tokens, rounds = result.get("tokens", [result["tau"]]), result.get("rounds", [1])
        exam = {"tokens": [*map(float, tokens)], "rounds": [*map(float, rounds)]}
        exam |= {"answers": [0 for _ in zip(tokens, rounds, strict=True)]}
        about = {"target": result["data"][0], "name": None, "steps": result["run"][0]}
        return {**exam, **about, "flags": flags, "edits": {}}
    raise UserError(f"{path} is damaged. Delete it.")


def _stored(folder: Path) -> Exam | None:
    if not (path := folder / EXAM).exists():
        return _as_exam(folder / RESULT) if (folder / RESULT).exists() else None
    check_version((exam := read_json(path)).get("version"), VERSION, path)
    with contextlib.suppress(LookupError, TypeError):
        lists = [exam[key] for key in ("answers", "tokens", "rounds")]
        counts = all(type(n) is int and n >= 0 for values in lists for n in values)
        about = [type(exam[key]) for key in ("target", "name", "flags", "edits")]
        if counts and len({*map(len, lists)}) == 1 and lists[0] and about == [str, str, dict, dict]:
            exam["edits"] = release.by_todays_paths(exam["edits"])
            return exam if weights_of(folder) in (None, exam["weights"]) else None
    raise UserError(f"{path} is damaged. Delete it, and the drafter sits the exam again.")


def _target_of(runs: list[Path], like: Exam | None) -> str | None:
    """A published drafter does not say, and is taken to be for the others' target."""
    origins = (read_origin(run) for run in runs if (run / "config.json").exists())
    return next((x.target for x in origins if x and not x.moved), like["name"] if like else None)


def _sit_now(folder: Path, flags: CommonFlags, target: str | None, count: int) -> Exam:
    """Nothing is written into the folder, which may be the bundled one or the hub's."""
    note(f"{folder} has no exam, and sits it now")
    if edits := release.edits():
        note(f"warning: it does so under this checkout's edits to {', '.join(edits)}")
    origin = read_origin(folder)
    how = {name: getattr(flags, name) for name in ("device", "dtype", "threads", "tune")}
    how["thinking"] = origin.thinking if origin else flags.thinking
    setup = Setup.of(DecodingFlags(target=target, drafter=str(folder.absolute()), **how))
    networks = setup.load()
    chain, _ = getattr(networks.drafter, "proposers", (Proposer, None))
    proposer = chain(networks.target, networks.backend.network(networks.drafter))
    exam = sit(proposer, setup.chat, count)
    return exam | {"flags": {}, "edits": release.read_record(folder)["edits"]}


def _differences(first: list[Exam], other: list[Exam]) -> dict[str, str]:
    """What is known to differ between the runs, or among the seeds of one, with its values."""

    def facts(exam: Exam) -> dict[str, Any]:
        flags = {dashed(name): x for name, x in exam["flags"].items() if name not in _IDLE}
        return flags | {key: exam[key] for key in ("steps", "data") if key in exam}

    names = dict.fromkeys(name for exam in (*first, *other) for name in facts(exam))
    found = {}
    for name in names:
        sides = [sorted({str(f[name]) for f in map(facts, x) if name in f}) for x in (first, other)]
        if all(sides) and len({*sides[0], *sides[1]}) > 1:
            found[name] = " against ".join(" or ".join(side) for side in sides)
    edits = [exam["edits"] for exam in (*first, *other)]
    if files := sorted({x for a in edits for b in edits for x in a if a[x] != b.get(x)}):
        found["code"] = ", ".join(files)
    return found


def compare(
    named: list[tuple[str, list[Path]]], flags: CommonFlags, target: str | None, count: int
) -> list[dict[str, Any]]:
    """A row for each name and its runs. The first is the baseline."""
    names, folders = zip(*named, strict=True)
    exams = {folder: _stored(folder) for runs in folders for folder in runs}
    like = next(filter(None, exams.values()), None)
    count, sat = len(like["answers"]) if like else count, {}
    for run, exam in exams.items():
        sat[run] = exam or _sit_now(run, flags, target or _target_of([run, *exams], like), count)
    base = sat[folders[0][0]]
    for run, exam in sat.items():
        if exam["target"] != base["target"]:
            raise UserError(f"{run} is for another target than {folders[0][0]}. Leave one out.")
        # On another machine, a near-tie may tip a few of the target's answers.
        differing = sum(a != b for a, b in zip(exam["answers"], base["answers"], strict=False))
        if len(exam["answers"]) != len(base["answers"]) or differing > len(base["answers"]) / 8:
            raise UserError(
                f"{run} sat another exam than {folders[0][0]}. Give both one --exam, --dtype and "
                f"--thinking; or delete their {EXAM}, and they sit it now."
            )
    groups, rows = [[sat[run] for run in runs] for runs in folders], list[dict[str, Any]]()
    for name, group in zip(names, groups, strict=True):
        tau, interval = estimate(group)
        row = {"drafter": name, "tau": tau, "interval": interval, "seeds": len(group)}
        if rows:
            difference, (low, high) = estimate(groups[0], group)
            verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
            verdict = verdict if len(base["answers"]) > 1 else "one prompt cannot tell"
            row |= {"difference": difference, "difference_interval": [low, high]}
            row |= {"verdict": verdict, "differs": (differs := _differences(groups[0], group))}
            if "steps" in differs:
                note(f"warning: {names[0]} and {name} had unequal steps. Train with one --steps.")
        rows.append(row)
    if alone := [row["drafter"] for row in rows if row["seeds"] == 1]:
        note(f"with one seed ({', '.join(alone)}), the spread between seeds is not counted")
    return rows
