"""What can be known about the GPU's path without one. test_cuda.py has the rest."""

import contextlib
import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchgen
from helpers import (
    CPU,
    REFERENCE,
    ROOT,
    TINY,
    greedy,
    json_lines,
    needs_gcc,
    tiny_drafter,
    tiny_extras,
    tiny_target,
)
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model
from beyond.engine import Engine
from beyond.extras import Extras
from beyond.pace import Costs
from cpu.layers import TargetInC
from data.batches import Batch
from data.generate import batch_features
from drafter import Drafter, DrafterConfig, spread_taps
from errors import UserError
from formats.checkpoint import load_drafter, load_extras
from formats.hub import BUNDLED
from lab import gpu_check
from model import Target, TargetConfig
from sample import load
from sampler import Sampler
from support import runtime
from support.flags import TrainFlags
from train import DraftLoss
from trainer import recipe
from trainer.optimizer import make_optimizer
from trainer.recipe import with_defaults

SHAPE = {"vocab_size": 49152, "head_dim": 64, "context": 8192}
SMOL = TargetConfig(**SHAPE, width=576, mlp_width=1536, layers=30, heads=9, kv_heads=3)
SMOL_LARGE = TargetConfig(**SHAPE, width=2048, mlp_width=8192, layers=24, heads=32, kv_heads=32)
QWEN = TargetConfig(**vars(gpu_check.QWEN3_4B), qk_norm=True)
META = replace(CPU, device=torch.device("meta"))


class Operations(TorchDispatchMode):
    """Lists what a device would launch: views cost nothing."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen += [operation] * (not operation.is_view and "unsafe_view" not in str(operation))
        return operation(*args, **kwargs or {})


@pytest.fixture
def default_round(monkeypatch):
    """A GPU's decoder for the bundled drafter, with timings that favour a tree of 16."""
    costs = Costs(0.1, 0.05, {1: 1.0, 16: 1.1, 32: 9.0})
    monkeypatch.setattr(Engine, "costs", lambda *_: costs)
    monkeypatch.setattr("beyond.engine.remembered", lambda *_: 1.5)
    with torch.device("meta"):
        target = Target(SMOL).requires_grad_(False)
    drafter, extras = (read(BUNDLED, SMOL, CPU).to("meta") for read in (load_drafter, load_extras))
    return Engine(META, target, drafter, extras, Sampler(), 256).default()


@pytest.mark.parametrize("mode, most", [(torch.no_grad, 1.75), (torch.inference_mode, 1.87)])
def test_the_operations_of_a_round_of_16(default_round, monkeypatch, mode, most):
    """Under no_grad a norm counts as the operations that it is made of, and otherwise as one."""
    monkeypatch.setattr(model.F, "scaled_dot_product_attention", lambda q, *_: q.clone())
    counts, keys = [], torch.arange(128, device="meta")
    for step in (default_round.plain_step, default_round.speculative_step):
        step(keys)
        with mode(), Operations() as operations:
            step(keys)
        counts.append(len(operations.seen))
    assert default_round.size == 16 and default_round.proposer.head
    assert counts[1] <= most * counts[0]


def test_the_default_round_reads_from_the_device_once(default_round, monkeypatch):
    """A meta tensor has no values, so any other read would fail."""
    reads, keys, forward = [], [], Target.forward
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x.shape) or [[3] * 16] * 5)
    monkeypatch.setattr(Target, "forward", lambda *a: keys.append(a[3].shape[1]) or forward(*a))
    default_round.proposer.gate.costs = Costs(0, 0, {16: 1.0})
    rounds = default_round.rounds(21)
    assert [len(next(rounds).tokens) for _ in range(3)] == [3] * 3 and reads == [(5, 16)] * 3
    assert keys == [40, 40, 48]


