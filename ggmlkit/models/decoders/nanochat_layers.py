"""The modules that only nanochat has."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...graph import ops
from ...graph.ops import Node
from ...nn import Block, Embedding, LanguageHead, Order, SelfAttention, Weight, Weights
from ...nn.transformer import EMBEDDED, LAYER_RESULT


def _scalar(w: Weights, name: str, index: int = 0) -> float:
    return float(w.layer(None).values(name)[index])


@dataclass(frozen=True, kw_only=True)
class SmearedEmbedding(Embedding):
    """It is normed, and may take a little of the token before."""

    smears: bool

    def __call__(self, w: Weights) -> Node:
        x = super().__call__(w)
        if not self.smears:
            return x
        previous = self.norm(ops.Embed(w["token_embd"], back=1), w)
        return ops.GatedAdd(x, previous, x, w.values("smear_gate"), _scalar(w, "smear_lambda"))


@dataclass(frozen=True, kw_only=True)
class ValueEmbeddingAttention(SelfAttention):
    """Its norms follow the rope, and its values may gain an embedding of the token."""

    tokens: int
    gate_channels: int  # 0 without that embedding
    gate_range: float
    norms_last: bool = True

    def weights(self) -> list[Weight]:
        if not self.gate_channels:
            return super().weights()
        return [
            *super().weights(),
            Weight("value_embd", (self.tokens, self.heads.key_width), order=Order.LAST),
            Weight("value_gate", (self.heads.keys, self.gate_channels), order=Order.LAST),
        ]

    def project(self, x: Node, w: Weights) -> Sequence[Node]:
        q, k, v = super().project(x, w)
        if self.gate_channels:
            own = ops.Embed(w["value_embd"])
            v = ops.GatedAdd(v, own, x, w.values("value_gate"), self.gate_range)
        return q, k, v


@dataclass(frozen=True, kw_only=True)
class RemixingBlock(Block):
    """It first scales the stream, and adds a share of the embedding again."""

    def __call__(self, x: Node, w: Weights) -> Node:
        assert w.index is not None
        shares = _scalar(w, "resid_lambdas", w.index), _scalar(w, "x0_lambdas", w.index)
        return super().__call__(ops.Mix(x, w.layer(None).node(EMBEDDED), *shares), w)


@dataclass(frozen=True, kw_only=True)
class BackoutHead(LanguageHead):
    """It first takes away a share of the middle layer's result."""

    middle: int

    def __call__(self, x: Node, w: Weights) -> Node:
        middle = w.layer(self.middle).node(LAYER_RESULT)
        return super().__call__(ops.Mix(x, middle, 1.0, -_scalar(w, "backout_lambda")), w)
