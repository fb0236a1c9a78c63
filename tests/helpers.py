import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baselines.eagle3 import Eagle3, eagle_config
from beyond.extras import Extras
from drafter import Drafter, DrafterConfig
from formats.checkpoint import load_drafter, load_target
from formats.configs import read_target_config
from formats.hub import find_folder
from model import StackConfig, Target, TargetConfig, causal
from speculative import Draft, Proposer
from support.runtime import Runtime
from trainer import setup
from trainer.runs import Run

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
SHARED = ROOT.parent / "shared"
FOLDERS = [path.parent.name for path in ROOT.glob("*/__init__.py")]
MODULES = [path.stem for path in ROOT.glob("*.py")] + FOLDERS
CPU = Runtime.choose("cpu")
HAS_COMPILER = sys.platform != "win32" and bool(shutil.which("cc")) and os.getenv("CC") != "false"
needs_gcc = pytest.mark.skipif(not HAS_COMPILER, reason="needs Linux or macOS, and a C compiler")
# A training run of a second or two.
TINY = ("--target", REFERENCE / "target", "--samples", 8, "--response-tokens", 12, "--length", 64)
TINY += ("--batch", 4, "--anchors", 4, "--exam", 2)


def stack(vocab=32, **changes):
    shape = {"width": 16, "mlp_width": 24, "layers": 3, "heads": 4, "kv_heads": 2, "head_dim": 4}
    return asdict(StackConfig(vocab_size=vocab, context=256, **shape)) | changes


def tiny_target(vocab=32, dtype=torch.float64, **changes):
    """Untied and with strong layers, so that its text depends on the context and does not loop."""
    target = Target(TargetConfig(**stack(vocab, tied=False, **changes)))
    for parameter in target.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=0.4)
    return target.to(dtype).requires_grad_(False)


def tiny_drafter(target, block=4, flare=True, mask_id=0):
    shape = stack(target.config.vocab_size, layers=2)
    config = DrafterConfig(
        **shape, flare=flare, block=block, taps=(0, 1), mask_id=mask_id, target_layers=3
    )
    return Drafter(config).to(target.norm.weight).requires_grad_(False)


def tiny_eagle(target, block=4, step=2):
    vocabulary = torch.arange(0, target.config.vocab_size, step)
    eagle = Eagle3(eagle_config(target.config, block), vocabulary)
    for parameter in eagle.parameters():
        torch.nn.init.normal_(parameter, float(parameter.dim() == 1), 0.3)
    return eagle.to(target.norm.weight).requires_grad_(False)


def tiny_extras(drafter):
    extras = Extras(drafter.config, torch.arange(0, drafter.config.vocab_size, 2), 8, True)
    torch.nn.init.normal_(extras.head.gate)
    extras.head.up.reset_parameters()
    torch.nn.init.normal_(extras.head.down.weight)
    return extras.to(drafter.norm.weight).requires_grad_(False)


def reference(kind, runtime=CPU):
    target = load_target(REFERENCE / "target", runtime)
    return target, load_drafter(REFERENCE / kind, target.config, runtime)


def recorded():
    return json_lines((REFERENCE / "expected.jsonl").read_text(encoding="utf-8"))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@torch.no_grad()
def forward(target, ids, taps=()):
    """Logits and features of a whole text, with no cache."""
    device = target.norm.weight.device
    hidden, features = target(
        torch.tensor([ids], device=device), *causal(0, len(ids), device), taps=taps
    )
    return target.lm_head(hidden)[0], features[0]


def greedy(target, prompt, count):
    """Decoding at its most naive: no cache, no rounds."""
    text = list(prompt)
    while len(text) < len(prompt) + count:
        text.append(int(forward(target, text)[0][-1].argmax()))
        if text[-1] in target.config.stop_ids:
            break
    return text[len(prompt) :]


def tokens(decoder, *arguments):
    return [token for gained in decoder.generate(*arguments) for token in gained.tokens]


class Scripted(Proposer):
    """Drafts a chain from a given text, right or wrong."""

    def __init__(self, text, block):
        self.script, self.size, self.taps = torch.tensor(text + [0] * block), block, ()

    def allocate(self, capacity):
        pass

    def observe(self, features, positions):
        pass

    def propose(self, text, length, keys):
        drafts = self.script[length + 1 : length + self.size]
        parents = (keys[: self.size] - 1).clamp(min=0)
        return Draft(torch.cat([text[length], drafts]), parents, torch.tensor(True))


def at_step(monkeypatch, step, action):
    record = Run.record

    def hooked(self, *figures):
        if self.step == step:
            action(self)
        record(self, *figures)

    monkeypatch.setattr(Run, "record", hooked)


def edit_json(path, **changes):
    values = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps(values), encoding="utf-8")


def weights(folder, name="model.safetensors"):
    return {key: tensor.clone() for key, tensor in load_file(Path(folder, name)).items()}


def same_tensors(one, other):
    return one.keys() == other.keys() and all(one[key].equal(other[key]) for key in one)


def official_keys(layers, flare):
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + ["self_attn.q_norm", "self_attn.k_norm"]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    parts += ["input_layernorm", "post_attention_layernorm"]
    parts += ["self_attn.k_proj_target", "self_attn.v_proj_target"] * flare
    keys = {f"layers.{i}.{part}.weight" for i in range(layers) for part in parts}
    return keys | {
        "hidden_norm.weight",
        "norm.weight",
        "layer_fusion_weights" if flare else "fc.weight",
    }


def copy_source(to, without=()):
    to.mkdir(exist_ok=True)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, to)
    for name in {*FOLDERS} - {*without}:
        shutil.copytree(ROOT / name, to / name)
    return to


def rewrite(folder, change):
    """Changes the tensors of a model's folder."""
    change(tensors := weights(folder))
    save_file(tensors, Path(folder, "model.safetensors"))


def settled(flags):
    """The flags and the runtime that train.py would go on with."""
    runtime = flags.runtime()
    flags, start = setup.read_start(flags, runtime.world)
    config = read_target_config(find_folder(start.target))
    return setup.settle(flags, start, config, setup.budget(flags, start, 0), runtime)
