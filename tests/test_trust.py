"""A run says what its budget buys and what came of it, and what it stores is what it claims."""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import CPU, REFERENCE, ROOT, TINY, edit_json, greedy, json_lines, same_tensors, weights
from safetensors.torch import save_file

from beyond import held_out
from beyond.engine import Engine
from beyond.pace import Costs
from data import generate
from data.batches import Batches
from data.prepare import Source, prepare
from formats.chat import Chat, Prompt
from formats.checkpoint import load_target
from formats.hub import BUNDLED
from model import Target
from support import files
from trainer import forecast
from trainer.runs import Run

STATE, SHORT = "state.tensors", ("--prompt", "Hi", "--max-new-tokens", 2, "--paper")
SCRATCH = ("--target", "scratch", "--text", ROOT / "model.py")
SMALL = ("--samples", 4, "--response-tokens", 8, "--layers", 1, "--block", 3)


def stop_at(patch, step):
    record = Run.record

    def stopping(run, *figures):
        run.signals += [signal.SIGTERM] * (run.step == step)
        record(run, *figures)

    patch.setattr(Run, "record", stopping)


@pytest.fixture
def stopped(cli, monkeypatch, folder):
    """out/dflare, stopped half way; and `whole`, the same run to its end."""
    flags = (*TINY, "--target", folder / "target", "--steps", 4, "--seed", 3)
    cli("train", *flags, "--out", "whole")
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        cli("train", *flags, ok=False)


def goes_on(cli, *flags):
    cli("train", "--resume", *flags)
    names = (STATE, "model.safetensors", "extras.tensors")
    return all(same_tensors(weights("whole", n), weights("out/dflare", n)) for n in names)


@pytest.mark.parametrize("token_seconds, hopeless", [(1e-5, False), (0.02, True)])
def test_the_forecast_comes_before_any_data(cli, monkeypatch, token_seconds, hopeless):
    monkeypatch.setattr(forecast, "_time_token", lambda *_: token_seconds)
    monkeypatch.setattr(forecast, "_time_step", lambda *_: 0.1)
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    monkeypatch.setattr("trainer.responses.prepare", lambda *_: sys.exit(1))
    err = cli("train", *TINY[:2], "--minutes", 2, "--exam", 0, ok=False).err
    samples, tokens, steps = (
        int(n.replace(",", "")) for n in re.findall(r"[\d,]{2,}", err.split("forecast")[1])[:3]
    )
    assert tokens == pytest.approx(samples * 144, rel=0.05) and 450 < steps < 540
    assert 60 / 300 < samples * token_seconds < 60 / 160
    assert ("too little to beat lookup" in err and "--minutes 30" in err) == hopeless


def test_the_forecast_spends_no_time_on_prepared_data(cli, monkeypatch):
    cli("train", *TINY, "--steps", 0, "--out", "first")
    monkeypatch.setattr(forecast, "_time_token", lambda *_: 1.0)  # a sample would take a minute
    monkeypatch.setattr(forecast, "_time_step", lambda *_: 0.1)
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    monkeypatch.setattr("trainer.responses.prepare", lambda *_: sys.exit(1))
    err = cli("train", *TINY, "--minutes", 2, ok=False).err
    assert re.search(r"about 8 samples, .* and 1,[01]\d\d steps", err)


def test_long_prompts_are_read_in_whole_passes(monkeypatch):
    target, chat, passes = load_target(REFERENCE / "target", CPU), Chat(REFERENCE / "target"), []
    prompts = [Prompt.of("Tom has " + "many " * n + "pens.") for n in (150, 3, 40, 90)]
    rows, forward = [Source(target, chat, prompts, 6, 900).row(i) for i in range(4)], Target.forward
    with monkeypatch.context() as patch:
        patch.setattr(Target, "forward", lambda *a: passes.append(1) or forward(*a))
        features = generate.write_rows(target, rows, (0, 3), lambda: True)
    assert len(passes) < 40
    for row, found in zip(rows, features, strict=True):
        assert row.tokens[row.prompt_length :] == greedy(target, row.tokens[: row.prompt_length], 6)
        expected = generate.batch_features(target, torch.tensor([row.tokens[:-1]]), (0, 3))[0]
        torch.testing.assert_close(found[:-1], expected, atol=1e-2, rtol=1e-2)


