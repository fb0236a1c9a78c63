"""What a student runs: --reference, training in one function, and the tour."""

import copy
import functools
import math
import re
import shlex
import statistics
from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    forward,
    json_lines,
    recorded,
    reference,
    tiny_drafter,
    tiny_target,
)

import sample
import speculative
from data.batches import Batch
from errors import UserError
from lab.peers import Peers
from sampler import Sampler
from support.flags import BenchFlags, SampleFlags, parse
from train import DraftLoss, train_drafter

CASE = recorded()[0]
TOUR = (ROOT / "docs/tour.py").read_text(encoding="utf-8")


def models(kind="dflare"):
    return "--target", REFERENCE / "target", "--drafter", REFERENCE / kind


@pytest.mark.parametrize("kind", ["dflash", "dflare"])
@pytest.mark.parametrize("more", [(), ("--stop", " of")])
def test_greedily_the_reference_has_the_papers_tokens_and_rounds(cli, kind, more):
    Path("p.txt").write_text("\n".join(case["prompt"] for case in recorded()), encoding="utf-8")
    flags = (
        *models(kind),
        "--prompts",
        "p.txt",
        "--json",
        "--trace",
        "--max-new-tokens",
        30,
        *more,
    )
    found = []
    for way in ("--paper", "--reference"):
        done = cli("sample", *flags, way)
        rounds = [(line["token_ids"], line["accepted"]) for line in json_lines(done.out)]
        found.append((rounds, re.findall(r"(?m)^(?:anchor|  ).*", done.err)))
    assert found[0] == found[1] and any("kept   3" in line for line in found[0][1])


def test_the_seed_and_the_sampling_flags_reach_it(cli):
    def answers(*flags):
        given = (*models(), "--reference", "--prompt", "Hi", "--json", "--max-new-tokens", 12)
        return [line["text"] for line in json_lines(cli("sample", *given, *flags).out)]

    warm = ("--temperature", 1.5, "--num-samples", 2)
    assert answers(*warm) == answers(*warm)
    assert len({*answers(*warm), *answers(*warm, "--seed", 1)}) == 4
    assert answers(*warm, "--top-k", 1) == answers(*warm, "--top-p", 0.01) == answers() * 2


def test_an_edit_to_speculate_is_what_runs_and_is_timed(cli, monkeypatch):
    bench = (
        "bench",
        *models(),
        "--methods",
        "reference",
        "paper",
        "--json",
        "--max-new-tokens",
        16,
    )
    _, ours, paper = json_lines(cli(*bench).out)
    assert ours["identical"] == 3 and ours["tokens_per_second"] > 0
    assert [ours[k] for k in ("tau", "accepted_by_slot")] == [
        paper["tau"],
        paper["accepted_by_slot"],
    ]
    monkeypatch.setattr(speculative, "speculate", lambda *_, **__: iter([[7], [8, 9]]))
    assert json_lines(cli(*bench).out)[1]["identical"] == 0
    (line,) = json_lines(cli("sample", *models(), "--reference", "--prompt", "Hi", "--json").out)
    assert line["token_ids"] == [7, 8, 9]


@pytest.mark.parametrize(
    "flags",
    ["--tree-size 4", "--proposer lookup", "--compile", "--min-p 0.1", "--repetition-penalty 2"]
    + ["--recalibrate", "--drafter none", "--drafter lookup", f"--drafter {REFERENCE / 'target'}"],
)
def test_a_flag_that_the_reference_cannot_obey_is_refused_by_name(cli, flags):
    name, *value = flags.split(" ", 1)
    err = cli("sample", *models(), "--reference", "--prompt", "Hi", name, *value, ok=False).err
    assert name in err.splitlines()[-1] and "reference" in err.splitlines()[-1]


def test_so_is_a_setting_of_one_call_or_of_the_benchmark(cli):
    with pytest.raises(UserError, match="--min-p"):
        sample.load(*models()[1::2], reference=True).generate("Hi", min_p=0.1)
    assert "--min-p" in cli("bench", "--methods", "reference", "--min-p", 0.1, ok=False).err


