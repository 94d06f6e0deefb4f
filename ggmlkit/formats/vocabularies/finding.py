"""Finding the tokenizer that belongs to a model, and fitting it to the model's rows."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ...checkpoint import File, TokenType, Vocabulary
from ...errors import Error, listing
from .. import cards
from . import side_files
from .read import kind_of, read_vocabulary

SUFFIXES = (".model", ".json", ".pkl", ".bin", ".tiktoken", ".txt")
_WELL_KNOWN = ("vocab.json", "tekken.json", "vocab.txt")
LARGEST_FILE = 1 << 27
LEAST_SHARE = 0.75  # of the rows that must have a token, for the rest to count as padding


class Needs(NamedTuple):
    """What a model asks of its tokenizer."""

    model: str  # for messages
    rows: int | None
    implied_specials: bool = False  # the last rows are special tokens, which are known by position
    tokenizer_folder: bool = False  # it may lie in a folder named tokenizer, up to two levels above


def fitted(vocabulary: Vocabulary, needs: Needs) -> Vocabulary:
    """The vocabulary with one token for each of the model's rows."""
    count = len(vocabulary)
    rows = needs.rows
    if rows is None or count == rows:
        return vocabulary
    may_be_short = needs.implied_specials and vocabulary.kind != "sentencepiece"
    if TokenType.NORMAL in vocabulary.types[rows:] or (
        count <= rows * LEAST_SHARE and not may_be_short
    ):
        raise Error(
            f"the tokenizer {vocabulary.origin} has {count:,} tokens, but {needs.model} has "
            f"{rows:,}. Give the model's own tokenizer with --tokenizer."
        )
    if may_be_short:
        return vocabulary.resized(min(count, rows))
    if count < rows:
        change = "unused tokens fill the gap"
    else:
        change = f"{listing(vocabulary.tokens[rows:])} had to go"
    return vocabulary.resized(rows).noting(
        f"the tokenizer has {count:,} tokens and the model {rows:,} rows: {change}."
    )


def _rank(path: Path) -> tuple[bool, bool, int]:
    return path.stem != "tokenizer", path.name not in _WELL_KNOWN, SUFFIXES.index(path.suffix)


def candidates(folder: Path) -> Iterator[list[Path]]:
    """A folder's tokenizers in groups of equal rank, best first."""

    def qualifies(path: Path) -> bool:
        if path.suffix not in SUFFIXES or not path.is_file():
            return False
        if path.suffix == ".txt":
            return path.name in _WELL_KNOWN
        if path.stem == "tokenizer" or path.name in _WELL_KNOWN:
            return True
        try:
            likely = path.stat().st_size < LARGEST_FILE and (
                path.suffix != ".json" or "tok" in path.stem
            )
            return (
                likely
                and path.name not in side_files.NAMES
                and kind_of(File.open(path)) is not None
            )
        except Error:
            return False

    try:
        paths = sorted(filter(qualifies, folder.iterdir()), key=lambda path: (_rank(path), path))
    except OSError:
        paths = []
    return (list(group) for _, group in groupby(paths, _rank))


def _fitting(
    group: list[Path], needs: Needs, mismatches: list[Error], *, own: bool
) -> dict[Path, Vocabulary]:
    """Those that fit. Only a tokenizer that is plainly the model's `own` may be padded."""
    fitting = {}
    for path in group:
        try:
            vocabulary = read_vocabulary(path)
        except Error:
            if path.stem in ("tokenizer", "tekken"):
                raise
            continue  # it only looked like a tokenizer
        try:
            usable = fitted(vocabulary, needs)
        except Error as error:
            if path.stem == "tokenizer":
                mismatches.append(error)
            continue
        if own or path.name in _WELL_KNOWN or len(vocabulary) == needs.rows:
            fitting[path] = usable
    return fitting


def find_near(weights: Path, needs: Needs) -> Vocabulary | None:
    """The tokenizer that fits, in the folder of the weights or the one above."""
    own = weights.absolute().parent
    above = [own, *own.parents[:2]] if needs.tokenizer_folder else []
    mismatches: list[Error] = []
    for distance, folder in enumerate(
        [own, own.parent, *(folder / "tokenizer" for folder in above)]
    ):
        for group in candidates(folder):
            is_own = (
                distance <= bool(cards.TRAINER_CHECKPOINT.fullmatch(own.name))
                and group[0].stem == "tokenizer"
            )
            fitting = _fitting(group, needs, mismatches, own=is_own)
            if len({(found.tokens, found.scores, found.merges) for found in fitting.values()}) > 1:
                names = listing(fitting, 9)
                raise Error(
                    f"these tokenizers all fit but disagree: {names}. Choose one with --tokenizer."
                )
            if fitting:
                return next(iter(fitting.values()))
    if mismatches:
        raise mismatches[0]
    # One that is named as a tokenizer, and was passed over as unreadable.
    for path in sorted(own.glob("tok*")):
        if path.suffix in (".bin", ".model") and path.is_file() and path != weights.absolute():
            read_vocabulary(path)
    return None
