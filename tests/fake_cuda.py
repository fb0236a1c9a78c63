"""Runs each round, step and loss on fake tensors of cuda:0, and prints what went wrong, as JSON.

test_gpu.py starts it as a program, since a CPU build of torch first needs a guard for the device,
which lasts as long as the process.
"""

import ctypes
import itertools
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from helpers import stack
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model
import speculative
from beyond.engine import Engine
from beyond.extras import Extras
from data.batches import Batch, Batches
from drafter import Drafter, DrafterConfig
from sampler import Sampler
from support.runtime import Runtime
from train import DraftLoss

CUDA = torch.device("cuda:0")
GUARD = """#include <c10/core/impl/DeviceGuardImplInterface.h>
using Guard = c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);"""
# Each is done to the parents of a draft, on their way to `ancestry`.
PLANTED = {
    "an operand on the CPU": lambda x: x + torch.zeros(len(x), dtype=torch.long),
    "int": lambda x: x + int(x[0] > 0) * bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "a mask as an index": lambda x: x[x >= 0],
    "an index on the CPU": lambda x: x[torch.arange(len(x))],
    "a list as an index": lambda x: x[list(range(len(x)))],
    "a copy from the host": lambda x: x + torch.zeros(len(x), dtype=torch.long).to(x.device),
}


class OnTheCard(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **kwargs or {})
        tensors = (x for x in tree_leaves((args, kwargs, out)) if isinstance(x, torch.Tensor))
        assert operation.namespace == "prim" or all(x.is_cuda for x in tensors), operation
        return out


def fault(job, mode=OnTheCard):
    try:
        with mode():
            job()
    except Exception as error:
        return repr(error)[:300]


def engine(dtype, flare, sampler):
    runtime, shape = Runtime(CUDA, dtype), stack(layers=2)
    config = DrafterConfig(
        **stack(layers=1), flare=flare, block=3, taps=(0,), mask_id=0, target_layers=2
    )
    made = []
    for like, make in (
        (runtime.like(), lambda: model.Target(model.TargetConfig(**shape))),
        (runtime.like(drafter=True), lambda: Drafter(config)),
        (runtime.like(drafter=True), lambda: Extras(config, torch.arange(16), 8, True)),
    ):
        torch.set_default_dtype(like.dtype)
        with CUDA, torch.no_grad():
            made.append(make().requires_grad_(False))
        torch.set_default_dtype(torch.float32)
    return Engine(runtime, *made, sampler, 32)


def jobs(engine):
    keys = torch.arange(24, device=CUDA)
    for name, decoder in {
        "chain": engine.paper(),
        "tree": engine.default(size=3),
        "tree without extras": engine.decoder(engine.tree(3, extras=None)),
        "lookup": engine.decoder(engine.tree(3, drafter=None, extras=None)),
    }.items():
        yield name, fault(lambda decoder=decoder: decoder.speculative_step(keys))
    yield "plain", fault(lambda: decoder.plain_step(keys))
    yield "prefill", fault(lambda: decoder.prefill([1, 2, 3]), torch.no_grad)  # copies the prompt
    ids, features = keys.view(2, 12), torch.zeros(2, 12, 1, 16, device=CUDA, dtype=torch.bfloat16)
    batch, progress = Batch(ids, features, keys[:2], ids[:, :2], keys, keys * 1.0), keys[0] * 1.0
    loss = DraftLoss(engine.target, engine.drafter, engine.extras)
    with (
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch("torch.cuda.is_bf16_supported", lambda **_: True),
        engine.runtime.autocast(),
    ):
        assert torch.is_autocast_enabled("cuda") == (engine.runtime.dtype == torch.bfloat16)
        yield "loss", fault(lambda: loss(batch, progress))


def features_for(target, major):
    """The dtype in which they reach the loss."""
    sample = mock.Mock(
        length=4, prompt_length=1, shard=Path("none"), tokens=lambda: torch.arange(4)
    )
    stored = torch.zeros(1, 4, 1, 16, device=CUDA, dtype=torch.bfloat16)
    with (
        mock.patch("torch.cuda.get_device_capability", lambda _: (major, 0)),
        mock.patch("data.batches.batch_features", lambda *_: stored),
    ):
        ((batch, _),) = Batches([sample], target, (0,), None, 1, 2, 0, [range(1)])(0)
    return str(batch.features.dtype)


def main():
    if not torch.version.cuda:
        home = Path(torch.__file__).parent
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-x", "c++", "-"]
        command += [f"-L{home}/lib", "-lc10", "-o", "guard.so"]
        subprocess.run(command, input=GUARD.encode(), check=True)
        ctypes.CDLL("./guard.so")
    model._frequencies, faults, planted = model._frequencies.__wrapped__, {}, {}
    samplers = itertools.cycle([Sampler(), Sampler(0.7, 5, 0.9, 0.1, 1.2), Sampler(1.0, 0, 0.9)])
    with FakeTensorMode(), torch.no_grad():
        for dtype, flare in itertools.product(
            (torch.bfloat16, torch.float16, torch.float32), (False, True)
        ):
            models = engine(dtype, flare, next(samplers))
            faults |= {f"{dtype} {flare} {name}": found for name, found in jobs(models)}
        decoder, keys, honest = models.paper(), torch.arange(24, device=CUDA), speculative.ancestry
        for name, spoil in PLANTED.items():
            speculative.ancestry = lambda parents, spoil=spoil: (spoil(parents), honest(parents))[1]
            planted[name] = fault(lambda: decoder.speculative_step(keys))
        features = {major: features_for(models.target, major) for major in (7, 8)}
    json.dump({"faults": faults, "planted": planted, "features": features}, sys.stdout)


if __name__ == "__main__":
    main()