def test_the_report_sets_the_drafter_beside_lookup_or_gives_no_figure(cli, monkeypatch, reports):
    monkeypatch.setattr(
        "beyond.held_out.speed", lambda results: sum(results[0].accepted) / len(results[0].accepted)
    )
    monkeypatch.setattr(Engine, "costs", lambda *_: Costs(0.1, 0.01, {1: 1.0, 2: 1.1, 4: 1.2}))
    out = cli("train", *TINY, "--steps", 0).out
    assert re.search(r"lookup alone has τ \d.*the drafter adds nothing", out)
    out = cli("train", *TINY, "--steps", 0, "--init", REFERENCE / "dflare", "--out", "good").out
    assert "lookup alone has τ" in out and "adds nothing" not in out
    monkeypatch.setattr(held_out, "FEWEST_ROUNDS", 500)
    out = cli("train", *TINY, "--steps", 0, "--out", "dflash", "--exam", 0).out
    assert "too few rounds" in out and "τ" not in out
    _, _, *arguments = shlex.split(out.split("next: ")[1])
    assert "drafter dflash (DFlare)" in cli("sample", *arguments, "--max-new-tokens", 2).err


def test_a_drafter_weaker_than_the_bundled_one_is_named(cli, smol, monkeypatch):
    Path("p.txt").write_text(
        "Write a Python function that adds.\nWrite a Python function that sorts.", encoding="utf-8"
    )
    cli("train", "--steps", 0, "--prompts", "p.txt", "--response-tokens", 24, "--batch", 1)
    assert re.search(
        r"weaker than the bundled drafter \(τ.*--drafter bundled", cli("sample", *SHORT).err
    )
    Path("out/dflare/log.jsonl").write_text(
        '{"replayed_tau": 3, "bundled_tau": 2}', encoding="utf-8"
    )
    assert "bundled" not in cli("sample", *SHORT).err


def test_samples_that_a_deadline_cut_serve_no_other_run(cli):
    source = Source(
        load_target(REFERENCE / "target", CPU), Chat(REFERENCE / "target"), None, 12, 64
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "data.prepare.write_rows", lambda *a: generate.write_rows(*a[:3], lambda: False)
        )
        (cut,) = prepare(source, Path("out/data", source.key()), (), 0, 8)
    assert all(sample.length - sample.prompt_length < 12 for sample in cut.samples)
    for out, data in (("dirty", "out/data"), ("clean", "clean-data")):
        cli("train", *TINY, "--steps", 2, "--out", out, "--data", data)
    assert same_tensors(weights("dirty", STATE), weights("clean", STATE))


def test_data_of_another_dtype_is_not_reused(cli):
    cli("train", *TINY, "--steps", 0, "--dtype", "bfloat16", "--out", "half")
    assert "reusing" not in cli("train", *TINY, "--steps", 0).err


@pytest.mark.parametrize("released", [False, True])
def test_a_run_refuses_a_target_whose_weights_were_replaced(cli, folder, stopped, released):
    if released:  # its records have no hash
        data = files.read_json(Path("out/dflare/training.json"))["data"]
        edit_json(Path("out/dflare/training.json"), data={k: data[k] for k in ("key", "shards")})
    stored, before = weights(folder / "target"), weights("out/dflare", STATE)
    stored["model.norm.weight"] *= -1 if released else 1.01
    save_file(stored, folder / "target/model.safetensors")
    assert "is not the target that" in cli("train", "--resume", ok=False).err
    assert same_tensors(before, weights("out/dflare", STATE))


def test_a_moved_target_is_named_anew(cli, folder, stopped):
    shutil.move(folder / "target", "moved")
    assert "has moved. Name it with --target" in cli("sample", *SHORT, ok=False).err
    err = cli("sample", *SHORT, "--target", "moved").err
    assert "drafter out/dflare" in err and "warning" not in err
    assert goes_on(cli, "--target", "moved") and "drafter out/dflare" in cli("sample", *SHORT).err


def test_lost_data_and_a_cut_drafter_are_written_again(cli, stopped):
    shutil.rmtree("out/data")
    for name in ("model.safetensors", "extras.tensors"):
        os.truncate(f"out/dflare/{name}", 300)
    assert goes_on(cli)


