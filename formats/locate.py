"""Finds the target and the drafter that a command means, and turns its prompts into tokens.

All that can be wrong with a command is found here, before any weight is read.
"""

import contextlib
import functools
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from errors import UserError, command, note, note_once
from formats import checkpoint
from formats.chat import Chat, Prompt
from formats.checkpoint import Origin, lasting_name
from formats.configs import ForeignConfig, PublishedConfig, kind_of, read_target_config
from formats.hub import BUNDLED, DEFAULT_TARGET, find_folder
from formats.tokenizer import Tokenizer, any_tokenizer
from model import TargetConfig
from support import release
from support.backend import Networks
from support.files import json_file, read_json, write_files
from support.flags import TRAINED, DecodingFlags, dashed

OUT = Path("out")
TRIAL = "trial.txt"  # beside the seeds of an experiment, whose drafters are nobody's default
_TITLES = {"dflash": "DFlash", "dflare": "DFlare", "eagle3": "EAGLE-3", "model": "a smaller model"}


def _is_for(target: str, drafter: Path, origin: Origin) -> bool:
    """A drafter whose own target has moved is taken to be for any local one that it fits."""
    if target == "scratch":
        inside = Path(origin.target).is_relative_to((OUT / "scratch").resolve())
        return inside or (origin.moved and drafter.is_relative_to(OUT / "scratch"))
    if origin.moved and (folder := Path(target).expanduser()).is_dir():
        checkpoint.fitted_config(drafter, read_target_config(folder))
        return True
    return lasting_name(target) == origin.target


def _against_bundled(drafter: Path) -> None:
    """train.py ends by setting its drafter beside the bundled one, and logs the two τ."""
    try:
        last = json.loads((drafter / "log.jsonl").read_bytes().splitlines()[-1])
        if (ours := last["replayed_tau"]) < (theirs := last["bundled_tau"]):
            figures = f"τ {ours:.2f} against {theirs:.2f} on its held-out text"
            note(f"{drafter} is weaker than the bundled drafter ({figures}). Try --drafter bundled")
    except (OSError, ValueError, LookupError, TypeError):
        note(f"{drafter} was never set beside the bundled drafter. Try --drafter bundled too.")


def trained_drafters(target: str | None = None, kind: str | None = None) -> list[Path]:
    """The drafters under ./out, newest first. A `target` of "scratch" is any scratch target."""
    found = []
    for weights in OUT.glob("**/model.safetensors"):
        folder = weights.parent
        if any(x.startswith(".partial") for x in folder.parts) or (folder.parent / TRIAL).exists():
            continue
        with contextlib.suppress(UserError):  # a target, or not ours
            origin = checkpoint.read_origin(folder)
            wanted = not kind or kind_of(folder) == kind
            if origin and wanted and (not target or _is_for(target, folder, origin)):
                found.append((weights.stat().st_mtime_ns, folder))
    return [folder for _, folder in sorted(found, reverse=True)]


def find_drafter(name: str | None, target: str | None) -> Path | None:
    """A drafter that the user has trained takes precedence over the bundled one."""
    if name in ("none", "lookup"):
        return None
    if name not in (None, *TRAINED):
        return find_folder(str(name))
    defaults = trained_drafters(DEFAULT_TARGET, name) if name and not target else []
    if found := defaults or trained_drafters(target, name):
        return found[0]
    if name in (None, "dflare") and target in (None, DEFAULT_TARGET):
        return BUNDLED
    if name:
        raise UserError("{}. Train one: {}".format(*_missing(name, target)))
    return None


def _missing(name: str | None, target: str | None) -> tuple[str, str]:
    """Which drafter there is not, and the command that trains it."""
    missing = f"no {name or 'trained'} drafter {f'for {target} ' if target else ''}under ./out"
    train = f"{command('train')} --drafter {name or 'dflare'}"
    return missing, train + f" --target {target}" * bool(target)


def target_name(given: str | None, drafter: Path | None, origin: Origin | None) -> str:
    if drafter and origin and origin.moved and given in (None, "scratch"):
        if (drafter.parent / "target/shape.json").exists():  # it moved with its drafters
            return str(drafter.parent / "target")
        name = Path(origin.target).name
        raise UserError(f"{drafter}'s target, the folder {name}, has moved. Name it with --target.")
    if given == "scratch":
        targets = OUT.glob("scratch/*/target/config.json")
        newest = max(targets, key=lambda p: p.stat().st_mtime, default=None)
        if not (origin or newest):
            raise UserError(f"no scratch target yet. Run {command('train')} --target scratch")
        return origin.target if origin else str(newest and newest.parent)
    if given is None and drafter and not origin:
        raise UserError(f"{drafter} does not record its target. Name it with --target.")
    return given if given is not None else origin.target if origin else DEFAULT_TARGET


