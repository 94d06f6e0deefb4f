"""Which of a repository's files make the model that a name asks for."""

import re
from pathlib import PurePosixPath

from ...errors import Error, listing
from .. import adapter_files, trainer
from ..hf.read import INDEXES, WEIGHTS
from ..torch.folders import STEP, latest_step
from ..vocabularies import side_files
from ..vocabularies.write import FILE_NAMES

_COMPANIONS = re.compile(
    rf"{FILE_NAMES}|(adapter_)?config\.json|params\.json|tok\w*\.(bin|model)|README\.md|\w*processor_config\.json|LICENSE"
    r"|modules\.json|\w*sentence_[\w-]+\.json|vocab\.txt|hadamard_packing\.json|quant(ize)?_config\.json"
)
_EMBEDDING_MODULE = re.compile(r"\d+_[A-Z]\w+")
_WEIGHTS = re.compile(r".*\.(gguf|bin|pt|pth|safetensors)(\.\d+|\.part\d+of\d+)?")
_PART_MARK = re.compile(
    r"-\d{5}-of-\d{5}|(?<=consolidated)\.\d\d|\.\d+$|\.part\d+of\d+$|^(model|meta)_(?=\d)"
)


def is_weights(file: str) -> bool:
    return bool(_WEIGHTS.fullmatch(file)) and not _COMPANIONS.fullmatch(PurePosixPath(file).name)


def _model_of(file: str) -> str:
    """What the pieces of one model have in common."""
    path = PurePosixPath(file)
    return str(
        path.parent / _PART_MARK.sub("", path.name).removesuffix(".json").removesuffix(".pt")
    )


def choose(name: str, files: list[str], wanted: str, *, adapter: bool = False) -> str:
    """The file to open, given a file, a folder or nothing."""
    if wanted in files:
        return wanted
    inside = [file for file in files if file.startswith(f"{wanted}/" if wanted else "")]
    saves = trainer.by_step({PurePosixPath(file).parent.name for file in inside})
    if adapter:
        standards = (*adapter_files.WEIGHTS, *WEIGHTS)
    else:
        standards = (*WEIGHTS, *adapter_files.WEIGHTS)
    has_gguf = any(file.endswith(".gguf") for file in inside)
    for folder in ["", "0_Transformer", *([] if has_gguf else reversed(saves))]:
        for standard in standards:
            path = str(PurePosixPath(wanted, folder, standard))
            if path in inside:
                return path
    weights = list(filter(is_weights, inside))
    weights = [file for file in weights if file.endswith(".gguf")] or weights
    models = list({_model_of(file): file for file in reversed(weights)}.values())[::-1]
    if len(models) == 1:
        return models[0]
    paths = [PurePosixPath(file) for file in models]
    if all(path.parent == paths[0].parent and STEP.fullmatch(path.name) for path in paths) and (
        latest := latest_step(path.name for path in paths)
    ):
        return str(paths[0].with_name(latest))
    if models:
        raise Error(
            f"{name} holds several models: {listing(models, 40)}. Name one, as {name}/{models[0]}"
        )
    raise Error(f"{name} names no model weights. Name one of its files: {listing(files, 20)}.")


def needed(files: list[str], entry: str) -> list[str]:
    """The entry's other pieces and, unless it is a GGUF, which holds everything, its config and
    tokenizer.
    """
    folder = PurePosixPath(entry).parent
    home = folder.parent if _EMBEDDING_MODULE.fullmatch(folder.name) else folder
    companions = [
        file
        for file, path in zip(files, map(PurePosixPath, files))
        if (path.parent in (folder, folder.parent) and _COMPANIONS.fullmatch(path.name))
        or (path.parent == folder and path.name in INDEXES)
        or path.parent == folder / side_files.TEMPLATES
        or (path.parent.parent == home and _EMBEDDING_MODULE.fullmatch(path.parent.name))
    ]
    if "tokenizer.json" in (PurePosixPath(file).name for file in companions):
        companions = [
            file
            for file in companions
            if PurePosixPath(file).name not in ("vocab.json", "merges.txt")
        ]
    return [file for file in files if _model_of(file) == _model_of(entry)] + (
        [] if ".gguf" in entry else companions
    )
