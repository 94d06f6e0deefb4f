"""Hugging Face folders: config.json by a family's fields, and the state dict by its table of weights."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from ...errors import DamagedError, listing
from ...formats import hf, quantised, state_dicts
from ...formats.reading.documents import Document, to_json
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...quant import PLAIN
from ...registry import Checkpoint, Tensor
from ...registry.names import EMBEDDING, OUTPUT
from ..base import Architecture, Keys, Values
from ..base.families import Family, families
from ..base.settings import Setting
from ..base.transformer import TIED
from . import packings, tables

# Keys of every config, which are for bookkeeping, training or generating.
_HARMLESS = (
    "_*", "architectures", "model_type", "auto_map", "custom_pipelines", "*version", "transformers.js_config",
    "unsloth_*", "*dtype", "use_cache", "cache_implementation", "attn_implementation", "tokenizer_class", "*_token_id",
    "*_token_index", "initializer_range", "*dropout*", "*pdrop", "gradient_checkpointing", "pretraining_tp",
    "chunk_size_feed_forward", "is_decoder", "id2label", "label2id", "problem_type", "return_dict*", "output_*",
    "task_specific_params", "max_length", "min_length", "do_sample", "temperature", "top_?", "typical_p", "*_penalty",
    "num_beam*", "num_return_sequences", "finetuned", "vision_config", *quantised.KEYS,
)  # fmt: skip
_FIXED = {"is_causal": (True,)}
# In a multimodal folder: where the language model's tensors stand, and whose the others are.
_LANGUAGE_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")
_OTHER_PARTS = re.compile(
    r"(model\.)?(vision_tower|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio)\."
)
USUAL_OUTPUT = "lm_head.weight"


def _family(config: Mapping[str, Any]) -> Family | None:
    document = Document(config, hf.CONFIG)
    for family in families().values():
        if "model_type" in document:
            if document.values["model_type"] in family.names.hf:
                return family
        elif family.names.hf_class in document.items("architectures", str):
            return family
    return None


def family_of(listed: Checkpoint) -> Family | None:
    return _family(listed.metadata.get(hf.CONFIG, {}))


def is_buffer(family: Family, name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in family.hf_buffers)


def _language_config(whole: Document) -> Values:
    """A multimodal folder's has a section of its own. Either may say that the output is tied."""
    if "text_config" not in whole:
        return dict(whole.values)
    text = whole.section("text_config")
    stated = [holder.need(TIED, bool) for holder in (whole, text) if TIED in holder]
    inherited = {key: whole.values[key] for key in ("model_type", *quantised.KEYS, "vision_config") if key in whole}
    return {**inherited, **text.values, TIED: any(stated) or not stated}


def language_name(family: Family, name: str) -> str | None:
    """What a folder of the language model alone would call a tensor. None if it is of another part."""
    if _OTHER_PARTS.match(name):
        return None
    if part := _LANGUAGE_MODEL.match(name):
        rest = name[part.end() :]
        name = rest if rest.startswith("lm_head.") else family.hf_prefix + rest
    return family.hf_spelling(name)


def _language_tensors(family: Family, listed: Checkpoint, keys: Keys) -> dict[str, Tensor]:
    tensors, others = {}, []
    for name, tensor in _dequantised(family, listed, keys).items():
        if (plain := language_name(family, name)) is None:
            others.append(name.removeprefix("model.").partition(".")[0])
        elif not is_buffer(family, name):
            tensors[plain] = tensor
    if others:
        keys.notes.append(
            f"only the language model runs and converts to other formats. That leaves out {len(others):,} tensors "
            f"of {listing(dict.fromkeys(others))}, so the result takes only text."
        )
    return tensors


