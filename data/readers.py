"""Users' prompt files, row by row. Whatever is broken is named by its file and line."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from data.prompts import KEYS, NoPrompt, column, fold_keys, parse, prompt_part, role_of, to_prompt
from errors import UserError, first_line, note
from formats.chat import Prompt
from support.files import as_text, check_text

MAX_LINE = 2**24  # characters
MAX_FILE = 2**32  # characters, once unzipped
MAX_ARRAY = 2**30  # the same for a JSON array, which is read whole
# Columns that are known to be no part of a prompt.
_BESIDE = re.compile(r"(.*_)?(id|output|response|answer|completion|solution|category|source)s?")


def read_prompts(path: Path, key: str | None = None, skip_empty: bool = False) -> list[Prompt]:
    prompts, empty, columns = [], [], set()
    for row, where in _conversations(read_rows(path, key), key):
        try:
            prompts.append(to_prompt(row, where, key))
        except NoPrompt as error:
            if not skip_empty:
                raise
            empty.append(error)
        if isinstance(row, dict):
            filled = (name for name, value in row.items() if value not in (None, "", []))
            columns |= {name for name in filled if prompt_part(row, name, where) is None}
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
        tree = column(cells, "prompt", where) if "message_tree_id" in cells else None
        other = name != "text" if key else cells.keys() & {*KEYS} - {"text"}  # holds the prompt
        in_tree = cells.keys() & {"parent_id", "message_id"} and "text" in cells and role_of(cells)
        thread = None if other or "text" in cells else column(cells, "thread", where)
        if isinstance(thread, list):
            yield {name: thread}, where
        elif isinstance(tree, dict) or (in_tree and not other):
            waiting = [(tree or row, cells.get("parent_id"))]
            while waiting:
                node, parent = waiting.pop()
                if not isinstance(node, dict) or not isinstance(node.get("replies") or [], list):
                    raise UserError(f"{where}: replies is no list of messages. Make it one.")
                id = str(node.get("message_id", node.get("id", f"{where} {len(nodes)}")))
                nodes[id] = {"role": role_of(node), "content": node.get("text")}, parent, where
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


def read_rows(path: Path, key: str | None = None) -> Iterator[tuple[Any, str]]:
    """Each line or element of a file, with the place where it stands."""
    name = path.name.lower()
    kind = Path(name.removesuffix(".gz")).suffix
    if path.is_dir():
        tables = (p for p in path.rglob("*") if re.search(r"\.(parquet|json|[ct]sv|txt)", p.name))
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
    """The elements of one array; or objects one after another, as `datasets` writes them."""
    if len(text := file.read(MAX_ARRAY + 1)) > MAX_ARRAY:
        raise UserError(f"{path} is over {MAX_ARRAY:,} characters. Convert it to .jsonl.")
    check_text(text, path, 1)
    fix = "A .json file holds one array, or objects; name a file of other lines .jsonl."
    first, between, last = ("", "", "") if text.lstrip().startswith("{") else "[,]"
    at, counted, line, mark = 0, 0, 1, re.compile(r"[\s\ufeff]*(\[\s*\]|[\[\],]?)\s*")
    while found := mark.match(text, at):
        line, counted = line + text.count("\n", counted, found.end()), found.end()
        where, closed = f"{path}, line {line}", found[1] == last if at else found[1] != "["
        if found.end() == len(text) and closed:
            return
        if found[1] != (between if at else first):
            raise UserError(f"{where}: expected another value, or the end. {fix}")
        row, at = parse(text, found.end(), where, fix)
        yield row, where
