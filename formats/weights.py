"""A model's weights, between our modules and the tensors of a Hugging Face folder."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from errors import UserError, note_once
from model import StackConfig
from support.files import open_tensors, read_json

Index = dict[str, tuple[Path, tuple[int, ...], str]]  # each tensor's file, shape and name there
NO_PICKLES = "Pickled weights (.bin, .pt) and GGUF are never opened: convert them to safetensors."


def weight_files(folder: Path) -> list[Path]:
    whole, listing = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() and listing.exists() and whole.name.encode() not in listing.read_bytes():
        fix = "If those are the ones that you mean, move it away."
        note_once(f"warning: {whole} is read, as by transformers, and not the shards. {fix}")
    if whole.exists() or not listing.exists():
        return [whole] * whole.exists()
    shards = read_json(listing).get("weight_map")
    names = [*shards.values()] if isinstance(shards, dict) else [None]
    if not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(f"{listing}: weight_map should name files in its folder. Restore it.")
    return sorted({folder / str(name) for name in names})


def read_index(folder: Path) -> Index:
    """What a folder stores, in one file or in shards, from the headers alone."""
    if not (files := weight_files(folder)):
        raise UserError(f"{folder} has no model.safetensors. {NO_PICKLES}")
    index = {}
    for path in files:
        with open_tensors(path) as file:
            for name in file.keys():  # noqa: SIM118
                kind, ids = (stored := file.get_slice(name)).get_dtype(), name in ("d2t", "t2d")
                if kind not in ("BF16", "F16", "F32", "F64") and not ids:  # a draft vocabulary's
                    raise UserError(f"{path}: {name} is {kind}. Use a model without quantisation.")
                if not name.endswith("rotary_emb.inv_freq"):  # old files store this constant
                    index[name] = (path, tuple(stored.get_shape()), name)
    return index


def read_tensor(index: Index, name: str) -> Tensor:
    with open_tensors(index[name][0]) as file:
        return file.get_tensor(index[name][2])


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


def stored_tensors(model: Any, prefix: str = "") -> dict[str, Tensor]:
    """A model's parameters under the names, and in the shapes, that its folder gives them."""
    config, tensors = model.config, dict[str, Tensor]()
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


def pop_vocabulary(folder: Path, index: Index, count: int, rows: int) -> Tensor:
    """Takes d2t and t2d out of the index. Logit i is of token i + d2t[i], and t2d marks those."""
    tables: Index = {name: index.pop(name) for name in ("d2t", "t2d") if name in index}
    sizes = {"d2t": count} if "d2t" in tables or count != rows else {}
    sizes |= {"t2d": rows} if "t2d" in tables else {}
    check_shapes(folder, tables, {name: torch.empty(size) for name, size in sizes.items()})
    ids = torch.arange(count) + (read_tensor(tables, "d2t").long() if "d2t" in tables else 0)
    marked = read_tensor(tables, "t2d").nonzero()[:, 0] if "t2d" in tables else ids.unique()
    if not (ids.sort().values.equal(marked) and 0 <= marked[0] <= marked[-1] < rows):
        raise UserError(f"{folder}: d2t and t2d name different tokens. Restore the folder.")
    return ids


class _Uninitialised(torch.overrides.TorchFunctionMode):
    """Skips `nn.init`, which on the meta device spends seconds importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are made here have shapes and no memory, until they are filled."""
    with torch.device("meta"), _Uninitialised():
        yield


def fill(
    model: Any,
    folder: Path,
    index: Index,
    like: Tensor,
    prefix: str = "",
    lora: Any = (),  # for some of the tensors, two factors whose product is added
    finish: Callable[[nn.Module], nn.Module] = lambda layer: layer,
) -> Any:
    """Gives a model that is `without_weights` the folder's, with the dtype and device of `like`.

    One tensor is read at a time, and each layer is finished (packed, say) before the next is read,
    so there are never two copies of the model.
    """
    check_shapes(folder, index, stored_tensors(model, prefix))
    with ExitStack() as stack:
        opened = functools.cache(lambda file: stack.enter_context(open_tensors(file)))
        for path in list(dict(model.named_modules())):  # paths only, so that a packed one is freed
            module = model.get_submodule(path)
            for leaf, blank in list(module.named_parameters(recurse=False)):
                parts = stored_parts(f"{path}.{leaf}".lstrip("."), len(blank), model.config, prefix)
                if parts.keys() <= index.keys():  # a tied head is not stored
                    whole = like.new_empty(blank.shape)
                    pieces = whole.split_with_sizes(list(parts.values()))
                    for name, piece in zip(parts, pieces, strict=True):
                        tensor = opened(index[name][0]).get_tensor(index[name][2])
                        piece.copy_(tensor.float().addmm(*lora[name]) if name in lora else tensor)
                    setattr(module, leaf, nn.Parameter(whole, requires_grad=False))
            if (layer := path.removesuffix(".mlp.down_proj")) != path:  # its last weight
                stack.close()
                opened.cache_clear()
                model.set_submodule(layer, finish(model.get_submodule(layer)))
    return model.eval()


def in_dtype(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", dtype, copy=True) for name, tensor in tensors.items()}
