"""When an answer stops, and which other settings a model's folder asks for."""

import contextlib
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from errors import UserError, note
from formats.tokenizer import added_tokens, tokenizer_config
from model import TargetConfig
from support.files import read_json
from support.flags import dashed

_SAMPLING = "temperature|top_[kph]|min_p|typical_p|.*_cutoff"  # idle without do_sample
_NO_TEXT = "_.*|(bos|eos|pad|decoder_start)_token_id|transformers_version|do_sample|max_length"
_NO_TEXT += "|(output|return)_.*|.*(cache|assistant|compile|prompt_lookup).*"
# In config.json, these stand among the network's own keys.
_OF_GENERATING = f"{_SAMPLING}|do_sample|.*penalty.*|.*ngram_size|.*suppress_tokens|stop_strings"
_OF_GENERATING += "|.*_words_ids|num_beams|min_length|m.._new_tokens|forced_.*|sequence_bias"


def with_stops(config: TargetConfig, folder: Path) -> TargetConfig:
    """As in transformers, generation_config.json overrules config.json. A fine-tune may name the
    end of a turn only in its tokenizer, or in its template: for that, see `Chat.ending`."""
    path, stops = folder / "generation_config.json", config.stop_ids
    if path.exists() and (named := read_json(path).get("eos_token_id")) not in (None, []):
        stops = (*named,) if isinstance(named, list) else (named,)
        if not all(type(stop) is int and stop >= 0 for stop in stops):
            raise UserError(f"{path}: eos_token_id is {named!r:.60}; it should be whole numbers.")
    return replace(config, stop_ids=tuple(dict.fromkeys(stops + _tokenizers_stop(folder))))


def _tokenizers_stop(folder: Path) -> tuple[int, ...]:
    end = tokenizer_config(folder).get("eos_token")
    end, path = end.get("content") if isinstance(end, dict) else end, folder / "tokenizer.json"
    # What is malformed is for `Tokenizer` to tell. The small file is tried first.
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        for read in (dict, lambda: read_json(path) if path.exists() else {}):
            ids = end and [t["id"] for t in added_tokens(folder, read()) if t["content"] == end]
            if ids:
                return (int(ids[0]),)
    return ()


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


def advise(settings: dict[str, Any], flags: Any) -> None:
    """We decode as our own flags say, so a note names what the folder would have otherwise."""
    words, unknown, differs = list[str](), [], False
    for name, x in settings.items():
        if name == "stop_strings" and hasattr(flags, "stop"):
            texts = [*map(str, x if isinstance(x, list) else [x])]
            words += [f"--stop {shlex.quote(text)}" for text in texts]
            differs |= not {*texts} <= {*(flags.stop or ())}
        elif type(x) not in (int, float) or not hasattr(flags, name):
            unknown.append(name)
        elif name != "max_new_tokens" or x < flags.max_new_tokens:
            words.append(f"{dashed(name)} {x:g}")
            differs |= getattr(flags, name) != x
    if differs:
        named = ", ".join(name for name in settings if name not in unknown)
        note(f"the target's folder recommends other settings ({named}): {' '.join(words)}")
    if unknown:
        note(
            f"the target's folder sets {', '.join(unknown)}: transformers obeys that, and we do not"
        )
