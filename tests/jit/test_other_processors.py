"""Kernels for other processors compile to the instructions that they are meant to use.

`make kernels` runs NEON's.
"""

import pytest

from ggmlkit.jit.compiler import assembler
from ggmlkit.jit.compiler.isa import INSTRUCTION_SETS
from ggmlkit.jit.compiler.routines import kernel
from ggmlkit.jit.kernels import activations, dots, encoders, low_rank, tiles
from ggmlkit.jit.kernels.unpacking import Weights
from ggmlkit.quant import IQ4, LAYOUTS, MXFP4, ggml_type

MACHINES = {
    "neon-dotprod": ("aarch64-unknown-linux-gnu", "neoverse-n1", "sdot"),
    "neon-i8mm": ("aarch64-unknown-linux-gnu", "neoverse-v1", "sdot"),
    "avx-vnni": ("x86_64-unknown-linux-gnu", "alderlake", "vpdpbusd"),
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", "vpmaddubsw"),
    "avx512-vnni": ("x86_64-unknown-linux-gnu", "znver4", "vpdpbusd"),
}
TODAY = {name: Weights(kind) for name, kind in (LAYOUTS["ggjt3"] | IQ4 | {"mxfp4": MXFP4}).items()}
TODAY["iq3_s"] = Weights(ggml_type(21))


def assembly(name, emit, *settings):
    triple, processor, _ = MACHINES[name]
    try:
        machine = assembler.target_machine(assembler.Processor(triple, processor, ""))
    except RuntimeError:
        pytest.skip(f"this llvmlite was built without {triple}")
    source = kernel(emit, *settings).source(INSTRUCTION_SETS[name], triple)
    return machine.emit_assembly(assembler.optimised(source, machine))


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("kind", ["q4_0", "q8_0", "q4_k", "q6_k", "iq4_xs", "iq3_s"])
def test_int8_kernels_use_the_dot_product_instruction(name, kind):
    int8 = activations.Int8.of(INSTRUCTION_SETS[name], TODAY[kind])
    assert MACHINES[name][2] in assembly(name, dots.dot_int8, TODAY[kind], False)
    tile, instruction = (
        (tiles.tile_squares, "smmla")
        if "i8mm" in name
        else (tiles.tile_integers, MACHINES[name][2])
    )
    assert instruction in assembly(name, tile, int8.for_tiles, int8.largest)
    assert "stage_int8" in assembly(name, tiles.stage_int8, TODAY[kind])


def test_float_kernels_use_neons_conversions_and_fused_multiply():
    for routine in ((dots.dot_float, TODAY["f16"], False), (tiles.tile_float, "f16")):
        text = assembly("neon-dotprod", *routine)
        assert "fcvtl" in text
        assert "fmla" in text


@pytest.mark.parametrize("name", MACHINES)
def test_the_other_kernels_compile(name):
    others = [(activations.quantise, activations.Form(32, order)) for order in activations.ORDERS]
    others += [
        (tiles.transpose, 4),
        (tiles.stage_float, TODAY["f16"]),
        (dots.dot_float, TODAY["q4_0"], True),
    ]
    others += [
        (encoders.encode_blocks, TODAY["q4_0"], "f16", True, True),
        (encoders.encode_floats, TODAY["f16"], "bf16"),
    ]
    others += [(low_rank.add_product, "f16")]
    assert all(routine[0].__name__ in assembly(name, *routine) for routine in others)
