"""The ablations: a replay is real decoding, each row is what it says, and the grid resumes."""

from pathlib import Path

import pytest
import torch
from helpers import (
    REFERENCE,
    forward,
    json_lines,
    tiny_drafter,
    tiny_extras,
    tiny_target,
)

import ablate
from ablate import ROWS, AblateFlags, Experiment
from bench import summary
from beyond.trees import TreeProposer
from drafter import Drafter
from speculative import Decoder, Proposer
from support.measure import measure
from train import slot_weights
from trainer.exam import replay
from trainer.recipe import drafter_config
from trainer.runs import Run

SMALL = {"target": str(REFERENCE / "target"), "samples": 4, "held_out": 1, "steps": 3, "seeds": 2}
FLAGS = [word for name, value in SMALL.items() for word in ("--" + name.replace("_", "-"), value)]


@pytest.fixture(autouse=True)
def short_responses(monkeypatch):
    defaults = ablate.with_defaults

    def short(flags, *machine):
        flags.response_tokens, flags.length, flags.batch = 24, 96, 2
        return defaults(flags, *machine)

    monkeypatch.setattr(ablate, "with_defaults", short)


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


def test_each_part_of_dflare_comes_alone_and_together_they_are_dflare():
    experiment, progress = Experiment(AblateFlags(**SMALL, device="cpu")), torch.tensor(0.0)
    losses = {name: experiment.build(variant) for name, (variant, _) in ROWS.items()}

    def parts(name):
        keys, block = " ".join(losses[name].state_dict()), losses[name].drafter.config.block
        rising = losses[name].slot_weights(progress).equal(slot_weights(block, True, progress))
        return "fusion" in keys, "k_proj_target" in keys, rising

    names = ("dflash", "fusion", "own-kv", "rising-gamma", "dflare")
    assert [parts(name) for name in names] == [
        (0, 0, 0),
        (1, 0, 0),
        (0, 1, 0),
        (0, 0, 1),
        (1, 1, 1),
    ]
    experiment.recipe.drafter = "dflare"
    real = Drafter(drafter_config(experiment.recipe, experiment.target.config, experiment.chat))
    real.load_state_dict(losses["dflare"].drafter.state_dict())
    assert real.config == losses["dflare"].drafter.config
    assert losses["no-decay"].slot_weights(progress).tolist() == [1] * 15
    assert (
        len(losses["depth-4"].drafter.layers) == 4 and losses["block-4"].drafter.config.block == 4
    )


def test_a_stopped_grid_goes_on_to_the_same_results(cli, monkeypatch):
    command = ("ablate", *FLAGS, "--rows", "no-features", "--json")
    whole = cli(*command, "--out", "whole").out
    assert [(row["row"], len(row["taus"])) for row in json_lines(whole)] == [
        ("no-features", 2),
        ("dflash", 2),
    ]
    record, steps = Run.record, []

    def stopping(self, *figures):
        steps.append(self.step)
        self.signal = 15 * (len(steps) == 7)
        record(self, *figures)

    monkeypatch.setattr(Run, "record", stopping)
    cli(*command, ok=False)
    assert cli(*command).out == whole
    assert steps == [0, 1, 2, 3, 0, 1, 2, 2, 3, *[0, 1, 2, 3] * 2]
    assert "4.61 (Table 10)" in cli(*command[:-1]).out and len(steps) == 17

    next(Path("out/ablations").glob("*/result.json")).write_text('{"version": 1}', encoding="utf-8")
    assert "holds no τ" in cli(*command, ok=False).err


def test_a_difference_is_noise_unless_the_seeds_part():
    base = [2.0, 2.1, 2.2]
    assert summary("dflare", [2.15, 2.4, 2.5], base)["noise"]
    assert summary("dflare", [3.0], [2.0])["noise"]  # one seed has no spread
    worse = summary("dflare", [1.8, 1.89, 1.98], base)
    assert not worse["noise"] and worse["change"] == pytest.approx(-0.1)
