"""Sets up a training run for an EAGLE-3 drafter. Its data has to come before its network, whose
head has a row for each of the tokens that are frequent in that data."""

from typing import Any

from baselines.eagle3 import Eagle3, EagleLoss, eagle_config
from data.batches import Batches, frequent_tokens
from data.generate import batch_features
from data.prepare import Source
from support.flags import TrainFlags
from support.runtime import Runtime
from trainer.optimizer import initialise, make_optimizer
from trainer.report import Student, begin
from trainer.responses import batches_of, write_responses
from trainer.runs import Budget, Run
from trainer.setup import Start


def eagle_run(
    flags: TrainFlags, start: Start, source: Source, drafter: Any, budget: Budget, runtime: Runtime
) -> tuple[Student, Run, Batches]:
    target = source.target
    config = eagle_config(target.config, flags.block, mlp_width=flags.mlp_width)
    config = drafter.config if drafter else config  # a published one may have other taps
    taps = (*config.taps, target.config.layers - 1)  # the last gives the target's logits
    samples, held_out, budget = write_responses(flags, start, source, taps, budget)
    if not drafter:
        vocabulary = frequent_tokens(samples, config.vocab_size, flags.vocabulary)
        drafter = initialise(Eagle3(config, vocabulary))
        drafter.lm_head.weight.data.copy_(target.lm_head.weight[vocabulary])
    drafter.even_out(batch_features(target, held_out[0].tokens()[None], config.taps)[0])
    if start.init:
        drafter.fc.weight.data /= drafter.scales.repeat_interleave(config.width)
    data = batches_of(flags, source, samples, taps, None)
    loss = EagleLoss(target, drafter).to(runtime.device).requires_grad_()
    student = Student(drafter, None, held_out, source, flags, start, runtime)
    optimizer = make_optimizer(loss, flags.lr, muon=not flags.paper)
    return student, begin(student, loss, optimizer, data, budget), data
