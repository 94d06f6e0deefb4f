"""`--size`: a budget in bytes or in bits per weight, and the types that it leaves a choice of."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from ..calibration.sizing import Option, spend
from ..checkpoint import Tensor
from ..errors import UnsupportedError, UsageError
from ..quant import CodedType
from .job import Job

SMALLEST_OUTTYPES = {"gguf": "q2_k", "mlx": "int2", "compressed-tensors": "int4"}
ALIGNMENT = 32
NAMING_BYTES = 400  # with which config.json may tell of a matrix that has a type of its own
_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _parsed(size: int | str) -> tuple[float, str]:
    found = _SIZE.fullmatch(str(size).strip().lower())
    if not found or found[2] not in (*_UNITS, "bpw"):
        raise UsageError(
            f"--size cannot be {size!r:.40}. Give bytes, or a size such as 4.2GB or 4.5bpw."
        )
    return float(found[1]), found[2]


def _may_need_padding(tensor: Tensor, kinds: list[CodedType]) -> bool:
    return any(kind.bytes_for(tensor.size) % ALIGNMENT for kind in kinds)


def _sum(options: Sequence[Option]) -> Option:
    """Of matrices that get one type."""
    kinds, sizes, losses = zip(*options)
    return Option(kinds[0], sum(sizes), sum(losses))


@dataclass(frozen=True)
class Budget:
    choices: dict[str, list[CodedType]]  # for each matrix that has a choice
    spare: int  # bytes, once each has its smallest type

    @classmethod
    def of(cls, size: int | str, job: Job) -> "Budget":
        number, unit = _parsed(size)
        tensors = job.source.tensors
        choices = {name: job.planner.choices(name) for name in job.free_matrices}
        choices = {name: kinds for name, kinds in choices.items() if kinds}
        job.types |= {name: kinds[0] for name, kinds in choices.items()}
        if unit == "bpw":
            weights = sum(tensor.size for tensor in tensors.values())
            least = sum(job.types[name].bytes_for(tensor.size) for name, tensor in tensors.items())
            allowed = int(number * weights / 8)
            smallest = f"{math.ceil(Fraction(800 * least, weights)) / 100:.2f}bpw"
        else:
            padded = [name for name in choices if _may_need_padding(tensors[name], choices[name])]
            least = job.outputs().size + ALIGNMENT * len(padded)
            least += NAMING_BYTES * len(choices) if job.target.holding else 0
            allowed = int(number * _UNITS[unit])
            smallest = str(least)
        if allowed < least:
            raise UnsupportedError(
                f"no types fit this model into {size}. "
                f"The smallest that can be met is --size {smallest}."
            )
        return cls(choices, allowed - least)

    def apply(self, job: Job, options: Mapping[str, list[Option]]) -> None:
        bundles = job.planner.bundles
        summed = {
            bundles[name][0]: list(map(_sum, zip(*(options[own] for own in bundles[name]))))
            for name in options
        }
        chosen = spend(summed, self.spare)
        job.types |= {name: chosen[bundles[name][0]] for name in options}
        job.request = replace(job.request, outtype=None)  # which was only a start
