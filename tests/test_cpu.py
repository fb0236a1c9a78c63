"""The C of cpu/ equals the Python that it stands for, or steps aside."""

import copy
import math
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import CPU, ROOT, forward, greedy, needs_gcc, tokens

import model
from beyond import calibrate, lookup
from beyond.extras import Extras
from beyond.pace import Costs, Pacer
from beyond.trees import TreeProposer
from cpu import kernel
from cpu.layers import TargetInC
from cpu.round import SamplerInC
from cpu.search import SearchInC
from drafter import Drafter, DrafterConfig
from formats.rope import Llama3Scaling
from model import Cache, Target, TargetConfig, causal
from sampler import Sampler
from speculative import Decoder, Proposer, ancestry

pytestmark = [needs_gcc, pytest.mark.usefixtures("pack_everything")]
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def random_shape(rng):
    g = rng.randint(1, 3)
    return {
        "vocab_size": rng.randint(9, 70), "width": rng.randint(4, 90), "context": 512,
        "mlp_width": rng.randint(1, 150), "layers": rng.randint(2, 3), "kv_heads": g,
        "heads": g * rng.randint(1, 4), "head_dim": 2 * rng.randint(1, 20),
        "rope_scaling": rng.choice([None, Llama3Scaling(8, 1, 4, 32)]),
    }  # fmt: skip


def with_twin(module):
    """A module with random weights that fit bfloat16, and the back end's copy."""
    for p in module.requires_grad_(False).parameters():
        p.copy_(p.normal_(*((1, 0.2) if p.dim() == 1 else (0, p.shape[1] ** -0.5))).bfloat16())
    return module, CPU.backend.network(copy.deepcopy(module))


def targets(rng, shape=None):
    family = {"qk_norm": rng.random() < 0.5, "qkv_bias": rng.random() < 0.5, "tied": False}
    return with_twin(Target(TargetConfig(**shape or random_shape(rng), **family)))


def forbid_python(monkeypatch):
    """By a function of torch's that the layers call: a patch of ours would count as an edit."""
    monkeypatch.setattr(model.F, "silu", None)


