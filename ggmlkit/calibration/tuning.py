"""Tuning the scales end to end.

The codes stay. Each row of a rounded matrix gets a factor, which follows the gradient of the head's
distance from the original's answers, by Adam's rule. At the end it goes into the row's scales.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.sources import Computed
from ..graph.ops import MatMul, Node
from ..inference import Model
from ..quant import F32, Array, Bytes, CodedType
from ..translation import build_graph, head_of
from .backward import Backward, layers_of
from .rounding import can_stretch
from .saved import Saved
from .scratch import Scratch
from .student import Calibrated

SEQUENCES_IN_STEP = 4
FIRST_STEP = 0.004  # times the matrix's relative error. The steps fall from there to nothing
GRADIENT_DECAY = 0.7
SQUARE_DECAY = 0.95


def _times(matrix: Tensor, factors: Array) -> Tensor:
    """In floats, and with the factors as they are when it is read."""

    def rows(start: int, stop: int) -> Bytes:
        return F32.encode(matrix.rows(start, stop) * factors[start:stop, None])

    return replace(matrix, storage=F32, source=Computed(len(factors), rows))


def _stretched(matrix: Tensor, factors: Array) -> Tensor:
    kind = matrix.storage
    assert isinstance(kind, CodedType)

    def rows(start: int, stop: int) -> Bytes:
        blocks = kind.layout.unpack(matrix.raw(start, stop))
        by_block = np.repeat(factors[start:stop], matrix.width // kind.block)[:, None, None]
        d = kind.layout.as_stored(blocks.d * by_block)
        m = None if blocks.m is None else kind.layout.as_stored(blocks.m * by_block)
        return kind.layout.pack(blocks._replace(d=d, m=m)).reshape(stop - start, -1)

    return replace(matrix, source=Computed(len(factors), rows))


def _tunable(original: Checkpoint, rounded: Mapping[str, Tensor]) -> list[str]:
    """An expert and a row of the head each serve too few tokens."""
    *layers, _ = layers_of(build_graph(original))
    dense = {node.weight for layer in layers for node in layer.nodes if isinstance(node, MatMul)}
    return [
        name
        for name, matrix in rounded.items()
        if original.tensors[name] in dense
        and isinstance(matrix.storage, CodedType)
        and can_stretch(matrix.storage)
    ]


class Tuning:
    def __init__(
        self, original: Checkpoint, calibrated: Calibrated, scratch: Scratch, threads: int
    ) -> None:
        self._calibrated = calibrated
        self._scratch = scratch
        self._threads = threads
        self._teacher = Model(original, threads=threads)
        self._head = head_of(original)
        rounded = calibrated.tensors
        # For each matrix [3, row]: its factors, and the means of their gradients and its squares.
        self._state = {
            name: np.outer([1, 0, 0], np.ones(rounded[name].shape[0])).astype(np.float32)
            for name in _tunable(original, rounded)
        }
        scaled = {name: _times(rounded[name], state[0]) for name, state in self._state.items()}
        self._graph = build_graph(original.replace(tensors=rounded | scaled))
        self._names = {matrix: name for name, matrix in scaled.items()}

    def _gradients(self, sequences: Array) -> dict[str, Array]:
        """At the factors."""
        references = self._scratch.borrow((sequences.size, self._teacher.width))
        for answers, tokens in zip(np.split(references, len(sequences)), sequences):
            answers[:] = self._teacher.rows(tokens)

        def seed(rows: slice, answers: Array) -> Array:
            return self._head.gradient(references[rows], answers)

        def measure(_: slice, node: Node, g: Array, y: Mapping[Node, Array]) -> dict[str, Array]:
            if not isinstance(node, MatMul) or node.weight not in self._names:
                return {}
            return {self._names[node.weight]: np.einsum("tr,tr->r", g, y[node])}

        backward = Backward(self._graph, sequences, self._scratch, self._threads)
        for number in range(len(backward.layers) - 1):
            backward.forward(number)
        gradients = {name: np.zeros_like(state[0]) for name, state in self._state.items()}
        for number in reversed(range(len(backward.layers))):
            for (_, name), gradient in backward.backward(number, seed, measure).items():
                gradients[name] += gradient
        self._scratch.give_back(references)
        return gradients

    def _step(self, sequences: Array, number: int, steps: int) -> None:
        for name, gradient in self._gradients(sequences).items():
            factors, mean, square = self._state[name]
            # The first steps take a plain mean, so that the zeros before them do not count.
            mean += (gradient - mean) * max(1 - GRADIENT_DECAY, 1 / (number + 1))
            square += (gradient**2 - square) * max(1 - SQUARE_DECAY, 1 / (number + 1))
            size = FIRST_STEP * self._calibrated.errors[name] * (1 - number / steps)
            factors -= size * mean / (np.sqrt(square) + 1e-20)

    def run(self, sequences: Array, saved: Saved, advance: Callable[[int], object]) -> Calibrated:
        """On sequences that the rounding has not seen. `advance` is told of each step."""
        steps = len(sequences) // SEQUENCES_IN_STEP
        record = saved.load("state")
        done = int(record.pop("steps", 0)) if self._state else steps
        for name, state in record.items():
            self._state[name][:] = state
        advance(done)
        for number in range(done, steps):
            self._step(sequences[number::steps], number, steps)
            saved.save("state", {"steps": np.array(number + 1), **self._state})
            advance(1)
        rounded = self._calibrated.tensors
        tuned = {name: _stretched(rounded[name], state[0]) for name, state in self._state.items()}
        return replace(self._calibrated, tensors=rounded | tuned)
