"""Command lines: a dataclass of flags becomes an argparse parser, with one-line errors.

Torch takes seconds to import, and --help should not, so this file does without it until asked.
"""

import argparse
import atexit
import gc
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from errors import UserError, note_once, run

if TYPE_CHECKING:
    from sampler import Sampler
    from support.runtime import Runtime

Flags = TypeVar("Flags")
DTYPES = ("float32", "bfloat16", "float16", "float64")
MAX_BLOCK, MINUTES, EVALUATIONS = 256, 15.0, 4
PAPER_TAPS = {"dflash": 5, "dflare": 9}
TRAINED = (*PAPER_TAPS, "eagle3")


def flag(default: Any, help: str, type: Callable[[str], Any] = str, **how: Any) -> Any:
    if isinstance(default, bool):  # what is on by default is turned off by --no-NAME
        how["action"] = "store_false" if default else "store_true"
    else:
        how["type"] = type
        help += "" if default in (None, ()) else f" (default: {default})"
    return field(default=default, metadata={"help": help, **how})


def list_flag(help: str, metavar: str = "FILE") -> Any:
    return flag((), help, nargs="+", metavar=metavar)


def number(
    kind: type, low: float, high: float = 10**9, above: bool = False
) -> Callable[[str], Any]:
    """Reads a number from `low` (or `above` it) to `high`."""

    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or (above and value == low):
            what = "a whole number" if kind is int else "a number"
            limits = f"above {low}, up to {high:,}" if above else f"from {low} to {high:,}"
            raise argparse.ArgumentTypeError(f"{text!r:.40} is not {what} {limits}")
        return value

    return read


COUNT, COUNT_OR_ZERO, POSITIVE = number(int, 1), number(int, 0), number(float, 0, above=True)


def _some_text(text: str) -> str:
    if text == "":
        raise argparse.ArgumentTypeError("the text is empty")
    if not isinstance(text, str) or re.search("[\ud800-\udc7f\udd00-\udfff]", text):
        raise argparse.ArgumentTypeError(f"{text!a:.40} is not text, or not valid Unicode")
    return text


