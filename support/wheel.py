"""Builds the wheel for pip: the source files, unchanged, in a package named `nanodflash`."""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, editable = Path(self.root), version == "editable"
        self.staging = tempfile.TemporaryDirectory()  # deleted when the build ends
        init = (root / "support/package.py").read_text(encoding="utf-8")
        init += f"__path__.append({self.root!r})  # the clone\n" * editable
        made = {"__init__.py": init, "__main__.py": "from nanodflash import main\n\nmain()\n"}
        included = build_data["force_include_editable" if editable else "force_include"]
        for name, text in made.items():
            (path := Path(self.staging.name, name)).write_text(text, encoding="utf-8")
            included[str(path)] = f"nanodflash/{name}"
        folders = root / "bundled", *(path.parent for path in root.glob("*/__init__.py"))
        files = (*root.glob("*.py"), *(path for folder in folders for path in folder.glob("*.*")))
        for path in () if editable else files:
            included[str(path)] = f"nanodflash/{path.relative_to(root).as_posix()}"
