"""Makes any causal language model of transformers serve as a target, without changing it.

One that obeys a mask and positions writes to our `Cache`, and verifies trees. Any other, such as
a recurrent one, keeps a cache of transformers' own, which can take back a chain but not a branch.
A trial at load tells which, against the model's own logits.
"""

import contextlib
import inspect
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from errors import NO_MEMORY, UserError, first_line, note
from formats.configs import Config, ForeignConfig
from formats.stops import with_stops
from formats.weights import NO_PICKLES, weight_files
from model import Cache, Target, TargetConfig, causal
from support.files import json_file
from support.flags import DecodingFlags

LONGEST_CHAIN = 32  # of a longer pass, such as a prompt's, no state is kept to go back to
# Their passes of several tokens differ from single steps, by too little or too late for the trial.
INEXACT = ("mamba", "falcon_mamba", "jamba", "zamba", "recurrent_gemma", "openai-gpt", "doge")
_NARROW = torch.bfloat16, torch.float16
UNPACKED = ("mxfp4", "fp8", "compressed-tensors")  # any other quantisation may fetch a kernel


@contextlib.contextmanager
def with_transformers(cause: str) -> Iterator[Any]:
    """Imports it only now. `cause` says why it is needed, in case it fails."""
    try:
        import transformers

        if [*map(int, transformers.__version__.split(".")[:2])] < [5, 27]:
            raise ImportError
    except ImportError:
        fix = "Run: pip install -U transformers"
        raise UserError(f"{cause} without transformers 5.27 or later. {fix}") from None
    log = transformers.logging
    before, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error(), log.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # it can fail in any way
        if isinstance(error, UserError) or _about_the_machine(error):
            raise
        fix = "Install what it asks for" if type(error) is ImportError else "Choose another model"
        failure = f"through transformers it fails ({first_line(error)})"
        raise UserError(f"{cause}, and {failure}. {fix}.") from None
    finally:
        log.set_verbosity(before), bars and log.enable_progress_bar()


def _about_the_machine(error: Exception) -> bool:
    full = isinstance(error, MemoryError) or re.search(NO_MEMORY, str(error))
    return bool(full) or isinstance(error, FloatingPointError)


def _first(config: Any, default: Any, *names: str) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((x for x in values if x and isinstance(x, int | float)), default)


