"""A checkpoint's graph on a backend, with the checks that every run needs."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from .. import adapters
from ..arguments import token_ids
from ..checkpoint import Checkpoint
from ..errors import Error, listing
from ..graph import Batch, Graph
from ..graph.passes import with_rotated_inputs, with_scales_apart
from ..quant import Floats
from ..text.tokenizer import Tokenizer
from .backends import bind


class NotFiniteError(Error):
    """A model computed NaN or infinity."""


def as_run(graph: Graph) -> Graph:
    """With each matrix multiplied as it is stored."""
    return with_scales_apart(with_rotated_inputs(adapters.unmerged(graph)))


def side_by_side(outputs: Mapping[str, Floats], checkpoint: Checkpoint) -> Floats:
    first, *others = outputs.values()
    rows = np.concatenate([first, *others], axis=1) if others else first
    if not np.isfinite(rows).all():
        raise NotFiniteError(
            f"{checkpoint.name} computed NaN or infinity. Check its weights with "
            "`ggmlkit inspect --verify`; if they are sound, try --backend numpy, which is "
            "float32 throughout."
        )
    return rows


class Runner:
    """A token's result is one row, in which the graph's outputs lie side by side."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        graph: Graph,
        backend: str,
        threads: int,
        batch_size: int,
        *,
        picture_token: int | None = None,
        keeps_pictures_whole: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.graph = as_run(graph)
        self.threads = threads
        self.batch_size = batch_size
        self.backend = bind(self.graph, backend, threads, batch_size)
        self.picture_token = picture_token  # under which a picture's tokens are looked up
        self.keeps_pictures_whole = keeps_pictures_whole  # in one batch: its tokens see each other

    def ending_in(self, names: Iterable[str]) -> "Runner":
        """One whose outputs are those nodes."""
        graph = self.graph.ending_in(names)
        return Runner(self.checkpoint, graph, self.backend.name, self.threads, self.batch_size)

    @property
    def width(self) -> int:
        return sum(node.width for node in self.graph.outputs.values())

    @property
    def context_length(self) -> int:
        return int(self.checkpoint.config["context_length"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.require_vocabulary())

    def run(self, batch: Batch) -> Floats:
        return side_by_side(self.backend.run(batch), self.checkpoint)

    def valid_ids(self, tokens: Iterable[int]) -> list[int]:
        ids = token_ids(tokens)
        size = self.checkpoint.config["vocab_size"]
        wrong = [token for token in ids if not 0 <= token < size]
        if wrong:
            raise Error(
                f"there is no token {listing(wrong)} in a vocabulary of {size:,}. "
                f"Use ids from 0 to {size - 1}."
            )
        return ids

    def require_room(self, count: int) -> None:
        if count > self.context_length:
            raise Error(
                f"{count:,} tokens are too long for the model's context of "
                f"{self.context_length:,}. Shorten the text or, if the model was trained on more, "
                "say so with --set context_length=N."
            )