def _ordinary(tokenizer: Tokenizer) -> dict[int, bytes]:
    """Drafts are ids, which have to mean the same. Added tokens may differ, at a small cost."""
    added = {*tokenizer.added.values()}
    return {id: piece for id, piece in tokenizer.pieces.items() if id not in added}


def _base_of(folder: Path) -> str | None:
    """The model that an adapter names: by its hub name, if the path is in the hub's cache."""
    if not (path := folder / "adapter_config.json").exists():
        return None
    name = str(read_json(path).get("base_model_name_or_path"))
    return re.sub(r".*models--([^/]+?)--([^/]+)/snapshots/\w+/?$", r"\1/\2", name)


def _suggest_one(config: TargetConfig) -> None:
    for folder in (*trained_drafters(), BUNDLED):
        with contextlib.suppress(UserError):
            if checkpoint.fitted_config(folder, config).vocab_size == config.vocab_size:
                fits = f"--drafter {'bundled' if folder == BUNDLED else folder}"
                return note(f"this model has a known shape. If it is a fine-tune, try {fits}")


def _advise(settings: dict[str, Any], flags: Any) -> None:
    """We decode as our own flags say, so a note names what the folder would have otherwise."""
    words, unknown, differs = list[str](), [], False
    for name, x in settings.items():
        if name == "stop_strings" and hasattr(flags, "stop"):
            texts = [*map(str, x if isinstance(x, list) else [x])]
            words += [f"--stop {shlex.quote(text)}" for text in texts]
            differs |= not {*texts} <= {*(flags.stop or ())}
        elif type(x) not in (int, float) or not hasattr(flags, name):
            unknown.append(name)
        elif name != "max_new_tokens" or x < flags.max_new_tokens:
            words.append(f"{dashed(name)} {x:g}")
            differs |= getattr(flags, name) != x
    if differs:
        named = ", ".join(name for name in settings if name not in unknown)
        note(f"the target's folder recommends other settings ({named}): {' '.join(words)}")
    if unknown:
        note(
            f"the target's folder sets {', '.join(unknown)}: transformers obeys that, and we do not"
        )


