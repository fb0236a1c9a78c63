"""Conversations to prompt ids, through the model's chat template. Every command comes this way."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from errors import UserError, first_line, note, note_once
from formats.configs import recommended
from formats.tokenizer import any_of, any_tokenizer, tokenizer_config
from model import TargetConfig
from support.files import read_json, read_text

Messages = list[dict[str, Any]]
_OF_A_PROCESSOR = "chat_template.json", "processor_config.json"


@dataclass(frozen=True)
class Prompt:
    messages: Messages
    source: str = "the prompt"  # its file and line, for error messages
    tools: list[Any] | None = None
    continued: bool = False  # the target goes on with the last message, and opens no new one

    @staticmethod
    def of(text: str, source: str = "the prompt") -> "Prompt":
        return Prompt([{"role": "user", "content": text}], source)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Dict:
    """A template from the hub is a stranger's program. It gets no class to reach Python by."""

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):  # Python would take it for one of its own methods
            raise SecurityError(f"a namespace may not have the name {name}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **values: Any) -> Namespace:
    made = _Namespace()
    for name, value in dict(*pairs, **values).items():
        made[name] = value
    return made


class Chat:
    def __init__(
        self, folder: Path, system: str | None = None, thinking: bool = False, raw: bool = False
    ) -> None:
        self.folder, self.system, self.thinking, self.raw = folder, system, thinking, raw
        self.opening = [{"role": "system", "content": system}] * (system is not None)
        self.tokenizer = any_tokenizer(folder)
        self.find_special = any_of(self.tokenizer.special)
        extra = (config := tokenizer_config(folder)).get("extra_special_tokens")
        path = folder / "config.json"
        self.rows = read_json(path).get("vocab_size") if path.exists() else None  # of the embedding
        self.names = {  # bos_token, eos_token and so on, which templates use
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in (*config.items(), *(extra.items() if type(extra) is dict else ()))
            if key.endswith("_token") and value is not None
        }
        self.settings, source = recommended(folder), config.get("chat_template")
        for path in filter(Path.exists, (folder / x for x in _OF_A_PROCESSOR)):
            source = source or read_json(path).get("chat_template")
        if (path := folder / "chat_template.jinja").exists():
            source = read_text(path)
        named = {}
        if isinstance(source, list):
            named = {t.get("name"): t.get("template") for t in source if isinstance(t, dict)}
            source = named.get("default")
        if (path := folder / "additional_chat_templates/tool_use.jinja").exists():
            named["tool_use"] = read_text(path)
        if not (source or raw) and (named or any(folder.glob("*chat_template*"))):
            raise UserError(f"{folder} has no default chat_template. Restore it, or use --raw.")
        self.tool_source = None if raw else named.get("tool_use", source)
        self.source = None if raw else source
        if system is not None and not self.source:
            reason = "--raw skips it" if raw else f"{folder} has none"
            raise UserError(f"--system needs a chat template, and {reason}. Drop --system.")

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        jinja.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
        jinja.globals.update(dict=_Dict(), namespace=_namespace)

        def compiled(text: str | None) -> Template | None:
            # {% generation %} marks the assistant's tokens for a loss, and changes no text.
            text = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", text or "")
            text = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", text)
            return jinja.from_string(text) if text else None

        try:
            sources = self.source, self.tool_source
            self.template, self.tool_template = map(functools.cache(compiled), sources)
        except (TemplateError, TypeError, RecursionError) as error:
            raise UserError(
                f"{folder}: the chat template is broken ({first_line(error)}). Restore it."
            ) from None
        for self.in_parts in (False, True, False):  # noqa: B020
            if "\ue001" in self.trial():  # a processor's may read only a list of parts
                break
        # Whether the template puts in the space with which the model itself begins an answer.
        self.spaced = " \ue000" in self.trial("\ue000") and not self.trial().endswith(" ")

    def filled(self, template: Any, messages: Messages, **options: Any) -> str:
        if self.in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        usual = {"tools": None, "documents": None, "enable_thinking": self.thinking, **self.names}
        return template.render(usual | options, messages=messages)

    def trial(self, *turns: str, **options: Any) -> str:
        """A question, and perhaps more turns, as the template has them. If there is none, or it
        fails, this is empty, and `render` will tell what is wrong."""
        roles, texts = ("user", "assistant", "user"), ("\ue001", *turns)
        options["add_generation_prompt"] = not turns
        said = [{"role": roles[i], "content": text} for i, text in enumerate(texts)]
        with contextlib.suppress(Exception):
            return self.filled(self.template, self.opening + said, **options)
        return ""

    def ending(self, config: TargetConfig) -> TargetConfig:
        """The token with which the template closes an answer stops one, if nothing else says so."""
        last, inner = (self.trial("\ue000", *x).partition("\ue000")[2].lstrip() for x in ("", "x"))
        found = self.tokenizer.find_added.match(last or inner)
        if not found or (end := self.tokenizer.added[found[0]]) in config.stop_ids:
            return config
        note(f"the template ends a turn with {found[0]}, so that is a stop token too")
        return replace(config, stop_ids=(*config.stop_ids, end))

    @functools.cached_property
    def thinks(self) -> bool:
        """By the prompt as it is rendered, since a template need not obey --thinking."""
        off, on = (self.trial(enable_thinking=x) for x in (False, True))
        if not off:
            return self.thinking
        always = bool(re.search(r"<[^<>/]*think[^<>/]*>\s*$", off))
        if always and not self.thinking:
            note("this model always thinks: its template opens the block, whatever the flags")
        elif self.thinking and on == off and not always:
            note("this model's template does not read --thinking, and leaves thinking off")
        return always or (self.thinking and on != off)

    def render(self, prompt: Prompt) -> tuple[str, str]:
        """The prompt as text, and the character that shields special tokens typed into it."""
        messages = prompt.messages
        messages = messages if messages[0]["role"] == "system" else self.opening + messages
        used = set(json.dumps([messages, prompt.tools], ensure_ascii=False, default=str))
        if any("\ud800" <= character <= "\udfff" for character in used):
            raise UserError(f"{prompt.source} is not valid Unicode. Give it as UTF-8.")
        shield = next((c for c in map(chr, range(0xF0000, 0x110000)) if c not in used), "")

        def shielded(x: Any) -> Any:
            if isinstance(x, dict):
                return {shielded(key): shielded(value) for key, value in x.items()}
            if isinstance(x, list):
                return list(map(shielded, x))
            if self.raw or not isinstance(x, str):
                return x
            if self.source and any(token in self.source for token in self.find_special.findall(x)):
                note_once("a prompt holds the template's tokens. If it is formatted, add --raw.")
            return self.find_special.sub(lambda found: shield.join(found[0]), x)

        def spoken(message: dict[str, Any]) -> dict[str, Any]:
            """An answer's special tokens, such as the marks of a thought, are the model's own."""
            if message["role"] != "assistant" or not (said := message["content"]):
                return shielded(message)
            rest = shielded(message | {"content": ""})
            return rest | {"content": said.removeprefix(" " * self.spaced)}

        messages, tools = [*map(spoken, messages)], shielded(prompt.tools)
        calls = any("tool_calls" in message for message in messages)
        for name, found in (("tools", tools), ("tool_calls", calls)):
            if found and name not in (self.tool_source or ""):
                note_once(f"the prompts have {name}, which the target's template does not show")
        if not (template := self.tool_template if tools else self.template):
            return "\n\n".join(message["content"] or "" for message in messages), shield
        end = shield * 2  # the text is cut there. A template that trims takes the space after it.
        if prompt.continued:
            messages[-1]["content"] = f"{messages[-1]['content'] or ''}{end} "
        try:
            opens = not prompt.continued
            text = self.filled(template, messages, add_generation_prompt=opens, tools=tools)
            if prompt.continued:
                text, _, after = text.rpartition(end)
                text = text if after.startswith(" ") else text.rstrip()
            return text, shield
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"the chat template of {self.folder} rejects {prompt.source} "
                f"({first_line(error)}). Change the conversation, or restore the template."
            ) from None

    def encode(self, prompt: Prompt) -> list[int]:
        ids = self.tokenizer.encode(*self.render(prompt))
        prefix = self.tokenizer.prefix
        ids = ids if self.template or ids[: len(prefix)] == prefix else prefix + ids
        if not ids:
            raise UserError(f"{prompt.source} has no tokens. Give some text.")
        self.check(ids, prompt.source)
        return ids

    def check(self, ids: list[int], source: str) -> None:
        if isinstance(self.rows, int) and max(ids, default=0) >= self.rows:
            raise UserError(
                f"{source} has the token {self.tokenizer.decode([max(ids)])!r}, for which the "
                "target has no embedding. Leave it out, or resize the target's embeddings."
            )

    def frame(self) -> tuple[str, str]:
        """The text before and after the user's message, for a model that has a template."""
        before, found, after = self.render(Prompt.of("\ue000"))[0].partition("\ue000")
        if not found:
            raise UserError(f"{self.folder}: the chat template drops the message. Restore it.")
        return before, after
