"""GGUF, whose tensor names and arrangement are ours already. Only the keys need translating."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from ...errors import DamagedError
from ...formats import adapter_files, gguf
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...registry import Checkpoint, Tensor
from ...registry.names import ROPE_DIVISORS
from ..base import Architecture, Keys, Values
from ..base.families import Family, families
from ..base.settings import Setting
from . import tables

_HARMLESS = ("tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.yarn_*")
HEAD_SIZES = ("attention.key_length", "attention.value_length")
_FIXED = {"attention.causal": (True,)}


def family_of(listed: Checkpoint) -> Family | None:
    if adapter_files.is_adapter(listed):
        return None
    named = [each for each in families().values() if each.names.gguf and each.names.in_gguf == listed.architecture]
    claimant = (each for each in named if each.claims_gguf(gguf.own_keys(listed.metadata, listed.architecture)))
    return next(claimant, next((each for each in named if not each.names.gguf_name), None))


def _locate(keys: Keys, setting: Setting) -> tuple[Keys, str] | None:
    return (keys, setting.gguf_key) if setting.gguf_key else None


def _keys(family: Family, values: Values, origin: object) -> Keys:
    """GGUF has no None, so a field that may be None is 0."""
    optional = {setting.gguf_key for setting in family.settings.values() if setting.optional}
    stored = Keys({key: None if key in optional and value == 0 else value for key, value in values.items()}, origin)
    keys = Keys(family.plain_gguf_keys(stored), origin)
    keys.unsupported += stored.unsupported
    return keys


def _config(family: Family, keys: Keys, tensors: dict[str, Tensor], overrides: Values) -> Architecture:
    locate = partial(_locate, keys)
    config = tables.draft(family, locate, overrides, "the file")
    config = config.changed(**tables.measure(family, tensors, keys.origin, locate) | overrides)
    return config.changed(**config.from_gguf(keys, tensors) | overrides)


def read(family: Family, listed: Checkpoint) -> Checkpoint:
    edits = {gguf.stored_key(key): value for key, value in tables.their_overrides(family, listed).items()}
    keys = _keys(family, gguf.own_keys(listed.metadata, listed.architecture) | edits, listed.name)
    family.admit_gguf(keys)
    scalar_keys = (setting.gguf_key for setting in family.settings.values() if not setting.is_list)
    if any(isinstance(keys.values.get(key), list) for key in scalar_keys):
        keys.unsupported.append("its layers differ in size")
    if keys.unsupported:
        return tables.refused(listed, None, keys.unsupported)
    tensors = dict(listed.tensors)
    config = _config(family, keys, tensors, tables.our_overrides(family, listed))
    for key, computed in {**_FIXED, **family.gguf_fixed}.items():
        keys.expect(key, *computed)
    tables.judge_unread(keys, (*_HARMLESS, *family.gguf_harmless), strict=not family.loads_canonical(listed))
    if causes := [*keys.unsupported, *config.extra_tensors(tensors)]:
        return tables.refused(listed, config, causes)
    programs = listed.programs if family.names.llama_cpp else ()
    return tables.translated(replace(listed, programs=programs), config, tensors, keys.notes)


def stored_keys(config: Architecture) -> Values:
    plain = {setting.gguf_key: getattr(config, name) for name, setting in config.settings.items() if setting.gguf_key}
    return {key: value for key, value in (plain | config.to_gguf()).items() if value is not None}


def _changes(family: Family, checkpoint: Checkpoint, wanted: Values, extra: dict[str, Tensor]) -> Values:
    """Of a GGUF source, the keys that must change. None removes one."""
    stored = gguf.own_keys(checkpoint.metadata, family.names.in_gguf)
    tensors = {**checkpoint.tensors, **extra}
    before = stored_keys(_config(family, _keys(family, stored, checkpoint.name), tensors, {}))
    changed = {key: wanted.get(key) for key in before | wanted if before.get(key) != wanted.get(key)}
    if "vocab_size" in checkpoint.overrides.keys() & stored.keys():  # the tensors tell it, so it seems unchanged
        changed["vocab_size"] = wanted["vocab_size"]
    if any(key.startswith("rope.scaling.") for key in changed):  # they have several spellings, so all go
        changed |= {key: None for key in stored if key.startswith(("rope.scaling.", "rope.scale_"))}
        changed |= {key: value for key, value in wanted.items() if key.startswith("rope.scaling.")}
    return changed


def whole_config(listed: Checkpoint) -> Architecture | None:
    """What a file's keys mean, if a family knows. They must agree with its tensors."""
    if (family := family_of(listed)) is None or not listed.tensors:
        return None
    keys = _keys(family, gguf.own_keys(listed.metadata, listed.architecture), listed.name)
    tensors = dict(listed.tensors)
    config = _config(family, keys, tensors, {})
    if fault := "".join(config.extra_tensors(tensors)) or config.fault(tensors):
        raise DamagedError(f"{fault}.")
    return config


def meaning_of_keys(listed: Checkpoint) -> Values | None:
    """For judging edits: the config, and which of the keys that llama.cpp needs are there."""
    if (config := whole_config(listed)) is None:
        return None
    present = gguf.own_keys(listed.metadata, listed.architecture)
    return config.as_config() | {"needed": [key for key in needed_keys(config) if key in present]}


def needed_keys(config: Architecture) -> list[str]:
    """llama.cpp does not load a file without one of these."""
    stored = stored_keys(config)
    needed = [key for key in stored if any(fnmatchcase(key, glob) for glob in config.gguf_required)]
    needed = [key for key in needed if key not in config.gguf_defaulted]
    usual_size = stored.get("embedding_length", 0) // stored.get("attention.head_count", 1)
    return needed + [key for key in HEAD_SIZES if stored.get(key, usual_size) != usual_size]


def _write(family: Family, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    config, from_gguf = family.of(checkpoint), checkpoint.format == "gguf"
    wanted, extra = stored_keys(config), config.gguf_tensors(checkpoint.tensors)
    tensors = {**checkpoint.tensors, **extra}
    listed = {key: list(value) if isinstance(value, tuple) else value for key, value in wanted.items()}
    restored = _config(family, _keys(family, listed, request.path), dict(tensors), {})
    if ROPE_DIVISORS in extra:  # they hold all the scaling, and a reader keeps them as a tensor
        restored = restored.changed(**{name: value for name, value in config.as_config().items() if "rope" in name})
    tables.compare(config, restored, request, "Choose hf")
    changes = _changes(family, checkpoint, wanted, extra) if from_gguf else wanted
    for caveat in config.caveats("gguf") if changes or not family.names.llama_cpp else ():
        request.warn(caveat)
    return gguf.write_model(
        replace(checkpoint, tensors=tensors, architecture=family.names.in_gguf),
        {f"{family.names.in_gguf}.{key}": value for key, value in changes.items()},
        request,
        meaning=meaning_of_keys,
        for_llama_cpp=family.names.llama_cpp,
    )


def target(family: Family) -> Target | None:
    output = family.stored_output.get("gguf", "optional")
    return replace(gguf.TARGET, write=partial(_write, family), output=output) if family.names.gguf else None
