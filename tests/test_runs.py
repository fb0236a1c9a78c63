"""Nothing is lost: resuming, signals, kills, a full disk, and a loss that is not finite."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    TINY,
    at_step,
    edit_json,
    json_lines,
    official_keys,
    same_tensors,
    weights,
)

import train
from data.store import read_shards
from errors import run
from formats.checkpoint import load_extras, load_target
from support import files

STATE = "state.tensors"


def same_run(one, other):
    names = (STATE, "model.safetensors", "extras.tensors")
    return all(same_tensors(weights(one, name), weights(other, name)) for name in names)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_20_steps_equal_10_a_signal_and_10_more(cli, monkeypatch, number):
    cli("train", *TINY, "--steps", 20, "--out", "whole")
    with monkeypatch.context() as patch:
        at_step(patch, 10, lambda run: signal.raise_signal(number))
        stopped = cli("train", *TINY, "--steps", 20, ok=False)
    assert stopped.code == 128 + number and "saved step 10" in stopped.err
    assert not same_run("whole", "out/dflare")
    assert "has --batch 4, not 2" in cli("train", "--resume", "--batch", 2, ok=False).err
    assert "at step 10" in cli("train", "--resume").err  # it remembers its flags
    assert same_run("whole", "out/dflare")


def test_the_seed_decides_the_weights(cli):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli("train", *TINY, "--steps", 3, "--out", out, "--seed", seed, "--data", f"data-{out}")
    assert same_run("a", "b") and not same_run("a", "c")


def child(folder, arguments):
    os.chdir(folder)
    torch.set_num_threads(1)
    sys.stderr = sys.stdout = open("child.log", "a", encoding="utf-8")  # noqa: SIM115
    os.environ["NANODFLASH_CACHE"] = "cache"
    run(lambda: train.main(arguments))


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
def test_twenty_kills_lose_nothing(cli, tmp_path):
    arguments = [*map(str, TINY), "--steps", "60", "--save-seconds", "0", "--device", "cpu"]
    arguments += ["--layers", "1"]
    cli("train", *arguments, "--out", "whole", "--data", "whole-data")
    forks = multiprocessing.get_context("forkserver")  # so that torch is imported only once
    forks.set_forkserver_preload(["torch._dynamo", "train"])
    rng, state, steps = random.Random(0), Path("out/dflare", STATE), []

    def stamp():
        return state.exists() and state.stat().st_mtime_ns

    for kill in range(20):
        stamps = {stamp()}
        process = forks.Process(target=child, args=(tmp_path, [*arguments, "--resume"]))
        process.start()
        while kill % 4 and len(stamps) < 3 and process.is_alive():  # most kills hit the loop
            stamps.add(stamp())
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05 if kill % 4 else 0.4))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL), Path("child.log").read_text(
            encoding="utf-8"
        )
        if state.exists():
            steps.append(files.read_tensors(state)[1]["step"])
        if Path("out/dflare/config.json").exists():
            assert weights("out/dflare").keys() >= official_keys(1, flare=True)
    cli("train", *arguments, "--resume")
    assert steps == sorted(steps) and len(set(steps)) > 3
    assert same_run("whole", "out/dflare") and not list(Path("out/dflare").glob(".partial*"))
    log = json_lines(Path("out/dflare/log.jsonl").read_text(encoding="utf-8"))
    logged = [line["step"] for line in log if "loss" in line]
    assert logged == sorted(set(logged))


def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, monkeypatch):
    cli("train", *TINY, "--steps", 2)
    before = {path: path.read_bytes() for path in Path("out/dflare").glob("*.*tensors")}
    save, calls = files.save_file, itertools.count()

    def filling_up(tensors, path, metadata):
        if next(calls) == 2:  # the save's last tensors
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, metadata)

    monkeypatch.setattr(files, "save_file", filling_up)
    assert "No space left" in cli("train", "--resume", "--steps", 4, ok=False).err
    assert len(before) == 3 and all(path.read_bytes() == data for path, data in before.items())
    assert "after 4 steps" in cli("train", "--resume").out


def test_a_loss_that_is_not_finite_keeps_the_last_good_weights(cli, monkeypatch):
    with monkeypatch.context() as patch:
        at_step(
            patch,
            3,
            lambda run: setattr(
                run.optimizer, "step", lambda: run.model.drafter.norm.weight.data.fill_(torch.nan)
            ),
        )
        failed = cli("train", *TINY, "--steps", 8, "--save-seconds", 0, ok=False)
    assert "not finite at step 4" in failed.err and "weights of step 3" in failed.err
    assert all(tensor.isfinite().all() for tensor in weights("out/dflare").values())
    assert "a lower --lr" in failed.err
    cli("train", "--resume", "--lr", 1e-4)


def test_a_scratch_target_that_diverges_names_no_flag_that_it_ignores(cli, monkeypatch):
    at_step(monkeypatch, 0, lambda run: run.model.target.norm.weight.data.fill_(torch.nan))
    failed = cli("train", "--target", "scratch", "--text", __file__, "--steps", 4, ok=False)
    assert "not finite" in failed.err and "--lr" not in failed.err


def test_a_new_run_overwrites_nothing(cli, folder):
    cli("train", *TINY, "--steps", 1)
    for out in ("out/dflare", folder / "dflash", folder / "target"):
        before = weights(out)
        assert "already holds" in cli("train", *TINY, "--steps", 2, "--out", out, ok=False).err
        assert same_tensors(before, weights(out))
    assert (
        "already holds" in cli("train", *TINY, "--out", folder / "dflash", "--resume", ok=False).err
    )


@pytest.mark.parametrize("kind", ["dflash", "dflare"])
def test_a_warm_start_of_no_steps_saves_the_same_tensors(cli, kind):
    cli("train", *TINY, "--init", REFERENCE / kind, "--steps", 0)
    assert same_tensors(weights(REFERENCE / kind), weights(f"out/{kind}"))
    cli("train", *TINY, "--init", f"out/{kind}", "--steps", 2, "--out", "more")
    cli("train", *TINY, "--init", "more", "--steps", 0, "--out", "copy")
    more, copy = (weights(out, "extras.tensors") for out in ("more", "copy"))
    assert same_tensors(more | {"vocabulary": copy["vocabulary"]}, copy)


def test_a_warm_start_fits_the_draft_vocabulary_to_its_responses_once(cli):
    def vocabulary(out):
        return weights(out, "extras.tensors")["vocabulary"].tolist()

    cli("train", *TINY, "--steps", 0, "--vocabulary", 8, "--out", "old")
    tensors, notes = files.read_tensors(path := Path("old/extras.tensors"))
    files.tensor_file(tensors | {"vocabulary": torch.arange(8)}, notes)(path)
    cli("train", *TINY, "--steps", 1, "--init", "old", "--out", "new", "--data", "fresh")
    (data,) = Path("fresh").iterdir()
    samples = [x for shard in read_shards(data) for x in shard.samples][1:]  # one is held out
    seen = Counter(id for x in samples for id in {*x.tokens()[x.prompt_length :].tolist()})
    wanted = sorted({*seen, *range(8)}, key=lambda id: (-seen[id] - 1.5 * (id < 8), id))[:8]
    assert vocabulary("new") == sorted(wanted) != [*range(8)]
    assert not {"layers", "block"} & {*files.read_json(Path("new/exam.json"))["flags"]}

    shutil.copy(path, "new")
    cli("train", "--resume", "--out", "new", "--steps", 2)
    assert vocabulary("new") == [*range(8)]


def test_paper_trains_nothing_beyond_the_papers(cli):
    cli("train", *TINY, "--paper", "--steps", 2, "--drafter", "dflash", "--layers", 2)
    assert weights("out/dflash").keys() == official_keys(2, flare=False)
    assert not Path("out/dflash/extras.tensors").exists()
    kinds = {
        key.split(".")[-1] for key in weights("out/dflash", STATE) if key.startswith("optimizer")
    }
    assert kinds == {"step", "exp_avg", "exp_avg_sq"}


def test_only_a_drafter_of_self_written_prompts_has_a_window(cli):
    cli("train", *TINY, "--steps", 1, "--out", "own")
    Path("p.json").write_text('["def f(x):", "import os"]', encoding="utf-8")
    cli("train", *TINY, "--steps", 1, "--init", "own", "--prompts", "p.json", "--out", "given")
    config = load_target(REFERENCE / "target", CPU).config
    assert [load_extras(Path(name), config, CPU).window for name in ("own", "given")] == [12, 0]
    tensors, notes = files.read_tensors(path := Path("own/extras.tensors"))
    for wrong in (-1, 0.5, "all", None):
        files.tensor_file(tensors, notes | {"window": wrong})(path)
        assert "does not fit" in cli("sample", "--drafter", "./own", "--prompt", "x", ok=False).err


def test_later_formats_are_refused(cli):
    cli("train", *TINY, "--steps", 1)
    tensors, notes = files.read_tensors(extras := Path("out/dflare/extras.tensors"))
    assert notes["version"] == 2  # so that a release which knows no gate asks for an upgrade
    files.tensor_file(tensors, {"version": 3})(extras)
    assert "has format version 3" in cli("sample", "--prompt", "x", ok=False).err
    files.tensor_file(tensors, notes)(extras)
    for path in ("out/dflare/state.tensors", *Path("out/data").glob("*/*.tokens")):
        tensors, notes = files.read_tensors(Path(path))
        files.tensor_file(tensors, notes | {"version": 2})(Path(path))
        assert f"{path} has format version 2" in cli("train", "--resume", ok=False).err
        files.tensor_file(tensors, notes)(Path(path))
    edit_json(Path("out/dflare/training.json"), version=2)
    assert "training.json has format version 2" in cli("train", "--resume", ok=False).err


def test_two_processes_give_the_weights_of_one(cli):
    arguments = [*map(str, TINY), "--steps", "4", "--device", "cpu", "--layers", "1"]
    cli("train", *arguments, "--out", "one", "--data", "one-data")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    two = [ROOT / "train.py", *arguments, "--out", "two", "--micro-batch", "1"]
    subprocess.run([*torchrun, *two], check=True, timeout=120)
    assert len(list(Path("out/data").glob("*/*.tokens"))) == 2  # each wrote a shard
    assert weights("two").keys() == official_keys(1, flare=True)
    torch.testing.assert_close(weights("two", STATE), weights("one", STATE), atol=1e-4, rtol=1e-3)


def test_a_resumed_warm_start_keeps_its_shape(cli, folder):
    for out in ("whole", "resumed"):
        cli("train", *TINY, "--init", folder / "dflare", "--steps", 0, "--out", out)
    shutil.rmtree(folder / "dflare")
    cli("train", "--resume", "--out", "resumed", "--steps", 1)
    cli("train", "--resume", "--out", "resumed", "--steps", 2, "--init", folder / "dflare")
    configs = [Path(out, "config.json").read_bytes() for out in ("whole", "resumed")]
    assert configs[0] == configs[1] and not same_run("whole", "resumed")


def test_a_timed_run_resumed_by_steps_keeps_its_data(cli, monkeypatch):
    monkeypatch.setattr("trainer.setup.SAMPLES", 4)
    cli("train", *TINY, "--steps", 1)
    path = Path("out/dflare/training.json")
    edit_json(path, flags=files.read_json(path)["flags"] | {"samples": None, "steps": None})
    assert "data: 7 samples" in cli("train", "--resume", "--steps", 2).err


@pytest.mark.parametrize("name", ["training.json", "log.jsonl"])
def test_a_users_file_in_the_folder_is_kept(cli, name):
    Path(name).write_text('["Hi", "Ho"]', encoding="utf-8")
    assert "not a run's" in cli("train", *TINY, "--steps", 1, "--out", ".", ok=False).err
    assert Path(name).read_text(encoding="utf-8") == '["Hi", "Ho"]'


@pytest.mark.skipif(os.name != "posix", reason="needs lockf")
def test_two_runs_cannot_share_a_folder(cli):
    hold = "import os; os.lockf(os.open('.lock', os.O_WRONLY | os.O_CREAT), os.F_LOCK, 0)"
    command = [sys.executable, "-uc", f"{hold}; print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "another run" in cli("train", *TINY, "--steps", 1, "--out", ".", ok=False).err
        other.communicate(b"\n")
    cli("train", *TINY, "--steps", 1, "--out", ".")
