"""DFlash and DFlare speculative decoding: `from nanodflash import load`.

This file is the installed package's __init__.py, and the others are installed unchanged. They
import each other by bare names, as scripts do, which would claim `model` and `data` for everyone.
So each gets an `__import__` of its own, to which `model` means `nanodflash.model`.
"""

import builtins
import functools
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

__version__ = "0.3.0"
COMMANDS = ("train", "sample", "bench")


@functools.cache
def _ours(name: str) -> bool:
    places = (Path(folder, name) for folder in sys.modules[__name__].__path__)
    return any(Path(f"{place}.py").exists() or (place / "__init__.py").exists() for place in places)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if not level and _ours(name.partition(".")[0]):
        globals, level = {"__package__": __name__}, 1
    return builtins.__import__(name, globals, locals, fromlist, level)


_BUILTINS = {"__builtins__": vars(builtins) | {"__import__": _import}}


class _Loader(SourceFileLoader):
    @staticmethod
    def find_spec(name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_BUILTINS)
        super().exec_module(module)


def __getattr__(name: str) -> Any:
    if name != "load":
        raise AttributeError(name)
    return _import("sample").load  # only now, as torch takes seconds to import


def main() -> None:
    """`nanodflash train` is a clone's `python train.py`, and so on."""
    name, usage = "".join(sys.argv[1:2]), f"nanodflash {'|'.join(COMMANDS)} [flags]"
    if name in ("-h", "--help"):
        print(f"usage: {usage}\nEach command has its own --help.")
    elif name in COMMANDS:
        sys.argv = [f"nanodflash {name}", *sys.argv[2:]]
        runpy.run_module(f"{__name__}.{name}", _BUILTINS, "__main__")
    else:
        sys.exit(f"error: {f'there is no command {name!r}' if name else 'no command'}. Use {usage}")


if __name__ == "nanodflash":
    sys.meta_path.insert(0, _Loader)
