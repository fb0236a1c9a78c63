"""The ablations: a replay is real decoding, each row is what it says, and the grid resumes."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    REFERENCE,
    ROOT,
    TINY,
    copy_source,
    forward,
    json_lines,
    same_tensors,
    tiny_drafter,
    tiny_extras,
    tiny_target,
    weights,
)

import ablate
from ablate import ROWS
from beyond.trees import TreeProposer
from formats.locate import trained_drafters
from speculative import Decoder, Proposer
from support import release
from support.measure import measure
from trainer.exam import replay

SHORT = "--response-tokens 24 --length 96 --batch 2"
FLAGS = ("--target", REFERENCE / "target", "--samples", 4, "--exam", 2, "--steps", 3, "--json")
FLAGS += (f"--base={SHORT}",)
DIFF = """--- a/drafter.py
+++ b/drafter.py
@@ -81,1 +81,2 @@
+    own_block = own_block & (key - S <= query)
     return before_anchor | own_block
"""


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tree", [False, True])
def test_a_replay_has_the_rounds_of_real_decoding(tree, seed):
    torch.manual_seed(seed)
    target, prompt = tiny_target(vocab=4), [1, 2, 3]
    drafter = tiny_drafter(target)
    extras = tiny_extras(drafter)
    proposer = TreeProposer(target, drafter, extras, 6) if tree else Proposer(target, drafter)
    real = measure(Decoder(target, proposer).generate(prompt, 60))
    text = prompt + real.token_ids
    played = replay(proposer, torch.tensor(text), forward(target, text, proposer.taps)[1], 3)
    assert played.accepted == real.accepted and max(real.accepted) > 1


def test_a_row_can_have_the_papers_training(cli):
    (row,) = ablate._rows(ablate.AblateFlags(rows=["dflash"], base=["--paper"])).values()
    assert "saved" in cli("train", *TINY, "--steps=1", "--paper", *row).out


def test_every_row_trains_another_drafter(cli):
    found = set()
    for index, row in enumerate(ablate._rows(ablate.AblateFlags(samples=12)).values()):
        cli(
            "train",
            *TINY,
            "--samples=12",
            "--steps=2",
            "--exam=0",
            "--evaluations=0",
            *row,
            "--out",
            index,
        )
        found.add(Path(str(index), "model.safetensors").read_bytes())
    assert len(found) == len(ROWS) - 1  # the tiny target has 6 layers, and so never 9 taps


def test_dflares_three_parts_together_are_dflare(cli):
    parts = ("--drafter", "dflash", "--fusion", "mix", "--own-kv", "--rising")
    cli("train", *TINY, "--steps", 3, "--out", "parts", *parts)
    cli("train", *TINY, "--steps", 3, "--out", "whole", "--taps", 5)
    assert same_tensors(weights("parts"), weights("whole"))
    assert "Drop --rising" in cli("train", "--init", "whole", "--rising", ok=False).err
    assert "Drop --no-decay" in cli("train", "--drafter=eagle3", "--no-decay", ok=False).err


def test_an_idea_is_judged_aside_and_the_grid_reuses_its_runs(cli):
    before, flags = (
        release.sealed(),
        (*FLAGS, "--seeds", 1, f"--base={SHORT} --drafter dflash --head-width 0"),
    )
    Path("mine.diff").write_text(DIFF, encoding="utf-8")
    base, idea = json_lines(cli("ablate", *flags, "--idea", "mine.diff --lr 0.01").out)
    assert idea["differs"] == {"--lr": "0.003 → 0.01", "code": "drafter.py"}
    release._source.cache_clear()
    assert release.sealed() == before and not trained_drafters()  # which sample.py would take
    assert len([*Path("out/data").iterdir()]) == 1
    done = cli("ablate", *FLAGS, "--seeds", 1, "--rows", "no-features")
    first, second = json_lines(done.out)
    assert first["taus"] == base["taus"] and done.err.count("train.py") == 1
    assert "dflash: reusing out" in done.err and "no-features: train.py" in done.err
    assert second["paper"] == "4.61 (Table 10)" and second["differs"] == {"--taps": "5 → 0"}


@pytest.mark.parametrize("idea, warns", [("mine.diff", False), ("--rising", True)])
def test_only_an_edit_that_stays_in_the_baseline_is_warned_of(monkeypatch, capsys, idea, warns):
    clone = copy_source(Path("clone").absolute())
    (clone / "bundled").mkdir()
    subprocess.run(["git", "apply"], input=DIFF.encode(), cwd=clone, check=True)
    Path("mine.diff").write_text(DIFF, encoding="utf-8")
    monkeypatch.setattr("lab.trials.ROOT", clone)
    ablate.train_all(ablate.AblateFlags(idea=[[idea]], seeds=0))
    assert ("baseline has your edits to drafter.py." in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    "idea, cause",
    [
        ("absent.diff", "absent.diff"),
        ("stale.diff", "stale.diff.*drafter.py"),
        ("idle.diff", "changes no code"),
    ]
    + [("--layers many", "--layers"), ("'", "--idea"), ("--seed 1", "--seed")],
)
def test_a_wrong_idea_is_named_before_any_run(cli, idea, cause):
    Path("stale.diff").write_text(DIFF.replace("before_anchor", "gone"), encoding="utf-8")
    Path("idle.diff").write_text(DIFF.replace("+    own", "+    # own"), encoding="utf-8")
    err = cli("ablate", *FLAGS, "--idea=--rising", f"--idea={idea}", ok=False).err
    assert re.search(cause, err) and err.count("\n") == 1 and not Path("out").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a process group")
def test_a_stopped_comparison_goes_on_where_it_was(cli):
    flags = (*FLAGS, "--steps", 60, "--seeds", 1, "--idea=", "--device", "cpu")
    command = [sys.executable, ROOT / "ablate.py", *map(str, flags)]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE) as process:
        while not [*Path("out").glob("ablations/*/0/config.json")]:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert b"repeat your command" in process.stderr.read() and process.wait()
    _, same = json_lines(cli("ablate", *flags).out)
    assert same["verdict"] == "the weights are identical"
    cli(
        "train",
        *TINY[:2],
        "--samples=4",
        "--steps=60",
        "--exam=0",
        "--evaluations=0",
        *SHORT.split(),
        "--out=whole",
    )
    assert same_tensors(weights("whole"), weights(*Path("out").glob("ablations/*/0")))
