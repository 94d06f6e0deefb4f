import struct
from dataclasses import replace

import numpy as np
import pytest
from support import (
    META,
    PIECES,
    as_stored,
    expected,
    llama,
    logit_error,
    logits_of,
    patch_bytes,
    sha256,
    written,
    zeros,
)

import ggmlkit
from ggmlkit.models.decoders.llama import Llama
from ggmlkit.quant import F32, LAYOUTS

ORIGINALS = expected("digests")["legacy"]


def make_planar(path):
    """Each row's minimums, then its scales, then its codes, as the first Q4 files had them."""
    for tensor in ggmlkit.load(path).tensors.values():
        if tensor.storage.quantised:
            blocks = tensor.raw(0, tensor.shape[0]).reshape(
                tensor.shape[0], -1, tensor.storage.size
            )
            areas = (blocks[..., 4:-16], blocks[..., :4], blocks[..., -16:])
            planes = np.hstack([area.reshape(len(blocks), -1) for area in areas])
            with path.open("r+b") as file:
                file.seek(tensor.source.offset)
                file.write(planes.tobytes())


def counted(data):
    return struct.pack("<I", len(data)) + data


def record(name, *shape):
    header = struct.pack(f"<{3 + len(shape)}I", len(shape), len(name), 0, *shape[::-1])
    return header + name.encode() + np.ones(shape, "<f4").tobytes()


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_files_of_2023_are_remade_byte_for_byte_and_give_their_logits(name, out):
    original = ORIGINALS[name]
    options = {
        "to": original["to"],
        "outtype": original["outtype"],
        "parts": len(original["sha256"]),
    }
    files = ggmlkit.convert(META, out, pure=True, **options).files
    if "planar" in name:
        make_planar(out)
    assert [sha256(path.read_bytes()) for path in files] == original["sha256"]
    checkpoint = ggmlkit.load(files[-1])
    assert checkpoint.format == original["to"]
    assert logit_error(checkpoint, name) < 1e-3


@pytest.mark.parametrize("outtype", ["q4_0", "q4_1"])
def test_planar_rows_are_told_from_blocks_and_run_in_place(outtype, out):
    before = logits_of(written(llama(), out, "ggml", outtype=outtype), "jit")
    assert "planar" not in ggmlkit.load(out).description
    make_planar(out)
    assert "planar" in ggmlkit.load(out).description
    np.testing.assert_array_equal(logits_of(out, "jit"), before)


@pytest.mark.parametrize("parts", [1, 4])
def test_parts_are_counted_from_the_shapes_not_from_the_width_that_once_meant_two(parts, out):
    config = llama(layer_count=1, feed_forward_length=128).config | {
        "embedding_length": 5120,
        "head_count": 40,
        "head_size": 128,
    }
    shapes = Llama(**config).table.shapes()
    del shapes["rope_freqs.weight"]
    tensors = {
        name: zeros(shape, LAYOUTS["ggml"]["q4_0"] if shape[1:] else F32)
        for name, shape in shapes.items()
    }
    source = replace(llama(layer_count=1), config=config, tensors=tensors)
    checkpoint = ggmlkit.load(written(source, out, "ggml", parts=parts))
    assert {name: tensor.shape for name, tensor in checkpoint.tensors.items()} == shapes


def test_a_missing_part_and_a_foreign_part_are_named(out):
    ggmlkit.convert(llama(), out, to="ggml", parts=2)
    ggmlkit.convert(llama(layer_count=1), out.with_name("other"), to="ggml", parts=2)
    out.with_name("other.1").replace(out.with_name("out.1"))
    with pytest.raises(ggmlkit.DamagedError, match=r"out\.1 and .* different models"):
        ggmlkit.load(out)
    with pytest.raises(ggmlkit.DamagedError, match=r"other\.1 is missing: it is part 2 of 2"):
        ggmlkit.load(out.with_name("other"))


@pytest.mark.parametrize("to", ["ggml", "ggjt3"])
def test_a_cut_between_two_records_names_the_first_missing_tensor(to, out):
    last = ggmlkit.load(written(llama(), out, to)).tensors["blk.0.ffn_down.weight"]
    end = last.source.offset + last.nbytes
    (cut := out.with_name("cut")).write_bytes(out.read_bytes()[:end])
    with pytest.raises(
        ggmlkit.DamagedError, match=rf"{end:,} bytes.*layers.0.feed_forward.w3.weight"
    ):
        ggmlkit.load(cut)


def test_grouped_queries_and_an_odd_hidden_width_need_no_flag(out):
    source = llama(kv_head_count=1, feed_forward_length=100, context_length=4096)
    patch_bytes(written(source, out, "ggjt3"), 28, struct.pack("<i", 128))  # a wrong n_rot
    assert ggmlkit.load(out).config == source.config
    np.testing.assert_array_equal(logits_of(out), logits_of(source))


