"""Ordinary files, folders and machines: nothing is misread, and each refusal names its cause."""

import csv
import json
import os
import pickle
import re
import shutil
import signal
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    TINY,
    at_step,
    edit_json,
    greedy,
    json_lines,
    needs_gcc,
    same_tensors,
    settled,
    tiny_target,
    tokens,
    weights,
)
from safetensors.torch import save_file
from test_folders import CASE, EMBED, TURNS, add_adapter, answer, same_logits, say, write

import drafter
from beyond.trees import TreeProposer
from cpu import kernel, packing
from data import prepare
from data.benchmarks import load_prompts
from errors import UserError, run
from formats.chat import Chat, Prompt
from formats.checkpoint import load_drafter, read_origin
from formats.configs import read_target_config, recommended
from formats.hub import DEFAULT_TARGET, find_folder
from formats.locate import find_drafter
from sample import load
from speculative import Decoder
from support.flags import TrainFlags, parse
from support.runtime import Runtime

TALK = [say("user", "Is it far?"), say("assistant", "A mile."), say("user", "By bus?")]
EAGLE, TAPS = ROOT / "tests/released/e1ab0c2/run/eagle3", "eagle_aux_hidden_state_layer_ids"
SHORT = ("--prompt", "Hi", "--max-new-tokens", 2, "--paper")


@pytest.fixture
def target(folder):
    return folder / "target"


def table(kind, rows):
    """The rows as a file. In a CSV, what is nested is JSON text."""
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "p.parquet")
    elif kind == "csv":
        with open("p.csv", "w", newline="", encoding="utf-8") as file:
            cells = (
                [json.dumps(x) if isinstance(x, list | dict) else x for x in row.values()]
                for row in rows
            )
            csv.writer(file).writerows([rows[0], *cells])
    else:
        write("p.jsonl", "\n".join(map(json.dumps, rows)))
    return f"p.{kind}"


def read(name, key=None):
    return [prompt.messages for prompt in load_prompts(name, key)]


def node(id, parent, text, **more):
    role = "assistant" if id.startswith("a") else "prompter"
    return {"message_id": id, "parent_id": parent, "text": text, "role": role, "lang": "en", **more}


NODES = [node("q", None, "Is it far?"), node("a", "q", "A mile."), node("r", "a", "By bus?")]
NODES += [node("a2", "r", "Five minutes."), node("a3", "q", "No.")]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_openassistants_rows_and_trees(kind):
    assert read(table(kind, NODES)) == read(f"p.{kind}", "text") == [TALK[:1], TALK]
    assert read(table(kind, NODES[::-1])) == [TALK, TALK[:1]]
    root = {key: value for key, value in NODES[0].items() if key != "parent_id"}
    assert read(table("jsonl", [root, NODES[1] | {"role": "GPT"}, NODES[2]])) == [TALK[:1], TALK]
    branch = NODES[1] | {"replies": [NODES[2] | {"replies": [NODES[3]]}]}
    tree = {"message_tree_id": "q", "prompt": NODES[0] | {"replies": [branch, NODES[4]]}}
    assert read(table(kind, [tree])) == [TALK[:1], TALK]
    for broken in (NODES[1:], [node("q", "r", "x"), node("r", "q", "y")]):
        with pytest.raises(UserError, match="(line|row) .*parent_id"):
            read(table(kind, broken))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_threads_and_padded_roles(kind):
    assert read(table(kind, [{"thread_id": "a2", "thread": NODES[:4]}])) == [TALK]
    rows = [{"conversations": [{"from": "human", "value": "Is it far?"}]}, {"conversations": TALK}]
    assert read(table(kind, rows)) == [TALK[:1], TALK]
    assert (
        read(table(kind, [{"messages": [TALK[0] | {"message_id": 1}]}]))[0][0]["content"]
        == "Is it far?"
    )


def test_rows_that_only_look_like_openassistants():
    for row, key in (
        ({"prompt": "Is it far?", "thread": ["a", "b"]}, None),
        (NODES[2] | {"question": "Is it far?"}, "question"),
        ({"text": "Is it far?", "role": "nurse", "parent_id": 7}, None),
    ):
        assert read(table("jsonl", [row]), key) == [TALK[:1]]


