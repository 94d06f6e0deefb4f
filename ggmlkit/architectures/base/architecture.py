"""The base of every family. An instance is a checked config, and knows which tensors follow from it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar, NamedTuple, Self

from ...errors import UnsupportedError, UsageError, listing
from ...formats.legacy import Header
from ...formats.writing.target import Request, StoredOutput
from ...quant import StorageType
from ...registry import Checkpoint, Tensor
from .keys import Keys
from .packing import Packing
from .settings import REQUIRED, Declaration, Setting, SettingError
from .weights import Shape, Weight

Values = dict[str, Any]
Tensors = Mapping[str, Tensor]


MOST_COMPARED = 4


class Misspelt(str):
    """The cause for refusing a model that is damaged, and not of another kind."""


def _is_one_letter_off(name: str, other: str) -> bool:
    return len(name) == len(other) and sum(a != b for a, b in zip(name, other)) == 1


class Names(NamedTuple):
    ours: str
    hf: tuple[str, ...] = ()  # the values of model_type that it reads. The first is written
    hf_class: str = ""
    gguf: bool = True  # whether a GGUF can hold it
    llama_cpp: bool = True  # and whether llama.cpp runs that
    gguf_name: str = ""  # where it is another family's

    @property
    def in_gguf(self) -> str:
        return self.gguf_name or self.ours


class GgmlFile(NamedTuple):
    """The file of one of ggml's example programs."""

    headers: tuple[Header, ...]  # the first is written
    name: Callable[[str], str] = str  # of a tensor, from Hugging Face's
    as_hf: bool = True  # tensors are arranged as in a Hugging Face folder, and not as ours
    latin1_tokens: bool = False


