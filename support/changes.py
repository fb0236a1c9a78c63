"""Finds what a running program has patched or hooked, so that no fast path passes it by."""

import functools
import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

PACKAGE = __name__.removesuffix("support.changes")  # "nanodflash." where that is installed
# The modules that decide what a cache holds, or a draft. Each follows those that it imports.
DECODING: tuple[str, ...] = ("model", "sampler", "drafter", "speculative", "beyond.lookup")
DECODING += ("beyond.extras", "beyond.pace", "beyond.trees")
DECODING += ("baselines.stepwise", "baselines.eagle3", "baselines.small_model", "beyond.published")


def _seen(x: object) -> object:
    """Only reading a tensor shows a write through `.data` or numpy, so that is done where a packed
    copy could go stale: on a CPU."""
    if not isinstance(x, Tensor):
        return repr(x) if isinstance(x, str | float | int | tuple) else id(x)
    readable = x.is_cpu and type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
    data = x.detach().contiguous().view(-1).view(torch.uint8).numpy().data if readable else b""
    return x.shape, x.dtype, x.device, zlib.crc32(data)


def _meaning(value: Any) -> object:
    """What two runs of one definition have in common."""
    inner = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", None)
    if isinstance(value, FunctionType):
        return value.__code__, repr((value.__defaults__, value.__kwdefaults__)), _meaning(inner)
    return repr(value) if inner is None else (type(value), _meaning(inner))


def _contents(names: Mapping[str, Any], owner: str = "") -> Iterator[tuple[str, object]]:
    """A module's or a class's, but for the records that Python and torch keep there."""
    for name, value in list(names.items()):
        if (not name.startswith("__") or (owner and callable(value))) and name != "speculate":
            yield owner + name, value
            if isinstance(value, type) and value.__module__ == names.get("__name__"):
                yield from _contents(vars(value), f"{name}.")


@functools.cache
def _as_written(module: Any) -> dict[str, object]:
    """From a second run of its source: the first may have been patched before we were imported."""
    names = {"__name__": module.__name__, "__builtins__": module.__builtins__}
    exec(module.__loader__.get_code(module.__name__), names)
    return {name: _meaning(value) for name, value in _contents(names)}


def _read_by(function: Any) -> Iterator[object]:
    """What a patch may be steered by, such as a strength: its variables, and what they hold."""
    for table in inspect.getclosurevars(function)[:2] if inspect.isfunction(function) else ():
        for x in table.values():
            yield from (x, *(x if type(x) is dict else getattr(x, "__dict__", {})).values())
            yield from (y for y in x if type(y) is not int) if type(x) is list else ()  # no tally


def patches(name: str) -> dict[str, Any]:
    """The names in one of our modules that are not what its source makes them, each with a look at
    it. A global that the source lacks can change nothing, and torch.compile adds some."""
    if not (module := sys.modules.get(PACKAGE + name)):
        return {}
    now, written, found = dict[str, Any](_contents(vars(module))), _as_written(module), {}
    for x in now | written:
        if x.partition(".")[0] in written and _meaning(now.get(x)) != written.get(x):
            found[x] = _meaning(now.get(x)), [*map(_seen, _read_by(now.get(x)))]
    return found


def own_methods(x: object) -> list[str]:
    """Those that were set on the object, in place of its class's."""
    callables = (name for name, value in getattr(x, "__dict__", {}).items() if callable(value))
    return [name for name in callables if inspect.isfunction(getattr(type(x), name, None))]


def hooked(network: Any) -> bool:
    """Whether any of its modules has a hook, or a method of its own."""
    base = nn.modules.module
    hooks: list[Any] = [base._global_forward_hooks, base._global_forward_pre_hooks]
    for m in network.modules():
        hooks += m._forward_hooks, m._forward_pre_hooks, m._backward_hooks, own_methods(m)
    return any(hooks)


def look(network: nn.Module) -> list[object]:
    """All that the network is now, to compare with another look."""
    tables = ((type(m), vars(m) | m._buffers) for m in network.modules())
    modules = [(kind, {name: _seen(x) for name, x in table.items()}) for kind, table in tables]
    return [*modules, *((name, _seen(p)) for name, p in network.named_parameters())]
