"""The modules that only Gemma 4 has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...graph import ops
from ...graph.ops import Node
from ...nn import (
    Block,
    Embedding,
    Experts,
    Module,
    Order,
    Packing,
    RmsNorm,
    SelfAttention,
    Weight,
    Weights,
)
from ...nn.norms import UnlearnedRmsNorm
from ...nn.transformer import EMBEDDED

_OF_KEYS = ("attn_k", "attn_v", "attn_k_norm")


@dataclass(frozen=True, kw_only=True)
class Gemma4Attention(SelfAttention):
    """Its values have a norm too. Without a matrix for them, they start as the keys."""

    eps: float
    source: int | None = None  # the earlier layer whose keys and values it takes

    def weights(self) -> list[Weight]:
        """Published models have keys and values in sharing layers too. Nothing reads them."""
        unread = () if self.source is None else _OF_KEYS
        return [replace(row, optional=row.name in unread) for row in super().weights()]

    def project(self, x: Node, w: Weights) -> Sequence[Node]:
        k = x @ w["attn_k"]
        v = x @ w["attn_v"] if "attn_v" in w else k
        return x @ w["attn_q"], k, UnlearnedRmsNorm(self.heads.size, self.eps)(v, w)

    def __call__(self, x: Node, w: Weights) -> Node:
        if self.source is None:
            return super().__call__(x, w)
        earlier = w.layer(self.source).node("kqv_out")
        assert isinstance(earlier, ops.Attention)
        q = w.name("Qcur", self.position(x @ w["attn_q"], self.norms[0], w))
        return w.name("kqv_out", replace(earlier, q=q)) @ w["attn_output"]


@dataclass(frozen=True)
class DenseBesideExperts(Module):
    """Each has norms of its own, and so has the router."""

    norm: Module
    dense: Module
    experts: Experts
    eps: float

    def _norm(self, name: str, hf: str, suffix: str = ".weight") -> RmsNorm:
        gain = Weight(name, (self.experts.width,), hf, suffix=suffix, order=Order.EXPERTS)
        return RmsNorm(gain, self.eps)

    def _norms(self) -> list[RmsNorm]:
        return [
            self._norm("ffn_gate_inp.scale", "router.scale", suffix=""),
            self._norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
            self._norm("post_ffw_norm_1", "post_feedforward_layernorm_1"),
            self._norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
        ]

    def weights(self) -> list[Weight]:
        of_router, *of_results = (norm.gain for norm in self._norms())
        gains = Weight(
            "ffn_down_exps.scale",
            (self.experts.count,),
            "router.per_expert_scale",
            share=self.experts.used / self.experts.count,
            suffix="",
            order=Order.EXPERTS,
        )
        dense = self.norm.weights() + self.dense.weights()
        return [*dense, *self.experts.weights(), of_router, gains, *of_results]

    def packings(self) -> list[Packing]:
        return self.experts.packings()

    def other_gguf_forms(self) -> list[Packing]:
        return self.experts.other_gguf_forms()

    def __call__(self, x: Node, w: Weights) -> Node:
        before_router, before_experts, after_dense, after_experts = self._norms()
        dense = self.dense(self.norm(x, w), w)
        route = self.experts.route(before_router(x, w) * self.experts.width**-0.5, w)
        route = replace(route, gains=w.values("ffn_down_exps.scale"))
        sparse = self.experts.mix(before_experts(x, w), route, w)
        return after_dense(dense, w) + after_experts(sparse, w)


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings(Embedding):
    """Beside the usual embedding, a short one for each layer."""

    layers: int
    size: int
    eps: float

    def _norm(self) -> RmsNorm:
        gain = Weight("per_layer_proj_norm", (self.size,), "model.per_layer_projection_norm")
        return RmsNorm(gain, self.eps)

    def weights(self) -> list[Weight]:
        tokens, width = self.table.shape
        total = self.layers * self.size
        return [
            self.table,
            Weight("per_layer_token_embd", (tokens, total), "model.embed_tokens_per_layer"),
            Weight("per_layer_model_proj", (total, width), "model.per_layer_model_projection"),
            self._norm().gain,
        ]

    def for_layers(self, w: Weights) -> list[Node]:
        x = w.node(EMBEDDED)
        looked_up: Node = ops.Embed(w["per_layer_token_embd"]) * self.size**0.5
        projected = self._norm()(x @ w["per_layer_model_proj"] * x.width**-0.5, w)
        both = (looked_up + projected) * math.sqrt(0.5)
        return w.name("inp_per_layer", both).split(*[self.size] * self.layers)


@dataclass(frozen=True)
class AddLayerEmbedding(Module):
    """The stream gates its layer's short embedding, and takes it in."""

    embeddings: Callable[[Weights], list[Node]]
    width: int
    size: int
    norm: RmsNorm
    exact_gelu: bool

    def weights(self) -> list[Weight]:
        rows = [
            Weight("inp_gate", (self.size, self.width), "per_layer_input_gate"),
            Weight("proj", (self.width, self.size), "per_layer_projection"),
            self.norm.gain,
        ]
        return [replace(row, order=Order.LAST) for row in rows]

    def __call__(self, x: Node, w: Weights) -> Node:
        assert w.index is not None
        own = w.shared(self.embeddings)[w.index]
        gated = ops.GeGlu(x @ w["inp_gate"], own, self.exact_gelu)
        return x + self.norm(gated @ w["proj"], w)


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    """Its result is scaled."""

    layer_embedding: Module

    def weights(self) -> list[Weight]:
        scale = Weight(
            "layer_output_scale", (1,), "layer_scalar", hf_suffix="", order=Order.HEAD_NORMS
        )
        return [*super().weights(), scale]

    def __call__(self, x: Node, w: Weights) -> Node:
        x = self.layer_embedding(super().__call__(x, w), w)
        return x * float(w.values("layer_output_scale")[0])
