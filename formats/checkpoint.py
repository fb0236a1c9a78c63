"""Loads and saves targets and drafters, as Hugging Face folders."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from drafter import Drafter, DrafterConfig
from errors import UserError, note
from formats import configs
from formats.configs import Config, ForeignConfig, PublishedConfig, kind_of
from formats.weights import fill, in_dtype, read_index, read_tensor, stored_tensors, without_weights
from model import Target, TargetConfig
from support import release
from support.files import Writer, check_version, json_file, read_json, tensor_file
from support.runtime import Runtime

VERSION = 1
EXTRAS = "extras.tensors"  # safetensors, by another name: vLLM loads every *.safetensors it finds
PLACE = "target.json"  # where a local target is. It is not among the files to share.
_OFFICIAL = re.compile(  # the names of the authors' tensors
    r"layer_fusion_weights|(fc|(hidden_)?norm|layers\.\d+\.((input|post_attention)_layernorm"
    r"|mlp\.(gate|up|down)_proj|self_attn\.([qkvo]_proj|[qk]_norm|[kv]_proj_target)))\.weight"
)


@dataclass(frozen=True)
class Origin:
    """What a drafter was trained for. Of published drafters, only the speculators format says."""

    target: str
    thinking: bool = False

    @property
    def moved(self) -> bool:
        return Path(self.target).is_absolute() and not Path(self.target).exists()


def lasting_name(name: str) -> str:
    """A target's name in a form that holds from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def read_origin(folder: Path) -> Origin | None:
    eagle = kind_of(folder) == "eagle3"
    config = Config(folder / "config.json") if eagle else configs.drafter_values(folder)
    if not (values := config.section("nanodflash")):
        verifier = Config(config.path, config.section("speculators_config")).section("verifier")
        return Origin(name) if isinstance(name := verifier.get("name_or_path"), str) else None
    ours = Config(config.path, values)
    check_version(ours.get("version"), VERSION, config.path)
    if not isinstance(ours.get("target"), str):
        ours.wrong("target", "a hub name or a folder")
    target, paths = ours.get("target"), list[Any]()
    if ours.flag("local"):
        with contextlib.suppress(UserError, LookupError, TypeError, ValueError):
            beside, typed = map(str, read_json(folder / PLACE)["paths"])
            paths = [folder.resolve() / beside, Path(typed).expanduser()]
        lost = folder / "moved" / target
        target = str(next(filter(Path.is_dir, paths), lost).resolve())
    return Origin(target, ours.flag("thinking"))


@torch.inference_mode(False)  # whose tensors could never be trained
def load_target(folder: Path, runtime: Runtime, config: TargetConfig | None = None) -> Target:
    """As the runtime's back end runs it: on a CPU, packed, and only to be called."""
    config = config or configs.read_target_config(folder)
    if isinstance(config, ForeignConfig):
        from formats.foreign import ForeignTarget, pretrained

        with pretrained(folder, runtime.like()) as model:
            return ForeignTarget(model, config)
    index, lora = read_index(folder), {}
    others = [name for name in index if not re.match(r"model\.|lm_head\.|[^.]*$", name)]
    if 0 < len(others) < len(index) / 2:  # such as the value head of a policy
        note(f"leaving out {others[0]} and its like, which are no part of the language model")
        index = {name: index[name] for name in index if name not in others}
    if (folder / "adapter_config.json").exists():
        from formats.adapters import read_lora

        lora = read_lora(folder, index)
    prefix = "model." * ("norm.weight" not in index)  # one that AutoModel saved has none
    head, table = "lm_head.weight", f"{prefix}embed_tokens.weight"
    if config.tied and head in index:  # some tied models store it all the same, or in its place
        if table not in index:
            index[table] = index.pop(head)
        elif read_tensor(index, head).equal(read_tensor(index, table)):
            del index[head]
        else:
            config = replace(config, tied=False)
    with without_weights():
        target = Target(config)
    fill(target, folder, index, runtime.like(), prefix, lora, runtime.backend.pack)
    if config.tied:
        target.lm_head.weight = target.embed_tokens.weight
    return runtime.backend.network(target)


def target_files(target: Target) -> dict[str, Writer]:
    tensors = in_dtype(stored_tensors(target, "model."), torch.bfloat16)
    config = configs.target_json(target.config, "bfloat16")
    return {"model.safetensors": tensor_file(tensors), "config.json": json_file(config)}


