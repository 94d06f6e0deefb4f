"""The files that are measured: models with random weights, and SmolLM2."""

import zlib
from pathlib import Path

import numpy as np

import ggmlkit
from ggmlkit.architectures.llama import Llama
from ggmlkit.formats import TARGETS
from ggmlkit.formats.writing.target import Request
from ggmlkit.quant import F16, F32, StorageType
from ggmlkit.registry.sources import Computed

SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSIONS = [("gguf", "q4_k_m"), ("ggml", "q4_0"), ("llama2c-v2", "q8_0"), ("torch", "f16"), ("hf", "bf16")]


def _llama(width: int, hidden: int, layers: int, heads: int, kv_heads: int) -> Llama:
    return Llama(
        vocab_size=32000, context_length=2048, embedding_length=width, feed_forward_length=hidden,
        layer_count=layers, head_count=heads, kv_head_count=kv_heads, head_size=width // heads,
        norm_eps=1e-5, rope_base=10000.0,
    )  # fmt: skip


# Each shape's config and type, and whether its output is tied to its embedding.
SHAPES = {"1.1b": (_llama(2048, 5632, 22, 32, 4), F16, False), "15m": (_llama(288, 768, 6, 6, 6), F32, True)}


def random_checkpoint(config: Llama, storage: StorageType, tied: bool) -> ggmlkit.Checkpoint:
    pool = storage.encode(np.random.default_rng(0).normal(0, 0.02, (1, 1 << 23)))[0]

    def tensor(name: str, shape: tuple[int, ...]) -> ggmlkit.Tensor:
        def rows(start: int, stop: int) -> np.ndarray:
            first = storage.size * (zlib.crc32(f"{name}{start}".encode()) % (1 << 22))
            return pool[first : first + storage.bytes_for((stop - start) * shape[1])].reshape(stop - start, -1)

        if len(shape) == 1:
            return ggmlkit.Tensor.of(np.ones(shape))
        return ggmlkit.Tensor(shape, storage, Computed(shape[0], rows))

    left_out = {"output.weight", "rope_freqs.weight"} if tied else {"rope_freqs.weight"}
    tensors = {name: tensor(name, shape) for name, shape in config.shapes().items() if name not in left_out}
    return ggmlkit.Checkpoint("random", "llama", config.as_config(), tensors)


def build(folder: Path, shape: str, outtype: str, to: str = "gguf") -> Path:
    path = folder / f"{shape}-{outtype}.{to}"
    if not path.exists():
        source = SMOLLM if shape == "smollm2" else random_checkpoint(*SHAPES[shape])
        ggmlkit.convert(source, path, to=to, outtype=outtype, lossy=True)
    return path


def sparse_file(path: Path, config: Llama) -> Path:
    """An f16 GGUF of zeros that takes no room on the disk."""
    checkpoint = random_checkpoint(config, F16, tied=False)
    (planned,) = TARGETS["gguf"].write(checkpoint, Request(path, "gguf"))
    with path.open("wb") as out:
        out.write(planned.pieces[0])
        out.truncate(planned.size)
    return path
