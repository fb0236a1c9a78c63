"""Chat templates, stop rules and odd folders: under default settings, no answer is wrong."""

import io
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from helpers import REFERENCE, TINY, edit_json, json_lines, rewrite, weights
from safetensors.torch import save_file
from test_families import PROMPT, made, own_tokens
from test_folders import CASE, EMBED, add_adapter, answer, say, write
from transformers.integrations import hub_kernels

from errors import UserError
from formats.chat import Chat, Prompt
from formats.checkpoint import load_target
from formats.configs import read_drafter_config
from sample import load
from support.files import read_json

EXPECTED = CASE["token_ids"][:12]
TEMPLATE = (REFERENCE / "target/chat_template.jinja").read_text(encoding="utf-8")


@pytest.fixture
def target(folder):
    return folder / "target"


def notes(cli, target, *flags):
    words = ("--target", target, "--drafter", "none", "--prompt", "a", "--max-new-tokens", 9)
    return "".join(cli("sample", *words, *flags).err.splitlines()[:-1]).partition(", torch")[2][12:]


@pytest.mark.parametrize(
    "blank, scale, mask",
    [(slice(0), 0, 503), (slice(503, 506), 0, 506), (slice(503, 512), 1e-6, 502)],
)
def test_the_mask_is_no_blank_row(cli, target, blank, scale, mask):
    rewrite(target, lambda tensors: tensors[EMBED][blank].mul_(scale))
    cli("train", *TINY, "--target", target, "--steps", 0, "--exam", 0, "--evaluations", 0)
    found = read_drafter_config(Path("out/dflare")).mask_id
    assert found == mask or (scale and found < 503)


@pytest.mark.parametrize("kept", ["m['content']", "m['content'].split('[end]')[-1]"])
def test_an_answers_marks_are_tokens_and_a_users_are_text(target, kept, capsys):
    theirs = transformers.AutoTokenizer.from_pretrained(target)
    theirs.add_tokens(["[plan]", "[end]"], special_tokens=True)
    theirs.chat_template = TEMPLATE.replace("m['content']", kept)
    theirs.save_pretrained(target)
    talk = [say("user", "Far?"), say("assistant", "[plan]a mile[end]No."), say("user", "Sure?")]
    expected = theirs.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
    assert Chat(target).encode(Prompt(talk)) == expected and not capsys.readouterr().err
    for role in ("user", "system", "tool"):
        assert 503 not in Chat(target).encode(Prompt([talk[0], say(role, "[plan]")]))


@pytest.mark.parametrize(
    "opening, gap, shown", [("A:", " ", "A: Yes"), ("A:", "", "A: Yes"), ("A: ", "", "A:  Yes")]
)
def test_an_answer_is_read_again_as_it_was_written(target, opening, gap, shown):
    turn = f"{{{{ m.content if m.role == 'user' else '{gap}' + m.content }}}}"
    after = f"{{{{ '{opening}' if m.role == 'user' }}}}"
    write(target / "chat_template.jinja", "{% for m in messages %}" + turn + after + "{% endfor %}")
    talk = [say("user", "Is it?"), say("assistant", " Yes"), say("user", "Why?")]
    assert Chat(target).render(Prompt(talk))[0] == f"Is it?{shown}Why?{opening}"


SETTINGS = [
    {"suppress_tokens": [EXPECTED[1]]},
    {"bad_words_ids": [[EXPECTED[2]]]},
    {"num_beams": 3},
]
SETTINGS += [
    {"sequence_bias": [[[7], 50.0]]},
    {"forced_eos_token_id": 0},
    {"no_repeat_ngram_size": 1},
]
SETTINGS += [
    {"repetition_penalty": 1.5},
    {"max_new_tokens": 3},
    {"encoder_repetition_penalty": 3.0},
]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_a_setting_that_changes_transformers_text_is_named(cli, target, setting, file):
    if file == "config.json":
        (target / "generation_config.json").unlink()
    else:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        ids, how = torch.tensor([CASE["prompt_ids"]]), {"max_new_tokens": 30} | setting
        assert theirs.generate(ids, **how)[0, ids.shape[1] :].tolist() != CASE["token_ids"][:30]
    edit_json(target / file, **setting)
    assert next(iter(setting)) in notes(cli, target)


