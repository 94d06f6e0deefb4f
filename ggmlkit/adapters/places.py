"""Where in a base the changes to a folder's tensors fall.

The family's own views and packings say so.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.names import OUTPUT
from ..checkpoint.sources import Computed
from ..checkpoint.stacks import transposed_stack
from ..checkpoint.views import View
from ..errors import UnsupportedError
from ..nn import Architecture, Packing
from ..quant import PLAIN, Bytes
from ..translation.hf.parts import language_name, part_of
from ..translation.hf.weights import USUAL_OUTPUT
from ..translation.tensors import arranged, viewed
from .changes import LowRank

Shape = tuple[int, ...]
UNCHANGED = -1


def _labels(number: int, shape: Shape) -> Tensor:
    """A stand-in for a matrix, in which each row holds the number of its change, and its own."""

    def rows(start: int, stop: int) -> Bytes:
        return PLAIN["i32"].encode(
            np.stack([np.full(stop - start, number), np.arange(start, stop)], axis=1)
        )

    return Tensor((*shape[:-1], 2), PLAIN["i32"], Computed(math.prod(shape[:-1]), rows))


def _turned(change: LowRank, origins: Tensor) -> LowRank:
    """The change to a stack of some of its rows, once each matrix of that is transposed."""
    if change.magnitudes or len(change.up.shape) != 2:
        raise UnsupportedError(
            f"GGUF holds {change.target} transposed, so {change.key} cannot be applied to it "
            "with DoRA. Merge the adapter with its own library."
        )
    ups = change.up.numpy()[origins.numpy()[..., 1]]
    downs = np.broadcast_to(change.down.numpy(), (len(ups), *change.down.shape))
    return replace(change, up=Tensor.of(downs.swapaxes(1, 2)), down=Tensor.of(ups.swapaxes(1, 2)))


class Places:
    """By their names in a Hugging Face folder or, if `canonical`, by ours."""

    def __init__(self, config: Architecture, *, canonical: bool = False) -> None:
        self.config = config
        self.canonical = canonical
        if canonical:
            packings = config.other_gguf_forms()
        else:
            packings = [packing for packing in config.packings() if not packing.quantised]
        for row in config.table.values():
            if canonical:
                packings.append(Packing((row.name,), {row.name: row.shape}, list, list))
            elif row.hf:
                packings.append(Packing((row.name,), {row.hf: row.folder_shape}, list, list))
        self._packings = {name: packing for packing in packings for name in packing.theirs}

    def spelled(self, name: str) -> str | None:
        """As the family's table has it. None for a tensor that is not the language model's."""
        if self.canonical:
            return name
        family = type(self.config)
        if part_of(family, name):
            return None
        plain = language_name(family, name)
        spellings = [plain, family.hf.prefix + plain]
        if plain == USUAL_OUTPUT and OUTPUT in self.config.table:
            spellings.append(self.config.table[OUTPUT].hf or plain)
        return next((each for each in spellings if each in self._packings), plain)

    def _view(self, ours: str) -> View | None:
        return None if self.canonical else self.config.table[ours].view

    def __contains__(self, name: str) -> bool:
        return name in self._packings

    def ours(self, name: str) -> str | None:
        """The first of our tensors that it goes into."""
        packing = self._packings.get(self.spelled(name) or "")
        return packing.ours[0] if packing else None

    def all_ours(self, name: str) -> tuple[str, ...]:
        return self._packings[name].ours

    def is_transposed(self, name: str) -> bool:
        packing = self._packings[self.spelled(name) or name]
        view = self._view(packing.ours[0])
        return packing.transposes or bool(view and view.transposes)

    def stored_shape(self, name: str) -> Shape:
        return self._packings[name].theirs[name]

    def shape(self, name: str) -> Shape:
        """[..., out, in], however a folder stores it."""
        shape = self.stored_shape(name)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed(name) else shape

    def stacks(self, module: str) -> dict[str, Shape]:
        """The shapes of a module's stacks of experts, if it holds such."""
        shapes = {}
        for name in (f"{module}.{role}_proj" for role in ("gate_up", "up", "down")):
            spelled = self.spelled(name)
            if spelled and spelled in self:
                shapes[name] = self.shape(spelled)
        return shapes

    def replaced(
        self, tensors: Mapping[str, Tensor], name: str, values: Tensor
    ) -> dict[str, Tensor]:
        """Our tensors that hold the named one, with the values in its place."""
        packing = self._packings[name]
        theirs = {name: values}
        if len(packing.theirs) > 1:
            if packing.pack is None:
                raise UnsupportedError(
                    f"an adapter cannot replace {name} by itself. Merge it with its own library."
                )
            ours = arranged(self.config, {each: tensors[each] for each in packing.ours})
            theirs = dict(zip(packing.theirs, packing.pack(list(ours.values())))) | theirs
        unpacked = dict(zip(packing.ours, packing.unpack(list(theirs.values()))))
        return unpacked if self.canonical else viewed(self.config, unpacked)

    def located(
        self, changes: Mapping[str, LowRank]
    ) -> Iterator[tuple[str, Tensor, list[LowRank]]]:
        """Each of our tensors that they reach, and which row of which change each of its rows
        takes.
        """
        packings = {id(self._packings[name]): self._packings[name] for name in changes}
        for packing in packings.values():
            names = [name for name in packing.theirs if name in changes]
            numbers = {name: number for number, name in enumerate(names)}
            labels = [
                _labels(numbers.get(name, UNCHANGED), self.shape(name)) for name in packing.theirs
            ]
            if packing.transposes:
                labels = [transposed_stack(each) for each in labels]
            for ours, origins in zip(packing.ours, packing.unpack(labels)):
                found = [changes[name] for name in names]
                view = self._view(ours)
                if view and view.of_columns:
                    found = [replace(change, down=view.apply(change.down)) for change in found]
                elif view and view.turns_matrices:
                    found = [_turned(change, origins) for change in found]
                    origins = _labels(0, self.config.table[ours].shape)
                elif view and not view.transposes:
                    origins = view.apply(origins)
                if any((origins.rows(*tile)[:, 0] != UNCHANGED).any() for tile in origins.tiles()):
                    yield ours, origins, found
