"""What an adapter does to its base, in one form whichever file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..checkpoint import Checkpoint, Tensor
from ..errors import DamagedError, UnsupportedError


@dataclass(frozen=True, eq=False)
class Change:
    target: str  # the base's tensor
    key: str  # the adapter's, for messages
    # An output matrix that is tied to the target changes with it.
    shared: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class LowRank(Change):
    """The matrix [out, in] gains scale * up @ down.

    DoRA then gives each row, or each column, its magnitude.
    """

    up: Tensor  # [out, rank], or a stack of those for experts
    down: Tensor  # [rank, in], likewise
    scale: float
    magnitudes: Tensor | None = None
    of_columns: bool = False


@dataclass(frozen=True, eq=False)
class Replacement(Change):
    values: Tensor


@dataclass(frozen=True, eq=False)
class NewRows(Change):
    rows: Sequence[int]
    values: Tensor


@dataclass(frozen=True, eq=False)
class Offset(Change):
    """A bias gains scale * values."""

    values: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    changes: Sequence[Change]
    alpha: float  # which the scales include. An adapter GGUF states it apart
    canonical: bool = False  # targets have ggmlkit's names and arrangement, and not Hugging Face's
    notes: Sequence[str] = ()
    of_towers: Sequence[Change] = ()  # to other parts than the language model
    doubts: Sequence[str] = ()  # other readings that it allows


def misfit(adapter: Checkpoint, key: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{adapter.name} does not fit this model: {key:.200} {cause}. "
        "Give the base that the adapter was trained on."
    )


def require_parts(
    adapter: Checkpoint, stem: str, parts: dict[str, Tensor], *wanted: str
) -> list[Tensor]:
    """Takes them out of `parts`."""
    missing = [part for part in wanted if part not in parts]
    if missing:
        raise DamagedError(
            f"{adapter.name} lacks {stem:.200}.{missing[0]}. Take a whole copy of the adapter."
        )
    return [parts.pop(part) for part in wanted]


def require_pair(
    adapter: Checkpoint, stem: str, *pair: Tensor, dimensions: tuple[int, ...] = (2,)
) -> None:
    if any(len(half.shape) not in dimensions or not half.size for half in pair):
        shapes = " and ".join(str(list(half.shape)) for half in pair)
        raise UnsupportedError(
            f"{adapter.name} has {shapes} for {stem:.200}, which are no matrices. "
            "If it was saved from a sharded training run, gather the weights and save it again."
        )


def by_module(tensors: dict[str, Tensor], parts: Sequence[str]) -> dict[str, dict[str, Tensor]]:
    """Takes the tensors whose names end in one of the parts out of `tensors`."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name in list(tensors):
        part = next((part for part in parts if name.endswith(f".{part}")), None)
        if part:
            modules.setdefault(name.removesuffix(f".{part}"), {})[part] = tensors.pop(name)
    return modules
