"""`hf:` against a server of the test's own, which answers as the hub does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, file_download, hf_api
from support import FAMILIES, family_logit_error, sha256

import ggmlkit
from ggmlkit.formats import hub

FILES = {path.name: path.read_bytes() for path in (FAMILIES / "qwen3").iterdir()}
COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path, body, headers = unquote(self.path), b"{}", {}
        trouble = self.server.troubles.pop(0) if self.server.troubles else None
        if trouble == "silence":
            self.server.finished.wait(5)
            return
        if trouble:
            status = trouble
        elif "/missing" in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/gated/resolve" in path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif "/revision/" in path and not path.endswith("/release/v1"):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif path.startswith("/api/"):
            status, body = 200, json.dumps({"id": "a/b", "siblings": [{"rfilename": name} for name in FILES]}).encode()
        else:
            status, body = 200, FILES[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{sha256(body)}"'}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.troubles, running.finished, address = [], threading.Event(), f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        settings = {
            "ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }  # fmt: skip
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older versions hold copies
        assert file_download.hf_hub_url("a/b", "c").startswith(address)
        monkeypatch.setattr(hub, "PAUSES", (0, 0))
        monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.5)
        threading.Thread(target=running.serve_forever, args=[0.02]).start()
        yield running
        running.finished.set()
        running.shutdown()


@pytest.mark.parametrize("troubles", [[], [503, 429], ["silence"]])
def test_a_passing_fault_is_waited_out(troubles, server):
    server.troubles += troubles
    assert family_logit_error("hf:a/b@release%2Fv1", "qwen3") < 1e-4
    server.troubles += [503] * 3
    assert family_logit_error("hf:a/b@release%2Fv1", "qwen3") < 1e-4  # from the cache


@pytest.mark.parametrize(
    ("name", "troubles", "cause"),
    [
        ("a/missing", [], "no such repository"),
        ("a/gated", [], "gated. Accept"),
        ("a/b@other", [], "no revision other"),
        ("a/b", ["silence"] * 3, "no connection"),
        ("a/b", [503] * 3, "Try again later"),
    ],
)
def test_each_cause_is_told_apart(name, troubles, cause, server):
    server.troubles += troubles
    with pytest.raises(ggmlkit.Error, match=cause):
        ggmlkit.load(f"hf:{name}")
