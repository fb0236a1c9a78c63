"""An edit either runs, or cannot matter: with the C at hand, all is as it is with `tune=False`."""
# ruff: noqa: E501

import functools
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    MODULES,
    REFERENCE,
    ROOT,
    copy_source,
    needs_gcc,
    recorded,
    reference,
    tiny_extras,
)

from formats.checkpoint import drafter_files
from formats.hub import BUNDLED
from support.files import write_files

pytestmark = needs_gcc
PROMPT = recorded()[0]["prompt_ids"]
EAGLE = ROOT / "tests/released/e1ab0c2/run/eagle3"


def ours():
    return [name for name in sys.modules if name.split(".")[0] in MODULES]


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A copy of the source, and the reference drafter with every extension."""
    root = copy_source(tmp_path_factory.mktemp("clone"))
    torch.manual_seed(0)
    extras = tiny_extras(drafter := reference("dflare")[1])
    extras.head.down.weight.mul_(0.2)
    write_files(
        root / "drafter",
        drafter_files(drafter, extras, Path(), str(REFERENCE / "target"), False, torch.bfloat16),
    )
    return root


@pytest.fixture
def imported(clone, monkeypatch):
    """Imports the copy afresh, with one piece of a file replaced, or with more at its end."""
    for name in ours():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(clone)
    touched = []

    def rewrite(file, text):
        modified = (clone / file).stat().st_mtime + 2  # or else cached bytecode may be taken
        (clone / file).write_text(text, encoding="utf-8")
        os.utime(clone / file, (modified, modified))

    def call(file=None, old="", new=""):
        for name in ours():
            del sys.modules[name]
        if file:
            source = (ROOT / file).read_text(encoding="utf-8")
            assert not old or source.count(old) == 1
            touched.append(file)
            rewrite(file, source.replace(old, new) if old else source + new)
        for name in ("sample", "cpu.backend", "beyond.engine"):
            importlib.import_module(name)
        code = SimpleNamespace(**{name.rpartition(".")[2]: sys.modules[name] for name in ours()})
        code.packing.SMALLEST = 0
        costs = code.pace.Costs(0.02, 0.002, {n: 1 + n / 200 for n in range(1, 17)})
        code.engine.Engine.costs = lambda *_: costs
        code.load = functools.partial(
            code.sample.load, REFERENCE / "target", drafter=clone / "drafter", device="cpu"
        )
        return code

    yield call
    for name in ours():
        del sys.modules[name]
    for file in touched:
        rewrite(file, (ROOT / file).read_text(encoding="utf-8"))


def run(model, temperature=0.0, prompt=PROMPT):
    rounds = model.rounds(prompt, max_new_tokens=12, temperature=temperature, seed=1)
    return [(gained.tokens, gained.draft, gained.parents) for gained in rounds]


def notes(capsys):
    return re.findall("(.*) in Python", capsys.readouterr().err)


def in_c(model):
    proposer = model.decoder.proposer
    parts = {"target": model.decoder.target, "drafter": proposer.drafter, "search": proposer}
    return {name for name, part in parts.items() if type(part).__name__.endswith("InC")}


FILL_BLOCK = """    def fill_block(self, *arguments):
        return super().fill_block(*arguments).flip(0)

    def noise_weight("""
LONG_PASSES = """    def __call__(self, x, *rest):
        return super().__call__(x, *rest) * (0.5 if x.shape[1] > 8 else 1)

    def forward(self, x: Tensor, *attention_args"""
MASK_AGAIN = """
def block_mask(positions, S, B):
    return (torch.arange(S + B) >= S).repeat(1, B, 1)
"""
SUBCLASS = """
class Candidates(Candidates):
    def predict(self, slot, previous):
        return super().predict(slot, previous).roll(1, -1)
"""
HEADS_AGAIN = """
class InjectedAttention(InjectedAttention):
    def heads(self, projection, x):
        return super().heads(projection, x).flip(1)
"""
# What is edited: the file, the old text (or none, to add at the end), and the new.
SOURCE_EDITS = {
    "target: activation": ("model.py", "F.silu(gate)", "F.relu(gate)"),
    "target: added method": ("model.py", "    def forward(self, x: Tensor, *attention_args", LONG_PASSES),
    "target: RoPE": ("model.py", "x * self.cos, swapped", "x * self.cos, -swapped"),
    "target: attention": ("model.py", "(grouped, k, v, self.bias)", "(grouped, k, v, self.bias, scale=0.02)"),
    "target: late rows of the cache": ("model.py", "values.index_copy_(2, rows, v)", "values.index_copy_(2, rows, v * (rows < 9)[:, None])"),
    "target: patched at the end": ("model.py", "", "MLP.__call__ = lambda m, x: m.forward(x) * (x.shape[1] < 9)\n"),
    "drafter: attention": ("drafter.py", "torch.cat([context_v, v], 2)", "torch.cat([-context_v, v], 2)"),
    "drafter: mask": ("drafter.py", "key < anchor\n", "key < anchor - 9\n"),
    "drafter: fusion": ("drafter.py", "self.layer_fusion_weights.softmax(-1)", "(-9 * self.layer_fusion_weights).softmax(-1)"),
    "drafter: injection": ("drafter.py", "return rotate(self.k_norm(k)), v", "return self.k_norm(k), v"),
    "drafter: block": ("drafter.py", "slots == 0, anchors", "slots >= 0, anchors"),
    "drafter: subclass": ("drafter.py", "", HEADS_AGAIN),
    "search: added fill_block": ("beyond/trees.py", "    def noise_weight(", FILL_BLOCK),
    "search: block_mask defined twice": ("speculative.py", "", MASK_AGAIN),
    "search: another import": ("beyond/trees.py", "import torch.nn.functional as F", "from types import SimpleNamespace\nF = SimpleNamespace(linear=lambda h, w, b: h @ w.T * 3 + b)"),
    "search: subclass": ("beyond/trees.py", "", SUBCLASS),
    "search: observe": ("speculative.py", "self.cache.write(layer, positions, k, v)", "self.cache.write(layer, positions, k, -v)"),
    "search: lookup": ("beyond/lookup.py", "index_add_(1, columns, shares)", "index_add_(1, columns, shares * 0)"),
    "search: head": ("beyond/extras.py", "hidden + self.down(", "hidden - 9 * self.down("),
    "search: pacer": ("beyond/pace.py", "not scores[0].item() > self.least_score()", "True"),
    "sampler: perturb": ("sampler.py", "alpha=self.temperature)", "alpha=-self.temperature)"),
    "sampler: uniform defined twice": ("sampler.py", "", "Sampler.uniform = lambda self, out, seed: out.fill_(0.5)\n"),
    "eagle: layer": ("baselines/eagle3.py", "x = states + self.self_attn", "x = -states + self.self_attn"),
    "eagle: added method": ("baselines/eagle3.py", "    def inputs(", "    def __call__(self, e, s, at):\n        return self.forward(e, s, at) * (1 if s.shape[1] == 3 else -1)\n\n    def inputs("),
}  # fmt: skip
UNEDITED = {}


@pytest.mark.parametrize("name", SOURCE_EDITS)
def test_an_edit_to_the_source_is_what_runs(name, imported, capsys):
    part = name.split(":")[0]
    options = {"drafter": EAGLE, "tree_size": 5} if part == "eagle" else {}
    warmth = 1.5 * (part == "sampler")
    if part not in UNEDITED:
        UNEDITED[part] = run(imported().load(**options), warmth)
        assert not notes(capsys)
    code = imported(*SOURCE_EDITS[name])
    model, plain = code.load(**options), code.load(**options, tune=False)
    assert run(model, warmth) == run(plain, warmth) != UNEDITED[part]
    assert run(model, warmth / 2) == run(plain, warmth / 2)  # which may make another decoder
    assert len(notes(capsys)) == 1
    kept = {"target": set(), "sampler": {"target", "drafter", "search"}}.get(part, {"target"})
    assert in_c(model) == kept


def flipped(method):
    return functools.wraps(method)(lambda *arguments: method(*arguments).flip(0))


def rolled(code):
    class Sub(code.trees.Candidates):
        def predict(self, slot, previous):
            return super().predict(slot, previous).roll(1, -1)

    return Sub


def subclassed(proposer):
    kind = type(proposer)
    proposer.__class__ = type("Sub", (kind,), {"fill_block": flipped(kind.fill_block)})


def spoil_writes(cache):
    write = cache.write
    cache.write = lambda layer, rows, k, v: write(layer, rows, k, -v)


def anchors_only(anchor, query, key, S, B):
    return (key >= S) & (anchor + query >= 0)


def replace(owner, name, wrap):
    setattr(owner, name, wrap(getattr(owner, name)))


# Each is given the modules, and a model that has already answered.
REPLACEMENTS = {
    "target: method": lambda c, m: setattr(c.model.MLP, "forward", lambda _, x: x),
    "target: added method": lambda c, m: setattr(c.model.MLP, "__call__", lambda s, x: s.forward(x) * (x.shape[1] == 3)),
    "target: own method": lambda c, m: setattr(m.target.layers[1].mlp, "forward", lambda x: x),
    "drafter: function": lambda c, m: setattr(c.drafter, "sees", anchors_only),
    "drafter: code, as %autoreload does": lambda c, m: setattr(c.drafter.sees, "__code__", anchors_only.__code__),
    "drafter: class": lambda c, m: setattr(type(m.drafter), "fuse", lambda d, f: [f[:, :, 0]] * d.config.layers),
    "drafter: own method": lambda c, m: setattr(m.drafter, "fuse", lambda f: [f[:, :, 0]] * m.drafter.config.layers),
    "target: accept": lambda c, m: setattr(c.speculative, "accept", lambda d, a, x: (torch.arange(len(x)), torch.tensor([1]))),
    "target: hooked head": lambda c, m: m.target.lm_head.register_forward_hook(lambda *a: -a[2]),
    "target: hooked table": lambda c, m: m.target.embed_tokens.register_forward_hook(lambda *a: -a[2]),
    "target: pre-hook": lambda c, m: m.target.layers[0].mlp.register_forward_pre_hook(lambda _, x: -x[0]),
    "target: module": lambda c, m: setattr(m.target.layers[0], "mlp", torch.nn.Tanh()),
    "search: method": lambda c, m: replace(c.trees.TreeProposer, "fill_block", flipped),
    "drafter: hook": lambda c, m: m.drafter.layers[0].mlp.register_forward_hook(lambda *a: -a[2]),
    "search: class": lambda c, m: setattr(c.trees, "Candidates", rolled(c)),
    "search: imported name": lambda c, m: replace(c.speculative, "block_mask", lambda f: lambda at, S, B: f(at - 9, S, B)),
    "sampler: perturb": lambda c, m: setattr(c.sampler.Sampler, "perturb", lambda _, x, at: -x),
    "sampler: uniform": lambda c, m: setattr(c.sampler.Sampler, "uniform", lambda _, x, s: x.fill_(0.5)),
}  # fmt: skip


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_replacement_after_loading_is_what_runs(name, imported, capsys):
    found, warmth = [], 1.5 * name.startswith("sampler")
    for tune in (True, False):
        model = (code := imported()).load(tune=tune)
        before = run(model, warmth)
        run(model, warmth, [1])  # so that nothing of the prompt stays in the caches
        REPLACEMENTS[name](code, model)
        found.append(run(model, warmth))
        assert found[-1] == run(model, warmth) != before
        assert len(notes(capsys)) == tune
        assert not tune or name.startswith("target") or "target" in in_c(model)
    assert found[0] == found[1]


def test_a_replacement_is_seen_before_the_guard_is_imported_and_forgotten_once_undone(imported):
    early = "from beyond import trees\nfrom speculative import Proposer\ntrees.TreeProposer.fill_block = "
    early += "lambda *a: Proposer.fill_block(*a).flip(0)\nfrom errors import UserError, deferred"
    before = run(imported().load())
    code = imported("sample.py", "from errors import UserError, deferred", early)
    model = code.load()
    assert run(model) == run(code.load(tune=False)) != before
    del code.trees.TreeProposer.fill_block
    assert run(model) == before and in_c(model) == {"target", "drafter", "search"}


def test_the_engine_takes_the_proposer_that_it_is_given(imported):
    before = run((code := imported()).load())
    fill_block = flipped(code.trees.TreeProposer.fill_block)
    code.engine.TreeProposer = type("Mine", (code.trees.TreeProposer,), {"fill_block": fill_block})
    assert run(code.load()) == run(code.load(tune=False)) != before


BY_HAND = {
    "own method": lambda d: replace(d.proposer, "fill_block", flipped),
    "its class": lambda d: replace(type(d.proposer), "propose", lambda f: lambda *a: f(*a)),
    "subclass": lambda d: subclassed(d.proposer),
    "pacer": lambda d: setattr(d.proposer.pacer, "too_unlikely", lambda _: True),
    "cache": lambda d: spoil_writes(d.cache),
    "drafter's cache": lambda d: spoil_writes(d.proposer.cache),
    "head": lambda d: setattr(d.proposer, "head", None),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_change_to_the_decoder_is_never_passed_by_in_silence(name, imported, capsys):
    run(model := imported().load())
    assert "warning" not in capsys.readouterr().err
    BY_HAND[name](model.decoder)
    run(model)
    assert "Patch the class in its own file, or load with tune=False" in capsys.readouterr().err


def test_with_no_tune_a_change_to_the_decoder_runs(imported, capsys):
    before = run(model := imported().load(tune=False))
    BY_HAND["own method"](model.decoder)
    assert run(model) != before and "warning" not in capsys.readouterr().err
    run(model, 0.5)
    assert "a new decoder lacks it" in capsys.readouterr().err


HARMLESS = {
    "comment": ("model.py", "        x = x + self.self", "        # attention\n\n        x = x + self.self"),
    "docstring": ("model.py", "        gate, up = ", '        """SwiGLU."""\n        gate, up = '),
    "layout": ("drafter.py", "before_anchor = key < anchor", "before_anchor = (\n key<anchor\n)"),
    "speculate": ("speculative.py", "    def read(tokens", "    raise SystemExit\n\n    def read(tokens"),
}  # fmt: skip


@pytest.mark.parametrize("name", HARMLESS)
def test_what_cannot_matter_keeps_the_c(name, imported, capsys):
    run(model := imported(*HARMLESS[name]).load(), 0.7)
    assert in_c(model) == {"target", "drafter", "search"} and not notes(capsys)


def test_on_smollm2_an_edited_search_runs_and_the_target_stays_in_c(imported, smol, capsys):
    code = imported(*SOURCE_EDITS["search: added fill_block"])
    found = [code.sample.load(smol, BUNDLED, device="cpu", tree_size=4, tune=x) for x in (1, 0)]
    assert run(found[0]) == run(found[1])
    assert in_c(found[0]) == {"target"} and len(notes(capsys)) == 1


def test_the_compilers_first_error_is_shown(imported, capsys):
    model = imported("cpu/layer.c", "", "int broken(void) { return }\n").load(drafter="none")
    err = capsys.readouterr().err
    assert re.search(r"layer\.c:\d+:\d+: error", err) and "no C compiler" not in err and run(model)


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_the_hashes_are_the_same_on_every_python(version):
    from support import release

    found = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python")]
    if not (python := next(iter(found), shutil.which(f"python{version}"))):
        pytest.skip(f"there is no Python {version}")
    program = "from __future__ import annotations\nimport ast, functools, hashlib, re, sys\n"
    program += inspect.getsource(release._syntax) + inspect.getsource(release.digest)
    program += "print(*(digest(open(f, encoding='utf-8').read()) for f in sys.argv[1:]))"
    files = [ROOT / name for name in release.sealed()]
    found = subprocess.check_output([python, "-c", program, *files], text=True).split()
    assert found == list(release.sealed().values())
