"""Users' prompt files. Whatever is broken or ambiguous is named by its file and line."""

import ast
import contextlib
import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from chat import Messages, Prompt
from errors import UserError, first_line, note

MAX_PROMPT = 2**21  # characters: about half a million tokens
MAX_LINE = 2**24  # characters
MAX_FILE = 2**32  # characters, once unzipped
MAX_ARRAY = 2**30  # the same for a JSON array, which is read whole
MAX_NESTING = 32
KEYS: tuple[str, ...] = ("prompt", "question", "problem", "text", "instruction")
KEYS += ("turns", "messages", "conversations")
ROLES = dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant")
ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
ROLES |= {"human": "user", "prompter": "user", "developer": "system", "function_call": "assistant"}
_SPEAKERS, _WORDS = ("system", "user", "assistant", "tool"), ("content", "value", "text")
TWICE = object()  # the value of a key that an object has twice
# Other columns that are part of the prompt, and those that are known not to be.
_PASSAGES, _SYSTEM, _LISTS = ("input", "context"), ("system", "system_prompt"), ("history", "tools")
_BESIDE = re.compile(r"(.*_)?(id|output|response|answer|completion|solution|category|source)s?")


class _NoPrompt(UserError):
    """A row in which the user says nothing."""


class _Folded(dict[str, Any]):
    """A JSON object under keys in lower case. A tool's own keys are needed as they were written."""

    written: dict[str, Any]


class _Asked(list[dict[str, Any]]):
    """A conversation up to the point where the target takes over."""

    closing: Messages  # the assistant's messages that followed


def read_prompts(path: Path, key: str | None = None, skip_empty: bool = False) -> list[Prompt]:
    prompts, empty, columns = [], [], set()
    for row, where in _conversations(read_rows(path, key), key):
        try:
            prompts.append(to_prompt(row, where, key))
        except _NoPrompt as error:
            if not skip_empty:
                raise
            empty.append(error)
        if isinstance(row, dict):
            filled = (name for name, value in row.items() if value not in (None, "", []))
            columns |= {name for name in filled if _part(row, name, where) is None}
    if not prompts:
        raise empty[0] if empty else UserError(f"{path} holds no prompts. Add at least one.")
    if empty:
        note(f"skipping {len(empty)} rows with no prompt. The first: {empty[0]}")
    columns -= {*([key.strip().lower()] if key else KEYS)}
    if unused := sorted(name for name in columns if not _BESIDE.fullmatch(name)):
        note(f"{path}: these columns are not part of the prompts: {', '.join(unused):.200}")
    return prompts


def _conversations(rows: Iterator[tuple[Any, str]], key: str | None) -> Iterator[tuple[Any, str]]:
    """In OpenAssistant's exports, a row is a thread, a tree, or one message of a tree. Each of the
    user's messages in a tree is a prompt, after its ancestors. Other rows pass as they are."""
    name, nodes = (key or "messages").strip().lower(), dict[str, Any]()
    for row, where in rows:
        cells = row if isinstance(row, dict) else {}
        tree = _column(cells, "prompt", where) if "message_tree_id" in cells else None
        other = name != "text" if key else cells.keys() & {*KEYS} - {"text"}  # holds the prompt
        in_tree = cells.keys() & {"parent_id", "message_id"} and "text" in cells and _is_turn(cells)
        thread = None if other or "text" in cells else _column(cells, "thread", where)
        if isinstance(thread, list):
            yield {name: thread}, where
        elif isinstance(tree, dict) or (in_tree and not other):
            waiting = [(tree or row, cells.get("parent_id"))]
            while waiting:
                node, parent = waiting.pop()
                if not isinstance(node, dict) or not isinstance(node.get("replies") or [], list):
                    raise UserError(f"{where}: replies is no list of messages. Make it one.")
                id = str(node.get("message_id", node.get("id", f"{where} {len(nodes)}")))
                role = ROLES.get(said := str(node.get("role")).lower(), said)
                nodes[id] = {"role": role, "content": node.get("text")}, parent, where
                waiting += [(reply, id) for reply in reversed(node.get("replies") or [])]
        else:
            yield row, where
    for message, parent, where in nodes.values():
        thread = [message]
        while parent not in (None, "") and message["role"] != "assistant":
            if str(parent) not in nodes or len(thread) > len(nodes):
                raise UserError(f"{where}: parent_id leads to no first message. Keep whole trees.")
            earlier, parent, _ = nodes[str(parent)]
            thread.insert(0, earlier)
        if message["role"] != "assistant":
            yield {name: thread}, where


def read_stdin() -> Prompt:
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError("no prompt. Pass --prompt TEXT or --prompts FILE, or pipe one in.")
    text = as_text(io.BytesIO(sys.stdin.buffer.read(4 * MAX_PROMPT + 8))).read()
    check_text(text, "stdin", 1)
    if not text.strip():
        raise UserError("no prompt. Pass --prompt TEXT or --prompts FILE, or pipe one in.")
    return to_prompt(text.removesuffix("\n"), "the prompt on stdin")


