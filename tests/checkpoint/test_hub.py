"""Downloads, through the real client, from a small hub on a loopback port."""

import hashlib
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from tilefill.checkpoint import hub
from tilefill.checkpoint.hub_cache import cache_folder
from tilefill.checkpoint.source import DEMO_FOLDER, open_checkpoint
from tilefill.errors import ModelNotFound, UnsupportedModel

COMMIT = "c0ffee00" * 5
SHARDS = {f"{name}.safetensors": save({name: np.full((2, 4), 7, np.float32)}) for name in "ab"}
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "model.safetensors.index.json": b'{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}',
}
UNWANTED = dict.fromkeys(["README.md", "onnx/config.json", "consolidated.safetensors", "pytorch_model.bin"], b"x")
REPOS = {
    "org/model": SMALL | SHARDS | UNWANTED,
    "org/gated": SMALL,
    "org/partial": SMALL,
    "org/gguf": {"model-Q4_K_M.gguf": b"GGUF"},
    "org/pickle": {"config.json": b"{}", "pytorch_model.bin": b"x"},
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMALL,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        parts = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        repo, rest = "/".join(parts[:2]), parts[2:]
        if repo == "org/busy":
            self.reply(503)
        elif repo not in REPOS:
            self.reply(401, error="RepoNotFound")
        elif rest[1] not in ("main", "v1", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif rest[0] == "revision":
            files = [{"rfilename": name} for name in REPOS[repo]]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode())
        elif repo == "org/gated":
            self.reply(401, error="GatedRepo")
        else:
            self.reply(200, REPOS[repo][rest[2]])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.send_header("X-HF-Warning", "unauthenticated; Please log in.")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []

    def downloads(self):
        return {path.split("/")[-1] for method, path in self.requests if method == "GET" and "/resolve/" in path}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            monkeypatch.delenv(variable, raising=False)
        # The client reads these once, on import. They keep it from sending the user's token or calling elsewhere.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def run_python(code):
    environment = os.environ | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    code = f"import sys\nfrom tilefill.checkpoint.source import open_checkpoint\n{code}"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    return result.stdout.strip(), result.stderr


def test_small_files_come_first_and_only_what_is_needed(server):
    calls = []

    def before_download(checkpoint, size):
        calls.append((checkpoint.config, size, server.downloads()))

    checkpoint = open_checkpoint("hf.co/org/model@v1", before_download=before_download)
    assert calls == [({"model_type": "llama"}, sum(map(len, SHARDS.values())), set(SMALL))]
    assert server.downloads() == {*SMALL, *SHARDS}
    np.testing.assert_array_equal(checkpoint.read("b"), np.full((2, 4), 7))


def test_the_caller_can_refuse_before_weights_move(server):
    def refuse(_checkpoint, _size):
        raise UnsupportedModel("not this one")

    with pytest.raises(UnsupportedModel, match="not this one"):
        open_checkpoint("org/model", before_download=refuse)
    assert server.downloads() == set(SMALL)


def test_a_download_is_silent_and_a_warm_start_needs_neither_network_nor_library(server):
    code = "print(open_checkpoint('org/model').shapes()['a'], 'huggingface_hub' in sys.modules)"
    assert run_python(code) == ("(2, 4) True", "")
    server.requests.clear()
    assert run_python(code) == ("(2, 4) False", "")
    assert server.requests == []


def test_the_library_finds_what_was_downloaded():
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    (folder,) = open_checkpoint("org/model").folders
    assert try_to_load_from_cache("org/model", "config.json", cache_folder()) == str(folder / "config.json")
    assert scan_cache_dir(cache_folder()).warnings == []


def test_a_partial_snapshot_is_completed(server):
    (folder,) = open_checkpoint("org/model", weights=False).folders
    assert server.downloads() == set(SMALL)
    (folder / "chat_template.jinja").unlink()
    (folder / "a.safetensors").write_bytes(SHARDS["a.safetensors"])
    sizes = []
    open_checkpoint("org/model", before_download=lambda _, size: sizes.append(size))
    assert sizes == [len(SHARDS["b.safetensors"])]
    assert {path.name for path in folder.iterdir()} == {*SMALL, *SHARDS}


def test_offline_uses_another_programs_download_and_nothing_else(server, monkeypatch):
    (folder,) = open_checkpoint("org/model").folders
    shutil.rmtree(folder.parents[1] / "tilefill")
    server.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert set(open_checkpoint("org/model").shapes()) == {"a", "b"}
    (folder / "b.safetensors").unlink()
    for name in ("org/model", "org/partial"):
        with pytest.raises(ModelNotFound, match="HF_HUB_OFFLINE"):
            open_checkpoint(name)
    assert server.requests == []


def test_the_demo_takes_its_base_from_the_hub():
    checkpoint = open_checkpoint("demo-diffusion", weights=False)
    assert checkpoint.folders[0].name == COMMIT
    assert checkpoint.folders[1:] == (DEMO_FOLDER.resolve(),)
    assert checkpoint.diffusion_config["mask_token_id"] == 16


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("org/absent", ModelNotFound, "org/absent is neither a folder nor a model"),
        ("org/gated", ModelNotFound, "is gated; accept its terms"),
        ("org/model@v9", ModelNotFound, "no revision v9"),
        ("org/partial", ModelNotFound, r"no a\.safetensors"),
        ("org/busy", ModelNotFound, "HTTP 503"),
        ("org/gguf", UnsupportedModel, "GGUF"),
        ("org/pickle", UnsupportedModel, "pickle"),
    ],
)
def test_refusals_name_their_cause(name, error, cause):
    with pytest.raises(error, match=cause):
        open_checkpoint(name)


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_no_network_fails_in_seconds(monkeypatch, listening):
    open_checkpoint("org/model", weights=False)
    monkeypatch.setattr("tilefill.checkpoint.hub_client.TIMEOUT_S", 0.2)
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        if listening:
            dead_end.listen()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{dead_end.getsockname()[1]}")
        for name in ("org/model", "org/partial"):
            start = time.monotonic()
            with pytest.raises(ModelNotFound, match="cannot reach the hub"):
                open_checkpoint(name)
            assert time.monotonic() - start < 10


def test_an_unwritable_cache_is_named(tmp_path):
    (tmp_path / "hub").write_text("a file where the folder should be")
    with pytest.raises(ModelNotFound, match=r"cannot save config\.json.*HF_HUB_CACHE"):
        open_checkpoint("org/model")


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("Qwen/Qwen2.5-1.5B", hub.Reference("Qwen/Qwen2.5-1.5B")),
        ("https://huggingface.co/a/b@refs/pr/3:Q8_0", hub.Reference("a/b", "refs/pr/3", "Q8_0")),
        ("a/b@../x", None),
        ("../b", None),
        ("a/b@", None),
    ],
)
def test_references(name, reference):
    assert hub.parse_reference(name) == reference


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"])
def test_the_cache_is_where_the_library_keeps_it(monkeypatch, tmp_path, variable):
    for other in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    constants = runpy.run_path(sys.modules["huggingface_hub.constants"].__file__)
    assert cache_folder() == Path(constants["HF_HUB_CACHE"])
