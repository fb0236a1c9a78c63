"""Saves a run's drafter, measures its τ as it trains, and prints the closing report."""

import copy
import os
import random
import shlex
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from data.batches import Batches, split
from data.prepare import Source
from data.store import Sample
from errors import UserError, command, harmless, note
from formats.checkpoint import drafter_files, lasting_name
from speculative import Proposer
from support import release
from support.files import Writer, json_file, write_files
from support.flags import TrainFlags
from support.measure import tau
from support.runtime import Runtime
from trainer import exam, recipe
from trainer.runs import Budget, Run
from trainer.setup import SHUT_DOWN, Start, reserve

QUICK_TOKENS = 48  # of each held-out response, for a look at τ during training


@dataclass(frozen=True)
class Student:
    """The drafter that a run trains, and what it is judged on."""

    drafter: Any
    extras: Any
    held_out: list[Sample] = field(repr=False)
    source: Source
    flags: TrainFlags
    start: Start
    runtime: Runtime

    def files(self) -> dict[str, Writer]:
        made_for = Path(self.flags.out), self.start.target, self.source.chat.thinks
        files = drafter_files(self.drafter, self.extras, *made_for, self.start.saved_as)
        return {release.CODE: json_file(release.record(self.start.code)), **files}

    def as_saved(self, module: Any) -> Any:
        """A copy, rounded as it is in the folder."""
        like = self.runtime.like(drafter=True)
        return module and copy.deepcopy(module).to(self.start.saved_as).to(like)

    def chain(self) -> Proposer:
        """The papers' way to draft with it."""
        kind, _ = getattr(self.drafter, "proposers", (Proposer, None))
        return kind(self.source.target, self.runtime.backend.network(self.as_saved(self.drafter)))

    def replayed(self, proposer: Proposer, tokens: int = 2**31) -> float:
        """τ on the first tokens of the held-out responses."""
        results, like = [], self.runtime.like(drafter=True)
        for sample in self.held_out:
            text = sample.tokens()[: sample.prompt_length + tokens]
            features = sample.features(self.source.target, proposer.taps).to(like)
            results.append(exam.replay(proposer, text, features, sample.prompt_length))
        return tau(results)

    def evaluate(self) -> dict[str, float]:
        """A falling loss can hide a drafter that fails when it decodes, so a run also logs τ."""
        if self.flags.paper:
            return {"tau": self.replayed(self.chain(), QUICK_TOKENS)}
        from beyond.held_out import tree

        return {"tree_tau": self.replayed(tree(self), QUICK_TOKENS)}


def begin(
    student: Student, loss: nn.Module, optimizer: Optimizer, data: Batches, budget: Budget
) -> Run:
    flags, samples, runtime = student.flags, student.held_out, student.runtime
    data, device = replace(data, parts=split(len(samples), 0, 1, flags.micro_batch)), runtime.device

    @torch.no_grad()
    def held_out_loss(progress: float) -> float:
        parts = data.collate(samples, random.Random(0))  # always at the same anchors
        with torch.random.fork_rng([device] * (device.type == "cuda")), runtime.autocast():
            sums = [loss(part, torch.tensor(progress).to(device)) for part, _ in parts]
        return float(sum(part[0] for part in sums) / sum(part[1] for part in sums))

    watching = student.files, student.evaluate, held_out_loss, flags.save_seconds, flags.evaluations
    return Run(Path(flags.out), loss, optimizer, budget, runtime.world, *watching)


def _examine(student: Student, steps: int) -> dict[str, float]:
    """Writes the exam's result. Returns its figures, for the log."""
    folder, code = Path(student.flags.out), release.record(student.start.code)
    try:
        result = exam.sit(student.chain(), student.source.chat, student.flags.exam)
    except (UserError, OSError) as error:  # the drafter is saved, and the report still holds
        note(f"warning: no exam, because {error}")
        return {}
    name = lasting_name(student.start.target)  # an exam may be shared, so it holds no path
    result |= {"name": Path(name).name if os.path.isabs(name) else name}
    result |= {"weights": exam.weights_of(folder)}
    result |= {"steps": steps, **recipe.facts(folder), "code": code["hash"], "edits": code["edits"]}
    write_files(folder, {exam.EXAM: json_file(result)})
    mean, (low, high) = exam.estimate([result])
    print(
        f"exam, with the papers' chain: τ {mean:.3f} (95%: {low:.3f} to {high:.3f}), "
        f"on {len(result['rounds'])} prompts"
    )
    return {"exam_tau": mean, "exam_low": low, "exam_high": high}


def report(student: Student, training: Run) -> None:
    if training.world.rank or not training.held_out_loss:
        return
    flags, text = student.flags, student.start.text
    out = flags.out if os.sep in flags.out else f"./{flags.out}"  # "dflash" alone means a kind
    print(f"saved {flags.out} after {training.step} steps")
    figures = {"held_out_loss": training.held_out_loss(1.0)}
    print(f"held-out loss {figures['held_out_loss']:.2f}")
    if flags.exam != 0:
        figures |= _examine(student, training.step)
    if flags.evaluations and not flags.paper:
        from beyond.held_out import judge

        # It has its share of the time, even if the exam, or a resume, was late.
        seconds = reserve(training.budget.seconds, False) - SHUT_DOWN
        figures |= judge(student, time.monotonic() + seconds)
    training.log(figures)

    words = ["--drafter", out, *["--thinking"] * flags.thinking, *["--raw"] * flags.raw]
    if "speed_up" not in figures:
        print(harmless(f"to measure its speed: {command('bench')} {shlex.join(words)}"))
    prompt = "Write a Python function that checks whether a number is prime."
    prompt = text.strip().partition("\n")[0][:40] if text else prompt
    words += [f"--prompt={prompt}"] if prompt.startswith("-") else ["--prompt", prompt]
    print(harmless(f"next: {command('sample')} {shlex.join(words)}"))
