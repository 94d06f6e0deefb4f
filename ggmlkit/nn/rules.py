"""What a family declares of each container that holds it. `translation` acts on these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ..formats.legacy import Header
from ..formats.reading.documents import Document
from ..formats.writing.target import StoredOutput
from ..quant import StorageType

_ADDED_TO = ("harmless", "buffers", "required", "defaulted")


@dataclass(frozen=True)
class _Rules:
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the only values computed
    harmless: tuple[str, ...] = ()  # globs for keys that cannot change the result

    def extend(self, **more: Any) -> Self:
        """Mappings and lists of globs are added to. Anything else is replaced."""
        for name, value in more.items():
            if isinstance(value, Mapping):
                more[name] = {**getattr(self, name), **value}
            elif name in _ADDED_TO:
                more[name] = (*getattr(self, name), *value)
        return replace(self, **more)


@dataclass(frozen=True)
class FolderRules(_Rules):
    """A Hugging Face folder."""

    model_types: tuple[str, ...] = ()  # those that are read. The first is written
    class_name: str = ""
    # Whether a config is this family's, where several families have its model type.
    takes: Callable[[Document], bool] = field(default=lambda config: True)
    # The multimodal model type that is written, where no class has the language model alone.
    whole_type: str = ""
    # transformers' own values for keys that config.json leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Model types that compute the same with other defaults. A folder of one stays one.
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of keys
    # Settings for which a folder has no key. With any, folders are only read.
    constants: Mapping[str, Any] = field(default_factory=dict)

    prefix: str = "model."  # which a folder that was saved without its head lacks
    layers: str = "model.layers."
    renames: Mapping[str, str] = field(default_factory=dict)  # other spellings in tensors' names
    buffers: tuple[str, ...] = ()  # globs for tensors that are no weights
    idle: tuple[str, ...] = ()  # for those that count for nothing if the table lacks them
    settings_tensors: tuple[str, ...] = ()  # and for those that `from_hf` reads as settings
    copies: Mapping[str, str] = field(default_factory=dict)  # tensors that may repeat one of ours
    # Its experts are [in, out], and transformers does not tell PEFT so.
    hides_transposed_experts: bool = False
    # The types that its packings hold, by quant_method.
    quantised: Mapping[str, StorageType] = field(default_factory=dict)


@dataclass(frozen=True)
class GgufRules(_Rules):
    """A GGUF, whose tensors are ours as they stand."""

    is_possible: bool = True
    in_llama_cpp: bool = True
    shared_name: str = ""  # where it goes by another family's name
    marker: str = ""  # the key that then tells the two apart
    output: StoredOutput = "optional"
    # Globs for those of its keys that llama.cpp has no default for, and exceptions to them.
    required: tuple[str, ...] = (
        "context_length",
        "*feed_forward_length",
        "attention.layer_norm*epsilon",
    )
    defaulted: tuple[str, ...] = ()
    restated: tuple[str, ...] = ()  # keys that an older file has otherwise than ours
    keeps_drafts: bool = True  # whether a folder's draft layers go into it unasked
    unadapted: tuple[str, ...] = ()  # the roles of matrices whose adapters llama.cpp gets wrong
    unscaled: tuple[str, ...] = ()  # and of those whose scales it passes over


class GgmlFile(NamedTuple):
    """The file of one of ggml's example programs."""

    headers: tuple[Header, ...]  # the first is written
    name: Callable[[str], str] = str  # of a tensor, from Hugging Face's
    as_hf: bool = True  # tensors are arranged as in a Hugging Face folder, and not as ours
    latin1_tokens: bool = False
    output: StoredOutput = "optional"


class TokenizerRules(NamedTuple):
    implied_specials: bool = False  # the last rows are special tokens, which are known by position
    own_folder: bool = False  # it may lie in a folder named tokenizer, up to two levels above
    merged_pieces: bool = False  # its SentencePiece pieces go by merges, which a GGUF then holds


class Part(NamedTuple):
    """What a whole model has beside its language model, such as a vision tower."""

    name: str
    hf_modules: tuple[str, ...]  # that hold its tensors in a folder


class Gap(NamedTuple):
    """Something that a format stores, and the program that runs it computes otherwise."""

    cause: str
    within: int | None = None  # a context in which it changes nothing
    is_minor: bool = False  # no file could do better, and the model is still good to use
    effect: str = "compute other logits"


class Whole(NamedTuple):
    """How transformers holds a language model together with its vision tower."""

    family: str  # of the language model
    model_type: str
    class_name: str
    language_prefix: str = "model.language_model."
    text_type: str = ""  # of its text_config, if not that of the family's own folder
