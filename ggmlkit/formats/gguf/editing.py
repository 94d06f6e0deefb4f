"""`--meta` and `--remove-meta`: keys from the command line."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ...errors import Error, UsageError
from ...text.conversation import syntax_error
from ..writing.target import Request
from .container import typed
from .faults import is_well_aligned
from .split_keys import warn_of_unknown_rule
from .vocabulary_keys import STOPS, TEMPLATE

_TEXT_KEYS = re.compile(
    r".*(chat_template(\..*)?|\.pre|\.model)"
    r"|general\.(.*\.)?(name|version|description|license|size_label|author|organization|basename|finetune|.*url|link)"
)
_BOOLEAN_KEYS = re.compile(
    r".*\.(add_\w+_(token|prefix)|remove_extra_whitespaces|causal|finetuned|use_\w+)"
)
_FLOAT_KEYS = re.compile(r".*(epsilon|freq_base|factor|\.temp|_p|penalty_repeat)")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def _parse(key: str, text: str, present: Any) -> Any:
    """A value from the command line, in the type of the key that it replaces, or else the likeliest
    one.
    """
    if isinstance(present, str) or _TEXT_KEYS.fullmatch(key):
        return text
    is_word = present is None and text.strip().lower() in ("true", "false")
    if (
        isinstance(present, np.bool_)
        or is_word
        or (present is None and _BOOLEAN_KEYS.fullmatch(key))
    ):
        return np.bool_(_BOOLEANS[text.strip().lower()])
    if isinstance(present, np.generic):
        return type(present)(text)
    try:
        value = json.loads(text)
    except ValueError:
        if present is not None or key.endswith(("_id", "_ids")):
            raise
        return text
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    if isinstance(value, list):
        kind = np.float32 if any(isinstance(item, float) for item in value) else np.int32
        return np.array(
            value, getattr(present, "dtype", np.uint32 if key == STOPS else kind)
        ).ravel()
    if type(value) is int and (value < 0 or _FLOAT_KEYS.fullmatch(key)):
        return np.float32(value) if _FLOAT_KEYS.fullmatch(key) else np.int32(value)
    return typed(value) if isinstance(value, int | float) else text


def _require_template(key: str, text: str) -> None:
    """llama.cpp also takes the name of a template of its own, such as chatml."""
    if "{" not in text and re.search(r"[/\\]|\.(jinja2?|j2|txt|json)$", text):
        raise UsageError(
            f"{text!r:.60} would itself be the template. To read a file, give --meta {key}=@FILE."
        )
    error = syntax_error(text)
    if error:
        raise UsageError(
            f"that template does not compile ({error}). Correct it, or pass --lossy to write it "
            "anyway."
        )


def removed(metadata: Mapping[str, Any], request: Request) -> list[str]:
    for glob in request.remove_meta:
        if not any(fnmatchcase(key, glob) for key in metadata):
            raise Error(f"no key matches {glob}. `ggmlkit inspect --metadata` lists them.")
    return [key for key in metadata if any(fnmatchcase(key, glob) for glob in request.remove_meta)]


def edited(metadata: dict[str, Any], request: Request) -> dict[str, Any]:
    metadata = dict(metadata)
    for key, text in request.meta.items():
        try:
            metadata[key] = value = _parse(key, text, metadata.get(key))
            beyond = key.endswith("_token_id") and not 0 <= value < len(
                metadata.get("tokenizer.ggml.tokens", ())
            )
        except (ValueError, KeyError, TypeError, OverflowError):
            raise UsageError(
                f"{text!r:.40} is no value for {key}. Give one of that key's type."
            ) from None
        if beyond or key.startswith("split.") or not is_well_aligned(metadata):
            raise UsageError(f"{key} cannot be {text!r:.40} in this file. Give another value.")
        if key.startswith(TEMPLATE) and key != f"{TEMPLATE}s" and not request.lossy:
            _require_template(key, text)
    warn_of_unknown_rule(request)
    return metadata
