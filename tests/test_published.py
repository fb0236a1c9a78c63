"""Drafters that are more than the papers' network, against their makers' code (tests/published)."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    SHARED,
    TINY,
    edit_json,
    greedy,
    recorded,
    tiny_target,
    weights,
)
from test_families import PROMPT, made, own_tokens

from beyond.engine import Engine
from beyond.published import PublishedDrafter
from errors import UserError
from formats.checkpoint import fitted_config, load_drafter, load_target, read_origin
from formats.configs import kind_of, read_drafter_config, read_target_config
from formats.weights import stored_tensors
from lab.peers import Peers
from sample import load
from sampler import Sampler
from support.measure import measure

HERE = ROOT / "tests/published"
KINDS = sorted(path.parent.name for path in HERE.glob("*/config.json"))


def engine_of(kind):
    given, target = weights(HERE, "target.safetensors"), tiny_target(48, torch.float32)
    target.embed_tokens.weight.copy_(given["embedding"]), target.lm_head.weight.copy_(given["head"])
    return Engine(
        CPU, target, load_drafter(HERE / kind, target.config, CPU), None, Sampler(), 64
    ), given


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_the_logits_are_those_of_the_makers_code(kind):
    with torch.inference_mode(False):
        engine, given = engine_of(kind)
    text, length, keys, expected = given["text"], torch.tensor([11]), torch.arange(16), given[kind]
    chain, tree = engine.paper().proposer, engine.tree(8, use_lookup=False)
    for proposer in (chain, tree):
        proposer.allocate(32)
        proposer.observe(given["features"][None], torch.arange(20))  # past the anchor, it is stale
    drafts = chain.propose(text, length, keys).tokens
    assert drafts[1:].equal(chain.drafter.vocabulary[expected.argmax(-1)])
    assert len(drafts) == chain.size
    candidates = tree.candidates(text, length, keys)
    for slot, logits in enumerate(expected):
        found = chain.drafter.after(candidates.logits[slot], drafts[slot, None])[0]
        torch.testing.assert_close(found, logits, atol=2e-4, rtol=0)
        q = candidates.predict(slot, drafts[slot].repeat(2))[-1, : len(logits)]
        torch.testing.assert_close(q, logits.softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_is_the_targets(kind):
    engine, _ = engine_of(kind)
    for decoder in (engine.paper(), engine.default(size=8), engine.default()):
        found = measure(decoder.generate([1, 2, 3], 14)).token_ids
        assert found == greedy(engine.target, [1, 2, 3], 14)


def test_dspark_in_float64_and_beside_the_peers(cli):
    model, target = made("gpt2", hidden_size=16, vocab_size=48)
    ours = load(target, HERE / "dspark", device="cpu", dtype="float64", tree_size=4)
    assert ours.answer(PROMPT, max_new_tokens=5).token_ids == own_tokens(model, PROMPT, 5)
    Path("p.txt").write_text("1", encoding="utf-8")
    flags = ("--target", target, "--drafter", HERE / "dspark", "--prompts", "p.txt", "--raw")
    err = cli("bench", *flags, "--methods", "dflash", ok=False).err
    assert "(DSpark)" in err and "needs the dflash package and a DFlash drafter" in err


def test_one_with_biases_takes_the_dflash_packages_rounds(cli, folder):
    package = pytest.importorskip("dflash.model")
    edit_json(folder / "dflash/config.json", attention_bias=True)
    theirs = package.DFlashDraftModel.from_pretrained(folder / "dflash", dtype=torch.float32)
    for name, parameter in theirs.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    theirs.save_pretrained("biased")
    prompt, rounds = recorded()[0]["prompt_ids"], {}
    for name in ("biased", REFERENCE / "dflash"):
        model = load(REFERENCE / "target", name, device="cpu", paper=True, max_new_tokens=40)
        rounds[name] = model.answer(prompt).accepted[:-1]
    peer = Peers(REFERENCE / "target", CPU, Sampler(), []).dflash(Path("biased"))
    assert rounds["biased"] == peer(prompt, 56, 0).accepted[: len(rounds["biased"])]
    assert max(rounds["biased"]) > 2 and rounds["biased"] != rounds[REFERENCE / "dflash"]
    assert "only decodes" in cli("train", *TINY, "--init", "biased", ok=False).err


def test_gpt_oss_and_its_drafter_decode_together():
    model, target = made("gpt_oss", hidden_size=16, vocab_size=512)
    shutil.copytree(HERE / "biases", "drafter")
    edit_json(Path("drafter/config.json"), vocab_size=512, model_type="gpt_oss")
    for how in ({"paper": True}, {"reference": True}, {}):
        ours = load(target, "drafter", device="cpu", **how)
        assert ours.answer(PROMPT, max_new_tokens=10).token_ids == own_tokens(model, PROMPT, 10)


def test_gemmas_scale_reaches_all_but_a_speculators_drafter_and_its_cap_none():
    _, folder = made("gemma2", hidden_size=16, vocab_size=48)
    target, seen = load_target(folder, CPU), []
    for kind, scale in (("causal", 4), ("speculators", 1)):
        drafter = load_drafter(HERE / kind, target.config, CPU)
        drafter.layers[0].register_forward_pre_hook(lambda _, x: seen.append(x[0][0, 0]))
        measure(Engine(CPU, target, drafter, None, Sampler(), 8).paper().generate([1, 2], 2))
        assert (target.embed_tokens.weight * scale == seen[-1]).all(1).any()
        hidden = torch.randn(1, 16) * 9
        assert drafter.logits(target, hidden).equal(hidden @ target.lm_head.weight.T)


@pytest.mark.parametrize(
    "kind, change, named",
    [
        ("dspark", {"markov_head_type": "gated"}, "gated"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSpark"),
        ("dspark", {"target_layer_ids": [-1, 1]}, "target_layer_ids"),
        ("biases", {"architectures": ["DFlash2DraftModel"]}, "DFlash 2"),
        ("biases", {"conv_kernel_size": 2}, "DFlash 2"),
        ("biases", {"projector_type": "domino"}, "domino"),
        ("speculators", {"speculators_model_type": "dflash2"}, "DFlash 2"),
        ("speculators", {"speculators_model_type": "eagle3"}, "speculators format"),
        ("speculators", {"aux_hidden_state_layer_ids": [0, 1]}, "aux_hidden"),
        ("speculators", {"aux_hidden_state_layer_ids": [1, 3]}, "depth 4"),
        ("sliding", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_the_rest_is_refused_by_name(kind, change, named):
    edit_json(shutil.copytree(HERE / kind, Path("drafter")) / "config.json", **change)
    with pytest.raises(UserError, match=named):
        fitted_config(Path("drafter"), tiny_target(48).config)


SIZES = {
    "Qwen3-8B-dspark": (62, 2_371_081_729 - 4096 - 256 - 1),  # less the confidence head
    "Qwen3.5-4B-dflash": (69, 634_425_856),
    "Gemma-4-31B-dflash.partial": (58, 1_535_967_488),
    "GPT-OSS-20B-dflash.partial": (123, 784_767_104),
}


@pytest.mark.parametrize("path", sorted(SHARED.glob("configs/*.json")), ids=lambda path: path.stem)
def test_each_published_config_loads_or_is_refused_by_name(path):
    shutil.copy(path, "config.json")
    if (kind := kind_of(Path())) == "model":
        text = transformers.AutoConfig.from_pretrained(".").get_text_config()
        assert read_target_config(Path()).layers == text.num_hidden_layers
    elif kind == "eagle3":
        with pytest.raises(UserError, match="speculators format"):
            fitted_config(Path(), tiny_target().config)
    else:
        config = read_drafter_config(Path())
        assert config.block == (8 if "dspark" in path.stem else config.block)
        if path.stem == "Qwen3.6-35B-speculators-dflash":
            assert config.taps == (1, 10, 19, 28, 37) and "Qwen3.6" in read_origin(Path()).target
        if path.stem in SIZES:
            tables = ("embed_tokens.weight", "lm_head.weight") * ("dspark" in path.stem)
            with torch.device("meta"):
                stored = stored_tensors(PublishedDrafter(config, tables))
            assert (len(stored), sum(t.numel() for t in stored.values())) == SIZES[path.stem]
