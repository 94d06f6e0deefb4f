"""The inner loops of the int8 kernels, counted in their assembly.

It serves for processors that cannot be timed.
"""

import re
from collections.abc import Iterator

from setting import Bench, Row

from ggmlkit.jit.compiler import assembler
from ggmlkit.jit.compiler.isa import INSTRUCTION_SETS, InstructionSet
from ggmlkit.jit.compiler.routines import Routine, kernel
from ggmlkit.jit.kernels import dots, tiles
from ggmlkit.jit.kernels.activations import Int8
from ggmlkit.jit.kernels.unpacking import Weights
from ggmlkit.quant import GGML_IDS, ggml_type

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "avx512-vnni": (X86, "znver4"), "avx512": (X86, "skylake-avx512"),
    "avx-vnni": (X86, "alderlake"), "avx2": (X86, "haswell"), "neon-dotprod": (ARM, "neoverse-n1"),
    "neon-i8mm": (ARM, "neoverse-v1"),
}  # fmt: skip
_PRODUCT = re.compile(r"vpdpbusd|vpmaddubsw|sdot|smmla")
_STACK = re.compile(r"%rsp|\[sp\b")


def inner_loop(routine: Routine, isa: InstructionSet) -> list[str]:
    """The basic block with the most byte products."""
    triple, name = PROCESSORS[isa.name]
    machine = assembler.target_machine(assembler.Processor(triple, name, ""))
    text = machine.emit_assembly(assembler.optimised(routine.source(isa, triple), machine))
    block = max(re.split(r"(?m)^\.LBB\w+:", text), key=lambda block: len(_PRODUCT.findall(block)))
    lines = re.findall(r"(?m)^\t([a-z{].*)", block)
    return lines[: next(n for n, line in enumerate(lines) if re.match(r"j|b\.|cbn?z", line)) + 1]


def _cell(routine: Routine, isa: InstructionSet, blocks: int) -> str:
    lines = inner_loop(routine, isa)
    return (
        f"{len(lines) / blocks:.1f} "
        f"({sum(bool(_STACK.search(line)) for line in lines) / blocks:.1f})"
    )


def instructions(bench: Bench | None = None) -> Iterator[Row]:
    yield "Instructions for 32 weights and a token (of them on the stack)", *PROCESSORS
    for name in ("q4_0", "q4_k", "q6_k", "q8_0", "iq4_xs"):
        weights, decoding, prompt = Weights(ggml_type(GGML_IDS[name])), [], []
        for isa in map(INSTRUCTION_SETS.get, PROCESSORS):
            int8, (vectors, tokens) = Int8.of(isa, weights), tiles.tile_shape(isa, int8=True)
            tile = kernel(
                tiles.tile_squares if isa.has_squares else tiles.tile_integers,
                int8.for_tiles,
                int8.largest,
            )
            decoding.append(_cell(kernel(dots.dot_int8, weights, False), isa, 256 // 32))
            prompt.append(_cell(tile, isa, vectors * isa.lanes * tokens * int8.group // 32))
        yield f"{name} decode", *decoding
        yield f"{name} prompt", *prompt
