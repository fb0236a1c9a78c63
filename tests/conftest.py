import contextlib
import gc
import math
import os
import shutil
import sys
from dataclasses import dataclass

import pytest
import torch
from helpers import REFERENCE

import ablate
import bench
import sample
import train
from beyond import calibrate, held_out
from cpu import backend, kernel, packing, search
from cpu import round as rounds
from errors import UserError, note_once, run
from formats.hub import DEFAULT_TARGET, find_folder
from trainer import exam, report

gc.set_threshold(100_000)  # as the commands do: searching torch for garbage takes long


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and timings. Tiny models are faster on one thread."""
    (kernels := tmp_path_factory.getbasetemp() / "kernels").mkdir(exist_ok=True)
    (tmp_path / "cache").mkdir()
    with contextlib.suppress(OSError):  # so that the C is compiled once
        (tmp_path / "cache/kernels").symlink_to(kernels)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANODFLASH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name, least in (("SECONDS", 0), ("FEWEST", 1), ("PROBE_SECONDS", 1e-4)):
        monkeypatch.setattr(calibrate, name, least)
    monkeypatch.setattr(
        report, "QUICK_TOKENS", 2
    )  # a test of what a run reports asks for `reports`
    monkeypatch.setattr(held_out, "TOKENS", 2)
    monkeypatch.setattr(backend, "UNCACHED", math.inf)  # no test depends on this chip
    note_once.cache_clear()
    monkeypatch.setattr(held_out, "CALIBRATION_SECONDS", math.inf)
    monkeypatch.setattr(exam, "PROMPTS", 2)
    monkeypatch.setattr(exam, "TOKENS", 3)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(report, "QUICK_TOKENS", 96)
    monkeypatch.setattr(held_out, "TOKENS", 96)
    monkeypatch.setattr(held_out, "CALIBRATION_SECONDS", 12.0)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, on the CPU, as its script would."""

    def call(name, *arguments, ok=True):
        main = {"train": train, "sample": sample, "bench": bench, "ablate": ablate}[name].main
        capsys.readouterr(), note_once.cache_clear()
        code = 0
        try:
            run(lambda: main(["--device", "cpu", *map(str, arguments)]))
        except SystemExit as stop:
            code = stop.code
            if isinstance(code, str):
                print(code, file=sys.stderr)
                code = 1
        outcome = Outcome(code, *capsys.readouterr())
        assert (code == 0) == ok, outcome.err
        return outcome

    return call


@pytest.fixture(scope="session")
def smol():
    try:
        return find_folder(DEFAULT_TARGET)
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.fixture
def folder(tmp_path):
    """A copy of the reference target and drafters, to damage."""
    return shutil.copytree(REFERENCE, tmp_path / "reference")


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    """Each width runs on the instructions made for it, as far as this processor has them."""
    if request.param > kernel.native_lanes():  # optimising such vectors takes gcc over a minute
        monkeypatch.setattr(kernel, "FLAGS", kernel.FLAGS.replace("-O2", "-Og"))
    kernel.build(request.param)
    for module in (kernel, search, rounds):
        monkeypatch.setattr(module, "native_lanes", lambda: request.param)
    return request.param


@pytest.fixture
def pack_everything(monkeypatch):
    """A tiny model's matrices are too small to be packed, and so to run in C."""
    monkeypatch.setattr(packing, "SMALLEST", 0)
