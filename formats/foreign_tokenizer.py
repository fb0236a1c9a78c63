"""A tokenizer that tiktoken cannot run, such as a SentencePiece one, through transformers."""

import re
from pathlib import Path
from typing import Any

from formats.foreign import with_transformers
from formats.tokenizer import Tokenizer, any_of, byte_alphabet


class ForeignTokenizer(Tokenizer):
    def __init__(self, theirs: Any) -> None:
        self.theirs, added, size = theirs, theirs.added_tokens_decoder, theirs.vocab_size
        self.added = {token.content: id for id, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        self.find_added, join = any_of(self.added), theirs.convert_tokens_to_string
        spelling = str.maketrans(byte_alphabet()) if join(["a", "Ġa"]) == "a a" else None

        def piece(token: str) -> bytes:
            new = spelling and self.added.get(token, -1) >= size  # Gemma adds runs of "▁"
            if new or token in self.special:
                return token.encode()
            if spelling:
                return token.translate(spelling).encode("latin-1", "replace")
            byte = re.fullmatch("<0x([0-9A-F]{2})>", token)  # after another, it keeps its space:
            return bytes.fromhex(byte[1]) if byte else join(["a", token])[1:].encode()

        self.pieces = {id: piece(token) for token, id in theirs.get_vocab().items()}
        whole = theirs.encode("a")
        self.prefix = whole[: whole.index(self.encode("a")[0])]

    def encode(self, text: str, shield: str = "") -> list[int]:
        if shield and shield in text:
            return super().encode(text, shield)
        return self.theirs.encode(text, add_special_tokens=False, verbose=False)  # spaces and all

    def encode_plain(self, text: str) -> list[int]:
        return self.theirs.encode(text, add_special_tokens=False, split_special_tokens=True)


def load_tokenizer(folder: Path, cause: str) -> Tokenizer:
    with with_transformers(cause) as transformers:
        load = transformers.AutoTokenizer.from_pretrained
        return ForeignTokenizer(load(folder, trust_remote_code=False))
