"""Builds the flat scripts into the package `nanodflash`.

In a clone the files import each other by bare names, as scripts do. Installed, those names would
claim `model`, `train` and `data` for everyone, so the wheel gets copies that import by full name.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self.staging = Path(self.root), tempfile.TemporaryDirectory()
        scripts = [path for path in root.glob("*.py") if path.stem != "hatch_build"]
        names = "|".join(["data", *(path.stem for path in scripts)])
        files = {
            "__init__.py": '"""DFlash and DFlare speculative decoding."""\n',
            "__main__.py": "from nanodflash.cli import main\n\nmain()\n",
        }
        for path in (
            *scripts,
            *root.glob("data/*.py"),
            root / "data/openings.txt",
            root / "kernel.c",
        ):
            text = path.read_text(encoding="utf-8")
            text = re.sub(rf"(?m)^( *from )(({names})(\.\w+)? import )", r"\1nanodflash.\2", text)
            text = re.sub(rf"(?m)^( *)(import ({names}))$", r"\1from nanodflash \2", text)
            files[path.relative_to(root).as_posix()] = text
        for name, text in files.items():
            (copy := Path(self.staging.name, name)).parent.mkdir(exist_ok=True)
            copy.write_text(text, encoding="utf-8")
            build_data["force_include"][str(copy)] = f"nanodflash/{name}"
        build_data["force_include"][str(root / "bundled")] = "nanodflash/bundled"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
