"""`--set`: config values from the user, held to the same checks as a file's."""

from collections.abc import Mapping
from typing import Any

from ..checkpoint import Checkpoint
from ..errors import UsageError
from ..models import families
from ..nn import Architecture, SettingError
from ..nn.rotary import SCALING_FIELDS, Rotary
from .reading import translated


def _refuse_idle_scaling(config: Architecture, overrides: Mapping[str, Any]) -> None:
    if not isinstance(config, Rotary):
        return
    idle = overrides.keys() & SCALING_FIELDS - config.scaling_fields()
    if idle:
        kinds = " or ".join(config.rope_scalings)
        raise UsageError(
            f"{min(idle)} does nothing without rope scaling of its kind. "
            f"Add --set rope_scaling={kinds}."
        )


def overridden(stored: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    """A file's own view, which will be translated with these values. The keys are ours."""
    model = translated(stored)
    family = families().get(model.architecture or "")
    if family is None or not model.canonical:
        model.require_supported("configure")
        raise UsageError(
            f"{stored.name} is no model whose config can be set. "
            "For a GGUF key, use convert --meta."
        )
    settings = family.settings
    values = {
        key: settings[key].parsed(value) if key in settings else value
        for key, value in overrides.items()
    }
    try:
        config = family(**{**model.config, **values})
    except SettingError as error:
        raise UsageError(f"{error.cause}. Set another value.") from None

    is_folder = stored.format == "hf"
    # A folder's tensors may come out in another arrangement with these values.
    is_rearranged = is_folder and any(settings[key].by_tensors for key in values)
    fault = config.table.fault(model.tensors)
    if fault and not (model.unsupported or is_rearranged):
        raise UsageError(
            f"those settings do not fit {stored.name}: {fault}. Give other values, or none."
        )
    changed = {
        key: value for key, value in config.as_config().items() if value != model.config[key]
    }
    if is_folder and "head_size" in changed:
        raise UsageError(
            "the head size decides how a Hugging Face model's rows are read. "
            "Set it in its config.json."
        )
    _refuse_idle_scaling(config, overrides)
    return stored.replace(config=changed | {key: getattr(config, key) for key in overrides})
