"""The scripts as a package: its modules, how they import each other there, and its command.

In a clone the files import each other by bare names, as scripts do. Installed, those names would
claim `model`, `train` and `data` for everyone, so there each import gets `nanodflash.` before it.
`nanodflash train` is a clone's `python train.py`, and so on.
"""

import ast
import re
import runpy
import sys
from importlib.machinery import FileFinder, SourceFileLoader
from types import CodeType

__version__ = "0.2.0"

# Every module and folder of the package. One may import from its own room, and from those above.
ROOMS = {
    "the method": "model drafter sampler speculative",
    "beyond the papers": "trees lookup extras pace baselines",  # whose compare.py is a command
    "plumbing": "errors files flags",
    "devices": "runtime packing kernel cpu compiled scale",
    "formats": "configs weights checkpoint tokenizer chat bpe foreign",
    "decoding, assembled": "engine calibrate locate measure replay",
    "training": "data recipe optimizer runs held_out scratch job",
    "commands": "train sample bench ablate figures gpu_check cli peers tables",
}
_MODULES = " ".join(ROOMS.values()).split()
COMMANDS = ("train", "sample", "bench")


def _qualified(source: str) -> str:
    """A file of the clone as the package has it. Only imports change, and no line moves."""
    lines = source.encode().splitlines(keepends=True)  # ast counts columns in bytes
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda n: (n.lineno, n.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        if isinstance(node, ast.Import):
            new = "; ".join(map(_qualified_import, node.names)).encode()
            lines[first : last + 1] = [before + new, *[b" \\\n "] * (last - first)]
            lines[last] += after
        elif not node.level and str(node.module).split(".")[0] in _MODULES:
            rest = lines[first][node.col_offset :]
            lines[first] = before + re.sub(rb"^from\s+", b"from nanodflash.", rest)
    return b"".join(lines).decode()


def _qualified_import(alias: ast.alias) -> str:
    if (top := alias.name.split(".")[0]) not in _MODULES:
        return f"import {ast.unparse(alias)}"
    whole = f"import nanodflash.{alias.name} as {alias.asname or top}"
    return whole if alias.asname or top == alias.name else f"{whole}; from nanodflash import {top}"


class _QualifyingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from __pycache__, which holds the code that the clone's own scripts run."""
        return compile(_qualified(self.get_source(fullname) or ""), self.path, "exec")


def _follow_edits(clone: str) -> list[str]:
    """For `pip install -e`: the package's __path__, under which the clone's files are qualified as
    they are imported. The dot keeps it apart from the clone's own entry on sys.path."""
    path = f"{clone}/."

    def finder(folder: str) -> FileFinder:
        if not f"{folder}/".startswith(f"{path}/"):
            raise ImportError
        return FileFinder(folder, (_QualifyingLoader, [".py"]))

    sys.path_hooks.insert(0, finder)
    return [path]


def main() -> None:
    name, usage = "".join(sys.argv[1:2]), f"nanodflash {'|'.join(COMMANDS)} [flags]"
    if name in ("-h", "--help"):
        print(f"usage: {usage}\nEach command has its own --help.")
    elif name in COMMANDS:
        sys.argv = [f"nanodflash {name}", *sys.argv[2:]]
        runpy.run_module(f"{__package__}.{name}".lstrip("."), run_name="__main__")
    else:
        sys.exit(f"error: {f'there is no command {name!r}' if name else 'no command'}. Use {usage}")
