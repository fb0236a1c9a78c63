"""The commands, as users type them."""

import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    TINY,
    Scripted,
    forward,
    json_lines,
    recorded,
    tiny_target,
    weights,
)

import bench
import sample
import speculative
from beyond import calibrate
from cpu.backend import CpuBackend
from formats.checkpoint import load_target
from formats.tokenizer import Tokenizer
from speculative import Round
from support.flags import SampleFlags
from support.measure import GREEN, Answer, show

TARGET = ("--target", REFERENCE / "target")
BOTH = (*TARGET, "--drafter", REFERENCE / "dflare")


def python(script, *arguments, **environment):
    """The real command line, with any use of transformers an error."""
    Path("poison").mkdir(exist_ok=True)
    Path("poison/transformers.py").write_text("raise SystemExit('imported')", encoding="utf-8")
    command = [sys.executable, "-X", "warn_default_encoding", ROOT / script, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": "poison"} | environment
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert not re.search(rf"{re.escape(str(ROOT))}.\w+\.py.*EncodingWarning", done.stderr)
    done.stderr = re.sub(r".*EncodingWarning.*\n(  .*\n)?", "", done.stderr)  # other packages'
    return done


def test_train_then_sample(cli):
    trained = python("train.py", "--drafter", "dflare", *TINY, "--steps", 12)
    assert trained.returncode == 0, trained.stderr
    assert re.search(r"τ \d\.\d\d, speed-up \d\.\d\d", trained.stdout)
    log = json_lines(Path("out/dflare/log.jsonl").read_text(encoding="utf-8"))
    assert sum("tau" in line for line in log) == 4 and log[-2]["loss"] < log[0]["loss"]

    _, script, *arguments = shlex.split(trained.stdout.split("next: ")[1])
    sampled = python(script, *arguments[2:], "--max-new-tokens", 24, PYTHONIOENCODING="ascii")
    assert "drafter out/dflare" in sampled.stderr and "tokens/s" in sampled.stderr
    plain = cli("sample", *TARGET, "--drafter", "none", *arguments[2:], "--max-new-tokens", 24)
    assert sampled.stdout == plain.out and len(plain.out) > 24


def test_the_newest_drafter_is_used_and_a_mismatch_warns(cli, folder):
    short = ("--prompt", "Hi", "--max-new-tokens", 2, "--paper")
    assert "family, or train one: python train.py" in cli("sample", *TARGET, *short).err
    cli("train", *TINY, "--steps", 1)
    cli("train", *TINY, "--steps", 1, "--drafter", "dflash", "--target", folder / "target")
    assert (
        "drafter out/dflash (DFlash)" in (err := cli("sample", *short).err) and "warning" not in err
    )
    assert "drafter out/dflare" in cli("sample", *short, "--drafter", "dflare").err
    assert "drafter out/dflare" in cli("sample", *short, *TARGET).err
    assert "was trained for" in cli("sample", *short, *TARGET, "--drafter", "out/dflash").err
    assert "thinking off" in cli("sample", *short, "--thinking").err


def test_samples_follow_the_seed_and_not_the_drafter(cli):
    Path("p.txt").write_text("Tom has 3 apples.\nTom has 3 apples.", encoding="utf-8")

    def answers(*flags):
        flags += ("--prompts", "p.txt", "--num-samples", 2, "--temperature", 0.8, "--top-p", 0.9)
        lines = json_lines(cli("sample", *flags, "--max-new-tokens", 16, "--json").out)
        assert list(lines[0]) == [
            "text",
            "prompt_ids",
            "token_ids",
            "accepted",
            "prefill_seconds",
            "decode_seconds",
            "finish_reason",
        ]
        return [line["text"] for line in lines]

    plain = answers(*TARGET, "--drafter", "none")
    assert len(set(plain)) == 4 and plain != answers(*BOTH, "--seed", 1)
    assert plain == answers(*BOTH) == answers(*BOTH, "--paper") == answers(*BOTH, "--tree-size", 9)


def test_timings_are_remembered(cli, monkeypatch):
    command = ("sample", *BOTH, "--prompt", "Hi", "--max-new-tokens", 2)
    cli(*command)
    path, *_ = Path("cache/timings").glob("*.json")
    path.write_text("{", encoding="utf-8")
    cli(*command)
    monkeypatch.setattr(calibrate, "time_jobs", None)
    cli(*command)
    with pytest.raises(TypeError):
        cli(*command, "--recalibrate")


def test_a_model_is_recalibrated_only_as_it_loads(monkeypatch):
    again = []
    monkeypatch.setattr(CpuBackend, "tune", lambda *given: again.append(given[-1]))
    model = sample.load(*BOTH[1::2], recalibrate=True, device="cpu")
    model.generate("Hi", max_new_tokens=2, temperature=0.5)
    model.drafter.norm.weight.data *= 2
    model.generate("Hi", max_new_tokens=2)
    assert again == [True, False]


def test_stdin_and_trace(cli, monkeypatch):
    case = recorded()[0]
    monkeypatch.setattr(
        sys,
        "stdin",
        io.TextIOWrapper(io.BytesIO(f"{case['prompt']}\r\n".encode("utf-16")), "utf-8"),
    )
    done = cli("sample", *BOTH, "--paper", "--trace", "--json", "--max-new-tokens", 20)
    assert json.loads(done.out)["prompt_ids"] == case["prompt_ids"]
    assert (
        list(map(int, re.findall(r"gaining (\d+)", done.err)))[:5] == case["accepted"]["dflare"][:5]
    )


def test_an_answer_ends_with_the_context(cli):
    done = cli("sample", *BOTH, "--raw", "--prompt", "~" * 1020, "--json", "--tree-size", 8)
    found = json.loads(done.out)
    assert len(found["prompt_ids"] + found["token_ids"]) == 1024 and "context is full" in done.err


@pytest.mark.parametrize("terminal, no_color", [(True, ""), (True, "1"), (False, "")])
def test_colour_and_control_characters(capsys, monkeypatch, terminal, no_color):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    tokenizer = Tokenizer(REFERENCE / "target")
    gained = Round(tokenizer.encode("a\x1b[2J\x9b"), drafted=1)
    show([gained], lambda _: Answer(), [], tokenizer, [], SampleFlags())
    start = f"{GREEN}a\033[0m" if terminal and not no_color else "a"
    assert capsys.readouterr().out == start + ("\\x1b[2J\\x9b\n" if terminal else "\x1b[2J\x9b\n")


def test_the_benchmark_prints_every_row_and_its_costs(cli):
    out = cli("bench", *BOTH, "--sweep", "--limit", 1, "--max-new-tokens", 12).out
    assert all(word in out for word in ("break-even τ", "draft ms", "by slot", "τ by context"))
    assert len(re.findall(r"(?m)^\| (plain|paper|\+|tree).* 1/1 \|$", out)) == 13


def test_the_benchmark_shows_where_an_answer_parts(cli, monkeypatch):
    monkeypatch.setattr(speculative, "accept", lambda d, a, c: (torch.arange(8), torch.tensor([8])))
    _, row = json_lines(
        cli("bench", *BOTH, "--methods", "paper", "--json", "--max-new-tokens", 12).out
    )
    assert row["identical"] == 0 and max(row["logit_gaps"]) > 0.1


@pytest.mark.parametrize(
    "arguments, named",
    [
        (("sample", "--prompt", "a", "--temperature", "nan"), "--temperature"),
        (("sample", "--prompt", "a", "--top-p", 0), "--top-p"),
        (("sample", "--prompt", "a", "--max-new-tokens", -1), "--max-new-tokens"),
        (("sample", "--prompt", "a", "--device", "cuda:99"), "--device"),
        (("sample", "--prompt", "a", "--drafter", "dflash"), "train.py --drafter dflash"),
        (("sample", "--prompt", "a", "--drafter", "./nowhere"), "not a folder"),
        (("ablate", "--rows", "eagle"), "--rows"),
        (("sample", "--prompt", "a", "--drafter", REFERENCE / "dflash"), "--target"),
        (("sample", "--prompt", "a", "--drafter", REFERENCE / "target"), "Pass it as --target"),
        (
            ("sample", "--prompt", "a", "--drafter", "none", "--target", REFERENCE / "dflash"),
            "as --drafter",
        ),
        (
            ("sample", "--prompt", "a", "--drafter", "none", "--target", "scratch"),
            "no scratch target",
        ),
        (("sample", *BOTH, "--prompt", "~" * 1100), "holds 1024"),
        (("sample", *BOTH, "--prompt", ""), "empty"),
        (("sample", *BOTH, "--prompt", "\udcff"), "Unicode"),
        (("sample", *BOTH, "--prompt", "a", "--raw", "--system", "s"), "--system"),
        (("sample", *BOTH, "--prompts", "absent.jsonl"), "absent.jsonl: no such file"),
        (("bench", "--prompts", "gsm9k"), "gsm8k, mbpp"),
        (("bench", "--methods", "fastest"), "--methods"),
        (("train", "--drafter", "eagle"), "--drafter"),
        (("train", "--minutes", 1, "--steps", 1), "Keep one"),
        (("train", "--block", 1), "--block"),
        (("train", "--prompts", "gsm8k"), "test set"),
        (("train", "--text", "a.txt"), "--target scratch"),
        (("train", "--target", "scratch", "--text", "absent.txt"), "no such file"),
        (("train", "--init", REFERENCE / "dflash", "--drafter", "dflare"), "is a dflash"),
        (("train", "--init", REFERENCE / "dflash", "--block", 4), "Drop --block"),
        (("train", *TARGET, "--length", 2000), "1024 at most"),
        (("train", *TARGET, "--out", ROOT / "LICENSE"), "is a file"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, named):
    done = cli(*arguments, ok=False)
    assert done.err.startswith("error: ") and done.err.count("\n") == 1 and not done.out
    assert named in done.err


def test_an_unreachable_hub_gets_one_line():
    with socket.socket() as closed:  # bound, but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": "hub"}
        done = python("sample.py", "--prompt", "a", "--drafter", "none", **hub, HF_HUB_CACHE="hub")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "the network" in done.stderr


def test_from_scratch(cli, reports):
    scratch = ("--target", "scratch", "--text", ROOT / "model.py", "--steps", 6, "--samples", 8)
    scratch += ("--response-tokens", 12)
    assert "lookup alone has τ" in cli("train", *scratch).out
    assert "reusing the target" in cli("train", *scratch, "--drafter", "dflash").err
    (folder,) = Path("out/scratch").glob("model-*/target")
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode("class Target(nn.Module):")
    assert ids == Tokenizer(folder).encode("class Target(nn.Module):")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = forward(load_target(folder, CPU), ids)[0]
    torch.testing.assert_close(ours, theirs(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)
    flags = (
        "--target",
        "scratch",
        "--methods",
        "ours",
        "--limit",
        2,
        "--max-new-tokens",
        8,
        "--json",
    )
    rows = json_lines(cli("bench", *flags).out)
    assert [(row["set"], row["identical"]) for row in rows] == [("held-out text", 2)] * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_training_in_each_dtype(cli, dtype):
    """The losses are those of float32, but for rounding; the weights are kept in float32."""
    losses, prompts = [], Path("p.json")  # given, since rounding sends sampled ones other ways
    prompts.write_text(json.dumps([f"def f{i}(x):" for i in range(8)]), encoding="utf-8")
    for name in ("float32", dtype):
        flags = ("--prompts", prompts, "--dtype", name, "--out", name, "--data", f"{name}-data")
        cli("train", *TINY, "--steps", 4, *flags)
        log = json_lines(Path(name, "log.jsonl").read_text(encoding="utf-8"))
        losses.append([line["loss"] for line in log if "loss" in line])
    assert losses[1] == pytest.approx(losses[0], rel=0.05) and losses[1][-1] < losses[1][0]
    assert dtype == "float64" or losses[1] != losses[0]
    assert {t.dtype for t in weights(dtype, "state.tensors").values()} == {torch.float32}


def test_the_smallest_request(cli):
    done = cli("sample", *BOTH, "--raw", "--prompt", "a", "--max-new-tokens", 0, "--json")
    assert json.loads(done.out)["token_ids"] == []


def test_injection_counts_as_drafting_and_the_prefill_does_not(monkeypatch):
    class Slow(Scripted):
        def observe(self, features, positions):
            ticks.append(1)

    ticks = []
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=ticks.__len__))
    decoder = speculative.Decoder(tiny_target(), Slow([0] * 20, 2))
    runner = bench.Runner.of(decoder, SimpleNamespace(runtime=CPU, whole_graphs=bool))
    assert len(runner.generate([1, 2, 3], 9, 0).accepted) == runner.draft_seconds > 3


@pytest.mark.parametrize("script", ["sample.py", "train.py", "bench.py"])
def test_help_and_a_wrong_flag_do_not_wait_for_torch(script):
    Path("poison").mkdir()
    Path("poison/torch.py").write_text("raise SystemExit('imported')", encoding="utf-8")
    assert "--threads" in python(script, "--help").stdout
    assert python(script, "--threads", 0).stderr.startswith("error: argument --threads")
