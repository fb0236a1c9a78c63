"""What each release stored still opens, and its seeded runs and samples are still the same."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, edit_json, json_lines, same_tensors, weights

from formats.configs import read_target_config
from formats.weights import stored_tensors
from sample import load
from support.files import read_json
from support.flags import TrainFlags
from trainer.recipe import claim_folder, with_defaults

RELEASED = ROOT / "tests/released"
RESULTS = json.loads((RELEASED / "results.json").read_text(encoding="utf-8"))
THIRD = json.loads((RELEASED / "a0393a4/results.json").read_text(encoding="utf-8"))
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
    (row,) = json_lines(cli("ablate", "--json", "--compare", "out/ablations").out)
    assert (row["drafter"], row["tau"]) == ("dflash", 1.0)


def test_a_stored_run_resumes_to_the_released_weights(cli, stored, reports):
    assert "at step 3" in cli("train", "--resume").err
    assert_the_released_weights("out/dflare")
    log = json_lines(Path("out/dflare/log.jsonl").read_text(encoding="utf-8"))
    assert {key for line in log for key in line} >= {*RESULTS["keys"]["log"]}


def test_a_stored_run_resumes_from_its_state_alone(cli, stored):
    Path("out/dflare/extras.tensors").unlink()
    cli("train", "--resume")
    assert_the_released_weights("out/dflare")


@pytest.mark.parametrize("run", ["run/dflare", "e1ab0c2/run/passes", "a0393a4/run/dflare"])
def test_a_stored_run_keeps_its_recipe_where_the_defaults_are_others(smol, run):
    flags, _ = claim_folder(TrainFlags(out=str(RELEASED / run), resume=True))
    flags = with_defaults(flags, read_target_config(smol), False, 1)
    saved = read_json(RELEASED / run / "training.json")["flags"]
    assert flags.distil == flags.fall == 0
    assert all(getattr(flags, x) == saved[x] for x in ("batch", "anchors", "lr", "head_width"))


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
    found = stored_tensors(model.drafter)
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


def first_numbers(run):
    state = weights(run, "state.tensors")
    return {k: v.flatten()[:4].tolist() for k, v in state.items() if k.startswith("model.")}


@pytest.mark.parametrize("kind", THIRD)
def test_seeded_training_gives_the_third_releases_weights(cli, folder, kind):
    cli("train", *THIRD[kind]["flags"], "--out", "afresh")
    torch.testing.assert_close(first_numbers("afresh"), THIRD[kind]["weights"], atol=1e-3, rtol=0)


def test_the_third_releases_run_exams_and_ablations_open(cli, folder):
    shutil.copytree(RELEASED / "a0393a4/run", "out")
    err = cli("train", "--resume").err
    assert "at step 3" in err and "warning" not in err and "written again" not in err
    expected = THIRD["dflare"]["weights"]
    torch.testing.assert_close(first_numbers("out/dflare"), expected, atol=1e-3, rtol=0)
    results = [path.parent for path in Path("out/ablations").glob("*/result.json")]
    finished = [Path("out/finished", kind) for kind in THIRD]
    for names, runs, file in (
        (finished, finished, "exam.json"),
        (["out/ablations"], results, "result.json"),
    ):
        done = cli("ablate", "--json", "--compare", *names)
        stored = (read_json(run / file) for run in runs)
        taus = sorted(sum(x["tokens"]) / sum(x["rounds"]) for x in stored)
        assert sorted(row["tau"] for row in json_lines(done.out)) == pytest.approx(taus)
        assert "takes it now" not in done.err


def test_an_edit_that_was_recorded_under_an_older_path_is_still_known(cli, folder):
    shutil.copytree(RELEASED / "a0393a4/run", "out")
    edit_json(Path("out/dflare/code.json"), edits={"extras.py": "0"})
    short = ("--target", "reference/target", "--prompt", "Hi", "--max-new-tokens", 2)
    assert "another beyond/extras.py" in cli("sample", "--drafter", "out/dflare", *short).err
