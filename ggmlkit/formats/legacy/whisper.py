"""whisper.cpp's model file: its own header, mel filters and tokens, then the usual records."""

import struct
from dataclasses import replace

import numpy as np

from ...errors import UsageError
from ...quant import LAYOUTS, StorageType
from ...registry import Checkpoint, Tensor, TokenType
from ...registry.sources import Stored
from ...registry.vocabulary import unspell
from ...schemas import Whisper
from ..writing.file_types import FILE_TYPES
from ..writing.output import OutputFile
from ..writing.target import Request
from .families import Front
from .records import CONTAINERS, counted, write_record

_FILE_TYPES = FILE_TYPES | {f"q{bits}_k": 8 + bits for bits in range(2, 7)}
_TODAYS_BLOCKS = 2000
_COLUMN_BIASES = ("encoder.conv1.bias", "encoder.conv2.bias")  # stored as [width, 1]


def read(front: Front) -> Checkpoint:
    tensors = front.tensors()
    for name in _COLUMN_BIASES:
        if (bias := tensors.get(name)) and bias.width == 1 and isinstance(bias.source, Stored):
            tensors[name] = Tensor.stored(front.file, bias.source.offset, (bias.size,), bias.storage, name)
    return Checkpoint(
        front.container.name,
        "whisper",
        Whisper(**front.header).as_config(),
        {"mel_filters": front.mel_filters, **tensors} if front.mel_filters else tensors,
        front.byte_vocabulary(),
        files=front.file.paths,
        description=f"whisper.cpp's ggml, quantisation version {front.file_type // 1000}",
    )


def mel_filters(count: int) -> Tensor:
    """Triangles of equal area on Slaney's scale, over the 201 bins from 0 to 8 kHz."""
    step = np.log(6.4) / 27  # the scale is linear up to 15 mels, or 1 kHz, and logarithmic above
    mels = np.linspace(0, 15 + np.log(8) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))[:, None]
    low, middle, high, bins = edges[:-2], edges[1:-1], edges[2:], np.linspace(0, 8000, 201)
    triangles = np.maximum(0, np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle)))
    return Tensor.of(triangles * 2 / (high - low))


def types(request: Request) -> dict[str, StorageType]:
    """whisper.cpp loads an f32 file and then aborts in the first convolution, so f32 is never the default."""
    if request.outtype == "f32":
        request.warn("whisper.cpp 1.8 aborts on f32 files. For a file that it runs, choose f16 or a quantised type.")
    return {name: kind for name, kind in LAYOUTS["ggjt3"].items() if name != "f32" or request.outtype == "f32"}


def write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    if (request.parts or 1) > 1:
        raise UsageError("whisper.cpp reads a model from one file. Leave out --parts.")
    whisper, tensors = Whisper.of(checkpoint), dict(checkpoint.tensors)
    main = tensors["decoder.token_embedding.weight"]
    file_type = _FILE_TYPES[main.type] + (_TODAYS_BLOCKS if main.storage.quantised else 0)
    filters = tensors.pop("mel_filters", None) or mel_filters(whisper.mel_count)
    # whisper.cpp knows the special tokens by their position after the stored ones.
    vocabulary = checkpoint.require_vocabulary()
    count = next((n for n, kind in enumerate(vocabulary.types) if kind != TokenType.NORMAL), len(vocabulary))
    out = OutputFile(request.path, CONTAINERS["ggml"].prefix)
    out.add(struct.pack("<13i", *whisper.as_config().values(), file_type, *filters.shape), filters)
    out.add(struct.pack("<i", count), b"".join(counted(unspell(token)) for token in vocabulary.tokens[:count]))
    for name in filter(tensors.__contains__, whisper.shapes()):
        tensor = tensors[name]
        write_record(out, name, replace(tensor, shape=(tensor.size, 1)) if name in _COLUMN_BIASES else tensor)
    return [out]
