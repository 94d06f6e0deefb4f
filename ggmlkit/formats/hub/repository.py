"""`hf:OWNER/NAME[@REVISION][/FILE]`: fetching only what is needed, into the hub's own cache."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from urllib.parse import quote, unquote

from ...checkpoint.files import standing_in
from ...errors import Error, UsageError
from ...workers import Workers
from ..reading.documents import Document
from . import requests
from .files import choose, is_weights, needed
from .ranges import RemoteBytes

PREFIX = "hf:"
CONNECTIONS = 8
_NAME = re.compile(
    r"hf:(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<file>.+?))?/?"
)


class _Repository:
    def __init__(self, name: str) -> None:
        parsed = _NAME.fullmatch(name)
        if parsed is None:
            raise UsageError(
                f"{name} is not of the form hf:OWNER/NAME[@REVISION][/FILE]. "
                "Write a slash in a revision as %2F."
            )
        self.repo = parsed["repo"]
        self.revision = unquote(parsed["revision"]) if parsed["revision"] else None
        self.name = name[: parsed.end("revision" if self.revision else "repo")]
        self.wanted = parsed["file"] or ""
        self.commit = self.revision
        self.offline = False
        try:
            self.files = self._listed()
        except Error:
            self.offline = True
            self.files = self._cached()
            if not self.files:
                raise

    def explaining(self) -> AbstractContextManager[None]:
        return requests.explaining(self.repo, self.revision)

    def _listed(self) -> list[str]:
        from huggingface_hub import constants

        url = f"{constants.ENDPOINT}/api/models/{self.repo}"
        if self.revision:
            url += f"/revision/{quote(self.revision, safe='')}"
        with self.explaining(), requests.get(url, {}) as (_, chunks):
            info = Document.parse(b"".join(chunks).decode(), url)
        self.commit = info.maybe("sha", str) or self.revision
        return sorted(file.need("rfilename", str) for file in info.sections("siblings"))

    def _cached(self) -> list[str]:
        from huggingface_hub import snapshot_download

        with suppress(OSError, ValueError):
            found = snapshot_download(
                self.repo, revision=self.revision, local_files_only=True, allow_patterns=[]
            )
            root = Path(found)
            return sorted(
                path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()
            )
        return []

    def _download(self, file: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        with self.explaining():
            return Path(
                hf_hub_download(self.repo, file, revision=revision, local_files_only=self.offline)
            )

    def peek(self, file: str) -> Path:
        """Fetched by its commit, which leaves the cache's branch on the snapshot that is whole."""
        return self._download(file, self.commit)

    def download(self, names: Iterable[str]) -> Path:
        """Returns the folder of the snapshot."""
        roots = {
            self._download(file, self.revision).parents[file.count("/")]
            for file in dict.fromkeys(names)
        }
        if len(roots) > 1:
            raise Error(f"{self.repo} changed while it was being fetched. Try again.")
        return roots.pop()

    def with_shards(self, entry: str) -> list[str]:
        """All a model's files. A shard that is missing is named when the index is read."""
        names = needed(self.files, entry)
        if not entry.endswith(".index.json"):
            return names
        index = Document.read(self.peek(entry)).section("weight_map")
        folder = PurePosixPath(entry).parent
        shards = {str(folder / index.need(tensor, str)) for tensor in index.values}
        return [*names, *sorted(shards.intersection(self.files))]

    def is_cached(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.repo, file, revision=self.commit), str)

    def remote_bytes(self, file: str) -> RemoteBytes:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.repo, file, revision=self.commit)
        return RemoteBytes(f"{self.name}/{file}", url, self.explaining)


def fetch(name: str, *, adapter: bool = False) -> Path:
    """Of a repository that holds both, `adapter` takes that and not the model."""
    repository = _Repository(name)
    entry = choose(name, repository.files, repository.wanted, adapter=adapter)
    return repository.download(repository.with_shards(entry)) / entry


class Located(NamedTuple):
    path: str | os.PathLike[str]
    renamed: Callable[[str], str] = str  # gives the hub's names for the paths in a text


@contextmanager
def headers_only(model: str | os.PathLike[str]) -> Iterator[Located]:
    """A model on the hub as a folder in which empty files stand for the weights.

    Any other model, as it is.
    """
    if not (isinstance(model, str) and model.startswith(PREFIX)):
        yield Located(model)
        return
    repository = _Repository(model)
    entry = choose(model, repository.files, repository.wanted)
    names = repository.with_shards(entry)
    large = [file for file in dict.fromkeys(names) if is_weights(file)]
    if repository.offline or all(map(repository.is_cached, large)):
        yield Located(repository.download(names) / entry)
        return
    unsafe = [
        file
        for file in names
        if ".." in PureWindowsPath(file).parts or PureWindowsPath(file).anchor
    ]
    if unsafe:
        raise Error(
            f"{model} names {unsafe[0]!r:.80}, which is no file of a folder. Do not trust it."
        )
    with tempfile.TemporaryDirectory() as scratch, Workers(CONNECTIONS) as pool:
        folder = Path(scratch, "model")

        def renamed(text: str) -> str:
            for file in names:  # whose slashes Windows has turned
                text = text.replace(str(folder / file), f"{repository.name}/{file}")
            return text.replace(str(folder), repository.name)

        for file in names:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(
                b"" if file in large else repository.peek(file).read_bytes()
            )
        remote = pool.map(repository.remote_bytes, large)
        with standing_in({folder / file: data for file, data in zip(large, remote)}):
            try:
                yield Located(folder / entry, renamed)
            except Error as error:
                raise type(error)(renamed(str(error))) from None
