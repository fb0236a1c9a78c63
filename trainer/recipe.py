"""Checks the training flags, fills in their defaults, and keeps them in the run's folder."""

import argparse
import contextlib
import math
from dataclasses import Field, asdict, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from drafter import DrafterConfig, spread_taps
from errors import UserError, note
from formats.chat import Chat
from model import StackConfig, Target, TargetConfig
from support.files import check_version, json_file, read_json, write_files
from support.flags import PAPER_TAPS, TrainFlags, dashed, each
from trainer.runs import LOG, STATE, go_on
from trainer.scale import CHUNK_LOGITS

VERSION, RECIPE = 1, "training.json"
# A resumed run may change these. All others decide what it is, and have to stay.
ADJUSTABLE = {"minutes", "steps", "lr", "micro_batch", "feature_gb", "data"}
ADJUSTABLE |= {"target"}  # it may have moved; its weights are checked to be the same
ADJUSTABLE |= {"save_seconds", "evaluations", "exam", "dtype", "tune"}
SHAPE = "layers", "taps", "block", "mlp_width"  # which --init fixes
OF_THIS_COMMAND = {"out", "resume", "device", "compile", "threads", "typed"}


def check(flags: TrainFlags) -> None:
    parts = "fusion", "own_kv", "rising"
    zeros: Any = {x: None for x in ("distil", "head_width", "fall") if not getattr(flags, x)}
    flags = replace(flags, **zeros)  # which ask for no extension
    if flags.text and flags.target != "scratch":
        raise UserError("--text is what a scratch target learns from. Add --target scratch.")
    if flags.init and (name := flags.given(*SHAPE, *parts)):
        raise UserError(f"--init fixes the drafter's shape. Drop {name}.")
    name = flags.given("layers", "taps", "head_width", "decay", "distil", *parts)
    if name and flags.drafter == "eagle3":
        raise UserError(f"EAGLE-3 has one layer, three taps and its own head. Drop {name}.")
    if flags.passes and flags.prompts:
        raise UserError("--passes needs the target to write the prompts. Drop it, or --prompts.")
    if flags.paper and (name := flags.given("vocabulary", "head_width", "distil", "fall")):
        raise UserError(f"--paper trains no extension. Drop {name}.")


def parameters(config: StackConfig, embeddings: bool = True) -> int:
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    tables = embeddings * (1 if getattr(config, "tied", True) else 2) * config.vocab_size
    return config.width * (config.layers * (attention + 3 * config.mlp_width) + tables)


def _training_bytes(flags: TrainFlags, target: TargetConfig) -> float:
    """Roughly what a step takes on a GPU beside the target, fitted to counts on fake tensors."""
    H, Q, KV = target.width, target.heads * target.head_dim, target.kv_heads * target.head_dim
    shape = replace(target, layers=flags.layers, mlp_width=flags.mlp_width)
    weights = parameters(shape, False) + H * (2 * KV * flags.layers + 4 * flags.head_width)
    weights += flags.taps * H * H * (flags.drafter == "dflash")
    tokens = flags.length if flags.prompts else min(flags.length, flags.response_tokens + 128)
    slots = flags.anchors * flags.block
    scored = target.vocab_size if flags.paper else flags.vocabulary
    layer = slots * (8 * flags.mlp_width + 30 * H + 22 * Q) + tokens * (14 * H + 20 * KV)
    sample = flags.layers * layer + tokens * 8 * flags.taps * H
    sample += slots * (40 * H + 4 * flags.head_width)
    logits = 16 * min(flags.micro_batch * slots * (scored + 4096), CHUNK_LOGITS)
    return (18 if flags.paper else 14) * weights + flags.micro_batch * sample + logits


