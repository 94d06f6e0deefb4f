"""`hf:OWNER/NAME[@REVISION][/FILE]`: fetching only what is needed, into huggingface_hub's own cache."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from ..errors import Error, UsageError, listing
from . import adapter_files, trainer
from .hf.read import INDEXES, WEIGHTS
from .reading.documents import Document
from .torch.folders import STEP, latest_step
from .vocabularies import side_files
from .vocabularies.write import FILE_NAMES

T = TypeVar("T")
PREFIX = "hf:"
TIMEOUT_SECONDS = 10
PAUSES = (1, 3)  # seconds, before each further try
_NAME = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<file>.+?))?/?")
_COMPANIONS = re.compile(
    rf"{FILE_NAMES}|(adapter_)?config\.json|params\.json|tok\w*\.(bin|model)|README\.md|\w*processor_config\.json|LICENSE"
)
_WEIGHTS = re.compile(r".*\.(gguf|bin|pt|pth|safetensors)(\.\d+|\.part\d+of\d+)?")
_PART_MARK = re.compile(r"-\d{5}-of-\d{5}|(?<=consolidated)\.\d\d|\.\d+$|\.part\d+of\d+$|^(model|meta)_(?=\d)")


def fetch(name: str, *, adapter: bool = False) -> Path:
    """Of a repository that holds both, `adapter` takes that and not the model."""
    parsed = _NAME.fullmatch(name)
    if parsed is None:
        raise UsageError(
            f"{name} is not of the form hf:OWNER/NAME[@REVISION][/FILE]. Write a slash in a revision as %2F."
        )
    repo, revision = parsed["repo"], parsed["revision"] and unquote(parsed["revision"])
    files, offline = _list_files(repo, revision)

    def download(names: list[str]) -> Path:
        """Returns the folder of the snapshot."""
        import huggingface_hub

        get = partial(huggingface_hub.hf_hub_download, repo, revision=revision, local_files_only=offline)
        try:
            roots = {Path(_retried(partial(get, file))).parents[file.count("/")] for file in dict.fromkeys(names)}
        except Exception as error:
            raise _explained(repo, revision, error) from None
        if len(roots) > 1:
            raise Error(f"{repo} changed while it was being fetched. Try again.")
        return roots.pop()

    entry = choose(name, files, parsed["file"] or "", adapter=adapter)
    root = download(needed(files, entry))
    if entry.endswith(".index.json"):
        index, folder = Document.read(root / entry).section("weight_map"), PurePosixPath(entry).parent
        shards = {str(folder / index.need(tensor, str)) for tensor in index.values}
        download([entry, *sorted(shards.intersection(files))])  # any other is named when the index is read
    return root / entry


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
        except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, ValueError):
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


def _model_of(file: str) -> str:
    """What the pieces of one model have in common."""
    path = PurePosixPath(file)
    return str(path.parent / _PART_MARK.sub("", path.name).removesuffix(".json").removesuffix(".pt"))


def choose(name: str, files: list[str], wanted: str, *, adapter: bool = False) -> str:
    """The file to open, given a file, a folder or nothing."""
    if wanted in files:
        return wanted
    inside = [file for file in files if file.startswith(f"{wanted}/" if wanted else "")]
    saves = trainer.by_step({PurePosixPath(file).parent.name for file in inside})
    standards = (*adapter_files.WEIGHTS, *WEIGHTS) if adapter else (*WEIGHTS, *adapter_files.WEIGHTS)
    has_gguf = any(file.endswith(".gguf") for file in inside)
    for folder in ["", *([] if has_gguf else reversed(saves))]:
        for standard in standards:
            if (path := str(PurePosixPath(wanted, folder, standard))) in inside:
                return path
    weights = [f for f in inside if _WEIGHTS.fullmatch(f) and not _COMPANIONS.fullmatch(PurePosixPath(f).name)]
    weights = [file for file in weights if file.endswith(".gguf")] or weights
    models = list({_model_of(file): file for file in reversed(weights)}.values())[::-1]
    if len(models) == 1:
        return models[0]
    paths = [PurePosixPath(file) for file in models]
    if all(path.parent == paths[0].parent and STEP.fullmatch(path.name) for path in paths) and (
        latest := latest_step(path.name for path in paths)
    ):
        return str(paths[0].with_name(latest))
    if models:
        raise Error(f"{name} holds several models: {listing(models, 40)}. Name one, as {name}/{models[0]}")
    raise Error(f"{name} names no model weights. Name one of its files: {listing(files, 20)}.")


def needed(files: list[str], entry: str) -> list[str]:
    """The entry's other pieces and, unless it is a GGUF, which holds everything, its config and tokenizer."""
    folder = PurePosixPath(entry).parent
    companions = [
        file
        for file, path in zip(files, map(PurePosixPath, files))
        if (path.parent in (folder, folder.parent) and _COMPANIONS.fullmatch(path.name))
        or (path.parent == folder and path.name in INDEXES)
        or path.parent == folder / side_files.TEMPLATES
    ]
    if "tokenizer.json" in (PurePosixPath(file).name for file in companions):
        companions = [file for file in companions if PurePosixPath(file).name not in ("vocab.json", "merges.txt")]
    return [file for file in files if _model_of(file) == _model_of(entry)] + ([] if ".gguf" in entry else companions)
