"""A row of a family's table of weights, and the tensors as its forward pass sees them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...graph.ops import Angles, Bias, ExpertBias, ExpertMatMul, Node
from ...quant import Floats
from ...registry import Tensor
from ...registry.views import View

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    name: str  # ggmlkit's and GGUF's
    shape: Shape  # a matrix is [out, in]
    hf: str | None = None  # None if a Hugging Face folder has no such tensor, or has it in a packing
    view: View | None = None  # from Hugging Face's arrangement to ours
    bias: bool = False  # there is also a .bias, with one value for each row
    optional: bool = False
    suffix: str = ".weight"  # of both names
    hf_suffix: str | None = None  # if Hugging Face's differs
    hf_shape: Shape | None = None  # if Hugging Face's has more axes of length 1

    @property
    def folder_shape(self) -> Shape:
        return self.shape[::-1] if self.view and self.view.transposes else self.hf_shape or self.shape

    def under(self, ours: str, hf: str) -> "Weight":
        return replace(self, name=ours + self.name, hf=self.hf and hf + self.hf)

    def tensors(self) -> Iterator["Weight"]:
        """The weight and its bias, each under its whole name."""
        yield self._suffixed(self.suffix)
        if self.bias:
            view = None if self.view and self.view.transposes else self.view
            yield replace(self._suffixed(".bias"), shape=self.shape[:1], view=view)

    def _suffixed(self, suffix: str) -> "Weight":
        hf = self.hf and self.hf + (suffix if self.hf_suffix is None else self.hf_suffix)
        return replace(self, name=self.name + suffix, hf=hf, bias=False, suffix="", hf_suffix=None)


class Weights:
    """Tensors by their names in the table."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._prefix = tensors, ""
        self.vectors: dict[str, Floats] = {}  # all that `values` gave, by their whole names
        self.hidden_states: list[Node] = []  # the forward pass adds each layer's result

    def _whole_name(self, name: str) -> str:
        weight = f"{self._prefix}{name}.weight"
        return weight if weight in self._tensors else self._prefix + name

    def __contains__(self, name: str) -> bool:
        return self._whole_name(name) in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._whole_name(name)]

    def values(self, name: str) -> Floats:
        if self._whole_name(name) not in self.vectors:
            self.vectors[self._whole_name(name)] = self[name].numpy().astype(np.float32, copy=False)
        return self.vectors[self._whole_name(name)]

    def linear(self, x: Node, name: str) -> Node:
        """The product with a matrix, plus its bias if it has one."""
        product = x @ self[name]
        return Bias(product, self.values(f"{name}.bias")) if f"{name}.bias" in self else product

    def experts(self, x: Node, route: Node, name: str) -> Node:
        """The same with each of the chosen experts' matrices."""
        product = ExpertMatMul(x, self[name], route)
        return ExpertBias(product, route, self.values(f"{name}.bias")) if f"{name}.bias" in self else product

    def layer(self, index: int, angles: Angles | None = None) -> "Layer":
        return Layer(self, index, angles)


class Layer(Weights):
    def __init__(self, model: Weights, index: int, angles: Angles | None) -> None:
        self._tensors, self._prefix, self.vectors = model._tensors, f"blk.{index}.", model.vectors
        self.index = index
        self.angles = angles  # of its rope, if it has one
