"""A model as data: config, vocabulary and lazy tensors, with a note for whatever was assumed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ..arguments import checked
from ..errors import Error, UnsupportedError
from ..quant import UnknownType
from .tensor import Tensor
from .vocabulary import Vocabulary


class Assumption(str):
    """The note for a config value that the file does not store. Setting that value ends it."""

    key: str


def assumed(key: str, value: object, reason: str, advice: str = "") -> Assumption:
    shown = f"{value:g}" if isinstance(value, float) else value
    note = Assumption(f"assumed {key} = {shown}: {reason}. Change it with --set {key}=VALUE. {advice}".rstrip())
    note.key = key
    return note


@dataclass(frozen=True, eq=False)
class Checkpoint:
    format: str
    architecture: str | None
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor] = field(repr=False)
    vocabulary: Vocabulary | None = field(default=None, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    files: tuple[Path, ...] = ()
    # The format and its version in plain words.
    description: str = field(default="", repr=False)
    # What the source says in its own terms, for a writer of the same format to keep.
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # The model's own defaults for `Sampling`.
    sampling: Mapping[str, float] = field(default_factory=dict, repr=False)
    # Ways in which the model departs from its architecture. With any, it is neither run nor translated.
    unsupported: tuple[str, ...] = field(default=(), repr=False)
    # Why a tokenizer that was found could not be used.
    tokenizer_fault: str | None = field(default=None, repr=False)
    # Each reads stored checksums and raises on a mismatch.
    checks: Sequence[Callable[[], None]] = field(default=(), repr=False)
    # Whether names, config keys and arrangement are ggmlkit's, or still the file's own.
    canonical: bool = field(default=True, repr=False)
    # The config values that were changed after reading.
    overrides: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # The other programs that run such a file.
    programs: tuple[str, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return str(self.files[0]) if self.files else "the checkpoint"

    @checked
    def replace(
        self, *, tensors: Mapping[str, ArrayLike | Tensor | None] | None = None, config: Mapping[str, Any] | None = None
    ) -> "Checkpoint":
        """A new checkpoint with some tensors or config values changed. None removes a tensor."""
        changed = dict(self.tensors)
        for name, value in (tensors or {}).items():
            if value is None:
                changed.pop(name, None)
            else:
                changed[name] = value if isinstance(value, Tensor) else Tensor.of(value, name)
        config = config or {}
        notes = tuple(note for note in self.notes if not (isinstance(note, Assumption) and note.key in config))
        return dataclasses.replace(
            self, tensors=changed, config={**self.config, **config}, overrides={**self.overrides, **config}, notes=notes
        )

    def noting(self, *notes: str) -> "Checkpoint":
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise Error(
                self.tokenizer_fault
                or f"{self.name} holds no vocabulary, and none was found beside it. Name one with --tokenizer."
            )
        return self.vocabulary

    def require_known_types(self, action: str) -> None:
        for name, tensor in self.tensors.items():
            if isinstance(tensor.storage, UnknownType):
                raise UnsupportedError(
                    f"cannot {action} {self.name}: {name:.80} is of the type {tensor.type.removeprefix('type')}, which "
                    "is withdrawn, new, or a fork's. Get the model in another quantisation."
                )

    def require_supported(self, action: str) -> None:
        self.require_known_types(action)
        if self.unsupported:
            raise UnsupportedError(
                f"cannot {action} {self.name} as {self.architecture}: {'; '.join(self.unsupported)}. "
                "It can still be inspected, and converted within its own format."
            )