def each(value: str | Sequence[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else [*(value or ())]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse(kind: type[Flags], description: str | None, argv: Sequence[str] | None = None) -> Flags:
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(description=description, formatter_class=layout, allow_abbrev=False)
    options = [option for option in fields(cast(Any, kind)) if option.metadata]
    for option in sorted(options, key=lambda f: f.name not in vars(kind)):  # its own first
        how = {"default": argparse.SUPPRESS, **option.metadata}
        if option.name in ("prompt", "prompts"):  # for any other flag, the last value wins
            how["action"] = "extend" if "nargs" in how else "append"
            how["help"] += "; may be repeated"
        parser.add_argument(dashed(option.name), dest=option.name, **how)
    given = vars(parser.parse_args(argv))
    if "typed" in cast(Any, kind).__dataclass_fields__:
        given["typed"] = frozenset(given)
    return kind(**given)


def parse_early(kind: type, description: str | None) -> None:
    """A script calls this before it imports torch, to answer --help or a wrong flag at once."""
    run(lambda: parse(kind, description))
    gc.set_threshold(100_000)  # or else a tenth of the start goes on searching torch for garbage,
    atexit.register(gc.freeze)  # and as much again at the end


def with_keywords(flags: Flags, keywords: dict[str, Any], allowed: Sequence[str]) -> Flags:
    """Flags given from Python, checked as the command line's are. None leaves one as it is."""
    options = {option.name: option.metadata for option in fields(cast(Any, flags))}
    values: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in allowed:
            raise TypeError(f"unknown keyword {name!r}. There are: {', '.join(allowed)}")
        how = options[name]
        if value is not None and "type" in how:
            try:
                if how.get("action") == "append":
                    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
                    value = [how["type"](x) for x in (value if several else [value])]
                else:
                    value = how["type"](str(value).removeprefix("torch." * (name == "dtype")))
            except argparse.ArgumentTypeError as error:
                raise UserError(f"{name}: {error}.") from None
            if value not in how.get("choices", [value]):
                raise UserError(f"{name} is {value!r}. Choose from: {', '.join(how['choices'])}.")
        values |= {} if value is None else {name: value}
    return replace(cast(Any, flags), **values)


@dataclass
class CommonFlags:
    prompt_key: str | None = flag(None, "the key of the prompt in a JSON file", metavar="KEY")
    system: str | None = flag(None, "a system message", metavar="TEXT")
    thinking: bool = flag(False, "let a model that can think do so")
    raw: bool = flag(False, "no chat template; special tokens in the text are read as such")
    device: str | None = flag(None, "cpu, cuda, cuda:N or mps (default: cuda, or else cpu)")
    dtype: str | None = flag(None, "(default: bfloat16 where native, else float32)", choices=DTYPES)
    compile: bool = flag(False, "torch.compile; with CUDA graphs when decoding on a GPU")
    seed: int = flag(0, "fixes every random draw", number(int, 0, 2**63 - 1))
    _: KW_ONLY
    tune: bool = flag(True, "run exactly the modules of model.py, with no packed or fused layer")
    threads: int | None = flag(None, "on a CPU (default: one a core)", number(int, 1, 1024))

    def runtime(self) -> "Runtime":
        from support.runtime import Runtime

        return Runtime.choose(self.device, self.dtype, self.compile, self.tune, self.threads)


@dataclass
class DecodingFlags(CommonFlags):
    target: str | None = flag(None, "a hub name, a folder or scratch (default: the drafter's)")
    drafter: str | None = flag(
        None,
        "a drafter or a smaller model, by hub name or folder; or dflare, dflash, eagle3, bundled, "
        "lookup or none (default: the newest under ./out, or else bundled, or else lookup)",
    )
    temperature: float = flag(0.0, "0 is greedy", number(float, 0, 1000))
    top_k: int = flag(0, "sample from the K likeliest tokens; 0 for all", COUNT_OR_ZERO)
    top_p: float = flag(1.0, "sample from the likeliest that sum to P", number(float, 0, 1, True))
    paper: bool = flag(False, "the papers' algorithm: the whole block as one chain")
    tree_size: int | None = flag(
        None, "tokens verified a round, anchor included (default: what pays)", number(int, 2, 512)
    )
    recalibrate: bool = flag(False, "time this machine again")
    json: bool = flag(False, "print JSON lines")
    _: KW_ONLY
    min_p: float = flag(
        0.0, "sample from those at least P times as likely as the best", number(float, 0, 1)
    )
    repetition_penalty: float = flag(
        1.0, "divides the logits of tokens in the text so far", number(float, 1e-30, 1000)
    )

    def __post_init__(self) -> None:
        if self.paper and self.tree_size:
            raise UserError("--paper verifies the block as a chain. Drop it, or --tree-size.")

    def refuse_for_reference(self, *more: str) -> None:
        for name in ("compile", "min_p", "repetition_penalty", *more):
            if getattr(self, name) != getattr(type(self), name):
                raise UserError(f"`speculate`, the reference, cannot obey {dashed(name)}. Drop it.")

    def sampler(self) -> "Sampler":
        from sampler import Sampler

        cuts = self.top_k, self.top_p, self.min_p
        if not self.temperature and cuts != (0, 1, 0):
            note_once("top-k, top-p and min-p do nothing greedily. To sample, give a temperature.")
        return Sampler(self.temperature, *cuts, self.repetition_penalty)


@dataclass
class SampleFlags(DecodingFlags):
    prompt: str | None = flag(None, "the prompt (default: read from stdin)", metavar="TEXT")
    prompts: str | None = flag(None, "a file of prompts, or a benchmark's name", metavar="FILE")
    max_new_tokens: int = flag(256, "the longest answer", COUNT_OR_ZERO)
    num_samples: int = flag(1, "answers to each prompt", COUNT)
    trace: bool = flag(False, "show each round: the anchor, the draft, and what was kept")
    _: KW_ONLY
    proposer: str | None = flag(None, "another way to draft, from beyond/engine.py", metavar="NAME")
    chat: bool = flag(False, "a conversation: a turn for each line of stdin")
    stop: Sequence[str] | None = flag(
        None, "a text that ends the answer; may be repeated", _some_text, action="append"
    )
    continue_final_message: bool = flag(False, "go on with a prompt's closing assistant message")
    reference: bool = flag(False, "decode with speculative.speculate, the one function, as it is")
    reuse: bool = flag(True, "read each prompt whole, even what it shares with the last text")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.way() == "reference":
            self.refuse_for_reference("tree_size", "recalibrate", *["proposer"] * self.reference)

    def way(self) -> str | None:
        """The way to draft, if the flags say: "reference", or a name in engine.PROPOSERS."""
        plain = "plain" if self.drafter == "none" else None
        return "reference" if self.reference else self.proposer or plain


@dataclass
class BenchFlags(DecodingFlags):
    prompts: Sequence[str] = list_flag("files or benchmarks, a table each")
    limit: int = flag(20, "prompts from each", COUNT)
    max_new_tokens: int = flag(128, "the longest answer", number(int, 2))
    methods: Sequence[str] = list_flag("(default: all that are installed)", "NAME")
    sweep: bool = flag(False, "in place of the peers, each extension and each size of tree")
    dflash_drafter: str | None = flag(None, "for the dflash package (default: the newest DFlash)")
    gguf: str | None = flag(None, "the target as GGUF, to add a row for llama.cpp", metavar="FILE")
    _: KW_ONLY
    instructed: bool = flag(False, "put GSM8K and HumanEval in the DFlash authors' instructions")
    quantised: Sequence[str] = list_flag("more GGUFs of the target, a row each")
    llama_dflash: Sequence[str] = flag(
        (),
        "llama-speculative-simple, and the GGUF of a DFlash drafter or of --drafter's model",
        nargs=2,
        metavar="FILE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "reference" in self.methods:
            self.refuse_for_reference()


@dataclass
class TrainFlags(CommonFlags):
    """A flag that is None gets its value from `recipe.with_defaults`."""

    drafter: str = flag(None, "which to train (default: dflare)", choices=TRAINED)
    target: str = flag(None, "a hub name, a folder, or scratch (default: SmolLM2-135M-Instruct)")
    prompts: str | None = flag(None, "prompts to answer (default: self-written)", metavar="FILE")
    text: str | None = flag(None, "the text for a scratch target", metavar="FILE")
    out: str = flag(None, "the drafter's folder (default: out/ and its kind)", metavar="DIR")
    data: str = flag("out/data", "where prepared data is kept", metavar="DIR")
    minutes: float | None = flag(None, f"for the whole command (default: {MINUTES:g})", POSITIVE)
    steps: int | None = flag(None, "train for this many steps instead", COUNT_OR_ZERO)
    samples: int | None = flag(None, "samples to prepare (default: as time allows)", number(int, 2))
    paper: bool = flag(False, "the papers' training: AdamW, Eq. 4, full vocabulary, no extra head")
    init: str | None = flag(None, "start from this drafter: a hub name, a folder, or bundled")
    resume: bool = flag(False, "go on with the run in --out")
    layers: int = flag(None, "the drafter's depth", number(int, 1, 64))
    taps: int = flag(None, "layers read (DFlash: 5, DFlare: 9); 0: the embeddings", COUNT_OR_ZERO)
    block: int = flag(None, "block length, anchor included", number(int, 2, MAX_BLOCK))
    mlp_width: int = flag(None, "the width of the drafter's MLPs", number(int, 1, 2**17))
    vocabulary: int = flag(None, "size of the draft vocabulary", COUNT)
    head_width: int = flag(None, "of the previous-token head; 0 for none", number(int, 0, 2**17))
    batch: int = flag(None, "samples a step, over all processes", number(int, 1, 2**16))
    micro_batch: int = flag(None, "samples a pass; gradients add up to --batch", COUNT)
    anchors: int = flag(None, "blocks a sample", number(int, 1, 2**14))
    lr: float = flag(None, "the peak learning rate", POSITIVE)
    response_tokens: int = flag(None, "the longest response in the data", number(int, 2))
    length: int = flag(None, "the longest prompt and response (default: 3072)", number(int, 8))
    feature_gb: float = flag(20.0, "features to store; 0 on a GPU unless given", number(float, 0))
    save_seconds: float = flag(None, "time between checkpoints", number(float, 0))
    evaluations: int = flag(EVALUATIONS, "times to measure τ beside the exam", COUNT_OR_ZERO)
    _: KW_ONLY
    fusion: str | None = flag(None, "another rule of drafter.py for the taps: fc, mix, or yours")
    own_kv: bool = flag(False, "give DFlash DFlare's own W_k and W_v for the context")
    rising: bool = flag(False, "give DFlash DFlare's rising weight of the later slots")
    decay: bool = flag(True, "weigh all slots alike, in place of Eq. 4")
    distil: float = flag(None, "how much to learn the target's logits; 0 for not", number(float, 0))
    fall: float = flag(None, "share of the run in which --lr falls; 0: cosine", number(float, 0, 1))
    passes: int = flag(
        None,
        "after this many over --samples, write as many new ones; 0 for never "
        "(default: 3 on a CPU, from --minutes 60 on, with no --samples or --prompts)",
        COUNT_OR_ZERO,
    )
    exam: int | None = flag(None, "prompts in the closing exam (default: 64)", number(int, 0, 64))
    typed: frozenset[str] = field(default=frozenset(), compare=False)  # even at their defaults

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise UserError("--minutes and --steps were both given. Keep one.")

    def given(self, *names: str) -> str | None:
        """The first of these flags that is set, as it is typed."""
        found = (x for x in names if getattr(self, x) is not getattr(type(self), x))
        return next(map(dashed, found), None)


def dashed(name: str) -> str:
    return "--" + "no-" * (name in ("tune", "reuse", "decay")) + name.replace("_", "-")