def test_it_accepts_as_often_as_the_dflash_package():
    pytest.importorskip("dflash.model")
    prompt, (target, drafter) = CASE["prompt_ids"], reference("dflash")
    peer = Peers(REFERENCE / "target", CPU, Sampler(1.0), []).dflash(REFERENCE / "dflash")
    ours, theirs = [], []
    for seed in range(16):  # the package shortens its last blocks, so only the first rounds count
        rounds = speculative.speculate(target, drafter, prompt, 48, 1.0, seed=seed)
        ours += [len(gained) for gained in rounds][1:17]
        theirs += peer(prompt, 48, seed).accepted[:16]
    error = math.sqrt(sum(statistics.variance(x) / len(x) for x in (ours, theirs)))
    assert abs(statistics.mean(ours) - statistics.mean(theirs)) < 3 * error
    assert statistics.mean(ours) - 1 > 6 * error


@pytest.mark.parametrize("flare", [False, True])
def test_the_short_training_has_the_loss_and_gradients_of_the_full_one(flare):
    target, prompt, response, drawn = tiny_target(), [3, 1, 4], [1, 5, 9, 2, 6, 5, 3, 5], []
    drafter = tiny_drafter(target, flare=flare)
    drafter.register_forward_pre_hook(lambda _, arguments: drawn.append(arguments[2]))
    steps = train_drafter(target, drafter, [(prompt, response), (prompt, [7])], 4, anchors=5)
    text = prompt + response
    for step in range(4):
        full = DraftLoss(target, copy.deepcopy(drafter)).requires_grad_()
        full.zero_grad()
        found, anchors = next(steps), drawn[-1]
        assert len({*anchors[0].tolist()} & {*range(3, 10)}) == 5
        features = forward(target, text, (0, 1))[1][None]
        batch = Batch(torch.tensor([text]), features, torch.tensor([len(text)]), anchors)
        total, weight, _ = full(batch, torch.tensor(step / 4))
        (total / weight).backward()
        assert found == pytest.approx(total.item() / weight.item(), rel=1e-6)
        for ours, theirs in zip(drafter.parameters(), full.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)
            assert not ours.equal(theirs)  # it has taken its step


def test_a_model_gives_the_ids_of_a_prompt():
    model = sample.load(*models()[1::2], paper=True)
    messages = [{"role": "user", "content": CASE["prompt"]}]
    assert model.encode(CASE["prompt"]) == model.encode(messages) == CASE["prompt_ids"]


@pytest.mark.filterwarnings("error")
def test_the_tour_runs_cell_by_cell(monkeypatch, capsys):
    tiny = functools.partial(sample.load, *models()[1::2], device="cpu", paper=True)
    monkeypatch.setattr(sample, "load", lambda **_: tiny())
    monkeypatch.setattr("sys.path", [])
    monkeypatch.chdir(ROOT / "docs")  # as a notebook, which has no __file__
    names = {}
    for cell in TOUR.split("\n# %%")[1:]:
        exec(cell.partition("\n")[2], names)
        names |= {"DRAWS": 20, "STEPS": 30, "TOKENS": 16}
    out = capsys.readouterr().out
    assert re.findall(r"(?m)^(\d)\. ", out) == list("12345678")
    with_junk, afresh = re.findall(r"Next, .*?: +(.*)", out)
    assert with_junk == afresh and "context: True" in out and "context: False" in out
    assert [counts.total() for counts in names["histograms"]] == [20, 20]
    first, _, last = map(float, re.findall(r"loss +([\d.]+)", out))
    assert last < first


def test_the_exercises_commands_parse():
    commands = re.findall(r"(?m)^#    `(.*?)`", TOUR)
    assert len(commands) == 6
    for _, script, *arguments in map(shlex.split, commands):
        if kind := {"sample.py": SampleFlags, "bench.py": BenchFlags}.get(script):
            parse(kind, None, arguments)
