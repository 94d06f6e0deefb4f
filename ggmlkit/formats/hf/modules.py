"""What sentence-transformers does around a folder's model: its modules, prompts and limit.

Its several files, in their old layout or their new, become one section of plain values.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ...errors import DamagedError, Error
from ..cards import CARD
from ..reading.documents import Document, read_json
from ..reading.plain_text import read_text
from ..vocabularies.side_files import chat_templates

MODULES = "modules.json"
SECTION = "sentence_modules"  # what `read` gives goes by this key, as if config.json had it
MODEL_SETTINGS = "config_sentence_transformers.json"
TEXT_SETTINGS = "sentence_bert_config.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"
ANSWER_ROWS = "answers.weight"  # the output matrix's rows for yes and for no
LIBRARY = "sentence_transformers."
ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu": "torch.nn.modules.activation.GELU",
    "silu": "torch.nn.modules.activation.SiLU",
}
# The old layout has a flag for each pooling, and joins their results in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ORDER = re.compile(r"Transformer( Pooling( Dense)*( Normalize)*| LogitScore)?")
_TASKS = ("feature-extraction", "sequence-classification", "text-generation")
_KNOWN_KEYS = {
    "Transformer": (
        "max_seq_length", "do_lower_case", "transformer_task", "modality_config",
        "module_output_name", "unpad_inputs",
    ),
    "Pooling": (
        "embedding_dimension", "word_embedding_dimension", "include_prompt", "pooling_mode",
        *POOLING_FLAGS.values(),
    ),
    "Dense": ("in_features", "out_features", "bias", "activation_function"),
    "Normalize": (),
    "LogitScore": ("true_token_id", "false_token_id"),
}  # fmt: skip
_USUAL_VALUES = ("sentence_embedding", "causal_logits")  # of what a module reads and writes
_RANKING_CARD = re.compile(r"(?m)^pipeline_tag: *text-ranking\s*$")

Section = dict[str, Any]


class Module(NamedTuple):
    kind: str  # by its whole name, if it is not sentence-transformers' own
    folder: Path

    def settings(self) -> Document:
        if self.kind != "Transformer":
            return Document.read(self.folder / "config.json", optional=self.kind == "Normalize")
        older = sorted(self.folder.glob("sentence_*_config.json"))
        return Document.read(next(iter(older), self.folder / TEXT_SETTINGS), optional=True)


def listed_in(folder: Path) -> list[Module]:
    """Without those that only drop values out in training."""
    path = folder / MODULES
    if not path.exists():
        return []
    modules = []
    for entry in Document({MODULES: read_json(path)}, path).sections(MODULES):
        kind = entry.need("type", str)
        place = PureWindowsPath(entry.get("path", ""))  # which knows both kinds of slash
        if place.anchor or ".." in place.parts:
            raise DamagedError(f"{path} names a folder outside its own. Do not trust it.")
        own_kind = kind.rpartition(".")[2] if kind.startswith(LIBRARY) else kind
        modules.append(Module(own_kind, folder.joinpath(*place.parts)))
    return [module for module in modules if module.kind != "Dropout"]


def home_of(folder: Path) -> Path:
    """The first models had their weights in a folder below that of the modules."""
    above = folder.absolute().parent
    is_below = folder.absolute().name.startswith("0_") and (above / MODULES).exists()
    return above if is_below else folder


def modules_of(folder: Path) -> list[Module]:
    """Of the model whose weights lie in that folder."""
    return listed_in(home_of(folder))


def _unknown_keys(module: Module) -> Iterator[str]:
    for key, value in module.settings().values.items():
        if value and key not in _KNOWN_KEYS[module.kind] and value not in _USUAL_VALUES:
            yield f"its {module.kind} module has {key:.40}, which ggmlkit does not compute"


def _unsupported(modules: list[Module]) -> list[str]:
    kinds = [module.kind for module in modules]
    unknown = [kind for kind in kinds if kind not in _KNOWN_KEYS]
    if unknown:
        return [f"it has the module {kind:.80}, which ggmlkit does not know" for kind in unknown]
    if not _ORDER.fullmatch(" ".join(kinds)):
        return [f"ggmlkit does not run its modules in that order: {', '.join(kinds)}"]
    return [cause for module in modules for cause in _unknown_keys(module)]


def _transformer(settings: Document, section: Section) -> None:
    task = settings.get("transformer_task", _TASKS[0])
    if task not in _TASKS:
        section["unsupported"].append(f"ggmlkit does not know its transformer_task, {task:.40}")
    section["max_seq_length"] = settings.maybe("max_seq_length", int)
    section["templated"] = "message" in settings.section("modality_config")


def _pooling(settings: Document, section: Section) -> None:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if settings.get(flag, False)]
    section["pooling_mode"] = settings.items("pooling_mode", str) or flagged or ["mean"]
    section["include_prompt"] = settings.get("include_prompt", True)
    section["ranks"] = False


def _dense(settings: Document, section: Section) -> None:
    stated = settings.get("activation_function", ACTIVATIONS["tanh"])
    activation = stated.rpartition(".")[2].lower()
    if activation not in ACTIVATIONS or not stated.startswith("torch."):
        section["unsupported"].append(f"ggmlkit does not know its Dense module's {stated:.80}")
        activation = "identity"
    section.setdefault("out_features", []).append(settings.size("out_features"))
    section.setdefault("bias", []).append(settings.get("bias", True))
    section.setdefault("activation_function", []).append(activation)


def _normalize(settings: Document, section: Section) -> None:
    section["normalize"] = True


def _logit_score(settings: Document, section: Section) -> None:
    section["answers"] = [
        settings.need("true_token_id", int),
        *settings.items("false_token_id", int),
    ]
    section["ranks"] = True


_READERS = {
    "Transformer": _transformer,
    "Pooling": _pooling,
    "Dense": _dense,
    "Normalize": _normalize,
    "LogitScore": _logit_score,
}


def _model_settings(home: Path, config: Document) -> Section:
    settings = Document.read(home / MODEL_SETTINGS, optional=True)
    prompts = settings.section("prompts")
    older = config.maybe("sbert_ce_default_activation_function", str)
    in_config = config.section("sentence_transformers").maybe("activation_fn", str)
    return {
        "prompts": {name: prompts.get(name, "") for name in prompts.values},
        "default_prompt_name": settings.maybe("default_prompt_name", str),
        "truncate_dim": settings.maybe("truncate_dim", int),
        "similarity_fn_name": settings.maybe("similarity_fn_name", str),
        "activation_fn": settings.maybe("activation_fn", str) or in_config or older,
    }


def _is_called_a_reranker(folder: Path) -> bool:
    """Qwen's first ones are plain language models in all but their card."""
    with suppress(Error):
        return bool(_RANKING_CARD.search(read_text(folder / CARD)))
    return False


