"""A graph bound to buffers and kernels, as programs that the jit backend runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import Tensor
from ..graph import ops
from ..graph.cache import UNBOUNDED, ring_size
from ..graph.structure import Graph
from ..quant import Array
from .compiler.control import ceil_div
from .compiler.isa import host
from .compiler.routines import Emitter, kernel
from .kernels import activations, attention, experts, indexer, matmul, panels, recurrence, tiles
from .kernels.unpacking import Weights
from .placement import Patch
from .runtime.program import Program, aligned_zeros
from .token_steps import TOKEN_STEPS

TOKENS_PER_TASK = 8
_NO_VALUES = np.empty(0, np.float32)
_NO_COLUMNS = np.empty((0, 0), np.float32)


def has_kernels(node: ops.Node) -> bool:
    return isinstance(node, ops.Product) and Weights(node.weight.storage).has_kernels


def _plane_table(patch: Patch) -> Array:
    return np.array([(plane.ctypes.data, plane.strides[0]) for plane in patch.planes], np.int64)


class Sizes(NamedTuple):
    """The most tokens that a binding takes."""

    rows: int
    outputs: int  # whose logits are wanted
    batch: int  # in any binding of this backend
    several_sequences: bool  # with one token each


class _Product(NamedTuple):
    node: ops.MatMul
    patch: Patch
    way: matmul.Arithmetic

    @property
    def wanted_input(self) -> tuple[int, int, activations.Form] | None:
        """Which columns of the input it takes in another form than floats, and in which.

        Products with the same form share them.
        """
        return self.way.form and (self.patch.column, self.patch.width, self.way.form)


class Binding:
    """A graph as stages for batches of some size.

    A node without a kernel is a stage that NumPy runs.
    """

    def __init__(
        self, graph: Graph, sizes: Sizes, cache_type: str, patches: Callable[[Tensor], list[Patch]]
    ) -> None:
        self.graph = graph
        self.sizes = sizes
        self.cache_type = cache_type
        self._patches = patches
        # An embedder reads many texts, and no later token hangs on its last digits.
        self._is_exact = not any(isinstance(node, ops.PoolTexts) for node in graph.nodes)
        self.stages: list[Program | ops.Node] = []
        self.buffers: dict[ops.Node, Array] = {}
        self.outputs_only: set[ops.Node] = set()
        self._free: dict[int, list[Array]] = defaultdict(list)
        # Inputs first, to leave one program.
        ordered = sorted(graph.nodes, key=lambda node: bool(node.inputs))
        for _, nodes in groupby(ordered, lambda node: node.inputs if has_kernels(node) else node):
            self._bind(*nodes)

    def _buffer(self, width: int) -> Array:
        if self._free[width]:
            return self._free[width].pop()
        return aligned_zeros((self.sizes.rows, width))

    def _bind(self, node: ops.Node, *siblings: ops.Node) -> None:
        """Siblings are products of one input, such as Q, K and V."""
        nodes = (node, *siblings)
        inputs = [self.buffers[source] for source in node.inputs]
        if isinstance(node, ops.Outputs) or self.outputs_only.intersection(node.inputs):
            self.outputs_only.update(nodes)
        self.buffers |= {each: self._buffer(each.width) for each in nodes}
        if has_kernels(node) and isinstance(node, ops.ExpertMatMul):
            self._expert_products(
                [each for each in nodes if isinstance(each, ops.ExpertMatMul)], *inputs
            )
        elif has_kernels(node):
            self._products([each for each in nodes if isinstance(each, ops.MatMul)], *inputs)
        elif isinstance(node, ops.Attention):
            self._attention(node, self.buffers[node], *inputs[:3])
        elif isinstance(node, ops.ChooseBlocks):
            self._indexer(node, self.buffers[node], *inputs)
        elif isinstance(node, ops.Recurrent):
            self._recurrence(node, self.buffers[node], *inputs)
        elif type(node) in TOKEN_STEPS:
            step, fields = TOKEN_STEPS[type(node)]
            values = [getattr(node, field) for field in fields]
            values = [_NO_VALUES if value is None else value for value in values]
            self._add(node, step, self.buffers[node], *inputs, *values)
        else:
            self.stages.append(node)
        # Outputs reads other tokens' rows, which a later step of the same phase must not overwrite.
        if not isinstance(node, ops.Outputs):
            self._release_inputs(nodes)

    def _release_inputs(self, nodes: Sequence[ops.Node]) -> None:
        for source in dict.fromkeys(nodes[0].inputs):
            is_output = source in self.graph.outputs.values()
            if self.graph.last_readers[source] in nodes and not is_output:
                self._release(self.buffers[source])

    def _release(self, buffer: Array) -> None:
        self._free[buffer.shape[1]].append(buffer)

    @property
    def _program(self) -> Program:
        if not isinstance(last := self.stages[-1], Program):
            last = Program()
            self.stages.append(last)
        return last

    def _tokens(self, node: ops.Node) -> int:
        return self.sizes.outputs if node in self.outputs_only else self.sizes.rows

    def _add(self, node: ops.Node, function: Emitter, *arguments: Any, **split: Any) -> None:
        split = split or {
            "tokens_per_task": 1 if self._tokens(node) <= matmul.FEW else TOKENS_PER_TASK
        }
        self._program.add(function, *arguments, **split, outputs_only=node in self.outputs_only)

    def _arithmetic(self, node: ops.MatMul, patch: Patch) -> matmul.Arithmetic:
        tokens = self._tokens(node)
        return matmul.Arithmetic.of(patch.weights, patch.width, tokens, exact=self._is_exact)

    def _products(self, nodes: list[ops.MatMul], x: Array) -> None:
        """Patches that start at one column run side by side.

        Those of later columns add to their sums.
        """
        found = [
            _Product(node, patch, self._arithmetic(node, patch))
            for node in nodes
            for patch in self._patches(node.weight)
        ]
        forms = dict.fromkeys(product.wanted_input for product in found if product.wanted_input)
        inputs = {form: self._in_form(nodes[0], x, *form) for form in forms}
        for column in sorted({product.patch.column for product in found}):
            for n, product in enumerate(
                product for product in found if product.patch.column == column
            ):
                self._multiply(
                    product,
                    inputs[product.wanted_input] if product.wanted_input else x[:, column:],
                    beside=n > 0,
                )
        for buffer in inputs.values():
            self._release(buffer)

    def _multiply(self, product: _Product, x: Array, *, beside: bool) -> None:
        node, patch, way = product
        table = _plane_table(patch)
        rows = len(patch.planes[0])
        self._add(
            node, way.step, self.buffers[node], patch.row, patch.row_order, patch.column > 0,
            table.ctypes.data, rows, way.rows_per_piece, x.ctypes.data, x.strides[0], patch.width,
            *way.kernels, pieces=ceil_div(rows, way.rows_per_piece), beside=beside,
        )  # fmt: skip
        self._program.keep(patch.planes, table, x)

    def _in_form(
        self,
        node: ops.Node,
        x: Array,
        column: int,
        width: int,
        form: activations.Form,
        slots: int = 1,
    ) -> Array:
        out = self._buffer(slots * activations.row_bytes(width, form.code_size) // 4)
        self._add(node, activations.quantise, form, out, x, column, width, slots)
        return out

    def _expert_products(self, nodes: list[ops.ExpertMatMul], x: Array, route: Array) -> None:
        # A few tokens go one by one, since each has its own experts.
        many = self._tokens(nodes[0]) > matmul.FEW
        width = nodes[0].weight.width
        slots = nodes[0].slots_in
        tokens = self._tokens(nodes[0]) if many else 1
        ways = [
            matmul.Arithmetic.of(self._patches(node.weight)[0].weights, width, tokens)
            for node in nodes
        ]
        forms = dict.fromkeys(way.form for way in ways if way.form)
        inputs = {form: self._in_form(nodes[0], x, 0, width, form, slots) for form in forms}
        for n, (node, way) in enumerate(zip(nodes, ways)):
            matrices = self._patches(node.weight)
            tables = [_plane_table(patch) for patch in matrices]
            addresses = np.array([table.ctypes.data for table in tables], np.int64)
            if many:
                step: Emitter = experts.multiply_gathered
                pieces = len(matrices) * ceil_div(node.weight.shape[1], experts.ROWS)
            else:
                step = experts.multiply_chosen
                pieces = node.used * ceil_div(node.weight.shape[1], way.rows_per_piece)
            self._add(
                node, step, self.buffers[node], route, addresses,
                inputs[way.form] if way.form else x, slots, width, way.rows_per_piece, *way.kernels,
                pieces=pieces, beside=n > 0,
            )  # fmt: skip
            self._program.keep(matrices, tables)
        for buffer in inputs.values():
            self._release(buffer)

    def _buffer_of(self, node: ops.Node | None) -> Array:
        return _NO_COLUMNS if node is None else self.buffers[node]

    def _recurrence(self, node: ops.Recurrent, *buffers: Array) -> None:
        state = self.graph.states[node]
        if isinstance(node, ops.Convolution):
            columns = node.width // node.heads if node.own_taps else recurrence.COLUMNS
            bias = np.zeros(node.width, np.float32) if node.bias is None else node.bias
            self._add(
                node, recurrence.convolve, *buffers[:2], self._buffer_of(node.own_taps), node.taps,
                bias, node.activated, node.dilation, node.own_taps is not None, columns, state,
                pieces=ceil_div(node.width, columns),
            )  # fmt: skip
        elif isinstance(node, ops.DeltaRule):
            keys = node.key_heads, node.key_size, node.grouped
            self._add(
                node, recurrence.delta_rule, *buffers, node.rates, *keys, state,
                pieces=len(node.rates),
            )  # fmt: skip
        else:
            assert isinstance(node, ops.Scan), "each recurrent op needs a step"
            self._add(
                node, recurrence.scan, *buffers, node.rates, node.skips, node.groups,
                node.state_size, node.least_step, node.greatest_step, state, pieces=len(node.rates),
            )  # fmt: skip

    def _indexer(self, node: ops.ChooseBlocks, out: Array, q: Array, k: Array) -> None:
        cache = self.cache_type, self.graph.layers[node], node.block
        tile = kernel(tiles.tile_float, self.cache_type)
        self._add(node, indexer.remember, k, *cache, pieces=1, tokens_per_task=1)
        self._add(
            node, indexer.choose, out, q, *cache, node.head_size, tile, pieces=1, tokens_per_task=1
        )

    def _score_terms(self, node: ops.Attention) -> tuple[object, ...]:
        slopes = np.zeros(node.heads, np.float32) if node.slopes is None else node.slopes
        by_distance = _NO_COLUMNS if node.by_distance is None else node.by_distance[:, ::-1].copy()
        return (
            abs(node.cap or 0), slopes, self._buffer_of(node.sinks), self._buffer_of(node.relative),
            by_distance, self._buffer_of(node.chosen), node.block, self._buffer_of(node.bounds),
        )  # fmt: skip

    def _attention(self, node: ops.Attention, out: Array, q: Array, k: Array, v: Array) -> None:
        few = self.sizes.rows <= matmul.FEW
        parts = ceil_div(attention.PIECES, node.kv_heads) if few else 1
        layer = (
            self.graph.layers[node], ring_size(node, self.sizes.batch), node.head_size,
            node.value_size, node.window or UNBOUNDED, node.chunked, parts,
        )  # fmt: skip
        cache = self.cache_type, node.is_latent, layer
        scoring = node.heads // node.kv_heads, node.scale, self._score_terms(node)
        partials = self._buffer(node.heads * parts * (node.value_size + 2))
        pieces = node.kv_heads * parts
        # A task is of one sequence. Where it has all its new tokens, it goes straight on from
        # storing to attending.
        if self.sizes.several_sequences or few:
            writing = reading = 1 if self.sizes.several_sequences else matmul.FEW
        else:
            writing = panels.panel_lanes(host())
            reading = attention.QUERIES
        writes = node in self.graph.cache_writers or not node.is_kept
        if writes:
            self._add(
                node, attention.remember, k, v, *cache, pieces=pieces, tokens_per_task=writing
            )
        self._add(
            node, attention.attend, partials, q, *cache, *scoring,
            kernel(tiles.tile_float, self.cache_type), pieces=pieces, tokens_per_task=reading,
            after=writes and (self.sizes.several_sequences or few),
        )  # fmt: skip
        self._add(node, attention.merge, out, partials, layer)
        self._release(partials)