def test_parquets_padding_goes_and_a_null_that_is_meant_stays():
    tools = [[{"name": "f", "takes": {key: {"type": "text"}}}] for key in ("town", "day")]
    rows = [{"messages": TALK, "tools": each} for each in tools]
    assert [prompt.tools for prompt in load_prompts(table("parquet", rows))] == tools
    meant = [{"name": "f", "default": None}]
    for kind, value in (("jsonl", meant), ("parquet", json.dumps(meant))):
        assert load_prompts(table(kind, [{"messages": TALK, "tools": value}]))[0].tools == meant


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("key", ["prompt", "question", "instruction", "mine"])
def test_a_conversation_that_is_stored_as_text(kind, key):
    named = key if key == "mine" else None
    assert read(table(kind, [{key: " " + json.dumps(TALK)}]), named) == [TALK]
    with pytest.raises(UserError, match="as JSON"):
        read(table(kind, [{key: str(TALK)}]), named)
    texts = ["[1, 2]", "[]", "[sic] why?", '[{"role": "admin", "value": 1}]', '{"a": 1}']
    texts += [json.dumps(TALK) + " Explain this.", "[{'value': 3}]"]
    texts += ["[{'role': 'admin', 'value': 3}] and what is in [x]"]
    assert read(table(kind, [{key: text} for text in texts]), named) == [
        [say("user", t)] for t in texts
    ]


def test_a_data_sets_folder_is_called_one():
    Path("set/data").mkdir(parents=True)
    shutil.move(table("parquet", [{"prompt": "a"}]), "set/data/train-0.parquet")
    with pytest.raises(UserError, match="data set's folder.*set/data/train-0.parquet"):
        read("set")
    Path("set/data-0.arrow").touch()
    with pytest.raises(UserError, match="load_from_disk"):
        read("set")


def test_every_command_uses_each_of_its_prompts(cli):
    both = ("--prompts", write("a.txt", "One?\nTwo?"), "--prompts", write("b.txt", "Six?"))
    flags = (*TINY[:2], "--drafter", "none", "--json", "--max-new-tokens", 9, "--max-new-tokens", 2)
    lines = json_lines(cli("sample", *flags, *both).out)
    typed = json_lines(cli("sample", *flags, "--prompt=One?", "--prompt=Two?", "--prompt=Six?").out)
    assert [x["prompt_ids"] for x in lines] == [x["prompt_ids"] for x in typed]
    assert [len(x["token_ids"]) for x in lines] == [2] * 3
    rows = json_lines(cli("bench", *flags, *both, "--methods", "plain").out)
    assert [row["prompts"] for row in rows] == [2, 1]
    assert "data: 2 samples" in cli("train", *TINY, *both, "--steps", 1).err
    assert "at step 1" in cli("train", "--resume", *both, "--steps", 2).err
    assert "test set" in cli("train", *both, "--prompts", "gsm8k", "--out", "x", ok=False).err


def eagle(change=lambda tensors: tensors, **config):
    """A published form of a drafter, loaded."""
    shutil.rmtree("eagle", ignore_errors=True)
    shutil.copytree(EAGLE, "eagle")
    stored = weights(EAGLE) | {"lm_head.weight": torch.arange(512.0)[:, None].repeat(1, 64)}
    stored |= {"d2t": torch.zeros(512).long(), "t2d": torch.ones(512) > 0}
    save_file(change(stored), "eagle/model.safetensors")
    edit_json(Path("eagle/config.json"), **{"draft_vocab_size": 512, "nanodflash": None} | config)
    return load_drafter(Path("eagle"), read_target_config(REFERENCE / "target"), CPU)


def test_eagle3_as_its_trainers_publish_it(cli):
    plain = eagle()
    for change, config in (
        (lambda t: {k.replace("midlayer", "layers.0"): x for k, x in t.items()}, {}),
        (lambda t: {k: x for k, x in t.items() if k != "t2d"}, {"eagle_config": {}}),
        (lambda t: {k: x for k, x in t.items() if "2" not in k}, {"draft_vocab_size": None}),
        (
            dict,
            {"architectures": ["LlamaForCausalLM"], "norm_output": False, "attention_dropout": 0.1},
        ),
        (dict, {"lm_head_key": "a", "embed_weight_key": "b", "num_lookahead_tokens": 4}),
        (lambda t: t | {"embed_tokens.weight": torch.ones(512, 64)}, {}),
    ):
        found = eagle(change, **config)
        assert same_tensors(found.state_dict(), plain.state_dict()) and found.config == plain.config
        assert found.vocabulary.equal(torch.arange(512))
    assert "embeddings of its own" in cli("sample", *TINY[:2], "--drafter", "eagle", *SHORT).err
    assert eagle(eagle_config={TAPS: [4, 0, 2]}).config.taps == (4, 0, 2)
    assert eagle(**{TAPS: [5, 1, 3]}).config.taps == (4, 0, 2)
    cli("train", *TINY, "--init", "eagle", "--steps", 1)
    assert load(drafter="out/eagle3", paper=True).drafter.config.taps == (4, 0, 2)


