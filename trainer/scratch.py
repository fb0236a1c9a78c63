"""--target scratch: a tokenizer and a small target, learned from a text, with no network.

The result is an ordinary Hugging Face folder, so everything after this treats it as any target.
"""

import hashlib
import json
import random
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batches import split
from errors import UserError, first_line, note
from formats.checkpoint import target_files
from formats.tokenizer import Tokenizer
from model import Target, TargetConfig
from support.files import as_text, check_text, json_file, lock, read_json, write_files
from support.runtime import Runtime
from trainer.bpe import END, tokenizer_json
from trainer.optimizer import initialise, make_optimizer
from trainer.runs import STATE, Budget, Run

FOLDER = Path("out/scratch")
SHORTEST, LONGEST, BPE_SAMPLE = 4096, 2**28, 2**21  # characters
HELD_OUT, PROMPT_CHARACTERS = 0.02, 120  # the end of the text gives bench.py its prompts
CONTEXT = 1024


def read_corpus(name: str | None) -> str:
    """A text file, or else the source of this Python's standard library."""
    if name is None:
        library = Path(sysconfig.get_path("stdlib"))
        skipped = {"test", "idlelib", "encodings", "lib2to3", "pydoc_data"}
        packages = (p.parent for p in library.glob("*/__init__.py") if p.parent.name not in skipped)
        folders = library, *sorted(packages)
        paths = [path for folder in folders for path in sorted(folder.glob("*.py"))]
        random.Random(0).shuffle(paths)
        text = "".join(path.read_text(encoding="utf-8", errors="replace") for path in paths)
    elif not (path := Path(name).expanduser()).is_file():
        raise UserError(f"{name}: no such file. Give --text a text file.")
    else:
        try:
            with open(path, "rb") as file:
                text = as_text(file).read(LONGEST + 1)
        except UnicodeError as error:
            raise UserError(f"{name} is damaged ({first_line(error)}). Save it as UTF-8.") from None
        check_text(text, name, 1)
    if not SHORTEST <= len(text) <= LONGEST:
        raise UserError(
            f"{name or 'the standard library'} should have {SHORTEST:,} to {LONGEST:,} characters. "
            "Pass another --text."
        )
    return text


def home(name: str | None, text: str) -> Path:
    """The folder of this text's target and drafters. Another text gets another folder."""
    return FOLDER / f"{Path(name or 'python').stem}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def exists(folder: Path) -> bool:
    if not (folder / "config.json").exists():
        return False
    made = read_json(plan).get("minutes") if (plan := folder / "shape.json").exists() else None
    sized = f", whose pretraining was sized for {made:.2g} minutes" if type(made) is float else ""
    note(f"reusing the target in {folder}{sized}. For a new one, delete it and its drafters.")
    return True


def shape(gpu: bool, minutes: float) -> TargetConfig:
    """Deep and narrow, so that a step costs enough for drafting to save something."""
    size = (0 if minutes < 2 else 1 if minutes < 60 else 2) + 2 * gpu
    sizes = (64, 6, 512), (96, 16, 1024), (256, 16, 2048), (384, 24, 4096), (768, 24, 8192)
    width, layers, vocab_size = sizes[size]
    head_dim = 32 if width < 256 else 64
    return TargetConfig(
        vocab_size=vocab_size, width=width, mlp_width=2 * width, layers=layers, context=CONTEXT,
        heads=width // head_dim, kv_heads=max(1, width // 128), head_dim=head_dim, rope_theta=1e4,
    )  # fmt: skip


class NextTokenLoss(nn.Module):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def forward(self, tokens: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        logits, labels = self.target.logits(tokens[:, :-1]).float(), tokens[:, 1:]
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return loss, loss.new_full((), labels.numel())


def pretrain(
    folder: Path, text: str, budget: Budget, runtime: Runtime, seed: int, out: str, fit: Any
) -> None:
    """Makes a target in `folder`, with train.py's `fit`. An unfinished one is taken up again."""
    gpu, world = runtime.device.type != "cpu", runtime.world
    plan, cut = folder / "shape.json", int(len(text) * (1 - HELD_OUT))
    if world.rank == 0:
        lock(folder)
    if world.rank == 0 and not plan.exists():
        minutes = budget.seconds / 60 if budget.steps is None else budget.steps / 100
        note(f"learning a tokenizer from {len(text):,} characters")
        spec = tokenizer_json(text[:cut][:BPE_SAMPLE], shape(gpu, minutes).vocab_size)
        names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
        files = {"tokenizer.json": json_file(spec), "tokenizer_config.json": json_file(names)}
        files["prompts.jsonl"] = held_out_prompts(text[cut:]).encode()
        files[plan.name] = json_file({"version": 1, "gpu": gpu, "minutes": minutes})
        write_files(folder, files)
    world.barrier()
    tokenizer, saved = Tokenizer(folder), read_json(plan)
    config = replace(shape(saved["gpu"], saved["minutes"]), stop_ids=(tokenizer.added[END],))
    pieces = (text[i : min(i + BPE_SAMPLE, cut)] for i in range(0, cut, BPE_SAMPLE))
    tokens = torch.cat([torch.tensor(tokenizer.encode_plain(x), dtype=torch.int32) for x in pieces])
    size, window = max(world.size, 32 if gpu else 8), min(512 if gpu else 256, len(tokens))

    def batches(step: int) -> list[tuple[Tensor, bool]]:
        rng, (part,) = random.Random(f"{seed} {step}"), split(size, world.rank, world.size, size)
        starts = [rng.randint(0, len(tokens) - window) for _ in range(size)]
        rows = [tokens[starts[i] : starts[i] + window] for i in part]
        return [(torch.stack(rows).long().to(runtime.device), True)]

    torch.manual_seed(seed)
    loss = NextTokenLoss(initialise(Target(config)).to(runtime.device))
    optimizer = make_optimizer(loss, 3e-3 if config.width < 256 else 1e-3)
    count = sum(parameter.numel() for parameter in loss.parameters())
    note(f"pretraining a target of {count:,} parameters on {len(tokens):,} tokens")
    fit(Run(folder, loss, optimizer, budget, world, out=out), batches, runtime)
    if world.rank == 0:
        write_files(folder, target_files(loss.target))
        (folder / STATE).unlink()
    world.barrier()


def held_out_prompts(text: str) -> str:
    """JSON lines of up to 20 passages that the target never saw, each from a line's start."""
    starts = sorted({text.rfind("\n", 0, len(text) * i // 20) + 1 for i in range(20)})
    passages = (text[i : i + PROMPT_CHARACTERS].rsplit(" ", 1)[0].rstrip() for i in starts)
    return "".join(json.dumps({"prompt": passage}) + "\n" for passage in passages if passage)
