"""Prompts, from a flag, stdin or a row of a file. What is broken or ambiguous is named."""

import ast
import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, cast

from errors import UserError, note
from formats.chat import Messages, Prompt
from support.files import as_text, check_text
from support.flags import SampleFlags, each

MAX_PROMPT = 2**21  # characters: about half a million tokens
MAX_NESTING = 32
KEYS: tuple[str, ...] = ("prompt", "question", "problem", "text", "instruction")
KEYS += ("turns", "messages", "conversations")
ROLES = dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant")
ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
ROLES |= {"human": "user", "prompter": "user", "developer": "system", "function_call": "assistant"}
_SPEAKERS, _WORDS = ("system", "user", "assistant", "tool"), ("content", "value", "text")
TWICE = object()  # the value of a key that an object has twice
# Other columns that are part of the prompt.
_PASSAGES, _SYSTEM, _LISTS = ("input", "context"), ("system", "system_prompt"), ("history", "tools")


class NoPrompt(UserError):
    """A row that gives no prompt, and which training can do without."""


class _Folded(dict[str, Any]):
    """A JSON object under keys in lower case. A tool's own keys are needed as they were written."""

    written: dict[str, Any]


class _Asked(list[dict[str, Any]]):
    """A conversation up to the point where the target takes over."""

    closing: Messages  # the assistant's messages that followed


def read_input(flags: SampleFlags) -> list[Prompt]:
    """The prompts that sample.py was given."""
    if flags.prompt is not None and flags.prompts is not None:
        raise UserError("--prompt and --prompts were both given. Keep one.")
    given = flags.prompt is not None or flags.prompts is not None
    if flags.chat and (given or flags.num_samples > 1):
        raise UserError("--chat reads stdin. Drop --prompt, --prompts and --num-samples.")
    if flags.chat:
        return []
    if flags.prompts is not None:
        from data.benchmarks import load_prompts

        return [p for name in each(flags.prompts) for p in load_prompts(name, flags.prompt_key)]
    return [to_prompt(text, "the prompt") for text in each(flags.prompt)] or [read_stdin()]


def read_stdin() -> Prompt:
    piped = sys.stdin and not sys.stdin.isatty()
    text = as_text(io.BytesIO(sys.stdin.buffer.read(4 * MAX_PROMPT + 8))).read() if piped else ""
    check_text(text, "stdin", 1)
    if not text.strip():
        raise UserError("no prompt. Pass --prompt TEXT or --prompts FILE, or pipe one in.")
    return to_prompt(text.removesuffix("\n"), "the prompt on stdin")


def read_turns() -> Iterator[str]:
    """The lines of stdin, as they come. Several go between two lines of three quotes, and /reset
    gives an empty turn. On a terminal they can be edited, and Ctrl-C drops one."""
    if shown := (terminal := sys.stdin.isatty()) and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one turn
    if terminal:
        note('Put several lines between two lines of """. /reset starts again, and Ctrl-D ends.')
    while True:
        try:
            line = input("> " * shown).lstrip("\ufeff").strip()
            if line == '"""':
                lines = list[str]()
                with contextlib.suppress(EOFError):
                    lines += iter(lambda: input(". " * shown).rstrip(), '"""')
                line = "\n".join(lines)
            if line.encode().strip():  # which raises for a byte that was escaped
                yield "" if line == "/reset" else line
        except EOFError:
            return print(end="\n" * shown)
        except UnicodeError:
            if not terminal:
                raise UserError("stdin is not UTF-8 text. Give it as UTF-8.") from None
            note("that line is not UTF-8 text, and was left out. Type it again.")
        except KeyboardInterrupt:
            if not terminal:
                raise
            print()


def fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = _Folded()
    row.written = dict(pairs)
    for key, value in pairs:
        key = key.strip().lower()
        row[key] = TWICE if row.get(key, value) is not value and row[key] != value else value
    return row


