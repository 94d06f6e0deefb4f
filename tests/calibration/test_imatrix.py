import struct

import gguf
import numpy as np
import pytest
from support import DEMO, divergence, llama, written

import ggmlkit
from ggmlkit.calibration.encoding import relative
from ggmlkit.checkpoint import Tensor
from ggmlkit.conversion.recoding import IMPORTANCE_FLOOR, recoded
from ggmlkit.quant import GGML_IDS, ggml_type


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imatrix")
    options = {
        "calibrate": "auto",
        "calibration_tokens": 1024,
        "calibration_effort": "low",
        "threads": 1,
        "save_imatrix": folder / "imatrix.gguf",
    }
    ggmlkit.convert(DEMO, folder / "m.gguf", outtype="q3_k_m", **options)
    return folder / "imatrix.gguf"


def mean_squares(path):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    return {name: tensors[f"{name}.in_sum2"] / tensors[f"{name}.counts"] for name in names}


def test_it_has_an_entry_for_each_matrix_of_each_layer(saved):
    tensors = ggmlkit.load(DEMO).tensors
    widths = {
        name: t.shape[-1]
        for name, t in tensors.items()
        if name.startswith("blk.") and len(t.shape) == 2
    }
    assert {name: values.size for name, values in mean_squares(saved).items()} == widths


def test_it_lowers_the_error_that_it_weighs(saved, tmp_path):
    plain = ggmlkit.load(written(DEMO, tmp_path / "plain.gguf", outtype="q3_k_m"))
    weighted = ggmlkit.load(
        written(DEMO, tmp_path / "weighted.gguf", outtype="q3_k_m", imatrix=saved)
    )
    original = ggmlkit.load(DEMO).tensors
    for name, importance in mean_squares(saved).items():
        before, after = (
            np.square(each.tensors[name].numpy() - original[name].numpy())
            for each in (plain, weighted)
        )
        assert (after * importance).sum() < (before * importance).sum(), name


def test_it_helps_where_channels_differ_in_size(tmp_path):
    """As they do in large models, and hardly in the demo, whose norms are therefore made uneven."""
    source, random, tensors = ggmlkit.load(DEMO), np.random.default_rng(0), {}
    for name, tensor in source.tensors.items():
        if name.endswith("ffn_norm.weight"):
            tensors[name] = tensor.numpy() * np.where(random.random(tensor.size) < 0.05, 3, 0.7)
    uneven = source.replace(tensors=tensors)
    options = {
        "outtype": "q3_k_m",
        "calibration_tokens": 1024,
        "calibration_effort": "low",
        "threads": 1,
        "save_imatrix": tmp_path / "imatrix.gguf",
    }
    ggmlkit.convert(uneven, tmp_path / "m.gguf", calibrate="auto", **options)
    plain = written(uneven, tmp_path / "plain.gguf", outtype="q3_k_m")
    weighted = written(
        uneven, tmp_path / "weighted.gguf", outtype="q3_k_m", imatrix=tmp_path / "imatrix.gguf"
    )
    assert divergence(uneven, weighted) < divergence(uneven, plain)


def test_the_older_dat_file_gives_the_same(saved, tmp_path):
    entries = [
        struct.pack("<i", len(name))
        + name.encode()
        + struct.pack("<ii", 4, values.size)
        + (4 * values).tobytes()
        for name, values in mean_squares(saved).items()
    ]
    (tmp_path / "imatrix.dat").write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))
    new = written(DEMO, tmp_path / "a" / "m.gguf", outtype="q3_k_m", imatrix=saved)
    old = written(
        DEMO, tmp_path / "b" / "m.gguf", outtype="q3_k_m", imatrix=tmp_path / "imatrix.dat"
    )
    assert new.read_bytes() == old.read_bytes()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"embedding_length": 128}, "blk.0.attn_k"),
        ({"layer_count": 2}, "blk.2."),
        ({"layer_count": 5}, "blk.4."),
    ],
)
def test_one_for_another_model_is_refused_with_the_first_tensor_that_does_not_fit(
    saved, changes, named, out
):
    sizes = {
        key: ggmlkit.load(DEMO).config[key]
        for key in ("embedding_length", "feed_forward_length", "layer_count")
    }
    with pytest.raises(ggmlkit.Error, match=f"does not fit.*{named}"):
        ggmlkit.convert(llama(**sizes | changes), out, to="gguf", outtype="q3_k_m", imatrix=saved)


def test_a_cut_file_is_refused(saved, out):
    for length in np.linspace(0, saved.stat().st_size - 40, 12, dtype=int):
        out.with_name("cut").write_bytes(saved.read_bytes()[:length])
        with pytest.raises(ggmlkit.Error, match="cut"):
            ggmlkit.convert(DEMO, out, to="gguf", outtype="q3_k_m", imatrix=out.with_name("cut"))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(("name", "width"), [("q4_0", 96), ("q4_0", 1056), ("q4_k", 768)])
def test_each_weight_counts_as_its_column_of_its_expert_says(name, width, compiled):
    """Rows that are no whole batches, and tiles that straddle experts."""
    random = np.random.default_rng(0)
    values = random.normal(size=(3, 7, width)).astype(np.float16)
    importance = random.lognormal(0, 2, (3, width)).astype(np.float32)
    kind = ggml_type(GGML_IDS[name])
    tensor = recoded("w", Tensor.of(values), kind, compiled=compiled, importance=importance)
    found = np.concatenate([tensor.raw(0, 5), tensor.raw(5, 21)])
    floor = IMPORTANCE_FLOOR * np.median(importance, axis=1, keepdims=True)
    parts = zip(values, relative(importance + floor))
    wanted = np.concatenate([kind.encode(rows, own, is_final=True) for rows, own in parts])
    np.testing.assert_array_equal(found, wanted)
