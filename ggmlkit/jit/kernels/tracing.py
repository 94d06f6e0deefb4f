"""Running a NumPy quantising rule on vector registers, so that each rule is written once.

A `Traced` stands for an array [block, group, weight]. Each lane is a group, and each weight of a
group has a vector of its own, so sweeps over the weights need no shuffles. The operations and their
order are the rule's, which makes the bytes the same as NumPy's.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...quant.codebook import look_up
from ...quant.search import block_total
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I32, Value, zeros

LANES = 16

_UFUNCS: dict[Any, Callable[..., Value]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.greater: operator.gt,
    np.negative: lambda x: x * -1,
    np.minimum: lambda a, b: (a < b).select(a, b),
    np.maximum: lambda a, b: (a > b).select(a, b),
    np.absolute: lambda x: x.apply("fabs"),
    np.sqrt: lambda x: x.apply("sqrt"),
    np.rint: lambda x: x.apply("rint"),
    np.trunc: lambda x: x.apply("trunc"),
    np.spacing: lambda x: (x.view(I32) & 0x7F800000).view(F32) * 2.0**-23,
    np.copysign: lambda a, b: a.apply("copysign", b),
    np.where: Value.select,
}


@dataclass(eq=False)
class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    isa: InstructionSet
    groups: int  # in a block
    vectors: list[Value]

    @property
    def shape(self) -> tuple[int, int, int]:
        return LANES // self.groups, self.groups, len(self.vectors)

    def _with(self, vectors: list[Value]) -> "Traced":
        return Traced(self.isa, self.groups, vectors)

    def __getitem__(self, index: tuple[Any, slice]) -> "Traced":
        return self._with(self.vectors[index[1]])

    def astype(self, dtype: type) -> "Traced":
        """Values stay float32, rounded as the dtype would round them."""
        if dtype is np.float16:
            return self._with([self.isa.widen(self.isa.narrow(v)) for v in self.vectors])
        return self

    def _elementwise(self, function: Any, operands: tuple[Any, ...]) -> "Traced":
        constant = zeros(self.vectors[0], F32, LANES).like
        lists = [
            o.vectors if isinstance(o, Traced) else [constant(float(np.float32(o)))]
            for o in operands
        ]
        count = max(map(len, lists))
        return self._with(
            [
                _UFUNCS[function](*(vectors[n % len(vectors)] for vectors in lists))
                for n in range(count)
            ]
        )

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any
    ) -> "Traced":
        if method == "__call__":
            return self._elementwise(ufunc, operands)
        assert (method, options["axis"]) == ("reduce", 1), (
            "a rule reduces only over the groups of a block"
        )
        (vector,) = self.vectors
        for bit in range(self.groups.bit_length() - 1):
            vector = _UFUNCS[ufunc](vector, vector.pick(lane ^ 1 << bit for lane in range(LANES)))
        return self._with([vector])

    def __array_function__(
        self, function: Any, types: Any, operands: tuple[Any, ...], options: Any
    ) -> "Traced":
        if function is np.concatenate:
            return self._with([vector for part in operands[0] for vector in part.vectors])
        return self._elementwise(function, operands)


@block_total.register(Traced)
def _block_total(x: Any) -> Any:
    return np.add.reduce(x, axis=1)


@look_up.register(Traced)
def _look_up(index: Any, table: tuple[int, ...]) -> Any:
    return index._with(
        [index.isa.look_up(vector.to(I32).to(I8), table).to(F32) for vector in index.vectors]
    )
