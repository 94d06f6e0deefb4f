"""The texts on which two embedders, or two rerankers, are compared."""

import numpy as np

from ..checkpoint import Checkpoint
from ..inference.packing import Packer
from ..inference.searching import samples
from ..quant import Array
from ..text.framing import Framed
from ..translation import embedder_of
from .vocabulary import can_encode

RANDOM_TEXTS = 8
RANDOM_LENGTH = 16


def packed_samples(model: Checkpoint, more: list[str]) -> list[Array]:
    """Without a tokenizer, they are of random ids."""
    config = embedder_of(model)
    assert config, "only an embedder takes packed texts"
    packer = Packer(model, config)
    if can_encode(model.vocabulary):
        return samples(packer, more)
    shape = RANDOM_TEXTS, min(RANDOM_LENGTH, config.most_tokens)
    texts = np.random.default_rng(0).integers(config.vocab_size, size=shape).tolist()
    return [packer.packed([Framed(ids, [0] * len(ids), was_cut=False) for ids in texts], 0)]


def are_packed_alike(wanted: list[Array], other: Checkpoint, more: list[str]) -> bool:
    return all(map(np.array_equal, wanted, packed_samples(other, more)))
