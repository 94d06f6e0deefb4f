"""Which tensors get more bits than the type that was asked for, as in llama-quantize."""

from collections.abc import Callable
from typing import NamedTuple


class Position(NamedTuple):
    layer: int  # for attn_v, counted over the layers that have one
    layers: int
    sharing: int  # query heads for each key/value head
    calibrated: bool
    experts: int = 0
    earlier: int = 0  # tensors of its role, of which a layer with shared experts has two

    @property
    def favoured(self) -> bool:
        """The first and last eighth of the layers, and every third between."""
        eighth = self.layers // 8
        return (
            self.layer < eighth
            or self.layer >= 7 * self.layers // 8
            or (self.layer - eighth) % 3 == 2
        )


MXFP4_MOE = "mxfp4_moe"  # the experts in mxfp4, and all else in q8_0
Choice = Callable[[Position], str | bool]  # a type, or False for the plain one
Mix = dict[str, Choice]


def _always(name: str, *roles: str) -> Mix:
    return dict.fromkeys(roles, lambda at: name)


_SENSITIVE = ("attn_v", "attn_output", "ffn_down")
_MEDIUM: Mix = dict.fromkeys(("attn_v", "ffn_down"), lambda at: at.favoured and "q6_k")
_NONLINEAR: Mix = {
    "attn_v": lambda at: at.sharing >= 4 and "q5_k",
    "ffn_down": lambda at: not at.calibrated and at.layer < at.layers // 8 and "q5_k",
}


def _below_three_bits(raised: str, attention_output: str | None = None) -> Mix:
    return {
        "token_embd": lambda at: raised,
        "attn_k": lambda at: at.experts == 8 and "q4_k",
        "attn_v": lambda at: "q4_k" if at.sharing >= 4 or at.experts >= 4 else raised,
        "attn_output": lambda at: "q5_k" if at.experts == 8 else attention_output or False,
        "ffn_down": lambda at: at.earlier < at.layers // 8 and raised,
    }


