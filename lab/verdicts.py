"""Says whether one recipe's drafters beat another's, from their τ on each of 64 fixed prompts."""

import contextlib
from pathlib import Path
from typing import Any

from errors import UserError, note
from formats.checkpoint import read_origin
from formats.hub import find_folder
from formats.locate import Setup
from lab.figures import read_records
from speculative import Proposer
from support import release
from support.files import check_version, read_json
from support.flags import DecodingFlags, dashed
from trainer.exam import EXAM, VERSION, estimate, seed_of, sit, weights_of
from trainer.recipe import RECIPE, facts
from trainer.runs import LOG

RESULT = "result.json"  # what earlier releases kept of a row of ablate.py, in place of an exam
Exam = dict[str, Any]
_UNKNOWN = {("seed", None), ("weights", None)}
_IDLE = {"seed", "steps", "minutes", "data", "target", "exam", "save_seconds", "evaluations"}


def groups_of(name: str) -> list[tuple[str, list[Path]]]:
    """A drafter's folder, or those of its seeds; or each row in an earlier release's ablations."""
    folder, rows = find_folder(name), dict[str, list[Path]]()
    for path in sorted((*folder.glob(RESULT), *folder.glob(f"*/{RESULT}"))):
        changed = (f"{key}={x}" for key, x in _as_exam(path)["flags"].items())
        rows.setdefault(" ".join(["dflash", *changed]), []).append(path.parent)
    for pattern in () if rows else ("", "*/"):
        files = (path for x in ("config.json", EXAM, RECIPE) for path in folder.glob(pattern + x))
        if runs := sorted({path.parent for path in files}):
            if not (finished := [*filter(_finished, runs)]):
                raise UserError(f"{name} is unfinished. Go on with it: train.py --resume.")
            return [(name, finished)]
    if not rows:
        raise UserError(f"{name} holds no drafter. Give a run's --out, or a folder of those.")
    return sorted(rows.items())


def _last_line(run: Path) -> dict[str, Any]:
    return [{}, *(read_records(run / LOG) if (run / LOG).exists() else ())][-1]


def _finished(run: Path) -> bool:
    """A run's log ends with its report, the one line that has no loss."""
    ended = "step" in (last := _last_line(run)) and "loss" not in last
    if not (finished := ended or not (run / RECIPE).exists() or bool(_stored(run))):
        note(f"warning: {run} is unfinished, and is left out")
    return finished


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
        return {**exam, **about, "flags": flags, "edits": {}, "weights": str(path)}
    raise UserError(f"{path} is damaged. Delete it.")


def _stored(folder: Path) -> Exam | None:
    if not (path := folder / EXAM).exists():
        return _as_exam(folder / RESULT) if (folder / RESULT).exists() else None
    version = None
    with contextlib.suppress(UserError, LookupError, TypeError, ValueError):
        version = (exam := read_json(path))["version"]
        _, _, rounds = lists = [exam[key] for key in ("answers", "tokens", "rounds")]
        whole = all(type(n) is int and n >= 0 for x in (*lists, exam.get("kept", [])) for n in x)
        whole &= any(rounds) and all(bool(t) <= r <= t for _, t, r in zip(*lists, strict=True))
        about = [type(exam[key]) for key in ("target", "name", "flags", "edits")]
        if version == VERSION and whole and about == [str, str, dict, dict]:
            exam["edits"] = release.by_todays_paths(exam["edits"])
            return exam if weights_of(folder) in (None, exam["weights"]) else None
    if type(version) is int and version > VERSION:
        check_version(version, VERSION, path)
    raise UserError(f"{path} is damaged. Delete it, and the drafter takes the exam again.")


def _sit_now(folder: Path, flags: Any, target: str | None, count: int) -> Exam:
    """Nothing is written into the folder, which may be the bundled one or the hub's."""
    why = "other weights than those of its exam" if (folder / EXAM).exists() else "no exam"
    note(f"{folder} has {why}, and takes it now")
    if edits := release.edits():
        note(f"warning: it does so under this checkout's edits to {', '.join(edits)}")
    how = {name: getattr(flags, name) for name in ("device", "dtype", "threads", "tune")}
    how["thinking"] = origin.thinking if (origin := read_origin(folder)) else flags.thinking
    setup = Setup.of(DecodingFlags(target=target, drafter=str(folder.absolute()), **how))
    networks = setup.load()
    chain, _ = getattr(networks.drafter, "proposers", (Proposer, None))
    proposer = chain(networks.target, networks.backend.network(networks.drafter))
    exam: Exam = sit(proposer, setup.chat, count) | {"flags": {}}
    if (folder / RECIPE).exists():
        exam |= facts(folder) | {"steps": _last_line(folder).get("step")}
    return exam | {"edits": release.read_record(folder)["edits"], "weights": weights_of(folder)}


