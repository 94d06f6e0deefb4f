import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ggmlkit.quant import BF16, GGML_IDS, IQ4, LAYOUTS, MXFP4, BlockType, ggml_type, int8_groups

BLOCK_TYPES = [
    *{kind: 0 for era in LAYOUTS.values() for kind in era.values() if isinstance(kind, BlockType)}
]
BLOCK_TYPES += [int8_groups(4), int8_groups(64), *IQ4.values()]
TODAY = [kind for kind in LAYOUTS["ggjt3"].values() if kind.quantised]
each_type = pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: f"{kind}-{kind.variant}")
seeded = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def theirs(kind):
    return gguf.GGMLQuantizationType[kind.name.upper()]


def weights(rows=16):
    return np.random.default_rng(0).standard_t(5, (rows, 512)).astype(np.float32)


@pytest.mark.parametrize(
    "name", [name for name in GGML_IDS if name.upper() in gguf.GGMLQuantizationType.__members__]
)
def test_ids_and_sizes_are_the_gguf_packages(name):
    kind = ggml_type(GGML_IDS[name])
    assert (GGML_IDS[name], kind.block, kind.size) == (
        theirs(kind),
        *gguf.GGML_QUANT_SIZES[theirs(kind)],
    )


@pytest.mark.parametrize("kind", [*TODAY, *IQ4.values(), MXFP4, BF16], ids=str)
def test_any_bytes_decode_as_the_gguf_package_decodes_them(kind):
    data = np.random.default_rng(0).integers(256, size=(8, kind.bytes_for(512)), dtype=np.uint8)
    with np.errstate(all="ignore"):
        reference = gguf.quants.dequantize(data, theirs(kind))
    np.testing.assert_array_equal(kind.decode(data), reference)


@pytest.mark.parametrize("kind", [*(kind for kind in TODAY if kind.block == 32), BF16], ids=str)
def test_simple_types_encode_to_the_gguf_packages_bytes(kind):
    assert (
        kind.encode(weights()).tobytes() == gguf.quants.quantize(weights(), theirs(kind)).tobytes()
    )


def test_the_codebooks_nearest_value_is_exact():
    codebook = IQ4["iq4_nl"].layout.codebook
    x, values = np.linspace(-200, 200, 4001, dtype=np.float32), np.array(codebook.values)
    np.testing.assert_array_equal(
        np.abs(codebook.nearest(x) - x), np.abs(x[:, None] - values).min(axis=1).astype("f4")
    )


@pytest.mark.parametrize(
    "kind", [kind for kind in BLOCK_TYPES if kind.layout.codes.width < 8], ids=str
)
def test_a_search_favours_the_important_weights(kind):
    importance = np.random.default_rng(1).lognormal(0, 1.5, 512).astype(np.float32)
    plain, weighted = (
        kind.decode(kind.encode(weights(), each)) - weights() for each in (None, importance)
    )
    assert (importance * weighted**2).sum() < 0.9 * (importance * plain**2).sum()


@pytest.mark.parametrize("kind", IQ4.values(), ids=str)
def test_a_codebooks_indices_are_never_taken_for_codes(kind):
    assert not any(
        other.holds_codes_of(kind) or kind.holds_codes_of(other)
        for other in BLOCK_TYPES
        if other is not kind
    )


@each_type
@seeded
@given(values=arrays(np.float32, (1, 256), elements=st.floats(-100, 100, width=32)))
def test_a_round_trip_stays_within_one_step_or_so(kind, values):
    levels = 2**kind.layout.codes.width
    step = 2 * np.abs(values).max() / (levels - 1)
    slack = 0.05 * np.abs(values).max() * bool(kind.layout.scales)  # scales are quantised too
    assert np.abs(kind.decode(kind.encode(values)) - values).max() <= 1.1 * step + slack + 1e-3


@each_type
@seeded
@given(data=st.data())
def test_packing_undoes_unpacking(kind, data):
    raw = np.frombuffer(data.draw(st.binary(min_size=kind.size, max_size=kind.size)), np.uint8)[
        None
    ].copy()
    for name in kind.layout.floats:
        kind.layout.area(raw, name)[:, -1] &= 0x3F  # no NaN, whose bits a conversion may change
    assert kind.layout.pack(kind.layout.unpack(raw)).tobytes() == raw.tobytes()


@each_type
@pytest.mark.parametrize("value", [0.0, 1e-38, -3.0, 0.25])
def test_a_constant_block_keeps_its_value(kind, value):
    values = np.full((1, 256), value, np.float32)
    np.testing.assert_allclose(kind.decode(kind.encode(values)), values, rtol=0.01, atol=1e-30)


@pytest.mark.parametrize(
    "old", [kind for kind in BLOCK_TYPES if kind.block == 32 and kind.variant], ids=str
)
def test_old_blocks_are_repacked_with_their_codes_intact(old):
    new, data = LAYOUTS["ggjt3"][old.name], old.encode(weights())
    repacked = new.repack(data, old)
    np.testing.assert_array_equal(new.layout.unpack(repacked).codes, old.layout.unpack(data).codes)
    np.testing.assert_allclose(new.decode(repacked), old.decode(data), atol=0.02)


def test_mxfp4_has_no_more_error_than_ggmls_rule_in_any_block():
    values = np.random.default_rng(0).standard_t(4, (200, 32)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.MXFP4
    ours, theirs = (
        np.square(gguf.dequantize(blocks, kind) - values).sum(axis=1)
        for blocks in (MXFP4.encode(values), gguf.quantize(values, kind))
    )
    assert (ours <= theirs * 1.0001).all()
    assert ours.sum() < theirs.sum()
