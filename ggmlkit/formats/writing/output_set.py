"""The files of one output, and all that can be said against them before any is written."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import Error, UsageError, listing
from .output import OutputFile


@dataclass(frozen=True)
class OutputSet:
    files: Sequence[OutputFile]  # in the first one's folder, or below it
    named: Path  # what the user called it
    supersedes: str  # a pattern for the pieces of an earlier output
    names: frozenset[str]  # of all its files, even those that are there already

    @property
    def folder(self) -> Path:
        return self.files[0].path.parent

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def obsolete(self) -> list[Path]:
        """The files that a reader would mix with the new ones."""
        if not (self.supersedes and self.folder.exists()):
            return []
        others = [path for path in sorted(self.folder.iterdir()) if path.name not in self.names]
        return [path for path in others if re.fullmatch(self.supersedes, path.name)]

    def replaced(self) -> list[Path]:
        present = [file.path for file in self.files if os.path.lexists(file.path)]
        return present + self.obsolete()


def _is_already_there(file: OutputFile) -> bool:
    if not (file.path.is_file() and file.path.stat().st_size == file.size):
        return False
    return file.path.read_bytes() == file.content


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def prepare(
    files: Sequence[OutputFile], inputs: Sequence[Path], named: Path | None = None
) -> OutputSet:
    """Check that the files could be written, without touching anything."""
    home = nearest_existing(files[0].path.parent)
    if not home.is_dir():
        raise Error(f"{home} is a file, where the output needs a folder. Choose another name.")
    new = [file for file in files if not (file.shared and _is_already_there(file))]
    names = frozenset(file.path.name for file in files)
    outputs = OutputSet(new, named or files[0].path, files[0].supersedes, names)
    for path in filter(Path.exists, outputs.replaced()):
        if any(source.exists() and path.samefile(source) for source in inputs):
            raise Error(
                f"{path} is an input of this conversion, and is never overwritten. "
                "Write somewhere else."
            )
        if not path.is_file():
            raise Error(f"{path} exists and is not a regular file. Choose another name.")
    return outputs


def refuse_overwrite(outputs: OutputSet, force: bool) -> None:
    if not force and outputs.replaced():
        raise Error(
            f"{listing(outputs.replaced())} already exists. "
            "Choose another name, or pass --force to replace it."
        )


def _key(path: Path) -> str:
    """Many file systems do not tell upper case from lower."""
    return str(path.resolve()).casefold()


def refuse_shared_names(sets: Sequence[OutputSet]) -> None:
    """Several outputs may have one file only if it is the same for all, as a tokenizer may be."""
    taken: dict[str, OutputFile] = {}
    folders = {_key(outputs.folder) for outputs in sets}
    for outputs in sets:
        for file in outputs.files:
            other = taken.setdefault(_key(file.path), file)
            is_common = file.shared and other.shared and file.content == other.content
            if (other is not file and not is_common) or _key(file.path) in folders:
                raise UsageError(f"two outputs would be called {file.path}. Give them other names.")
