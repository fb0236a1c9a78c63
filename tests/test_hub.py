"""Downloads, from a mock of the hub on this machine. Like transformers, we need no listing."""

import hashlib
import http.server
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from helpers import REFERENCE, edit_json, weights
from huggingface_hub import constants, hf_hub_download
from test_folders import CASE, TURNS, add_adapter, answer, same_ids, same_logits, say, write

from errors import UserError
from formats.chat import Chat, Prompt
from formats.hub import find_folder

EXPECTED, SMALL = CASE["token_ids"][:12], ("config.json", "tokenizer.json", "tokenizer_config.json")


@pytest.fixture
def hub(monkeypatch):
    """Serves the folders hub/ORG/NAME/REVISION. `fails` gives a file, or "*", a status instead."""
    hub = SimpleNamespace(asked=[], fails={}, model=Path("hub/org/model/main").absolute())
    shutil.copytree(REFERENCE / "target", hub.model)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, _, rest = unquote(self.path).strip("/").partition("/resolve/")
            revision, _, file = rest.partition("/")
            commits = {
                hashlib.sha1(p.name.encode()).hexdigest(): p for p in Path("hub", name).glob("*")
            }
            commit = (
                revision if revision in commits else hashlib.sha1(revision.encode()).hexdigest()
            )
            path = commits.get(commit, Path("none")) / file
            data = path.read_bytes() if path.is_file() else b""
            status = hub.fails.get(file) or hub.fails.get("*") or (200 if data else 404)
            hub.asked += [file] * bool(file)
            self.send_response(status if file else 404)
            self.send_header("Content-Length", len(data) * (status == 200))
            if status == 200 or (status == 404 and not data):
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", hashlib.sha1(data).hexdigest())
            if code := {403: "GatedRepo", 404: not data and "EntryNotFound"}.get(status):
                self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(data * (self.command == "GET" and status == 200))

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").absolute()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield hub
        server.shutdown()


def test_only_what_we_read_is_asked_for_and_only_once(cli, hub):
    write(hub.model / "trainer_state.json", {})
    assert answer(cli, "org/model") == EXPECTED and "trainer_state.json" not in hub.asked
    hub.asked.clear()
    assert answer(cli, "org/model") == EXPECTED and not hub.asked
    (find_folder("org/model") / "model.safetensors").unlink()
    assert answer(cli, "org/model") == EXPECTED


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("file", ["*", "chat_template.jinja", "model.safetensors"])
def test_a_failed_try_spoils_nothing(cli, hub, status, file):
    for name in SMALL:  # as transformers leaves it, when it has loaded just the tokenizer
        hf_hub_download("org/model", name)
    hub.fails[file] = status
    with pytest.raises(UserError, match="the hub did not give org/model"):
        find_folder("org/model")
    hub.fails.clear()
    assert answer(cli, "org/model") == EXPECTED


def test_a_template_that_another_program_left_out_is_fetched_or_else_missed(cli, hub):
    for name in (*SMALL, "generation_config.json", "model.safetensors"):
        hf_hub_download("org/model", name)
    hub.fails["*"] = 503
    assert (
        "did not answer"
        in cli("sample", "--target=org/model", "--prompt=a", "--max-new-tokens=1").err
    )
    hub.fails.clear()
    assert answer(cli, "org/model") == EXPECTED


def test_a_proxys_404_is_not_remembered(cli, hub):
    hub.fails["chat_template.jinja"] = 404
    find_folder("org/model"), hub.fails.clear()
    assert answer(cli, "org/model") == EXPECTED


def test_what_transformers_cached_loads_offline(cli, hub, monkeypatch):
    for path in hub.model.iterdir():
        hf_hub_download("org/model", path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(cli, "org/model") == EXPECTED
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        find_folder("org/other")


def test_each_refusal_names_its_own_fix(hub):
    with pytest.raises(UserError, match="no config.json.*Check the name"):
        find_folder("org/other")
    hub.fails["*"] = 403
    with pytest.raises(UserError, match="gated.*Ask for access"):
        find_folder("org/model")
    hub.fails.clear()
    edit_json(hub.model / "config.json", model_type="vit")
    with pytest.raises(UserError, match="vit"):
        find_folder("org/model")
    assert "model.safetensors" not in hub.asked


def test_a_processors_template(cli, hub):
    text = (path := hub.model / "chat_template.jinja").read_text(encoding="utf-8")
    path.unlink(), write(path.with_suffix(".json"), {"chat_template": text})
    assert answer(cli, "org/model") == answer(cli, hub.model) == EXPECTED


def test_an_adapter_with_a_revision_odd_shards_and_named_templates(folder, hub):
    target, talk = folder / "target", [say("user", "Is it far?")]
    Path("hub/org/lora").mkdir()
    named = {"base_model_name_or_path": "org/base", "revision": "v1"}
    merged = add_adapter(target, Path("hub/org/lora/main"), **named)
    base = shutil.copytree(target, Path("hub/org/base/v1"))
    (base / "generation_config.json").unlink()
    (base / "model.safetensors").rename(base / "part[1].safetensors")
    shards = dict.fromkeys(weights(target), "part[1].safetensors")
    write(base / "model.safetensors.index.json", {"weight_map": shards})
    for place in (base, target):
        (place / "additional_chat_templates").mkdir()
        write(place / "additional_chat_templates/tool_use.jinja", "{{ tools | tojson }}" + TURNS)
    same_logits("org/lora", merged)
    hub.asked.clear()
    same_ids(target, prompt := Prompt(talk, tools=[{"name": "f"}]), talk, tools=prompt.tools)
    assert Chat(find_folder("org/lora")).encode(prompt) == Chat(target).encode(prompt)
    assert not hub.asked
