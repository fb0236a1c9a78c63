"""A smaller model and EAGLE-3 as drafters. They are in test_exactness.py too."""

import importlib
import importlib.util
import io
import json
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    TINY,
    at_step,
    edit_json,
    forward,
    greedy,
    json_lines,
    needs_gcc,
    same_tensors,
    tiny_eagle,
    tiny_target,
    tokens,
    weights,
)

import model
from baselines.eagle3 import Eagle3, EagleLoss, eagle_config
from baselines.small_model import SmallModel
from baselines.stepwise import StepChain, StepTree
from beyond.engine import Engine
from beyond.pace import Costs, Pacer
from cpu import packing
from data.batches import Batch
from formats.checkpoint import drafter_files, load_drafter, load_target, target_files
from formats.locate import trained_drafters
from lab import race
from sample import load
from sampler import Sampler
from speculative import Decoder
from support.files import write_files
from trainer.optimizer import initialise, make_optimizer

PROMPT, TARGET = [3, 1, 4, 1, 2], REFERENCE / "target"
EAGLE = (*TINY, "--drafter", "eagle3", "--block", 4, "--vocabulary", 200)


@pytest.fixture
def small():
    """The reference target with a layer's weights blurred, so that it is often right."""
    target = load_target(shutil.copytree(TARGET, Path("small")), replace(CPU, tuned=False))
    weight = target.layers[3].mlp.down_proj.weight
    weight += weight.std() * torch.randn_like(weight)
    write_files(Path("small"), target_files(target))
    return "small"


@pytest.fixture
def eagle():
    target = load_target(TARGET, CPU)
    files = drafter_files(tiny_eagle(target), None, Path(), str(TARGET), False, torch.bfloat16)
    write_files(Path("eagle"), files)
    return "eagle"


def test_the_classic_chain_is_the_small_models_own_greedy_text():
    target, other = tiny_target(4), tiny_target(4, layers=2)
    text, kept = list(PROMPT[:2]), set()
    for gained in Decoder(target, StepChain(target, SmallModel(other, 4))).generate(text[:], 40):
        if gained.draft:
            assert gained.draft == text[-1:] + greedy(other, text, 5)
            kept.add(gained.drafted)
        text += gained.tokens
    assert 0 in kept and len(kept) > 1


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0), Sampler(2.5)])
def test_a_model_that_drafts_for_itself_is_never_wrong(sampler):
    """At a temperature, that takes the target's own noise."""
    target = tiny_target()
    chain = StepTree(target, SmallModel(target, 32), size=6, width=1, use_lookup=False)
    rounds = list(Decoder(target, chain, sampler).generate(PROMPT, 31))
    assert [len(gained.tokens) for gained in rounds] == [1] + [6] * 5


