"""Finding the tokenizer that belongs to a model, and fitting it to the model's rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ...errors import Error, listing
from ...registry import Checkpoint, File, TokenType, Vocabulary
from ..impostors import open_file
from . import kind_of, side_files

SUFFIXES = (".model", ".json", ".pkl", ".bin", ".tiktoken")
LARGEST_FILE = 1 << 27
LEAST_SHARE = 0.75  # of the rows that must have a token, for the rest to count as padding


def read_vocabulary(path: Path) -> Vocabulary:
    file = open_file(path)
    kind = kind_of(file)
    if kind is None:
        raise Error(f"{path} is no tokenizer that ggmlkit knows. Give a tokenizer.model, .json, .pkl or .bin.")
    return with_side_files(kind.read(file), path)


def with_side_files(vocabulary: Vocabulary, path: Path) -> Vocabulary:
    """Side files speak only of the tokenizer that has a standard name."""
    standard = path.name in ("tokenizer.model", "tokenizer.json", "vocab.json")
    return side_files.gather(vocabulary, path.parent) if standard else vocabulary


def fitted(vocabulary: Vocabulary, checkpoint: Checkpoint) -> Vocabulary:
    """The vocabulary with one token for each of the model's rows."""
    count, rows = len(vocabulary), checkpoint.config.get("vocab_size")
    if type(rows) is not int or count == rows:
        return vocabulary
    whisper = checkpoint.architecture == "whisper" and vocabulary.kind != "sentencepiece"
    if TokenType.NORMAL in vocabulary.types[rows:] or (count <= rows * LEAST_SHARE and not whisper):
        raise Error(
            f"the tokenizer {vocabulary.origin} has {count:,} tokens, but {checkpoint.name} has {rows:,}. "
            "Give the model's own tokenizer with --tokenizer."
        )
    if whisper:  # its special tokens are known by position
        return vocabulary.resized(min(count, rows))
    change = "unused tokens fill the gap" if count < rows else f"{listing(vocabulary.tokens[rows:])} had to go"
    return vocabulary.resized(rows).noting(f"the tokenizer has {count:,} tokens and the model {rows:,} rows: {change}.")


def _rank(path: Path) -> tuple[bool, bool, int]:
    return path.stem != "tokenizer", path.name != "vocab.json", SUFFIXES.index(path.suffix)


def candidates(folder: Path) -> Iterator[list[Path]]:
    """A folder's tokenizers in groups of equal rank, best first."""

    def qualifies(path: Path) -> bool:
        if path.suffix not in SUFFIXES or not path.is_file():
            return False
        if path.stem == "tokenizer" or path.name == "vocab.json":
            return True
        try:
            likely = path.stat().st_size < LARGEST_FILE and (path.suffix != ".json" or "tok" in path.stem)
            return likely and path.name not in side_files.NAMES and kind_of(File.open(path)) is not None
        except Error:
            return False

    try:
        paths = sorted(filter(qualifies, folder.iterdir()), key=lambda path: (_rank(path), path))
    except OSError:
        paths = []
    return (list(group) for _, group in groupby(paths, _rank))


def _folders(checkpoint: Checkpoint) -> list[Path]:
    own = checkpoint.files[0].absolute().parent
    # nanochat keeps models in base_checkpoints/d20/ and its tokenizer in tokenizer/, two levels up.
    above = [own, *own.parents[:2]] if checkpoint.architecture == "nanochat" else []
    return [own, own.parent, *(folder / "tokenizer" for folder in above)]


def with_nearby_vocabulary(checkpoint: Checkpoint) -> Checkpoint:
    """A tokenizer that cannot be used is an error only to whoever needs one, so the cause is kept."""
    misfit = None
    for distance, folder in enumerate(_folders(checkpoint)):
        for group in candidates(folder):
            own = distance == 0 and not _rank(group[0])[0]
            fitting = {}
            for path in group:
                vocabulary = None
                try:
                    vocabulary = read_vocabulary(path)
                    exact = len(vocabulary) == checkpoint.config.get("vocab_size")
                    if (usable := fitted(vocabulary, checkpoint)) and (exact or own or path.name == "vocab.json"):
                        fitting[path] = usable
                except Error as error:
                    if vocabulary is None and path.stem == "tokenizer":
                        return replace(checkpoint, tokenizer_fault=str(error))
                    misfit = misfit or (str(error) if path.stem == "tokenizer" else None)
            if len({(found.tokens, found.scores, found.merges) for found in fitting.values()}) > 1:
                fault = f"these tokenizers all fit but disagree: {listing(fitting, 9)}. Choose one with --tokenizer."
                return replace(checkpoint, tokenizer_fault=fault)
            for path, vocabulary in fitting.items():
                return replace(checkpoint, vocabulary=vocabulary, files=(*checkpoint.files, path))
    return replace(checkpoint, tokenizer_fault=misfit)
