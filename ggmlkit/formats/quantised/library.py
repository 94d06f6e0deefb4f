"""What a library's folders can hold, for those that ggmlkit writes."""

from collections.abc import Callable
from dataclasses import dataclass

from ...checkpoint import Tensor
from ...quant import CodedType, StorageType
from ..safetensors import Planes


@dataclass(frozen=True)
class Library:
    outtypes: tuple[str, ...]  # the quantised ones, smallest first
    groups: tuple[int, ...]  # the largest first
    usual_group: int
    # By the outtype, the group, a row's width and the type of the folder's floats.
    kind: Callable[[str, int, int, StorageType], CodedType]
    planes: Callable[[str, Tensor], Planes]  # of a quantised matrix, by its name
    header_format: str = "pt"
    prefers_one_type: bool = False  # it mixes them only if it is asked to
    needs_codes: bool = False  # a folder of floats alone would be none of its own
    other_holders: tuple[StorageType, ...] = ()  # that keep a source's codes, and are never chosen