def test_a_trees_nodes_are_the_likeliest_paths():
    """Against an enumeration, with a beam that is wide enough to hold every path."""
    target, other = tiny_target(3), tiny_target(3)
    other.lm_head.weight *= 0.2
    drafter, prompt = SmallModel(other, 3), [0, 2, 1]
    tree = StepTree(target, drafter, size=7, width=3, use_lookup=False)
    first, gained, *_ = Decoder(target, tree).generate(prompt, 9)
    beam, scores = {(): 1.0}, {}
    for _ in range(5):
        after = {
            (*path, token): score * p
            for path, score in beam.items()
            for logits in [forward(other, [*prompt, *first.tokens, *path])[0][-1]]
            for token, p in enumerate((logits / drafter.blur).softmax(-1).tolist())
        }
        scores |= (beam := {path: after[path] for path in sorted(after, key=after.get)[-3:]})
    paths = [()]
    for token, parent in zip(gained.draft[1:], gained.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    assert paths[1:] == sorted(scores, key=scores.get, reverse=True)[:6]
    assert max(map(len, paths)) > 1 and len(set(gained.parents[1:])) < 6


def test_a_small_model_is_paced_and_joins_with_lookup():
    target, wrong = tiny_target(64), SmallModel(tiny_target(64), 64)
    pacer = Pacer(Costs(0.2, 0.2, {1: 1.0, 2: 1.02, 4: 1.1, 8: 1.3}))
    tree = StepTree(target, wrong, size=8, pacer=pacer, use_lookup=False)
    assert sum(bool(r.draft) for r in Decoder(target, tree).generate(PROMPT, 60)) < 20

    tree, text = StepTree(target, wrong, size=12), torch.tensor([*range(20, 40), *range(20, 30)])
    tree.allocate(64)
    assert 30 in tree.propose(text, torch.tensor([29]), torch.arange(30)).tokens.tolist()


@pytest.mark.parametrize("rows", [(8, 12), (12, 8)])
def test_either_model_may_have_spare_rows(rows):
    target, other = map(tiny_target, rows)
    for kind in (StepChain, StepTree):
        decoder = Decoder(target, kind(target, SmallModel(other, rows[0])))
        assert tokens(decoder, [rows[0] - 1, 1], 20) == greedy(target, [rows[0] - 1, 1], 20)


@pytest.mark.parametrize("flags", [(), ("--paper",), ("--temperature", 0.8)])
@pytest.mark.parametrize("kind", ["small", "eagle"])
def test_a_chats_turns_are_those_of_plain_decoding(cli, monkeypatch, request, kind, flags):
    answers = []
    for drafter in (request.getfixturevalue(kind), "none"):
        lines = io.TextIOWrapper(io.BytesIO(b"Tom has 3 apples.\nAnd Ann?\nWhy?\n"), "utf-8")
        monkeypatch.setattr(sys, "stdin", lines)
        words = ("--target", TARGET, "--drafter", drafter, "--max-new-tokens", 12, *flags)
        answers.append(json_lines(cli("sample", "--chat", "--json", *words).out))
    ours, plain = ([turn["token_ids"] for turn in turns] for turns in answers)
    assert ours == plain and len(ours) == 3
    assert kind == "eagle" or max(max(turn["accepted"]) for turn in answers[0]) > 1


@pytest.mark.parametrize("kind", ["small", "eagle"])
def test_a_kept_prefix_and_a_larger_cache_change_no_draft(request, kind):
    folder, text = request.getfixturevalue(kind), random.Random(0).choices(range(400), k=520)
    used, prompts = load(TARGET, folder, device="cpu", paper=True), [text[:30], text[:20], text]
    for prompt in prompts:
        fresh = load(TARGET, folder, device="cpu", paper=True)
        found, expected = (list(m.rounds(prompt, max_new_tokens=8)) for m in (used, fresh))
        assert found == expected


def test_what_cannot_draft_is_refused_by_name(cli, small, eagle, smol):
    def refusal(*flags):
        return cli("sample", "--prompt", "Hi", *flags, ok=False).err.splitlines()[-1]

    assert f"{small} has another tokenizer than {smol}" in refusal(
        "--target", smol, "--drafter", small
    )
    assert "name a larger --target" in refusal("--drafter", small)
    assert "another target" in refusal("--target", smol, "--drafter", eagle)
    assert "is a drafter, not a target" in refusal("--target", eagle)
    assert "--compile" in refusal("--drafter", eagle, "--compile", "--no-tune")
    assert "Drop --layers" in cli("train", *EAGLE, "--layers", 2, ok=False).err
    alone = cli("sample", "--prompt", "Hi", "--target", TARGET, "--max-new-tokens", 1)
    assert "smaller model" in alone.err


def logits_of_each_round(target, drafter, prompt, count):
    """What the cached decoder computed at each anchor, for as long as its drafts were right."""
    seen, logits = [], drafter.logits
    drafter.logits = lambda states: seen.append(logits(states)) or seen[-1]
    text, found = list(prompt), {}
    for gained in Decoder(target, StepChain(target, drafter)).generate(prompt, count):
        if gained.draft:
            found[len(text) - 1] = torch.cat(seen)[: min(gained.drafted + 1, len(gained.tokens))]
        text += gained.tokens
        seen.clear()
    del drafter.logits
    return text, found


def test_the_training_paths_logits_are_the_cached_decoders():
    steps = set()
    for _ in range(6):
        drafter = tiny_eagle(target := tiny_target(3), step=1)
        text, found = logits_of_each_round(target, drafter, [0, 2, 1, 1], 30)
        features = forward(target, text, drafter.config.taps)[1]
        batch = torch.tensor([text]), features[None], torch.tensor([[*found]])
        unrolled = EagleLoss(target, drafter).unroll(*batch)[0]
        for trained, decoded in zip(unrolled, found.values(), strict=True):
            torch.testing.assert_close(trained[: len(decoded)], decoded.float())
            steps.add(len(decoded))
    assert steps == {1, 2, 3}  # so there was a rejection at each slot


def test_the_loss_is_the_papers_sum():
    drafter = tiny_eagle(target := tiny_target(8))
    text, kept = PROMPT + greedy(target, PROMPT, 9), drafter.vocabulary.tolist()
    wanted, features = forward(target, text, (*drafter.config.taps, 2))
    batch = Batch(*map(torch.tensor, ([text], features[None].tolist(), [14], [[5, 8, 11, 13]])))
    loss = EagleLoss(target, drafter)
    logits = loss.unroll(batch.tokens, batch.features[:, :, :3], batch.anchors)[0]
    terms = [
        (0.8**j, -wanted[a + j, kept].softmax(-1) @ logits[i, j].double().log_softmax(-1))
        for i, a in enumerate([5, 8, 11])
        for j in range(3)
        if a + j + 1 < 14 and text[a + j + 1] in kept
    ]
    total, weight, _ = loss(batch, torch.zeros(()))
    assert float(total) == pytest.approx(sum(w * float(x) for w, x in terms), 1e-4)
    assert float(weight) == pytest.approx(sum(w for w, _ in terms)) and 0 < len(terms) < 8


def test_an_overfitted_sequence_is_accepted_whole():
    target = tiny_target(32, torch.float32, width=32)
    target.lm_head.weight *= 8  # the loss is against its softmax, which should leave no doubt
    text = PROMPT + greedy(target, PROMPT, 17)
    drafter = initialise(Eagle3(eagle_config(target.config, 4), torch.arange(32)))
    drafter.lm_head.weight.data.copy_(target.lm_head.weight)
    features = forward(target, text, (*drafter.config.taps, 2))[1]
    drafter.even_out(features[:, :3])
    batch = Batch(
        torch.tensor([text]), features[None], torch.tensor([22]), torch.arange(5, 21)[None]
    )
    optimizer = make_optimizer(loss := EagleLoss(target, drafter), 0, muon=False)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 200)
        optimizer.zero_grad()
        loss(batch, torch.zeros(()))[0].backward()
        optimizer.step()
    write_files(Path("saved"), drafter_files(drafter, None, Path(), "t", False, torch.float32))
    saved = load_drafter(Path("saved"), target.config, CPU)
    rounds = list(Decoder(target, StepChain(target, saved)).generate(PROMPT, 17))
    assert [len(gained.tokens) for gained in rounds] == [1, 4, 4, 4, 4] and len(set(text)) > 8
    assert (drafter.scales != 1).all()


