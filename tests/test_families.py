"""Targets and tokenizers that transformers runs for us, against transformers by itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    TINY,
    Scripted,
    edit_json,
    json_lines,
    same_tensors,
    tokens,
    weights,
)
from safetensors.torch import save_file
from test_folders import CASE, add_adapter, same_ids, say, write

from errors import UserError
from formats.chat import Chat, Prompt
from formats.checkpoint import load_target
from formats.hub import BUNDLED, DEFAULT_TARGET
from formats.locate import Setup
from model import Cache, Target, causal
from sample import load
from speculative import Decoder, ancestry
from support.flags import SampleFlags

SHAPE = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SHAPE |= {"max_position_embeddings": 160, "initializer_range": 0.2}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 502}
LLAMA = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
WINDOW = LLAMA | {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {f"linear_{x}": 4 for x in ("key_head_dim", "value_head_dim", "num_key_heads")}
TREES = {
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": MIXED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": MIXED,
    "granite": LLAMA | {"logits_scaling": 3.0, "embedding_multiplier": 5.0},
    "cohere": LLAMA | {"logit_scale": 0.3},
    "mistral": WINDOW,
    "phi3": WINDOW,
    "qwen3": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "gpt2": {},
}
CHAINS = {
    "qwen3_5_text": LLAMA | HYBRID | {"linear_num_value_heads": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 14},
    "gemma4_text": MIXED
    | {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 4},
}
FAMILIES = TREES | CHAINS
PROMPT = [7, 8, 9, 10, 11] * 4


def made(family, name="target", **changes):
    """A random model, and its folder, which has the reference target's tokenizer."""
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(name)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(REFERENCE / "target" / file, name)
    return model, Path(name)


def own_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def own_tokens(model, prompt, count):
    text = list(prompt)
    while len(text) < len(prompt) + count and text[-1] != 502:
        text.append(int(own_logits(model, text)[-1].argmax()))
    return text[len(prompt) :]


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", TREES)
@torch.no_grad()
def test_the_logits_and_taps_under_a_tree(family):
    model, folder = made(family)
    target, text = load_target(folder, CPU), torch.randint(500, (29,))
    cache, parents = (
        Cache(target.config, 40, torch.empty(0)),
        torch.tensor([0, 0, 0, 1, 2, 3, 3, 5, 7]),
    )
    _, features = target(text[None, :20], *causal(0, 20, "cpu"), cache, (0, 1))
    states = model(text[None, :20], output_hidden_states=True).hidden_states
    close(features, torch.stack(states[1:3], 2))
    seen = ancestry(parents)
    mask = torch.cat([torch.ones(9, 20) > 0, seen, torch.zeros(9, 3) > 0], 1)
    logits = target.lm_head(target(text[None, 20:], 19 + seen.sum(1), mask, cache)[0][0])
    for node in range(9):
        close(logits[node], own_logits(model, text[mask[node, :29]].tolist())[-1])


