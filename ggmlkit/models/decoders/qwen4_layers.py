"""The modules that only Qwen 4 has."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...checkpoint.views import PLUS_ONE
from ...graph import ops
from ...graph.ops import Angles, Node
from ...nn import Module, Packing, RmsNorm, Rope, SelfAttention, Weight, Weights
from ...nn.packing import splitting
from ...nn.short_convolution import taps_of, taps_weight


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(SelfAttention):
    """A small attention of its own, the indexer, first chooses the blocks of keys that it sees.

    A block's key is the mean of its tokens', at the position of the first.
    """

    width: int
    indexer_heads: int
    indexer_size: int
    block: int | None  # None turns it off
    budget: int  # in tokens
    block_angles: Callable[[Weights], Angles]
    eps: float

    def _matrices(self) -> list[Weight]:
        return [
            Weight("indexer.q_proj", (self.indexer_heads * self.indexer_size, self.width)),
            Weight("indexer.k_proj", (self.indexer_size, self.width)),
        ]

    def _norm(self, role: str) -> RmsNorm:
        hf = f"self_attn.indexer.{role}_layernorm"
        return RmsNorm(Weight(f"indexer.{role}_norm", (self.indexer_size,), hf, PLUS_ONE), self.eps)

    def weights(self) -> list[Weight]:
        return [*super().weights(), *self._matrices(), self._norm("q").gain, self._norm("k").gain]

    def packings(self) -> list[Packing]:
        ours = {f"{row.name}.weight": row.shape for row in self._matrices()}
        return [splitting("self_attn.indexer.index_qk_proj.weight", ours)]

    def _choice(self, x: Node, block: int, w: Weights) -> Node:
        assert self.rope
        size = self.indexer_size
        q = self.rope(self._norm("q")(x @ w["indexer.q_proj"], w), size, w)
        mean = np.full((block, size), 1 / block, np.float32)
        k = self._norm("k")(ops.Convolution(x @ w["indexer.k_proj"], mean, activated=False), w)
        k = Rope(self.block_angles, halves=True)(k, size, w)
        return ops.ChooseBlocks(q, k, block, self.budget // block)

    def attend(self, x: Node, q: Node, k: Node, v: Node, w: Weights) -> ops.Attention:
        attention = super().attend(x, q, k, v, w)
        if not self.block:
            return attention
        return replace(attention, chosen=self._choice(x, self.block, w), block=self.block)


@dataclass(frozen=True, kw_only=True)
class AddNgrams(Module):
    """Each stream takes in the embedding of the last few tokens, as far as it agrees with it."""

    embedded: Callable[[Weights], Node]
    embedded_width: int
    streams: int
    width: int
    taps: int
    dilation: int
    eps: float

    def _norm(self, role: str) -> RmsNorm:
        gain = Weight(
            f"ple_norm_{role}", (self.streams * self.width,), f"ple.norm_{role}", PLUS_ONE
        )
        return RmsNorm(gain, self.eps, self.streams)

    def weights(self) -> list[Weight]:
        total = self.streams * self.width
        return [
            Weight("ple_key", (total, self.embedded_width), "ple.key_proj"),
            Weight("ple_value", (self.width, self.embedded_width), "ple.value_proj"),
            *(self._norm(role).gain for role in ("key", "query", "conv")),
            taps_weight("ple_conv1d", "ple.conv1d", total, self.taps),
        ]

    def __call__(self, x: Node, w: Weights) -> Node:
        ngrams = w.shared(self.embedded)
        keys = self._norm("key")(ngrams @ w["ple_key"], w)
        gates = ops.Agreement(keys, self._norm("query")(x, w), self.streams)
        values = ops.GatedCopies(ngrams @ w["ple_value"], gates)
        normed = self._norm("conv")(values, w)
        return (
            x + values + ops.Convolution(normed, taps_of(w, "ple_conv1d"), dilation=self.dilation)
        )