def test_angelslim_reads_our_files_and_gives_our_logits(monkeypatch):
    """Its two files are imported alone, as the package itself needs much more."""
    if not (spec := importlib.util.find_spec("angelslim")):
        pytest.skip("angelslim is not installed")
    monkeypatch.setitem(sys.modules, "oracle", package := ModuleType("oracle"))
    package.__path__ = [
        f"{Path(spec.origin).parent}/compressor/speculative/inference/models/eagle3/draft"
    ]
    drafter = tiny_eagle(target := tiny_target(16, torch.float32, layers=12))
    drafter.scales = torch.tensor([[0.5], [0.25], [2.0]])
    write_files(Path("saved"), drafter_files(drafter, None, Path(), "t", False, torch.float32))
    config = {"pad_token_id": None, "rope_scaling": None, "pretraining_tp": 1}
    config |= json.loads(Path("saved/config.json").read_bytes())
    theirs = importlib.import_module("oracle.llama3_eagle3").Llama3Eagle3Drafter(
        SimpleNamespace(**config)
    )
    theirs.load_state_dict(weights("saved") | {"embed_tokens.weight": target.embed_tokens.weight})

    text = torch.tensor(PROMPT + greedy(target, PROMPT, 5))
    features = forward(target, text.tolist(), (1, 5, 8))[1]  # 1, L/2 - 1 and L - 4
    ours = EagleLoss(target, drafter).unroll(text[None], features[None], torch.tensor([[6]]))[0, 0]
    with torch.no_grad():
        states, cache, _ = theirs(features[None, :6].flatten(2), text[None, 1:7], use_cache=True)
        for step, logits in enumerate(ours):
            expected = theirs.lm_head(theirs.norm(states[0, -1]))
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
            following = states[:, -1:], text[None, 7 + step : 8 + step]
            states, cache, _ = theirs(*following, past_key_values=cache, use_cache=True)
    assert (theirs.d2t + torch.arange(8)).equal(drafter.vocabulary) and drafter.config.taps == (
        1,
        5,
        8,
    )


