"""Files to checkpoints and back: N readers and N writers. A format is known by content, never by name."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import DamagedError, Error, listing
from ..registry import Checkpoint, File
from . import gguf, hf, legacy, llama2c, meta, nanochat, state_dicts, vocabularies, weight_files
from .reading.opening import open_file
from .vocabularies import finding
from .vocabularies import write as vocabulary_targets
from .writing.output import OutputFile
from .writing.target import Request, Target

# Those with a magic number come first.
READERS: list[tuple[Callable[[File], bool], Callable[[File], Checkpoint]]] = [
    (gguf.sniff, gguf.read),
    (legacy.sniff, legacy.read),
    (state_dicts.sniff, weight_files.read),
    (llama2c.sniff, llama2c.read),
]
TARGETS: dict[str, Target] = {
    "gguf": gguf.TARGET,
    **legacy.TARGETS,
    **llama2c.TARGETS,
    "torch": weight_files.TARGET,
    "hf": hf.TARGET,
    **vocabulary_targets.TARGETS,
}
SHORTEST_HEADER = 32
ZIP_DIRECTORY_BYTES = 1 << 22
_FOLDER_WEIGHTS = re.compile("|".join([*hf.WEIGHTS, meta.SHARD.pattern, nanochat.MODEL.pattern]))


def read(path: Path) -> Checkpoint:
    """What a file or folder holds by itself, before any tokenizer is looked for."""
    if path.is_dir():
        return _read_folder(path)
    if not path.exists():
        raise Error(f"{path} does not exist. Check the path; a model on Hugging Face is named hf:OWNER/NAME.")
    if path.name in hf.INDEXES:
        return hf.read_folder(path.parent, path)
    if path.name == meta.PARAMS and path.with_name(meta.FIRST_SHARD).exists():
        return read(path.with_name(meta.FIRST_SHARD))
    if path.name in ("config.json", meta.PARAMS) or path.name.endswith(".index.json"):
        return _read_folder(path.parent)
    file = open_file(path, zip_expected=True)
    for sniff, reader in READERS:
        if sniff(file):
            return reader(file)
    if kind := vocabularies.kind_of(file):
        vocabulary = finding.with_side_files(kind.read(file), path)
        files = (*file.paths, *finding.files_of(path)[1:])
        return Checkpoint(kind.format, None, {}, {}, vocabulary, files=files, description=kind.description)
    if file.size < SHORTEST_HEADER:
        raise DamagedError(f"{path} has only {file.size} bytes, too few for any model. Download it again.")
    raise Error(
        f"{path} is in no format that ggmlkit knows: it starts with {file.head(8).hex(' ')}. "
        "Check that it is the model's weights, and that it was downloaded whole."
    )


def is_model(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        file = File.open(path)
        if file.head(2) == b"PK":  # torch's pickle comes first or, once repacked, shows in the directory at the end
            tail = min(file.size, ZIP_DIRECTORY_BYTES)
            return b"/data.pkl" in file.head(512) + file.array(file.size - tail, tail).tobytes()
        return any(sniff(file) for sniff, _ in READERS)
    except Error:
        return False


def refuse_other_models(files: Sequence[OutputFile], request: Request) -> None:
    """A folder holds one model: a second would share its tokenizer's files, and a reader could open either."""
    if files[0].path.parent != request.path or not request.path.is_dir():
        return
    names = {path.name for path in request.path.iterdir()} - {file.path.name for file in files}
    others = [name for name in names if _FOLDER_WEIGHTS.fullmatch(name) and not re.fullmatch(request.leftovers, name)]
    if others:
        raise Error(f"{request.path} holds another model, {listing(sorted(others))}. Choose another folder.")


def _read_folder(folder: Path) -> Checkpoint:
    paths = sorted(folder.iterdir())
    if hf.has_model(folder):
        return hf.read_folder(folder)
    if shards := [path for path in paths if meta.SHARD.fullmatch(path.name)]:
        return read(shards[0])
    if latest := nanochat.latest_step(path.name for path in paths):
        return read(folder / latest)
    models = [path for path in paths if is_model(path)]
    models = models or [path for path in paths if path.suffix in (".gguf", ".safetensors", ".pth", ".pt")]
    if models:
        first = read(models[0])
        if set(models) <= set(first.files):
            return first
        raise Error(f"{folder} holds several models: {listing((path.name for path in models), 20)}. Name one.")
    for group in finding.candidates(folder):
        return read(group[0])
    raise Error(f"{folder} holds no model weights. Give the folder or the file that does.")
