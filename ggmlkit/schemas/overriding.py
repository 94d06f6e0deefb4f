"""`--set`: config values from the user, held to the same checks as a file's."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, get_args

from ..errors import DamagedError, UsageError
from ..registry import Checkpoint
from . import SCHEMAS

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def overridden(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    schema = SCHEMAS.get(checkpoint.architecture)
    if schema is None or checkpoint.config.keys() != {spec.name for spec in fields(schema)}:
        raise UsageError(f"{checkpoint.name} is no model whose config can be set. For a GGUF key, use convert --meta.")
    kinds = {spec.name: get_args(spec.type) or (spec.type,) for spec in fields(schema)}
    changed = checkpoint.replace(config={key: _parsed(value, kinds.get(key, ())) for key, value in overrides.items()})
    try:
        checked = schema.of(changed)
    except DamagedError as error:
        raise UsageError(str(error).replace("Correct it at its source", "Set another value")) from None
    if not checkpoint.obstacles and (fault := checked.fault(checkpoint.tensors)):
        raise UsageError(f"those settings do not fit {checkpoint.name}: {fault}.")
    if checkpoint.format == "hf" and changed.config.get("head_size") != checkpoint.config.get("head_size"):
        raise UsageError("the head size decides how a Hugging Face model's rows are read. Set it in its config.json.")
    idle = [key for key in overrides if key.startswith("rope_") and key.endswith(("_factor", "_length"))]
    if idle and not changed.config.get("rope_scaling"):
        raise UsageError(f"{idle[0]} does nothing without rope scaling. Add --set rope_scaling=linear or llama3.")
    return replace(changed, config=checked.as_config())


def _parsed(value: Any, kinds: tuple[Any, ...]) -> Any:
    """Text from a command line as the field's type. What does not parse is left for the schema to refuse."""
    if not isinstance(value, str):
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    try:
        return kinds[0](value) if kinds and kinds[0] in (int, float) else value
    except ValueError:
        return value
