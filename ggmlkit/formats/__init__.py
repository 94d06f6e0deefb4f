"""Files to checkpoints and back: N readers and N writers. A format is known by content, never by name."""

from collections.abc import Callable
from pathlib import Path

from ..errors import DamagedError, Error, listing
from ..registry import Checkpoint, File
from . import gguf, hf, legacy, llama2c, meta, nanochat, state_dicts, vocabularies, weight_files
from .impostors import open_file
from .target import Target
from .vocabularies import finding
from .vocabularies import write as vocabulary_targets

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


def read(path: Path) -> Checkpoint:
    """What a file or folder holds by itself, before any tokenizer is looked for."""
    if path.is_dir():
        return _read_folder(path)
    if not path.exists():
        raise Error(f"{path} does not exist. Check the path; a model on Hugging Face is named hf:OWNER/NAME.")
    if path.name in ("config.json", "params.json") or path.name.endswith(".index.json"):
        return _read_folder(path.parent)
    file = open_file(path, zip_expected=True)
    for sniff, reader in READERS:
        if sniff(file):
            return reader(file)
    if kind := vocabularies.kind_of(file):
        vocabulary = finding.with_side_files(kind.read(file), path)
        return Checkpoint(kind.format, None, {}, {}, vocabulary, files=file.paths, description=kind.description)
    if file.size < SHORTEST_HEADER:
        raise DamagedError(f"{path} has only {file.size} bytes, too few for any model. Download it again.")
    raise Error(
        f"{path} is in no format that ggmlkit knows: it starts with {file.head(8).hex(' ')}. "
        "Check that it is the model's weights, and that it was downloaded whole."
    )


def is_model(path: Path) -> bool:
    try:
        return path.is_file() and any(sniff(File.open(path)) for sniff, _ in READERS)
    except Error:
        return False


def _read_folder(folder: Path) -> Checkpoint:
    paths = sorted(folder.iterdir())
    if hf.has_model(folder):
        return hf.read_folder(folder)
    if shards := [path for path in paths if meta.SHARD.fullmatch(path.name)]:
        return read(shards[0])
    if steps := {int(step[1]): path for path in paths if (step := nanochat.MODEL.fullmatch(path.name))}:
        return read(steps[max(steps)])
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
