"""The two promises: programs written for a release still run, and what it stored still opens."""

import dataclasses
import hashlib
import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, json_lines, same_tensors, weights
from released import record

import ablate
import train
from formats.weights import stored_tensors
from sample import load
from support.flags import TrainFlags, parse
from trainer.setup import Job, Plan

RELEASED = ROOT / "tests/released"
RESULTS = json.loads((RELEASED / "results.json").read_text(encoding="utf-8"))
INTERFACES = [json.loads(path.read_text(encoding="utf-8")) for path in record.INTERFACES]
RUNS = json.loads((RELEASED / "e1ab0c2/results.json").read_text(encoding="utf-8"))


@pytest.fixture
def stored(folder):
    shutil.copytree(RELEASED / "run", "out")


def assert_the_released_weights(folder):
    state = weights(folder, "state.tensors")
    for name, found in (
        ("fusion", state["model.drafter.layer_fusion_weights"]),
        ("norm", state["model.drafter.norm.weight"][:8]),
    ):
        torch.testing.assert_close(found, torch.tensor(RESULTS["train"][name]), atol=1e-3, rtol=0)


def test_every_name_and_argument_is_still_there():
    assert list(record.check()) == []


@pytest.mark.parametrize(
    "changed", [lambda b, a=1: 0, lambda a: 0, lambda a, b=2: 0, lambda a, b=1, *, c: 0]
)
def test_a_changed_argument_is_noticed(changed):
    promised = record.describe(lambda a, b=1: 0)
    assert list(record.broken("f", promised, changed))
    assert not list(record.broken("f", promised, lambda a, b=1, c=2: 0))


def test_a_lost_attribute_is_noticed():
    class Before:
        def __init__(self):
            self.decoder, self._engine = 1, 2

    class Moved(Before):
        pass

    class After:
        def __init__(self):
            self._decoder = 1

    promised = record.describe(Before)
    assert list(record.broken("Model", promised, After)) == ["Model.decoder is gone"]
    assert not list(record.broken("Model", promised, Moved))


def test_the_root_gains_no_file():
    modules = {f"{name}.py" for interface in INTERFACES for name in interface if "." not in name}
    others = {"kernel.c", "run.sh", "pyproject.toml", "README.md", "LICENSE"}
    assert {path.name for path in ROOT.glob("[!.]*") if path.is_file()} == modules | others


@pytest.mark.parametrize(
    "module, name, promised",
    [
        pytest.param(module, name, names[name], id=f"{module}.{name}")
        for interface in INTERFACES
        for module, names in interface.items()
        for name in names
        if name.endswith("Flags") and name != "Flags"
    ],
)
def test_every_flag_is_still_taken(module, name, promised, capsys):
    kind = getattr(importlib.import_module(module), name)
    with pytest.raises(SystemExit):
        parse(kind, None, ["--help"])
    offered = re.findall(r"(?m)^  (--[\w-]+)", capsys.readouterr().out)
    defaults = dataclasses.asdict(parse(kind, None, []))
    for option, _, default in promised["arguments"]:
        if option != "typed":  # the one field that is no flag
            assert ("--no-" if default == "True" else "--") + option.replace("_", "-") in offered
            assert repr(defaults[option]) == default


@pytest.mark.parametrize("case", RESULTS["samples"], ids=lambda case: " ".join(case["flags"][1:-5]))
def test_seeded_samples_are_the_same(cli, folder, case, request):
    if "bundled" in case["flags"]:
        request.getfixturevalue("smol")
    lines = json_lines(cli("sample", *case["flags"]).out)
    for found, expected in zip(lines, case["lines"], strict=True):
        assert list(found)[:6] == RESULTS["keys"]["sample"]
        if "bundled" in case["flags"]:  # a better drafter may take its place
            expected = expected | {"accepted": found["accepted"]}
        assert {key: found[key] for key in expected} == expected


def test_the_benchmarks_keys_and_a_stored_ablation(cli, stored, monkeypatch):
    target = ("--target", "reference/target", "--json")
    flags = ("--drafter", "out/dflare", "--methods", "paper", "--max-new-tokens", 4)
    for row in json_lines(cli("bench", *target, *flags).out):
        assert row.keys() >= {*RESULTS["keys"]["bench"]} and row["identical"] == 3
    monkeypatch.setattr(ablate.Experiment, "train_and_replay", None)
    flags = ("--rows", "dflash", "--seeds", 1, "--steps", 1, "--samples", 2, "--held-out", 1)
    (row,) = json_lines(cli("ablate", *target, *flags).out)
    assert row.keys() >= {*RESULTS["keys"]["ablate"]} and row["taus"] == [1.0]


