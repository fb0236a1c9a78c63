"""Targets against transformers, and folders that must be refused."""

import json

import pytest
import torch
import transformers
from helpers import (
    CPU,
    HAS_COMPILER,
    SHARED,
    edit_json,
    forward,
    greedy,
    official_keys,
    tokens,
    weights,
)
from safetensors.torch import save_file

from cpu.kernel import Prefetching
from drafter import Drafter, spread_taps
from errors import UserError
from formats.checkpoint import load_drafter, load_target
from formats.configs import read_drafter_config, read_target_config
from formats.weights import stored_tensors
from model import Target
from speculative import Decoder
from support.runtime import Runtime

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 32, "rope_theta": 500.0}
FAMILIES = {
    "llama": ("Llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3, "head_dim": 16}),
    "qwen2": ("Qwen2", {"sliding_window": 4, "use_sliding_window": False}),
    "qwen3": ("Qwen3", {"head_dim": 16}),
}


def write_model(folder, family, tied=True, shard="1GB"):
    name, options = FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=4,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256,
        tie_word_embeddings=tied, eos_token_id=None, **options,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # biases and norms too
        parameter.data.normal_(1.0 if parameter.dim() == 1 else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def compare(target, model, ids, taps, atol=1e-4):
    with torch.no_grad():
        theirs = model(torch.tensor([ids]), output_hidden_states=True)
    logits, features = forward(target, ids, taps)
    torch.testing.assert_close(logits, theirs.logits[0], atol=atol, rtol=0)
    expected = torch.stack([theirs.hidden_states[tap + 1][0] for tap in taps], 1)
    torch.testing.assert_close(features, expected, atol=10 * atol, rtol=1e-4)


@pytest.mark.parametrize("tied, shard, old_config", [(True, "1GB", False), (False, "20KB", True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_and_form_matches_transformers(tmp_path, family, tied, shard, old_config):
    model = write_model(tmp_path, family, tied, shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "20KB")
    if old_config:  # as transformers 4 wrote it
        rope = dict(model.config.rope_parameters)
        theta, scaling = rope.pop("rope_theta"), rope if family == "llama3" else None
        edit_json(
            tmp_path / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=scaling
        )
    target = load_target(tmp_path, CPU)
    compare(target, model, torch.randint(64, (60,)).tolist(), (2, 0, 1))
    assert tokens(Decoder(target), [1, 2, 3], 8) == greedy(target, [1, 2, 3], 8)


def test_smollm2_matches_transformers_with_packed_weights(smol):
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(smol).encode("def is_prime(n):\n    if n < 2:")
    target = load_target(smol, CPU)
    compare(target, model, ids, spread_taps(30, 9), atol=1e-3)
    expected = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
    assert ids + tokens(Decoder(target), ids, 8) == expected[0].tolist()
    assert isinstance(target.lm_head, Prefetching) or not HAS_COMPILER
    assert not HAS_COMPILER or type(target).__name__ == "TargetInC"


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_model_may_store_its_head_too(tmp_path, same):
    write_model(tmp_path, "qwen3")
    stored = weights(tmp_path)
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"] * (1 if same else 2)
    save_file(stored, tmp_path / "model.safetensors")
    target = load_target(tmp_path, CPU)
    assert target.lm_head.weight.equal(stored["lm_head.weight"]) and target.config.tied == same


@pytest.mark.parametrize(
    "eos, generation, expected", [(7, [8, 7], {7, 8}), ([5], None, {5}), (None, None, set())]
)
def test_stop_ids_come_from_both_files(folder, eos, generation, expected):
    edit_json(folder / "target/config.json", eos_token_id=eos)
    edit_json(folder / "target/generation_config.json", eos_token_id=generation)
    edit_json(folder / "target/tokenizer_config.json", eos_token=None)
    assert set(read_target_config(folder / "target").stop_ids) == expected


def test_default_taps():
    assert spread_taps(36, 5) == (1, 9, 17, 25, 33) and spread_taps(32, 5) == (1, 8, 15, 22, 29)
    assert spread_taps(36, 9) == tuple(range(1, 34, 4))
    for layers in range(2, 40):
        for count in range(1, 12):
            taps = spread_taps(layers, count)
            assert len(set(taps)) == len(taps) == min(count, layers - 1)
            assert min(taps) >= 0 and max(taps) <= layers - 2


def load_both(folder, kind="dflash"):
    return load_drafter(folder / kind, load_target(folder / "target", CPU).config, CPU)


@pytest.mark.parametrize("model", ["target", "dflash"])
def test_a_missing_or_extra_tensor_or_a_cut_file_is_an_error(folder, model):
    path, stored = folder / model / "model.safetensors", weights(folder / model)
    save_file(stored | {"stray": torch.ones(1)}, path)
    with pytest.raises(UserError, match="unknown tensor stray"):
        load_both(folder)
    save_file({k: v for k, v in stored.items() if "1.mlp.up" not in k}, path)
    with pytest.raises(UserError, match="lacks the tensor .*1.mlp.up_proj"):
        load_both(folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        load_both(folder)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(UserError, match="Pickled"):
        load_both(folder)


@pytest.mark.parametrize(
    "model, change, named",
    [
        ("target", {"model_type": "gpt9"}, "gpt9"),
        ("target", {"rope_scaling": {"type": "cubic", "factor": 4}}, "cubic"),
        ("target", {"quantization_config": {"quant_method": "new"}}, "quantization_config"),
        ("target", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("target", {"tie_word_embeddings": False}, "lm_head"),
        ("target", {"hidden_size": "64"}, "hidden_size"),
        ("target", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("target", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("target", {"vocab_size": 2**24, "hidden_size": 2**24}, "has shape"),
        ("dflash", {"block_size": 10**9}, "block_size"),
        ("dflash", {"num_target_layers": 8}, "depth 8"),
        ("dflash", {"hidden_size": 128}, "width 128"),
        ("dflash", {"vocab_size": 600}, "vocabulary size 600"),
        (
            "dflash",
            {"dflash_config": {"mask_token_id": 512, "target_layer_ids": [1, 3]}},
            "mask_token_id",
        ),
        (
            "dflash",
            {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 6]}},
            "target_layer_ids",
        ),
        ("dflash", {"speculators_config": {}}, "speculators"),
        ("dflash", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("dflash", {"nanodflash": {"version": 2}}, "Upgrade"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(folder, model, change, named):
    edit_json(folder / model / "config.json", **change)
    with pytest.raises(UserError, match=named):
        load_both(folder)


@pytest.mark.parametrize("nested", [False, True])
def test_other_drafter_designs_are_refused_by_name(folder, nested):
    path = folder / "dflash/config.json"
    original = json.loads(path.read_text(encoding="utf-8"))
    keys = "conv_kernel_size selector_rank projector_type use_swa attention_value_scale"
    for key in keys.split():
        change = {"dflash_config": original["dflash_config"] | {key: 2}} if nested else {key: 2}
        path.write_text(json.dumps(original | change), encoding="utf-8")
        with pytest.raises(UserError, match=key):
            load_both(folder)
    path.write_text(json.dumps(original), encoding="utf-8")
    (folder / "dflash/mask_embedding.pt").touch()
    with pytest.raises(UserError, match="mask_embedding.pt"):
        load_both(folder)


def test_the_tensors_decide_the_kind_and_the_block_may_be_nested(folder):
    section = {"mask_token_id": 505, "target_layer_ids": [0, 1, 2, 4], "block_size": 5}
    edit_json(
        folder / "dflare/config.json",
        architectures=["DFlashDraftModel"],
        block_size=None,
        dflash_config=section,
    )
    config = load_both(folder, "dflare").config
    assert config.flare and config.block == 5


def test_a_float16_target_gets_a_float32_drafter(folder):
    runtime = Runtime.choose("cpu", "float16")
    target = load_target(folder / "target", runtime)
    drafter = load_drafter(folder / "dflare", target.config, runtime)
    assert (target.norm.weight.dtype, drafter.norm.weight.dtype) == (torch.float16, torch.float32)
    assert CPU.dtype == torch.float32


def published(name, tmp_path):
    if not (path := SHARED / "configs" / f"{name}.json").exists():
        pytest.skip("the published configs are not beside the checkout")
    (tmp_path / "config.json").write_bytes(path.read_bytes())
    return tmp_path


@pytest.mark.parametrize(
    "name, tensors, parameters",
    [
        ("Qwen3-4B-dflash", 58, 537_427_200),
        ("Qwen3-4B-dflare", 94, 743_221_055),
        ("Llama-3.1-8B-dflash", 58, 1_048_626_432),
    ],
)
def test_published_drafter_configs(tmp_path, name, tensors, parameters):
    config = read_drafter_config(published(name, tmp_path))
    with torch.device("meta"):
        stored = stored_tensors(Drafter(config))
    assert stored.keys() == official_keys(config.layers, config.flare)
    assert (len(stored), sum(t.numel() for t in stored.values())) == (tensors, parameters)


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-4B", "Qwen2.5-0.5B", "Llama-3.2-1B"])
def test_published_target_configs(tmp_path, name):
    config = read_target_config(published(name, tmp_path))
    with torch.device("meta"):
        ours = stored_tensors(Target(config), "model.")
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    assert {k: t.shape for k, t in ours.items()} == {
        k: t.shape for k, t in theirs.named_parameters()
    }
