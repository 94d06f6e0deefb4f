"""`--size`: a budget in bytes or in bits per weight, and the types that it leaves a choice of."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..calibration.sizing import Option, candidates, spend
from ..errors import UnsupportedError, UsageError
from ..quant import BlockType
from .job import Job

SMALLEST_OUTTYPE = "q2_k"
ALIGNMENT = 32
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)")
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Budget:
    choices: dict[str, list[BlockType]]  # for each matrix that has a choice
    spare: int  # bytes, once each has its smallest type

    @classmethod
    def of(cls, size: int | str, job: Job) -> "Budget":
        parsed = _SIZE.fullmatch(str(size).strip().lower())
        if not parsed or (parsed[2] not in _UNITS and parsed[2] != "bpw"):
            raise UsageError(f"--size cannot be {size!r:.40}. Give bytes, or a size such as 4.2GB or 4.5bpw.")
        tensors, offered = job.source.tensors, job.target.types(job.source, job.request)
        choices = {name: kinds for name in job.free_matrices if (kinds := candidates(tensors[name], offered))}
        job.types |= {name: kinds[0] for name, kinds in choices.items()}
        weights = sum(tensor.size for tensor in tensors.values())
        if parsed[2] == "bpw":
            least = sum(job.types[name].bytes_for(tensor.size) for name, tensor in tensors.items())
            allowed, smallest = int(float(parsed[1]) * weights / 8), f"{-(-800 * least // weights) / 100:.2f}bpw"
        else:
            unaligned = [
                n for n, kinds in choices.items() if any(k.bytes_for(tensors[n].size) % ALIGNMENT for k in kinds)
            ]
            least = job.delivery().size + ALIGNMENT * len(unaligned)
            allowed, smallest = int(float(parsed[1]) * _UNITS[parsed[2]]), str(least)
        if allowed < least:
            raise UnsupportedError(
                f"no types fit this model into {size}. The smallest that can be met is --size {smallest}."
            )
        return cls(choices, allowed - least)

    def apply(self, job: Job, options: Mapping[str, list[Option]]) -> None:
        job.types |= spend(options, self.spare)
        job.request.outtype = None  # which was only a start
