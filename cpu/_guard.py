"""Whether the C may stand in for the Python: only while that is the Python it was written for.

The guard keeps no list of functions, since a list always misses one. It asks of whole modules:

1. Has the source changed? Comments, docstrings and layout do not count.
2. Has anything been replaced since: in a module, in a class, or on a live object?

The second takes 5% of a round. So within a text it is asked once, and again only when a glance
shows a new hook, another module, or a write to a parameter.
"""

import ast
import functools
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

import drafter
import extras
import lookup
import model
import pace
import speculative
import trees
from baselines import eagle3, stepwise
from errors import note
from kernel import _stamp, _Tuned

# The `fingerprint` of each file as it is released: those that the C repeats, and then the others
# that decide what a run learns. Whoever releases a change updates it here.
_HASHES = {
    "model.py": "e1b52d714e08137a",
    "sampler.py": "659450b2efaaac2c",
    "drafter.py": "18b749fabd874cf4",
    "speculative.py": "d31219cd41b91810",
    "lookup.py": "3b64ccb0f605e948",
    "extras.py": "0a5c0c2ba60c77f0",
    "pace.py": "64c0bba5d0a8a062",
    "trees.py": "e8dd7e7a6deda588",
    "baselines/stepwise.py": "0c63730cea1d62ae",
    "baselines/eagle3.py": "4e54c6ce798a89c2",
    "train.py": "f681b45b84028400",
    "job.py": "5875b6e3f35d3d05",
    "recipe.py": "aa445721844473d3",
    "optimizer.py": "e08772d5236bf8df",
    "scale.py": "08f04f1e93aaea78",
    "data/_exam.py": "b8fb2a28fcc666bb",
    "replay.py": "fc19ccaf48e08ebf",
    "data/batches.py": "275eb27ae4ef7a0d",
    "data/generate.py": "b63eaaabd66ff85a",
}
_ROOT = Path(__file__).parent.parent
# What each part depends on. A module follows those that it imports.
_TARGET = (model,)
_DRAFTER = (*_TARGET, drafter, speculative, lookup, extras, pace, trees)
_EAGLE = (*_DRAFTER, stepwise, eagle3)
_REPLACED = "a hook has been added, or a method replaced"
# While a round runs: the guards that its text has asked, and what a glance showed each of them.
_asked: ContextVar[dict[int, object]] = ContextVar("asked")
_said: set[str] = set()  # the reasons that have been noted since the last target was tuned


class Unfit(Exception):
    """Why something cannot go through C."""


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
def _hash(source: str) -> str:
    bare = re.sub(r"nanodflash\.(?:(\w+) as \1\b)?", r"\1", source)  # undoes `cli._qualified`
    return hashlib.sha256(repr(_syntax(ast.parse(bare))).encode()).hexdigest()[:16]


@functools.cache
def fingerprint(*functions: Any) -> str:
    """A hash of the code of each of these modules or functions."""
    try:
        return " ".join(_hash(textwrap.dedent(inspect.getsource(f))) for f in functions)
    except (OSError, TypeError, SyntaxError):  # one was typed at a prompt, say
        return "unknown"


def _edits(*files: str) -> dict[str, str]:
    """The hash of each of these files that is not as released, whether or not git has it."""
    found = {file: _hash((_ROOT / file).read_text(encoding="utf-8")) for file in files}
    return {file: digest for file, digest in found.items() if digest != _HASHES[file]}


def _file(module: ModuleType) -> str:
    return module.__name__.removeprefix("nanodflash.").replace(".", "/") + ".py"


def _written_for(modules: Sequence[ModuleType]) -> str:
    return " ".join(_HASHES[_file(module)] for module in modules)


def _meaning(value: Any) -> object:
    """What two runs of one definition have in common."""
    inner = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", None)
    if isinstance(value, FunctionType):
        return value.__code__, repr((value.__defaults__, value.__kwdefaults__)), _meaning(inner)
    return repr(value) if inner is None else (type(value), _meaning(inner))


def _named(names: Mapping[str, Any]) -> dict[str, Any]:
    """A module's or a class's names, but for the records that Python and torch keep there."""
    in_class = "__name__" not in names
    kept = (n for n in names if not n.startswith("__") or (in_class and callable(names[n])))
    return {name: names[name] for name in kept if name != "speculate"}


def _contents(names: Mapping[str, Any], owner: str = "") -> Iterator[tuple[str, object]]:
    for name, value in _named(names).items():
        yield owner + name, _meaning(value)
        if isinstance(value, type) and value.__module__ == names.get("__name__"):
            yield from _contents(vars(value), f"{name}.")


@functools.cache
def _as_written(module: Any) -> dict[str, object]:
    """From a second run of its source: the first may have been patched before we were imported."""
    exec(module.__loader__.get_code(module.__name__), names := {"__name__": module.__name__})
    return dict(_contents(names))


def _first_edit(modules: Sequence[ModuleType]) -> str:
    for module in modules:
        if fingerprint(module) != _written_for([module]):
            return f"{_file(module)} has been edited"
        now, written = dict(_contents(vars(module))), _as_written(module)
        if names := [name for name in now | written if now.get(name) != written.get(name)]:
            return f"{names[0]} in {_file(module)} has been replaced"
    return ""


