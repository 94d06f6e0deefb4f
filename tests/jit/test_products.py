"""Each storage type's kernels against the numpy backend.

`make kernels` repeats these for other instruction sets.
"""

import ctypes
import mmap
import os
from dataclasses import replace

import numpy as np
import pytest
from support import IS_WINDOWS, LLAMA3_SCALING, llama, logits_of

import ggmlkit
from ggmlkit.checkpoint.sources import Computed
from ggmlkit.graph import Batch, Graph, Span, ops
from ggmlkit.inference.backends import bind
from ggmlkit.jit.compiler.isa import host
from ggmlkit.jit.kernels.expanding import EXPANSIONS
from ggmlkit.jit.kernels.unpacking import Weights
from ggmlkit.quant import (
    BF16,
    F16,
    GGML_IDS,
    HF_MXFP4,
    IQ4,
    LAYOUTS,
    MXFP4,
    PLAIN,
    ggml_type,
    int8_groups,
)
from ggmlkit.quant.streams import stream_type

TYPES = [
    *{kind: 0 for era in LAYOUTS.values() for kind in era.values()},
    BF16,
    *IQ4.values(),
    MXFP4,
    HF_MXFP4,
    *map(int8_groups, (4, 64)),
    stream_type(3, 32, F16, symmetric=False),
    stream_type(4, 64, BF16, symmetric=False),
    stream_type(8, 64, BF16, symmetric=False),
    stream_type(8, 128, F16, symmetric=True),
]
TYPES.remove(LAYOUTS["ggjt1"]["q4_0"])  # it differs from ggml's only in how it is encoded


def before_a_guard_page(data):
    """The same bytes, placed so that reading one more is a segmentation fault."""
    size = data.nbytes + -data.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE)
    if IS_WINDOWS:
        no_access, earlier = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*guard, no_access, ctypes.byref(earlier))
    else:
        assert ctypes.CDLL(None).mprotect(*guard, 0) == 0
    placed = memory[size - data.nbytes : size].reshape(data.shape)
    placed[:] = data
    return placed


def tensor_of(kind, values):
    rows = before_a_guard_page(kind.encode(values.astype(np.float32)))
    return ggmlkit.Tensor(
        values.shape, kind, Computed(len(rows), lambda start, stop: rows[start:stop])
    )


def product(weight, x, backend):
    table = ggmlkit.Tensor.of(x)
    one = ops.Embed(table)
    # A backend expects a layer.
    passed = ops.Attention(one, one, one, 1 if x.shape[1] % 2 else 2, 1.0)
    bound = bind(Graph({"out": ops.Mix(one, passed, 1.0, 0.0) @ weight}), backend, 2, len(x))
    cache = bound.new_cache()
    cache.reserve(0, len(x))
    return bound.run(Batch.of(range(len(x)), [Span(cache, range(len(x)), len(x))], len(x)))["out"]


def whole_steps(random, tokens, width):
    """Activations that int8 holds exactly, so that no tolerance has to hide a wrong lane."""
    x = random.integers(-127, 128, (tokens, width)).astype(np.float32)
    x[:, ::4] = random.choice([-127, 127], x[:, ::4].shape)
    return x * 2.0 ** random.integers(-3, 3, (tokens, 1))


def test_the_intended_instruction_set_is_the_one_under_test():
    assert host().name == os.environ.get("EXPECTED_ISA", host().name)


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: f"{kind}-{kind.variant}")
def test_products_match_on_odd_shapes_and_extreme_values(kind):
    random = np.random.default_rng(0)
    for rows, least_width, tokens in [
        (1, 1, 1),
        (37, 96, 3),
        (70, 1376, 1),
        (71, 1376, 6),
        (3, 96, 17),
        (131, 1376, 21),
    ]:
        width = least_width + -least_width % kind.block
        values = random.normal(size=(rows, width))
        values[1::4] = random.choice([-1, 1], values[1::4].shape) * 900  # every code at its limit
        values[2::4] *= 1e-4
        values[3::8] = 0
        x = whole_steps(random, tokens, width)
        x[1::2] = np.sign(values[min(1, rows - 1)] + 1e-9) * 127  # and every product too
        weight = tensor_of(kind, values)
        bound = (
            2e-5 * np.abs(x) @ (np.abs(values) + np.abs(values).max(axis=1, keepdims=True)).T + 1e-6
        )
        assert (np.abs(product(weight, x, "jit") - product(weight, x, "numpy")) <= bound).all()


@pytest.mark.parametrize("name", EXPANSIONS)
def test_grids_and_other_types_without_a_layout_multiply_as_they_decode(name):
    kind, random = ggml_type(GGML_IDS[name]), np.random.default_rng(0)
    for rows, tokens in [(37, 1), (37, 5), (70, 19)]:
        blocks = random.integers(256, size=(rows, 5, kind.size), dtype=np.uint8)
        scale = np.s_[..., -2:] if name.startswith("tq") else np.s_[..., :2]
        blocks[scale] = random.normal(size=(rows, 5, 1)).astype("<f2").view(np.uint8)
        if name == "iq1_m":  # the top of its scale's exponent
            blocks[..., -1] &= 0xBF
        data = before_a_guard_page(blocks.reshape(rows, -1))
        weight = ggmlkit.Tensor(
            (rows, 5 * kind.block),
            kind,
            Computed(rows, lambda start, stop, data=data: data[start:stop]),
        )
        x = whole_steps(random, tokens, 5 * kind.block)
        bound = 2e-5 * np.abs(x) @ np.abs(weight.numpy()).T
        assert Weights(kind).has_kernels
        assert (np.abs(product(weight, x, "jit") - x @ weight.numpy().T) <= bound).all()


@pytest.mark.parametrize(
    "config",
    [
        {"head_count": 3, "kv_head_count": 1, "embedding_length": 30, "feed_forward_length": 7},
        {"head_count": 14, "kv_head_count": 1, "head_size": 6, "sliding_window": 70},
        {"head_count": 2, "kv_head_count": 2, "head_size": 160, **LLAMA3_SCALING},
    ],
)
@pytest.mark.parametrize("batch", [1, 4, 100])
def test_odd_models_match(config, batch):
    source = llama(**config)
    np.testing.assert_allclose(
        logits_of(source, "jit", 150, batch=batch), logits_of(source, count=150), atol=2e-4
    )


@pytest.mark.parametrize("batch", [1, 100])
def test_a_quantised_model_with_its_float16_cache_matches(batch):
    source, q8 = llama(), LAYOUTS["ggjt3"]["q8_0"]
    tensors = {
        name: tensor_of(q8, t.numpy()) if t.shape[1:] else t for name, t in source.tensors.items()
    }
    source = replace(source, tensors=tensors)
    error = np.abs(logits_of(source, "jit", 150, batch=batch) - logits_of(source, count=150))
    assert error.max() < 0.15
    assert error.mean() < 0.02


@pytest.mark.parametrize("tokens", [1, 5, 19])
def test_every_float_of_a_byte_multiplies_as_it_decodes(tokens):
    data = np.zeros((256, 37), np.uint8)
    data[np.arange(256), np.arange(256) % 37] = np.arange(256)
    weight = ggmlkit.Tensor(data.shape, PLAIN["f8_e4m3"], Computed(256, lambda a, b: data[a:b]))
    x = np.random.default_rng(0).normal(size=(tokens, 37)).astype(np.float32)
    np.testing.assert_allclose(product(weight, x, "jit"), x @ weight.numpy().T, rtol=1e-6)
