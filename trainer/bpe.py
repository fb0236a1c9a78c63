"""Learning a byte-level BPE, and writing it as a tokenizer.json."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import regex

from formats.tokenizer import GPT2, byte_alphabet

END, MASK = "<|endoftext|>", "<|mask|>"


def learn_merges(text: str, count: int) -> list[tuple[str, str]]:
    """Again and again, joins the commonest pair of neighbours, in GPT-2's spelling of bytes."""
    spelling = {byte: character for character, byte in byte_alphabet().items()}
    found = Counter(regex.findall(GPT2, text))
    words = [[spelling[byte] for byte in word.encode()] for word in found]
    times = list(found.values())
    pairs: Counter[tuple[str, str]] = Counter()
    holders = defaultdict(set)  # the words in which a pair occurs: only they need recounting

    def tally(index: int, sign: int) -> None:
        for pair in pairwise(words[index]):
            pairs[pair] += sign * times[index]
            holders[pair].add(index)

    for index in range(len(words)):
        tally(index, +1)
    merges: dict[str, tuple[str, str]] = {}
    while len(merges) < count and pairs:
        ((best, occurrences),) = pairs.most_common(1)
        if occurrences < 2:
            break
        merges.setdefault("".join(best), best)
        for index in holders.pop(best):
            tally(index, -1)
            joined: list[str] = []
            for token in words[index]:
                if joined and (joined[-1], token) == best:
                    joined[-1] += token
                else:
                    joined.append(token)
            words[index] = joined
            tally(index, +1)
        del pairs[best]
    return list(merges.values())


def tokenizer_json(text: str, vocab_size: int) -> dict[str, Any]:
    """Up to `vocab_size` tokens: the bytes, the merges, an end of text, and a mask for drafters."""
    merges = learn_merges(text, vocab_size - 256 - 2)
    tokens = [*byte_alphabet(), *map("".join, merges)]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level: dict[str, Any] = {"type": "ByteLevel", "add_prefix_space": False}
    byte_level |= {"trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": len(tokens) + i, "content": content, "special": True, **plain}
            for i, content in enumerate((END, MASK))
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }
