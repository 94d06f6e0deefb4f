"""An mmproj: the GGUF in which llama.cpp keeps a vision tower, apart from its language model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checkpoint import Checkpoint, Tensor
from ..errors import DamagedError, UnsupportedError, UsageError
from ..formats import gguf
from ..formats.gguf.model_card import NAME
from ..models import towers
from ..nn import Gap, Keys, SettingError, Values
from ..nn.settings import Setting
from ..nn.tower import Tower
from .config import draft, is_same, judge_unread, measure
from .gguf import as_read, stored_keys
from .projector import Projector, checked

ARCHITECTURE = "clip"
OWN = "ggmlkit.vision"  # the settings that llama.cpp's keys would not give back
OF_SOUND = ("a.", "mm.a.")
UP = ".ffn_up."
DOWN = ".ffn_down."


def is_mmproj(stored: Checkpoint) -> bool:
    return stored.format == "gguf" and stored.architecture == ARCHITECTURE


def usual_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def require_mmproj(stored: Checkpoint) -> Checkpoint:
    if not is_mmproj(stored):
        raise UsageError(f"{stored.name} is no mmproj. Such a file is mostly named mmproj-*.gguf.")
    return stored


def _tower_of(keys: Keys) -> type[Tower]:
    kind = keys.get("vision.projector_type", keys.get("projector_type", ""))
    known = {tower.projector_type: tower for tower in towers().values()}
    if kind not in known:
        raise UnsupportedError(
            f"{keys.origin} has a projector of the type {kind!r:.40}, and ggmlkit knows "
            f"{', '.join(known)}. Run it with llama.cpp."
        )
    return known[kind]


def _without_swap(tensors: Mapping[str, Tensor], width: int) -> dict[str, Tensor]:
    """Older files have the two matrices of a feed-forward under each other's names."""
    down = tensors.get(f"v.blk.0{DOWN}weight")
    if down is None or down.width != width or down.shape[0] == width:
        return dict(tensors)
    return {
        name.replace(UP, DOWN) if UP in name else name.replace(DOWN, UP): tensor
        for name, tensor in tensors.items()
    }


def _locate(keys: Keys, implied: Values, setting: Setting) -> tuple[Keys, str] | None:
    if setting.gguf_key:
        return keys, setting.gguf_key
    return Keys(implied, keys.origin), setting.name


def _config(tower: type[Tower], keys: Keys, tensors: dict[str, Tensor], implied: Values) -> Tower:
    """As llama.cpp's keys give it."""
    config = draft(tower, partial(_locate, keys, implied), {}, "the file")
    config = config.changed(**measure(tower, tensors, keys.origin))
    return config.changed(**config.from_gguf(keys, tensors))


def read(stored: Checkpoint, language: Checkpoint | None) -> Projector:
    keys = Keys(gguf.own_keys(stored.metadata, ARCHITECTURE), stored.name)
    tower = _tower_of(keys)
    tensors = {name: each for name, each in stored.tensors.items() if not name.startswith(OF_SOUND)}
    tensors = _without_swap(tensors, keys.size("vision.embedding_length"))
    own = gguf.own_keys(stored.metadata, OWN)
    try:
        config = _config(tower, keys, tensors, tower.implied_by(language) if language else {})
        config = config.changed(**{name: own[name] for name in own.keys() & tower.settings.keys()})
    except SettingError as error:
        raise DamagedError(f"{stored.name} is damaged: {error.cause}. Take a sound copy.") from None
    keys.unsupported += [f"it has {OWN}.{name}" for name in own.keys() - tower.settings.keys()]
    judge_unread(keys, tower.gguf.harmless, language.ignored_keys if language else ())
    return replace(checked(config, tensors, keys, stored.name, language), stored=stored)


def _unstored(projector: Projector, language: Checkpoint) -> Values:
    config = projector.config
    keys = Keys(as_read(stored_keys(config)), "the keys")
    restored = _config(type(config), keys, dict(projector.tensors), config.implied_by(language))
    theirs = restored.as_config()
    ours = config.as_config().items()
    return {name: value for name, value in ours if not is_same(value, theirs[name])}


def runtime_gaps(projector: Projector, language: Checkpoint) -> Iterator[Gap]:
    config = projector.config
    yield from config.runtime_gaps("gguf")
    for name, value in _unstored(projector, language).items():
        if name != "placeholder_id":  # llama.cpp uses none
            cause = f"llama.cpp has no key for the tower's {name}, which is {value!s:.40}"
            yield Gap(cause, is_minor=config.settings[name].minor)


def as_stored(projector: Projector, language: Checkpoint) -> Checkpoint:
    """An mmproj that it was read from keeps its other keys, and its tower for sound."""
    config = projector.config
    earlier = projector.stored or Checkpoint("gguf", ARCHITECTURE, {}, {}, files=language.files)
    keys = {gguf.ARCHITECTURE: ARCHITECTURE, "general.type": "mmproj"}
    keys |= {NAME: language.metadata.get(NAME) or language.files[0].absolute().parent.name}
    keys |= {key: value for key, value in earlier.metadata.items() if not key.startswith(OWN)}
    keys |= {f"{ARCHITECTURE}.{key}": value for key, value in stored_keys(config).items()}
    keys |= {f"{OWN}.{name}": value for name, value in _unstored(projector, language).items()}
    of_sound = {name: each for name, each in earlier.tensors.items() if name.startswith(OF_SOUND)}
    tensors = {**projector.tensors, **config.language_tensors(language), **of_sound}
    return replace(earlier, metadata=keys, tensors=tensors, canonical=False)
