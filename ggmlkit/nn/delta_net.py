"""The gated delta rule in place of attention: its state does not grow with the text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from ..checkpoint.stacks import fused
from ..checkpoint.views import NEGATED_EXP, chained, reordered
from ..graph import ops
from ..graph.ops import Node
from ..quant import Array
from .blocks import Module
from .packing import Packing, joining, splitting
from .short_convolution import convolved, taps_weight
from .weights import Weight, Weights


class _Input(NamedTuple):
    """A matrix that reads the layer's input."""

    name: str
    hf: str
    order: Array  # for each of our rows, the folder's


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Module):
    width: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int  # of the convolution
    eps: float
    fused: bool  # the four matrices that read the input are two
    sigmoid_gate: bool = False  # and not silu
    grouped: ClassVar[bool] = False  # each key head's value heads stay together in GGUF too

    def _value_order(self, size: int) -> Array:
        """A folder has each key head's value heads together. GGUF goes round the key heads."""
        grid = np.arange(self.value_heads * size).reshape(self.key_heads, -1, size)
        return (grid if self.grouped else grid.swapaxes(0, 1)).ravel()

    def _channel_order(self) -> Array:
        """Of the queries, keys and values, which the convolution takes together."""
        keys = 2 * self.key_heads * self.key_size
        return np.concatenate([np.arange(keys), keys + self._value_order(self.value_size)])

    def _inputs(self) -> dict[str, tuple[_Input, _Input]]:
        """By the name that each pair has when it is fused."""
        qkv = _Input("attn_qkv", "linear_attn.in_proj_qkv", self._channel_order())
        gate = _Input("attn_gate", "linear_attn.in_proj_z", self._value_order(self.value_size))
        beta = _Input("ssm_beta", "linear_attn.in_proj_b", self._value_order(1))
        alpha = _Input("ssm_alpha", "linear_attn.in_proj_a", self._value_order(1))
        return {"attn_qkv_gate": (qkv, gate), "ssm_beta_alpha": (beta, alpha)}

    def _matrix(self, name: str, hf: str | None, order: Array) -> Weight:
        return Weight(name, (len(order), self.width), hf, reordered(order))

    def _input_weights(self) -> list[Weight]:
        rows = []
        for name, (first, second) in self._inputs().items():
            if self.fused:
                order = np.concatenate([first.order, len(first.order) + second.order])
                rows.append(self._matrix(name, None, order))
            else:
                rows += [self._matrix(*first), self._matrix(*second)]
        return rows

    def weights(self) -> list[Weight]:
        channels = self._channel_order()
        values = self._value_order(self.value_size)
        heads = (self.value_heads,)
        by_head = reordered(self._value_order(1))
        convolution = taps_weight(
            "ssm_conv1d", "linear_attn.conv1d", len(channels), self.taps, reordered(channels)
        )
        by_value = reordered(values, columns=True)
        return [
            *self._input_weights(),
            convolution,
            Weight("ssm_a", heads, "linear_attn.A_log", chained(by_head, NEGATED_EXP), suffix=""),
            Weight("ssm_dt.bias", heads, "linear_attn.dt_bias", by_head, suffix=""),
            Weight("ssm_norm", (self.value_size,), "linear_attn.norm"),
            Weight("ssm_out", (self.width, len(values)), "linear_attn.out_proj", by_value),
        ]

    def _fusing(self, name: str, parts: Sequence[_Input], *, by_hf: bool) -> Packing:
        theirs = {
            f"{part.hf if by_hf else part.name}.weight": (len(part.order), self.width)
            for part in parts
        }
        return joining(f"{name}.weight", theirs)

    def packings(self) -> list[Packing]:
        if not self.fused:
            return []
        return [self._fusing(name, parts, by_hf=True) for name, parts in self._inputs().items()]

    def other_gguf_forms(self) -> list[Packing]:
        forms = [self._fusing(name, parts, by_hf=False) for name, parts in self._inputs().items()]
        if self.fused:
            return forms
        return [splitting(form.ours[0], form.theirs) for form in forms]

    def _project(self, x: Node, w: Weights) -> list[Node]:
        if not self.fused:
            return [x @ w[name] for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")]
        qkv_gate = (x @ w["attn_qkv_gate"]).split(w["ssm_conv1d"].shape[0], w["ssm_out"].width)
        beta_alpha = (x @ w["ssm_beta_alpha"]).split(self.value_heads, self.value_heads)
        return qkv_gate + beta_alpha

    def __call__(self, x: Node, w: Weights) -> Node:
        qkv, gate, beta, alpha = self._project(x, w)
        qkv = w.name("conv_output_silu", convolved(qkv, w, "ssm_conv1d"))
        alpha = ops.Bias(alpha, w.values("ssm_dt.bias"))
        keys = self.key_heads, self.key_size, self.grouped
        recalled = ops.DeltaRule(qkv, alpha, beta, w.values("ssm_a"), *keys)
        normed = ops.RmsNorm(w.name("attn_output", recalled), w.values("ssm_norm"), self.eps)
        gated = ops.Gate(normed, gate) if self.sigmoid_gate else ops.SwiGlu(gate, normed)
        return gated @ w["ssm_out"]


@dataclass(frozen=True, kw_only=True)
class GroupedDeltaNet(DeltaNet):
    """A folder has two input matrices, in which each key head has all its rows together."""

    grouped: ClassVar[bool] = True

    def _input_weights(self) -> list[Weight]:
        values = self.value_heads * self.value_size
        return [
            Weight("attn_qkv", (len(self._channel_order()), self.width)),
            Weight("attn_gate", (values, self.width)),
            Weight("ssm_ba", (2 * self.value_heads, self.width), "linear_attn.in_proj_ba"),
        ]

    def packings(self) -> list[Packing]:
        values = self.value_heads // self.key_heads * self.value_size
        bounds = np.cumsum([self.key_size, self.key_size, values, values])
        by_head = np.arange(self.key_heads * bounds[-1]).reshape(self.key_heads, -1)
        by_role = reordered(np.concatenate(np.split(by_head, bounds[:-1], axis=1), axis=None))
        ours = {f"{row.name}.weight": row.shape for row in self._input_weights()[:2]}
        plain = splitting("linear_attn.in_proj_qkvz.weight", ours)
        return [
            replace(
                plain,
                unpack=lambda found: plain.unpack([by_role.apply(found[0])]),
                pack=lambda parts: [by_role.undo(fused(parts))],
            )
        ]

    def other_gguf_forms(self) -> list[Packing]:
        return []

    def _project(self, x: Node, w: Weights) -> list[Node]:
        sharing = self.value_heads // self.key_heads
        return [x @ w["attn_qkv"], x @ w["attn_gate"], *(x @ w["ssm_ba"]).split(sharing, sharing)]
