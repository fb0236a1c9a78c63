"""Describes what a checkout offers. Each `interface.json` is this script's output for a release.

python tests/released/record.py CHECKOUT > interface.json
"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import sys
import textwrap
from pathlib import Path

INTERFACES = sorted(Path(__file__).parent.glob("**/interface.json"))


def shown(value):
    """A default, where it can be compared as text."""
    plain = isinstance(value, str | int | float | tuple | None)
    return repr(value) if plain else "..."


def arguments(function):
    found = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name] + ([] if p.default is p.empty else [shown(p.default)]) for p in found
    ]


def attributes(kind):
    """Those that a class declares, or that its methods set on `self`."""
    found = set(inspect.get_annotations(kind))
    with contextlib.suppress(OSError, TypeError):  # it has no source
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node.value) == "self":
                found.add(node.attr)
    return {name for name in found if not name.startswith("_")}


def describe(value):
    """A function's arguments; a class's, and its members'; None for a constant."""
    if not inspect.isclass(value):
        return {"arguments": arguments(value)} if inspect.isroutine(value) else None
    members = {}
    for name in vars(value):
        if not name.startswith("_") or name in ("__init__", "__call__", "__iter__"):
            member = getattr(value, name)
            members[name] = describe(member) if inspect.isfunction(member) else None
    found = {"members": members, "attributes": sorted(attributes(value) - members.keys())}
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        found["arguments"] = arguments(value)
    return found


def defined(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            yield from (n.id for n in names if isinstance(n.ctx, ast.Store))
        elif isinstance(node, ast.ImportFrom):  # passed on, as `from a import b as b`
            yield from (alias.name for alias in node.names if alias.asname == alias.name)


def offered(root):
    found = {}
    folders = [path.parent for path in root.glob("*/__init__.py")]
    for path in sorted(path for folder in (root, *folders) for path in folder.glob("[a-z]*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        module = importlib.import_module(name)
        public = (n for n in defined(path) if hasattr(module, n) and not re.match("_[^_]", n))
        found[name] = {n: describe(getattr(module, n)) for n in public}
    return found


def broken(name, promised, value):
    """What a program that relies on `promised` would miss in `value`."""
    if old := (promised or {}).get("arguments"):
        new = arguments(value)
        placed = [p[0] for p in old if p[1] == "POSITIONAL_OR_KEYWORD"]
        if [p[0] for p in new[: len(placed)]] != placed:
            yield f"{name}: the order of {placed}"
        for p in old:
            if p not in [q[: len(p)] for q in new]:
                yield f"{name}: {p}"
        for p in new:
            if len(p) == 2 and "VAR" not in p[1] and p not in old:
                yield f"{name}: {p[0]} is now required"
    for member, inner in (promised or {}).get("members", {}).items():
        if hasattr(value, member):
            yield from broken(f"{name}.{member}", inner, getattr(value, member))
        else:
            yield f"{name}.{member} is gone"
    for attribute in (promised or {}).get("attributes", ()):
        if not (
            hasattr(value, attribute) or any(attribute in attributes(k) for k in value.__mro__)
        ):
            yield f"{name}.{attribute} is gone"


def check(prefix=""):
    """Every broken promise of the modules that are importable as `prefix` + name."""
    for path in INTERFACES:
        for module, names in json.loads(path.read_text(encoding="utf-8")).items():
            if not prefix or module != "hatch_build":  # it builds the wheel, and is not in it
                found = importlib.import_module(prefix + module)
                yield from broken(module, {"members": names}, found)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in offered(Path(sys.argv[1])).items())
    print("{\n" + ",\n".join(lines) + "\n}")
