"""Everything that needs a GPU, in one command and with no network. Prints tables for the docs.

    python -m lab.gpu_check
    python -m lab.gpu_check --device cpu --small   # a rehearsal

Runs the CUDA tests, trains a scratch target and both drafters, benchmarks them eager and compiled,
and times a round against a plain step at Qwen3-4B's shape. It works in a temporary folder.
"""

import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from beyond.calibrate import step_job, time_jobs
from beyond.engine import Engine, warm_up
from drafter import Drafter, DrafterConfig, spread_taps
from errors import UserError, note, run
from lab.peers import installed
from lab.tables import markdown
from model import StackConfig, Target, TargetConfig
from sampler import Sampler
from support.flags import POSITIVE, flag, number, parse
from support.runtime import Runtime
from trainer.recipe import parameters

HERE = Path(__file__).parent.parent
QWEN3_4B = StackConfig(
    vocab_size=151936, width=2560, mlp_width=9728, layers=36,
    heads=32, kv_heads=8, head_dim=128, context=40960,
)  # fmt: skip
_SMALL = replace(
    QWEN3_4B, vocab_size=512, width=64, mlp_width=96, layers=6, heads=4, kv_heads=2, head_dim=16
)
_REHEARSAL: tuple[str, ...] = ("--steps=2", "--samples=4", "--response-tokens=8", "--block=3")
_REHEARSAL += ("--layers=1", "--text", __file__)
_LENGTHS = (128, 4096)


@dataclass
class CheckFlags:
    device: str = flag("cuda", "the GPU")
    minutes: float = flag(2.5, "for all the training", POSITIVE)
    small: bool = flag(False, "a rehearsal with tiny models, which a CPU can run too")
    threads: int | None = flag(None, "CPU threads (default: one a core)", number(int, 1, 1024))


def python(folder: str, *arguments: object) -> str:
    """Runs one of our commands in a process of its own, which gives its memory back."""
    words = [str(argument) for argument in arguments]
    note(f"$ python {' '.join(words)}")
    done = subprocess.run([sys.executable, *words], cwd=folder, stdout=subprocess.PIPE)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        note(output)
        raise UserError(f"python {' '.join(words)} failed. Its own message is above.")
    return output


def scratch_table(device: str, minutes: float, small: bool) -> str:
    table = [["drafter", "mode", "method", "tokens/s", "speed-up", "τ", "identical"]]
    size = ("--limit", 1, "--max-new-tokens", 8) if small else ("--limit", 4)
    with tempfile.TemporaryDirectory() as folder:
        for drafter, share in (("dflare", 0.75), ("dflash", 0.25)):
            common = ["--device", device, "--target", "scratch", "--drafter", drafter]
            budget = _REHEARSAL if small else ("--minutes", share * minutes)
            python(folder, HERE / "train.py", *common, *budget)
            for mode in ("eager", "compiled"):
                methods = ["ours", "paper", "lookup"] + ["transformers"] * installed("transformers")
                if mode == "compiled":  # each method costs a compilation
                    methods = ["ours", "--compile", *["--no-tune"] * (device == "cpu")]
                bench = [HERE / "bench.py", *common, "--json", *size, "--methods", *methods]
                for row in map(json.loads, python(folder, *bench).splitlines()):
                    keys = "tokens_per_second", "speed_up", "tau"
                    figures = [f"{row[key]:.2f}" for key in keys]
                    same = f"{row['identical']}/{row['prompts']}"
                    table.append([drafter, mode, row["method"], *figures, same])
    return markdown(table)


def cost_table(runtime: Runtime, shape: StackConfig = QWEN3_4B, length: int = 128) -> str:
    """The published DFlash's shape, with random weights: a round's cost, never its gain."""
    draft_shape: Any = asdict(shape) | {"layers": 5, "taps": spread_taps(shape.layers, 5)}
    draft_shape |= {"flare": False, "block": 16, "mask_id": 0, "target_layers": shape.layers}
    with torch.device("meta"):  # so that no float32 copy is ever made
        target = Target(TargetConfig(**asdict(shape), qk_norm=True))
        drafter = Drafter(DrafterConfig(**draft_shape))
    for model, like in ((target, runtime.like()), (drafter, runtime.like(drafter=True))):
        for parameter in model.to(like.dtype).to_empty(device=like.device).parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.02)
    target.lm_head.weight = target.embed_tokens.weight
    streamed = sum(parameter.nbytes for parameter in target.parameters())
    models = target.requires_grad_(False), drafter.requires_grad_(False)
    engine = Engine(runtime, *models, None, Sampler(), length + 384)
    decoder = warm_up(engine.paper(), length)
    source = torch.empty(min(streamed, 2**30), dtype=torch.uint8, device=runtime.device)
    jobs = [step_job(decoder, False, length), step_job(decoder, True, length), source.clone]
    plain, whole, copy = time_jobs(jobs, runtime)
    figures = {
        "plain step, ms": 1e3 * plain,
        "block-16 round, ms": 1e3 * whole,
        "in plain steps": whole / plain,
        "plain GB/s": streamed / plain / 1e9,
        "copy GB/s": 2 * source.nbytes / copy / 1e9,
    }
    return markdown([list(figures), [f"{x:.2f}" for x in figures.values()]])


def _fitted(runtime: Runtime, free: float) -> tuple[Runtime, StackConfig]:
    """16-bit weights, and as many of Qwen3-4B's layers as leave room for the drafter and caches."""
    runtime = replace(runtime, dtype=torch.float16) if runtime.dtype == torch.float32 else runtime
    drafter = parameters(replace(QWEN3_4B, layers=6), False) * runtime.like(drafter=True).itemsize
    for layers in range(QWEN3_4B.layers, 5, -1):
        if 2 * parameters(shape := replace(QWEN3_4B, layers=layers)) + drafter + 3e9 < free:
            break
    return runtime, shape


def main(argv: Sequence[str] | None = None) -> None:
    flags, began = parse(CheckFlags, __doc__, argv), time.monotonic()
    runtime = Runtime.choose(flags.device, compile=True, threads=flags.threads)
    if flags.threads:  # for the commands that this one starts
        os.environ["OMP_NUM_THREADS"] = str(flags.threads)
    if runtime.device.type != "cuda" and not flags.small:
        raise UserError("this check needs a CUDA GPU. Here, add --small, or run bench.py.")
    if installed("pytest") and (HERE / "tests").is_dir():
        print(python(str(HERE), "-m", "pytest", "-q", "tests/test_cuda.py").splitlines()[-1])
    else:
        note("leaving out the CUDA tests, which need pytest and a clone")
    table = scratch_table(flags.device, flags.minutes, small=flags.small)
    print(f"\n{runtime}\n\n{table}\n", flush=True)
    shape = _SMALL
    if not flags.small:
        runtime, shape = _fitted(runtime, torch.cuda.mem_get_info()[0])
    for length, compile in itertools.product(_LENGTHS, (False, True)):
        how = replace(runtime, compile=compile, tuned=False)
        about = f"{shape.layers} layers of width {shape.width}, random weights"
        print(f"{about}, length {length}, {how}")
        print(f"\n{cost_table(how, shape, length)}\n", flush=True)
        gc.collect()  # a decoder and its graphs refer to each other
    print(f"{(time.monotonic() - began) / 60:.1f} minutes")


if __name__ == "__main__":
    run(main)
