"""`--set`: config values from the user, held to the same checks as a file's."""

from collections.abc import Mapping
from typing import Any

from ...errors import UsageError
from ...registry import Checkpoint
from ..base import SettingError
from ..base.families import families
from ..base.rope import SCALING_FIELDS, Rotary
from .reading import canonical


def overridden(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    """The keys are ours, whether or not the checkpoint is canonical."""
    ours = canonical(checkpoint)
    family = families().get(ours.architecture or "")
    if family is None or ours.config.keys() != family.settings.keys():
        ours.require_supported("configure")
        raise UsageError(f"{checkpoint.name} is no model whose config can be set. For a GGUF key, use convert --meta.")
    settings = family.settings
    values = {key: settings[key].parsed(value) if key in settings else value for key, value in overrides.items()}
    try:
        checked = family(**{**ours.config, **values})
    except SettingError as error:
        raise UsageError(f"{error.cause}. Set another value.") from None
    config = checked.as_config()
    # A folder is translated again with these values, so its tensors may come out in another arrangement.
    rearranged = checkpoint.format == "hf" and not checkpoint.canonical and any(settings[k].by_tensors for k in values)
    if not (ours.unsupported or rearranged) and (fault := checked.fault(ours.tensors)):
        raise UsageError(f"those settings do not fit {checkpoint.name}: {fault}. Give other values, or none.")
    if checkpoint.format == "hf" and config.get("head_size") != ours.config.get("head_size"):
        raise UsageError("the head size decides how a Hugging Face model's rows are read. Set it in its config.json.")
    if isinstance(checked, Rotary) and (idle := sorted(overrides.keys() & SCALING_FIELDS - checked.scaling_fields())):
        kinds = " or ".join(checked.rope_scalings)
        raise UsageError(f"{idle[0]} does nothing without rope scaling of its kind. Add --set rope_scaling={kinds}.")
    changed = {key: value for key, value in config.items() if key in overrides or value != ours.config[key]}
    return checkpoint.replace(config=changed)
