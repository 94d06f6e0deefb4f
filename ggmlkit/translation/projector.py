"""A vision tower with its projector, in our terms, whichever file held it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..checkpoint import Checkpoint, Tensor
from ..errors import DamagedError, UnsupportedError, UsageError
from ..nn import Keys, SettingError
from ..nn.tower import Tower

SETTING_PREFIX = "vision."  # of the tower's keys in --set


@dataclass(frozen=True)
class Projector:
    config: Tower
    tensors: Mapping[str, Tensor]
    name: str  # for messages
    notes: tuple[str, ...] = ()
    stored: Checkpoint | None = field(default=None, repr=False)  # the mmproj that it was read from


def _overridden(config: Tower, language: Checkpoint) -> Tower:
    given = language.vision_overrides
    unknown = given.keys() - config.settings.keys()
    if unknown:
        known = ", ".join(SETTING_PREFIX + name for name in config.settings)
        raise UsageError(f"{SETTING_PREFIX}{min(unknown)} is not a config key. The keys: {known}.")
    try:
        return config.changed(**{key: config.settings[key].parsed(given[key]) for key in given})
    except SettingError as error:
        raise UsageError(f"{error.cause}. Set another value.") from None


def require_supported(config: Tower, tensors: Mapping[str, Tensor], keys: Keys, name: str) -> None:
    causes = [*keys.unsupported, *filter(None, [config.table.extras(tensors)])]
    if causes:
        raise UnsupportedError(f"{name} is not plain {config.name}: {'; '.join(causes)}.")


def checked(
    config: Tower, tensors: Mapping[str, Tensor], keys: Keys, name: str, language: Checkpoint | None
) -> Projector:
    """Once all its keys have been read."""
    config = _overridden(config, language) if language else config
    require_supported(config, tensors, keys, name)
    misfits = "; ".join(config.misfits(language)) if language else ""
    if language and misfits:
        raise UnsupportedError(
            f"{name} does not fit {language.name}: {misfits}. Take both from one model."
        )
    fault = config.table.fault(tensors)
    if fault:
        raise DamagedError(f"{name} is not a whole vision tower: {fault}. Take a sound copy.")
    return Projector(config, tensors, name, tuple(keys.notes))
