"""The files of a folder that are neither weights nor anything that ggmlkit reads: a copy takes them
along.
"""

import re
from pathlib import Path

from .. import adapter_files

# Settings, documents, the model's own code and tokenizers. Anything else may be another model.
_KINDS = re.compile(
    r"(?!\.).*\.(json|md|txt|jinja|py|model|tiktoken)|(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]*"
)
_OF_OTHER_WEIGHTS = re.compile(
    rf".*\.index\.json|params\.json|trainer_state\.json|{adapter_files.CONFIG}"
)
LARGEST = 1 << 26


def is_side_file(name: str) -> bool:
    return bool(_KINDS.fullmatch(name)) and not _OF_OTHER_WEIGHTS.fullmatch(name)


def side_files(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.iterdir()) if is_side_file(path.name))
    return [path for path in paths if path.is_file() and path.stat().st_size <= LARGEST]
