"""The sequences to calibrate on.

Narrow text overfits, and the model's own samples do not, so some are always there. Half of those
go on from a passage in openings.txt.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint, TokenType, Vocabulary
from ..errors import Error, UnsupportedError
from ..graph import Graph
from ..graph.ops import AddPositions, Product
from ..host import is_worth_compiling
from ..inference.context import Context
from ..inference.runner import Runner
from ..quant import LAYOUTS, Array, BlockType
from ..text.conversation import prompt_parts
from ..text.excerpt import encode_excerpts
from ..text.tokenizer import Tokenizer
from ..translation import build_graph
from .encoding import encode
from .saved import Saved
from .scratch import Scratch

LENGTH = 256
MOST_JOINED = 4
CHUNK = 512  # llama-imatrix's default
MOST_TOGETHER = 64
CACHE_BYTES = 1 << 29
FIRST_WORDS = 8  # tokens of a passage that is not used whole
CHAT_EVERY = 4  # one sequence in so many starts as a user's turn
CHARACTERS_PER_TOKEN = 8  # more than any text needs
_SENTINEL = "\U000f0001"


def shape_of(checkpoint: Checkpoint, tokens: int) -> tuple[int, int]:
    """Sequences, and their length."""
    length = min(LENGTH, tokens, checkpoint.config["context_length"])
    return -(-tokens // length), length


def joined_length(checkpoint: Checkpoint, count: int, length: int) -> int:
    """Of the windows that so many sequences fill.

    Short sequences give many subjects. But a matrix is rounded badly for positions that it has not
    seen, above all where each has a learned embedding.
    """
    most = min(MOST_JOINED, int(checkpoint.config["context_length"]) // length)
    return length * max(joined for joined in range(1, most + 1) if count % joined == 0)


def from_text(checkpoint: Checkpoint, text: str, most: int, length: int) -> Array:
    """Windows from all over the text."""
    tokenizer = Tokenizer(checkpoint.require_vocabulary())
    spacing = max(1, len(text) // most)
    wanted = CHARACTERS_PER_TOKEN * length
    pieces = (
        [text]
        if spacing <= wanted
        else [text[n * spacing : n * spacing + wanted] for n in range(most)]
    )
    ids = [token for piece in pieces for token in tokenizer.encode(piece)]
    bos = tokenizer.encode("", bos=True)
    size = length - len(bos)
    if len(ids) < size:
        raise Error(
            f"the text has {len(ids):,} tokens, and calibration needs {size} or more. "
            "Use --calibrate auto."
        )
    starts = np.linspace(0, len(ids) - size, min(most, len(ids) // size)).astype(int)
    return np.array([bos + ids[start : start + size] for start in starts])


def chunks(checkpoint: Checkpoint, text: str, tokens: int) -> Array:
    """For an importance matrix: as long as llama-imatrix's, which takes no account of the trained
    context either.
    """
    tables = (
        len(node.table) for node in build_graph(checkpoint).nodes if isinstance(node, AddPositions)
    )
    available = len(
        Tokenizer(checkpoint.require_vocabulary()).encode(text[: CHARACTERS_PER_TOKEN * CHUNK])
    )
    length = min(CHUNK, tokens, available, *tables)
    return from_text(checkpoint, text, tokens // length, length)


def _chat_opening(checkpoint: Checkpoint) -> list[int]:
    """All that the template puts before a user's first words."""
    vocabulary = checkpoint.vocabulary
    if vocabulary and vocabulary.chat_template:
        with suppress(UnsupportedError):
            parts = prompt_parts(vocabulary, [{"role": "user", "content": _SENTINEL}])
            for index, part in enumerate(parts):
                if isinstance(part, str) and _SENTINEL in part:
                    return Tokenizer(vocabulary).encode_parts(
                        [*parts[:index], part.partition(_SENTINEL)[0]]
                    )
    return []


def passages() -> list[str]:
    return Path(__file__).with_name("openings.txt").read_text("utf-8").strip().split("\n---\n")


def _kinds_of_text(vocabulary: Vocabulary) -> list[list[int]]:
    """Those that the vocabulary can spell."""
    with suppress(UnsupportedError):
        spelt = encode_excerpts(vocabulary, passages())
        return [ids for ids in spelt if ids and vocabulary.unk not in ids[1:]]
    return []


