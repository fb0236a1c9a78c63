"""Model folders: finding, loading and saving targets and drafters. See docs/formats.md."""

import contextlib
import glob
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial, partialmethod
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from baselines.eagle3 import Eagle3, eagle_config
from baselines.small_model import SmallModel
from baselines.stepwise import StepConfig
from configs import (
    _BLOCK_KEYS,
    Config,
    _is_drafter,
    drafter_json,
    drafter_values,
    read_drafter_config,
    read_stack,
    read_target_config,
    stack_json,
    target_json,
)
from cpu import _guard
from drafter import Drafter, DrafterConfig
from errors import _ALIASES, UserError, first_line, note
from extras import Extras
from files import (
    Writer,
    cache_folder,
    check_version,
    json_file,
    read_json,
    read_tensors,
    tensor_file,
    write_files,
)
from flags import MAX_BLOCK
from foreign._drafter import PublishedConfig, PublishedDrafter
from foreign._target import ForeignConfig, ForeignTarget, with_transformers
from model import Target, TargetConfig
from runtime import Runtime
from tokenizer import _VOCABULARIES, _any_tokenizer, _tokenizer_config
from weights import (
    _NO_PICKLES,
    Index,
    _lora_config,
    _read_lora,
    _weight_files,
    check_shapes,
    fill,
    in_dtype,
    read_index,
    read_tensor,
    stored_tensors,
)

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED = Path(__file__).parent / "bundled"  # a drafter for it
VERSION = 1
EXTRAS = "extras.tensors"  # safetensors, by another name: vLLM loads every *.safetensors it finds
_CODE, _NAMED_TEMPLATES = "code.json", "additional_chat_templates/*.jinja"
_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
_CONFIGS: tuple[str, ...] = ("config.json", "generation_config.json", "adapter_config.json")
_CONFIGS += ("mask_embedding.pt", "tokenizer.json", "tokenizer_config.json")
_CONFIGS += ("special_tokens_map.json", "model.safetensors.index.json")
HUB_FILES: tuple[str, ...] = (*_CONFIGS, "chat_template.jinja", _NAMED_TEMPLATES)
HUB_FILES += ("model*.safetensors", "adapter_model.safetensors", EXTRAS, _CODE)
_OFFICIAL = re.compile(  # the names of the authors' tensors
    r"layer_fusion_weights|(fc|(hidden_)?norm|layers\.\d+\.((input|post_attention)_layernorm"
    r"|mlp\.(gate|up|down)_proj|self_attn\.([qkvo]_proj|[qk]_norm|[kv]_proj_target)))\.weight"
)


@dataclass(frozen=True)
class Origin:
    """What a drafter was trained for. Of published drafters, only the speculators format says."""

    target: str
    thinking: bool = False


class _Uninitialised(torch.overrides.TorchFunctionMode):
    """Skips `nn.init`, which on the meta device spends seconds importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def _kind(folder: Path) -> str:
    """What a folder holds: dflash, dflare, eagle3, or a language model.

    DFlare is known by its tensors, or by its name until they have arrived. A variant's config says
    what it is, and overrules both.
    """
    config, index = Config(folder / "config.json"), {}
    with contextlib.suppress(UserError):  # damage is for the loader to report
        index = read_index(folder)
    name = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "eagle3" in name or not config.values.keys() & _BLOCK_KEYS:
        return "eagle3" if _is_drafter(config) or "fc.weight" in index else "model"
    flare = "layer_fusion_weights" in index if index else "dflare" in name
    return "dflare" if config.section("nanodflash_variant").get("flare", flare) else "dflash"


def _receipt(snapshot: Path) -> Path:
    """Lists the files of a download of ours that finished."""
    return cache_folder() / "downloads" / hashlib.sha256(bytes(snapshot)).hexdigest()[:16]


def _cached(name: str, **revision: Any) -> Path | None:
    """A hub model that is on disk with every file that we read. The hub is not asked about it."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(UserError, ValueError):  # a download was cut short; a wrong name
        for file in ("config.json", "adapter_config.json"):
            if isinstance(config := try_to_load_from_cache(name, file, **revision), str):
                folder = Path(config).parent
                if _receipt(folder).exists():
                    needed = {*read_json(_receipt(folder))}
                else:  # another program fetched it, and may have left out what it had no use for
                    needed = {"tokenizer.json", "generation_config.json"}
                    needed |= {path.name for path in _weight_files(folder)}
                    if "chat_template" not in read_json(folder / "tokenizer_config.json"):
                        needed.add("chat_template.jinja")
                    if not _weight_files(folder) or (folder / "adapter_config.json").exists():
                        return None
                return folder if all((folder / x).exists() for x in needed) else None
    return None


