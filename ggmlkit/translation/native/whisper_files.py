"""Whisper in OpenAI's checkpoints, and in whisper.cpp's file: a header, mel filters and tokens,
then the records.
"""

import struct
from dataclasses import replace

import numpy as np

from ...checkpoint import Checkpoint, Tensor, TokenType
from ...checkpoint.stacks import reshaped
from ...checkpoint.vocabulary import unspell
from ...errors import UnsupportedError
from ...formats.legacy import Header, Preamble, as_stored
from ...formats.legacy.records import (
    CONTAINERS,
    counted,
    versioned_file_type,
    versioned_types,
    write_record,
)
from ...formats.reading.documents import Document
from ...formats.state_dicts import unwrapped
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...models.speech.whisper import EMBEDDING, MEL_FILTERS, Whisper
from ...quant import StorageType
from ..config import measure

ANCHOR = "encoder.conv1.weight"
_COLUMN_BIASES = ("encoder.conv1.bias", "encoder.conv2.bias")  # stored as [width, 1]
_OPENAI_KEYS = {
    "audio_head_count": "n_audio_head", "audio_layer_count": "n_audio_layer",
    "head_count": "n_text_head", "layer_count": "n_text_layer",
}  # fmt: skip


def read_openai(state: Checkpoint) -> Checkpoint | None:
    dims = state.metadata.get("dims")
    if not isinstance(dims, dict):
        return None
    tensors = unwrapped(state.tensors, ANCHOR)
    stated = Document(dims, state.name)
    counts = {ours: stated.size(theirs) for ours, theirs in _OPENAI_KEYS.items()}
    return replace(
        state,
        architecture="whisper",
        config=Whisper(**counts, **measure(Whisper, tensors, state.name)).as_config(),
        tensors=tensors,
        description=f"OpenAI Whisper checkpoint, in a {state.description}",
        canonical=True,
        programs=("OpenAI's whisper",),
    )


def _as_stored(preamble: Preamble) -> Checkpoint:
    stored = as_stored(preamble)
    filters = {MEL_FILTERS: preamble.mel_filters} if preamble.mel_filters else {}
    return replace(
        stored,
        tensors={**filters, **stored.tensors},
        description=f"whisper.cpp's ggml, quantisation version {preamble.file_type // 1000}",
        programs=("whisper.cpp",),
    )


def read_ggml(stored: Checkpoint) -> Checkpoint:
    tensors = dict(stored.tensors)
    for name in _COLUMN_BIASES:
        if name in tensors and tensors[name].width == 1 and tensors[name].size:
            tensors[name] = reshaped(tensors[name], (tensors[name].size,))
    config = Whisper(**stored.metadata).as_config()
    return replace(stored, config=config, tensors=tensors, canonical=True)


def mel_filters(count: int) -> Tensor:
    """Triangles of equal area on Slaney's scale, over the 201 bins from 0 to 8 kHz."""
    step = np.log(6.4) / 27  # the scale is linear up to 15 mels, or 1 kHz, and logarithmic above
    mels = np.linspace(0, 15 + np.log(8) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))[:, None]
    low = edges[:-2]
    middle = edges[1:-1]
    high = edges[2:]
    bins = np.linspace(0, 8000, 201)
    triangles = np.maximum(
        0, np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
    )
    return Tensor.of(triangles * 2 / (high - low))


def _types(checkpoint: Checkpoint, request: Request) -> dict[str, StorageType]:
    """whisper.cpp loads an f32 file and then aborts in the first convolution, so f32 is never the
    default.
    """
    if request.outtype == "f32":
        request.warn(
            "whisper.cpp 1.8 aborts on f32 files. For a file that it runs, choose f16 or a "
            "quantised type."
        )
    return {
        name: kind
        for name, kind in versioned_types(request).items()
        if name != "f32" or request.outtype == "f32"
    }


def _write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    whisper = Whisper.of(checkpoint)
    tensors = dict(checkpoint.tensors)
    file_type = versioned_file_type(tensors[EMBEDDING].storage, request)
    filters = tensors.pop(MEL_FILTERS, None) or mel_filters(whisper.mel_count)
    # whisper.cpp knows the special tokens by their position after the stored ones.
    vocabulary = checkpoint.require_vocabulary()
    fault = whisper.special_token_fault(vocabulary)
    if fault:
        raise UnsupportedError(
            f"whisper.cpp would misread {fault}: it finds them by counting back from the last row. "
            "Resize the embedding to that in transformers, or choose hf."
        )
    count = next(
        (n for n, kind in enumerate(vocabulary.types) if kind != TokenType.NORMAL), len(vocabulary)
    )
    out = OutputFile(request.path, CONTAINERS["ggml"].prefix)
    out.add(
        HEADER.pack(whisper.as_config(), file_type), struct.pack("<2i", *filters.shape), filters
    )
    out.add(
        struct.pack("<i", count),
        b"".join(counted(unspell(token)) for token in vocabulary.tokens[:count]),
    )
    for name in filter(tensors.__contains__, whisper.table):
        tensor = tensors[name]
        write_record(
            out, name, replace(tensor, shape=(tensor.size, 1)) if name in _COLUMN_BIASES else tensor
        )
    return [out]


HEADER = Header(
    "whisper",
    tuple(Whisper.settings),
    r"(en|de)coder\.",
    mel_filters=True,
    counted=True,
    read=_as_stored,
)
TARGET = Target(_write, _types, options=frozenset({"quantisation_version"}), one_type=True)
