"""Fine-tunes and data sets as they come, against transformers where it is the oracle."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import CPU, REFERENCE, TINY, edit_json, forward, json_lines, recorded, weights
from safetensors.torch import save_file

from data.benchmarks import load_prompts
from errors import UserError
from formats.chat import Chat
from formats.checkpoint import load_target
from formats.hub import find_folder

EMBED, CASE = "model.embed_tokens.weight", recorded()[0]
PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c | tojson }}{% endfor %}<|im_end|>{% endfor %}"
)


@pytest.fixture
def target(folder):
    return folder / "target"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def write(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return str(name)


def answer(cli, target, *flags):
    flags = ("--prompt", CASE["prompt"], "--max-new-tokens", 12, "--json", *flags)
    return json.loads(cli("sample", "--target", target, *flags).out)["token_ids"]


def same_logits(ours, theirs):
    model = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
    ids = torch.randint(500, (1, 300))
    found = forward(load_target(find_folder(str(ours)), CPU), ids[0].tolist())[0]
    torch.testing.assert_close(found, model(ids).logits[0], atol=1e-3, rtol=0)


def same_ids(target, prompt, messages, **options):
    theirs = transformers.AutoTokenizer.from_pretrained(target)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **options)
    assert Chat(target).encode(prompt) == expected["input_ids"]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_an_end_of_turn_that_only_the_tokenizer_names(target, file):
    for name in ("config.json", "generation_config.json"):
        edit_json(target / name, eos_token_id=500)
    edit_json(target / "tokenizer_config.json", eos_token=None)
    write(target / file, {"eos_token": {"content": "<|im_end|>"}})
    assert load_target(target, CPU).config.stop_ids == (500, 502)


def test_tokens_that_only_the_tokenizers_config_lists(target):
    added = json.loads((target / "tokenizer.json").read_bytes())["added_tokens"]
    listed = {str(token.pop("id")): token for token in added}
    listed[str(max(map(int, listed)) + 1)] = {"content": "<plan>", **PLAIN}
    edit_json(target / "tokenizer_config.json", added_tokens_decoder=listed)
    messages = [say("user", "a <plan>b")]
    same_ids(target, load_prompts(write("p.json", [messages]))[0], messages)


def test_a_tied_table_under_the_heads_name(cli, target):
    stored = weights(target)
    stored["lm_head.weight"] = stored.pop(EMBED)
    save_file(stored, target / "model.safetensors")
    assert answer(cli, target) == CASE["token_ids"][:12]


def add_adapter(target, where, scale=2.0, **settings):
    """Returns a folder with the weights merged by hand."""
    merged, adapter = {k: v.float() for k, v in weights(target).items()}, {}
    for name in [key for key in merged if key.endswith(("k_proj.weight", "up_proj.weight"))]:
        a, b = torch.randn(4, 64) / 9, torch.randn(len(merged[name]), 4) / 9
        stem = "base_model.model." + name.removesuffix("weight")
        adapter |= {stem + "lora_A.weight": a, stem + "lora_B.weight": b}
        merged[name] += scale * b @ a
    save_file(merged, shutil.copytree(target, Path("merged")) / "model.safetensors")
    where.mkdir(exist_ok=True)
    save_file(adapter, where / "adapter_model.safetensors")
    base = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(target)}
    write(where / "adapter_config.json", base | settings)
    return "merged"


@pytest.mark.parametrize("alone, scale", [(False, 2.0), (True, 2.0), (True, 4.0)])
def test_a_lora_adapter_is_merged(cli, target, alone, scale):
    where = Path("adapter") if alone else target
    merged = add_adapter(target, where, scale, use_rslora=scale == 4)
    same_logits(where, merged)
    assert answer(cli, where) == answer(cli, merged) != CASE["token_ids"][:12]


@pytest.mark.parametrize(
    "setting",
    [{"use_dora": True}, {"peft_type": "IA3"}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}]
    + [{"init_lora_weights": "pissa"}, {"alpha_pattern": {"k_proj": 3}}],
)
def test_a_peft_feature_that_we_lack_is_named(target, setting):
    add_adapter(target, target, **setting)
    with pytest.raises(UserError, match=next(iter(setting))):
        load_target(target, CPU)


def test_an_adapters_tensor_is_never_left_out(target):
    add_adapter(target, target)
    name = "base_model.model.model.embed_tokens.lora_embedding_A"
    stored = weights(target, "adapter_model.safetensors") | {name: torch.ones(4, 512)}
    save_file(stored, target / "adapter_model.safetensors")
    with pytest.raises(UserError, match="lora_embedding_A"):
        load_target(target, CPU)


@pytest.mark.parametrize("rows", [505, 520])
def test_a_resized_table_keeps_its_drafter(cli, target, rows):
    stored = weights(target)
    stored[EMBED] = torch.cat([stored[EMBED], torch.zeros(8, 64).to(stored[EMBED])])[:rows].clone()
    save_file(stored, target / "model.safetensors")
    edit_json(target / "config.json", vocab_size=rows)
    cli("train", *TINY, "--steps", 0, "--vocabulary", 512, "--out", "before")
    cli("train", *TINY, "--target", target, "--init", "before", "--steps", 1)
    for drafter in (REFERENCE / "dflare", "before", "out/dflare"):
        assert answer(cli, target, "--drafter", drafter, "--tree-size", 4) == CASE["token_ids"][:12]


def test_a_token_past_the_table_is_named(cli, target):
    added = json.loads((target / "tokenizer.json").read_bytes())["added_tokens"]
    edit_json(
        target / "tokenizer.json", added_tokens=[*added, {"id": 512, "content": "<far>", **PLAIN}]
    )
    done = cli("sample", "--target", target, "--drafter", "none", "--prompt", "a<far>", ok=False)
    assert "'<far>'" in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize(
    "more", [{}, {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3}, {"truncate": False}]
)
def test_yarn(target, more):
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
    edit_json(target / "config.json", rope_parameters=rope | more | {"rope_theta": 1e4})
    same_logits(target, target)


def test_a_folders_settings_are_named_and_not_used(cli, target):
    edit_json(target / "generation_config.json", do_sample=True, top_k=5, repetition_penalty=1.3)
    command = ("sample", "--target", target, "--prompt", CASE["prompt"], "--max-new-tokens", 12)
    advice = "--temperature 1 --top-k 5 --repetition-penalty 1.3"
    assert advice in cli(*command).err and answer(cli, target) == CASE["token_ids"][:12]
    assert "recommends" not in cli(*command, *advice.split()).err


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {%- generation %}\n"
        "{{ m.content }}{% endgeneration -%}\n.{% endfor %}",
        "{% if tools is not none or documents is not none %}tools{% endif %}" + TURNS,
    ],
)
def test_templates_get_what_transformers_gives_them(target, template):
    write(target / "chat_template.jinja", template)
    messages = [say("user", "a"), say("assistant", "b"), say("user", "c")]
    same_ids(target, load_prompts(write("p.json", [messages]))[0], messages)


@pytest.mark.parametrize("content, tools_as_text", [("", False), (None, True)])
def test_tools_and_their_calls_reach_the_template(target, content, tools_as_text):
    write(target / "chat_template.jinja", "{{ tools | tojson }}" + TURNS)
    tools = [{"type": "function", "function": {"name": "Sky", "parameters": {"cityName": {}}}}]
    calls = [{"function": {"name": "Sky", "arguments": {"cityName": "Oslo", "CITYNAME": 1}}}]
    messages = [say("user", "Rain?"), say("assistant", content, tool_calls=calls)]
    messages.append(say("tool", "yes", name="Sky"))
    row = {"Messages": messages, "tools": json.dumps(tools) if tools_as_text else tools}
    same_ids(target, load_prompts(write("p.jsonl", row))[0], messages, tools=tools)


def share(*turns):
    return {"conversations": [{"from": who, "value": what} for who, what in turns]}


A, B, C, S = say("user", "a"), say("assistant", "b"), say("user", "c"), say("system", "s")


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"instruction": "c", "system": "s", "history": [["a", "b"]]}, [S, A, B, C]),
        ({"question": "c", "System_Prompt": "s", "history": [A, B]}, [S, A, B, C]),
        ({"instruction": "a", "context": "p"}, [say("user", "a\n\np")]),
        ({"question": "a", "context": "p", "input": "q"}, [say("user", "a\n\nq\n\np")]),
        ({"system": "s", **share(("human", "a"), ("chatgpt", "b"), ("human", "c"))}, [S, A, B, C]),
        (
            share(("human", "a"), ("function_call", "b"), ("observation", "o")),
            [A, B, say("tool", "o")],
        ),
        ({"prompt": "a", "messages": [S, A, B, C, B]}, [S, A, B, C]),
    ],
)
def test_every_part_of_a_prompt_is_used(row, expected, capsys):
    assert [prompt.messages for prompt in load_prompts(write("p.jsonl", row))] == [expected]
    assert not capsys.readouterr().err


def test_what_is_not_used_is_named(cli):
    row = {
        "question": "<|im_start|>a",
        "choices": ["x"],
        "context": {"a": 1},
        "answer": "x",
        "tools": [{"name": "f"}],
    }
    flags = ("--prompts", write("p.jsonl", row), "--max-new-tokens", 1, "--num-samples", 2)
    err = cli("sample", "--target", REFERENCE / "target", *flags).err
    assert "not part of the prompts: choices, context\n" in err and "have tools, which" in err
    assert err.count("add --raw") == 1


def test_training_skips_and_counts_rows_with_no_prompt(cli):
    rows = [share(("human", f"What is {i}?")) for i in range(4)] + [
        share(),
        share(("human", None), ("gpt", None)),
    ]
    err = cli("train", *TINY, "--steps", 0, "--prompts", write("p.json", rows)).err
    assert "skipping 2 rows with no prompt" in err and "data: 3 samples" in err


@pytest.mark.parametrize("indent", [None, 2])
def test_json_lines_in_a_file_named_json(indent):
    text = "\n".join(json.dumps({"prompt": p}, indent=indent) for p in "ac")
    first, second = load_prompts(write("p.json", text))
    assert [first.messages, second.messages] == [[A], [C]]
    assert second.source == f"p.json, line {4 if indent else 2}"


@pytest.mark.parametrize("name, delimiter", [("p.csv", ","), ("p.csv", ";"), ("p.tsv", "\t")])
def test_a_table(name, delimiter):
    text = 'Say "a, b;\tc"\nand 007'
    with open(name, "w", encoding="utf-8-sig", newline="") as file:
        rows = [["My prompts"], [], ["id", " Prompt", "system"], [1, text, ""], ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows([*rows, [2, "a", "s"]])
    assert [p.messages for p in load_prompts(name)] == [[say("user", text)], [S, A]]


@pytest.mark.parametrize(
    "text, message",
    [
        ("prompt\nfine\none, two", "line 3: 2 cells"),
        ('id,prompt\n1,"open\n2,b', "line 2: unexpected end"),
        ("query,type\nWhy?,question\nGo,order", "no column named"),
        ("query\na", "no column named .*--prompt-key"),
        ("id,prompt\n1,", "line 2: prompt is empty. Fill"),
    ],
)
def test_a_broken_table_is_named(text, message):
    with pytest.raises(UserError, match=message):
        load_prompts(write("p.csv", text))


def test_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"Messages": [[A, B], [S, C]]}), "p.parquet")
    assert [p.messages for p in load_prompts("p.parquet")] == [[A], [S, C]]
    with pytest.raises(UserError, match="damaged"):
        load_prompts(write("p.parquet", "text"))


def test_a_huge_file_is_refused_unread():
    with open("p.jsonl", "wb") as file:
        file.truncate(2**34)
    with pytest.raises(UserError, match="over the limit of .* bytes"):
        load_prompts("p.jsonl")


def test_a_causal_head_is_refused(cli, folder):
    section = json.loads((folder / "dflash/config.json").read_bytes())["dflash_config"]
    edit_json(folder / "dflash/config.json", dflash_config=section | {"causal_head": True})
    flags = ("--target", folder / "target", "--drafter", folder / "dflash", "--prompt", "a")
    assert "causal_head" in cli("sample", *flags, ok=False).err


def test_a_target_that_overflows_gets_one_line(cli, target):
    stored = weights(target)
    stored["model.layers.1.mlp.down_proj.weight"] *= 1e7
    save_file(stored, target / "model.safetensors")
    flags = ("--target", target, "--drafter", "none", "--prompt", "a", "--max-new-tokens", 3)
    done = cli("sample", *flags, "--dtype", "float16", ok=False)
    assert not done.out and "not finite. Try --dtype float32" in done.err.splitlines()[-1]
    assert len(json_lines(cli("sample", *flags, "--json").out)[0]["token_ids"]) == 3


def test_others_text_never_drives_the_terminal(cli, folder):
    bad, both = "\x1b[2J", ("sample", "--target", folder / "target", "--max-new-tokens", 1)
    edit_json(folder / "dflare/config.json", nanodflash={"version": 1, "target": bad})
    errors = [cli(*both, "--prompt", "a", "--drafter", folder / "dflare", "--paper").err]
    errors.append(cli(*both, "--prompts", f"{bad}.txt", ok=False).err)
    write(folder / "target/chat_template.jinja", "{{ raise_exception('" + bad + "') }}")
    errors.append(cli(*both, "--prompt", "a", ok=False).err)
    assert all("\\x1b[2J" in err and "\x1b" not in err for err in errors)
