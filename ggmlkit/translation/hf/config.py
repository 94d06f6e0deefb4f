"""config.json, to a family's settings and back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...checkpoint import Checkpoint, Tensor
from ...formats import hf, quantised
from ...formats.hf.modules import SECTION
from ...formats.reading.documents import Document
from ...models import Family, families
from ...nn import Architecture, Keys, Values
from ...nn.embedder import Embedder
from ...nn.settings import Setting
from ..config import draft, judge_unread

TIED = "tie_word_embeddings"
TEXT = "text_config"  # the language model's section, in a multimodal folder
# Keys of every config, which are for bookkeeping, training or generating.
HARMLESS = (
    "_*", "architectures", "model_type", "auto_map", "custom_pipelines", "*version",
    "transformers.js_config", "unsloth_*", "*dtype", "use_cache", "cache_implementation",
    "attn_implementation", "tokenizer_class", "*_token_id", "*_token_index", "initializer_range",
    "*dropout*", "*pdrop", "gradient_checkpointing", "pretraining_tp", "chunk_size_feed_forward",
    "is_decoder", "id2label", "label2id", "problem_type", "return_dict*", "output_*",
    "task_specific_params", "max_length", "min_length", "do_sample", "temperature", "top_?",
    "typical_p", "*_penalty", "num_beam*", "num_return_sequences", "finetuned", "vision_config",
    "router_aux_loss_coef", "router_jitter_noise", TIED, *quantised.KEYS,
)  # fmt: skip
_FIXED = {"is_causal": (True,)}


def family_named_in(config: Mapping[str, Any]) -> Family | None:
    document = Document(config, hf.CONFIG)
    # An embedder may have the model type of a language model.
    for family in sorted(families().values(), key=lambda each: not issubclass(each, Embedder)):
        if "model_type" in document:
            is_named = document.values["model_type"] in family.hf.model_types
        else:
            is_named = family.hf.class_name in document.items("architectures", str)
        if is_named and family.hf.takes(document.section(TEXT) if TEXT in document else document):
            return family
    return None


def family_of(stored: Checkpoint) -> Family | None:
    return family_named_in({**stored.metadata.get(hf.CONFIG, {}), **modules_in(stored)})


def modules_in(stored: Checkpoint) -> Values:
    """sentence-transformers' settings, as if they were a section of config.json."""
    return {SECTION: stored.metadata[SECTION]} if SECTION in stored.metadata else {}


def _language_config(whole: Document) -> Values:
    """Either the section or the whole may say that the output is tied."""
    if TEXT not in whole:
        return dict(whole.values)
    text = whole.section(TEXT)
    tied = [holder.need(TIED, bool) for holder in (whole, text) if TIED in holder]
    inherited = {
        key: whole.values[key]
        for key in ("model_type", *quantised.KEYS, "vision_config", "image_token_id")
        if key in whole
    }
    return {**inherited, **text.values, TIED: any(tied) or not tied}


def language_keys(family: Family, whole: Mapping[str, Any], origin: object) -> Keys:
    """Those of the language model, in the family's spelling and with its defaults."""
    stated = _language_config(Document(whole, origin))
    spelled = {family.hf.aliases.get(key, key): value for key, value in stated.items()}
    own = family.hf.variants.get(str(stated.get("model_type")), {})
    return Keys(spelled, origin, {**family.hf.defaults, **own})


def locate(keys: Keys, setting: Setting) -> tuple[Keys, str] | None:
    return keys.locate(setting.hf) if setting.hf else None


def config_of(
    family: Family, keys: Keys, tensors: Mapping[str, Tensor], overrides: Values
) -> Architecture:
    """All but what has to be measured."""
    config = draft(family, partial(locate, keys), {**family.hf.constants, **overrides}, hf.CONFIG)
    return config.changed(**config.from_hf(keys, tensors) | overrides)


def expect_fixed(keys: Keys, fixed: Mapping[str, tuple[object, ...]]) -> None:
    for path, computed in fixed.items():
        holder, key = keys.locate(path)
        holder.expect(key, *computed)


def judge(family: Family, keys: Keys, ignored: tuple[str, ...]) -> None:
    """Once all has been read: add to `keys.unsupported` whatever else could change the result."""
    expect_fixed(keys, {**_FIXED, **family.hf.fixed})
    judge_unread(keys, (*HARMLESS, *family.hf.harmless), ignored)


def stored_paths(config: Architecture) -> Values:
    settings = config.settings.items()
    simple = {setting.hf: getattr(config, name) for name, setting in settings if setting.hf}
    fixed = {path: computed[0] for path, computed in config.hf.fixed.items()}
    return simple | fixed | config.to_hf()


def stored_keys(config: Architecture, kept: Mapping[str, Any]) -> Values:
    """config.json. What the source's says is kept, unless the config says it anew."""
    rules = config.hf
    paths: Values = {"architectures": [rules.class_name], "model_type": rules.model_types[0]}
    if kept.get("model_type") in rules.variants:
        paths = {}
    paths |= stored_paths(config)

    outdated = ("layer_types", "original_max_position_embeddings", *quantised.KEYS, *rules.aliases)
    return with_paths({key: value for key, value in kept.items() if key not in outdated}, paths)


def with_paths(keys: Mapping[str, Any], paths: Values) -> Values:
    """A dot in a path leads into a section."""
    document = dict(keys)
    for path, value in paths.items():
        section, _, key = path.rpartition(".")
        if section:
            document[section] = {**(document.get(section) or {}), key: value}
        else:
            document[key] = value
    return document
