"""A model's weights, between our modules and the tensors of a Hugging Face folder."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from configs import Config
from errors import UserError
from files import open_tensors, read_json, read_tensors
from model import StackConfig

Index = dict[str, tuple[Path, tuple[int, ...]]]  # each tensor's file and shape
_NO_PICKLES = "Pickled weights (.bin, .pt) and GGUF are never opened: convert them to safetensors."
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


def _weight_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    if not (listing := folder / "model.safetensors.index.json").exists():
        return []
    shards = read_json(listing).get("weight_map")
    names = [*shards.values()] if isinstance(shards, dict) else [None]
    if not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(f"{listing}: weight_map should name files in its folder. Restore it.")
    return sorted({folder / str(name) for name in names})


def read_index(folder: Path) -> Index:
    """What a folder stores, in one file or in shards, from the headers alone."""
    if not (files := _weight_files(folder)):
        raise UserError(f"{folder} has no model.safetensors. {_NO_PICKLES}")
    index = {}
    for path in files:
        with open_tensors(path) as file:
            for name in file.keys():  # noqa: SIM118
                stored = file.get_slice(name)
                floats = stored.get_dtype() in ("BF16", "F16", "F32", "F64")
                if not floats and name not in ("d2t", "t2d"):  # EAGLE-3's draft vocabulary
                    raise UserError(
                        f"{path}: {name} is {stored.get_dtype()}. Use a model without quantisation."
                    )
                if not name.endswith("rotary_emb.inv_freq"):  # old files store this constant
                    index[name] = (path, tuple(stored.get_shape()))
    return index


def read_tensor(index: Index, name: str) -> Tensor:
    with open_tensors(index[name][0]) as file:
        return file.get_tensor(name)


def _lora_config(folder: Path) -> Config:
    config = Config(folder / "adapter_config.json")
    config._instead = "Merge the adapter with PEFT's merge_and_unload, and give the merged model."
    config.refuse_any({key: ("a PEFT feature", harmless) for key, harmless in _PLAIN_LORA.items()})
    return config


def _read_lora(folder: Path, index: Index) -> dict[str, tuple[Tensor, Tensor]]:
    """A folder's LoRA adapter, if it has one: for each tensor that it changes, B·scale and A."""
    if not (folder / "adapter_config.json").exists():
        return {}
    config, path = _lora_config(folder), folder / "adapter_model.safetensors"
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
        raise UserError(f"{path}: cannot merge {min(tensors)}. {config._instead}")
    return pairs


def stored_parts(name: str, rows: int, config: StackConfig, prefix: str) -> dict[str, int]:
    """The stored tensors that make up one parameter of ours, and the rows of each."""
    name = name if name.startswith("lm_head") else prefix + name
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    fused = {
        "qkv_proj": {"q_proj": q, "k_proj": kv, "v_proj": kv},
        "gate_up_proj": {"gate_proj": config.mlp_width, "up_proj": config.mlp_width},
    }
    for whole, parts in fused.items():
        if whole in name:
            return {name.replace(whole, part): size for part, size in parts.items()}
    return {name: rows}


def stored_tensors(model: nn.Module, config: StackConfig, prefix: str = "") -> dict[str, Tensor]:
    """A model's parameters under the names, and in the shapes, that its folder gives them."""
    tensors: dict[str, Tensor] = {}
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and getattr(config, "tied", False):
            continue
        parts = stored_parts(name, len(parameter), config, prefix)
        pieces = parameter.split_with_sizes(list(parts.values()))
        tensors.update(zip(parts, pieces, strict=True))
    return tensors


def check_shapes(folder: Path, index: Index, expected: dict[str, Tensor]) -> None:
    """Runs before any weight is allocated, so no config can ask for more than its files hold."""
    if extra := sorted(index.keys() - expected.keys()):
        raise UserError(
            f"{folder} has the unknown tensor {extra[0]}, so it is of a network that this code "
            "does not implement. Choose another model, or use the code that wrote it."
        )
    fix = "config.json and the weights do not belong together: restore the folder."
    for name, tensor in expected.items():
        if name not in index:
            raise UserError(f"{folder} lacks the tensor {name}. {fix}")
        if index[name][1] != tensor.shape:
            shapes = f"{index[name][1]}, not {tuple(tensor.shape)}"
            raise UserError(f"{folder}: {name} has shape {shapes}. {fix}")


def fill(
    model: nn.Module,
    config: StackConfig,
    prefix: str,
    index: Index,
    like: Tensor,
    finish: Callable[[nn.Module], None] = lambda module: None,
    read: Callable[[str, Callable[[str], Tensor]], Tensor] = lambda name, stored: stored(name),
) -> None:
    """Gives a model on the meta device its weights, with the dtype and device of `like`.

    One tensor is read at a time, and each layer is finished (packed, say) before the next is read,
    so there are never two copies of the model. `read` gives a tensor, by its file's reader.
    """
    with ExitStack() as stack:
        opened = functools.cache(lambda file: stack.enter_context(open_tensors(file)))
        for path in list(dict(model.named_modules())):  # paths only, so that a packed one is freed
            module = model.get_submodule(path)
            for leaf, blank in list(module.named_parameters(recurse=False)):
                parts = stored_parts(f"{path}.{leaf}".lstrip("."), len(blank), config, prefix)
                if parts.keys() <= index.keys():  # a tied head is not stored
                    whole = like.new_empty(blank.shape)
                    pieces = whole.split_with_sizes(list(parts.values()))
                    for name, piece in zip(parts, pieces, strict=True):
                        piece.copy_(read(name, opened(index[name][0]).get_tensor))
                    setattr(module, leaf, nn.Parameter(whole, requires_grad=False))
            if path.endswith("down_proj"):  # a layer's last weight
                stack.close()
                opened.cache_clear()
                finish(model.get_submodule(path.removesuffix(".mlp.down_proj")))


def in_dtype(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", dtype, copy=True) for name, tensor in tensors.items()}
