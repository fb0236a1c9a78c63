"""Keeps a training run's clock, log and checkpoints, so that it can stop and go on without loss."""

import contextlib
import itertools
import json
import math
import shlex
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from errors import UserError, deferred, note, progress_bar
from support import files
from support.flags import EVALUATIONS
from support.runtime import World, keep_freed_memory
from trainer.optimizer import explain

VERSION = 1
STATE, LOG = "state.tensors", "log.jsonl"
LOG_EVERY, _HELD_OUT_EVERY = 10, 50
_TITLES = {"loss": "loss", "held_out_loss": "held-out loss", "tree_tau": "tree τ", "tau": "τ"}


@dataclass(frozen=True)
class Budget:
    """`steps`, or else until the run is `seconds` old, less a `reserve` for what follows training.

    A resumed run is as old as it was when it was saved, plus the time since `began`.
    """

    steps: int | None
    seconds: float
    reserve: float
    began: float  # on the monotonic clock
    had: float = 0.0  # that age, if it is known beforehand
    data_share: float = 0.0  # of the seconds, for writing the data


def go_on(folder: Path) -> str:
    return f"Restore it, or go on from the drafter, with --init {folder} and another --out."


def read_state(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The notes have the step, and the seconds that the run has had: in all, and in the loop."""
    tensors, notes = dict[str, torch.Tensor](), {"version": VERSION}
    with contextlib.suppress(UserError):
        tensors, notes = files.read_tensors(path)
    files.check_version(notes.get("version"), VERSION, path)
    kinds = {"step": int, "age": int | float, "trained": int | float}
    if not all(isinstance(notes.get(name), kind) for name, kind in kinds.items()):
        raise UserError(f"{path} is damaged. {go_on(path.parent)}")
    return tensors, notes


class Run:
    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        budget: Budget,
        world: World,
        export: Callable[[], Mapping[str, files.Writer]] = dict,  # saved beside the state
        evaluate: Callable[[], dict[str, float]] = dict,
        held_out_loss: Callable[[float], float] | None = None,  # given the progress
        save_seconds: float = 60,
        evaluations: int = EVALUATIONS,
        out: str = "",  # the --out to resume with, if that is not the folder
    ) -> None:
        self.folder, self.model, self.optimizer, self.world = folder, model, optimizer, world
        self.budget, self.export, self.evaluate = budget, export, evaluate
        self.again = f"with --resume --out {shlex.quote(out or str(folder))}"
        self.save_seconds, self.evaluations, self.step = save_seconds, evaluations, 0
        self.age = self.trained = 0.0  # seconds before this start: in all, and in the loop
        self.saved_step: int | None = None
        self.held_out_loss, self._explained = held_out_loss, False
        if (folder / STATE).exists():
            self.restore()
        if world.rank == 0:
            files.remove_orphans(folder, locked=True)
            self.trim_log()
        world.barrier()

    def progress(self) -> float:
        """The share of training that is done."""
        if (steps := self.budget.steps) is not None:
            return min(1.0, self.step / steps) if steps else 1.0
        end = self.budget.began + self.budget.seconds - self.age - self.budget.reserve
        total = self.trained + end - self.started
        done = self.trained + time.monotonic() - self.started
        return self.world.agree(min(1.0, done / total) if total > 0 else 1.0)

    def __iter__(self) -> Iterator[float]:
        """Yields the progress before each step, and last of all 1."""
        if next(self.model.parameters()).is_cpu:
            keep_freed_memory()
        self.started = self.saved_at = time.monotonic()
        self.unlogged: list[dict[str, float]] = []
        self.share = self.progress()
        self.evaluated = math.floor(self.share * self.evaluations)
        self.bar = progress_bar("training", self.share)
        # A signal waits for the end of the step. torchrun passes a Ctrl-C on, so it comes twice.
        stops = deferred(signal.SIGINT, signal.SIGTERM, twice=self.world.size > 1)
        with self.bar, stops as self.signals:
            for turn in itertools.count():
                yield self.share
                self.step += 1
                if turn < 2:  # these steps may compile, which must not use up the warm-up
                    self.started = time.monotonic()
                self.share = self.progress()
                self.bar.update(self.share - self.bar.n)

    def record(self, means: dict[str, float], gradient_norm: float) -> None:
        """Called between a step's gradient and its update, so that only weights which have just
        given a finite loss are ever saved. A resumed run computes that gradient again."""
        if not math.isfinite(means["loss"] + gradient_norm):
            kept = f"{self.folder} keeps the weights of step {self.saved_step}"
            raise UserError(
                f"the loss is not finite at step {self.step}. "
                f"{'Nothing was saved' if self.saved_step is None else kept}. "
                f"Try again {self.again} and {'a lower --lr, or ' * bool(self.held_out_loss)}"
                "--dtype float32."  # a scratch target, which has none held out, has a fixed rate
            )
        if not self._explained:
            self._explained = True
            explain(self.model, self.optimizer)
        self.unlogged.append(means | {"gradient_norm": gradient_norm})
        finished = self.share >= 1
        due = self.saved_step is None or time.monotonic() - self.saved_at >= self.save_seconds
        stop, due = self.world.sum(torch.tensor([len(self.signals), due])).tolist()
        if finished or stop or due:
            self.save(finished)
        if stop and not finished:
            self.bar.close()
            note(f"stopped, and saved step {self.step} in {self.folder}. Go on {self.again}.")
            sys.exit(128 + [*self.signals, signal.SIGTERM][0])
        evaluating = not finished and self.share * self.evaluations >= self.evaluated + 1
        if evaluating or finished or self.step % LOG_EVERY == 0:
            figures = {  # the means since the last line
                name: statistics.fmean(step[name] for step in self.unlogged if name in step)
                for name in self.unlogged[-1]
            }
            self.bar.set_postfix_str(f"step {self.step}, loss {figures['loss']:.2f}", refresh=False)
            due = evaluating or finished or self.step % _HELD_OUT_EVERY == 0
            if due and self.held_out_loss and self.world.rank == 0:
                figures["held_out_loss"] = self.held_out_loss(self.share)
            if evaluating and self.world.rank == 0:
                main = {key: figures[key] for key in _TITLES if key in figures} | self.evaluate()
                figures |= main | ({"tau": main["tree_tau"]} if "tree_tau" in main else {})
                shown = (f"{_TITLES.get(key, key)} {value:.2f}" for key, value in main.items())
                note(f"step {self.step}: {', '.join(shown)}")
            self.log(figures)
            self.unlogged, self.evaluated = [], math.floor(self.share * self.evaluations)

    def log(self, figures: Mapping[str, float]) -> None:
        if self.world.rank == 0:
            seconds = self.age + time.monotonic() - self.budget.began
            with open(self.folder / LOG, "a", encoding="utf-8") as file:
                line = {"step": self.step, "seconds": round(seconds, 1), **figures}
                print(json.dumps(line), file=file)

    def trim_log(self) -> None:
        """Drops the lines that a killed run wrote after its last checkpoint."""
        if (path := self.folder / LOG).exists():
            kept = ""
            for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    kept += f"{line}\n" * (json.loads(line)["step"] < self.step)
            files.write_files(self.folder, {LOG: kept.encode()})

    def save(self, finished: bool) -> None:
        if self.world.rank == 0:
            tensors = {f"model.{name}": p.detach() for name, p in self.model.named_parameters()}
            for index, state in self.optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
            now, timed = time.monotonic(), self.budget.steps is None
            age = self.budget.seconds if finished and timed else self.age + now - self.budget.began
            trained = self.trained + now - self.started
            notes = {"version": VERSION, "step": self.step, "age": age, "trained": trained}
            # The state is complete in itself and goes first, so no drafter is ever ahead of it.
            state_file = {STATE: files.tensor_file(tensors, notes)}
            files.write_files(self.folder, {**state_file, **self.export()})
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def restore(self) -> None:
        tensors, notes = read_state(path := self.folder / STATE)
        self.step, self.age, self.trained = notes["step"], notes["age"], notes["trained"]
        state: dict[int, dict[str, Any]] = {}
        try:
            for name, parameter in self.model.named_parameters():
                parameter.detach().copy_(tensors.pop(f"model.{name}").view_as(parameter))
            for key, value in tensors.items():
                _, index, name = key.split(".")
                state.setdefault(int(index), {})[name] = value
        except (LookupError, RuntimeError, ValueError):
            raise UserError(f"{path} is of another model. Train into another --out.") from None
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.saved_step = self.step
        note(f"resuming {self.folder} at step {self.step}")