def find_folder(name: str) -> Path:
    """A local folder, the bundled drafter, or a model on the hub, downloaded if need be."""
    return _with_base(_fetch(name))


def _with_base(folder: Path) -> Path:
    """For an adapter, a folder of links to its files and to those of the base that it names.
    Weights that lie beside it may include it already, and so are the last resort."""
    if not (folder / "adapter_config.json").exists() or str(folder) in _ALIASES:
        return folder
    config, beside = _lora_config(folder), _weight_files(folder)
    try:
        if not isinstance(name := config.get("base_model_name_or_path"), str):
            config.wrong("base_model_name_or_path", "a hub name or a folder")
        base = _fetch(name, config.get("revision"))
        if isinstance(read_target_config(base), ForeignConfig):
            raise UserError("it is quantised or of a family that model.py lacks")
        if base.resolve() == folder.resolve():
            return folder
        read_index(base)
        configs = [p / "config.json" for p in (base, folder) if (p / "config.json").exists()]
        if beside and len({repr(Config(path).get("vocab_size")) for path in configs}) > 1:
            raise UserError("its vocabulary has another size")
    except UserError as error:
        cause = f"{config.path}: its base, {name}, cannot be loaded ({str(error).split('. ')[0]})."
        if not beside:
            fix = "Point base_model_name_or_path at the unquantised model's folder or hub name, "
            fix += "or merge the two with PEFT."
            raise UserError(f"{cause} {fix}") from None
        fix = "If they include it already, move adapter_config.json away."
        note(f"warning: {cause} So the adapter is added to the weights beside it. {fix}")
        base = folder
    files: dict[str, Path] = {}
    for place in (base, folder):
        paths = filter(Path.is_file, (*place.iterdir(), *place.glob(_NAMED_TEMPLATES)))
        wanted = (
            p for p in paths if place is base or not (p in beside or p.match("model.safetensors*"))
        )
        if "chat_template" in _tokenizer_config(place):  # the base's would overrule the adapter's
            files = {name: p for name, p in files.items() if p.suffix != ".jinja"}
        files |= {str(path.relative_to(place)): path for path in wanted}
    versions = sorted((name, p.resolve(), p.stat().st_mtime_ns) for name, p in files.items())
    links = cache_folder() / "adapters" / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
    _ALIASES.update({str(links / name): str(path) for name, path in {"": folder, **files}.items()})
    for name, path in files.items():
        (link := links / name).parent.mkdir(parents=True, exist_ok=True)
        for make in (os.symlink, os.link):  # Windows allows the first to few users
            with contextlib.suppress(OSError):
                make(path.resolve(), link)
        if not link.exists():
            write_files(link.parent, {link.name: partial(shutil.copyfile, path)})
    return links


