"""`load`, `generate` and `stream`; and that what is edited or hooked is what runs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    TINY,
    forward,
    greedy,
    recorded,
    same_tensors,
    settled,
    tokens,
    weights,
)
from torch import nn

import bench
from beyond.engine import PROPOSERS, Engine
from beyond.pace import Costs
from beyond.trees import TreeProposer
from cpu import packing
from errors import UserError, note_once
from formats.checkpoint import (
    drafter_files,
    load_drafter,
    load_extras,
    load_target,
    target_files,
)
from formats.hub import BUNDLED
from model import MLP
from sample import load
from sampler import Sampler
from speculative import Proposer
from support.files import write_files
from support.flags import BenchFlags, TrainFlags, parse

CASE = recorded()[0]
PROMPT = CASE["prompt"]


def tiny(**options):
    return load(REFERENCE / "target", REFERENCE / "dflare", device="cpu", **options)


@pytest.fixture(params=["as it is", "packed"])
def model(request, monkeypatch):
    if request.param == "packed":
        monkeypatch.setattr(packing, "SMALLEST", 0)
    return tiny(max_new_tokens=20)


def test_generate_and_stream_give_the_commands_text(model, cli):
    for settings in ({}, {"temperature": 0.9, "top_k": 9, "top_p": 0.9, "seed": 4}, {}):
        flags = [x for name, v in settings.items() for x in ("--" + name.replace("_", "-"), v)]
        flags += ["--target", REFERENCE / "target", "--drafter", "none", "--max-new-tokens", 20]
        expected = json.loads(cli("sample", *flags, "--prompt", PROMPT, "--json").out)["text"]
        pieces = list(model.stream([{"role": "user", "content": PROMPT}], **settings))
        assert model.generate(PROMPT, **settings) == "".join(pieces) == expected and len(pieces) > 1


def test_without_a_seed_each_call_samples_anew():
    model, seeded = tiny(temperature=2, max_new_tokens=20), tiny(temperature=2, seed=0)
    assert len({model.generate(PROMPT) for _ in range(3)}) == 3
    assert model.generate(PROMPT, seed=0) == seeded.generate(PROMPT, max_new_tokens=20)


def test_no_stop_token_appears(folder):
    config = folder / "target/generation_config.json"
    config.write_text(json.dumps({"eos_token_id": CASE["token_ids"][3]}), encoding="utf-8")
    model = load(folder / "target", "none", device="cpu")
    assert model.generate(PROMPT) == model.tokenizer.decode(CASE["token_ids"][:3])


def test_a_long_text_gets_a_larger_cache(model):
    ids = list(range(100, 400)) * 2
    assert [t for r in model.rounds(ids) for t in r.tokens] == greedy(model.target, ids, 20)


def test_a_second_stream_never_corrupts_the_first(model):
    expected = {text: model.generate(text) for text in (PROMPT, "Hi")}
    first = model.stream(PROMPT)
    next(first)
    assert model.generate("Hi") == expected["Hi"]
    with pytest.raises(UserError, match="newer text"):
        list(first)
    with ThreadPoolExecutor(2) as pool:
        calls = [(text, pool.submit(model.generate, text)) for text in list(expected) * 4]
    right = [call.result() == expected[text] for text, call in calls if not call.exception()]
    assert right and all(right)


@pytest.mark.parametrize(
    "settings, error",
    [({"temperature": -1}, UserError), ({"top_k": 1.5}, UserError), ({"paper": True}, TypeError)],
)
def test_a_wrong_setting_is_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        tiny().generate(PROMPT, **settings)


def test_a_wrong_keyword_is_named():
    for options, error in (("dtype", UserError), ("proposer", UserError), ("colour", TypeError)):
        with pytest.raises(error, match=options):
            tiny(**{options: "blue"})
    assert tiny(dtype=torch.float64).target.norm.weight.dtype == torch.float64


def test_hooks_and_edits_between_calls_are_what_runs(model):
    plain = tiny(tune=False, max_new_tokens=20)
    before = model.generate(PROMPT)
    hooks = [
        m.target.layers[1].mlp.register_forward_hook(lambda _, x, y: -y) for m in (model, plain)
    ]
    assert model.generate(PROMPT) == plain.generate(PROMPT) != before
    for hook in hooks:
        hook.remove()
    assert model.generate(PROMPT) == before
    for m in (model, plain):
        m.target.lm_head.weight.data[CASE["token_ids"][0]] *= -1
    assert model.generate(PROMPT) == plain.generate(PROMPT) != before


def test_the_drafter_that_is_edited_is_the_one_that_drafts(model):
    def drafted():
        return sum(gained.drafted for gained in model.rounds(CASE["prompt_ids"]))

    model, calls = tiny(paper=True, max_new_tokens=20), []
    assert drafted() > 3
    hook = model.drafter.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert drafted() > 3 and calls
    hook.remove()
    model.drafter.norm.weight.neg_()
    assert drafted() == 0


def test_no_tune_gives_the_modules_of_model_py(smol):
    model = load(smol, "bundled", tune=False, device="cpu", tree_size=4)
    proposer = model.decoder.proposer
    homes = {
        type(module).__module__
        for root in (model.target, proposer.drafter, proposer.head, proposer.frequent)
        for module in root.modules()
    }
    assert {h for h in homes if not h.startswith("torch.nn")} == {
        "model",
        "drafter",
        "beyond.extras",
    }


def test_on_smollm2_gradients_flow_and_the_drafter_stays_trainable_and_saveable(smol):
    target = load_target(smol, CPU)
    drafter, extras = (read(BUNDLED, target.config, CPU) for read in (load_drafter, load_extras))
    engine = Engine(CPU, target, drafter.requires_grad_(), extras, Sampler(), 16)
    assert len(tokens(engine.default(size=4), [504, 1573, 314], 4)) == 4
    assert isinstance(drafter.layers[0].mlp.down_proj, nn.Linear)
    assert all(parameter.requires_grad for parameter in drafter.parameters())
    write_files(Path("copy"), drafter_files(drafter, extras, Path(), "t", False, torch.bfloat16))
    for name in ("model.safetensors", "extras.tensors"):
        assert same_tensors(weights("copy", name), weights(BUNDLED, name))

    hidden = torch.randn(2, 576, requires_grad=True)
    target.lm_head(hidden)[:, 7].sum().backward()
    torch.testing.assert_close(hidden.grad[0], target.embed_tokens.weight[7])


def test_a_packed_target_has_the_gradients_and_the_files_of_a_plain_one(monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST", 0)
    found = []
    for target in (tiny().target, tiny(tune=False).target):
        for learner in (target.embed_tokens.weight, target.layers[2].input_layernorm.weight):
            learner.requires_grad_()
            found += torch.autograd.grad(target.logits(torch.tensor([[1, 2, 3]])).var(), learner)
            learner.requires_grad_(False)
    torch.testing.assert_close(found[:2], found[2:], atol=1e-4, rtol=1e-4)
    write_files(Path("copy"), target_files(tiny().target))
    assert same_tensors(weights("copy"), weights(REFERENCE / "target"))


def test_a_packed_target_trains_the_drafter_that_a_plain_one_does(cli, monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST", 0)
    for out, flags in (("packed", ()), ("plain", ("--no-tune",))):
        cli("train", *TINY, "--steps", 3, "--paper", "--out", out, "--data", out + "-data", *flags)
    states = (weights(out, "state.tensors") for out in ("packed", "plain"))
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-2)


def test_a_kept_prefix_never_outlives_an_edit(monkeypatch):
    class Steer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("by", torch.zeros(64))

        def forward(self, x):
            return x * self.by

    with torch.inference_mode():
        model = tiny(max_new_tokens=12, paper=True)
    model.target.layers[0].mlp = steer = Steer()
    for edit in (
        lambda: steer.by.fill_(3),
        lambda: model.target.layers[1].input_layernorm.weight.neg_(),
        lambda: monkeypatch.setattr("model.Rotary.__call__", lambda _, x: x),
    ):
        model.generate(PROMPT)
        edit()
        found = [token for gained in model.rounds(CASE["prompt_ids"]) for token in gained.tokens]
        assert found == greedy(model.target, CASE["prompt_ids"], 12)


def test_a_kept_prefix_never_outlives_what_a_patch_reads(monkeypatch):
    model, forward = tiny(max_new_tokens=12, paper=True), MLP.forward
    a, b, c, d = 1.0, {"by": 1.0}, SimpleNamespace(by=1.0), [1.0]
    monkeypatch.setattr(MLP, "forward", lambda mlp, x: forward(mlp, x) * a * b["by"] * c.by * d[0])
    for turned in range(5):
        a, b["by"], c.by, d[0] = [-1.0] * turned + [1.0] * (4 - turned)
        assert model.answer(PROMPT).token_ids == greedy(model.target, CASE["prompt_ids"], 12)


def test_a_call_that_is_interrupted_leaves_no_wrong_sampler(monkeypatch):
    model, settings = tiny(max_new_tokens=12), {"temperature": 2, "seed": 0}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Engine, "decoder", None)
        model.generate(PROMPT, **settings)
    assert model.generate(PROMPT, **settings) != model.generate(PROMPT)


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_trains_with_bfloat16_products_only_where_they_are_native(smol, monkeypatch, native):
    def mixed(*flags):
        flags = parse(TrainFlags, None, ["--device", "cpu", *map(str, flags)])
        with settled(flags)[1].autocast():
            return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert mixed() == native and not any(
        [mixed("--dtype", "float32"), mixed("--no-tune"), mixed(*TINY)]
    )


def test_a_loss_may_call_a_packed_target_among_bfloat16_products(monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST", 0)
    target, ids = tiny().network().twin, CASE["prompt_ids"]  # whose layers run in Python
    expected = forward(target, ids)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert (forward(target, ids)[0] - expected).norm() < 0.03 * expected.norm()


# The drafter, --proposer, --paper and --tree-size; and the proposer's class and size, whether it
# has a drafter and a pacer, and the flag that gets a note.
CHOICES = [
    ("dflare", None, False, None, (TreeProposer, 16, True, True), None),
    ("dflare", None, False, 5, (TreeProposer, 5, True, False), None),
    ("dflare", None, True, None, (Proposer, 8, True, False), None),
    ("dflare", "ours", True, None, (Proposer, 8, True, False), None),
    ("dflare", "ours", False, 5, (TreeProposer, 5, True, False), None),
    ("dflare", "paper", True, None, (Proposer, 8, True, False), None),
    ("dflare", "paper", False, 5, (Proposer, 8, True, False), "--tree-size"),
    ("dflare", "lookup", False, 5, (TreeProposer, 5, False, False), None),
    ("dflare", "lookup", True, None, (TreeProposer, 16, False, True), "--paper"),
    ("dflare", "plain", True, None, None, None),
    ("dflare", "mine", False, 5, (TreeProposer, 3, True, False), "--tree-size"),
    ("lookup", None, False, None, (TreeProposer, 16, False, True), None),
    ("lookup", None, False, 5, (TreeProposer, 5, False, False), None),
    ("lookup", None, True, None, None, None),
    ("lookup", "ours", False, 5, None, "--tree-size"),
    ("none", None, False, 5, None, "--tree-size"),
]


@pytest.mark.parametrize("drafter, name, paper, size, expected, noted", CHOICES)
def test_every_command_chooses_the_same_decoder(
    drafter, name, paper, size, expected, noted, monkeypatch, capsys
):
    def check(decoder):
        p, notes = decoder.proposer, re.findall(r"cannot obey ([\w-]+)", capsys.readouterr().err)
        assert (p and (type(p), p.size, bool(p.taps), bool(getattr(p, "pacer", 0)))) == expected
        assert notes == [noted] * bool(noted)

    monkeypatch.setitem(PROPOSERS, "mine", lambda engine: engine.default(size=3))
    flags = {"paper": paper, "tree_size": size, "device": "cpu"}
    folder = REFERENCE / drafter if drafter == "dflare" else drafter
    model = load(REFERENCE / "target", folder, proposer=name, **flags)
    model.generate("Hi", max_new_tokens=1, temperature=1)  # for which it chooses again
    check(model.decoder)
    methods = bench.our_decoders(Engine.of(model.networks, model.flags, 64), BenchFlags(**flags))
    if (name := name or ("ours" if drafter == "dflare" else None)) in methods:
        note_once.cache_clear()
        check(methods[name]())


def test_the_default_builds_one_proposer_with_the_drafter(monkeypatch):
    built, tree = [], Engine.tree
    monkeypatch.setattr(Engine, "costs", lambda *_: Costs(0.1, 0.01, {1: 1.0, 16: 1.5}))
    monkeypatch.setattr(Engine, "tree", lambda *a, **k: built.append(tree(*a, **k)) or built[-1])
    proposer = tiny().decoder.proposer
    assert [proposer, proposer.stand_in] == built and not proposer.stand_in.slots
