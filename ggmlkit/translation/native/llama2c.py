"""LLaMA in llama2.c's files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...checkpoint import Checkpoint, assumed
from ...errors import UnsupportedError, UsageError
from ...formats import llama2c
from ...formats.vocabularies import tokenizer_bin
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...models.decoders.llama import Llama
from ...quant import F32, StorageType, int8_groups
from .meta_layout import META, require_first_generation

_FIXED = {"norm_eps": llama2c.NORM_EPS, "rope_base": llama2c.ROPE_BASE}


def read(stored: Checkpoint) -> Checkpoint:
    rows = abs(stored.metadata["vocab_size"])  # its sign says whether the output is tied
    return replace(
        stored,
        architecture="llama",
        config=Llama(**{**stored.metadata, "vocab_size": rows}, **_FIXED).as_config(),
        tensors=META.adopt(stored.tensors),
        notes=(
            *(assumed(key, value, "llama2.c fixes it") for key, value in _FIXED.items()),
            *stored.notes,
        ),
        canonical=True,
    )


def _types(version: int, checkpoint: Checkpoint, request: Request) -> Mapping[str, StorageType]:
    if version < 2:
        return {"f32": F32}
    llama = Llama.of(checkpoint)
    widths = math.gcd(llama.embedding_length, llama.feed_forward_length)
    source = checkpoint.tensors["blk.0.attn_q.weight"].storage
    usual_group = source.block if int8_groups(1).holds_codes_of(source) else 64
    group = request.group_size or math.gcd(widths, usual_group)
    if widths % group:
        raise UnsupportedError(
            f"a group size of {group} does not divide both widths, {llama.embedding_length} and "
            f"{llama.feed_forward_length}, so runq.c would compute wrong results. "
            f"Use a divisor of {widths}."
        )
    if group < 32 and not request.group_size:
        request.warn(
            f"the widths allow no group size above {group}, so the scales take much of the file."
        )
    return {"q8_0": int8_groups(group)}


def _write(version: int, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    if request.path.name == tokenizer_bin.NAME:
        raise UsageError(
            f"the vocabulary is written to {tokenizer_bin.NAME}. Give the model another name."
        )
    if not Llama.of(
        checkpoint
    ).has_usual_head_size:  # nothing could find its tensors, so not even with --lossy
        raise UnsupportedError(
            f"{request.to} has no room for this model's head size (head_dim). Choose gguf or hf."
        )
    llama = require_first_generation(checkpoint, request)
    request.warn_of_assumption("norm_eps", llama.norm_eps, llama2c.NORM_EPS)
    header = llama2c.Header(*(getattr(llama, field) for field in llama2c.Header._fields))
    model = llama2c.write(request.path, version, header, META.give(checkpoint.tensors))
    return [model, *tokenizer_bin.beside(checkpoint, request)]


TARGETS = {
    f"llama2c-v{version}": Target(
        partial(_write, version),
        partial(_types, version),
        options=frozenset({"group_size"} if version == 2 else ()),
        one_type=True,
    )
    for version in range(3)
}
