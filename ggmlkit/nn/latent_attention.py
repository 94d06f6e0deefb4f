"""Latent attention. All heads share one short vector for each token, and only that is cached.

A head's keys and values are that latent times matrices of its own. So its query is taken into the
latent's space by the first of them, and what it gathers there is taken out by the second.
"""

from dataclasses import dataclass

import numpy as np

from ..checkpoint.stacks import TURNED_MATRICES, fused, rows_of, stack, transposed_stack, unstack
from ..graph import ops
from ..graph.ops import Node
from .attention import Temperature
from .blocks import Module
from .norms import RmsNorm
from .packing import Packing, Tensors
from .rope import Rope
from .weights import Weight, Weights

NORM_EPS = 1e-6  # of its own norms, whatever the config says of the others
EXPANDING = ("attn_k_b.weight", "attn_v_b.weight")


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Module):
    width: int
    heads: int
    query_rank: int | None  # if the queries pass through a latent too
    latent_size: int
    plain_size: int  # of a query's part that rope does not turn
    turned_size: int
    value_size: int
    rope: Rope
    scale: float
    temperature: Temperature | None = None

    def _norm(self, name: str, size: int) -> RmsNorm:
        return RmsNorm(
            Weight(f"attn_{name}_norm", (size,), f"self_attn.{name}_layernorm"), NORM_EPS
        )

    def _query_weights(self) -> list[Weight]:
        queries = self.heads * (self.plain_size + self.turned_size)
        if not self.query_rank:
            return [Weight("attn_q", (queries, self.width), "self_attn.q_proj")]
        return [
            Weight("attn_q_a", (self.query_rank, self.width), "self_attn.q_a_proj"),
            self._norm("q_a", self.query_rank).gain,
            Weight("attn_q_b", (queries, self.query_rank), "self_attn.q_b_proj"),
        ]

    def weights(self) -> list[Weight]:
        cached = self.latent_size + self.turned_size
        return [
            *self._query_weights(),
            Weight("attn_kv_a_mqa", (cached, self.width), "self_attn.kv_a_proj_with_mqa"),
            self._norm("kv_a", self.latent_size).gain,
            Weight(
                "attn_k_b", (self.heads, self.latent_size, self.plain_size), None, TURNED_MATRICES
            ),
            Weight("attn_v_b", (self.heads, self.value_size, self.latent_size)),
            Weight("attn_output", (self.width, self.heads * self.value_size), "self_attn.o_proj"),
        ]

    def together(self) -> Packing:
        """One matrix, with each head's rows for its keys and then those for its values."""
        size = self.plain_size + self.value_size
        starts = range(0, self.heads * size, size)

        def unpack(found: Tensors) -> Tensors:
            keys = [rows_of(found[0], range(at, at + self.plain_size)) for at in starts]
            values = [rows_of(found[0], range(at + self.plain_size, at + size)) for at in starts]
            return [stack(keys), stack(values)]

        def pack(stacks: Tensors) -> Tensors:
            return [fused([matrix for pair in zip(*map(unstack, stacks)) for matrix in pair])]

        theirs = {"self_attn.kv_b_proj.weight": (self.heads * size, self.latent_size)}
        return Packing(EXPANDING, theirs, unpack, pack)

    def packings(self) -> list[Packing]:
        in_mlx = {
            "self_attn.embed_q.weight": (self.heads, self.latent_size, self.plain_size),
            "self_attn.unembed_out.weight": (self.heads, self.value_size, self.latent_size),
        }
        as_in_mlx = Packing(EXPANDING, in_mlx, lambda found: [transposed_stack(found[0]), found[1]])
        return [self.together(), as_in_mlx]

    def _queries(self, x: Node, w: Weights) -> Node:
        if not self.query_rank:
            return x @ w["attn_q"]
        return self._norm("q_a", self.query_rank)(x @ w["attn_q_a"], w) @ w["attn_q_b"]

    def _by_head(self, x: Node, name: str, w: Weights) -> Node:
        """Each head has a matrix of the stack, as if it were an expert that every token chose."""
        every_head = np.concatenate([np.arange(self.heads), np.ones(self.heads)], dtype=np.float32)
        return w.experts(x, ops.Constant(x, every_head), name)

    def __call__(self, x: Node, w: Weights) -> Node:
        plain, turned = self._queries(x, w).split(self.plain_size, self.turned_size)
        turned = self.rope(turned, self.turned_size, w)
        q: Node = ops.Join(self._by_head(plain, "attn_k_b", w), turned, self.heads)
        if self.temperature:
            q = ops.Temperature(q, *self.temperature)
        latent, key = (x @ w["attn_kv_a_mqa"]).split(self.latent_size, self.turned_size)
        latent = w.name("Vcur", self._norm("kv_a", self.latent_size)(latent, w))
        k = w.name("Kcur", ops.Join(latent, self.rope(key, self.turned_size, w)))
        gathered = ops.Attention(w.name("Qcur", q), k, latent, k.width, self.scale)
        return w.name("kqv_out", self._by_head(gathered, "attn_v_b", w)) @ w["attn_output"]
