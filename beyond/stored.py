"""Reads and writes extras.tensors, the file for what a drafter has beyond the papers' network."""

from pathlib import Path

import torch
from torch import Tensor

from beyond.extras import Extras
from errors import UserError
from model import StackConfig
from support.files import Writer, check_version, read_tensors, tensor_file


def _version(tensors: dict[str, Tensor]) -> int:
    return 2 if "head.gate" in tensors else 1  # 2 adds the head that reads lookup


def extras_file(extras: Extras, dtype: torch.dtype) -> Writer:
    state = {k: t.to(dtype) if t.is_floating_point() else t for k, t in extras.state_dict().items()}
    return tensor_file(state, {"version": _version(state), "window": extras.window})


def read_extras(path: Path, config: StackConfig, rows: int) -> Extras:
    """For a target with so many `rows` in its embedding, which may have been resized."""
    tensors, notes = read_tensors(path)
    check_version(notes.get("version"), _version(tensors), path)
    vocabulary, window = tensors.get("vocabulary"), notes.get("window", 0)
    try:
        head_width = len(tensors["head.up.weight"]) if "head.up.weight" in tensors else 0
        extras = Extras(config, vocabulary, head_width, "head.gate" in tensors)
        extras.load_state_dict(tensors)
        if vocabulary is not None:
            torch.zeros(config.vocab_size).index_select(0, vocabulary)  # every id is a token
            extras.vocabulary = vocabulary[vocabulary < rows]
        if type(window) is not int or not 0 <= window < 2**31:
            raise IndexError
        extras.window = window
    except (RuntimeError, IndexError):
        raise UserError(f"{path} does not fit the drafter. Restore it, or delete it.") from None
    return extras.requires_grad_(False)