def test_idle_settings_get_no_note_and_a_stop_string_gets_our_flag(cli, target):
    idle = {
        "num_beams": 1,
        "length_penalty": 1.0,
        "temperature": 0.3,
        "typical_p": 0.5,
        "max_length": 20,
    }
    idle |= {"suppress_tokens": [], "use_cache": True, "cache_implementation": "hybrid"}
    edit_json(target / "generation_config.json", **idle, max_new_tokens=2048, pad_token_id=1)
    assert not notes(cli, target)
    edit_json(target / "generation_config.json", stop_strings=["$"])
    assert "--stop '$'" in notes(cli, target) and not notes(cli, target, "--stop", "$")


def test_the_settings_of_a_callers_model_are_named(capsys):
    model, folder = made("gpt2")
    model.generation_config.no_repeat_ngram_size = 2
    load(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), paper=True)
    assert "no_repeat_ngram_size" in capsys.readouterr().err


@pytest.mark.parametrize("stale", [EXPECTED[3], [502, EXPECTED[5]]])
def test_generation_config_overrules_a_stale_stop(cli, target, stale):
    edit_json(target / "config.json", eos_token_id=stale)
    assert answer(cli, target) == EXPECTED
    write(target / "generation_config.json", {"pad_token_id": 500})
    assert answer(cli, target) == EXPECTED
    (target / "generation_config.json").unlink()
    assert len(answer(cli, target)) < 12


ENDINGS = ["<|im_end|>", " <|im_end|><|endoftext|>", "{{ '<|im_end|>' if not loop.last }}"]
ENDINGS += ["<|im_end|>{{ tools | tojson if tools is not none }}"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_turn_ends_where_only_the_template_says(cli, target, ending):
    (target / "generation_config.json").unlink()
    edit_json(target / "config.json", eos_token_id=500)
    edit_json(target / "tokenizer_config.json", eos_token="<|endoftext|>")
    write(
        target / "chat_template.jinja",
        "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}",
    )
    assert load(target, "none").network().config.stop_ids == (500, 502)
    assert load(target, "none", raw=True).config.stop_ids == (500,)
    assert "<|im_end|>, so" in cli("train", *TINY, "--target", target, "--steps", 0).err


@pytest.mark.parametrize("added", [["ä", "é", "Ã"], ["he", "Ġthe"]])
@pytest.mark.parametrize("normalizer", [None, {"type": "NFKC"}], ids=["ours", "theirs"])
def test_an_added_token_that_takes_an_old_id(target, added, normalizer):
    theirs = transformers.AutoTokenizer.from_pretrained(target)
    theirs.add_tokens(added), theirs.save_pretrained(target)
    edit_json(target / "tokenizer.json", normalizer=normalizer)
    edit_json(target / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    ours, text = Chat(target).tokenizer, "中间 à the 雨"
    assert ours.encode(text) == transformers.AutoTokenizer.from_pretrained(target).encode(text)
    assert ours.decode(ours.encode(text)) == text
    assert ours.decode(Chat(REFERENCE / "target").tokenizer.encode(text)) == text


def test_of_two_sets_of_weights_the_one_that_is_read_is_named(cli, target):
    names = [*weights(target)]
    write(
        index := target / "model.safetensors.index.json",
        {"weight_map": dict.fromkeys(names, "model.safetensors")},
    )
    assert (
        "warning" not in cli("sample", "--target", target, "--prompt=a", "--max-new-tokens=1").err
    )
    write(index, {"weight_map": dict.fromkeys(names, "newer.safetensors")})
    err = cli("sample", "--target", target, "--prompt=a", "--max-new-tokens=1").err
    assert err.count("model.safetensors is read") == 1


def test_a_template_file_with_no_template_is_no_base_model(target):
    (target / "chat_template.jinja").unlink()
    write(target / "chat_template.json", {"template": TEMPLATE})
    with pytest.raises(UserError, match="no default chat_template"):
        Chat(target)


def test_a_processors_template_that_reads_only_parts(cli, target):
    turn = (
        "{% for c in m.content | selectattr('type', 'equalto', 'text') %}{{ c.text }}{% endfor %}"
    )
    (target / "chat_template.jinja").unlink()
    write(
        target / "processor_config.json",
        {"chat_template": TEMPLATE.replace("{{ m['content'] }}", turn)},
    )
    assert turn in Chat(target).source and answer(cli, target) == EXPECTED


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.bfloat16(),
        lambda x: x.resize_token_embeddings(576),
        lambda x: x.set_output_embeddings(torch.nn.Linear(32, 512)),
    ],
)
def test_a_callers_model_that_is_rebuilt_is_not_answered_for_by_its_old_parts(change):
    model, folder = made("mistral")
    ours = load(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), paper=True)
    model.lm_head.weight.data.neg_()
    assert ours.answer(PROMPT, max_new_tokens=4).token_ids == own_tokens(model, PROMPT, 4)
    change(model)
    with pytest.raises(UserError, match="Load it again"):
        ours.answer(PROMPT)


def test_a_model_that_automodel_saved(cli, target):
    bare = {name.removeprefix("model."): x for name, x in weights(target).items()}
    for more in ({}, {"lm_head.weight": bare["embed_tokens.weight"].clone()}):
        save_file(bare | more, target / "model.safetensors")
        assert answer(cli, target) == EXPECTED


def test_a_piped_chat_obeys_what_a_terminal_does(cli, monkeypatch, target):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO('One\n/reset\n"""\nTwo\n Six\n""" \n/reset\n"""\nEnd')
    )
    done = cli("sample", "--chat", "--json", "--target", target, "--max-new-tokens", 2, "--paper")
    expected = [Chat(target).encode(Prompt.of(text)) for text in ("One", "Two\n Six", "End")]
    assert [turn["prompt_ids"] for turn in json_lines(done.out)] == expected


def test_two_streams_never_take_turns(target):
    for settings in ({}, {"temperature": 1}):
        model = load(target, "none")
        with pytest.raises(UserError, match="one at a time"):
            list(zip(model.stream("Hi"), model.stream("Ho", **settings), strict=False))


@pytest.mark.parametrize("flag", [("--top-k", 4), ("--top-p", 0.5), ("--min-p", 0.1)])
def test_a_cut_with_no_temperature_gets_a_note(cli, target, flag):
    command = ("sample", "--target", target, "--prompt=a", "--max-new-tokens=1", "--paper", *flag)
    assert "give a temperature" in cli(*command).err
    assert "give a temperature" not in cli(*command, "--temperature", 1).err


def test_another_targets_drafter_never_answers_unannounced(cli):
    cli("train", *TINY, "--steps", 0, "--exam", 0, "--evaluations", 0)
    assert (
        "with no --target, taking"
        in cli("sample", "--prompt=a", "--max-new-tokens=1", "--paper").err
    )


def test_an_adapter_needs_no_cache_that_can_be_written(cli, target, monkeypatch):
    merged = add_adapter(target, Path("adapter"))
    monkeypatch.setenv("NANODFLASH_CACHE", write("a-file", ""))
    assert answer(cli, "adapter") == answer(cli, merged)


# Targets that transformers runs.


@pytest.mark.parametrize(
    "family, sizes", [("gpt_neo", {}), ("mpt", {"max_seq_len": 40}), ("gpt2", {})]
)
def test_drafts_past_the_end_of_a_short_context(family, sizes):
    model, folder = made(family, max_position_embeddings=40, **sizes)
    prompt = (PROMPT * 2)[:37]
    for drafter, size in (("lookup", 6), ("lookup", None), (folder, 6)):
        found = load(folder, drafter, tree_size=size).answer(prompt)
        assert (found.token_ids, found.finish_reason) == (own_tokens(model, prompt, 3), "context")


@pytest.mark.parametrize(
    "rope", [{"rope_type": "linear"}, {"rope_type": "yarn", "original_max_position_embeddings": 16}]
)
def test_scaled_rope_lengthens_the_context(rope):
    rope = rope | {"factor": 2.0, "rope_theta": 100.0}
    model, folder = made("mistral", max_position_embeddings=16, rope_parameters=rope)
    assert load(folder, tree_size=4).answer(PROMPT).token_ids == own_tokens(model, PROMPT, 12)


def test_dynamic_rope_says_why_it_does_not():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    folder = made("llama", max_position_embeddings=16, rope_parameters=rope)[1]
    with pytest.raises(UserError, match="holds 16.*exactly under dynamic RoPE"):
        load(folder, paper=True).generate("Hi")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_the_trial_is_as_sharp(dtype, monkeypatch):
    for family in ("gemma3_text", "qwen3_moe", "qwen3_5_text", "gpt_oss", "mistral"):
        model, folder = made(family, family)
        assert load(folder, dtype=dtype, paper=True).target.chains_only == ("3_5" in family)
    forward = type(model).forward

    def off(self, **given):
        (out := forward(self, **given)).logits *= 1.004
        return out

    monkeypatch.setattr(type(model), "forward", off)
    with pytest.raises(UserError, match="not exact"):
        load(folder, dtype=dtype)