class Architecture:
    """A subclass with `names` of its own is a family. Its fields are declared with `setting`."""

    names: ClassVar[Names]
    settings: ClassVar[dict[str, Setting]] = {}
    ggml: ClassVar[GgmlFile | None] = None
    # By format, where it does not leave a choice: whether the output matrix is stored apart from the embedding.
    stored_output: ClassVar[Mapping[str, StoredOutput]] = {}

    unrunnable: ClassVar[str] = "has no forward pass in ggmlkit."  # for a family that is no `Transformer`

    hf_prefix: ClassVar[str] = "model."  # which a folder that was saved without its head lacks
    hf_buffers: ClassVar[tuple[str, ...]] = ()  # globs for tensors that are no weights
    hf_aliases: ClassVar[Mapping[str, str]] = {}  # other spellings of keys
    hf_quantised: ClassVar[Mapping[str, StorageType]] = {}  # the types that its packings hold, by quant_method
    hf_defaults: ClassVar[Values] = {}  # transformers' own, for keys that config.json leaves out
    hf_constants: ClassVar[Values] = {}  # fields for which a folder has no key. With any, folders are only read
    hf_fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # keys that are computed for these values only
    hf_harmless: ClassVar[tuple[str, ...]] = ()  # globs for keys that cannot change the result
    gguf_fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    gguf_harmless: ClassVar[tuple[str, ...]] = ()
    # Globs for those of its keys that llama.cpp has no default for.
    gguf_required: ClassVar[tuple[str, ...]] = (
        "context_length", "*feed_forward_length", "attention.layer_norm*epsilon", "use_parallel_residual",
        "logit_scale", "rope.dimension_sections", "ssm.*", "attention.*_length_swa", "embedding_length_per_layer_input",
    )  # fmt: skip
    gguf_defaulted: ClassVar[tuple[str, ...]] = ()  # those of them that it has one for in this family

    implied_specials: ClassVar[bool] = False  # see `Needs`
    tokenizer_folder: ClassVar[bool] = False
    merged_pieces: ClassVar[bool] = False  # its SentencePiece pieces go by a list of merges, which GGUF then holds

    def __init_subclass__(cls) -> None:
        cls.settings = {}
        for base in reversed(cls.__mro__):
            for name, annotation in inspect.get_annotations(base).items():
                if isinstance(declared := vars(base).get(name), Declaration):
                    inherited = cls.settings.get(name, Setting(name, annotation))
                    cls.settings[name] = replace(inherited, annotation=annotation, **declared)

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - self.settings.keys():
            raise UsageError(f"{listing(sorted(unknown))} is not a config key. The keys: {', '.join(self.settings)}.")
        for name, setting in self.settings.items():
            value = values.get(name, setting.default)
            if value is REQUIRED:
                raise SettingError(f"the config has no {name}")
            setattr(self, name, setting.checked(value(self) if callable(value) else value))
        self.check()

    def check(self) -> None:
        """Raise `SettingError` for values that do not go together."""

    def as_config(self) -> Values:
        return {name: getattr(self, name) for name in self.settings}

    def changed(self, **values: Any) -> Self:
        return type(self)(**self.as_config() | values)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """A canonical checkpoint's config, typed and checked."""
        return cls(**checkpoint.config)

    @classmethod
    def of_whole(cls, checkpoint: Checkpoint, action: str) -> Self:
        """The same, for a checkpoint that must be exactly this architecture to undergo the action."""
        checkpoint.require_supported(action)
        config, tensors = cls.of(checkpoint), checkpoint.tensors
        if fault := "".join(config.extra_tensors(tensors)) or config.fault(tensors):
            raise UnsupportedError(f"cannot {action} {checkpoint.name}: {fault}. Make its tensors and config agree.")
        return config

    # The table of weights.

    def weights(self) -> list[Weight]:
        raise NotImplementedError

    @cached_property
    def table(self) -> dict[str, Weight]:
        """One row for each tensor, by its name."""
        return {row.name: row for weight in self.weights() for row in weight.tensors()}

    def hf_packings(self) -> Iterator[Packing]:
        return iter(())

    def shapes(self) -> dict[str, Shape]:
        return {name: row.shape for name, row in self.table.items()}

    def share_in_use(self, name: str) -> float:
        """How much of a tensor one token passes through."""
        return 1

    def extra_tensors(self, tensors: Tensors) -> list[str]:
        """A tensor that we do not know means a term that we do not compute."""
        extra = [tensor.source_name or name for name, tensor in tensors.items() if name not in self.table]
        missing = [row for name, row in self.table.items() if name not in tensors and not row.optional] if extra else []
        for name, row in product(extra[:MOST_COMPARED], missing[:MOST_COMPARED]):
            if meant := next((each for each in (row.name, row.hf) if each and _is_one_letter_off(name, each)), None):
                return [Misspelt(f"it lacks {meant}, and has {name}")]
        return [f"it has tensors that the architecture lacks: {listing(extra)}"] if extra else []

    def fault(self, tensors: Tensors) -> str | None:
        missing = [name for name, row in self.table.items() if name not in tensors and not row.optional]
        return f"it lacks {listing(missing)}" if missing else self.mismatch(tensors)

    def mismatch(self, tensors: Tensors, *, as_hf: bool = False) -> str | None:
        """The first tensor that has the wrong shape or holds no weights, in words."""
        for name, row in self.table.items():
            tensor = tensors.get(name)
            shape = row.folder_shape if as_hf else row.shape
            if tensor and tensor.shape != shape:
                return f"{tensor.source_name or name} has shape {list(tensor.shape)}, not {list(shape)}"
            if tensor and not tensor.storage.is_float:
                return f"{tensor.source_name or name} holds {tensor.type} values, not weights"
        return None

    # What is not stored key for key. When a file is read, `self` holds the fields that are.

    def from_hf(self, keys: Keys) -> Values:
        return {}

    @classmethod
    def hf_spelling(cls, name: str) -> str:
        """A tensor's name as the table has it, where folders differ."""
        return name

    def from_hf_tensors(self, tensors: Tensors, keys: Keys) -> Values:
        """What follows from which tensors a folder has."""
        return {}

    def to_hf(self) -> Values:
        return {}

    @classmethod
    def claims_gguf(cls, values: Values) -> bool:
        """Whether a file with these keys is this family's, and not the one's whose name it shares."""
        return False

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """The keys as its fields read them: a value for each kind of layer, say, in place of a list."""
        return dict(keys.values)

    @classmethod
    def admit_gguf(cls, keys: Keys) -> None:
        """Before any other key is read: add to `keys.unsupported` if they cannot be trusted."""

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        """It takes the tensors that are really config out of `tensors`."""
        return {}

    def to_gguf(self) -> Values:
        return {}

    def gguf_tensors(self, tensors: Tensors) -> dict[str, Tensor]:
        """The tensors that stand for a part of the config."""
        return {}

    def without_gguf_tensors(self, tensors: Tensors, request: Request) -> Self:
        """The config for a format that has no place for the tensors that only GGUF has."""
        return self

    def untied(self, tensors: dict[str, Tensor], keys: Keys) -> dict[str, Tensor]:
        """A folder's tensors, less an output matrix that only repeats the embedding."""
        return tensors

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        """By file, the keys of a folder that do not follow from the config."""
        return {}

    def caveats(self, to: str) -> Iterator[str]:
        """What a format stores and its usual program then passes over."""
        return iter(())

    @classmethod
    def loads_canonical(cls, listed: Checkpoint, translated: Checkpoint | None = None) -> bool:
        """Whether `load` translates this unasked, as the first release did for the models that it knew."""
        return False
