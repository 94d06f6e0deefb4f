"""The steps of a conversion, in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import Error, listing
from ..formats import refuse_other_models
from ..formats.writing.publish import prepare, publish
from ..formats.writing.target import Request
from ..host import Progress, has_numba, thread_count
from ..loading import Location, as_checkpoint
from ..quant import StorageType
from ..registry import Checkpoint, Tensor
from .admission import admit, format_name
from .checking import Check, check_result
from .mixes import ALIASES
from .planning import Planner
from .recoding import Recoded, method

WORTH_COMPILING = 1 << 24  # weights; NumPy has finished fewer before Numba has started


@dataclass(frozen=True)
class ConvertedTensor:
    name: str
    shape: tuple[int, ...]
    source_type: str
    type: str
    bytes: int
    method: str  # copy, repack, widen, narrow or quantise
    error: float | None  # root mean square, relative to the values'; None in a dry run


@dataclass(frozen=True)
class Conversion:
    format: str
    files: tuple[Path, ...]
    bytes: int
    bits_per_weight: float | None
    tensors: tuple[ConvertedTensor, ...]
    notes: tuple[str, ...]  # on the source
    warnings: tuple[str, ...]
    check: Check | None = None


def convert(
    source: Location | Checkpoint,
    out: Location,
    *,
    to: str | None = None,
    outtype: str | None = None,
    pure: bool = False,
    tensor_types: Mapping[str, str] | None = None,
    meta: Mapping[str, str] | None = None,
    parts: int | None = None,
    group_size: int | None = None,
    quantisation_version: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    lossy: bool = False,
    check: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Write a model in another format or type. The arguments are the flags of `ggmlkit convert`."""
    checkpoint, threads = as_checkpoint(source), thread_count(threads)
    outtype = ALIASES.get(outtype.lower(), outtype.lower()) if outtype else None
    to = format_name(to, Path(out), checkpoint)
    request = Request(Path(out), to, outtype, parts, group_size, meta or {}, lossy, quantisation_version)
    original, target = admit(checkpoint, request)
    types = Planner(original, target, request, pure, tensor_types or {}).plan()
    recoded = _recoded(target.arrange(original), types, request)
    try:
        refuse_other_models(files := target.write(recoded, request), request)
        delivery = prepare(files, request.leftovers, checkpoint.files)
    except OSError as error:
        raise Error(f"cannot write {out}: {error.strerror}. Choose another place.") from None
    if delivery.obsolete:
        request.warn(f"the rest of the earlier output goes too: {listing(delivery.obsolete, 20)}.")
    if not dry_run:
        publish(delivery, threads, progress or (lambda done, total: None), force=force)
    elif delivery.replaced and not force:
        request.warn(f"{listing(delivery.replaced)} already exists, so the real run will need --force.")
    tensors = tuple(_report(name, old, recoded.tensors[name], dry_run) for name, old in original.tensors.items())
    if rounding := max((each.error or 0 for each in tensors if each.method == "repack"), default=0):
        request.warn(f"codes were kept, but scales were rounded to f16: the largest relative error is {rounding:.1e}.")
    weights = sum(tensor.size for tensor in original.tensors.values())
    paths = tuple(file.path for file in delivery.files)
    quantised = any(each.method == "quantise" for each in tensors)
    return Conversion(
        request.to,
        paths,
        delivery.size,
        8 * sum(each.bytes for each in tensors) / weights if weights else None,
        tensors,
        original.notes,
        tuple(dict.fromkeys(request.warnings)),
        check_result(checkpoint, paths[0], quantised=quantised) if check and not dry_run else None,
    )


def _recoded(checkpoint: Checkpoint, types: Mapping[str, StorageType], request: Request) -> Checkpoint:
    changed = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.storage is not types[name]}
    twice = [
        name
        for name, old in changed.items()
        if old.storage.quantised and method(old.storage, types[name]) == "quantise"
    ]
    if twice:
        request.warn(
            f"{len(twice)} tensors are already quantised ({listing(twice, 2)}), and quantising them again adds to "
            "their error. The original weights would give a better result."
        )
    compiled = sum(tensor.size for tensor in changed.values()) >= WORTH_COMPILING and has_numba()
    return checkpoint.replace(
        tensors={
            name: Tensor(old.shape, types[name], Recoded(name, old, types[name], compiled=compiled), old.source_name)
            for name, old in changed.items()
        }
    )


def _report(name: str, old: Tensor, new: Tensor, dry_run: bool) -> ConvertedTensor:
    error = None if dry_run else new.source.error if isinstance(new.source, Recoded) else 0.0
    return ConvertedTensor(name, old.shape, old.type, new.type, new.nbytes, method(old.storage, new.storage), error)
