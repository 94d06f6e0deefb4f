"""Finding the tokenizer that belongs to a model, and fitting it to the model's rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ...errors import Error, listing
from ...registry import Checkpoint, File, TokenType, Vocabulary
from ..reading.opening import open_file
from . import kind_of, side_files, tokenizer_json

SUFFIXES = (".model", ".json", ".pkl", ".bin", ".tiktoken")
STANDARD_NAMES = ("tokenizer.model", "tokenizer.json", "vocab.json")  # side files speak only of these
LARGEST_FILE = 1 << 27
LEAST_SHARE = 0.75  # of the rows that must have a token, for the rest to count as padding


def read_vocabulary(path: Path) -> Vocabulary:
    file = open_file(path)
    kind = kind_of(file)
    if kind is None:
        raise Error(f"{path} is no tokenizer that ggmlkit knows. Give a tokenizer.model, .json, .pkl or .bin.")
    return with_side_files(kind.read(file), path)


def with_side_files(vocabulary: Vocabulary, path: Path) -> Vocabulary:
    if path.name not in STANDARD_NAMES:
        return vocabulary
    twin = path.with_name("tokenizer.json")
    if vocabulary.kind == "sentencepiece" and twin != path and twin.exists():  # it is the one that transformers runs
        theirs = tokenizer_json.read(open_file(twin))
        settings = {key: getattr(theirs, key) for key in ("add_bos", "add_space", "space_after_special")}
        vocabulary = replace(vocabulary, **settings) if theirs.kind == "sentencepiece" else vocabulary
    return side_files.gather(vocabulary, path.parent)


def files_of(path: Path) -> tuple[Path, ...]:
    """A tokenizer's file and those that were read with it."""
    beside = (path.with_name(name) for name in (*side_files.NAMES, "tokenizer.json", "merges.txt"))
    return (path, *(other for other in beside if path.name in STANDARD_NAMES and other != path and other.exists()))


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


def _fitting(group: list[Path], checkpoint: Checkpoint, misfits: list[str], *, own: bool) -> dict[Path, Vocabulary]:
    """Those that fit. Only the tokenizer that is plainly the model's `own` may be padded to do so."""
    fitting = {}
    for path in group:
        with suppress(*(() if path.stem == "tokenizer" else (Error,))):
            vocabulary = read_vocabulary(path)
            try:
                usable = fitted(vocabulary, checkpoint)
            except Error as error:
                misfits += [str(error)] if path.stem == "tokenizer" else []
                continue
            if own or path.name == "vocab.json" or len(vocabulary) == checkpoint.config.get("vocab_size"):
                fitting[path] = usable
    return fitting


def _find(checkpoint: Checkpoint) -> tuple[Path, Vocabulary] | None:
    misfits: list[str] = []
    for distance, folder in enumerate(_folders(checkpoint)):
        for group in candidates(folder):
            fitting = _fitting(group, checkpoint, misfits, own=distance == 0 and group[0].stem == "tokenizer")
            if len({(found.tokens, found.scores, found.merges) for found in fitting.values()}) > 1:
                names = listing(fitting, 9)
                raise Error(f"these tokenizers all fit but disagree: {names}. Choose one with --tokenizer.")
            if fitting:
                return next(iter(fitting.items()))
    if misfits:
        raise Error(misfits[0])
    return None


def with_nearby_vocabulary(checkpoint: Checkpoint) -> Checkpoint:
    """A tokenizer that cannot be used is an error only to whoever needs one, so the cause is kept."""
    try:
        found = _find(checkpoint)
    except Error as error:
        return replace(checkpoint, tokenizer_fault=str(error))
    if found is None:
        return checkpoint
    return replace(checkpoint, vocabulary=found[1], files=(*checkpoint.files, *files_of(found[0])))