@pytest.mark.parametrize("family", CHAINS)
@pytest.mark.parametrize("start", [1, 18])
@torch.no_grad()
def test_the_logits_under_a_chain_with_every_accepted_length(family, start):
    model, folder = made(family)
    target, text, passes = load_target(folder, CPU), torch.randint(500, (start,)).tolist(), []
    cache = Cache(target.config, 48, torch.empty(0))
    target.body.register_forward_hook(lambda _, x, y: passes.append(y[0].shape[1]))
    target(torch.tensor([text]), *causal(0, start, "cpu"), cache)
    for size, kept in ((4, 1), (4, 2), (1, 1), (1, 1), (4, 3), (4, 4), (2, 1), (3, 3)):
        block = torch.randint(500, (size,)).tolist()
        hidden, _ = target(
            torch.tensor([block]), *causal(len(text), len(text) + size, "cpu"), cache
        )
        close(target.lm_head(hidden[0]), own_logits(model, text + block)[-size:])
        text += block[:kept]
    assert passes == [start, 4, 4, 1, 1, 4, 4, 2, 3]  # nothing was read twice
    hidden, _ = target(torch.tensor([[3]]), *causal(4, 5, "cpu"), cache)  # as an edited chat does
    close(target.lm_head(hidden[0, 0]), own_logits(model, [*text[:4], 3])[-1])
    with pytest.raises(UserError, match="one chain"):
        target(torch.tensor([[3, 4]]), torch.tensor([0, 0]), torch.eye(2) > 0, cache)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_drafter_trains_and_speculation_equals_plain_decoding(cli, family):
    model, folder = made(family)
    flags = ("--samples", 3, "--response-tokens", 6, "--length", 48, "--block", 4, "--exam", 0)
    cli("train", *TINY, "--target", folder, "--steps", 2, "--layers", 1, "--evaluations", 1, *flags)
    ours = load(folder, device="cpu", tree_size=6, max_new_tokens=10, seed=1)
    expected, plain = own_tokens(model, PROMPT, 10), Decoder(ours.target)
    assert ours.drafter and ours.answer(PROMPT).token_ids == expected == tokens(plain, PROMPT, 10)
    right = Decoder(ours.target, Scripted(PROMPT + expected[:5] + [0] + expected[6:], 4))
    assert tokens(right, PROMPT, 10) == expected
    sampled = ours.answer(PROMPT, temperature=0.5).token_ids
    assert sampled == tokens(Decoder(ours.target, None, ours.decoder.sampler), PROMPT, 10, 1)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text"])
def test_pacing_a_smaller_model_and_the_end_of_the_context(cli, family):
    model, folder = made(family)
    for drafter, size in (("lookup", None), (folder, None), (folder, 5)):
        ours = load(folder, drafter, device="cpu", tree_size=size)
        found = ours.answer(PROMPT, max_new_tokens=12)
        assert found.token_ids == own_tokens(model, PROMPT, 12) and (found.tau > 2 or not size)
    found = ours.answer(long := (PROMPT * 8)[:156])
    assert (found.token_ids, found.finish_reason) == (own_tokens(model, long, 4), "context")
    methods = ("--methods", "lookup", "transformers", "--limit", 1, "--max-new-tokens", 4)
    rows = json_lines(cli("bench", "--target", folder, "--json", *methods).out)
    assert [row["identical"] for row in rows] == [1, 1, 1]


def test_eagle3_learns_from_such_a_targets_own_logits(cli):
    model, folder = made("granite")
    cli("train", *TINY, "--target", folder, "--steps", 1, "--drafter", "eagle3")
    target = load(device="cpu", paper=True).target
    last = target(torch.tensor([PROMPT]), *causal(0, 20, "cpu"), None, [2])[1][0, :, 0]
    close(target.lm_head(target.norm(last)), own_logits(model, PROMPT))