KEYS = {"norm_output": True, "norm_before_residual": True, "fc_norm": True, "is_neox_style": False}
KEYS |= {"rope_is_neox_style": False, "attention_sink_bias": True, "tap_layers": [0, 1, 2]}
KEYS |= {"target_model_layer_ids": [1], "use_qk_norm": False, "input_layernorm": False}


@pytest.mark.parametrize("key", KEYS)
def test_a_key_that_may_change_a_drafters_network_is_refused_by_name(folder, key):
    edit_json(folder / "dflash/config.json", **{key: KEYS[key]})
    for refused in (
        lambda: eagle(**{key: KEYS[key]}),
        lambda: eagle(eagle_config={key: KEYS[key]}),
        lambda: load(folder / "target", folder / "dflash"),
    ):
        with pytest.raises(UserError, match=key):
            refused()


def test_a_whole_folder_is_never_called_damaged():
    for form in (
        lambda: eagle(lambda t: t | {"input_norm.weight": torch.ones(3)}),
        lambda: eagle(lambda t: {k.replace("fc.", "mixer."): x for k, x in t.items()}),
        lambda: eagle(**{TAPS: [1, 2, 3, 4]}),
    ):
        with pytest.raises(UserError, match="input_norm|mixer|three") as refusal:
            form()
        assert not re.search("(?i)restore|damaged", str(refusal.value))


def test_an_adapter_beside_its_merged_weights_is_applied_once(target):
    merged = add_adapter(target, Path("both"))
    shutil.copytree(merged, "both", dirs_exist_ok=True)
    same_logits("both", merged)
    edit_json(Path("both/adapter_config.json"), base_model_name_or_path="/gone")
    with pytest.raises(UserError, match="/gone.*move adapter_config.json away"):
        find_folder("both")


def test_an_adapter_beside_a_base_that_was_resized(target):
    add_adapter(target, Path("both"))
    shutil.copytree(target, "both", dirs_exist_ok=True)
    edit_json(target / "config.json", vocab_size=500)
    with pytest.raises(UserError, match="another size"):
        find_folder("both")


def test_an_adapter_needs_no_right_to_make_links(target, monkeypatch):
    def refuse(*_):
        raise PermissionError

    merged = add_adapter(target, Path("adapter"))
    monkeypatch.setattr(os, "symlink", refuse), monkeypatch.setattr(os, "link", refuse)
    same_logits("adapter", merged)


ADAPTER_FAULTS = {
    "adapter/adapter_model.bin.*convert": lambda _: os.rename(
        "adapter/adapter_model.safetensors", "adapter/adapter_model.bin"
    ),
    "base_model_name_or_path at the unquantised": lambda base: edit_json(
        base / "config.json", quantization_config={"bits": 4}
    ),
    "adapter/adapter_config.json.*merge_and_unload": lambda _: edit_json(
        Path("adapter/adapter_config.json"), modules_to_save=["x"]
    ),
    "adapter/adapter_model.safetensors.*merge_and_unload": lambda _: save_file(
        {EMBED: torch.ones(1)}, "adapter/adapter_model.safetensors"
    ),
    "target/tokenizer.json is not valid": lambda base: write(base / "tokenizer.json", "{"),
    "adapter: the chat template is broken": lambda _: write("adapter/chat_template.jinja", "{%"),
}


@pytest.mark.parametrize("message", ADAPTER_FAULTS)
def test_an_adapters_errors_name_the_users_files(cli, target, message):
    add_adapter(target, Path("adapter"))
    ADAPTER_FAULTS[message](target)
    err = cli("sample", "--target", "adapter", *SHORT, ok=False).err
    assert (
        re.search(message, err)
        and "cache" not in err
        and "train" not in err.replace("pretrain", "")
    )