def test_no_operation_is_one_that_mps_lacks():
    """By the table that this torch was built from, and its known gap for whole numbers."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {e.split("(")[0]: e for e in table.read_text(encoding="utf-8").split("\n- func: ")}

    class OnMPS(Operations):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert "scatter_reduce" not in str(operation) or args[0].is_floating_point()
            assert all(getattr(x, "dtype", None) != torch.float64 for x in tree_leaves(args))
            return super().__torch_dispatch__(operation, types, args, kwargs)

    target = tiny_target(dtype=torch.float32).to("meta")
    drafter, keys = tiny_drafter(target), torch.arange(32, device="meta")
    engine = Engine(META, target, drafter, tiny_extras(drafter), Sampler(0.7, 5, 0.9, 0.1, 1.2), 32)
    loss = DraftLoss(target, drafter, engine.extras)
    ids = torch.zeros(2, 9, dtype=torch.long, device="meta")
    with OnMPS() as operations:
        for decoder in (
            engine.paper(),
            engine.default(size=8),
            engine.decoder(engine.tree(8, extras=None)),
        ):
            decoder.speculative_step(keys)
        batch = Batch(ids, batch_features(target, ids, (0, 1)), ids[:, 0], ids, keys, keys * 1.0)
        loss.requires_grad_()(batch, keys[0] * 1.0)[0].backward()
        make_optimizer(loss, 1e-3).step()
    assert len(names := {str(op)[5:].removesuffix(".default") for op in operations.seen}) > 50
    for name in names & entries.keys():
        delegate = re.search(r"structured_delegate: (\S+)", entry := entries[name])
        entry += entries[delegate[1]] if delegate else ""
        assert re.search("MPS|Composite", entry) or "dispatch:" not in entry, name


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **kwargs or {})
        for x in tree_leaves(out):
            if isinstance(x, torch.Tensor) and x.untyped_storage() not in self.live:
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.live.values()))
        return out


PAPERS = {
    "paper": True,
    "block": 16,
    "anchors": 512,
    "length": 3072,
    "prompts": "p",
    "micro_batch": 2,
}


@pytest.mark.parametrize(
    "config, gb, given",
    [(SMOL, 8, {}), (SMOL_LARGE, 8, {}), (QWEN, 24, {}), (QWEN, 80, PAPERS)],
    ids=["135M", "1.7B", "4B", "papers"],
)
def test_the_default_recipe_fits_its_card(config, gb, given, monkeypatch):
    monkeypatch.setattr(model, "_frequencies", model._frequencies.__wrapped__)
    if given:  # FlexAttention keeps no mask
        attend = torch.nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(
            "train.block_attention", lambda *_: lambda *x: attend(*x, enable_gqa=True)
        )
    free = (gb - 0.7) * 1e9  # CUDA itself takes some
    room = free - 2 * recipe.parameters(config)
    flags = with_defaults(TrainFlags(drafter="dflare", **given), config, True, 1, room)
    shape = {name: getattr(config, name) for name in vars(gpu_check.QWEN3_4B)}
    shape |= {"layers": flags.layers, "block": flags.block, "taps": spread_taps(config.layers, 9)}
    drafting = DrafterConfig(**shape, flare=True, mask_id=0, target_layers=config.layers)
    b, S = flags.micro_batch, flags.length if given else flags.response_tokens + 128
    with FakeTensorMode(), Peak() as memory:
        torch.set_default_dtype(torch.bfloat16)  # two of its layers show what a pass takes
        target = Target(replace(config, layers=2)).requires_grad_(False)
        torch.set_default_dtype(torch.float32)
        scored = [] if given else [torch.arange(n := flags.vocabulary + 4096), torch.zeros(n)]
        extras = Extras(drafting) if given else Extras(drafting, scored[0], flags.head_width, True)
        loss = DraftLoss(target, Drafter(drafting), extras)
        state = [torch.zeros_like(p) for p in loss.parameters() for _ in range(1 + flags.paper)]
        ids, anchors = torch.zeros(b, S).long(), torch.zeros(b, flags.anchors).long()
        for _ in range(2):  # the second part of a batch meets the first one's gradients
            batch = Batch(ids, batch_features(target, ids, [0] * 9), ids[:, 0], anchors, *scored)
            with torch.autocast("cpu", torch.bfloat16):
                total = loss(batch, torch.zeros(()))[0]
            total.backward()
    counted = memory.peak - 2 * recipe.parameters(target.config)
    assert state and counted < room and flags.layers >= 2
    assert recipe._training_bytes(flags, config) == pytest.approx(counted, rel=0.25)


def test_a_run_that_cannot_fit_fails_before_any_data_and_names_the_flags(monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("trainer.scale.loss_and_hits", full)
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, TINY), "--minutes=5", "--device=cpu"])
    monkeypatch.setattr("support.flags.parse_early", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
    line = stop.value.code
    assert all(flag in line for flag in ("--micro-batch", "--anchors", "--layers", "--dtype"))
    assert not Path("out/data").exists()


def test_the_gpus_recipe_learns_with_one_target_pass_a_part(cli, monkeypatch):
    passes = []
    monkeypatch.setattr(
        recipe, "with_defaults", lambda f, c, _, *more: with_defaults(f, c, True, *more)
    )
    monkeypatch.setattr(
        "data.batches.batch_features", lambda *a: passes.append(len(a[1])) or batch_features(*a)
    )
    flags = (
        "--samples",
        5,
        "--response-tokens",
        24,
        "--batch",
        4,
        "--micro-batch",
        2,
        "--block",
        4,
    )
    cli(
        "train",
        *TINY[:2],
        *flags,
        "--steps",
        40,
        "--lr",
        0.01,
        "--dtype",
        "bfloat16",
        "--evaluations",
        1,
        "--layers",
        1,
    )
    log = [
        line
        for line in json_lines(Path("out/dflare/log.jsonl").read_text(encoding="utf-8"))
        if "loss" in line
    ]
    assert [n for n in passes if n != 1] == [2] * 82  # the one held-out sample goes alone
    assert not list(Path("out/data").glob("*/*.layer*"))
    assert log[-1]["loss"] < 0.6 * log[0]["loss"] and log[-1]["accuracy_1"] > 0.3


def test_a_gpus_vocabulary_and_block_suit_the_target():
    for config in (SMOL, SMOL_LARGE, QWEN):
        flags = with_defaults(TrainFlags(drafter="dflare"), config, True, 1)
        assert (flags.block - 1) * flags.vocabulary * config.width <= recipe.parameters(config) / 4
    with torch.device("meta"):
        counted = sum(p.numel() for p in Target(QWEN).parameters())
    assert recipe.parameters(QWEN) == pytest.approx(counted, rel=1e-3)


@pytest.mark.parametrize(
    "card, works",
    [((6, 1), False), ((7, 5), True), ((8, 7), False), ((8, 9), True), ((13, 0), True)],
)
def test_a_card_that_torch_cannot_drive_gives_way_to_the_cpu(monkeypatch, capsys, card, works):
    facts = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": card,
        "set_device": 0,
    }
    facts |= {
        "get_arch_list": ["sm_75", "sm_86", "sm_100", "compute_120"],
        "get_device_name": "Old",
    }
    for name, value in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert runtime.choose_device(None).type == ("cuda" if works else "cpu")
    assert ("no kernels for the Old" in capsys.readouterr().err) != works
    if not works:
        with pytest.raises(UserError, match="--device cpu"):
            runtime.choose_device("cuda")


@pytest.mark.parametrize("card, dtype", [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_an_older_card_is_never_asked_to_compile_bfloat16(monkeypatch, card, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card)
    monkeypatch.setattr(runtime, "choose_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(runtime, "_check_compiler", lambda *_: None)
    assert runtime.Runtime.choose(compile=True).dtype == dtype
    with contextlib.nullcontext() if card[0] == 8 else pytest.raises(UserError, match="--dtype"):
        runtime.Runtime.choose(dtype="bfloat16", compile=True)


def test_a_missing_triton_or_compiler_gets_one_line(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    for device, named in (("cuda", "Triton"), ("cpu", r"C\+\+ compiler")):
        with pytest.raises(UserError, match=named):
            runtime._check_compiler(torch.device(device))


@needs_gcc
def test_on_a_cpu_a_target_goes_through_the_c_in_spite_of_compile(smol, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "cc")
    model = load(smol, "bundled", compile=True, device="cpu", tree_size=4)
    assert type(model.network()) is TargetInC
    assert capsys.readouterr().err.count("--compile") == 1
    found = [t for r in model.rounds([504, 1573, 314], max_new_tokens=6) for t in r.tokens]
    assert found == greedy(model.target, [504, 1573, 314], 6)


def test_the_gpu_check_runs_end_to_end(monkeypatch, capsys):
    """Its commands run in this process and are not compiled, to save minutes."""

    def python(folder, script, *arguments):
        if script == "-m":
            return "no tests"
        monkeypatch.chdir(folder)
        importlib.import_module(Path(script).stem).main(list(map(str, arguments)))
        monkeypatch.chdir(REFERENCE)
        return capsys.readouterr().out

    monkeypatch.setattr(gpu_check, "python", python)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    gpu_check.main(["--device", "cpu", "--small"])
    out = capsys.readouterr().out
    assert len(re.findall(r"(?m)^\| dfla(?:re|sh) .* 1/1 \|$", out)) == 14
    assert out.count("block-16 round") == 4 and "length 4096" in out


def test_the_gpu_check_takes_what_the_card_holds():
    (small, few), (_, all_) = (gpu_check._fitted(CPU, gb * 1e9) for gb in (11, 80))
    assert small.dtype == torch.float16 and 6 <= few.layers < all_.layers == 36


@pytest.mark.skipif(not (torch.version.cuda or shutil.which("g++")), reason="needs a C++ compiler")
def test_on_a_fake_card_nothing_touches_the_host_and_each_planted_fault_is_caught():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    found = json.loads(
        subprocess.check_output([sys.executable, ROOT / "tests/fake_cuda.py"], env=environment)
    )
    assert len(found["faults"]) == 42 and not {k: x for k, x in found["faults"].items() if x}
    assert len(found["planted"]) == 7 and all(found["planted"].values())
    assert found["features"] == {"7": "torch.float32", "8": "torch.bfloat16"}  # by the card's age
