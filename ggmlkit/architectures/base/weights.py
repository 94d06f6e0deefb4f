"""A row of a family's table of weights, and the tensors as its forward pass sees them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...graph.ops import Angles, Bias, Node
from ...quant import Floats
from ...registry import Tensor
from ...registry.views import View

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    name: str  # ggmlkit's and GGUF's
    shape: Shape  # a matrix is [out, in]
    hf: str | None = None  # None if a Hugging Face folder has no such tensor
    view: View | None = None  # from Hugging Face's arrangement to ours
    bias: bool = False  # there is also a .bias, with one value for each row
    optional: bool = False
    suffix: str = ".weight"  # of both names

    def under(self, ours: str, hf: str) -> "Weight":
        return replace(self, name=ours + self.name, hf=self.hf and hf + self.hf)

    def tensors(self) -> Iterator["Weight"]:
        """The weight and its bias, each under its whole name."""
        yield self._suffixed(self.suffix)
        if self.bias:
            view = None if self.view and self.view.transposes else self.view
            yield replace(self._suffixed(".bias"), shape=self.shape[:1], view=view)

    def _suffixed(self, suffix: str) -> "Weight":
        return Weight(self.name + suffix, self.shape, self.hf and self.hf + suffix, self.view, False, self.optional, "")


class Weights:
    """Tensors by their names in the table."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        self._tensors, self._prefix = tensors, prefix

    def _find(self, name: str) -> Tensor | None:
        return self._tensors.get(f"{self._prefix}{name}.weight") or self._tensors.get(self._prefix + name)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def __getitem__(self, name: str) -> Tensor:
        if (tensor := self._find(name)) is None:
            raise KeyError(name)
        return tensor

    def values(self, name: str) -> Floats:
        return self[name].numpy().astype(np.float32, copy=False)

    def linear(self, x: Node, name: str) -> Node:
        """The product with a matrix, plus its bias if it has one."""
        product = x @ self[name]
        return Bias(product, self.values(f"{name}.bias")) if f"{name}.bias" in self else product

    def layer(self, index: int, angles: Angles | None = None) -> "Layer":
        return Layer(self._tensors, index, angles)


class Layer(Weights):
    def __init__(self, tensors: Mapping[str, Tensor], index: int, angles: Angles | None) -> None:
        super().__init__(tensors, f"blk.{index}.")
        self.index = index
        self.angles = angles  # of its rope, if it has one