def shape_of(theirs: Any) -> ForeignConfig:
    text = theirs.get_text_config(decoder=True)
    if text.model_type in INEXACT:
        raise ValueError(f"it is not exact for {text.model_type}")
    layer, stops = text.per_layer_config[0], getattr(text, "eos_token_id", None)
    width, rope = text.hidden_size, getattr(text, "rope_parameters", None) or {}
    heads = _first(layer, max(1, width // 64), "num_attention_heads")
    context = _first(text, 2**20, "max_position_embeddings", "max_seq_len")
    ends = []  # for each kind of layer
    for form in [x for x in rope.values() if isinstance(x, dict)] or [rope]:
        kind = form.get("rope_type")
        original = form.get("original_max_position_embeddings") or context
        if kind in ("longrope", "dynamic"):
            why = f", since past that, drafts cannot be verified exactly under {kind} RoPE"
            ends.append((min(context, original) if kind == "longrope" else context, why))
        else:
            stretched = original * (form.get("factor") or 1) * (kind in ("linear", "yarn"))
            ends.append((max(context, int(stretched)), ""))
    context, limit = min(ends)
    return ForeignConfig(
        vocab_size=text.vocab_size,
        width=width,
        mlp_width=_first(layer, 4 * width, "intermediate_size"),
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=_first(layer, heads, "num_key_value_heads"),
        head_dim=_first(layer, width // heads, "head_dim"),
        context=context,
        stop_ids=(stops,) if isinstance(stops, int) else tuple(stops or ()),
        limit=limit,
    )


def read_shape(folder: Path, values: dict[str, Any], cause: str) -> ForeignConfig:
    """From the `values` of the folder's config.json, before any weight is fetched."""
    with with_transformers(cause) as transformers:
        if re.search(r"implementation\w*': [^,]*/|transformers_weights", str(values)):
            raise ValueError("its config names a kernel on the hub, or other weights")
        theirs = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        causal_models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if theirs.is_encoder_decoder or type(theirs) not in causal_models:
            raise ValueError("it is no causal language model")
        for part in (theirs, theirs.get_text_config(decoder=True)):
            how = getattr(part, "quantization_config", None)
            if how and how.get("quant_method") not in UNPACKED:
                raise ValueError("its quantisation may fetch code, unlike the unquantised model")
        return shape_of(theirs)


class _Capped(nn.Module):
    """Gemma's head, whose logits are bent to lie within ±cap."""

    def __init__(self, bare: Any, cap: float) -> None:
        super().__init__()
        self.bare, self.weight, self.cap = bare, bare.weight, cap

    def forward(self, x: Tensor) -> Tensor:
        return (self.bare(x) / self.cap).tanh() * self.cap


class _Widened(torch.overrides.TorchFunctionMode):
    """Computes in float32 with a model of 16 bits, which stays as it is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.float() if x.dtype in _NARROW else x
            return torch.float32 if isinstance(x, torch.dtype) and x in _NARROW else x

        if getattr(func, "__name__", "") == "__get__":  # such as a weight's dtype
            return wide(func(*args))
        return func(*tree_map(wide, args), **tree_map(wide, kwargs or {}))


@dataclass(eq=False)
class _View:
    """Our cache, as their attention asks for it."""

    cache: Cache
    rows: Tensor
    keys: int
    layers = ()

    def update(self, k: Tensor, v: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.cache.write(layer, self.rows, k, v)
        return self.cache.read(layer, self.keys)


class ForeignTarget(Target):
    def __init__(self, model: Any, config: TargetConfig) -> None:
        nn.Module.__init__(self)
        self.config, self.model = config, model
        self.body = getattr(body := model.get_decoder(), "model", body)  # Llama 4 gives itself
        self.text = text = model.config.get_text_config(decoder=True)
        self.embed_tokens, head = model.get_input_embeddings(), model.get_output_embeddings()
        stacks = (m for m in self.body.modules() if isinstance(m, nn.ModuleList))
        self.layers = next(stack for stack in stacks if len(stack) == config.layers)
        # Their last hidden state is normed already. It takes the logits' scale, so that a drafter
        # finds the bare head.
        self.norm: Any = nn.Identity()
        self.norm.weight = torch.ones(config.width, dtype=model.dtype, device=model.device)
        self.scale = _first(text, 1, "logit_scale", "lm_head_multiplier")
        self.scale /= _first(text, 1, "logits_scaling")
        cap = _first(text, 0, "final_logit_softcapping", "logits_soft_cap")
        self.lm_head: Any = _Capped(head, cap) if cap else head
        self.takes = inspect.signature(self.body.forward).parameters.keys()
        # Any other attention, such as flash, would take our mask for padding.
        usual = (attention := text._attn_implementation) in ("eager", "sdpa")
        if not usual:
            note(f"drafts are chains, as {attention} takes no tree. With sdpa they can be trees.")
        for chains_only in (False, True) if usual else (True,):
            self.chains_only = chains_only
            widen = usual and model.dtype in _NARROW  # whose rounding would hide errors of a tenth
            if not (fault := self.fault(only_run=widen)) and widen:
                with _Widened():
                    fault = self.fault()
            if not fault:
                self.tried = self.outline()
                return
        raise ValueError(fault)

    def outline(self) -> object:
        """What we take from the model once. Its weights and layers may change freely."""
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        hooks = *self.model._forward_hooks, *self.model._forward_pre_hooks
        return [(x, x.weight.shape, x.weight.dtype, x.weight.device) for x in tables], hooks

    @contextlib.contextmanager
    def borrowed(self, taps: Sequence[int] = ()) -> Iterator[dict[int, Tensor]]:
        """For one call, the model has no dropout, and hooks keep the tapped layers' outputs."""

        def keep(tap: int, module: nn.Module, inputs: object, x: Any) -> None:
            while isinstance(x, tuple | list) or x.dim() > 3:  # the first is the stream
                x = x[0]
            tapped[tap] = x

        tapped: dict[int, Tensor] = {}
        with contextlib.ExitStack() as undo:
            for tap in {*taps} - {-1}:
                undo.enter_context(self.layers[tap].register_forward_hook(partial(keep, tap)))
            for module in self.model.modules() if self.model.training else ():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            yield tapped

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Cache | None = None,
        taps: Sequence[int] = (),
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if hasattr(self, "tried") and self.tried != self.outline():
            raise UserError("the model has another head, dtype, device or hook. Load it again.")
        b, N = tokens.shape
        rows = positions[:1] + torch.arange(N, device=tokens.device) if rows is None else rows
        mask = mask.view(-1, 1, N, mask.shape[-1]).expand(b, -1, -1, -1)
        # A draft may pass the context's end, and is dropped there. Some networks end there too.
        if self.chains_only and (over := int(mask[0, 0, -1].sum()) - self.config.context) > 0:
            n, blank = max(0, N - over), self.norm.weight.new_zeros(b, N, 1, self.config.width)
            hidden, features = blank[:, :, 0], blank.repeat(1, 1, len(taps), 1)
            if n:
                within = tokens[:, :n], positions[..., :n], mask[0, 0, :n], cache, taps, rows[:n]
                hidden[:, :n], features[:, :n] = self.forward(*within)
            return hidden, features
        with self.borrowed(taps) as tapped:
            if self.chains_only:
                hidden = self.read_chain(tokens, mask[0, 0], cache, rows)
            else:
                view = cache and _View(cache, rows, mask.shape[-1])
                hidden = self.read(tokens, positions, view, attention_mask=self.biases(mask))
        tapped[self.config.layers - 1] = hidden = (hidden * self.scale).to(self.norm.weight)
        features = [(tapped[tap] if tap >= 0 else self.embed_tokens(tokens)) for tap in taps]
        return hidden, torch.stack(features, 2) if taps else hidden[:, :, None][:, :, :0]

    def read(self, tokens: Tensor, positions: Tensor, cache: Any, **given: Any) -> Tensor:
        if "position_ids" in self.takes:  # a draft may pass the context's end, and is dropped there
            given["position_ids"] = positions.clamp(max=self.config.context - 1).expand_as(tokens)
        return self.body(input_ids=tokens, cache=cache, use_cache=cache is not None, **given)[0]

    def biases(self, mask: Tensor) -> Any:
        """Our mask replaces theirs, window and all. What a token sees is its text, in order."""
        window = hasattr(type(self.text), "sliding_window") and self.text.sliding_window
        like = self.norm.weight
        kinds = getattr(self.text, "layer_types", None) or ["sliding_attention"]
        near = mask & (mask.sum(-1, keepdim=True) - mask.cumsum(-1) < window) if window else mask
        masks = {"full_attention": mask, "sliding_attention": near}
        biases = {kind: (~masks[kind]).to(like) * torch.finfo(like.dtype).min for kind in {*kinds}}
        return biases if len(biases) > 1 else biases[kinds[0]]

    def read_chain(self, tokens: Tensor, mask: Tensor, cache: Cache | None, rows: Tensor) -> Tensor:
        """Our cache holds just the tokens, a byte a channel. So whoever moves or copies its rows
        need not know of theirs, which is brought to the same text here: cropped, or read anew."""
        N, steps = tokens.shape[1], torch.arange(int(mask[-1].sum()), device=tokens.device)
        if not mask.sum(1).equal(steps[-N:] + 1) or (cache and len(tokens) > 1):
            raise UserError("this target reads one chain at a time. Draft with a width of 1.")
        if not cache:
            return self.read(tokens, steps, None)
        shifts = 8 * torch.arange(self.config.head_dim, device=tokens.device).clamp(max=3)
        spelled = (tokens[:, None, :, None] >> shifts & 255).to(self.norm.weight)
        cache.write(0, rows, *[spelled.expand(-1, self.config.kv_heads, -1, -1)] * 2)
        text = (cache.read(0, mask.shape[1])[0][0, 0, mask[-1]].long() << shifts).sum(1)
        before, (theirs, read, undoable) = text[:-N].tolist(), getattr(cache, "_own", (None, [], 0))
        vars(cache).pop("_own", None)  # an interrupted pass leaves it half-written
        back = len(read) - len(before)
        if theirs is None or back > undoable or commonprefix([read, before]) != before:
            from transformers import DynamicCache

            theirs, back, undoable = DynamicCache(config=self.model.config), 0, 0
            if before:
                self.read(text[None, :-N], steps[:-N], theirs)
        # A crop forgets the states to go back to. Single steps, such as a drafter's, put it off.
        if undoable and (back or N > 1 or undoable >= LONGEST_CHAIN):
            theirs.crop(-back)
            undoable = 0
        if before and not undoable and N <= LONGEST_CHAIN:
            theirs.activate_past_recording(recurrent_states_to_keep=N - 1)
        hidden = self.read(tokens, steps[-N:], theirs)
        if before and N <= LONGEST_CHAIN:
            undoable += N
        vars(cache)["_own"] = theirs, text.tolist(), undoable
        return hidden

    @torch.no_grad()
    def fault(self, only_run: bool = False) -> str:
        """How a few passes differ from the model's own one. They take back two drafts, and go on
        in far rows of the cache, which shows up a window or a bias that counts rows."""
        config, like = self.config, self.norm.weight
        text = torch.arange(12, device=like.device)[None] * 37 % config.vocab_size
        gap, (at, mask) = min(config.context, 1024), causal(0, 12, like.device)
        rows, cache, found = at + gap * (at >= 8), Cache(config, gap + 12, like), []
        mask = mask.new_zeros(12, gap + 12).index_copy(1, rows, mask)
        try:
            for start, end in ((0, 5), (5, 8), (8, 11), (11, 12)):
                if start == 5:
                    drafts = torch.cat([text[:, 5:8], text[:, :2]], 1)
                    found.append(self(drafts, *causal(5, 10, like.device), cache)[0][:, :3])
                else:
                    new = slice(start, end)
                    found.append(self(text[:, new], at[new], mask[new], cache, (), rows[new])[0])
            with self.borrowed():
                own = self.model(input_ids=text, use_cache=False).logits.float()
            error = (self.lm_head(torch.cat(found, 1)) - own).norm() / (own - own.mean()).norm()
            if not own.isfinite().all():
                raise FloatingPointError("the target's logits are not finite")
        except Exception as failure:
            if _about_the_machine(failure):
                raise
            return f"a cached pass raises {first_line(failure)}"
        if (own.shape[-1], *self.lm_head.weight.shape) != (*[config.vocab_size] * 2, config.width):
            return "its head has other sizes than its config"
        close = only_run or error <= max(1e-3, 12 * torch.finfo(like.dtype).eps)
        return "" if close else f"it is not exact: cached logits are {error:.1%} off its own"


@contextlib.contextmanager
def pretrained(folder: Path, like: Tensor) -> Iterator[Any]:
    """A folder's model of transformers. While this lasts, that can fetch no kernel from the hub."""
    if {path.suffix for path in weight_files(folder)} != {".safetensors"}:
        raise UserError(f"{folder} has no model.safetensors. {NO_PICKLES}")
    kind = Config(folder / "config.json").get("model_type")
    with with_transformers(f"{folder} ({kind}) is not implemented") as transformers:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config._attn_implementation = config._experts_implementation = None  # its own choices
        for part in (config, config.get_text_config(decoder=True)):
            (getattr(part, "quantization_config", None) or {})["dequantize"] = True
        how: Any = {"trust_remote_code": False, "use_safetensors": True}
        how |= {"config": config, "dtype": like.dtype, "output_loading_info": True}
        if like.is_cuda and transformers.utils.is_accelerate_available():
            how["device_map"] = like.device  # so that the host never holds it, least of all widened
        kernels, refusal = transformers.integrations.hub_kernels, ValueError("it would fetch code")
        with mock.patch.object(kernels, "get_kernel_hub", side_effect=refusal, create=True):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **how)
            if missing := sorted(report["missing_keys"]):  # which it would fill at random
                raise UserError(f"{folder} lacks the tensor {missing[0]}. Restore the folder.")
            yield model.to(like.device).requires_grad_(False)


def flags_for(model: Any, tokenizer: Any, flags: DecodingFlags) -> DecodingFlags:
    """A model that the caller has loaded stays where it is, and as it is."""
    if not (hasattr(model, "generation_config") and hasattr(tokenizer, "save_pretrained")):
        wanted = "a causal language model of transformers as target=, and its tokenizer="
        raise UserError(f"load takes {wanted}. Give both objects, or else just a folder.")
    own = {"device": str(model.device), "dtype": str(model.dtype).removeprefix("torch.")}
    for name, value in own.items():
        if getattr(flags, name) not in (None, value, value.removesuffix(":0")):
            raise UserError(f"the model's {name} is {value}. Change that yourself, or drop {name}.")
    return replace(flags, **own, target=model.name_or_path or type(model).__name__)  # type: ignore[arg-type]


@contextlib.contextmanager
def as_folder(name: str, model: Any, tokenizer: Any) -> Iterator[tuple[Path, TargetConfig]]:
    """A loaded model's small files, for a moment, to be read as any folder's are."""
    with with_transformers(f"{name} is not implemented"), tempfile.TemporaryDirectory() as place:
        tokenizer.save_pretrained(folder := Path(place))
        shape, settings = shape_of(model.config), model.generation_config.to_diff_dict()
        given = json_file({"eos_token_id": shape.stop_ids} | settings)
        (folder / "generation_config.json").write_bytes(given)
        yield folder, with_stops(shape, folder)
