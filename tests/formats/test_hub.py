"""`hf:` against a server of the test's own, which answers as the hub does."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, file_download, hf_api
from support import FAMILIES, IS_WINDOWS, TUNES, family_logit_error, llama, sha256, written

import ggmlkit
from ggmlkit.formats.hub import ranges, requests

COMMIT = "1" * 40


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path, body, headers = unquote(self.path), b"{}", {}
        files = self.server.files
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
            status, body = (
                200,
                json.dumps(
                    {"id": "a/b", "siblings": [{"rfilename": name} for name in files]}
                ).encode(),
            )
        else:
            status, body = 200, files[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{sha256(body[:999])}{len(body)}"'}
            if self.server.heeds_ranges and (
                span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            ):
                headers["Content-Range"] = (
                    f"bytes {span[1]}-{min(int(span[2]), len(body) - 1)}/{len(body)}"
                )
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            for start in range(0, len(body) if self.command == "GET" else 0, 1 << 16):
                piece = body[start : start + (1 << 16)]
                self.server.sent += len(piece)  # before the client can go on
                self.wfile.write(piece)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.troubles, running.finished, address = (
            [],
            threading.Event(),
            f"http://127.0.0.1:{running.server_port}",
        )
        running.files, running.heeds_ranges, running.sent = files_of(FAMILIES / "qwen3"), True, 0
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        settings = {
            "ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_ETAG_TIMEOUT": 10,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }  # fmt: skip
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            # Older versions hold copies.
            monkeypatch.setattr(file_download, name, value, raising=False)
        if IS_WINDOWS:  # Wine says that it has made a link, and makes none
            monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: False)
        assert file_download.hf_hub_url("a/b", "c").startswith(address)
        monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)
        monkeypatch.setattr(requests, "TIMEOUT_SECONDS", 0.5)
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


def without_paths(report):
    return report | {
        "files": len(report["files"]),
        "tokenizer": report["tokenizer"] and report["tokenizer"]["size"],
    }


@pytest.mark.parametrize("heeds_ranges", [True, False])
@pytest.mark.parametrize(("to", "parts"), [("gguf", 1), ("gguf", 2), ("hf", 1), ("hf", 2)])
def test_inspect_reads_only_the_headers(to, parts, heeds_ranges, server, tmp_path, cli):
    source = llama(embedding_length=512, feed_forward_length=4096, layer_count=2)
    local = written(source, tmp_path / "repo" / ("m.gguf" if to == "gguf" else ""), to, parts=parts)
    server.files, server.heeds_ranges = files_of(tmp_path / "repo"), heeds_ranges
    report = cli("inspect", "hf:a/b", "--metadata", "--memory", "--json").json
    assert server.sent < sum(map(len, server.files.values())) / (20 if heeds_ranges else 3)
    assert without_paths(report) == without_paths(
        cli("inspect", local, "--metadata", "--memory", "--json").json
    )
    assert all(name.startswith("hf:a/b/") for name in report["files"])
    assert ggmlkit.inspect("hf:a/b", metadata=True, memory=True) == report
    assert not list((tmp_path / "cache").rglob("*.gguf")) + list(
        (tmp_path / "cache").rglob("*.safetensors")
    )


@pytest.mark.parametrize("kind", ["torch", "ggml", "gptq-act-order", "fp4"])
def test_other_formats_are_listed_from_afar_too(kind, server, tmp_path):
    folder = TUNES / kind if (TUNES / kind).exists() else tmp_path / "repo"
    if not folder.exists():
        written(llama(embedding_length=256), folder / ("model.bin" if kind == "ggml" else ""), kind)
    server.files = files_of(folder)
    assert without_paths(ggmlkit.inspect("hf:a/b")) == without_paths(ggmlkit.inspect(folder))


def test_what_needs_the_weights_downloads_them(server, cli):
    wanted = ggmlkit.inspect(FAMILIES / "qwen3", hash=True)["sha256"]
    assert cli("inspect", "hf:a/b", "--hash", "--verify", "--json").json["sha256"] == wanted
    server.sent = 0
    assert cli("inspect", "hf:a/b", "--key", "model_type").out == "qwen3"
    assert server.sent < 1000


def test_faults_from_afar_name_the_hubs_file(server, tmp_path, monkeypatch):
    server.files["model.safetensors"] = server.files["model.safetensors"][:-9]
    with pytest.raises(ggmlkit.DamagedError, match=r"^hf:a/b/model\.safetensors is cut short"):
        ggmlkit.inspect("hf:a/b")
    server.files, server.heeds_ranges = (
        files_of(written(llama(embedding_length=256), tmp_path / "m", "torch")),
        False,
    )
    monkeypatch.setattr(ranges, "LONGEST_DETOUR", 1 << 18)
    with pytest.raises(ggmlkit.Error, match="does not send parts of files"):
        ggmlkit.inspect("hf:a/b")
