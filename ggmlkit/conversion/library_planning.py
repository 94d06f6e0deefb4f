"""Choosing each tensor's type for MLX and compressed-tensors, which quantise in groups."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..errors import UnsupportedError, UsageError, listing
from ..formats.writing.target import Holding, Request
from ..quant import BF16, F16, F32, PLAIN, BlockType, CodedType, StorageType
from .options import TypeOptions
from .planning import is_matrix

FLOATS = ("f32", "bf16", "f16")
_PRECISE = re.compile(r"ssm_a$|exp_probs_b")  # the libraries keep these in float32


class Scheme(NamedTuple):
    outtype: str
    group: int


def _float_type(tensor: Tensor) -> StorageType:
    """Of its values, or else of its scales."""
    kind = tensor.storage.original
    if isinstance(kind, BlockType) and kind.layout.areas["d"] == 2:
        return BF16 if kind.layout.has_brain_floats else F16
    return kind


@dataclass
class LibraryPlanner:
    checkpoint: Checkpoint
    holding: Holding
    request: Request
    options: TypeOptions
    mixes_types = True

    def __post_init__(self) -> None:
        self._library = self.holding.library
        self._tensors = self.checkpoint.tensors
        self._matrices = {name: t for name, t in self._tensors.items() if is_matrix(name, t)}
        self._check_request()
        self._floats = self._folders_floats()
        self.free_matrices: list[str] = []
        self.bundles = self._bundled()

    def _require_known(self, outtype: str) -> None:
        offered = [*self._library.outtypes, *FLOATS]
        if outtype not in offered:
            raise UnsupportedError(
                f"{self.request.to} has no {outtype:.40}. Choose one of: {', '.join(offered)}."
            )

    def _check_request(self) -> None:
        for outtype in filter(None, [self.request.outtype, *self.options.by_glob.values()]):
            self._require_known(outtype.lower())
        groups = self._library.groups
        is_grouped = (self.request.outtype or "int").startswith("int") or self.options.by_glob
        if self.request.group_size and not is_grouped:
            raise UsageError(f"{self.request.outtype} has no groups. Leave out --group-size.")
        if self.request.group_size not in (None, *groups):
            raise UsageError(
                f"{self.request.to} has no groups of {self.request.group_size}. "
                f"Give --group-size one of: {', '.join(map(str, groups))}."
            )

    def _folders_floats(self) -> StorageType:
        """A runtime computes in one type, which the scales and the vectors share."""
        if self.request.outtype in FLOATS:
            return PLAIN[self.request.outtype]
        sizes: Counter[StorageType] = Counter()
        for tensor in self._matrices.values():
            sizes[_float_type(tensor)] += tensor.size
        usable = (F16, BF16) if self.request.outtype or self._has_codes() else (F16, BF16, F32)
        return next((kind for kind, _ in sizes.most_common() if kind in usable), BF16)

    def _has_codes(self) -> bool:
        return any(tensor.storage.quantised for tensor in self._matrices.values())

    # What one matrix can be.

    def _kind(self, name: str, scheme: Scheme) -> CodedType | None:
        width = self._tensors[name].width
        kind = self._library.kind(*scheme, width, self._floats)
        is_whole = width % kind.block == width % kind.layout.group == 0
        return kind if is_whole and self.holding.holds(name, kind) else None

    def _keeps_codes(self, name: str, kind: StorageType | None) -> bool:
        storage = self._tensors[name].storage
        if not (isinstance(kind, BlockType) and kind.holds_codes_of(storage)):
            return False
        return self.holding.keeps_blocks(name, kind)

    def _fresh(self, outtype: str) -> list[Scheme]:
        """Where rows are not whole groups, smaller ones serve."""
        largest = self.request.group_size or self._library.usual_group
        return [Scheme(outtype, group) for group in self._library.groups if group <= largest]

    def _keeping(self, names: Sequence[str], outtype: str | None) -> Iterator[Scheme]:
        """Those that hold these matrices' codes as they are, the smallest first."""
        groups = [self.request.group_size] if self.request.group_size else self._library.groups
        for each in [outtype] if outtype else self._library.outtypes:
            for scheme in (Scheme(each, group) for group in groups):
                if all(self._keeps_codes(name, self._kind(name, scheme)) for name in names):
                    yield scheme

    def _scheme(self, names: Sequence[str], outtype: str | None) -> Scheme | None:
        """With no type asked for, codes are kept or become floats: nothing is rounded twice."""
        if outtype in FLOATS or not all(name in self._matrices for name in names):
            return None
        kept = next(self._keeping(names, outtype), None)
        if kept or not outtype:
            return kept
        return next((each for each in self._fresh(outtype) if self._fits(names, each)), None)

    def _fits(self, names: Sequence[str], scheme: Scheme) -> bool:
        return all(self._kind(name, scheme) for name in names)

    def choices(self, name: str) -> list[CodedType]:
        """For --size. Not FP8, whose runtime rounds activations too, which no probe measures."""
        outtypes = (each for each in self._library.outtypes if each.startswith("int"))
        schemes = (self._scheme(self.bundles[name], outtype) for outtype in outtypes)
        kinds = (self._kind(name, scheme) for scheme in schemes if scheme)
        return [kind for kind in kinds if kind]

    # The whole model.

    def _bundled(self) -> dict[str, tuple[str, ...]]:
        """For each matrix, all those that need its type."""
        bundles: dict[str, tuple[str, ...]] = {name: (name,) for name in self._matrices}
        for names in self.holding.ties():
            joined = tuple(
                dict.fromkeys(own for name in names for own in bundles.get(name, [name]))
            )
            bundles |= dict.fromkeys(joined, joined)
        return {name: bundles[name] for name in self._matrices}

    def _made_alike(
        self, schemes: Mapping[tuple[str, ...], Scheme]
    ) -> dict[tuple[str, ...], Scheme]:
        """The most bits and the smallest group that any needs serve them all."""
        widest = max((each.outtype for each in schemes.values()), key=self._library.outtypes.index)
        return dict.fromkeys(schemes, Scheme(widest, min(each.group for each in schemes.values())))

    def _plain_type(self, name: str, tensor: Tensor, fixed: str | None) -> StorageType:
        if fixed in FLOATS:
            return PLAIN[fixed]
        if not tensor.storage.is_float:
            return tensor.storage
        if _PRECISE.search(name):
            return F32
        if name in self._matrices and not self.request.outtype:
            for kind in self._library.other_holders:
                if self._keeps_codes(name, kind) and self.holding.holds(name, kind):
                    return kind
        needs_range = self._floats is F16 and len(tensor.shape) == 1
        return (self.holding.floats if needs_range else None) or self._floats

    def _judge(self, types: Mapping[str, StorageType], fixed: Mapping[str, str]) -> None:
        outtype = self.request.outtype
        to = self.request.to
        inner = [name for name in self._matrices if name not in (EMBEDDING, OUTPUT, *fixed)]
        floats = [name for name in inner if not types[name].quantised]
        if self._library.needs_codes and not any(kind.quantised for kind in types.values()):
            if outtype in (None, *FLOATS):
                offered = ", ".join(self._library.outtypes)
                raise UsageError(f"nothing would be quantised. Give --outtype one of: {offered}.")
            floats = floats or list(self._matrices)
        if outtype is None:
            widened = [
                n for n, t in self._matrices.items() if t.storage.quantised > types[n].quantised
            ]
            if widened:
                self.request.warn(
                    f"{to} cannot keep the codes of {len(widened)} matrices "
                    f"({listing(widened, 3)}), so they become {self._floats}, "
                    "and are not rounded again."
                )
        elif outtype not in FLOATS and floats:
            cause = f"{to} cannot hold {len(floats)} matrices in {outtype} ({listing(floats, 3)})"
            sizes = [sum(self._tensors[name].size for name in each) for each in (floats, inner)]
            if 2 * sizes[0] > sizes[1] and not (self.request.lossy and len(floats) < len(inner)):
                raise UnsupportedError(f"{cause}, which are most of the model. Choose gguf.")
            self.request.warn(f"{cause}, so they stay {self._floats}.")

    def _tell_of_smaller_groups(self, schemes: Mapping[tuple[str, ...], Scheme]) -> None:
        wanted = self.request.group_size or self._library.usual_group
        smaller = [
            f"{name} ({scheme.group})"
            for names, scheme in schemes.items()
            for name in names
            if scheme.group < wanted and not self._keeps_codes(name, self._kind(name, scheme))
        ]
        if smaller and (self.request.outtype or "").startswith("int"):
            self.request.warn(
                f"some rows are not whole groups of {wanted}, so {len(smaller)} matrices get "
                f"smaller ones: {listing(smaller, 3)}."
            )

    def plan(self) -> dict[str, StorageType]:
        fixed = self.options.by_name(self._matrices)
        schemes = {}
        for names in dict.fromkeys(self.bundles.values()):
            wanted = next((fixed[name] for name in names if name in fixed), self.request.outtype)
            scheme = self._scheme(names, wanted)
            if scheme:
                schemes[names] = scheme
            if scheme and fixed.keys().isdisjoint(names):
                self.free_matrices += names
        free = {names: each for names, each in schemes.items() if names[0] in self.free_matrices}
        if free and self._library.prefers_one_type:
            schemes |= self._made_alike(free)
        self._tell_of_smaller_groups(schemes)
        coded = {name: self._kind(name, each) for names, each in schemes.items() for name in names}
        types = {
            name: coded.get(name) or self._plain_type(name, tensor, fixed.get(name))
            for name, tensor in self._tensors.items()
        }
        self._judge(types, fixed)
        return types
