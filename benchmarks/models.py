"""The files that are measured: models with random weights, SmolLM2 and GPT-2."""

import json
import math
import struct
import zlib
from dataclasses import replace
from itertools import count, islice, product, takewhile
from pathlib import Path
from string import ascii_letters

import numpy as np

import ggmlkit
from ggmlkit.checkpoint import TokenType, Vocabulary
from ggmlkit.checkpoint.sources import Computed
from ggmlkit.formats.writing.target import Request
from ggmlkit.models.decoders.deepseek import DeepSeek
from ggmlkit.models.decoders.gemma import Gemma3
from ggmlkit.models.decoders.granite_hybrid import GraniteHybrid
from ggmlkit.models.decoders.lfm2 import Lfm2
from ggmlkit.models.decoders.llama import Llama
from ggmlkit.models.decoders.qwen3 import Qwen3
from ggmlkit.models.decoders.qwen4_moe import Qwen4Moe
from ggmlkit.models.decoders.qwen35 import Qwen35
from ggmlkit.models.decoders.qwen_moe import Qwen3Moe
from ggmlkit.nn import Transformer
from ggmlkit.quant import BF16, F16, F32, StorageType
from ggmlkit.text.splits import QWEN2
from ggmlkit.translation import targets_of

PUBLISHED = {
    "smollm2": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "hf:HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "hf:openai-community/gpt2",
}
LETTERS = [*ascii_letters, *"éñßøабвгд日本🙂"]  # 64, so that most of 262,144 words have three
CONVERSIONS = [
    ("gguf", "q4_k_m"),
    ("ggml", "q4_0"),
    ("llama2c-v2", "q8_0"),
    ("torch", "f16"),
    ("hf", "bf16"),
]


def _llama(width: int, hidden: int, layers: int, heads: int, kv_heads: int) -> Llama:
    return Llama(
        vocab_size=32000, context_length=2048, embedding_length=width, feed_forward_length=hidden,
        layer_count=layers, head_count=heads, kv_head_count=kv_heads, head_size=width // heads,
        norm_eps=1e-5, rope_base=10000.0,
    )  # fmt: skip


