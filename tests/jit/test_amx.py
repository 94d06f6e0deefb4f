"""The kernels for AMX, on a model of its instructions, and on the processor's if it has any."""

import numpy as np
import pytest
from jit.amx_model import Modelled
from jit.test_products import product, tensor_of, whole_steps
from support import like, logits_of, written

from ggmlkit.jit.compiler import amx, assembler
from ggmlkit.jit.compiler.isa import INSTRUCTION_SETS, host
from ggmlkit.jit.compiler.routines import kernel
from ggmlkit.jit.kernels import amx_tiles, matmul
from ggmlkit.jit.kernels.activations import Form
from ggmlkit.quant import BF16, IQ4, LAYOUTS

TYPES = LAYOUTS["ggjt3"] | IQ4
SHAPES = [(3, 256, 17), (70, 1280, 32), (131, 2304, 45)]


@pytest.fixture(params=["modelled", "real"])
def unit(request, monkeypatch):
    if host().has_squares:
        pytest.skip("this processor's panels have another layout")
    monkeypatch.setenv("GGMLKIT_AMX", "1")
    found = Modelled if request.param == "modelled" else amx.matrix_unit.__wrapped__()
    if not found:
        pytest.skip("this processor has no AMX")
    monkeypatch.setattr(matmul, "matrix_unit", lambda: found)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "q4_k", "q6_k", "iq4_xs"])
def test_int8_tiles_multiply_as_numpy_does(name, unit):
    random = np.random.default_rng(0)
    for rows, width, tokens in SHAPES:
        weight = tensor_of(TYPES[name], random.normal(size=(rows, width)))
        x = whole_steps(random, tokens, width)
        bound = 2e-5 * np.abs(x) @ np.abs(weight.numpy()).T
        assert (np.abs(product(weight, x, "jit") - x @ weight.numpy().T) <= bound).all()


def test_bf16_tiles_round_only_the_activations(unit):
    random = np.random.default_rng(0)
    for rows, width, tokens in SHAPES:
        weight = tensor_of(BF16, random.normal(size=(rows, width)))
        x = random.standard_normal((tokens, width), np.float32)
        wanted = BF16.decode(BF16.encode(x)) @ weight.numpy().T
        np.testing.assert_allclose(product(weight, x, "jit"), wanted, atol=1e-3)


@pytest.mark.parametrize("outtype", ["q8_0", "bf16"])
def test_experts_with_few_tokens_each(outtype, unit, out):
    path = written(like("qwen3-moe", embedding_length=64), out, "gguf", outtype=outtype, lossy=True)
    exact = logits_of(path, size=32)
    assert np.median(np.abs(logits_of(path, "jit", size=32) - exact)) < 0.03 * exact.std()


def test_it_is_off_unless_it_is_asked_for_and_granted(monkeypatch):
    having = assembler.Processor("", "", "+amx-tile,+amx-int8,+amx-bf16,+avx512vnni")
    monkeypatch.setattr(amx, "processor", lambda: having)
    for wanted, granted, found in [("0", True, None), ("1", False, None), ("1", True, amx.Amx)]:
        monkeypatch.setenv("GGMLKIT_AMX", wanted)
        monkeypatch.setattr(amx, "_is_granted", lambda granted=granted: granted)
        assert amx.matrix_unit.__wrapped__() is found


@pytest.mark.parametrize(
    ("routine", "instruction"),
    [
        ((amx_tiles.tile_int8, amx.Amx, Form(32, "natural", 8), 15), "tdpbsud"),
        ((amx_tiles.tile_int8, amx.Amx, Form(16, "natural", None), None), "tdpbssd"),
        ((amx_tiles.tile_bf16, amx.Amx), "tdpbf16ps"),
    ],
)
def test_they_compile_to_its_instructions(routine, instruction):
    triple = "x86_64-unknown-linux-gnu"
    machine = assembler.target_machine(assembler.Processor(triple, "sapphirerapids", ""))
    source = kernel(*routine).source(INSTRUCTION_SETS["avx512-vnni"], triple)
    text = machine.emit_assembly(assembler.optimised(source, machine))
    assert f"{instruction}\t%tmm2, %tmm4, %tmm0" in text
    assert "ldtilecfg" in text and "tilerelease" in text