def check_fit(name: object, drafter: DrafterConfig, target: TargetConfig) -> None:
    resized = 0.95 * drafter.vocab_size <= target.vocab_size <= 1.05 * drafter.vocab_size + 256
    resized = resized and not isinstance(drafter, PublishedConfig)
    rows = drafter.vocab_size if resized else target.vocab_size
    depth = drafter.target_layers or max(target.layers, max(drafter.taps) + 2)
    sizes = {"width": (drafter.width, target.width), "depth": (depth, target.layers)}
    for what, (own, found) in (sizes | {"vocabulary size": (drafter.vocab_size, rows)}).items():
        if own != found:
            cause = f"{name} drafts for a target of {what} {own}, but this one's is {found}"
            raise UserError(f"{cause}. Pass the --target that it was trained for.")


def fitted_config(folder: Path, target: TargetConfig) -> Any:
    """The config of a trained drafter of any kind, if it fits the target."""
    if kind_of(folder) == "eagle3":
        from baselines.stored import read_eagle_config

        return read_eagle_config(folder, target)
    check_fit(folder, config := configs.read_drafter_config(folder), target)
    return replace(config, target_layers=target.layers)


@torch.inference_mode(False)
def load_drafter(folder: Path, target: TargetConfig, runtime: Runtime) -> Any:
    """A drafter of any kind."""
    if (kind := kind_of(folder)) == "model":
        from baselines.small_model import SmallModel

        return SmallModel(load_target(folder, runtime), target.vocab_size)
    read_origin(folder)  # refuses other formats by name, before their tensors confuse the matter
    own = "baselines/eagle3.py" if kind == "eagle3" else "drafter.py"
    release.warn_of_other_code(folder, "model.py", own, "beyond/extras.py")
    config, like = fitted_config(folder, target), runtime.like(drafter=True)
    if kind == "eagle3":
        from baselines.stored import load_eagle

        return load_eagle(folder, config, like)
    rows = target.vocab_size  # it may have been resized
    config = replace(config, vocab_size=rows, mask_id=min(config.mask_id, rows - 1))
    if isinstance(config, PublishedConfig):
        from beyond.published import load_published

        return load_published(folder, config, like)
    with without_weights():
        drafter = Drafter(config)
    return fill(drafter, folder, read_index(folder), like)


@torch.inference_mode(False)
def load_extras(folder: Path, target: TargetConfig, runtime: Runtime) -> Any:
    """What the drafter has beyond the papers (beyond/extras.py), or None."""
    if not (folder / EXTRAS).exists() or kind_of(folder) not in ("dflash", "dflare"):
        return None
    from beyond.stored import read_extras

    extras = read_extras(folder / EXTRAS, fitted_config(folder, target), target.vocab_size)
    return extras.to(runtime.like(drafter=True))


def drafter_files(
    drafter: Any, extras: Any, folder: Path, target: str, thinking: bool, dtype: torch.dtype
) -> dict[str, Writer]:
    """The authors' layout, and our extras. config.json, which makes it a model, goes last."""
    files: dict[str, Writer] = {}
    ours, here = {"version": VERSION, "target": target, "thinking": thinking}, folder.resolve()
    if (path := Path(lasting_name(target))).is_absolute():
        ours |= {"target": path.name, "local": True}
        beside = os.path.relpath(path, here) if path.drive == here.drive else target
        files[PLACE] = json_file({"version": VERSION, "paths": [beside, target]})
    if not isinstance(drafter, Drafter):
        from baselines.stored import eagle_files

        return files | eagle_files(drafter, ours, dtype)
    tensors = in_dtype(stored_tensors(drafter), dtype)
    ours |= {"bare_table": True} if drafter.config.bare_table else {}
    if extras and extras.state_dict():
        from beyond.stored import extras_file

        files[EXTRAS] = extras_file(extras, dtype)
    edited = not all(map(_OFFICIAL.fullmatch, tensors))
    config = configs.drafter_json(drafter.config, str(dtype).removeprefix("torch."), edited)
    files["model.safetensors"] = tensor_file(tensors)
    return files | {"config.json": json_file(config | {"nanodflash": ours})}
