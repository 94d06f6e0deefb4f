"""Both of torch.save's formats: the zip, and the five pickles in a row that came before 1.6."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...checkpoint import File, Range, Tensor
from ...errors import UnsupportedError, listing
from ..reading.cursor import MAX_HEADER_BYTES, MAX_TENSORS, Cursor
from . import archive, pickles
from .pickles import Call, Global
from .views import STAND_INS, TYPES, Storage, View, as_tensor, persistent, type_of

OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
MAX_DEPTH = 64
MAX_VISITS = 1 << 22
MAX_NAME = 1024
# Expected beside the weights, and of no use to us.
_HARMLESS = {
    "collections.OrderedDict",
    "_codecs.encode",
    "torch.device",
    "torch.Tensor",
    "builtins.set",
    "__builtin__.set",
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
}


@dataclass(frozen=True)
class Saved:
    description: str
    root: Any
    # Nested keys are joined with "/"; one view under two keys shares its source.
    tensors: dict[str, Tensor]
    notes: tuple[str, ...]
    checks: tuple[Callable[[], None], ...]


def sniff(file: File) -> bool:
    head = file.head(32)
    return head.startswith(archive.MAGIC) or (head.startswith(b"\x80") and OLD_MAGIC in head)


def read_saved(file: File) -> Saved:
    if not sniff(file):
        raise file.damaged("it does not begin as a torch file does")
    if file.head(4) != archive.MAGIC:
        return _read_old(file)
    records = archive.Archive(file)

    def content(name: str) -> bytes:
        holder, start, size = records.record(name)
        return Cursor(holder, start, name).take(size)

    if "byteorder" in records and content("byteorder") != b"little":
        raise _big_endian(file)
    loaded = pickles.load(file, content("data.pkl"), 0, STAND_INS, persistent)
    return _collect(
        file,
        "torch zip archive",
        loaded,
        lambda key: records.record(f"data/{key}"),
        records.check_crcs,
    )


def _big_endian(file: File) -> UnsupportedError:
    return UnsupportedError(
        f"{file.path} is big-endian. Load it with torch on this machine and save it again."
    )


def _read_old(file: File) -> Saved:
    storages: dict[str, Storage] = {}

    def remember(key: Any) -> Storage | None:
        storage = persistent(key)
        if storage:
            storages[storage.key] = storage
        return storage

    head = file.head(MAX_HEADER_BYTES // 4)
    end = 0
    parts = []
    for _ in ("magic", "protocol", "system", "object", "storage keys"):
        parts.append(pickles.load(file, head, end, STAND_INS, remember))
        end = parts[-1].end
    system = parts[2].value
    keys = parts[4].value
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(file)
    if (
        not isinstance(keys, list)
        or not all(type(key) is str for key in keys)
        or set(keys) != storages.keys()
    ):
        raise file.damaged("its list of storages does not match its tensors")
    cursor = Cursor(file, end)
    ranges = {}
    for key in keys:
        cursor.what = f"the storage {key}"
        size = cursor.integer("Q") * type_of(storages[key].kind, file.path).size
        ranges[key] = Range(file, cursor.position, size)
        cursor.position += size
        file.require(cursor.position, cursor.what)
    return _collect(file, "torch pickle from before version 1.6", parts[3], ranges.__getitem__)


def _collect(
    file: File,
    description: str,
    loaded: pickles.Loaded,
    locate: Callable[[str], Range],
    *checks: Callable[[], None],
) -> Saved:
    made: dict[View, Tensor] = {}
    tensors: dict[str, Tensor] = {}
    for name, view in _walk(file, loaded.value):
        if view not in made:
            made[view] = as_tensor(view, locate(view.storage.key), name)
        while name in tensors:  # as from the keys 1 and "1"
            name += f"#{len(tensors)}"
        tensors[name] = Tensor(view.shape, made[view].storage, made[view].source, name)
        Cursor(file, what="its pickle").limited(len(tensors), MAX_TENSORS, "tensors")
    unknown = sorted(
        {str(name) for name in loaded.names - STAND_INS.keys() - TYPES.keys()} - _HARMLESS
    )
    note = (
        f"the pickle names {listing(unknown, 20)}. Each became an inert placeholder: "
        "none was imported or called."
    )
    return Saved(description, loaded.value, tensors, (note,) if unknown else (), checks)


def _children(value: Any) -> Iterator[tuple[object, Any]]:
    """A key of None adds nothing to the name."""
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, Call):
        ours = isinstance(value.function, Global) and value.function.module == "torch._utils"
        # The parts of a sparse or quantised tensor are not its values.
        arguments = () if ours else value.arguments
        return iter([(None, value.state), (None, value.items), (None, arguments)])
    return enumerate(value)


def _walk(file: File, root: Any) -> Iterator[tuple[str, View]]:
    visits = iter(range(MAX_VISITS))

    def visit(
        value: Any, path: tuple[str, ...], ancestors: tuple[int, ...]
    ) -> Iterator[tuple[str, View]]:
        if next(visits, None) is None or len(ancestors) > MAX_DEPTH:
            raise file.damaged(
                f"its pickle nests over {MAX_DEPTH} deep or holds over {MAX_VISITS:,} values"
            )
        if isinstance(value, View):
            yield "/".join(path)[:MAX_NAME], value
        elif isinstance(value, dict | list | tuple | Call) and id(value) not in ancestors:
            for key, child in _children(value):
                unnamed = key is None or key in ("_modules", "_parameters", "_buffers")
                yield from visit(
                    child,
                    path if unnamed else (*path, str(key)[:MAX_NAME]),
                    (*ancestors, id(value)),
                )

    return visit(root, (), ())
