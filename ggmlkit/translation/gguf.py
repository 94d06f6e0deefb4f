"""GGUF, whose tensor names and arrangement are ours already. Only the keys need translating."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import ROPE_DIVISORS
from ..checkpoint.stacks import reshaped
from ..errors import DamagedError
from ..formats import adapter_files, gguf
from ..formats.gguf.container import plain
from ..formats.gguf.piece_keys import TYPE_COUNT
from ..formats.writing.output import OutputFile
from ..formats.writing.target import Request, Target
from ..models import Family, families
from ..nn import Architecture, Keys, Values
from ..nn.embedder import Embedder
from ..nn.embedder_keys import OWN
from ..nn.settings import Setting
from . import embedders, hadamard, ollama, scales
from .config import draft, judge_unread, measure, our_overrides, refuse_losses, their_overrides
from .gaps import context_to_declare
from .outcome import accepted, left_out_note, refused

HEAD_SIZES = ("attention.key_length", "attention.value_length")
_HARMLESS = ("tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.yarn_*", TYPE_COUNT)
_FIXED = {"attention.causal": (True,)}
# A file that declares a shorter context than the model's, for llama.cpp's sake, keeps both.
DECLARED_CONTEXT = "ggmlkit.context.declared"
TRUE_CONTEXT = "ggmlkit.context.true"
_WHOLE = (OWN, TYPE_COUNT)  # settings whose keys lack the architecture's name
_FOLDER_KEYS = {"rope_base": "rope_theta"}
_NAMESPACES = (
    "general.",
    "tokenizer.",
    "quantize.",
    "training.",
    "imatrix.",
    "ggmlkit.",
    "clip.",
    hadamard.PREFIX,
)


def family_of(stored: Checkpoint) -> Family | None:
    """Of the families that go by one name, one with a marker comes first, if the file has that."""
    if adapter_files.is_adapter(stored):
        return None
    name = ollama.architecture_of(stored)
    named = [each for each in families().values() if each.gguf_name() == name]
    for family in sorted(named, key=lambda each: not each.gguf.marker):
        marker = family.gguf.marker
        if family.gguf.is_possible and (not marker or _own_keys(stored).get(marker)):
            return family
    return None


def _own_keys(stored: Checkpoint) -> Values:
    keys = gguf.own_keys(stored.metadata, stored.metadata.get(gguf.ARCHITECTURE))
    keys |= {key: plain(value) for key, value in stored.metadata.items() if key.startswith(_WHOLE)}
    declared = plain(stored.metadata.get(DECLARED_CONTEXT))
    if declared and declared == keys.get("context_length") and TRUE_CONTEXT in stored.metadata:
        keys["context_length"] = plain(stored.metadata[TRUE_CONTEXT])
    return keys


def whole_key(architecture: str | None, key: str) -> str:
    return key if key.startswith(_WHOLE) else f"{architecture}.{key}"


def _locate(keys: Keys, setting: Setting) -> tuple[Keys, str] | None:
    return (keys, setting.gguf_key) if setting.gguf_key else None


def _keys(family: Family, values: Values, origin: object) -> Keys:
    """GGUF has no None, so a setting that may be None is 0. One number may be given by layer."""
    values = dict(values)
    defaults = {}
    for setting in family.settings.values():
        key = setting.gguf_key or ""
        value = values.get(key)
        if (
            isinstance(value, list)
            and value
            and not setting.is_list
            and value.count(value[0]) == len(value)
        ):
            values[key] = value[0]
        if setting.optional and not setting.may_be_zero and values.get(key) == 0:
            values[key] = None
        own_default = family.hf.defaults.get(setting.hf or _FOLDER_KEYS.get(setting.name, ""))
        if key and setting.noted and own_default is not None:
            defaults[key] = own_default
    as_stored = Keys(values, origin)
    keys = Keys(family.plain_gguf_keys(as_stored), origin, defaults)
    keys.unsupported += as_stored.unsupported
    return keys


def _config(
    family: Family, keys: Keys, tensors: dict[str, Tensor], overrides: Values
) -> Architecture:
    locate = partial(_locate, keys)
    config = draft(family, locate, overrides, "the file")
    config = config.changed(**measure(family, tensors, keys.origin, locate) | overrides)
    config = config.changed(**config.from_gguf(keys, tensors) | overrides)
    _restore_leading_axes(config, tensors)
    scales.fold(config, tensors)
    return config


def _restore_leading_axes(config: Architecture, tensors: dict[str, Tensor]) -> None:
    """To ggml those of length 1 mean nothing, so llama-quantize drops them."""
    for name, row in config.table.items():
        if name in tensors and (1, *tensors[name].shape) == row.shape:
            tensors[name] = reshaped(tensors[name], row.shape)


def _judge_foreign_keys(stored: Checkpoint, keys: Keys) -> None:
    """Those that stand outside the architecture's name."""
    known = (*_NAMESPACES, *(f"{family.gguf_name()}." for family in families().values()))
    foreign = {
        key: plain(value) for key, value in stored.metadata.items() if not key.startswith(known)
    }
    others = Keys(foreign, stored.name)
    judge_unread(others, (), stored.ignored_keys)
    keys.unsupported += others.unsupported


