"""The tokens that end an answer, from the several places in which a model's folder names them."""

import contextlib
from dataclasses import replace
from pathlib import Path

from errors import UserError
from formats.tokenizer import added_tokens, tokenizer_config
from model import TargetConfig
from support.files import read_json


def with_stops(config: TargetConfig, folder: Path) -> TargetConfig:
    """As in transformers, generation_config.json overrules config.json. A fine-tune may name the
    end of a turn only in its tokenizer, or in its template: for that, see `Chat.ending`."""
    path, stops, own = folder / "generation_config.json", config.stop_ids, _tokenizers_stop(folder)
    if path.exists() and ((named := read_json(path).get("eos_token_id")) is not None or own):
        stops = (*named,) if isinstance(named, list) else () if named is None else (named,)
        if not all(type(stop) is int and stop >= 0 for stop in stops):
            raise UserError(f"{path}: eos_token_id is {named!r:.60}; it should be whole numbers.")
    return replace(config, stop_ids=tuple(dict.fromkeys(stops + own)))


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
