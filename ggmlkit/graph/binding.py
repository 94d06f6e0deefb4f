"""A graph bound to buffers and kernels, as programs that the jit backend runs."""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..kernels import attention, experts, matmul, products, recurrence, steps
from ..kernels.compiler import kernel
from ..kernels.isa import host
from ..kernels.program import Program, aligned_zeros
from ..kernels.unpacking import Weights
from ..quant import Array
from ..registry import Tensor
from . import ops
from .cache import UNBOUNDED, ring_size
from .placement import Patch
from .structure import Graph

FEW = 4  # tokens, up to which unpacking weights into panels does not pay
TOKENS_PER_TASK = 8

# Each op's step, and the fields of the node that follow the buffers among its arguments.
_STEPS: dict[type[ops.Node], tuple[Callable[..., None], tuple[str, ...]]] = {
    ops.AddPositions: (steps.add_positions, ("table",)),
    ops.Bias: (steps.add_bias, ("bias",)),
    ops.Gain: (steps.multiply_by_gain, ("gain",)),
    ops.Slice: (steps.columns, ("start", "count")),
    ops.RmsNorm: (steps.rms_norm, ("gain", "eps")),
    ops.LayerNorm: (steps.layer_norm, ("gain", "bias", "eps")),
    ops.Rope: (steps.rope, ("head_size", "halves")),
    ops.Scale: (steps.scale, ("factor",)),
    ops.Temperature: (steps.temperature, ("strength", "period")),
    ops.Clamp: (steps.clamp, ("limit",)),
    ops.Gelu: (steps.gelu, ("exact",)),
    ops.GeGlu: (steps.geglu, ("exact",)),
    ops.Mix: (steps.mix, ("x_share", "y_share")),
    ops.SwiGlu: (steps.swiglu, ()),
    ops.ClampedSwiGlu: (steps.clamped_swiglu, ("slope", "limit")),
    ops.Gate: (steps.sigmoid_gate, ()),
    ops.Route: (experts.route, ("normalised", "gains")),
    ops.ExpertBias: (experts.add_biases, ("biases",)),
    ops.Combine: (experts.combine, ()),
    ops.ReluSquared: (steps.relu_squared, ()),
    ops.GatedAdd: (steps.gated_add, ("gates", "gain")),
    ops.SoftCap: (steps.soft_cap, ("cap",)),
    ops.Outputs: (steps.outputs, ()),
}


def panel_lanes() -> int:
    return products.tile_shape(host(), int8=False)[0] * host().lanes


def _has_kernels(node: ops.Node) -> bool:
    return isinstance(node, ops.Product) and Weights(node.weight.storage).has_kernels


def _plane_table(patch: Patch) -> Array:
    return np.array([(plane.ctypes.data, plane.strides[0]) for plane in patch.planes], np.int64)


class Sizes(NamedTuple):
    """The most tokens that a binding takes."""

    rows: int
    outputs: int  # whose logits are wanted
    batch: int  # in any binding of this backend
    abreast: bool


class _Product(NamedTuple):
    node: ops.MatMul
    patch: Patch
    way: matmul.Arithmetic

    @classmethod
    def of(cls, node: ops.MatMul, patch: Patch, *, many: bool) -> "_Product":
        return cls(node, patch, matmul.Arithmetic.of(patch.weights, patch.width, many=many))

    @property
    def int8_form(self) -> tuple[int, int, int, str] | None:
        """Which columns of the input it takes as int8, and how. Products with the same form share them."""
        return self.way.int8_form and (self.patch.column, self.patch.width, *self.way.int8_form)


