"""An embedder or a reranker on a backend: from texts to a vector or a score for each."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from ..arguments import require
from ..checkpoint import Checkpoint
from ..errors import UsageError
from ..graph import Graph
from ..graph.backend import Backend
from ..graph.batch import POSITIONS, inputs_of
from ..nn.embedder import Embedder
from ..quant import Array, Floats
from ..text.framing import Framed, Framing
from ..text.tokenizer import Tokenizer
from .packing import Packer, in_batches
from .runner import as_run, side_by_side
from .whole import WholeRunner

TEXTS_AT_ONCE = 256  # that the tokenizer is given
_log = logging.getLogger("ggmlkit")


class Embedding:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Embedder,
        graph: Graph,
        backend: str,
        threads: int,
        batch_size: int,
    ) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.packer = Packer(checkpoint, config)
        self.width = sum(node.width for node in graph.outputs.values())
        self._runner = WholeRunner(as_run(graph), backend, threads, batch_size)
        self._batch_size = batch_size

    @property
    def backend(self) -> Backend:
        return self._runner.backend

    @property
    def tokenizer(self) -> Tokenizer:
        return self.packer.tokenizer

    def rows(self, packed: Array) -> Floats:
        """One for each token."""
        return side_by_side(self._runner.run(inputs_of(packed)), self.checkpoint)

    def require_task(self, *, ranks: bool) -> None:
        name = self.checkpoint.name
        if not self.config.pooling:
            raise UsageError(
                f"{name} has no pooling, so it gives a vector for each token and none for a text. "
                "Use a model that was trained to embed, or choose one with --set pooling=mean."
            )
        if ranks and not self.config.ranks:
            raise UsageError(f"{name} is an embedder, and no reranker. Use --embed.")
        if self.config.ranks and not ranks:
            raise UsageError(f"{name} is a reranker, and gives no vectors. Use --rerank.")

    def _framed(
        self, texts: Iterable[str], query: str | None, framing: Framing
    ) -> Iterator[Framed]:
        remaining = (require("a text", text, str) for text in texts)
        count = cut = 0
        while some := list(islice(remaining, TEXTS_AT_ONCE)):
            framed = framing.singles(some) if query is None else framing.pairs(query, some)
            count += len(framed)
            cut += sum(each.was_cut for each in framed)
            yield from framed
        if cut:
            _log.info(
                "the model's limit of %s tokens cut %s of %s texts short.",
                *(f"{number:,}" for number in (framing.limit, cut, count)),
            )

    def answers(self, texts: Iterable[str], query: str | None, prompt: str) -> Iterator[Floats]:
        """A row for each text, some at a time. With a `query`, each is scored against that."""
        framing = self.packer.framing(prompt)
        for batch in in_batches(self._framed(texts, query, framing), self._batch_size):
            packed = self.packer.packed(batch, framing.prompt_length)
            yield self.rows(packed)[packed[POSITIONS] == 0]

    def all_answers(self, texts: Iterable[str], query: str | None, prompt: str) -> Floats:
        none = np.empty((0, self.width), np.float32)
        return np.concatenate([none, *self.answers(texts, query, prompt)])
