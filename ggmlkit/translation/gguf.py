"""GGUF, whose tensor names and arrangement are ours already. Only the keys need translating."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import ROPE_DIVISORS
from ..errors import DamagedError
from ..formats import adapter_files, gguf
from ..formats.writing.output import OutputFile
from ..formats.writing.target import Request, Target
from ..models import Family, families
from ..nn import Architecture, Keys, Values
from ..nn.settings import Setting
from .config import draft, judge_unread, measure, our_overrides, refuse_losses, their_overrides
from .outcome import accepted, refused

HEAD_SIZES = ("attention.key_length", "attention.value_length")
_HARMLESS = ("tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.yarn_*")
_FIXED = {"attention.causal": (True,)}


def family_of(stored: Checkpoint) -> Family | None:
    """Of the families that go by one name, one with a marker comes first, if the file has that."""
    if adapter_files.is_adapter(stored):
        return None
    named = [each for each in families().values() if each.gguf_name() == stored.architecture]
    for family in sorted(named, key=lambda each: not each.gguf.marker):
        marker = family.gguf.marker
        if family.gguf.is_possible and (not marker or _own_keys(stored).get(marker)):
            return family
    return None


def _own_keys(stored: Checkpoint) -> Values:
    return gguf.own_keys(stored.metadata, stored.metadata.get(gguf.ARCHITECTURE))


def _locate(keys: Keys, setting: Setting) -> tuple[Keys, str] | None:
    return (keys, setting.gguf_key) if setting.gguf_key else None


def _keys(family: Family, values: Values, origin: object) -> Keys:
    """GGUF has no None, so a setting that may be None is 0."""
    optional = {setting.gguf_key for setting in family.settings.values() if setting.optional}
    absent = {key: None for key, value in values.items() if key in optional and value == 0}
    as_stored = Keys(values | absent, origin)
    keys = Keys(family.plain_gguf_keys(as_stored), origin)
    keys.unsupported += as_stored.unsupported
    return keys


def _config(
    family: Family, keys: Keys, tensors: dict[str, Tensor], overrides: Values
) -> Architecture:
    locate = partial(_locate, keys)
    config = draft(family, locate, overrides, "the file")
    config = config.changed(**measure(family, tensors, keys.origin, locate) | overrides)
    return config.changed(**config.from_gguf(keys, tensors) | overrides)


def read(family: Family, stored: Checkpoint) -> Checkpoint:
    keys = _keys(family, _own_keys(stored) | their_overrides(family, stored), stored.name)
    scalar_keys = [setting.gguf_key for setting in family.settings.values() if not setting.is_list]
    if any(isinstance(keys.values.get(key), list) for key in scalar_keys):
        keys.unsupported.append("its layers differ in size")
    if keys.unsupported:
        return refused(stored, *keys.unsupported)

    tensors = dict(stored.tensors)
    config = _config(family, keys, tensors, our_overrides(family, stored))
    for key, computed in {**_FIXED, **family.gguf.fixed}.items():
        keys.expect(key, *computed)
    ignored = [key.removeprefix(f"{stored.architecture}.") for key in stored.ignored_keys]
    judge_unread(keys, (*_HARMLESS, *family.gguf.harmless), ignored)
    extras = config.table.extras(tensors)
    if keys.unsupported or extras:
        return refused(stored, *keys.unsupported, extras)
    if not family.gguf.in_llama_cpp:
        stored = replace(stored, programs=())
    return accepted(stored, config, tensors, keys.notes)


def stored_keys(config: Architecture) -> Values:
    settings = config.settings.items()
    plain = {
        setting.gguf_key: getattr(config, name) for name, setting in settings if setting.gguf_key
    }
    return {key: value for key, value in (plain | config.to_gguf()).items() if value is not None}


def whole_config(stored: Checkpoint) -> Architecture | None:
    """What a file's keys mean, if a family knows. They must agree with its tensors."""
    family = family_of(stored)
    if family is None or not stored.tensors:
        return None
    tensors = dict(stored.tensors)
    config = _config(family, _keys(family, _own_keys(stored), stored.name), tensors, {})
    fault = config.table.extras(tensors) or config.table.fault(tensors)
    if fault:
        raise DamagedError(f"{fault}.")
    return config