def openings_for(checkpoint: Checkpoint, count: int, length: int, spare: int) -> list[list[int]]:
    """Every other one is a passage of a certain kind, which chance would seldom give and a small
    model could not write. The rest end in a random token, which sets the subject.

    The `spare` ones come after those, and get no whole passage. Tuning would follow the one that
    the model knows least.
    """
    most_whole = -(-count // 2)
    count += spare
    random = np.random.default_rng(0)
    vocabulary = checkpoint.vocabulary
    ordinary = list(vocabulary.of_type(TokenType.NORMAL).values()) if vocabulary else []
    firsts = random.choice(ordinary or checkpoint.config["vocab_size"], count).tolist()
    bos = []
    if vocabulary and vocabulary.add_bos and vocabulary.bos is not None:
        bos = [vocabulary.bos]
    chat = _chat_opening(checkpoint)
    if chat[: len(bos)] != bos:
        chat = bos + chat
    if len(chat) >= length // 2:
        chat = bos
    starts = [bos] * (CHAT_EVERY - 1) + [chat]
    openings = [[*starts[number % CHAT_EVERY], first] for number, first in enumerate(firsts)]
    kinds = _kinds_of_text(vocabulary) if vocabulary else []
    whole = [ids[:length] for ids in kinds[:most_whole]]
    beginnings = [ids[: min(FIRST_WORDS, length)] for ids in kinds]
    for number, opening in zip(range(0, count, 2), chain(whole, cycle(beginnings))):
        openings[number] = opening
    return openings


def _in_eight_bits(checkpoint: Checkpoint, scratch: Scratch) -> Checkpoint:
    """It writes text just as well, and several times as fast."""
    q8_0 = LAYOUTS["ggjt3"]["q8_0"]
    assert isinstance(q8_0, BlockType)
    multiplied = {
        node.weight for node in build_graph(checkpoint).nodes if isinstance(node, Product)
    }
    floats = {
        name: t
        for name, t in checkpoint.tensors.items()
        if t in multiplied and t.storage.block == 1
    }
    fitting = [name for name, tensor in floats.items() if tensor.width % q8_0.block == 0]
    compiled = is_worth_compiling(sum(tensor.size for tensor in floats.values()))
    return scratch.rewritten(
        checkpoint, fitting, q8_0, lambda rows: encode(q8_0, rows, None, compiled=compiled)
    )


def _draw(logits: list[Array], random: np.random.Generator) -> list[int]:
    """One token for each row, at temperature 1."""
    tokens = []
    for row, point in zip(logits, random.random(len(logits))):
        sums = np.exp(row - row.max()).cumsum()
        tokens.append(
            min(len(row) - 1, int(sums.searchsorted(np.float32(point) * sums[-1], side="right")))
        )
    return tokens


def cache_bytes(model: Graph, length: int) -> int:
    """Of one sequence."""
    keys_and_values = sum(4 * layer.k.width * length for layer in model.cache_writers)
    return keys_and_values + sum(4 * math.prod(node.state_shape) for node in model.states)


def _continued(
    model: Runner,
    openings: list[list[int]],
    length: int,
    seed: int,
    advance: Callable[[int], object],
) -> Array:
    random = np.random.default_rng(seed)
    contexts = {Context(model): opening for opening in openings}
    drawn = [0] * len(contexts)
    for position in range(length):
        tokens = {
            context: opening[position] if position < len(opening) else token
            for (context, opening), token in zip(contexts.items(), drawn)
        }
        logits = Context.feed_together(tokens)
        drawn = _draw([logits[context] for context in contexts], random)
        advance(len(contexts))
    return np.array([context.tokens for context in contexts])


def sampled(
    checkpoint: Checkpoint,
    openings: list[list[int]],
    length: int,
    scratch: Scratch,
    saved: Saved,
    threads: int,
    advance: Callable[[int], object],
) -> Array:
    """The model's own text, the same every time. `advance` is told of each few tokens."""
    room = max(1, CACHE_BYTES // cache_bytes(build_graph(checkpoint), length))
    together = math.ceil(len(openings) / math.ceil(len(openings) / min(MOST_TOGETHER, room)))
    model = None
    groups = []
    for first in range(0, len(openings), together):
        group = saved.load(first).get("tokens")
        if group is None:
            if model is None:
                eight_bits = _in_eight_bits(checkpoint, scratch)
                model = Runner(eight_bits, build_graph(eight_bits), "auto", threads, together)
            group = _continued(model, openings[first : first + together], length, first, advance)
            saved.save(first, {"tokens": group})
        else:
            advance(group.size)
        groups.append(group)
    return np.concatenate(groups)
