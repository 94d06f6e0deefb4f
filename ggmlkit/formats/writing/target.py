"""What a writer is, and what it is told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from ...checkpoint import Checkpoint, Tensor, Vocabulary
from ...errors import UnsupportedError, UsageError
from ...quant import StorageType
from .output import OutputFile, balanced

if TYPE_CHECKING:
    from ..quantised.library import Library

# Whether the output matrix stands apart from the embedding.
StoredOutput = Literal["optional", "always", "never"]
OPTIONS = ("parts", "group_size", "meta", "remove_meta", "quantisation_version")


@dataclass(frozen=True)
class Request:
    """What a writer is asked for. `warn` is told of whatever the result loses."""

    path: Path
    to: str
    warn: Callable[[str], object]
    outtype: str | None = None
    parts: int | None = None
    group_size: int | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    lossy: bool = False
    quantisation_version: int | None = None
    chose_types: bool = False  # they were chosen one by one, so no --outtype names them
    remove_meta: tuple[str, ...] = ()  # globs
    keeps_parts: bool = True  # such as a vision tower, where the format can
    gguf_keys: Mapping[str, Any] = field(default_factory=dict)  # of our own. None removes one

    @property
    def edits_keys(self) -> bool:
        return bool(self.meta or self.remove_meta)

    def cannot_store(self, what: str, remedy: str = "Choose gguf or hf") -> None:
        """Refuse a loss that changes what the model computes, unless it was allowed."""
        if not self.lossy:
            raise UnsupportedError(
                f"{self.to} cannot store {what}. {remedy}, or pass --lossy to write it anyway."
            )
        self.warn(
            f"{self.to} cannot store {what}, so the result will not behave as the source does."
        )

    def warn_of_assumption(self, key: str, real: object, assumed: object) -> None:
        """For a value that is lost, and changes little."""
        if real != assumed:
            self.warn(
                f"{self.to} does not store {key}: it is {real}, and readers will assume {assumed}. "
                f"Open the result with --set {key}={real}."
            )

    def refuse_extra_rules(self, vocabulary: Vocabulary, remedy: str = "Choose hf") -> None:
        for rule in vocabulary.extra_rules:
            self.cannot_store(f"the tokenizer's {rule}", remedy)
        self.warn_of_minor_rules(vocabulary)

    def warn_of_minor_rules(self, vocabulary: Vocabulary) -> None:
        for rule in vocabulary.minor_rules:
            self.warn(
                f"{self.to} cannot store the tokenizer's {rule}, so some texts will get other ids."
            )

    def refuse_normalisers(self, vocabulary: Vocabulary) -> None:
        """For the formats that take text as it comes."""
        for change in vocabulary.normalisers:
            self.cannot_store(f"the tokenizer's {change}")
        if vocabulary.drops_spaces:
            self.cannot_store("the tokenizer's removal of spaces")

    def shards(self, tensors: Mapping[str, Tensor], default: int = 1) -> list[dict[str, Tensor]]:
        if self.parts and self.parts > max(1, len(tensors)):
            raise UsageError(
                f"{len(tensors)} tensors cannot fill {self.parts} shards. Lower --parts."
            )
        return balanced(list(tensors.items()), self.parts or default)


class Holding(Protocol):
    """Which of one model's matrices a library's folder can hold quantised."""

    library: "Library"
    floats: StorageType | None  # that its vectors need, if not those of the folder

    def holds(self, name: str, kind: StorageType) -> bool: ...

    def keeps_blocks(self, name: str, kind: StorageType) -> bool:
        """Whether blocks that were made in our arrangement survive its own."""

    def ties(self) -> list[list[str]]:
        """Sets of matrices that need one type."""


@dataclass(frozen=True)
class Target:
    # The file that makes the model visible comes first.
    write: Callable[[Checkpoint, Request], list[OutputFile]]
    types: Callable[[Checkpoint, Request], Mapping[str, StorageType]]
    # The tensors, still under our names, as the format arranges them. It comes before any rounding.
    arrange: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    # Formats whose tensors it takes as they are, whatever the model.
    copies_from: frozenset[str] = frozenset()
    # The fields of `Request`, of those in OPTIONS, that it heeds.
    options: frozenset[str] = frozenset()
    mixes: str | None = None  # the table by which a requested type varies from tensor to tensor
    one_type: bool = False  # all matrices have the same type
    f32_vectors: bool = True
    holds_weights: bool = True
    output: StoredOutput = "optional"
    holding: Callable[[Checkpoint], Holding] | None = None  # of a library's folders
    holds_parts: bool = False  # such as a vision tower, in the same files