@needs_gcc
def test_eagles_layer_in_c_equals_the_python_or_steps_aside(eagle, monkeypatch):
    def drafts(tune):
        loaded = load(TARGET, eagle, device="cpu", tree_size=8, tune=tune)
        yield [gained.draft for gained in loaded.rounds(PROMPT, max_new_tokens=12)]
        loaded.drafter.midlayer.mlp.register_forward_hook(lambda _, x, y: -y)
        yield [gained.draft for gained in loaded.rounds(PROMPT, max_new_tokens=12)]

    monkeypatch.setattr(packing, "SMALLEST", 0)
    (before, hooked), tuned = drafts(False), drafts(True)
    assert list(tuned) == [before, hooked] and before != hooked

    target = load_target(TARGET, CPU)
    drafter = load_drafter(Path(eagle), target.config, CPU)
    decoder = Engine(CPU, target, drafter, None, Sampler(), 64).default(size=8)
    tokens(decoder, PROMPT, 2)
    monkeypatch.setattr(model.F, "silu", None)  # which only the Python layers call
    assert [gained.draft for gained in decoder.generate(PROMPT, 12)] == before


def test_eagle_trains_resumes_and_is_found(cli, monkeypatch):
    cli("train", *EAGLE, "--steps", 8, "--out", "whole")
    with monkeypatch.context() as patch:
        at_step(patch, 4, lambda run: run.signals.append(2))
        assert "saved step 4" in cli("train", *EAGLE, "--steps", 8, ok=False).err
    shutil.copytree("out/eagle3", "damaged")
    Path("damaged/model.safetensors").write_bytes(b"")
    for out in ("out/eagle3", "damaged"):
        assert not same_tensors(weights("whole", "state.tensors"), weights(out, "state.tensors"))
        cli("train", "--resume", "--out", out)
        assert same_tensors(weights("whole"), weights(out))
    assert "out/eagle3 (EAGLE-3)" in cli("sample", "--prompt", "Hi", "--max-new-tokens", 4).err

    cli("train", *TINY, "--init", "whole", "--steps", 0, "--out", "again")
    assert same_tensors(weights("whole"), weights("again"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda: edit_json(Path("eagle/config.json"), draft_vocab_size=7),
        lambda: edit_json(Path("eagle/config.json"), draft_vocab_size="many"),
        lambda: edit_json(Path("eagle/config.json"), nanodflash={"version": 2}),
        lambda: edit_json(Path("eagle/config.json"), eagle_config={"layer_ids": [0, 1, 2]}),
        lambda: Path("eagle/model.safetensors").unlink(),
    ],
)
def test_a_damaged_eagle_gets_one_line(cli, eagle, damage):
    damage()
    error = cli("sample", "--drafter", eagle, "--prompt", "Hi", ok=False).err
    assert error.startswith("error: ") and error.count("\n") == 1 and eagle in error


