"""The texts to calibrate an embedder or a reranker on, which cannot write its own."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from ..checkpoint import TokenType, Vocabulary
from ..errors import Error
from ..inference.packing import Packer, prompt_of
from ..quant import Array
from ..text.framing import Framed, Framing
from .text import passages

QUERY_WORDS = 8
RANDOM_WORDS = (4, 40)
CHARACTERS_PER_TOKEN = 4


def _own_lines(text: str, most: int, length: int, random: np.random.Generator) -> list[str]:
    """From all over a user's text. A long line is cut into several."""
    size = CHARACTERS_PER_TOKEN * length
    lines = [line for line in text.split("\n") if line.strip()]
    pieces = [line[at : at + size] for line in lines for at in range(0, len(line), size)]
    return [pieces[index] for index in random.permutation(len(pieces))[:most]]


def _shipped(random: np.random.Generator) -> list[str]:
    """Each passage, and each of its sentences."""
    sentences = [each for text in passages() for each in re.split(r"(?<=[.?!]) |\n+", text)]
    texts = [*passages(), *(each for each in sentences if len(each.split()) > 2)]
    return [texts[index] for index in random.permutation(len(texts))]


def _random_words(vocabulary: Vocabulary, random: np.random.Generator) -> Iterator[str]:
    """They show a model the rest of its vocabulary."""
    ordinary = np.flatnonzero(np.equal(vocabulary.types, TokenType.NORMAL))
    while True:
        ids = random.choice(ordinary, random.integers(*RANDOM_WORDS)).tolist()
        yield b"".join(map(vocabulary.token_bytes, ids)).decode(errors="ignore")


def _framed(packer: Packer, framings: list[Framing], texts: Iterator[str]) -> Iterator[Framed]:
    """They take turns at the prompts. A reranker's query fits every other document."""
    query = ""
    for number, text in enumerate(texts):
        framing = framings[number % len(framings)]
        if not packer.config.ranks:
            yield from framing.singles([text])
            continue
        if number % 2 == 0:
            words = text.split()
            query = " ".join(words[len(words) // 3 :][:QUERY_WORDS])
        yield from framing.pairs(query, [text])


def _sequence(packer: Packer, texts: Iterator[Framed], length: int) -> Array:
    """The last text loses as many tokens before its end as it must."""
    chosen = []
    room = length
    while room:
        ids, types, _ = next(texts)
        if len(ids) > room:
            ids, types = (each[: room - 1] + each[-1:] for each in (ids, types))
        chosen.append(Framed(ids, types, was_cut=False))
        room -= max(1, len(ids))
    return packer.packed(chosen, 0)


def packed_sequences(packer: Packer, own_text: str | None, count: int, length: int) -> Array:
    """[count, length]. A user's lines come first, and others only where those run out."""
    random = np.random.default_rng(0)
    config = packer.config
    prompts = dict.fromkeys([prompt_of(config, None), *config.prompts.values()])
    framings = [packer.framing(prompt, min(length, config.most_tokens)) for prompt in prompts]
    own = _own_lines(own_text or "", count * length, length, random)
    if own_text is not None and not own:
        raise Error("the text to calibrate on is empty. Give some lines, or use --calibrate auto.")
    texts = chain(own, _shipped(random), _random_words(packer.vocabulary, random))
    framed = _framed(packer, framings, texts)
    sequences = np.stack([_sequence(packer, framed, length) for _ in range(count)])
    return sequences[random.permutation(count)]
