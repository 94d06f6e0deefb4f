"""The two models, and what each computes on one sample. Only one runs at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...checkpoint import Checkpoint
from ...checkpoint.files import drop_mapped_pages
from ...graph import Graph
from ...graph.batch import PACKED, inputs_of
from ...inference.context import Context
from ...inference.runner import Runner, as_run, side_by_side
from ...inference.sanity import frugal_backend
from ...inference.whole import WholeRunner
from ...nn.heads import Head
from ...nn.transformer import LAYER_RESULT
from ...quant import Array, Floats
from ...text.excerpt import encode_excerpts
from ...translation import build_graph, embedder_of, head_of
from ..check import PASSAGES, TEXT
from ..outputs import Gaps
from ..searches import packed_samples
from ..vocabulary import can_encode

SAMPLE_TOKENS = 128
BATCH = 256
Values = dict[str, Floats]  # [tokens, width], by the name of a node


def relative_error(ours: Floats, theirs: Floats) -> float:
    """The mean over the tokens, since the first one's values can dwarf all others'."""
    sizes = np.maximum(np.linalg.norm(theirs, axis=1), 1e-30)
    return float(np.mean(np.linalg.norm(ours - theirs, axis=1) / sizes))


@dataclass
class Sides:
    model: Checkpoint
    reference: Checkpoint
    backend: str
    threads: int
    notes: list[str] = field(default_factory=list)

    @cached_property
    def head(self) -> Head:
        return head_of(self.reference)

    @cached_property
    def sample(self) -> Array:
        """Ids that both have, by the reference's tokenizer; or an embedder's packed texts."""
        if embedder_of(self.reference):
            return packed_samples(self.reference, [TEXT])[0]
        configs = self.model.config, self.reference.config
        length = min(SAMPLE_TOKENS, *(config["context_length"] for config in configs))
        size = min(config["vocab_size"] for config in configs)
        ids = []
        if can_encode(self.reference.vocabulary):
            text = f"{TEXT}\n\n{PASSAGES.read_text('utf-8')[: 4 * length]}"
            (ids,) = encode_excerpts(self.reference.require_vocabulary(), [text])
        filling = np.random.default_rng(0).integers(size, size=length).tolist()
        return np.array([*(token for token in ids if token < size), *filling][:length])

    def _backend_for(self, graph: Graph) -> str:
        return frugal_backend(graph) if self.backend == "auto" else self.backend

    @contextmanager
    def running(self, checkpoint: Checkpoint, graph: Graph | None = None) -> Iterator[Runner]:
        graph = graph or build_graph(checkpoint)
        try:
            yield Runner(checkpoint, graph, self._backend_for(graph), self.threads, BATCH)
        finally:
            drop_mapped_pages()

    def values(self, checkpoint: Checkpoint, sample: Array, graph: Graph) -> Values:
        """Of the outputs of a graph of that checkpoint."""
        if sample.dtype == PACKED:
            whole = WholeRunner(as_run(graph), self._backend_for(graph), self.threads)
            rows = side_by_side(whole.run(inputs_of(sample)), checkpoint)
        else:
            with self.running(checkpoint, graph) as runner:
                rows = Context(runner).feed_all(sample.tolist())
        ends = np.cumsum([node.width for node in graph.outputs.values()])
        return dict(zip(graph.outputs, np.split(rows, ends[:-1], axis=1)))

    def _layers_and_logits(self, checkpoint: Checkpoint) -> list[Floats]:
        graph = build_graph(checkpoint)
        layers = [f"{LAYER_RESULT}-{index}" for index in range(checkpoint.config["layer_count"])]
        return [
            *self.values(
                checkpoint, self.sample, graph.ending_in([*layers, *graph.outputs])
            ).values()
        ]

    @cached_property
    def _of_reference(self) -> list[Floats]:
        return self._layers_and_logits(self.reference)

    def distance(self, other: Checkpoint) -> tuple[float, tuple[float, ...]]:
        """From the reference: the mean loss by its head, and the error after each layer."""
        *their_layers, their_logits = self._of_reference
        *our_layers, our_logits = self._layers_and_logits(other)
        width = min(our_logits.shape[1], their_logits.shape[1])
        gaps = Gaps(self.reference)
        gaps.extend(their_logits[:, :width], our_logits[:, :width])
        return max(0.0, gaps.mean), tuple(map(relative_error, our_layers, their_layers))
