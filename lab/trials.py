"""Runs of train.py that a comparison needs. Each is made once, and goes on where it was stopped."""

import contextlib
import hashlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import train
from formats.locate import TRIAL
from support import release
from support.files import write_files
from trainer.runs import STATE


def trained(words: Sequence[str], seed: int, out: str, data: str) -> Path:
    """The run's folder, named after its flags and the code. A finished one has no state."""
    described = f"{shlex.join(words)}\ncode {release.record()['hash']}\n"
    folder = Path(out, hashlib.sha256(described.encode()).hexdigest()[:16], str(seed))
    if (folder / STATE).exists() or not (folder / "config.json").exists():
        write_files(folder.parent, {TRIAL: described.encode()})
        more = [f"--seed={seed}", f"--out={folder}", f"--data={data}", "--evaluations=0"]
        with contextlib.redirect_stdout(sys.stderr):  # its report is progress here
            train.main([*words, *more, *["--resume"] * folder.exists()])
        (folder / STATE).unlink()
    return folder