def _folding(stored: Checkpoint, keys: Keys) -> hadamard.Folding | None:
    own = gguf.own_keys(stored.metadata, hadamard.PREFIX.rstrip("."))
    if not own:
        return None
    rotation = Keys(own, stored.name)
    folding = hadamard.from_gguf(rotation)
    keys.unsupported += [f"of its Hadamard rotation, {cause}" for cause in rotation.unsupported]
    return folding


def read(family: Family, as_written: Checkpoint) -> Checkpoint:
    stored, _, towers = ollama.as_upstream(as_written)
    keys = _keys(family, _own_keys(stored) | their_overrides(family, stored), stored.name)
    scalar_keys = [setting.gguf_key for setting in family.settings.values() if not setting.is_list]
    if any(isinstance(keys.values.get(key), list) for key in scalar_keys):
        keys.unsupported.append("its layers differ in size")
    if keys.unsupported:
        return refused(as_written, *keys.unsupported)

    tensors = dict(stored.tensors)
    config = _config(family, keys, tensors, our_overrides(family, stored))
    for key, computed in {**_FIXED, **family.gguf.fixed}.items():
        keys.expect(key, *computed)
    ignored = [key.removeprefix(f"{stored.architecture}.") for key in stored.ignored_keys]
    judge_unread(keys, (*_HARMLESS, *family.gguf.harmless), ignored)
    _judge_foreign_keys(stored, keys)
    folding = _folding(stored, keys)
    fault = config.table.extras(tensors) or (hadamard.fault(folding, tensors) if folding else None)
    if keys.unsupported or fault:
        return refused(as_written, *keys.unsupported, fault)

    if folding:
        tensors = hadamard.unrotated(folding, config, tensors, from_folder=False)
    if towers:
        keys.notes.append(left_out_note(len(towers), [name.partition(".")[0] for name in towers]))
    if not family.gguf.in_llama_cpp:
        stored = replace(stored, programs=())
    return accepted(stored, config, tensors, keys.notes)


def stored_keys(config: Architecture) -> Values:
    settings = config.settings.items()
    simple = {
        setting.gguf_key: getattr(config, name) for name, setting in settings if setting.gguf_key
    }
    return {key: value for key, value in (simple | config.to_gguf()).items() if value is not None}


def whole_config(stored: Checkpoint) -> Architecture | None:
    """What a file's keys mean, if a family knows. They must agree with its tensors."""
    family = family_of(stored)
    if family is None or not stored.tensors:
        return None
    stored = ollama.as_upstream(stored).stored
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
    usual_size = keys.get("embedding_length", 0) // config.as_config().get("head_count", 1)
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
        key: wanted.get(key)
        for key in before | wanted
        if plain(before.get(key)) != plain(wanted.get(key))
    }
    changed |= {key: wanted[key] for key in family.gguf.restated if key in wanted}
    if "vocab_size" in checkpoint.overrides and "vocab_size" in present:
        changed["vocab_size"] = wanted["vocab_size"]  # the tensors tell it, so it seems unchanged
    if any(key.startswith("rope.scaling.") for key in changed):
        # They have several spellings, so all go.
        changed |= {
            key: None for key in present if key.startswith(("rope.scaling.", "rope.scale_"))
        }
        changed |= {key: value for key, value in wanted.items() if key.startswith("rope.scaling.")}
    return changed


def as_read(keys: Values) -> Values:
    """What a reader would find after they were written."""
    return {
        key: list(value) if isinstance(value, tuple) else plain(value)
        for key, value in keys.items()
    }


def _refuse_losses(
    config: Architecture, wanted: Values, tensors: dict[str, Tensor], request: Request
) -> None:
    family = type(config)
    restored = _config(family, _keys(family, as_read(wanted), request.path), dict(tensors), {})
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
    name = family.gguf_name()
    keys = {whole_key(name, key): value for key, value in keys.items()}
    true = config.as_config()["context_length"]
    declared = context_to_declare(config, request) or true
    if declared != true or DECLARED_CONTEXT in checkpoint.metadata:
        keys[f"{name}.context_length"] = declared
        keys[DECLARED_CONTEXT] = declared if declared != true else None
        keys[TRUE_CONTEXT] = true if declared != true else None
    if isinstance(config, Embedder):
        checkpoint, framing = embedders.for_gguf(config, checkpoint, request)
        keys |= framing
    return gguf.write_model(
        replace(checkpoint, tensors=tensors, architecture=name),
        {**keys, **request.gguf_keys},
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
