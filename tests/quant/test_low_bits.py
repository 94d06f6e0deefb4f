"""The lattice types, and those of one or two bits."""

import itertools

import gguf
import numpy as np
import pytest

from ggmlkit.calibration.encoding import encode
from ggmlkit.quant import LOW_BITS
from ggmlkit.quant.digits import DIGITS
from ggmlkit.quant.lattices import LATTICES

KNOWN = [kind for name, kind in LOW_BITS.items() if name[0] != "q"]  # to the gguf package


def weights():
    values = np.random.default_rng(0).standard_t(5, (12, 512)).astype(np.float32) / 50
    values[1] = 0
    values[2, ::2] = 0
    return values


def their_values(blocks, kind):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind.name.upper()])


@pytest.mark.parametrize("kind", KNOWN, ids=str)
def test_any_bytes_decode_as_the_gguf_package_decodes_them(kind):
    data = np.random.default_rng(0).integers(256, size=(8, kind.bytes_for(512)), dtype=np.uint8)
    ours, theirs = kind.decode(data), their_values(data, kind)
    np.testing.assert_array_equal(ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)])


@pytest.mark.parametrize("kind", LOW_BITS.values(), ids=str)
def test_the_bytes_hold_the_values_that_the_search_chose(kind):
    x = weights()
    with np.errstate(all="ignore"):
        chosen = kind.rule(x.reshape(-1, kind.block // kind.layout.group, kind.layout.group))
    decoded = their_values(kind.encode(x), kind) if kind in KNOWN else kind.decode(kind.encode(x))
    np.testing.assert_array_equal(decoded, chosen.values().reshape(x.shape))
    assert not decoded[1].any()


@pytest.mark.parametrize("kind", LOW_BITS.values(), ids=str)
def test_a_search_favours_the_important_weights(kind):
    importance = np.random.default_rng(1).lognormal(0, 2, 512).astype(np.float32)
    plain, weighted = (
        kind.decode(kind.encode(weights(), each)) - weights() for each in (None, importance)
    )
    assert (importance * weighted**2).sum() < 0.9 * (importance * plain**2).sum()


@pytest.mark.parametrize("name", [name for name in LOW_BITS if name.startswith("iq")])
def test_a_lattice_shrinks_the_weights_less_than_the_closest_fit_would(name):
    x = weights()[3:]
    importance = np.ones(512, np.float32)
    values = LOW_BITS[name].decode(LOW_BITS[name].encode(x, importance))
    kept = np.vdot(values, x) / np.vdot(x, x)
    kept_by_the_closest = kept * np.vdot(values, x) / np.vdot(values, values)
    assert 0.2 < (1 - kept) / (1 - kept_by_the_closest) < 0.5


@pytest.mark.parametrize("lattice", [each for each in LATTICES if each.span <= 8], ids=str)
def test_the_nearest_codes_are_about_as_good_as_the_best_of_all(lattice):
    random = np.random.default_rng(0)
    x = random.normal(size=(24, lattice.span)) * abs(lattice.entries).mean() * 1.2
    w = random.lognormal(0, 0.5, x.shape)
    entries = lattice.entries.astype(float)
    signs = np.array([*itertools.product((1, -1), repeat=lattice.entry_size)])
    if lattice.is_shifted:
        kinds = [np.concatenate([entries + 1, entries - 1])]
    else:
        parities = (1, -1) if lattice.span > lattice.entry_size else (1,)
        allowed = [signs[(signs.prod(axis=1) == p) | (not lattice.has_parity)] for p in parities]
        kinds = [(entries[:, None] * each).reshape(-1, lattice.entry_size) for each in allowed]
    runs, costs = (each.reshape(-1, lattice.entry_size) for each in (x, w))
    least = [(costs @ codes.T**2 - 2 * (costs * runs) @ codes.T).min(axis=1) for codes in kinds]
    best = np.min([each.reshape(len(x), -1).sum(axis=1) for each in least], axis=0).sum()
    best += (w * x * x).sum()
    found = (w * (lattice.nearest(x, w) - x) ** 2).sum()
    assert 0.9999 * best <= found <= (1.05 if lattice.has_parity else 1.0001) * best


@pytest.mark.parametrize("digits", DIGITS, ids=lambda each: each.name)
@pytest.mark.parametrize("zeros", [0.05, 0.5, 0.95])
def test_weights_that_were_trained_in_its_levels_lose_nothing(digits, zeros):
    random = np.random.default_rng(0)
    levels = random.choice([-1, 1], (4, 512))
    if digits.base > 2:
        levels *= random.random(levels.shape) > zeros
    x = (levels * np.float16(0.0123)).astype(np.float32)
    kind = LOW_BITS[digits.name]
    np.testing.assert_array_equal(kind.decode(kind.encode(x)), x)
    if kind in KNOWN:
        theirs = gguf.quants.quantize(x, gguf.GGMLQuantizationType[kind.name.upper()])
        assert kind.encode(x).tobytes() == theirs.tobytes()


@pytest.mark.parametrize("kind", LOW_BITS.values(), ids=str)
def test_the_kernel_chooses_as_numpy_does_but_for_near_ties(kind):
    x = weights()
    importance = np.random.default_rng(1).lognormal(0, 1, 512).astype(np.float32)
    fast, plain = (
        kind.decode(encode(kind, x, importance, compiled=compiled)) for compiled in (True, False)
    )
    assert (fast[3:] == plain[3:]).mean() > 0.9
    errors = [(importance * (each - x) ** 2).sum() for each in (fast, plain)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)