def test_the_callers_model_is_neither_copied_nor_changed():
    model, folder = made("gpt2")
    expected, before = (
        own_tokens(model, PROMPT, 8),
        {k: x.clone() for k, x in model.state_dict().items()},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    shutil.rmtree(folder)
    described = repr([model.config, [vars(m) for m in model.train().modules()]])  # with dropout
    ours = load(target=model, tokenizer=tokenizer, max_new_tokens=8)
    assert ours.answer(PROMPT).token_ids == expected
    ours.target(torch.tensor([PROMPT]), *causal(0, 20, "cpu"), None, [0, 1])
    assert {p.data_ptr() for p in ours.target.parameters()} == {
        p.data_ptr() for p in model.parameters()
    }
    assert described == repr([model.config, [vars(m) for m in model.modules()]])
    assert same_tensors(model.state_dict(), before)
    model(torch.tensor([PROMPT])).logits.sum().backward()

    given = tokenizer.apply_chat_template(
        [say("user", "Hi")], add_generation_prompt=True, return_tensors="pt"
    )
    ids = given["input_ids"]
    padded = tokenizer("Hi", padding="max_length", max_length=9, padding_side="left")
    assert ours.encode(padded) == tokenizer.encode("Hi")
    for form in (given, ids, ids[0], ids.numpy(), tuple(ids[0].tolist()), "Hi"):
        assert ours.encode(form) == ids[0].tolist()
    assert type(ours.generate(ids)) is str and ours.generate(ids) == ours.answer("Hi").text
    for wrong in ([512], [-1], [1.5], [[1], [2]], [1] * 160, []):
        with pytest.raises(UserError):
            ours.generate(wrong)
    for keywords, cause in (
        ({"target": model}, "tokenizer"),
        ({"target": model, "tokenizer": "gpt2"}, "tokenizer"),
        ({"target": model, "tokenizer": tokenizer, "dtype": "bfloat16"}, "dtype"),
        ({"target": model, "tokenizer": tokenizer, "compile": True}, "compile"),
        ({"target": model.transformer, "tokenizer": tokenizer}, "causal language model"),
    ):
        with pytest.raises(UserError, match=cause):
            load(**keywords)


def test_what_cannot_be_exact_or_safe_is_refused_by_name(monkeypatch):
    def refused(cause):
        with pytest.raises(UserError, match=cause):
            load("target", device="cpu")

    model, folder = made("mistral")
    forward = type(model).forward

    def doubled(self, **given):
        (out := forward(self, **given)).logits *= 1.01
        return out

    with monkeypatch.context() as patch:  # a family that we did not foresee
        patch.setattr(type(model), "forward", doubled)
        refused("mistral.*not exact")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        refused("mistral.*pip install -U transformers")
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["transformers"], "__version__", "5.9.0")
        refused("pip install -U transformers")
    with pytest.raises(UserError, match="not exact for mamba"):
        load(made("mamba", "memory")[1], device="cpu", dtype="bfloat16")
    save_file(dict([*weights(folder).items()][1:]), folder / "model.safetensors")
    refused("lacks the tensor")
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "a.bin")
    write(folder / "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "a.bin"}})
    refused("Pickled")
    write(folder / "theirs.py", "open('ran', 'w')")
    for changes, cause in (
        ({"attn_implementation": "org/kernel"}, "kernel"),
        ({"attn_implementation": None, "model_type": "vit"}, "no causal"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "theirs.Config"}}, "'new'.*custom code"),
    ):
        edit_json(folder / "config.json", **changes)
        refused(cause)
    assert not Path("ran").exists()


def test_a_window_that_the_family_does_not_read_and_a_stop_token_of_zero():
    model, folder = made("llama", sliding_window=4, eos_token_id=0)
    model.generation_config.eos_token_id = None
    ours = load(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), paper=True)
    close(ours.target.logits(torch.tensor([PROMPT]))[0], own_logits(model, PROMPT))
    assert 0 in ours.target.config.stop_ids


def test_rope_that_changes_with_the_length_ends_the_context_there():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    rope = {"rope_parameters": {"rope_type": "longrope", **factors}}
    model, folder = made("phi3", **rope, original_max_position_embeddings=24)
    found = load(folder, device="cpu", tree_size=8).answer(PROMPT)
    assert found.token_ids == own_tokens(model, PROMPT, 4)


def test_a_slow_tokenizers_files_alone(cli, folder):
    spec = json.loads((path := folder / "target/tokenizer.json").read_bytes())
    path.unlink()
    write(path.with_name("vocab.json"), spec["model"]["vocab"])
    write(path.with_name("merges.txt"), "\n".join(map(" ".join, spec["model"]["merges"])))
    added = {token.pop("id"): token for token in spec["added_tokens"]}
    names = {"added_tokens_decoder": added, "tokenizer_class": "Qwen2Tokenizer"}
    edit_json(path.with_name("tokenizer_config.json"), **names)
    same_ids(path.parent, prompt := Prompt.of(CASE["prompt"]), prompt.messages)
    cli("train", *TINY, "--target", path.parent, "--steps", 1)
    model = load(path.parent, device="cpu", paper=True)
    assert (
        type(model.target) is Target
        and model.tokenizer.decode(model.tokenizer.encode("é τ")) == "é τ"
    )