def meaning_of_keys(stored: Checkpoint) -> Values | None:
    """For judging edits: the config, and which of the keys that llama.cpp needs are there."""
    config = whole_config(stored)
    if config is None:
        return None
    present = _own_keys(stored)
    return config.as_config() | {"needed": [key for key in needed_keys(config) if key in present]}


def needed_keys(config: Architecture) -> list[str]:
    """llama.cpp does not load a file without one of these."""
    keys = stored_keys(config)
    rules = config.gguf
    needed = [key for key in keys if any(fnmatchcase(key, glob) for glob in rules.required)]
    needed = [key for key in needed if key not in rules.defaulted]
    usual_size = keys.get("embedding_length", 0) // keys.get("attention.head_count", 1)
    return needed + [key for key in HEAD_SIZES if keys.get(key, usual_size) != usual_size]


def _changes(
    family: Family, checkpoint: Checkpoint, wanted: Values, tensors: dict[str, Tensor]
) -> Values:
    """Of a GGUF source, the keys that must change. None removes one."""
    present = _own_keys(checkpoint)
    before = stored_keys(
        _config(family, _keys(family, present, checkpoint.name), dict(tensors), {})
    )
    changed = {
        key: wanted.get(key) for key in before | wanted if before.get(key) != wanted.get(key)
    }
    if "vocab_size" in checkpoint.overrides and "vocab_size" in present:
        changed["vocab_size"] = wanted["vocab_size"]  # the tensors tell it, so it seems unchanged
    if any(key.startswith("rope.scaling.") for key in changed):
        # They have several spellings, so all go.
        changed |= {
            key: None for key in present if key.startswith(("rope.scaling.", "rope.scale_"))
        }
        changed |= {key: value for key, value in wanted.items() if key.startswith("rope.scaling.")}
    return changed


def _refuse_losses(
    config: Architecture, wanted: Values, tensors: dict[str, Tensor], request: Request
) -> None:
    family = type(config)
    as_read = {
        key: list(value) if isinstance(value, tuple) else value for key, value in wanted.items()
    }
    restored = _config(family, _keys(family, as_read, request.path), dict(tensors), {})
    if ROPE_DIVISORS in config.gguf_tensors({}):
        # They hold all the scaling, and a reader keeps them as a tensor.
        scaling = {name: value for name, value in config.as_config().items() if "rope" in name}
        restored = restored.changed(**scaling)
    refuse_losses(config, restored, request, "Choose hf")


def _write(family: Family, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    config = family.of(checkpoint)
    keys = stored_keys(config)
    tensors = {**checkpoint.tensors, **config.gguf_tensors(checkpoint.tensors)}
    _refuse_losses(config, keys, tensors, request)
    if checkpoint.format == "gguf":
        keys = _changes(family, checkpoint, keys, tensors)
    if keys or not family.gguf.in_llama_cpp:
        for warning in config.runtime_warnings("gguf"):
            request.warn(warning)
    name = family.gguf_name()
    return gguf.write_model(
        replace(checkpoint, tensors=tensors, architecture=name),
        {f"{name}.{key}": value for key, value in keys.items()},
        request,
        meaning=meaning_of_keys,
        for_llama_cpp=family.gguf.in_llama_cpp,
    )


def target(family: Family) -> Target | None:
    if not family.gguf.is_possible:
        return None
    return replace(gguf.TARGET, write=partial(_write, family), output=family.gguf.output)


def copier(family: Family) -> Target:
    """A copy in which the family judges edits of the keys."""
    write = partial(gguf.copy, meaning=meaning_of_keys, for_llama_cpp=family.gguf.in_llama_cpp)
    return replace(gguf.TARGET, write=write)