def _exams(runs: list[Path], flags: Any) -> dict[Path, Exam]:
    """Each run's, which all have to be the same exam."""
    stored, sat = {run: _stored(run) for run in runs}, dict[Path, Exam]()
    like: Exam = next(filter(None, stored.values()), {"answers": [0] * flags.exam, "name": None})
    for run, exam in stored.items():
        # A published drafter does not name its target, and is taken to be for the others'.
        origins = (read_origin(x) for x in (run, *runs) if (x / "config.json").exists())
        names = (x.target for x in origins if x and not x.moved)
        target = None if exam else flags.target or next(names, like["name"])
        sat[run] = exam = exam or _sit_now(run, flags, target, len(like["answers"]))
        if exam["target"] != (base := sat[runs[0]])["target"]:
            raise UserError(f"{run} is for another target than {runs[0]}. Leave one out.")
        # On another machine, a near-tie may tip a few of the target's answers.
        differing = sum(a != b for a, b in zip(exam["answers"], base["answers"], strict=False))
        if len(exam["answers"]) != len(base["answers"]) or differing > len(base["answers"]) / 8:
            raise UserError(
                f"{run} took another exam than {runs[0]}. Give both one --exam, --dtype and "
                f"--thinking; or delete the {EXAM} of one that still has its weights."
            )
    return sat


def _distinct(name: str, exams: list[Exam]) -> list[Exam]:
    """Equal weights count once, and so does a seed that was run again."""
    marks = [{("seed", seed_of(x)), ("weights", x["weights"])} - _UNKNOWN for x in exams]
    kept = [x for i, x in enumerate(exams) if not marks[i] & set().union(*marks[:i])]
    if len(kept) < len(exams):
        note(f"{name} has one run or seed more than once, and it counts once")
    return kept


def _differences(first: list[Exam], other: list[Exam]) -> dict[str, str]:
    """What is known to differ between the runs, or among the seeds of one, with its values."""

    def known(exam: Exam) -> dict[str, Any]:
        flags = {dashed(name): x for name, x in exam["flags"].items() if name not in _IDLE}
        flags = {name: not x if name.startswith("--no-") else x for name, x in flags.items()}
        return flags | {key: exam[key] for key in ("steps", "data") if key in exam}

    found = {}
    for name in dict.fromkeys(name for exam in (*first, *other) for name in known(exam)):
        sides = [sorted({str(f[name]) for f in map(known, x) if name in f}) for x in (first, other)]
        if all(sides) and len({*sides[0], *sides[1]}) > 1:
            found[name] = " → ".join(" or ".join(side) for side in sides)
    edits = [exam["edits"] for exam in (*first, *other)]
    if files := sorted({x for a in edits for b in edits for x in a if a[x] != b.get(x)}):
        found["code"] = ", ".join(files)
    return found


def _verdict(base: list[Exam], group: list[Exam]) -> dict[str, Any]:
    (difference, (low, high)), differs = estimate(base, group), _differences(base, group)
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    ours, theirs = ({(x["weights"], *x["rounds"]) for x in side} for side in (group, base))
    if ours <= theirs or theirs <= ours:
        verdict = "the weights are identical" + ", so the edit did not run" * ("code" in differs)
    elif len(base[0]["answers"]) == 1 or len(base) == len(group) == 1:
        verdict = f"one {'seed' if len(base[0]['answers']) > 1 else 'prompt'} cannot tell"
    found = {"difference": difference, "difference_interval": [low, high]}
    return found | {"verdict": verdict, "differs": differs}


def compare(named: list[tuple[str, list[Path]]], flags: Any) -> list[dict[str, Any]]:
    """A row for each name and its runs. The first is the baseline."""
    exams, rows = _exams([run for _, runs in named for run in runs], flags), list[dict[str, Any]]()
    groups = [_distinct(name, [exams[run] for run in runs]) for name, runs in named]
    for (name, _), group in zip(named, groups, strict=True):
        tau, interval = estimate(group)
        row = {"drafter": name, "tau": tau, "interval": interval, "seeds": len(group)}
        row["taus"], counted = [estimate([x])[0] for x in group], [x for x in group if "kept" in x]
        rounds, kept = max(1, sum(sum(x["rounds"]) for x in counted)), (x["kept"] for x in counted)
        row["accepted_by_slot"] = [sum(slot) / rounds for slot in zip(*kept, strict=False)]
        rows.append(row | _verdict(groups[0], group) if rows else row)
        timed = all(x["flags"].get("minutes") for x in (*groups[0], *group))
        if "steps" in rows[-1].get("differs", ()) and not timed:
            note(f"warning: {named[0][0]} and {name} had unequal steps. Train with one --steps.")
    return rows
