"""Seconds to encode one picture: our tower beside libmtmd's, from the same mmproj."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import turns
from setting import Bench, Row

import ggmlkit
from ggmlkit.inference.encoder import Encoder
from ggmlkit.models.vision.qwen3 import Qwen3Vision
from ggmlkit.translation import mmproj, projector_of
from ggmlkit.translation.gguf import as_read
from ggmlkit.translation.projector import Projector

SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
# That of Qwen 3.5 4B, for the width of our 0.8B.
QWEN35 = Qwen3Vision(
    embedding_length=1024, feed_forward_length=4096, layer_count=24, position_count=2304,
    output_length=1024,
)  # fmt: skip
SIDE = 512


def _pixels() -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)


def _ours(model: str, tower: str, threads: int) -> Callable[[], object]:
    encoder = Encoder(projector_of(ggmlkit.load(model, mmproj=tower)), "jit", threads)
    return lambda: encoder(_pixels())


def _peer(model: str, tower: str, threads: int, flash: bool) -> Callable[[], object]:
    """It encodes the last of a picture's chunks, which for SmolVLM is the overview."""
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    language = llama_cpp.Llama(model, n_ctx=256, verbose=False)
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads = threads
    settings.warmup = False
    settings.flash_attn_type = int(flash)
    context = mtmd.mtmd_init_from_file(tower.encode(), language.model, settings)
    pixels = (ctypes.c_uint8 * (3 * SIDE * SIDE)).from_buffer_copy(_pixels())
    pictures = (ctypes.c_void_p * 1)(mtmd.mtmd_bitmap_init(SIDE, SIDE, pixels))
    marker = mtmd.mtmd_get_marker(context)
    text = mtmd.mtmd_input_text(marker, len(marker), False, True)
    chunks = mtmd.mtmd_input_chunks_init()
    mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), pictures, 1)
    count = mtmd.mtmd_input_chunks_size(chunks)
    *_, view = (
        chunk
        for chunk in (mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count))
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
    )

    def encode(keep: object = language) -> None:
        if mtmd.mtmd_encode_chunk(context, view):
            raise RuntimeError("libmtmd did not encode the picture")

    return encode


def _serve(kind: str, model: str, tower: str, threads: str) -> None:
    if kind == "ours":
        turns.serve(_ours(model, tower, int(threads)))
    else:
        turns.serve(_peer(model, tower, int(threads), flash=kind == "peer-flash"))


def _qwen35(bench: Bench) -> ggmlkit.Checkpoint:
    import models

    language = ggmlkit.load(bench.model("qwen3.5-0.8b", "q4_0"))
    random = np.random.default_rng(0)
    tensors = {
        name: ggmlkit.Tensor.of(0.02 * random.standard_normal(shape, np.float32))
        for name, shape in QWEN35.table.shapes().items()
    }
    vocabulary = models.invented_vocabulary(language.config["vocab_size"], scored=False)
    language = language.replace(vocabulary=vocabulary)
    stored = mmproj.as_stored(Projector(QWEN35, tensors, "random"), language)
    return replace(language, mmproj=replace(stored, metadata=as_read(stored.metadata)))


def _pair(bench: Bench, shape: str, outtype: str) -> tuple[Path, Path]:
    path = bench.folder / f"{shape}-sighted-{outtype}.gguf"
    if not path.exists():
        source = SMOLVLM if shape == "smolvlm-256m" else _qwen35(bench)
        small = "q4_0" if shape != "smolvlm-256m" and outtype == "f16" else outtype
        ggmlkit.convert(source, path, outtype=small, check=False, force=True)
    return path, mmproj.usual_path(path)


def pictures(bench: Bench) -> Iterator[Row]:
    yield f"Seconds for {SIDE} by {SIDE} pixels", "ggmlkit", "libmtmd", "Ratio"
    for shape in ("smolvlm-256m", "qwen3.5-4b"):
        for outtype in ("f16", "q8_0"):
            common = [*_pair(bench, shape, outtype), bench.threads]
            arguments = [(kind, *common) for kind in ("ours", "peer", "peer-flash")]
            ours, *peers = turns.seconds(__file__, arguments, bench.rounds)
            theirs = min(peers, key=median)
            figures = median(ours), median(theirs), median(theirs / ours)
            yield f"{shape} {outtype}", *(f"{figure:.2f}" for figure in figures)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
