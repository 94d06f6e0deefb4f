"""Offsets beyond 4 GB, in each writer and reader."""

import shutil

import gguf
import numpy as np
import pytest
import safetensors
from support import llama, written, zeros

import ggmlkit
from ggmlkit.models.decoders.llama import Llama
from ggmlkit.quant import F32, int8_groups

NAME = "blk.1.ffn_norm.weight"
JUDGES = {
    "gguf": lambda path: next(
        tensor.data for tensor in gguf.GGUFReader(path).tensors if tensor.name == NAME
    ),
    "hf": lambda path: safetensors.safe_open(path / "model.safetensors", "np").get_tensor(
        "model.layers.1.post_attention_layernorm.weight"
    ),
}


@pytest.mark.parametrize("to", ["gguf", "hf", "ggml", "ggjt3", "llama2c-v0", "llama2c-v2"])
def test_what_lies_beyond_4_gb_is_read_back(to, out):
    layers, storage = (6, int8_groups(64)) if to == "llama2c-v2" else (2, F32)
    small = llama(layer_count=layers)
    config = small.config | {"feed_forward_length": 4_000_000 if layers == 6 else 3_400_000}
    shapes = {
        name: shape
        for name, shape in Llama(**config).table.shapes().items()
        if "ffn" in name and shape[1:]
    }
    source = small.replace(
        tensors={name: zeros(shape, storage) for name, shape in shapes.items()}, config=config
    )
    try:
        result = ggmlkit.load(written(source, out, to, parts=1))
        assert max(path.stat().st_size for path in result.files) > 2**32
        for name in small.tensors.keys() - shapes.keys():
            np.testing.assert_allclose(
                result.tensors[name].numpy(),
                small.tensors[name].numpy(),
                atol=0.003 * (layers == 6),
            )
        if to in JUDGES:
            np.testing.assert_array_equal(JUDGES[to](out), small.tensors[NAME].numpy())
    finally:
        shutil.rmtree(out.parent)
