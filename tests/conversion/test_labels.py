"""What a written file says of itself, as other programs read it."""

import json
import struct

import gguf
import pytest
from support import FAMILIES, llama, written

WIDE = {"embedding_length": 256, "feed_forward_length": 256}


@pytest.mark.parametrize(
    "outtype",
    [
        "f16",
        "bf16",
        "q4_0",
        "q4_1",
        "q5_0",
        "q5_1",
        "q8_0",
        "q2_k",
        "q3_k_s",
        "q3_k_m",
        "q3_k_l",
        "q4_k_s",
        "q4_k_m",
        "q5_k_s",
        "q5_k_m",
        "q6_k",
        "iq4_nl",
        "iq4_xs",
    ],
)
def test_the_file_type_is_llama_cpps_number(outtype, out):
    reader = gguf.GGUFReader(
        written(llama(**WIDE, layer_count=1, tokenizer=None), out, "gguf", outtype=outtype)
    )
    assert (
        reader.fields["general.file_type"].contents()
        == gguf.LlamaFileType[f"MOSTLY_{outtype.upper()}"]
    )


def test_gguf_shards_count_themselves_and_all_tensors(out):
    source = llama(tokenizer=None)
    written(source, out.with_suffix(".gguf"), parts=3)
    readers = [gguf.GGUFReader(path) for path in sorted(out.parent.glob("*.gguf"))]
    keys = ("split.no", "split.count", "split.tensors.count")
    stated = [tuple(reader.fields[key].contents() for key in keys) for reader in readers]
    assert stated == [(number, 3, len(source.tensors)) for number in range(3)]


def test_an_index_has_the_total_of_its_shards(out):
    written(llama(tokenizer=None), out, "hf", parts=3)
    shards = [path.read_bytes() for path in out.glob("*.safetensors")]
    data_bytes = sum(len(data) - 8 - struct.unpack_from("<Q", data)[0] for data in shards)
    assert (
        json.loads((out / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
        == data_bytes
    )


@pytest.mark.parametrize("sample", ["mixtral", "qwen2-moe", "qwen3.5-moe", "gpt-oss", "gemma4-moe"])
def test_routers_norms_and_convolutions_are_never_quantised(sample, out):
    reader = gguf.GGUFReader(written(FAMILIES / sample, out, "gguf", outtype="q8_0", pure=True))
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    delicate = [
        name
        for name in types
        if any(word in name for word in ("gate_inp", "norm", "conv1d", "bias"))
    ]
    assert "blk.1.ffn_gate_inp.weight" in delicate
    assert {types[name] for name in delicate} == {"F32"}
    assert types["blk.1.ffn_down_exps.weight"] == "Q8_0"
