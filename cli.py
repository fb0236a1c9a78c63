"""The installed command: `nanodflash train` is a clone's `python train.py`, and so on."""

import runpy
import sys

COMMANDS = ("train", "sample", "bench")


def main() -> None:
    name, usage = "".join(sys.argv[1:2]), f"nanodflash {'|'.join(COMMANDS)} [flags]"
    if name in ("-h", "--help"):
        print(f"usage: {usage}\nEach command has its own --help.")
    elif name in COMMANDS:
        sys.argv = [f"nanodflash {name}", *sys.argv[2:]]
        runpy.run_module(f"{__package__}.{name}".lstrip("."), run_name="__main__")
    else:
        sys.exit(f"error: {f'there is no command {name!r}' if name else 'no command'}. Use {usage}")
