"""Tests against programs that we did not write, and on real models. `make peers` installs those."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
from support import HELDOUT, ROOT, SMOLLM

import ggmlkit

PROGRAMS = os.pathsep.join(
    [
        *(str(ROOT / ".peers" / name / "bin") for name in ("llama", "whisper", "ollama")),
        os.environ["PATH"],
    ]
)


@pytest.fixture(scope="session")
def peer():
    def run(program, *arguments):
        path = shutil.which(program, path=PROGRAMS)
        assert path, f"{program} is missing: run `make peers`"
        done = subprocess.run(
            [path, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=900
        )
        out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        assert done.returncode == 0, err[-2000:]
        return out, err

    return run


@pytest.fixture(scope="session")
def loads_in_llama_cpp(peer):
    def loads(path):
        with suppress(AssertionError):
            return bool(peer("llama-debug", "-m", path, "-p", "a", "-c", 256, "-t", 1))
        return False

    return loads


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """SmolLM2 as a GGUF of some type, made once."""
    folder = tmp_path_factory.mktemp("smollm")

    def converted(outtype):
        path = folder / f"{outtype}.gguf"
        return path if path.exists() else ggmlkit.convert(SMOLLM, path, outtype=outtype).files[0]

    return converted


@pytest.fixture
def their_perplexity(peer):
    def measure(path, context, chunks):
        for _ in range(8):  # on a busy machine it now and then exits without its last line
            streams = peer(
                "llama-perplexity", "-m", path, "-f", HELDOUT, "-c", context, "--chunks", chunks
            )
            if found := re.search(r"PPL = ([\d.]+)", "".join(streams)):
                return float(found[1])
        pytest.fail(streams[1][-2000:])

    return measure


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def serving(command, url, environment=None):
    """A server of the test's own, from when that page answers."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment, **quiet) as server:
        try:
            for _ in range(600):
                with suppress(httpx.HTTPError):
                    if httpx.get(url, trust_env=False).is_success:
                        break
                assert server.poll() is None, f"{command[0]} did not start"
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def llama_server():
    @contextmanager
    def serve(model, *flags):
        host, port = free_address().split(":")
        program = shutil.which("llama-server", path=PROGRAMS)
        options = ["--host", host, "--port", port, "-c", 512, "-t", 1, "-np", 1, *flags]
        with serving([program, "-m", model, *options], f"http://{host}:{port}/health"):
            yield f"http://{host}:{port}"

    return serve


class Ollama:
    def __init__(self, home):
        self.program = shutil.which("ollama", path=PROGRAMS)
        address = free_address()
        self.url = f"http://{address}"
        settings = {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        self.environment = {"PATH": os.environ["PATH"], **settings}

    def create(self, modelfile):
        """Gives the address of the model."""
        command = [self.program, "create", "test", "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True)
        assert done.returncode == 0, done.stderr[-200:]
        return f"{self.url}/test"

    def imported(self, folder):
        """The GGUF that it makes of a folder."""
        (folder / "Modelfile").write_text(f"FROM {folder}")
        self.create(folder / "Modelfile")
        return re.search("(?m)^FROM (.+)$", self.ask("show")["modelfile"])[1]

    def ask(self, path, **options):
        body = {"model": "test", "stream": False, "keep_alive": 0, **options}
        response = httpx.post(f"{self.url}/api/{path}", json=body, timeout=300, trust_env=False)
        assert response.is_success, response.text
        return response.json()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    own = Ollama(tmp_path_factory.mktemp("ollama"))
    with serving([own.program, "serve"], own.url, own.environment):
        yield own
