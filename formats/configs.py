"""Reads and writes a model's config.json. A setting that we do not implement is refused by name."""

import contextlib
import math
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

from drafter import DFLARE, DFLASH, DrafterConfig
from errors import UserError
from formats.rope import Llama3Scaling, UntruncatedYarn, YarnScaling
from formats.stops import with_stops
from formats.weights import read_index
from model import StackConfig, TargetConfig
from support.files import read_json
from support.flags import MAX_BLOCK

MAX_LAYERS, MAX_SIZE = 512, 2**24
_VARIANT = "NanoDFlashVariantModel"  # the architecture of what is neither DFlash nor DFlare
BLOCK_KEYS = {"dflash_config", "num_target_layers", "target_layer_ids", "speculators_config"}
BLOCK_KEYS |= {"speculators_model_type"}

# Each key, what it belongs to, and the values at which it does nothing (as does null).
NOT_IMPLEMENTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "hidden_act": ("an activation other than SiLU", ("silu",)),
    "attention_bias": ("a bias on every attention projection", (False,)),
    "mlp_bias": ("a bias in the MLP", (False,)),
    "partial_rotary_factor": ("partial RoPE", (1,)),
    "rope_interleaved": ("interleaved RoPE", (False,)),
    "quantization_config": ("quantised weights", ()),
    "final_logit_softcapping": ("logit soft-capping", (0,)),
    "attn_logit_softcapping": ("logit soft-capping", (0,)),
}
NOT_IMPLEMENTED_IN_DRAFTERS: dict[str, tuple[str, tuple[object, ...]]] = {
    "speculators_config": ("the speculators format", ()),
    "speculators_model_type": ("the speculators format", ()),
    "conv_kernel_size": ("DFlash 2", (0,)),
    "selector_rank": ("DFlash 2", (0,)),
    "markov_rank": ("DSpark", (0,)),
    "projector_type": ("a DSpark or Domino head", ()),
    "use_swa": ("sliding-window attention", (False,)),
    "is_causal": ("causal draft layers", (False,)),
    "causal": ("causal draft layers", (False,)),
    "causal_head": ("causal draft layers", (False,)),
    "sample_from_anchor": ("drafting from the anchor's slot", (False,)),
    "attention_value_scale": ("scaled attention values", (1,)),
    "draft_vocab_size": ("a drafter with its own head", ()),
    "input_embedding_scale": ("scaled embeddings", (1,)),
    "output_multiplier": ("scaled logits", (1,)),
    **dict.fromkeys(("is_neox_style", "rope_is_neox_style"), ("interleaved RoPE", (True,))),
    **dict.fromkeys(
        ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"),
        ("another EAGLE network", (True,)),
    ),
}
# Every trainer has keys of its own. One that is set, and speaks of the network, is refused unless
# we obey it, or know that it only concerns training.
_OF_THE_NETWORK = re.compile(
    "(^|_)(layer|rope|rotary|att(entio)?n|window|causal|bias|scal(e|ing)|softcap|conv_|head|embed"
    "|hidden|proj|mask|taps?(_|$)|aux|residual|activation|expert|fc(_|$)|gat(e|ing)|parallel)|norm"
)
_UNDERSTOOD = re.compile(
    r"_.*|nanodflash.*|output_(attentions|hidden_states)|.*(dropout|loss|_backend|_implementation).*"
    "|.*hidden_size|num_(hidden_layers|attention_heads|key_value_heads)|head_dim|layer_types"
    "|rms_norm_eps|rope_(theta|scaling|parameters)|max_(position_embeddings|window_layers)"
    "|(use_)?sliding_window|tie_word_embeddings|mask_token_id|.*_key"
)
_ON_IN_OURS = re.compile(".*(qk_norm|layernorm)")  # so false, too, asks for another network


# What `PublishedConfig` stands for; and DSpark's confidence head, whose job our pacer does.
_PUBLISHED = "attention_bias final_logit_softcapping output_multiplier input_embedding_scale causal"
_PUBLISHED += " is_causal sample_from_anchor markov_rank markov_head_type projector_type"
_PUBLISHED += " draft_vocab_size attention_mode enable_confidence_head confidence_head_alpha"
_PUBLISHED += " confidence_head_with_markov"
_SPECULATORS = "speculators_config speculators_model_type transformer_layer_config"
_SPECULATORS += " aux_hidden_state_layer_ids sliding_window_non_causal"