def test_a_window_that_no_layer_has_and_a_value_head(cli, target):
    window = {"layer_types": None, "use_sliding_window": True, "sliding_window": 4}
    edit_json(target / "config.json", **window, max_window_layers=5)
    same_logits(target, target)
    edit_json(target / "config.json", max_window_layers=6)
    assert type(read_target_config(target)).__name__ == "TargetConfig"  # so model.py runs it
    same_logits(target, target)
    save_file(
        weights(target) | {"critic.out.weight": torch.ones(1, 64)}, target / "model.safetensors"
    )
    assert answer(cli, target) == CASE["token_ids"][:12]
    assert "leaving out critic.out" in cli("sample", "--target", target, *SHORT).err


def test_thinking_follows_the_rendered_prompt(cli, folder, target):
    both = ("sample", "--target", target, "--drafter", folder / "dflash", *SHORT)
    assert "expects" not in cli(*both, "--thinking").err
    write(
        target / "chat_template.jinja", TURNS + "{{ '' if enable_thinking else '<think></think>' }}"
    )
    assert (
        "expects" not in cli(*both).err and "expects thinking off" in cli(*both, "--thinking").err
    )
    write(target / "chat_template.jinja", TURNS + "<think>\n")
    assert re.search("(?s)always thinks.*expects thinking off", cli(*both).err)
    cli("train", *TINY, "--target", target, "--length", 128, "--steps", 0)
    assert read_origin(Path("out/dflare")).thinking and "expects" not in cli("sample", *SHORT).err


@pytest.mark.parametrize(
    "template",
    [
        "{{ namespace(_a=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
        "{{ dict.mro() }}",
        "{{ dict[1].append }}{{ dict[1]() }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = dict(b=n.self) %}{{ n.a }}",
        "{{ dict.fromkeys('ab', 0) }}",
    ],
)
def test_the_sandbox_allows_what_transformers_does_and_no_more(target, template):
    write(target / "chat_template.jinja", template)
    try:
        expected = transformers.AutoTokenizer.from_pretrained(target).apply_chat_template(
            TALK, tokenize=False
        )
    except Exception:
        with pytest.raises(UserError, match="rejects"):
            Chat(target).render(Prompt(TALK))
    else:
        assert Chat(target).render(Prompt(TALK))[0] == expected


def test_a_recommendation_has_transformers_top_k(target):
    edit_json(target / "generation_config.json", do_sample=True, temperature=0.5)
    assert recommended(target) == {"temperature": 0.5, "top_k": 50}


@needs_gcc
def test_on_a_mac_the_default_is_the_cpu_with_its_recipe_and_its_c(smol, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    flags, runtime = settled(parse(TrainFlags, None, []))
    assert runtime.packs and (flags.layers, flags.batch) == (2, 4)
    assert type(load(drafter="none").network()).__name__ == "TargetInC"
    assert Runtime.choose("mps").device.type == "mps"


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda patch: patch.setattr(sys, "platform", "win32"), "for Linux and macOS"),
        (lambda patch: patch.setenv("CC", "no-such-compiler"), "No such file.*no-such-compiler"),
        (lambda patch: patch.setenv("CC", "cc -include nothing.h"), "error: nothing.h"),
        (lambda patch: patch.setattr(kernel, "openmp", object), "GOMP_parallel"),
    ],
)
@needs_gcc
def test_why_there_is_no_c_is_told_apart(spoil, cause, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "build", kernel.build.__wrapped__)
        spoil(patch)
        packing._miss_the_compiler.__wrapped__()
    assert re.search(cause, capsys.readouterr().err)


def test_windows_runs_out_of_memory_in_one_line():
    def main():
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.")

    with pytest.raises(SystemExit, match="error: out of memory"):
        run(main)


def tiny(**options):
    return load(
        REFERENCE / "target",
        REFERENCE / "dflare",
        **{"max_new_tokens": 12, "tree_size": 4} | options,
    )


