"""What CUDA graphs need, checked without a GPU: one graph, fixed shapes, no reads on the way."""

from dataclasses import replace

import pytest
import torch
from helpers import (
    CPU,
    TINY,
    official_keys,
    stack,
    tiny_drafter,
    tiny_extras,
    tiny_target,
    tokens,
    weights,
)
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from beyond import compiled
from beyond.compiled import CompiledDecoder
from beyond.trees import TreeProposer
from data.batches import Batch
from lab import gpu_check
from model import StackConfig, Target
from sampler import Sampler
from speculative import Decoder, Proposer
from support.runtime import World
from train import DraftLoss, fit
from trainer.optimizer import make_optimizer


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def proposer(kind, target):
    drafter = tiny_drafter(target, block=3)
    if kind == "chain":
        return Proposer(target, drafter)
    return kind and TreeProposer(
        target, drafter, tiny_extras(drafter) if kind == "ours" else None, 4
    )


def recorder(graphs):
    """A backend that stops where Inductor would generate code, and lists what would then keep it
    from recording a CUDA graph. Both of the checks are private to torch."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.cudagraph_utils import check_for_mutation_ignore_cuda_graph_managed_tensor
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    def inner(graph, examples, static_input_idxs=(), **_):
        inputs = graph.graph.find_nodes(op="placeholder")
        copies = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written = {inputs.index(node.args[0]) for node in copies if node.args[0] in inputs}
        moving = check_for_mutation_ignore_cuda_graph_managed_tensor(
            graph, set(), written, static_input_idxs
        )
        copied = [
            x for i, x in enumerate(examples) if torch.is_tensor(x) and i not in static_input_idxs
        ]
        graphs.append(
            (get_first_incompatible_cudagraph_node(graph), moving, len(written), len(copied))
        )
        return make_boxed_func(graph.forward)

    off = {"force_disable_caches": True, "pattern_matcher": False}
    return lambda graph, examples: compile_fx(graph, examples, inner, off)


@pytest.mark.filterwarnings("ignore:.*(dynamo_pgo|script_method)")
@pytest.mark.parametrize(
    "kind, sampler",
    [
        (None, Sampler()),
        ("chain", Sampler(0.8, 5, 0.9)),
        ("tree", Sampler()),
        ("ours", Sampler(1.0, 0, 0.9)),
    ],
)
def test_a_round_is_one_cuda_graph_for_all_rounds_and_prompts(kind, sampler, monkeypatch):
    monkeypatch.setattr(compiled, "KEY_STEP", 24)  # up to 16, a CPU has a product of its own
    target, graphs = tiny_target(layers=2), []
    decoder = CompiledDecoder(target, proposer(kind, target), sampler, 64, backend=recorder(graphs))
    plain = Decoder(target, None, sampler)
    for prompt in ([1, 2, 3], list(range(30)), [5]):
        assert tokens(decoder, prompt, 34) == tokens(plain, prompt, 34)
    ((unsafe, moving, written, copied),) = graphs
    assert not unsafe and not moving and written == (10 if kind else 6)
    assert copied <= 3  # the keys, the draft vocabulary and lookup's weights


def test_a_cache_that_may_move_would_be_noticed(monkeypatch):
    monkeypatch.setattr(torch._dynamo, "mark_static_address", lambda _: None)
    graphs = []
    tokens(
        CompiledDecoder(tiny_target(layers=1), None, Sampler(), 8, backend=recorder(graphs)), [1], 2
    )
    assert "mutated inputs" in graphs[0][1]


def test_attention_covers_the_text_and_not_the_cache(monkeypatch):
    widths = []
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: lambda keys: widths.append(len(keys)) or step(keys)
    )
    tokens(CompiledDecoder(tiny_target(), None, Sampler(), 40960), [1, 2, 3], 4)
    assert widths == [compiled.KEY_STEP] * 3


def test_a_compiled_run_saves_the_official_keys(cli, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **how: compile_(f, **how | {"backend": "eager"})
    )
    monkeypatch.setattr("shutil.which", lambda name: name)
    cli("train", *TINY, "--steps", 1, "--layers", 1, "--compile")
    assert weights("out/dflare").keys() == official_keys(1, flare=True)


class OnDevice(TorchDispatchMode):
    """Meta tensors have no values, so any read fails. This also fails on a tensor left behind."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [
            x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()
        ]
        assert all(x.is_meta for x in tensors), operation
        return operation(*args, **kwargs or {})


def test_a_training_step_reads_from_its_device_once(monkeypatch):
    target, reads = tiny_target(dtype=torch.float32).to("meta"), []
    drafter = tiny_drafter(target)
    loss = DraftLoss(target, drafter, tiny_extras(drafter)).requires_grad_()
    shapes = [(2, 20), (2, 20, 2, 16), (2,), (2, 3), (9,), (9,)]
    kinds = [torch.long, torch.bfloat16, torch.long, torch.long, torch.long, torch.float32]
    batch = Batch(
        *(torch.zeros(s, dtype=k, device="meta") for s, k in zip(shapes, kinds, strict=True))
    )

    class OneStep(list):
        world, model, optimizer, step = World(), loss, make_optimizer(loss, 1e-3), 0

        def record(self, loss, norm):
            pass

    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x.shape) or [1.0] * len(x))
    with OnDevice():
        fit(
            OneStep([0.5]),
            lambda step: [(batch, False), (batch, True)],
            replace(CPU, device=torch.device("meta")),
        )
    assert reads == [(5,)] and len(OneStep.optimizer.state) == len(list(loss.parameters()))


def test_the_gpu_checks_cost_table(monkeypatch):
    """With a clock that counts the rows that the target reads, and gives a copy 4 ms."""
    rows, forward = [], Target.forward

    def counting(self, tokens, *rest):
        rows.append(tokens.shape[1])
        return forward(self, tokens, *rest)

    def clock(jobs, runtime):
        rows.clear()
        with torch.inference_mode():
            *_, copied = (job() for job in jobs)
        sizes.append(copied.nbytes)
        return [count * 1e-9 for count in rows] + [4e-9]

    sizes = []
    monkeypatch.setattr(Target, "forward", counting)
    monkeypatch.setattr(gpu_check, "time_jobs", clock)
    cells = gpu_check.cost_table(CPU, StackConfig(**stack())).splitlines()[-1].strip("|").split("|")
    layer = 16 * (16 + 2 * 8) + 16 * 16 + 3 * 16 * 24 + 2 * 16 + 2 * 4
    size = 4 * (32 * 16 + 3 * layer + 16)
    assert list(map(float, cells[2:5])) == [16, size, size / 2] and sizes == [size]
