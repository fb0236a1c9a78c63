"""The ablations: a replay is real decoding, each row is what it says, and the grid resumes."""

from pathlib import Path

import pytest
import torch
from helpers import (
    REFERENCE,
    TINY,
    forward,
    json_lines,
    same_tensors,
    tiny_drafter,
    tiny_extras,
    tiny_target,
    weights,
)

import train
from ablate import ROWS
from beyond.trees import TreeProposer
from formats.locate import trained_drafters
from speculative import Decoder, Proposer
from support import release
from support.files import read_json
from support.measure import measure
from trainer.exam import replay
from trainer.runs import Run

FLAGS = ("--target", REFERENCE / "target", "--samples", 4, "--exam", 2, "--steps", 3, "--seeds", 2)


@pytest.fixture(autouse=True)
def short_responses(monkeypatch):
    main, short = train.main, ["--response-tokens=24", "--length=96", "--batch=2"]
    monkeypatch.setattr(train, "main", lambda words: main([*short, *words]))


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


def test_every_row_trains_another_drafter(cli):
    rows = json_lines(cli("ablate", *FLAGS, "--samples", 12, "--seeds", 1, "--json").out)
    assert [row["drafter"] for row in rows] == [*ROWS]
    exams = [read_json(path) for path in Path("out/ablations").glob("*/0/exam.json")]
    # The tiny target has 6 layers, and so 5 taps at most.
    assert len(exams) == len(ROWS) == 1 + len({exam["weights"] for exam in exams})
    assert not trained_drafters()  # which sample.py would take


def test_dflares_three_parts_together_are_dflare(cli):
    parts = ("--drafter", "dflash", "--fusion", "mix", "--own-kv", "--rising")
    cli("train", *TINY, "--steps", 3, "--out", "parts", *parts)
    cli("train", *TINY, "--steps", 3, "--out", "whole", "--taps", 5)
    assert same_tensors(weights("parts"), weights("whole"))
    assert "Drop --rising" in cli("train", "--init", "whole", "--rising", ok=False).err
    assert "Drop --no-decay" in cli("train", "--drafter=eagle3", "--no-decay", ok=False).err


def test_a_stopped_grid_goes_on_to_the_same_results(cli, monkeypatch):
    command, steps = ("ablate", *FLAGS, "--rows", "no-features", "--json"), []
    whole = cli(*command, "--out", "whole").out
    assert [(row["drafter"], row["seeds"]) for row in json_lines(whole)] == [
        ("dflash", 2),
        ("no-features", 2),
    ]
    record = Run.record

    def stopping(self, *figures):
        steps.append(self.step)
        self.signals += [15] * (len(steps) == 7)
        record(self, *figures)

    monkeypatch.setattr(Run, "record", stopping)
    cli(*command, ok=False)
    assert cli(*command).out == whole
    assert steps == [0, 1, 2, 3, 0, 1, 2, 2, 3, *[0, 1, 2, 3] * 2]
    assert "4.61 (Table 10)" in cli(*command[:-1]).out and len(steps) == 17

    hashes = release.hashes  # after an edit, all is measured again
    monkeypatch.setattr(release, "hashes", lambda *x: hashes(*x) | ({} if x else {"train.py": ""}))
    assert "runs your edits to train.py" in cli(*command).err and len(steps) == 17 + 16
