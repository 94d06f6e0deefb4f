"""Requests to the hub, with huggingface_hub's own retries, and what to say when one fails."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any

from ...errors import Error

TIMEOUT_SECONDS = 10
RETRIES = 2
FIRST_PAUSE_SECONDS = 1
CHUNK = 1 << 16
_PASSING = (429, 500, 502, 503, 504)
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


@contextmanager
def get(url: str, headers: Mapping[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """The response, and its body as it comes."""
    utils: Any = import_module("huggingface_hub.utils")
    options = {
        "headers": utils.build_hf_headers() | dict(headers),
        "timeout": TIMEOUT_SECONDS,
        "max_retries": RETRIES,
        "base_wait_time": FIRST_PAUSE_SECONDS,
        "retry_on_status_codes": _PASSING,
    }
    if hasattr(utils, "http_stream_backoff"):
        with utils.http_stream_backoff("GET", url, **options) as response:
            utils.hf_raise_for_status(response)
            yield response, response.iter_bytes(CHUNK)
    else:  # before its version 1, which transformers 4 needs
        with closing(utils.http_backoff("GET", url, stream=True, **options)) as response:
            utils.hf_raise_for_status(response)
            yield response, response.iter_content(CHUNK)


def _cause(error: Exception, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    login = "sign in with `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms on its page, and {login}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository. Check the name; if it is private, {login}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}. Check the branch, and write a slash as %2F"
    if isinstance(error, errors.OfflineModeIsEnabled) or constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that"
    if isinstance(error, OSError) and error.errno in _OF_THE_DISK:
        return (
            f"the cache in {constants.HF_HUB_CACHE} cannot take it ({error.strerror}). "
            "Make room, or set HF_HOME to another place"
        )
    said = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if getattr(error, "response", None) is not None:
        return f"{said}. Try again later"
    library = type(error.__cause__ or error).__module__
    if isinstance(error, ConnectionError | TimeoutError) or library.startswith(
        ("http", "requests")
    ):
        return f"there is no connection ({said}). Check the network"
    return f"{said}. Try `hf download`, and give its folder"


@contextmanager
def explaining(repo: str, revision: str | None) -> Iterator[None]:
    """huggingface_hub's HTTP client, and so its errors, change from version to version."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot fetch {repo} from Hugging Face: {_cause(error, revision)}.") from None
