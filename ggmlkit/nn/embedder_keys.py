"""An embedder's settings in a folder's modules and in GGUF.

What llama.cpp has no key for goes under keys of our own, which it ignores.
"""

from itertools import count, takewhile
from typing import TYPE_CHECKING

from ..checkpoint import Tensor
from ..formats.hf.modules import SECTION
from .architecture import Values
from .keys import Keys

if TYPE_CHECKING:
    from .embedder import Embedder

OWN = "ggmlkit.embedding."
POOLING = "pooling_type"
SCORE_POOLING = "classifier.pooling_type"
LABELS = "classifier.output_labels"
POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
FIRST_DENSE = 2  # sentence-transformers numbers its modules, and llama.cpp follows it
NO_POOLING = 0
RANKING = 4
SCORE = "cls.output.weight"
# The settings that the modules hold as they are, and their names there.
_AS_THEY_ARE = {
    "ranks": "ranks",
    "pooling": "pooling_mode",
    "pools_prompt": "include_prompt",
    "dense_sizes": "out_features",
    "dense_biases": "bias",
    "dense_activations": "activation_function",
    "normalised": "normalize",
    "vector_length": "truncate_dim",
    "text_length": "max_seq_length",
    "keeps_end": "keeps_end",
    "prompts": "prompts",
    "default_prompt": "default_prompt_name",
    "templated": "templated",
    "similarity": "similarity_fn_name",
    "score_activation": "activation_fn",
}


def from_hf(config: "Embedder", keys: Keys) -> Values:
    modules = keys.section(SECTION)
    keys.unsupported += modules.items("unsupported", str)
    values = {ours: modules.values[key] for ours, key in _AS_THEY_ARE.items() if key in modules}
    if "text_length" not in values and "model_max_length" in modules:
        values["text_length"] = min(modules.values["model_max_length"], config.context_length)
    if values.get("ranks"):
        values["pooling"] = (config.score_pooling(keys),)
    return values


def to_hf(config: "Embedder") -> Values:
    if not config.pooling:
        return {SECTION: None}
    modules = {key: getattr(config, ours) for ours, key in _AS_THEY_ARE.items()}
    modules |= {"max_seq_length": config.most_tokens, "width": config.embedding_length}
    if not config.ranks:
        return {SECTION: modules}
    return {SECTION: modules, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def _mode(number: int) -> tuple[str, ...]:
    return tuple(mode for mode, own in POOLING_TYPES.items() if own == number)


def _dense_from_gguf(keys: Keys, tensors: dict[str, Tensor]) -> Values:
    possible = (f"dense_{number}" for number in count(FIRST_DENSE))
    names = list(takewhile(lambda name: f"{name}.weight" in tensors, possible))
    activations = keys.items(f"{OWN}dense_activations", str) or ["identity"] * len(names)
    return {
        "dense_sizes": tuple(tensors[f"{name}.weight"].source.count for name in names),
        "dense_biases": tuple(f"{name}.bias" in tensors for name in names),
        "dense_activations": tuple(activations),
    }


def from_gguf(config: "Embedder", keys: Keys, tensors: dict[str, Tensor]) -> Values:
    keys.expect(POOLING, NO_POOLING, RANKING, *POOLING_TYPES.values())
    keys.expect(SCORE_POOLING, *POOLING_TYPES.values())
    keys.pass_over([LABELS, *(key for key in keys.values if key.startswith("dense_"))])
    ranks = SCORE in tensors
    if ranks:
        pooling = _mode(keys.get(SCORE_POOLING, 0)) or (config.usual_score_pooling,)
    else:
        pooling = tuple(keys.items(f"{OWN}pooling", str)) or _mode(keys.get(POOLING, NO_POOLING))
    prompts = zip(keys.items(f"{OWN}prompt_names", str), keys.items(f"{OWN}prompts", str))
    values = {"ranks": ranks, "pooling": pooling, "prompts": dict(prompts)}
    if f"{OWN}templated" not in keys:
        values["templated"] = ranks and config.pair_layout is not None
    return values | _dense_from_gguf(keys, tensors)


def to_gguf(config: "Embedder") -> Values:
    values: Values = {
        f"{OWN}prompt_names": list(config.prompts) or None,
        f"{OWN}prompts": list(config.prompts.values()) or None,
        f"{OWN}dense_activations": list(config.dense_activations) or None,
    }
    for dense in config.dense_modules():
        size, width = dense.matrix.shape
        values |= {f"{dense.matrix.name}_feat_in": width, f"{dense.matrix.name}_feat_out": size}
    modes = list(config.pooling or ())
    if config.ranks:
        return values | {POOLING: RANKING}
    if len(modes) == 1 and modes[0] in POOLING_TYPES:
        return values | {POOLING: POOLING_TYPES[modes[0]]}
    return values | ({POOLING: POOLING_TYPES["mean"], f"{OWN}pooling": modes} if modes else {})