@pytest.mark.parametrize("tune", [False, True])
def test_a_write_through_data_never_meets_an_old_cache(tune, monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST", 0)
    used, fresh, prompt = tiny(tune=tune), tiny(tune=tune), CASE["prompt"]
    before = used.generate(prompt)
    for model in (used, fresh):
        model.target.layers[0].input_layernorm.weight.data.mul_(-2)
    assert used.generate(prompt) == fresh.generate(prompt) != before
    used.target.embed_tokens.weight.data[CASE["prompt_ids"][:-1]] *= -1
    found = [t for r in used.rounds(CASE["prompt_ids"], reuse=False) for t in r.tokens]
    assert found == greedy(used.target, CASE["prompt_ids"], 12)


def test_what_a_loaded_model_cannot_do_names_its_cause(monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST", 0)
    model = tiny()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    for name, value in [
        *(("stop", x) for x in (5, [5], "\ud800", b"a")),
        ("repetition_penalty", 1e-39),
    ]:
        with pytest.raises(UserError, match=name):
            model.generate("Hi", **{name: value})
    expected = model.generate("Hi")
    torch.set_default_dtype(torch.float64)
    try:
        assert tiny().generate("Hi") == expected and tiny().generate("Hi", temperature=1)
    finally:
        torch.set_default_dtype(torch.float32)


@needs_gcc
def test_the_note_about_leaving_the_c_comes_once(cli, monkeypatch, capsys):
    monkeypatch.setattr(packing, "SMALLEST", 5000)  # the drafter's k_proj is smaller
    model = tiny()
    for temperature in (0, 0.5, 1):
        model.generate("Hi", temperature=temperature)
    assert capsys.readouterr().err.count("in Python") == 1
    monkeypatch.setattr(packing, "SMALLEST", 0)
    monkeypatch.setattr(drafter, "sees", lambda *a, sees=drafter.sees: sees(*a))
    assert cli("train", *TINY, "--steps", 4).err.count("has been replaced") == 1


def test_nan_that_the_text_never_uses_stops_nothing():
    while 0 in (expected := greedy(target := tiny_target(512), [5, 6, 5], 9)):
        pass
    target.embed_tokens.weight[0] = float("nan")
    for proposer in (TreeProposer(target, None, size=16), None):
        decoder = Decoder(target, proposer)
        assert tokens(decoder, [5, 6, 5], 9) == expected
        with pytest.raises(FloatingPointError):
            tokens(decoder, [5, 0, *[6] * 20], 2)
        assert tokens(decoder, [5, 6, 5], 9, 0, 0, True) == expected


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))


@pytest.mark.parametrize(
    "pattern, damage",
    [("*.layer*", Path.unlink), ("*.tokens", zero_the_end)]
    + [(pattern, lambda path: os.truncate(path, 200)) for pattern in ("*.tokens", "*.layer*")],
)
def test_a_damaged_lot_says_what_to_delete(cli, monkeypatch, pattern, damage):
    flags = (*TINY, "--length", 128, "--samples", 4, "--passes", 2, "--steps", 4, "--exam", 0)
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda run: run.signals.append(signal.SIGTERM))
        cli("train", *flags, ok=False)
    (lot,) = Path("out/data").glob("lot-*")
    for path in lot.glob(pattern):
        damage(path)
    assert f"Delete {lot}," in cli("train", "--resume", ok=False).err
    if damage is Path.unlink:
        shutil.rmtree(lot)
        cli("train", "--resume")
        cli("train", *flags, "--out", "whole")
        assert same_tensors(*(weights(x, "state.tensors") for x in ("out/dflare", "whole")))


def test_a_kind_of_drafter_is_the_default_targets_if_there_is_one(cli):
    cli("train", *TINY, "--steps", 0, "--out", "out/other")
    assert "with no --target, taking out/other" in cli("sample", "--drafter", "dflare", *SHORT).err
    shutil.copytree(ROOT / "bundled", "out/older")
    os.utime("out/older/model.safetensors", (1, 1))
    assert read_origin(find_drafter("dflare", None)).target == DEFAULT_TARGET


def test_the_data_bar_moves_within_a_batch(cli, monkeypatch):
    shown = []
    monkeypatch.setattr(
        prepare.tqdm, "update", lambda bar, n: bar.desc == "data" and shown.append(n)
    )
    cli("train", *TINY, "--steps", 0, "--exam", 0)
    assert len({*shown}) > 9 and shown == sorted(shown) and shown[-1] == pytest.approx(1)


@pytest.mark.parametrize("flags", [(), ("--drafter", "dflash")])
def test_no_advice_comes_for_a_model_that_is_refused(cli, target, flags):
    write(target / "tokenizer.json", "{}")
    assert "train" not in cli("sample", "--target", target, *flags, *SHORT, ok=False).err.lower()