def test_the_trial_tells_memory_and_overflow_apart_from_a_fault(cli, monkeypatch):
    model, folder = made("mistral")
    with monkeypatch.context() as patch:
        patch.setattr("formats.foreign._View.update", mock.Mock(side_effect=MemoryError))
        assert "out of memory" in cli("sample", "--target", folder, "--prompt=a", ok=False).err
    rewrite(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(1e6))
    done = cli("sample", "--target", folder, "--prompt=a", "--dtype=float16", ok=False)
    assert "Try --dtype float32" in done.err


def test_an_attention_that_takes_no_tree_is_never_given_one(capsys):
    model, folder = made("llama")
    expected = own_tokens(model, PROMPT, 8)

    def flash(module, q, k, v, mask, **how):
        assert mask is None or mask.dim() == 2
        seen = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]) > 0
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, seen, enable_gqa=True
        ).transpose(1, 2), None

    transformers.AttentionInterface.register("unpadding", spy := mock.Mock(side_effect=flash))
    model.config._attn_implementation = "unpadding"
    ours = load(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), tree_size=4)
    assert ours.answer(PROMPT, max_new_tokens=8).token_ids == expected
    assert all(call.args[4] is None for call in spy.call_args_list)
    assert "drafts are chains" in capsys.readouterr().err


@pytest.fixture
def fetched(monkeypatch):
    """Stands where transformers would fetch a kernel."""
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", spy := mock.Mock(), False)
    return spy


def test_mxfp4_is_unpacked_and_no_config_fetches_code(fetched):
    model, folder = made("gpt_oss", intermediate_size=64)

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(shape, 122, dtype=torch.uint8)

    rewrite(folder, quantise)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    how = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **how).float()
    edit_json(
        folder / "config.json",
        attn_implementation="flash_attention_2",
        experts_implementation="sonicmoe",
    )
    assert load(folder, tree_size=4).answer(PROMPT, max_new_tokens=6).token_ids == own_tokens(
        model, PROMPT, 6
    )
    for method in ("eetq", "bitsandbytes", "fbgemm_fp8"):
        edit_json(folder / "config.json", quantization_config={"quant_method": method})
        with pytest.raises(UserError, match="may fetch code"):
            load(folder)
    assert not fetched.called


def test_a_network_that_fetches_a_kernel_by_itself_is_refused(fetched, monkeypatch):
    model, folder = made("mistral")
    kernels = transformers.integrations.hub_kernels
    monkeypatch.setattr(kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(type(model), "post_init", lambda _: kernels.get_kernel("org/kernel"))
    with pytest.raises(UserError, match="would fetch code"):
        load(folder)
    assert not fetched.called


def test_a_target_for_a_card_is_never_built_on_the_host(monkeypatch):
    folder, spy = made("mistral")[1], mock.Mock(side_effect=MemoryError)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", spy)
    monkeypatch.setattr(transformers.utils, "is_accelerate_available", lambda: True)
    with torch._subclasses.FakeTensorMode():
        like = torch.empty(0, device="cuda:0")
    with pytest.raises(MemoryError):
        load_target(folder, mock.Mock(like=lambda: like))
    assert spy.call_args.kwargs["device_map"] == torch.device("cuda:0")


def test_a_drafter_for_gemma_reads_the_table_as_other_engines_give_it(cli):
    model, folder = made("gemma3_text")
    cli("train", *TINY, "--target", folder, "--steps", 1, "--exam", 0, "--evaluations", 0)
    shutil.copytree("out/dflare", "older")
    section = read_json(Path("older/config.json"))["nanodflash"]
    edit_json(
        Path("older/config.json"),
        nanodflash={k: x for k, x in section.items() if k != "bare_table"},
    )
    for name, scale in (("out/dflare", 1), ("older", 32**0.5)):
        ours, seen = load(folder, name, paper=True), []
        ours.drafter.layers[0].register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0]))
        ours.answer(PROMPT, max_new_tokens=2)
        table = model.get_input_embeddings().weight.detach()
        torch.testing.assert_close(seen[-1][0, 1], scale * table[ours.drafter.config.mask_id])


@pytest.mark.parametrize("sizes", [{"vocab_size": 600}, {"max_position_embeddings": 50}])
def test_a_peer_that_cannot_run_is_left_out(cli, sizes):
    flags = (
        "--drafter",
        made("gpt2", "small", **sizes)[1],
        "--limit",
        1,
        "--max-new-tokens",
        24,
        "--json",
    )
    done = cli("bench", *TINY[:2], *flags, "--methods", "paper", "transformers-assisted")
    assert [(row["method"], row["identical"]) for row in json_lines(done.out)] == [
        ("plain", 1),
        ("paper", 1),
    ]
    assert "leaving out transformers-assisted, which fails" in done.err
