"""Users' prompt files, and the benchmarks by name."""

import gzip
import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest
from helpers import SHARED

from data import benchmarks, prompts, readers
from data.benchmarks import Benchmark, load_prompts
from errors import UserError
from support.files import cache_folder

TEXTS = ["What is 2 + 2?", "Écris 你好\u2028🙂"]
FILES = {
    "p.txt": "\n".join(TEXTS),
    "p.jsonl": "\n".join(json.dumps({"id": 1, "prompt": t}, ensure_ascii=False) for t in TEXTS),
    "P.JSON": json.dumps([{"Question": TEXTS[0]}, TEXTS[1]], indent=1),
}


def read(name, content, key=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.messages for prompt in load_prompts(name, key)]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("name", FILES)
def test_encodings_line_ends_and_gzip_change_nothing(name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for end in ("\n", "\r\n", "\r", "\n \n\n"):
            data = (FILES[name] + "\n").replace("\n", end).encode(encoding)
            assert (
                read(name, data)
                == read(name + ".gz", gzip.compress(data))
                == [[user(t)] for t in TEXTS]
            )


ANSWER, SYSTEM = {"role": "assistant", "content": "b"}, {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    "row, expected",
    [
        *(
            ({key: "a", "answer": "b"}, [user("a")])
            for key in ("PROMPT", "question", "Problem", "text")
        ),
        ({"instruction": "a", "input": " "}, [user("a")]),
        ({"Instruction": "a", "INPUT": "b", "output": "c"}, [user("a\n\nb")]),
        ({"turns": ["a", "b"]}, [user("a")]),
        (
            {"messages": [SYSTEM, user("a"), ANSWER, user("c"), ANSWER]},
            [SYSTEM, user("a"), ANSWER, user("c")],
        ),
        (
            {"conversations": [{"From": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            [user("a")],
        ),
        ({"messages": [user([{"type": "text", "text": "a"}])]}, [user("a")]),
        ({"prompt": "a", "messages": [user("a"), ANSWER], "text": None}, [user("a")]),
    ],
)
def test_the_keys_of_the_common_sets(row, expected):
    assert read("p.jsonl", json.dumps(row)) == [expected]


def test_a_key_can_be_named():
    assert read("p.jsonl", '{"Query": "a", "text": "b"}', "QUERY") == [[user("a")]]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("p.xlsx", "a,b", r"p.xlsx: cannot read .xlsx"),
        ("p.txt", "\n \n", "holds no prompts"),
        ("p.json", " [ ] ", "holds no prompts"),
        ("p.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("p.txt.gz", b"not zipped", "damaged"),
        ("p.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "damaged"),
        ("p.jsonl", '"a"\n\n{"prompt": ', "line 3: not valid JSON"),
        ("p.jsonl", '"a" "b"', "line 1: text follows"),
        ("p.jsonl", '{"query": "a"}', "line 1: no prompt .*query.*--prompt-key"),
        ("p.jsonl", '{"question": "a", "text": "b"}', "line 1: question and text differ"),
        ("p.jsonl", '{"text": "a", "Text": "b"}', "line 1: text is given twice"),
        ("p.jsonl", '{"prompt": 7}', "line 1: a prompt is text"),
        ("p.jsonl", '{"prompt": " "}', "line 1 is empty"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "line 1 is not valid Unicode"),
        ("p.jsonl", json.dumps({"messages": [ANSWER]}), "line 1 is empty"),
        ("p.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', "line 1: each message"),
        ("p.json", '{"prompt": "a"}\n{"prompt": }', "line 2: not valid JSON"),
        ("p.json", '[\n"a",\n7]', "line 3: a prompt is text"),
        ("p.json", '[\n"a",\n"b"', "line 3: expected"),
        ("p.json", '["a"]\n["b"]', "line 2: expected"),
        pytest.param("p.jsonl", "[" * 40 + "]" * 40, "nested more than 32", id="deep"),
        pytest.param("p.json", "[" * 200000, "nested more than 32", id="very deep"),
        pytest.param(
            "p.txt", "a" * (prompts.MAX_PROMPT + 1), "line 1: over the limit", id="prompt"
        ),
        pytest.param("p.txt", "a" * (readers.MAX_LINE + 1), "a line", id="line"),
    ],
)
def test_what_is_broken_is_named_by_file_and_line(name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.fixture
def server(monkeypatch):
    """A loopback stand-in for the site, with a benchmark `toy` whose test split is one row."""
    rows = b'{"task_id": 1, "text": "train"}\n{"task_id": 11, "text": "test"}\n'

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self.path)
            self.send_response(site.status)
            self.end_headers()
            self.wfile.write(site.body)

    site = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    site.requests, site.status, site.body = [], 200, rows
    threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(benchmarks, "SITE", f"http://127.0.0.1:{site.server_port}/")
    toy = Benchmark("toy.jsonl", "a/b.jsonl", hashlib.sha256(rows).hexdigest(), range(11, 12))
    monkeypatch.setitem(benchmarks.BENCHMARKS, "toy", toy)
    yield site
    site.shutdown()
    site.server_close()


def test_a_benchmark_is_downloaded_once_and_checked(server):
    for _ in range(2):
        assert [prompt.messages for prompt in load_prompts("Toy")] == [[user("test")]]
    assert server.requests == ["/a/b.jsonl"]
    (cache_folder() / "toy.jsonl").write_bytes(b"{}")
    with pytest.raises(UserError, match="wrong checksum"):
        load_prompts("toy")


@pytest.mark.parametrize("fault", ["altered", "missing", "offline"])
def test_a_failed_download_says_where_to_put_the_file(server, fault):
    server.status, server.body = (404 if fault == "missing" else 200), b"altered"
    if fault == "offline":
        server.shutdown()
        server.server_close()
    with pytest.raises(UserError, match=f"save it as {cache_folder() / 'toy.jsonl'}"):
        load_prompts("toy")
    assert not (cache_folder() / "toy.jsonl").exists()


@pytest.mark.parametrize(
    "name, count", [("gsm8k", 1319), ("mbpp", 500), ("humaneval", 164), ("mt-bench", 80)]
)
def test_the_real_sets_match_their_checksums(name, count, monkeypatch):
    if not (SHARED / "prompts").exists():
        pytest.skip("the public test sets are not beside the checkout")
    monkeypatch.setenv("NANODFLASH_CACHE", str(SHARED / "prompts"))
    assert len(load_prompts(name)) == count