def test_a_flag_typed_at_its_default_counts(cli, stopped):
    assert "has --seed 3, not 0" in cli("train", "--resume", "--seed", 0, ok=False).err
    cli("train", "--resume", "--evaluations", 9)
    cli("train", "--resume", "--evaluations", 4)
    assert files.read_json(Path("out/dflare/training.json"))["flags"]["evaluations"] == 4


def test_a_scratch_run_keeps_its_flags_explains_its_target_and_can_move(cli, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        assert (
            "with --resume --out out/scratch/"
            in cli("train", *SCRATCH, *SMALL, "--steps", 2, ok=False).err
        )
    (out,) = Path("out/scratch").glob("*/dflare")
    assert "after 2 steps" in cli("train", *SCRATCH[:2], "--resume", "--out", out).out
    assert len([*Path("out/scratch").iterdir()]) == 1  # it has remembered its --text
    err = cli("train", *SCRATCH, *SMALL, "--steps", 1, "--out", "other").err
    assert "sized for 0.02 minutes. For a new one, delete it" in err
    monkeypatch.chdir("..")
    monkeypatch.chdir(shutil.move("project", "moved"))
    for flags in ((), SCRATCH[:2]):
        assert "(DFlare)" in cli("sample", *SHORT, *flags).err
    assert "after 3 steps" in cli("train", *SCRATCH, "--resume", "--steps", 3).out


def test_init_keeps_its_target_and_refuses_what_it_cannot_obey(cli):
    cli("train", *TINY, "--steps", 0)
    err = cli("train", *TINY[2:], "--steps", 0, "--init", "out/dflare", "--out", "more").err
    assert f"for {REFERENCE / 'target'}" in err
    assert "Drop --vocabulary" in cli("train", "--init", BUNDLED, "--vocabulary", 9, ok=False).err


@pytest.mark.parametrize(
    "pattern", ["dflare/state.tensors", "dflare/extras.tensors", "data/*/*.tokens"]
)
def test_damaged_notes_get_one_line(cli, stopped, pattern):
    (path,) = Path("out").glob(pattern)
    whole = path.read_bytes()
    for old, new in (
        (b'"{\\"version', b'"[\\"version'),
        (b'\\"step', b'\\"stop'),
        (b"samples", b"simples"),
    ):
        if old in whole:
            path.write_bytes(whole.replace(old, new, 1))
            command = ("sample", *SHORT) if "extras" in pattern else ("train", "--resume")
            assert f"error: {path} is damaged" in cli(*command, ok=False).err


@pytest.mark.parametrize("change", [{"steps": "30"}, {"lr": -1}, {"paper": "no"}, {"seed": None}])
def test_a_damaged_record_gets_one_line(cli, change):
    cli("train", *TINY, "--steps", 0)
    path = Path("out/dflare/training.json")
    edit_json(path, flags=files.read_json(path)["flags"] | change)
    assert f"{next(iter(change))} cannot be" in cli("train", "--resume", ok=False).err


def test_damaged_timings_are_taken_again(cli):
    command = ("sample", *TINY[:2], "--prompt", "a a a", "--max-new-tokens", 9, "--json")
    expected = json_lines(cli(*command).out)[0]["token_ids"]
    (path,) = Path("cache/timings").iterdir()
    edit_json(path, times=[1.0])
    assert json_lines(cli(*command).out)[0]["token_ids"] == expected
    assert len(json.loads(path.read_bytes())["times"]) > 5


@pytest.mark.skipif(os.name != "posix", reason="needs process ids")
def test_nothing_is_wasted():
    source = Source(
        load_target(REFERENCE / "target", CPU), Chat(REFERENCE / "target"), None, 12, 64
    )
    dead, alive = Path("data/.partial-99999999"), Path(f"data/.partial-{os.getppid()}")
    for aside in (dead, alive):
        aside.mkdir(parents=True)
    (shard,) = prepare(source, Path("data"), (), 0, 2)
    assert alive.exists() and not dead.exists()
    ((batch, _),) = Batches(shard.samples, source.target, (0,), None, 2, 512, 0, [range(2)])(0)
    assert batch.anchors.shape == (2, 11)


def test_the_targets_weights_are_hashed_once(cli, folder, monkeypatch):
    hashed, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda f, n: hashed.append(f.name) or digest(f, n))
    cli("train", *TINY, "--target", folder / "target", "--length", 128, "--passes", 1, "--steps", 3)
    assert len(hashed) == len(set(hashed)) == 3  # with its tokenizer, and the drafter
