"""Several residual streams side by side. Low-rank gates mix them, in place of every norm."""

from dataclasses import dataclass

from ..checkpoint.views import PLUS_ONE
from ..graph import ops
from ..graph.ops import Node
from .blocks import Composite, Module
from .norms import RmsNorm
from .packing import Packing, joining, splitting
from .weights import Weight, Weights


@dataclass(frozen=True, kw_only=True)
class StreamReader(Module):
    """One vector from all the streams."""

    name: str
    hf: str
    streams: int
    width: int  # of each
    rank: int
    eps: float

    def _matrix(self, name: str, rows: int, hf: str | None) -> Weight:
        shape = (rows, self.streams * self.width)
        return Weight(f"{self.name}_{name}", shape, hf and f"{self.hf}.{hf}")

    @property
    def norm(self) -> RmsNorm:
        shape = (self.streams * self.width,)
        gain = Weight(f"{self.name}_norm", shape, f"{self.hf}.hc_norm", PLUS_ONE)
        return RmsNorm(gain, self.eps, self.streams)

    def narrowing(self) -> list[Weight]:
        return [self._matrix("down", self.rank, "input_mix_weight_down")]

    def weights(self) -> list[Weight]:
        shape = (self.streams * self.width, self.rank)
        up = Weight(f"{self.name}_up", shape, f"{self.hf}.input_mix_weight_up")
        return [self.norm.gain, *self.narrowing(), up]

    def mixed(self, normed: Node, narrow: Node, w: Weights) -> Node:
        narrow = narrow * (1 / self.streams)
        gates = ops.Gate(narrow, narrow) @ w[f"{self.name}_up"]
        return ops.SumOfRuns(ops.Gate(normed, gates), self.streams) * (1 / self.streams)

    def __call__(self, x: Node, w: Weights) -> Node:
        normed = self.norm(x, w)
        return self.mixed(normed, normed @ w[f"{self.name}_down"], w)


@dataclass(frozen=True, kw_only=True)
class HyperConnection(StreamReader):
    """It reads the streams for a module, and adds a share of the result to each."""

    fused: bool  # the two matrices that read the streams are one

    def _apart(self) -> list[Weight]:
        return [*super().narrowing(), self._matrix("inject", self.streams, "block_inject_weight")]

    def narrowing(self) -> list[Weight]:
        together = self._matrix("down_inject", self.rank + self.streams, None)
        return [together] if self.fused else self._apart()

    def packings(self) -> list[Packing]:
        theirs = {f"{row.hf}.weight": row.shape for row in self._apart()}
        return [joining(f"{self.name}_down_inject.weight", theirs)] if self.fused else []

    def other_gguf_forms(self) -> list[Packing]:
        apart = {f"{row.name}.weight": row.shape for row in self._apart()}
        return [(joining if self.fused else splitting)(f"{self.name}_down_inject.weight", apart)]

    def around(self, module: Module, role: str, x: Node, w: Weights) -> Node:
        normed = self.norm(x, w)
        products = [normed @ w[row.name] for row in self.narrowing()]
        narrow, gates = products[0].split(self.rank, self.streams) if self.fused else products
        mixed = w.name(f"{role}_norm", self.mixed(normed, narrow, w))
        result = w.name(f"{role}_out", module(mixed, w))
        return ops.Mix(x, ops.GatedCopies(result, gates * (1 / self.streams)), y_share=2.0)


@dataclass(frozen=True, kw_only=True)
class StreamsBlock(Composite):
    """The first one starts each stream as the embedding."""

    first: Module  # takes the streams as they are
    mixer_connection: HyperConnection
    mixer: Module
    ffn_connection: HyperConnection
    feed_forward: Module

    def __call__(self, x: Node, w: Weights) -> Node:
        if w.index == 0:
            x = ops.Repeat(x, self.mixer_connection.streams)
        x = self.mixer_connection.around(self.mixer, "attn", self.first(x, w), w)
        return self.ffn_connection.around(self.feed_forward, "ffn", w.name("ffn_inp", x), w)
