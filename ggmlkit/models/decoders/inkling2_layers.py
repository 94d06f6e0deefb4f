"""The modules that only Inkling 2 has."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...checkpoint.stacks import fused, interleaved, rows_of, stack, unstack
from ...checkpoint.views import TRANSPOSED, chained, reordered
from ...graph import ops
from ...graph.ops import Node
from ...nn import Experts, Module, Packing, RmsNorm, Weight, Weights
from ...nn.attention import Heads
from ...nn.blocks import Composite
from ...nn.norms import UnlearnedRmsNorm
from ...nn.packing import Tensors
from ...nn.short_convolution import taps_of, taps_weight

HISTORY = "res_blocks"  # the node with the normed results of the earlier groups of layers
HISTORY_EPS = 1e-6


def capped_swiglu(gate: Node, up: Node, *, gate_cap: float, up_cap: float) -> Node:
    opening = ops.Gate(ops.SoftCap(gate, gate_cap, gate.width), gate)
    return ops.Times(opening, ops.SoftCap(up, up_cap, up.width))


def with_latest(history: Node | None, x: Node, w: Weights) -> Node:
    normed = UnlearnedRmsNorm(x.width, HISTORY_EPS)(x, w)
    return ops.Join(history, normed) if history else normed


def recalled(states: Node, name: str, w: Weights) -> list[Node]:
    """For each query of that name, its attention over the states."""
    queries = np.atleast_2d(w.values(name))
    return [ops.Pool(states, query * len(query) ** -0.5) for query in queries]


@dataclass(frozen=True)
class Smoothing(Module):
    """x plus its convolution, scaled back to about its size."""

    name: str
    hf: str
    width: int
    taps: int

    def weights(self) -> list[Weight]:
        return [taps_weight(self.name, self.hf, self.width, self.taps)]

    def smoothed(self, x: Node, w: Weights, own_taps: Node | None = None) -> Node:
        taps = taps_of(w, self.name).copy()
        taps[-1] += 1
        terms = 2 * self.taps + 1 if own_taps else self.taps + 1
        return ops.Convolution(x, taps, activated=False, own_taps=own_taps) * (1 / math.sqrt(terms))

    def __call__(self, x: Node, w: Weights) -> Node:
        return self.smoothed(x, w)


@dataclass(frozen=True, kw_only=True)
class RelativeAttention(Module):
    """Learnt biases for each distance stand in for rope.

    Without a window, each token adds to the taps that smooth its keys and values.
    """

    width: int
    heads: Heads
    window: int | None
    taps: int
    relative_size: int
    extent: int  # the distances that have a bias
    limit: float  # of a query's or a key's length
    relative_limit: float
    temperature: tuple[float, int]
    eps: float

    def _smoothing(self, role: str) -> Smoothing:
        return Smoothing(f"attn_{role}_conv", f"attn.{role}_sconv", self.heads.key_width, self.taps)

    def _smoothing_weights(self, role: str) -> list[Weight]:
        (plain,) = self._smoothing(role).weights()
        if self.window:
            return [plain]
        newest_last = chained(reordered(np.arange(self.taps)[::-1]), TRANSPOSED)
        view = newest_last._replace(transposes=True)
        shape = (self.heads.keys * self.taps, self.width)
        return [
            replace(plain, view=view, hf_suffix=".static_w", hf_shape=None),
            Weight(f"{plain.name}_proj", shape, plain.hf, hf_suffix=".weight_proj"),
        ]

    def weights(self) -> list[Weight]:
        count, _, size = self.heads
        queries = (self.heads.query_width, self.width)
        keys = (self.heads.key_width, self.width)
        table = (self.extent, self.relative_size)
        return [
            Weight("attn_q", queries, "attn.wq_du"),
            Weight("attn_k", keys, "attn.wk_dv"),
            Weight("attn_v", keys, "attn.wv_dv"),
            Weight("attn_gate", queries, "attn.gate_attn"),
            Weight("attn_rel", (count * self.relative_size, self.width), "attn.wr_du"),
            Weight("attn_sink_proj", (count, self.width), "attn.attn_sink_proj"),
            Weight("attn_output", queries[::-1], "attn.wo_ud"),
            Weight("attn_q_clip", (count, size), "attn.q_l2_clip", hf_suffix=".scale"),
            Weight(
                "attn_rel_clip", (count, self.relative_size), "attn.rel_l2_clip", hf_suffix=".scale"
            ),
            Weight("attn_rel_bias", table, "attn.rel_logits_proj", TRANSPOSED, hf_suffix=".proj"),
            *self._smoothing_weights("k"),
            *self._smoothing_weights("v"),
        ]

    def _asking(self, x: Node, role: str, limit: float, w: Weights) -> Node:
        """The queries, or what they weigh the distances by."""
        gains = w.values(f"attn_{role}_clip")
        scaled = ops.Gain(x @ w[f"attn_{role}"], gains.ravel())
        clipped = ops.ClipLength(scaled, gains.shape[1], limit)
        return clipped if self.window else ops.SmoothTemperature(clipped, *self.temperature)

    def _smoothed(self, x: Node, role: str, w: Weights) -> Node:
        own_taps = None if self.window else x @ w[f"attn_{role}_conv_proj"]
        return self._smoothing(role).smoothed(x @ w[f"attn_{role}"], w, own_taps)

    def attend(self, x: Node, for_keys: Node, for_values: Node, w: Weights) -> Node:
        size = self.heads.size
        attention = ops.Attention(
            w.name("Qcur", self._asking(x, "q", self.limit, w)),
            w.name("Kcur", ops.ClipLength(self._smoothed(for_keys, "k", w), size, self.limit)),
            w.name("Vcur", UnlearnedRmsNorm(size, self.eps)(self._smoothed(for_values, "v", w), w)),
            size,
            size**-0.5,
            self.window,
            sinks=x @ w["attn_sink_proj"],
            relative=self._asking(x, "rel", self.relative_limit, w),
            by_distance=w.values("attn_rel_bias").T,
        )
        return ops.Gate(w.name("kqv_out", attention), x @ w["attn_gate"]) @ w["attn_output"]


@dataclass(frozen=True, kw_only=True)
class AlternatingExperts(Experts):
    """A folder has each expert's gate and up rows by turns."""

    def packings(self) -> list[Packing]:
        plain = self.stacked()
        rows = 2 * self.hidden

        def unpack(stacks: Tensors) -> Tensors:
            pairs = (
                [rows_of(each, range(first, rows, 2)) for first in (0, 1)]
                for each in unstack(stacks[0])
            )
            return plain.unpack([stack([fused(pair) for pair in pairs]), stacks[1]])

        def pack(stacks: Tensors) -> Tensors:
            assert plain.pack
            both, down = plain.pack(stacks)
            halves = (range(self.hidden), range(self.hidden, rows))
            pairs = ([rows_of(each, half) for half in halves] for each in unstack(both))
            return [stack([interleaved(*pair) for pair in pairs]), down]

        names = ("mlp.experts.w13_weight", "mlp.experts.w2_weight")
        return [Packing(plain.ours, dict(zip(names, plain.theirs.values())), unpack, pack), plain]


