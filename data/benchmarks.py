"""The papers' test sets by name: downloaded once, from a pinned commit, and checked."""

import hashlib
import http.client
import urllib.request
from pathlib import Path
from typing import NamedTuple

from data.prompts import to_prompt
from data.readers import read_prompts, read_rows
from errors import UserError, first_line, note
from formats.chat import Prompt
from support.files import cache_folder, write_files

SITE = "https://raw.githubusercontent.com/"
MAX_BYTES = 2**24


class Benchmark(NamedTuple):
    file: str
    address: str
    sha256: str
    task_ids: range | None = None  # the test split, where the file holds others too


BENCHMARKS = {
    "gsm8k": Benchmark(  # Cobbe et al. 2021, MIT licence
        "gsm8k_test.jsonl",
        "openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/"
        "grade_school_math/data/test.jsonl",
        "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    ),
    "mbpp": Benchmark(  # Austin et al. 2021, CC BY 4.0
        "mbpp.jsonl",
        "deepseek-ai/DeepSeek-Coder/2f9fd85927c669dae3c0fbb2d607274023af243e/"
        "Evaluation/MBPP/data/mbpp.jsonl",
        "ccf64ceae9c5403bf50a044cb6d505bfd2a2963ee58338ba268fd65beab92a9f",
        range(11, 511),
    ),
    "humaneval": Benchmark(  # Chen et al. 2021, MIT licence
        "HumanEval.jsonl.gz",
        "openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d/data/HumanEval.jsonl.gz",
        "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
    ),
    "mt-bench": Benchmark(  # Zheng et al. 2023, Apache 2.0
        "mt_bench_question.jsonl",
        "lm-sys/FastChat/0e6d3e4beaab66f4d3f93db72541a4abab8af28d/"
        "fastchat/llm_judge/data/mt_bench/question.jsonl",
        "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
    ),
}


def fetch(benchmark: Benchmark) -> Path:
    path, url = cache_folder() / benchmark.file, SITE + benchmark.address
    if path.exists():
        if hashlib.sha256(path.read_bytes()).hexdigest() != benchmark.sha256:
            raise UserError(f"{path} has the wrong checksum. Delete it, and it is fetched again.")
        return path
    by_hand = f"Get it another way, and save it as {path}"
    try:
        with urllib.request.urlopen(url, timeout=20) as response:
            data = response.read(MAX_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"cannot download {url} ({first_line(error)}). {by_hand}") from None
    if hashlib.sha256(data).hexdigest() != benchmark.sha256:
        raise UserError(f"{url} arrived with the wrong checksum. {by_hand}")
    write_files(path.parent, {path.name: data})
    note(f"downloaded {url}")
    return path


def load_prompts(name: str, key: str | None = None, skip_empty: bool = False) -> list[Prompt]:
    """The prompts of a benchmark, or else of a file."""
    if not (benchmark := BENCHMARKS.get(name.lower())):
        if not Path(name).suffix and not Path(name).exists():
            raise UserError(f"{name}: no such file. Give one, or one of {', '.join(BENCHMARKS)}.")
        return read_prompts(Path(name).expanduser(), key, skip_empty)
    rows, ids = read_rows(fetch(benchmark)), benchmark.task_ids
    return [to_prompt(row, where) for row, where in rows if not ids or row["task_id"] in ids]
