"""--runtime against servers of the test's own that misbehave. `make peers` has the real ones."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import HF

import ggmlkit
from ggmlkit.comparison.explaining import servers


@contextmanager
def serving(status, body=b"{}", **headers):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_neither_a_redirection_nor_a_proxy_leads_elsewhere(monkeypatch):
    with serving(200) as (other, asked), serving(307, Location=other) as (url, _):
        monkeypatch.setenv("http_proxy", other)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(ggmlkit.Error, match="status 307"):
            ggmlkit.explain(HF, HF, runtime=url)
    assert asked == []


@pytest.mark.parametrize("body", [b"<html>", b"{}", b'{"version": "1"}'])
def test_another_kind_of_server_is_named_as_such(body):
    with serving(200, body) as (url, _), pytest.raises(ggmlkit.Error, match=r"llama-server|Ollama"):
        ggmlkit.explain(HF, HF, runtime=url)


def test_a_silent_server_meets_the_time_limit(monkeypatch):
    monkeypatch.setattr(servers, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ggmlkit.Error, match=r"does not answer.*timed out"):
            ggmlkit.explain(HF, HF, runtime=url)
