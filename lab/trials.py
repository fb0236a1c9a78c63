"""The runs of train.py that a comparison needs. Each is made once, from a copy of the source, and
goes on where it was stopped."""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from errors import UserError, deferred, first_line, note
from formats.locate import TRIAL
from support.files import write_files
from support.release import ROOT, digest
from trainer.runs import STATE


@contextmanager
def source(diffs: Sequence[str] = (), without: Sequence[str] = ()) -> Iterator[Path]:
    """A copy of this checkout, `without` any of those diffs that it has, and then with these."""
    git = "git --git-dir=none apply --exclude=tests/* --exclude=docs/* --exclude=*.md".split()  # noqa: SIM905
    with tempfile.TemporaryDirectory() as place:
        for path in (*ROOT.glob("*.py"), *{path.parent for path in ROOT.glob("[!.]*/*.py")}):
            if path.name not in ("tests", "docs"):
                (shutil.copytree if path.is_dir() else shutil.copy)(path, Path(place, path.name))
        shutil.copytree(ROOT / "bundled", Path(place, "bundled"))
        apply = partial(subprocess.run, cwd=place, capture_output=True, text=True)
        for diff in without:
            apply([*git, "--reverse", Path(diff).absolute()])
        for diff in diffs:
            before, done = _hash(Path(place)), apply([*git, Path(diff).absolute()])
            if done.returncode or _hash(Path(place)) == before:
                cause = done.stderr or "it changes no code of a run"
                fix = "Make it with git diff, and then git stash."
                raise UserError(f"{diff}: {first_line(ValueError(cause))}. {fix}")
        yield Path(place)


def _hash(copy: Path) -> str:
    """Of all that decides a run. Comments do not count."""
    found = hashlib.sha256()
    for path in sorted(copy.rglob("*.*")):
        idle = path.relative_to(copy).parts[0] in ("lab", "ablate.py", "bench.py", "sample.py")
        if path.suffix in (".py", ".txt", ".c", ".h", ".safetensors") and not idle:
            data = path.read_bytes()
            with suppress(SyntaxError):  # which the run will report
                data = digest(data.decode()).encode() if path.suffix == ".py" else data
            found.update(data)
    return found.hexdigest()[:16]


def trained(name: str, copy: Path, words: Sequence[str], seed: int, out: str) -> Path:
    """The run's folder, named after its flags and the code. A finished one has no state."""
    deciding = (word for word in words if not word.startswith(("--threads=", "--data=")))
    described = f"{shlex.join(deciding)}\ncode {_hash(copy)}\n".encode()
    folder = Path(out, hashlib.sha256(described).hexdigest()[:16], str(seed))
    if (folder / "config.json").exists() and not (folder / STATE).exists():
        note(f"{name}: reusing {folder}")
        return folder
    write_files(folder.parent, {TRIAL: described})
    own = f"--data={folder / 'data'}"  # unless it is told to share some, it pays for its own
    words = [own, *words, f"--seed={seed}", f"--out={folder}", "--evaluations=0"]
    note(f"{name}: train.py {shlex.join(words)}")
    command = [sys.executable, str(copy / "train.py"), *words, *["--resume"] * folder.exists()]
    with deferred(signal.SIGINT, signal.SIGTERM) as signals:  # Ctrl-C reaches the run too
        env = os.environ | {"GIT_DIR": str(ROOT / ".git")}  # so that its record has only the diff
        run = subprocess.run(command, stdout=subprocess.DEVNULL, env=env)
    if signals or run.returncode:
        raise UserError(f"{folder} is unfinished. To go on, repeat your command, with no --resume.")
    (folder / STATE).unlink()
    shutil.rmtree(folder / "data", ignore_errors=True)
    return folder