def read(folder: Path, config: Document) -> Section | None:
    """None for a model that is neither an embedder nor a reranker."""
    modules = modules_of(folder)
    classes = " ".join(config.items("architectures", str))
    classifies = classes.endswith("ForSequenceClassification")
    answers = not modules and classes == "Qwen3ForCausalLM" and _is_called_a_reranker(folder)
    if not (modules or classifies or answers):
        return None
    tokenizer = Document.read(folder / TOKENIZER_SETTINGS, optional=True)
    limit = tokenizer.maybe("model_max_length", float)
    section: Section = {
        "unsupported": _unsupported(modules) if modules else [],
        "ranks": classifies or answers,
        "answers": ["yes", "no"] if answers else None,
        "templated": answers or bool(chat_templates(folder, tokenizer)),
        "model_max_length": limit and int(limit),
        "keeps_end": tokenizer.get("truncation_side", "") == "left",
    }
    for module in () if section["unsupported"] else modules:
        _READERS[module.kind](module.settings(), section)
    labels = len(config.section("id2label").values) or config.get("num_labels", 2)
    if classifies and section["ranks"] and labels != 1:
        section["unsupported"].append(f"it sorts texts into {labels} classes, and gives no score")
    return section | _model_settings(home_of(folder), config)


def files_of(folder: Path) -> Mapping[Path, Path]:
    """Those of the modules after the model, each with its place below the folder of them all."""
    home = home_of(folder)
    inner = [each.folder for each in listed_in(home)[1:] if each.folder != home]
    paths = [path for each in filter(Path.is_dir, inner) for path in sorted(each.iterdir())]
    return {path: path.relative_to(home) for path in paths if path.is_file()}
