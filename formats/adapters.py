"""A LoRA adapter as a target: it is added to its base's weights as they are read."""

import contextlib
import hashlib
import os
import shutil
from functools import partial
from pathlib import Path

from torch import Tensor

from errors import ALIASES, UserError
from formats.configs import Config, ForeignConfig, read_target_config
from formats.hub import fetch
from formats.tokenizer import tokenizer_config
from formats.weights import Index, read_index, weight_files
from support.files import cache_to_write, read_tensors, write_files

# PEFT's settings, and the values at which an adapter is no more than W + scale·B A.
_PLAIN_LORA: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # others change the base
    **dict.fromkeys(("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out"), (False,)),
    **dict.fromkeys(("modules_to_save", "alpha_pattern", "layer_replication"), ([], {})),
    **dict.fromkeys(("trainable_token_indices", "target_parameters"), ([], {})),
    **dict.fromkeys(("alora_invocation_tokens", "arrow_config"), ()),
}


def lora_config(folder: Path) -> Config:
    config = Config(folder / "adapter_config.json")
    config.instead = "Merge the adapter with PEFT's merge_and_unload, and give the merged model."
    config.refuse_any({key: ("a PEFT feature", harmless) for key, harmless in _PLAIN_LORA.items()})
    return config


def read_lora(folder: Path, index: Index) -> dict[str, tuple[Tensor, Tensor]]:
    """For each tensor that the adapter changes, B·scale and A."""
    config, path = lora_config(folder), folder / "adapter_model.safetensors"
    if not path.exists():
        raise UserError(
            f"{folder} has no {path.name}. A pickled {folder / 'adapter_model.bin'} is never "
            "opened: convert it to safetensors, with PEFT's save_pretrained."
        )
    pairs, (tensors, _) = {}, read_tensors(path)
    firsts = (name for name in tensors if name.endswith(".lora_A.weight"))
    for stem in [name.removesuffix("A.weight") for name in firsts]:
        a, b = tensors[stem + "A.weight"], tensors.get(stem + "B.weight")
        name = stem.removeprefix("base_model.model.").removesuffix("lora_") + "weight"
        known = name in index and not name.startswith("lm_head")
        if b is None or not known or a.dim() != 2 or b.dim() != 2:
            continue
        if (len(b), a.shape[1], b.shape[1]) != (*index[name][1], len(a)):
            raise UserError(f"{path} does not fit {name}. Is it for another base model?")
        rank = len(a) ** 0.5 if config.flag("use_rslora") else len(a)
        pairs[name] = b.float() * (config.number("lora_alpha", 8) / rank), a.float()
        del tensors[stem + "A.weight"], tensors[stem + "B.weight"]
    if tensors:
        raise UserError(f"{path}: cannot merge {min(tensors)}. {config.instead}")
    return pairs


def with_base(folder: Path) -> Path:
    """A folder of links to the adapter's files, and to those of the base that it names. Weights
    that lie beside the adapter may include it already, and so are never taken for the base."""
    config, beside = lora_config(folder), weight_files(folder)
    try:
        if not isinstance(name := config.get("base_model_name_or_path"), str):
            config.wrong("base_model_name_or_path", "a hub name or a folder")
        base = fetch(name, config.get("revision"))
        if isinstance(read_target_config(base), ForeignConfig):
            raise UserError("it is quantised or of a family that model.py lacks")
        if base.resolve() == folder.resolve():
            return folder
        read_index(base)
        configs = [p / "config.json" for p in (base, folder) if (p / "config.json").exists()]
        if len({repr(Config(path).get("vocab_size")) for path in configs}) > 1 and beside:
            raise UserError("its vocabulary has another size")
    except UserError as error:
        fix = "Point base_model_name_or_path at the unquantised model's folder or hub name, or "
        merged = "if the weights beside it include the adapter, move adapter_config.json away."
        fix += merged if beside else "merge the two with PEFT."
        cause = f"its base, {name}, cannot be loaded ({str(error).split('. ')[0]})"
        raise UserError(f"{config.path}: {cause}. {fix}") from None
    files: dict[str, Path] = {}
    for place in (base, folder):
        paths = *place.iterdir(), *place.glob("additional_chat_templates/*.jinja")
        unwanted = () if place is base else (*beside, *place.glob("model.safetensors*"))
        wanted = (path for path in paths if path.is_file() and path not in unwanted)
        if "chat_template" in tokenizer_config(place):  # the base's would overrule the adapter's
            files = {name: p for name, p in files.items() if p.suffix != ".jinja"}
        files |= {str(path.relative_to(place)): path for path in wanted}
    versions = sorted((name, p.resolve(), p.stat().st_mtime_ns) for name, p in files.items())
    links = cache_to_write("adapters") / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
    ALIASES.update({str(links / name): str(path) for name, path in {"": folder, **files}.items()})
    for name, path in files.items():
        (link := links / name).parent.mkdir(parents=True, exist_ok=True)
        for make in (os.symlink, os.link):  # Windows allows the first to few users
            with contextlib.suppress(OSError):
                make(path.resolve(), link)
        if not link.exists():
            write_files(link.parent, {link.name: partial(shutil.copyfile, path)})
    return links