def parse(text: str, start: int, where: str, fix: str) -> tuple[Any, int]:
    too_deep = UserError(f"{where}: nested more than {MAX_NESTING} deep. Flatten it.")
    try:
        value, end = json.JSONDecoder(object_pairs_hook=fold_keys).raw_decode(text, start)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise UserError(f"{where}: not valid JSON ({cause}). {fix}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = (x for x in level if isinstance(x, dict | list))
        inside = (x.values() if isinstance(x, dict) else x for x in nested)
        if not (level := [x for values in inside for x in values]):
            return value, end
    raise too_deep


def _as_written(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _as_written(v) for k, v in getattr(value, "written", value).items()}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def column(row: dict[str, Any], key: str, where: str) -> Any:
    """A column's value. Tables, and some data sets, hold a list as JSON text."""
    if (value := row.get(key)) is TWICE:
        raise UserError(f"{where}: {key} is given twice. Keep one.")
    listed = key in (*_LISTS, "turns", "messages", "conversations")
    if listed and isinstance(value, str) and value.lstrip().startswith("["):
        return parse(value.lstrip(), 0, f"{where}, {key}", "Write the list as JSON.")[0]
    if key in (*_PASSAGES, *_SYSTEM) or not isinstance(value, str):
        return value
    if re.match(r"\s*\[\s*\{'", value):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if all(map(is_turn, ast.literal_eval(value.strip()))):
                raise UserError(f"{where}: {key} is a list as Python prints it. Write it as JSON.")
    if re.match(r"\s*[\[{]", value):  # a conversation, a tree of them, or just text in brackets
        with contextlib.suppress(UserError):
            found, end = parse(text := value.strip(), 0, where, "")
            turns = found if isinstance(found, list) else [found] * ("replies" in found)
            if end == len(text) and turns and all(map(is_turn, turns)):
                return found
    return value


def role_of(turn: dict[str, Any]) -> str | None:
    said = str(turn.get("role") or turn.get("from")).lower()
    return said if said in _SPEAKERS else ROLES.get(said)


def is_turn(x: Any) -> bool:
    return isinstance(x, dict) and bool(role_of(x) and x.keys() & {*_WORDS, "tool_calls"})


def prompt_part(row: dict[str, Any], key: str, where: str) -> Any:
    """A column that joins the prompt, or None if it is none, or has a shape that we cannot use."""
    if key not in (*_PASSAGES, *_SYSTEM, *_LISTS):
        return None
    items = value if isinstance(value := column(row, key, where), list) else [value]
    if key not in _LISTS:
        return "\n\n".join(items) if all(isinstance(item, str) for item in items) else None
    pairs = key == "history"
    fit = (isinstance(x, dict) or (pairs and isinstance(x, list) and len(x) == 2) for x in items)
    return items if all(fit) else None


def to_prompt(row: Any, where: str, key: str | None = None) -> Prompt:
    tools = None
    if isinstance(row, dict):
        wanted = [key.strip().lower()] if key else KEYS
        if not (keys := [k for k in wanted if row.get(k) not in (None, "", [])]):
            if present := [k for k in wanted if k in row]:
                raise NoPrompt(f"{where}: {present[0]} is empty. Fill it in, or remove the row.")
            raise NoPrompt(
                f"{where}: no prompt under {', '.join(wanted)}; the keys are "
                f"{list(row)!s:.120}. Name the right one with --prompt-key."
            )
        *others, messages = sorted((under_key(row, k, where) for k in keys), key=len)
        said, *more = (
            [(m["role"], m["content"]) for m in x if m["role"] != "system"]
            for x in (messages, *others)
        )
        if any(other != said[: len(other)] for other in more):  # one may be the start of another
            raise UserError(f"{where}: {' and '.join(keys)} differ. Choose with --prompt-key.")
        tools = _as_written(prompt_part(row, "tools", where)) or None
    elif key:
        raise UserError(f"{where} has no keys. Drop --prompt-key.")
    else:
        messages = to_messages(row, where)
    if sum(len(message["content"] or "") for message in messages) > MAX_PROMPT:
        raise NoPrompt(f"{where}: over the limit of {MAX_PROMPT:,} characters. Shorten it.")
    if any(re.search("[\ud800-\udfff]", message["content"] or "") for message in messages):
        raise UserError(f"{where} is not valid Unicode. Give it as UTF-8.")
    return Prompt(messages, where, tools)


def under_key(row: dict[str, Any], key: str, where: str) -> Messages:
    """The conversation under a key, with the row's system message, history and passages."""

    def texts(names: tuple[str, ...]) -> list[str]:
        values = (prompt_part(row, name, where) for name in names if name != key)
        return list(dict.fromkeys(value for value in values if value and value.strip()))

    if key == "instruction" and prompt_part(row, "input", where) is None is not row.get("input"):
        raise UserError(f"{where}: input is not text. Put it in quotes.")
    value, history = column(row, key, where), prompt_part(row, "history", where) or []
    if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # later turns follow an answer that the file does not hold
    messages = to_messages(value, where)
    asked = next(message for message in messages if message["role"] == "user")
    passages = [p for p in texts(_PASSAGES) if key == "instruction" or p not in asked["content"]]
    asked["content"] = "\n\n".join([asked["content"], *passages])
    earlier: list[Any] = []
    for turn in history:  # Alpaca's pairs of question and answer, or messages
        pair = isinstance(turn, list)
        roles = ("user", "assistant") if pair else ()
        earlier += [{"role": role, "content": turn[i]} for i, role in enumerate(roles)] or [turn]
    system = [messages.pop(0)] if messages[0]["role"] == "system" else []
    system += [m for t in texts(_SYSTEM) if (m := {"role": "system", "content": t}) not in system]
    return to_messages(system + earlier + messages + cast(_Asked, messages).closing, where)


def to_messages(value: Any, where: str) -> Messages:
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UserError(f"{where}: a prompt is text or a list of messages. Make this one of them.")
    messages = _Asked()
    messages.closing = []
    for turn in value:
        if turn.keys() >= {"message_id", "text"}:  # OpenAssistant's other keys are for no template
            turn = {"role": turn.get("role"), "content": turn.get("text")}
        role = role_of(turn)
        content = next((turn[key] for key in _WORDS if turn.get(key) is not None), None)
        if isinstance(content, list):  # OpenAI's parts
            texts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else False
        more = {  # tool calls and the like, for the template
            name: _as_written(x)
            for name, x in turn.items()
            if name not in ("role", "from", *_WORDS) and x is not None and x is not TWICE
        }
        calls = role == "assistant" and more
        if content is None and not calls and turn.keys() & {"content", "value"}:
            content = ""
        spoken = isinstance(content, str) or (content is None and calls)
        if not (role and spoken):
            raise NoPrompt(
                f"{where}: each message needs text, and the role system, user, assistant or tool."
            )
        messages.append({"role": role, "content": content, **more})
    while messages and messages[-1]["role"] == "assistant":  # the target writes its own answer
        messages.closing.insert(0, messages.pop())
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise NoPrompt(f"{where} is empty: the user says nothing. Give some text.")
    return messages