def _read_turns() -> Iterator[str]:
    """The lines of stdin, as they come. On a terminal they can be edited, Ctrl-C drops one, several
    go between two lines of three quotes, and /reset gives an empty turn."""
    if shown := (terminal := sys.stdin.isatty()) and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one turn
    if terminal:
        note('Put several lines between two lines of """. /reset starts again, and Ctrl-D ends.')
    while True:
        try:
            line = input("> " * shown).lstrip("\ufeff").strip()
            if terminal and line == '"""':
                line = "\n".join(iter(lambda: input(". " * shown), '"""'))
            if line.encode().strip():  # which raises for a byte that was escaped
                yield "" if terminal and line == "/reset" else line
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


def as_text(file: IO[bytes]) -> IO[str]:
    """UTF-8, -16 or -32, with any line ending. Undecodable bytes are left for `check_text`."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "strict")


def check_text(text: str, name: object, first: int) -> None:
    if bad := re.search("[\x00\ud800-\udfff]", text):
        line = first + text.count("\n", 0, bad.start())
        raise UserError(f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.")


def read_rows(path: Path, key: str | None = None) -> Iterator[tuple[Any, str]]:
    """Each line or element of a file, with the place where it stands."""
    name = path.name.lower()
    kind = Path(name.removesuffix(".gz")).suffix
    if path.is_dir():
        tables = (
            p for p in path.rglob("*.*") if re.search(r"\.(parquet|jsonl?|[ct]sv|txt)", p.name)
        )
        fix = f"Give each file its own --prompts. It has: {' '.join(map(str, sorted(tables))):.600}"
        if any(path.rglob("*.arrow")):
            fix = "Export a split with datasets: load_from_disk(FOLDER).to_json('prompts.jsonl')"
        raise UserError(f"{path} is a data set's folder, not a file. {fix}")
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    if kind not in (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise UserError(
            f"{path}: cannot read {kind or 'extensionless'} files. Convert it to .txt (a prompt a "
            "line), .jsonl, .json, .csv or .parquet."
        )
    if path.stat().st_size > (limit := MAX_ARRAY if kind == ".json" else MAX_FILE):
        raise UserError(f"{path} is over the limit of {limit:,} bytes for a {kind} file. Split it.")
    try:
        with (gzip.open if name.endswith(".gz") else open)(path, "rb") as file:
            if kind == ".parquet":
                yield from _read_parquet(file, path)
            elif kind == ".json":
                yield from read_array(as_text(file), path)  # type: ignore[arg-type]
            elif kind in (".csv", ".tsv"):
                yield from _read_table(as_text(file), path, key)  # type: ignore[arg-type]
            else:
                yield from read_lines(as_text(file), path, kind)  # type: ignore[arg-type]
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Write it again.") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    number = size = 0
    while line := file.readline(MAX_LINE + 1):
        number, size = number + 1, size + len(line)
        if len(line) > MAX_LINE or size > MAX_FILE:
            limits = f"{MAX_LINE:,} characters a line and {MAX_FILE:,} a file"
            raise UserError(f"{path}, line {number}: over the limit of {limits}. Split it.")
        check_text(line, path, number)
        yield line.lstrip("\ufeff")


def _find_header(lines: Iterator[str], key: str | None) -> tuple[int, str, list[str]] | None:
    """The first line that names the prompt's column: its number, its delimiter and its names."""
    wanted, widest = {key.strip().lower()} if key else {*KEYS}, 1
    for number, line in enumerate(lines, 1):
        rows = {m: next(csv.reader([line], delimiter=m, skipinitialspace=True)) for m in ",;\t|"}
        for mark, cells in rows.items():
            if wanted & {*(names := [cell.strip().lower() for cell in cells])}:
                # Below a line as wide as itself, this is a row, in a table with other names.
                return (number, mark, names) if key or widest < max(2, len(names)) else None
        widest = max(widest, *(sum(map(bool, cells)) for cells in rows.values()))
    return None


def _read_table(file: IO[str], path: Path, key: str | None) -> Iterator[tuple[Any, str]]:
    csv.field_size_limit(MAX_LINE)
    if not (header := _find_header(lines := _lines(file, path), key)):
        wanted = key or ", ".join(KEYS)
        raise UserError(f"{path} has no column named {wanted}. Name one with --prompt-key.")
    above, mark, names = header
    reader = csv.reader(lines, delimiter=mark, strict=True, skipinitialspace=True)
    where = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            row = [cell.strip() for cell in cells]
            if any(row) and [cell.lower() for cell in row] != names:  # not the header again
                if any(row[len(names) :]) or any(names[len(row) :]):
                    raise csv.Error(f"{len(row)} cells under a header of {len(names)}")
                yield fold_keys([pair for pair in zip(names, row, strict=False) if pair[0]]), where
            where = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{where}: {error}. Check its quotes and delimiters.") from None


