"""What all legacy files share: the containers, and the tensor records that run to the end of the
file.
"""

import struct
from typing import NamedTuple

from ...checkpoint import File, Tensor
from ...errors import UnsupportedError
from ...quant import GGML_IDS, LAYOUTS, StorageType, ggml_type
from ..reading.cursor import MAX_TENSORS, Cursor
from ..writing.file_types import FILE_TYPES
from ..writing.output import OutputFile
from ..writing.target import Request

ADAPTER_MAGIC = b"algg"
ERAS = ("ggjt1", "ggjt2", "ggjt3")  # whose blocks each quantisation version has
_VERSIONED_FILE_TYPES = FILE_TYPES | {f"q{bits}_k": 8 + bits for bits in range(2, 7)}


class Container(NamedTuple):
    name: str
    magic: bytes
    version: int | None
    era: str  # of its block layouts
    alignment: int
    description: str

    @property
    def mappable(self) -> bool:
        """ggjt aligned its tensors, and with that gave up parts and changed the order of a layer's
        records.
        """
        return self.alignment > 1

    @property
    def prefix(self) -> bytes:
        return self.magic + (struct.pack("<I", self.version) if self.version else b"")


CONTAINERS = {
    container.name: container
    for container in [
        Container("ggml", b"lmgg", None, "ggml", 1, "legacy ggml, unversioned"),
        Container("ggmf", b"fmgg", 1, "ggml", 1, "legacy ggmf version 1 (20 to 30 March 2023)"),
        Container(
            "ggjt1", b"tjgg", 1, "ggjt1", 32, "legacy ggjt version 1 (30 March to 12 May 2023)"
        ),
        Container("ggjt2", b"tjgg", 2, "ggjt2", 32, "legacy ggjt version 2 (12 to 19 May 2023)"),
        Container(
            "ggjt3", b"tjgg", 3, "ggjt3", 32, "legacy ggjt version 3 (19 May to 21 August 2023)"
        ),
    ]
}


def container_of(file: File) -> Container:
    file.require(8, "the header")
    for container in CONTAINERS.values():
        if file.head(8).startswith(container.prefix):
            return container
    raise UnsupportedError(
        f"{file.path} has the magic {file.head(4)[::-1]!r} with the unknown version "
        f"{Cursor(file, 4).integer()}. It is damaged or from a fork: "
        "download it again, or convert it from the original weights."
    )


def read_record_header(cursor: Cursor) -> tuple[str, tuple[int, ...], int]:
    """A tensor's name, shape and type id."""
    start = cursor.position
    dimensions, name_length, type_id = cursor.unpack("3I")
    if not (1 <= dimensions <= 4 and 1 <= name_length <= 255):
        raise cursor.file.damaged(f"{cursor.what}, at byte {start:,}, is not a tensor record")
    shape = cursor.unpack(f"{dimensions}I")[::-1]
    return cursor.take(name_length).decode(errors="replace"), shape, type_id


def read_records(file: File, start: int, era: str, alignment: int = 1) -> dict[str, Tensor]:
    cursor = Cursor(file, start, "the first tensor")
    tensors: dict[str, Tensor] = {}
    while not cursor.at_end:
        name, shape, type_id = read_record_header(cursor)
        storage = ggml_type(type_id, era)
        if storage is None:
            raise file.damaged(f"{name} has the type id {type_id}, which {era} files never had")
        if name in tensors:
            raise file.damaged(f"it holds {name} twice")
        cursor.align(alignment)
        tensors[name] = Tensor.stored(file, cursor.position, shape, storage, name)
        cursor.limited(len(tensors), MAX_TENSORS, "tensors")
        cursor.position += tensors[name].nbytes
        cursor.what = f"the tensor after {name}"
    return tensors


def write_record(out: OutputFile, name: str, tensor: Tensor, alignment: int = 1) -> None:
    shape = tensor.shape
    encoded = name.encode()
    out.add(
        struct.pack(
            f"<{3 + len(shape)}I", len(shape), len(encoded), GGML_IDS[tensor.type], *shape[::-1]
        )
    )
    out.add(encoded)
    out.align(alignment)
    out.add(tensor)


def counted(entry: bytes) -> bytes:
    return struct.pack("<I", len(entry)) + entry


def _version(request: Request) -> int:
    return len(ERAS) - 1 if request.quantisation_version is None else request.quantisation_version


def versioned_types(request: Request) -> dict[str, StorageType]:
    """The types of a file whose file type states its quantisation version."""
    return LAYOUTS[ERAS[_version(request)]]


def versioned_file_type(main: StorageType, request: Request) -> int:
    return _VERSIONED_FILE_TYPES[main.name] + (1000 * _version(request) if main.quantised else 0)
