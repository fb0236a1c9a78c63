"""Conversations, the caches that they keep, and the sampling flags that came with them."""

import io
import json
import os
import select
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from helpers import REFERENCE, ROOT, edit_json, json_lines, recorded

from cpu import packing
from model import Target
from sample import load
from sampler import Sampler

CASE = recorded()[0]
BOTH = ("--target", REFERENCE / "target", "--drafter", REFERENCE / "dflare")
TURNS = ["Tom has 3 apples.", "And Ann?", "How many in all?"]
# Like Qwen3's, it rewrites earlier turns: here it keeps only the start of an old answer.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content[:9] if m.role == 'assistant' and loop.revindex > 2 else m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(
        REFERENCE / "target", dtype=torch.float32
    )


@pytest.fixture
def read(monkeypatch):
    """How many tokens each of the target's passes takes."""
    counts, forward = [], Target.forward
    monkeypatch.setattr(
        Target, "forward", lambda t, x, *a: counts.append(x.shape[1]) or forward(t, x, *a)
    )
    return counts


def chat(cli, monkeypatch, lines, *flags, ok=True):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    return cli("sample", "--chat", "--json", *flags, ok=ok)


@pytest.mark.parametrize("drafter", ["none", "lookup", REFERENCE / "dflare"], ids=str)
@pytest.mark.parametrize("template, more", [(None, ()), (REWRITING, ("--temperature", 0.8))])
def test_each_answer_is_that_of_a_fresh_run(cli, monkeypatch, folder, drafter, template, more):
    if template:
        (folder / "target/chat_template.jinja").write_text(template, encoding="utf-8")
    flags = ("--target", folder / "target", "--max-new-tokens", 14, "--system", "s", *more)
    done, messages = chat(cli, monkeypatch, ["", *TURNS], *flags, "--drafter", drafter), []
    assert done.err.count("first token in") == 3
    for turn, found in zip(TURNS, json_lines(done.out), strict=True):
        messages.append({"role": "user", "content": turn})
        Path("p.json").write_text(json.dumps([messages]), encoding="utf-8")
        fresh = json.loads(
            cli("sample", *flags, "--drafter", "none", "--prompts", "p.json", "--json").out
        )
        assert (found["prompt_ids"], found["token_ids"]) == (
            fresh["prompt_ids"],
            fresh["token_ids"],
        )
        messages.append({"role": "assistant", "content": found["text"]})


@pytest.mark.parametrize("smallest", [0, packing.SMALLEST])
def test_both_caches_keep_the_shared_prefix_through_growth_and_new_settings(
    read, monkeypatch, smallest
):
    monkeypatch.setattr(packing, "SMALLEST", smallest)
    model, fresh = (
        load(*BOTH[1::2], device="cpu", tree_size=5, seed=1, max_new_tokens=10) for _ in "ab"
    )
    text = torch.randint(500, (700,)).tolist()
    answer = [token for gained in model.rounds(text[:300]) for token in gained.tokens]
    for prompt, new, settings in (
        (text[:300] + answer + [7], 2, {}),
        (text[:290] + [499 - text[290]] * 9, 9, {"temperature": 0.5}),
        (text[:290] + text[400:], 300, {}),  # too long for the first cache
    ):
        read.clear()
        found = list(model.rounds(prompt, **settings))
        assert 0 < read[0] <= new
        list(fresh.rounds([text[0] ^ 1]))
        assert found == list(fresh.rounds(prompt, **settings))  # the drafts too


def test_a_files_prompts_share_their_prefix(cli, read):
    Path("p.txt").write_text("a " * 99 + "x\n" + "a " * 99 + "y", encoding="utf-8")
    cli("sample", *BOTH, "--prompts", "p.txt", "--paper", "--max-new-tokens", 1)
    assert read[-2] > 99 and read[-1] < 20