@pytest.mark.parametrize("seed", range(10))
def test_the_fused_layers_on_random_shapes(seed, lanes, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(rng.choice([1, 2, 5]))
    usual = {8: 64, 9: 128}.get(seed)  # attention is compiled apart for these
    plain, tuned = targets(rng, usual and random_shape(rng) | {"head_dim": usual})
    b, S, N = rng.randint(1, 3), rng.randint(1, 140), rng.randint(1, 30)
    text = torch.randint(plain.config.vocab_size, (b, S + N))
    ancestors = ancestry(torch.tensor([0] + [rng.randint(0, i) for i in range(N - 1)]))
    tree = torch.cat([torch.ones(N, S) > 0, ancestors, torch.zeros(N, 3) > 0], 1)
    gaps = (torch.rand(b, 1, S + 1) < 0.7) | (torch.arange(S + 1) == S)

    def passes(target):
        cache = Cache(target.config, S + N + 3, target.norm.weight, b)
        return (
            target(text, *causal(0, S + N, "cpu"), None, (1, 0, 1)),
            target(text[:, :S], *causal(0, S, "cpu"), cache),
            target(text[:, S:], S + ancestors.sum(1) - 1, tree, cache, (0,)),
            target(text[:, :1], gaps.sum(-1), gaps, cache, (), torch.tensor([S])),
            cache.store,
        )

    expected = passes(plain)
    forbid_python(monkeypatch)
    torch.testing.assert_close(passes(tuned), expected, atol=1e-4, rtol=1e-4)


def test_a_tokens_numbers_do_not_depend_on_its_pass():
    target = targets(random.Random(0))[1]
    text, cache = torch.randint(9, (1, 120)), Cache(target.config, 120, target.norm.weight)
    steps = [target(text[:, i : i + 1], *causal(i, i + 1, "cpu"), cache)[0] for i in range(120)]
    assert torch.cat(steps, 1).equal(target(text, *causal(0, 120, "cpu"))[0])


def test_nor_on_the_branches_that_it_does_not_see():
    target = targets(random.Random(1))[1]
    text, seen = torch.randint(9, (1, 60)), torch.rand(60) < 0.6
    mask = (torch.ones(60, 60).tril() > 0) & (seen | (torch.eye(60) > 0))
    among = target(text, seen.cumsum(0) - 1, mask)[0][:, seen]
    assert among.equal(target(text[:, seen], *causal(0, int(seen.sum()), "cpu"))[0])


def proposers(rng, kind, paced):
    """The same proposer in Python and in C, each with its own target."""
    shape = random_shape(rng) | {"vocab_size": rng.randint(30, 70)}
    config = DrafterConfig(
        **shape, flare=False, block=rng.randint(2, 7), taps=(0, 1), mask_id=3, target_layers=3,
        fusion=rng.choice(["fc", "mix"]), own_kv=rng.random() < 0.5,
    )  # fmt: skip
    vocabulary = torch.arange(0, config.vocab_size, 3)
    head_width = rng.randint(1, 50) * kind.endswith("head")
    extras = with_twin(Extras(config, vocabulary, head_width, kind == "lookup head"))
    drafters = with_twin(Drafter(config)) if kind != "lookup" else (None, None)
    size, use_lookup = rng.randint(2, 20), kind == "lookup" or rng.random() < 0.7
    costs = Costs(0.05, 0.01, {n: 1 + n / 100 for n in range(1, 21)})
    made, window = [], rng.choice([0, 1, 7])
    parts = zip(targets(rng, shape), drafters, extras, strict=True)
    for target, drafter, more in parts:
        more = more if head_width or kind == "vocabulary" else None
        made.append(
            TreeProposer(target, drafter, more, size, Pacer(costs) if paced else None, use_lookup)
        )
        made[-1].window = window
    made[1].frequent = CPU.backend.network(made[1].frequent)
    return made[0], SearchInC(made[1])


@pytest.mark.parametrize("kind", ["head", "lookup head", "vocabulary", "published", "lookup"])
@pytest.mark.parametrize("seed", range(4))
def test_the_search_in_c_finds_the_nodes_that_python_does(kind, seed, lanes, monkeypatch):
    rng, scores = random.Random(f"{kind} {seed}"), []

    def spy(frame, event, _):  # a patch of `choose_size` would count as an edit
        if event == "call" and frame.f_code is Pacer.choose_size.__code__:
            scores.append(frame.f_locals["scores"].tolist())

    torch.manual_seed(seed)
    torch.set_num_threads(rng.choice([1, 3]))
    in_python, in_c = proposers(rng, kind, paced=True)
    sampler = Sampler(0.9 * (seed % 2) * (kind != "published"))  # its noise is Python's alone
    prompt = [rng.randrange(8) for _ in range(rng.randint(1, 40))]
    decoders = [Decoder(p.target, p, sampler, 128) for p in (in_python, in_c)]
    assert tokens(decoders[1], prompt, 12) == tokens(
        Decoder(in_python.target, None, sampler), prompt, 12
    )
    for _ in range(4):
        prompt += [rng.randrange(8) for _ in range(3)]
        drafts = []
        for decoder in decoders:
            next(decoder.generate(prompt, 2))
            decoder.proposer.worth_drafting(None)
            with monkeypatch.context() as patch, torch.inference_mode():
                if decoder.proposer is in_c:
                    patch.setattr(lookup.F, "pad", None)  # which the Python search calls
                sys.setprofile(spy)
                drafts.append(
                    decoder.proposer.propose(decoder.text, decoder.length, torch.arange(100))
                )
                sys.setprofile(None)
        theirs, ours = ([s for s in found if s > 1e-6] for found in scores[-2:])
        assert ours == pytest.approx(theirs, rel=2e-3)
        assert in_c.pacer.levels == in_python.pacer.levels
        if all(a > 1.01 * b for a, b in zip(theirs, theirs[1:], strict=False)):  # no ties
            assert all(
                a[: len(ours)].equal(b[: len(ours)])
                for a, b in zip(*(d[:2] for d in drafts), strict=True)
            )
    if in_c.slots:
        known = [p.cache.store[..., : len(prompt), :] for p in (in_c, in_python)]
        torch.testing.assert_close(*known, atol=1e-4, rtol=1e-4)


def test_the_papers_drafter_runs_in_c_too(monkeypatch):
    found = []
    for tree in proposers(random.Random(1), "published", paced=False):
        decoder = Decoder(tree.target, Proposer(tree.target, tree.drafter))
        decoder.prefill([1, 2, 3, 4])
        found.append(decoder.proposer.fill_block(decoder.text, decoder.length, torch.arange(16)))
    forbid_python(monkeypatch)
    found[1] = decoder.proposer.fill_block(decoder.text, decoder.length, torch.arange(16))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_drafter_that_overflows_in_c_is_reported_and_harmless():
    plain, broken = proposers(random.Random(2), "head", paced=False)
    broken.drafter.norm.weight.fill_(math.nan)
    rounds = list(Decoder(broken.target, broken).generate([1, 2, 3], 9))
    assert [t for r in rounds for t in r.tokens] == greedy(plain.target, [1, 2, 3], 9)
    assert broken.state and not rounds[1].finite


@pytest.mark.parametrize("vocabulary", [1, 623, 625, 5000])
def test_the_noise_is_torchs_bit_for_bit(vocabulary):
    samplers = Sampler(0.7), SamplerInC.of(Sampler(0.7))
    for sampler in samplers:
        sampler.allocate(3, vocabulary, torch.empty(0))
        sampler.start(2**40, 1, 5)
        sampler.draw_until(8)
    assert samplers[0].noise.equal(samplers[1].noise)


def test_other_numbers_at_load_make_it_step_aside(monkeypatch, capsys):
    monkeypatch.setattr(model.F, "silu", torch.tanh)  # no function of ours has changed
    torch.testing.assert_close(*(forward(t, [1, 2])[0] for t in targets(random.Random(4))))
    assert "gives other numbers" in capsys.readouterr().err


def test_an_edited_search_is_what_runs(monkeypatch, capsys):
    target, calls, mix = targets(random.Random(5))[1], [], lookup.mix
    monkeypatch.setattr(lookup, "mix", lambda *a: calls.append(1) or mix(*a))
    tokens(Decoder(target, CPU.backend.search(TreeProposer(target, None), Sampler())), [1, 2, 1], 4)
    assert calls and "mix in beyond/lookup.py has been replaced" in capsys.readouterr().err


def test_c_never_sees_a_shape_that_it_does_not_expect():
    plain, target = targets(random.Random(6))
    text, like, wide = (
        torch.tensor([[1, 2]]),
        target.norm.weight,
        replace(target.config, head_dim=64),
    )
    for arguments in (
        (*causal(3, 5, "cpu"), Cache(target.config, 4, like)),  # past the cache's end
        (torch.tensor([-5, -4]), torch.ones(2, 4) > 0, Cache(target.config, 4, like)),
        (*causal(0, 2, "cpu"), Cache(wide, 4, like)),
        (*causal(0, 2, "cpu"), Cache(target.config, 4, like.double())),
        (*causal(0, 2, "cpu"), Cache(replace(target.config, layers=1), 4, like)),
        (*causal(0, 3, "cpu"), None),
        (*causal(0, 2, "cpu"), None, (7,)),
    ):
        with pytest.raises((RuntimeError, LookupError)) as expected:
            plain(text, *arguments)
        with pytest.raises(expected.type):
            target(text, *arguments)


def test_a_network_in_c_lends_out_no_layers_and_changes_no_module():
    plain = targets(random.Random(7))[0]
    before = [*plain.modules()], copy.deepcopy(plain.state_dict())
    assert type(network := CPU.backend.network(plain)) is TargetInC
    assert before[0] == [*plain.modules()]
    torch.testing.assert_close(CPU.backend.unpack(network).state_dict(), before[1], atol=0, rtol=0)
    for name in ("layers", "parameters", "register_forward_hook"):
        with pytest.raises(AttributeError, match="model.target"):
            getattr(network, name)


def test_the_library_is_compiled_once_and_again_if_damaged(monkeypatch):
    Path("cc").write_text(
        f'#!/bin/sh\necho >> {Path("calls").absolute()}\nexec cc "$@" -O0', encoding="utf-8"
    )
    monkeypatch.setenv("CC", "sh cc")
    monkeypatch.setenv("NANODFLASH_CACHE", "own")
    kernel.build.__wrapped__(4)
    (built,) = Path("own/kernels").glob("*.so")
    whole = built.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:8192] + bytes(4096) + whole[12288:]):
        built.unlink()  # this process has it mapped
        built.write_bytes(damaged)
        for _ in range(2):
            kernel.build.__wrapped__(4)
    assert Path("calls").read_text(encoding="utf-8") == "\n" * 3