def _own_methods(*objects: object) -> list[str]:
    """Those that were set on one of the objects, in place of its class's."""
    own = ((type(x), getattr(x, "__dict__", {})) for x in objects)
    found = ((kind, name) for kind, names in own for name in names if callable(names[name]))
    return [name for kind, name in found if inspect.isroutine(getattr(kind, name, None))]


class _Snapshot:
    """Networks, classes and Python modules as they are now, to tell later if they have changed."""

    def __init__(self, *roots: object) -> None:
        self.modules = [m for root in roots if isinstance(root, nn.Module) for m in root.modules()]
        self.parameters = [p for m in self.modules for p in m.parameters(recurse=False)]
        self.hooks: list[dict[Any, Any]] = [nn.modules.module._global_forward_hooks]
        self.hooks.append(nn.modules.module._global_forward_pre_hooks)
        self.hooks += [h for m in self.modules for h in (m._forward_hooks, m._forward_pre_hooks)]
        self.plain, self.tables = [], list[Mapping[str, Any]]()
        for module in self.modules:
            if isinstance(module, _Tuned):
                vars(module)["watched"] = True
            else:
                self.plain.append(module)
                self.tables += filter(None, (vars(module), module._modules, module._parameters))
        sources = [root for root in roots if isinstance(root, ModuleType)]
        classes = [*roots, *map(type, self.modules)]
        self.kinds = {k for x in classes if isinstance(x, type) for k in x.__mro__[:-1]}
        self.kinds -= {_Tuned, nn.Module}
        for source in sources:
            defined = (x for x in vars(source).values() if isinstance(x, type))
            self.kinds |= {kind for kind in defined if kind.__module__ == source.__name__}
        code = [*map(vars, sources), *map(vars, self.kinds)]
        self.tables += code
        self.functions = {x for table in code for x in table.values() if type(x) is FunctionType}
        others = (x for m in self.modules for x in (m._buffers | vars(m) | {"packed": 0}).values())
        self.tensors = [*self.parameters, *(x for x in others if isinstance(x, Tensor))]
        self.parts = [t for m in self.plain for t in (m._modules, m._parameters) if t]
        self.held = [tensor.detach() for tensor in self.tensors]  # C may have their addresses
        self.copies, self.state = list(map(dict, self.tables)), self.read()

    def __reduce__(self) -> Any:
        return _Snapshot, (), {"state": None}  # to a copy, everything has changed

    def read(self) -> list[object]:
        code = list(map(attrgetter("__code__"), self.functions))  # which %autoreload swaps
        stamps = list(map(_stamp, self.tensors))
        return [_Tuned.edits, any(self.hooks), list(map(type, self.plain)), code, stamps]

    def glance(self) -> object:
        parts = [id(part) for table in self.parts for part in table.values()]
        return RemovableHandle.next_id, _Tuned.edits, parts, *map(_stamp, self.parameters)

    def hooked(self) -> bool:
        """Whether a network has a hook, or a method of its own."""
        return any(self.hooks) or bool(_own_methods(*self.modules))

    def patched(self) -> bool:
        """Whether one of this folder's subclasses has been given a method from elsewhere."""
        return any(
            getattr(method, "__globals__", None) is not vars(sys.modules[kind.__module__])
            for kind in self.kinds
            if kind.__module__.startswith(f"{__package__}.")
            for method in filter(callable, vars(kind).values())
        )

    def changed(self) -> bool:
        try:
            if self.tables != self.copies:  # perhaps only in a record, such as `__slotnames__`
                if list(map(_named, self.tables)) != list(map(_named, self.copies)):
                    return True
                self.copies = list(map(dict, self.tables))
            return self.read() != self.state
        except (RuntimeError, ValueError):  # arrays were compared, so one has replaced the other
            return True


class _Guard:
    """Says whether some C may run, and notes once why not. It is asked before every call, and
    only compares addresses until something changes."""

    seen: tuple[object, ...] = ()
    snapshot: _Snapshot
    reason = ""  # why C is not used

    def _allows(
        self,
        what: str,
        sources: Sequence[ModuleType],
        networks: Sequence[nn.Module | None],
        set_up: Callable[[], object],  # readies the C, or raises Unfit
        objects: Sequence[object] = (),  # any others whose methods the C passes by
        settings: object = None,  # whatever else `set_up` reads
    ) -> bool:
        asked = _asked.get({})
        if self.seen and asked.get(id(self)) == (networks, settings, self.snapshot.glance()):
            return not self.reason
        own, kinds = _own_methods(*objects), list(map(type, objects))
        seen = (id(self), *networks, own, kinds, settings)  # a copy has to be set up for itself
        if self.seen != seen or self.snapshot.changed():
            self.seen, self.reason, self.snapshot = (), "", _Snapshot(*sources, *networks, *kinds)
            try:
                if edit := _first_edit(sources):
                    raise Unfit(edit)
                if own or self.snapshot.hooked() or self.snapshot.patched():
                    raise Unfit(_REPLACED)
                set_up()
            except Unfit as unfit:
                self.reason = str(unfit)
                _step_aside(what, self.reason)
            self.seen = seen  # only now: `set_up` may have been interrupted
        asked[id(self)] = networks, settings, self.snapshot.glance()
        return not self.reason


def _step_aside(what: str, reason: str) -> None:
    if reason not in _said:
        _said.add(reason)
        note(f"{what} in Python, and so more slowly: {reason}")