_QWEN3 = Qwen3(
    vocab_size=151936, context_length=40960, embedding_length=1024, feed_forward_length=3072,
    layer_count=28, head_count=16, kv_head_count=8, head_size=128, rope_base=1e6,
)  # fmt: skip
_GEMMA3 = Gemma3(
    vocab_size=262144, context_length=32768, embedding_length=1152, feed_forward_length=6912,
    layer_count=26, head_count=4, kv_head_count=1, head_size=256, rope_base=1e6, sliding_window=512,
    sliding_layers=[layer % 6 < 5 for layer in range(26)],
)  # fmt: skip
_QWEN35 = Qwen35(
    vocab_size=248320, context_length=262144, embedding_length=1024, feed_forward_length=3584,
    layer_count=24, head_count=8, kv_head_count=2, head_size=256, rope_base=1e7,
    linear_value_heads=16,
)  # fmt: skip
QWEN3_30B = Qwen3Moe(
    vocab_size=151936, context_length=40960, embedding_length=2048, feed_forward_length=6144,
    layer_count=48, head_count=32, kv_head_count=4, head_size=128, rope_base=1e6, expert_count=128,
    expert_used_count=8, expert_feed_forward_length=768,
)  # fmt: skip
_MIXTURE = QWEN3_30B.changed(
    vocab_size=49152,
    embedding_length=1536,
    layer_count=20,
    head_count=12,
    expert_count=64,
    expert_feed_forward_length=512,
)
DEEPSEEK_V3 = DeepSeek(
    vocab_size=129280, context_length=163840, embedding_length=7168, feed_forward_length=18432,
    layer_count=61, head_count=128, head_size=192, rotary_size=64, value_size=128, query_rank=1536,
    latent_size=512, expert_count=256, expert_used_count=8, expert_feed_forward_length=2048,
    expert_group_count=8, expert_group_used_count=4, expert_shared_count=1, leading_dense_layers=3,
)  # fmt: skip
# Eight of GLM 4.7 Flash's layers, and a vocabulary in proportion.
_LATENT = DEEPSEEK_V3.changed(
    vocab_size=32000, embedding_length=2048, feed_forward_length=10240, layer_count=8,
    head_count=20, head_size=256, value_size=256, query_rank=768, expert_count=64,
    expert_used_count=4, expert_feed_forward_length=1536, expert_group_count=1,
    expert_group_used_count=1, leading_dense_layers=1, expert_weights_norm=True,
)  # fmt: skip
_GRANITE4 = GraniteHybrid(
    vocab_size=100352, context_length=131072, embedding_length=1536, feed_forward_length=4096,
    layer_count=40, head_count=12, kv_head_count=4, convolution_length=4, state_size=128,
    state_groups=1, state_heads=48, state_head_size=64, uses_rope=False, residual_scale=0.22,
    recurrent_layers=[layer % 10 != 5 for layer in range(40)],
)  # fmt: skip
_LFM2 = Lfm2(
    vocab_size=65536, context_length=128000, embedding_length=2048, feed_forward_length=8192,
    layer_count=16, head_count=32, kv_head_count=8, rope_base=1e6,
    recurrent_layers=[layer not in (2, 5, 8, 10, 12, 14) for layer in range(16)],
)  # fmt: skip
# Eight of Qwen 4's layers, with fewer experts, tokens and n-grams to choose from.
_QWEN4 = Qwen4Moe(
    vocab_size=49152, context_length=262144, embedding_length=2560, layer_count=8, head_count=24,
    kv_head_count=2, head_size=256, rope_base=1e7, linear_value_heads=48, expert_count=64,
    expert_used_count=10, expert_feed_forward_length=640, expert_shared_feed_forward_length=640,
    indexer_heads=4, indexer_size=128, indexer_budget=2048, indexer_block=4, ngram_layer=1,
    ngram_multipliers=[23703573157769, 20109073645365, 8052911324071], ngram_sizes=[10007] * 16,
    ngram_offsets=list(range(0, 160112, 10007)), ngram_rows=160112, ngram_row_length=160,
)  # fmt: skip
# Each shape's config and type, and whether its output is tied to its embedding.
SHAPES = {
    "1.1b": (_llama(2048, 5632, 22, 32, 4), F16, False),
    "15m": (_llama(288, 768, 6, 6, 6), F32, True),
    "qwen3-0.6b": (_QWEN3, BF16, True),
    "gemma3-1b": (_GEMMA3, BF16, True),
    "qwen3.5-0.8b": (_QWEN35, BF16, True),
    "moe-3b": (_MIXTURE, BF16, True),
    "latent-moe": (_LATENT, BF16, True),
    "granite4-h-1b": (_GRANITE4, BF16, True),
    "lfm2-1.2b": (_LFM2, BF16, True),
    "qwen4-moe": (_QWEN4, BF16, True),
}


def random_checkpoint(config: Transformer, storage: StorageType, tied: bool) -> ggmlkit.Checkpoint:
    pool = storage.encode(np.random.default_rng(0).normal(0, 0.02, (1, 1 << 23)))[0]

    def tensor(name: str, shape: tuple[int, ...]) -> ggmlkit.Tensor:
        def rows(start: int, stop: int) -> np.ndarray:
            first = storage.size * (zlib.crc32(f"{name}{start}".encode()) % (1 << 22))
            return pool[first : first + storage.bytes_for((stop - start) * shape[-1])].reshape(
                stop - start, -1
            )

        if len(shape) == 1 or "ssm_a" in name.split("."):
            return ggmlkit.Tensor.of(np.full(shape, -0.1 if name.endswith("ssm_a") else 1.0))
        return ggmlkit.Tensor(shape, storage, Computed(math.prod(shape[:-1]), rows))

    left_out = {"output.weight", "rope_freqs.weight"} if tied else {"rope_freqs.weight"}
    tensors = {
        name: tensor(name, shape)
        for name, shape in config.table.shapes().items()
        if name not in left_out
    }
    return ggmlkit.Checkpoint("random", config.name, config.as_config(), tensors)


def build(folder: Path, shape: str, outtype: str, to: str = "gguf") -> Path:
    path = folder / f"{shape}-{outtype}.{to}"
    if not path.exists():
        source = PUBLISHED.get(shape) or random_checkpoint(*SHAPES[shape])
        matrix = even_importance(folder, source) if outtype.startswith(("iq2", "iq3")) else None
        ggmlkit.convert(source, path, to=to, outtype=outtype, imatrix=matrix, lossy=True)
    return path


