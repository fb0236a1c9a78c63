"""What a run stores: nothing leaks, no damage passes for sound, and nothing sound is lost."""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import REFERENCE, TINY, at_step, same_tensors, weights
from test_folders import say, write

from sample import load
from support import files

SHORT = ("--prompt", "Hi", "--max-new-tokens", 2, "--paper")
QUICK = (*TINY, "--evaluations", 0)


@pytest.mark.parametrize("kind", ["dflare", "eagle3"])
def test_nothing_that_is_shared_holds_a_path(cli, kind, monkeypatch):
    target = shutil.copytree(REFERENCE / "target", Path("home/alice/mine").absolute())
    prompts = write(target.parent / "p.txt", "One?\nTwo?\nSix?")
    cli(
        "train",
        *QUICK,
        "--target",
        target,
        "--prompts",
        prompts,
        "--data",
        target.parent / "data",
        "--steps",
        1,
        "--drafter",
        kind,
    )
    load().save_drafter("saved")
    for path in (*Path("out", kind).iterdir(), *Path("saved").iterdir()):
        assert (b"alice" in path.read_bytes()) == (path.name in ("target.json", "training.json"))

    shutil.move(Path("out", kind), "moved")
    assert f"target {target}," in cli("sample", "--drafter", "moved", *SHORT).err
    Path("moved/target.json").unlink()  # as whoever it is shared with has it
    for command in (("sample", "--drafter", "moved", *SHORT), ("train", "--init", "moved")):
        assert "has moved. Name it with --target" in cli(*command, ok=False).err
    assert "warning" not in cli("sample", "--drafter", "moved", "--target", target, *SHORT).err


def test_a_drafter_finds_a_target_that_moved_with_it(cli, folder):
    cli("train", *QUICK, "--target", "reference/target", "--steps", 0, "--out", "reference/mine")
    shutil.move("reference", "renamed")
    assert "renamed/target," in cli("sample", "--drafter", "renamed/mine", *SHORT).err


@pytest.fixture
def stopped(cli, monkeypatch):
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda run: run.signals.append(15))
        cli("train", *QUICK, "--steps", 4, ok=False)
    return lambda: {path: path.read_bytes() for path in Path("out/dflare").iterdir()}


def flip(path, place=0.7):
    data = bytearray(path.read_bytes())
    data[int(len(data) * place)] ^= 1
    path.write_bytes(data)


def step_back(path):
    path.write_bytes(path.read_bytes().replace(b'step\\": 2', b'step\\": 1'))


@pytest.mark.parametrize(
    "pattern, damage, fix",
    [
        ("dflare/state.tensors", x, "--init out/dflare")
        for x in (flip, step_back, lambda p: os.truncate(p, 999))
    ]
    + [
        ("data/*/*.layer1", flip, "Delete out/data/"),
        ("dflare/training.json", Path.unlink, "is missing."),
    ],
)
def test_damage_stops_a_resumed_run_before_it_writes(cli, stopped, pattern, damage, fix):
    damage(path := next(Path("out").glob(pattern)))
    before, err = stopped(), cli("train", "--resume", ok=False).err
    assert f"error: {path} is " in err and fix in err and stopped() == before


def test_a_new_run_takes_no_damaged_features(cli, stopped):
    flip(next(Path("out").glob("data/*/*.layer1")))
    assert "is damaged. Delete" in cli("train", *QUICK, "--steps", 1, "--out", "new", ok=False).err


@pytest.mark.parametrize(
    "name, damage",
    [("extras.tensors", lambda p: flip(p, 0.01)), ("code.json", lambda p: os.truncate(p, 9))],
)
def test_what_the_state_does_not_need_stops_nothing(cli, stopped, name, damage):
    cli("train", *QUICK, "--steps", 4, "--out", "whole")
    damage(Path("out/dflare", name))
    assert "damaged" in cli("sample", *SHORT, ok=name == "code.json").err
    assert "damaged" in cli("train", "--resume").err
    assert all(
        same_tensors(weights("whole", x), weights("out/dflare", x))
        for x in ("state.tensors", "extras.tensors")
    )


def test_a_resumed_run_notices_that_its_prompts_are_others(cli):
    cli("train", *QUICK, "--steps", 1, "--prompts", write("p.txt", "One?\nTwo?\nSix?"))
    shutil.rmtree("out/data")
    assert "have changed" not in cli("train", "--resume", "--steps", 2).err
    shutil.rmtree("out/data"), write("p.txt", "Ten?\nTwo?\nSix?")
    assert "have changed" in cli("train", "--resume", "--steps", 3).err


def test_a_typed_dtype_is_remembered(cli):
    flags = (*QUICK, "--dtype", "bfloat16", "--no-tune")
    cli("train", *flags, "--steps", 1)
    assert "bfloat16, untuned" in cli("train", "--resume", "--steps", 2).err
    assert "float32, untuned" in cli("train", "--resume", "--steps", 3, "--dtype", "float32").err


def test_rows_that_cannot_be_answered_are_skipped_and_counted(cli, folder):
    refusing = "{% if 'secret' in messages[0].content or messages[1] %}"
    refusing += "{{ raise_exception('not that') }}{% endif %}"
    template = folder / "target/chat_template.jinja"
    write(template, refusing + template.read_text(encoding="utf-8"))
    bad = ["a secret", [say("user", "a"), say("user", "b")], "~" * 100, "~" * 2000]
    bad.append([say("user", [{"type": "image_url", "image_url": "a.png"}])])
    flags = ("train", *QUICK, "--target", folder / "target", "--steps", 0, "--prompts")
    err = cli(*flags, write("p.json", ["One?", "Two?", "Six?", *bad])).err
    assert "skipping 4 prompts" in err and "not that" in err and "data: 2 samples" in err
    assert "not that" in cli(*flags, write("q.json", bad), "--out", "none", ok=False).err


@pytest.mark.parametrize(
    "flags, warned", [((2, 512), True), ((150, 8), True), ((150, 2000), False)]
)
def test_too_short_a_run_is_warned(cli, monkeypatch, flags, warned):
    monkeypatch.setattr("trainer.responses.prepare", lambda *_: sys.exit(1))
    err = cli("train", *TINY, "--steps", flags[0], "--samples", flags[1], ok=False).err
    assert ("too little to beat lookup" in err) == warned


@pytest.mark.parametrize("cache", ["a-file", "a-file/below", "cache"])
def test_the_exam_needs_no_cache(cli, monkeypatch, cache):
    write("a-file", ""), write("cache/exams", "")
    monkeypatch.setenv("NANODFLASH_CACHE", cache)
    assert "exam, with" in cli("train", *TINY, "--steps", 1).out


@pytest.mark.parametrize("damage", [lambda p: os.truncate(p, 50), lambda p: flip(p, 0.99)])
def test_the_exams_damaged_answers_are_written_again(cli, damage):
    cli("train", *QUICK, "--steps", 1, "--out", "first")
    damage(*Path("cache/exams").glob("*/*.tokens"))
    cli("train", *QUICK, "--steps", 1, "--out", "second")
    assert Path("first/exam.json").read_bytes() == Path("second/exam.json").read_bytes()


def test_windows_locks_a_folder_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "msvcrt", windows := mock.Mock())
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        files.lock(Path("ours")), files.lock(Path("ours"))
        windows.locking.side_effect = PermissionError
        with pytest.raises(Exception, match="another run is using theirs"):
            files.lock(Path("theirs"))
    assert windows.locking.call_count == 2