@only_linux
@pytest.mark.parametrize(
    "compiler", ["gcc -fsanitize=address,undefined -fno-sanitize-recover=all", "clang"]
)
def test_under_the_sanitisers_and_with_clang(compiler):
    environment = os.environ | {"CC": compiler, "ASAN_OPTIONS": "detect_leaks=0"}
    if (lanes := kernel.native_lanes()) == 16 and "sanitize" in compiler:  # half as much to compile
        lanes, environment["ATEN_CPU_CAPABILITY"] = 8, "avx2"
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"there is no {compiler.split()[0]}")
    if "sanitize" in compiler:
        found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        if not Path(found).exists():
            pytest.skip("gcc has no libasan")
        environment["LD_PRELOAD"] = found
    chosen = f"(random_shapes or finds_the_nodes) and [{lanes}- or bit_for_bit or wild_weight"
    files = __file__, ROOT / "tests/test_round.py"
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:xdist", *files, "-k", chosen]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_timings_from_a_busy_machine_are_taken_again():
    taken = []

    def remembered(probe):
        return calibrate.remembered(
            "x", lambda: taken.append(1) or len(taken), False, lambda: probe
        )

    assert [remembered(probe) for probe in (0.02, 0.019, 0.01, 0.02, 0.01)] == [1, 1, 2, 2, 2]


@only_linux
def test_waiting_threads_sleep_even_if_torch_was_imported_first():
    """By the count of times that they give up their cores, which spinning threads do not."""
    program = """
import resource, sys, time, torch
from support.runtime import Runtime
torch.set_num_threads(2)
Runtime.choose("cpu", threads=2)
time.sleep(0.2)
x, before = torch.ones(2**17), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
for _ in range(200):
    x.add_(1), sum(range(10000))
print(torch.get_num_threads(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)"""
    environment = {k: v for k, v in os.environ.items() if "OMP" not in k}
    out = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment)
    threads, sleeps = map(int, out.split())
    assert threads == 2 and sleeps > 100
