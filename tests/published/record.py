"""Writes the fixtures of this folder: tiny random drafters, and their makers' own logits.

pip install --no-deps nemo-automodel==0.7.0 speculators==0.9.0
pip install loguru pydantic-settings
python tests/published/record.py

Each drafts once for the random target of `target.safetensors`, from the last of its tokens.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

HERE, V, H, S = Path(__file__).parent, 48, 16, 11
SHAPE = {"vocab_size": V, "hidden_size": H, "intermediate_size": 24, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
YARN = {"rope_type": "yarn", "rope_theta": 150, "factor": 32, "truncate": False}
YARN |= {"original_max_position_embeddings": 64, "beta_fast": 4, "beta_slow": 1}


def randomised(model):
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.dim() == 1), 0.4)
    return model.eval()


def keep(name, config, tensors, logits):
    (HERE / name).mkdir(exist_ok=True)
    (HERE / name / "config.json").write_text(json.dumps(config) + "\n", encoding="utf-8")
    save_file({k: x.clone() for k, x in tensors.items()}, HERE / name / "model.safetensors")
    given[name] = logits.clone()


def block(rows):
    return torch.tensor([[given["text"][S], *[5] * (rows - 1)]]), torch.arange(S + rows)[None]


def zlab(name, **more):
    from dflash.model import DFlashDraftModel

    section = {"mask_token_id": 5, "target_layer_ids": [0, 1]}
    config = Qwen3Config(**SHAPE, **more, num_target_layers=3, block_size=5, dflash_config=section)
    model, (ids, positions) = randomised(DFlashDraftModel(config)), block(5)
    embedded = given["embedding"][ids] * more.get("input_embedding_scale", 1)
    hidden = model(positions, None, embedded, given["features"][None, :S].flatten(2))
    logits = model.compute_logits(hidden[0, 1:], lambda h: h @ given["head"].T)
    keep(name, config.to_diff_dict(), model.state_dict(), logits)


def deepspec(name, rank):
    from nemo_automodel.components.speculative.dspark.draft_qwen3 import Qwen3DSparkModel

    heads = {"markov_rank": rank, "markov_head_type": "vanilla", "enable_confidence_head": True}
    heads |= {"confidence_head_with_markov": rank > 0, "architectures": ["Qwen3DSparkModel"]}
    more = {"target_layer_ids": [0, 1], "mask_token_id": 5, "num_anchors": 1, "block_size": 4}
    config = Qwen3Config(**SHAPE, **heads, **more, num_target_layers=3)
    model, (ids, positions) = randomised(Qwen3DSparkModel(config)), block(4)
    hidden = model._forward_backbone(
        position_ids=positions,
        attention_mask=torch.zeros(1, 1, 4, S + 4),
        noise_embedding=model.embed_tokens(ids),
        target_hidden_states=given["features"][None, :S].flatten(2),
    )
    bare = model.compute_logits(hidden)
    _, logits = model.sample_draft_tokens(bare, first_prev_token_ids=ids[:, 0])
    keep(name, config.to_diff_dict(), model.state_dict(), logits[0])


def speculators(name, kind, tokens, layers, **more):
    from speculators.models import dflash, dspark

    module, prefix = {"dflash": (dflash, "DFlash"), "dspark": (dspark, "DSpark")}[kind]
    inner = Qwen3Config(**SHAPE, **layers, attn_implementation="eager")
    more |= {"block_size": 4, "aux_hidden_state_layer_ids": [1, 2], "mask_token_id": 5}
    config = getattr(module, f"{prefix}SpeculatorConfig")(
        transformer_layer_config=inner, draft_vocab_size=tokens, **more
    )
    config.transformer_layer_config._attn_implementation = "eager"
    model = randomised(getattr(module, f"{prefix}DraftModel")(config))
    model.embed_tokens.weight.copy_(given["embedding"])
    ids = torch.randperm(V)[:tokens].sort().values
    model.lm_head.weight.copy_(given["head"][ids])
    if tokens < V:
        model.load_vocab_mappings(torch.isin(torch.arange(V), ids), ids - torch.arange(tokens))
    text, features = given["text"][None], given["features"][None].flatten(2)
    anchor = torch.arange(text.shape[1])[None] == S
    inputs = features, text, anchor.float(), features[..., :H], torch.zeros_like(text)
    logits = model._backbone_forward(*inputs, max_anchors=1)[1][0]
    logits, previous = logits[0 if config.sample_from_anchor else 1 :], text[0, S]
    for row in logits if kind == "dspark" else ():
        row += model.markov_head.block_bias(prev_token_ids=previous, hidden_states=None)
        previous = ids[row.argmax()]
    stored = {k: x for k, x in model.state_dict().items() if k not in model._keys_to_ignore_on_save}
    keep(name, config.to_dict(), stored, logits)


if __name__ == "__main__":
    for name in [
        "openai",
        "openai.types.chat",
        "openai.types.completion",
        "datasets",
        "hs_connectors",
    ]:
        sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())
    torch.manual_seed(0), torch.set_grad_enabled(False)
    given = {"embedding": torch.randn(V, H), "head": torch.randn(V, H)}
    given |= {"text": torch.randint(V, (S + 9,)), "features": torch.randn(S + 9, 2, H)}
    zlab("biases", attention_bias=True, rope_parameters=YARN, max_position_embeddings=2048)
    gemma = {"final_logit_softcapping": 3.0, "output_multiplier": 0.5, "input_embedding_scale": 4.0}
    zlab("sliding", **SLIDING, sliding_window=6, **gemma)
    zlab("sliding-both-ways", **SLIDING, sliding_window=3, is_causal=False)
    zlab("causal", is_causal=True)
    deepspec("dspark", 4), deepspec("shifted", 0)
    speculators("speculators", "dflash", V, SLIDING | {"sliding_window": 32})
    speculators("speculators-dspark", "dspark", 20, {}, markov_rank=4)
    save_file(given, HERE / "target.safetensors")
