"""The files of a folder that are neither weights nor anything that ggmlkit reads: a copy takes them
along.
"""

import re
from pathlib import Path
from typing import NamedTuple

from ...checkpoint import Checkpoint
from .. import adapter_files
from ..reading.documents import Document, read_json

# Settings, documents, the model's own code and tokenizers. Anything else may be another model.
_KINDS = re.compile(
    r"(?!\.).*\.(json|md|txt|jinja|py|model|tiktoken)|(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]*"
)
_OF_OTHER_WEIGHTS = re.compile(
    rf".*\.index\.json|params\.json|trainer_state\.json|{adapter_files.CONFIG}"
)
MODULES = "modules.json"
LARGEST = 1 << 26


def is_side_file(name: str) -> bool:
    return bool(_KINDS.fullmatch(name)) and not _OF_OTHER_WEIGHTS.fullmatch(name)


def side_files(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.iterdir()) if is_side_file(path.name))
    return [path for path in paths if path.is_file() and path.stat().st_size <= LARGEST]


class EmbeddingModule(NamedTuple):
    """A step that sentence-transformers takes after the model, such as its pooling."""

    kind: str
    files: list[Path]


def embedding_modules(source: Checkpoint) -> list[EmbeddingModule]:
    if source.format != "hf" or not source.files:
        return []
    path = source.files[0].with_name(MODULES)
    if not path.exists():
        return []
    modules = []
    for entry in Document({MODULES: read_json(path)}, path).sections(MODULES):
        kind = entry.get("type", "").rpartition(".")[2]
        name = entry.get("path", "")
        if kind != "Transformer":
            folders = [
                each for each in path.parent.iterdir() if each.name == name and each.is_dir()
            ]
            files = [
                file for folder in folders for file in sorted(folder.iterdir()) if file.is_file()
            ]
            modules.append(EmbeddingModule(kind, files))
    return modules