@dataclass(frozen=True, kw_only=True)
class RecallingBlock(Composite):
    """Layers go in groups, each of which starts a stream of its own.

    A module's input is an attention over that stream and those of the earlier groups.
    """

    starts_group: bool
    input_norms: tuple[RmsNorm, ...]  # one, or one each for the queries, keys and values
    attention: RelativeAttention
    after_attention: Smoothing
    ffn_norm: RmsNorm
    experts: Experts
    after_experts: Smoothing

    def weights(self) -> list[Weight]:
        return [*(norm.gain for norm in self.input_norms), *super().weights()]

    def __call__(self, x: Node, w: Weights) -> Node:
        history = w.layer(w.index - 1).node(HISTORY) if w.index else None
        states = with_latest(history, x, w)
        inputs = recalled(states, "attn_res_query", w) if history else [x] * len(self.input_norms)
        normed = [norm(each, w) for norm, each in zip(self.input_norms, inputs)]
        for_queries, for_keys, for_values = normed * (3 // len(normed))
        mixed = self.attention.attend(w.name("attn_norm", for_queries), for_keys, for_values, w)
        mixed = w.name("attn_out", self.after_attention(mixed, w))
        if self.starts_group or not history:
            history = states
            stream = mixed
        else:
            stream = x + mixed
        states = with_latest(w.name(HISTORY, history), w.name("ffn_inp", stream), w)
        (for_experts,) = recalled(states, "ffn_res_query", w)
        fed = self.experts(w.name("ffn_norm", self.ffn_norm(for_experts, w)), w)
        return stream + w.name("ffn_out", self.after_experts(fed, w))


@dataclass(frozen=True)
class FinalRecall(Composite):
    norm: RmsNorm
    last_layer: int

    def __call__(self, x: Node, w: Weights) -> Node:
        states = with_latest(w.layer(self.last_layer).node(HISTORY), x, w)
        (result,) = recalled(states, "output_res_query", w)
        return self.norm(result, w)
