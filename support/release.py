"""Which source files are not as they were released. Comments, docstrings and layout do not count.

Our C stands in only for released Python, and a run records the edits that it was trained with.
released.json holds the hashes, and `./run.sh seal` writes it again.
"""

import ast
import contextlib
import difflib
import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from errors import UserError, note, note_once
from support.files import json_file, read_json

ROOT = Path(__file__).parent.parent
HASHES, CODE = "support/released.json", "code.json"
# The paths by which older records name these files.
_MOVED = {f"{x}.py": f"beyond/{x}.py" for x in ("lookup", "extras", "pace", "trees")}
_MOVED |= {f"{x}.py": f"trainer/{x}.py" for x in ("recipe", "optimizer", "scale", "replay")}
_MOVED |= {"job.py": "trainer/setup.py", "data/_exam.py": "trainer/exam.py"}


def _syntax(node: Any) -> Any:
    """A syntax tree, without docstrings and `speculate`, which no C repeats. Empty fields and
    texts are left out too, as Python's versions differ in them."""
    if isinstance(node, list):
        return [shape for shape in map(_syntax, node) if shape]
    match node:
        case ast.Expr(ast.Constant()) | ast.FunctionDef("speculate"):
            return None
        case ast.JoinedStr(parts):
            return "f", _syntax([part for part in parts if getattr(part, "value", 0) != ""])
        case ast.AST():
            fields = ((name, x) for name, x in ast.iter_fields(node) if name != "ctx")
            return type(node).__name__, [(k, _syntax(x)) for k, x in fields if x not in (None, [])]
    return ascii(node)


@functools.cache
def digest(source: str) -> str:
    return hashlib.sha256(repr(_syntax(ast.parse(source))).encode()).hexdigest()[:16]


@functools.cache
def _source(path: Path) -> str:
    """Read once, as Python does: an edit that is made while a program runs is not what it runs."""
    return path.read_text(encoding="utf-8")


def _in_use() -> list[str]:
    """The files of this checkout that the program has imported."""
    files = (str(getattr(x, "__dict__", {}).get("__file__")) for x in [*sys.modules.values()])
    paths = (Path(x).relative_to(ROOT) for x in files if x.startswith(f"{ROOT}{os.sep}"))
    others = {"site-packages", "dist-packages", "tests", ".venv"}
    return [p.as_posix() for p in paths if p.suffix == ".py" and not others & {*p.parts}]


def hashes(*patterns: str, root: Path | None = None) -> dict[str, str]:
    paths = sorted({path for pattern in patterns for path in (root or ROOT).glob(pattern)})
    return {p.relative_to(root or ROOT).as_posix(): digest(_source(p)) for p in paths}


def sealed() -> dict[str, str]:
    return hashes("*.py", *(f"{path.parent.name}/*.py" for path in ROOT.glob("*/__init__.py")))


def edits(*files: str, root: Path | None = None) -> dict[str, str]:
    """The hash of each of these, or else of those in use, that is not as released."""
    released = json.loads((ROOT / HASHES).read_bytes())
    found = hashes(*files or _in_use(), root=root)
    return {file: found[file] for file in found if found[file] != released.get(file)}


def record(earlier: dict[str, Any] | None = None) -> dict[str, Any]:
    """What a run remembers of its code. The diff is from the commit that sealed the hashes; if git
    has none, an edited file is in it whole. A resumed run also keeps its `earlier` record."""

    def git(*words: str) -> str:
        with contextlib.suppress(OSError):
            done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True)
            return done.stdout.decode(errors="replace")
        return ""

    edited, diff = edits(), list[str]()
    base = git("log", "-1", "--format=%H", "--", HASHES).strip()
    for file in edited:
        before = git("show", f"{base}:./{file}").splitlines(keepends=True) if base else []
        after = _source(ROOT / file).splitlines(keepends=True)
        diff += difflib.unified_diff(before, after, f"a/{file}", f"b/{file}")
    whole = hashlib.sha256((ROOT / HASHES).read_bytes() + json_file(edited)).hexdigest()[:16]
    commit = git("rev-parse", "HEAD").strip() if base else None
    old, new = earlier or {"edits": {}, "diff": ""}, "".join(diff)
    both = {"edits": old["edits"] | edited, "diff": old["diff"] + new * (new not in old["diff"])}
    return {"version": 1, "hash": whole, "commit": commit, **both}


def by_todays_paths(edited: dict[str, Any]) -> dict[str, Any]:
    return {_MOVED.get(file, file): found for file, found in edited.items()}


def read_record(folder: Path) -> dict[str, Any]:
    """The `edits` and the `diff` that a drafter was trained with. One with no record had none."""
    with contextlib.suppress(UserError, LookupError, AttributeError):
        if (saved := read_json(folder / CODE))["version"] == 1:
            return {"edits": by_todays_paths(saved["edits"]), "diff": str(saved["diff"])}
    if (folder / CODE).exists():
        note_once(f"warning: {folder / CODE} is damaged or newer, so its edits are not known")
    return {"edits": {}, "diff": ""}


def warn_of_other_code(folder: Path, *files: str) -> None:
    then, now = read_record(folder)["edits"], edits(*files)
    if file := next((file for file in files if then.get(file) != now.get(file)), None):
        where = f"{folder / CODE} has its diff" if then else "It was trained on the released code"
        note(f"warning: {folder} was trained with another {file}, and may guess worse. {where}.")


if __name__ == "__main__":
    (ROOT / HASHES).write_bytes(json_file(sealed()))
