"""Containers: files to tensors and keys, and back.

A format is known by content, and knows no architecture.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from ..checkpoint import Checkpoint, File
from ..errors import DamagedError, Error, listing
from . import adapter_files, gguf, hf, legacy, llama2c, state_dicts, trainer
from .hf.modules import listed_in
from .hf.side_files import side_files
from .reading.opening import open_file
from .torch.folders import FIRST_SHARD, PARAMS, SHARD, STEP, latest_step
from .vocabularies import finding
from .vocabularies import write as vocabulary_targets
from .vocabularies.read import kind_of, read_vocabulary
from .writing.output import OutputFile
from .writing.target import Request, Target

# The targets that need to know nothing of the model: copies within a format, and tokenizers.
TARGETS: dict[str, Target] = {
    "gguf": gguf.TARGET,
    "torch": state_dicts.TORCH_TARGET,
    "hf": hf.TARGET,
    **vocabulary_targets.TARGETS,
}
SHORTEST_HEADER = 32
ZIP_DIRECTORY_BYTES = 1 << 22
_FOLDER_WEIGHTS = re.compile("|".join([*hf.WEIGHTS, SHARD.pattern, STEP.pattern]))


def read(path: Path, headers: Sequence[legacy.Header]) -> Checkpoint:
    """What a file or folder holds, in its own terms.

    `headers` are those that a legacy ggml file may have.
    """
    if path.is_dir():
        return _read_folder(path, headers)
    if not path.exists():
        raise Error(
            f"{path} does not exist. Check the path; a model on Hugging Face is named "
            "hf:OWNER/NAME."
        )
    if path.name in hf.INDEXES:
        return hf.read_folder(path.parent, path)
    if path.name == PARAMS and path.with_name(FIRST_SHARD).exists():
        return read(path.with_name(FIRST_SHARD), headers)
    if path.name == adapter_files.CONFIG and (weights := adapter_files.weights_in(path.parent)):
        return read(weights, headers)
    if path.name in ("config.json", PARAMS) or path.name.endswith(".index.json"):
        return _read_folder(path.parent, headers)
    return _read_file(open_file(path, zip_expected=True), headers)


def _read_file(file: File, headers: Sequence[legacy.Header]) -> Checkpoint:
    """Formats with a magic number come first."""
    if gguf.sniff(file):
        return gguf.read(file)
    if legacy.sniff(file):
        return legacy.read(file, headers)
    if state_dicts.sniff(file):
        return hf.read_weight_file(file)
    if llama2c.sniff(file):
        return llama2c.read(file)
    kind = kind_of(file)
    if kind:
        vocabulary = read_vocabulary(file.path)
        return Checkpoint(
            kind.format,
            None,
            {},
            {},
            vocabulary,
            files=vocabulary.files,
            description=kind.description,
        )
    if file.size < SHORTEST_HEADER:
        raise DamagedError(
            f"{file.path} has only {file.size} bytes, too few for any model. Download it again."
        )
    raise Error(
        f"{file.path} is in no format that ggmlkit knows: it starts with {file.head(8).hex(' ')}. "
        "Check that it is the model's weights, and that it was downloaded whole."
    )


def is_model(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        file = File.open(path)
        # torch's pickle comes first or, once repacked, shows in the directory at the end.
        if file.head(2) == b"PK":
            tail = min(file.size, ZIP_DIRECTORY_BYTES)
            return b"/data.pkl" in file.head(512) + file.array(file.size - tail, tail).tobytes()
        return any(module.sniff(file) for module in (gguf, legacy, state_dicts, llama2c))
    except Error:
        return False


def refuse_other_models(files: Sequence[OutputFile], request: Request) -> None:
    """A folder holds one model: a second would share its tokenizer's files, and a reader could open
    either.
    """
    if files[0].path.parent != request.path or not request.path.is_dir():
        return
    names = {path.name for path in request.path.iterdir()} - {file.path.name for file in files}
    others = [
        name
        for name in names
        if _FOLDER_WEIGHTS.fullmatch(name) and not re.fullmatch(files[0].supersedes, name)
    ]
    if others:
        raise Error(
            f"{request.path} holds another model, {listing(sorted(others))}. Choose another folder."
        )


def _read_folder(folder: Path, headers: Sequence[legacy.Header]) -> Checkpoint:
    paths = sorted(folder.iterdir())
    if hf.has_model(folder):
        return hf.read_folder(folder)
    for module in listed_in(folder)[:1]:
        if module.folder.is_dir() and hf.has_model(module.folder):
            return hf.read_folder(module.folder)
    shards = [path for path in paths if SHARD.fullmatch(path.name)]
    if shards:
        return read(shards[0], headers)
    latest = latest_step(path.name for path in paths)
    if latest:
        return read(folder / latest, headers)
    adapter = adapter_files.weights_in(folder)
    if adapter:
        return read(adapter, headers)
    models = [path for path in paths if is_model(path)]
    if all(trainer.STATE.fullmatch(path.name) for path in models) and (
        saved := trainer.latest_checkpoint(folder)
    ):
        return _read_folder(saved[0], headers).noting(saved[1])
    models = models or [
        path for path in paths if path.suffix in (".gguf", ".safetensors", ".pth", ".pt")
    ]
    if models:
        first = read(models[0], headers)
        if set(models) <= set(first.files):
            return first
        raise Error(
            f"{folder} holds several models: {listing((path.name for path in models), 20)}. "
            "Name one."
        )
    for group in finding.candidates(folder):
        return read(group[0], headers)
    raise Error(f"{folder} holds no model weights. Give the folder or the file that does.")


def side_inputs(source: Checkpoint) -> list[Path]:
    """The files of its folder that a conversion may read, beside those that were opened."""
    if not source.files or not (source.format == "hf" or adapter_files.CONFIG in source.metadata):
        return []
    return side_files(source.files[0].parent)
