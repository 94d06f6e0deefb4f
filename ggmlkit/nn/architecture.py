"""The base of every family. An instance is a checked config, and knows its tensors."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

from ..checkpoint import Checkpoint, Tensor
from ..errors import UnsupportedError, UsageError, listing
from ..formats.writing.target import Request
from .keys import Keys
from .packing import Packing
from .rules import FolderRules, Gap, GgmlFile, GgufRules, Part, TokenizerRules
from .settings import REQUIRED, Declaration, Setting, SettingError
from .table import Table
from .weights import Weight

Values = dict[str, Any]


class Architecture:
    """A subclass with a `name` of its own is a family. Its fields are declared with `setting`."""

    name: ClassVar[str]
    hf: ClassVar[FolderRules] = FolderRules()
    gguf: ClassVar[GgufRules] = GgufRules()
    ggml: ClassVar[GgmlFile | None] = None
    tokenizer: ClassVar[TokenizerRules] = TokenizerRules()
    parts: ClassVar[tuple[Part, ...]] = ()
    settings: ClassVar[dict[str, Setting]] = {}  # collected from the class and its bases

    def __init_subclass__(cls) -> None:
        cls.settings = {}
        for base in reversed(cls.__mro__):
            for name, annotation in inspect.get_annotations(base).items():
                declared = vars(base).get(name)
                if isinstance(declared, Declaration):
                    inherited = cls.settings.get(name, Setting(name, annotation))
                    cls.settings[name] = replace(inherited, annotation=annotation, **declared)

    def __init__(self, **values: Any) -> None:
        unknown = sorted(values.keys() - self.settings.keys())
        if unknown:
            known = ", ".join(self.settings)
            raise UsageError(f"{listing(unknown)} is not a config key. The keys: {known}.")
        for name, setting in self.settings.items():
            value = values.get(name, setting.default)
            if value is REQUIRED:
                raise SettingError(f"the config has no {name}")
            if callable(value):
                value = value(self)
            setattr(self, name, setting.checked(value))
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
    def validated(cls, checkpoint: Checkpoint, action: str) -> Self:
        """The same, for a checkpoint that must be exactly this architecture for the action."""
        checkpoint.require_supported(action)
        config = cls.of(checkpoint)
        fault = config.table.extras(checkpoint.tensors) or config.table.fault(checkpoint.tensors)
        if fault:
            raise UnsupportedError(
                f"cannot {action} {checkpoint.name}: {fault}. Make its tensors and config agree."
            )
        return config

    @classmethod
    def gguf_name(cls) -> str:
        return cls.gguf.shared_name or cls.name

    # The table of weights.

    def weights(self) -> list[Weight]:
        raise NotImplementedError

    def packings(self) -> list[Packing]:
        return []

    def other_gguf_forms(self) -> list[Packing]:
        """Where other GGUFs of the model hold two matrices as one, or one as two."""
        return []

    @cached_property
    def table(self) -> Table:
        return Table(self.weights())

    # What is not stored key for key. When a file is read, `self` holds the fields that are.

    @classmethod
    def plain_folder_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A folder's tensors as transformers saves them, where another library has its own way."""
        return tensors

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        return {}

    def to_hf(self) -> Values:
        return {}

    def hf_tensors(self) -> dict[str, Tensor]:
        """The tensors of a folder that stand for a part of the config."""
        return {}

    def hf_documents(self, checkpoint: Checkpoint, request: Request) -> dict[str, Values]:
        """By file, the keys of a folder that do not follow from the config."""
        return {}

    @classmethod
    def plain_gguf_keys(cls, keys: Keys) -> Values:
        """The keys as its fields read them: say, a value for each kind of layer, and no list."""
        return dict(keys.values)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        """It takes the tensors that are really config out of `tensors`."""
        return {}

    def to_gguf(self) -> Values:
        return {}

    def gguf_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that stand for a part of the config."""
        return {}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        return iter(())
