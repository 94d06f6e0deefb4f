"""A running llama-server or Ollama, asked at one address and nowhere else."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from ...errors import Error, UsageError, listing
from ...formats.reading.documents import Document
from ...text.conversation import Conversation

CONNECT_SECONDS = 5
ANSWER_SECONDS = 120  # Ollama loads a model when it is first asked
MOST_BYTES = 1 << 24
LIKELIEST = 20  # which is Ollama's limit
Token = int | bytes


class RefusedError(Error):
    """The server answered, with an error of its own."""


@dataclass(frozen=True)
class Address:
    root: str

    def ask(self, path: str, body: object = None) -> Document:
        import httpx

        url = self.root + path
        limits = httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS)
        deadline = time.monotonic() + ANSWER_SECONDS
        answer = bytearray()
        method = "GET" if body is None else "POST"
        try:
            # Neither a proxy nor a redirection may lead elsewhere.
            with httpx.stream(method, url, json=body, timeout=limits, trust_env=False) as response:
                for chunk in response.iter_bytes():
                    answer += chunk
                    if len(answer) > MOST_BYTES or time.monotonic() > deadline:
                        raise httpx.ReadTimeout("its answer does not end")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Error(
                f"{url} does not answer ({error}). Start the server, or correct --runtime."
            ) from None
        with suppress(ValueError, RecursionError):
            values = json.loads(answer)
            if response.is_success and isinstance(values, dict):
                return Document(values, url)
        said = answer[:200].decode(errors="replace")
        raise RefusedError(f"{url} answers with status {response.status_code}: {said}")


class Server(Protocol):
    name: str
    template_source: str  # what to look at if its prompt is wrong
    settings_source: str

    def prompt(self, conversation: Conversation) -> str: ...

    def ids(self, text: str) -> list[int] | int:
        """Or only their number."""

    def likeliest(self, text: str, ids: Sequence[int]) -> dict[Token, float]:
        """The log probabilities of what follows one prompt, which is given in both forms."""

    def sampling(self) -> dict[str, float]: ...


class LlamaServer:
    name = "llama-server"
    template_source = "its flags --chat-template, --chat-template-file and --no-jinja"
    settings_source = (
        "its flags, such as --rope-freq-base, --override-kv, --lora and --cache-type-k"
    )

    def __init__(self, address: Address, properties: Document) -> None:
        self._address = address
        self._defaults = properties.section("default_generation_settings")

    def prompt(self, conversation: Conversation) -> str:
        body = {"messages": conversation.messages, **conversation.variables}
        return self._address.ask("/apply-template", body).need("prompt", str)

    def ids(self, text: str) -> list[int] | int:
        body = {"content": text, "add_special": True, "parse_special": True}
        return self._address.ask("/tokenize", body).items("tokens", int)

    def likeliest(self, text: str, ids: Sequence[int]) -> dict[Token, float]:
        body = {"prompt": list(ids), "n_predict": 1, "n_probs": LIKELIEST, "temperature": 0}
        # It fails on a token that is half a character. What it reports is from before the grammar.
        body |= {"grammar": "root ::= [a-z]+", "cache_prompt": False}
        answer = self._address.ask("/completion", body)
        first = answer.sections("completion_probabilities")[:1]
        tokens = [each for step in first for each in step.sections("top_logprobs")]
        return {each.need("id", int): each.need("logprob", float) for each in tokens}

    def sampling(self) -> dict[str, float]:
        return self._defaults.section("params").scalars()


class Ollama:
    name = "Ollama"
    template_source = (
        "the TEMPLATE and SYSTEM of its Modelfile. `ggmlkit convert --modelfile` writes one that "
        "agrees"
    )
    settings_source = "the FROM and ADAPTER of its Modelfile, and OLLAMA_KV_CACHE_TYPE"

    def __init__(self, address: Address, model: str) -> None:
        self._address = address
        self._body = {"model": model, "stream": False}

    def prompt(self, conversation: Conversation) -> str:
        body = {"messages": conversation.messages, "_debug_render_only": True}
        answer = self._generate("/api/chat", body | dict(conversation.variables))
        return answer.section("_debug_info").need("rendered_template", str)

    def ids(self, text: str) -> list[int] | int:
        answer = self._generate("/api/generate", {"prompt": text, "raw": True})
        return answer.need("prompt_eval_count", int)

    def likeliest(self, text: str, ids: Sequence[int]) -> dict[Token, float]:
        body = {"prompt": text, "raw": True, "logprobs": True, "top_logprobs": LIKELIEST}
        first = self._generate("/api/generate", body).sections("logprobs")[:1]
        tokens = [each for step in first for each in step.sections("top_logprobs")]
        return {
            bytes(each.items("bytes", int)): each.need("logprob", float) for each in tokens[::-1]
        }

    def sampling(self) -> dict[str, float]:
        lines = self._address.ask("/api/show", self._body).get("parameters", "").splitlines()
        stated = {}
        for line in lines:
            with suppress(ValueError):  # as for a stop text
                name, value = line.split()
                stated[name] = float(value)
        return stated

    def _generate(self, path: str, body: dict[str, Any]) -> Document:
        options = {"options": {"num_predict": 1, "temperature": 0}}
        return self._address.ask(path, self._body | options | body)


def _only_model(address: Address) -> str:
    names = [each.need("name", str) for each in address.ask("/api/tags").sections("models")]
    if len(names) != 1:
        raise UsageError(
            f"Ollama at {address.root} holds {listing(names) or 'no model'}. "
            f"Name the one to try, as in --runtime {address.root}/NAME."
        )
    return names[0]


def connect(url: str) -> Server:
    """For Ollama, the path is the name of the model."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise UsageError(
            f"{url!r:.60} is no server's address. Give one like http://localhost:8080."
        )
    address = Address(f"{parts.scheme}://{parts.netloc}")
    path = parts.path.rstrip("/").removesuffix("/v1")
    with suppress(RefusedError):
        if "version" in address.ask("/api/version"):
            return Ollama(address, unquote(path[1:]) or _only_model(address))
    address = Address(address.root + path)
    try:
        properties = address.ask("/props")
        if "default_generation_settings" not in properties:
            raise RefusedError(f"{url} is another kind of server")
        return LlamaServer(address, properties)
    except RefusedError as error:
        raise Error(
            f"{error}. Give the address of a llama-server that has loaded, or of Ollama."
        ) from None