def test_each_assumed_value_is_stated_until_it_is_set(out):
    notes = " ".join(ggmlkit.load(written(llama(kv_head_count=4), out, "ggjt3")).notes)
    for phrase in (
        "norm_eps = 1e-06",
        "--set norm_eps=",
        "--set rope_base=",
        "--set context_length=",
        "Llama 2 needs",
    ):
        assert phrase in notes
    changed = ggmlkit.load(out, config={"norm_eps": "1e-5"})
    assert changed.config["norm_eps"] == 1e-5
    assert "norm_eps" not in " ".join(changed.notes)


def test_gpt4alls_unstored_pad_token_is_supplied(out):
    data = written(llama(), out, "ggml").read_bytes()
    start = data.index(b"tok_embeddings.weight") - 20
    last = counted(ggmlkit.load(PIECES).vocabulary.token_bytes(511))
    out.write_bytes(data[: start - len(last)] + data[start:])
    checkpoint = ggmlkit.load(out)
    assert checkpoint.vocabulary.tokens[511:] == ("<pad>",)
    assert any("pad token was supplied" in note for note in checkpoint.notes)


@pytest.mark.parametrize("flaw", ["no scores", "zero scores", "lost bytes"])
def test_early_vocabularies_are_rebuilt_and_a_real_tokenizer_wins(flaw, out):
    real = ggmlkit.load(PIECES).vocabulary
    data = written(llama(), out, "ggmf" if flaw == "zero scores" else "ggml").read_bytes()
    if flaw == "lost bytes":
        high = b"".join(counted(bytes([byte])) for byte in range(128, 256))
        data = data.replace(high, counted("\ufffd".encode()) * 128)
    for index in range(259, 512) if flaw == "zero scores" else ():
        entry = counted(real.token_bytes(index))
        data = data.replace(entry + struct.pack("<f", real.scores[index]), entry + bytes(4))
    out.write_bytes(data)
    checkpoint = ggmlkit.load(out)
    assert any("rebuilt" in note for note in checkpoint.notes)
    for case in expected("sentencepiece"):
        assert ggmlkit.Tokenizer(checkpoint.vocabulary).encode(case["text"]) == case["ids"]
    assert not any("rebuilt" in note for note in ggmlkit.load(out, tokenizer=PIECES).notes)


TOKENS = counted(b"a") * 3
OTHER_FAMILIES = {
    "gpt2": struct.pack("<7i", 3, 8, 4, 2, 1, 0, 3) + TOKENS + record("model/wte", 3, 4),
    "gptj": struct.pack("<8i", 3, 8, 4, 2, 1, 2, 0, 3)
    + TOKENS
    + record("transformer.wte.weight", 3, 4),
    "gptneox": struct.pack("<8i", 3, 8, 4, 2, 1, 2, 1, 0)
    + TOKENS
    + record("gpt_neox.embed_in.weight", 3, 4),
    "gptneox early": struct.pack("<7i", 3, 8, 4, 2, 1, 2, 0)
    + TOKENS
    + record("gpt_neox.embed_in.weight", 3, 4),
    "mpt": struct.pack("<5i2fi", 4, 8, 2, 1, 3, 8, 0, 0)
    + TOKENS
    + record("transformer.wte.weight", 3, 4),
    "replit": struct.pack("<6i", 4, 8, 2, 1, 3, 0)
    + (counted(b"a") + struct.pack("<f", -1)) * 3
    + record("transformer.wte.weight", 3, 4),
}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_families_under_the_magic_are_named_and_listed_but_not_run_unless_whole(family, out):
    out.write_bytes(b"lmgg" + OTHER_FAMILIES[family])
    checkpoint, name = as_stored(out), family.split()[0]
    assert checkpoint.architecture == name
    assert [tensor.shape for tensor in checkpoint.tensors.values()] == [(3, 4)]
    error, cause = (
        (ggmlkit.UnsupportedError, name) if name == "replit" else (ggmlkit.DamagedError, "lacks")
    )
    with pytest.raises(error, match=cause):
        ggmlkit.Model(checkpoint)
    with pytest.raises(error, match=cause):
        ggmlkit.convert(checkpoint, out.with_suffix(".gguf"))


def test_an_adapter_is_listed_as_one(out):
    name = "layers.0.attention.wq.weight.loraA"
    head = b"algg" + struct.pack("<8I", 1, 2, 16, 2, len(name), 0, 2, 4) + name.encode()
    out.write_bytes(head + bytes(-len(head) % 32) + np.ones(8, "<f4").tobytes())
    checkpoint = ggmlkit.load(out)
    assert (checkpoint.format, checkpoint.config) == ("ggla", {"rank": 2, "alpha": 16})
    assert checkpoint.tensors[name].numpy().tolist() == [[1, 1]] * 4


@pytest.mark.parametrize(
    ("to", "outtype"), [("ggml", "q8_0"), ("ggjt2", "q4_2"), ("ggjt1", "q4_k_m"), ("ggmf", "bf16")]
)
def test_a_type_that_the_container_never_had_is_refused(to, outtype, out):
    with pytest.raises(ggmlkit.UnsupportedError, match=f"{to} has no"):
        ggmlkit.convert(llama(), out, to=to, outtype=outtype)
