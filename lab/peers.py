"""Runs transformers, the dflash package and llama.cpp, for the benchmark to time beside ours."""

import importlib.util
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from errors import UserError
from formats.foreign import pretrained
from formats.tokenizer import any_tokenizer
from sampler import Sampler
from speculative import Round
from support.measure import Result, measure
from support.runtime import Runtime, spinning

Method = Callable[[Sequence[int], int, int], Result]  # (prompt, max_new_tokens, seed)
# The fastest of four settings, on bench.py's built-in prompts.
_LLAMA_SMALL = "draft-simple --spec-draft-n-max 15 --spec-draft-p-min 0.5"


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@dataclass
class Stopwatch:
    """A transformers streamer, which is handed the prompt and then each pass's tokens."""

    times: list[float]
    counts: list[int]

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        self.times.append(time.perf_counter())


@dataclass
class Peers:
    """The same target, device, dtype and sampling, run as each package's own users would."""

    folder: Path
    runtime: Runtime
    sampler: Sampler
    stop_ids: list[int]

    def load(self, folder: Path) -> Any:
        with pretrained(folder, self.runtime.like()) as model:
            return model

    @cached_property
    def target(self) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        model = self.load(self.folder)
        # The folder's own settings may sample, or penalise repeats.
        stops = self.stop_ids or None
        model.generation_config = transformers.GenerationConfig(eos_token_id=stops, pad_token_id=0)
        return model

    def transformers(self, lookup: bool = False, assistant: Path | None = None) -> Method:
        target, sampler = self.target, self.sampler
        options: dict[str, Any] = {"prompt_lookup_num_tokens": 10} if lookup else {}
        if assistant:
            options["assistant_model"] = self.load(assistant)
        options["repetition_penalty"] = sampler.repetition_penalty
        if sampler.temperature:
            options |= {"do_sample": True, "temperature": sampler.temperature}
            options |= {"top_k": sampler.top_k, "top_p": sampler.top_p, "min_p": sampler.min_p}

        @spinning()
        def generate(prompt: Sequence[int], count: int, seed: int) -> Result:
            torch.manual_seed(seed)
            ids, watch = torch.tensor([prompt], device=self.runtime.device), Stopwatch([], [])
            given = {"attention_mask": torch.ones_like(ids), "streamer": watch}
            out = target.generate(ids, max_new_tokens=count, **given, **options)
            start, first, *_, last = watch.times
            new = out[0, len(prompt) :].tolist()[:count]
            return Result(new, watch.counts[2:], first - start, last - first)

        return generate

    def dflash(self, folder: Path) -> Method:
        from dflash import model as package

        target, sampler = self.target, self.sampler
        how = {"dtype": self.runtime.dtype, "use_safetensors": True, "attn_implementation": "sdpa"}
        drafter = package.DFlashDraftModel.from_pretrained(folder, **how).to(self.runtime.device)

        def clock() -> float:
            self.runtime.synchronize()
            return time.perf_counter()

        @spinning()
        def generate(prompt: Sequence[int], count: int, seed: int) -> Result:
            torch.manual_seed(seed)
            ids = torch.tensor([prompt], device=self.runtime.device)
            with mock.patch.object(package, "_cuda_time", clock):  # its own clock needs a GPU
                out = package.dflash_generate(
                    drafter, target, ids, count, self.stop_ids or None,
                    sampler.temperature, sampler.top_p, sampler.top_k, return_stats=True,
                )  # fmt: skip
            new = out.output_ids[0, len(prompt) :].tolist()
            seconds = out.time_per_output_token * out.num_output_tokens
            return Result(new, out.acceptance_lengths, out.time_to_first_token, seconds)

        return generate

    def llama_cpp(self, gguf: Path) -> Method:
        """llama.cpp's own kernels, with as little Python between its passes as it takes."""
        import llama_cpp

        threads = torch.get_num_threads()
        try:
            model = llama_cpp.Llama(
                str(gguf), n_ctx=0, n_threads=threads, n_threads_batch=threads, verbose=False,
                n_gpu_layers=0 if self.runtime.device.type == "cpu" else -1,
            )  # fmt: skip
        except ValueError:
            raise UserError(f"llama.cpp cannot load {gguf}. Give the target as --gguf.") from None
        sampler = replace(self.sampler)
        sampler.allocate(1, model.n_vocab(), torch.empty(0))

        def rounds(prompt: Sequence[int], count: int, seed: int) -> Iterator[Round]:
            model.reset()
            sampler.start(seed, 0, len(prompt))
            tokens = list(prompt)
            for position in range(len(prompt), len(prompt) + count):
                model.eval(tokens)
                logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
                row = torch.from_numpy(np.ctypeslib.as_array(logits, (1, model.n_vocab())))
                sampler.draw_until(position + 1)
                if sampler.repetition_penalty != 1:
                    text = torch.tensor(model.input_ids[:position]).long()
                    sampler.follow(text, torch.ones(1, position) > 0)
                yield Round(tokens := sampler(row, torch.tensor([position])).tolist())
                if tokens[0] in self.stop_ids:
                    return

        return spinning()(lambda prompt, count, seed: measure(rounds(prompt, count, seed)))

    def llama_dflash(self, gguf: Path, program: str, drafter: str, small: bool = False) -> Method:
        """llama.cpp's own speculation, with DFlash or a `small` model, greedy, by its own clock. It
        reads and prints text, so the tokens here are that text's, and it finishes the round that
        passes the limit."""
        how = _LLAMA_SMALL if small else "draft-dflash --spec-draft-n-max 15"
        tokenizer, threads = any_tokenizer(self.folder), str(torch.get_num_threads())

        def generate(prompt: Sequence[int], count: int, seed: int) -> Result:
            text = tokenizer.decode(prompt)
            command = [program, "-m", str(gguf), "-md", drafter, "--spec-type", *how.split()]
            command += ["--temp", "0", "-t", threads, "-c", "2048"]
            command += ["-n", str(count), "--no-escape", "-p", text]
            done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
            pattern = r"(?s)encoded.*? in +(\S+) s"
            pattern += r".*decoded +(\d+) tokens in +(\S+) s.*n_accept += (\d+)"
            if done.returncode or not (found := re.search(pattern, done.stderr)):
                raise UserError(f"{program} failed: {done.stderr[-200:]}. Check --llama-dflash.")
            prefill, written, seconds, accepted = map(float, found.groups())
            ids = tokenizer.encode(done.stdout.partition(text)[2].removesuffix("\n" * 4))[:count]
            ids += self.stop_ids[:1] * (written <= count)  # it ended early, by a token it omits
            share, rounds = (len(ids) - 1) / written, int(written - accepted)
            gains = [int(written + i) // rounds for i in range(rounds)]  # only their mean is known
            return Result(ids, gains, prefill, seconds * share)

        return generate
