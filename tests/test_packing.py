"""Each packed kernel gives F.linear's answer, and whatever is missing is done without."""

import ctypes
import random
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, HAS_COMPILER, needs_gcc

from cpu import kernel, packing
from cpu.kernel import Prefetching
from cpu.packing import Half, Single
from formats.checkpoint import load_target

X86 = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


BITS = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("bits, theirs", [*zip(BITS, (Half, Half, Single), strict=True)])
def test_packing_changes_no_weight_and_falls_back(bits, theirs, monkeypatch):
    linear, x = torch.nn.Linear(256, 256).to(bits).float(), torch.randn(1, 3, 256)
    packed, works = packing.pack(linear), packing.works
    monkeypatch.setattr(packing, "works", lambda kind: kind is not Prefetching and works(kind))
    torchs = packing.pack(linear)
    if HAS_COMPILER:  # whatever the probe says
        assert packed.packed.dtype == bits and packed.unpack().equal(linear.weight)
    assert isinstance(torchs, theirs) or not X86
    for layer in (packed, torchs):
        torch.testing.assert_close(layer(x), linear(x), atol=1e-5, rtol=0)
    monkeypatch.setattr(packing, "works", lambda kind: False)
    assert packing.pack(linear) is linear


@needs_gcc
def test_every_float16_is_widened_exactly_and_nothing_else_is_taken_for_one(lanes):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weight = every[every.isfinite(), None].float()
    layer = Prefetching(weight, None)
    assert layer.packed.dtype == torch.float16 and layer(torch.ones(1, 1)).equal(weight.T)
    for value in (2**-25 + 2**-40, 65505, 1e38):
        assert Prefetching(torch.full((1, 1), float(value)), None).packed.dtype == torch.float32


@needs_gcc
@pytest.mark.parametrize("bits", BITS)
def test_our_kernel_on_random_shapes_and_thread_counts(lanes, bits):
    rng = random.Random(lanes)
    for rows in (*range(20), 131):
        torch.set_num_threads(rng.choice([1, 3]))
        inputs, outputs = rng.randint(1, 200), rng.randint(1, 160)
        weight, bias = torch.randn(outputs, inputs).to(bits).float(), torch.randn(outputs)
        x = torch.randn(inputs, rows).T  # not contiguous
        layer = Prefetching(weight, bias)
        assert layer.unpack().equal(weight)
        expected = F.linear(x.double(), weight.double(), bias.double()).float()
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-5)
        fetching = ctypes.c_int.in_dll(kernel.build(lanes), "fetching")
        before, fetching.value = layer(x), 1 - fetching.value
        assert layer(x).equal(before)
        assert layer(x[-1:]).equal(layer(x)[-1:])  # a row rounds the same alone as among others


@needs_gcc
@pytest.mark.parametrize("width", [1, 7, 64, 577])
def test_a_quicker_norm_is_torchs(width):
    norm = torch.nn.RMSNorm(width, 1e-5).requires_grad_(False)
    norm.weight.normal_()
    x = (torch.randn(2, width, 4) * torch.tensor([0, 1e-3, 1, 1e4])).mT  # not contiguous
    torch.testing.assert_close(kernel.Norm(norm)(x), norm(x))


def test_copies_in_huge_pages_keep_their_values(monkeypatch):
    monkeypatch.setattr(kernel, "SLAB", 4096)
    monkeypatch.setattr(kernel, "slabs", [])
    originals = [torch.randn(32, n).bfloat16().T for n in (1, 31, 32, 1, 200, 64, 3)]
    copies = [kernel.huge_empty(x.dtype, *x.shape).copy_(x) for x in originals]
    assert all(c.is_contiguous() and c.equal(x) for c, x in zip(copies, originals, strict=True))


@needs_gcc
def test_our_kernel_takes_only_what_it_can_read():
    layer = Prefetching(torch.ones(32, 8), None)
    for x in (torch.ones(2, 7), torch.ones(2, 8).half(), torch.ones(2, 8, device="meta")):
        with pytest.raises(RuntimeError, match="float32 rows of 8"):
            layer(x)


@pytest.mark.parametrize("compiler", ["false", "true", "no-such-compiler", "'"])
def test_with_no_working_compiler_torchs_kernels_stand_in(compiler, monkeypatch, capsys):
    packing._miss_the_compiler.cache_clear()
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(kernel, "build", kernel.build.__wrapped__)
    monkeypatch.setattr(packing, "works", packing.works.__wrapped__)
    linear, x = torch.nn.Linear(256, 256).bfloat16().float(), torch.randn(3, 256)
    packed = packing.pack(linear)
    assert not isinstance(packed, Prefetching) and not isinstance(packing.pack(linear), Prefetching)
    assert capsys.readouterr().err.count("With gcc or clang") == 1
    torch.testing.assert_close(packed(x), linear(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("bits", BITS)
def test_a_packed_layer_gives_gradients_and_its_weights(bits):
    linear = torch.nn.Linear(256, 260).to(bits).float().requires_grad_(False)
    packed, x = packing.pack(linear), torch.randn(3, 256, requires_grad=True)
    found, expected = (torch.autograd.grad(f(x).square().sum(), x) for f in (packed, linear))
    torch.testing.assert_close(found, expected)
    assert packed.weight.equal(linear.weight)


@needs_gcc
def test_a_quicker_norm_gives_gradients_and_follows_its_weight():
    norm, x = torch.nn.RMSNorm(7, 1e-5), torch.randn(3, 7, requires_grad=True)
    quick = kernel.Norm(norm)
    norm.weight.data = torch.randn(7)
    found, expected = (torch.autograd.grad(f(x).sum(), (x, norm.weight)) for f in (quick, norm))
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(quick(x), norm(x))


def test_a_subclass_or_a_hooked_layer_is_not_packed():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = [Doubled(256, 256), torch.nn.Linear(256, 256), torch.nn.RMSNorm(256)]
    for layer in layers[1:]:
        layer.register_forward_hook(lambda _, x, y: -y)
    assert all(CPU.backend.network(layer) is layer for layer in layers)


@pytest.mark.skipif(not (X86 or HAS_COMPILER), reason="nothing is packed here")
def test_loading_never_holds_the_unpacked_model(smol, monkeypatch):
    unpacked, held, pack = [], [], packing.pack

    def watched(linear):
        unpacked.append(weakref.ref(linear))
        held.append(sum(alive() is not None for alive in unpacked))
        return pack(linear)

    monkeypatch.setattr(packing, "pack", watched)
    load_target(smol, CPU)
    assert len(held) == 4 * 30 + 1 and max(held) <= 4  # a layer has four