def test_bench_runs_transformers_with_the_same_small_model(cli, small):
    pytest.importorskip("transformers")
    flags = ("--target", TARGET, "--drafter", small, "--limit", 1, "--max-new-tokens", 12, "--json")
    rows = json_lines(
        cli("bench", *flags, "--methods", "paper", "tree-4", "transformers-assisted").out
    )
    assert [(row["identical"], row["tau"] > 1) for row in rows] == [(1, False)] + [(1, True)] * 3


def test_the_race(cli, monkeypatch, capsys):
    """Steps stand in for its minutes, so that the test waits for no clock."""
    runs = []

    def trained(name, copy, words, seed, out):
        words = [word.replace("--minutes=6.0", "--steps=2") for word in words]
        runs.append(Path(out, str(len(runs))))
        cli("train", *TINY[4:], *words, "--evaluations=0", "--out", runs[-1])
        return runs[-1]

    monkeypatch.setattr(race, "trained", trained)
    monkeypatch.setattr(race, "LENGTHS", (1, 3))
    Path("p.jsonl").write_text('{"prompt": "Tom has 3 apples."}', encoding="utf-8")
    words = [f"--target={TARGET}", "--samples=8", "--seeds=1", "--prompts=p.jsonl", "--device=cpu"]
    race.main(words := [*words, "--max-new-tokens=4", "--json"])
    rows = json_lines(capsys.readouterr().out)
    assert [(row["method"], row.get("steps"), row["identical"]) for row in rows[:5]] == [
        *((name, None, 1) for name in ("plain", "lookup")),
        *((name, 2, 1) for name in ("EAGLE-3", "DFlash", "DFlare")),
    ]
    assert [row["drafts"] for row in rows[5:]] == [1, 3] * 3
    race.main([*words, "--drafters", *map(str, runs[1:])])
    again = json_lines(capsys.readouterr().out)
    assert len(runs) == 4 and [r["tau"] for r in again[2:5]] == [r["tau"] for r in rows[2:5]]
    assert "| DFlare " in race.race_table(rows[:5]) and len(list(Path("out/data").iterdir())) == 1


@pytest.mark.parametrize(
    "kind, flags, title",
    [
        ("dflash", (), "DFlash"),
        ("dflare", (), "DFlare"),
        ("eagle3", (), "EAGLE-3"),
        ("dflash", ("--fusion", "mix"), "DFlash"),  # with DFlare's tensors
        ("dflare", ("--fusion", "fc"), "DFlare"),
        ("dflare", "published", "DFlare"),  # under DFlash's name
        ("model", "published", "a smaller model"),
    ],
)
def test_every_command_sees_the_same_kind(cli, folder, kind, flags, title):
    def refusal(*more):
        return cli("train", *TINY, "--init", drafter, "--out", "more", *more, ok=False).err

    drafter = folder / kind.replace("model", "target")
    if flags != "published":
        cli("train", *TINY, "--steps", 0, "--drafter", kind, *flags, "--out", drafter := "out/x")
        assert [k for k in ("dflash", "dflare", "eagle3") if trained_drafters(None, k)] == [kind]
    elif kind == "dflare":
        edit_json(drafter / "config.json", architectures=["DFlashDraftModel"])
    short = ("--prompt", "Hi", "--max-new-tokens", 2, "--paper")
    assert f"({title})" in cli("sample", *TINY[:2], "--drafter", drafter, *short).err
    if kind == "model":
        assert "Pass it as --target" in refusal()
    else:
        assert f"Pass --drafter {kind}" in refusal(
            "--drafter", "dflare" if kind == "dflash" else "dflash"
        )
        warm = cli("train", *TINY, "--steps", 0, "--init", drafter, "--out", "more")
        assert f"training {kind} " in warm.err and same_tensors(weights("more"), weights(drafter))