def _fetch(name: str, revision: object = None) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if name == "bundled":
        return BUNDLED
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.exists() or path.parts[0] == "out":
        raise UserError(
            f"{name!r} is not a folder. Give a model's folder, or a hub name (org/model)."
        )
    at: dict[str, Any] = {"revision": str(revision)} if revision else {}
    if folder := _cached(name, **at):
        return folder
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils import tqdm

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    late = partialmethod(tqdm.__init__, delay=2, leave=False)
    bar: Any = type("Bar", (tqdm,), {"__init__": late})

    def download(files: tuple[str, ...]) -> Path:
        try:  # the bar shows only when there is something to wait for
            return Path(snapshot_download(name, allow_patterns=list(files), tqdm_class=bar, **at))
        except Exception as error:  # the hub's errors change with its HTTP client
            raise UserError(
                f"{name} is not a folder, and the hub did not give it ({first_line(error)}). Check "
                "the name, the network and, for a gated model, `hf auth login`; or pass a folder."
            ) from None

    folder = download(_CONFIGS)  # what we cannot run is refused before its weights are fetched
    if (folder / "config.json").exists() or not (folder / "adapter_config.json").exists():
        if (kind := _kind(folder)) == "model":
            read_target_config(folder)
            if not (folder / "tokenizer.json").exists():
                download((*_VOCABULARIES, "added_tokens.json"))
            _any_tokenizer(folder)
        elif kind != "eagle3":
            read_drafter_config(folder, kind == "dflare")
    if (folder / "adapter_config.json").exists():
        _lora_config(folder)
    folder = download((*HUB_FILES, *(glob.escape(path.name) for path in _weight_files(folder))))
    sizes = {str(p.relative_to(folder)): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
    with contextlib.suppress(UserError):  # a read-only home only means asking the hub again
        write_files(_receipt(folder).parent, {_receipt(folder).name: json_file(sizes)})
    return folder


def lasting_name(name: str) -> str:
    """A target's name in a form that holds from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


@torch.inference_mode(False)  # whose tensors do not count writes, so edits would go unseen
def load_target(folder: Path, runtime: Runtime) -> Target:
    folder = _with_base(folder)
    if isinstance(config := read_target_config(folder), ForeignConfig):
        return _load_foreign(folder, config, runtime)
    index = read_index(folder)
    others = [name for name in index if not re.match(r"model\.|lm_head\.|[^.]*$", name)]
    if 0 < len(others) < len(index) / 2:  # such as the value head of a policy
        note(f"leaving out {others[0]} and its like, which are no part of the language model")
        index = {name: index[name] for name in index if name not in others}
    lora, names = _read_lora(folder, index), {}
    if config.tied and "lm_head.weight" in index and "model.embed_tokens.weight" not in index:
        names = {"model.embed_tokens.weight": "lm_head.weight"}  # the one table, by its other name
        index["model.embed_tokens.weight"] = index.pop("lm_head.weight")

    def read(name: str, stored: Callable[[str], Tensor]) -> Tensor:
        tensor = stored(names.get(name, name))
        return tensor.float().addmm(*lora[name]) if name in lora else tensor

    if config.tied and {"lm_head.weight", "model.embed_tokens.weight"} <= index.keys():
        head = read_tensor(index, "lm_head.weight")  # some tied models store it all the same
        if head.equal(read_tensor(index, "model.embed_tokens.weight")):
            del index["lm_head.weight"]
        else:
            config = replace(config, tied=False)
        del head
    with torch.device("meta"), _Uninitialised():
        target = Target(config)
    check_shapes(folder, index, stored_tensors(target, config, "model."))
    fill(target, config, "model.", index, runtime.like(), runtime.tune, read)
    if config.tied:
        target.lm_head.weight = target.embed_tokens.weight
    runtime.tune(target.eval())
    return target


def _load_foreign(folder: Path, config: TargetConfig, runtime: Runtime) -> Target:
    if (folder / "adapter_config.json").exists():
        _lora_config(folder).refuse("an adapter on a model that transformers runs")
    if {path.suffix for path in _weight_files(folder)} != {".safetensors"}:
        raise UserError(f"{folder} has no model.safetensors. {_NO_PICKLES}")
    kind = Config(folder / "config.json").get("model_type")
    with with_transformers(f"{folder} ({kind}) is not implemented") as transformers:
        safe = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, report = load(folder, dtype=runtime.dtype, **safe)
        if missing := sorted(report["missing_keys"]):  # which it would fill at random
            raise UserError(f"{folder} lacks the tensor {missing[0]}. Restore the folder.")
        return ForeignTarget(model.to(runtime.device).requires_grad_(False), config)


def target_files(target: Target) -> dict[str, Writer]:
    tensors = in_dtype(stored_tensors(target, target.config, "model."), torch.bfloat16)
    return {
        "model.safetensors": tensor_file(tensors),
        "config.json": json_file(target_json(target.config, "bfloat16")),
    }


def read_origin(folder: Path) -> Origin | None:
    config = Config(folder / "config.json") if _kind(folder) == "eagle3" else drafter_values(folder)
    if not (values := config.section("nanodflash")):
        verifier = Config(config.path, config.section("speculators_config")).section("verifier")
        return Origin(name) if isinstance(name := verifier.get("name_or_path"), str) else None
    ours = Config(config.path, values)
    check_version(ours.get("version"), VERSION, config.path)
    if not isinstance(ours.get("target"), str):
        ours.wrong("target", "a hub name or a folder")
    return Origin(ours.get("target"), ours.flag("thinking"))


def is_flare(folder: Path) -> bool:
    return read_drafter_config(folder, _kind(folder) == "dflare").flare


def check_fit(folder: Path, drafter: DrafterConfig, target: TargetConfig) -> None:
    resized = 0.95 * drafter.vocab_size <= target.vocab_size <= 1.05 * drafter.vocab_size + 256
    resized = resized and not isinstance(drafter, PublishedConfig)
    rows = drafter.vocab_size if resized else target.vocab_size
    depth = drafter.target_layers or max(target.layers, max(drafter.taps) + 2)
    for what, wanted, found in (
        ("width", drafter.width, target.width),
        ("depth", depth, target.layers),
        ("vocabulary size", drafter.vocab_size, rows),
    ):
        if wanted != found:
            raise UserError(
                f"{folder} drafts for a target of {what} {wanted}, but this one's is {found}. "
                "Pass the --target that it was trained for."
            )


def _read_block_config(folder: Path, target: TargetConfig) -> DrafterConfig:
    check_fit(folder, config := read_drafter_config(folder, _kind(folder) == "dflare"), target)
    return replace(config, target_layers=target.layers)


@torch.inference_mode(False)
def load_drafter(folder: Path, target: TargetConfig, runtime: Runtime) -> tuple[Drafter, Extras]:
    """A drafter, not yet tuned, and its extras, which are empty for a published one."""
    read_origin(folder)  # refuses other formats by name, before their tensors confuse the matter
    index = read_index(folder)
    config = _read_block_config(folder, target)
    extras = load_extras(folder / EXTRAS, config)
    rows = target.vocab_size  # it may have been resized
    config = replace(config, vocab_size=rows, mask_id=min(config.mask_id, rows - 1))
    if extras.vocabulary is not None:
        extras.vocabulary = extras.vocabulary[extras.vocabulary < rows]
    with torch.device("meta"), _Uninitialised():
        published = isinstance(config, PublishedConfig)
        drafter = PublishedDrafter(cast(Any, config), index) if published else Drafter(config)
    like = runtime.like(drafter=True)
    if isinstance(drafter, PublishedDrafter):
        index = {name: index[name] for name in index if not name.startswith("confidence_head.")}
        count = drafter.config.draft_tokens or rows
        drafter.vocabulary = _pop_vocabulary(folder, index, count, rows).to(like.device)
    check_shapes(folder, index, stored_tensors(drafter, config))
    fill(drafter, config, "", index, like)
    return drafter.eval(), extras.to(like)


def _pop_vocabulary(folder: Path, index: Index, count: int, rows: int) -> Tensor:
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


def _extras_version(tensors: dict[str, Tensor]) -> int:
    return 2 if "head.gate" in tensors else VERSION  # 2 adds the head that reads lookup


def load_extras(path: Path, config: DrafterConfig) -> Extras:
    if not path.exists():
        return Extras(config)
    tensors, notes = read_tensors(path)
    check_version(notes.get("version"), _extras_version(tensors), path)
    vocabulary, window = tensors.get("vocabulary"), notes.get("window", 0)
    try:
        head_width = len(tensors["head.up.weight"]) if "head.up.weight" in tensors else 0
        extras = Extras(config, vocabulary, head_width, "head.gate" in tensors)
        extras.load_state_dict(tensors)
        if vocabulary is not None:
            torch.zeros(config.vocab_size).index_select(0, vocabulary)  # every id is a token
        if type(window) is not int or not 0 <= window < 2**31:
            raise IndexError
        extras.window = window
    except (RuntimeError, IndexError):
        raise UserError(f"{path} does not fit the drafter. Restore it, or delete it.") from None
    return extras.requires_grad_(False)


def drafter_files(
    drafter: Drafter, extras: Extras, origin: Origin, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Writer]:
    """The authors' layout, and our extras. config.json, which makes it a model, goes last."""
    files = {}
    if state := extras.state_dict():
        state = {name: t.to(dtype) if t.is_floating_point() else t for name, t in state.items()}
        notes = {"version": _extras_version(state), "window": extras.window}
        files[EXTRAS] = tensor_file(state, notes)
    tensors = stored_tensors(drafter, drafter.config)
    edited = not all(map(_OFFICIAL.fullmatch, tensors))
    config = drafter_json(drafter.config, str(dtype).removeprefix("torch."), edited)
    return files | {
        "model.safetensors": tensor_file(in_dtype(tensors, dtype)),
        "config.json": json_file(config | {"nanodflash": {"version": VERSION, **asdict(origin)}}),
    }


def _eagle_files(drafter: Eagle3, origin: Origin, dtype: torch.dtype) -> dict[str, Writer]:
    """EAGLE-3's own layout. The target's id of logit i is i + d2t[i], and t2d marks those ids."""
    config, ids = drafter.config, drafter.vocabulary.cpu()
    tensors = stored_tensors(drafter, config)
    tensors["fc.weight"] = tensors["fc.weight"] * drafter.scales.repeat_interleave(config.width)
    tensors = in_dtype(tensors, dtype) | {"d2t": ids - torch.arange(len(ids))}
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), ids)
    values = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    values |= stack_json(config, str(dtype).removeprefix("torch."))
    ours = {"version": VERSION, **asdict(origin), "block_size": config.block}
    more = {"draft_vocab_size": len(ids), "tie_word_embeddings": False, "nanodflash": ours}
    more[_EAGLE_TAPS] = [tap + 1 for tap in config.taps]
    return {"model.safetensors": tensor_file(tensors), "config.json": json_file(values | more)}


