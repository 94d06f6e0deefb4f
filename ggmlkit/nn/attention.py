"""Attention as a layer's mixer: project, turn by position, attend, and project back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint.views import View
from ..graph import ops
from ..graph.ops import Node
from ..quant import Floats
from .blocks import IDENTITY, Module
from .norms import RmsNorm
from .rope import Rope
from .weights import Order, Weight, Weights


class Heads(NamedTuple):
    queries: int
    keys: int  # and values. Several query heads may share one
    size: int

    @property
    def query_width(self) -> int:
        return self.queries * self.size

    @property
    def key_width(self) -> int:
        return self.keys * self.size


def head_norms(
    size: int,
    eps: float,
    view: View | None = None,
    order: Order = Order.HEAD_NORMS,
    hf: tuple[str, str] = ("q_norm", "k_norm"),
) -> tuple[Module, Module]:
    """For each head's queries, and for its keys."""
    queries = Weight("attn_q_norm", (size,), f"self_attn.{hf[0]}", view, order=order)
    keys = Weight("attn_k_norm", (size,), f"self_attn.{hf[1]}", view, order=order)
    return RmsNorm(queries, eps), RmsNorm(keys, eps)


def norms_across_heads(heads: Heads, eps: float) -> tuple[Module, Module]:
    """For all the queries together, and for all the keys."""
    return head_norms(heads.query_width, eps)[0], head_norms(heads.key_width, eps)[1]


class Temperature(NamedTuple):
    """The fields of `ops.Temperature`."""

    strength: float
    period: int
    lead: int = 0


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Module):
    heads: Heads
    matrices: Sequence[Weight]  # attn_q, attn_k and attn_v, or attn_qkv; and attn_output
    clip: float | None = None  # of the queries, keys and values
    gated: bool = False  # each head's query is followed by a gate for its result
    gate: Weight | None = None  # or the gates have a matrix of their own
    norms: tuple[Module, Module] = (IDENTITY, IDENTITY)  # of the queries, and of the keys
    rope: Rope | None = None
    norms_last: bool = False  # they follow the rope
    temperature: Temperature | None = None
    scale: float | None = None  # of the scores. By default, one over the root of the head size
    window: int | None = None  # the keys that a position sees, itself included
    chunked: bool = False  # the window starts anew each time that it is full
    cap: float | None = None
    slopes: Callable[[], Floats] | None = None  # gives ALiBi's
    sinks: Weight | None = None

    def weights(self) -> list[Weight]:
        norms = [weight for norm in self.norms for weight in norm.weights()]
        others = [row for row in (self.gate, self.sinks) if row]
        return [*self.matrices, *norms, *others]

    def __call__(self, x: Node, w: Weights) -> Node:
        q, k, v = self.project(x, w)
        gate = x @ w[self.gate.name] if self.gate else None
        if self.gated:
            q, gate = q.split(self.heads.size, self.heads.size)
        mixed = w.name("kqv_out", self.attend(x, q, k, v, w))
        return w.linear(ops.Gate(mixed, gate) if gate else mixed, "attn_output")

    def project(self, x: Node, w: Weights) -> Sequence[Node]:
        """Queries, keys and values, from one matrix or from three."""
        if "attn_qkv" in w:
            widths = self.heads.query_width, self.heads.key_width, self.heads.key_width
            parts = w.linear(x, "attn_qkv").split(*widths)
        else:
            parts = [w.linear(x, name) for name in ("attn_q", "attn_k", "attn_v")]
        if self.clip:
            return [ops.Clamp(part, -self.clip, self.clip) for part in parts]
        return parts

    def position(self, x: Node, norm: Module, w: Weights) -> Node:
        """Queries or keys, ready to be compared."""
        if not self.norms_last:
            x = norm(x, w)
        if self.rope:
            x = self.rope(x, self.heads.size, w)
        return norm(x, w) if self.norms_last else x

    def attend(self, x: Node, q: Node, k: Node, v: Node, w: Weights) -> ops.Attention:
        q = self.position(q, self.norms[0], w)
        k = self.position(k, self.norms[1], w)
        if self.temperature:
            q = ops.Temperature(q, *self.temperature)
        return ops.Attention(
            w.name("Qcur", q),
            w.name("Kcur", k),
            w.name("Vcur", v),
            self.heads.size,
            self.scale or self.heads.size**-0.5,
            self.window,
            self.cap,
            self.slopes() if self.slopes else None,
            ops.Constant(q, w.values(self.sinks.name)) if self.sinks else None,
            self.chunked,
        )
