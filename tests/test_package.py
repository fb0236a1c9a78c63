"""The rooms, the wheel and the editable install."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import HAS_COMPILER, REFERENCE, ROOT

from support.package import _MODULES, ROOMS, __version__, _qualified


def sources(name):
    return [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/*.py")]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
            yield from (name.split(".")[0] for name in names)


def test_every_module_is_in_one_room():
    found = [p.stem for p in ROOT.glob("*.py")] + [
        p.parent.name for p in ROOT.glob("*/__init__.py")
    ]
    assert sorted(found) == sorted([*_MODULES, "hatch_build"])


def test_imports_point_up():
    allowed = set()
    for names in ROOMS.values():
        allowed |= {*names.split()}
        for path in (path for name in names.split() for path in sources(name)):
            late = {"runtime", "sampler"} if path.name == "flags.py" else set()  # only when called
            late |= {*_MODULES} if path.name == "compare.py" else set()  # a command
            assert {*imported(path.read_text(encoding="utf-8"))} & {*_MODULES} <= allowed | late, (
                path
            )


@pytest.mark.parametrize(
    "source, name, value",
    [
        ("import model", "model.NAME", "model"),
        ("import model as m  # τ", "m.NAME", "model"),
        ("import os, model, data.store as s", "(os.name, model.NAME, s.NAME)[2]", "store"),
        ("import data.store", "data.store.NAME", "store"),
        ("import os, \\\n    model", "model.NAME", "model"),
        ("from data import store", "store.NAME", "store"),
        ("from  data.store import (\n    NAME as n,\n)", "n", "store"),
        ("τ = 1; import model; from data.store import NAME", "NAME", "store"),
        ("def f():\n\tif f: import model\n\treturn model", "f().NAME", "model"),
        ("text = '''\nimport model\n'''", "text", "\nimport model\n"),
    ],
)
def test_each_form_of_import_is_qualified(source, name, value):
    Path("nanodflash/data").mkdir(parents=True)
    for module in ("model", "data/store"):
        Path(f"nanodflash/{module}.py").write_text(
            f"NAME = {Path(module).name!r}", encoding="utf-8"
        )
    program = f"{_qualified(source)}\nassert {name} == {value!r}"
    subprocess.run([sys.executable, "-S", "-c", program], check=True)
    assert _qualified(source).count("\n") == source.count("\n")


def install(kind, clone):
    """Builds a wheel with the backend that pip would call, and unpacks it as pip would."""
    pytest.importorskip("hatchling")
    build = f"from hatchling.build import build_{kind} as build; build({str(Path.cwd())!r})"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True)
    zipfile.ZipFile(f"nanodflash-{__version__}-py3-none-any.whl").extractall("site")


KEEPS_THE_C = f"""
import nanodflash.packing
from nanodflash.cpu import fused, noise, search
assert all(fused.fingerprint(*m.mirrored()) == m.WRITTEN_FOR for m in (fused, noise, search))
nanodflash.packing.SMALLEST = 0
model = nanodflash.load({str(REFERENCE / "target")!r}, {str(REFERENCE / "dflare")!r}, device="cpu")
assert model.generate("Hi", max_new_tokens=4, temperature=1)
assert not {HAS_COMPILER} or model.decoder.proposer.in_c() and model.decoder.sampler._in_c()
"""


def python(program):
    program += KEEPS_THE_C
    environment = os.environ | {"PYTHONPATH": f"site{os.pathsep}{ROOT / 'tests/released'}"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_the_wheel_keeps_the_promises_and_claims_no_bare_name():
    install("wheel", ROOT)
    python(f"""
import sys, nanodflash, record
assert nanodflash.__version__ == {__version__!r} and "torch" not in sys.modules
assert not list(record.check("nanodflash."))
assert nanodflash.load({str(REFERENCE / "target")!r}).generate("Hi", max_new_tokens=4)
assert not sys.modules.keys() & {_MODULES}""")


def test_an_editable_install_follows_edits():
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "out", "tests", "bundled"))
    install("editable", "clone")
    with open("clone/data/store.py", "a", encoding="utf-8") as file:
        file.write("import model\nEDITED = model.__name__\n")
    python(f"""
import sys
from nanodflash import load
from nanodflash.data.store import EDITED
assert EDITED == "nanodflash.model"
assert load({str(REFERENCE / "target")!r}).generate("Hi", max_new_tokens=4)
assert not sys.modules.keys() & {_MODULES}""")