def _read_eagle_config(folder: Path, target: TargetConfig) -> StepConfig:
    values = Config(folder / "config.json")
    inner = Config(values.path, values.section("eagle_config"))
    for each in (values, inner):
        each._refuse_other_networks("draft_vocab_size", _EAGLE_TAPS)
    block = Config(values.path, values.section("nanodflash")).integer("block_size", 8, 2, MAX_BLOCK)
    config = eagle_config(target, block, **read_stack(values, None))
    # At the top, vLLM counts the layers' inputs. In the section, SGLang counts outputs, as we do.
    inputs = values.integers(_EAGLE_TAPS, max(2, target.layers), 1)
    taps = {tuple(i - 1 for i in inputs), inner.integers(_EAGLE_TAPS, target.layers - 1)} - {()}
    if len(taps) > 1 or any(len(each) != 3 for each in taps):
        values.refuse(f"any choice of taps but one list of three ({_EAGLE_TAPS})")
    config = replace(config, taps=taps.pop()) if taps else config
    if (config.width, config.vocab_size) != (target.width, target.vocab_size):
        raise UserError(f"{folder} drafts for another target. Pass its own as --target.")
    return config


@torch.inference_mode(False)
def _load_eagle(folder: Path, target: TargetConfig, like: Tensor) -> Eagle3:
    config, stored = _read_eagle_config(folder, target), read_index(folder)
    names = {re.sub(r"^layers\.0\.", "midlayer.", name): name for name in stored}
    index = {name: stored[names[name]] for name in names.keys() - {"embed_tokens.weight"}}
    count = Config(folder / "config.json").integer("draft_vocab_size", config.vocab_size)
    ids = _pop_vocabulary(folder, index, count, config.vocab_size)
    with torch.device("meta"), _Uninitialised():
        drafter = Eagle3(config, ids)
    check_shapes(folder, index, stored_tensors(drafter, config))
    fill(drafter, config, "", index, like, read=lambda name, read: read(names[name]))
    drafter.vocabulary, drafter.scales = ids.to(like.device), like.new_ones(drafter.scales.shape)
    return drafter.eval()


