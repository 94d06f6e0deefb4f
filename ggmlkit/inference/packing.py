"""An embedder's texts as tokens that lie end to end."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from ..checkpoint import Checkpoint, Vocabulary
from ..errors import UsageError, listing
from ..graph.batch import COUNTS, PACKED, POSITIONS, TOKENS, TYPES
from ..nn.embedder import Embedder
from ..quant import Array
from ..text import frames, layouts
from ..text.framing import Framed, Framing, Templating
from ..text.tokenizer import Tokenizer

_NOTHING = Framed([0], [0], was_cut=False)  # stands for a text of no tokens, and is not pooled


def prompt_of(config: Embedder, name: str | None, prompt: str | None = None) -> str:
    if prompt is not None and name is not None:
        raise UsageError("a prompt and a prompt's name were given. Give one of them.")
    if prompt is not None:
        return prompt
    known = config.named_prompts
    name = config.default_prompt if name is None else name
    if name is not None and name not in known:
        raise UsageError(
            f"the model has no prompt named {name:.40}. Choose one of {listing(known, 40)}."
        )
    return "" if name is None else known[name]


class Packer:
    def __init__(self, model: Checkpoint, config: Embedder) -> None:
        self._model = model
        self.config = config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._model.require_vocabulary()

    def framing(self, prompt: str, limit: int | None = None) -> Framing:
        config = self.config
        vocabulary = self.vocabulary
        cutting = limit or config.most_tokens, config.keeps_end
        if not config.templated:
            frame = frames.pair(vocabulary) if config.ranks else frames.single(vocabulary)
            return Framing(self.tokenizer, frame, prompt, *cutting)
        if config.ranks:
            layout = layouts.of_pair(vocabulary, prompt, config.pair_layout)
        else:
            layout = layouts.of_template(vocabulary, ["user"], prompt)
        return Templating(self.tokenizer, (), "", *cutting, layout)

    def packed(self, texts: Sequence[Framed], prompt_length: int) -> Array:
        filled = [each if each.ids else _NOTHING for each in texts]
        lengths = np.array([len(each.ids) for each in filled])
        packed = np.empty(lengths.sum(), PACKED)
        packed[TOKENS] = list(chain.from_iterable(each.ids for each in filled))
        packed[TYPES] = list(chain.from_iterable(each.types for each in filled))
        packed[POSITIONS] = np.arange(len(packed)) - np.repeat(lengths.cumsum() - lengths, lengths)
        if self.config.as_config().get("token_type_count", 1) == 1:
            packed[TYPES] = 0
        counts = np.repeat([each is not _NOTHING for each in filled], lengths)
        if not self.config.pools_prompt:
            counts &= packed[POSITIONS] >= prompt_length
        padding = self.config.as_config().get("padding_id")
        if padding is not None:
            counts &= packed[TOKENS] != padding
        packed[COUNTS] = counts
        return packed


def in_batches(texts: Iterable[Framed], tokens: int) -> Iterator[list[Framed]]:
    """In their order. A text that is longer than a batch is one by itself."""
    batch: list[Framed] = []
    size = 0
    for text in texts:
        length = max(1, len(text.ids))
        if batch and size + length > tokens:
            yield batch
            batch = []
            size = 0
        batch.append(text)
        size += length
    if batch:
        yield batch