def _iq3_m_down(at: Position) -> str | bool:
    return (at.layer < at.layers // 8 or (at.experts == 8 and at.favoured)) and "q4_k"


def _iq3_xs_up(at: Position) -> str | bool:
    return at.layers // 8 <= at.layer < 7 * at.layers // 8 and "iq3_xxs"


_SHARED_VALUES: Mix = {"attn_v": lambda at: at.sharing >= 4 and "q4_k"}
_LATTICES_BELOW_THREE_BITS = {
    **dict.fromkeys(("iq1_s", "iq1_m"), _below_three_bits("q2_k", "iq2_xxs")),
    **dict.fromkeys(("iq2_xxs", "iq2_xs"), _below_three_bits("q2_k")),
    **dict.fromkeys(("iq2_s", "iq2_m"), _below_three_bits("iq3_s", "iq3_s")),
}
MIXES: dict[str, dict[str, Mix]] = {
    "gguf": {
        **_LATTICES_BELOW_THREE_BITS,
        **dict.fromkeys(("tq1_0", "tq2_0", "q2_0"), _always("q4_k", "token_embd")),
        "iq3_xxs": {
            **_SHARED_VALUES,
            **_always("iq2_s", "attn_q", "attn_k"),
            **_always("iq3_s", "attn_output", "token_embd"),
        },
        "iq3_xs": {
            **_SHARED_VALUES,
            **_always("iq3_xxs", "attn_q", "attn_k"),
            **dict.fromkeys(("ffn_gate", "ffn_up", "ffn_gate_up"), _iq3_xs_up),
        },
        "iq3_s": _SHARED_VALUES,
        "iq3_m": {**_always("q4_k", "attn_v", "attn_output"), "ffn_down": _iq3_m_down},
        "q2_k": {
            "attn_v": lambda at: "q4_k" if at.sharing >= 4 else "q3_k",
            **_always("q3_k", "attn_output", "ffn_down"),
        },
        "q2_k_s": {**_SHARED_VALUES, "ffn_down": lambda at: at.layer < at.layers // 8 and "q4_k"},
        "q3_k_m": {
            "attn_v": lambda at: "q5_k" if at.layer < 2 else "q4_k",
            "ffn_down": lambda at: "q5_k" if at.layer < at.layers // 16 else "q4_k",
            **_always("q4_k", "attn_output"),
        },
        "q3_k_l": _always("q5_k", *_SENSITIVE),
        "q4_k_s": {
            "attn_v": lambda at: at.layer < 4 and "q5_k",
            "ffn_down": lambda at: at.layer < at.layers // 8 and "q5_k",
        },
        "q4_k_m": _MEDIUM,
        "q5_k_m": _MEDIUM,
        "iq4_nl": _NONLINEAR,
        "iq4_xs": _NONLINEAR,
        "q4_0": {"ffn_down": lambda at: at.calibrated and at.layer < at.layers // 8 and "q4_1"},
        "q5_0": {"ffn_down": lambda at: at.calibrated and at.layer < at.layers // 8 and "q5_1"},
    },
    "ggjt3": {
        "q2_k": _always("q4_k", *_SENSITIVE),
        "q3_k_m": _always("q4_k", *_SENSITIVE),
        "q3_k_l": _always("q5_k", *_SENSITIVE),
        "q4_k_m": _MEDIUM,
        "q5_k_m": _MEDIUM,
    },
}
# Each name of a mix, and the type of the tensors that it leaves alone.
PLAIN_TYPES = {
    f"q{bits}_k_{size}": f"q{bits}_k"
    for bits, sizes in {2: "s", 3: "sml", 4: "sm", 5: "sm"}.items()
    for size in sizes
} | {MXFP4_MOE: "mxfp4", "iq2_s": "iq2_xs", "iq2_m": "iq2_s", "iq3_xs": "iq3_s", "iq3_m": "iq3_s"}
# Plain rounding ruins a layer's matrix in these, so llama-quantize demands an importance matrix.
NEEDING_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")
ALIASES = {
    "q3_k": "q3_k_m",
    "q4_k": "q4_k_m",
    "q5_k": "q5_k_m",
    "fp16": "f16",
    "fp32": "f32",
    "mxfp4": MXFP4_MOE,
}
# For rows that are not whole blocks of 256. Rows that are not whole blocks of 32 become f16.
FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "q1_0", "q2_0", "tq1_0", "tq2_0"), "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    **dict.fromkeys((*NEEDING_IMPORTANCE, "iq3_s", "iq4_xs"), "iq4_nl"),
}


def _with_eight_experts(outtype: str, role: str) -> str:
    """Beside so many weights in experts, attention costs little."""
    if role != "attn_output":
        return "q8_0"
    is_raised = outtype in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m")
    return (
        "q5_k"
        if is_raised or outtype.startswith(("iq3", "iq4"))
        else PLAIN_TYPES.get(outtype, outtype)
    )


def mixed_type(table: str, outtype: str, role: str, at: Position) -> str:
    name = MIXES[table].get(outtype, {}).get(role, lambda at: False)(at)
    chosen = name if isinstance(name, str) else PLAIN_TYPES.get(outtype, outtype)
    if table != "gguf" or outtype in _LATTICES_BELOW_THREE_BITS:
        return chosen
    if at.experts == 8 and role in ("attn_k", "attn_v", "attn_output"):
        return _with_eight_experts(outtype, role)
    is_70b = (at.layers, role) == (80, "attn_v") and at.sharing > 1
    return "q5_k" if is_70b and chosen in ("q3_k", "q4_k") else chosen


def output_type(table: str, plain: str, shape: tuple[int, ...], block: int) -> str:
    """The output matrix, or the embedding where it serves as one, matters most of all."""
    if table == "ggjt3":
        return "q6_k" if plain != "q8_0" and not any(length % 256 for length in shape) else plain
    if plain == "q8_0" or shape[-1] % block:
        return "q8_0"
    return "q5_k" if plain in NEEDING_IMPORTANCE else "q6_k"