def test_a_full_context_gets_a_clear_line(cli, monkeypatch):
    done = chat(
        cli, monkeypatch, ["~" * 600] * 2, *BOTH, "--paper", "--max-new-tokens", 2, ok=False
    )
    assert len(json_lines(done.out)) == 1 and "error: the context is full" in done.err


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal(folder):
    import fcntl
    import subprocess
    import termios

    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        edit_json(
            folder / "target" / name,
            eos_token_id=None,
            eos_token=None,
            max_position_embeddings=99999,
        )
    ours, its = os.openpty()
    command = [
        sys.executable,
        ROOT / "sample.py",
        "--chat",
        "--target",
        folder / "target",
        "--drafter",
        "none",
    ]
    process = subprocess.Popen(
        [*command, "--max-new-tokens", "50000", "--device", "cpu", "--trace", "--json"],
        stdin=its, stdout=its, stderr=its, start_new_session=True,
        env=os.environ | {"TERM": "vt100", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"},
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )  # fmt: skip

    def until(ending):
        seen, deadline = b"", time.monotonic() + 90
        while ending not in seen:
            assert time.monotonic() < deadline and process.poll() is None, seen
            seen += os.read(ours, 65536) if select.select([ours], [], [], 1)[0] else b""
        return seen

    try:
        until(b"> ")
        os.write(ours, b"forget me\n")
        until(b"the target says")
        os.write(ours, b"\x03")
        until(b" s]\r\n")
        os.write(ours, b"/reset\n\xff\n")
        until(b"not UTF-8")
        os.write(ours, b'"""\nom\x01T\n  Ann\n"""\n')  # Ctrl-A goes to the start of the line
        until(b"the target says")
        os.write(ours, b"\x03")
        seen = until(b" s]")
        seen += b"" if seen.endswith(b"> ") else until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
    record = json.loads(seen[seen.index(b'{"text"') :].splitlines()[0])
    prompt = load(folder / "target", "none").tokenizer.decode(record["prompt_ids"])
    assert "user\nTom\n  Ann<" in prompt and "forget" not in prompt
    assert 0 < len(record["token_ids"]) < 50000


def test_with_no_drafter_lookup_drafts_unless_told_not_to(cli, monkeypatch):
    monkeypatch.setattr("beyond.engine.remembered", lambda *_: [0.01, 0.001, 0.001, *[1.0] * 7])
    command = ("sample", *BOTH[:2], "--prompt", CASE["prompt"], "--max-new-tokens", 64, "--json")
    default, named, plain = (
        json.loads(cli(*command, *flags).out)
        for flags in ((), ("--drafter", "lookup", "--tree-size", 8), ("--drafter", "none"))
    )
    assert default["token_ids"] == named["token_ids"] == plain["token_ids"]
    assert max(default["accepted"]) > 1 < max(named["accepted"]) and max(plain["accepted"]) == 1


def test_a_stop_string_cuts_where_transformers_does(theirs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REFERENCE / "target")
    models = [
        load(BOTH[1], drafter, paper=True, max_new_tokens=30) for drafter in ("none", BOTH[3])
    ]
    text, ids = models[0].generate(CASE["prompt"]), torch.tensor([CASE["prompt_ids"]])
    for stop in [*(text[i : i + 4] for i in range(0, len(text) - 4, 5)), "never"]:
        out = theirs.generate(ids, max_new_tokens=30, stop_strings=[stop, "§"], tokenizer=tokenizer)
        expected = out[0, ids.shape[1] :].tolist()
        for model in models:
            rounds = list(model.rounds(CASE["prompt_ids"], stop=["§", stop]))
            assert [token for gained in rounds for token in gained.tokens] == expected
            assert "".join(model.stream(CASE["prompt"], stop=stop)) == tokenizer.decode(expected)


def test_a_stop_text_matches_only_within_the_answer_and_on_its_last_token():
    model = load(*BOTH[1::2], paper=True, max_new_tokens=10)
    text = model.generate(CASE["prompt"])
    found = model.answer(CASE["prompt"], stop="\n" + text[:2])  # the template ends in a newline
    assert (found.text, found.finish_reason) == (text, "length")
    found = model.answer(CASE["prompt"], stop=text[-3:])
    assert (found.text, found.finish_reason) == (text, "stop_text")


@pytest.mark.parametrize("flags", [("--drafter", "none"), ("--paper",), ("--tree-size", 12)])
@pytest.mark.parametrize("penalty", [0.8, 1.6])
def test_the_repetition_penalty_is_transformers(cli, theirs, flags, penalty):
    ids = torch.tensor([CASE["prompt_ids"]])
    expected = theirs.generate(ids, max_new_tokens=40, repetition_penalty=penalty)[
        0, ids.shape[1] :
    ]
    flags += ("--prompt", CASE["prompt"], "--max-new-tokens", 40, "--repetition-penalty", penalty)
    found = json.loads(cli("sample", *BOTH, *flags, "--json").out)["token_ids"]
    assert found == expected.tolist() != CASE["token_ids"][:40]


def test_min_p_keeps_what_transformers_keeps():
    logits, sampler = torch.randn(1, 12) * 2, Sampler(1.5, min_p=0.2)
    kept = transformers.MinPLogitsWarper(0.2)(None, logits / 1.5)[0].isfinite()
    sampler.allocate(300, 12, logits)
    sampler.start(0, 0, 0)
    sampler.draw_until(300)
    drawn = sampler(logits.expand(300, -1), torch.arange(300))
    assert drawn.unique().equal(kept.nonzero()[:, 0]) and 1 < kept.sum() < 12