def _unpadded(value: Any) -> Any:
    """Parquet gives an object all of its neighbours' keys, as nulls. A turn's own content stays."""
    if isinstance(value, dict):
        own = "content" if value.get("role") else "value" if value.get("from") else None
        return {key: _unpadded(x) for key, x in value.items() if x is not None or key == own}
    return list(map(_unpadded, value)) if isinstance(value, list) else value


def _read_parquet(file: Any, path: Path) -> Iterator[tuple[Any, str]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path}: parquet needs pyarrow. Run: pip install pyarrow") from None
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
        for number, row in enumerate((row for part in batches for row in part.to_pylist()), 1):
            yield fold_keys([(k, _unpadded(x)) for k, x in row.items()]), f"{path}, row {number}"
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Write it again.") from None


def read_lines(file: IO[str], path: Path, kind: str) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(map(str.strip, _lines(file, path)), 1):
        if not line:
            continue
        where = f"{path}, line {number}"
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
    if text.lstrip().startswith("{"):  # objects one after another, as `datasets` writes them
        at, line, blank = 0, 1, re.compile(r"[\s\ufeff]*")
        while (start := blank.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            where = f"{path}, line {(line := line + text.count(chr(10), at, start))}"
            row, at = parse(text, start, where, "Mend it.")
            line += text.count("\n", start, at)
            yield row, where
        return
    fix = "A .json file holds one array, or objects; name a file of other lines .jsonl."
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
        raise UserError(
            f"{where}: not valid JSON ({getattr(error, 'msg', error)}). {fix}"
        ) from None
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


def _column(row: dict[str, Any], key: str, where: str) -> Any:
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
            if all(map(_is_turn, ast.literal_eval(value.strip()))):
                raise UserError(f"{where}: {key} is a list as Python prints it. Write it as JSON.")
    if re.match(r"\s*[\[{]", value):  # a conversation, a tree of them, or just text in brackets
        with contextlib.suppress(UserError):
            found, end = parse(text := value.strip(), 0, where, "")
            turns = found if isinstance(found, list) else [found] * ("replies" in found)
            if end == len(text) and turns and all(map(_is_turn, turns)):
                return found
    return value


def _is_turn(x: Any) -> bool:
    role = isinstance(x, dict) and str(x.get("role") or x.get("from")).lower()
    return role in (*ROLES, *_SPEAKERS) and bool(x.keys() & {*_WORDS, "tool_calls"})


def _part(row: dict[str, Any], key: str, where: str) -> Any:
    """A column that joins the prompt, or None if it is none, or has a shape that we cannot use."""
    if key not in (*_PASSAGES, *_SYSTEM, *_LISTS):
        return None
    items = value if isinstance(value := _column(row, key, where), list) else [value]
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
                raise _NoPrompt(f"{where}: {present[0]} is empty. Fill it in, or remove the row.")
            raise _NoPrompt(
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
        tools = _as_written(_part(row, "tools", where)) or None
    elif key:
        raise UserError(f"{where} has no keys. Drop --prompt-key.")
    else:
        messages = to_messages(row, where)
    if sum(len(message["content"] or "") for message in messages) > MAX_PROMPT:
        raise UserError(f"{where}: over the limit of {MAX_PROMPT:,} characters. Shorten it.")
    if any(re.search("[\ud800-\udfff]", message["content"] or "") for message in messages):
        raise UserError(f"{where} is not valid Unicode. Give it as UTF-8.")
    return Prompt(messages, where, tools)


def under_key(row: dict[str, Any], key: str, where: str) -> Messages:
    """The conversation under a key, with the row's system message, history and passages."""

    def texts(names: tuple[str, ...]) -> list[str]:
        values = (_part(row, name, where) for name in names if name != key)
        return list(dict.fromkeys(value for value in values if value and value.strip()))

    if key == "instruction" and _part(row, "input", where) is None is not row.get("input"):
        raise UserError(f"{where}: input is not text. Put it in quotes.")
    value, history = _column(row, key, where), _part(row, "history", where) or []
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
        role = turn.get("role") or turn.get("from")
        content = next((turn[key] for key in _WORDS if turn.get(key) is not None), None)
        if isinstance(content, list):  # OpenAI's parts
            texts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else False
        role = ROLES.get(str(role).lower(), str(role).lower())
        more = {  # tool calls and the like, for the template
            name: _as_written(x)
            for name, x in turn.items()
            if name not in ("role", "from", *_WORDS) and x is not None and x is not TWICE
        }
        calls = role == "assistant" and more
        if content is None and not calls and turn.keys() & {"content", "value"}:
            content = ""
        spoken = isinstance(content, str) or (content is None and calls)
        if role not in _SPEAKERS or not spoken:
            raise UserError(
                f"{where}: each message needs text, and the role system, user, assistant or tool."
            )
        messages.append({"role": role, "content": content, **more})
    while messages and messages[-1]["role"] == "assistant":  # the target writes its own answer
        messages.closing.insert(0, messages.pop())
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise _NoPrompt(f"{where} is empty: the user says nothing. Give some text.")
    return messages