def _under_our_names(config: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    names = {row.hf: name for name, row in config.table.items() if row.hf}
    headless = {theirs.removeprefix(config.hf_prefix): ours for theirs, ours in names.items()}
    spellings = {USUAL_OUTPUT: OUTPUT} | headless | names
    # Of two tensors for one place, the one with the usual name takes it, and the other is refused as extra.
    taken = {names[name] for name in tensors if name in names}
    return tables.renamed(tensors, names | {name: ours for name, ours in spellings.items() if ours not in taken})


def _locate(keys: Keys, setting: Setting) -> tuple[Keys, str] | None:
    return keys.locate(setting.hf) if setting.hf else None


def _keys(family: Family, values: Values, origin: object) -> Keys:
    return Keys({family.hf_aliases.get(key, key): value for key, value in values.items()}, origin, family.hf_defaults)


def is_quantised_folder(listed: Checkpoint) -> bool:
    return listed.format == "hf" and any(listed.metadata[hf.CONFIG].get(key) for key in quantised.KEYS)


def _dequantised(family: Family, listed: Checkpoint, keys: Keys) -> Mapping[str, Tensor]:
    """With one tensor for each matrix that another library has quantised."""
    tensors, settings = state_dicts.unwrapped(listed.tensors), quantised.settings_of(keys)
    if settings is None or quantised.method_of(settings) in family.hf_quantised:
        return tensors
    try:
        found = quantised.read(tensors, settings)
    except quantised.NotRead as how:
        keys.unsupported.append(f"its quantization_config says that it was quantised {how}")
        return tensors
    keys.notes.append(
        f"its weights were already quantised, by {quantised.method_of(settings)}, and are taken as they are. "
        "Activations are not quantised with them."
        if any(tensor.storage.quantised for tensor in found.values())
        else "its quantization_config is left over from another model: the weights are plain floats."
    )
    return found


def _without_empty_biases(config: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """GPTQ gives every matrix a bias, which is zeros where the model has none."""
    extra = (name for name in tensors if name.endswith(".bias") and name not in config.table)
    empty = {name for name in extra if not tensors[name].numpy().any()}
    return {name: tensor for name, tensor in tensors.items() if name not in empty}


def _draft(family: Family, keys: Keys, overrides: Values) -> Architecture:
    config = tables.draft(family, partial(_locate, keys), family.hf_constants | overrides, hf.CONFIG)
    return config.changed(**config.from_hf(keys) | overrides)


def read(family: Family, listed: Checkpoint) -> Checkpoint:
    origin = listed.files[0].with_name(hf.CONFIG)
    whole = Document({**listed.metadata[hf.CONFIG], **tables.their_overrides(family, listed)}, origin)
    keys = _keys(family, _language_config(whole), origin)
    overrides = tables.our_overrides(family, listed)
    config = _draft(family, keys, overrides)
    tensors = _language_tensors(family, listed, keys)
    config = config.changed(**config.from_hf_tensors(tensors, keys) | overrides)
    tensors = _under_our_names(config, tensors if keys.unsupported else packings.unpacked(config, tensors, listed.name))
    tensors = _without_empty_biases(config, tensors) if is_quantised_folder(listed) else tensors
    if EMBEDDING in config.table and EMBEDDING not in tensors and OUTPUT in tensors and keys.get(TIED, False):
        tensors[EMBEDDING] = tensors.pop(OUTPUT)  # saved once, under the other name
    measured = [*(setting.measured[0] for setting in family.settings.values() if setting.measured), EMBEDDING]
    if measured[0] not in tensors:
        return tables.refused(listed, None, keys.unsupported or [f"it has no {config.table[measured[0]].hf}"])
    config = config.changed(**tables.measure(family, tensors, listed.name, partial(_locate, keys)) | overrides)
    for path, computed in {**_FIXED, **family.hf_fixed}.items():
        holder, key = keys.locate(path)
        holder.expect(key, *computed)
    strict = "auto_map" in whole or not family.loads_canonical(listed)  # code of its own may read any key
    tables.judge_unread(keys, (TIED, *_HARMLESS, *family.hf_harmless), strict=strict)
    if not (keys.unsupported or config.extra_tensors(tensors)) or OUTPUT not in config.table:
        tensors = config.untied(tensors, keys)
    if causes := [*keys.unsupported, *config.extra_tensors(tensors)]:
        return tables.refused(listed, config, causes)
    if mismatch := config.mismatch(tensors, as_hf=True):
        raise DamagedError(f"{listed.name} does not match its config.json: {mismatch}. Take both from one download.")
    # A multimodal config would be wrong for the language model alone, so a writer is not to keep it.
    is_part = "text_config" in whole or "vision_config" in whole
    metadata = {**listed.metadata, hf.CONFIG: {} if is_part else whole.values}
    return tables.translated(replace(listed, metadata=metadata), config, tables.viewed(config, tensors), keys.notes)


def _stored_keys(config: Architecture, kept: Mapping[str, Any]) -> Values:
    """config.json. What the source's says is kept, unless the config says it anew."""
    paths = {"architectures": [config.names.hf_class], "model_type": config.names.hf[0]}
    paths |= {setting.hf: getattr(config, name) for name, setting in config.settings.items() if setting.hf}
    paths |= {path: computed[0] for path, computed in config.hf_fixed.items()}
    outdated = ("layer_types", "original_max_position_embeddings", *quantised.KEYS, *config.hf_aliases)
    document = {key: value for key, value in kept.items() if key not in outdated}
    for path, value in (paths | config.to_hf()).items():
        section, _, key = path.rpartition(".")
        document |= {section: {**(document.get(section) or {}), key: value}} if section else {key: value}
    return document


def _write(family: Family, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    config = family.of(checkpoint).without_gguf_tensors(checkpoint.tensors, request)
    source = checkpoint.metadata if checkpoint.format == "hf" else {}
    documents = {
        hf.CONFIG: _stored_keys(config, source.get(hf.CONFIG, {})),
        hf.GENERATION_CONFIG: source.get(hf.GENERATION_CONFIG, {}),
    }
    for name, values in config.hf_documents(checkpoint, request).items():
        documents[name] = {**documents.get(name, {}), **values}
    reader = _family(documents[hf.CONFIG]) or family
    parsed = json.loads(to_json(documents[hf.CONFIG]))
    restored = _draft(reader, _keys(reader, parsed, request.path), {})
    told = [name for name, setting in reader.settings.items() if setting.measured or setting.by_tensors]
    tables.compare(config, restored.changed(**{name: getattr(config, name) for name in told}), request, "Choose gguf")
    for caveat in config.caveats("hf"):
        request.warn(caveat)
    return hf.write_folder(packings.packed(config, checkpoint.tensors), documents, checkpoint, request)


def target(family: Family) -> Target | None:
    write, arrange = partial(_write, family), partial(tables.as_hf, family)
    types = PLAIN | {kind.name: kind for kind in family.hf_quantised.values()}
    return (
        replace(hf.TARGET, write=write, arrange=arrange, types=lambda *_: types)
        if family.names.hf and not family.hf_constants
        else None
    )
