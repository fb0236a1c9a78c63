"""Users' prompt files. Whatever is broken or ambiguous is named by its file and line."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from chat import Messages, Prompt
from errors import UserError, first_line

MAX_PROMPT = 2**21  # characters: about half a million tokens
MAX_LINE = 2**24  # characters
MAX_FILE = 2**32  # characters, once unzipped
MAX_ARRAY = 2**30  # the same for a JSON array, which is read whole
MAX_NESTING = 32
KEYS = (
    "prompt",
    "question",
    "problem",
    "text",
    "instruction",
    "turns",
    "messages",
    "conversations",
)
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
TWICE = object()  # the value of a key that an object has twice


def read_prompts(path: Path, key: str | None = None) -> list[Prompt]:
    prompts = [to_prompt(row, where, key) for row, where in read_rows(path)]
    if not prompts:
        raise UserError(f"{path} holds no prompts. Add at least one.")
    return prompts


def read_stdin() -> Prompt:
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError("no prompt. Pass --prompt TEXT or --prompts FILE, or pipe one in.")
    text = as_text(io.BytesIO(sys.stdin.buffer.read(4 * MAX_PROMPT + 8))).read()
    check_text(text, "stdin", 1)
    if not text.strip():
        raise UserError("no prompt. Pass --prompt TEXT or --prompts FILE, or pipe one in.")
    return to_prompt(text.removesuffix("\n"), "the prompt on stdin")


def as_text(file: IO[bytes]) -> IO[str]:
    """UTF-8, -16 or -32, with any line ending. Undecodable bytes are left for `check_text`."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "strict")


def check_text(text: str, name: object, first: int) -> None:
    if bad := re.search("[\x00\ud800-\udfff]", text):
        line = first + text.count("\n", 0, bad.start())
        raise UserError(f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.")


def read_rows(path: Path) -> Iterator[tuple[Any, str]]:
    """Each line or element of a file, with the place where it stands."""
    name = path.name.lower()
    kind = Path(name.removesuffix(".gz")).suffix
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    if kind not in (".txt", ".jsonl", ".ndjson", ".json"):
        raise UserError(
            f"{path}: cannot read {kind or 'extensionless'} files. Convert it to .txt (a prompt a "
            "line), .jsonl or .json, gzipped or not."
        )
    try:
        with (gzip.open if name.endswith(".gz") else open)(path, "rb") as file:
            text = as_text(file)  # type: ignore[arg-type]
            yield from read_array(text, path) if kind == ".json" else read_lines(text, path, kind)
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Write it again.") from None


def read_lines(file: IO[str], path: Path, kind: str) -> Iterator[tuple[Any, str]]:
    number = size = 0
    while line := file.readline(MAX_LINE + 1):
        number, size = number + 1, size + len(line)
        where = f"{path}, line {number}"
        if len(line) > MAX_LINE or size > MAX_FILE:
            limits = f"{MAX_LINE:,} characters a line and {MAX_FILE:,} a file"
            raise UserError(f"{where}: over the limit of {limits}. Split it.")
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        check_text(line, path, number)
        if kind == ".txt":
            yield line, where
            continue
        row, end = parse(line, 0, where, "A .jsonl file has one JSON value a line.")
        if end < len(line):
            raise UserError(f"{where}: text follows the JSON value. Keep one value a line.")
        yield row, where


def read_array(file: IO[str], path: Path) -> Iterator[tuple[Any, str]]:
    if len(text := file.read(MAX_ARRAY + 1)) > MAX_ARRAY:
        raise UserError(f"{path} is over {MAX_ARRAY:,} characters. Convert it to .jsonl.")
    check_text(text, path, 1)
    fix = "A .json file holds one array; name a file with a value a line .jsonl."
    mark = re.compile(r"\s*(\[\s*\]|[\[\],]?)\s*")
    at, counted, line, expected = 0, 0, 1, "["
    while found := mark.match(text, at):
        line, counted = line + text.count("\n", counted, found.end()), found.end()
        where = f"{path}, line {line}"
        closed = re.fullmatch(r"\]" if at else r"(\[\s*\])?", found[1])
        if closed and found.end() == len(text):
            return
        if found[1] != expected:
            raise UserError(f"{where}: expected {expected!r} or the array's end. {fix}")
        (row, at), expected = parse(text, found.end(), where, fix), ","
        yield row, where


def fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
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
        raise UserError(
            f"{where}: not valid JSON ({getattr(error, 'msg', error)}). {fix}"
        ) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inside = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        if not (level := [x for values in inside for x in values]):
            return value, end
    raise too_deep


def to_prompt(row: Any, where: str, key: str | None = None) -> Prompt:
    if isinstance(row, dict):
        wanted = [key.strip().lower()] if key else KEYS
        if not (keys := [k for k in wanted if row.get(k) not in (None, "", [])]):
            raise UserError(
                f"{where}: no prompt under {', '.join(wanted)}; the keys are "
                f"{list(row)!s:.120}. Name the right one with --prompt-key."
            )
        messages, *others = (under_key(row, k, where) for k in keys)
        if any(other != messages for other in others):
            raise UserError(f"{where}: {' and '.join(keys)} differ. Choose with --prompt-key.")
    elif key:
        raise UserError(f"{where} has no keys. Drop --prompt-key.")
    else:
        messages = to_messages(row, where)
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT:
        raise UserError(f"{where}: over the limit of {MAX_PROMPT:,} characters. Shorten it.")
    if any(re.search("[\ud800-\udfff]", message["content"]) for message in messages):
        raise UserError(f"{where} is not valid Unicode. Give it as UTF-8.")
    return Prompt(messages, where)


def under_key(row: dict[str, Any], key: str, where: str) -> Messages:
    value, extra = row[key], row.get("input") if key == "instruction" else None
    if value is TWICE or extra is TWICE:
        raise UserError(f"{where}: {key if value is TWICE else 'input'} is given twice. Keep one.")
    if not isinstance(extra, str | None):
        raise UserError(f"{where}: input is not text. Put it in quotes.")
    if extra and extra.strip() and isinstance(value, str):
        value = f"{value}\n\n{extra}"
    if key == "turns" and isinstance(value, list) and isinstance(value[0], str):
        value = value[0]  # later turns follow an answer that the file does not hold
    return to_messages(value, where)


def to_messages(value: Any, where: str) -> Messages:
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UserError(f"{where}: a prompt is text or a list of messages. Make this one of them.")
    messages = []
    for turn in value:
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if isinstance(content, list):  # OpenAI's parts
            texts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else None
        role = ROLES.get(str(role).lower(), str(role).lower())
        if role not in ("system", "user", "assistant", "tool") or not isinstance(content, str):
            raise UserError(
                f"{where}: each message needs text, and the role system, user, assistant or tool."
            )
        messages.append({"role": role, "content": content})
    while messages and messages[-1]["role"] == "assistant":  # the target writes its own answer
        messages.pop()
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UserError(f"{where} is empty: the user says nothing. Give some text.")
    return messages
