"""Every storage type. A layout of 2023 is a type of its own, under the name that its tools used."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from .codebook import Codebook, Fp4
from .digits import DIGITS, Digits
from .float8 import Float8Rows
from .lattices import LATTICES, Lattice
from .layout import Array, Bits, Blocks, Field, Layout
from .nvfp4 import nvfp4
from .rules import away, llama2c, min_max, signed_peak, symmetric, upward
from .search import centred, few_levels, on_lattice, power_of_two, stretches, with_minimum
from .storage import (
    BlockType,
    BrainFloat,
    ByteFloat,
    CodedType,
    DecodedType,
    NumPyType,
    ReadOnlyType,
    StorageType,
    UnknownType,
)

Rule = Callable[[Array], Blocks]

_DTYPES = {"f64": "<f8", "f32": "<f4", "f16": "<f2", "bool": "?"} | {
    f"{kind}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}
PLAIN: dict[str, StorageType] = {
    **{
        name: NumPyType(name, 1, np.dtype(code).itemsize, dtype=np.dtype(code))
        for name, code in _DTYPES.items()
    },
    "bf16": BrainFloat("bf16", 1, 2),
    "f8_e4m3": ByteFloat("f8_e4m3", 1, 1, exponent_bits=4),
    "f8_e5m2": ByteFloat("f8_e5m2", 1, 1, exponent_bits=5),
    **{name: StorageType(name, 1, 1) for name in ("f8_e4m3fnuz", "f8_e5m2fnuz")},
    "f4": StorageType("f4", 2, 1),
    **{name: StorageType(name, 4, 3) for name in ("f6_e2m3", "f6_e3m2")},
    "f8_e8m0": StorageType("f8_e8m0", 1, 1),
    "c64": StorageType("c64", 1, 8),
    "c128": StorageType("c128", 1, 16),
}
F32 = PLAIN["f32"]
F16 = PLAIN["f16"]
BF16 = PLAIN["bf16"]


def _searching(
    name: str, layout: Layout, search: Callable[..., Blocks], **settings: Any
) -> BlockType:
    rule = partial(search, **settings)
    return BlockType(name, layout.block, layout.size, layout=layout, rule=rule, search=rule)


def _simple(
    name: str, areas: dict[str, int], codes: Field, rule: Rule, variant: str = ""
) -> BlockType:
    """A type with one scale for each block. Its own rule only rounds, so it gets a search too."""
    block = areas["q"] * 8 // codes.parts[0].width
    layout = Layout(block, block, areas, codes)
    levels = 1 << codes.width

    def search(x: Array, w: Array) -> Blocks:
        if codes.width == 8:  # too fine to gain anything
            return rule(x)
        if "m" in areas:
            return with_minimum(x, w, top=levels - 1, steps=0, stretches=stretches(-1.2, 1.2, 9))
        tries = stretches(-1.5 * levels / 16, 1.5, 13)
        return centred(x, w, nearest=layout.nearest, half=levels // 2, steps=0, stretches=tries)

    return BlockType(name, block, layout.size, variant, layout=layout, rule=rule, search=search)


ADJACENT = Bits("q", 4, lambda i: (i // 2, i % 2 * 4))
SPLIT = Bits("q", 4, lambda i: (i % 16, i // 16 * 4))
FIFTH = Bits("h", 1, lambda i: (i // 8, i % 8), low=4)
INT8 = Field((Bits("q", 8, lambda i: (i, 0)),))

_q4_0 = partial(signed_peak, half=8, rounding=upward)
_q4_1 = partial(min_max, top=15, rounding=upward)
_q5_0 = partial(signed_peak, half=16, rounding=upward)
_q5_1 = partial(min_max, top=31, rounding=upward)
_q8_0 = partial(symmetric, limit=127)

_GGML = [
    _simple("q4_0", {"d": 4, "q": 16}, Field((ADJACENT,), 8), partial(symmetric, limit=7), "ggml"),
    _simple(
        "q4_1", {"d": 4, "m": 4, "q": 16}, Field((ADJACENT,)), partial(_q4_1, rounding=away), "ggml"
    ),
]
_GGJT1 = [
    _simple(
        "q4_0", {"d": 4, "q": 16}, Field((ADJACENT,), 8), partial(_q4_0, rounding=away), "ggjt1"
    ),
    _GGML[1],
    _simple("q4_2", {"d": 2, "q": 8}, Field((ADJACENT,), 8), _q4_0, "ggjt1"),
    _simple("q4_3", {"d": 2, "m": 2, "q": 8}, Field((ADJACENT,)), _q4_1, "ggjt1"),
    _simple("q5_0", {"d": 2, "h": 4, "q": 16}, Field((ADJACENT, FIFTH), 16), _q5_0, "ggjt1"),
    _simple("q5_1", {"d": 2, "m": 2, "h": 4, "q": 16}, Field((ADJACENT, FIFTH)), _q5_1, "ggjt1"),
    _simple("q8_0", {"d": 4, "q": 32}, INT8, _q8_0, "ggjt1"),
]
_Q5 = [
    _simple("q5_0", {"d": 2, "h": 4, "q": 16}, Field((SPLIT, FIFTH), 16), _q5_0),
    _simple("q5_1", {"d": 2, "m": 2, "h": 4, "q": 16}, Field((SPLIT, FIFTH)), _q5_1),
]
_GGJT2 = [
    _simple("q4_0", {"d": 4, "q": 16}, Field((SPLIT,), 8), _q4_0, "ggjt2"),
    _simple("q4_1", {"d": 4, "m": 4, "q": 16}, Field((SPLIT,)), _q4_1, "ggjt2"),
    *_Q5,
    _GGJT1[-1],
]

_CRUMBS = Bits("q", 2, lambda i: (i // 128 * 32 + i % 32, i // 32 % 4 * 2))
_NIBBLES = Bits("q", 4, lambda i: (i // 64 * 32 + i % 32, i // 32 % 2 * 4))
_top_bit = partial(Bits, "h", 1, lambda i: (i % 32, i // 32))


def _six_bits(which: int) -> Field:
    """Q4_K's and Q5_K's scales (0) or mins (1): four whole, and four in two pieces."""
    return Field((
        Bits("s", 6, lambda g: (g + 4 * which, 0), only=slice(0, 4)),
        Bits("s", 4, lambda g: (g + 4, 4 * which), only=slice(4, 8)),
        Bits("s", 2, lambda g: (g - 4 + 4 * which, 6), low=4, only=slice(4, 8)),
    ))  # fmt: skip


_Q2_K = Layout(
    256, 16, {"s": 16, "q": 64, "d": 2, "m": 2}, Field((_CRUMBS,)),
    scales=Field((Bits("s", 4, lambda g: (g, 0)),)), mins=Field((Bits("s", 4, lambda g: (g, 4)),)),
)  # fmt: skip
_Q3_K = Layout(
    256, 16, {"h": 32, "q": 64, "s": 12, "d": 2}, Field((_CRUMBS, _top_bit(low=2)), 4),
    scales=Field((Bits("s", 4, lambda g: (g % 8, g // 8 * 4)),
                  Bits("s", 2, lambda g: (8 + g % 4, g // 4 * 2), low=4)), 32),
)  # fmt: skip
_Q4_K = Layout(
    256, 32, {"d": 2, "m": 2, "s": 12, "q": 128}, Field((_NIBBLES,)), _six_bits(0), _six_bits(1)
)
_Q5_K = Layout(
    256, 32, {"d": 2, "m": 2, "s": 12, "h": 32, "q": 128}, Field((_NIBBLES, _top_bit(low=4))),
    _six_bits(0), _six_bits(1),
)  # fmt: skip
_Q6_K = Layout(
    256, 16, {"q": 128, "h": 64, "s": 16, "d": 2},
    Field((Bits("q", 4, lambda i: (i // 128 * 64 + i % 64, i // 64 % 2 * 4)),
           Bits("h", 2, _CRUMBS.place, low=4)), 32),
    scales=Field((Bits("s", 8, lambda g: (g, 0)),)),
)  # fmt: skip


_NONLINEAR = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_IQ4_NL = Layout(32, 32, {"d": 2, "q": 16}, Field((SPLIT,)), codebook=_NONLINEAR)
_IQ4_XS = Layout(
    256,
    32,
    {"d": 2, "h": 2, "s": 4, "q": 128},
    Field((Bits("q", 4, lambda i: (i // 32 * 16 + i % 16, i // 16 % 2 * 4)),)),
    scales=Field(
        (
            Bits("s", 4, lambda g: (g // 2, g % 2 * 4)),
            Bits("h", 2, lambda g: (g // 4, g % 4 * 2), low=4),
        ),
        32,
    ),
    codebook=_NONLINEAR,
)
# The last two tries give the peak the greatest value of the codebook, in place of the least.
_IQ4_TRIES = (*stretches(-14, 21, 8), -235.0, -247.0)
IQ4 = {
    name: _searching(
        name, layout, centred, nearest=layout.nearest, half=127, steps=steps, stretches=_IQ4_TRIES
    )
    for name, layout, steps in [("iq4_nl", _IQ4_NL, 0), ("iq4_xs", _IQ4_XS, 32)]
}


def _mxfp4(codes: Bits, variant: str) -> BlockType:
    layout = Layout(32, 32, {"d": 1, "q": 16}, Field((codes,)), codebook=Fp4())
    return replace(
        _searching("mxfp4", layout, power_of_two, nearest=layout.nearest), variant=variant
    )


MXFP4 = _mxfp4(SPLIT, "")
HF_MXFP4 = _mxfp4(ADJACENT, "hf")

_TODAY = [
    _simple("q4_0", {"d": 2, "q": 16}, Field((SPLIT,), 8), _q4_0),
    _simple("q4_1", {"d": 2, "m": 2, "q": 16}, Field((SPLIT,)), _q4_1),
    *_Q5,
    _simple("q8_0", {"d": 2, "q": 32}, INT8, _q8_0),
    _searching("q2_k", _Q2_K, with_minimum, top=3, steps=15, stretches=stretches(-0.5, 1, 7)),
    _searching(
        "q3_k",
        _Q3_K,
        centred,
        nearest=_Q3_K.nearest,
        half=4,
        steps=32,
        stretches=stretches(-1, 1, 9),
    ),
    _searching("q4_k", _Q4_K, with_minimum, top=15, steps=63, stretches=stretches(-1.2, 0.6, 9)),
    _searching("q5_k", _Q5_K, with_minimum, top=31, steps=63, stretches=stretches(-1.2, 0.6, 7)),
    _searching(
        "q6_k",
        _Q6_K,
        centred,
        nearest=_Q6_K.nearest,
        half=32,
        steps=128,
        stretches=stretches(-5, 0.5, 12),
    ),
]

# The types that can be written, by the container that introduced their layout. GGUF uses ggjt3's.
LAYOUTS: dict[str, dict[str, StorageType]] = {
    era: {kind.name: kind for kind in (F32, F16, *kinds)}
    for era, kinds in {"ggml": _GGML, "ggjt1": _GGJT1, "ggjt2": _GGJT2, "ggjt3": _TODAY}.items()
}


def _coded(layout: Lattice | Digits, rule: Callable[..., Blocks]) -> CodedType:
    return CodedType(layout.name, layout.block, layout.size, layout=layout, rule=rule, search=rule)


# Stretches of a first guess of the scale. With fewer bits they matter less, and shrinking more.
_LATTICE_FITS = {
    name: partial(on_lattice, stretches=tries, regrown=regrown)
    for names, tries, regrown in [
        (("iq1_s", "iq1_m"), (0.65, 0.85), 0.75),
        (("iq2_xxs",), (0.8, 1.0), 0.65),
        (("iq2_xs", "iq2_s"), (0.7, 0.82, 0.95, 1.1), 0.75),
        (("iq3_xxs", "iq3_s"), (0.85, 0.95, 1.07, 1.2), 0.65),
    ]
    for name in names
}
# The types below 4 bits that are no K types. Only GGUF has them.
LOW_BITS = {
    **{
        each.name: _coded(each, partial(_LATTICE_FITS[each.name], lattice=each))
        for each in LATTICES
    },
    **{each.name: _coded(each, partial(few_levels, digits=each)) for each in DIGITS},
}
NVFP4 = ReadOnlyType("nvfp4", 64, 36, values=nvfp4)

GGML_IDS = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q4_2": 4, "q4_3": 5, "q5_0": 6, "q5_1": 7, "q8_0": 8,
    "q2_k": 10, "q3_k": 11, "q4_k": 12, "q5_k": 13, "q6_k": 14, "iq2_xxs": 16, "iq2_xs": 17,
    "iq3_xxs": 18, "iq1_s": 19, "iq4_nl": 20, "iq3_s": 21, "iq2_s": 22, "iq4_xs": 23, "i8": 24,
    "i16": 25, "i32": 26, "i64": 27, "f64": 28, "iq1_m": 29, "bf16": 30, "tq1_0": 34, "tq2_0": 35,
    "mxfp4": 39, "nvfp4": 40, "q1_0": 41, "q2_0": 42, "f8_e4m3": 43,
}  # fmt: skip
_NAMES = {number: name for name, number in GGML_IDS.items()}
_GGUF = PLAIN | LOW_BITS | IQ4 | {"mxfp4": MXFP4, "nvfp4": NVFP4} | LAYOUTS["ggjt3"]


def ggml_type(number: int, era: str = "gguf") -> StorageType | None:
    """The type that a tensor's type id means in a container of that era."""
    return (_GGUF if era == "gguf" else LAYOUTS[era]).get(_NAMES.get(number, ""))


