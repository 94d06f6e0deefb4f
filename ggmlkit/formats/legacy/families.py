"""Many families share the magic `lmgg`. Each header is tried until one leads to that family's tensors."""

import re
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ...errors import CutShortError, DamagedError
from ...quant import F32
from ...registry import Checkpoint, File, Tensor, TokenType, Vocabulary
from ...registry.vocabulary import spell
from ...schemas import Whisper
from ..reading.cursor import MAX_TOKENS, Cursor
from .records import Container, container_of, read_record_header, read_records

LONGEST_TOKEN = 4095
_FLOAT_FIELDS = ("alibi_bias_max", "clip_qkv")
_ERAS = ("ggjt1", "ggjt2", "ggjt3")  # by the thousands of the file type


@dataclass(frozen=True)
class Family:
    name: str
    header: tuple[str, ...]  # a file type follows
    tensor_names: str  # a pattern for their beginnings
    counted: bool = False  # the vocabulary states its own length
    scored: bool = False


_GPT = ("vocab_size", "context_length", "embedding_length", "head_count", "layer_count")
_MPT = ("embedding_length", "context_length", "head_count", "layer_count", "vocab_size")
_MPT_NAMES = r"transformer\.(wte|blocks|norm_f)"
LLAMA = Family(
    "llama",
    ("vocab_size", "embedding_length", "multiple_of", "head_count", "layer_count", "rotary_size"),
    r"tok_embeddings\.|layers\.|norm\.|output\.",
)
FAMILIES = [
    LLAMA,
    Family("whisper", tuple(spec.name for spec in fields(Whisper)), r"(en|de)coder\.", counted=True),
    Family("gpt2", _GPT, "model/", counted=True),
    Family("gptj", (*_GPT, "rotary_size"), r"transformer\.|lm_head", counted=True),
    Family("gptneox", (*_GPT, "rotary_size", "parallel_residual"), r"gpt_neox\.|embed_out"),
    Family("gptneox", (*_GPT, "rotary_size"), r"gpt_neox\.|embed_out"),
    Family("mpt", (*_MPT, *_FLOAT_FIELDS), _MPT_NAMES),
    Family("replit", _MPT, _MPT_NAMES, scored=True),
]


@dataclass(frozen=True)
class Front:
    """All that comes before the tensors."""

    file: File
    container: Container
    family: Family
    header: dict[str, Any]
    file_type: int
    entries: list[bytes]
    scores: list[float]
    mel_filters: Tensor | None
    end: int

    def tensors(self) -> dict[str, Tensor]:
        era = self.container.era if self.family is LLAMA else _ERAS[self.file_type // 1000]
        return read_records(self.file, self.end, era, self.container.alignment)

    def byte_vocabulary(self) -> Vocabulary:
        """The stored tokens of a family other than LLaMA. They come without merges, so they can only be listed."""
        tokens = tuple(map(spell, self.entries))
        return Vocabulary("other", tokens, (TokenType.NORMAL,) * len(tokens), add_bos=False, origin="the file")


def read_front(file: File) -> Front:
    container = container_of(file)
    unnamed: list[Front] = []
    faults: list[DamagedError] = []
    for family in FAMILIES:
        try:
            front = _parse(file, container, family)
            cursor = Cursor(file, front.end, "the first tensor")
            if cursor.at_end or re.match(family.tensor_names, read_record_header(cursor)[0]):
                return front
            unnamed.append(replace(front, family=replace(family, name="unknown")))
        except DamagedError as fault:
            faults.append(fault)
    if unnamed:
        return unnamed[0]
    raise next((fault for fault in faults if isinstance(fault, CutShortError)), faults[0])


def _parse(file: File, container: Container, family: Family) -> Front:
    cursor = Cursor(file, len(container.prefix))
    *values, file_type = cursor.unpack("".join("f" if key in _FLOAT_FIELDS else "i" for key in family.header) + "i")
    header = dict(zip(family.header, values))
    if not (0 <= file_type < 3000 and file_type % 1000 <= 18) or min(header["vocab_size"], header["head_count"]) <= 0:
        raise file.damaged("its header fits no known family of ggml models")
    count, mel_filters = header["vocab_size"], None
    if family.name == "whisper":
        shape = cursor.unpack("2i")
        if shape[0] != header["mel_count"]:
            raise file.damaged("its header and its mel filters disagree")
        mel_filters = Tensor.stored(file, cursor.position, shape, F32, "the mel filters")
        cursor.position += mel_filters.nbytes
    cursor.what = "the vocabulary"
    if family.counted:
        count = cursor.limited(cursor.integer("i"), count, "tokens")
        if count != header["vocab_size"] and not mel_filters:
            raise file.damaged("its header and its vocabulary disagree")
    after = 4 if family.scored or container.version else 0
    cursor.limited(count, MAX_TOKENS, "tokens")
    entries, scores = cursor.strings(max(0, count - 1), after=after, longest=LONGEST_TOKEN)
    if count and not (family is LLAMA and _tensors_begin(cursor)):  # GPT4All counts a token that it does not store
        last, score = cursor.strings(1, after=after, longest=LONGEST_TOKEN)
        entries, scores = entries + last, scores + score
    listed = np.frombuffer(scores, "<f4").tolist()
    return Front(file, container, family, header, file_type, entries, listed, mel_filters, cursor.position)


def _tensors_begin(cursor: Cursor) -> bool:
    with suppress(DamagedError):
        return read_record_header(Cursor(cursor.file, cursor.position))[0] == "tok_embeddings.weight"
    return False


def read_other(front: Front) -> Checkpoint:
    known = front.family.name != "unknown"
    return Checkpoint(
        front.container.name,
        front.family.name if known else None,
        front.header if known else {},
        front.tensors(),
        front.byte_vocabulary(),
        files=front.file.paths,
        description=front.container.description,
    )


def read_adapter(file: File) -> Checkpoint:
    version, rank, alpha = Cursor(file, 4).unpack("Iii")
    return Checkpoint(
        "ggla",
        "lora",
        {"rank": rank, "alpha": alpha},
        read_records(file, 16, "ggjt3", 32),
        notes=("this is a LoRA adapter: it holds changes to another model, and is not a model itself.",),
        files=file.paths,
        description=f"legacy ggla LoRA adapter, version {version}",
    )
