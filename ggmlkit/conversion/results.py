"""What `convert` returns."""

from dataclasses import dataclass
from pathlib import Path

from ..calibration.cost import Estimate
from ..comparison.check import Check
from ..inference.sanity import Sanity


@dataclass(frozen=True)
class ConvertedTensor:
    name: str
    shape: tuple[int, ...]
    source_type: str
    type: str
    bytes: int
    method: str  # copy, repack, widen, narrow or quantise
    error: float | None  # root mean square, relative to the values'; None in a dry run


@dataclass(frozen=True)
class Conversion:
    format: str
    files: tuple[Path, ...]
    bytes: int
    bits_per_weight: float | None
    tensors: tuple[ConvertedTensor, ...]
    notes: tuple[str, ...]  # on the source
    warnings: tuple[str, ...]
    check: Check | None = None
    sanity: Sanity | None = None  # how well it predicts plain text, if it was run
    estimate: Estimate | None = None  # of a calibration, for all its outputs together
    mmproj_bytes: int = 0  # of `bytes`. Several types share that file
    card: Path | None = None
