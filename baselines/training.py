"""The rest of train.py's `main` for EAGLE-3, whose data has to come before its network: its head
has a row for each token of a draft vocabulary."""

from collections.abc import Callable
from typing import Any

from baselines.eagle3 import EagleLoss, eagle_config, new_eagle
from data.batches import frequent_tokens
from data.generate import compute_features
from data.prepare import Source
from support.flags import TrainFlags
from support.runtime import Runtime
from trainer.optimizer import make_optimizer
from trainer.report import Student, begin, report
from trainer.responses import batches_of, write_responses
from trainer.runs import Budget
from trainer.setup import Start


def train_eagle(
    flags: TrainFlags,
    start: Start,
    source: Source,
    drafter: Any,
    budget: Budget,
    runtime: Runtime,
    fit: Callable[..., None],
) -> None:
    target = source.target
    config = eagle_config(target.config, flags.block, mlp_width=flags.mlp_width)
    config = drafter.config if drafter else config  # a published one may have other taps
    taps = (*config.taps, target.config.layers - 1)  # the last gives the target's logits
    samples, held_out, budget = write_responses(flags, start, source, taps, budget)
    if not drafter:
        vocabulary = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
        drafter = new_eagle(target, config, vocabulary)
    drafter.even_out(compute_features(target, held_out[0].tokens(), config.taps))
    if start.init:
        drafter.fc.weight.data /= drafter.scales.repeat_interleave(config.width)
    data = batches_of(flags, source, samples, taps, None)
    loss = EagleLoss(target, drafter).to(runtime.device).requires_grad_()
    student = Student(drafter, None, held_out, source, flags, start, runtime)
    training = begin(student, loss, make_optimizer(loss, flags.lr, not flags.paper), data, budget)
    fit(training, data, runtime)
    report(student, training)
