"""JSON and safetensors files: checked when read, and replaced whole or not at all when written."""

import atexit
import io
import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, uint8

from errors import UserError, first_line

MAX_JSON_BYTES = 256 * 2**20  # the largest tokenizer.json in use is about 35 MB
Writer = Callable[[Path], object] | bytes  # what makes a file, or what it is to hold
_locked: dict[Path, int] = {}


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} is missing. Is {path.parent} a whole model folder?")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB. Fetch the file again.")
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def as_text(file: IO[bytes]) -> IO[str]:
    """UTF-8, -16 or -32, with any line ending. Undecodable bytes are left for `check_text`."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "strict")


def check_text(text: str, name: object, first: int) -> None:
    if bad := re.search("[\x00\ud800-\udfff]", text):
        line = first + text.count("\n", 0, bad.start())
        raise UserError(f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({first_line(error)}). Restore it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore it.")
    return value


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Maps a safetensors file. Its pages count as our memory while it is open, so be brief."""
    if not path.is_file():
        raise UserError(f"{path} is missing. Restore it, or fetch it again.")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Restore it.") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file, and the notes that `tensor_file` put beside them."""
    with open_tensors(path) as file, suppress(ValueError, RuntimeError, AttributeError, TypeError):
        notes = json.loads((file.metadata() or {}).get("nanodflash", "{}"))
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if notes.pop("crc", None) in (None, _checksum(tensors, notes)):  # older files have none
            return tensors, notes
    raise UserError(f"{path} is damaged. Restore it, or delete it.")


def _checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> int:
    crc = zlib.crc32(json.dumps([sorted(tensors), {**notes, "version": 0}]).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(uint8).numpy().data, crc)
    return crc


def check_version(found: object, known: int, path: Path) -> None:
    if found != known:
        raise UserError(
            f"{path} has format version {found}, and this release reads {known}. "
            "Upgrade nanoDFlash."
        )


def tensor_file(tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> Any:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    notes = notes and {**notes, "crc": _checksum(plain, notes)}
    # One key only: several are stored in random order, and equal runs should give equal bytes.
    metadata = {"nanodflash": json.dumps(notes)} if notes else {"format": "pt"}
    return lambda path: save_file(plain, path, metadata)


def json_file(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_files(folder: Path, writers: Mapping[str, Writer]) -> None:
    """Writes every file aside, and only then renames them into place, in the order given.

    A full disk changes nothing, and after a kill each file is either the old one or the new one.
    """
    aside = folder / f".partial-{os.getpid()}"
    try:
        aside.mkdir(parents=True, exist_ok=True)
        for name, write in writers.items():
            write(aside / name) if callable(write) else (aside / name).write_bytes(write)
            (aside / name).chmod(aside.stat().st_mode & 0o666)  # as the umask has it
            with open(aside / name, "rb+") as file:
                os.fsync(file.fileno())
        for name in writers:
            os.replace(aside / name, folder / name)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write to {folder} ({first_line(error)}). What was saved before is whole. "
            "Free some space or choose another folder."
        ) from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def lock(folder: Path) -> None:
    """Keeps other runs out of a folder until this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        file = os.open(folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
        if sys.platform != "win32":
            os.lockf(file, os.F_TLOCK, 0)
        elif _locked.setdefault(folder.resolve(), file) == file:  # it would refuse us a second time
            import msvcrt

            msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
    except (BlockingIOError, PermissionError):
        fix = "Choose another --out."
        raise UserError(f"another run is using {folder}, or it is read-only. {fix}") from None
    except OSError:  # a file system without locks
        pass


def remove_orphans(folder: Path, locked: bool = False) -> None:
    """Clears away what killed processes left half-written. What a living one is writing stays."""
    for aside in folder.glob(".partial-*") if locked or sys.platform != "win32" else ():
        with suppress(PermissionError):  # another user's
            with suppress(ProcessLookupError, ValueError, OverflowError):
                if not locked:
                    os.kill(int(aside.name.removeprefix(".partial-")), 0)  # only asks if it exists
                    continue
            shutil.rmtree(aside, ignore_errors=True)


def cache_folder() -> Path:
    """Where timings and downloaded benchmarks are kept. Everything in it can be made again."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NANODFLASH_CACHE") or base / "nanodflash")


def cache_to_write(name: str) -> Path:
    """A folder in there; or, if it cannot be written, one that lasts as long as this process."""
    with suppress(OSError):
        (folder := cache_folder() / name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    atexit.register(shutil.rmtree, spare := tempfile.mkdtemp(), ignore_errors=True)
    return Path(spare)
