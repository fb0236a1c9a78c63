"""From a model's name to its folder. The hub is asked for the few files that we read, by name."""

import contextlib
import hashlib
import logging
import re
from functools import partialmethod
from pathlib import Path
from typing import Any

from errors import UserError, first_line, note
from formats.configs import kind_of, read_drafter_config, read_target_config
from formats.tokenizer import VOCABULARIES, any_tokenizer, tokenizer_config
from formats.weights import weight_files
from support.files import cache_folder, json_file, read_json, write_files

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED = Path(__file__).parent.parent / "bundled"  # a drafter for it
_CONFIGS = "config.json", "adapter_config.json"  # a model has one, or both
_SMALL = """generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json
chat_template.jinja chat_template.json additional_chat_templates/tool_use.jinja mask_embedding.pt
processor_config.json code.json model.safetensors.index.json""".split()  # noqa: SIM905
_WEIGHTS = "extras.tensors", "adapter_model.safetensors", "model.safetensors"


def find_folder(name: str) -> Path:
    """A local folder, the bundled drafter, or a model on the hub, downloaded if need be."""
    if not ((folder := fetch(name)) / "adapter_config.json").exists():
        return folder
    from formats.adapters import with_base

    return with_base(folder)


def fetch(name: str, revision: Any = None) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if name == "bundled":
        return BUNDLED
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.exists() or path.parts[0] == "out":
        raise UserError(f"{name!r} is not a folder. Give one, or a hub name (org/model).")
    revision = revision and str(revision)
    return _cached(name, revision) or _download(name, revision)


def _receipt(snapshot: Path) -> Path:
    """Lists the files of a download in which the hub answered for every name."""
    return cache_folder() / "receipts" / hashlib.sha256(bytes(snapshot)).hexdigest()[:16]


def _cached(name: str, revision: str | None) -> Path | None:
    """A model that is on disk with every file that we read. The hub is not asked about it."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(UserError, ValueError, StopIteration):
        found = (try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS)
        folder = Path(next(path for path in found if isinstance(path, str))).parent
        if _receipt(folder).exists():
            needed = [*read_json(_receipt(folder))]
        else:  # another program fetched it, and may have left out what it had no use for
            needed = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
            needed += [path.name for path in weight_files(folder)] or ["model.safetensors"]
            needed += ["chat_template.jinja"] * ("chat_template" not in tokenizer_config(folder))
            needed += ["adapter_model.safetensors"] * (folder / "adapter_config.json").exists()
        return folder if all((folder / file).exists() for file in needed) else None
    return None


def _download(name: str, revision: str | None) -> Path:
    """The weights come last, so that what we cannot run is refused before they are fetched, and a
    snapshot that has them has the rest. Once the hub fails to answer, only the cache is asked."""
    from huggingface_hub import constants, errors, hf_hub_download, utils

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    late = partialmethod(utils.tqdm.__init__, delay=2, leave=False)  # if there is a wait
    bar: Any = type("Bar", (utils.tqdm,), {"__init__": late})
    found, failures, doubts = dict[str, Path](), list[BaseException](), list[str]()

    def get(*files: str) -> None:
        for file in files:
            commit = next((path.parent.name for path in found.values()), revision)
            how: Any = {"revision": commit, "local_files_only": bool(failures), "tqdm_class": bar}
            try:
                found[file] = Path(hf_hub_download(name, file, **how))
            except Exception as error:  # the hub's errors change with its HTTP client
                cause: Any = error if hasattr(error, "response") else error.__cause__ or error
                if getattr(getattr(cause, "response", None), "status_code", None) != 404:
                    failures.append(cause)
                elif not isinstance(error, errors.RemoteEntryNotFoundError):  # a proxy may say 404
                    doubts.append(file)

    def refusal() -> UserError:
        cause = first_line(failures[0]) if failures else "it has no config.json by that name"
        fix = "Check the name, the network and, for a private model, `hf auth login`"
        if failures and isinstance(failures[0], errors.GatedRepoError):
            cause, fix = "it is gated", "Ask for access on its page, and run `hf auth login`"
        elif constants.HF_HUB_OFFLINE:
            cause, fix = "HF_HUB_OFFLINE is set, and the cache lacks it", "Unset that"
        return UserError(f"the hub did not give {name} ({cause}). {fix}; or pass a folder.")

    get(*_CONFIGS)
    if not found:
        raise refusal()
    folder, adapter = next(iter(found.values())).parent, "adapter_config.json" in found
    get(*_SMALL)
    try:
        if not adapter and (kind := kind_of(folder)) == "model":
            read_target_config(folder)
            get(*() if "tokenizer.json" in found else (*VOCABULARIES, "added_tokens.json"))
            any_tokenizer(folder)
        elif not adapter and kind != "eagle3":
            read_drafter_config(folder)
    except UserError as error:
        raise refusal() if failures else error from None
    get(*_WEIGHTS)
    get(*(weights := [path.name for path in weight_files(folder)]))
    needed = {"adapter_model.safetensors"} if adapter else {*(weights or ["model.safetensors"])}
    if failures and not needed <= found.keys():
        raise refusal()
    if failures:
        note(f"the hub did not answer ({first_line(failures[0])}): {name} is taken as it is cached")
    elif needed <= found.keys() and not doubts:
        with contextlib.suppress(UserError):  # a read-only home only means asking the hub again
            listing = json_file(dict.fromkeys(found, True))
            write_files(_receipt(folder).parent, {_receipt(folder).name: listing})
    return folder