# Settings for generating.
_SAMPLING = "temperature|top_[kph]|min_p|typical_p|.*_cutoff"  # idle without do_sample
_NO_TEXT = "_.*|(bos|eos|pad|decoder_start)_token_id|transformers_version|do_sample|max_length"
_NO_TEXT += "|(output|return)_.*|.*(cache|assistant|compile|prompt_lookup).*"
# In config.json, these stand among the network's own keys.
_OF_GENERATING = f"{_SAMPLING}|do_sample|.*penalty.*|.*ngram_size|.*suppress_tokens|stop_strings"
_OF_GENERATING += "|.*_words_ids|num_beams|min_length|m.._new_tokens|forced_.*|sequence_bias"


@dataclass(frozen=True, kw_only=True)
class ForeignConfig(TargetConfig):
    """Of a model that transformers runs. Only the sizes count: our cache's, and a drafter's."""

    limit: str = field(default="", repr=False)  # why its context ends early, if it does


@dataclass(frozen=True, kw_only=True)
class PublishedConfig(DrafterConfig):
    """At these defaults, it is the papers' network. `block` still counts the rows to verify."""

    bias: bool = False  # on the attention's projections
    masks: tuple[tuple[int, bool], ...] = ()  # each layer's window or 0, and whether it is causal
    embedding_scale: float = 1.0
    multiplier: float = 1.0  # the logits are cap · tanh(multiplier · head(h) / cap)
    cap: float = 0.0
    shifted: bool = False
    markov_rank: int = 0
    draft_tokens: int = 0  # in its vocabulary, if that is not the target's


class _Unsupported(UserError):
    """Nothing is damaged, but we lack it."""


class Config:
    """The values of one config file, read with checks."""

    instead = "Choose another model."

    def __init__(self, path: Path, values: dict[str, Any] | None = None) -> None:
        self.path, self.values = path, read_json(path) if values is None else values

    def wrong(self, key: str, expected: str) -> NoReturn:
        found = f"{self.values[key]!r:.60}" if key in self.values else "missing"
        raise UserError(f"{self.path}: {key} is {found}; it should be {expected}.")

    def refuse(self, what: str) -> NoReturn:
        raise _Unsupported(f"{self.path}: {what} is not implemented. {self.instead}")

    def refuse_other_networks(self, *obeyed: str) -> None:
        """The one rule for a drafter's keys: each is obeyed, is idle, or is refused by name."""
        table = NOT_IMPLEMENTED | NOT_IMPLEMENTED_IN_DRAFTERS
        self.refuse_any({k: x for k, x in NOT_IMPLEMENTED_IN_DRAFTERS.items() if k not in obeyed})
        for key, value in self.values.items():
            known = key in (*table, *obeyed) or _UNDERSTOOD.fullmatch(key)
            asks = value or (value is False and _ON_IN_OURS.fullmatch(key))
            if asks and not known and _OF_THE_NETWORK.search(key.lower()):
                raise UserError(
                    f"{self.path}: {key} may ask for a network that is not implemented. If it "
                    "changes nothing, delete the key; or else choose another drafter."
                )

    def refuse_any(self, table: dict[str, tuple[str, tuple[object, ...]]]) -> None:
        for key, (what, harmless) in table.items():
            if self.values.get(key) not in (None, *harmless):
                self.refuse(f"{what} ({key})")

    def get(self, key: str, default: object = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            self.wrong(key, f"a whole number from {low} to {high}")
        return value

    def integers(self, key: str, below: int, low: int = 0) -> tuple[int, ...]:
        value = self.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(type(v) is int and low <= v < below for v in values):
            self.wrong(key, f"whole numbers from {low} to {below - 1}")
        return tuple(values)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.get(key, False), bool):
            self.wrong(key, "true or false")
        return value

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            self.wrong(key, "an object")
        return value


