"""The tree, the lesson by itself, the wheel and the editable install."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import HAS_COMPILER, MODULES, REFERENCE, ROOT, TINY, copy_source, recorded

from support.package import __version__

# A module imports from its own row and those above. Further down, only inside a function.
ROWS = "model drafter sampler speculative errors, support, formats, data, trainer, beyond, "
ROWS = [row.split() for row in (ROWS + "baselines, cpu, train sample, lab bench ablate").split(",")]


def test_the_root_has_nine_modules_and_imports_point_up():
    assert sorted(sum(ROWS, [])) == sorted(MODULES) and len([*ROOT.glob("*.py")]) == 9
    for depth, row in enumerate(ROWS, 1):
        for path in (
            p for name in row for p in (*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/*.py"))
        ):
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    top = getattr(node, "module", node.names[0].name).split(".")[0]
                    assert top not in sum(ROWS[depth:], []), (path, top)


COUNTING = """
import atexit, pathlib, runpy, sys
def count():
    files = {getattr(x, "__file__", None) for x in [*sys.modules.values()]} | {str(script)}
    ours = [pathlib.Path(file) for file in files if str(file).startswith(str(script.parent))]
    print(sum(len(path.read_bytes().splitlines()) for path in ours))
atexit.register(count)
del sys.argv[0]
sys.path.insert(0, str((script := pathlib.Path(sys.argv[0]).absolute()).parent))
runpy.run_path(str(script), run_name="__main__")
"""


def test_the_lesson_stands_alone():
    def run(script, *flags):
        command = [sys.executable, "-c", COUNTING, f"lesson/{script}", "--no-tune", "--device=cpu"]
        return subprocess.check_output([*command, *map(str, flags)], text=True).splitlines()

    copy_source(Path("lesson"), without=("beyond", "baselines", "cpu", "lab"))
    *report, lines = run("train.py", "--paper", *TINY, "--steps", 4)
    assert "exam, with the papers' chain" in report[2] and 1000 < int(lines) <= 6600
    case = recorded()[0]
    answer, lines = run(
        "sample.py", "--reference", "--json", "--prompt", case["prompt"], "--max-new-tokens", 12
    )
    assert json.loads(answer)["token_ids"] == case["token_ids"][:12] and 1000 < int(lines) <= 4600


def install(kind, clone):
    """Builds a wheel with the backend that pip would call, and unpacks it as pip would."""
    pytest.importorskip("hatchling")
    build = f"from hatchling.build import build_{kind} as build; build({str(Path.cwd())!r})"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True)
    zipfile.ZipFile(f"nanodflash-{__version__}-py3-none-any.whl").extractall("site")


KEEPS_THE_C = f"""
import nanodflash.cpu.packing
nanodflash.cpu.packing.SMALLEST = 0
model = nanodflash.load({str(REFERENCE / "target")!r}, {str(REFERENCE / "dflare")!r}, device="cpu")
assert model.generate("Hi", max_new_tokens=4)
parts = model.decoder, model.decoder.proposer, model.decoder.sampler, model.network()
assert not {HAS_COMPILER} or all(type(part).__name__.endswith("InC") for part in parts)
assert not sys.modules.keys() & {MODULES}
"""


def python(program):
    program += KEEPS_THE_C
    environment = os.environ | {"PYTHONPATH": "site"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_the_wheel_keeps_the_c_and_claims_no_bare_name():
    install("wheel", ROOT)
    python(f"""
import sys, nanodflash
assert nanodflash.__version__ == {__version__!r} and "torch" not in sys.modules
assert nanodflash.load({str(REFERENCE / "target")!r}).generate("Hi", max_new_tokens=4)""")


def test_an_editable_install_follows_edits():
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "out", "tests", "bundled"))
    install("editable", "clone")
    with open("clone/data/store.py", "a", encoding="utf-8") as file:
        file.write("import model, os, data.openings as o\nEDITED = model.__name__, o.__name__\n")
    python(f"""
import sys
from nanodflash import load
from nanodflash.data.store import EDITED
assert EDITED == ("nanodflash.model", "nanodflash.data.openings")
assert load({str(REFERENCE / "target")!r}).generate("Hi", max_new_tokens=4)""")
