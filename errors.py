"""How the commands fail: one line that names the cause and the fix, and a non-zero exit."""

import functools
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

NO_MEMORY = "(can't allocate|not enough|out of) memory"  # as torch says it
_LESS = "Use a smaller target, a shorter prompt, fewer --max-new-tokens or a narrower --dtype."
ALIASES: dict[str, str] = {}  # links in our cache, and the user's files that they stand for


def _as_given(text: object) -> object:
    for link in sorted(ALIASES, key=len, reverse=True) if isinstance(text, str) else ():
        text = str(text).replace(link, ALIASES[link])
    return text


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""

    def __init__(self, *message: object) -> None:
        super().__init__(*map(_as_given, message))


def harmless(text: str) -> str:
    """Spells out control characters, with which others' text could otherwise drive the terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\x{ord(c[0]):02x}", text)


def note(message: str) -> None:
    """Progress and warnings go to stderr, clear of any progress bar, from one process only."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(harmless(message), file=sys.stderr)


note_once = functools.cache(note)


def progress_bar(title: str, share: float = 0) -> tqdm:
    form, shown = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}", os.environ.get("RANK", "0") == "0"
    rarely = {"mininterval": 1, "miniters": 0, "disable": not shown}
    return tqdm(desc=title, total=1, initial=share, bar_format=form, leave=False, **rarely)


def command(name: str) -> str:
    """How the user types one of our commands: a script in a clone, or the installed package."""
    return f"nanodflash {name}" if __package__ else f"python {name}.py"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextmanager
def deferred(*numbers: int, twice: bool = False) -> Iterator[list[int]]:
    """The first of these signals only fills the list, so that work can end tidily. A second one
    raises, unless each may come `twice`."""

    def defer(number: int, frame: object) -> None:
        if received and not twice:
            raise KeyboardInterrupt
        received.append(number)

    received: list[int] = []
    before = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(main: Callable[[], object], less: str = _LESS) -> None:
    """Runs a command's `main`, turning the failures that are not bugs into one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page has no τ, and no emoji
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        sys.stdout.flush()
        return
    except UserError as error:
        message = str(error)
    except NotImplementedError as error:
        message = f"{first_line(error)} is not implemented. Choose another, or add it to the code."
    except FloatingPointError as error:
        message = f"{error}. Try --dtype float32; if that fails too, its weights are damaged."
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        message = f"{where}{error.strerror or first_line(error)}. Check the path, rights and space."
    except (MemoryError, RuntimeError) as error:
        full = re.search(NO_MEMORY, str(error))
        if not (full or isinstance(error, MemoryError)):
            raise
        message = f"out of memory. {less}"
    sys.exit("error: " + harmless(" ".join(str(_as_given(message)).splitlines())))