def even_importance(folder: Path, model: ggmlkit.Checkpoint) -> Path:
    """llama-imatrix's older form. With it, the smallest types do not calibrate."""
    widths = {name: t.width for name, t in model.tensors.items() if len(t.shape) == 2}
    parts = [struct.pack("<i", len(widths))]
    for name, width in widths.items():
        parts.append(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, width))
        parts.append(np.ones(width, "<f4").tobytes())
    path = folder / "even.dat"
    path.write_bytes(b"".join(parts))
    return path


def adapter(folder: Path, shape: str, rank: int) -> Path:
    """PEFT's folder, with a pair for every matrix of every layer."""
    path, random, tensors = folder / f"{shape}-lora", np.random.default_rng(0), {}
    for row in SHAPES[shape][0].table.values():
        if row.name.startswith("blk.") and len(row.shape) == 2:
            module, sizes = (
                row.hf.removesuffix(".weight"),
                {"A": (rank, row.shape[1]), "B": (row.shape[0], rank)},
            )
            tensors |= {
                f"base_model.model.{module}.lora_{half}.weight": random.normal(0, 0.02, size)
                for half, size in sizes.items()
            }
    pairs = ggmlkit.Checkpoint("safetensors", None, {}, {}, canonical=False).replace(
        tensors=tensors
    )
    ggmlkit.convert(pairs, path, to="hf", force=True).files[0].replace(
        path / "adapter_model.safetensors"
    )
    (path / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank})
    )
    return path


def folder_with_tokenizer(folder: Path, shape: str, outtype: str | None = None) -> Path:
    """A folder with a tokenizer of the shape's size: SentencePiece for Llama and Gemma, and
    otherwise BPE.
    """
    path, checkpoint = folder / f"{shape}-hf", random_checkpoint(*SHAPES[shape])
    if not path.exists():
        vocabulary = invented_vocabulary(
            checkpoint.config["vocab_size"], scored=not shape.startswith("qwen")
        )
        vocabulary = replace(vocabulary, bos=1, eos=2)
        ggmlkit.convert(replace(checkpoint, vocabulary=vocabulary), path, to="hf", outtype=outtype)
    return path


def invented_vocabulary(size: int, *, scored: bool) -> Vocabulary:
    """All short words over some letters, most of which can be merged in two ways, as real pieces
    can.
    """
    words = ("".join(letters) for length in count(1) for letters in product(LETTERS, repeat=length))
    if scored:
        tokens = ("<unk>", *islice(words, size - 1))
        types = (TokenType.UNKNOWN, *[TokenType.NORMAL] * (size - 1))
        return Vocabulary(
            "sentencepiece",
            tokens,
            types,
            tuple(-float(n) for n in range(size)),
            unk=0,
            add_bos=False,
        )
    tokens = tuple(islice(words, size))
    merges = tuple(f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1)
    return Vocabulary(
        "bpe", tokens, (TokenType.NORMAL,) * size, merges=merges, splits=(QWEN2,), add_bos=False
    )


def sparse_file(path: Path, config: Transformer, to: str = "gguf") -> Path:
    """A GGUF or a folder with weights of zero in f16, which takes no room on the disk."""
    checkpoint = random_checkpoint(config, F16, tied=False)
    target = targets_of(type(config))[to]
    for planned in target.write(target.arrange(checkpoint), Request(path, to, warn=print)):
        planned.path.parent.mkdir(exist_ok=True)
        with planned.path.open("wb") as out:
            out.writelines(takewhile(lambda piece: isinstance(piece, bytes), planned.pieces))
            out.truncate(planned.size)
    return path


def sparse_fp8_folder(path: Path, config: Transformer) -> Path:
    """As DeepSeek publishes one: the layers have a scale for each block of 128 by 128."""
    plain = sparse_file(path, config, "hf")
    tensors = ggmlkit.load(plain, canonical=False).tensors
    header, offset = {}, 0
    for name, tensor in tensors.items():
        parts = {name: ("BF16", 2, tensor.shape)}
        if "_proj" in name:
            blocks = [-(-length // 128) for length in tensor.shape]
            parts = {name: ("F8_E4M3", 1, tensor.shape), f"{name}_scale_inv": ("F32", 4, blocks)}
        for part, (dtype, size, shape) in parts.items():
            stop = offset + size * math.prod(shape)
            header[part] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, stop]}
            offset = stop
    for file in path.glob("model*"):
        file.unlink()
    text = json.dumps(header).encode()
    with (path / "model.safetensors").open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        out.truncate(out.tell() + offset)
    keys = json.loads((path / "config.json").read_text())
    keys["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (path / "config.json").write_text(json.dumps(keys))
    return path
