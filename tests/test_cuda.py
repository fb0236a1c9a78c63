"""The CUDA path. Needs no network and no package but pytest."""

import pytest
import torch
from helpers import (
    REFERENCE,
    TINY,
    json_lines,
    recorded,
    reference,
    tiny_drafter,
    tiny_target,
    tokens,
)

from beyond.engine import Engine
from drafter import block_mask
from model import Mask
from sampler import Sampler
from support.runtime import Runtime
from trainer import scale

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def engine(sampler, compile=False):
    runtime = Runtime.choose("cuda", "float32", compile)
    return Engine(runtime, *reference("dflare", runtime), None, sampler, 512)


def test_the_gpu_is_chosen():
    runtime = Runtime.choose()
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert runtime.device.type == "cuda" and (runtime.dtype == torch.bfloat16) == native


@pytest.mark.parametrize("compile", [False, True])
def test_the_recorded_tokens(compile):
    decoder = engine(Sampler(), compile).default(size=6)
    for case in recorded():
        assert tokens(decoder, case["prompt_ids"], case["max_new_tokens"]) == case["token_ids"]


def test_a_seeded_sample_does_not_depend_on_the_drafts():
    models, prompt = engine(Sampler(0.8, 20, 0.9)), recorded()[0]["prompt_ids"]
    plain, paper, paced = (
        tokens(d, prompt, 32) for d in (models.plain(), models.paper(), models.paced())
    )
    assert plain == paper == paced


def test_a_round_never_waits_for_the_host():
    decoder = engine(Sampler(0.8, 20, 0.9)).default(size=8)
    tokens(decoder, [1, 2, 3], 4)
    keys = torch.arange(64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = decoder.speculative_step(keys)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.shape == (5, 8)


def test_sparse_attention_and_its_gradients_equal_the_dense_mask():
    config, S, A = tiny_drafter(tiny_target()).config, 300, 100
    anchors = torch.randint(1, S, (2, A), device="cuda").sort().values
    shapes = [(2, 4, 4 * A, 32), (2, 2, S + 4 * A, 32), (2, 2, S + 4 * A, 32)]
    inputs = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
    dense = Mask(config, block_mask(anchors, S, 4), torch.float32)(*inputs)
    sparse = scale.sparse_attention(anchors, S, 4, torch.float32)(*inputs)
    outcomes = [(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (sparse, dense)]
    torch.testing.assert_close(*outcomes, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("dtype", [(), ("--dtype", "float16")])
def test_train_then_bench(cli, dtype):
    cli(
        "train",
        *TINY,
        "--steps",
        8,
        "--device",
        "cuda",
        "--init",
        REFERENCE / "dflare",
        "--lr",
        1e-4,
        *dtype,
    )
    out = cli("bench", "--device", "cuda", "--methods", "paper", "ours", "--json", *dtype).out
    rows = json_lines(out)
    assert rows[1]["tau"] > 1.1 and all(gap < 0.5 for row in rows for gap in row["logit_gaps"])