def test_a_stored_run_resumes_to_the_released_weights(cli, stored, reports):
    assert "at step 3" in cli("train", "--resume").err
    assert_the_released_weights("out/dflare")
    log = json_lines(Path("out/dflare/log.jsonl").read_text(encoding="utf-8"))
    assert {key for line in log for key in line} >= {*RESULTS["keys"]["log"]}


def test_a_stored_run_resumes_from_its_state_alone(cli, stored):
    Path("out/dflare/extras.tensors").unlink()
    cli("train", "--resume")
    assert_the_released_weights("out/dflare")


def test_stored_data_serves_a_new_run(cli, stored):
    done = cli("train", *RESULTS["train"]["flags"], "--out", "new")
    assert "reusing 4 prepared samples" in done.err
    cli("train", *RESULTS["train"]["flags"], "--out", "afresh", "--data", "other")
    torch.testing.assert_close(weights("new"), weights("afresh"), atol=1e-2, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_the_second_releases_runs_open_whole_and_resume(cli, folder, name):
    out = shutil.copytree(RELEASED / "e1ab0c2/run", Path("out")) / name
    model = load("reference/target", out, device="cpu", tree_size=4)
    assert model.generate("Hi", max_new_tokens=4)
    found = stored_tensors(model.drafter, model.drafter.config)
    expected = {k: v.float() for k, v in weights(out).items() if k not in ("d2t", "t2d")}
    assert same_tensors(found, expected)
    if name != "eagle3":
        head, extras = model.decoder.proposer.head, weights(out, "extras.tensors")
        assert head.reads_lookup and head.gate.equal(extras["head.gate"].float())
        assert model.decoder.proposer.window == 8

    (lot,) = Path("out/data").glob("lot-*")  # which is named after the place of its run
    here = hashlib.sha256(bytes(Path("out/passes").resolve())).hexdigest()[:8]
    lot.rename(lot.with_name(re.sub("^lot-[^-]+", f"lot-{here}", lot.name)))
    err = cli("train", "--resume", "--out", out).err
    assert "at step 3" in err and "written again" not in err
    assert ("reusing 4 prepared samples in out/data/lot-" in err) == (name == "passes")
    cli("train", *RUNS[name]["flags"], "--out", "afresh")
    for run in (out, "afresh"):
        state = weights(run, "state.tensors")
        found = {k: v.flatten()[:4].tolist() for k, v in state.items() if k.startswith("model.")}
        torch.testing.assert_close(found, RUNS[name]["weights"], atol=1e-3, rtol=0)


def test_a_program_written_on_job_trains_what_train_py_does(cli, folder, monkeypatch):
    job = Job(parse(TrainFlags, None, [*RESULTS["train"]["flags"], "--device", "cpu"]))
    assert job.pretraining() is None
    target = job.load_target()
    drafter, extras, batches = job.prepare(target)
    training = job.run(train.DraftLoss(target, drafter, extras))
    train.fit(training, batches, job.runtime)
    job.report(training)
    assert_the_released_weights("out/dflare")
    monkeypatch.setattr(Plan, "reads_lookup", lambda plan: False)  # the one difference
    cli("train", *RESULTS["train"]["flags"], "--out", "main")
    assert same_tensors(weights("out/dflare"), weights("main"))


def test_a_program_written_on_job_gets_a_head_of_two_inputs_from_a_warm_start(cli, folder):
    cli("train", *TINY, "--steps", 3, "--out", "first")
    flags = ["--init", "first", "--steps", "1", "--samples", "4", "--response-tokens", "8"]
    job = Job(parse(TrainFlags, None, [*flags, "--device", "cpu"]))
    target = job.load_target()
    inputs = torch.randn(2, 5, target.config.width)
    before = job.start[1].head(*inputs)
    head = job.prepare(target)[1].head
    (after := head(*inputs)).sum().backward()
    torch.testing.assert_close(after, before)
    assert all(p.grad.flatten(1).any(0).all() for p in head.parameters())
