"""llama-imatrix's files, which hold the mean square of each input of each matrix."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint, File, Tensor
from ..checkpoint.names import layer_of
from ..errors import DamagedError, Error, UnsupportedError
from ..formats import gguf
from ..formats.gguf.container import read_contents, write_contents
from ..formats.reading.cursor import MAX_TENSORS, Cursor
from ..formats.reading.opening import open_file
from ..formats.writing.output import OutputFile
from ..nn import Packing
from ..quant import Array
from ..translation import family_of

Importance = dict[str, Array]  # by the matrix's name: [experts or 1, columns]
SUMS = ".in_sum2"
COUNTS = ".counts"


def _read_gguf(file: File) -> Importance:
    tensors = read_contents(file).tensors
    found = {}
    for name in (name.removesuffix(SUMS) for name in tensors if name.endswith(SUMS)):
        sums = tensors[name + SUMS]
        counts = tensors.get(name + COUNTS)
        if counts is None or not sums.size or counts.size * sums.width != sums.size:
            raise file.damaged(f"the sums and counts of {name:.80} disagree")
        times = counts.numpy().reshape(-1, 1)
        found[name] = np.where(
            times > 0, sums.numpy().reshape(len(times), -1) / np.maximum(times, 1), 1
        )
    return found


def _read_dat(file: File) -> Importance:
    """A count of entries; then each one's name, its number of calls, and its sums of means."""
    cursor = Cursor(file, what="the importance matrix")
    found = {}
    for _ in range(cursor.limited(cursor.integer("i"), MAX_TENSORS, "entries")):
        name = cursor.take(cursor.limited(cursor.integer("i"), 255, "bytes in a name")).decode(
            errors="replace"
        )
        calls = cursor.integer("i")
        count = cursor.integer()
        found[name] = np.frombuffer(cursor.take(4 * count), "<f4")[None] / max(1, calls)
    return found


def read(path: Path, checkpoint: Checkpoint) -> Importance:
    """The entries, once they are known to be for this model."""
    file = open_file(path)
    found = (_read_gguf if gguf.sniff(file) else _read_dat)(file)
    if not found:
        raise Error(
            f"{path} is no importance matrix. Give a file that llama-imatrix or --save-imatrix "
            "wrote."
        )
    for name, values in found.items():
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise DamagedError(
                f"{path} is damaged: its values for {name:.80} are not all sound. Make it again."
            )
    layers = checkpoint.config.get("layer_count")
    family = family_of(checkpoint)
    if family:
        found = _in_our_forms(found, family.of(checkpoint).other_gguf_forms())
    mismatch = _mismatch(found, checkpoint.tensors, layers)
    if mismatch:
        raise UnsupportedError(
            f"{path} does not fit this model: {mismatch}. Give this model's, or use --calibrate "
            "auto."
        )
    fitting = {name: checkpoint.tensors[name].width for name in found if name in checkpoint.tensors}
    return {
        name: found[name].reshape(-1, width).astype(np.float32) for name, width in fitting.items()
    }


def _input_count(tensor: Tensor) -> int:
    """Of a stack, those of all its matrices."""
    rows = tensor.shape[-2] if len(tensor.shape) > 1 else 1
    return tensor.size // max(1, rows)


def _in_our_forms(found: Importance, forms: list[Packing]) -> Importance:
    """Matrices that some files fuse have one input, and so one importance."""
    found = dict(found)
    for form in forms:
        theirs = [found.pop(name) for name in form.theirs if name in found]
        if theirs:
            found |= dict.fromkeys(form.ours, theirs[0])
    return found


def _mismatch(found: Importance, tensors: Mapping[str, Tensor], layers: int | None) -> str | None:
    """Beyond its `layers` lie those that predict further tokens, which are mostly not run."""
    for name, values in found.items():
        if name not in tensors:
            if layer_of(name) is not None:
                return f"it has {name:.80}, and the model does not"
        elif values.size != _input_count(tensors[name]):
            inputs = _input_count(tensors[name])
            return f"it has {values.size:,} values for {name}, which has {inputs:,} inputs"
    covered = {None, *map(layer_of, found)}
    for name, tensor in tensors.items():
        is_run = layers is None or (layer_of(name) or 0) < layers
        if len(tensor.shape) > 1 and is_run and layer_of(name) not in covered:
            return f"it has nothing for {name} or the rest of that layer"
    return None


def planned_file(
    path: Path, importance: Importance, sequences: tuple[int, ...], source: str
) -> OutputFile:
    count, length = sequences
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [source],
        "imatrix.chunk_count": np.uint32(count),
        "imatrix.chunk_size": np.uint32(length),
    }
    tensors = {}
    for name in sorted(importance):
        if layer_of(name) is None:  # as llama-imatrix does, it leaves out the output matrix
            continue
        sums = importance[name] * (count * length)
        counts = np.full((len(sums), 1), float(count * length))
        for suffix, values in ((SUMS, sums), (COUNTS, counts)):
            tensors[name + suffix] = Tensor.of(values if len(sums) > 1 else values[0])
    return write_contents(path, metadata, tensors)
