"""A row of a family's table of weights, and the tensors as its forward pass sees them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.names import layer_prefix
from ..checkpoint.views import View
from ..graph.ops import Bias, ExpertBias, ExpertMatMul, Node
from ..quant import Floats

Shape = tuple[int, ...]
T = TypeVar("T")


class Order(IntEnum):
    """Where a tensor stands among those of its layer, in a file that we write."""

    FIRST = -1
    USUAL = 0
    HEAD_NORMS = 1
    EXPERTS = 2
    LAST = 3


@dataclass(frozen=True)
class Weight:
    name: str  # ggmlkit's and GGUF's
    shape: Shape  # a matrix is [out, in]
    hf: str | None = None  # None if a Hugging Face folder lacks it, or has it in a packing
    view: View | None = None  # from Hugging Face's arrangement to ours
    bias: bool = False  # there is also a .bias, with one value for each row
    optional: bool = False
    suffix: str = ".weight"  # of both names
    hf_suffix: str | None = None  # if Hugging Face's differs
    hf_shape: Shape | None = None  # if Hugging Face's has other axes for the same values
    share: float = 1  # how much of it one token passes through
    order: Order = Order.USUAL

    @property
    def is_transposed(self) -> bool:
        return self.view is not None and self.view.transposes

    @property
    def folder_shape(self) -> Shape:
        if self.view and (self.view.transposes or self.view.turns_matrices):
            return (*self.shape[:-2], *self.shape[:-3:-1])
        return self.hf_shape or self.shape

    def under(self, ours: str, hf: str) -> "Weight":
        return replace(self, name=ours + self.name, hf=self.hf and hf + self.hf)

    def tensors(self) -> Iterator["Weight"]:
        """The weight and its bias, each under its whole name."""
        yield self._suffixed(self.suffix)
        if self.bias:
            view = None if self.is_transposed else self.view
            yield replace(self._suffixed(".bias"), shape=self.shape[:1], view=view, hf_shape=None)

    def _suffixed(self, suffix: str) -> "Weight":
        hf_suffix = suffix if self.hf_suffix is None else self.hf_suffix
        hf = self.hf and self.hf + hf_suffix
        return replace(self, name=self.name + suffix, hf=hf, bias=False, suffix="", hf_suffix=None)


@dataclass(frozen=True)
class Weights:
    """The tensors of a model or of one of its layers, and the names given to its nodes so far."""

    tensors: Mapping[str, Tensor]
    index: int | None = None  # of the layer
    nodes: dict[str, Node] = field(default_factory=dict)
    _shared: dict[object, Any] = field(default_factory=dict)

    def layer(self, index: int | None) -> "Weights":
        return replace(self, index=index)

    def _whole_name(self, name: str) -> str:
        name = name if self.index is None else layer_prefix(self.index) + name
        return f"{name}.weight" if f"{name}.weight" in self.tensors else name

    def __contains__(self, name: str) -> bool:
        return self._whole_name(name) in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self._whole_name(name)]

    def values(self, name: str) -> Floats:
        return self[name].numpy().astype(np.float32, copy=False)

    def linear(self, x: Node, name: str) -> Node:
        """The product with a matrix, plus its bias if it has one."""
        product = x @ self[name]
        if f"{name}.bias" in self:
            return Bias(product, self.values(f"{name}.bias"))
        return product

    def experts(self, x: Node, route: Node, name: str) -> Node:
        """The same with each of the chosen experts' matrices."""
        product = ExpertMatMul(x, self[name], route)
        if f"{name}.bias" in self:
            return ExpertBias(product, route, self.values(f"{name}.bias"))
        return product

    def _label(self, name: str) -> str:
        return name if self.index is None else f"{name}-{self.index}"

    def name(self, name: str, node: Node) -> Node:
        """Call a node what llama.cpp calls it. In a layer, the layer's number follows."""
        self.nodes[self._label(name)] = node
        return node

    def node(self, name: str) -> Node:
        return self.nodes[self._label(name)]

    def shared(self, make: Callable[["Weights"], T]) -> T:
        """What all layers use, such as the angles of rope. It is made once, for the whole model."""
        if make not in self._shared:
            self._shared[make] = make(self.layer(None))
        made: T = self._shared[make]
        return made
