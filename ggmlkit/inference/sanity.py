"""Whether a model still predicts plain text. Almost any misreading of a model ends that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..adapters.adapted import Adapted
from ..checkpoint import Checkpoint, Vocabulary
from ..checkpoint.rotation import Unrotated
from ..checkpoint.scaled import Scaled
from ..checkpoint.sources import Joined, Planes, Reordered, Source, Stored, Window
from ..errors import UnsupportedError
from ..graph import Graph
from ..graph.ops import Product
from ..host import is_worth_compiling
from ..text.excerpt import encode_excerpts
from ..text.sampling import log_softmax
from ..translation import build_graph, embedder_of
from .context import Context
from .embedding import Embedding
from .runner import NotFiniteError, Runner
from .searching import search_loss

TOKENS = 64
FEWEST_TOKENS = 16
MOST_LOGITS = 1 << 23  # so that a large vocabulary has fewer of the tokens scored
# A model that knows only how common each token is has about this share of a uniform guess's loss.
CHANCE_SHARE = 0.75
# A model of one narrow kind of text may do worse, and still knows the order of words. Shuffling
# costs a sound model over 3.5 nats, and a misread one 2 at most.
SHUFFLING_COST = 3.0
GUESS_SHARE = 0.5  # of a guess's loss in a search, which luck seldom reaches
# A vocabulary that is made for a language needs at most so many tokens for each one of English.
MOST_TOKENS_FOR_ONE = 1.3


@dataclass(frozen=True)
class Sanity:
    """In nats for each token."""

    skill: ClassVar[str] = "predicts plain text"

    loss: float
    chance: float
    picture_error: float | None = None  # of an mmproj, relative to what its source makes of one

    @property
    def predicts_text(self) -> bool:
        return self.loss < self.chance


class SearchSanity(Sanity):
    """Of an embedder or a reranker. Its loss is the logarithm of the right answer's place."""

    skill = "finds the answers to plain questions"


@cache
def _texts() -> list[str]:
    """A passage in English, code of about that length, and the passage in other languages."""
    return Path(__file__).with_name("plain_texts.txt").read_text("utf-8").strip().split("\n---\n")


def passages(vocabulary: Vocabulary) -> Iterator[list[int]]:
    """English, and then the other text that the vocabulary suits best, if it suits any."""
    (english,) = encode_excerpts(vocabulary, _texts()[:1])
    if len(english) < FEWEST_TOKENS:
        raise UnsupportedError("its vocabulary cannot spell plain text.")
    yield english
    code, *languages = encode_excerpts(vocabulary, _texts()[1:])
    language = _shortest(languages, vocabulary, len(english))
    best = language or _shortest([code, *languages], vocabulary, MOST_TOKENS_FOR_ONE * len(english))
    if best:
        yield best


def _shortest(texts: list[list[int]], vocabulary: Vocabulary, most: float) -> list[int]:
    known = [ids for ids in texts if vocabulary.unk not in ids[1:]]
    return min((ids for ids in known if FEWEST_TOKENS <= len(ids) <= most), key=len, default=[])


def _lies_in_file(source: Source) -> bool:
    match source:
        case Window():
            return _lies_in_file(source.whole)
        case Reordered():
            return _lies_in_file(source.original)
        case Joined():
            return all(map(_lies_in_file, source.parts))
        case Planes():
            return all(map(_lies_in_file, source.areas.values()))
        case Adapted() | Scaled() | Unrotated():
            return _lies_in_file(source.base.source)
    return isinstance(source, Stored)


def frugal_backend(graph: Graph) -> str:
    """Kernels would keep a copy of each matrix that they cannot read in place."""
    matrices = [node.weight for node in graph.nodes if isinstance(node, Product)]
    is_large = is_worth_compiling(sum(matrix.size for matrix in matrices))
    return "auto" if is_large and all(_lies_in_file(each.source) for each in matrices) else "numpy"


def _loss(runner: Runner, ids: list[int]) -> float:
    ids = ids[: min(TOKENS, runner.context_length) + 1]
    scored = min(len(ids) - 1, max(1, MOST_LOGITS // runner.width))
    try:
        rows = Context(runner).rows(ids[:-1], skip=len(ids) - 1 - scored)
        losses = [-log_softmax(row)[token] for row, token in zip(rows, ids[-scored:])]
    except NotFiniteError:
        return math.inf
    return float(np.mean(losses))


def _shuffled(ids: list[int]) -> list[int]:
    return [ids[0], *np.random.default_rng(0).permutation(ids[1 : TOKENS + 1]).tolist()]


def _of_search(embedding: Embedding) -> Sanity:
    if not embedding.config.pooling:
        raise UnsupportedError("it has no pooling.")
    try:
        loss, guess = search_loss(embedding)
    except NotFiniteError:
        return SearchSanity(math.inf, 1.0)
    return SearchSanity(loss, GUESS_SHARE * guess)


def measure(model: Checkpoint, threads: int) -> Sanity:
    """Of a canonical checkpoint that runs, and has a tokenizer."""
    graph = build_graph(model)
    config = embedder_of(model)
    if config:
        return _of_search(
            Embedding(model, config, graph, frugal_backend(graph), threads, 4 * TOKENS)
        )
    runner = Runner(model, graph, frugal_backend(graph), threads, TOKENS)
    uniform = math.log(runner.width)
    tried = []
    for ids in passages(model.require_vocabulary()):
        found = Sanity(_loss(runner, ids), CHANCE_SHARE * uniform)
        if found.chance <= found.loss < uniform:
            line = min(uniform, _loss(runner, _shuffled(ids)) - SHUFFLING_COST)
            found = Sanity(found.loss, max(found.chance, line))
        if found.predicts_text:
            return found
        tried.append(found)
    return tried[0]
