"""`hf:OWNER/NAME[@REVISION][/FILE]`: fetching only what is needed, into huggingface_hub's own cache."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from ..errors import Error, UsageError
from ..registry.files import standing_in
from ..workers import Workers
from .hub_files import choose, is_weights, needed
from .hub_ranges import RemoteBytes
from .reading.documents import Document

T = TypeVar("T")
PREFIX = "hf:"
TIMEOUT_SECONDS = 10
CONNECTIONS = 8
PAUSES = (1, 3)  # seconds, before each further try
_NAME = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<file>.+?))?/?")


class _Repository:
    def __init__(self, name: str) -> None:
        parsed = _NAME.fullmatch(name)
        if parsed is None:
            raise UsageError(
                f"{name} is not of the form hf:OWNER/NAME[@REVISION][/FILE]. Write a slash in a revision as %2F."
            )
        self.repo, self.revision = parsed["repo"], parsed["revision"] and unquote(parsed["revision"])
        self.name, self.wanted = name[: parsed.end("revision" if self.revision else "repo")], parsed["file"] or ""
        self.files, self.offline = _list_files(self.repo, self.revision)

    def attempt(self, request: Callable[[], T]) -> T:
        try:
            return _retried(request)
        except Error:
            raise
        except Exception as error:
            raise _explained(self.repo, self.revision, error) from None

    def download(self, names: Iterable[str]) -> Path:
        """Returns the folder of the snapshot."""
        import huggingface_hub

        get = partial(huggingface_hub.hf_hub_download, self.repo, revision=self.revision, local_files_only=self.offline)
        roots = {Path(self.attempt(partial(get, file))).parents[file.count("/")] for file in dict.fromkeys(names)}
        if len(roots) > 1:
            raise Error(f"{self.repo} changed while it was being fetched. Try again.")
        return roots.pop()

    def with_shards(self, entry: str) -> list[str]:
        """All the files of a model. A shard that the repository lacks is named when the index is read."""
        names = needed(self.files, entry)
        if not entry.endswith(".index.json"):
            return names
        index, folder = Document.read(self.download([entry]) / entry).section("weight_map"), PurePosixPath(entry).parent
        shards = {str(folder / index.need(tensor, str)) for tensor in index.values}
        return [*names, *sorted(shards.intersection(self.files))]

    def is_cached(self, file: str) -> bool:
        import huggingface_hub

        return isinstance(huggingface_hub.try_to_load_from_cache(self.repo, file, revision=self.revision), str)

    def remote_bytes(self, file: str) -> RemoteBytes:
        import huggingface_hub

        url = huggingface_hub.hf_hub_url(self.repo, file, revision=self.revision)
        return RemoteBytes(f"{self.name}/{file}", url, TIMEOUT_SECONDS, self.attempt)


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
    """A model on the hub as a folder in which empty files stand for the weights. Any other model, as it is."""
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
    if unsafe := [file for file in names if ".." in PureWindowsPath(file).parts or PureWindowsPath(file).anchor]:
        raise Error(f"{model} names {unsafe[0]!r:.80}, which is no file of a folder. Do not trust it.")
    with tempfile.TemporaryDirectory() as scratch, Workers(CONNECTIONS) as pool:
        folder = Path(scratch, "model")

        def renamed(text: str) -> str:
            return text.replace(str(folder), repository.name)

        for file in names:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(b"" if file in large else (repository.download([file]) / file).read_bytes())
        with standing_in(dict(zip((folder / file for file in large), pool.map(repository.remote_bytes, large)))):
            try:
                yield Located(folder / entry, renamed)
            except Error as error:
                raise type(error)(renamed(str(error))) from None


def _list_files(repo: str, revision: str | None) -> tuple[list[str], bool]:
    """The repository's files, or else those in the cache, and whether it is the latter."""
    import huggingface_hub

    try:
        siblings = (
            _retried(partial(huggingface_hub.model_info, repo, revision=revision, timeout=TIMEOUT_SECONDS)).siblings
            or []
        )
        return sorted(sibling.rfilename for sibling in siblings), False
    except Exception as error:
        try:
            root = Path(
                huggingface_hub.snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
            )
        except Exception:
            raise _explained(repo, revision, error) from None
        return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()), True


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _retried(request: Callable[[], T]) -> T:
    """huggingface_hub's HTTP client, and so its errors, change from version to version."""
    from huggingface_hub import errors

    for pause in PAUSES:
        try:
            return request()
        except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, ValueError, Error):
            raise
        except Exception as error:
            if (_status(error) or 500) < 500 and _status(error) != 429:
                raise
        time.sleep(pause)
    return request()


def _explained(repo: str, revision: str | None, error: Exception) -> Error:
    from huggingface_hub import errors

    login = "sign in with `hf auth login`"
    known: list[tuple[type[Exception], str]] = [
        (errors.GatedRepoError, f"it is gated. Accept its terms on its page, and {login}"),
        (errors.RepositoryNotFoundError, f"there is no such repository. Check the name; if it is private, {login}"),
        (errors.RevisionNotFoundError, f"it has no revision {revision}. Check the branch, and write a slash as %2F"),
        (errors.OfflineModeIsEnabled, "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that"),
    ]
    cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    other = f"{cause}. Try again later" if _status(error) else f"there is no connection ({cause}). Check the network"
    found = next((words for kind, words in known if isinstance(error, kind)), other)
    return Error(f"cannot fetch {repo} from Hugging Face: {found}.")
