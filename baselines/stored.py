"""Reads and writes an EAGLE-3 drafter's folder, under its authors' names for keys and tensors."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from baselines.eagle3 import Eagle3, eagle_config
from baselines.stepwise import StepConfig
from errors import UserError, note
from formats import weights
from formats.configs import Config, read_stack, stack_json
from model import Target, TargetConfig
from support.files import Writer, json_file, tensor_file
from support.flags import MAX_BLOCK

_TAPS = "eagle_aux_hidden_state_layer_ids"


def eagle_files(drafter: Eagle3, ours: dict[str, object], dtype: torch.dtype) -> dict[str, Writer]:
    """EAGLE-3's own layout. The target's id of logit i is i + d2t[i], and t2d marks those ids."""
    config, ids = drafter.config, drafter.vocabulary.cpu()
    tensors = weights.stored_tensors(drafter)
    tensors["fc.weight"] = tensors["fc.weight"] * drafter.scales.repeat_interleave(config.width)
    tensors = weights.in_dtype(tensors, dtype) | {"d2t": ids - torch.arange(len(ids))}
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), ids)
    values = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    values |= stack_json(config, str(dtype).removeprefix("torch."))
    ours = ours | {"block_size": config.block}
    more = {"draft_vocab_size": len(ids), "tie_word_embeddings": False, "nanodflash": ours}
    more[_TAPS] = [tap + 1 for tap in config.taps]
    return {"model.safetensors": tensor_file(tensors), "config.json": json_file(values | more)}


def read_eagle_config(folder: Path, target: TargetConfig) -> StepConfig:
    values = Config(folder / "config.json")
    inner = Config(values.path, values.section("eagle_config"))
    for each in (values, inner):
        each.refuse_other_networks("draft_vocab_size", _TAPS)
    block = Config(values.path, values.section("nanodflash")).integer("block_size", 8, 2, MAX_BLOCK)
    config = eagle_config(target, block, **read_stack(values, None))
    # At the top, vLLM counts the layers' inputs. In the section, SGLang counts outputs, as we do.
    inputs = values.integers(_TAPS, max(2, target.layers), 1)
    taps = {tuple(i - 1 for i in inputs), inner.integers(_TAPS, target.layers - 1)} - {()}
    if len(taps) > 1 or any(len(each) != 3 for each in taps):
        values.refuse(f"any choice of taps but one list of three ({_TAPS})")
    config = replace(config, taps=taps.pop()) if taps else config
    if (config.width, config.vocab_size) != (target.width, target.vocab_size):
        raise UserError(f"{folder} drafts for another target. Pass its own as --target.")
    return config


def load_eagle(folder: Path, config: StepConfig, like: Tensor) -> Eagle3:
    stored = weights.read_index(folder).items()
    index = {re.sub(r"^layers\.0\.", "midlayer.", name): entry for name, entry in stored}
    index.pop("embed_tokens.weight", None)
    count = Config(folder / "config.json").integer("draft_vocab_size", config.vocab_size)
    ids = weights.pop_vocabulary(folder, index, count, config.vocab_size)
    with weights.without_weights():
        drafter = Eagle3(config, ids)
    drafter.vocabulary, drafter.scales = ids.to(like.device), like.new_ones(drafter.scales.shape)
    return weights.fill(drafter, folder, index, like)


def check_embeddings(folder: Path, target: Target) -> None:
    """Some folders hold a copy of the target's, which is not loaded."""
    if "embed_tokens.weight" in (index := weights.read_index(folder)):
        own, ours = weights.read_tensor(index, "embed_tokens.weight"), target.embed_tokens.weight
        if own.shape != ours.shape or not own.to(ours).allclose(ours, 1e-2, 1e-4):
            note(f"warning: {folder} has embeddings of its own, but gets the target's")
