"""Text to ids and back: a model's tokenizer.json, run by tiktoken."""

import codecs
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import regex
import tiktoken

from errors import UserError
from speculative import Round
from support.files import read_json

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# SmolLM2 cuts out every digit first, so a space before a digit is at the end of its piece.
GPT2_AFTER_DIGITS = (
    r"\p{N}|'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
)
# What may stand in place of tokenizer.json.
VOCABULARIES: tuple[str, ...] = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json")
VOCABULARIES += ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def byte_alphabet() -> dict[str, int]:
    """tokenizer.json spells each byte as a visible character, GPT-2's way."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


def steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of tokenizer.json, as a flat list."""
    if stage and stage["type"] == "Sequence":
        inner = next(value for value in stage.values() if isinstance(value, list))
        return [step for part in inner for step in steps(part)]
    return [stage] if stage else []


def split_pattern(pre_tokenizer: list[dict[str, Any]]) -> str | None:
    """One regular expression that cuts text as these steps do, if we know one."""
    if not pre_tokenizer or (last := pre_tokenizer[-1])["type"] != "ByteLevel":
        return None
    match pre_tokenizer[:-1], last.get("use_regex", True), last.get("add_prefix_space", False):
        case [], True, False:
            return GPT2
        case [{"type": "Digits", "individual_digits": True}], True, False:
            return GPT2_AFTER_DIGITS
        case [{"type": "Split", "behavior": "Isolated", "invert": False} as split], False, False:
            return split["pattern"]["Regex"]
    return None


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, over the older file that names only the special tokens."""
    paths = (folder / "special_tokens_map.json", folder / "tokenizer_config.json")
    files = (read_json(path) for path in paths if path.exists())
    return {key: value for file in files for key, value in file.items() if value is not None}


def added_tokens(folder: Path, spec: dict[str, Any]) -> list[dict[str, Any]]:
    """A fine-tune may list its new tokens in tokenizer.json, tokenizer_config.json or both."""
    listed = tokenizer_config(folder).get("added_tokens_decoder", {})
    tokens = [{"id": int(id), **token} for id, token in listed.items()]
    tokens += spec.get("added_tokens") or []
    return list({token["content"]: token for token in tokens}.values())


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            spec = read_json(path)
            self.build(spec | {"added_tokens": added_tokens(folder, spec)})
        except NotImplementedError as error:
            raise UserError(f"{path}: {error} is not implemented. Choose another model.") from error
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
            raise UserError(f"{path} is malformed ({error!r:.80}). Restore it.") from None

    def build(self, spec: dict[str, Any]) -> None:
        model, added = spec["model"], spec.get("added_tokens") or []
        pattern = split_pattern(steps(spec.get("pre_tokenizer")))
        if model.get("type", "BPE") != "BPE" or model.get("byte_fallback") or not pattern:
            raise NotImplementedError("a tokenizer other than Llama 3's, Qwen's or SmolLM2's kind")
        normalizers = {step["type"] for step in steps(spec.get("normalizer"))}
        if normalizers - {"NFC"}:
            raise NotImplementedError(f"the normalizer {min(normalizers - {'NFC'})}")
        if any(token.get(key) for token in added for key in ("lstrip", "rstrip", "single_word")):
            raise NotImplementedError("an added token with lstrip, rstrip or single_word")
        # tiktoken merges in the order of ids, so that has to be the order of the merges.
        pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
        made = [a + b for a, b in pairs]
        if (order := [model["vocab"][token] for token in made]) != sorted(order):
            raise NotImplementedError("a BPE whose ids do not follow its merges")

        self.nfc, self.pattern = bool(normalizers), pattern
        self.added: dict[str, int] = {token["content"]: int(token["id"]) for token in added}
        self.special = {token["content"] for token in added if token.get("special")}
        self.find_added = any_of(self.added)
        # An added "é" takes the id of the byte that is spelled so, which other texts still need.
        spelling, others = str.maketrans(byte_alphabet()), {*self.added}
        reached = others.intersection([*made, *byte_alphabet()])
        others -= {x for x in reached if self.added[x] == model["vocab"].get(x)}
        ranks = {
            token.translate(spelling).encode("latin-1"): int(id)
            for token, id in model["vocab"].items()
            if token not in others
        }
        self.pieces = {id: piece for piece, id in ranks.items()}
        if len(self.pieces) != len(ranks):
            raise ValueError("two tokens have one id")
        self.pieces |= {self.added[text]: text.encode() for text in others}
        self.missing = bytes(b for b in range(256) if bytes([b]) not in ranks)
        self.bpe = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        self.prefix: list[int] = []  # what goes before raw text: Llama 3's BOS
        for step in steps(spec.get("post_processor")):
            if name := step.get("single", [{}])[0].get("SpecialToken", {}).get("id"):
                self.prefix += step["special_tokens"][name]["ids"]

    def encode(self, text: str, shield: str = "") -> list[int]:
        """Added tokens in the text become their ids. The character `shield` is removed, but only
        after they are looked for, so it keeps a special token that it stands inside as text."""
        ids = []
        for i, part in enumerate(self.find_added.split(text)):
            ids += [self.added[part]] if i % 2 else self.encode_plain(part.replace(shield, ""))
        return ids

    def encode_plain(self, text: str) -> list[int]:
        if self.nfc:
            text = unicodedata.normalize("NFC", text)
        data = text.encode()
        if len(data.translate(None, self.missing)) == len(data) and not re.search(r"\s{999}", text):
            return self.bpe.encode_ordinary(text)
        # tiktoken panics at a byte with no token, which `tokenizers` drops from its piece, and its
        # regular expressions run out of stack in a very long blank. So cut the pieces here.
        pieces = regex.findall(self.pattern, text)
        kept = (piece.encode().translate(None, self.missing) for piece in pieces)
        return [id for piece in kept if piece for id in self.bpe._encode_single_piece(piece)]

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """Embedding rows past the last token can be sampled. They decode to nothing."""
        return b"".join(self.pieces.get(id, b"") for id in ids)

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def stream(self) -> Callable[..., str]:
        """Decodes piece by piece, holding back a character until its last byte has come."""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda ids, last=False: utf8.decode(self.to_bytes(ids), last)


def vocabulary_files(folder: Path) -> list[Path]:
    others = sorted(path for pattern in VOCABULARIES for path in folder.glob(pattern))
    return [path] if (path := folder / "tokenizer.json").exists() or not others else others


def any_tokenizer(folder: Path) -> Tokenizer:
    """Ours, unless the folder's is of another kind."""
    try:
        return Tokenizer(folder)
    except UserError as error:
        cause = str(error).removesuffix(". Choose another model.")
        if (path := vocabulary_files(folder)[0]).name != "tokenizer.json":
            cause = f"{path}: a tokenizer with no tokenizer.json is not implemented"
        elif not isinstance(error.__cause__, NotImplementedError):
            raise
    from formats.foreign_tokenizer import load_tokenizer

    return load_tokenizer(folder, cause)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, as a group; with no texts, nothing."""
    options = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, options)) or "(?!)") + ")")


def until_stop(
    stops: Sequence[str], rounds: Iterator[Round], tokenizer: Tokenizer
) -> Iterator[Round]:
    """An answer ends with the token that completes one of the strings within it."""
    text, needles = bytearray(), list(map(os.fsencode, stops))
    for gained in rounds:
        for count, token in enumerate(gained.tokens, 1):
            before = len(text)
            text += tokenizer.to_bytes([token])
            if any(text.find(needle, max(0, before - len(needle) + 1)) >= 0 for needle in needles):
                drafted = min(gained.drafted, count)
                yield replace(gained, tokens=gained.tokens[:count], drafted=drafted)
                return
        yield gained
