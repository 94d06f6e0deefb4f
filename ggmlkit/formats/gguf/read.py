"""A GGUF model, from its one file or from any of its shards."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint import Checkpoint, File, Tensor
from ...errors import DamagedError
from .. import adapter_files
from ..reading.documents import Document
from ..reading.opening import open_part
from .container import MAGIC, Contents, plain, read_contents
from .model_keys import ARCHITECTURE, own_keys, read_sampling
from .vocabulary_keys import read_vocabulary

OLDEST_PROGRAM = "llama.cpp of August to October 2023, not today's"
SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\.[^.]*)?")


def sniff(file: File) -> bool:
    return file.head(4) == MAGIC


def shard_path(path: Path, stem: str, number: int, count: int) -> Path:
    return path.with_name(f"{stem}-{number + 1:05}-of-{count:05}{path.suffix}")


def keys_of(metadata: Mapping[str, Any], origin: object) -> Document:
    return Document({key: plain(value) for key, value in metadata.items()}, origin)


def _split_key(contents: Contents, key: str, origin: object) -> int:
    return keys_of({key: contents.metadata.get(key)}, origin).get(key, 0)


def read(file: File) -> Checkpoint:
    contents = read_contents(file)
    paths = file.paths
    count = _split_key(contents, "split.count", file.path)
    if count > 1:
        contents, paths = _read_shards(file.path, count)
    metadata = {
        key: value for key, value in contents.metadata.items() if not key.startswith("split.")
    }
    found = describe(metadata, contents.tensors, paths, contents.version)
    return found.noting(adapter_files.NOTE) if adapter_files.is_adapter(found) else found


def describe(
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    paths: tuple[Path, ...],
    version: int = 3,
) -> Checkpoint:
    keys = keys_of(metadata, paths[0])
    architecture = keys.maybe(ARCHITECTURE, str)
    return Checkpoint(
        "gguf",
        architecture,
        Document(own_keys(metadata, architecture), paths[0]).scalars(),
        tensors,
        read_vocabulary(keys),
        files=paths,
        description=f"GGUF version {version}",
        metadata=metadata,
        sampling=read_sampling(keys),
        canonical=False,
        programs=(OLDEST_PROGRAM if version == 1 else "llama.cpp",),
    )


def _read_shards(path: Path, count: int) -> tuple[Contents, tuple[Path, ...]]:
    named = SHARD.fullmatch(path.name)
    if not named or count > 99999:
        raise DamagedError(
            f"{path} is one of {count} shards, and the others are found by name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    paths = []
    shards = []
    tensors: dict[str, Tensor] = {}
    for number in range(count):
        paths.append(shard_path(path, named[1], number, count))
        shards.append(read_contents(open_part(paths[-1], number + 1, count)))
        if (
            _split_key(shards[-1], "split.no", paths[-1]) != number
            or tensors.keys() & shards[-1].tensors.keys()
        ):
            raise DamagedError(
                f"{paths[-1]} is not shard {number + 1} of this model. Take a sound copy."
            )
        tensors |= shards[-1].tensors
    expected = _split_key(shards[0], "split.tensors.count", paths[0])
    if expected not in (0, len(tensors)):
        raise DamagedError(
            f"the shards of {paths[0]} hold {len(tensors)} tensors, not {expected}. "
            "Take all from one save of the model."
        )
    return shards[0]._replace(tensors=tensors), tuple(paths)
