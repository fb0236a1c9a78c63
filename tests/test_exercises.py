"""The answers to the tour's exercises, with each edit applied as its diff has it."""

import runpy
import shutil
import statistics
import subprocess

import pytest
import torch
from helpers import CPU, ROOT, forward, tiny_drafter, tiny_target

import speculative
from drafter import Drafter
from formats.chat import Chat, Prompt
from formats.checkpoint import load_drafter, load_target
from train import slot_weights


def edited(number, file):
    shutil.copy(ROOT / file, file)
    diff = ROOT / f"docs/exercises/{number}.diff"
    subprocess.run(["git", "--git-dir=none", "apply", diff], check=True)
    return runpy.run_path(file)


def decoded(real, speculate=speculative.speculate, tokens=40):
    first, *rounds = speculate(*real, tokens)
    return sum(rounds, first), statistics.mean(map(len, rounds[:-1]))  # the last is cut short


@pytest.fixture(scope="module")
def real(smol):
    target = load_target(smol, CPU)
    prompt = Chat(smol).encode(Prompt.of("Write a Python function that sorts a list."))
    return target, load_drafter(ROOT / "bundled", target.config, CPU), prompt


@pytest.fixture(scope="module")
def before(real):
    return decoded(real)


def test_1_keeping_every_draft(real, before):
    text, tau = decoded(real, edited(1, "speculative.py")["speculate"])
    assert tau == 8 and text != before[0]


def test_2_three_drafts(real, before):
    text, tau = decoded(real, edited(2, "speculative.py")["speculate"])
    assert tau < 4 < before[1] and text == before[0]


def test_3_drawing_from_p_after_a_miss():
    target, prompt, draws = tiny_target(vocab=4), [1, 2, 3], 150
    drafter, drafted = tiny_drafter(target, block=2), []
    target.lm_head.weight *= 0.01  # the target has no favourite,
    drafter.norm.weight *= 1000  # and the drafter is sure
    drafter.register_forward_hook(lambda _, __, hidden: drafted.append(hidden[0, 0, 0]))

    def excess(speculate):
        """Of the tokens with q > p, in standard errors."""
        found = []
        for seed in range(draws):
            first, second = sum(speculate(target, drafter, prompt, 2, 1.0, seed=seed), [])
            p = forward(target, [*prompt, first])[0][-1].softmax(0)
            favoured = target.lm_head(drafted[-1]).softmax(0) > p
            found.append(float(favoured[second]) - float(p[favoured].sum()))
        return statistics.mean(found) / statistics.stdev(found) * draws**0.5

    assert abs(excess(speculative.speculate)) < 3 < excess(edited(3, "speculative.py")["speculate"])


def test_4_one_position_of_context(real, before, monkeypatch):
    monkeypatch.setattr(speculative, "block_mask", edited(4, "drafter.py")["block_mask"])
    text, tau = decoded(real)
    assert tau < 2 / 3 * before[1] and text == before[0]


def test_5_one_weight_for_all_slots():
    found = [slot_weights(5, True, torch.tensor(progress)) for progress in (0.0, 1.0)]
    found.append(edited(5, "train.py")["slot_weights"](5, True, torch.tensor(0.0)))
    assert [f"{weights[-1] / weights.sum():.0%}" for weights in found] == ["8%", "15%", "25%"]


def test_6_what_dflares_layers_read(real, monkeypatch):
    target, drafter, prompt = real
    sizes = forward(target, prompt, taps := drafter.config.taps)[1].norm(dim=-1).median(0).values
    read = drafter.layer_fusion_weights.softmax(-1) * sizes
    first, second = (dict(zip(taps, row / row.sum(), strict=True)) for row in read)
    assert first[20] + first[24] > 2 / 3 and max(second.values()) < 1 / 3
    assert second[1] > 0.1 > first[1]
    before = decoded(real, tokens=256)  # as the exercise's command: a few rounds would not tell
    monkeypatch.setattr(Drafter, "fuse", edited(6, "drafter.py")["Drafter"].fuse)
    text, tau = decoded(real, tokens=256)
    assert tau < before[1] and text == before[0]