def test_a_tokenizer_of_sentencepieces_kind(folder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁abc", "▁a", "▁ab"]
    vocabulary, merges = {x: i for i, x in enumerate(pieces)}, [("▁", "a"), ("▁a", "b")]
    theirs = transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True)
    theirs.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.content }}]</s>a{% endfor %}"
    )
    theirs.add_tokens(["▁▁▁"])
    theirs.save_pretrained("pieces")
    assert isinstance(theirs.backend_tokenizer.model, tokenizers.models.BPE)
    chat, text = Chat(Path("pieces")), "ab  τ abc\n🙂"
    messages = [say("user", text)]
    assert chat.encode(Prompt(messages)) == theirs.apply_chat_template(messages)["input_ids"]
    assert (ids := Chat(Path("pieces"), raw=True).encode(Prompt(messages))) == theirs.encode(text)
    assert chat.tokenizer.decode([*ids, len(pieces)]) == f"<s> {text}   "
    assert chat.encode(Prompt.of("a </s>")).count(2) == 1  # the template's, and not the user's


def test_the_default_target_does_without_transformers(smol):
    program = (
        "import sample, sys; sample.load(paper=True); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("filter", ["", "| trim"])
def test_a_closing_assistant_message(cli, folder, capsys, filter):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content " + filter + " }}<|im_end|>{% endfor %}"
    )
    write(folder / "target/chat_template.jinja", template)
    messages = [say("user", "How many?"), say("assistant", "There are ")]
    theirs = transformers.AutoTokenizer.from_pretrained(folder / "target")
    expected = theirs.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    model = load(folder / "target", "none", device="cpu", max_new_tokens=4)
    assert model.generate(messages, continue_final_message=True) == model.generate(expected)
    assert "left out" not in capsys.readouterr().err
    assert model.encode(messages) == model.encode(messages[:1]) != expected
    assert "left out" in capsys.readouterr().err and messages[1]["content"] == "There are "
    flags = ("--prompts", write("p.jsonl", {"messages": messages}), "--max-new-tokens", 1, "--json")
    done = cli("sample", "--target", folder / "target", *flags, "--continue-final-message")
    assert json.loads(done.out)["prompt_ids"] == expected


def test_why_an_answer_stopped(cli, folder):
    model = load(folder / "target", folder / "dflare", device="cpu", paper=True, max_new_tokens=12)
    found = model.answer(CASE["prompt"])
    assert (found.token_ids, found.finish_reason) == (CASE["token_ids"][:12], "length")
    assert found.tau == 11 / len(found.accepted) > 1
    assert model.answer(CASE["prompt"], stop=found.text[:3]).finish_reason == "stop_text"
    edit_json(folder / "target/generation_config.json", eos_token_id=found.token_ids[2])
    done = cli("sample", "--target", folder / "target", "--prompt", CASE["prompt"], "--json")
    assert json.loads(done.out)["finish_reason"] == "stop_token"


def test_a_fine_tune_takes_its_bases_drafter(cli, folder):
    add_adapter(folder / "target", Path("adapter"))
    cli("train", *TINY, "--target", folder / "target", "--steps", 1, "--exam", 0)
    flags = ("--prompt", "Hi", "--max-new-tokens", 2, "--tree-size", 2)
    err = cli("sample", "--target", "adapter", *flags).err
    assert "drafter of its base" in err and "drafter out/dflare" in err and "warning" not in err
    assert "try --drafter out/dflare" in cli("sample", "--target", "merged", *flags).err
    assert "try --drafter" not in cli("sample", "--target", made("gpt2")[1], *flags).err
    cli("train", *TINY, "--target", "adapter", "--steps", 1, "--exam", 0, "--out", "out/own")
    assert "drafter out/own" in cli("sample", "--target", "adapter", *flags).err


def test_an_adapter_of_the_default_model_takes_the_bundled_drafter(smol):
    for base in (DEFAULT_TARGET, str(smol)):
        Path("adapter").mkdir(exist_ok=True)
        write("adapter/adapter_config.json", {"base_model_name_or_path": base})
        assert Setup.of(SampleFlags(target="adapter", device="cpu")).drafter == BUNDLED