@cache
def int8_groups(size: int) -> BlockType:
    """llama2.c's type: int8 codes with a float32 scale for each `size` of them."""
    return _simple("q8_0", {"q": size, "d": 4}, INT8, llama2c, f"llama2c-g{size}")


@cache
def integer_type(bits: int, block: int, *, symmetric: bool) -> BlockType:
    """Other libraries' codes, in nibbles or bytes, with float32 scales.

    ggml's types can take them as they are.
    """
    codes = INT8 if bits > 4 else Field((ADJACENT,), 8 * symmetric)
    areas = {"d": 4, **({} if symmetric else {"m": 4}), "q": block * codes.width // 8}
    if bits > 4:
        rule = _q8_0
    elif symmetric:
        rule = _q4_0
    else:
        rule = _q4_1
    return _simple(f"int{bits}" + "_offset" * (not symmetric), areas, codes, rule, f"g{block}")


@cache
def unknown_type(name: str) -> UnknownType:
    return UnknownType(name, 1, 0)


@cache
def decoded_type(name: str, bits: float, stands_for: StorageType | None = None) -> DecodedType:
    return DecodedType(name, 1, 4, stored_bits=bits, stands_for=stands_for)


@cache
def float8_rows(width: int) -> CodedType:
    layout = Float8Rows(width, PLAIN["f8_e4m3"].decode(np.arange(256, dtype=np.uint8)))
    return CodedType(
        "fp8", width, width + 4, f"row{width}", layout=layout, rule=layout.rule, search=layout.rule
    )