def _fitted_config(folder: Path, target: TargetConfig) -> Any:
    """The config of a trained drafter of any kind, if it fits the target."""
    return (_read_eagle_config if _kind(folder) == "eagle3" else _read_block_config)(folder, target)


def _load_any(folder: Path, target: TargetConfig, runtime: Runtime) -> tuple[Any, Extras | None]:
    """A drafter of any kind, and its extras if it is of a kind that has them."""
    if (kind := _kind(folder)) == "model":
        return SmallModel(load_target(folder, runtime), target.vocab_size), None
    network = "model.py", "baselines/eagle3.py" if kind == "eagle3" else "drafter.py", "extras.py"
    then, now = _read_code(folder), _guard._edits(*network)
    if files := [file for file in network if then.get(file) != now.get(file)]:
        where = f"{folder / _CODE} has its diff" if then else "It was trained on the released code"
        note(
            f"warning: {folder} was trained with another {files[0]}, and may guess worse. {where}."
        )
    if kind == "eagle3":
        return _load_eagle(folder, target, runtime.like(drafter=True)), None
    return load_drafter(folder, target, runtime)


def _read_code(folder: Path) -> dict[str, Any]:
    """The edits that a drafter was trained with. One with no record had none."""
    if not (path := folder / _CODE).exists():
        return {}
    check_version((record := Config(path)).get("version"), 1, path)
    return record.section("edits")
