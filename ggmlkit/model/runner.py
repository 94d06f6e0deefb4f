"""A checkpoint's graph on a backend, with the checks that every run needs."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from .. import adapters, graph
from ..arguments import token_ids
from ..errors import Error, listing
from ..graph.backend import Batch
from ..quant import Floats
from ..registry import Checkpoint
from ..text.tokenizer import Tokenizer


class Runner:
    def __init__(self, checkpoint: Checkpoint, forward: graph.Graph, backend: str, threads: int, batch: int) -> None:
        self.checkpoint = checkpoint
        self._graph, self._threads, self._batch = adapters.unmerged(forward), threads, batch
        self._backend = graph.bind(self._graph, backend, threads, batch)

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def context_length(self) -> int:
        return int(self.checkpoint.config["context_length"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.require_vocabulary())

    def _run(self, batch: Batch) -> Floats:
        logits = self._backend.run(batch)
        if not np.isfinite(logits).all():
            raise Error(
                f"{self.checkpoint.name} computed NaN or infinity. Check its weights with `ggmlkit inspect "
                "--verify`; if they are sound, try --backend numpy, which is float32 throughout."
            )
        return logits

    def _checked(self, tokens: Iterable[int]) -> list[int]:
        ids, size = token_ids(tokens), self.checkpoint.config["vocab_size"]
        if wrong := [token for token in ids if not 0 <= token < size]:
            raise Error(
                f"there is no token {listing(wrong)} in a vocabulary of {size:,}. Use ids from 0 to {size - 1}."
            )
        return ids

    def _require_room(self, count: int) -> None:
        if count > self.context_length:
            raise Error(
                f"{count:,} tokens are too long for the model's context of {self.context_length:,}. Shorten the "
                "text or, if the model was trained on more, say so with --set context_length=N."
            )
