"""A model as data: config, vocabulary and lazy tensors, with a note for whatever was assumed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from numpy.typing import ArrayLike

from ..arguments import checked
from ..errors import Error, UnsupportedError, UsageError
from ..quant import UnknownType
from .tensor import Tensor
from .vocabulary import Vocabulary


class Assumption(str):
    """The note for a config value that the file does not store. Setting that value ends it."""

    key: str


def assumed(key: str, value: object, reason: str, advice: str = "") -> Assumption:
    shown = f"{value:g}" if isinstance(value, float) else value
    note = Assumption(
        f"assumed {key} = {shown}: {reason}. Change it with --set {key}=VALUE. {advice}".rstrip()
    )
    note.key = key
    return note


def _is_settled(note: str, config: Mapping[str, Any]) -> bool:
    return isinstance(note, Assumption) and note.key in config


class Origin(NamedTuple):
    """What a checkpoint was translated from, and what that gave. An edit shows by identity."""

    stored: "Checkpoint"
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    vocabulary: Vocabulary | None
    metadata: Mapping[str, Any]


class Lineage(NamedTuple):
    """Of a model into which adapters are merged."""

    base: "Checkpoint"
    adapters: tuple["Checkpoint", ...]
    towers: Mapping[str, Tensor]  # those of other parts that they change, by the folder's names
    left_out: tuple[str, ...]  # their tensors for such parts that have no place there


class _Fixed(dict[str, Any]):
    """A writer copies a model that shows no edit, and so would lose one that was made in place."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            "a checkpoint does not change in place. Take a new one from its replace(config={...}) "
            "or replace(tensors={...})."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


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
    # Ways in which the model departs from its architecture. With any, it is neither run nor
    # translated.
    unsupported: tuple[str, ...] = field(default=(), repr=False)
    # Why a tokenizer that was found could not be used.
    tokenizer_fault: str | None = field(default=None, repr=False)
    # Each reads stored checksums and raises on a mismatch.
    checks: Sequence[Callable[[], None]] = field(default=(), repr=False)
    # Whether names, config keys and arrangement are ggmlkit's, or still the file's own.
    canonical: bool = field(default=True, repr=False)
    # The config values that were changed after reading.
    overrides: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # The keys of its file that the user says to pass over.
    ignored_keys: tuple[str, ...] = field(default=(), repr=False)
    # The other programs that run such a file.
    programs: tuple[str, ...] = field(default=(), repr=False)

    origin: Origin | None = field(default=None, repr=False)
    lineage: Lineage | None = field(default=None, repr=False)
    # The mmproj that was given with it, in that file's own terms.
    mmproj: "Checkpoint | None" = field(default=None, repr=False)
    # The settings of its vision tower that the user changed.
    vision_overrides: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Where its files are ambiguous: the readings that the user chose, the others that are
    # possible, and what opens it in one of those.
    readings: tuple[str, ...] = field(default=(), repr=False)
    doubts: tuple[str, ...] = field(default=(), repr=False)
    reread: Callable[[str], "Checkpoint"] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for part in ("config", "tensors"):
            if type(getattr(self, part)) is dict:
                object.__setattr__(self, part, _Fixed(getattr(self, part)))

    @property
    def name(self) -> str:
        return str(self.files[0]) if self.files else "the checkpoint"

    @property
    def stored(self) -> "Checkpoint | None":
        """The same model in its file's own terms, unless its tensors or config were edited."""
        if not self.canonical:
            return None if self.overrides else self
        origin = self.origin
        if origin is None or self.overrides:
            return None
        if self.tensors is not origin.tensors or self.config is not origin.config:
            return None
        view = dataclasses.replace(origin.stored, files=self.files, sampling=self.sampling)
        if self.metadata is not origin.metadata:
            view = dataclasses.replace(view, metadata=self.metadata)
        if self.vocabulary is origin.vocabulary and not self.tokenizer_fault:
            return view
        fault = self.tokenizer_fault
        return dataclasses.replace(view, vocabulary=self.vocabulary, tokenizer_fault=fault)

    @checked
    def replace(
        self,
        *,
        tensors: Mapping[str, ArrayLike | Tensor | None] | None = None,
        config: Mapping[str, Any] | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> "Checkpoint":
        """A new checkpoint with other tensors, config values or tokens. None removes a tensor."""
        changes: dict[str, Any] = {}
        if tensors:
            changes["tensors"] = self._with_tensors(tensors)
        if config:
            changes["config"] = {**self.config, **config}
            changes["overrides"] = {**self.overrides, **config}
            changes["notes"] = tuple(note for note in self.notes if not _is_settled(note, config))
        if vocabulary is not None:
            changes["vocabulary"] = vocabulary
            changes["tokenizer_fault"] = None
        if changes:
            changes["reread"] = None  # which would lose them
        return dataclasses.replace(self, **changes)

    def _with_tensors(self, changes: Mapping[str, ArrayLike | Tensor | None]) -> dict[str, Tensor]:
        tensors = dict(self.tensors)
        for name, value in changes.items():
            if value is None and name not in tensors:
                similar = get_close_matches(name, tensors, 1) or list(tensors)[:1]
                example = f" Its names are like {similar[0]}." if similar else ""
                raise UsageError(f"{self.name} has no tensor {name} to remove.{example}")
            if value is None:
                del tensors[name]
            else:
                tensors[name] = value if isinstance(value, Tensor) else Tensor.of(value, name)
        return tensors

    def noting(self, *notes: str) -> "Checkpoint":
        return dataclasses.replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise Error(
                self.tokenizer_fault
                or (
                    f"{self.name} holds no vocabulary, and none was found beside it. "
                    "Name one with --tokenizer."
                )
            )
        return self.vocabulary

    def require_known_types(self, action: str) -> None:
        for name, tensor in self.tensors.items():
            if isinstance(tensor.storage, UnknownType):
                raise UnsupportedError(
                    f"cannot {action} {self.name}: {name:.80} is of the type "
                    f"{tensor.type.removeprefix('type')}, which ggmlkit does not read. "
                    "Get the model in another quantisation."
                )

    def require_supported(self, action: str) -> None:
        self.require_known_types(action)
        if self.unsupported:
            raise UnsupportedError(
                f"cannot {action} {self.name} as {self.architecture}: "
                f"{'; '.join(self.unsupported)}. It can still be inspected, and converted within "
                "its own format."
            )
