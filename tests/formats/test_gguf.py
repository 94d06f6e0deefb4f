import struct

import gguf
import numpy as np
import pytest
from support import HF, bpe_tokenizer, expected, llama, logit_error, logits_of, sha256, written

import ggmlkit
from ggmlkit.text import splits

VALUES = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32)
KINDS = gguf.GGMLQuantizationType


def foreign(path, alignment=None, **options):
    """A model that we cannot run, by the gguf package's writer."""
    writer = gguf.GGUFWriter(path, "mamba", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_uint64("mamba.big", 2**40)
    writer.add_float64("mamba.fine", 0.1)
    writer.add_int8("mamba.small", -3)
    writer.add_array("mamba.names", ["é", ""])
    writer.add_array("mamba.numbers", [1, 2, 3])
    writer.add_tensor("odd", np.arange(3, dtype=np.int16))
    writer.add_tensor("blk.0.ssm_in.weight", VALUES.copy())
    if "endianess" not in options:
        writer.add_tensor(
            "ternary.weight", gguf.quants.quantize(VALUES, KINDS.TQ2_0), raw_dtype=KINDS.TQ2_0
        )
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    return path


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.values()
    return {
        field.name: (field.types, field.contents())
        for field in fields
        if not field.name.startswith("GGUF.")
    }


@pytest.mark.parametrize("outtype", ["f16", "q4_0", "q8_0"])
def test_tensors_are_those_of_llama_cpps_converter_and_quantiser(outtype, out):
    half = written(HF, out.with_name("f16.gguf"), outtype="f16")
    tensors = gguf.GGUFReader(written(half, out, "gguf", outtype=outtype)).tensors
    assert {tensor.name: sha256(tensor.data.tobytes())[:16] for tensor in tensors} == expected(
        "digests"
    )["gguf"][outtype]
    if outtype == "q4_0":
        assert logit_error(out, "gguf-q4_0") < 1e-3


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_any_architecture_is_read_and_copied_with_every_key(alignment, out):
    source = foreign(out.with_name("source.gguf"), alignment)
    tensors = ggmlkit.load(written(source, out, "gguf")).tensors
    assert keys_of(out) == keys_of(source)
    np.testing.assert_array_equal(tensors["blk.0.ssm_in.weight"].numpy(), VALUES)
    ternary = gguf.quants.dequantize(gguf.quants.quantize(VALUES, KINDS.TQ2_0), KINDS.TQ2_0)
    np.testing.assert_array_equal(tensors["ternary.weight"].numpy(), ternary)
    assert tensors["odd"].numpy().dtype == np.int16


def test_any_architecture_is_quantised_but_neither_run_nor_translated(out):
    source = foreign(out.with_name("source.gguf"))
    assert (
        ggmlkit.load(written(source, out, "gguf", outtype="q8_0"))
        .tensors["blk.0.ssm_in.weight"]
        .type
        == "q8_0"
    )
    with pytest.raises(ggmlkit.UnsupportedError, match="mamba"):
        ggmlkit.Model(ggmlkit.load(source))
    with pytest.raises(ggmlkit.UnsupportedError, match="mamba"):
        ggmlkit.convert(source, out.with_name("folder"), to="hf")


@pytest.mark.parametrize(("version", "length"), [(1, "I"), (2, "Q")])
def test_older_versions_are_read(version, length, out):
    def text(word):
        return struct.pack(f"<{length}", len(word)) + word

    head = b"GGUF" + struct.pack(f"<I2{length}", version, 1, 1)
    head += text(b"words") + struct.pack(f"<2I{length}", 9, 8, 2) + text(b"a") + text(b"bc")
    head += text(b"matrix") + struct.pack(f"<I2{length}IQ", 2, 256, 4, 0, 0)
    out.write_bytes(head + bytes(-len(head) % 32) + VALUES.tobytes())
    np.testing.assert_array_equal(ggmlkit.load(out).tensors["matrix"].numpy(), VALUES)
    assert keys_of(written(out, out.with_suffix(".gguf")))["words"][1] == ["a", "bc"]


def test_big_endian_is_refused_by_name(out):
    with pytest.raises(ggmlkit.UnsupportedError, match="big-endian"):
        ggmlkit.load(foreign(out, endianess=gguf.GGUFEndian.BIG))


def test_overlapping_tensors_are_refused(out):
    data = foreign(out).read_bytes()
    entry = struct.pack("<I2QI", 2, 256, 4, 0)
    out.write_bytes(data.replace(entry + struct.pack("<Q", 32), entry + bytes(8)))
    with pytest.raises(ggmlkit.DamagedError, match="overlap"):
        ggmlkit.load(out)


def test_shards_open_from_any_piece_and_a_missing_one_is_named(out):
    files = ggmlkit.convert(llama(), out.with_suffix(".gguf"), parts=3).files
    assert [path.name for path in files] == [
        f"out-0000{number}-of-00003.gguf" for number in (1, 2, 3)
    ]
    for path in (*files, out.parent):
        np.testing.assert_array_equal(logits_of(path), logits_of(llama()))
    files[1].unlink()
    with pytest.raises(ggmlkit.DamagedError, match=r"00002-of-00003\.gguf is missing"):
        ggmlkit.load(files[2])


def test_byte_slices_open_from_any_piece(out):
    data = written(llama(), out, "gguf").read_bytes()
    slices = [out.with_name(f"model.gguf.part{number}of2") for number in (1, 2)]
    for path, piece in zip(slices, (data[:200_001], data[200_001:])):
        path.write_bytes(piece)
    for path in slices:
        np.testing.assert_array_equal(logits_of(path, "jit"), logits_of(out, "jit"))


def test_meta_repairs_keys_in_their_own_types(cli, out):
    source, template = written(llama(), out.with_suffix(".gguf")), out.with_name("template.jinja")
    template.write_text("{{ messages }}")
    meta = [
        f"tokenizer.chat_template=@{template}",
        "tokenizer.ggml.eos_token_id=7",
        "llama.rope.freq_base=500000",
    ]
    cli("convert", source, out, "--to", "gguf", *(f"--meta={entry}" for entry in meta))
    before, after = keys_of(source), keys_of(out)
    assert {key: value for key, value in after.items() if before.get(key) != value} == {
        "tokenizer.chat_template": ([gguf.GGUFValueType.STRING], "{{ messages }}"),
        "tokenizer.ggml.eos_token_id": ([gguf.GGUFValueType.UINT32], 7),
        "llama.rope.freq_base": ([gguf.GGUFValueType.FLOAT32], 500000),
    }


@pytest.mark.parametrize(
    "entry", ["tokenizer.ggml.eos_token_id=9999", "llama.block_count=many", "general.alignment=0"]
)
def test_meta_that_would_break_the_file_is_refused(entry, cli, out):
    cli("convert", HF, out, "--to", "gguf", "--meta", entry, status=2)
    assert not out.exists()


@pytest.mark.parametrize(
    ("pattern", "name"), [(None, "smollm"), (splits.GPT2, "gpt-2"), (splits.QWEN2, "qwen2")]
)
def test_the_pre_tokenizer_is_named_by_its_split_rules(pattern, name, out, tmp_path):
    written(llama(tokenizer=bpe_tokenizer(tmp_path, pattern)), out, "gguf")
    assert keys_of(out)["tokenizer.ggml.pre"][1] == name


def test_split_rules_without_a_name_need_the_override(out, tmp_path):
    source = llama(tokenizer=bpe_tokenizer(tmp_path, r"\w+|\W"))
    with pytest.raises(ggmlkit.UnsupportedError, match=r"--meta tokenizer\.ggml\.pre=NAME"):
        ggmlkit.convert(source, out, to="gguf")
    assert (
        keys_of(written(source, out, "gguf", meta={"tokenizer.ggml.pre": "mpt"}))[
            "tokenizer.ggml.pre"
        ][1]
        == "mpt"
    )


def test_a_split_rule_that_may_be_mistyped_gets_a_warning(out):
    assert (
        "llama-3"
        in ggmlkit.convert(
            llama(), out, to="gguf", meta={"tokenizer.ggml.pre": "llama-3"}
        ).warnings[0]
    )


def test_a_numpy_archive_beside_a_model_is_no_second_model(out):
    np.savez(out.with_name("dump.npz"), VALUES)
    assert ggmlkit.load(written(llama(), out, "gguf").parent).files == (out,)