def read_stack(config: Config, default_head_dim: int | None) -> dict[str, Any]:
    """The fields of a StackConfig. RoPE comes in transformers 4's form or in 5's."""
    nested = config.section("rope_parameters") | (old := config.section("rope_scaling"))
    rope = Config(config.path, config.values | nested)
    rope.refuse_any(NOT_IMPLEMENTED)
    layer_types = config.get("layer_types", [])
    if not isinstance(layer_types, list) or any(t != "full_attention" for t in layer_types):
        config.refuse("sliding-window or other partial attention (layer_types)")
    layers = config.integer("num_hidden_layers", high=MAX_LAYERS)
    declared = config.flag("use_sliding_window") and config.values.get("sliding_window", True)
    if declared and not layer_types and config.integer("max_window_layers", 28, 0) < layers:
        config.refuse("sliding-window attention (use_sliding_window)")  # from that layer on
    scaling: Llama3Scaling | YarnScaling | None = None
    context = config.integer("max_position_embeddings", high=2**31)
    theta = rope.number("rope_theta", 10000)
    named = (form.get(key) for form in (old, nested) for key in ("rope_type", "type"))
    if (kind := next((name for name in named if name not in (None, "default")), None)) == "llama3":
        scaling = Llama3Scaling(*(rope.number(x.name) for x in fields(Llama3Scaling)))
        if scaling.high_freq_factor <= scaling.low_freq_factor:
            rope.wrong("high_freq_factor", "above low_freq_factor")
    elif kind == "yarn":
        idle = {"mscale": (), "mscale_all_dim": (), "truncate": (True, False)}
        rope.refuse_any({key: ("a variant of YaRN", values) for key, values in idle.items()})
        original = rope.number("original_max_position_embeddings", context)
        factor = rope.number("factor", context / original)
        gain = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        betas = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        yarn = YarnScaling if rope.get("truncate", True) else UntruncatedYarn
        scaling = yarn(factor, *betas, original, gain, theta)
        context = max(context, int(factor * original))
    elif kind is not None:
        config.refuse(f"{kind} RoPE scaling")
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads", high=1024)
    kv_heads = config.integer("num_key_value_heads", heads)
    head_dim = config.integer("head_dim", default_head_dim or width // heads, high=4096)
    if heads % kv_heads:
        config.wrong("num_key_value_heads", "a divisor of num_attention_heads")
    if head_dim % 2:
        config.wrong("head_dim", "even")
    return {
        "vocab_size": config.integer("vocab_size"),
        "width": width,
        "mlp_width": config.integer("intermediate_size"),
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "context": context,
        "norm_eps": config.number("rms_norm_eps", 1e-6),
        "rope_theta": theta,  # the earliest Llama configs have none, and mean 10,000
        "rope_scaling": scaling,
    }


def recommended(folder: Path) -> dict[str, Any]:
    """Each setting with which transformers would not write the plain greedy text."""
    own, config = folder / "generation_config.json", folder / "config.json"
    values = read_json(own) if own.exists() else read_json(config) if config.exists() else {}
    values = {k: x for k, x in values.items() if own.exists() or re.fullmatch(_OF_GENERATING, k)}
    samples, found = values.get("do_sample") is True, {}
    for name, x in (({"temperature": 1.0, "top_k": 50} if samples else {}) | values).items():
        neutral = not x or (x == 1 and re.search("^num_|_penalty$|_p$|_scale$", name))
        idle = re.fullmatch(_NO_TEXT if samples else f"{_NO_TEXT}|{_SAMPLING}", name)
        if not idle and (not neutral or (name.endswith("_id") and x is not None)):
            found[name] = x
    return found


def _is_drafter(config: Config) -> bool:
    """Of whatever kind: `kind_of` tells which."""
    named = "eagle3" in str(config.get("architectures")).lower()
    return named or bool(config.values.keys() & {*BLOCK_KEYS, "draft_vocab_size"})


def kind_of(folder: Path) -> str:
    """What a folder holds: dflash, dflare, eagle3, or a language model.

    DFlare is known by its tensors, or by its name until they have arrived. A variant's config says
    what it is, and overrules both.
    """
    config, index = Config(folder / "config.json"), {}
    with contextlib.suppress(UserError):  # damage is for the loader to report
        index = read_index(folder)
    name = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "eagle3" in name or not config.values.keys() & BLOCK_KEYS:
        return "eagle3" if _is_drafter(config) or "fc.weight" in index else "model"
    flare = "layer_fusion_weights" in index if index else "dflare" in name
    return "dflare" if config.section("nanodflash_variant").get("flare", flare) else "dflash"


def read_target_config(folder: Path) -> TargetConfig:
    config = Config(folder / "config.json")
    if _is_drafter(config):
        raise UserError(f"{folder} is a drafter, not a target. Pass it as --drafter.")
    try:
        if (family := config.get("model_type")) not in ("llama", "qwen2", "qwen3"):
            config.refuse(f"model_type {family!r:.40}")
        shape = TargetConfig(
            **read_stack(config, 128 if family == "qwen3" else None),
            qk_norm=family == "qwen3",
            qkv_bias=family == "qwen2",
            tied=config.flag("tie_word_embeddings"),
            stop_ids=config.integers("eos_token_id", MAX_SIZE),
        )
    except _Unsupported as refusal:
        from formats.foreign import read_shape

        shape = read_shape(folder, config.values, str(refusal).removesuffix(f". {config.instead}"))
    return with_stops(shape, folder)


def drafter_values(folder: Path) -> Config:
    """A drafter's config with its inner section laid over it, once we know that we can run it."""
    outer = Config(folder / "config.json")
    config = Config(outer.path, outer.values | outer.section("dflash_config"))
    obeyed = ["target_layer_ids", "num_target_layers", *_PUBLISHED.split()]
    if speculators := config.get("speculators_model_type"):  # that format counts the layers' inputs
        taps = [i - 1 for i in config.integers("aux_hidden_state_layer_ids", MAX_LAYERS, 1)]
        config.values = config.section("transformer_layer_config") | config.values
        config.values["target_layer_ids"], obeyed = taps, obeyed + _SPECULATORS.split()
    for variant in ("DFlash2", "Domino", "Eagle", "Gemma4DSpark", "DeepseekV4"):
        if variant.lower() in f"{config.get('architectures')}{speculators}".lower():
            config.refuse(f"{variant.replace('DFlash2', 'DFlash 2')} (architectures)")
    known = {"speculators_model_type": ("dflash", "dspark"), "projector_type": ("dspark",)}
    known |= {"markov_head_type": ("vanilla",), "attention_mode": ("gqa",)}
    config.refuse_any({key: (f"{config.get(key)!r:.40}", values) for key, values in known.items()})
    if (folder / "mask_embedding.pt").exists():
        config.refuse("a learned mask embedding (mask_embedding.pt)")
    config.refuse_other_networks(*obeyed)
    if "target_layer_ids" not in config.values:
        raise UserError(
            f"{folder} is no DFlash or DFlare drafter: its config has no target_layer_ids. "
            "If it is a language model, pass it as --target."
        )
    return config


def _beyond_the_papers(config: Config) -> dict[str, Any]:
    """The fields of a PublishedConfig that are not at their defaults."""
    speculators, layers = bool(config.get("speculators_model_type")), config.get("layer_types", [])
    kinds = ("full_attention", "sliding_attention")
    if not isinstance(layers, list) or any(kind not in kinds for kind in layers):
        config.refuse("attention that is neither full nor sliding (layer_types)")
    depth, masks = config.integer("num_hidden_layers", high=MAX_LAYERS), []
    stated = [key for key in ("is_causal", "causal") if config.get(key) is not None]
    for slides in (layers[i : i + 1] == ["sliding_attention"] for i in range(depth)):
        causal = slides and not config.flag("sliding_window_non_causal")
        slides = slides and config.get("use_sliding_window", True)
        window = config.integer("sliding_window", 0, 0) if slides else 0
        masks.append((window, config.flag(stated[0]) if stated else causal))
    dspark = "dspark" in f"{config.get('architectures')}{config.get('projector_type')}".lower()
    config.values = {"sample_from_anchor": dspark and not speculators} | config.values
    V = config.integer("vocab_size")
    found = {
        "bias": config.flag("attention_bias"),
        "masks": tuple(masks) * any(map(any, masks)),
        "embedding_scale": config.number("input_embedding_scale", 1),
        "multiplier": config.number("output_multiplier", 1),
        "cap": config.number(cap) if config.get(cap := "final_logit_softcapping") else 0,
        "shifted": config.flag("sample_from_anchor"),
        "markov_rank": config.integer("markov_rank", 0, 0),
        "draft_tokens": config.integer("draft_vocab_size", V, high=V) % V,
    }
    found = {name: x for name, x in found.items() if x != getattr(PublishedConfig, name)}
    return found | {"bare_table": True} if speculators else found


def read_drafter_config(folder: Path) -> DrafterConfig:
    """One that does not give its target's depth gets `target_layers` 0."""
    config, flare = drafter_values(folder), kind_of(folder) == "dflare"
    parts: dict[str, Any] = {}
    if variant := config.section("nanodflash_variant"):
        saved = Config(config.path, variant)
        flare, parts = saved.flag("flare"), {"fusion": str(saved.get("fusion"))}
        parts |= {name: saved.flag(name) for name in ("own_kv", "rising")}
    parts["bare_table"] = config.section("nanodflash").get("bare_table") is True
    more, rest = _beyond_the_papers(config), dict.fromkeys(_PUBLISHED.split())
    rest["layer_types"] = config.get("layer_types") and ["full_attention"]  # `more` has them
    stack = read_stack(Config(config.path, config.values | rest), 128)
    depth = config.integer("num_target_layers", 0, 0, MAX_LAYERS)
    taps = config.integers("target_layer_ids", depth or MAX_LAYERS, 0 if more else -1)
    if not 0 < len(taps) <= MAX_LAYERS:  # of which -1 is the embeddings
        config.wrong("target_layer_ids", "a list of the target's layers")
    if depth > 1 and depth - 1 in taps:  # loaders disagree on whether it is normed
        config.refuse("a tap on the target's last layer (target_layer_ids)")
    return (PublishedConfig if more else DrafterConfig)(
        **stack | parts | more,
        flare=flare,
        block=config.integer("block_size", low=2, high=MAX_BLOCK) + ("shifted" in more),
        taps=taps,
        mask_id=config.integer("mask_token_id", low=0, high=stack["vocab_size"] - 1),
        target_layers=depth,
    )


def stack_json(config: StackConfig, dtype: str) -> dict[str, Any]:
    kind = "yarn" if isinstance(config.rope_scaling, YarnScaling) else "llama3"
    scaling = config.rope_scaling and {"rope_type": kind, **asdict(config.rope_scaling)}
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.norm_eps,
        "hidden_act": "silu",
        "attention_bias": False,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": {"rope_theta": config.rope_theta, "rope_type": "default"}
        | (scaling or {}),
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def target_json(config: TargetConfig, dtype: str) -> dict[str, Any]:
    family = "Qwen3" if config.qk_norm else "Qwen2" if config.qkv_bias else "Llama"
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        **stack_json(config, dtype),
        "tie_word_embeddings": config.tied,
        "bos_token_id": None,
        "eos_token_id": list(config.stop_ids) or None,
    }


def drafter_json(config: DrafterConfig, dtype: str, edited: bool = False) -> dict[str, Any]:
    """Other engines skip tensors that they do not know, so a variant gets a name of its own."""
    name = "QwenDFlareDraftModel" if config.flare else "DFlashDraftModel"
    kind: dict[str, Any] = {"architectures": [name]}
    if edited or config.parts != (DFLARE if config.flare else DFLASH):
        variant = {"flare": config.flare, **config.parts._asdict()}
        kind = {"architectures": [_VARIANT], "nanodflash_variant": variant}
    dflash: dict[str, Any] = {"block_size": config.block, "mask_token_id": config.mask_id}
    dflash["target_layer_ids"] = list(config.taps)
    return {
        **kind,
        "model_type": "qwen3",
        **stack_json(config, dtype),
        "layer_types": ["full_attention"] * config.layers,
        "use_sliding_window": False,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "num_target_layers": config.target_layers,
        **dflash,  # some loaders look at the top, and some in the section
        "dflash_config": dflash,
    }