def with_defaults(
    flags: TrainFlags, target: TargetConfig, gpu: bool, processes: int, free: float = math.inf
) -> TrainFlags:
    """On a CPU, what gave the most τ in 15 minutes. On a GPU, nearer the papers' recipe, as far as
    its `free` bytes allow."""
    block = flags.block or (16 if target.width >= 2048 or target.width <= 256 else 8 if gpu else 6)
    # Each slot reads the draft vocabulary's rows. In all, that should be a quarter of the target.
    rows = parameters(target) // (4 * (block - 1) * target.width) // 1024 * 1024
    large, tiny = target.width >= 2048, target.width <= 256
    papers_layers = 7 if flags.drafter == "dflare" else 5
    values: dict[str, Any] = {
        "layers": (papers_layers if large else 3) if gpu else 2 if tiny else 1,
        "taps": PAPER_TAPS.get(flags.drafter),
        "block": block,
        "mlp_width": target.mlp_width if gpu else min(target.mlp_width, 1024),
        "vocabulary": min(max(rows, 3072), 32768) if gpu else 3072,
        "head_width": min(2 * target.width, 3072 if gpu else 1024),
        "batch": max(processes, 16 if gpu else 8),
        "micro_batch": 2 if gpu and large else 8,
        "anchors": 64 if gpu else 16,
        "lr": 6e-4 if flags.paper or large else 3e-3 if tiny else 1e-3,
        "response_tokens": 512 if gpu else 160,
        "distil": 0.0,
        "fall": 0.0,
        "length": min(3072, target.context),
        "save_seconds": 900.0 if large else 60.0,  # a large drafter's state is gigabytes
    }
    if flags.drafter == "eagle3":  # its head scores no token of the context, so it needs more
        values |= {"layers": 1, "taps": 3, "vocabulary": max(3072, target.vocab_size // 6)}
    elif not (gpu or large or tiny or flags.paper or flags.init):  # few samples, and few steps
        values |= {"distil": 1.0, "layers": 2, "mlp_width": 256, "head_width": 256}
        values |= {"batch": max(processes, 4), "anchors": 32, "fall": 0.6}
    values = {name: value for name, value in values.items() if getattr(flags, name) is None}
    if gpu and not flags.resume and flags.feature_gb == 20 and "feature_gb" not in flags.typed:
        values["feature_gb"] = 0.0  # a GPU fills any disk in minutes, and a pass costs it little
    flags = replace(flags, **values)
    for name in (name for name in ("micro_batch", "layers") if name in values):
        while getattr(flags, name) > 1 and _training_bytes(flags, target) > 0.9 * free:
            flags = replace(flags, **{name: getattr(flags, name) - 1})
    if flags.batch < processes:
        raise UserError(f"--batch {flags.batch} is too few for {processes} processes. Raise it.")
    if flags.length > target.context:
        raise UserError(f"--length is over the target's context. Use {target.context} at most.")
    return flags


def mask_id(target: Target, chat: Chat) -> int:
    """An embedding row that no token uses, or else the last special token that chats do not, or
    else the last token. Never a blank row: with no query to turn, RoPE tells no slot apart."""
    tokenizer, rows = chat.tokenizer, target.config.vocab_size
    spoken = f"{chat.source} {list(chat.names.values())}"
    spare = {tokenizer.added[token] for token in tokenizer.special if token not in spoken}
    spare -= {*target.config.stop_ids, *tokenizer.prefix}
    sizes = target.embed_tokens.weight.norm(dim=1)[:rows].float().cpu().nan_to_num()
    live, last = (sizes >= 0.1 * sizes.mean()).nonzero()[:, 0].tolist(), max(tokenizer.pieces)
    return next((id for id in live if id > last), max(spare & {*live} or live, default=0))


def drafter_config(flags: TrainFlags, network: Target, chat: Chat) -> DrafterConfig:
    target = network.config
    shared = ("vocab_size", "width", "heads", "kv_heads", "head_dim", "context", "rope_theta")
    return DrafterConfig(
        **{name: getattr(target, name) for name in shared},
        mlp_width=flags.mlp_width,
        layers=flags.layers,
        flare=flags.drafter == "dflare",
        block=flags.block,
        taps=spread_taps(target.layers, flags.taps) or (-1,),
        mask_id=mask_id(network, chat),
        target_layers=target.layers,
        fusion=flags.fusion,
        own_kv=flags.own_kv or None,
        rising=flags.rising or None,
        bare_table=type(network.embed_tokens) is not nn.Embedding,  # as other engines give it
    )


def read_record(path: Path) -> dict[str, Any]:
    with contextlib.suppress(UserError):
        if isinstance((record := read_json(path)).get("flags"), dict):
            return record
    fix = go_on(path.parent) if path.with_name(STATE).exists() else "Move it, or change --out."
    raise UserError(f"{path} is not a run's, or is damaged. {fix}")


def _is_value(value: object, option: Field[Any]) -> bool:
    """Whether the flag could have given it."""
    how = option.metadata
    if option.name == "prompts" and isinstance(value, list):
        return all(isinstance(name, str) for name in value)
    if value is None or "type" not in how:
        return value is option.default or isinstance(value, bool)
    with contextlib.suppress(argparse.ArgumentTypeError):
        return how["type"](str(value)) == value and value in how.get("choices", [value])
    return False


def claim_folder(flags: TrainFlags) -> tuple[TrainFlags, dict[str, Any]]:
    """Makes sure that the run overwrites nothing. With --resume, returns the run's own flags, and
    what it recorded of its data."""
    folder = Path(flags.out)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file. Name a folder.")
    resumable, stopped = (folder / RECIPE).exists(), (folder / STATE).exists()
    record = read_record(folder / RECIPE) if resumable else {}
    if not resumable and stopped:
        raise UserError(f"{folder / RECIPE} is missing. {go_on(folder)}")
    if not resumable and (folder / LOG).exists() and not (folder / "config.json").exists():
        raise UserError(f"{folder / LOG} is not a run's. Move it, or choose another --out.")
    taken = any((folder / name).exists() for name in (STATE, "model.safetensors", "config.json"))
    if taken and not (flags.resume and resumable and stopped):
        more = "add --resume" if stopped else f"start from it with --init {folder}"
        raise UserError(f"{folder} already holds a model. Change --out, delete it, or {more}.")
    if not (flags.resume and resumable):
        if flags.resume:
            note(f"{folder} holds no run to resume, so this one starts afresh")
        return flags, {}
    check_version(record.get("version"), VERSION, folder / RECIPE)
    earlier = {"own_kv": False, "rising": False, "decay": True, "distil": 0.0, "fall": 0.0}
    saved, values = earlier | record["flags"], {}  # earlier releases had no such flags
    for option in fields(flags):
        name, given = option.name, getattr(flags, option.name)
        if name in OF_THIS_COMMAND or name not in saved:
            continue
        if not _is_value(saved[name], option):
            raise UserError(f"{folder / RECIPE}: {name} cannot be {saved[name]!r:.40}. Correct it.")
        if given == option.default and name not in flags.typed:
            values[name] = saved[name]
        elif given not in (saved[name], [saved[name]]) and name not in ADJUSTABLE:
            raise UserError(
                f"the run in {folder} has {dashed(name)} {saved[name]}, not {given}. "
                "Drop the flag, or choose another --out."
            )
    if flags.given("minutes", "steps"):
        values |= {"minutes": flags.minutes, "steps": flags.steps}
    data = record.get("data") or {}
    listed = isinstance(data, dict) and isinstance(data.get("shards"), list)
    named = listed and all(type(name) is str for name in (data.get("key"), *data["shards"]))
    if data and not (named and all(type(data.get(x, 0)) is int for x in ("first", "samples"))):
        raise UserError(f"{folder / RECIPE}: its data section is damaged. Remove that section.")
    return replace(flags, **values), data


def record_run(flags: TrainFlags, data: dict[str, Any]) -> None:
    kept = {name: value for name, value in asdict(flags).items() if name not in OF_THIS_COMMAND}
    record = {"version": VERSION, "flags": kept, "data": data}
    write_files(Path(flags.out), {RECIPE: json_file(record)})


def facts(folder: Path) -> dict[str, Any]:
    """A run's flags and data, to compare with another's. Of a path, they have only the end."""
    record = read_record(folder / RECIPE)
    flags, data = record["flags"], record.get("data") or {}
    for name in ("target", "init", "data", "text", "prompts"):
        flags[name] = flags.get(name) and " ".join(Path(x).name for x in each(flags[name]))
    samples = flags.get("samples") or data.get("samples")
    flags = {name: x for name, x in flags.items() if not (flags["init"] and name in SHAPE)}
    return {"flags": flags, "data": f"{data.get('key')}, {samples} samples"}