@dataclass
class Setup:
    flags: DecodingFlags
    name: str  # the target's
    chat: Chat
    drafter: Path | None
    config: TargetConfig
    model: Any = None  # of transformers, if the caller has loaded it

    @staticmethod
    def of(flags: DecodingFlags, model: Any = None, tokenizer: Any = None) -> "Setup":
        how = flags.system, flags.thinking, flags.raw
        if model is not None or tokenizer is not None:
            from formats import foreign

            flags = foreign.flags_for(model, tokenizer, flags)
        runtime = flags.runtime()

        @functools.cache
        def opened(name: str) -> tuple[TargetConfig, Chat]:
            if model is None:
                return read_target_config(folder := find_folder(name)), Chat(folder, *how)
            with foreign.as_folder(name, model, tokenizer) as (folder, config):
                return config, Chat(folder, *how)

        base = None
        if flags.target not in (None, "scratch"):  # before any advice to train a drafter for it
            base = _base_of(opened(flags.target)[1].folder)
        base = None if base and trained_drafters(flags.target, flags.drafter) else base
        drafter = find_drafter(flags.drafter, base or flags.target)
        small = drafter if drafter and kind_of(drafter) == "model" else None
        if small and not flags.target:
            raise UserError(
                f"{flags.drafter} is a language model. Pass it as --target, or name a larger "
                "--target for it to draft for."
            )
        origin = checkpoint.read_origin(drafter) if drafter and not small else None
        name = target_name(flags.target, drafter, origin)
        if not flags.target and flags.drafter in (None, *TRAINED) and name != DEFAULT_TARGET:
            note(f"with no --target, taking {drafter} and the target that it is for, {name}")
        config, chat = opened(name)
        config, chat.rows = chat.ending(config), config.vocab_size
        if flags.compile and isinstance(config, ForeignConfig):
            raise UserError(f"--compile needs a target that model.py runs, unlike {name}. Drop it.")
        if flags.compile and runtime.packs:
            note("a CPU decodes faster without --compile, and so does. Add --no-tune to insist.")
        if base and origin and lasting_name(base) == origin.target:
            note(f"{name} is an adapter, so it takes the drafter of its base, {base}")
        elif origin and lasting_name(name) != origin.target and not origin.moved:
            note(f"warning: {drafter} was trained for {origin.target}; it may be slow with {name}")
        if chat.thinks != bool(origin and origin.thinking) and drafter and not small:
            mode = "off" if chat.thinks else "on"
            note(f"warning: {drafter} expects thinking {mode}, and will guess worse without that")
        if small:
            read_target_config(small)
            if _ordinary(any_tokenizer(small)) != _ordinary(chat.tokenizer):
                raise UserError(
                    f"{flags.drafter} has another tokenizer than {name}. Draft with a smaller "
                    "model of the target's family."
                )
        return Setup(flags, name, chat, drafter, config, model)

    def ids(self, prompt: Any) -> list[int]:
        """Those of a prompt in any of the forms that a tokenizer gives, or else none."""
        given = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it is no array of numbers
            if len(ids := torch.as_tensor(given.get("input_ids"))):
                whole = ids.numel() == ids.shape[-1] < self.config.context
                whole = whole and not ids.is_floating_point()
                if not (whole and 0 <= ids.min() <= ids.max() < (self.chat.rows or 2**31)):
                    limits = f"under {self.config.context} ids, from 0 to below {self.chat.rows}"
                    raise UserError(f"the prompt's ids are not one text. Give a row of {limits}.")
                unpadded = torch.as_tensor(given.get("attention_mask", ids >= 0)) > 0
                return ids[unpadded].long().tolist()
        return []

    def encode(self, prompt: Prompt, go_on: bool = False) -> list[int]:
        if (closing := getattr(prompt.messages, "closing", None)) and go_on:
            prompt = replace(prompt, messages=prompt.messages + closing, continued=True)
        elif closing:
            fix = "To go on with it: continue_final_message=True, or that flag of sample.py"
            note_once(f"a closing assistant message is left out. {fix}.")
        elif go_on:
            note_once("a prompt ends with no assistant message, so a new one is begun")
        if len(ids := self.chat.encode(prompt)) >= (target := self.config).context:
            raise UserError(
                f"{prompt.source} has {len(ids)} tokens, and the target's context holds "
                f"{target.context}, the answer included{getattr(target, 'limit', '')}. Shorten it."
            )
        return ids

    def room(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """An answer ends where the context does."""
        return min(max_new_tokens, self.config.context - len(prompt))

    def load(self, drafter: Any = None) -> Networks:
        """Reads the weights. A `drafter` that is in memory takes the place of a folder's."""
        flags, runtime, config, extras = self.flags, self.flags.runtime(), self.config, None
        which, own = "none" if flags.drafter == "none" or flags.paper else "lookup", bool(drafter)
        if own:
            if not hasattr(getattr(drafter, "config", None), "block"):
                raise UserError(f"a {type(drafter).__name__} is no drafter. Give one, or a folder.")
            if hasattr(drafter.config, "mask_id"):
                checkpoint.check_fit("the drafter", drafter.config, config)
            if drafter.norm.weight.device != runtime.device:
                raise UserError(f"the target is on {runtime.device}. Move the drafter there.")
            which = "in memory"
        elif self.drafter:
            drafter = checkpoint.load_drafter(self.drafter, config, runtime)
            kind = kind_of(self.drafter)
            if not getattr(flags, "reference", False):
                extras = checkpoint.load_extras(self.drafter, config, runtime)
            title = "DSpark" if hasattr(drafter, "markov_head") else _TITLES[kind]
            which = "bundled" if self.drafter == BUNDLED else str(self.drafter)
            which = f"{flags.drafter if kind == 'model' else which} ({title})"
        if self.model is None:
            target = checkpoint.load_target(self.chat.folder, runtime, config)
        else:
            from formats.foreign import ForeignTarget, with_transformers

            with with_transformers(f"{self.name} is not implemented"):
                target = ForeignTarget(self.model, config)
        with runtime.threads_for(config):
            note(f"target {self.name}, drafter {which}, on {runtime}")
        if not (self.drafter or flags.drafter):
            missing, train = _missing(None, flags.target)
            fix = f"Give --drafter a much smaller model of the same family, or train one: {train}"
            note(f"{missing}, so drafts come from lookup alone. {fix}")
            _suggest_one(config)
        if self.drafter and kind == "eagle3":
            from baselines.stored import check_embeddings

            check_embeddings(self.drafter, target)
        trained = self.drafter not in (None, BUNDLED) and flags.drafter in (None, "dflare")
        if trained and self.name == DEFAULT_TARGET:
            _against_bundled(Path(str(self.drafter)))
        _advise(self.chat.settings, flags)
        networks = Networks(runtime.backend, target, drafter, extras)
        for name in ["drafter"] * own + ["target"] * bool(self.model):  # the caller has them
            networks.lend(name)
        return networks

    def save(self, networks: Networks, folder: Path) -> None:
        """Writes the drafter as it now is into a new folder, in the dtype that it has."""
        drafter, extras = networks.lend("drafter"), networks.extras
        if not drafter or hasattr(drafter, "model") or isinstance(drafter.config, PublishedConfig):
            raise UserError("only a DFlash, DFlare or EAGLE-3 drafter can be saved. Load one.")
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty. Choose another folder, or delete it.")
        if self.drafter and not extras:  # the reference goes without them
            extras = checkpoint.load_extras(self.drafter, self.config, self.flags.runtime())
        made_for = folder, self.name, self.chat.thinks
        files = checkpoint.drafter_files(drafter, extras, *made_for, drafter.norm.weight.dtype)
        write_files(folder, {release.CODE: json_file(release.record()), **files})
