"""Kernels for instruction sets that this machine cannot run are at least compiled to their assembly."""

import pytest
from llvmlite import binding, ir

from ggmlkit.kernels import encoders, low_rank, products
from ggmlkit.kernels.compiler import emit_kernel
from ggmlkit.kernels.isa import INSTRUCTION_SETS
from ggmlkit.kernels.unpacking import Weights
from ggmlkit.kernels.vectors import I64, Value
from ggmlkit.quant import IQ4, LAYOUTS, MXFP4, ggml_type

MACHINES = {
    "neon-dotprod": ("aarch64-unknown-linux-gnu", "neoverse-n1", "sdot"),
    "avx-vnni": ("x86_64-unknown-linux-gnu", "alderlake", "vpdpbusd"),
}
TODAY = {name: Weights(kind) for name, kind in (LAYOUTS["ggjt3"] | IQ4 | {"mxfp4": MXFP4}).items()}
TODAY["iq3_s"] = Weights(ggml_type(21))


def assembly(name, emit, *settings):
    triple, processor, _ = MACHINES[name]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(processor)
    except RuntimeError:
        pytest.skip(f"this llvmlite was built without {triple}")
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64]), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_kernel(emit, INSTRUCTION_SETS[name], settings, Value(builder, function.args[0]))
    builder.ret_void()
    module = binding.parse_assembly(str(function.module))
    module.verify()
    return machine.emit_assembly(module)


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("kind", [name for name in TODAY if "q" in name])
def test_int8_kernels_use_the_dot_product_instruction(name, kind):
    int8 = products.Int8.of(INSTRUCTION_SETS[name], TODAY[kind])
    assert MACHINES[name][2] in assembly(name, products.dot_int8, TODAY[kind])
    assert MACHINES[name][2] in assembly(name, products.tile_int8, int8.group, int8.signed)
    assert "kernel" in assembly(name, products.stage_int8, TODAY[kind])


def test_float_kernels_use_neons_conversions_and_fused_multiply():
    for text in (
        assembly("neon-dotprod", *kernel)
        for kernel in ((products.dot_float, TODAY["f16"]), (products.tile_float, "f16"))
    ):
        assert "fcvtl" in text
        assert "fmla" in text


@pytest.mark.parametrize("name", MACHINES)
def test_the_other_kernels_compile(name):
    others = [(products.quantise, 32, order) for order in products.ORDERS]
    others += [(products.transpose,), (products.stage_float, TODAY["f16"]), (products.dot_float, TODAY["q4_0"])]
    others += [(encoders.encode_blocks, TODAY["q4_0"], "f16"), (encoders.encode_floats, TODAY["f16"], "bf16")]
    others += [(low_rank.add_product, "f16")]
    assert all("kernel:" in assembly(name, *kernel) for kernel in others)
