import gzip
import io
import os
import struct
import zipfile

import numpy as np
import pytest
from support import HF, META, TARGETS, bpe_tokenizer, copied, edit_json, llama, written

import ggmlkit


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model.bin", data)
    return buffer.getvalue()


IMPOSTORS = {
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "HTML page.*/resolve/": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "is empty.*Download": b"",
    "gzip archive.*Unpack": gzip.compress(b"GGUF" * 50),
    "zip archive of other files.*Unpack": zipped(b"GGUF" * 50),
}
PLACES = {
    "a Hugging Face shard": (HF, "model-00002-of-00002.safetensors"),
    "a Meta shard": (META, "consolidated.01.pth"),
    "a config": (HF, "config.json"),
    "a tokenizer": (META, "tokenizer.model"),
}


@pytest.mark.parametrize("verdict", IMPOSTORS)
@pytest.mark.parametrize("place", [*PLACES, "the model", "a legacy part", "--tokenizer"])
def test_an_impostor_is_named_with_its_remedy(verdict, place, out):
    model, victim, options = out, out, {}
    if place in PLACES:
        model = copied(PLACES[place][0], out.parent)
        victim = model / PLACES[place][1]
    elif place == "a legacy part":
        victim = ggmlkit.convert(llama(), out, to="ggml", parts=2).files[1]
    elif place == "--tokenizer":
        model, options = HF, {"tokenizer": out}
    victim.write_bytes(IMPOSTORS[verdict])
    with pytest.raises(ggmlkit.Error, match=f"{victim.name} .*{verdict}"):
        ggmlkit.verify(ggmlkit.load(model, **options))


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("share", [0.0001, 0.01, 0.5, 0.9999])
def test_a_cut_file_is_named_with_its_size_and_nothing_is_written(to, share, out, cli):
    victim = max(ggmlkit.convert(llama(), out, to=to).files, key=lambda path: path.stat().st_size)
    os.truncate(victim, size := int(victim.stat().st_size * share))
    for arguments in (["inspect", out], ["eval", out], ["convert", out, out.with_suffix(".gguf")]):
        error = cli(*arguments, status=1).err
        assert victim.name in error
        assert f"{size:,}" in error
        # A zip's table is at its end.
        assert ".weight needs bytes up to" in error or share < 0.5 or to == "torch"
    assert not out.with_suffix(".gguf").exists()


HUGE = 2**31 - 1
BOASTS = {
    "GGUF tensors": b"GGUF" + struct.pack("<I2Q", 3, 2**60, 0),
    "GGUF keys": b"GGUF" + struct.pack("<I2Q", 3, 0, 2**60),
    "a GGUF string": b"GGUF" + struct.pack("<I3Q", 3, 0, 1, 2**62),
    "a GGUF array": b"GGUF" + struct.pack("<I3QsIIQ", 3, 0, 1, 1, b"k", 9, 6, 2**61),
    "GGUF nesting": b"GGUF"
    + struct.pack("<I3QsI", 3, 0, 1, 1, b"k", 9)
    + struct.pack("<IQ", 9, 1) * 5000,
    "a GGUF shape": b"GGUF" + struct.pack("<I3QsI2QIQ", 3, 1, 0, 1, b"t", 2, 2**63, 0, 0, 0),
    "legacy tokens": b"lmgg" + struct.pack("<7i", HUGE, 64, 1, 4, 2, 16, 1),
    "llama2.c layers": b"24ka" + struct.pack("<8i", 1, 64, 64, HUGE, 4, 4, 512, 256),
    "llama2.c widths": b"24ka" + struct.pack("<8i", 1, 2**30, HUGE, 2, 4, 4, HUGE, HUGE),
    "a safetensors header": struct.pack("<Q", HUGE) + b"{",
    "JSON nesting": struct.pack("<Q", 10**5 + 5) + b'{"a":' + b"[" * 10**5,
}


@pytest.mark.parametrize("boast", BOASTS)
def test_a_count_is_checked_before_it_is_believed(boast, out):
    out.write_bytes(BOASTS[boast] + bytes(300))
    with pytest.raises(ggmlkit.DamagedError):
        ggmlkit.load(out)


def test_a_path_that_is_no_model_is_explained(cli, out):
    assert "does not exist" in cli("inspect", out, status=1).err
    assert "holds no model weights" in cli("inspect", out.parent, status=1).err
    if hasattr(os, "mkfifo"):
        os.mkfifo(out)
        assert "not a regular file" in cli("inspect", out, status=1).err
        out.unlink()
    out.write_text("Some notes on a model, and not the model itself.")
    assert "no format that ggmlkit knows" in cli("inspect", out, status=1).err


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer_config.json", "model.safetensors.index.json"]
)
def test_half_a_surrogate_pair_in_json_is_refused(name, tmp_path):
    edit_json(copied(HF, tmp_path) / name, chat_template="\ud800")
    with pytest.raises(ggmlkit.DamagedError, match=f"{name} is not valid JSON"):
        ggmlkit.verify(tmp_path / "hf")


def test_a_signalling_nan_is_handled_like_any_other(out):
    values = np.full(64, 0x7F800001, np.uint32).view(np.float32)
    written(llama().replace(tensors={"output_norm.weight": values}), out, "gguf", lossy=True)
    assert ggmlkit.inspect(out, stats=True)["tensors"][-2]["nan"] == 64
    assert not any(entry["error"] for entry in ggmlkit.diff(out, out)["tensors"])
    with pytest.raises(ggmlkit.DamagedError, match="64 NaN"):
        ggmlkit.verify(out)


def test_verify_finds_a_tokenizer_that_its_library_rejects(tmp_path):
    edit_json(path := bpe_tokenizer(tmp_path), decoder={"type": "Unheard"})
    with pytest.raises(ggmlkit.DamagedError, match="does not load"):
        ggmlkit.verify(path)