class Binding:
    """A graph as stages for batches of some size. A node without a kernel is a stage that NumPy runs."""

    def __init__(self, graph: Graph, sizes: Sizes, cache_type: str, patches: Callable[[Tensor], list[Patch]]) -> None:
        self.graph, self.sizes, self.cache_type = graph, sizes, cache_type
        self._patches = patches
        self.stages: list[Program | ops.Node] = []
        self.buffers: dict[ops.Node, Array] = {}
        self.outputs_only: set[ops.Node] = set()
        self._free: dict[object, list[Array]] = defaultdict(list)
        ordered = sorted(graph.nodes, key=lambda node: bool(node.inputs))  # inputs first, to leave one program
        for _, nodes in groupby(ordered, lambda node: node.inputs if _has_kernels(node) else node):
            self._bind(*nodes)

    def _buffer(self, width: int, dtype: Any = np.float32) -> Array:
        free = self._free[width, np.dtype(dtype)]
        return free.pop() if free else aligned_zeros((self.sizes.rows, width), dtype)

    def _bind(self, node: ops.Node, *siblings: ops.Node) -> None:
        """Siblings are products of one input, such as Q, K and V."""
        nodes, inputs = (node, *siblings), [self.buffers[source] for source in node.inputs]
        if isinstance(node, ops.Outputs) or self.outputs_only.intersection(node.inputs):
            self.outputs_only.update(nodes)
        self.buffers |= {each: self._buffer(each.width) for each in nodes}
        if _has_kernels(node) and isinstance(node, ops.ExpertMatMul):
            self._expert_products([each for each in nodes if isinstance(each, ops.ExpertMatMul)], *inputs)
        elif _has_kernels(node):
            self._products([each for each in nodes if isinstance(each, ops.MatMul)], *inputs)
        elif isinstance(node, ops.Attention):
            self._attention(node, self.buffers[node], *inputs)
        elif isinstance(node, ops.Recurrent):
            self._recurrence(node, self.buffers[node], *inputs)
        elif type(node) in _STEPS:
            function, fields = _STEPS[type(node)]
            self._add(node, function, self.buffers[node], *inputs, *(getattr(node, field) for field in fields))
        else:
            self.stages.append(node)
        # Outputs reads other tokens' rows, which a later step of the same phase must not overwrite.
        for source in dict.fromkeys(() if isinstance(node, ops.Outputs) else node.inputs):
            if self.graph.last_readers[source] in nodes:
                self._release(self.buffers[source])

    def _release(self, buffer: Array) -> None:
        self._free[buffer.shape[1], buffer.dtype].append(buffer)

    @property
    def _program(self) -> Program:
        if not isinstance(last := self.stages[-1], Program):
            self.stages.append(last := Program())
        return last

    def _add(self, node: ops.Node, function: Callable[..., None], *arguments: Any, **split: Any) -> None:
        split = split or {"tokens_per_task": TOKENS_PER_TASK}
        self._program.add(function, *arguments, **split, outputs_only=node in self.outputs_only)

    def _products(self, nodes: list[ops.MatMul], x: Array) -> None:
        """Patches that start at one column run side by side. Those of later columns add to their sums."""
        tokens = self.sizes.outputs if nodes[0] in self.outputs_only else self.sizes.rows
        found = [_Product.of(node, patch, many=tokens > FEW) for node in nodes for patch in self._patches(node.weight)]
        forms = dict.fromkeys(product.int8_form for product in found if product.int8_form)
        int8 = {form: self._int8(nodes[0], x, *form) for form in forms}
        for column in sorted({product.patch.column for product in found}):
            for n, product in enumerate(product for product in found if product.patch.column == column):
                self._multiply(product, int8[product.int8_form] if product.int8_form else x[:, column:], beside=n > 0)
        for buffer in int8.values():
            self._release(buffer)

    def _multiply(self, product: _Product, x: Array, *, beside: bool) -> None:
        node, patch, way = product
        table, rows = _plane_table(patch), len(patch.planes[0])
        self._add(
            node, way.step, self.buffers[node], patch.row, patch.places, patch.column > 0, table, rows,
            way.rows_per_piece, x.ctypes.data, x.strides[0], patch.width, *way.kernels,
            pieces=-(-rows // way.rows_per_piece), beside=beside,
        )  # fmt: skip
        self._program.keep(patch.planes, x)

    def _int8(self, node: ops.Node, x: Array, column: int, width: int, group: int, order: str, slots: int = 1) -> Array:
        out = self._buffer(slots * matmul.int8_bytes(width), np.uint8)
        self._add(node, matmul.quantise, out, x, column, width, slots, kernel(products.quantise, group, order).address)
        return out

    def _expert_products(self, nodes: list[ops.ExpertMatMul], x: Array, route: Array) -> None:
        many = (self.sizes.outputs if nodes[0] in self.outputs_only else self.sizes.rows) > FEW
        width, slots = nodes[0].weight.width, nodes[0].slots_in
        ways = [matmul.Arithmetic.of(self._patches(node.weight)[0].weights, width, many=many) for node in nodes]
        forms = dict.fromkeys(way.int8_form for way in ways if way.int8_form)
        int8 = {form: self._int8(nodes[0], x, 0, width, *form, slots) for form in forms}
        for n, (node, way) in enumerate(zip(nodes, ways)):
            inputs, matrices = int8[way.int8_form] if way.int8_form else x.view(np.uint8), self._patches(node.weight)
            table = np.array([_plane_table(patch).ravel() for patch in matrices])
            step, rows_per_task = (
                (experts.multiply_gathered, experts.ROWS) if many else (experts.multiply_chosen, way.rows_per_piece)
            )
            self._add(
                node, step, self.buffers[node], route, table, inputs, slots, width, way.rows_per_piece, *way.kernels,
                pieces=(len(matrices) if many else node.used) * -(-node.weight.shape[1] // rows_per_task), beside=n > 0,
            )  # fmt: skip
            self._program.keep(matrices)
        for buffer in int8.values():
            self._release(buffer)

    def _recurrence(self, node: ops.Recurrent, *buffers: Array) -> None:
        state = self.graph.states[node]
        if isinstance(node, ops.Convolution):
            pieces = -(-node.width // recurrence.COLUMNS)
            self._add(node, recurrence.convolve, *buffers, node.taps, state, pieces=pieces)
        elif isinstance(node, ops.DeltaRule):
            fields = node.rates, node.key_heads, node.key_size
            self._add(node, recurrence.delta_rule, *buffers, *fields, state, pieces=len(node.rates))

    def _attention(self, node: ops.Attention, out: Array, q: Array, k: Array, v: Array) -> None:
        item = 4 if self.cache_type == "f32" else 2
        cache = (self.graph.layers[node], ring_size(node, self.sizes.batch), node.head_size, panel_lanes(), item)
        tile, sharing = kernel(products.tile_float, self.cache_type).address, node.q.width // node.k.width
        by_head = (np.empty(0, np.float32) if each is None else each for each in (node.slopes, node.sinks))
        scoring = (node.window or UNBOUNDED, float(node.scale), float(node.cap or 0), *by_head)
        writes = node in self.graph.cache_writers
        # Where one task has all of a sequence's new tokens, it can go straight on to attend.
        in_one_task = writes and (self.sizes.abreast or self.sizes.rows == FEW)
        writing, reading = (1, 1) if self.sizes.abreast else (panel_lanes(), attention.QUERIES)
        if writes:
            self._add(node, attention.remember, k, v, *cache, pieces=node.kv_heads, tokens_per_task=writing)
        self._add(
            node, attention.attend, out, q, *cache, sharing, *scoring, tile,
            pieces=node.kv_heads, tokens_per_task=reading, after=in_one_task,
        )  # fmt: skip
